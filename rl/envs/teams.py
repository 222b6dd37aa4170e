"""PettingZoo's parallel envs as Gymnasium envs, so that every vector backend can step a team."""

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rl.core.errors import ConfigError, unsuited_kwargs
from rl.core.outcomes import SUCCESS_KEYS, SUCCESS_ONCE_RATE, info_at, sum_names
from rl.core.spaces import MASK
from rl.core.team import Team
from rl.envs.checks.api import BreachError, numbers, one_flag, one_number, watch_first_calls
from rl.envs.wrappers import with_copies

FLAGS = ("terminated", "truncated", "alive")
OUTCOMES, SUMS = "outcomes", "info_sums"
_SCALARS = {bool, int, float, np.bool_, np.float32, np.float64}
_TURN_BASED = (
    "is turn-based (a PettingZoo AECEnv), and training needs agents that act at the same time. "
    "Use its parallel_env, if it has one."
)


class RepeatedInfo(dict[Any, Any]):
    """An absent agent's last info, which a wrapper gives again. It adds nothing to `log.info_sum`."""


class TeamEnv(gymnasium.Env[Any, Any]):
    """Steps all agents at once. The reward is their mean, and the episode ends when no agent is left.

    Everything that differs by agent is part of the observation, as arrays [agent, ...]: `agents` (their
    observations), `rewards`, `terminated`, `truncated`, and `alive`, which marks the agents that act next. An
    absent agent counts as terminated. A reward that an agent gets on joining is added to its first step.

    The observation has `state` if the env has a global state. The info holds the agents' entries that
    `info_shapes` names, also as arrays. An episode's last info has `outcomes`: each number in the agents'
    last infos, averaged over the agents. `info_sums` has what the step adds to the sums of `summed_keys`.
    """

    def __init__(self, env: Any) -> None:
        self.parallel_env = env
        self.render_mode = getattr(env, "render_mode", None)
        agents = tuple(getattr(env, "possible_agents", ()))
        if not agents:
            raise ConfigError("The env needs `possible_agents`, which gives each agent its slot.")
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        self.summed_keys: tuple[str, ...] = ()
        watch_first_calls(env)
        _, infos = env.reset(seed=0)  # Masks in the infos, and some envs' states, exist only after a reset.
        observation_spaces, action_spaces = (
            tuple(map(space, agents)) for space in (env.observation_space, env.action_space)
        )
        in_infos = any(isinstance(info, Mapping) and MASK in info for info in infos.values())
        self.team = team = Team(agents, observation_spaces, action_spaces, in_infos)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {}), "team": team}
        parts: dict[str, Space[Any]] = {name: spaces.MultiBinary(len(agents)) for name in FLAGS}
        parts["agents"] = batch_space(team.layout.space, len(agents))
        parts["rewards"] = spaces.Box(-np.inf, np.inf, (len(agents),))
        if (state := _state_space(env)) is not None:
            parts["state"] = state
        self._has_state = state is not None
        self.observation_space = spaces.Dict(parts)
        self.action_space = batch_space(team.action_space, len(agents))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        # Every episode is seeded from `np_random`, so that a resume can replay it.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        self._acting: list[Any] = []
        self._last_infos: dict[Any, dict[str, float]] = {}
        self._succeeded: dict[Any, float] = {}  # Each agent's highest success flag so far.
        self._joining_rewards: dict[Any, Any] = {}
        return self._observed(observations, {}, {}, {}, infos), self._info(infos)

    def step(self, action: Any) -> Any:
        actions = self.team.unpacked(action, acted := self._acting)
        observations, rewards, terminated, truncated, infos = self.parallel_env.step(actions)
        step = self._observed(
            observations,
            _converted(one_number, "reward", rewards),
            _converted(one_flag, "terminated", terminated),
            _converted(one_flag, "truncated", truncated),
            infos,
        )
        ended, cut = not self._acting, bool(step["truncated"].any())
        for agent in acted:
            agent_info = infos.get(agent) or {}
            if agent_info and (flags := {key: agent_info[key] for key in SUCCESS_KEYS if key in agent_info}):
                values = [min(value, 1.0) for _, value in _numbers_in(flags)]
                self._succeeded[agent] = max([self._succeeded.get(agent, 0.0), *values])
            if agent not in self._acting:
                self._last_infos[agent] = dict(_numbers_in(agent_info))
        info = self._info(infos) | (
            {OUTCOMES: self._mean_outcomes()}
            if ended and (self._succeeded or any(self._last_infos.values()))
            else {}
        )
        if self.summed_keys:
            info[SUMS] = self._sums(infos)
        return step, float(step["rewards"].mean()), ended and not cut, ended and cut, info

    def _sums(self, infos: Any) -> dict[str, float]:
        """Averaged over all of the team's agents, as the rewards are."""
        agents, sums = self.team.agents, dict[str, float]()
        own = {a: info for a in agents if (info := infos.get(a)) and not isinstance(info, RepeatedInfo)}
        for key in self.summed_keys:
            given = {a: value for a, info in own.items() if (value := info_at(info, key)) is not None}
            values = [v for v in _converted(one_number, f"info[{key!r}]", given).values() if math.isfinite(v)]
            total, count = sum_names(key)
            sums |= {total: math.fsum(values) / len(agents), count: len(values) / len(agents)}
        return sums

    def _mean_outcomes(self) -> dict[str, float]:
        infos = list(self._last_infos.values())
        keys = dict.fromkeys(key for info in infos for key in info)
        means = {key: fmean(info[key] for info in infos if key in info) for key in keys}
        if self._succeeded:  # An agent without the flag has failed.
            means |= {key: fmean(info.get(key, 0.0) for info in infos) for key in SUCCESS_KEYS if key in keys}
            means[SUCCESS_ONCE_RATE] = fmean(self._succeeded.get(agent, 0.0) for agent in self._last_infos)
        return means

    def _info(self, infos: Any) -> dict[str, Any]:
        info = {}
        for key, shape in self.info_shapes.items():
            info[key] = values = np.full((len(self.team.agents), *shape), np.nan, np.float32)
            for slot, agent in enumerate(self.team.agents):
                if key in (infos.get(agent) or ()):
                    values[slot] = numbers(f"{agent}'s info[{key!r}]", infos[agent][key], shape)
        return info

    def _observed(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        agents, acted = self.team.agents, self._acting
        present = set(self.parallel_env.agents)
        flagged = {*terminated, *truncated} - {"__all__"}  # RLlib's envs have that flag for the whole team.
        if unlisted := present.union(observations, rewards, flagged).difference(agents):
            raise BreachError(
                f"named the agent {min(map(repr, unlisted))}, which is not among its "
                f"possible_agents {list(agents)}. List every agent there that may ever be present"
            )
        self._acting = [a for a in agents if a in present and not (terminated.get(a) or truncated.get(a))]
        cut = [a for a in acted if truncated.get(a) and not terminated.get(a)]
        for agent in (*self._acting, *cut):
            if agent not in observations:
                raise ValueError(f"The env gave no observation for {agent}, which acts or was truncated.")
        if not self.team.masked and any(MASK in (infos.get(agent) or ()) for agent in self._acting):
            raise ValueError(
                f"The env gave info[{MASK!r}] only after its first reset. Give it at the reset too."
            )
        if self._joining_rewards or self._acting != acted:
            rewards = rewards | {a: rewards.get(a, 0) + owed for a, owed in self._joining_rewards.items()}
            self._joining_rewards = {
                a: rewards.pop(a) for a in self._acting if a not in acted and a in rewards
            }
        alive, cut_off = (np.array([a in group for a in agents], np.int8) for group in (self._acting, cut))
        self.shown = {agent: observations[agent] for agent in (*self._acting, *cut)}
        step = {
            "agents": self.team.layout.join(self.team.packed(self.shown, infos)),
            "rewards": np.array([rewards.get(agent, 0) for agent in agents], np.float32),
            "terminated": 1 - alive - cut_off,
            "truncated": cut_off,
            "alive": alive,
        }
        return step | {"state": self.parallel_env.state()} if self._has_state else step

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()


def _numbers_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{key}.")
        elif value is not None:
            with contextlib.suppress(BreachError):
                if math.isfinite(number := float(numbers(str(key), value).item())):
                    yield f"{prefix}{key}", number


def _converted(convert: Callable[[str, Any], Any], name: str, values: Any) -> dict[Any, Any]:
    return {a: v if type(v) in _SCALARS else convert(f"{a}'s {name}", v) for a, v in values.items()}


def _state_space(env: Any) -> Space[Any] | None:
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except TypeError:
        if callable(env.unwrapped.state):
            raise
        return None  # `state` is a plain attribute here, as in rock-paper-scissors.
    if isinstance(space := getattr(env, "state_space", None), Space):
        return space
    return None if state is None else spaces.Box(-np.inf, np.inf, np.shape(state))


def as_gymnasium(env: Any) -> Any:
    """Wraps a parallel env in `TeamEnv`, and applies `with_copies` to any other env."""
    pettingzoo = sys.modules.get("pettingzoo")  # Without the import, no PettingZoo env can exist.
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise ConfigError(f"{env} {_TURN_BASED}")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv):
        from rl.envs.team_wrappers import with_team_copies

        return TeamEnv(with_team_copies(env))
    return with_copies(env)


