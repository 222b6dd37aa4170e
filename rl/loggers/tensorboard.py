"""TensorBoard's event files, in the run folder."""

import contextlib
import json
import shutil
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rl.core.errors import needs_extra
from rl.loggers import Logger, video_path

with needs_extra("logger=tensorboard", "tensorboard"):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

_MOST_FRAMES = 200  # In a clip. TensorBoard takes clips only as GIFs, which are large.


class TensorBoardLogger(Logger):
    """Each start rewrites the event files from `metrics.jsonl`, without the rows that a resume dropped."""

    def __init__(self) -> None:
        self._writer: Any = None

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        self._run_dir, self._config = run_dir, config

    def _open(self, new_rows: int) -> None:
        """Writes the config and the rows of `metrics.jsonl`, except the last `new_rows`."""
        times = _wall_times(folder := self._run_dir / "tensorboard")
        shutil.rmtree(folder, ignore_errors=True)
        self._writer, began = SummaryWriter(str(folder), flush_secs=10), _first_start(self._run_dir)
        config = f"```yaml\n{yaml.safe_dump(self._config, sort_keys=False)}```"
        self._writer.add_text("config", config, 0, began)
        metrics = self._run_dir / "metrics.jsonl"
        lines = metrics.read_bytes().splitlines() if metrics.exists() else []
        for row in map(json.loads, lines[: len(lines) - new_rows]):
            # A row with no earlier event gets its time from the previous row.
            when = times.get((row["env_steps"], float(np.float32(row["seconds"]))), began + row["seconds"])
            began = when - row["seconds"]
            self._write(row, when)

    def log(self, row: dict[str, float]) -> None:
        if self._writer is None:
            self._open(new_rows=1)
        self._write(row, time.time())

    def _write(self, row: dict[str, float], when: float) -> None:
        for name in row.keys() - {"env_steps"}:
            self._writer.add_scalar(name, row[name], row["env_steps"], when)
        if "eval/return" in row and (clip := video_path(self._run_dir, row["env_steps"])).exists():
            self._add_clip(clip, row["env_steps"], when)

    def _add_clip(self, path: Path, env_steps: float, when: float) -> None:
        import imageio.v2 as imageio

        video: Any = imageio.get_reader(path)
        with video:
            stride, fps = -(-video.count_frames() // _MOST_FRAMES), video.get_meta_data()["fps"]
            frames = [frame for number, frame in enumerate(video) if number % stride == 0]
        gif = imageio.mimwrite("<bytes>", frames, "gif", duration=1000 * stride / fps, loop=0)
        height, width, _ = frames[0].shape
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        summary = Summary(value=[Summary.Value(tag="eval/video", image=image)])
        self._writer.file_writer.add_summary(summary, env_steps, when)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._writer is None:
            self._open(new_rows=0)
        self._writer.add_text(
            "summary", f"```json\n{json.dumps(summary, indent=2)}\n```", summary["env_steps"]
        )

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _wall_times(folder: Path) -> dict[tuple[float, float], float]:
    """The wall time of each row that earlier starts wrote, by the row's env step and `seconds`."""
    events = (event for file in folder.glob("events.*") for event in LegacyEventFileLoader(str(file)).Load())
    return {
        (event.step, value.simple_value): event.wall_time
        for event in events
        for value in event.summary.value
        if value.tag == "seconds"
    }


def _first_start(run_dir: Path) -> float:
    with contextlib.suppress(OSError, LookupError, ValueError):
        started = json.loads((run_dir / "provenance.json").read_bytes())["starts"][0]["started"]
        return datetime.fromisoformat(started).timestamp()
    return time.time()
