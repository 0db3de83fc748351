"""Norms of the difference between two rows, each with optional column weights."""

import math
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.search.metrics.base import (
    Metric,
    NormBound,
    SparseBound,
    Weights,
    take_square_root,
    validate_weights,
)
from nearkin.search.metrics.reductions import Row, max_terms, sum_terms
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.operations import absolute, reduce_any, select, sqrt
from nearkin.simd.powers import power

_SAMPLED_PAIR_COUNT = 64
# A smaller sum of squares may have lost terms to underflow, so it is computed again, rescaled.
MIN_ACCURATE_SQUARE = 1e-290
_UNDERFLOW_SCALE = 2.0**600


def create_euclidean(rows: Any, w: Any = None) -> Metric:
    weights = validate_weights(w, rows)
    lower_bound = NormBound(2, scales=sqrt_weights(weights))
    sparse_bound = SparseBound("l2", weights, np.square)
    return Metric(
        _compute_euclidean,
        weights,
        lower_bound,
        sparse_bound,
        is_euclidean=weights is None,
        vectorizes_over_rows=True,
        product_form="euclidean",
    )


def create_sqeuclidean(rows: Any, w: Any = None) -> Metric:
    weights = validate_weights(w, rows)
    lower_bound = NormBound(2, take_square_root, sqrt_weights(weights))
    sparse_bound = SparseBound("l2", weights)
    return Metric(
        _compute_sqeuclidean,
        weights,
        lower_bound,
        sparse_bound,
        vectorizes_over_rows=True,
        product_form="sqeuclidean",
    )


def create_manhattan(rows: Any, w: Any = None) -> Metric:
    weights = validate_weights(w, rows)
    lower_bound = NormBound(1, scales=weights)
    sparse_bound = SparseBound("l1", weights)
    return Metric(_compute_manhattan, weights, lower_bound, sparse_bound, vectorizes_over_rows=True)


def create_chebyshev(rows: Any, w: Any = None) -> Metric:
    """A weight only says whether its column counts, as in the limit of large p."""
    weights = validate_weights(w, rows)
    lower_bound = NormBound(np.inf, scales=None if weights is None else np.sign(weights))
    return Metric(_compute_chebyshev, weights, lower_bound, vectorizes_over_rows=True)


def create_minkowski(rows: Any, p: Any = 2, w: Any = None) -> Metric:
    if not isinstance(p, Real) or not float(p) > 0:
        raise ValueError(f"The Minkowski metric's p must be a number above 0, not {p!r}.")
    p = float(p)
    if create := {1: create_manhattan, 2: create_euclidean, math.inf: create_chebyshev}.get(p):
        return create(rows, w)
    weights = validate_weights(w, rows)
    lower_bound = None if sp.issparse(rows) else _choose_norm_bound(rows, p, weights)
    relative_cost = 5 if p.is_integer() else 15
    return Metric(_compute_minkowski, (weights, p), lower_bound, relative_cost=relative_cost)


def sqrt_weights(weights: Weights) -> Weights:
    return None if weights is None else np.sqrt(weights)


def _choose_norm_bound(rows: np.ndarray, p: float, weights: Weights) -> NormBound | None:
    """Return the norm that bounds the p-norm most tightly on a sample of pairs of rows.

    Over d columns, Hölder's inequality gives |v|_r <= d ** max(1/r - 1/p, 0) * |v|_p.
    """
    nonzero = np.ones(rows.shape[1]) if weights is None else weights[weights > 0]
    # Outside these limits, a computed distance may have more rounding error than is allowed for.
    if p < 0.1 or not len(nonzero) or nonzero.min() < 1e-25 or nonzero.max() > 1e25:
        return None
    scales = None if weights is None else weights ** (1 / p) * (weights > 0)
    sample = rows[:: 1 + len(rows) // _SAMPLED_PAIR_COUNT].astype(float)
    differences = np.abs(np.diff(sample, axis=0))
    if scales is not None:
        differences *= scales / scales.max()
    differences = differences[differences.any(axis=1)]
    if not len(differences):
        differences = np.ones((1, 1))
    differences /= differences.max(axis=1, keepdims=True)
    p_norms = (differences**p).sum(axis=1) ** (1 / p)

    def create_bound(order: float) -> NormBound:
        factor = len(nonzero) ** max(1 / order - 1 / p, 0) * (1 + 1e-9 + len(nonzero) * 1e-14)
        ratios = np.sort(factor * p_norms / np.linalg.norm(differences, order, axis=1))
        ratio = float(ratios[len(ratios) * 9 // 10])
        return NormBound(order, lambda radii: radii * factor + 1e-150, scales, radius_ratio=ratio)

    return min(map(create_bound, (2, 1, np.inf)), key=lambda bound: bound.radius_ratio)


@inlined
def _compute_squared_difference(a: Any, b: Any, weight: Any, _: None) -> Any:
    return weight * (a - b) * (a - b)


@inlined
def _compute_rescaled_squared_difference(a: Any, b: Any, weight: Any, _: None) -> Any:
    difference = sqrt(weight) * (a - b) * _UNDERFLOW_SCALE
    return difference * difference


@inlined
def compute_absolute_difference(a: Any, b: Any, weight: Any, _: None) -> Any:
    return weight * absolute(a - b)


@inlined
def _compute_masked_difference(a: Any, b: Any, weight: Any, _: None) -> Any:
    return select(weight > 0.0, 1.0, 0.0) * absolute(a - b)


@inlined
def _compute_relative_power(a: Any, b: Any, weight: Any, extra: tuple[float, float]) -> Any:
    max_difference, p = extra
    return weight * power(_compute_masked_difference(a, b, weight, None) / max_difference, p)


@KernelFunction
def _compute_euclidean(row: Row, query: Row, weights: Weights) -> float:
    square = sum_terms(_compute_squared_difference, row, query, weights, None)
    is_tiny = square < MIN_ACCURATE_SQUARE
    if reduce_any(is_tiny):
        rescaled = sum_terms(_compute_rescaled_squared_difference, row, query, weights, None)
        return select(is_tiny, sqrt(rescaled) / _UNDERFLOW_SCALE, sqrt(square))
    return sqrt(square)


@KernelFunction
def _compute_sqeuclidean(row: Row, query: Row, weights: Weights) -> float:
    return sum_terms(_compute_squared_difference, row, query, weights, None)


@KernelFunction
def _compute_manhattan(row: Row, query: Row, weights: Weights) -> float:
    return sum_terms(compute_absolute_difference, row, query, weights, None)


@KernelFunction
def _compute_chebyshev(row: Row, query: Row, weights: Weights) -> float:
    return max_terms(_compute_masked_difference, row, query, weights, None)


@KernelFunction
def _compute_minkowski(row: Row, query: Row, params: tuple[Weights, float]) -> float:
    weights, p = params
    # Powers of differences divided by the largest cannot overflow.
    max_difference = max_terms(_compute_masked_difference, row, query, weights, None)
    if max_difference == 0:
        return 0.0
    total = sum_terms(_compute_relative_power, row, query, weights, (max_difference, p))
    return max_difference * power(total, 1 / p)
