"""Brute force on dense rows: every exact distance. For small searches, and as the last resort."""

from typing import Any

import numpy as np

from nearkin.search.backends.base import Dataset, ExhaustiveBackend
from nearkin.search.backends.cost_model import should_transpose_rows
from nearkin.search.metrics.reductions import LANES
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, allocating_kernel, inlined, kernel
from nearkin.simd.memory import load, load_partial, store, store_partial
from nearkin.simd.operations import convert, minimum, transpose

_SQUARE_SIZE = LANES * LANES
_CACHED_VALUES = 4096  # a chunk of rows that stays in the L1 cache for all queries
_VALUES_PER_TASK = 1 << 20


class BruteForceBackend(ExhaustiveBackend):
    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return dataset.is_dense

    def compute_distances(self, queries: np.ndarray, thread_count: int) -> np.ndarray:
        rows, metric = self.dataset.rows, self.dataset.metric
        queries = np.array(queries, np.float64, order="C")
        matrix = np.empty((len(queries), len(rows)))
        chunk_size = max(1, _VALUES_PER_TASK // queries.size)
        fill = _fill_matrix
        if len(rows) >= LANES and should_transpose_rows(metric, rows.shape[1], len(queries)):
            fill = _fill_matrix_by_blocks
            chunk_size += -chunk_size % LANES  # a partial block takes as long as a full one
        arguments = metric.distance, metric.params, rows, queries, matrix
        if chunk_size >= len(rows):
            fill(*arguments, 0, len(rows))
        else:
            chunks = split_range(len(rows), chunk_size)
            map_tasks(lambda chunk: fill(*arguments, chunk.start, chunk.stop), chunks, thread_count)
        return matrix


@kernel
def _fill_matrix(
    distance: KernelFunction,
    params: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    matrix: np.ndarray,
    start: int,
    stop: int,
) -> None:
    chunk_size = 1 + _CACHED_VALUES // rows.shape[1]
    for chunk_start in range(start, stop, chunk_size):
        for query in range(len(queries)):
            for row in range(chunk_start, minimum(chunk_start + chunk_size, stop)):
                matrix[query, np.uintp(row)] = distance(rows[np.uintp(row)], queries[query], params)


@allocating_kernel
def _fill_matrix_by_blocks(
    distance: KernelFunction,
    params: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    matrix: np.ndarray,
    start: int,
    stop: int,
) -> None:
    block = np.empty((rows.shape[1] + LANES, LANES))
    for first_row in range(start, stop, LANES):
        _fill_block_distances(
            distance, params, rows[first_row:stop], queries, block, matrix, first_row
        )


@inlined
def _fill_block_distances(
    distance: KernelFunction,
    params: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    block: np.ndarray,
    matrix: np.ndarray,
    first_row: int,
) -> None:
    """Transpose the first LANES rows into `block`, and compute their distances in the lanes."""
    feature_count = rows.shape[1]
    for column in range(0, feature_count, LANES):
        for lane in range(LANES):
            row = rows[np.uintp(minimum(lane, len(rows) - 1))]
            values = convert(load_partial(row, column, feature_count - column, LANES), np.float64)
            store(block, (column + lane) * LANES, values)
        store(block, column * LANES, transpose(load(block, column * LANES, _SQUARE_SIZE)))
    for query in range(len(queries)):
        distances = distance(block, queries[query], params)
        store_partial(matrix, query * matrix.shape[1] + first_row, len(rows), distances)
