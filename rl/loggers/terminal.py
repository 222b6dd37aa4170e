"""Progress at the terminal: a bar, or plain lines when the output is not a terminal."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from rl.core.numbers import shown
from rl.core.outcomes import CUT_EPISODES

_LINE_SECONDS = 5.0


class Terminal:
    def __init__(
        self, total_steps: int, name: str | None = None, outcomes: Sequence[str] = (), offline: bool = False
    ) -> None:
        """`name` is for a run that shares the terminal: such a run prints lines that start with its name.

        `outcomes` name the metrics to show beside the returns. An `offline` run has no training episodes.
        """
        self._shown = ("return", *outcomes)
        self._total, self._prefix = total_steps, f"[{name}] " if name else ""
        self._bar: tqdm[Any] | None = None
        self._returns: dict[str, str] = {}
        self._printed = -math.inf
        self._offline = offline

    def begin(self, env_steps: int) -> None:
        self._start = (env_steps, time.monotonic())
        if sys.stderr.isatty() and not self._prefix:
            layout = (
                "{percentage:3.0f}% {bar} {n_fmt}/{total_fmt}{postfix}, {rate_noinv_fmt}, {remaining} left"
            )
            self._bar = tqdm(
                total=self._total, initial=env_steps, unit=" steps", unit_scale=True, bar_format=layout
            )

    def advance(self, env_steps: int) -> None:
        if self._bar is not None:
            self._bar.update(min(env_steps, self._total) - self._bar.n)

    def log(self, row: dict[str, float]) -> None:
        if "eval/return" in row:
            self._returns["eval"] = f"eval {self._listed(row, 'eval')}"
        elif "train/return" in row:
            self._returns["return"] = self._listed(row, "train")
        returns, steps, now = ", ".join(self._returns.values()), row["env_steps"], time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(returns, refresh=False)
        elif "eval/return" in row:
            print(f"{self._prefix}step {steps:,}: {self._returns['eval']}", flush=True)
        elif "train/episodes" in row and now - self._printed >= _LINE_SECONDS:  # Not a callback's row.
            self._printed = now
            rate = max(steps - self._start[0], 1) / (now - self._start[1])
            left = tqdm.format_interval(max(self._total - steps, 0) / rate)
            none = "no return yet" if row["train/episodes"] else "no episode has ended"
            last = "offline" if self._offline else self._returns.get("return", none)
            print(
                f"{self._prefix}step {steps:,} of {self._total:,}: {last}, {rate:,.0f} steps/s, {left} left",
                flush=True,
            )

    def _listed(self, row: dict[str, float], prefix: str) -> str:
        values = {name: row[key] for name in self._shown if (key := f"{prefix}/{name}") in row}
        cut = f" ({count:.0f} cut off)" if (count := row.get(f"{prefix}/{CUT_EPISODES}")) else ""
        return ", ".join(f"{name} {shown(value)}" for name, value in values.items()) + cut

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
