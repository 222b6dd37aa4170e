"""Any `nn.Module` of (inputs, outputs) as the network that agents ask for."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl.core.checks import NotNegative, checked
from rl.core.errors import ConfigError
from rl.nets.cnn import CNN
from rl.nets.mixing import mixes_rows
from rl.nets.mlp import MLP, Dropout, Net, Normalization
from rl.nets.preprocessor import Image

LAYERS = {"normalization": "none", "dropout": 0, "noise": 0}  # Each with the value that turns it off.


@checked
def with_layers(
    net: Net, *, normalization: Normalization = "none", dropout: Dropout = 0, noise: NotNegative = 0
) -> Net:
    """`net` with the extra layers that `MLP` describes. Each argument is the agent's key of the same name."""
    asked = {"normalization": normalization, "dropout": dropout, "noise": noise}
    return partial(net, **{name: value for name, value in asked.items() if value != LAYERS[name]})


class NetFactory:
    """What an agent gets as `net`. Its networks map [..., inputs] to [..., outputs].

    With `copies` they map to [copies, ..., outputs]. `make` is offered `copies`, `output_gain` and
    `images` only if it takes them. `key` is the config group, for error messages.
    """

    def __init__(self, make: Callable[..., Any], images: Sequence[Image] = (), key: str = "net") -> None:
        self._make, self._images, self._key = make, images, key
        target = getattr(make, "target", make)
        self._name = getattr(target, "__name__", repr(target))
        found = inspect.signature(target).parameters
        self._named = set(found)
        self.takes_images = "images" in found
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values())

    def __call__(
        self,
        inputs: int,
        outputs: int,
        copies: int | None = None,
        output_gain: float | None = None,
        **keys: Any,
    ) -> nn.Module:
        images = keys.pop("images", self._images)
        asked = dict(keys)
        if not self._takes_any and (lacking := sorted(asked.keys() & LAYERS.keys() - self._named)):
            key = lacking[0]
            raise ConfigError(
                f"The agent asks {self._key} {self._name} for {key}={asked[key]}, which it does not take. "
                f"Give it that parameter, or build such layers into it and set agent.{key}={LAYERS[key]}."
            )
        for key, value in getattr(self._make, "arguments", {}).items():
            if key in LAYERS and asked.get(key, value) != value:
                raise ConfigError(
                    f"{self._key}.{key} is {value}, and the agent's {asked[key]}. Set agent.{key} instead."
                )
        if self.takes_images:
            keys["images"] = images
        chosen = "output_gain" in getattr(self._make, "arguments", {})  # The config overrides the agent.
        hints = {"copies": copies, "output_gain": None if chosen else output_gain}
        net = self._built(inputs, outputs, keys, {k: v for k, v in hints.items() if v is not None})
        if type(net) in (MLP, CNN) and getattr(self._make, "target", None) is type(net):
            return net
        probe = _Probe(net, inputs, f"{self._key} {self._name}")
        if copies and probe.shape(3) != (copies, 3, outputs):
            probe.expect(outputs, ())
            return Ensemble(
                [self(inputs, outputs, None, output_gain, images=images, **asked) for _ in range(copies)]
            )
        probe.expect(outputs, (copies,) if copies else ())
        if "forward" in vars(net) or isinstance(net, torch.jit.ScriptModule):
            net = nn.Sequential(net)
        net.forward = _OverLeadingAxes(net, probe.changes_inputs, inputs, f"{self._key} {self._name}")
        return net

    def _built(self, inputs: int, outputs: int, keys: dict[str, Any], hints: dict[str, Any]) -> nn.Module:
        named = {name: hint for name, hint in hints.items() if name in self._named}
        try:
            net = self._make(inputs, outputs, **keys, **(hints if self._takes_any else named))
        except (TypeError, ConfigError) as error:  # Its **kwargs may go to a class that refuses the hints.
            if not any(name in str(error) for name in hints.keys() - named.keys()):
                raise
            net = self._make(inputs, outputs, **keys, **named)
        if not isinstance(net, nn.Module):
            raise ConfigError(
                f"{self._key} {self._name} must give a torch.nn.Module, not {type(net).__name__}."
            )
        return net


class _Probe:
    """Checks a network's output shape on dummy batches, which also initialises lazy modules."""

    def __init__(self, net: nn.Module, inputs: int, name: str) -> None:
        self._net, self._inputs, self._name = net, inputs, name
        self.changes_inputs = False

    def shape(self, batch: int) -> Any:
        features = torch.full((batch, self._inputs), -0.5)
        modes = {module: module.training for module in self._net.modules()}
        try:
            with torch.no_grad():
                result = self._net.eval()(features)
        except Exception as error:
            raise ConfigError(
                f"{self._name} must take float32 features of shape [batch, {self._inputs}]. For "
                f"{list(features.shape)} it raised {type(error).__name__}: {error}"
            ) from None
        for module, training in modes.items():
            module.training = training
        self.changes_inputs |= not features.is_meta and bool((features != -0.5).any())
        if not isinstance(result, Tensor):
            return f"a {type(result).__name__}"
        return tuple(result.shape) if result.dtype == torch.float32 else f"a tensor of {result.dtype}"

    def expect(self, outputs: int, copies: tuple[int, ...]) -> None:
        for batch in (3, 1):
            if (found := self.shape(batch)) != (wanted := (*copies, batch, outputs)):
                gave, built = found if isinstance(found, str) else list(found), self._name.partition(" ")[2]
                raise ConfigError(
                    f"{self._name} must map a batch of shape {[batch, self._inputs]} to one float32 tensor "
                    f"of shape {list(wanted)}, but gave {gave}. It is built as "
                    f"{built}(inputs={self._inputs}, outputs={outputs})."
                )


class _OverLeadingAxes:
    """Wraps a network's `forward` to flatten the leading axes. The network keeps its class and names."""

    def __init__(self, net: nn.Module, copies_inputs: bool, inputs: int, name: str) -> None:
        self.inputs, self.name = inputs, name
        self._net, self._copies_inputs = net, copies_inputs

    def __call__(self, inputs: Tensor, *others: Any, **keys: Any) -> Tensor:
        batch = inputs if inputs.ndim == 2 else inputs.reshape(-1, inputs.shape[-1])
        batch = batch.clone() if self._copies_inputs else batch
        outputs = type(self._net).forward(self._net, batch, *others, **keys)
        return outputs if inputs.ndim == 2 else outputs.unflatten(-2, inputs.shape[:-1])


def refuse_mixed_rows(agent: nn.Module) -> None:
    for module in agent.modules():
        if isinstance(forward := vars(module).get("forward"), _OverLeadingAxes) and mixes_rows(
            module, forward.inputs
        ):
            raise ConfigError(
                f"{forward.name} mixes the rows of a batch, which are unrelated samples: one row's outputs "
                "change with the others. An LSTM, GRU or attention layer takes [batch, inputs] for one "
                "sequence, and a softmax or mean needs dim=-1. For memory across steps, use agent.memory."
            )


class Ensemble(nn.ModuleList):
    """Independent networks on the same inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        batch = inputs.reshape(-1, inputs.shape[-1])
        return torch.stack([member(batch) for member in self]).unflatten(1, inputs.shape[:-1])
