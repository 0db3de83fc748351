"""The imputer."""

import datetime
from importlib import import_module
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import FLOAT_DTYPES, check_is_fitted, validate_data

from nearkin.columns.schema import CATEGORICAL, ColumnType, match_categories
from nearkin.columns.table import (
    Column,
    Table,
    as_table,
    conform_table,
    get_column_names,
    look_up_codes,
)
from nearkin.estimators.base import Constraints, Metric
from nearkin.estimators.donors import Donors
from nearkin.estimators.sklearn_internals import (
    Interval,
    MissingValues,
    StrOptions,
    get_output_config,
)
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.supervised import SupervisedBase
from nearkin.estimators.validation import check_parameters, warn_user
from nearkin.estimators.voting import TIE_BREAKS, Vote, Weights
from nearkin.search import Index, get_metric_traits
from nearkin.search.arrays import convert_tensor
from nearkin.search.metrics.missing import estimate_ranges


class KNNImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each missing value from the k nearest training rows that have a value in that column.

    A number, date, time or duration gets their mean, and a category or boolean their most common
    value. A row that shares no column with any of them gets the whole column's.

    Parameters
    ----------
    missing_values : number, str, NaN or None, default=NaN
        What marks a missing value.
    n_neighbors : int, default=5
    weights : str, float or callable, default="uniform"
        The vote rule, as in `KNeighborsClassifier`.
    metric : {"nan_euclidean", "gower"} or callable, default="nan_euclidean"
        A function takes two rows and the keyword `missing_values`. Categories have no Euclidean
        distance, so a table that has any is searched by "gower" in place of the default.
    copy : bool, default=True
        False fills a float array in place where it can.
    add_indicator : bool, default=False
        Whether to append a 0/1 column for each column that had a missing value in training.
    keep_empty_features : bool, default=False
        Whether a column with no value in training is filled with 0, or dropped. Either way there
        is a warning.
    categorical_features : array-like of names, positions or booleans, default=None
        Columns of numbers that stand for categories. Columns of text, or of a category type, need
        no mention; the output is then an array of objects.
    share_ties, tie_break
        As in `KNeighborsClassifier`.
    n_jobs : int, default=None
        As in `NearestNeighbors`.

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator, or None without `add_indicator`
    n_features_in_, feature_names_in_
        As in `NearestNeighbors`.
    """

    _parameter_constraints: ClassVar[Constraints] = SupervisedBase._parameter_constraints | {
        "missing_values": [MissingValues()],
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "metric": [StrOptions({"nan_euclidean", "gower"}), callable],
        "categorical_features": ["array-like", None],
        "tie_break": [StrOptions(set(TIE_BREAKS))],
        "n_jobs": [Integral, None],
        **{
            name: ["boolean"]
            for name in ("copy", "add_indicator", "keep_empty_features", "share_ties")
        },
    }

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        n_neighbors: int = 5,
        weights: Weights = "uniform",
        metric: Metric = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        categorical_features: Any = None,
        share_ties: bool = True,
        tie_break: str = "lowest",
        n_jobs: int | None = None,
    ) -> None:
        self.missing_values, self.n_neighbors, self.weights = missing_values, n_neighbors, weights
        self.metric, self.copy, self.add_indicator = metric, copy, add_indicator
        self.keep_empty_features = keep_empty_features
        self.categorical_features = categorical_features
        self.share_ties, self.tie_break, self.n_jobs = share_ties, tie_break, n_jobs

    @atomic_update
    def fit(self, X: Any, y: Any = None) -> Self:
        """Hold the rows that will fill missing values.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self
        """
        check_parameters(self)
        X = convert_tensor(X)
        table = self._read_training_table(X)
        self._schema = [column_type.encode() for column_type in table.types]
        # For each categorical column: the value, as the user gave it, of each category.
        self._categories: list[dict[str, Any] | None] = [None] * table.shape[1]
        for index, (name, column) in enumerate(table.iter_columns()):
            if column.type.name == "vector":
                raise ValueError(f'Column "{name}" holds vectors. Split it, or drop it.')
            if column.type.name == "categorical":
                rows = np.unique(column.values, return_index=True)[1][: len(column.categories)]
                examples = _convert_to_objects(X, rows)[:, index].tolist()
                self._categories[index] = dict(zip(column.categories, examples, strict=True))
        _, self._rows = self._read_input(X, reset=True)
        self._missing_counts = np.isnan(self._rows).sum(axis=0)
        return self

    def _read_training_table(self, X: Any) -> Table:
        token = self._get_missing_token()
        if self.categorical_features is None:
            table, declared = as_table(X, token), set()
        else:
            names = get_column_names(X)
            declared = _resolve_indices(self.categorical_features, names)
            types = [CATEGORICAL if index in declared else None for index in range(len(names))]
            table = conform_table(X, types, missing_token=token)
        for index, (name, column) in enumerate(table.iter_columns()):
            if column.type.name == "categorical" and index not in declared:
                _check_mixed_values(X, index, name, column)
        return table

    @snapshot_query
    def transform(self, X: Any) -> Any:
        """Fill the missing values in X.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)

        Returns
        -------
        filled : ndarray of shape (n_queries, n_output_features)
        """
        check_is_fitted(self, "_rows")
        output, queries = self._read_input(convert_tensor(X), reset=False)
        is_missing = np.isnan(queries)
        if is_missing.any():
            filled = np.nan_to_num(self._create_donors().fill(queries), copy=False)
            for index in np.flatnonzero(is_missing.any(axis=0)).tolist():
                rows = is_missing[:, index]
                output[rows, index] = self._decode_values(
                    filled[rows, index], index, output[~rows, index][:1]
                )
        self._warn_of_empty_columns()
        is_kept = self._find_kept_columns()
        output = output if is_kept.all() else output[:, is_kept]
        if self.add_indicator:
            output = np.hstack([output, is_missing[:, self._missing_counts > 0]])
        library = get_output_config("transform", self)["dense"]
        if output.dtype != object or library == "default":
            return output
        # scikit-learn would make every column of the frame hold objects.
        columns = dict(zip(self.get_feature_names_out(), output.T.tolist(), strict=True))
        if library == "polars":
            return import_module(library).DataFrame(columns, strict=False)
        return import_module(library).DataFrame(columns, X.index if hasattr(X, "iloc") else None)

    def _decode_values(self, values: np.ndarray, index: int, examples: np.ndarray) -> Any:
        """Return filled numbers as values like the `examples` that the column already holds."""
        column_type = ColumnType.decode(self._schema[index])
        if known := self._categories[index]:
            return np.array(list(known.values()), object)[values.astype(np.intp)]
        if examples.dtype != object or column_type.name in ("numeric", "categorical"):
            return values
        decoded = Column(column_type, values).to_list()
        if isinstance(example := next(iter(examples), None), datetime.datetime):
            days = [datetime.datetime.fromisoformat(value.isoformat()) for value in decoded]
            return [day.astimezone(example.tzinfo) for day in days] if example.tzinfo else days
        return list(map(str, decoded)) if isinstance(example, str) else decoded

    def _read_input(self, X: Any, *, reset: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return X twice: as a writable output, and as floats with NaN where values are missing."""
        types = list(map(ColumnType.decode, self._schema))
        token = self._get_missing_token()
        if _is_stored_as_numbers(X) and token is None and {t.name for t in types} == {"numeric"}:
            output = numbers = validate_data(
                self,
                X,
                reset=reset,
                dtype=FLOAT_DTYPES,
                order="C" if reset else None,
                copy=self.copy or reset,  # filling X in place must not change the donors
                force_writeable=True,
                ensure_all_finite="allow-nan" if self._is_missing_nan() else True,
            )
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = conform_table(X, types, model=self, missing_token=token)
            numbers = np.array(table.values, np.float64, order="C")
            assert_all_finite(numbers, allow_nan=True, input_name="X")
            is_numeric = np.array([column_type.name == "numeric" for column_type in types])
            is_complete = ~np.isnan(numbers).any(axis=0)
            is_boolean = np.array([column_type.name == "boolean" for column_type in types])
            # As in scikit-learn, booleans are 0 and 1 in an otherwise numeric table.
            if (is_numeric | (is_boolean & is_complete)).all():
                output = numbers.copy()
            else:
                output = _convert_to_objects(X)
                output[:, is_numeric] = _keep_numbers(output[:, is_numeric], numbers[:, is_numeric])
            for index, known in enumerate(self._categories):
                if known is not None:  # an unseen category is one past the last
                    codes = np.array(match_categories(table.categories[index], list(known)), float)
                    numbers[:, index] = look_up_codes(codes, numbers[:, index], np.nan)
        if token is None and not self._is_missing_nan():
            is_missing = np.isnan(numbers)
            is_missing[~is_missing] = output[~is_missing] == self.missing_values
            numbers = np.where(is_missing, np.nan, numbers)
        return output, numbers

    def _get_missing_token(self) -> str | None:
        return self.missing_values if isinstance(self.missing_values, str) else None

    def _is_missing_nan(self) -> bool:
        return (
            not isinstance(self.missing_values, str | Real)
            or self.missing_values != self.missing_values
        )

    def _create_donors(self) -> Donors:
        category_counts = np.array([len(known or ()) for known in self._categories])
        is_boolean = np.array(self._schema) == "boolean"
        metric, params = self._choose_metric(category_counts > 0, is_boolean)
        return Donors(
            Index(self._rows, metric, params, self.n_jobs),
            np.where(is_boolean, 2, category_counts).tolist(),
            Vote(int(self.n_neighbors), self.weights, bool(self.share_ties)),
            self.tie_break,
        )

    def _choose_metric(
        self, is_categorical: np.ndarray, is_boolean: np.ndarray
    ) -> tuple[Metric, dict[str, Any]]:
        if callable(self.metric):
            function, marker = self.metric, self.missing_values

            def compute_distance(a: np.ndarray, b: np.ndarray, missing_values: float) -> float:
                if isinstance(marker, Real):
                    a, b = (np.where(np.isnan(row), float(marker), row) for row in (a, b))
                return function(a, b, missing_values=marker)

            return compute_distance, {"missing_values": np.nan}
        if not (get_metric_traits(self.metric).supports_categories or is_categorical.any()):
            return self.metric, {}
        # The whole table's ranges, so that searching some of its rows gives the same distances.
        return "gower", {"categorical": is_categorical | is_boolean} | estimate_ranges(self._rows)

    def _find_kept_columns(self) -> np.ndarray:
        return (self._missing_counts < len(self._rows)) | self.keep_empty_features

    def _warn_of_empty_columns(self) -> None:
        is_empty = self._missing_counts == len(self._rows)
        if is_empty.any():
            names = super().get_feature_names_out()[is_empty].tolist()
            action = "filled with 0" if self.keep_empty_features else "dropped"
            warn_user(
                f"Columns {names} had no values in training. They are {action}, as "
                f"keep_empty_features={self.keep_empty_features} says."
            )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns, the indicators last."""
        names = super().get_feature_names_out(input_features)
        incomplete = names[self._missing_counts > 0] if self.add_indicator else []
        indicators = [f"missingindicator_{name}" for name in incomplete]
        return np.array([*names[self._find_kept_columns()], *indicators], object)

    @property
    def indicator_(self) -> Any:
        """The MissingIndicator that turns a mask of missing values into the appended columns."""
        pattern = self._missing_counts[None] > 0
        if not self.add_indicator:
            return None
        from sklearn.impute import MissingIndicator  # loads all of sklearn.neighbors

        indicator = MissingIndicator(missing_values=self.missing_values, error_on_new=False)
        indicator._fit(pattern, precomputed=True)
        return indicator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._is_missing_nan()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _is_stored_as_numbers(X: Any) -> bool:
    """Return whether X is stored as numbers, so that scikit-learn's validation can convert it."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return all(dtype.is_numeric() for dtype in frame.schema.dtypes())
    return sp.issparse(X) or np.asarray(X).dtype.kind in "fiubc"


