"""The report's charts as figures, for the page and for image files."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nearkin.columns import Table
from nearkin.evaluation.scores import (
    ClassificationScores,
    RegressionScores,
    compute_wilson_interval,
)
from nearkin.evaluation.study import find_curve
from nearkin.evaluation.validation import Evaluation
from nearkin.io.output import PathLike, check_output, replace_atomically
from nearkin.report import drawing, plots, summary
from nearkin.report.drawing import ACCENT_COLOR, Palette, format_label

IMAGE_FORMATS = {"png": b"\x89PNG", "svg": b"<?xml"}
# The page's style sheet has a variable for each, which a dark theme changes.
_THEME_COLORS = {"#1c2530": "var(--ink)", "#5b6775": "var(--muted)"}
_STYLE = {
    "font.size": 11,
    "text.color": "#1c2530",
    **dict.fromkeys(["axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], "#5b6775"),
    "svg.fonttype": "none",
}
_ROC_RESOLUTION = 400
_MAX_ROC_CLASSES = 10


@contextmanager
def _use_report_style(image_format: str = "", name: str = "") -> Iterator[None]:
    # The salt keeps each chart's ids apart from the others', and the same on every run.
    with style.context(["default", _STYLE | {"svg.hashsalt": name}]), warnings.catch_warnings():
        if image_format == "svg":  # it holds text, which the viewer's fonts draw
            warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_charts(evaluation: Evaluation) -> dict[str, str]:
    """Return the page's charts as inline SVG, by name. A small confusion matrix is a table."""
    scores = evaluation.outcome.scores
    is_large = len(getattr(scores, "classes", ())) > summary.MAX_MATRIX_CLASSES
    charts = {}
    for name, figure in _draw_charts(evaluation, with_confusion=is_large).items():
        text, metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        with _use_report_style("svg", name):
            figure.savefig(text, format="svg", dpi=150, metadata=metadata, transparent=True)
        svg = re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])
        for color, variable in _THEME_COLORS.items():
            svg = re.sub(rf'(<[^<>]* style="[^"<>]*){color}', rf"\1{variable}", svg)
        charts[name] = svg
    return charts


def check_chart_directory(directory: PathLike, image_format: str) -> None:
    if image_format not in IMAGE_FORMATS:
        raise ValueError(f'The image format must be "png" or "svg", not {image_format!r}.')
    path = Path(directory).expanduser()
    if path.exists() and not path.is_dir():
        raise ValueError(f"{directory} is a file. Name a directory for the charts.")
    if not path.exists():
        check_output(directory)


def save_charts(evaluation: Evaluation, directory: PathLike, image_format: str) -> list[Path]:
    """Write each chart as NAME.png or NAME.svg. Only an image of that format is replaced."""
    check_chart_directory(directory, image_format)
    directory = Path(directory).expanduser()
    figures = {
        directory / f"{name}.{image_format}": figure
        for name, figure in _draw_charts(evaluation, with_confusion=True).items()
    }
    for path in filter(Path.is_file, figures):
        with path.open("rb") as file:
            if not IMAGE_FORMATS[image_format].startswith(file.read(4)):
                raise ValueError(f"{path} exists and is not an image. Remove it first.")
    directory.mkdir(exist_ok=True)
    for path, figure in figures.items():
        with _use_report_style(image_format), replace_atomically(path) as temporary:
            figure.savefig(temporary, format=image_format, dpi=150)
    return list(figures)


def find_positive_class(scores: ClassificationScores) -> int | None:
    """Return the index of the rarer of two classes, or None if there are more."""
    counts = scores.actual_counts
    return int(counts[0] >= counts[1]) if len(counts) == 2 else None


