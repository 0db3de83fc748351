"""The Triton kernels of the GPU back end, in the order in which a search runs them.

Codes are int8, padded with zeros to `CODE_SIZE` columns. The score of a pair is
`bias[row] - dot(query, row)`, the same integer as on the CPU. Rows are sorted by bias and cut into
groups of `GROUP_SIZE`, so a group's first bias minus its largest dot product is a lower bound on
the score of all its rows.

A row passes a filter if its key is not negative and lies outside the query's excluded key range.
An optional array argument is None when unused, which compiles a kernel without that step.
"""

import triton
import triton.language as tl

GROUP_SIZE = tl.constexpr(128)
REFINE_OPTIONS = {"num_warps": 2, "enable_fp_fusion": False}  # the CPU rounds every product

_MAX_SCORE = tl.constexpr(2**31 - 1)
_FILTERED_DOT = tl.constexpr(-(2**30) - 1)  # below any dot product, and a bias minus it fits int32
_LANES = tl.constexpr(8)  # running sums of a distance, as in metrics/reductions.py


@triton.jit
def quantize_rows(
    rows: tl.tensor,
    factors: tl.tensor,
    centers: tl.tensor,
    scales: tl.tensor,
    codes: tl.tensor,
    statistics: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
    min_code: tl.tensor,
    max_code: tl.tensor,
    CODE_SIZE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    """Round `(rows * factors - centers) * scales` to codes.

    `codes` has a row for each row of every tile.
    `statistics` is (2, row_count): the length of each rounding error, and each code's squared norm.
    """
    indices = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    is_row = indices < row_count
    errors = tl.zeros((ROW_TILE, 32), tl.float64)
    squares = tl.zeros((ROW_TILE, 32), tl.int32)
    for start in range(0, CODE_SIZE, 32):
        columns = start + tl.arange(0, 32)[None, :]
        is_column = columns < feature_count
        values = tl.load(
            rows + indices[:, None] * feature_count + columns, is_row[:, None] & is_column, 0
        )
        values = values.to(tl.float64)
        if factors is not None:
            values *= tl.load(factors + indices, is_row, 0)[:, None]
        values -= tl.load(centers + columns, is_column, 0)
        values *= tl.load(scales + columns, is_column, 0)
        values = tl.minimum(tl.maximum(values, min_code), max_code)
        rounded = tl.floor(values + 0.5)
        code = rounded.to(tl.int32)
        tl.store(codes + indices[:, None] * CODE_SIZE + columns, code.to(tl.int8))
        errors += (values - rounded) * (values - rounded)
        squares += code * code
    tl.store(statistics + indices, tl.sqrt(tl.sum(errors, axis=1)), is_row)
    tl.store(statistics + row_count + indices, tl.sum(squares, axis=1).to(tl.float64), is_row)


@triton.jit
def _passes_filter(
    keys: tl.tensor, first_excluded: tl.tensor, last_excluded: tl.tensor
) -> tl.tensor:
    return (keys >= 0) & ((keys < first_excluded) | (keys > last_excluded))


@triton.jit(do_not_specialize=["group_count"])
def scan_groups(
    query_codes: tl.tensor,
    row_codes: tl.tensor,
    biases: tl.tensor,
    row_keys: tl.tensor,
    excluded_keys: tl.tensor,
    max_dots: tl.tensor,
    split_scores: tl.tensor,
    group_count: tl.tensor,
    CODE_SIZE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    """Fill `max_dots`, (group_count, query_count), with no branch and no top-k.

    The grid is (query tiles, splits), and a split takes every n-th group. `split_scores` is
    (query_count, splits): an upper bound on the best score in each split.
    """
    query_count = tl.num_programs(0) * QUERY_TILE
    queries = tl.program_id(0) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    columns = tl.arange(0, COLUMN_TILE)
    members = tl.arange(0, GROUP_SIZE)
    query_pointers = query_codes + queries[:, None] * CODE_SIZE + columns[None, :]
    row_pointers = row_codes + members[None, :] * CODE_SIZE + columns[:, None]
    if CODE_SIZE == COLUMN_TILE:
        query_tile = tl.load(query_pointers)
    if row_keys is not None:
        first_excluded = tl.load(excluded_keys + 2 * queries)[:, None]
        last_excluded = tl.load(excluded_keys + 2 * queries + 1)[:, None]
    best_scores = tl.full((QUERY_TILE,), _MAX_SCORE, tl.int32)
    for group in range(tl.program_id(1), group_count, tl.num_programs(1)):
        first_row = tl.cast(group, tl.int64) * GROUP_SIZE
        if CODE_SIZE == COLUMN_TILE:
            row_tile = tl.load(row_pointers + first_row * CODE_SIZE)
            dots = tl.dot(query_tile, row_tile, out_dtype=tl.int32)
        else:
            dots = tl.zeros((QUERY_TILE, GROUP_SIZE), tl.int32)
            for start in range(0, CODE_SIZE, COLUMN_TILE):
                row_tile = tl.load(row_pointers + first_row * CODE_SIZE + start)
                dots = tl.dot(tl.load(query_pointers + start), row_tile, dots, out_dtype=tl.int32)
        if row_keys is not None:
            keys = tl.load(row_keys + first_row + members)[None, :]
            dots = tl.where(
                _passes_filter(keys, first_excluded, last_excluded), dots, _FILTERED_DOT
            )
        max_dot = tl.max(dots, axis=1)
        tl.store(max_dots + tl.cast(group, tl.int64) * query_count + queries, max_dot)
        max_bias = tl.load(biases + first_row + GROUP_SIZE - 1)
        best_scores = tl.minimum(best_scores, max_bias - max_dot)
    tl.store(split_scores + queries * tl.num_programs(1) + tl.program_id(1), best_scores)


@triton.jit(do_not_specialize=["group_count"])
def select_groups(
    max_dots: tl.tensor,
    biases: tl.tensor,
    thresholds: tl.tensor,
    list_sizes: tl.tensor,
    query_lists: tl.tensor,
    group_count: tl.tensor,
    GROUP_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    """List, for each group, the queries whose threshold its lower bound does not exceed."""
    query_count = tl.num_programs(1) * QUERY_TILE
    groups = tl.program_id(0).to(tl.int64) * GROUP_TILE + tl.arange(0, GROUP_TILE)[:, None]
    queries = tl.program_id(1) * QUERY_TILE + tl.arange(0, QUERY_TILE)[None, :]
    is_group = groups < group_count
    max_dot = tl.load(max_dots + groups * query_count + queries, is_group, 0)
    lower_bounds = tl.load(biases + groups * GROUP_SIZE, is_group, 0) - max_dot
    selected = is_group & (lower_bounds <= tl.load(thresholds + queries))
    counters = tl.broadcast_to(list_sizes + groups, (GROUP_TILE, QUERY_TILE))
    slots = tl.atomic_add(counters, 1, selected, sem="relaxed")
    tl.store(query_lists + groups * query_count + slots, queries.to(tl.int16), selected)


@triton.jit(do_not_specialize=["row_count", "query_count", "capacity"])
def collect_candidates(
    query_codes: tl.tensor,
    row_codes: tl.tensor,
    biases: tl.tensor,
    row_indices: tl.tensor,
    row_keys: tl.tensor,
    excluded_keys: tl.tensor,
    thresholds: tl.tensor,
    list_sizes: tl.tensor,
    query_lists: tl.tensor,
    candidate_counts: tl.tensor,
    candidates: tl.tensor,
    row_count: tl.tensor,
    query_count: tl.tensor,
    capacity: tl.tensor,
    CODE_SIZE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    """Score one group against its listed queries, and append the rows within their thresholds.

    `candidates` is (query_count, capacity). A count above `capacity` means that rows were dropped.
    """
    group = tl.program_id(0).to(tl.int64)
    list_size = tl.load(list_sizes + group)
    members = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[:, None]
    columns = tl.arange(0, COLUMN_TILE)
    for first_slot in range(0, list_size, QUERY_TILE):
        slots = first_slot + tl.arange(0, QUERY_TILE)[None, :]
        queries = tl.load(query_lists + group * query_count + slots, slots < list_size, 0).to(
            tl.int32
        )
        dots = tl.zeros((GROUP_SIZE, QUERY_TILE), tl.int32)
        for start in range(0, CODE_SIZE, COLUMN_TILE):
            row_tile = tl.load(row_codes + members * CODE_SIZE + start + columns[None, :])
            query_tile = tl.load(query_codes + queries * CODE_SIZE + start + columns[:, None])
            dots = tl.dot(row_tile, query_tile, dots, out_dtype=tl.int32)
        # Skipping a query that has overflowed bounds the atomics where most rows are tied.
        is_open = (slots < list_size) & (
            tl.load(candidate_counts + queries, volatile=True) <= capacity
        )
        hits = tl.load(biases + members) - dots <= tl.load(thresholds + queries)
        hits &= is_open & (members < row_count)
        if row_keys is not None:
            first_excluded = tl.load(excluded_keys + 2 * queries)
            last_excluded = tl.load(excluded_keys + 2 * queries + 1)
            hits &= _passes_filter(tl.load(row_keys + members), first_excluded, last_excluded)
        counters = tl.broadcast_to(candidate_counts + queries, (GROUP_SIZE, QUERY_TILE))
        offsets = tl.atomic_add(counters, 1, hits, sem="relaxed")
        pointers = candidates + queries * capacity + offsets
        tl.store(pointers, tl.load(row_indices + members), hits & (offsets < capacity))


@triton.jit
def _add_lanes(sums: tl.tensor) -> tl.tensor:
    """Return ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)) for each row of `sums`."""
    fours = tl.sum(tl.reshape(sums, (sums.shape[0], 4, 2)), axis=2)
    return tl.sum(tl.sum(tl.reshape(fours, (sums.shape[0], 2, 2)), axis=2), axis=1)


@triton.jit
def _add_terms(
    sums: tl.tuple,
    rows: tl.tensor,
    query: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    FORMULA: tl.constexpr,
) -> tl.tuple:
    """Add columns to the distance's sums, and to two L1 norms that tell zero from underflow."""
    total, row_square, query_square, first_norm, second_norm = sums
    a = tl.load(rows + columns).to(tl.float64)
    b = tl.load(query + columns).to(tl.float64)
    weight = 1.0 if weights is None else tl.load(weights + columns)
    if FORMULA == "euclidean" or FORMULA == "sqeuclidean":
        total += weight * (a - b) * (a - b)
        first_norm += tl.abs(a - b)
    else:
        total += weight * a * b
    if FORMULA == "cosine":
        row_square += weight * a * a
        query_square += weight * b * b
        first_norm += tl.abs(a)
        second_norm += tl.abs(b)
    return total, row_square, query_square, first_norm, second_norm


@triton.jit
def _finish_distances(
    sums: tl.tuple, FORMULA: tl.constexpr, SAFE_SQUARE: tl.constexpr, MIN_SQUARE: tl.constexpr
) -> tl.tensor:
    """Return the distances, and minus infinity where the CPU would rescale extreme values."""
    total, row_square, query_square, first_norm, second_norm = sums
    if FORMULA == "euclidean":
        is_safe = (total >= tl.full((), MIN_SQUARE, tl.float64)) | (first_norm == 0)
        total = tl.where(is_safe, tl.sqrt(total), -float("inf"))
    elif FORMULA == "inner_product":
        total = 0.0 - total
    elif FORMULA == "cosine":
        is_safe = tl.minimum(row_square, query_square) > tl.full((), 1 / SAFE_SQUARE, tl.float64)
        is_safe &= tl.maximum(row_square, query_square) < tl.full((), SAFE_SQUARE, tl.float64)
        total /= tl.sqrt(tl.where(is_safe, row_square, 1.0) * tl.where(is_safe, query_square, 1.0))
        total = tl.where(is_safe, tl.minimum(tl.maximum(1.0 - total, 0.0), 2.0), -float("inf"))
        total = tl.where((first_norm == 0) | (second_norm == 0), 1.0, total)
    return total


@triton.jit(do_not_specialize=["capacity", "max_count"])
def refine_candidates(
    rows: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    candidate_counts: tl.tensor,
    candidates: tl.tensor,
    distances: tl.tensor,
    capacity: tl.tensor,
    max_count: tl.tensor,
    feature_count: tl.tensor,
    FORMULA: tl.constexpr,
    SAFE_SQUARE: tl.constexpr,
    MIN_SQUARE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    """Fill `distances`, (query_count, max_count), with the CPU's float64 results, bit for bit.

    Launch it with `REFINE_OPTIONS`. Unused slots get infinity.
    """
    query = tl.program_id(0).to(tl.int64)
    count = tl.minimum(tl.load(candidate_counts + query), capacity)
    query_values = queries + query * feature_count
    lane_end = feature_count - feature_count % _LANES
    for first_slot in range(tl.program_id(1) * ROW_TILE, max_count, tl.num_programs(1) * ROW_TILE):
        slots = first_slot + tl.arange(0, ROW_TILE)
        result = tl.full((ROW_TILE,), float("inf"), tl.float64)
        if first_slot < count:
            indices = tl.load(candidates + query * capacity + slots, slots < count, 0)
            row_values = rows + indices.to(tl.int64) * feature_count
            zero = tl.zeros((ROW_TILE, _LANES), tl.float64)
            lanes = zero, zero, zero, zero, zero
            for start in tl.range(0, lane_end, _LANES, loop_unroll_factor=4):
                columns = start + tl.arange(0, _LANES)[None, :]
                lanes = _add_terms(
                    lanes, row_values[:, None], query_values, weights, columns, FORMULA
                )
            sums = (
                _add_lanes(lanes[0]),
                _add_lanes(lanes[1]),
                _add_lanes(lanes[2]),
                _add_lanes(lanes[3]),
                _add_lanes(lanes[4]),
            )
            for column in range(lane_end, feature_count):
                sums = _add_terms(sums, row_values, query_values, weights, column, FORMULA)
            finished = _finish_distances(sums, FORMULA, SAFE_SQUARE, MIN_SQUARE)
            result = tl.where(slots < count, finished, result)
        tl.store(distances + query * max_count + slots, result, slots < max_count)
