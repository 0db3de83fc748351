"""Columns that are not ordinary features: identifiers, leaks, the time axis and subjects.

Each `find_` function takes (name, column) pairs and returns a reason by column name. Re-entered
copies of a row count once, so that a repeated line or a bootstrap sample changes no role.
"""

from typing import Any

import numpy as np

from nearkin.columns.duplicates import find_copies
from nearkin.columns.targets import NamedColumns, infer_task, split_words
from nearkin.columns.text import is_free_text

_ID_WORDS = {"id", "identifier", "uuid", "guid", "serial"}
_NUMBER_WORDS = {"number", "no", "nr", "num", "#", "row"}
_RECORD_WORDS = {
    *("ticket", "invoice", "receipt", "order", "record", "ref", "reference", "code", "barcode"),
    *("key", "case", "sample", "specimen", "accession", "seq", "sequence"),
}
_SUBJECT_WORDS = {
    *("subject", "patient", "participant", "person", "user", "customer", "client", "speaker"),
    *("student", "player", "employee", "animal", "household", "device", "session", "author"),
}
_TIMESTAMP_WORDS = {"timestamp", "stamp"}
_CLOCK_WORDS = {*_TIMESTAMP_WORDS, "ts", "date", "datetime", "epoch", "unix"}
_CALENDAR_WORDS = {"hour", "day", "week", "month", "quarter", "year"}
# Quantities that are often recorded once per step, and so look like row numbers.
_STEP_WORDS = {
    *("time", "second", "seconds", "minute", "minutes", "hour", "hours", "day", "days", "week"),
    *("weeks", "month", "months", "year", "years", "age", "dose", "rank", "depth", "temperature"),
}
_QUANTITY_WORDS = _STEP_WORDS | {
    *("wavelength", "frequency", "load", "pressure", "speed", "voltage", "distance", "angle"),
    *("concentration", "height", "length", "weight", "mass", "size", "score", "price", "income"),
}
# With fewer values, measurements too often look like identifiers or leaks by chance.
_MIN_VALUES = 20
# Measurements that should repeat this often have no repeat in about one column of 3,000.
_MIN_EXPECTED_REPEATS = 8
_SCREENING_ROWS = 400
# Largest `_measure_impurity` of a leak. For classes it allows about 1% of wrong labels.
_MAX_LEAK_IMPURITY = {"classification": 0.05, "regression": 0.01}
_MAX_SUBJECT_IMPURITY = 0.25
_MAX_INDICATOR_CLASSES = 10

LEAK_NOTICE = (
    'Column "%s" may be a leak: %s. Leave it out unless it will be known when you predict.'
)
TIME_NOTICE = (
    'Validating later rows from earlier ones, by column "%s": %s. If new rows will not be later '
    "ones, pass %s."
)


def infer_roles(columns: NamedColumns, y: Any, regression: bool) -> dict[str, tuple[str, str]]:
    """Return (role, reason) by name for each column that is not an ordinary feature.

    The role is "identifier", "time", "subject" or "leak": the first of these that applies.
    """
    columns = list(columns)
    roles = {name: ("identifier", reason) for name, reason in find_identifiers(columns, y).items()}
    finders = {"time": find_time_column, "subject": find_subject_column, "leak": find_leaks}
    for role, find_columns in finders.items():
        remaining = [(name, column) for name, column in columns if name not in roles]
        roles |= {
            name: (role, reason) for name, reason in find_columns(remaining, y, regression).items()
        }
    return roles


