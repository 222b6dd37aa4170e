"""A run's result: the content of `summary.json`, and the last line on the console."""

import logging
from typing import Any

from rl.config.secrets import scrubbed_text
from rl.core.agent import Policy
from rl.core.numbers import shown
from rl.core.settings import Settings
from rl.runs.saved_policy import weights_sha256
from rl.training.metrics import MetricTracker
from rl.training.scoreboard import Scoreboard

log = logging.getLogger(__name__)


def summarize(
    status: str,
    error: str | None,
    settings: Settings,
    policy: Policy,
    tracker: MetricTracker,
    scoreboard: Scoreboard,
    inexact: list[str],
) -> dict[str, Any]:
    """The weights and the final scores are reported only if a checkpoint holds the present policy."""
    is_saved, last, best = status in ("finished", "interrupted"), scoreboard.last, scoreboard.best
    final = last if is_saved and last and last["env_steps"] == tracker.env_steps else None
    summary = {
        "status": status,
        "env_steps": tracker.env_steps,
        "eval_return": final and final["eval/return"],
        "best_eval_return": best and best["eval/return"],
        "score": final and final.get(settings.score.metric),
        "best_score": best and best[settings.score.metric],
        "train_seconds": tracker.train_seconds,
        "weights_sha256": weights_sha256(policy) if is_saved else None,
        "exact": not inexact,
        "inexact": scrubbed_text("; ".join(inexact)) or None,
        "error": error,
    }
    if final:
        keys = (f"eval/{name}" for name in settings.outcomes)
        summary |= tracker.outcomes | {key: final[key] for key in keys if key in final}
    elif is_saved and not settings.eval.episodes:
        summary |= tracker.outcomes
    return summary


def announce(summary: dict[str, Any], settings: Settings) -> None:
    score, metric = summary["eval_return"], settings.score.metric
    if score is not None and summary["best_score"] is None:
        log.warning("No evaluation had %s, which is score.metric, so the run has no best policy.", metric)
    log.info(
        "Finished %s %s in %.1f s of training. %s",
        f"{summary['env_steps']:,}",
        "updates" if settings.offline else "env steps",
        summary["train_seconds"],
        "Evaluation was off." if score is None else f"Evaluation return: {shown(score)}",
    )
