"""The training loop: collect, learn, then log, evaluate or checkpoint when due."""

from rl.core.agent import Progress, add_round
from rl.ops.teams import shared_rewards
from rl.training.row_checks import RowChecks
from rl.training.run import Run
from rl.training.stretches import Stretches


def train(run: Run) -> None:
    """Trains until `total_steps`, a callback's `stop`, or a stop signal."""
    settings, tracker = run.settings, run.tracker
    check_rows = RowChecks(run.source.spec)
    stretches = Stretches(run, check_rows)
    while run.goes_on():
        if stretches.take():  # A small replay agent's rounds, while nothing is due.
            continue
        before = tracker.env_steps
        if run.schedules:
            run.schedules.follow(before / settings.total_steps)
        if (collected := run.collect()) is None:
            break
        check_rows(collected.rows)
        new_steps = tracker.add_round(collected)
        after = tracker.env_steps

        with run.learning:
            rows = collected.rows
            if settings.clip_rewards:
                rows = rows | {"rewards": rows["rewards"].sign()}
            if share := settings.team_reward:
                rows = rows | {"rewards": shared_rewards(rows["rewards"], rows["alive"], share)}
            progress = Progress(new_steps, before / settings.total_steps, after / settings.total_steps)
            add_round(run.buffer, rows, progress)
            run.add_metrics(run.agent.learn(run.buffer, progress))
        run.callbacks.call("on_round")

        if _crossed(settings.log_every, before, after):
            run.log()
        if _crossed(settings.eval.every, before, after):
            run.evaluate()
        if _crossed(settings.checkpoint.every, before, after) and after < settings.total_steps:
            run.save()


def _crossed(every: int, before: int, after: int) -> bool:
    """Whether the round passed a multiple of `every` env steps."""
    return every > 0 and after // every > before // every
