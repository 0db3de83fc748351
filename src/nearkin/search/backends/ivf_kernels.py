"""The kernels of the inverted file: choosing each query's lists, and scanning them.

Rows lie across the lanes of a vector, in blocks, and a tile of queries is broadcast against each
block. A batch is grouped by list, so that a list is read once for all the queries that probe it.
Scores are integers and no query affects another, so a query's candidates are the same in any batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import MAX_MAGNITUDE
from nearkin.search.backends.centroids import find_argmin
from nearkin.search.quantizers.base import MAX_SCORE, MIN_SCORE, QuantizationGrid, fill_codes
from nearkin.simd.compiling import inlined, kernel
from nearkin.simd.dot_products import dot_byte_pairs, dot_bytes, dot_shorts
from nearkin.simd.memory import broadcast, load, prefetch, store, store_selected
from nearkin.simd.operations import (
    count_trailing_zeros,
    lane_indices,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    reduce_min,
    select,
    splat,
    to_bitmask,
)
from nearkin.simd.target import TARGET

BLOCK_ROWS = 2 * TARGET.lanes
TILE_QUERIES = 4
LIST_MULTIPLE = 64  # the number of lists is a multiple of this
LIST_WEIGHT = 256  # of a list whose rows are all allowed
CONTRAST_RANK = 16  # a query's difficulty compares its nearest list with the list of this rank
# A flag in a row's index. Clipping can only bring a row nearer, so such a row may be a candidate,
# but does not count towards a query's k.
CLIPPED = 1 << 30
_HAS_BYTE_DOT = bool(TARGET.byte_dot)  # otherwise runs of products are first added in 16 bits
_LANES = 16
_WORDS_PER_CACHE_LINE = 16
_MAX_PREFETCHED_WORDS = 48 << 10  # leaves room in a 512 KB cache for the list being scanned
# List i is in group i % LIST_MULTIPLE. A query's shortlist has the lists that score at most the
# group minimum of one of these ranks: the first rank that gives it enough lists.
_SHORTLIST_RANKS = (24, 60, LIST_MULTIPLE + 1)
_MIN_PRUNED_COUNT = 24
# Rounding changes a code distance by 0.4 steps, as a standard deviation. Rows within this many
# steps of the k-th are refined too, which loses under 0.1% of the neighbors.
MARGIN = 1.0
# A query is left to exact search if clipping moves it by more than this fraction of its distance
# to the nearest centroid.
_MAX_CLIPPING = 0.25


class PackedRows(NamedTuple):
    """Codes in blocks. The slot of a row is block * BLOCK_ROWS + lane."""

    blocks: np.ndarray  # int32, (n_blocks, n_words, BLOCK_ROWS)
    biases: np.ndarray  # int32, for each slot; MAX_SCORE if it is padding
    run_length: int  # how many words' products cannot overflow a 16-bit sum


class Lists(NamedTuple):
    rows: PackedRows
    starts: np.ndarray  # the first block of each list, then the number of blocks
    row_indices: np.ndarray  # int32, for each slot; -1 if it is padding or filtered out
    sizes: np.ndarray  # int32: the allowed rows of each list
    weights: np.ndarray  # int32: the allowed fraction of each list, times LIST_WEIGHT


class Router(NamedTuple):
    """A query probes 1 + probe_scale * difficulty ** exponent lists, by ascending score."""

    centroids: PackedRows
    probe_scale: float
    exponent: float


class QueryEncoding(NamedTuple):
    """A query's offset is square_factor * |codes|^2 + offset, and its bytes are shift - codes."""

    grid: QuantizationGrid
    shift: int
    square_factor: float
    offset: float


class EncodedQueries(NamedTuple):
    """slope * score + offset is the square of the length that rounding errors scale with.

    That is the code distance. For an inner product it does not depend on the row, so `slope` is 0.
    """

    words: np.ndarray  # int32, (n_queries, n_words)
    offsets: np.ndarray
    clipping: np.ndarray  # the squared norm of what clipping removed
    slope: float


