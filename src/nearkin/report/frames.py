"""An evaluation's tables as frames of numbers, and the columns that are added to a data file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from nearkin.evaluation.scores import ClassificationScores
from nearkin.evaluation.validation import Evaluation
from nearkin.report import summary

# With more classes, a column for each would be nearly all zeros and quadratic in size.
_MAX_PROBABILITY_COLUMNS = 1000
_LABEL_SEPARATOR = " | "


def list_row_columns(evaluation: Evaluation, positions: slice, join_sets: bool) -> list[pl.Series]:
    """Return the prediction, the truth and any probabilities, for some of the scored rows."""
    dataset, outcome = evaluation.dataset, evaluation.outcome
    if isinstance(scores := outcome.scores, ClassificationScores):
        classes = dataset.classes
        predicted = _create_class_column("predicted", scores).gather(scores.predicted[positions])
    else:
        classes, predicted = None, pl.Series("predicted", outcome.predicted[positions])
    columns = [predicted, pl.Series("actual", dataset.target[evaluation.rows[positions]])]
    if classes is not None and len(classes) <= _MAX_PROBABILITY_COLUMNS:
        columns += list_probability_columns(classes, outcome.probabilities[positions].toarray())
    elif classes is not None:
        top = outcome.probabilities[positions].max(axis=1).toarray().ravel()
        columns.append(pl.Series("top_probability", top))
    if (coverage := evaluation.coverage) is not None:
        sets_or_bounds: Any = coverage.label_sets if coverage.bounds is None else coverage.bounds
        columns += list_coverage_columns(sets_or_bounds[positions], join_sets)
    return columns


def _create_class_column(name: str, scores: ClassificationScores) -> pl.Series:
    """Return the classes. If an outlier label mixes text with numbers, all become text."""
    labels = scores.classes.tolist()
    if any(isinstance(label, str) for label in labels):
        return pl.Series(name, labels, pl.String, strict=False)
    return pl.Series(name, scores.classes)


def list_probability_columns(classes: np.ndarray, probabilities: np.ndarray) -> list[pl.Series]:
    return list(map(pl.Series, [f"probability_{label}" for label in classes], probabilities.T))


def list_coverage_columns(sets_or_bounds: Any, join_sets: bool) -> list[pl.Series]:
    """Return an array of bounds, or a list of label sets, as columns. A file takes sets as text."""
    if isinstance(sets_or_bounds, np.ndarray):
        return [pl.Series("lower", sets_or_bounds[:, 0]), pl.Series("upper", sets_or_bounds[:, 1])]
    sets = [labels.tolist() for labels in sets_or_bounds]
    values = [_LABEL_SEPARATOR.join(map(str, labels)) for labels in sets] if join_sets else sets
    return [
        pl.Series("label_set", values),
        pl.Series("label_set_size", list(map(len, sets)), pl.Int64),
    ]


def _tabulate_rows(evaluation: Evaluation) -> pl.DataFrame:
    dataset, rows = evaluation.dataset, evaluation.rows
    columns = [pl.Series("row", dataset.row_numbers[rows])]
    if dataset.row_ids is not None:
        columns.append(pl.Series("row_id", dataset.row_ids[rows].tolist(), strict=False))
    return pl.DataFrame(columns + list_row_columns(evaluation, slice(None), join_sets=False))


def _tabulate_scores(evaluation: Evaluation) -> pl.DataFrame:
    return pl.DataFrame(
        {"model": name, **summary.convert_scores(outcome)}
        for name, outcome in summary.list_outcomes(evaluation)
    )


def _tabulate_classes(evaluation: Evaluation) -> pl.DataFrame:
    scores = _get_class_scores(evaluation)
    counts = {"rows": scores.actual_counts, "errors": scores.error_counts}
    rates = {name: getattr(scores, name) for name in ("precision", "recall", "f1")}
    frame = pl.DataFrame({**counts, "error_rate": scores.error_rates, **rates})
    return frame.insert_column(0, _create_class_column("class", scores))


def _tabulate_confusion(evaluation: Evaluation) -> pl.DataFrame:
    scores = _get_class_scores(evaluation)
    names = [f"predicted_{label}" for label in scores.classes]
    counts = dict(zip(names, scores.confusion.T, strict=True))
    frame = pl.DataFrame({**counts, "error_rate": scores.error_rates})
    return frame.insert_column(0, _create_class_column("actual", scores))


def _get_class_scores(evaluation: Evaluation) -> ClassificationScores:
    if not isinstance(scores := evaluation.outcome.scores, ClassificationScores):
        raise ValueError('A regressor has no classes. Its tables are "scores" and "rows".')
    return scores


TABLES: dict[str, Callable[[Evaluation], pl.DataFrame]] = {
    "scores": _tabulate_scores,
    "classes": _tabulate_classes,
    "confusion": _tabulate_confusion,
    "rows": _tabulate_rows,
}
