"""A table whose rows lie on the workers, in consecutive partitions."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any, NamedTuple, NoReturn

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, Future
from sklearn.utils.validation import check_array

from nearkin.distributed.cluster import count_workers, submit_task, upload_value
from nearkin.search.arrays import RemoteTable
from nearkin.search.metrics.dtw import pad_series
from nearkin.search.neighbors import compute_offsets
from nearkin.search.threads import split_range

_MAX_UPLOADED_VALUES = 1 << 24  # in one partition of a table from the client


class Partition(NamedTuple):
    """`future` gives something that takes row indices: an array, a CSR matrix or a shard."""

    future: Future
    row_count: int
    checksum: int


class PartitionedTable(RemoteTable):
    """Row i of the table is row i - starts[p] of partition p. No partition is empty."""

    def __init__(self, client: Client, partitions: Sequence[Partition], feature_count: int) -> None:
        self.client = client
        self.partitions = list(partitions)
        self.starts = compute_offsets(np.array([partition.row_count for partition in partitions]))
        self.shape = int(self.starts[-1]), feature_count

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A model fitted by nearkin.distributed cannot be pickled or copied, because its rows "
            "are on the cluster. Keep the data, and fit again."
        )

    def __getitem__(self, rows: np.ndarray | slice) -> Any:
        indices = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        distinct, inverse = np.unique(indices, return_inverse=True)
        chunks = self.client.gather(list(map(self.submit_take, self.split_indices(distinct))))
        if sp.issparse(chunks[0]):
            return sp.vstack(chunks)[inverse]
        # Only partitions of time series may differ in width.
        return np.vstack([pad_series(chunk, self.shape[1]) for chunk in chunks])[inverse]

    def select_rows(self, indices: np.ndarray) -> "PartitionedTable":
        futures = list(map(self.submit_take, self.split_indices(indices)))
        return PartitionedTable(self.client, _describe_futures(self.client, futures), self.shape[1])

    def split_indices(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Split ascending row indices at the partitions' boundaries."""
        return filter(len, np.split(indices, np.searchsorted(indices, self.starts[1:-1])))

    def submit_take(self, indices: np.ndarray) -> Future:
        """Return some rows of one partition, left on the cluster."""
        position = np.searchsorted(self.starts, indices[0], "right") - 1
        future = self.partitions[position].future
        return submit_task(self.client, getitem, future, indices - self.starts[position])


def partition_table(client: Client, table: Any) -> PartitionedTable:
    """Compute a Dask array or frame on the workers, or upload a table from the client."""
    if isinstance(table, PartitionedTable):
        return table
    feature_count = len(get_columns(table))
    if dask.is_dask_collection(table):
        futures = client.compute(
            list(map(dask.delayed(_convert_partition), to_delayed_rows(table)))
        )
        if not (partitions := _describe_futures(client, futures)):
            raise ValueError(f"Input is empty: 0 rows by {feature_count} columns.")
    else:
        chunks = split_for_workers(client, *table.shape[:2])
        partitions = _describe_futures(client, [upload_value(client, table[it]) for it in chunks])
    return PartitionedTable(client, partitions, feature_count)


def _describe_futures(client: Client, futures: Sequence[Future]) -> list[Partition]:
    """Wait for some tables, and return those that are not empty as partitions."""
    summaries = client.gather([submit_task(client, summarize_rows, future) for future in futures])
    partitions = (Partition(future, *it) for future, it in zip(futures, summaries, strict=True))
    return [partition for partition in partitions if partition.row_count]


def get_columns(table: Any) -> Sequence[Any]:
    """Return a frame's column names, or an array's column indices."""
    if table.ndim != 2:
        raise ValueError(f"Expected a table of rows and columns, not {table.ndim} dimensions.")
    if hasattr(table, "columns"):
        return table.columns
    if np.isnan(table.shape[1]):
        raise ValueError("The array's width is unknown. Call its compute_chunk_sizes() first.")
    return range(table.shape[1])


def to_delayed_rows(collection: Any) -> list[Any]:
    """Return a Dask collection's chunks of whole rows, as delayed values."""
    if hasattr(collection, "columns"):
        align = dask.delayed(_align_columns)
        return [align(chunk, list(collection.columns)) for chunk in collection.to_delayed()]
    if not isinstance(collection, da.Array):
        return collection.to_delayed()
    if any(count > 1 for count in collection.numblocks[1:]):
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    # Optimizing here drops annotations such as `retries`, which Dask keeps where fusion is off.
    is_fused = dask.config.get("optimization.fuse.active", None) is not False
    return list(collection.to_delayed(optimize_graph=is_fused).ravel())


def _align_columns(frame: Any, columns: list[Any]) -> Any:
    """Dask does not ensure that a partition has its frame's columns, or has them in order."""
    if list(frame.columns) == columns:
        return frame
    if set(frame.columns) != set(columns):
        raise ValueError(
            f"A partition has the columns {list(frame.columns)}, but the frame has {columns}."
        )
    return frame[columns]


def split_for_workers(client: Client, row_count: int, feature_count: int = 1) -> list[slice]:
    """Split rows into chunks of bounded size, the same number for each worker."""
    worker_count = count_workers(client)
    chunks_per_worker = 1 + row_count * feature_count // (worker_count * _MAX_UPLOADED_VALUES)
    return split_range(row_count, max(1, -(-row_count // (worker_count * chunks_per_worker))))


def _convert_partition(chunk: Any) -> Any:
    """Convert one partition as the local estimators convert a whole table."""
    if chunk.shape[0] == 0:
        return np.empty(chunk.shape)
    return check_array(chunk, accept_sparse="csr", order="C", ensure_all_finite=False)


def summarize_rows(rows: Any) -> tuple[int, int]:
    """Return the number of rows and a checksum of their values."""
    values = rows.data if sp.issparse(rows) else rows
    return rows.shape[0], zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


@contextmanager
def locate_errors(start: int) -> Iterator[None]:
    """Add to a ValueError about a chunk of a table the row that the chunk starts at."""
    try:
        yield
    except ValueError as error:
        if start == 0:
            raise
        raise ValueError(f"In the part that starts at row {start:,}: {error}") from error
