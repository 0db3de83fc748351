"""Each metric's distances, against SciPy, scikit-learn or the oracle."""

from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric, pairwise
from sklearn.neighbors import VALID_METRICS

from nearkin.search import Index, Request
from nearkin.search.metrics.registry import ALIASES, METRICS
from tests import oracle
from tests.search.checks import assert_matches_oracle

WIDTH = 19
WEIGHTS = np.random.default_rng(0).random(WIDTH) * (np.arange(WIDTH) != 3)


def make_tables(width=WIDTH, zeros=0.4):
    rng = np.random.default_rng(1)
    values = rng.standard_normal((70, width)).round(1) * (rng.random((70, width)) >= zeros)
    return values[:60], values[60:]


def test_every_name_of_scikit_learn_is_known():
    names = {name for names in VALID_METRICS.values() for name in names}
    assert names - {*METRICS, *ALIASES} == {"precomputed", "pyfunc"}


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *[(name, {}) for name in ("euclidean", "sqeuclidean", "cityblock", "chebyshev")],
        *[(name, {}) for name in ("cosine", "correlation", "canberra", "hamming")],
        *[(name, {"w": WEIGHTS}) for name in ("euclidean", "cityblock", "chebyshev")],
        *[(name, {"w": WEIGHTS}) for name in ("cosine", "hamming")],
        *[("minkowski", {"p": p}) for p in (0.3, 1, 1.5, 2, 3, 40, np.inf)],
        ("minkowski", {"p": 2.5, "w": WEIGHTS}),
        ("seuclidean", {"V": WEIGHTS + 1}),
        ("mahalanobis", {"VI": np.outer(WEIGHTS, WEIGHTS) + np.eye(WIDTH)}),
    ],
)
def test_against_scipy(name, params):
    rows, queries = make_tables()
    index = Index(rows, name, params)
    expected = cdist(queries, rows, name, **params)
    np.testing.assert_allclose(index.compute_distances(queries), expected, rtol=1e-13)
    assert not index.compute_distances(rows).diagonal().any()


@pytest.mark.parametrize(
    "name",
    "braycurtis jaccard dice rogerstanimoto russellrao sokalmichener "  # noqa: SIM905
    "sokalsneath infinity l1 l2".split(),
)
def test_against_scikit_learn(name):
    rows, queries = make_tables()
    expected = DistanceMetric.get_metric(name).pairwise(queries, rows)
    np.testing.assert_allclose(Index(rows, name).compute_distances(queries), expected, rtol=1e-14)


def test_the_metrics_that_scikit_learn_has_removed():
    rows, queries = make_tables()
    unequal = ((queries != 0)[:, None] != (rows != 0)).sum(axis=2)
    both = ((queries != 0)[:, None] & (rows != 0)).sum(axis=2)
    kulsinski = (unequal - both + WIDTH) / (unequal + WIDTH)
    for name, expected in ("matching", unequal / WIDTH), ("kulsinski", kulsinski):
        np.testing.assert_allclose(
            Index(rows, name).compute_distances(queries), expected, rtol=1e-14
        )


def test_yule():
    rows, queries = make_tables()
    expected = cdist(queries != 0, rows != 0, "yule")
    np.testing.assert_allclose(Index(rows, "yule").compute_distances(queries), expected, rtol=1e-14)


@pytest.mark.parametrize("name", ["jaccard", "dice", "sokalsneath", "yule", "braycurtis"])
def test_two_zero_rows_are_equal(name):
    assert Index(np.zeros((1, 3)), name).compute_distances(np.zeros((1, 3))) == 0


@pytest.mark.parametrize("name", ["cosine", "inner_product"])
def test_bits_of_products(name):
    rows, queries = make_tables()
    rows[5] = queries[2] = 0
    assert_matches_oracle(Index(rows, name), queries, Request(60), metric=getattr(oracle, name))


def test_haversine():
    rows, queries = (part * [0.4, 3] for part in make_tables(2))
    expected = pairwise.haversine_distances(queries, rows)
    np.testing.assert_allclose(
        Index(rows, "haversine").compute_distances(queries), expected, rtol=1e-13
    )
    poles = np.float32([[np.pi / 2, 0], [-np.pi / 2, 1]])
    assert Index(poles, "haversine").compute_distances(poles)[0].tolist() == pytest.approx(
        [0, np.pi]
    )


@pytest.mark.parametrize("width", [3, WIDTH])
def test_missing_values(width):
    rows, queries = (np.where(part == 0, np.nan, part) for part in make_tables(width))
    index = Index(rows, "nan_euclidean")
    assert_matches_oracle(index, queries, Request(60), metric=oracle.nan_euclidean)
    expected = pairwise.nan_euclidean_distances(queries, rows, squared=True)
    marked = Index(make_tables(width)[0], "nan_euclidean", {"missing_values": 0, "squared": True})
    np.testing.assert_allclose(
        marked.compute_distances(make_tables(width)[1]), expected, atol=1e-12
    )
    categorical = np.arange(width) % 3 == 1
    index = Index(rows, "gower", {"categorical": categorical})
    gower = partial(oracle.gower, categorical=categorical)
    assert_matches_oracle(index, queries, Request(60), metric=gower)


def test_a_row_with_no_shared_column_is_never_a_neighbour():
    index = Index([[0, np.nan], [5, 5]], "nan_euclidean")
    assert index.search([[np.nan, 4]], Request(2)).indices.tolist() == [1]
    with pytest.raises(ValueError, match="distance to only 1 rows"):
        index.find_nearest([[np.nan, 4]], 2)


def test_a_large_p_does_not_overflow():
    distances, rows = Index([[9e3, 0], [2e3, 0]], "minkowski", {"p": 100}).find_nearest([[0, 0]], 1)
    assert (distances.item(), rows.item()) == (2000, 1)


@pytest.mark.parametrize("name", ["cosine", "correlation"])
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-300, 2.0**490])
def test_angles_ignore_the_scale(name, scale):
    rows, queries = make_tables()
    index = Index(rows * scale, name)
    np.testing.assert_allclose(
        index.compute_distances(queries), cdist(queries, rows, name), rtol=1e-13
    )
    assert not index.compute_distances(rows * scale).diagonal().any()


def test_rows_with_no_direction_are_at_one():
    rows = np.array([[0, 0, 0], [0.1, 0.1, 0.1], [1, 2, 4]])
    assert Index(rows, "cosine").compute_distances(rows)[0].tolist() == [1, 1, 1]
    assert Index(rows, "correlation").compute_distances(rows)[1].tolist() == [1, 1, 1]
