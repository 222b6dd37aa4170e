"""Manyfold: reinforcement learning that is right, fast, repeatable and short."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from rl.runs.saved_policy import SavedPolicy

__all__ = ["load_policy"]
__version__ = "0.1.0"


def load_policy(run_dir: str | PathLike[str], which: str | int = "final") -> SavedPolicy:
    """A run's policy, as a function from one raw observation to one action for `env.step`.

    `which` is "final", "best", or the env step of a kept checkpoint.
    """
    from rl.runs.loading import open_policy  # Not at the top: env processes import this package.

    return open_policy(run_dir, which)
