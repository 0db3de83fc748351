"""The time of `measure_curve` over 20 values of k, over that of one `predict` at the largest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import nearkin
from benchmarks.harness import DATA, measure_best_time, print_table

KS = range(1, 21)


def generate_cases() -> Iterator[tuple[str, np.ndarray, np.ndarray, int]]:
    """Yield a name, rows, labels, and how many of the rows are queries."""
    rng = np.random.default_rng(0)
    for row_count, feature_count, query_count in (
        (2_000, 8, 500),
        (100_000, 2, 20_000),
        (100_000, 16, 5_000),
        (50_000, 128, 2_000),
    ):
        rows = rng.normal(size=(row_count + query_count, feature_count))
        labels = (2 * rows[:, 0] + rng.normal(size=len(rows))).round().clip(-5, 4).astype(int)
        yield f"{row_count:,} x {feature_count}, 10 classes", rows, labels, query_count
    if (path := DATA / "clinc_minilm.npz").exists():
        data = np.load(path)
        rows, labels = (np.concatenate([data[name], data[f"{name}_test"]]) for name in "Xy")
        yield "CLINC, 150 classes", rows.astype(np.float32), labels, len(data["y_test"])


def measure_ratio(model: Any, X: np.ndarray, y: np.ndarray, scoring: str | None) -> float:
    def measure_curve() -> Any:
        return model.measure_curve(X=X, y=y, n_neighbors=KS, scoring=scoring)

    curve = measure_curve()
    errors = model.predict(X) != y if hasattr(model, "classes_") else (model.predict(X) - y) ** 2
    expected = 1 - errors.mean() if hasattr(model, "classes_") else errors.mean() ** 0.5
    assert np.isclose(curve.at_vote[-1], expected)
    seconds = [
        measure_best_time(job, 15, 0.5, 0)[0] for job in (measure_curve, lambda: model.predict(X))
    ]
    return seconds[0] / seconds[1]


def generate_lines() -> Iterator[list[str]]:
    for name, rows, labels, query_count in generate_cases():
        amounts = np.unique(labels, return_inverse=True)[1].astype(float)
        line = [name, f"{query_count:,}"]
        for model, y, scoring in (
            (nearkin.KNeighborsClassifier(KS[-1]), labels, None),
            (nearkin.KNeighborsClassifier(KS[-1], weights="distance"), labels, "top_5_accuracy"),
            (nearkin.KNeighborsRegressor(KS[-1]), amounts, None),
            (nearkin.KNeighborsClassifier(KS[-1]), labels, "f1_macro"),
        ):
            model.fit(rows[:-query_count], y[:-query_count])
            line.append(
                f"{measure_ratio(model, rows[-query_count:], y[-query_count:], scoring):.2f}"
            )
        yield line


if __name__ == "__main__":
    header = ["Rows", "Queries", "Default", "Top-5, by distance", "Regression", "`f1_macro`"]
    print_table(header, generate_lines())
