"""Differences relative to the magnitude of the values: Canberra and Bray-Curtis. 0 / 0 is 0."""

from typing import Any

import numpy as np

from nearkin.search.metrics.base import CanberraBound, Metric, NormBound, TransformedRows
from nearkin.search.metrics.minkowski import compute_absolute_difference
from nearkin.search.metrics.reductions import Row, sum_terms
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.operations import absolute, select


def create_canberra(rows: Any) -> Metric:
    return Metric(_compute_canberra, None, CanberraBound(), relative_cost=2)


def create_braycurtis(rows: Any) -> Metric:
    """With G = |x - q|_1, the distance D = G / (|x|_1 + |q|_1) is at least G / (2 |q|_1 + G).

    So G <= 2 |q|_1 D / (1 - D): the L1 norm is a bound, with a scale for each query.
    """
    rounding = 1 + (rows.shape[1] + 16) * 2.0**-50

    def to_radius(distances: np.ndarray) -> np.ndarray:
        distances = np.maximum(distances, 0) * rounding + 1e-300
        return np.divide(
            distances, 1 - distances, np.full(len(distances), np.inf), where=distances < 1
        )

    def attach_radius_scales(table: np.ndarray) -> TransformedRows:
        return TransformedRows(
            table, radius_scales=2 * np.abs(table, dtype=float).sum(axis=1) + 1e-300
        )

    lower_bound = NormBound(1, to_radius, transform=attach_radius_scales, radius_ratio=1.25)
    return Metric(_compute_braycurtis, None, lower_bound, relative_cost=2)


@inlined
def _compute_sum_of_magnitudes(a: Any, b: Any, _: Any, __: None) -> Any:
    return absolute(a) + absolute(b)


@inlined
def _compute_relative_difference(a: Any, b: Any, _: Any, __: None) -> Any:
    return select(a != b, absolute(a - b) / (absolute(a) + absolute(b)), 0.0)


@KernelFunction
def _compute_canberra(row: Row, query: Row, _: None) -> float:
    return sum_terms(_compute_relative_difference, row, query, None, None)


@KernelFunction
def _compute_braycurtis(row: Row, query: Row, _: None) -> float:
    difference = sum_terms(compute_absolute_difference, row, query, None, None)
    return (
        difference / sum_terms(_compute_sum_of_magnitudes, row, query, None, None)
        if difference
        else 0.0
    )
