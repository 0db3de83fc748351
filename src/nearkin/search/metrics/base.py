"""What a metric gives the search: its distance function, and lower bounds that permit pruning.

A lower bound is data. `quantizers/` has the codes for each type of bound.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

Weights = np.ndarray | None


class TransformedRows(NamedTuple):
    """Rows in the space where a norm bounds the distance: row i is values[i] * factors[i]."""

    values: np.ndarray
    factors: np.ndarray | None = None
    errors: Any = 0.0  # a scalar or one per row: how much the transform may add to a norm
    radius_scales: np.ndarray | None = None  # multiplies the radius, where the row is a query

    def apply_factors(self) -> np.ndarray:
        return self.values if self.factors is None else self.values * self.factors[:, None]


def pad_radius(distances: np.ndarray) -> np.ndarray:
    return distances + 1e-150  # allows for squares that underflow


def take_square_root(squares: np.ndarray) -> np.ndarray:
    return pad_radius(np.sqrt(np.maximum(squares, 0)))


class NormBound(NamedTuple):
    """norm(scales * (transform(x) - transform(q)), p) <= to_radius(distance) + errors.

    Quantizers allow for the relative rounding error of one sum over the columns.
    """

    p: float  # 1, 2 or infinity
    to_radius: Callable[[np.ndarray], np.ndarray] = pad_radius
    scales: np.ndarray | None = None
    transform: Callable[[np.ndarray], TransformedRows] = TransformedRows
    radius_ratio: float = 1.0  # an estimate of the usual radius divided by the norm


class MaskedMeanBound(NamedTuple):
    """The mean of |scales * (x - q)| ** p over the columns present in both <= to_radius(d) ** p.

    With p = 1 no term counts for more than 1, which makes it a bound for categorical columns too.
    """

    p: int
    to_radius: Callable[[np.ndarray], np.ndarray] = pad_radius
    scales: np.ndarray | None = None
    missing_value: float = np.nan


class CountRatioBound(NamedTuple):
    """The distance is (coefficients[0] @ counts) / (coefficients[1] @ counts).

    `counts` is the number of columns that are nonzero in both rows, that in exactly one, and 1.
    """

    coefficients: np.ndarray


class InnerProductBound(NamedTuple):
    """The distance is -q.x."""


class MismatchBound(NamedTuple):
    """The distance is the fraction of columns that differ."""


class CanberraBound(NamedTuple):
    """The distance is the sum of |q - x| / (|q| + |x|)."""


class SparseBound(NamedTuple):
    """How the distance follows from the columns that two sparse rows share: see backends/sparse."""

    form: Literal["l2", "l1", "inner_product", "cosine"]
    weights: Weights = None
    to_score: Callable[[float], float] = float  # from a distance


class Metric(NamedTuple):
    """A metric with its parameters. Without a lower bound, every distance is computed."""

    distance: Any  # a KernelFunction, a Python function, a `dtw.Warping`, or None if precomputed
    params: Any = None  # the last argument of `distance`
    lower_bound: Any = None  # for dense rows: one of the bounds above
    sparse_bound: SparseBound | None = None
    relative_cost: float = 1.0  # roughly the time of `distance` over that of the Euclidean one
    is_euclidean: bool = False  # `distance` is the L2 norm of the difference, with no weights
    vectorizes_over_rows: bool = False  # `distance` also takes a block of rows: see `reductions`
    # The metric's name, if dot products order the rows, as the GPU and the inverted file require.
    product_form: Literal["euclidean", "sqeuclidean", "cosine", "inner_product"] | None = None


def validate_array_param(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a float64 copy of a parameter that must hold finite numbers in this shape."""
    try:
        array = np.array(value, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"The metric's {name} must hold numbers: {error}") from None
    if array.shape != shape:
        raise ValueError(
            f"The metric's {name} must have shape {shape} for {shape[0]} columns, "
            f"not {array.shape}."
        )
    if not np.isfinite(array).all():
        raise ValueError(f"The metric's {name} contains NaN or infinity. Give finite numbers.")
    return array


def validate_column_param(name: str, value: Any, rows: Any) -> np.ndarray:
    """Return a parameter that has one number for each column, none of them negative."""
    array = validate_array_param(name, value, rows.shape[1:])
    if (array < 0).any():
        raise ValueError(
            f"The metric's {name} cannot contain negative values, "
            f"but has {array.min():g} for column {array.argmin()}."
        )
    return array


def validate_weights(w: Any, rows: Any) -> Weights:
    return None if w is None else validate_column_param("w", w, rows)
