"""Builds a batched env, once, with its own random streams and torch flags."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rl.core.errors import ConfigError, ManyfoldError
from rl.envs.batched import TorchEnv, TorchSimulator, makes
from rl.state.env_streams import Streams
from rl.state.torch_flags import TorchFlags
from rl.system.resources import simulators_built


@dataclass(frozen=True)
class Seeded:
    """What makes a batched env, and the seed of the random numbers that its constructor may draw."""

    target: Callable[..., Any]
    seed: int


class Built(NamedTuple):
    env: Any
    seed: int | None  # None unless the constructor used the global random streams.
    flags: TorchFlags


def build(env: Callable[..., Any] | Seeded, device: torch.device, num_envs: int) -> Built:
    make, seed = (env.target, env.seed) if isinstance(env, Seeded) else (env, 0)
    if device.type == "cuda":
        torch.cuda.init()  # CUDA's random stream must exist, to be among the env's streams.
    flags, simulator = TorchFlags(), makes(make, TorchSimulator)
    if simulator:
        _refuse_other_signatures(simulator)
    with Streams() as streams, flags, contextlib.nullcontext() if simulator else device:
        streams.seed(seed, building=True)
        made = _simulator(simulator.__name__, make, device, num_envs) if simulator else make()
    if not (simulator or isinstance(made, TorchEnv)):
        raise ConfigError(f"env.batched must name a TorchEnv or TorchSimulator, not {type(made).__name__}.")
    return Built(made, seed if streams.used() else None, flags)


def _refuse_other_signatures(kind: Any) -> None:
    """Checked before the build, since an engine may take minutes to start."""
    try:
        inspect.signature(kind).bind_partial(num_envs=1, device=None)
    except TypeError:
        raise ConfigError(f"{kind.__name__}'s constructor must take num_envs and device, by name.") from None
    for method, argument in (("reset", "seed"), ("step", "actions")):
        function = inspect.getattr_static(kind, method)
        try:
            if inspect.isfunction(function):
                inspect.signature(function, follow_wrapped=False).bind("self", argument)
        except TypeError:
            raise ConfigError(
                f"{kind.__name__}.{method} is called with one argument. Write {method}(self, {argument})."
            ) from None


def _simulator(name: str, make: Callable[..., Any], device: torch.device, num_envs: int) -> Any:
    is_first = name not in simulators_built
    simulators_built.append(name)  # A constructor that fails may have started its engine too.
    try:
        return make(num_envs=num_envs, device=device)
    except Exception as error:
        if is_first or isinstance(error, ManyfoldError):
            raise
        raise ConfigError(
            f"{name} could not be built a second time in this process: {error!r}. If a process can hold only "
            "one, leave eval.process at null, and call rl.fit once in a process. For several runs, use "
            "python train.py -m."
        ) from error
