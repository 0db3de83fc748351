"""Output streams and output columns."""

import sys
from collections.abc import Sequence
from typing import TextIO

import polars as pl

from nearkin.cli.messages import logger


def get_summary_stream(*outputs: str | None) -> TextIO:
    """Return standard output, or standard error if one of the outputs has taken it."""
    return sys.stderr if "-" in outputs else sys.stdout


def append_columns(frame: pl.DataFrame, added: Sequence[pl.Series]) -> pl.DataFrame:
    """Add columns on the right. One whose name is taken gets a number, so nothing is replaced."""
    for column in added:
        name, number = column.name, 1
        while name in frame.columns:
            number += 1
            name = f"{column.name}_{number}"
        if name != column.name:
            logger.warning(
                'There is a column "%s" already, so the new one is "%s".', column.name, name
            )
        frame = frame.hstack([column.alias(name)])
    return frame
