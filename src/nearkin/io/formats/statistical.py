"""SPSS, Stata and SAS files, through pyreadstat."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from nearkin.columns.schema import CATEGORICAL
from nearkin.io import limits
from nearkin.io.sources import Source
from nearkin.io.table import RawTable, ReadOptions, format_values, make_names_usable


def read_statistical(
    function_name: str, source: Source, options: ReadOptions
) -> Iterator[RawTable]:
    """Yield the table. A variable whose every value has a label is read as those labels."""
    try:
        import pyreadstat
        from pyreadstat import PyreadstatError, ReadstatError
    except ImportError:
        raise ValueError(
            f'{source.name} is an SPSS, Stata or SAS file. To read it: pip install "nearkin[stats]"'
        ) from None
    read_file, path = getattr(pyreadstat, function_name), str(source.path)
    try:
        _, metadata = read_file(path, metadataonly=True, output_format="polars")
        limits.check_shape(source.name, metadata.number_rows or 0, metadata.number_columns)
        if options.encoding and function_name != "read_por":  # which has no such parameter
            read_file = partial(read_file, encoding=options.encoding)
        frame, metadata = read_file(path, output_format="polars")
    except (ReadstatError, PyreadstatError, UnicodeError, OverflowError) as error:
        raise ValueError(f"{source.name} is damaged, or needs `encoding` ({error}).") from None
    types = {}
    for name, labels in metadata.variable_value_labels.items():
        if set(frame[name].drop_nulls().unique()) <= labels.keys():
            codes = format_values(pl.Series(list(labels), strict=False))
            frame = frame.with_columns(
                format_values(frame[name]).replace(codes, [*labels.values()])
            )
            types[name] = CATEGORICAL
    frame.columns = make_names_usable(frame.columns)
    yield RawTable(source.name, frame, options, declared_types=types, stores_types=True)
