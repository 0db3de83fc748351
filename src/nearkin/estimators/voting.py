"""Voting: a weight for each neighbor, and the probabilities, classes or averages that follow.

Votes are a float64 array parallel to `Neighbors.indices`. Only their proportions within a query
matter. The neighbor lists may extend beyond rank k, so one search for the largest k serves every
smaller k and every rule::

    neighbors = index.search(queries, Request(50, ties=True))
    votes = Vote(k=7, weights="distance").compute_votes(neighbors)
    probabilities = compute_probabilities(neighbors, votes, codes, class_count)

`codes` holds each training row's class code (intp), and `targets` its values (float64, shape
(n_rows,) or (n_rows, n_outputs)). A query with no votes gets zeros, NO_CLASS or NaN, which the
caller must turn into an answer or an error.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin.estimators.row_array import RowArray
from nearkin.search import Index, Neighbors, Request, RowFilter
from nearkin.simd.compiling import inlined, kernel

_INVERSE, _GAUSSIAN, _TRIANGULAR, _SOFTMAX = range(4)
# name: (kernel shape, power of 1/distance). These do not depend on the unit of the distances.
SCALE_FREE_RULES = {
    "uniform": (_INVERSE, 0.0),
    "distance": (_INVERSE, 1.0),
    "distance_squared": (_INVERSE, 2.0),
    "gaussian": (_GAUSSIAN, 0.0),
    "triangular": (_TRIANGULAR, 0.0),
}
RULES = SCALE_FREE_RULES | {"softmax": (_SOFTMAX, 1.0)}
NO_CLASS = -1
TIE_BREAKS = ("lowest", "nearest")
# Classes within this relative difference of the top vote are tied: rounding must not decide.
TIE_TOLERANCE = 1e-12
_NO_MULTIPLIERS = np.empty(0)

Weights = str | float | Callable[[np.ndarray], Any] | None
Aggregate = Callable[[Neighbors, np.ndarray], np.ndarray]
PerRow = np.ndarray | RowArray


class Vote(NamedTuple):
    """Which rows vote, and by which rule.

    The voters are the `k` nearest rows or, with k = 0, all within `radius`. `weights` is a name in
    RULES, a power of 1/distance or a callable. `row_weight` holds a float64 multiplier per row.
    With `share_ties`, rows tied at the k-th distance share the votes of the ranks they occupy.
    `temperature` divides the distances under "softmax".
    """

    k: int = 0
    weights: Weights = "uniform"
    share_ties: bool = True
    row_weight: PerRow | None = None
    radius: float = np.inf
    temperature: float = 1.0

    @property
    def request(self) -> Request:
        return Request(self.k, self.radius, self.share_ties and self.k > 0)

    def compute_votes(
        self, neighbors: Neighbors, multipliers: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a vote for each neighbor: 0 beyond rank k.

        `multipliers` is parallel to `neighbors.indices`, and acts as row weights do.
        """
        if self.row_weight is not None:
            row_weights = self.row_weight[neighbors.indices]
            multipliers = row_weights if multipliers is None else multipliers * row_weights
        if not callable(self.weights):
            votes = np.zeros(len(neighbors.indices))
            _compute_votes(
                neighbors.offsets,
                neighbors.distances,
                self.k,
                self.share_ties,
                *get_rule(self.weights, self.temperature),
                _NO_MULTIPLIERS if multipliers is None else multipliers,
                votes,
            )
            return votes
        if self.k:
            rank_votes = self._call_weights(_pad_distances(neighbors, self.k))
            votes = self._share_rank_votes(neighbors, rank_votes)
        else:
            votes = _call_weights_on_lists(neighbors, self.weights)
        return votes if multipliers is None else votes * multipliers

    def search_and_aggregate(
        self, index: Index, queries: Any, aggregate: Aggregate, row_filter: RowFilter | None = None
    ) -> np.ndarray:
        """Return aggregate(neighbors, votes), which has one array row per query."""
        if not callable(self.weights):
            return index.search(
                queries,
                self.request,
                row_filter,
                lambda neighbors: aggregate(neighbors, self.compute_votes(neighbors)),
            )
        if not self.k:
            neighbors = index.search(queries, self.request, row_filter)
            return aggregate(neighbors, self.compute_votes(neighbors))
        # A callable may look across queries, so it sees them all in one call. Searching a second
        # time keeps the ties, whose number has no bound, in bounded batches.
        distances = index.search(
            queries, Request(self.k), row_filter, lambda batch: _pad_distances(batch, self.k)
        )

        def aggregate_batch(neighbors: Neighbors, rank_votes: np.ndarray) -> np.ndarray:
            votes = self._share_rank_votes(neighbors, rank_votes)
            if self.row_weight is not None:
                votes *= self.row_weight[neighbors.indices]
            return aggregate(neighbors, votes)

        rank_votes = self._call_weights(distances)
        return index.search(queries, self.request, row_filter, aggregate_batch, rank_votes)

    def _call_weights(self, distances: np.ndarray) -> np.ndarray:
        """Call `weights` on (n_queries, k) distances, leaving out queries with no neighbor."""
        assert callable(self.weights)
        rank_votes = np.zeros(distances.shape)
        has_neighbors = ~np.isnan(distances[:, 0])
        if has_neighbors.any():
            distances = distances[has_neighbors]
            rank_votes[has_neighbors] = _check_votes(self.weights(distances), distances.shape)
        return rank_votes

    def _share_rank_votes(self, neighbors: Neighbors, rank_votes: np.ndarray) -> np.ndarray:
        votes = np.zeros(len(neighbors.indices))
        _share_rank_votes(
            neighbors.offsets, neighbors.distances, rank_votes, self.share_ties, votes
        )
        return votes


