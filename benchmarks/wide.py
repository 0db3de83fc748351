"""Shapes and distributions that nothing was tuned to, each beside its fastest peer.

Arguments, if any, name the tables to print: distributions, k, classes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import neighbors

import nearkin
from benchmarks import peers
from benchmarks.core import K, time_nearkin
from benchmarks.distributions import DISTRIBUTIONS, draw
from benchmarks.harness import measure_best_time, print_table, run_sections
from nearkin.search import Index

Shape = tuple[int, int, int]

SMALL = [(150, 6, 50), (150, 100, 50)]
MEDIUM = [(20_000, 6, 5000), (20_000, 100, 2000)]
LARGE = [(1_000_000, 6, 20_000), (1_000_000, 48, 500)]

_quick = partial(measure_best_time, runs=15, budget=0.15, pause=0.03)


def format_shape(shape: Shape) -> str:
    return f"{shape[0]:,} x {shape[1]}, {shape[2]:,} queries"


def _measure_ratio(rows: np.ndarray, queries: np.ndarray, k: int) -> str:
    peer, seconds = peers.find_fastest(rows, queries, k)
    return f"{seconds / time_nearkin(rows, queries, k, budget=0.15):.1f} {peer}"


def compare_distributions() -> None:
    shapes = SMALL + MEDIUM + LARGE
    lines = (
        [name, *(_measure_ratio(*draw(name, *s), K) for s in shapes)] for name in DISTRIBUTIONS
    )
    print_table(["Times faster than the fastest peer", *map(format_shape, shapes)], lines)


def compare_k() -> None:
    cases = [draw("clustered", *shape) for shape in MEDIUM]
    lines = (
        [f"k = {k:,}", *(_measure_ratio(*case, k) for case in cases)] for k in (1, 10, 100, 1000)
    )
    print_table(["Clustered rows", *map(format_shape, MEDIUM)], lines)


def _create_jobs(shape: Shape) -> dict[str, Callable[[Any], Any]]:
    """Whole jobs, given the module that holds the classes."""
    X, queries = draw("clustered", *shape)
    y, values = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.3, 0.6])), X[:, 1]
    radius = float(np.median(Index(X).find_nearest(queries[:50], K)[0][:, -1]))
    frames = [pd.DataFrame(table).add_prefix("x") for table in (X, queries)]
    near = {"n_jobs": peers.choose_n_jobs(X), "n_neighbors": K}
    within = {"n_jobs": peers.choose_n_jobs(X), "radius": radius}

    def predict(name: str, target: np.ndarray, **settings: Any) -> Callable[[Any], Any]:
        return lambda module: getattr(module, name)(**settings).fit(X, target).predict(queries)

    def transform(name: str, **settings: Any) -> Callable[[Any], Any]:
        return lambda module: getattr(module, name)(**settings).fit(X).transform(queries)

    return {
        "`fit` alone": lambda module: module.KNeighborsClassifier(**near).fit(X, y),
        "KNeighborsClassifier": predict("KNeighborsClassifier", y, **near),
        "The same on pandas frames": lambda module: (
            module.KNeighborsClassifier(**near).fit(frames[0], y).predict(frames[1])
        ),
        "KNeighborsRegressor": predict("KNeighborsRegressor", values, **near),
        "RadiusNeighborsClassifier": predict(
            "RadiusNeighborsClassifier", y, outlier_label="most_frequent", **within
        ),
        "RadiusNeighborsRegressor": predict("RadiusNeighborsRegressor", values, **within),
        "KNeighborsTransformer": transform("KNeighborsTransformer", **near),
        "RadiusNeighborsTransformer": transform("RadiusNeighborsTransformer", **within),
        "NearestCentroid": predict("NearestCentroid", y),
    }


def compare_classes() -> None:
    def measure_job_ratio(job: Callable[[Any], Any]) -> str:
        job(nearkin)
        return f"{_quick(partial(job, neighbors))[0] / _quick(partial(job, nearkin))[0]:,.1f}"

    shapes = SMALL + MEDIUM + LARGE
    columns = [
        {name: measure_job_ratio(job) for name, job in _create_jobs(shape).items()}
        for shape in shapes
    ]
    lines = ([name, *(column[name] for column in columns)] for name in columns[0])
    print_table(["Times faster than scikit-learn", *map(format_shape, shapes)], lines)


if __name__ == "__main__":
    run_sections(distributions=compare_distributions, k=compare_k, classes=compare_classes)
