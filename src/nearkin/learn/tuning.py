"""Choosing k and the vote: every candidate is scored from one list of held-out neighbors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nearkin.estimators.curve import Curve
from nearkin.estimators.voting import (
    SCALE_FREE_RULES,
    Vote,
    Weights,
    get_query_indices,
    keep_entries,
)
from nearkin.learn.objective import Objective, Sample
from nearkin.learn.splitting import Splitter
from nearkin.search import Index, Neighbors, Request, RowFilter
from nearkin.search.neighbors import merge_batches
from nearkin.search.threads import map_tasks

# In many dimensions all distances are similar, and only a high power separates them.
VOTES: tuple[Weights, ...] = (*SCALE_FREE_RULES, 4.0, 8.0)
MAX_SCORED_ROWS = 2000
_MAX_K, _MAX_CONSECUTIVE_K = 100, 30
# Copies multiply the k that reaches a number of distinct rows. More than this would be slow.
_MAX_K_WITH_COPIES = 500
# Any number of rows may tie. An even sample of this many approximates their vote closely.
_MAX_TIED_NEIGHBORS = 500


def get_default_ks(objective: Objective) -> np.ndarray:
    """Return values of k that reach from one to about the square root of the distinct rows."""
    splitter = objective.splitter
    max_k = min(math.ceil(1.25 * math.sqrt(splitter.row_count - splitter.copy_count)), _MAX_K)
    if splitter.copy_counts is not None:
        # The mean, over rows, of how often a row occurs. One very common row must not decide it.
        counts = splitter.copy_counts
        multiplicity = counts @ np.minimum(counts, 20) / splitter.row_count
        max_k = min(round(max_k * multiplicity), _MAX_K_WITH_COPIES)
    max_k = min(max_k, splitter.get_max_neighbors())
    if max_k <= _MAX_K:
        return np.arange(1, max_k + 1)
    return np.unique(np.geomspace(1, max_k, _MAX_K).round().astype(int))


def get_candidate_ks(
    objective: Objective, fixed_ks: Sequence[int] | np.ndarray | None
) -> np.ndarray:
    """Return `fixed_ks` in order, or else the values to choose from, if all can be scored."""
    ks = _subsample_ks(get_default_ks(objective)) if fixed_ks is None else np.unique(fixed_ks)
    max_k = objective.splitter.get_max_neighbors()
    if not len(ks) or ks[-1] > max_k:
        raise ValueError(
            f"Cannot tune with k = {max(ks, default=1)} on {len(objective.targets)} sample(s): a "
            f"held-out row has only {max_k} others. Add rows, or give a smaller k."
        )
    return ks


def _subsample_ks(ks: np.ndarray) -> np.ndarray:
    """Keep steps of about a tenth among the large values, which cost the most and differ least."""
    steps = np.log(ks) // np.log(1.1)
    return ks[(ks <= _MAX_CONSECUTIVE_K) | (np.diff(steps, append=np.inf) > 0)]


def score_votes(
    neighbors: Neighbors,
    objective: Objective,
    sample: Sample,
    ks: np.ndarray,
    votes: Sequence[Weights],
    thread_count: int = 1,
    temperature: float = 1.0,
) -> Curve:
    """Score each of the ascending `ks` and each vote, given the neighbors of the sample's rows."""
    neighbors_by_k = dict(_truncate_for_each_k(neighbors, ks))

    def score_candidate(candidate: tuple[Weights, int]) -> tuple[float, float]:
        weights, k = candidate
        vote = Vote(k, weights, True, objective.row_weight, temperature=temperature)
        cast_votes = vote.compute_votes(neighbors_by_k[k])
        return objective.score_votes(neighbors_by_k[k], cast_votes, sample)

    if len(neighbors.indices) <= 100_000:  # short lists spend their time holding the GIL
        thread_count = 1
    candidates = [(weights, k) for weights in votes for k in ks.tolist()]
    results = map_tasks(score_candidate, candidates, thread_count)
    scores, default_scores = np.array(results).T.reshape(2, len(votes), len(ks))
    return Curve(ks, tuple(votes), scores, default_scores, *objective.name_scores())


