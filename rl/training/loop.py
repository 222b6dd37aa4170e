"""The training loop: collect, learn, then log, evaluate or checkpoint when due."""

from rl.core.agent import Progress, add_round
from rl.ops.returns import shared_rewards
from rl.training.run import Run
from rl.training.unread import RefuseUnread


def train(run: Run) -> None:
    """Until `total_steps`, a callback's `stop`, or a stop signal."""
    settings, tally = run.settings, run.tracker
    refuse_unread = RefuseUnread(run.source.spec)
    while run.goes_on():
        before = tally.env_steps
        if (collected := run.collect()) is None:
            break
        refuse_unread(collected.rows)
        new_steps = tally.add_round(collected)
        after = tally.env_steps

        with run.learning():
            rows = collected.rows
            if settings.clip_rewards:
                rows = rows | {"rewards": rows["rewards"].sign()}
            if settings.team_reward:
                rows = rows | {
                    "rewards": shared_rewards(rows["rewards"], rows["alive"], settings.team_reward)
                }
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
    return every > 0 and after // every > before // every
