"""Time series: the UCR archive's published errors, accuracy, and speed beside the peers.

Run `python -m benchmarks.series [published] [accuracy] [minirocket] [search] [window]`.
"""

import csv
import math
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import nearkin
from benchmarks.harness import DATA, measure_best_time, print_table, run_sections
from nearkin.learn.series.selection import get_sample_size
from nearkin.search import Index, Request
from nearkin.search.threads import get_thread_count
from tests import oracle

# TimeSeriesClassifier's constants were settled on the other sets.
HELD_OUT_SETS = "CBF", "ElectricDevices", "FacesUCR"
_MAX_PEER_CELLS = 1e9  # limits the test rows of a timed search, since the peers take seconds


class SeriesSet(NamedTuple):
    name: str
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    published: dict[str, str]

    @property
    def learned_window(self) -> float:
        return int(self.published["learned_window_pct"]) / 100


def load_sets(*, normalize: bool) -> Iterator[SeriesSet]:
    """With `normalize`, Crop is z-normalized, as the others are and its published errors assume."""
    with (DATA / "series" / "INDEX.csv").open(encoding="utf-8") as file:
        entries = list(csv.DictReader(file))
    for entry in entries:
        data = np.load(DATA / "series" / f"{entry['name']}.npz")
        X, X_test = data["X"], data["X_test"]
        if normalize and entry["name"] == "Crop":
            X, X_test = ((A - A.mean(1)[:, None]) / A.std(1)[:, None] for A in (X, X_test))
        yield SeriesSet(entry["name"], X, data["y"], X_test, data["y_test"], entry)


def measure_error_range(data: SeriesSet, window: float) -> str:
    """Return the 1-NN error, or its range over the ways to settle equal distances."""
    index = Index(data.X, "dtw", {"window": window})
    neighbors = index.search(data.X_test, Request(1, ties=True))
    starts = neighbors.offsets[:-1]
    for query, entry in zip(data.X_test[:3], starts, strict=False):
        row = data.X[neighbors.indices[entry]]
        assert neighbors.distances[entry] == oracle.dtw(query, row, window)
    is_wrong = data.y[neighbors.indices] != np.repeat(data.y_test, neighbors.sizes)
    errors = (one.reduceat(is_wrong, starts).mean() for one in (np.logical_and, np.logical_or))
    return " to ".join(dict.fromkeys(f"{error:.4f}" for error in errors))


def published() -> None:
    def measure(data: SeriesSet) -> Iterator[str]:
        yield data.name
        for window, key in (0.0, "ed"), (data.learned_window, "dtw_learned"), (1.0, "dtw_full"):
            yield measure_error_range(data, window)
            yield f"{float(data.published[f'published_{key}']):.4f}"

    header = "Set,Window 0,Published,Learned window,Published,Unconstrained,Published"
    print_table(header.split(","), (list(measure(data)) for data in load_sets(normalize=True)))


def accuracy() -> None:
    errors = {}

    def measure(data: SeriesSet) -> list[object]:
        start = time.process_time()
        model = nearkin.TimeSeriesClassifier(n_jobs=1).fit(data.X, data.y)
        fitted = time.process_time()
        error = 1 - model.score(data.X_test, data.y_test)
        times = f"{fitted - start:.2f}", f"{time.process_time() - fitted:.2f}"
        errors[data.name] = float(data.published["published_dtw_learned"]), error
        voters = "; ".join(str(voter.distance) for voter in model.voters_)
        return [data.name, *(f"{value:.4f}" for value in errors[data.name]), *times, voters]

    sets = list(load_sets(normalize=False))
    nearkin.TimeSeriesClassifier().fit(sets[0].X[:99], sets[0].y[:99]).predict(sets[0].X)
    header = ["Set", "Published", "nearkin", "fit, s", "predict, s", "Voters"]
    print_table(header, map(measure, sets))
    for title, names in ("All", errors), ("Held out", HELD_OUT_SETS):
        expected, actual = np.mean([errors[name] for name in names], axis=0)
        print(f"\n{title}: {actual:.4f} against {expected:.4f}, a ratio of {actual / expected:.2f}")


def minirocket() -> None:
    from aeon.classification.convolution_based import MiniRocketClassifier

    def measure(data: SeriesSet) -> list[object]:
        start = time.process_time()
        model = MiniRocketClassifier(random_state=0).fit(data.X[:, None], data.y)
        error = np.mean(model.predict(data.X_test[:, None]) != data.y_test)
        return [data.name, f"{error:.4f}", f"{time.process_time() - start:.1f}"]

    print_table(["Set", "MiniRocket", "CPU seconds"], map(measure, load_sets(normalize=False)))


def search_with_wildboar(
    X: np.ndarray, queries: np.ndarray, steps: int, thread_count: int, k: int = 1, **options: Any
) -> np.ndarray:
    from wildboar.distance import argmin_distance

    # Its window counts the diagonal, and is rounded down.
    settings = {"metric": "dtw", "metric_params": {"r": min((steps + 1.5) / X.shape[1], 1.0)}}
    settings = settings if steps else {"metric": "euclidean"}
    options |= {"k": k, "n_jobs": thread_count, "return_distance": True}
    return argmin_distance(queries, X, **settings, **options)[1]


