"""The context of a round's learning."""

from time import perf_counter
from typing import Any

from torch import nn

from rl.accel.precision import while_learning
from rl.compile.accelerator import Accelerator
from rl.nets.layers import batch_norms
from rl.nets.modes import TrainingMode
from rl.system import distributed, ranks
from rl.training.metrics import MetricTracker


class LearningPhase:
    """Sets the networks' training mode and precision, and counts the time, less that of compiling.

    A class, since a small agent enters it at every env step, and `contextlib` would slow that.
    """

    def __init__(
        self,
        agent: nn.Module,
        mode: TrainingMode,
        precision: str,
        tracker: MetricTracker,
        accelerator: Accelerator,
    ) -> None:
        self._mode, self._precision = mode, while_learning(precision)
        self._tracker, self._accelerator = tracker, accelerator
        self._shared_batch_norms = batch_norms(agent) if ranks.count() > 1 else []

    def __enter__(self) -> None:
        self._began = perf_counter() - self._accelerator.seconds
        self._mode.__enter__()
        self._precision.__enter__()

    def __exit__(self, failure: type[BaseException] | None, *details: Any) -> None:
        self._precision.__exit__(failure, *details)
        self._mode.__exit__()
        for layer in () if failure else self._shared_batch_norms:
            for statistic in (layer.get_buffer("running_mean"), layer.get_buffer("running_var")):
                statistic.copy_(distributed.all_reduce_mean(statistic))
        self._tracker.times["learning"] += perf_counter() - self._accelerator.seconds - self._began
