"""Building the envs that a config describes."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial

import torch

from rl.config.nodes import Config, parameters, recipe
from rl.core import checks
from rl.core.envs import PlayableEnvs, TensorEnvs
from rl.core.errors import ConfigError
from rl.core.settings import Settings
from rl.envs import classic
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.check import check_env
from rl.envs.gym import find_spec, make_gym
from rl.system.recipe import Recipe
from rl.system.resources import own_cores
from rl.vec.device import EnvsOnHost, make_device_envs
from rl.vec.host import HostEnvs

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class EnvRecipes:
    """The `env` and `vec` groups together."""

    def __init__(self, config: Config, settings: Settings) -> None:
        self._settings = settings
        self.single = recipe({k: v for k, v in config["env"].items() if k != "batched"}, "env")
        self._vec = recipe(config["vec"], "vec")
        self.on_device = self._vec.target is make_device_envs
        self.only_batched = isinstance(self.single.target, type) and issubclass(
            self.single.target, (TorchEnv, TorchSimulator)
        )
        if self.only_batched and not self.on_device:
            raise ConfigError("This env is batched in torch, so it needs vec=gpu.")
        if self.on_device and settings.num_workers:
            raise ConfigError("vec=gpu steps all envs beside the learner. Use num_workers=0.")
        self.for_training = self._batched(config["env"]) if self.on_device else self.single
        self._count = checks.whole("vec.num_envs", config["vec"].get("num_envs", 1))

    def _batched(self, node: Config) -> Recipe:
        if node.get("batched") is not None:
            return recipe(node["batched"], "env.batched")
        if self.only_batched:
            return self.single
        name = find_spec(node["id"]).id if self.single.target is make_gym else str(node["_target_"])
        instead = "For a GPU learner with envs on the CPU, use vec=subproc device=cuda."
        if name not in classic.BY_ID:
            raise ConfigError(
                f"vec=gpu needs a batched version of the env, and {name} has none. These have one: "
                "env=pendulum, cartpole, acrobot, mountain_car, mountain_car_continuous, mpe, harvest and "
                f"cleanup. {instead}"
            )
        if node.get("frame_stack", 1) != 1 or node.get("action_mask"):
            raise ConfigError(f"vec=gpu has neither env.frame_stack nor env.action_mask. {instead}")
        arguments = {k: v for k, v in (node.get("kwargs") or {}).items() if k != "render_mode"}
        for unknown in arguments.keys() - set(parameters(classic.BY_ID[name]) or ()):
            raise ConfigError(f"The batched {name} of vec=gpu has no env.kwargs.{unknown}. {instead}")
        return Recipe(classic.BY_ID[name], arguments, key="env")

    def check(self) -> None:
        if self.only_batched:
            raise ConfigError("check_env checks a Gymnasium env, and this env is batched in torch.")
        check_env(self.single)
        log.info("The env passed its check.")

    def for_workers(self) -> Callable[[torch.device], TensorEnvs]:
        """Makes one worker's envs. Workers share the cores."""
        vec = self._vec
        if vec.arguments.get("num_processes", 0) is None:
            share = max(own_cores() // self._settings.num_workers, 1)
            vec = dataclasses.replace(vec, arguments=vec.arguments | {"num_processes": share})
        return partial(vec, self.for_training)

    def for_evaluation(self, device: torch.device) -> Callable[[], PlayableEnvs]:
        """Always the real env, if there is one; on the same backend, since it may need that."""
        evaluation = self._settings.eval
        count = evaluation.num_envs or min(self._count, evaluation.episodes)
        if self._vec.arguments.get("backend") == "thread":
            count = evaluation.num_envs or self._count  # They may be the players of one game.
        if self.only_batched:
            return partial(EnvsOnHost, self.single, device, count)
        if self.on_device:
            return partial(HostEnvs, self.single, _CPU, "sync", count)
        return partial(self._vec, self.single, _CPU, num_envs=count)
