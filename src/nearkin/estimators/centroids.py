"""Classification by the nearest class centroid."""

from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.metaestimators import available_if
from sklearn.utils.sparsefuncs import csc_median_axis_0
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin.estimators.base import Constraints
from nearkin.estimators.labels import LabelScoreMixin, encode_labels, merge_classes
from nearkin.estimators.sklearn_internals import AutoRequestMixin, Interval, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.validation import (
    check_empty_table,
    check_parameters,
    check_table,
    check_targets,
    has_no_rows,
    warn_user,
)
from nearkin.search import Index
from nearkin.search.threads import split_range

_BATCH_VALUE_COUNT = 1 << 17  # a megabyte of float64, which stays in cache


class _CentroidRule(NamedTuple):
    """What a metric implies for its centroids and scores."""

    uses_medians: bool = False
    has_probabilities: bool = False
    similarity_offset: float | None = None  # if set, a score is this less the distance


_RULES = {
    "euclidean": _CentroidRule(has_probabilities=True),
    "manhattan": _CentroidRule(uses_medians=True),
    "cosine": _CentroidRule(similarity_offset=1.0),
    "inner_product": _CentroidRule(similarity_offset=0.0),
}


class ClassStatistics(NamedTuple):
    """Float64 column statistics by class, from which a `NearestCentroid` follows."""

    classes: np.ndarray  # sorted
    counts: np.ndarray  # (n_classes,)
    centroids: np.ndarray  # (n_classes, n_features), before shrinking; zeros for an empty class
    squared_deviations: np.ndarray  # (n_features,), summed, about each row's own centroid

    def merge(self, other: "ClassStatistics") -> "ClassStatistics":
        """Return the statistics of both sets of rows, whose centroids must be means.

        This is the pairwise update of Chan, Golub and LeVeque, which avoids cancellation.
        """
        classes = merge_classes(self.classes, other.classes)
        counts = np.zeros(len(classes), np.int64)
        centroids = np.zeros((len(classes), len(self.squared_deviations)))
        squared_deviations = self.squared_deviations + other.squared_deviations
        for part in self, other:
            if len(part.classes):
                codes = np.searchsorted(classes, part.classes)
                differences = part.centroids - centroids[codes]
                fractions = part.counts / np.maximum(counts[codes] + part.counts, 1)
                squared_deviations += (counts[codes] * fractions) @ differences**2
                centroids[codes] += fractions[:, None] * differences
                counts[codes] += part.counts
        return ClassStatistics(classes, counts, centroids, squared_deviations)


