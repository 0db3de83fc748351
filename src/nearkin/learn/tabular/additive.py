"""Scores that sum each feature's effect on the target, to serve as extra coordinates.

Feature weights can only rescale the axes. Where many features are weak predictors, rows that are
far apart on every axis may still have similar sums. A score is a ridge regression on one
piecewise-linear curve per feature, so it also learns which categories are similar.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from nearkin.learn.objective import Objective
from nearkin.simd.compiling import kernel

MAX_ADDITIVE_FEATURES = 1000
_MAX_RAMPS = 400
_MAX_KNOTS = 48
_MAX_SCORES = 32
_PENALTIES = 10.0 ** np.arange(0, 5, 0.5)
_FOLD_COUNT = 10
# A straight line over the whole range is penalised less than the same rise in separate ramps.
_LINEAR_GAIN = 0.7


class AdditiveModel(NamedTuple):
    """Feature f's curve passes through knots[offsets[f]:offsets[f + 1]] and the same `heights`."""

    offsets: np.ndarray  # int64, (features + 1,)
    knots: np.ndarray  # float32
    heights: np.ndarray  # float32, (knots, scores)

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, scores). A row gets the same bits in any batch."""
        if rows.shape[1] != len(self.offsets) - 1:
            raise ValueError(
                f"There are {len(self.offsets) - 1} curves for {rows.shape[1]} columns."
            )
        scores = np.zeros((len(rows), self.heights.shape[1]), np.float32)
        _add_curves(np.ascontiguousarray(rows, np.float32), *self, scores)
        return scores

    def measure_effects(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each feature moves each score over `rows`, (features, scores)."""
        return np.array(
            [
                self.take_curve(feature).compute_scores(rows[:, feature, None]).std(axis=0)
                for feature in range(rows.shape[1])
            ]
        )

    def take_curve(self, feature: int) -> "AdditiveModel":
        """Return the model of one feature alone."""
        start, end = self.offsets[feature : feature + 2]
        offsets = np.array([0, end - start], np.int64)
        return AdditiveModel(offsets, self.knots[start:end], self.heights[start:end])


def fit_additive_model(
    rows: np.ndarray, objective: Objective, rng: np.random.Generator
) -> tuple[AdditiveModel, np.ndarray]:
    """Return the curves, and each row's scores under curves fitted without its fold.

    `rows` are float32 of about unit variance. The scores have unit variance too.
    """
    ramps = RampBasis.fit(rows, min(len(rows) ** 0.5 / 4, _MAX_KNOTS))
    weights = np.ones(len(rows)) if objective.row_weight is None else objective.row_weight
    roots = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
    targets = _center_columns(_encode_targets(objective), weights)
    basis = _center_columns(ramps.expand(rows), weights)
    fold_ids = objective.splitter.assign_folds(objective.targets, _FOLD_COUNT, rng)
    folds = [np.flatnonzero(fold_ids == fold_id) for fold_id in range(_FOLD_COUNT)]
    moments = [
        _compute_moments(basis[fold] * roots[fold], targets[fold] * roots[fold]) for fold in folds
    ]
    gram, products = (np.sum(parts, axis=0) for parts in zip(*moments, strict=True))
    penalty = _choose_penalty(gram, products, float(((targets * roots) ** 2).sum()), len(rows))
    gram = gram + penalty * np.eye(len(gram))
    slopes = _solve_ridge(gram, products)
    fitted, held_out = basis @ slopes, np.empty_like(targets)
    for fold_id, fold in enumerate(folds):
        # In time order, the validated later half must not learn from its future either.
        is_forward = objective.splitter.times is not None and 2 * fold_id >= _FOLD_COUNT
        excluded = moments[fold_id : None if is_forward else fold_id + 1]
        fold_gram, fold_products = (sum(parts) for parts in zip(*excluded, strict=True))
        held_out[fold] = basis[fold] @ _solve_ridge(gram - fold_gram, products - fold_products)
    scales = np.maximum(fitted.std(axis=0), 1e-6)
    additive = ramps.create_model(slopes / scales)
    shift = additive.compute_scores(rows[:1]) - fitted[:1] / scales
    return additive, held_out / scales + shift


