"""Arrays as kernels need them: conversion and validation of tables, and working memory.

A table is a read-only 2-D array, a CSR matrix, a `DeviceTable` or a `RemoteTable`.
"""

import math
import threading
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import inlined, kernel

MAX_MAGNITUDE = 1e150  # squares of larger differences overflow float64
MIN_MAGNITUDE = 1e-150  # and squares of smaller ones underflow
FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_MAGNITUDES = {"f": np.float32(FLOAT32_MAX), "d": MAX_MAGNITUDE}  # by dtype, in that dtype
MAX_EXACT_INTEGER = 2**53  # float64 holds only some of the integers above it
_MAX_REORDERED_BYTES = 1 << 28  # a larger borrowed array keeps its layout, and is read more slowly
_VALUES_PER_TASK = 1 << 19
_CACHED_VALUES = 1 << 16  # a chunk that is still in the cache when it is read a second time
_SORTED_VALUES_PER_TASK = 1 << 16
_CACHE_LINE_BYTES = 64
_MAX_SCRATCH_BYTES = 32 << 20
_TENSOR_DTYPES = {"torch.float16": "float32", "torch.bfloat16": "float32"} | {
    f"torch.{name}": name for name in ("float32", "float64", "uint8", "int8", "int16", "int32")
}

_scratch_buffers = threading.local()


class RemoteTable(ABC):
    """An immutable table whose rows other processes hold, validate and search.

    One that holds an index's rows, rather than queries, also needs `append_rows(rows)`.
    """

    shape: tuple[int, int]

    @abstractmethod
    def __getitem__(self, indices: np.ndarray) -> Any:
        """Fetch rows to this process."""

    @abstractmethod
    def select_rows(self, indices: np.ndarray) -> "RemoteTable":
        """Return a remote table of the rows at these ascending indices."""


