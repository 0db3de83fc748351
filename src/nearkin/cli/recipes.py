"""From the options and the columns' roles to unfitted models, and to how they are validated."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

import nearkin
from nearkin.cli.messages import logger
from nearkin.cli.options import ColumnOptions, ModelOptions, NoveltyOptions
from nearkin.cli.reading import LabeledData
from nearkin.columns import as_table
from nearkin.columns.messages import format_count, format_list
from nearkin.evaluation.dataset import LabeledDataset, infer_dependence
from nearkin.evaluation.decisions import check_class_costs
from nearkin.evaluation.validation import UNTUNED_SETTINGS, Recipe

_DEFAULT_OUTLIER_LABEL = "unknown"
_UNTUNED_SERIES_SETTINGS = {
    "weights": "uniform",
    "window": 1.0,
    "normalize": False,
    "derivative": 0,
}


def apply_roles(
    data: LabeledData, options: ColumnOptions
) -> tuple[LabeledDataset, tuple[str, np.ndarray] | None]:
    """Return the dataset with its time axis, and the name and codes of any repeated subjects.

    Logs a notice for an inferred task, an inferred time axis and each leak.
    """
    dataset, train_count = data.dataset, len(data.parts[0].labeled_rows)
    log_inferred_task(dataset)
    if options.time_column is not None:
        column = data.read_column(options.time_column, "--time")
        dataset = _add_time_axis(dataset, column)
    left_out = {
        name: as_table(data.read_column(name).to_frame()).get_column(0) for name in data.identifiers
    }
    return infer_dependence(dataset, train_count, left_out, find_time=options.time is None)


def log_inferred_task(dataset: LabeledDataset) -> None:
    # The task is unambiguous for text, fractions, or 2 to 3 values. The summary names those tasks.
    if dataset.task_reason and _is_ambiguous_target(dataset.target):
        other_task = "classification" if dataset.regression else "regression"
        logger.info(
            'Treating column "%s" as %s: %s. To change that, pass --task %s.',
            *(dataset.target_name, dataset.task, dataset.task_reason, other_task),
        )


def _is_ambiguous_target(target: np.ndarray) -> bool:
    return target.dtype.kind in "if" and not (target % 1).any() and len(np.unique(target)) > 3


def _add_time_axis(dataset: LabeledDataset, column: pl.Series) -> LabeledDataset:
    values = as_table(column.to_frame()).get_column(0)
    problems = {
        "is not dates or numbers": values.type.name in ("categorical", "vector"),
        "has missing values": np.isnan(values.values).any(),
        "has only one value": column.n_unique() == 1,
        "is the target": column.name == dataset.target_name,
    }
    for problem, applies in problems.items():
        if applies:
            raise ValueError(
                f'--time: column "{column.name}" {problem}, so it cannot order the rows.'
            )
    return replace(dataset, timestamps=values.values, time_name=column.name)


def create_recipe(options: ModelOptions, dataset: LabeledDataset) -> Recipe:
    """Return what to fit on the dataset."""
    _check_options_apply(options, dataset)
    settings = _collect_settings(options, dataset)
    if dataset.text:
        default_vote = {"weights": UNTUNED_SETTINGS["weights"]} if options.ks else {}
        return Recipe(nearkin.TextClassifier(**default_vote | settings), seed=options.seed)
    if dataset.holds_series:
        return Recipe(_create_series_model(options, settings), seed=options.seed)
    model_class = nearkin.AutoKNNRegressor if dataset.regression else nearkin.AutoKNNClassifier
    # Identifiers were detected on the whole file, and --features overrides them.
    settings["drop_identifiers"] = False
    if len(options.ks) > 1 and not dataset.regression:  # choose by the score that is printed
        settings["scoring"] = "balanced_accuracy" if options.balanced else "accuracy"
    model = model_class(**(UNTUNED_SETTINGS if options.ks else {}) | settings)
    return Recipe.create(model)._replace(reducers=_create_reducers(options), seed=options.seed)


def _create_series_model(options: ModelOptions, settings: dict[str, Any]) -> Any:
    """With --k nothing is tuned: the series are compared as they are, with any warping."""
    metric, scale = settings.pop("metric", "dtw"), settings.pop("scale", None)
    if metric != "dtw" and (metric != "euclidean" or options.window is not None):
        raise ValueError(
            f"--metric {metric} does not apply to series. Use dtw, or euclidean without --window, "
            "or pass --no-series."
        )
    if scale not in (None, "none", "standard"):
        raise ValueError(f"--scale {scale} does not apply to series. Use none or standard.")
    if scale is not None:
        settings["normalize"] = scale == "standard"
    if options.window is not None or metric == "euclidean":
        settings["window"] = _parse_window(options.window or "0")
    return nearkin.TimeSeriesClassifier(
        **(_UNTUNED_SERIES_SETTINGS if options.ks else {}) | settings
    )


def _parse_window(given: str) -> int | float:
    if re.fullmatch(r"\d{1,18}", given):
        return int(given)
    if re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%?", given):
        fraction = float(given.rstrip("%")) / (100 if given.endswith("%") else 1)
        if fraction <= 1:
            return fraction
    raise ValueError(
        f'--window takes a number of steps, or a percentage up to 100%, not "{given}".'
    )


def check_row_count(options: ModelOptions, dataset: LabeledDataset, row_count: int) -> None:
    """Refuse to fit on `row_count` rows of the dataset if they are too few."""
    for k in options.ks:
        if not 1 <= k <= row_count:
            raise ValueError(
                f"--k {k}: there are {format_count(row_count, 'row')} to learn from, "
                f"so k must be from 1 to {row_count}."
            )
    if not options.ks and row_count < 2 and not dataset.text:
        raise ValueError(
            f"Too few rows to choose k: that takes 2 to learn from, and there is only {row_count}"
            f"{' once the rows to score are held out' * (row_count < len(dataset))}. "
            "Add rows, or pass --k 1."
        )


def parse_costs(given: list[str] | None, classes: np.ndarray | None) -> np.ndarray | None:
    """Return costs[actual, predicted] from --cost. A pair's own cost overrules its class's."""
    if not given:
        return None
    if classes is None:
        raise ValueError("--cost needs classes, and does not apply to regression.")
    costs = check_class_costs({}, classes)
    codes = {str(label): code for code, label in enumerate(classes.tolist())}
    pair_costs = {}
    for entry in given:
        is_whole = entry.count("=") < 2 or entry.rpartition("=")[0] in codes
        for item in [entry] if is_whole else entry.split(","):
            name, _, number = (part.strip() for part in item.rpartition("="))
            if not name or not re.fullmatch(r"\d{1,15}(\.\d*)?|\.\d+", number):
                raise ValueError(
                    f'--cost takes CLASS=N or ACTUAL:PREDICTED=N with N from 0 up, not "{item}".'
                )
            # A label may hold a colon itself.
            halves = [(name[: m.start()], name[m.end() :]) for m in re.finditer(":", name)]
            pairs = [(codes[a], codes[b]) for a, b in halves if a in codes and b in codes]
            if name in codes:
                costs[codes[name], np.arange(len(classes)) != codes[name]] = float(number)
            elif pairs:
                pair_costs[pairs[0]] = float(number)
            else:
                raise ValueError(
                    f'--cost: "{name}" is not a class or a pair of classes. The classes are '
                    f"{format_list(list(codes), 20)}."
                )
    for pair, cost in pair_costs.items():
        costs[pair] = cost
    return costs


def set_novelty_threshold(model: Any, options: NoveltyOptions, classes: np.ndarray | None) -> None:
    """Apply --novelty-threshold and --outlier-label, which overrule the model's own."""
    threshold = options.novelty_threshold
    label: str | int | None = options.outlier_label
    if threshold is None and label is None:
        return
    if classes is None or "novelty_threshold" not in model.get_params():
        raise ValueError(
            "--novelty-threshold and --outlier-label need a k-nearest-neighbour classifier, and "
            f"this is {type(model).__name__}. For the scores alone, pass --novelty to predict."
        )
    threshold = model.novelty_threshold if threshold is None else threshold
    if threshold is None or not 0 <= threshold <= 1:
        raise ValueError("Give --novelty-threshold a fraction from 0 to 1, such as 0.95.")
    if label is None:
        label = _DEFAULT_OUTLIER_LABEL if model.outlier_label is None else model.outlier_label
    elif classes.dtype.kind in "iu" and re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)):
        label = int(label)  # it may be one of the classes
    model.set_params(novelty_threshold=threshold, outlier_label=label)


