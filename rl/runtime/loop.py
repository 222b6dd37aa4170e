"""The training loop: collect, learn, then log, evaluate or checkpoint when due."""

from time import perf_counter

from rl.core.agent import Progress
from rl.runtime.signals import StopRequest
from rl.runtime.training import Training


def run(training: Training, stop: StopRequest) -> str:
    """Train until `total_steps` or a stop signal. Returns the run's status."""
    settings, tally, wrap = training.settings, training.tally, training.wrap
    while tally.env_steps < settings.total_steps and stop.signal is None:
        before = tally.env_steps
        collected = training.source.collect()
        new_steps = tally.add_round(collected)

        began = perf_counter() - wrap.seconds
        progress = Progress(new_steps, before / settings.total_steps, tally.env_steps / settings.total_steps)
        training.buffer.add(collected.rows, progress)
        tally.add_metrics(training.agent.learn(training.buffer, progress))
        tally.times["learning"] += perf_counter() - wrap.seconds - began

        last = tally.env_steps >= settings.total_steps
        if last or _crossed(settings.log_every, before, tally.env_steps):
            training.log()
        if last or _crossed(settings.eval.every, before, tally.env_steps):
            training.evaluator.submit(training.agent.policy, tally.stamp())
        if stop.signal is None:
            training.take_scores()
        if not last and _crossed(settings.checkpoint.every, before, tally.env_steps):
            training.save()
        training.terminal.advance(tally.env_steps)

    # Under a stop signal the checkpoint comes first: a scheduler may kill the job at any moment.
    finished = stop.signal is None
    if finished:
        training.take_scores(wait=True)
    training.save()
    return "finished" if finished else "interrupted"


def _crossed(every: int, before: int, after: int) -> bool:
    return every > 0 and after // every > before // every
