"""The peers' exact Euclidean searches, each with its best settings: fit, then query."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks.harness import measure_best_time

Search = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
_MAX_TREE_FEATURE_COUNT = (
    16  # beyond this the trees take minutes, and never win on the data used here
)


def choose_n_jobs(rows: np.ndarray) -> int | None:
    """joblib's threads take scikit-learn 10 ms to start, longer than a small search."""
    return -1 if len(rows) > 1000 else None


def search_with_estimator(
    module: str, rows: np.ndarray, queries: np.ndarray, k: int, **settings: object
) -> np.ndarray:
    estimator_class = importlib.import_module(module).NearestNeighbors
    model = estimator_class(n_neighbors=k, n_jobs=choose_n_jobs(rows), **settings)
    return model.fit(rows).kneighbors(queries)[1]


def search_faiss(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    import faiss

    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows)
    return index.search(queries, k)[1]


def _search_ckdtree(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    from scipy.spatial import cKDTree

    return cKDTree(rows, balanced_tree=False).query(queries, k, workers=-1)[1]


def _search_pykdtree(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    from pykdtree.kdtree import KDTree

    return KDTree(rows).query(queries, k)[1]


def iter_searches(rows: np.ndarray, queries: np.ndarray) -> Iterator[tuple[str, Search]]:
    """Yield (peer, search) for each installed peer and each of its algorithms that could win."""
    narrow = rows.shape[1] <= _MAX_TREE_FEATURE_COUNT
    scan = rows.shape[1] > 4 or len(rows) * len(queries) < 2e10
    algorithms = ["brute"] * scan + ["kd_tree"] * narrow
    for name, package in ("scikit-learn", "sklearn"), ("intelex", "sklearnex"):
        for algorithm in algorithms if find_spec(package) else ():
            yield name, partial(search_with_estimator, f"{package}.neighbors", algorithm=algorithm)
    if scan and find_spec("faiss"):
        yield "FAISS", search_faiss
    if narrow:
        yield "cKDTree", _search_ckdtree
    if narrow and find_spec("pykdtree"):
        yield "pykdtree", _search_pykdtree


def find_fastest(rows: np.ndarray, queries: np.ndarray, k: int) -> tuple[str, float]:
    """Return the fastest peer and its best seconds. A short trial excludes the slow peers."""
    few, trials = min(len(queries), 32 + len(queries) // 50), []
    for name, search in iter_searches(rows, queries):
        if name == "scikit-learn" and len(rows) > 100_000 and find_spec("sklearnex"):
            continue  # intelex, its accelerated version, replaces it
        search(rows[: 2 * k + 100], queries[:20], k)
        seconds = measure_best_time(partial(search, rows, queries[:few], k), 2, 0.05, pause=0)[0]
        # The whole job takes no less than the trial, and a scan's grows with the queries.
        scans = search is search_faiss or getattr(search, "keywords", None) == {
            "algorithm": "brute"
        }
        trials.append((seconds * (max(1, len(queries) / few / 8) if scans else 1), name, search))
    best = np.inf, ""
    for seconds, name, search in sorted(trials, key=lambda trial: trial[0]):
        if seconds < best[0]:
            best = min(
                best, (measure_best_time(partial(search, rows, queries, k), 15, 0.2, 0.05)[0], name)
            )
    return best[1], best[0]
