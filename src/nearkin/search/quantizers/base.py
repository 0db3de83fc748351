"""The quantizer interface, the conversion between scores and distances, and scalar quantization.

Codes are packed in int32 words: four int8 codes, two int16 codes, 32 bits or one float32. A score
is an int32 too. Float scores are never negative, so their bits order as integers do.

The code distance is the distance between two rows' codes. A threshold is a score: if a row's score
is above a query's threshold for some radius, the row is provably outside that radius.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only, sample_row_indices
from nearkin.search.metrics.base import NormBound, TransformedRows
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import load, load_partial, store, store_partial
from nearkin.simd.operations import (
    convert,
    maximum,
    minimum,
    multiply_add,
    reduce_add_unordered,
    reinterpret,
    splat,
)

MIN_SCORE = -(2**31)  # a threshold that no row meets
MAX_SCORE = 2**31 - 1  # a score that meets no threshold
_INFINITY_BITS = 0x7F800000
_LANES = 8
_NO_FACTORS = np.empty(0)
_SAMPLE_GROUP_COUNT = 8
_VALUES_PER_TASK = 3 << 16
_MAX_COLUMN_SCALE = 1e150  # a smaller scale only lowers the bound, and this one cannot overflow


class ScoreScale(NamedTuple):
    """unit * score + query offset <= (error_factor * code distance) ** (2 if is_squared else 1)."""

    is_squared: bool
    is_float: bool  # a score is the bits of a float32
    unit: float = 1.0
    error_factor: float = 1.0  # covers relative rounding errors
    radius_ratio: float = 1.0  # an estimate of a row's radius divided by its code distance


class QuantizedRows(NamedTuple):
    words: np.ndarray  # int32, (n_rows, n_words)
    biases: np.ndarray  # int32: the initial score of each row
    extra_word_count: int = 0  # words at the end of each row and query that only `finalize` reads


class QuantizedQueries(NamedTuple):
    words: np.ndarray  # int32, (n_queries, n_words)
    offsets: np.ndarray  # see ScoreScale
    error_bounds: np.ndarray  # proven: how much quantization can add to a code distance
    margins: np.ndarray  # heuristic: what a scan adds to the k-th code distance for its threshold
    radius_scales: np.ndarray = np.empty(0)  # if not empty, each multiplies its query's radius

    def take(self, queries: slice | np.ndarray) -> "QuantizedQueries":
        return QuantizedQueries(*(array[queries] if len(array) else array for array in self))


@KernelFunction
def keep_scores(scores: Any, panel: Any, rows: Any, row: int) -> Any:
    """The `finalize` of a quantizer whose scores are complete after the last word."""
    return scores


class Quantizer(ABC):
    """Codes for one table, created by `cls(lower_bound, rows, thread_count)`.

    A score starts as the row's bias. `accumulate(scores, query_words, row_words)` updates it for
    each word, on vectors, and `finalize` completes it.
    """

    rows: QuantizedRows
    score_scale: ScoreScale
    accumulate: KernelFunction
    finalize: KernelFunction = keep_scores
    has_coordinates = False  # each word is a float32 whose term grows with |query - row|
    suits_narrow_sums = False  # see `backends.narrow_sums`

    @abstractmethod
    def __init__(self, lower_bound: Any, rows: np.ndarray, thread_count: int) -> None: ...

    @classmethod
    def supports(cls, lower_bound: Any, feature_count: int) -> bool:
        return True

    @classmethod
    def borrows_rows(cls, lower_bound: Any, rows: np.ndarray) -> bool:
        """Whether the rows serve as their own codes."""
        return False

    @abstractmethod
    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries: ...

    def scale_radii(self, radii: np.ndarray) -> np.ndarray:
        """Bound the distance between the unrounded codes of rows at these metric distances."""
        return radii

    def compute_thresholds(self, queries: QuantizedQueries, radii: np.ndarray) -> np.ndarray:
        """Return, for each query, a score that no row within its radius exceeds.

        By the triangle inequality, such a row's code distance is at most the scaled radius plus
        the quantization errors of the row and the query.
        """
        with np.errstate(over="ignore"):  # an infinite radius is still a bound
            radii = self.scale_radii(radii)
        thresholds = np.empty(len(radii), np.int32)
        _fill_thresholds(self.score_scale, queries, radii, thresholds)
        return thresholds

    def estimate_thresholds(self, queries: QuantizedQueries, kth_scores: np.ndarray) -> np.ndarray:
        """Return `estimate_threshold` for each query, given its k-th lowest score."""
        thresholds = np.empty(len(kth_scores), np.int32)
        _fill_estimated_thresholds(self.score_scale, queries, kth_scores, thresholds)
        return thresholds


@inlined
def convert_distance_to_threshold(
    scale: ScoreScale, distance: float, offset: float
) -> int | np.int64:
    """Return the highest score of a row whose code distance is at most `distance`."""
    distance *= scale.error_factor
    score = ((distance * distance if scale.is_squared else distance) - offset) / scale.unit
    if scale.is_float:
        return np.int64(reinterpret(np.float32(score), np.int32))
    return math.floor(maximum(minimum(score, MAX_SCORE - 1), MIN_SCORE + 1))


@inlined
def convert_score_to_distance(scale: ScoreScale, score: int, offset: float) -> float:
    """Return about the scaled radius of a row with this score, and at least its code distance."""
    if scale.is_float:
        value: float = np.float64(reinterpret(np.int32(minimum(score, _INFINITY_BITS)), np.float32))
    else:
        value = score + 0.5  # a bias may have been rounded down
    value = maximum(value * scale.unit + offset, 0.0)
    distance = math.sqrt(value) if scale.is_squared else value
    return scale.error_factor * scale.radius_ratio * distance


@inlined
def estimate_threshold(
    scale: ScoreScale, queries: QuantizedQueries, query: int, kth_score: int
) -> int | np.int64:
    """Estimate a threshold that a query's k nearest rows meet, from the k-th lowest score."""
    offset = queries.offsets[query]
    distance = convert_score_to_distance(scale, kth_score, offset) + queries.margins[query]
    return convert_distance_to_threshold(scale, distance, offset)


