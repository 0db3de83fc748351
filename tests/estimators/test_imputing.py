import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import impute

from nearkin import KNeighborsRegressor, KNNImputer

NAN = np.nan


def add_missing_values(rows, shares, seed=0):
    return np.where(np.random.default_rng(seed).random(rows.shape) < shares, NAN, rows)


def create_sparse_table():
    """Columns from nearly full to nearly empty, one empty in a whole region, and an empty row."""
    rows = np.random.default_rng(1).normal(size=(300, 5))
    rows[rows[:, 0] > 0.3, 1] = NAN
    rows[7] = NAN
    return add_missing_values(rows, [0.02, 0, 0.3, 0.9, 0.99])


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
@pytest.mark.parametrize("k", [1, 5, 400])
def test_scikit_learns_answers(weights, k):
    X = create_sparse_table()
    options = {"n_neighbors": k, "weights": weights, "add_indicator": True}
    ours, theirs = KNNImputer(**options), impute.KNNImputer(**options)
    np.testing.assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), atol=1e-6)
    assert np.array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert np.array_equal(ours.indicator_.features_, theirs.indicator_.features_)
    np.testing.assert_equal(X, create_sparse_table())


@pytest.mark.parametrize("share_ties", [True, False])
def test_each_missing_value_is_a_regression_on_its_donors_ties_included(share_ties):
    X = add_missing_values(np.random.default_rng(0).integers(3, size=(200, 6)), 0.2)
    filled = KNNImputer(share_ties=share_ties).fit_transform(X)
    for column, is_missing in enumerate(np.isnan(X).T):
        model = KNeighborsRegressor(metric="nan_euclidean", share_ties=share_ties)
        expected = model.fit(X[~is_missing], X[~is_missing, column]).predict(X[is_missing])
        assert np.array_equal(filled[is_missing, column], expected)


def test_row_order_does_not_matter():
    X = add_missing_values(np.random.default_rng(0).integers(3, size=(100, 4)), 0.2)
    imputer = KNNImputer()
    np.testing.assert_allclose(imputer.fit_transform(X), imputer.fit_transform(X[::-1])[::-1])


def test_large_single_precision_values_do_not_cancel():
    imputer = KNNImputer(n_neighbors=1).fit(np.float32([(1, 3e4), (2, 4e4), (5, 5e4)]))
    filled = imputer.transform(np.float32([(5, NAN)]))
    np.testing.assert_array_equal(filled, np.float32([(5, 5e4)]), strict=True)


@pytest.mark.parametrize(
    ("keep", "expected"), [(False, [[1], [2]]), (True, [[1, 0], [2, 8]])], ids=["drop", "keep"]
)
def test_an_empty_column_gets_a_warning(keep, expected):
    imputer = KNNImputer(keep_empty_features=keep).fit([(1, NAN), (3, NAN)])
    with pytest.warns(UserWarning, match=r"\['x1'\] had no values"):
        assert imputer.transform([(1, NAN), (NAN, 8)]).tolist() == expected
    assert len(imputer.get_feature_names_out()) == len(expected[0])


def test_another_missing_marker_reaches_a_metric_function():
    def compute_distance(a, b, missing_values):
        return abs(a - b)[(a != missing_values) & (b != missing_values)].sum()

    X = np.array([(0, 5), (9, 7), (8, -1)])
    for metric in ("nan_euclidean", compute_distance):
        imputer = KNNImputer(n_neighbors=1, missing_values=-1, metric=metric)
        assert imputer.fit_transform(X)[2, 1] == 7


def test_filling_in_place():
    X = np.array([(0, 5), (9, 7), (8, NAN)])
    imputer = KNNImputer(n_neighbors=2, copy=False)
    assert imputer.fit_transform(X) is X
    assert X[2, 1] == 6
    assert imputer.transform([(8, NAN)])[0, 1] == 6  # the filled row has not become a donor


MIXED = {"size": [1, 2, 3, 2.5, 50, None], "kind": ["a", "a", "c", None, "b", "b"]}


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(MIXED),
        pd.DataFrame(MIXED).convert_dtypes(),
        pd.DataFrame(MIXED).astype({"kind": "category"}),
        pl.DataFrame(MIXED, strict=False),
        np.array(list(MIXED.values()), object).T,
    ],
    ids=["pandas", "nullable", "category", "polars", "objects"],
)
def test_a_category_gets_the_most_common_value(table):
    filled = KNNImputer(n_neighbors=3, weights="distance").fit_transform(table)
    assert filled[:, 0].tolist() == [1, 2, 3, 2.5, 50, 50]
    assert KNNImputer(n_neighbors=3).fit(table[:5]).transform(table)[:, 1].tolist() == list(
        "aacabb"
    )


