"""Split conformal prediction: label sets and intervals that hold the truth as often as promised.

A `Calibration` holds the nonconformity `scores` of the calibration rows, ascending. A classifier's
`codes` are those rows' classes, with -1 for a label that training lacked. A regressor's scores are
errors in units of (spread of the neighbors' targets + `spread_offset`). A calibration from a
format 1 file has neither: it gives one threshold to all classes, or one width to all intervals.
"""

import math
import zlib
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import betainc
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import check_is_fitted

from nearkin.columns.messages import format_list
from nearkin.estimators.novelty import Calibration, NoveltyMixin, check_held_out_rows
from nearkin.estimators.series import unpack_series
from nearkin.estimators.snapshots import snapshot_query
from nearkin.estimators.validation import check_targets, warn_user
from nearkin.estimators.voting import PerRow, get_query_indices
from nearkin.search import Index, Neighbors, Request, RowFilter

_MARGIN_NEIGHBOR_COUNT = 100  # ranks the classes that got no vote
_SPREAD_NEIGHBOR_COUNT = 15
# A fraction of the mean spread is added to each, so that agreeing neighbors give no zero width.
_SPREAD_OFFSET_FRACTION = 0.25
# A threshold from few rows is noisy, and each class's noise enlarges every set. So a class needs as
# many calibration rows as there are classes, up to this number, to get its own threshold.
_MAX_REQUIRED_CLASS_ROWS = 50
# With few rows, a class's threshold rises until there is at most this risk that its actual error
# rate is over this multiple of the requested one: 13% in place of 10%.
_MAX_SHORTFALL_RISK, _MAX_ERROR_RATIO = 0.1, 1.3


class TargetSearch(NamedTuple):
    """Queries in the space that a model votes in, and the targets of the rows of its `index`."""

    index: Index  # type: ignore[assignment]
    queries: Any
    targets: PerRow  # class codes, or values
    row_filter: RowFilter | None = None
    has_prototypes: bool = False  # the index holds them, not training rows

    def reduce_neighbors(
        self, k: int, reduce: Callable[..., Any], query_data: np.ndarray | None = None
    ) -> Any:
        """Return `reduce` of each query's k nearest rows, or of all rows if they are fewer."""
        request = Request(min(k, len(self.index)))
        return self.index.search(self.queries, request, self.row_filter, reduce, query_data)


class ConformalMixin(NoveltyMixin):
    """What label sets and intervals share."""

    def _prepare_target_search(self, X: Any) -> TargetSearch:
        raise NotImplementedError

    def _get_calibration(self, coverage: float) -> Calibration:
        """Return the calibration, after checking that it has enough rows for `coverage`."""
        check_is_fitted(self)
        if self._calibration is None or self._calibration.scores is None:
            raise ValueError("Call calibrate(X, y) first, on rows that fit has not seen.")
        compute_threshold(self._calibration.scores, coverage)
        return self._calibration

    def _check_calibration_targets(self, y: Any, predictions: Any) -> np.ndarray:
        if isinstance(predictions, list) or np.shape(y)[1:] not in ((), (1,)):
            raise ValueError(
                "Label sets and intervals need a model with one output. To calibrate only the "
                "novelty scores, call calibrate(X) without y."
            )
        return column_or_1d(check_targets(self, y, len(predictions)))


