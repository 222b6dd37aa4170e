"""Checks that stop a run whose agent cannot see part of its observations or rewards."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from rl.core.errors import TrainingError
from rl.core.rows import Tensors, real_steps, valid_or_timed_out
from rl.core.spec import EnvSpec

WATCHED_STEPS = 64
_FAR = 4096.0  # Nearer to 0, float32 loses no change of a size that networks would notice.


class Precision:
    """A space's bounds may not tell, so `watch` takes the observations of the first `WATCHED_STEPS`."""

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
                values = np.where(part == 0, np.nan, part).reshape(-1, *leaf.space.shape or ())  # Padding.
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
            # More than float64's own rounding, and less than a few of float32's steps.
            merged = np.ravel((size > _FAR) & (spread > 1e-14 * size) & (spread < 2.0**-21 * size))
            if merged.any():
                at = merged.argmax()
                raise TrainingError(
                    f"The env's {name} varies by {np.ravel(spread)[at]:.3g} around {np.ravel(most)[at]:.6g}, "
                    "which float32 cannot tell apart. Give its Box a bound near those values, so that they "
                    "are counted from there, or subtract the offset in the env."
                )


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
