"""Quantizers for the inner product, which no norm bounds tightly.

Each column of the rows is centered and scaled to [-max_code, max_code], giving X. The query takes
the inverse scales and is scaled to that range too, giving Q, so that
-Q.X = radius_scale * (distance + q.centers). With codes Q + f and X + e, the product of the codes
is within |Q + f| |e| + |f| |X| of Q.X.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.metrics.base import InnerProductBound
from nearkin.search.quantizers.base import (
    CodeStatistics,
    QuantizedQueries,
    QuantizedRows,
    Quantizer,
    ScoreScale,
    create_grid,
    map_row_chunks,
    quantize_rows,
)
from nearkin.search.quantizers.integer import add_int8_products, get_level_count
from nearkin.simd.compiling import KernelFunction
from nearkin.simd.operations import multiply_add, reinterpret
from nearkin.simd.target import get_byte_shift

_MIN_DIVISOR = 1e-290
_SCORE_OFFSET = 2.0**31  # keeps int8 code distances positive


class QueryScaling(NamedTuple):
    """For each query, how Q follows from q * half_ranges."""

    factors: np.ndarray  # they give -Q
    radius_scales: np.ndarray
    shifts: np.ndarray  # radius_scale * q.centers
    errors: np.ndarray  # a bound on the float64 errors


class _InnerProductQuantizer(Quantizer):
    def set_grids(self, lows: np.ndarray, highs: np.ndarray, max_code: int) -> None:
        """Take the true limits, not a sample's: clipping could lower a product by any amount."""
        self._max_code = max_code
        self.centers = (lows + highs) / 2
        half_ranges = np.maximum(highs - self.centers, self.centers - lows)
        self.half_ranges = np.maximum(half_ranges, _MIN_DIVISOR)
        self.grid = create_grid(self.centers, max_code / self.half_ranges, -max_code, max_code)
        self.query_grid = create_grid(np.zeros(len(lows)), 1.0, -max_code, max_code)

    def scale_queries(
        self, norms: np.ndarray, magnitudes: np.ndarray, center_products: np.ndarray
    ) -> QueryScaling:
        """Scale each q * half_ranges from its norm to `max_code`.

        `magnitudes` is |q|.(|centers| + half_ranges), and `center_products` is q.centers.
        """
        # The lower limit keeps the scaled radii finite.
        norms = np.maximum(norms, 1e-100 * magnitudes + _MIN_DIVISOR)
        scales = self._max_code**2 / norms
        errors = scales * ((len(self.centers) + 16) * 2.0**-49 * magnitudes + 1e-300)
        return QueryScaling(-self._max_code / norms, scales, scales * center_products, errors)

    def _encode_scaled_queries(
        self, queries: np.ndarray, order: float, codes: np.ndarray
    ) -> tuple[CodeStatistics, QueryScaling]:
        """Fill `codes` with -Q, scaled so that its norm of the given order is `max_code`."""
        scaled = queries * self.half_ranges
        magnitudes = np.abs(queries, dtype=float) @ (np.abs(self.centers) + self.half_ranges)
        norms = np.linalg.norm(scaled, order, axis=1)
        scaling = self.scale_queries(norms, magnitudes, queries @ self.centers)
        return quantize_rows(self.query_grid, scaled, codes, scaling.factors), scaling


