"""Running a protocol: everything is learned inside each split, then scored on its test rows."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from nearkin.display.explanations import name_prototypes, name_rows
from nearkin.estimators.curve import Curve
from nearkin.estimators.explanation import Explanation
from nearkin.estimators.labels import find_class_indices
from nearkin.evaluation import decisions
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.evaluation.predictions import (
    Predictions,
    predict_left_out,
    predict_rows,
    supports_single_search,
)
from nearkin.evaluation.protocols import Protocol
from nearkin.evaluation.scores import Scores, score_classification, score_regression
from nearkin.learn.splitting import Split
from nearkin.learn.tabular.base import AutoKNN

UNTUNED_K = 5
UNTUNED_SETTINGS = {
    "metric": "euclidean",
    "scale": "standard",
    "weights": "uniform",
    "feature_weights": None,
}
_SHARED_SETTINGS = {
    "class_weight",
    "tie_break",
    "drop_identifiers",
    "device",
    "n_jobs",
    "target_recall",
}


class Recipe(NamedTuple):
    """An unfitted model, the reducers to apply after fitting, and an untuned model to compare.

    With `costs[actual, predicted]`, each prediction is the class of least expected cost. With a
    `coverage`, part of the rows, drawn by `seed`, calibrate the model instead of fitting it.
    A model that `is_fitted` is scored as it is, and `name_neighbors` names its training rows.
    """

    model: Any
    reducers: Sequence[Any] = ()
    untuned: Any = None
    costs: np.ndarray | None = None
    coverage: float | None = None
    seed: int = 0
    is_fitted: bool = False
    name_neighbors: Callable[[Explanation], list[str]] | None = None

    @classmethod
    def create(cls, model: Any) -> "Recipe":
        """Separate a self-tuning model from its reducers. If it chooses k, add an untuned model."""
        if not isinstance(model, AutoKNN):
            return cls(model)
        params, untuned = model.get_params(deep=False), None
        if isinstance(model.n_neighbors, str):
            shared = {name: params[name] for name in params.keys() & _SHARED_SETTINGS}
            untuned = type(model)(UNTUNED_K, **UNTUNED_SETTINGS, **shared)  # type: ignore[arg-type]
        if reducers := params.get("reducers", ()):
            model = clone(model).set_params(reducers=())
        return cls(model, reducers, untuned)

    @property
    def allows_single_search(self) -> bool:
        return not self.reducers and self.coverage is None and supports_single_search(self.model)


@dataclass(frozen=True)
class Outcome:
    """One model's result. `rows_kept` is a mean over the splits. `seconds` is for predicting.

    `probabilities` is sparse, with a column for each class of the dataset. `cost` is per row.
    """

    predicted: np.ndarray
    scores: Scores
    rows_kept: int = 0
    seconds: float = 0.0
    probabilities: Any = None
    cost: float | None = None


class Mistake(NamedTuple):
    """`severity` is the probability of the wrong class, or the size of a regression error.

    `model` made the prediction, in the split at `split_index`. `neighbor_rows` are the voters'
    indices in the dataset, or None if the voters are not in it.
    """

    row: int
    predicted: Any
    severity: float
    explanation: Explanation
    neighbor_rows: np.ndarray | None
    neighbor_names: list[str]
    model: Any
    split_index: int


class SubjectOutcome(NamedTuple):
    """The result when each value of `column` is held out whole."""

    column: str
    outcome: Outcome


@dataclass(frozen=True)
class Evaluation:
    """The outcome on the scored `rows` of the dataset, in ascending order.

    `model` is fitted on `fitted_rows`: all the rows, unless there is a single split. It shows what
    the recipe chooses, and plays no part in a cross-validated score. `full_model` is the same
    before any reducer. `alternatives` may hold "full", "untuned" and "default",
    which ignores the costs. `baseline` always predicts the most frequent class, the
    cheapest one, or the mean. `curve` scores the values of k that were asked for, by
    `curve_protocol`.
    """

    dataset: LabeledDataset
    protocol: Protocol
    rows: np.ndarray
    outcome: Outcome
    alternatives: dict[str, Outcome]
    baseline: Outcome
    model: Any
    full_model: Any
    fitted_rows: np.ndarray
    mistakes: list[Mistake]
    recipe: Recipe
    coverage: decisions.Coverage | None = None
    new_subjects: SubjectOutcome | None = None
    curve: Curve | None = None
    curve_protocol: Protocol | None = None
    is_command: bool = False  # whether advice names options, and not parameters

    @property
    def actual(self) -> np.ndarray:
        return self.dataset.target[self.rows]


class _SplitResult(NamedTuple):
    predictions: Predictions
    rows_kept: int
    seconds: float


class _FittedSplit(NamedTuple):
    model: Any
    split_index: int
    fitted_rows: np.ndarray
    predictions: Predictions


def fit_recipe(
    recipe: Recipe, dataset: LabeledDataset, rows: np.ndarray, row_ids: np.ndarray | None = None
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the recipe's models, "main" and any "full" and "untuned", and the rows they hold.

    Those are `rows`, less any that calibrate the main model. `row_ids` covers the dataset.
    """
    if recipe.is_fitted:
        return {"main": recipe.model}, rows
    if recipe.coverage is not None:
        rows, calibration_rows = decisions.split_for_calibration(dataset, rows, recipe.seed)
    inputs, target = dataset.get_inputs(rows), dataset.target[rows]
    params = dataset.get_fit_params(rows)
    if row_ids is not None:
        params["row_ids"] = row_ids[rows]

    def fit_model(model: Any) -> Any:
        accepted = {name: params[name] for name in params if has_fit_parameter(model, name)}
        return clone(model).fit(inputs, target, **accepted)

    models = {"main": (full := fit_model(recipe.model))}
    if recipe.reducers:
        models = {"main": full.reduced(list(recipe.reducers)), "full": full}
    if recipe.untuned is not None and len(rows) >= UNTUNED_K:
        models["untuned"] = fit_model(recipe.untuned)
    if recipe.coverage is not None:
        inputs = dataset.get_inputs(calibration_rows)
        models["main"].calibrate(inputs, dataset.target[calibration_rows])
    return models, rows


