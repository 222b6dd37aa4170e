"""Which of a sweep's jobs train together, and `batches.json`, which keeps each job's slot."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl.core.errors import ConfigError
from rl.system.files import write_text

_FILE, _FORMAT = "batches.json", 1
# Whatever they hold changes no shape.
_FREE = re.compile(r"seed|label|total_steps|preset|(log|checkpoint|eval|schedules|callbacks)\..*")
# Nor do these whole numbers. Any other may be a size.
_COUNTS = re.compile(r"agent\.(?!rollout_steps).*_(period|every|delay|starts|steps|from)")


class Planned(NamedTuple):
    jobs: list[str]  # By their subfolders.
    slots: list[str] | None  # The batch in which they began, if they have.


def _values(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict) and node:
        for name, value in node.items():
            yield from _values(value, f"{key}.{name}" if key else str(name))
    elif node != {} and not _FREE.fullmatch(key):
        yield key, node


def groups(configs: Mapping[str, dict[str, Any]]) -> list[list[str]]:
    """The jobs that differ only in their seeds, and in numbers that change no shape."""
    values = {job: dict(_values(config)) for job, config in configs.items()}
    real = {key for own in values.values() for key, value in own.items() if type(value) is float}
    found: dict[str, list[str]] = {}
    for job, own in values.items():
        form = {
            key: "a number"
            if type(value) in (int, float) and (key in real or _COUNTS.fullmatch(key))
            else value
            for key, value in own.items()
        }
        found.setdefault(repr(sorted(form.items())), []).append(job)
    return list(found.values())


class BatchPlan:
    """On a GPU, rounding can depend on a batch's size and a member's slot. So a resumed job keeps both."""

    def __init__(self, sweep_dir: Path) -> None:
        self._path = sweep_dir / _FILE
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] > _FORMAT:
                raise ConfigError(f"{self._path} is from a later release. Upgrade Manyfold.")
            self._batches: list[list[str]] = [list(map(str, batch)) for batch in stored["batches"]]
        except FileNotFoundError:
            self._batches = []
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ConfigError(f"{self._path} is damaged ({error}). Restore it, or delete it.") from None

    def split(self, group: list[str], size: int | None) -> list[Planned]:
        """A job's latest batch counts, unless it is larger than `size`."""
        latest = {job: batch for batch in self._batches for job in batch}
        found: dict[int, Planned] = {}
        for job in group:
            slots = latest.get(job)
            slots = slots if slots and len(slots) <= (size or len(slots)) else None
            found.setdefault(id(slots), Planned([], slots)).jobs.append(job)
        return list(found.values())

    def add(self, jobs: list[str]) -> None:
        self._batches.append(jobs)
        write_text(self._path, json.dumps({"format": _FORMAT, "batches": self._batches}) + "\n")
