"""Accuracy and fitting time of the self-tuning models, beside tuned kNN, a forest and boosting.

python -m benchmarks.accuracy [twelve unseen regression noise balanced coverage shuffled ...]
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from sklearn import ensemble, neighbors
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_wine, make_classification
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    StratifiedKFold,
    cross_val_score,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nearkin
from benchmarks import tables
from benchmarks.harness import measure_best_time, print_table, run_sections
from nearkin.learn.objective import create_class_objective
from nearkin.learn.tuning import MAX_SCORED_ROWS, find_held_out_neighbors, score_votes
from nearkin.search import Index
from nearkin.search.threads import get_thread_count

Loaders = Mapping[str, Callable[[], tables.Table]]
GRID = {"n_neighbors": [1, 3, 5, 7, 11, 15, 21], "weights": ["uniform", "distance"]}


def make_peer_pipeline(*steps: Any) -> Any:
    """Give a peer medians for gaps and one-hot categories."""
    columns = make_column_transformer(
        (SimpleImputer(strategy="median"), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return make_pipeline(columns, *steps)


def create_models(task: str) -> dict[str, Any]:
    """Return the models for a task, "Classifier" or "Regressor". The forest gets every core."""
    knn = getattr(neighbors, f"KNeighbors{task}")
    forest = getattr(ensemble, f"RandomForest{task}")
    return {
        "Tuned kNN": make_peer_pipeline(StandardScaler(), GridSearchCV(knn(), GRID)),
        "Forest": make_peer_pipeline(forest(200, n_jobs=-1, random_state=0)),
        "Boosting": make_peer_pipeline(
            getattr(ensemble, f"HistGradientBoosting{task}")(random_state=0)
        ),
        "nearkin": getattr(nearkin, f"AutoKNN{task}")(),
    }


def generate_folds(y: np.ndarray, splitter: Any = StratifiedKFold) -> Iterator[tuple[Any, Any]]:
    """Five folds, or the first alone from 10,000 rows up."""
    splits = splitter(5, shuffle=True, random_state=0).split(y, y)
    return islice(splits, 1 if len(y) >= 10_000 else 5)


def cross_validate_percent(
    model: Any, table: tables.Table, score: Any, splitter: Any = StratifiedKFold
) -> float:
    X, y = table
    scores = [
        score(y[test], clone(model).fit(X.iloc[train], y[train]).predict(X.iloc[test]))
        for train, test in generate_folds(y, splitter)
    ]
    return 100 * float(np.mean(scores))


def print_with_total(
    header: list[str], lines: Iterator[tuple[str, list[float]]], total: str, digits: int
) -> None:
    def format_lines() -> Iterator[list[str]]:
        seen = []
        for name, figures in lines:
            seen.append(figures)
            yield [name, *(f"{figure:.{digits}f}" for figure in figures)]
        combine = np.mean if total == "Mean" else np.sum
        yield [f"**{total}**", *(f"{figure:.2f}" for figure in combine(seen, axis=0))]

    print_table(["Set", *header], format_lines())


def compare_models(loaders: Loaders, task: str = "Classifier") -> None:
    """Per cent correct, or R² in per cent."""
    models = create_models(task)
    method = (accuracy_score, StratifiedKFold) if task == "Classifier" else (r2_score, KFold)
    lines = (
        (name, [cross_validate_percent(model, load(), *method) for model in models.values()])
        for name, load in loaders.items()
    )
    print_with_total(list(models), lines, "Mean", 1)


def measure_fit_times() -> None:
    """Seconds to fit the first fold of each table."""
    models = {name: create_models("Classifier")[name] for name in ("Forest", "nearkin")}

    def iter_lines() -> Iterator[tuple[str, list[float]]]:
        for name, load in tables.TWELVE.items():
            X, y = load()
            train, _ = next(generate_folds(y))
            models["nearkin"].fit(X.iloc[train], y[train])  # each table may need other kernels
            fits = (partial(model.fit, X.iloc[train], y[train]) for model in models.values())
            yield name, [measure_best_time(fit, runs=2)[0] for fit in fits]

    print_with_total(list(models), iter_lines(), "Total", 2)


def measure_million_rows() -> None:
    X, y = make_classification(1_010_000, 20, n_informative=8, random_state=0)
    started = time.perf_counter()
    model = nearkin.AutoKNNClassifier().fit(X[10_000:], y[10_000:])
    seconds, score = time.perf_counter() - started, model.score(X[:10_000], y[:10_000])
    print_table(
        ["Rows x columns", "Fit, s", "Accuracy"],
        [["1,000,000 x 20", f"{seconds:.1f}", f"{100 * score:.1f}"]],
    )


def measure_tuning_speed() -> None:
    """Every k up to the square root of the rows and both of scikit-learn's votes."""

    def measure_row(name: str) -> list[str]:
        frame, labels = tables.TWELVE[name]()
        X, y = (
            make_peer_pipeline(StandardScaler()).fit_transform(frame),
            np.unique(labels, False, True)[1],
        )
        ks, votes = list(range(1, int(len(y) ** 0.5) + 1)), ["uniform", "distance"]
        grid = GridSearchCV(neighbors.KNeighborsClassifier(), {"n_neighbors": ks, "weights": votes})
        peer_seconds, _ = measure_best_time(lambda: grid.fit(X, y), runs=1)

        def score_candidates() -> None:
            objective = create_class_objective(y)
            sample = objective.sample_scored_rows(MAX_SCORED_ROWS, np.random.default_rng(0))
            held_out = find_held_out_neighbors(Index(X), sample.rows, ks[-1], objective.splitter)
            score_votes(held_out, objective, sample, np.array(ks), votes, get_thread_count(None))

        seconds, _ = measure_best_time(score_candidates, budget=30)
        return [
            name,
            str(2 * len(ks)),
            f"{peer_seconds:.2f}",
            f"{seconds:.4f}",
            f"{peer_seconds / seconds:.0f}",
        ]

    header = ["Set", "Candidates", "GridSearchCV, s", "nearkin, s", "Ratio"]
    print_table(header, map(measure_row, ["cork", "credit-g", "red wine", "spambase"]))


