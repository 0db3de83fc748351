"""What the labels teach about text: a centroid for each class, and from them each term's weight.

A centroid's score for a document is their inner product plus the class's bias, and the centroids
vote by the softmax of their scores. They are refined by the soft nearest-neighbor loss with an L2
penalty, which makes them a regularized multinomial logistic model. The constants below were chosen
by cross-validation on news, messages and reviews.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.learn.objective import Objective
from nearkin.learn.optimization import Adam, compute_soft_loss, generate_batches

_STEP_COUNT = 120
_LEARNING_RATE = 0.4
_MIN_BATCH_SIZE = 1024
_MIN_EPOCHS = 6
_PENALTY = 0.25
# The right centroid must win by this much, so documents that are barely right keep a gradient.
_MARGIN = 3.0
_FEW_CLASSES, _MAX_CLASS_COUNT_FACTOR = 8, 12
# Each step rewrites every coefficient. Past this many, the terms of least energy are left out.
_MAX_COEFFICIENTS = 2_000_000
# A term on which the centroids agree keeps some weight, so that any shared term makes a neighbor.
_MIN_RANGE = 0.1
_SHRINKAGE_COUNT = 5  # a term in n other documents scales the biases by n / (n + this)


class ClassCentroids(NamedTuple):
    """Column c of the rows uses row `term_rows[c]` of `coefficients`, which is (n_rows, n_classes).

    The last row is zeros, for the columns left out. The `biases` are multiplied by a document's
    bias scale, a weighted mean of its terms' scales, so that a rare term is not outvoted by the
    mere size of another class.
    """

    coefficients: np.ndarray
    term_rows: np.ndarray
    biases: np.ndarray
    has_documents: np.ndarray  # whether each class had a document with any weight

    def compute_scores(self, rows: Any, bias_scales: np.ndarray) -> np.ndarray:
        """Return (documents, classes) scores."""
        if sp.issparse(rows):
            shape = rows.shape[0], len(self.coefficients)
            rows = sp.csr_array((rows.data, self.term_rows[rows.indices], rows.indptr), shape)
        scores = rows @ self.coefficients[: rows.shape[1]] + bias_scales[:, None] * self.biases
        return np.where(self.has_documents, scores, -np.inf)

    def compute_ranges(self) -> np.ndarray:
        """Return how far apart the centroids lie in each column: the median, for those left out."""
        ranges = np.ptp(self.coefficients, axis=1)
        ranges[-1] = np.median(ranges[:-1])
        return ranges[self.term_rows]


class TermWeights(NamedTuple):
    """Float32 values for each term. All are 0 for a term that no training document has."""

    idf: np.ndarray  # inverse document frequency: the weights of the centroids' input
    bias_scales: np.ndarray  # 0 for a term of one document, nearing 1 for a common one
    learned: np.ndarray  # the weights of the searched rows


class TextSpace(NamedTuple):
    """Takes sparse term frequencies or, where `term_weights` is None, dense embeddings."""

    centroids: ClassCentroids
    term_weights: TermWeights | None

    @staticmethod
    def learn(rows: Any, objective: Objective, rng: np.random.Generator) -> "TextSpace":
        terms = _compute_idf_weights(rows) if sp.issparse(rows) else None
        centroids = _learn_centroids(*prepare_centroid_input(rows, terms), objective, rng)
        if terms is not None:
            learned = terms.idf * np.sqrt(centroids.compute_ranges() + _MIN_RANGE)
            terms = terms._replace(learned=learned)
        return TextSpace(centroids, terms)

    def transform(self, rows: Any) -> Any:
        """Return the rows as the index holds them: weighted, and of length 1 or 0."""
        return (
            rows
            if self.term_weights is None
            else _weight_and_normalize(rows, self.term_weights.learned)
        )

    def compute_scores(self, rows: Any) -> np.ndarray:
        """Return the centroids' scores, (documents, classes)."""
        return self.centroids.compute_scores(
            *prepare_centroid_input(rows, self.term_weights)
        ).astype(np.float64)

    def compute_known_fractions(self, rows: Any, unknown_counts: np.ndarray) -> np.ndarray:
        """Return the factor by which each document's cosines fall once its unknown terms count.

        An unknown term weighs as much as the rarest known ones, which is what a training
        document's own terms weigh when it is left out.
        """
        assert self.term_weights is not None
        _, bias_scales, weights = self.term_weights
        unknown_weight = float(np.median(weights[bias_scales == bias_scales.min()]))
        known = _replace_values(rows, (rows.data * weights[rows.indices]) ** 2).sum(axis=1)
        return np.sqrt(known / np.maximum(known + unknown_counts * unknown_weight**2, 1e-30))

    @property
    def max_distance(self) -> float:
        """The largest distance of a neighbour. At 1, two documents share no term."""
        return np.inf if self.term_weights is None else float(np.nextafter(1, 0))


def prepare_centroid_input(rows: Any, terms: TermWeights | None) -> tuple[Any, np.ndarray]:
    """Return the rows as the centroids take them, and the bias scale of each."""
    if terms is None:
        return rows, np.ones(len(rows), np.float32)
    rows = _weight_and_normalize(rows, terms.idf)
    return rows, _replace_values(rows, rows.data**2) @ terms.bias_scales


