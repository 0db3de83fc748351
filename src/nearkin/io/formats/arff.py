"""Weka's ARFF, and KEEL's variant of it.

SciPy's reader takes no strings, sparse rows or non-ASCII values, hence this parser.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin.columns.messages import quote_value
from nearkin.columns.schema import CATEGORICAL, NUMERIC
from nearkin.io import limits
from nearkin.io.sources import Source, read_lines
from nearkin.io.table import RawTable, ReadOptions, make_names_unique

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)")
# As in Weka, spaces divide values as commas do. Other programs leave "New York" unquoted.
_WORDS = re.compile(rf"{_QUOTED}|%.*|[{{}}]|[^,\s{{}}%]+")
_PHRASES = re.compile(rf"{_QUOTED}|%.*|[{{}}]|[^,\s{{}}%][^,\t{{}}%]*")
_TYPE_NAMES = ("nominal", "numeric", "real", "integer", "string", "date")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_JAVA_DATE_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m"}
_JAVA_DATE_FIELDS |= {"dd": "%d", "d": "%d", "HH": "%H", "H": "%H", "hh": "%I", "mm": "%M"}
_JAVA_DATE_FIELDS |= {"ss": "%S", "SSS": "%3f", "a": "%p", "Z": "%z", "XXX": "%:z", "EEE": "%a"}


class _Attribute(NamedTuple):
    name: str
    type: str  # the first word of its declaration, or "nominal"
    details: list[str]  # the nominal values, or the date format


def read_arff(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the table. Nominal attributes are categories, even where their values are digits."""
    lines = (pair for pair in read_lines(source, options.encoding) if pair[1][0] != "%")
    attributes, label = _parse_header(lines, source.name)
    names = make_names_unique([attribute.name for attribute in attributes])
    numbered = dict(lines)
    word_count = sum(line.count(",") + line.count(" ") + 1 for line in numbered.values())
    limits.check_density(source.name, len(numbered), len(names), word_count)
    # A sparse row omits zeros, and a nominal attribute's first value.
    zeros: list[str | None] = [a.details[0] if a.type == "nominal" else "0" for a in attributes]
    rows = [_parse_row(line, zeros, f"{source.name}, row {n}") for n, line in numbered.items()]
    frame = pl.DataFrame([row[0] for row in rows], dict.fromkeys(names, pl.String), orient="row")
    row_numbers, types = np.array(list(numbered)), {}
    for name, attribute in zip(names, attributes, strict=True):
        values = converted = frame[name]
        if attribute.type == "nominal":
            converted = values.set(~values.is_in(attribute.details), None)
        elif attribute.type == "date":
            converted = _parse_dates(values, attribute.details[0], source.name)
            frame = frame.with_columns(converted)
        if len(invalid := (converted.is_null() & values.is_not_null()).arg_true()):
            raise ValueError(
                f"{source.name}, row {row_numbers[invalid[0]]}: {quote_value(values[invalid[0]])} "
                f"does not fit the declaration of attribute {quote_value(name)}."
            )
        if attribute.type != "date":
            types[name] = CATEGORICAL if attribute.type in ("nominal", "string") else NUMERIC
    weights = np.array([row[1] for row in rows])
    yield RawTable(
        source.name,
        frame,
        options,
        row_numbers,
        label_column=label if label in names else None,
        declared_types=types,
        missing_tokens=(),
        row_weights=weights if (weights != 1).any() else None,
    )


def _parse_header(lines: Iterator[tuple[int, str]], source: str) -> tuple[list[_Attribute], str]:
    """Read up to @data. Return the attributes, and the output that KEEL names."""
    attributes, label = list[_Attribute](), ""
    for number, line in lines:
        keyword, *words = line.split()
        if keyword.lower() == "@data" and attributes:
            return attributes, label
        if keyword.lower() in ("@relation", "@input", "@inputs", "@output", "@outputs"):
            label = " ".join(words) if keyword.lower().startswith("@output") else label
            continue
        match = _ATTRIBUTE.match(line)
        declaration = match[2] if match else ""
        type_name = re.split("[^a-z]", declaration.lower())[0]
        if declaration.startswith("{"):
            tokens = _PHRASES.findall(declaration)
            tokens = tokens[1 : tokens.index("}") if "}" in tokens else 0]
            words = tokens if len(tokens) > 1 else _WORDS.findall(" ".join(tokens))
            type_name, details = "nominal" * bool(words), list(map(_unquote_value, words))
        else:
            date_format = re.match(rf"\s*({_QUOTED}|[^\s%][^%]*)", declaration[4:])
            details = [_unquote_value(date_format[1]) if date_format else "yyyy-MM-dd'T'HH:mm:ss"]
        if not match or type_name not in _TYPE_NAMES:
            raise ValueError(f"{source}, row {number}: {quote_value(line)} is no plain @attribute.")
        attributes.append(_Attribute(_unquote_value(match[1]), type_name, details))
        limits.check_shape(source, 0, len(attributes))
    raise ValueError(f"{source} has no @data line.")


def _parse_row(line: str, zeros: list[str | None], location: str) -> tuple[list[str | None], float]:
    """Return a row's values, with None for missing ones, and its weight."""
    for pattern in _WORDS, _PHRASES:
        tokens, weight = [token for token in pattern.findall(line) if token[0] != "%"], 1.0
        if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
            if not re.fullmatch(r"\d{1,15}(\.\d*)?([eE]-\d+)?\s*|\.\d+", tokens[-2]):
                raise ValueError(f"{location}: {quote_value(tokens[-2])} is not a weight.")
            tokens, weight = tokens[:-3], float(tokens[-2])
        values = [None if t.strip() in ("?", "<null>") else _unquote_value(t) for t in tokens]
        if line[0] == "{":
            break
        if len(values) == len(zeros):
            return values, weight
    if line[0] != "{":
        raise ValueError(f"{location} has {len(values)} values for {len(zeros)} attributes.")
    if tokens[-1] != "}" or len(tokens) % 2:
        raise ValueError(f"{location} is not a sparse row of the form {{index value, ...}}.")
    row = zeros.copy()
    for index, value in zip(tokens[1:-1:2], values[2:-1:2], strict=True):
        if not re.fullmatch("[0-9]{1,9}", index) or int(index) >= len(row):
            raise ValueError(f"{location} names attribute {quote_value(index)} of {len(row)}.")
        row[int(index)] = value
    return row, weight


def _parse_dates(values: pl.Series, java_format: str, source: str) -> pl.Series:
    def translate_field(match: re.Match[str]) -> str:
        if match[1] is None and match[0] not in _JAVA_DATE_FIELDS:
            raise ValueError(f"{source}: date format {quote_value(java_format)} is not supported.")
        return _JAVA_DATE_FIELDS[match[0]] if match[1] is None else match[1]

    pattern = re.sub(r"'([^'%]*)'|([a-zA-Z%])\2*", translate_field, java_format)
    if "%d" not in pattern:  # a month or a year stands for its first day
        suffix = "|1" if re.search("%[mbB]", pattern) else "|1|1"
        values, pattern = values + suffix, pattern + "|%d|%m"[: 3 * len(suffix) // 2]
    times = values.str.to_datetime(pattern, time_unit="us", strict=False)
    return times if re.search("%[HI]", pattern) else times.dt.date()


def _unquote_value(value: str) -> str:
    value = value.strip()
    if len(value) < 2 or value[0] not in "'\"" or value[-1] != value[0]:
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])
