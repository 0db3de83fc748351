"""Neighbor search without targets, and neighbor graphs as transformers and as functions."""

from typing import Any, ClassVar, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.base import (
    GRAPH_MODES,
    Constraints,
    KNeighborsMixin,
    Metric,
    NeighborsBase,
    RadiusNeighborsMixin,
)
from nearkin.estimators.sklearn_internals import StrOptions
from nearkin.estimators.snapshots import atomic_update, take_snapshot
from nearkin.search import Request


class UnsupervisedBase(NeighborsBase):
    """An estimator that learns rows alone."""

    @atomic_update
    def fit(self, X: Any, y: Any = None, *, row_ids: Any = None) -> Self:
        """Hold the training rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, or their (n_samples, n_samples) distances if `metric="precomputed"`.
        y : ignored
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            A distinct, stable id for each row. None numbers the rows in order of arrival.

        Returns
        -------
        self
        """
        rows = self._check_training_rows(X, adding=False, allow_empty=row_ids is not None)
        return self._store_rows(rows, row_ids, adding=False)

    @atomic_update
    def partial_fit(self, X: Any, y: Any = None, *, row_ids: Any = None) -> Self:
        """Add training rows, which take the next row indices.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : ignored
        row_ids : array-like of int or str, of shape (n_samples,), default=None
            Required if, and only if, the rows held have given ids. A row with a known id replaces
            the old one, and takes a position at the end.

        Returns
        -------
        self
        """
        adding = self.__sklearn_is_fitted__()
        rows = self._check_training_rows(X, adding=adding, allow_empty=True)
        return self._store_rows(rows, row_ids, adding=adding)


class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin, UnsupervisedBase):
    """Neighbour search, by count or by radius. It is exact unless `target_recall` is given.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many rows `kneighbors` finds.
    radius : float, default=1.0
        How far `radius_neighbors` looks.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Ignored: the search method is chosen from the data. It exists for scikit-learn's callers.
    leaf_size : int, default=30
        Ignored, like `algorithm`.
    metric : str or callable, default="minkowski"
        Any of scikit-learn's names, "inner_product", "gower", "dtw", "precomputed", or a function
        of two 1-D arrays.
    p : float, default=2
        The power of the Minkowski metric: 1 is Manhattan and 2 is Euclidean.
    metric_params : dict, default=None
        The metric's settings, such as `w`, `V`, `VI` or `categorical`.
    n_jobs : int, default=None
        The number of threads. None uses every core the process is allowed.
    copy : bool, default=True
        False borrows the caller's array, which must then not change while the model is in use.
        An `np.memmap` is always borrowed.
    device : str, default="cpu"
        "cuda" or "cuda:N" searches on that GPU, with the same results. It needs the `gpu` extra.
    target_recall : float, default=None
        A number below 1 allows a faster, approximate search that finds this fraction of the true
        neighbours on average. Distances stay exact. It speeds up large, dense tables under the
        Euclidean, cosine and inner product metrics; all others are searched exactly.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with p = 2.
    effective_metric_params_ : dict
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only if X had text column names.
    n_samples_fit_ : int
    row_ids_ : ndarray of shape (n_samples_fit_,)
        The id of each training row.
    """

    _parameter_constraints: ClassVar[Constraints] = (
        KNeighborsMixin._parameter_constraints | RadiusNeighborsMixin._parameter_constraints
    )

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Metric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())


class GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, UnsupervisedBase):
    """A transformer whose output has a column for each training row."""

    _parameter_constraints: ClassVar[Constraints] = {"mode": [StrOptions(set(GRAPH_MODES))]}
    mode: str

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


class KNeighborsTransformer(KNeighborsMixin, GraphTransformer):
    """Turn rows into a sparse graph of their k nearest training rows.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds the distance or 1.
    n_neighbors : int, default=5
        Edges per row. "distance" adds one, since a training row finds itself.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        KNeighborsMixin._parameter_constraints | GraphTransformer._parameter_constraints
    )

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Metric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())

    def transform(self, X: Any) -> Any:
        """Return the CSR graph of shape (n_queries, n_samples_fit), each row nearest first."""
        return self.kneighbors_graph(X, self._count_edges_per_row(), self.mode)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return the training rows' own graph, whose diagonal is always stored."""
        return self.fit(X)._build_graph_with_self(self._count_edges_per_row(), self.mode)

    def _get_default_request(self) -> Request:
        return Request(self._count_edges_per_row())

    def _count_edges_per_row(self) -> int:
        return self.n_neighbors + (self.mode == "distance")


class RadiusNeighborsTransformer(RadiusNeighborsMixin, GraphTransformer):
    """Turn rows into a sparse graph of the training rows within a radius.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds the distance or 1.
    radius, algorithm, leaf_size, metric, p, metric_params, n_jobs, copy, device, target_recall
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, n_samples_fit_
        As in `NearestNeighbors`.
    row_ids_ : ndarray of shape (n_samples_fit_,)
    """

    _parameter_constraints: ClassVar[Constraints] = (
        RadiusNeighborsMixin._parameter_constraints | GraphTransformer._parameter_constraints
    )

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Metric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        copy: bool = True,
        device: str = "cpu",
        target_recall: float | None = None,
    ) -> None:
        self._store_params(locals())

    def transform(self, X: Any) -> Any:
        """Return the CSR graph of shape (n_queries, n_samples_fit), each row nearest first."""
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Metric = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the graph that joins each row to its k nearest.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features), or a fitted NearestNeighbors
    n_neighbors : int
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether an edge holds 1 or the distance.
    metric, p, metric_params, n_jobs
        As in `NearestNeighbors`.
    include_self : bool or "auto", default=False
        Whether each row is one of its own neighbours. "auto" says yes for "connectivity".

    Returns
    -------
    graph : CSR matrix of shape (n_samples, n_samples)
    """
    model = _fit_search_model(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    if _resolve_include_self(include_self, mode):
        return model._build_graph_with_self(n_neighbors, mode)
    return model.kneighbors_graph(None, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Metric = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the graph that joins each row to all those within a radius.

    Parameters
    ----------
    radius : float
    X, mode, metric, p, metric_params, include_self, n_jobs
        As in `kneighbors_graph`.

    Returns
    -------
    graph : CSR matrix of shape (n_samples, n_samples)
    """
    model = _fit_search_model(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    search = model._prepare_search(None)
    if _resolve_include_self(include_self, mode):
        search = search._replace(row_filter=None)
    return model._build_graph(model._search_radius(search, radius, sort_by_distance=False), mode)


def _fit_search_model(X: Any, n_jobs: int | None, **settings: Any) -> NearestNeighbors:
    if isinstance(X, NeighborsBase):
        check_is_fitted(X)
        for name, given in settings.items():
            held = getattr(X, name)
            if given is not held and given != held:
                raise ValueError(f"Got {given} for {name}, while the estimator has {held}.")
        if isinstance(X, NearestNeighbors):
            return take_snapshot(X)
    return NearestNeighbors(n_jobs=n_jobs, copy=False, **settings).fit(X)


def _resolve_include_self(include_self: bool | str, mode: str) -> bool:
    if include_self not in (True, False, "auto"):
        raise ValueError(f'include_self must be True, False or "auto", not {include_self!r}.')
    return mode == "connectivity" if include_self == "auto" else bool(include_self)
