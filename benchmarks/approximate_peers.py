"""The peers' approximate indexes, each run in a process of its own.

    python -m benchmarks.approximate_peers ACTION CASE_DIRECTORY CONFIGURATION

The directory holds the case's rows, queries and k-th distances, and caches the built indexes. The
module imports nothing of nearkin, so that it runs under the older Python that ScaNN needs.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np

K = 10
RECALLS = (0.9, 0.95, 0.99)
TUNING_QUERY_COUNT = 1500
_MAX_QUERY_SECONDS = 0.003  # of CPU time; exact search is several times faster than this
_MAX_BREADTH = 4096
_TIMED_SECONDS = 0.8


class FaissHnsw:
    name, package = "FAISS HNSW", "faiss"
    rerank_factors: tuple[int, ...] = (1,)

    def __init__(self, degree: int) -> None:
        self.degree = degree

    def build(self, rows: np.ndarray) -> None:
        import faiss

        self.index = faiss.IndexHNSWFlat(rows.shape[1], self.degree)
        self.index.hnsw.efConstruction = 64
        self.index.add(rows)

    def save(self, path: Path) -> None:
        import faiss

        faiss.write_index(self.index, str(path))

    def load(self, path: Path) -> None:
        import faiss

        self.index = faiss.read_index(str(path))

    def configure(self, breadth: int, rerank_factor: int) -> Callable[[np.ndarray], np.ndarray]:
        self.index.hnsw.efSearch = breadth
        return lambda queries: self.index.search(queries, K)[1]


class FaissIvf(FaissHnsw):
    """4-bit product quantization with fast scan, reranked in float32."""

    name = "FAISS IVF"
    rerank_factors = (16, 8, 4, 2)

    def __init__(self, list_factor: int, subvector_size: int) -> None:
        self.list_factor, self.subvector_size = list_factor, subvector_size

    def build(self, rows: np.ndarray) -> None:
        import faiss

        padded_size = -(-rows.shape[1] // 8) * 8
        padding = f"Pad{padded_size}," if padded_size > rows.shape[1] else ""
        list_count = int(self.list_factor * math.sqrt(len(rows)))
        codes = f"PQ{padded_size // self.subvector_size}x4fs"
        self.index = faiss.index_factory(rows.shape[1], f"{padding}IVF{list_count},{codes},RFlat")
        self.index.train(np.random.default_rng(0).permutation(rows)[: 64 * list_count])
        self.index.add(rows)

    def configure(self, breadth: int, rerank_factor: int) -> Callable[[np.ndarray], np.ndarray]:
        import faiss

        faiss.extract_index_ivf(self.index).nprobe = breadth
        faiss.ParameterSpace().set_index_parameter(self.index, "k_factor_rf", rerank_factor)
        return lambda queries: self.index.search(queries, K)[1]


class Scann:
    name, package = "ScaNN", "scann"
    rerank_factors = (16, 8, 4, 2)

    def __init__(self, list_factor: int) -> None:
        self.list_factor = list_factor

    def build(self, rows: np.ndarray) -> None:
        from scann import scann_ops_pybind

        # On unit vectors, the dot product gives the same order, and allows ScaNN's anisotropic
        # quantization and its second assignment (SOAR).
        is_unit = np.allclose(np.linalg.norm(rows[:1000], axis=1), 1, atol=1e-3)
        list_count = int(self.list_factor * math.sqrt(len(rows)))
        builder = scann_ops_pybind.builder(rows, K, "dot_product" if is_unit else "squared_l2")
        spilling = {"spherical": True, "soar_lambda": 1.5, "overretrieve_factor": 1.5}
        builder.tree(
            list_count,
            10,
            64 * list_count,
            quantize_centroids=True,
            **(spilling if is_unit else {}),
        )
        builder.score_ah(2, anisotropic_quantization_threshold=0.2 if is_unit else math.nan)
        self.index = builder.reorder(100).build()

    def save(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        self.index.serialize(str(path))

    def load(self, path: Path) -> None:
        from scann import scann_ops_pybind

        self.index = scann_ops_pybind.load_searcher(str(path))

    def configure(self, breadth: int, rerank_factor: int) -> Callable[[np.ndarray], np.ndarray]:
        search = self.index.search_batched_parallel
        return lambda queries: search(queries, K, K * rerank_factor, breadth)[0]


class SymphonyQg:
    name, package = "SymphonyQG", "rabitqlib"
    rerank_factors = (1,)

    def __init__(self, degree: int) -> None:
        self.degree = degree

    def build(self, rows: np.ndarray) -> None:
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex(rows.shape[1], max_degree=self.degree, seed=0)
        self.index.add(rows)

    def save(self, path: Path) -> None:
        self.index.save(path)

    def load(self, path: Path) -> None:
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex.load(path)

    def configure(self, breadth: int, rerank_factor: int) -> Callable[[np.ndarray], np.ndarray]:
        return lambda queries: self.index.search(queries, K, breadth, num_threads=0)[0]


CONFIGURATIONS: dict[str, Any] = {
    "symphonyqg-32": SymphonyQg(32),
    "symphonyqg-64": SymphonyQg(64),
    "hnsw-32": FaissHnsw(32),
    "scann-2": Scann(2),
    "ivf-1-2": FaissIvf(1, 2),
    "ivf-4-2": FaissIvf(4, 2),
    "ivf-2-4": FaissIvf(2, 4),
}


def build_index(directory: Path, configuration: str) -> dict[str, float]:
    """Build and cache an index, and return its wall and CPU seconds."""
    record_path = directory / f"{configuration}.build.json"
    if not record_path.exists():
        peer, rows = CONFIGURATIONS[configuration], np.load(directory / "rows.npy")
        import_module(peer.package)
        wall, cpu = time.perf_counter(), time.process_time()
        peer.build(rows)
        record = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        peer.save(directory / f"{configuration}.index")
        record_path.write_text(json.dumps(record))
    return json.loads(record_path.read_text())


def measure_recall(directory: Path, indices: np.ndarray) -> float:
    """Return the recall of the leading queries' neighbors. A tie with a true one counts."""
    rows = np.load(directory / "rows.npy", mmap_mode="r")
    queries, radii = (np.load(directory / f"{name}.npy") for name in ("queries", "radii"))
    indices = np.asarray(indices, np.int64)
    is_valid = (indices >= 0) & (indices < len(rows))
    differences = rows[indices * is_valid] - queries[: len(indices), None]
    squares = np.einsum("ijk,ijk->ij", differences, differences)
    return float((is_valid & (squares <= radii[: len(indices), None] ** 2 * (1 + 1e-5))).mean())


