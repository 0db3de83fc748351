"""The planner's choices, and the proofs that let each back end resolve its queries."""

import inspect
import itertools
import threading

import numpy as np
import pytest

import nearkin
from nearkin.search import Index, Request, direct, runs
from nearkin.search.backends import BACKENDS, base, brute, flat, partition
from nearkin.search.backends.centroids import Centroids
from nearkin.search.backends.pca import Projection
from nearkin.search.quantizers.base import Quantizer
from nearkin.simd.target import TARGET
from tests import oracle
from tests.search.checks import assert_matches_oracle
from tests.search.tables import create_low_rank, create_table


@pytest.fixture
def stopped_clock(monkeypatch):
    """Batches take no time, so the planner follows its estimates whatever the machine's load."""
    monkeypatch.setattr(runs, "_read_clock", lambda: 0)


def create_clusters(row_count, query_count, feature_count):
    rng = np.random.default_rng(0)
    centers = 6 * rng.standard_normal((30, feature_count))
    values = centers[rng.integers(30, size=row_count + query_count)]
    return np.split(values + rng.standard_normal(values.shape), [row_count])


@pytest.mark.parametrize(
    "backend", ["kdtree", "partition", "pca", "flat-int8", "flat-int16", "flat-float32"]
)
@pytest.mark.parametrize("request_", [Request(5), Request(3, ties=True), Request(radius=20.0)])
def test_each_backend_resolves_nearly_every_query(backend, request_, plan_steps):
    rows, queries = create_low_rank(1501, 70)
    assert_matches_oracle(Index(rows, backend=backend), queries, request_)
    assert sum(step.resolved_count for step in plan_steps if step.backend == backend) >= 67


def finds_every_row_in_radius(index, queries, radius):
    expected = [
        len(oracle.find_neighbors(index.rows, query, radius=radius)[1]) for query in queries
    ]
    return index.search(queries, Request(radius=radius)).sizes.tolist() == expected


@pytest.mark.parametrize("backend", ["kdtree", "flat-int8", "flat-float32"])
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_threshold_without_its_error_bound_loses_neighbors(backend, is_broken, monkeypatch):
    compute_thresholds = Quantizer.compute_thresholds

    def understate(quantizer, queries, radii):
        queries = queries._replace(error_bounds=queries.error_bounds / 20)
        return compute_thresholds(quantizer, queries, radii)

    if is_broken:
        monkeypatch.setattr(Quantizer, "compute_thresholds", understate)
    rows, queries = create_table(
        "gaussian" if backend == "flat-int8" else "far clusters", 3000, 200, 4
    )
    assert finds_every_row_in_radius(Index(rows, backend=backend), queries, 0.6) != is_broken


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_projection_with_too_low_a_norm_loses_neighbors(is_broken, monkeypatch):
    initialize = Projection.__init__

    def understate(projection, axes):
        initialize(projection, axes)
        projection.norm *= 0.7

    if is_broken:
        monkeypatch.setattr(Projection, "__init__", understate)
    rows, queries = create_low_rank(1500, 70)
    assert finds_every_row_in_radius(Index(rows, backend="pca"), queries, 30.0) != is_broken


@pytest.mark.parametrize(("metric", "radius"), [("euclidean", 0.8), ("manhattan", 1.3)])
@pytest.mark.parametrize("is_broken", [False, True])
def test_partitions_with_too_low_a_slope_lose_neighbors(metric, radius, is_broken, monkeypatch):
    compute_slopes = Centroids.compute_slopes
    if is_broken:
        monkeypatch.setattr(Centroids, "compute_slopes", lambda *args: 0.8 * compute_slopes(*args))
    rows, queries = create_table("gaussian", 3000, 200, 4)
    actual, expected = (
        Index(rows, metric, backend=backend).search(queries, Request(radius=radius))
        for backend in ("partition", "brute")
    )
    assert np.array_equal(actual.indices, expected.indices) != is_broken


