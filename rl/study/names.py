"""The names that a report gives to envs and variants."""

from collections import defaultdict

from rl.config.keys import differing_keys, key_of
from rl.core.errors import ConfigError
from rl.study.groups import Group, Run

_ALWAYS_NAMED = ("buffer", "vec", "ranks")  # Other keys name only the variants that override them.


def name_groups(groups: list[Group]) -> None:
    """An env's and a variant's names hold what was chosen or overridden, as far as it tells groups apart."""
    started = [group for group in groups if group.example]
    keys = list(dict.fromkeys([*_ALWAYS_NAMED, *(key_of(o) for group in groups for o in group.overrides)]))
    of_env = [key for key in keys if key.startswith("env.")]
    for group in groups:
        choice = group.setting("env") or started[0].setting("env")
        peers = [peer for peer in groups if peer.setting("env") in (choice, None)]
        own = [key for key in of_env if _varies(key, peers) and (key, choice) != ("env.id", "gym")]
        group.env = " ".join(
            [str(group.setting("env.id") if choice == "gym" else choice), *_settings(group, own)]
        )
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    varied = [key for key in keys if key not in (*of_env, "env", "agent", "experiment")]
    varied = [key for key in varied if any(_varies(key, peers) for peers in by_env.values())]
    for peers in by_env.values():
        for group in peers:
            agent = group.setting("agent") or started[0].setting("agent")
            own = [key for key in varied if key in (*_ALWAYS_NAMED, *map(key_of, group.overrides))]
            group.variant = " ".join([str(agent), *_settings(group, own)])
        names = [group.variant for group in peers]
        for group in peers:
            if names.count(group.variant) > 1 and (experiment := group.setting("experiment")):
                group.variant += f" experiment={experiment}"
        _refuse_namesakes(peers)


def _varies(key: str, groups: list[Group]) -> bool:
    """A job that never started has only the text of its overrides."""
    known = [g.setting(key) for g in groups if g.example or g.setting(key) is not None]
    return len(set(map(str, known))) > 1


def _settings(group: Group, keys: list[str]) -> list[str]:
    values = {key: group.setting(key) for key in keys}
    shown = {
        k: f"{v:.4g}" if isinstance(v, float) and float(f"{v:.4g}") == v else v for k, v in values.items()
    }
    return [f"{key}={value}".replace(" ", "") for key, value in shown.items() if value is not None]


def _refuse_namesakes(groups: list[Group]) -> None:
    seen: dict[str, Run] = {}
    for group in groups:
        if group.example and (first := seen.setdefault(group.variant, group.example)) is not group.example:
            key = differing_keys(first.config, group.example.config)[0]
            raise ConfigError(
                f"{first.path} and {group.example.path} were started alike, but their configs differ: "
                f"{key} is {first.config.get(key)} and {group.example.config.get(key)}. A preset may have "
                "changed between them. They cannot be averaged; report them separately."
            )
