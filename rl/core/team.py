"""A team's fixed slots: agents with spaces of their own, as rows of the same arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl.core.layout import Layout, MisfitError, difference

MASK = "action_mask"


def is_bounded(space: spaces.Box) -> np.ndarray:
    """For each part. Many envs write "unbounded" as the largest float."""
    return np.asarray(np.maximum(np.abs(space.low * 1.0), np.abs(space.high * 1.0)) < np.float64(1e30))


def mask_size(space: Space[Any]) -> int:
    """An action mask has one entry for each choice of each part. 0 for actions that are no choices."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)
    return spaces.flatdim(space) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else 0


@dataclass(frozen=True)
class Team:
    """Each tuple has one entry for each agent that may ever be present."""

    agents: tuple[Any, ...]
    observation_spaces: tuple[Space[Any], ...]
    action_spaces: tuple[Space[Any], ...]
    masks_in_infos: bool = False

    @cached_property
    def action_space(self) -> Space[Any]:
        """One slot's. For mixed kinds it only carries each agent's action, flat and padded."""
        own = self.action_spaces
        if _all_equal(own):
            return own[0]
        if all(isinstance(space, spaces.Discrete) for space in own):
            return spaces.Discrete(max(map(mask_size, own)))
        width = max(int(np.prod(space.shape or ())) for space in own)
        return (
            spaces.Box(-np.inf, np.inf, (width,), np.float64) if self.mixed else spaces.Box(-1, 1, (width,))
        )

    @cached_property
    def mixed(self) -> bool:
        """Whether no single network head could serve all agents."""
        own = self.action_spaces
        return not (
            _all_equal(own)
            or all(isinstance(space, spaces.Discrete) for space in own)
            or all(isinstance(s, spaces.Box) and s.low.dtype.kind == "f" and is_bounded(s).all() for s in own)
        )

    @cached_property
    def _mask_width(self) -> int:
        """0 without masks. Unequal numbers of choices are masked too."""
        sizes = [mask_size(space) for space in self.action_spaces]
        given = self.masks_in_infos or any(map(_has_mask, self.observation_spaces))
        return max(sizes) if given or (len(set(sizes)) > 1 and not self.mixed) else 0

    @cached_property
    def _seen(self) -> list[Space[Any]]:
        """Each agent's observation space without its mask."""
        return [
            spaces.Dict({key: part for key, part in space.items() if key != MASK})
            if isinstance(space, spaces.Dict) and MASK in space.spaces
            else space
            for space in self.observation_spaces
        ]

    @cached_property
    def _common(self) -> Space[Any]:
        """Unequal images are padded with zeros; other unequal spaces are flattened first."""
        if _all_equal(self._seen):
            return self._seen[0]
        if self._pads_images:
            return spaces.Box(0, 255, np.max([space.shape for space in self._seen], 0).tolist(), np.uint8)  # type: ignore[arg-type]
        return spaces.Box(-np.inf, np.inf, (max(map(spaces.flatdim, self._seen)),))

    @cached_property
    def _pads_images(self) -> bool:
        ranks = {len(space.shape or ()) for space in self._seen}
        return len(ranks) == 1 and all(isinstance(s, spaces.Box) and s.dtype == np.uint8 for s in self._seen)

    @cached_property
    def _pads(self) -> bool:
        return not _all_equal(self._seen)

    @cached_property
    def layout(self) -> Layout:
        """Of one slot's observation."""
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
        if self._pads:
            own: Any = Layout(self._seen[slot]).checked(observation)
            own = own if self._pads_images else spaces.flatten(self._seen[slot], own)
            observation = np.zeros(self._common.shape or (), self._common.dtype)
            observation[tuple(map(slice, own.shape))] = own
        if not self._mask_width:
            return observation
        size, allowed = mask_size(self.action_spaces[slot]), np.zeros(self._mask_width, np.int8)
        if mask is not None and size and np.size(mask) != size:
            raise MisfitError(f"[{MASK!r}] must have {size} entries, not {np.size(mask)}")
        # A mask that allows nothing allows the agent's own choices, and never the padding.
        allowed[:size] = np.ravel(mask) != 0 if size and mask is not None and np.any(mask) else 1
        return {MASK: allowed, "observation": observation}

    def unpacked(self, actions: np.ndarray, agents: Iterable[Any]) -> dict[Any, Any]:
        """These agents' actions in their own spaces, from `actions` [agent, ...]."""
        return {agent: self._own_action(self._slots[agent], actions) for agent in agents}

    @cached_property
    def _slots(self) -> dict[Any, int]:
        return {agent: slot for slot, agent in enumerate(self.agents)}

    def _own_action(self, slot: int, actions: np.ndarray) -> Any:
        space: Any = self.action_spaces[slot]
        action = actions[slot]
        if self.action_space is not self.action_spaces[0]:
            if isinstance(self.action_space, spaces.Discrete):
                return int(action + space.start)
            action = action[: int(np.prod(space.shape))].reshape(space.shape)
            if not self.mixed:
                action = (space.low + (action + 1) / 2 * (space.high - space.low)).clip(space.low, space.high)
        return int(action) if isinstance(space, spaces.Discrete) else np.array(action, space.dtype)


def _has_mask(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def _all_equal(all_spaces: Iterable[Space[Any]]) -> bool:
    first, *others = all_spaces
    return not any(difference(other, first) for other in others)
