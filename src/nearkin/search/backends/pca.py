"""A shortcut through the int8 scan, for wide rows whose variance lies in few directions.

A scan of a few principal components finds good rows, whose full scores give a guess at the
threshold. A scan of more components then excludes nearly every row with proof: if two codes are
within a distance, their projections are within the projection's norm times that distance. Only the
remaining rows get a full score. Projections are computed in exact integer arithmetic.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.backends import flat
from nearkin.search.backends.base import (
    Candidates,
    Cost,
    Dataset,
    QuantizedBackend,
    QueryBatch,
    ThresholdProof,
    Workload,
)
from nearkin.search.backends.flat import compute_row_score
from nearkin.search.backends.tiles import TILE_ROWS, compute_score_matrix, pack_panels
from nearkin.search.metrics.base import NormBound
from nearkin.search.neighbors import Request
from nearkin.search.quantizers.base import MAX_SCORE, MIN_SCORE, QuantizedQueries, QuantizedRows
from nearkin.search.quantizers.integer import Int8Quantizer
from nearkin.search.refine import select_neighbors
from nearkin.search.threads import limit_blas_threads
from nearkin.simd.compiling import KernelFunction, kernel
from nearkin.simd.dot_products import dot_bytes
from nearkin.simd.memory import prefetch
from nearkin.simd.operations import minimum
from nearkin.simd.target import BYTE_LEVELS, PANEL, get_byte_shift

_FEATURE_COUNTS = range(320, 16_384)  # narrower rows gain nothing; wider ones could overflow
_COARSE_COMPONENT_COUNT = 32
_MAX_EFFECTIVE_RANK = 24
_MIN_QUERY_COUNT = 16
_MATRIX_LEVELS = BYTE_LEVELS * 5 // 6  # codes are shifted up by 128 here, so entries are smaller
_SHIFT_BITS = get_byte_shift(128) * 0x01010101  # flipping each byte's top bit adds 128
_ROW_BLOCK_BITS = 5


class PCABackend(QuantizedBackend):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._fine_component_count = 128 if dataset.feature_count < 1000 else 192
        self._is_low_rank: bool | None = None
        self._levels: tuple[_ProjectedCodes, _ProjectedCodes] | None = None  # fine, coarse

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        is_wide = dataset.feature_count in _FEATURE_COUNTS
        return is_wide and dataset.has_int8_norm and dataset.metric.lower_bound.p == 2

    def estimate_cost(self, workload: Workload) -> Cost | None:
        dataset, costs, profile = self.dataset, self.dataset.costs, workload.profile
        if not profile or workload.query_count < _MIN_QUERY_COUNT or workload.has_distant_queries:
            return None
        scan_time = costs.get_scan_time(
            "int8", _COARSE_COMPONENT_COUNT + self._fine_component_count
        )
        query_time = 1.5 * scan_time + 10 * flat.get_collecting_time(workload.k)
        if query_time > costs.get_scan_time("int8"):
            return None
        if self._is_low_rank is None:
            rank = _estimate_effective_rank(profile.sample_quantizer.rows.words)
            self._is_low_rank = rank <= _MAX_EFFECTIVE_RANK
        if not self._is_low_rank:
            return None
        query_time += costs.get_refine_time(workload.query_count, workload.k)
        if self._levels:
            return Cost(0, query_time)
        build_time = dataset.row_count * (200 + 0.4 * dataset.feature_count)
        build_time += 50_000 * dataset.feature_count + dataset.get_encoding_time("int8")
        return Cost(build_time, query_time)

    def build(self, workload: Workload, thread_count: int) -> None:
        if self._levels is None:
            quantizer = self.dataset.get_quantizer("int8", thread_count)
            with limit_blas_threads():
                fine = _project_codes(quantizer, self._fine_component_count, thread_count)
                coarse = _project_codes(fine.quantizer, _COARSE_COMPONENT_COUNT, thread_count)
            self._levels = fine, coarse

    def get_batch_size(self, workload: Workload) -> int:
        return min(
            super().get_batch_size(workload), flat.fit_batch_size(self._get_capacity(workload))
        )

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        assert self._levels is not None
        fine, coarse = self._levels
        quantizer, k = fine.source, batch.k
        row_filter = batch.row_filter.pack()
        capacity = self._get_capacity(batch.workload)
        queries = quantizer.encode_queries(batch.queries)
        thresholds = quantizer.compute_thresholds(queries, batch.radii)
        fine_queries = fine.encode_queries(queries)
        if k:
            coarse_queries = coarse.encode_queries(fine_queries)
            coarse_queries.margins[:] = 0
            no_limits = np.full(len(thresholds), MAX_SCORE - 1, np.int32)
            offsets, indices, _ = flat.scan_codes(
                coarse.quantizer, coarse_queries, no_limits, row_filter, 2 * k + 4, capacity
            )
            _score_candidates(quantizer, queries, offsets, indices, thresholds, k)
        # A bias is rounded down by at most a half, and a score is half a squared code distance.
        code_distances = np.sqrt(np.maximum(2.0 * thresholds + 1 + queries.offsets, 0))
        fine_radii = code_distances * fine.projection.norm
        fine_thresholds = fine.quantizer.compute_thresholds(fine_queries, fine_radii)
        offsets, indices, fine_thresholds = flat.scan_codes(
            fine.quantizer, fine_queries, fine_thresholds, row_filter, 0, capacity
        )
        thresholds[fine_thresholds == MIN_SCORE] = MIN_SCORE
        scores = _score_candidates(quantizer, queries, offsets, indices, thresholds, k)
        kept = np.flatnonzero(scores <= np.repeat(thresholds, np.diff(offsets)))
        proof = ThresholdProof(quantizer, queries, thresholds)
        yield Candidates(slice(None), np.searchsorted(kept, offsets), indices[kept], None, proof)

    def _get_capacity(self, workload: Workload) -> int:
        usual, maximum = flat.get_capacities(self.dataset, workload.k)
        return max(usual, min(maximum // 2, flat.MAX_BATCH_CANDIDATES // 512))


class Projection:
    """A linear map with int8 entries, which increases no distance more than `norm` times."""

    def __init__(self, axes: np.ndarray) -> None:
        # One scale serves all the projected columns, so a rotation evens out their variances.
        self.component_count = count = axes.shape[1]
        axes = axes @ np.linalg.qr(np.random.default_rng(0).normal(size=(count, count)))[0]
        matrix = np.rint(axes * (_MATRIX_LEVELS / np.abs(axes).max()))
        self.norm = float(np.sqrt(np.linalg.eigvalsh(matrix.T @ matrix)[-1])) * (1 + 1e-9)
        words = np.zeros((-(-count // PANEL) * PANEL, len(matrix) // 4), np.int32)
        words[:count].view(np.int8)[:] = matrix.T
        self._panels = pack_panels(words)

    def project_rows(self, words: np.ndarray) -> np.ndarray:
        """Return the int32 projections of int8 codes, all shifted by one constant vector."""
        row_count = len(words)
        if row_count < TILE_ROWS:
            words = np.resize(words, (TILE_ROWS, words.shape[1]))
        rows = QuantizedRows(as_read_only(words), np.zeros(len(words), np.int32))
        projections = compute_score_matrix(_add_shifted_products, rows, self._panels)
        return np.ascontiguousarray(projections[:row_count, : self.component_count])


@KernelFunction
def _add_shifted_products(sums: Any, axes: Any, row: Any) -> Any:
    return dot_bytes(sums, row ^ _SHIFT_BITS, axes)


class _LazyProjections:
    """A table of projected codes, computed for the rows that are indexed and never stored."""

    def __init__(self, words: np.ndarray, projection: Projection) -> None:
        self._words = words
        self._projection = projection
        self.shape = len(words), projection.component_count

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._projection.project_rows(self._words[rows])


class _ProjectedCodes(NamedTuple):
    """`quantizer` encodes the projections of the codes of `source`."""

    source: Int8Quantizer
    projection: Projection
    quantizer: Int8Quantizer

    def encode_queries(self, queries: QuantizedQueries) -> QuantizedQueries:
        words = self.source.convert_word_form(queries.words)
        return self.quantizer.encode_queries(self.projection.project_rows(words))


def _project_codes(
    source: Int8Quantizer, component_count: int, thread_count: int
) -> _ProjectedCodes:
    # One step of power iteration gives orthonormal axes near the leading components.
    words = source.rows.words
    sample = _center_codes(words[np.random.default_rng(0).integers(len(words), size=1024)])
    projection = Projection(np.linalg.qr(sample.T @ (sample @ sample[:component_count].T))[0])
    projections: Any = _LazyProjections(words, projection)
    return _ProjectedCodes(
        source, projection, Int8Quantizer(NormBound(2), projections, thread_count)
    )


def _center_codes(words: np.ndarray) -> np.ndarray:
    codes = words.view(np.int8)
    return codes - codes.mean(axis=0, dtype=np.float32)


def _estimate_effective_rank(sample_words: np.ndarray) -> float:
    """Estimate among how many directions the variance is spread, up to about 64."""
    sample = _center_codes(sample_words[:64])
    with limit_blas_threads():
        products = np.square(sample @ sample.T, dtype=float)
    return float(np.sqrt(products.diagonal()).sum() ** 2 / (products.sum() + 1))


def _score_candidates(
    quantizer: Int8Quantizer,
    queries: QuantizedQueries,
    offsets: np.ndarray,
    indices: np.ndarray,
    thresholds: np.ndarray,
    k: int,
) -> np.ndarray:
    """Return the candidates' full scores as floats, and lower `thresholds` from the k-th."""
    block_offsets = np.zeros((len(quantizer.rows.words) >> _ROW_BLOCK_BITS) + 2, np.int64)
    pairs = np.empty((len(indices), 3), np.uint32)
    scores = np.empty(len(indices))
    _sort_pairs_by_row(offsets, indices, block_offsets, pairs)
    _fill_pair_scores(quantizer.accumulate, quantizer.rows, queries.words, pairs, scores)
    if k:
        kth_scores = select_neighbors(offsets.copy(), indices.copy(), scores.copy(), Request(k))[1]
        flat.lower_thresholds(quantizer.score_scale, queries, kth_scores, thresholds)
    return scores


