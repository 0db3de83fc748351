"""The time series classifier's scikit-learn interface."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators import voting
from nearkin.estimators.base import Constraints, Search
from nearkin.estimators.conformal import LabelSetMixin, TargetSearch
from nearkin.estimators.explanation import Explanation, explain_votes
from nearkin.estimators.labels import Labels, LabelScoreMixin
from nearkin.estimators.novelty import THRESHOLD_CONSTRAINTS, NoveltyQuery
from nearkin.estimators.series import check_series
from nearkin.estimators.sklearn_internals import AutoRequestMixin, Interval, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.supervised import build_no_vote_error
from nearkin.estimators.training_set import RowIds
from nearkin.estimators.validation import check_parameters, check_targets, has_no_rows
from nearkin.estimators.voting import SCALE_FREE_RULES, TIE_BREAKS, Vote, Weights
from nearkin.learn.objective import Objective
from nearkin.learn.optimization import create_generator
from nearkin.learn.series.selection import SeriesSettings, Voter, create_index, select_voters
from nearkin.learn.splitting import create_splitter
from nearkin.learn.tuning import Curve
from nearkin.search import Index, Neighbors, exclude_own_rows
from nearkin.search.arrays import validate_table
from nearkin.search.neighbors import merge_batches
from nearkin.search.threads import split_range

_CHUNK_SIZE = 2048  # queries whose neighbors are held at once


class _MixedVotes(NamedTuple):
    """Each query's neighbors under one voter after another. The arrays are parallel to them."""

    neighbors: Neighbors
    votes: np.ndarray
    voter_indices: np.ndarray


