"""One query on an inverted file, in three kernel calls on buffers that are allocated once.

It finds the same neighbors as a batch does, since both use `search_lists`.
"""

from typing import Any

import numpy as np

from nearkin.search.arrays import allocate_aligned
from nearkin.search.backends.base import Dataset
from nearkin.search.backends.ivf import InvertedFile, Probing, get_capacity
from nearkin.search.backends.ivf_kernels import RANK, search_lists
from nearkin.search.refine import fill_distances
from nearkin.search.sorting import LANES, RUN_LENGTH, SortBuffer, sort_entries
from nearkin.simd.compiling import KernelFunction, kernel


class SingleQuerySearch:
    """The search for one k. Only one thread may use it at a time."""

    def __init__(
        self, dataset: Dataset, inverted_file: InvertedFile, probing: Probing, k: int
    ) -> None:
        capacity = get_capacity(k)
        state = inverted_file.allocate_state(
            1, capacity, lambda _, shape, dtype: allocate_aligned(shape, dtype)
        )
        state.counters[0, RANK] = k
        self._encode_queries = inverted_file.encode_queries
        self._buffer = inverted_file.allocate_queries(1)
        self._query = np.empty((1, dataset.feature_count))
        router = inverted_file.get_router(probing)
        self._scan_arguments = inverted_file.lists, router, self._buffer.encoded, state
        size = 2 * (capacity + LANES)
        self._sorted = SortBuffer(
            np.empty(size), np.empty(size, np.int64), np.empty(2 * RUN_LENGTH, np.int32)
        )
        self._refine_arguments = (
            *(dataset.metric.distance, dataset.metric.params, dataset.rows, self._query),
            *(state.offsets, state.candidates.reshape(-1), self._sorted, k),
        )

    def search(self, query: np.ndarray, keeps_ties: bool) -> Any:
        """Return (offsets, indices, distances), or None if the query is invalid or given up."""
        self._query[:] = query
        if not self._encode_queries(self._query, self._buffer):
            return None
        search_lists(*self._scan_arguments)
        start, stop = _refine_candidates(*self._refine_arguments, keeps_ties)
        if start == stop:
            return None
        distances, indices, _ = self._sorted
        offsets = np.array((0, stop - start))
        return offsets, indices[None, start:stop].copy(), distances[None, start:stop].copy()


@kernel
def _refine_candidates(
    distance: KernelFunction,
    params: Any,
    rows: np.ndarray,
    query: np.ndarray,
    offsets: np.ndarray,
    candidates: np.ndarray,
    buffer: SortBuffer,
    k: int,
    keeps_ties: bool,
) -> tuple[int, int]:
    """Return the range of `buffer` that has the neighbors: empty if there are fewer than k."""
    count = offsets[1]
    if count < k:
        return 0, 0
    for entry in range(count):
        buffer.indices[entry] = candidates[entry]
    fill_distances(distance, params, rows, query, offsets, buffer.indices[:count], buffer.distances)
    start = sort_entries(buffer, 0, count)
    stop = start + k
    while keeps_ties and stop < start + count:
        if buffer.distances[stop] > buffer.distances[stop - 1]:
            break
        stop += 1
    return start, stop