class LabelSetMixin(ConformalMixin):
    """`predict_set`, for a classifier with `classes_` and `predict_proba`."""

    @snapshot_query
    def predict_set(self, X: Any, coverage: float = 0.9) -> list[np.ndarray]:
        """Return for each row the labels that cannot be ruled out, the likeliest first.

        Over rows like those given to `calibrate`, a share `coverage` of each class's sets hold the
        true label. Classes with few calibration rows reach it jointly. A set is empty where no
        label is likely enough.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9

        Returns
        -------
        sets : list of ndarray, one per query
        """
        calibration, classes = self._get_calibration(coverage), self.classes_
        thresholds = _compute_class_thresholds(calibration, classes, coverage)
        X = check_held_out_rows(X, "predict_set")
        scores = self._score_classes(X, self.predict_proba(X), calibration.codes is not None)
        queries, codes = np.nonzero(scores <= thresholds)
        labels = classes[codes[np.lexsort((scores[queries, codes], queries))]]
        return np.split(labels, np.searchsorted(queries, np.arange(1, len(scores))))

    def _calibrate_targets(self, X: Any, y: Any) -> Calibration:
        probabilities = self.predict_proba(X)
        y = self._check_calibration_targets(y, probabilities)
        code_by_label = {label: code for code, label in enumerate(self.classes_.tolist())}
        codes = np.array([code_by_label.get(label, -1) for label in y.tolist()])
        if unseen := y[codes < 0].tolist():
            message = f"{len(unseen)} calibration rows have an unseen label, such as {unseen[0]!r}."
            if len(unseen) == len(y):
                raise ValueError(f"All {message} Spell the labels as in training.")
            warn_user(f"{message} They count as not covered.")
        scores = self._score_classes(X, probabilities)[np.arange(len(y)), codes]
        scores[codes < 0] = np.inf
        order = np.argsort(scores, kind="stable")
        return Calibration(scores=scores[order], codes=codes[order])

    def _score_classes(
        self, X: Any, probabilities: np.ndarray, uses_margins: bool = True
    ) -> np.ndarray:
        """Return the nonconformity, 1 - probability, of each class: (queries, classes).

        Probabilities often tie, above all at 0 and 1, and a tie at the threshold would enlarge the
        sets. Ties are broken by the class's margin, then by the distance to the nearest row, and
        then by a hash of the query, which acts as a repeatable random number.
        """
        search, class_count = self._prepare_target_search(X), probabilities.shape[1]
        nearest_distances, margins = search.reduce_neighbors(
            _MARGIN_NEIGHBOR_COUNT,
            lambda neighbors: _compute_margins(neighbors, search.targets, class_count),
        )
        scores = 1 - probabilities
        if not search.has_prototypes:
            scores += 1e-6 * np.arctan(nearest_distances)[:, None] * (2 * probabilities - 1)
        hashes = _hash_queries(search, len(scores))
        scores += 1e-13 * ((hashes[:, None] + np.arange(class_count) / class_count) % 1)
        return scores + 1e-3 * margins if uses_margins else scores


class IntervalMixin(ConformalMixin):
    """`predict_interval`, for a regressor."""

    @snapshot_query
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return bounds that hold a share `coverage` of targets like those given to `calibrate`.

        An interval is wider where the targets of the nearest rows lie farther from the prediction.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9

        Returns
        -------
        bounds : ndarray of shape (n_queries, 2)
            The lower and upper bound, equally far from the prediction.
        """
        _, scores, _, spread_offset = self._get_calibration(coverage)
        assert scores is not None
        X = check_held_out_rows(X, "predict_interval")
        predicted = self.predict(X).reshape(-1)
        margins = np.full(len(predicted), compute_threshold(scores, coverage))
        if spread_offset is not None:
            margins *= self._measure_spreads(X, predicted) + spread_offset
        return np.column_stack([predicted - margins, predicted + margins])

    def _calibrate_targets(self, X: Any, y: Any) -> Calibration:
        predicted = self.predict(X)
        y = self._check_calibration_targets(y, predicted)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if predicted.size != len(y):
            raise ValueError(f"y has shape {y.shape}, but the model has several outputs.")
        predicted = predicted.reshape(-1)
        spreads = self._measure_spreads(X, predicted)
        # A radius model predicts NaN for a row with no neighbor, which no interval covers.
        offset = _SPREAD_OFFSET_FRACTION * float(np.nan_to_num(spreads).mean()) or 1.0
        scores = np.nan_to_num(
            np.abs(predicted - y) / (spreads + offset), nan=np.inf, posinf=np.inf
        )
        return Calibration(scores=np.sort(scores), spread_offset=offset)

    def _measure_spreads(self, X: Any, predicted: np.ndarray) -> np.ndarray:
        """Return the mean absolute difference between each prediction and the nearest targets."""
        search = self._prepare_target_search(X)

        def average(neighbors: Neighbors, predictions: np.ndarray) -> np.ndarray:
            queries = get_query_indices(neighbors)
            differences = search.targets[neighbors.indices].reshape(-1) - predictions[queries]
            totals = np.bincount(queries, np.abs(differences), len(predictions))
            return totals / np.maximum(neighbors.sizes, 1)

        return search.reduce_neighbors(_SPREAD_NEIGHBOR_COUNT, average, predicted)


def compute_threshold(scores: np.ndarray, coverage: float) -> float:
    """Return the score that a new row stays within with probability `coverage`.

    `scores` are those of the calibration rows, ascending. A new row is equally likely to fall at
    any of the n + 1 ranks among them.
    """
    if not (isinstance(coverage, Real) and 0 < coverage < 1):
        raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage!r}.")
    if len(scores) < (required_count := _count_required_rows(coverage)):
        raise ValueError(
            f"A coverage of {coverage} needs {required_count} calibration rows, and there are "
            f"{len(scores)}. Give more, or ask for less."
        )
    rank = math.ceil((len(scores) + 1) * coverage - 1e-9)
    return float(scores[np.clip(rank, 1, len(scores)) - 1])


def _compute_cautious_threshold(scores: np.ndarray, coverage: float) -> float:
    """Return `compute_threshold`, or a higher score if the rows are too few to rely on it.

    The actual coverage of the score of rank r has the distribution Beta(r, n + 1 - r).
    """
    ranks = np.arange(1, len(scores) + 1)
    risks = betainc(ranks, ranks[::-1], max(0, 1 - _MAX_ERROR_RATIO * (1 - coverage)))
    index = min(int((risks > _MAX_SHORTFALL_RISK).sum()), len(scores) - 1)
    return max(compute_threshold(scores, coverage), float(scores[index]))


def _count_required_rows(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def _compute_class_thresholds(
    calibration: Calibration, classes: np.ndarray, coverage: float
) -> np.ndarray:
    """Return each class's threshold. The classes with few calibration rows share one."""
    _, scores, codes, _ = calibration
    assert scores is not None
    thresholds = np.full(len(classes), compute_threshold(scores, coverage))
    if codes is None or np.isinf(thresholds[0]):
        return thresholds
    # Rows with an unseen label are never covered, so the others must be covered more often.
    is_known = codes >= 0
    scores, codes, coverage = scores[is_known], codes[is_known], coverage / is_known.mean()
    required_count = _count_required_rows(coverage)
    counts = np.bincount(codes, minlength=len(classes))
    is_pooled = counts < max(required_count, min(len(classes), _MAX_REQUIRED_CLASS_ROWS))
    by_class = np.split(scores[np.argsort(codes, kind="stable")], counts.cumsum()[:-1])
    for code in np.flatnonzero(~is_pooled):
        thresholds[code] = _compute_cautious_threshold(by_class[code], coverage)
    if len(pooled_scores := scores[is_pooled[codes]]) >= required_count:
        thresholds[is_pooled] = _compute_cautious_threshold(pooled_scores, coverage)
    elif is_pooled.any():
        thresholds[is_pooled] = scores[-1]
        warn_user(
            f"The coverage of {format_list(list(map(str, classes[is_pooled])))} is not guaranteed: "
            f"it needs {required_count} calibration rows, and there are {len(pooled_scores)}."
        )
    return thresholds


