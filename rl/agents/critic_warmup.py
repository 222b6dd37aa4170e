"""Letting an on-policy critic learn before its actor does.

A fresh critic's advantages are mostly its own errors, and a trained actor that followed them would unlearn.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from rl.core.agent import Progress
from rl.nets.modes import evaluation_mode
from rl.ops.schedules import AdaptiveRate, Schedule

_USUAL_SHARE = 0.1  # Of `total_steps`.


class CriticWarmup(nn.Module):
    """Holds the policy still for `steps` env steps. Over as many more, the learning rate then rises from 0.

    With `steps=None` there is a warm-up only if `is_needed` gets set.
    """

    def __init__(self, steps: int | None) -> None:
        super().__init__()
        self.steps, self.is_needed, self._done = steps, False, 0

    @contextlib.contextmanager
    def round(self, policy: nn.Module, rate: Schedule, progress: Progress) -> Iterator[None]:
        """Wraps a round's updates, once `rate` is set for it."""
        if self.steps is None and self.is_needed and progress.new_steps:
            self.steps = round(_USUAL_SHARE * progress.new_steps / (progress.after - progress.before))
        steps, done = self.steps or 0, self._done
        if done < 2 * steps:
            self._done += progress.new_steps
        if done >= steps:
            if self._done < 2 * steps and not isinstance(rate, AdaptiveRate):
                rate.value.mul_((self._done - steps) / steps)
            yield
            return
        held = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        _set_held(held, rate, True)
        try:
            with evaluation_mode(policy):
                yield
        finally:
            _set_held(held, rate, False)


def _set_held(parameters: list[nn.Parameter], rate: Schedule, held: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(not held)
    if isinstance(rate, AdaptiveRate):  # The KL is 0 but for rounding, which would raise it to its limit.
        rate.is_held = held
