"""How delimited text divides and quotes its values.

Polars takes only strict CSV, and a lenient parser lets an unmatched quote consume the later rows.
So a block with a misplaced quote is first rewritten as strict CSV, in which quotes are syntax only
where they enclose a whole value.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nearkin.columns.parsing import looks_like_number, parse_number
from nearkin.io import limits

# In order of preference: commas also occur inside numbers and sentences, tabs hardly ever.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
# Columns aligned with spaces. Where two or more divide the values, a value may hold single ones.
ALIGNED_VALUES = {
    "  ": re.compile(r"\S+(?: \S+)*"),
    " ": re.compile(r'"(?:[^"]|"")*"(?!\S)|\S+'),
}
_SAMPLE_LINES, _SAMPLE_BYTES = 300, 1 << 18

Rows = list[list[str]]


class Delimiter(NamedTuple):
    """`separator` is a key of either table above, or "" where each line is one value."""

    separator: str
    column_count: int  # of most rows
    max_column_count: int
    has_documents: bool = False  # whether a line is a label, a tab and a text


def detect_delimiter(block: bytes) -> Delimiter:
    """Choose the separator that divides the first lines most evenly."""
    end = block.find(b"\n", _SAMPLE_BYTES) + 1 or len(block)
    lines = [line for line in block[:end].decode().split("\n")[:_SAMPLE_LINES] if line.strip()]
    splits = {key: _split_lines(lines, key) for key in (*SEPARATORS, *ALIGNED_VALUES)}
    scores = {separator: _score_split(rows, separator) for separator, rows in splits.items()}
    separator = max(scores, key=scores.__getitem__)
    # One name above 4,75 and 5,9 heads one column of numbers with decimal commas.
    has_one_name = separator == "," and len(splits[","][0]) == 1 and len(lines) > 1
    are_numbers = (parse_number(text, ",") or len(text) < 4 for text in map(str.strip, lines[1:]))
    if not scores[separator] or (has_one_name and all(are_numbers)):
        return Delimiter("", 1, 1)
    if separator == "\t" and _are_tabs_padding(splits["\t"], splits[" "]):
        separator = " "
    rows = splits[separator]
    count = _find_usual_length(rows)
    has_documents = separator == "\t" and count == 2 and _are_documents(rows)
    return Delimiter(separator, count, max(map(len, rows)), has_documents)


def _split_lines(lines: list[str], separator: str) -> Rows:
    if not re.search("[ \t]" if separator in ALIGNED_VALUES else f"[{separator}]", "".join(lines)):
        return []
    if separator in ALIGNED_VALUES:
        return [ALIGNED_VALUES[separator].findall(line) for line in lines]
    # Long words say nothing about the separator, and could pass the csv module's field limit.
    pattern = re.compile(rf'(?<![^"{separator}])[^"{separator}]{{1000,}}')
    short = (pattern.sub("x" * 1000, line).replace("\r", "") for line in lines)
    try:
        return list(csv.reader(short, delimiter=separator, skipinitialspace=True))
    except csv.Error:  # an unclosed quote consumed the rest
        return [line.split(separator) for line in lines]


def _find_usual_length(rows: Rows) -> int:
    lengths = Counter(len(row) for row in rows if len(row) > 1)
    return max(lengths, key=lambda length: (lengths[length], -length), default=0)


def _measure_evenness(rows: Rows) -> float:
    return list(map(len, rows)).count(_find_usual_length(rows)) / max(1, len(rows))


def _sample_values(rows: Rows) -> list[str]:
    return [value.strip(' "\r') for row in rows[-20:] for value in row[:50]] or [""]


def _measure_numeric_fraction(rows: Rows) -> float:
    return fmean(map(looks_like_number, _sample_values(rows)))


def _score_split(rows: Rows, separator: str) -> float:
    """Score a split, with 0 for one that only cuts sentences at their commas or spaces."""
    if not _find_usual_length(rows):
        return 0.0
    even, numeric = _measure_evenness(rows), _measure_numeric_fraction(rows)
    if separator in ALIGNED_VALUES:
        has_many_words = even > 0.9 and len(rows) > 10 and _find_usual_length(rows) > 2
        return even / 2 if has_many_words or (even > 0.5 and numeric > 0.3) else 0.0
    divided = fmean(len(row) > 1 for row in rows)
    has_one_name = separator != "\t" and len(rows[0]) == 1 and max(even, numeric) < 0.5
    if has_one_name or divided < (0.3 if numeric > 0.2 else 0.7):
        return 0.0
    values = _sample_values(rows)
    undivided = fmean(not re.search("[\t;,|]", v) or looks_like_number(v) for v in values)
    return even + divided + undivided / 2 + (separator == "\t") * divided / 2


def _are_tabs_padding(by_tabs: Rows, by_spaces: Rows) -> bool:
    """Detect columns of numbers that are aligned with runs of tabs, or with tabs and spaces."""
    if _measure_evenness(by_spaces) < 1 or _measure_numeric_fraction(by_spaces) <= 0.5:
        return False
    has_spaces = any(re.search(r"\d {2,}-?\d", value) for value in _sample_values(by_tabs))
    return has_spaces or _measure_evenness(by_tabs) < 1


def _are_documents(rows: Rows) -> bool:
    pairs = [row for row in rows if len(row) == 2]
    label, text = (fmean(len(v.encode()) for v in column) for column in zip(*pairs, strict=True))
    return text > max(10, 2 * label) and _measure_numeric_fraction([row[1:] for row in pairs]) < 0.5


def is_strict_csv(block: bytes, separator: str) -> bool:
    """Return whether every quote in a block of whole lines is where strict CSV allows one."""
    if b'"' not in block:
        return True
    text = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(text == ord('"'))
    # Quotes open and close by turns. A doubled one closes its value and at once opens it again.
    before, after = quotes[::2] - 1, quotes[1::2] + 1  # the block's last byte is a line feed
    allowed = f'\n{separator}"'.encode()
    returns = after[text[after] == ord("\r")]
    return len(before) == len(after) and not (
        text[before].tobytes().translate(None, allowed)
        or text[after].tobytes().translate(None, allowed + b"\r")
        or text[returns + 1].tobytes().translate(None, allowed[:2])
    )


def do_quotes_span_rows(block: bytes, separator: str, column_count: int) -> bool:
    """Return whether the lines that quotes would join are mostly whole rows by themselves."""
    joined, is_inside = [], False
    for line in block.split(b"\n") if b'"' in block else []:
        was_inside, is_inside = is_inside, is_inside ^ (line.count(b'"') % 2 == 1)
        if (is_inside or was_inside) and line.strip():
            joined.append(line.count(separator.encode()) == column_count - 1)
    return 2 * sum(joined) > len(joined)


def are_tabs_unquoted(block: bytes, column_count: int) -> bool:
    """Many programs write tab-separated text with no quoting, and then every quote is text."""
    counts = (line.count(b"\t") for line in filter(bytes.strip, BytesIO(block)))
    if not is_strict_csv(block, "\t") and all(count == column_count - 1 for count in counts):
        return True
    return do_quotes_span_rows(block, "\t", column_count)


def make_blocks_strict(blocks: Iterable[bytes], separator: str) -> Iterator[bytes]:
    """Yield strict CSV in blocks of whole rows: a quoted value can span lines, and so blocks."""
    opening = rf'(?<![^\n{separator}]) *+("(?:[^"]++|"")*+'
    quoted = re.compile(rf'{opening}(?:"(?= *\r?[\n{separator}])|\Z))'.encode())
    stray = rf'(?<![^\n{separator}])[^"\n{separator}]*+"[^\r\n{separator}]*+'
    with_quotes = re.compile(rf'{opening}") *(?=\r?[\n{separator}])|{stray}'.encode())
    carried = b""
    for block, following in pairwise(chain(blocks, [b""])):
        block, carried = carried + block, b""
        if not is_strict_csv(block, separator):
            # A row whose quoted value is still open at the end goes with the next block.
            row_start = value_end = 0
            for value in quoted.finditer(block):
                row_start = block.rfind(b"\n", value_end, value.start()) + 1 or row_start
                value_end = value.end()
            if following and value_end == len(block) <= row_start + limits.MAX_ROW_BYTES:
                block, carried = block[:row_start], block[row_start:]
            block = with_quotes.sub(lambda m: m[1] or b'"%b"' % m[0].replace(b'"', b'""'), block)
        if block:
            yield block