class TimeSeriesClassifier(AutoRequestMixin, LabelScoreMixin, LabelSetMixin):
    """Classify time series by their nearest neighbours under dynamic time warping.

    Whatever is left as None is chosen by leave-one-out. Each combination of `normalize` and
    `derivative` gets its own window, k and vote rule, and up to three of them share the vote.
    Series may be multivariate and of unequal length. Missing values are interpolated.

    Parameters
    ----------
    n_neighbors : int, default=None
    weights : str or float, default=None
        A vote rule or a power of 1/distance, as in `KNeighborsClassifier`.
    window : int or float, default=None
        How far a step may be shifted: in steps (an int), or as a fraction of the length (a float).
    normalize : bool, default=None
        Whether each channel of each series is scaled to mean 0 and variance 1. If not, and there
        are several channels, each is divided by its standard deviation in the training set.
    derivative : {0, 1, 2}, default=None
        Compare the values, their slopes, or the slopes of those.
    tie_break : {"nearest", "lowest"}, default="nearest"
    class_weight, novelty_threshold, outlier_label
        As in `KNeighborsClassifier`.
    random_state : int, RandomState or None, default=0
        Seeds the sample of series that a large training set is scored on.
    n_jobs : int, default=None
        The number of threads. None uses every core.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    voters_ : list of (distance, n_neighbors, weights, fraction)
        Each distance that votes, with its fraction of the vote, the largest first. A distance has
        `window`, `normalize` and `derivative`.
    n_neighbors_, weights_, window_, normalize_, derivative_
        The settings of the first voter.
    curve_ : Curve or None
        Its leave-one-out scores for each k and rule. None if nothing was tuned.
    n_channels_in_, n_features_in_, n_samples_fit_ : int
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "weights": [
            StrOptions(set(SCALE_FREE_RULES)),
            Interval(Real, 0, None, closed="left"),
            None,
        ],
        "window": [
            Interval(Integral, 0, None, closed="left"),
            Interval(Real, 0, 1, closed="both"),
            None,
        ],
        "normalize": ["boolean", None],
        "derivative": [Interval(Integral, 0, 2, closed="both"), None],
        "tie_break": [StrOptions(set(TIE_BREAKS))],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        **THRESHOLD_CONSTRAINTS,
    }
    metric_ = "dtw"
    voters_: list[Voter]
    curve_: Curve | None
    n_channels_in_: int
    _series: Index  # before any transform; it is never searched
    _indexes: list[Index]  # one for each voter
    _labels: Labels
    _row_ids: RowIds

    def __init__(
        self,
        n_neighbors: int | None = None,
        *,
        weights: Weights = None,
        window: float | None = None,
        normalize: bool | None = None,
        derivative: int | None = None,
        tie_break: str = "nearest",
        class_weight: Any = None,
        novelty_threshold: float | None = None,
        outlier_label: Any = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.window = window
        self.normalize = normalize
        self.derivative = derivative
        self.tie_break = tie_break
        self.class_weight = class_weight
        self.novelty_threshold = novelty_threshold
        self.outlier_label = outlier_label
        self.random_state = random_state
        self.n_jobs = n_jobs

    @atomic_update
    def fit(
        self, X: Any, y: Any, groups: Any = None, timestamps: Any = None, *, row_ids: Any = None
    ) -> Self:
        """Hold the series, and choose the settings left as None.

        Parameters
        ----------
        X : array-like of shape (n_series, n_steps) or (n_series, n_channels, n_steps), or a list
            A list holds series of any lengths. In an array, NaN pads the end of a shorter series.
        y : array-like of shape (n_series,)
        groups : array-like of shape (n_series,), default=None
            Series of one group, such as one patient's, are held out together.
        timestamps : array-like of shape (n_series,), default=None
            A date or number for each series. Validation then predicts later ones from earlier ones.
        row_ids : array-like of int or str, of shape (n_series,), default=None
            A distinct, stable id for each series. None numbers them in order of arrival.

        Returns
        -------
        self
        """
        table, labels = self._check_batch(X, y, None, reset=True)
        return self._fit_table(table, labels, row_ids, groups, timestamps)

    @atomic_update
    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, row_ids: Any = None) -> Self:
        """Add series, of new classes too. The settings stay those that the first batch chose.

        Parameters
        ----------
        X, y
            As in `fit`.
        classes, row_ids
            As in `KNeighborsClassifier.partial_fit`.

        Returns
        -------
        self
        """
        if not self.__sklearn_is_fitted__():
            return self._fit_table(*self._check_batch(X, y, classes, reset=True), row_ids)
        if has_no_rows(X):
            check_targets(self, y, 0)
            return self
        table, labels = self._check_batch(X, y, classes, reset=False)
        self._row_ids, replaced = self._row_ids.append(row_ids, len(table))
        self._labels = self._labels.append(labels)
        self._series = self._series.append_rows(table)
        self._indexes = [
            index.append_rows(voter.distance.transform_table(table, self.n_channels_in_))
            for voter, index in zip(self.voters_, self._indexes, strict=True)
        ]
        return self._finish_update(replaced)

    @atomic_update
    def remove(self, indices: Any = None, *, row_ids: Any = None) -> Self:
        """Remove training series. The rest keep their order and ids, and are renumbered from 0.

        Parameters
        ----------
        indices, row_ids
            As in `KNeighborsClassifier.remove`.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        indices = self._row_ids.select(indices, row_ids)
        return self._finish_update(indices) if len(indices) else self

    def _check_table(self, X: Any, *, reset: bool = False) -> np.ndarray:
        table = check_series(self, X, reset=reset, interpolate=True)
        return validate_table(table, True, 1, copy=reset)  # before a transform hides the value

    def _check_batch(
        self, X: Any, y: Any, classes: Any, *, reset: bool
    ) -> tuple[np.ndarray, Labels]:
        check_parameters(self)
        table = self._check_table(X, reset=reset)
        y = column_or_1d(check_targets(self, y, len(table)), warn=True)
        return table, Labels.encode(y, classes)

    def _fit_table(
        self,
        table: np.ndarray,
        labels: Labels,
        row_ids: Any,
        groups: Any = None,
        timestamps: Any = None,
    ) -> Self:
        channel_count = self.n_channels_in_
        self._series = create_index(table, 1.0, channel_count, self.n_jobs)
        self._row_ids = RowIds.create(row_ids, len(table))
        self._labels = labels
        self._finish_update(np.empty(0, np.intp))
        class_weights = self._labels.class_weights
        row_weight = None if class_weights is None else class_weights[labels.codes]
        if row_weight is not None and not row_weight.any():
            raise ValueError("class_weight is 0 for every class. Give one of them some weight.")
        splitter = create_splitter(table, labels.codes, groups, timestamps)
        objective = Objective(labels.codes, splitter, labels.classes, row_weight)
        settings = SeriesSettings(*(getattr(self, name) for name in SeriesSettings._fields))
        rng = create_generator(self.random_state)
        self.voters_, self.curve_ = select_voters(
            table, channel_count, objective, settings, rng, self.n_jobs
        )
        self._indexes = [
            create_index(
                distance.transform_table(table, channel_count),
                distance.window,
                channel_count,
                self.n_jobs,
            )
            for distance, *_ in self.voters_
        ]
        return self

    def _finish_update(self, removed: np.ndarray) -> Self:
        """Remove the rows at these sorted indices, if any, and renew what depends on the rows."""
        if len(removed):
            self._series = self._series.remove_rows(removed)
            self._indexes = [index.remove_rows(removed) for index in self._indexes]
            self._labels = self._labels.remove(removed)
            self._row_ids = self._row_ids.remove(removed)
        if self.class_weight is not None:
            self._labels = self._labels.with_class_weights(self.class_weight, None)
        self._calibration = None
        return self

    def _prepare_search(self, X: Any, row_filter: Any = None, row_ids: Any = None) -> Search:
        """Return a search of the untransformed series. X=None leaves each training series out."""
        check_is_fitted(self)
        if not len(self._series):
            raise ValueError("The model is empty: add series with partial_fit.")
        allowed_count = None
        if row_filter is not None or row_ids is not None:
            row_filter, allowed_count = self._row_ids.build_filter(row_filter, row_ids)
        if X is not None:
            return Search(self._series, self._check_table(X), row_filter, False, allowed_count)
        row_filter = exclude_own_rows(np.arange(len(self._series))) & row_filter
        return Search(self._series, self._series.rows, row_filter, True, allowed_count)

    def _transform_search(self, search: Search, voter_index: int = 0) -> Search:
        """Return the same search under one voter's distance."""
        distance = self.voters_[voter_index].distance
        return search._replace(
            # set_params may have changed n_jobs since the fit.
            index=self._indexes[voter_index].with_resources(self.n_jobs),
            queries=distance.transform_table(search.queries, self.n_channels_in_),
        )

    def _limit_k(self, search: Search, k: int) -> int:
        """A k that was chosen follows removals, and one that was given does not."""
        return k if self.n_neighbors else max(1, min(k, len(search.index) - search.leaves_one_out))

    def _collect_votes(self, search: Search) -> _MixedVotes:
        parts = []
        for voter_index, (_, k, weights, fraction) in enumerate(self.voters_):
            vote = Vote(search.check_k(self._limit_k(search, k), allow_fewer=True), weights)
            index, queries, row_filter = self._transform_search(search, voter_index)[:3]
            neighbors = index.search(queries, vote.request, row_filter)
            votes = self._labels.apply_class_weights(neighbors, vote.compute_votes(neighbors), vote)
            query_indices = voting.get_query_indices(neighbors)
            totals = np.bincount(query_indices, votes, len(queries))
            votes *= fraction / np.where(totals > 0, totals, 1)[query_indices]
            voter_indices = np.full(len(votes), voter_index)
            parts.append((neighbors, Neighbors(neighbors.offsets, voter_indices, votes)))
        all_queries = np.arange(len(search.queries))
        neighbors, (_, voter_indices, votes) = (
            merge_batches([(all_queries, lists) for lists in column])
            for column in zip(*parts, strict=True)
        )
        offsets = neighbors.offsets[:: len(parts)].copy()
        return _MixedVotes(neighbors._replace(offsets=offsets), votes, voter_indices)

    def _aggregate_votes(self, search: Search, aggregate: Callable[..., np.ndarray]) -> np.ndarray:
        """Return `aggregate`, a function of `voting`, for all queries."""
        results = []
        for chunk in split_range(len(search.queries), _CHUNK_SIZE):
            row_filter = search.row_filter and search.row_filter.take_queries(chunk)
            part = search._replace(queries=search.queries[chunk], row_filter=row_filter)
            neighbors, votes, _ = self._collect_votes(part)
            results.append(aggregate(neighbors, votes, self._labels.row_codes, len(self.classes_)))
        return np.concatenate(results)

    def _decode_classes(self, codes: np.ndarray) -> np.ndarray:
        if len(unvoted := np.flatnonzero(codes == voting.NO_CLASS)):
            raise build_no_vote_error(unvoted)
        return self.classes_[codes]

    @snapshot_query
    def predict(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Predict each series' class.

        Parameters
        ----------
        X
            As in `fit`, with series of any length. None predicts each training series from the
            others.
        row_filter, row_ids
            As in `KNeighborsClassifier.predict`.

        Returns
        -------
        y : ndarray of shape (n_series,)
        """
        search = self._prepare_search(X, row_filter, row_ids)
        codes = self._aggregate_votes(
            search, partial(voting.select_classes, tie_break=self.tie_break)
        )
        return self._label_novel_rows(X, self._decode_classes(codes))

    @snapshot_query
    def predict_proba(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Return each class's share of the vote, of shape (n_series, n_classes).

        The arguments are those of `predict`.
        """
        search = self._prepare_search(X, row_filter, row_ids)
        probabilities = self._aggregate_votes(search, voting.compute_probabilities)
        if len(unvoted := np.flatnonzero(~probabilities.any(axis=1))):
            raise build_no_vote_error(unvoted)
        return probabilities

    @snapshot_query
    def explain(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> list[Explanation]:
        """Return, for each series, the neighbours that voted and their alignments with it.

        The arguments are those of `predict`.
        """
        search, labels = self._prepare_search(X, row_filter, row_ids), self._labels
        neighbors, votes, voter_indices = self._collect_votes(search)
        codes = voting.select_classes(
            neighbors, votes, labels.row_codes, len(labels.classes), self.tie_break
        )
        return explain_votes(
            search.index,
            search.queries,
            neighbors,
            votes,
            labels=labels.classes[labels.row_codes[neighbors.indices]],
            predictions=self._decode_classes(codes),
            row_ids=self._row_ids[neighbors.indices],
            comparisons=[self.voters_[index].distance for index in voter_indices.tolist()],
        )

    @snapshot_query
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        row_filter: Any = None,
        row_ids: Any = None,
    ) -> Any:
        """Find each series' nearest training series, under the first voter's distance.

        The arguments and results are those of `NearestNeighbors.kneighbors`.
        """
        search = self._transform_search(self._prepare_search(X, row_filter, row_ids))
        k = self._limit_k(search, self.n_neighbors_) if n_neighbors is None else n_neighbors
        result = search.index.find_nearest(search.queries, search.check_k(k), search.row_filter)
        return result if return_distance else result[1]

    def _prepare_novelty_query(self, X: Any) -> NoveltyQuery:
        queries = None if X is None else self._prepare_target_search(X).queries
        return NoveltyQuery(self._indexes[0], queries)

    def _prepare_target_search(self, X: Any) -> TargetSearch:
        search = self._transform_search(self._prepare_search(X))
        return TargetSearch(search.index, search.queries, self._labels.row_codes)

    @property
    def classes_(self) -> np.ndarray:
        return self._labels.classes

    @property
    def n_neighbors_(self) -> int:
        return self.voters_[0].n_neighbors

    @property
    def weights_(self) -> Weights:
        return self.voters_[0].weights

    @property
    def window_(self) -> float:
        return self.voters_[0].distance.window

    @property
    def normalize_(self) -> bool:
        return self.voters_[0].distance.normalize

    @property
    def derivative_(self) -> int:
        return self.voters_[0].distance.derivative

    @property
    def n_samples_fit_(self) -> int:
        return len(self._series)

    @property
    def row_ids_(self) -> np.ndarray:
        return self._row_ids.to_array()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "voters_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags
