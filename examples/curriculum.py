"""A curriculum that lengthens the corridor in every env, in workers too, and stops at a target return:

python train.py --config-dir examples experiment=curriculum num_workers=2
"""

from corridor import Corridor

import rl
from rl.core.callback import RunView


class GrowingCorridor(Corridor):
    """Its episodes start at most `reach` cells from the end. Evaluation keeps the whole length."""

    reach: int | None = None

    def set_reach(self, reach: int) -> None:
        self.reach = reach

    def first_position(self) -> int:
        return self.length - 1 - int(self.np_random.integers(min(self.reach or self.length, self.length)))


class Curriculum(rl.Callback):
    def __init__(self, every: int, target: float) -> None:
        self.every, self.target, self.reach = every, target, 0

    def on_start(self, run: RunView) -> None:
        self.on_round(run)

    def on_round(self, run: RunView) -> None:
        if (reach := 2 + run.env_steps // self.every) != self.reach:
            self.reach = reach
            run.call_envs("set_reach", reach)
            run.log({"curriculum/reach": reach})

    def on_evaluation(self, run: RunView, scores: dict[str, float]) -> None:
        if scores["eval/return"] >= self.target:
            run.stop()
