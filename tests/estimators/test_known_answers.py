"""Textbook results, and inputs that other libraries get wrong or refuse."""

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale, scale

from nearkin import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    kneighbors_graph,
)

each_algorithm = pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])


def make_column(values, dtype=float):
    return np.array(values, dtype)[:, None]


def find_nearest(X, query, **options):
    distances, rows = NearestNeighbors(n_neighbors=1, **options).fit(X).kneighbors([query])
    return rows.item(), distances.item()


@pytest.fixture(scope="module")
def cork(data_file):
    table = pl.read_excel(data_file("CORK_STOPPERS.xls"), sheet_id=2).drop_nulls().to_numpy()
    return table[:, 2:], table[:, 1]


def test_four_points():
    model = KNeighborsClassifier(3).fit([(1, 1.1), (1, 1), (0, 0), (0, 0.1)], list("AABB"))
    assert model.predict([(0, 0)]) == ["B"]


def test_iris():
    iris = load_iris()
    X, X_test, y, y_test = train_test_split(iris.data, iris.target, random_state=0)
    model = KNeighborsClassifier(1).fit(X, y)
    assert (model.predict(X_test) == y_test).sum() == 37
    assert iris.target_names[model.predict([(5, 2.9, 1, 0.2)])] == ["setosa"]


def test_cork_on_its_training_rows(cork):
    X, y = cork[0][:, :2], cork[1]
    predicted = KNeighborsClassifier(11, tie_break="nearest").fit(X, y).predict(X)
    assert confusion_matrix(y, predicted).tolist() == [[47, 3, 0], [8, 41, 1], [0, 8, 42]]


def test_cork_leaving_one_out(cork):
    X, y = cork
    assert (KNeighborsClassifier(7).fit(scale(X), y).predict(None) == y).sum() == 136


def test_cork_holding_a_third_out(cork):
    X, y = cork[0][:, :2], cork[1]
    X, X_test, y, y_test = train_test_split(X, y, test_size=50, stratify=y, random_state=0)
    assert (KNeighborsClassifier(7).fit(X, y).predict(X_test) == y_test).sum() == 43


def test_dating(data_file):
    table = np.loadtxt(data_file("datingTestSet.txt"), str)
    X, y = minmax_scale(table[:, :3].astype(float)), table[:, 3]
    assert (KNeighborsClassifier(3).fit(X[100:], y[100:]).predict(X[:100]) != y[:100]).sum() == 5


@each_algorithm
def test_large_values_do_not_cancel(algorithm):
    assert find_nearest(1.7e9 + make_column([0, 3, 10]), [1.7e9 + 9], algorithm=algorithm) == (2, 1)
    X = make_column([20000, 20001, 20003], np.float32)
    assert find_nearest(X, X[2], algorithm=algorithm) == (2, 0)
    X = [(0.1, 0.1, 12.7), (50, 50, 50)]
    assert find_nearest(X, X[0], algorithm=algorithm) == (0, 0)


def test_a_large_power_does_not_overflow():
    assert find_nearest([(9000, 0), (2000, 0)], (0, 0), p=100) == (1, 2000)


@each_algorithm
def test_the_reported_distance_is_within_that_radius(algorithm):
    model = NearestNeighbors(n_neighbors=1, algorithm=algorithm).fit([(1, 1, 1)])
    radius = model.kneighbors([(0, 0, 0)])[0].item()
    assert model.radius_neighbors([(0, 0, 0)], radius)[1][0].tolist() == [0]
    assert RadiusNeighborsRegressor(radius).fit([(1, 1, 1)], [7]).predict([(0, 0, 0)]) == [7]


@pytest.mark.parametrize("X", [[-1, 1], [1, -1]])
def test_two_tied_rows_share_one_rank(X):
    assert KNeighborsClassifier(1).fit(make_column(X), [0, 1]).predict_proba([[0]]).tolist() == [
        [0.5, 0.5]
    ]
    assert KNeighborsRegressor(1).fit(make_column(X), [0, 1]).predict([[0]]) == [0.5]


@each_algorithm
def test_the_first_of_many_tied_rows_is_listed(algorithm):
    assert find_nearest(make_column([1, -1] * 30 + [1]), [0], algorithm=algorithm) == (0, 1)


def test_over_a_thousand_equal_rows():
    model = KNeighborsClassifier(3).fit(np.ones((1200, 1)), ["a"] * 500 + ["b"] * 700)
    assert model.predict([[1]]) == ["b"]
    np.testing.assert_allclose(model.predict_proba([[1]]), [[5 / 12, 7 / 12]])


@pytest.mark.parametrize("model", [KNeighborsClassifier(2), RadiusNeighborsClassifier(9)])
def test_the_tie_break_decides_a_split_vote(model):
    model.fit(make_column([1, 5]), ["b", "a"])
    assert model.predict([[0]]) == ["a"]
    assert model.set_params(tie_break="nearest").predict([[0]]) == ["b"]


def test_a_duplicate_does_not_displace_the_row_itself():
    X = make_column([1, 1, 5])
    assert kneighbors_graph(X, 1, include_self=True).diagonal().tolist() == [1, 1, 1]
    transformer = KNeighborsTransformer(n_neighbors=1, mode="connectivity")
    assert transformer.fit_transform(X).diagonal().tolist() == [1, 1, 1]


def test_a_row_is_left_out_by_its_index():
    model = KNeighborsClassifier(1).fit(make_column([1, 1, 5, 6]), [0, 1, 2, 2])
    assert model.kneighbors()[1].ravel().tolist() == [1, 0, 3, 2]
    assert model.predict(None).tolist() == [1, 0, 2, 2]


def test_an_exact_match_outvotes_very_close_rows():
    model = KNeighborsClassifier(3, weights="distance")
    assert model.fit(make_column([0, 1e-9, 2e-9, 5]), [1, 0, 0, 0]).predict([[0]]) == [1]


@pytest.mark.parametrize("average", ["mean", "median"])
def test_an_empty_radius_gives_nan_and_a_warning(average):
    model = RadiusNeighborsRegressor(1, average=average).fit(make_column([0, 2]), [1, 2])
    with pytest.warns(UserWarning, match="no neighbors"):
        np.testing.assert_equal(model.predict([[9], [0]]), [np.nan, 1])


@pytest.mark.parametrize("weights", ["uniform", "distance", np.ones_like])
def test_a_row_with_no_shared_column_has_no_vote(weights):
    model = KNeighborsRegressor(2, metric="nan_euclidean", weights=weights)
    assert model.fit([(0, np.nan), (5, 5)], [100, 1]).predict([(np.nan, 4)]) == [1]
    with pytest.raises(ValueError, match="shares a column"):
        model.predict([(np.nan, np.nan)])


def test_a_function_need_not_be_a_metric():
    options = {"metric": lambda a, b: ((a - b) ** 2).sum(), "leaf_size": 1}
    assert find_nearest(make_column([9, 10, 15, 19]), [13], **options) == (2, 4)


@pytest.mark.parametrize("metric", ["mahalanobis", "seuclidean"])
def test_a_missing_matrix_is_estimated(metric):
    assert find_nearest([(0, 0), (2, 0), (0, 20), (2, 20)], (2, 9), metric=metric)[0] == 1


def test_haversine_refuses_degrees():
    with pytest.raises(ValueError, match="latitude"):
        find_nearest([(50, 11), (50, 16)], (0.8, 0.2), metric="haversine")
