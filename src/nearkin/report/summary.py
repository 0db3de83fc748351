"""A model and its evaluation as facts, tables and JSON."""

import shlex
from numbers import Integral
from typing import Any

import numpy as np

from nearkin.columns.messages import format_count, format_list
from nearkin.display.blocks import Block, Facts, TextTable
from nearkin.display.formatting import format_number, format_percent, format_value, join_phrases
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.evaluation.scores import ClassificationScores, RegressionScores, Scores
from nearkin.evaluation.validation import UNTUNED_K, Evaluation, Outcome

# A larger confusion matrix is too wide to read, so only its margins and largest entries are shown.
MAX_MATRIX_CLASSES = 30
_MAX_MATRIX_HEADER_LENGTH = 70
_MAX_JSON_MATRIX_CLASSES = 2000
_SCALE_NAMES = {
    "none": "no scaling",
    "minmax": "min-max scaling",
    "blend": "standard and rank scaling blended",
}
_VOTE_NAMES = {
    "uniform": "equal votes",
    "distance": "votes by 1/distance",
    "distance_squared": "votes by 1/distance^2",
    "softmax": "softmax votes",
    "kriging": "votes by kriging",
}


def get_choices(model: Any) -> dict[str, Any]:
    """Return a model's k, metric, window, scale, weights and feature_weights, if it has them."""
    names = ("n_neighbors", "metric", "window", "scale", "weights", "feature_weights")
    model = model[-1] if hasattr(model, "steps") else model  # a pipeline
    values = {name: getattr(model, f"{name}_", getattr(model, name, None)) for name in names}
    values["metric"] = getattr(model, "effective_metric_", values["metric"])
    k = values.pop("n_neighbors")
    values = {"k": int(k) if isinstance(k, Integral) else None, **values}
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}


def describe_choices(model: Any) -> str:
    formatters = {
        "k": lambda k: f"k = {k}",
        "metric": lambda name: f"{name} distance",
        "scale": lambda name: _SCALE_NAMES.get(name, f"{name} scaling"),
        "weights": lambda rule: _VOTE_NAMES.get(
            rule, f"{rule} votes" if isinstance(rule, str) else f"votes by 1/distance^{rule:g}"
        ),
        "feature_weights": lambda _: "learned feature weights",
    }
    choices = get_choices(model)
    phrases = [describe(choices[name]) for name, describe in formatters.items() if name in choices]
    if fraction := getattr(model, "embedding_share_", 0):
        phrases.append(f"{fraction:.0%} of the vote in a learned embedding")
    if fraction := getattr(model, "centre_share_", 0):
        phrases.append(f"{fraction:.0%} of the vote from class centres")
    if getattr(model, "class_weight", None) == "balanced":
        phrases.append("balanced classes")
    if hasattr(model, "steps") or "k" not in choices:
        steps = [step for _, step in getattr(model, "steps", [("", model)])]
        phrases.insert(0, " then ".join(type(step).__name__ for step in steps))
    return ", ".join(phrases)


def get_learned_ranking(model: Any) -> list[tuple[str, float]]:
    """Return (column, importance), largest first, or nothing if no weight was learned."""
    return model.feature_ranking_ if getattr(model, "feature_weights_", None) else []


def select_leading_columns(model: Any, columns: list[str], max_count: int = 6) -> list[str]:
    """Return the columns to show beside a prediction: the most important, or else the first."""
    return ([name for name, _ in get_learned_ranking(model)] or columns)[:max_count]


def collect_neighbor_values(
    model: Any, query: dict[str, list[Any]], explanation: Any, max_count: int
) -> dict[str, list[Any]]:
    """Return the leading columns of a one-row query and its neighbors, if the model holds them."""
    if hasattr(explanation, "documents"):
        return {name: [*query[name], *explanation.documents[:max_count]] for name in query}
    if not hasattr(model, "training_rows"):
        return {}
    values = model.training_rows(explanation.indices[:max_count])
    columns = select_leading_columns(model, list(values))
    return {name: [*query[name], *values[name]] for name in columns if name in query}


def list_model_facts(model: Any) -> Facts:
    facts = [("Model", describe_choices(model))]
    if voters := getattr(model, "voters_", None):
        shares = [f" ({voter.fraction:.0%} of the vote)" * (len(voters) > 1) for voter in voters]
        phrases = [f"{voter.distance}{share}" for voter, share in zip(voters, shares, strict=True)]
        facts.append(("Compared by", "; ".join(phrases)))
    if getattr(model, "reducers", None):
        facts.append(("Shrunk to", format_count(model.n_rows_kept_, "row")))
    if (threshold := getattr(model, "novelty_threshold", None)) is not None:
        facts.append(("Novel rows", f'"{model.outlier_label}" above a score of {threshold:g}'))
    if ranking := get_learned_ranking(model):
        phrases = [f"{name} {format_percent(importance)}" for name, importance in ranking[:5]]
        facts.append(("Top features", join_phrases(phrases)))
    if set_aside := getattr(model, "set_aside_", None):
        facts.append(
            ("Set aside", join_phrases(f"{name} ({reason})" for name, reason in set_aside.items()))
        )
    return facts


