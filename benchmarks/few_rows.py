"""Accuracy of `AutoKNNClassifier` with few rows per class, or far more columns than rows.

python -m benchmarks.few_rows
"""

import time
from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import DATA, print_table
from nearkin import AutoKNNClassifier


def measure_embeddings() -> Iterator[list[str]]:
    data = np.load(DATA / "clinc_minilm.npz")
    X, y, test = data["X"].astype(np.float32), data["y"], data["X_test"].astype(np.float32)
    for count in 5, 20:
        rows = np.concatenate([np.flatnonzero(y == label)[:count] for label in np.unique(y)])
        started = time.process_time()
        model = AutoKNNClassifier().fit(X[rows], y[rows])
        seconds = time.process_time() - started
        peer = LogisticRegression(C=30, max_iter=1000).fit(X[rows], y[rows])
        scores = (f"{fitted.score(test, data['y_test']):.1%}" for fitted in (model, peer))
        yield [f"CLINC, {count} rows a class", *scores, f"{seconds:.1f}"]


def measure_wide_tables() -> Iterator[list[str]]:
    folds, scores = StratifiedKFold(4, shuffle=True, random_state=0), []
    for path in sorted((DATA / "wide").glob("*.npz")):
        data = np.load(path)
        started = time.process_time()
        score = cross_val_score(AutoKNNClassifier(), data["X"], data["y"], cv=folds).mean()
        seconds = (time.process_time() - started) / 4
        peer = make_pipeline(StandardScaler(), RidgeClassifierCV())
        scores.append((score, cross_val_score(peer, data["X"], data["y"], cv=folds).mean()))
        yield [path.stem, *(f"{value:.1%}" for value in scores[-1]), f"{seconds:.1f}"]
    yield ["**Wide tables**", *(f"{value:.1%}" for value in np.mean(scores, axis=0)), ""]


if __name__ == "__main__":
    header = ["Data", "nearkin", "Logistic or ridge", "Fit, CPU s"]
    print_table(header, [*measure_embeddings(), *measure_wide_tables()])
