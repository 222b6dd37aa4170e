"""What training knows about its envs, and how their observations are named and stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rl.core.bounds import brightest, is_read_by_dtype, needs_float64, read_by_dtype
from rl.core.errors import ConfigError
from rl.core.layout import Layout, Leaf, difference, encloses
from rl.core.spaces import MASK, mask_size, space_from_json, space_to_json
from rl.core.team import Team

ROLES = ("actor_keys", "critic_keys")


class FrameStack(NamedTuple):
    """The fields whose names start with `field` hold the last `size` frames, oldest first."""

    field: str
    size: int
    zero_padded: bool  # Before an episode's start. Otherwise its first frame is repeated.


@dataclass(frozen=True)
class EnvSpec:
    observation_space: Space[Any]  # One agent's, in one env.
    action_space: Space[Any]
    num_envs: int = 1  # Over all workers.
    num_agents: int = 1
    team: Team | None = None
    state_space: Space[Any] | None = None  # A team's global state.
    frame_stack: FrameStack | None = None
    staggered: bool = False  # Whether each sub-env's first episode is cut short.
    finals: bool = False  # Whether the rows may have `final` fields.
    # Whether the state only joins the observations.
    derived_state: bool = field(default=False, compare=False)
    # The entries of a Dict observation that the env means for each network. The agent's own keys come first.
    actor_keys: tuple[str, ...] | None = None
    critic_keys: tuple[str, ...] | None = None
    log_info: tuple[str, ...] = field(default=(), compare=False)  # Keys that the env adds to `log.info`.

    def __post_init__(self) -> None:
        # A compiled env step reads these, and cannot be the first to read a cached property.
        _ = self.layout, self.action_layout, self.state_layout

    @classmethod
    def of_team(cls, team: Team, num_envs: int, state_space: Space[Any] | None) -> "EnvSpec":
        """A team without a `state_space` uses its agents' joined observations as the state."""
        count = len(team.agents)
        state_space = batch_space(team.layout.space, count) if state_space is None else state_space
        return cls(team.layout.space, team.action_space, num_envs, count, team, state_space)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.observation_space)

    @cached_property
    def action_layout(self) -> Layout:
        return Layout(self.action_space)

    @cached_property
    def observation_fields(self) -> dict[str, Leaf]:
        """The observation's leaves by the names they have in steps, rows and batches."""
        return _fields("observation", self.layout)

    @cached_property
    def observation_dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: _stored_dtype(leaf.space) for name, leaf in self.observation_fields.items()}

    @cached_property
    def state_layout(self) -> Layout:
        return Layout(spaces.Dict() if self.state_space is None else self.state_space)

    @cached_property
    def state_fields(self) -> dict[str, Leaf]:
        return _fields("state", self.state_layout)

    @cached_property
    def state_dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: _stored_dtype(leaf.space) for name, leaf in self.state_fields.items()}

    @cached_property
    def joins_observations(self) -> bool:
        """Whether the state is the agents' observations, one after another."""
        return self.team is not None and self.state_space == batch_space(
            self.observation_space, len(self.agents)
        )

    @property
    def mask_field(self) -> str | None:
        """The field that says which actions are allowed."""
        name = f"observation[{MASK!r}]"
        return name if name in self.observation_fields and mask_size(self.action_space) else None

    @property
    def agents(self) -> list[str]:
        """The names under which a team's returns are logged."""
        return [str(agent) for agent in self.team.agents] if self.team else []

    @property
    def own_action_spaces(self) -> tuple[Space[Any], ...]:
        """Each agent's action space. A team's `action_space` is the padded space that all slots share."""
        return self.team.action_spaces if self.team else (self.action_space,)

    @property
    def is_read_by_dtype(self) -> bool:
        return is_read_by_dtype(self.action_space)

    def read_by_dtype(self) -> "EnvSpec":
        """A copy whose spaces are read by dtype, not by bounds. `rl.core.bounds` explains the two."""
        action_spaces = tuple(map(read_by_dtype, self.own_action_spaces))
        return replace(
            self,
            observation_space=read_by_dtype(self.observation_space),
            action_space=read_by_dtype(self.action_space),
            team=self.team and replace(self.team, action_spaces=action_spaces),
            state_space=None if self.state_space is None else read_by_dtype(self.state_space),
        )

    def with_roles(self, actor_keys: Sequence[str] | None, critic_keys: Sequence[str] | None) -> "EnvSpec":
        actor, critic = (None if keys is None else tuple(keys) for keys in (actor_keys, critic_keys))
        return replace(self, actor_keys=actor, critic_keys=critic)

    def to_json(self) -> dict[str, Any]:
        data = {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "num_envs": self.num_envs,
            "num_agents": self.num_agents,
            "read_by_dtype": self.is_read_by_dtype,
        }
        data |= {role: list(keys) for role in ROLES if (keys := getattr(self, role)) is not None}
        if self.team is None or self.state_space is None:
            return data
        by_agent = (
            [space_to_json(s) for s in each]
            for each in (self.team.observation_spaces, self.team.action_spaces)
        )
        return data | {
            "team": [self.team.agents, *by_agent, self.team.masks_in_infos],
            "state_space": space_to_json(self.state_space),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvSpec":
        if "team" in data:
            agents, observations, actions, in_infos = data["team"]
            team = Team(
                agents,
                tuple(map(space_from_json, observations)),
                tuple(map(space_from_json, actions)),
                in_infos,
            )
            spec = cls.of_team(team, data["num_envs"], space_from_json(data["state_space"]))
        else:
            both = (space_from_json(data["observation_space"]), space_from_json(data["action_space"]))
            spec = cls(*both, data["num_envs"], data["num_agents"])
        spec = spec.with_roles(*map(data.get, ROLES))
        return spec.read_by_dtype() if data["read_by_dtype"] else spec


def compare_spaces(trained: EnvSpec, other: EnvSpec, what: str) -> None:
    """Refuses an env that does not suit the trained policy, even where the tensors' shapes would match.

    Different bounds are allowed, since they may be the change under study. But the policy keeps the scaling
    that it was trained with, so its actions must lie within the other env's bounds.
    """
    if trained.agents != other.agents:
        raise ConfigError(f"{what} has the agents {other.agents}, and the policy is for {trained.agents}.")
    for name in ("observation_space", "action_space"):
        trained_space, other_space = getattr(trained, name), getattr(other, name)
        if found := difference(other_space, trained_space, box_bounds=False):
            raise ConfigError(f"{what} has another {name} than the policy is for: {found}.")
    before, now = ([leaf.path for leaf in each.action_layout.leaves] for each in (trained, other))
    if before != now:  # A policy's actions are flat, so their parts would be mixed up.
        raise ConfigError(
            f"{what} has its actions in the order {', '.join(now)}, and the policy is for "
            f"{', '.join(before)}. Give its Dict that order."
        )
    for trained_space, other_space in zip(trained.own_action_spaces, other.own_action_spaces, strict=True):
        # A team with unequal Boxes rescales actions by the env's bounds.
        rescaled = trained_space != trained.action_space
        if (found := difference(other_space, trained_space)) and (
            rescaled or not encloses(other_space, trained_space)
        ):
            raise ConfigError(
                f"{what} has other bounds for its actions than the policy is for ({found}), so it would get "
                "actions that are not meant for it. Give it the old bounds, and clip or rescale inside it."
            )
    for name, (_, trained_space, _) in trained.observation_fields.items():
        other_space = other.observation_fields[name].space
        if (
            brightest(trained_space)
            and isinstance(other_space, spaces.Box)
            and not is_read_by_dtype(trained_space)
            and other_space.high.max() <= 1
        ):
            raise ConfigError(
                f"{what} has {name} in {other_space}, and the policy is for {trained_space}. "
                "Scale it as in training."
            )


def _fields(name: str, layout: Layout) -> dict[str, Leaf]:
    for leaf in layout.leaves:
        if not leaf.fixed:
            raise ConfigError(
                f"env has {name}{leaf.path} in {leaf.space}, which has no fixed size. Wrap "
                "the env so that it gives Box, Discrete, MultiDiscrete or MultiBinary values."
            )
    return {f"{name}{leaf.path}": leaf for leaf in layout.leaves}


def _stored_dtype(space: Space[Any]) -> np.dtype[Any]:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return np.dtype(np.int64)
    assert space.dtype is not None
    if space.dtype in (np.uint8, np.int8):
        return space.dtype
    return np.dtype(np.float64 if needs_float64(space) else np.float32)
