"""Parquet: one file, or a directory of parts."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl

from nearkin.io import limits
from nearkin.io.sources import Source, list_files
from nearkin.io.table import RawTable, ReadOptions, make_names_usable

BATCH_SIZE = 2_000_000  # values
_TABLE_LOGS = {
    "_delta_log": "Delta Lake",
    "metadata/version-hint.text": "Iceberg",
    ".hoodie": "Hudi",
}
_PERIOD_UNITS = {"Y": "Y", "A": "Y", "Q": "3M", "M": "M", "D": "D", "h": "h", "min": "m", "s": "s"}


def read_parquet(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the table, in batches unless `select_numeric` asks for all of it."""
    # Polars otherwise panics at a fixed UTC offset such as +05:30, which pandas writes.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    for log, name in _TABLE_LOGS.items():
        if (source.path / log).exists():
            raise ValueError(
                f"{source.name} is a table in {name} format, whose Parquet files may hold deleted "
                "rows. Export its current version to Parquet."
            )
    parts = list_files(source.path, ".parquet", ("_",)) if source.path.is_dir() else [source.path]
    if not parts:
        return
    scans, keys = [], dict[str, Any]()
    for part in parts:
        # A partition key in a directory's name, year=2024, comes first: the target is last.
        pairs = re.findall("([^/=]*)=([^/]*)", part.relative_to(source.path).parent.as_posix())
        partition = {unquote(key): _create_partition_value(value) for key, value in pairs}
        keys |= partition
        scan = pl.scan_parquet(_open_file(part), glob=False, hive_partitioning=False)
        scans.append(scan.with_columns(value.alias(key) for key, value in partition.items()))
    scan = pl.concat(scans, how="diagonal_relaxed") if len(scans) > 1 else scans[0]
    # pandas stores its index last too.
    metadata = json.loads(pl.read_parquet_metadata(_open_file(parts[0])).get("pandas", "{}"))
    index = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
    if index or keys:
        leading = pl.selectors.by_name(dict.fromkeys([*index, *keys]), require_all=False)
        scan = scan.select(leading, ~leading)
    height, names = scan.select(pl.len()).collect().item(), scan.collect_schema().names()
    is_whole = options.select_numeric is not None
    limits.check_shape(source.name, height if is_whole else 0, len(names))
    step = max(1000, height if is_whole else BATCH_SIZE // max(1, len(names)))
    for start in range(0, height, step):
        frame = scan.slice(start, step).collect()
        frame.columns = make_names_usable(names)
        special = (v for v in frame if isinstance(v.dtype, pl.Datetime | pl.BaseExtension))
        frame = frame.with_columns(map(_convert_special_type, special))
        row_numbers = np.arange(start + 1, start + 1 + frame.height)
        yield RawTable(source.name, frame, options, row_numbers, stores_types=True)


def _open_file(path: Path) -> Any:
    """Polars takes only paths that are valid UTF-8."""
    return path if str(path).isprintable() else path.read_bytes()


def _create_partition_value(text: str) -> pl.Expr:
    """Whole numbers stay so unless another part has text, to which `pl.concat` then widens them."""
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
        return pl.lit(int(text), pl.Int64)
    return pl.lit(None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text))


def _convert_special_type(values: pl.Series) -> pl.Series:
    """Convert a fixed UTC offset to UTC, a pandas period to its start, and other extensions."""
    dtype: Any = values.dtype
    if isinstance(dtype, pl.Datetime):
        is_offset = (dtype.time_zone or "Z")[0] in "+-"
        return values.dt.convert_time_zone("UTC") if is_offset else values
    storage = values.ext.storage()
    if dtype.ext_name() == "pandas.period":
        frequency = json.loads(dtype.ext_metadata())["freq"].partition("-")[0]
        if unit := _PERIOD_UNITS.get(frequency):
            starts = storage.fill_null(0).to_numpy().astype(f"M8[{unit}]").astype("M8[us]")
            return pl.Series(values.name, starts).set(storage.is_null(), None)
    return storage
