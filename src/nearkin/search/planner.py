"""The planner: one loop that chooses a back end and runs it, until every query is resolved.

It takes the back end with the lowest estimated time for the pending queries. Each batch is timed,
and the run stops as soon as the runner-up looks faster. A structure is built once the time that it
would have saved, over all searches so far, covers its cost.

A query is resolved when its candidates provably include every row within its exact k-th distance,
or its radius. That check alone makes the results exact: plans and timings only affect speed.

Every back end gives the same answer, so a search need not wait for one to compile. With
`SearchTask.may_defer` it passes on to the next, down to brute force, if that takes under a second.

The logger "nearkin.search" reports each `PlanStep` at the DEBUG level.
"""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import DeviceTable, RemoteTable, gather_rows
from nearkin.search.backends import BACKENDS, create_gpu_backend
from nearkin.search.backends.base import Backend, Cost, Dataset, Workload
from nearkin.search.backends.cost_model import BATCH_OVERHEAD
from nearkin.search.direct import DirectSearch
from nearkin.search.duplicates import DuplicateGroups, has_many_duplicates
from nearkin.search.filters import RowFilter
from nearkin.search.metrics.base import Metric
from nearkin.search.neighbors import Neighbors, create_empty_neighbors
from nearkin.search.refine import select_neighbors
from nearkin.search.runs import MIN_BATCH_TIME, TRIAL_QUERY_COUNT, Choice, Run, SearchTask, Timing
from nearkin.search.threads import map_tasks
from nearkin.simd.compiling import KernelNotReadyError, defer_compilation

# All times are nanoseconds on one core.
_SWITCH_RATIO = 1.2  # a run stops when it is this much slower than the runner-up
_TIMING_LIFETIME = 50  # times the run's own duration, which bounds what repeated trials cost
_CHOICE_LIFETIME = 2e6  # small searches reuse a choice for this long
_MAX_SLOWDOWN = 1.7  # a timing up to this far above its estimate is attributed to a slower machine
_PROFILING_RATIO = 12  # the rows are profiled once scans would take this many times as long
_MIN_DEDUPLICATED_ROWS = 2048
_MIN_DEDUPLICATED_PAIRS = 150_000  # (query, row) pairs that justify looking for duplicates
_MAX_FALLBACK_TIME = 1e9  # of wall time; a back end takes a few times as long to compile
_ENDLESS_QUERY_COUNT = 100_000  # enough that profiling and fine partitions pay
_SMALL_SUBSET_FRACTION = 1 / 32  # a filter that allows at most this is always gathered

_logger = logging.getLogger("nearkin.search")


class PlanStep(NamedTuple):
    """The report of one run of a back end."""

    backend: str
    reason: str
    query_count: int
    resolved_count: int
    measured_time: float = math.nan  # per query; NaN if not timed
    estimates: Mapping[str, Cost] = {}  # of every back end considered

    def __str__(self) -> str:
        estimates = "".join(
            f"\n  {name}: {cost.query_time / 1e3:.1f} µs per query, "
            f"{cost.build_time / 1e6:.1f} ms to build"
            for name, cost in self.estimates.items()
        )
        return (
            f"{self.backend} ({self.reason}) resolved {self.resolved_count:,} of "
            f"{self.query_count:,} queries at {self.measured_time / 1e3:.1f} µs each{estimates}"
        )


class _Subset:
    """The rows that a recent filter allowed, copied to a separate table once that is faster."""

    def __init__(self, selection: np.ndarray) -> None:
        self.selection = selection.copy()  # a mask or indices
        self.saved_time = 0.0
        self.gathered: tuple[np.ndarray, Planner] | None = None