def test_a_tree_is_built_once_it_would_have_paid(plan_steps, stopped_clock):
    rows, queries = create_table("gaussian", 50_000, 5000, 3)
    index = Index(rows)
    index.find_nearest(queries[:1], 3)
    assert plan_steps[0].backend == "direct"
    index.find_nearest(queries, 3)
    assert plan_steps[1].backend == "kdtree"
    assert "kdtree (lowest estimate) resolved" in str(plan_steps[1])
    assert "flat-int8: " in str(plan_steps[1])


def test_single_queries_add_up_to_a_tree(plan_steps):
    rows, queries = create_table("gaussian", 200_000, 300, 3)
    index = Index(rows)
    for query in queries:
        index.find_nearest(query[None], 3)
    assert sum(step.backend == "kdtree" for step in plan_steps) > 150


@pytest.fixture
def partition_counts(monkeypatch):
    """The number of partitions in each set that was built."""
    counts, train = [], partition.train_centroids
    monkeypatch.setattr(
        partition, "train_centroids", lambda *args: counts.append(args[1]) or train(*args)
    )
    return counts


def test_partitions_suit_clusters_and_get_finer_with_more_queries(partition_counts, stopped_clock):
    rows, queries = create_clusters(60_000, 30_000, 40)
    index = Index(rows)
    index.find_nearest(queries[:20], 3)
    assert not partition_counts
    for count in (1000, 30_000):
        assert_matches_oracle(index, queries[:count], Request(3), every=count // 10)
    assert len(partition_counts) == 2
    assert partition_counts[0] < partition_counts[1]


@pytest.mark.parametrize(
    ("scale", "query_scale", "expected"),
    [(1, 1, "flat-int8"), (1, 9, "flat-int16"), (np.r_[1e6, np.ones(39)], 1, "kdtree")],
)
def test_the_first_choice_suits_the_data(scale, query_scale, expected, plan_steps, stopped_clock):
    rows, queries = create_table("gaussian", 30_000, 3000, 40)
    assert_matches_oracle(Index(rows * scale), queries * scale * query_scale, Request(3), every=300)
    # Without integer dot-product instructions, the float32 scan is the fastest one.
    is_emulated = TARGET.name == "generic" and expected.startswith("flat")
    assert plan_steps[0].backend == ("flat-float32" if is_emulated else expected)


def test_a_backend_that_is_slower_than_estimated_is_dropped(plan_steps, monkeypatch):
    name = "flat-float32" if TARGET.name == "generic" else "flat-int8"  # the first choice
    now = [0]
    monkeypatch.setattr(runs, "_read_clock", lambda: now[0])

    class Slow(BACKENDS[name]):
        def find_candidates(self, batch):
            now[0] += 10**9
            return super().find_candidates(batch)

    monkeypatch.setitem(BACKENDS, name, Slow)
    rows, queries = create_table("gaussian", 20_000, 2000, 40)
    Index(rows, backend=name).find_nearest(queries[:100], 3)  # compiling is not timed
    plan_steps.clear()
    index = Index(rows, n_jobs=1)
    assert_matches_oracle(index, queries, Request(3), every=100)
    assert plan_steps[0].backend == name
    assert plan_steps[0].resolved_count < 400
    plan_steps.clear()
    index.find_nearest(queries, 3)
    assert name not in [step.backend for step in plan_steps]


def test_erratic_timings_change_no_result(monkeypatch, plan_steps):
    ticks = itertools.accumulate(10 ** np.random.default_rng(0).uniform(3, 9, 100_000))
    monkeypatch.setattr(runs, "_read_clock", lambda: next(ticks))
    rows, queries = create_table("heavy tails", 5000, 3000, 9)
    for _ in range(4):  # a search has few batches, so one index may never change its choice
        index = Index(rows, n_jobs=1)
        for _ in range(3):
            assert_matches_oracle(index, queries, Request(3), every=29)
    assert len({step.backend for step in plan_steps}) >= 3


def test_a_backend_needs_only_its_class():
    class EveryRow(base.Backend):
        @classmethod
        def supports(cls, dataset):
            return dataset.is_dense

        def estimate_cost(self, workload):
            return None

        def find_candidates(self, batch):
            for query in range(len(batch.queries)):
                indices = np.arange(self.dataset.row_count)
                yield base.Candidates(slice(query, query + 1), np.array([0, len(indices)]), indices)

    rows, _ = create_table("ties", 200, 0, 3)
    assert_matches_oracle(Index(rows, backend=EveryRow), rows, Request(3), np.arange(200))


@pytest.mark.parametrize(
    ("backend", "cause"), [("kd_tree", "Unknown back end"), ("sparse-inverted", "does not support")]
)
def test_an_unusable_backend_is_refused(backend, cause):
    with pytest.raises(ValueError, match=cause):
        Index(np.eye(3), backend=backend)


@pytest.mark.parametrize(
    ("module", "kernel", "shape"),
    [(direct, "_find_nearest", (99, 9)), (flat, "_scan", (20_000, 1000))],
)
def test_predict_reaches_its_kernel_within_ten_frames(
    module, kernel, shape, monkeypatch, stopped_clock
):
    rows, queries = create_table("gaussian", *shape, 40)
    model = nearkin.KNeighborsClassifier().fit(rows, rows[:, 0] > 0)
    depths, original = [], getattr(module, kernel)

    def record_depth(*args):
        names = [frame.function for frame in inspect.stack(0)]
        if "predict" in names:
            depths.append(names.index("predict") + 1)
        return original(*args)

    monkeypatch.setattr(module, kernel, record_depth)
    model.predict(queries)
    assert 0 < max(depths) <= 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["kdtree", "partition", "flat-int8"])
