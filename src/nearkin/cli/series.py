"""Tables whose rows are time series: recognising them, and turning their columns into arrays."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin.io.table import RawTable, clean_strings, format_values

_ARCHIVE_NAME = re.compile(r"_(TRAIN|TEST)\.tsv(\.\w+)?$")
_MIN_ARCHIVE_COLUMNS = 10  # the archive's shortest series has 15 steps


def mark_leading_label(table: RawTable, is_series: bool = False) -> RawTable:
    """Make the first column the label, if the table is laid out as in the UCR archive.

    Such a table has no header, and its first column looks more like a label than its last. A file
    with the archive's kind of name holds series; any other is examined only if `is_series`.
    """
    is_archive = _has_archive_name(table)
    if table.has_header or table.label_column or not (is_archive or is_series):
        return table
    first, last = (_read_numbers(table, index) for index in (0, -1))
    if first is None or last is None or not _are_whole(first):
        return table
    if _are_whole(last) and len(np.unique(last)) <= len(np.unique(first)):
        return table
    return replace(table, label_column=table.columns[0], holds_series=is_archive)


def mark_later_archive(table: RawTable, step_count: int) -> RawTable:
    """Like `mark_leading_label`, for a file that a series model reads. It may have one row."""
    is_labeled = _has_archive_name(table) and len(table.columns) != step_count
    if table.has_header or table.label_column or not is_labeled:
        return table
    if (first := _read_numbers(table, 0)) is None or not _are_whole(first[~np.isnan(first)]):
        return table
    return replace(table, label_column=table.columns[0], holds_series=True)


def has_fractions(table: RawTable, column: str) -> bool:
    """Whether a column holds numbers, of which some are not whole."""
    numbers = _read_numbers(table, table.columns.index(column))
    return numbers is not None and not _are_whole(numbers[~np.isnan(numbers)])


def _has_archive_name(table: RawTable) -> bool:
    return len(table.columns) >= _MIN_ARCHIVE_COLUMNS and bool(_ARCHIVE_NAME.search(table.source))


def _read_numbers(table: RawTable, index: int) -> np.ndarray | None:
    """Return a column with NaN for its missing values, or None if it holds other text."""
    text = clean_strings(format_values(table.frame.to_series(index)))
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    is_text = numbers.is_null() & ~text.is_in(["", *table.missing_tokens])
    return None if is_text.any() else numbers.to_numpy()


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all())


def check_steps(steps: pl.DataFrame, source: str) -> None:
    for name, dtype in steps.schema.items():
        if not dtype.is_numeric():
            raise ValueError(
                f'{source}: column "{name}" does not hold numbers, so it cannot be a time step. '
                "Leave it out with --ignore, or give it a role with --id, --group or --time."
            )


def convert_to_series(frames: Sequence[pl.DataFrame], channel_count: int) -> np.ndarray:
    """Return the rows of all frames as a (series, channels, steps) array, padded with NaN."""
    step_count = max(frame.width for frame in frames) // channel_count
    series = np.full((sum(map(len, frames)), channel_count, step_count), np.nan)
    start = 0
    for frame in frames:
        shape = len(frame), channel_count, frame.width // channel_count
        series[start : start + len(frame), :, : shape[2]] = frame.to_numpy().reshape(shape)
        start += len(frame)
    return series
