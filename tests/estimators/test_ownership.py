"""A model owns its state: no later change to an object of the caller's alters it."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import metadata_routing

import nearkin

rng = np.random.default_rng(0)
X, QUERIES = rng.normal(size=(60, 3)), rng.normal(size=(20, 3))
y = (X[:, 0] > 0).astype(int)
FIXED = {"metric": "euclidean", "scale": "none", "weights": "uniform", "feature_weights": None}
MODELS = [
    nearkin.KNeighborsClassifier(),
    nearkin.KNeighborsRegressor(),
    nearkin.RadiusNeighborsClassifier(3),
    nearkin.RadiusNeighborsRegressor(3),
    nearkin.KNeighborsTransformer(),
    nearkin.RadiusNeighborsTransformer(),
    nearkin.NearestNeighbors(),
    nearkin.NearestCentroid(),
    nearkin.AutoKNNClassifier(3, **FIXED),
    nearkin.AutoKNNRegressor(3, **FIXED),
]


def query_model(model, queries=QUERIES):
    method = next(name for name in ("predict", "transform", "kneighbors") if hasattr(model, name))
    result = getattr(model, method)(queries)
    return result.toarray() if sp.issparse(result) else result


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("container", [np.array, sp.csr_array, pd.DataFrame])
def test_changing_the_training_data_does_not_change_the_model(model, container):
    rows, targets = container(X.copy()), y.copy()
    model = clone(model).fit(rows, targets)
    expected = query_model(model)
    if isinstance(rows, pd.DataFrame):
        rows.iloc[:, 0] = -X[:, 0]
    else:
        (rows.data if sp.issparse(rows) else rows[:, 0])[...] *= -1
    targets[:] = 1 - targets
    np.testing.assert_equal(query_model(model), expected)


def test_partial_fit_through_a_reused_buffer():
    buffer = np.array([[0.0], [1.0]])
    model = nearkin.KNeighborsClassifier(1).partial_fit(buffer, ["a", "a"])
    buffer += 100
    model.partial_fit(buffer, ["b", "b"])
    buffer[:] = -1
    assert model._fit_X.ravel().tolist() == [0, 1, 100, 101]


def test_shuffling_the_rows_after_self_tuning():
    rows, labels = make_blobs(600, n_features=2, centers=10, random_state=0)
    original = rows.copy()
    model = nearkin.AutoKNNClassifier().fit(rows, labels)
    accuracy = model.score(original, labels)
    np.random.default_rng(0).shuffle(rows)
    assert model.score(original, labels) == accuracy > 0.9
    assert model.training_rows([5])["x0"] == [original[5, 0]]


def test_changing_array_arguments_does_not_change_the_model():
    costs, variances, weights = 1 - np.eye(2), np.ones(3), np.ones(60)
    ids = np.arange(60) + 100
    model = nearkin.KNeighborsClassifier(
        metric="seuclidean", metric_params={"V": variances}, cost_matrix=costs
    ).fit(X, y, weights, row_ids=ids)
    expected = model.predict(QUERIES)
    costs[0, 1], variances[0], weights[y == 1], ids[:] = 100, 1e6, 0, 0
    np.testing.assert_equal(model.predict(QUERIES), expected)
    np.testing.assert_equal(
        model.partial_fit([[99, 0, 0]], [1], row_ids=[7]).predict(QUERIES), expected
    )
    assert model.row_ids_[0] == 100
    assert model.set_params(cost_matrix=[[0, 0], [1, 0]]).predict(QUERIES).sum() > expected.sum()


def test_copy_false_and_memory_maps_borrow_the_rows(tmp_path):
    assert not np.shares_memory(nearkin.NearestNeighbors().fit(X)._fit_X, X)
    assert np.shares_memory(nearkin.NearestNeighbors(copy=False).fit(X)._fit_X, X)
    auto = nearkin.AutoKNNClassifier(3, copy=False, **FIXED).fit(X, y)
    assert np.shares_memory(auto.estimator_._fit_X, X)
    np.save(tmp_path / "rows.npy", X)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert np.shares_memory(nearkin.NearestNeighbors().fit(mapped)._fit_X, mapped)
    in_memory = mapped.copy()  # of the same class, but with no file
    assert not np.shares_memory(nearkin.NearestNeighbors().fit(in_memory)._fit_X, in_memory)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize("model", [MODELS[0], MODELS[-1]], ids=["plain", "auto"])
def test_copies_of_a_model_are_updated_independently(model, duplicate):
    ids = np.array([f"row {n}" for n in range(60)])
    first = clone(model).fit(X[:40], y[:40], row_ids=ids[:40])
    first.partial_fit(X[40:42], y[40:42], row_ids=ids[40:42]).remove([0])
    second = duplicate(first)
    first.partial_fit(X[42:44], y[42:44], row_ids=ids[42:44])
    second.partial_fit(X[44:46], 1 - y[44:46], row_ids=ids[44:46]).remove(row_ids=["row 1"])
    for actual, rows in (first, np.r_[1:44]), (second, np.r_[2:42, 44:46]):
        expected = clone(model).fit(X[rows], np.where(rows < 44, y[rows], 1 - y[rows]))
        assert actual.row_ids_.tolist() == ids[rows].tolist()
        np.testing.assert_equal(actual.predict(X), expected.predict(X))


def test_best_params_refit_with_the_same_choices():
    rows, labels = make_blobs(200, n_features=3, cluster_std=3, random_state=0)
    model = nearkin.AutoKNNClassifier().fit(rows, labels)
    refitted = nearkin.AutoKNNClassifier(**model.best_params_).fit(rows, labels)
    assert refitted.choices_ == model.choices_
    np.testing.assert_equal(refitted.predict_proba(rows), model.predict_proba(rows))


@pytest.mark.skipif(not hasattr(metadata_routing, "AutoRequestMixin"), reason="scikit-learn 1.9")
@pytest.mark.parametrize(
    "model",
    [model for model in MODELS if hasattr(model, "score")]
    + [nearkin.TextClassifier(3, weights="uniform"), nearkin.PrototypeClassifier(4)],
    ids=lambda model: type(model).__name__,
)
def test_score_requests_sample_weight_by_default(model):
    is_text = isinstance(model, nearkin.TextClassifier)
    rows = [f"word{round(value)}" for value in X[:, 0]] if is_text else X
    weights = np.linspace(0, 1, 60)
    expected = clone(model).fit(rows, y).score(rows, 1 - y, weights)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(clone(model)).fit(rows, y)
        assert pipeline.score(rows, 1 - y, sample_weight=weights) == expected
        scores = cross_val_score(model, rows, y, cv=2, params={"sample_weight": weights})
        search = GridSearchCV(model, {}, cv=2).fit(rows, y, sample_weight=weights)
    assert search.best_score_ == pytest.approx(scores.mean())
