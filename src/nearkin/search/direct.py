"""Small searches in one kernel call, on the rows as they are: no codes, no plan and no batches.

The kernel checks the queries, and inserts each row's exact distance into a sorted list. Under the
Euclidean norm it first computes four squared distances at once in the precision of the values,
and skips the rows that are provably farther than the k-th so far.

It gives up on whatever is unusual, such as an invalid value or a long run of ties. The planner
then searches again, and raises any error.
"""

import math
from typing import Any

import numpy as np

from nearkin.search.arrays import MAX_EXACT_INTEGER
from nearkin.search.backends.base import Dataset
from nearkin.search.backends.cost_model import BATCH_OVERHEAD
from nearkin.search.quantizers.float32 import get_error_factor
from nearkin.simd.compiling import (
    KernelFunction,
    KernelNotReadyError,
    defer_compilation,
    inlined,
    kernel,
)
from nearkin.simd.memory import load, load_partial
from nearkin.simd.operations import (
    add_adjacent_pairs,
    convert,
    count_trailing_zeros,
    maximum,
    minimum,
    multiply_add,
    split_halves,
    to_bitmask,
)

_LANES = 8
_TILE_ROWS = 4
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_TIE_CAPACITY = 16  # list entries for each query beyond its k, shared by all the queries
# All times are nanoseconds.
_PLANNED_SEARCH_TIME = 0.6 * BATCH_OVERHEAD  # the least that a planned search takes
_FIRST_PLAN_TIME = 2 * BATCH_OVERHEAD  # and what the first adds, to create and compare back ends
_MAX_TIME = 9e5  # above this, a planned search's threads pay


class DirectSearch:
    """Searches dense rows directly, until that has cost as much as encoding them would have."""

    def __init__(self, dataset: Dataset) -> None:
        self._rows = rows = dataset.rows
        metric = dataset.metric
        self._remaining_time = dataset.costs.encoding_time + _FIRST_PLAN_TIME
        self._distance_time = row_time = dataset.costs.distance_time * metric.relative_cost
        self._query_dtype: np.dtype = _FLOAT64
        # The factor by which rounding can raise a sum of squares. None computes every distance.
        error_factor = None
        if metric.is_euclidean and rows.flags.c_contiguous:
            error_factor = get_error_factor(dataset.feature_count)
            row_time = 0.8 + 0.025 * rows.strides[0]
            if rows.dtype == _FLOAT32:
                self._query_dtype = _FLOAT32
        self._arguments = metric.distance, metric.params, error_factor, rows
        self._scan_time = dataset.row_count * row_time
        self._compiled_dtype: np.dtype | None = None  # of the latest queries that the kernel took

    def search(self, queries: np.ndarray, k: int, keeps_ties: bool, may_defer: bool) -> Any:
        """Return (offsets, indices, distances), or None. `queries` need not have valid values.

        The last two have a row per query, or with `keeps_ties` are flat, as in `Neighbors`.
        """
        row_count, query_count = len(self._rows), len(queries)
        if row_count < _TILE_ROWS:
            return None
        insertion_count = k * (1 + math.log(row_count / k))
        time = query_count * (self._scan_time + insertion_count * (20 + k + self._distance_time))
        if time > _PLANNED_SEARCH_TIME:
            if time > _MAX_TIME or time - _PLANNED_SEARCH_TIME > self._remaining_time:
                return None
            self._remaining_time -= time - _PLANNED_SEARCH_TIME
        dtype = self._query_dtype if queries.dtype is _FLOAT32 else _FLOAT64
        shape = query_count, k + _TIE_CAPACITY * keeps_ties
        result = np.empty(query_count + 1, np.int64), np.empty(shape, np.int64), np.empty(shape)
        arguments = *self._arguments, queries.astype(dtype, "C"), k, keeps_ties, *result
        if not may_defer or dtype is self._compiled_dtype:
            is_done = _find_nearest(*arguments)
        else:
            try:
                with defer_compilation(True):
                    is_done = _find_nearest(*arguments)
            except KernelNotReadyError:
                return None
        self._compiled_dtype = dtype
        if not (is_done and keeps_ties):
            return result if is_done else None
        offsets, indices, distances = result
        return offsets, indices.ravel()[: offsets[-1]], distances.ravel()[: offsets[-1]]


