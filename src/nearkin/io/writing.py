"""Writing tables as CSV, TSV, .xlsx or Parquet, batch by batch."""

import gzip
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from nearkin.columns.messages import format_count
from nearkin.columns.schema import CATEGORICAL
from nearkin.io.output import PathLike, check_output, replace_atomically
from nearkin.io.table import RawTable, ReadOptions, format_values

logger = logging.getLogger("nearkin")

# A number that loses nothing by being stored as one. 007 and a 20-digit code are not.
_PLAIN_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE]-[0-9]{1,2})?$"
# Excel's calendar is wrong in 1900, and has no earlier dates.
_PLAIN_DATE = r"^(190[1-9]|19[1-9][0-9]|2[0-9]{3})-[0-9]{2}-[0-9]{2}( [0-9]{2}(:[0-9]{2}){2})?$"
_FORMULA_STARTS = "=@+＝＠＋－"
_FORMULA = r"^\s*[=@＝＠]|^\s*[-+－＋].*[^-\s]|^[\t\r]"
_SIGNED_NUMBER = r"^\s*[-+]\s*[$€£¥]?[\d.,][\d.,\s'’]*([eE][-+]?\d+)?\s*[%€$]?\s*$"
# Control characters could drive a terminal, and direction overrides could reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def write_table(
    frames: pl.DataFrame | Iterable[pl.DataFrame],
    path: PathLike,
    *,
    verbatim: bool = False,
    source: RawTable | None = None,
    keep_layout: bool = False,
) -> None:
    """Write a frame, or batches of one, in the format that the extension names. "-" is text.

    In text, a value that a spreadsheet would run gains an apostrophe, unless `verbatim`. `source`
    is the table that the values came from: text keeps its dialect, and typed formats store its
    numbers as numbers. `keep_layout` also keeps its header as written, its titles and its units.
    """
    batches = iter([frames] if isinstance(frames, pl.DataFrame) else frames)
    name = os.fspath(path).lower()
    source = RawTable("", pl.DataFrame(), ReadOptions()) if source is None else source
    if not keep_layout:  # footers are always kept, since one may be a row that was misjudged
        source = replace(source, header=(), margins=source.margins._replace(titles=[], units=[]))
    was_tsv = source.separator == "\t" and ".csv" not in source.source.lower()
    if ".tsv" in name[-7:] or (was_tsv and ".csv" in name[-7:] and not keep_layout):
        decimal, separator = _choose_decimal(source), "\t" if ".tsv" in name[-7:] else ","
        source = replace(source, decimal=decimal, separator=separator)
    check_output(path, content="table")
    try:
        if name == "-":
            sys.stdout.flush()
            source = replace(source, line_ending="\n", has_bom=False)
            _write_delimited(batches, sys.stdout.buffer, source, verbatim, sys.stdout.isatty())
            sys.stdout.buffer.flush()
            return
        with replace_atomically(path) as temporary:
            if name.endswith(".xlsx"):
                _write_workbook(batches, temporary, source)
            elif name.endswith(".parquet"):
                _write_parquet(batches, temporary, source)
            else:
                open_file: Any = partial(gzip.open, compresslevel=4) if name[-3:] == ".gz" else open
                with open_file(temporary, "wb") as file:
                    _write_delimited(batches, file, source, verbatim)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"Cannot write {path}: {str(error).splitlines()[0]}") from error


def _choose_decimal(source: RawTable) -> str:
    """Without proof, a file with semicolons has decimal commas unless it shows a point."""
    if source.dialect[:2] == (None, ";"):
        strings = source.frame.head(100).select(pl.col(pl.String))
        return "." if any(v.str.contains(r"^-?\d+\.\d+$").any() for v in strings) else ","
    return source.dialect.decimal or "."


def _get_header(source: RawTable, columns: list[str]) -> list[list[str]]:
    """Return the header as `source` wrote it, in a list that is empty if it had none."""
    written = dict(zip(source.columns, source.header or (), strict=False))
    return [[written.get(name, name) for name in columns]] if source.has_header else []


def _select_untyped(source: RawTable, frame: pl.DataFrame) -> list[pl.Series]:
    """Return the columns that were read as text, and so may hold numbers or dates."""
    dtypes = {} if source.stores_types else source.frame.schema
    strings = (v for v in frame if v.dtype == dtypes.get(v.name) == pl.String)
    return [values for values in strings if source.declared_types.get(values.name) != CATEGORICAL]


def _write_delimited(
    batches: Iterator[pl.DataFrame],
    file: Any,
    source: RawTable,
    verbatim: bool,
    is_terminal: bool = False,
) -> None:
    has_commas = _choose_decimal(source) == ","
    separator = source.separator or (";" if has_commas else ",")
    options: Any = {"separator": separator, "decimal_comma": has_commas, "include_header": False}
    file.write(b"\xef\xbb\xbf" * source.has_bom)

    def format_csv(frame: pl.DataFrame) -> bytes:
        # Through memory, since Polars would hide a broken pipe or a full disk in its own error.
        frame.write_csv(text := BytesIO(), line_terminator=source.line_ending, **options)
        return text.getvalue()

    def write_frame(frame: pl.DataFrame) -> int:
        unsupported = frame.select(cs.nested() | cs.duration() | cs.binary())
        frame = frame.with_columns(map(format_values, unsupported))
        text, count = format_csv(frame), 0
        if not verbatim and _may_hold_formulas(text, separator):
            frame, count = _escape_formulas(frame)
            text = format_csv(frame)
        if is_terminal:
            text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.decode()).encode()
        file.write(text)
        return count

    # The header is written as a row of values, since its names may repeat or be formulas.
    margins, first = source.margins, next(batches)
    top = map(_create_row, [*margins.titles, *_get_header(source, first.columns), *margins.units])
    guarded_count = 0
    with ThreadPoolExecutor(1) as pool:  # one batch is written while the caller makes the next
        pending = pool.submit(int)
        for frame in chain(top, [first], batches, map(_create_row, margins.footers)):
            guarded_count += pending.result()
            pending = pool.submit(write_frame, frame)
        guarded_count += pending.result()
    if guarded_count:
        logger.warning(
            "Put an apostrophe before %s that a spreadsheet would run as a formula. nearkin "
            "ignores it when reading; `verbatim` leaves it out.",
            format_count(guarded_count, "value"),
        )


