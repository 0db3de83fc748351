"""The whole evaluation, as `evaluate_model` and `nearkin evaluate` both run it.

Besides the main score, it may score new subjects, and each of several values of k.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from nearkin.columns.messages import format_count
from nearkin.estimators.curve import Curve, check_ks, name_scores
from nearkin.estimators.sklearn_internals import take_rows
from nearkin.evaluation import protocols
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.evaluation.protocols import Protocol, ProtocolChoice
from nearkin.evaluation.scores import RegressionScores
from nearkin.evaluation.validation import (
    Evaluation,
    Recipe,
    SubjectOutcome,
    evaluate_recipe,
    fit_recipe,
    uses_prototypes,
)

logger = logging.getLogger("nearkin")

REPORTED_MISTAKE_COUNT = 5
_MAX_MATCHED_ROWS = 500
# Distinct rows seldom match exactly, so a larger share suggests that the model has seen the rows.
_MAX_MATCHED_FRACTION = 0.1


def run_study(
    recipe: Recipe,
    dataset: LabeledDataset,
    choice: ProtocolChoice,
    protocol: Protocol,
    subject: tuple[str, np.ndarray] | None = None,
    ks: Any = None,
    mistake_count: int = REPORTED_MISTAKE_COUNT,
    on_split: Callable[[], None] = lambda: None,
    deploy: Callable[[Any], Any] = lambda model: model,
) -> Evaluation:
    """Score the recipe by the `protocol` that `choice` gave it.

    `subject` is a column's name and its codes. `ks` defaults to any list that the model has.
    """
    _log_dependence(dataset, protocol)
    if (
        recipe.is_fitted
        and hasattr(recipe.model, "kneighbors")
        and not uses_prototypes(recipe.model)
    ):
        _warn_of_training_rows(recipe.model, dataset)
    if ks is None and np.ndim(getattr(recipe.model, "n_neighbors", 0)) and not recipe.is_fitted:
        ks = recipe.model.n_neighbors
    curve = curve_protocol = None
    if ks is not None:
        curve, curve_protocol = _measure_curve(recipe, dataset, choice, ks)
    evaluation = evaluate_recipe(recipe, dataset, protocol, mistake_count, on_split, deploy)
    new_subjects = None
    if subject is not None and protocol.name not in ("test", "on-training"):
        new_subjects = _evaluate_new_subjects(recipe, dataset, *subject, choice.seed)
    return replace(
        evaluation, new_subjects=new_subjects, curve=curve, curve_protocol=curve_protocol
    )


def find_curve(evaluation: Evaluation) -> Curve | None:
    """Return the curve that was asked for, or else the model's own, or its leave-one-out curve."""
    model, dataset, rows = evaluation.full_model, evaluation.dataset, evaluation.fitted_rows
    curve = evaluation.curve or getattr(model, "curve_", None)
    if evaluation.curve is not None or (curve is not None and len(curve.ks) > 1):
        return curve
    can_measure = hasattr(model, "measure_curve") and not getattr(model, "reducers", ())
    # A leave-one-out curve would use each row's future.
    if not can_measure or len(rows) < 2 or evaluation.protocol.splitter.times is not None:
        return None
    return model.measure_curve(dataset.get_fit_params(rows)["groups"])


def _log_dependence(dataset: LabeledDataset, protocol: Protocol) -> None:
    """Say how copies are handled, and warn where related rows can inflate the score."""
    splitter = dataset.splitter
    if protocol.name == "leave-one-out" and dataset.timestamps is not None:
        logger.warning(
            "`leave_one_out=True` predicts each row from later rows too, which is optimistic."
        )
    if not splitter.copy_count or protocol.name == "on-training":
        return
    if protocol.name != "test":
        logger.info(
            "Found %s of other rows, which chance does not explain. No row is scored or tuned "
            "against its own copy.",
            format_count(splitter.copy_count, "exact duplicate"),
        )
        return
    assert splitter.groups is not None
    (split,) = protocol.splits
    if shared_count := np.isin(splitter.groups[split.test], splitter.groups[split.train]).sum():
        logger.warning(
            "%s of the %s scored rows have an exact copy in the training data. Unless new rows "
            "will repeat old ones as often, the score is optimistic.",
            *(f"{shared_count:,}", f"{len(split.test):,}"),
        )


