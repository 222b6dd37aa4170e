"""Which run a command asks for: a new one, a repeat, a fork, or the continuation of a stored one."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from rl.config.agent_files import refuse_others_settings
from rl.config.defaults import keep_bound_keys, settle_networks, with_stagger_settled
from rl.config.given import Given
from rl.config.keys import key_of
from rl.config.links import links_of
from rl.config.nodes import CHOICES, SAVED_RUN, Config, add_import_paths, unwrapped
from rl.core.errors import ConfigError
from rl.runs.lineage import begin_fork, forked_config
from rl.runs.past_run import PastRun, resolved, templates
from rl.runs.siblings import with_sweep_settings
from rl.runs.sweep_plan import PLAN, Plan
from rl.system import ranks

log = logging.getLogger(__name__)

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


class Choice(NamedTuple):
    config: Config
    record: dict[str, Any]  # The content of provenance.json.
    resumed: Path | None  # The folder of the run that is continued.


def choose_run(composed: DictConfig, hydra: Any, path: Path, overrides: list[str], given: Given) -> Choice:
    """`path` is the folder that Hydra has named for this job."""
    resume, repeat, fork = map(composed.get, SAVED_RUN)
    if sum(map(bool, (resume, repeat, fork))) > 1:
        raise ConfigError(
            "resume continues a run, repeat starts it anew, and fork branches off from it. Give only one."
        )
    # A sweep that is run again, or a job that a scheduler has restarted, continues the run in its folder.
    restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    again = (restarted or hydra.mode == RunMode.MULTIRUN) and (path / "config.yaml").exists()
    if resume or repeat or fork:
        past = PastRun(str(resume or repeat or fork))
        if fork:
            begin_fork(past, path)
        if resume and again and PastRun(path).record.get("copied_from", {}).get("id") == past.record["id"]:
            past = PastRun(path)  # An earlier start of this job has made the copy.
        record = past.record
        if forking := not resume and "forked_from" in record:  # To repeat a fork is to fork again.
            config = forked_config(past, composed, overrides)
        else:
            config = past.overridden(composed, overrides, bool(resume))
        _check_ranks(past, refuse=bool(resume) or forking)
        if repeat and config["init_from"] and "init_from" in map(key_of, overrides):
            config["init_from"] = str(Path(str(config["init_from"])).expanduser().absolute())
        if "dataset" in map(key_of, overrides) and Path(str(config["dataset"])).exists():
            config["dataset"] = str(Path(str(config["dataset"])).absolute())
        past.enter(_config_dirs(hydra))
        if resume:
            return Choice(config, record, past.path)
        record["inherited"] = past.overrides()
    else:
        record, typed = _new_record(hydra, given), [*overrides, *hydra_overrides(hydra)]
        add_import_paths(record["import_paths"])
        settle_networks(composed, hydra.runtime.choices, typed, given.get("net"))
        for group in {"env", "agent", "net"} & given.keys():
            keep_bound_keys(composed[group], group, given[group], overrides)
        composed = with_sweep_settings(composed, hydra, path, record, log.warning)
        config, record["templates"] = resolved(composed), templates(composed)
        record["links"] = links_of(composed)
        if not again:
            _refuse_hidden_files(hydra)
            target = given.get("agent") or OmegaConf.select(composed, "agent._target_")
            refuse_others_settings(target, hydra.runtime, typed)
    if not again:
        return Choice(with_stagger_settled(config, overrides, given), record, None)

    past = PastRun(path)
    if past.differences(config) and (keys := past.differences(with_stagger_settled(config, (), given))):
        raise ConfigError(
            f"{path} holds a run with another {keys[0]}. Continue that run with resume={path}, "
            "or give these settings another folder."
        )
    if past.record.get("forked_from", {}).get("id") != record.get("forked_from", {}).get("id"):
        raise ConfigError(
            f"{path} holds a run with another parent. Continue that run with resume={path}, "
            "or give this one another folder."
        )
    _check_ranks(past, refuse=True)
    config = past.overridden(composed, list(filter(past.may_change, overrides)), resuming=True)
    return Choice(config, past.record, past.path)


def named_after_its_source(composed: DictConfig, hydra: Any, path: Path) -> Path:
    """Hydra names a new folder after the default env and agent, which a fork or a repeat may not have."""
    source, ending = composed.get("fork") or composed.get("repeat"), "_{env}_{agent}".format_map
    if not source or hydra.mode == RunMode.MULTIRUN or "hydra.run.dir" in map(key_of, hydra_overrides(hydra)):
        return path
    start = path.name.removesuffix(ending(hydra.runtime.choices))
    if start != path.name:
        path = path.with_name(start + ending(PastRun(str(source)).record["choices"]).replace("/", "_"))
        with read_write(hydra.runtime):
            hydra.runtime.output_dir = str(path)
    return path


def hydra_overrides(hydra: Any) -> list[str]:
    """The overrides of Hydra's own keys, such as `hydra.run.dir`."""
    written: Any = OmegaConf.to_container(hydra.overrides.hydra)
    return list(written)


def resumes_in_a_copy(hydra: Any, overrides: list[str]) -> bool:
    """Whether the user has named a folder for a resume, so that the stored run is left alone."""
    keys = [key_of(override) for override in hydra_overrides(hydra)]
    if hydra.mode != RunMode.MULTIRUN:
        return "hydra.run.dir" in keys
    # The sweeper names the folder once itself. Jobs that continue the same run need a copy each.
    resume = {override for override in overrides if key_of(override) == "resume"}
    jobs = Plan.read(Path(hydra.sweep.dir, PLAN)).jobs.values()
    return keys.count("hydra.sweep.dir") > 1 or sum(resume <= {*job} for job in jobs) > 1


def _refuse_hidden_files(hydra: Any) -> None:
    """Hydra silently prefers a shipped config file to a user's file of the same name."""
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


def _config_dirs(hydra: Any) -> list[str]:
    sources = (source for source in hydra.runtime.config_sources if source.schema == "file")
    return [source.path for source in sources if "command-line" in source.provider]


def _new_record(hydra: Any, given: Given) -> dict[str, Any]:
    choices = {group: hydra.runtime.choices.get(group) for group in CHOICES if group != "sweep"}
    return {
        "choices": choices
        | {key: getattr(unwrapped(each), "__name__", "own") for key, each in given.items() if key in choices},
        "working_directory": str(Path.cwd()),
        "import_paths": [*_config_dirs(hydra), str(Path.cwd())],
    }
