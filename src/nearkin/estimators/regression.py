"""Regression on the neighbors' targets."""

import math
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite

from nearkin.estimators.base import Constraints, KNeighborsMixin, Metric, RadiusNeighborsMixin
from nearkin.estimators.conformal import IntervalMixin
from nearkin.estimators.row_array import RowArray
from nearkin.estimators.sklearn_internals import StrOptions
from nearkin.estimators.snapshots import atomic_update
from nearkin.estimators.supervised import (
    CurveMixin,
    SupervisedBase,
    build_no_vote_error,
    check_output_count,
)
from nearkin.estimators.validation import warn_user
from nearkin.estimators.voting import AVERAGES, Vote, Weights
from nearkin.search import Neighbors


class RegressorBase(RegressorMixin, IntervalMixin, SupervisedBase):
    """A regressor over neighbors."""

    _parameter_constraints: ClassVar[Constraints] = SupervisedBase._parameter_constraints | {
        "average": [StrOptions(set(AVERAGES))]
    }
    average: str

    @atomic_update
    def fit(self, X: Any, y: Any, row_weight: Any = None, *, row_ids: Any = None) -> Self:
        """Hold the training rows and their targets.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, or their (n_samples, n_samples) distances if `metric="precomputed"`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        row_weight : array-like of shape (n_samples,), default=None
            A multiplier for each row's vote. It does not change who the neighbours are.
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            A distinct, stable id for each row. None numbers the rows in order of arrival.

        Returns
        -------
        self
        """
        allow_empty = row_ids is not None
        return self._fit_batch(X, y, row_weight, row_ids, adding=False, allow_empty=allow_empty)

    @atomic_update
    def partial_fit(self, X: Any, y: Any, row_weight: Any = None, *, row_ids: Any = None) -> Self:
        """Add training rows. Answers equal those of one `fit` on all the rows.

        Parameters
        ----------
        X, y, row_weight
            As in `fit`.
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            Required if, and only if, the rows held have given ids. A row with a known id replaces
            the old one, and takes a position at the end.

        Returns
        -------
        self
        """
        adding = self.__sklearn_is_fitted__()
        return self._fit_batch(X, y, row_weight, row_ids, adding=adding, allow_empty=True)

    def _fit_batch(
        self, X: Any, y: Any, row_weight: Any, row_ids: Any, *, adding: bool, allow_empty: bool
    ) -> Self:
        rows, y, weights = self._check_training_set(
            X, y, row_weight, adding=adding, allow_empty=allow_empty
        )
        if adding:
            check_output_count(math.prod(self._targets.stored.shape[1:]), y)
        targets = np.array(y, np.float64, order="C")
        assert_all_finite(targets, input_name="y")
        return self._store_rows(rows, row_ids, adding=adding, targets=targets, weights=weights)

    @property
    def _targets(self) -> RowArray:
        assert self._training_set.targets is not None
        return self._training_set.targets

    @property
    def _y(self) -> np.ndarray:
        # Private in scikit-learn too, but the usual way to get at the targets.
        return self._targets.values

    def _aggregate_votes(self, vote: Vote, neighbors: Neighbors, votes: np.ndarray) -> np.ndarray:
        return AVERAGES[self.average](neighbors, votes, self._targets)

    def _decode_predictions(self, aggregated: np.ndarray) -> np.ndarray:
        outliers = np.isnan(aggregated[:, 0]).nonzero()[0]
        if len(outliers):
            self._report_outliers(outliers)
        return aggregated if self._targets.stored.ndim == 2 else aggregated[:, 0]

    def _report_outliers(self, query_indices: np.ndarray) -> None:
        raise build_no_vote_error(query_indices)

    def _get_targets(self, indices: np.ndarray) -> np.ndarray:
        return self._targets[indices]


class KNeighborsRegressor(CurveMixin, KNeighborsMixin, RegressorBase):
    """Predict the mean or median target of the k nearest rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : str, float or callable, default="uniform"
        The vote rule, as in `KNeighborsClassifier`.
    temperature : float, default=1.0
        Under "softmax", the added distance that divides a vote by e.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.
    share_ties : bool, default=True
        Whether rows tied at the k-th distance share the votes of the ranks they occupy, so that
        row order does not matter. False takes the first k rows.
    average : {"mean", "median"}, default="mean"
        How the targets are combined. Both are weighted by the votes.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        KNeighborsMixin._parameter_constraints
        | RegressorBase._parameter_constraints
        | {"share_ties": ["boolean"]}
    )

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Metric = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        share_ties: bool = True,
        average: str = "mean",
        temperature: float = 1.0,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())


class RadiusNeighborsRegressor(RadiusNeighborsMixin, RegressorBase):
    """Predict the mean or median target of the rows within a radius.

    A query with nobody to vote gets NaN, with a warning.

    Parameters
    ----------
    radius : float, default=1.0
    weights, temperature, average
        As in `KNeighborsRegressor`.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        RadiusNeighborsMixin._parameter_constraints | RegressorBase._parameter_constraints
    )

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Metric = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        average: str = "mean",
        temperature: float = 1.0,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())

    def _report_outliers(self, query_indices: np.ndarray) -> None:
        warn_user("One or more samples have no neighbors within specified radius; predicting NaN.")
