"""A sweep's folder, and running jobs in it through any of Hydra's launchers."""

import contextlib
import functools
import io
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
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from rl.config.defaults import settle_networks
from rl.config.errors import explained
from rl.config.keys import key_of
from rl.config.nodes import add_import_paths
from rl.config.overrides import quoted
from rl.config.secrets import scrubbed_text
from rl.core.errors import ConfigError, ManyfoldError, TrainingError
from rl.runs.folder import read_summary
from rl.runs.past_run import PastRun, resolved
from rl.runs.siblings import with_sweep_settings
from rl.runs.sweep_plan import PLAN, Plan
from rl.study.own_process import Task
from rl.system import ranks
from rl.system.files import write_error
from rl.system.resources import PARALLEL_JOBS, usable_cores
from rl.system.signals import STOP_SIGNALS
from rl.system.sweep_stop import StopFile, become_worker

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    folder: Path
    overrides: list[str]
    score: float | None  # None unless the job finished, and was evaluated.
    problem: str | None


class Sweep:
    def __init__(self, context: Any, task: Any, config: Any) -> None:
        if ranks.count() > 1:
            raise ConfigError("A sweep cannot run under torchrun. Start one torchrun for each run.")
        self._context, self._config = context, config
        self.path = Path(config.hydra.sweep.dir).resolve()
        plugins: Any = Plugins.instance()
        self._launcher = plugins.instantiate_launcher(
            hydra_context=context, task_function=Task(task, self.path), config=config
        )
        self._stop, self._signalled = StopFile(self.path), False
        self._warn_once = functools.cache(log.warning)
        self.is_batched = type(self._launcher).__name__ == "Batched"
        if type(self._launcher).__name__ == "JoblibLauncher":
            self._launcher.joblib |= {"initializer": become_worker, "initargs": (os.getpid(),)}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder, and passes a stop signal on to all jobs through the stop file."""
        with contextlib.ExitStack() as cleanup:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise ConfigError(f"Another sweep is live in {self.path}. Wait for it, or stop it.") from None
            except OSError as error:
                raise write_error(self.path, error) from error
            self._plan = Plan.read(self.path / PLAN)
            self._stop.clear()
            if "submitit" not in type(self._launcher).__module__:  # Slurm jobs outlive this process.
                for number in STOP_SIGNALS:
                    cleanup.callback(signal.signal, number, signal.signal(number, self._handle))
            cleanup.callback(os.environ.pop, PARALLEL_JOBS, None)
            cleanup.callback(self._stop.clear)
            yield

    def _handle(self, number: int, frame: object) -> None:
        if self._signalled and number == signal.SIGINT:
            os._exit(128 + number)  # The jobs see that this process has gone.
        self._signalled = True
        self._stop.write(number)

    def composed(self, overrides: Sequence[str]) -> Any:
        """A job's config from today's files. Bad overrides raise a `ConfigError`."""
        try:
            return self._context.config_loader.load_sweep_config(self._config, list(overrides))
        except HydraException as error:
            raise ConfigError(explained(error, overrides)) from None

    def run(
        self, jobs: Sequence[list[str]], names: Sequence[str] | None = None, batch: int | None = None
    ) -> list[Outcome]:
        """Skips the finished jobs, and starts or resumes the others. Exits after a stop signal.

        `names` are the jobs' subfolders. Without `names`, each job keeps the number that it first got in this
        sweep. The launcher gets `batch` jobs at a time.
        """
        if "submitit" in type(self._launcher).__module__:
            for override in (o for job in jobs for o in job if _holds_a_credential(o)):
                raise ConfigError(
                    f"{key_of(override)} holds a credential, which submitit would save in its folder. Put it "
                    f"in an environment variable, and write {key_of(override)}='${{oc.env:NAME}}'."
                )
        # Find bad overrides before any job starts. Composing is slow, so each variant is tried with one seed.
        variants = [tuple(o for o in job if key_of(o) != "seed") for job in jobs]
        examples = {key: self.composed(job) for key, job in dict(zip(variants, jobs, strict=True)).items()}

        def subfolder(place: int, number: int) -> str:
            if names:
                return names[place]
            as_written: Any = OmegaConf.to_container(examples[variants[place]].hydra.sweep)
            if as_written["subdir"] == "${hydra.job.num}":
                return str(number)
            hydra = self.composed(jobs[place]).hydra
            hydra.job.num = hydra.job.id = number
            return str(hydra.sweep.subdir)

        names = self._plan.added(jobs, subfolder, reuse=not names)
        self._plan.write(self.path / PLAN)
        self._ends: dict[str, Any] = {}  # A job's summary, or why it failed.
        waiting = {
            name: job for name, job in zip(names, jobs, strict=True) if not self._is_finished(name, job)
        }
        if skipped := len(set(names)) - len(waiting):
            log.info("Skipping %d finished job%s.", skipped, "s" * (skipped > 1))
        while waiting and not self._stop.signal():
            now = {name: waiting.pop(name) for name in list(waiting)[:batch]}
            waiting = self._launch(now) | waiting
        if number := self._stop.signal():
            log.info("The sweep was interrupted. To go on, repeat it with hydra.sweep.dir=%s", self.path)
            sys.exit(128 + number)
        outcomes = [self._outcome(name, job) for name, job in zip(names, jobs, strict=True)]
        self._plan.errors.update({n: o.problem for n, o in zip(names, outcomes, strict=True) if o.problem})
        self._plan.write(self.path / PLAN)
        return outcomes

    def _is_finished(self, name: str, overrides: list[str]) -> bool:
        if read_summary(self.path / name).get("status") != "finished":
            return False
        config = self.composed(overrides)
        config.hydra.sweep.dir, config.hydra.mode = str(self.path), RunMode.MULTIRUN
        try:
            add_import_paths((past := PastRun(self.path / name)).record["import_paths"])
            settle_networks(config, config.hydra.runtime.choices, overrides)
            task = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
            task = with_sweep_settings(task, config.hydra, past.path, {"choices": {}}, self._warn_once)
            return not past.differences(resolved(task))
        except InterpolationResolutionError:  # As for ${hydra:job.num}. The job then checks its own config.
            return False

    def _launch(self, jobs: dict[str, list[str]]) -> dict[str, list[str]]:
        """Runs the jobs, and returns the ones that must be launched again."""
        os.environ[PARALLEL_JOBS] = str(self._at_a_time(len(jobs)))
        folder = f"hydra.sweep.dir={quoted(str(self.path))}"
        batch = [[*job, folder, f"hydra.sweep.subdir={quoted(name)}"] for name, job in jobs.items()]
        try:
            results = self._launcher.launch(batch, initial_job_idx=0)
        except (Exception, SystemExit) as error:
            if self._stop.signal():
                return {}
            if type(error).__name__ == "TerminatedWorkerError":
                return self._after_a_death(jobs)
            if not (results := _all_slurm_results(error)):
                raise
        for name, result in zip(jobs, results, strict=True):
            self._ends[name] = returned(result)
        return {}

    def _after_a_death(self, jobs: dict[str, list[str]]) -> dict[str, list[str]]:
        """When one of joblib's processes dies, joblib kills the others. Running jobs are retried alone."""
        if len(jobs) == 1:
            self._ends[next(iter(jobs))] = TrainingError(
                "Its process died; the machine may be out of memory."
            )
            return {}
        statuses = {name: read_summary(self.path / name).get("status") for name in jobs}
        open_jobs = [name for name in jobs if statuses[name] not in ("finished", "failed")]
        suspects = [name for name in open_jobs if statuses[name] == "running"] or open_jobs[:1]
        for name in suspects:
            self._launch({name: jobs[name]})
        return {name: jobs[name] for name in open_jobs if name not in suspects}

    def _at_a_time(self, jobs: int) -> int:
        """How many jobs share this machine's cores. Slurm gives each job separate cores."""
        kind = type(self._launcher).__name__
        if kind == "JoblibLauncher":
            wanted = int(self._config.hydra.launcher.n_jobs)
            return max(min(wanted if wanted > 0 else usable_cores() + 1 + wanted, jobs), 1)
        return jobs if kind == "LocalLauncher" else 1

    def _outcome(self, name: str, overrides: list[str]) -> Outcome:
        end = self._ends.get(name) or read_summary(self.path / name)
        if isinstance(end, BaseException):
            problem = str(end) if isinstance(end, ManyfoldError) else _traced(end)
        elif end.get("status") == "finished":
            return Outcome(self.path / name, overrides, end["score"], None)
        else:
            problem = end.get("error") or f"Its status is {end.get('status', 'not started')}."
        return Outcome(self.path / name, overrides, None, scrubbed_text(problem))


def _holds_a_credential(override: str) -> bool:
    return scrubbed_text(override) != override and "oc.env" not in override


def returned(result: Any) -> Any:
    """A job's summary, or why it failed. `result` is Hydra's `JobReturn`, or already one of those."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Hydra would print the overrides, credentials too.
            return result if isinstance(result, (BaseException, dict)) else result.return_value
    except (Exception, SystemExit) as error:
        return error


def _all_slurm_results(error: BaseException) -> list[Any]:
    """Every job's result, after the submitit launcher has raised at the first job that died.

    Only the launcher's stack frame still refers to the other jobs.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if "submitit" in frame.f_globals["__name__"] and (jobs := frame.f_locals.get("jobs")):
            deaths = [job.exception() for job in jobs]
            return [
                TrainingError(f"Its job ended early; see {job.paths.stderr}") if death else job.results()[0]
                for job, death in zip(jobs, deaths, strict=True)
            ]
    return []


def _traced(error: BaseException) -> str:
    """The error's repr, followed by its traceback if that survived the transfer from the job's process."""
    return "\n".join([repr(error), *(line.rstrip() for line in traceback.format_tb(error.__traceback__))])
