"""Dynamic time warping: the distance, computed for many pairs of series across the vector lanes.

A series is a row of a table: its steps in order, each with one value a channel, and then NaN up to
the table's width. For series x and y, cell (i, j) of the cost matrix is

    D[i, j] = min(D[i - 1, j - 1], D[i - 1, j], D[i, j - 1]) + |x[i] - y[j]| ** 2

and the distance is the root of the last cell. Only cells inside the Sakoe-Chiba band count. A cell
depends on its neighbors, so one pair cannot be vectorized, but independent pairs can.
"""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearkin.search.arrays import as_read_only, get_scratch_array
from nearkin.search.metrics.base import Metric
from nearkin.simd.compiling import inlined, inlined_by_type, kernel
from nearkin.simd.memory import broadcast, load, store
from nearkin.simd.operations import maximum, minimum, multiply_add, reduce_any, select
from nearkin.simd.target import TARGET

# Four registers of each type: their dependency chains overlap, which hides the latency of a cell.
FLOAT32_LANES = 4 * TARGET.lanes
FLOAT64_LANES = 2 * TARGET.lanes
_PRUNING_INTERVAL = 4  # rows; a branch that is mispredicted costs as much as several cells
_MAX_WINDOW = 1 << 40


class Warping(NamedTuple):
    """The settings of the distance. At most one of `window_steps` and `window_fraction` is set."""

    window_steps: int
    window_fraction: float  # of the longer series of a pair
    channel_count: int


class PairBlock(NamedTuple):
    """Pairs of series, one in each lane, and their working memory. The last axis is the lane."""

    outer: np.ndarray  # (values, lanes): the series whose steps are the rows of the cost matrix
    inner: np.ndarray  # the same for its columns, or (values,) if all lanes have the same series
    lengths: np.ndarray  # int64, (2, lanes): the number of outer and of inner steps
    cells: np.ndarray  # (inner steps, lanes): one row of the cost matrix, updated in place
    bands: np.ndarray  # (2, lanes): as `get_band` returns them
    costs: np.ndarray  # (lanes,): the last cell of each pair


def create_dtw(rows: Any, window: Any = 1.0, n_channels: int = 1) -> Metric:
    if not isinstance(n_channels, Integral) or n_channels < 1:
        raise ValueError(f"The metric's n_channels must be a positive integer, not {n_channels!r}.")
    return Metric(create_warping(window, int(n_channels)))


def create_warping(window: Any, channel_count: int) -> Warping:
    """Validate a window, which is a number of steps or a fraction of the length."""
    if isinstance(window, Real) and not isinstance(window, bool):
        if isinstance(window, Integral) and int(window) >= 0:
            return Warping(min(int(window), _MAX_WINDOW), 0.0, channel_count)
        if 0 <= float(window) <= 1:
            return Warping(0, float(window), channel_count)
    raise ValueError(
        "window must be a number of steps (an integer from 0 up) or a fraction of the length "
        f"(a float from 0.0 to 1.0), not {window!r}."
    )


def check_series_table(table: Any) -> None:
    if not isinstance(table, np.ndarray):
        raise ValueError('metric="dtw" needs dense series. Convert them with .toarray().')
    measure_lengths(table)


