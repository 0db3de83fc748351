"""One weight per feature, learned from distances between sampled pairs of rows."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin.columns import SCALES, as_table, infer_task
from nearkin.estimators.base import Constraints
from nearkin.estimators.sklearn_internals import StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.validation import check_parameters
from nearkin.learn.objective import Objective, create_class_objective, create_regression_objective
from nearkin.learn.optimization import Adam, compute_soft_loss, create_generator
from nearkin.learn.splitting import create_splitter
from nearkin.search.metrics.registry import NORM_ORDERS
from nearkin.simd.compiling import inlined, kernel
from nearkin.simd.memory import broadcast, load, store
from nearkin.simd.operations import absolute, multiply_add, reduce_add_unordered, splat
from nearkin.simd.target import TARGET

# More rows than this change the weights no further.
MAX_TRAINING_ROWS = 50_000
_STEP_COUNT = 200
_LEARNING_RATE = 0.1
# The cost of a unit of weight, in units of log-likelihood of the whole training set.
_L1_PENALTY = 2.0
# Below this fraction of the strongest feature, a weight is mostly noise and only slows the search.
_MIN_RELATIVE_WEIGHT = 0.04
_INFLUENCE_BATCHES = 16
f32 = np.float32

BATCH_SIZE = 64  # a multiple of 4
_LANES = 2 * TARGET.lanes
_MAX_REFERENCES = 2000
_MAX_REFERENCE_VALUES = 200_000
# Drawn with replacement, this is about half of the rows: weights cannot rely on single neighbors.
_REFERENCE_FRACTION = 0.7
# A row whose class gets less than this probably has a wrong label, and its gradient fades.
_PROBABILITY_FLOOR = 0.01


class WeightingData(NamedTuple):
    """What weights are learned from: float32 `rows` of about unit variance, dense or CSR.

    `queries` are the same rows as they would look had they not been in training. `power` is 1 for
    Manhattan distance and 2 for Euclidean.
    """

    rows: Any
    queries: Any
    objective: Objective
    power: int

    def take(self, indices: np.ndarray) -> "WeightingData":
        return WeightingData(
            self.rows[indices], self.queries[indices], self.objective.take(indices), self.power
        )


class PairBatch(NamedTuple):
    """A batch of `queries` (batch, features) against `references` (features, references).

    The kernels need the sizes that `sample_pair_batches` gives.
    """

    queries: np.ndarray
    references: np.ndarray
    targets: np.ndarray
    reference_targets: np.ndarray
    is_excluded: np.ndarray  # (batch, references): the row itself, or a row that depends on it
    power: int

    def compute_sums(self, weights: np.ndarray) -> np.ndarray:
        """Return the sum over features of (weight * difference) ** power, (batch, references)."""
        sums = np.empty(self.is_excluded.shape, f32)
        factors = (weights**self.power).astype(f32, copy=False)
        _sum_weighted_differences(self.queries, self.references, factors, self.power == 2, sums)
        np.putmask(sums, self.is_excluded, np.inf)
        return sums

    def compute_loss(self, sums: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the soft nearest-neighbor loss, and its gradient by the negated sums."""
        # The derivative of the root is unbounded at distance 0.
        distances = sums if self.power == 1 else np.sqrt(sums + f32(0.01))
        loss, gradient = compute_soft_loss(
            -distances, self.targets, self.reference_targets, floor=_PROBABILITY_FLOOR
        )
        return loss, gradient if self.power == 1 else gradient / (2 * distances)

    def compute_gradient(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss, and its gradient by the logarithm of each weight."""
        loss, pair_gradient = self.compute_loss(self.compute_sums(weights))
        feature_gradient = np.empty(len(weights), f32)
        _backpropagate_to_features(
            self.queries, self.references, pair_gradient, self.power == 2, feature_gradient
        )
        return loss, -self.power * weights**self.power * feature_gradient


def sample_pair_batches(
    data: WeightingData, count: int, rng: np.random.Generator
) -> Iterator[PairBatch]:
    """Yield `count` batches. Rows are drawn in proportion to their weights."""
    row_count, feature_count = data.rows.shape
    objective = data.objective
    size = min(
        _REFERENCE_FRACTION * row_count, _MAX_REFERENCES, _MAX_REFERENCE_VALUES / feature_count
    )
    # A multiple of the vector length, with several references for each class.
    class_count = 0 if objective.classes is None else len(objective.classes)
    size = -(-int(max(size, 32, 4 * class_count)) // 32) * 32
    weights = objective.row_weight
    probabilities = None if weights is None or not np.ptp(weights) else weights / weights.sum()
    targets = objective.targets
    if objective.classes is None:
        targets = ((targets - targets.mean()) / (targets.std() or 1)).astype(f32)
    for indices in rng.choice(row_count, (count, BATCH_SIZE + size), p=probabilities):
        batch, others = indices[:BATCH_SIZE], indices[BATCH_SIZE:]
        yield PairBatch(
            _to_dense_float32(data.queries[batch]),
            _to_dense_float32(data.rows[others].T),
            targets[batch],
            targets[others],
            objective.splitter.mark_dependent_pairs(batch, others),
            data.power,
        )


def learn_gradient_weights(data: WeightingData, rng: np.random.Generator) -> np.ndarray:
    """Descend the soft nearest-neighbor loss, with an L1 penalty, over log-weights."""
    row_count, feature_count = data.rows.shape
    log_weights = np.full(
        feature_count, np.log(_get_initial_weight(feature_count, data.power)), np.float32
    )
    adam, noise = Adam(log_weights, _LEARNING_RATE, _STEP_COUNT), 1.0
    for pairs in sample_pair_batches(data, _STEP_COUNT, rng):
        weights = np.exp(log_weights)
        loss, gradient = pairs.compute_gradient(weights)
        if data.objective.classes is None:
            # Over twice the noise variance, a squared error is a log-likelihood like the other.
            noise += 0.1 * (loss + 1e-6 - noise)
            gradient /= 2 * noise
        adam.step(gradient + weights * (_L1_PENALTY / row_count))
    return np.exp(log_weights, dtype=np.float64)


def learn_influence_weights(data: WeightingData, rng: np.random.Generator) -> np.ndarray:
    """Weigh each feature by how much the soft leave-one-out loss rises without it."""
    row_count, feature_count = data.rows.shape
    # Wide neighborhoods give weight to each of several redundant features.
    weights = np.full(feature_count, _get_initial_weight(feature_count, data.power) / 2, np.float32)
    loss_increases = np.zeros(feature_count)
    for pairs in sample_pair_batches(
        data, min(_INFLUENCE_BATCHES, 4 + 4 * row_count // BATCH_SIZE), rng
    ):
        sums = pairs.compute_sums(weights)
        loss_increases -= pairs.compute_loss(sums)[0]
        for feature in range(feature_count):
            differences = np.abs(pairs.queries[:, feature, None] - pairs.references[feature])
            rest = np.maximum(sums - (weights[feature] * differences) ** data.power, 0)
            loss_increases[feature] += pairs.compute_loss(rest)[0]
    if loss_increases.max() <= 0:
        return np.ones(feature_count)
    return np.maximum(loss_increases / loss_increases.max(), 0) ** (1 / data.power)


METHODS: dict[str, Callable[[WeightingData, np.random.Generator], np.ndarray]] = {
    "gradient": learn_gradient_weights,
    "influence": learn_influence_weights,
}


def prune_weights(weights: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Zero the weights of features that would hardly move a distance."""
    effects = weights * deviations
    return np.where(effects >= _MIN_RELATIVE_WEIGHT * effects.max(), weights, 0)


class FeatureWeighter(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Multiply each feature by a weight that reflects how much it helps kNN.

    The weights allow for each feature's spread, so the input need not be scaled first.

    Parameters
    ----------
    method : {"gradient", "influence"}, default="gradient"
        "gradient" learns sparse weights together, on the soft nearest-neighbor likelihood.
        "influence" drops each feature in turn, and weights it by how much the leave-one-out
        loss rises.
    metric : {"euclidean", "manhattan"}, default="euclidean"
        The distance that the next step will use.
    task : {"auto", "classification", "regression"}, default="auto"
        "auto" means regression if `y` has fractions or behaves like an amount.
    random_state : int, RandomState or None, default=0

    Attributes
    ----------
    weights_ : ndarray of shape (n_features,)
        Each feature's multiplier, the largest being 1. A useless feature gets 0.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "method": [StrOptions(set(METHODS))],
        "metric": [StrOptions(set(NORM_ORDERS))],
        "task": [StrOptions({"auto", "classification", "regression"})],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        method: str = "gradient",
        *,
        metric: str = "euclidean",
        task: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.method, self.metric, self.task, self.random_state = method, metric, task, random_state

    @atomic_update
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn the weights.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), default=None
            Rows of one group, like re-entered copies of a row, are never each other's neighbors.

        Returns
        -------
        self
        """
        check_parameters(self)
        X, y = validate_data(self, X, y, accept_sparse="csr", ensure_min_samples=2)
        rng, objective = create_generator(self.random_state), self._create_objective(X, y)
        objective = objective._replace(splitter=create_splitter(X, objective.targets, groups))
        indices = rng.permutation(len(y))[:MAX_TRAINING_ROWS]
        rows = X[indices].astype(np.float64)
        scaling = SCALES["standard"](rows)
        rows = scaling.apply(rows).astype(np.float32)
        weights = METHODS[self.method](
            WeightingData(rows, rows, objective.take(indices), NORM_ORDERS[self.metric]), rng
        )
        is_varying = (rows.max(axis=0) != rows.min(axis=0)).reshape(1, -1)
        is_varying = (is_varying.toarray() if sp.issparse(is_varying) else is_varying)[0]
        weights = prune_weights(weights, is_varying) / scaling.scales
        self.weights_ = weights / weights.max()
        return self

    @snapshot_query
    def transform(self, X: Any) -> Any:
        """Return `X` of shape (n_samples, n_features) with each column times its weight."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=[np.float64, np.float32])
        weights = self.weights_.astype(X.dtype)
        return X.multiply(weights).tocsr() if sp.issparse(X) else X * weights

    def _create_objective(self, X: Any, y: np.ndarray) -> Objective:
        regression = self.task == "regression"
        if self.task == "auto":
            columns = () if sp.issparse(X) else as_table(X).iter_columns()
            regression = infer_task(y, columns=columns).regression
        return create_regression_objective(y) if regression else create_class_objective(y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _get_initial_weight(feature_count: int, power: int) -> float:
    """Return the weight at which distances over `feature_count` features spread by a few units."""
    return 4 / feature_count ** (0.5 if power == 1 else 0.25)


def _to_dense_float32(rows: Any) -> np.ndarray:
    return np.ascontiguousarray(rows.toarray() if sp.issparse(rows) else rows, f32)


@inlined
def _add_term(total: Any, factors: Any, differences: Any, squared: bool) -> Any:
    return multiply_add(
        factors, differences * differences if squared else absolute(differences), total
    )


@kernel
def _sum_weighted_differences(
    queries: np.ndarray,
    references: np.ndarray,
    factors: np.ndarray,
    squared: bool,
    sums: np.ndarray,
) -> None:
    """Four rows at a time, whose sums stay in registers."""
    count = references.shape[1]
    for start in range(0, count, _LANES):
        for row in range(0, len(queries), 4):
            a = b = c = d = splat(f32(0), _LANES)
            values = queries[row:]
            for feature in range(len(references)):
                others = load(references, feature * count + start, _LANES)
                factor = broadcast(factors, feature, _LANES)
                a = _add_term(a, factor, others - values[0, feature], squared)
                b = _add_term(b, factor, others - values[1, feature], squared)
                c = _add_term(c, factor, others - values[2, feature], squared)
                d = _add_term(d, factor, others - values[3, feature], squared)
            for offset, total in enumerate((a, b, c, d)):
                store(sums, (row + offset) * count + start, total)


@kernel
def _backpropagate_to_features(
    queries: np.ndarray,
    references: np.ndarray,
    pair_gradient: np.ndarray,
    squared: bool,
    out: np.ndarray,
) -> None:
    """Three features at a time share each pass over the pairs. The last may be done again."""
    count, last = references.shape[1], len(references) - 1
    for first in range(0, last + 1, 3):
        i, j, k = np.uintp(first), np.uintp(min(first + 1, last)), np.uintp(min(first + 2, last))
        a = b = c = splat(f32(0), _LANES)
        for start in range(0, count, _LANES):
            x, y = load(references[i], start, _LANES), load(references[j], start, _LANES)
            z = load(references[k], start, _LANES)
            for row in range(len(queries)):
                pair_gradients = load(pair_gradient, row * count + start, _LANES)
                a = _add_term(a, pair_gradients, x - queries[row, i], squared)
                b = _add_term(b, pair_gradients, y - queries[row, j], squared)
                c = _add_term(c, pair_gradients, z - queries[row, k], squared)
        out[i], out[j], out[k] = (
            reduce_add_unordered(a),
            reduce_add_unordered(b),
            reduce_add_unordered(c),
        )
