"""Writing one Excel sheet row by row. Text is always stored as text, so no value can run."""

import datetime
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from nearkin.columns.messages import quote_value

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_ADVICE = "Write .csv or .parquet instead."


class Numeral(str):
    """A plain number, which is stored so that it shows as it was written: 1.50, not 1.5."""


def write_sheet(path: Path, blocks: Iterable[Sequence[Any]], header_row: int | None) -> None:
    """Write `blocks`, each a list of columns, one below another. The header is bold and frozen."""
    book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": path.parent})
    sheet, bold, row = book.add_worksheet(), book.add_format({"bold": True}), 0
    get_format = cache(lambda pattern: book.add_format({"num_format": pattern}))
    try:
        for columns in blocks:
            if row + len(columns[0]) > _MAX_ROWS or len(columns) > _MAX_COLUMNS:
                size = f"{_MAX_ROWS:,} rows of {_MAX_COLUMNS:,} columns"
                raise ValueError(f"An Excel sheet holds {size}. {_ADVICE}")
            for values in zip(*columns, strict=True):
                for column, value in enumerate(values):
                    if row == header_row:
                        sheet.set_column(column, column, min(40, max(11, len(value) + 2)))
                        _write_text(sheet, row, column, value, bold)
                    elif value is not None and value == value:
                        _write_value(sheet, row, column, value, get_format)
                row += 1
        if header_row is not None:
            sheet.freeze_panes(header_row + 1, 0)
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None  # the OSError inside
    finally:
        sheet.row_data_fh.close()


def _write_value(sheet: Any, row: int, column: int, value: Any, get_format: Callable) -> None:
    if isinstance(value, Numeral):
        decimals = value.partition(".")[2]
        is_padded = decimals.endswith("0") and decimals.isdigit()
        style = get_format("0." + "0" * min(len(decimals), 20)) if is_padded else None
        sheet.write_number(row, column, float(value), style)
    elif isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float | Decimal) and _fits_excel_number(value):
        sheet.write_number(row, column, value)
    elif isinstance(value, datetime.date) and _fits_excel_date(value):
        time = " hh:mm:ss" if isinstance(value, datetime.datetime) else ""
        sheet.write_datetime(row, column, value, get_format(f"yyyy-mm-dd{time}"))
    else:
        _write_text(sheet, row, column, str(value))


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CHARACTERS:  # as Excel counts
        problem = f"{_MAX_CHARACTERS:,} characters, and {quote_value(text)} has {length:,}"
        raise ValueError(f"An Excel cell holds {problem}. {_ADVICE}")
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter takes such a string for its own rich-text XML, and would not escape it.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text, style)


def _fits_excel_number(value: float | Decimal) -> bool:
    """Excel keeps 15 digits, so a longer number is safe only as text."""
    if isinstance(value, Decimal):
        return abs(value) < 10**15 and Decimal(f"{value:.15g}") == value
    return abs(value) < 10**15 if isinstance(value, int) else math.isfinite(value)


def _fits_excel_date(value: datetime.date) -> bool:
    """Excel has no time zones, microseconds or correct dates before 1901."""
    is_exact = not getattr(value, "microsecond", 0) % 1000
    return value.year > 1900 and is_exact and not getattr(value, "tzinfo", None)