class ScanState(NamedTuple):
    counters: np.ndarray  # int32, (n_queries, 4), indexed by the constants below
    candidates: np.ndarray  # int32, (n_queries, 2, capacity + 2 * LIST_MULTIPLE): scores, then rows
    ranked: np.ndarray  # int32, as long as one query's scores
    probes: np.ndarray  # int32, (2, size): list ids in query order, then query ids in list order
    offsets: np.ndarray  # int64, (n_queries + 1,): of the probes, and in the end of the candidates
    cursors: np.ndarray  # int64, (2 * n_lists + 2,)
    scratch: np.ndarray  # int32, (TILE_QUERIES + 5, n_lists + LIST_MULTIPLE)


# A query keeps the rows up to a margin beyond the one of rank RANK, or up to THRESHOLD if that is
# 0. Its candidates are pruned when their count passes the limit.
THRESHOLD, RANK, _COUNT, _LIMIT = range(4)


@inlined
def _add_products(sums: Any, words: np.ndarray, offset: int, codes: Any) -> Any:
    query = broadcast(words, offset, BLOCK_ROWS)
    return dot_bytes(sums, query, codes) if _HAS_BYTE_DOT else dot_byte_pairs(sums, query, codes)


@inlined
def _widen_sums(scores: Any, sums: Any) -> Any:
    if _HAS_BYTE_DOT:
        return scores + sums
    return dot_shorts(scores, sums, splat(np.int32(0x00010001), BLOCK_ROWS))


@inlined
def _score_block(rows: PackedRows, block: int, words: np.ndarray, query: int) -> Any:
    word_count = words.shape[1]
    scores = load(rows.biases, block * BLOCK_ROWS, BLOCK_ROWS)
    start = 0
    while start < word_count:
        stop = word_count if _HAS_BYTE_DOT else minimum(start + rows.run_length, word_count)
        sums = splat(np.int32(0), BLOCK_ROWS)
        for word in range(start, stop):
            codes = load(rows.blocks, (block * word_count + word) * BLOCK_ROWS, BLOCK_ROWS)
            sums = _add_products(sums, words, query * word_count + word, codes)
        scores = _widen_sums(scores, sums)
        start = stop
    return scores


@inlined
def _score_tile(rows: PackedRows, block: int, words: np.ndarray, tile: Any) -> tuple[Any, ...]:
    """Like `_score_block`, for a tuple of four queries. Separate names keep sums in registers."""
    word_count = words.shape[1]
    first = second = third = fourth = load(rows.biases, block * BLOCK_ROWS, BLOCK_ROWS)
    start = 0
    while start < word_count:
        stop = word_count if _HAS_BYTE_DOT else minimum(start + rows.run_length, word_count)
        a = b = c = d = splat(np.int32(0), BLOCK_ROWS)
        for word in range(start, stop):
            codes = load(rows.blocks, (block * word_count + word) * BLOCK_ROWS, BLOCK_ROWS)
            a = _add_products(a, words, tile[0] * word_count + word, codes)
            b = _add_products(b, words, tile[1] * word_count + word, codes)
            c = _add_products(c, words, tile[2] * word_count + word, codes)
            d = _add_products(d, words, tile[3] * word_count + word, codes)
        first, second = _widen_sums(first, a), _widen_sums(second, b)
        third, fourth = _widen_sums(third, c), _widen_sums(fourth, d)
        start = stop
    return first, second, third, fourth


@inlined
def _score_centroids(
    centroids: PackedRows, words: np.ndarray, first: int, scores: np.ndarray
) -> int:
    """Fill the first rows of `scores` for the queries from `first` on. Return how many."""
    if len(words) - first < TILE_QUERIES:
        for block in range(len(centroids.blocks)):
            store(scores, block * BLOCK_ROWS, _score_block(centroids, block, words, first))
        return 1
    tile = first, first + 1, first + 2, first + 3
    for block in range(len(centroids.blocks)):
        offset = block * BLOCK_ROWS
        for sums in _score_tile(centroids, block, words, tile):
            store(scores, offset, sums)
            offset += scores.shape[1]
    return TILE_QUERIES


@kernel
def fill_centroid_scores(centroids: PackedRows, words: np.ndarray, scores: np.ndarray) -> None:
    first = 0
    while first < len(words):
        first += _score_centroids(centroids, words, first, scores[first:])