def select_temperature(neighbors: Neighbors, objective: Objective, sample: Sample, k: int) -> float:
    """Return the softmax temperature at which the k nearest `neighbors` score best."""
    offsets = neighbors.offsets[:-1][neighbors.sizes > 0]
    ranges = _get_kth_distances(neighbors, k)[offsets] - neighbors.distances[offsets]
    typical_range = float(np.mean(ranges)) if np.any(ranges) else 1.0

    def compute_score(temperature: float) -> float:
        vote = Vote(k, "softmax", True, objective.row_weight, temperature=temperature)
        predictions = objective.predict_for_scoring(neighbors, vote.compute_votes(neighbors))
        return float(np.nan_to_num(objective.compute_score(predictions, sample), nan=-np.inf))

    coarse = max((typical_range * 2.0**-power for power in range(-1, 8)), key=compute_score)
    return max((coarse * factor for factor in (1, 0.8, 1.25)), key=compute_score)


def _truncate_for_each_k(neighbors: Neighbors, ks: np.ndarray) -> Iterator[tuple[int, Neighbors]]:
    """Pair each k with a list not much longer than it needs, since counting reads all of it."""
    length = ks[-1]
    for k in ks[::-1].tolist():
        if k < 0.7 * length:
            neighbors, length = truncate_neighbors(neighbors, k), k
        yield k, neighbors


def find_held_out_neighbors(
    index: Index, rows: np.ndarray, k: int, splitter: Splitter, queries: Any = None
) -> Neighbors:
    """Return the k nearest, ties included, that `splitter` allows each of the index's `rows`.

    `queries` may give other values to search with instead of those rows.
    """
    queries = index.take_rows(rows) if queries is None else queries
    batches = [
        (positions, find_neighbors(index, queries[positions], k, row_filter=row_filter))
        for positions, row_filter in splitter.generate_filters(rows)
    ]
    return batches[0][1] if len(batches) == 1 else merge_batches(batches)


def find_neighbors(
    index: Index, queries: Any, k: int, radius: float = np.inf, row_filter: RowFilter | None = None
) -> Neighbors:
    """Return the k nearest rows of each query, with a bounded sample of the rows tied with them."""
    request = Request(k, radius, ties=True)
    return index.search(queries, request, row_filter, lambda batch: _subsample_ties(batch, k))


def truncate_neighbors(neighbors: Neighbors, k: int) -> Neighbors:
    """Keep each query's k nearest and the rows tied with them."""
    return keep_entries(neighbors, neighbors.distances <= _get_kth_distances(neighbors, k))


def _subsample_ties(neighbors: Neighbors, k: int) -> Neighbors:
    max_count = max(k, _MAX_TIED_NEIGHBORS)
    if neighbors.sizes.max(initial=0) < 2 * max_count:
        return neighbors
    kth_distances, queries = _get_kth_distances(neighbors, k), get_query_indices(neighbors)
    is_tied = neighbors.distances == kth_distances
    tie_counts = np.bincount(queries[is_tied], minlength=neighbors.n_queries)
    strides = np.maximum(1, tie_counts // max_count)
    ranks = np.arange(len(kth_distances)) - neighbors.offsets[queries]
    is_sampled = ranks % strides[queries] == 0
    return keep_entries(neighbors, ~is_tied | is_sampled)


def _get_kth_distances(neighbors: Neighbors, k: int) -> np.ndarray:
    """Return, beside each neighbor, its query's k-th distance."""
    is_nonempty = neighbors.sizes > 0
    last = np.minimum(neighbors.offsets[:-1] + k, neighbors.offsets[1:])[is_nonempty] - 1
    return np.repeat(neighbors.distances[last], neighbors.sizes[is_nonempty])
