"""The validation curve: held-out scores for many values of k, from one search at the largest.

Under most rules a neighbor's vote does not depend on k. One pass over each neighbor list then gives
every k, by running totals. Any other model counts its votes again for each k, from the same lists.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_array, column_or_1d

from nearkin.columns.duplicates import find_copies, find_first_duplicates
from nearkin.display.blocks import Block, TextTable, format_blocks, render_blocks
from nearkin.display.formatting import format_number, format_percent
from nearkin.estimators import voting
from nearkin.estimators.base import Search
from nearkin.estimators.labels import encode_labels, find_class_indices, merge_classes
from nearkin.estimators.leave_one_out import (
    encode_groups,
    join_groups,
    should_merge_duplicates,
)
from nearkin.estimators.novelty import sample_reference_rows
from nearkin.estimators.validation import check_targets
from nearkin.estimators.voting import TIE_TOLERANCE, Vote, Weights
from nearkin.search import Neighbors, exclude_own_group
from nearkin.search.duplicates import has_many_duplicates
from nearkin.simd.compiling import inlined, kernel

# Leave-one-out scores the default values of k on a sample of at most this many rows.
_MAX_SAMPLE_SIZE = 5000
_NO_RANK = np.iinfo(np.int32).max  # of a class without a vote
_TOP_N_ACCURACY = re.compile(r"(?:top_([1-9]\d*)_)?accuracy")
_SQUARED_ERROR = "neg_mean_squared_error"


class Curve(NamedTuple):
    """Held-out scores for each vote rule and k. It prints as a table, in a notebook too.

    Attributes
    ----------
    ks : ndarray of shape (n_ks,)
    votes : tuple of str or float
        Names of vote rules, or powers of 1/distance.
    scores : ndarray of shape (n_votes, n_ks)
        The score that the choice is made by. Higher is better.
    plain : ndarray of shape (n_votes, n_ks)
        Accuracy, or root mean square error, with rows counted by their weights.
    scoring : str
        The name of `scores`.
    measure : {"accuracy", "weighted_accuracy", "rmse", "weighted_rmse"}
        The name of `plain`.
    """

    ks: np.ndarray
    votes: tuple[Weights, ...]
    scores: np.ndarray
    plain: np.ndarray
    scoring: str
    measure: str

    @property
    def best(self) -> tuple[int, int]:
        """The (vote, k) indices of the best score."""
        return divmod(int(np.nan_to_num(self.scores, nan=-np.inf).argmax()), len(self.ks))

    @property
    def k(self) -> int:
        return int(self.ks[self.best[1]])

    @property
    def vote(self) -> Weights:
        return self.votes[self.best[0]]

    @property
    def score(self) -> float:
        return float(self.scores[self.best])

    @property
    def at_vote(self) -> np.ndarray:
        """`plain` for each k, at the best vote."""
        return self.plain[self.best[0]]

    def to_frame(self) -> Any:
        """Return a Polars frame with a row for each vote rule and k."""
        import polars as pl

        return pl.DataFrame(
            {
                "k": np.tile(self.ks, len(self.votes)),
                "weights": np.repeat(list(map(_get_name, self.votes)), len(self.ks)),
                self.measure: self.plain.ravel(),
                self.scoring: self.scores.ravel(),
            }
        )

    def tabulate(self) -> TextTable:
        """Return the scores of each k at the best vote, with the best k marked."""
        columns = {"k": list(map(str, self.ks.tolist()))}
        for name, values in (self.measure, self.at_vote), (self.scoring, self.scores[self.best[0]]):
            formatter = format_percent if name.endswith("accuracy") else format_number
            columns[describe_measure(name)] = list(map(formatter, values.tolist()))
        columns[""] = ["best" * (k == self.k) for k in self.ks.tolist()]
        rows = list(map(list, zip(*columns.values(), strict=True)))
        return TextTable(list(columns), rows, (len(columns) - 1,))

    def _list_blocks(self) -> list[Block]:
        best = f"k = {self.k}, weights = {_get_name(self.vote)}, by {self.scoring}"
        return [[("Best", best)], self.tabulate()]

    def __repr__(self) -> str:
        return format_blocks(self._list_blocks())

    def _repr_html_(self) -> str:
        return render_blocks(self._list_blocks())


def describe_measure(name: str) -> str:
    """Return a heading for the name of a measure or a scorer."""
    if name.endswith("accuracy"):
        return name.replace("top_", "top-").replace("_", " ").capitalize()
    return {"rmse": "RMSE", "weighted_rmse": "Weighted RMSE"}.get(name, name)


def name_scores(scoring: Any, is_classification: bool, is_weighted: bool) -> tuple[str, str]:
    """Return a curve's `scoring` and `measure`."""
    measure = "weighted_" * is_weighted + ("accuracy" if is_classification else "rmse")
    if scoring is None:
        return "neg_brier_score" if is_classification else _SQUARED_ERROR, measure
    name = _get_name(getattr(scoring, "_score_func", scoring))
    return "neg_" * (getattr(scoring, "_sign", 1) < 0) + name, measure


