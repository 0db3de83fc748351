"""Metrics made from the product of two rows: inner product, cosine and correlation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.metrics.base import (
    InnerProductBound,
    Metric,
    NormBound,
    SparseBound,
    TransformedRows,
    Weights,
    take_square_root,
    validate_weights,
)
from nearkin.search.metrics.minkowski import sqrt_weights
from nearkin.search.metrics.reductions import (
    Row,
    Term,
    max_terms,
    sum_all_products,
    sum_own_terms,
    sum_shared_terms,
    sum_terms,
)
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.operations import absolute, maximum, minimum, select

SAFE_SQUARE = 1e140  # squared lengths from its inverse up to it can be multiplied together


def create_inner_product(rows: Any) -> Metric:
    return Metric(
        _compute_negative_inner_product,
        None,
        InnerProductBound(),
        SparseBound("inner_product"),
        product_form="inner_product",
    )


def create_cosine(rows: Any, w: Any = None) -> Metric:
    weights = _normalize_weights(w, rows)
    if weights is not None and weights.min(initial=1, where=weights > 0) < 1 / SAFE_SQUARE:
        return Metric(_compute_cosine, weights)  # such weights underflow, which no bound allows for
    lower_bound = _create_chord_bound(
        partial(_normalize_rows, weights=weights), rows.shape[1], weights
    )
    return Metric(
        _compute_cosine,
        weights,
        lower_bound,
        SparseBound("cosine", weights),
        relative_cost=2,
        product_form="cosine",
    )


def create_correlation(rows: Any) -> Metric:
    return Metric(
        _compute_correlation,
        None,
        _create_chord_bound(_center_rows, rows.shape[1]),
        relative_cost=8,
    )


def _create_chord_bound(
    transform: Callable[..., TransformedRows], feature_count: int, weights: Weights = None
) -> NormBound:
    """Between unit rows, |u - v|^2 = 2 (1 - cosine). A zero row, left at 0, is nearer still."""
    # The square root of a computed cosine's rounding error bounds its effect on the chord, and is
    # far more than the rounding error of the transform.
    error = math.sqrt((feature_count + 16) * 2.0**-50)

    def transform_with_error(table: np.ndarray) -> TransformedRows:
        transformed = transform(table)
        return transformed._replace(errors=transformed.errors + error)

    return NormBound(
        2, lambda radii: take_square_root(2 * radii), sqrt_weights(weights), transform_with_error
    )


def _normalize_rows(table: np.ndarray, weights: Weights = None) -> TransformedRows:
    factors, errors = np.empty((2, len(table)))
    _fill_inverse_norms(as_read_only(table), weights, factors, errors)
    return TransformedRows(table, factors, errors)


def _center_rows(table: np.ndarray) -> TransformedRows:
    """Center the rows as `_get_centering` does, then normalize them."""
    values = table - table[:, :1].astype(float)
    values *= 1 / np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-300)
    return _normalize_rows(values - values.mean(axis=1, keepdims=True))


def _normalize_weights(w: Any, rows: Any) -> Weights:
    """Only the weights' ratios matter, so bring them near 1 by an exact power of two."""
    weights = validate_weights(w, rows)
    return None if weights is None else np.ldexp(weights, -np.frexp(weights.max())[1])


@inlined
def _compute_product(a: Any, b: Any, weight: Any, _: None) -> Any:
    return weight * a * b


@inlined
def _compute_absolute_offset(a: Any, _: Any, weight: Any, origin: float) -> Any:
    return select(weight > 0.0, 1.0, 0.0) * absolute(a - origin)


@inlined
def _compute_scaled_product(a: Any, b: Any, weight: Any, max_values: tuple[float, float]) -> Any:
    is_weighted = select(weight > 0.0, 1.0, 0.0)
    return weight * (is_weighted * a / max_values[0]) * (is_weighted * b / max_values[1])


@inlined
def _compute_scaled_offset(a: Any, _: Any, __: Any, scaling: tuple[float, float]) -> Any:
    return (a - scaling[0]) * scaling[1]


@inlined
def _compute_centered_product(a: Any, b: Any, _: Any, centerings: tuple[Any, Any]) -> Any:
    (a_scaling, a_mean), (b_scaling, b_mean) = centerings
    left, right = (
        _compute_scaled_offset(a, a, a, a_scaling),
        _compute_scaled_offset(b, b, b, b_scaling),
    )
    return (left - a_mean) * (right - b_mean)


@inlined
def _compute_cosine_distance(
    term: Term, row: Row, query: Row, weights: Weights, a: Any, b: Any
) -> float:
    """Return 1 - cosine, from a term that takes `a` for the row and `b` for the query."""
    row_square = sum_terms(term, row, row, weights, (a, a))
    query_square = sum_terms(term, query, query, weights, (b, b))
    return _convert_to_cosine_distance(
        sum_terms(term, row, query, weights, (a, b)), row_square * query_square
    )


@inlined
def _convert_to_cosine_distance(product: float, squares: float) -> float:
    # The root of a float's square is that float, so equal rows are at exactly 0.
    return minimum(maximum(1 - product / math.sqrt(squares), 0.0), 2.0) if squares > 0 else 1.0


@KernelFunction
def _compute_negative_inner_product(row: Row, query: Row, _: None) -> float:
    return 0.0 - sum_shared_terms(_compute_product, row, query, None, None)


@KernelFunction
def _compute_cosine(row: Row, query: Row, weights: Weights) -> float:
    first, second, product = sum_all_products(_compute_product, row, query, weights)
    if minimum(first, second) > 1 / SAFE_SQUARE and maximum(first, second) < SAFE_SQUARE:
        return _convert_to_cosine_distance(product, first * second)
    first = max_terms(_compute_absolute_offset, row, row, weights, 0.0)
    second = max_terms(_compute_absolute_offset, query, query, weights, 0.0)
    if first == 0 or second == 0:
        return 1.0
    return _compute_cosine_distance(_compute_scaled_product, row, query, weights, first, second)


@inlined
def _get_centering(row: np.ndarray) -> tuple[tuple[float, float], float]:
    """Subtract the first value first, so that a constant row becomes exactly zero."""
    origin = np.float64(row[0])
    scaling = (
        origin,
        1 / maximum(max_terms(_compute_absolute_offset, row, row, None, origin), 1e-300),
    )
    return scaling, sum_terms(_compute_scaled_offset, row, row, None, scaling) / len(row)


@KernelFunction
def _compute_correlation(row: np.ndarray, query: np.ndarray, _: None) -> float:
    return _compute_cosine_distance(
        _compute_centered_product, row, query, None, _get_centering(row), _get_centering(query)
    )


@kernel
def _fill_inverse_norms(
    table: np.ndarray, weights: Weights, factors: np.ndarray, errors: np.ndarray
) -> None:
    """A row whose norm underflows or overflows gets the factor 0, and so an error of 1."""
    for index in range(len(table)):
        row = table[index]
        square = sum_own_terms(_compute_product, row, weights, None)
        if 1e-280 < square < np.inf:
            factors[index], errors[index] = 1 / math.sqrt(square), 0
        else:
            factors[index], errors[index] = (
                0,
                max_terms(_compute_absolute_offset, row, row, weights, 0.0) > 0,
            )
