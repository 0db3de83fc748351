"""Sparse rows give the bits of their dense form, and stay sparse."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin.search import Index, Request, exclude_own_rows, runs

INDEXED = ["euclidean", "sqeuclidean", "manhattan", "cosine", "inner_product"]
FEATURE_COUNT = 203


def create_documents(count, seed, signed=False, feature_count=FEATURE_COUNT):
    """A few columns are common and most are rare. Some rows are empty, and some are copies."""
    rng = np.random.default_rng(seed)
    present = rng.random((count, feature_count)) < rng.permutation(
        1 / np.arange(1, feature_count + 1)
    )
    values = rng.random((count, feature_count)).round(2) - 0.5 * signed
    dense = np.where(present, values, 0)
    dense[::17], dense[1::19] = 0, dense[1]
    return dense


def assert_same(first, second, queries, request, exclude=None):
    found = first.search(queries, request, exclude)
    dense = queries.toarray() if sp.issparse(queries) else queries
    for ours, theirs in zip(found, second.search(dense, request, exclude), strict=True):
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-161, 1e-310, 1e140])
def test_the_inverted_index_changes_nothing(name, signed, scale):
    rows, queries = (
        create_documents(700, 0, signed) * scale,
        create_documents(60, 1, signed) * scale,
    )
    rows[2, 0] = max(scale, 1e-150)  # a table of only tiny values may be refused
    index = Index(sp.csr_array(rows), name, backend="sparse-inverted")
    dense = Index(rows, name, backend="brute")
    radius = dense.find_nearest(queries[2:3], 20)[0].max()
    for request in Request(1), Request(7, ties=True), Request(300), Request(radius=radius):
        assert_same(index, dense, sp.csr_array(queries), request)
    assert_same(index, dense, queries, Request(99, np.nextafter(1, 0), ties=True))
    assert_same(index, dense, rows[:40], Request(5), exclude_own_rows(np.arange(40)))


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "cosine"])
def test_weights(name):
    rows, params = (
        create_documents(300, 0, True),
        {"w": create_documents(3, 2)[2] * 50 + np.arange(FEATURE_COUNT) % 2},
    )
    index, dense = (
        Index(sp.csr_array(rows), name, params),
        Index(rows, name, params, backend="brute"),
    )
    assert_same(index, dense, create_documents(40, 1), Request(5, ties=True))


def test_cancellation():
    rows = 1.7e9 + np.arange(200.0)[:, None] * [1, 0.5]
    assert_same(Index(sp.csr_array(rows)), Index(rows), rows[::7] + 0.3, Request(2))


@pytest.mark.parametrize(
    ("name", "params"),
    [("minkowski", {"p": 2.5}), *[(n, {}) for n in ("chebyshev", "braycurtis", "jaccard")]],
)
def test_metrics_without_an_index(name, params):
    rows = create_documents(50, 0, True)
    index, dense = Index(sp.csr_array(rows), name, params), Index(rows, name, params)
    assert_same(index, dense, create_documents(9, 1, True), Request(50))


@pytest.mark.parametrize("name", INDEXED)
def test_the_index_measures_few_rows(name, monkeypatch):
    measured, select = [], runs.select_neighbors
    monkeypatch.setattr(
        runs,
        "select_neighbors",
        lambda offsets, *rest: measured.append(offsets[-1]) or select(offsets, *rest),
    )
    rows = sp.random_array((3000, 500), density=0.03, format="csr", rng=0)
    Index(rows, name).find_nearest(rows[:100], 5)
    assert 500 <= sum(measured) < 1000


def test_any_format_and_unsorted_entries():
    unsorted = sp.csr_matrix(([1, 2, 0, 5, 4], [2, 0, 1, 1, 1], [0, 3, 5, 5]), (3, 3))
    dense = Index(unsorted.toarray())
    for rows in (
        unsorted,
        unsorted.tocoo(),
        unsorted.copy().tolil(),
        unsorted.copy().astype(np.float32),
    ):
        assert_same(Index(rows), dense, unsorted, Request(3))
    assert unsorted.indices.tolist() == [2, 0, 1, 1, 1]


def test_no_stored_values():
    empty = sp.csr_array((4, 9))
    assert Index(empty, "cosine").find_nearest(np.ones((1, 9)), 2)[1].tolist() == [[0, 1]]
    assert not Index(empty).find_nearest(empty, 4)[0].any()


def test_sparse_queries_on_dense_rows(monkeypatch):
    monkeypatch.setattr("nearkin.search.index._MAX_DENSIFIED_VALUES", 7 * FEATURE_COUNT)
    rows = create_documents(50, 0)
    index = Index(rows)
    assert_same(index, index, sp.csr_array(rows), Request(3), exclude_own_rows(np.arange(50)))
    assert np.array_equal(
        index.compute_distances(sp.csr_array(rows)), index.compute_distances(rows)
    )


def test_appending_and_removing_rows():
    rows = create_documents(400, 0)
    index = Index(sp.csr_matrix(rows[:300]), "cosine")
    for start in range(300, 400, 10):
        more = rows[start : start + 10]
        index = index.append_rows(more if start % 20 else sp.csr_array(more))
        assert_same(index, Index(rows[: start + 10], "cosine"), rows[-9:], Request(4, ties=True))
    index = index.remove_rows(np.arange(100))
    assert np.array_equal(index.rows.toarray(), rows[100:])


def test_memory_does_not_grow_with_the_columns():
    narrow = sp.csr_array(create_documents(500, 0))
    wide = sp.csr_array((narrow.data, narrow.indices * 2**20, narrow.indptr), (500, 2**30))
    Index(narrow, "cosine").find_nearest(narrow, 3)
    tracemalloc.start()
    distances = Index(wide, "cosine").find_nearest(wide, 3)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    np.testing.assert_allclose(
        distances, Index(narrow, "cosine").find_nearest(narrow, 3)[0], atol=1e-15
    )


def test_a_dropped_index_is_freed_at_once():
    index = Index(sp.csr_array(create_documents(50, 0)), "cosine")
    index.find_nearest(index.rows, 1)
    gc.disable()
    watched = weakref.ref(index._segments[0].planner)
    del index
    is_collected = watched() is None
    gc.enable()
    assert is_collected
