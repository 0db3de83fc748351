"""The sharded back end: each partition is a local `Index` on a worker, and their results merge.

Ties and radii leave a query's list unbounded, so every list is truncated to `capacity` entries,
with capacity > k. A merged list that is shorter than `capacity` is complete. For what truncation
drops is tied with the last entry that it keeps (or, in a radius search, qualifies as much), so if
the merge would have kept a dropped entry, it keeps all `capacity` of the others too.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Future

from nearkin.distributed.cluster import acquire_worker_threads, submit_task, upload_value
from nearkin.distributed.partitions import (
    Partition,
    PartitionedTable,
    locate_errors,
    partition_table,
    summarize_rows,
)
from nearkin.search import Index, Neighbors, Request, RowFilter, get_metric_traits
from nearkin.search.backends.base import Backend, Candidates, Dataset, QueryBatch, Workload
from nearkin.search.metrics.registry import depends_on_rows
from nearkin.search.neighbors import concatenate_ranges
from nearkin.search.refine import merge_neighbors
from nearkin.search.threads import split_range

_MAX_BLOCK_ENTRIES = 1 << 21  # neighbors in one task's result, unless one query has more
_MAX_BLOCK_VALUES = 1 << 20  # in one block of queries
_PREFETCHED_BLOCKS = 3  # workers search these while the client merges and votes
_TIE_CAPACITY = 64  # on the first attempt
_CAPACITY_GROWTH = 32
_FAN_IN = 8  # results merged at once

_PARAM_DESCRIPTIONS = {
    "V": "each column's variance, X.var(axis=0, ddof=1)",
    "VI": "the inverse of the columns' covariance matrix",
    "ranges": "each column's largest value less its smallest",
}


def create_sharded_index(
    client: Client, rows: Any, metric: Any, params: Mapping[str, Any]
) -> Index:
    """Return an index whose rows stay on the workers. Its queries may be partitioned too."""
    traits = get_metric_traits(metric)
    if traits.is_precomputed:
        raise ValueError(f'metric="{metric}" cannot be sharded. Use the local estimator.')
    if depends_on_rows(traits, params):
        name = traits.estimated_params[0]
        raise ValueError(
            f'metric="{metric}" depends on the whole table, which no shard sees. '
            f'Pass metric_params={{"{name}": ...}} with {_PARAM_DESCRIPTIONS[name]}.'
        )
    table = ShardedTable(client, [], rows.shape[1], metric, dict(params)).append_rows(rows)
    return Index(table, metric, params, backend=ShardedBackend)


class Shard:
    """An index of one partition, whose first row is row `start` of the whole table."""

    def __init__(
        self,
        rows: Any,
        start: int,
        summary: tuple[int, int],
        metric: Any,
        params: Mapping[str, Any],
    ) -> None:
        # Recovery computes a partition again. Other rows would silently get the old labels.
        if summarize_rows(rows) != summary:
            raise ValueError(
                f"The partition that starts at row {start:,} was lost, and came back with other "
                "rows: its file has changed, or it was shuffled or drawn at random. Fit again, "
                "on data that is the same every time it is read."
            )
        with locate_errors(start):
            self.index = Index(rows, metric, params, n_jobs=1)

    def __getitem__(self, indices: np.ndarray) -> Any:
        return self.index.take_rows(indices)

    def __sizeof__(self) -> int:
        # By this the scheduler knows to bring the queries to the shard, not the reverse.
        return sizeof(self.index.rows)


class ShardedTable(PartitionedTable):
    """A table whose partitions are each a `Shard`."""

    def __init__(
        self,
        client: Client,
        shards: Sequence[Partition],
        feature_count: int,
        metric: Any,
        params: Mapping[str, Any],
    ) -> None:
        super().__init__(client, shards, feature_count)
        self._metric_args = metric, params

    def select_rows(self, indices: np.ndarray) -> "ShardedTable":
        empty = ShardedTable(self.client, [], self.shape[1], *self._metric_args)
        return empty.append_rows(super().select_rows(indices))

    def append_rows(self, rows: Any) -> "ShardedTable":
        """Index each new partition, and wait, so that an invalid value is reported by `fit`."""
        table = partition_table(self.client, rows)
        shards = []
        for partition, start in zip(table.partitions, table.starts.tolist(), strict=False):
            arguments = partition.future, self.shape[0] + start, partition[1:], *self._metric_args
            shards.append(partition._replace(future=submit_task(self.client, Shard, *arguments)))
        for shard in shards:
            if error := shard.future.exception():
                raise error
        width = max(self.shape[1], table.shape[1])  # added time series may be longer
        return ShardedTable(self.client, self.partitions + shards, width, *self._metric_args)


class ShardedBackend(Backend):
    """The client's side: it sends blocks of queries to every shard, and merges their results."""

    is_automatic = False
    max_thread_count = 1

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return isinstance(dataset.rows, ShardedTable)

    def estimate_cost(self, workload: Workload) -> None:
        return None

    def get_batch_size(self, workload: Workload) -> int:
        return sys.maxsize  # one batch, so that partitioned queries stay on the workers

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        if batch.row_filter.required is not None:
            raise ValueError("A sharded index does not support the filter require_values.")
        # A query whose list is full is searched again, with a larger capacity in a smaller block.
        pending = np.arange(batch.queries.shape[0])
        capacity = 2 * batch.request.k + _TIE_CAPACITY
        while len(pending):
            truncated = []
            for block, neighbors in self._search_blocks(batch, pending, capacity):
                is_complete = neighbors.sizes < capacity
                truncated.append(block[~is_complete])
                if is_complete.any():
                    yield Candidates(
                        block[is_complete], *neighbors.take(np.flatnonzero(is_complete))
                    )
            pending = np.concatenate(truncated)
            capacity *= _CAPACITY_GROWTH

    def _search_blocks(
        self, batch: QueryBatch, query_indices: np.ndarray, capacity: int
    ) -> Iterator[tuple[np.ndarray, Neighbors]]:
        """Yield each block's query indices and merged lists, in order."""
        client, queries = self.dataset.rows.client, batch.queries
        in_flight: deque[tuple[np.ndarray, list[Future]]] = deque()

        def gather_oldest() -> tuple[np.ndarray, Neighbors]:
            block, results = in_flight.popleft()
            return block, _merge_results(batch.request, capacity, *client.gather(results))

        is_remote = isinstance(queries, PartitionedTable)
        size = max(1, min(_MAX_BLOCK_ENTRIES // capacity, _MAX_BLOCK_VALUES // queries.shape[1]))
        for indices in queries.split_indices(query_indices) if is_remote else [query_indices]:
            for block in (indices[chunk] for chunk in split_range(len(indices), size)):
                values = (
                    queries.submit_take(block)
                    if is_remote
                    else upload_value(client, queries[block])
                )
                in_flight.append((block, self._submit_block(batch, block, values, capacity)))
                if len(in_flight) > _PREFETCHED_BLOCKS:
                    yield gather_oldest()
        while in_flight:
            yield gather_oldest()

    def _submit_block(
        self, batch: QueryBatch, block: np.ndarray, queries: Future, capacity: int
    ) -> list[Future]:
        """Search every shard, and merge on the workers until few results are left."""
        table, request = self.dataset.rows, batch.request
        row_filter = batch.row_filter.take_queries(block)
        results = []
        for shard, start in zip(table.partitions, table.starts.tolist(), strict=False):
            shard_filter = row_filter.slice_rows(start, start + shard.row_count)
            arguments = shard.future, start, queries, block[0], request, shard_filter, capacity
            results.append(submit_task(table.client, _search_shard, *arguments))
        while len(results) > _FAN_IN:
            results = [
                submit_task(table.client, _merge_results, request, capacity, *results[chunk])
                for chunk in split_range(len(results), _FAN_IN)
            ]
        return results


def _search_shard(
    shard: Shard,
    start: int,
    queries: Any,
    first_query: int,
    request: Request,
    row_filter: RowFilter,
    capacity: int,
) -> Neighbors:
    """Return one shard's truncated lists, with the row indices of the whole table."""

    def reduce(neighbors: Neighbors) -> Neighbors:
        return _truncate_lists(neighbors._replace(indices=neighbors.indices + start), capacity)

    row_count = len(shard.index)
    if row_filter.excludes_own_rows and request.k >= row_count:
        # A query from another shard may find every row, which `Index.search` would refuse.
        row_filter = row_filter._replace(row_keys=np.arange(row_count, dtype=np.int32))
    request = request._replace(k=min(request.k, row_count))
    with acquire_worker_threads() as thread_count, locate_errors(first_query):
        return shard.index.with_resources(thread_count).search(queries, request, row_filter, reduce)


def _merge_results(request: Request, capacity: int, *results: Neighbors) -> Neighbors:
    return _truncate_lists(merge_neighbors(results, request), capacity)


def _truncate_lists(neighbors: Neighbors, capacity: int) -> Neighbors:
    if neighbors.sizes.max() <= capacity:
        return neighbors
    sizes = np.minimum(neighbors.sizes, capacity)
    offsets, positions = concatenate_ranges(neighbors.offsets[:-1], sizes)
    return Neighbors(offsets, neighbors.indices[positions], neighbors.distances[positions])
