"""Every back end gives the oracle's answer, to the bit."""

import numpy as np
import pytest

from nearkin.search import Index, Request
from tests import oracle
from tests.search.checks import assert_matches_oracle
from tests.search.tables import TABLE_GENERATORS, create_table

# PCA needs wide rows, and has its own test.
BACKENDS = ("kdtree", "partition", "flat-int8", "flat-int16", "flat-float32", "brute")
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@each_backend
@pytest.mark.parametrize("kind", TABLE_GENERATORS)
def test_euclidean(backend, kind):
    rng = np.random.default_rng([BACKENDS.index(backend), list(TABLE_GENERATORS).index(kind)])
    for feature_count in (1, 3, rng.integers(4, 17), rng.integers(17, 70)):
        rows, queries = create_table(
            kind, rng.integers(900, 2600), rng.integers(41, 100), feature_count, rng
        )
        index = Index(rows, backend=backend)
        k = int(rng.choice([1, 2, 5, 17, 30]))
        assert_matches_oracle(index, queries, Request(k, ties=bool(rng.integers(2))))
        assert_matches_oracle(index, queries[-2:], Request(k))
        assert_matches_oracle(index, rows[:9], Request(k, ties=True), np.arange(9))
        radius = oracle.find_neighbors(rows, queries[0], 20)[0][-1]
        assert_matches_oracle(index, queries, Request(radius=radius), every=3)


@each_backend
@pytest.mark.parametrize("kind", TABLE_GENERATORS)
def test_manhattan(backend, kind):
    for feature_count in (2, 21):
        rows, queries = create_table(kind, 1001, 45, feature_count)
        index = Index(rows, "manhattan", backend=backend)
        assert_matches_oracle(index, queries, Request(4, ties=True), metric=oracle.manhattan)
        assert_matches_oracle(index, queries[:1], Request(4), metric=oracle.manhattan)


@pytest.mark.parametrize("kind", ["all equal", "far queries", "sorted", "far clusters", "outliers"])
def test_pca(kind):
    rows, queries = create_table(kind, 700, 45, 323)
    assert_matches_oracle(Index(rows, backend="pca"), queries, Request(2, ties=True))


@each_backend
@pytest.mark.parametrize("k", [1, 16, 49, 65, 130, 700, 3999, 4000])
def test_any_k(backend, k):
    rows, queries = create_table("gaussian", 4000, 20, 5)
    assert_matches_oracle(Index(rows, backend=backend), queries, Request(k))


@each_backend
def test_sizes_off_the_tile_edges(backend):
    for extra, n_queries in enumerate([1, 7, 8, 9, 15, 17, 63, 64, 65, 127, 129, 513, 577]):
        rows, _ = create_table("gaussian", 378 + extra, 0, 1 + extra, seed=extra)
        queries = np.resize(rows[::-1], (n_queries, 1 + extra)) + 0.01
        assert_matches_oracle(Index(rows, backend=backend), queries, Request(3))


@each_backend
def test_very_wide_rows(backend):
    # Rows at opposite corners of the byte range: full-range codes would overflow an int32.
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((200, 1)) < rng.random(140_000) ** 0.1, 255, 0).astype(np.uint8)
    rows[::2] = 255 - rows[::2]
    assert_matches_oracle(Index(rows, backend=backend), 255 - rows[:20], Request(1), every=10)


@each_backend
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ">f8"])
def test_any_dtype(backend, dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (630, 11))
    rows, queries = np.split(values.astype(dtype), [600])
    assert_matches_oracle(Index(rows, backend=backend), queries, Request(3))


@each_backend
@pytest.mark.parametrize("max_reordered_bytes", [0, 1 << 28])
def test_any_memory_order_is_read_and_left_unchanged(backend, max_reordered_bytes, monkeypatch):
    monkeypatch.setattr("nearkin.search.arrays._MAX_REORDERED_BYTES", max_reordered_bytes)
    values, _ = create_table("gaussian", 1400, 0, 38)
    before = values.copy()
    values.setflags(write=False)
    rows = values[::-2, ::2]
    assert_matches_oracle(
        Index(rows, backend=backend), np.asfortranarray(rows[:30] + 0.1), Request(3)
    )
    assert np.array_equal(values, before)


@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "duplicates", "ties", "far clusters"])
@pytest.mark.parametrize("feature_count", [3, 24])
def test_the_planner_and_the_thread_count_change_nothing(kind, feature_count):
    rows, queries = create_table(kind, 20_000, 5000, feature_count)
    expected = oracle.kneighbors(rows, queries[::250], 7)
    alone, threaded = (Index(rows, n_jobs=jobs).find_nearest(queries, 7) for jobs in (1, 3))
    for first, second, truth in zip(alone, threaded, expected, strict=True):
        assert np.array_equal(first, second)
        assert np.array_equal(first[::250], truth)


@pytest.mark.parametrize("backend", ["partition", "flat-int16"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("feature_count", [4, 1024])
def test_rows_at_opposite_corners_of_the_16_bit_codes(backend, metric, feature_count):
    # At these widths, the scores between such rows and centroids all but fill an int32.
    rows, _ = create_table("gaussian", 600, 0, feature_count)
    rows[:, 0] *= 3000
    rows[[0, 370]] = [[1e9], [-1e9]]
    queries = np.r_[0.9 * rows[[0, 370]], rows[1:9] + 0.1]
    index, request = Index(rows, metric, backend=backend), Request(3)
    assert_matches_oracle(index, queries, request, metric=getattr(oracle, metric))
