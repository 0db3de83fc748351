"""Samplers that drop training rows: the noisy ones, or those that 1-NN can do without."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, OneToOneFeatureMixin
from sklearn.utils import Tags, check_random_state

from nearkin.columns.duplicates import find_first_duplicates
from nearkin.estimators import voting
from nearkin.estimators.base import Constraints, Metric
from nearkin.estimators.labels import encode_labels
from nearkin.estimators.sklearn_internals import Interval, Options, StrOptions, take_rows
from nearkin.estimators.snapshots import atomic_update
from nearkin.estimators.validation import (
    check_parameters,
    check_table,
    check_targets,
    get_metric_params,
)
from nearkin.estimators.voting import Vote
from nearkin.search import Index, Neighbors, Request, exclude_own_rows, get_metric_traits

_STRATEGIES = {"auto", "not minority", "majority", "not majority", "all"}
# Tied rows share a rank, so disagreement comes in fractions of a vote. Rounding it keeps one odd
# label among a thousand duplicates from removing them all.
_HALF_VOTE = 0.5 * (1 - voting.TIE_TOLERANCE)
_BLOCK_SIZE = 256  # rows that condensing presents between two searches, with all their distances


@dataclass(frozen=True)
class _LabeledRows:
    """The rows being sampled."""

    index: Index
    codes: np.ndarray  # each row's class code
    # Duplicates of a row within one class get the same result, so only the first needs a search.
    first_duplicates: np.ndarray  # each row's first duplicate

    def has_other_class(self, rows: np.ndarray, neighbors: Neighbors) -> np.ndarray:
        """Return whether each neighbour has another class than the one of `rows` that found it."""
        return self.codes[neighbors.indices] != np.repeat(self.codes[rows], neighbors.sizes)


class Sampler(OneToOneFeatureMixin, BaseEstimator):
    """An estimator with `fit_resample`. A subclass says in `_select_rows` which rows stay."""

    _estimator_type = "sampler"
    _sampling_type = "clean-sampling"  # read by the ensembles of imbalanced-learn
    _parameter_constraints: ClassVar[Constraints] = {
        "sampling_strategy": [StrOptions(_STRATEGIES), list, callable],
        "metric": [str, callable],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
    }

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.sampling_strategy = sampling_strategy
        self.n_jobs = n_jobs
        self.metric = metric
        self.metric_params = metric_params

    def _select_rows(self, table: _LabeledRows, targeted: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that stay. All that are not `targeted` do."""
        raise NotImplementedError

    @atomic_update
    def fit(self, X: Any, y: Any) -> Self:
        """Choose the rows to keep, and leave their indices in `sample_indices_`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,), or one-hot of shape (n_samples, n_classes)

        Returns
        -------
        self
        """
        check_parameters(self)
        traits = get_metric_traits(self.metric)
        if traits.is_precomputed or not traits.is_nonnegative:
            raise ValueError(f"Sampling needs rows and a distance, so not metric={self.metric!r}.")
        rows = check_table(self, X, reset=True)
        labels = _flatten_labels(check_targets(self, y, rows.shape[0]))
        classes, codes = encode_labels(labels)
        if len(classes) < 2:
            raise ValueError("The target y needs to have more than 1 class. Got 1 class instead.")
        index = Index(rows, self.metric, get_metric_params(self), self.n_jobs)
        targeted = self._select_target_classes(labels, classes, codes)
        kept = self._select_rows(
            _LabeledRows(index, codes, find_first_duplicates(index.rows, codes)), targeted[codes]
        )
        self.sample_indices_ = np.flatnonzero(_restore_emptied_classes(kept, classes, codes))
        counts = np.bincount(codes[self.sample_indices_])[targeted]
        self.sampling_strategy_ = dict(
            zip(classes[targeted].tolist(), counts.tolist(), strict=True)
        )
        return self

    @atomic_update
    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Return the rows that are kept and their labels, in their order and type as given.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        X_kept : {array-like, sparse matrix} of shape (n_kept, n_features)
        y_kept : array-like of shape (n_kept,) or (n_kept, n_classes)
        """
        indices = self.fit(X, y).sample_indices_
        return _take_samples(X, indices), _take_samples(y, indices)

    def _select_target_classes(
        self, labels: np.ndarray, classes: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        strategy = self.sampling_strategy
        if isinstance(strategy, str):
            return _select_classes_by_size(strategy, np.bincount(codes))
        named = list(strategy(labels) if callable(strategy) else strategy)
        names = classes.tolist()
        if unknown := [label for label in named if label not in names]:
            raise ValueError(f"sampling_strategy names {unknown[0]!r}, but y has only {names}.")
        return np.array([name in named for name in names])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = get_metric_traits(self.metric).allows_nan
        return tags


def _flatten_labels(y: np.ndarray) -> np.ndarray:
    if y.ndim == 1 or y.shape[1] == 1:
        return y.ravel()
    if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
        raise ValueError(
            "Multilabel and multioutput targets are not supported. Give one class a row."
        )
    return y.argmax(axis=1)


def _select_classes_by_size(strategy: str, counts: np.ndarray) -> np.ndarray:
    """Return a mask of the classes that a strategy names. The first of equal classes counts."""
    indices = np.arange(len(counts))
    if strategy == "all":
        return np.ones(len(counts), bool)
    if strategy == "majority":
        return indices == counts.argmax()
    return indices != (counts.argmax() if strategy == "not majority" else counts.argmin())


def _restore_emptied_classes(
    kept: np.ndarray, classes: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    emptied = np.bincount(codes[kept], minlength=len(classes)) == 0
    if emptied.any():
        logging.getLogger("nearkin").info(
            "Editing would remove every row of %s, so those rows are all kept.",
            ", ".join(map(repr, classes[emptied].tolist())),
        )
    return kept | emptied[codes]


def _take_samples(table: Any, indices: np.ndarray) -> Any:
    if sp.issparse(table):
        return table.tocsr()[indices].asformat(table.format)
    return take_rows(table, indices)


class EditedNearestNeighbours(Sampler):
    """Remove the rows whose nearest neighbours have another class (Wilson's editing).

    A row is left out of its own vote by its index, so its copies vote on it. A class that would
    lose every row keeps them all.

    Parameters
    ----------
    sampling_strategy : str, list or callable, default="auto"
        The classes that may lose rows: "all", "majority", "not majority", "not minority" (which
        "auto" means), a list of them, or a function from y to such a list.
    n_neighbors : int, default=3
    kind_sel : {"all", "mode"}, default="all"
        A row stays if all its neighbours have its class, or if its class wins their vote. Rows
        tied at the last rank share its vote; "all" overlooks less than half a vote.
    tie_break : {"lowest", "nearest"}, default="lowest"
        Who wins a split vote under "mode", as in `KNeighborsClassifier`.
    metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_kept,)
        The indices of the rows kept, in ascending order.
    sampling_strategy_ : dict
        The classes that could lose rows, and how many each kept.
    n_features_in_, feature_names_in_
        As in `NearestNeighbors`.
    """

    _parameter_constraints: ClassVar[Constraints] = Sampler._parameter_constraints | {
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "kind_sel": [StrOptions({"all", "mode"})],
        "tie_break": [StrOptions(set(voting.TIE_BREAKS))],
    }

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        n_neighbors: int = 3,
        kind_sel: str = "all",
        tie_break: str = "lowest",
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.sampling_strategy = sampling_strategy
        self.n_neighbors = n_neighbors
        self.kind_sel = kind_sel
        self.tie_break = tie_break
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def _select_rows(self, table: _LabeledRows, targeted: np.ndarray) -> np.ndarray:
        vote, codes = Vote(self.n_neighbors), table.codes
        n_classes = codes.max() + 1

        def is_outvoted(rows: np.ndarray, neighbors: Neighbors) -> np.ndarray:
            votes = vote.compute_votes(neighbors)
            if self.kind_sel == "all":
                return _has_half_vote(neighbors, votes * table.has_other_class(rows, neighbors))
            predicted = voting.select_classes(neighbors, votes, codes, n_classes, self.tie_break)
            return (predicted != codes[rows]) & (predicted != voting.NO_CLASS)

        return ~_evaluate_rows(table, targeted, vote, is_outvoted)


class TomekLinks(Sampler):
    """Remove pairs of rows that have different classes and are each other's nearest neighbour.

    Only the ends of a pair that are in a targeted class go. A row with several equally near
    neighbours goes if it has such a link with at least half of them. A class that would lose
    every row keeps them all.

    Parameters
    ----------
    sampling_strategy, metric, metric_params, n_jobs
        As in `EditedNearestNeighbours`.

    Attributes
    ----------
    sample_indices_, sampling_strategy_, n_features_in_, feature_names_in_
        As in `EditedNearestNeighbours`.
    """

    def _select_rows(self, table: _LabeledRows, targeted: np.ndarray) -> np.ndarray:
        vote, codes = Vote(1), table.codes
        nearest_distances = np.full(
            len(codes), -np.inf
        )  # to the nearest row, where that has another class

        def is_nearest_other_class(rows: np.ndarray, neighbors: Neighbors) -> np.ndarray:
            disagrees = table.has_other_class(rows, neighbors)
            nearest_distances[rows[voting.get_query_indices(neighbors)[disagrees]]] = (
                neighbors.distances[disagrees]
            )
            return _has_half_vote(neighbors, vote.compute_votes(neighbors) * disagrees)

        def is_linked(rows: np.ndarray, neighbors: Neighbors) -> np.ndarray:
            mutual = (
                nearest_distances[table.first_duplicates[neighbors.indices]] >= neighbors.distances
            )
            return _has_half_vote(
                neighbors,
                vote.compute_votes(neighbors) * (mutual & table.has_other_class(rows, neighbors)),
            )

        # Ties have no bound, so the few candidates are searched again rather than remembered.
        candidates = _evaluate_rows(table, np.ones(len(codes), bool), vote, is_nearest_other_class)
        return ~_evaluate_rows(table, candidates & targeted, vote, is_linked)


def _evaluate_rows(
    table: _LabeledRows,
    selected: np.ndarray,
    vote: Vote,
    predicate: Callable[[np.ndarray, Neighbors], np.ndarray],
) -> np.ndarray:
    """Return predicate(row indices, neighbors) for the `selected` rows, and False elsewhere."""
    rows = np.flatnonzero(selected & (table.first_duplicates == np.arange(len(selected))))
    results = np.zeros(len(selected), bool)

    def record_batch(neighbors: Neighbors, batch: np.ndarray) -> None:
        results[batch] = predicate(batch, neighbors)

    if len(rows):
        queries = table.index.rows if len(rows) == len(selected) else table.index.take_rows(rows)
        table.index.search(queries, vote.request, exclude_own_rows(rows), record_batch, rows)
    return results[table.first_duplicates]


def _has_half_vote(neighbors: Neighbors, votes: np.ndarray) -> np.ndarray:
    return (
        np.bincount(voting.get_query_indices(neighbors), votes, neighbors.n_queries) >= _HALF_VOTE
    )


class CondensedNearestNeighbour(Sampler):
    """Keep a subset with which 1-NN classifies every removed row correctly (Hart's rule).

    Rows are presented in random order, pass after pass, and one that the subset would get wrong
    joins it. A tie with another class counts as wrong, so any 1-NN agrees whatever its tie rule.
    Equal rows with different classes are all kept.

    Parameters
    ----------
    sampling_strategy : str, list or callable, default="auto"
        As in `EditedNearestNeighbours`. The subset starts with every row of the other classes.
    random_state : int, RandomState or None, default=0
        Sets the order of the rows.
    n_neighbors : {None, 1}, default=None
        Accepted for imbalanced-learn's sake. Hart's rule has one neighbour.
    n_seeds_S : int, default=1
        How many rows of each targeted class the subset starts with.
    metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    sample_indices_, sampling_strategy_, n_features_in_, feature_names_in_
        As in `EditedNearestNeighbours`.
    """

    _parameter_constraints: ClassVar[Constraints] = Sampler._parameter_constraints | {
        "random_state": ["random_state"],
        "n_neighbors": [Options(Integral, {1}), None],
        "n_seeds_S": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        random_state: Any = 0,
        n_neighbors: int | None = None,
        n_seeds_S: int = 1,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.sampling_strategy = sampling_strategy
        self.random_state = random_state
        self.n_neighbors = n_neighbors
        self.n_seeds_S = n_seeds_S
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def _select_rows(self, table: _LabeledRows, targeted: np.ndarray) -> np.ndarray:
        order = check_random_state(self.random_state).permutation(len(targeted))
        order = order[table.first_duplicates[order] == order]
        subset = _CondensedSet(table)
        seeded = _compute_ranks_in_class(table.codes[order]) < self.n_seeds_S
        added = order[seeded | ~targeted[order]]
        subset.kept[added] = True
        while len(added):
            subset.update_distances(order, added)
            added = subset.add_misclassified(subset.select_misclassified(order))
        contradicted = subset.nearest_distances[table.first_duplicates, 1] == 0
        return subset.kept | ~targeted | contradicted


class _CondensedSet:
    """The rows kept, and each row's distance to the nearest of its own class and of another.

    Only the smaller of the two distances is sure to be up to date, or both if they are equal.
    """

    def __init__(self, table: _LabeledRows) -> None:
        self.table = table
        self.kept = np.zeros(len(table.codes), bool)
        self.nearest_distances = np.full((len(table.codes), 2), np.inf)  # own class, other class

    def build_index(self, rows: np.ndarray) -> Index:
        index = self.table.index
        return Index(index.take_rows(rows), index.metric, index.params, index.n_jobs)

    def select_misclassified(self, rows: np.ndarray) -> np.ndarray:
        same_class, other_class = self.nearest_distances[rows].T
        return rows[~self.kept[rows] & (same_class >= other_class)]

    def update_distances(self, rows: np.ndarray, members: np.ndarray) -> None:
        """Lower the distances of `rows` to those of the newly kept `members`."""

        def update_batch(neighbors: Neighbors, selected: np.ndarray) -> None:
            columns = self.table.has_other_class(
                selected, neighbors._replace(indices=members[neighbors.indices])
            )
            flat_indices = 2 * np.repeat(selected, neighbors.sizes) + columns
            self.nearest_distances.put(
                flat_indices,
                np.minimum(self.nearest_distances.take(flat_indices), neighbors.distances),
            )

        queries = self.table.index.take_rows(rows)
        self.build_index(members).search(queries, Request(1, ties=True), None, update_batch, rows)

    def add_misclassified(self, candidates: np.ndarray) -> np.ndarray:
        """Present misclassified rows in turn. Keep and return those still wrong at their turn."""
        if len(candidates) <= _BLOCK_SIZE:
            return self._add_block(candidates)
        # One search of the rows added from the first few resolves many of the rest.
        first, rest = np.split(candidates, [max(_BLOCK_SIZE, len(candidates) // 4)])
        added = self.add_misclassified(first)
        self.update_distances(rest, added)
        return np.concatenate([added, self.add_misclassified(self.select_misclassified(rest))])

    def _add_block(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) == 0:
            return rows
        index, codes = self.build_index(rows), self.table.codes[rows]
        distances = index.compute_distances(index.rows)
        same_class, other_class = self.nearest_distances[rows].T
        for position, code in enumerate(codes):
            if same_class[position] >= other_class[position]:
                self.kept[rows[position]] = True
                np.fmin(same_class, distances[:, position], out=same_class, where=codes == code)
                np.fmin(other_class, distances[:, position], out=other_class, where=codes != code)
        return rows[self.kept[rows]]


def _compute_ranks_in_class(codes: np.ndarray) -> np.ndarray:
    """Return how many earlier rows have each row's class."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks
