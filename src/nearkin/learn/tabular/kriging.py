"""Regression by ordinary kriging among each query's neighbors.

A weighted mean of neighbors is biased wherever they lie to one side of the query. Kriging solves a
small kernel system for the weights, so that near duplicates share one vote and the prediction
follows the local slope. The weights sum to 1, and some may be negative.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nearkin.estimators import KNeighborsRegressor
from nearkin.estimators.base import Constraints, Search
from nearkin.estimators.sklearn_internals import Interval, StrOptions
from nearkin.estimators.voting import Vote
from nearkin.learn.objective import Objective, Sample
from nearkin.learn.tuning import Curve
from nearkin.search import Index, Neighbors
from nearkin.search.metrics.registry import NORM_ORDERS
from nearkin.search.neighbors import concatenate_ranges
from nearkin.simd.compiling import learning_kernel

KRIGING = "kriging"
# The solve is cubic in k. More neighbors than this gained under 1% on public tables.
DEFAULT_KS = (6, 12, 24, 48)
MAX_KRIGING_K = 200
_BLOCK_VALUES = 1_000_000


class Covariance(NamedTuple):
    """Targets at distance d have covariance exp(-d / bandwidth), and noise of variance `nugget`."""

    bandwidth: float
    nugget: float


Solver = Callable[[int, Sequence[Covariance]], np.ndarray]


def list_covariances(radius: float) -> list[Covariance]:
    """Return the candidates for neighborhoods of a typical `radius`: curved, then nearly linear."""
    return [
        Covariance(radius * width, noise / width)
        for width in (1, 8)
        for noise in (0.01, 0.05, 0.2, 0.8, 3.0)
    ]


def compute_kriging_weights(
    neighbors: Neighbors,
    votes: np.ndarray,
    k: int,
    take_rows: Callable[[np.ndarray], np.ndarray],
    metric: Any,
    covariances: Sequence[Covariance],
) -> np.ndarray:
    """Return the weights under each covariance, of shape (covariances, entries).

    `votes` are the uniform votes for `k`: a smaller vote makes its row's target noisier. A query
    whose ties give it more than 2 k voters keeps its `votes`, which bounds the cost.
    """
    weights = np.tile(votes, (len(covariances), 1))
    is_voter = votes > 0
    sizes = np.diff(np.searchsorted(np.flatnonzero(is_voter), neighbors.offsets))
    is_solved = (sizes > 1) & (sizes <= 2 * k)
    entries = np.flatnonzero(is_voter & np.repeat(is_solved, neighbors.sizes))
    if not len(entries):
        return weights
    offsets = np.append(0, np.cumsum(sizes[is_solved]))
    feature_count = take_rows(neighbors.indices[:1]).shape[1]
    block_size = max(1, _BLOCK_VALUES // (k * feature_count))
    pair_distances, factor = np.empty((2, 2 * k + 2, 2 * k))
    for start in range(0, len(offsets) - 1, block_size):
        bounds = offsets[start : start + block_size + 1]
        block = entries[bounds[0] : bounds[-1]]
        solved = np.empty((len(covariances), len(block)))
        _solve_systems(
            bounds - bounds[0],
            np.array(take_rows(neighbors.indices[block]), np.float64, order="C"),
            neighbors.distances[block],
            votes[block],
            NORM_ORDERS[metric] == 2,
            np.array(covariances, np.float64),
            pair_distances,
            factor,
            solved,
        )
        weights[:, block] = solved
    return weights


def score_kriging(
    neighbors: Neighbors,
    solve: Solver,
    objective: Objective,
    sample: Sample,
    ks: np.ndarray,
    covariance: Covariance,
) -> tuple[Curve, np.ndarray]:
    """Return the curve over `ks` for the sample's `neighbors`, and their weights at the best k."""
    weights = [solve(k, [covariance])[0] for k in ks.tolist()]
    results = np.array([objective.score_votes(neighbors, votes, sample) for votes in weights])
    curve = Curve(ks, (KRIGING,), results.T[:1], results.T[1:], *objective.name_scores())
    return curve, weights[curve.best[1]]


def create_solver(
    neighbors: Neighbors, folds: Sequence["NeighborRows"], metric: Any, row_weight: Any
) -> Solver:
    """Return solve(k, covariances), which weights `neighbors` under each covariance."""

    def solve(k: int, covariances: Sequence[Covariance]) -> np.ndarray:
        weights = np.empty((len(covariances), len(neighbors.indices)))
        for fold in folds:
            lists = neighbors.take(fold.queries)
            _, entries = concatenate_ranges(neighbors.offsets[fold.queries], lists.sizes)
            votes = Vote(k, row_weight=row_weight).compute_votes(lists)
            weights[:, entries] = compute_kriging_weights(
                lists, votes, k, fold.take_rows, metric, covariances
            )
        return weights

    return solve


class NeighborRows(NamedTuple):
    """Some `queries`, and the rows of their neighbors in the space in which they were searched."""

    queries: np.ndarray
    indices: np.ndarray  # ascending
    rows: np.ndarray

    @classmethod
    def collect(cls, queries: np.ndarray, neighbors: Neighbors, index: Index) -> "NeighborRows":
        indices = np.unique(neighbors.indices)
        return cls(queries, indices, index.take_rows(indices))

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.rows[np.searchsorted(self.indices, indices)]


