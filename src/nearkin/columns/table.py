"""Any frame, array, tensor, dict or sparse matrix as one block of numbers with typed columns."""

import datetime
import logging
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from nearkin.columns import forking, schema
from nearkin.columns.messages import format_list, quote_value
from nearkin.columns.parsing import DAY
from nearkin.columns.schema import BOOLEAN, CATEGORICAL, NUMERIC, ColumnType
from nearkin.search.arrays import convert_tensor

logger = logging.getLogger("nearkin")

TEMPORAL = ("date", "time", "duration")
_STRINGS = ColumnType("strings")  # text whose type is not inferred yet
_BLOCK_SIZE = 1_000_000  # values
_MAX_FALLBACK_CATEGORIES = 20  # up to here, numbers with an invalid value work well as categories
_EPOCH = datetime.datetime(1970, 1, 1)
_COMPATIBLE_TYPES = ({"numeric", "boolean"}, {"time", "duration"})


class Column(NamedTuple):
    """`values` is NaN where missing. Temporal values count days, since 1970 or since midnight.

    Categories and vectors are codes into `categories`: sorted strings, or the rows of an array.
    """

    type: ColumnType
    values: np.ndarray
    categories: Any = ()

    def to_list(self) -> list[Any]:
        """Return the Python values that the column stands for, with None where missing."""
        return [None if value != value else self._decode(value) for value in self.values.tolist()]

    def _decode(self, value: float) -> Any:
        name, unit = self.type[:2]
        if name not in TEMPORAL:
            if len(self.categories):
                return self.categories[int(value)]
            return value >= 0.5 if name == "boolean" else value + 0.0
        span = datetime.timedelta(milliseconds=round(value * 86_400_000))
        if name != "date":
            return span if name == "duration" else (_EPOCH + span).time()
        if unit == "zoned":
            return (_EPOCH + span).replace(tzinfo=datetime.UTC)
        return (_EPOCH + span).date() if value.is_integer() else _EPOCH + span


@dataclass(frozen=True)
class Table:
    """Columns side by side in `values`, each held as `Column` describes.

    `values` is a float array or a CSR matrix, and may be the caller's own: never write to it.
    Without `has_names`, the columns are called x0, x1 and so on.
    """

    values: Any
    names: list[str]
    types: list[ColumnType]
    categories: list[Any]
    has_names: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def get_column(self, index: int) -> Column:
        return Column(self.types[index], self.values[:, index], self.categories[index])

    def iter_columns(self) -> Iterator[tuple[str, Column]]:
        return ((name, self.get_column(index)) for index, name in enumerate(self.names))

    def take(self, rows: np.ndarray | slice) -> "Table":
        return replace(self, values=self.values[rows])

    def select(self, indices: Sequence[int]) -> "Table":
        if list(indices) == list(range(self.shape[1])):
            return self
        fields: list[Any] = [self.names, self.types, self.categories]
        names, types, categories = ([field[index] for index in indices] for field in fields)
        return Table(self.values[:, indices], names, types, categories, self.has_names)


def as_table(X: Any, missing_token: str | None = None) -> Table:
    """Read `X` and infer the type of each column. `missing_token` also marks a missing value."""
    return _read_table(_unwrap_input(X), None, None, missing_token)


def conform_table(
    X: Any,
    types: Sequence[ColumnType | None],
    names: Sequence[str] | None = None,
    indices: Sequence[int] | None = None,
    model: Any = None,
    missing_token: str | None = None,
) -> Table:
    """Read the columns that a model needs, as the `types` that they had in training.

    They are found by their `names` if `X` has names too. Otherwise they are at `indices` among
    the `n_features_in_` columns of `model`, or are all of them. A type of None is inferred.
    """
    source = _unwrap_input(X, has_vectors=any(type_ and type_.name == "vector" for type_ in types))
    given, has_names = _get_names(source)
    if names is not None and (has_names or set(names) <= set(given)):
        lookup = {name: index for index, name in enumerate(given)}
        if absent := [name for name in names if name not in lookup]:
            raise ValueError(
                f"The model needs columns that the data lacks: {format_list(absent, 10)}. "
                "Add them under the names they had in training."
            )
        indices = [lookup[name] for name in names]
    elif source.shape[1] != (expected := getattr(model, "n_features_in_", len(types))):
        raise ValueError(
            f"X has {source.shape[1]} features, but {type(model).__name__} is expecting "
            f"{expected} features as input."
        )
    return _read_table(source, indices, types, missing_token)


