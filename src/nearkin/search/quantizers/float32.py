"""Quantizers with one float32 per value: for norms, for missing values, and for Canberra."""

from typing import Any

import numpy as np

from nearkin.search.arrays import FLOAT32_MAX, as_read_only
from nearkin.search.metrics.base import CanberraBound, MaskedMeanBound, NormBound, TransformedRows
from nearkin.search.quantizers.base import (
    CodeStatistics,
    NormQuantizer,
    QuantizedQueries,
    QuantizedRows,
    Quantizer,
    ScoreScale,
    create_grid,
    map_row_chunks,
    quantize_rows,
    sample_row_groups,
)
from nearkin.search.quantizers.bits import pack_bits
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.memory import broadcast, load
from nearkin.simd.operations import (
    absolute,
    convert,
    count_bits,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    select,
)
from nearkin.simd.target import PANEL

_UNDERFLOW_ERROR = 1e-22  # in each column, where a square underflows float32
_MAX_MASKED_CODE = 1e14  # no sum of squares overflows before it is divided
_MAX_CANBERRA_CODE = 1e37
_MIN_CANBERRA_DENOMINATOR = 1e-30


@inlined
def _subtract_words(query: Any, row: Any) -> Any:
    return reinterpret(query, np.float32) - reinterpret(row, np.float32)


@KernelFunction
def _add_squared_differences(scores: Any, query: Any, row: Any) -> Any:
    differences = _subtract_words(query, row)
    sums = multiply_add(differences, differences, reinterpret(scores, np.float32))
    return reinterpret(sums, np.int32)


@KernelFunction
def _add_absolute_differences(scores: Any, query: Any, row: Any) -> Any:
    sums = reinterpret(scores, np.float32) + absolute(_subtract_words(query, row))
    return reinterpret(sums, np.int32)


@KernelFunction
def _keep_max_difference(scores: Any, query: Any, row: Any) -> Any:
    return maximum(scores, reinterpret(absolute(_subtract_words(query, row)), np.int32))


_NORM_ACCUMULATORS = {
    1: _add_absolute_differences,
    2: _add_squared_differences,
    np.inf: _keep_max_difference,
}


class Float32Quantizer(NormQuantizer):
    """For data whose scales vary too much for integers. Contiguous float32 rows are not copied.

    Scores are sums over differences, so their error is relative: at most 2**-24 per operation,
    which the error factor covers. A score that overflows meets a threshold that does too.
    """

    has_coordinates = True

    @classmethod
    def borrows_rows(cls, lower_bound: NormBound, rows: np.ndarray) -> bool:
        is_identity = lower_bound.transform is TransformedRows and lower_bound.scales is None
        return is_identity and rows.dtype == np.float32 and rows.flags.c_contiguous

    def __init__(self, lower_bound: NormBound, rows: np.ndarray, thread_count: int) -> None:
        self.lower_bound = lower_bound
        self.accumulate = _NORM_ACCUMULATORS[lower_bound.p]
        self._rounds_rows = not self.borrows_rows(lower_bound, rows)
        if self._rounds_rows:
            centers, scale = _choose_centers_and_scale(self._sample_transformed_rows(rows))
            self._set_grid(centers, scale, -FLOAT32_MAX, FLOAT32_MAX)
            codes = np.empty((len(rows), self.feature_count), np.float32)
            errors = map_row_chunks(
                lambda chunk: self._encode_chunk(rows[chunk], codes[chunk])[1], rows, thread_count
            )
            self.max_transform_error = max(errors)
        else:
            self._set_grid(np.zeros(rows.shape[1]), 1.0, -FLOAT32_MAX, FLOAT32_MAX)
            codes = rows
        error_factor = get_error_factor(self.feature_count)
        is_squared = lower_bound.p == 2
        self.score_scale = ScoreScale(is_squared, True, 1.0, error_factor, lower_bound.radius_ratio)
        self.rows = QuantizedRows(as_read_only(codes.view(np.int32)), np.zeros(len(rows), np.int32))

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        if (
            not self._rounds_rows and queries.dtype == np.float32
        ):  # their own codes, as the rows are
            bounds = np.empty((3, len(queries)))
            bounds[:] = np.array([[0], [1], [2]]) * (_UNDERFLOW_ERROR * self.feature_count)
            bounds *= self._error_ratio
            return QuantizedQueries(np.array(queries, order="C").view(np.int32), *bounds)
        codes = np.empty((len(queries), self.feature_count), np.float32)
        transformed = self.lower_bound.transform(queries)
        statistics = quantize_rows(self.grid, transformed.values, codes, transformed.factors)
        errors = (
            _bound_errors(statistics, self.feature_count, self._rounds_rows) * self._error_ratio
        )
        quantized = QuantizedQueries(codes.view(np.int32), np.zeros(len(codes)), errors, 2 * errors)
        return self.add_transform_errors(quantized, transformed)


