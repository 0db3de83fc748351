"""Labelled rows, ready for a model, and what makes them depend on each other."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl
import scipy.sparse as sp
from sklearn.base import is_regressor
from sklearn.utils import check_array, column_or_1d, get_tags

from nearkin.columns import Table, as_table, roles
from nearkin.columns.messages import format_list
from nearkin.columns.table import Column, get_column_names, is_missing
from nearkin.display.explanations import name_rows
from nearkin.estimators.labels import encode_labels, merge_classes
from nearkin.estimators.leave_one_out import encode_groups
from nearkin.estimators.sklearn_internals import take_rows
from nearkin.estimators.validation import check_targets
from nearkin.learn.splitting import Splitter, create_splitter, encode_timestamps
from nearkin.search.arrays import convert_tensor

logger = logging.getLogger("nearkin")


@dataclass(frozen=True)
class LabeledDataset:
    """Features and a target. `row_numbers` count from 1 in each file, and from 0 in Python.

    `features` is a Polars frame if it comes from a file, and otherwise anything that the model
    takes. With `text`, it is a frame whose only column holds documents. `groups` and `timestamps`
    may cover only the leading rows, if the rest are a test set. `task_reason` says why the task
    was inferred, and is empty if the user gave it.
    """

    features: Any
    target: np.ndarray
    target_name: str
    row_numbers: np.ndarray
    regression: bool = False
    text: bool = False
    groups: np.ndarray | None = None
    timestamps: np.ndarray | None = None
    time_name: str | None = None
    task_reason: str = ""
    row_weights: np.ndarray | None = None  # of the leading rows, as `groups`
    row_ids: np.ndarray | None = None  # names, which may repeat or be None
    id_name: str | None = None
    column_names: list[str] | None = None  # for `features` that have none of their own
    known_classes: np.ndarray | None = None  # those of a model that is fitted already

    def __len__(self) -> int:
        return len(self.target)

    @property
    def task(self) -> str:
        return "regression" if self.regression else "classification"

    @cached_property
    def classes(self) -> np.ndarray:
        classes = encode_labels(self.target)[0]
        return classes if self.known_classes is None else merge_classes(self.known_classes, classes)

    @cached_property
    def encoded_target(self) -> np.ndarray:
        """Indices into `classes` or, in regression, the target itself."""
        if self.regression:
            return self.target
        present, codes = encode_labels(self.target)
        return np.searchsorted(self.classes, present)[codes]

    @property
    def has_columns(self) -> bool:
        """Whether the features are a dense table, and not documents, series or a sparse matrix."""
        is_table = len(getattr(self.features, "shape", ())) == 2
        return is_table and not (self.text or sp.issparse(self.features))

    @property
    def holds_series(self) -> bool:
        """Whether the features are an array of shape (series, channels, steps)."""
        return len(getattr(self.features, "shape", ())) == 3

    @cached_property
    def feature_names(self) -> list[str]:
        """Empty for series, which have no columns."""
        if self.column_names is not None:
            return self.column_names
        if len(getattr(self.features, "shape", ())) != 2:
            return []
        return get_column_names(
            self.features if hasattr(self.features, "columns") else self.features[:1]
        )

    def read_table(self, rows: np.ndarray | None = None) -> Table:
        """Return some or all of the rows of a dataset that `has_columns`, as numbers."""
        is_typed = isinstance(self.features, pl.DataFrame) and pl.String not in self.features.dtypes
        if rows is not None and is_typed:
            table = as_table(self.features[rows])
        else:  # the types of strings are inferred from all the rows
            table = as_table(self.features).take(slice(None) if rows is None else rows)
        return replace(table, names=self.feature_names, has_names=True)

    def take_values(self, rows: np.ndarray, names: list[str]) -> dict[str, list[Any]]:
        """Return the values to show for a few rows, by column."""
        if isinstance(self.features, pl.DataFrame):
            return self.features[rows, names].to_dict(as_series=False)
        if not self.has_columns:
            return {}
        columns = dict(self.read_table(rows).iter_columns())
        return {name: columns[name].to_list() for name in names}

    @cached_property
    def splitter(self) -> Splitter:
        """The dependence between all the rows: their copies, groups and times."""
        groups, timestamps = (
            values if values is not None and len(values) == len(self) else None
            for values in (self.groups, self.timestamps)
        )
        if self.text:
            rows = self.features.hash_rows().to_numpy()[:, None].astype(np.float64)
        elif self.has_columns or sp.issparse(self.features):
            rows = as_table(self.features).values
        else:
            contents = [np.asarray(series).tobytes() for series in self.features]
            codes = {content: code for code, content in enumerate(dict.fromkeys(contents))}
            rows = np.array([[codes[content]] for content in contents], np.float64)
        return create_splitter(rows, self.encoded_target, groups, timestamps)

    def name_rows(self, rows: np.ndarray) -> list[str]:
        """Return each row's id or, if it has none, "Row" and its number."""
        ids = None if self.row_ids is None else self.row_ids[rows]
        return name_rows(self.row_numbers[rows], ids)

    def get_inputs(self, rows: np.ndarray) -> Any:
        """Return these rows as a model takes them."""
        features = self.features
        if not np.array_equal(rows, np.arange(len(self))):
            is_polars = isinstance(features, pl.DataFrame)
            features = features[rows] if is_polars else take_rows(features, rows)
        return convert_to_inputs(features, True) if self.text else features

    def get_fit_params(self, rows: np.ndarray) -> dict[str, Any]:
        """Return a fit's weights, and its `groups` and `timestamps` if they divide these rows."""
        params: dict[str, Any] = {"groups": None, "timestamps": False}
        for name, values in {"groups": self.groups, "timestamps": self.timestamps}.items():
            if values is not None and (values[rows] != values[rows[0]]).any():
                params[name] = values[rows]
        if self.row_weights is not None and not self.text:
            params["row_weight"] = self.row_weights[rows]
        return params


