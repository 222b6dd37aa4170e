"""A dataset's episodes, checked, as the rows of one sub-env. `rl.core.rows` describes rows."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl.core.envs import INFO, InfoShapes
from rl.core.layout import Layout, Leaf, MisfitError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.datasets.files import Dataset
from rl.nets.actions import stochastic_head

Arrays = dict[str, np.ndarray]

_ROUND_BYTES = 2**20  # Loading holds a few copies of this much, beside the buffer and one episode.
_ROUNDING = 1e-5  # An action may lie this far past a bound, in units of that bound's size.


class DatasetRows:
    """Iterates over rounds of rows, [time, 1, 1, ...]. Each round's row 0 repeats the last round's last row.

    Every episode ends with a row for its last observation. Unless it terminated, it counts as cut off, and
    so bootstraps. Actions outside their bounds are refused if `strict`, and otherwise clipped.
    """

    def __init__(self, dataset: Dataset, spec: EnvSpec, infos: InfoShapes, strict: bool) -> None:
        self._dataset, self._spec, self._infos, self._strict = dataset, spec, infos, strict
        self.scaler = stochastic_head("with a dataset", spec.action_space, 0.0).scaler
        self.sha256 = hashlib.sha256()  # Of all that has been read.

    def __iter__(self) -> Iterator[Tensors]:
        waiting: list[Arrays] = []
        count = 0
        for episode in self._episodes():
            waiting.append(episode)
            count += len(episode["first"])
            length = max(_ROUND_BYTES // sum(field[0].nbytes for field in episode.values()), 16)
            if count > length:
                yield from self._rounds(waiting, length)
                waiting, count = [{name: field[-1:].copy() for name, field in episode.items()}], 1
        if count > 1:
            yield from self._rounds(waiting, count)

    def _rounds(self, episodes: list[Arrays], length: int) -> Iterator[Tensors]:
        joined = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
        for start in range(0, len(joined["first"]) - 1, length):
            yield {n: torch.from_numpy(f[start : start + length + 1, None, None]) for n, f in joined.items()}

    def _episodes(self) -> Iterator[Arrays]:
        steps = 0
        for episode in self._dataset:
            if not (count := len(episode.rewards)):
                continue
            if (steps := steps + count) > self._dataset.steps:
                break
            try:
                arrays = self._arrays(episode, count)
            except MisfitError as misfit:
                raise self._dataset.error(f"has a fault in episode {episode.id}: {misfit}.") from None
            for name in sorted(arrays):
                self.sha256.update(np.ascontiguousarray(arrays[name]).data)
            yield arrays
        if steps != self._dataset.steps:
            raise self._dataset.error(
                f"does not hold the {self._dataset.steps:,} steps that its metadata.json states. Copy or "
                "record it again."
            )

    def _arrays(self, episode: Any, count: int) -> Arrays:
        spec = self._spec
        rewards, terminated, truncated = (
            _column(name, getattr(episode, name), leaf, count)
            for name, leaf in (("rewards", _REWARD), ("terminations", _FLAG), ("truncations", _FLAG))
        )
        if (early := np.flatnonzero(terminated[:-1] | truncated[:-1])).size:
            raise MisfitError(
                f"it ends at step {early[0]} of {count}, and goes on. Store each episode as one of its own"
            )
        last = np.arange(count + 1) == count
        arrays = {
            "rewards": np.concatenate([np.zeros(1, np.float32), rewards]),
            "terminated": last & terminated[-1],
            "truncated": last & ~terminated[-1],
            "first": last[::-1],
            "actions": self._actions(episode.actions, count),
        }
        columns = _columns("observations", episode.observations, spec.layout, count + 1)
        for (name, leaf), values in zip(spec.observation_fields.items(), columns, strict=True):
            # As in an env, no agent reads a terminal observation, and zeros are a frame stack's padding.
            read = values[:-1] if terminated[-1] else values
            if not isinstance(leaf.space, spaces.Box):
                _refuse_outside(f"observations{leaf.path}", read, _outside(read, leaf) & (read != 0), leaf)
            if spec.frame_stack and name.startswith(spec.frame_stack.field):
                _refuse_other_stacks(f"observations{leaf.path}", values, spec.frame_stack.zero_padded)
            arrays[name] = _finite(f"observations{leaf.path}", values, spec.observation_dtypes[name])
        return arrays | {INFO + key: self._info(episode, key, count) for key in self._infos}

    def _actions(self, actions: Any, count: int) -> np.ndarray:
        """In the policy's units, with zeros for the last row."""
        layout, parts = self._spec.action_layout, []
        for leaf, values in zip(layout.leaves, _columns("actions", actions, layout, count), strict=True):
            space = leaf.space
            if self._strict or not isinstance(space, spaces.Box):
                fix = ". If the env clips them, dataset_strict=false does so too"
                fix *= isinstance(space, spaces.Box)
                _refuse_outside(f"actions{leaf.path}", values, _outside(values, leaf), leaf, fix)
            parts.append(values.clip(space.low, space.high) if isinstance(space, spaces.Box) else values)
        if layout.nested:
            parts = [np.concatenate([part.reshape(count, -1) for part in parts], -1, dtype=np.float64)]
        taken = parts[0] if parts[0].dtype.kind == "f" else parts[0].astype(np.int64)
        own = self.scaler.inverse(torch.from_numpy(taken)).numpy()
        return np.concatenate([own, np.zeros_like(own[:1])])

    def _info(self, episode: Any, key: str, count: int) -> np.ndarray:
        if key not in (episode.infos or {}):
            raise MisfitError(f"it has no infos[{key!r}], which this run reads. Record it with its infos")
        values, shape = np.asarray(episode.infos[key]), self._infos[key]
        if values.dtype.kind not in "biuf" or values.shape not in ((count, *shape), (count + 1, *shape)):
            raise MisfitError(f"infos[{key!r}] must hold numbers of shape {shape} for each step")
        missing = np.full((count + 1 - len(values), *shape), np.nan)  # The reset's info may be absent.
        return np.concatenate([missing, values], dtype=np.float32)