def test_the_largest_radius_finds_every_row_without_a_warning(backend):
    rows, queries = create_table("gaussian", 300, 70, 4)
    neighbors = Index(rows / 10, backend=backend).search(
        queries, Request(radius=np.finfo(float).max)
    )
    assert neighbors.sizes.tolist() == [300] * 70


def test_many_queries_against_few_rows_fill_whole_blocks(monkeypatch):
    sizes, fill = [], brute._fill_matrix_by_blocks
    monkeypatch.setattr(
        brute,
        "_fill_matrix_by_blocks",
        lambda *args: sizes.append(args[6] - args[5]) or fill(*args),
    )
    rows, queries = create_table("gaussian", 19, 20_000, 60)
    distances = Index(rows, n_jobs=1).compute_distances(queries)
    assert sizes == [8, 8, 3]
    assert np.array_equal(distances[:, :5], Index(rows[:5]).compute_distances(queries))
    assert sizes == [8, 8, 3]


@pytest.mark.parametrize(
    ("module", "name"), [(base, "profile_rows"), (partition, "train_centroids")]
)
def test_building_holds_no_lock_that_another_query_needs(module, name, monkeypatch):
    rows, queries = create_table("gaussian", 500, 5, 9)
    Index(rows, backend="partition").find_nearest(queries, 1)  # the compiler does hold one
    index = Index(rows, backend="partition")
    original, results = getattr(module, name), []

    def search_meanwhile(*args):
        monkeypatch.undo()
        thread = threading.Thread(target=lambda: results.append(index.find_nearest(queries, 1)))
        thread.start()
        thread.join(60)
        assert results
        return original(*args)

    monkeypatch.setattr(module, name, search_meanwhile)
    assert np.array_equal(index.find_nearest(queries, 1), results[0])


def test_a_very_large_table_gets_neither_partitions_nor_int16(plan_steps, monkeypatch):
    for module in base, partition:
        monkeypatch.setattr(module, "MAX_EXTRA_BYTES", 1 << 20)
    rows, queries = (part.astype(np.float32) for part in create_clusters(60_000, 1000, 40))
    for scale in 1, 9:
        assert_matches_oracle(Index(rows), scale * queries, Request(3), every=200)
    assert not {"partition", "flat-int16"} & {step.backend for step in plan_steps}
