"""Manyfold: reinforcement learning that is right, fast, repeatable and short."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from rl.core.callback import Callback

if TYPE_CHECKING:  # At run time the functions import these, since env processes must not load torch.
    from collections.abc import Callable, Sequence
    from os import PathLike

    from rl.runs.saved_policy import SavedPolicy
    from rl.training.fitting import Result

__all__ = ["Callback", "fit", "load_policy"]
from rl.core.version import __version__ as __version__

# Or JAX takes three quarters of a GPU at its first array, which an env's package may make on import.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def fit(
    *overrides: str,
    env: Callable[..., Any] | None = None,
    net: Callable[..., Any] | None = None,
    agent: type | None = None,
    callbacks: Sequence[Callback] = (),
    folder: str | PathLike[str] | None = None,
) -> Result:
    """Train as `python train.py OVERRIDES` does. The result has the run's `folder`, `summary` and `policy`.

    `env` makes one env, `net` a network from (inputs, outputs), and `agent` is a class. They and the
    `callbacks` may be defined anywhere, in a notebook too.
    """
    from rl.training.fitting import fitted

    return fitted(overrides, {"env": env, "net": net, "agent": agent}, callbacks, folder)


def load_policy(
    run_dir: str | PathLike[str],
    which: str | int = "final",
    *,
    net: Callable[..., Any] | None = None,
    agent: type | None = None,
) -> SavedPolicy:
    """A run's policy, as a function from one raw observation to one action for `env.step`.

    `which` is "final", "best", or the env step of a kept checkpoint. Pass `net` or `agent` if another
    process gave it to `fit`, and it cannot be imported.
    """
    from rl.runs.loading import open_policy

    return open_policy(run_dir, which, {k: v for k, v in (("net", net), ("agent", agent)) if v is not None})
