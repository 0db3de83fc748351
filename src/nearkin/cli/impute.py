"""nearkin impute"""

import math
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from nearkin.cli.columns import (
    check_missing_tokens,
    choose_target,
    find_columns,
    iter_columns,
    load_data,
)
from nearkin.cli.messages import logger, show_progress
from nearkin.cli.options import ImputeOptions, ReadingOptions
from nearkin.cli.outputs import append_columns
from nearkin.columns import SCALES, find_identifiers
from nearkin.columns.messages import format_count
from nearkin.columns.parsing import CURRENCY, DAY, MAGNITUDE
from nearkin.columns.schema import ColumnType
from nearkin.columns.table import Column
from nearkin.columns.text import is_free_text
from nearkin.display.formatting import join_phrases
from nearkin.estimators import KNNImputer
from nearkin.io.output import check_output
from nearkin.io.table import RawTable, format_values
from nearkin.io.writing import write_table

_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y", "%b %-d, %Y"),
    *(
        f"{start}/{year}"
        for start in ("%d/%m", "%m/%d", "%-d/%-m", "%-m/%-d")
        for year in ("%Y", "%y")
    ),
    *("%d-%b-%Y", "%d-%b-%y", "%-d-%b-%y", "%d %b %Y", "%-d %b %Y", "%-d %B %Y", "%d%b%Y"),
)
_TIME_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%-H:%M", "%-H:%M:%S", "%-I:%M %p", "%I:%M %p")


def run(
    data: str, output: str, options: ImputeOptions, reading: ReadingOptions, verbatim: bool
) -> None:
    if options.no_target and options.target is not None:
        raise ValueError("--target and --no-target contradict each other. Choose one.")
    check_output(output, [data], "table")
    table = load_data(data, reading, keep_rows=True)
    ignored = find_columns(table, options.ignore, "--ignore")
    requested = find_columns(table, options.fill, "--fill")
    names = [name for name in table.columns if name not in ignored]
    check_missing_tokens(table, names)
    if not options.no_target:
        target = choose_target(table, options.target, {*ignored, *requested})
        names = [name for name in names if name != target]
        logger.warning(
            'Column "%s" is the target, so it is neither filled nor compared. Name another with '
            "--target, or pass --no-target if the table has no labels.",
            target,
        )
    types = table.infer_types(names)
    parsed = table.parse_columns(types)
    columns = _select_comparable_columns(parsed)
    if unusable := [name for name in requested if name not in columns]:
        raise ValueError(f'--fill: column "{unusable[0]}" is neither filled nor compared.')
    masks = _find_values_to_fill(columns, requested)
    frame = table.frame
    if masks:
        with show_progress("Filling missing values"):
            filled = _impute_columns(columns, options.k)
        frame = frame.with_columns(
            pl.when(pl.Series(mask))
            .then(_format_filled(table, parsed[name], types[name], columns[name], filled[name]))
            .otherwise(frame[name])
            .alias(name)
            for name, mask in masks.items()
        )
    if options.mark:
        marks = [pl.Series(f"{name}_filled", mask) for name, mask in masks.items()]
        frame = append_columns(frame, marks)
    write_table(frame, output, verbatim=verbatim, source=table, keep_layout=True)
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    details = join_phrases(f'{count:,} in "{name}"' for name, count in counts.items())
    logger.info(
        "Filled %s%s.", format_count(sum(counts.values()), "value"), details and f": {details}"
    )


def _select_comparable_columns(parsed: pl.DataFrame) -> dict[str, Column]:
    columns = dict(iter_columns(parsed)) if parsed.width else {}
    reasons = {name: "it is empty" for name in columns if not parsed[name].count()}
    reasons |= {name: "it holds vectors" for name in columns if columns[name].type.name == "vector"}
    reasons |= {name: "it is free text" for name in columns if is_free_text(columns[name])}
    reasons |= find_identifiers(columns.items())
    for name, reason in reasons.items():
        logger.warning('Column "%s" is neither filled nor compared: %s.', name, reason)
    return {name: column for name, column in columns.items() if name not in reasons}


def _find_values_to_fill(columns: dict[str, Column], requested: list[str]) -> dict[str, np.ndarray]:
    """Return a mask of rows for each column to fill. A row without any value has no neighbours."""
    masks = {name: np.isnan(column.values) for name, column in columns.items()}
    has_values = ~np.all(list(masks.values()), axis=0)
    if empty_count := int(np.sum(~has_values)) * bool(columns):
        logger.warning("Leaving %s with no value to compare by.", format_count(empty_count, "row"))
    selected = {}
    for name in requested or columns:
        mask = masks[name] & has_values
        if not requested and 2 * mask.sum() > has_values.sum():
            logger.warning(
                'Column "%s" is mostly empty, so it is not filled unless --fill names it.', name
            )
        elif mask.any():
            selected[name] = mask
    return selected


