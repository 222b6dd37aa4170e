"""Observations by role: which entries of a Dict observation the actor sees, and which the critic sees.

A key names an entry, and `arm.joints` an entry of a nested Dict. A role without keys sees every entry.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces

from rl.core.errors import ConfigError
from rl.core.layout import Leaf
from rl.core.spaces import MASK
from rl.core.spec import ROLES, EnvSpec

Keys = Sequence[str] | None
Path = tuple[Any, ...]


def with_agents_roles(spec: EnvSpec, actor_keys: Keys, critic_keys: Keys) -> EnvSpec:
    """The spec that an agent builds its networks for. Where it has no keys, the env's role stays."""
    chosen = []
    for role, own in zip(ROLES, (actor_keys, critic_keys), strict=True):
        chosen.append(getattr(spec, role) if own is None else own)
        if chosen[-1] is not None:
            _check(spec, chosen[-1], f"The env's {role}" if own is None else f"agent.{role}")
    return spec.with_roles(*chosen)


def seen_fields(spec: EnvSpec, keys: Keys, state: bool = False) -> dict[str, Leaf]:
    """The fields of these entries, in the order of the keys. An env's own global `state` has no roles."""
    fields = spec.state_fields if state else spec.observation_fields
    if keys is None or (state and not spec.joins_observations):
        return fields
    paths = _slots_entries(spec)
    starts = ["".join(f"[{part!r}]" for part in paths[key]) for key in keys]
    return {name: leaf for start in starts for name, leaf in fields.items() if leaf.path.startswith(start)}


def roles_differ(spec: EnvSpec) -> bool:
    return list(seen_fields(spec, spec.actor_keys)) != list(seen_fields(spec, spec.critic_keys))


def with_only(spec: EnvSpec, keys: Keys) -> EnvSpec:
    """The spec as a policy that reads these `keys` needs it: without the observation's other entries."""
    spec = spec.with_roles(keys, None)
    if keys is None:
        return spec
    if spec.team is None:
        return replace(spec, observation_space=_only(spec.observation_space, keys))
    each = tuple(_only(space, keys) for space in spec.team.observation_spaces)
    team = replace(spec.team, observation_spaces=each)
    return replace(spec, observation_space=team.layout.space, team=team)


def picked(observation: Any, space: Space[Any]) -> Any:
    """The observation with only the space's entries. One that lacks an entry is returned as it is."""
    if isinstance(observation, Mapping) and isinstance(space, spaces.Dict) and observation.keys() >= {*space}:
        return {key: picked(observation[key], part) for key, part in space.items()}
    return observation


def _only(space: Space[Any], keys: Sequence[str], prefix: str = "") -> Space[Any]:
    if not isinstance(space, spaces.Dict):
        return space
    parts = []
    for key, part in space.items():
        if (name := f"{prefix}{key}") in keys:
            parts.append((key, part))
        elif isinstance(part, spaces.Dict) and (inner := _only(part, keys, f"{name}.")) != spaces.Dict():
            parts.append((key, inner))
    return spaces.Dict(parts)


def _entries(space: Space[Any], path: Path = (), prefix: str = "") -> Iterator[tuple[str, Path]]:
    for key, part in space.items() if isinstance(space, spaces.Dict) else ():
        yield f"{prefix}{key}", (*path, key)
        yield from _entries(part, (*path, key), f"{prefix}{key}.")


def _slots_entries(spec: EnvSpec) -> dict[str, Path]:
    """Each key's path. A team with masks has the agent's own entries under `observation`."""
    space: Any = spec.observation_space
    if spec.team is None or not spec.team.masked:
        return dict(_entries(space))
    own = dict(_entries(space["observation"], ("observation",)))
    return own and own | {MASK: (MASK,)}


def _check(spec: EnvSpec, keys: Any, name: str) -> None:
    paths = _slots_entries(spec)
    if not paths:
        each = "every agent's observation, with the same keys" if spec.team else "the observation"
        raise ConfigError(
            f"{name} picks entries of a Dict, and the env shows {spec.observation_space}. Make {each} a "
            "Dict, or leave the key out."
        )
    known = f"The observation has {', '.join(paths)}."
    if not isinstance(keys, (list, tuple)) or not keys or not all(isinstance(key, str) for key in keys):
        raise ConfigError(f"{name} must be a list of one or more entries' names, not {keys!r}. {known}")
    for place, key in enumerate(keys):
        if key not in paths:
            raise ConfigError(f"{name} has {key}, which is no entry. {known}")
        for earlier in keys[:place]:
            if all(one == other for one, other in zip(paths[key], paths[earlier], strict=False)):
                raise ConfigError(f"{name} has {max(key, earlier, key=len)} twice. Give each entry once.")
