"""Time series as users give them and as the index holds them, and how two series are compared.

Users give arrays of shape (series, steps) or (series, channels, steps), or a list of series of any
lengths. The index holds a table with one series a row: see `search.metrics.dtw`.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from nearkin.columns.messages import format_count
from nearkin.search.arrays import as_read_only, convert_tensor
from nearkin.search.metrics.dtw import compute_alignment, create_warping, measure_lengths

_CONSTANT_TOLERANCE = 1e-12  # a deviation below this fraction of the mean is rounding error


def check_series(model: Any, X: Any, *, reset: bool, interpolate: bool = False) -> np.ndarray:
    """Return X as a table of series, after `check_series_shape`.

    A missing value before the end of its series is refused, unless `interpolate` is set.
    """
    table, channel_count = convert_series(X)
    check_series_shape(model, X, table.shape[1], channel_count, reset=reset)
    if interpolate:
        return _interpolate_missing(table, channel_count)
    if channel_count > 1:  # the index checks this too, but cannot name the channel
        measure_lengths(table, channel_count)
    return table


def check_series_shape(model: Any, X: Any, width: int, channel_count: int, *, reset: bool) -> None:
    """With `reset`, record the table's width and channel count; otherwise compare the latter.

    Lengths are free. Only a model that was fitted on a frame requires its columns of other frames.
    """
    if hasattr(X, "columns") and (reset or hasattr(model, "feature_names_in_")):
        validate_data(model, X, reset=reset, skip_check_array=True)
    elif reset:
        vars(model).pop("feature_names_in_", None)
        model.n_features_in_ = width
    if reset:
        model.n_channels_in_ = channel_count
    elif channel_count != (expected := getattr(model, "n_channels_in_", 1)):
        raise ValueError(
            f"X has {format_count(channel_count, 'channel')}, but {type(model).__name__} was "
            f"fitted on {expected}. Give an array of shape (n_series, {expected}, n_steps)."
        )


def convert_series(X: Any) -> tuple[np.ndarray, int]:
    """Return a table with one series a row, padded with NaN, and the number of channels."""
    X = convert_tensor(X)
    if hasattr(X, "to_list"):  # a pandas or Polars column that holds a series in each row
        X = X.to_list()
    is_list = isinstance(X, list | tuple) or (
        isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1
    )
    if is_list and len(X) and hasattr(X[0], "__len__") and not isinstance(X[0], str):
        X = _stack_series(X)
    if not (isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind in "fiub"):
        X = check_array(X, ensure_all_finite=False, allow_nd=True, input_name="X")
    if X.ndim == 2:
        return X, 1
    if X.ndim != 3 or not X.size:
        raise ValueError(
            f"X has the shape {X.shape}, but series need (n_series, n_steps) or "
            "(n_series, n_channels, n_steps), with at least one step and one channel."
        )
    return X.transpose(0, 2, 1).reshape(len(X), -1), X.shape[1]


def _stack_series(series_list: Any) -> np.ndarray:
    """Return a (series, channels, steps) array in which NaN pads the shorter series."""
    arrays = []
    for position, series in enumerate(series_list):
        try:
            array = np.atleast_2d(convert_tensor(series))
            if array.dtype.kind in "biuO":
                array = array.astype(np.float64)
            if array.dtype.kind != "f":
                raise TypeError(f"its dtype is {array.dtype}")
            arrays.append(array)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Series {position} must hold real numbers, equally many in each channel: {error}"
            ) from None
        if array.ndim != 2 or len(array) != len(arrays[0]) or not array.size:
            raise ValueError(
                f"Series {position} has the shape {np.shape(series)}, but each needs (n_steps,) or "
                f"(n_channels, n_steps), with at least one step and {len(arrays[0])} channel(s)."
            )
    shape = len(arrays), len(arrays[0]), max(array.shape[1] for array in arrays)
    stacked = np.full(shape, np.nan, np.result_type(*{array.dtype for array in arrays}))
    for target, array in zip(stacked, arrays, strict=True):
        target[:, : array.shape[1]] = array
    return stacked


def unpack_series(table: np.ndarray, channel_count: int) -> list[np.ndarray]:
    """Return read-only copies without the padding: (steps,), or (channels, steps) if several."""
    series = [as_read_only(row[~np.isnan(row)]) for row in table]
    return series if channel_count == 1 else [row.reshape(-1, channel_count).T for row in series]


def _interpolate_missing(table: np.ndarray, channel_count: int) -> np.ndarray:
    """Fill the missing values up to each series' last step: linearly, or by the nearest value."""
    is_missing = np.isnan(table).reshape(len(table), -1, channel_count)
    if not is_missing.any():
        return table
    if (is_empty := is_missing.all(axis=1)).any():
        row, channel = np.argwhere(is_empty)[0]
        raise ValueError(
            f"Series {row} has no value{f' in channel {channel}' * (channel_count > 1)} (counting "
            "from 0). Remove the series, or give it a value."
        )
    lengths = is_missing.shape[1] - is_missing.all(axis=2)[:, ::-1].argmin(axis=1)
    is_missing &= (np.arange(is_missing.shape[1]) < lengths[:, None])[:, :, None]
    filled = table.reshape(is_missing.shape).copy()
    for row, channel in np.argwhere(is_missing.any(axis=1)):
        values = filled[row, : lengths[row], channel]
        known, missing = (np.flatnonzero(np.isnan(values) == flag) for flag in (False, True))
        values[missing] = np.interp(missing, known, values[known])
    return filled.reshape(table.shape)


