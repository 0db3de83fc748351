"""CSV, TSV, Orange's .tab, space-aligned text, and lines of a label, a tab and a text."""

import codecs
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from nearkin.columns.parsing import looks_like_number
from nearkin.columns.schema import CATEGORICAL
from nearkin.io import limits
from nearkin.io.formats import dialect
from nearkin.io.grid import GridLayout, TableExtractor, find_layout
from nearkin.io.sources import Source, read_text_blocks
from nearkin.io.table import RawTable, ReadOptions

logger = logging.getLogger("nearkin")

_UNIT_SEPARATOR = "\x1f"  # stands in where the file has spaces, or a single column
_TWO_TABS = re.compile(rb"^([^\t\n]*+\t)([^\t\n]*+\t.*)", re.MULTILINE)
# All of the leading comments but the last, which may be the header.
_COMMENTS = re.compile(rb"(?:#[ \t#\r]?(?<=[#\s]).*\n(?=#[\s#]))*")
_PARSE_ERRORS = (pl.exceptions.ComputeError, pl.exceptions.SchemaError)
_CHUNK_BYTES = 1 << 18  # fits the CPU cache
_MIN_SAMPLE_ROWS = 20
_SEARCHED_BYTES_PER_CAST = 32  # measured: 0.25 ns to search a byte, 8 ns to cast a value
_PLAIN_PATTERNS = {pl.Boolean: "(?i)true|false", pl.Date: "[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"}


