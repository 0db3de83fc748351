"""A wide tree of bounding boxes over the rows in k-d order, for data of low intrinsic dimension.

A node holds up to 32 boxes and a leaf up to 32 rows, both as float32 stored column by column, so a
visit is a few vector operations per column. The search takes the nearest box first. No row of a box
is nearer than the box's own nearest point, so a box above the threshold is skipped.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.backends.base import (
    ALWAYS_TREE_FEATURE_COUNT,
    Candidates,
    Cost,
    Dataset,
    QuantizedBackend,
    QueryBatch,
    Workload,
)
from nearkin.search.backends.cost_model import BATCH_OVERHEAD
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
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    MIN_SCORE,
    QuantizedQueries,
    ScoreScale,
    convert_distance_to_threshold,
)
from nearkin.search.sorting import find_kth_score
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import broadcast, load, store, store_selected
from nearkin.simd.operations import (
    count_bits,
    lane_indices,
    maximum,
    minimum,
    reduce_add_unordered,
    reduce_max,
    reduce_min,
    reinterpret,
    select,
    splat,
    to_bitmask,
)
from nearkin.simd.target import TARGET

# On wider rows, the tree wins where partitions would visit less than this fraction of the rows,
# over about this many effective columns.
_BREAK_EVEN_VISITED_FRACTION = 0.04
_BREAK_EVEN_EFFECTIVE_FEATURE_COUNT = 10
_MAX_WIDE_VALUES = 1 << 24  # the tree copies the rows, and seldom suits more than 16 columns

_FANOUT = 32
_PADDING = 32  # a vector may be loaded from any row's position
_LANES = 16
_SAMPLED_VECTORS = 8
_SWAP_BUFFER_SIZE = 1024
_MIN_ROWS_PER_TASK = 4096
# For each level, the search's stack holds the scores of the unvisited boxes, with the lane in the
# low bits, and then the node in lane 0. Depths stop at 255, which keeps a tree under 300 levels.
_STACK_FRAME_SIZE = _FANOUT + 16


class KDTree(NamedTuple):
    """Leaves are numbered first, then the inner nodes level by level. The root comes last."""

    columns: np.ndarray  # as in _KDOrder
    lows: np.ndarray  # float32 bits, (n_features, n_nodes + _PADDING)
    highs: np.ndarray
    children: np.ndarray  # (n_nodes, 2): the range of a leaf's rows, or of a node's children
    leaf_count: int


class KDTreeBackend(QuantizedBackend):
    skips_rows = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._tree: KDTree | None = None
        self._visit_time = 26 + 26 / TARGET.lanes * dataset.feature_count

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        quantizer_type = dataset.quantizer_types.get("float32")
        return quantizer_type is not None and quantizer_type.has_coordinates

    def estimate_cost(self, workload: Workload) -> Cost | None:
        row_count, feature_count = self.dataset.rows.shape
        if feature_count > 16 and row_count * feature_count > _MAX_WIDE_VALUES:
            return None
        best_time = (8 + workload.k / 3) * self._visit_time
        best_time += self.dataset.costs.get_refine_time(workload.query_count, workload.k)
        if self._tree:
            return Cost(0, best_time)
        build_time = row_count * math.log2(2 + row_count / 24) * (1 + 0.22 * feature_count)
        return Cost(build_time + 4 * BATCH_OVERHEAD, best_time, self._get_confidence(workload))

    def _get_confidence(self, workload: Workload) -> float:
        """Trees rarely help above 10 columns, so discount the expected saving."""
        feature_count, profile = self.dataset.feature_count, workload.profile
        confidence = min(
            1, max(2 / feature_count, (ALWAYS_TREE_FEATURE_COUNT / feature_count) ** 4)
        )
        if workload.has_distant_queries:
            return confidence / 10
        # Where even int16 is too coarse, a few columns outweigh the rest, which suits a tree.
        if "flat-int16" in workload.failed_backends:
            return max(confidence, 0.4)
        if profile is None:
            return confidence
        if not profile.is_int16_precise:
            return 1
        by_fraction = _BREAK_EVEN_VISITED_FRACTION / profile.visited_fraction
        by_dimension = _BREAK_EVEN_EFFECTIVE_FEATURE_COUNT / profile.effective_feature_count
        return min(1, by_fraction, by_dimension) ** 4

    def build(self, workload: Workload, thread_count: int) -> None:
        if self._tree is None:
            quantizer = self.dataset.get_quantizer("float32", thread_count)
            self._tree = build_tree(quantizer.rows.words, thread_count)

    def get_batch_size(self, workload: Workload) -> int:
        return min(super().get_batch_size(workload), MAX_BATCH_SIZE)

    def sort_queries(self, queries: np.ndarray, thread_count: int) -> np.ndarray:
        quantizer = self.dataset.get_quantizer("float32", 1)
        if quantizer.borrows_rows(self.dataset.metric.lower_bound, queries):
            words = queries.view(np.int32)
        else:
            words = quantizer.encode_queries(queries).words
        return _sort_in_kd_order(words, 64, thread_count).columns[-1, : len(words)]

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        assert self._tree is not None
        max_visits = int(min(8 * batch.time_limit / self._visit_time, len(self._tree.children) + 2))
        quantizer = self.dataset.get_quantizer("float32", 1)
        queries = quantizer.encode_queries(batch.queries)
        state = create_traversal_state(quantizer, queries, batch, max_visits)
        return traverse_structure(_search_tree, self._tree, quantizer, queries, state)


@KernelFunction
def _search_tree(
    tree: KDTree,
    accumulate: KernelFunction,
    scale: ScoreScale,
    queries: QuantizedQueries,
    query: int,
    state: TraversalState,
) -> tuple[int, int]:
    words, threshold, stack = (
        queries.words[query],
        np.int64(state.thresholds[query]),
        state.workspace,
    )
    factor, addend = _linearize_threshold(scale, queries.margins[query])
    node = len(tree.children) - 1
    top = -_STACK_FRAME_SIZE
    size = 0
    next_update = state.k if state.k else MAX_SCORE
    for _ in range(1, state.max_visits):
        start, stop = tree.children[np.uintp(node), 0], tree.children[np.uintp(node), 1]
        if node < tree.leaf_count:
            row_offset = len(words) * tree.columns.shape[1] + start
            scores = _compute_leaf_scores(accumulate, tree, words, start)
            if is_filter_active(state.row_filter):
                buffer = state.scores[size:]
                store(buffer, 0, scores)
                filter_block(state.row_filter, query, buffer, tree.columns, row_offset, threshold)
                scores = load(buffer, 0, BLOCK_ROWS)
            rows = load(tree.columns, row_offset, BLOCK_ROWS)
            scores = select(lane_indices(BLOCK_ROWS) < stop - start, scores, MAX_SCORE)
            size = append_block(state, size, scores, rows, threshold)
            if size >= next_update:
                kth = reinterpret(np.int32(find_kth_score(state.scores, size, state.k)), np.float32)
                threshold = minimum(threshold, reinterpret(kth * factor + addend, np.int32))
                size = prune_candidates(state, size, threshold)
                next_update = size + 3 + size // 4
        else:
            top += _STACK_FRAME_SIZE
            stack[np.uintp(top + _FANOUT)] = start
            store(stack, top, _compute_box_keys(accumulate, tree, words, start, stop))
        while top >= 0:
            keys = load(stack, top, _FANOUT)
            key = reduce_min(keys)
            if key & -_FANOUT <= threshold:
                store(stack, top, select(keys == key, MAX_SCORE, keys))
                node = stack[np.uintp(top + _FANOUT)] + (key & _FANOUT - 1)
                break
            top -= _STACK_FRAME_SIZE
        if top < 0:
            return size, int(threshold)
    return 0, MIN_SCORE


@inlined
def _linearize_threshold(scale: ScoreScale, margin: float) -> tuple[np.float32, np.float32]:
    """Return (a, b) for the guess a * score + b: (d + margin)**2 <= 1.001 d**2 + 1024 margin**2."""
    ratio = scale.radius_ratio * scale.radius_ratio if scale.is_squared else scale.radius_ratio
    addend = reinterpret(
        np.int32(convert_distance_to_threshold(scale, 32 * margin, 0.0)), np.float32
    )
    return np.float32(1.001 * scale.error_factor**4 * ratio), addend


@inlined
def _compute_box_keys(
    accumulate: KernelFunction, tree: KDTree, query: np.ndarray, start: int, stop: int
) -> Any:
    """Return the score of each box's nearest point, with its lane in the low bits."""
    scores = splat(np.int32(0), _FANOUT)
    for column in range(len(query)):
        offset = column * tree.lows.shape[1] + start
        words = broadcast(query, column, _FANOUT)
        lows = reinterpret(load(tree.lows, offset, _FANOUT), np.float32)
        highs = reinterpret(load(tree.highs, offset, _FANOUT), np.float32)
        nearest = minimum(maximum(reinterpret(words, np.float32), lows), highs)
        scores = accumulate(scores, words, reinterpret(nearest, np.int32))
    lanes = lane_indices(_FANOUT)
    return select(lanes < stop - start, scores & -_FANOUT | lanes, MAX_SCORE)


