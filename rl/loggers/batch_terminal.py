"""A batch's progress at the terminal: its members' env steps together, and their mean returns."""

from contextlib import redirect_stderr, redirect_stdout
from statistics import fmean

from rl.loggers.terminal import Terminal
from rl.system.batch import Batch


class BatchTerminal:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.members: list[MemberTerminal] = []
        self._terminal: Terminal | None = None
        self._evaluations = 0

    def show(self) -> None:
        with redirect_stdout(self._batch.stdout), redirect_stderr(self._batch.stderr):
            self._show()

    def _show(self) -> None:
        """An evaluation is shown once every member that still trains has made it."""
        steps = sum(min(member.steps, member.total) for member in self.members)
        if self._terminal is None:
            self._terminal = Terminal(sum(member.total for member in self.members))
            self._terminal.begin(steps)
        self._terminal.advance(steps)
        count = min((member.evaluations for member in self.members if member.is_open), default=0)
        name = "eval/return" if count > self._evaluations else "train/return"
        self._evaluations = max(count, self._evaluations)
        if returns := [member.returns[name] for member in self.members if name in member.returns]:
            self._terminal.log({"env_steps": steps, "train/episodes": 1, name: fmean(returns)})

    def close(self) -> None:
        if self._terminal is not None:
            self._terminal.close()


class MemberTerminal:
    """Stands in for a run's `Terminal`."""

    def __init__(self, batch: BatchTerminal, total_steps: int) -> None:
        self._batch, self.total = batch, total_steps
        self.steps = self.evaluations = 0
        self.returns: dict[str, float] = {}
        self.is_open = True

    def begin(self, env_steps: int) -> None:
        self.steps = env_steps
        self._batch.members.append(self)

    def advance(self, env_steps: int) -> None:
        self.steps = env_steps

    def log(self, row: dict[str, float]) -> None:
        self.returns |= {name: row[name] for name in ("train/return", "eval/return") if name in row}
        self.evaluations += "eval/return" in row
        # Summing over the members at each one's every row would grow with the square of their number.
        if "eval/return" in row or self is next((m for m in self._batch.members if m.is_open), None):
            self._batch.show() if self.returns else None

    def close(self) -> None:
        self.is_open = False
