"""The temperature of the vote, and gradient steps that move prototypes to classify better."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin.learn.optimization import Adam, compute_soft_loss, generate_batches
from nearkin.learn.prototypes.initialization import Clusters
from nearkin.learn.prototypes.training import (
    MAX_VOTERS,
    Prototypes,
    TrainingData,
    square_distances,
    sum_weighted_rows,
)

_SAMPLE_SIZE = 2000
_TEMPERATURE_GRID = 2.0 ** np.arange(2, -7.5, -0.5)  # temperatures tried, in squared radii
_PROBABILITY_FLOOR = 0.01  # the probability below which a row counts as mislabelled
_MAX_TEMPERATURE_FACTOR = 4.0
_AMPLE_ROWS = 320  # for each prototype: enough that the temperature need not be raised
_MAX_STEP_LENGTH = 0.25  # the longest step, in radii
_MIN_STEPS, _MAX_STEPS, _EPOCH_COUNT = 60, 400, 25
_MIN_BATCH_SIZE = 256
_MAX_GRADIENT = 1e6  # an outlier's gradient must not overflow when the optimiser squares it


class Scales(NamedTuple):
    radius: float  # the typical distance from a row to its nearest prototype
    temperature: float  # the one under which the labels are likeliest


def estimate_scales(data: TrainingData, clusters: Clusters, rng: np.random.Generator) -> Scales:
    """Measure on a sample of the rows, each as if it had no part in its own prototype."""
    if len(clusters.codes) == 1:
        return Scales(1.0, 1.0)
    sample = data.take(data.resample(min(_SAMPLE_SIZE, 4 * len(data.codes)), rng))
    k = min(MAX_VOTERS, len(clusters.codes))
    distances, indices = sample.find_nearest(clusters.means, k)
    squares = square_distances(distances, data.metric)
    is_own_class = clusters.codes[indices] == sample.codes[:, None]
    _correct_for_own_weight(
        squares, is_own_class, sample.weights, clusters.total_weights[indices[:, 0]]
    )
    nearest = squares.min(axis=1, keepdims=True)
    unit = _compute_positive_median(nearest) or _compute_positive_median(squares) or 1.0
    priors = np.log(clusters.total_weights)[indices]
    losses = [
        compute_vote_loss((nearest - squares) / (unit * factor) + priors, is_own_class)[0]
        for factor in _TEMPERATURE_GRID
    ]
    return Scales(np.sqrt(unit), unit * _TEMPERATURE_GRID[np.argmin(losses)])


def _correct_for_own_weight(
    squares: np.ndarray, is_own_class: np.ndarray, weights: np.ndarray, total_weights: np.ndarray
) -> None:
    """Without a row of weight w, a mean of total weight m lies m / (m - w) times as far from it."""
    rest = np.where(is_own_class[:, 0], 1 - weights / np.maximum(total_weights, weights), 1)
    is_singleton = rest < 1e-6
    squares[~is_singleton, 0] /= rest[~is_singleton] ** 2
    squares[is_singleton, 0] = np.inf


def _compute_positive_median(squares: np.ndarray) -> float:
    positive = squares[np.isfinite(squares) & (squares > 0)]
    return float(np.median(positive)) if len(positive) else 0.0


def compute_vote_loss(logits: np.ndarray, is_own_class: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the soft loss and its gradient, where each row has its own voters."""
    # The loss takes one class per column, so each voter goes to a right or a wrong column.
    row_count, k = logits.shape
    logits = np.maximum(logits, -1e4)
    sides = np.hstack(
        [np.where(is_own_class, logits, -np.inf), np.where(is_own_class, -np.inf, logits)]
    )
    loss, logit_gradient = compute_soft_loss(
        sides, np.zeros(row_count, int), np.arange(2 * k) // k, floor=_PROBABILITY_FLOOR
    )
    return loss, logit_gradient[:, :k] + logit_gradient[:, k:]


def refine_prototypes(
    data: TrainingData, start: Prototypes, radius: float, rng: np.random.Generator
) -> Prototypes:
    """Return better prototypes, given the typical distance from a row to the nearest of `start`."""
    points = np.array(start.index.rows)
    temperature_factor = _get_temperature_factor(len(data.codes) / len(points))
    prototypes = replace(start, temperature=temperature_factor * start.temperature)
    size, steps = _plan_batches(len(data.codes), len(points))
    # A step of length s shifts logits by s² / temperature. Much more than 1 can move a prototype
    # out of every neighbor list, and then no gradient brings it back.
    step_length = _MAX_STEP_LENGTH * min(radius, 2 * prototypes.temperature**0.5)
    adam = Adam(points, float(step_length / np.sqrt(points.shape[1])), steps)
    # Rows are sampled by weight, so that a rare, heavily weighted class is in most batches.
    pool = data.resample(size * steps, rng)
    for positions in generate_batches(len(pool), size, steps, rng):
        gradient = _compute_gradient(data.take(pool[positions]), points, prototypes)
        gradient /= np.float32(radius)
        adam.step(gradient.clip(-_MAX_GRADIENT, _MAX_GRADIENT, out=gradient))
        data.normalize_prototypes(points)
    return replace(prototypes, index=data.build_index(points))


def _get_temperature_factor(rows_per_prototype: float) -> float:
    """Return the factor by which to raise the likeliest temperature.

    A softer vote makes prototypes widen the margin rather than fit single rows. That is worth a
    point or two where each has few rows, and costs as much where prototypes are scarce.
    """
    return min(max((_AMPLE_ROWS / rows_per_prototype) ** 0.5, 1), _MAX_TEMPERATURE_FACTOR)


def _plan_batches(row_count: int, prototype_count: int) -> tuple[int, int]:
    """Return the batch size and the number of steps.

    A step moves every prototype, so its batch has about a row for each.
    """
    size = max(_MIN_BATCH_SIZE, min(prototype_count, row_count * _EPOCH_COUNT // _MAX_STEPS))
    return size, min(max(row_count * _EPOCH_COUNT // size, _MIN_STEPS), _MAX_STEPS)


def _compute_gradient(
    batch: TrainingData, points: np.ndarray, prototypes: Prototypes
) -> np.ndarray:
    """Return the loss's gradient by the prototypes, now at `points`, up to a positive factor."""
    distances, indices = batch.find_nearest(points, prototypes.vote.k)
    squares = square_distances(distances, batch.metric)
    log_priors = np.log(prototypes.weights)[indices]
    logits = (squares[:, :1] - squares) / prototypes.temperature + log_priors
    _, logit_gradient = compute_vote_loss(logits, prototypes.codes[indices] == batch.codes[:, None])
    # A logit's gradient points from the prototype to the row.
    gradient = sum_weighted_rows(batch.rows, indices, logit_gradient, len(points))
    if batch.is_spherical:  # only the tangential component rotates a unit vector
        radial = np.einsum("ij,ij->i", gradient, points)
    else:
        radial = np.bincount(indices.ravel(), logit_gradient.ravel(), len(points))
        radial = radial.astype(np.float32)
    gradient -= radial[:, None] * points
    return gradient
