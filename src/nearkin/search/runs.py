"""A run: one pass of one back end over a search's queries, in timed batches.

Each batch's candidates are refined and checked. The run passes on the queries that are resolved,
and lists the others for the planner.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.core import event

from nearkin.search.arrays import DeviceTable, take_rows
from nearkin.search.backends.base import Backend, Cost, QueryBatch, Workload
from nearkin.search.filters import RowFilter
from nearkin.search.neighbors import Neighbors, Request
from nearkin.search.refine import compute_candidate_distances, select_neighbors
from nearkin.search.threads import split_range
from nearkin.simd.compiling import defer_compilation
from nearkin.simd.target import PANEL

# All times are nanoseconds on one core.
TRIAL_QUERY_COUNT = 64
MIN_BATCH_TIME = 400_000  # interpreter overhead matters in a shorter batch
_LAST_ROUND_RATIO = 8  # up to this many shortest batches, one more round costs more than it saves
_MIN_SORTED_TIME = 1e6  # in a shorter run, sorting the queries saves no time
_MAX_SORTED_VALUES = 1 << 20  # queries are sorted in chunks of this size
_UNSORTED_RATIO = 1.5  # a trial's scattered queries take this much longer than sorted ones
_PRIOR_WEIGHT = 8  # an estimate counts as much as the timing of this many queries

# CPU time ignores other processes and the wait for the GIL, but is too coarse on Windows.
_read_clock = time.perf_counter_ns if sys.platform == "win32" else time.thread_time_ns


class SearchTask(NamedTuple):
    """One search. `consume(query_indices, neighbors)` gets each query once, from any thread."""

    queries: Any
    request: Request
    row_filter: RowFilter
    consume: Callable[[np.ndarray, Neighbors], None]
    thread_count: int
    device: str = "cpu"
    may_defer: bool = False  # a back end that is not compiled may be left to the background


def discard_batch(query_indices: np.ndarray, neighbors: Neighbors) -> None:
    """The `consume` of a task whose results are not needed, or are collected by a copy of it."""


def select_queries(task: SearchTask, query_indices: np.ndarray, queries: Any) -> SearchTask:
    """Return the task for some of its queries, whose values are `queries`."""
    return task._replace(
        queries=queries,
        row_filter=task.row_filter.take_queries(query_indices),
        consume=lambda positions, neighbors: task.consume(query_indices[positions], neighbors),
    )


class _CompilationCounter(event.Listener):
    """Counts Numba's compilations and cache loads, so that a timing with one in it is discarded."""

    count = 0

    def on_start(self, _: Any) -> None:
        self.count += 1

    on_end = on_start


_compilations = _CompilationCounter()
event.register("numba:compiler_lock", _compilations)


class Timing:
    """One back end's measured time on one class of workload. A lost update only costs speed."""

    def __init__(self) -> None:
        self.elapsed = 0.0
        self.resolved_count = 0.0
        self.expires_at = math.inf  # on the planner's clock

    def get_query_time(self, prior: float) -> float:
        """Return the time per resolved query, so that unresolved queries add to the cost."""
        return (self.elapsed + _PRIOR_WEIGHT * prior) / (self.resolved_count + _PRIOR_WEIGHT)


class Choice(NamedTuple):
    name: str
    workload: Workload
    reason: str
    cost: Cost  # the back end's own estimate
    time_limit: float = math.inf  # per query
    timing: Timing | None = None
    estimates: Mapping[str, Cost] = {}


