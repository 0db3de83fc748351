"""Checks on parameters, tables, targets and row weights, with fast paths for the usual input.

The values of a table are left to the index, which checks them in one threaded pass.
"""

import os
import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from nearkin.columns.forking import is_polars_blocked
from nearkin.estimators.series import check_series, check_series_shape, convert_series
from nearkin.search import get_metric_traits
from nearkin.search.arrays import convert_tensor

MAX_FIXED_LABEL_LENGTH = 32  # a NumPy string array gives every row the longest label's size
_MAX_SMALL_FRAME_SIZE = 10_000  # bounds the conversion that is wasted if it is not numeric
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CACHED_TYPES = frozenset({bool, int, float, str, dict, type(None)})
_MAX_CACHED_PARAMETER_SETS = 1024
_valid_parameter_sets: set[tuple[Any, ...]] = set()


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the first caller outside nearkin."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def check_parameters(model: Any) -> None:
    """Run scikit-learn's check, cached, since it takes longer than a small table's search."""
    values = tuple(map(model.__dict__.get, model._parameter_constraints))
    types = tuple(map(type, values))  # 1, 1.0 and True are equal, but not equally valid
    if dict in types:  # the check reads only the type of a dict, such as `metric_params`
        values = tuple(None if type(value) is dict else value for value in values)
    key = (type(model), values, types) if _CACHED_TYPES.issuperset(types) else None
    if key not in _valid_parameter_sets:
        model._validate_params()
        if key and len(_valid_parameter_sets) < _MAX_CACHED_PARAMETER_SETS:
            _valid_parameter_sets.add(key)


def check_table(model: Any, X: Any, *, reset: bool) -> Any:
    """Return X as a 2-D array of real numbers or a CSR matrix, with no copy where it is one.

    With `reset`, record its feature count and column names on `model`; otherwise compare them.
    """
    if _takes_series(model):
        return check_series(model, X, reset=reset)
    if _is_numeric_array(X) and not hasattr(model, "feature_names_in_"):
        if reset:
            model.n_features_in_ = X.shape[1]
        if X.shape[1] == getattr(model, "n_features_in_", None):
            return X
    if reset and isinstance(X, np.memmap) and X.filename and _is_numeric_array(np.asarray(X)):
        validate_data(model, X, skip_check_array=True)
        return X  # an index never copies an np.memmap
    X = convert_tensor(X)
    if is_polars_blocked() and type(X).__module__.startswith("polars."):
        validate_data(model, X, reset=reset, skip_check_array=True)
        rows = list(zip(*(column.to_list() for column in X.get_columns()), strict=True))
        return check_array(np.array(rows, np.float64), ensure_all_finite=False)  # without threads
    if not reset:
        check_is_fitted(model)
        if _is_small_known_frame(model, X) and _is_numeric_array(values := X.to_numpy()):
            return values
    return validate_data(model, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)


def _takes_series(model: Any) -> bool:
    return get_metric_traits(getattr(model, "metric", None)).is_series


def get_metric_params(model: Any) -> dict[str, Any]:
    """Return a copy of `metric_params`, with the channel count that `check_table` recorded."""
    params = dict(model.metric_params or {})
    if _takes_series(model):
        params["n_channels"] = getattr(model, "n_channels_in_", 1)
    return params


def has_no_rows(X: Any) -> bool:
    """Return whether X is known to have no rows. A lazy table's length may be unknown."""
    shape = (len(X),) if isinstance(X, list | tuple) else getattr(X, "shape", None)
    return type(shape) is tuple and len(shape) > 0 and type(shape[0]) is int and shape[0] == 0


def check_empty_table(model: Any, X: Any, *, reset: bool) -> np.ndarray:
    """Like `check_table`, for an X with no rows. To a fitted model it may be an empty list."""
    if _takes_series(model) and len(np.shape(X)) > 1:
        table, channel_count = convert_series(np.zeros((1, *np.shape(X)[1:])))
        check_series_shape(model, X, table.shape[1], channel_count, reset=reset)
        return table[:0]
    if len(np.shape(X)) == 2 and np.shape(X)[1]:
        validate_data(model, X, reset=reset, skip_check_array=True)
    elif reset:
        raise ValueError("To start an empty model, X must have the shape (0, n_features).")
    return np.empty((0, model.n_features_in_))


def _is_numeric_array(X: Any) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in "fiub"


def _is_small_known_frame(model: Any, X: Any) -> bool:
    """On a few rows of a frame, scikit-learn's checks take many times longer than the search."""
    return (
        hasattr(X, "columns")
        and hasattr(X, "to_numpy")
        and hasattr(model, "feature_names_in_")
        and X.shape[0] * X.shape[1] <= _MAX_SMALL_FRAME_SIZE
        and list(X.columns) == model.feature_names_in_.tolist()
    )


def check_targets(model: Any, y: Any, n_rows: int) -> np.ndarray:
    """Return y as a dense array of one or two dimensions, with `n_rows` rows."""
    if y is None:
        raise ValueError(
            f"{type(model).__name__} requires y to be passed, but the target y is None."
        )
    if isinstance(y, str):
        raise ValueError(f"y must hold a target for each row, not the name {y!r}. Pass the column.")
    y = convert_tensor(y)
    if sp.issparse(y):
        y = y.toarray()
    elif hasattr(y, "isna"):
        y = _convert_nullable_integers(y)
    elif isinstance(y, list | tuple) or hasattr(y, "to_list"):
        y = _convert_strings(y)
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iubUSO"):
        y = check_array(
            y,
            ensure_2d=False,
            dtype=None,
            ensure_all_finite=False,
            ensure_min_samples=min(n_rows, 1),
            input_name="y",
        )
    if len(y) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: [{n_rows}, {len(y)}]. "
            "Give one target for each row of X."
        )
    return y


def _convert_strings(y: Any) -> Any:
    """Keep labels as objects where NumPy's strings would hide [1, "1"], or pad to a long label."""
    if not isinstance(y, list | tuple) and not (len(y) and isinstance(y[0], str)):
        return y
    labels = y if isinstance(y, list | tuple) else y.to_list()
    types = set(map(type, labels))
    if not any(issubclass(cls, str) for cls in types):
        return y
    is_text = all(issubclass(cls, str) for cls in types)
    if is_text and max(map(len, labels)) <= MAX_FIXED_LABEL_LENGTH:
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def _convert_nullable_integers(y: Any) -> Any:
    """Return pandas' integers or booleans as NumPy's, which `check_array` would turn to floats."""
    columns = [np.asarray(column) for _, column in y.items()] if y.ndim == 2 else [np.asarray(y)]
    if not columns or any(column.dtype.kind not in "iub" for column in columns):
        return y
    return np.column_stack(columns) if y.ndim == 2 else columns[0]


def check_row_weight(row_weight: Any, n_rows: int) -> np.ndarray | None:
    """Return a float64 copy of the vote multipliers, or None if there are none."""
    if row_weight is None:
        return None
    weights = np.array(row_weight, np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(f"row_weight has shape {weights.shape}, but X has {n_rows} rows.")
    check_multipliers(weights, "row_weight")
    return weights


def check_multipliers(weights: np.ndarray, name: str) -> None:
    """Refuse vote multipliers that are negative or not finite."""
    invalid = weights[~(np.isfinite(weights) & (weights >= 0))]
    if len(invalid):
        raise ValueError(f"{name} must be finite and not negative, but holds {invalid[0]}.")
