"""Where metrics go besides the run folder."""

from pathlib import Path
from typing import Any


class Logger:
    """`logger=none`, and the methods that any other logger has."""

    @property
    def asks_to_stop(self) -> bool:
        """As after W&B's Stop button. The run then ends as at Ctrl-C."""
        return False

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        """`run_id` stays the same when a run is resumed. `label` names its env and agent."""

    def log(self, row: dict[str, float]) -> None:
        """A row of `metrics.jsonl`. An evaluation's may come after rows of later steps."""

    def finish(self, summary: dict[str, Any]) -> None:
        """The content of `summary.json`, whatever the status."""

    def close(self) -> None:
        """Always called, even if the run never began."""


def video_path(run_dir: Path, env_steps: float) -> Path:
    """With `eval.video`, an evaluation's clip is there by the time that its row is logged."""
    return run_dir / "videos" / f"step-{int(env_steps):012d}.mp4"
