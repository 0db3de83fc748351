import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

from nearkin import KNeighborsClassifier, NeighborhoodComponentsAnalysis


def make_checkerboard(row_count):
    """Two of eight columns decide the class, and no linear boundary does."""
    X = np.random.default_rng(0).normal(size=(row_count, 8))
    return X * [1, 1, 3, 3, 3, 3, 3, 3], (X[:, 0] > 0) ^ (X[:, 1] > 0)


def test_few_rows_give_scikit_learns_map():
    X, y = make_checkerboard(100)
    expected = neighbors.NeighborhoodComponentsAnalysis().fit(X, y).components_
    assert_allclose(NeighborhoodComponentsAnalysis().fit(X, y).components_, expected)


@pytest.mark.parametrize(
    ("container", "options"),
    [(np.asarray, {}), (sp.csr_array, {"init": "random", "n_components": 4, "random_state": 0})],
)
def test_batches_find_the_columns_that_matter(container, options):
    X, y = make_checkerboard(1600)
    model = NeighborhoodComponentsAnalysis(max_iter=20, **options).fit(container(X[:800]), y[:800])
    before, after = (
        KNeighborsClassifier().fit(rows[:800], y[:800]).score(rows[800:], y[800:])
        for rows in (X, model.transform(X))
    )
    assert before < 0.7
    assert after > 0.9


def test_many_rows_need_little_memory_and_honor_the_parameters():
    X, y = make_checkerboard(20_000)
    calls = []
    model = NeighborhoodComponentsAnalysis(1, max_iter=2, callback=lambda *args: calls.append(args))
    model.fit(X[:600], y[:600])
    tracemalloc.start()
    first = model.fit(X, y).components_
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert [iteration for _, iteration in calls] == [1, 2, 1, 2]
    assert_array_equal(calls[-1][0], first[0])
    assert_array_equal(model.fit(X, y).components_, first)
    with pytest.raises(ValueError, match="n_components"):
        model.set_params(n_components=9).fit(X, y)
    assert model.components_.shape == (1, 8)
