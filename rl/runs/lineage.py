"""`fork=RUN_DIR` before anything is built: the fork's config, the keys that must stay, and its record.

A fork's `provenance.json` has `forked_from`, whose fields docs/runs.md lists.
"""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from rl.config.keys import MOVABLE, NUMERICS, is_under, key_of
from rl.config.links import relinked
from rl.config.nodes import NAMED_SECTIONS, Config
from rl.core.errors import ConfigError
from rl.runs.past_run import PastRun

Origin = dict[str, Any]  # A run's `forked_from`.

OF_ENVS = ("env", "wrappers", "train_wrappers")
OF_AGENT = ("agent", "optimizer", "schedules")
_MAY_CHANGE = (
    *("seed", "total_steps", "precision", "clip_rewards", "team_reward", "buffer", "callbacks"),
    *("score", "eval", *OF_ENVS, *OF_AGENT, *NUMERICS, *MOVABLE),
)
_BUT = (
    *("agent._target_", "agent.actor_keys", "agent.critic_keys", "optimizer._target_"),
    *("buffer._target_", "buffer.capacity", "buffer.info_keys"),
)
INSTEAD = "Leave it out. To keep only the networks, start a new run with init_from=RUN_DIR."


def lineage(record: dict[str, Any]) -> list[Origin]:
    """The forks that led to the run, oldest first. Empty if it trained from scratch."""
    origin = record.get("forked_from")
    return [*origin["earlier"], origin] if origin else []


def parent_of(record: dict[str, Any]) -> PastRun:
    origin = record["forked_from"]
    found = Path(origin["path"], "provenance.json").exists() and PastRun(origin["path"])
    if not found or found.record["id"] != origin["id"]:
        raise ConfigError(f"The run is a fork, and its parent is no longer in {origin['path']}. Put it back.")
    return found


def begin_fork(parent: PastRun, folder: Path) -> None:
    """Turns `parent.record` into the record of its fork. The start adds the facts of the checkpoint."""
    if folder.resolve() == parent.path:
        raise ConfigError(f"A fork needs a folder of its own, and {folder} is its parent's. Choose another.")
    record = parent.record
    earlier = [{k: v for k, v in origin.items() if k != "earlier"} for origin in lineage(record)]
    origin = {"id": record["id"], "path": str(parent.path), "seed": int(parent.saved()["seed"])}
    record["forked_from"] = origin | {"keys": [], "earlier": earlier}


def forked_config(past: PastRun, composed: DictConfig, overrides: list[str]) -> Config:
    """The config of `past` with the overrides. `past.record` has the `forked_from` that they must suit."""
    record, typed = past.record, {*map(key_of, overrides)} - {"fork", "repeat"}
    config = past.overridden(composed, overrides, resuming=False, forking=True)
    for section in (*NAMED_SECTIONS, "schedules"):
        if isinstance(config[section], dict):
            config[section] = {name: node for name, node in config[section].items() if node is not None}
    record["templates"] = {key: text for key, text in past.templates().items() if not is_under(key, typed)}
    links = {key: text for key, text in (record["links"] or {}).items() if key not in record["templates"]}
    config = relinked(past.saved(), config, links)
    record["forked_from"]["keys"] = sorted({*record["forked_from"]["keys"], *typed})
    for key in parent_of(record).differences(config):
        _refuse_fixed(key, config)
    return config


def _refuse_fixed(key: str, config: Config) -> None:
    section, _, name = key.partition(".")
    if key.startswith("_"):
        raise ConfigError(f"The saved config holds the values that {key} gave. Change those keys instead.")
    if not is_under(key, _MAY_CHANGE) or key in _BUT:
        raise ConfigError(
            f"A fork cannot change {key}, since the checkpoint's networks, optimisers, buffer and envs have "
            f"the shape that the parent gave them. {INSTEAD}"
        )
    if key == "agent.rollout_steps" and config["policy_lag"]:
        raise ConfigError(
            f"A fork cannot change {key} with policy_lag=1, since the checkpoint holds a round. {INSTEAD}"
        )
    if section == "agent" and isinstance(config["schedules"], dict) and name in config["schedules"]:
        raise ConfigError(f"{key} has no effect, as schedules.{name} sets it. Add schedules.{name}=null.")
