"""Composing a config outside `hydra.main`."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra

from rl.config.files import install_reader
from rl.config.keys import key_of
from rl.config.nodes import PRESET_GROUPS
from rl.config.overrides import quoted

install_reader()  # On import, so that the processes that a launcher starts also get the reader.


@contextlib.contextmanager
def initialized(config_dir: Path) -> Iterator[None]:
    """Initialises Hydra on Manyfold's configs, even inside another Hydra application."""
    before = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(config_dir), job_name="train", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = before


def search_path(folders: Sequence[Path]) -> list[str]:
    """The override that does what `--config-dir` does."""
    paths = ",".join(quoted(f"file://{folder}") for folder in folders)
    return [f"hydra.searchpath=[{paths}]"] if folders else []


def missing_presets(overrides: Sequence[str]) -> list[str]:
    """The overrides that name a preset which has no file. Presets are optional, so Hydra skips those."""
    loader = GlobalHydra.instance().config_loader()
    paths = [override for override in overrides if key_of(override) == "hydra.searchpath"][:1]
    missing = []
    for override in (o for o in overrides if key_of(o) in PRESET_GROUPS and not o.startswith("~")):
        group, name = key_of(override), override.partition("=")[2].strip("'\"")
        if name not in ("none", "null"):
            folder, _, file = f"{group}/{name}".removesuffix(".yaml").rpartition("/")
            if file not in loader.get_group_options(folder, config_name="config", overrides=paths):
                missing.append(override)
    return missing
