"""Validation in which a fold lacks a class, or most rows are equal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import AutoKNNClassifier, KNeighborsClassifier, KNeighborsRegressor

X = np.random.default_rng(0).normal(size=(40, 2))
COSTS = np.array([[0, 1, 1], [1, 0, 1], [9, 1, 0]])


@pytest.mark.parametrize("model_class", [KNeighborsClassifier, AutoKNNClassifier])
def test_class_weight_may_name_an_absent_class(model_class):
    y = np.where(X[:, 0] > 0, "a", "b")
    with pytest.warns(UserWarning, match="rare"):
        model = model_class(class_weight={"rare": 10}).fit(X, y)
    assert_array_equal(model.predict(-X), model_class().fit(X, y).predict(-X))


@pytest.mark.parametrize(
    ("cost_matrix", "labels"),
    [
        (COSTS, [0, 2]),
        (COSTS, [1, 3]),
        ({("c", "a"): 9, ("b", "a"): 2}, ["a", "c"]),
        (pd.DataFrame(COSTS, list("abc"), list("abc")), ["a", "c"]),
    ],
)
def test_cost_matrix_may_include_an_absent_class(cost_matrix, labels):
    y = np.array(labels)[1 * (X[:, 0] > 0.5)]
    expected = KNeighborsClassifier(cost_matrix=[[0, 1], [9, 0]]).fit(X, y).predict(-X)
    assert_array_equal(
        KNeighborsClassifier(cost_matrix=cost_matrix).fit(X, y).predict(-X), expected
    )


@pytest.mark.parametrize("labels", [["a", "c"], [1, 2]])
def test_an_unlabelled_cost_matrix_is_refused_if_the_absent_class_is_unknown(labels):
    with pytest.raises(ValueError, match="by label"):
        KNeighborsClassifier(cost_matrix=COSTS).fit(X, labels * 20)


@pytest.mark.parametrize("weights", ["uniform", "distance", "gaussian"])
@pytest.mark.parametrize("average", ["mean", "median", None])
def test_leave_one_out_among_equal_rows_matches_a_filtered_search(average, weights):
    rng = np.random.default_rng(0)
    rows, y = rng.poisson(0.7, (150, 2)) + 1.0, rng.integers(3, size=(150, 2))
    model = KNeighborsRegressor(average=average) if average else KNeighborsClassifier()
    model.set_params(weights=weights, metric="cosine").fit(rows, y, rng.integers(1, 3, 150))
    expected = [model.predict(rows[[i]], row_filter=np.arange(150) != i)[0] for i in range(150)]
    assert_allclose(model.predict(None), expected, atol=1e-12)