def make_pettingzoo(id: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """Makes an env from a registry id, such as sisl/pursuit-v6, or from a module with a `parallel_env`."""
    if not all(part.isidentifier() for part in str(id).split(".")):
        return _registered(str(id), kwargs or {})
    try:
        module = importlib.import_module(id)
    except ImportError as error:
        raise ConfigError(
            f"env.id is {id}, which cannot be imported: {error}. Install what it lacks, or give an id of "
            "PettingZoo's registry, such as sisl/pursuit-v6."
        ) from None
    if not hasattr(module, "parallel_env"):
        raise ConfigError(f"{id} {_TURN_BASED if hasattr(module, 'env') else 'has no parallel_env.'}")
    with unsuited_kwargs(id):
        return module.parallel_env(**(kwargs or {}))


def _registered(id: str, kwargs: Mapping[str, Any]) -> Any:
    """For `module:ID`, the module that registers the id is imported first."""
    module, _, name = id.rpartition(":")
    try:
        registry = importlib.import_module("pettingzoo.env_registry.exceptions")
        importlib.import_module(module or "pettingzoo")
    except ImportError as error:
        raise ConfigError(f"env.id is {id}, which cannot be imported: {error}.") from None
    pettingzoo = sys.modules["pettingzoo"]
    try:
        with unsuited_kwargs(id):
            return pettingzoo.make("parallel", name, **kwargs)
    except registry.PettingZooRegistryError as error:
        if name.replace("_v", "-v") in pettingzoo.aec_registry.keys() - pettingzoo.parallel_registry.keys():
            raise ConfigError(f"{id} {_TURN_BASED}") from None
        raise ConfigError(f"env.id is {id}. {error}") from None