@kernel
def _fill_thresholds(
    scale: ScoreScale, queries: QuantizedQueries, radii: np.ndarray, thresholds: np.ndarray
) -> None:
    for query in range(len(radii)):
        radius = radii[query]
        if len(queries.radius_scales):
            radius *= queries.radius_scales[query]
        distance = radius + queries.error_bounds[query]
        thresholds[query] = convert_distance_to_threshold(scale, distance, queries.offsets[query])


@kernel
def _fill_estimated_thresholds(
    scale: ScoreScale, queries: QuantizedQueries, kth_scores: np.ndarray, thresholds: np.ndarray
) -> None:
    for query in range(len(kth_scores)):
        thresholds[query] = estimate_threshold(scale, queries, query, kth_scores[query])


class QuantizationGrid(NamedTuple):
    """A value becomes (value - center) * scale, clipped to [low, high], then rounded.

    Clipping moves each row to the nearest point of a box, which never increases a difference in
    any column. So a lower bound need only allow for the rounding, even for an outlier.
    """

    centers: np.ndarray  # padded with zeros to whole vectors, as are the scales
    scales: np.ndarray
    low: float
    high: float


class CodeStatistics(NamedTuple):
    """For each row: the Euclidean norm of its rounding error, and two sums over its codes."""

    errors: np.ndarray
    squares: np.ndarray
    sums: np.ndarray


def create_grid(
    centers: np.ndarray, scale: float | np.ndarray, low: float, high: float
) -> QuantizationGrid:
    padded = np.zeros((2, len(centers) + _LANES))
    padded[0, : len(centers)] = centers
    padded[1, : len(centers)] = scale
    return QuantizationGrid(padded[0], padded[1], float(low), float(high))


