"""An index is immutable, and an update equals a new index of the same rows."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin.search import Index, Request
from tests.search.checks import assert_matches_matrix, compute_oracle_matrix
from tests.search.tables import create_filters, create_table


def to_dense(rows):
    return rows.toarray() if sp.issparse(rows) else rows


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_a_tree_of_random_updates_matches_the_oracle(convert, monkeypatch):
    monkeypatch.setattr("nearkin.search.index._SMALL_SEGMENT_SIZE", 20)
    rng = np.random.default_rng(0)
    rows, queries = create_table("ties", 1500, 12, 4)
    versions = [(Index(convert(rows)), rows)]
    for _ in range(60):
        index, rows = versions[rng.integers(max(0, len(versions) - 3), len(versions))]
        count = int(rng.choice([1, 2, 15, 100]))
        if rng.random() < 0.5:
            added = rng.integers(0, 3, (count, 4)).astype(float)
            given = sp.csr_matrix(added) if rng.random() < 0.3 else added.copy()
            versions.append((index.append_rows(given), np.vstack([rows, added])))
            given *= 0
        else:
            removed = -1 - rng.integers(0, rng.choice([30, len(rows)]), count)
            versions.append((index.remove_rows(removed), np.delete(rows, removed, axis=0)))
    for number, (index, rows) in enumerate(versions):
        assert np.array_equal(to_dense(index.rows), rows)
        taken = rng.integers(len(rows), size=9)
        assert np.array_equal(to_dense(index.take_rows(taken)), rows[taken])
        matrix = compute_oracle_matrix(rows, queries)
        assert np.array_equal(index.compute_distances(queries), matrix)
        filters = [(None, True), *create_filters(len(rows), len(queries))]
        row_filter, allowed = filters[number % len(filters)]
        for request in Request(3), Request(30, ties=True), Request(radius=1.0):
            assert_matches_matrix(
                index.search(queries, request, row_filter), matrix, request, allowed
            )


def test_a_small_update_shares_the_rows_and_their_codes():
    rows, queries = create_table("float32", 100_000, 64, 32)
    index = Index(rows, n_jobs=1, backend="flat-int8")
    index.append_rows(rows[:1]).remove_rows([0]).find_nearest(queries, 3)
    tracemalloc.start()
    for row in range(20):
        index = index.append_rows(queries[row : row + 1]).remove_rows([row])
        assert index.find_nearest(queries[row : row + 1], 1)[1].item() == len(rows) - 1
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 2


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", "gower"])
def test_an_index_may_be_empty(metric):
    rows, queries = create_table("float32", 30, 2, 3)
    empty = Index(np.empty((0, 3)), metric)
    assert empty.search(queries, Request(radius=1.0)).sizes.tolist() == [0, 0]
    with pytest.raises(ValueError, match="1 neighbours among 0 rows"):
        empty.find_nearest(queries, 1)
    full = empty.append_rows(rows)
    assert full.rows.dtype == np.float32
    assert np.array_equal(
        full.compute_distances(queries), Index(rows, metric).compute_distances(queries)
    )
    assert pickle.loads(pickle.dumps(full.remove_rows(np.arange(30)))).rows.shape == (0, 3)


def test_an_empty_index_takes_the_format_of_its_first_rows():
    assert Index(np.empty((0, 3))).append_rows(sp.eye_array(3)).is_sparse
    assert not Index(sp.csr_array((0, 3))).append_rows(np.eye(3)).is_sparse


def test_a_failed_update_changes_nothing():
    index = Index(np.eye(3))
    with pytest.raises(ValueError, match="NaN at row 1"):
        index.append_rows([[1, 1, 1], [1, np.nan, 1]])
    with pytest.raises(IndexError, match="no row 3"):
        index.remove_rows([0, 3])
    assert np.array_equal(index.rows, np.eye(3))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_a_copy_owns_its_rows_and_keeps_their_dtype(dtype, order):
    rows, weights = np.eye(3, dtype=dtype, order=order), np.ones(3)
    index = Index(rows, "euclidean", {"w": weights}, copy=True).append_rows(rows[:1])
    rows[:], weights[:] = 0, 0
    assert index.rows.dtype == index.take_rows(np.array([1])).dtype == dtype
    assert np.array_equal(index.rows, np.eye(3)[[0, 1, 2, 0]])
    assert index.given_params["w"].tolist() == [1, 1, 1]


def test_sparse_rows_are_copied_and_a_memory_map_is_borrowed(tmp_path):
    matrix = sp.eye_array(3, format="csr")
    index = Index(matrix, copy=True)
    matrix.data[:] = 0
    assert index.rows.sum() == 3
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(3, 3))
    assert np.shares_memory(Index(mapped, copy=True).rows, mapped)