@kernel
def fill_nearest_centroids(
    centroids: PackedRows, words: np.ndarray, scratch: np.ndarray, nearest: np.ndarray
) -> None:
    """Set nearest[i] to the index and the score of the best centroid for words[i]."""
    first = 0
    while first < len(words):
        count = _score_centroids(centroids, words, first, scratch)
        for position in range(count):
            label = find_argmin(scratch[position], scratch.shape[1])
            nearest[first + position, 0] = label
            nearest[first + position, 1] = scratch[position, label]
        first += count


@kernel
def scatter_rows(words: np.ndarray, slots: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(words)):
        for word in range(words.shape[1]):
            target[np.uintp(slots[row]), word] = words[row, word]


@kernel
def fill_clipping(
    grid: QuantizationGrid,
    rows: np.ndarray,
    factors: np.ndarray,
    codes: np.ndarray,
    clipping: np.ndarray,
) -> None:
    """Measure the squared norm, in steps, of what clipping removed from each row."""
    for row in range(len(rows)):
        low = high = np.int8(0)
        for column in range(codes.shape[1]):
            low, high = minimum(low, codes[row, column]), maximum(high, codes[row, column])
        factor = factors[row] if len(factors) else 1.0
        total = 0.0
        for column in range(0 if grid.low < low and high < grid.high else rows.shape[1]):
            value = (rows[row, column] * factor - grid.centers[column]) * grid.scales[column]
            excess = abs(value) + grid.low
            if excess > 0:
                total += excess * excess
        clipping[row] = total


@kernel
def fill_product_factors(
    queries: np.ndarray, norm: float, limit: float, factors: np.ndarray
) -> None:
    """Find what scales each query to `norm`, or less if a value would then exceed `limit`."""
    for query in range(len(queries)):
        largest = 1e-300
        for value in queries[query]:
            largest = maximum(largest, abs(np.float64(value)))
        square = 0.0
        for value in queries[query]:
            square += (value / largest) ** 2
        factors[query] = minimum(norm / math.sqrt(square), limit) / largest


@kernel
def encode_queries(
    encoding: QueryEncoding,
    values: np.ndarray,
    factors: np.ndarray,
    codes: np.ndarray,
    statistics: np.ndarray,
) -> int:
    """Fill `codes`, and in `statistics` the offsets and the clipping. Count the invalid values."""
    fill_codes(encoding.grid, values, factors, codes, statistics)
    fill_clipping(encoding.grid, values, factors, codes, statistics[2])
    invalid_count = 0
    for query in range(len(values)):
        statistics[1, query] = encoding.square_factor * statistics[1, query] + encoding.offset
        for column in range(codes.shape[1]):
            codes[query, column] = encoding.shift - codes[query, column]
        for column in range(values.shape[1]):
            invalid_count += not abs(values[query, column]) <= MAX_MAGNITUDE
    return invalid_count


@kernel
def apply_mask(lists: Lists, mask: np.ndarray, row_indices: np.ndarray, sizes: np.ndarray) -> None:
    """Fill the `row_indices` and `sizes` of the rows that `mask` allows."""
    for list_id in range(len(sizes)):
        size = 0
        for slot in range(
            lists.starts[list_id] * BLOCK_ROWS, lists.starts[list_id + 1] * BLOCK_ROWS
        ):
            row = lists.row_indices[slot]
            is_allowed = (row >= 0) & mask[np.uintp(maximum(row, 0) & ~CLIPPED)]
            row_indices[slot] = select(is_allowed, row, -1)
            size += is_allowed
        sizes[list_id] = size


