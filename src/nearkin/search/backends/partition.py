"""Rows partitioned by their nearest centroid, as in an IVF index, but searched exactly.

A query visits only the partitions that the bound in `centroids` cannot exclude. A batch takes three
passes:

1. Each query scores the nearest partitions, then those within a part of its radius. As in the flat
   scan, the minima of groups of rows give it a threshold. It joins the lists of the other
   partitions within its radius.
2. Each partition is scored for the queries in its list, while its blocks stay in the cache.
3. Each query collects its candidates from the blocks that met its threshold in either pass.

A mispredicted branch costs as much as several blocks, so blocks are listed first and then scored
without a branch.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import allocate_aligned, as_read_only, get_scratch_array, group_by_label
from nearkin.search.backends.base import (
    MAX_EXTRA_BYTES,
    Candidates,
    Cost,
    Dataset,
    QuantizedBackend,
    QueryBatch,
    Workload,
)
from nearkin.search.backends.centroids import Centroids, find_argmin, train_centroids
from nearkin.search.backends.cost_model import BATCH_OVERHEAD, INT8_WORD_TIME
from nearkin.search.backends.traversal import (
    BLOCK_ROWS,
    MAX_BATCH_SIZE,
    TraversalState,
    append_block,
    create_traversal_state,
    filter_block,
    prune_candidates,
    traverse_structure,
)
from nearkin.search.filters import is_filter_active
from nearkin.search.neighbors import compute_offsets
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    MIN_SCORE,
    QuantizedQueries,
    QuantizedRows,
    ScoreScale,
    convert_score_to_distance,
    estimate_threshold,
)
from nearkin.search.sorting import find_kth_score
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import broadcast, load, prefetch, store, store_selected
from nearkin.simd.operations import (
    convert,
    count_trailing_zeros,
    lane_indices,
    maximum,
    minimum,
    reduce_any,
    reinterpret,
    select,
    splat,
    split_halves,
)
from nearkin.simd.target import TARGET

_PARTITION_COUNTS = 64, 128, 192, 256, 384, 512, 768, 1024  # whole panels, and whole blocks
_CACHED_BYTES = 3 << 18  # sorting the queries helps only if the blocks outgrow the L2 cache
_EXTRA_MEMORY = 64e6  # bytes that codes and partitions may take beyond the size of the rows
_PADDING_SCORE = MAX_SCORE - (1 << 25)  # L1 scores add less than that, up to 2**20 columns
_WORDS_PER_TASK = 1 << 17
_PREFETCHED_ROWS = 12
_WORDS_PER_CACHE_LINE = 16
_LANES = 16
_REGISTER_LANES = TARGET.lanes
_MAX_HIT_BITS = 1 << 27  # of a batch: one for each query and block
_NEAR_FRACTION = 0.3  # of the radius: the first pass scores the partitions within it
_L1_WORDS = 5 << 10  # of the blocks that the second pass scores for every query in a list
_BLOCKS_PER_RUN = 64  # scored between two threshold updates: each has one bit of an int64
_LIST_SIZE = _PARTITION_COUNTS[-1] + BLOCK_ROWS  # a vector may be stored past the last partition


class _Partitions(NamedTuple):
    centroid_blocks: np.ndarray  # see `_pack_blocks`
    blocks: np.ndarray
    block_offsets: np.ndarray  # partition j has blocks[block_offsets[j]:block_offsets[j + 1]]
    separations: np.ndarray  # float32, indexed [h, j]
    inverse_slopes: np.ndarray  # float32, a little low, which covers the bound's rounding


class _Visits(NamedTuple):
    """What the passes over one batch hand to each other."""

    query_lists: np.ndarray  # uint16, (n_partitions, at least n_queries)
    list_sizes: np.ndarray
    hit_bits: np.ndarray  # int64: for each query, a bit for each block that met its threshold


class _Estimate(NamedTuple):
    partition_count: int
    word_count: int
    visit_count: float  # blocks per query
    build_time: float

    def get_block_time(self, query_count: int) -> float:
        """A block is fetched from memory for one query, and comes from the cache for many."""
        return INT8_WORD_TIME * (150 + (40 + 90 / (1 + query_count / 64)) * self.word_count)

    def get_query_time(self, query_count: int) -> float:
        return 900 + self.visit_count * self.get_block_time(query_count)


class PartitionBackend(QuantizedBackend):
    skips_rows = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._built: tuple[Centroids, _Partitions, _Estimate] | None = None
        self._estimates: list[_Estimate] = []

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return dataset.has_int8_norm

    def estimate_cost(self, workload: Workload) -> Cost | None:
        dataset, profile = self.dataset, workload.profile
        if not (profile and profile.is_int16_precise) or workload.has_distant_queries:
            return None
        quantizer_name = self._get_quantizer_name()
        size = dataset.rows.size * (2 if quantizer_name == "int8" else 4) + 20 * dataset.row_count
        if size > min(dataset.rows.nbytes + _EXTRA_MEMORY, MAX_EXTRA_BYTES):
            return None
        estimate = self._built[2] if self._built else self._choose_partition_count(workload)
        query_time = estimate.get_query_time(workload.query_count) + 12 * workload.k
        query_time += dataset.costs.get_refine_time(workload.query_count, workload.k)
        if self._built:
            return Cost(0, query_time)
        return Cost(estimate.build_time + dataset.get_encoding_time(quantizer_name), query_time)

    def build(self, workload: Workload, thread_count: int) -> None:
        """Build the partitions, and again with many more of them as the queries add up."""
        estimate = self._choose_partition_count(workload)
        count = estimate.partition_count
        if self._built and count < 3 * self._built[2].partition_count:
            return
        quantizer = self.dataset.get_quantizer(self._get_quantizer_name(), thread_count)
        centroids = train_centroids(quantizer, count)
        labels, separations = centroids.assign_rows(quantizer.rows, thread_count)
        partitions = _Partitions(
            _pack_blocks(
                centroids.rows, np.array([0, count]), np.arange(count, dtype=np.uint32), 1
            )[0],
            *_pack_blocks(quantizer.rows, *group_by_label(labels, count), thread_count),
            separations.T.astype(np.float32, "C"),
            0.9999 / centroids.compute_slopes(centroids.compute_scores(centroids.rows)),
        )
        self._built = centroids, partitions, estimate

    def get_batch_size(self, workload: Workload) -> int:
        assert self._built is not None
        max_size = max(1, _MAX_HIT_BITS // len(self._built[1].blocks))
        return min(super().get_batch_size(workload), MAX_BATCH_SIZE, max_size)

    def sort_queries(self, queries: np.ndarray, thread_count: int) -> np.ndarray | None:
        assert self._built is not None
        centroids, partitions, _ = self._built
        if partitions.blocks.nbytes <= _CACHED_BYTES:
            return None
        quantizer = centroids.quantizer
        words = quantizer.convert_word_form(quantizer.encode_queries(queries).words)
        rows = QuantizedRows(as_read_only(words), np.zeros(len(words), np.int32))
        return group_by_label(centroids.assign_rows(rows, thread_count)[0], len(centroids))[1]

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        assert self._built is not None
        centroids, partitions, estimate = self._built
        all_visits = len(partitions.blocks) + len(centroids)
        block_time = estimate.get_block_time(batch.workload.query_count)
        max_visits = int(min(8 * batch.time_limit / block_time + 64, all_visits))
        quantizer, query_count = centroids.quantizer, len(batch.queries)
        queries = quantizer.encode_queries(batch.queries)
        state = create_traversal_state(quantizer, queries, batch, max_visits)
        visits = _Visits(
            # An odd length spreads the lists over the sets of the cache.
            get_scratch_array("query_lists", (len(centroids), query_count | 33), np.uint16),
            np.zeros(len(centroids), np.int64),
            get_scratch_array(
                "hit_bits", (len(partitions.blocks) // 64 + 1, query_count | 8), np.int64
            ),
        )
        visits.hit_bits[:] = 0
        scale = quantizer.score_scale
        _find_hit_blocks(partitions, quantizer.accumulate, scale, queries, state, visits)
        structure = partitions.blocks, visits.hit_bits
        return traverse_structure(_collect_candidates, structure, quantizer, queries, state)

    def _get_quantizer_name(self) -> str:
        has_int16 = "int16" in self.dataset.quantizer_types
        return (
            "int16" if has_int16 and not self.dataset.profile.is_int8_partition_precise else "int8"
        )

    def _choose_partition_count(self, workload: Workload) -> _Estimate:
        """Assigning the rows costs about a scan per centroid, so few queries get few centroids."""
        if not self._estimates:
            finest_count = min(2 * math.sqrt(self.dataset.row_count), _PARTITION_COUNTS[-1])
            max_count = max(1.2 * finest_count, _PARTITION_COUNTS[0])
            self._estimates = [
                self._estimate_times(count, finest_count)
                for count in _PARTITION_COUNTS
                if count <= max_count
            ]
        query_count = workload.earlier_query_count + workload.query_count
        return min(
            self._estimates,
            key=lambda it: it.build_time + query_count * it.get_query_time(workload.query_count),
        )

    def _estimate_times(self, count: int, finest_count: float) -> _Estimate:
        row_count, feature_count = self.dataset.rows.shape
        word_count = -(-feature_count // (4 if self._get_quantizer_name() == "int8" else 2))
        visited_fraction = self.dataset.profile.visited_fraction * (finest_count / count) ** 0.4
        block_count = row_count / BLOCK_ROWS + count / 2  # each partition pads its last block
        visit_count = count / BLOCK_ROWS + visited_fraction * block_count
        assigning_time = 20 + 1.5 * word_count + count * INT8_WORD_TIME * (8 + word_count)
        build_time = (row_count + 9 * count) * assigning_time + 3 * BATCH_OVERHEAD
        return _Estimate(count, word_count, visit_count, build_time)


def _pack_blocks(
    rows: QuantizedRows, offsets: np.ndarray, members: np.ndarray, thread_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Store each group of rows, members[offsets[i]:offsets[i + 1]], from the start of a block.

    Return the blocks and the groups' block offsets. A block is (n_words + 2, BLOCK_ROWS): the
    words, the biases and the row indices. Unused lanes have the index -1, and score at least
    _PADDING_SCORE.
    """
    group_count = len(offsets) - 1
    block_offsets = compute_offsets(-((offsets[:-1] - offsets[1:]) // BLOCK_ROWS))
    blocks = allocate_aligned((block_offsets[-1], rows.words.shape[1] + 2, BLOCK_ROWS), np.int32)

    def fill_groups(groups: slice) -> None:
        _fill_blocks(rows, members, offsets, block_offsets, groups.start, groups.stop, blocks)

    tasks = split_range(group_count, 1 + _WORDS_PER_TASK * group_count // blocks.size)
    map_tasks(fill_groups, tasks, thread_count)
    return blocks, block_offsets


@kernel
def _fill_blocks(
    rows: QuantizedRows,
    members: np.ndarray,
    offsets: np.ndarray,
    block_offsets: np.ndarray,
    start_group: int,
    stop_group: int,
    blocks: np.ndarray,
) -> None:
    word_count = rows.words.shape[1]
    for group in range(start_group, stop_group):
        size = offsets[group + 1] - offsets[group]
        if size:
            last_block = (block_offsets[group + 1] - 1) * (word_count + 2)
            for word in range(word_count + 2):
                padding = 0 if word < word_count else _PADDING_SCORE if word == word_count else -1
                store(
                    blocks, (last_block + word) * BLOCK_ROWS, splat(np.int32(padding), BLOCK_ROWS)
                )
        for position in range(size):
            member = offsets[group] + position
            next_row = np.int64(
                members[np.uintp(minimum(member + _PREFETCHED_ROWS, len(members) - 1))]
            )
            prefetch(rows.biases, next_row)
            word = 0
            while word < word_count:
                prefetch(rows.words, next_row * word_count + word)
                word += _WORDS_PER_CACHE_LINE
            prefetch(rows.words, next_row * word_count + word_count - 1)
            row = members[np.uintp(member)]
            block = blocks[np.uintp(block_offsets[group] + position // BLOCK_ROWS)]
            lane = np.uintp(position % BLOCK_ROWS)
            for word in range(word_count):
                block[word, lane] = rows.words[np.uintp(row), word]
            block[word_count, lane] = rows.biases[np.uintp(row)]
            block[word_count + 1, lane] = row


class _Workspace(NamedTuple):
    bounds: np.ndarray  # float32 bits for each partition, or MAX_SCORE once it is listed
    partitions: np.ndarray
    run_scores: np.ndarray
    group_minima: np.ndarray
    blocks: np.ndarray


@kernel
def _find_hit_blocks(
    partitions: _Partitions,
    accumulate: KernelFunction,
    scale: ScoreScale,
    queries: QuantizedQueries,
    state: TraversalState,
    visits: _Visits,
) -> None:
    """Make the first two passes. They lower `state.thresholds` and set `visits.hit_bits`."""
    for query in range(len(state.thresholds)):
        state.thresholds[query] = _visit_nearest_partitions(
            partitions, accumulate, scale, queries, query, state, visits
        )
    run_length = maximum(1, _L1_WORDS // (partitions.blocks.shape[1] * BLOCK_ROWS))
    for partition in range(len(visits.list_sizes)):
        start = partitions.block_offsets[partition]
        while start < partitions.block_offsets[partition + 1]:
            stop = minimum(start + run_length, partitions.block_offsets[partition + 1])
            stop = minimum(stop, (start | 63) + 1)  # the bits of a run share one word
            for entry in range(visits.list_sizes[partition]):
                listed = visits.query_lists[partition, entry]
                words, threshold = queries.words[listed], state.thresholds[listed]
                hits = 0
                for block in range(start, stop):
                    scores = _compute_block_scores(accumulate, partitions.blocks, block, words)
                    hits |= _meets_threshold(scores, threshold) << (block & 63)
                visits.hit_bits[np.uintp(start >> 6), listed] |= hits
            start = stop


@inlined
def _visit_nearest_partitions(
    partitions: _Partitions,
    accumulate: KernelFunction,
    scale: ScoreScale,
    queries: QuantizedQueries,
    query: int,
    state: TraversalState,
    visits: _Visits,
) -> int:
    """Return the query's threshold: MIN_SCORE if it would take more than `state.max_visits`."""
    words, threshold, k = queries.words[query], np.int64(state.thresholds[query]), state.k
    partition_count = len(partitions.separations)
    work = _split_workspace(state.workspace, k)
    for block in range(len(partitions.centroid_blocks)):
        scores = _compute_block_scores(accumulate, partitions.centroid_blocks, block, words)
        store(work.bounds, block * BLOCK_ROWS, scores)
    _convert_scores_to_bounds(partitions, work.bounds)
    group = 0
    visit_count = len(partitions.centroid_blocks)
    radius_fraction = _NEAR_FRACTION if k else 1.0
    nearest_count = 1 + k * partition_count // (8 * len(partitions.blocks))  # about 4 k rows
    while True:
        is_last_round = False
        if k and threshold >= _PADDING_SCORE and nearest_count < partition_count:
            max_bound = 0
            if nearest_count > 1:
                max_bound = find_kth_score(work.bounds, partition_count, nearest_count)
                max_bound = minimum(max_bound, MAX_SCORE - 1)
            nearest_count = 2 * nearest_count + 1
        else:
            radius = convert_score_to_distance(scale, threshold, queries.offsets[query])
            radius *= radius_fraction / scale.radius_ratio
            max_bound = reinterpret(np.float32(radius), np.int32)
            is_last_round = radius_fraction == 1
            radius_fraction = 1.0
        chosen_count = _choose_partitions(work, partition_count, max_bound)
        block_count = 0
        for chosen in range(chosen_count):
            partition = np.uintp(work.partitions[chosen])
            block_count += partitions.block_offsets[partition + np.uintp(1)]
            block_count -= partitions.block_offsets[partition]
        visit_count += block_count
        if visit_count > state.max_visits:
            return MIN_SCORE
        if is_last_round:
            for chosen in range(chosen_count):
                partition = np.uintp(work.partitions[chosen])
                visits.query_lists[partition, np.uintp(visits.list_sizes[partition])] = query
                visits.list_sizes[partition] += 1
            return int(threshold)
        _list_blocks(partitions.block_offsets, work, chosen_count)
        for start in range(0, block_count, _BLOCKS_PER_RUN):
            run = work.blocks[start : minimum(start + _BLOCKS_PER_RUN, block_count)]
            hits = _score_run(
                accumulate, partitions.blocks, words, query, state, work, run, threshold
            )
            if hits:
                kth_score, group = _update_kth_score(work, hits, group, k)
                threshold = minimum(threshold, estimate_threshold(scale, queries, query, kth_score))
            while hits:
                position = count_trailing_zeros(hits)
                hits &= hits - 1
                block = run[np.uintp(position)]
                scores = load(work.run_scores, position * BLOCK_ROWS, BLOCK_ROWS)
                bit = _meets_threshold(scores, threshold) << (block & 63)
                visits.hit_bits[np.uintp(block >> 6), np.uintp(query)] |= bit


@KernelFunction
def _collect_candidates(
    structure: tuple[np.ndarray, np.ndarray],
    accumulate: KernelFunction,
    scale: ScoreScale,
    queries: QuantizedQueries,
    query: int,
    state: TraversalState,
) -> tuple[int, int]:
    blocks, hit_bits = structure
    words, threshold, k = queries.words[query], np.int64(state.thresholds[query]), state.k
    work = _split_workspace(state.workspace, k)
    size = group = block_count = 0
    for word in range(len(hit_bits)):
        bits = hit_bits[word, np.uintp(query)]
        while bits:
            work.blocks[np.uintp(block_count)] = 64 * word + count_trailing_zeros(bits)
            bits &= bits - 1
            block_count += 1
    for start in range(0, block_count, _BLOCKS_PER_RUN):
        run = work.blocks[start : minimum(start + _BLOCKS_PER_RUN, block_count)]
        hits = _score_run(accumulate, blocks, words, query, state, work, run, threshold)
        if k and hits:
            kth_score, group = _update_kth_score(work, hits, group, k)
            threshold = minimum(threshold, estimate_threshold(scale, queries, query, kth_score))
        while hits:
            position = count_trailing_zeros(hits)
            hits &= hits - 1
            rows = load(blocks, _get_row_offset(blocks, run[np.uintp(position)]), BLOCK_ROWS)
            scores = load(work.run_scores, position * BLOCK_ROWS, BLOCK_ROWS)
            size = append_block(state, size, select(rows < 0, MAX_SCORE, scores), rows, threshold)
    if block_count > _BLOCKS_PER_RUN:
        size = prune_candidates(state, size, threshold)
    return size, int(threshold)


@inlined
def _split_workspace(buffer: np.ndarray, k: int) -> _Workspace:
    start = 2 * _LIST_SIZE + _BLOCKS_PER_RUN * BLOCK_ROWS
    stop = start + ((2 * k + 12 + BLOCK_ROWS - 1) & -BLOCK_ROWS)
    for offset in range(start, stop, BLOCK_ROWS):
        store(buffer, offset, splat(np.int32(MAX_SCORE), BLOCK_ROWS))
    return _Workspace(
        buffer,
        buffer[_LIST_SIZE:],
        buffer[2 * _LIST_SIZE :],
        buffer[start:stop],
        buffer[stop + BLOCK_ROWS :],
    )


@inlined
def _meets_threshold(scores: Any, threshold: int) -> int:
    """Return 1 if any of a block's scores does, or else 0."""
    low_half, high_half = split_halves(scores)
    low_half, high_half = split_halves(minimum(low_half, high_half))
    return int(reduce_any(minimum(low_half, high_half) <= threshold))


@inlined
def _compute_block_scores(
    accumulate: KernelFunction, blocks: np.ndarray, block: int, query: np.ndarray
) -> Any:
    offset = block * (len(query) + 2) * BLOCK_ROWS
    scores = load(blocks, offset + len(query) * BLOCK_ROWS, BLOCK_ROWS)
    for word in range(len(query)):
        row_words = load(blocks, offset + word * BLOCK_ROWS, BLOCK_ROWS)
        scores = accumulate(scores, broadcast(query, word, BLOCK_ROWS), row_words)
    return scores


@inlined
def _get_row_offset(blocks: np.ndarray, block: int) -> int:
    """Return the flat position of a block's row indices."""
    return ((block + 1) * blocks.shape[1] - 1) * BLOCK_ROWS


@inlined
def _convert_scores_to_bounds(partitions: _Partitions, scores: np.ndarray) -> None:
    """Replace each centroid's score by a lower bound on the code distance to its rows."""
    count = len(partitions.separations)
    nearest = find_argmin(scores, count)
    nearest_score = scores[np.uintp(nearest)]
    for offset in range(0, count, BLOCK_ROWS):
        # Neither term is negative, so rounding errors stay relative.
        differences = convert(load(scores, offset, BLOCK_ROWS) - nearest_score, np.float32)
        differences += load(partitions.separations, nearest * count + offset, BLOCK_ROWS)
        bounds = differences * load(partitions.inverse_slopes, nearest * count + offset, BLOCK_ROWS)
        store(scores, offset, reinterpret(bounds, np.int32))


@inlined
def _choose_partitions(work: _Workspace, partition_count: int, max_bound: int) -> int:
    """List the new partitions within `max_bound`, and return their count."""
    count = 0
    indices = lane_indices(_REGISTER_LANES)
    for offset in range(0, partition_count, _REGISTER_LANES):
        is_chosen = load(work.bounds, offset, _REGISTER_LANES) <= max_bound
        count += store_selected(work.partitions, count, indices, is_chosen)
        indices += _REGISTER_LANES
    for chosen in range(count):
        work.bounds[np.uintp(work.partitions[chosen])] = MAX_SCORE
    return count


@inlined
def _list_blocks(block_offsets: np.ndarray, work: _Workspace, chosen_count: int) -> None:
    block_count = 0
    for chosen in range(chosen_count):
        partition = np.uintp(work.partitions[chosen])
        block, stop = block_offsets[partition], block_offsets[partition + np.uintp(1)]
        position = block_count
        block_count += stop - block
        while True:  # whole vectors: the next partition's blocks overwrite the excess
            store(work.blocks, position, lane_indices(_LANES) + block)
            position += _LANES
            block += _LANES
            if block >= stop:
                break


@inlined
def _score_run(
    accumulate: KernelFunction,
    blocks: np.ndarray,
    words: np.ndarray,
    query: int,
    state: TraversalState,
    work: _Workspace,
    run: np.ndarray,
    threshold: int,
) -> int:
    """Store the filtered scores of a run of blocks. Return a bit for each that may have a hit."""
    hits = 0
    for position in range(len(run)):
        scores = _compute_block_scores(accumulate, blocks, run[position], words)
        store(work.run_scores, position * BLOCK_ROWS, scores)
        hits |= _meets_threshold(scores, threshold) << position
    unfiltered = hits if is_filter_active(state.row_filter) else 0
    while unfiltered:
        position = count_trailing_zeros(unfiltered)
        unfiltered &= unfiltered - 1
        row_offset = _get_row_offset(blocks, run[np.uintp(position)])
        buffer = work.run_scores[position * BLOCK_ROWS :]
        filter_block(state.row_filter, query, buffer, blocks, row_offset, threshold)
    return hits


@inlined
def _update_kth_score(work: _Workspace, hits: int, group: int, k: int) -> tuple[int, int]:
    """Give the blocks in `hits` to the groups in turn. Return the k-th minimum and next group."""
    minima = work.group_minima
    while hits:
        scores = load(work.run_scores, count_trailing_zeros(hits) * BLOCK_ROWS, BLOCK_ROWS)
        store(minima, group, minimum(load(minima, group, BLOCK_ROWS), scores))
        hits &= hits - 1
        group = select(group + BLOCK_ROWS < len(minima), group + BLOCK_ROWS, 0)
    return find_kth_score(minima, len(minima), k), group
