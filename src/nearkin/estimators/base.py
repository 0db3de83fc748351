"""The base of the estimators that hold training rows: their metric, updates and public searches."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin.estimators.series import unpack_series
from nearkin.estimators.sklearn_internals import HasMethods, Interval, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.training_set import RowIds, TrainingSet
from nearkin.estimators.validation import (
    check_empty_table,
    check_parameters,
    check_table,
    get_metric_params,
    has_no_rows,
    warn_user,
)
from nearkin.estimators.voting import keep_entries, split_by_query
from nearkin.search import Index, Neighbors, Request, RowFilter, exclude_own_rows, get_metric_traits
from nearkin.search.arrays import DeviceTable
from nearkin.search.metrics.registry import resolve_metric
from nearkin.search.neighbors import merge_batches

Metric = str | Callable[..., float]
Constraints = dict[str, list[Any]]

RECALL_CONSTRAINTS: Constraints = {"target_recall": [Interval(Real, 0, 1, closed="right"), None]}
GRAPH_MODES = ("connectivity", "distance")
_RADIUS_BATCH_SIZE = 1024


class Search(NamedTuple):
    """The validated arguments of one query call."""

    index: Index  # type: ignore[assignment]
    queries: Any
    row_filter: RowFilter | None = None
    leaves_one_out: bool = False  # the queries are the training rows
    allowed_count: int | None = None  # rows that pass the user's filter, if there is one

    def check_k(self, k: Any, *, allow_fewer: bool = False) -> int:
        """Return `n_neighbors` as an int. With `allow_fewer`, a filter may lower it."""
        if not isinstance(k, int | np.integer):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value.")
        if k <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}.")
        row_count = len(self.index)
        if self.allowed_count is not None:
            if allow_fewer and self.allowed_count:
                return int(max(1, min(k, self.allowed_count, row_count - self.leaves_one_out)))
            if k > self.allowed_count:
                raise ValueError(
                    f"Only {self.allowed_count} training rows pass row_filter or row_ids, and "
                    f"n_neighbors = {k}. Allow more rows."
                )
        if k > row_count - self.leaves_one_out:
            advice = f"Ask for fewer neighbours, or fit on more than {row_count} sample(s)."
            raise ValueError(
                f"Expected n_neighbors {'<' if self.leaves_one_out else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {row_count}. "
                + (advice if row_count else "The model is empty: add rows with partial_fit.")
            )
        return int(k)


class NeighborsBase(MultiOutputMixin, BaseEstimator):
    """An estimator whose fitted state is a `TrainingSet`.

    To search something else that has the methods of `Index`, such as a sharded index, override
    `_build_index`, and `_check_table` if its tables are not arrays.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "p": [Interval(Real, 0, None, closed="right"), None],
        "metric": [str, callable, HasMethods("pairwise")],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
        "copy": ["boolean"],
        "device": [str],
        **RECALL_CONSTRAINTS,
    }
    algorithm: str
    leaf_size: int
    p: float | None
    metric: Metric
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    copy: bool
    device: str
    target_recall: float | None
    n_features_in_: int
    _training_set: TrainingSet

    def _store_params(self, arguments: dict[str, Any]) -> None:
        """Keep a constructor's `locals()` as attributes, as scikit-learn's contract asks."""
        self.__dict__.update(arguments)
        del self.__dict__["self"]

    def _check_table(self, X: Any, *, reset: bool) -> Any:
        is_sparse = type(X) is not np.ndarray and sp.issparse(X)
        drops_zeros = is_sparse and X.format in ("bsr", "dia", "dok")
        if drops_zeros and get_metric_traits(self.metric).is_precomputed:
            raise TypeError(
                f"Sparse matrix in {X.format!r} format is not supported due to its handling of "
                "explicit zeros, which are distances here. Build it as CSR."
            )
        if self.device != "cpu" and DeviceTable.supports(X):
            return validate_data(self, DeviceTable(X), reset=reset, skip_check_array=True)
        return check_table(self, X, reset=reset)

    def _build_index(self, rows: Any, metric: Metric, params: dict[str, Any]) -> Index:
        """The one method that turns a model's parameters into its index."""
        index = Index(rows, metric, params, self.n_jobs, copy=self.copy)
        return index.with_resources(self.n_jobs, self.device)

    def _check_training_rows(self, X: Any, *, adding: bool, allow_empty: bool) -> Any:
        """Return X as rows to add, or else check the parameters and return it as the first rows."""
        if adding:
            self._check_updatable("partial_fit")
        else:
            check_parameters(self)
            if isinstance(X, NeighborsBase):
                channel_count = X._index.params.get("n_channels", 1)
                X = X._fit_X if channel_count == 1 else unpack_series(X._fit_X, channel_count)
            elif hasattr(X, "query_radius"):  # scikit-learn's KDTree and BallTree
                X = np.asarray(X.data)
        if has_no_rows(X):
            if not allow_empty:
                raise ValueError(
                    "Found array with 0 sample(s), while fit needs at least 1. To start an empty "
                    "model, call partial_fit with an array of shape (0, n_features)."
                )
            return check_empty_table(self, X, reset=not adding)
        rows = self._check_table(X, reset=not adding)
        if get_metric_traits(self.metric).is_precomputed and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"Precomputed matrix must be square, but its shape is {rows.shape}.")
        return rows

    def _store_rows(self, rows: Any, row_ids: Any, *, adding: bool, **row_data: Any) -> Self:
        """Add checked rows to the training set, or start it. `row_data` is as in `TrainingSet`."""
        if adding:
            index = self._training_set.index
            index = index.append_rows(rows) if rows.shape[0] else index
            return self._set_training_set(self._training_set.append(index, row_ids, **row_data))
        ids = RowIds.create(row_ids, rows.shape[0])
        self.effective_metric_, self.effective_metric_params_ = self._resolve_metric()
        index = self._build_index(rows, self.effective_metric_, self.effective_metric_params_)
        self._set_training_set(TrainingSet.create(index, ids, **row_data))
        self._prepare_index()
        return self

    def _prepare_index(self) -> None:
        """Build and calibrate what `target_recall` needs. After an update, a query does that."""
        if self.target_recall is not None and self.__sklearn_is_fitted__():
            self._get_configured_index().prepare_search(self._get_default_request())

    def _get_default_request(self) -> Request:
        """Return the search that the constructor's parameters ask for."""
        raise NotImplementedError

    def _get_configured_index(self) -> Index:
        """Return the index with the current settings, which `set_params` may have changed."""
        index = self._training_set.index.with_resources(self.n_jobs, self.device)
        return index.with_target_recall(self.target_recall)

    def _set_training_set(self, training_set: TrainingSet) -> Self:
        """A subclass also updates whatever it derives from the training set."""
        self._training_set = training_set
        return self

    def _resolve_metric(self) -> tuple[Metric, dict[str, Any]]:
        params = get_metric_params(self)
        if "p" in params and self.p is not None:
            message = "Parameter p is found in metric_params. The one from __init__ is ignored."
            warn_user(message, SyntaxWarning)
        metric, params = resolve_metric(self.metric, self.p, params)
        p = params.get("p") if get_metric_traits(self.metric).takes_p else None
        if p is not None and 0 < p < 1:
            warn_user("Mind that for 0 < p < 1, Minkowski distances break the triangle inequality.")
        return metric, params

    def _prepare_search(self, X: Any, row_filter: Any = None, row_ids: Any = None) -> Search:
        """Validate a query's arguments. X=None queries each training row without itself."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        index = self._get_configured_index()
        allowed_count = None
        if row_filter is not None or row_ids is not None:
            row_filter, allowed_count = self._training_set.row_ids.build_filter(row_filter, row_ids)
        if X is not None:
            return Search(
                index, self._check_table(X, reset=False), row_filter, False, allowed_count
            )
        if not len(index):
            raise ValueError("X=None queries the training rows, and the model is empty.")
        row_filter = exclude_own_rows(np.arange(len(index))) & row_filter
        return Search(index, index.rows, row_filter, True, allowed_count)

    @atomic_update
    def remove(self, indices: Any = None, *, row_ids: Any = None) -> Self:
        """Remove training rows. The rest keep their order and ids, and are renumbered from 0.

        Parameters
        ----------
        indices : array-like of int, or boolean mask of shape (n_samples_fit,), default=None
            The rows to remove, by their positions, as `kneighbors` returns them.
        row_ids : array-like of int or str, default=None
            The rows to remove, by their ids.

        Returns
        -------
        self
        """
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        self._check_updatable("remove")
        indices = self._training_set.row_ids.select(indices, row_ids)
        return self._set_training_set(self._training_set.remove(indices))

    @snapshot_query
    def measure_recall(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> float:
        """Return the fraction of the queries' true neighbours that this model finds.

        It searches twice, once exactly, with the constructor's `n_neighbors`, or `radius` if it has
        no other. A row that ties with a true neighbour counts as one.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            Queries like those that the model will get. A thousand are usually enough.
        row_filter, row_ids
            As in `NearestNeighbors.kneighbors`.

        Returns
        -------
        recall : float
            From 0 to 1. Without `target_recall` it is 1.
        """
        search = self._prepare_search(X, row_filter, row_ids)
        request = self._get_default_request()
        if isinstance(self, KNeighborsMixin):
            request = Request(search.check_k(request.k or None, allow_fewer=True))
        return search.index.measure_recall(search.queries, request, search.row_filter)

    def _check_updatable(self, method: str) -> None:
        if get_metric_traits(self.effective_metric_).is_precomputed:
            raise ValueError(f"{method} cannot change a precomputed matrix. Call fit instead.")

    def _build_graph(self, neighbors: Neighbors, mode: str) -> Any:
        if mode not in GRAPH_MODES:
            raise ValueError(f'Unsupported mode {mode!r}: choose "connectivity" or "distance".')
        edges = neighbors.distances if mode == "distance" else np.ones(len(neighbors.indices))
        csr = sp.csr_array if get_config()["sparse_interface"] == "sparray" else sp.csr_matrix
        shape = neighbors.n_queries, self.n_samples_fit_
        return csr((edges, neighbors.indices, neighbors.offsets), shape=shape)

    @property
    def n_samples_fit_(self) -> int:
        """The number of training rows."""
        return len(self._training_set.index)

    @property
    def row_ids_(self) -> np.ndarray:
        """The id of each training row."""
        return self._training_set.row_ids.to_array()

    @property
    def _index(self) -> Index:
        return self._training_set.index

    @property
    def _fit_X(self) -> Any:
        # Private in scikit-learn too, but the usual way to get at the training rows.
        return self._training_set.index.rows

    def __getstate__(self) -> Any:
        self._prepare_index()  # or the copy would merge its segments, and build other IVF lists
        return super().__getstate__()

    def __sklearn_is_fitted__(self) -> bool:
        return "_training_set" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        traits = get_metric_traits(self.metric)
        tags.input_tags.sparse = not traits.is_series
        tags.input_tags.three_d_array = traits.is_series
        tags.input_tags.pairwise = tags.input_tags.positive_only = traits.is_precomputed
        tags.input_tags.allow_nan = traits.allows_nan
        return tags


class KNeighborsMixin(NeighborsBase):
    """An estimator that finds the k nearest rows."""

    _parameter_constraints: ClassVar[Constraints] = NeighborsBase._parameter_constraints | {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None]
    }
    n_neighbors: int

    @snapshot_query
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        row_filter: Any = None,
        row_ids: Any = None,
    ) -> Any:
        """Find each query's nearest training rows, ordered by distance and then row index.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            The queries. None asks about every training row, leaving out the row itself.
        n_neighbors : int, default=None
            How many to find. None uses the constructor's.
        return_distance : bool, default=True
            Whether to return the distances too.
        row_filter : boolean mask of shape (n_samples_fit,), default=None
            Search only these training rows. There must be at least `n_neighbors` of them.
        row_ids : array-like of int or str, default=None
            The same, by the rows' ids.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Only with `return_distance`.
        indices : ndarray of shape (n_queries, n_neighbors)
            Positions among all training rows. `row_ids_[indices]` gives their ids.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        state, result = self.__dict__, None
        # The usual checks take as long as a small search, which makes those that it needs itself.
        is_usual = row_filter is None and row_ids is None and type(k) is int
        if is_usual and "_training_set" in state and "feature_names_in_" not in state:
            result = self._get_configured_index().search_directly(X, k, keeps_ties=False)
        if result is not None:
            _, indices, distances = result
        else:
            search = self._prepare_search(X, row_filter, row_ids)
            k = search.check_k(k)
            distances, indices = search.index.find_nearest(search.queries, k, search.row_filter)
        return (distances, indices) if return_distance else indices

    @snapshot_query
    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return the result of `kneighbors` as a graph.

        Parameters
        ----------
        X, n_neighbors
            As in `kneighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or the distance.

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)
        """
        return self._build_graph(_flatten_neighbors(*self.kneighbors(X, n_neighbors)), mode)

    @snapshot_query
    def _build_graph_with_self(self, n_neighbors: int, mode: str) -> Any:
        """Return the training rows' graph, in which no duplicate displaces a row's own edge."""
        search = self._prepare_search(None)._replace(leaves_one_out=False)
        k = search.check_k(self.n_neighbors if n_neighbors is None else n_neighbors)
        distances, indices = search.index.find_nearest(search.queries, k)
        own = np.arange(len(indices))
        if get_metric_traits(self.metric).is_nonnegative:  # so a row is its own nearest
            if search.index.target_recall < 1:
                missed = np.flatnonzero((indices != own[:, None]).all(axis=1))
                if len(missed):
                    exact_index = search.index.with_target_recall(None)
                    queries = search.queries[missed]
                    distances[missed], indices[missed] = exact_index.find_nearest(queries, k)
            displaced = (distances[:, 0] == distances[:, -1]) & (indices[:, -1] < own)
            indices[displaced, -1] = own[displaced]
        return self._build_graph(_flatten_neighbors(distances, indices), mode)

    def _get_default_request(self) -> Request:
        return Request(self.n_neighbors or 0)

    def _get_vote_limits(self, search: Search) -> tuple[int, float]:
        return search.check_k(self.n_neighbors, allow_fewer=True), np.inf


def _flatten_neighbors(distances: np.ndarray, indices: np.ndarray) -> Neighbors:
    offsets = np.arange(0, indices.size + 1, indices.shape[1])
    return Neighbors(offsets, indices.ravel(), distances.ravel())


class RadiusNeighborsMixin(NeighborsBase):
    """An estimator that finds all rows within a radius."""

    _parameter_constraints: ClassVar[Constraints] = NeighborsBase._parameter_constraints | {
        # Inner product reports negated products, so its radius may be negative.
        "radius": [Interval(Real, None, None, closed="both"), None]
    }
    radius: float

    @snapshot_query
    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        row_filter: Any = None,
        row_ids: Any = None,
    ) -> Any:
        """Find the training rows within a radius of each query, the boundary included.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            The queries. None asks about every training row, leaving out the row itself.
        radius : float or array-like of shape (n_queries,), default=None
            How far to look. None uses the constructor's.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether to order each result by distance and then row index, or by row index alone.
        row_filter : boolean mask of shape (n_samples_fit,), default=None
            Search only these training rows.
        row_ids : array-like of int or str, default=None
            The same, by the rows' ids.

        Returns
        -------
        distances : ndarray of shape (n_queries,), holding arrays
            Only with `return_distance`.
        indices : ndarray of shape (n_queries,), holding arrays
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        search = self._prepare_search(X, row_filter, row_ids)
        neighbors = self._search_radius(search, radius, sort_results)
        indices = split_by_query(neighbors, neighbors.indices)
        if not return_distance:
            return indices
        return split_by_query(neighbors, neighbors.distances), indices

    @snapshot_query
    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Return the result of `radius_neighbors` as a graph.

        Parameters
        ----------
        X, radius, sort_results
            As in `radius_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or the distance.

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)
        """
        neighbors = self._search_radius(self._prepare_search(X), radius, sort_results)
        return self._build_graph(neighbors, mode)

    def _search_radius(self, search: Search, radius: Any, sort_by_distance: bool) -> Neighbors:
        radius = self.radius if radius is None else radius
        if np.ndim(radius):
            neighbors = self._search_radii(search, np.asarray(radius, np.float64))
        else:
            request = Request(radius=self._check_radius(radius))
            neighbors = search.index.search(search.queries, request, search.row_filter)
        if sort_by_distance:
            return neighbors
        graph = sp.csr_array(neighbors[::-1], shape=(neighbors.n_queries, len(search.index)))
        graph.sort_indices()
        return Neighbors(neighbors.offsets, graph.indices.astype(np.intp, copy=False), graph.data)

    def _search_radii(self, search: Search, radii: np.ndarray) -> Neighbors:
        """Search with a radius for each query."""
        index, queries, row_filter, *_ = search
        index = index.with_target_recall(None)  # a calibration holds for only one radius
        if radii.shape != queries.shape[:1]:
            raise ValueError(f"radius has shape {radii.shape}, but X has {queries.shape[0]} rows.")
        self._check_radius(radii.min())

        def trim_lists(neighbors: Neighbors, batch_radii: np.ndarray) -> Neighbors:
            inside = neighbors.distances <= np.repeat(batch_radii, neighbors.sizes)
            return keep_entries(neighbors, inside)

        # Queries of similar radius are searched together, with the largest of their radii.
        batches = []
        for batch in np.array_split(np.argsort(radii), 1 + len(radii) // _RADIUS_BATCH_SIZE):
            request = Request(radius=float(radii[batch[-1]]))
            batch_filter = None if row_filter is None else row_filter.take_queries(batch)
            neighbors = index.search(
                queries[batch], request, batch_filter, trim_lists, radii[batch]
            )
            batches.append((batch, neighbors))
        return merge_batches(batches)

    def _check_radius(self, radius: Any) -> float:
        minimum = 0 if get_metric_traits(self.effective_metric_).is_nonnegative else -np.inf
        if radius is None or not radius >= minimum:
            raise ValueError(f"radius must be a number from {minimum} up, not {radius}.")
        return float(radius)

    def _get_default_request(self) -> Request:
        return Request(radius=np.inf if self.radius is None else self._check_radius(self.radius))

    def _get_vote_limits(self, search: Search) -> tuple[int, float]:
        return 0, self._check_radius(self.radius)
