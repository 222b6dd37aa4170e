"""A causal transformer over a window of past steps, as a `Memory`.

As in Transformer-XL (Dai et al., 2019), each layer caches its inputs. The carry is `window` entries, oldest
first. An entry has each layer's normalised input at one step, and then a count: how many entries up to this
one belong to its episode. So a carry of zeros is empty, and entries from earlier episodes are never read.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from rl.core.checks import Count, checked
from rl.nets.actions import NEVER
from rl.nets.memory import Memory
from rl.nets.mlp import MLP

_CHUNK = 64  # Steps that attend in one product. Over a whole round, its size would grow with the square.


class Transformer(Memory):
    """In each of its `layers`, a step attends to itself and to `window` earlier steps of its episode."""

    @checked
    def __init__(self, size: int, window: Count = 64, layers: Count = 1, heads: Count = 4) -> None:
        super().__init__(size, carry_size=window * (layers * size + 1), span=layers * window)
        self.window = window
        # Added to the inputs, so that normalising them does not erase their scale.
        self.offset = nn.Parameter(torch.randn(size))
        self.layers = nn.ModuleList(_Layer(size, window, heads) for _ in range(layers))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.offset)

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        outputs, entries = self._attend(inputs.unsqueeze(1), carry, carry[:, -1:])
        return outputs.squeeze(1), entries[:, 1:].flatten(1)

    def unroll(self, inputs: Tensor, carry: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        times = torch.arange(len(inputs), device=inputs.device).float()
        began = torch.where(starts.T, times, -carry[:, -1:].detach()).cummax(1).values
        outputs, entries = self._attend(inputs.transpose(0, 1), carry, times - began)
        # Successive carries overlap, so they are views of the entries.
        carries = entries.flatten(1).unfold(1, self.carry_size, entries.shape[-1])
        return outputs.transpose(0, 1), carries.transpose(0, 1)

    def _attend(self, inputs: Tensor, carry: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs [batch, time, size], and the carry's entries followed by those of the new steps.

        `earlier` [batch, time] is the number of steps before each one in its episode.
        """
        cache, earlier = carry.unflatten(-1, (self.window, -1)), earlier.clamp_max(self.window).unsqueeze(-1)
        x, parts = inputs + self.offset, []
        for depth, layer in enumerate(self.layers):
            parts.append(_normalized(x))
            x = layer(x, torch.cat([cache.narrow(-1, depth * self.size, self.size), parts[-1]], 1), earlier)
        entries = torch.cat([*parts, (earlier + 1).clamp_max(self.window)], -1)
        return _normalized(x), torch.cat([cache, entries], 1)


class _Layer(nn.Module):
    """Attention and an MLP, each on normalised inputs, and each added to its inputs.

    Keys and values are the normalised inputs themselves. Their usual projections are folded into the queries'
    and the outputs', so that an acting step need not project its whole window.
    """

    def __init__(self, size: int, window: int, heads: int) -> None:
        super().__init__()
        self.window, self.heads = window, heads
        self.queries, self.outputs = MLP(size, heads * size, hidden=[]), MLP(heads * size, size, hidden=[])
        self.mlp = MLP(size, size, hidden=[2 * size], activation="relu")
        self.age_bias = nn.Parameter(torch.empty(heads, window + 1))  # For each head and age of a key.
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The first head starts by weighing all ages alike, and the last as age^-4."""
        ages = torch.arange(self.window + 1.0).clamp_min(1)
        self.age_bias.copy_(-torch.linspace(0, 4, self.heads).outer(ages.log()))

    def forward(self, x: Tensor, keys: Tensor, earlier: Tensor) -> Tensor:
        """`x` is [batch, time, size], and `keys` [batch, window + time, size]."""
        window, size = self.window, x.shape[-1]
        queries, read = self.queries(keys[:, window:]) * size**-0.5, []
        for start in range(0, x.shape[1], _CHUNK):
            steps = slice(start, start + _CHUNK)
            read.append(
                self._read(queries[:, steps], keys[:, start : steps.stop + window], earlier[:, steps])
            )
        x = x + self.outputs(torch.cat(read, 1))
        outputs: Tensor = x + self.mlp(_normalized(x))
        return outputs

    def _read(self, queries: Tensor, keys: Tensor, earlier: Tensor) -> Tensor:
        """softmax(q k + bias(age)) k, over the keys that each step may see. [batch, time, heads * size]."""
        time, size, places = queries.shape[1], keys.shape[-1], torch.arange(keys.shape[1], device=keys.device)
        ages = (places[self.window :, None] - places).unsqueeze(1)  # [time, 1, key]
        bias = self.age_bias.expand(time, -1, -1).gather(
            -1, ages.clamp(0, self.window).expand(-1, self.heads, -1)
        )
        seen = (ages >= 0) & (ages <= earlier.unsqueeze(-1))  # [batch, time, 1, key]
        scores = (queries.reshape(-1, time * self.heads, size) @ keys.mT).unflatten(1, (time, self.heads))
        weights = (scores + bias).where(seen, NEVER).softmax(-1)
        return (weights.flatten(1, 2) @ keys).reshape(-1, time, self.heads * size)


def _normalized(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])
