"""The local estimators, over a sharded index."""

from typing import Any

import dask
import numpy as np

from nearkin import estimators as local
from nearkin.distributed.cluster import get_current_client
from nearkin.distributed.partitions import get_columns, partition_table
from nearkin.distributed.sharded import create_sharded_index
from nearkin.estimators.base import Metric, NeighborsBase
from nearkin.estimators.supervised import SupervisedBase
from nearkin.estimators.validation import check_empty_table
from nearkin.search import Index


class ShardedMixin(NeighborsBase):
    """An estimator that leaves a Dask collection's rows on the workers."""

    def _check_table(self, X: Any, *, reset: bool) -> Any:
        if not dask.is_dask_collection(X):
            return super()._check_table(X, reset=reset)
        feature_count = len(get_columns(X))
        empty_table = X._meta if hasattr(X, "columns") else np.empty((0, feature_count))
        check_empty_table(self, empty_table, reset=reset)
        return partition_table(get_current_client() if reset else self._index.rows.client, X)

    def _build_index(self, rows: Any, metric: Metric, params: dict[str, Any]) -> Index:
        if self.device != "cpu":
            raise ValueError(
                f"device={self.device!r} cannot be sharded: workers search on their CPUs. "
                'Pass device="cpu", or use the local estimator.'
            )
        return create_sharded_index(get_current_client(), rows, metric, params)


class ShardedSupervisedMixin(ShardedMixin, SupervisedBase):
    """A sharded estimator whose targets and row weights come to the client."""

    def _check_training_set(
        self, X: Any, y: Any, row_weight: Any, **options: bool
    ) -> tuple[Any, np.ndarray, np.ndarray | None]:
        return super()._check_training_set(*_compute_targets(X, y, row_weight), **options)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the local estimator's score. Each argument may be a Dask collection."""
        return super().score(*_compute_targets(X, y, sample_weight))


def _compute_targets(X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Return X persisted on the workers, and `y` and `weights` in memory."""
    client = get_current_client()
    # Computed separately, the columns of one shuffled frame could come out in different orders.
    X, y, weights = dask.persist(X, y, weights, traverse=False, scheduler=client)
    return X, *dask.compute(y, weights, traverse=False, scheduler=client)


class NearestNeighbors(ShardedMixin, local.NearestNeighbors):
    """`nearkin.NearestNeighbors` with its rows on the workers of the current Dask client.

    Parameters and attributes are those of the local class, and so are the answers, bit for bit.
    Rows and queries, of shape (n_rows, n_features), may be Dask arrays, Dask frames or anything
    that the local class takes. Answers are NumPy arrays, and number the rows by their position in
    the whole table. Each worker searches on the threads that it was started with, whatever `n_jobs`
    is.
    """


class KNeighborsClassifier(ShardedSupervisedMixin, local.KNeighborsClassifier):
    """`nearkin.KNeighborsClassifier` with its rows on the workers of the current Dask client.

    It takes what `nearkin.distributed.NearestNeighbors` takes. `y` and `row_weight`, of shape
    (n_rows,), may be Dask collections too, in any chunks, and are held by the client.
    """


class KNeighborsRegressor(ShardedSupervisedMixin, local.KNeighborsRegressor):
    """`nearkin.KNeighborsRegressor` with its rows on the workers of the current Dask client.

    It takes what `nearkin.distributed.KNeighborsClassifier` takes.
    """
