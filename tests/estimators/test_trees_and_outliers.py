import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

import nearkin

ROWS, QUERIES = np.split(np.random.default_rng(0).normal(size=(340, 3)), [300])


@pytest.mark.parametrize("name", ["KDTree", "BallTree"])
@pytest.mark.parametrize("options", [{}, {"p": 1}, {"metric": "chebyshev", "leaf_size": 2}])
def test_trees_answer_as_scikit_learns(name, options):
    tree, peer = (getattr(module, name)(ROWS, **options) for module in (nearkin, neighbors))
    tree = pickle.loads(pickle.dumps(tree))
    assert_allclose(tree.query(QUERIES, 4), peer.query(QUERIES, 4))
    assert_array_equal(tree.query(QUERIES, return_distance=False), peer.query(QUERIES)[1])
    for radius in 0.8, [0.8], np.linspace(0, 1, 40):
        actual, expected = (
            one.query_radius(QUERIES, radius, True, sort_results=True) for one in (tree, peer)
        )
        for lists, expected_lists in zip(actual, expected, strict=True):
            assert_allclose(np.concatenate(lists), np.concatenate(expected_lists))
        assert_array_equal(
            tree.query_radius(QUERIES, radius, count_only=True), list(map(len, expected[0]))
        )
        assert_array_equal(tree.query_radius(QUERIES, radius)[-1], expected[0][-1])


def test_a_tree_owns_its_rows_and_checks_its_arguments():
    rows = ROWS.copy()
    tree = nearkin.KDTree(rows)
    rows[:] = 0
    assert_array_equal(tree.data, ROWS)
    assert_array_equal(nearkin.NearestNeighbors().fit(tree)._fit_X, ROWS)
    assert tree.query(pd.DataFrame(ROWS[7:8], columns=list("abc")))[1] == 7
    with pytest.raises(ValueError, match="cannot both"):
        tree.query_radius(QUERIES, 1, return_distance=True, count_only=True)
    with pytest.raises(ValueError, match="n_neighbors = 301"):
        tree.query(QUERIES, 301)
    with pytest.raises(ValueError, match="2 features"):
        tree.query(QUERIES[:, :2])


@pytest.mark.parametrize("container", [np.asarray, np.float32, sp.csr_array])
@pytest.mark.parametrize("options", [{}, {"n_neighbors": 3, "contamination": 0.1, "p": 1}])
def test_outlier_factors_are_scikit_learns(container, options):
    rows, queries = container(ROWS), container(2 * QUERIES)
    models = [module.LocalOutlierFactor(**options) for module in (nearkin, neighbors)]
    assert_array_equal(*(model.fit_predict(rows) for model in models))
    assert not hasattr(models[0], "predict")
    actual, expected = (model.set_params(novelty=True).fit(rows) for model in models)
    assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_, rtol=1e-5)
    assert_allclose(
        actual.decision_function(queries), expected.decision_function(queries), atol=1e-5
    )
    assert actual.score_samples(queries).dtype == expected.score_samples(queries).dtype
    assert_array_equal(actual.predict(queries), expected.predict(queries))


def test_outlier_factors_follow_a_removal_and_warn_of_duplicates():
    model = nearkin.LocalOutlierFactor().fit(ROWS).remove(range(100))
    assert_array_equal(
        model.negative_outlier_factor_,
        nearkin.LocalOutlierFactor().fit(ROWS[100:]).negative_outlier_factor_,
    )
    with pytest.warns(UserWarning, match="duplicates"):
        model.fit(ROWS[[0] * 30 + list(range(40))])
