"""A sweep's folder, and running jobs in it through any of Hydra's launchers."""

import contextlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from omegaconf import OmegaConf

from rl.cli.launch import quoted
from rl.cli.past_run import PastRun, is_free, resolved
from rl.cli.secrets import scrubbed_text
from rl.cli.swept import STOP_FILE, SWEEPER
from rl.core import ranks
from rl.core.errors import ConfigError, ManyfoldError
from rl.core.process import STOP_SIGNALS
from rl.core.resources import PARALLEL_JOBS, usable_cores
from rl.runtime.files import write_error, write_text
from rl.runtime.run_folder import read_summary

log = logging.getLogger(__name__)

PLAN, PLAN_FORMAT = "sweep.json", 1


class Outcome(NamedTuple):
    folder: Path
    overrides: list[str]
    score: float | None  # None unless it finished.
    problem: str | None


class Plan(NamedTuple):
    """sweep.json, from which a report knows of the jobs that left no run."""

    jobs: dict[str, list[str]]  # Each job's overrides, by its subfolder.
    errors: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Plan":
        try:
            plan = json.loads(path.read_bytes())
            if plan["format"] > PLAN_FORMAT:
                raise ConfigError(
                    f"{path} has format {plan['format']}, from a later release. Upgrade Manyfold."
                )
            return cls(plan["jobs"], plan["errors"])
        except FileNotFoundError:
            return cls({}, {})
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} is damaged ({error}). Restore it, or use another folder.") from None

    def write(self, path: Path) -> None:
        write_text(path, json.dumps({"format": PLAN_FORMAT, **self._asdict()}, indent=1) + "\n")


