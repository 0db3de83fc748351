"""Small calls beside FAISS flat, and the first use on an empty kernel cache.

python -m benchmarks.latency [SECTION...]
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import nearkin
from benchmarks.distributions import draw
from benchmarks.harness import DATA, print_table, run_sections
from benchmarks.peers import search_faiss

K = 10
QUERY_COUNTS = 1, 10, 30, 100


def time_alternately(*jobs: Callable[[], Any]) -> list[float]:
    """Return each job's best seconds a call. Taking turns exposes the jobs to the same noise."""
    best_times = [math.inf] * len(jobs)
    for _ in range(2):
        for index, job in enumerate(jobs):
            time.sleep(0.2)  # the last contestant's idle OpenMP threads spin for a while
            job()
            call_count = 1 + int(2e-3 / timeit.timeit(job, number=1))
            seconds = min(timeit.repeat(job, number=call_count, repeat=5)) / call_count
            best_times[index] = min(best_times[index], seconds)
    return best_times


def search_nearkin(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    return nearkin.NearestNeighbors(n_neighbors=k).fit(rows).kneighbors(queries)[1]


def compare_fit_and_queries() -> None:
    def measure_lines() -> Iterator[list[str]]:
        for shape in itertools.product((1_000, 10_000, 100_000), (8, 64, 384)):
            rows, queries = draw("clustered", *shape, max(QUERY_COUNTS))
            line = ["{:,} x {}".format(*shape)]
            for count in QUERY_COUNTS:
                searches = search_nearkin, search_faiss
                ours, theirs = time_alternately(
                    *(partial(f, rows, queries[:count], K) for f in searches)
                )
                mark = " †" * int(ours > 1.2 * theirs + 5e-5)
                line.append(f"{ours * 1e3:.2f} / {theirs * 1e3:.2f}{mark}")
            yield line

    print_table(["ms: nearkin / FAISS", *(f"{n} queries" for n in QUERY_COUNTS)], measure_lines())


def compare_one_query() -> None:
    import faiss

    def measure_lines() -> Iterator[list[str]]:
        for shape in (150, 4), (150, 100), (1_000, 64), (10_000, 384):
            rows, query = draw("clustered", *shape, 1)
            index = faiss.IndexFlatL2(shape[1])
            index.add(rows)
            model = nearkin.KNeighborsClassifier(5).fit(rows, rows[:, 0] > 0)
            jobs = model.kneighbors, model.predict, partial(index.search, k=5)
            times = time_alternately(*(partial(job, query) for job in jobs))
            yield ["{:,} x {}".format(*shape), *(f"{seconds * 1e6:.1f}" for seconds in times)]

    print_table(["One query, µs", "`kneighbors`", "`predict`", "FAISS"], measure_lines())


FIRST_USE = """
import json, sys, time
import numpy as np, pandas as pd
from nearkin import AutoKNNClassifier, KNeighborsClassifier

def measure(job, *arguments):
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start

if sys.argv[1].endswith(".csv"):
    X = pd.read_csv(sys.argv[1])
    model, y = AutoKNNClassifier(), X.pop(X.columns[int(sys.argv[2])])
else:
    X = np.random.default_rng(0).normal(size=list(map(int, sys.argv[1:]))).astype(np.float32)
    model, y = KNeighborsClassifier(), X[:, 0] > 0
times = [measure(model.fit, X, y)]
for count in [1, 1, 10, 100, 800] * 6:
    times.append(measure(model.predict, X[:count]))
    time.sleep(0.2)
print(json.dumps(times))
"""


def measure_first_use() -> None:
    def measure_lines() -> Iterator[list[str]]:
        for name, arguments in {
            "Tuned, Titanic": (DATA / "titanic.csv", 1),
            "Tuned, Adult": (DATA / "adult-train.csv", -1),
            "Plain, 200,000 x 8": (200_000, 8),
            "Plain, 50,000 x 128": (50_000, 128),
        }.items():
            command = [sys.executable, "-c", FIRST_USE, *map(str, arguments)]
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                cold, _, warm = (
                    np.array(json.loads(run_with_cache(command, directory, background)))
                    for background in "100"
                )
            extra = cold - warm
            yield [name, *(f"{value:.2f}" for value in (*extra[:2], extra[2:].max()))]

    header = ["Extra seconds on an empty cache", "`fit`", "First request", "Worst later request"]
    print_table(header, measure_lines())


def run_with_cache(command: list[str], directory: str, background: str) -> str:
    environment = os.environ | {
        "NUMBA_CACHE_DIR": directory,
        "NEARKIN_BACKGROUND_COMPILE": background,
    }
    return subprocess.check_output(command, env=environment, text=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    run_sections(fit=compare_fit_and_queries, query=compare_one_query, first=measure_first_use)
