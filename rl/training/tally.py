"""Counting steps, episodes and seconds, and averaging metrics between two logged rows."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rl.core.errors import ConfigError
from rl.core.outcomes import SUCCESS_RATE, UNSHAPED_RETURN, Totals, note_unmarked_failures
from rl.core.rows import Tensors, real_steps, stacked_numbers
from rl.ops.returns import team_metrics
from rl.system import distributed, ranks
from rl.training.collector import Round

_PHASES = ("env", "acting", "learning", "waiting", "evaluating", "saving", "compiling")


class Tally:
    def __init__(
        self,
        agents: Sequence[str] = (),
        outcome_keys: Sequence[str] = (),
        staggered: bool = False,
        shaped: bool = False,
    ) -> None:
        self._agents, self._outcome_names = agents, (SUCCESS_RATE, UNSHAPED_RETURN, *outcome_keys)
        self._staggered, self._shaped = staggered, shaped
        self._whole: Tensor | None = None  # If so: the sub-envs that are past their shortened episode.
        self.outcomes: dict[str, float] = {}  # The newest mean of each.
        self.env_steps = self._episodes = self._restarts = 0
        self.times = dict.fromkeys(_PHASES, 0.0)
        self._sums: dict[str, tuple[float, float]] = {}  # Total and count.
        self._running: Tensor | None = None  # Each open episode's return, length and returns by agent.
        self._last_row = (0, 0.0)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._began = perf_counter()

    @property
    def logged_steps(self) -> int:
        return self._last_row[0]

    @property
    def seconds(self) -> float:
        return perf_counter() - self._began

    @property
    def train_seconds(self) -> float:
        return self.seconds - self.times["evaluating"] - self.times["saving"]

    def add_round(self, collected: Round) -> int:
        """Returns the round's real env steps, over all ranks."""
        rows = collected.rows
        real = real_steps(rows)[..., 0]
        ended = (rows["terminated"][1:] | rows["truncated"][1:]).all(-1)
        gains = torch.stack([rows["rewards"][1:].mean(-1) * real, real], -1).double()
        if self._agents:
            gains = torch.cat([gains, rows["rewards"][1:] * real.unsqueeze(-1)], -1)
        running = torch.zeros_like(gains[0]) if self._running is None else self._running.to(gains.device)
        # An episode's sum is the running sum at its end less that at the boundary before it.
        sums = torch.cat([torch.zeros_like(gains[:1]), running + gains.cumsum(0)])
        times = torch.arange(1, len(sums), device=gains.device).unsqueeze(-1)
        boundaries = ((ended | rows["first"][1:, :, 0]) * times).cummax(0).values
        bases = torch.cat([sums[:1], sums.gather(0, boundaries.unsqueeze(-1).expand_as(gains))])
        self._running = sums[-1] - bases[-1]
        totals = sums[1:] - bases[:-1]
        if self._staggered:
            ended = self._whole_episodes(ended)
        by_name = {"return": totals[..., 0], "length": totals[..., 1]}
        by_name |= team_metrics(self._agents, totals[..., 2:])
        finished = (torch.stack(list(by_name.values()), -1) * ended.unsqueeze(-1)).sum((0, 1))
        counts = torch.stack([real.sum(), ended.sum(), finished.new_full((), collected.restarts)])
        *episode_sums, steps, episodes, restarts = distributed.all_reduce_sum(
            torch.cat([finished, counts])
        ).tolist()
        for name, total in zip(by_name, episode_sums, strict=True) if episodes else ():
            self._add(f"train/{name}", total, episodes)
        if episodes:
            self._add_outcomes(collected.outcomes, episodes)
        self.env_steps += int(steps)
        self._episodes += int(episodes)
        self._restarts += int(restarts)
        for phase, seconds in collected.seconds.items():
            self.times[phase] += seconds
        return int(steps)

    def _whole_episodes(self, ended: Tensor) -> Tensor:
        """No first episode counts, even one that ended before its cut, or short ones would be favoured."""
        whole = torch.zeros_like(ended[0]) if self._whole is None else self._whole.to(ended.device)
        self._whole = whole | ended.any(0)
        return ended & (whole | (ended.cumsum(0) > 1))

    def _add_outcomes(self, outcomes: Totals, episodes: float) -> None:
        if ranks.count() > 1:
            own = torch.tensor(
                [outcomes.get(name, (0, 0)) for name in self._outcome_names], dtype=torch.float64
            )
            outcomes = dict(zip(self._outcome_names, distributed.all_reduce_sum(own).tolist(), strict=True))
        if not self._shaped:  # A training wrapper's own ends have no flag.
            note_unmarked_failures(outcomes, episodes)
        for name, (total, count) in outcomes.items():
            if count:
                self._add(f"train/{name}", total, count)

    def add_metrics(self, metrics: Tensors, loss_totals: Sequence[Tensor] = ()) -> tuple[list[str], bool]:
        """Returns the metrics that are left out as not finite, and whether the losses' totals are finite."""
        if not isinstance(metrics, dict):
            raise ConfigError(
                f"The agent's learn must return a dict of metrics, not {type(metrics).__name__}."
            )
        every = [*metrics.values(), *loss_totals]
        try:
            values = distributed.all_reduce_mean(stacked_numbers("", every)).tolist() if every else []
        except ConfigError:
            for name, value in metrics.items():
                stacked_numbers(name, [value])
            raise
        missing = []
        for name, value in zip(metrics, values, strict=False):
            if math.isfinite(value):
                self._add(f"learn/{name}", value, 1)
            else:
                missing.append(name)
        return missing, math.isfinite(sum(values[len(metrics) :]))

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.times[phase] += perf_counter() - began

    def _add(self, name: str, total: float, count: float) -> None:
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = (before[0] + total, before[1] + count)

    def stamp(self) -> dict[str, float]:
        return {"env_steps": self.env_steps, "seconds": self.seconds, "train_seconds": self.train_seconds}

    def row(self) -> dict[str, float]:
        """The means since the last row."""
        row = self.stamp() | {name: total / count for name, (total, count) in self._sums.items()}
        unshaped = row.pop(f"train/{UNSHAPED_RETURN}", None)
        if self._shaped and "train/return" in row:
            row["train/shaped_return"] = row.pop("train/return")
            row |= {} if unshaped is None else {"train/return": unshaped}
        self.outcomes |= {key: row[key] for name in self._outcome_names if (key := f"train/{name}") in row}
        steps, seconds = self._last_row
        row["train/episodes"], row["train/env_restarts"] = self._episodes, self._restarts
        row["time/steps_per_second"] = (self.env_steps - steps) / (row["train_seconds"] - seconds)
        self._sums, self._last_row = {}, (self.env_steps, row["train_seconds"])
        return row | {f"time/{phase}": seconds for phase, seconds in self.times.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": [self.env_steps, self._episodes, self._restarts],
            "seconds": self.seconds,
            "times": self.times,
            "sums": self._sums,
            "running": self._running,
            "last_row": self._last_row,
            "whole": self._whole,
            "outcomes": self.outcomes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env_steps, self._episodes, self._restarts = state["counts"]
        self._began = perf_counter() - state["seconds"]
        self.times |= state["times"]
        self._sums, self._running, self._last_row = state["sums"], state["running"], state["last_row"]
        self._whole, self.outcomes = state.get("whole"), state.get("outcomes", {})
        self._staggered &= "whole" in state  # Release 0.1 counted them.