def get_column_names(X: Any) -> list[str]:
    """Return the names that `as_table` gives the columns of `X`, without reading their values."""
    source = _unwrap_input(X)
    names, has_names = _get_names(source)
    return names if has_names else [f"x{index}" for index in range(source.shape[1])]


def look_up_codes(entries: np.ndarray, codes: np.ndarray, missing: float) -> np.ndarray:
    """Return each code's entry, and `missing` where the code is NaN."""
    padded = np.concatenate([entries, np.full((1, *entries.shape[1:]), missing)])
    return padded[np.nan_to_num(codes, nan=len(entries)).astype(np.intp)]


def format_category(value: Any) -> str | None:
    """Return a value as the string that names its category, or None if it is missing."""
    if isinstance(value, str):
        return str(value) or None
    # A missing value turns a column of integers into floats, and 3.0 must still match 3.
    return None if is_missing(value) else str(value).removesuffix(".0")


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA, which compares as itself."""
    is_equal = value is not None and value == value
    return not is_equal if isinstance(is_equal, bool | np.bool_) else is_equal is value


class _Lists(NamedTuple):
    """Columns of Python values, by name."""

    columns: dict[str, list[Any]]
    shape: tuple[int, int]


def _unwrap_input(X: Any, has_vectors: bool = False) -> Any:
    """Return `X` as a Table, a Narwhals frame, `_Lists`, a 2-D array or a CSR matrix."""
    if isinstance(X, Table):
        return X
    if isinstance(X, Mapping) and not sp.issparse(X):
        depths = set(map(_measure_depth, X.values()))
        if 0 in depths or (has_vectors and max(depths, default=0) < 2):  # a single row
            X = [X]
        elif len(lengths := {len(values) for values in X.values()}) == 1:
            columns = {str(name): list(convert_tensor(values)) for name, values in X.items()}
            X = _Lists(columns, (lengths.pop(), len(columns)))
        else:
            raise ValueError(f"The columns of X must have one length, not {sorted(lengths)}.")
    if isinstance(X, list | tuple) and len(X) and all(isinstance(row, Mapping) for row in X):
        keys = dict.fromkeys(key for row in X for key in row)
        X = _Lists({str(key): [row.get(key) for row in X] for key in keys}, (len(X), len(keys)))
    source = X if isinstance(X, _Lists) else nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(source, nw.DataFrame | _Lists):
        return check_array(convert_tensor(X), "csr", dtype=None, ensure_all_finite=False)
    if 0 in source.shape:
        raise ValueError(f"The table is empty: it has shape {source.shape}.")
    return source


def _measure_depth(value: Any) -> int:
    """Return 0 for a scalar, 1 for a sequence of scalars, and so on."""
    if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
        return 0
    return value.ndim if hasattr(value, "detach") else 1 + _measure_depth(next(iter(value), 0))


def _get_names(source: Any) -> tuple[list[str], bool]:
    """Return the column names, and False if they are mere positions such as pandas' 0, 1, 2."""
    if isinstance(source, Table):
        return source.names if source.has_names else [], source.has_names
    if not isinstance(source, nw.DataFrame | _Lists):
        return [], False
    names = list(source.columns)
    return list(map(str, names)), names != list(range(len(names)))