@inlined
def _find_quantile(scores: np.ndarray, weights: Any, count: int, target: int) -> int:
    """Return the lowest of `count` scores such that those up to it weigh at least `target`.

    Without `weights` each weighs 1. Return MAX_SCORE if all of them weigh less. The vector after
    the last score is overwritten.
    """
    store(scores, count, splat(np.int32(MAX_SCORE), _LANES))
    low, high = np.int64(MIN_SCORE), np.int64(MAX_SCORE)
    while low < high:  # bisection, with each new bound moved to the nearest score
        pivot = (low + high) >> 1
        totals = splat(np.int32(0), _LANES)
        below = splat(np.int32(MIN_SCORE), _LANES)
        above = splat(np.int32(MAX_SCORE), _LANES)
        for offset in range(0, count, _LANES):
            values = load(scores, offset, _LANES)
            is_below = values <= pivot
            if weights is None:
                totals = select(is_below, totals + 1, totals)
            else:
                totals += select(is_below, load(weights, offset, _LANES), 0)
            below = maximum(below, select(is_below, values, MIN_SCORE))
            above = minimum(above, select(is_below, MAX_SCORE, values))
        is_enough = reduce_add(totals) >= target
        high = select(is_enough, np.int64(reduce_max(below)), high)
        low = select(is_enough, low, np.int64(reduce_min(above)))
    return int(high)


@inlined
def _select_lists(scores: np.ndarray, count: int, cutoff: int, list_ids: np.ndarray) -> int:
    """List those whose score is at most `cutoff`, and not MAX_SCORE. Return their number."""
    size = 0
    for offset in range(0, count, _LANES):
        is_selected = load(scores, offset, _LANES) <= minimum(cutoff, MAX_SCORE - 1)
        size += store_selected(list_ids, size, lane_indices(_LANES) + offset, is_selected)
    return size


@inlined
def _choose_lists(
    lists: Lists, router: Router, queries: EncodedQueries, query: int, state: ScanState, row: int
) -> None:
    """Append a query's lists to `state.probes`, the nearest first. Their scores are in `row`."""
    list_count, scores = len(lists.sizes), state.scratch[row]
    minima = splat(np.int32(MAX_SCORE), LIST_MULTIPLE)
    excluded_scores, has_excluded = state.scratch[TILE_QUERIES + 4], False
    for offset in range(0, list_count, LIST_MULTIPLE):
        is_excluded = load(lists.weights, offset, LIST_MULTIPLE) == 0
        has_excluded |= to_bitmask(is_excluded) != 0
        values = load(scores, offset, LIST_MULTIPLE)
        store(excluded_scores, offset, select(is_excluded, values, MAX_SCORE))
        values = select(is_excluded, MAX_SCORE, values)
        store(scores, offset, values)
        minima = minimum(minima, values)
    store(state.scratch[TILE_QUERIES], 0, minima)
    best = reduce_min(minima)
    square = maximum(queries.slope * best + queries.offsets[query], 1.0)
    start = state.offsets[query]
    state.offsets[query + 1] = start
    if queries.clipping[query] > _MAX_CLIPPING**2 * square:
        state.counters[query, THRESHOLD] = MIN_SCORE
        return

    short_ids = state.scratch[TILE_QUERIES + 1]
    short_scores = state.scratch[TILE_QUERIES + 2]
    short_weights = state.scratch[TILE_QUERIES + 3]
    count = weight = cutoff = 0
    for rank in _SHORTLIST_RANKS:
        limit = _find_quantile(state.scratch[TILE_QUERIES], None, LIST_MULTIPLE, rank)
        count = _select_lists(scores, list_count, limit, short_ids)
        for position in range(count):
            short_scores[position] = scores[np.uintp(short_ids[position])]
            short_weights[position] = lists.weights[np.uintp(short_ids[position])]
        if not weight:
            cutoff = _find_quantile(short_scores, short_weights, count, CONTRAST_RANK * LIST_WEIGHT)
            if cutoff == MAX_SCORE:
                continue
            difficulty = square / maximum(np.float64(cutoff) - best, 1.0)
            probe_count = 1 + router.probe_scale * difficulty**router.exponent
            if has_excluded:
                # A query whose nearest lists are filtered out lies outside the allowed rows, where
                # centroids say less about its neighbors than they did in the calibration.
                skipped_count = _select_lists(excluded_scores, list_count, cutoff, excluded_scores)
                probe_count *= 1 + skipped_count / CONTRAST_RANK
            weight = int(minimum(probe_count, list_count)) * LIST_WEIGHT
        cutoff = _find_quantile(short_scores, short_weights, count, weight)
        if cutoff < MAX_SCORE:
            break

    probes = state.probes[0]
    stop = nearest = start
    for position in range(count - 1, -1, -1):
        probes[stop] = short_ids[position]
        nearest = select(short_scores[position] == best, stop, nearest)
        stop += short_scores[position] <= cutoff
    probes[start], probes[nearest] = probes[nearest], probes[start]
    state.offsets[query + 1] = stop


