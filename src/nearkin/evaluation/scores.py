"""Scores of predictions against the actual targets, with 95% confidence intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import stdtrit

from nearkin.estimators.labels import encode_labels, find_class_indices, merge_classes
from nearkin.learn.splitting import Splitter

_CALIBRATION_BIN_COUNT = 10
# In cross-validation two neighbors vote on each other, so they tend to be right or wrong together.
# In simulations this added up to 80% to the variance of the accuracy at chance level, 35% at 0.7
# times the chance error, and 10% at 0.4 times: about in proportion to the square of that ratio.
_MUTUAL_VOTE_VARIANCE = 0.8


class Calibration(NamedTuple):
    """For each non-empty bin of predicted probability: its mean, the observed rate, its rows."""

    predicted: np.ndarray
    observed: np.ndarray
    row_counts: np.ndarray


@dataclass(frozen=True)
class ClassificationScores:
    """`actual` and `predicted` are indices into `classes`, as are the columns of `probabilities`.

    Nothing here is quadratic in the number of classes, except `confusion`.
    """

    classes: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    probabilities: sp.csc_array
    interval: tuple[float, float]  # of the accuracy

    @property
    def row_count(self) -> int:
        return len(self.actual)

    @cached_property
    def correct_count(self) -> int:
        return int(np.count_nonzero(self.actual == self.predicted))

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.row_count

    @cached_property
    def confusion(self) -> np.ndarray:
        """Row counts by actual class (rows) and predicted class (columns)."""
        size = len(self.classes)
        return np.bincount(self.actual * size + self.predicted, minlength=size**2).reshape(size, -1)

    @cached_property
    def actual_counts(self) -> np.ndarray:
        return np.bincount(self.actual, minlength=len(self.classes))

    @cached_property
    def predicted_counts(self) -> np.ndarray:
        return np.bincount(self.predicted, minlength=len(self.classes))

    @cached_property
    def error_counts(self) -> np.ndarray:
        return np.bincount(self.actual[self.actual != self.predicted], minlength=len(self.classes))

    @property
    def error_rates(self) -> np.ndarray:
        """NaN for a class that was predicted but has no rows."""
        with np.errstate(invalid="ignore"):
            return self.error_counts / self.actual_counts

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(1 - self.error_rates))

    @property
    def precision(self) -> np.ndarray:
        """By class. Like `recall` and `f1`, it is 0 where its denominator is."""
        return (self.actual_counts - self.error_counts) / np.maximum(self.predicted_counts, 1)

    @property
    def recall(self) -> np.ndarray:
        return (self.actual_counts - self.error_counts) / np.maximum(self.actual_counts, 1)

    @property
    def f1(self) -> np.ndarray:
        totals = self.actual_counts + self.predicted_counts
        return 2 * (self.actual_counts - self.error_counts) / totals

    @property
    def never_predicted(self) -> np.ndarray:
        return self.classes[self.predicted_counts == 0]

    @cached_property
    def auc(self) -> float | None:
        """The mean one-versus-rest area under the ROC curve. None if all rows have one class."""
        present = np.flatnonzero(self.actual_counts)
        if len(present) < 2:
            return None
        curves = map(self.compute_roc, present.tolist())
        return float(np.mean([np.trapezoid(true, false) for false, true in curves]))

    def compute_roc(self, class_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the false and true positive rates of one class, at each threshold."""
        entries = slice(*self.probabilities.indptr[class_index : class_index + 2])
        is_positive = self.actual[self.probabilities.indices[entries]] == class_index
        thresholds = np.unique(-self.probabilities.data[entries], return_inverse=True)[1]
        positive_count = self.actual_counts[class_index]
        # The last point takes in the rows of probability 0, which are not stored.
        false, true = (
            np.concatenate([[0], np.bincount(thresholds, is_counted).cumsum() / total, [1]])
            for is_counted, total in [
                (~is_positive, self.row_count - positive_count),
                (is_positive, positive_count),
            ]
        )
        return false, true

    def compute_calibration(self, class_index: int | None = None) -> Calibration:
        """Bin the probabilities of one class or, by default, of each row's predicted class."""
        columns = self.predicted if class_index is None else np.full(self.row_count, class_index)
        probabilities = self.probabilities.tocsr()[np.arange(self.row_count), columns]
        bins = np.minimum(probabilities * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1)
        _, bins, counts = np.unique(bins.astype(int), return_inverse=True, return_counts=True)
        observed = np.bincount(bins, self.actual == columns) / counts
        return Calibration(np.bincount(bins, probabilities) / counts, observed, counts)

    def list_frequent_confusions(self, max_count: int) -> list[tuple[Any, Any, int]]:
        """Return (actual label, predicted label, row count) for the most frequent errors."""
        is_wrong, size = self.actual != self.predicted, len(self.classes)
        pairs, counts = np.unique(
            self.actual[is_wrong] * size + self.predicted[is_wrong], return_counts=True
        )
        order = np.argsort(-counts, kind="stable")[:max_count]
        actual, predicted = (
            self.classes[codes].tolist() for codes in np.divmod(pairs[order], size)
        )
        return list(zip(actual, predicted, counts[order].tolist(), strict=True))