def _read_table(
    source: Any,
    indices: Sequence[int] | None,
    types: Sequence[ColumnType | None] | None,
    missing_token: str | None,
) -> Table:
    given, has_names = _get_names(source)
    indices = range(source.shape[1]) if indices is None else indices
    names = [given[index] if has_names else f"x{index}" for index in indices]
    if hasattr(source, "dtype") and source.dtype.kind in "fiub":
        if source.dtype not in (np.float32, np.float64):
            source = source.astype(np.float32 if source.dtype.itemsize <= 2 else np.float64)
        values, count = sp.csr_matrix(source) if sp.issparse(source) else source, source.shape[1]
        source = Table(values, [""] * count, [NUMERIC] * count, [()] * count)
    if isinstance(source, Table):
        table = replace(source.select(indices), names=names)
        pairs = set(zip(table.types, types or table.types, strict=True))
        if all(old == new or old.name == (new or old).name == "numeric" for old, new in pairs):
            return table
        if sp.issparse(source.values):
            source = replace(source, values=source.values.toarray())
    types = types or [None] * len(names)
    # Columns are copied in one at a time, so that only one is held twice.
    table = Table(np.empty((source.shape[0], len(names)), order="F"), names, [], [], has_names)
    for index, column in enumerate(_iter_raw_columns(source, indices, types, names)):
        column = _resolve_column(column, types[index], names[index], missing_token)
        table.values[:, index] = column.values
        table.types.append(column.type)
        table.categories.append(column.categories)
    return table