@inlined
def _compute_leaf_scores(
    accumulate: KernelFunction, tree: KDTree, query: np.ndarray, start: int
) -> Any:
    scores = splat(np.int32(0), BLOCK_ROWS)
    for column in range(len(query)):
        values = load(tree.columns, column * tree.columns.shape[1] + start, BLOCK_ROWS)
        scores = accumulate(scores, broadcast(query, column, BLOCK_ROWS), values)
    return scores


def build_tree(words: np.ndarray, thread_count: int) -> KDTree:
    """Build the tree of rows given as float32 bits, of shape (n_rows, n_features)."""
    columns, split_depths = _sort_in_kd_order(words, BLOCK_ROWS, thread_count)
    boundaries = np.flatnonzero(split_depths.view(bool))
    depths = split_depths[boundaries]
    levels = [boundaries]
    level_start = 0
    while len(levels) == 1 or len(boundaries) > 2:
        boundaries = np.empty(len(depths) + 1, np.int64)
        boundaries = boundaries[: _group_nodes(depths, boundaries)]
        levels.append(level_start + boundaries)
        level_start += len(depths) - 1
        depths = depths[boundaries]
    children = np.concatenate([np.column_stack([level[:-1], level[1:]]) for level in levels])
    lows, highs = np.zeros((2, words.shape[1], len(children) + _PADDING), np.int32)
    tree = KDTree(columns, lows, highs, children, len(levels[0]) - 1)
    map_tasks(
        lambda leaves: _fill_boxes(tree, columns, columns, leaves.start, leaves.stop),
        split_range(tree.leaf_count, 1 + (1 << 14) // words.shape[1]),
        thread_count,
    )
    _fill_boxes(tree, lows, highs, tree.leaf_count, len(children))
    return tree


@kernel
def _group_nodes(depths: np.ndarray, boundaries: np.ndarray) -> int:
    """Group a level's nodes, ending each group at the shallowest split within _FANOUT nodes.

    That may leave an outlier alone in its group. Joined to others, it would inflate their box.
    Return the number of boundaries.
    """
    node_count = len(depths) - 1
    count = boundaries[0] = 0
    while boundaries[count] < node_count:
        last = minimum(boundaries[count] + _FANOUT, node_count)
        best = last
        for boundary in range(last - 1, boundaries[count], -1):
            best = boundary if depths[boundary] < depths[best] else best
        count += 1
        boundaries[count] = best
    return count + 1


@kernel
def _fill_boxes(tree: KDTree, lows: np.ndarray, highs: np.ndarray, start: int, stop: int) -> None:
    """Set the boxes of the nodes from `start` to `stop`, from the limits of their children."""
    for node in range(start, stop):
        first_child = tree.children[node, 0]
        is_child = lane_indices(BLOCK_ROWS) < tree.children[node, 1] - first_child
        for column in range(len(tree.lows)):
            child_lows = reinterpret(load(lows[column], first_child, BLOCK_ROWS), np.float32)
            child_highs = reinterpret(load(highs[column], first_child, BLOCK_ROWS), np.float32)
            low = reduce_min(select(is_child, child_lows, np.inf))
            high = reduce_max(select(is_child, child_highs, -np.inf))
            tree.lows[column, node] = reinterpret(low, np.int32)
            tree.highs[column, node] = reinterpret(high, np.int32)


class _KDOrder(NamedTuple):
    columns: np.ndarray  # int32, (n_features + 1, n_rows + _PADDING): float32 bits, then indices
    split_depths: np.ndarray  # uint8, (n_rows + 1,): of the split before each row, or 0 for none


def _sort_in_kd_order(words: np.ndarray, leaf_size: int, thread_count: int) -> _KDOrder:
    """Split rows of float32 bits, in place, into leaves of at most `leaf_size` rows, 32 or more."""
    row_count, feature_count = words.shape
    columns = np.empty((feature_count + 1, row_count + _PADDING), np.int32)
    order = _KDOrder(columns, np.zeros(row_count + 1, np.uint8))
    columns[:, row_count:] = 0
    order.split_depths[[0, row_count]] = 1
    map_tasks(
        lambda rows: _transpose_rows(as_read_only(words), rows.start, rows.stop, columns),
        split_range(row_count, 1 + (1 << 18) // feature_count),
        thread_count,
    )

    def split_node(task: tuple[int, int, int]) -> None:
        _split_recursively(order, *task, np.empty((2, _SWAP_BUFFER_SIZE + _LANES), np.int32))

    # Each round splits the nodes enough to give the next round more tasks.
    max_size = row_count
    while max_size > leaf_size:
        max_size = max_size * 3 // 4 if max_size == row_count else max_size // 4
        if thread_count == 1 or max_size < max(_MIN_ROWS_PER_TASK, row_count // (4 * thread_count)):
            max_size = leaf_size
        boundaries = np.flatnonzero(order.split_depths.view(bool)).tolist()
        nodes = sorted(pairwise(boundaries), key=lambda node: node[0] - node[1])
        tasks = [(start, stop, max_size) for start, stop in nodes if stop - start > max_size]
        map_tasks(split_node, tasks, thread_count)
    return order


@kernel
def _transpose_rows(words: np.ndarray, start: int, stop: int, columns: np.ndarray) -> None:
    for chunk_start in range(start, stop, 256):
        for column in range(words.shape[1]):
            for row in range(chunk_start, minimum(chunk_start + 256, stop)):
                columns[column, np.uintp(row)] = words[np.uintp(row), column]
    for row in range(start, stop):
        columns[words.shape[1], np.uintp(row)] = row


@kernel
def _split_recursively(
    order: _KDOrder, start: int, stop: int, max_size: int, swap_buffer: np.ndarray
) -> None:
    """Split [start, stop) depth first. The splits made so far serve as the stack."""
    columns, depths = order
    node_stop = stop
    while start < stop:
        if node_stop - start <= max_size:
            start = node_stop
            node_stop += 1
            while node_stop < stop and not depths[np.uintp(node_stop)]:
                node_stop += 1
            continue
        column, value = _choose_split(columns, start, node_stop)
        middle = _partition_rows(columns, column, value, start, node_stop, swap_buffer)
        if middle in (start, node_stop):  # the sample had one value; any split gives valid boxes
            middle = (start + node_stop) // 2
        depths[middle] = minimum(np.int64(maximum(depths[start] & 255, depths[node_stop])) + 1, 255)
        node_stop = middle


@inlined
def _load_values(columns: np.ndarray, column: int, row: int) -> Any:
    return reinterpret(load(columns, column * columns.shape[1] + row, _LANES), np.float32)


@inlined
def _choose_split(columns: np.ndarray, start: int, stop: int) -> tuple[int, np.float32]:
    """Split the column with the largest sample variance, between its mean and its midrange.

    The midrange isolates heavy tails in few splits; the mean keeps the sides balanced.
    """
    vector_count = minimum((stop - start) // _LANES, _SAMPLED_VECTORS)
    stride = (stop - start - _LANES) // (vector_count - 1)
    sample_size = np.float32(vector_count * _LANES)
    max_variance, best_column = np.float32(-1), 0
    for column in range(len(columns) - 1):
        origin = reinterpret(columns[column, start], np.float32)
        sums = squares = splat(np.float32(0), _LANES)
        for vector in range(vector_count):
            differences = _load_values(columns, column, start + vector * stride) - origin
            sums += differences
            squares += differences * differences
        variance = reduce_add_unordered(squares) - reduce_add_unordered(sums) ** 2 / sample_size
        if variance > max_variance:
            max_variance, best_column = variance, column
    lows = highs = sums = _load_values(columns, best_column, start)
    for vector in range(1, vector_count):
        values = _load_values(columns, best_column, start + vector * stride)
        lows, highs, sums = minimum(lows, values), maximum(highs, values), sums + values
    midrange = reduce_min(lows) / 2 + reduce_max(highs) / 2
    return best_column, np.float32((midrange + reduce_add_unordered(sums) / sample_size) / 2)


@inlined
def _partition_rows(
    columns: np.ndarray, column: int, value: float, start: int, stop: int, buffer: np.ndarray
) -> int:
    """Move the rows below `value` to the front, and return where the others start."""
    middle = start
    for row in range(start, stop, _LANES):
        is_below = (_load_values(columns, column, row) < value) & (
            lane_indices(_LANES) < stop - row
        )
        middle += count_bits(to_bitmask(is_below))
    # As in BlockQuicksort: list the rows on the wrong side without branches, then swap them.
    left, right = start, middle
    while left < middle and right < stop:
        left, left_count = _list_misplaced(columns, column, value, left, middle, False, buffer[0])
        right, right_count = _list_misplaced(columns, column, value, right, stop, True, buffer[1])
        swap_count = minimum(left_count, right_count)
        left = buffer[0, swap_count] if left_count > swap_count else left
        right = buffer[1, swap_count] if right_count > swap_count else right
        for swapped_column in range(len(columns)):
            values = columns[swapped_column]
            for swap in range(swap_count):
                a, b = np.uint32(buffer[0, swap]), np.uint32(buffer[1, swap])
                values[a], values[b] = values[b], values[a]
    return middle


@inlined
def _list_misplaced(
    columns: np.ndarray,
    column: int,
    value: float,
    row: int,
    stop: int,
    below: bool,
    out: np.ndarray,
) -> tuple[int, int]:
    """List the rows that are `below` the value, or not. Return the next row and their count."""
    count = 0
    while row < stop and count < _SWAP_BUFFER_SIZE - _LANES:
        values = _load_values(columns, column, row)
        is_listed = values < value
        if not below:
            is_listed = is_listed ^ (values == values)
        is_listed = is_listed & (lane_indices(_LANES) < stop - row)
        count += store_selected(out, count, lane_indices(_LANES) + row, is_listed)
        row += _LANES
    return row, count
