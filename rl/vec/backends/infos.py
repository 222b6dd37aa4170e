"""Sub-envs' infos, merged into Gymnasium's vector format without losing a value."""

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Infos = list[tuple[int, dict[Any, Any]]]  # (sub-env's index, info), for the sub-envs that gave an info.
# A block's infos when all have the same keys and scalar types, as in MuJoCo: (keys, struct codes, packed
# records).
Table = tuple[tuple[str, ...], str, bytes]

_SCALARS = (bool, int, float, np.bool_, np.number)
_CODES = {
    float: "d",
    np.float64: "d",
    np.float32: "f",
    bool: "?",
    np.bool_: "?",
    int: "q",
    np.int64: "q",
    np.int32: "i",
}


def detached(value: Any) -> Any:
    """A copy of the containers and arrays in `value`, which an env may go on to change."""
    kind = type(value)
    if isinstance(value, dict):
        return {key: detached(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(detached, value))
    return value.copy() if kind is set or kind is np.ndarray else value


def table(infos: Infos) -> Table | None:
    """Packs the infos into a table, which is far cheaper to send and merge. None if they do not fit one."""
    keys = tuple(infos[0][1])
    values: list[Any] = []
    for _, info in infos:
        if tuple(info) != keys:
            return None
        values += info.values()
    codes = _codes(keys, tuple(map(type, values)))
    try:
        return None if codes is None else (keys, codes, struct.pack("=" + codes * len(infos), *values))
    except struct.error:
        return None


@functools.lru_cache(maxsize=64)
def _codes(keys: tuple[Any, ...], kinds: tuple[type, ...]) -> str | None:
    if not all(type(key) is str and key[:1] not in "_" and key != "final_obs" for key in keys):
        return None
    codes = "".join(_CODES.get(kind, "x") for kind in kinds)
    first = codes[: len(keys)]
    return first if "x" not in first and codes == first * (len(codes) // len(keys)) else None


@functools.lru_cache(maxsize=64)
def _record(keys: tuple[str, ...], codes: str) -> np.dtype[Any]:
    return np.dtype(list(zip(keys, codes, strict=True)))


def merged_tables(tables: Sequence[Any], num_envs: int) -> dict[str, Any] | None:
    """The vector infos, if every block gave a table with the same columns."""
    data = b""
    for block in tables:
        if block is None or len(block) != 3 or block[:2] != tables[0][:2]:
            return None
        data += block[2]
    keys, codes, _ = tables[0]
    records, mask = np.frombuffer(data, _record(keys, codes)), np.empty(num_envs, np.bool_)
    mask.fill(True)
    result = {}
    for key in keys:
        result[key], result["_" + key] = records[key].copy(), mask.copy()
    return result


def table_rows(block: Table, start: int) -> Infos:
    keys, codes, data = block
    records = np.frombuffer(data, _record(keys, codes))
    return [(i, dict(zip(keys, record, strict=True))) for i, record in enumerate(records, start)]


def merged(infos: Iterable[tuple[int, dict[Any, Any]]], num_envs: int) -> dict[Any, Any]:
    """Each key maps to one value per sub-env, and `_key` to a mask of those that gave it."""
    columns: dict[Any, dict[int, Any]] = {}
    for index, info in infos:
        for key, value in info.items():
            columns.setdefault(key, {})[index] = value
    result: dict[Any, Any] = {}
    for key, column in columns.items():
        mask = np.zeros(num_envs, np.bool_)
        mask[list(column)] = True
        result[key] = _objects(column, num_envs) if key == "final_obs" else _batched(column, mask)
        result.setdefault(f"_{key}", mask)  # If the env itself gave `_key`, its value wins over the mask.
    return result


def _batched(column: dict[int, Any], mask: np.ndarray) -> Any:
    values = list(column.values())
    kinds = set(map(type, values))
    if all(issubclass(kind, dict) for kind in kinds):
        return merged(column.items(), len(mask))
    if not all(issubclass(kind, (*_SCALARS, np.ndarray)) for kind in kinds):
        return _objects(column, len(mask))
    arrays = [np.asarray(value) for value in values]
    dtypes = {array.dtype for array in arrays}
    numeric = all(dtype.kind in "biufc" for dtype in dtypes)
    if len({array.shape for array in arrays}) > 1 or (len(dtypes) > 1 and not numeric):
        return _objects(column, len(mask))
    dense = np.array(arrays)
    # The common dtype must keep every value, and float64 cannot hold every large integer.
    if len(dtypes) > 1 and any(
        array.dtype.kind in "iu" and array.tolist() != row.tolist()
        for array, row in zip(arrays, dense, strict=True)
    ):
        return _objects(column, len(mask))
    batch = np.zeros((len(mask), *dense.shape[1:]), dense.dtype)
    batch[mask] = dense
    return batch


def _objects(column: dict[int, Any], num_envs: int) -> np.ndarray:
    batch = np.full(num_envs, None, object)
    for index, value in column.items():
        batch[index] = value
    return batch
