"""The public plots, which the report draws too."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import column_or_1d
from sklearn.utils.validation import check_is_fitted

from nearkin.columns import Table, as_table
from nearkin.columns.messages import format_list
from nearkin.columns.table import is_missing
from nearkin.display.formatting import format_percent
from nearkin.estimators.curve import Curve, describe_measure
from nearkin.estimators.explanation import SeriesExplanation
from nearkin.estimators.labels import encode_labels, find_class_indices
from nearkin.estimators.sklearn_internals import take_rows
from nearkin.estimators.validation import check_targets
from nearkin.evaluation.dataset import convert_features, drop_columns, look_up_column
from nearkin.evaluation.scores import encode_predictions
from nearkin.evaluation.validation import uses_prototypes
from nearkin.report import drawing
from nearkin.report.drawing import ACCENT_COLOR, ERROR_COLOR, Palette, format_label
from nearkin.report.series import draw_alignments

PRINCIPAL_AXES = ("First principal component", "Second principal component")
_MAX_COUNTED_CLASSES, _MAX_NAMED_CLASSES = 20, 40
_DEFAULT_MATRIX_COLUMNS, _MAX_MATRIX_COLUMNS = 5, 12
_MAX_HISTOGRAM_CLASSES = 10
_GRID_SHAPE = (300, 200)
_MAX_GRID_VALUES = 10_000_000
_CONTEXT_ROW_COUNT = 150


def plot_validation_curve(curve: Any, *, k: int | None = None, ax: Axes | None = None) -> Axes:
    """Plot the score against k.

    Parameters
    ----------
    curve : Curve, result of `evaluate_model`, or fitted model
        A model gives its `curve_`, or else its leave-one-out curve. The plot shows the scorer that
        the curve was measured with, or else the accuracy or the RMSE.
    k : int, default=None
        The value to mark. None is the model's own, or the best of a `Curve`.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    ax : matplotlib.axes.Axes
    """
    if not isinstance(curve, Curve):
        model = getattr(curve, "model", curve)
        k = k or getattr(model, "n_neighbors_", getattr(model, "n_neighbors", None))
        curve = getattr(curve, "curve", getattr(curve, "curve_", None))
        if curve is None and not hasattr(model, "measure_curve"):
            raise ValueError(
                f"A {type(model).__name__} has no validation curve. Pass the result of "
                "evaluate_model(..., n_neighbors=[1, 3, 5]), or a Curve."
            )
        curve = model.measure_curve() if curve is None else curve
    name, values, ks = curve.measure, curve.at_vote, curve.ks
    if curve.scoring not in ("neg_brier_score", "neg_mean_squared_error"):
        name, values = curve.scoring, curve.scores[curve.best[0]]
    if k is None:
        k = int(ks[np.nanargmin(values) if name.endswith("rmse") else np.nanargmax(values)])
    ax = drawing.prepare_axes(ax, 6.4, 3.6)
    ax.plot(ks, values, color=ACCENT_COLOR, linewidth=2, marker="o" * (len(ks) <= 30), ms=3.5)
    ax.axvline(k, color=drawing.get_text_color(), **drawing.DASHED)
    ax.plot(ks[ks == k], values[ks == k], "o", ms=8, color=ACCENT_COLOR)
    ax.annotate(f"k = {k}", (k, 1), (0, 3), ax.get_xaxis_transform(), "offset points", ha="center")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="k", ylabel=format_label(describe_measure(name), 40))
    ax.margins(y=0.15)
    drawing.draw_grid(ax, "y")
    if name.endswith("accuracy"):
        # At least five points of range, or one row more or less would look like a large change.
        top = min(values.max() + 0.02, 1.003)
        ax.set_ylim(max(min(values.min() - 0.02, top - 0.05), -0.003), top)
        ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax


def plot_confusion_matrix(y_true: Any, y_pred: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the rows of each actual class by predicted class, with the class's error rate.

    A color's strength is the cell's share of its row. Counts are written for up to 20 classes, and
    every name and error rate for up to 40.

    Parameters
    ----------
    y_true : result of `evaluate_model`, or array-like of shape (n_samples,)
    y_pred : array-like of shape (n_samples,), default=None
        Required with an array.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    ax : matplotlib.axes.Axes
    """
    if y_pred is None:
        if getattr(y_true, "classes", None) is None:
            raise ValueError("Pass a classifier's result of evaluate_model, or y_true and y_pred.")
        y_true, y_pred = y_true.actual, y_true.predicted
    classes, actual, predicted = encode_predictions(
        *(_convert_targets(y, len(y_true)) for y in (y_true, y_pred))
    )
    size = len(classes)
    cells, counts = np.unique(actual * size + predicted, return_counts=True)
    rows, columns = np.divmod(cells, size)
    totals = np.bincount(actual, minlength=size)
    colors = np.where((rows == columns)[:, None], to_rgba(ACCENT_COLOR), to_rgba(ERROR_COLOR))
    strengths = np.sqrt(counts / totals[rows])
    side = compute_matrix_inches(size)
    ax = drawing.prepare_axes(ax, side + 1.8, side)
    if size <= _MAX_NAMED_CLASSES:
        colors[:, 3] = 0.1 + strengths * (0.5 if size <= _MAX_COUNTED_CLASSES else 0.9)
        image = np.tile(to_rgba(drawing.get_text_color(), 0.04), (size, size, 1))
        image[rows, columns] = colors
        ax.imshow(image, interpolation="nearest")
        ticks = np.arange(size)
        with np.errstate(invalid="ignore"):
            rates = np.bincount(actual[actual != predicted], minlength=size) / totals
        margin = ax.secondary_yaxis("right")
        margin.set_yticks(ticks, list(map(format_percent, rates)))
        margin.set_ylabel("Error rate")
        margin.tick_params(length=0, pad=5)
        margin.spines[:].set_visible(False)
        ax.spines[:].set_visible(False)
    else:  # most cells are empty, and a dense image would be quadratic in size
        colors[:, 3] = 0.25 + 0.75 * strengths
        area = max((400 / size) ** 2, 2)
        ax.scatter(columns, rows, s=area, c=colors, marker="s", lw=0, rasterized=True)
        ax.set(xlim=(-1, size), ylim=(size, -1), aspect="equal")
        ticks = np.unique(np.linspace(0, size - 1, 20).round().astype(int))
    if size <= _MAX_COUNTED_CLASSES:
        font_size = "medium" if size * len(f"{counts.max():,}") <= 40 else "x-small"
        for row, column, count in zip(
            rows.tolist(), columns.tolist(), counts.tolist(), strict=True
        ):
            ax.text(column, row, f"{count:,}", ha="center", va="center", fontsize=font_size)
    names = [format_label(label, 20) for label in classes[ticks].tolist()]
    is_crowded = len(names) * (max(map(len, names)) + 1) > 9 * side
    ax.set_xticks(ticks, names, rotation=90 * is_crowded)
    ax.set_yticks(ticks, names)
    ax.set(xlabel="Predicted", ylabel="Actual")
    drawing.apply_fallback_fonts(ax)
    return ax


