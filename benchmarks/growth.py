"""Every feature on a small table, a usual one and ten times that, with a fixed number of queries.

python -m benchmarks.growth [python] [large] [commands]
"""

import io
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

import nearkin
from benchmarks.commands import enter_empty_directory, run_nearkin
from benchmarks.distributions import draw
from benchmarks.harness import measure_best_time, print_table, run_sections

ROW_COUNTS = 200, 20_000, 200_000
QUERY_COUNT = 1000
Jobs = dict[str, Callable[[], Any]]


def draw_table(row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    X, queries = draw("clustered", row_count, 24, QUERY_COUNT)
    y, query_y = ((rows[:, 0] + rows[:, 1] ** 2 / 5 > 4).astype(int) for rows in (X, queries))
    return X, y, queries, query_y


def create_search_jobs(row_count: int) -> Jobs:
    """Each job fits a model, and then answers the queries."""
    X, y, queries, query_y = draw_table(row_count)
    incomplete = np.where(np.random.default_rng(0).random(queries.shape) < 0.1, np.nan, queries)
    ids, mask = np.arange(row_count) * 7, np.arange(row_count) % 5 == 0

    def fit(**params: Any) -> Any:
        return nearkin.KNeighborsClassifier(**params).fit(X, y)

    def update() -> Any:
        model = nearkin.KNeighborsClassifier().fit(X, y, row_ids=ids).remove(row_ids=ids[:50])
        return model.partial_fit(queries, query_y, row_ids=-1 - np.arange(QUERY_COUNT)).predict(
            queries
        )

    def reload() -> Any:
        nearkin.save(fit(), file := io.BytesIO())
        file.seek(0)
        return nearkin.load(file).predict(queries)

    return {
        "`predict`": lambda: fit().predict(queries),
        "By Manhattan": lambda: fit(metric="manhattan").predict(queries),
        "By cosine": lambda: fit(metric="cosine").predict(queries),
        "With `target_recall=0.95`": lambda: fit(target_recall=0.95).predict(queries),
        "With a `row_filter`": lambda: fit().predict(queries, row_filter=mask),
        "After updates by id": update,
        "After `save` and `load`": reload,
        "After `warm_up_model`": lambda: nearkin.warm_up_model(fit()).predict(queries),
        "`explain`": lambda: fit().explain(queries),
        "`score_novelty`": lambda: fit().score_novelty(queries),
        "`calibrate`, `predict_set`": lambda: (
            fit().calibrate(queries, query_y).predict_set(queries)
        ),
        "`measure_curve`": lambda: fit().measure_curve(X=queries, y=query_y),
        "`evaluate_model`": lambda: nearkin.evaluate_model(
            nearkin.KNeighborsClassifier(), X, y, X_test=queries, y_test=query_y
        ),
        "KDTree": lambda: nearkin.KDTree(X).query(queries, 5),
        "NearestCentroid": lambda: nearkin.NearestCentroid().fit(X, y).predict(queries),
        "KNNImputer": lambda: nearkin.KNNImputer().fit(X).transform(incomplete),
    }


def create_learning_jobs(row_count: int) -> Jobs:
    X, y, queries, _ = draw_table(row_count)

    def predict(model: Any, query_count: int = QUERY_COUNT) -> Callable[[], Any]:
        return lambda: model.fit(X, y).predict(queries[:query_count])

    return {
        "FeatureWeighter": lambda: nearkin.FeatureWeighter().fit(X, y),
        "AutoKNNClassifier": predict(nearkin.AutoKNNClassifier()),
        "PrototypeClassifier, 100 centres": predict(nearkin.PrototypeClassifier(100)),
        "By DTW, 100 queries": predict(nearkin.KNeighborsClassifier(metric="dtw"), 100),
        "TimeSeriesClassifier, 100 queries": predict(nearkin.TimeSeriesClassifier(), 100),
        # Every row is a query in these, so their queries grow too.
        "`audit_dataset`": lambda: nearkin.audit_dataset(X, y),
        "LocalOutlierFactor": lambda: nearkin.LocalOutlierFactor().fit_predict(X),
        "EditedNearestNeighbours": lambda: nearkin.EditedNearestNeighbours().fit_resample(X, y),
    }


def measure_cost(job: Callable[[], Any]) -> tuple[float, float]:
    """Return the milliseconds, and the peak of the traced megabytes."""
    job()  # a new size may take a path that is yet to be compiled
    seconds = measure_best_time(job, runs=15, budget=0.5, pause=0.03)[0]
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds * 1e3, peak / 1e6


def format_figure(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def print_growth(row_counts: Sequence[int], *factories: Callable[[int], Jobs]) -> None:
    def measure_lines() -> Iterator[list[str]]:
        for create_jobs in factories:
            sizes = list(map(create_jobs, row_counts))
            for name in sizes[0]:
                times, peaks = zip(*(measure_cost(jobs[name]) for jobs in sizes), strict=True)
                figures = *times, times[-1] / times[-2], peaks[-1], peaks[-1] / peaks[-2]
                yield [name, *map(format_figure, figures)]

    header = [f"{count:,} rows, ms" for count in row_counts]
    print_table(["", *header, "Growth", "Peak MB", "Growth"], measure_lines())


COMMANDS = (
    "fit train.csv --k 5 --id name --coverage 0.9 -o model",
    "predict model new.csv --proba --novelty --coverage 0.9 -o out.csv",
    "explain model new.csv --row 1,2,3 --json",
    "evaluate model --test new.csv",
    "evaluate train.csv --id name --test new.csv --k 1,3,5 --report out.html",
    "audit train.csv --id name -o out.csv",
    "schema train.csv",
    "warm-up model",
)


@enter_empty_directory()
def print_command_growth() -> None:
    columns = []
    for row_count in ROW_COUNTS:
        X, y, queries, query_y = draw_table(row_count)
        for path, rows, labels in ("train.csv", X, y), ("new.csv", queries, query_y):
            frame = pl.DataFrame(rows).with_columns(label=np.array(["no", "yes"])[labels])
            frame.select(
                pl.format("r{}", pl.int_range(pl.len())).alias("name"), pl.all()
            ).write_csv(path)
        jobs = [partial(run_nearkin, command) for command in COMMANDS]
        columns.append([measure_best_time(job, runs=2, budget=60)[0] for job in jobs])
    lines = zip(COMMANDS, *columns, strict=True)
    header = ["Command", *(f"{count:,} rows, s" for count in ROW_COUNTS)]
    print_table(header, ([f"`{command}`", *map(format_figure, times)] for command, *times in lines))


if __name__ == "__main__":
    run_sections(
        python=partial(print_growth, ROW_COUNTS, create_search_jobs, create_learning_jobs),
        large=partial(print_growth, (200_000, 2_000_000), create_search_jobs),
        commands=print_command_growth,
    )
