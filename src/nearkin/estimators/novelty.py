"""Novelty: how far a row lies from the training rows, as its rank among held-out rows.

A row's novelty distance is the mean distance to its nearest training rows. A classifier lowers it
to the distance to the nearest class centroid, where that is smaller. The held-out rows are those
given to `calibrate`, or else a sample of the training rows, each left out of its own search.
"""

import weakref
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from nearkin.columns.duplicates import find_copies
from nearkin.estimators.base import Constraints
from nearkin.estimators.sklearn_internals import Interval
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.voting import get_query_indices
from nearkin.search import (
    Index,
    Neighbors,
    Request,
    RowFilter,
    allow_rows,
    exclude_own_group,
    exclude_own_rows,
)
from nearkin.search.threads import split_range

THRESHOLD_CONSTRAINTS: Constraints = {
    "novelty_threshold": [Interval(Real, 0, 1, closed="both"), None],
    "outlier_label": [Real, str, "boolean", None],
}
NEIGHBOR_COUNT = 3  # steadier than 1; with 10, classes of a few rows lose their contrast
_MAX_REFERENCE_ROWS = 2000
# Averaging a class's rows removes their noise but not the query's, which leaves about 0.7 of a
# distance. A centroid that is much nearer lies in empty space, such as the middle of a ring.
_MIN_CENTROID_RATIO = 0.5
_CHUNK_VALUES = 2_000_000
_MAX_COMPARED_VALUES = 100_000_000  # finding copies takes a multiple of the rows' memory
_PAIR_BLOCK_SIZE = 64
_PRESCREEN_ROW_COUNT = 10_000


class Calibration(NamedTuple):
    """What `calibrate` measured on held-out rows. `conformal` defines the last three fields."""

    novelty_distances: np.ndarray | None = None  # ascending
    scores: np.ndarray | None = None
    codes: np.ndarray | None = None
    spread_offset: float | None = None


class NoveltyQuery(NamedTuple):
    """Queries in the space in which a model measures novelty. None queries the training rows."""

    index: Index  # type: ignore[assignment]  # the same object until the model is updated
    queries: Any
    get_codes: Callable[[], np.ndarray] | None = None  # returns each training row's class code
    # Maps each query's distance to its final one, and never reverses the order of two values.
    adjust: Callable[[np.ndarray], np.ndarray] = np.asarray
    # For an index of prototypes: the ascending distances from training rows to the nearest one.
    prototype_distances: np.ndarray | None = None


class _Reference(NamedTuple):
    """What is derived from an index on first use. It must not refer to that index."""

    copy_groups: np.ndarray | None = None  # a row is left out together with its copies
    centroids: Index | None = None
    centroid_indices: np.ndarray | None = None  # for each training row
    distances: np.ndarray = np.empty(0)  # ascending, of the left-out sample


_references: weakref.WeakKeyDictionary[Index, _Reference] = weakref.WeakKeyDictionary()


