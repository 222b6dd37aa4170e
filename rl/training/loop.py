"""The training loop: collect, learn, then log, evaluate or checkpoint when due."""

from time import perf_counter

from rl.core.agent import Progress
from rl.core.rows import Tensors
from rl.system import distributed
from rl.system.signals import StopRequest
from rl.training.training import Training


def run(training: Training, stop: StopRequest) -> str:
    """Train until `total_steps` or a stop signal. Returns the run's status."""
    settings, tally, wrap = training.settings, training.tally, training.wrap
    while tally.env_steps < settings.total_steps:
        training.take_scores(stop)
        if _any_rank_stops(stop):
            break

        before = tally.env_steps
        collected = training.source.collect()
        new_steps = tally.add_round(collected)
        after = tally.env_steps

        began = perf_counter() - wrap.seconds
        progress = Progress(new_steps, before / settings.total_steps, after / settings.total_steps)
        training.buffer.add(_clipped(collected.rows) if settings.clip_rewards else collected.rows, progress)
        tally.add_metrics(training.agent.learn(training.buffer, progress))
        tally.times["learning"] += perf_counter() - wrap.seconds - began

        last = after >= settings.total_steps
        if last or _crossed(settings.log_every, before, after):
            training.log()
        if last or _crossed(settings.eval.every, before, after):
            training.evaluate()
        if not last and _crossed(settings.checkpoint.every, before, after):
            training.save()
        training.terminal.advance(after)

    training.take_scores(stop, wait=True)
    training.save()
    _any_rank_stops(stop)
    done = tally.env_steps >= settings.total_steps and not distributed.all_reduce_max(
        len(training.evaluator.waiting)
    )
    return "finished" if done else "interrupted"


def _any_rank_stops(stop: StopRequest) -> bool:
    """The signal is then shared too, so that all ranks exit alike."""
    if number := distributed.all_reduce_max(stop.signal or 0):
        stop.signal = stop.signal or number
    return bool(number)


def _clipped(rows: Tensors) -> Tensors:
    return rows | {"rewards": rows["rewards"].sign()}


def _crossed(every: int, before: int, after: int) -> bool:
    return every > 0 and after // every > before // every
