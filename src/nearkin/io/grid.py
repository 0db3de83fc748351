"""Finding the table in a grid of strings: titles, the header, blank rows, totals and notes.

Delimited text and Excel share this. Rows here are lists of stripped strings.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin.columns.messages import format_count, format_list, quote_value
from nearkin.columns.parsing import looks_like_number, parse_number
from nearkin.columns.schema import CATEGORICAL, detect_decimal
from nearkin.io.table import MISSING_TOKENS, RawTable, ReadOptions, clean_strings, make_names_unique

logger = logging.getLogger("nearkin")

Row = Sequence[str]

_MAX_TITLES, _MAX_FOOTERS = 100, 10
_MISSING = frozenset(("", "-", *MISSING_TOKENS))
_DIGIT = re.compile(r"\d")
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean|summe|gesamt|合计|总计):?")
_ORANGE_TYPES = frozenset(("c", "continuous", "d", "discrete", "s", "string", "t", "time"))
_ORANGE_ROLES = frozenset(("", "c", "class", "m", "meta", "i", "ignore", "w", "weight"))


class GridLayout(NamedTuple):
    """Where the table lies. Rows and columns are indices into the grid."""

    columns: list[int]
    header_row: int | None
    start: int
    numeric: set[int]  # indices among the table's columns


def find_layout(grid: pl.DataFrame, source: str, options: ReadOptions) -> GridLayout:
    """Work out where the table lies, from the top of the grid."""
    given = options.header_row
    top = given - 1 if given else 0
    sample = grid.slice(top, max(20, min(250, 100_000 // max(1, grid.width)))).rows()
    rows = {n: [(value or "").strip() for value in row] for n, row in enumerate(sample, top)}
    rows = {n: row for n, row in rows.items() if any(row)}
    if given and top not in rows:
        raise ValueError(f"{source}: `header` names row {given}, which is empty.")
    if not rows:
        raise ValueError(f"{source} has no rows of data.")
    # The lower half of the rows is clear of titles and names.
    lower = list(rows.values())[len(rows) // 2 :][-max(20, 1000 // grid.width) :]
    present = ([v for v in column if v not in _MISSING] for column in zip(*lower, strict=True))
    numeric = {n for n, values in enumerate(present) if _holds_for_most(looks_like_number, values)}
    header, start = (top, given) if given else (None, 0)
    if given is None:
        header, start = _find_header(rows, numeric, options.expected_names)
    # A column with neither name nor values is left out; without a header, only at the edges.
    used = [
        index
        for index, values in enumerate(grid[start:])
        if (header is not None and rows[header][index]) or _has_values(values)
    ]
    if not used:
        raise ValueError(f"{source} has no rows of data.")
    used = used if header is not None else list(range(used[0], used[-1] + 1))
    return GridLayout(used, header, start, {n for n, index in enumerate(used) if index in numeric})


class TableExtractor:
    """Takes the table out of each of a file's grids. `attributes` are those of its `RawTable`."""

    def __init__(
        self,
        first: pl.DataFrame,
        layout: GridLayout,
        source: str,
        options: ReadOptions,
        **attributes: Any,
    ) -> None:
        self.layout = layout
        margins, header = [], None
        for index, row in enumerate(first[: layout.start].fill_null("").rows()):
            inside, values = [row[column] for column in layout.columns], list(filter(None, row))
            if index == layout.header_row:
                header = [name.strip() for name in inside]
            # A value stays above its column, unless the row has one outside the table.
            margins.append(_trim_row(inside) if _count_filled(inside) == len(values) else values)
        end = layout.start if layout.header_row is None else layout.header_row
        titles, units = margins[:end], margins[end + 1 :]
        if skipped := [next(filter(None, row)).strip() for row in titles + units if row]:
            logger.warning("%s: skipped rows above the data: %s.", source, format_list(skipped, 3))
        if header is None and options.header is None:
            logger.info(
                "%s: no header found, so its first row is data; `header` overrides that.", source
            )
        written = [re.sub(r"^'(?=[-=@+])", "", n) for n in header or [""] * len(layout.columns)]
        names = make_names_unique(written)
        pairs = zip(written, names, strict=True)
        if repeats := [new for old, new in pairs if old and new.startswith(f"{old}_")]:
            logger.info("%s: repeated column names became %s.", source, format_list(repeats))
        sample = pl.concat(first.slice(layout.start, max(20, 20_000 // first.width)).get_columns())
        sample = sample.filter(sample.str.contains("[0-9][.,][0-9]"))
        decimal = detect_decimal(clean_strings(sample[:: 1 + len(sample) // 100]).to_list())
        if (options.decimal or decimal) == ",":
            logger.info("%s: numbers have decimal commas.", source)
        if len(units) == 2:  # Orange's rows of types and roles
            types, roles = (zip(names, row, strict=False) for row in units)
            attributes["label_column"] = next((n for n, r in roles if r in ("c", "class")), None)
            attributes["declared_types"] = {n: CATEGORICAL for n, t in types if t[:1] in ("d", "s")}
        frame = pl.DataFrame(schema=dict.fromkeys(names, pl.String))
        self.template = RawTable(source, frame, options, None, decimal, header=header, **attributes)
        self.template.margins.titles.extend(titles)
        self.template.margins.units.extend(units)

    def extract(
        self, grid: pl.DataFrame, row_numbers: np.ndarray, is_last: bool, is_row: Any = None
    ) -> RawTable:
        """Return the table in rows of a grid that lie below the header.

        `is_row` returns a mask of the blank rows that `keep_rows` keeps. By default it keeps all.
        """
        columns = self.layout.columns
        frame = grid.clone() if grid.width == len(columns) else grid[:, columns]
        frame.columns = self.template.columns
        table = replace(self.template, frame=frame, row_numbers=row_numbers)
        for index in set(range(grid.width)) - set(columns):
            if _has_values(values := grid.to_series(index)):
                row = values.str.contains(r"\S").arg_true()[0]
                raise ValueError(
                    f"{table.format_location(row)}: {quote_value(values[row])} is outside the "
                    "table's columns. Remove it, or name its column in the header."
                )
        if all(dtype == pl.String for dtype in grid.dtypes):  # or else every row holds a number
            blank = _find_equal_rows(frame, [""] * frame.width)
            if len(blank) and table.options.keep_rows:
                blank = blank[~is_row()[blank]] if is_row else blank[:0]
            header, repeats = table.header or (), np.empty(0, int)
            if len(header) > 1 and any(map(_is_word, header)):
                repeats = _find_equal_rows(frame, header)  # concatenated files leave these
            if len(repeats):
                first, count = (
                    table.format_location(repeats[0]),
                    format_count(len(repeats), "repeat"),
                )
                logger.warning("%s: left out %s of the header.", first, count)
            if len(dropped := np.append(blank, repeats)):
                table = table.take_rows(np.delete(np.arange(len(table)), dropped))
        return self._remove_footers(table) if is_last else table

    def _remove_footers(self, table: RawTable) -> RawTable:
        end = len(table)
        for index in range(len(table) - 1, max(0, len(table) - _MAX_FOOTERS - 1), -1):
            if any(row := _format_row(table, index)):
                if not self._is_footer(table, index, [value.strip() for value in row]):
                    break
                end = index
        for index in range(end, len(table)):
            if row := _trim_row(_format_row(table, index)):
                location, text = table.format_location(index), quote_value(next(filter(None, row)))
                logger.warning(
                    "%s: %s is below the data, and is not read as a row.", location, text
                )
            follows_blank = table.row_numbers[index] > table.row_numbers[index - 1] + 1
            table.margins.footers.extend([[], row] if follows_blank else [row])
        return table.take_rows(slice(end)) if end < len(table) else table

    def _is_footer(self, table: RawTable, index: int, row: Row) -> bool:
        numeric = self.layout.numeric
        first = next((n for n, value in enumerate(row) if value), 0)
        if len(row) < 2 or not _is_word(row[first]):
            return False
        if _SUMMARY.fullmatch(row[first]) and numeric and sum(map(_is_word, row)) == 1:
            if (table.frame.to_series(first) == row[first]).sum() > 1 or first in numeric:
                return first in numeric
            is_mean = row[first].lower() in ("mean", "average")
            return not is_mean and (not table.options.keep_rows or self._is_sum(table, index, row))
        is_note = re.search(r"[\s:：#`]", row[first]) is not None  # a lone word may be a row's name
        recent = table.row_numbers[max(0, index - 3) : index + 1]
        is_separate = recent[-1] - recent[0] >= len(recent) or row[first].startswith(("#", "```"))
        is_separate |= not any(_format_row(table, index - 1))
        return _count_filled(row) == 1 and first == 0 and is_note and (is_separate or 0 in numeric)

    def _is_sum(self, table: RawTable, index: int, row: Row) -> bool:
        """Tell a row of totals from a row about something that is called "Total"."""
        decimal, votes = table.dialect.decimal or ".", []
        is_whole_table = table.row_numbers[0] <= self.layout.start + _MAX_TITLES
        for column in sorted(self.layout.numeric)[:10]:
            if total := parse_number(row[column], decimal):
                above = clean_strings(table.frame.to_series(column)[:index].drop_nulls())
                numbers = (parse_number(text, decimal) or (0, "") for text in above)
                excess = total[0] - sum(number for number, _ in numbers)
                is_close = abs(excess) <= 0.01 * abs(total[0])
                votes.append(is_close or (excess > 0 and not is_whole_table))
        return index > 1 and 2 * sum(votes) >= len(votes)


def _find_header(
    rows: dict[int, list[str]], numeric: set[int], expected: Row
) -> tuple[int | None, int]:
    """Return the header's index, if there is one, and that of the first row of data."""
    types, roles = rows.get(1, [""]), rows.get(2, ())
    is_orange = _ORANGE_TYPES.issuperset(types) and _ORANGE_ROLES.issuperset(roles)
    if 0 in rows and is_orange and (numeric or "class" in roles):
        return 0, 3
    usual = median_high(map(_count_filled, rows.values()))

    def is_title(row: Row) -> bool:
        first = next(filter(None, row))
        is_alone = _count_filled(row) == 1 and _is_word(first)
        is_alone = is_alone and sum(first in other for other in rows.values()) == 1
        return _count_filled(row) < usual and (is_alone or first.startswith("#"))

    # The first full row is the header unless it has blanks, and then the first with two values is.
    unnamed = usual > 2  # the first column may have no name
    full = next(n for n in rows if _count_filled(rows[n]) + (unnamed and not rows[n][0]) >= usual)
    first = next(n for n in rows if not is_title(rows[n]))
    for index in dict.fromkeys([full, first]):
        below = [n for n in rows if n > index]
        body = [rows[n] for n in below if rows[n] != rows[index]]
        title_count = len(rows) - len(below) - 1
        if title_count > _MAX_TITLES or not _is_header(rows[index], body, numeric, expected):
            continue
        if len(below) > 2 and _is_second_header(second := rows[below[0]], numeric):
            # Groups above the names or units below them: the names are the more varied row.
            is_varied = len(set(second) - {""}) > len(set(rows[index]) - {""})
            return below[0] if is_varied or rows[index][0].startswith("#") else index, below[0] + 1
        return index, index + 1
    return None, first


def _is_second_header(row: Row, numeric: set[int]) -> bool:
    """Return whether a row has words or units, and no number, where the others have numbers."""
    values = [row[column] for column in numeric]
    word_count = sum(map(_is_word, values))
    if any(map(looks_like_number, values)) or not word_count:
        return False
    has_only_units = word_count == sum(map(_is_word, row)) and not _DIGIT.search("".join(row))
    return has_only_units or (len(numeric) > 1 and 2 * word_count > len(values))


def _is_header(row: Row, body: list[list[str]], numeric: set[int], expected: Row) -> bool:
    """Let each column vote on whether its first value differs from those below."""
    if expected and 2 * len(set(expected) & set(row)) >= len(expected):
        return True
    is_sequence = _is_arithmetic_sequence([row[column] for column in sorted(numeric)])
    votes = 0
    for index, value in enumerate(row):
        if value in _MISSING:
            continue
        if index in numeric:
            votes += 1 if _is_word(value) else 0 if is_sequence else -1
            continue
        below = [other[index] for other in body]
        if value in below or (_is_sentence(value) and _holds_for_most(_is_sentence, below)):
            votes -= 1
        elif below:
            is_unlike = not _DIGIT.search(value) and all(map(_DIGIT.search, below))
            votes += is_unlike or 3 * len(set(below)) <= len(below)
    if votes:
        return votes > 0
    if list(row) == [str(index) for index in range(len(row))]:  # as pandas names columns
        return len(row) > 3 or any("." in value for other in body for value in other)
    if expected:
        return not set(expected).isdisjoint(row)
    return not any(looks_like_number(value) or _is_sentence(value) for value in row)


def _is_arithmetic_sequence(row: Row) -> bool:
    """Return whether numbers run as column names do: 0, 1, 2, or years, or wavelengths."""
    values = pl.Series(row, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().to_list()
    steps = [after - before for before, after in pairwise(values)]
    if len(steps) < 2:  # any two numbers are evenly spaced
        return steps == [1] and (values[0] == 0 or values[0] > 1900)
    return all(before and 0.9 < after / before < 1.1 for before, after in pairwise(steps))


def _find_equal_rows(frame: pl.DataFrame, row: Row) -> np.ndarray:
    """Narrow down column by column: nearly always the first one leaves nothing."""
    first = frame.to_series()
    is_blank_or_padded = (first < "!").fill_null(True)
    indices = (is_blank_or_padded | first.str.starts_with(row[0] or " ")).arg_true().to_numpy()
    for column, expected in zip(frame, row, strict=True):
        if not len(indices):
            break
        values = column.gather(indices).str.strip_chars().fill_null("")
        indices = indices[(values == expected).to_numpy()]
    return indices


def _has_values(values: pl.Series) -> bool:
    return bool(values.count() and ((values[0] or "").strip() or values.str.contains(r"\S").any()))


def _holds_for_most(predicate: Callable[[str], bool], values: Row) -> bool:
    return 2 * sum(map(predicate, values)) > len(values)


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_word(value: str) -> bool:
    return value not in _MISSING and not looks_like_number(value)


def _is_sentence(value: str) -> bool:
    return len(value.encode()) >= 40 or len(value.split()) > 3


def _format_row(table: RawTable, index: int) -> Row:
    return ["" if value is None else str(value) for value in table.frame.row(index)]


def _trim_row(row: Row) -> Row:
    return row[: max((count for count, value in enumerate(row, 1) if value), default=0)]
