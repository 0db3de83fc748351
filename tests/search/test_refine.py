"""Selection gives NumPy's order, whatever the sizes and however close the distances."""

import numpy as np
import pytest

from nearkin.search import Index, Request
from nearkin.search.refine import select_neighbors

DISTANCES = {
    "spread": lambda rng, n: rng.standard_normal(n),
    "ties": lambda rng, n: rng.integers(-2, 3, n) * 1.0,
    "last bits": lambda rng, n: rng.choice([1.0, 1e9], n) * (1 + rng.integers(0, 9, n) * 2.0**-52),
    "beyond float32": lambda rng, n: 10 ** rng.uniform(-200, 200, n),
    "infinite": lambda rng, n: rng.choice([np.inf, 1.0, 2.0], n),
}


@pytest.mark.parametrize("kind", DISTANCES)
@pytest.mark.parametrize("k", [0, 7, 40, 300])
def test_candidates_are_ordered_by_distance_then_row(kind, k):
    rng = np.random.default_rng(k)
    for size in (1, 16, 32, 33, 64, 65, 255, 256, 257, 513, 1100):
        rows, distances = rng.permutation(size), DISTANCES[kind](rng, size)
        order = np.lexsort((rows, distances))[: k or size]
        actual = select_neighbors(np.array([0, size]), rows.copy(), distances.copy(), Request(k))[0]
        assert np.array_equal(actual.indices, rows[order])
        assert np.array_equal(actual.distances, distances[order])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_block_of_rows_gets_the_same_bits_as_single_rows(metric, weighted, monkeypatch):
    rng = np.random.default_rng(0)
    for width in (1, 7, 8, 9, 16, 61):
        rows, queries = rng.standard_normal((2, 21, width))
        index = Index(rows, metric, {"w": rng.random(width)} if weighted else {})
        together = index.compute_distances(queries)
        with monkeypatch.context() as patch:
            patch.setattr("nearkin.search.backends.brute.should_transpose_rows", lambda *_: False)
            assert np.array_equal(together, index.compute_distances(queries))
