"""The table of named metrics, and the traits that other code asks for in place of a name."""

import difflib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import scipy.sparse as sp

from nearkin.search.arrays import check_min_magnitude
from nearkin.search.metrics import (
    angular,
    counts,
    covariance,
    dtw,
    haversine,
    minkowski,
    missing,
    ratios,
    terms,
)
from nearkin.search.metrics.base import Metric


class MetricTraits(NamedTuple):
    """How to create a metric, and what is true of it whatever its parameters are."""

    create: Callable[..., Metric]  # takes the rows, then the parameters by name
    supports_sparse: bool = True  # its terms are zero where both rows are
    allows_nan: bool = False
    is_nonnegative: bool = True  # and no row is nearer to a row than the row itself
    is_precomputed: bool = False  # a query holds its distance to each row
    is_series: bool = False  # a row is a time series, so tables may differ in width: see `dtw`
    norm_order: int | None = None  # 1 or 2, if it is that norm of the difference of two rows
    is_spherical: bool = False  # it is half the squared L2 distance between rows of unit length
    suits_scaled_features: bool = False  # it reads neither counts, bits nor coordinates
    supports_categories: bool = False  # it has the setting `categorical`
    takes_p: bool = False  # it has the setting `p`, the order of a norm
    may_underflow: bool = False  # it multiplies values without rescaling tiny ones
    check_values: Callable[[Any], None] | None = None  # raises for invalid rows or queries
    estimate_params: Callable[..., dict[str, Any]] | None = None  # those that were not given
    estimated_params: tuple[str, ...] = ()  # giving any of these makes the estimate unnecessary
    compute_terms: terms.Terms | None = None  # splits a distance by feature, for `explain`


def _check_precomputed(table: Any) -> None:
    smallest = (table.data if sp.issparse(table) else table).min(initial=0)
    if smallest < 0:
        raise ValueError(
            f"Negative values in data passed to precomputed distance matrix, such as {smallest:g}. "
            "Give distances, not similarities."
        )


def _create_callable(rows: Any, func: Any = None, **params: Any) -> Metric:
    if not callable(func):
        raise ValueError('The metric "pyfunc" needs a function as its setting "func".')
    return Metric(partial(func, **params))


METRICS = {
    "euclidean": MetricTraits(
        minkowski.create_euclidean,
        norm_order=2,
        suits_scaled_features=True,
        compute_terms=terms.build_power_terms(2),
    ),
    "sqeuclidean": MetricTraits(
        minkowski.create_sqeuclidean,
        suits_scaled_features=True,
        may_underflow=True,
        compute_terms=terms.build_power_terms(2),
    ),
    "manhattan": MetricTraits(
        minkowski.create_manhattan,
        norm_order=1,
        suits_scaled_features=True,
        compute_terms=terms.build_power_terms(1),
    ),
    "chebyshev": MetricTraits(
        minkowski.create_chebyshev,
        suits_scaled_features=True,
    ),
    "minkowski": MetricTraits(
        minkowski.create_minkowski,
        takes_p=True,
        suits_scaled_features=True,
        compute_terms=terms.compute_minkowski_terms,
    ),
    "seuclidean": MetricTraits(
        covariance.create_seuclidean,
        supports_sparse=False,
        may_underflow=True,
        estimate_params=covariance.estimate_variances,
        estimated_params=("V",),
        compute_terms=terms.compute_seuclidean_terms,
    ),
    "mahalanobis": MetricTraits(
        covariance.create_mahalanobis,
        supports_sparse=False,
        may_underflow=True,
        estimate_params=covariance.estimate_inverse_covariance,
        estimated_params=("VI", "V"),
    ),
    "inner_product": MetricTraits(
        angular.create_inner_product,
        is_nonnegative=False,
        may_underflow=True,
        compute_terms=terms.compute_inner_product_terms,
    ),
    "cosine": MetricTraits(
        angular.create_cosine,
        is_spherical=True,
        suits_scaled_features=True,
        compute_terms=terms.compute_cosine_terms,
    ),
    "correlation": MetricTraits(
        angular.create_correlation, suits_scaled_features=True, supports_sparse=False
    ),
    "haversine": MetricTraits(
        haversine.create_haversine,
        supports_sparse=False,
        may_underflow=True,
        check_values=haversine.check_coordinates,
    ),
    "canberra": MetricTraits(ratios.create_canberra, compute_terms=terms.compute_canberra_terms),
    "braycurtis": MetricTraits(ratios.create_braycurtis, compute_terms=terms.build_power_terms(1)),
    "nan_euclidean": MetricTraits(
        missing.create_nan_euclidean,
        suits_scaled_features=True,
        supports_sparse=False,
        allows_nan=True,
        may_underflow=True,
        compute_terms=terms.compute_nan_euclidean_terms,
    ),
    "gower": MetricTraits(
        missing.create_gower,
        supports_categories=True,
        supports_sparse=False,
        allows_nan=True,
        estimate_params=missing.estimate_ranges,
        estimated_params=("ranges",),
        compute_terms=terms.compute_gower_terms,
    ),
    "dtw": MetricTraits(
        dtw.create_dtw,
        supports_sparse=False,
        allows_nan=True,
        is_series=True,
        may_underflow=True,
        check_values=dtw.check_series_table,
    ),
    "hamming": MetricTraits(counts.create_hamming, compute_terms=terms.compute_hamming_terms),
    "yule": MetricTraits(counts.create_yule),
    # Coefficients of the columns that are (nonzero in both rows, nonzero in one, all columns).
    "jaccard": MetricTraits(counts.define_ratio((0, 1, 0), (1, 1, 0))),
    "dice": MetricTraits(counts.define_ratio((0, 1, 0), (2, 1, 0))),
    "matching": MetricTraits(counts.define_ratio((0, 1, 0), (0, 0, 1))),
    "kulsinski": MetricTraits(counts.define_ratio((-1, 1, 1), (0, 1, 1))),
    "rogerstanimoto": MetricTraits(counts.define_ratio((0, 2, 0), (0, 1, 1))),
    "russellrao": MetricTraits(counts.define_ratio((-1, 0, 1), (0, 0, 1))),
    "sokalsneath": MetricTraits(counts.define_ratio((0, 2, 0), (1, 2, 0))),
}
ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
    "sokalmichener": "rogerstanimoto",
}
# Every name of the L1 and L2 norms, with its order.
NORM_ORDERS = {
    name: order
    for name in (*METRICS, *ALIASES)
    if (order := METRICS[ALIASES.get(name, name)].norm_order)
}
_MINKOWSKI_NAMES = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_CALLABLE = MetricTraits(_create_callable)
_USER_SUPPLIED = {
    "pyfunc": _CALLABLE,
    "precomputed": MetricTraits(
        lambda rows, **_: Metric(None), is_precomputed=True, check_values=_check_precomputed
    ),
}