def convert_to_inputs(features: pl.DataFrame, text: bool) -> Any:
    """Return the frame itself, or its documents as a list of strings."""
    return (
        features.to_series().fill_null("").to_list()
        if text
        else features.cast({pl.String: pl.Categorical})
    )


def infer_dependence(
    dataset: LabeledDataset, train_count: int, left_out: Mapping[str, Column], find_time: bool
) -> tuple[LabeledDataset, tuple[str, np.ndarray] | None]:
    """Return the dataset with any time axis that its columns show, and any column of subjects.

    Logs a notice for a time axis and for each leak. `left_out` holds the identifiers that are no
    longer features, at the training rows: they may still order the rows, or mark subjects.
    """
    if not dataset.has_columns:
        return dataset, None
    table = dataset.read_table()
    columns = dict(table.take(slice(train_count)).iter_columns())
    candidates = columns | dict(left_out)
    targets = dataset.encoded_target[:train_count], dataset.regression
    if find_time and dataset.groups is None:
        for name, reason in roles.find_time_column(candidates.items(), *targets).items():
            logger.warning(roles.TIME_NOTICE, name, reason, "`timestamps=False`")
            values = candidates[name].values
            if name in columns:  # with the rows of any test set
                values = table.values[:, table.names.index(name)]
            dataset = replace(dataset, timestamps=roles.fill_missing_times(values), time_name=name)
    columns.pop(str(dataset.time_name), None)
    subject = None
    if dataset.groups is None:
        for name in list(roles.find_subject_column(candidates.items(), *targets))[:1]:
            subject = name, np.unique(candidates[name].values, return_inverse=True)[1]
            columns.pop(name, None)
    for name, reason in roles.find_leaks(columns.items(), *targets).items():
        logger.warning(roles.LEAK_NOTICE, name, reason, extra={"ignore": name})
    return dataset, subject


def set_aside_identifiers(
    dataset: LabeledDataset, train_count: int
) -> tuple[LabeledDataset, dict[str, Column]]:
    """Return the dataset without its identifiers, and those columns at the training rows."""
    if not dataset.has_columns:
        return dataset, {}
    columns = dict(dataset.read_table().take(slice(train_count)).iter_columns())
    reasons = roles.find_identifiers(columns.items(), dataset.target[:train_count])
    if len(reasons) == len(columns):
        return dataset, {}
    for name, reason in reasons.items():
        logger.warning('Leaving out column "%s": %s.', name, reason)
    names = [name for name in columns if name not in reasons]
    dataset = replace(
        dataset, features=drop_columns(dataset.features, list(reasons)), column_names=names
    )
    return dataset, {name: columns[name] for name in reasons}


def drop_columns(features: Any, names: list[str]) -> Any:
    """Return a frame or an array without these columns, which are named as `as_table` does."""
    if not names:
        return features
    kept = [index for index, name in enumerate(get_column_names(features)) if name not in names]
    return take_rows(features, kept, axis=1)


