"""From Hydra's config to a run: which one it is, and its folder and signals."""

import contextlib
import functools
import gc
import json
import logging
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rl.config.agent_files import refuse_others_settings
from rl.config.defaults import keep_bound_keys, settle_networks, with_stagger_settled
from rl.config.errors import plain_errors
from rl.config.given import Given, fingerprinted, with_objects
from rl.config.keys import key_of
from rl.config.limits import refuse_large_sizes
from rl.config.links import links_of
from rl.config.nodes import CHOICES, Config, add_import_paths, refuse_unknown_keys, unwrapped
from rl.config.overrides import refuse_other_modes_keys
from rl.core import checks
from rl.core.errors import ConfigError, TrainingError
from rl.core.settings import Settings
from rl.runs.folder import RunFolder
from rl.runs.past_run import PastRun, resolved, templates
from rl.runs.request import Request
from rl.runs.siblings import with_sweep_settings
from rl.runs.sweep_plan import PLAN
from rl.system import ranks
from rl.system.display import draw_offscreen
from rl.system.messages import outlive_the_readers, show_messages
from rl.system.signals import Interrupted, Stalled, StopRequest
from rl.system.sweep_stop import in_sweep
from rl.system.tracebacks import forget_locals

if TYPE_CHECKING:
    from rl.training.run import Run

log = logging.getLogger(__name__)

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


@contextlib.contextmanager
def open_run(composed: DictConfig, given: Given | None = None) -> Iterator["Run"]:
    """Checks all that needs no torch first. Whatever the run opens is closed, however it ends.

    `given` is what `rl.fit` was given. Without it this is a command, which has its process to itself.
    """
    show_messages()
    hydra, command = HydraConfig.get(), given is None
    written: Any = OmegaConf.to_container(hydra.overrides.task)  # With their interpolations.
    path, overrides = Path(hydra.runtime.output_dir), list(written)
    with contextlib.ExitStack() as cleanup:
        if not command or hydra.mode == RunMode.MULTIRUN:  # The process goes on to other work.
            cleanup.push(_give_memory_back)
        cleanup.callback(_remove_if_empty, path)  # Hydra has made it, and bad input should leave nothing.
        if command:
            outlive_the_readers()
        # In a sweep an error must stay an exception, which Hydra holds until the other jobs have run.
        if command and hydra.mode != RunMode.MULTIRUN:
            cleanup.enter_context(plain_errors())
        cleanup.callback(os.chdir, Path.cwd())
        if ranks.count() > 1:
            path = _joined(path, checks.positive("rank_timeout", composed["rank_timeout"]), cleanup)
        refuse_other_modes_keys(_hydras_overrides(hydra), hydra.mode == RunMode.MULTIRUN)
        config, record, resumed = _chosen_run(composed, hydra, path, overrides, given or {})
        copied = resumed is not None and resumed != path.resolve() and _names_a_folder(hydra, overrides)
        if resumed is None:
            record.pop("copied_from", None)
            record |= {"id": uuid.uuid4().hex[:12], "starts": [], "ranks": ranks.count()}
        elif copied:
            record |= {"id": uuid.uuid4().hex[:12], "copied_from": {"id": record["id"], "path": str(resumed)}}
        elif resumed != path.resolve():
            _remove_if_empty(path)
            path = resumed
        refuse_unknown_keys(config)
        with_objects(config, given or {})  # It refuses those that a saved run did not have.
        settings = Settings.of(config)
        if settings.eval.video:
            draw_offscreen()
        refuse_large_sizes(config, resumed is not None)
        stop = StopRequest(in_own_process=command)
        cleanup.callback(stop.pass_on)
        cleanup.callback(stop.close)
        if hydra.mode == RunMode.MULTIRUN and "submitit" not in hydra.launcher["_target_"]:
            cleanup.enter_context(in_sweep(Path(hydra.sweep.dir), stop))
        if resumed is not None and copied and not ranks.rank():
            with contextlib.closing(RunFolder(path, resuming=False)) as empty:
                empty.copy_run(resumed, record)
        files = cleanup.enter_context(contextlib.closing(_own_folder(path, resumed is not None)))

        from rl.training.run import Run

        if command:
            _freeze_imports()
        resuming = resumed is not None
        objects = cleanup.enter_context(
            fingerprinted(given or {}, config, resumed or path.resolve(), resuming)
        )
        request = Request(config, settings, files, record, overrides, resuming, given or {}, objects)
        try:
            with stop.watching():  # Until the run has begun: building its envs may never end.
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


def _give_memory_back(kind: object, error: BaseException | None, traceback: object) -> None:
    """The parts refer to each other, so only the garbage collector frees them, and it counts no bytes."""
    if error is not None:
        forget_locals(error)
    gc.collect()


@functools.cache
def _freeze_imports() -> None:
    """Hides what exists now from the garbage collector, which would spend 0.4 s on torch at the exit.

    Only once, or a sweep would keep its earlier jobs' garbage.
    """
    gc.freeze()