def _warn_of_training_rows(model: Any, dataset: LabeledDataset) -> None:
    """Warn if a sample of the rows shows that the fitted model holds many of them."""
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:_MAX_MATCHED_ROWS])
    distances, _ = model.kneighbors(dataset.get_inputs(rows), 1)
    if (fraction := np.mean(distances == 0)) > _MAX_MATCHED_FRACTION:
        logger.warning(
            "About %.0f%% of the scored rows exactly match a row that the model holds. Unless new "
            "rows will repeat old ones as often, the score is optimistic.",
            100 * fraction,
        )


def _evaluate_new_subjects(
    recipe: Recipe, dataset: LabeledDataset, name: str, groups: np.ndarray, seed: int
) -> SubjectOutcome | None:
    """Score with the subjects as groups, by folds. None if too few rows or columns remain."""
    if dataset.feature_names == [name]:
        return None
    names = [other for other in dataset.feature_names if other != name]
    kept = [index for index, other in enumerate(dataset.feature_names) if other != name]
    features = take_rows(dataset.features, kept, axis=1)
    dataset = replace(dataset, features=features, column_names=names, groups=groups)
    fold_count = min(protocols.DEFAULT_FOLD_COUNT, protocols.count_units(dataset))
    protocol = protocols.split_into_folds(dataset, fold_count, seed)
    k = getattr(recipe.model, "n_neighbors", None)
    if protocol.count_training_rows() < (2 if isinstance(k, str | None) else np.max(k)):
        return None
    recipe = recipe._replace(untuned=None, coverage=None)
    return SubjectOutcome(name, evaluate_recipe(recipe, dataset, protocol, refit=False).outcome)


def _measure_curve(
    recipe: Recipe, dataset: LabeledDataset, choice: ProtocolChoice, n_neighbors: Any
) -> tuple[Curve, Protocol]:
    """Score each k as if the model had been given that k alone, without costs or calibration."""
    scoring = None if dataset.regression else "accuracy"
    names = name_scores(scoring, not dataset.regression, is_weighted=False)
    parameter = next(
        (name for name in reversed(recipe.model.get_params()) if name.endswith("n_neighbors")), None
    )
    can_measure = hasattr(recipe.model, "measure_curve") and not recipe.reducers
    if parameter is None or (recipe.is_fitted and not can_measure):
        raise ValueError(f"This {type(recipe.model).__name__} cannot be scored at another k.")

    def fix_k(k: int) -> Recipe:
        if recipe.is_fitted:
            return recipe
        return Recipe(clone(recipe.model).set_params(**{parameter: k}), recipe.reducers)

    protocol = protocols.choose_protocol(dataset, choice, fix_k(1).allows_single_search)
    ks = check_ks(
        n_neighbors, np.iinfo(np.int32).max if recipe.is_fitted else protocol.count_training_rows()
    )
    if not can_measure:
        outcomes = [evaluate_recipe(fix_k(k), dataset, protocol, refit=False) for k in ks.tolist()]
        scores = [one.outcome.scores for one in outcomes]
        measured = np.array(
            [s.rmse if isinstance(s, RegressionScores) else s.accuracy for s in scores]
        )
        votes = (getattr(outcomes[0].model, "weights_", "uniform"),)
    else:
        curves = []
        for split in protocol.splits:
            model = fit_recipe(fix_k(int(ks[-1])), dataset, split.train)[0]["main"]
            scored = {"groups": protocol.splitter.groups}
            if not protocol.is_single_search:
                scored = {"X": dataset.get_inputs(split.test), "y": dataset.target[split.test]}
            curves.append(model.measure_curve(**scored, n_neighbors=ks, scoring=names[0]))
        power, sizes = 1 + dataset.regression, [len(split.test) for split in protocol.splits]
        values = np.array([curve.plain[0] for curve in curves])
        unit = values.max() if dataset.regression and values.any() else 1  # no square overflows
        measured = np.average((values / unit) ** power, 0, sizes) ** (1 / power) * unit
        votes = curves[-1].votes
    with np.errstate(over="ignore"):
        ranked = -(measured**2) if dataset.regression else measured
    return Curve(ks, votes, ranked[None], measured[None], *names), protocol
