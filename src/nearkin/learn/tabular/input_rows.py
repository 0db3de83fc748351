"""A self-tuned model's training rows as the user gave them, for explanations."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.columns.encoder import ColumnEncoder
from nearkin.columns.schema import ColumnType
from nearkin.columns.table import Column, Table, look_up_codes
from nearkin.estimators.row_array import RowArray

_PROBE_ROW_COUNT = 64  # rules out most dtypes before a pass over all the rows


class InputRows(NamedTuple):
    """The columns in use, side by side, with NaN where a value is missing.

    A category is a code into its column's `categories`, which only grow. A vector column takes
    one column of `values` for each component.
    """

    values: RowArray
    categories: list[tuple[str, ...]]

    @staticmethod
    def create(table: Table) -> "InputRows":
        """Return a copy of a table that the model's encoder has read."""
        values, categories = _flatten_table(table, [()] * table.shape[1])
        return InputRows(RowArray(values), categories)

    def append(self, table: Table) -> "InputRows":
        values, categories = _flatten_table(table, self.categories)
        return InputRows(self.values.append(values), categories)

    def remove(self, indices: np.ndarray) -> "InputRows":
        return self._replace(values=self.values.remove(indices))

    def take_table(self, indices: np.ndarray, encoder: ColumnEncoder) -> Table:
        """Return the rows at `indices`, as the model's `encoder` read them."""
        values, categories = self.values[indices].astype(np.float64), list[Any](self.categories)
        types = encoder.types_
        starts = np.cumsum([0, *(column_type.size for column_type in types)])
        codes = values[:, starts[:-1]]
        for index, column_type in enumerate(types):
            if column_type.name == "vector":
                categories[index] = values[:, starts[index] : starts[index + 1]]
                codes[:, index] = np.arange(len(values))
        return Table(
            codes, encoder.columns_, types, categories, hasattr(encoder, "feature_names_in_")
        )

    def decode_columns(self, indices: np.ndarray, types: list[ColumnType]) -> list[list[Any]]:
        """Return the Python values of the rows at `indices`, one list for each column."""
        boundaries = np.cumsum([column_type.size for column_type in types])[:-1]
        blocks = np.split(self.values[indices].astype(np.float64), boundaries, axis=1)
        columns = []
        for block, column_type, categories in zip(blocks, types, self.categories, strict=True):
            if column_type.name == "vector":
                columns.append([None if np.isnan(row).all() else row.tolist() for row in block])
            else:
                columns.append(Column(column_type, block[:, 0], categories).to_list())
        return columns


def flatten_table(table: Table) -> np.ndarray:
    """Return a table as numbers that are equal where its values are."""
    return _flatten_table(table, [()] * table.shape[1])[0]


def _flatten_table(
    table: Table, known_categories: list[tuple[str, ...]]
) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Return new values in the layout of `InputRows`, and the categories extended to cover them."""
    values = table.values.toarray() if sp.issparse(table.values) else table.values
    categories = list(known_categories)
    if any(column_type.name in ("categorical", "vector") for column_type in table.types):
        blocks = []
        for index, (_, column) in enumerate(table.iter_columns()):
            block = column.values
            if column.type.name == "vector":
                block = look_up_codes(column.categories, block, np.nan)
            elif column.type.name == "categorical":
                categories[index] = tuple(dict.fromkeys((*categories[index], *column.categories)))
                codes = {category: code for code, category in enumerate(categories[index])}
                new_codes = np.array([codes[category] for category in column.categories], float)
                block = look_up_codes(new_codes, block, np.nan)
            blocks.append(block)
        values = np.column_stack(blocks)
    return _copy_as_narrowest(values), categories


def _copy_as_narrowest(values: np.ndarray) -> np.ndarray:
    """Return a copy in the smallest dtype that changes no value. Codes and pixels need a byte."""
    for dtype in np.uint8, np.int16, np.float32:
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in values[:_PROBE_ROW_COUNT], values:
                narrow = rows.astype(dtype, order="C")
                if not ((narrow == rows) | (np.isnan(narrow) & np.isnan(rows))).all():
                    break
            else:
                return narrow
    return np.array(values, order="C")
