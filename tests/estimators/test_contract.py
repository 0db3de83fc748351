"""scikit-learn's estimator contract."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier as Peer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import nearkin

MODELS = [
    nearkin.KNeighborsClassifier(),
    nearkin.KNeighborsRegressor(),
    nearkin.NearestNeighbors(),
    nearkin.RadiusNeighborsClassifier(),
    nearkin.RadiusNeighborsRegressor(),
    nearkin.KNeighborsTransformer(),
    nearkin.RadiusNeighborsTransformer(),
    nearkin.NearestCentroid(),
    nearkin.KNNImputer(),
    nearkin.LocalOutlierFactor(),
    nearkin.LocalOutlierFactor(novelty=True),
    nearkin.NeighborhoodComponentsAnalysis(),
]
# This check's rows lie far more than the default radius of 1 apart, so predict rightly refuses.
EXCEPTIONS = {nearkin.RadiusNeighborsClassifier: {"check_class_weight_classifiers"}}
each_model = pytest.mark.parametrize("model", MODELS, ids=repr)


@each_model
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(model):
    results = estimator_checks.check_estimator(model, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert set(failed) == EXCEPTIONS.get(type(model), set()), failed


def test_radius_class_weights_pass_their_check_once_the_radius_fits_its_data():
    model = nearkin.RadiusNeighborsClassifier(radius=100)
    estimator_checks.check_class_weight_classifiers(type(model).__name__, model)


@each_model
@pytest.mark.filterwarnings("ignore")
def test_column_names_are_checked(model):
    estimator_checks.check_dataframe_column_names_consistency(type(model).__name__, model)
    X, y = load_iris(return_X_y=True, as_frame=True)
    assert list(clone(model).fit(X, y).feature_names_in_) == list(X)


@each_model
def test_parameters_have_scikit_learns_defaults(model):
    from sklearn import impute, neighbors

    name = type(model).__name__
    expected = getattr(impute if name == "KNNImputer" else neighbors, name)().get_params()
    np.testing.assert_equal({name: type(model)().get_params()[name] for name in expected}, expected)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_give_the_answers_of_arrays(frame):
    X, y = load_iris(return_X_y=True)
    table = frame(dict(zip("abcd", X.T, strict=True)))
    labels = frame({"y": np.array(["x", "y", "z"])[y].tolist()})["y"]
    model = nearkin.KNeighborsClassifier().fit(table, labels)
    array_model = nearkin.KNeighborsClassifier().fit(X, y)
    assert np.array_equal(model.predict_proba(table), array_model.predict_proba(X))
    assert list(model.explain(table[:1])[0].feature_names) == list("abcd")
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table[list("dcba")])


def test_grid_search_in_worker_processes_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(90, 3)), rng.integers(3, size=90)
    grid = {
        "kneighborsclassifier__n_neighbors": [1, 7],
        "kneighborsclassifier__weights": ["uniform", "distance"],
    }
    actual, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3, n_jobs=jobs).fit(X, y)
        for model, jobs in [(nearkin.KNeighborsClassifier(), 2), (Peer(), 1)]
    )
    assert np.array_equal(*(search.cv_results_["mean_test_score"] for search in (actual, expected)))
    assert np.array_equal(pickle.loads(pickle.dumps(actual)).predict(X), expected.predict(X))


def test_bagging_resamples_rows_as_it_does_for_scikit_learn():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), rng.integers(3, size=60)
    actual, expected = (
        BaggingClassifier(model, 3, random_state=0).fit(X, y).predict_proba(X)
        for model in (nearkin.KNeighborsClassifier(), Peer())
    )
    np.testing.assert_allclose(actual, expected)