def get_rule(weights: Any, temperature: float = 1.0) -> tuple[int, float]:
    """Return the shape and power that `compute_vote` takes, for a rule's name or a power."""
    if not isinstance(weights, str):
        return _INVERSE, float(weights or 0)
    if weights not in RULES:
        raise ValueError(f"Unknown vote rule {weights!r}. Choose from {', '.join(RULES)}.")
    return (_SOFTMAX, float(temperature)) if weights == "softmax" else RULES[weights]


def compute_probabilities(
    neighbors: Neighbors, votes: np.ndarray, codes: PerRow, class_count: int
) -> np.ndarray:
    """Return each class's fraction of the vote, (n_queries, n_classes). Tied classes are equal."""
    probabilities = np.zeros((neighbors.n_queries, class_count))
    _compute_probabilities(neighbors.offsets, codes[neighbors.indices], votes, probabilities)
    return probabilities


def select_classes(
    neighbors: Neighbors,
    votes: np.ndarray,
    codes: PerRow,
    class_count: int,
    tie_break: str = "lowest",
) -> np.ndarray:
    """Return the code of the class with the most votes, (n_queries,).

    Among tied classes "lowest" picks the first; "nearest" the one with the closest voter, then
    the first.
    """
    selected = np.empty(neighbors.n_queries, np.intp)
    _select_classes(
        neighbors.offsets,
        codes[neighbors.indices],
        neighbors.distances,
        votes,
        tie_break == "nearest",
        np.zeros(class_count),
        selected,
    )
    return selected


def select_min_cost_classes(
    neighbors: Neighbors,
    votes: np.ndarray,
    codes: PerRow,
    costs: np.ndarray,
    tie_break: str = "lowest",
) -> np.ndarray:
    """Return the code of least expected cost, (n_queries,), given costs[true, predicted]."""
    probabilities = compute_probabilities(neighbors, votes, codes, len(costs))
    expected = probabilities @ costs
    minimum = expected.min(axis=1, keepdims=True)
    tied = expected <= minimum + TIE_TOLERANCE * np.abs(minimum)
    if tie_break == "nearest":
        closest = np.full(probabilities.shape, np.inf)
        distances = np.where(votes > 0, neighbors.distances, np.inf)
        np.minimum.at(closest, (get_query_indices(neighbors), codes[neighbors.indices]), distances)
        tied &= closest == closest.min(axis=1, keepdims=True, where=tied, initial=np.inf)
    return np.where(probabilities.any(axis=1), tied.argmax(axis=1), NO_CLASS)


def compute_means(neighbors: Neighbors, votes: np.ndarray, targets: PerRow) -> np.ndarray:
    """Return the voters' weighted mean, (n_queries, n_outputs)."""
    values = _gather_targets(neighbors, targets)
    means = np.empty((neighbors.n_queries, values.shape[1]))
    _compute_means(neighbors.offsets, values, votes, means)
    return means


