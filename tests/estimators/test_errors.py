"""Bad input gets an error that names the cause."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from nearkin import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestCentroid,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)

X, y = np.arange(12.0).reshape(6, 2), np.array([0, 0, 0, 1, 1, 1])
each_model = pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier,
        KNeighborsRegressor,
        RadiusNeighborsClassifier,
        RadiusNeighborsRegressor,
        NearestCentroid,
    ],
)
BAD_TABLES = [
    (np.where(X == 3, np.nan, X), "NaN"),
    (np.where(X == 3, np.inf, X), "infinity"),
    (X[:0], "0 sample"),
    (X[:, :0], "0 feature"),
    (X[:, 0], "2D array"),
    (X.astype(complex), "Complex"),
    (np.full((6, 2), "a"), "strings"),
]


@each_model
@pytest.mark.parametrize(("table", "message"), BAD_TABLES)
def test_bad_tables(model, table, message):
    with pytest.raises(ValueError, match=message):
        model().fit(table, y)
    with pytest.raises(ValueError, match=message):
        model().fit(X, y).predict(table)


@each_model
def test_mismatched_shapes(model):
    with pytest.raises(ValueError, match=r"3 features, but \w+ is expecting 2"):
        model().fit(X, y).predict(np.ones((1, 3)))
    with pytest.raises(ValueError, match=r"inconsistent numbers of samples: \[6, 5\]"):
        model().fit(X, y[1:])


@each_model
def test_a_failed_fit_leaves_the_model_as_it_was(model):
    fitted = model().fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        fitted.fit(np.full((6, 3), np.nan), y)
    assert fitted.n_features_in_ == 2
    np.testing.assert_array_equal(fitted.predict(X), model().fit(X, y).predict(X))
    with pytest.raises(NotFittedError):
        model().predict(X)


def test_more_neighbours_than_rows():
    with pytest.raises(ValueError, match="n_neighbors = 3, n_samples_fit = 2"):
        KNeighborsClassifier(3).fit(X[:2], y[:2]).predict(X)
    with pytest.raises(ValueError, match="n_neighbors < n_samples_fit"):
        NearestNeighbors(n_neighbors=6).fit(X).kneighbors()


@pytest.mark.parametrize("radius", [-1, np.nan, [1, 2]])
def test_bad_radii(radius):
    with pytest.raises(ValueError, match="radius"):
        NearestNeighbors().fit(X).radius_neighbors(X, radius)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (y + 0.5, "Unknown label type"),
        (np.where(y, np.nan, 0), "NaN"),
        (np.array([*"aabbb", None]), "row 5 holds None"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier().fit(X, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "inverse"}, "'weights' parameter"),
        ({"metric": "euclid"}, "euclid"),
        ({"class_weight": {"a": 2}}, "class_weight names 'a'"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"cost_matrix": np.ones((1, 1))}, "each of the 2 classes"),
        ({"cost_matrix": [[0, np.nan], [1, 0]]}, "finite"),
        ({"metric": "inner_product", "weights": "gaussian"}, "needs a distance"),
        ({"metric": "precomputed"}, "square"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(**options).fit(X, y)


@pytest.mark.parametrize("row_weight", [np.ones(5), -np.ones(6), np.full(6, np.nan)])
def test_bad_row_weights(row_weight):
    with pytest.raises(ValueError, match="row_weight"):
        KNeighborsRegressor().fit(X, y, row_weight)
