"""The inverted file (IVF): int8 codes in k-means lists, of which a query scans the nearest few.

Its candidates may lack neighbors, so only `approximate` uses it. All that decides an answer is
integer arithmetic on a fixed number of levels, whatever the CPU and the number of threads.

For the L2 norm a score is |x|^2 / 2 - q.x, and for the inner product -q.x. As in
`quantizers.integer`, a query is stored as shift - q, and a bias subtracts shift * sum(x).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nearkin.search.arrays import (
    allocate_aligned,
    as_read_only,
    get_scratch_array,
    group_by_label,
    take_rows,
)
from nearkin.search.backends import ivf_kernels as kernels
from nearkin.search.backends.base import Dataset
from nearkin.search.backends.centroids import move_centroids
from nearkin.search.backends.ivf_kernels import (
    BLOCK_ROWS,
    LIST_MULTIPLE,
    LIST_WEIGHT,
    TILE_QUERIES,
    EncodedQueries,
    Lists,
    PackedRows,
    QueryEncoding,
    Router,
    ScanState,
)
from nearkin.search.metrics.base import InnerProductBound, TransformedRows
from nearkin.search.neighbors import compute_offsets
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    MIN_SCORE,
    create_grid,
    map_row_chunks,
    quantize_rows,
)
from nearkin.search.quantizers.integer import choose_centers_and_scale, get_level_count
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.target import get_byte_shift

LEVEL_COUNTS = (22, 32, 64)  # codes lie in [-level_count, level_count)
_MIN_LIST_STEPS = 40  # a grid is fine enough if a row is this far from the nearest sampled row
_HEADROOM = 0.85  # less than exact search leaves, since a clipped row only adds a candidate
_LISTS_PER_ROOT = 1.5  # times the square root of the number of rows
_MAX_ASSIGNMENT_PRODUCTS = 4e12  # rows x lists x columns: at most 17 s on two AVX2 cores
MAX_LIST_COUNT = 1 << 15
_TRAINING_ROWS_PER_LIST = 128
_MAX_HELD_OUT_COUNT = 5000
_KMEANS_BATCH_SIZES = (16, 16, 32, 32, 48, 80)  # rows a list, in each iteration
_MIN_CLUSTER_FRACTION = 0.3  # of the mean size
_PIVOT_COUNT = 64
_ASSIGNED_VALUES_PER_TASK = 1 << 22
_GRID_SAMPLE_SIZE = 2048
_PRODUCT_SPREAD_RATIO = 0.6  # a list's best product exceeds its centroid's by this * |q| * radius
_MAX_PROBE_ENTRIES = 1 << 20
_MAX_BATCH_BYTES = 24 << 20
_NO_FACTORS = np.empty(0)


class ListGrid(NamedTuple):
    """A value's code is (value - center) * scale, rounded and clipped."""

    centers: np.ndarray
    scale: float
    level_count: int


class Clustering(NamedTuple):
    """What a build learns, and a model file holds."""

    grid: ListGrid
    centroids: np.ndarray  # int8 codes, (n_lists, n_features)
    variances: np.ndarray  # each list's mean squared code distance to its centroid
    sizes: np.ndarray  # of the lists as built, before any removal
    labels: np.ndarray  # int16: each row's list


class Probing(NamedTuple):
    """Which lists a query probes: see `Router`. Lists rank by score + spread_weight * spread."""

    spread_weight: float
    probe_scale: float
    exponent: float


class _Codes(NamedTuple):
    words: np.ndarray
    sums: np.ndarray  # of each row's codes
    squares: np.ndarray
    clipping: np.ndarray  # see `kernels.fill_clipping`


class QueryBuffer(NamedTuple):
    encoded: EncodedQueries
    codes: np.ndarray  # its words as bytes
    statistics: np.ndarray  # holds its offsets and its clipping