@kernel
def _sort_pairs_by_row(
    offsets: np.ndarray, indices: np.ndarray, block_offsets: np.ndarray, pairs: np.ndarray
) -> None:
    """List (row, query, entry) by block of rows, so that each row is fetched from memory once."""
    for row in indices:
        block_offsets[(row >> _ROW_BLOCK_BITS) + 1] += 1
    for block in range(1, len(block_offsets)):
        block_offsets[block] += block_offsets[block - 1]
    for query in range(len(offsets) - 1):
        for entry in range(offsets[query], offsets[query + 1]):
            block = indices[entry] >> _ROW_BLOCK_BITS
            pair = pairs[block_offsets[block]]
            pair[0], pair[1], pair[2] = indices[entry], query, entry
            block_offsets[block] += 1


@kernel
def _fill_pair_scores(
    accumulate: KernelFunction,
    rows: QuantizedRows,
    queries: np.ndarray,
    pairs: np.ndarray,
    scores: np.ndarray,
) -> None:
    for pair in range(len(pairs)):
        next_row = rows.words[pairs[minimum(pair + 8, len(pairs) - 1), 0]]
        for word in range(0, len(next_row), 16):
            prefetch(next_row, word)
        row, query, entry = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2]
        scores[entry] = compute_row_score(accumulate, rows, row, queries[query])