class NoveltyMixin(BaseEstimator):
    """`score_novelty`, and the part of `calibrate` that needs no targets.

    An update of the model must reset `_calibration` to None.
    """

    _calibration: Calibration | None = None
    n_jobs: int | None

    def _prepare_novelty_query(self, X: Any) -> NoveltyQuery:
        raise NotImplementedError

    def _calibrate_targets(self, X: Any, y: Any) -> Calibration:
        raise NotImplementedError

    @atomic_update
    def calibrate(self, X: Any, y: Any = None) -> Self:
        """Calibrate novelty scores, and label sets or intervals, on rows that `fit` has not seen.

        An update of the model discards the calibration.

        Parameters
        ----------
        X
            As in `predict`: rows like those that the model will be asked about.
        y : array-like of shape (n_samples,), default=None
            Their targets. None calibrates only `score_novelty`.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        X = check_held_out_rows(X, "calibrate")
        calibration = Calibration() if y is None else self._calibrate_targets(X, y)
        query = self._prepare_novelty_query(X)
        distances = query.adjust(self._measure_novelty(query))
        self._calibration = calibration._replace(novelty_distances=np.sort(distances))
        return self

    @snapshot_query
    def score_novelty(self, X: Any) -> np.ndarray:
        """Return the fraction of held-out rows that lie closer to their neighbours than each row.

        Rows like the training rows score evenly from 0 to 1, and a row unlike any scores 1. The
        held-out rows are those given to `calibrate`, or else left-out training rows.

        Parameters
        ----------
        X
            As in `predict`. None scores each training row against the others.

        Returns
        -------
        scores : ndarray of shape (n_queries,)
        """
        check_is_fitted(self)
        query = self._prepare_novelty_query(X)
        return self._rank_distances(query, self._measure_novelty(query))

    def _find_novel_rows(self, X: Any, threshold: float) -> np.ndarray:
        """Return `score_novelty(X) > threshold`, at a lower cost on many rows."""
        query = self._prepare_novelty_query(X)
        stride = len(query.index) // _PRESCREEN_ROW_COUNT
        is_large = stride >= 4 and type(query.queries) is np.ndarray and len(query.queries) >= 100
        if not is_large or self._configure_index(query.index).target_recall < 1:
            return self._rank_distances(query, self._measure_novelty(query)) > threshold
        # In exact search, the distance to a subset of the rows is an upper bound. For most queries
        # it is below the threshold already.
        subset = allow_rows(np.arange(0, len(query.index), stride))
        distances = self._measure_novelty(query, subset)
        if len(pending := np.flatnonzero(self._rank_distances(query, distances) > threshold)):
            pending_query = query._replace(queries=query.queries[pending])
            distances[pending] = self._measure_novelty(pending_query)
        return self._rank_distances(query, distances) > threshold

    def _label_novel_rows(self, X: Any, predicted: np.ndarray) -> np.ndarray:
        """Return `predicted`, with `outlier_label` for the rows above `novelty_threshold`."""
        threshold = getattr(self, "novelty_threshold", None)
        if threshold is None:
            return predicted
        self._validate_params()  # set_params may have set it since the fit
        return assign_label(predicted, self._find_novel_rows(X, threshold), self.outlier_label)

    def _validate_params(self) -> None:
        super()._validate_params()
        if getattr(self, "novelty_threshold", None) is not None and self.outlier_label is None:
            raise ValueError(
                "novelty_threshold needs an outlier_label, such as 'unknown', which predict "
                "returns for the rows above it."
            )

    def _configure_index(self, index: Index) -> Index:
        """Apply the search parameters that this model has."""
        index = index.with_resources(self.n_jobs, getattr(self, "device", "cpu"))
        return index.with_target_recall(getattr(self, "target_recall", None))

    def _measure_novelty(self, query: NoveltyQuery, subset: RowFilter | None = None) -> np.ndarray:
        """Return the queries' novelty distances to all the rows or a `subset`, before `adjust`."""
        index = self._configure_index(query.index)
        if query.prototype_distances is not None:
            return measure_mean_distances(index, query.queries, 1, subset)
        reference = self._get_reference(query)
        if query.queries is None:
            return _measure_left_out(index, reference, np.arange(len(index)))
        distances = measure_mean_distances(index, query.queries, _get_neighbor_count(index), subset)
        if reference.centroids is None:
            return distances
        centroids = reference.centroids.with_resources(self.n_jobs)
        queries = query.queries if sp.issparse(query.queries) else np.asarray(query.queries)
        return _limit_by_centroids(distances, measure_mean_distances(centroids, queries, 1))

    def _rank_distances(self, query: NoveltyQuery, distances: np.ndarray) -> np.ndarray:
        held_out = None if self._calibration is None else self._calibration.novelty_distances
        if held_out is None:
            held_out = query.prototype_distances
        if held_out is None:
            held_out = self._get_reference(query).distances
        if not len(held_out):
            raise ValueError(
                "Novelty needs held-out rows to compare with, and this model has none. "
                "Call calibrate(X) on rows that fit has not seen."
            )
        return rank_distances(query.adjust(distances), held_out)

    def _get_reference(self, query: NoveltyQuery) -> _Reference:
        if not len(query.index):
            raise ValueError("The model is empty: add rows with partial_fit.")
        if (reference := _references.get(query.index)) is None:
            index = self._configure_index(query.index).with_target_recall(None)
            reference = _references[query.index] = _build_reference(index, query.get_codes)
        return reference


def check_held_out_rows(X: Any, method: str) -> Any:
    """Return `X` in a form that can be read several times."""
    if X is None:
        raise ValueError(f"{method} needs rows that fit has not seen, and X is None.")
    return list(X) if isinstance(X, Iterator) else X


def assign_label(predicted: np.ndarray, mask: np.ndarray, label: Any) -> np.ndarray:
    """Return a copy of `predicted` with `label` at `mask`, in a dtype that changes no label."""
    added = np.array(label)
    kinds = {predicted.dtype.kind, added.dtype.kind}
    is_compatible = len(kinds) == 1 or kinds <= set("iuf")
    labels = predicted.astype(np.result_type(predicted, added) if is_compatible else object)
    labels[mask] = label
    return labels


