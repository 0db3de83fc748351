"""From any back end's candidates to neighbors: float64 distances, the filter, top-k and ties."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nearkin.search.filters import (
    ALL_ROWS,
    KernelFilter,
    RowFilter,
    is_filter_active,
    overwrite_filtered,
    passes_filter,
)
from nearkin.search.metrics.base import Metric
from nearkin.search.neighbors import Neighbors, Request, merge_batches
from nearkin.search.sorting import LANES, RUN_LENGTH, SortBuffer, bound_kth_smallest, sort_entries
from nearkin.simd.compiling import KernelFunction, allocating_kernel, inlined, kernel
from nearkin.simd.memory import load_partial, prefetch
from nearkin.simd.operations import count_trailing_zeros, maximum, minimum, to_bitmask

_PREFETCHED_CACHE_LINES = 48


def compute_candidate_distances(
    metric: Metric, rows: np.ndarray, queries: np.ndarray, offsets: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the exact distances from query i to rows[indices[offsets[i]:offsets[i + 1]]]."""
    distances = np.empty(len(indices))
    queries = np.array(queries, np.float64, order="C")
    fill_distances(metric.distance, metric.params, rows, queries, offsets, indices, distances)
    return distances


def select_neighbors(
    offsets: np.ndarray,
    indices: np.ndarray | None,
    distances: np.ndarray,
    request: Request,
    row_filter: RowFilter = ALL_ROWS,
) -> tuple[Neighbors, np.ndarray]:
    """Keep the candidates that `request` and `row_filter` ask for, sorted. NaN is never kept.

    The candidates may come in any order, and their arrays are overwritten. `indices` is None if
    each query has the distance to every row. Also return each query's radius: its k-th distance,
    or `request.radius` if it has fewer than k candidates.
    """
    settings = int(request.k), float(request.radius), bool(request.ties), indices is None
    if indices is None:
        indices = np.empty(len(distances), np.int64)
    radii = np.empty(len(offsets) - 1)
    columns = None if row_filter.required is None else (row_filter.present, row_filter.required)
    _select(offsets, indices, distances, settings, row_filter.pack(), columns, radii)
    size = offsets[-1]
    return Neighbors(offsets, indices[:size].copy(), distances[:size].copy()), radii


def merge_neighbors(
    parts: Sequence[Neighbors], request: Request, row_filter: RowFilter = ALL_ROWS
) -> Neighbors:
    """Merge the results of the same queries on disjoint sets of rows, with global row indices."""
    query_indices = np.arange(parts[0].n_queries)
    offsets, indices, distances = merge_batches([(query_indices, part) for part in parts])
    # Each part has passed the mask and the keys already.
    row_filter = RowFilter(present=row_filter.present, required=row_filter.required)
    return select_neighbors(offsets[:: len(parts)].copy(), indices, distances, request, row_filter)[
        0
    ]


@kernel
def fill_distances(
    distance: KernelFunction,
    params: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
) -> None:
    # Candidates are scattered through memory, so prefetch a few of them ahead.
    feature_count = rows.shape[1]
    values_per_line = 64 // rows.itemsize
    lookahead = 1 + _PREFETCHED_CACHE_LINES * values_per_line // (
        feature_count + 2 * values_per_line
    )
    for query in range(len(queries)):
        for entry in range(offsets[query], offsets[query + 1]):
            next_row = rows[
                np.uintp(indices[np.uintp(minimum(entry + lookahead, len(indices) - 1))])
            ]
            column = 0
            while column < feature_count:
                prefetch(next_row, column)
                column += values_per_line
            prefetch(next_row, feature_count - 1)
            row = rows[np.uintp(indices[np.uintp(entry)])]
            distances[np.uintp(entry)] = distance(row, queries[query], params)


@allocating_kernel
def _select(
    offsets: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
    settings: tuple[int, float, bool, bool],
    row_filter: KernelFilter,
    columns: tuple[np.ndarray, np.ndarray] | None,
    radii: np.ndarray,
) -> None:
    max_size = 0
    for query in range(len(radii)):
        max_size = maximum(max_size, offsets[query + 1] - offsets[query])
    size = 2 * (max_size + LANES)
    buffer = SortBuffer(
        np.empty(size), np.empty(size, np.int64), np.empty(2 * RUN_LENGTH, np.int32)
    )
    candidates = Neighbors(offsets, indices, distances)
    _select_in_place(candidates, settings, row_filter, columns, buffer, radii)