def _get_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def apply_scorer(
    scoring: Any,
    actual: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray | None = None,
    classes: np.ndarray | None = None,
) -> float:
    """Score finished predictions with a scikit-learn scorer, which expects to call a model."""
    from sklearn.metrics import get_scorer  # slow to import

    if classes is None:
        return float(get_scorer(scoring)(_FinishedRegressor(), predicted, actual))
    return float(
        get_scorer(scoring)(_FinishedClassifier(classes, predicted), probabilities, actual)
    )


class _FinishedRegressor(RegressorMixin, BaseEstimator):
    def predict(self, predicted: np.ndarray) -> np.ndarray:
        return predicted


class _FinishedClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, classes: np.ndarray, predicted: np.ndarray) -> None:
        self.classes = self.classes_ = classes
        self.predicted = predicted

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return self.predicted

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities


def check_ks(n_neighbors: Any, max_k: int) -> np.ndarray:
    """Return the distinct values of k in ascending order."""
    ks = np.atleast_1d(n_neighbors)
    if ks.ndim != 1 or not ks.size or ks.dtype.kind not in "iu" or ks.min() < 1:
        raise ValueError(
            f"n_neighbors must be positive integers, such as [1, 3, 5], not {n_neighbors!r}."
        )
    if ks.max() > max_k:
        raise ValueError(
            f"Cannot score k = {ks.max()}: a scored row has only {max_k} rows to vote on it. "
            "Give smaller values of k."
        )
    return np.unique(ks).astype(np.int64)


class _Task(NamedTuple):
    """The queries to score. `targets` holds floats, or class codes with -1 for an unseen label."""

    model: Any
    search: Search
    vote: Vote
    ks: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None

    def sample_queries(self, count: int) -> "_Task":
        """Return the task for a seeded sample of the left-out rows."""
        rows = sample_reference_rows(len(self.targets), count)
        index, _, row_filter = self.search[:3]
        assert row_filter is not None
        return self._replace(
            search=Search(index, index.take_rows(rows), row_filter.take_queries(rows)),
            targets=self.targets[rows],
            weights=None if self.weights is None else self.weights[rows],
        )

    @property
    def is_incremental(self) -> bool:
        """Whether the kernels apply: votes do not depend on k, and are simply added up."""
        return (
            type(self.vote) is Vote
            and not callable(self.vote.weights)
            and self.vote.weights not in ("gaussian", "triangular")
            and getattr(self.model, "cost_matrix", None) is None
            and getattr(self.model, "average", "mean") == "mean"
        )

    def find_representatives(self, keys: list[np.ndarray]) -> np.ndarray | None:
        """Return each query's first equal one with the same `keys`, or None if few are equal.

        Equal rows tie, so searching them all could take quadratic time.
        """
        search = self.search
        if not isinstance(search.queries, np.ndarray) or callable(self.vote.weights):
            return None
        if search.row_filter is None:
            if not has_many_duplicates(search.queries):
                return None
        elif should_merge_duplicates(search, self.vote):
            row_weights = self.model._training_set.weights
            extra = search.row_filter.row_keys, None if row_weights is None else row_weights.values
            keys = keys + [key for key in extra if key is not None]
        else:
            return None
        columns = [find_first_duplicates(search.queries), *keys]
        return find_first_duplicates(np.column_stack(columns).astype(np.float64))

    def search_rows(self, rows: Any, reduce: Any = None, query_data: Any = None) -> Any:
        """Search at the largest k, for `slice(None)` or an array of the queries' indices."""
        index, queries, row_filter = self.search[:3]
        if not isinstance(rows, slice):
            queries = queries[rows]
            row_filter = row_filter and row_filter.take_queries(rows)
        request = self.vote._replace(k=int(self.ks[-1])).request
        return index.search(queries, request, row_filter, reduce, query_data)

    def generate_votes(self, rows: Any) -> Iterator[tuple[Vote, Neighbors, np.ndarray]]:
        """Search once, and yield the vote rule, the neighbors and their votes for each k."""
        neighbors = self.search_rows(rows)
        for k in self.ks.tolist():
            vote = self.vote._replace(k=k)
            yield vote, neighbors, vote.compute_votes(neighbors)


