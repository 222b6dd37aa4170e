"""A tight loop over a replay agent's one-step rounds, for as long as they need nothing but compiled code.

With a small network, the loop's bookkeeping takes longer than such a round's update. A stretch runs the same
programs as the loop does, on their own memory, so the results are the same to the bit. No code of the user's
runs within it, so their guards are checked only at its start.
"""

import contextlib
from collections.abc import Iterator
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rl.agents.bounded_policy import BoundedPolicy
from rl.agents.off_policy import ActorCritic
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import InPlace, in_place
from rl.core.agent import Progress
from rl.core.outcomes import totals
from rl.core.rows import mean_metrics
from rl.system import ranks
from rl.training.collector import Collector, Round
from rl.training.numpy_rollout import OneStep
from rl.training.row_checks import RowChecks
from rl.training.run import Run

_MOST_ROUNDS = 256  # Then comes an ordinary round, whose rows the checks of the policy's copies get.
_MOST_SECONDS = 0.25  # Then the run shows its progress, and a batch's next member has a turn.
# The attributes that rounds change. A graph that takes one of them as fixed needs its guard at every call.
_CHANGING = frozenset({"rollout", "steps_added", "updates", "_steps", "env_steps"})


class Stretches:
    def __init__(self, run: Run, check_rows: RowChecks) -> None:
        self._run, self._check_rows = run, check_rows
        self._agent: Any = run.agent
        self._buffer: Any = run.buffer
        self._source: Any = run.source
        self._are_possible = (
            isinstance(run.agent, ActorCritic)
            and type(run.buffer).add is UniformBuffer.add
            and isinstance(run.source, Collector)
            and not (run.schedules or run.callbacks.follow_rounds or ranks.count() > 1)
            and not (run.settings.clip_rewards or run.settings.team_reward)
        )
        self._next_try = self._events = 0

    def take(self) -> bool:
        """Takes rounds until the next one may make something due. Returns whether it has taken any."""
        run, steps = self._run, self._run.tracker.env_steps
        if not self._are_possible or steps < self._next_try:
            return False
        events, self._events = self._events, run.callbacks.events
        if events != self._events:  # An ordinary round takes up whatever a callback has changed.
            return False
        settings, envs = run.settings, run.source.spec.num_envs
        periods = settings.log_every, settings.eval.every, settings.checkpoint.every, _MOST_ROUNDS * envs
        due = min(settings.total_steps, *(steps - steps % every + every for every in periods if every > 0))
        if steps >= due - envs or run.is_signalled():
            return False
        with run.learning:
            stores = in_place(self._buffer.storing, _CHANGING)
            updates = [each for each in in_place(self._agent.replayed, _CHANGING) if _gives_numbers(each)]
        draws_alike = getattr(self._agent.policy.noise, "__func__", None) is BoundedPolicy.noise
        if len(stores) == 1 and updates and draws_alike and self._agent.only_updates():
            (store,) = stores
            if not store.suits and (collect := self._source.into(store.arrays[0], _CHANGING)):
                self._rounds(due - envs, collect, store, updates)
                return True
        self._next_try = due
        return False

    def _rounds(self, end: int, collect: OneStep, store: InPlace, updates: list[InPlace]) -> None:
        """Each round is the loop's own, less the steps that would do nothing."""
        run, tracker, total = self._run, self._run.tracker, self._run.settings.total_steps
        buffer, due, rates = self._buffer, self._agent.replay.due, self._agent.changing_rates()
        usual, times = Round(store.tensors[0], {}, 0, arrays=store.arrays[0]), tracker.times
        checking, learning, acting, in_envs = run.accelerator.seconds, times["learning"], 0.0, 0.0
        with contextlib.closing(_Updates(run, updates)) as update:
            began = now = perf_counter()
            while (before := tracker.env_steps) < end and now - began < _MOST_SECONDS:
                if (collected := run.unless_stuck(collect)) is None:
                    break
                seconds, outcomes = collected
                acting, in_envs = acting + perf_counter() - now - seconds, in_envs + seconds
                self._check_rows(usual.rows)
                steps = tracker.add_round(usual._replace(outcomes=totals(outcomes)) if outcomes else usual)
                buffer.steps_added += steps
                store.run()
                for rate in rates:
                    rate.set(before / total)
                goes_on = update(due(buffer, Progress(steps, before / total, (before + steps) / total)))
                now = perf_counter()
                if not goes_on or run.is_signalled():
                    break
        times["acting"] += acting
        times["env"] += in_envs
        times["learning"] = learning + max(
            now - began - acting - in_envs - (run.accelerator.seconds - checking), 0
        )


class _Updates:
    """Makes a round's updates. The tracker gets the metrics by `close`, and at once if any is not finite."""

    def __init__(self, run: Run, programs: list[InPlace]) -> None:
        self._run, self._programs = run, programs
        self._losses = [total.numpy() for total in run.loss_totals]
        self._waiting: list[tuple[Any, list[float]]] = []  # Each round's names and values.

    def __call__(self, numbers: Iterator[int]) -> bool:
        """Returns whether the programs may still be used."""
        made = [self._update(number) for number in numbers]
        if len(made) == 1 and self._programs:
            values = [*map(float, made[0].values()), *map(float, self._losses)]
            self._waiting.append((made[0], values))
            if not isfinite(sum(values)):
                self.close()
        elif made:
            self.close()
            self._run.add_metrics(mean_metrics(list(map(_as_tensors, made))))
        return bool(self._programs)

    def _update(self, number: int) -> dict[str, Any]:
        for program in self._programs:
            if program.suits is None or program.suits([number]):
                program.run()
                return {name: value[()] for name, value in program.result.items()}
        self._programs = []  # This update may be traced anew, which can drop the others.
        agent: Any = self._run.agent
        with self._run.learning:
            return dict(agent.replayed(self._run.buffer, number))

    def close(self) -> None:
        waiting, self._waiting = self._waiting, []
        for names, values in waiting:
            self._run.tracker.add_numbers(list(names), values)


def _as_tensors(metrics: dict[str, Any]) -> dict[str, Any]:
    return {n: torch.from_numpy(np.array(v)) if isinstance(v, np.generic) else v for n, v in metrics.items()}


def _gives_numbers(update: InPlace) -> bool:
    metrics = update.result
    return type(metrics) is dict and all(getattr(value, "shape", None) == () for value in metrics.values())
