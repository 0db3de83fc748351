"""Whole commands beside pandas and scikit-learn scripts: python -m benchmarks.commands [SECTION...]

Every time is a new process's, from start to exit. The sections are the keys of SECTIONS, and alone.
"""

import compileall
import filecmp
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import nearkin
from benchmarks.harness import measure_best_time, print_table, run_sections

MILLION = 1_000_000

READ = """
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
table = pd.read_csv("train.csv")
X, y = table.iloc[:, :-1], table.iloc[:, -1]
model = make_pipeline(StandardScaler(), KNeighborsClassifier(5, n_jobs=-1))
"""
TUNE = """
from sklearn.model_selection import GridSearchCV
grid = {"n_neighbors": [1, 3, 5, 7, 11, 15, 21], "weights": ["uniform", "distance"]}
model = make_pipeline(StandardScaler(), GridSearchCV(KNeighborsClassifier(), grid))
"""
LEAVE_ONE_OUT = """
predicted = model.fit(X, y)[-1].predict(None)  # in one search
"""
FOLDS = """
from sklearn.model_selection import StratifiedKFold, cross_val_predict
predicted = cross_val_predict(model, X, y, cv=StratifiedKFold(5, shuffle=True, random_state=0))
"""
SCORE = """
from sklearn.metrics import confusion_matrix
counts = confusion_matrix(y, predicted)
print(f"{counts.trace():,} of {counts.sum():,} right", counts, sep="\\n")
"""
SAVE = """
import joblib
joblib.dump(model.fit(X, y), "model.joblib")
"""
PREDICT = """
import joblib, pandas as pd
model, new = joblib.load("model.joblib"), pd.read_csv("new.csv")
new.assign(predicted=model.predict(new)).to_csv("theirs.csv", index=False)
"""
EXPLAIN = """
import joblib, pandas as pd
(scaler, knn), new = joblib.load("model.joblib"), pd.read_csv("new.csv", nrows=1)
query = scaler.transform(new)
(distances,), (rows,) = knn.kneighbors(query)
print(f"Row {rows[0] + 1} ", knn.predict_proba(query), distances, knn._y[rows], sep="\\n")
print(scaler.inverse_transform(knn._fit_X[rows]))
"""
IMPUTE = """
import pandas as pd
from sklearn.impute import KNNImputer
table = pd.read_csv("gaps.csv")
table[:] = KNNImputer().fit_transform(table / table.std(ddof=0)) * table.std(ddof=0).to_numpy()
table.to_csv("theirs.csv", index=False)
"""


def has_same_line(ours: str, theirs: str) -> bool:
    return theirs.splitlines()[0] in ours


def is_same_file(*_: str) -> bool:
    return filecmp.cmp("ours.csv", "theirs.csv", shallow=False)


def has_same_values(*_: str) -> bool:
    """Allow for a few cells whose donors are tied, which scikit-learn does not share between."""
    return np.isclose(pl.read_csv("ours.csv"), pl.read_csv("theirs.csv")).mean() > 0.999


class Job(NamedTuple):
    """A command, the script that does the same, and how to tell that their answers agree."""

    command: str
    script: str
    agree: Callable[[str, str], bool] | None = None


EVALUATE = Job("evaluate train.csv --k 5", READ + LEAVE_ONE_OUT + SCORE, has_same_line)
EVALUATE_FOLDS = Job("evaluate train.csv --k 5 --folds 5", READ + FOLDS + SCORE, has_same_line)
FIT = Job("fit train.csv --k 5 -o model", READ + SAVE)
PREDICT_ROWS = Job("predict model new.csv -o ours.csv", PREDICT, is_same_file)
EXPLAIN_ROW = Job("explain model new.csv --row 1", EXPLAIN, has_same_line)

