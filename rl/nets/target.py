"""A slowly following copy of a network."""

import copy
import json
import zlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.system.authorship import is_shipped

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_LONGEST = 256  # Longer lists and dicts are not followed, since comparing them every round would be slow.


class Target(nn.Module):
    """A target network: a frozen copy of `source`, which is always in evaluation mode.

    When `rl.agents.resets.reset` resets the source, the copy follows, unless it is a snapshot to keep.
    """

    is_target = True

    def __init__(self, source: nn.Module, follows_resets: bool = True) -> None:
        super().__init__()
        self.follows_resets = follows_resets
        self.net = copy.deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.net.parameters(), source.parameters(), strict=True))
        self._source = (source,)  # In a tuple, so that it is not registered as a submodule.
        self._has_buffers = any(True for _ in source.buffers())
        pairs = zip(self.net.modules(), source.modules(), strict=True)
        self._others = [pair for pair in pairs if _has_settings(pair[1])]
        # As text, since checkpoints hold only the numbers and text among a shipped module's attributes.
        self._last_seen = json.dumps({key: _summary(value) for key, _, _, value in self._attributes()})
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.net(*inputs)
        return outputs

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """target += tau (source - target). Buffers are copied, since they are running means already."""
        for parameter, source in self._pairs:
            parameter.lerp_(source, tau)
        if self._has_buffers:
            for own_buffer, buffer in zip(self.net.buffers(), self._source[0].buffers(), strict=True):
                own_buffer.copy_(buffer)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter and buffer, with the source's."""
        return [*self._pairs, *zip(self.net.buffers(), self._source[0].buffers(), strict=True)]

    def follow_attributes(self) -> None:
        """Copies the plain attributes of a user's network, such as a dropout rate. Call this once a round.

        A value is copied only when the source's has changed, so one that is set on the target alone stays.
        Tensors are always copied.
        """
        if not self._others:
            return
        before, now = json.loads(self._last_seen), {}
        for key, module, name, value in self._attributes():
            now[key] = summary = _summary(value)
            if type(value) is Tensor and not value.requires_grad and value.layout == torch.strided:
                _follow_tensor(module, name, value)
            elif summary is not None and summary != before.get(key):
                _follow_value(module, name, copy.deepcopy(value))
        self._last_seen = json.dumps(now)

    @property
    def follows_tensors(self) -> bool:
        """Whether `follow_attributes` may have work to do although no Python state has changed."""
        return any(type(value) is Tensor for *_, value in self._attributes())

    def _attributes(self) -> Iterator[tuple[str, nn.Module, str, Any]]:
        """For each attribute of the source's modules: a key, the target's module, the name and the value."""
        for place, (module, source) in enumerate(self._others):
            for name, value in vars(source).items():
                if name not in _MODULE_ATTRIBUTES:
                    yield f"{place}.{name}", module, name, value


def _summary(value: Any, depth: int = 4) -> str | None:
    """Text that changes whenever the value does. None unless it is made of numbers, text and arrays."""
    if value is None or isinstance(value, (int, float, str, np.number, np.bool_)):
        return repr(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{zlib.crc32(value.tobytes())}"
    if not isinstance(value, (dict, list, tuple)) or len(value) > _LONGEST or not depth:
        return None
    items = [*value, *value.values()] if isinstance(value, dict) else value
    parts = [_summary(item, depth - 1) for item in items]
    return None if None in parts else f"[{','.join(map(str, parts))}]"


def _follow_value(module: nn.Module, name: str, value: Any) -> None:
    """A dict or list is changed in place, since several of the target's modules may share it."""
    present: Any = vars(module).get(name)
    if type(present) is type(value) is dict:
        present.clear()
        present.update(value)
    elif type(present) is type(value) is list:
        present[:] = value
    else:
        vars(module)[name] = value


def _has_settings(module: nn.Module) -> bool:
    fixed = (nn.ParameterList, nn.ModuleList, nn.Sequential, nn.Linear, nn.Conv2d, nn.ReLU, nn.LayerNorm)
    return not is_shipped(type(module).__module__) and type(module) not in fixed


def _follow_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    present: Any = vars(module).get(name)
    fits = type(present) is Tensor and (present.shape, present.dtype) == (value.shape, value.dtype)
    if fits and present.is_contiguous():
        present.detach().copy_(value)
    else:
        vars(module)[name] = value.clone(memory_format=torch.contiguous_format)


def refuse_stale_targets(agent: nn.Module) -> None:
    """Raises if a subclass has replaced or grown a network after its target was copied."""
    present = set(map(id, agent.parameters()))
    for name, module in agent.named_modules():
        if isinstance(module, Target):
            followed = [id(source) for _, source in module._pairs]
            if followed != list(map(id, module._source[0].parameters())) or not present.issuperset(followed):
                raise ConfigError(
                    f"The agent's {name} is a copy of a network that has since been changed or replaced. "
                    f"After the change, set self.{name} = Target(network)."
                )
