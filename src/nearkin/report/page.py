"""The report: one HTML page with no script and nothing to fetch."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from nearkin import __version__
from nearkin.display import explanations
from nearkin.display.formatting import (
    escape_control_characters,
    format_number,
    format_percent,
    format_value,
)
from nearkin.evaluation.scores import ClassificationScores, RegressionScores
from nearkin.evaluation.validation import Evaluation, Mistake
from nearkin.report import summary

_MAX_NEIGHBORS_SHOWN = 5
_MAX_TERMS_SHOWN = 48

Section = dict[str, Any]


def render_template(name: str, **values: Any) -> str:
    """Fill in a file of `templates`. Every value is escaped, unless the template marks it safe."""
    environment = Environment(
        loader=PackageLoader("nearkin.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_value,
    )
    environment.filters.update(percent=format_percent, number=format_number, value=format_value)
    return environment.get_template(name).render(version=__version__, **values)


def _escape_value(value: Any) -> Any:
    """Show a string's control characters as a terminal does. Markup keeps its line breaks."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return escape_control_characters(value) if is_text else value


def render_page(evaluation: Evaluation, source: str) -> str:
    """Return the page for an evaluation of the data that `source` names."""
    from nearkin.report import charts  # other pages need no Matplotlib

    model, scores = evaluation.model, evaluation.outcome.scores
    terms, positive = {}, None
    if hasattr(model, "top_terms"):
        terms = model.top_terms(max(5, _MAX_TERMS_SHOWN // len(model.classes_)))
    if isinstance(scores, ClassificationScores):
        index = charts.find_positive_class(scores)
        positive = None if index is None else scores.classes[index]
    return render_template(
        "page.html",
        source=source,
        evaluation=evaluation,
        dataset=evaluation.dataset,
        scores=scores,
        warnings=summary.list_warnings(evaluation),
        facts=summary.list_evaluation_facts(evaluation),
        protocol=summary.describe_protocol(evaluation),
        bars=_build_score_bars(evaluation),
        comparison=summary.tabulate_outcomes(evaluation),
        decision_facts=summary.list_decision_facts(evaluation),
        class_coverage=summary.tabulate_class_coverage(evaluation),
        errors=_build_error_section(scores),
        charts=charts.render_charts(evaluation),
        max_points=charts.drawing.MAX_POINTS,
        positive=positive,
        k=summary.get_choices(evaluation.full_model).get("k"),
        weights=summary.get_learned_ranking(model),
        terms=terms,
        mistakes=[_build_mistake_section(evaluation, mistake) for mistake in evaluation.mistakes],
    )


def _build_score_bars(evaluation: Evaluation) -> list[Section]:
    """Return each outcome's accuracy or RMSE and its interval, as fractions of the bars' length."""
    named_scores = [(name, outcome.scores) for name, outcome in summary.list_outcomes(evaluation)]
    is_regression = evaluation.dataset.regression
    limit = (max(scores.interval[1] for _, scores in named_scores) or 1) if is_regression else 1
    bars = []
    for name, scores in named_scores:
        value = scores.rmse if isinstance(scores, RegressionScores) else scores.accuracy
        label = format_number(value) if is_regression else format_percent(value)
        length, low, high = (end / limit for end in (value, *scores.interval))
        bars.append({"name": name, "label": label, "length": length, "low": low, "high": high})
    return bars


def _build_error_section(scores: ClassificationScores | RegressionScores) -> Section:
    if not isinstance(scores, ClassificationScores):
        return {}
    section: Section = {"class_scores": summary.tabulate_class_scores(scores)}
    if len(scores.classes) <= summary.MAX_MATRIX_CLASSES:
        return section | {"matrix": True}
    frequent = summary.tabulate_frequent_confusions(scores)
    return section | {"margins": summary.tabulate_confusion(scores), "frequent": frequent}


def _build_mistake_section(evaluation: Evaluation, mistake: Mistake) -> Section:
    dataset, explanation = evaluation.dataset, mistake.explanation
    shown, actual = slice(_MAX_NEIGHBORS_SHOWN), dataset.target[[mistake.row]].tolist()[0]
    columns = summary.select_leading_columns(mistake.model, dataset.feature_names)
    names, values = mistake.neighbor_names[shown], {}
    if mistake.neighbor_rows is not None:
        values = dataset.take_values(np.append(mistake.row, mistake.neighbor_rows[shown]), columns)
    elif evaluation.recipe.is_fitted:
        query = dataset.take_values(np.array([mistake.row]), dataset.feature_names)
        values = summary.collect_neighbor_values(mistake.model, query, explanation, len(names))
    remarks = explanations.list_remarks(explanation, len(names))
    if mistake.model is not evaluation.model:
        remarks.append(
            f"The model of fold {mistake.split_index + 1}, fitted without this row, voted: "
            f"{summary.describe_choices(mistake.model)}."
        )
    return {
        "name": dataset.name_rows(np.array([mistake.row]))[0],
        "actual": actual,
        "predicted": mistake.predicted,
        "severity": mistake.severity,
        "table": explanations.tabulate_neighbors(
            explanation, names, values, dataset.target_name, actual
        ),
        "remarks": remarks,
    }
