"""Opening a run from Hydra's config: checking the config, locking the folder, and handling signals."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rl.config.errors import plain_errors
from rl.config.given import Given, fingerprinted, with_objects
from rl.config.limits import refuse_large_sizes
from rl.config.nodes import Config, refuse_unknown_keys
from rl.config.overrides import refuse_other_modes_keys
from rl.core import checks
from rl.core.errors import TrainingError
from rl.core.settings import Settings
from rl.runs.folder import RunFolder, with_paths_moved
from rl.runs.lineage import lineage
from rl.runs.past_run import hydra_keys
from rl.runs.request import Request
from rl.system import ranks
from rl.system.batch import current_member
from rl.system.display import draw_offscreen
from rl.system.messages import outlive_the_readers, show_messages
from rl.system.signals import Interrupted, MemberStop, Stalled, StopRequest
from rl.system.sweep_stop import in_sweep
from rl.system.tracebacks import forget_locals
from rl.training.run_choice import choose_run, hydra_overrides, named_after_its_source, resumes_in_a_copy

if TYPE_CHECKING:  # It imports torch, which waits until the config has been checked.
    from rl.training.run import Run


@contextlib.contextmanager
def open_run(composed: DictConfig, given: Given | None = None) -> Iterator["Run"]:
    """Runs the checks that need no torch first. Whatever the run opens is closed, however it ends.

    `given` has the objects passed to `rl.fit`. It is None for a command, which has the process to itself.
    """
    show_messages()
    hydra, command = HydraConfig.get(), given is None
    written: Any = OmegaConf.to_container(hydra.overrides.task)  # Interpolations stay unresolved.
    path, overrides = Path(hydra.runtime.output_dir), list(written)
    with contextlib.ExitStack() as cleanup:
        if not command or hydra.mode == RunMode.MULTIRUN:  # The process outlives this run.
            cleanup.push(_give_memory_back)
        cleanup.callback(_remove_if_empty, path)  # Hydra has made the folder; bad input must leave none.
        if command:
            outlive_the_readers()
        # In a sweep an error must stay an exception, which Hydra holds until the other jobs have run.
        if command and hydra.mode != RunMode.MULTIRUN:
            cleanup.enter_context(plain_errors())
        cleanup.callback(os.chdir, Path.cwd())
        path = named_after_its_source(composed, hydra, path)
        cleanup.callback(_remove_if_empty, path)
        if ranks.count() > 1:
            path = _join_ranks(path, checks.positive("rank_timeout", composed["rank_timeout"]), cleanup)
        refuse_other_modes_keys(hydra_overrides(hydra), hydra.mode == RunMode.MULTIRUN)
        config, record, resumed = choose_run(composed, hydra, path, overrides, given or {})
        copied = resumed is not None and resumed != path.resolve() and resumes_in_a_copy(hydra, overrides)
        if resumed is None:
            record.pop("copied_from", None)
            record |= {"id": uuid.uuid4().hex[:12], "starts": [], "ranks": ranks.count()}
        elif copied:
            record |= {"id": uuid.uuid4().hex[:12], "copied_from": {"id": record["id"], "path": str(resumed)}}
        elif resumed != path.resolve():
            _remove_if_empty(path)
            path = resumed
        if "copied_from" in record:
            _follow_the_copy(config, record, path.resolve())
        refuse_unknown_keys(config)
        with_objects(config, given or {})  # Refuses objects that a stored run did not have.
        settings = Settings.of(config)
        if forks := lineage(record):
            settings = dataclasses.replace(settings, first_seed=forks[0]["seed"])
        if settings.eval.video:
            draw_offscreen()
        refuse_large_sizes(config, resumed is not None)
        stop = _stop_request(hydra, command, cleanup)
        if resumed is not None and copied and not ranks.rank():
            with contextlib.closing(RunFolder(path, resuming=False)) as empty:
                empty.copy_run(resumed, record)
        files = cleanup.enter_context(contextlib.closing(_locked_folder(path, resumed is not None)))

        if command:
            _import_and_freeze()
        from rl.training.run import Run

        resuming = resumed is not None
        continued = resumed or (Path(forks[-1]["path"]) if forks else None)
        objects = cleanup.enter_context(fingerprinted(given, config, resumed or path.resolve(), continued))
        request = Request(config, settings, files, record, overrides, resuming, given or {}, objects)
        try:
            with stop.watching():  # A stop signal must also end a run whose envs hang as they are built.
                yield Run(request, stop, cleanup)
        except Stalled:
            raise Interrupted(128 + (stop.signal or 0)) from None
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
                raise
            raise TrainingError(
                "The machine is out of memory. Lower vec.num_envs, agent.rollout_steps, the batch's size, "
                "buffer.capacity or the network's size."
            ) from None


def _follow_the_copy(config: Config, record: dict[str, Any], folder: Path) -> None:
    """Moves the paths that `${hydra:...}` made in the first folder to the copy's."""
    for *sections, name in (key.split(".") for key in hydra_keys(record)):
        node = functools.reduce(lambda node, section: node.get(section) or {}, sections, config)
        if name in node:
            node[name] = with_paths_moved(node[name], Path(record["copied_from"]["path"]), folder)


def _stop_request(hydra: Any, command: bool, cleanup: contextlib.ExitStack) -> StopRequest:
    if member := current_member.get():
        return MemberStop(member.batch.stop)
    stop = StopRequest(in_own_process=command)
    cleanup.callback(stop.pass_on)
    cleanup.callback(stop.close)
    if hydra.mode == RunMode.MULTIRUN and "submitit" not in hydra.launcher["_target_"]:
        cleanup.enter_context(in_sweep(Path(hydra.sweep.dir), stop))
    return stop


def _give_memory_back(kind: object, error: BaseException | None, traceback: object) -> None:
    """A run's parts form reference cycles, and the garbage collector does not notice how large they are."""
    if error is not None:
        forget_locals(error)
    if not current_member.get():  # A batch collects once, at its end.
        gc.collect()


@functools.cache
def _import_and_freeze() -> None:
    """Hides torch from the garbage collector, which would spend 0.3 s on it now and 0.4 s at the exit.

    It runs only once, or a sweep would keep its earlier jobs' garbage.
    """
    gc.disable()
    try:
        importlib.import_module("rl.training.run")
    finally:
        gc.freeze()
        gc.enable()


def _join_ranks(path: Path, timeout: float, cleanup: contextlib.ExitStack) -> Path:
    """Joins the other ranks, and returns rank 0's folder. Each rank's Hydra has named one by its clock."""
    from rl.system import distributed

    cleanup.enter_context(distributed.process_group(timeout))
    if (shared := Path(distributed.broadcast(str(path)))) != path:
        _remove_if_empty(path)
    return shared


def _locked_folder(path: Path, resuming: bool) -> RunFolder:
    """Rank 0 locks the run folder. Each other rank waits for that, and then locks a folder inside it."""
    if ranks.count() == 1:
        return RunFolder(path, resuming)
    from rl.system import distributed

    folder = None if ranks.rank() else RunFolder(path, resuming)
    distributed.all_reduce_max(0)  # A barrier.
    return folder or RunFolder(path / "ranks" / str(ranks.rank()), resuming)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not folder.samefile(Path.cwd()):
            folder.rmdir()