def list_dataset_facts(dataset: LabeledDataset, model: Any) -> Facts:
    """Name the target, and the features that the model has not set aside."""
    task = (
        dataset.task if dataset.regression else f"{dataset.task}, {len(dataset.classes):,} classes"
    )
    names = [name for name in dataset.feature_names if name not in getattr(model, "set_aside_", ())]
    features = f"the text in {names[0]}" if dataset.text else join_phrases(names, 12) or "series"
    if dataset.holds_series:
        _, channel_count, step_count = dataset.features.shape
        is_padded = np.isnan(np.asarray(dataset.features[:, :, -1], float)).any()
        features = f"series of {'up to ' * int(is_padded)}{format_count(step_count, 'step')}"
        features += f" in {channel_count:,} channels" * (channel_count > 1)
    return [("Target", f"{dataset.target_name} ({task})"), ("Features", features)]


def list_evaluation_facts(evaluation: Evaluation) -> Facts:
    facts = [
        *list_dataset_facts(evaluation.dataset, evaluation.model),
        *list_model_facts(evaluation.model),
    ]
    return [*facts, ("Protocol", describe_protocol(evaluation))]


def describe_protocol(evaluation: Evaluation) -> str:
    is_tuned = getattr(evaluation.model, "curve_", None) is not None
    is_retuned = len(evaluation.protocol.splits) > 1 and is_tuned
    return evaluation.protocol.description + ", tuned afresh inside each fold" * is_retuned


def list_score_facts(evaluation: Evaluation) -> Facts:
    name = "RMSE" if evaluation.dataset.regression else "Accuracy"
    facts = [(name, _describe_score(evaluation.outcome.scores))]
    if evaluation.new_subjects is not None:
        facts.append(("New subjects", _describe_score(evaluation.new_subjects.outcome.scores)))
    return facts


def list_decision_facts(evaluation: Evaluation) -> Facts:
    """Return what the costs saved, and how well the label sets or intervals did."""
    facts = []
    if (cost := evaluation.outcome.cost) is not None:
        default = format_number(evaluation.alternatives["default"].cost or 0)
        text = f"{format_number(cost)} a row, against {default} for the default of ignoring costs"
        facts.append(("Expected cost", text))
    if (coverage := evaluation.coverage) is not None:
        rates = f"{format_percent(coverage.is_covered.mean())} of rows"
        rates += f" ({100 * coverage.requested:g}% requested)"
        size = format_number(coverage.sizes.mean())
        if evaluation.dataset.regression:
            facts.append(("Intervals", f"hold the actual value in {rates}; mean width {size}"))
        else:
            single = format_percent(np.mean(coverage.sizes == 1))
            text = f"hold the actual class in {rates}; {size} labels on average; {single} have one"
            facts.append(("Label sets", text))
    return facts


def list_blocks(evaluation: Evaluation) -> list[Block]:
    """Return all that a terminal or a notebook shows."""
    facts = list_evaluation_facts(evaluation) + list_score_facts(evaluation)
    blocks: list[Block] = [
        facts + list_decision_facts(evaluation),
        *list_warnings(evaluation),
        tabulate_outcomes(evaluation),
    ]
    if evaluation.curve is not None and evaluation.curve_protocol is not None:
        blocks += [
            f"Each k alone: {evaluation.curve_protocol.description}.",
            evaluation.curve.tabulate(),
        ]
    scores = evaluation.outcome.scores
    if isinstance(scores, ClassificationScores):
        blocks += [tabulate_class_scores(scores), tabulate_confusion(scores)]
        if len(scores.classes) > MAX_MATRIX_CLASSES:
            blocks.append(tabulate_frequent_confusions(scores))
    return blocks + list(filter(None, [tabulate_class_coverage(evaluation)]))


