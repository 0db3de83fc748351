"""Compiling kernels before a query needs them, by searching samples of the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from nearkin.search.approximate import ApproximatePlanner
from nearkin.search.arrays import (
    FLOAT32_MAX,
    as_read_only,
    gather_rows,
    sample_row_indices,
    validate_table,
)
from nearkin.search.backends.base import Dataset
from nearkin.search.duplicates import find_distinct_rows
from nearkin.search.filters import ALL_ROWS
from nearkin.search.neighbors import Request, ResultCollector, create_empty_neighbors
from nearkin.search.planner import Planner
from nearkin.search.runs import SearchTask, discard_batch
from nearkin.simd.background import is_background_enabled

_SMALL_SAMPLE_SIZE = 16
_SAMPLE_SIZE = 8192  # enough for every back end to accept a usual k
_MIN_SCANNED_VALUES = 1 << 18  # brute force takes about 0.05 s for a thousand queries on these
_QUERY_COUNTS = 1, 256  # a back end may have different kernels for few queries and for many

_compiled_fallbacks: set[tuple[Any, ...]] = set()
current_phase: ContextVar[str | None] = ContextVar("phase", default=None)


@contextmanager
def enter_phase(phase: Literal["tuning", "warm-up"]) -> Iterator[None]:
    """Change how the searches in this block get their kernels.

    Usually an index's first search waits for the fastest kernels to compile, and later ones leave
    that to the background. In "tuning", whose many small searches would wait for many kernels, none
    waits. In "warm-up", a search first compiles and builds all that a similar one could need.
    """
    token = current_phase.set(phase)
    try:
        yield
    finally:
        current_phase.reset(token)


def compile_fallback(planner: Planner) -> None:
    """Compile what answers while the background compiles a faster back end.

    That is brute force and, for a table on which that is slow, the float32 scan.
    """
    dataset, metric = planner.dataset, planner.dataset.metric
    if not _is_compiled_on_host(dataset):
        return
    needs_scan = dataset.rows.size >= _MIN_SCANNED_VALUES and "float32" in dataset.quantizer_types
    key = metric.distance, type(metric.params), dataset.is_dense, dataset.rows.dtype, needs_scan
    if key not in _compiled_fallbacks and is_background_enabled():
        rows = _sample_rows(dataset, _SMALL_SAMPLE_SIZE)
        brute_force = Planner(rows, metric, planner.exhaustive_name)
        for count in _QUERY_COUNTS:
            brute_force.search(_create_task(_sample_rows(dataset, count), Request(1)))
        if needs_scan:
            rows = _sample_rows(dataset, _QUERY_COUNTS[-1])
            Planner(rows, metric, "flat-float32").search(_create_task(rows[:1], Request(1)))
        _compiled_fallbacks.add(key)


def warm_up_planner(planner: ApproximatePlanner, task: SearchTask) -> None:
    """Build the back ends that suit searches like `task`, and compile all that may be chosen."""
    dataset, metric = planner.dataset, planner.dataset.metric
    if planner.is_warm or not (_is_compiled_on_host(dataset) and dataset.row_count):
        return
    request = task.request._replace(k=min(task.request.k, dataset.row_count))
    samples = [_sample_rows(dataset, count) for count in _QUERY_COUNTS]
    if dataset.is_dense:  # queries of each dtype have their own kernels
        clipped = [np.float64(sample).clip(-FLOAT32_MAX, FLOAT32_MAX) for sample in samples]
        samples += [
            sample.astype(dtype) for sample in clipped for dtype in (np.float32, np.float64)
        ]
    tasks = [_create_task(sample, request, task.thread_count, task.device) for sample in samples]
    rows = _sample_rows(dataset, min(dataset.row_count, _SAMPLE_SIZE))
    for name in planner.build_backends(tasks):
        forced = Planner(rows, metric, name)
        for sample_task in tasks:
            forced.search(sample_task)
    if dataset.is_dense:
        planner.search_one_query(samples[0], request.k, False, request.target_recall)
        small = Planner(_sample_rows(dataset, _SMALL_SAMPLE_SIZE), metric)
        for sample in samples:
            small.search_directly(sample[:1], 1, keeps_ties=False, may_defer=False)
            find_distinct_rows(validate_table(sample, True, 1))
    for reduce in None, lambda neighbors: neighbors.sizes:
        collector = ResultCollector(_SAMPLE_SIZE, reduce, None)
        collector.add_batch(np.arange(_SAMPLE_SIZE), create_empty_neighbors(_SAMPLE_SIZE))
        collector.get_result(1, None)


def _is_compiled_on_host(dataset: Dataset) -> bool:
    return dataset.is_compiled and (type(dataset.table) is np.ndarray or sp.issparse(dataset.table))


def _sample_rows(dataset: Dataset, count: int) -> Any:
    return gather_rows(dataset.rows, sample_row_indices(dataset.row_count, count), 1)


def _create_task(
    queries: Any, request: Request, thread_count: int = 1, device: str = "cpu"
) -> SearchTask:
    """Return a search whose results are discarded."""
    queries = as_read_only(queries) if type(queries) is np.ndarray else queries
    return SearchTask(queries, request, ALL_ROWS, discard_batch, thread_count, device)
