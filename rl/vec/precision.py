"""Notices float64 observations whose changes are too small for float32, which training stores them in."""

from typing import Any

import numpy as np

from rl.core.errors import TrainingError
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
