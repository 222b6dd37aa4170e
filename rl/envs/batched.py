"""The two ways to write an env for `vec=gpu`. Every tensor's first axis is the sub-env."""

from typing import Any

from gymnasium import Space
from torch import Tensor

from rl.core.rows import Tensors


class TorchEnv:
    """An env's rules as pure tensor functions. Resets, time limits and saving are done for it.

    The methods may be compiled or captured, so they read no tensor's value. Their only source of
    chance is `uniforms`, [env, num_uniforms], drawn afresh from [0, 1) at each step.

    With `agents` it is a team, all of whom stay for the whole episode. Observations, actions and
    rewards are then [env, agent, ...], and the spaces are one agent's.
    """

    observation_space: Space[Any]  # One sub-env's.
    action_space: Space[Any]
    max_episode_steps: int | None = None
    num_uniforms: int = 0
    agents: tuple[str, ...] = ()
    state_space: Space[Any] | None = None  # Of a team's `global_state`. None: the joined observations.

    def start(self, uniforms: Tensor) -> Tensors:
        """The state at an episode's start."""
        raise NotImplementedError

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        """The next state, the rewards, and which sub-envs terminated."""
        raise NotImplementedError

    def observe(self, state: Tensors) -> Any:
        """A tensor, or a dict or tuple of them that nests as the observation space does."""
        raise NotImplementedError

    def global_state(self, state: Tensors, observations: Any) -> Any:
        """What a central critic sees of a team, [env, ...]."""
        return observations


class TorchSimulator:
    """A simulator that is already batched, keeps its own state and resets within the step.

    Its constructor takes `num_envs` and `device`. With `state_dict` and `load_state_dict` it also
    resumes exactly.
    """

    observation_space: Space[Any]  # One sub-env's.
    action_space: Space[Any]

    def reset(self, seed: int) -> Any:
        """The observations."""
        raise NotImplementedError

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor]:
        """Observations (of the new episode, where one ended), rewards, terminated and truncated."""
        raise NotImplementedError

    def close(self) -> None:
        pass
