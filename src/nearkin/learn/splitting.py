"""The validation splitter: which rows may be used to predict which others.

No row is predicted from its own re-entered copy, its own group or its own future. Tuning, feature
weights, text, prototypes and `evaluate` all divide their rows here.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nearkin.columns import as_table
from nearkin.columns.duplicates import find_copies
from nearkin.columns.roles import compute_autocorrelation
from nearkin.estimators.leave_one_out import encode_groups, join_groups
from nearkin.search import RowFilter, allow_rows, exclude_own_group, exclude_own_rows

# Tuning validates this many consecutive periods.
TUNING_PERIOD_COUNT = 3
# The earlier half of the rows is only trained on: a shorter history would understate the model.
_VALIDATED_FRACTION = 0.5
_MAX_GAP_FRACTION = 0.1
# While weights are learned, rows closer in time than this fraction of all rows are not compared.
_PAIR_WINDOW_FRACTION = 0.05
_WEAK_CORRELATION = 0.2
_MIN_TIME_STEPS = 5  # fewer give no usable estimate of the variance between times
# So few copies cannot unbalance folds or samples, which are then drawn as for independent rows.
_NEGLIGIBLE_FRACTION = 0.03


class Split(NamedTuple):
    """Ascending indices of the `test` rows, among `row_count`, and of the rows to train on."""

    row_count: int
    test: np.ndarray
    train_subset: np.ndarray | None = None  # None is every row outside `test`

    @property
    def train(self) -> np.ndarray:
        """Computed on demand, since leave-one-out would otherwise hold row_count² indices."""
        if self.train_subset is not None:
            return self.train_subset
        return np.delete(np.arange(self.row_count), self.test)


class Splitter(NamedTuple):
    """How `row_count` rows depend on each other. With the defaults they are independent.

    Rows with the same id in `groups` stay on one side of every split; copies share an id.
    `copy_counts` is the number of equal rows at a row's first occurrence, and 0 at its copies.
    `times` counts the rows that are strictly earlier, up to `last_time`. A training row is more
    than `gap` of those units before the rows that it predicts. `take` keeps the units.
    """

    row_count: int
    groups: np.ndarray | None = None
    copy_counts: np.ndarray | None = None
    times: np.ndarray | None = None
    last_time: int = 0
    gap: int = 0

    @property
    def copy_count(self) -> int:
        """The number of rows that repeat an earlier row."""
        return 0 if self.copy_counts is None else int((self.copy_counts == 0).sum())

    @property
    def is_nearly_independent(self) -> bool:
        """Whether at most a negligible fraction of the rows share a group with an earlier row."""
        if self.groups is None:
            return True
        return len(np.unique(self.groups)) > (1 - _NEGLIGIBLE_FRACTION) * self.row_count

    def unite_groups(self, folds: np.ndarray) -> np.ndarray:
        """Move every row to the fold of the first row in its group."""
        if self.groups is None or not np.ptp(self.groups):
            return folds
        _, first_rows, group_ids = np.unique(self.groups, True, True)
        return folds[first_rows[group_ids]]

    def take(self, rows: np.ndarray) -> "Splitter":
        return self._replace(
            row_count=len(rows),
            groups=None if self.groups is None else self.groups[rows],
            copy_counts=None,
            times=None if self.times is None else self.times[rows],
        )

    def assign_folds(
        self, targets: np.ndarray, fold_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return each row's fold: consecutive periods, or whole groups stratified by target."""
        if self.times is not None:
            return self.times * fold_count // (self.last_time + 1)
        groups = self.groups
        if groups is None or self.is_nearly_independent or not np.ptp(groups):
            groups = np.arange(self.row_count)
        _, first_rows, group_ids, sizes = np.unique(groups, True, True, True)
        shuffled = rng.permutation(len(sizes))
        order = shuffled[np.lexsort((sizes[shuffled], targets[first_rows[shuffled]]))]
        folds = np.empty_like(order)
        folds[order] = np.arange(len(order)) % fold_count
        return self.unite_groups(folds[group_ids])

    def split(self, targets: np.ndarray, fold_count: int, rng: np.random.Generator) -> list[Split]:
        """Return up to `fold_count` splits with disjoint, non-empty test sets."""
        if self.times is not None:
            return self.split_by_time(fold_count)
        folds = self.assign_folds(targets, fold_count, rng)
        return [Split(self.row_count, np.flatnonzero(folds == fold)) for fold in np.unique(folds)]

    def split_by_time(
        self, period_count: int = TUNING_PERIOD_COUNT, fraction: float = _VALIDATED_FRACTION
    ) -> list[Split]:
        """Cut the latest `fraction` of the rows into periods. Each is predicted from its past."""
        assert self.times is not None
        starts = self.last_time * (1 - fraction + fraction * np.arange(period_count) / period_count)
        periods = np.searchsorted(starts, self.times, "right") - 1
        splits = []
        for period in np.unique(periods[periods >= 0]):
            is_test, is_train = periods == period, self.times < starts[period] - self.gap
            if self.groups is not None:
                is_shared = np.isin(self.groups, self.groups[is_test])
                if (is_train & is_shared).sum() > is_train.sum() / 2:
                    # The groups last across periods, so only some of them can be tested in each.
                    tested = np.unique(self.groups[is_test])
                    stride = min(max(period_count, 2), len(tested))
                    is_shared = np.isin(self.groups, tested[period % stride :: stride])
                is_test, is_train = is_test & is_shared, is_train & ~is_shared
            if is_train.any():
                splits.append(Split(self.row_count, *map(np.flatnonzero, (is_test, is_train))))
        if not splits:
            raise ValueError(
                "No row has an earlier row outside its own group, so none can be validated. "
                "Give groups or timestamps, but not both."
            )
        return splits

    def get_sampling_weights(self, for_scoring: bool) -> np.ndarray:
        """Return how many rows each row stands for: 0 for a copy, or a row that is never tested."""
        weights = np.ones(self.row_count)
        if self.copy_counts is not None and not self.is_nearly_independent:
            weights *= self.copy_counts
        if self.times is None or not for_scoring:
            return weights
        tested = np.concatenate([split.test for split in self.split_by_time()])
        return np.bincount(tested, minlength=self.row_count) * np.maximum(weights, 1)

    def generate_filters(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, RowFilter]]:
        """Yield positions in `rows`, each with the search filter under which they are held out."""
        if self.times is not None:
            for split in self.split_by_time():
                if len(positions := np.flatnonzero(np.isin(rows, split.test))):
                    yield positions, allow_rows(split.train)
        elif self.groups is None:
            yield np.arange(len(rows)), exclude_own_rows(rows)
        else:
            yield np.arange(len(rows)), exclude_own_group(self.groups, self.groups[rows])

    def get_max_neighbors(self) -> int:
        """Return the largest k that `generate_filters` leaves to every held-out row."""
        if self.times is not None:
            return min(len(split.train) for split in self.split_by_time())
        return self.row_count - (1 if self.groups is None else int(np.bincount(self.groups).max()))

    def mark_dependent_pairs(self, rows: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Return a (rows, references) mask of the pairs that are too related to learn from."""
        if self.groups is None:
            is_dependent = rows.astype(np.int32)[:, None] == references.astype(np.int32)
        else:
            is_dependent = self.groups[rows, None] == self.groups[references]
        if self.times is not None:
            window = max(self.gap, _PAIR_WINDOW_FRACTION * self.last_time)
            is_dependent |= np.abs(self.times[rows, None] - self.times[references]) <= window
        return is_dependent

    def estimate_design_effect(self, values: np.ndarray) -> tuple[float, float]:
        """Return the variance of the mean of per-row `values`, over that for independent rows.

        The second result is the degrees of freedom of that estimate.
        """
        values = values / (np.abs(values).max() or 1.0)
        deviations = values - values.mean()
        effect, degrees_of_freedom = 1.0, np.inf
        for keys in (self.groups, self.times):
            if keys is None:
                continue
            _, ids, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            if keys is self.times and len(sizes) < _MIN_TIME_STEPS:
                continue
            sums, cluster_count = np.bincount(ids, deviations), float(len(sizes))
            # Constant values show no correlation, so assume the worst within each cluster.
            ratio = float(sizes @ sizes / len(values))
            if deviations.any() and cluster_count > 1:
                ratio = float(sums @ sums / (deviations @ deviations)) / (1 - 1 / cluster_count)
            if keys is self.times:
                # The integrated autocorrelation time, summed up to the first lag without any.
                correlations = np.append(compute_autocorrelation(ids, deviations)[1:], 0)
                max_lag = int(np.argmax(correlations <= 0))
                # Each window of lags is one observation, and subtracting the mean uses up one.
                cluster_count = max(cluster_count / (2 * max_lag + 1), 2)
                ratio *= (1 + 2 * correlations[:max_lag].sum()) / (1 - 1 / cluster_count)
            effect, degrees_of_freedom = (
                max(effect, ratio),
                min(degrees_of_freedom, max(cluster_count - 1, 1)),
            )
        return float(effect), float(degrees_of_freedom)


def create_splitter(
    rows: Any, targets: np.ndarray, groups: Any = None, timestamps: Any = None
) -> Splitter:
    """Find the copies among dense or CSR `rows`, and combine them with groups and timestamps.

    `targets` holds class indices or floats.
    """
    row_count = len(targets)
    splitter = Splitter(row_count, encode_groups(groups, row_count))
    if (originals := find_copies(rows, targets)) is not None:
        splitter = splitter._replace(
            groups=join_groups(splitter.groups, originals),
            copy_counts=np.bincount(originals, minlength=row_count),
        )
    if (steps := encode_timestamps(timestamps, row_count)) is None:
        return splitter
    step_sizes = np.bincount(steps)
    times = (step_sizes.cumsum() - step_sizes)[steps]
    # A target that looks ahead, or changes slowly, is shared by the rows on both sides of a cut.
    correlations = np.append(compute_autocorrelation(steps, targets), 0)
    correlated_lags = np.argmax(correlations[1:] < _WEAK_CORRELATION)
    gap = min(2 * correlated_lags * step_sizes.mean(), _MAX_GAP_FRACTION * times.max())
    return splitter._replace(times=times, last_time=int(times.max()), gap=int(gap))


def encode_timestamps(timestamps: Any, row_count: int) -> np.ndarray | None:
    """Validate dates or numbers, and number the distinct ones from 0. None and False give None."""
    if timestamps is None or timestamps is False:
        return None
    values = np.asarray(timestamps)
    if values.shape != (row_count,):
        raise ValueError(
            f"timestamps needs one value for each of {row_count} rows, not {values.shape}."
        )
    if values.dtype.kind not in "fiumM":
        column = as_table(values.astype(object)[:, None]).get_column(0)
        if column.type.name == "categorical":
            raise ValueError("timestamps must be dates or numbers, but it holds other text.")
        values = column.values
    if len(missing := np.flatnonzero(values != values)):
        raise ValueError(f"timestamps is missing at row {missing[0]}. Give every row a time.")
    steps = np.unique(values, return_inverse=True)[1]
    if steps.max() == 0:
        raise ValueError("All timestamps are equal, so no row is later than another.")
    return steps
