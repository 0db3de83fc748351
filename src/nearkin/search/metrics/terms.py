"""Each feature's term in a distance, for explanations, where a metric is a sum over features.

A `Terms` function takes two float64 tables of paired rows, both dense or both sparse arrays, and
the metric's parameters. It returns the terms of the sum, up to a factor per pair.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

Terms = Callable[[Any, Any, Mapping[str, Any]], Any]


def build_power_terms(p: float) -> Terms:
    return partial(_compute_power_terms, p)


def _compute_power_terms(p: float, queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    # Dividing by the total first keeps a large power from overflowing.
    return normalize_rows(abs(queries - rows)) ** p * np.asarray(params.get("w", 1.0))


def compute_minkowski_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    p = params.get("p", 2)
    return _compute_power_terms(p, queries, rows, params) if np.isfinite(p) else None


def compute_nan_euclidean_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    missing = params.get("missing_values", np.nan)
    return np.nan_to_num(queries - rows) ** 2 * ((queries != missing) & (rows != missing))


def compute_hamming_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    return (queries != rows) * np.asarray(params.get("w", 1.0))


def compute_cosine_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    # 1 - cos is half the squared distance between the two rows at unit length.
    w = np.asarray(params.get("w", 1.0))
    queries, rows = (
        _divide_rows(part, np.sqrt((part**2 * w).sum(axis=1))) for part in (queries, rows)
    )
    return (queries - rows) ** 2 * w


def compute_seuclidean_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    return (queries - rows) ** 2 * _invert_nonzero(np.asarray(params["V"], np.float64))


def compute_canberra_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    return abs(queries - rows) * _invert_nonzero(abs(queries) + abs(rows))


def compute_gower_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    differences = np.nan_to_num(abs(queries - rows))
    scales = _invert_nonzero(np.asarray(params["ranges"], np.float64))
    if np.size(params.get("categorical", ())):
        scales[np.asarray(params["categorical"])] = 0
    return np.where(scales == 0, differences > 0, differences * scales)


def compute_inner_product_terms(queries: Any, rows: Any, params: Mapping[str, Any]) -> Any:
    return queries * rows


def normalize_rows(terms: Any) -> Any:
    return _divide_rows(terms, terms.sum(axis=1))


def _divide_rows(table: Any, totals: np.ndarray) -> Any:
    quotient = table / np.where(totals == 0, 1, totals)[:, None]
    return quotient.tocsr() if sp.issparse(quotient) else quotient


def _invert_nonzero(values: Any) -> Any:
    """Return 1 / values, and 0 where a value is 0."""
    if sp.issparse(values):
        return values.power(-1)
    return np.divide(1, values, out=np.zeros(values.shape), where=values != 0)
