"""The request and the result of a search, and operations on ragged neighbor lists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.threads import map_tasks
from nearkin.simd.compiling import kernel
from nearkin.simd.memory import prefetch
from nearkin.simd.operations import minimum

_MIN_PREFETCHED_ROWS = 2048  # a smaller result stays in the cache
_PREFETCH_DISTANCE = 8
_WORD_DTYPES = np.dtype(np.float64), np.dtype(np.int64)


class Request(NamedTuple):
    """Which rows to find for each query: the `k` nearest among those within `radius` (inclusive).

    k = 0 means no limit on the count. With `ties`, every row at the k-th distance is kept, so a
    query may get more than k. A `target_recall` below 1 lets the search miss some of the rows.
    """

    k: int = 0
    radius: float = np.inf
    ties: bool = False
    target_recall: float = 1.0


class Neighbors(NamedTuple):
    """Query i has indices[offsets[i]:offsets[i + 1]], ordered by (distance, row index)."""

    offsets: np.ndarray  # int64, (n_queries + 1,)
    indices: np.ndarray  # int64
    distances: np.ndarray  # float64

    @property
    def n_queries(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, query_indices: np.ndarray) -> "Neighbors":
        """Return the neighbors of the given queries, in that order."""
        starts = self.offsets[query_indices]
        offsets, positions = concatenate_ranges(starts, self.sizes[query_indices])
        return Neighbors(offsets, self.indices[positions], self.distances[positions])


# Each batch's query indices, and their neighbors.
Batches = list[tuple[np.ndarray, Neighbors]]


def create_empty_neighbors(query_count: int) -> Neighbors:
    """Return an empty list for each query."""
    return Neighbors(np.zeros(query_count + 1, np.int64), np.empty(0, np.int64), np.empty(0))


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the cumulative sum of `sizes`, starting with 0."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges [start, start + size). Return their offsets and their values."""
    offsets = compute_offsets(sizes)
    return offsets, np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def merge_batches(batches: Batches, thread_count: int = 1) -> Neighbors:
    """Return the lists ordered by query index, then by batch. Each entry is copied once."""
    order = np.argsort(np.concatenate([indices for indices, _ in batches]), kind="stable")
    offsets = compute_offsets(np.concatenate([batch.sizes for _, batch in batches])[order])
    merged = Neighbors(offsets, np.empty(offsets[-1], np.int64), np.empty(offsets[-1]))
    destinations = np.empty(len(order), np.int64)
    destinations[order] = offsets[:-1]
    batch_starts = compute_offsets(np.array([len(indices) for indices, _ in batches]))

    def copy_batch(batch: int) -> None:
        _copy_lists(batches[batch][1], destinations[batch_starts[batch] :], merged)

    map_tasks(copy_batch, range(len(batches)), thread_count)
    return merged


def merge_array_batches(batches: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Like `merge_batches`, for arrays with one row per query."""
    query_indices, values = map(np.concatenate, zip(*batches, strict=True))
    return values[np.argsort(query_indices)]


class ResultCollector:
    """Reduces batches of neighbors, from any thread in any order, to results in query order."""

    def __init__(
        self, query_count: int, reduce: Callable[..., Any] | None, query_data: np.ndarray | None
    ) -> None:
        self._query_count = query_count
        self._reduce = reduce
        self._query_data = query_data
        self._batches: Batches = []
        self._arrays: dict[int, np.ndarray] = {}
        self._is_tuple = False

    def add_batch(self, query_indices: np.ndarray, neighbors: Neighbors) -> None:
        result: Any = neighbors
        if self._reduce is not None:
            extra = () if self._query_data is None else (self._query_data[query_indices],)
            result = self._reduce(neighbors, *extra)
        if type(result) is Neighbors:
            self._batches.append((query_indices, result))
        elif result is not None:
            self._is_tuple = isinstance(result, tuple)
            for position, values in enumerate(result if self._is_tuple else (result,)):
                if self._query_count == 1:
                    self._arrays[position] = values
                    continue
                if position not in self._arrays:  # setdefault settles a race between threads
                    shape = self._query_count, *values.shape[1:]
                    self._arrays.setdefault(position, np.empty(shape, values.dtype))
                _assign_rows(self._arrays[position], query_indices, values)

    def get_result(self, thread_count: int, order: np.ndarray | None) -> Any:
        """Return what `reduce` returned, for all queries or for those in `order`."""
        if self._batches:
            is_single = self._query_count == 1
            merged = (
                self._batches[0][1] if is_single else merge_batches(self._batches, thread_count)
            )
            return merged if order is None else merged.take(order)
        arrays = list(self._arrays.values())
        if order is not None:
            arrays = map_tasks(lambda array: array.take(order, axis=0), arrays, thread_count)
        return tuple(arrays) if self._is_tuple else arrays[0] if arrays else None


def _assign_rows(array: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    is_large = len(array) >= _MIN_PREFETCHED_ROWS
    if is_large and array.dtype == values.dtype and array.dtype in _WORD_DTYPES:
        words = np.ascontiguousarray(values).reshape(len(values), -1).view(np.int64)
        _scatter_rows(array.reshape(len(array), -1).view(np.int64), indices, words)
    else:
        array[indices] = values


@kernel
def _scatter_rows(array: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """NumPy's own assignment waits for each row's memory in turn, and is five times slower."""
    column_count = array.shape[1]
    for row in range(len(indices)):
        next_offset = indices[minimum(row + _PREFETCH_DISTANCE, len(indices) - 1)] * column_count
        prefetch(array, next_offset)
        prefetch(array, next_offset + column_count - 1)
        for column in range(column_count):
            array[np.uintp(indices[row]), column] = values[row, column]


@kernel
def _copy_lists(batch: Neighbors, destinations: np.ndarray, merged: Neighbors) -> None:
    for query in range(len(batch.offsets) - 1):
        start = batch.offsets[query]
        for entry in range(batch.offsets[query + 1] - start):
            source = np.uintp(start + entry)
            target = np.uintp(destinations[query] + entry)
            merged.indices[target] = batch.indices[source]
            merged.distances[target] = batch.distances[source]