def create_dataset(
    model: Any,
    X: Any,
    y: Any,
    X_test: Any,
    y_test: Any,
    groups: Any,
    timestamps: Any,
    row_ids: Any,
    is_fitted: bool,
) -> tuple[LabeledDataset, int]:
    """Check the arguments of `evaluate_model`. Return the rows, and how many are not test rows."""
    if X_test is None and y_test is not None:
        raise ValueError("y_test needs X_test.")
    features, test_features = convert_features(X), None
    if X_test is not None:
        test_features = convert_features(X_test)
        y_test = y if y_test is None and isinstance(y, str) else y_test
        if y_test is None:
            raise ValueError("X_test needs y_test.")
    # A string names a column, which then is no feature.
    target_name = y if isinstance(y, str) else str(getattr(y, "name", None) or "target")
    id_name = row_ids if isinstance(row_ids, str) else None
    time_name = timestamps if isinstance(timestamps, str) else "timestamps"
    named = [name for name in (y, groups, row_ids) if isinstance(name, str)]
    y, groups, timestamps, row_ids = (
        look_up_column(features, value) for value in (y, groups, timestamps, row_ids)
    )
    features = drop_columns(features, named)
    train_count = _count_rows(features)
    is_series = get_tags(model).input_tags.three_d_array and isinstance(features, np.ndarray)
    targets = [_convert_targets(model, y, train_count)]
    ids = None if row_ids is None else list(row_ids)
    if test_features is not None:
        test_count = _count_rows(test_features)
        targets.append(_convert_targets(model, look_up_column(test_features, y_test), test_count))
        if not is_regressor(model):
            merge_classes(*(encode_labels(target)[0] for target in targets))
        if ids is not None and id_name is not None:
            ids += list(look_up_column(test_features, id_name))
        elif ids is not None and len(ids) == train_count:
            ids += [None] * test_count
        if is_series and features.shape[1:] != getattr(test_features, "shape", ())[1:]:
            features = list(features)  # a list holds series of any lengths
        features = _concatenate_rows(features, test_features)
    if is_series and getattr(features, "ndim", 0) == 2:
        features = features[:, None, :]  # time steps are not columns, to check for leaks or to plot
    target = np.concatenate(targets)
    if ids is not None and len(ids) != len(target):
        raise ValueError(f"row_ids needs one value for each of {train_count} rows, not {len(ids)}.")
    if is_text := _holds_documents(model, features):
        from nearkin.learn.text.classifier import check_documents

        name = get_column_names(features)[0] if hasattr(features, "columns") else "text"
        features = pl.DataFrame({name: check_documents(features)})
    steps = encode_timestamps(timestamps, train_count)
    dataset = LabeledDataset(
        features,
        target,
        target_name,
        np.concatenate([np.arange(len(part)) for part in targets]),
        regression=is_regressor(model),
        text=is_text,
        groups=encode_groups(groups, train_count),
        timestamps=steps,
        time_name=None if steps is None else time_name,
        row_ids=None
        if ids is None
        else np.array([None if is_missing(one) else one for one in ids], object),
        id_name=None if ids is None else id_name or "row_id",
        known_classes=getattr(model, "classes_", None) if is_fitted else None,
    )
    return dataset, train_count


def convert_features(X: Any) -> Any:
    """Return `X` as a container whose rows can be taken by index."""
    if sp.issparse(X):
        return X.tocsr()
    if isinstance(X, Mapping):
        return pl.DataFrame(dict(X), strict=False)
    if isinstance(nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame):
        return X
    if isinstance(X, str) or not hasattr(X, "__len__") or not len(X):
        raise ValueError(
            f"X must be a table or a sequence with at least one row, not {type(X).__name__} "
            f"{X!s:.40}. To read a file, call read_table."
        )
    if hasattr(X := convert_tensor(X), "to_list"):  # a series
        X = X.to_list()
    if not isinstance(X, list | tuple):
        return np.asarray(X)
    if isinstance(X[0], Mapping):
        return pl.DataFrame(X, infer_schema_length=None, strict=False)
    if any(isinstance(row, str) for row in X) or len({np.shape(row) for row in X}) > 1:
        return list(X)  # documents, or series of unequal length
    array = np.asarray(X)
    return array if array.dtype.kind in "fiub" else np.array(X, object)


def _holds_documents(model: Any, features: Any) -> bool:
    if len(getattr(features, "shape", ())) >= 2:
        return hasattr(model, "top_terms")
    return any(isinstance(row, str) for row in features)


def _count_rows(features: Any) -> int:
    return features.shape[0] if hasattr(features, "shape") else len(features)


def look_up_column(features: Any, value: Any) -> Any:
    """Return the column of a frame that a string names, and any other `value` as it is."""
    if not isinstance(value, str):
        return value
    names = list(map(str, getattr(features, "columns", ())))
    if value not in names:
        raise ValueError(
            f'X has no column "{value}". It has {format_list(names, 20) or "no names"}.'
        )
    return features[features.columns[names.index(value)]]


def _convert_targets(model: Any, y: Any, row_count: int) -> np.ndarray:
    y = column_or_1d(check_targets(model, y, row_count), warn=True)
    if is_regressor(model):
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    classes, codes = encode_labels(y)
    return classes[codes]


def _concatenate_rows(train: Any, test: Any) -> Any:
    """Return the test rows below the training rows. Named columns are matched by name."""
    if isinstance(train, list):
        return train + list(test)
    if hasattr(train, "columns") and hasattr(test, "columns"):
        if absent := [name for name in train.columns if name not in test.columns]:
            raise ValueError(f"X_test lacks columns of X: {format_list(absent)}.")
        parts = [nw.from_native(part) for part in (train, test[list(train.columns)])]
        if parts[0].implementation != parts[1].implementation:
            raise ValueError("X and X_test are frames of different libraries. Convert one.")
        if isinstance(train, pl.DataFrame):
            return pl.concat([part.to_native() for part in parts], how="vertical_relaxed")
        return nw.concat(parts).to_native()
    if np.shape(train)[1:] != np.shape(test)[1:]:
        raise ValueError(f"X has shape {np.shape(train)}, and X_test has shape {np.shape(test)}.")
    if sp.issparse(train) or sp.issparse(test):
        return sp.vstack([sp.csr_array(train), sp.csr_array(test)], "csr")
    return np.concatenate([train, test])