def compute_tfidf_rows(frequencies: sp.csr_array) -> sp.csr_array:
    """Return term frequencies weighted by their inverse document frequency, at unit length."""
    return _weight_and_normalize(frequencies, _compute_idf_weights(frequencies).idf)


def _compute_idf_weights(frequencies: sp.csr_array) -> TermWeights:
    n_documents, n_terms = frequencies.shape
    document_counts = np.bincount(frequencies.indices, minlength=n_terms).astype(np.float32)
    idf = (1 + np.log((1 + n_documents) / (1 + document_counts))) * (document_counts > 0)
    other_counts = np.maximum(document_counts - 1, 0)
    return TermWeights(idf, other_counts / (other_counts + _SHRINKAGE_COUNT), idf)


def _weight_and_normalize(frequencies: sp.csr_array, weights: np.ndarray) -> sp.csr_array:
    values = frequencies.data * weights[frequencies.indices]
    norms = np.sqrt(_replace_values(frequencies, values**2).sum(axis=1))
    values /= np.repeat(np.where(norms > 0, norms, 1), np.diff(frequencies.indptr))
    return _replace_values(frequencies, values)


def _replace_values(rows: sp.csr_array, values: np.ndarray) -> sp.csr_array:
    return sp.csr_array((values, rows.indices, rows.indptr), rows.shape)


def _learn_centroids(
    rows: Any, bias_scales: np.ndarray, objective: Objective, rng: np.random.Generator
) -> ClassCentroids:
    """Return the centroids of unit-length float32 rows, sparse or dense."""
    assert objective.classes is not None
    n_classes, n_columns = len(objective.classes), rows.shape[1]
    energy = (rows**2).sum(axis=0)
    kept = np.arange(n_columns)
    if sp.issparse(rows) and n_columns * n_classes > _MAX_COEFFICIENTS:
        kept = np.sort(np.argsort(-energy, kind="stable")[: _MAX_COEFFICIENTS // n_classes])
        rows = rows[:, kept]
    # Adam's steps have one size for all coefficients, which would overshoot for a rare term.
    step_scales = np.sqrt(np.minimum(np.sqrt(energy[kept]), 2))
    coefficients, biases = _minimize_loss(rows, bias_scales, objective, step_scales, rng)
    term_rows = np.full(n_columns, len(kept), np.int32)
    term_rows[kept] = np.arange(len(kept))
    has_documents = np.bincount(objective.targets, objective.row_weight, n_classes) > 0
    return ClassCentroids(
        np.vstack([coefficients, np.zeros_like(biases)]),
        term_rows,
        biases,
        has_documents | ~has_documents.any(),
    )


def _minimize_loss(
    rows: Any,
    bias_scales: np.ndarray,
    objective: Objective,
    step_scales: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroids' coefficients and biases."""
    assert objective.classes is not None
    n_rows, classes = len(bias_scales), np.arange(len(objective.classes))
    weights = np.ones(n_rows) if objective.row_weight is None else objective.row_weight
    # Center the columns on the bias feature, or common terms and biases oscillate together.
    column_means = rows.T @ bias_scales / max(bias_scales @ bias_scales, 1)
    step_scales = np.append(step_scales, np.float32(0.5))[:, None]
    parameters, gradient = np.zeros((2, len(step_scales), len(classes)), np.float32)
    parameters[-1] = (
        np.log(np.bincount(objective.targets, weights, len(classes)) + 1) / step_scales[-1]
    )
    # With many classes, each coefficient has less data and the softmax has more terms.
    class_count_factor = (
        min(max(len(classes) / _FEW_CLASSES, 1), _MAX_CLASS_COUNT_FACTOR)
        if sp.issparse(rows)
        else 1
    )
    penalty, margin = _PENALTY / class_count_factor, _MARGIN + math.log(class_count_factor)
    optimizer = Adam(parameters, _LEARNING_RATE, _STEP_COUNT)

    def get_coefficients() -> tuple[np.ndarray, np.ndarray]:
        scaled = parameters * step_scales
        return scaled[:-1], scaled[-1] - column_means @ scaled[:-1]

    size = max(_MIN_BATCH_SIZE, n_rows * _MIN_EPOCHS // _STEP_COUNT)
    for batch in generate_batches(n_rows, size, _STEP_COUNT, rng):
        (coefficients, biases), batch_rows, targets = (
            get_coefficients(),
            rows[batch],
            objective.targets[batch],
        )
        logits = batch_rows @ coefficients + bias_scales[batch, None] * biases
        logits[np.arange(len(batch)), targets] -= margin
        logit_gradients = compute_soft_loss(logits, targets, classes, weights[batch])[1] * n_rows
        gradient[-1] = bias_scales[batch] @ logit_gradients
        gradient[:-1] = (
            batch_rows.T @ logit_gradients
            - column_means[:, None] * gradient[-1]
            + penalty * coefficients
        )
        optimizer.step(gradient)
    return get_coefficients()
