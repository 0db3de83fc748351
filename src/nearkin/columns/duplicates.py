"""Equal rows, and whether they are re-entered copies or independent rows that match by chance.

Rows that match by chance come with near misses: rows that differ from them in one column only.
Re-entered copies do not. The near misses of each distinct row therefore predict how many rows
should repeat, whatever the correlation between the columns.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.search.duplicates import find_distinct_rows

# Ratio of observed to expected repeated rows above which the repeats are copies. Measured: below
# 3.2 for skin, Titanic and letter; above 5 for the same tables entered twice or bootstrapped.
_MAX_CHANCE_RATIO = 5.0
# Near misses are most frequent in the columns with the most values, so these suffice.
_TESTED_COLUMN_COUNT = 8
_CARDINALITY_SAMPLE_SIZE = 1000
# Wider tables are not searched for one-hot blocks, and wider sparse rows never match by chance.
_MAX_ONE_HOT_FEATURES = 256
_MAX_FREQUENCY_COLUMNS = 32
_MIN_COMPARED_ROWS = 30


def find_first_duplicates(rows: Any, targets: np.ndarray | None = None) -> np.ndarray:
    """Return, for each dense or CSR row, the index of the first row with equal values and target.

    `targets` holds class indices or numbers.
    """
    row_ids = _assign_distinct_row_ids(rows)
    if row_ids[-1] == len(row_ids) - 1:  # ids follow first appearance, so all rows differ
        return row_ids
    if targets is not None:
        row_ids = _assign_distinct_row_ids(np.column_stack([row_ids, targets]).astype(np.float64))
    return np.unique(row_ids, return_index=True)[1][row_ids]


def find_copies(rows: Any, targets: np.ndarray | None = None) -> np.ndarray | None:
    """Return `find_first_duplicates` if the repeats are re-entered copies, and otherwise None."""
    originals = find_first_duplicates(rows, targets)
    first_indices = np.flatnonzero(originals == np.arange(len(originals)))
    # A few distinct rows that each occur more often than there are rows are categories.
    if len(first_indices) == len(originals) or len(first_indices) ** 2 <= len(originals):
        return None
    if sp.issparse(rows) and rows.shape[1] > _MAX_ONE_HOT_FEATURES:
        return originals
    distinct_rows = rows[first_indices].toarray() if sp.issparse(rows) else rows[first_indices]
    targets = None if targets is None else targets[first_indices]
    repeat_probabilities = _estimate_repeat_probabilities(distinct_rows, targets)
    is_repeated = np.bincount(originals)[first_indices] > 1
    if targets is not None and targets.dtype.kind != "f":
        # Oversampling repeats most of one class. The margin keeps a small class from passing.
        observed = np.bincount(targets, is_repeated)
        expected = np.bincount(targets, repeat_probabilities)
        limits = np.maximum(_MAX_CHANCE_RATIO * expected + 10, np.bincount(targets) / 3)
        if (observed > limits).any():
            return originals
    if is_repeated.sum() <= _MAX_CHANCE_RATIO * repeat_probabilities.sum():
        return None
    return None if _have_common_values(distinct_rows, is_repeated) else originals


def _have_common_values(rows: np.ndarray, is_repeated: np.ndarray) -> bool:
    """Tell if the repeated rows consist of clearly more frequent values than the other rows.

    Columns that are derived from each other leave no near misses. Chance still repeats the rows
    with the most frequent values, whereas copies are made of any row.
    """
    if min(is_repeated.sum(), (~is_repeated).sum()) < _MIN_COMPARED_ROWS:
        return False
    log_frequencies = np.zeros(len(rows))
    for values in rows[:, :: 1 + rows.shape[1] // _MAX_FREQUENCY_COLUMNS].T:
        _, level_ids, counts = np.unique(values, return_inverse=True, return_counts=True)
        log_frequencies += np.log(counts)[level_ids]
    others = np.sort(log_frequencies[~is_repeated])
    return bool(np.searchsorted(others, log_frequencies[is_repeated]).mean() > 0.75 * len(others))


def _assign_distinct_row_ids(rows: Any) -> np.ndarray:
    """Return an id per row. Equal rows share one, and ids rise in order of first appearance."""
    if not sp.issparse(rows):
        return find_distinct_rows(np.ascontiguousarray(rows)).inverse.astype(np.intp)
    ids: dict[bytes, int] = {}
    spans = map(slice, rows.indptr[:-1], rows.indptr[1:])
    keys = (rows.indices[span].tobytes() + rows.data[span].tobytes() for span in spans)
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.intp)


def _estimate_repeat_probabilities(rows: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """Return the probability that each of the distinct `rows` occurs more than once by chance."""
    # A near miss equals its row in one half of the columns, so measurements usually have none.
    halves = np.array_split(rows, 2, axis=1) if rows.shape[1] > 1 else []
    if halves and all(_assign_distinct_row_ids(half)[-1] == len(rows) - 1 for half in halves):
        return np.zeros(len(rows))
    rows = _merge_one_hot_blocks(rows)
    sample = np.sort(np.nan_to_num(rows[:: 1 + len(rows) // _CARDINALITY_SAMPLE_SIZE]), axis=0)
    by_cardinality = np.argsort(-(sample[1:] != sample[:-1]).sum(axis=0), kind="stable")
    tested, untested = np.split(by_cardinality, [_TESTED_COLUMN_COUNT])
    columns = [*rows[:, tested].T, *([] if targets is None else [targets])]
    other_ids = (
        _assign_distinct_row_ids(rows[:, untested]) if len(untested) else np.zeros(len(rows))
    )
    keys = np.column_stack([*columns, other_ids]).astype(np.float64)
    rates = np.full(len(rows), 1e-9)
    for index in range(len(columns)):
        contexts = _assign_distinct_row_ids(np.delete(keys, index, axis=1))
        if contexts[-1] < len(contexts) - 1:
            rates = np.maximum(rates, _estimate_occurrence_rates(keys[:, index], contexts))
    # P(count > 1 | count > 0) for a Poisson count.
    return 1 - rates * np.exp(-rates) / -np.expm1(-rates)


def _estimate_occurrence_rates(values: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Return each row's expected count, given the rows of its context, which differ in `values`.

    A near miss would have matched with the odds of the row's value in the whole column, or with
    one in the number of representable values that the context spans, whichever is larger.
    """
    levels, level_ids, level_counts = np.unique(values, return_inverse=True, return_counts=True)
    other_counts = level_counts[level_ids] - 1
    odds = other_counts / np.maximum(len(values) - 1 - other_counts, 1)
    levels = levels[np.isfinite(levels)]
    if len(levels) > 1:
        low, high = np.full(contexts.max() + 1, np.nan), np.full(contexts.max() + 1, np.nan)
        np.fmin.at(low, contexts, values)
        np.fmax.at(high, contexts, values)
        step = np.diff(levels).min()
        odds = np.fmax(odds, step / np.maximum(high - low, step)[contexts])
    return (np.bincount(contexts)[contexts] - 1) * odds


def _merge_one_hot_blocks(rows: np.ndarray) -> np.ndarray:
    """Replace each run of mutually exclusive two-valued columns by one column of codes."""
    if rows.shape[1] > _MAX_ONE_HOT_FEATURES:
        return rows
    is_set = rows == rows.max(axis=0)
    is_binary = (is_set | (rows == rows.min(axis=0))).all(axis=0)
    columns: list[np.ndarray] = []
    for index in range(rows.shape[1]):
        if not is_binary[index]:
            columns.append(rows[:, index])
        elif index and is_binary[index - 1] and not columns[-1][is_set[:, index]].any():
            columns[-1][is_set[:, index]] = columns[-1].max() + 1
        else:
            columns.append(is_set[:, index].astype(rows.dtype))
    return np.column_stack(columns)
