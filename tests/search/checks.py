import numpy as np
import scipy.sparse as sp

from nearkin.search import exclude_own_rows
from tests import oracle


def assert_matches_oracle(index, queries, request, exclude=None, metric=oracle.euclidean, every=1):
    """The same rows in the same order, at distances with the same bits."""
    row_filter = None if exclude is None else exclude_own_rows(exclude)
    neighbors = index.search(queries, request, row_filter)
    rows = np.asarray(index.rows, np.float64)
    assert neighbors.n_queries == len(queries)
    for query in range(0, len(queries), every):
        excluded = None if exclude is None else exclude[query]
        distances, indices = oracle.find_neighbors(
            rows, queries[query], *request[:3], excluded, metric
        )
        entries = slice(*neighbors.offsets[query : query + 2])
        assert neighbors.indices[entries].tolist() == indices.tolist(), f"query {query}"
        assert neighbors.distances[entries].tolist() == distances.tolist(), f"query {query}"


def assert_matches_matrix(neighbors, matrix, request, allowed=True):
    """Compare with the lists that a stable sort selects from the `allowed` entries of a matrix."""
    assert neighbors.n_queries == len(matrix)
    for query, distances in enumerate(np.where(allowed, matrix, np.nan)):
        expected = select_sorted(distances, request)
        entries = slice(*neighbors.offsets[query : query + 2])
        assert neighbors.indices[entries].tolist() == expected.tolist(), f"query {query}"
        assert neighbors.distances[entries].tolist() == distances[expected].tolist()


def select_sorted(distances, request):
    order = np.argsort(distances, kind="stable")
    order = order[distances[order] <= request.radius]
    if len(order) > request.k > 0:
        is_within = distances[order] <= distances[order[request.k - 1]]
        return order[is_within] if request.ties else order[: request.k]
    return order


def compute_oracle_matrix(rows, queries, metric=oracle.euclidean):
    rows = np.asarray(rows.toarray() if sp.issparse(rows) else rows, np.float64)
    return np.array([metric(rows, query) for query in np.asarray(queries, np.float64)])