def read_delimited(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the table in a text file, in batches."""
    text = read_text_blocks(source, options.encoding)
    start = next(text, b"")
    comments = _COMMENTS.match(start if options.header is None else b"")[0]  # type: ignore[index]
    start = start[len(comments) :]
    if len(re.findall(b"[\x01-\x08]", start[:10_000])) > 20:
        raise ValueError(f"{source.name} is not a table in a format that nearkin reads.")
    delimiter = dialect.detect_delimiter(start.split(b"\n", (options.header_row or 1) - 1)[-1])
    limits.check_shape(source.name, 1, delimiter.max_column_count)
    separator = delimiter.separator if delimiter.separator in dialect.SEPARATORS else ""
    if delimiter.separator:
        name = dialect.SEPARATORS.get(separator, "spaces")
        logger.info("%s: values are separated by %s.", source.name, name)
    has_quoting = separator != "\t" or not dialect.are_tabs_unquoted(start, delimiter.column_count)
    parser = _Parser(source.name, separator or _UNIT_SEPARATOR, has_quoting, delimiter.column_count)
    parser.row_count = comments.count(b"\n")
    head = start[: start.find(b"\n", _CHUNK_BYTES) + 1]
    style = {"separator": separator, "has_bom": source.read_head(3) == codecs.BOM_UTF8}
    style["line_ending"] = "\r\n" if b"\r\n" in (head or start) else "\n"

    def create_extractor(grid: pl.DataFrame, layout: GridLayout) -> TableExtractor:
        extractor = TableExtractor(grid, layout, source.name, options, **style)
        extractor.template.margins.titles[:0] = [[line] for line in comments.decode().splitlines()]
        return extractor

    extractor = None
    may_read_at_once = options.select_numeric and separator and not delimiter.has_documents
    if may_read_at_once and head and dialect.is_strict_csv(head, separator):
        grid = parser.parse(head)
        if grid.height == head.count(b"\n") > _MIN_SAMPLE_ROWS:
            layout = find_layout(grid, source.name, options)
            if len(layout.columns) == grid.width:
                extractor = create_extractor(grid, layout)
                if table := _read_at_once(source, head, grid[layout.start :], parser, extractor):
                    yield table
                    return
    blocks: Iterator[bytes] = chain([start], text)
    if delimiter.separator in dialect.ALIGNED_VALUES:
        blocks = _convert_aligned_blocks(blocks, delimiter, parser)
    if delimiter.has_documents:
        blocks = map(partial(_TWO_TABS.sub, lambda m: m[1] + m[2].replace(b"\t", b" ")), blocks)
    if has_quoting:
        blocks = dialect.make_blocks_strict(blocks, parser.separator)
    for index, (block, following) in enumerate(pairwise(chain(blocks, [b""]))):
        grid = parser.parse(block)
        extractor = extractor or create_extractor(grid, find_layout(grid, source.name, options))
        top = 0 if index else extractor.layout.start
        row_numbers = parser.row_count + 1 + np.arange(top, grid.height)
        parser.finish_block(block, grid)
        is_row = partial(parser.find_rows, block, top, not following)
        table = extractor.extract(grid[top:], row_numbers, not following, is_row)
        if delimiter.has_documents and not table.has_header and table.frame.width == 2:
            table = table.rename_columns(dict(zip(table.columns, ("label", "text"), strict=True)))
            types = {"text": CATEGORICAL}
            table = replace(table, label_column="label", text_column="text", declared_types=types)
        yield table


def _read_at_once(
    source: Source, head: bytes, sample: pl.DataFrame, parser: "_Parser", extractor: TableExtractor
) -> RawTable | None:
    """Let Polars parse a clean file in one call, with the types that are plain in `sample`.

    Return None at any sign that reading the strings block by block could give another result.
    """
    sample.columns = extractor.template.columns
    table = replace(extractor.template, frame=sample, row_numbers=None)
    dtypes, token = _choose_dtypes(table, head)
    size = sample.height * sample.width * source.path.stat().st_size // len(head)
    # A repeated header must fail to parse, as it does by having a word among the numbers.
    has_numeric_names = table.has_header and dtypes and all(map(looks_like_number, dtypes))
    if table.options.encoding or has_numeric_names or size > limits.MAX_CELLS:
        return None
    dtypes = {str(sample.get_column_index(name)): dtype for name, dtype in dtypes.items()}
    top, has_commas = parser.row_count + extractor.layout.start, table.dialect.decimal == ","
    settings = {"skip_lines": top, "null_values": dict.fromkeys(dtypes, token) if token else None}
    offset = source.read_head(len(head) + _CHUNK_BYTES).find(head)
    if offset < 0:  # the text was re-encoded
        return None
    body = offset + len(head) - len(head.split(b"\n", extractor.layout.start)[-1])

    def iter_chunks() -> Iterator[bytes]:
        for chunk, is_last in source.read_blocks(_CHUNK_BYTES, body):
            yield chunk.removesuffix(b"\n") + b"\n" if is_last else chunk

    def count_in_body(character: str) -> int:
        return sum(_count_bytes(chunk, character) for chunk in iter_chunks())

    with source.path.open("rb") as file, ThreadPoolExecutor(1) as pool:
        pending = pool.submit(parser.read, file, dtypes, decimal_comma=has_commas, **settings)
        # Meanwhile, search the text for what Polars accepts silently.
        has_integers, has_quotes, line_count = pl.Int64 in dtypes.values(), False, 0
        for chunk in iter_chunks():
            has_quotes = has_quotes or (parser.has_quoting and b'"' in chunk)
            if (
                b"\0" in chunk
                or (has_commas and b"." in chunk)
                or (has_integers and _has_leading_zero(chunk, parser.separator))
                or (has_quotes and not dialect.is_strict_csv(chunk, parser.separator))
            ):
                return None
            line_count += has_quotes and _count_bytes(chunk, "\n")
    if isinstance(pending.exception(), _PARSE_ERRORS):
        return None
    grid = pending.result()
    may_be_short = grid.to_series(-1).has_nulls()
    if may_be_short and count_in_body(parser.separator) != grid.height * (grid.width - 1):
        return None
    if has_quotes and line_count != grid.height != count_in_body("\n"):  # a value spans lines
        return None
    if not _are_plain(grid[:, list(dtypes)]):
        return None
    return extractor.extract(grid, np.arange(top + 1, top + 1 + grid.height, dtype=np.int32), True)


def _choose_dtypes(sample: RawTable, head: bytes) -> tuple[dict[str, Any], str | None]:
    """Return the dtypes that Polars may parse, by name, and the missing-value token among them."""
    options, frame = sample.options, sample.frame
    assert options.select_numeric
    names = set(options.select_numeric(sample)) - {*options.types, *sample.declared_types}
    numbers, dtypes, token = sample.cast_plain_numbers(names), dict[str, Any](), None
    # Integers need a search of the text for 007, unless they are read as strings and cast.
    integer_count = len(frame) * sum(values.dtype.is_integer() for values in numbers.values())
    is_search_faster = _SEARCHED_BYTES_PER_CAST * integer_count > len(head)
    allow_integers = is_search_faster and not _has_leading_zero(head, sample.separator)
    for name, values in numbers.items():
        if allow_integers or values.dtype.is_float():
            dtypes[name] = values.dtype
            if not token and values.count() < frame[name].count():  # a file keeps to one token
                token = frame[name].filter(values.is_null()).drop_nulls()[0]
    for name in () if options.missing else names - numbers.keys():  # a given token may be a date
        strings = frame[name].drop_nulls()
        for dtype, pattern in _PLAIN_PATTERNS.items() if len(strings) else ():
            if re.fullmatch(pattern, strings[0]) and strings.str.contains(f"^({pattern})$").all():
                dtypes[name] = dtype
    return dtypes, token


def _are_plain(parsed: pl.DataFrame) -> bool:
    """Return whether there is no blank row, infinity, 19-digit code or year such as 0024."""
    years = cs.date().min().dt.year() >= 1000, cs.date().max().dt.year() <= 9999
    checks = [cs.float().sum().is_finite(), cs.integer().max() < 10**18, *years]
    if parsed.width and all(values.has_nulls() for values in parsed):
        checks.append(pl.any_horizontal(pl.all().is_not_null()).all())
    return not parsed.width or parsed.select(pl.all_horizontal(checks)).item()


def _has_leading_zero(block: bytes, separator: str) -> bool:
    """Return whether any value or word begins like 007, which Polars would read as 7."""
    text = np.frombuffer(block, np.uint8)
    matches = text[1:-1] == ord("0")
    if separator == ",":  # which, like every line ending, space and quote, sorts before the digits
        matches &= text[:-2] <= ord(",")
        matches &= text[2:] >= ord("0")
    else:
        matches &= (text[:-2] == ord(separator)) | (text[:-2] <= ord('"'))
        matches &= text[2:] - ord("0") < 10
    return bool(matches.any() or re.match(rb"0\d", block))


def _count_bytes(block: bytes, character: str) -> int:
    """Count several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _convert_aligned_blocks(
    blocks: Iterable[bytes], delimiter: dialect.Delimiter, parser: "_Parser"
) -> Iterator[bytes]:
    """Divide aligned lines. A blank value would shift those after it, so all rows must be full."""
    pattern, expected = dialect.ALIGNED_VALUES[delimiter.separator], delimiter.column_count
    row_count, is_in_table = parser.row_count, False
    for block in blocks:
        lines = block.decode().split("\n")[:-1]
        for index, line in enumerate(lines):
            values = pattern.findall(line.removeprefix("# "))
            if len(values) == expected:
                is_in_table = True
            elif values and is_in_table:
                advice = "Write NA for a missing value"
                raise parser.create_length_error(row_count + index, len(values), advice)
            elif len(values) == expected - 1:  # R and pandas leave the row names unnamed
                values.insert(0, "")
            else:
                values = [line.strip()]
            lines[index] = _UNIT_SEPARATOR.join(values)
        row_count += len(lines)
        yield "\n".join([*lines, ""]).encode()


class _Parser:
    """Parses blocks into String columns, with a row for every row of the file, blank or not."""

    def __init__(self, source: str, separator: str, has_quoting: bool, column_count: int) -> None:
        self.source, self.separator, self.has_quoting = source, separator, has_quoting
        self.column_count = column_count
        self.row_count = 0  # before the current block
        self._is_first = True
        self._warned: set[str] = set()

    def read(self, data: Any, dtypes: dict[str, Any], **options: Any) -> pl.DataFrame:
        """Parse as `dtypes`, or else String. A row that does not fit raises a Polars error."""
        schema = {name: dtypes.get(name, pl.String) for name in map(str, range(self.column_count))}
        options |= {"separator": self.separator, "quote_char": '"' if self.has_quoting else None}
        return pl.read_csv(data, has_header=False, schema=schema, **options)

    def parse(self, block: bytes) -> pl.DataFrame:
        if self.column_count * len(block) > limits.MAX_CELLS:  # a blank line becomes a full row
            limits.check_shape(self.source, _count_bytes(block, "\n"), self.column_count)
        try:
            grid = self._read_strings(block)
        except _PARSE_ERRORS:
            grid = self._parse_with_long_rows(block)
        first_line, may_be_short = block[: block.find(b"\n")], self._is_first and not grid[0, -1]
        if may_be_short and _has_row_names(grid, self._count_values(first_line)[0]):
            self._warn_once("%s: the header is one name short, so column 1 has none.")
            grid = self._read_strings(self.separator.encode() + block, truncate=True)
        return grid

    def finish_block(self, block: bytes, grid: pl.DataFrame) -> None:
        """Warn of rows that may have been misread, and move on to the next block."""
        message = "%s, row %d has only %d of %d values. The rest of a short row is read as missing."
        if message not in self._warned and grid.to_series(-1).has_nulls():
            counts = self._count_values(block)
            top = self._find_first_row(counts)
            rows = top + np.flatnonzero((counts[top:] > 1) & (counts[top:] < grid.width))
            if (row := next((n for n in rows.tolist() if any(grid.row(n))), None)) is not None:
                self._warn_once(message, self.row_count + row + 1, counts[row], grid.width)
        # Two stray quotes can make valid CSV, with the rows between them inside one value.
        may_join = grid.width > 2 and b'"' in block and grid.height < _count_bytes(block, "\n")
        if may_join and dialect.do_quotes_span_rows(block, self.separator, grid.width):
            message = (
                "%s: quoted values span lines that look like whole rows. Look for stray quotes."
            )
            self._warn_once(message)
        self.row_count += grid.height
        self._is_first = False

    def find_rows(self, block: bytes, top: int, is_last: bool) -> np.ndarray:
        """Return a mask, from row `top` on, that is False for an empty line rather than ",,"."""
        if self.column_count > 1:
            return self._count_values(block)[top:] > 1
        # In a single column an empty line is a missing value, except at the end of the file.
        count = len(self._split_rows(block.rstrip() if is_last else block))
        return np.arange(top, top + len(block)) < count

    def create_length_error(self, row_index: int, count: int, advice: str) -> ValueError:
        problem = f"has {count} values, where most have {self.column_count}"
        return ValueError(f"{self.source}, row {row_index + 1} {problem}. {advice}.")

    def _warn_once(self, message: str, *values: Any) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self.source, *values)

    def _read_strings(self, block: bytes, truncate: bool = False) -> pl.DataFrame:
        # Polars counts the columns of the first line, and looks there for signs of compression.
        full_line = self.separator.encode() * (self.column_count - 1) + b"\n"
        return self.read(full_line + block, {}, truncate_ragged_lines=truncate)[1:]

    def _split_rows(self, block: bytes) -> pl.Series:
        """Return one line for each row, in which every separator divides two values."""
        text = pl.Series([block.decode()])
        text = text.str.replace_all('"[^"]*"', "x") if self.has_quoting else text
        return text.str.split("\n")[0]

    def _count_values(self, block: bytes, trailing: str = "") -> np.ndarray:
        lines = self._split_rows(block).str.strip_chars_end(trailing or "\n")
        return lines.str.count_matches(self.separator, literal=True).to_numpy() + 1

    def _find_first_row(self, counts: np.ndarray) -> int:
        return int(np.argmax(counts == self.column_count)) if self._is_first else 0

    def _parse_with_long_rows(self, block: bytes) -> pl.DataFrame:
        """Refuse a row with more values than the table has columns, unless it is a title."""
        lines, top = self._split_rows(block), self._find_first_row(self._count_values(block))
        counts = self._count_values(block, f" \r{self.separator}")
        has_numbers = any(looks_like_number(v.strip()) for v in lines[top].split(self.separator))
        if top and has_numbers and not lines[top - 1].startswith("#"):
            # This may be a header, above rows that omit their empty last values.
            self.column_count = max(self.column_count, int(counts[top - 1]))
        if len(long := top + np.flatnonzero(counts[top:] > self.column_count)):
            advice = f"Quote any value that holds {dialect.SEPARATORS.get(self.separator, 'it')}"
            raise self.create_length_error(self.row_count + long[0], counts[long[0]], advice)
        first, *others = self._read_strings(block, truncate=True)
        if len(titles := np.flatnonzero(counts[:top] > self.column_count)):  # each is one value
            rows = re.finditer(rb'(?:"[^"]*+"|[^\n])*+\n' if self.has_quoting else rb".*\n", block)
            texts = [row[0].rstrip().decode() for row in islice(rows, titles[-1] + 1)]
            first = first.scatter(titles, [texts[title] for title in titles])
            others = [values.scatter(titles, None) for values in others]
        return pl.DataFrame([first, *others])


def _has_row_names(grid: pl.DataFrame, header_length: int) -> bool:
    """R's write.table starts each row with its name, and leaves that column out of the header."""
    if not 1 < header_length == grid.width - 1 or grid.height < 2:
        return False
    names, last = grid.to_series(0)[1:], grid.to_series(-1)[1:]
    first, second = ([looks_like_number(value or "0") for value in row] for row in grid[:2].rows())
    if last.has_nulls() or any(first[:-1]) or not any(second):
        return False
    return names.is_unique().all() and not names.str.contains(r"^-?\d*[.,]\d").any()