@dataclass(frozen=True)
class RegressionScores:
    """Errors in the target's own units."""

    row_count: int
    rmse: float
    mae: float
    r2: float
    interval: tuple[float, float]  # of the RMSE


Scores = ClassificationScores | RegressionScores


def encode_predictions(
    actual: np.ndarray, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels that occur in either array, and each array as indices into them.

    They are sorted, except that an outlier label of another type than the classes comes last.
    """
    classes, comparable, outlier_labels = encode_labels(actual)[0], predicted, []
    if predicted.dtype == object:
        is_text = isinstance(classes[0], str)
        is_outlier = np.array([isinstance(label, str) != is_text for label in predicted.tolist()])
        comparable, outlier_labels = predicted[~is_outlier], list(set(predicted[is_outlier]))
    if len(outlier_labels) > 1:  # a model has only one
        comparable = predicted
    classes = merge_classes(classes, encode_labels(comparable)[0])
    if outlier_labels:
        classes = np.array([*classes.tolist(), *outlier_labels], object)
    return classes, find_class_indices(actual, classes), find_class_indices(predicted, classes)


def score_classification(
    actual: np.ndarray,
    predicted: np.ndarray,
    probabilities: Any,
    probability_classes: np.ndarray,
    splitter: Splitter,
    is_cross_validated: bool = False,
) -> ClassificationScores:
    """Score labels, and sparse `probabilities` with a column for each of `probability_classes`."""
    classes, actual, predicted = encode_predictions(actual, predicted)
    # An outlier label is no class of the model's, and takes an added column of zeros.
    padded = sp.hstack([probabilities, sp.csc_array((len(actual), 1))], "csc")
    probabilities = sp.csc_array(padded)[:, find_class_indices(classes, probability_classes)]
    is_correct = actual == predicted
    design_effect, degrees_of_freedom = splitter.estimate_design_effect(is_correct)
    if is_cross_validated:
        design_effect *= _estimate_mutual_vote_effect(actual, predicted, len(classes))
    interval = compute_wilson_interval(
        is_correct.mean(), len(actual) / design_effect, degrees_of_freedom
    )
    return ClassificationScores(classes, actual, predicted, probabilities, interval)


def score_regression(
    actual: np.ndarray, predicted: np.ndarray, splitter: Splitter
) -> RegressionScores:
    """Score numbers. The interval is normal on the logarithm of the mean squared error."""
    # In this unit no square can overflow, and those that underflow are negligible.
    unit = float(max(np.abs(actual).max(), np.abs(predicted).max())) or 1.0
    errors = predicted / unit - actual / unit
    squares = np.square(errors)
    mse, variance = float(squares.mean()), float((actual / unit).var())
    design_effect, degrees_of_freedom = splitter.estimate_design_effect(squares)
    relative_error = float((squares / (mse or 1)).std()) * math.sqrt(design_effect / len(actual))
    factor = math.exp(stdtrit(degrees_of_freedom, 0.975) * min(relative_error, 1) / 2)
    rmse = math.sqrt(mse) * unit
    return RegressionScores(
        row_count=len(actual),
        rmse=rmse,
        mae=float(np.abs(errors).mean()) * unit,
        # A constant target scores as in scikit-learn: 1 if it is predicted exactly, else 0.
        r2=1 - mse / variance if variance else float(mse == 0),
        interval=(rmse / factor, rmse * factor),
    )


def compute_wilson_interval(
    rate: float, sample_size: float, degrees_of_freedom: float = np.inf
) -> tuple[float, float]:
    """Return Wilson's 95% interval for a proportion, which stays valid at 0 and 1."""
    prior_weight = float(stdtrit(degrees_of_freedom, 0.975)) ** 2 / sample_size
    center = (rate + prior_weight / 2) / (1 + prior_weight)
    radius = math.sqrt(prior_weight * (rate * (1 - rate) + prior_weight / 4)) / (1 + prior_weight)
    # Rounding must not move an end off 0 or 1, or leave the rate outside.
    return float(np.clip(center - radius, 0, rate)), float(np.clip(center + radius, rate, 1))


def _estimate_mutual_vote_effect(
    actual: np.ndarray, predicted: np.ndarray, class_count: int
) -> float:
    """Return the factor by which cross-validation raises the variance of the accuracy."""
    actual_rates = np.bincount(actual, minlength=class_count) / len(actual)
    predicted_rates = np.bincount(predicted, minlength=class_count) / len(actual)
    relative_error = float(np.mean(actual != predicted)) / max(
        1 - float(actual_rates @ predicted_rates), 1e-9
    )
    # A model that nearly always predicts one class hardly depends on the neighbors' labels.
    variability = float(1 - predicted_rates @ predicted_rates) / max(
        1 - float(actual_rates @ actual_rates), 1e-9
    )
    return float(1 + _MUTUAL_VOTE_VARIANCE * min(relative_error, 1) ** 2 * min(variability, 1))