def list_warnings(evaluation: Evaluation) -> list[str]:
    """Return a paragraph for each way in which the headline score could mislead."""
    warnings, scores = [], evaluation.outcome.scores
    if evaluation.new_subjects is not None:
        column = evaluation.new_subjects.column
        option = f"--group {shlex.quote(column)}" if evaluation.is_command else f"groups={column!r}"
        warnings.append(
            f'Column "{column}" marks subjects with several rows. The main score is for more rows '
            'of known subjects, and "New subjects" is for subjects that the model has not seen. '
            f"To tune and score for those, pass {option}."
        )
    if isinstance(scores, ClassificationScores) and len(labels := scores.never_predicted):
        row_count = int(scores.actual_counts[scores.predicted_counts == 0].sum())
        option = "--balanced" if evaluation.is_command else 'class_weight="balanced"'
        advice = f"Pass {option} to give small classes as much weight as large ones."
        if evaluation.outcome.cost is not None:
            advice = "At these costs, predicting another class is always cheaper."
        elif evaluation.recipe.is_fitted or getattr(evaluation.model, "class_weight", True):
            advice = "Add rows of it, or features that tell it apart."
        subject = "Class {} is" if len(labels) == 1 else "Classes {} are"
        warnings.append(
            f"{subject.format(format_list(labels.tolist()))} never predicted, which makes "
            f"{format_count(row_count, 'row')} wrong whatever the accuracy suggests. {advice}"
        )
    return warnings


def list_outcomes(evaluation: Evaluation) -> list[tuple[str, Outcome]]:
    """Return the model, its alternatives and the baseline, each with its name."""
    is_balanced = bool(getattr(evaluation.model, "class_weight", None))
    names = {
        "full": "Before shrinking",
        "untuned": f"Plain kNN, k = {UNTUNED_K}" + ", balanced" * is_balanced,
        "default": "Default, ignoring costs",
    }
    outcomes = [("This model", evaluation.outcome)]
    if evaluation.new_subjects is not None:
        outcomes.append(("On new subjects", evaluation.new_subjects.outcome))
    outcomes += [(names[name], outcome) for name, outcome in evaluation.alternatives.items()]
    baseline_name = "Always the mean"
    if not evaluation.dataset.regression:
        rule = "Majority class" if evaluation.baseline.cost is None else "Cheapest single class"
        baseline_name = f"{rule} ({format_value(evaluation.baseline.predicted[0], 24)})"
    return [*outcomes, (baseline_name, evaluation.baseline)]


def tabulate_outcomes(evaluation: Evaluation) -> TextTable:
    """Return each outcome's scores and, if the model was shrunk, its size and speed."""
    is_shrunk = "full" in evaluation.alternatives
    header = ["", *_format_scores(evaluation.outcome.scores)]
    header += ["Expected cost"] * (evaluation.outcome.cost is not None)
    header += ["Rows kept", "Predictions/s"] * is_shrunk
    rows = []
    for name, outcome in list_outcomes(evaluation):
        row = [name, *_format_scores(outcome.scores).values()]
        if outcome.cost is not None:
            row.append(format_number(outcome.cost))
        if is_shrunk:
            speed = f"{_compute_speed(outcome):,.0f}" if outcome.seconds else "-"
            row += [f"{outcome.rows_kept:,}", speed]
        rows.append(row)
    return TextTable(header, rows)


def tabulate_class_scores(scores: ClassificationScores) -> TextTable:
    """Return each class's precision, recall and F1. An undefined one shows as a dash."""
    precision = np.where(scores.predicted_counts, scores.precision, np.nan)
    recall = np.where(scores.actual_counts, scores.recall, np.nan)
    rows = [
        [str(label), *map(format_percent, rates), f"{f1:.3f}"]
        for label, *rates, f1 in zip(scores.classes, precision, recall, scores.f1, strict=True)
    ]
    return TextTable(["Class", "Precision", "Recall", "F1"], rows)


def tabulate_class_coverage(evaluation: Evaluation) -> TextTable | None:
    """Return how often the label sets of each class's rows hold it, if there are label sets."""
    coverage, scores = evaluation.coverage, evaluation.outcome.scores
    if coverage is None or not isinstance(scores, ClassificationScores):
        return None
    rates, sizes = (
        _average_by_class(scores, values) for values in (coverage.is_covered, coverage.sizes)
    )
    rows = [
        [str(label), format_percent(rate), format_number(size)]
        for label, rate, size in zip(scores.classes, rates, sizes, strict=True)
        if rate is not None and size is not None
    ]
    return TextTable(["Class", "In its label set", "Mean set size"], rows)


def _average_by_class(scores: ClassificationScores, values: np.ndarray) -> list[float | None]:
    """Return the mean over each class's rows, or None if it has none."""
    totals = np.bincount(scores.actual, values, len(scores.classes)).tolist()
    counts = scores.actual_counts.tolist()
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def tabulate_confusion(scores: ClassificationScores) -> TextTable:
    """Return a row per actual class: its predictions, if they fit, then its errors."""
    names = headings = [str(label) for label in scores.classes]
    if len(names) > MAX_MATRIX_CLASSES:
        headings = []
    elif scores.classes.dtype.kind != "i" and len("".join(names)) > _MAX_MATRIX_HEADER_LENGTH:
        headings = [f"({number})" for number in range(1, len(names) + 1)]
        names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
    matrix = [scores.confusion] if headings else []
    counts = np.column_stack([*matrix, scores.actual_counts, scores.error_counts])
    rows = [
        [name, *(f"{count:,}" for count in row), format_percent(rate)]
        for name, row, rate in zip(names, counts, scores.error_rates, strict=True)
    ]
    corner = "Actual \\ predicted" if headings else "Actual"
    return TextTable([corner, *headings, "Rows", "Errors", "Error rate"], rows)