def get_metric_traits(metric: Any) -> MetricTraits:
    """Return the traits of a metric's name or function. An unknown value gets a function's."""
    if not isinstance(metric, str):
        return _CALLABLE
    return METRICS.get(ALIASES.get(metric, metric)) or _USER_SUPPLIED.get(metric, _CALLABLE)


def resolve_metric(metric: Any, p: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return scikit-learn's `effective_metric_` and `effective_metric_params_`.

    The arguments are an estimator's `metric`, `p` and `metric_params`, whose own "p" has priority.
    """
    if hasattr(metric, "pairwise"):
        return _unpack_distance_metric(metric)
    if metric != "minkowski":
        return metric, params
    params = dict(params)
    p, w = params.pop("p", p), params.pop("w", None)
    if p is None:
        raise ValueError("The Minkowski metric needs p, as a parameter or in metric_params.")
    if w is None and p in _MINKOWSKI_NAMES:
        return _MINKOWSKI_NAMES[p], params
    return metric, params | {"p": p, "w": w}


def _unpack_distance_metric(metric: Any) -> tuple[Any, dict[str, Any]]:
    """Return the name and settings of one of scikit-learn's `DistanceMetric` objects."""
    name = type(metric).__name__.partition("Distance")[0].lower()
    p, vector, matrix, *function = metric.__getstate__()
    if function:
        return function[0], function[1]
    settings: dict[str, dict[str, Any]] = {
        "minkowski": {"p": p, "w": vector if len(vector) else None},
        "seuclidean": {"V": vector},
        "mahalanobis": {"VI": matrix},
    }
    return name, settings.get(name, {})


def validate_metric(metric: Any, params: Mapping[str, Any]) -> MetricTraits:
    """Return a metric's traits, or raise ValueError for an unknown name or parameter."""
    traits = get_metric_traits(metric)
    if traits.is_precomputed:
        return traits
    if callable(metric) or metric == "pyfunc":
        # scikit-learn's imputer passes `missing_values` to a function that handles NaN.
        return traits._replace(allows_nan="missing_values" in params)
    if traits is _CALLABLE:
        names = sorted([*METRICS, "precomputed"])
        matches = difflib.get_close_matches(str(metric).lower(), names, 1)
        hint = f' Did you mean "{matches[0]}"?' if matches else ""
        raise ValueError(f"Unknown metric {metric!r}.{hint} Use a function, or {', '.join(names)}.")
    if given := [name for name, value in params.items() if value is not None]:
        known = list(inspect.signature(traits.create).parameters)[1:]
        if unknown := [name for name in given if name not in known]:
            raise ValueError(
                f'The metric "{metric}" has no setting {unknown[0]!r}. '
                f"It takes {', '.join(known) or 'none'}."
            )
    return traits


def depends_on_rows(traits: MetricTraits, params: Mapping[str, Any]) -> bool:
    """Whether a parameter is estimated from the rows, so that it changes when they do."""
    names = traits.estimated_params
    return bool(names) and all(params.get(name) is None for name in names)


def create_metric(
    metric: Any, params: Mapping[str, Any], rows: Any
) -> tuple[Metric, dict[str, Any]]:
    """Return the metric for these rows, and its parameters including the estimated ones."""
    traits = get_metric_traits(metric)
    if callable(metric):
        return Metric(partial(metric, **params)), dict(params)
    if sp.issparse(rows) and not traits.supports_sparse:
        raise ValueError(
            f"Metric '{metric}' not valid for sparse input. "
            "Convert the rows with .toarray(), or choose another metric."
        )
    if traits is not _CALLABLE:
        params = {name: value for name, value in params.items() if value is not None}
    if traits.may_underflow:
        check_min_magnitude(rows)
    estimated = traits.estimate_params(rows, **params) if traits.estimate_params else {}
    params = {**params, **estimated}
    return traits.create(rows, **params), params
