"""Trainings that each live in a process of their own, and go on for a turn at a time."""

import dataclasses
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, Samples, command, in_turns


class _Turns:
    """Where the runs of one process meet between turns. It answers with their total steps a second."""

    order = 99  # As a meeting of a batch, it is held after all others.

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._began = pipe, 0.0

    def hold(self, steps: dict[Any, int]) -> dict[Any, int]:
        """From each run's steps in the last turn, to those in the next."""
        if self._began:
            self._pipe.send(sum(steps.values()) / (time.perf_counter() - self._began))
        total, self._began = self._pipe.recv() or 0, time.perf_counter()
        return dict.fromkeys(steps, total // len(steps))


def manyfold(overrides: str, pipe: Any, root: Path = ROOT, seeds: int = 1) -> None:
    """The real command and loop of the checkout at `root`, whose budget grows by a turn at a time."""
    sys.path.insert(0, str(root))
    from rl.training import loop

    whole, turns = loop.train, _Turns(pipe)

    def next_turn(steps: int) -> int:
        if seeds == 1:
            return turns.hold({0: steps})[0]
        return sys.modules["rl.system.batch"].current_member.get().wait(turns, steps)

    def train_in_turns(run: Any) -> None:
        # Other commits, which `benchmarks.regression` runs, may have another name for it.
        counts = next(part for part in vars(run).values() if hasattr(type(part), "train_seconds"))
        before = counts.env_steps
        while steps := next_turn(counts.env_steps - before):
            before = counts.env_steps
            # A hundredth short, or the rows that episode ends take up would cost a further round.
            run.settings = dataclasses.replace(run.settings, total_steps=before + steps * 99 // 100)
            whole(run)

    loop.train = train_in_turns
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet:
        os.environ["MANYFOLD_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/cache"
        sys.stdout = sys.stderr = quiet
        overrides = f"eval.episodes=1 eval.max_steps=1 eval.every=0 checkpoint.every=0 {overrides}"
        overrides += f" hydra/launcher=batched seed=range({seeds}) -m" * (seeds > 1)
        sys.argv = command(f"{folder}/run", *overrides.split())[1:]
        runpy.run_path(str(root / "train.py"), run_name="__main__")


def _turn(pipe: Any, steps: int) -> float:
    pipe.send(steps)
    return pipe.recv()


def trained_in_turns(
    makers: Mapping[str, Callable[[Any], None]], steps: int, turns: int
) -> tuple[Samples, dict[str, float]]:
    """Each one's steps a second, and the seconds of a first turn of twice the steps, which may compile."""
    context, pipes, first = multiprocessing.get_context("spawn"), {}, {}
    for label, maker in makers.items():
        pipes[label], other = context.Pipe()
        context.Process(target=maker, args=(other,), daemon=True).start()
        other.close()
        first[label] = 2 * steps / _turn(pipes[label], 2 * steps)
    samples = in_turns({label: partial(_turn, pipe, steps) for label, pipe in pipes.items()}, turns)
    for pipe in pipes.values():
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()
    return samples, first
