"""The GPU gives the neighbors, distances and ties of the oracle and the CPU, bit for bit."""

import numpy as np
import pytest
import torch

from nearkin.search import Index, Request, exclude_own_rows
from nearkin.search.arrays import DeviceTable
from tests import oracle
from tests.search.checks import assert_matches_matrix, compute_oracle_matrix
from tests.search.tables import TABLE_GENERATORS, create_filters, create_low_rank, create_table

HAS_GPU = torch.cuda.is_available()
ROW_COUNT, QUERY_COUNT = (20_011, 300) if HAS_GPU else (411, 3)
METRICS = "euclidean", "cosine", "inner_product"

# The interpreter computes masked-out lanes in NumPy, which warns of their overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def create_index(rows, metric="euclidean", params=None):
    return Index(rows, metric, params).with_resources(None, "cuda")


def create_tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda" if HAS_GPU else "cpu")


def assert_matches_cpu(index, queries, request, row_filter=None):
    expected = index.with_resources(None, "cpu").search(queries, request, row_filter)
    for actual_array, expected_array in zip(
        index.search(queries, request, row_filter), expected, strict=True
    ):
        assert actual_array.tobytes() == expected_array.tobytes()


def get_backends(plan_steps):
    return {step.backend for step in plan_steps}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", TABLE_GENERATORS)
def test_hostile_numbers_and_ties(kind, metric):
    rng = np.random.default_rng([list(TABLE_GENERATORS).index(kind), METRICS.index(metric)])
    rows, queries = create_table(kind, ROW_COUNT, QUERY_COUNT, rng.integers(1, 28), rng)
    if (kind, metric) == ("tiny", "inner_product"):
        with pytest.raises(ValueError, match="Rescale"):
            create_index(DeviceTable(create_tensor(rows)), metric)
        return
    index = create_index(rows, metric)
    assert_matches_cpu(index, queries, Request(3, ties=bool(rng.integers(2))))
    radius = index.with_resources(None).find_nearest(queries[:1], 20)[0][0, -1]
    assert_matches_cpu(index, queries[:20], Request(radius=radius))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("feature_count", [5, 64, 139])
def test_the_gpu_alone_matches_the_oracle(metric, feature_count, plan_steps):
    rows, queries = create_table("float32", ROW_COUNT, min(QUERY_COUNT, 40), feature_count)
    matrix = compute_oracle_matrix(rows, queries, getattr(oracle, metric))
    request = Request(3)
    assert_matches_matrix(create_index(rows, metric).search(queries, request), matrix, request)
    assert get_backends(plan_steps) == {"cuda"}


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_column_weights_and_zero_rows(metric):
    rows, queries = create_table("gaussian", ROW_COUNT, QUERY_COUNT, 11)
    rows[::50] = queries[0] = 0
    rows[7] *= 1e-200
    weights = np.linspace(0, 3, 11)
    assert_matches_cpu(create_index(rows, metric, {"w": weights}), queries, Request(2))


def test_each_filter_is_applied_on_the_gpu(plan_steps):
    rows, queries = create_low_rank(ROW_COUNT, min(QUERY_COUNT, 40), 12)
    queries[:2] = rows[:2]
    index, matrix = create_index(rows), compute_oracle_matrix(rows, queries)
    for row_filter, allowed in create_filters(len(rows), len(queries)):
        for request in Request(3, ties=True), Request(radius=float(np.quantile(matrix, 0.02))):
            assert_matches_matrix(
                index.search(queries, request, row_filter), matrix, request, allowed
            )
    first_passes = [step for step in plan_steps if step.reason == "chosen by the caller"]
    resolved_count = sum(step.resolved_count for step in first_passes if step.backend == "cuda")
    assert resolved_count > 0.8 * sum(step.query_count for step in first_passes) > 0


