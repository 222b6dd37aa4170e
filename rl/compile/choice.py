"""Where a run computes, and whether it compiles."""

import logging
from typing import Any

import torch

from rl.compile.accelerator import Accelerator
from rl.compile.cpp import blas, cache
from rl.core.agent import Needs
from rl.core.errors import ConfigError
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.system import ranks
from rl.system.batch import current_member

log = logging.getLogger(__name__)

# What compiling saves on a CPU, and what it costs, in seconds: about 2.5 the first time, and 0.5 from the
# cache. The choice must not rest on a timing or on the cache, since compiled code rounds differently.
_SAVED_PER_UPDATE, _SAVED_PER_ACTING_STEP, _COMPILE_COST = 1.5e-3, 1e-4, 2.0


def chosen_device(name: str, batched_envs: bool) -> torch.device:
    """`auto` takes a GPU only for envs that live on it: a small network acts faster on a CPU."""
    if name == "auto":
        if batched_envs and not torch.cuda.is_available():
            log.info("No GPU was found, so vec=gpu runs on the CPU.")
        name = "cuda" if batched_envs and torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (number or "0").isdigit():
        raise ConfigError(f"device cannot be {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    index = int(number) if number else ranks.local_rank()
    if index >= (count := torch.cuda.device_count()):
        fix = "Start one rank for each." if count and not number else "Use device=cpu."
        raise ConfigError(f"device is {name}, but torch finds {count} CUDA GPUs here. {fix}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def chosen_accelerator(
    settings: Settings, device: torch.device, needs: Needs, spec: EnvSpec, saved: dict[str, Any] | None
) -> Accelerator:
    """On a resume, `auto` keeps to what the run chose at its start."""
    mode, on_gpu = settings.compile, device.type == "cuda"
    if mode == "cudagraphs" and not on_gpu:
        raise ConfigError("compile=cudagraphs needs a GPU. Use compile=true or compile=false.")
    compiles = mode == "true"
    if mode == "auto" and saved is not None:
        compiles = saved["blueprint"]["numerics"]["compiled"]
    elif mode == "auto" and current_member.get():  # A batch pays for one build, whatever its size.
        compiles = not on_gpu
    elif mode == "auto" and not on_gpu:  # On a GPU, capture alone gains most, and takes a second.
        per_step = needs.updates_per_step * _SAVED_PER_UPDATE + _SAVED_PER_ACTING_STEP / spec.num_envs
        compiles = settings.total_steps * per_step > _COMPILE_COST
    if compiles and cache.compiler() is None:
        log.info("No C++ compiler was found, so this run is not compiled. Install g++, or name one in CXX.")
        compiles = False
    return Accelerator(compiles, capture=on_gpu and mode != "false")


def numerics(accelerator: Accelerator) -> dict[str, Any]:
    """The facts about compiling that decide the rounding, which a resume compares."""
    found: dict[str, Any] = {"compiled": accelerator.compiles}
    if accelerator.compiles and not accelerator.capture:
        found |= {
            "blas": blas.chosen().name,
            "the C++ compiler": cache.toolchain(),
        }
    if accelerator.capture and current_member.get():
        found["the launcher"] = "batched"
    return found
