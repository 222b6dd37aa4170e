"""The checkpoint file: an uncompressed ZIP of JSON documents and `.npy` arrays. Nothing is pickled.

`format.json` holds the version. Each part of the state is `PART.json`, in which `{"$": KIND, ...}`
stands for what JSON lacks, arrays above all. The ZIP's CRC-32 covers every member.
"""

import errno
import json
import os
import shutil
import struct
import sys
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl.core.errors import ManyfoldError
from rl.system.files import atomic

FORMAT = 2
_CHUNK = 1 << 24
_INLINE_BYTES = 256  # A ZIP member for each of many short byte strings would be slow.
_NUMERIC = "biufcSU"


class DamagedCheckpointError(ManyfoldError):
    pass


def write(path: Path, parts: dict[str, Any]) -> None:
    """Streams the arrays, so that a large buffer is never copied."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("format.json", json.dumps({"format": FORMAT}))
        for name, part in parts.items():
            archive.writestr(f"{name}.json", json.dumps(_encoded(part, archive, name)))


def _encoded(value: Any, archive: zipfile.ZipFile, where: str) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        kind = "tensor" if torch.is_tensor(value) else "array" if isinstance(value, np.ndarray) else "scalar"
        return {"$": kind, "member": _write_array(value, archive, where)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes) and len(value) <= _INLINE_BYTES:
        return {"$": "bytes", "hex": value.hex()}
    if isinstance(value, bytes):
        return {"$": "bytes", "member": _write_array(np.frombuffer(value, np.uint8), archive, where)}
    if isinstance(value, (list, tuple)):
        items = [_encoded(item, archive, f"{where}/{place}") for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "items": items}
    if not isinstance(value, dict):
        raise _unsaveable(where, type(value).__name__)
    if all(type(key) is str and key != "$" for key in value):
        return {key: _encoded(item, archive, f"{where}/{key}") for key, item in value.items()}
    return {"$": "dict", "items": _encoded([list(pair) for pair in value.items()], archive, where)}


def _unsaveable(where: str, what: str) -> ManyfoldError:
    return ManyfoldError(
        f"A checkpoint cannot hold the {what} at {where}. A state_dict may contain only numbers, "
        "text, bytes, arrays, tensors, lists, tuples and dicts."
    )


def _write_array(value: Any, archive: zipfile.ZipFile, where: str) -> str:
    def host(piece: Any) -> np.ndarray:
        return np.asarray(piece.detach().cpu() if torch.is_tensor(piece) else piece)

    shape, flat = tuple(value.shape), value.reshape(-1)
    dtype = host(flat[:0]).dtype
    if dtype.kind not in _NUMERIC:
        raise _unsaveable(where, f"array of {dtype}")
    member = f"arrays/{len(archive.filelist)}.npy"
    with archive.open(member, "w", force_zip64=True) as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        step = max(_CHUNK // dtype.itemsize, 1)
        for start in range(0, len(flat), step):
            file.write(host(flat[start : start + step]).tobytes())
    return member


def read(path: Path, parts: Collection[str] | None = None) -> dict[str, Any]:
    """The named parts and `format`, or all parts, with checksums verified. Large arrays are only mapped."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = json.loads(archive.read("format.json"))["format"]
            if found > FORMAT:
                raise ManyfoldError(
                    f"{path} has checkpoint format {found}, and this release reads up to {FORMAT}. "
                    "Upgrade Manyfold."
                )
            names = parts or [n.removesuffix(".json") for n in archive.namelist() if "/" not in n]
            names = ["format", *names]
            return {n: _decoded(json.loads(archive.read(f"{n}.json")), archive, path) for n in names}
    except (ManyfoldError, MemoryError):
        raise
    except Exception as error:  # Damage shows as any of a dozen kinds, depending on the byte it hit.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise ManyfoldError(
                f"Cannot read {path}: {error.strerror}. Try again once that is fixed."
            ) from error
        raise DamagedCheckpointError(f"{path} is damaged ({error}).") from error


def _decoded(value: Any, archive: zipfile.ZipFile, path: Path) -> Any:
    if isinstance(value, list):
        return [_decoded(item, archive, path) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: _decoded(item, archive, path) for key, item in value.items()}
    if "hex" in value:
        return bytes.fromhex(value["hex"])
    if "items" in value:
        items = _decoded(value["items"], archive, path)
        return tuple(items) if value["$"] == "tuple" else dict(items)
    array = _read_array(archive, archive.getinfo(value["member"]), path)
    if value["$"] == "tensor":
        return torch.from_numpy(array)
    return array.tobytes() if value["$"] == "bytes" else array[()] if value["$"] == "scalar" else array


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.kind not in _NUMERIC:
            raise ValueError(f"{member.filename} holds objects")
        start = file.tell()
        if member.file_size <= _CHUNK:
            return np.frombuffer(bytearray(file.read()), dtype).reshape(shape)
        if sys.platform == "win32":  # A mapped file could be neither replaced nor removed, so map a copy.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy, _CHUNK)
                return np.memmap(copy, dtype, "r+", 0, shape)
        while file.read(_CHUNK):  # Reading to the end checks the CRC.
            pass
    with path.open("rb") as raw:
        raw.seek(member.header_offset + 26)  # The lengths of the local header's name and extras.
        raw.seek(sum(struct.unpack("<HH", raw.read(4))), os.SEEK_CUR)
        return np.memmap(path, dtype, "c", raw.tell() + start, shape)
