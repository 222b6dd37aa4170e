"""Where metrics go besides the run folder."""

from pathlib import Path
from typing import Any


class Logger:
    """The base class of loggers. This class itself is `logger=none`, and does nothing."""

    @property
    def asks_to_stop(self) -> bool:
        """Whether the user asked to stop, as with W&B's Stop button. The run then ends as after Ctrl-C."""
        return False

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        """Called at each start. `run_id` stays the same after a resume. `label` names the env and agent."""

    def log(self, row: dict[str, float]) -> None:
        """Gets each row of `metrics.jsonl`. An evaluation's row may arrive after rows of later steps."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Gets the content of `summary.json`, whether the run finished, failed or was interrupted."""

    def close(self) -> None:
        """Always called, even if the run never began."""


def video_path(run_dir: Path, env_steps: float) -> Path:
    """Where `eval.video` saves an evaluation's clip. The clip exists before the row is logged."""
    return run_dir / "videos" / f"step-{int(env_steps):012d}.mp4"
