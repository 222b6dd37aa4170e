"""`eval.video`: a clip of each evaluation's first episode."""

from collections.abc import Callable
from pathlib import Path

import torch

from rl.envs.config_wrappers import Wrapped
from rl.loggers import video_path
from rl.runs.saved_policy import SavedPolicy
from rl.runs.video import record, try_drawing
from rl.state.random_streams import global_streams_kept, seed_global_streams
from rl.training.scoring import Scorer


class VideoRecorder:
    """The constructor checks that the env can render, so that a run does not fail at its first video."""

    def __init__(self, make: Wrapped, run_dir: Path) -> None:
        self._make, self._run_dir = make, run_dir
        with global_streams_kept():
            try_drawing(make)

    @torch.no_grad()
    @global_streams_kept()
    def __call__(self, scorer: Scorer, env_steps: float, stopped: Callable[[], bool]) -> None:
        """Records the policy that `scorer` has just scored."""
        assert scorer.envs is not None
        path, seed = video_path(self._run_dir, env_steps), scorer.seeds[0]
        path.parent.mkdir(exist_ok=True)
        seed_global_streams(seed)
        policy = SavedPolicy(scorer.policy, scorer.envs.spec, int(env_steps))
        record(self._make, policy, seed, scorer.longest, path, stopped, scorer.noise(seed))