def sample_row_groups(rows: np.ndarray) -> np.ndarray:
    """Return rows from all over the table, with shape (rows per group, groups, columns)."""
    group_size = min(max(len(rows) // 256, 32), 128, 1 + len(rows) // 8)
    sample = np.asarray(rows[sample_row_indices(len(rows), _SAMPLE_GROUP_COUNT * group_size)])
    return sample.reshape(-1, _SAMPLE_GROUP_COUNT, rows.shape[1])


def map_row_chunks[Result](
    function: Callable[[slice], Result], rows: np.ndarray, thread_count: int
) -> list[Result]:
    """Call `function` on slices of the rows that are small enough to stay in the cache."""
    size = 1 << (_VALUES_PER_TASK // (rows.shape[1] + 16)).bit_length()
    return map_tasks(function, split_range(len(rows), size), thread_count)


def quantize_rows(
    grid: QuantizationGrid, rows: np.ndarray, codes: np.ndarray, factors: np.ndarray | None = None
) -> CodeStatistics:
    """Fill `codes`: C-contiguous integers or float32, with columns padded to whole words.

    Each row is first multiplied by its factor, if those are given.
    """
    statistics = np.empty((3, len(rows)))
    fill_codes(
        grid, as_read_only(rows), _NO_FACTORS if factors is None else factors, codes, statistics
    )
    return CodeStatistics(*statistics)


@kernel
def fill_codes(
    grid: QuantizationGrid,
    rows: np.ndarray,
    factors: np.ndarray,
    codes: np.ndarray,
    statistics: np.ndarray,
) -> None:
    feature_count, code_count = rows.shape[1], codes.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        factor = factors[index] if len(factors) else 1.0
        errors = squares = sums = splat(0.0, _LANES)
        for column in range(0, feature_count, _LANES):
            if column + _LANES <= feature_count:
                raw = load(row, column, _LANES)
            else:
                raw = load_partial(row, column, feature_count - column, _LANES)
            values = convert(raw, np.float64) * factor - load(grid.centers, column, _LANES)
            values = values * load(grid.scales, column, _LANES)
            values = minimum(maximum(values, grid.low), grid.high)
            code = convert(values, codes.dtype)
            offset = index * code_count + column
            if offset + _LANES <= codes.size:  # a masked store is slow; later rows overwrite excess
                store(codes, offset, code)
            else:
                store_partial(codes, offset, codes.size - offset, code)
            rounded = convert(code, np.float64)
            errors = multiply_add(values - rounded, values - rounded, errors)
            squares = multiply_add(rounded, rounded, squares)
            sums += rounded
        statistics[0, index] = math.sqrt(reduce_add_unordered(errors))
        statistics[1, index] = reduce_add_unordered(squares)
        statistics[2, index] = reduce_add_unordered(sums)


class NormQuantizer(Quantizer):
    """The base of the quantizers for a `NormBound`. A code distance is `scale` times the norm."""

    lower_bound: NormBound
    max_transform_error = 0.0  # of the rows

    def scale_radii(self, radii: np.ndarray) -> np.ndarray:
        return self.lower_bound.to_radius(radii) * self.scale

    def _sample_transformed_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `sample_row_groups(rows)` in the space where the norm applies."""
        sample = sample_row_groups(rows)
        values = self.lower_bound.transform(sample.reshape(-1, rows.shape[1])).apply_factors()
        if self.lower_bound.scales is not None:
            values = values * np.minimum(self.lower_bound.scales, _MAX_COLUMN_SCALE)
        return values.reshape(*sample.shape[:2], -1)

    def _set_grid(self, centers: np.ndarray, scale: float, low: float, high: float) -> None:
        self.scale = scale
        self.feature_count = len(centers)
        # From the Euclidean norm of an error to its L1 norm, by the Cauchy-Schwarz inequality.
        self._error_ratio = math.sqrt(len(centers)) if self.lower_bound.p == 1 else 1.0
        if self.lower_bound.scales is None:
            self.grid = create_grid(centers, scale, low, high)
        else:
            scales = np.minimum(self.lower_bound.scales, _MAX_COLUMN_SCALE)
            self.grid = create_grid(
                centers / np.where(scales, scales, 1), scale * scales, low, high
            )

    def _encode_chunk(self, rows: np.ndarray, codes: np.ndarray) -> tuple[CodeStatistics, float]:
        """Transform rows and fill their `codes`. Also return the transform's largest error."""
        transformed = self.lower_bound.transform(rows)
        statistics = quantize_rows(self.grid, transformed.values, codes, transformed.factors)
        errors = transformed.errors
        return statistics, errors if type(errors) is float else errors.max()

    def add_transform_errors(
        self, queries: QuantizedQueries, transformed: TransformedRows
    ) -> QuantizedQueries:
        """Widen the queries' error bounds by the errors of transforming them and the rows."""
        if self.lower_bound.transform is TransformedRows:
            return queries
        errors = (transformed.errors + self.max_transform_error) * self.scale
        radius_scales = transformed.radius_scales
        return queries._replace(
            error_bounds=queries.error_bounds + errors,
            margins=queries.margins + 2 * errors,
            radius_scales=queries.radius_scales if radius_scales is None else radius_scales,
        )
