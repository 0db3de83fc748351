"""Metrics that count columns: Hamming, and those that read every value but zero as true."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin.search.metrics.base import (
    CountRatioBound,
    Metric,
    MismatchBound,
    Weights,
    validate_weights,
)
from nearkin.search.metrics.reductions import Row, sum_terms
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.operations import select

Coefficients = tuple[float, float, float]  # of the columns true in both, true in one, and all


def create_hamming(rows: Any, w: Any = None) -> Metric:
    weights = validate_weights(w, rows)
    total_weight = float(rows.shape[1] if weights is None else weights.sum())
    if total_weight == 0:
        raise ValueError("The metric's w is zero for every column. Give some column a weight.")
    return Metric(_compute_hamming, (weights, total_weight), MismatchBound() if w is None else None)


def define_ratio(numerator: Coefficients, denominator: Coefficients) -> Callable[[Any], Metric]:
    """Define a boolean metric as one sum of counts over another, with 0 / 0 taken as 0."""

    def create_ratio(rows: Any) -> Metric:
        coefficients = np.array([numerator, denominator], float) * [1, 1, rows.shape[1]]
        return Metric(_count_ratio, coefficients, CountRatioBound(coefficients), relative_cost=3)

    return create_ratio


def create_yule(rows: Any) -> Metric:
    return Metric(_compute_yule, float(rows.shape[1]))


@inlined
def _count_unequal(a: Any, b: Any, weight: Any, _: None) -> Any:
    return select(a != b, weight, 0.0)


@inlined
def _count_both_true(a: Any, b: Any, _: Any, __: None) -> Any:
    return select((a != 0.0) & (b != 0.0), 1.0, 0.0)


@inlined
def _count_one_true(a: Any, b: Any, _: Any, __: None) -> Any:
    return select((a != 0.0) ^ (b != 0.0), 1.0, 0.0)


@KernelFunction
def _compute_hamming(row: Row, query: Row, params: tuple[Weights, float]) -> float:
    return sum_terms(_count_unequal, row, query, params[0], None) / params[1]


@KernelFunction
def _count_ratio(row: Row, query: Row, coefficients: np.ndarray) -> float:
    both, one = (
        sum_terms(_count_both_true, row, query, None, None),
        sum_terms(_count_one_true, row, query, None, None),
    )
    numerator = coefficients[0, 0] * both + coefficients[0, 1] * one + coefficients[0, 2]
    return (
        numerator / (coefficients[1, 0] * both + coefficients[1, 1] * one + coefficients[1, 2])
        if numerator
        else 0.0
    )


@KernelFunction
def _compute_yule(row: Row, query: Row, feature_count: float) -> float:
    both = sum_terms(_count_both_true, row, query, None, None)
    row_only = sum_terms(_count_both_true, row, row, None, None) - both
    query_only = sum_terms(_count_both_true, query, query, None, None) - both
    discordant, neither = row_only * query_only, feature_count - both - row_only - query_only
    return 2 * discordant / (both * neither + discordant) if discordant else 0.0