@kernel
def _find_nearest(
    distance: KernelFunction,
    params: Any,
    error_factor: float | None,
    rows: np.ndarray,
    queries: np.ndarray,
    k: int,
    keeps_ties: bool,
    offsets: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
) -> bool:
    offsets[0] = start = 0
    for position in range(len(queries)):
        query = queries[position]
        for column in range(len(query)):
            if not abs(query[column]) < MAX_EXACT_INTEGER:  # so its conversion was exact
                return False
        stop, radius = start, np.inf
        next_row = 0
        while next_row < len(rows):
            first_row = minimum(next_row, len(rows) - _TILE_ROWS)  # the last tile overlaps
            hits = (1 << _TILE_ROWS) - 1
            if error_factor is not None:
                # The constant covers underflow. A sum overflows only if the threshold does too.
                threshold = radius * radius * error_factor + 1e-37 * len(query)
                first_row, hits = _find_next_hits(rows, first_row, query, threshold)
            hits &= -1 << maximum(next_row - first_row, 0)
            next_row = first_row + _TILE_ROWS
            while hits:
                row = first_row + count_trailing_zeros(hits)
                hits &= hits - 1
                value = distance(rows[np.uintp(row)], query, params)
                if stop - start >= k and not keeps_ties:
                    if not value < radius:
                        continue
                    stop -= 1
                elif not value <= radius:
                    continue
                if stop == distances.size:
                    return False
                entry = stop
                while entry > start and distances.flat[entry - 1] > value:
                    distances.flat[entry] = distances.flat[entry - 1]
                    indices.flat[entry] = indices.flat[entry - 1]
                    entry -= 1
                distances.flat[entry] = value
                indices.flat[entry] = row
                stop += 1
                if stop - start >= k and distances.flat[start + k - 1] < radius:
                    radius = distances.flat[start + k - 1]
                    stop = start + k
        if stop - start < k:
            return False
        offsets[position + 1] = start = stop
    return True


@inlined
def _find_next_hits(
    rows: np.ndarray, first_row: int, query: np.ndarray, threshold: float
) -> tuple[int, int]:
    """Return the next tile with a row that meets the threshold, or the last, and its bit mask."""
    last_first_row = len(rows) - _TILE_ROWS
    while True:
        hits = to_bitmask(_compute_squares(rows, first_row, query) <= threshold)
        if hits or first_row == last_first_row:
            return first_row, hits
        first_row = minimum(first_row + _TILE_ROWS, last_first_row)


@inlined
def _compute_squares(rows: np.ndarray, first_row: int, query: np.ndarray) -> Any:
    """Return the squared distances to _TILE_ROWS rows."""
    size = len(query)
    i = first_row * size
    j, m, n = i + size, i + 2 * size, i + 3 * size
    stop = (size - 1) & -_LANES
    values = load_partial(query, stop, size - stop, _LANES)
    a = b = c = d = values - values
    a = _add_squares(a, load_partial(rows, i + stop, size - stop, _LANES), values, query)
    b = _add_squares(b, load_partial(rows, j + stop, size - stop, _LANES), values, query)
    c = _add_squares(c, load_partial(rows, m + stop, size - stop, _LANES), values, query)
    d = _add_squares(d, load_partial(rows, n + stop, size - stop, _LANES), values, query)
    for column in range(0, stop, _LANES):
        values = load(query, column, _LANES)
        a = _add_squares(a, load(rows, i + column, _LANES), values, query)
        b = _add_squares(b, load(rows, j + column, _LANES), values, query)
        c = _add_squares(c, load(rows, m + column, _LANES), values, query)
        d = _add_squares(d, load(rows, n + column, _LANES), values, query)
    low, high = split_halves(add_adjacent_pairs(add_adjacent_pairs(a, b), add_adjacent_pairs(c, d)))
    return low + high


@inlined
def _add_squares(sums: Any, row_values: Any, query_values: Any, query: np.ndarray) -> Any:
    differences = convert(row_values, query.dtype) - query_values
    return multiply_add(differences, differences, sums)
