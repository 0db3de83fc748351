"""Whole estimator jobs beside scikit-learn: imputing, one-row prediction and adding rows.

Run with `python -m benchmarks.toolkit`. Every answer is compared with the peer's in the same run.
"""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import impute, neighbors
from sklearn.datasets import load_iris

import nearkin
from benchmarks.harness import DATA, measure_best_time, print_table, use_best_blas

Line = tuple[str, ...]


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], calls: int = 1) -> Line:
    """Time two jobs that each make `calls` calls, and show how far their answers agree."""
    ours()
    (our_time, our_answer), (their_time, their_answer) = (
        measure_best_time(ours),
        measure_best_time(theirs),
    )
    agreement = np.isclose(our_answer, their_answer).mean()
    times = (f"{seconds / calls * 1e3:,.3f}" for seconds in (our_time, their_time))
    return name, *times, f"{their_time / our_time:.1f}", f"{agreement:.2%}"


def add_missing_values(rows: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(rows.shape) < 0.1, np.nan, rows)


def make_gaussian(n_rows: int, n_columns: int) -> np.ndarray:
    return np.random.default_rng(1).normal(size=(n_rows, n_columns))


def impute_table(name: str, rows: np.ndarray) -> Line:
    table = add_missing_values(rows)
    gaps = np.isnan(table)
    return compare(
        f"Impute {name}, {len(rows):,} x {rows.shape[1]}",
        lambda: nearkin.KNNImputer().fit_transform(table)[gaps],
        lambda: impute.KNNImputer().fit_transform(table)[gaps],
    )


def predict_one_row() -> Line:
    X, y = load_iris(return_X_y=True)
    queries = [row[None] for row in X + make_gaussian(*X.shape) / 10]
    ours, theirs = (module.KNeighborsClassifier().fit(X, y) for module in (nearkin, neighbors))
    return compare(
        "`predict` one row on iris, 150 x 4",
        lambda: [ours.predict(query) for query in queries],
        lambda: [theirs.predict(query) for query in queries],
        len(queries),
    )


def add_and_predict(n_rows: int = 100_000, steps: int = 50) -> Line:
    """scikit-learn must refit to add a row, which is cheapest without a tree."""
    X = make_gaussian(n_rows + steps, 16)
    y = (X[:, 0] > 0).astype(int)

    def run_nearkin() -> list[np.ndarray]:
        model, answers = nearkin.KNeighborsClassifier().fit(X[:n_rows], y[:n_rows]), []
        for row in range(n_rows, len(X)):
            model.partial_fit(X[row : row + 1], y[row : row + 1])
            answers.append(model.predict(-X[row : row + 1]))
        return answers

    def run_peer() -> list[np.ndarray]:
        model = neighbors.KNeighborsClassifier(algorithm="brute")
        return [
            model.fit(X[: row + 1], y[: row + 1]).predict(-X[row : row + 1])
            for row in range(n_rows, len(X))
        ]

    return compare(
        f"Add one row to {n_rows:,} x 16, then `predict` one", run_nearkin, run_peer, steps
    )


def time_jobs() -> Iterator[Line]:
    if (DATA / "magic.csv").exists():
        yield impute_table(
            "magic", np.loadtxt(DATA / "magic.csv", delimiter=",", usecols=range(10))
        )
    yield impute_table("Gaussian", make_gaussian(5000, 50))
    yield impute_table("Gaussian", make_gaussian(500, 8))
    yield predict_one_row()
    yield add_and_predict()


def measure_imputing_memory(n_rows: int) -> Line:
    table, peaks = add_missing_values(make_gaussian(n_rows, 10)), []
    for module in (nearkin, impute):
        tracemalloc.start()
        module.KNNImputer().fit_transform(table)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:,.1f}")
        tracemalloc.stop()
    return f"{n_rows:,} x 10", *peaks


def main() -> None:
    use_best_blas()
    print_table(["Job", "nearkin, ms", "scikit-learn, ms", "Ratio", "Same answer"], time_jobs())
    print()
    header = ["Table imputed", "nearkin, peak MB", "scikit-learn, peak MB"]
    print_table(header, map(measure_imputing_memory, (2500, 5000, 10_000)))


if __name__ == "__main__":
    main()