SMALL, MEDIUM = [(150, 4), (150, 2_000)], [(20_000, 8), (20_000, 100)]
LARGE = [(MILLION, 3), (MILLION, 30)]
# Each job with its shapes: rows, columns and, where it differs, the number of new rows.
# A shape is left out where the script takes over a minute.
SECTIONS: dict[str, list[tuple[Job, list[tuple[int, ...]]]]] = {
    "evaluate": [(EVALUATE, SMALL + MEDIUM + LARGE[:1]), (EVALUATE_FOLDS, SMALL + MEDIUM)],
    "fit": [(FIT, SMALL + MEDIUM + LARGE)],
    "tune": [
        (Job("evaluate train.csv", READ + TUNE + FOLDS + SCORE), SMALL),
        (Job("fit train.csv -o model", READ + TUNE + SAVE), SMALL + MEDIUM),
    ],
    "predict": [(PREDICT_ROWS, [*SMALL, *MEDIUM, LARGE[0], (5_000, 30, MILLION)])],
    "explain": [(EXPLAIN_ROW, SMALL + MEDIUM + LARGE)],
    "impute": [(Job("impute gaps.csv -o ours.csv", IMPUTE, has_same_values), SMALL + MEDIUM)],
}


@contextmanager
def enter_empty_directory() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        yield


def run_python(*arguments: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def run_nearkin(command: str) -> str:
    return run_python("-m", "nearkin", *command.split())


def draw(n_rows: int, width: int, seed: int) -> pl.DataFrame:
    """Return two overlapping Gaussian classes. Two classes and an odd k leave no vote split."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, 2, n_rows)
    values = rng.normal(size=(n_rows, width)) + classes[:, None] / 2
    frame = pl.DataFrame(values.round(4), schema=[f"x{n}" for n in range(width)])
    return frame.with_columns(label=np.array(["no", "yes"])[classes])


def prepare(job: Job, n_rows: int, width: int, n_new: int | None = None) -> None:
    """Write the files that the job reads, and run it once so that nothing is left to compile."""
    train = draw(n_rows, width, seed=0)
    train.write_csv("train.csv")
    if "gaps.csv" in job.command:
        gaps = np.random.default_rng(0).random((width, n_rows)) < 0.05
        columns = (
            cells.scatter(*gap.nonzero(), None)
            for cells, gap in zip(train[:, :-1], gaps, strict=True)
        )
        pl.DataFrame(columns).write_csv("gaps.csv")
    if "new.csv" in job.command:
        draw(n_new or n_rows, width, seed=1).drop("label").write_csv("new.csv")
        run_nearkin(FIT.command)
        run_python("-c", FIT.script)
    run_nearkin(job.command)


def compare(section: str) -> Iterator[list[str]]:
    for job, shapes in SECTIONS[section]:
        for shape in shapes:
            prepare(job, *shape)
            our_time, printed = measure_best_time(partial(run_nearkin, job.command), budget=4)
            their_time, expected = measure_best_time(
                partial(run_python, "-c", job.script), budget=4
            )
            assert job.agree is None or job.agree(printed, expected), "the answers differ"
            size = "{:,} x {:,}".format(*shape) + "".join(f", {n:,} new" for n in shape[2:])
            times = [f"{our_time:.2f}", f"{their_time:.2f}", f"{their_time / our_time:.1f}"]
            yield [f"`{job.command}`", size, *times]


@enter_empty_directory()
def compare_with_scripts(section: str) -> None:
    header = ["Command", "Rows x columns", "nearkin, s", "Script, s", "Times faster"]
    print_table(header, compare(section))


@enter_empty_directory()
def time_without_peers() -> None:
    prepare(FIT, *MEDIUM[1])
    times = {
        line: measure_best_time(partial(run_nearkin, line))[0] for line in ("--help", "info model")
    }
    print_table(["Command", "s"], ([f"`{line}`", f"{time:.2f}"] for line, time in times.items()))


if __name__ == "__main__":
    # An installer leaves bytecode, as it has for the scripts' libraries. A checkout may have none.
    compileall.compile_dir(Path(nearkin.__file__).parent, quiet=1)
    run_sections(
        alone=time_without_peers, **{name: partial(compare_with_scripts, name) for name in SECTIONS}
    )
