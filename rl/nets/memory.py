"""The interface of a memory, which `memory_net` builds, and the GRU and the LSTM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.state.random_streams import global_streams_kept
from rl.system.authorship import is_shipped


class Memory(nn.Module):
    """Maps `size` inputs and a carry to `size` outputs and the next carry. A subclass writes `forward`.

    The carry is a vector of `carry_size` numbers, which are zeros at an episode's start. If the outputs
    depend on at most `span` earlier steps, replay stores no carry, and reads those steps again instead.
    """

    def __init__(self, size: int, carry_size: int | None = None, span: int | None = None) -> None:
        super().__init__()
        self.size, self.carry_size, self.span = size, carry_size or size, span

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """One step. Inputs and outputs are [batch, size], and both carries [batch, carry_size]."""
        raise NotImplementedError

    def unroll(self, inputs: Tensor, carry: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Many steps, for inputs [time, batch, size]. `starts` [time, batch] empties the carry before one.

        Returns the outputs, and [time + 1, batch, carry_size]: the given carry and the one after each step.
        """
        outputs, carries = [], [carry]
        for now, start in zip(inputs.unbind(), starts.unsqueeze(-1).unbind(), strict=True):
            output, carry = self(now, carry.masked_fill(start, 0))
            outputs.append(output)
            carries.append(carry)
        return torch.stack(outputs), torch.stack(carries)


# What the `memory_net` config group gives an agent: a function from a size to a `Memory`.
MemoryNet = Callable[[int], Memory]


def chosen(**keys: Any) -> dict[str, Any]:
    """The keys that are neither 0 nor None. A user's `policy_class` need not take the others."""
    return {name: value for name, value in keys.items() if value}


