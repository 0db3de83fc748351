"""Loss of the self-tuning models on 30 public tables, relative to CatBoost's recorded loss.

python -m benchmarks.thirty_tables [--catboost] [TABLE ...]

`--catboost` runs CatBoost instead, for its CPU time on this machine.
"""

import logging
import sys
import time
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import nearkin
from benchmarks.harness import DATA, print_table
from nearkin.search.threads import get_thread_count

# Added to both losses, so that a nearly solved table cannot dominate the mean ratio.
LOSS_OFFSET = 0.005


class TableResult(NamedTuple):
    loss: float
    cpu_seconds: float  # to fit and predict
    notices: set[str]


def split_rows(row_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (train, test) indices: three seeds below 2,500 rows, otherwise one."""
    train_count = min(8000, int(0.7 * row_count))
    for seed in range(3 if row_count < 2500 else 1):
        order = np.random.default_rng(seed).permutation(row_count)
        yield order[:train_count], order[train_count : train_count + 5000]


def compute_loss(model: Any, X: Any, y: np.ndarray, task: str) -> float:
    """Return the Brier score summed over classes, or the squared error over the variance."""
    if task == "regression":
        return float(np.mean((model.predict(X) - y) ** 2) / y.var())
    probabilities, is_actual = model.predict_proba(X), y[:, None] == model.classes_
    unseen_class = ~is_actual.any(axis=1)
    return float(np.mean(((probabilities - is_actual) ** 2).sum(axis=1) + unseen_class))


def create_catboost(X: pl.DataFrame, task: str) -> tuple[Any, Any]:
    """Return the peer, and `X` as it takes it."""
    import catboost
    import pandas as pd

    categorical = [name for name, dtype in X.schema.items() if not dtype.is_numeric()]
    model_class = (
        catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    )
    model = model_class(
        one_hot_max_size=64,
        cat_features=categorical,
        thread_count=get_thread_count(None),
        verbose=False,
        allow_writing_files=False,
    )
    X = X.with_columns(pl.col(categorical).cast(pl.String).fill_null(""))
    return model, pd.DataFrame({column.name: column.to_numpy() for column in X})


def measure_table(name: str, task: str, use_catboost: bool = False) -> TableResult:
    frame = pl.read_csv(DATA / "tables" / f"{name}.csv.gz", infer_schema_length=None)
    X, y = frame.drop("target"), frame["target"].to_numpy()
    model_class = nearkin.AutoKNNRegressor if task == "regression" else nearkin.AutoKNNClassifier
    handler = BufferingHandler(1000)
    logging.getLogger("nearkin").addHandler(handler)
    losses, seconds = [], 0.0
    for train, test in split_rows(len(y)):
        model, rows = create_catboost(X, task) if use_catboost else (model_class(), X)
        training_rows, test_rows = (
            rows.iloc[part] if use_catboost else rows[part] for part in (train, test)
        )
        started = time.process_time()
        model.fit(training_rows, y[train])
        losses.append(compute_loss(model, test_rows, y[test], task))
        seconds += time.process_time() - started
    logging.getLogger("nearkin").removeHandler(handler)
    notices = {record.getMessage() for record in handler.buffer}
    return TableResult(float(np.mean(losses)), seconds, notices)


def measure_tables(names: list[str], use_catboost: bool) -> Iterator[list[str]]:
    index = pl.read_csv(DATA / "tables" / "INDEX.csv")
    ratios, total_seconds = [], 0.0
    for name, task, peer_loss in index.select("name", "task", "catboost").rows():
        if names and name not in names:
            continue
        loss, seconds, notices = measure_table(name, task, use_catboost)
        ratios.append((loss + LOSS_OFFSET) / (peer_loss + LOSS_OFFSET))
        total_seconds += seconds
        yield [name, f"{loss:.5f}", f"{ratios[-1]:.3f}", f"{seconds:.2f}", " ".join(notices)]
    yield ["**All**", "", f"{np.exp(np.log(ratios).mean()):.4f}", f"{total_seconds:.1f}", ""]


if __name__ == "__main__":
    header = ["Table", "Loss", "Ratio to CatBoost", "Fit and predict, CPU s", "Notices"]
    names = [argument for argument in sys.argv[1:] if argument != "--catboost"]
    print_table(header, measure_tables(names, "--catboost" in sys.argv))