def evaluate_recipe(
    recipe: Recipe,
    dataset: LabeledDataset,
    protocol: Protocol,
    mistake_count: int = 0,
    on_split: Callable[[], None] = lambda: None,
    deploy: Callable[[Any], Any] = lambda model: model,
    refit: bool = True,
) -> Evaluation:
    """Score a recipe on the splits, calling `on_split` after each. Keep the worst mistakes.

    `deploy` returns the object that predicts for a fitted model, such as its copy on a cluster.
    Without `refit`, the evaluation's models are those of the last split.
    """
    results: dict[str, list[_SplitResult]] = defaultdict(list)
    mistakes: list[Mistake] = []
    sets_or_bounds: list[Any] = []
    for split_index, split in enumerate(protocol.splits):
        models, fitted_rows = fit_recipe(recipe, dataset, split.train)
        for name, model in models.items():
            predictor, seconds = deploy(model), 0.0
            if protocol.is_single_search:
                predictions = predict_left_out(model, predictor, dataset, protocol.splitter)
            else:
                predictions = predict_rows(model, predictor, dataset, split.test)
                if recipe.reducers:  # a second run, so that loading the kernels is not timed
                    seconds = _time_prediction(predictor, dataset.get_inputs(split.test))
            result = _SplitResult(predictions, count_model_rows(model) or len(fitted_rows), seconds)
            if recipe.costs is not None and name == "main":
                results["default"].append(result)
            if recipe.costs is not None:
                values = decisions.select_cheapest_classes(
                    predictions.probabilities, predictions.values, dataset.classes, recipe.costs
                )
                result = result._replace(predictions=predictions._replace(values=values))
            results[name].append(result)
        model = models["main"]
        if recipe.coverage is not None:
            inputs = dataset.get_inputs(split.test)
            sets_or_bounds += list(decisions.predict_coverage(model, inputs, recipe.coverage))
        if mistake_count and hasattr(model, "explain"):
            fitted = _FittedSplit(model, split_index, fitted_rows, results["main"][-1].predictions)
            mistakes = _update_mistakes(mistakes, recipe, fitted, dataset, protocol, mistake_count)
        on_split()
    if refit and len(protocol.splits) > 1:
        all_rows = np.arange(len(dataset))
        models, fitted_rows = fit_recipe(recipe._replace(untuned=None), dataset, all_rows)
    scored = np.concatenate([split.test for split in protocol.splits])
    outcomes = {
        name: _score_results(parts, dataset, protocol, scored, recipe.costs)
        for name, parts in results.items()
        if len(parts) == len(protocol.splits)  # a split may have too few rows for the untuned model
    }
    baseline = _SplitResult(_predict_constant(dataset, scored, recipe.costs), 0, 0.0)
    rows, coverage = np.sort(scored), None
    if recipe.coverage is not None:
        sets_or_bounds = [sets_or_bounds[position] for position in np.argsort(scored)]
        actual = dataset.target[rows]
        coverage = decisions.score_coverage(
            recipe.coverage, sets_or_bounds, actual, dataset.regression
        )
    return Evaluation(
        dataset=dataset,
        protocol=protocol,
        rows=rows,
        outcome=outcomes.pop("main"),
        alternatives=outcomes,
        baseline=_score_results([baseline], dataset, protocol, scored, recipe.costs),
        model=models["main"],
        full_model=models.get("full", models["main"]),
        fitted_rows=fitted_rows,
        mistakes=mistakes,
        recipe=recipe,
        coverage=coverage,
    )