class _KrigingVote(Vote):
    """A uniform vote, whose weights are then solved for among the rows of `searched`."""

    searched: Index
    covariance: Covariance

    def _replace(self, **changes: Any) -> Self:
        vote = super()._replace(**changes)
        vote.searched, vote.covariance = self.searched, self.covariance
        return vote

    def compute_votes(
        self, neighbors: Neighbors, multipliers: np.ndarray | None = None
    ) -> np.ndarray:
        votes, index = super().compute_votes(neighbors, multipliers), self.searched
        return compute_kriging_weights(
            neighbors, votes, self.k, index.take_rows, index.metric, [self.covariance]
        )[0]


class KrigingRegressor(KNeighborsRegressor):
    """The plain model of an `AutoKNNRegressor` that chose kriging. It takes dense rows.

    Parameters
    ----------
    n_neighbors, n_jobs, copy, device, target_recall
        As in `KNeighborsRegressor`.
    metric : {"euclidean", "manhattan"}, default="euclidean"
    bandwidth : float, default=1.0
        The distance over which the covariance of two targets falls by a factor of e.
    nugget : float, default=0.1
        The variance of the noise in a target, relative to that of the signal.
    """

    _parameter_constraints: ClassVar[Constraints] = KNeighborsRegressor._parameter_constraints | {
        "n_neighbors": [Interval(Integral, 1, MAX_KRIGING_K, closed="both")],
        "metric": [StrOptions(set(NORM_ORDERS))],
        "bandwidth": [Interval(Real, 0, None, closed="neither")],
        "nugget": [Interval(Real, 0, None, closed="neither")],
    }
    bandwidth: float
    nugget: float

    def __init__(
        self,
        n_neighbors: int = DEFAULT_KS[-1],
        *,
        metric: str = "euclidean",
        bandwidth: float = 1.0,
        nugget: float = 0.1,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        super().__init__(
            n_neighbors,
            metric=metric,
            n_jobs=n_jobs,
            copy=copy,
            device=device,
            target_recall=target_recall,
        )
        self.bandwidth = bandwidth
        self.nugget = nugget

    def _list_default_ks(self, max_k: int) -> np.ndarray:
        return np.minimum([*DEFAULT_KS, self.n_neighbors], max_k)

    def _prepare_vote(self, X: Any, row_filter: Any, row_ids: Any) -> tuple[Search, Vote]:
        search, uniform = super()._prepare_vote(X, row_filter, row_ids)
        vote = _KrigingVote(*uniform)
        vote.searched, vote.covariance = search.index, Covariance(self.bandwidth, self.nugget)
        # The leave-one-out shortcut for equal rows assumes votes that depend on distance alone.
        return search._replace(leaves_one_out=False), vote


@learning_kernel
def _solve_systems(
    offsets: np.ndarray,
    rows: np.ndarray,
    distances: np.ndarray,
    votes: np.ndarray,
    is_euclidean: bool,
    covariances: np.ndarray,
    pair_distances: np.ndarray,
    factor: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Solve each query's system by Cholesky factorization. `rows` is parallel to `distances`."""
    for query in range(len(offsets) - 1):
        start, count = offsets[query], offsets[query + 1] - offsets[query]
        max_vote = 0.0
        for i in range(count):
            max_vote = max(max_vote, votes[start + i])
            for j in range(i):
                first, second, total = rows[start + i], rows[start + j], 0.0
                for feature in range(len(first)):
                    difference = abs(first[feature] - second[feature])
                    total += difference * difference if is_euclidean else difference
                pair_distances[i, j] = math.sqrt(total) if is_euclidean else total
        for candidate in range(len(covariances)):
            bandwidth, nugget = covariances[candidate, 0], covariances[candidate, 1]
            # Two more rows hold the right-hand sides, so that factorizing also substitutes forward.
            to_query, ones = factor[count], factor[count + 1]
            for j in range(count):
                to_query[j], ones[j] = math.exp(-distances[start + j] / bandwidth), 1.0
                factor[j, j] = 1 + nugget * max_vote / votes[start + j]
                for i in range(j + 1, count):
                    factor[i, j] = math.exp(-pair_distances[i, j] / bandwidth)
            for j in range(count):
                pivot_row, scale = factor[j], 1.0
                for i in range(j, count + 2):
                    row, total = factor[i], 0.0
                    for column in range(j):
                        total += row[column] * pivot_row[column]
                    if i == j:  # in exact arithmetic, the pivot is at least the nugget
                        scale = 1 / math.sqrt(max(row[j] - total, nugget))
                    row[j] = scale if i == j else (row[j] - total) * scale
            # The Lagrange multiplier that makes the weights sum to 1.
            weight_sum, precision = 0.0, 0.0
            for j in range(count):
                weight_sum += to_query[j] * ones[j]
                precision += ones[j] * ones[j]
            for j in range(count):
                to_query[j] += ones[j] * (1 - weight_sum) / precision
            for j in range(count - 1, -1, -1):
                weight = to_query[j] * factor[j, j]  # the diagonal holds reciprocals
                weights[candidate, start + j] = weight
                for column in range(j):
                    to_query[column] -= weight * factor[j, column]
