"""The estimator over learned centres."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin.estimators import voting
from nearkin.estimators.base import Constraints
from nearkin.estimators.explanation import Explanation, explain_votes
from nearkin.estimators.labels import LabelScoreMixin, compute_class_weights, encode_labels
from nearkin.estimators.sklearn_internals import AutoRequestMixin, Interval, RealNotInt, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.validation import (
    check_parameters,
    check_row_weight,
    check_table,
    check_targets,
)
from nearkin.learn.optimization import draw_seed
from nearkin.learn.prototypes.sizing import find_min_prototype_count, learn_prototypes
from nearkin.learn.prototypes.training import Prototypes, TrainingData, standardize_rows
from nearkin.search import Neighbors


class PrototypeClassifier(AutoRequestMixin, LabelScoreMixin, BaseEstimator):
    """Classify by distance to a few learned centres per class.

    Each class is clustered, and gradient steps then move the centres to where they classify best.
    A query's 10 nearest centres vote, each with its weight times exp(-d² / `temperature_`).

    Parameters
    ----------
    n_prototypes : int, float or "auto", default="auto"
        A count, or a fraction of the rows. "auto" finds about the smallest count that is as
        accurate as full kNN on held-out rows, which takes several fits. Harder classes get more
        centres. Each class gets at least one, and at most one for each of its distinct rows.
    refine : bool, default=True
        Whether to take the gradient steps. False leaves the k-means centres.
    metric : {"euclidean", "cosine"}, default="euclidean"
        Under "cosine" the centres have unit length, and d² is twice the cosine distance.
    class_weight : "balanced" or dict, default=None
        A multiplier for the weight of each class's rows. "balanced" gives classes equal totals.
    tie_break : {"nearest", "lowest"}, default="nearest"
        As in `KNeighborsClassifier`.
    random_state : int, RandomState or None, default=0
    n_jobs : int, default=None
        As in `NearestNeighbors`. It does not change the model.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    prototypes_ : ndarray of shape (n_prototypes, n_features)
        The centres, sorted by class. They are dense even if the rows were sparse.
    prototype_labels_ : ndarray of shape (n_prototypes,)
    prototype_weights_ : ndarray of shape (n_prototypes,)
        The share of the training weight that was clustered into each centre.
    temperature_ : float
    n_features_in_, feature_names_in_
        As in `NearestNeighbors`.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "n_prototypes": [
            StrOptions({"auto"}),
            Interval(Integral, 1, None, closed="left"),
            Interval(RealNotInt, 0, 1, closed="right"),
        ],
        "refine": ["boolean"],
        "metric": [StrOptions({"euclidean", "cosine"})],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "tie_break": [StrOptions(set(voting.TIE_BREAKS))],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
    }
    _prototypes: Prototypes

    def __init__(
        self,
        n_prototypes: int | float | str = "auto",
        refine: bool = True,
        *,
        metric: str = "euclidean",
        class_weight: Any = None,
        tie_break: str = "nearest",
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_prototypes, self.refine, self.metric = n_prototypes, refine, metric
        self.class_weight, self.tie_break = class_weight, tie_break
        self.random_state, self.n_jobs = random_state, n_jobs

    @atomic_update
    def fit(self, X: Any, y: Any, row_weight: Any = None) -> Self:
        """Learn the prototypes. The training rows are not kept.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        row_weight : array-like of shape (n_samples,), default=None
            How much each row counts. A row of weight 0 is ignored, so a class with no other rows
            gets no centre.

        Returns
        -------
        self
        """
        check_parameters(self)
        rows = check_table(self, X, reset=True)
        assert_all_finite(rows, input_name="X")
        y = column_or_1d(check_targets(self, y, rows.shape[0]), warn=True)
        self.classes_, codes = encode_labels(y)
        weights = self._compute_row_weights(codes, check_row_weight(row_weight, len(codes)))
        if not weights.all():
            weighted_rows = weights.nonzero()[0]
            rows, codes, weights = rows[weighted_rows], codes[weighted_rows], weights[weighted_rows]
        self._prototypes = self._learn_prototypes(rows, codes, weights)
        return self

    def _learn_prototypes(self, rows: Any, codes: np.ndarray, weights: np.ndarray) -> Prototypes:
        standard, standardization = standardize_rows(rows, self.metric)
        present, codes = encode_labels(codes)
        data = TrainingData(standard, codes, weights, self.metric, self.n_jobs)
        seed = draw_seed(self.random_state)
        prototypes = learn_prototypes(data, self._choose_count(data, seed), self.refine, seed)
        points = (
            prototypes.index.rows.astype(np.float64) * standardization.scale
            + standardization.origin
        )
        return Prototypes(
            data.build_index(points.astype(np.result_type(rows.dtype, np.float32))),
            present[prototypes.codes],
            prototypes.weights / prototypes.weights.sum(),
            float(prototypes.temperature * standardization.scale**2),
        )

    def _compute_row_weights(self, codes: np.ndarray, row_weight: np.ndarray | None) -> np.ndarray:
        weights = np.ones(len(codes)) if row_weight is None else row_weight
        if self.class_weight is not None:
            totals = np.bincount(codes, weights)
            weights = (
                weights * compute_class_weights(self.class_weight, self.classes_, totals)[codes]
            )
        if not weights.any():
            raise ValueError("Every row has zero weight, so there is nothing to learn from.")
        return weights / weights.max()

    def _choose_count(self, data: TrainingData, seed: int) -> int:
        requested = self.n_prototypes
        if isinstance(requested, str):
            return find_min_prototype_count(data, self.refine, seed)
        count = requested if isinstance(requested, Integral) else round(requested * len(data.codes))
        return min(max(int(count), int(data.codes.max()) + 1), len(data.codes))

    @property
    def prototypes_(self) -> np.ndarray:
        """The centres, of shape (n_prototypes, n_features), sorted by class."""
        return self._prototypes.index.rows

    @property
    def prototype_labels_(self) -> np.ndarray:
        """The class of each centre, of shape (n_prototypes,)."""
        return self.classes_[self._prototypes.codes]

    @property
    def prototype_weights_(self) -> np.ndarray:
        """The multiplier of each centre's vote, of shape (n_prototypes,). They sum to 1."""
        return self._prototypes.weights

    @property
    def temperature_(self) -> float:
        """The growth in squared distance over which a centre's vote falls by a factor of e."""
        return self._prototypes.temperature

    @snapshot_query
    def predict(self, X: Any) -> np.ndarray:
        """Predict each query's class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)

        Returns
        -------
        y : ndarray of shape (n_queries,)
        """
        queries = self._check_queries(X)
        return self.classes_[self._prototypes.predict(queries, self.tie_break)]

    @snapshot_query
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's share of the vote.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            Columns follow `classes_`.
        """
        queries, prototypes = self._check_queries(X), self._prototypes

        def compute_batch_probabilities(neighbors: Neighbors) -> np.ndarray:
            return voting.compute_probabilities(
                neighbors, prototypes.compute_votes(neighbors), prototypes.codes, len(self.classes_)
            )

        return prototypes.index.search(
            queries, prototypes.vote.request, reduce=compute_batch_probabilities
        )

    @snapshot_query
    def explain(self, X: Any) -> list[Explanation]:
        """Show the centres behind each prediction.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)

        Returns
        -------
        explanations : list of Explanation, one per query
            Their `indices` are row indices in `prototypes_`.
        """
        queries, prototypes = self._check_queries(X), self._prototypes
        neighbors = prototypes.index.search(queries, prototypes.vote.request)
        return explain_votes(
            prototypes.index,
            queries,
            neighbors,
            prototypes.compute_votes(neighbors),
            labels=self.prototype_labels_[neighbors.indices],
            predictions=self.classes_[prototypes.select_classes(neighbors, self.tie_break)],
            feature_names=getattr(self, "feature_names_in_", None),
        )

    def _check_queries(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if (index := self._prototypes.index).n_jobs != self.n_jobs:  # set_params has changed it
            self._prototypes = replace(self._prototypes, index=index.with_resources(self.n_jobs))
        return check_table(self, X, reset=False)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_prototypes")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
