"""The rounds of a run that has no training envs."""

from collections.abc import Callable, Sequence
from typing import Any

from rl.compile.accelerator import Accelerator
from rl.core.agent import Policy
from rl.core.envs import InfoKeys
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.state.attributes import Changes
from rl.training.collector import Round


class OfflineRounds:
    """A `Source` whose rounds count updates, and end at the multiples of `rollout_steps`.

    Every round has the same `rows`: some of the dataset's observations, with no transition between them.
    They teach nothing, and serve the check that a saved policy acts like the live one.
    """

    def __init__(self, spec: EnvSpec, total_steps: int, rows: Tensors) -> None:
        self.spec, self._total, self._rows = spec, total_steps, rows
        self.policy_changes: Callable[[], Changes] = dict

    def start(
        self,
        policy: Policy,
        rollout_steps: int,
        wrap: Accelerator,
        state: dict[str, Any] | None,
        info_keys: InfoKeys = (),
        outcome_keys: Sequence[str] = (),
    ) -> list[str]:
        self._length, self._updates = rollout_steps, state["updates"] if state else 0
        return []

    def collect(self) -> Round:
        count = min(self._length - self._updates % self._length, self._total - self._updates)
        self._updates += count
        return Round(self._rows, {}, 0, updates=count)

    def heartbeat(self) -> int:
        return self._updates

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise ConfigError(f"This run learns from a dataset alone, and has no envs to call {method} on.")

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def close(self) -> None:
        """There is nothing to close."""