class Sweep:
    def __init__(self, context: Any, task: Any, config: Any) -> None:
        if ranks.count() > 1:
            raise ConfigError("A sweep cannot run under torchrun. Start one torchrun for each run.")
        self._context, self._config = context, config
        self._launcher: Any = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=config
        )
        self.path = Path(config.hydra.sweep.dir).resolve()
        self._signal: int | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder, and turns a stop signal into a request that all jobs meet."""
        with contextlib.ExitStack() as cleanup:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise ConfigError(f"Another sweep is live in {self.path}. Wait for it, or stop it.") from None
            except OSError as error:
                raise write_error(self.path, error) from error
            self._plan = Plan.read(self.path / PLAN)
            (self.path / STOP_FILE).unlink(missing_ok=True)
            if "submitit" not in type(self._launcher).__module__:  # Its jobs go on without this process.
                for number in STOP_SIGNALS:
                    cleanup.callback(signal.signal, number, signal.signal(number, self._stop))
            for name in (PARALLEL_JOBS, SWEEPER):
                cleanup.callback(os.environ.pop, name, None)
            yield

    def _stop(self, number: int, frame: object = None) -> None:
        if self._signal is not None and number == signal.SIGINT:
            os._exit(128 + number)  # The jobs see that this process has gone.
        self._signal = self._signal or number
        (self.path / STOP_FILE).touch()

    def composed(self, overrides: Sequence[str]) -> Any:
        """A job's config. It raises where the overrides are bad."""
        return self._context.config_loader.load_sweep_config(self._config, list(overrides))

    def run(
        self, jobs: Sequence[list[str]], names: Sequence[str] | None = None, batch: int | None = None
    ) -> list[Outcome]:
        """Skips the finished jobs and resumes the others. Exits if it is asked to stop.

        `names` are the jobs' subfolders. Without them a job keeps the number that it first had here.
        The launcher gets `batch` jobs at a time.
        """
        configs = [self.composed(overrides) for overrides in jobs]
        names = self._planned(jobs, configs, names)
        problems: dict[str, str] = {}
        waiting = {
            name: overrides
            for name, overrides, config in zip(names, jobs, configs, strict=True)
            if not self._is_finished(name, config)
        }
        if skipped := len(set(names)) - len(waiting):
            log.info("Skipping %d finished job%s.", skipped, "s" * (skipped > 1))
        while waiting and self._signal is None:
            now = {name: waiting.pop(name) for name in list(waiting)[:batch]}
            waiting = self._launch(now, problems) | waiting
        if self._signal is not None:
            log.info("The sweep was interrupted. To go on, repeat it with hydra.sweep.dir=%s", self.path)
            sys.exit(128 + self._signal)
        self._plan.errors.update({name: scrubbed_text(problem) for name, problem in problems.items()})
        self._plan.write(self.path / PLAN)
        return [self._outcome(name, job, problems.get(name)) for name, job in zip(names, jobs, strict=True)]

    def _planned(
        self, jobs: Sequence[list[str]], configs: list[Any], names: Sequence[str] | None
    ) -> list[str]:
        varied = set.union(*map(set, jobs)) - set.intersection(*map(set, jobs))

        def identity(overrides: list[str]) -> tuple[str, ...]:
            """A setting that changes no result tells jobs apart only if the sweep varies it."""
            return tuple(sorted(o.lstrip("+") for o in overrides if not is_free(o) or o in varied))

        plan, chosen = self._plan.jobs, []
        known = {identity(overrides): name for name, overrides in plan.items()}
        public = [[scrubbed_text(override) for override in overrides] for overrides in jobs]
        for place, overrides in enumerate(public):
            hydra = configs[place].hydra
            hydra.job.num = hydra.job.id = len(plan)
            name = names[place] if names else known.get(identity(overrides), str(hydra.sweep.subdir))
            if identity(plan.get(name, overrides)) != identity(overrides):
                raise ConfigError(
                    f"Two jobs would share the folder {self.path / name}. Choose a hydra.sweep.subdir that "
                    "tells them apart, or another hydra.sweep.dir."
                )
            plan[name], known[identity(overrides)] = overrides, name
            chosen.append(name)
            self._plan.errors.pop(name, None)
        self._plan.write(self.path / PLAN)
        return chosen

    def _is_finished(self, name: str, config: Any) -> bool:
        if read_summary(self.path / name).get("status") != "finished":
            return False
        task = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
        return not PastRun(self.path / name).differences(resolved(task))

    def _launch(self, jobs: dict[str, list[str]], problems: dict[str, str]) -> dict[str, list[str]]:
        """Notes why jobs failed. Returns those that are still to run."""
        os.environ.update({SWEEPER: str(os.getpid()), PARALLEL_JOBS: str(self._at_a_time(len(jobs)))})
        folder = f"hydra.sweep.dir={quoted(str(self.path))}"
        batch = [
            [*overrides, folder, f"hydra.sweep.subdir={quoted(name)}"] for name, overrides in jobs.items()
        ]
        try:
            results = self._launcher.launch(batch, initial_job_idx=0)
        except SystemExit as stopped:  # A job in this process took the signal.
            if not isinstance(stopped.code, int) or stopped.code <= 128:
                raise
            self._stop(stopped.code - 128)
            return {}
        except Exception as error:
            if type(error).__name__ == "TerminatedWorkerError":
                return self._after_a_death(jobs, problems)
            if type(error).__module__.startswith("submitit"):
                log.warning("submitit stopped waiting: %s", str(error).strip().splitlines()[0])
                return {}
            if self._signal is None:
                raise
            return {}
        for name, result in zip(jobs, results, strict=True):
            if result.status is JobStatus.FAILED:
                cause = result._return_value
                problems[name] = str(cause) if isinstance(cause, ManyfoldError) else _traced(cause)
        return {}

    def _after_a_death(self, jobs: dict[str, list[str]], problems: dict[str, str]) -> dict[str, list[str]]:
        """When one of joblib's processes dies, it kills the others. Each suspect is then tried alone."""
        if len(jobs) == 1:
            problems[next(iter(jobs))] = "Its process died; the machine may be out of memory."
            return {}
        statuses = {name: read_summary(self.path / name).get("status") for name in jobs}
        open_jobs = [name for name in jobs if statuses[name] not in ("finished", "failed")]
        suspects = [name for name in open_jobs if statuses[name] == "running"] or open_jobs[:1]
        for name in suspects:
            if self._signal is None:
                self._launch({name: jobs[name]}, problems)
        return {name: jobs[name] for name in open_jobs if name not in suspects}

    def _at_a_time(self, jobs: int) -> int:
        """On this machine. Slurm gives each job cores of its own."""
        kind = type(self._launcher).__name__
        if kind == "JoblibLauncher":
            wanted = int(self._config.hydra.launcher.n_jobs)
            return max(min(wanted if wanted > 0 else usable_cores() + 1 + wanted, jobs), 1)
        return jobs if kind == "LocalLauncher" else 1

    def _outcome(self, name: str, overrides: list[str], problem: str | None) -> Outcome:
        summary = read_summary(self.path / name)
        if problem is None and summary.get("status") == "finished":
            return Outcome(self.path / name, overrides, summary["eval_return"], None)
        problem = problem or summary.get("error") or f"Its status is {summary.get('status', 'not started')}."
        return Outcome(self.path / name, overrides, None, scrubbed_text(problem))


def _traced(error: BaseException) -> str:
    """One line, and then the traceback if it has survived the way from the job's process."""
    return "\n".join([repr(error), *(line.rstrip() for line in traceback.format_tb(error.__traceback__))])
