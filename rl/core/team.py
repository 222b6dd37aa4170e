"""A team's fixed slots: agents with different spaces, padded into rows of the same arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl.core.bounds import is_bounded
from rl.core.layout import Layout, MisfitError, difference
from rl.core.spaces import MASK, flat_mask, mask_size


@dataclass(frozen=True)
class Team:
    """Each tuple has one entry for each agent that may ever be present."""

    agents: tuple[Any, ...]
    observation_spaces: tuple[Space[Any], ...]
    action_spaces: tuple[Space[Any], ...]
    masks_in_infos: bool = False

    @cached_property
    def action_space(self) -> Space[Any]:
        """The action space of one slot. For mixed kinds of action, it holds each agent's flat and padded."""
        each = self.action_spaces
        if _all_equal(each):
            return each[0]
        if all(isinstance(space, spaces.Discrete) for space in each):
            return spaces.Discrete(max(map(mask_size, each)))
        width = max(int(np.prod(space.shape or ())) for space in each)
        return (
            spaces.Box(-np.inf, np.inf, (width,), np.float64) if self.mixed else spaces.Box(-1, 1, (width,))
        )

    @cached_property
    def mixed(self) -> bool:
        """Whether no single network head could serve all agents."""
        each = self.action_spaces
        return not (
            _all_equal(each)
            or all(isinstance(space, spaces.Discrete) for space in each)
            or all(
                isinstance(s, spaces.Box) and s.low.dtype.kind == "f" and is_bounded(s).all() for s in each
            )
        )

    @cached_property
    def _mask_width(self) -> int:
        """The length of a slot's action mask, or 0. Unequal numbers of choices need a mask too."""
        sizes = [mask_size(space) for space in self.action_spaces]
        given = self.masks_in_infos or any(map(_has_mask, self.observation_spaces))
        return max(sizes) if given or (len(set(sizes)) > 1 and not self.mixed) else 0

    @property
    def masked(self) -> bool:
        """Whether a mask in the infos would be read."""
        return self.masks_in_infos or self._mask_width > 0

    @cached_property
    def _unmasked_spaces(self) -> list[Space[Any]]:
        """Each agent's observation space without its mask."""
        return [
            spaces.Dict({key: part for key, part in space.items() if key != MASK})
            if isinstance(space, spaces.Dict) and MASK in space.spaces
            else space
            for space in self.observation_spaces
        ]

    @cached_property
    def _padded(self) -> Space[Any] | None:
        return _padded(self._unmasked_spaces)

    @cached_property
    def _common(self) -> Space[Any]:
        """The observation space of all slots. Spaces that padding cannot match are flattened first."""
        if self._padded is None:
            return spaces.Box(-np.inf, np.inf, (max(map(spaces.flatdim, self._unmasked_spaces)),))
        return self._padded

    @cached_property
    def _needs_padding(self) -> bool:
        return not _all_equal(self._unmasked_spaces)

    @cached_property
    def layout(self) -> Layout:
        """The layout of one slot's observation."""
        if not self._mask_width:
            return Layout(self._common)
        return Layout(spaces.Dict({MASK: spaces.MultiBinary(self._mask_width), "observation": self._common}))

    def packed(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> list[np.ndarray]:
        """One array [agent, ...] for each leaf. An absent agent's slot holds zeros."""
        leaves = self.layout.leaves
        arrays = [
            np.zeros((len(self.agents), *(leaf.space.shape or ())), leaf.space.dtype) for leaf in leaves
        ]
        for slot, agent in enumerate(self.agents):
            if agent in observations:
                try:
                    parts = self.layout.split(
                        self._in_slot(slot, observations[agent], infos.get(agent) or {})
                    )
                    for array, leaf, part in zip(arrays, leaves, parts, strict=True):
                        array[slot] = leaf.checked(part)
                except MisfitError as misfit:
                    raise MisfitError(f"[{agent!r}]{misfit}") from None
        return arrays

    def _in_slot(self, slot: int, observation: Any, info: Mapping[str, Any]) -> Any:
        mask = info.get(MASK)
        if _has_mask(self.observation_spaces[slot]):
            observation = dict(observation)
            mask = observation.pop(MASK, None)
        if self._needs_padding:
            layout, common = Layout(self._unmasked_spaces[slot]), Layout(self._common)
            value = layout.checked(observation)
            parts = [spaces.flatten(layout.space, value)] if self._padded is None else layout.split(value)
            observation = common.join(
                [_zero_padded(p, leaf.space) for p, leaf in zip(parts, common.leaves, strict=True)]
            )
        if not self._mask_width:
            return observation
        size, allowed = mask_size(self.action_spaces[slot]), np.zeros(self._mask_width, np.int8)
        mask = None if mask is None else flat_mask(mask)
        if mask is not None and size and np.size(mask) != size:
            raise MisfitError(f"[{MASK!r}] must have {size} entries, not {np.size(mask)}")
        # An empty or missing mask allows all of the agent's choices, but never the padding.
        allowed[:size] = mask if size and mask is not None and np.any(mask) else 1
        return {MASK: allowed, "observation": observation}

    def unpacked(self, actions: np.ndarray, agents: Iterable[Any]) -> dict[Any, Any]:
        """Each given agent's action in that agent's space, from `actions` [agent, ...]."""
        return {agent: self._agent_action(self._slots[agent], actions) for agent in agents}

    @cached_property
    def _slots(self) -> dict[Any, int]:
        return {agent: slot for slot, agent in enumerate(self.agents)}

    def _agent_action(self, slot: int, actions: np.ndarray) -> Any:
        space: Any = self.action_spaces[slot]
        action = actions[slot]
        if self.action_space is not self.action_spaces[0]:
            if isinstance(self.action_space, spaces.Discrete):
                return int(action + space.start)
            action = action[: int(np.prod(space.shape))].reshape(space.shape)
            if not self.mixed:
                action = (space.low + (action + 1) / 2 * (space.high - space.low)).clip(space.low, space.high)
        return int(action) if isinstance(space, spaces.Discrete) else np.array(action, space.dtype)


def _padded(each: Sequence[Any]) -> Space[Any] | None:
    """The smallest space that holds all these, if they differ only in their arrays' sizes and bounds."""
    first = each[0]
    if _all_equal(each):
        return first
    if all(isinstance(s, spaces.Dict) and s.keys() == first.keys() for s in each):
        parts: dict[str, Any] = {key: _padded([space[key] for space in each]) for key in first.spaces}
        return None if any(part is None for part in parts.values()) else spaces.Dict(parts)
    if all(
        isinstance(s, spaces.Box) and (len(s.shape), s.dtype) == (len(first.shape), first.dtype) for s in each
    ):
        low, high = min(0, *(s.low.min() for s in each)), max(0, *(s.high.max() for s in each))
        return spaces.Box(low, high, np.max([space.shape for space in each], 0).tolist(), first.dtype)
    return None


def _zero_padded(value: Any, space: Space[Any]) -> np.ndarray:
    array = np.zeros(space.shape or (), space.dtype)
    array[tuple(map(slice, np.shape(value)))] = value
    return array


def _has_mask(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def _all_equal(all_spaces: Iterable[Space[Any]]) -> bool:
    first, *others = all_spaces
    return not any(difference(other, first) for other in others)
