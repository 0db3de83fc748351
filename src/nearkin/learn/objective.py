"""The training objective: the targets, and how predictions for held-out rows are scored."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from nearkin.estimators import voting
from nearkin.estimators.curve import apply_scorer, name_scores
from nearkin.estimators.labels import compute_class_weights, encode_labels
from nearkin.learn.splitting import Splitter
from nearkin.search import Neighbors

# With more classes than this, few of them get a vote, and sparse probabilities are also faster.
_MAX_DENSE_CLASSES = 250


class Sample(NamedTuple):
    """Indices of training rows, and their weights."""

    rows: np.ndarray
    weights: np.ndarray


class Objective(NamedTuple):
    """The training rows' `targets`: indices into `classes`, or floats in units of `target_unit`.

    `row_weight` multiplies a row's vote and its part in the score. `scoring` is a scikit-learn
    scorer or its name; by default the score is the negated squared error, of the probabilities
    (Brier) or of the value.
    """

    targets: np.ndarray
    splitter: Splitter
    classes: np.ndarray | None = None
    row_weight: np.ndarray | None = None
    scoring: Any = None
    tie_break: str = "nearest"
    target_unit: float = 1.0

    def take(self, rows: np.ndarray) -> "Objective":
        return self._replace(
            targets=self.targets[rows],
            splitter=self.splitter.take(rows),
            row_weight=None if self.row_weight is None else self.row_weight[rows],
        )

    def sample_scored_rows(self, size: int, rng: np.random.Generator) -> Sample:
        """Draw about `size` rows to score, or all if they are no more. Their weights sum to 1."""
        weights = self.splitter.get_sampling_weights(for_scoring=True)
        if self.scoring is not None:  # a scorer gives every row the same weight
            weights = np.sign(weights)
        elif self.row_weight is not None and (weights * self.row_weight).any():
            weights = weights * self.row_weight
        rows, weights = _sample_by_weight(weights, size, rng)
        return Sample(rows, weights / weights.sum())

    def sample_training_rows(
        self, size: int, rng: np.random.Generator, required_rows: Any = ()
    ) -> Sample:
        """Draw about `size` rows, each with the weight of all the rows that it stands for."""
        weights = self.splitter.get_sampling_weights(for_scoring=False)
        if self.row_weight is not None:
            weights = weights * self.row_weight
        return _sample_by_weight(weights, size, rng, required_rows)

    def predict(self, neighbors: Neighbors, votes: np.ndarray) -> np.ndarray:
        """Return probabilities (queries, classes) or values (queries,)."""
        if self.classes is not None:
            return voting.compute_probabilities(neighbors, votes, self.targets, len(self.classes))
        values = voting.compute_means(neighbors, votes, self.targets[:, None])[:, 0]
        return np.where(np.isnan(values), self.targets.mean(), values)

    def predict_for_scoring(self, neighbors: Neighbors, votes: np.ndarray) -> Any:
        """Return `predict`, as a CSR array if there are many classes. The scores take either."""
        if self.classes is None or len(self.classes) <= _MAX_DENSE_CLASSES:
            return self.predict(neighbors, votes)
        queries = voting.get_query_indices(neighbors)
        totals = np.bincount(queries, votes, neighbors.n_queries)
        fractions = votes / np.where(totals > 0, totals, 1)[queries]
        entries = fractions, (queries, self.targets[neighbors.indices])
        return sp.csr_array(entries, shape=(neighbors.n_queries, len(self.classes)))

    def compute_errors(self, predictions: Any, rows: np.ndarray) -> np.ndarray:
        """Return the squared error of each row's prediction."""
        if self.classes is None:
            return (predictions - self.targets[rows]) ** 2
        correct = predictions[np.arange(len(rows)), self.targets[rows]]
        if sp.issparse(predictions):
            return predictions.power(2).sum(axis=1) - 2 * correct + 1
        return np.einsum("ij,ij->i", predictions, predictions) - 2 * correct + 1

    def score_votes(
        self, neighbors: Neighbors, votes: np.ndarray, sample: Sample
    ) -> tuple[float, float]:
        """Return `compute_score` of the votes, and their accuracy or root mean square error."""
        predictions = self.predict_for_scoring(neighbors, votes)
        if self.classes is None:
            mean_error = (self.compute_errors(predictions, sample.rows) * sample.weights).sum()
            return self.compute_score(predictions, sample), mean_error**0.5 * self.target_unit
        actual, is_correct = self.targets[sample.rows], None
        if not sp.issparse(predictions):
            # NumPy reduces a long leading axis much faster than a short trailing one.
            by_class = np.ascontiguousarray(predictions.T)
            is_top = by_class == by_class.max(axis=0)
            if np.count_nonzero(is_top) == len(actual):  # only a split vote needs a second count
                is_correct = is_top[actual, np.arange(len(actual))]
        if is_correct is None:
            is_correct = actual == voting.select_classes(
                neighbors, votes, self.targets, len(self.classes), self.tie_break
            )
        accuracy = float((sample.weights * is_correct).sum())
        if self.scoring == "accuracy":
            return accuracy, accuracy
        return self.compute_score(predictions, sample), accuracy

    def compute_score(self, predictions: Any, sample: Sample) -> float:
        """Return the score of the predictions. Higher is better."""
        if self.scoring is None:
            return -float((self.compute_errors(predictions, sample.rows) * sample.weights).sum())
        actual = self.targets[sample.rows]
        if self.classes is None:
            return apply_scorer(
                self.scoring, actual * self.target_unit, predictions * self.target_unit
            )
        if sp.issparse(predictions):  # a scorer may ask for the probabilities
            predictions = predictions.toarray()
        predicted = self.classes[predictions.argmax(axis=1)]
        return apply_scorer(
            self.scoring, self.classes[actual], predicted, predictions, self.classes
        )

    def name_scores(self) -> tuple[str, str]:
        """Return the names of the two results of `score_votes`."""
        is_weighted = self.row_weight is not None and self.scoring is None
        return name_scores(self.scoring, self.classes is not None, is_weighted)


