"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from nearkin.io import limits
from nearkin.io.sources import Source, read_text_blocks
from nearkin.io.table import RawTable, ReadOptions, make_names_usable

_KEY = r'"(?:[^"\\\n]|\\.)*":'


def read_json_lines(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the table, with a column for every key. Nested objects give columns like "a.b"."""
    keys, lines = set[str](), list[bytes]()
    for block in read_text_blocks(source, options.encoding):
        # Each key becomes a whole column, however few rows have it.
        keys.update(pl.Series([block.decode()]).str.extract_all(_KEY)[0].unique())
        lines += block.split(b"\n")[:-1]
        limits.check_shape(source.name, len(lines), len(keys))
    rows = {
        number: line.rstrip(b", \r")
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.startswith((b"#", b"//", b"```"))
    }
    try:
        frame = pl.read_ndjson(b"\n".join(rows.values()), infer_schema_length=None)
    except pl.exceptions.PolarsError:  # an invalid line, Python's NaN, or a key of mixed types
        records = [_parse_record(line, f"{source.name}, row {n}") for n, line in rows.items()]
        frame = pl.from_dicts(records, infer_schema_length=None, strict=False)
    while nested := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(nested, separator=".")
    frame.columns = make_names_usable(frame.columns)
    yield RawTable(source.name, frame, options, np.array(list(rows)))


def _parse_record(line: bytes, location: str) -> dict[str, Any]:
    try:
        record = json.loads(line, parse_constant=lambda word: None if word == "NaN" else word)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError(f"{location} is not a JSON object. JSON Lines has one on each line.")
    return record