def _find_limits(rows: np.ndarray, thread_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum."""

    def reduce_chunk(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        # NumPy reduces long rows faster.
        fold = math.gcd(len(rows[chunk]), 1 << (1024 // rows.shape[1]).bit_length())
        long_rows = rows[chunk].reshape(-1, fold * rows.shape[1])
        return long_rows.min(0).reshape(fold, -1).min(0), long_rows.max(0).reshape(fold, -1).max(0)

    limits = np.array(map_row_chunks(reduce_chunk, rows, thread_count), float)
    return limits[:, 0].min(axis=0), limits[:, 1].max(axis=0)


class Int8ProductQuantizer(_InnerProductQuantizer):
    """The query is stored as shift - Q, and a bias subtracts shift * sum(X)."""

    accumulate = add_int8_products
    score_scale = ScoreScale(is_squared=False, is_float=False)

    def __init__(self, lower_bound: InnerProductBound, rows: np.ndarray, thread_count: int) -> None:
        row_count, feature_count = rows.shape
        self.set_grids(*_find_limits(rows, thread_count), get_level_count(feature_count) - 1)
        words = np.empty((row_count, -(-feature_count // 4)), np.int32)
        self.rows = QuantizedRows(as_read_only(words), np.empty(row_count, np.int32))

        def encode_chunk(chunk: slice) -> tuple[float, float]:
            statistics = quantize_rows(self.grid, rows[chunk], words[chunk].view(np.int8))
            self.rows.biases[chunk] = -get_byte_shift(self._max_code) * statistics.sums
            return statistics.errors.max(), statistics.squares.max()

        self.set_row_bounds(*np.max(map_row_chunks(encode_chunk, rows, thread_count), axis=0))

    def set_row_bounds(self, max_error: float, max_square: float) -> None:
        self._max_row_error = max_error
        self._max_row_norm = max_error + math.sqrt(max_square)

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        words = np.empty((len(queries), self.rows.words.shape[1]), np.int32)
        codes = words.view(np.int8)
        statistics, scaling = self._encode_scaled_queries(queries, np.inf, codes)
        np.add(get_byte_shift(self._max_code), codes, out=codes)
        return self.bound_query_errors(words, statistics, scaling)

    def bound_query_errors(
        self, words: np.ndarray, statistics: CodeStatistics, scaling: QueryScaling
    ) -> QuantizedQueries:
        """Attach the offsets, error bounds and margins that follow from the queries' statistics."""
        _, scales, shifts, errors = scaling
        norms = np.sqrt(statistics.squares)
        errors = errors + (norms * self._max_row_error + statistics.errors * self._max_row_norm + 1)
        # Rounding errors mostly cancel: a standard deviation is under 0.3 of the two norms.
        margins = errors + np.minimum(errors, 0.6 * (norms + self._max_row_norm))
        offsets = np.full(len(norms), _SCORE_OFFSET)
        return QuantizedQueries(words, offsets, errors + shifts + offsets, margins, scales)


@KernelFunction
def _add_float32_products(scores: Any, query: Any, row: Any) -> Any:
    sums = reinterpret(scores, np.float32)
    sums = multiply_add(reinterpret(query, np.float32), reinterpret(row, np.float32), sums)
    return reinterpret(sums, np.int32)


class Float32ProductQuantizer(_InnerProductQuantizer):
    """For rows with heavy tails. With |Q|_1 and each |X| at most 1, 2 - Q.X stays within [1, 3].

    So each float32 operation, rounding to codes included, adds an error of at most 2**-23.
    """

    accumulate = _add_float32_products
    score_scale = ScoreScale(is_squared=False, is_float=True)

    def __init__(self, lower_bound: InnerProductBound, rows: np.ndarray, thread_count: int) -> None:
        self.set_grids(*_find_limits(rows, thread_count), 1)
        codes = np.empty(rows.shape, np.float32)

        def encode_chunk(chunk: slice) -> None:
            quantize_rows(self.grid, rows[chunk], codes[chunk])

        map_row_chunks(encode_chunk, rows, thread_count)
        biases = np.full(len(rows), 2, np.float32)
        self.rows = QuantizedRows(as_read_only(codes.view(np.int32)), biases.view(np.int32))

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        codes = np.empty(queries.shape, np.float32)
        _, (_, scales, shifts, errors) = self._encode_scaled_queries(queries, 1, codes)
        errors += (queries.shape[1] + 16) * 2.0**-23
        offsets = np.zeros(len(queries))
        return QuantizedQueries(
            codes.view(np.int32), offsets, 2 + errors + shifts, 2 * errors, scales
        )
