"""Opening and writing Minari datasets, through Minari. Nothing is ever downloaded."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
from filelock import FileLock, Timeout
from gymnasium import Space

from rl.core.errors import ConfigError, ManyfoldError, needs_extra

with needs_extra("A dataset", "data"):
    import h5py  # noqa: F401  Minari imports these two only once it opens a file.
    import minari
    import PIL  # noqa: F401
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage.datasets_root_dir import get_dataset_path

_METADATA = "metadata.json"


class Dataset:
    """`name` is a dataset's folder, or the id of one under Minari's root folder."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, _data_folder(name)
        with self._reading():
            self.metadata: dict[str, Any] = MinariStorage.read_raw_metadata(self.path)
            self.env_spec: dict[str, Any] = json.loads(self.metadata.get("env_spec") or "{}")
            self._refuse_unknown_code()
            self._minari = minari.MinariDataset(self.path)
            self.steps, self.episodes = self._minari.total_steps, self._minari.total_episodes
        self.observation_space: Space[Any] = self._minari.observation_space
        self.action_space: Space[Any] = self._minari.action_space
        if not self.steps:
            raise self.error("has no steps. Record some episodes.")

    def error(self, sentence: str) -> ConfigError:
        return ConfigError(f"dataset={self.name} {sentence}")

    def __iter__(self) -> Iterator[minari.EpisodeData]:
        with self._reading():
            yield from self._minari.iterate_episodes()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Minari meets a damaged file with whatever its parsers raise."""
        try:
            yield
        except (ManyfoldError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            fix = "" if isinstance(error, ImportError) else " If it is damaged, copy or record it again."
            raise self.error(f"cannot be read by Minari ({type(error).__name__}: {cause}).{fix}") from None

    def _refuse_unknown_code(self) -> None:
        """For spaces that are not stated, Minari builds the env, by calling whatever the file names."""
        if {"observation_space", "action_space"} <= self.metadata.keys():
            return
        known = gymnasium.registry.get(self.env_spec.get("id", ""))
        is_known = known is not None and known.entry_point == self.env_spec.get("entry_point")
        if not is_known or self.env_spec.get("additional_wrappers"):
            raise self.error(
                "does not state its spaces, and finding them would run code that its files name. If you "
                "trust it, write it anew with minari.combine_datasets([minari.load_dataset(ID)], NEW_ID)."
            )


def _data_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.exists() and not folder.is_absolute():
        folder = get_dataset_path(name)
    for data in (folder / "data", folder):
        if (data / _METADATA).is_file():
            return data.resolve()
    if folder.exists():
        raise ConfigError(
            f"dataset={name} is no Minari dataset: it has no data/{_METADATA}. Give the folder that "
            "python -m rl.record or Minari has written."
        )
    raise ConfigError(
        f"dataset={name} is neither a folder nor the id of a dataset in {get_dataset_path()}. If it has "
        "moved, give dataset=NEW_DIR. Nothing is downloaded: for a public one, first run: "
        f"minari download {name}"
    )


def write_dataset(
    folder: Path,
    spaces: tuple[Space[Any], Space[Any]],
    env_spec: Any,
    episodes: Iterable[dict[str, Any]],
    metadata: dict[str, Any],
) -> None:
    """`folder` appears only when it is whole. Each episode has the fields of Minari's `EpisodeBuffer`.

    Images are stored as they are. Minari's default, JPEG, would give the agent other pixels than the env.
    """
    refuse_existing(folder)
    for key in (key for space in spaces for key in _keys(space)):
        if not isinstance(key, str) or "/" in key:
            raise ConfigError(
                f"Minari cannot read back a Dict space's key {key!r}. Train with a wrapper that makes each "
                "key a string without a slash."
            )
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with FileLock(partial / "lock", timeout=0):
            try:
                shutil.rmtree(unfinished := partial / "dataset", ignore_errors=True)  # Of a killed command.
                unfinished.mkdir()
                storage = MinariStorage.new(unfinished / "data", *spaces, env_spec, jpeg_encoding=False)
                storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
                # Minari opens no dataset without these two, so they come last.
                identity = {"dataset_id": _id_of(folder), "minari_version": minari.__version__}
                storage.update_metadata(metadata | identity)
                refuse_existing(folder)
                if folder.exists():
                    folder.rmdir()
                unfinished.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except Timeout:
        raise ConfigError(f"Another command is recording into {folder}. Choose another --output.") from None
    except OSError as error:
        raise ManyfoldError(f"Cannot write {folder}: {error.strerror or error}.") from None


def _keys(space: Space[Any]) -> Iterator[Any]:
    if isinstance(space, gymnasium.spaces.Dict):
        yield from space
        space = gymnasium.spaces.Tuple(space.values())
    for part in space if isinstance(space, gymnasium.spaces.Tuple) else ():
        yield from _keys(part)


def refuse_existing(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and a dataset is never written over. Choose another --output.")


def _id_of(folder: Path) -> str:
    """Minari's ids are a folder's name that ends in a version."""
    name = re.sub(r"[^-\w]", "_", folder.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