def _compute_margins(
    neighbors: Neighbors, codes: PerRow, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest distance, and a margin for each class: lower is nearer.

    A margin is (a - b) / (a + b), for the distances to the nearest row of the class and to that of
    any other class. A class with no row among the neighbors gets 2 or more.
    """
    has_neighbors = neighbors.sizes > 0
    nearest, farthest = np.zeros((2, neighbors.n_queries, 1))
    nearest[has_neighbors, 0] = neighbors.distances[neighbors.offsets[:-1][has_neighbors]]
    farthest[has_neighbors, 0] = neighbors.distances[neighbors.offsets[1:][has_neighbors] - 1]
    own = np.full((neighbors.n_queries, class_count), np.inf)
    entries = get_query_indices(neighbors) * class_count + codes[neighbors.indices]
    np.minimum.at(own.reshape(-1), entries, neighbors.distances)
    is_absent = np.isinf(own)
    own = np.minimum(own, farthest)
    second = farthest if class_count == 1 else np.partition(own, 1, axis=1)[:, 1:2]
    other = np.where((own == nearest) & ~is_absent, second, nearest)
    totals = np.abs(own) + np.abs(other)
    # A query among many equal rows is as far from an absent class as any.
    margins = np.divide(own - other, totals, out=is_absent.astype(float), where=totals > 0)
    return nearest[:, 0], margins + 2 * is_absent


def _hash_queries(search: TargetSearch, query_count: int) -> np.ndarray:
    """Return a number from 0 to 1 for each query: 0 if the queries are not in this process."""
    queries = search.queries
    if sp.issparse(queries):
        queries = np.split(queries.data, queries.indptr[1:-1])
    elif not isinstance(queries, np.ndarray):
        return np.zeros(query_count)
    elif search.index.traits.is_series:  # the padding depends on the batch
        queries = unpack_series(queries, 1)
    return np.array([zlib.crc32(row.astype(np.float64).tobytes()) for row in queries]) / 2**32