def tune_index(directory: Path, configuration: str) -> dict[str, Any]:
    """Return, for each recall that it reaches, the settings that take the least CPU time."""
    peer = CONFIGURATIONS[configuration]
    peer.load(directory / f"{configuration}.index")
    queries = np.load(directory / "queries.npy")[:TUNING_QUERY_COUNT]

    @cache
    def try_settings(breadth: int, rerank_factor: int) -> dict[str, Any]:
        search, started = peer.configure(breadth, rerank_factor), time.process_time()
        indices = search(queries)
        cpu = (time.process_time() - started) / len(queries)
        recall = measure_recall(directory, indices)
        return {"settings": (breadth, rerank_factor), "cpu": cpu, "recall": recall}

    def find_breadth(target: float, rerank_factor: int, low: int, limit: float) -> Any:
        """Double, then bisect to within 5%. Give up above `limit` CPU seconds a query."""
        high = low + 1
        while (trial := try_settings(high, rerank_factor))["recall"] < target:
            if trial["cpu"] > limit or high > _MAX_BREADTH:
                return None
            low, high = high, 2 * high
        while high > max(low + 1, 1.05 * low):
            middle = (low + high) // 2
            is_enough = try_settings(middle, rerank_factor)["recall"] >= target
            low, high = (low, middle) if is_enough else (middle, high)
        return try_settings(high, rerank_factor)

    tuned, low = {}, 0
    for target in RECALLS:
        factors = iter(peer.rerank_factors)
        if (best := find_breadth(target, next(factors), low, _MAX_QUERY_SECONDS)) is None:
            break
        low = best["settings"][0] - 1  # no higher recall or lower factor needs less
        for factor in factors:
            trial = find_breadth(target, factor, low, best["cpu"])
            if trial is None or trial["cpu"] > 1.1 * best["cpu"]:
                break
            best = min(best, trial, key=lambda one: one["cpu"])
        tuned[str(target)] = best
    return tuned


def time_index(directory: Path, configuration: str) -> dict[str, Any]:
    """Return the wall seconds a query at each tuned setting, in a batch and, for HNSW, singly."""
    peer = CONFIGURATIONS[configuration]
    peer.load(directory / f"{configuration}.index")
    queries = np.load(directory / "queries.npy")
    tuned = json.loads((directory / f"{configuration}.tune.json").read_text())
    for entry in tuned.values():
        search = peer.configure(*entry["settings"])
        batch = queries[: max(500, int(_TIMED_SECONDS / entry["cpu"]))]
        entry["batch"] = min(repeat(partial(search, batch), number=1, repeat=2)) / len(batch)
        if type(peer) is FaissHnsw:
            entry["single"] = time_single_queries(search, queries)
    return tuned


def time_single_queries(search: Callable[[np.ndarray], Any], queries: np.ndarray) -> float:
    """Return the mean seconds of up to 1,000 different queries, one at a time."""
    started, count = time.perf_counter(), 0
    while count < 1000 and time.perf_counter() - started < _TIMED_SECONDS:
        search(queries[count : count + 1])
        count += 1
    return (time.perf_counter() - started) / count


if __name__ == "__main__":
    action = {"build": build_index, "tune": tune_index, "time": time_index}[sys.argv[1]]
    print(json.dumps(action(Path(sys.argv[2]), sys.argv[3])))