def compute_medians(neighbors: Neighbors, votes: np.ndarray, targets: PerRow) -> np.ndarray:
    """Return the voters' weighted median, (n_queries, n_outputs). A tie gives the midpoint."""
    columns = _gather_targets(neighbors, targets).T
    medians = np.empty((len(columns), neighbors.n_queries))
    query_indices = get_query_indices(neighbors)
    for values, output_medians in zip(columns, medians, strict=True):
        order = np.lexsort((values, query_indices))
        _compute_medians(neighbors.offsets, values[order], votes[order], output_medians)
    return medians.T


AVERAGES = {"mean": compute_means, "median": compute_medians}


def get_query_indices(neighbors: Neighbors) -> np.ndarray:
    """Return the query that each entry of `neighbors.indices` belongs to."""
    return np.repeat(np.arange(neighbors.n_queries), neighbors.sizes)


def keep_entries(neighbors: Neighbors, mask: np.ndarray) -> Neighbors:
    """Return the neighbor lists with only the entries that a boolean mask marks."""
    kept = np.flatnonzero(mask)
    offsets = np.searchsorted(kept, neighbors.offsets)
    return Neighbors(offsets, neighbors.indices[kept], neighbors.distances[kept])


def split_by_query(neighbors: Neighbors, values: np.ndarray) -> np.ndarray:
    """Split an array parallel to `neighbors.indices` into an object array, one per query."""
    slices = (values[start:end] for start, end in pairwise(neighbors.offsets.tolist()))
    return np.fromiter(slices, object, neighbors.n_queries)


def _gather_targets(neighbors: Neighbors, targets: PerRow) -> np.ndarray:
    values = targets[neighbors.indices]
    return values[:, None] if values.ndim == 1 else values


def _pad_distances(neighbors: Neighbors, k: int) -> np.ndarray:
    """Return (n_queries, k) distances. A short list repeats its last; an empty one gives NaN."""
    offsets = neighbors.offsets
    entries = np.minimum(offsets[:-1, None] + np.arange(k), offsets[1:, None] - 1)
    entries[neighbors.sizes == 0] = -1
    return np.append(neighbors.distances, np.nan)[entries]


def _call_weights_on_lists(neighbors: Neighbors, weights: Callable[..., Any]) -> np.ndarray:
    """Call `weights` as scikit-learn does for a radius: on an object array, one array a query."""
    distance_lists = split_by_query(neighbors, neighbors.distances)
    vote_lists = weights(distance_lists)
    if vote_lists is None:
        return np.ones(len(neighbors.indices))
    pairs = zip(vote_lists, distance_lists, strict=True)
    return np.concatenate([_check_votes(votes, distances.shape) for votes, distances in pairs])


def _check_votes(returned: Any, shape: tuple[int, ...]) -> np.ndarray:
    votes = np.ones(shape) if returned is None else np.asarray(returned, np.float64)
    if votes.shape != shape:
        raise ValueError(f"The weights function must return shape {shape}, not {votes.shape}.")
    if not (votes >= 0).all():
        raise ValueError("The weights function returned a negative or NaN vote.")
    infinite = np.isinf(votes)  # such as 1/0: those rows outvote all others
    return np.where(infinite.any(axis=-1, keepdims=True), infinite, votes)


@inlined
def compute_vote(
    shape: int, power: float, distance: float, nearest: float, farthest: float, voter_count: int
) -> float:
    """Return one neighbor's vote, given the distances of the first and the last voter.

    Under softmax, `power` holds the temperature.
    """
    if shape == _SOFTMAX:  # relative to the nearest, so that the votes cannot all underflow
        return 1.0 if distance == nearest else math.exp((nearest - distance) / power)
    if shape == _INVERSE:
        if power == 0 or distance == nearest:
            return 1.0
        # Relative to the nearest, votes cannot overflow and an exact match sets the rest to 0.
        ratio = max(nearest / distance, 0.0)
        return ratio if power == 1 else ratio * ratio if power == 2 else ratio**power
    ratio = 1.0 if distance == farthest else distance / farthest
    if shape == _GAUSSIAN:
        return math.exp(-2 * ratio * ratio)
    return 1 - ratio * voter_count / (voter_count + 1)  # reaches 0 just past the last voter