def rank_distances(distances: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Return the fraction of the ascending `held_out` below each distance: 1 for infinity."""
    return np.where(np.isinf(distances), 1.0, np.searchsorted(held_out, distances) / len(held_out))


def sample_reference_rows(row_count: int, max_size: int = _MAX_REFERENCE_ROWS) -> np.ndarray:
    """Return the ascending indices of a fixed sample of the training rows."""
    size = min(row_count, max_size)
    return np.sort(np.random.default_rng(0).choice(row_count, size, replace=False))


def measure_mean_distances(
    index: Index, queries: Any, k: int, row_filter: RowFilter | None = None
) -> np.ndarray:
    """Return each query's mean distance to its k nearest rows: infinity if it has none."""

    def average(neighbors: Neighbors) -> np.ndarray:
        sizes = neighbors.sizes
        totals = np.bincount(get_query_indices(neighbors), neighbors.distances, len(sizes))
        return np.where(sizes > 0, totals / np.maximum(sizes, 1), np.inf)

    return index.search(queries, Request(k), row_filter, average)


def _get_neighbor_count(index: Index) -> int:
    return max(1, min(NEIGHBOR_COUNT, len(index) - 1))


def _limit_by_centroids(distances: np.ndarray, centroid_distances: np.ndarray) -> np.ndarray:
    return np.clip(centroid_distances, _MIN_CENTROID_RATIO * distances, distances)


def _build_reference(index: Index, get_codes: Callable[[], np.ndarray] | None) -> _Reference:
    reference, rows = _Reference(), index.rows
    if len(index) < 2:
        return reference
    is_dense = isinstance(rows, np.ndarray)
    is_comparable = (is_dense or sp.issparse(rows)) and not index.traits.is_precomputed
    if is_comparable and rows.size <= _MAX_COMPARED_VALUES:
        reference = reference._replace(copy_groups=find_copies(rows))
    # A mean is a valid row only for metrics on measurements, and is not sparse.
    traits = index.traits
    if (
        get_codes is not None
        and is_dense
        and traits.suits_scaled_features
        and not traits.allows_nan
    ):
        _, codes, counts = np.unique(get_codes(), return_inverse=True, return_counts=True)
        means = np.zeros((len(counts), rows.shape[1]))
        for chunk in split_range(len(rows), 1 + _CHUNK_VALUES // rows.shape[1]):
            size = chunk.stop - chunk.start
            entries = 1 / counts[codes[chunk]], codes[chunk], np.arange(size + 1)
            means += sp.csc_array(entries, (len(counts), size)) @ rows[chunk].astype(np.float64)
        centroids = Index(means, index.metric, index.params, index.n_jobs)
        reference = reference._replace(centroids=centroids, centroid_indices=codes)
    distances = _measure_left_out(index, reference, sample_reference_rows(len(index)))
    return reference._replace(distances=np.sort(distances))


def _measure_left_out(index: Index, reference: _Reference, indices: np.ndarray) -> np.ndarray:
    """Return the novelty distances of training rows, each without itself and its copies."""
    groups, centroids, codes, _ = reference
    queries = index.rows if len(indices) == len(index) else index.take_rows(indices)
    if groups is None:
        row_filter = exclude_own_rows(indices)
    else:
        row_filter = exclude_own_group(groups, groups[indices])
    distances = measure_mean_distances(index, queries, _get_neighbor_count(index), row_filter)
    if centroids is None or codes is None:
        return distances
    own_codes, nearest = codes[indices], np.full(len(indices), np.inf)
    if len(centroids) > 1:
        nearest = measure_mean_distances(centroids, queries, 1, exclude_own_rows(own_codes))
    left_out_counts = np.ones(len(indices))
    if groups is not None:
        _, pairs, counts = np.unique(groups * len(centroids) + codes, False, True, True)
        left_out_counts = counts[pairs[indices]]
    remaining_counts = np.bincount(codes)[own_codes] - left_out_counts
    shifts = left_out_counts / np.maximum(remaining_counts, 1)
    # Each row has its own version of its class's centroid, so only a block's diagonal is used.
    for block in split_range(len(indices), _PAIR_BLOCK_SIZE):
        means = centroids.take_rows(own_codes[block])
        means = means + shifts[block, None] * (means - queries[block])
        pairwise = Index(means, index.metric, index.params, 1).compute_distances(queries[block])
        own = np.where(remaining_counts[block] > 0, pairwise.diagonal(), np.inf)
        nearest[block] = np.minimum(nearest[block], own)
    return _limit_by_centroids(distances, nearest)
