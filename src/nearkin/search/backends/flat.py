"""The flat scan: every row's score for each query, keeping the rows that meet a threshold.

Queries lie across the lanes of a vector (see `tiles`), so each query's threshold is a lane too.
With k given, thresholds fall as the scan goes. Rows are assigned to groups in turn, and
the k-th lowest of the groups' minima has k rows at or under it. A margin above that is a guess at
the final threshold, which the planner checks once it has exact distances.

A few queries would leave most lanes empty, so they are scanned one at a time instead.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only, get_scratch_array
from nearkin.search.backends.base import (
    Candidates,
    Cost,
    Dataset,
    QuantizedBackend,
    QueryBatch,
    ThresholdProof,
    Workload,
)
from nearkin.search.backends.narrow_sums import (
    MIN_NARROW_WORDS,
    NarrowSums,
    create_narrow_sums,
    fill_query_biases,
    fill_row_biases,
    get_block_words,
    score_tiles_narrowly,
)
from nearkin.search.backends.tiles import TILE_ROWS, compute_tile_scores, store_tile
from nearkin.search.filters import (
    KernelFilter,
    compare_keys,
    get_row_key,
    is_filter_active,
    passes_filter,
)
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    MIN_SCORE,
    QuantizedQueries,
    QuantizedRows,
    Quantizer,
    ScoreScale,
    estimate_threshold,
)
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import load, load_partial, prefetch, store, store_selected
from nearkin.simd.operations import (
    count_trailing_zeros,
    lane_indices,
    maximum,
    minimum,
    reduce_add,
    reduce_any,
    reduce_max,
    select,
    splat,
    to_bitmask,
)
from nearkin.simd.target import PANEL

MAX_BATCH_CANDIDATES = 4_000_000
_MAX_BATCH_SIZE = 1024
_TILES_PER_CHUNK = 32
_CHUNK_ROWS = TILE_ROWS * _TILES_PER_CHUNK
# Narrow sums are checked for overflow on the first _CHECKED_HITS hit rows of each (chunk, panel)
# pair. All hit rows are checked in the _TRIAL_CHECKS pairs after the block length changes, and in
# _OVERFLOW_PENALTY more pairs after each overflow. Two overflows in that time halve the length.
_CHECKED_HITS = 2
_OVERFLOW_PENALTY = 16
_TRIAL_CHECKS = 4
_MIN_TRIAL_VISIT = 63  # a failed trial wastes one chunk
_WORD_LANES = 16
_PREFETCHED_ROWS = 16
# Where a mask allows at most this fraction, copying those rows' codes is faster than scanning all.
_MAX_GATHERED_FRACTION = 1 / 3
_MIN_GATHERED_ROWS = 64
_WORDS_PER_TASK = 1 << 20


class FlatBackend(QuantizedBackend):
    quantizer_name: str

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return cls.quantizer_name in dataset.quantizer_types

    def estimate_cost(self, workload: Workload) -> Cost | None:
        costs, name = self.dataset.costs, self.quantizer_name
        if self._uses_single_query_scan(workload):
            scan_time = costs.get_single_scan_time(name)
        else:
            scan_time = costs.get_panel_scan_time(name, workload.query_count)
            if name == "int8" and workload.profile:
                scan_time *= costs.get_overflow_ratio(workload.profile.code_variance)
        query_time = scan_time + get_collecting_time(workload.k)
        query_time += costs.get_refine_time(workload.query_count, workload.k)
        build_time = self.dataset.get_encoding_time(name)
        if name == "float32":
            return Cost(build_time, query_time)
        # Integer codes let more candidates through, and without a profile they may be too coarse.
        query_time += workload.k * costs.candidate_time * (0.5 if name == "int8" else 0.1)
        is_unknown = build_time and workload.profile is None and self.dataset.has_int8_norm
        return Cost(build_time, query_time, 0.7 if is_unknown else 1)

    def build(self, workload: Workload, thread_count: int) -> None:
        self.dataset.get_quantizer(self.quantizer_name, thread_count)

    def estimate_mask_ratio(self, fraction: float) -> float:
        return 1.4 * fraction if fraction <= _MAX_GATHERED_FRACTION else 1.0

    def get_batch_size(self, workload: Workload) -> int:
        if self._uses_single_query_scan(workload):
            return 1
        return min(super().get_batch_size(workload), fit_batch_size(self._get_capacity(workload)))

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        quantizer = self.dataset.get_quantizer(self.quantizer_name, 1)
        queries = quantizer.encode_queries(batch.queries)
        thresholds = quantizer.compute_thresholds(queries, batch.radii)
        capacity = self._get_capacity(batch.workload)
        row_filter, rows, allowed = batch.row_filter, quantizer.rows, None
        if self._uses_single_query_scan(batch.workload):
            offsets, indices, thresholds = _scan_one_query(
                quantizer,
                queries,
                thresholds,
                row_filter.pack(),
                batch.k,
                capacity,
                batch.thread_count,
            )
        else:
            count = (
                len(rows.words) if row_filter.mask is None else np.count_nonzero(row_filter.mask)
            )
            if _MIN_GATHERED_ROWS <= count <= _MAX_GATHERED_FRACTION * len(rows.words):
                allowed = np.flatnonzero(np.asarray(row_filter.mask))
                words = as_read_only(rows.words.take(allowed, axis=0))
                rows = rows._replace(words=words, biases=rows.biases[allowed])
                row_filter = row_filter.take_rows(allowed)
            offsets, indices, thresholds = scan_codes(
                quantizer, queries, thresholds, row_filter.pack(), batch.k, capacity, rows
            )
        indices = indices if allowed is None else allowed[indices]
        proof = ThresholdProof(quantizer, queries, thresholds)
        yield Candidates(slice(None), offsets, indices, None, proof)

    def _uses_single_query_scan(self, workload: Workload) -> bool:
        costs, name = self.dataset.costs, self.quantizer_name
        return costs.get_single_scan_time(name) < costs.get_panel_scan_time(
            name, workload.query_count
        )

    def _get_capacity(self, workload: Workload) -> int:
        usual, maximum = get_capacities(self.dataset, workload.k)
        if not workload.is_retry:
            return usual
        return 2 * usual if workload.k else maximum


class Int8FlatBackend(FlatBackend):
    quantizer_name = "int8"

    def estimate_cost(self, workload: Workload) -> Cost | None:
        if workload.has_distant_queries or (
            workload.profile and not workload.profile.is_int8_precise
        ):
            return None
        if not workload.failed_backends.isdisjoint({"flat-int16", "flat-float32"}):
            return None  # finer codes were already too coarse
        return super().estimate_cost(workload)


class Int16FlatBackend(FlatBackend):
    quantizer_name = "int16"

    def estimate_cost(self, workload: Workload) -> Cost | None:
        if workload.profile and not (
            workload.has_distant_queries or workload.profile.is_int16_precise
        ):
            return None
        if "flat-float32" in workload.failed_backends:
            return None
        return super().estimate_cost(workload)


class Float32FlatBackend(FlatBackend):
    """The finest codes: only brute force comes after it, so it retries every unresolved query."""

    quantizer_name = "float32"

    def select_retries(self, radii: np.ndarray) -> np.ndarray:
        return np.ones(len(radii), bool)

    def _uses_single_query_scan(self, workload: Workload) -> bool:
        return False  # that kernel adds the lanes as integers

    def _get_capacity(self, workload: Workload) -> int:
        return get_capacities(self.dataset, workload.k)[workload.is_retry]


def get_collecting_time(k: int) -> float:
    """Return the time that a scan spends on the rows that meet a query's early thresholds."""
    return 300 + 40 * k