def tabulate_frequent_confusions(scores: ClassificationScores) -> TextTable:
    rows = [
        [str(actual), str(predicted), f"{count:,}"]
        for actual, predicted, count in scores.list_frequent_confusions(10)
    ]
    return TextTable(["Actual", "Most often mistaken for", "Rows"], rows, left_aligned=(0, 1))


def convert_to_json(evaluation: Evaluation) -> dict[str, Any]:
    """Return the object that `evaluate --json` prints."""
    dataset, scores = evaluation.dataset, evaluation.outcome.scores
    result = {
        "task": dataset.task,
        "target": dataset.target_name,
        "features": dataset.feature_names,
        "protocol": evaluation.protocol.name,
        "optimistic": evaluation.protocol.name == "on-training",
        "time": dataset.time_name,
        "copies": dataset.splitter.copy_count,
        "rows": scores.row_count,
        **get_choices(evaluation.model),
        **_convert_outcome(evaluation.outcome),
        "baseline": convert_scores(evaluation.baseline),
    }
    for name, outcome in evaluation.alternatives.items():
        result["plain" if name == "untuned" else name] = _convert_outcome(outcome)
    if evaluation.new_subjects is not None:
        column, outcome = evaluation.new_subjects
        result["new_subjects"] = {"column": column, **_convert_outcome(outcome)}
    if "full" in evaluation.alternatives:
        result["predictions_per_second"] = _compute_speed(evaluation.outcome)
        result["full"]["predictions_per_second"] = _compute_speed(evaluation.alternatives["full"])
    if ranking := get_learned_ranking(evaluation.model):
        result["feature_shares"] = dict(ranking)
    if (curve := evaluation.curve) is not None and evaluation.curve_protocol is not None:
        protocol = evaluation.curve_protocol.name
        result["curve"] = {
            "k": curve.ks.tolist(),
            curve.measure: curve.at_vote.tolist(),
            "protocol": protocol,
        }
    if (coverage := evaluation.coverage) is not None:
        result["coverage"] = {
            "requested": coverage.requested,
            "observed": float(coverage.is_covered.mean()),
            "mean_width" if dataset.regression else "mean_size": float(coverage.sizes.mean()),
        }
        if isinstance(scores, ClassificationScores):
            result["coverage"]["by_class"] = _average_by_class(scores, coverage.is_covered)
    if isinstance(scores, ClassificationScores):
        for name in ("classes", "precision", "recall", "f1", "never_predicted"):
            # Labels may be objects that JSON lacks, such as the bins of `pandas.cut`.
            values = getattr(scores, name).tolist()
            result[name] = [one if isinstance(one, int | float) else str(one) for one in values]
        is_small = len(scores.classes) <= _MAX_JSON_MATRIX_CLASSES
        result["confusion"] = scores.confusion.tolist() if is_small else None
    return result


def _describe_score(scores: Scores) -> str:
    if isinstance(scores, RegressionScores):
        score, low, high = map(format_number, (scores.rmse, *scores.interval))
        counts = format_count(scores.row_count, "row")
    else:
        score, low, high = map(format_percent, (scores.accuracy, *scores.interval))
        counts = f"{scores.correct_count:,} of {scores.row_count:,} right"
    return f"{score} ({counts}; 95% interval {low} to {high})"


def _format_scores(scores: Scores) -> dict[str, str]:
    if isinstance(scores, RegressionScores):
        return {
            "RMSE": format_number(scores.rmse),
            "MAE": format_number(scores.mae),
            "R2": f"{scores.r2:z.3f}",
        }
    return {
        "Accuracy": format_percent(scores.accuracy),
        "Balanced accuracy": format_percent(scores.balanced_accuracy),
        "AUC": "-" if scores.auc is None else f"{scores.auc:.3f}",
    }


def convert_scores(outcome: Outcome) -> dict[str, Any]:
    is_regression = isinstance(outcome.scores, RegressionScores)
    names = ("rmse", "mae", "r2") if is_regression else ("accuracy", "balanced_accuracy", "auc")
    cost = {} if outcome.cost is None else {"expected_cost": outcome.cost}
    return {name: getattr(outcome.scores, name) for name in names} | cost


def _convert_outcome(outcome: Outcome) -> dict[str, Any]:
    interval = list(outcome.scores.interval)
    return {**convert_scores(outcome), "interval": interval, "rows_kept": outcome.rows_kept}


def _compute_speed(outcome: Outcome) -> float:
    return outcome.scores.row_count / outcome.seconds