_REWARD = Leaf("", spaces.Box(-np.inf, np.inf, ()), True)
_FLAG = Leaf("", spaces.Box(0, 1, (), np.bool_), True)


def _columns(name: str, values: Any, layout: Layout, count: int) -> list[np.ndarray]:
    try:
        parts = layout.split(values)
    except MisfitError as misfit:
        raise MisfitError(f"{name}{misfit}") from None
    return [_column(name, part, leaf, count) for leaf, part in zip(layout.leaves, parts, strict=True)]


def _column(name: str, values: Any, leaf: Leaf, count: int) -> np.ndarray:
    """`count` finite values in the space's dtype. A single number may have an axis of size 1, or lack it."""
    values = np.asarray(values)
    if np.prod(leaf.space.shape or ()) == 1 and values.size == count:
        values = values.reshape(count, *leaf.space.shape or ())
    values = _finite(name + leaf.path, values, values.dtype)
    try:
        with np.errstate(over="ignore"):
            return _finite(name + leaf.path, leaf.checked(values, count), leaf.space.dtype)
    except MisfitError as misfit:
        raise MisfitError(str(misfit) if str(misfit).startswith(name) else f"{name}{misfit}") from None


def _finite(name: str, values: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(dtype, copy=False)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        place = tuple(np.argwhere(~finite)[0])
        raise MisfitError(f"{name} has a non-finite value ({values[place]}) at step {place[0]}")
    return values


def _outside(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    space: Any = leaf.space
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        slack = _ROUNDING * (values.dtype.kind == "f")
        with np.errstate(invalid="ignore", over="ignore"):
            return (values < low - slack * (1 + abs(low))) | (values > high + slack * (1 + abs(high)))
    if isinstance(space, spaces.MultiBinary):
        return (values < 0) | (values > 1)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return (values < space.start) | (values >= np.int64(counts) + space.start)


def _refuse_outside(name: str, values: np.ndarray, outside: np.ndarray, leaf: Leaf, fix: str = "") -> None:
    if outside.any():
        place = tuple(np.argwhere(outside)[0])
        raise MisfitError(f"{name} has {values[place]:g} at step {place[0]}, outside {leaf.space}{fix}")


def _refuse_other_stacks(name: str, stacks: np.ndarray, zero_padded: bool) -> None:
    """The ring keeps each frame once, and builds the stacks again as the env does."""
    padding = 0 if zero_padded else stacks[0, -1]
    if (stacks[0, :-1] != padding).any() or not np.array_equal(stacks[1:, :-1], stacks[:-1, 1:]):
        raise MisfitError(f"{name} are not stacked and padded as the env's frames are")
