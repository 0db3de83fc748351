"""Functions, precomputed distances, settings that are estimated, and refusals."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from nearkin.search import Index, Request, exclude_own_rows

SQUARE = np.array([[0, 0], [2, 0], [0, 20], [2, 20]])


def test_a_function_need_not_be_a_metric():
    index = Index([[9], [10], [15], [19]], lambda a, b: (a - b) ** 2)
    assert [part.item() for part in index.find_nearest([[13]], 1)] == [4, 2]


def test_a_function_gets_its_settings_and_may_give_no_distance():
    def compute_first_difference(query, row, missing_values):
        return abs(query[0] - row[0])

    rows, params = [[np.nan], [4], [1]], {"missing_values": np.nan}
    for index in (
        Index(rows, compute_first_difference, params),
        Index(rows, "pyfunc", params | {"func": compute_first_difference}),
    ):
        assert index.search([[0]], Request(3)).indices.tolist() == [2, 1]


def test_a_function_gets_sparse_rows():
    index = Index(sp.eye_array(3), lambda a, b: -(a @ b.T).toarray())
    assert index.find_nearest([[0, 0, 2]], 1)[1].item() == 2


def test_precomputed():
    table = np.array([[0, 3, 1], [3, 0, 3], [1, 3, 0]])
    assert Index(table, "precomputed").find_nearest(table, 1, exclude_own_rows(np.arange(3)))[
        1
    ].tolist() == [
        [2],
        [0],
        [0],
    ]


def test_only_the_stored_values_of_a_sparse_graph_are_distances():
    graph = sp.csr_array(([5.0, 0, 2, 1], [1, 2, 0, 1], [0, 2, 3, 4]), (3, 3))
    index = Index(graph, "precomputed")
    assert index.find_nearest(graph, 1)[1].tolist() == [[2], [0], [1]]
    assert index.search(graph, Request(radius=1)).sizes.tolist() == [1, 0, 1]
    assert graph.data.tolist() == [5, 0, 2, 1]
    with pytest.raises(ValueError, match="some samples have only 1"):
        index.find_nearest(graph, 2)


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis", "gower"])
def test_settings_come_from_the_rows_and_follow_them(name):
    assert Index(SQUARE, name).find_nearest([[2, 9]], 1)[1].item() == 1
    rows = np.random.default_rng(0).standard_normal((100, 3)) * np.arange(1, 101)[:, None]
    index = pickle.loads(pickle.dumps(Index(rows[:95], name)))
    index = index.append_rows(rows[95:])
    assert np.array_equal(index.compute_distances(rows), Index(rows, name).compute_distances(rows))
    index = index.remove_rows(np.arange(50, 100))
    assert np.array_equal(
        index.compute_distances(rows), Index(rows[:50], name).compute_distances(rows)
    )
    assert np.array_equal(
        index.compute_distances(rows)[:, :5],
        Index(rows[:5], name, index.params).compute_distances(rows),
    )


def test_estimates_match_scipy_and_ignore_idle_columns():
    rows = np.random.default_rng(0).standard_normal((50, 3)) @ [[1, 2, 0], [0, 1, 0], [1, 0, 1e6]]
    variances, covariance = rows.var(axis=0, ddof=1), np.cov(rows.T)
    padded = np.column_stack([rows, np.full(50, 0.1), rows[:, 0] - rows[:, 1]])
    expected = cdist(rows, rows, "seuclidean", V=variances)
    np.testing.assert_allclose(
        Index(padded[:, :4], "seuclidean").compute_distances(padded[:, :4]), expected
    )
    expected = cdist(rows, rows, "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(Index(padded, "mahalanobis").compute_distances(padded), expected)
    given = Index(rows, "mahalanobis", {"V": covariance})
    np.testing.assert_allclose(given.compute_distances(rows), expected)


def test_an_indefinite_matrix_gives_a_notice_and_no_imaginary_distance(caplog):
    index = Index([[1, 1], [1, -1]], "mahalanobis", {"VI": [[1, 2], [2, 1]]})
    assert "positive semi-definite" in caplog.text
    assert index.search([[0, 0]], Request(2)).indices.tolist() == [0]


@pytest.mark.parametrize(
    ("rows", "metric", "params", "cause"),
    [
        (SQUARE, "cosin", {}, 'Did you mean "cosine"'),
        (SQUARE, "euclidean", {"q": 1}, "no setting 'q'. It takes w"),
        (SQUARE, "minkowski", {"p": 0}, "above 0"),
        (SQUARE, "minkowski", {"p": "3"}, "above 0"),
        (SQUARE, "minkowski", {"w": [1]}, "shape"),
        (SQUARE, "minkowski", {"w": [1, -1]}, "negative"),
        (SQUARE, "cosine", {"w": [1, np.nan]}, "NaN"),
        (SQUARE, "cosine", {"w": ["a", "b"]}, "must hold numbers"),
        (SQUARE, "hamming", {"w": [0, 0]}, "zero for every column"),
        (SQUARE, "seuclidean", {"V": [1, 0]}, "zero for column 1"),
        (SQUARE, "mahalanobis", {"V": [[1, 2], [2, 1]]}, "positive semi-definite"),
        (SQUARE, "gower", {"categorical": [True]}, "2 booleans"),
        (SQUARE, "pyfunc", {}, "needs a function"),
        (SQUARE, lambda a, b: a - b, {}, "one number"),
        ([[50, 11], [50, 16]], "haversine", {}, "latitude 50 at row 0"),
        ([[0, 0, 0]], "haversine", {}, "2 dimensions"),
        ([[0, -1], [1, 0]], "precomputed", {}, "Negative"),
        (sp.eye_array(2), "correlation", {}, "sparse input"),
        (sp.eye_array(2) * np.nan, "cosine", {}, "NaN at row 0, column 0"),
        ([[np.inf]], "nan_euclidean", {}, "infinity"),
    ],
)
def test_refusals(rows, metric, params, cause):
    with pytest.raises(ValueError, match=cause):
        Index(rows, metric, params).find_nearest(rows, 1)


def test_a_sparse_precomputed_pair_with_two_distances_is_refused():
    query = sp.csr_matrix(([0.5, 0.5, 0.7], [2, 2, 4], [0, 3]), shape=(1, 6))
    with pytest.raises(ValueError, match="two distances"):
        Index(np.ones((6, 6)), "precomputed").find_nearest(query, 3)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "minkowski"])
def test_values_whose_squares_underflow(convert, metric):
    rows = np.array([[0], [3e-170], [1e-169], [5], [6], [7], [8], [9]])
    for count in 3, 8:
        distances, indices = Index(convert(rows[:count]), metric).find_nearest([[9e-170]], 3)
        assert indices.tolist() == [[2, 1, 0]]
        np.testing.assert_allclose(distances, [[1e-170, 6e-170, 9e-170]], rtol=1e-14)


@pytest.mark.parametrize("metric", ["sqeuclidean", "nan_euclidean", "seuclidean", "inner_product"])
def test_a_metric_that_cannot_rescale_tiny_values_names_its_range(metric):
    with pytest.raises(ValueError, match=r"1e-169, but this metric needs a range from 1e-150"):
        Index([[0], [3e-170], [1e-169]], metric)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_that_float64_would_round_are_refused(dtype):
    rows = 17 * 10**17 + np.array([[0], [30], [100]], dtype)
    with pytest.raises(ValueError, match=r"1700000000000000030 at row 1, .* range of ±2\*\*53"):
        Index(rows)
    seconds = Index(17 * 10**17 + np.array([[0], [30], [100]], dtype) * 10**9)
    assert seconds.find_nearest(rows[:1] + 90 * 10**9, 1)[1].item() == 2
    with pytest.raises(ValueError, match="1700000000000000090 at row 0"):
        seconds.find_nearest(rows[:1] + 90, 1)
    assert len(Index(np.array([[2**53], [-(2**63)], [2**53 - 1], [-(2**53) - 2]]))) == 4
    with pytest.raises(ValueError, match="-9007199254740993"):
        Index(np.array([[-(2**53) - 1]]))


def test_reduce_may_return_arrays_tuples_neighbors_or_nothing():
    rows = np.arange(3000.0)[:, None]
    index, queries = Index(rows), np.r_[rows % 7, rows[::-1]]
    expected = queries[:, 0].astype(int)
    for count in 1, 3000, 6000:
        search = partial(index.search, queries[:count], Request(1), None)
        assert np.array_equal(search(lambda it: it.indices), expected[:count])
        assert np.array_equal(search(lambda it: (it.distances, it.indices))[1], expected[:count])
        assert np.array_equal(search(lambda it: it).indices, expected[:count])
        assert not search(lambda it, data: it.indices - data, expected[:count]).any()
        assert search(lambda it, data: None, expected[:count]) is None