def measure_noisy_wine() -> None:
    """Wine with 50 columns of noise, standardised, under Euclidean 5-NN."""
    X, y = load_wine(return_X_y=True)
    X = np.hstack([X, np.random.default_rng(0).normal(size=(len(y), 50))])

    def measure_row(method: str) -> list[str]:
        weighter = "passthrough" if method == "none" else nearkin.FeatureWeighter(method)
        model = make_pipeline(StandardScaler(), weighter, nearkin.KNeighborsClassifier())
        return [
            method,
            f"{100 * cross_val_score(model, X, y, cv=list(generate_folds(y))).mean():.1f}",
        ]

    print_table(
        ["Feature weights", "Accuracy"], map(measure_row, ["none", "influence", "gradient"])
    )


def measure_rare_class() -> None:
    """Balanced accuracy on mammography."""
    models = {
        "Default kNN": neighbors.KNeighborsClassifier(),
        "Boosting": ensemble.HistGradientBoostingClassifier(
            class_weight="balanced", random_state=0
        ),
        "nearkin": nearkin.AutoKNNClassifier(class_weight="balanced"),
    }
    table = tables.mammography()
    scores = [
        f"{cross_validate_percent(model, table, balanced_accuracy_score):.1f}"
        for model in models.values()
    ]
    print_table(list(models), [scores])


def measure_coverage() -> None:
    """90% sets: fit on 60% of each table, calibrate on 20% and test on the rest."""

    def iter_lines() -> Iterator[list[str]]:
        pooled = []
        for name, load in tables.TWELVE.items():
            X, y = load()
            train, rest = train_test_split(
                np.arange(len(y)), test_size=0.4, stratify=y, random_state=0
            )
            calibration, test = np.array_split(rest, 2)
            model = nearkin.AutoKNNClassifier().fit(X.iloc[train], y[train])
            sets = model.calibrate(X.iloc[calibration], y[calibration]).predict_set(X.iloc[test])
            pooled.append(
                [
                    (label in label_set, len(label_set))
                    for label, label_set in zip(y[test], sets, strict=True)
                ]
            )
            yield [name, *describe(pooled[-1])]
        yield ["**Pooled**", *describe(np.vstack(pooled))]

    def describe(outcomes: Any) -> list[str]:
        covered, size = np.mean(outcomes, axis=0)
        return [f"{100 * covered:.1f}", f"{size:.2f}"]

    print_table(["Set", "Covered", "Labels a set"], iter_lines())


def measure_shuffled_labels() -> None:
    """The accuracy that a model reports for itself when there is nothing to learn."""

    def measure_row(name: str) -> list[str]:
        X, y = tables.TWELVE[name]()
        curve = nearkin.AutoKNNClassifier().fit(X, np.random.default_rng(0).permutation(y)).curve_
        majority = np.unique(y, return_counts=True)[1].max() / len(y)
        return [name, f"{100 * majority:.1f}", f"{100 * curve.plain[curve.best]:.1f}"]

    print_table(["Set", "Largest class", "Reported"], map(measure_row, tables.TWELVE))


SECTIONS: dict[str, Callable[[], None]] = {
    "twelve": partial(compare_models, tables.TWELVE),
    "unseen": partial(compare_models, tables.UNSEEN),
    "regression": partial(compare_models, tables.REGRESSION, "Regressor"),
    "noise": measure_noisy_wine,
    "balanced": measure_rare_class,
    "coverage": measure_coverage,
    "shuffled": measure_shuffled_labels,
    "tuning": measure_tuning_speed,
    "fit": measure_fit_times,
    "million": measure_million_rows,
}


if __name__ == "__main__":
    run_sections(**SECTIONS)
