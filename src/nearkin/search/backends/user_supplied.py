"""Back ends for distances that the user supplies: as a Python function, or already computed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.search.backends.base import (
    Candidates,
    Cost,
    Dataset,
    ExhaustiveBackend,
    QueryBatch,
    Workload,
)
from nearkin.search.threads import split_range

_CALL_TIME = 2000  # nanoseconds for a short Python function
_ROWS_PER_CHUNK = 256
_ENTRIES_PER_BATCH = 1 << 17


class CallableBackend(ExhaustiveBackend):
    """Calls function(query, row) on every pair, since nothing says that it is a true metric."""

    max_thread_count = 1  # the function holds the GIL, and may not be thread-safe

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return callable(dataset.metric.distance) and not dataset.is_compiled

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(0, self.dataset.row_count * _CALL_TIME)

    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        function = self.dataset.metric.distance
        matrix = np.empty((queries.shape[0], self.dataset.row_count))
        query_list = _split_rows(queries)
        for chunk in split_range(self.dataset.row_count, _ROWS_PER_CHUNK):
            rows = _split_rows(self.dataset.rows[chunk])
            for query, distances in zip(query_list, matrix[:, chunk], strict=True):
                distances[:] = [_convert_to_float(function(query, row)) for row in rows]
        return matrix


def _split_rows(table: Any) -> list[Any]:
    """Return float64 copies of the rows: vectors, or sparse matrices of one row."""
    table = table.astype(np.float64)
    if sp.issparse(table):
        return [table[row : row + 1] for row in range(table.shape[0])]
    return list(table)


def _convert_to_float(result: Any) -> float:
    try:
        return float(result.item() if isinstance(result, np.ndarray) else result)
    except (TypeError, ValueError):
        raise ValueError(f"A metric function must return one number, not {result!r}.") from None


class PrecomputedBackend(ExhaustiveBackend):
    """Each query holds its own distances. Of a sparse one, only the stored values count."""

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return dataset.metric.distance is None

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(0, self._get_entries_per_row() * 2.0 + 50 * workload.k)

    def get_batch_size(self, workload: Workload) -> int:
        return 1 + _ENTRIES_PER_BATCH // self._get_entries_per_row()

    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        if not sp.issparse(queries):
            return np.array(queries, np.float64, order="C")
        matrix = np.full(queries.shape, np.nan)
        entries = queries.tocoo()
        matrix[entries.row, entries.col] = entries.data
        return matrix

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        graph = batch.queries
        if not sp.issparse(graph):
            for chunk in split_range(len(graph), 1 + _ENTRIES_PER_BATCH // graph.shape[1]):
                (candidates,) = super().find_candidates(batch._replace(queries=graph[chunk]))
                yield candidates._replace(queries=chunk)
            return
        sizes = np.diff(graph.indptr)
        if batch.row_filter.excludes_own_rows:
            entry_queries = np.repeat(np.arange(len(sizes)), sizes)
            own_rows = np.asarray(batch.row_filter.query_keys)[entry_queries]
            sizes[entry_queries[graph.indices == own_rows]] -= 1
        if sizes.min() < batch.request.k:
            raise ValueError(
                f"{batch.request.k} neighbors per samples are required, but some samples have "
                f"only {sizes.min()}. Lower n_neighbors, or store more distances."
            )
        offsets, indices = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
        yield Candidates(slice(None), offsets, indices, graph.data.astype(np.float64))

    def _get_entries_per_row(self) -> int:
        return 1 + self.dataset.rows.size // self.dataset.row_count
