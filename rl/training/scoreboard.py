"""A run's latest and best evaluations, and the checkpoint of its best policy."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rl.core.errors import ConfigError, suggestion
from rl.core.outcomes import CUT_EPISODES, RATES
from rl.core.score import Scoring
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.ops.teams import team_metrics
from rl.runs.checkpoints import Checkpoints
from rl.system.signals import StopRequest
from rl.training.evaluator import Evaluator, Score

Row = dict[str, float]


class Scoreboard:
    def __init__(
        self, evaluator: Evaluator, checkpoints: Checkpoints, blueprint: dict[str, Any], scoring: Scoring
    ) -> None:
        self._scoring = scoring
        self._evaluator, self._checkpoints, self._blueprint = evaluator, checkpoints, blueprint
        self.last: Row | None = None
        self.best: Row | None = None
        self.best_weights: dict[str, Any] | None = None

    def has_submitted(self, env_steps: int) -> bool:
        """Whether the weights of this env step have been evaluated, or are waiting to be."""
        newest = self._evaluator.waiting[-1].row if self._evaluator.waiting else self.last
        return newest is not None and newest["env_steps"] == env_steps

    def new_rows(self, wait: bool, stop: StopRequest) -> Iterator[Row]:
        """Yields each finished evaluation's row, and records it once the caller has logged it."""
        for row, weights in self._evaluator.scores(wait, stop, self.last or ()):
            yield row
            self.last = row
            merit = self._scoring.merit
            if self._scoring.metric in row and (self.best is None or merit(row) > merit(self.best)):
                self.best, self.best_weights = row, weights
                self._save_best()

    def _save_best(self) -> None:
        if self.best:
            blueprint = self._blueprint | {"env_steps": self.best["env_steps"]}
            self._checkpoints.save_best({"blueprint": blueprint, "policy": self.best_weights})

    def state_dict(self) -> dict[str, Any]:
        return {
            "scored": {"last": self.last, "best": self.best},
            "unscored": [tuple(score) for score in self._evaluator.waiting],
        }

    def load_state_dict(self, state: dict[str, Any], best_weights: dict[str, Any] | None) -> None:
        """Also writes the best policy again, since its file may be from after this checkpoint."""
        self.last, self.best, self.best_weights = (
            state["scored"]["last"],
            state["scored"]["best"],
            best_weights,
        )
        self._evaluator.waiting.extend(Score(*score) for score in state["unscored"])
        self._save_best()


def refuse_unknown_score(settings: Settings, spec: EnvSpec, outcomes: Sequence[str]) -> None:
    """Raises if no evaluation could have `score.metric`. `outcomes` are the names of the logged infos."""
    names = ["return", "return_std", "length", CUT_EPISODES, *RATES, *outcomes]
    names += team_metrics(spec.agents, torch.zeros(len(spec.agents)))
    prefixes = ["eval", *(f"eval/{env}" for env in settings.eval.envs)]
    known = [f"{prefix}/{name}" for prefix in prefixes for name in names]
    if (metric := settings.score.metric) not in known:
        raise ConfigError(
            f"score.metric is {metric}, which this run does not log. {suggestion(metric, known)} "
            "An info needs log.info=[KEY], and its sum log.info_sum=[KEY]."
        )
