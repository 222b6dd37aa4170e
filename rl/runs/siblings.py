"""A sweep that is continued or grown takes its settings from its own folder.

Presets get retuned, and a sweep's jobs must stay comparable. So each job is compared with its closest
sibling: a stored job with the same group choices, which is the job itself if it has started before. Where
today's shipped files differ from the sibling's saved config, the saved value wins. The command line and the
user's own config files always apply.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rl.config import files
from rl.config.composing import missing_presets
from rl.config.defaults import with_stagger_settled
from rl.config.keys import essentials, is_free, key_of
from rl.config.nodes import CHOICES, NAMED_SECTIONS, PRESET_GROUPS, SAVED_RUN, Config, leaves
from rl.config.overrides import unescaped
from rl.config.secrets import scrubbed_text
from rl.core.errors import ConfigError
from rl.runs.migrations import with_added_keys
from rl.runs.past_run import PastRun, resolved
from rl.runs.sweep_plan import PLAN, Plan

# These keys change no result, but they decide what a report shows.
_REPORTED = ("preset", "log.every", "log.info", "log.info_sum", "eval.every", "label")


def with_sweep_settings(
    composed: DictConfig, hydra: Any, folder: Path, record: dict[str, Any], warn: Callable[[str], object]
) -> DictConfig:
    """The config of the run in `folder`. Outside a sweep, or without a sibling, it is `composed` itself.

    `hydra` is the run's `HydraConfig`. `record` is its new provenance, which gets the sibling's group choices
    and the keys that the user's files set.
    """
    overrides = _as_written(hydra.overrides.task)
    sibling = None
    if hydra.mode == RunMode.MULTIRUN:
        record["users_keys"] = sorted({*_users_keys(hydra)})
        sibling = _closest_sibling(hydra, folder, overrides, record["users_keys"])
    if sibling is None:
        if missing := missing_presets(overrides + _as_written(hydra.overrides.hydra)):
            raise ConfigError(
                f"There is no preset {missing[0]}. Name a file in conf/{key_of(missing[0])}/, or none for no "
                "preset. To train with the settings of a stored run, use repeat=RUN_DIR."
            )
        return composed

    today: Any = OmegaConf.to_container(composed)
    typed = {*map(key_of, overrides), *map(key_of, sibling.overrides())} - {*CHOICES}
    users = {*record["users_keys"], *sibling.record.get("users_keys", ())} - {*CHOICES}
    changed = _changed_keys(today, sibling, typed, users)
    # Where the user's file names another class, the saved arguments of the old class do not apply.
    users |= {key.removesuffix("._target_") for key in users.intersection(changed)}
    edited = [key for key in changed if _touches(key, users) and not _touches(key, typed)]
    if edited and sibling.path != folder.resolve():  # A job that has started before is refused instead.
        warn(
            f"Your config files have changed since the job in {sibling.path} began. New jobs take the new "
            f"{', '.join(edited)}, and a report gives them rows of their own."
        )
    # A section's own name stands for the order of its nodes, which an override of one node does not set.
    kept = [key for key in changed if not _touches(key, users if key in NAMED_SECTIONS else users | typed)]
    if not kept:
        return composed
    warn(
        f"The config files have changed since this sweep began. It keeps its saved {', '.join(kept)}. "
        "To train with today's values, use another hydra.sweep.dir."
    )
    record["choices"] |= sibling.record["choices"] | {"logger": hydra.runtime.choices.get("logger")}
    return OmegaConf.create(_with_saved(today, _saved_config(sibling, kept), kept))


def _as_written(overrides: Any) -> list[str]:
    written: Any = OmegaConf.to_container(overrides)  # Interpolations stay unresolved.
    return list(written)


def _users_keys(hydra: Any) -> Iterator[str]:
    """The keys that the user's config files set for this job, and the groups that those files choose."""
    sources = [source for source in hydra.runtime.config_sources if source.schema == "file"]
    if all(source.provider == "main" for source in sources):
        return
    overrides = _as_written(hydra.overrides.hydra) + _as_written(hydra.overrides.task)
    loader = GlobalHydra.instance().config_loader()
    for entry in loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults:
        name = f"{entry.config_path}".removesuffix(".yaml") + ".yaml"
        source = next((source for source in sources if Path(source.path, name).is_file()), None)
        if source is None or source.provider == "main":
            continue
        content: Any = OmegaConf.to_container(files.load_choice(Path(source.path, name))[0])
        for choice in content.pop("defaults", ()) if isinstance(content, dict) else ():
            groups = choice if isinstance(choice, dict) else ()
            yield from {group.split()[-1].lstrip("/") for group in groups} & {*CHOICES}
        yield from leaves({entry.package: content} if entry.package else content)


