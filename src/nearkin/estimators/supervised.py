"""What classifiers and regressors share: row weights, prediction and its explanation."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from nearkin.estimators.base import Constraints, NeighborsBase, Search
from nearkin.estimators.conformal import ConformalMixin, TargetSearch
from nearkin.estimators.curve import Curve, measure_curve
from nearkin.estimators.explanation import Explanation, explain_votes
from nearkin.estimators.leave_one_out import aggregate_left_out, should_merge_duplicates
from nearkin.estimators.novelty import THRESHOLD_CONSTRAINTS, NoveltyQuery
from nearkin.estimators.sklearn_internals import AutoRequestMixin, Interval, StrOptions
from nearkin.estimators.snapshots import snapshot_query
from nearkin.estimators.training_set import TrainingSet
from nearkin.estimators.validation import check_row_weight, check_targets
from nearkin.estimators.voting import RULES, Vote, Weights, get_rule
from nearkin.search import Neighbors, get_metric_traits

# The parameters that change no probability, interval or distance.
_CALIBRATION_NEUTRAL_PARAMETERS = frozenset(
    {"algorithm", "copy", "cost_matrix", "device", "leaf_size", "n_jobs", "tie_break"}
    | THRESHOLD_CONSTRAINTS.keys()
)


class SupervisedBase(AutoRequestMixin, ConformalMixin, NeighborsBase):
    """An estimator whose neighbors vote."""

    _parameter_constraints: ClassVar[Constraints] = {
        "weights": [StrOptions(set(RULES)), Interval(Real, 0, None, closed="left"), callable, None],
        "temperature": [Interval(Real, 0, None, closed="neither")],
    }
    weights: Weights
    temperature: float
    share_ties: bool = True

    def _get_vote_limits(self, search: Search) -> tuple[int, float]:
        """Return the k and the radius of the vote. The search mixins implement it."""
        raise NotImplementedError

    def _aggregate_votes(self, vote: Vote, neighbors: Neighbors, votes: np.ndarray) -> np.ndarray:
        """Return a number for each query and output, for `_decode_predictions`."""
        raise NotImplementedError

    def _decode_predictions(self, aggregated: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _get_targets(self, indices: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _apply_class_weights(
        self, vote: Vote, neighbors: Neighbors, votes: np.ndarray
    ) -> np.ndarray:
        return votes

    def _set_training_set(self, training_set: TrainingSet) -> Self:
        self.__dict__.pop("_calibration", None)
        return super()._set_training_set(training_set)

    def set_params(self, **params: Any) -> Self:
        """Set parameters as in scikit-learn. One that changes the vote discards a calibration."""
        if self._calibration is not None and params.keys() - _CALIBRATION_NEUTRAL_PARAMETERS:
            self._calibration = None
        return super().set_params(**params)

    def _prepare_novelty_query(self, X: Any) -> NoveltyQuery:
        index, _, outputs = self._training_set[:3]
        queries = None if X is None else self._check_table(X, reset=False)
        return NoveltyQuery(index, queries, (lambda: outputs[0].codes) if outputs else None)

    def _prepare_target_search(self, X: Any) -> TargetSearch:
        search, training_set = self._prepare_search(X), self._training_set
        targets = training_set.targets
        return TargetSearch(
            search.index,
            search.queries,
            training_set.labels[0].row_codes if targets is None else targets,
        )

    @snapshot_query
    def predict(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Predict each query's target.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others (leave-one-out).
        row_filter : boolean mask of shape (n_samples_fit,), default=None
            Only these training rows may vote. If they are fewer than k, they all do.
        row_ids : array-like of int or str, default=None
            The same, by the rows' ids.

        Returns
        -------
        y : ndarray of shape (n_queries,) or (n_queries, n_outputs)
        """
        search, vote = self._prepare_vote(X, row_filter, row_ids)
        aggregated = self._bind_vote(search, vote, self._aggregate_votes)()
        return self._label_novel_rows(X, self._decode_predictions(aggregated))

    @snapshot_query
    def explain(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> list[Explanation]:
        """Show the neighbours behind each prediction.

        Parameters
        ----------
        X, row_filter, row_ids
            As in `predict`.

        Returns
        -------
        explanations : list of Explanation, one per query
        """
        search, vote = self._prepare_vote(X, row_filter, row_ids)
        neighbors = search.index.search(search.queries, vote.request, search.row_filter)
        votes = vote.compute_votes(neighbors)
        return explain_votes(
            search.index,
            search.queries,
            neighbors,
            self._apply_class_weights(vote, neighbors, votes),
            labels=self._get_targets(neighbors.indices),
            predictions=self._decode_predictions(self._aggregate_votes(vote, neighbors, votes)),
            feature_names=getattr(self, "feature_names_in_", None),
            row_ids=self._training_set.row_ids[neighbors.indices],
        )

    def _bind_vote(
        self, search: Search, vote: Vote, aggregate: Callable[..., np.ndarray]
    ) -> Callable[[], np.ndarray]:
        """Return the call that searches, and gives aggregate(vote, neighbors, votes) per query."""
        aggregate = partial(aggregate, vote)
        if should_merge_duplicates(search, vote):
            is_mean = getattr(self, "average", None) == "mean"
            return partial(aggregate_left_out, self._training_set, search, vote, aggregate, is_mean)
        return partial(
            vote.search_and_aggregate, search.index, search.queries, aggregate, search.row_filter
        )

    def _prepare_vote(self, X: Any, row_filter: Any, row_ids: Any) -> tuple[Search, Vote]:
        search = self._prepare_search(X, row_filter, row_ids)
        self._check_weights()
        k, radius = self._get_vote_limits(search)
        row_weights = self._training_set.weights
        return search, Vote(
            k, self.weights, bool(self.share_ties), row_weights, radius, self.temperature
        )

    def _check_weights(self) -> None:
        if get_metric_traits(self.metric).is_nonnegative or callable(self.weights):
            return
        if get_rule(self.weights) not in (RULES["uniform"], RULES["softmax"]):
            raise ValueError(
                f"weights={self.weights!r} needs a distance, and inner product is not one. "
                "Use weights='uniform', weights='softmax' or metric='cosine'."
            )

    def _check_training_set(
        self, X: Any, y: Any, row_weight: Any, **options: bool
    ) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Return a batch's rows, targets and weights. `options` go to `_check_training_rows`."""
        rows = self._check_training_rows(X, **options)
        self._check_weights()
        row_count = rows.shape[0]
        return rows, check_targets(self, y, row_count), check_row_weight(row_weight, row_count)


class CurveMixin:
    """`measure_curve`, for a `SupervisedBase` in which the k nearest rows vote."""

    n_neighbors: int

    @snapshot_query
    def measure_curve(
        self,
        groups: Any = None,
        *,
        X: Any = None,
        y: Any = None,
        n_neighbors: Any = None,
        scoring: Any = None,
    ) -> Curve:
        """Score many values of k from one search: on the given rows, or else by leave-one-out.

        Parameters
        ----------
        groups : array-like of shape (n_samples_fit_,), default=None
            In leave-one-out, no row is predicted from its own group, or from a re-entered copy.
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            Rows that `fit` has not seen.
        y : array-like of shape (n_queries,), default=None
        n_neighbors : array-like of int, default=None
            The values of k. None is 1 to about the square root of the number of rows, up to 100.
            Leave-one-out then scores a seeded sample of 5,000 rows, if there are more.
        scoring : str or callable, default=None
            A scikit-learn scorer, or a name such as "top_5_accuracy". None is the negated Brier
            score or squared error, and in leave-one-out counts rows by their row and class weights.

        Returns
        -------
        curve : Curve
        """
        return measure_curve(self, groups, X, y, n_neighbors, scoring)

    def _list_default_ks(self, max_k: int) -> np.ndarray:
        count = min(math.ceil(1.25 * math.sqrt(max_k + 1)), 100)
        return np.clip([*range(1, count + 1), self.n_neighbors], 1, max(max_k, 1))


def check_output_count(output_count: int, y: np.ndarray) -> None:
    """Refuse added targets with another number of outputs than the model has."""
    if y.size != len(y) * output_count:
        raise ValueError(f"y has shape {y.shape}, but the model has {output_count} output(s).")


def build_no_vote_error(query_indices: np.ndarray) -> ValueError:
    """Return the error for queries whose k nearest rows have no vote."""
    return ValueError(
        f"All neighbors of query {query_indices[0]} are getting zero weights, or no allowed row "
        "shares a column with it. Raise n_neighbors, or change the weights or the query."
    )
