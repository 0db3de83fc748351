"""A directory of documents, with one subdirectory of .txt files per class."""

from collections.abc import Iterator

import polars as pl

from nearkin.columns.schema import CATEGORICAL
from nearkin.io.sources import Source, list_files, open_source, read_text_blocks
from nearkin.io.table import RawTable, ReadOptions


def read_documents(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the columns file, label and text. A file in no subdirectory has no label."""
    rows = []
    for path in list_files(source.path, ".txt"):
        with open_source(path, unpack=True) as document:
            text = b"".join(read_text_blocks(document, options.encoding, quiet=True))
        name = path.relative_to(source.path).as_posix().encode(errors="replace").decode()
        rows.append((name, name.split("/")[0] if "/" in name else None, text.decode().strip()))
    if not rows:
        raise ValueError(
            f"{source.name} is a directory with no .txt or .parquet files. Name a data file, or "
            "give the directory one subdirectory of .txt files per class."
        )
    names = ("file", "label", "text")
    yield RawTable(
        source.name,
        pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row"),
        options,
        label_column="label",
        text_column="text",
        declared_types=dict.fromkeys(names, CATEGORICAL),
        missing_tokens=(),
    )
