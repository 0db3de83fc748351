"""Choosing how to compare time series, and how their neighbors vote, by leave-one-out.

Each transform gets its own window, k and vote rule. The few whose mixed vote has the lowest Brier
score become the model's voters.

Only a few anchor windows are searched, from the narrowest up, until the score stalls. A window
between two anchors reuses their work: a pair's distance there lies between its distances at the
two, so its nearest series are nearly always in one of their lists, and only those pairs are
computed. The chosen window is then searched exactly.
"""

import math
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from nearkin.estimators.series import SeriesDistance
from nearkin.estimators.voting import Vote, Weights, get_query_indices
from nearkin.learn.objective import Objective, Sample
from nearkin.learn.tuning import (
    VOTES,
    Curve,
    find_held_out_neighbors,
    get_candidate_ks,
    score_votes,
)
from nearkin.search import Index, Neighbors, Request
from nearkin.search.metrics.dtw import SeriesTable, compute_pair_distances, create_warping
from nearkin.search.neighbors import create_empty_neighbors
from nearkin.search.refine import select_neighbors
from nearkin.search.threads import get_thread_count, map_tasks, split_range

# Windows in percent of the length. Each group ends with its anchor.
_WINDOW_GROUPS = ((0,), (1, 2, 3), (4, 6, 8, 10), (14, 19, 25), (35, 50, 100))
_MIN_LAST_ANCHOR = 10  # narrower windows are always tried
_DEFAULT_WINDOW = 0.1  # the usual choice where nothing can be tuned
# A window is scored by the best of these few values of k and powers of 1/distance.
_WINDOW_KS = np.array([1, 3, 8])
_WINDOW_VOTES = (2.0, 8.0)
_EXTRA_POOLED_COUNT = 2  # an anchor's lists extend this far beyond the largest k
_MIN_TUNING_ROWS = 8
_MIN_SCORED_ROWS, _MAX_SCORED_ROWS = 200, 1000
# These count the cells of unconstrained cost matrices, of which a core computes 2e10 a second.
_MAX_SCORED_CELLS = 3e11
_MAX_EXHAUSTIVE_CELLS = 1e10
_MAX_VOTER_COUNT = 3
_MIN_GAIN = 0.01  # the fraction of the loss that a wider window or another voter must save
_NEGLIGIBLE_LOSS = 1e-9
_PAIRS_PER_TASK = 512


class Voter(NamedTuple):
    """The k nearest series under one distance, which cast `fraction` of the vote."""

    distance: SeriesDistance
    n_neighbors: int
    weights: Weights
    fraction: float = 1.0


class SeriesSettings(NamedTuple):
    """The user's settings. None is to be chosen."""

    n_neighbors: int | None
    weights: Weights
    window: int | float | None
    normalize: bool | None
    derivative: int | None


def create_index(rows: np.ndarray, window: Any, channel_count: int, n_jobs: int | None) -> Index:
    return Index(rows, "dtw", {"window": window, "n_channels": channel_count}, n_jobs)


def _list_distances(
    table: np.ndarray, channel_count: int, settings: SeriesSettings
) -> list[SeriesDistance]:
    """Return the transforms that the settings allow, the simplest first."""
    window: Any = _DEFAULT_WINDOW if settings.window is None else settings.window
    window = int(window) if isinstance(window, Integral) else float(window)
    normalizations = [bool(settings.normalize)]
    if settings.normalize is None:
        sample = table[:: 1 + len(table) // 256]
        normalized = SeriesDistance(normalize=True).transform_table(sample, channel_count)
        # Series that were normalized by the sample's deviation differ by a constant factor.
        if not np.allclose(sample, normalized, rtol=0.05, atol=0.01, equal_nan=True):
            normalizations.append(True)
    distances = []
    for derivative in (0, 1, 2) if settings.derivative is None else [int(settings.derivative)]:
        for normalize in normalizations:
            distance = SeriesDistance(window, normalize, derivative)
            if channel_count > 1 and not normalize:  # channels may have different units
                values = distance.transform_table(table, channel_count).reshape(-1, channel_count)
                scales = np.nanstd(values, axis=0, dtype=np.float64)
                distance = distance._replace(channel_scales=np.where(scales > 0, scales, 1))
            distances.append(distance)
    return distances


def select_voters(
    table: np.ndarray,
    channel_count: int,
    objective: Objective,
    settings: SeriesSettings,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> tuple[list[Voter], Curve | None]:
    """Return the voters, the largest fraction first, and the first one's scores for each k."""
    distances = _list_distances(table, channel_count, settings)
    k, weights = settings.n_neighbors, settings.weights
    # Leave-one-out says nothing about a class of one series.
    scorable_count = np.count_nonzero(np.bincount(objective.targets)[objective.targets] > 1)
    is_tunable = scorable_count >= max(_MIN_TUNING_ROWS, len(table) / 2)
    if None not in settings or not is_tunable or objective.splitter.get_max_neighbors() < (k or 1):
        return [Voter(distances[0], int(k or 1), "uniform" if weights is None else weights)], None

    ks = get_candidate_ks(objective, [k] if k else None)
    cell_count = table.size * table.shape[1] // channel_count
    sample = objective.sample_scored_rows(get_sample_size(cell_count), rng)
    voters, curves, predictions = [], [], []
    for distance in distances:
        rows = distance.transform_table(table, channel_count)
        search = _WindowSearch(rows, channel_count, objective, sample, n_jobs)
        if settings.window is None:
            may_stop = cell_count * len(sample.rows) > _MAX_EXHAUSTIVE_CELLS
            distance = distance._replace(window=search.select_window(k, weights, may_stop))
        neighbors = search.find_neighbors(distance.window, int(ks[-1]))
        curve = score_votes(
            neighbors, objective, sample, ks, VOTES if weights is None else [weights]
        )
        vote = Vote(curve.k, curve.vote, True, objective.row_weight)
        voters.append(Voter(distance, curve.k, curve.vote))
        curves.append(curve)
        predictions.append(objective.predict(neighbors, vote.compute_votes(neighbors)))
    fractions = _select_fractions(np.array(predictions), objective, sample)
    order = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)]
    chosen = [voters[index]._replace(fraction=float(fractions[index])) for index in order]
    return chosen, curves[order[0]]


