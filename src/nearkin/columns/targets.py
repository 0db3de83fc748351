"""Which column is the target, and whether it holds amounts (regression) or classes."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#")
_CODE_WORDS = {
    *("class", "label", "category", "type", "kind", "code", "id", "cluster", "group", "digit"),
    *("region", "zone", "district", "state", "zip", "postcode", "species", "topic"),
}
_AMOUNT_WORDS = {
    *("age", "count", "grade", "score", "amount", "total", "quantity", "qty", "price", "cost"),
    *("sales", "years", "months", "days", "hours", "minutes"),
}
_MIN_AMOUNT_LEVELS = 5
# A few classes are often numbered in a meaningful order. With up to this many values, an amount
# must have a single-peaked histogram, and with up to twice as many, unequal counts.
_MAX_ORDERED_CLASSES = 10
_HISTOGRAM_BIN_COUNT = 20
_MAX_RARE_CLASSES = 100
_RARE_ROW_COUNT = 5
# Roughness is 0.25 for five values on a line, less for more, and about 1 for arbitrary codes.
_MAX_AMOUNT_ROUGHNESS = 0.4
_MIN_CODE_ROUGHNESS = 0.6
_MAX_SAMPLE_ROWS = 10_000
_MAX_SAMPLE_COLUMNS = 200
_MAX_INDICATORS = 20

# (name, column) pairs. A column has a `type` and float `values`, with NaN for a missing value.
NamedColumns = Iterable[tuple[str, Any]]


class Task(NamedTuple):
    """Whether a target calls for regression, and the reason as a clause for a notice."""

    regression: bool
    reason: str


def split_words(name: str) -> list[str]:
    """Split a column name such as "PassengerId" or "sample_no" into lower-case words."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def choose_default_target(
    names: Sequence[str], label_column: str | None = None, reserved: Collection[str | None] = ()
) -> str | None:
    """Return the format's `label_column`, or else the last name that is not `reserved`."""
    candidates = [name for name in names if name not in reserved]
    if label_column in candidates:
        return label_column
    return candidates[-1] if candidates else None


def infer_task(y: Any, name: str = "", columns: NamedColumns = ()) -> Task:
    """Decide between regression and classification for the target `y`, called `name`.

    `columns` are the features of the same rows. They are read only if `y` alone does not decide.
    """
    y = np.asarray(y)
    if y.dtype.kind not in "fiu":
        return Task(False, "its values are not numbers")
    labelled = np.flatnonzero(np.isfinite(y))
    levels, level_ids, counts = np.unique(y[labelled], return_inverse=True, return_counts=True)
    if (levels != np.rint(levels)).any():
        return Task(True, "it has fractions")
    if len(levels) < _MIN_AMOUNT_LEVELS:
        return Task(False, f"it has fewer than {_MIN_AMOUNT_LEVELS} values")
    is_balanced = np.ptp(counts) <= 1  # as the classes of a designed data set are
    is_sparse = len(levels) > _MAX_RARE_CLASSES and np.median(counts) < _RARE_ROW_COUNT
    if len(levels) > len(labelled) / 2:
        return Task(True, "its values seldom repeat")
    words = split_words(name)
    if _CODE_WORDS.intersection(words[-1:]):
        return Task(False, "it is named like a code")
    if _AMOUNT_WORDS.intersection(words[-1:]) or words[:1] in (["n"], ["num"], ["number"]):
        return Task(True, "it is named like an amount")
    if is_sparse and not is_balanced:
        return Task(True, "its values seldom repeat")
    is_unimodal, is_peaked = _describe_histogram(levels.astype(np.float64), counts)
    max_classes = (
        2 * _MAX_ORDERED_CLASSES if is_balanced else _MAX_ORDERED_CLASSES * (not is_unimodal)
    )
    if len(levels) <= max_classes and np.diff(levels).min() == 1:
        return Task(False, "its few values are not distributed like an amount")
    roughness = _measure_roughness(columns, labelled, level_ids)
    if roughness < _MAX_AMOUNT_ROUGHNESS:
        return Task(True, "similar rows have close values")
    if roughness > _MIN_CODE_ROUGHNESS:
        return Task(False, "rows with close values are no more alike than others")
    if is_unimodal and is_peaked:
        return Task(True, "its values are distributed like an amount")
    return Task(False, "its values show no order")