def find_identifiers(
    columns: NamedColumns, y: Any = None, labelled: Any = slice(None)
) -> dict[str, str]:
    """Find row numbers, names and other columns that identify a row instead of describing it.

    With the targets `y` of the `labelled` rows, also find timestamps and serial numbers that
    follow the order of rows sorted by label.
    """
    columns = list(columns)
    class_ids = None if y is None else _encode_sorted_classes(np.asarray(y))
    reasons, candidates = {}, []
    for name, column in columns:
        words = split_words(name)
        if _could_identify(column) and not is_free_text(column):
            if reason := _explain_identifier(column.type.name, column.values, words):
                reasons[name] = reason
                continue
            candidates.append((name, column, words))
        if class_ids is not None and _is_order_column(
            column.type.name, column.values[labelled], words, class_ids
        ):
            reasons[name] = "it only tells the order of the rows, which are sorted by label"
    if candidates:
        originals = _select_originals(columns, None)
        # With more copies than this, a name is a category whose other columns are its attributes.
        if len(originals) / 4 <= originals.sum() < len(originals):
            for name, column, words in candidates:
                if reason := _explain_identifier(column.type.name, column.values[originals], words):
                    reasons[name] = reason
    return reasons


def find_leaks(columns: NamedColumns, y: Any, regression: bool) -> dict[str, str]:
    """Find the columns from which alone the target can be read almost without error."""
    columns, targets = list(columns), _encode_targets(y, regression)
    max_impurity = _MAX_LEAK_IMPURITY["regression" if regression else "classification"]
    # A small sample, with equally many rows of each class, rules out nearly every column.
    sample = np.random.default_rng(0).permutation(len(targets))
    if not regression:
        sample = sample[np.argsort(targets[sample], kind="stable")]
        ranks = np.arange(len(sample)) - np.searchsorted(targets[sample], targets[sample])
        sample = sample[ranks < max(_SCREENING_ROWS // (targets.max() + 1), 4)]
        sample = np.random.default_rng(0).permutation(sample)
    else:
        sample = sample[:_SCREENING_ROWS]
    candidates = [
        (name, column)
        for name, column in columns
        if _measure_impurity(column.type.name, column.values[sample], targets[sample]) < 0.25
    ]
    if not candidates:
        return {}
    rows = np.random.default_rng(0).permutation(np.flatnonzero(_select_originals(columns, targets)))
    return {
        name: "it alone gives the target away"
        for name, column in candidates
        if _measure_impurity(column.type.name, column.values[rows], targets[rows]) < max_impurity
    }


def find_time_column(columns: NamedColumns, y: Any, regression: bool) -> dict[str, str]:
    """Find at most one date column along which the targets are serially correlated.

    A smooth trend alone may be the effect of an attribute, such as a date of birth. It counts only
    if the rows are sorted by the column, or if its name is just "date", "time" or the like.
    """
    columns = list(columns)
    best_name, best_correlation = None, 0.0
    for name, column in columns:
        words, values = split_words(name), column.values
        is_clock = column.type.name == "numeric" and (
            not _CLOCK_WORDS.isdisjoint(words[-1:])
            or (len(columns) > 1 and _is_period_number(values, words))
        )
        if not (column.type.name == "date" or is_clock) or np.isnan(values).mean() > 0.1:
            continue
        is_known, targets = ~np.isnan(values), _encode_targets(y, regression)
        steps = np.unique(values[is_known], return_inverse=True)[1]
        step_count = int(steps.max()) + 1
        if step_count < _MIN_VALUES or _separates_classes(steps, targets[is_known]):
            continue
        correlations = compute_autocorrelation(steps, targets[is_known])
        threshold = max(0.1, 3 / np.sqrt(step_count))
        distant = correlations[max(3, step_count // 50)]
        is_local = correlations[1] - distant > max(threshold, 0.3) * (1 - distant)
        is_axis = _is_monotonic(values[is_known]) or {*words} <= {*_CLOCK_WORDS, "time", "day"}
        if correlations[1] > max(threshold, best_correlation) and (is_local or is_axis):
            best_name, best_correlation = name, correlations[1]
    return {} if best_name is None else {best_name: "rows close in time have similar targets"}


def find_subject_column(columns: NamedColumns, y: Any, regression: bool) -> dict[str, str]:
    """Find at most one column that marks repeated subjects, such as patients with several visits.

    Most rows must share their value with another row. The column must be named like an identifier
    or a person, or else have ten or more labels that each nearly fix the target.
    """
    columns, targets = list(columns), _encode_targets(y, regression)
    if len(targets) < 2:
        return {}
    originals = None
    for name, column in columns:
        words, values = split_words(name), column.values
        nouns = [word for word in words if word not in (*_NUMBER_WORDS, "name", "code")]
        is_named = not (_ID_WORDS | _SUBJECT_WORDS).isdisjoint(nouns[-1:])
        if column.type.name != "categorical":
            head = values[:_SCREENING_ROWS]
            # Unless the name indicates a subject, each number must occupy consecutive rows.
            has_runs = np.mean(head[1:] == head[:-1]) >= 0.5 and _QUANTITY_WORDS.isdisjoint(words)
            if column.type.name != "numeric" or not (is_named or has_runs) or not _is_whole(values):
                continue
        if np.isnan(values).any() or len(np.unique(values)) < (5 if is_named else 10):
            continue
        if originals is None:
            originals = np.flatnonzero(_select_originals(columns, targets))
            originals = np.random.default_rng(0).permutation(originals)
        counts = np.unique(values[originals], return_counts=True)[1]
        if counts[counts > 1].sum() < len(originals) / 2:
            continue
        impurity = _measure_impurity("categorical", values[originals], targets[originals])
        if is_named or impurity < _MAX_SUBJECT_IMPURITY:
            return {name: f"it marks {len(counts):,} subjects with repeated rows"}
    return {}


def fill_missing_times(values: np.ndarray) -> np.ndarray:
    """Give each row that has no time the time of the row above it, or else the first time."""
    is_known = ~np.isnan(values)
    return values[is_known][np.maximum(is_known.cumsum() - 1, 0)]


def compute_autocorrelation(steps: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the autocorrelation, by lag, of the mean target at each time step.

    `steps` numbers the distinct times from 0. Integer `targets` are classes, of which the most
    frequent are pooled as indicators.
    """
    if targets.dtype.kind == "f":
        series = [targets / (np.abs(targets).max() or 1)]
    else:
        frequent = np.argsort(-np.bincount(targets), kind="stable")[:_MAX_INDICATOR_CLASSES]
        series = [targets == class_id for class_id in frequent]
    counts = np.bincount(steps)
    size = 1 << (2 * len(counts)).bit_length()
    power = np.zeros(size // 2 + 1)
    for values in series:
        sums = np.bincount(steps, values - values.mean()) / np.sqrt(np.maximum(counts, 1))
        power += np.abs(np.fft.rfft(sums, size)) ** 2
    covariances = np.fft.irfft(power)[: len(counts)]
    return covariances / (covariances[0] or 1)


def _encode_targets(y: Any, regression: bool) -> np.ndarray:
    """Return class indices, or float targets scaled so that their squares cannot overflow."""
    y = np.asarray(y)
    if regression:
        return y / (np.abs(y.astype(np.float64)).max() or 1.0)
    if y.dtype != object:
        return np.unique(y, return_inverse=True)[1]
    # By their text, since pandas' NA cannot be compared. A string array would pad every label.
    texts = list(map(str, y.tolist()))
    codes = {text: code for code, text in enumerate(sorted(set(texts)))}
    return np.fromiter(map(codes.__getitem__, texts), np.intp, len(texts))


def _select_originals(columns: list[tuple[str, Any]], targets: np.ndarray | None) -> np.ndarray:
    """Return a mask of the rows that are not re-entered copies of an earlier row."""
    rows = np.column_stack([column.values for _, column in columns])
    originals = find_copies(rows, targets)
    return np.ones(len(rows), bool) if originals is None else originals == np.arange(len(rows))


def _measure_impurity(type_name: str, values: np.ndarray, targets: np.ndarray) -> float:
    """Return how much the target differs between rows adjacent in `values`, relative to chance.

    0 means that `values` determine the target, and 1 that they say nothing or the rows are too
    few to tell. The rows must be in random order, which breaks the ties.
    """
    order = np.argsort(values, kind="stable")
    values, targets = values[order], targets[order]
    if targets.dtype.kind == "f":
        differences, by_chance, unavoidable = np.diff(targets) ** 2, 2 * targets.var(), 0
    else:
        differences, counts = targets[1:] != targets[:-1], np.bincount(targets)
        by_chance = 1 - counts @ counts / len(targets) ** 2
        unavoidable = int(np.count_nonzero(counts)) - 1
        if by_chance * len(targets) < _MIN_VALUES / 2 + 2 * unavoidable:
            return 1.0
    if type_name == "categorical":  # categories have no order, so only equal values are adjacent
        differences, unavoidable = differences[~(np.diff(values) > 0)], 0
    if len(differences) < max(_MIN_VALUES - 1, len(targets) / 4) or not by_chance:
        return 1.0
    return float((differences.sum() - unavoidable) / (len(differences) * by_chance))


def _separates_classes(values: np.ndarray, targets: np.ndarray) -> bool:
    """Tell if each class occupies one range of `values`, so cleanly that they are a leak."""
    if targets.dtype.kind == "f":
        return False
    shuffled = np.random.default_rng(0).permutation(len(values))
    values, targets = values[shuffled], targets[shuffled]
    if _measure_impurity("numeric", values, targets) >= _MAX_LEAK_IMPURITY["classification"]:
        return False
    ordered = targets[np.argsort(values, kind="stable")]
    counts = np.bincount(ordered)
    mean_positions = np.bincount(ordered, np.arange(len(ordered))) / np.maximum(counts, 1)
    in_blocks = ordered[np.argsort(mean_positions[ordered], kind="stable")]
    return bool((ordered != in_blocks).sum() <= 0.1 * (len(ordered) - counts.max()))


def _is_whole(values: np.ndarray) -> bool:
    return not np.isinf(values).any() and not (np.abs(values - np.rint(values)) > 0).any()


def _is_monotonic(values: np.ndarray) -> bool:
    """Tell if at least 90% of the steps go one way, which allows for concatenated files."""
    steps = np.diff(values)
    return bool(min(np.mean(steps < 0), np.mean(steps > 0)) <= 0.1)


def _is_period_number(values: np.ndarray, words: list[str]) -> bool:
    """Tell if sorted integers are named like "day" or "Week No", and so stand for dates."""
    nouns = [word for word in words if word not in _NUMBER_WORDS]
    if len(nouns) != 1 or nouns[0] not in _CALENDAR_WORDS or not _is_whole(values):
        return False
    steps = np.diff(values[~np.isnan(values)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_number_name(words: list[str]) -> bool:
    """Tell if a name is like "customer_id" or "Sample Number", but not "number of staff"."""
    return bool(words) and (words[-1] in _ID_WORDS | _NUMBER_WORDS or words[0] in _ID_WORDS)


def _could_identify(column: Any) -> bool:
    """Rule out, from a sample, the columns that have fractions or too few distinct values."""
    if column.type.name not in ("numeric", "categorical"):
        return False
    sample = column.values[:: 1 + len(column.values) // _SCREENING_ROWS]
    sample = sample[~np.isnan(sample)]
    min_fraction = 0.7 if len(column.values) > 20 * _SCREENING_ROWS else 0.2
    return _is_whole(sample) and len(np.unique(sample)) >= min_fraction * len(sample)


def _explain_identifier(type_name: str, values: np.ndarray, words: list[str]) -> str | None:
    values = values[~np.isnan(values)]
    levels = np.unique(values)
    if len(levels) < _MIN_VALUES // 2 or not _is_whole(levels):
        return None
    repeat_count, has_id_word = len(values) - len(levels), not _ID_WORDS.isdisjoint(words)
    min_fraction = 0.5 if type_name == "categorical" and not has_id_word else 0.3
    is_nearly_unique = repeat_count == 0 or (
        len(levels) >= _MIN_VALUES and len(levels) > min_fraction * len(values)
    )
    if type_name == "categorical":
        return "its values hardly repeat" if is_nearly_unique else None
    is_named = _is_number_name(words)
    # "Week No" is a quantity, and "Load No" is not.
    if not has_id_word and (_STEP_WORDS if is_named else _QUANTITY_WORDS).intersection(words):
        return None
    steps = np.diff(levels)
    # A few long jumps, as between two batches of tickets, say nothing about the other steps.
    mean_step = np.minimum(steps, np.quantile(steps, 0.9)).mean()
    if is_named and is_nearly_unique and (has_id_word or mean_step < 2.5):
        return "it is an identifier"
    # Equal steps above 1, or multiples of one step, may be the settings of an experiment.
    if steps.min() > 1 and (np.ptp(steps) <= 1 or not (steps % steps.min()).any()):
        return None
    # Measurements that are this closely spaced would repeat about this often.
    expected_repeats = len(levels) / (2 * mean_step)
    counts_from_one = levels[0] in (0, 1) and steps.max() == 1 and repeat_count == 0
    if counts_from_one or expected_repeats >= _MIN_EXPECTED_REPEATS + 5 * repeat_count:
        return "it numbers the rows"
    return None


def _encode_sorted_classes(y: np.ndarray) -> np.ndarray | None:
    """Number the classes, or the halves of an amount, if the rows are sorted by `y`."""
    if y.dtype.kind in "fiu" and infer_task(y).regression:
        is_sorted = (y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all()
        return np.arange(len(y)) * 2 // len(y) if is_sorted else None
    y = _encode_targets(y, False) if y.dtype == object else y
    starts = np.flatnonzero(np.append(True, y[1:] != y[:-1]))
    if len(starts) > len(y) / 3:
        return None
    run_ids = np.unique(y[starts], return_inverse=True)[1]
    class_ids = np.repeat(run_ids, np.diff(starts, append=len(y)))
    # A few more runs than classes allow for mislabelled rows, and for concatenated sorted files.
    extra_runs = len(starts) - (run_ids.max() + 1)
    return class_ids if extra_runs <= max(2 * int(run_ids.max()) + 2, len(y) / 500) else None


def _is_order_column(
    type_name: str, values: np.ndarray, words: list[str], class_ids: np.ndarray
) -> bool:
    """Tell if a column only records the order of rows that are sorted by `class_ids`.

    A measurement that the file was sorted by also follows that order, so a further sign is needed.
    """
    is_known = np.isfinite(values)
    values = values[is_known]
    if type_name not in ("numeric", "date") or len(values) < _MIN_VALUES:
        return False
    # An unstable sort by label shuffles each class, and then only the name can tell.
    if not _is_monotonic(values) and _TIMESTAMP_WORDS.isdisjoint(words):
        return False
    shuffled = np.random.default_rng(0).permutation(len(values))
    if _measure_impurity("numeric", values[shuffled], class_ids[is_known][shuffled]) >= 0.5:
        return False
    values = np.sort(values)
    # Seconds since 1970, 20240131 and long serials are large and differ only in the last digits.
    is_large = values[0] >= 1e7 and values[-1] < 1.05 * values[0]
    if type_name == "date" or is_large or _CLOCK_WORDS.intersection(words):
        return True
    steps = np.diff(values)
    if words not in (["time"], ["t"]):
        if not _is_whole(values) or _QUANTITY_WORDS.intersection(words):
            return False
        is_named = _is_number_name(words) or not _RECORD_WORDS.isdisjoint(words[-1:])
        if is_named and np.count_nonzero(steps) >= _MIN_VALUES:
            return True
    if not steps.all():
        return False
    # Sorted measurements have nearly exponential steps a, b, ..., so |a - b| / (a + b) is uniform
    # on (0, 1), and its mean over n pairs has a deviation of 1 / 3√n. A counter is steadier.
    contrasts = np.abs(np.diff(steps)) / (steps[1:] + steps[:-1])
    return bool(contrasts.mean() < min(0.45, 0.5 - 2.5 / (3 * np.sqrt(len(contrasts)))))
