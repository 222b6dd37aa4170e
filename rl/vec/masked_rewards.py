"""The rewards of time-outs whose last observation is unknown, which no agent learns from."""

import math

from torch import Tensor

from rl.core.errors import TrainingError
from rl.core.rows import Tensors, real_steps, valid_or_timed_out

_ENOUGH = 10  # Fewer may be a rare reward that happened to come on a last step.


class MaskedRewards:
    """Leaving such a step out costs one sample, if it is a step like any other. If the env pays for the
    time-out itself, it costs the task. So this stops the run once those rewards lie far outside all others.
    """

    def __init__(self, env: str, fix: str) -> None:
        self._env, self._fix = env, fix
        self._low, self._high, self._unlike = math.inf, -math.inf, 0

    def check(self, rows: Tensors) -> None:
        rewards, learned = rows["rewards"][1:], valid_or_timed_out(rows)
        if (others := rewards[learned]).numel():
            low, high = others.aminmax()
            self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
        if others.numel() < rewards.numel():
            self._count(rewards[real_steps(rows) & ~learned])

    def _count(self, masked: Tensor) -> None:
        margin = max(self._high - self._low, 0)
        unlike = masked[(masked < self._low - margin) | (masked > self._high + margin)]
        self._unlike += int(unlike.count_nonzero())  # To miss a reward of 0 loses nothing.
        if self._unlike >= _ENOUGH:
            raise TrainingError(
                f"{self._env} pays rewards at its time-outs, such as {unlike[unlike != 0][0]:g}, that no "
                "other step comes near. They cannot be learned from without the episode's last observation. "
                f"{self._fix}"
            )