class RampBasis(NamedTuple):
    """The basis: column i is feature features[i], cut to lows[i]..highs[i] and times gains[i]."""

    knots: list[np.ndarray]
    features: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    gains: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray, max_knots: float) -> "RampBasis":
        distinct = [np.unique(column) for column in rows.T]
        nonbinary_count = sum(len(values) > 2 for values in distinct)
        count = int(min(max_knots, _MAX_RAMPS / max(nonbinary_count, 1)))
        knots = [_choose_knots(*pair, count) for pair in zip(rows.T, distinct, strict=True)]
        entries = []
        for feature, feature_knots in enumerate(knots):
            entries.append(
                (
                    feature,
                    feature_knots[0],
                    feature_knots[-1],
                    _LINEAR_GAIN if len(feature_knots) > 2 else 1,
                )
            )
            if len(feature_knots) > 2:
                for low, high in pairwise(feature_knots):
                    entries.append((feature, low, high, (high - low) ** -0.5))
        features, *rest = np.array(entries, np.float32).T
        return cls(knots, features.astype(np.intp), *rest)

    @property
    def is_whole_range(self) -> np.ndarray:
        """Whether each column is its feature's first: a straight line over the whole range."""
        return np.diff(self.features, prepend=-1) > 0

    def expand(self, rows: np.ndarray) -> np.ndarray:
        basis = rows.take(self.features, axis=1)
        np.clip(basis, self.lows, self.highs, out=basis)
        basis -= self.lows
        basis *= self.gains
        return basis

    def create_model(self, slopes: np.ndarray) -> AdditiveModel:
        heights = []
        for feature, feature_knots in enumerate(self.knots):
            is_feature = self.features == feature
            rises = (
                np.clip(feature_knots[:, None], self.lows[is_feature], self.highs[is_feature])
                - self.lows[is_feature]
            )
            heights.append(rises * self.gains[is_feature] @ slopes[is_feature])
        offsets = np.cumsum([0, *map(len, self.knots)], dtype=np.int64)
        return AdditiveModel(
            offsets, np.concatenate(self.knots), np.vstack(heights).astype(np.float32)
        )


def _choose_knots(column: np.ndarray, distinct: np.ndarray, count: int) -> np.ndarray:
    """Space knots evenly among the rows and among the distinct values, which serves rare ones."""
    if len(distinct) <= max(count, 2):
        return distinct
    quantiles = np.linspace(0, 1, max(count // 2, 1) + 1)
    picks = (
        values[(quantiles * (len(values) - 1)).astype(int)]
        for values in (np.sort(column), distinct)
    )
    return np.union1d(*picks)


def _encode_targets(objective: Objective) -> np.ndarray:
    if objective.classes is None:
        return ((objective.targets - objective.targets.mean()) / (objective.targets.std() or 1))[
            :, None
        ]
    by_frequency = np.argsort(-np.bincount(objective.targets), kind="stable")
    return (
        objective.targets[:, None] == by_frequency[: 1 if len(by_frequency) == 2 else _MAX_SCORES]
    )


def _center_columns(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    columns = columns.astype(np.float32, copy=False)
    columns -= (weights / weights.sum()).astype(np.float32) @ columns
    return columns


def _compute_moments(basis: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    basis = basis.astype(np.float64)
    return basis.T @ basis, basis.T @ targets


def _solve_ridge(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    return cho_solve(cho_factor(gram, check_finite=False), products).astype(np.float32)


def _choose_penalty(gram: np.ndarray, products: np.ndarray, total: float, row_count: int) -> float:
    """Choose the ridge penalty by generalised cross-validation (Golub, Heath and Wahba, 1979)."""
    values, vectors = np.linalg.eigh(gram)
    energies, damped = ((vectors.T @ products) ** 2).sum(axis=1), values + _PENALTIES[:, None]
    errors = total - (energies * (2 * damped - values) / damped**2).sum(axis=1)
    degrees_of_freedom = np.maximum(row_count - 1 - (values / damped).sum(axis=1), 1e-9)
    return float(_PENALTIES[np.argmin(errors / degrees_of_freedom**2)])


@kernel
def _add_curves(
    rows: np.ndarray,
    offsets: np.ndarray,
    knots: np.ndarray,
    heights: np.ndarray,
    scores: np.ndarray,
) -> None:
    for row in range(len(rows)):
        for feature in range(rows.shape[1]):
            low, high = offsets[feature], offsets[feature + 1] - 1
            if low == high:
                continue
            value = min(max(rows[row, feature], knots[low]), knots[high])
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if knots[middle] <= value else (low, middle)
            fraction = (value - knots[low]) / (knots[high] - knots[low])
            for score in range(scores.shape[1]):
                start = heights[low, score]
                scores[row, score] += start + fraction * (heights[high, score] - start)
