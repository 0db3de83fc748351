"""Protocols: the ways to divide rows into those a model is fitted on and those it is scored on."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import sklearn  # loads model_selection on first use, which spares leave-one-out a slow import

from nearkin.columns.messages import format_count
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.learn.splitting import Split, Splitter

DEFAULT_FOLD_COUNT = 5
# Leaving out one row or group at a time fits that many models, unless one search suffices.
MAX_FIT_COUNT = 2_000
_MAX_DEFAULT_GROUPS = 100  # to leave out one at a time


class Protocol(NamedTuple):
    """A list of splits, with a short `name` for programs and a `description` for people.

    `splitter` says how the rows depend on each other. With `is_single_search`, the only split
    trains on every row, and the splitter's filter keeps a row from being its own neighbor.
    """

    name: str
    description: str
    splits: list[Split]
    splitter: Splitter
    is_single_search: bool = False

    def count_training_rows(self) -> int:
        """Return the fewest rows that any scored row is predicted from."""
        if self.is_single_search:
            return self.splitter.get_max_neighbors()
        return min(len(split.train) for split in self.splits)


class ProtocolChoice(NamedTuple):
    """What the user asked for: at most one of the first five. Test rows follow `train_count`."""

    train_count: int | None = None
    holdout: float | None = None
    folds: int | None = None
    leave_one_out: bool = False
    on_training: bool = False
    seed: int = 0


def choose_protocol(
    dataset: LabeledDataset, choice: ProtocolChoice, allow_single_search: bool
) -> Protocol:
    """Return the chosen protocol. The default is leave-one-out where it is cheap, or else folds."""
    if choice.train_count is not None:
        return use_test_rows(dataset, choice.train_count)
    if choice.on_training:
        return use_training_rows(dataset)
    if choice.holdout is not None:
        return hold_out(dataset, choice.holdout, choice.seed)
    if choice.folds is not None:
        return split_into_folds(dataset, choice.folds, choice.seed)
    unit_count = count_units(dataset)
    has_many_groups = dataset.groups is not None and unit_count > _MAX_DEFAULT_GROUPS
    prefers_folds = (
        has_many_groups or not allow_single_search
    ) and unit_count >= DEFAULT_FOLD_COUNT
    if not choice.leave_one_out and (prefers_folds or dataset.timestamps is not None):
        return split_into_folds(dataset, DEFAULT_FOLD_COUNT, choice.seed)
    return leave_one_out(dataset, allow_single_search)


def use_training_rows(dataset: LabeledDataset) -> Protocol:
    """Score the rows that the model was fitted on."""
    rows = np.arange(len(dataset))
    description = "on the training rows (optimistic: each row is its own neighbour)"
    return Protocol("on-training", description, [Split(len(rows), rows, rows)], dataset.splitter)


def use_test_rows(dataset: LabeledDataset, train_count: int) -> Protocol:
    """Fit on the first `train_count` rows, which are none for a fitted model. Score the rest."""
    test = np.arange(train_count, len(dataset))
    description = f"separate test set of {format_count(len(test), 'row')}"
    return Protocol("test", description, [Split(len(dataset), test)], dataset.splitter)


def leave_one_out(dataset: LabeledDataset, allow_single_search: bool) -> Protocol:
    """Score each row with its copies, or each group, against all the others, regardless of time.

    Pass `allow_single_search` only for a model that uses the labels for nothing but votes.
    """
    splitter, row_count = dataset.splitter._replace(times=None), len(dataset)
    description = "leave-one-out" if dataset.groups is None else "leave-one-group-out"
    description += " (copies left out together)" * bool(splitter.copy_count)
    if dataset.groups is None and allow_single_search:
        rows = np.arange(row_count)
        splits = [Split(row_count, rows, rows)]
        return Protocol("leave-one-out", description, splits, splitter, is_single_search=True)
    unit_ids, unit = _get_units(dataset)
    unit_count = unit_ids.max() + 1
    if unit_count > MAX_FIT_COUNT:
        raise ValueError(
            f"Leaving out one {unit} at a time would fit {unit_count:,} models, and the "
            f"limit is {MAX_FIT_COUNT:,}. Use folds instead."
        )
    splits = [Split(row_count, np.flatnonzero(unit_ids == index)) for index in range(unit_count)]
    return Protocol("leave-one-out", description, splits, splitter)


def split_into_folds(dataset: LabeledDataset, fold_count: int, seed: int) -> Protocol:
    """Score each of `fold_count` stratified parts against the rest, or periods against the past."""
    splitter, targets = dataset.splitter, dataset.encoded_target
    if splitter.times is not None:
        splits = splitter.split_by_time(fold_count)
        description = f"the later half of the rows in {len(splits)} periods, each from earlier rows"
        return Protocol("folds", description + _describe_time(dataset), splits, splitter)
    unit_ids, unit = _get_units(dataset)
    if fold_count > unit_ids.max() + 1:
        raise ValueError(f"Cannot make {fold_count} folds from {unit_ids.max() + 1} {unit}s.")
    is_stratified = not dataset.regression and bool(np.bincount(targets).max() >= fold_count)
    if not splitter.is_nearly_independent:
        splits = splitter.split(targets, fold_count, np.random.default_rng(seed))
    else:
        # Independent rows get scikit-learn's folds, so that its results can be compared with ours.
        selection = sklearn.model_selection
        folds_class = selection.StratifiedKFold if is_stratified else selection.KFold
        generator = folds_class(fold_count, shuffle=True, random_state=seed)
        folds = np.empty(len(dataset), np.intp)
        with warnings.catch_warnings():
            # A class smaller than the number of folds is absent from some of them.
            warnings.filterwarnings("ignore", "The least populated class")
            for fold, (_, test) in enumerate(generator.split(targets, targets)):
                folds[test] = fold
        folds = splitter.unite_groups(folds)
        splits = [Split(len(dataset), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    details = _describe_shuffle(dataset, is_stratified, seed)
    return Protocol("folds", f"{fold_count}-fold cross-validation{details}", splits, splitter)


def hold_out(dataset: LabeledDataset, fraction: float, seed: int) -> Protocol:
    """Score a stratified `fraction` of the rows or groups, or the latest rows."""
    unit_ids, unit = _get_units(dataset)
    _, first_rows = np.unique(unit_ids, return_index=True)
    test_count = math.ceil(fraction * len(first_rows)) if 0 < fraction < 1 else 0
    train_count = len(first_rows) - test_count
    if test_count < 1 or train_count < 1:
        raise ValueError(
            f"Holding out {fraction:g} of {len(first_rows)} {unit}s leaves one side empty. "
            "Give a fraction between 0 and 1, such as 0.25."
        )
    if dataset.splitter.times is not None:
        (split,) = dataset.splitter.split_by_time(1, fraction)
        details = f", the latest{_describe_time(dataset)}"
    else:
        strata = None
        if not dataset.regression:
            strata = _get_strata(dataset.encoded_target[first_rows], min(train_count, test_count))
        _, tested = sklearn.model_selection.train_test_split(
            np.arange(len(first_rows)), test_size=test_count, stratify=strata, random_state=seed
        )
        split = Split(len(dataset), np.flatnonzero(np.isin(unit_ids, tested)))
        details = _describe_shuffle(dataset, strata is not None, seed)
    description = f"holdout of {format_count(len(split.test), 'row')}{details}"
    return Protocol("holdout", description, [split], dataset.splitter)


def count_units(dataset: LabeledDataset) -> int:
    """Count the rows, sets of copies or groups that a split must keep whole."""
    groups = dataset.splitter.groups
    return len(dataset) if groups is None else len(np.unique(groups))


def _get_units(dataset: LabeledDataset) -> tuple[np.ndarray, str]:
    """Return each row's unit, as `count_units` defines them, and the noun for one."""
    groups, noun = dataset.splitter.groups, "row" if dataset.groups is None else "group"
    unit_ids = np.arange(len(dataset)) if groups is None else np.unique(groups, False, True)[1]
    if unit_ids.max() == 0:
        raise ValueError(f"There is only one {noun}, so nothing can be held out.")
    return unit_ids, noun


def _get_strata(class_ids: np.ndarray, max_count: int) -> np.ndarray | None:
    """Return a stratum per row, or None if there would be more than `max_count` of them."""
    counts = np.bincount(class_ids)
    # A class of one row cannot be on both sides, so it joins the largest class's stratum.
    strata = np.where(counts[class_ids] > 1, class_ids, counts.argmax())
    return strata if counts.max() > 1 and (counts > 1).sum() <= max_count else None


def _describe_time(dataset: LabeledDataset) -> str:
    gap = dataset.splitter.gap
    return (
        f" (by {dataset.time_name}"
        + f", after a gap of {format_count(gap, 'row')}" * bool(gap)
        + ")"
    )


def _describe_shuffle(dataset: LabeledDataset, is_stratified: bool, seed: int) -> str:
    details = {
        "stratified": is_stratified,
        "groups kept whole": dataset.groups is not None,
        "copies kept together": dataset.splitter.copy_count,
        f"seed {seed}": True,
    }
    return f" ({', '.join(detail for detail, applies in details.items() if applies)})"
