"""When a replay agent updates."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rl.core.agent import Buffer, Needs, Progress
from rl.core.checks import Count, Positive, Share, Whole, checked


class UpdateSchedule(nn.Module):
    """Hands out `replay_ratio` updates for every env step, however many envs take those steps."""

    @checked
    def __init__(
        self,
        rollout_steps: Count,
        replay_ratio: Positive,
        learning_starts: Whole,
        batch_size: Count,
        n_step: Count,
        gamma: Share,
    ) -> None:
        super().__init__()
        self.needs = Needs(
            on_policy=False,
            rollout_steps=rollout_steps,
            updates_per_step=replay_ratio,
            batch_size=batch_size,
            n_step=n_step,
            gamma=gamma,
        )
        self.learning_starts = learning_starts
        self.updates = 0
        self.is_offline = False
        self.held = False  # While true, updates accumulate, and `due` yields none.
        self._steps = 0  # Env steps that have earned updates.
        self._credit = 0.0  # Corrects for the steps that were taken under an earlier ratio.

    @property
    def ratio(self) -> float:
        return self.needs.updates_per_step

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        self._credit += self._steps * (self.ratio - ratio)
        self.needs.updates_per_step = ratio

    def one_update_a_step(self) -> None:
        """For an offline run, whose steps are its updates."""
        self.ratio, self.learning_starts, self.is_offline = 1.0, 0, True

    def due(self, buffer: Buffer, progress: Progress) -> Iterator[int]:
        """The numbers, counted from 1 over the run, of the updates that this round has earned."""
        state = vars(self)  # nn.Module.__setattr__ is slow.
        state["_steps"] += min(max(buffer.steps_added - self.learning_starts, 0), progress.new_steps)
        earned = self._credit + self._steps * self.needs.updates_per_step
        while not self.held and self.updates + 1 <= earned + 1e-9:
            state["updates"] += 1
            yield self.updates

    def get_extra_state(self) -> dict[str, float]:
        return {"updates": self.updates, "steps": self._steps, "ratio": self.ratio, "credit": self._credit}

    def set_extra_state(self, state: Any) -> None:
        self.ratio = state["ratio"]
        self.updates, self._steps, self._credit = state["updates"], state["steps"], state["credit"]
