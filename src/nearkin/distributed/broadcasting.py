"""A local model on every worker, for when it is the queries that are many."""

import copy
from functools import cached_property
from itertools import cycle
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Future
from sklearn.utils.validation import check_is_fitted

from nearkin.distributed.cluster import (
    acquire_worker_threads,
    get_current_client,
    submit_task,
    upload_value,
)
from nearkin.distributed.partitions import locate_errors, split_for_workers, to_delayed_rows
from nearkin.distributed.sharded import create_sharded_index
from nearkin.estimators.base import NeighborsBase
from nearkin.search import get_metric_traits


class Broadcast:
    """A fitted local model that predicts on the workers of the current Dask client.

    Parameters
    ----------
    model : estimator
        Any fitted nearkin classifier or regressor that fits in one worker's memory. It is copied
        to the workers on first use.

    Attributes
    ----------
    classes_, n_features_in_, ...
        The model's fitted attributes.
    """

    def __init__(self, model: Any) -> None:
        check_is_fitted(model)
        self.model, self._client = model, get_current_client()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.endswith("_"):
            raise AttributeError(f"'Broadcast' object has no attribute {name!r}")
        return getattr(self.model, name)

    def predict(self, X: Any) -> Any:
        """Predict each row's target.

        Parameters
        ----------
        X : Dask array, frame or series of n_queries rows, a table in memory, or None
            None predicts each training row from the others, which are then sharded, not copied.

        Returns
        -------
        y : array of shape (n_queries,) or (n_queries, n_outputs)
            For a Dask collection, a lazy Dask array with a chunk for each partition.
        """
        return self._call_method("predict", X)

    def predict_proba(self, X: Any) -> Any:
        """Like `predict`, for the classes' shares of the vote: (n_queries, n_classes)."""
        return self._call_method("predict_proba", X)

    @cached_property
    def _model_future(self) -> Future:
        return upload_value(self._client, self.model)

    @cached_property
    def _worker_copies(self) -> list[Future]:
        # Each worker's copy has a key of its own, or Dask would drop it between two calls.
        copies = [
            upload_value(self._client, self._model_future, worker)
            for worker in self._client.nthreads()
        ]
        return copies or [self._model_future]

    def _call_method(self, method: str, X: Any) -> Any:
        if X is None:
            return getattr(self._shard_estimator(), method)(None)
        if dask.is_dask_collection(X):
            return self._call_lazily(method, X)
        shape = X.shape if hasattr(X, "shape") else (len(X),)
        if shape[0] == 0:
            return getattr(self.model, method)(X)  # which raises the error
        results = [
            submit_task(self._client, _call_on_worker, model, method, X[rows], rows.start)
            for model, rows in zip(
                cycle(self._worker_copies), split_for_workers(self._client, *shape[:2])
            )
        ]
        return np.concatenate(self._client.gather(results))

    def _shard_estimator(self) -> Any:
        """Return the estimator that does the model's voting, with its rows on the workers."""
        estimator = copy.copy(getattr(self.model, "estimator_", self.model))
        reducers = getattr(self.model, "reducers", ())
        if (
            reducers
            or getattr(self.model, "novelty_threshold", None) is not None
            # Two spaces, and kriging, need more than one search of one index.
            or getattr(self.model, "embedding_", None)
            or getattr(self.model, "weights_", None) == "kriging"
            or not isinstance(estimator, NeighborsBase)
            or get_metric_traits(estimator.metric).is_precomputed
        ):
            return self.model  # which predicts locally, or raises the error
        index = estimator._index  # its params hold whatever was estimated from the whole table
        sharded = create_sharded_index(self._client, index.rows, index.metric, index.params)
        estimator._training_set = estimator._training_set._replace(index=sharded)
        return estimator

    def _call_lazily(self, method: str, X: Any) -> da.Array:
        query_chunks = to_delayed_rows(X)
        empty_result = self._get_empty_result(method, query_chunks)
        sizes = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(query_chunks)
        chunks = [
            da.from_delayed(
                dask.delayed(_call_on_chunk)(empty_result, self._model_future, method, chunk),
                (size, *empty_result.shape[1:]),
                meta=empty_result,
            )
            for chunk, size in zip(query_chunks, sizes, strict=True)
        ]
        return da.concatenate(chunks)

    def _get_empty_result(self, method: str, query_chunks: list[Any]) -> np.ndarray:
        """Find the results' dtype and shape, which Dask needs in advance, from the first row."""
        for chunk in query_chunks:
            first = self._client.compute(dask.delayed(_take_first_row)(chunk))
            if submit_task(self._client, np.shape, first).result()[0]:
                result = submit_task(
                    self._client, _call_on_worker, self._model_future, method, first
                ).result()
                # The label for a query with no neighbours may be longer than any class's.
                outlier_label = (
                    getattr(self, "outlier_label_", None) if method == "predict" else None
                )
                return result[:0].astype(np.append(result, outlier_label or result).dtype)
        raise ValueError("Input is empty: it has no rows.")


def _take_first_row(chunk: Any) -> Any:
    return getattr(chunk, "iloc", chunk)[:1]


def _call_on_worker(model: Any, method: str, queries: Any, start: int = 0) -> np.ndarray:
    with acquire_worker_threads() as thread_count, locate_errors(start):
        names = [name for name in model.get_params() if name.rpartition("__")[2] == "n_jobs"]
        results = getattr(model.set_params(**dict.fromkeys(names, thread_count)), method)(queries)
    if isinstance(results, list):
        raise ValueError(f"{method} for several outputs cannot be broadcast. Fit a model for each.")
    return results


def _call_on_chunk(empty_result: np.ndarray, model: Any, method: str, queries: Any) -> np.ndarray:
    if queries.shape[0] == 0:
        return empty_result
    return _call_on_worker(model, method, queries).astype(empty_result.dtype, copy=False)
