"""After `partial_fit` and `remove`, answers equal those of a fresh fit."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import nearkin

rng = np.random.default_rng(0)
X, QUERIES = rng.integers(5, size=(90, 3)).astype(float), rng.integers(5, size=(20, 3))
# Later batches bring classes that sort before, between and after the first ones.
y = np.concatenate([rng.choice([2, 6], 30), rng.choice([0, 2, 4], 30), rng.choice([6, 9], 30)])
ROW_WEIGHT = np.concatenate([np.ones(30), rng.uniform(0.5, 2, 30), np.ones(30)])
MODELS = [
    nearkin.KNeighborsClassifier(),
    nearkin.KNeighborsClassifier(weights="gaussian", class_weight="balanced"),
    nearkin.KNeighborsRegressor(metric="manhattan"),
    nearkin.KNeighborsRegressor(metric="seuclidean"),
    nearkin.RadiusNeighborsClassifier(1, outlier_label="most_frequent"),
    nearkin.RadiusNeighborsRegressor(3),
]


def assert_equals_fresh_fit(model, rows, targets):
    fresh = clone(model).fit(X[rows], targets[rows], ROW_WEIGHT[rows])
    assert model.n_samples_fit_ == fresh.n_samples_fit_
    np.testing.assert_equal(model.predict(QUERIES), fresh.predict(QUERIES))
    if hasattr(model, "classes_"):
        np.testing.assert_equal(model.classes_, fresh.classes_)
        np.testing.assert_equal(model.predict_proba(QUERIES), fresh.predict_proba(QUERIES))


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("targets", [y, np.column_stack([y, y % 4])], ids=["one", "two outputs"])
def test_adding_and_removing(model, targets):
    model = clone(model)
    for start in (0, 30, 60):
        batch = slice(start, start + 30)
        weights = ROW_WEIGHT[batch] if start == 30 else None
        model.partial_fit(X[batch], targets[batch], row_weight=weights)
        assert_equals_fresh_fit(model, slice(batch.stop), targets)
    removed = np.flatnonzero(y == 4)
    assert_equals_fresh_fit(model.remove(removed), y != 4, targets)
    model.partial_fit(X[removed], targets[removed], row_weight=ROW_WEIGHT[removed])
    assert_equals_fresh_fit(model, np.r_[np.flatnonzero(y != 4), removed], targets)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_rows_are_renumbered(container):
    model = nearkin.NearestNeighbors()
    for row in range(20):
        model.partial_fit(container(X[row : row + 1]))
    model.remove([3, 3, -1]).remove(np.arange(18) < 2).remove([])
    fresh = nearkin.NearestNeighbors().fit(container(np.delete(X[:20], [0, 1, 3, 19], axis=0)))
    np.testing.assert_equal(model.kneighbors(), fresh.kneighbors())


def test_declared_classes_keep_their_columns():
    model = nearkin.KNeighborsClassifier(1, class_weight="balanced")
    model.partial_fit([[0]], ["b"], classes=["c", "b"]).partial_fit([[1], [2]], ["c", "longer"])
    assert model.classes_.tolist() == ["b", "c", "longer"]
    assert model.remove([1, 2]).classes_.tolist() == ["b", "c"]
    assert model.predict_proba([[1]]).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        ([[np.nan, 0, 0]], [1], "NaN"),
        ([[0, 0]], [2], "2 features"),
        ([[0, 0, 0]], ["a"], "text and numbers"),
        ([[0, 0, 0]], [[2, 2]], "1 output"),
    ],
)
def test_a_refused_batch_changes_nothing(rows, labels, message):
    model = nearkin.KNeighborsClassifier().fit(X[:30], y[:30])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(rows, labels, row_weight=[3])
    assert_equals_fresh_fit(model, slice(30), y)


@pytest.mark.parametrize(
    ("indices", "message"),
    [([30], "no row 30"), ([0.5], "row indices"), ([True], "mask")],
)
def test_a_refused_removal_changes_nothing(indices, message):
    model = nearkin.KNeighborsClassifier().fit(X[:30], y[:30])
    with pytest.raises(ValueError, match=message):
        model.remove(indices)
    assert_equals_fresh_fit(model, slice(30), y)


def test_a_precomputed_matrix_cannot_change():
    model = nearkin.NearestNeighbors(metric="precomputed").fit(1 - np.eye(3))
    with pytest.raises(ValueError, match="precomputed"):
        model.partial_fit(np.ones((1, 3)))
    with pytest.raises(ValueError, match="precomputed"):
        model.remove([0])