class DeviceTable:
    """A 2-D PyTorch tensor, which stays on its device until the CPU needs the values."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        self.shape: tuple[int, int] = tuple(tensor.shape)

    @staticmethod
    def supports(values: Any) -> bool:
        """Whether `values` is a dense 2-D tensor, not empty, in a dtype that kernels read."""
        is_supported_tensor = str(getattr(values, "dtype", "")) in _TENSOR_DTYPES
        return is_supported_tensor and values.ndim == 2 and values.numel() and not values.is_sparse

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the host copy."""
        return np.dtype(_TENSOR_DTYPES[str(self.tensor.dtype)])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> "DeviceTable":
        return DeviceTable(self.tensor[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._host_copy, dtype, copy=copy)

    @cached_property
    def _host_copy(self) -> np.ndarray:
        return as_read_only(np.ascontiguousarray(convert_tensor(self.tensor)))


def convert_tensor(X: Any) -> Any:
    """Return a PyTorch tensor as an array, on any device and of any dtype, or else `X` as is."""
    if not hasattr(X, "detach") or isinstance(X, type):
        return X
    tensor = X.detach().cpu()
    is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow_float else tensor).numpy()  # NumPy has no bfloat16


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba compiles separately for writable and read-only arrays."""
    if not array.flags.writeable:
        return array
    view = array.view()
    view.setflags(write=False)
    return view


def take_rows(table: Any, indices: np.ndarray) -> Any:
    """Return table[indices]: C-contiguous if the table is dense."""
    if type(table) is np.ndarray:
        if table.flags.c_contiguous:
            return table.take(indices, axis=0)
        return np.ascontiguousarray(table[indices])
    return table[indices]


def gather_rows(rows: Any, indices: np.ndarray, thread_count: int) -> Any:
    """Like `take_rows`, but copy in parallel and return a read-only table."""
    if type(rows) is not np.ndarray:
        return rows[indices]
    gathered = np.empty((len(indices), rows.shape[1]), rows.dtype)

    def gather_chunk(chunk: slice) -> None:
        if rows.flags.c_contiguous:  # the default mode would go through a buffer
            rows.take(indices[chunk], axis=0, out=gathered[chunk], mode="clip")
        else:
            gathered[chunk] = rows[indices[chunk]]

    map_tasks(
        gather_chunk, split_range(len(indices), 1 + _VALUES_PER_TASK // rows.shape[1]), thread_count
    )
    return as_read_only(gathered)


def validate_table(values: Any, allow_nan: bool, thread_count: int, *, copy: bool = False) -> Any:
    """Return `values` as a table that kernels can read. Without `copy`, copy as little as possible.

    Raise ValueError, naming the row and column, for a value that no distance can be computed from.
    """
    if type(values) is not np.ndarray and sp.issparse(values):
        if values.ndim != 2 or values.dtype.kind == "c":
            raise ValueError("Expected a sparse table of rows and columns, with real values.")
        table = values.tocsr(copy=copy)
        if not table.has_canonical_format:
            table = _sum_duplicate_entries(table, thread_count)
        entries = _convert_dtype(table.data).reshape(-1, 1)
        _check_and_copy(table, entries, None, allow_nan, thread_count)
        return table
    if type(values) is DeviceTable:
        magnitude = max(abs(limit.item()) for limit in values.tensor.aminmax())
        if magnitude == 0 or MIN_MAGNITUDE <= magnitude <= MAX_MAGNITUDE:
            return DeviceTable(values.tensor.clone()) if copy else values
        # Otherwise the checks below decide, and name the row and the column.
    array = np.asarray(values)
    if array.ndim != 2:
        raise ValueError(f"Expected a table of rows and columns, not {array.ndim} dimensions.")
    source = _convert_dtype(array)
    needs_reordering = not source.flags.c_contiguous and source.nbytes <= _MAX_REORDERED_BYTES
    target = None
    if needs_reordering or (copy and np.may_share_memory(source, array)):
        target = np.empty(source.shape, source.dtype)
    _check_and_copy(source, source, target, allow_nan, thread_count)
    return as_read_only(source if target is None else target)


def check_min_magnitude(table: Any) -> None:
    """Raise ValueError if the table has nonzero values, but all their squares underflow."""
    if type(table) is DeviceTable:  # `validate_table` moves such values to the host
        return
    values = table if type(table) is np.ndarray else table.data.reshape(-1, 1)
    if values.dtype != np.float64:
        return
    largest = 0.0
    for chunk in split_range(len(values), 1 + _CACHED_VALUES // 16 // values.shape[1]):
        largest = np.fmax.reduce(np.abs(values[chunk]), axis=None, initial=largest)
        if largest >= MIN_MAGNITUDE:
            return
    if largest:
        raise ValueError(
            f"The largest value in the input is {largest:g}, but this metric needs a range from "
            f"{MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}. Rescale the columns."
        )


def _convert_dtype(array: np.ndarray) -> np.ndarray:
    """Return the same values in a dtype that Numba supports."""
    if array.dtype.char in "bBhHiIlLqQfd" and array.dtype.isnative and array.flags.aligned:
        return array
    if array.dtype == np.bool_:
        return array.view(np.uint8)
    if array.dtype.kind in "iu":
        return array.astype(array.dtype.newbyteorder("="))
    return array.astype(np.float32 if array.dtype.char == "e" else np.float64)


def _sum_duplicate_entries(matrix: Any, thread_count: int) -> Any:
    """Return a copy of a CSR matrix in which each row's columns are sorted and distinct."""

    def sort_chunk(chunk: slice) -> Any:
        rows = matrix[chunk]  # a copy
        rows.sum_duplicates()
        return rows

    row_count = matrix.shape[0]
    task_count = min(thread_count, 1 + matrix.nnz // _SORTED_VALUES_PER_TASK)
    chunks = split_range(row_count, 1 + row_count // task_count)
    return sp.vstack(map_tasks(sort_chunk, chunks, thread_count), format="csr")


def _check_and_copy(
    table: Any, values: np.ndarray, target: np.ndarray | None, allow_nan: bool, thread_count: int
) -> None:
    """Check the `values` of `table` and copy them to `target`, if any, in one parallel pass."""
    if values.dtype.kind != "f" and values.itemsize < 8 and target is None:
        return  # every such integer is valid

    def process_chunk(chunk: slice) -> None:
        rows = values[chunk]
        if not _copy_if_valid(rows, None if target is None else target[chunk], allow_nan):
            flat = rows.ravel()
            start, stop = 0, len(flat)
            while stop - start > 1:  # bisect for the first invalid value
                middle = (start + stop) // 2
                if _copy_if_valid(flat[start:middle], None, allow_nan):
                    start = middle
                else:
                    stop = middle
            raise _create_value_error(table, chunk.start * values.shape[1] + start, flat[start])

    chunk_values = _VALUES_PER_TASK if values.flags.c_contiguous else _CACHED_VALUES
    if values.size > chunk_values or not _copy_if_valid(values, target, allow_nan):
        chunks = split_range(len(values), 1 + chunk_values // values.shape[1])
        map_tasks(process_chunk, chunks, thread_count)


def _copy_if_valid(values: np.ndarray, target: np.ndarray | None, allow_nan: bool) -> bool:
    """Return whether all `values` are valid. Copy them to the contiguous `target`, if given."""
    dtype = values.dtype
    if target is not None and not (dtype.kind == "f" and values.flags.c_contiguous):
        np.copyto(target, values)
        values, target = target, None
    flat = as_read_only(values.ravel())
    if dtype.kind != "f":
        return dtype.itemsize < 8 or not _count_inexact_integers(flat)
    flat_target = np.empty(0, dtype) if target is None else target.ravel()
    return _copy_valid_floats(flat, flat_target, _MAX_MAGNITUDES[dtype.char], allow_nan)


def _create_value_error(table: Any, position: int, value: Any) -> ValueError:
    if sp.issparse(table):
        row = np.searchsorted(table.indptr, position, "right") - 1
        column = table.indices[position]
    else:
        row, column = divmod(position, table.shape[1])
    location = f"at row {row}, column {column} (counting from 0)"
    if isinstance(value, np.integer):
        return ValueError(
            f"Input contains {value} {location}, outside the range of ±2**53 in which float64 "
            "holds every integer. Subtract an offset from the column, or convert it to float."
        )
    if np.isnan(value):
        return ValueError(
            f'Input contains NaN {location}. Impute missing values, or use metric="nan_euclidean".'
        )
    if np.isinf(value):
        return ValueError(f"Input contains infinity {location}. Remove or replace it.")
    return ValueError(
        f"Input contains {value:g} {location}, too large for a distance. Rescale the column."
    )


@kernel
def _copy_valid_floats(
    values: np.ndarray, target: np.ndarray, max_magnitude: float, allow_nan: bool
) -> bool:
    """Read each value once, for the check and for the copy. An empty `target` gets no copy."""
    is_too_large = has_nan = False
    for index in range(len(values)):
        value = values[index]
        is_too_large |= abs(value) > max_magnitude
        has_nan |= value != value
        if len(target):
            target[index] = value
    return not (is_too_large or has_nan > allow_nan)


@kernel
def _count_inexact_integers(values: np.ndarray) -> int:
    """Count the integers that have more significant bits than float64 does."""
    count = 0
    for index in range(len(values)):
        magnitude = np.uint64(abs(values[index]))
        lowest_set_bit = magnitude & (np.uint64(0) - magnitude)
        count += (magnitude != 0) & (magnitude // np.uint64(MAX_EXACT_INTEGER) >= lowest_set_bit)
    return count


class SparseRows(NamedTuple):
    """A canonical CSR matrix, as kernels take it."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    feature_count: int


class SparseRow(NamedTuple):
    """The entries from `start` to `stop` of a CSR matrix."""

    columns: np.ndarray
    values: np.ndarray
    start: int
    stop: int
    feature_count: int


def unpack_csr(matrix: Any) -> SparseRows:
    """Return a canonical CSR matrix's arrays in few dtypes, since each is compiled separately."""
    feature_count = int(matrix.shape[1])
    column_dtype = np.int32 if feature_count < 2**31 else np.int64
    return SparseRows(
        as_read_only(np.ascontiguousarray(matrix.indptr, np.int64)),
        as_read_only(np.ascontiguousarray(matrix.indices, column_dtype)),
        as_read_only(np.ascontiguousarray(matrix.data, np.float64)),
        feature_count,
    )


@inlined
def get_sparse_row(rows: SparseRows, index: int) -> SparseRow:
    start = rows.offsets[index]
    stop = rows.offsets[index + 1]
    return SparseRow(rows.columns, rows.values, start, stop, rows.feature_count)


def sample_row_indices(row_count: int, sample_size: int) -> np.ndarray:
    """Return row indices in golden-ratio steps, which align with no period in a table."""
    positions = np.arange(sample_size) * 0.6180339887498949
    return ((positions - np.floor(positions)) * row_count).astype(np.intp)


def group_by_label(labels: np.ndarray, label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Counting sort. Return (offsets, members): label i has members[offsets[i]:offsets[i + 1]]."""
    offsets = np.zeros(label_count + 2, np.int64)
    members = np.empty(len(labels), np.uint32)
    _sort_by_label(labels, offsets, members)
    return offsets[:-1], members


@kernel
def _sort_by_label(labels: np.ndarray, offsets: np.ndarray, members: np.ndarray) -> None:
    # offsets[i + 1] is the write position of label i, and so ends as the start of label i + 1.
    for label in labels:
        offsets[label + 2] += 1
    for label in range(2, len(offsets)):
        offsets[label] += offsets[label - 1]
    for row in range(len(labels)):
        members[offsets[labels[row] + 1]] = row
        offsets[labels[row] + 1] += 1


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a new array that starts on a cache line, so that no vector load spans two."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def get_scratch_array(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an aligned, uninitialized array, valid until this thread asks for `name` again.

    Each thread reuses its buffers, because page faults cost more than a small batch's search.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = getattr(_scratch_buffers, name, None)
    if buffer is None or len(buffer) < size:
        buffer = allocate_aligned((size,), np.uint8)
        if size <= _MAX_SCRATCH_BYTES:
            setattr(_scratch_buffers, name, buffer)
    return np.ndarray(shape, dtype, buffer)
