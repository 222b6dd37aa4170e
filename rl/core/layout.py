"""A nested Gymnasium space as a flat list of leaves."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class MisfitError(ValueError):
    """A value does not fit its space. The message completes a sentence that starts "The observation"."""


class Leaf(NamedTuple):
    path: str  # Like "['arm'][0]"; empty when the space is not nested.
    space: Space[Any]
    fixed: bool  # Whether every value has the same shape and dtype, and so fits an array.

    def checked(self, value: Any, batch: int | None = None) -> Any:
        """One value or a batch, as an array of the space's dtype. A value of no fixed size is deep-copied."""
        if not self.fixed:
            return self._checked_loose(value, batch)
        shape, dtype = self.space.shape or (), self.space.dtype
        assert dtype is not None
        shape = shape if batch is None else (batch, *shape)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise MisfitError(f"{self.path} must be an array of shape {shape}: {error}") from None
        if array.shape != shape:
            raise MisfitError(f"{self.path} must have shape {shape}, not {array.shape}")
        if array.dtype == dtype:
            return array
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                cast = array.astype(dtype)
            if dtype.kind == "f" or np.array_equal(cast, array):
                return cast
        raise MisfitError(f"{self.path} must hold {dtype} values, not these {array.dtype} values")

    def _checked_loose(self, value: Any, batch: int | None) -> Any:
        if batch is not None:
            if not isinstance(value, (list, tuple, np.ndarray)) or len(value) != batch:
                raise MisfitError(f"{self.path} must be a sequence of {batch} values")
            return [self._checked_loose(item, None) for item in value]
        space = self.space
        if isinstance(space, (spaces.Dict, spaces.Tuple, *_FIXED_SIZE)):
            return Layout(space).checked(value)
        if (
            (isinstance(space, spaces.Text) and not isinstance(value, str))
            or (isinstance(space, spaces.Graph) and not isinstance(value, spaces.GraphInstance))
            or (isinstance(space, spaces.OneOf) and not isinstance(value, (tuple, list)))
            or (isinstance(space, spaces.Sequence) and not isinstance(value, Iterable))
        ):
            raise MisfitError(f"{self.path} must be a value of {space}, not {type(value).__name__}")
        return copy.deepcopy(value)


class Layout:
    """Splits values of a space into leaves and joins them again. A batch nests like one value.

    With `whole`, the space counts as one leaf of no fixed size.
    """

    def __init__(self, space: Space[Any], whole: bool = False) -> None:
        self.space = space
        self.nested = not whole and isinstance(space, (spaces.Dict, spaces.Tuple))
        self.leaves = [Leaf("", space, False)] if whole else list(_leaves(space, ""))

    def split(self, value: Any) -> list[Any]:
        return list(_split(self.space, value, "")) if self.nested else [value]

    def join(self, parts: Sequence[Any]) -> Any:
        return _join(self.space, iter(parts)) if self.nested else parts[0]

    def unbatched(self, columns: Sequence[Any], count: int) -> list[Any]:
        """The single values of a batch that is given as one column for each leaf."""
        return [self.join([column[row] for column in columns]) for row in range(count)]

    def unflattened(self, flat: Any) -> list[Any]:
        """Splits the last axis of an array or tensor into the leaves, which it holds one after another."""
        parts, start = [], 0
        for leaf in self.leaves:
            shape = leaf.space.shape or ()
            parts.append(
                flat[..., start : (start := start + math.prod(shape))].reshape((*flat.shape[:-1], *shape))
            )
        return parts

    def from_flat(self, flat: np.ndarray) -> Any:
        """Rebuilds a value or a batch from its flat form, in the space's dtypes."""
        parts = zip(self.leaves, self.unflattened(flat), strict=True)
        typed = [(leaf.space, part.astype(leaf.space.dtype)) for leaf, part in parts]
        return self.join([part[()] if isinstance(space, spaces.Discrete) else part for space, part in typed])

    def checked(self, value: Any) -> Any:
        """A copy of one value, in the space's dtypes."""
        parts = [leaf.checked(p) for leaf, p in zip(self.leaves, self.split(value), strict=True)]
        return self.join([p.copy()[()] if isinstance(p, np.ndarray) else p for p in parts])


def _children(space: Space[Any]) -> dict[Any, Space[Any]] | None:
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _leaves(space: Space[Any], path: str) -> Iterator[Leaf]:
    children = _children(space)
    if children is None:
        yield Leaf(path, space, isinstance(space, _FIXED_SIZE))
    for key, child in (children or {}).items():
        yield from _leaves(child, f"{path}[{key!r}]")


def _split(space: Space[Any], value: Any, path: str) -> Iterator[Any]:
    children = _children(space)
    if children is None:
        yield value
        return
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != children.keys():
            found = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            raise MisfitError(f"{path} must be a dict with keys {list(children)}, not {found}")
    elif not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(children):
        raise MisfitError(f"{path} must be a tuple of {len(children)} parts")
    for key, child in children.items():
        yield from _split(child, value[key], f"{path}[{key!r}]")


def _join(space: Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _join(child, parts) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_join(child, parts) for child in space.spaces)
    return next(parts)


def difference(found: Space[Any], wanted: Space[Any], path: str = "", box_bounds: bool = True) -> str | None:
    """How two spaces differ, or None. Stricter than `==`, which lets bounds differ a little."""
    where = f"{path} " if path else ""
    children, wanted_children = _children(found), _children(wanted)
    if type(found) is not type(wanted) and (found != wanted or children is None):
        return f"{where}kind {type(found).__name__} against {type(wanted).__name__}"
    if children is not None and wanted_children is not None:
        if children.keys() != wanted_children.keys():
            return f"{where}parts {list(children)} against {list(wanted_children)}"
        inner = (difference(children[k], wanted_children[k], f"{path}[{k!r}]", box_bounds) for k in children)
        return next(filter(None, inner), None)
    if isinstance(found, _FIXED_SIZE):
        for name in ("shape", "dtype", *("low", "high") * box_bounds, "nvec", "start", "n"):
            actual, expected = getattr(found, name, 0), getattr(wanted, name, 0)
            if not np.array_equal(actual, expected):
                label = name if name in ("shape", "dtype") else f"bounds ({name})"
                return f"{where}{label} {actual} against {expected}"
        return None
    comparable = type(found).__eq__ is not object.__eq__
    return f"{where}{found} against {wanted}" if comparable and found != wanted else None


def encloses(wide: Space[Any], narrow: Space[Any]) -> bool:
    """Whether the spaces differ only in Box bounds, and those of `wide` contain those of `narrow`."""
    if difference(wide, narrow, box_bounds=False):
        return False
    pairs = zip(Layout(wide).leaves, Layout(narrow).leaves, strict=True)
    return all(
        (a.low <= b.low).all() and (a.high >= b.high).all()
        for (_, a, _), (_, b, _) in pairs
        if isinstance(a, spaces.Box) and isinstance(b, spaces.Box)
    )
