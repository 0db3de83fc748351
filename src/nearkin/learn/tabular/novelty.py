"""Novelty in a self-tuned table model, whose space is a poor measure of it.

That space may clip a column's tails, give it little weight or drop it. An embedding also draws the
training rows closer to each other than new rows will be. So distances are measured between
standardized rows, and each numeric column is checked against its training range.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.columns import ColumnEncoder, Table
from nearkin.columns.table import get_column_names
from nearkin.learn.tabular.input_rows import InputRows
from nearkin.learn.tabular.spaces import Space, create_standard_space
from nearkin.search import Index
from nearkin.search.threads import split_range

# A bound lies this many tail lengths beyond a column's extreme, at least. A tail runs from the
# median to that extreme. Of 750 Gaussian rows, that is 4 standard deviations from the mean.
_MIN_TOLERANCE = 0.25
# In a table with heavy tails the tolerance grows, until only this fraction of the training rows
# would be outside the bounds of the other rows.
_MAX_OUTSIDE_FRACTION = 0.01
_BLOCK_VALUES = 500_000
_MAX_SCALING_ROWS = 20_000

_standardized: weakref.WeakKeyDictionary[Index, tuple[Space, Index]] = weakref.WeakKeyDictionary()


def get_standardized_index(
    searched: Index, input_rows: InputRows, encoder: ColumnEncoder
) -> tuple[Space, Index]:
    """Return the rows of a model's `searched` index at unit variance, built on first use."""
    if (cached := _standardized.get(searched)) is None:
        indices = np.arange(len(searched))
        sample = input_rows.take_table(indices[:: 1 + len(indices) // _MAX_SCALING_ROWS], encoder)
        space = create_standard_space(encoder, sample)
        output_count = len(encoder.get_source_indices())
        blocks = [
            space.transform_table(input_rows.take_table(indices[span], encoder), 1)
            for span in split_range(len(indices), 1 + _BLOCK_VALUES // output_count)
        ]
        rows = sp.vstack(blocks, "csr") if sp.issparse(blocks[0]) else np.concatenate(blocks)
        cached = _standardized[searched] = space, Index(rows)
    return cached


class ColumnRanges(NamedTuple):
    """The extremes of each output of `encoder`, which reads numeric columns without scaling."""

    encoder: ColumnEncoder
    minimums: np.ndarray
    maximums: np.ndarray
    tolerance: float

    @staticmethod
    def fit(encoder: ColumnEncoder, table: Table) -> "ColumnRanges | None":
        """Measure the columns of `encoder`. Dates are left out, since new ones are expected."""
        is_numeric = np.isin(encoder.type_names_, ("numeric", "duration", "vector"))
        if encoder.sparse_ or not is_numeric.any():
            return None
        encoder = encoder.select_columns(is_numeric)
        if encoder.scale != "none":
            encoder = encoder.with_scale("none", table.take(slice(1)))
        table = encoder.read(table)
        (minimums, low_rows, next_lows), (maximums, high_rows, next_highs) = (
            _find_extremes(encoder, table, sign) for sign in (-1, 1)
        )
        # Only the row that holds an extreme can lie outside the range of the other rows.
        low_tails, high_tails = _measure_tails(next_lows, next_highs, encoder.medians_)
        with np.errstate(divide="ignore", invalid="ignore"):
            excesses = np.append(
                (next_lows - minimums) / low_tails, (maximums - next_highs) / high_tails
            )
        rows, is_finite = np.append(low_rows, high_rows), np.isfinite(excesses)
        row_excesses = np.zeros(table.shape[0])
        np.maximum.at(row_excesses, rows[is_finite], excesses[is_finite])
        tolerance = np.quantile(row_excesses, 1 - _MAX_OUTSIDE_FRACTION, method="higher")
        # Where many rows alone vary a column, as in pixels or counts, new rows will do so too.
        if len(np.unique(rows[np.isinf(excesses)])) > _MAX_OUTSIDE_FRACTION * table.shape[0]:
            is_constant = minimums == maximums
            minimums[is_constant], maximums[is_constant] = -np.inf, np.inf
        return ColumnRanges(encoder, minimums, maximums, max(_MIN_TOLERANCE, float(tolerance)))

    def extend(self, X: Any) -> "ColumnRanges":
        """Return ranges that also hold the rows of `X`."""
        minimums, maximums = self.minimums.copy(), self.maximums.copy()
        if (present := self._read_present_columns(X)) is not None:
            encoder, table, outputs = present
            minimums[outputs] = np.minimum(minimums[outputs], _find_extremes(encoder, table, -1)[0])
            maximums[outputs] = np.maximum(maximums[outputs], _find_extremes(encoder, table, 1)[0])
        return self._replace(minimums=minimums, maximums=maximums)

    def find_outside_rows(self, X: Any) -> np.ndarray | bool:
        """Return whether each row has a value beyond its column's bounds."""
        if (present := self._read_present_columns(X)) is None:
            return False
        encoder, table, outputs = present
        low_tails, high_tails = _measure_tails(self.minimums, self.maximums, self.encoder.medians_)
        lower = (self.minimums - self.tolerance * low_tails)[outputs]
        upper = (self.maximums + self.tolerance * high_tails)[outputs]
        is_outside = np.empty(table.shape[0], bool)
        for span in _split_blocks(encoder, table):
            values = encoder.encode(table.take(span))
            is_outside[span] = ((values < lower) | (values > upper)).any(axis=1)
        return is_outside

    def _read_present_columns(self, X: Any) -> tuple[ColumnEncoder, Table, np.ndarray] | None:
        """A frame need not have the columns that a model dropped. Also return the outputs read."""
        encoder, names = self.encoder, get_column_names(X)
        is_present = np.isin(encoder.columns_, names)
        if not np.isin(getattr(encoder, "feature_names_in_", []), names).any():
            is_present[:] = True  # the columns are matched by position
        if not is_present.any():
            return None
        outputs = is_present[encoder.get_source_indices()]
        encoder = encoder if is_present.all() else encoder.select_columns(is_present)
        return encoder, encoder.read(X), outputs


def _split_blocks(encoder: ColumnEncoder, table: Table) -> list[slice]:
    return split_range(table.shape[0], 1 + _BLOCK_VALUES // len(encoder.medians_))


def _find_extremes(
    encoder: ColumnEncoder, table: Table, sign: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each output's maximum (minimum for sign -1), its row, and that of the other rows."""
    columns = np.arange(len(encoder.medians_))
    extremes, rows = sign * encoder.medians_, np.zeros(len(columns), np.intp)
    runners_up = extremes
    for span in _split_blocks(encoder, table):
        values = np.multiply(encoder.encode(table.take(span)).T, sign, order="C")
        block_rows = values.argmax(axis=1)
        block_extremes = values[columns, block_rows]
        values[columns, block_rows] = -np.inf
        candidates = runners_up, values.max(axis=1), np.minimum(extremes, block_extremes)
        runners_up = np.max(candidates, axis=0)
        rows = np.where(block_extremes > extremes, span.start + block_rows, rows)
        extremes = np.maximum(extremes, block_extremes)
    return sign * extremes, rows, sign * runners_up


def _measure_tails(
    minimums: np.ndarray, maximums: np.ndarray, medians: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the lower and upper tails. An empty tail takes the whole range."""
    low, high, whole = medians - minimums, maximums - medians, maximums - minimums
    return np.where(low > 0, low, whole), np.where(high > 0, high, whole)