@inlined
def _select_in_place(
    candidates: Neighbors,
    settings: tuple[int, float, bool, bool],
    row_filter: KernelFilter,
    columns: tuple[np.ndarray, np.ndarray] | None,
    buffer: SortBuffer,
    radii: np.ndarray,
) -> None:
    offsets, indices, distances = candidates
    k, max_radius, keeps_ties, has_all_rows = settings
    group_count = (k + k // 2 + LANES - 1) & -LANES
    read = written = 0
    for query in range(len(radii)):
        first, stop = read, offsets[query + 1]
        if has_all_rows:
            overwrite_filtered(distances[first:stop], row_filter, query, np.nan)
        elif is_filter_active(row_filter):
            for entry in range(first, stop):
                if not passes_filter(row_filter, indices[np.uintp(entry)], query):
                    distances[np.uintp(entry)] = np.nan
        radius = max_radius
        if columns is None and has_all_rows and 0 < group_count <= stop - first:
            radius = minimum(
                radius, bound_kth_smallest(distances[first:stop], k, group_count, buffer)
            )
        start = size = 0
        while read < stop:
            # Gather a few times k entries, then truncate to k, which shrinks the radius.
            capacity = 2 * maximum(size, k) + 2 * LANES if k else stop
            while read < stop and size < capacity:
                count = minimum(stop - read, LANES)
                hits = to_bitmask(load_partial(distances, read, count, LANES) <= radius)
                hits &= ~(-1 << count)
                while hits:
                    entry = read + count_trailing_zeros(hits)
                    hits &= hits - 1
                    position = np.uintp(start + size)
                    buffer.distances[position] = distances[np.uintp(entry)]
                    buffer.indices[position] = (
                        entry - first if has_all_rows else indices[np.uintp(entry)]
                    )
                    size += 1
                read += count
            start = sort_entries(buffer, start, size)
            if columns is not None:
                size, kth_distance = _truncate_per_column(
                    buffer, start, size, k, keeps_ties, columns[0], columns[1][query]
                )
                radius = minimum(radius, kth_distance)
            elif 0 < k <= size:
                radius = buffer.distances[start + k - 1]
                gathered, size = size, k
                while keeps_ties and size < gathered and buffer.distances[start + size] == radius:
                    size += 1
        for entry in range(size):
            source, target = np.uintp(start + entry), np.uintp(written + entry)
            distances[target], indices[target] = buffer.distances[source], buffer.indices[source]
        written += size
        offsets[query + 1] = written
        radii[query] = radius


@inlined
def _truncate_per_column(
    buffer: SortBuffer,
    start: int,
    size: int,
    k: int,
    keeps_ties: bool,
    present: np.ndarray,
    required: np.ndarray,
) -> tuple[int, float]:
    """Keep the sorted entries that are among the k nearest with a value in some required column.

    Return their count, and the largest k-th distance of a column: infinite if one has fewer than k.
    """
    distances, indices, _ = buffer
    is_kept = indices[len(indices) // 2 - start :]  # the free half
    for entry in range(size):
        is_kept[entry] = 0
    radius = -np.inf
    for column in range(len(required)):
        if required[column]:
            count, kth_distance = 0, np.inf
            for entry in range(size):
                distance = distances[np.uintp(start + entry)]
                if 0 < k <= count and not (keeps_ties and distance == kth_distance):
                    break
                if present[np.uintp(indices[np.uintp(start + entry)]), column]:
                    is_kept[entry] = 1
                    count += 1
                    kth_distance = distance if count == k else kth_distance
            radius = maximum(radius, kth_distance)
    kept_count = 0
    for entry in range(size):
        source, target = np.uintp(start + entry), np.uintp(start + kept_count)
        distances[target], indices[target] = distances[source], indices[source]
        kept_count += is_kept[entry]
    return kept_count, radius