def _create_row(values: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame([[value or None] for value in values or [""]]).cast(pl.String)


def _may_hold_formulas(text: bytes, separator: str) -> bool:
    """Check all values at once, less their digits: of a negative number, a lone minus is left."""
    rest = text.translate(None, b"0123456789.,".replace(separator.encode(), b"")).decode()
    in_quotes = rf'"(\s*[-{_FORMULA_STARTS}]|[\t\r])'
    bare = rf"[\s--\n{separator}]*([{_FORMULA_STARTS}]|-[^\r\n{separator}])|[\t--{separator}]"
    return pl.Series([rest]).str.contains(rf"(\A|[\n{separator}])({in_quotes}|{bare})")[0]


def _escape_formulas(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Put an apostrophe before each formula, and count them."""
    text = frame.select(cs.string() | cs.categorical() | cs.enum()).cast(pl.String)
    masks = text.select(pl.all().str.contains(_FORMULA) & ~pl.all().str.contains(_SIGNED_NUMBER))
    guarded = [("'" + text[m.name]).zip_with(m, text[m.name]).alias(m.name) for m in masks]
    return frame.with_columns(guarded), sum(int(mask.sum()) for mask in masks)


def _select_plain_numbers(values: pl.Series, decimal: str) -> pl.Series:
    """Return the strings that are plain numbers, with a decimal point, and null for the rest."""
    text = values.str.strip_chars()
    text = text.str.replace_many([",", "."], [".", ","]) if decimal == "," else text
    return text.set(~text.str.contains(_PLAIN_NUMBER), None)


def _write_parquet(batches: Iterator[pl.DataFrame], path: Path, source: RawTable) -> None:
    """Spill the batches to disk, since only the last one settles which columns are numbers."""
    parts, dtypes, decimal = list[Path](), dict[str, Any](), _choose_decimal(source)
    for frame in batches:
        for values in _select_untyped(source, frame):
            # The first of Int64, Float64 and String that loses no value.
            if dtypes.setdefault(values.name, pl.Int64) != pl.String:
                numbers = _select_plain_numbers(values, decimal)
                others = values.filter(numbers.is_null()).str.strip_chars()
                if not others.is_in(source.get_missing_tokens(values.name)).all():
                    dtypes[values.name] = pl.String
                elif numbers.cast(pl.Int64, strict=False).count() < numbers.count():
                    dtypes[values.name] = pl.Float64
        parts.append(path.with_name(f"{len(parts)}.part"))
        frame.write_ipc(parts[-1], compression="lz4")
    if any(map(any, source.margins)):
        logger.warning("Parquet cannot hold the titles, totals and notes around the table.")
    numeric: Any = {name: dtype for name, dtype in dtypes.items() if dtype != pl.String}
    for part in parts if numeric else []:
        frame = pl.read_ipc(part.read_bytes())
        columns = (_select_plain_numbers(frame[name], decimal) for name in numeric)
        frame.with_columns(columns).cast(numeric).write_ipc(part, compression="lz4")
    scans = [pl.scan_ipc(part, glob=False) for part in parts]
    pl.concat(scans, how="vertical_relaxed").sink_parquet(path)


def _write_workbook(batches: Iterator[pl.DataFrame], path: Path, source: RawTable) -> None:
    from nearkin.io.formats.excel_writer import Numeral, write_sheet

    def mark_numerals(values: pl.Series) -> Any:
        numerals = _select_plain_numbers(values, decimal)
        pairs = zip(_convert_plain_dates(values), numerals, strict=True)
        return [Numeral(numeral) if numeral else value for value, numeral in pairs]

    def list_columns(frame: pl.DataFrame) -> list[Any]:
        untyped = {values.name: mark_numerals(values) for values in _select_untyped(source, frame)}
        return [untyped.get(values.name) or values.to_list() for values in frame]

    def list_margin(row: Sequence[str]) -> list[Any]:
        return list(map(mark_numerals, _create_row(row)))

    first, decimal, (titles, units, footers) = (
        next(batches),
        _choose_decimal(source),
        source.margins,
    )
    header = [[[name] for name in names] for names in _get_header(source, first.columns)]
    top = [*map(list_margin, titles), *header, *map(list_margin, units)]
    blocks = chain(top, map(list_columns, chain([first], batches)), map(list_margin, footers))
    write_sheet(path, blocks, len(titles) if header else None)


def _convert_plain_dates(values: pl.Series) -> pl.Series:
    """Return a column as dates if all its values are written as a workbook's dates are read."""
    if not values.count() or not values.str.contains(_PLAIN_DATE).all():
        return values
    times = (values + " 00:00:00").str.head(19).str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False)
    if times.count() < values.count():
        return values
    return times if values.str.contains(":").any() else times.dt.date()
