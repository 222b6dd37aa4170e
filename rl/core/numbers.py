"""Scores as text, and the interval of their mean."""

import functools
import math
from typing import Any

import numpy as np

CONFIDENCE = 0.95


def shown(score: float) -> str:
    """The score with one decimal from 100 up, and with four significant digits below that."""
    return f"{score:.1f}" if abs(score) >= 100 else repr(float(f"{score:.4g}"))


def margin(scores: Any) -> Any:
    """Half the width of Student's t interval for the mean over the last axis. It needs two scores."""
    count = np.shape(scores)[-1]
    return t_quantile(count - 1) * np.std(scores, -1, ddof=1) / math.sqrt(count)


@functools.cache
def t_quantile(degrees: int) -> float:
    """The bound on |t| that holds with `CONFIDENCE`. SciPy has it, but is only in an extra."""
    # With t = sqrt(degrees) * tan(angle), the angle's density goes as cos(angle) ** (degrees - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
