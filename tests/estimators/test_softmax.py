import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsRegressor

rng = np.random.default_rng(0)
X, y, queries = rng.normal(size=(40, 3)), rng.integers(3, size=40), rng.normal(size=(9, 3))


@pytest.mark.parametrize("temperature", [0.05, 1, 30])
def test_votes_are_the_softmax_of_the_negated_distances(temperature):
    expected = softmax(-cdist(queries, X) / temperature, axis=1)
    settings = {"weights": "softmax", "temperature": temperature}
    classifier = KNeighborsClassifier(len(X), **settings).fit(X, y)
    np.testing.assert_allclose(classifier.predict_proba(queries), expected @ np.eye(3)[y])
    for model in KNeighborsRegressor(len(X), **settings), RadiusNeighborsRegressor(99, **settings):
        np.testing.assert_allclose(model.fit(X, y).predict(queries), expected @ y)


def test_inner_products_vote_by_softmax():
    model = KNeighborsRegressor(len(X), weights="softmax", metric="inner_product").fit(X, y)
    np.testing.assert_allclose(model.predict(queries), softmax(queries @ X.T, axis=1) @ y)


def test_distant_queries_do_not_underflow():
    model = KNeighborsRegressor(2, weights="softmax", temperature=1e-3).fit([[0], [1]], [5, 7])
    assert model.predict([[1e6]]).tolist() == [7]


@pytest.mark.parametrize("temperature", [0, -1, np.nan, "hot"])
def test_temperature_must_be_positive(temperature):
    with pytest.raises(ValueError, match="temperature"):
        KNeighborsClassifier(weights="softmax", temperature=temperature).fit(X, y)


def test_temperature_is_saved(tmp_path):
    model = KNeighborsClassifier(weights="softmax", temperature=0.2).fit(X, y)
    nearkin.save(model, tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))
