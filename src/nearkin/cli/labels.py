"""The rules for a target column: its task, its missing labels and their spelling."""

from collections import defaultdict

import numpy as np
import polars as pl

from nearkin.cli.messages import logger
from nearkin.columns.messages import format_count, format_list
from nearkin.columns.schema import INFERRED_UNIT, ColumnType, normalize_category
from nearkin.columns.targets import NamedColumns, Task, infer_task
from nearkin.display.formatting import join_phrases
from nearkin.estimators.validation import MAX_FIXED_LABEL_LENGTH
from nearkin.io.limits import MAX_CLASSES
from nearkin.io.table import RawTable, format_values

TEXT = ColumnType("categorical", INFERRED_UNIT)
_MIN_CLASSES_TO_QUESTION = 5


def read_target(
    table: RawTable, column: str, task: str | None, features: NamedColumns = ()
) -> tuple[pl.Series, Task]:
    """Return the column, with null for no label, and its task. `features` may decide that.

    Classes are integers if all are whole numbers, and otherwise text without its outer spaces.
    For regression, a duration or a time of day is a number of seconds.
    """
    text_type = table.declared_types.get(column) if table.is_later_file else None
    if text_type is None or text_type.name != "categorical":
        text_type = TEXT
    labels = table.parse_columns({column: text_type}).to_series()
    _report_unlabeled(table, labels)
    numbers = _parse_numbers(table, column, task) if labels.str.contains(r"\d").any() else None
    if numbers is None:
        if task == "regression":
            raise ValueError(f'Regression needs numbers, and column "{column}" holds other values.')
        return labels, Task(False, "")
    if is_temporal := numbers.dtype.is_temporal():
        seconds = numbers.cast(pl.Duration("ns")).to_numpy() / np.timedelta64(1, "s")
        numbers = pl.Series(column, seconds, nan_to_null=True)
    present = numbers.drop_nulls().to_numpy()
    chosen = Task(task == "regression", "")
    if task is None:
        chosen = infer_task(numbers.cast(pl.Float64).to_numpy(), column, features)
    if chosen.regression:
        if len(infinite := numbers.cast(pl.Float64).is_infinite().arg_true()):
            raise ValueError(
                f"{table.format_location(infinite[0], column)}: the target is infinite."
            )
        if is_temporal and not table.is_later_file:
            message = 'Column "%s" is predicted and scored in seconds: "%s" is %.12g.'
            logger.warning(message, column, labels.drop_nulls()[0], present[0])
        return numbers.cast(pl.Float64), chosen
    if is_temporal:
        return labels, chosen
    whole = numbers.cast(pl.Int64, strict=False)
    return (whole if np.array_equal(whole.drop_nulls().to_numpy(), present) else labels), chosen


def unify_classes(parts: list[pl.Series], label_case: str | None) -> list[pl.Series]:
    """Give the labels of the training file, and of any test file, one type and one spelling."""
    if len({part.dtype for part in parts}) > 1:
        parts = [part.cast(pl.String) for part in parts]
    labels = pl.concat(parts)
    if (class_count := labels.n_unique()) > MAX_CLASSES:
        raise ValueError(
            f'Column "{labels.name}" has {class_count:,} different labels, and the limit is '
            f"{MAX_CLASSES:,}. Name the right column with --target."
        )
    if labels.dtype != pl.String or label_case == "keep":
        return parts
    merges = _find_label_merges(labels, may_merge=label_case == "merge")
    return [part.replace(merges) for part in parts] if merges else parts


def match_classes(
    labels: pl.Series, classes: np.ndarray, label_case: str | None, source: str
) -> pl.Series:
    """Give a test file's labels the type and the spelling of a fitted model's `classes`."""
    known = pl.Series(labels.name, classes.tolist())
    if known.dtype == pl.String:
        labels = labels.cast(pl.String)
        if label_case == "merge":
            spellings = {normalize_category(label): label for label in known}
            unseen = labels.filter(~labels.is_in(known.implode())).unique()
            labels = labels.replace(
                {one: spellings.get(normalize_category(one), one) for one in unseen}
            )
        unify_classes([known, labels], label_case)
    elif labels.dtype == pl.String:
        by_text = {str(label).casefold(): label for label in known}
        converted = labels.str.to_lowercase().replace_strict(
            by_text, default=None, return_dtype=known.dtype
        )
        if converted.null_count():
            raise ValueError(
                f'{source} has the label "{labels.filter(converted.is_null())[0]}", and the '
                f"model's classes are {format_list(classes.tolist())}. Spell the labels alike."
            )
        labels = converted
    elif known.dtype != pl.Boolean or labels.is_in([0, 1]).all():
        labels = labels.cast(known.dtype)
    check_unseen_labels(known.cast(labels.dtype), labels, source)
    return labels


