"""Evaluation during a run: in the learner's process, or in a separate one so that learning goes on."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rl.core.agent import Policy
from rl.core.envs import PlayableEnvs
from rl.core.errors import SubEnvError, TrainingError
from rl.core.outcomes import SUCCESS_RATE, with_failures
from rl.core.seeding import Role, derived_seeds
from rl.core.settings import Evaluation
from rl.state.replicas import replica
from rl.system import ranks
from rl.system.process import end_children
from rl.system.remote import Remote
from rl.system.shared import Shapes, SharedMemory
from rl.system.signals import COMPILING, Stalled, StopRequest, patience
from rl.system.stalls import Stalls
from rl.training.scoring import Scorer

_BACKLOG = 8  # The learner waits once more than this many sets of weights are queued.
_STARTING_BEATS = 3  # A simulator compiles as it is built, and in its first two steps.
_HEARTBEAT: Shapes = {"beats": ((1,), np.dtype(np.int64))}
_RATE = f"eval/{SUCCESS_RATE}"

# Records a video, given the scorer, the env step, and a function that says whether to stop.
Recorder = Callable[[Scorer, float, Callable[[], bool]], None]


class Score(NamedTuple):
    row: dict[str, float]  # Starts with the env step and the time at which the weights were taken.
    weights: dict[str, Any]


class _Scorers:
    """A scorer for each env, by its metrics' prefix. Steps are counted in memory that the learner reads."""

    def __init__(
        self,
        make: dict[str, Callable[[], Scorer]],
        recorder: Recorder | None,
        memory: SharedMemory,
        slow_start: bool,
    ) -> None:
        self._slow_start, self._count = slow_start, 0
        self._scorers = {prefix: make_scorer() for prefix, make_scorer in make.items()}
        self._recorder, self._beats = recorder, memory.arrays(_HEARTBEAT)["beats"].data

    def metrics(self, score: Score, stopped: Callable[[], bool] = bool) -> dict[str, float] | None:
        def beat() -> bool:
            self._count += 1
            self._beats[0] = COMPILING if self._count < started else self._count
            return stopped()

        found: dict[str, float] = {}
        for prefix, scorer in self._scorers.items():
            started = 0
            if self._slow_start and scorer.envs is None:
                started, self._beats[0] = self._count + _STARTING_BEATS, COMPILING
            if (episodes := scorer.episodes(score.weights, beat)) is None:
                return None
            found |= episodes.metrics(prefix)
        if self._recorder is not None:
            self._recorder(self._scorers["eval"], score.row["env_steps"], beat)
        return None if stopped() and self._recorder else found

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()


class Evaluator:
    """Scores all weights that it is given, in order, always on the same episodes.

    `further` makes the envs of `eval.envs`. After `timeout` seconds with no step, evaluation counts as hung.
    With `slow_start`, the envs get longer for their first steps. With no episodes, nothing is scored.
    """

    def __init__(
        self,
        make_envs: Callable[[], PlayableEnvs],
        policy: Policy,
        seed: int,
        settings: Evaluation,
        timeout: float | None = None,
        further: Mapping[str, Callable[[], PlayableEnvs]] | None = None,
        outcome_keys: Sequence[str] = (),
        recorder: Recorder | None = None,
        slow_start: bool = False,
    ) -> None:
        seeds = derived_seeds(seed, Role.EVAL_ENV, range(settings.episodes))
        self._memory, self._timeout = SharedMemory(), timeout
        self._beats = self._memory.arrays(_HEARTBEAT)["beats"]
        self._beats[0] = COMPILING if slow_start else 0
        every = {"eval": make_envs} | {f"eval/{name}": make for name, make in (further or {}).items()}
        shared = replica(policy).eval(), seeds, settings.max_steps, outcome_keys, settings.stochastic
        scorers: Any = {prefix: partial(Scorer, make, *shared) for prefix, make in every.items()}
        make = partial(_Scorers, scorers, recorder, self._memory, slow_start)
        self._is_on = settings.episodes > 0
        in_own_process = settings.process and self._is_on and not ranks.rank()  # Only rank 0 evaluates.
        self._scorer = Remote("The evaluator", make, [self._memory]) if in_own_process else make()
        self._asked: Stalls | None = None
        variants = (name for name, changes in settings.envs.items() if changes.keys() <= {"kwargs"})
        self._variants_rates = [f"eval/{name}/{SUCCESS_RATE}" for name in variants]
        self.waiting: deque[Score] = deque()

    def submit(self, weights: dict[str, Any], row: dict[str, float], flags_success: bool = False) -> None:
        """Queues a copy of the weights. `flags_success` says that the env has reported a success flag."""
        if not self._is_on:
            return
        row = row | ({_RATE: 0.0} if flags_success else {})
        copies = {
            n: v.to("cpu", copy=True) if torch.is_tensor(v) else copy.deepcopy(v) for n, v in weights.items()
        }
        self.waiting.append(Score(row, copies))

    def scores(self, wait: bool, stop: StopRequest, last: Iterable[str] = ()) -> Iterator[Score]:
        """Yields the scores that are ready, or with `wait` all of them, until a stop signal comes.

        `last` is the previous evaluation's row. An env that has had a success rate keeps having one.
        """
        while self.waiting and not stop.requested():
            metrics = self._next(wait or len(self.waiting) > _BACKLOG, stop)
            if metrics is None:
                return
            row, weights = self.waiting.popleft()
            row = row | metrics
            last = row = with_failures(
                row, [*last, *(self._variants_rates if _RATE in {*row, *last} else ())]
            )
            yield Score(row, weights)

    def _next(self, wait: bool, stop: StopRequest) -> Any:
        if isinstance(self._scorer, _Scorers):
            try:
                with stop.watching(self._heartbeat, self._timeout):
                    return self._scorer.metrics(self.waiting[0], stop.requested)
            except SubEnvError as error:
                raise TrainingError(f"The evaluator failed. {error}") from None
            except Stalled:
                if stop.requested():
                    return None
                raise self._hung() from None
        if self._asked is None:
            self._scorer.ask("metrics", self.waiting[0])
            self._asked = Stalls()
        while not self._scorer.has_answered(0.1 if wait else 0):
            if self._asked.has_stalled(0, beats := self._heartbeat(), patience(self._timeout, beats)):
                raise self._hung()
            if not wait or stop.requested():
                return None
        self._asked = None
        return self._scorer.answer(self._timeout)

    def _heartbeat(self) -> int:
        return int(self._beats[0])

    def _hung(self) -> TrainingError:
        return TrainingError(
            f"The evaluator hung: its envs took no step for {self._timeout:g} s. The weights are saved. "
            "If it is only slow, resume with a higher worker_timeout."
        )

    def close(self) -> None:
        if isinstance(self._scorer, _Scorers):
            self._scorer.close()
        else:
            end_children([self._scorer.process], grace=1.0 if self._asked else 5.0)
        self._memory.close()
