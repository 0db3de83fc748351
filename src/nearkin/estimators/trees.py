"""scikit-learn's tree interface, over an index that chooses its own search method."""

from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_array

from nearkin.estimators.base import Metric
from nearkin.estimators.unsupervised import NearestNeighbors
from nearkin.estimators.voting import split_by_query
from nearkin.search import Request
from nearkin.search.metrics.registry import ALIASES, METRICS


class BallTree:
    """Exact neighbour search, with the interface of scikit-learn's trees.

    The search method is chosen from the data, so `KDTree` and `BallTree` do the same work.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The rows, which are copied.
    leaf_size : int, default=40
        Ignored.
    metric : str, callable or DistanceMetric, default="minkowski"
        As in `NearestNeighbors`.
    sample_weight : ignored
    **kwargs
        The metric's settings, such as `p` or `V`.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_features)
    valid_metrics : list of str
    """

    valid_metrics: ClassVar[list[str]] = [*METRICS, *ALIASES, "pyfunc"]

    def __init__(
        self,
        X: Any,
        leaf_size: int = 40,
        metric: Metric = "minkowski",
        sample_weight: Any = None,
        **kwargs: Any,
    ) -> None:
        p = None if "p" in kwargs else 2
        model = NearestNeighbors(leaf_size=leaf_size, metric=metric, p=p, metric_params=kwargs)
        # A tree has no column names, so frames are matched by position.
        self._model = model.fit(_convert_rows(X))

    @property
    def data(self) -> np.ndarray:
        return self._model._fit_X

    def query(
        self,
        X: Any,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find each query's k nearest rows, ordered by distance and then row index.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
        k : int, default=1
        return_distance : bool, default=True
        dualtree, breadth_first, sort_results : bool
            Ignored. The results are always sorted.

        Returns
        -------
        distances : ndarray of shape (n_queries, k)
            Only with `return_distance`.
        indices : ndarray of shape (n_queries, k)
        """
        return self._model.kneighbors(_convert_rows(X), k, return_distance)

    def query_radius(
        self,
        X: Any,
        r: Any,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> Any:
        """Find the rows within `r` of each query, ordered by distance and then row index.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
        r : float or array-like of shape (n_queries,)
            The radius. A row at exactly that distance is found.
        return_distance : bool, default=False
        count_only : bool, default=False
            Whether to return only the number of rows, which needs little memory.
        sort_results : bool, default=False
            A hint, which needs `return_distance`.

        Returns
        -------
        indices : ndarray of shape (n_queries,), holding arrays or, with `count_only`, counts
        distances : ndarray of shape (n_queries,), holding arrays
            Only with `return_distance`.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be True.")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        model = self._model
        search = model._prepare_search(_convert_rows(X))
        radius = np.ravel(r)[0] if np.size(r) == 1 else r
        if count_only and not np.ndim(radius):
            request = Request(radius=model._check_radius(radius))
            return search.index.search(search.queries, request, None, lambda batch: batch.sizes)
        neighbors = model._search_radius(search, radius, sort_by_distance=True)
        if count_only:
            return neighbors.sizes
        indices = split_by_query(neighbors, neighbors.indices)
        if return_distance:
            return indices, split_by_query(neighbors, neighbors.distances)
        return indices


class KDTree(BallTree):
    """`BallTree` under scikit-learn's other name, with the same parameters and methods."""


def _convert_rows(X: Any) -> Any:
    is_numeric = type(X) is np.ndarray and X.dtype.kind in "fiub"
    return X if is_numeric else check_array(X, accept_sparse="csr", ensure_all_finite=False)