@kernel
def _compute_votes(
    offsets: np.ndarray,
    distances: np.ndarray,
    k: int,
    share_ties: bool,
    shape: int,
    power: float,
    multipliers: np.ndarray,
    votes: np.ndarray,
) -> None:
    for query in range(len(offsets) - 1):
        start, end = offsets[query], offsets[query + 1]
        voter_count = min(k, end - start) if k else end - start
        if voter_count == 0:
            continue
        stop = start + voter_count
        first_tied = stop - 1
        farthest = distances[first_tied]
        while first_tied > start and distances[first_tied - 1] == farthest:
            first_tied -= 1
        while share_ties and stop < end and distances[stop] == farthest:
            stop += 1
        tied_fraction = (start + voter_count - first_tied) / (stop - first_tied)
        # An exact match of weight 0 must not set the other votes to 0.
        while len(multipliers) and start < stop - 1 and multipliers[start] == 0:
            start += 1
        nearest = distances[start]
        for entry in range(start, stop):
            vote = compute_vote(shape, power, distances[entry], nearest, farthest, voter_count)
            if entry >= first_tied:
                vote *= tied_fraction
            votes[entry] = vote * multipliers[entry] if len(multipliers) else vote


@kernel
def _share_rank_votes(
    offsets: np.ndarray,
    distances: np.ndarray,
    rank_votes: np.ndarray,
    share_ties: bool,
    votes: np.ndarray,
) -> None:
    """Give each run of equally distant rows the votes of the ranks it occupies, in equal parts."""
    k = rank_votes.shape[1]
    for query in range(len(offsets) - 1):
        start, end = offsets[query], offsets[query + 1]
        first = start
        while first < min(end, start + k):
            stop = first + 1
            while share_ties and stop < end and distances[stop] == distances[first]:
                stop += 1
            total = 0.0
            for rank in range(first - start, min(stop - start, k)):
                total += rank_votes[query, rank]
            for entry in range(first, stop):
                votes[entry] = total / (stop - first)
            first = stop


@kernel
def _compute_probabilities(
    offsets: np.ndarray, codes: np.ndarray, votes: np.ndarray, probabilities: np.ndarray
) -> None:
    for query in range(len(probabilities)):
        top = 0.0
        for entry in range(offsets[query], offsets[query + 1]):
            probabilities[query, codes[entry]] += votes[entry]
            top = max(top, probabilities[query, codes[entry]])
        if top == 0:
            continue
        total = 0.0
        for code in range(probabilities.shape[1]):
            if probabilities[query, code] >= top * (1 - TIE_TOLERANCE):
                probabilities[query, code] = top
            total += probabilities[query, code]
        for code in range(probabilities.shape[1]):
            probabilities[query, code] /= total


@kernel
def _select_classes(
    offsets: np.ndarray,
    codes: np.ndarray,
    distances: np.ndarray,
    votes: np.ndarray,
    by_nearest: bool,
    totals: np.ndarray,
    selected: np.ndarray,
) -> None:
    """Only the classes that have a voter are touched, so the number of classes costs nothing."""
    for query in range(len(selected)):
        start, end = offsets[query], offsets[query + 1]
        top = 0.0
        for entry in range(start, end):
            totals[codes[entry]] += votes[entry]
            top = max(top, totals[codes[entry]])
        best, closest = NO_CLASS, 0.0
        for entry in range(start, end):
            code = codes[entry]
            if votes[entry] > 0 and totals[code] >= top * (1 - TIE_TOLERANCE):
                if best == NO_CLASS:
                    best, closest = code, distances[entry]
                elif not by_nearest or distances[entry] == closest:
                    best = min(best, code)
        selected[query] = best
        for entry in range(start, end):
            totals[codes[entry]] = 0.0


@kernel
def _compute_means(
    offsets: np.ndarray, values: np.ndarray, votes: np.ndarray, means: np.ndarray
) -> None:
    for query in range(len(means)):
        for output in range(values.shape[1]):
            weighted_sum, total = 0.0, 0.0
            for entry in range(offsets[query], offsets[query + 1]):
                weighted_sum += votes[entry] * values[entry, output]
                total += votes[entry]
            means[query, output] = weighted_sum / total


@kernel
def _compute_medians(
    offsets: np.ndarray, values: np.ndarray, votes: np.ndarray, medians: np.ndarray
) -> None:
    """Each query's `values` are in ascending order."""
    for query in range(len(medians)):
        start, end = offsets[query], offsets[query + 1]
        half = 0.0
        for entry in range(start, end):
            half += votes[entry] / 2
        cumulative, lower, upper = 0.0, np.nan, np.nan
        for entry in range(start, end):
            if cumulative < half * (1 - TIE_TOLERANCE):
                lower = values[entry]
            cumulative += votes[entry]
            if cumulative > half * (1 + TIE_TOLERANCE):
                upper = values[entry]
                break
        medians[query] = (lower + upper) / 2
