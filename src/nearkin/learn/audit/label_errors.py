"""The probability that each row's target is wrong, judged by the other rows.

For classes, a row's true class has the probabilities softmax(a * log vote + b * discriminant + c *
log prior). The vote is that of its neighbors; the linear discriminant ranks the classes that are
too far away to get one. The coefficients maximize the likelihood of the given labels, allowing for
some random ones.

That ranks the rows. How many are wrong is read off the rows whose class is clearest: a label that
disagrees there is an error and not an overlap of classes, even if errors favor one class.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.special import expit, softmax

from nearkin.learn.objective import Objective
from nearkin.search.threads import map_tasks, split_range

f32 = np.float32
_BLOCK_VALUES = 200_000
_MAX_FITTED_ROWS, _MAX_FITTED_VALUES = 10_000, 200_000
_MIN_FITTED_ROWS = 200
# A vote falls by exp(-decay) from a typical row's nearest neighbor to its last. The best is used.
_DECAYS = np.array([0.5, 2.0, 3.5, 5.0, 6.5, 9.0], f32)
# A class with no neighbor gets this fraction of the last neighbor's vote.
_ABSENT_VOTE = 0.2
# A label that gets this fraction of a uniform share of its neighbors' votes is half trusted.
_HALF_TRUST_FRACTION = 0.2
# The priors that keep a fit to a few rows sensible: one wrong label among this many extra rows,
# and the variance of each coefficient.
_PRIOR_ROW_COUNT, _PRIOR_VARIANCE = 30, 25.0
# However many errors there are, a label is not likely wrong unless the odds of its class are lower.
_MAX_ERROR_ODDS = 0.25
_REGRESSION_NEIGHBOR_COUNT = 10
_REGRESSION_NOISE_RATE = 0.01


class NeighborTable(NamedTuple):
    """Each row's nearest other rows, as (rows, k) arrays. An absent one has infinite distance."""

    indices: np.ndarray
    distances: np.ndarray
    row_weights: np.ndarray  # how many rows each stands for as a neighbor: 0 if it is never one


class LabelErrors(NamedTuple):
    probabilities: np.ndarray
    suggestions: np.ndarray  # class codes, or values


def get_neighbor_count(objective: Objective) -> int:
    """Among many classes, a right label may be shared only by a far neighbor."""
    if objective.classes is None:
        return _REGRESSION_NEIGHBOR_COUNT
    return min(max(2 * len(objective.classes), 32), 100)


