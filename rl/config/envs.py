"""Building the envs that a config describes."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl.config.links import Links, followed
from rl.config.nodes import Config, parameters, recipe
from rl.config.vector_envs import for_envpool, for_external, for_mujoco
from rl.core import checks
from rl.core.envs import PlayableEnvs, TensorEnvs
from rl.core.errors import ConfigError, ManyfoldError
from rl.core.roles import with_only
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Evaluation, Settings
from rl.core.spec import EnvSpec, compare_spaces
from rl.envs import classic
from rl.envs.batched import TorchEnv, TorchSimulator, makes
from rl.envs.checks.random_play import check_env
from rl.envs.checks.running_statistics import StatisticsCheck
from rl.envs.config_wrappers import Wrapped
from rl.envs.goals import GoalRules
from rl.envs.gym import find_spec, make_gym
from rl.envs.teams import as_gymnasium
from rl.state.random_streams import global_streams_kept
from rl.system import ranks
from rl.system.portable import Portable
from rl.system.recipe import Recipe
from rl.system.resources import own_cores
from rl.vec.device import make_device_envs
from rl.vec.device.building import Seeded
from rl.vec.device.in_process import EnvsInProcess
from rl.vec.device.on_host import EnvsOnHost
from rl.vec.external import ExternalEnvs
from rl.vec.host import HostEnvs
from rl.vec.pendulums import Pendulums, is_plain_pendulum

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class EnvRecipes:
    """Recipes for a run's envs, from the `env` and `vec` groups and the wrappers.

    `stored` is true for a run that has started before. `key` is the env's place in the config, for errors.
    """

    def __init__(
        self,
        config: Config,
        settings: Settings,
        stored: bool = False,
        key: str = "env",
        links: Links | None = None,
    ) -> None:
        self.config, self._settings, self._stored = config, settings, stored
        self._links = links or {}
        self._vec = recipe(config["vec"], "vec")
        self._count = checks.whole("vec.num_envs", config["vec"].get("num_envs", 1))
        self._pooled = self._vec.target.__module__ == "rl.vec.envpool"
        self.on_device = self._vec.target is make_device_envs
        own = {name: value for name, value in config["env"].items() if name != "batched"}
        # An env's file may have only `batched`. Its other keys are then there for `batched` to refer to.
        is_bare = "_target_" not in own and config["env"].get("batched") is not None
        self._bare = recipe(config["env"]["batched"], f"{key}.batched") if is_bare else recipe(own, key)
        self.only_batched = is_bare or bool(makes(self._bare, TorchEnv, TorchSimulator))
        # A process may hold only one simulator, so by default each has its own.
        self.simulates = bool(makes(self._bare, TorchSimulator))
        self._apart = self.simulates and config["eval"]["process"] is not False
        self._portable = Portable(self._bare) if self._apart and settings.eval.episodes else self._bare
        if self.only_batched and not self.on_device:
            raise ConfigError("This env is batched in torch, so it needs vec=gpu.")
        if self.on_device and settings.num_workers:
            raise ConfigError("vec=gpu steps all envs beside the learner. Use num_workers=0.")
        wrappers, train_wrappers = (
            tuple(recipe(node, f"{section}.{name}") for name, node in config.get(section, {}).items())
            for section in ("wrappers", "train_wrappers")
        )
        strict = not stored
        self.single = Wrapped(self._bare, wrappers, (), strict, StatisticsCheck(strict))  # For evaluation.
        shaped = Wrapped(self._bare, wrappers, train_wrappers, strict, StatisticsCheck(strict))
        self.for_training = self._batch() or (shaped if train_wrappers else self.single)
        self._is_batch = not isinstance(self.for_training, Wrapped)
        if self._is_batch and (given := wrappers + train_wrappers):
            raise ConfigError(
                f"{given[0].key} wraps one Gymnasium env, and this vec steps a whole batch at once. "
                "Use vec=sync, vec=thread or vec=subproc."
            )
        self._further = {n: self.changed(keys, f"eval.envs.{n}") for n, keys in settings.eval.envs.items()}

    def _batch(self) -> Any:
        """The function that makes all sub-envs at once, or None if `vec` makes them one by one."""
        if self.on_device:
            first = derived_seed(self._settings.first_seed, Role.TRAIN_ENV, ranks.rank() * self._count)
            make = self._in_torch(self.config["env"])
            if makes(make, TorchSimulator) and not self._stored:
                self._refuse_supplied_keys(make)
            return Seeded(make, first)
        if self._vec.target is ExternalEnvs:
            outside = for_external(self._bare, self._vec.arguments.get("autoreset_mode"))
            return partial(StatisticsCheck(strict=not self._stored).checked, outside)
        if self._vec.target.__module__ == "rl.vec.mujoco":
            return for_mujoco(self._bare)
        return for_envpool(self._bare, stored=self._stored) if self._pooled else None

    def _refuse_supplied_keys(self, simulator: Recipe) -> None:
        """The run gives a simulator these arguments, so other values in its node would be ignored."""
        supplied = ("num_envs", "vec.num_envs", self._count), ("device", "device", self.config["device"])
        for name, key, value in supplied:
            if simulator.arguments.get(name, value) != value:
                raise ConfigError(f"{simulator.key}.{name} is given by {key}. Leave it out, and set that.")

    def _in_torch(self, node: Config) -> Recipe:
        if node.get("batched") is not None:
            return recipe(node["batched"], "env.batched")
        if self.only_batched:
            return self._bare
        name = find_spec(node["id"]).id if self._bare.target is make_gym else str(node["_target_"])
        instead = "For a GPU learner with envs on the CPU, use vec=subproc device=cuda."
        if name not in classic.BY_ID:
            raise ConfigError(
                f"vec=gpu needs a batched version of the env, and {name} has none. These have one: "
                "env=pendulum, cartpole, acrobot, mountain_car, mountain_car_continuous, mpe, lbf, "
                f"harvest and cleanup. {instead} A batched env of your own must subclass TorchSimulator "
                "or TorchEnv."
            )
        if node.get("frame_stack", 1) != 1 or node.get("action_mask"):
            raise ConfigError(f"vec=gpu has neither env.frame_stack nor env.action_mask. {instead}")
        arguments = {k: v for k, v in (node.get("kwargs") or {}).items() if k != "render_mode"}
        for unknown in arguments.keys() - set(parameters(classic.BY_ID[name]) or ()):
            raise ConfigError(f"The batched {name} of vec=gpu has no env.kwargs.{unknown}. {instead}")
        return Recipe(classic.BY_ID[name], arguments, key="env")

    @property
    def has_single(self) -> bool:
        """Whether `single` makes one Gymnasium env or team."""
        external = self._vec.target is ExternalEnvs and self._bare.target is not make_gym
        return not (self.only_batched or external)

    @property
    def evaluates_single(self) -> bool:
        """Whether evaluation plays what `single` makes. EnvPool has its own version of each env."""
        return self.has_single and not self._pooled

    def single_for_training(self) -> Any:
        """A copy of one training env. It needs `has_single`."""
        return (self.single if self._is_batch else self.for_training)()

    def for_video(self) -> Wrapped:
        if not self.has_single:
            raise ConfigError("A video is of one Gymnasium env, and this env is a whole batch.")
        return self.single

    def goal_rules(self) -> GoalRules:
        """The rules that `buffer=her` relabels with, from an extra copy of the training env."""
        if not self.has_single:
            raise ConfigError(
                "buffer=her needs the compute_reward and compute_terminated of one Gymnasium env, and this "
                "env is a whole batch. Use buffer=uniform."
            )
        with global_streams_kept():
            env = self.single_for_training()
            try:
                return GoalRules(as_gymnasium(env), self._settings.clip_rewards)
            except ConfigError:
                env.close()
                raise

    def check(self) -> None:
        if not self.has_single:
            raise ConfigError("check_env checks one Gymnasium env, and this env is a whole batch.")
        check_env(self.single if self._is_batch else self.for_training)
        log.info("The env passed its check.")

    def for_workers(self) -> Callable[[torch.device], TensorEnvs]:
        """The function that makes one worker's envs. The cores are divided among the workers."""
        share, given = max(own_cores() // self._settings.num_workers, 1), self._vec.arguments
        shares = {key: share for key in ("num_processes", "num_threads") if given.get(key, 0) is None}
        return partial(dataclasses.replace(self._vec, arguments=given | shares), self.for_training)

    @property
    def evaluation(self) -> Evaluation:
        """The settings of `eval`, with the default of `eval.process` for this env."""
        return dataclasses.replace(self._settings.eval, process=self._settings.eval.process or self._apart)

    def for_evaluation(
        self, device: torch.device, count: int | None = None, seed: int | None = None
    ) -> Callable[[], PlayableEnvs]:
        """The function that makes the evaluation envs. `seed` is the first episode's, if not the run's own.

        Evaluation uses the Gymnasium env if there is one, and the training backend, which the env may need.
        """
        evaluation = self._settings.eval
        count = count or evaluation.num_envs or min(self._count, evaluation.episodes)
        if self._vec.arguments.get("backend") == "thread":
            count = evaluation.num_envs or self._count  # The sub-envs may be the players of one game.
        if self.only_batched:
            seed = derived_seed(self._settings.seed, Role.EVAL_ENV) if seed is None else seed
            return partial(EnvsOnHost, Seeded(self._portable, seed), device, count)
        if (self.on_device or self._vec.target is HostEnvs) and is_plain_pendulum(self.single):
            return partial(Pendulums, self.single, count)
        if self.on_device:
            return partial(HostEnvs, self.single, _CPU, "sync", count)
        if self._pooled:
            task = for_envpool(self._bare, training=False, stored=self._stored)
            return partial(self._vec, task, _CPU, num_envs=count)
        if self._vec.target is ExternalEnvs:
            count = evaluation.num_envs or self._count  # The vector env may have a fixed size.
        return partial(self._vec, self.for_training if self._is_batch else self.single, _CPU, num_envs=count)

    def changed(self, changes: Config, key: str) -> "EnvRecipes":
        """The recipes with `changes` merged over `env`. A new `_target_` gets none of the old keys."""
        before = self.config["env"]
        same = changes.get("_target_", before.get("_target_")) == before.get("_target_")
        if "batched" in changes and "_target_" in before:
            raise ConfigError(
                f"{key}.batched would change nothing: evaluation plays the env itself. Leave it out."
            )
        env = _merged(before if same else {}, changes)
        config = followed(self.config, env, changes, self._links, key)
        if self.on_device and not self.only_batched:  # Evaluation uses the Gymnasium env.
            config["vec"] = {"_target_": HostEnvs, "backend": "sync", "num_envs": self._count}
        alone = dataclasses.replace(self._settings, eval=dataclasses.replace(self._settings.eval, envs={}))
        return EnvRecipes(config, alone, self._stored, key)

    def further(self, spec: EnvSpec, device: torch.device) -> dict[str, Callable[[], PlayableEnvs]]:
        """The makers of `eval.envs`. Each env is built once now, so that a mistake shows before training."""
        makers = {}
        for name, recipes in self._further.items():
            recipes.refuse_misfit(spec, device, f"eval.envs.{name}")
            makers[name] = recipes._beside_others(recipes.for_evaluation(device))
        return makers

    def _beside_others(self, make: Callable[[], PlayableEnvs]) -> Callable[[], PlayableEnvs]:
        """`make`, for a process that has or will have another env."""
        return partial(EnvsInProcess, make, self._settings.worker_timeout) if self._apart else make

    def refuse_misfit(self, spec: EnvSpec, device: torch.device, what: str) -> None:
        compare_spaces(spec, with_only(self.evaluation_spec(device, what), spec.actor_keys), what)

    def evaluation_spec(self, device: torch.device, what: str) -> EnvSpec:
        """Builds one evaluation env, and closes it."""
        try:
            envs = self._beside_others(self.for_evaluation(device, 1))()
        except ManyfoldError as error:
            raise ConfigError(f"{what}: {error}") from None
        envs.close()
        return envs.spec


def _merged(node: Config, changes: Config) -> Config:
    both = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(node.get(k), dict)}
    return node | changes | {key: _merged(node[key], changes[key]) for key in both}