def _impute_columns(columns: dict[str, Column], k: int) -> dict[str, np.ndarray]:
    """Return each column's values with none missing. Columns count equally, in any unit."""
    is_categorical = np.array([c.type.name in ("categorical", "boolean") for c in columns.values()])
    scalings = [SCALES["standard"](c.values[~np.isnan(c.values), None]) for c in columns.values()]
    offsets = np.where(is_categorical, 0, [scaling.offsets[0] for scaling in scalings])
    scales = np.where(is_categorical, 1, [scaling.scales[0] for scaling in scalings])
    rows = (np.column_stack([column.values for column in columns.values()]) - offsets) / scales
    imputer = KNNImputer(n_neighbors=k, categorical_features=is_categorical, tie_break="nearest")
    filled = imputer.fit_transform(rows) * scales + offsets
    for index, scale in enumerate(scales):
        # Digits beyond the 12th of the column's deviation, or the 16th of a value, are noise.
        decimals = 11 - math.floor(math.log10(scale))
        rows_filled = np.isnan(rows[:, index])
        filled[rows_filled, index] = [
            float(f"{round(value, decimals):.16g}") for value in filled[rows_filled, index].tolist()
        ]
    return dict(zip(columns, filled.T, strict=True))


def _format_filled(
    table: RawTable, parsed: pl.Series, column_type: ColumnType, column: Column, filled: np.ndarray
) -> pl.Series:
    """Return filled numbers in the type and notation of the column's raw values."""
    raw = table.frame[parsed.name]
    is_text = raw.dtype == pl.String
    examples = raw.filter(parsed.is_not_null())[:50]
    if column_type.name in ("categorical", "boolean"):  # copy a row that has the value
        codes, first_rows = np.unique(column.values, return_index=True)
        rows = first_rows[np.searchsorted(codes, filled.round()).clip(max=len(codes) - 1)]
        return (raw.str.strip_chars(" ") if is_text else raw).gather(rows)
    if column_type.name == "numeric":
        values = pl.Series(filled)
        if parsed.dtype.is_integer():
            values = values.round().cast(parsed.dtype, strict=False)
        if not is_text:
            return values.cast(raw.dtype)
        prefix, unit = "", column_type.unit
        suffix = "" if unit in ("", MAGNITUDE) else " " * (f" {unit}" in examples[0]) + unit
        if unit == "%":
            values = (100.0 * values).round_sig_figs(12)
        elif CURRENCY.fullmatch(unit) and not examples[0].strip().endswith(unit):
            prefix, suffix = unit, ""
        return (
            prefix
            + format_values(values).str.replace(".", column_type.convention or ".", literal=True)
            + suffix
        )
    # Round to days or seconds where the column has nothing finer.
    ticks = np.round(column.values[~np.isnan(column.values)] * DAY / 1000) * 1000
    step = DAY if parsed.dtype == pl.Date else 1000 if (ticks % 10**6).any() else 10**6
    values = pl.Series(np.round(filled * DAY / step).astype(np.int64) * step)
    if column_type.name == "duration":
        seconds = (values.abs() // 10**6).to_list()
        text = [f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds]
        if is_text and step == 10**6 and (values >= 0).all():
            return pl.Series(text)
        values = values.cast(pl.Duration("us"))
        return format_values(values) if is_text else values.cast(raw.dtype)
    values = values.cast(pl.Datetime("us", "UTC" if column_type.unit == "zoned" else None))
    if not is_text:
        return values.cast(raw.dtype)
    return values.dt.to_string(_find_time_format(examples, parsed.drop_nulls()[:50]))


def _find_time_format(examples: pl.Series, parsed: pl.Series) -> str:
    """Return a format that reproduces the `examples` from their values, or else ISO 8601."""
    formats: Any = _DATE_FORMATS if parsed.dtype == pl.Date else _TIME_FORMATS
    if parsed.dtype == pl.Datetime:
        zone = "Z" * bool(getattr(parsed.dtype, "time_zone", None))
        formats = ["".join(parts) + zone for parts in product(_DATE_FORMATS, " T", _TIME_FORMATS)]
    expected = examples.str.strip_chars().str.to_lowercase()
    matches = (f for f in formats if (parsed.dt.to_string(f).str.to_lowercase() == expected).all())
    return next(matches, formats[0])
