"""The local outlier factor (Breunig et al., 2000)."""

from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.base import Constraints, KNeighborsMixin, Metric
from nearkin.estimators.sklearn_internals import Interval, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.training_set import TrainingSet
from nearkin.estimators.validation import warn_user
from nearkin.search import get_metric_traits
from nearkin.search.threads import get_thread_count, map_tasks, split_range

_AUTO_OFFSET = -1.5
_DISTANCE_FLOOR = 1e-10  # gives a row with more than k duplicates a finite density
_MAX_PLAUSIBLE_FACTOR = 1e7  # only that floor gives more
_BLOCK_VALUES = 100_000


def _require_novelty(method: str, required: bool) -> Callable[[Any], bool]:
    def check(model: Any) -> bool:
        if bool(model.novelty) != required:
            rows = "new rows" if required else "the training rows"
            raise AttributeError(
                f"{method} is not available when novelty={not required}. To judge {rows}, "
                f"set novelty={required}."
            )
        return True

    return check


class LocalOutlierFactor(OutlierMixin, KNeighborsMixin):
    """Find outliers by comparing each row's density with that of its neighbours.

    Parameters
    ----------
    n_neighbors : int, default=20
        It is lowered to the number of other rows, if they are fewer.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The fraction of the training rows that are outliers. "auto" is those with a factor over 1.5.
    novelty : bool, default=False
        False offers `fit_predict`, for the training rows. True offers `predict`,
        `decision_function` and `score_samples`, for new rows.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        Near -1 for an inlier, and lower for an outlier.
    n_neighbors_ : int
    offset_ : float
        The score below which a row is an outlier.
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    """

    _parameter_constraints: ClassVar[Constraints] = KNeighborsMixin._parameter_constraints | {
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="right")],
        "novelty": ["boolean"],
    }
    contamination: float | str
    novelty: bool

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Metric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())

    @atomic_update
    def fit(self, X: Any, y: Any = None) -> Self:
        """Hold the training rows, and measure their densities.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, or their (n_samples, n_samples) distances if `metric="precomputed"`.
        y : ignored

        Returns
        -------
        self
        """
        rows = self._check_training_rows(X, adding=False, allow_empty=False)
        if not get_metric_traits(self.metric).is_nonnegative:
            raise ValueError(f"A density needs a distance, and metric={self.metric!r} is not one.")
        return self._store_rows(rows, None, adding=False)

    def _set_training_set(self, training_set: TrainingSet) -> Self:
        super()._set_training_set(training_set)
        row_count = len(training_set.index)
        if self.n_neighbors > row_count:
            warn_user(
                f"There are only {row_count} rows, fewer than n_neighbors = {self.n_neighbors}, so "
                "n_neighbors will be set to (n_samples - 1)."
            )
        self.n_neighbors_ = max(1, min(self.n_neighbors, row_count - 1))
        distances, indices = self.kneighbors(None, self.n_neighbors_)
        self._kth_distances = distances[:, -1].copy()
        reachabilities = self._average_reachability(distances, indices)
        self._densities = 1 / reachabilities
        self.negative_outlier_factor_ = self._compute_scores(reachabilities, indices)
        if training_set.index.take_rows(np.arange(1)).dtype == np.float32:
            self.negative_outlier_factor_ = self.negative_outlier_factor_.astype(np.float32)
        self.offset_ = _AUTO_OFFSET
        if not isinstance(self.contamination, str):
            self.offset_ = np.percentile(self.negative_outlier_factor_, 100 * self.contamination)
        if self.negative_outlier_factor_.min() < -_MAX_PLAUSIBLE_FACTOR and not self.novelty:
            warn_user(
                "Some rows have more than n_neighbors duplicates, which makes the rows near them "
                "extreme outliers. Raise n_neighbors, or remove the duplicates."
            )
        return self

    def _average_rows(self, compute: Callable[[slice], np.ndarray], row_count: int) -> np.ndarray:
        """Return the row means of compute(block), from blocks that stay in the cache."""
        blocks = split_range(row_count, 1 + _BLOCK_VALUES // self.n_neighbors_)
        sums = map_tasks(
            lambda block: np.einsum("ij->i", compute(block)), blocks, get_thread_count(self.n_jobs)
        )
        return np.concatenate(sums) / self.n_neighbors_

    def _average_reachability(self, distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return _DISTANCE_FLOOR + self._average_rows(
            lambda block: np.maximum(distances[block], self._kth_distances.take(indices[block])),
            len(indices),
        )

    def _compute_scores(self, reachabilities: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return -reachabilities * self._average_rows(
            lambda block: self._densities.take(indices[block]), len(indices)
        )

    @available_if(_require_novelty("fit_predict", False))
    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return -1 for each training row that is an outlier and 1 for the rest."""
        return self.fit(X)._predict()

    @available_if(_require_novelty("predict", True))
    def predict(self, X: Any = None) -> np.ndarray:
        """Return -1 for each new row that is an outlier and 1 for the rest."""
        return self._predict(X)

    @snapshot_query
    def _predict(self, X: Any = None) -> np.ndarray:
        check_is_fitted(self)
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    @available_if(_require_novelty("decision_function", True))
    @snapshot_query
    def decision_function(self, X: Any) -> np.ndarray:
        """Return `score_samples` less `offset_`, which is negative for an outlier."""
        return self.score_samples(X) - self.offset_

    @available_if(_require_novelty("score_samples", True))
    @snapshot_query
    def score_samples(self, X: Any) -> np.ndarray:
        """Return the negated outlier factor of each new row: the lower, the more abnormal."""
        search = self._prepare_search(X)
        distances, indices = search.index.find_nearest(
            search.queries, self.n_neighbors_, search.row_filter
        )
        scores = self._compute_scores(self._average_reachability(distances, indices), indices)
        is_narrow = search.queries.dtype == self.negative_outlier_factor_.dtype == np.float32
        return scores.astype(np.float32) if is_narrow else scores