def _closest_sibling(hydra: Any, folder: Path, overrides: list[str], users_keys: list[str]) -> PastRun | None:
    """The stored job with the same group choices whose overrides differ least from `overrides`."""
    sweep, choices = Path(hydra.sweep.dir).resolve(), hydra.runtime.choices
    mine = _by_key(map(scrubbed_text, overrides))
    if {*SAVED_RUN} & mine.keys():  # The run that they name decides the settings.
        return None
    jobs = {sweep / name: _by_key(job) for name, job in Plan.read(sweep / PLAN).jobs.items()}
    if (folder / "config.yaml").exists():
        jobs = {folder: mine}

    def distance(path: Path) -> tuple[int, int]:
        """A key that only the sibling overrides counts most, since the override hides the file's value."""
        return len(jobs[path].keys() - mine.keys()), len(mine.items() - jobs[path].items())

    def has_same_choices(past: PastRun, theirs: dict[str, str]) -> bool:
        stored = past.record["choices"]
        chosen_by_user = {*users_keys, *past.record.get("users_keys", ())} & {*CHOICES} & stored.keys()
        for key in chosen_by_user | {key for key, _ in mine.items() ^ theirs.items()}:
            if key in stored and stored[key] == choices.get(key):
                continue  # Naming a group's default is the same choice as leaving the group out.
            if key in (*choices, *PRESET_GROUPS, *SAVED_RUN) or key.endswith("._target_"):
                return False
        return True

    closest = None
    for path in sorted(jobs, key=distance):
        if (path / "config.yaml").exists() and has_same_choices(past := PastRun(path), jobs[path]):
            if _by_key(past.overrides()).keys() <= jobs[path].keys():
                return past
            closest = closest or past  # A later resume overrode more keys, such as total_steps.
    return closest


def _by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {key_of(o): unescaped(o).partition("=")[2] for o in overrides if not is_free(o)}


def _changed_keys(today: Config, sibling: PastRun, typed: set[str], users: set[str]) -> list[str]:
    """The keys whose values differ from the sibling's, except interpolations that merely follow them."""
    saved = leaves(sibling.saved())

    def differences(config: Config) -> list[str]:
        plain = resolved(OmegaConf.create(config))
        if "vec.stagger" in (keys := sibling.differences(plain)):
            keys = sibling.differences(with_stagger_settled(plain, (), {}))
        now = leaves(plain)
        return keys + [key for key in _REPORTED if key in saved and saved[key] != now.get(key)]

    # Set the keys back in three stages: plain and typed values, the user's interpolations, and all others.
    # An interpolation that still differs in its stage has itself been edited.
    interpolated = {key for key, value in leaves(today).items() if "${" in str(value)}
    changed: list[str] = []
    for later in ({key for key in interpolated if not _touches(key, typed)}, interpolated - users, set()):
        keys = differences(_with_saved(today, _saved_config(sibling, changed), changed))
        changed += [key for key in keys if key not in changed and not _touches(key, later)]
        if {*keys} <= {*changed}:
            break
    return changed


def _saved_config(sibling: PastRun, keys: list[str]) -> Config:
    """The sibling's saved config. Each of `keys` gets back its interpolation or its implicit value."""
    saved = essentials(sibling.saved())
    values = {key: value for key, value in with_added_keys(saved).items() if key not in saved}
    values |= (sibling.record["links"] or {}) | sibling.templates()
    config = OmegaConf.create(sibling.saved())
    for key in values.keys() & keys:
        OmegaConf.update(config, key, values[key], merge=False)
    plain: Any = OmegaConf.to_container(config)
    return dict(plain)


def _with_saved(today: Config, saved: Config, keys: list[str], prefix: str = "") -> Config:
    """`today`, with `keys` as `saved` has them. A key that `saved` lacks is removed."""
    merged: Config = {}
    for name in saved | today if prefix[:-1] in keys else today | saved:
        key, new, old = f"{prefix}{name}", today.get(name), saved.get(name, {})
        if not any(f"{other}.".startswith(f"{key}.") for other in keys):
            merged |= {name: new} if name in today else {}
        elif isinstance(new, dict) and isinstance(old, dict):
            section = _with_saved(new, old, keys, f"{key}.")
            merged |= {name: section} if section or name in saved else {}
        elif name in saved:
            merged[name] = old
    return merged


def _touches(key: str, others: Iterable[str]) -> bool:
    """Whether `key` is one of `others`, lies inside one, or contains one."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)