class NearestCentroid(AutoRequestMixin, LabelScoreMixin, BaseEstimator):
    """Classify by the nearest class centre.

    With equal priors, distances are measured on the columns as given. Other priors divide each
    column by its within-class standard deviation first, as scikit-learn does. Either way,
    predictions and probabilities come from the same distances.

    Parameters
    ----------
    metric : {"euclidean", "manhattan", "cosine", "inner_product"}, default="euclidean"
        A centre is its class's mean, or its median for "manhattan". Only "euclidean" gives
        probabilities, and the last two need equal priors.
    shrink_threshold : float, default=None
        Move each centre toward the overall mean by this many standard errors in every column.
    priors : {"uniform", "empirical"} or array-like of shape (n_classes,), default="uniform"
    n_jobs : int, default=None
        As in `NearestNeighbors`.

    Attributes
    ----------
    classes_, class_prior_ : ndarray of shape (n_classes,)
    centroids_ : ndarray of shape (n_classes, n_features)
    deviations_ : ndarray of shape (n_classes, n_features)
        Each centre's difference from the overall mean in standard errors, after shrinking.
    within_class_std_dev_ : ndarray of shape (n_features,)
    n_features_in_, feature_names_in_
        As in `NearestNeighbors`.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "metric": [StrOptions(set(_RULES))],
        "shrink_threshold": [Interval(Real, 0, None, closed="neither"), None],
        "priors": ["array-like", StrOptions({"empirical", "uniform"})],
        "n_jobs": [Integral, None],
    }
    _statistics: ClassStatistics | None  # None in a model file of format 1

    def __init__(
        self,
        metric: str = "euclidean",
        *,
        shrink_threshold: float | None = None,
        priors: Any = "uniform",
        n_jobs: int | None = None,
    ) -> None:
        self.metric = metric
        self.shrink_threshold = shrink_threshold
        self.priors = priors
        self.n_jobs = n_jobs

    @atomic_update
    def fit(self, X: Any, y: Any) -> Self:
        """Find the centres. Sparse input stays sparse.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        rows, classes, codes = self._check_batch(X, y, reset=True)
        if len(classes) < 2:
            raise ValueError("The number of classes has to be greater than one; got 1 class.")
        if _are_all_rows_equal(rows):
            raise ValueError("All features have zero variance: the rows cannot be told apart.")
        counts = np.bincount(codes)
        centroids = means = _compute_means(rows, codes, counts)
        if self._get_rule().uses_medians:
            centroids = _compute_medians(rows, codes, counts)
        squares = _sum_squared_deviations(rows, codes, centroids)
        self._set_statistics(ClassStatistics(classes, counts, centroids, squares), means)
        if self._get_rule().uses_medians:
            self._statistics = None  # medians cannot be merged
        return self

    @available_if(lambda self: not self._get_rule().uses_medians)
    @atomic_update
    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Update the centres with more rows, of new classes too, as one `fit` on all would.

        The rows are not kept. Not available for "manhattan", whose medians need all of them.

        Parameters
        ----------
        X, y
            As in `fit`. A batch may have one class, or no rows.
        classes : array-like, default=None
            Classes that have a column in `predict_proba` even while they have no rows.

        Returns
        -------
        self
        """
        reset = not hasattr(self, "centroids_")
        if not reset and self._statistics is None:
            raise ValueError(
                "partial_fit needs the class counts and means, which this model lacks: it was "
                'saved by nearkin 0.1, or fitted with metric="manhattan". Call fit again.'
            )
        if has_no_rows(X):
            check_parameters(self)
            check_empty_table(self, X, reset=reset)
            check_targets(self, y, 0)
        else:
            rows, batch_classes, codes = self._check_batch(X, y, reset=reset)
        declared = np.empty(0) if classes is None else encode_labels(np.ravel(classes))[0]
        zeros = np.zeros((len(declared), self.n_features_in_))
        statistics = ClassStatistics(
            declared, np.zeros(len(declared), int), zeros, zeros.sum(axis=0)
        )
        if not reset and self._statistics is not None:
            statistics = self._statistics.merge(statistics)
        if not has_no_rows(X):
            counts = np.bincount(codes)
            means = _compute_means(rows, codes, counts)
            squares = _sum_squared_deviations(rows, codes, means)
            statistics = statistics.merge(ClassStatistics(batch_classes, counts, means, squares))
        self._set_statistics(statistics, statistics.centroids)
        return self

    def _get_rule(self) -> _CentroidRule:
        """An invalid metric gets the default rule, until `fit` reports it."""
        return _RULES.get(str(self.metric), _CentroidRule())

    def _check_batch(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the rows, their sorted classes, and each row's class code."""
        check_parameters(self)
        rows = check_table(self, X, reset=reset)
        assert_all_finite(rows, input_name="X")
        return rows, *encode_labels(column_or_1d(check_targets(self, y, rows.shape[0]), warn=True))

    def _set_statistics(self, statistics: ClassStatistics, means: np.ndarray) -> None:
        """Derive the fitted attributes. Shrinking is toward the overall mean, for medians too."""
        self._statistics = statistics
        self.classes_, counts, centroids, squares = statistics
        self.class_prior_ = self._compute_priors(counts)
        row_count = max(counts.sum(), 1)
        self.within_class_std_dev_ = np.sqrt(squares / max(1, row_count - np.count_nonzero(counts)))
        # Shrunken centroids: Hastie, Tibshirani and Friedman, The Elements of Statistical
        # Learning, section 18.2.
        scales = self.within_class_std_dev_ + np.median(self.within_class_std_dev_)
        errors = np.sqrt(1 / np.maximum(counts, 1) - 1 / row_count)[:, None] * scales
        overall_mean = counts @ means / row_count
        differences = centroids - overall_mean
        # An empty class has no centroid, and an only class differs from the mean by rounding alone.
        differences[(counts == 0) | (counts == row_count)] = 0
        if self.shrink_threshold:
            shrunken = np.maximum(np.abs(differences) - self.shrink_threshold * errors, 0)
            differences = np.sign(differences) * shrunken
            centroids = overall_mean + differences
        with np.errstate(divide="ignore"):
            self.deviations_ = np.divide(
                differences, errors, out=differences, where=differences != 0
            )
        self.centroids_ = centroids

    def _compute_priors(self, counts: np.ndarray) -> np.ndarray:
        if isinstance(self.priors, str):
            priors = counts if self.priors == "empirical" else np.ones(len(counts))
        else:
            priors = np.asarray(self.priors, np.float64)
            if priors.shape != counts.shape:
                raise ValueError(
                    f"priors needs one value for each of the {len(counts)} classes. To name "
                    "classes that have no rows yet, pass classes to partial_fit."
                )
            if not ((priors >= 0).all() and 0 < priors.sum() < np.inf):
                raise ValueError("priors must be non-negative and finite, and not all zero.")
            if not np.isclose(priors.sum(), 1):
                warn_user("The priors do not sum to 1. Normalizing such that it sums to one.")
        priors = priors * (counts > 0)
        is_similarity = self._get_rule().similarity_offset is not None
        if is_similarity and not _are_priors_equal(priors[counts > 0]):
            raise ValueError(f"metric={self.metric!r} cannot weigh priors. Use priors='uniform'.")
        return priors / (priors.sum() or 1)

    @snapshot_query
    def predict(self, X: Any) -> np.ndarray:
        """Return each query's class, of shape (n_queries,). A tie goes to the first class."""
        queries, present = self._check_queries(X)
        if _are_priors_equal(self.class_prior_[present]):
            _, nearest = self._build_index(self.centroids_[present], queries).find_nearest(
                queries, 1
            )
            return self.classes_[present][nearest[:, 0]]
        return self.classes_[self._compute_scores(queries, present).argmax(axis=1)]

    @available_if(lambda self: not self._get_rule().uses_medians)
    @snapshot_query
    def decision_function(self, X: Any) -> np.ndarray:
        """Return each class's score, (n_queries, n_classes): higher is nearer.

        Two classes give the second's score less the first's, of shape (n_queries,).
        """
        scores = self._compute_scores(*self._check_queries(X))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @available_if(lambda self: self._get_rule().has_probabilities)
    @snapshot_query
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        return log_softmax(self._compute_scores(*self._check_queries(X)), axis=1)

    @available_if(lambda self: self._get_rule().has_probabilities)
    @snapshot_query
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the softmax of the classes' scores, of shape (n_queries, n_classes)."""
        return softmax(self._compute_scores(*self._check_queries(X)), axis=1)

    def _check_queries(self, X: Any) -> tuple[Any, np.ndarray | slice]:
        """Return the queries, and an index of the classes that have rows."""
        if not hasattr(self, "centroids_"):
            check_is_fitted(self, "centroids_")
        if not self.class_prior_.any():
            raise ValueError("No class of non-zero prior has rows. Add some with partial_fit.")
        queries = check_table(self, X, reset=False)
        if self._statistics is None or self._statistics.counts.all():
            return queries, slice(None)
        return queries, self._statistics.counts > 0

    def _build_index(self, centroids: np.ndarray, queries: Any) -> Index:
        # Against dense centroids, sparse queries would be made dense.
        rows = sp.csr_array(centroids) if sp.issparse(queries) else centroids
        return Index(rows, self.metric, n_jobs=self.n_jobs)

    def _compute_scores(self, queries: Any, present: np.ndarray | slice) -> np.ndarray:
        """Return (n_queries, n_classes) scores, which are -inf for the classes not `present`."""
        centroids = self.centroids_[present]
        priors = self.class_prior_[present]
        std_dev = self.within_class_std_dev_
        # With equal priors, one scale for all columns keeps the order that `predict` uses.
        scale = np.sqrt(np.mean(std_dev**2)) or 1.0
        if _are_priors_equal(priors):
            priors = priors.mean()
        else:
            factors = 1 / np.where(std_dev > 0, std_dev, 1)
            queries = (
                queries @ sp.diags_array(factors) if sp.issparse(queries) else queries * factors
            )
            centroids = centroids * factors
            scale = 1.0
        distances = self._build_index(centroids, queries).compute_distances(queries)
        if (offset := self._get_rule().similarity_offset) is not None:
            scores = offset - distances
        else:
            with np.errstate(divide="ignore"):
                scores = 2 * np.log(priors) - (distances / scale) ** 2
        if isinstance(present, slice):
            return scores
        all_scores = np.full((len(scores), len(present)), -np.inf)
        all_scores[:, present] = scores
        return all_scores

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _are_priors_equal(priors: np.ndarray) -> bool:
    return not len(priors) or bool(priors.min() >= priors.max() * (1 - 1e-5))


