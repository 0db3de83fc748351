"""The .ts format of sktime and aeon, for series without timestamps."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from nearkin.columns.messages import format_count, quote_value
from nearkin.io import limits
from nearkin.io.formats.arrays import create_feature_frame
from nearkin.io.sources import Source, read_lines
from nearkin.io.table import RawTable, ReadOptions


def read_time_series(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield a column per step, x1, x2..., one channel after another, and then the label.

    Missing values pad each channel to the length of the file's longest.
    """
    lines = (pair for pair in read_lines(source, options.encoding) if pair[1][0] not in "#%")
    settings = {}
    for _, line in lines:
        keyword, *words = line.lower().split()
        if keyword == "@data":
            break
        settings[keyword] = words[:1] == ["true"]
    if settings.get("@timestamps"):
        raise ValueError(f"{source.name} has timestamps. Save the series at regular steps.")
    has_labels = settings.get("@classlabel") or settings.get("@targetlabel")
    series, labels, row_numbers = list[list[np.ndarray]](), list[str](), list[int]()
    for number, line in lines:
        values, _, label = line.rpartition(":") if has_labels else (line, "", "")
        try:
            channels = values.replace("?", "nan").split(":")
            series.append([np.array(channel.split(","), np.float64) for channel in channels])
        except ValueError:
            raise ValueError(
                f"{source.name}, row {number}: {quote_value(line)} is not a series of numbers"
                f"{' followed by a colon and a label' if has_labels else ''}."
            ) from None
        if len(channels) != len(series[0]):
            raise ValueError(
                f"{source.name}, row {number} has {format_count(len(channels), 'channel')}, and "
                f"row {row_numbers[0]} has {len(series[0])}. Give every series the same channels."
            )
        if settings.get("@equallength") and any(
            len(one) != len(series[0][0]) for one in series[-1]
        ):
            raise ValueError(
                f"{source.name}, row {number}: {quote_value(line)} is not as long as the first "
                "series. If that is intended, change the header to @equalLength false."
            )
        labels.append(label)
        row_numbers.append(number)
    if not series:
        return
    shape = len(series), len(series[0]), max(len(one) for channels in series for one in channels)
    limits.check_shape(source.name, shape[0], shape[1] * shape[2])
    padded = np.full(shape, np.nan)
    for row, arrays in zip(padded, series, strict=True):
        for target, array in zip(row, arrays, strict=True):
            target[: len(array)] = array
    frame = create_feature_frame(padded)
    yield RawTable(
        source.name,
        frame.with_columns(label=pl.Series(labels)) if has_labels else frame,
        options,
        np.array(row_numbers),
        label_column="label" if has_labels else None,
        holds_series=True,
        channel_count=shape[1],
    )