def warn_of_singleton_classes(labels: pl.Series) -> None:
    """Warn if most classes have one row: these are amounts or remarks, more likely than classes."""
    class_count = labels.n_unique()
    if class_count >= _MIN_CLASSES_TO_QUESTION and 2 * labels.is_unique().sum() > class_count:
        amounts = "If they are amounts, pass --task regression. " * labels.dtype.is_numeric()
        logger.warning(
            'Column "%s" is taken for %s classes, most with a single row. %sIf it is the wrong '
            "column, name another with --target.",
            *(labels.name, f"{class_count:,}", amounts),
        )


def check_unseen_labels(train: pl.Series, test: pl.Series, source: str) -> None:
    """Name test labels that training never showed. If that is all of them, refuse to score."""
    unseen = test.filter(~test.is_in(train.unique().implode()))
    names = format_list(unseen.unique().sort().to_list())
    if len(unseen) == len(test):
        raise ValueError(
            f"Every label in {source} is unseen in training, so no prediction could be right. It "
            f"has {names}, and the training data has "
            f"{format_list(train.unique().sort().to_list())}. "
            "Spell the labels alike in both files."
        )
    if len(unseen):
        logger.warning(
            "%s has labels unseen in training, on %s, which count as errors: %s.",
            *(source, format_count(len(unseen), "row"), names),
        )


def to_label_array(values: pl.Series) -> np.ndarray:
    """Return targets that have no missing values as a model takes them."""
    if values.dtype != pl.String:
        return values.to_numpy()
    classes = values.unique()  # converting each class once is many times faster than each row
    codes = values.cast(pl.Enum(classes)).to_physical().to_numpy()
    is_short = (classes.str.len_chars() <= MAX_FIXED_LABEL_LENGTH).all()
    return classes.to_numpy().astype(str if is_short else object)[codes]


def _parse_numbers(table: RawTable, column: str, task: str | None) -> pl.Series | None:
    try:
        values = table.parse_columns(table.infer_types([column])).to_series()
    except ValueError as error:
        if task == "classification":
            return None
        hint = "" if task else " If it is a class like the others, pass --task classification."
        raise ValueError(f"{error}{hint}") from None
    return values if values.dtype.is_numeric() or values.dtype in (pl.Duration, pl.Time) else None


def _report_unlabeled(table: RawTable, labels: pl.Series) -> None:
    if not labels.null_count():
        return
    tokens = format_values(table.frame[labels.name].filter(labels.is_null())).str.strip_chars()
    counts = dict(tokens.fill_null("").alias("token").value_counts(sort=True).iter_rows())
    summary = join_phrases(
        f'{n:,} marked "{token}"' if token else f"{n:,} empty" for token, n in counts.items()
    )
    hint = ' To keep a token as a label, pass --missing "".' if any(counts) else ""
    if labels.null_count() == len(labels):
        raise ValueError(
            f'{table.source} has no labels in column "{labels.name}" ({summary}). '
            f"Name the right column with --target.{hint}"
        )
    logger.warning(
        'Leaving out %s of %s with no label in column "%s" (%s).%s',
        *(format_count(labels.null_count(), "row"), table.source, labels.name, summary, hint),
    )


def _find_label_merges(labels: pl.Series, may_merge: bool) -> dict[str, str]:
    """Map each label that has a near-duplicate to the most common spelling."""
    spellings = defaultdict(list)
    counts = labels.rename("label").value_counts().sort("count", "label", descending=[True, False])
    for label in counts["label"]:
        spellings[normalize_category(label)].append(label)
    clashes = [group for group in spellings.values() if len(group) > 1]
    named = join_phrases(" / ".join(f'"{label}"' for label in group) for group in clashes)
    if clashes and not may_merge:
        raise ValueError(
            f'Column "{labels.name}" has labels that differ only by case, width or a final full '
            f"stop: {named}. Pass --label-case merge if they mean the same, or --label-case keep "
            "if they do not."
        )
    if clashes:
        logger.info("Merging labels that differ only in spelling into the first of: %s.", named)
    return {label: group[0] for group in clashes for label in group[1:]}