@pytest.mark.parametrize("declared", [[1], [-1], [False, True], ["x1"]])
def test_numbers_can_be_declared_categories(declared):
    X = np.array([(1, 10), (2, 10), (3, 30), (2.5, NAN)])
    filled = KNNImputer(n_neighbors=3, categorical_features=declared).fit_transform(X)
    np.testing.assert_array_equal(filled, np.nan_to_num(X, nan=10), strict=True)


MARKED = {"x": [1.0, 2.0, 9.0, 1.4], "size": ["10", "21", "90", "?"]}


@pytest.mark.parametrize(
    "table",
    [
        np.array([(1, 10), (2, 21), (9, 90), (1.4, "?")], object),
        np.array(list(MARKED.values())).T,
        pd.DataFrame(MARKED),
        pl.DataFrame(MARKED),
    ],
    ids=["objects", "strings", "pandas", "polars"],
)
def test_a_text_token_among_numbers_is_missing(table):
    imputer = KNNImputer(n_neighbors=2, missing_values="?")
    expected = np.array([(1, 10), (2, 21), (9, 90), (1.4, 15.5)])
    np.testing.assert_array_equal(imputer.fit_transform(table), expected, strict=True)


def test_a_text_token_beside_categories_and_typos():
    imputer = KNNImputer(n_neighbors=1, missing_values="?")
    imputer.fit(np.array([(1, "!"), (9, "b"), (5, "?")], object))
    queries = np.array([("?", "b"), (1.5, "?")], object)
    assert imputer.transform(queries).tolist() == [[9, "b"], [1.5, "!"]]
    coded = pd.DataFrame(MARKED).astype({"size": "category"})
    assert imputer.fit_transform(coded)[3].tolist() == [1.4, "10"]
    with pytest.raises(ValueError, match=r"mixes numbers and text.*4o"):
        imputer.fit(np.array([[1], ["?"], ["4o"]], object))


def test_an_unseen_category_is_kept_and_equally_far_from_all():
    imputer = KNNImputer(n_neighbors=1).fit(np.array([("a", 1), ("b", 2), ("c", 6)], object))
    assert imputer.transform(np.array([("z", None)], object)).tolist() == [["z", 3]]


def test_a_row_with_no_values_gets_each_columns_own():
    table = np.array([("b", 1), ("b", 2), ("a", 6), (None, None)], object)
    assert KNNImputer().fit_transform(table)[3].tolist() == ["b", 3]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (np.array([[1], [2], ["4o"]], object), {}, "mixes numbers and text.*4o"),
        (np.ones((2, 2)), {"categorical_features": ["age"]}, "'age', which is not a column"),
        (pd.DataFrame({"v": [[1, 2], [3, 4]]}), {}, '"v" holds vectors'),
    ],
)
def test_columns_that_cannot_be_read(table, options, message):
    with pytest.raises(ValueError, match=message):
        KNNImputer(**options).fit(table)


def test_twice_the_rows_take_at_most_twice_the_memory():
    def measure_peak_memory(n_rows):
        X = add_missing_values(np.random.default_rng(0).normal(size=(n_rows, 6)), 0.1)
        tracemalloc.start()
        KNNImputer(n_jobs=1).fit_transform(X)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    measure_peak_memory(60_000)  # compiling allocates too, as do the buffers that each thread keeps
    assert measure_peak_memory(60_000) <= 2 * measure_peak_memory(30_000)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_numbers_as_strings_get_a_mean(make_frame):
    frame = make_frame({"a": ["1.0", "2.0", None, "4.0", "5.5"], "b": [1, 2, 3, 4, 5]})
    expected = impute.KNNImputer(n_neighbors=2).fit_transform(frame.to_numpy().astype(float))
    assert expected[2, 0] == 3
    np.testing.assert_array_equal(KNNImputer(n_neighbors=2).fit_transform(frame), expected)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([timedelta(hours=hours) for hours in (1, 2, 6)], timedelta(hours=3)),
        ([datetime(2024, 1, day) for day in (1, 2, 6)], datetime(2024, 1, 3)),
        ([True, False, True], True),
    ],
)
def test_a_filled_value_has_the_type_of_its_column(make_frame, values, expected):
    frame = make_frame({"x": [1.0, 2.0, 3.0, 2.0], "v": [*values, None]})
    filled = KNNImputer(n_neighbors=3).fit_transform(frame)
    assert filled[:, 1].tolist() == [*values, expected]
    assert isinstance(filled[3, 1], type(expected))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_numbers_stay_numbers_in_an_output_frame(library):
    imputer = KNNImputer(n_neighbors=1).set_output(transform=library)
    filled = imputer.fit_transform(pd.DataFrame(MIXED))
    assert filled["size"].to_numpy().dtype == np.float64
    assert list(filled["kind"]) == ["a", "a", "c", "a", "b", "b"]
