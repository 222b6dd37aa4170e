"""`vec=gpu`: envs that are batched in torch and never leave the run's device."""

from collections.abc import Callable
from typing import Any

import torch

from rl.core import checks
from rl.envs.batched import TorchSimulator
from rl.vec.device.autoreset import AutoresetEnvs
from rl.vec.device.building import Seeded, build
from rl.vec.device.simulator import SimulatorEnvs


def make_device_envs(
    env: Callable[..., Any] | Seeded, device: torch.device, num_envs: int, stagger: bool = False
) -> AutoresetEnvs | SimulatorEnvs:
    """`env` makes a `TorchEnv` or a `TorchSimulator`."""
    num_envs, stagger = checks.whole("num_envs", num_envs), checks.flag("stagger", stagger)
    made, seed, flags = build(env, device, num_envs)
    if isinstance(made, TorchSimulator):
        return SimulatorEnvs(made, num_envs, device, seed, flags, stagger)
    return AutoresetEnvs(made, num_envs, device, stagger, seed)