def _collect_settings(options: ModelOptions, dataset: LabeledDataset) -> dict[str, Any]:
    settings = {
        "n_neighbors": options.ks if len(options.ks) > 1 else next(iter(options.ks), None),
        "metric": options.metric,
        "scale": options.scale,
        "weights": _check_vote_rule(options.weights),
        "tie_break": None if dataset.regression else options.tie_break,
        "class_weight": "balanced" if options.balanced else None,
        "random_state": options.seed,
        "device": None if options.device == "cpu" else options.device,
        "target_recall": options.target_recall,
    }
    return {name: value for name, value in settings.items() if value is not None}


def _check_vote_rule(given: str | None) -> str | None:
    from nearkin.estimators.voting import RULES

    if given is not None and given not in RULES:
        raise ValueError(f'--weights: "{given}" is not one of {", ".join(RULES)}.')
    return given


def _create_reducers(options: ModelOptions) -> list[Any]:
    reducers = []
    if options.edit:
        reducers.append(nearkin.EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode"))
    if options.prototypes is not None:
        reducers.append(nearkin.PrototypeClassifier(_parse_prototype_count(options.prototypes)))
    return reducers


def _parse_prototype_count(given: str) -> int | float | str:
    if given == "auto":
        return given
    if given.isdecimal() and int(given) > 0:
        return int(given)
    if given.replace(".", "", 1).isdecimal() and 0 < float(given) <= 1:
        return float(given)
    raise ValueError(f'--prototypes: "{given}" is not a count, a fraction such as 0.05, or auto.')


def _check_options_apply(options: ModelOptions, dataset: LabeledDataset) -> None:
    shrinking = {"--prototypes": options.prototypes, "--edit": options.edit}
    if dataset.regression:
        inapplicable = {"--text": dataset.text, "--balanced": options.balanced, **shrinking}
        inapplicable["Comparing series"] = dataset.holds_series
        subject = (
            f'regression. If "{dataset.target_name}" holds classes, pass --task classification'
        )
    elif dataset.text or dataset.holds_series:
        inapplicable = {"--metric": options.metric, "--scale": options.scale, **shrinking}
        if dataset.holds_series:
            inapplicable = {"--target-recall": options.target_recall is not None, **shrinking}
        inapplicable["--device"] = options.device not in (None, "cpu")
        inapplicable["A list for --k"] = len(options.ks) > 1
        subject = "documents" if dataset.text else "series"
    else:
        return
    for option, given in inapplicable.items():
        if given:
            raise ValueError(f"{option} does not apply to {subject}.")
