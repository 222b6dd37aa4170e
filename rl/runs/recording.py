"""Playing a saved policy, to get whole episodes in the env's own units and dtypes."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from rl.config.envs import EnvRecipes
from rl.core.errors import ConfigError, TrainingError
from rl.core.layout import Layout, MisfitError
from rl.core.roles import with_only
from rl.core.rows import FINAL
from rl.core.seeding import Role, derived_seed
from rl.core.settings import ENDLESS_STEPS
from rl.core.spec import EnvSpec, compare_spaces
from rl.envs.checks.api import one_flag, one_number
from rl.envs.wrapper_stack import time_limit
from rl.envs.wrappers import Copies
from rl.nets.actions import ActionMask, ChoiceScaler
from rl.runs.saved_policy import SavedPolicy
from rl.state.random_streams import seed_global_streams


class _Episode:
    """An episode so far. Observations and actions are lists of their leaves."""

    def __init__(self, spec: EnvSpec, seed: int | None, observation: list[Any]) -> None:
        self._spec, self._seed = spec, seed
        self.observations, self.actions = [observation], list[list[Any]]()
        self.rewards: list[float] = []
        self.infos: list[dict[str, Any]] = []
        self.terminated = False

    def add(self, action: list[Any], reward: float, observation: list[Any], terminated: bool) -> None:
        self.actions.append(action)
        self.rewards.append(reward)
        self.observations.append(observation)
        self.terminated = terminated

    def for_minari(self) -> dict[str, Any]:
        last, rewards = np.arange(len(self.rewards)) == len(self.rewards) - 1, np.array(self.rewards)
        layout, action_layout = self._spec.layout, self._spec.action_layout
        observations, actions = _stacked(layout, self.observations), _stacked(action_layout, self.actions)
        if not all(np.isfinite(part).all() for part in (rewards, *observations, *actions)):
            raise TrainingError("An episode has a non-finite value. Fix the env; check_env=true may help.")
        return {
            "seed": self._seed,
            "observations": layout.join(observations),
            "actions": action_layout.join(actions),
            "rewards": rewards,
            "terminations": last & self.terminated,
            "truncations": last & (not self.terminated),
            "infos": _numbers(self.infos) or None,
        }


class Player:
    """Plays the env that evaluation plays. `actions` is deterministic, stochastic or random."""

    def __init__(
        self, envs: EnvRecipes, policy: SavedPolicy, actions: str, max_steps: int | None, infos: bool
    ) -> None:
        if policy.spec.team:
            raise ConfigError("A Minari dataset holds one agent's steps, and this run trained a team.")
        self._policy, self._actions, self._infos = policy, actions, infos
        self._is_single, self.env_spec = envs.evaluates_single, None
        self._env: Any
        if self._is_single:
            self._env = env = envs.single()
            self._spec, limit = EnvSpec(env.observation_space, env.action_space), time_limit(env)
            self.env_spec = _storable(env.spec)
        elif infos:
            raise ConfigError("--infos needs a Gymnasium env, and this env is a whole batch. Leave it out.")
        else:
            self._env = envs.for_evaluation(torch.device("cuda" if torch.cuda.is_available() else "cpu"))()
            self._spec, limit = self._env.spec, self._env.time_limit
        self._most = max_steps or max(limit or 0, ENDLESS_STEPS)
        self.spaces = self._spec.observation_space, self._spec.action_space
        self._random = copy.deepcopy(self._spec.action_space)
        self._mask = next((each for each in policy.module.modules() if isinstance(each, ActionMask)), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._env.close()

    def episodes(self, seeds: Iterable[int]) -> Iterator[dict[str, Any]]:
        """One episode for each seed, with the fields of Minari's `EpisodeBuffer`."""
        compare_spaces(self._policy.spec, with_only(self._spec, self._policy.spec.actor_keys), "The env")
        seeds = iter(seeds)
        while some := list(itertools.islice(seeds, self._spec.num_envs)):
            seed_global_streams(some[0])
            self._random.seed(noise := derived_seed(some[0], Role.EVAL_NOISE))
            if self._actions == "stochastic":
                self._policy.generator = torch.Generator().manual_seed(noise)
            self._policy.reset()
            try:
                played = [self._one(some[0])] if self._is_single else self._side_by_side(some)
            except MisfitError as misfit:
                raise ConfigError(f"The env's observation{misfit}.") from None
            yield from (episode.for_minari() for episode in played if episode.rewards)

    def _drawn(self, leaves: list[Any]) -> Any:
        """A uniform action, among those that this observation's mask allows."""
        if (mask := self._mask) is None:
            return self._random.sample()
        shown = leaves[list(self._spec.observation_fields).index(mask.field)]
        allowed = mask({mask.field: torch.tensor(shown)}).view_as(mask.exists) & mask.exists
        draws = torch.from_numpy(self._random.np_random.random(allowed.shape)).where(allowed, -1.0)
        return self._spec.action_layout.checked(ChoiceScaler(self._random)(draws.argmax(-1)).numpy())

    def _one(self, seed: int) -> _Episode:
        layout, action_layout = self._spec.layout, self._spec.action_layout
        observation, info = self._env.reset(seed=seed)
        episode = _Episode(self._spec, seed, layout.split(layout.checked(observation)))
        episode.infos += [copy.deepcopy(info)] if self._infos else []
        for _ in range(self._most):
            is_random = self._actions == "random"
            action = self._drawn(episode.observations[-1]) if is_random else self._policy(observation)
            taken = action_layout.split(action_layout.checked(action))  # A copy, as the env may change it.
            observation, reward, terminated, truncated, info = self._env.step(action)
            seen = layout.split(layout.checked(observation))
            episode.add(taken, one_number("reward", reward), seen, one_flag("terminated", terminated))
            episode.infos += [copy.deepcopy(info)] if self._infos else []
            if episode.terminated or one_flag("truncated", truncated):
                break
        return episode

    @torch.no_grad()
    def _side_by_side(self, seeds: list[int]) -> list[_Episode]:
        """One episode in each sub-env of a batch. Taking the first ones to end would favour short ones."""
        envs, spec, policy = self._env, self._spec, self._policy.module
        names, shape = list(spec.observation_fields), (spec.num_envs, 1)
        step, carry = envs.reset((seeds * spec.num_envs)[: spec.num_envs]), policy.initial_carry(shape)
        episodes = [_Episode(spec, None, _of_env(step, names, index)) for index in range(len(seeds))]
        playing, generator = dict(enumerate(episodes)), self._policy.generator
        for _ in range(self._most):
            noise = None if generator is None else policy.noise(shape, generator)
            _, actions, carry = policy.advance(step, carry, noise)
            if self._actions == "random":
                shown = (_of_env(step, names, index) for index in range(spec.num_envs))
                drawn = [spec.action_layout.split(self._drawn(leaves)) for leaves in shown]
                flat = np.array([np.concatenate([np.ravel(part) for part in each]) for each in drawn])
                actions = torch.from_numpy(flat).to(actions.dtype).view_as(actions)
            taken = spec.action_layout.unflattened(actions.flatten(1).numpy().copy())
            step = envs.step(actions)
            finals = getattr(envs, "finals", None) or step
            for index, episode in list(playing.items()):
                terminated, truncated, first = map(bool, _of_env(step, _FLAGS, index))
                seen: list[Any] | None = _of_env(step, names, index)
                if first and FINAL in finals and finals[FINAL][index]:  # The env reset within this step.
                    seen = _of_env(finals, [f"{FINAL}.{name}" for name in names], index)
                elif first:  # No agent reads a terminal observation. A time-out's last step is lost.
                    seen = episode.observations[-1] if terminated else None
                if seen is not None:
                    episode.add(
                        [part[index] for part in taken], step["rewards"][index].item(), seen, terminated
                    )
                if terminated or truncated or first:
                    del playing[index]
            if not playing:
                break
        return episodes