class Run:
    """One pass of one back end over some of a task's queries, in timed batches."""

    def __init__(
        self,
        backend: Backend,
        choice: Choice,
        task: SearchTask,
        query_indices: np.ndarray,
        is_in_order: bool,
        radii: np.ndarray,
        is_resolved: np.ndarray,
    ) -> None:
        """`is_in_order` says that `query_indices` is the identity. The run updates the last two."""
        workload, timing = choice.workload, choice.timing
        backend.build(workload, task.thread_count)
        if type(task.queries) is DeviceTable and not backend.takes_device_tables:
            task = task._replace(queries=np.asarray(task.queries))
        self.choice = choice
        self.thread_count = min(task.thread_count, backend.max_thread_count)
        self.elapsed = 0.0
        self.skipped: list[np.ndarray] = []  # queries left when the run was stopped
        self.unresolved: list[np.ndarray] = []
        self._backend = backend
        self._task = task
        self._radii = radii
        self._is_resolved = is_resolved
        self._query_indices = query_indices
        self._is_in_order = is_in_order
        self._time_limit = choice.time_limit
        self._has_timed_batch = False
        has_radii = workload.is_retry and np.isfinite(radii[query_indices]).all()
        self._k = 0 if has_radii else workload.k

        query_count = len(query_indices)
        max_size = backend.get_batch_size(workload)
        is_trial = timing is not None and not timing.resolved_count
        if timing and timing.resolved_count > TRIAL_QUERY_COUNT:  # these queries may be different
            timing.elapsed *= TRIAL_QUERY_COUNT / timing.resolved_count
            timing.resolved_count = TRIAL_QUERY_COUNT
        if query_count <= min(max_size, TRIAL_QUERY_COUNT) and not backend.is_exhaustive:
            self.batches = [slice(0, query_count)]
        else:
            min_size = int(MIN_BATCH_TIME / choice.cost.query_time)
            trial_count = self.thread_count if is_trial else 0
            self.batches = _split_batches(
                query_count, min_size, max_size, trial_count, self.thread_count
            )
            if backend.skips_rows and query_count * choice.cost.query_time >= _MIN_SORTED_TIME:
                self._sort_queries(self.batches[:trial_count][-1].stop if is_trial else 0)
        self._threads_per_batch = max(1, task.thread_count // len(self.batches))

    @property
    def resolved_count(self) -> int:
        return len(self._query_indices) - sum(map(len, self.skipped + self.unresolved))

    def process_batch(self, batch_slice: slice) -> None:
        task, timing = self._task, self.choice.timing
        query_indices = self._query_indices[batch_slice]
        if self._has_timed_batch and self._is_too_slow():
            self.skipped.append(query_indices)
            return
        compilation_count = _compilations.count
        start_time = _read_clock() if timing else 0
        queries = task.queries
        if not self._is_in_order or (
            type(queries) is np.ndarray and not queries.flags.c_contiguous
        ):
            queries = take_rows(queries, query_indices)
        elif len(self.batches) > 1:
            queries = queries[batch_slice]
        batch = QueryBatch(
            queries,
            task.request,
            task.row_filter.take_queries(query_indices),
            self._radii[query_indices],
            self._k,
            self.choice.workload,
            self._time_limit,
            self._threads_per_batch,
        )
        dataset = self._backend.dataset
        for chunk, offsets, indices, distances, proof in self._backend.find_candidates(batch):
            if distances is None:
                assert indices is not None
                distances = compute_candidate_distances(
                    dataset.metric, dataset.rows, queries[chunk], offsets, indices
                )
            row_filter = batch.row_filter.take_queries(chunk)
            neighbors, radii = select_neighbors(
                offsets, indices, distances, task.request, row_filter
            )
            resolved = query_indices[chunk]
            if proof is not None:
                np.minimum(batch.radii[chunk], radii, out=radii)
                if len(incomplete := proof.find_incomplete(radii)):
                    self.unresolved.append(resolved[incomplete])
                    self._radii[resolved[incomplete]] = radii[incomplete]
                    complete = np.delete(np.arange(len(resolved)), incomplete)
                    resolved, neighbors = resolved[complete], neighbors.take(complete)
            if timing and compilation_count == _compilations.count:
                elapsed = _read_clock() - start_time
                self.elapsed += elapsed
                timing.elapsed += elapsed
                timing.resolved_count += len(resolved)
                self._has_timed_batch = True
            if len(resolved):
                self._is_resolved[resolved] = True
                with defer_compilation(False):
                    task.consume(resolved, neighbors)
            start_time = _read_clock() if timing else 0

    def _is_too_slow(self) -> bool:
        assert self.choice.timing is not None
        return self.choice.timing.get_query_time(self.choice.cost.query_time) > self._time_limit

    def _sort_queries(self, trial_size: int) -> None:
        """Put a sample of all the queries first, for the trial, and sort the rest for locality."""
        query_indices = self._query_indices
        if len(query_indices) < 4 * trial_size:
            trial_size = 0
        if trial_size:
            stride = len(query_indices) // trial_size
            sample = slice(0, stride * trial_size, stride)
            query_indices = np.concatenate(
                [query_indices[sample], np.delete(query_indices, sample)]
            )
        else:
            query_indices = query_indices.copy()
        rest = query_indices[trial_size:]
        chunk_size = TRIAL_QUERY_COUNT + _MAX_SORTED_VALUES // self._backend.dataset.feature_count
        for chunk in split_range(len(rest), chunk_size):
            if chunk.stop - chunk.start > TRIAL_QUERY_COUNT:
                queries = take_rows(self._task.queries, rest[chunk])
                order = self._backend.sort_queries(queries, self._task.thread_count)
                if order is None:
                    return
                rest[chunk] = rest[chunk][order]
        self._query_indices = query_indices
        self._is_in_order = False
        self._time_limit *= _UNSORTED_RATIO


def _split_batches(
    query_count: int, min_size: int, max_size: int, trial_count: int, thread_count: int
) -> list[slice]:
    """Start with small trials. Then each round gives every thread one batch.

    A round takes three quarters of what is left, so that the threads finish together.
    """
    if thread_count == 1 and not trial_count:
        return split_range(query_count, max_size)
    batches: list[slice] = []
    start = 0
    while start < query_count:
        size = -(-(query_count - start) // thread_count)
        if trial_count and not batches:
            size = TRIAL_QUERY_COUNT
        elif thread_count > 1 and size > _LAST_ROUND_RATIO * min_size:
            size = size * 3 // 4
        size = min(-(-max(size, min_size, 1) // PANEL) * PANEL, max_size)
        stop = min(start + thread_count * size, query_count)
        batches += [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
        start = stop
    return batches
