"""Your own code in the training loop."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rl.core.agent import Buffer


class RunView(Protocol):
    """The run, as a callback sees it."""

    agent: Any
    folder: Path

    @property
    def buffer(self) -> "Buffer":
        """Available until `on_end` has returned. The buffer's memory is then freed."""

    @property
    def env_steps(self) -> int: ...

    def log(self, metrics: dict[str, Any]) -> None:
        """Add a row to `metrics.jsonl` and the logger, at the current env step."""

    def stop(self) -> None:
        """End the run after this round, as finished."""

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, in workers too. Returns the results, in the envs' order."""


class Callback:
    """Every method is optional. Checkpoints hold the callback's plain attributes, or its `state_dict`."""

    def on_start(self, run: RunView) -> None:
        """Before the first round. A resume calls this too, and then loads the checkpoint over any changes."""

    def on_round(self, run: RunView) -> None:
        """After each round's learning."""

    def on_evaluation(self, run: RunView, scores: dict[str, float]) -> None:
        """After an evaluation and before the next round. `scores` is the evaluation's row."""

    def on_end(self, run: RunView) -> None:
        """After the last checkpoint of a finished run. An interrupted or failed run does not call this."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