def step(memory: Memory, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the memory, for any leading axes."""
    outputs, after = memory(inputs.flatten(0, -2), carry.flatten(0, -2))
    return outputs.unflatten(0, carry.shape[:-1]), after.unflatten(0, carry.shape[:-1])


def unroll(memory: Memory, inputs: Tensor, carry: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """`Memory.unroll`, for any batch axes after the time axis."""
    outputs, carries = memory.unroll(inputs.flatten(1, -2), carry.flatten(0, -2), starts.flatten(1))
    return outputs.unflatten(1, carry.shape[:-1]), carries.unflatten(1, carry.shape[:-1])


class _Gated(Memory):
    """Has the parameters of one of torch's cells. The weights start orthogonal, and the biases at 0."""

    def __init__(self, cell: nn.RNNCellBase, carry_size: int) -> None:
        super().__init__(cell.hidden_size, carry_size)
        self.weight_ih, self.weight_hh = cell.weight_ih, cell.weight_hh
        self.bias_ih, self.bias_hh = cell.bias_ih, cell.bias_hh
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            (nn.init.orthogonal_ if parameter.ndim == 2 else nn.init.zeros_)(parameter)


class GRU(_Gated):
    """A gated recurrent unit (Cho et al., 2014). Its outputs are its carry."""

    def __init__(self, size: int) -> None:
        super().__init__(nn.GRUCell(size, size), size)

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        carry = torch.gru_cell(inputs, carry, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return carry, carry


class LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Its carry is h, the outputs, and then c."""

    def __init__(self, size: int) -> None:
        super().__init__(nn.LSTMCell(size, size), 2 * size)

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        hidden, cell = torch.lstm_cell(inputs, carry.chunk(2, -1), *weights)
        return hidden, torch.cat([hidden, cell], -1)


def build_memory(memory_net: MemoryNet | None, size: int) -> Memory:
    """A memory of this size, by default a GRU. A user's memory is tried on made-up inputs."""
    memory: Any = (memory_net or GRU)(size)
    name = f"memory_net {type(memory).__name__}"
    if not isinstance(memory, Memory) or type(memory).forward is Memory.forward:
        raise ConfigError(f"{name} must be a subclass of rl.nets.Memory that has forward(inputs, carry).")
    if not is_shipped(type(memory).__module__):
        modes = {module: module.training for module in memory.modules()}
        with torch.no_grad():
            fault = _fault(memory.eval(), size)
        for module, training in modes.items():
            module.training = training
        if fault:
            raise ConfigError(f"{name} {fault}")
    return memory


def _fault(memory: Memory, size: int) -> str | None:
    """What would make the memory compute one thing while acting, and another while learning."""
    length, wanted = (memory.span or 0) + 3, [[3, size], [3, memory.carry_size]]
    inputs, empty = torch.arange(length * 3.0 * size).sin().view(length, 3, size), torch.zeros(wanted[1])
    shapes = (
        f"must map float32 inputs {wanted[0]} and a carry {wanted[1]} to a pair of tensors of those shapes"
    )
    fix = "For another size of carry, pass carry_size to Memory's constructor."
    try:
        with global_streams_kept():
            result = memory(inputs[0].clone(), empty.clone())
    except Exception as error:
        return f"{shapes}. It raised {type(error).__name__}: {error}. {fix}"
    if not isinstance(result, (tuple, list)) or list(map(_described, result)) != wanted:
        gave = list(map(_described, result)) if isinstance(result, (tuple, list)) else _described(result)
        return f"{shapes}, but gave {gave}. {fix}"

    # A layer that starts at zero, as a residual branch's last may, would hide all that lies before it.
    zeros = [parameter for parameter in memory.parameters() if not parameter.any()]
    for parameter in zeros:
        parameter.copy_(0.3 * torch.arange(1.0, parameter.numel() + 1).sin().view_as(parameter))
    fault = _fault_in_time(memory, inputs, empty)
    for parameter in zeros:
        parameter.zero_()
    return fault


def _fault_in_time(memory: Memory, inputs: Tensor, empty: Tensor) -> str | None:
    def stepwise(inputs: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        with global_streams_kept():
            return Memory.unroll(memory, inputs.clone(), empty, starts)

    def differ(one: Tensor, other: Tensor) -> bool:
        return one.shape != other.shape or not torch.allclose(one, other, 1e-3, 1e-4, equal_nan=True)

    def outputs_after(carries: Tensor) -> Tensor:  # Two carries may differ in numbers that are never read.
        with global_streams_kept():
            return step(memory, inputs.clone(), carries.clone())[0]

    starts = torch.zeros(len(inputs), 3, dtype=torch.bool)
    starts[-2, 2] = True
    outputs, carries = stepwise(inputs, starts)
    if differ(outputs[:, 0], stepwise(torch.cat([inputs[:, :1], -inputs[:, 1:]], 1), starts)[0][:, 0]):
        return (
            "gives other outputs for the same inputs and carry. Keep all its state in the carry, and keep "
            "the rows of a batch apart: they are unrelated envs, and no sequence."
        )
    if memory.span is not None:
        earlier = torch.cat([-inputs[:2], inputs[2:]])
        if differ(outputs[-1], stepwise(earlier, starts)[0][-1]):
            return f"has span={memory.span}, but its outputs depend on earlier steps. Raise it, or give None."
    if type(memory).unroll is not Memory.unroll:
        with global_streams_kept():  # In two parts, so that the second starts from a carry of the first's.
            first, kept = memory.unroll(inputs[:1].clone(), empty, starts[:1])
            rest, later = memory.unroll(inputs[1:].clone(), kept[-1], starts[1:])
        if (
            later.shape != carries[1:].shape
            or differ(outputs, torch.cat([first, rest]))
            or differ(outputs_after(carries[1:]), outputs_after(later))
        ):
            return (
                "has an unroll that differs from its forward, taken step by step. It must empty the carry "
                "where `starts` is set, and return the outputs and time + 1 carries: the given one, and "
                "the one after each step."
            )
    return None


def _described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return list(value.shape) if value.dtype == torch.float32 else f"a tensor of {value.dtype}"
