"""TensorBoard's event files, in the run folder."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import yaml

from rl.core.errors import needs_extra
from rl.loggers import Logger, video_path

with needs_extra("logger=tensorboard", "tensorboard"):
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

_MOST_FRAMES = 200  # Of a clip, which TensorBoard takes only as a GIF.


class TensorBoardLogger(Logger):
    """Each start writes the whole run anew from its folder, so rows that a resume has dropped are gone."""

    def __init__(self) -> None:
        self._writer: Any = None

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        self._run_dir, self._config = run_dir, config

    def _opened(self) -> bool:
        """Whether it was open already. Otherwise it has now written all that the run folder holds."""
        if self._writer is not None:
            return True
        shutil.rmtree(folder := self._run_dir / "tensorboard", ignore_errors=True)
        self._writer = SummaryWriter(str(folder), flush_secs=10)
        self._writer.add_text("config", f"```yaml\n{yaml.safe_dump(self._config, sort_keys=False)}```", 0)
        metrics = self._run_dir / "metrics.jsonl"
        for line in metrics.read_bytes().splitlines() if metrics.exists() else ():
            self.log(json.loads(line))
        return False

    def log(self, row: dict[str, float]) -> None:
        if self._opened():
            for name in row.keys() - {"env_steps"}:
                self._writer.add_scalar(name, row[name], row["env_steps"])
            if "eval/return" in row and (clip := video_path(self._run_dir, row["env_steps"])).exists():
                self._add_clip(clip, row["env_steps"])

    def _add_clip(self, path: Path, env_steps: float) -> None:
        import imageio.v2 as imageio

        video: Any = imageio.get_reader(path)
        with video:
            stride, fps = -(-video.count_frames() // _MOST_FRAMES), video.get_meta_data()["fps"]
            frames = [frame for number, frame in enumerate(video) if number % stride == 0]
        gif = imageio.mimwrite("<bytes>", frames, "gif", duration=1000 * stride / fps, loop=0)
        height, width, _ = frames[0].shape
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        summary = Summary(value=[Summary.Value(tag="eval/video", image=image)])
        self._writer.file_writer.add_summary(summary, env_steps, time.time())

    def finish(self, summary: dict[str, Any]) -> None:
        self._opened()
        self._writer.add_text(
            "summary", f"```json\n{json.dumps(summary, indent=2)}\n```", summary["env_steps"]
        )

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
