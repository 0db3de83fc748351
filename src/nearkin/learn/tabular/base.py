"""What the self-tuning estimators share: fitting, updates and queries in a learned space."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from nearkin.columns import SCALES, Table, as_table
from nearkin.estimators.base import RECALL_CONSTRAINTS, Constraints
from nearkin.estimators.conformal import ConformalMixin, TargetSearch
from nearkin.estimators.explanation import Explanation
from nearkin.estimators.novelty import (
    NoveltyQuery,
)
from nearkin.estimators.sklearn_internals import (
    AutoRequestMixin,
    Interval,
    StrOptions,
    check_input_features,
)
from nearkin.estimators.snapshots import atomic_update, snapshot_query, take_snapshot
from nearkin.estimators.training_set import RowIds
from nearkin.estimators.validation import (
    check_parameters,
    check_row_weight,
    check_targets,
    has_no_rows,
)
from nearkin.estimators.voting import RULES
from nearkin.learn.objective import Objective
from nearkin.learn.splitting import encode_groups, encode_timestamps
from nearkin.learn.tabular.input_rows import InputRows
from nearkin.learn.tabular.mixture import SecondVoter, merge_explanations
from nearkin.learn.tabular.novelty import ColumnRanges, get_standardized_index
from nearkin.learn.tabular.progress import Progress
from nearkin.learn.tabular.selection import Settings, Voter, select_model
from nearkin.learn.tabular.spaces import Space
from nearkin.learn.tabular.weighting import METHODS
from nearkin.learn.tuning import Curve
from nearkin.search import Index, allow_rows, get_metric_traits
from nearkin.search.approximate import MIN_ROW_COUNT
from nearkin.search.metrics.registry import NORM_ORDERS


class VoterQuery(NamedTuple):
    """The queries for one voter: as read, and as `points` in its space. None is leave-one-out."""

    estimator: Any
    space: Space
    table: Table | None
    points: Any
    options: dict[str, Any]

    def run(self, method: str, *args: Any) -> Any:
        return getattr(self.estimator, method)(self.points, *args, **self.options)


class AutoKNN(AutoRequestMixin, TransformerMixin, ConformalMixin):
    """A fitted `_space`, and the plain kNN `estimator_` that searches it.

    A `_second_voter` holds the same rows in another space, and casts part of each vote.

    Row indices and ids refer to all training rows. Once editing has dropped some, `_kept_indices`
    gives the training row behind each row of `estimator_`.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "n_neighbors": [
            StrOptions({"auto"}),
            Interval(Integral, 1, None, closed="left"),
            "array-like",
        ],
        "metric": [str, callable],
        "scale": [StrOptions({"auto", *SCALES})],
        "weights": [StrOptions({"auto", *RULES}), Interval(Real, 0, None, closed="left"), callable],
        "feature_weights": [StrOptions({"auto", *METHODS}), None],
        "temperature": [StrOptions({"auto"}), Interval(Real, 0, None, closed="neither")],
        "embedding": ["boolean"],
        "verbose": [StrOptions({"auto"}), "boolean"],
        "scoring": [str, callable, None],
        "drop_identifiers": ["boolean"],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        "copy": ["boolean"],
        "device": [str],
        **RECALL_CONSTRAINTS,
    }
    estimator_: Any
    curve_: Curve | None
    _second_voter: SecondVoter | None
    _column_ranges: ColumnRanges | None = None  # also None in a model of format 1
    _prototype_distances: np.ndarray | None = None  # see `NoveltyQuery`
    _kept_indices: np.ndarray | None
    _row_ids: RowIds | None  # None with prototypes, or for an edited model of format 1
    _input_rows: InputRows | None  # parallel to the rows of `estimator_`; see `training_rows`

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
        drop_identifiers: bool = True,
        random_state: Any = 0,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.scale = scale
        self.weights = weights
        self.feature_weights = feature_weights
        self.temperature = temperature
        self.embedding = embedding
        self.scoring = scoring
        self.drop_identifiers = drop_identifiers
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.copy = copy
        self.device = device
        self.target_recall = target_recall
        self.verbose = verbose

    def _create_objective(self, y: np.ndarray, row_weight: np.ndarray | None) -> Objective:
        raise NotImplementedError

    def _create_estimator(self, **settings: Any) -> Any:
        raise NotImplementedError

    @atomic_update
    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        timestamps: Any = None,
        *,
        row_weight: Any = None,
        row_ids: Any = None,
    ) -> Self:
        """Choose whatever was left to "auto", and hold every row.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            Numeric, categorical, boolean and date columns, which may have missing values.
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), default=None
            In validation, a row is never predicted from rows of its own group.
        timestamps : array-like of shape (n_samples,) or False, default=None
            Dates or numbers. Validation then predicts later rows from earlier ones. None does so,
            with a notice, if the targets are serially correlated along a date column of `X` and no
            `groups` are given. False never does.
        row_weight : array-like of shape (n_samples,), default=None
            How much each row counts, in learning, validation and the vote. A row of weight 0 is
            held, but is never a neighbour.
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            A distinct, stable id for each row. None numbers the rows in order of arrival.

        Returns
        -------
        self
        """
        check_parameters(self)
        if get_metric_traits(self.metric).is_precomputed:
            raise ValueError("A precomputed matrix has no columns to tune. Use a plain estimator.")
        table = as_table(X)
        y = self._check_targets(y, table.shape[0])
        self._row_ids = RowIds.create(row_ids, len(y))
        settings = Settings(*(getattr(self, name) for name in Settings._fields))
        is_approximate = (self.target_recall or 1) < 1 and len(y) >= MIN_ROW_COUNT
        if self.metric == "auto" and (is_approximate or self.device != "cpu"):
            settings = settings._replace(metric="euclidean")
        if self.device != "cpu":
            # An unusable device raises its error now, not after tuning.
            Index(np.zeros((1, 1)), settings.metric).with_resources(self.n_jobs, self.device)
        row_weight, progress = check_row_weight(row_weight, len(y)), Progress(self.verbose)
        if row_weight is not None and not row_weight.any():
            raise ValueError("row_weight is 0 for every row. Give some of them weight.")
        tuned_table, tuned_y, tuned_weight = table, y, row_weight
        if row_weight is not None and not row_weight.all():
            voting = np.flatnonzero(row_weight)
            tuned_table, tuned_y, tuned_weight = table.take(voting), y[voting], row_weight[voting]
            if (codes := encode_groups(groups, len(y))) is not None:
                groups = codes[voting]
            if (steps := encode_timestamps(timestamps, len(y))) is not None:
                timestamps = steps[voting]
        objective = self._create_objective(tuned_y, tuned_weight)
        (first, *others), self.feature_importances_, full_encoder = select_model(
            settings, tuned_table, tuned_y, objective, progress, groups, timestamps
        )
        self._space, self.feature_weights_, self.curve_ = first.space, first.method, first.curve
        self.n_neighbors_, self.weights_ = first.k, first.weights
        progress.report_step("Storing the rows")
        self._column_ranges = ColumnRanges.fit(full_encoder, tuned_table)
        table = self._space.encoder.read(table)
        rows = self._space.transform_table(table, self.n_jobs)
        self.estimator_, self._second_voter = self._fit_voter(first, rows, y, row_weight), None
        for voter in others:
            second_rows = voter.space.transform_table(table, self.n_jobs)
            estimator = self._fit_voter(voter, second_rows, y, row_weight)
            self._second_voter = SecondVoter(voter.space, estimator, voter.fraction)
        is_borrowed = not self.copy and not others and rows is table.values
        is_decodable = self._space.encoder.sparse_ or is_borrowed
        self._input_rows = None if is_decodable else InputRows.create(table)
        self._kept_indices = self._calibration = self._prototype_distances = None
        self._apply_reducers(getattr(self, "reducers", ()))
        return self

    def _fit_voter(self, voter: Voter, rows: Any, y: np.ndarray, row_weight: Any) -> Any:
        return self._create_estimator(
            n_neighbors=voter.k,
            weights=voter.weights,
            metric=voter.space.metric,
            n_jobs=self.n_jobs,
            copy=self.copy,
            device=self.device,
            target_recall=self.target_recall,
            **voter.options,
        ).fit(rows, y, row_weight)

    def _update_estimators(self, update: Callable[[Any, Space], Any]) -> None:
        """Replace each voter's estimator by update(a snapshot of it, its space)."""
        self.estimator_ = update(take_snapshot(self.estimator_), self._space)
        if (second := self._second_voter) is not None:
            estimator = update(take_snapshot(second.estimator), second.space)
            self._second_voter = second._replace(estimator=estimator)

    def _get_tuned_vote(self) -> tuple[Any, Any]:
        """Return k and the vote rule as tuning left them, before any reducer."""
        if self.curve_ is None:
            return int(np.ravel(self.n_neighbors)[0]), self.weights
        return self.curve_.k, self.curve_.vote

    def _apply_reducers(self, reducers: Sequence[Any]) -> None:
        """Only the classifier has reducers."""

    def _add_batch(self, X: Any, y: Any, row_weight: Any, row_ids: Any, **options: Any) -> Self:
        """Do the work of `partial_fit`. `options` go to that of each voter's estimator."""
        is_fitted = self.__sklearn_is_fitted__()
        if not is_fitted:
            self.fit(X, y, row_weight=row_weight, row_ids=row_ids)
            if not options:
                return self
        held_ids = self._get_row_ids("partial_fit")
        if not is_fitted or has_no_rows(X):
            y = y if is_fitted else []
            if options:  # new classes change the class codes
                self._calibration = None
            self._update_estimators(lambda estimator, _: estimator.partial_fit([], y, **options))
            return self
        table = self._space.encoder.read(X)
        y = self._check_targets(y, table.shape[0])
        self._row_ids, replaced = held_ids.append(row_ids, len(y))
        if self._column_ranges is not None:
            self._column_ranges = self._column_ranges.extend(X)
        self._update_estimators(
            lambda estimator, space: estimator.partial_fit(
                space.transform_table(table, self.n_jobs), y, row_weight=row_weight, **options
            )
        )
        if self._input_rows is not None:
            self._input_rows = self._input_rows.append(table)
        if self._kept_indices is not None:
            self._kept_indices = np.append(self._kept_indices, len(held_ids) + np.arange(len(y)))
        return self._remove_rows(replaced)

    @atomic_update
    def remove(self, indices: Any = None, *, row_ids: Any = None) -> Self:
        """Remove training rows. The learned space and the choices stay; a calibration does not.

        Parameters
        ----------
        indices, row_ids
            As in `KNeighborsClassifier.remove`.

        Returns
        -------
        self
        """
        indices = self._get_row_ids("remove").select(indices, row_ids)
        return self._remove_rows(indices) if len(indices) else self

    def _remove_rows(self, indices: np.ndarray) -> Self:
        """Finish any update, by removing the training rows at these sorted indices, if any."""
        if len(indices):
            self._row_ids = self._get_row_ids("remove").remove(indices)
            if self._kept_indices is not None:
                is_removed = np.isin(self._kept_indices, indices)
                remaining = self._kept_indices[~is_removed]
                self._kept_indices = remaining - np.searchsorted(indices, remaining)
                indices = np.flatnonzero(is_removed)
            self._update_estimators(lambda estimator, _: estimator.remove(indices))
            if self._input_rows is not None:
                self._input_rows = self._input_rows.remove(indices)
        self._calibration = None  # its coverage was that of the old rows
        return self

    @snapshot_query
    def transform(self, X: Any) -> Any:
        """Return `X` in the space that is searched, of shape (n_samples, n_coordinates)."""
        check_is_fitted(self)
        return self._space.transform(X, self.n_jobs)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`: "coordinate0", "coordinate1" and so on."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        count = self.estimator_.n_features_in_
        return np.array([f"coordinate{index}" for index in range(count)], object)

    @snapshot_query
    def predict(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Predict each row's target.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_queries, n_features), or None
            A frame needs only `columns_`, in any order. None predicts each training row from the
            others, which overrates anything learned from the labels. A reduced model refuses it.
        row_filter, row_ids
            As in `KNeighborsClassifier.predict`. The space stays that of all the rows.

        Returns
        -------
        y : ndarray of shape (n_queries,)
        """
        queries = self._prepare_queries(X, row_filter, row_ids)
        if self._second_voter is None:
            return self._label_novel_rows(X, queries[0].run("predict"))
        return self._label_novel_rows(X, self._predict_with_two_voters(queries))

    def _predict_with_two_voters(self, queries: list[VoterQuery]) -> np.ndarray:
        raise NotImplementedError

    def _mix_votes(self, queries: list[VoterQuery], method: str) -> np.ndarray:
        results = [query.run(method) for query in queries]
        return results[0] if self._second_voter is None else self._second_voter.mix(*results)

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
        """Find each query's nearest training rows, in the space of `transform`.

        Parameters
        ----------
        X, row_filter, row_ids
            As in `predict`.
        n_neighbors : int, default=None
            How many to find. None uses `n_neighbors_`.
        return_distance : bool, default=True

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Only with `return_distance`.
        indices : ndarray of shape (n_queries, n_neighbors)
        """
        self._check_has_training_rows("kneighbors")
        (query,) = self._prepare_queries(X, row_filter, row_ids, max_voters=1)
        distances, indices = query.run("kneighbors", n_neighbors)
        if self._kept_indices is not None:
            indices = self._kept_indices[indices]
        return (distances, indices) if return_distance else indices

    @snapshot_query
    def measure_recall(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> float:
        """Return the fraction of the queries' true neighbours that this model finds.

        The arguments are those of `predict`. See `NearestNeighbors.measure_recall`. Where two
        spaces vote, it is the lower of their recalls.
        """
        self._check_has_training_rows("measure_recall")
        queries = self._prepare_queries(X, row_filter, row_ids)
        return min(query.run("measure_recall") for query in queries)

    @snapshot_query
    def explain(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> list[Explanation]:
        """Return the neighbours behind each prediction, with distances split by input column.

        The arguments are those of `predict`. The part of a distance that lies in additive scores
        is listed last, as "(combined score)". Where two spaces vote, the neighbours of both are
        listed, with their distances in the space of `transform`.
        """
        queries = self._prepare_queries(X, row_filter, row_ids)
        explanations = self._explain_query(queries[0])
        if self._second_voter is not None:
            (estimator, space, _, points, _), second = queries
            points = estimator._fit_X if points is None else points
            predictions = self._predict_with_two_voters(queries)
            for query, other in enumerate(self._explain_query(second)):
                differences = estimator._index.take_rows(other.indices) - np.float64(points[query])
                distances = np.linalg.norm(differences, NORM_ORDERS[space.metric], axis=1)
                first = replace(explanations[query], prediction=predictions[query])
                fraction = self._second_voter.fraction
                explanations[query] = merge_explanations(first, other, fraction, distances)
        if self._has_training_rows():
            kept, ids = self._kept_indices, self._row_ids
            for query, explanation in enumerate(explanations):
                indices = explanation.indices if kept is None else kept[explanation.indices]
                neighbor_ids = indices if ids is None else ids[indices]
                explanations[query] = replace(explanation, indices=indices, row_ids=neighbor_ids)
        return explanations

    def _explain_query(self, query: VoterQuery) -> list[Explanation]:
        """Explain one voter's predictions, with distances split by input column."""
        estimator, space, table, *_ = query
        explanations = query.run("explain")
        if space.embedding is not None:
            indices = np.concatenate([explanation.indices for explanation in explanations])
            distinct, positions = np.unique(indices, return_inverse=True)
            if self._input_rows is None:
                rows = space.embedding.decode(estimator.prototypes_[distinct])
            else:
                if table is None:
                    table = self._input_rows.take_table(np.arange(len(explanations)), space.encoder)
                rows = space.standardize(self._input_rows.take_table(distinct, space.encoder))
            assert table is not None  # prototypes refuse leave-one-out
            explanations = space.attribute_distances(
                explanations, space.standardize(table), rows[positions]
            )
        return space.aggregate_by_column(explanations)

    @snapshot_query
    def training_rows(self, numbers: Any) -> dict[str, list[Any]]:
        """Return some training rows as they were given, by column. A missing value is None.

        `numbers` are row indices, such as `Explanation.indices`. Prototypes, sparse rows and models
        saved by nearkin 0.1 are decoded from the searched space, which gives None for a column
        that no distance depends on directly.
        """
        check_is_fitted(self)
        indices = np.asarray(numbers, np.intp)
        if not self._has_training_rows():
            return self._space.decode_rows(self.estimator_.prototypes_[indices])
        if self._kept_indices is not None:
            if not np.isin(indices, self._kept_indices).all():
                raise ValueError("Some of those rows were edited out. Use indices from explain.")
            indices = np.searchsorted(self._kept_indices, indices)
        row_count = self.estimator_.n_samples_fit_
        if len(outside := indices[(indices < -row_count) | (indices >= row_count)]):
            raise IndexError(f"There is no row {outside[0]}: the model holds {row_count} rows.")
        indices = np.where(indices < 0, indices + row_count, indices)
        if self._input_rows is None:
            return self._space.decode_rows(self.estimator_._index.take_rows(indices))
        columns = self._input_rows.decode_columns(indices, self._space.encoder.types_)
        return dict(zip(self.columns_, columns, strict=True))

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
        """Score many values of k from one search, at this model's vote and in `transform`'s space.

        The arguments are those of `KNeighborsClassifier.measure_curve`, and `scoring` defaults to
        the constructor's. Unlike `curve_`, leave-one-out scores are optimistic if feature weights
        were learned from these rows.
        """
        check_is_fitted(self)
        if X is None:
            self._check_leave_one_out()
        self._check_has_training_rows("measure_curve")
        estimator, _, _, points, _ = self._prepare_queries(X, max_voters=1)[0]
        if (is_voting := self._get_voting_mask()) is not None:
            if (codes := encode_groups(groups, len(is_voting))) is not None:
                groups = codes[is_voting]
            estimator.remove(~is_voting)
        scoring = self.scoring if scoring is None else scoring
        curve = estimator.measure_curve(
            groups, X=points, y=y, n_neighbors=n_neighbors, scoring=scoring
        )
        return curve._replace(votes=(self.weights_,))

    def _get_weights(self) -> np.ndarray | None:
        weights = self.estimator_._training_set.weights
        return None if weights is None else weights.values

    def _get_voting_mask(self) -> np.ndarray | None:
        """Return which rows of `estimator_` have a non-zero weight, or None if all do.

        Searches skip the others, which could otherwise fill a query's k and leave it no vote.
        """
        weights = self._get_weights() if self._has_training_rows() else None
        return None if weights is None or weights.all() else weights > 0

    def _prepare_queries(
        self, X: Any, row_filter: Any = None, row_ids: Any = None, max_voters: int = 2
    ) -> list[VoterQuery]:
        """Translate the queries and the filter for each voter's estimator."""
        check_is_fitted(self)
        if row_filter is not None or row_ids is not None:
            held_ids = self._get_row_ids("A row filter")
            row_filter, _ = held_ids.build_filter(row_filter, row_ids)
            if self._kept_indices is not None:
                if row_filter.mask is None:
                    row_filter = allow_rows(np.isin(self._kept_indices, row_filter.indices))
                else:
                    row_filter = allow_rows(row_filter.mask[self._kept_indices])
        if (is_voting := self._get_voting_mask()) is not None:
            row_filter = allow_rows(is_voting) & row_filter
        options = {} if row_filter is None else {"row_filter": row_filter}
        if X is None:
            self._check_leave_one_out()
        table, queries = None if X is None else self._space.encoder.read(X), []
        for space, estimator in self._list_voters()[:max_voters]:
            # set_params may have changed these since the fit.
            overrides = {
                name: getattr(self, name) for name in ("n_jobs", "device", "target_recall")
            }
            if not isinstance(self.n_neighbors, Integral) and self._has_training_rows():
                # A chosen k must not fail on the rows that remain after `remove`.
                max_k = max(1, estimator.n_samples_fit_ - (X is None))
                overrides["n_neighbors"] = min(estimator.n_neighbors, max_k)
            points = None if table is None else space.transform_table(table, self.n_jobs)
            queries.append(
                VoterQuery(take_snapshot(estimator, **overrides), space, table, points, options)
            )
        return queries

    def _prepare_novelty_query(self, X: Any) -> NoveltyQuery:
        if X is None:
            self._check_leave_one_out()
        space, estimator, ranges = self._space, self.estimator_, self._column_ranges
        if not self._has_training_rows():
            distances = self._prototype_distances  # None in a model of format 1
            query = NoveltyQuery(
                estimator._prototypes.index,
                None,
                prototype_distances=np.empty(0) if distances is None else distances,
            )
        else:
            query = estimator._prepare_novelty_query(None)
            is_learned = space.learned_scaling is not None
            if is_learned and self._input_rows is not None and len(query.index):
                space, index = get_standardized_index(query.index, self._input_rows, space.encoder)
                query = query._replace(index=index)
        if X is None:
            return query
        query = query._replace(queries=space.transform(X, self.n_jobs))
        if ranges is None:
            return query
        is_outside = ranges.find_outside_rows(X)
        return query._replace(adjust=lambda distances: np.where(is_outside, np.inf, distances))

    def _prepare_target_search(self, X: Any) -> TargetSearch:
        ((estimator, _, _, points, options),) = self._prepare_queries(X, max_voters=1)
        if self._has_training_rows():
            return estimator._prepare_target_search(points)._replace(**options)
        prototypes = estimator._prototypes
        return TargetSearch(prototypes.index, points, prototypes.codes, has_prototypes=True)

    def _list_voters(self) -> list[tuple[Space, Any]]:
        second = [] if self._second_voter is None else [self._second_voter[:2]]
        return [(self._space, self.estimator_), *second]

    def _has_training_rows(self) -> bool:
        return not hasattr(self.estimator_, "prototypes_")

    def _check_has_training_rows(self, action: str) -> None:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if not self._has_training_rows():
            raise ValueError(
                f"{action} needs the training rows, and this model holds prototypes instead. "
                "Fit again without a PrototypeClassifier."
            )

    def _get_row_ids(self, action: str) -> RowIds:
        self._check_has_training_rows(action)
        if self._row_ids is None:
            raise ValueError(
                f"{action} needs the number of rows before editing, which nearkin 0.1 did not "
                "save. Call fit again."
            )
        return self._row_ids

    def _check_leave_one_out(self) -> None:
        if self._kept_indices is not None or not self._has_training_rows():
            raise ValueError(
                "Leave-one-out needs every training row, and this model was reduced by their "
                "labels. Score it on rows that fit has not seen."
            )

    def _check_targets(self, y: Any, n_rows: int) -> np.ndarray:
        return column_or_1d(check_targets(self, y, n_rows), warn=True)

    @property
    def metric_(self) -> Any:
        return self._space.metric

    @property
    def scale_(self) -> str:
        return self._space.encoder.scale

    @property
    def columns_(self) -> list[str]:
        return self._space.encoder.columns_

    @property
    def set_aside_(self) -> dict[str, str]:
        return self._space.encoder.set_aside_

    @property
    def n_features_in_(self) -> int:
        return self._space.encoder.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self._space.encoder.feature_names_in_

    @feature_names_in_.setter
    def feature_names_in_(self, names: Any) -> None:
        """SHAP assigns None, since it passes arrays. Frames are still matched by `columns_`."""
        encoder = take_snapshot(self._space.encoder, feature_names_in_=names)
        self._space = self._space._replace(encoder=encoder)

    @property
    def choices_(self) -> dict[str, Any]:
        spaces = [space for space, _ in self._list_voters()]
        score_count = sum(
            np.sum(space.get_source_indices() == len(self.columns_)) for space in spaces
        )
        return {
            "k": self.n_neighbors_,
            "weights": self.weights_,
            "metric": self.metric_,
            "scale": self.scale_,
            "feature_weights": self.feature_weights_,
            "combined_scores": int(score_count),
            "embedding": self.embedding_,
            "embedding_share": self.embedding_share_,
        }

    @property
    def embedding_(self) -> str | None:
        embeddings = (space.embedding for space, _ in self._list_voters())
        return next((embedding.name for embedding in embeddings if embedding is not None), None)

    @property
    def embedding_share_(self) -> float:
        fraction = 0.0 if self._second_voter is None else self._second_voter.fraction
        return round(fraction if self._space.embedding is None else 1 - fraction, 12)

    @property
    def best_params_(self) -> dict[str, Any]:
        if self.embedding_ is not None:
            # Each space has its own choices. The same parameters and seed find them again.
            names = "n_neighbors", "metric", "scale", "weights", "feature_weights", "embedding"
            return {name: getattr(self, name) for name in names}
        k, weights = self._get_tuned_vote()
        return {
            "n_neighbors": k,
            "metric": self._space.metric,
            "scale": self.scale_,
            "weights": weights,
            # Only "auto" learns additive scores along with the weights.
            "feature_weights": self.feature_weights_ and self.feature_weights,
            "embedding": False,
        }

    @property
    def row_ids_(self) -> np.ndarray:
        if self._row_ids is None:
            raise AttributeError("This reduced model has no row_ids_.")
        return self._row_ids.to_array()

    @property
    def feature_ranking_(self) -> list[tuple[str, float]]:
        shares = self.feature_importances_[self._space.encoder.positions_].tolist()
        return sorted(zip(self.columns_, shares, strict=True), key=lambda pair: -pair[1])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_kept_indices")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags
