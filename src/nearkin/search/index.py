"""The index: an immutable set of rows and a metric, with one entry point for searches.

The rows lie in a few segments, each with its own planner. An append adds a segment and merges the
small ones at the end, as an LSM tree does. A removal marks tombstones, which searches apply as a
mask, until there are enough to repay compacting the segment. So a new index shares nearly
everything with the old one, and neither writes to what they share.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from nearkin.search.approximate import ApproximatePlanner, IvfState, count_recalled
from nearkin.search.arrays import DeviceTable, RemoteTable, as_read_only, take_rows, validate_table
from nearkin.search.backends import create_gpu_backend
from nearkin.search.backends.base import Backend
from nearkin.search.duplicates import find_distinct_rows, has_many_duplicates
from nearkin.search.filters import ALL_ROWS, RowFilter
from nearkin.search.metrics.dtw import pad_series
from nearkin.search.metrics.registry import create_metric, depends_on_rows, validate_metric
from nearkin.search.neighbors import Neighbors, Request, ResultCollector, create_empty_neighbors
from nearkin.search.refine import merge_neighbors
from nearkin.search.runs import SearchTask, select_queries
from nearkin.search.threads import get_thread_count, split_range
from nearkin.search.warm_up import compile_fallback, current_phase, warm_up_planner
from nearkin.simd.compiling import KernelNotReadyError, defer_compilation

_SEGMENT_RATIO = 8  # a segment is rewritten once the rows after it, or its tombstones, pass 1 in 8
_SMALL_SEGMENT_SIZE = 1 << 16  # values; a smaller segment is rewritten by every update
_MIN_DEDUPLICATED_QUERIES = 2048
_MIN_PARALLEL_VALUES = 1 << 16
_MAX_DENSIFIED_VALUES = 1 << 20
_NO_INDICES = np.empty(0, np.int64)


class Index:
    """Exact search over `rows`: a 2-D array of any real dtype and order, or a sparse matrix.

    An index never changes, so any number of threads may search it. `append_rows` and
    `remove_rows` return a new one. It may have zero rows.

    `metric` is a name or a callable, and `params` holds its parameters (`p`, `w`, `V`, `VI`).
    Afterwards `params` also holds those that were estimated from the rows, and `given_params` does
    not. With `copy`, the index owns its rows, unless they are an `np.memmap`. Queries may be dense
    or sparse, whatever the rows are. Invalid values raise ValueError.

    `backend`, a name in `backends.BACKENDS` or a class, takes precedence over the planner's choice.
    Its constructor gets `backend_options` as keyword arguments.
    For searches on a GPU, see `with_resources`. Rows and queries may then be a `DeviceTable`.
    For approximate search, see `with_target_recall`. `ivf_segments` restores what an index of the
    same rows and metric returned from `export_ivf_segments`.
    """

    def __init__(
        self,
        rows: Any,
        metric: str | Callable[..., float] = "euclidean",
        params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        *,
        copy: bool = False,
        backend: str | type[Backend] | None = None,
        backend_options: Mapping[str, Any] | None = None,
        ivf_segments: Sequence[tuple[int, IvfState | None]] = (),
    ) -> None:
        self.metric = metric
        self.n_jobs = n_jobs
        self.device = "cpu"
        self.target_recall = 1.0
        self.backend = backend
        self.backend_options = dict(backend_options or {})
        self.given_params = {
            name: deepcopy(value) if hasattr(value, "__array__") or type(value) is list else value
            for name, value in (params or {}).items()
        }
        self.traits = validate_metric(metric, self.given_params)
        copy = copy and not isinstance(rows, np.memmap)
        table = self._validate_table(rows, self._get_thread_count(rows, 1), copy=copy)
        self._row_count, self.feature_count = table.shape
        self.is_sparse = type(table) is not np.ndarray and sp.issparse(table)
        self._is_remote = type(table) is not np.ndarray and isinstance(table, RemoteTable)
        self._dtype = _get_visible_dtype(rows, table)
        self._set_metric(table)
        planner = self._create_planner(table, is_first=True)
        self._segments: tuple[_Segment, ...] = (_Segment(planner),)
        self._has_stale_metric = False
        # The first search waits for its kernels. Updates and copies of the index share this flag.
        self._first_search = SimpleNamespace(is_finished=False)
        if ivf_segments:
            self._segments = tuple(self._restore_segments(table, ivf_segments))

    def __len__(self) -> int:
        return self._row_count

    def __reduce__(self) -> tuple[Any, ...]:
        create = partial(
            Index,
            backend=self.backend,
            backend_options=self.backend_options,
            ivf_segments=self.export_ivf_segments(),
        )
        return create, (self.rows, self.metric, self.given_params, self.n_jobs)

    @property
    def params(self) -> dict[str, Any]:
        return self._refitted._params if self._has_stale_metric else self._params

    @property
    def rows(self) -> Any:
        """All rows, in the dtype given. After an update this may have to concatenate them."""
        tables = [segment.get_live_rows() for segment in self._segments]
        return tables[0] if self._is_remote else self._restore_dtype(_concatenate(tables))

    def take_rows(self, indices: np.ndarray) -> Any:
        """Return `rows[indices]`, in time proportional to the result."""
        if len(self._segments) == 1 and self._segments[0].live_mask is None:
            rows = self._segments[0].rows[indices]
            return rows if self._is_remote else self._restore_dtype(rows)
        indices = self._normalize_indices(indices)
        positions, tables = [], []
        for start, segment in self._iterate_segments():
            inside = np.flatnonzero((indices >= start) & (indices < start + segment.live_count))
            positions.append(inside)
            tables.append(segment.rows[segment.to_stored_indices(indices[inside] - start)])
        return self._restore_dtype(_concatenate(tables)[np.argsort(np.concatenate(positions))])

    def with_resources(self, n_jobs: int | None, device: str = "cpu") -> Self:
        """Return an index that shares everything with this one, but runs on other resources."""
        if n_jobs == self.n_jobs and device == self.device:
            return self
        if device not in ("cpu", self.device):  # raises for a device that cannot search these rows
            create_gpu_backend(self._segments[0].planner.dataset, device)
        return self._replace_settings(n_jobs=n_jobs, device=device)

    def with_target_recall(self, target_recall: float | None) -> Self:
        """Return an index that shares everything with this one, and may miss some neighbors.

        On average its searches find at least this fraction of them. None is 1: exact search.
        """
        target_recall = 1.0 if target_recall is None else float(target_recall)
        if target_recall == self.target_recall:
            return self
        if not 0 < target_recall <= 1:
            raise ValueError(f"target_recall must be above 0 and at most 1, not {target_recall}.")
        return self._replace_settings(target_recall=target_recall)

    def prepare_search(self, request: Request) -> None:
        """Build and calibrate the inverted files that the request would use, if any."""
        if self.target_recall < 1 and self.device == "cpu":
            request = request._replace(target_recall=self.target_recall)
            for segment in self._segments:
                segment.planner.prepare_search(request, get_thread_count(self.n_jobs))

    def export_ivf_segments(self) -> list[tuple[int, IvfState | None]]:
        """Return each segment's row count and inverted file, or nothing if none has been built."""
        states = [segment.planner.export_state(segment.live_mask) for segment in self._segments]
        row_counts = [segment.live_count for segment in self._segments]
        return list(zip(row_counts, states, strict=True)) if any(states) else []

    def measure_recall(
        self, queries: Any, request: Request, row_filter: RowFilter | None = None
    ) -> float:
        """Return the fraction of the true neighbors that `search` finds: 1 if none exist."""
        found = self.search(queries, request, row_filter)
        expected = self.with_target_recall(None).search(queries, request, row_filter)
        total = len(expected.indices)
        return float(count_recalled(found, expected).sum() / total) if total else 1.0

    def append_rows(self, rows: Any) -> "Index":
        """Return an index that also has a copy of `rows`, which take the next row indices."""
        self._check_updatable()
        if self._is_remote:
            return self._rebuild(self.rows.append_rows(rows))
        if type(rows) is DeviceTable:  # segments are merged on the host
            rows = np.asarray(rows)
        table = self._validate_queries(rows, self._get_thread_count(rows, 1), copy=True)
        dtype = _get_visible_dtype(rows, table)
        if not self._row_count:  # the first rows decide the format and the dtype
            return self._rebuild(table.astype(dtype, copy=False))
        if table.shape[1] > self.feature_count:  # only series may differ in width
            return self._rebuild(_concatenate([pad_series(self.rows, table.shape[1]), table]))
        if table.shape[1] < self.feature_count:
            table = as_read_only(pad_series(table, self.feature_count))
            dtype = table.dtype
        if sp.issparse(table) and not self.is_sparse:
            table = validate_table(table.toarray(), self.traits.allows_nan, 1)
        segments = list(self._get_latest_segments())
        tables = [table]
        size = _get_size(table)
        while segments and _get_size(segments[-1].rows) <= max(
            _SEGMENT_RATIO * size, _SMALL_SEGMENT_SIZE
        ):
            tables.insert(0, segments.pop().get_live_rows())
            size += _get_size(tables[0])
        successor = self._create_successor(self._row_count + table.shape[0])
        successor._dtype = np.result_type(self._dtype, dtype)
        table = _concatenate(tables)
        if (
            not (segments or successor._has_stale_metric)
            and table.shape[0] > 2 * self._metric_row_count
        ):
            successor._set_metric(table)  # a lower bound is tuned to a sample of the rows
        successor._segments = (*segments, _Segment(successor._create_planner(table, not segments)))
        return successor

    def remove_rows(self, indices: np.ndarray) -> "Index":
        """Return an index without these rows. The rest keep their order and are renumbered."""
        self._check_updatable()
        indices = np.unique(self._normalize_indices(indices))
        if self._is_remote:
            return self._rebuild(self.rows.select_rows(np.delete(np.arange(len(self)), indices)))
        if len(indices) == self._row_count:
            return self._rebuild(self.take_rows(_NO_INDICES))
        segments: list[_Segment] = []
        start = 0
        for segment in self._get_latest_segments():
            stop = start + segment.live_count
            removed = indices[slice(*np.searchsorted(indices, [start, stop]))] - start
            start = stop
            if len(removed) == segment.live_count:
                continue
            if len(removed):
                segment = segment.add_tombstones(removed)
                is_small = _get_size(segment.rows) <= _SMALL_SEGMENT_SIZE
                if is_small or _SEGMENT_RATIO * len(segment.tombstones) > segment.rows.shape[0]:
                    segment = _Segment(self._create_planner(segment.get_live_rows(), not segments))
            segments.append(segment)
        successor = self._create_successor(self._row_count - len(indices))
        successor._segments = tuple(segments)
        return successor

    def search(
        self,
        queries: Any,
        request: Request,
        row_filter: RowFilter | None = None,
        reduce: Callable[..., Any] | None = None,
        query_data: np.ndarray | None = None,
    ) -> Any:
        """Return each query's `Neighbors` among the rows that pass `row_filter`.

        k may not exceed the number of rows. A query gets fewer than k neighbors if fewer rows
        pass the filter or have a defined distance.

        `reduce(neighbors)` runs in the worker threads on bounded batches, in any order. It returns
        an array with one row per query, a tuple of such arrays, or `Neighbors`, and `search`
        returns the same for all queries. Equal queries may be searched and reduced only once.
        With `query_data`, which has one row per query, the call is
        `reduce(neighbors, query_data[batch])`, and it may also return None.
        """
        is_exact_by_count = request.radius == np.inf and request.target_recall == 1
        if row_filter is None and query_data is None and is_exact_by_count:
            result = self.search_directly(queries, request.k, request.ties)
            if result is not None:
                offsets, indices, distances = result
                neighbors = Neighbors(offsets, indices.ravel(), distances.ravel())
                return reduce(neighbors) if reduce else neighbors
        thread_count = self._get_thread_count(queries, self._row_count)
        row_filter = row_filter or ALL_ROWS
        if self.target_recall < 1:
            request = request._replace(target_recall=self.target_recall)
        other_count = self._row_count - row_filter.excludes_own_rows
        if request.k and request.k > other_count:
            rows = "other rows" if row_filter.excludes_own_rows else "rows"
            raise ValueError(f"Cannot find {request.k} neighbours among {other_count} {rows}.")
        queries = self._validate_queries(queries, thread_count)
        if row_filter is not ALL_ROWS:
            row_filter.check_shapes(self._row_count, queries.shape[0])

        phase = current_phase.get()
        may_defer = self._may_defer(phase)
        inverse = None
        if reduce and query_data is None and queries.shape[0] >= _MIN_DEDUPLICATED_QUERIES:
            with suppress(KernelNotReadyError), defer_compilation(may_defer):
                queries, row_filter, inverse = _merge_equal_queries(queries, row_filter)
        collector = ResultCollector(queries.shape[0], reduce, query_data)
        task = SearchTask(
            queries, request, row_filter, collector.add_batch, thread_count, self.device, may_defer
        )
        segments = self._get_searched_segments()
        if phase == "warm-up":
            for segment in segments:
                warm_up_planner(segment.planner, task)
        if not self._row_count:
            task.consume(np.arange(queries.shape[0]), create_empty_neighbors(queries.shape[0]))
        elif self._needs_densifying(queries):
            for query_indices, dense in _densify_chunks(queries):
                _search_segments(segments, 0, select_queries(task, query_indices, dense))
        elif len(segments) == 1 and segments[0].live_mask is None:
            segments[0].planner.search(task)
        else:
            _search_segments(segments, 0, task)
        if not may_defer:
            self._finish_first_search()
        return collector.get_result(thread_count, inverse)

    def find_nearest(
        self, queries: Any, k: int, row_filter: RowFilter | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices of exactly k nearest rows, each (n_queries, k)."""
        if row_filter is None and (result := self.search_directly(queries, k, False)):
            return result[2], result[1]

        def reshape(neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
            if len(neighbors.indices) != k * neighbors.n_queries:
                raise ValueError(
                    f"A query has a distance to only {neighbors.sizes.min()} rows, fewer than the "
                    f"{k} neighbours asked for. Lower n_neighbors."
                )
            return neighbors.distances.reshape(-1, k), neighbors.indices.reshape(-1, k)

        return self.search(queries, Request(k), row_filter, reshape)

    def compute_distances(self, queries: Any) -> np.ndarray:
        """Return the (n_queries, n_rows) distance matrix. Meant for few rows, such as centroids."""
        thread_count = get_thread_count(self.n_jobs)
        queries = self._validate_queries(queries, thread_count)
        if not self._row_count:
            return np.empty((queries.shape[0], 0))
        if self._needs_densifying(queries):
            return np.vstack(
                [self.compute_distances(dense) for _, dense in _densify_chunks(queries)]
            )
        matrices = []
        for segment in self._get_searched_segments():
            matrix = segment.planner.compute_distances(queries, thread_count)
            matrices.append(matrix if segment.live_mask is None else matrix[:, segment.live_mask])
        return matrices[0] if len(matrices) == 1 else np.hstack(matrices)

    def search_directly(self, queries: Any, k: int, keeps_ties: bool) -> Any:
        """Return what `DirectSearch.search` does, or None unless the search is small and valid."""
        planner, _, live_mask = self._segments[0]
        is_eligible = (
            type(queries) is np.ndarray
            and queries.shape[1:] == (self.feature_count,)
            and queries.dtype.kind in "fiub"
            and len(queries) > 0
            and 0 < k <= self._row_count == planner.dataset.row_count
            and live_mask is None
            and self.device == "cpu"
            and self.n_jobs != 0
            and not (self._has_stale_metric or self.traits.check_values)
        )
        if not is_eligible or (phase := current_phase.get()) == "warm-up":
            return None
        if self.target_recall < 1:
            is_single = len(queries) == 1 and queries.dtype.char in "bBfd"
            return (
                planner.search_one_query(queries, k, keeps_ties, self.target_recall)
                if is_single
                else None
            )
        may_defer = self._may_defer(phase)
        result = planner.search_directly(queries, k, keeps_ties, may_defer)
        if not (may_defer or result is None):
            self._finish_first_search()
        return result

    def _may_defer(self, phase: str | None) -> bool:
        """Whether a search may leave a kernel that is not compiled to the background."""
        return self._first_search.is_finished if phase is None else phase == "tuning"

    def _finish_first_search(self) -> None:
        if self._row_count and self.device == "cpu" and not self.backend:
            compile_fallback(self._get_latest_segments()[0].planner)
            self._first_search.is_finished = True

    def _get_thread_count(self, values: Any, pass_count: int) -> int:
        """Looking up the thread limits takes as long as a small search, which needs one thread."""
        is_small = type(values) is np.ndarray and values.size * pass_count < _MIN_PARALLEL_VALUES
        return 1 if is_small and self.n_jobs != 0 else get_thread_count(self.n_jobs)

    def _validate_table(self, values: Any, thread_count: int, *, copy: bool) -> Any:
        if type(values) is not np.ndarray and isinstance(values, RemoteTable):
            return values
        table = validate_table(values, self.traits.allows_nan, thread_count, copy=copy)
        if not table.shape[1]:
            raise ValueError(f"Input is empty: {table.shape[0]} rows by 0 columns.")
        if (
            self.traits.is_precomputed
            and getattr(values, "format", "") == "csr"
            and table.size < values.size
        ):
            raise ValueError("A precomputed sparse matrix gives one pair two distances. Keep one.")
        if self.traits.check_values:
            self.traits.check_values(table)
        return table

    def _validate_queries(self, values: Any, thread_count: int, *, copy: bool = False) -> Any:
        """Return queries or new rows as a table that fits the rows, and is sparse if they are."""
        table = self._validate_table(values, thread_count, copy=copy)
        row_count, column_count = table.shape
        expected = self._row_count if self.traits.is_precomputed else self.feature_count
        if not row_count:
            raise ValueError(f"Input is empty: 0 rows by {column_count} columns.")
        if column_count != expected and not self.traits.is_series:
            raise ValueError(f"Input has {column_count} columns, but the index has {expected}.")
        needs_sparse = self.is_sparse and self._row_count and not self.traits.is_precomputed
        if needs_sparse and type(table) is np.ndarray:
            return type(self._segments[0].rows)(table)
        return table

    def _needs_densifying(self, queries: Any) -> bool:
        has_dense_rows = not (self.is_sparse or self._is_remote or self.traits.is_precomputed)
        return has_dense_rows and type(queries) not in (np.ndarray, DeviceTable)

    def _normalize_indices(self, indices: Any) -> np.ndarray:
        indices = np.asarray(indices)
        if indices.dtype == bool:
            return np.arange(self._row_count)[indices]
        indices = indices.astype(np.int64, copy=False).reshape(-1)
        if len(outside := indices[(indices < -self._row_count) | (indices >= self._row_count)]):
            raise IndexError(f"There is no row {outside[0]}: the index has {self._row_count} rows.")
        return np.where(indices < 0, indices + self._row_count, indices)

    def _restore_dtype(self, rows: Any) -> Any:
        if self._dtype == np.bool_ and rows.dtype == np.uint8 and not self.is_sparse:
            return rows.view(np.bool_)
        return rows.astype(self._dtype, copy=False)

    def _set_metric(self, table: Any) -> None:
        """Create the metric, for an index that is not yet shared."""
        self._metric_row_count = table.shape[0]
        if self._is_remote or not table.shape[0]:  # a placeholder row still validates the params
            shape = 1, self.feature_count
            table = sp.csr_array(shape) if self.is_sparse else np.zeros(shape)
        self._metric, params = create_metric(self.metric, self.given_params, table)
        self._params = params if self._metric_row_count else self.given_params

    def _create_planner(self, table: Any, is_first: bool) -> ApproximatePlanner:
        """The caller's back end gets only the first segment, which has most of the rows."""
        if is_first and table.shape[0]:
            return ApproximatePlanner(table, self._metric, self.backend, self.backend_options)
        return ApproximatePlanner(table, self._metric)

    def _restore_segments(
        self, table: Any, ivf_segments: Sequence[tuple[int, IvfState | None]]
    ) -> Iterator["_Segment"]:
        start = 0
        for row_count, state in ivf_segments:
            planner = self._create_planner(table[start : start + row_count], not start)
            if state is not None:
                planner.restore_state(state)
            yield _Segment(planner)
            start += row_count

    def _replace_settings(self, **settings: Any) -> Self:
        other = object.__new__(type(self))
        if self._has_stale_metric:
            other.__dict__["_refitted"] = self._refitted
        other.__dict__.update(self.__dict__, **settings)
        return other

    def _check_updatable(self) -> None:
        if self.traits.is_precomputed:
            raise ValueError("Precomputed distances cannot gain or lose rows. Fit them afresh.")

    def _rebuild(self, rows: Any) -> "Index":
        options: dict[str, Any] = {"backend": self.backend, "backend_options": self.backend_options}
        index = Index(rows, self.metric, self.given_params, self.n_jobs, **options)
        return index.with_resources(self.n_jobs, self.device).with_target_recall(self.target_recall)

    @cached_property
    def _refitted(self) -> "Index":
        """These rows with re-estimated params, built once after a series of updates."""
        return self._rebuild(self.rows)

    def _get_searched_segments(self) -> tuple["_Segment", ...]:
        return self._refitted._segments if self._has_stale_metric else self._segments

    def _get_latest_segments(self) -> tuple["_Segment", ...]:
        """Like `_get_searched_segments`, but never refit: return stale segments instead."""
        return self.__dict__.get("_refitted", self)._segments

    def _create_successor(self, row_count: int) -> "Index":
        successor = object.__new__(Index)
        successor.__dict__.update(self.__dict__, _row_count=row_count)
        successor.__dict__.pop("_refitted", None)
        successor._has_stale_metric = depends_on_rows(self.traits, self.given_params)
        return successor

    def _iterate_segments(self) -> Iterator[tuple[int, "_Segment"]]:
        """Yield each segment with the row index that it starts at."""
        start = 0
        for segment in self._segments:
            yield start, segment
            start += segment.live_count


class _Segment(NamedTuple):
    """A table and its tombstones. A live index counts only the rows that are not removed."""

    planner: ApproximatePlanner
    tombstones: np.ndarray = _NO_INDICES  # stored indices, sorted
    live_mask: np.ndarray | None = None  # None without tombstones

    @property
    def rows(self) -> Any:
        return self.planner.dataset.rows

    @property
    def live_count(self) -> int:
        return self.planner.dataset.row_count - len(self.tombstones)

    def get_live_rows(self) -> Any:
        if self.live_mask is None:
            return self.rows
        rows = take_rows(self.rows, np.flatnonzero(self.live_mask))
        return as_read_only(rows) if type(rows) is np.ndarray else rows

    def to_stored_indices(self, live_indices: np.ndarray) -> np.ndarray:
        if self.live_mask is None:
            return live_indices
        live_counts_before = self.tombstones - np.arange(len(self.tombstones))
        return live_indices + np.searchsorted(live_counts_before, live_indices, "right")

    def add_tombstones(self, live_indices: np.ndarray) -> "_Segment":
        removed = self.to_stored_indices(live_indices)
        mask = (
            np.ones(self.rows.shape[0], bool) if self.live_mask is None else self.live_mask.copy()
        )
        mask[removed] = False
        mask.setflags(write=False)  # so a cache may know it by identity
        tombstones = np.insert(self.tombstones, np.searchsorted(self.tombstones, removed), removed)
        return _Segment(self.planner, tombstones, mask)

    def convert_filter(self, row_filter: RowFilter) -> RowFilter:
        """Convert a filter over live indices to one over stored indices that skips tombstones."""
        live_mask = self.live_mask
        if live_mask is None:
            return row_filter

        def scatter(values: np.ndarray | None) -> np.ndarray | None:
            if values is None:
                return None
            stored = np.zeros((len(live_mask), *values.shape[1:]), values.dtype)
            stored[live_mask] = values
            return stored

        mask, indices, row_keys, query_keys, comparison, present, required = row_filter
        if indices is not None:
            indices = self.to_stored_indices(indices)
        else:
            mask = live_mask if mask is None else scatter(mask)
        if query_keys is not None and row_keys is None:  # a key outside the segment stays outside
            query_keys = self.to_stored_indices(query_keys).astype(np.int32)
        return RowFilter(
            mask, indices, scatter(row_keys), query_keys, comparison, scatter(present), required
        )


def _search_segments(segments: tuple[_Segment, ...], start: int, task: SearchTask) -> None:
    """Search the first segment, whose rows begin at `start`, and merge each batch with the rest."""
    segment = segments[0]
    stop = start + segment.live_count

    def consume(query_indices: np.ndarray, neighbors: Neighbors) -> None:
        indices = neighbors.indices
        if segment.live_mask is not None:
            indices = indices - np.searchsorted(segment.tombstones, indices)
        neighbors = neighbors._replace(indices=indices + start)
        if len(segments) == 1:
            task.consume(query_indices, neighbors)
            return
        batch = select_queries(task, query_indices, take_rows(task.queries, query_indices))

        def merge(positions: np.ndarray, rest: Neighbors) -> None:
            row_filter = batch.row_filter.take_queries(positions)
            parts = [neighbors.take(positions), rest]
            batch.consume(positions, merge_neighbors(parts, task.request, row_filter))

        _search_segments(segments[1:], stop, batch._replace(consume=merge, thread_count=1))

    row_filter = segment.convert_filter(task.row_filter.slice_rows(start, stop))
    segment.planner.search(task._replace(row_filter=row_filter, consume=consume))


def _merge_equal_queries(queries: Any, row_filter: RowFilter) -> tuple[Any, RowFilter, Any]:
    """Keep one of each set of equal queries with equal keys. Also return the inverse, or None."""
    is_mergeable = not row_filter.excludes_own_rows and row_filter.required is None
    if not (is_mergeable and type(queries) is np.ndarray and has_many_duplicates(queries)):
        return queries, row_filter, None
    first_indices, inverse = find_distinct_rows(queries)
    if row_filter.query_keys is not None:
        first_indices, inverse = find_distinct_rows(
            np.column_stack([inverse, row_filter.query_keys])
        )
    return take_rows(queries, first_indices), row_filter.take_queries(first_indices), inverse


def _densify_chunks(queries: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and dense values of bounded chunks of sparse queries."""
    for chunk in split_range(queries.shape[0], 1 + _MAX_DENSIFIED_VALUES // queries.shape[1]):
        yield np.arange(chunk.start, chunk.stop), validate_table(queries[chunk].toarray(), True, 1)


def _get_visible_dtype(values: Any, table: Any) -> Any:
    """Return the dtype that `rows` shows. Kernels read bool as uint8, and float16 as float32."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.char in "?e":
        return dtype
    return getattr(table, "dtype", None)


def _get_size(table: Any) -> int:
    return table.size + table.shape[0]  # `size` counts only the stored values of a sparse matrix


def _concatenate(tables: list[Any]) -> Any:
    if len(tables) == 1:
        return tables[0]
    if sp.issparse(tables[0]):
        return type(tables[0])(sp.vstack(tables, format="csr"))
    return as_read_only(np.concatenate(tables))