class SeriesDistance(NamedTuple):
    """A way to compare time series: dynamic time warping, after these transforms in this order.

    Attributes
    ----------
    window : int or float
        As for `metric="dtw"`.
    normalize : bool
        Whether each channel of each series is shifted and scaled to mean 0 and variance 1.
    derivative : int
        How many times each step is replaced by the slope between its two neighbours.
    channel_scales : ndarray of shape (n_channels,), or None
        What each channel is divided by.
    """

    window: int | float = 1.0
    normalize: bool = False
    derivative: int = 0
    channel_scales: np.ndarray | None = None

    def transform_table(self, table: np.ndarray, channel_count: int) -> np.ndarray:
        """Return the table that is searched. Each series keeps its length."""
        if not (self.normalize or self.derivative or self.channel_scales is not None):
            return table
        series = table.astype(np.float64).reshape(len(table), -1, channel_count)
        is_padding = np.isnan(series)
        if self.normalize:
            counts = series.shape[1] - is_padding.sum(axis=1, keepdims=True)
            # Unlike a pairwise sum, a cumulative one gives the same bits with any padding.
            means = np.nancumsum(series, axis=1)[:, -1:] / counts
            series -= means
            deviations = np.sqrt(np.nancumsum(series * series, axis=1)[:, -1:] / counts)
            series /= np.where(deviations > _CONSTANT_TOLERANCE * np.abs(means), deviations, np.inf)
        for _ in range(self.derivative):
            differences = np.diff(series, axis=1, prepend=np.nan, append=np.nan)
            before, after = differences[:, :-1], differences[:, 1:]
            # The first and the last step have one neighbor, and a single step has none.
            is_inner = ~np.isnan(before + after)
            series = np.where(is_inner, (before + after) / 2, np.nan_to_num(np.fmax(before, after)))
            series[is_padding] = np.nan
        if self.channel_scales is not None:
            series /= self.channel_scales
        return series.reshape(table.shape)

    def align_series(self, query: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Return the (query step, series step) pairs that the distance sums over."""
        table, channel_count = convert_series([query, series])
        pair = unpack_series(self.transform_table(table, channel_count), channel_count)
        warping = create_warping(self.window, channel_count)
        return compute_alignment(warping, *(np.atleast_2d(one).T for one in pair))

    def __str__(self) -> str:
        subject = ("values", "slopes", "second derivatives")[self.derivative]
        window = f"window {self.window}"
        if isinstance(self.window, float):
            window = "any warping" if self.window == 1 else f"window {100 * self.window:.3g}%"
        return f"{'normalised ' * self.normalize}{subject}, {window}"
