"""int8 and int16 scalar quantizers for the L1 and L2 norms.

Scores are exact integers, so rounding to codes is the only error.

L2: |q - x|^2 = |q|^2 + 2 (|x|^2 / 2 - q.x). The query is stored as shift - q, which makes int8
codes unsigned where the CPU needs that, and a row's bias subtracts the term shift * sum(x).
L1: |q - x| = 2 max(q, x) - q - x in each column.
"""

import math
from typing import Any

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.metrics.base import NormBound
from nearkin.search.quantizers.base import (
    CodeStatistics,
    NormQuantizer,
    QuantizedQueries,
    QuantizedRows,
    ScoreScale,
    map_row_chunks,
    quantize_rows,
)
from nearkin.simd.compiling import KernelFunction
from nearkin.simd.dot_products import dot_bytes, dot_shorts
from nearkin.simd.operations import maximum, reinterpret
from nearkin.simd.target import BYTE_LEVELS, TARGET, get_byte_shift

_INT16_LEVELS = 1 << 14


@KernelFunction
def add_int8_products(scores: Any, query: Any, row: Any) -> Any:
    return dot_bytes(scores, query, row)


@KernelFunction
def _add_int8_maxima(scores: Any, query: Any, row: Any) -> Any:
    maxima = maximum(reinterpret(query, np.int8), reinterpret(row, np.int8))
    ones = (scores & 0) | 0x01010101
    return dot_bytes(scores, ones, reinterpret(maxima, np.int32))


@KernelFunction
def _add_int16_products(scores: Any, query: Any, row: Any) -> Any:
    return dot_shorts(scores, query, row)


@KernelFunction
def _add_int16_maxima(scores: Any, query: Any, row: Any) -> Any:
    maxima = maximum(reinterpret(query, np.int16), reinterpret(row, np.int16))
    ones = (scores & 0) | 0x00010001
    return dot_shorts(scores, ones, reinterpret(maxima, np.int32))