def measure_curve(model: Any, groups: Any, X: Any, y: Any, n_neighbors: Any, scoring: Any) -> Curve:
    """Do the work of the method of this name, for a snapshot of a k-nearest-neighbor model."""
    if (X is None) != (y is None):
        raise ValueError("Pass both X and y to score those rows, or neither for leave-one-out.")
    if groups is not None and (X is not None or np.ndim(groups) != 1):
        raise ValueError(
            "groups takes one value for each training row, and applies only to leave-one-out. "
            "To score other rows, pass them by keyword: measure_curve(X=X, y=y)."
        )
    search, vote = model._prepare_vote(X, None, None)
    is_classification, weights = is_classifier(model), None
    if model._get_targets(np.zeros(1, np.intp)).size > 1:
        raise ValueError("measure_curve takes a model with one output, and this one has several.")
    max_k = len(search.index)
    if X is None:
        targets = model._y.ravel()
        search, max_k = _hold_out_rows(search, targets, groups)
        if scoring is None:  # a scorer gives every row the same weight
            weights = _get_row_weights(model)
    else:
        y = column_or_1d(check_targets(model, y, search.queries.shape[0]))
        if is_classification:
            y, targets = _encode_targets(y, model.classes_)
        else:
            targets = check_array(y, ensure_2d=False, dtype=float, input_name="y")
    ks = model._list_default_ks(max_k) if n_neighbors is None else n_neighbors
    task = _Task(model, search, vote, check_ks(ks, max_k), targets, weights)
    if X is None and n_neighbors is None and len(targets) > _MAX_SAMPLE_SIZE:
        task = task.sample_queries(_MAX_SAMPLE_SIZE)
    if is_classification:
        y = model.classes_[task.targets] if y is None else y
        scores, plain = _score_classifier(task, y, scoring)
    else:
        scores, plain = _score_regressor(task, scoring)
    names = name_scores(scoring, is_classification, weights is not None)
    return Curve(task.ks, (model.weights or "uniform",), scores[None], plain[None], *names)


def _hold_out_rows(search: Search, targets: np.ndarray, groups: Any) -> tuple[Search, int]:
    """Keep each row from its group and its copies. Also return the largest k that this leaves."""
    index, groups = search.index, encode_groups(groups, len(targets))
    is_local = isinstance(search.queries, np.ndarray) or sp.issparse(search.queries)
    if is_local and not index.traits.is_precomputed:  # noqa: SIM102
        if (originals := find_copies(search.queries, targets)) is not None:
            groups = join_groups(groups, originals)
    if groups is None:
        return search, len(index) - 1
    search = search._replace(row_filter=exclude_own_group(groups, groups))
    return search, len(index) - int(np.bincount(groups).max())


def _get_row_weights(model: Any) -> np.ndarray | None:
    """Return the product of each training row's weight and its class's, if there are any."""
    training_set = model._training_set
    weights = None if training_set.weights is None else training_set.weights.values
    for labels in training_set.labels:
        if labels.class_weights is not None:
            weights = labels.class_weights[labels.codes] * (1 if weights is None else weights)
    return weights


