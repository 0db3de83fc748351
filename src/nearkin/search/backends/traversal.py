"""What the k-d tree and the partitions share: searching one query at a time, a block at a time.

The rows of a block lie across the lanes of a vector. A query collects the rows whose score meets
its threshold, which falls as better rows are found.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import get_scratch_array
from nearkin.search.backends.base import Candidates, QueryBatch, ThresholdProof
from nearkin.search.filters import KernelFilter, passes_filter
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    QuantizedQueries,
    Quantizer,
    ScoreScale,
)
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import load, store, store_selected
from nearkin.simd.operations import (
    convert,
    count_trailing_zeros,
    splat,
    to_bitmask,
)

BLOCK_ROWS = 32
MAX_BATCH_SIZE = 4096
_LANES = BLOCK_ROWS // 2
_CANDIDATES_PER_CHUNK = 1 << 18


class TraversalState(NamedTuple):
    k: int  # with 0, thresholds stay as given
    max_visits: int  # blocks per query
    row_filter: KernelFilter
    scores: np.ndarray  # of the current query's candidates
    rows: np.ndarray
    workspace: np.ndarray  # int32, for the search function's own use
    thresholds: np.ndarray  # one for each query of the batch


def create_traversal_state(
    quantizer: Quantizer, queries: QuantizedQueries, batch: QueryBatch, max_visits: int
) -> TraversalState:
    capacity = max_visits * BLOCK_ROWS + 4 * BLOCK_ROWS
    return TraversalState(
        batch.k,
        max_visits,
        batch.row_filter.pack(),
        get_scratch_array("scores", (capacity,), np.int32),
        get_scratch_array("rows", (capacity,), np.int32),
        # Enough for the tree's stack, or for the lists of a search of partitions.
        get_scratch_array("workspace", ((1 << 14) + max_visits + 2 * batch.k,), np.int32),
        quantizer.compute_thresholds(queries, batch.radii),
    )


def traverse_structure(
    search: KernelFunction,
    structure: Any,
    quantizer: Quantizer,
    queries: QuantizedQueries,
    state: TraversalState,
) -> Iterator[Candidates]:
    """Yield candidates from search(structure, accumulate, scale, queries, query, state).

    That returns (number of candidates, threshold) for one query, or (0, MIN_SCORE) if it needs
    more than `state.max_visits` blocks.
    """
    thresholds, scale = state.thresholds, quantizer.score_scale
    start = 0
    while start < len(thresholds):
        offsets = np.empty(len(thresholds) - start + 1, np.int64)
        indices = get_scratch_array("indices", (_CANDIDATES_PER_CHUNK + len(state.rows),), np.int64)
        stop = _search_queries(
            search, structure, quantizer.accumulate, scale, queries, start, state, offsets, indices
        )
        chunk = slice(start, stop)
        chunk_queries = queries if stop - start == len(thresholds) else queries.take(chunk)
        proof = ThresholdProof(quantizer, chunk_queries, thresholds[chunk])
        offsets = offsets[: stop - start + 1]
        yield Candidates(chunk, offsets, indices[: offsets[-1]], None, proof)
        start = stop


@kernel
def _search_queries(
    search: KernelFunction,
    structure: Any,
    accumulate: KernelFunction,
    scale: ScoreScale,
    queries: QuantizedQueries,
    start: int,
    state: TraversalState,
    offsets: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Search from query `start` until the output is full. Return the first query not searched."""
    query = start
    written = offsets[0] = 0
    while query < len(state.thresholds) and written < _CANDIDATES_PER_CHUNK:
        count, threshold = search(structure, accumulate, scale, queries, query, state)
        candidate = 0
        while True:  # whole vectors: the next query's candidates overwrite the excess
            store(
                indices, written + candidate, convert(load(state.rows, candidate, _LANES), np.int64)
            )
            candidate += _LANES
            if candidate >= count:
                break
        written += count
        state.thresholds[query] = threshold
        query += 1
        offsets[query - start] = written
    return query


@inlined
def filter_block(
    row_filter: KernelFilter,
    query: int,
    scores: np.ndarray,
    rows: np.ndarray,
    row_offset: int,
    threshold: int,
) -> None:
    """Set to MAX_SCORE those of a block's scores that meet the threshold but fail the filter.

    The block's row indices start at the flat position `row_offset` of `rows`.
    """
    hits = to_bitmask(load(scores, 0, BLOCK_ROWS) <= threshold)
    while hits:
        lane = count_trailing_zeros(hits)
        hits &= hits - 1
        row = rows.flat[row_offset + lane]
        if row < 0 or not passes_filter(row_filter, row, query):
            scores[lane] = MAX_SCORE


@inlined
def append_block(state: TraversalState, size: int, scores: Any, rows: Any, threshold: int) -> int:
    """Append those of a block's rows that meet the threshold. Return the new size."""
    is_kept = scores <= threshold
    store_selected(state.scores, size, scores, is_kept)
    return size + store_selected(state.rows, size, rows, is_kept)


@inlined
def prune_candidates(state: TraversalState, size: int, threshold: int) -> int:
    """Drop the candidates above the threshold. Return how many are left."""
    store(state.scores, size, splat(np.int32(MAX_SCORE), _LANES))
    kept_count = 0
    for offset in range(0, size, _LANES):
        scores, rows = load(state.scores, offset, _LANES), load(state.rows, offset, _LANES)
        kept_count = append_block(state, kept_count, scores, rows, threshold)
    return kept_count
