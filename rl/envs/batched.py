"""The two ways to write an env for `vec=gpu`. Every tensor's first axis is the sub-env."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor

from rl.core.rows import Tensors


class TorchEnv:
    """An env's rules as pure tensor functions. Manyfold handles its resets, time limit and checkpoints.

    The methods may be compiled or captured in a CUDA graph, so they must not read a tensor's value in Python.
    Their only source of randomness is `uniforms`, [env, num_uniforms], drawn from [0, 1) at each step.

    An env with `agents` is a team, and every agent stays for the whole episode. Observations, actions and
    rewards are then [env, agent, ...], and the spaces describe one agent.
    """

    observation_space: Space[Any]  # One sub-env's.
    action_space: Space[Any]
    actor_keys: Sequence[str] | None = None  # The defaults of the agent's keys of these names.
    critic_keys: Sequence[str] | None = None
    log_info: Sequence[str] = ()  # Infos that are logged as if `log.info` named them.
    max_episode_steps: int | None = None
    num_uniforms: int = 0
    agents: tuple[str, ...] = ()
    state_space: Space[Any] | None = None  # Of a team's `global_state`. None: the joined observations.

    def start(self, uniforms: Tensor) -> Tensors:
        """The state at an episode's start."""
        raise NotImplementedError

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Any, ...]:
        """The next state, the rewards, which sub-envs terminated, and optionally a dict of infos.

        An info is a tensor of [env, ...]. A team's is [env, agent, ...], or [env] for all of its agents.
        """
        raise NotImplementedError

    def observe(self, state: Tensors) -> Any:
        """A tensor, or a dict or tuple of them that nests as the observation space does."""
        raise NotImplementedError

    def global_state(self, state: Tensors, observations: Any) -> Any:
        """What a central critic sees of a team, [env, ...]."""
        return observations


class TorchSimulator:
    """A simulator that is already batched, holds its state and resets within the step.

    Its constructor takes `num_envs` and `device`. Define `state_dict` and `load_state_dict` for an exact
    resume. A run builds it once in a process, with the global random streams already seeded.

    With a method `stagger()`, `vec.stagger` applies: training calls it after `reset`, and it starts the
    episodes' clocks at random.
    """

    exact_resume = True  # False: `state_dict` holds only a part, such as a curriculum, so episodes restart.
    observation_space: Space[Any]  # One sub-env's.
    action_space: Space[Any]
    actor_keys: Sequence[str] | None = None  # The defaults of the agent's keys of these names.
    critic_keys: Sequence[str] | None = None
    log_info: Sequence[str] = ()  # Infos that are logged as if `log.info` named them.

    def reset(self, seed: int) -> Any:
        """Starts an episode in every sub-env, and returns the observations."""
        raise NotImplementedError

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        """Observations (of the new episode, where one ended), rewards, terminated, truncated, and optionally
        a dict. Any of the dict's entries may be left out at any step:

        "final_obs"   the last observations of the sub-envs that ended, batched like the first value
        "log"         a dict of numbers or 0-dim tensors, averaged as train/NAME
        other keys    infos: tensors of [env, ...] that describe this step, before any reset
        """
        raise NotImplementedError

    def close(self) -> None:
        pass


def makes(make: Any, *kinds: type) -> type | None:
    """The class that `make` is, or that this recipe or partial calls, if it is a subclass of the `kinds`."""
    if isinstance(make, type):
        return make if issubclass(make, kinds) else None
    inner = getattr(make, "target", None) or getattr(make, "func", None)
    return inner and makes(inner, *kinds)
