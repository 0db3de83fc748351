"""The planner against each forced back end, and row filters.

Euclidean, k = 10, float32. Unless stated, a time covers building the index and one search.
"""

import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

import nearkin
from benchmarks import cases
from benchmarks.distributions import draw
from benchmarks.harness import measure_best_time, print_table, run_sections
from nearkin.search import Index
from tests import oracle

K = 10
QUANTIZED_BACKENDS = "flat-int8", "flat-int16", "flat-float32", "kdtree", "partition", "pca"
PROBE_QUERY_COUNT = 64
MAX_PROBE_RATIO = 4  # a back end that a probe predicts to be this much slower is not run in full


load_patches = cache(cases.load_patches)


# Name, what loads the rows and queries, and the largest number of queries.
CASES: list[tuple[str, Callable[[], cases.Case], int]] = [
    ("patches", load_patches, 1),
    ("patches", load_patches, 100),
    ("patches", load_patches, 2000),
    ("Fashion-MNIST", cases.CORE["Fashion-MNIST"], 30),
    ("Fashion-MNIST", cases.CORE["Fashion-MNIST"], 2000),
    ("News embeddings", cases.CORE["News embeddings"], 1000),
    ("spambase, unscaled", partial(cases.load_table, file="spambase.csv.gz"), 10_000),
    ("satimage", partial(cases.load_table, file="satimage.csv.gz"), 10_000),
    ("mammography", partial(cases.load_table, file="mammography.csv"), 10_000),
    ("letter", cases.CORE["letter"], 10),
    ("letter", cases.CORE["letter"], 10_000),
    ("magic", cases.CORE["magic"], 10_000),
    ("magic, unscaled", partial(cases.load_table, file="magic.csv"), 300),
    ("shuttle", cases.CORE["shuttle"], 10_000),
    ("skin", cases.CORE["skin"], 10_000),
    ("Gaussian", partial(cases.create_gaussian, 1_000_000, 3, 5), 5),
    ("Gaussian", partial(cases.create_gaussian, 1_000_000, 3, 10_000), 10_000),
    ("Gaussian", partial(cases.create_gaussian, 100_000, 8, 10_000), 10_000),
    ("Gaussian", partial(cases.create_gaussian, 100_000, 32, 300), 300),
    ("Gaussian", partial(cases.create_gaussian, 100_000, 128, 2000), 2000),
    ("Gaussian", partial(cases.create_gaussian, 300, 20, 10_000), 10_000),
    ("clustered", partial(draw, "clustered", 200_000, 24, 5000), 5000),
    ("sorted", partial(draw, "sorted", 50_000, 100, 1000), 1000),
    ("heavy-tailed", partial(draw, "heavy-tailed", 100_000, 12, 3000), 3000),
    ("heavy-tailed", partial(draw, "heavy-tailed", 50_000, 64, 1000), 1000),
    ("unscaled", partial(draw, "unscaled", 100_000, 40, 3000), 3000),
    ("integer", partial(draw, "integer", 100_000, 16, 3000), 3000),
    ("one-hot", partial(draw, "one-hot", 50_000, 64, 1000), 1000),
    ("duplicates", partial(draw, "duplicates", 200_000, 10, 5000), 5000),
    ("unlike queries", partial(draw, "unlike queries", 50_000, 30, 1000), 1000),
]


@contextmanager
def record_plan() -> Iterator[list[Any]]:
    """Yield the list of steps that the planner reports."""
    steps: list[Any] = []
    handler, logger = logging.Handler(), logging.getLogger("nearkin.search")
    handler.emit = lambda record: steps.append(record.args[0])
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield steps
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)


def search(rows: np.ndarray, queries: np.ndarray, backend: str | None) -> np.ndarray:
    return Index(rows, backend=backend).find_nearest(queries, K)[1]


def time_quickly(function: Callable[[], Any]) -> float:
    return measure_best_time(function, runs=15, budget=0.2, pause=0)[0]


def check_against_oracle(indices: np.ndarray, rows: np.ndarray, queries: np.ndarray) -> None:
    if not np.array_equal(indices[-1:], oracle.kneighbors(rows, queries[-1:], K)[1]):
        raise SystemExit("nearkin's neighbors differ from the oracle's.")


