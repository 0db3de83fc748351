"""The estimators that take a raw table and tune themselves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators import KNeighborsClassifier, KNeighborsRegressor
from nearkin.estimators.base import Constraints
from nearkin.estimators.conformal import IntervalMixin, LabelSetMixin
from nearkin.estimators.labels import LabelScoreMixin
from nearkin.estimators.novelty import (
    THRESHOLD_CONSTRAINTS,
    measure_mean_distances,
    sample_reference_rows,
)
from nearkin.estimators.row_array import RowArray
from nearkin.estimators.sklearn_internals import (
    StrOptions,
)
from nearkin.estimators.snapshots import atomic_update, snapshot_query, take_snapshot
from nearkin.estimators.validation import (
    has_no_rows,
)
from nearkin.estimators.voting import TIE_BREAKS, TIE_TOLERANCE
from nearkin.learn.objective import Objective, create_class_objective, create_regression_objective
from nearkin.learn.tabular.base import AutoKNN, VoterQuery
from nearkin.learn.tabular.kriging import KRIGING, KrigingRegressor
from nearkin.search import get_metric_traits


class AutoKNNClassifier(LabelScoreMixin, LabelSetMixin, AutoKNN):
    """Classify the rows of a raw table by a kNN that tunes itself.

    Every setting left at "auto" is chosen by validation on the training rows; the rest stay fixed.

    Parameters
    ----------
    n_neighbors : int, list of int or "auto", default="auto"
        A list gives the values of k to choose from.
    metric : str, callable or "auto", default="auto"
    scale : {"auto", "standard", "minmax", "rank", "blend", "none"}, default="auto"
        The scaling of numeric columns. "blend" is midway between "standard" and "rank".
    weights : str, float, callable or "auto", default="auto"
        The vote rule, as in `KNeighborsClassifier`.
    feature_weights : {"auto", "gradient", "influence"} or None, default="auto"
        A method of `FeatureWeighter`, or None to learn nothing but the settings above. "auto"
        tries gradient weights together with additive scores as extra coordinates.
    temperature : float or "auto", default="auto"
        That of `weights="softmax"`, which is also the vote in an embedding.
    embedding : bool, default=True
        Whether to try a learned embedding as a second space, where the table's shape suits one.
        It needs `feature_weights="auto"`, and a `metric` of "auto" or "euclidean".
    scoring : str or callable, default=None
        The scikit-learn scorer to choose by. None is the Brier score, which is steadier than
        accuracy.
    class_weight : "balanced", dict or None, default=None
        How much each class counts, in learning, validation and the vote.
    tie_break : {"nearest", "lowest"}, default="nearest"
    reducers : sequence of estimators, default=()
        Applied in turn to the scaled and weighted rows. See `reduced`.
    novelty_threshold, outlier_label
        As in `KNeighborsClassifier`.
    drop_identifiers : bool, default=True
        Whether to set aside, with a notice, columns of row numbers, names and other identifiers.
    random_state : int, RandomState or None, default=0
    n_jobs : int, default=None
        Threads to use; None means every core. It never changes the model.
    copy : bool, default=True
        False lets the model borrow `X` where it searches it unchanged, as in `NearestNeighbors`.
    device : str, default="cpu"
        "cuda" or "cuda:N" predicts on that GPU. `metric="auto"` then means "euclidean".
    target_recall : float, default=None
        As in `NearestNeighbors`. Tuning stays exact. From 10,000 rows up, `metric="auto"` then
        means "euclidean".
    verbose : bool or "auto", default="auto"
        Whether `fit` prints its steps. "auto" does in a terminal or notebook, after five seconds.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_neighbors_, metric_, scale_, weights_, feature_weights_
        The settings in use. Where two spaces vote, those of the one that validated better.
    embedding_ : {"network", "linear"} or None
        The type of the learned embedding that votes, if any.
    embedding_share_ : float
        Its share of the vote.
    choices_ : dict
        The same, with the number of additive scores in use.
    best_params_ : dict
        The choices as constructor parameters, to fit again without searching for them.
    curve_ : Curve or None
        The validation score of each k and vote, on rows that the weights were not learned from.
        None if every setting was fixed.
    columns_ : list of str
        The columns in use. Those of an array are called x0, x1 and so on.
    set_aside_ : dict
        The reason, by name, why each identifier or empty column was left out.
    feature_ranking_ : list of (str, float)
        Each column in use with its share of the learned distance between rows, largest first. The
        shares are equal only if no weights were tried.
    feature_importances_ : ndarray of shape (n_features,)
        The same shares, in the order of the input columns.
    estimator_ : estimator
        The plain model that searches the output of `transform`.
    n_rows_kept_ : int
    row_ids_ : ndarray of shape (n_samples,)
        The id of each training row.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[Constraints] = AutoKNN._parameter_constraints | {
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "tie_break": [StrOptions(set(TIE_BREAKS))],
        "reducers": [list, tuple],
        **THRESHOLD_CONSTRAINTS,
    }
    _pending_classes: Any = None  # declared by an empty batch, before there was a space to learn

    def __init__(
        self,
        n_neighbors: int | str | Sequence[int] = "auto",
        *,
        metric: Any = "auto",
        scale: str = "auto",
        weights: Any = "auto",
        feature_weights: str | None = "auto",
        temperature: float | str = "auto",
        embedding: bool = True,
        scoring: Any = None,
        class_weight: Any = None,
        tie_break: str = "nearest",
        reducers: Sequence[Any] = (),
        novelty_threshold: float | None = None,
        outlier_label: Any = None,
        drop_identifiers: bool = True,
        random_state: Any = 0,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
        verbose: bool | str = "auto",
    ) -> None:
        super().__init__(
            n_neighbors,
            metric=metric,
            scale=scale,
            weights=weights,
            feature_weights=feature_weights,
            temperature=temperature,
            embedding=embedding,
            scoring=scoring,
            drop_identifiers=drop_identifiers,
            random_state=random_state,
            n_jobs=n_jobs,
            copy=copy,
            device=device,
            target_recall=target_recall,
            verbose=verbose,
        )
        self.class_weight = class_weight
        self.tie_break = tie_break
        self.reducers = reducers
        self.novelty_threshold = novelty_threshold
        self.outlier_label = outlier_label

    def _create_objective(self, y: np.ndarray, row_weight: np.ndarray | None) -> Objective:
        return create_class_objective(y, self.class_weight, row_weight)._replace(
            scoring=self.scoring, tie_break=self.tie_break
        )

    def _create_estimator(self, **settings: Any) -> KNeighborsClassifier:
        return KNeighborsClassifier(
            class_weight=self.class_weight, tie_break=self.tie_break, **settings
        )

    @atomic_update
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, *, row_weight: Any = None, row_ids: Any = None
    ) -> Self:
        """Add training rows, of new classes too. The first call is `fit`.

        Later calls keep the learned space and the choices, and discard a calibration.

        Parameters
        ----------
        X, y, row_weight
            As in `fit`.
        classes, row_ids
            As in `KNeighborsClassifier.partial_fit`.

        Returns
        -------
        self
        """
        if classes is None:
            classes = self._pending_classes
        if has_no_rows(X) and not self.__sklearn_is_fitted__():
            self._pending_classes = classes
            return self
        self.__dict__.pop("_pending_classes", None)
        options = {} if classes is None else {"classes": classes}
        return self._add_batch(X, y, row_weight, row_ids, **options)

    @snapshot_query
    def reduced(self, reducers: Sequence[Any]) -> Self:
        """Return a copy of this fitted model that holds fewer rows, without tuning again.

        Where two spaces vote, the copy keeps only that of `transform`.

        Parameters
        ----------
        reducers : sequence of unfitted estimators
            Any of `EditedNearestNeighbours`, `TomekLinks` and `CondensedNearestNeighbour`, and
            last perhaps a `PrototypeClassifier`. Each takes this model's metric, class weights,
            tie break and seed, where it has such a setting.

        Returns
        -------
        model : AutoKNNClassifier
        """
        check_is_fitted(self)
        model = take_snapshot(self, reducers=[*self.reducers, *reducers], _calibration=None)
        model._apply_reducers(reducers)
        return model

    def _apply_reducers(self, reducers: Sequence[Any]) -> None:
        for reducer in map(self._configure_reducer, reducers):
            self._check_has_training_rows("A reducer")
            full, weights, self._second_voter = self.estimator_, self._get_weights(), None
            rows, y = full._fit_X, full.classes_[full._y]
            declared = full._training_set.labels[0].declared_classes
            if not hasattr(reducer, "fit_resample"):
                self.estimator_ = reducer.fit(rows, y, weights)
                # A declared class with no rows keeps its column of probabilities.
                codes = np.searchsorted(full.classes_, reducer.classes_)[reducer._prototypes.codes]
                reducer._prototypes = replace(reducer._prototypes, codes=codes)
                reducer.classes_ = full.classes_
                self._kept_indices = self._row_ids = self._input_rows = None
                self.n_neighbors_, self.weights_ = reducer._prototypes.vote.k, "softmax"
                sample = rows[sample_reference_rows(len(y))]
                self._prototype_distances = np.sort(
                    measure_mean_distances(reducer._prototypes.index, sample, 1)
                )
                continue
            reducer.fit_resample(rows, y)
            kept = np.sort(reducer.sample_indices_)
            self.n_neighbors_ = min(self.n_neighbors_, len(kept))
            estimator = clone(full).set_params(n_neighbors=self.n_neighbors_)
            self.estimator_ = estimator.partial_fit(
                rows[kept], y[kept], declared, None if weights is None else weights[kept]
            )
            self._kept_indices = kept if self._kept_indices is None else self._kept_indices[kept]
            if self._input_rows is not None:
                values = RowArray(self._input_rows.values[kept])
                self._input_rows = self._input_rows._replace(values=values)

    def _configure_reducer(self, reducer: Any) -> Any:
        shared = {
            name: getattr(self, name)
            for name in ("class_weight", "tie_break", "random_state", "n_jobs")
        }
        traits = get_metric_traits(self.metric_)
        if hasattr(reducer, "fit_resample"):
            shared["metric"] = self.metric_
        elif traits.is_spherical or traits.norm_order == 2:  # a mean suits no other distance
            shared["metric"] = "cosine" if traits.is_spherical else "euclidean"
        params = reducer.get_params()
        return clone(reducer).set_params(**{name: shared[name] for name in shared.keys() & params})

    @snapshot_query
    def predict_proba(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Return each class's share of the vote, of shape (n_queries, n_classes).

        The arguments are those of `predict`.
        """
        return self._mix_votes(self._prepare_queries(X, row_filter, row_ids), "predict_proba")

    def _predict_with_two_voters(self, queries: list[VoterQuery]) -> np.ndarray:
        probabilities = self._mix_votes(queries, "predict_proba")
        is_top = probabilities >= probabilities.max(axis=1, keepdims=True) * (1 - TIE_TOLERANCE)
        codes = is_top.argmax(axis=1)
        if self.tie_break == "nearest" and len(tied := np.flatnonzero(is_top.sum(axis=1) > 1)):
            # The first tied class among the voters of the better space, and then of the other.
            for query in reversed(queries):
                is_subset = query.points is not None
                subset = query._replace(points=query.points[tied]) if is_subset else query
                explanations = subset.run("explain")
                for position, row in enumerate(tied):
                    labels = explanations[position if is_subset else row].labels
                    voters = np.searchsorted(self.classes_, labels)
                    codes[row] = next(iter(voters[is_top[row, voters]]), codes[row])
        return self.classes_[codes]

    @property
    def classes_(self) -> np.ndarray:
        return self.estimator_.classes_

    @property
    def metric_(self) -> Any:
        return self.estimator_.metric  # prototypes may not be able to use the tuned one

    @property
    def n_rows_kept_(self) -> int:
        if self._has_training_rows():
            return self.estimator_.n_samples_fit_
        return self.estimator_.prototypes_.shape[0]


class AutoKNNRegressor(RegressorMixin, IntervalMixin, AutoKNN):
    """Predict a number for the rows of a raw table by a kNN that tunes itself.

    Parameters
    ----------
    n_neighbors, metric, scale, feature_weights, temperature, embedding, drop_identifiers
        As in `AutoKNNClassifier`.
    weights : str, float, callable or "auto", default="auto"
        A vote rule of `KNeighborsRegressor`, or "kriging": weights that follow the local slope.
    random_state, n_jobs, copy, device, target_recall, verbose
        As in `AutoKNNClassifier`.
    scoring : str or callable, default=None
        The scikit-learn scorer to choose by. None is the squared error.

    Attributes
    ----------
    n_neighbors_, metric_, scale_, weights_, feature_weights_, choices_, curve_, estimator_
        As in `AutoKNNClassifier`.
    columns_, set_aside_, feature_ranking_, feature_importances_, n_features_in_, feature_names_in_
        As in `AutoKNNClassifier`.
    embedding_, embedding_share_, best_params_, row_ids_
        As in `AutoKNNClassifier`.
    """

    _parameter_constraints: ClassVar[Constraints] = AutoKNN._parameter_constraints | {
        "weights": [StrOptions({KRIGING}), *AutoKNN._parameter_constraints["weights"]]
    }

    def _create_objective(self, y: np.ndarray, row_weight: np.ndarray | None) -> Objective:
        return create_regression_objective(y, row_weight)._replace(scoring=self.scoring)

    def _create_estimator(self, **settings: Any) -> KNeighborsRegressor:
        if settings["weights"] != KRIGING:
            return KNeighborsRegressor(**settings)
        del settings["weights"]
        return KrigingRegressor(**settings)

    def _predict_with_two_voters(self, queries: list[VoterQuery]) -> np.ndarray:
        return self._mix_votes(queries, "predict")

    @atomic_update
    def partial_fit(self, X: Any, y: Any, *, row_weight: Any = None, row_ids: Any = None) -> Self:
        """Add training rows. The first call is `fit`.

        Later calls keep the learned space and the choices, and discard a calibration.

        Parameters
        ----------
        X, y, row_weight
            As in `fit`.
        row_ids
            As in `KNeighborsRegressor.partial_fit`.

        Returns
        -------
        self
        """
        if has_no_rows(X) and not self.__sklearn_is_fitted__():
            return self
        return self._add_batch(X, y, row_weight, row_ids)