@pytest.mark.parametrize(("row_count", "k"), [(1, 1), (127, 127), (129, 2), (ROW_COUNT, 300)])
def test_any_k_and_sizes_off_the_tile_edges(row_count, k):
    rows, queries = create_table("gaussian", row_count, 2, 3)
    assert_matches_cpu(create_index(rows), queries, Request(k))


def test_queries_beyond_one_scan(monkeypatch):
    monkeypatch.setattr("nearkin.search.backends.gpu._MAX_CANDIDATES", 1 << 16)
    monkeypatch.setattr("nearkin.search.backends.gpu._MAX_SCAN_BYTES", 1)
    monkeypatch.setattr("nearkin.search.backends.gpu.get_free_memory", lambda device: 1 << 30)
    rows, _ = create_table("gaussian", ROW_COUNT, 0, 2)
    assert_matches_cpu(create_index(rows), rows[:131], Request(1), exclude_own_rows(np.arange(131)))


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_rows_beyond_the_memory_are_streamed(metric, monkeypatch, plan_steps):
    rows, queries = create_table("float32", ROW_COUNT, QUERY_COUNT, 8)
    monkeypatch.setattr(
        "nearkin.search.backends.gpu.get_free_memory", lambda device: 170 * len(rows)
    )
    index, matrix = (
        create_index(rows, metric),
        compute_oracle_matrix(rows, queries, getattr(oracle, metric)),
    )
    own_rows = np.arange(len(queries)) * (len(rows) // len(queries))
    allowed = np.arange(len(rows)) != own_rows[:, None]
    neighbors = index.search(queries, Request(2), exclude_own_rows(own_rows))
    assert_matches_matrix(neighbors, matrix, Request(2), allowed)
    assert plan_steps[0].backend == "cuda"
    assert plan_steps[0].resolved_count > 0.6 * len(queries)


def test_a_full_buffer_gets_a_second_pass_and_then_the_cpu(monkeypatch, plan_steps):
    rows, queries = create_table("near ties", 3000, 40 if HAS_GPU else 24, 1)
    monkeypatch.setattr("nearkin.search.backends.gpu._CAPACITY", 4)
    monkeypatch.setattr("nearkin.search.backends.gpu._RETRY_CAPACITY", 64)
    monkeypatch.setattr("nearkin.search.planner.BATCH_OVERHEAD", 0)  # never too small to retry
    neighbors = create_index(rows).search(queries, Request(1))
    assert_matches_matrix(neighbors, compute_oracle_matrix(rows, queries), Request(1))
    assert [(step.backend, step.resolved_count) for step in plan_steps[:2]] == [("cuda", 0)] * 2


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int64, np.float16])
def test_any_array_dtype_and_order(dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (ROW_COUNT, 9))
    values = np.asfortranarray(values.astype(dtype))
    assert_matches_cpu(create_index(values[::-1]), values[:2], Request(3, ties=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8])
def test_tensors_are_not_downloaded(dtype):
    values = np.random.default_rng(0).integers(0, 256, (20_000 if HAS_GPU else 1100, 6))
    rows, queries = (
        DeviceTable(create_tensor(values, dtype)),
        DeviceTable(create_tensor(values[:2] // 2, dtype)),
    )
    neighbors = create_index(rows).search(queries, Request(2))
    assert "_host_copy" not in vars(rows) | vars(queries)
    assert_matches_matrix(neighbors, compute_oracle_matrix(values, values[:2] // 2), Request(2))


def test_updates():
    rows, queries = create_table("float32", ROW_COUNT, QUERY_COUNT, 7)
    index = create_index(DeviceTable(create_tensor(rows)))
    index = index.append_rows(DeviceTable(create_tensor(queries[:2]))).remove_rows(np.array([0, 5]))
    matrix = compute_oracle_matrix(np.delete(np.r_[rows, queries[:2]], [0, 5], axis=0), queries)
    assert_matches_matrix(
        index.search(DeviceTable(create_tensor(queries)), Request(2)), matrix, Request(2)
    )