def list_peer_searches(
    X: np.ndarray, queries: np.ndarray, steps: int
) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """Yield each peer's ways to find the nearest distances."""
    from aeon.classification.distance_based import KNeighborsTimeSeriesClassifier
    from dtaidistance import dtw
    from wildboar.distance.lb import DtwKeoghLowerBound

    thread_count, length = get_thread_count(None), X.shape[1]

    def search_with_bounds() -> np.ndarray:
        bounds = DtwKeoghLowerBound((steps + 1.5) / length, kind="left").fit(X).transform(queries)
        return search_with_wildboar(X, queries, steps, thread_count, lower_bound=bounds)

    def search_with_aeon() -> np.ndarray:
        params = {"window": (steps + 0.5) / length} if 0 < steps < length else {}
        model = KNeighborsTimeSeriesClassifier(
            "dtw" if steps else "squared", params, n_jobs=thread_count
        )
        return np.sqrt(model.fit(X, np.arange(len(X)) % 2).kneighbors(queries)[0])

    def search_with_dtaidistance() -> np.ndarray:
        block = (0, len(queries)), (len(queries), len(queries) + len(X))
        distances = dtw.distance_matrix_fast(
            np.vstack([queries, X]), window=steps + 1, block=block, compact=True
        )
        return np.reshape(distances, (len(queries), len(X))).min(axis=1)

    yield "wildboar", lambda: search_with_wildboar(X, queries, steps, thread_count)
    if 0 < steps < length:
        yield "wildboar", search_with_bounds
    yield "aeon", search_with_aeon
    yield "dtaidistance", search_with_dtaidistance


def search() -> None:
    ratios = []

    def measure(data: SeriesSet, window: float) -> list[object]:
        length = data.X.shape[1]
        steps = math.ceil(window * length)
        cell_count = data.X.size * min(2 * steps + 20, length)
        queries = data.X_test[: max(get_thread_count(None), int(_MAX_PEER_CELLS / cell_count))]
        model = nearkin.NearestNeighbors(
            n_neighbors=1, metric="dtw", metric_params={"window": window}
        )
        model.fit(data.X[:99]).kneighbors(queries[:1])
        seconds, (expected, _) = measure_best_time(
            lambda: model.fit(data.X).kneighbors(queries), budget=0.5
        )
        X, float64_queries = data.X.astype(float), queries.astype(float)  # the peers' own dtype
        for _, job in list_peer_searches(X[:4], float64_queries[:2], steps):
            job()
        times: dict[str, float] = {}
        for name, job in list_peer_searches(X, float64_queries, steps):
            elapsed, distances = measure_best_time(job, budget=0.3, pause=0.05)
            np.testing.assert_allclose(np.ravel(distances), expected[:, 0], atol=1e-6, err_msg=name)
            times[name] = min(elapsed, times.get(name, math.inf))
        ratios.append(min(times.values()) / seconds)
        shape = f"{len(data.X):,} x {length}", f"{len(queries):,}"
        milliseconds = (f"{1000 * value:,.1f}" for value in (*times.values(), seconds))
        return [f"{data.name}, {window:.0%}", *shape, *milliseconds, f"**{ratios[-1]:.1f}**"]

    header = "Set and window,Series,Queries,wildboar,aeon,dtaidistance,nearkin,Ratio"
    sets = load_sets(normalize=True)
    lines = (measure(data, window) for data in sets for window in (data.learned_window, 1.0))
    print_table(header.split(","), lines)
    print(f"\nGeometric mean: {geometric_mean(ratios):.1f}")


def window() -> None:
    """Time the choice of a window for 1-NN, in CPU seconds on one thread."""
    ratios = []

    def measure(data: SeriesSet) -> list[object]:
        model = nearkin.TimeSeriesClassifier(
            1, weights="uniform", normalize=False, derivative=0, n_jobs=1
        )
        model.fit(data.X[:99], data.y[:99])
        start = time.process_time()
        model.fit(data.X, data.y)
        seconds = time.process_time() - start

        # The whole grid would take days, so time every tenth window on a few series, and scale.
        X, length = data.X.astype(float), data.X.shape[1]
        grid = np.unique(np.ceil(np.arange(101) * length / 100)).astype(int)
        timed_steps = np.unique([*grid[::10], grid[-1]])
        queries = X[:: math.ceil(len(X) * X.size * length / 2e8)]
        times = []
        for steps in timed_steps.tolist():
            start = time.process_time()
            search_with_wildboar(X, queries, steps, 1, k=2)  # the nearest is the series itself
            times.append((time.process_time() - start) / len(queries))
        scored_count = min(len(X), get_sample_size(X.size * length))
        peer_seconds = np.interp(grid, timed_steps, times).sum() * scored_count
        ratios.append(peer_seconds / seconds)
        error = 1 - model.score(data.X_test, data.y_test)
        return [
            *(data.name, f"{scored_count:,}", f"{peer_seconds:,.1f}", f"{seconds:.3f}"),
            *(f"**{ratios[-1]:,.0f}**", f"{model.window_:.0%}", f"{error:.4f}"),
        ]

    header = ["Set", "Series scored", "wildboar", "nearkin", "Ratio", "Window", "Test error"]
    print_table(header, map(measure, load_sets(normalize=True)))
    print(f"\nGeometric mean: {geometric_mean(ratios):,.0f}")


if __name__ == "__main__":
    run_sections(published, accuracy, minirocket, search, window)
