"""Checks that stop a run whose agent cannot see part of its observations or rewards."""

import math
from typing import Any

import numpy as np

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
        self._range: Any = math.inf, -math.inf  # Of the rewards that are learned from.
        self._masked: Any = 0  # The counts and the example stay on the rows' device until `judge` reads them.
        self._outliers: Any = 0
        self._example: Any = 0.0

    def watch(self, rows: Tensors) -> None:
        """Reads no value, so it never waits for a GPU."""
        rewards, unlearned = rows["rewards"][1:], ~valid_or_timed_out(rows)
        low, high = self._range = (
            rewards.masked_fill(unlearned, math.inf).min().clamp_max(self._range[0]),
            rewards.masked_fill(unlearned, -math.inf).max().clamp_min(self._range[1]),
        )
        margin, masked = (high - low).clamp_min(0), real_steps(rows) & unlearned
        outliers = rewards * (masked & ((rewards < low - margin) | (rewards > high + margin)))
        self._masked += masked.sum()
        self._outliers += outliers.count_nonzero()  # Missing a reward of 0 loses nothing.
        largest = outliers.take(outliers.abs().argmax())
        self._example = largest.where(largest != 0, self._example)

    def judge(self) -> bool:
        """Raises if the masked rewards are unlike the others. Returns whether any step was masked."""
        if self._outliers >= _MOST_OUTLIERS:
            raise TrainingError(
                f"{self._env} pays rewards at its time-outs, such as {self._example:g}, that no "
                "other step comes near. They cannot be learned from without the episode's last observation. "
                f"{self._fix}"
            )
        return bool(self._masked)