def _iter_raw_columns(
    source: Any, indices: Sequence[int], types: Sequence[ColumnType | None], names: list[str]
) -> Iterator[Column]:
    """Yield the columns by their stored types. Numbers go in blocks, which saves many calls."""
    is_frame = isinstance(source, nw.DataFrame)
    dtypes, labels = (source.schema.dtypes(), source.columns) if is_frame else ([], [])
    is_blocked = is_frame and source.implementation.is_polars() and forking.is_polars_blocked()
    is_number = [not is_blocked and _is_numpy_number(dtype) for dtype in dtypes]
    step = max(1, _BLOCK_SIZE // source.shape[0])
    for start in range(0, len(indices), step):
        chunk, numeric = indices[start : start + step], {}
        if selected := [index for index in chunk if is_frame and is_number[index]]:
            block = source[:, selected].to_numpy().astype(np.float64, copy=False)
            numeric = dict(zip(selected, block.T, strict=True))
        for position, index in enumerate(chunk, start):
            name, as_text = names[position], (types[position] or NUMERIC).name == "categorical"
            if index in numeric and not as_text:
                yield Column(NUMERIC, numeric[index])
            elif is_frame:
                yield _read_series(source.get_column(labels[index]), as_text, is_blocked)
            elif isinstance(source, Table):
                yield source.get_column(index)
            elif isinstance(source, _Lists):
                yield _read_objects(source.columns[name], name, as_text)
            else:
                yield _read_objects(list(source[:, index]), name, as_text)


def _is_numpy_number(dtype: Any) -> bool:
    return dtype.is_numeric() and dtype not in (nw.Decimal, nw.Int128, nw.UInt128)


def _read_series(series: nw.Series[Any], as_text: bool, is_blocked: bool) -> Column:
    dtype, name = series.dtype, str(series.name)
    if dtype == nw.Struct:
        raise ValueError(f'Column "{name}" holds records. Split it into columns, or drop it.')
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        # From about 2,000 rows on, Polars encodes strings faster than a dict does.
        if len(series) > 2000 and series.implementation.is_polars() and not is_blocked:
            strings = series.cast(nw.String).fill_null("")
            distinct = strings.unique().to_list()
            column = _encode_categories(distinct)
            codes = strings.cast(nw.Enum(distinct)).to_native().to_physical().to_numpy()
            column = column._replace(values=column.values[codes])
        else:
            column = _encode_categories(series.to_list())
        counts = _count_codes(column)
        is_inferred = dtype == nw.String and not schema.are_repeated_codes(
            column.categories, counts
        )
        return column._replace(type=_STRINGS if is_inferred else CATEGORICAL)
    if is_blocked or (as_text and dtype != nw.Boolean):
        return _read_objects(series.to_list(), name, as_text)
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = series.cast(nw.Float64).to_numpy()
        return Column(NUMERIC if dtype.is_numeric() else BOOLEAN, values)
    if dtype in (nw.Date, nw.Datetime):
        days = series.dt.timestamp("us").cast(nw.Float64).to_numpy() / DAY
        zone = "zoned" if getattr(dtype, "time_zone", None) else "naive"
        return Column(ColumnType("date", zone), np.where(series.is_null(), np.nan, days))
    if dtype == nw.Duration:
        return Column(ColumnType("duration"), series.to_numpy() / np.timedelta64(1, "D"))
    objects = list(series.to_numpy()) if dtype.is_nested() else series.to_list()
    return _read_objects(objects, name, as_text)


def _read_objects(values: list[Any], name: str, as_text: bool) -> Column:
    """Read Python values by their classes. Strings, and any mixture, are inferred later."""
    if as_text:
        return _encode_categories(values)
    sequences = (list, tuple, np.ndarray)
    if any(issubclass(cls, sequences) or hasattr(cls, "detach") for cls in set(map(type, values))):
        return _encode_vectors(values, name)
    try:
        distinct = [value for value in dict.fromkeys(values) if not is_missing(value)]
    except TypeError:  # an unhashable value
        return _encode_categories(values)
    converted = {value: _convert_object(value) for value in distinct}
    types = {column_type for column_type, _ in converted.values()} or {NUMERIC}
    if CATEGORICAL in types:
        return _encode_categories(values)
    if _STRINGS in types or (len(types) > 1 and types != {NUMERIC, BOOLEAN}):
        return _encode_categories(values)._replace(type=_STRINGS)
    array = np.array([converted.get(value, (None, np.nan))[1] for value in values], np.float64)
    return Column(max(types), array)


def _convert_object(value: Any) -> tuple[ColumnType, float]:
    """Return the type of one Python value, and its number if it has one."""
    if isinstance(value, str):
        return _STRINGS, np.nan
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return ColumnType("duration"), np.timedelta64(value) / np.timedelta64(1, "D")
    if isinstance(value, bool | np.bool_ | numbers.Real) or type(value).__name__ == "Decimal":
        return BOOLEAN if isinstance(value, bool | np.bool_) else NUMERIC, float(value)
    if isinstance(value, datetime.time):
        moment = datetime.datetime.combine(_EPOCH, value, None)
        return ColumnType("time"), (moment - _EPOCH) / datetime.timedelta(1)
    value = getattr(value, "start_time", value)  # a pandas Period
    if is_zoned := isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if not isinstance(value, datetime.date | np.datetime64):
        return CATEGORICAL, np.nan
    days = int(np.datetime64(value, "us").astype(np.int64)) / DAY
    return ColumnType("date", "zoned" if is_zoned else "naive"), days


def _encode_categories(values: list[Any]) -> Column:
    try:
        strings = {value: format_category(value) for value in dict.fromkeys(values)}
    except TypeError:  # an unhashable value
        return _encode_categories(list(map(format_category, values)))
    categories = sorted({text for text in strings.values() if text is not None})
    indices = {text: float(index) for index, text in enumerate(categories)}
    codes = {value: np.nan if text is None else indices[text] for value, text in strings.items()}
    array = np.fromiter(map(codes.__getitem__, values), np.float64, len(values))
    return Column(CATEGORICAL, array, tuple(categories))


def _encode_vectors(values: list[Any], name: str) -> Column:
    """Equal vectors share a code, so that copies of a row still compare equal in a Table."""
    rows = [n for n, v in enumerate(values) if hasattr(v, "__len__") or not is_missing(v)]
    try:
        vectors = np.array([convert_tensor(values[row]) for row in rows])
        vectors = vectors.reshape(len(rows), -1)
        vectors = vectors.astype(np.float32 if vectors.dtype == np.float32 else np.float64)
        keys = vectors.view(f"V{vectors[0].nbytes}")[:, 0]
    except (TypeError, ValueError, IndexError):
        raise ValueError(
            f'Column "{name}" holds lists that are not numeric vectors of one length. '
            "Correct it, or drop it."
        ) from None
    if np.isinf(vectors).any():
        raise ValueError(f'Column "{name}" holds infinity. Replace it with a number or NaN.')
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    codes = np.full(len(values), np.nan)
    codes[rows] = inverse
    return Column(ColumnType("vector", size=vectors.shape[1]), codes, vectors[first_rows])


def _resolve_column(
    column: Column, expected: ColumnType | None, name: str, missing_token: str | None
) -> Column:
    """Give a column the `expected` type or, without one, the type that its strings show."""
    is_text = column.type in (_STRINGS, CATEGORICAL)
    if is_text and missing_token in column.categories:
        kept = [None if text == missing_token else text for text in column.categories]
        column = _expand_codes(_encode_categories(kept), column)._replace(type=column.type)
    if expected is None and column.type != _STRINGS:
        return column
    if expected and expected.name == "categorical":
        return (column if is_text else _encode_categories(column.to_list()))._replace(type=expected)
    if expected and np.isnan(column.values).all():
        vectors = np.empty((0, expected.size))
        return Column(expected, column.values, vectors if expected.name == "vector" else ())
    if expected and not is_text:
        _check_stored_type(column, expected, name)
        return column._replace(type=expected)
    strings = [text.strip() for text in column.categories]
    if expected:
        parsed = schema.parse_strings(strings, expected, schema.Dialect())
    else:
        parsed = schema.infer_type(strings, _count_codes(column), schema.Dialect())
    index, reason = min(parsed.invalid.items(), default=(0, ""))
    if reason and not expected and len(strings) <= _MAX_FALLBACK_CATEGORIES:
        warning = f"is read as categories: {quote_value(strings[index])} {reason}."
        parsed = parsed._replace(type=CATEGORICAL, warning=warning)
    elif reason:
        context = f"was {expected.name} in training" if expected else f"is {parsed.type.name}"
        advice = "" if expected else ", give the column a categorical dtype"
        raise ValueError(
            f'Column "{name}" {context}, but {quote_value(strings[index])} '
            f"{_remove_file_advice(reason)}. Correct it{advice}, or leave the value missing."
        )
    if parsed.warning:
        logger.warning('Column "%s" %s.', name, _remove_file_advice(parsed.warning).rstrip("."))
    if parsed.type.name == "categorical":
        return column._replace(type=CATEGORICAL)
    if parsed.type.name == "vector":
        return _expand_codes(_encode_vectors(list(parsed.values), name), column)
    entries = np.array(parsed.values, np.float64) / (DAY if parsed.type.name in TEMPORAL else 1)
    return _expand_codes(Column(expected or parsed.type, entries), column)


def _expand_codes(distinct: Column, codes: Column) -> Column:
    """Return the entry of `distinct` for each of the `codes`."""
    return distinct._replace(values=look_up_codes(distinct.values, codes.values, np.nan))


def _count_codes(column: Column) -> list[int]:
    codes = column.values[~np.isnan(column.values)].astype(np.intp)
    return np.bincount(codes, minlength=len(column.categories)).tolist()


def _remove_file_advice(message: str) -> str:
    """Cut a message before the arguments of `read_table` that it advises."""
    return re.split(r", or pass `|\. Pass `", message)[0]


def _check_stored_type(column: Column, expected: ColumnType, name: str) -> None:
    actual, values = column.type, column.values
    names = {actual.name, expected.name}
    if expected.unit == schema.ANY_UNIT and actual.name == "duration":
        return
    if len(names) > 1 and names not in _COMPATIBLE_TYPES:
        reason = f"now holds {schema.NOUNS.get(actual.name, 'text')}"
    elif actual.size != expected.size:
        reason = f"now has length {actual.size}, not {expected.size}"
    elif {actual.unit, expected.unit} == {"zoned", "naive"}:
        reason = f"is now {actual.unit}, not {expected.unit}: match the time zone"
    elif expected.unit == "%" and actual.unit != "%":
        reason = 'now has no % sign: give strings such as "10%"'
    elif expected.name == "boolean" and np.nansum(np.abs(values * (1 - values))):
        reason = "now holds numbers other than 0 and 1"
    else:
        return
    raise ValueError(f'Column "{name}" was {expected.name} in training, but {reason}. Convert it.')