def _chosen_run(
    composed: DictConfig, hydra: Any, path: Path, overrides: list[str], given: Given
) -> tuple[Config, dict[str, Any], Path | None]:
    """Its config, its record, and the folder of the run that it continues, if any."""
    resume, repeat = composed.get("resume"), composed.get("repeat")
    if resume and repeat:
        raise ConfigError("resume continues a run and repeat starts it anew. Give only one.")
    # A sweep that is run again, or a job that a scheduler has started again, finds its own run.
    again = hydra.mode == RunMode.MULTIRUN or any(
        os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS
    )
    again = again and (path / "config.yaml").exists()
    if resume or repeat:
        past = PastRun(str(resume or repeat))
        if resume and again and PastRun(path).record.get("copied_from", {}).get("id") == past.record["id"]:
            past = PastRun(path)
        config, record = past.overridden(composed, overrides, bool(resume)), past.record
        _check_ranks(past, refuse=bool(resume))
        if repeat and config["init_from"] and "init_from" in map(key_of, overrides):
            config["init_from"] = str(Path(str(config["init_from"])).expanduser().absolute())
        past.enter(_config_dirs(hydra))
        if resume:
            return config, record, past.path
        record["inherited"] = past.overrides()
    else:
        record = _new_record(hydra, given)
        add_import_paths(record["import_paths"])
        typed = [*overrides, *_hydras_overrides(hydra)]
        settle_networks(composed, hydra.runtime.choices, typed, given.get("net"))
        for group in {"env", "agent", "net"} & given.keys():
            keep_bound_keys(composed[group], group, given[group], overrides)
        composed = with_sweep_settings(composed, hydra, path, record, log.warning)
        config, record["templates"] = resolved(composed), templates(composed)
        record["links"] = links_of(composed)
    if not again:
        if not repeat:
            _refuse_hidden_files(hydra)
            target = given.get("agent") or OmegaConf.select(composed, "agent._target_")
            refuse_others_settings(target, hydra.runtime, [*overrides, *_hydras_overrides(hydra)])
        return with_stagger_settled(config, overrides, given), record, None
    past = PastRun(path)
    if past.differences(config) and (keys := past.differences(with_stagger_settled(config, (), given))):
        raise ConfigError(
            f"{path} holds a run with another {keys[0]}. Continue that run with resume={path}, "
            "or give these settings another folder."
        )
    _check_ranks(past, refuse=True)
    return past.overridden(composed, list(filter(past.may_change, overrides)), True), past.record, past.path


def _hydras_overrides(hydra: Any) -> list[str]:
    written: Any = OmegaConf.to_container(hydra.overrides.hydra)
    return list(written)


def _names_a_folder(hydra: Any, overrides: list[str]) -> bool:
    """Whether a resume is to go on in the folder that Hydra gives it, and not in the run's own."""
    keys = [key_of(override) for override in _hydras_overrides(hydra)]
    if hydra.mode != RunMode.MULTIRUN:
        return "hydra.run.dir" in keys
    # The sweeper names the folder once itself. Jobs that continue the same run need a copy each.
    plan, own = Path(hydra.sweep.dir, PLAN), [o for o in overrides if key_of(o) == "resume"]
    jobs = json.loads(plan.read_bytes())["jobs"].values() if plan.exists() else ()
    return keys.count("hydra.sweep.dir") > 1 or sum({*own} <= {*job} for job in jobs) > 1


def _refuse_hidden_files(hydra: Any) -> None:
    """Hydra prefers a shipped file to the user's of the same name, in silence."""
    for group, name in hydra.runtime.choices.items():
        files = [Path(source.path, group, f"{name}.yaml") for source in hydra.runtime.config_sources]
        found = [file for file in files if file.is_absolute() and file.is_file()]
        if hidden := [file for file in found[1:] if file.read_bytes() != found[0].read_bytes()]:
            fix = "Put its settings in an experiment file" if group.startswith("tuned") else "Rename it"
            raise ConfigError(f"{hidden[0]} would be ignored, since {found[0]} has its name. {fix}.")


def _check_ranks(past: PastRun, refuse: bool) -> None:
    if (before := past.record["ranks"]) != ranks.count():
        message = f"The run in {past.path} had {before} rank(s), and this start has {ranks.count()}."
        if refuse:
            raise ConfigError(f"{message} Resume it with as many as before.")
        log.warning("%s Its results will differ.", message)


def _joined(path: Path, timeout: float, cleanup: contextlib.ExitStack) -> Path:
    """Rank 0's folder: each rank's Hydra has made one, named after its own clock."""
    from rl.system import distributed

    cleanup.enter_context(distributed.process_group(timeout))
    if (shared := Path(distributed.broadcast(str(path)))) != path:
        _remove_if_empty(path)
    return shared


def _own_folder(path: Path, resuming: bool) -> RunFolder:
    """Rank 0 has the run folder, and each other rank a folder inside it, once rank 0 has found it free."""
    if ranks.count() == 1:
        return RunFolder(path, resuming)
    from rl.system import distributed

    folder = None if ranks.rank() else RunFolder(path, resuming)
    distributed.all_reduce_max(0)
    return folder or RunFolder(path / "ranks" / str(ranks.rank()), resuming)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not folder.samefile(Path.cwd()):
            folder.rmdir()


def _config_dirs(hydra: Any) -> list[str]:
    sources = (source for source in hydra.runtime.config_sources if source.schema == "file")
    return [source.path for source in sources if "command-line" in source.provider]


def _new_record(hydra: Any, given: Given) -> dict[str, Any]:
    choices = {group: hydra.runtime.choices.get(group) for group in CHOICES if group != "sweep"}
    return {
        "choices": choices
        | {key: getattr(unwrapped(own), "__name__", "own") for key, own in given.items() if key in choices},
        "working_directory": str(Path.cwd()),
        "import_paths": [*_config_dirs(hydra), str(Path.cwd())],
    }
