"""Synthetic float32 tables of many shapes, for the wide benchmark."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from benchmarks.cases import Case


def _draw_normal(rng: Generator, count: int, width: int) -> np.ndarray:
    return rng.standard_normal((count, width), np.float32)


def _draw_clustered(rng: Generator, count: int, width: int) -> np.ndarray:
    centroids, spreads = 5 * _draw_normal(rng, 50, width), rng.uniform(0.2, 1.5, (50, 1))
    labels = rng.integers(0, 50, count)
    return centroids[labels] + spreads[labels].astype(np.float32) * _draw_normal(rng, count, width)


def _draw_one_hot(rng: Generator, count: int, width: int) -> np.ndarray:
    values, levels = np.zeros((count, width), np.float32), min(width // 2, 8)
    for first in range(0, width - levels + 1, levels):
        values[np.arange(count), first + rng.integers(0, levels, count)] = 1
    return values


def _draw_duplicates(rng: Generator, count: int, width: int) -> np.ndarray:
    distinct_count = 10 + count // 50
    return _draw_normal(rng, distinct_count, width)[
        (distinct_count * rng.random(count) ** 3).astype(int)
    ]


_VALUES: dict[str, Callable[[Generator, int, int], np.ndarray]] = {
    "clustered": _draw_clustered,
    "heavy-tailed": lambda rng, *shape: np.exp(1.5 * _draw_normal(rng, *shape)),
    "unscaled": lambda rng, *shape: _draw_normal(rng, *shape) * np.geomspace(0.01, 1000, shape[1]),
    "integer": lambda rng, *shape: rng.integers(0, 10, shape, np.uint8),
    "one-hot": _draw_one_hot,
    "sorted": _draw_clustered,
    "duplicates": _draw_duplicates,
    "unlike queries": _draw_normal,
}
DISTRIBUTIONS = tuple(_VALUES)


def draw(name: str, count: int, width: int, n_queries: int, seed: int = 0) -> Case:
    values = _VALUES[name](np.random.default_rng(seed), count + n_queries, width)
    rows, queries = np.split(values.astype(np.float32, copy=False), [count])
    if name == "sorted":
        rows = rows[np.argsort(rows[:, 0])]
    if name == "unlike queries":
        queries = 3 * queries + 4
    return rows, queries
