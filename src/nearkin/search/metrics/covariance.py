"""Euclidean distance in units of the data's spread: standardized, and Mahalanobis."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nearkin.search.metrics.base import (
    Metric,
    NormBound,
    TransformedRows,
    validate_array_param,
    validate_column_param,
)
from nearkin.search.metrics.minkowski import create_euclidean
from nearkin.search.metrics.reductions import sum_terms
from nearkin.search.threads import split_range
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.operations import maximum

_MIN_VARIANCE = 1e-280  # the inverse of a smaller one could overflow
_MIN_RELATIVE_VARIANCE = (
    1e-12  # a direction with less than this fraction of the largest variance is rounding noise
)
_MAX_ESTIMATED_FEATURES = 10_000

Eigendecomposition = tuple[np.ndarray, np.ndarray, np.ndarray]


def create_seuclidean(rows: Any, V: Any) -> Metric:
    variances = validate_column_param("V", V, rows)
    if variances.min() < _MIN_VARIANCE:
        raise ValueError(
            f"The metric's V is zero for column {variances.argmin()}. Drop that column, "
            "or leave V out to have it estimated."
        )
    return create_euclidean(rows, 1 / variances)


def create_mahalanobis(rows: Any, VI: Any = None, V: Any = None) -> Metric:
    """`V` is only named here so that it is accepted: it has been inverted already."""
    inverse = validate_array_param("VI", VI, 2 * rows.shape[1:])
    if (inverse.diagonal() < 0).any():
        raise ValueError(_describe_indefinite("VI"))
    decomposition = _decompose_matrix(inverse)
    if _is_indefinite(decomposition):
        logging.getLogger("nearkin").warning(_describe_indefinite("VI"))
        return Metric(_compute_mahalanobis, (inverse, -np.inf))
    center = np.median(rows[:: 1 + len(rows) // 64].astype(float), axis=0)
    lower_bound = NormBound(
        2, transform=_create_whitening_transform(inverse, decomposition, center)
    )
    return Metric(_compute_mahalanobis, (inverse, 0.0), lower_bound, relative_cost=rows.shape[1])


def _create_whitening_transform(
    inverse: np.ndarray, decomposition: Eigendecomposition, center: np.ndarray
) -> Callable[[np.ndarray], TransformedRows]:
    """Return the map under which the distance is Euclidean.

    In units where the matrix S has a unit diagonal, let F F' be within e of S, counting the
    rounding of a computed distance too. For a difference z, |F'z|^2 <= distance^2 + e |z|^2. So
    |F'z| exceeds the distance by at most sqrt(e) times the two rows' lengths from the center.
    As much again covers the rounding of the map itself.
    """
    units, values, vectors = decomposition
    factor, matrix = vectors * np.sqrt(np.maximum(values, 0)), inverse / units / units[:, None]
    error = np.linalg.norm((matrix + matrix.T) / 2 - factor @ factor.T)
    error += (len(units) + 16) * 2.0**-50 * (np.linalg.norm(matrix) + len(units))

    def whiten_rows(table: np.ndarray) -> TransformedRows:
        offsets = (table - center) * units
        lengths = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
        return TransformedRows(offsets @ factor, None, 2 * math.sqrt(error) * lengths + 1e-80)

    return whiten_rows


def estimate_variances(rows: np.ndarray, V: Any = None) -> dict[str, Any]:
    """A constant column gets the variance 1. It adds the same to every row's distance."""
    if V is not None:
        return {}
    squares = sum(np.einsum("ij,ij->j", chunk, chunk) for chunk in _iterate_centered_chunks(rows))
    variances = squares / max(len(rows) - 1, 1)
    return {"V": np.where(variances < _MIN_VARIANCE, 1.0, variances)}


def estimate_inverse_covariance(rows: np.ndarray, VI: Any = None, V: Any = None) -> dict[str, Any]:
    """Invert the covariance. Directions in which the rows do not vary are left out."""
    if VI is not None:
        return {}
    if V is None and rows.shape[1] > _MAX_ESTIMATED_FEATURES:
        raise ValueError(
            f"Cannot estimate a covariance for {rows.shape[1]:,} columns; the limit is "
            f'{_MAX_ESTIMATED_FEATURES:,}. Reduce the columns, or use metric="seuclidean".'
        )
    if V is None:
        V = sum(chunk.T @ chunk for chunk in _iterate_centered_chunks(rows)) / max(len(rows) - 1, 1)
    units, values, vectors = decomposition = _decompose_matrix(
        validate_array_param("V", V, 2 * rows.shape[1:])
    )
    if _is_indefinite(decomposition):
        raise ValueError(_describe_indefinite("V"))
    kept = values > max(_MIN_RELATIVE_VARIANCE * values[-1], _MIN_RELATIVE_VARIANCE)
    factor = vectors[:, kept] / np.sqrt(values[kept]) / units[:, None]
    return {"VI": factor @ factor.T}


def _iterate_centered_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows minus their mean, in chunks. A constant column becomes exactly zero."""
    chunks, origin = split_range(len(rows), 256 + (1 << 16) // rows.shape[1]), rows[0].astype(float)
    mean = origin + sum((rows[chunk] - origin).sum(axis=0) for chunk in chunks) / len(rows)
    return (rows[chunk] - mean for chunk in chunks)


def _decompose_matrix(matrix: np.ndarray) -> Eigendecomposition:
    """Return the units that make the diagonal 1, and the eigenvalues and vectors in those units."""
    diagonal = np.abs(matrix.diagonal())
    units = np.sqrt(np.where(diagonal < _MIN_VARIANCE, 1.0, diagonal))
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 / units / units[:, None])
    return units, values, vectors


def _is_indefinite(decomposition: Eigendecomposition) -> bool:
    values = decomposition[1]
    return values[0] < -1e-4 * max(values[-1], 1)  # lenient enough for an inverse made in float32


def _describe_indefinite(name: str) -> str:
    return (
        f"The metric's {name} is not positive semi-definite, so some rows can have no distance. "
        "Leave it out to have it estimated from the rows."
    )


@inlined
def _compute_weighted_difference(a: Any, b: Any, weight: Any, _: None) -> Any:
    return weight * (a - b)


@KernelFunction
def _compute_mahalanobis(
    row: np.ndarray, query: np.ndarray, params: tuple[np.ndarray, float]
) -> float:
    inverse, min_square = params  # 0 undoes rounding; with -inf, a negative square gives NaN
    square = 0.0
    for column in range(len(query)):
        product = sum_terms(_compute_weighted_difference, row, query, inverse[column], None)
        square += (np.float64(row[column]) - query[column]) * product
    return math.sqrt(maximum(square, min_square))
