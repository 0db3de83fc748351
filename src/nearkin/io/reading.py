"""The entry point for every data file: detecting its format, and reading it whole or in batches."""

import logging
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from nearkin.columns.forking import is_polars_blocked
from nearkin.columns.messages import format_count, format_list
from nearkin.columns.schema import guess_type_name
from nearkin.io import limits
from nearkin.io.formats.arff import read_arff
from nearkin.io.formats.arrays import read_libsvm, read_npy, read_npz
from nearkin.io.formats.delimited import read_delimited
from nearkin.io.formats.documents import read_documents
from nearkin.io.formats.excel import read_excel
from nearkin.io.formats.json_lines import read_json_lines
from nearkin.io.formats.parquet import read_parquet
from nearkin.io.formats.statistical import read_statistical
from nearkin.io.formats.time_series import read_time_series
from nearkin.io.sources import Source, list_files, open_source
from nearkin.io.table import RawTable, ReadOptions

logger = logging.getLogger("nearkin")

Reader = Callable[[Source, ReadOptions], Iterator[RawTable]]

# A format is detected by how its content begins, since extensions mislead and a pipe has none. The
# patterns see it without a byte-order mark or zero bytes. A string names a refused format.
_FORMATS: dict[bytes, Reader | str] = {
    rb"PAR1\x15": read_parquet,
    rb"\x93NUMPY": read_npy,
    rb"PK\x03\x04(?s:.{,300}?)\.npy": read_npz,
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": read_excel,
    rb"\$FL[23]": partial(read_statistical, "read_sav"),
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": partial(read_statistical, "read_dta"),
    rb"\xc2\xea\x81\x60\xb3\x14": partial(read_statistical, "read_sas7bdat"),
    rb"HEADER RECORD\*{7}": partial(read_statistical, "read_xport"),
    rb"(?s:.{200,500}?)SPSSPORT": partial(read_statistical, "read_por"),
    rb"(?i)(?:\s|%[^\n]*+)*+@relation\s": read_arff,
    rb"(?i)(?:\s|[#%][^\n]*+)*+@(?:problemname|timestamps|univariate)\s": read_time_series,
    rb'(?:\s|(?:#|//|```)[^\n]*+)*+\{\s*"': read_json_lines,
    rb"(?i)(?:\s|#[^\n]*+|[-+.\d]++[ \t]*\r?\n)*+(?!\d+,\d+ \d\d:\d\d\s*\n)"
    rb"[-+.,\de]++(?:[ \t]++(?:qid|\d++):(?:[-+.\de]++|nan))++[ \t]*+[#\r\n]": read_libsvm,
    rb'(?i)%PDF-|\s*<(?:!doctype|html|table|\?xml)|\s*\[\s*\{\s*"': "PDF, HTML, XML or JSON",
    rb"(?s:.{,257}?)ustar(?:00|  )|7z\xbc\xaf|Rar!\x1a": "a tar, 7z or RAR archive",
    rb'(?s:.{,8}?)\{"__metadata__"': "a model file",
    rb"": read_delimited,
}
_TYPE_ERRORS = (pl.exceptions.InvalidOperationError, pl.exceptions.SchemaError)
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_ARCHIVE_ERRORS = (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError)


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | str | None = None,
    encoding: str | None = None,
    missing: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    ignore: Sequence[str] = (),
    text: Sequence[str] = (),
    types: Mapping[str, str] | None = None,
    invalid_as_missing: bool = False,
) -> pl.DataFrame:
    """Read a data file as people save it, and log what was understood to the logger "nearkin".

    Parameters
    ----------
    path : str or path-like
        A file in any of the formats of docs/files.md, perhaps compressed; a directory with a
        subdirectory of .txt files per class; or "-" for standard input.
    sheet : str or int, optional
        A sheet's name, or its position from 1. By default, the sheet with the largest table.
    header : int or "none", optional
        The header's row number, from 1. By default it is detected.
    encoding : str, optional
        By default it is detected.
    missing : sequence of str, or dict from column name to such a sequence, optional
        Tokens that mean a missing value, besides NA, ? and the like. An empty sequence, or one
        with "", turns those off. An empty value is always missing.
    decimal : {".", ","}, optional
        The decimal mark. By default it is detected.
    date_order : {"dmy", "mdy", "ymd"}, optional
        How to read a date such as 01/02/03. By default the other dates in its column decide.
    ignore : sequence of str, optional
        Columns to leave out.
    text : sequence of str, optional
        Columns to keep as text, whatever they hold.
    types : dict, optional
        By column name: "numeric", "boolean", "categorical", "date", "time" or "duration".
    invalid_as_missing : bool, default=False
        Whether a value that does not fit its column's type is missing, rather than an error.

    Returns
    -------
    polars.DataFrame of shape (rows, columns)
        With null for missing values. Text is String, or Categorical where a model would otherwise
        take it for numbers or dates.

    Raises
    ------
    ValueError
        If the file cannot be read as a table. An invalid value is named by row and column.
    """
    by_column: Mapping[Any, Any] = missing if isinstance(missing, Mapping) else {None: missing}
    tokens = {name: _as_strings(v) or [""] for name, v in by_column.items() if v is not None}
    ignored = _as_strings(ignore)
    types = dict.fromkeys(_as_strings(text), "text") | dict(types or {})

    def select_columns(table: RawTable) -> list[str]:
        return [name for name in table.columns if name not in ignored]

    options = ReadOptions(
        sheet, header, encoding, tokens, decimal, date_order, types, invalid_as_missing
    )
    table = load_table(path, replace(options, select_numeric=select_columns))
    table.require_columns([*ignored, *types, *filter(None, tokens)])
    if table.stores_types:
        stored = {name: "text" for name, dtype in table.frame.schema.items() if dtype == pl.String}
        table = replace(table, options=replace(options, types=stored | types))
    frame = table.parse_columns(dict.fromkeys(select_columns(table)))
    if strings := [name for name, dtype in frame.schema.items() if dtype == pl.String]:
        logger.info("%s: text or categories in %s.", table.source, format_list(strings))
    if table.row_weights is not None:
        logger.warning("%s has row weights, which the returned frame does not hold.", table.source)
    for name in strings:
        if name in types or name in table.declared_types or table.frame[name].dtype != pl.String:
            sample = frame[name].drop_nulls()[:: 1 + len(frame) // 200].to_list()
            if guess_type_name(sample, [1] * len(sample)) != "categorical":
                frame = frame.cast({name: pl.Categorical})
    return frame


def _as_strings(items: Any) -> list[str]:
    is_collection = isinstance(items, Iterable) and not isinstance(items, str)
    return [str(item).strip() for item in items] if is_collection else [str(items)]


def load_table(path: str | os.PathLike[str], options: ReadOptions | None = None) -> RawTable:
    """Read all of a file's raw values."""
    batches, height = [], 0
    for batch in stream_table(path, options):
        batches.append(batch)
        height += len(batch)
        limits.check_shape(batch.source, height, batch.frame.width)
    table = batches[0]
    if len(batches) > 1:
        row_numbers = np.concatenate([batch.row_numbers for batch in batches])
        table = replace(table, frame=pl.concat(b.frame for b in batches), row_numbers=row_numbers)
    size = f"{format_count(height, 'row')}, {format_count(table.frame.width, 'column')}"
    names = f": {format_list(table.columns, 5)}" if table.has_header else ""
    logger.info("%s: %s%s.", table.source, size, names)
    return table


def stream_table(
    path: str | os.PathLike[str], options: ReadOptions | None = None
) -> Iterator[RawTable]:
    """Yield a file's raw values in one or more batches, of bounded size for CSV and Parquet."""
    if is_polars_blocked():
        raise RuntimeError(
            "This process was forked after Polars started its threads, and reading would hang. "
            'Use the "spawn" start method: multiprocessing.get_context("spawn").'
        )
    name, options, is_empty = os.fspath(path), options or ReadOptions(), True
    try:
        with open_source(path, unpack=True) as source:
            name, reader = source.name, _choose_reader(source)
            if options.sheet is not None and reader is not read_excel:
                logger.warning("%s is not a workbook, so `sheet` does not apply to it.", name)
            for table in filter(len, reader(source, options)):
                is_empty = False
                yield table
    except (OSError, *_ARCHIVE_ERRORS, *_POLARS_ERRORS) as error:
        if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError)):
            raise
        cause = "is damaged or cut short"
        if isinstance(error, _TYPE_ERRORS):
            cause = "has a column type that cannot be read"
        raise ValueError(f"{name} {cause} ({str(error).partition(chr(10))[0]}).") from error
    if is_empty:
        raise ValueError(f"{name} has no rows of data.")


def _choose_reader(source: Source) -> Reader:
    if source.path.is_dir():
        return read_parquet if list_files(source.path, ".parquet") else read_documents
    with source.path.open("rb") as file:
        head = file.read(1 << 17) + file.readline(1 << 20)
    head = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe") + b"\n"
    reader = next(reader for pattern, reader in _FORMATS.items() if re.match(pattern, head))
    if isinstance(reader, str):
        raise ValueError(
            f"{source.name} is {reader}, which nearkin does not read as data. "
            "Save the table as CSV, .xlsx or Parquet."
        )
    return reader
