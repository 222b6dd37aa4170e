"""`vec=gpu`: envs that are batched in torch and never leave the run's device."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl.core import checks
from rl.core.envs import TensorEnvs
from rl.core.errors import ConfigError
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.state.env_streams import Streams
from rl.vec.device.autoreset import AutoresetEnvs
from rl.vec.device.simulator import SimulatorEnvs


def make_device_envs(
    env: Callable[..., Any], device: torch.device, num_envs: int, stagger: bool = False
) -> TensorEnvs:
    """`env` makes a `TorchEnv` or a `TorchSimulator`."""
    num_envs, target = checks.whole("num_envs", num_envs), getattr(env, "target", env)
    simulates = inspect.isclass(target) and issubclass(target, TorchSimulator)
    make = (
        partial(env, num_envs=num_envs, device=device) if simulates else partial(_make_torch_env, env, device)
    )
    if device.type == "cuda":
        torch.cuda.init()  # CUDA's random stream must exist, to be among the env's streams.
    with Streams() as streams:
        made: Any = make()
    # No seed is known yet. If the constructor drew random numbers, the first reset builds the env again.
    rebuild = make if streams.used() else None
    if simulates:
        return SimulatorEnvs(made, num_envs, device, rebuild)
    return AutoresetEnvs(made, num_envs, device, checks.flag("stagger", stagger), rebuild)


def _make_torch_env(env: Callable[..., Any], device: torch.device) -> TorchEnv:
    with device:
        rules = env()
    if not isinstance(rules, TorchEnv):
        raise ConfigError(f"env.batched must name a TorchEnv or TorchSimulator, not {type(rules).__name__}.")
    return rules