def _draw_charts(evaluation: Evaluation, with_confusion: bool) -> dict[str, Figure]:
    """Return the charts that apply, by name."""
    dataset, scores = evaluation.dataset, evaluation.outcome.scores
    figures: dict[str, Figure] = {}

    def add_figure(name: str, width: float, height: float) -> Figure:
        return figures.setdefault(name, Figure((width, height), layout="constrained"))

    def add_axes(name: str, width: float, height: float) -> Axes:
        return drawing.prepare_axes(add_figure(name, width, height).add_subplot())

    # A uniform sample keeps the error rate.
    shown = drawing.sample_points(len(evaluation.rows))
    rows, predicted = evaluation.rows[shown], evaluation.outcome.predicted
    actual = dataset.target[rows]
    palette = Palette.create(evaluation.actual, dataset.target_name, dataset.regression)
    table = dataset.read_table(rows) if dataset.has_columns else None
    with _use_report_style():
        if isinstance(scores, RegressionScores):
            _draw_predictions(add_axes("predictions", 11.4, 4.6), actual, predicted[shown], palette)
            is_wrong = np.abs(predicted[shown] - actual) > 2 * scores.rmse
        else:
            is_wrong = predicted[shown] != actual
            if with_confusion:
                side = plots.compute_matrix_inches(len(scores.classes))
                ax = add_axes("confusion_matrix", side + 2.9, side)
                plots.plot_confusion_matrix(evaluation.actual, predicted, ax=ax)
            if scores.auc is not None:
                _draw_roc(add_axes("roc", 5.4, 4.4), scores)
                _draw_calibration(add_axes("calibration", 5.4, 4.4), scores)
        if (curve := find_curve(evaluation)) is not None:
            k = summary.get_choices(evaluation.full_model).get("k")
            plots.plot_validation_curve(curve, k=k, ax=add_axes("validation_curve", 5.4, 3.2))
        size = 0 if table is None else len(plots.select_columns(table, None, None, 5))
        if table is not None and size >= 2:
            figure = add_figure("scatter_matrix", 11.4, 3 + 1.2 * size)
            plots.draw_scatter_matrix(table, actual, palette, None, figure)
        if table is not None and size == table.shape[1] == 2:
            ax, points = add_axes("decision_regions", 11.4, 5), table.values
            inputs = dataset.get_inputs(rows)
            palette = plots.draw_regions(
                ax, evaluation.model, inputs, table, actual, [0, 1], palette.name
            )
        elif (searched := _transform_rows(evaluation, rows, table)) is not None:
            ax, points = add_axes("map", 11.4, 5), plots.compute_principal_components(searched)
            drawing.draw_points(ax, points, palette.get_colors(actual))
            ax.set(
                xticks=[], yticks=[], xlabel=plots.PRINCIPAL_AXES[0], ylabel=plots.PRINCIPAL_AXES[1]
            )
        else:
            return figures
        label = "Off by over 2 RMSE" if dataset.regression else "Predicted wrongly"
        size = 90 if len(points) <= 400 else 45
        palette.draw_legend(ax, [drawing.circle_points(ax, points[is_wrong], label, size)])
        drawing.apply_fallback_fonts(ax)
    return figures


def _transform_rows(evaluation: Evaluation, rows: np.ndarray, table: Table | None) -> Any:
    """Return the rows in the space that the model searches, or None if that has no columns."""
    model, inputs = evaluation.model, evaluation.dataset.get_inputs(rows)
    if hasattr(model, "steps") and len(model) > 1:  # a pipeline
        searched = model[:-1].transform(inputs)
    elif hasattr(model, "transform"):
        searched = model.transform(inputs)
    else:
        searched = inputs if table is None else table.values
    if len(getattr(searched, "shape", ())) != 2:
        return None
    return sp.csr_array(searched) if sp.issparse(searched) else np.asarray(searched, float)


def _draw_predictions(
    ax: Axes, actual: np.ndarray, predicted: np.ndarray, palette: Palette
) -> None:
    limits = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    ax.plot(limits, limits, color=drawing.get_text_color(), **drawing.DASHED)
    drawing.draw_points(ax, np.column_stack([actual, predicted]), ACCENT_COLOR, alpha=0.5)
    name = format_label(palette.name)
    ax.set(xlabel=f"Actual {name}", ylabel=f"Predicted {name}")
    drawing.draw_grid(ax)
    drawing.apply_fallback_fonts(ax)


def _draw_roc(ax: Axes, scores: ClassificationScores) -> None:
    """Draw the curve of the rarer of two classes, or else of each of the largest."""
    _draw_unit_square(ax, "False positive rate", "True positive rate")
    counts, positive = scores.actual_counts, find_positive_class(scores)
    indices = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MAX_ROC_CLASSES)]
    indices = indices if positive is None else np.array([positive])
    palette = Palette.create(scores.classes[counts > 0], "", is_regression=False)
    for index, color in zip(indices, palette.get_colors(scores.classes[indices]), strict=True):
        false_rates, true_rates = scores.compute_roc(index)
        # Points closer together than a pixel would only make the page larger.
        is_kept = np.diff(np.floor((false_rates + true_rates) * _ROC_RESOLUTION), prepend=-1) > 0
        ax.plot(false_rates[is_kept], true_rates[is_kept], color=color, linewidth=2)
    if positive is None:
        is_drawn = np.isin(np.flatnonzero(counts), indices).astype(int)
        palette.draw_legend(ax, counts=is_drawn, loc="lower right", fontsize="small")
    drawing.apply_fallback_fonts(ax)


def _draw_calibration(ax: Axes, scores: ClassificationScores) -> None:
    """Draw the observed rate against the predicted probability, with 95% intervals."""
    if (positive := find_positive_class(scores)) is None:
        _draw_unit_square(ax, "Probability of the predicted class", "Predicted rightly")
    else:
        name = format_label(scores.classes[positive])
        _draw_unit_square(ax, f"Probability of {name}", f"Actually {name}")
    predicted, observed, row_counts = scores.compute_calibration(positive)
    low, high = np.transpose(list(map(compute_wilson_interval, observed, row_counts)))
    ax.vlines(predicted, low, high, color=ACCENT_COLOR, alpha=0.35, linewidth=2)
    areas = 20 + 130 * row_counts / row_counts.max()
    ax.scatter(predicted, observed, s=areas, color=ACCENT_COLOR, zorder=3, clip_on=False)
    drawing.apply_fallback_fonts(ax)


def _draw_unit_square(ax: Axes, x_name: str, y_name: str) -> None:
    ax.plot([0, 1], [0, 1], color=drawing.get_text_color(), **drawing.DASHED)
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=x_name, ylabel=y_name)
    drawing.draw_grid(ax)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