class Planner:
    """Searches one immutable table. Any number of threads may share it, with no lock.

    `backend`, a name in BACKENDS or a class, gets each query first, whatever it costs. So does the
    GPU's back end, if a task names a device.
    """

    def __init__(
        self,
        rows: Any,
        metric: Metric,
        backend: str | type[Backend] | None = None,
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.dataset = Dataset(rows, metric)
        self._create_planner = partial(Planner, backend=backend, backend_options=backend_options)
        self._backends: dict[str, Backend] = {}
        self._forced_name = None
        if backend is not None:
            self._forced_name = backend if isinstance(backend, str) else backend.__name__
            self._backends[self._forced_name] = self._create_forced(backend, backend_options or {})
        self._query_count = 0
        self._credited_query_count = 0
        self._clock = 0.0  # the total time of all runs
        self._saved_times: dict[str, float] = {}  # what each unbuilt back end would have saved
        self._timings: dict[tuple[Any, ...], Timing] = {}
        self._recent_choice: tuple[tuple[Any, ...], float, Choice] | None = None
        self._recent_subset: _Subset | None = None
        self.is_warm = False  # `build_backends` has run

    def search(self, task: SearchTask) -> None:
        query_count = task.queries.shape[0]
        self._query_count += query_count
        if task.row_filter.mask is not None or task.row_filter.indices is not None:
            if self._search_subset(task):
                return
            task = task._replace(row_filter=task.row_filter.with_mask(self.dataset.row_count))
        if query_count <= self._max_trivial_count and not self._get_forced_name(task):
            self._search_trivially(task)
            return
        if task.may_defer and not self._is_fallback_quick(task):
            task = task._replace(may_defer=False)
        if self._search_distinct_rows(task):
            return

        pending = np.arange(query_count)
        postponed = pending[:0]  # unresolved queries that a retry does not take
        radii = np.full(query_count, float(task.request.radius))
        is_resolved = np.zeros(query_count, bool)
        workload = self._describe_workload(task)
        choice = self._choose_backend(task, workload)
        is_in_order = True
        while True:
            backend = self._get_backend(choice.name)
            try:
                with defer_compilation(task.may_defer and not backend.is_exhaustive):
                    run = Run(backend, choice, task, pending, is_in_order, radii, is_resolved)
                    map_tasks(run.process_batch, run.batches, run.thread_count)
            except KernelNotReadyError:
                is_in_order = False
                pending, postponed = np.flatnonzero(~is_resolved), pending[:0]
                failed_backends = workload.failed_backends | {choice.name}
                workload = workload._replace(
                    query_count=len(pending), failed_backends=failed_backends
                )
                choice = self._choose_backend(task, workload)
                continue
            self._record_run(run)
            if not (run.skipped or run.unresolved or len(postponed)):
                return

            is_in_order = False
            pending = np.concatenate([postponed, *run.skipped, *run.unresolved])
            postponed = pending[:0]
            workload = workload._replace(query_count=len(pending))
            # A back end that was only slow may be chosen again, if the runner-up proves slower.
            if not run.skipped or run.resolved_count < sum(map(len, run.unresolved)):
                workload = workload._replace(
                    failed_backends=workload.failed_backends | {choice.name}
                )
            is_retried = backend.select_retries(radii[pending])
            may_retry = not (run.skipped or choice.workload.is_retry or self._is_trivial(workload))
            if may_retry and is_retried.any():
                pending, postponed = pending[is_retried], pending[~is_retried]
                choice = self._plan_retry(choice, len(pending))
            else:
                choice = self._choose_backend(task, workload)

    def search_directly(
        self, queries: np.ndarray, k: int, keeps_ties: bool, may_defer: bool
    ) -> Any:
        """Return what `DirectSearch.search` does. After None, call `search`."""
        direct = self._direct_search
        if (result := direct and direct.search(queries, k, keeps_ties, may_defer)) is not None:
            self._query_count += len(queries)
            _log_unplanned_search("direct", len(queries))
        return result

    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        backend: Any = self._get_backend(self.exhaustive_name)
        return backend.compute_distances(queries, thread_count)

    def build_backends(self, tasks: list[SearchTask]) -> list[str]:
        """Run the tasks as if endless queries would follow. Return the back ends considered."""
        self._query_count += _ENDLESS_QUERY_COUNT
        self._saved_times = dict.fromkeys(self._automatic_names, math.inf)
        for task in tasks:
            self.search(task)
        self._saved_times, self._credited_query_count = {}, self._query_count
        self.is_warm = True
        if self._get_forced_name(tasks[-1]):
            return []
        return list(self._estimate_costs(self._describe_workload(tasks[-1]), ())[0])

    def _is_fallback_quick(self, task: SearchTask) -> bool:
        if self._get_forced_name(task):
            return False
        workload = Workload(task.queries.shape[0], int(task.request.k), 0)
        cost = self._get_backend(self.exhaustive_name).estimate_cost(workload)
        assert cost is not None
        return workload.query_count * cost.query_time < _MAX_FALLBACK_TIME * task.thread_count

    def _create_forced(self, backend: str | type[Backend], options: Mapping[str, Any]) -> Backend:
        backend_type = BACKENDS.get(backend) if isinstance(backend, str) else backend
        if backend_type is None:
            raise ValueError(f"Unknown back end {backend!r}. Choose from {', '.join(BACKENDS)}.")
        if not backend_type.supports(self.dataset):
            raise ValueError(f"The back end {backend!r} does not support these rows and metric.")
        return backend_type(self.dataset, **options)

    def _get_backend(self, name: str) -> Backend:
        """`name` is a key of BACKENDS or a device."""
        if name not in self._backends:
            create = BACKENDS.get(name) or partial(create_gpu_backend, device=name)
            self._backends.setdefault(name, create(self.dataset))
        return self._backends[name]

    def _get_forced_name(self, task: SearchTask) -> str | None:
        return self._forced_name if task.device == "cpu" else task.device

    @cached_property
    def _direct_search(self) -> DirectSearch | None:
        dataset = self.dataset
        is_supported = dataset.is_dense and type(dataset.table) is np.ndarray
        return DirectSearch(dataset) if is_supported and not self._forced_name else None

    @cached_property
    def exhaustive_name(self) -> str:
        supported = (
            name
            for name, cls in BACKENDS.items()
            if cls.is_exhaustive and cls.supports(self.dataset)
        )
        return next(supported)

    @cached_property
    def _automatic_names(self) -> list[str]:
        return [
            name
            for name, cls in BACKENDS.items()
            if cls.is_automatic and cls.supports(self.dataset)
        ]

    @cached_property
    def _max_trivial_count(self) -> int:
        """The number of queries that brute force finishes before another back end could start."""
        if not self.dataset.is_dense:
            return 0
        costs = self.dataset.costs
        count = int(BATCH_OVERHEAD / costs.get_brute_force_time(1, 10))
        return count and int(BATCH_OVERHEAD / costs.get_brute_force_time(count, 10))

    def _search_trivially(self, task: SearchTask) -> None:
        """Search by brute force in one batch. This skips planning, which would take longer."""
        matrix = self.compute_distances(task.queries, 1)
        distances = matrix.ravel()
        offsets = np.arange(0, matrix.size + 1, matrix.shape[1])
        neighbors = select_neighbors(offsets, None, distances, task.request, task.row_filter)[0]
        task.consume(np.arange(len(matrix)), neighbors)
        _log_unplanned_search(self.exhaustive_name, len(matrix))

    def _describe_workload(self, task: SearchTask) -> Workload:
        dataset, row_filter = self.dataset, task.row_filter
        query_count = task.queries.shape[0]
        workload = Workload(query_count, int(task.request.k), self._query_count - query_count)
        if row_filter.required is not None:
            k = _estimate_covering_count(task.request.k, row_filter, dataset.row_count)
            workload = workload._replace(k=k, has_required_values=True)
        if self._get_forced_name(task) or not dataset.is_dense:
            return workload
        costs = dataset.costs
        scan_time = costs.get_panel_scan_time("int8", query_count) + 100 * workload.k
        is_worthwhile = self._query_count * scan_time > _PROFILING_RATIO * costs.profiling_time
        if is_worthwhile and dataset.benefits_from_profile:
            with suppress(KernelNotReadyError), defer_compilation(task.may_defer):
                profile = dataset.profile
                is_distant = query_count >= 16 and profile.are_queries_distant(task.queries)
                workload = workload._replace(profile=profile, has_distant_queries=is_distant)
        return workload

    def _is_trivial(self, workload: Workload) -> bool:
        """Whether brute force takes less time than planning and one batch on another back end."""
        cost = self._get_backend(self.exhaustive_name).estimate_cost(workload)
        overhead = BATCH_OVERHEAD * (3 if workload.failed_backends else 1)  # which may fail again
        return cost is not None and workload.query_count * cost.query_time < overhead

    def _choose_backend(self, task: SearchTask, workload: Workload) -> Choice:
        query_count = workload.query_count
        name = self._get_forced_name(task)
        if (
            name
            and name not in workload.failed_backends
            and self._get_backend(name).accepts(workload)
        ):
            cost = self._backends[name].estimate_cost(workload) or Cost(0, MIN_BATCH_TIME / 256)
            return Choice(name, workload, "chosen by the caller", cost)

        if self._is_trivial(workload):
            return Choice(self.exhaustive_name, workload, "too small to plan", Cost(0, 1))

        row_filter = task.row_filter
        key = (
            workload.k,
            min(query_count.bit_length(), 8),
            workload.failed_backends,
            workload.has_distant_queries,
            row_filter.mask is None,
            row_filter.row_keys is None,
        )
        recent = self._recent_choice
        if recent and recent[0] == key and self._clock < recent[1]:
            return recent[2]._replace(workload=workload)
        choice = self._compare_backends(workload, key)
        if query_count < TRIAL_QUERY_COUNT:
            self._recent_choice = key, self._clock + _CHOICE_LIFETIME, choice
        return choice

    def _compare_backends(self, workload: Workload, key: tuple[Any, ...]) -> Choice:
        query_count = workload.query_count
        priors, costs, timings = self._estimate_costs(workload, key)

        def get_time_per_query(name: str) -> float:
            unamortized_time = max(costs[name].build_time - self._saved_times.get(name, 0), 0)
            return costs[name].query_time + unamortized_time / query_count

        # A back end that the data may not suit is expected to save only a part of its best case.
        fallback_time = min(
            get_time_per_query(name) for name in costs if costs[name].confidence == 1
        )
        for name, (build_time, query_time, confidence) in costs.items():
            query_time += (1 - confidence) * max(fallback_time - query_time, 0)
            if confidence < 1:  # a failure also wastes a trial
                build_time += (1 - confidence) * (build_time + 2 * MIN_BATCH_TIME)
            costs[name] = Cost(build_time, query_time, confidence)

        # Credit each unbuilt back end with what it would have saved on the earlier searches.
        if (new_count := workload.earlier_query_count - self._credited_query_count) > 0:
            self._credited_query_count = workload.earlier_query_count
            current_time = costs[min(costs, key=get_time_per_query)].query_time
            for name, cost in costs.items():
                if cost.build_time and cost.query_time < current_time:
                    saving = (current_time - cost.query_time) * new_count
                    self._saved_times[name] = self._saved_times.get(name, 0) + saving
        best, *others = sorted(costs, key=get_time_per_query)

        time_limit = math.inf
        if others:
            time_limit = _SWITCH_RATIO * max(get_time_per_query(others[0]), costs[best].query_time)
            if not timings:  # the first timing will raise the runner-up's estimate too
                time_limit *= _MAX_SLOWDOWN
        timing = timings.get(best) or self._timings.setdefault((best, key), Timing())
        reason = "fastest as timed" if best in timings else "lowest estimate"
        return Choice(best, workload, reason, priors[best], time_limit, timing, costs)

    def _estimate_costs(
        self, workload: Workload, key: tuple[Any, ...]
    ) -> tuple[dict[str, Cost], dict[str, Cost], dict[str, Timing]]:
        """Return the back ends' own estimates, those corrected by timings, and the timings."""
        priors, costs, timings = {}, {}, {}
        for name in self._automatic_names:
            backend = self._get_backend(name)
            if name in workload.failed_backends or not backend.accepts(workload):
                continue
            if (cost := backend.estimate_cost(workload)) is None:
                continue
            priors[name] = costs[name] = cost
            timing = self._timings.get((name, key))
            if timing and timing.expires_at < self._clock:
                self._timings.pop((name, key), None)
            elif timing and timing.elapsed:
                timings[name] = timing
                costs[name] = Cost(cost.build_time, timing.get_query_time(cost.query_time))
        if timings:
            slowdown = min(costs[name].query_time / priors[name].query_time for name in timings)
            slowdown = min(max(slowdown, 1), _MAX_SLOWDOWN)
            for name in costs.keys() - timings.keys():
                build_time, query_time, confidence = costs[name]
                costs[name] = Cost(slowdown * build_time, slowdown * query_time, confidence)
        return priors, costs, timings

    def _plan_retry(self, choice: Choice, query_count: int) -> Choice:
        """Plan a second pass of a back end, over the queries whose threshold was too low."""
        workload = choice.workload._replace(query_count=query_count, is_retry=True)
        if workload.has_required_values:
            workload = workload._replace(k=min(8 * workload.k, self.dataset.row_count // 10 - 2))
        return choice._replace(workload=workload, reason="retry", timing=Timing(), estimates={})

    def _record_run(self, run: Run) -> None:
        choice = run.choice
        self._clock += run.elapsed
        if choice.timing:
            choice.timing.expires_at = self._clock + _TIMING_LIFETIME * run.elapsed
            if run.skipped:
                self._recent_choice = None
        if _logger.isEnabledFor(logging.DEBUG):
            query_count = choice.workload.query_count
            tried_count = query_count - sum(map(len, run.skipped))
            query_time = run.elapsed / tried_count if run.elapsed else math.nan
            step = PlanStep(
                choice.name,
                choice.reason,
                query_count,
                run.resolved_count,
                query_time,
                choice.estimates,
            )
            _logger.debug("%s", step)

    def _search_subset(self, task: SearchTask) -> bool:
        """Search a copy of the rows that the filter allows, if that is faster than masking them."""
        dataset, row_filter = self.dataset, task.row_filter
        selection: Any = row_filter.mask if row_filter.indices is None else row_filter.indices
        count = len(selection) if row_filter.mask is None else np.count_nonzero(selection)
        if count == 0:
            query_count = task.queries.shape[0]
            task.consume(np.arange(query_count), create_empty_neighbors(query_count))
            return True
        if dataset.metric.distance is None or isinstance(dataset.table, RemoteTable):
            return False
        fraction = count / dataset.row_count
        is_small = fraction <= _SMALL_SUBSET_FRACTION or not dataset.is_compiled
        if not is_small and (fraction > 0.5 or self._get_forced_name(task)):
            return False

        subset = self._recent_subset
        if not (subset and np.array_equal(subset.selection, selection)):
            subset = _Subset(selection)
            self._recent_subset = subset if fraction <= 0.5 else None
        if subset.gathered is None:
            if not is_small and not self._should_gather(task, subset, fraction):
                return False
            indices = subset.selection if row_filter.mask is None else np.flatnonzero(selection)
            rows = gather_rows(dataset.table, indices, task.thread_count)
            subset.gathered = indices, Planner(rows, dataset.metric)
        indices, planner = subset.gathered

        def consume(query_indices: np.ndarray, neighbors: Neighbors) -> None:
            task.consume(query_indices, neighbors._replace(indices=indices[neighbors.indices]))

        planner.search(task._replace(row_filter=row_filter.take_rows(indices), consume=consume))
        return True

    def _should_gather(self, task: SearchTask, subset: _Subset, fraction: float) -> bool:
        """Whether masking has now cost more, over all searches with this filter, than gathering."""
        workload = self._describe_workload(task)
        priors = self._estimate_costs(workload, ())[0]
        query_count = workload.query_count
        totals = {
            name: cost.build_time + query_count * cost.query_time
            for name, cost in priors.items()
            if cost.confidence == 1
        }
        name = min(totals, key=totals.__getitem__)
        backend = self._get_backend(name)
        skips_rows = backend.skips_rows
        # On the gathered rows, a scan's time falls in proportion and a tree's stays the same.
        saving = backend.estimate_mask_ratio(fraction) - (1 if skips_rows else fraction)
        subset.saved_time += query_count * priors[name].query_time * saving
        rows = self.dataset.rows
        copying_time = 10 * self.dataset.row_count + rows.size * rows.dtype.itemsize / 4
        building_time = self.dataset.costs.encoding_time if self.dataset.is_dense else copying_time
        gathering_time = fraction * (copying_time + building_time * (4 if skips_rows else 1))
        return subset.saved_time + priors[name].build_time >= gathering_time

    @cached_property
    def _distinct_rows(self) -> tuple[DuplicateGroups, "Planner"] | None:
        if type(self.dataset.table) is DeviceTable or not has_many_duplicates(self.dataset.rows):
            return None
        groups = DuplicateGroups(self.dataset.rows)
        return groups, self._create_planner(groups.distinct_rows, self.dataset.metric)

    def _search_distinct_rows(self, task: SearchTask) -> bool:
        """Search the distinct rows and then list their copies, if the table has many duplicates."""
        row_count = self.dataset.row_count
        if row_count < _MIN_DEDUPLICATED_ROWS or not self.dataset.is_dense:
            return False
        is_worthwhile = self._query_count * row_count >= max(_MIN_DEDUPLICATED_PAIRS, 8 * row_count)
        distinct_rows = None
        with suppress(KernelNotReadyError), defer_compilation(task.may_defer):
            distinct_rows = self._distinct_rows if is_worthwhile else None
        if distinct_rows is None:
            return False
        groups, planner = distinct_rows

        def consume(query_indices: np.ndarray, distinct: Neighbors) -> None:
            row_filter = task.row_filter.take_queries(query_indices)
            for chunk, neighbors in groups.expand_neighbors(distinct, task.request, row_filter):
                task.consume(query_indices[chunk], neighbors)

        request = task.request._replace(ties=True)
        row_filter = groups.convert_filter(task.row_filter)
        planner.search(task._replace(request=request, row_filter=row_filter, consume=consume))
        return True


def _log_unplanned_search(backend_name: str, query_count: int) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        _logger.debug("%s", PlanStep(backend_name, "too small to plan", query_count, query_count))


def _estimate_covering_count(k: int, row_filter: RowFilter, row_count: int) -> int:
    """Guess how many nearest rows nearly always include k with a value in each required column."""
    assert row_filter.present is not None
    assert row_filter.required is not None
    sample = row_filter.present[:: 1 + row_count // 1024]
    fraction = sample.mean(axis=0).min(where=row_filter.required.any(axis=0), initial=1)
    fraction = max(fraction, 1 / row_count)
    # Four standard deviations of the negative binomial distribution.
    return (
        min(row_count, math.ceil((k + 4 * math.sqrt(k * (1 - fraction))) / fraction) + 2)
        if k
        else 0
    )
