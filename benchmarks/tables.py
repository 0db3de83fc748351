"""The tables on which accuracy is measured, each as a pandas frame and its targets."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from scipy.io import arff
from sklearn import datasets

from benchmarks.harness import DATA

Table = tuple[pd.DataFrame, np.ndarray]


def _split_target(frame: pd.DataFrame, target: int = -1, drop: tuple[object, ...] = ()) -> Table:
    frame = frame.dropna(subset=frame.columns[target])
    features = frame.drop(columns=[frame.columns[target], *drop])
    return features.rename(columns=str), np.array(frame.iloc[:, target].tolist())


def _load_csv(
    name: str, target: int = -1, drop: tuple[object, ...] = (), **options: object
) -> Table:
    frame = pd.read_csv(DATA / name, na_values="?", skipinitialspace=True, **options)
    return _split_target(frame, target, drop)


def _load_arff(name: str) -> Table:
    frame = pd.DataFrame(arff.loadarff(DATA / name)[0])
    frame = frame.map(lambda value: value.decode() if isinstance(value, bytes) else value)
    return _split_target(frame.replace("?", None))


def _load_cork() -> Table:
    sheet = pl.read_excel(DATA / "CORK_STOPPERS.xls", sheet_id=2)
    return _split_target(pd.DataFrame(sheet.to_dict(as_series=False)), 1, ("N",))


def _convert_arrays(X: np.ndarray, y: np.ndarray) -> Table:
    return pd.DataFrame(X).rename(columns=str), y


def _load_madelon() -> Table:
    with np.load(DATA / "madelon.npz") as arrays:
        return _convert_arrays(arrays["X"], arrays["y"])


def _load_heart() -> Table:
    X, y = datasets.load_svmlight_file(DATA / "heart_scale.libsvm")
    return _convert_arrays(X.toarray(), y)


TWELVE: dict[str, Callable[[], Table]] = {
    "cork": _load_cork,
    "letter": partial(_load_csv, "letter.csv.gz", 0),
    "satimage": partial(_load_csv, "satimage.csv.gz"),
    "magic": partial(_load_csv, "magic.csv", header=None),
    "spambase": partial(_load_csv, "spambase.csv.gz"),
    "madelon": _load_madelon,
    "red wine": partial(_load_csv, "winequality-red.csv", sep=";"),
    "credit-g": partial(_load_arff, "credit-g.arff"),
    "adult-train": partial(_load_csv, "adult-train.csv", header=None),
    "titanic": partial(_load_csv, "titanic.csv", 0, ("name", "ticket", "cabin")),
    "vote": partial(_load_arff, "vote.arff"),
    "ionosphere": partial(_load_csv, "ionosphere.csv", header=None),
}
# No default was chosen by its score on these.
UNSEEN: dict[str, Callable[[], Table]] = {
    "iris": lambda: _convert_arrays(*datasets.load_iris(return_X_y=True)),
    "wine": lambda: _convert_arrays(*datasets.load_wine(return_X_y=True)),
    "breast cancer": lambda: _convert_arrays(*datasets.load_breast_cancer(return_X_y=True)),
    "digits": lambda: _convert_arrays(*datasets.load_digits(return_X_y=True)),
    "glass": partial(_load_csv, "glass.data", -1, (0,), header=None),
    "heart": _load_heart,
    "dating": partial(_load_csv, "datingTestSet.txt", sep="\t", header=None),
    "penguin sex": partial(_load_csv, "penguins.csv", 6),
}
REGRESSION: dict[str, Callable[[], Table]] = {
    "diabetes": lambda: _convert_arrays(*datasets.load_diabetes(return_X_y=True)),
    "red wine alcohol": partial(_load_csv, "winequality-red.csv", -2, sep=";"),
    "penguin mass": partial(_load_csv, "penguins.csv", 5),
    "adult age": partial(_load_csv, "adult-train.csv", 0, header=None, nrows=3000),
    "Friedman 1": lambda: _convert_arrays(*datasets.make_friedman1(2000, noise=1, random_state=0)),
}
mammography = partial(_load_csv, "mammography.csv", header=None)
