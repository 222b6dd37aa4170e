"""Evaluation during a run: in the learner's process, or in its own so that learning goes on."""

import copy
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rl.core.agent import Policy
from rl.core.envs import PlayableEnvs
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seeds
from rl.core.settings import Evaluation
from rl.system import ranks
from rl.system.helpers import Helper
from rl.system.process import end_children
from rl.training.scoring import Scorer

_BACKLOG = 8  # Weights that may wait for the evaluator's process before the learner does.


class Score(NamedTuple):
    row: dict[str, float]  # With the step and time at which the weights were taken.
    weights: Tensors


class Evaluator:
    """Scores all weights that it is given, in order, always on the same episodes."""

    def __init__(
        self, make_envs: Callable[[], PlayableEnvs], policy: Policy, seed: int, settings: Evaluation
    ) -> None:
        seeds = derived_seeds(seed, Role.EVAL_ENV, range(settings.episodes))
        make = partial(Scorer, make_envs, copy.deepcopy(policy).cpu(), seeds, settings.max_steps)
        apart = settings.process and not ranks.rank()  # Only rank 0 evaluates.
        self._scorer = Helper("The evaluator", make) if apart else make()
        self._asked = False
        self.waiting: deque[Score] = deque()

    def submit(self, policy: Policy, row: dict[str, float]) -> None:
        weights = {name: value.to("cpu", copy=True) for name, value in policy.state_dict().items()}
        self.waiting.append(Score(row, weights))

    def scores(self, wait: bool = False, stopped: Callable[[], bool] = bool) -> Iterator[Score]:
        """Those that are ready; with `wait`, all. It gives up as soon as `stopped()`."""
        while self.waiting and not stopped():
            episodes = self._next(wait or len(self.waiting) > _BACKLOG, stopped)
            if episodes is None:
                return
            (row, weights), (returns, lengths, team) = self.waiting.popleft(), episodes
            metrics = {
                "eval/return": statistics.fmean(returns),
                "eval/return_std": statistics.pstdev(returns),
                "eval/length": statistics.fmean(lengths),
            }
            yield Score(row | metrics | {f"eval/{name}": mean for name, mean in team.items()}, weights)

    def _next(self, wait: bool, stopped: Callable[[], bool]) -> Any:
        if isinstance(self._scorer, Scorer):
            return self._scorer.episodes(self.waiting[0].weights, stopped)
        if not self._asked:
            self._scorer.ask("episodes", self.waiting[0].weights)
            self._asked = True
        while not self._scorer.has_answered(0.1 if wait else 0):
            if not wait or stopped():
                return None
        self._asked = False
        return self._scorer.answer()

    def close(self) -> None:
        if isinstance(self._scorer, Scorer):
            self._scorer.close()
        else:
            end_children([self._scorer.process], grace=1.0 if self._asked else 5.0)
