"""Editions of the shipped presets, so that a sweep goes on with those that it began with.

To retune a released preset, copy it and those that inherit from it to `conf/GROUP/edition_N/`, where N is the
last released `EDITION`, and raise that.
"""

import json
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from rl.config.keys import key_of

EDITION = 3
PLAN = "sweep.json"


def edition_of(plan: dict[str, Any]) -> int:
    return int(plan.get("edition", 1))


def in_edition(edition: int, choices: Any, overrides: list[str]) -> list[str]:
    """`overrides`, with that edition's file in place of each of Hydra's `choices` that has changed since."""
    files, earlier = GlobalHydra.instance().config_loader().get_sources(), {}
    for group in ("tuned", "tuned_vec", "experiment", "buffer"):
        for number in reversed(range(edition, EDITION)):
            name = f"edition_{number}/{choices.get(group)}"
            if any(source.is_config(f"{group}/{name}") for source in files):
                earlier[group] = name
    return [*(o for o in overrides if key_of(o) not in earlier), *map("=".join, earlier.items())]


def as_the_sweep_began(composed: DictConfig, job: Any, overrides: list[str]) -> DictConfig:
    """The config of a sweep's job, given its `HydraConfig`, with the presets of the sweep's edition."""
    plan = Path(job.sweep.dir, PLAN)
    edition = edition_of(json.loads(plan.read_bytes())) if plan.exists() else EDITION
    if (earlier := in_edition(edition, job.runtime.choices, overrides)) == overrides:
        return composed
    paths = [override for override in job.overrides.hydra if key_of(override) == "hydra.searchpath"]
    return hydra.compose(job.job.config_name, [*paths, *earlier])
