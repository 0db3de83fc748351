"""Classification by the neighbors' votes."""

import copy
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from nearkin.estimators import voting
from nearkin.estimators.base import Constraints, KNeighborsMixin, Metric, RadiusNeighborsMixin
from nearkin.estimators.conformal import LabelSetMixin
from nearkin.estimators.labels import Labels, LabelScoreMixin, check_costs, is_labelled_by_class
from nearkin.estimators.novelty import THRESHOLD_CONSTRAINTS
from nearkin.estimators.sklearn_internals import StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.supervised import (
    CurveMixin,
    SupervisedBase,
    build_no_vote_error,
    check_output_count,
)
from nearkin.estimators.training_set import TrainingSet
from nearkin.estimators.validation import warn_user
from nearkin.estimators.voting import Vote, Weights
from nearkin.search import Neighbors


class ClassifierBase(LabelScoreMixin, LabelSetMixin, SupervisedBase):
    """A classifier over neighbors. Its training set has a `Labels` for each column of y."""

    _parameter_constraints: ClassVar[Constraints] = SupervisedBase._parameter_constraints | {
        "tie_break": [StrOptions(set(voting.TIE_BREAKS))],
        "class_weight": [StrOptions({"balanced"}), dict, list, None],
        "cost_matrix": ["array-like", dict, None],
    }
    tie_break: str
    class_weight: Any
    cost_matrix: Any
    # The `cost_matrix` object that was fitted, and a copy that the caller cannot change.
    _fitted_cost_matrix: tuple[Any, Any] = None, None

    @atomic_update
    def fit(self, X: Any, y: Any, row_weight: Any = None, *, row_ids: Any = None) -> Self:
        """Hold the training rows and their labels.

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
        return self._fit_batch(
            X, y, None, row_weight, row_ids, adding=False, allow_empty=allow_empty
        )

    @atomic_update
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, row_weight: Any = None, *, row_ids: Any = None
    ) -> Self:
        """Add training rows, of new classes too. Answers equal those of one `fit` on all the rows.

        Parameters
        ----------
        X, y, row_weight
            As in `fit`.
        classes : array-like, or a list of them for several outputs, default=None
            Classes that keep a column in `predict_proba` even while they have no rows.
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            Required if, and only if, the rows held have given ids. A row with a known id replaces
            the old one, and takes a position at the end.

        Returns
        -------
        self
        """
        adding = self.__sklearn_is_fitted__()
        return self._fit_batch(X, y, classes, row_weight, row_ids, adding=adding, allow_empty=True)

    def _fit_batch(
        self,
        X: Any,
        y: Any,
        classes: Any,
        row_weight: Any,
        row_ids: Any,
        *,
        adding: bool,
        allow_empty: bool,
    ) -> Self:
        rows, y, weights = self._check_training_set(
            X, y, row_weight, adding=adding, allow_empty=allow_empty
        )
        if y.ndim == 2 and y.shape[1] == 1:
            warn_user(
                "A column-vector y was passed when a 1d array was expected. Please change the "
                "shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
            )
        output_count = 1 if y.ndim == 1 else y.shape[1]
        if adding:
            output_count = len(self._training_set.labels)
            check_output_count(output_count, y)
        elif self.cost_matrix is not None:
            self._fitted_cost_matrix = self.cost_matrix, copy.deepcopy(self.cost_matrix)
        declared = [None] * output_count
        if classes is not None:
            declared = _split_by_output(classes, output_count, "classes")
        labels = list(map(Labels.encode, y.reshape(len(y), output_count).T, declared))
        return self._store_rows(rows, row_ids, adding=adding, labels=labels, weights=weights)

    def _set_training_set(self, training_set: TrainingSet) -> Self:
        if self.class_weight is not None:
            output_count = len(training_set.labels)
            settings = [self.class_weight] * output_count
            if not isinstance(self.class_weight, str):
                settings = _split_by_output(self.class_weight, output_count, "class_weight")
            weighted = [
                labels.with_class_weights(setting, training_set.weights)
                for labels, setting in zip(training_set.labels, settings, strict=True)
            ]
            training_set = training_set._replace(labels=tuple(weighted))
        super()._set_training_set(training_set)
        if len(training_set.index):
            self._check_cost_matrices()
        return self

    def _check_cost_matrices(self) -> list[np.ndarray] | None:
        """Return each output's cost matrix."""
        if self.cost_matrix is None:
            return None
        return [check_costs(costs, classes) for costs, classes in self._list_output_costs()]

    def _list_output_costs(self) -> list[tuple[Any, np.ndarray]]:
        """Return each output's part of `cost_matrix`, as it was fitted, and its classes."""
        source, values = self._fitted_cost_matrix
        if source is not self.cost_matrix:  # set_params has replaced it
            values = self.cost_matrix
        classes = [labels.classes for labels in self._training_set.labels]
        return list(
            zip(_split_by_output(values, len(classes), "cost_matrix"), classes, strict=True)
        )

    def _export_cost_matrix(self) -> Any:
        """Return the costs in use, for a model file. A frame labelled by class becomes a dict."""
        exported = [
            {(a, b): float(costs.loc[a, b]) for a in costs.index for b in costs.columns}
            if is_labelled_by_class(costs, classes)
            else costs
            for costs, classes in self._list_output_costs()
        ]
        return _unwrap_single(exported)

    @property
    def classes_(self) -> Any:
        """The sorted classes: an array, or a list of arrays for several outputs."""
        return _unwrap_single([labels.classes for labels in self._training_set.labels])

    @property
    def outputs_2d_(self) -> bool:
        """Whether y had several columns."""
        return len(self._training_set.labels) > 1

    @property
    def _y(self) -> np.ndarray:
        # Private in scikit-learn too, but the usual way to get at the class codes.
        return _stack_outputs([labels.codes for labels in self._training_set.labels])

    @snapshot_query
    def predict_proba(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> Any:
        """Return each class's share of the vote.

        Parameters
        ----------
        X, row_filter, row_ids
            As in `predict`.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes), or a list for several outputs
            Columns follow `classes_`, with or without a filter.
        """
        search, vote = self._prepare_vote(X, row_filter, row_ids)
        stacked = self._bind_vote(search, vote, self._compute_probabilities)()
        start = 0
        tables = []
        for output, labels in enumerate(self._training_set.labels):
            table = stacked[:, start : start + len(labels.classes)]
            start += len(labels.classes)
            # A row sums to 1 or 0, and einsum finds which far faster than `any` along short rows.
            outliers = (np.einsum("ij->i", table) == 0).nonzero()[0]
            if len(outliers):
                table[outliers] = labels.classes == self._get_outlier_label(outliers, output)
            tables.append(table)
        return _unwrap_single(tables)

    def _compute_probabilities(
        self, vote: Vote, neighbors: Neighbors, votes: np.ndarray
    ) -> np.ndarray:
        tables = []
        for labels in self._training_set.labels:
            weighted = labels.apply_class_weights(neighbors, votes, vote)
            tables.append(
                voting.compute_probabilities(
                    neighbors, weighted, labels.row_codes, len(labels.classes)
                )
            )
        return np.hstack(tables) if len(tables) > 1 else tables[0]

    def _aggregate_votes(self, vote: Vote, neighbors: Neighbors, votes: np.ndarray) -> np.ndarray:
        costs = self._check_cost_matrices()
        columns = []
        for output, labels in enumerate(self._training_set.labels):
            voters = neighbors, labels.apply_class_weights(neighbors, votes, vote), labels.row_codes
            if costs is None:
                codes = voting.select_classes(*voters, len(labels.classes), self.tie_break)
            else:
                codes = voting.select_min_cost_classes(*voters, costs[output], self.tie_break)
            columns.append(codes)
        return _stack_outputs(columns)

    def _decode_predictions(self, aggregated: np.ndarray) -> np.ndarray:
        columns = []
        for output, codes in enumerate(aggregated.T if aggregated.ndim == 2 else [aggregated]):
            classes = self._training_set.labels[output].classes
            outliers = (codes == voting.NO_CLASS).nonzero()[0]
            if len(outliers):
                # NO_CLASS indexes the last entry. Appending also widens the dtype for the label.
                label = self._get_outlier_label(outliers, output)
                classes = np.append(classes, label) if len(classes) else np.array([label])
            columns.append(classes[codes])
        return _stack_outputs(columns)

    def _get_outlier_label(self, query_indices: np.ndarray, output: int) -> Any:
        """Return the label of queries that have no votes."""
        raise build_no_vote_error(query_indices)

    def _apply_class_weights(
        self, vote: Vote, neighbors: Neighbors, votes: np.ndarray
    ) -> np.ndarray:
        if self.class_weight is None:
            return votes
        outputs = self._training_set.labels
        return _stack_outputs([one.apply_class_weights(neighbors, votes, vote) for one in outputs])

    def _get_targets(self, indices: np.ndarray) -> np.ndarray:
        outputs = self._training_set.labels
        return _stack_outputs([labels.classes[labels.row_codes[indices]] for labels in outputs])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _unwrap_single(per_output: list[Any]) -> Any:
    return per_output if len(per_output) > 1 else per_output[0]


def _stack_outputs(per_output: list[np.ndarray]) -> np.ndarray:
    return np.column_stack(per_output) if len(per_output) > 1 else per_output[0]


def _split_by_output(setting: Any, output_count: int, name: str) -> list[Any]:
    if output_count == 1:
        return [setting]
    if isinstance(setting, dict) or len(setting) != output_count:
        raise ValueError(
            f"y has {output_count} outputs, so {name} must be a list with one for each."
        )
    return list(setting)


class KNeighborsClassifier(CurveMixin, KNeighborsMixin, ClassifierBase):
    """Classify by the votes of the k nearest rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : str, float or callable, default="uniform"
        The vote of a neighbour at distance d, when the k-th is at D.

        - "uniform": 1.
        - "distance", "distance_squared" or a number p: 1/d, 1/d² or 1/dᵖ. If there are exact
          matches, they alone vote.
        - "gaussian": exp(-2 (d/D)²).
        - "triangular": 1 - (d/D) k/(k + 1).
        - "softmax": exp(-d / temperature).
        - A function from (n_queries, k) distances to votes of the same shape.
    temperature : float, default=1.0
        Under "softmax", the added distance that divides a vote by e.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.
    share_ties : bool, default=True
        Whether rows tied at the k-th distance share the votes of the ranks they occupy, so that
        row order does not matter. False takes the first k rows.
    tie_break : {"lowest", "nearest"}, default="lowest"
        Who wins a split vote: the first class in sorted order, or the one with the closest voter.
    class_weight : "balanced", dict, or a list of dicts for several outputs, default=None
        A multiplier for each class's votes. "balanced" gives every class the same total.
    cost_matrix : array-like of shape (n_classes, n_classes), or a list of them, default=None
        The cost of predicting the column's class when the row's is true. `predict` then picks the
        least expected cost; `predict_proba` does not change. For folds that may lack a class, give
        {(true, predicted): cost}, or a pandas frame labelled by class.
    novelty_threshold : float from 0 to 1, default=None
        `predict` returns `outlier_label` for a row whose `score_novelty` is above this. With 0.95
        it does so for about 5% of the rows that are like the training rows.
    outlier_label : label, default=None
        Required with `novelty_threshold`. It need not be one of the classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list for several outputs
    outputs_2d_ : bool
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        KNeighborsMixin._parameter_constraints
        | ClassifierBase._parameter_constraints
        | THRESHOLD_CONSTRAINTS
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
        tie_break: str = "lowest",
        class_weight: Any = None,
        cost_matrix: Any = None,
        temperature: float = 1.0,
        novelty_threshold: float | None = None,
        outlier_label: Any = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())


class RadiusNeighborsClassifier(RadiusNeighborsMixin, ClassifierBase):
    """Classify by the votes of the rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
    weights, temperature, tie_break, class_weight, cost_matrix
        As in `KNeighborsClassifier`, with the farthest row found as the k-th.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.
    outlier_label : label, list of labels or "most_frequent", default=None
        The answer for a query with nobody to vote. None raises ValueError.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list for several outputs
    outputs_2d_ : bool
    outlier_label_ : list with a label for each output, or None
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        RadiusNeighborsMixin._parameter_constraints
        | ClassifierBase._parameter_constraints
        | {"outlier_label": [Real, str, "array-like", None]}
    )
    outlier_label: Any
    outlier_label_: list[Any] | None

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Metric = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        tie_break: str = "lowest",
        class_weight: Any = None,
        cost_matrix: Any = None,
        temperature: float = 1.0,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())

    def _set_training_set(self, training_set: TrainingSet) -> Self:
        self.outlier_label_ = _resolve_outlier_labels(self.outlier_label, training_set.labels)
        return super()._set_training_set(training_set)

    def _get_outlier_label(self, query_indices: np.ndarray, output: int) -> Any:
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {query_indices!r}. Use a larger radius, give "
                "an outlier_label, or leave these queries out."
            )
        label = self.outlier_label_[output]
        if label not in self._training_set.labels[output].classes.tolist():
            warn_user(
                f"Outlier label {label} is not in training classes, so outliers have probability "
                "0 for every class."
            )
        return label


def _resolve_outlier_labels(setting: Any, outputs: tuple[Labels, ...]) -> list[Any] | None:
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "most_frequent":
        if not outputs[0].counts.any():
            return None
        return [labels.classes[labels.counts.argmax()] for labels in outputs]
    outlier_labels = [setting] * len(outputs) if np.isscalar(setting) else list(setting)
    if len(outlier_labels) != len(outputs):
        raise ValueError(
            f"outlier_label has {len(outlier_labels)} labels for {len(outputs)} outputs."
        )
    for label, (classes, *_) in zip(outlier_labels, outputs, strict=True):
        if not np.isscalar(label):
            raise TypeError(f"Each outlier_label must be a scalar, not {label!r}.")
        kind = classes.dtype.kind
        if len(classes) and kind != "O" and isinstance(label, str) != (kind == "U"):
            raise TypeError(
                f"The dtype of outlier_label {label!r} is inconsistent with classes {classes} in y."
            )
    return outlier_labels
