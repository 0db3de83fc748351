"""Exact search on a GPU against FlashLib and PyTorch: python -m benchmarks.gpu

k = 10, Euclidean, float32, 10,000 queries. A neighbor is wrong if its float64 distance is above the
true k-th. nearkin's results are checked against a float64 brute-force search of some queries.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flashlib
import numpy as np
import torch

from benchmarks import cases
from benchmarks.harness import print_table
from nearkin import NearestNeighbors

K = 10
QUERY_COUNT = 10_000
CHECKED_QUERY_COUNT = 200


def create_clustered_unit_vectors(row_count: int, feature_count: int) -> tuple[Any, Any]:
    """Return unit vectors around 1,000 centers, with a mean cosine of 0.5 within a cluster."""
    generator = torch.Generator("cuda").manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "device": "cuda"}
    count = row_count + QUERY_COUNT
    values = torch.randn((1000, feature_count), **options)[torch.randint(1000, (count,), **options)]
    values += torch.randn((count, feature_count), **options)
    values = torch.nn.functional.normalize(values).cpu().numpy()
    return values[:row_count], values[row_count:]


CASES = {
    "patches, 1 million x 121": partial(
        cases.load_patches, file="fashion_mnist.npz", row_count=10**6, query_count=QUERY_COUNT
    ),
    "patches, 10 million x 121": partial(
        cases.load_patches, file="fashion_mnist.npz", row_count=10**7, query_count=QUERY_COUNT
    ),
    "Fashion-MNIST, 60,000 x 784": partial(
        cases.load_fashion, file="fashion_mnist.npz", n_queries=QUERY_COUNT
    ),
    "Gaussian, 1 million x 128": partial(cases.create_gaussian, 10**6, 128, QUERY_COUNT),
    "clustered unit vectors, 1 million x 768": partial(create_clustered_unit_vectors, 10**6, 768),
}


def measure_time(job: Callable[[], Any], run_count: int = 5) -> tuple[float, Any]:
    """Return the best seconds of the runs after a first one, with CUDA synchronized."""
    result = job()
    times: list[float] = []
    while len(times) < run_count and sum(times) < 1:
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result


def search_with_torch(rows: torch.Tensor, squares: torch.Tensor, queries: torch.Tensor) -> Any:
    """`addmm` and `topk` on score matrices of 2**31 entries."""
    chunks = queries.split(max(1, 2**31 // len(rows)))
    scores = (torch.addmm(squares, chunk, rows.T, alpha=-2) for chunk in chunks)
    return torch.cat([matrix.topk(K, largest=False).indices for matrix in scores])


def count_wrong(rows: Any, queries: Any, indices: Any, kth_distances: np.ndarray) -> int:
    distances = (rows[indices.long()].double() - queries[:, None].double()).norm(dim=2)
    return int((distances.cpu().numpy() > kth_distances[:, None] * (1 + 1e-12)).sum())


def compute_true_distances(rows: Any, queries: Any) -> np.ndarray:
    """Return the K smallest float64 distances. Centering keeps the expansion accurate."""
    center = rows[:10_000].double().mean(dim=0)
    matrices = (
        torch.cdist(queries.double() - center, chunk.double() - center)
        .topk(K, largest=False)
        .values
        for chunk in rows.split(10**6)
    )
    return torch.cat(list(matrices), dim=1).topk(K, largest=False).values.cpu().numpy()


def search_from_arrays(rows: np.ndarray, queries: np.ndarray) -> Any:
    return NearestNeighbors(n_neighbors=K, device="cuda", copy=False).fit(rows).kneighbors(queries)


def measure_cases(ratios: list[tuple[float, float]]) -> Iterator[list[str]]:
    for name, create_case in cases.select_available(CASES).items():
        host_rows, host_queries = create_case()
        rows, queries = torch.tensor(host_rows).cuda(), torch.tensor(host_queries).cuda()
        model = NearestNeighbors(n_neighbors=K, device="cuda", copy=False).fit(rows)
        own_time, (distances, _) = measure_time(partial(model.kneighbors, queries))
        single_time = measure_time(partial(model.kneighbors, queries[:1]), 50)[0]
        checked = slice(None, None, QUERY_COUNT // CHECKED_QUERY_COUNT)
        expected = compute_true_distances(rows, queries[checked])
        np.testing.assert_allclose(distances[checked], expected, rtol=1e-9, atol=1e-4)
        array_time, (array_distances, _) = measure_time(
            partial(search_from_arrays, host_rows, host_queries), 2
        )
        np.testing.assert_array_equal(array_distances, distances)

        line = [name, f"{own_time * 1e3:.1f}", f"{QUERY_COUNT / own_time:,.0f}"]
        peer_jobs = (
            partial(flashlib.flash_knn, queries, rows, K, return_distances=False),
            partial(search_with_torch, rows, rows.square().sum(dim=1), queries),
        )
        peer_times = []
        for job in peer_jobs:
            peer_time, indices = measure_time(job)
            peer_times.append(peer_time)
            wrong_count = count_wrong(rows, queries, indices, distances[:, -1])
            line.append(f"{peer_time * 1e3:.1f} ({wrong_count:,} wrong)")
        ratios.append((peer_times[0] / own_time, peer_times[1] / own_time))
        yield [*line, f"{array_time * 1e3:.0f}", f"{single_time * 1e3:.2f}"]


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times are in ms.\n")
    measured_ratios: list[tuple[float, float]] = []
    header = "Case", "nearkin", "Queries a second", "FlashLib", "PyTorch", "From NumPy", "One query"
    print_table(header, measure_cases(measured_ratios))
    means = [statistics.geometric_mean(column) for column in zip(*measured_ratios, strict=True)]
    print(f"\nGeometric means: {means[0]:.1f} times FlashLib, {means[1]:.1f} times PyTorch.")
