import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from nearkin.search import Index, Request
from tests.search.tables import create_table


def measure_peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("float32", (1_000_000, 3)), ("float32", (100_000, 200)), ("heavy tails", (200_000, 40))],
)
def test_a_search_needs_less_than_the_rows_and_100_mb(kind, shape):
    rows, queries = create_table(kind, shape[0], 600, shape[1])
    Index(rows, n_jobs=2).find_nearest(queries, 10)  # the compiler's memory is not the search's
    assert (
        measure_peak_bytes(lambda: Index(rows, n_jobs=2).find_nearest(queries, 10))
        < rows.nbytes + 100e6
    )


def test_ties_arrive_in_bounded_batches():
    rows = np.zeros((20_000, 2))
    queries = np.random.default_rng(0).standard_normal((2000, 2))
    sizes = []

    def record_size(neighbors):
        sizes.append(len(neighbors.indices))
        return neighbors.sizes

    Index(rows).search(queries, Request(1, ties=True), reduce=record_size)
    assert sum(sizes) == len(rows) * len(queries)
    assert max(sizes) < 500_000


def test_a_search_lets_go_of_its_queries_without_the_garbage_collector():
    rows, queries = create_table("gaussian", 500, 50, 3)
    queries, index = queries.copy(), Index(rows)
    index.find_nearest(rows, 3)
    watched = weakref.ref(queries)
    gc.disable()
    try:
        index.find_nearest(queries, 3)
        del queries
        assert watched() is None
    finally:
        gc.enable()