def get_error_factor(feature_count: int) -> float:
    return (1 + 2.0**-23) ** (feature_count + 16)


def _bound_errors(
    statistics: CodeStatistics, feature_count: int, rounds_rows: bool = True
) -> np.ndarray:
    """Bound the Euclidean norm of what float32 changes in a difference from each query."""
    errors = statistics.errors + _UNDERFLOW_ERROR * feature_count
    if rounds_rows:
        # A row's error is at most 2**-24 of its norm, and that is at most the query's norm plus
        # the code distance. The error factor covers the second part.
        errors += 2.0**-23 * np.sqrt(statistics.squares)
    return errors


def _choose_centers_and_scale(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """Center on the medians, where float32 is finest, and keep squares far from its limits."""
    group = np.sort(sample[:, 0].astype(float), axis=0)
    spread = float((group[-len(group) // 8] - group[len(group) // 8]).max())
    return group[len(group) // 2], 1 / spread if spread > 1e-100 else 1.0


@KernelFunction
def _add_present_squares(scores: Any, query: Any, row: Any) -> Any:
    differences = _subtract_words(query, row)
    sums = reinterpret(scores, np.float32)
    sums = maximum(sums, multiply_add(differences, differences, sums))  # ignores a NaN
    return reinterpret(sums, np.int32)


@KernelFunction
def _add_present_capped_differences(scores: Any, query: Any, row: Any) -> Any:
    differences = minimum(absolute(_subtract_words(query, row)), 1.0)
    sums = reinterpret(scores, np.float32)
    return reinterpret(maximum(sums, sums + differences), np.int32)


@KernelFunction
def _divide_by_present_count(scores: Any, panel: np.ndarray, rows: QuantizedRows, row: int) -> Any:
    word_count = len(panel)
    counts = scores & 0
    for word in range(word_count - rows.extra_word_count, word_count):
        row_present = broadcast(rows.words, row * word_count + word, PANEL)
        counts += count_bits(load(panel, word * PANEL, PANEL) & row_present)
    means = reinterpret(scores, np.float32) / convert(counts, np.float32)
    return reinterpret(select(counts > 0, means, np.inf), np.int32)


class MaskedQuantizer(Quantizer):
    """float32 codes with NaN for missing values, and then a bit for each value that is present.

    Errors are as in `Float32Quantizer`. A mean, or a root mean square, of some of a row's errors
    is at most the largest, and so at most the Euclidean norm of them all.
    """

    finalize = _divide_by_present_count

    def __init__(self, lower_bound: MaskedMeanBound, rows: np.ndarray, thread_count: int) -> None:
        self._lower_bound = lower_bound
        is_squared = lower_bound.p == 2
        self.accumulate = _add_present_squares if is_squared else _add_present_capped_differences
        row_count, feature_count = rows.shape
        sample = sample_row_groups(rows).reshape(-1, feature_count).astype(float)
        sample = np.sort(np.where(sample == lower_bound.missing_value, np.nan, sample), axis=0)
        median_rows = np.count_nonzero(sample == sample, axis=0) // 2
        self._centers = np.nan_to_num(sample[median_rows, np.arange(feature_count)])
        self._scale = 1.0
        if lower_bound.scales is None:
            self._scale = 1 / max(np.nan_to_num(np.abs(sample - self._centers)).max(), 1e-100)
        scales = self._scale if lower_bound.scales is None else lower_bound.scales
        self._grid = create_grid(self._centers, scales, -_MAX_MASKED_CODE, _MAX_MASKED_CODE)
        self.score_scale = ScoreScale(is_squared, True, 1.0, get_error_factor(feature_count))
        extra_word_count = -(-feature_count // 32)
        words = np.empty((row_count, feature_count + extra_word_count), np.int32)
        map_row_chunks(
            lambda chunk: np.copyto(words[chunk], self._encode(rows[chunk])[0]), rows, thread_count
        )
        self.rows = QuantizedRows(
            as_read_only(words), np.zeros(row_count, np.int32), extra_word_count
        )

    def scale_radii(self, radii: np.ndarray) -> np.ndarray:
        return self._lower_bound.to_radius(radii) * self._scale

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        words, statistics = self._encode(queries)
        errors = _bound_errors(statistics, queries.shape[1])
        return QuantizedQueries(words, np.zeros(len(words)), errors, 2 * errors)

    def _encode(self, table: np.ndarray) -> tuple[np.ndarray, CodeStatistics]:
        present = (table == table) & (table != np.float64(self._lower_bound.missing_value))
        codes = np.empty(table.shape, np.float32)
        statistics = quantize_rows(self._grid, np.where(present, table, self._centers), codes)
        codes[~present] = np.nan
        return np.hstack([codes.view(np.int32), pack_bits(present)]), statistics


@KernelFunction
def _add_canberra_terms(scores: Any, query: Any, row: Any) -> Any:
    denominators = absolute(reinterpret(query, np.float32)) + _MIN_CANBERRA_DENOMINATOR
    denominators += absolute(reinterpret(row, np.float32))
    terms = absolute(_subtract_words(query, row)) / denominators
    return reinterpret(reinterpret(scores, np.float32) + terms, np.int32)


class CanberraQuantizer(Quantizer):
    """A term |q - x| / (|q| + |x|) never falls as x moves away from q, so the k-d tree applies.

    Clipping and the constant in the denominator only lower a term. Rounding moves |q - x| by at
    most 2**-24 of the denominator, and so raises a term by at most about 2**-24.
    """

    accumulate = _add_canberra_terms
    has_coordinates = True

    def __init__(self, lower_bound: CanberraBound, rows: np.ndarray, thread_count: int) -> None:
        row_count, feature_count = rows.shape
        scale = 1 / max(np.abs(sample_row_groups(rows), dtype=float).max(), 1e-100)
        grid = create_grid(np.zeros(feature_count), scale, -_MAX_CANBERRA_CODE, _MAX_CANBERRA_CODE)
        self._grid = grid
        self.score_scale = ScoreScale(False, True, 1.0, get_error_factor(feature_count))
        codes = np.empty(rows.shape, np.float32)

        def encode_chunk(chunk: slice) -> None:
            quantize_rows(grid, rows[chunk], codes[chunk])

        map_row_chunks(encode_chunk, rows, thread_count)
        self.rows = QuantizedRows(as_read_only(codes.view(np.int32)), np.zeros(row_count, np.int32))

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        codes = np.empty(queries.shape, np.float32)
        quantize_rows(self._grid, queries, codes)
        errors = np.full(len(queries), queries.shape[1] * 2.0**-23)
        return QuantizedQueries(codes.view(np.int32), np.zeros(len(queries)), errors, 2 * errors)