def measure_lengths(table: np.ndarray, channel_count: int = 1) -> np.ndarray:
    """Return each series' number of steps. Raise ValueError unless all NaN values are padding."""
    width = table.shape[1]
    if not (table.size and (width % channel_count or np.isnan(table.min()))):
        return np.full(len(table), width // channel_count)
    is_missing = np.isnan(table)
    counts = width - is_missing.sum(axis=1)
    is_missing &= np.arange(width) < np.maximum(counts, 1)[:, None]
    if is_missing.any():
        row, column = divmod(int(is_missing.argmax()), width)
        raise _create_missing_value_error(row, column, channel_count)
    if len(incomplete := np.flatnonzero(counts % channel_count)):
        raise _create_missing_value_error(incomplete[0], counts[incomplete[0]], channel_count)
    return counts // channel_count


def _create_missing_value_error(row: int, column: int, channel_count: int) -> ValueError:
    step, channel = divmod(column, channel_count)
    location = f"step {step}" + f" of channel {channel}" * (channel_count > 1)
    return ValueError(
        f"Series {row} has a missing value (NaN) at {location} (counting from 0). "
        'With metric="dtw", NaN may only pad the end of a shorter series. Interpolate the missing '
        "values, or use TimeSeriesClassifier, which does."
    )


def pad_series(table: np.ndarray, width: int) -> np.ndarray:
    """Return the same series in a table of at least `width` columns."""
    if table.shape[1] >= width:
        return table
    padded = np.full((len(table), width), np.nan, np.result_type(table.dtype, np.float32))
    padded[:, : table.shape[1]] = table
    return padded


class SeriesTable(NamedTuple):
    """A table of series with the length of each."""

    values: np.ndarray
    lengths: np.ndarray
    min_length: int
    max_length: int

    @property
    def is_uniform(self) -> bool:
        return self.min_length == self.max_length

    @staticmethod
    def create(values: np.ndarray, channel_count: int) -> "SeriesTable":
        lengths = measure_lengths(values, channel_count)
        return SeriesTable(as_read_only(values), lengths, int(lengths.min()), int(lengths.max()))


def allocate_block(
    rows: SeriesTable, queries: SeriesTable, warping: Warping, dtype: Any
) -> tuple[PairBlock, np.ndarray | None]:
    """Return this thread's `block` and `penalties` for `warp_block`, with rows as outer series."""
    lane_count = FLOAT32_LANES if dtype is np.float32 else FLOAT64_LANES

    def allocate(name: str, size: int) -> np.ndarray:
        return get_scratch_array(f"dtw_{name}", (size, lane_count), dtype)

    outer_width, inner_width = rows.values.shape[1], queries.values.shape[1]
    block = PairBlock(
        allocate("outer", outer_width),
        allocate("inner", inner_width),
        np.empty((2, lane_count), np.int64),
        allocate("cells", inner_width),
        np.empty((2, lane_count), dtype),
        np.empty(lane_count, dtype),
    )
    if warping.channel_count == 1 and rows.is_uniform and queries.is_uniform:
        return block, None
    return block, allocate("penalties", outer_width + inner_width)


def compute_pair_distances(
    warping: Warping,
    rows: SeriesTable,
    queries: SeriesTable,
    row_indices: np.ndarray,
    query_indices: np.ndarray,
) -> np.ndarray:
    """Return the exact distance between rows[row_indices[i]] and queries[query_indices[i]]."""
    queries = queries._replace(values=as_read_only(np.ascontiguousarray(queries.values, float)))
    block, penalties = allocate_block(rows, queries, warping, np.float64)
    costs = np.empty(len(row_indices))
    _fill_pair_costs(warping, rows, queries, row_indices, query_indices, block, penalties, costs)
    return np.sqrt(costs, out=costs)


def compute_alignment(warping: Warping, query: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Return a cheapest path between two (steps, channels) series, as (query step, row step)s."""
    query, row = (np.array(series, np.float64, order="C") for series in (query, row))
    below, above = get_band(warping, len(query), len(row))
    moves = np.empty((len(query), min(below + above + 1, len(row))), np.uint8)
    path = np.empty((len(query) + len(row), 2), np.int64)
    start = _fill_path(query, row, below, above, np.full((2, len(row) + 1), np.inf), moves, path)
    return path[start:].copy()


def get_band(warping: Warping, outer_length: int, inner_length: int) -> tuple[int, int]:
    """Return (below, above), such that cell (i, j) is in the band if -below <= j - i <= above.

    The window is widened by the difference in length, so that the last cell is always inside.
    """
    longer = max(outer_length, inner_length)
    # Round up, as the UCR archive does. The small term keeps 0.07 * 100 from becoming 8.
    window = warping.window_steps + math.ceil(warping.window_fraction * longer - 1e-9)
    return window + longer - inner_length, window + longer - outer_length


_get_band = inlined(get_band)


@inlined_by_type
def _load_lanes(array: Any, index: Any) -> Any:
    """Return array[index] as a vector. A 1-D array has the same value in every lane."""
    lane_count = FLOAT32_LANES if array.dtype == types.float32 else FLOAT64_LANES
    if array.ndim == 1:
        return lambda array, index: broadcast(array, index, lane_count)
    return lambda array, index: load(array, index * lane_count, lane_count)


@inlined_by_type
def _add_square(total: Any, difference: Any) -> Any:
    """float64 costs are final, so they are never fused: their bits are the same on every CPU."""
    if total.dtype == types.float32:
        return lambda total, difference: multiply_add(difference, difference, total)
    return lambda total, difference: total + difference * difference


@inlined
def _compute_cell(
    block: PairBlock,
    penalties: np.ndarray | None,
    layout: tuple[int, int],
    step: int,
    column: int,
    first_channel: Any,
    predecessor: Any,
) -> Any:
    if penalties is None:
        return _add_square(predecessor, first_channel - _load_lanes(block.inner, column))
    channel_count, below = layout
    cost = _load_lanes(penalties, below + column - step)
    cost = _add_square(cost, first_channel - _load_lanes(block.inner, column * channel_count))
    for channel in range(1, channel_count):
        outer = _load_lanes(block.outer, step * channel_count + channel)
        cost = _add_square(cost, outer - _load_lanes(block.inner, column * channel_count + channel))
    return predecessor + cost


@inlined
def warp_block(
    warping: Warping, block: PairBlock, penalties: np.ndarray | None, limits: np.ndarray | None
) -> None:
    """Fill `block.costs`, given the block's series and their lengths.

    `penalties` is working memory for a cost per diagonal, which is infinite outside a lane's own
    band. It may be None if there is one channel and all lanes have the same lengths.

    Cells of row i above `limits[i]` may be skipped. Every finite cost is then still the cost of
    some path, and it is the least one if that path stays within the limits.
    """
    outer, _, lengths, cells, bands, costs = block
    lane_count = len(costs)
    min_step_count = step_count = lengths[0, 0]
    column_count = lengths[1, 0]
    below, above = _get_band(warping, step_count, column_count)
    for lane in range(lane_count):
        costs[lane] = np.inf
    infinity = _load_lanes(costs, 0)
    zero = minimum(infinity, 0)
    if penalties is not None:
        for lane in range(lane_count):
            lane_below, lane_above = _get_band(warping, lengths[0, lane], lengths[1, lane])
            bands[0, lane], bands[1, lane] = lane_below, lane_above
            below, above = maximum(below, lane_below), maximum(above, lane_above)
            min_step_count = minimum(min_step_count, lengths[0, lane])
            step_count = maximum(step_count, lengths[0, lane])
            column_count = maximum(column_count, lengths[1, lane])
        below, above = minimum(below, step_count - 1), minimum(above, column_count - 1)
        for offset in range(-below, above + 1):
            is_inside = abs(offset) <= _load_lanes(bands, int(offset > 0))
            store(penalties, (below + offset) * lane_count, select(is_inside, zero, infinity))
    layout = warping.channel_count, below

    start = stop = 0  # the columns of `cells` that hold the previous row
    for step in range(step_count):
        value = _load_lanes(outer, step * warping.channel_count)
        limit = infinity if limits is None else _load_lanes(limits, step)
        left = infinity
        diagonal = infinity if step else zero
        if start < step - below:
            diagonal = _load_lanes(cells, start)
            start += 1
        for column in range(start, stop):
            up = _load_lanes(cells, column)
            predecessor = minimum(left, minimum(diagonal, up))
            left = _compute_cell(block, penalties, layout, step, column, value, predecessor)
            store(cells, column * lane_count, left)
            diagonal = up
        band_stop = minimum(column_count, step + above + 1)
        while stop < band_stop:
            predecessor = minimum(left, diagonal)
            left = _compute_cell(block, penalties, layout, step, stop, value, predecessor)
            store(cells, stop * lane_count, left)
            diagonal = infinity
            stop += 1
            if limits is not None and not reduce_any(left <= limit):
                break

        if step + 1 >= min_step_count:
            for lane in range(lane_count):
                if lengths[0, lane] == step + 1 and start < lengths[1, lane] <= stop:
                    costs[lane] = cells[np.uintp(lengths[1, lane] - 1), lane]
        if limits is not None and step % _PRUNING_INTERVAL == _PRUNING_INTERVAL - 1:
            while start < stop and not reduce_any(_load_lanes(cells, start) <= limit):
                start += 1
            if start == stop:
                return
            while not reduce_any(_load_lanes(cells, stop - 1) <= limit):
                stop -= 1


@kernel
def _fill_pair_costs(
    warping: Warping,
    rows: SeriesTable,
    queries: SeriesTable,
    row_indices: np.ndarray,
    query_indices: np.ndarray,
    block: PairBlock,
    penalties: np.ndarray | None,
    costs: np.ndarray,
) -> None:
    for first in range(0, len(costs), FLOAT64_LANES):
        for lane in range(FLOAT64_LANES):
            pair = np.uintp(minimum(first + lane, len(costs) - 1))
            row, query = np.uintp(row_indices[pair]), np.uintp(query_indices[pair])
            block.lengths[0, lane] = rows.lengths[row]
            block.lengths[1, lane] = queries.lengths[query]
            # What a lane holds beyond its own lengths reaches none of its own cells.
            for column in range(rows.lengths[row] * warping.channel_count):
                block.outer[column, lane] = rows.values[row, column]
            for column in range(queries.lengths[query] * warping.channel_count):
                block.inner[column, lane] = queries.values[query, column]
        warp_block(warping, block, penalties, None)
        for lane in range(minimum(FLOAT64_LANES, len(costs) - first)):
            costs[first + lane] = block.costs[lane]


@kernel
def _fill_path(
    query: np.ndarray,
    row: np.ndarray,
    below: int,
    above: int,
    cells: np.ndarray,
    moves: np.ndarray,
    path: np.ndarray,
) -> int:
    """Fill the end of `path`, and return where it starts. A tie goes to the diagonal move.

    `cells` holds two rows of the cost matrix after an infinite column. `moves` gets, for each cell
    of the band, bit 0 if the path came from the previous row, and bit 1 if the previous column.
    """
    cells[1, 0] = 0.0
    for step in range(len(query)):
        current, previous = cells[step & 1], cells[~step & 1]
        start = maximum(step - below, 0)
        current[start] = np.inf
        for column in range(start, minimum(step + above + 1, len(row))):
            best, move = previous[column], 3
            if previous[column + 1] < best:
                best, move = previous[column + 1], 1
            if current[column] < best:
                best, move = current[column], 2
            cost = 0.0
            for channel in range(query.shape[1]):
                difference = query[step, channel] - row[column, channel]
                cost += difference * difference
            current[column + 1] = best + cost
            moves[step, column - start] = move
    step, column, position = len(query) - 1, len(row) - 1, len(path)
    while step >= 0 and column >= 0:
        position -= 1
        path[position, 0], path[position, 1] = step, column
        move = moves[step, column - maximum(step - below, 0)]
        step, column = step - (move & 1), column - (move >> 1)
    return position