@kernel
def _prune_candidates(queries: EncodedQueries, query: int, state: ScanState) -> None:
    """Lower a query's threshold and drop what is above it. Give up if too many rows remain."""
    counters = state.counters[query]
    scores, rows = state.candidates[query, 0], state.candidates[query, 1]
    count, threshold = counters[_COUNT], np.int64(counters[THRESHOLD])
    if 0 < counters[RANK] <= count:
        for offset in range(0, count, _LANES):
            is_counted = load(rows, offset, _LANES) < CLIPPED
            store(state.ranked, offset, select(is_counted, load(scores, offset, _LANES), MAX_SCORE))
        kth_score = _find_quantile(state.ranked, None, count, counters[RANK])
        length = math.sqrt(maximum(queries.slope * kth_score + queries.offsets[query], 0.0))
        threshold = minimum(threshold, kth_score + np.int64(MARGIN * length) + 1)
    store(scores, count, splat(np.int32(MAX_SCORE), _LANES))
    size = 0
    for offset in range(0, count, _LANES):
        values = load(scores, offset, _LANES)
        store_selected(rows, size, load(rows, offset, _LANES), values <= threshold)
        size += store_selected(scores, size, values, values <= threshold)
    capacity = len(scores) - 2 * LIST_MULTIPLE
    is_full = 4 * size > 3 * capacity
    counters[THRESHOLD] = MIN_SCORE if is_full else threshold
    counters[_COUNT] = 0 if is_full else size
    counters[_LIMIT] = minimum(2 * size + _MIN_PRUNED_COUNT, capacity)


@inlined
def _collect_block(
    lists: Lists, block: int, scores: Any, queries: EncodedQueries, query: int, state: ScanState
) -> None:
    counters, candidates = state.counters[query], state.candidates[query]
    rows = load(lists.row_indices, block * BLOCK_ROWS, BLOCK_ROWS)
    is_hit = select(rows < 0, MAX_SCORE, scores) <= counters[THRESHOLD]
    count = counters[_COUNT]
    store_selected(candidates[1], count, rows, is_hit)
    counters[_COUNT] = count + store_selected(candidates[0], count, scores, is_hit)
    if counters[_COUNT] > counters[_LIMIT]:
        _prune_candidates(queries, query, state)


@inlined
def _scan_list(
    lists: Lists,
    list_id: int,
    next_list_id: int,
    queries: EncodedQueries,
    query_ids: np.ndarray,
    state: ScanState,
) -> None:
    """Scan a list for some queries, and meanwhile prefetch the next one at an even rate."""
    start, stop = lists.starts[list_id], lists.starts[list_id + 1]
    block_size = queries.words.shape[1] * BLOCK_ROWS
    cursor = lists.starts[next_list_id] * block_size
    limit = minimum(lists.starts[next_list_id + 1] * block_size, cursor + _MAX_PREFETCHED_WORDS)
    step = (limit - cursor) // (((len(query_ids) + 3) // TILE_QUERIES) * (stop - start)) + 1
    last = len(query_ids) - 1
    first = 0
    while first <= last:
        count = minimum(last + 1 - first, TILE_QUERIES)
        count = count if count > 2 else 1  # a tile of three repeats its last query
        tile = (
            np.int64(query_ids[first]),
            np.int64(query_ids[minimum(first + 1, last)]),
            np.int64(query_ids[minimum(first + 2, last)]),
            np.int64(query_ids[minimum(first + 3, last)]),
        )
        for block in range(start, stop):
            end = minimum(cursor + step, limit)
            while cursor < end:
                prefetch(lists.rows.blocks, cursor)
                cursor += _WORDS_PER_CACHE_LINE
            if count == 1:
                hits = _test_scores(
                    _score_block(lists.rows, block, queries.words, tile[0]), tile, 0, state
                )
            else:
                hits = 0
                for position, scores in enumerate(
                    _score_tile(lists.rows, block, queries.words, tile)
                ):
                    hits |= _test_scores(scores, tile, position, state)
                hits &= ~(-1 << count)
            while hits:
                position = count_trailing_zeros(hits)
                hits &= hits - 1
                scores = load(state.scratch, position * BLOCK_ROWS, BLOCK_ROWS)
                query = np.int64(query_ids[first + position])
                _collect_block(lists, block, scores, queries, query, state)
        first += count


