"""Metrics over the columns that both rows have. Rows that share none have no distance."""

import math
from numbers import Real
from typing import Any

import numpy as np

from nearkin.search.metrics.base import (
    MaskedMeanBound,
    Metric,
    pad_radius,
    take_square_root,
    validate_column_param,
)
from nearkin.search.metrics.reductions import sum_terms
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.operations import absolute, select


def create_nan_euclidean(rows: Any, missing_values: Any = np.nan, squared: bool = False) -> Metric:
    if not isinstance(missing_values, Real):
        raise ValueError(f"The metric's missing_values must be a number, not {missing_values!r}.")
    missing_value, sqrt_feature_count = float(missing_values), math.sqrt(rows.shape[1])
    to_radius = take_square_root if squared else pad_radius
    lower_bound = MaskedMeanBound(
        2, lambda radii: to_radius(radii) / sqrt_feature_count, None, missing_value
    )
    return Metric(
        _compute_nan_euclidean, (missing_value, bool(squared)), lower_bound, relative_cost=3
    )


def create_gower(rows: Any, ranges: Any, categorical: Any = None) -> Metric:
    """The mean of |difference| / range. A categorical or constant column gives 0 or 1."""
    ranges = np.where(
        _get_categorical_mask(categorical, rows.shape[1]),
        0.0,
        validate_column_param("ranges", ranges, rows),
    )
    lower_bound = MaskedMeanBound(1, scales=1 / np.where(ranges, np.maximum(ranges, 1e-150), 1))
    return Metric(_compute_gower, ranges, lower_bound, relative_cost=3)


def estimate_ranges(rows: np.ndarray, ranges: Any = None, **_: Any) -> dict[str, Any]:
    if ranges is not None:
        return {}
    return {"ranges": np.nan_to_num(np.fmax.reduce(rows).astype(float) - np.fmin.reduce(rows))}


def _get_categorical_mask(categorical: Any, feature_count: int) -> np.ndarray:
    mask = np.zeros(feature_count, bool)
    try:
        if categorical is not None and np.size(categorical):
            mask[np.asarray(categorical)] = True
    except IndexError:
        raise ValueError(
            f"The metric's categorical must be {feature_count} booleans, one for each column, "
            f"or column indices below {feature_count}."
        ) from None
    return mask


@inlined
def _is_shared(a: Any, b: Any, missing_value: float) -> Any:
    return (a - b == a - b) & (a != missing_value) & (b != missing_value)


@inlined
def _count_shared(a: Any, b: Any, _: Any, missing_value: float) -> Any:
    return select(_is_shared(a, b, missing_value), 1.0, 0.0)


@inlined
def _compute_shared_squared_difference(a: Any, b: Any, _: Any, missing_value: float) -> Any:
    return select(_is_shared(a, b, missing_value), (a - b) * (a - b), 0.0)


@inlined
def _compute_fraction_of_range(a: Any, b: Any, column_range: Any, _: None) -> Any:
    difference = absolute(a - b)
    return select(difference > 0.0, select(column_range > 0.0, difference / column_range, 1.0), 0.0)


@KernelFunction
def _compute_nan_euclidean(row: np.ndarray, query: np.ndarray, params: tuple[float, bool]) -> float:
    missing_value, squared = params
    scale = len(query) / sum_terms(_count_shared, row, query, None, missing_value)
    square = (
        sum_terms(_compute_shared_squared_difference, row, query, None, missing_value) * scale
    )  # 0 * infinity is NaN
    return square if squared else math.sqrt(square)


@KernelFunction
def _compute_gower(row: np.ndarray, query: np.ndarray, ranges: np.ndarray) -> float:
    total = sum_terms(_compute_fraction_of_range, row, query, ranges, None)
    return total / sum_terms(_count_shared, row, query, None, np.nan)