def time_forced_backends(rows: np.ndarray, queries: np.ndarray, limit: float) -> dict[str, float]:
    """Return the seconds of each back end that could be faster than about `limit` seconds."""
    times = {}
    for backend in "brute", *QUANTIZED_BACKENDS:
        if backend == "pca" and rows.shape[1] < 320:
            continue
        search(rows[:3000], queries[:100], backend)  # compiles
        index, probe = Index(rows, backend=backend), queries[:PROBE_QUERY_COUNT]
        if backend == "brute":
            probe = probe[: 1 + 2**22 // rows.size]
        if backend == "kdtree" and rows.size > 2**25:  # building alone takes longer
            continue
        index.find_nearest(probe[:16], K)
        seconds = measure_best_time(partial(index.find_nearest, probe, K), runs=1, pause=0)[0]
        if seconds * len(queries) / len(probe) > MAX_PROBE_RATIO * limit + 0.1:
            continue
        times[backend] = time_quickly(partial(search, rows, queries, backend))
    return times


def compare_case(name: str, load: Callable[[], cases.Case], query_count: int) -> list[Any]:
    rows, queries = load()
    queries = queries[:query_count]
    search(rows, queries, None)
    with record_plan() as steps:
        check_against_oracle(search(rows, queries, None), rows, queries)
    seconds = time_quickly(partial(search, rows, queries, None))
    forced = time_forced_backends(rows, queries, seconds)
    best = min(forced, key=forced.__getitem__)
    for _ in range(2):  # alternate, in case the machine's load has changed
        seconds = min(seconds, time_quickly(partial(search, rows, queries, None)))
        forced[best] = min(forced[best], time_quickly(partial(search, rows, queries, best)))
    chosen = max(steps, key=lambda step: step.resolved_count).backend
    shape = f"{len(rows):,} x {rows.shape[1]}"
    return [name, shape, f"{len(queries):,}", chosen, seconds, best, seconds / forced[best]]


def compare_choices() -> None:
    ratios = []

    def generate_lines() -> Iterator[list[str]]:
        for case in CASES:
            try:
                *description, seconds, best, ratio = compare_case(*case)
            except FileNotFoundError:
                continue
            ratios.append(ratio)
            yield [*description, f"{seconds * 1e3:,.1f}", best, f"{ratio:.2f}"]

    header = ["Case", "Rows", "Queries", "Planner's choice", "ms", "Best forced", "Time ratio"]
    print_table(header, generate_lines())
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


def search_faiss(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    import faiss

    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows)
    return index.search(queries, K)[1]


def compare_filters() -> None:
    """A fitted model gets a new mask in each call. FAISS is given the subset, already indexed."""
    import faiss

    rows, all_queries = cases.create_gaussian(1_000_000, 128, 1000)
    rng = np.random.default_rng(0)
    masks = [rng.random(len(rows)) < 0.2 for _ in range(5)]
    subset = faiss.IndexFlatL2(rows.shape[1])
    subset.add(rows[masks[0]])
    model = nearkin.NearestNeighbors(n_neighbors=K, copy=False).fit(rows)
    model.kneighbors(all_queries)
    result = model.kneighbors(all_queries, row_filter=masks[0])[1]
    check_against_oracle(np.cumsum(masks[0])[result] - 1, rows[masks[0]], all_queries)

    def time_query_count(count: int) -> list[str]:
        queries, remaining_masks = all_queries[:count], reversed(masks)
        model.kneighbors(queries, row_filter=masks[0])
        theirs = measure_best_time(lambda: subset.search(queries, K))[0]
        ours = measure_best_time(
            lambda: model.kneighbors(queries, row_filter=next(remaining_masks))
        )[0]
        unfiltered = measure_best_time(lambda: model.kneighbors(queries))[0]
        times = (f"{seconds * 1e3:,.1f}" for seconds in (unfiltered, ours, theirs))
        return [f"{count:,}", *times, f"{theirs / ours:.1f}"]

    header = ["Queries", "Unfiltered, ms", "20% of the rows, ms", "FAISS on those, ms", "Ratio"]
    print_table(header, map(time_query_count, (1, 30, 1000)))


if __name__ == "__main__":
    run_sections(choices=compare_choices, filters=compare_filters)
