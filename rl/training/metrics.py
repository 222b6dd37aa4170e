"""Counting steps, episodes and seconds, and averaging metrics between two logged rows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rl.compile.accelerator import Accelerator, as_block
from rl.compile.batched_reads import read
from rl.core.envs import Reports
from rl.core.errors import ConfigError
from rl.core.outcomes import RATES, SUCCESS_RATE, UNSHAPED_RETURN, Totals
from rl.core.rows import Tensors, stacked_numbers, without_infos
from rl.ops.teams import team_metrics
from rl.system import distributed, ranks
from rl.training.collector import Round
from rl.training.episodes import EPISODE_FIELDS, episode_sums, outcome_sums, quiet_steps

_PHASES = ("env", "acting", "learning", "waiting", "evaluating", "saving", "compiling")
_LOGGED = "log/"  # Marks a simulator's logged numbers among the sums.


class MetricTracker:
    def __init__(
        self,
        agents: Sequence[str] = (),
        outcome_keys: Sequence[str] = (),
        staggered: bool = False,
        shaped: bool = False,
    ) -> None:
        self._agents, self._outcome_names = agents, (*RATES, UNSHAPED_RETURN, *outcome_keys)
        self._staggered, self._shaped = staggered, shaped
        self._whole: Tensor | None = None  # If envs are staggered, marks those past their first episode.
        self.outcomes: dict[str, float] = {}  # The latest mean of each outcome, such as the success rate.
        self.env_steps = self._episodes = self._restarts = 0
        self.times = dict.fromkeys(_PHASES, 0.0)
        self._sums: dict[str, tuple[float, float]] = {}  # Each metric's total and count since the last row.
        self._running: Tensor | None = None  # Each open episode's return, length and returns by agent.
        self._running_array: Any = None  # The same memory, since asking for it takes torch 10 us.
        self._highest: Tensor | None = None  # Each open episode's highest success flag, in a batched env.
        self._last_row = (0, 0.0)
        self._episode_names = ["return", "length", *team_metrics(agents, torch.zeros(len(agents)))]
        self._count: Callable[..., Any] = episode_sums
        self._count_outcomes: Callable[..., Any] = outcome_sums
        self._defer_sync = self._is_open = False
        self._is_one_rank = ranks.count() == 1
        self._unread: tuple[list[str], Tensor] | None = None
        # Is called with the names of the non-finite metrics, and whether the losses are finite.
        self.on_non_finite: Callable[[list[str], bool], None] = lambda missing, finite: None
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

    def accelerate(self, wrap: Accelerator) -> None:
        self._count, self._defer_sync = as_block(wrap, episode_sums), wrap.capture
        self._count_outcomes = as_block(wrap, outcome_sums)

    def add_round(self, collected: Round) -> int:
        """Returns the round's real env steps, over all ranks. On a GPU, this is the round's only sync."""
        if collected.updates:
            self.env_steps += collected.updates
            return collected.updates
        for phase, seconds in collected.seconds.items():
            self.times[phase] += seconds
        rows = collected.rows
        if not self._is_open:
            self._open_episodes(rows)
        assert self._running is not None
        if collected.arrays is not None and self._is_one_rank and not collected.restarts:
            if self._running_array is None:
                self._running_array = self._running.numpy()
            if quiet := quiet_steps(collected.arrays, self._running_array):
                self.env_steps += quiet
                return quiet
        self._running_array = None
        fields = {name: rows[name] for name in EPISODE_FIELDS if name in rows}
        reports = collected.reports or Reports({})
        outcomes = self._outcome_sums(fields, reports.outcomes)
        sums, self._running, self._whole = self._count(fields, self._running, self._whole, bool(self._agents))
        if not self._is_one_rank:
            sums = distributed.all_reduce_sum(torch.cat([sums, sums.new_full((1,), collected.restarts)]))
        parts = [sums, *outcomes.values(), *(() if reports.values is None else (reports.values.to(sums),))]
        values, *reported = self._read(parts, collected)
        if reports.names or reports.numbers:
            self._add_logged(
                [*zip(reports.names, reported[-1] if reported else (), strict=False), *reports.numbers]
            )
        ended = {name: (total, count) for name, (total, count) in zip(outcomes, reported, strict=False)}
        restarts = collected.restarts if self._is_one_rank else values.pop()
        *totals, steps, episodes = values
        if episodes:
            for name, total in zip(self._episode_names, totals, strict=True):
                self._add(f"train/{name}", total, episodes)
            self._add_outcomes(collected.outcomes | ended)
        self.env_steps += int(steps)
        self._episodes += int(episodes)
        self._restarts += int(restarts)
        return int(steps)

    def _open_episodes(self, rows: Tensors) -> None:
        first, self._running_array = rows["first"], None
        shape = first.shape[1], 2 + len(self._agents)
        if self._running is None:
            self._running = first.new_zeros(shape, dtype=torch.float64)
        self._running, self._is_open = self._running.to(first.device), True
        self._highest = None if self._highest is None else self._highest.to(first.device)
        if self._staggered:
            whole = torch.zeros_like(first[0, :, 0]) if self._whole is None else self._whole
            # A resume that cannot restore the episodes starts new ones, which are staggered again.
            restarted = (first & ~rows["terminated"] & ~rows["truncated"])[1, :, 0]
            self._whole = whole.to(first.device) & ~restarted

    def _outcome_sums(self, fields: Tensors, outcomes: Tensors) -> Tensors:
        if self._highest is None and SUCCESS_RATE in outcomes:
            self._highest = torch.zeros_like(fields["rewards"][0], dtype=torch.float64)
        if not outcomes and self._highest is None:
            return {}
        sums: Tensors
        sums, self._highest = self._count_outcomes(
            fields, dict(sorted(outcomes.items())), self._highest, self._whole
        )
        return sums

    def _read(self, parts: list[Tensor], collected: Round) -> list[list[float]]:
        """On a GPU, one transfer reads the parts, the last round's metrics and a check for NaN in rows."""
        if collected.check is None and self._unread is None:
            return [part.tolist() for part in parts]
        floats = [
            field.sum() for field in without_infos(collected.rows).values() if field.is_floating_point()
        ]
        (names, metrics), self._unread = self._unread or ([], parts[0][:0]), None
        parts = [torch.stack(floats).sum().view(1), metrics.to(parts[0]), *parts]
        numbers = iter(read(torch.cat(parts), self._defer_sync))
        (finite,), values, *others = (list(itertools.islice(numbers, len(part))) for part in parts)
        self.add_numbers(names, values)
        if collected.check is not None and not math.isfinite(finite):
            collected.check()
        return others

    def _add_logged(self, numbers: Iterable[tuple[str, float]]) -> None:
        taken = {*self._episode_names, "episodes", "env_restarts", *self._outcome_names}
        taken -= set(RATES if self._highest is None else ())
        for name, value in numbers:
            if name in taken:
                raise ConfigError(
                    f"The simulator logs {name!r}, and train/{name} is another metric. Rename it."
                )
            if math.isfinite(value):
                self._add(_LOGGED + name, value, 1)

    def _add_outcomes(self, outcomes: Totals) -> None:
        if not self._is_one_rank:
            pairs = [outcomes.get(name, (0, 0)) for name in self._outcome_names]
            local = torch.tensor(pairs, dtype=torch.float64)
            outcomes = dict(zip(self._outcome_names, distributed.all_reduce_sum(local).tolist(), strict=True))
        for name, (total, count) in outcomes.items():
            if count:
                self._add(f"train/{name}", total, count)

    def add_metrics(self, metrics: Tensors, loss_totals: Sequence[Tensor] = ()) -> None:
        """Adds what `learn` returned. On a GPU the values are read with the next round, or by `settle`."""
        if not isinstance(metrics, dict):
            raise ConfigError(
                f"The agent's learn must return a dict of metrics, not {type(metrics).__name__}."
            )
        self.settle()  # An offline round has read nothing.
        every = [*metrics.values(), *loss_totals]
        if (
            self._is_one_rank
            and not self._defer_sync
            and all(type(v) is Tensor and v.is_cpu and not v.ndim for v in every)
        ):
            self.add_numbers(list(metrics), list(map(Tensor.item, every)))
            return
        try:
            self._unread = (
                (list(metrics), distributed.all_reduce_mean(stacked_numbers("", every))) if every else None
            )
        except ConfigError:
            for name, value in metrics.items():
                stacked_numbers(name, [value])  # Raises again, now with the metric's name.
            raise
        if not self._defer_sync:
            self.settle()

    def settle(self) -> None:
        """Reads the metrics that are still on the device."""
        if self._unread is not None:
            (names, values), self._unread = self._unread, None
            self.add_numbers(names, read(values, self._defer_sync))

    def add_numbers(self, names: list[str], values: list[float]) -> None:
        """`values` has one for each name, and then the optimisers' loss totals."""
        missing = []
        for name, value in zip(names, values, strict=False):
            if math.isfinite(value):
                self._add(f"learn/{name}", value, 1)
            else:
                missing.append(name)
        if not (losses_are_finite := math.isfinite(sum(values[len(names) :]))) or missing:
            self.on_non_finite(missing, losses_are_finite)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.times[phase] += perf_counter() - began

    def _add(self, name: str, total: float, count: float) -> None:
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = (before[0] + total, before[1] + count)

    def stamp(self) -> dict[str, float]:
        """The fields that every row has."""
        return {"env_steps": self.env_steps, "seconds": self.seconds, "train_seconds": self.train_seconds}

    def row(self) -> dict[str, float]:
        """The means since the last row."""
        self.settle()
        row = self.stamp() | {name: total / count for name, (total, count) in self._sums.items()}
        row |= self._success_rates()
        unshaped = row.pop(f"train/{UNSHAPED_RETURN}", None)
        if self._shaped and "train/return" in row:
            row["train/shaped_return"] = row.pop("train/return")
            row |= {} if unshaped is None else {"train/return": unshaped}
        self.outcomes |= {key: row[key] for name in self._outcome_names if (key := f"train/{name}") in row}
        row = {f"train/{n.removeprefix(_LOGGED)}" if n.startswith(_LOGGED) else n: v for n, v in row.items()}
        steps, seconds = self._last_row
        row["train/episodes"], row["train/env_restarts"] = self._episodes, self._restarts
        row["time/steps_per_second"] = (self.env_steps - steps) / (row["train_seconds"] - seconds)
        self._sums, self._last_row = {}, (self.env_steps, row["train_seconds"])
        return row | {f"time/{phase}": seconds for phase, seconds in self.times.items()}

    @property
    def flags_success(self) -> bool:
        """Whether the env has reported a success flag. With training wrappers, a flag may be theirs."""
        return not self._shaped and bool(self._success_rates() or f"train/{RATES[0]}" in self.outcomes)

    def _success_rates(self) -> dict[str, float]:
        """Once any episode has had a success flag, one without it has failed."""
        keys = [f"train/{name}" for name in RATES]
        if not any(key in self._sums or key in self.outcomes for key in keys):
            return {}
        # Only whole episodes count, not the ends that a training wrapper adds, as at a lost life.
        whole = self._sums.get(f"train/{UNSHAPED_RETURN if self._shaped else 'return'}", (0, 0))[1]
        sums = {key: self._sums.get(key, (0.0, 0)) for key in keys}
        return {key: total / max(count, whole) for key, (total, count) in sums.items() if count or whole}

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {
            "counts": [self.env_steps, self._episodes, self._restarts],
            "seconds": self.seconds,
            "times": self.times,
            "sums": self._sums,
            "running": self._running,
            "highest": self._highest,
            "last_row": self._last_row,
            "whole": self._whole,
            "outcomes": self.outcomes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env_steps, self._episodes, self._restarts = state["counts"]
        self._began = perf_counter() - state["seconds"]
        self.times |= state["times"]
        self._sums, self._running, self._last_row = state["sums"], state["running"], state["last_row"]
        self._whole, self.outcomes = state["whole"] if self._staggered else None, state["outcomes"]
        self._highest, self._is_open = state["highest"], False
