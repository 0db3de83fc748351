"""Every quantizer gives the result of brute force to the bit, and resolves its own queries."""

import numpy as np
import pytest

from nearkin.search import Index, Request, get_metric_traits, runs
from nearkin.search.backends import BACKENDS
from nearkin.search.backends.base import Dataset
from nearkin.search.metrics.registry import create_metric
from tests.search.checks import assert_matches_matrix
from tests.search.tables import TABLE_GENERATORS, create_filters, create_table

ROWS, QUERIES = 1100, 45


def _draw_weights(rng, feature_count):
    return {"w": 10 ** rng.uniform(-1, 1, feature_count) * (np.arange(feature_count) != 1)}


def _add_missing_values(values, rng):
    return np.where(rng.random(values.shape) < 0.2, np.nan, values)


def _convert_to_booleans(values, rng):
    return (values > np.median(values)).astype(float)


def _convert_to_coordinates(values, rng):
    values = values[:, :2].astype(float)
    return np.column_stack([np.clip(values[:, 0], -np.pi / 2, np.pi / 2), values[:, 1]])


NORM = ("kdtree", "partition", "flat-int8", "flat-int16", "flat-float32")
# Each case: the metric, its back ends, its params from (rng, feature_count), a conversion.
CASES = {
    "weighted euclidean": ("euclidean", NORM, _draw_weights, None),
    "weighted manhattan": ("manhattan", NORM, _draw_weights, None),
    "sqeuclidean": ("sqeuclidean", NORM, None, None),
    "seuclidean": ("seuclidean", NORM, None, None),
    "mahalanobis": ("mahalanobis", NORM, None, None),
    "chebyshev": ("chebyshev", ("kdtree", "flat-float32"), None, None),
    "minkowski 0.8": ("minkowski", NORM, lambda *_: {"p": 0.8}, None),
    "minkowski 1.5": ("minkowski", NORM, lambda *_: {"p": 1.5}, None),
    "weighted minkowski 3": ("minkowski", NORM, lambda *it: _draw_weights(*it) | {"p": 3}, None),
    "minkowski 50": ("minkowski", ("kdtree", "flat-float32"), lambda *_: {"p": 50}, None),
    "cosine": ("cosine", NORM, None, None),
    "weighted cosine": ("cosine", NORM, _draw_weights, None),
    "correlation": ("correlation", NORM, None, None),
    "inner product": ("inner_product", ("flat-int8", "flat-float32"), None, None),
    "haversine": ("haversine", NORM, None, _convert_to_coordinates),
    "canberra": ("canberra", ("kdtree", "flat-float32"), None, None),
    "braycurtis": ("braycurtis", NORM, None, lambda values, _: np.abs(values)),
    "signed braycurtis": ("braycurtis", (), None, None),
    "hamming": ("hamming", ("flat-int8",), None, lambda values, _: values.round()),
    "real hamming": ("hamming", (), None, None),
    "binary hamming": ("hamming", ("flat-int8",), None, _convert_to_booleans),
    "jaccard": ("jaccard", ("flat-float32",), None, _convert_to_booleans),
    "kulsinski": ("kulsinski", ("flat-float32",), None, _convert_to_booleans),
    "nan_euclidean": ("nan_euclidean", ("flat-float32",), None, _add_missing_values),
    "missing value 0": (
        "nan_euclidean",
        (),
        lambda *_: {"missing_values": 0, "squared": True},
        None,
    ),
    "gower": ("gower", ("flat-float32",), None, _add_missing_values),
    "mixed gower": (
        "gower",
        (),
        lambda _, feature_count: {"categorical": np.arange(feature_count) % 2 == 0},
        None,
    ),
}
# The back ends for the cases above that have none: their bounds hold, but exclude few rows.
SLOW_CASES = {
    "signed braycurtis": ("kdtree", "flat-int8"),
    "real hamming": ("flat-int8",),
    "missing value 0": ("flat-float32",),
    "mixed gower": ("flat-float32",),
}


def create_case(case, kind, feature_count):
    name, _, settings, change = CASES[case]
    rng = np.random.default_rng(feature_count)
    values = np.vstack(create_table(kind, ROWS, QUERIES, feature_count)).astype(float)
    values = change(values, rng) if change else values
    params = settings(rng, values.shape[1]) if settings else {}
    return values[:ROWS], values[ROWS:], name, params


@pytest.mark.parametrize("case", CASES)
def test_quantizers_change_no_result(case):
    for number, kind in enumerate(TABLE_GENERATORS):
        rows, queries, name, params = create_case(case, kind, (2, 3, 9, 37)[number % 4])
        if kind == "tiny" and get_metric_traits(name).may_underflow:
            rows[8] = 1  # or else the rows would be refused
        rows[7] = queries[5] = 0
        brute = Index(rows, name, params, backend="brute")
        nearest = Request(5, ties=True)
        radius = np.median(brute.search(queries, Request(5)).distances)
        searches = (queries, nearest), (queries[:1], nearest), (queries, Request(radius=radius))
        expected = [brute.search(*search) for search in searches]
        backends = CASES[case][1] or SLOW_CASES[case]
        for backend in list_supported(backends, rows, name, params):
            index = Index(rows, name, params, backend=backend)
            for search, neighbors in zip(searches, expected, strict=True):
                for actual_array, array in zip(index.search(*search), neighbors, strict=True):
                    assert np.array_equal(actual_array, array), (kind, backend)


def list_supported(backends, rows, name, params):
    """The norm that bounds a Minkowski metric, and so its back ends, depends on the rows."""
    dataset = Dataset(rows, create_metric(name, params, rows)[0])
    return [it for it in backends if name != "minkowski" or BACKENDS[it].supports(dataset)]


@pytest.mark.parametrize(
    ("case", "backend"), [(case, backend) for case in CASES for backend in CASES[case][1]]
)
def test_the_first_pass_resolves_nearly_every_query(case, backend, plan_steps, monkeypatch):
    sizes, compute = [], runs.compute_candidate_distances
    monkeypatch.setattr(
        runs,
        "compute_candidate_distances",
        lambda *args: sizes.append(len(args[-1])) or compute(*args),
    )
    is_counting = CASES[case][0] in ("hamming", "jaccard", "kulsinski")
    rows, queries, name, params = create_case(case, "gaussian", 70 if is_counting else 5)
    index = Index(rows, name, params, backend=backend)
    index.find_nearest(queries, 3)
    assert plan_steps[0].resolved_count >= QUERIES * 4 // 5
    assert sum(sizes) < QUERIES * ROWS // 15

    # A filter keeps the parameters that were estimated from all the rows.
    matrix = index.compute_distances(queries)
    for row_filter, allowed in create_filters(ROWS, QUERIES)[::2]:
        assert_matches_matrix(
            index.search(queries, Request(3), row_filter), matrix, Request(3), allowed
        )
