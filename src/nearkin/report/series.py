"""The plot of a time series beside its neighbors, with the steps that the alignment matches."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from nearkin.display.formatting import format_number, format_percent
from nearkin.estimators.explanation import SeriesExplanation
from nearkin.report import drawing
from nearkin.report.drawing import Palette, format_label

_MAX_SHOWN_NEIGHBORS = 3
_MAX_LINKS = 120  # more would fill the gap between two series
# In units of one series' height: from a query down to its neighbor, and to the next query.
_NEIGHBOR_OFFSET, _PAIR_OFFSET = 1.2, 3.0


def draw_alignments(
    explanation: SeriesExplanation, classes: np.ndarray | None, columns: Any, ax: Axes | None
) -> Axes:
    """Draw the query above each of the neighbors with the most votes. `columns` names a channel."""
    channel_count = len(np.atleast_2d(explanation.query))
    channel, *others = np.ravel(0 if columns is None else columns).tolist() or [None]
    if others or type(channel) is not int or not 0 <= channel < channel_count:
        raise ValueError(
            f"For a time series, columns names one channel from 0 to {channel_count - 1}, "
            f"not {columns!r}."
        )
    query = np.atleast_2d(explanation.query)[channel]
    ranks = np.argsort(-explanation.vote_shares, kind="stable")[:_MAX_SHOWN_NEIGHBORS]
    colors: Any = [drawing.ACCENT_COLOR] * len(ranks)
    if classes is not None:
        colors = Palette.create(classes, "", False).get_colors(explanation.labels[ranks])
    ax = drawing.prepare_axes(ax, 7.6, 1 + 1.9 * max(len(ranks), 1))
    text_color, ticks, names = drawing.get_text_color(), [], []
    for position, (rank, color) in enumerate(zip(ranks.tolist(), colors, strict=True)):
        comparison, series = explanation.comparisons[rank], explanation.series[rank]
        path = comparison.align_series(explanation.query, series)
        path = path[np.linspace(0, len(path) - 1, min(len(path), _MAX_LINKS)).round().astype(int)]
        top = -position * _PAIR_OFFSET
        upper, lower = _scale_pair(query, np.atleast_2d(series)[channel], comparison.normalize)
        upper, lower = upper + top - 1, lower + top - 1 - _NEIGHBOR_OFFSET
        heights = np.column_stack([upper[path[:, 0]], lower[path[:, 1]]])
        links = list(np.stack([path, heights], axis=2))
        ax.add_collection(LineCollection(links, colors=text_color, alpha=0.18, linewidths=0.6))
        ax.plot(upper, color=text_color, linewidth=1.5)
        ax.plot(lower, color=color, linewidth=1.8)
        caption = (
            f"{format_percent(explanation.vote_shares[rank])} of the vote, at distance "
            f"{format_number(explanation.distances[rank])}: {comparison}"
        )
        ax.text(0, top + 0.15, caption, fontsize="small", alpha=0.75)
        row_id = (explanation.indices if explanation.row_ids is None else explanation.row_ids)[rank]
        ticks += [top - 0.5, top - 0.5 - _NEIGHBOR_OFFSET]
        names += [
            "Query",
            f"Row {format_label(row_id, 14)}\n({format_label(explanation.labels[rank], 18)})",
        ]
    ax.set_yticks(ticks, names)
    ax.set_ylim(0.6 - max(len(ranks), 1) * _PAIR_OFFSET, 0.6)
    ax.spines["left"].set_visible(False)
    ax.set_xlabel("Step" + f" of channel {channel}" * (channel_count > 1))
    ax.set_title(f"Predicted: {format_label(explanation.prediction, 50)}", loc="left")
    drawing.apply_fallback_fonts(ax)
    return ax


def _scale_pair(query: np.ndarray, series: np.ndarray, is_normalized: bool) -> list[np.ndarray]:
    """Map two series to heights from 0 to 1: together, unless the distance ignores their scale."""
    pair = [query.astype(float), series.astype(float)]
    references = pair if is_normalized else [np.concatenate(pair)] * 2
    return [
        (values - reference.min()) / (np.ptp(reference) or 1)
        for values, reference in zip(pair, references, strict=True)
    ]