def get_sample_size(cell_count: int) -> int:
    """Return how many series to score, if the cost matrices of one have this many cells in all."""
    return int(np.clip(_MAX_SCORED_CELLS / cell_count, _MIN_SCORED_ROWS, _MAX_SCORED_ROWS))


def _select_fractions(predictions: np.ndarray, objective: Objective, sample: Sample) -> np.ndarray:
    """Return each voter's fraction of the vote, given its (scored rows, classes) probabilities."""
    residuals = predictions.copy()
    residuals[:, np.arange(len(sample.rows)), objective.targets[sample.rows]] -= 1
    # For fractions f that sum to 1, the Brier score is f @ gram @ f.
    gram = np.einsum("arc,brc,r->ab", residuals, residuals, sample.weights)
    best, best_loss = np.eye(len(gram))[0], np.inf
    for count in range(1, _MAX_VOTER_COUNT + 1):
        for subset in map(list, combinations(range(len(gram)), count)):
            fractions = np.zeros(len(gram))
            matrix = gram[np.ix_(subset, subset)] + _NEGLIGIBLE_LOSS * np.eye(count)
            fractions[subset] = np.linalg.solve(matrix, np.ones(count))
            fractions /= fractions.sum()
            loss = (fractions @ gram @ fractions + _NEGLIGIBLE_LOSS) * (1 + _MIN_GAIN) ** count
            if fractions.min() >= 0 and loss < best_loss:
                best, best_loss = fractions, loss
    return best


class _WindowSearch:
    """Leave-one-out on the scored rows of one table, at any window."""

    def __init__(
        self,
        rows: np.ndarray,
        channel_count: int,
        objective: Objective,
        sample: Sample,
        n_jobs: int | None,
    ) -> None:
        self._table = SeriesTable.create(rows, channel_count)
        self._queries = SeriesTable.create(rows[sample.rows].astype(np.float64), channel_count)
        self._channel_count = channel_count
        self._objective = objective
        self._sample = sample
        self._n_jobs = n_jobs

    def find_neighbors(self, window: int | float, k: int) -> Neighbors:
        index = create_index(self._table.values, window, self._channel_count, self._n_jobs)
        return find_held_out_neighbors(index, self._sample.rows, k, self._objective.splitter)

    def select_window(self, k: int | None, weights: Weights, may_stop: bool) -> float:
        """Return the best window, as a fraction. Of windows that score alike, the narrowest.

        With `may_stop`, wider windows are not tried after an anchor that brings no gain.
        """
        max_k = self._objective.splitter.get_max_neighbors()
        ks = np.unique([k] if k else _WINDOW_KS.clip(max=max_k))
        votes = _WINDOW_VOTES if weights is None else [weights]
        max_length = int(self._table.lengths.max())
        losses: dict[float, float] = {}
        step_counts = set()  # on short series, several percentages give the same window
        narrower = create_empty_neighbors(len(self._sample.rows))
        for *percentages, anchor in _WINDOW_GROUPS:
            if math.ceil(anchor * max_length / 100) in step_counts:
                continue
            wider = self.find_neighbors(anchor / 100, min(int(ks[-1]) + _EXTRA_POOLED_COUNT, max_k))
            previous_loss = min(losses.values(), default=np.inf)
            step_counts.add(math.ceil(anchor * max_length / 100))
            for percentage in percentages:
                if (step_count := math.ceil(percentage * max_length / 100)) not in step_counts:
                    step_counts.add(step_count)
                    pooled = self._rank_pooled(percentage / 100, narrower, wider, int(ks[-1]))
                    losses[percentage / 100] = self._compute_loss(pooled, ks, votes)
            loss = losses[anchor / 100] = self._compute_loss(wider, ks, votes)
            if may_stop and anchor >= _MIN_LAST_ANCHOR and loss >= (1 - _MIN_GAIN) * previous_loss:
                break
            narrower = wider
        max_loss = min(losses.values()) * (1 + _MIN_GAIN) + _NEGLIGIBLE_LOSS
        return min(window for window, loss in losses.items() if loss <= max_loss)

    def _compute_loss(self, neighbors: Neighbors, ks: np.ndarray, votes: Any) -> float:
        return -score_votes(neighbors, self._objective, self._sample, ks, votes).score

    def _rank_pooled(
        self, window: float, narrower: Neighbors, wider: Neighbors, k: int
    ) -> Neighbors:
        """Return each query's k nearest at `window`, among its neighbors at two anchors."""
        row_count = len(self._table.lengths)
        pairs = np.union1d(
            *(get_query_indices(one) * row_count + one.indices for one in (narrower, wider))
        )
        query_indices, row_indices = np.divmod(pairs, row_count)
        warping = create_warping(window, self._channel_count)
        parts = map_tasks(
            lambda chunk: compute_pair_distances(
                warping, self._table, self._queries, row_indices[chunk], query_indices[chunk]
            ),
            split_range(len(pairs), _PAIRS_PER_TASK),
            get_thread_count(self._n_jobs),
        )
        offsets = np.searchsorted(query_indices, np.arange(wider.n_queries + 1))
        distances = np.concatenate(parts)
        return select_neighbors(offsets, row_indices, distances, Request(k, ties=True))[0]