class ListQuantizer:
    """The codes of rows and queries on one grid."""

    def __init__(self, dataset: Dataset, grid: ListGrid) -> None:
        centers, scale, levels = self.saved_grid = grid
        self.bound = dataset.metric.lower_bound
        self.is_product = type(self.bound) is InnerProductBound
        self.word_count = -(-dataset.feature_count // 4)
        # Each word adds two products, of at most (2 * levels - 1) * levels, to a 16-bit sum.
        self.run_length = 2**15 // (4 * levels**2)
        self.shift = get_byte_shift(levels - 1)
        column_scales = _get_column_scales(dataset)
        self.grid = create_grid(centers, scale * column_scales, -levels, levels - 1)
        # Scaling a query keeps the order of its products. At this norm its largest value is seldom
        # out of range.
        self.query_norm = (levels - 1) * max(1, math.sqrt(dataset.feature_count) / 5)

    def encode_rows(self, rows: np.ndarray) -> _Codes:
        values, factors, *_ = _transform_rows(self.bound, as_read_only(rows))
        words = np.empty((len(values), self.word_count), np.int32)
        codes, clipping = words.view(np.int8), np.empty(len(values))
        statistics = quantize_rows(self.grid, values, codes, factors)
        factors = _NO_FACTORS if factors is None else factors
        kernels.fill_clipping(self.grid, values, factors, codes, clipping)
        return _Codes(words, statistics.sums, statistics.squares, clipping)

    def pack_centroids(self, codes: np.ndarray, terms: np.ndarray | None = None) -> PackedRows:
        """A centroid's score is its entry of `terms` - q.x. The default gives the L2 score."""
        padded = np.zeros((len(codes), 4 * self.word_count), np.int8)
        padded[:, : codes.shape[1]] = codes
        if terms is None:
            terms = _sum_squares(codes) / 2
        biases = np.floor(terms - self.shift * codes.sum(axis=1, dtype=np.int64))
        blocks = allocate_aligned((len(codes) // BLOCK_ROWS, self.word_count, BLOCK_ROWS), np.int32)
        blocks[:] = padded.view(np.int32).reshape(len(blocks), BLOCK_ROWS, -1).transpose(0, 2, 1)
        return PackedRows(blocks, biases.astype(np.int32), self.run_length)

    def assign_rows(self, centroids: PackedRows, words: np.ndarray) -> np.ndarray:
        """Return the index and the score of each row's nearest centroid, as two columns."""
        nearest = np.empty((len(words), 2), np.int32)
        scratch = get_scratch_array("ivf_scratch", (TILE_QUERIES, len(centroids.biases)), np.int32)
        queries = (self.shift - words.view(np.int8)).view(np.int32)
        kernels.fill_nearest_centroids(centroids, queries, scratch, nearest)
        return nearest


def _transform_rows(bound: object, rows: np.ndarray) -> TransformedRows:
    return getattr(bound, "transform", TransformedRows)(rows)


def _get_column_scales(dataset: Dataset) -> np.ndarray | float:
    scales = getattr(dataset.metric.lower_bound, "scales", None)
    return 1.0 if scales is None else scales / max(scales.max(), 1e-300)


def _sum_squares(codes: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", codes, codes, dtype=np.int64)


def get_capacity(k: int) -> int:
    """Return how many candidates a query may have. A k of 0 is a radius search."""
    return 4 * k + 256 if k else 1024


def choose_list_count(row_count: int, feature_count: int) -> int:
    root = math.sqrt(row_count)
    affordable = max(root / 2, _MAX_ASSIGNMENT_PRODUCTS / (row_count * feature_count))
    count = min(_LISTS_PER_ROOT * root, affordable, MAX_LIST_COUNT)
    return max(1, round(count / LIST_MULTIPLE)) * LIST_MULTIPLE


def split_sample(row_count: int, list_count: int) -> list[np.ndarray]:
    """Return the shuffled indices of some held-out rows, and of those that train the centroids."""
    held_out_count = min(_MAX_HELD_OUT_COUNT, row_count // 3)
    size = min(held_out_count + _TRAINING_ROWS_PER_LIST * list_count, row_count)
    indices = np.random.default_rng(0).choice(row_count, size, replace=False)
    return np.split(indices, [held_out_count])


def cluster_rows(dataset: Dataset, thread_count: int) -> Clustering:
    """Choose a grid, run k-means on a sample, and assign every row to its nearest centroid."""
    rows, feature_count = dataset.rows, dataset.feature_count
    list_count = choose_list_count(len(rows), feature_count)
    indices = split_sample(len(rows), list_count)[1]
    quantizer = _train_quantizer(
        dataset, rows[indices[: list_count + _GRID_SAMPLE_SIZE]], list_count
    )
    sample = np.empty((len(indices), quantizer.word_count), np.int32)
    order = np.argsort(indices)  # a memory map is read faster in order

    def encode_chunk(chunk: slice) -> None:
        sample[order[chunk]] = quantizer.encode_rows(take_rows(rows, indices[order[chunk]])).words

    map_row_chunks(encode_chunk, sample.view(np.int8), thread_count)
    codes, assign_rows = _train_centroids(quantizer, sample, list_count, thread_count)
    labels = np.empty(len(rows), np.int16)
    squares = np.empty(len(rows), np.float32)

    def assign_chunk(chunk: slice) -> None:
        words, _, row_squares, _ = quantizer.encode_rows(rows[chunk])
        labels[chunk], scores = assign_rows(words).T
        squares[chunk] = np.maximum(row_squares + 2.0 * scores, 0)

    chunks = split_range(len(rows), 1 + _ASSIGNED_VALUES_PER_TASK // feature_count)
    map_tasks(assign_chunk, chunks, thread_count)
    sizes = np.bincount(labels, minlength=list_count)
    variances = np.bincount(labels, squares, list_count) / np.maximum(sizes, 1)
    return Clustering(
        quantizer.saved_grid, codes[:, :feature_count].copy(), variances, sizes, labels
    )


def _train_centroids(
    quantizer: ListQuantizer, sample: np.ndarray, list_count: int, thread_count: int
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Run k-means on growing batches of the sample's words.

    Return the centroids' codes, and a function like `ListQuantizer.assign_rows` for them.
    """
    codes = sample[-list_count:].view(np.int8).copy()
    start = 0
    for step, rows_per_list in enumerate(_KMEANS_BATCH_SIZES):
        size = min(rows_per_list * list_count, len(sample))
        words = sample.take(np.arange(start, start + size), axis=0, mode="wrap")
        start += size
        assign = partial(quantizer.assign_rows, quantizer.pack_centroids(codes))
        parts = np.array_split(words, 4 * thread_count)
        labels = np.concatenate(map_tasks(assign, parts, thread_count))[:, 0]
        if step + 1 < len(_KMEANS_BATCH_SIZES):
            # In many dimensions a centroid with few rows stays near them and never gains more. So
            # it takes half of a large cluster instead, which saves up to a third of a query's scan.
            sizes = np.bincount(labels, minlength=list_count)
            by_size = np.argsort(sizes, kind="stable")
            small_count = np.count_nonzero(sizes < _MIN_CLUSTER_FRACTION * sizes.mean())
            small = by_size[: min(small_count, list_count // 2)]
            successors = np.arange(list_count)
            successors[by_size[::-1][: len(small)]] = small
            is_kept = ~np.isin(labels, small)
            labels[::2] = successors[labels[::2]]
            words, labels = words[is_kept], labels[is_kept]
        move_centroids(codes, words.view(np.int8), labels)
    return codes, _create_assigner(quantizer, codes, words, labels)


def _create_assigner(
    quantizer: ListQuantizer, codes: np.ndarray, sample: np.ndarray, labels: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Compare a row with a few pivots first, and then with only the centroids that are likely.

    Those are the `labels` of the sampled rows with the same nearest pivot. A rare row thus gets a
    centroid that is not its nearest, which the calibration allows for.
    """
    pivots = quantizer.pack_centroids(codes[:_PIVOT_COUNT])
    is_likely = np.eye(_PIVOT_COUNT, len(codes), dtype=bool)
    nearest_pivots = quantizer.assign_rows(pivots, sample)[:, 0]
    is_likely[nearest_pivots, labels] = True
    if 2 * (_PIVOT_COUNT + is_likely.sum(axis=1)[nearest_pivots].mean()) > len(codes):
        return partial(quantizer.assign_rows, quantizer.pack_centroids(codes))
    # Repeats fill the last block. The multiple is the same on every CPU.
    likely_ids = [np.resize(ids, -(-len(ids) // 32) * 32) for ids in map(np.flatnonzero, is_likely)]
    likely_centroids = [quantizer.pack_centroids(codes[ids]) for ids in likely_ids]

    def assign_rows(words: np.ndarray) -> np.ndarray:
        nearest = quantizer.assign_rows(pivots, words)
        offsets, members = group_by_label(nearest[:, 0].astype(np.int16), _PIVOT_COUNT)
        for pivot, group in enumerate(np.split(members, offsets[1:-1])):
            result = quantizer.assign_rows(likely_centroids[pivot], words.take(group, axis=0))
            result[:, 0] = likely_ids[pivot][result[:, 0]]
            nearest[group] = result
        return nearest

    return assign_rows


def _train_quantizer(dataset: Dataset, sample: np.ndarray, list_count: int) -> ListQuantizer:
    """Return the coarsest grid that tells a list's rows apart. Its 16-bit sums are the longest."""
    column_scales = _get_column_scales(dataset)
    values = _transform_rows(dataset.metric.lower_bound, sample).apply_factors() * column_scales
    groups = values[: len(values) // 8 * 8].reshape(-1, 8, values.shape[1])
    for max_level_count in LEVEL_COUNTS:
        level_count = get_level_count(dataset.feature_count, max_level_count)
        centers, scale = choose_centers_and_scale(groups, level_count, _HEADROOM)
        centers /= np.where(column_scales, column_scales, 1)
        quantizer = ListQuantizer(dataset, ListGrid(centers, scale, level_count))
        words, _, squares, _ = quantizer.encode_rows(sample)
        centroids = quantizer.pack_centroids(words[:list_count].view(np.int8))
        scores = quantizer.assign_rows(centroids, words[list_count:])[:, 1]
        if np.median(squares[list_count:] + 2.0 * scores) >= _MIN_LIST_STEPS**2:
            break
    return quantizer


class InvertedFile:
    """The lists of one table. Any number of threads may search it."""

    def __init__(self, dataset: Dataset, clustering: Clustering, thread_count: int) -> None:
        self.clustering = clustering
        self.quantizer = ListQuantizer(dataset, clustering.grid)
        self.lists = self._pack_lists(dataset.rows, thread_count)
        self._encoding = self._create_query_encoding()
        self._routers: dict[Probing, Router] = {}
        self._recent_mask: tuple[np.ndarray, Lists] | None = None

    def _create_query_encoding(self) -> QueryEncoding:
        grid, shift = self.quantizer.grid, self.quantizer.shift
        if not self.quantizer.is_product:
            return QueryEncoding(grid, shift, 1.0, 0.0)
        _, centroids, variances, sizes, _ = self.clustering
        mean_square = math.fsum((_sum_squares(centroids) + variances) * sizes) / int(sizes.sum())
        grid = create_grid(np.zeros(centroids.shape[1]), 1.0, grid.low, grid.high)
        return QueryEncoding(grid, shift, 0.5, mean_square / 2)

    def _pack_lists(self, rows: np.ndarray, thread_count: int) -> Lists:
        """Encode the rows in their own order, which suits a memory map, into their lists."""
        quantizer, list_count = self.quantizer, len(self.clustering.sizes)
        offsets, members = group_by_label(self.clustering.labels, list_count)
        sizes = np.diff(offsets).astype(np.int32)
        starts = compute_offsets(-(-sizes // BLOCK_ROWS))
        slots = np.empty(len(rows), np.uint32)
        row_indices = np.full(starts[-1] * BLOCK_ROWS, -1, np.int32)
        for start, first, stop in zip(starts * BLOCK_ROWS, offsets, offsets[1:], strict=False):
            row_indices[start : start + stop - first] = members[first:stop]
            slots[members[first:stop]] = np.arange(start, start + stop - first)
        words = allocate_aligned((len(row_indices), quantizer.word_count), np.int32)
        words[row_indices < 0] = 0
        biases = np.full(len(row_indices), MAX_SCORE, np.int32)

        def encode_chunk(chunk: slice) -> None:
            chunk_words, sums, squares, clipping = quantizer.encode_rows(rows[chunk])
            kernels.scatter_rows(chunk_words, slots[chunk], words)
            row_indices[slots[chunk][clipping > kernels.MARGIN**2]] |= kernels.CLIPPED
            terms = 0 if quantizer.is_product else squares // 2
            biases[slots[chunk]] = terms - quantizer.shift * sums

        map_row_chunks(encode_chunk, rows, thread_count)
        row_major = words.reshape(starts[-1], BLOCK_ROWS, -1)
        blocks = words.reshape(starts[-1], -1, BLOCK_ROWS)

        def transpose_chunk(chunk: slice) -> None:
            blocks[chunk] = row_major[chunk].transpose(0, 2, 1).copy()

        map_row_chunks(transpose_chunk, words.reshape(starts[-1], -1), thread_count)
        return Lists(
            PackedRows(blocks, biases, quantizer.run_length),
            starts,
            row_indices,
            sizes,
            self._compute_list_weights(sizes),
        )

    def _compute_list_weights(self, sizes: np.ndarray) -> np.ndarray:
        built_sizes = np.maximum(self.clustering.sizes, 1)
        return (-(-sizes.astype(np.int64) * LIST_WEIGHT // built_sizes)).astype(np.int32)

    def filter_lists(self, mask: np.ndarray | None) -> Lists:
        """Return the lists with only the rows that `mask` allows. The latest mask's are kept."""
        if mask is None:
            return self.lists
        recent = self._recent_mask
        if recent is None or not (recent[0] is mask or np.array_equal(recent[0], mask)):
            row_indices, sizes = map(np.empty_like, (self.lists.row_indices, self.lists.sizes))
            kernels.apply_mask(self.lists, as_read_only(mask), row_indices, sizes)
            weights = self._compute_list_weights(sizes)
            lists = self.lists._replace(row_indices=row_indices, sizes=sizes, weights=weights)
            is_immutable = mask.flags.owndata and not mask.flags.writeable
            self._recent_mask = recent = mask if is_immutable else mask.copy(), lists
        return recent[1]

    def allocate_queries(self, query_count: int) -> QueryBuffer:
        words = np.empty((query_count, self.quantizer.word_count), np.int32)
        statistics = np.empty((3, query_count))
        slope = 0.0 if self.quantizer.is_product else 2.0
        encoded = EncodedQueries(words, statistics[1], statistics[2], slope)
        return QueryBuffer(encoded, words.view(np.int8), statistics)

    def encode_queries(self, queries: np.ndarray, buffer: QueryBuffer) -> bool:
        """Fill `buffer`, and return whether the values are valid."""
        quantizer, queries = self.quantizer, as_read_only(queries)
        if quantizer.is_product:
            factors = np.empty(len(queries))
            limit = quantizer.grid.high
            kernels.fill_product_factors(queries, quantizer.query_norm, limit, factors)
        elif quantizer.bound.transform is TransformedRows:
            factors = _NO_FACTORS
        else:
            factors = quantizer.bound.transform(queries).factors
        _, codes, statistics = buffer
        return not kernels.encode_queries(self._encoding, queries, factors, codes, statistics)

    def get_router(self, probing: Probing) -> Router:
        if probing not in self._routers:
            centroids = self.pack_centroids(probing.spread_weight)
            self._routers[probing] = Router(centroids, probing.probe_scale, probing.exponent)
        return self._routers[probing]

    def allocate_state(
        self, query_count: int, capacity: int, allocate: Callable[..., np.ndarray]
    ) -> ScanState:
        """`allocate` has the arguments of `get_scratch_array`."""
        list_count, candidate_count = len(self.lists.sizes), capacity + 2 * LIST_MULTIPLE
        probe_count = min(query_count * list_count, _MAX_PROBE_ENTRIES)
        return ScanState(
            np.empty((query_count, 4), np.int32),
            allocate("ivf_candidates", (query_count, 2, candidate_count), np.int32),
            np.empty(candidate_count, np.int32),
            allocate("ivf_probes", (2, probe_count + TILE_QUERIES * list_count + 1), np.int32),
            np.empty(query_count + 1, np.int64),
            np.empty(2 * list_count + 2, np.int64),
            allocate("ivf_scratch", (TILE_QUERIES + 5, list_count + LIST_MULTIPLE), np.int32),
        )

    def pack_centroids(self, spread_weight: float) -> PackedRows:
        """Return centroids whose scores allow for how far each list's rows spread around them.

        On the L2 norm, a weight of 1 gives the mean score of a list's rows.
        """
        _, codes, variances, _, _ = self.clustering
        if self.quantizer.is_product:
            spreads = -_PRODUCT_SPREAD_RATIO * self.quantizer.query_norm * np.sqrt(variances)
            return self.quantizer.pack_centroids(codes, spread_weight * spreads)
        terms = (_sum_squares(codes) + spread_weight * variances) / 2
        return self.quantizer.pack_centroids(codes, terms)

    def get_batch_size(self, capacity: int) -> int:
        query_bytes = 8 * (capacity + 2 * LIST_MULTIPLE + self.quantizer.word_count)
        return max(1, _MAX_BATCH_BYTES // query_bytes)

    def find_candidates(
        self,
        queries: np.ndarray,
        lists: Lists,
        probing: Probing,
        ranks: np.ndarray | int,
        radius: float,
        capacity: int,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (offsets, row indices, a mask of the queries that were given up).

        The candidates are the probed rows up to about the one of a query's rank, or with a rank of
        0, up to about `radius`. A query is given up if it lies outside the grid, or if it has
        nearly `capacity` candidates.
        """
        buffer = self.allocate_queries(len(queries))
        self.encode_queries(queries, buffer)
        state = self.allocate_state(len(queries), capacity, get_scratch_array)
        state.counters[:, kernels.RANK] = ranks
        if not np.any(ranks):
            state.counters[:, kernels.THRESHOLD] = self._convert_radius(buffer.encoded, radius)
        kernels.search_lists(lists, self.get_router(probing), buffer.encoded, state)
        indices = state.candidates.reshape(-1)[: state.offsets[-1]].astype(np.int64)
        return state.offsets, indices, state.counters[:, kernels.THRESHOLD] == MIN_SCORE

    def _convert_radius(self, queries: EncodedQueries, radius: float) -> np.ndarray:
        """Return thresholds that nearly all the rows within `radius` meet."""
        bound = self.quantizer.bound
        scale = self.clustering.grid.scale / (
            1 if bound.scales is None else bound.scales.max() or 1
        )
        with np.errstate(over="ignore"):
            square = (bound.to_radius(np.array([radius])) * scale + 2 * kernels.MARGIN) ** 2
        return np.minimum((square - queries.offsets) // 2, MAX_SCORE - 1)
