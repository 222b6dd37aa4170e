"""A run's score: the metric, and its direction, by which policies, trials and variants are ranked."""

from collections.abc import Mapping
from dataclasses import dataclass

RETURN = "eval/return"


@dataclass(frozen=True)
class Scoring:
    metric: str = RETURN
    lower_is_better: bool = False

    def merit(self, row: Mapping[str, float]) -> tuple[float, float]:
        """Sorts evaluations from the worst to the best. The higher return breaks a tie."""
        return -row[self.metric] if self.lower_is_better else row[self.metric], row[RETURN]
