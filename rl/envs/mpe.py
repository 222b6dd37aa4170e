"""The multi-particle envs of mpe2."""

import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from rl.core.errors import ArgumentError, needs_extra
from rl.envs.teams import make_pettingzoo

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with needs_extra("env=mpe", "mpe"):
    import mpe2


def make_mpe(scenario: str = "simple_spread", kwargs: Mapping[str, Any] | None = None) -> Any:
    modules = [
        found.name for found in pkgutil.iter_modules(mpe2.__path__) if re.search(r"_v\d+$", found.name)
    ]
    known = {module.rpartition("_v")[0]: module for module in sorted(modules)}
    if scenario not in (*known, *modules):
        raise ArgumentError(f"scenario cannot be {scenario!r}. Choose from: {', '.join(known)}.")
    return make_pettingzoo(f"mpe2.{known.get(scenario, scenario)}", kwargs)
