"""The classes that learn, impute or resample, at the wide benchmark's shapes, beside a peer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from imblearn import under_sampling
from sklearn import impute, neighbors
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import nearkin
from benchmarks import peers
from benchmarks.distributions import draw
from benchmarks.harness import measure_best_time, print_table, run_sections
from benchmarks.wide import LARGE, MEDIUM, SMALL, Shape, format_shape

Job = Callable[[], Any]


class Comparison(NamedTuple):
    ours: Job
    peer: Job
    is_feasible: bool  # the peer finishes in about a minute


def list_comparisons(shape: Shape) -> dict[str, Comparison]:
    row_count, feature_count, _ = shape
    X, queries = draw("clustered", *shape)
    values = X[:, 0] + X[:, 1] ** 2 / 5
    y = (values > np.quantile(values, 0.7)).astype(int)
    sample = queries[: 50_000_000 // row_count]
    incomplete = np.where(np.random.default_rng(0).random(sample.shape) < 0.1, np.nan, sample)
    jobs, prototype_count = {"n_jobs": peers.choose_n_jobs(X)}, min(row_count // 20, 200)

    def predict(model: Any, target: np.ndarray = y) -> Job:
        return lambda: model.fit(X, target).predict(queries)

    def pair_jobs(name: str, peer_module: Any, job: Callable[[Any], Any]) -> tuple[Job, Job]:
        return partial(job, getattr(nearkin, name)), partial(job, getattr(peer_module, name))

    def pair_sampler_jobs(name: str) -> tuple[Job, Job]:
        return pair_jobs(
            name, under_sampling, lambda model_class: model_class(**jobs).fit_resample(X, y)
        )

    def run_k_means() -> np.ndarray:
        centroids = [
            KMeans(prototype_count // 2, random_state=0).fit(X[y == c]).cluster_centers_
            for c in (0, 1)
        ]
        labels = np.repeat([0, 1], prototype_count // 2)
        return neighbors.KNeighborsClassifier(1).fit(np.vstack(centroids), labels).predict(queries)

    all_pairs, forests = row_count < 1e5 or feature_count < 10, row_count < 1e5
    return {
        "kneighbors_graph": Comparison(
            *pair_jobs("kneighbors_graph", neighbors, lambda graph: graph(X, 10, **jobs)), all_pairs
        ),
        "KNNImputer": Comparison(
            *pair_jobs(
                "KNNImputer", impute, lambda model_class: model_class().fit(X).transform(incomplete)
            ),
            True,
        ),
        "EditedNearestNeighbours": Comparison(
            *pair_sampler_jobs("EditedNearestNeighbours"), all_pairs
        ),
        "TomekLinks": Comparison(*pair_sampler_jobs("TomekLinks"), all_pairs),
        "CondensedNearestNeighbour": Comparison(
            *pair_sampler_jobs("CondensedNearestNeighbour"), row_count < 1e3
        ),
        "AutoKNNClassifier, against a forest": Comparison(
            predict(nearkin.AutoKNNClassifier()), predict(RandomForestClassifier(**jobs)), forests
        ),
        "AutoKNNRegressor, against a forest": Comparison(
            predict(nearkin.AutoKNNRegressor(), values),
            predict(RandomForestRegressor(max_features="sqrt", **jobs), values),
            forests,
        ),
        "FeatureWeighter, against NCA": Comparison(
            lambda: nearkin.FeatureWeighter().fit(X, y),
            lambda: neighbors.NeighborhoodComponentsAnalysis().fit(X, y),
            row_count < 1e3,
        ),
        "PrototypeClassifier, against k-means": Comparison(
            predict(nearkin.PrototypeClassifier(prototype_count)), run_k_means, True
        ),
    }


def measure_ratio(comparison: Comparison) -> str:
    if not comparison.is_feasible:
        return ""
    comparison.ours()  # compiles
    peer, ours = (measure_best_time(job, 15, 0.3)[0] for job in (comparison.peer, comparison.ours))
    return f"{peer / ours:,.1f}"


def measure_rows(shapes: list[Shape]) -> Iterator[list[str]]:
    columns = [
        {name: measure_ratio(comparison) for name, comparison in list_comparisons(shape).items()}
        for shape in shapes
    ]
    return ([name, *(column[name] for column in columns)] for name in columns[0])


def print_ratios(shapes: list[Shape]) -> None:
    print_table(["Times faster than the peer", *map(format_shape, shapes)], measure_rows(shapes))


if __name__ == "__main__":
    run_sections(small=partial(print_ratios, SMALL + MEDIUM), large=partial(print_ratios, LARGE))
