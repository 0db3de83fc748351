"""Search under dynamic time warping, in three stages that each discard most of what is left.

1. LB_Keogh, for every row. Each step of a row is matched with some step of the query inside the
   band, so it costs at least its squared distance to the range of those steps: the envelope.
2. The cost matrix in float32, for blocks of rows in ascending order of that bound. A cell is
   skipped once it plus the bound of the remaining steps exceeds the threshold in every lane.
3. The cost matrix in float64, for the rows whose float32 cost meets the threshold.

The first two stages read codes: the values less a center, scaled by a power of two, in float32.

Proof of the threshold. Let u = 2**-24, M be the query's largest code, and n bound the number of
terms on a path. Take a path whose cost is r**2, in either the scaled values or the codes. No value
of the row exceeds M + r, so rounding changes each difference by at most u * (2 M + r). By the
triangle inequality, the root of the path's cost changes by at most sqrt(n) * u * (2 M + r). Sums of
n terms that are not negative add a relative error of (1 + u)**n - 1, and underflow adds an absolute
one. So in both directions, one root is at most widen(the other), where widen(r) = factor * r +
margin. Rounding is monotonic, so the last cell is the least rounded cost of any path, and the same
holds for distances. Hence k float32 costs up to s prove a k-th distance up to widen(sqrt(s)), and
a row within a distance R has a float32 cost, and partial sums, up to widen(R)**2.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only, get_scratch_array, sample_row_indices
from nearkin.search.backends.base import (
    Candidates,
    Cost,
    Dataset,
    ExhaustiveBackend,
    QueryBatch,
    Workload,
)
from nearkin.search.filters import KernelFilter, overwrite_filtered
from nearkin.search.metrics.dtw import (
    FLOAT32_LANES,
    PairBlock,
    SeriesTable,
    Warping,
    allocate_block,
    compute_pair_distances,
    get_band,
    pad_series,
    warp_block,
)
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import inlined, kernel
from nearkin.simd.memory import broadcast, load, load_partial, store
from nearkin.simd.operations import (
    count_trailing_zeros,
    lane_indices,
    maximum,
    minimum,
    multiply_add,
    reduce_add_unordered,
    reduce_max,
    reinterpret,
    splat,
    to_bitmask,
    transpose,
)
from nearkin.simd.target import TARGET

_TILE_SIDE = 8  # codes are padded to a multiple of this, and transposed in squares of it
_TILE_SIZE = _TILE_SIDE * _TILE_SIDE
_CACHED_VALUES = 4096  # a chunk of codes that stays in the L1 cache for all queries
_MAX_QUERY_CODE = 1e12  # the rows' codes are at most 1, so no float32 cost overflows
_BUCKET_COUNT = 128  # bounds are sorted by their float32 exponent and first 3 bits: 16 octaves
_MIN_SPLIT_ROWS = 16 * FLOAT32_LANES  # fewer are sorted all at once
_CELL_TIME = 0.2 / TARGET.lanes  # nanoseconds for a cell of the band, if half of them are skipped
_BATCH_TIME = 1e7
_MAX_BATCH_PAIRS = 1 << 19
_MAX_BATCH_SIZE = 256


class _Codes(NamedTuple):
    table: SeriesTable  # float32, padded with NaN
    centers: np.ndarray  # one a channel
    scale: float


class _Queries(NamedTuple):
    """A batch of queries, in the units of the codes."""

    table: SeriesTable
    lower: np.ndarray  # the envelope, with one column for each column of the rows' codes
    upper: np.ndarray
    is_diagonal: bool  # the band has only one path, so a row's bound is its cost
    factor: float  # of `widen`
    margins: np.ndarray
    radii: np.ndarray


class _Workspace(NamedTuple):
    block: PairBlock
    limits: np.ndarray  # (outer steps, lanes)
    tile: np.ndarray
    order: np.ndarray  # (2 * rows,): rows sorted by their bound, then the same rows unsorted
    bucket_offsets: np.ndarray
    lane_rows: np.ndarray
    best_costs: np.ndarray  # (k,), ascending
    costs: np.ndarray  # (rows,): those of one query's candidates


class DtwBackend(ExhaustiveBackend):
    """The only back end for this metric. Its thresholds are proven, so it resolves every query."""

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return isinstance(dataset.metric.distance, Warping)

    @property
    def _warping(self) -> Warping:
        return self.dataset.metric.distance

    @cached_property
    def _rows(self) -> SeriesTable:
        return SeriesTable.create(self.dataset.rows, self._warping.channel_count)

    @cached_property
    def _codes(self) -> _Codes:
        rows, lengths, *_ = self._rows
        channel_count = self._warping.channel_count
        sample = sample_row_indices(len(rows), 64)
        columns = (lengths[sample] // 2 * channel_count)[:, None] + np.arange(channel_count)
        centers = np.sort(rows[sample[:, None], columns], axis=0)[len(sample) // 2].astype(float)
        lowest, highest = (float(extreme.reduce(rows, axis=None)) for extreme in (np.fmin, np.fmax))
        magnitude = max(highest - centers.min(), centers.max() - lowest, 1e-150)
        scale = 2.0 ** -math.frexp(magnitude)[1]
        return _Codes(_encode_series(self._rows, centers, scale), centers, scale)

    def estimate_cost(self, workload: Workload) -> Cost:
        width = self.dataset.feature_count
        length = max(width // self._warping.channel_count, 1)
        band = min(sum(get_band(self._warping, length, length)), length)
        return Cost(
            0, 1000 + (self.dataset.row_count + FLOAT32_LANES) * width * (band + 3) * _CELL_TIME
        )

    def build(self, workload: Workload, thread_count: int) -> None:
        _ = self._codes

    def get_batch_size(self, workload: Workload) -> int:
        size = min(_BATCH_TIME / self.estimate_cost(workload).query_time, _MAX_BATCH_SIZE)
        return max(min(int(size), _MAX_BATCH_PAIRS // self.dataset.row_count), 1)

    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        rows, row_count = self._rows, self.dataset.row_count
        table = SeriesTable.create(
            np.ascontiguousarray(queries, float), self._warping.channel_count
        )
        matrix = np.empty((len(queries), row_count))

        def fill_chunk(chunk: slice) -> None:
            query_indices, row_indices = np.divmod(np.arange(chunk.start, chunk.stop), row_count)
            matrix.reshape(-1)[chunk] = compute_pair_distances(
                self._warping, rows, table, row_indices, query_indices
            )

        map_tasks(fill_chunk, split_range(matrix.size, 1024), thread_count)
        return matrix

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        if batch.workload.has_required_values:  # the k nearest rows may not be enough
            yield from super().find_candidates(batch)
            return
        warping, codes = self._warping, self._codes.table
        table = SeriesTable.create(batch.queries, warping.channel_count)
        queries = self._encode_queries(table, batch.radii)
        query_count, row_count = len(table.lengths), self.dataset.row_count
        bounds = get_scratch_array("dtw_bounds", (query_count, row_count), np.float32)
        _fill_bounds(
            codes.values,
            codes.lengths * warping.channel_count,
            queries.lower,
            queries.upper,
            bounds,
        )

        block, penalties = allocate_block(codes, queries.table, warping, np.float32)
        workspace = _Workspace(
            block._replace(inner=block.inner.reshape(-1)),
            get_scratch_array("dtw_limits", block.outer.shape, np.float32),
            get_scratch_array("dtw_tile", (_TILE_SIZE,), np.float32),
            get_scratch_array("dtw_order", (2 * row_count,), np.int64),
            np.empty(_BUCKET_COUNT + 1, np.int64),
            np.empty(FLOAT32_LANES, np.int64),
            np.empty(batch.k, np.float32),
            get_scratch_array("dtw_costs", (row_count,), np.float32),
        )
        offsets = np.zeros(query_count + 1, np.int64)
        indices = get_scratch_array("dtw_indices", (bounds.size,), np.int64)
        row_filter = batch.row_filter.pack()
        _scan_rows(
            warping, codes, queries, row_filter, bounds, workspace, penalties, offsets, indices
        )
        indices = indices[: offsets[-1]].copy()
        query_indices = np.repeat(np.arange(query_count), np.diff(offsets))
        distances = compute_pair_distances(warping, self._rows, table, indices, query_indices)
        yield Candidates(slice(None), offsets, indices, distances)

    def _encode_queries(self, table: SeriesTable, radii: np.ndarray) -> _Queries:
        rows, centers, scale = self._codes
        codes = _encode_series(table, centers, scale)
        term_count = rows.values.shape[1] + codes.values.shape[1]
        magnitudes = np.fmax.reduce(np.abs(codes.values), axis=1).astype(float)
        # Each constant is at least twice what the proof needs. The last two terms allow for squares
        # that underflow, in float32 and in float64.
        factor = math.exp(min(term_count * 2**-22, 700))
        margins = math.sqrt(term_count) * (2**-22 * magnitudes + 1e-18 + 1e-153 * scale)
        margins[magnitudes >= np.float32(_MAX_QUERY_CODE)] = np.inf  # the codes were clipped
        with np.errstate(over="ignore"):
            radii = radii * scale
        lower, upper, is_diagonal = _compute_envelopes(self._warping, rows, codes)
        return _Queries(codes, lower, upper, is_diagonal, factor, factor * margins, radii)


def _encode_series(table: SeriesTable, centers: np.ndarray, scale: float) -> SeriesTable:
    values = table.values
    row_count, width = values.shape
    codes = np.empty((row_count, width + -width % _TILE_SIDE), np.float32)
    _fill_codes(values, centers[np.arange(width) % len(centers)], scale, codes)
    return table._replace(values=as_read_only(codes))


@kernel
def _fill_codes(values: np.ndarray, centers: np.ndarray, scale: float, codes: np.ndarray) -> None:
    for row in range(len(values)):
        for column in range(len(centers)):
            code = (np.float64(values[row, column]) - centers[column]) * scale
            codes[row, column] = minimum(maximum(code, -_MAX_QUERY_CODE), _MAX_QUERY_CODE)
        for column in range(len(centers), codes.shape[1]):
            codes[row, column] = np.nan


def _compute_envelopes(
    warping: Warping, rows: SeriesTable, queries: SeriesTable
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return each query's range of values that a column may be matched with, and `is_diagonal`."""
    channel_count, row_width = warping.channel_count, rows.values.shape[1]
    max_length = rows.max_length
    # Each side of the band is greatest for some pair of extreme lengths.
    bands = [
        get_band(warping, row_length, query_length)
        for row_length in (rows.min_length, max_length)
        for query_length in (queries.min_length, queries.max_length)
    ]
    if not any(map(any, bands)):
        envelope = pad_series(queries.values, row_width)[:, :row_width].copy()
        return envelope, envelope, True
    before = min(max(below for below, _ in bands), max_length - 1) * channel_count
    after = min(max(above for _, above in bands), queries.max_length - 1) * channel_count
    values = queries.values[:, : row_width + after]
    # The maximum of the negated values gives the lower envelope. NaN is ignored.
    extremes = np.full((2, len(values), before + row_width + after), np.nan, np.float32)
    extremes[:, :, before : before + values.shape[1]] = -values, values
    covered = channel_count
    while (shift := min(covered, extremes.shape[2] - row_width)) > 0:
        extremes = np.fmax(extremes[:, :, :-shift], extremes[:, :, shift:])
        covered += shift
    lower, upper = -extremes[0], extremes[1].copy()
    # Every path matches the two first steps, and the two last ones.
    lower[:, :channel_count] = upper[:, :channel_count] = values[:, :channel_count]
    if rows.is_uniform:
        channels = np.arange(-channel_count, 0)
        columns = queries.lengths[:, None] * channel_count + channels
        last = max_length * channel_count + channels
        lower[:, last] = upper[:, last] = np.take_along_axis(queries.values, columns, axis=1)
    return lower, upper, False