def find_class_errors(
    rows: Any,
    neighbors: NeighborTable,
    objective: Objective,
    rng: np.random.Generator,
    thread_count: int,
) -> LabelErrors:
    """Judge each row's class. `rows` are those that were searched."""
    assert objective.classes is not None
    codes, class_count = objective.targets, len(objective.classes)
    if class_count == 1:
        return LabelErrors(np.zeros(len(codes)), codes)
    k = neighbors.indices.shape[1]
    blocks = split_range(len(codes), 1 + _BLOCK_VALUES // max(k, class_count))
    size = np.clip(_MAX_FITTED_VALUES // max(k, class_count), _MIN_FITTED_ROWS, _MAX_FITTED_ROWS)
    sample = rng.permutation(len(codes))[:size]

    def count_own_votes(indices: Any, decay: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the votes for the rows' own labels, and all their votes."""
        votes, absent_votes = _compute_votes(neighbors, indices, decay)
        is_own = codes[neighbors.indices[indices]] == codes[indices, None]
        own_votes = np.einsum("ij,ij->i", votes, is_own) + absent_votes
        return own_votes, votes.sum(axis=1) + class_count * absent_votes

    def compute_likelihood(decay: float) -> float:
        return np.log(np.divide(*count_own_votes(sample, decay)) + 0.1 / class_count).sum()

    first, last = neighbors.distances[sample][:, [0, -1]].T
    typical_range = _measure_scale(last[last < np.inf] - first[last < np.inf])
    decay = max(_DECAYS / f32(typical_range), key=compute_likelihood)
    # Wrong labels would reinforce each other, so a label with few neighbors' votes counts less.
    counts = map_tasks(lambda block: count_own_votes(block, decay), blocks, thread_count)
    own_votes, total_votes = map(np.concatenate, zip(*counts, strict=True))
    half_trust_votes = total_votes * f32(_HALF_TRUST_FRACTION / class_count**0.5)
    trust = own_votes / (own_votes + half_trust_votes)
    nearest_distances = np.nan_to_num(neighbors.distances[:, 0], posinf=0)

    def compute_neighbor_trust(indices: Any) -> np.ndarray:
        """Return the trust in these rows' neighbors, without the vote of the row itself."""
        others, distances = neighbors.indices[indices], neighbors.distances[indices]
        returned = np.exp(decay * np.minimum(nearest_distances[others] - distances, 0))
        returned *= (codes[others] == codes[indices, None]) * neighbors.row_weights[indices, None]
        support = own_votes[others]
        support = np.maximum(support - returned, f32(0.01) * support)
        return support / (support + half_trust_votes[others])

    discriminant = None if sp.issparse(rows) else _Discriminant.fit(rows, objective, trust)
    log_priors = np.log(np.bincount(codes, trust), dtype=f32)

    def compute_features(indices: Any) -> np.ndarray:
        """Return the three terms of each class's logit: (3, rows, classes)."""
        votes, absent_votes = _compute_votes(neighbors, indices, decay)
        votes *= compute_neighbor_trust(indices)
        features = np.zeros((3, len(votes), class_count), f32)
        entries = codes[neighbors.indices[indices]] + class_count * np.arange(len(votes))[:, None]
        totals = np.bincount(entries.ravel(), votes.ravel(), features[0].size)
        features[0] = totals.reshape(-1, class_count)
        features[0] = np.log(features[0] + absent_votes[:, None])
        if discriminant is not None:
            features[1] = -discriminant.compute_distances(rows[indices], indices, codes[indices])
        features[2] = log_priors
        return features

    coefficients = _fit_coefficients(compute_features(sample), codes[sample])

    def classify_block(block: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        logits = np.tensordot(coefficients, compute_features(block), 1).astype(np.float64)
        probabilities = softmax(logits, axis=1)
        best = logits.argmax(axis=1)
        return best, _get_own(probabilities, best), _get_own(probabilities, codes[block])

    results = map_tasks(classify_block, blocks, thread_count)
    best, confidences, own = map(np.concatenate, zip(*results, strict=True))
    is_clear = confidences >= np.median(confidences)
    error_rate = (np.sum(best[is_clear] != codes[is_clear]) + 0.5) / (is_clear.sum() + 1)
    return LabelErrors(_scale_odds(own, error_rate), best)


def _scale_odds(own_probabilities: np.ndarray, error_rate: float) -> np.ndarray:
    """Return 1 - `own_probabilities`, with odds scaled so that a fraction `error_rate` pass 0.5."""
    odds = (own_probabilities + 1e-30) / (1 - own_probabilities + 1e-30)
    count = np.clip(round(error_rate * len(odds)), 1, len(odds) - 1)
    last_wrong, first_right = np.partition(odds, [count - 1, count])[count - 1 : count + 1]
    return 1 / (1 + odds / min(np.sqrt(last_wrong * first_right), _MAX_ERROR_ODDS))


def find_value_errors(neighbors: NeighborTable, objective: Objective) -> LabelErrors:
    """Judge each row's value by its difference from the median of its neighbors' values.

    A right value differs by Student's t with 4 degrees of freedom, scaled by the neighbors' own
    spread. A wrong one differs by a Cauchy variable as wide as all the values.
    """
    targets = objective.targets
    values = targets[neighbors.indices]
    medians = np.median(values, axis=1)
    residuals = np.abs(targets - medians)
    total_scale = _measure_scale(np.abs(targets - np.median(targets)))
    spreads = np.median(np.abs(values - medians[:, None]), axis=1)
    spreads += _measure_scale(spreads)
    scales = spreads * _measure_scale(residuals / spreads) / 0.74  # the median of |t|
    total_scales = np.maximum(total_scale, 3 * scales)
    log_right = np.log(0.375 / scales) - 5 * np.log(np.hypot(1, residuals / (2 * scales)))
    log_wrong = -np.log(np.pi * total_scales) - 2 * np.log(np.hypot(1, residuals / total_scales))
    probabilities = expit(np.log(_REGRESSION_NOISE_RATE) + log_wrong - log_right)
    return LabelErrors(probabilities, medians * objective.target_unit)


def _measure_scale(magnitudes: np.ndarray) -> float:
    return float(np.median(magnitudes) or magnitudes.mean()) if magnitudes.any() else 1.0


def _get_own(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each row's entry for its own class, given (..., rows, classes) values."""
    return values[..., np.arange(len(codes)), codes]


def _compute_votes(
    neighbors: NeighborTable, indices: Any, decay: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the votes of these rows' neighbors, and each row's vote for an absent class."""
    distances = neighbors.distances[indices]
    is_found = np.isfinite(distances)
    nearest = np.where(is_found[:, :1], distances[:, :1], 0)
    votes = np.exp(decay * (nearest - distances))
    absent_votes = f32(_ABSENT_VOTE) * votes.min(axis=1, where=is_found, initial=1) + f32(1e-8)
    return votes * neighbors.row_weights[neighbors.indices[indices]], absent_votes


class _Discriminant(NamedTuple):
    """Class means, in coordinates that whiten the shrunken within-class covariance."""

    whitening: np.ndarray
    means: np.ndarray
    # For each row: by how much its distance to its class's mean grows when it is left out.
    left_out_factors: np.ndarray

    @staticmethod
    def fit(rows: np.ndarray, objective: Objective, weights: np.ndarray) -> "_Discriminant":
        codes, groups = objective.targets, objective.splitter.groups
        totals = np.bincount(codes, weights)
        means = (
            sp.csr_array((weights / totals[codes], (codes, np.arange(len(codes))))).astype(f32)
            @ rows
        )
        residuals = rows - means[codes]
        residuals *= np.sqrt(weights / totals.sum(), dtype=f32)[:, None]
        covariance = (residuals.T @ residuals).astype(np.float64)
        covariance += (covariance.diagonal().mean() or 1.0) * np.eye(len(covariance))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(f32)
        left_out = weights if groups is None else np.bincount(groups, weights)[groups]
        remaining = np.maximum(totals[codes] - left_out, 0)
        with np.errstate(divide="ignore"):
            factors = totals[codes] / remaining
        return _Discriminant(whitening, means @ whitening, factors)

    def compute_distances(self, rows: np.ndarray, indices: Any, codes: np.ndarray) -> np.ndarray:
        """Return the (rows, classes) distances, less their minimum, of the rows at `indices`."""
        points = rows @ self.whitening
        squares = np.einsum("ij,ij->i", points, points)[:, None] - 2 * points @ self.means.T
        distances = np.sqrt(np.maximum(squares + (self.means**2).sum(axis=1), 0))
        factors = self.left_out_factors[indices]
        with np.errstate(invalid="ignore"):
            own = np.linalg.norm(points - self.means[codes], axis=1) * factors
        # The only row of a class is as far from it as from any class.
        distances[np.arange(len(codes)), codes] = np.where(
            factors < 1e4, own, distances.max(axis=1)
        )
        return distances - distances.min(axis=1, keepdims=True)


def _fit_coefficients(features: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the coefficients of the (terms, rows, classes) `features`.

    A last parameter is the logit of the fraction of the labels that are random.
    """
    _, row_count, class_count = features.shape
    features -= features.mean(axis=2, keepdims=True)
    scales = np.maximum(np.sqrt(np.square(features).mean(axis=(1, 2))), f32(0.1))
    features /= scales[:, None, None]
    own_features = _get_own(features, codes)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, rate = parameters[:-1], expit(parameters[-1])
        probabilities = softmax(np.tensordot(coefficients.astype(f32), features, 1), axis=1)
        own = _get_own(probabilities, codes).astype(np.float64)
        likelihoods = (1 - rate) * own + rate / class_count
        slopes = own_features - np.einsum("tij,ij->ti", features, probabilities)
        log_prior = np.log(rate) + _PRIOR_ROW_COUNT * np.log1p(-rate)
        log_prior -= coefficients @ coefficients / (2 * _PRIOR_VARIANCE)
        gradient = np.append(
            slopes @ ((1 - rate) * own / likelihoods) - coefficients / _PRIOR_VARIANCE,
            rate * (1 - rate) * ((1 / class_count - own) / likelihoods).sum()
            + (1 - rate - _PRIOR_ROW_COUNT * rate),
        )
        return -(np.log(likelihoods).sum() + log_prior) / row_count, -gradient / row_count

    bounds = [(0, None), (0, None), (None, None), (-12, 0)]
    start = np.array([scales[0], 0.5, 0, -3])
    parameters = minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-5).x
    return (parameters[:-1] / scales).astype(f32)