def _encode_targets(y: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, and each one's index in `classes` or -1."""
    present, codes = encode_labels(y)
    merge_classes(classes, present)  # refuses text for numbers, and numbers for text
    return present[codes], find_class_indices(present, classes)[codes]


def _score_classifier(task: _Task, y: np.ndarray, scoring: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and the accuracy of each k."""
    searched: Any = slice(None)
    positions: Any = slice(None)
    weights = np.ones(len(y)) if task.weights is None else task.weights
    if (representatives := task.find_representatives([task.targets])) is not None:
        searched, positions = np.unique(representatives, return_inverse=True)
        weights = np.bincount(positions, weights)
    match = _TOP_N_ACCURACY.fullmatch(scoring) if isinstance(scoring, str) else None
    top_count = int(match[1] or 1) if match else 1
    model, codes, ks = task.model, task.targets[searched], task.ks
    (labels,) = model._training_set.labels
    if task.is_incremental and (scoring is None or match):
        totals = _sum_class_scores(task, searched, weights, top_count)
    else:
        totals, scores = np.empty((3, len(ks))), np.empty(len(ks))
        for column, (vote, neighbors, votes) in enumerate(task.generate_votes(searched)):
            probabilities = model._compute_probabilities(vote, neighbors, votes)
            predicted = model._aggregate_votes(vote, neighbors, votes)
            is_correct = (predicted == codes) & (codes >= 0)
            true_share = np.where(codes >= 0, probabilities[np.arange(len(codes)), codes], 0)
            is_in_top = is_correct
            if top_count > 1:
                ranks = _rank_true_classes(probabilities, true_share, codes)
                is_in_top = ranks < top_count
            errors = np.einsum("ij,ij->i", probabilities, probabilities) - 2 * true_share + 1
            totals[:, column] = [np.sum(weights * part) for part in (is_correct, is_in_top, errors)]
            if scoring is not None and not match:
                scores[column] = apply_scorer(
                    scoring,
                    y,
                    labels.classes[predicted[positions]],
                    probabilities[positions],
                    labels.classes,
                )
    accuracy, top_accuracy, error = totals / weights.sum()
    return -error if scoring is None else top_accuracy if match else scores, accuracy


def _rank_true_classes(
    probabilities: np.ndarray, true_share: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Count the classes ahead of each true one. Among tied classes, the lowest is ahead."""
    is_lower = np.arange(probabilities.shape[1]) < codes[:, None]
    margins = probabilities - true_share[:, None]
    tolerance = TIE_TOLERANCE * true_share[:, None]
    is_ahead = (margins > tolerance) | (is_lower & (margins >= -tolerance))
    return np.where(true_share > 0, is_ahead.sum(axis=1), _NO_RANK)


def _sum_class_scores(
    task: _Task, searched: Any, weights: np.ndarray, top_count: int
) -> np.ndarray:
    """Return the weighted sums of right answers, top-n answers and Brier scores: (3, ks)."""
    (labels,) = task.model._training_set.labels
    vote, class_count = task.vote._replace(k=0), len(labels.classes)
    # Integer sums do not depend on the order of the batches. A Brier score is at most 2.
    scale = 2.0 ** (60 - math.frexp(weights.sum())[1])
    query_data = np.column_stack([task.targets[searched], (weights * scale).astype(np.int64)])
    batch_totals = []

    def score_batch(neighbors: Neighbors, batch_data: np.ndarray) -> None:
        totals = np.zeros((3, len(task.ks)), np.int64)
        _score_class_votes(
            neighbors.offsets,
            neighbors.distances,
            labels.row_codes[neighbors.indices],
            labels.apply_class_weights(neighbors, vote.compute_votes(neighbors), vote),
            batch_data,
            task.ks,
            vote.share_ties,
            task.model.tie_break == "nearest",
            top_count,
            np.full((2, class_count), -1),
            np.zeros((3, class_count)),
            totals,
        )
        batch_totals.append(totals)

    task.search_rows(searched, score_batch, query_data)
    return np.sum(batch_totals, axis=0) / scale


def _score_regressor(task: _Task, scoring: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and the root mean square error of each k."""
    y, model = task.targets, task.model
    if task.is_incremental:
        predictions = _predict_means(task)
    else:
        searched: Any = slice(None)
        positions: Any = slice(None)
        keys = [] if task.search.row_filter is None else [y]
        if (representatives := task.find_representatives(keys)) is not None:
            searched, positions = np.unique(representatives, return_inverse=True)
        columns = [model._aggregate_votes(*voters) for voters in task.generate_votes(searched)]
        predictions = np.hstack(columns)[positions]
    unit = float(np.abs(y).max()) or 1.0  # in this unit no square overflows
    weights = np.ones(len(y)) if task.weights is None else task.weights
    totals = np.zeros(len(task.ks))
    _add_squared_errors(predictions, y, float(np.mean(model._y)), 1 / unit, weights, totals)
    rmse = np.sqrt(totals / weights.sum()) * unit
    if scoring is None or scoring == _SQUARED_ERROR:
        with np.errstate(over="ignore"):
            return -(rmse**2), rmse
    return np.array([apply_scorer(scoring, y, column) for column in predictions.T]), rmse


def _predict_means(task: _Task) -> np.ndarray:
    """Return each query's prediction for each k."""
    vote, ks, targets = task.vote._replace(k=0), task.ks, task.model._targets

    def average(neighbors: Neighbors, values: np.ndarray | None = None) -> np.ndarray:
        means = np.empty((neighbors.n_queries, len(ks)))
        values = targets[neighbors.indices].ravel() if values is None else values
        votes = vote.compute_votes(neighbors)
        _average_votes(
            neighbors.offsets, neighbors.distances, values, votes, ks, vote.share_ties, means
        )
        return means

    # Without a filter, the search merges equal queries itself.
    representatives = None if task.search.row_filter is None else task.find_representatives([])
    if representatives is None:
        return task.search_rows(slice(None), average)

    # As in `average_left_out`, a row and its representative differ by one of the equal rows' votes.
    def average_with_fractions(neighbors: Neighbors, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        queries = voting.get_query_indices(neighbors)
        is_equal = representatives[neighbors.indices] == rows[queries]
        counts = np.bincount(queries, is_equal, len(rows)).clip(min=1)
        return average(neighbors), average(neighbors, is_equal / counts[queries])

    searched, positions = np.unique(representatives, return_inverse=True)
    means, fractions = task.search_rows(searched, average_with_fractions, searched)
    differences = task.targets[representatives] - task.targets
    return means[positions] + fractions[positions] * differences[:, None]


@inlined
def _find_tied_entries(
    distances: np.ndarray, start: int, stop: int, end: int, share_ties: bool
) -> tuple[int, int]:
    """Return the range of entries that share the ranks up to `stop`. It is empty if none do."""
    if not share_ties or stop == end or distances[stop] != distances[stop - 1]:
        return stop, stop
    first, last = stop - 1, stop + 1
    while first > start and distances[first - 1] == distances[stop]:
        first -= 1
    while last < end and distances[last] == distances[stop]:
        last += 1
    return first, last


@kernel
def _score_class_votes(
    offsets: np.ndarray,
    distances: np.ndarray,
    codes: np.ndarray,
    votes: np.ndarray,
    query_data: np.ndarray,
    ks: np.ndarray,
    share_ties: bool,
    by_nearest: bool,
    top_count: int,
    slot_tables: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add each query's three scores to `totals`. `query_data` holds its class code and weight.

    Each class that has a voter takes a slot, so the number of classes costs nothing. `settled`
    holds the votes that are whole, and `tied` those of the rows that share the last rank.
    """
    slots, slot_codes = slot_tables[0], slot_tables[1]
    settled, tied, closest = sums[0], sums[1], sums[2]
    for query in range(len(query_data)):
        start, end = offsets[query], offsets[query + 1]
        true_code, weight = query_data[query, 0], query_data[query, 1]
        slot_count, settled_end, tied_end = 0, start, start
        settled_total, settled_squares, settled_true, best_other = 0.0, 0.0, 0.0, 0.0
        for column in range(len(ks)):
            stop = min(start + ks[column], end)
            if stop >= tied_end:  # otherwise the same rows are still tied
                for slot in range(slot_count if tied_end > settled_end else 0):
                    tied[slot] = 0.0
                first, last = _find_tied_entries(distances, start, stop, end, share_ties)
                for entry in range(np.uintp(settled_end), np.uintp(last)):
                    code, vote = np.uintp(codes[entry]), votes[entry]
                    if vote == 0:
                        continue
                    if slots[code] < 0:
                        slots[code], slot_codes[slot_count] = slot_count, code
                        settled[slot_count] = tied[slot_count] = 0.0
                        closest[slot_count] = distances[entry]
                        slot_count += 1
                    own_slot = np.uintp(slots[code])
                    if entry >= np.uintp(first):
                        tied[own_slot] += vote
                        continue
                    settled_squares += vote * (2 * settled[own_slot] + vote)
                    settled_total += vote
                    settled[own_slot] += vote
                    settled_true += vote * (codes[entry] == true_code)
                    best_other = max(best_other, settled[own_slot] * (codes[entry] != true_code))
                settled_end, tied_end = first, last
            total, squares, true_votes = settled_total, settled_squares, settled_true
            is_correct = true_votes * (1 - TIE_TOLERANCE) > best_other
            is_in_top = is_correct if top_count == 1 else true_votes > 0
            is_split = (true_votes >= best_other * (1 - TIE_TOLERANCE)) & (not is_correct)
            # The running totals decide, unless ranks or votes tie, or the top n excludes a class.
            if is_split | (tied_end > settled_end) | (1 < top_count < slot_count):
                fraction = (stop - settled_end) / max(tied_end - settled_end, 1)
                true_slot = slots[true_code] if true_code >= 0 else -1
                if true_slot >= 0:
                    true_votes = settled[true_slot] + fraction * tied[true_slot]
                total, squares, rank, is_beaten = 0.0, 0.0, 0, False
                for slot in range(slot_count):
                    class_votes = settled[slot] + fraction * tied[slot]
                    total += class_votes
                    squares += class_votes * class_votes
                    if class_votes * (1 - TIE_TOLERANCE) > true_votes:
                        rank, is_beaten = rank + 1, True
                    elif slot != true_slot and class_votes >= true_votes * (1 - TIE_TOLERANCE):
                        is_lower = slot_codes[slot] < true_code
                        rank += is_lower
                        if by_nearest and closest[slot] != closest[true_slot]:
                            is_beaten |= closest[slot] < closest[true_slot]
                        else:
                            is_beaten |= is_lower
                is_correct = true_slot >= 0 and not is_beaten
                is_in_top = is_correct if top_count == 1 else true_slot >= 0 and rank < top_count
            error = 1 + (squares - 2 * true_votes * total) / (total * total) if total else 1.0
            totals[0, column] += weight * is_correct
            totals[1, column] += weight * is_in_top
            totals[2, column] += np.int64(weight * error)
        for slot in range(slot_count):
            slots[slot_codes[slot]] = -1


@kernel
def _average_votes(
    offsets: np.ndarray,
    distances: np.ndarray,
    values: np.ndarray,
    votes: np.ndarray,
    ks: np.ndarray,
    share_ties: bool,
    means: np.ndarray,
) -> None:
    """Keep running totals as `_score_class_votes` does. A query with no vote gets NaN."""
    for query in range(len(means)):
        start, end = offsets[query], offsets[query + 1]
        settled_end, tied_end = start, start
        settled_sum, settled_votes, tied_sum, tied_votes = 0.0, 0.0, 0.0, 0.0
        for column in range(len(ks)):
            stop = min(start + ks[column], end)
            if stop >= tied_end:
                first, last = _find_tied_entries(distances, start, stop, end, share_ties)
                for entry in range(settled_end, first):
                    settled_sum += votes[entry] * values[entry]
                    settled_votes += votes[entry]
                tied_sum, tied_votes = 0.0, 0.0
                for entry in range(first, last):
                    tied_sum += votes[entry] * values[entry]
                    tied_votes += votes[entry]
                settled_end, tied_end = first, last
            fraction = 0.0
            if tied_end > settled_end:
                fraction = (stop - settled_end) / (tied_end - settled_end)
            total = settled_votes + fraction * tied_votes
            means[query, column] = (settled_sum + fraction * tied_sum) / total


@kernel
def _add_squared_errors(
    predictions: np.ndarray,
    actual: np.ndarray,
    default: float,
    scale: float,
    weights: np.ndarray,
    totals: np.ndarray,
) -> None:
    """A query that has no vote, and so a NaN prediction, gets the `default` one in place."""
    for query in range(len(actual)):
        target, weight = actual[query] * scale, weights[query]
        for column in range(len(totals)):
            if np.isnan(predictions[query, column]):
                predictions[query, column] = default
            error = predictions[query, column] * scale - target
            totals[column] += weight * error * error
