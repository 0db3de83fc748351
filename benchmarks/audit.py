"""Novelty, label sets, the audit, and scikit-learn's outlier factor, trees and NCA.

Run with `python -m benchmarks.audit [SECTION...]`. `label_errors` needs cleanlab.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import nearkin
from benchmarks.harness import DATA, measure_best_time, print_table, run_sections


def measure_sets(sets: list[np.ndarray], y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return whether each set holds its label, and the mean size."""
    is_covered = [label in labels for label, labels in zip(y, sets, strict=True)]
    return np.array(is_covered), float(np.mean(list(map(len, sets))))


def redraw_labels(y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return class codes of which 5% are moved to another class, and which those are."""
    rng, (classes, codes) = np.random.default_rng(seed), np.unique(y, return_inverse=True)
    is_wrong = rng.permutation(len(y)) < len(y) // 20
    return (codes + is_wrong * rng.integers(1, len(classes), len(y))) % len(classes), is_wrong


def measure_precision(scores: Any, is_wrong: np.ndarray) -> float:
    return float(is_wrong[np.argsort(-np.asarray(scores))[: is_wrong.sum()]].mean())


def load_table(name: str, label_index: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardized features and the labels of a file."""
    table = nearkin.read_table(DATA / name)
    label = table.columns[label_index]
    return scale(table.drop(label).to_numpy()), table[label].to_numpy()


def novelty() -> None:
    """CLINC, 5 rows a class. A random half of the test rows calibrates, and the rest are scored."""
    data = np.load(DATA / "clinc_minilm.npz")
    train, y_test = np.arange(3000) % 20 < 5, data["y_test"]
    held_out, scored = np.split(np.random.default_rng(0).permutation(len(y_test)), 2)
    cases = [
        ("`AutoKNNClassifier`", nearkin.AutoKNNClassifier(), "X"),
        ("`KNeighborsClassifier`", nearkin.KNeighborsClassifier(metric="cosine"), "X"),
        ("`TextClassifier`, no encoder", nearkin.TextClassifier(), "text"),
    ]

    def iter_lines() -> Iterator[list[str]]:
        for name, model, key in cases:
            known, unknown = data[f"{key}_test"], data[f"{key}_unknown"]
            model.fit(data[key][train], data["y"][train])
            scores = model.score_novelty(np.concatenate([known, unknown]))
            auc = roc_auc_score(np.arange(len(scores)) >= len(known), scores)
            model.calibrate(known[held_out], y_test[held_out])
            is_covered, size = measure_sets(model.predict_set(known[scored]), y_test[scored])
            rates = (np.mean(model.score_novelty(X) > 0.95) for X in (known[scored], unknown))
            percentages = (f"{100 * rate:.1f}" for rate in (*rates, is_covered.mean()))
            yield [name, f"{auc:.3f}", *percentages, f"{size:.2f}"]

    header = ["Model", "AUC", "Known rejected", "Unknown rejected", "Covered", "Labels a set"]
    print_table(header, iter_lines())


def rare_class() -> None:
    """Mammography, 10 splits: fit on half, calibrate on a quarter and score the rest."""
    X, y = load_table("mammography.csv")
    y = y == min(set(y), key=y.tolist().count)

    def iter_lines() -> Iterator[list[str]]:
        for model in nearkin.AutoKNNClassifier(), nearkin.KNeighborsClassifier():
            results = []
            for seed in range(10):
                split = partial(train_test_split, test_size=0.5, random_state=seed)
                train, rest = split(np.arange(len(y)), stratify=y)
                held_out, test = split(rest, stratify=y[rest])
                model.fit(X[train], y[train]).calibrate(X[held_out], y[held_out])
                is_covered, size = measure_sets(model.predict_set(X[test]), y[test])
                results.append([is_covered[y[test]].mean(), is_covered[~y[test]].mean(), size])
            rare, common, size = np.array(results).T
            rates = rare.mean(), rare.min(), common.mean()
            yield [
                f"`{type(model).__name__}`",
                *(f"{100 * rate:.1f}" for rate in rates),
                f"{size.mean():.2f}",
            ]

    print_table(
        ["Model", "Rare class", "Its lowest split", "Common class", "Labels a set"], iter_lines()
    )


def label_errors() -> None:
    """Banking77 with 5% of its labels redrawn. Each time is the mean over three draws."""
    from cleanlab.rank import get_label_quality_scores

    data = np.load(DATA / "banking77_minilm.npz")
    X = data["X"].astype(np.float32)

    def run_cleanlab(inverse_penalty: float, n_jobs: int | None, y: np.ndarray) -> np.ndarray:
        model = LogisticRegression(C=inverse_penalty, max_iter=1000)
        probabilities = cross_val_predict(model, X, y, method="predict_proba", n_jobs=n_jobs)
        return -get_label_quality_scores(y, probabilities)

    methods: dict[str, Callable[[np.ndarray], Any]] = {
        "`audit_dataset`": lambda y: nearkin.audit_dataset(X, y)["label_error_score"],
        "cleanlab, C = 10, `n_jobs=-1`": partial(run_cleanlab, 10, -1),
        "cleanlab, C = 1, `n_jobs=-1`": partial(run_cleanlab, 1, -1),
    }
    nearkin.audit_dataset(X, data["y"])

    def iter_lines() -> Iterator[list[str]]:
        for name, method in methods.items():
            results = []
            for y, is_wrong in (redraw_labels(data["y"], seed) for seed in range(3)):
                seconds, scores = measure_best_time(partial(method, y), runs=3, budget=6)
                results.append([100 * measure_precision(scores, is_wrong), seconds])
            precisions, times = np.array(results).T
            yield [
                name,
                f"{precisions.mean():.1f}",
                ", ".join(f"{p:.1f}" for p in precisions),
                f"{times.mean():.2f}",
            ]

    print_table(["Method", "Precision", "By draw", "Seconds"], iter_lines())


def million_rows() -> None:
    """Ten overlapping Gaussian classes in 20 columns, with 5% of the labels redrawn."""
    rng = np.random.default_rng(0)
    truth = rng.integers(10, size=1_000_000)
    X = rng.normal(size=(10, 20))[truth] + rng.normal(size=(len(truth), 20))
    y, is_wrong = redraw_labels(truth, 0)
    nearkin.audit_dataset(X[:20_000], y[:20_000])
    tracemalloc.start()
    seconds, audit = measure_best_time(lambda: nearkin.audit_dataset(X, y), runs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    precision = measure_precision(audit["label_error_score"], is_wrong)
    print_table(
        ["Seconds", "Peak MB", "Precision"],
        [[f"{seconds:.0f}", f"{peak / 1e6:.0f}", f"{100 * precision:.1f}"]],
    )


def outliers_and_trees() -> None:
    """Build and query, against scikit-learn's classes. Its outlier factor gets `n_jobs=-1`."""
    rng = np.random.default_rng(0)
    tables = {
        "Gaussian 100,000 x 3": rng.normal(size=(100_000, 3)),
        "magic 19,020 x 10": load_table("magic.csv")[0],
        "Gaussian 10,000 x 50": rng.normal(size=(10_000, 50)),
    }

    def iter_lines() -> Iterator[list[str]]:
        for table_name, X in tables.items():
            queries = X[: len(X) // (10 if X.shape[1] > 20 else 2)] + 0.01
            radius = np.median(nearkin.KDTree(X).query(queries[:200], 20)[0][:, -1])
            jobs: dict[str, Callable[[Any], np.ndarray]] = {
                "`LocalOutlierFactor`": lambda module, X=X: (
                    module.LocalOutlierFactor(n_jobs=-1).fit(X).negative_outlier_factor_
                ),
            }
            for name in "KDTree", "BallTree":
                jobs[f"`{name}.query`"] = partial(query_tree, name, X, queries, None)
                jobs[f"`{name}.query_radius`"] = partial(query_tree, name, X, queries, radius)
            for name, job in jobs.items():
                job(nearkin)
                (ours, actual), (theirs, expected) = (
                    measure_best_time(partial(job, module), budget=0.5)
                    for module in (nearkin, neighbors)
                )
                agreement = np.isclose(actual, expected).mean()
                yield [
                    table_name,
                    name,
                    f"{ours:.3f}",
                    f"{theirs:.2f}",
                    f"{theirs / ours:.1f}",
                    f"{agreement:.1%}",
                ]

    print_table(["Rows", "Job", "nearkin", "scikit-learn", "Ratio", "Agreement"], iter_lines())


def query_tree(
    name: str, X: np.ndarray, queries: np.ndarray, radius: float | None, module: Any
) -> np.ndarray:
    tree = getattr(module, name)(X)
    if radius is None:
        return tree.query(queries, 10)[0]
    return np.fromiter(map(len, tree.query_radius(queries, radius)), int)


def components() -> None:
    """NCA on one thread and 10,000 standardized rows of letter; 5-NN accuracy on 5,000 others."""
    X, y = load_table("letter.csv.gz", 0)
    X, X_test, y, y_test = train_test_split(X, y, train_size=10_000, test_size=5000, random_state=0)
    y, y_test = (np.searchsorted(np.unique(y), labels) for labels in (y, y_test))
    nearkin.NeighborhoodComponentsAnalysis(max_iter=1).fit(X, y)

    def iter_lines() -> Iterator[list[str]]:
        for module, max_iter in (nearkin, 50), (neighbors, 12):  # its default 50 take minutes
            tracemalloc.start()
            with threadpool_limits(1):
                started = time.process_time()
                model = module.NeighborhoodComponentsAnalysis(max_iter=max_iter).fit(X, y)
                seconds = time.process_time() - started
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            classifier = nearkin.KNeighborsClassifier().fit(model.transform(X), y)
            accuracy = classifier.score(model.transform(X_test), y_test)
            yield [
                f"{module.__name__}, `max_iter={max_iter}`",
                f"{seconds:.1f}",
                f"{peak / 1e6:,.0f}",
                f"{100 * accuracy:.1f}",
            ]

    print_table(["Library", "CPU seconds", "Peak MB", "Accuracy"], iter_lines())


if __name__ == "__main__":
    run_sections(novelty, rare_class, label_errors, million_rows, outliers_and_trees, components)
