"""Unsupervised scalings of numeric columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils.sparsefuncs import mean_variance_axis, min_max_axis

_RANK_KNOT_COUNT = 128
_BLOCK_SIZE = 200_000  # copies of this size stay in the cache
_SCORE_LIMITS = np.array([-4.0, 4.0])


class Scaling(NamedTuple):
    """Maps a column to (value - offset) / scale, or along its curve of (values, ranks) if any."""

    offsets: np.ndarray
    scales: np.ndarray
    curves: tuple[np.ndarray, ...] = ()

    def apply(self, values: Any) -> Any:
        """Scale (rows, columns) values. NaN and the zeros of a sparse matrix are preserved."""
        if sp.issparse(values):
            return self._apply_sparse(values)
        if self.curves:
            pairs = zip(values.T, self.curves, strict=True)
            return np.array([np.interp(column, *curve) for column, curve in pairs]).T
        if not self.offsets.any() and (self.scales == 1).all():
            return values
        scaled = np.subtract(values, self.offsets, order="C")  # as a search takes its rows
        scaled /= self.scales
        return scaled

    def invert(self, scaled: np.ndarray) -> np.ndarray:
        """Return the values that dense (rows, columns) were scaled from."""
        if not self.curves:
            return scaled * self.scales + self.offsets
        pairs = zip(scaled.T, self.curves, strict=True)
        return np.array([np.interp(column, *curve[::-1]) for column, curve in pairs]).T

    def select(self, columns: np.ndarray) -> "Scaling":
        curves = tuple(self.curves[column] for column in columns) if self.curves else ()
        return Scaling(self.offsets[columns], self.scales[columns], curves)

    def _apply_sparse(self, values: Any) -> Any:
        if not self.curves:
            scaled = values.astype(np.float64)
            scaled.data /= self.scales[scaled.indices]
            return scaled
        scaled = values.tocsc().astype(np.float64)
        columns = np.split(scaled.data, scaled.indptr[1:-1])
        for column, curve in zip(columns, self.curves, strict=True):
            column[:] = np.interp(column, *curve) - np.interp(0, *curve)
        return scaled.tocsr()


def _fit_identity(values: Any) -> Scaling:
    return Scaling(np.zeros(values.shape[1]), np.ones(values.shape[1]))


def _fit_standard(values: Any) -> Scaling:
    low, high = _compute_range(values)
    # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
    units = np.ldexp(0.5, np.frexp(np.maximum(-low, high))[1])
    if sp.issparse(values):
        means, variances = mean_variance_axis(Scaling(0 * units, units).apply(values), axis=0)
    else:
        blocks = np.array_split(values, min(len(values), 1 + values.size // _BLOCK_SIZE))
        means = sum((block / units).sum(axis=0) for block in blocks) / len(values)
        squares = (np.square(block / units - means).sum(axis=0) for block in blocks)
        variances = sum(squares) / len(values)
    # Rounding leaves a constant column a tiny variance, which must not be scaled to 1.
    return Scaling(means * units, np.where(high > low, np.sqrt(variances) * units, 1))


def _fit_minmax(values: Any) -> Scaling:
    low, high = _compute_range(values)
    return Scaling(low, np.where(high > low, high - low, 1))


def _fit_rank(values: Any) -> Scaling:
    columns = (row.toarray()[0] for row in values.T.tocsr()) if sp.issparse(values) else values.T
    indices = np.linspace(0, values.shape[0] - 1, _RANK_KNOT_COUNT).round().astype(int)
    curves = tuple(_compute_rank_curve(column, indices) for column in columns)
    return _fit_identity(values)._replace(curves=curves)


def _fit_blend(values: Any) -> Scaling:
    """Average the standard score, clipped at 4, and the rank: tails shrink, but spacing remains."""
    standard, ranks = _fit_standard(values), _fit_rank(values)
    curves = []
    for offset, scale, curve in zip(standard.offsets, standard.scales, ranks.curves, strict=True):
        limits = np.clip(offset + _SCORE_LIMITS * scale, curve[0, 0], curve[0, -1])
        knots = np.union1d(curve[0], limits)
        scores = np.clip((knots - offset) / scale, *_SCORE_LIMITS)
        curves.append(np.array([knots, (scores + (np.interp(knots, *curve) - 0.5) * 12**0.5) / 2]))
    return ranks._replace(curves=tuple(curves))


def _compute_rank_curve(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return some quantiles above their ranks from 0 to 1. Equal values share the middle rank."""
    ordered = np.sort(column)
    knots = np.unique(ordered[indices])
    first, beyond = np.searchsorted(ordered, knots), np.searchsorted(ordered, knots, "right")
    return np.array([knots, (first + beyond) / (2 * len(ordered))])


def _compute_range(values: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = min_max_axis(values, 0) if sp.issparse(values) else (values.min(0), values.max(0))
    return low.astype(np.float64), high.astype(np.float64)


SCALES: dict[str, Callable[[Any], Scaling]] = {
    "none": _fit_identity,
    "standard": _fit_standard,
    "minmax": _fit_minmax,
    "rank": _fit_rank,
    "blend": _fit_blend,
}