class IntegerQuantizer(NormQuantizer):
    """One code in [-level_count, level_count) per value."""

    dtype: Any
    max_level_count: int
    accumulators: tuple[KernelFunction, KernelFunction]  # for L1 and L2

    @classmethod
    def supports(cls, lower_bound: NormBound, feature_count: int) -> bool:
        return lower_bound.p in (1, 2)

    def __init__(self, lower_bound: NormBound, rows: np.ndarray, thread_count: int) -> None:
        self.train(lower_bound, rows)
        word_count = -(-self.feature_count * np.dtype(self.dtype).itemsize // 4)
        words = np.empty((len(rows), word_count), np.int32)
        biases = np.empty(len(rows), np.int32)
        codes = words.view(self.dtype)

        def encode_chunk(chunk: slice) -> tuple[float, float]:
            statistics, transform_error = self._encode_chunk(rows[chunk], codes[chunk])
            biases[chunk] = self._compute_biases(statistics)
            return statistics.errors.max(), transform_error

        errors, transform_errors = zip(
            *map_row_chunks(encode_chunk, rows, thread_count), strict=True
        )
        self.rows = QuantizedRows(as_read_only(words), biases)
        self.max_transform_error = max(transform_errors)
        self.max_row_error = max(errors)

    def train(self, lower_bound: NormBound, rows: Any) -> None:
        """Set `grid` and `score_scale` from a sample of the rows."""
        self.lower_bound = lower_bound
        is_int8 = self.dtype is np.int8
        is_squared = lower_bound.p == 2
        sample = self._sample_transformed_rows(rows)
        feature_count = sample.shape[2]
        self.level_count = levels = get_level_count(feature_count, self.max_level_count)
        self.accumulate = self.accumulators[is_squared]
        self.query_shift = get_byte_shift(levels - 1) if is_int8 else 0
        self.suits_narrow_sums = is_int8 and is_squared and not TARGET.byte_dot
        headroom = 1 if is_int8 else get_int16_gain(feature_count)
        self._set_grid(*choose_centers_and_scale(sample, levels, headroom), -levels, levels - 1)
        error_factor = 1 + (feature_count + 16) * 2.0**-50
        self.score_scale = ScoreScale(
            is_squared, False, 2.0, error_factor, lower_bound.radius_ratio
        )

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        words = np.empty((len(queries), self.rows.words.shape[1]), np.int32)
        transformed = self.lower_bound.transform(queries)
        codes = words.view(self.dtype)
        statistics = quantize_rows(self.grid, transformed.values, codes, transformed.factors)
        quantized = self.bound_query_errors(self.convert_word_form(words), statistics)
        return self.add_transform_errors(quantized, transformed)

    def bound_query_errors(self, words: np.ndarray, statistics: CodeStatistics) -> QuantizedQueries:
        """Attach the offsets, error bounds and margins that follow from the queries' statistics."""
        # The constant covers the float64 arithmetic before rounding.
        row_error = self.max_row_error + 1e-14 * self.level_count * self.feature_count
        error_bounds = (statistics.errors + row_error) * self._error_ratio
        # Rounding errors mostly cancel: they change a code distance by 0.4 steps, as a standard
        # deviation. Too small a margin costs a second scan, so wide rows allow four of those.
        steps = (1 + min(self.feature_count, 60) / 100) * self._error_ratio
        margins = error_bounds + np.minimum(error_bounds + 0.01, steps)
        offsets = statistics.squares if self.score_scale.is_squared else -statistics.sums
        return QuantizedQueries(words, offsets, error_bounds, margins)

    def wrap_codes(self, words: np.ndarray) -> tuple[QuantizedRows, QuantizedQueries]:
        """Return grid points, given as the words of rows, both as rows and as queries."""
        codes = words.view(self.dtype).astype(float)
        squares = np.einsum("ij,ij->i", codes, codes)
        statistics = CodeStatistics(np.zeros(len(words)), squares, codes.sum(axis=1))
        rows = QuantizedRows(as_read_only(words), self._compute_biases(statistics).astype(np.int32))
        return rows, self.bound_query_errors(self.convert_word_form(words), statistics)

    def convert_word_form(self, words: np.ndarray) -> np.ndarray:
        """Convert words from the form that rows have to the form that queries have, or back."""
        codes = words.view(self.dtype)
        converted = self.query_shift - codes if self.score_scale.is_squared else codes.copy()
        return converted.view(np.int32)

    def measure_clipping(self, queries: np.ndarray) -> np.ndarray:
        """Return by how many steps each query's farthest value is clipped: 0 or less if none is."""
        centers = self.grid.centers[: self.feature_count]
        scales = self.grid.scales[: self.feature_count]
        values = self.lower_bound.transform(queries).apply_factors()
        return np.abs((values - centers) * scales).max(axis=1) - self.grid.high

    def _compute_biases(self, statistics: CodeStatistics) -> np.ndarray:
        if self.score_scale.is_squared:
            return np.floor(statistics.squares / 2 - self.query_shift * statistics.sums)
        return np.floor(statistics.sums / -2)


class Int8Quantizer(IntegerQuantizer):
    dtype = np.int8
    max_level_count = BYTE_LEVELS
    accumulators = _add_int8_maxima, add_int8_products


class Int16Quantizer(IntegerQuantizer):
    """Finer steps and a wider range, for heavy tails, unscaled columns and distant queries."""

    dtype = np.int16
    max_level_count = _INT16_LEVELS
    accumulators = _add_int16_maxima, _add_int16_products


def get_level_count(feature_count: int, max_level_count: int = BYTE_LEVELS) -> int:
    """Keep every score in an int32: its magnitude is under 2 * feature_count * level_count**2.

    A row's score for a query reaches three quarters of that, and for a centroid nearly all of it.
    """
    return min(max_level_count, math.isqrt(2**30 // feature_count))


def get_int16_gain(feature_count: int) -> float:
    """int16 codes have this many times finer steps than int8, and as many times the range."""
    return math.sqrt(get_level_count(feature_count, _INT16_LEVELS) / get_level_count(feature_count))


def choose_centers_and_scale(
    sample: np.ndarray, level_count: int, headroom: float
) -> tuple[np.ndarray, float]:
    """Spread the usual values over the codes, leaving `headroom` times their range for the rest."""
    # Ignore the most extreme group of the sample in each column, where an outlier may be.
    lows = np.sort(sample.min(axis=0), axis=0)[1].astype(float)
    highs = np.sort(sample.max(axis=0), axis=0)[-2].astype(float)
    max_range = float((highs - lows).max())
    if max_range * headroom < 2 * level_count and np.array_equal(
        sample[:, 0], np.rint(sample[:, 0])
    ):
        # Small integers need no rounding at all, and no clipping if they share one range.
        if highs.max() - lows.min() < 2 * level_count:
            lows[:], highs[:] = lows.min(), highs.max()
        return np.ceil((lows + highs) / 2), 1.0
    scale = 2 * level_count / (1.3 * headroom * max_range) if max_range > 1e-100 else 1.0
    return (lows + highs) / 2, scale