@inlined
def _test_scores(scores: Any, tile: Any, position: int, state: ScanState) -> int:
    """Store the scores of one query of a tile. Return its bit if any meets its threshold."""
    store(state.scratch, position * BLOCK_ROWS, scores)
    is_hit = scores <= state.counters[np.uintp(tile[position]), THRESHOLD]
    return (to_bitmask(is_hit) != 0) << position


@inlined
def _scan_probes(
    lists: Lists, queries: EncodedQueries, start: int, stop: int, state: ScanState
) -> None:
    """Scan every query's nearest list, which tightens its threshold, and then its other lists."""
    list_count, cursors = len(lists.sizes), state.cursors
    list_ids, query_ids = state.probes[0], state.probes[1]
    # A counting sort by (pass, list). cursors[key + 1] ends as the start of key + 1.
    for key in range(len(cursors)):
        cursors[key] = 0
    for query in range(start, stop):
        for probe in range(state.offsets[query] + 1, state.offsets[query + 1]):
            list_ids[probe] += list_count
    for probe in range(state.offsets[stop]):
        cursors[np.uintp(list_ids[probe] + 2)] += 1
    total = 0
    for key in range(len(cursors)):
        total += cursors[key]
        cursors[key] = total
    for query in range(start, stop):
        for probe in range(state.offsets[query], state.offsets[query + 1]):
            entry = np.uintp(list_ids[probe] + 1)
            query_ids[np.uintp(cursors[entry])] = query
            cursors[entry] += 1
    key = -1
    for next_key in range(2 * list_count + 1):
        if next_key == 2 * list_count or cursors[next_key] < cursors[next_key + 1]:
            if key >= 0:
                group = query_ids[cursors[key] : cursors[key + 1]]
                _scan_list(lists, key % list_count, next_key % list_count, queries, group, state)
            key = next_key


@kernel
def search_lists(lists: Lists, router: Router, queries: EncodedQueries, state: ScanState) -> None:
    """Leave each query's candidate rows at its `state.offsets` in the flat `state.candidates`.

    The caller sets RANK, or THRESHOLD if that is 0. A query that is given up ends with the
    threshold MIN_SCORE.
    """
    query_count = len(queries.words)
    for query in range(query_count):
        if state.counters[query, RANK]:
            state.counters[query, THRESHOLD] = MAX_SCORE - 1
        state.counters[query, _COUNT] = 0
        state.counters[query, _LIMIT] = minimum(
            state.counters[query, RANK] + _MIN_PRUNED_COUNT,
            state.candidates.shape[2] - 2 * LIST_MULTIPLE,
        )
    max_probe_count = state.probes.shape[1] - TILE_QUERIES * len(lists.sizes) - 1
    stop = 0
    while stop < query_count:
        start = stop
        state.offsets[start] = 0
        while stop < query_count and state.offsets[stop] <= max_probe_count:
            for row in range(
                _score_centroids(router.centroids, queries.words, stop, state.scratch)
            ):
                _choose_lists(lists, router, queries, stop, state, row)
                stop += 1
        _scan_probes(lists, queries, start, stop, state)

    size = 0
    for query in range(query_count):
        _prune_candidates(queries, query, state)
        count = state.counters[query, _COUNT]
        for position in range(count):
            row = splat(state.candidates[query, 1, position], 1) & ~CLIPPED
            store(state.candidates, size + position, row)
        state.offsets[query] = size
        size += count
    state.offsets[query_count] = size
