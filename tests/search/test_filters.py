"""Every filter gives the oracle's neighbors among the rows that pass, on every back end."""

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin.search import (
    Index,
    Request,
    allow_earlier_rows,
    allow_rows,
    duplicates,
    exclude_own_group,
    exclude_own_rows,
    planner,
    require_values,
)
from tests import oracle
from tests.search.checks import assert_matches_matrix, compute_oracle_matrix, select_sorted
from tests.search.tables import create_filters, create_low_rank, create_table

BACKENDS = "kdtree", "partition", "pca", "flat-int8", "flat-int16", "flat-float32", "brute", None


def assert_filters_match(index, queries, matrix):
    radius = float(np.quantile(matrix, 0.02))
    for row_filter, allowed in create_filters(len(index), len(matrix)):
        for request in Request(4), Request(3, ties=True), Request(radius=radius):
            assert_matches_matrix(
                index.search(queries, request, row_filter), matrix, request, allowed
            )
        single = index.search(queries[:1], Request(4), row_filter.take_queries(slice(1)))
        assert_matches_matrix(single, matrix[:1], Request(4), allowed[:1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_applies_each_filter(backend, plan_steps):
    rows, queries = create_low_rank(1300, 40, 330 if backend == "pca" else 12)
    queries[:20] = rows[:20]
    assert_filters_match(
        Index(rows, backend=backend), queries, compute_oracle_matrix(rows, queries)
    )
    if backend:  # the filter was inside the scan, not left to the next back end
        first_passes = [step for step in plan_steps if step.reason == "chosen by the caller"]
        resolved_count = sum(step.resolved_count for step in first_passes)
        assert resolved_count > 0.95 * sum(step.query_count for step in first_passes) > 0


@pytest.mark.parametrize("backend", ["sparse-inverted", "sparse-brute"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows(backend, metric):
    values = sp.random_array((440, 60), density=0.05, format="csr", rng=0)
    rows, queries = values[:400], values[380:].toarray()
    matrix = compute_oracle_matrix(rows, queries, getattr(oracle, metric))
    assert_filters_match(Index(rows, metric, backend=backend), queries, matrix)


def test_a_callable_and_precomputed_distances():
    rows, queries = create_table("ties", 70, 9, 3)
    matrix = compute_oracle_matrix(rows, queries, oracle.manhattan)
    assert_filters_match(Index(rows, lambda a, b: abs(a - b).sum()), queries, matrix)
    assert_filters_match(Index(np.ones((70, 70)), "precomputed"), matrix, matrix)


def test_a_table_of_duplicates():
    rows, queries = create_table("duplicates", 2500, 70, 3)
    rows[::97] += np.arange(len(rows[::97]))[:, None]  # some rows have no copy
    assert_filters_match(Index(rows), queries, compute_oracle_matrix(rows, queries))


@pytest.mark.parametrize("kind", ["gaussian", "duplicates"])
@pytest.mark.parametrize("backend", ["flat-float32", "brute"])
@pytest.mark.parametrize("ties", [False, True])
def test_each_required_column_gets_its_own_nearest_rows(kind, backend, ties):
    rows, queries = create_table(kind, 2100, 80, 5)
    rng = np.random.default_rng(0)
    rows[rows[:, 0] > 0, 1] = np.nan  # missing in a whole region, so the first guess is too low
    rows[:, 2:][rng.random((len(rows), 3)) < [0.1, 0.6, 0.999]] = np.nan
    present, required = ~np.isnan(rows), rng.random(queries.shape) < 0.3
    request = Request(3, ties=ties)
    index = Index(rows, "nan_euclidean", backend=backend)
    neighbors = index.search(queries, request, require_values(present, required))
    for query, distances in enumerate(compute_oracle_matrix(rows, queries, oracle.nan_euclidean)):
        expected = set()
        for column in np.flatnonzero(required[query]):
            expected.update(select_sorted(np.where(present[:, column], distances, np.nan), request))
        actual = neighbors.take(np.array([query])).indices.tolist()
        assert actual == sorted(expected, key=lambda row: (distances[row], row))


def test_a_selective_filter_searches_only_its_rows(monkeypatch):
    rows, queries = create_table("float32", 40_000, 300, 24)
    index, mask = Index(rows), np.arange(len(rows)) % 5 == 0
    expected = Index(rows[mask]).find_nearest(queries, 3)
    searched, gather = [], planner.gather_rows
    monkeypatch.setattr(
        planner, "gather_rows", lambda *args: searched.append(len(args[1])) or gather(*args)
    )
    distances, indices = index.find_nearest(queries, 3, allow_rows(mask))
    assert np.array_equal(distances, expected[0])
    assert np.array_equal(indices, 5 * expected[1])
    index.find_nearest(queries[:1], 3, allow_rows([7, 70, 700, 7000]))
    assert searched == [8000, 4]


def test_changing_a_mask_in_place_changes_the_next_search():
    index, mask = Index(np.arange(100.0)[:, None]), np.arange(100) < 2
    assert index.find_nearest([[50]], 1, allow_rows(mask))[1].item() == 1
    mask[[1, 90]] = False, True
    assert index.find_nearest([[50]], 1, allow_rows(mask))[1].item() == 90


@pytest.mark.parametrize("kind", ["own rows", "many groups", "two groups", "earlier rows"])
def test_few_distinct_rows_need_work_linear_in_their_number(kind, monkeypatch):
    row_count = 60_000
    indices = np.arange(row_count)
    rows = (indices % 6)[:, None] * 1.0
    row_filter = {
        "own rows": exclude_own_rows(indices),
        "many groups": exclude_own_group(indices // 12, indices // 12),
        "two groups": exclude_own_group(indices // 30_000, indices // 30_000),
        "earlier rows": allow_earlier_rows(indices, indices + 18),
    }[kind]
    sizes, select = [], duplicates.select_neighbors
    monkeypatch.setattr(
        duplicates, "select_neighbors", lambda *args: sizes.append(args[0][-1]) or select(*args)
    )
    distances, actual = Index(rows).find_nearest(rows, 3, row_filter)
    assert not distances.any()
    assert actual[-1].tolist() == [5, 11, 17]
    assert 0 < sum(sizes) <= 3 * row_count


@pytest.mark.parametrize(
    ("row_filter", "cause"),
    [
        (allow_rows([True, False]), r"mask has shape \(2,\), not \(3,\)"),
        (allow_rows([0, 3]), "names row 3"),
        (allow_rows([-1]), "names row -1"),
        (exclude_own_rows([0, 1]), "query_keys has shape"),
        (exclude_own_group([0, 1], [0]), "row_keys has shape"),
        (require_values(np.ones((3, 2)), np.ones((1, 3))), "required has shape"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(row_filter, cause):
    with pytest.raises(ValueError, match=cause):
        Index(np.eye(3)).search([[0, 0, 0]], Request(1), row_filter)