_FLAGS = ["terminated", "truncated", "first"]


def _storable(spec: Any) -> Any:
    """Gymnasium's spec, from which Minari builds the env again. None if JSON cannot hold it."""
    if spec is not None:
        wrappers = tuple(each for each in spec.additional_wrappers if each.name != Copies.__name__)
        spec = dataclasses.replace(spec, additional_wrappers=wrappers)
        with contextlib.suppress(TypeError, ValueError):
            spec.to_json()
            return spec
    return None


def _of_env(step: dict[str, torch.Tensor], names: list[str], index: int) -> list[Any]:
    return [step[name][index, 0].numpy().copy() for name in names]


def _stacked(layout: Layout, values: list[list[Any]]) -> list[np.ndarray]:
    columns = zip(layout.leaves, zip(*values, strict=True), strict=True)
    return [np.array(column, leaf.space.dtype) for leaf, column in columns]


def _numbers(infos: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Each key whose values are numbers of one shape, with NaN where an info lacks it."""
    found = {}
    for key in dict.fromkeys(
        key for info in infos for key in info if isinstance(key, str) and "/" not in key
    ):
        with contextlib.suppress(ValueError, TypeError):
            given = [np.asarray(info[key]) for info in infos if key in info]
            if all(value.dtype.kind in "biuf" for value in given):
                missing = np.full(given[0].shape, np.nan)
                found[key] = np.stack([np.asarray(info.get(key, missing)) for info in infos])
    return found
