"""The file: safetensors, with a format version in its header and a checksum among its arrays.

The safetensors library needs a path or the whole file as bytes. Model files also go to and from
streams and may exceed memory, so arrays are written, read and hashed here in one sequential pass.
"""

import hashlib
import json
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from nearkin.io import limits

FORMAT_VERSION = 2
DTYPES = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_VERSION_KEY = "nearkin_format"
_CHECKSUM_KEY = "sha256"  # of the whole file, less these bytes
_CHECKSUM_BYTES = 32
_CHUNK_BYTES = 1 << 20
_MIN_MAPPED_BYTES = 1 << 20


class _Entry(NamedTuple):
    """One array of the header. `start` and `end` are byte offsets from the end of the header."""

    start: int
    end: int
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LazyTable:
    """A 2-D array that is written a few rows at a time, since it may not fit in memory."""

    shape: tuple[int, int]
    dtype: np.dtype
    take_rows: Callable[[np.ndarray], np.ndarray]


def write_arrays(arrays: dict[str, np.ndarray | LazyTable], file: IO[bytes]) -> None:
    """Write C-ordered arrays of the types in DTYPES."""
    # Wider types first, so that every array is aligned when the file is mapped.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {_VERSION_KEY: str(FORMAT_VERSION)}}
    offset = 0
    for name, array in [*ordered, (_CHECKSUM_KEY, np.empty(_CHECKSUM_BYTES, np.uint8))]:
        end = offset + prod(array.shape) * array.dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(prefix)
    file.write(prefix)
    for _, array in ordered:
        for chunk in _iterate_chunks(array):
            digest.update(chunk)
            file.write(chunk)
    file.write(digest.digest())


def read_arrays(
    file: IO[bytes], name: str, *, file_size: int | None = None, map_tables: bool = False
) -> tuple[int, dict[str, np.ndarray]]:
    """Verify one model at the file's position, and return its format version and arrays.

    With `file_size`, the model must fill the file. With `map_tables`, large 2-D arrays are
    read-only views of the file; all others are copies, which stay as they were when validated.
    """
    prefix, header = _read_header(file, name)
    version = _parse_version(header.pop("__metadata__", None), name)
    try:
        entries = _parse_entries(header)
        if file_size not in (None, len(prefix) + entries[-1].end):
            raise ValueError("its size does not match its header")
        data_start = file.tell() if map_tables else 0
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if map_tables else None
        digest = hashlib.sha256(prefix)
        arrays = {}
        for entry in entries:
            byte_count = entry.end - entry.start
            if mapping is not None and len(entry.shape) == 2 and byte_count >= _MIN_MAPPED_BYTES:
                array = np.frombuffer(
                    mapping, entry.dtype, prod(entry.shape), data_start + entry.start
                )
                # Hashing through the mapping would count the whole table as resident memory.
                for start in range(0, byte_count, _CHUNK_BYTES):
                    digest.update(file.read(min(_CHUNK_BYTES, byte_count - start)))
            else:
                array = np.empty(entry.shape, entry.dtype)
                for chunk in _iterate_chunks(array):
                    chunk[:] = _read_exactly(file, len(chunk))
                    if entry.name != _CHECKSUM_KEY:
                        digest.update(chunk)
            native_dtype = entry.dtype.newbyteorder("=")
            arrays[entry.name] = np.require(array, native_dtype, "A").reshape(entry.shape)
        if arrays.pop(_CHECKSUM_KEY).tobytes() != digest.digest():
            raise ValueError("its checksum does not match")
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise _build_damage_error(name, error) from error
    except MemoryError as error:
        raise MemoryError(f"{name} does not fit in memory. Load it with `mmap=True`.") from error
    return version, arrays


def _iterate_chunks(array: np.ndarray | LazyTable) -> Iterator[memoryview]:
    if isinstance(array, LazyTable):
        row_count, feature_count = array.shape
        step = max(1, _CHUNK_BYTES // (feature_count * array.dtype.itemsize))
        for start in range(0, row_count, step):
            rows = array.take_rows(np.arange(start, min(start + step, row_count)))
            yield from _iterate_chunks(np.ascontiguousarray(rows, array.dtype))
        return
    data = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]


def _read_exactly(file: IO[bytes], byte_count: int) -> bytes:
    """An unbuffered stream may return fewer bytes than requested before its end."""
    data = file.read(byte_count)
    while len(data) < byte_count:
        if not (more := file.read(byte_count - len(data))):
            raise ValueError("it ends early")
        data += more
    return data


def _build_damage_error(name: str, reason: object) -> ValueError:
    return ValueError(f"{name} is cut short or altered ({reason}). Copy it again, or fit again.")


def _build_foreign_file_error(name: str) -> ValueError:
    return ValueError(f"{name} is not a nearkin model file, or its start is damaged.")


def _read_header(file: IO[bytes], name: str) -> tuple[bytes, dict[str, Any]]:
    """Return all the bytes before the arrays, and the header that they hold."""
    try:
        prefix = _read_exactly(file, 10)
    except ValueError:
        raise _build_foreign_file_error(name) from None
    size = int.from_bytes(prefix[:8], "little")
    if prefix[8:] != b'{"' or size < 2:
        raise _build_foreign_file_error(name)
    if size > limits.MAX_MODEL_HEADER_BYTES:
        raise ValueError(
            f"{name} claims a header of {size:,} bytes, and the limit is "
            f"{limits.MAX_MODEL_HEADER_BYTES >> 20} MB. It may be damaged."
        )
    try:
        prefix += _read_exactly(file, size - 2)
        return prefix, json.loads(prefix[8:])
    except (ValueError, RecursionError):
        raise _build_damage_error(name, "its header cannot be read") from None


def _parse_version(metadata: Any, name: str) -> int:
    version = str(metadata.get(_VERSION_KEY)) if isinstance(metadata, dict) else ""
    if not version.isdecimal():
        raise _build_foreign_file_error(name)
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{name} has the newer format version {version}, and this nearkin reads up to version "
            f"{FORMAT_VERSION}. Upgrade nearkin. If it is the latest, the file is damaged."
        )
    return int(version)


def _parse_entries(header: dict[str, Any]) -> list[_Entry]:
    """Return the arrays in file order, having checked that they are contiguous."""
    entries = []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        entries.append(_Entry(start, end, name, DTYPES[fields["dtype"]], tuple(fields["shape"])))
    entries.sort(key=lambda entry: entry[:2])
    offset = 0
    for entry in entries:
        if not all(type(size) is int and size >= 0 for size in entry.shape):
            raise ValueError(f"array {entry.name} has the shape {entry.shape}")
        if (entry.start, entry.end) != (offset, offset + prod(entry.shape) * entry.dtype.itemsize):
            raise ValueError(f"the offsets of array {entry.name} do not match its shape")
        offset = entry.end
    return entries