def _describe_histogram(levels: np.ndarray, counts: np.ndarray) -> tuple[bool, bool]:
    """Return whether the histogram has one mode, and whether it is far from flat."""
    steps = np.rint((levels - levels[0]) / np.diff(levels).min())
    bin_width = steps[-1] // _HISTOGRAM_BIN_COUNT + 1
    bins = (steps // bin_width).astype(np.intp)
    # The root of a Poisson count has a standard deviation of 0.5. A partial last bin is dropped.
    roots = np.sqrt(np.bincount(bins, counts))[: int((steps[-1] + 1) // bin_width)]
    envelope = np.minimum(np.maximum.accumulate(roots), np.maximum.accumulate(roots[::-1])[::-1])
    return bool((envelope - roots).max() < 2.5), bool(np.ptp(roots) > 3)


def _measure_roughness(columns: NamedColumns, rows: np.ndarray, level_ids: np.ndarray) -> float:
    """Compare the mean features of adjacent target values with those of distant ones.

    Returns the ratio of their squared differences, net of sampling noise, or NaN if the features
    do not depend on the target.
    """
    sample = np.random.default_rng(0).permutation(len(rows))[:_MAX_SAMPLE_ROWS]
    features = _standardize_features(columns, rows[sample])
    _, level_ids, counts = np.unique(level_ids[sample], return_inverse=True, return_counts=True)
    row_count, level_count = len(sample), len(counts)
    if not features.shape[1] or not 3 < level_count < row_count:
        return np.nan
    members = sp.csr_array((1 / counts[level_ids], (level_ids, np.arange(row_count))))
    means = members @ features
    between = counts @ means**2
    noise = np.maximum(row_count - between, 1e-9) / (row_count - level_count)
    z_scores = (between / noise - (level_count - 1)) / np.sqrt(2 * (level_count - 1))
    informative = z_scores > 6
    if not informative.any():
        return np.nan
    means, noise = means[:, informative], noise[informative].sum()

    def sum_differences(lag: int) -> np.ndarray:
        variances = 1 / counts[lag:] + 1 / counts[:-lag]
        squares = ((means[lag:] - means[:-lag]) ** 2).sum(axis=1)
        return np.array([(squares / variances - noise).sum(), (1 / variances).sum()])

    lags = np.unique(np.linspace(2, level_count - 1, 20).astype(int))
    adjacent, distant = sum_differences(1), np.sum([sum_differences(lag) for lag in lags], axis=0)
    return float(adjacent[0] / adjacent[1] / max(distant[0] / distant[1], 1e-12))


def _standardize_features(columns: NamedColumns, rows: np.ndarray) -> np.ndarray:
    """Return `rows` with zero mean and unit variance. Categories become indicator columns."""
    blocks = [np.empty((len(rows), 0))]
    for _, column in islice(columns, _MAX_SAMPLE_COLUMNS):
        values = column.values[rows].astype(np.float64)
        is_known = np.isfinite(values)
        if column.type.name == "categorical":
            codes, counts = np.unique(values[is_known], return_counts=True)
            blocks.append(values[:, None] == codes[np.argsort(-counts)[:_MAX_INDICATORS]])
        elif is_known.any():
            # Ranks keep a heavy tail from deciding the means.
            known = np.sort(values[is_known])
            ranks = np.searchsorted(known, values) + np.searchsorted(known, values, "right")
            blocks.append(np.where(is_known, ranks, len(known))[:, None])
    features = np.hstack(blocks)
    deviations = features.std(axis=0)
    return (features - features.mean(axis=0))[:, deviations > 0] / deviations[deviations > 0]