def compute_matrix_inches(class_count: int) -> float:
    """Return the height of a confusion matrix's figure."""
    return min(2.6 + 0.42 * class_count, 8.5)


def plot_scatter_matrix(
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[str | int] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Plot each pair of numeric columns, colored by class, with histograms on the diagonal.

    Parameters
    ----------
    X : frame or array-like of shape (n_samples, n_features)
        Of more than 1,500 rows, a seeded sample is drawn.
    y : array-like of shape (n_samples,) or str, default=None
        The target, or the name of its column in `X`. Floats are drawn as a gradient, unless they
        are up to 20 different whole numbers.
    columns : sequence of str or int, default=None
        Up to 12 names, or indices from 0. None is the five that vary most with `y`.
    figure : matplotlib.figure.Figure, default=None
        An empty figure to draw in.

    Returns
    -------
    figure : matplotlib.figure.Figure
    """
    _, table, y, name = _read_data(X, y)
    palette = None if y is None else Palette.create(y, name, _is_continuous(y))
    shown = drawing.sample_points(table.shape[0])
    table, y = table.take(shown), None if y is None else y[shown]
    return draw_scatter_matrix(table, y, palette, columns, figure)


def draw_scatter_matrix(
    table: Table, y: np.ndarray | None, palette: Palette | None, columns: Any, figure: Figure | None
) -> Figure:
    """Do the work of `plot_scatter_matrix`, for all the rows of a table."""
    indices = select_columns(table, columns, y, _DEFAULT_MATRIX_COLUMNS)
    if not 2 <= (size := len(indices)) <= _MAX_MATRIX_COLUMNS:
        raise ValueError(
            f"A scatter matrix takes 2 to {_MAX_MATRIX_COLUMNS} numeric columns, not {size}."
        )
    side = float(np.clip(2.4 + 1.3 * size, 6, 14))
    figure = drawing.create_figure(side + 0.6, side) if figure is None else figure
    values, grid = table.values[:, indices], figure.add_gridspec(size, size)
    colors = ACCENT_COLOR if palette is None or y is None else palette.get_colors(y)
    limits = [_find_limits(column) for column in values.T]
    names = [format_label(table.names[index], 32, line_length=16) for index in indices]
    for row, column in np.transpose(np.tril_indices(size)).tolist():
        ax = drawing.prepare_axes(figure.add_subplot(grid[row, column]))
        ax.tick_params(labelsize="small", labelbottom=row == size - 1, labelleft=row > 0 == column)
        ax.locator_params(nbins=3)
        ax.set_xlim(limits[column])
        if row == column:
            _draw_histograms(ax, values[:, column], limits[column], y, palette)
        else:
            drawing.draw_points(ax, values[:, [column, row]], colors, 0.4, rasterized=True)
            ax.set_ylim(limits[row])
        if row == size - 1:
            ax.set_xlabel(names[column])
        if column == 0:
            ax.set_ylabel(names[row])
    figure.align_labels()
    if palette is not None:
        corner = figure.add_subplot(grid[: size // 2, (size + 1) // 2 :])
        corner.set_axis_off()
        palette.draw_legend(corner, loc="upper right", labelspacing=0.25)
        if (legend := corner.get_legend()) is not None:
            legend.set_in_layout(False)  # it may reach into the empty cells below
    drawing.apply_fallback_fonts(figure)
    return figure


def _draw_histograms(
    ax: Axes, values: np.ndarray, limits: tuple[float, float], y: Any, palette: Palette | None
) -> None:
    edges, parts = np.linspace(*limits, 21), [(values, ACCENT_COLOR)]
    classes = None if palette is None else palette.classes
    if palette is not None and classes is not None and len(classes) <= _MAX_HISTOGRAM_CLASSES:
        colors = palette.get_colors(classes)
        parts = [(values[y == label], color) for label, color in zip(classes, colors, strict=True)]
    for part, color in parts:
        counts = np.histogram(part[np.isfinite(part)], edges)[0]
        is_filled = len(parts) <= 4  # more areas than that blend into one color
        ax.stairs(counts, edges, fill=is_filled, color=color, alpha=0.5 if is_filled else 0.9)
    ax.set_yticks([])


def plot_decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[str | int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot what a model predicts over two numeric columns, behind the rows of `X`.

    Parameters
    ----------
    model : estimator
        If it is fitted on more columns, the others are held at their median or most frequent
        value. If it is not fitted, a copy is fitted on the two columns alone.
    X : frame or array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or str, default=None
        The target, or the name of its column in `X`. None colors each row by its prediction.
    columns : pair of str or int, default=None
        Names, or indices from 0. None is the two that vary most with `y`.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    ax : matplotlib.axes.Axes
    """
    X, table, y, name = _read_data(X, y)
    if is_fitted := _is_fitted(model):
        needed = getattr(model, "feature_names_in_", None)
        if needed is not None and table.has_names and set(needed) <= set(table.names):
            indices = [table.names.index(column) for column in needed]
            X, table = take_rows(X, indices, axis=1), table.select(indices)
    elif y is None:
        raise ValueError("Pass y to fit the model on two columns, or pass a fitted model.")
    pair = select_columns(table, columns, y, 2)
    if len(pair) != 2:
        raise ValueError(f"Decision regions take two numeric columns, not {len(pair)}.")
    if table.shape[1] > 2 and (not is_fitted or getattr(model, "n_features_in_", 0) == 2):
        X, table, pair = take_rows(X, pair, axis=1), table.select(pair), [0, 1]
    model = model if is_fitted else clone(model).fit(X, y)
    shown = drawing.sample_points(table.shape[0])
    targets = np.ravel(model.predict(take_rows(X, shown))) if y is None else y[shown]
    ax = drawing.prepare_axes(ax, 7.6, 4.8)
    draw_regions(ax, model, X, table, targets, pair, name, shown).draw_legend(ax)
    drawing.apply_fallback_fonts(ax)
    return ax


def draw_regions(
    ax: Axes,
    model: Any,
    X: Any,
    table: Table,
    targets: np.ndarray,
    pair: list[int],
    name: str,
    shown: Any = ...,
) -> Palette:
    """Draw the regions and the `shown` rows, which have these `targets`. Return their colors."""
    points = table.values[:, pair][shown]
    limits = [_find_limits(column) for column in points.T]
    predicted = _predict_grid(model, X, table, pair, limits)
    if is_regressor(model):
        palette = Palette.create(targets, name, is_regression=True)
    else:
        classes, *codes = encode_predictions(getattr(model, "classes_", targets), targets)
        palette = Palette(name, classes, np.bincount(np.concatenate(codes)))
    ax.imshow(
        palette.get_colors(predicted.ravel()).reshape(*predicted.shape, 4),
        extent=(*limits[0], *limits[1]),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        alpha=0.4 if palette.classes is None else 0.25,
    )
    drawing.draw_points(ax, points, palette.get_colors(targets))
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.set(xlabel=format_label(table.names[pair[0]]), ylabel=format_label(table.names[pair[1]]))
    if table.shape[1] > 2:
        ax.set_title("Other columns at their median or mode", loc="left", fontsize="medium")
    return palette


def _is_fitted(model: Any) -> bool:
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def _predict_grid(
    model: Any, X: Any, table: Table, pair: list[int], limits: list[tuple[float, float]]
) -> np.ndarray:
    """Return the predictions at the centers of a grid's cells, of shape (y steps, x steps)."""
    reduction = max(1, np.prod(_GRID_SHAPE) * table.shape[1] / _MAX_GRID_VALUES) ** 0.5
    shape = [max(int(count / reduction), 2) for count in _GRID_SHAPE]
    centers = [
        low + (high - low) * (np.arange(count) + 0.5) / count
        for (low, high), count in zip(limits, shape, strict=True)
    ]
    varied = dict(zip(pair, (axis.ravel() for axis in np.meshgrid(*centers)), strict=True))
    count = shape[0] * shape[1]
    typical = [_find_typical_row(table, index) for index in range(table.shape[1])]
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        grid = nw.from_dict(
            {
                name: nw.new_series(name, varied[index], backend=frame.implementation)
                if index in varied
                else nw.maybe_reset_index(frame.get_column(name)[np.full(count, typical[index])])
                for index, name in enumerate(frame.columns)
            },
            backend=frame.implementation,
        ).to_native()
    else:
        row = X[typical, np.arange(len(typical))]
        grid = np.tile(row.astype(float if row.dtype.kind in "iub" else row.dtype), (count, 1))
        for index, values in varied.items():
            grid[:, index] = values
    return np.reshape(model.predict(grid), shape[::-1])


def _find_typical_row(table: Table, index: int) -> int:
    """Return a row that has the column's median or, for categories, its most frequent value."""
    values = table.values[:, index]
    rows = np.flatnonzero(~np.isnan(values))
    if not len(rows):
        return 0
    if len(table.categories[index]):
        return int(np.argmax(values == np.bincount(values[rows].astype(int)).argmax()))
    return int(rows[np.argpartition(values[rows], len(rows) // 2)[len(rows) // 2]])


def plot_neighbors(
    model: Any, query: Any, *, columns: Sequence[str | int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot one query among the nearest training rows, with a line to each row that votes.

    A time series is drawn above each of its three strongest voters, with their alignment.

    Parameters
    ----------
    model : fitted nearkin model that has `explain`
    query : one row, document or series, alone or in a table or list
    columns : pair of str or int, default=None
        Names, or indices from 0. None is the model's columns if it has two numeric ones, and
        otherwise the principal components of these rows, in the space that the model searches.
        For a time series, the index of the one channel to draw.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    ax : matplotlib.axes.Axes
    """
    if not hasattr(model, "explain"):
        raise ValueError(
            f"A {type(model).__name__} has no explain method, so it has no neighbours."
        )
    is_multivariate = getattr(model, "n_channels_in_", 1) > 1
    is_lone_series = is_multivariate and np.ndim(next(iter(query), 0)) == 1
    queries = [query] if is_lone_series else _wrap_query(query)
    explanations = model.explain(queries)
    if len(explanations) != 1:
        raise ValueError(f"plot_neighbors takes one query, not {len(explanations):,}.")
    (explanation,) = explanations
    if explanation.labels.ndim > 1:
        raise ValueError("plot_neighbors takes a model with one output, and this one has several.")
    if isinstance(explanation, SeriesExplanation):
        return draw_alignments(explanation, getattr(model, "classes_", None), columns, ax)
    voters = explanation.indices[: drawing.MAX_POINTS]
    indices, targets, rows = _collect_rows(model, queries, voters)
    points, axis_names = _compute_points(model, queries, indices, rows, columns)
    # Few classes keep the colors that they have in other plots. Of many, only those here get one.
    has_few_classes = 0 < len(getattr(model, "classes_", ())) <= len(drawing.CLASS_COLORS)
    known = model.classes_ if has_few_classes else targets
    palette = Palette.create(known, "", is_regressor(model))
    colors, voter_points = palette.get_colors(targets), points[1 : len(voters) + 1]
    ax, color = drawing.prepare_axes(ax, 7.6, 4.8), drawing.get_text_color()
    shares = np.abs(explanation.vote_shares[: len(voters)])
    for point, share in zip(
        voter_points[:100], shares / (shares.max(initial=0) or 1), strict=False
    ):
        ax.plot(
            *np.transpose([points[0], point]),
            color=color,
            alpha=0.4,
            lw=0.4 + 1.2 * share,
            zorder=1,
        )
    drawing.draw_points(ax, points[len(voters) + 1 :], colors[len(voters) :], 0.7, alpha=0.45)
    drawing.draw_points(ax, voter_points, colors[: len(voters)], 1.2, alpha=1, zorder=2)
    ring = drawing.circle_points(ax, voter_points, "Neighbours", 60)
    (star,) = ax.plot(*points[0], "*", ms=13, color=color, label="Query", zorder=4)
    ax.set(xlabel=format_label(axis_names[0]), ylabel=format_label(axis_names[1]))
    ax.set_title(f"Predicted: {format_label(explanation.prediction, 50)}", loc="left")
    counts = None
    if palette.classes is not None:  # the voters' classes come first in a short legend
        weights = np.where(np.arange(len(targets)) < len(voters), len(targets), 1)
        counts = np.bincount(find_class_indices(targets, palette.classes), weights)
    palette.draw_legend(ax, [star, ring], counts)
    drawing.apply_fallback_fonts(ax)
    return ax


def _wrap_query(query: Any) -> Any:
    """Return a lone row or document as a batch of one."""
    if (
        hasattr(query, "to_dict")
        and getattr(query, "ndim", 0) == 1
        and isinstance(query.index[0], str)
    ):
        return query.to_frame().T.infer_objects()  # a row of a pandas frame
    if isinstance(query, str):
        return [query]
    is_flat = isinstance(query, list | tuple | np.ndarray) and all(map(np.isscalar, query))
    is_documents = is_flat and all(isinstance(value, str) for value in query)
    return [query] if is_flat and not is_documents else query


def _collect_rows(
    model: Any, queries: Any, voters: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the indices, targets and searched values of the voters, then of other near rows."""
    estimator = getattr(model, "estimator_", model)
    if uses_prototypes(model):
        nearest = drawing.sample_points(len(estimator.prototype_labels_))
    elif hasattr(model, "kneighbors"):
        count = min(max(_CONTEXT_ROW_COUNT, 2 * len(voters)), len(estimator._index))
        nearest = model.kneighbors(queries, count, return_distance=False)[0]
    else:
        nearest = drawing.sample_points(len(estimator._index))
    indices = positions = np.append(voters, nearest[~np.isin(nearest, voters)])
    if uses_prototypes(model):
        return indices, estimator.prototype_labels_[indices], estimator.prototypes_[indices]
    if (kept := getattr(model, "_kept_indices", None)) is not None:
        positions = np.searchsorted(kept, indices)
    if hasattr(estimator, "_get_targets"):
        targets = estimator._get_targets(positions)
    else:
        targets = estimator.classes_[estimator._labels.codes[positions]]
    return indices, targets, estimator._index.take_rows(positions)


def _compute_points(
    model: Any, queries: Any, indices: np.ndarray, rows: Any, columns: Any
) -> tuple[np.ndarray, Sequence[str]]:
    """Return the points of the query and then of `rows`, and the names of the two axes."""
    query_row = model.transform(queries) if hasattr(model, "transform") else queries
    if sp.issparse(rows) or sp.issparse(query_row):
        searched = sp.vstack([sp.csr_array(query_row), sp.csr_array(rows)], "csr")
    else:
        searched = np.vstack([np.asarray(query_row, float), rows])
    table = None
    if hasattr(model, "training_rows") and (columns is not None or len(model.columns_) == 2):
        given = model._space.encoder.read(queries)
        values = model.training_rows(indices)
        table = as_table(
            {name: [*column.to_list(), *values[name]] for name, column in given.iter_columns()}
        )
    elif not hasattr(model, "transform") and (columns is not None or searched.shape[1] == 2):
        table = as_table(searched.toarray() if sp.issparse(searched) else searched)
        table.names[:] = list(getattr(model, "feature_names_in_", table.names))
    elif columns is not None:
        raise ValueError(f"A {type(model).__name__} has no columns to choose from.")
    if table is not None:
        pair = select_columns(table, columns, None, 2)
        if len(pair) == 2:
            return table.values[:, pair], [table.names[index] for index in pair]
        if columns is not None:
            raise ValueError(f"columns must name two numeric columns, not {len(pair)}.")
    return compute_principal_components(searched), PRINCIPAL_AXES


def compute_principal_components(rows: Any) -> np.ndarray:
    """Return two columns. One is zeros if the rows span less than a plane."""
    from sklearn.decomposition import PCA

    if sp.issparse(rows):
        rows = rows[:, np.unique(rows.nonzero()[1])]
        rows = rows.toarray() if min(rows.shape) <= 2 else rows
    elif (is_missing := np.isnan(rows)).any():
        rows = np.where(is_missing, np.ma.masked_invalid(rows).mean(axis=0).filled(0), rows)
    points = np.zeros((rows.shape[0], 2))
    if rows.shape[1] and (rows[1:] != rows[:-1]).sum():
        count = min(2, *rows.shape)
        points[:, :count] = PCA(count, random_state=0).fit_transform(rows)
    return points


def select_columns(table: Table, columns: Any, y: np.ndarray | None, count: int) -> list[int]:
    """Return the indices of numeric `columns`, or of the `count` that vary most with `y`."""
    numeric = [
        index
        for index, column_type in enumerate(table.types)
        if column_type.name == "numeric" and np.isfinite(table.values[:, index]).any()
    ]
    if columns is None:
        if y is None or len(numeric) <= count:
            return numeric[:count]
        rows = drawing.sample_points(len(y), 5000)
        ratios = _compute_correlation_ratios(table.values[rows][:, numeric].astype(float), y[rows])
        return [numeric[index] for index in np.sort(np.argsort(-ratios, kind="stable")[:count])]
    indices = []
    for column in [columns] if isinstance(columns, str) else columns:
        if isinstance(column, int | np.integer) and -len(table.names) <= column < len(table.names):
            column = table.names[column]
        if column not in table.names:
            raise ValueError(f"There is no column {column!r} among {format_list(table.names, 20)}.")
        if (index := table.names.index(column)) not in numeric:
            raise ValueError(f'Column "{column}" holds no numbers, so it cannot be an axis.')
        indices.append(index)
    return list(dict.fromkeys(indices))


def _compute_correlation_ratios(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the share of each column's variance that lies between classes, or deciles of `y`."""
    if _is_continuous(y):
        y = np.searchsorted(np.quantile(y, np.linspace(0.1, 0.9, 9)), y)
    codes = encode_labels(y)[1]
    known = np.ma.masked_invalid(
        values / np.maximum(np.nanmax(np.abs(values), 0, initial=0), 1e-300)
    )
    deviations = (known - known.mean(axis=0)).filled(0)
    sums = sp.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ deviations
    between = (sums**2 / np.bincount(codes)[:, None]).sum(axis=0)
    return between / np.maximum((deviations**2).sum(axis=0), 1e-300)


def _read_data(X: Any, y: Any) -> tuple[Any, Table, np.ndarray | None, str]:
    """Return the features as given and as a table, the target, and its name.

    Rows without a target are left out.
    """
    if sp.issparse(X):
        raise ValueError("X is sparse. Pass a dense array of the columns to plot.")
    X = convert_features(X)
    name = y if isinstance(y, str) else str(getattr(y, "name", None) or "")
    if isinstance(y, str):
        X, y = drop_columns(X, [y]), look_up_column(X, y)
    table = as_table(X)
    if y is None:
        return X, table, None, name
    y = _convert_targets(y, table.shape[0])
    if y.dtype.kind in "fO" and (is_unlabeled := np.vectorize(is_missing)(y)).any():
        labeled = np.flatnonzero(~is_unlabeled)
        X, table, y = take_rows(X, labeled), table.take(labeled), y[labeled]
    return X, table, y, name


def _convert_targets(y: Any, row_count: int) -> np.ndarray:
    return column_or_1d(check_targets(None, y, row_count))


def _is_continuous(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((y % 1).any() or len(np.unique(y)) > _MAX_COUNTED_CLASSES)


def _find_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the values with a margin."""
    finite = values[np.isfinite(values)].astype(float)
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    margin = 0.05 * (high - low) or max(0.5, 0.05 * abs(low))
    return low - margin, high + margin
