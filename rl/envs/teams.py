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
from rl.core.outcomes import SUCCESS_KEYS, SUCCESS_ONCE_RATE
from rl.core.spaces import MASK
from rl.core.team import Team
from rl.envs.checks.api import BreachError, numbers, one_flag, one_number, watch_first_calls
from rl.envs.wrappers import with_copies

FLAGS = ("terminated", "truncated", "alive")
OUTCOMES = "outcomes"
_SCALARS = {bool, int, float, np.bool_, np.float32, np.float64}
_TURN_BASED = (
    "is turn-based (a PettingZoo AECEnv), and training needs agents that act at the same time. "
    "Use its parallel_env, if it has one."
)


class TeamEnv(gymnasium.Env[Any, Any]):
    """One step of all agents. The reward is their mean, and the episode ends when none is left.

    All that differs by agent travels in the observation, as arrays [agent, ...]: `agents` (what they
    see), `rewards`, `terminated`, `truncated` and `alive`, which marks those who act next. An absent
    agent counts as terminated. A reward for joining comes with the agent's first step of its own.

    `state` is there if the env has one. The info has the agents' own entries that `info_shapes` names, as
    arrays too. At an episode's end, its `outcomes` are the means of the numbers in the info that each agent
    got at its own last step.
    """

    def __init__(self, env: Any) -> None:
        self.parallel_env = env
        self.render_mode = getattr(env, "render_mode", None)
        agents = tuple(getattr(env, "possible_agents", ()))
        if not agents:
            raise ConfigError("The env needs `possible_agents`, which gives each agent its slot.")
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        watch_first_calls(env)
        _, infos = env.reset(seed=0)  # Only a reset shows masks in the infos, and some envs' state.
        own_spaces = (tuple(map(space, agents)) for space in (env.observation_space, env.action_space))
        in_infos = any(isinstance(info, Mapping) and MASK in info for info in infos.values())
        self.team = team = Team(agents, next(own_spaces), next(own_spaces), in_infos)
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
        # Each episode has a seed from our own stream, which is how a resume can play it again.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        self._acting: list[Any] = []
        self._last_infos: dict[Any, dict[str, float]] = {}
        self._succeeded: dict[Any, float] = {}  # By agent: its highest flag so far.
        self._for_joining: dict[Any, Any] = {}
        return self._observed(observations, {}, {}, {}, infos), self._info(infos)

    def step(self, action: Any) -> Any:
        actions = self.team.unpacked(action, acted := self._acting)
        observations, rewards, terminated, truncated, infos = self.parallel_env.step(actions)
        step = self._observed(
            observations,
            _each(one_number, "reward", rewards),
            _each(one_flag, "terminated", terminated),
            _each(one_flag, "truncated", truncated),
            infos,
        )
        ended, cut = not self._acting, bool(step["truncated"].any())
        for agent in acted:
            own = infos.get(agent) or {}
            if own and (flags := {key: own[key] for key in SUCCESS_KEYS if key in own}):
                values = [min(value, 1.0) for _, value in _numbers_in(flags)]
                self._succeeded[agent] = max([self._succeeded.get(agent, 0.0), *values])
            if agent not in self._acting:
                self._last_infos[agent] = dict(_numbers_in(own))
        info = self._info(infos) | (
            {OUTCOMES: self._means()} if ended and (self._succeeded or any(self._last_infos.values())) else {}
        )
        return step, float(step["rewards"].mean()), ended and not cut, ended and cut, info

    def _means(self) -> dict[str, float]:
        every = list(self._last_infos.values())
        keys = dict.fromkeys(key for own in every for key in own)
        means = {key: fmean(own[key] for own in every if key in own) for key in keys}
        if self._succeeded:  # An agent without the flag has failed.
            means |= {key: fmean(own.get(key, 0.0) for own in every) for key in SUCCESS_KEYS if key in keys}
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
        if strangers := present.union(observations, rewards, flagged).difference(agents):
            raise BreachError(
                f"named the agent {min(map(repr, strangers))}, which is not among its "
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
        if self._for_joining or self._acting != acted:
            rewards = rewards | {a: rewards.get(a, 0) + owed for a, owed in self._for_joining.items()}
            self._for_joining = {a: rewards.pop(a) for a in self._acting if a not in acted and a in rewards}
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


def _each(one: Callable[[str, Any], Any], name: str, values: Any) -> dict[Any, Any]:
    return {a: v if type(v) in _SCALARS else one(f"{a}'s {name}", v) for a, v in values.items()}


def _state_space(env: Any) -> Space[Any] | None:
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except TypeError:
        if callable(env.unwrapped.state):
            raise
        return None  # The env has taken that name for an attribute, as rock-paper-scissors does.
    if isinstance(space := getattr(env, "state_space", None), Space):
        return space
    return None if state is None else spaces.Box(-np.inf, np.inf, np.shape(state))


def as_gymnasium(env: Any) -> Any:
    """A parallel env in its adapter; a Gymnasium env `with_copies`; anything else as it is."""
    pettingzoo = sys.modules.get("pettingzoo")  # If it is not imported, this is none of its envs.
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise ConfigError(f"{env} {_TURN_BASED}")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv):
        from rl.envs.team_wrappers import with_team_copies

        return TeamEnv(with_team_copies(env))
    return with_copies(env)


def make_pettingzoo(id: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """By an id of PettingZoo's registry, such as sisl/pursuit-v6, or from a module with a `parallel_env`."""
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
    """`module:ID` imports the module that registers it first."""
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