def count_model_rows(model: Any) -> int:
    """Return how many rows or prototypes a fitted model holds, or 0 if that is unknown."""
    held = getattr(getattr(model, "estimator_", model), "n_samples_fit_", 0)
    return int(getattr(model, "n_rows_kept_", held))


def has_given_ids(model: Any) -> bool:
    """Return whether the model's rows have ids from the user, and not the order of arrival."""
    holder = getattr(model, "_training_set", None)
    row_ids = getattr(model, "_row_ids", None) if holder is None else holder.row_ids
    return row_ids is not None and row_ids.next_default_id is None


def uses_prototypes(model: Any) -> bool:
    """Return whether a model's neighbors are learned prototypes and not training rows."""
    return hasattr(getattr(model, "estimator_", model), "prototypes_")


def _time_prediction(predictor: Any, inputs: Any) -> float:
    started = time.perf_counter()
    predictor.predict(inputs)
    return time.perf_counter() - started


def _predict_constant(
    dataset: LabeledDataset, scored: np.ndarray, costs: np.ndarray | None
) -> Predictions:
    """Return the best constant prediction for the scored rows."""
    if dataset.regression:
        actual = dataset.target[scored]
        # Dividing first avoids overflow, and clipping makes the mean of equal values exact.
        mean = np.clip((actual / len(actual)).sum(), actual.min(), actual.max())
        return Predictions(np.full(len(actual), mean))
    counts = np.bincount(dataset.encoded_target[scored], minlength=len(dataset.classes))
    label = dataset.classes[counts.argmax() if costs is None else (counts @ costs).argmin()]
    no_probabilities = sp.csr_array((len(scored), len(dataset.classes)))
    return Predictions(np.full(len(scored), label), no_probabilities)


def _score_results(
    results: list[_SplitResult],
    dataset: LabeledDataset,
    protocol: Protocol,
    scored: np.ndarray,
    costs: np.ndarray | None,
) -> Outcome:
    order = np.argsort(scored)
    predicted = np.concatenate([result.predictions.values for result in results])[order]
    actual, splitter = dataset.target[scored[order]], protocol.splitter.take(scored[order])
    scores: Scores
    probabilities = cost = None
    if dataset.regression:
        scores = score_regression(actual, predicted, splitter)
    else:
        blocks = [result.predictions.probabilities for result in results]
        probabilities = sp.vstack(blocks, "csr")[order]
        is_cross_validated = protocol.name in ("folds", "leave-one-out") and splitter.times is None
        scores = score_classification(
            actual, predicted, probabilities, dataset.classes, splitter, is_cross_validated
        )
    if costs is not None:
        cost = decisions.compute_mean_cost(dataset, scored[order], predicted, costs)
    rows_kept = round(sum(result.rows_kept for result in results) / len(results))
    seconds = sum(result.seconds for result in results)
    return Outcome(predicted, scores, rows_kept, seconds, probabilities, cost)


def _update_mistakes(
    mistakes: list[Mistake],
    recipe: Recipe,
    fitted: _FittedSplit,
    dataset: LabeledDataset,
    protocol: Protocol,
    max_count: int,
) -> list[Mistake]:
    """Return the worst `max_count` among the earlier `mistakes` and those of one more split."""
    model, split_index, train, predictions = fitted
    split: Split = protocol.splits[split_index]
    wrong = np.flatnonzero(predictions.values != dataset.target[split.test])
    if not len(wrong):
        return mistakes
    if dataset.regression:
        severities = np.abs(predictions.values[wrong] - dataset.target[split.test[wrong]])
    else:
        columns = find_class_indices(predictions.values[wrong], dataset.classes)
        severities = np.ravel(predictions.probabilities[wrong, columns]) * (columns >= 0)
    for position in np.argsort(-severities, kind="stable")[:max_count]:
        row, severity = split.test[wrong[position]], severities[position]
        if len(mistakes) == max_count and severity < mistakes[-1].severity:
            break
        inputs = dataset.get_inputs(np.array([row]))
        if protocol.is_single_search:
            is_voter = ~protocol.splitter.mark_dependent_pairs(np.array([row]), train)[0]
            (explanation,) = model.explain(inputs, row_filter=is_voter)
        else:
            (explanation,) = model.explain(inputs)
        neighbor_rows = None
        if uses_prototypes(model):
            names = name_prototypes(explanation.indices)
        elif recipe.name_neighbors is not None:
            names = recipe.name_neighbors(explanation)
        elif recipe.is_fitted:
            names = name_rows(
                explanation.row_ids, explanation.row_ids if has_given_ids(model) else None
            )
        else:
            neighbor_rows = train[explanation.indices]
            names = dataset.name_rows(neighbor_rows)
        predicted = predictions.values[wrong[position]]
        mistake = Mistake(
            row, predicted, severity, explanation, neighbor_rows, names, model, split_index
        )
        mistakes = sorted([*mistakes, mistake], key=lambda one: (-one.severity, one.row))
        del mistakes[max_count:]
    return mistakes
