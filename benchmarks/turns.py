"""Trainings that each live in a process of their own, and go on for a turn at a time."""

import contextlib
import dataclasses
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import ROOT, Samples, command, in_turns


class Profiled(int):
    """The steps of a turn that is answered with the device's `Activity`, and not with a speed."""


class _Turns:
    """Where the runs of one process meet between turns. It answers with their total steps a second."""

    order = 99  # As a meeting of a batch, it is held after all others.

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._began = pipe, 0.0
        self._profile: Any = None

    def hold(self, steps: dict[Any, int]) -> dict[Any, int]:
        """From each run's steps in the last turn, to those in the next."""
        import torch  # Here, so that a peer's process need not load it.

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self._began:
            done, seconds = sum(steps.values()), time.perf_counter() - self._began
            self._pipe.send(self._profile.stop(done) if self._profile else done / seconds)
        total, self._profile = self._pipe.recv(), None
        if isinstance(total, Profiled):
            self._profile = import_module("benchmarks.device_profile").DeviceProfile()
        self._began = time.perf_counter()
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


class ContenderError(Exception):
    """A training has failed, died or hung."""


class Contender:
    """A process that calls `maker(pipe)`, which answers each number of steps with its steps a second."""

    def __init__(self, maker: Callable[[Any], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other = context.Pipe()
        self._process = context.Process(target=_reporting, args=(maker, other), daemon=True)
        self._process.start()
        other.close()

    def begin(self, steps: int) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` gives the cause.
            self._pipe.send(steps)

    def answer(self, timeout: float | None = None) -> Any:
        if not self._pipe.poll(timeout):
            self._kill()
            raise ContenderError(f"It gave no answer in {timeout} s.")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ContenderError("Its process has died.") from None
        if isinstance(answer, ContenderError):
            raise answer
        return answer

    def ask(self, steps: int, timeout: float | None = None) -> Any:
        self.begin(steps)
        return self.answer(timeout)

    def close(self) -> None:
        self.begin(0)
        self._process.join(60)
        self._kill()

    def _kill(self) -> None:
        """With its children, or a peer would go on using the machine."""
        if self._process.is_alive():
            for process in (*psutil.Process(self._process.pid).children(recursive=True), self._process):
                process.kill()


def _reporting(maker: Callable[[Any], None], pipe: Any) -> None:
    try:
        maker(pipe)
    except (Exception, SystemExit) as error:
        pipe.send(ContenderError(str(error) if isinstance(error, SystemExit) else traceback.format_exc()))


def trained_in_turns(
    makers: Mapping[str, Callable[[Any], None]], steps: int, turns: int
) -> tuple[Samples, dict[str, float]]:
    """Each one's steps a second, and the seconds of a first turn of twice the steps, which may compile."""
    contenders, first = {}, {}
    for label, maker in makers.items():
        contenders[label] = Contender(maker)
        first[label] = 2 * steps / contenders[label].ask(2 * steps)
    samples = in_turns({label: partial(each.ask, steps) for label, each in contenders.items()}, turns)
    for each in contenders.values():
        each.close()
    return samples, first