def get_capacities(dataset: Dataset, k: int) -> tuple[int, int]:
    """Return how many candidates a query may usually have, and at most."""
    # Beyond the usual number, refining them takes longer than scanning the finest codes.
    affordable = int(dataset.costs.get_scan_time("float32") / dataset.costs.candidate_time)
    usual = 16 * k + 256 + affordable if k else 2048
    return usual, max(min(dataset.row_count // 4, MAX_BATCH_CANDIDATES // PANEL), 2 * usual)


def fit_batch_size(capacity: int) -> int:
    """Return how many queries, in whole panels, have candidate lists that fit a batch."""
    return min(_MAX_BATCH_SIZE, max(1, MAX_BATCH_CANDIDATES // capacity // PANEL) * PANEL)


class _ScanState(NamedTuple):
    """The state of a batch of queries, padded to whole panels."""

    panels: np.ndarray  # (n_panels, n_words, PANEL)
    thresholds: np.ndarray
    query_keys: np.ndarray  # of the row filter
    group_minima: np.ndarray  # (n_panels, n_groups, PANEL)
    counts: np.ndarray  # of each query's candidates
    candidates: np.ndarray  # (n_queries, capacity + _CHUNK_ROWS): score << 32 | row
    scores: np.ndarray  # (_CHUNK_ROWS + 1, PANEL): of one chunk and one panel, then k-th scores
    tile_rows: np.ndarray  # the first row of each tile of the chunk
    hit_tiles: np.ndarray  # those with a score that meets its threshold
    hit_positions: np.ndarray  # and such rows, as positions in `scores`
    position_rows: np.ndarray  # the row at each of those positions
    hit_offsets: np.ndarray  # int32: the flat offset of each such score


def scan_codes(
    quantizer: Quantizer,
    queries: QuantizedQueries,
    thresholds: np.ndarray,
    row_filter: KernelFilter,
    k: int,
    capacity: int,
    rows: QuantizedRows | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (offsets, row indices, final thresholds). With k = 0 the thresholds stay as given.

    A query with more than `capacity` candidates gets none, and the threshold MIN_SCORE. `rows` may
    give a subset of the quantizer's.
    """
    rows = rows or quantizer.rows
    query_count, word_count = queries.words.shape
    panel_count = -(-query_count // PANEL)
    group_count = 1 << (2 * k + 11).bit_length()  # the k nearest rows seldom share a group
    lanes = np.full((2, panel_count * PANEL), MIN_SCORE, np.int32)
    lists = np.empty((4, _CHUNK_ROWS + 1), np.int64)
    state = _ScanState(
        get_scratch_array("panels", (panel_count, word_count, PANEL), np.int32),
        lanes[0],
        lanes[1],
        get_scratch_array("group_minima", (panel_count, group_count, PANEL), np.int32),
        np.zeros(query_count + 1, np.int64),
        get_scratch_array("candidates", (query_count, capacity + _CHUNK_ROWS | 8), np.int64),
        get_scratch_array("chunk_scores", (_CHUNK_ROWS + 1, PANEL), np.int32),
        lists[0],
        lists[1],
        lists[2],
        lists[3],
        get_scratch_array("hit_offsets", ((_CHUNK_ROWS + 1) * PANEL,), np.int32),
    )
    state.thresholds[:query_count] = thresholds
    narrow = None
    if quantizer.suits_narrow_sums and word_count >= MIN_NARROW_WORDS:
        narrow = create_narrow_sums(quantizer, queries, _CHUNK_ROWS, k)

    # Chunks are visited in strides, so that a sorted table behaves like a shuffled one.
    chunk_count = -(-len(rows.words) // _CHUNK_ROWS)
    stride = round(chunk_count * 0.618)
    while math.gcd(stride, chunk_count) != 1:
        stride += 1

    functions = quantizer.accumulate, quantizer.finalize
    _scan(*functions, quantizer.score_scale, rows, queries, row_filter, state, narrow, stride, k)
    indices = state.candidates.reshape(-1)[: state.counts[-1]]
    return state.counts, indices, state.thresholds[:query_count]


@kernel
def _scan(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    scale: ScoreScale,
    rows: QuantizedRows,
    queries: QuantizedQueries,
    row_filter: KernelFilter,
    state: _ScanState,
    narrow: NarrowSums | None,
    stride: int,
    k: int,
) -> None:
    _initialize_state(queries.words, row_filter, state)
    row_count = len(rows.words)
    chunk_count = (row_count + _CHUNK_ROWS - 1) // _CHUNK_ROWS
    # Until the first update every row meets the thresholds, so its score should be exact.
    first_update = minimum(1 + (k + k // 4) // _CHUNK_ROWS, chunk_count) if k else 0
    next_update = first_update
    block_words = biased_block_words = full_check_count = 0
    halving_count = 0 if narrow is None else narrow.halving_count
    for visit in range(chunk_count):
        start = visit * stride % chunk_count * _CHUNK_ROWS
        tile_count = minimum((row_count - start + TILE_ROWS - 1) // TILE_ROWS, _TILES_PER_CHUNK)
        tile_rows = state.tile_rows[:tile_count]
        for tile in range(tile_count):  # the last tile of the table overlaps the previous one
            tile_rows[tile] = minimum(start + tile * TILE_ROWS, row_count - TILE_ROWS)
        is_update_due = visit + 1 == next_update
        if narrow is not None:  # otherwise Numba compiles none of these branches
            block_words = get_block_words(narrow, halving_count) * (visit >= first_update)
            if block_words:
                fill_row_biases(narrow, block_words, rows, tile_rows)
                if block_words != biased_block_words:
                    fill_query_biases(narrow, block_words)
                    biased_block_words, full_check_count = block_words, _TRIAL_CHECKS
        panel, has_overflow = 0, False
        while panel < len(state.panels):
            thresholds = load(state.thresholds, panel * PANEL, PANEL)
            if reduce_max(thresholds) == MIN_SCORE:
                panel += 1
                continue
            hit_count, excess = 0, splat(np.int32(0), PANEL)
            is_narrow = block_words > 0 and not has_overflow
            if not is_narrow:
                hit_count = _score_tiles(accumulate, finalize, rows, tile_rows, state, panel)
            elif narrow is not None:
                hit_count, excess = score_tiles_narrowly(
                    narrow, block_words, rows.words, tile_rows, state, panel
                )
            hit_count = _list_hit_rows(row_filter, state, panel, start, hit_count, excess)
            if narrow is not None:
                count = (
                    hit_count if full_check_count else minimum(hit_count, _CHECKED_HITS)
                ) * is_narrow
                has_overflow = _has_overflow(accumulate, rows, queries.words, state, panel, count)
                full_check_count = (
                    maximum(full_check_count - is_narrow, 0) + has_overflow * _OVERFLOW_PENALTY
                )
                if has_overflow:  # score this panel again, exactly
                    continue
            if k:
                _lower_group_minima(state, panel, visit * _CHUNK_ROWS, hit_count)
            is_full = _has_full_list(state, panel)
            if k and (is_update_due or is_full):
                _lower_thresholds(scale, queries, state, panel, k)
            if is_full:
                _prune_full_lists(state, panel)
            _collect_hits(state, panel, hit_count)
            panel += 1
        if full_check_count > _OVERFLOW_PENALTY + _TRIAL_CHECKS:
            halving_count, full_check_count = halving_count + 1, 0
        if is_update_due:
            next_update = minimum(2 * next_update, chunk_count)
            # Overflows matter less under lower thresholds, so a long scan tries longer blocks.
            halving_count -= halving_count > 0 and visit >= _MIN_TRIAL_VISIT
    # Turn the counts into offsets, and the candidates into concatenated row indices.
    size = 0
    for query in range(len(state.candidates)):
        count = _compact_candidates(state, query, size, 0xFFFFFFFF)
        state.counts[query] = size
        size += count
    state.counts[len(state.candidates)] = size


@inlined
def _initialize_state(words: np.ndarray, row_filter: KernelFilter, state: _ScanState) -> None:
    for offset in range(0, state.group_minima.size, PANEL):
        store(state.group_minima, offset, splat(np.int32(MAX_SCORE), PANEL))
    for lane in range(len(state.thresholds)):
        query, panel = words[np.uintp(minimum(lane, len(words) - 1))], state.panels[lane // PANEL]
        for word in range(len(query)):
            panel[word, lane % PANEL] = query[word]
    for query in range(len(row_filter.query_keys)):
        state.query_keys[query] = row_filter.query_keys[query]


@inlined
def _score_tiles(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    rows: QuantizedRows,
    tile_rows: np.ndarray,
    state: _ScanState,
    panel: int,
) -> int:
    """Fill `state.scores` and `state.hit_tiles`. Return the number of hit tiles."""
    count = 0
    for tile in range(len(tile_rows)):
        sums = compute_tile_scores(accumulate, finalize, rows, tile_rows[tile], state.panels[panel])
        minima = store_tile(state.scores, tile, sums)  # cheaper than a mispredicted branch
        state.hit_tiles[np.uintp(count)] = tile
        count += reduce_any(minima <= load(state.thresholds, panel * PANEL, PANEL))
    return count


@inlined
def _list_hit_rows(
    row_filter: KernelFilter,
    state: _ScanState,
    panel: int,
    start: int,
    tile_count: int,
    excess: Any,
) -> int:
    """List the rows of the hit tiles that meet some threshold, and return their count.

    Their scores lose `excess`, and those that fail the filter become MAX_SCORE.
    """
    thresholds = load(state.thresholds, panel * PANEL, PANEL)
    query_keys = load(state.query_keys, panel * PANEL, PANEL)
    count = 0
    for entry in range(tile_count):
        tile = state.hit_tiles[entry]
        position = tile * TILE_ROWS
        for row in range(
            state.tile_rows[np.uintp(tile)], state.tile_rows[np.uintp(tile)] + TILE_ROWS
        ):
            scores = load(state.scores, position * PANEL, PANEL) - excess
            if len(row_filter.query_keys):
                passes = compare_keys(row_filter, get_row_key(row_filter, row), query_keys)
                scores = select(passes, scores, MAX_SCORE)
            store(state.scores, position * PANEL, scores)
            is_hit = (to_bitmask(scores <= thresholds) != 0) & (row >= start + tile * TILE_ROWS)
            if len(row_filter.mask):
                is_hit &= row_filter.mask[np.uintp(row)]
            state.hit_positions[np.uintp(count)] = position
            state.position_rows[np.uintp(position)] = row
            count += is_hit
            position += 1
    return count


@inlined
def _has_overflow(
    accumulate: KernelFunction,
    rows: QuantizedRows,
    query_words: np.ndarray,
    state: _ScanState,
    panel: int,
    hit_count: int,
) -> bool:
    """Check a few scores from narrow sums. One that is too low can only cost time."""
    thresholds = load(state.thresholds, panel * PANEL, PANEL)
    for entry in range(hit_count):
        offset = state.hit_positions[entry] * PANEL
        row = state.position_rows[state.hit_positions[entry]]
        lane = count_trailing_zeros(to_bitmask(load(state.scores, offset, PANEL) <= thresholds))
        query = query_words[np.uintp(panel * PANEL + lane)]
        if compute_row_score(accumulate, rows, row, query) != state.scores.flat[offset + lane]:
            return True
    return False


@inlined
def _lower_group_minima(state: _ScanState, panel: int, first_group: int, hit_count: int) -> None:
    """Only a score that meets its threshold can lower it, so the other rows are left out."""
    minima = state.group_minima[panel]
    for entry in range(hit_count):
        offset = state.hit_positions[entry] * PANEL
        group_offset = (first_group * PANEL + offset) & (minima.size - 1)
        scores = load(state.scores, offset, PANEL)
        store(minima, group_offset, minimum(load(minima, group_offset, PANEL), scores))


@inlined
def _has_full_list(state: _ScanState, panel: int) -> bool:
    counts = load_partial(state.counts, panel * PANEL, len(state.candidates) - panel * PANEL, PANEL)
    return reduce_any(counts > state.candidates.shape[1] - _CHUNK_ROWS - 1)


@inlined
def _collect_hits(state: _ScanState, panel: int, hit_count: int) -> None:
    """Append each listed row to the candidates of the queries whose thresholds it meets."""
    thresholds = load(state.thresholds, panel * PANEL, PANEL)
    offsets = state.hit_offsets
    size = 0
    for entry in range(hit_count):  # one list for all the rows saves a mispredicted branch each
        offset = state.hit_positions[entry] * PANEL
        is_hit = load(state.scores, offset, PANEL) <= thresholds
        size += store_selected(offsets, size, lane_indices(PANEL) + offset, is_hit)
    for entry in range(size):
        offset = np.uint32(offsets[entry])
        query = np.uintp(panel * PANEL + (offset & PANEL - 1))
        score = np.int64(state.scores.flat[offset])
        row = state.position_rows[np.uintp(offset // PANEL)]
        state.candidates[query, np.uintp(state.counts[query])] = score << 32 | row
        state.counts[query] += 1


@inlined
def _lower_thresholds(
    scale: ScoreScale, queries: QuantizedQueries, state: _ScanState, panel: int, k: int
) -> None:
    # Find the k-th lowest of the minima bit by bit, in every lane at once.
    minima = state.group_minima[panel]
    kth_scores = splat(np.int32(MIN_SCORE), PANEL)
    for bit in range(31, -1, -1):
        trial = kth_scores ^ (1 << bit)
        counts = splat(np.int32(0), PANEL)
        for offset in range(0, minima.size, PANEL):
            counts = select(load(minima, offset, PANEL) < trial, counts + 1, counts)
        kth_scores = select(counts < k, trial, kth_scores)
    store(state.scores, _CHUNK_ROWS * PANEL, kth_scores)
    for query in range(panel * PANEL, minimum((panel + 1) * PANEL, len(state.candidates))):
        kth_score = state.scores[_CHUNK_ROWS, query % PANEL]
        threshold = estimate_threshold(scale, queries, query, kth_score)
        state.thresholds[query] = minimum(threshold, state.thresholds[query])


@inlined
def _prune_full_lists(state: _ScanState, panel: int) -> None:
    """Drop the candidates above their threshold. Give up on a list that stays nearly full."""
    stride = state.candidates.shape[1]
    capacity = stride - _CHUNK_ROWS
    for query in range(panel * PANEL, minimum((panel + 1) * PANEL, len(state.candidates))):
        if state.counts[query] >= capacity:
            state.counts[query] = _compact_candidates(state, query, query * stride, -1)
            if 4 * state.counts[query] >= 3 * capacity:
                state.counts[query] = 0
                state.thresholds[query] = MIN_SCORE


@inlined
def _compact_candidates(state: _ScanState, query: int, target: int, bit_mask: int) -> int:
    """Copy the `bit_mask` bits of the candidates that meet the threshold to a flat position."""
    count = 0
    threshold = state.thresholds[query]
    for position in range(state.counts[query]):
        entry = state.candidates[query, position]
        store(state.candidates, target + count, splat(entry & bit_mask, 1))
        count += entry >> 32 <= threshold
    return count


def _scan_one_query(
    quantizer: Quantizer,
    query: QuantizedQueries,
    thresholds: np.ndarray,
    row_filter: KernelFilter,
    k: int,
    capacity: int,
    thread_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `scan_codes`, for one query and integer scores. Words lie across the lanes."""
    row_count, word_count = quantizer.rows.words.shape
    scores = np.empty(row_count, np.int32)
    chunks = split_range(row_count, 1 + _WORDS_PER_TASK // (word_count + _WORD_LANES))
    arguments = quantizer.accumulate, quantizer.rows, query.words[0], row_filter, scores

    def fill_chunk(chunk: slice) -> None:
        passed = get_scratch_array("passed_rows", (chunks[0].stop,), np.int32)
        _fill_scores(*arguments, passed, chunk.start, chunk.stop)

    if len(chunks) == 1:
        _fill_scores(*arguments, np.empty(row_count, np.int32), 0, row_count)
    else:
        map_tasks(fill_chunk, chunks, thread_count)
    if k:
        group_count = min(row_count, 256 + 16 * k)
        minima = scores[: row_count - row_count % group_count].reshape(-1, group_count).min(axis=0)
        kth_score = np.partition(minima, k - 1)[k - 1 : k].astype(float)
        lower_thresholds(quantizer.score_scale, query, kth_score, thresholds)
    indices = np.flatnonzero(scores <= thresholds[0])
    if len(indices) > capacity:
        indices = indices[:0]
        thresholds[0] = MIN_SCORE
    return np.array([0, len(indices)]), indices, thresholds


@kernel
def lower_thresholds(
    scale: ScoreScale, queries: QuantizedQueries, kth_scores: np.ndarray, thresholds: np.ndarray
) -> None:
    """Lower each threshold to the estimate from its query's k-th score, a float64."""
    for query in range(len(thresholds)):
        threshold = estimate_threshold(scale, queries, query, minimum(kth_scores[query], MAX_SCORE))
        thresholds[query] = minimum(threshold, thresholds[query])


@inlined
def compute_row_score(
    accumulate: KernelFunction, rows: QuantizedRows, row: int, query: np.ndarray
) -> int:
    """Return one pair's score, for a quantizer whose scores are integer sums."""
    words = rows.words[np.uintp(row)]
    vector_stop = len(query) & -_WORD_LANES
    sums = splat(np.int32(0), _WORD_LANES)
    for word in range(0, vector_stop, _WORD_LANES):
        sums = accumulate(sums, load(query, word, _WORD_LANES), load(words, word, _WORD_LANES))
    remainder = len(query) % _WORD_LANES
    if remainder:
        query_tail = load_partial(query, vector_stop, remainder, _WORD_LANES)
        sums = accumulate(
            sums, query_tail, load_partial(words, vector_stop, remainder, _WORD_LANES)
        )
    return rows.biases[np.uintp(row)] + reduce_add(sums)


@kernel
def _fill_scores(
    accumulate: KernelFunction,
    rows: QuantizedRows,
    query: np.ndarray,
    row_filter: KernelFilter,
    scores: np.ndarray,
    passed: np.ndarray,
    start: int,
    stop: int,
) -> None:
    if not is_filter_active(row_filter):
        for row in range(start, stop):
            scores[np.uintp(row)] = compute_row_score(accumulate, rows, row, query)
        return
    # List the rows that pass first, without a branch, so that their codes can be prefetched.
    count = 0
    for row in range(start, stop):
        scores[np.uintp(row)] = MAX_SCORE
        passed[np.uintp(count)] = row
        count += passes_filter(row_filter, row, 0)
    for position in range(count):
        next_words = rows.words[np.uintp(passed[minimum(position + _PREFETCHED_ROWS, count - 1)])]
        for word in range(0, minimum(len(next_words), 4 * _WORD_LANES), _WORD_LANES):
            prefetch(next_words, word)
        row = passed[position]
        scores[np.uintp(row)] = compute_row_score(accumulate, rows, row, query)
