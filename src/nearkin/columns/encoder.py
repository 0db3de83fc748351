"""The transformer from a raw table to the numeric rows that a search takes."""

import copy
import logging
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin.columns.roles import find_identifiers
from nearkin.columns.scaling import SCALES
from nearkin.columns.schema import ColumnType, match_categories
from nearkin.columns.table import Column, Table, as_table, conform_table, look_up_codes
from nearkin.columns.text import is_free_text, mark_words, select_words

logger = logging.getLogger("nearkin")

# Each category is an output column, and feature weights are learned on dense rows.
MAX_CATEGORIES = 200
# Narrow sparse rows search faster dense, and can then have their weights learned.
_MAX_DENSIFIED_FEATURES = 1000
_MAX_DENSIFIED_SIZE = 50_000_000
# Beyond both of these, dense one-hot rows are out of proportion to the codes that they stand for.
_MAX_DENSE_ONE_HOT_SIZE = 5_000_000
_MAX_OUTPUTS_PER_COLUMN = 16
_MISSING_CATEGORY = ""


class ColumnEncoder(TransformerMixin, BaseEstimator):
    """Turn a table into numbers: scaled numeric columns first, then one-hot categories.

    Booleans, temporal values and the components of vectors count as numbers. A missing number
    takes the column's median, and a missing category is a category of its own. An unseen category
    is all zeros, equally far from every seen one. Free text is 1 for each common word that it
    contains. Frames are matched by column name, in any order; arrays by position.

    Parameters
    ----------
    scale : {"standard", "minmax", "rank", "blend", "none"}, default="standard"
        The scaling of numeric columns. "blend" is midway between "standard" and "rank".
        One-hot columns are never scaled.
    drop_identifiers : bool, default=True
        Whether to set aside, with a notice, columns of row numbers, names and other identifiers.

    Attributes
    ----------
    columns_ : list of str
        The input columns in use. `transform` needs no others.
    schema_ : list of str
        The encoded `ColumnType` of each column in use. Later input is checked against it.
    set_aside_ : dict
        The reason, by column name, why each other column is left out.
    text_columns_ : list of str
        The categorical columns that hold free text. Their `categories_` are words.
    categories_ : list of tuple of str
        The categories of each categorical column in use. The empty string stands for missing.
    is_mostly_zeros_ : bool
        Whether the one-hot output is so wide and long that a model should hold it sparse.
    """

    def __init__(self, scale: str = "standard", drop_identifiers: bool = True) -> None:
        self.scale = scale
        self.drop_identifiers = drop_identifiers

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the types, categories, medians and scaling of `X`.

        `y` serves only to find timestamps and serial numbers in rows that are sorted by it.
        """
        if self.scale not in SCALES:
            raise ValueError(f"Unknown scale {self.scale!r}. Use one of: {', '.join(SCALES)}.")
        table = as_table(X)
        row_count, self.n_features_in_ = table.shape
        if table.has_names:
            self.feature_names_in_ = np.array(table.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self.sparse_ = sp.issparse(table.values) and (
            self.n_features_in_ > _MAX_DENSIFIED_FEATURES
            or row_count * self.n_features_in_ > _MAX_DENSIFIED_SIZE
        )
        self._choose_columns(table, y)
        table = self.read(table)
        numbers = self._extract_numbers(table)
        self.medians_ = _compute_medians(numbers)
        self.scaling_ = SCALES[self.scale](self._fill_missing(numbers))
        self.categories_, self.text_columns_ = [], []
        for index in self._find_categorical():
            name, column = table.names[index], table.get_column(index)
            words = select_words(column) if is_free_text(column) else ()
            self.text_columns_ += [name] if words else []
            self.categories_.append(words or _select_categories(column, name))
        output_count = len(self.get_source_indices())
        self.is_mostly_zeros_ = (
            row_count * output_count > _MAX_DENSE_ONE_HOT_SIZE
            and output_count > _MAX_OUTPUTS_PER_COLUMN * (numbers.shape[1] + len(self.categories_))
        )
        return self

    @property
    def types_(self) -> list[ColumnType]:
        return list(map(ColumnType.decode, self.schema_))

    @property
    def type_names_(self) -> list[str]:
        return [column_type.name for column_type in self.types_]

    def transform(self, X: Any) -> Any:
        """Return rows of shape (n_rows, n_outputs). Wide sparse input stays sparse."""
        check_is_fitted(self)
        return self.encode(self.read(X))

    def read(self, X: Any) -> Table:
        """Return the `columns_` of `X`, checked and read as the types they had in training."""
        names = self.columns_ if hasattr(self, "feature_names_in_") else None
        if isinstance(X, Table) and X.names == self.columns_ and X.types == self.types_:
            table = X  # it was read before, and an array's other columns are already gone
        else:
            table = conform_table(X, self.types_, names, self.positions_.tolist(), self)
        if np.isinf(table.values.data if sp.issparse(table.values) else table.values).any():
            rows, columns = (abs(table.values) == np.inf).nonzero()
            raise ValueError(
                f'Column "{self.columns_[columns[0]]}" holds infinity, first at row index '
                f"{rows[0]}. Replace it with a number, or leave the value missing."
            )
        return table

    def encode(self, table: Table) -> Any:
        """Finish `transform` for any rows of a table that `read` returned."""
        numbers = self.scaling_.apply(self._fill_missing(self._extract_numbers(table)))
        if not self.categories_:
            return numbers if self.sparse_ else np.ascontiguousarray(numbers)
        start = numbers.shape[1]
        rows = np.zeros((len(numbers), start + sum(map(len, self.categories_))))
        rows[:, :start] = numbers
        for index, categories in zip(self._find_categorical(), self.categories_, strict=True):
            column = table.get_column(index)
            if self.columns_[index] in self.text_columns_:
                rows[:, start : start + len(categories)] = mark_words(column, categories)
            else:
                given = [*column.categories, _MISSING_CATEGORY]
                matches = np.array(match_categories(given, categories))
                codes = look_up_codes(matches[:-1], column.values, matches[-1])
                seen = np.flatnonzero(codes < len(categories))
                rows[seen, start + codes[seen]] = 1
            start += len(categories)
        return rows

    def get_categories(self) -> dict[str, tuple[str, ...]]:
        """Return `categories_` by column name."""
        names = [self.columns_[index] for index in self._find_categorical()]
        return dict(zip(names, self.categories_, strict=True))

    def get_source_indices(self) -> np.ndarray:
        """Return, for each output column, the index in `columns_` that it comes from."""
        counts = np.array([len(categories) for categories in self.categories_], np.intp)
        return np.concatenate([self._find_numeric(), np.repeat(self._find_categorical(), counts)])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the output columns: "column", "column[3]" in a vector, or "column=category"."""
        check_is_fitted(self)
        names = []
        for name, (type_name, _, _, size) in zip(self.columns_, self.types_, strict=True):
            if type_name != "categorical":
                names += [f"{name}[{n}]" for n in range(size)] if type_name == "vector" else [name]
        for name, categories in self.get_categories().items():
            names += [f"{name}={category}" for category in categories]
        return np.array(names, dtype=object)

    def decode(self, rows: np.ndarray, digits: int = 12) -> dict[str, list[Any]]:
        """Return the values that output `rows` came from, by column. A NaN gives None.

        Numbers are rounded to `digits` digits of their column's scale, to remove rounding noise.
        """
        start, sources, types = len(self.medians_), self._find_numeric(), self.types_
        numbers = self.scaling_.invert(rows[:, :start]).reshape(len(rows), start)
        extremes = self.scaling_.invert(np.outer([-1, 1], np.ones(start)))
        magnitudes = np.floor(np.log10(np.abs(extremes).max(axis=0, initial=1e-300)))
        values: dict[int, list[Any]] = {}
        for index, first in zip(*np.unique(sources, return_index=True), strict=True):
            if types[index].name == "vector":
                values[index] = numbers[:, sources == index].tolist()
                continue
            decimals = digits - 1 - int(magnitudes[first])
            rounded = np.array([round(value, decimals) for value in numbers[:, first].tolist()])
            values[index] = Column(types[index], rounded).to_list()
        for index, categories in zip(self._find_categorical(), self.categories_, strict=True):
            is_hot = rows[:, start : start + len(categories)] > 0.5
            max_count = None if self.columns_[index] in self.text_columns_ else 1
            values[index] = [
                " ".join(categories[code] for code in np.flatnonzero(row)[:max_count]) or None
                for row in is_hot
            ]
            start += len(categories)
        return {name: values[index] for index, name in enumerate(self.columns_)}

    def with_scale(self, scale: str, X: Any) -> Self:
        """Return this encoder with another `scale`, which is fitted to `X`."""
        if scale == self.scale:
            return self
        other = copy.copy(self)
        other.scale = scale
        other.scaling_ = SCALES[scale](self._fill_missing(self._extract_numbers(self.read(X))))
        return other

    def select_columns(self, mask: np.ndarray) -> Self:
        """Return a copy that knows and needs only the `columns_` where `mask` is True."""
        other = copy.copy(self)
        kept, numeric = np.flatnonzero(mask), np.flatnonzero(mask[self._find_numeric()])
        other.positions_ = self.positions_[kept]
        other.columns_ = [self.columns_[index] for index in kept]
        other.schema_ = [self.schema_[index] for index in kept]
        other.medians_, other.scaling_ = self.medians_[numeric], self.scaling_.select(numeric)
        categorical = np.flatnonzero(mask[self._find_categorical()])
        other.categories_ = [self.categories_[index] for index in categorical]
        return other

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def _choose_columns(self, table: Table, y: Any) -> None:
        self.set_aside_: dict[str, str] = {}
        if not sp.issparse(table.values):
            if self.drop_identifiers and table.shape[1] > 1:
                self.set_aside_ = find_identifiers(table.iter_columns(), y)
            empty = np.flatnonzero(np.isnan(table.values).all(axis=0))
            self.set_aside_ |= {table.names[index]: "it is empty" for index in empty}
        notices = [f'column "{name}": {reason}' for name, reason in self.set_aside_.items()]
        if len(self.set_aside_) == table.shape[1]:
            raise ValueError(f"No column is left to learn from ({'; '.join(notices[:10])}).")
        for notice in notices:
            logger.warning("Setting aside %s.", notice)
        self.positions_ = np.flatnonzero([name not in self.set_aside_ for name in table.names])
        self.columns_ = [table.names[index] for index in self.positions_]
        self.schema_ = [table.types[index].encode() for index in self.positions_]

    def _extract_numbers(self, table: Table) -> Any:
        """Return every column but the categorical ones, with vectors expanded."""
        numbers, names = table.values, self.type_names_
        if "vector" in names:
            blocks = [
                look_up_codes(column.categories, column.values, np.nan)
                if column.type.name == "vector"
                else column.values
                for _, column in table.iter_columns()
                if column.type.name != "categorical"
            ]
            numbers = np.column_stack(blocks)
        elif "categorical" in names:
            numbers = numbers[:, self._find_numeric()]
        if self.sparse_ == sp.issparse(numbers):
            return numbers
        return sp.csr_matrix(numbers) if self.sparse_ else numbers.toarray()

    def _fill_missing(self, numbers: Any) -> Any:
        is_missing = np.isnan(numbers.data if self.sparse_ else numbers)
        if not is_missing.any():
            return numbers
        if not self.sparse_:
            return np.where(is_missing, self.medians_, numbers)
        filled = numbers.copy()
        filled.data[is_missing] = 0
        return filled

    def _find_numeric(self) -> np.ndarray:
        """Return the index in `columns_` of each numeric output."""
        sizes = [size * (name != "categorical") for name, _, _, size in self.types_]
        return np.repeat(np.arange(len(sizes)), sizes)

    def _find_categorical(self) -> np.ndarray:
        return np.flatnonzero([name == "categorical" for name in self.type_names_])


def _compute_medians(numbers: Any) -> np.ndarray:
    medians = np.zeros(numbers.shape[1])
    for index, column in enumerate(() if sp.issparse(numbers) else numbers.T):
        if len(values := column[~np.isnan(column)]):
            middle = len(values) // 2
            values.partition(middle)  # at one rank: several times faster than `np.median`'s two
            medians[index] = (
                float(values[: len(values) - middle].max()) + float(values[middle])
            ) / 2
    return medians


def _select_categories(column: Column, name: str) -> tuple[str, ...]:
    categories = (*column.categories, _MISSING_CATEGORY)
    codes = np.nan_to_num(column.values, nan=len(column.categories)).astype(np.intp)
    counts = np.bincount(codes, minlength=len(categories))
    if (category_count := np.count_nonzero(counts)) > MAX_CATEGORIES:
        logger.warning(
            'Column "%s" has %d categories. All but the %d most common count as one.',
            *(name, category_count, MAX_CATEGORIES),
        )
    common = np.argsort(-counts, kind="stable")[: min(category_count, MAX_CATEGORIES)]
    return tuple(categories[code] for code in np.sort(common))
