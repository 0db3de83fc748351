"""Back ends for sparse rows, which are never made dense: an inverted index, and brute force.

The inverted index lists, for each column, the rows that have a value in it. Four forms of score are
a bias for the row, an offset for the query and a sum over the columns that they share:

    "l2"             |x - q|^2 = |x|^2 + |q|^2 - 2 sum(q x)
    "l1"             |x - q|_1 = |x|_1 + |q|_1 - 2 sum(|x clipped to lie between 0 and q|)
    "inner_product"  -sum(q x)
    "cosine"         1 - sum(q x), for rows and queries scaled to norm 1
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.search.arrays import SparseRows, get_scratch_array, get_sparse_row, unpack_csr
from nearkin.search.backends.base import (
    Backend,
    Candidates,
    Cost,
    Dataset,
    ExhaustiveBackend,
    QueryBatch,
    Workload,
)
from nearkin.search.filters import KernelFilter, overwrite_filtered, passes_filter
from nearkin.search.metrics.base import SparseBound
from nearkin.search.neighbors import Neighbors
from nearkin.search.sorting import LANES, RUN_LENGTH, SortBuffer, bound_kth_smallest
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import load, store
from nearkin.simd.operations import (
    convert,
    count_trailing_zeros,
    maximum,
    minimum,
    multiply_add,
    splat,
    to_bitmask,
)

_BLOCK_ROWS = 32  # rows that are scored together
_BLOCK_MASK = (1 << _BLOCK_ROWS) - 1
_MIN_DENSE_FREQUENCY = (
    1 / 16
)  # a column with values in this fraction of rows is faster stored dense
_MAX_DENSE_RATIO = 2  # the dense columns hold at most this many values for each stored one
_PAIRS_PER_BATCH = 1 << 22
_MAX_BATCH_SIZE = 256
_CANDIDATES_PER_CHUNK = 1 << 17
_NO_WEIGHTS = np.empty(0)


class SparseBruteForceBackend(ExhaustiveBackend):
    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return dataset.is_compiled and sp.issparse(dataset.rows)

    @cached_property
    def _rows(self) -> SparseRows:
        return unpack_csr(self.dataset.rows)

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(0, 20 * self.dataset.row_count + 12 * self.dataset.rows.nnz)

    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        metric = self.dataset.metric
        matrix = np.empty((queries.shape[0], self.dataset.row_count))
        arguments = metric.distance, metric.params, self._rows, unpack_csr(queries), matrix
        chunks = split_range(len(matrix), 1 + (1 << 14) // self.dataset.row_count)
        map_tasks(
            lambda chunk: _fill_matrix(*arguments, chunk.start, chunk.stop), chunks, thread_count
        )
        return matrix


@kernel
def _fill_matrix(
    distance: KernelFunction,
    params: Any,
    rows: SparseRows,
    queries: SparseRows,
    matrix: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for query in range(start, stop):
        query_row = get_sparse_row(queries, query)
        for row in range(matrix.shape[1]):
            matrix[query, row] = distance(get_sparse_row(rows, row), query_row, params)


class _Postings(NamedTuple):
    """Slot s has the entries from offsets[s] to offsets[s + 1], or a row of `dense_columns`."""

    offsets: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    dense_indices: np.ndarray  # for each slot, or -1 if it has entries
    dense_columns: np.ndarray  # (n_dense_columns, n_padded_rows)
    biases: np.ndarray  # (n_padded_rows,), infinite past the last row


class _QueryTerms(NamedTuple):
    """Each entry of a query adds factor * (a row's value clipped to its limits) to its score.

    Apart from the query's offset, a score differs from that of the exact distance by at most
    error_bound + 4 * relative_error * |score|.
    """

    slots: np.ndarray  # these three have one value for each entry of the queries
    factors: np.ndarray
    limits: np.ndarray | None  # (n_entries, 2), or None for no clipping
    offsets: np.ndarray  # these three have one value for each query
    error_bounds: np.ndarray
    disjoint_distances: np.ndarray  # the distance of a row whose score is exactly 0, or NaN
    relative_error: float


class _Limits(NamedTuple):
    k: int  # 0 in a radius search
    radius_score: float
    max_tied_count: int  # how many rows at one distance can be neighbors


class _ScoringBuffers(NamedTuple):
    scores: np.ndarray
    dense_terms: np.ndarray  # (entry, offset of its dense column), for the current query
    group_minima: SortBuffer


class InvertedIndexBackend(Backend):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._index: _InvertedIndex | None = None

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return sp.issparse(dataset.rows) and dataset.metric.sparse_bound is not None

    def accepts(self, workload: Workload) -> bool:
        return not workload.has_required_values  # its thresholds are proven only for one list

    def estimate_cost(self, workload: Workload) -> Cost:
        # Building it costs about as much as one query by brute force.
        build_time = 0 if self._index else 8 * self.dataset.rows.nnz
        return Cost(build_time, 2000 + 2 * self.dataset.row_count + 200 * workload.k)

    def build(self, workload: Workload, thread_count: int) -> None:
        if self._index is None:
            assert self.dataset.metric.sparse_bound is not None
            self._index = _InvertedIndex(
                unpack_csr(self.dataset.rows), self.dataset.metric.sparse_bound
            )

    def get_batch_size(self, workload: Workload) -> int:
        return min(_MAX_BATCH_SIZE, 1 + _PAIRS_PER_BATCH // self.dataset.row_count)

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        index, metric = self._index, self.dataset.metric
        assert index is not None
        queries = unpack_csr(batch.queries)
        query_count, k = len(batch.radii), int(batch.request.k)
        with np.errstate(all="ignore"):
            radius_score = float(index.bound.to_score(batch.request.radius))
            terms = index.prepare_terms(queries)
        limits = _Limits(
            k, radius_score, k if k and not batch.request.ties else self.dataset.row_count
        )
        postings = index.postings
        capacity = _CANDIDATES_PER_CHUNK + len(postings.biases)
        size = 2 * (_BLOCK_ROWS * (2 + k // 8) + LANES)
        start = 0
        while start < query_count:
            output = Neighbors(
                np.zeros(query_count - start + 1, np.int64),
                get_scratch_array("indices", (capacity,), np.int64),
                get_scratch_array("distances", (capacity,), np.float64),
            )
            work = _ScoringBuffers(
                get_scratch_array("scores", postings.biases.shape, np.float64),
                np.empty((len(postings.dense_columns), 2), np.int64),
                SortBuffer(np.empty(size), np.arange(size), np.empty(2 * RUN_LENGTH, np.int32)),
            )
            tables = metric.distance, metric.params, index.rows, queries, postings, terms
            count = _find_candidates(*tables, batch.row_filter.pack(), start, limits, work, output)
            yield Candidates(slice(start, start + count), output.offsets[: count + 1], *output[1:])
            start += count


class _InvertedIndex:
    def __init__(self, rows: SparseRows, bound: SparseBound) -> None:
        self.rows = rows
        self.bound = bound
        row_count = len(rows.offsets) - 1
        # With more columns than values, only the columns in use get a slot.
        is_hypersparse = rows.feature_count > 4 * len(rows.columns)
        self._used_columns = np.unique(rows.columns) if is_hypersparse else None
        slot_count = (
            rows.feature_count if self._used_columns is None else len(self._used_columns) + 1
        )
        self._max_row_length = int(np.diff(rows.offsets).max())
        self._has_negatives = bool(rows.values.min(initial=0) < 0)
        norms, divisors = self._compute_norms(rows)
        self._max_norm = float(norms.max())
        biases = np.full(-(-row_count // _BLOCK_ROWS) * _BLOCK_ROWS, np.inf)
        biases[:row_count] = norms if bound.form in ("l2", "l1") else 0
        slots = self._get_slots(rows.columns)
        # Unit rows always fit float32, which halves what a query reads.
        dtype = np.float32 if bound.form == "cosine" else np.float64
        self.postings = _allocate_postings(slots, slot_count, biases, dtype)
        _fill_postings(rows, slots, divisors, self.postings)

    def prepare_terms(self, queries: SparseRows) -> _QueryTerms:
        """Prepare queries, and bound the error of their scores.

        A float64 sum of m terms is off by at most m * 2**-53 of the sum of their magnitudes, here
        and in the exact distance. For "l2" and "l1" those magnitudes come to at most 2 (X + Q),
        where X and Q are the bias and the offset, and X <= 2 Q + 2 (score + Q) by the triangle
        inequality. For the others they come to at most the product of the two norms.
        Postings in float32 add an error of the same form.
        """
        form, weights, _ = self.bound
        norms, divisors = self._compute_norms(queries)
        lengths = np.diff(queries.offsets)
        relative_error = (self._max_row_length + int(lengths.max()) + 16) * 2.0**-50
        values = queries.values / np.repeat(divisors, lengths)
        factors = -np.sign(values) if form == "l1" else -values
        if weights is not None:
            factors *= weights[queries.columns]
        limits = None
        if form == "l1":
            limits = np.column_stack([np.minimum(values, 0), np.maximum(values, 0)])
        disjoint_distances = np.full(len(norms), np.nan)
        if form in ("l2", "l1"):
            factors *= 2
            offsets = norms
            magnitudes = 10 * norms
        else:
            offsets = np.full(len(norms), float(form == "cosine"))
            # The constant covers squares that underflow.
            magnitudes = np.sqrt(norms + 1e-300) * math.sqrt(self._max_norm + 1e-300) + offsets
            # Without negatives nothing cancels, so a score of 0 means that every product is 0.
            may_cancel = self._has_negatives or values.min(initial=0) < 0
            is_known = (lengths == 0) | (np.isfinite(magnitudes) & (not may_cancel))
            disjoint_distances = np.where(is_known, offsets, np.nan)
        storage_errors = (lengths + 4) * float(np.finfo(self.postings.values.dtype).eps)
        error_bounds = (relative_error + storage_errors) * magnitudes + 1e-300
        slots = self._get_slots(queries.columns)
        return _QueryTerms(
            slots, factors, limits, offsets, error_bounds, disjoint_distances, relative_error
        )

    def _compute_norms(self, rows: SparseRows) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's L1 or squared L2 norm once scaled, and what it is divided by."""
        form, weights, _ = self.bound
        norms, divisors = np.ones((2, len(rows.offsets) - 1))
        weights = _NO_WEIGHTS if weights is None else weights
        _fill_norms(rows, weights, form != "l1", form == "cosine", norms, divisors)
        return norms, divisors

    def _get_slots(self, columns: np.ndarray) -> np.ndarray:
        used = self._used_columns
        if used is None:
            return columns
        slots = np.searchsorted(used, columns).astype(columns.dtype)
        if len(used):
            slots[used.take(slots, mode="clip") != columns] = len(used)
        slots.setflags(write=False)
        return slots


def _allocate_postings(
    slots: np.ndarray, slot_count: int, biases: np.ndarray, dtype: type
) -> _Postings:
    """Until `_fill_postings` has run, offsets[s + 1] is the start of slot s."""
    offsets = np.zeros(slot_count + 2, np.int64)
    counts = offsets[2:]
    _count_slots(slots, counts)
    frequent = np.flatnonzero(counts >= _MIN_DENSE_FREQUENCY * len(biases))
    frequent = frequent[
        np.argsort(-counts[frequent])[: _MAX_DENSE_RATIO * len(slots) // len(biases)]
    ]
    dense_indices = np.full(slot_count, -1, np.int32)
    dense_indices[frequent] = np.arange(len(frequent))
    counts[frequent] = 0
    size = np.cumsum(offsets, out=offsets)[-1]
    dense_columns: np.ndarray = np.zeros((len(frequent), len(biases)), dtype)
    rows, values = np.empty(size, np.uint32), np.empty(size, dtype)
    return _Postings(offsets, rows, values, dense_indices, dense_columns, biases)


@kernel
def _count_slots(slots: np.ndarray, counts: np.ndarray) -> None:
    for slot in slots:
        counts[np.uintp(slot)] += 1


@kernel
def _fill_norms(
    rows: SparseRows,
    weights: np.ndarray,
    is_squared: bool,
    normalizes: bool,
    norms: np.ndarray,
    divisors: np.ndarray,
) -> None:
    for row in range(len(norms)):
        max_value = 1e-290 if normalizes else 1.0  # dividing by it keeps squares in range
        for entry in range(rows.offsets[row], rows.offsets[row + 1] if normalizes else 0):
            max_value = maximum(max_value, abs(rows.values[entry]))
        norm = 0.0
        scale = 1 / max_value
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            value = abs(rows.values[entry]) * scale
            weighted = weights[rows.columns[entry]] * value if len(weights) else value
            norm += weighted * value if is_squared else weighted
        if not normalizes:
            norms[row] = norm
        elif norm > 1e-30:
            divisors[row] = max_value * math.sqrt(norm)
        elif max_value > 1e-290 or norm > 0:
            norms[row] = np.inf  # too small to normalize, so the error bounds become infinite


@kernel
def _fill_postings(
    rows: SparseRows, slots: np.ndarray, divisors: np.ndarray, postings: _Postings
) -> None:
    for row in range(len(divisors)):
        scale = 1 / divisors[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            slot = np.intp(slots[entry])
            value = rows.values[entry] * scale
            if postings.dense_indices[slot] >= 0:
                postings.dense_columns[postings.dense_indices[slot], row] = value
            else:
                position = postings.offsets[slot + 1]
                postings.rows[position], postings.values[position] = row, value
                postings.offsets[slot + 1] = position + 1


@kernel
def _find_candidates(
    distance: KernelFunction,
    params: Any,
    rows: SparseRows,
    queries: SparseRows,
    postings: _Postings,
    terms: _QueryTerms,
    row_filter: KernelFilter,
    start: int,
    limits: _Limits,
    work: _ScoringBuffers,
    output: Neighbors,
) -> int:
    """Search from query `start` until the output is full. Return the number of queries searched."""
    row_count = len(rows.offsets) - 1
    count = size = 0
    while count + 1 < len(output.offsets) and size < _CANDIDATES_PER_CHUNK:
        query = start + count
        query_row = get_sparse_row(queries, query)
        disjoint_distance = terms.disjoint_distances[query]
        _fill_scores(postings, terms, query_row.start, query_row.stop, work)
        overwrite_filtered(work.scores[:row_count], row_filter, query, np.inf)
        threshold = _compute_threshold(terms, query, limits, work)
        if disjoint_distance > limits.radius_score:
            threshold = minimum(threshold, -5e-324)  # where that is known, no score is above 0
        tied_count = 0
        for block_start in range(0, len(work.scores), _BLOCK_ROWS):
            hits = to_bitmask(load(work.scores, block_start, _BLOCK_ROWS) > threshold) ^ _BLOCK_MASK
            while hits:
                row = block_start + count_trailing_zeros(hits)
                hits &= hits - 1
                if work.scores[row] == 0 and disjoint_distance == disjoint_distance:
                    output.indices[size], output.distances[size] = row, disjoint_distance
                    size += tied_count < limits.max_tied_count
                    tied_count += 1
                elif row < row_count and passes_filter(row_filter, row, query):
                    output.indices[size] = row
                    output.distances[size] = distance(get_sparse_row(rows, row), query_row, params)
                    size += 1
        count += 1
        output.offsets[count] = size
    return count


@inlined
def _clip_values(values: Any, limits: np.ndarray | None, entry: int) -> Any:
    if limits is None:
        return values
    return minimum(maximum(values, limits[entry, 0]), limits[entry, 1])


@inlined
def _fill_scores(
    postings: _Postings, terms: _QueryTerms, start: int, stop: int, work: _ScoringBuffers
) -> None:
    """Score every row for the query whose entries run from `start` to `stop`."""
    scores = work.scores
    dense_count = 0
    for entry in range(start, stop):
        dense_index = postings.dense_indices[terms.slots[entry]]
        if dense_index >= 0:
            work.dense_terms[dense_count, 0] = entry
            work.dense_terms[dense_count, 1] = dense_index * len(scores)
            dense_count += 1
    for row in range(0, len(scores), _BLOCK_ROWS):
        sums = convert(splat(0.0, _BLOCK_ROWS), postings.dense_columns.dtype)
        for term in range(dense_count):
            dense_entry = np.uintp(work.dense_terms[term, 0])
            values = load(postings.dense_columns, work.dense_terms[term, 1] + row, _BLOCK_ROWS)
            clipped = _clip_values(values, terms.limits, dense_entry)
            sums = multiply_add(clipped, terms.factors[dense_entry], sums)
        store(scores, row, load(postings.biases, row, _BLOCK_ROWS) + convert(sums, np.float64))
    for entry in range(start, stop):
        slot, factor = terms.slots[entry], terms.factors[entry]
        for posting in range(postings.offsets[slot], postings.offsets[slot + 1]):
            value = _clip_values(
                np.float64(postings.values[np.uintp(posting)]), terms.limits, entry
            )
            scores[postings.rows[np.uintp(posting)]] += factor * value


@inlined
def _compute_threshold(
    terms: _QueryTerms, query: int, limits: _Limits, work: _ScoringBuffers
) -> float:
    """Return a score that no neighbor exceeds. After an overflow it is infinite or NaN.

    The k-th lowest of the minima of groups of rows has k rows at or under it. One error bound leads
    from there to the k-th distance, and another back to the score of a row within it.
    """
    score = limits.radius_score - terms.offsets[query]
    if limits.k:
        group_count = len(work.group_minima.indices) // 2 - LANES
        kth_score = bound_kth_smallest(work.scores, limits.k, group_count, work.group_minima)
        score = minimum(score, kth_score)
    return score + 3 * (terms.error_bounds[query] + 4 * terms.relative_error * abs(score))
