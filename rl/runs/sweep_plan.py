"""`sweep.json`: each job's overrides and subfolder. A report reads it to list the jobs that left no run."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rl.config.keys import is_free
from rl.config.secrets import scrubbed_text
from rl.core.errors import ConfigError
from rl.system.files import write_text

PLAN = "sweep.json"
PLAN_FORMAT = 1


class Plan(NamedTuple):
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

    def added(
        self, jobs: Sequence[list[str]], subfolder: Callable[[int, int], str], reuse: bool
    ) -> list[str]:
        """Records the jobs, and returns their subfolders.

        With `reuse`, a job that is already planned keeps its subfolder. Any other job gets
        `subfolder(its index in jobs, the number of planned jobs)`.
        """
        public = [[scrubbed_text(override) for override in overrides] for overrides in jobs]
        if len(set(map(tuple, public))) < len(set(map(tuple, jobs))):
            raise ConfigError("The sweep varies a key that is named like a credential. Rename it.")
        varied = set.union(*map(set, public)) - set.intersection(*map(set, public))

        def identity(overrides: list[str]) -> tuple[str, ...]:
            """A setting that changes no result tells jobs apart only if the sweep varies it."""
            return tuple(sorted(o.lstrip("+") for o in overrides if not is_free(o) or o in varied))

        known, names = {identity(overrides): name for name, overrides in self.jobs.items() if reuse}, []
        for place, overrides in enumerate(public):
            name = known.get(identity(overrides)) or subfolder(place, len(self.jobs))
            if identity(self.jobs.get(name, overrides)) != identity(overrides):
                raise ConfigError(
                    f"Two jobs would share the folder {name}. Choose a hydra.sweep.subdir that tells them "
                    "apart, or another hydra.sweep.dir."
                )
            self.jobs[name] = overrides
            self.errors.pop(name, None)
            names.append(name)
        return names
