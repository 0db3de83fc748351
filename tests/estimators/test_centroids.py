import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import neighbors
from sklearn.metrics.pairwise import cosine_similarity, linear_kernel

from nearkin import NearestCentroid, load
from tests.io.saved_models import LABELS, ROWS, SAMPLE_DIRECTORY

rng = np.random.default_rng(0)
y = rng.choice(3, size=200, p=[0.6, 0.3, 0.1])
X = (rng.normal(size=(200, 4)) + y[:, None]) * [1, 5, 0.2, 2] * (rng.random((200, 4)) < 0.7)


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("shrink_threshold", [None, 1.5])
@pytest.mark.parametrize("priors", ["uniform", "empirical"])
def test_scikit_learns_answers(container, metric, shrink_threshold, priors):
    options = {"metric": metric, "shrink_threshold": shrink_threshold, "priors": priors}
    actual = NearestCentroid(**options).fit(container(X), y)
    expected = neighbors.NearestCentroid(**options).fit(X, y)
    for name in ("centroids_", "deviations_", "within_class_std_dev_", "class_prior_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name))
    assert np.array_equal(actual.predict(container(X)), expected.predict(X))
    if metric == "euclidean":
        assert np.array_equal(actual.predict_proba(container(X)).argmax(axis=1), actual.predict(X))
    if metric == "euclidean" and priors == "empirical":
        np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X))


def test_prediction_and_probability_come_from_the_same_distances():
    model = NearestCentroid().fit([(0, -50), (2, 50), (10, 50), (12, 150)], [0, 0, 1, 1])
    assert model.predict([(1, 70)]) == [1]
    assert model.predict_proba([(1, 70)])[0, 1] > 0.5


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
@pytest.mark.parametrize(
    ("metric", "similarity"), [("cosine", cosine_similarity), ("inner_product", linear_kernel)]
)
def test_the_most_similar_centroid_wins(container, metric, similarity):
    expected = similarity(X, [X[y == label].mean(axis=0) for label in range(3)])
    model = NearestCentroid(metric).fit(container(X), y)
    np.testing.assert_allclose(model.decision_function(container(X)), expected, atol=1e-12)
    assert np.array_equal(model.predict(container(X)), expected.argmax(axis=1))
    with pytest.raises(ValueError, match="priors"):
        model.set_params(priors="empirical").fit(X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_centroids_are_found_in_double_precision(dtype):
    rows = np.array([[2**24], [1], [1], [0], [0]], dtype)
    assert NearestCentroid().fit(rows, [0, 0, 0, 1, 1]).centroids_[0] == (2**24 + 2) / 3


def test_one_row_a_class_gives_no_nan():
    model = NearestCentroid(shrink_threshold=1).fit([(0, 7), (2, 7)], ["a", "b"])
    assert model.centroids_.tolist() == [[0, 7], [2, 7]]
    np.testing.assert_allclose(model.predict_proba([(1, 0)]), [[0.5, 0.5]])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_sparse_input_stays_sparse(metric):
    rows = sp.random_array((1000, 10_000), density=1e-4, format="csr", rng=0)
    labels = np.arange(1000) % 3
    model = NearestCentroid(metric).fit(rows, labels)
    model.predict(rows)  # compiling allocates too
    tracemalloc.start()
    model.fit(rows, labels).predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "params", [{}, {"metric": "cosine"}, {"shrink_threshold": 0.5, "priors": "empirical"}]
)
def test_partial_fit_equals_one_fit(container, params):
    order = np.argsort(-y, kind="stable")  # the first batches have one class
    model = NearestCentroid(**params).partial_fit(X[:0], [])
    for batch in np.array_split(order, 23):
        model.partial_fit(container(X[batch]), y[batch])
        assert set(model.predict(X)) <= set(y[order[: np.flatnonzero(order == batch[-1])[0] + 1]])
    expected = NearestCentroid(**params).fit(X, y)
    for name in "classes_", "class_prior_", "centroids_", "deviations_", "within_class_std_dev_":
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-12)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X))


def test_partial_fit_has_no_cancellation_on_large_values():
    model = NearestCentroid().fit(X[:100] + 1e9, y[:100]).partial_fit(X[100:] + 1e9, y[100:])
    expected = NearestCentroid().fit(X, y).within_class_std_dev_
    np.testing.assert_allclose(model.within_class_std_dev_, expected, rtol=1e-5)


def test_a_declared_class_with_no_rows_has_probability_zero():
    model = NearestCentroid().partial_fit([[5], [9]], ["b", "c"], classes=["a", "b", "c"])
    assert model.predict([[0]]).tolist() == ["b"]
    assert model.predict_proba([[7]]).tolist() == [[0, 0.5, 0.5]]


def test_partial_fit_needs_means_and_class_counts():
    assert not hasattr(NearestCentroid("manhattan"), "partial_fit")
    with pytest.raises(ValueError, match="Call fit again"):
        load(SAMPLE_DIRECTORY / "format-1" / "NearestCentroid.nearkin").partial_fit(ROWS, LABELS)