@inlined
def _add_excess(total: Any, values: Any, lower: Any, upper: Any) -> Any:
    """Add the squared distance of the values to their envelope, which is 0 if either is NaN."""
    excess = maximum(maximum(0, values - upper), lower - values)
    return multiply_add(excess, excess, total)


@kernel
def _fill_bounds(
    codes: np.ndarray, sizes: np.ndarray, lower: np.ndarray, upper: np.ndarray, bounds: np.ndarray
) -> None:
    """Fill the (queries, rows) matrix of LB_Keogh. `sizes` excludes each row's padding."""
    row_count, width = codes.shape
    chunk_size = 4 * (1 + _CACHED_VALUES // (4 * width))
    for chunk_start in range(0, row_count, chunk_size):
        for query in range(len(bounds)):
            # Four rows share each load of the envelope. The last row may be repeated.
            for a in range(chunk_start, minimum(chunk_start + chunk_size, row_count), 4):
                b, c = minimum(a + 1, row_count - 1), minimum(a + 2, row_count - 1)
                d = minimum(a + 3, row_count - 1)
                sum_a = sum_b = sum_c = sum_d = splat(np.float32(0), _TILE_SIDE)
                size = maximum(sizes[np.uintp(a)], sizes[np.uintp(b)])
                size = maximum(size, maximum(sizes[np.uintp(c)], sizes[np.uintp(d)]))
                for column in range(0, size, _TILE_SIDE):
                    low = load(lower, query * width + column, _TILE_SIDE)
                    high = load(upper, query * width + column, _TILE_SIDE)
                    sum_a = _add_excess(sum_a, load(codes, a * width + column, 8), low, high)
                    sum_b = _add_excess(sum_b, load(codes, b * width + column, 8), low, high)
                    sum_c = _add_excess(sum_c, load(codes, c * width + column, 8), low, high)
                    sum_d = _add_excess(sum_d, load(codes, d * width + column, 8), low, high)
                bounds[query, np.uintp(a)] = reduce_add_unordered(sum_a)
                bounds[query, np.uintp(b)] = reduce_add_unordered(sum_b)
                bounds[query, np.uintp(c)] = reduce_add_unordered(sum_c)
                bounds[query, np.uintp(d)] = reduce_add_unordered(sum_d)


@kernel
def _scan_rows(
    warping: Warping,
    codes: SeriesTable,
    queries: _Queries,
    row_filter: KernelFilter,
    bounds: np.ndarray,
    workspace: _Workspace,
    penalties: np.ndarray | None,
    offsets: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Fill `offsets` and `indices` with the rows whose float32 cost meets a query's threshold."""
    block, limits, _, order, _, lane_rows, best_costs, costs = workspace
    k, factor = len(best_costs), queries.factor
    for query in range(len(bounds)):
        query_bounds, margin = bounds[query], queries.margins[query]
        threshold = _square_radius(factor * queries.radii[query] + margin)
        overwrite_filtered(query_bounds, row_filter, query, np.float32(np.nan))
        for column in range(queries.table.values.shape[1]):
            block.inner[column] = queries.table.values[query, column]
        for rank in range(k):
            best_costs[rank] = np.inf
        found = indices[offsets[query] :]
        position = sorted_count = found_count = 0
        # The lowest bounds go first, so that only the rows that meet their threshold are sorted.
        low, high = np.float32(-1), _estimate_low_quantile(query_bounds)
        while True:
            lane_count = 0
            while position < sorted_count and lane_count < FLOAT32_LANES:
                row = order[np.uintp(position)]
                lane_rows[np.uintp(lane_count)] = row
                lane_count += query_bounds[np.uintp(row)] <= threshold
                position += 1
            if not lane_count:
                if low >= threshold:
                    break
                sorted_count = _sort_rows(query_bounds, low, minimum(high, threshold), workspace)
                position, low, high = 0, high, np.float32(np.inf)
                continue
            step_count = 0
            for lane in range(FLOAT32_LANES):
                lane_rows[lane] = row = lane_rows[np.uintp(minimum(lane, lane_count - 1))]
                block.lengths[0, lane] = codes.lengths[np.uintp(row)]
                block.lengths[1, lane] = queries.table.lengths[query]
                step_count = maximum(step_count, block.lengths[0, lane])
                block.costs[lane] = query_bounds[np.uintp(row)]
            if not queries.is_diagonal:
                _transpose_rows(codes.values, step_count * warping.channel_count, workspace)
                _fill_limits(warping, block.outer, queries, query, threshold, limits[:step_count])
                warp_block(warping, block, penalties, limits)
            for lane in range(lane_count):
                cost = block.costs[lane]
                if cost <= threshold:
                    found[found_count], costs[found_count] = lane_rows[lane], cost
                    found_count += 1
                    if k and cost < best_costs[k - 1]:
                        _insert_sorted(best_costs, cost)
                        radius = factor * math.sqrt(np.float64(best_costs[k - 1])) + margin
                        threshold = minimum(threshold, _square_radius(factor * radius + margin))
        kept_count = 0
        for entry in range(found_count):
            found[kept_count] = found[entry]
            kept_count += costs[entry] <= threshold
        offsets[query + 1] = offsets[query] + kept_count


@inlined
def _square_radius(radius: float) -> np.float32:
    return np.float32(radius * radius)


@inlined
def _insert_sorted(values: np.ndarray, value: float) -> None:
    """Insert a value into an ascending array, and drop the last."""
    position = len(values) - 1
    while position and values[position - 1] > value:
        values[position] = values[position - 1]
        position -= 1
    values[position] = value


@inlined
def _estimate_low_quantile(bounds: np.ndarray) -> np.float32:
    """Return a value that a few blocks of the bounds meet, or infinity if there are few."""
    minima = splat(np.float32(np.inf), FLOAT32_LANES)
    if len(bounds) >= _MIN_SPLIT_ROWS:
        for row in range(0, len(bounds) - FLOAT32_LANES, FLOAT32_LANES):
            minima = minimum(minima, load(bounds, row, FLOAT32_LANES))
    return reduce_max(minima)


@inlined
def _sort_rows(bounds: np.ndarray, low: float, high: float, workspace: _Workspace) -> int:
    """List the rows with low < bound <= high in `order`, roughly ascending. Return their count."""
    order, bucket_offsets = workspace.order, workspace.bucket_offsets
    unsorted = order[len(bounds) :]
    count, largest = 0, np.float32(0)
    for first in range(0, len(bounds), FLOAT32_LANES):
        values = load_partial(bounds, first, len(bounds) - first, FLOAT32_LANES)
        is_inside = (values > low) & (values <= high)
        hits = to_bitmask(is_inside & (lane_indices(FLOAT32_LANES) < len(bounds) - first))
        while hits:
            row = first + count_trailing_zeros(hits)
            hits &= hits - 1
            unsorted[np.uintp(count)] = row
            largest = maximum(largest, bounds[np.uintp(row)])
            count += 1
    for bucket in range(len(bucket_offsets)):
        bucket_offsets[bucket] = 0
    for row in unsorted[:count]:
        bucket_offsets[_get_bucket(bounds[np.uintp(row)], largest) + 1] += 1
    for bucket in range(_BUCKET_COUNT):
        bucket_offsets[bucket + 1] += bucket_offsets[bucket]
    for row in unsorted[:count]:
        bucket = _get_bucket(bounds[np.uintp(row)], largest)
        order[np.uintp(bucket_offsets[bucket])] = row
        bucket_offsets[bucket] += 1
    return count


@inlined
def _get_bucket(bound: np.float32, largest: np.float32) -> int:
    difference = reinterpret(largest, np.int32) - reinterpret(bound, np.int32)
    return maximum(_BUCKET_COUNT - 1 - (difference >> 20), 0)


@inlined
def _transpose_rows(codes: np.ndarray, column_count: int, workspace: _Workspace) -> None:
    """Copy the codes of `workspace.lane_rows` into the lanes of the block's outer series."""
    width, tile, outer = codes.shape[1], workspace.tile, workspace.block.outer
    for first_lane in range(0, FLOAT32_LANES, _TILE_SIDE):
        for column in range(0, column_count, _TILE_SIDE):
            for lane in range(_TILE_SIDE):
                offset = workspace.lane_rows[np.uintp(first_lane + lane)] * width + column
                store(tile, lane * _TILE_SIDE, load(codes, offset, _TILE_SIDE))
            store(tile, 0, transpose(load(tile, 0, _TILE_SIZE)))
            for step in range(_TILE_SIDE):
                values = load(tile, step * _TILE_SIDE, _TILE_SIDE)
                store(outer, (column + step) * FLOAT32_LANES + first_lane, values)


@inlined
def _fill_limits(
    warping: Warping,
    outer: np.ndarray,
    queries: _Queries,
    query: int,
    threshold: float,
    limits: np.ndarray,
) -> None:
    """Set each step's limit to the threshold, less the lower bound of all the later steps."""
    remaining = splat(np.float32(0), FLOAT32_LANES)
    width, channel_count = len(outer), warping.channel_count
    for step in range(len(limits) - 1, -1, -1):
        store(limits, step * FLOAT32_LANES, threshold - remaining)
        for column in range(step * channel_count, (step + 1) * channel_count):
            remaining = _add_excess(
                remaining,
                load(outer, column * FLOAT32_LANES, FLOAT32_LANES),
                broadcast(queries.lower, query * width + column, FLOAT32_LANES),
                broadcast(queries.upper, query * width + column, FLOAT32_LANES),
            )
