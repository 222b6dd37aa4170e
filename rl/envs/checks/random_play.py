"""`check_env=true`: plays the env at random, to find faults that would spoil training without an error."""

import contextlib
import copy
from collections.abc import Callable, Generator, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from rl.core.errors import ConfigError
from rl.core.layout import Layout, MisfitError
from rl.core.spaces import MASK, mask_size
from rl.envs.checks.api import BreachError, old_api, one_flag, one_number, wrong_step
from rl.envs.gym import checked_env
from rl.envs.teams import TeamEnv
from rl.state.env_streams import Streams

_STEPS = 1000


def check_env(make: Callable[[], gymnasium.Env[Any, Any]]) -> None:
    """Play two fresh envs with one seed and the same random actions. Raises `ConfigError`."""
    with Streams():  # As in training, the global streams follow the env's seed.
        first = list(_played(make))
    with Streams(), contextlib.closing(_played(make)) as second:
        for step, (one, other) in enumerate(zip(first, second, strict=True)):
            if not data_equivalence(one, other, exact=True):
                raise _fault(
                    step,
                    "two envs with the same seed and actions differ. Call super().reset(seed=seed), "
                    "and draw all random numbers from self.np_random",
                )


def _played(make: Callable[[], gymnasium.Env[Any, Any]]) -> Generator[Any, None, None]:
    step = 0
    try:
        with checked_env(make(), 0) as env:
            for result in _results(env):
                yield copy.deepcopy(result)
                step += 1
    except BreachError as breach:
        raise _fault(step, f"it {breach.what}") from None


def _results(env: gymnasium.Env[Any, Any]) -> Iterator[Any]:
    layout, actions = Layout(env.observation_space), copy.deepcopy(env.action_space)
    actions.seed(0)
    result: Any = None
    ended = True
    for step in range(_STEPS):
        result = env.reset(seed=None if step else 0) if ended else env.step(_allowed(actions, result[0]))
        if not isinstance(result, (tuple, list)) or len(result) != (2 if ended else 5):
            raise old_api("reset", "returns no info") if ended else wrong_step(result)
        if isinstance(env, TeamEnv):  # A slot's padding may lie outside the agent's bounds.
            for agent, observation in env.shown.items():
                _check_observation(Layout(env.parallel_env.observation_space(agent)), observation, step)
        else:
            _check_observation(layout, result[0], step)
        outcome = () if ended else _outcome(result[1], result[2], result[3], step)
        ended = any(outcome[1:])
        yield result[0], *outcome


def _allowed(actions: gymnasium.Space[Any], observation: Any) -> Any:
    """A random action that the observation's mask allows. For a team, one such action for each agent."""
    seen = observation.get("agents", observation) if isinstance(observation, dict) else None
    mask = np.ravel(seen[MASK]).astype(np.int8) if isinstance(seen, dict) and MASK in seen else None
    if mask is None or mask.size != mask_size(actions) or isinstance(actions, spaces.MultiBinary):
        return actions.sample()
    if isinstance(actions, spaces.MultiDiscrete) and actions.nvec.ndim == 1:
        return actions.sample(tuple(np.split(mask, actions.nvec.cumsum()[:-1])))
    return actions.sample(mask if isinstance(actions, spaces.Discrete) else None)


def _check_observation(layout: Layout, observation: Any, step: int) -> None:
    try:
        for leaf, part in zip(layout.leaves, layout.split(observation), strict=True):
            name, value = f"observation{leaf.path}", leaf.checked(part)
            if isinstance(part, np.ndarray) and leaf.fixed and part.dtype != leaf.space.dtype:
                raise _fault(step, f"{name} has dtype {part.dtype}, and its space has {leaf.space.dtype}")
            if leaf.fixed and not np.isfinite(value).all():
                raise _fault(step, f"{name} holds NaN or infinity: {value}")
            if not leaf.space.contains(value):
                raise _fault(step, f"{name} is {value}, outside its space {leaf.space}")
    except MisfitError as misfit:
        raise _fault(step, f"observation{misfit}") from None


def _outcome(reward: Any, terminated: Any, truncated: Any, step: int) -> tuple[Any, ...]:
    if not np.isfinite(number := one_number("reward", reward)):
        raise _fault(step, f"the reward must be one finite number; it is {reward!r}")
    return number, one_flag("terminated", terminated), one_flag("truncated", truncated)


def _fault(step: int, what: str) -> ConfigError:
    return ConfigError(f"The env fails its check at step {step}: {what}.")
