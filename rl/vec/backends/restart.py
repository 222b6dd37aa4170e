"""`max_restarts`: how a new env process continues where a dead one stopped."""

from typing import Any

import gymnasium

from rl.vec.backends.block import Block, Env


class ChildBlock(Block):
    """A block in a child process, which may replace a block that died."""

    def take_over(self, observations: list[Any], finished: list[bool], seeds: list[int | None]) -> None:
        self._finished = finished
        self.envs = [_Replacement(*row) for row in zip(self.envs, observations, seeds, strict=True)]
        for row, observation in enumerate(observations):
            if observation is not None:
                self._write(row, observation)  # The dead process may have overwritten it.
                self._terminated[row], self._truncated[row] = False, finished[row]


class _Replacement(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Truncates the lost episode at its last observation, and then resets with a new seed."""

    def __init__(self, env: Env, last_observation: Any, seed: int | None) -> None:
        super().__init__(env)
        self._lost: tuple[Any, int | None] | None = (last_observation, seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self._lost is not None and seed is None:
            seed = self._lost[1]
        self._lost = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if self._lost is not None:
            return self._lost[0], 0.0, False, True, {"env_restarted": True}
        return self.env.step(action)
