"""What the plots share: axes, colors, legends, and users' text drawn as plain text.

Text and lines take Matplotlib's current colors, so every plot follows a light or a dark style.
"""

import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, hsv_to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from nearkin.display.formatting import escape_control_characters, format_value
from nearkin.estimators.labels import encode_labels, find_class_indices

ACCENT_COLOR, ERROR_COLOR = "#3b7dc8", "#e06030"
CLASS_COLORS = (
    *(ACCENT_COLOR, "#e8912d", "#2a9d78", "#c4508f", "#7d62c4"),
    *("#59b6de", "#a3712f", "#b5b824", "#d9463e", "#8d97a3"),
)
DASHED: dict[str, Any] = {"linewidth": 1, "linestyle": (0, (3, 3)), "alpha": 0.6}
# More points than this hide each other, and only make a page large.
MAX_POINTS = 1500
_GRADIENT = LinearSegmentedColormap.from_list("", ["#f2d16b", "#6cbf84", "#2f8fa3", "#4456b8"])
_MAX_LEGEND_CLASSES = 12
# Matplotlib's own font has no Chinese, Japanese or Korean. Those of these that are installed do.
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Microsoft YaHei", "Malgun Gothic", "PingFang SC", "Arial Unicode MS"),
)


def create_figure(width: float, height: float) -> Figure:
    """Return a figure that `pyplot.show` and a notebook display."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def prepare_axes(ax: Axes | None, width: float = 7, height: float = 4.4) -> Axes:
    """Return `ax`, or new axes, with a light frame."""
    ax = create_figure(width, height).add_subplot() if ax is None else ax
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_alpha(0.35)
    ax.tick_params(length=0, pad=5)
    return ax


def get_text_color() -> Any:
    return rcParams["text.color"]


def draw_grid(ax: Axes, axis: Any = "both") -> None:
    ax.grid(axis=axis, color=get_text_color(), alpha=0.12)


def format_label(value: object, max_length: int = 28, line_length: int | None = None) -> str:
    """Return a user's text so that Matplotlib draws it as written, and never as a formula."""
    text = escape_control_characters(format_value(value, max_length))
    if line_length:  # break at a space or after an underscore
        words = textwrap.fill(
            text.replace("_", "_\t"), line_length, expand_tabs=False, replace_whitespace=False
        )
        text = words.replace("\t", "")
    return text.replace("$", r"\$")


def apply_fallback_fonts(owner: Any) -> None:
    """Let the text of axes or a figure use installed fonts for scripts that its own font lacks."""
    for text in owner.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *_find_fonts()])))


@cache
def _find_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in _FALLBACK_FONTS if name in installed]


def sample_points(row_count: int, max_count: int = MAX_POINTS) -> np.ndarray:
    """Return a seeded sample in random order, so that no class is drawn on top of the others."""
    return np.random.default_rng(0).permutation(row_count)[:max_count]


class Palette(NamedTuple):
    """The colors of a target: one for each of `classes`, or a gradient over `limits`."""

    name: str = ""
    classes: np.ndarray | None = None
    counts: np.ndarray | None = None
    limits: tuple[float, float] = (0, 1)

    @classmethod
    def create(cls, values: np.ndarray, name: str, is_regression: bool) -> "Palette":
        if is_regression:
            return cls(name, limits=(float(np.nanmin(values)), float(np.nanmax(values))))
        classes, codes = encode_labels(values)
        return cls(name, classes, np.bincount(codes))

    def get_colors(self, values: np.ndarray) -> np.ndarray:
        """Return an RGBA color for each value. One that is not among the classes is transparent."""
        if self.classes is None:
            return self._get_gradient().to_rgba(np.asarray(values, float))
        count = len(self.classes)
        colors = to_rgba_array(CLASS_COLORS)[:count]
        if count > len(CLASS_COLORS):
            # Steps of the golden ratio keep any few consecutive hues far apart.
            steps = np.arange(count)
            hsv = [(0.58 + steps * 0.618034) % 1, 0.8 - steps % 2 * 0.3, 0.9 - steps % 3 * 0.14]
            colors = to_rgba_array(hsv_to_rgb(np.transpose(hsv)))
        return np.vstack([colors, np.zeros(4)])[find_class_indices(values, self.classes)]

    def _get_gradient(self) -> ScalarMappable:
        return ScalarMappable(Normalize(*self.limits), _GRADIENT)

    def draw_legend(
        self, ax: Axes, extras: Sequence[Line2D] = (), counts: Any = None, **placement: Any
    ) -> None:
        """Explain the colors beside `ax`. With many classes, those of the largest `counts`."""
        placement = placement or {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
        handles = list(extras)
        if self.classes is None:
            bounds = (1.03, 0, 0.025, 0.75 if handles else 1)
            bar = ax.figure.colorbar(self._get_gradient(), cax=ax.inset_axes(bounds))
            bar.set_label(format_label(self.name))
            bar.outline.set_visible(False)
        else:
            counts = self.counts if counts is None else counts
            order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            labels = self.classes[np.sort(order[:_MAX_LEGEND_CLASSES])]
            entries = [
                create_marker(format_label(label), color=color)
                for label, color in zip(labels.tolist(), self.get_colors(labels), strict=True)
            ]
            if hidden_count := len(order) - len(labels):
                entries.append(create_marker(f"and {hidden_count:,} more", marker=""))
            handles = entries + handles
        if handles:
            title = None if self.classes is None else format_label(self.name)
            ax.legend(
                handles,
                [str(handle.get_label()) for handle in handles],
                title=title,
                alignment="left",
                frameon=False,
                handletextpad=0.2,
                borderaxespad=0,
                **placement,
            )


def create_marker(label: str, **style: Any) -> Line2D:
    """Return a legend's entry."""
    style = {"linestyle": "", "marker": "o"} | style
    return Line2D([], [], label=label, **style)


def draw_points(ax: Axes, points: np.ndarray, colors: Any, scale: float = 1, **style: Any) -> None:
    """Draw (n, 2) `points`, smaller the more there are. Many are one image in a vector file."""
    size = scale * (36 if len(points) <= 400 else 16)
    style = {"alpha": 0.85, "linewidths": 0, "rasterized": len(points) > 200} | style
    ax.scatter(points[:, 0], points[:, 1], s=size, color=colors, **style)


def circle_points(ax: Axes, points: np.ndarray, label: str, size: float = 90) -> Line2D:
    """Draw a ring around each point, and return the rings' entry for a legend."""
    color = get_text_color()
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=size,
        facecolors="none",
        edgecolors=color,
        linewidths=0.9,
        zorder=3,
    )
    return create_marker(label, markerfacecolor="none", markeredgecolor=color, markersize=9)
