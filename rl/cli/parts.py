"""Building the agent and the envs that a config describes."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl.agents.separate import SeparateAgents
from rl.cli.config import Config, parameters, recipe
from rl.core import checks, ranks
from rl.core.agent import Agent, Buffer
from rl.core.envs import PlayableEnvs, TensorEnvs
from rl.core.errors import ConfigError
from rl.core.recipe import Recipe
from rl.core.resources import own_cores
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.envs import classic
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.check import check_env
from rl.envs.gym import find_spec, make_gym
from rl.nets.encoder import Encoder, Image
from rl.vec.device import SeenFromHost, make_device_envs
from rl.vec.host import HostEnvs

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def make_agent(config: Config, spec: EnvSpec, device: torch.device, seed: int) -> Agent:
    """Seeds torch's global streams, from which the agent draws from then on."""
    node = dict(config["agent"])
    kind: Any = recipe({k: v for k, v in node.items() if k == "_target_"}, "agent").target
    known = parameters(kind) or ()
    shared = "share_parameters" in known or checks.flag(
        "agent.share_parameters", node.pop("share_parameters", True)
    )
    if spec.team and not getattr(kind, "trains_teams", True):
        raise ConfigError(
            f"The env has a team of {spec.num_agents}, and {kind.__name__} cannot train teams: its updates "
            "take no account of agents that leave or join. Use agent=ippo or agent=mappo."
        )
    if spec.team and spec.team.mixed and shared:
        kinds = ", ".join(dict.fromkeys(map(str, spec.team.action_spaces)))
        raise ConfigError(
            f"Shared parameters cannot serve the team's mixed kinds of action ({kinds}). "
            "Use agent=ippo or agent=mappo with agent.share_parameters=false."
        )
    make: Callable[..., Any] = recipe(node, "agent")
    if "net" in known and "net" not in node:
        make = partial(make, net=partial(_net, recipe(config["net"], "net"), Encoder(spec, False).images))
    torch.manual_seed(derived_seed(seed, Role.LEARNER))
    with contextlib.nullcontext() if device == _CPU else device:
        agent = make(spec=spec) if shared or not spec.team else SeparateAgents(make, spec)
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"agent._target_ must name a subclass of rl.core.agent.Agent, not {type(agent).__name__}."
        )
    return agent


def _net(make: Recipe, observed: list[Image], *sizes: int, **options: Any) -> Any:
    """A network that asks for it is told where the observation's images lie among its inputs."""
    images = options.pop("images", observed)
    return make(
        *sizes, **options, **({"images": images} if "images" in (parameters(make.target) or ()) else {})
    )


def make_buffer(config: Config, spec: EnvSpec, agent: Agent, device: torch.device, seed: int) -> Buffer:
    own_seed = derived_seed(seed, Role.BUFFER, ranks.rank())
    return recipe(config["buffer"], "buffer")(spec=spec, needs=agent.needs, device=device, seed=own_seed)


class Envs:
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
        self._env = self._batched(config["env"]) if self.on_device else self.single
        self._count = checks.whole("vec.num_envs", config["vec"].get("num_envs", 1))

    def _batched(self, node: Config) -> Recipe:
        if node.get("batched") is not None:
            return recipe(node["batched"], "env.batched")
        if self.only_batched:
            return self.single
        name = find_spec(node["id"]).id if self.single.target is make_gym else node["_target_"]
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

    def for_training(self) -> Callable[[torch.device], TensorEnvs]:
        """Makes one collector's envs. Workers share the cores."""
        vec = self._vec
        if vec.arguments.get("num_processes", 0) is None and self._settings.num_workers:
            share = max(own_cores() // self._settings.num_workers, 1)
            vec = dataclasses.replace(vec, arguments=vec.arguments | {"num_processes": share})
        return partial(vec, self._env)

    def for_evaluation(self, device: torch.device) -> Callable[[], PlayableEnvs]:
        """Always the real env, if there is one; on the same backend, since it may need that."""
        evaluation = self._settings.eval
        count = evaluation.num_envs or min(self._count, evaluation.episodes)
        if self._vec.arguments.get("backend") == "thread":
            count = evaluation.num_envs or self._count  # They may be the players of one game.
        if self.only_batched:
            return partial(SeenFromHost, self.single, device, count)
        if self.on_device:
            return partial(HostEnvs, self.single, _CPU, "sync", count)
        return partial(self._vec, self.single, _CPU, num_envs=count)
