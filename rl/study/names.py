"""The names that a report gives to envs and variants."""

import itertools
import logging
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rl.config.keys import is_under, key_of
from rl.study.groups import CODE, EXTENDED, FOLDER, FORKED_AT, LABEL, Group

log = logging.getLogger(__name__)

_ALWAYS_NAMED = (
    "buffer",
    "vec",
    "ranks",
    FORKED_AT,
)  # Any other key names only the variants that override it.
_THE_TASK = ("env.id", "env._target_", "env.kwargs", "env/")  # These keys define the task itself.


def name_groups(groups: list[Group], pooled: Sequence[str]) -> None:
    """Sets each group's `env` and `variant` to the choices and overrides that tell the groups apart.

    A `label` replaces the variant's name. If two groups would still share a name, the names also show the
    other traits that differ.
    """
    started = [group for group in groups if group.members]
    _number_versions(started)
    keys = list(dict.fromkeys([*_ALWAYS_NAMED, *(key_of(o) for group in groups for o in group.overrides)]))
    keys = [key for key in keys if not is_under(key, pooled)]
    # An object that `rl.fit` was given is named below, by its fingerprints.
    keys = [key for key in keys if not any(str(group.setting(key))[:1] == "<" for group in started)]
    of_env = [key for key in keys if key.startswith("env.")]
    for group in groups:
        choice = group.setting("env") or started[0].setting("env")
        peers = [peer for peer in groups if peer.setting("env") in (choice, None)]
        shown = [key for key in of_env if _varies(key, peers) and (key, choice) != ("env.id", "gym")]
        group.env = " ".join(
            [str(group.setting("env.id") if choice == "gym" else choice), *_settings(group, shown)]
        )
    for peers in _by(started, lambda group: group.env):
        of_task = [key for key in _differences(peers, pooled) if is_under(key, _THE_TASK)]
        if of_task:
            _explain(peers[0].env, of_task, of_task)
        for group, more in zip(peers, _telling_apart(peers, of_task), strict=True):
            group.env += more

    by_env = _by(groups, lambda group: group.env)
    varied = [key for key in keys if key not in (*of_env, "env", "agent", "experiment", LABEL)]
    varied = [key for key in varied if any(_varies(key, peers) for peers in by_env)]
    for peers in by_env:
        for group in peers:
            agent = group.setting("agent") or started[0].setting("agent")
            shown = [key for key in varied if key in (*_ALWAYS_NAMED, *map(key_of, group.overrides))]
            group.variant = " ".join([str(agent), *_settings(group, shown)])
        for namesakes in _by(peers, lambda group: group.variant):
            for group in namesakes if _varies("experiment", namesakes) else ():
                group.variant = " ".join([group.variant, *_settings(group, ["experiment"])])
    for group in groups if LABEL not in pooled else ():
        if label := group.setting(LABEL):
            group.variant = label if group.members else label.strip("'\"")  # From an override, as typed.
    for namesakes in _by(started, lambda group: group.variant):
        _rename(namesakes, pooled)


def _rename(namesakes: list[Group], pooled: Sequence[str]) -> None:
    """Tells apart groups of one name. A variant's settings may vary by env, but not its code or objects."""
    by_env = _by(namesakes, lambda group: group.env)
    keys = [key for peers in by_env for key in _differences(peers, pooled)]
    across = (key for key in _differences(namesakes, pooled) if key == CODE or "/" in key)
    by_env_too = ("env", "init_from", "agent.teacher", "dataset")
    keys = list(dict.fromkeys([*keys, *(key for key in across if not is_under(key, by_env_too))]))
    if not keys:
        return
    runs = [run for group in namesakes for run in group.members]
    modules = sorted(
        {name for group in namesakes for run in runs for name in run.other_code(group.members[0])}
    )
    reasons = {
        CODE: f"the code of {_some(modules)}",
        FOLDER: "something that they do not record",
        EXTENDED: "the total_steps that they had before a resume",
    }
    _explain(namesakes[0].variant, keys, [reasons.get(key, key) for key in keys])
    for group, more in zip(namesakes, _telling_apart(namesakes, keys), strict=True):
        group.variant += more
    for same in _by(namesakes, lambda group: f"{group.env} {group.variant}"):
        for number, group in enumerate(same if same[1:] else (), 1):  # Values that print alike, as 1 and "1".
            group.variant += f" ({number})"


def _explain(name: str, keys: list[str], reasons: list[str]) -> None:
    flags = shlex.join(word for key in keys for word in ("--pool", key))
    log.info(
        "The runs of %s have separate rows, as they differ in %s. To pool them: %s",
        name,
        _some(reasons),
        flags,
    )


def _number_versions(groups: list[Group]) -> None:
    """Numbers the versions of the code, starting from the oldest."""
    versions: list[list[Group]] = []
    for group in sorted(groups, key=lambda g: [start.get("started", "") for start in g.members[0].starts]):
        same = (known for known in versions if not any(CODE in group.differences(other) for other in known))
        if (version := next(same, None)) is None:
            versions.append(version := [])
        version.append(group)
        group.code = next(number for number, known in enumerate(versions, 1) if known is version)


def _by(groups: Iterable[Group], name: Callable[[Group], str]) -> list[list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[name(group)].append(group)
    return list(found.values())


def _differences(groups: list[Group], pooled: Sequence[str]) -> list[str]:
    keys = (key for one, other in itertools.combinations(groups, 2) for key in one.differences(other))
    return [key for key in dict.fromkeys(keys) if not is_under(key, pooled)]


def _telling_apart(groups: list[Group], keys: list[str]) -> list[str]:
    """A suffix for each group's name, from as few of `keys` as needed. Short values come before hashes."""
    values = {key: [group.setting(key) for group in groups] for key in keys}
    if folders := [folder for folder in values.get(FOLDER, ()) if folder]:
        top = os.path.commonpath([folder.parent for folder in folders])
        values[FOLDER] = [folder and Path(folder).relative_to(top).as_posix() for folder in values[FOLDER]]

    def effort(key: str) -> tuple[bool, int]:
        texts = list(map(str, values[key]))
        return any(text[:1] in "#<" for text in texts), len(key) + max(map(len, texts))

    names = [""] * len(groups)
    for key in sorted(keys, key=effort):
        longer = [
            name + f" {_setting(key, value)}" * (value is not None)
            for name, value in zip(names, values[key], strict=True)
        ]
        names = longer if len({*longer}) > len({*names}) else names
    return names


def _varies(key: str, groups: list[Group]) -> bool:
    """Whether `key` differs among the groups. An unstarted group counts only if it overrides `key`."""
    known = [g.setting(key) for g in groups if g.members or g.setting(key) is not None]
    return len(set(map(str, known))) > 1


def _settings(group: Group, keys: list[str]) -> list[str]:
    return [_setting(key, value) for key in keys if (value := group.setting(key)) is not None]


def _setting(key: str, value: object) -> str:
    short = isinstance(value, float) and float(f"{value:.4g}") == value
    return f"{key.rstrip('/')}={f'{value:.4g}' if short else value}".replace(" ", "")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