def _are_all_rows_equal(rows: Any) -> bool:
    if sp.issparse(rows):
        return (rows.max(axis=0) != rows.min(axis=0)).nnz == 0
    return bool((rows[0] == rows[-1]).all() and (rows.max(axis=0) == rows.min(axis=0)).all())


def _compute_means(rows: Any, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (n_classes, n_features) means, with no float64 or dense copy of `rows`."""

    def build_membership(codes: np.ndarray) -> Any:
        csc_parts = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
        return sp.csc_array(csc_parts, shape=(len(counts), len(codes)))

    if sp.issparse(rows):
        return (build_membership(codes) @ rows).toarray() / counts[:, None]
    sums = np.zeros((len(counts), rows.shape[1]))
    for batch in split_range(len(rows), max(len(counts), _BATCH_VALUE_COUNT // rows.shape[1])):
        sums += build_membership(codes[batch]) @ rows[batch].astype(np.float64, copy=False)
    return sums / counts[:, None]


def _compute_medians(rows: Any, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (n_classes, n_features) medians."""
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
    tables = (rows[indices].astype(np.float64, copy=False) for indices in members)
    if sp.issparse(rows):
        return np.array([csc_median_axis_0(table.tocsc()) for table in tables])
    return np.array([np.median(table, axis=0, overwrite_input=True) for table in tables])


def _sum_squared_deviations(rows: Any, codes: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return each column's sum of squared differences from the rows' own centroids."""
    feature_count = rows.shape[1]
    if not sp.issparse(rows):
        squares = np.zeros(feature_count)
        for batch in split_range(len(rows), max(1, _BATCH_VALUE_COUNT // feature_count)):
            differences = centroids.take(codes[batch], axis=0)
            differences -= rows[batch]
            squares += np.einsum("ij,ij->j", differences, differences)
        return squares
    stored = rows.tocoo(copy=True)
    stored.sum_duplicates()
    flat_indices = codes[stored.row] * feature_count + stored.col
    differences = stored.data - centroids.take(flat_indices)
    squares = np.bincount(stored.col, differences**2, feature_count)
    # Each zero that is not stored lies as far from its centroid as the centroid lies from 0.
    stored_counts = np.bincount(flat_indices, minlength=centroids.size).reshape(centroids.shape)
    return squares + ((np.bincount(codes)[:, None] - stored_counts) * centroids**2).sum(axis=0)
