"""Decisions from predictions: the class of least expected cost, label sets and intervals."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearkin.columns.messages import format_list
from nearkin.estimators.labels import check_costs, find_class_indices
from nearkin.estimators.sklearn_internals import take_rows
from nearkin.estimators.voting import TIE_TOLERANCE
from nearkin.evaluation.dataset import LabeledDataset

# A cost matrix has an entry for each pair of classes.
MAX_COST_CLASSES = 2000
# The same share as scikit-learn's `train_test_split` holds out.
_CALIBRATION_FOLD_COUNT = 4


class Coverage(NamedTuple):
    """Label sets or intervals for the scored rows, which should hold the truth at `requested`.

    `bounds` has shape (rows, 2). `label_sets` has an array of labels for each row.
    """

    requested: float
    is_covered: np.ndarray
    sizes: np.ndarray  # labels in a set, or the width of an interval
    label_sets: list[np.ndarray] | None = None
    bounds: np.ndarray | None = None


def check_cost_matrix(cost_matrix: Any, dataset: LabeledDataset) -> np.ndarray:
    """Return costs[actual, predicted] for the dataset's classes."""
    if dataset.regression:
        raise ValueError("A cost for each type of error needs classes, and this is regression.")
    return check_class_costs(cost_matrix, dataset.classes)


def check_class_costs(cost_matrix: Any, classes: np.ndarray) -> np.ndarray:
    """Like `check_costs`, but every label in a dict must be among `classes`."""
    if len(classes) > MAX_COST_CLASSES:
        raise ValueError(
            f"Costs take at most {MAX_COST_CLASSES:,} classes, and there are {len(classes):,}."
        )
    costs, names = check_costs(cost_matrix, classes), classes.tolist()
    if isinstance(cost_matrix, dict):
        for label in {label for pair in cost_matrix for label in pair} - set(names):
            raise ValueError(
                f"cost_matrix names {label!r}, but the classes are {format_list(names)}."
            )
    return costs


def select_cheapest_classes(
    probabilities: Any, predicted: np.ndarray, classes: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """Return each row's class of least expected cost. The `predicted` one wins a tie.

    A prediction that is not among `classes`, such as an outlier label, stays.
    """
    expected = probabilities @ costs
    minimum = expected.min(axis=1)
    codes = find_class_indices(predicted, classes)
    is_kept = expected[np.arange(len(codes)), codes] <= minimum + TIE_TOLERANCE * np.abs(minimum)
    return np.where(is_kept | (codes < 0), predicted, classes[expected.argmin(axis=1)])


def compute_mean_cost(
    dataset: LabeledDataset, rows: np.ndarray, predicted: np.ndarray, costs: np.ndarray
) -> float:
    """Return the cost per row. A prediction outside the classes costs the most that any could."""
    padded = np.column_stack([costs, costs.max(axis=1)])
    codes = find_class_indices(predicted, dataset.classes)
    return float(padded[dataset.encoded_target[rows], codes].mean())


def check_coverage(model: Any, coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(f"The coverage must be between 0 and 1, such as 0.9, not {coverage:g}.")
    if not hasattr(model, "calibrate"):
        raise ValueError(f"A {type(model).__name__} gives no label sets or intervals.")


def split_for_calibration(
    dataset: LabeledDataset, rows: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Divide `rows` into three quarters to fit on, and a quarter to calibrate on.

    Copies and groups stay whole, and in time order the latest rows calibrate.
    """
    for values in (dataset.groups, dataset.timestamps):
        if values is not None and len(values) < len(dataset):  # the test rows have none
            leading = np.arange(len(values))
            features = take_rows(dataset.features, leading)
            dataset = replace(dataset, features=features, target=dataset.target[leading])
    splitter = dataset.splitter.take(rows)
    if splitter.times is not None:
        splitter = splitter._replace(last_time=int(splitter.times.max()))
        (split,) = splitter.split_by_time(1, 1 / _CALIBRATION_FOLD_COUNT)
    else:
        targets, rng = dataset.encoded_target[rows], np.random.default_rng(seed)
        split = splitter.split(targets, _CALIBRATION_FOLD_COUNT, rng)[-1]
    if not len(split.train):
        raise ValueError("There are too few rows or groups to set some aside for calibration.")
    return rows[split.train], rows[split.test]


def predict_coverage(model: Any, inputs: Any, coverage: float) -> Any:
    """Return a calibrated model's label sets, or its bounds of shape (rows, 2)."""
    is_classifier = hasattr(model, "predict_set")
    return (model.predict_set if is_classifier else model.predict_interval)(inputs, coverage)


def score_coverage(
    requested: float, predictions: list[Any], actual: np.ndarray, is_regression: bool
) -> Coverage:
    """Score the rows of `predict_coverage`, given in the order of `actual`."""
    if is_regression:
        bounds = np.array(predictions)
        is_covered = (bounds[:, 0] <= actual) & (actual <= bounds[:, 1])
        return Coverage(requested, is_covered, bounds[:, 1] - bounds[:, 0], bounds=bounds)
    pairs = zip(actual.tolist(), predictions, strict=True)
    is_covered = np.array([label in labels.tolist() for label, labels in pairs])
    return Coverage(requested, is_covered, np.array(list(map(len, predictions))), predictions)
