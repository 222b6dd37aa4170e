"""Envs that are written in JAX, for `vec=gpu`. JAX is imported only when one is built."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl.core import checks
from rl.core.errors import ConfigError
from rl.envs.batched import TorchSimulator
from rl.envs.jax.packages import importing

PRIVILEGED = "privileged_state"  # An entry of this name is hidden from the actor.


class JaxSimulator(TorchSimulator):
    """Write `start` and `advance` for one env. Manyfold batches and compiles them, resets, and checkpoints.

    A subclass with a constructor calls this one last, because this one traces `start`.
    """

    max_episode_steps: int | None = None

    def start(self, key: Any) -> tuple[Any, Any]:
        """An episode's first state, which is any pytree, and its observation."""
        raise NotImplementedError

    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """The next state, its observation, the reward, `terminated` and the infos. It must not reset."""
        raise NotImplementedError

    def __init__(self, num_envs: int, device: torch.device) -> None:
        name = type(self).__name__
        with importing(name, "jax"):
            from rl.envs.jax.batch import Batch
        if not isinstance(getattr(self, "action_space", None), Space):
            raise ConfigError(f"{name} needs an action_space, which is one of Gymnasium's.")
        if self.max_episode_steps is not None:
            self.max_episode_steps = checks.whole("max_episode_steps", self.max_episode_steps)
        self._batch = Batch(name, self.start, self.advance, self.max_episode_steps, num_envs, device)
        if not hasattr(self, "observation_space"):
            self.observation_space = self._batch.observation_space()
        entries = self.observation_space.spaces if isinstance(self.observation_space, spaces.Dict) else {}
        if self.actor_keys is None and PRIVILEGED in entries:
            self.actor_keys = [entry for entry in entries if entry != PRIVILEGED]

    def reset(self, seed: int) -> Any:
        return self._batch.reset(seed)

    def stagger(self) -> None:
        self._batch.stagger()

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        return self._batch.step(actions)

    def state_dict(self) -> dict[str, Tensor]:
        return self._batch.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._batch.load_state_dict(state)