def _convert_to_objects(X: Any, rows: Any = slice(None)) -> np.ndarray:
    """Return a copy of some rows: floats from an array of numbers, and otherwise objects."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        is_numeric = isinstance(X, np.ndarray) and X.dtype.kind in "fiub"
        return np.array(np.asarray(X, np.float64 if is_numeric else object)[rows])
    columns = [column[rows].to_list() for column in frame.iter_columns()]
    return np.column_stack([np.fromiter(values, object, len(values)) for values in columns])


_keep_numbers = np.frompyfunc(lambda old, new: new if isinstance(old, str) else old, 2, 1)


def _resolve_indices(declared: Any, names: list[str]) -> set[int]:
    """Return the indices that `categorical_features` gives as names, indices or a mask."""
    columns = np.asarray(declared, object).tolist()
    count = len(names)
    if len(columns) == count and all(isinstance(flag, bool | np.bool_) for flag in columns):
        return set(np.flatnonzero(columns).tolist())
    by_name = {name: index for index, name in enumerate(names)}
    indices = [by_name.get(column, column) for column in columns]
    for index in indices:
        if isinstance(index, bool) or index not in range(-count, count):
            raise ValueError(f"categorical_features holds {index!r}, which is not a column.")
    return {int(index) % count for index in indices}


def _check_mixed_values(X: Any, index: int, name: str, column: Column) -> None:
    """Refuse a string among Python numbers, which is more likely a typo than a category."""
    rows = np.unique(column.values, return_index=True)[1][: len(column.categories)]
    values = _convert_to_objects(X, rows)[:, index].tolist()
    if any(isinstance(value, Real) for value in values):
        try:
            np.array(values, np.float64)  # a TypeError for other objects, as in scikit-learn
        except ValueError as error:
            raise ValueError(
                f'Column "{name}" mixes numbers and text ({error}). Correct it, or name it in '
                "categorical_features."
            ) from None
