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
        """Until `on_end` has returned. Then its memory is given back."""

    @property
    def env_steps(self) -> int: ...

    def log(self, metrics: dict[str, Any]) -> None:
        """Add a row to `metrics.jsonl` and the logger, at the current env step."""

    def stop(self) -> None:
        """End the run after this round, as finished."""

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, in workers too. Returns the results, in the envs' order."""


class Callback:
    """Every method is optional. Without a `state_dict` of its own, its plain attributes are saved."""

    def on_start(self, run: RunView) -> None:
        """Before the first round. A resumed run calls it too, and then loads the checkpoint over its work."""

    def on_round(self, run: RunView) -> None:
        """After each round's learning."""

    def on_evaluation(self, run: RunView, scores: dict[str, float]) -> None:
        """With an evaluation's row, before the next round."""

    def on_end(self, run: RunView) -> None:
        """After the last checkpoint of a run that has finished; not of one that is interrupted or fails."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