def create_class_objective(
    y: np.ndarray, class_weight: Any = None, row_weight: np.ndarray | None = None
) -> Objective:
    """Return the objective of predicting the labels `y` of independent rows."""
    classes, codes = encode_labels(y)
    if class_weight is not None:
        multipliers = compute_class_weights(class_weight, classes, np.bincount(codes, row_weight))
        row_weight = multipliers[codes] * (1 if row_weight is None else row_weight)
        if not row_weight.any():
            raise ValueError("class_weight is 0 for every class. Give one of them some weight.")
    return Objective(codes, Splitter(len(y)), classes, row_weight)


def create_regression_objective(y: np.ndarray, row_weight: np.ndarray | None = None) -> Objective:
    """Return the objective of predicting the numbers `y` of independent rows."""
    values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    magnitude = float(np.abs(values).max())
    # Tuning takes the variance of squared errors, so fourth powers must stay within float64.
    unit = 1.0 if magnitude == 0 or 1e-50 < magnitude < 1e50 else magnitude
    return Objective(values / unit, Splitter(len(y)), row_weight=row_weight, target_unit=unit)


def _sample_by_weight(
    weights: np.ndarray, size: int, rng: np.random.Generator, required_rows: Any = ()
) -> Sample:
    probabilities = np.minimum(1, weights * size / weights.sum())
    if np.count_nonzero(weights) <= size:
        probabilities = np.sign(weights)
    is_drawn = rng.random(len(weights)) < probabilities
    is_drawn[list(required_rows)] = True
    rows = np.flatnonzero(is_drawn)
    return Sample(rows, weights[rows] / np.maximum(probabilities[rows], 1e-300))
