"""Initial prototypes: a count for each class, then weighted k-means within it."""

from typing import NamedTuple

import numpy as np

from nearkin.learn.prototypes.training import (
    TrainingData,
    sample_by_weight,
    square_distances,
    sum_weighted_rows,
    to_dense,
)

_MAX_TRIAL_ROWS = 10_000
_MIN_ERROR_RATE = 0.02  # an easy class still needs prototypes to cover it
_MAX_ITERATIONS = 8
_SEEDING_ROUNDS = 12
# Rows for each prototype, beyond which more would not move it.
_CLUSTERED_ROWS, _SEEDING_ROWS = 500, 20
_MIN_CLUSTERED_ROWS = 20_000
_OUTLIER_DISTANCE_RATIO = 100  # times the median distance to a mean


def allocate_prototypes(data: TrainingData, total: int, rng: np.random.Generator) -> np.ndarray:
    """Return each class's number of prototypes: at least one, and at most one a row.

    The counts follow the square root of the weight that each class loses in a trial, so that
    neither a large class nor an inseparable one takes everything.
    """
    total_weights, sizes = np.bincount(data.codes, data.weights), np.bincount(data.codes)
    counts = apportion_counts(np.sqrt(total_weights), total, sizes)
    if total <= len(sizes) or total >= len(data.codes):
        return counts
    error_rates = _estimate_error_rates(data, counts, rng) + _MIN_ERROR_RATE
    return apportion_counts(np.sqrt(total_weights * error_rates), total, sizes)


def _estimate_error_rates(
    data: TrainingData, counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each class's error rate under 1-NN, with counts[c] random rows as its prototypes."""
    drawn, tried = [], []
    for members, count in zip(data.list_class_members(), counts, strict=True):
        sample_size = count + _MAX_TRIAL_ROWS // len(counts) + 10
        members = members[sample_by_weight(data.weights[members], sample_size, rng)]
        drawn.append(members[:count])
        tried.append(members[count:])
    prototypes, trial = data.take(np.concatenate(drawn)), data.take(np.concatenate(tried))
    nearest = data.build_index(prototypes.rows).find_nearest(trial.rows, 1)[1][:, 0]
    errors = np.bincount(trial.codes, prototypes.codes[nearest] != trial.codes, len(counts))
    return (errors + 0.5) / (np.bincount(trial.codes, minlength=len(counts)) + 1)


def apportion_counts(priorities: np.ndarray, total: int, limits: np.ndarray) -> np.ndarray:
    """Split `total` in proportion to `priorities`, giving each between 1 and its limit.

    This is Webster's method: the next one goes to the largest priority / (number held + 1/2).
    """
    extra_counts = np.minimum(limits, total) - 1
    class_ids = np.repeat(np.arange(len(priorities)), extra_counts)
    starts = np.repeat(extra_counts.cumsum() - extra_counts, extra_counts)
    held = np.arange(len(class_ids)) - starts + 1
    order = np.argsort(-priorities[class_ids] / (held + 0.5), kind="stable")
    return 1 + np.bincount(class_ids[order[: total - len(priorities)]], minlength=len(priorities))


class Clusters(NamedTuple):
    means: np.ndarray
    codes: np.ndarray  # class indices, ascending
    total_weights: np.ndarray  # the total weight of each one's rows


def cluster_classes(data: TrainingData, counts: np.ndarray, rng: np.random.Generator) -> Clusters:
    """Find counts[c] clusters in class c, which must have as many rows."""
    means, total_weights = [], []
    for members, count in zip(data.list_class_members(), counts, strict=True):
        rows = data.take(
            rng.permutation(members)[: max(_CLUSTERED_ROWS * count, _MIN_CLUSTERED_ROWS)]
        )
        class_means, cluster_weights = _run_lloyd(rows, _choose_seeds(rows, count, rng))
        means.append(class_means)
        total_weights.append(
            cluster_weights * (data.weights[members].sum() / cluster_weights.sum())
        )
    codes = np.repeat(np.arange(len(counts)), counts)
    return Clusters(np.concatenate(means), codes, np.concatenate(total_weights))


def _choose_seeds(data: TrainingData, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw rows that lie far from those already drawn, as k-means++ does but many at a time."""
    rows = data.rows[sample_by_weight(data.weights, max(_SEEDING_ROWS * count, 500), rng)]
    drawn, min_squares = np.zeros(1, np.intp), np.full(rows.shape[0], np.inf)
    latest = drawn
    while len(drawn) < count:
        distances = data.build_index(rows[latest]).find_nearest(rows, 1)[0][:, 0]
        min_squares = np.minimum(min_squares, square_distances(distances, data.metric))
        rest = np.delete(np.arange(len(min_squares)), drawn)
        draw_count = min(1 + count // _SEEDING_ROUNDS, count - len(drawn))
        latest = rest[sample_by_weight(min_squares[rest], draw_count, rng)]
        drawn = np.append(drawn, latest)
    return to_dense(rows[drawn])


def _run_lloyd(data: TrainingData, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means, and the total weight of each one's rows."""
    count, assignments = len(means), np.empty(0, np.intp)
    for _ in range(_MAX_ITERATIONS):
        previous, (distances, assignments) = assignments, data.find_nearest(means, 1)
        if np.array_equal(assignments, previous):
            break
        weights = data.weights * _mark_inliers(distances[:, 0], data.is_spherical)
        totals = np.bincount(assignments[:, 0], weights, count)
        fractions = np.divide(weights, totals[assignments[:, 0]], out=weights, where=weights > 0)
        moved = sum_weighted_rows(data.rows, assignments, fractions, count)
        means = data.normalize_prototypes(np.where(totals[:, None] > 0, moved, means))
    total_weights = np.bincount(assignments[:, 0], data.weights, count)
    return means, np.maximum(total_weights, data.weights.min())  # an empty cluster must vote too


def _mark_inliers(distances: np.ndarray, is_spherical: bool) -> np.ndarray:
    """Mark the rows that count in a mean. One extreme value would move it far from its class."""
    positive = distances[distances > 0]
    if is_spherical or len(positive) == 0:
        return np.ones(len(distances), bool)
    return distances <= _OUTLIER_DISTANCE_RATIO * np.median(positive)
