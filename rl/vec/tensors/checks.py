"""Checks that stop a run whose agent cannot see part of its observations or rewards."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from rl.core.errors import TrainingError
from rl.core.rows import Tensors, real_steps, valid_or_timed_out
from rl.core.spec import EnvSpec

WATCHED_STEPS = 64
_FAR = 4096.0  # Nearer to 0 than this, float32 loses no change that a network would notice.


class Precision:
    """Refuses float64 observations whose changes are too small for float32, in which training stores them.

    A space's bounds may not show this, so `watch` takes the observations of the first `WATCHED_STEPS` steps.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, self._steps = spec, 0
        self._ranges: dict[str, tuple[Any, Any]] = {
            name: (np.nan, np.nan)
            for name, leaf in spec.observation_fields.items()
            if leaf.space.dtype == np.float64 and spec.observation_dtypes[name] == np.float32
        }

    def watch(self, observations: Any) -> None:
        spec, self._steps = self._spec, self._steps + 1
        parts = spec.layout.split(observations["agents"] if spec.team else observations)
        for (name, leaf), part in zip(spec.observation_fields.items(), parts, strict=True):
            if name in self._ranges:
                # Zeros may be a team's padding, so they are left out.
                values = np.where(part == 0, np.nan, part).reshape(-1, *leaf.space.shape or ())
                least, most = self._ranges[name]
                self._ranges[name] = (
                    np.fmin(least, np.fmin.reduce(values)),
                    np.fmax(most, np.fmax.reduce(values)),
                )

    def check(self) -> None:
        if self._steps < WATCHED_STEPS:
            return
        while self._ranges:
            name, (least, most) = self._ranges.popitem()
            size, spread = np.abs(most), most - least
            # The spread is above float64's rounding error, and below a few float32 steps.
            merged = np.ravel((size > _FAR) & (spread > 1e-14 * size) & (spread < 2.0**-21 * size))
            if merged.any():
                at = merged.argmax()
                raise TrainingError(
                    f"The env's {name} varies by {np.ravel(spread)[at]:.3g} around {np.ravel(most)[at]:.6g}, "
                    "which float32 cannot tell apart. Give its Box a bound near those values, so that they "
                    "are counted from there, or subtract the offset in the env."
                )


_MOST_OUTLIERS = 10  # Fewer such rewards may be rare ones that came on a last step by chance.


class MaskedRewards:
    """Watches the rewards of time-outs whose last observation is unknown. No agent learns from those steps.

    Masking an ordinary step costs one sample. But if the env rewards the time-out itself, masking it changes
    the task. So the run stops once such rewards lie far outside all others.
    """

    def __init__(self, env: str, fix: str) -> None:
        self._env, self._fix = env, fix
        self._low, self._high, self._outliers = math.inf, -math.inf, 0

    def check(self, rows: Tensors) -> None:
        rewards, learned = rows["rewards"][1:], valid_or_timed_out(rows)
        if (others := rewards[learned]).numel():
            low, high = others.aminmax()
            self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
        if others.numel() < rewards.numel():
            self._count(rewards[real_steps(rows) & ~learned])

    def _count(self, masked: Tensor) -> None:
        margin = max(self._high - self._low, 0)
        outliers = masked[(masked < self._low - margin) | (masked > self._high + margin)]
        self._outliers += int(outliers.count_nonzero())  # Missing a reward of 0 loses nothing.
        if self._outliers >= _MOST_OUTLIERS:
            raise TrainingError(
                f"{self._env} pays rewards at its time-outs, such as {outliers[outliers != 0][0]:g}, that no "
                "other step comes near. They cannot be learned from without the episode's last observation. "
                f"{self._fix}"
            )
