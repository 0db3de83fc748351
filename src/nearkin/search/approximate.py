"""Approximate search: when the inverted file is used, and how many lists a query probes.

The probe count is calibrated on training rows that k-means did not see, against exact search.
Every choice here is a fixed rule on the rows, the request and the filter, never a timing, so an
answer does not depend on the batch or on earlier queries. Whatever the inverted file does not suit
is searched exactly, which meets any target.
"""

import logging
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import take_rows
from nearkin.search.backends import ivf_kernels
from nearkin.search.backends.ivf import (
    Clustering,
    InvertedFile,
    Probing,
    cluster_rows,
    get_capacity,
    split_sample,
)
from nearkin.search.backends.ivf_kernels import CONTRAST_RANK, Lists
from nearkin.search.backends.ivf_single import SingleQuerySearch
from nearkin.search.filters import ALL_ROWS, RowFilter, exclude_own_group
from nearkin.search.metrics.base import InnerProductBound
from nearkin.search.neighbors import Neighbors, Request, ResultCollector, create_empty_neighbors
from nearkin.search.planner import Planner
from nearkin.search.quantizers.base import MAX_SCORE
from nearkin.search.refine import compute_candidate_distances, merge_neighbors, select_neighbors
from nearkin.search.runs import SearchTask, discard_batch, select_queries
from nearkin.search.threads import map_tasks, split_range

# Below any of these sizes, exact search takes no longer than choosing the lists.
MIN_ROW_COUNT = 10_000
_MIN_FEATURE_COUNT = 12
_MIN_VALUE_COUNT = 1 << 20
_MAX_NEIGHBOR_COUNT = 1000
_MAX_SCANNED_FRACTION = 0.5  # of the rows that exact search would scan

# A calibration has as many queries as exact search can afford, within these limits. A small k adds
# more, since each query gives fewer neighbors.
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 640, 2400
_AFFORDABLE_PRODUCTS = 6e10
_STANDARD_ERRORS = 2  # the sample's recall must exceed the target by this many
_SPREAD_WEIGHTS = (0.0, 0.25, 0.5)
_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_NEGLIGIBLE_LOSS = 0.001  # of recall, to quantization
# A calibration searches a larger table in parts, which bounds the memory for the exact codes.
_MAX_UNSPLIT_VALUES, _PART_VALUES = 1 << 27, 1 << 25
_MIN_QUERIES_PER_THREAD = 8
_NEAREST_LIST = Probing(0.0, 0.0, 0.0)

_logger = logging.getLogger("nearkin.search")


class RecallCalibration(NamedTuple):
    """The probing that meets `target_recall` for a request."""

    k: int
    radius: float
    target_recall: float
    probing: Probing
    scanned_fraction: float  # of the rows, by the mean query; 1 if the target is out of reach

    @property
    def is_worthwhile(self) -> bool:
        return self.scanned_fraction < _MAX_SCANNED_FRACTION


class IvfState(NamedTuple):
    """All that is saved of an inverted file. The codes are computed again from the rows."""

    clustering: Clustering
    calibrations: tuple[RecallCalibration, ...]


class ApproximatePlanner(Planner):
    """A planner that uses an inverted file for the requests that have a `target_recall`.

    Like the planner's other structures, the lists and calibrations are a cache with no lock:
    racing threads compute the same ones twice.
    """

    _clustering: Clustering | None = None
    _inverted_file: InvertedFile | None = None

    @cached_property
    def _calibrations(self) -> dict[tuple[Any, ...], RecallCalibration]:
        return {}

    @cached_property
    def _single_query_searches(self) -> dict[tuple[Any, ...], list[SingleQuerySearch]]:
        """Those that no thread is using, by request."""
        return {}

    def export_state(self, live_mask: np.ndarray | None) -> IvfState | None:
        """Return the state for a table of only the rows in `live_mask`, if any has been built."""
        clustering = self._clustering
        if clustering is None:
            return None
        if live_mask is not None:
            clustering = clustering._replace(labels=clustering.labels[live_mask])
        return IvfState(clustering, tuple(self._calibrations.copy().values()))

    def restore_state(self, state: IvfState) -> None:
        if not self.dataset.has_product_form:
            raise ValueError("its inverted file does not suit its rows and metric")
        self._clustering = state.clustering
        self._calibrations.update({entry[:3]: entry for entry in state.calibrations})

    def prepare_search(self, request: Request, thread_count: int) -> RecallCalibration | None:
        """Build and calibrate what the request needs. Return None if it is searched exactly."""
        key = request.k, request.radius, request.target_recall
        calibration = self._calibrations.get(key)
        if calibration is None:
            if not self._suits_request(request):
                return None
            calibration = self._calibrations[key] = self._calibrate(request, thread_count)
            _logger.debug("ivf calibrated: %s", calibration)
        return calibration if calibration.is_worthwhile else None

    def search(self, task: SearchTask) -> None:
        request, row_filter = task.request, task.row_filter
        # Which rows a key or a required value allows differs by query, so no calibration holds.
        is_calibrated = row_filter.row_keys is None and row_filter.required is None
        calibration = None
        if request.target_recall < 1 and task.device == "cpu" and is_calibrated:
            calibration = self.prepare_search(request, task.thread_count)
        if calibration is None or self._is_selective(row_filter, calibration):
            super().search(task)
            return
        inverted_file = self._get_inverted_file(task.thread_count)
        lists = inverted_file.filter_lists(row_filter.with_mask(self.dataset.row_count).mask)
        approximate_filter = RowFilter(query_keys=row_filter.query_keys)
        ranks = request.k and request.k + row_filter.excludes_own_rows
        unresolved = self._search_lists(
            task._replace(row_filter=approximate_filter), lists, calibration.probing, ranks
        )
        if len(unresolved):
            super().search(select_queries(task, unresolved, take_rows(task.queries, unresolved)))

    def search_one_query(
        self, query: np.ndarray, k: int, keeps_ties: bool, target_recall: float
    ) -> Any:
        """Return what `search_directly` does, if `search` has prepared such a request."""
        key = k, math.inf, target_recall
        try:
            search = self._single_query_searches[key].pop()
        except (IndexError, KeyError):
            calibration = self._calibrations.get(key)
            if not (calibration and calibration.is_worthwhile and self._inverted_file):
                return None
            search = SingleQuerySearch(self.dataset, self._inverted_file, calibration.probing, k)
        result = search.search(query, keeps_ties)
        self._single_query_searches.setdefault(key, []).append(search)
        return result

    def _suits_request(self, request: Request) -> bool:
        dataset = self.dataset
        is_large = (
            MIN_ROW_COUNT <= dataset.row_count < 2**30
            and dataset.feature_count >= _MIN_FEATURE_COUNT
            and dataset.row_count * dataset.feature_count >= _MIN_VALUE_COUNT
        )
        if not (dataset.has_product_form and request.target_recall < 1):
            return False
        # A product's query is normalized, which loses the scale of its radius.
        is_product = type(dataset.metric.lower_bound) is InnerProductBound
        if not request.k and (is_product or request.radius == math.inf):
            return False
        max_k = min(_MAX_NEIGHBOR_COUNT, dataset.row_count // 50)
        return (is_large or self._clustering is not None) and request.k <= max_k

    def _is_selective(self, row_filter: RowFilter, calibration: RecallCalibration) -> bool:
        """Whether scanning a copy of the allowed rows is about as fast as probing."""
        assert self._clustering is not None
        if row_filter.indices is not None:
            count = len(row_filter.indices)
        elif row_filter.mask is not None:
            count = int(np.count_nonzero(row_filter.mask))
        else:
            return False
        # A query probes until it has seen as many allowed rows as it would see without a filter.
        fraction = count / self._clustering.sizes.sum()
        return calibration.scanned_fraction >= _MAX_SCANNED_FRACTION * fraction**2

    def _get_inverted_file(self, thread_count: int) -> InvertedFile:
        if self._inverted_file is None:
            if self._clustering is None:
                self._clustering = cluster_rows(self.dataset, thread_count)
            self._inverted_file = InvertedFile(self.dataset, self._clustering, thread_count)
        return self._inverted_file

    def _search_lists(
        self, task: SearchTask, lists: Lists, probing: Probing, ranks: Any
    ) -> np.ndarray:
        """Pass each query's neighbors to the task, and return the queries that are unresolved.

        `ranks`, one for all queries or one each, counts the rows that the task's filter will drop.
        """
        dataset, request, inverted_file = self.dataset, task.request, self._inverted_file
        assert inverted_file is not None
        capacity = get_capacity(request.k)
        min_size = request.k if request.radius == math.inf else 0

        def search_batch(batch: slice) -> np.ndarray:
            queries = np.ascontiguousarray(task.queries[batch])
            batch_ranks = ranks[batch] if type(ranks) is np.ndarray else ranks
            offsets, indices, is_unresolved = inverted_file.find_candidates(
                queries, lists, probing, batch_ranks, request.radius, capacity
            )
            distances = compute_candidate_distances(
                dataset.metric, dataset.rows, queries, offsets, indices
            )
            row_filter = task.row_filter.take_queries(batch)
            neighbors = select_neighbors(offsets, indices, distances, request, row_filter)[0]
            query_indices = np.arange(batch.start, batch.stop)
            is_unresolved |= neighbors.sizes < min_size
            unresolved = query_indices[is_unresolved]
            if len(unresolved):
                neighbors = neighbors.take(np.flatnonzero(~is_unresolved))
                query_indices = query_indices[~is_unresolved]
            if len(query_indices):
                task.consume(query_indices, neighbors)
            return unresolved

        query_count = task.queries.shape[0]
        if query_count < 2 * _MIN_QUERIES_PER_THREAD:
            return search_batch(slice(0, query_count))
        # The larger a batch, the more queries share each pass over a list.
        thread_count = min(task.thread_count, query_count // _MIN_QUERIES_PER_THREAD)
        round_count = -(-query_count // (thread_count * inverted_file.get_batch_size(capacity)))
        batches = split_range(query_count, -(-query_count // (thread_count * round_count)))
        return np.concatenate(map_tasks(search_batch, batches, thread_count))

    def _calibrate(self, request: Request, thread_count: int) -> RecallCalibration:
        inverted_file, rows = self._get_inverted_file(thread_count), self.dataset.rows
        k, radius, target_recall = int(request.k), float(request.radius), request.target_recall
        sample_size = int(
            np.clip(_AFFORDABLE_PRODUCTS / rows.size, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
        )
        sample_size += _MAX_SAMPLE_SIZE // max(k, 1)
        sample = split_sample(len(rows), len(inverted_file.lists.sizes))[0][:sample_size]
        queries, sample_size = take_rows(rows, sample), len(sample)
        groups = self._group_copies(sample, thread_count)
        row_filter = exclude_own_group(groups, groups[sample])
        excluded_counts = np.bincount(groups)[groups[sample]]
        request = Request(k, radius)
        task = SearchTask(queries, request, row_filter, discard_batch, thread_count)
        expected = self._search_exactly(
            task._replace(request=Request(k or get_capacity(0), radius))
        )
        unreachable = RecallCalibration(k, radius, target_recall, _NEAREST_LIST, 1.0)
        if len(expected.indices) < _MIN_SAMPLE_SIZE:  # too few rows lie within the radius to tell
            return unreachable

        models = [
            _ProbingModel(inverted_file, queries, expected, weight) for weight in _SPREAD_WEIGHTS
        ]
        level = target_recall
        for _ in range(3):
            probing, fraction, is_probed = min(
                (model.fit_probing(exponent, level) for model in models for exponent in _EXPONENTS),
                key=lambda result: result[1],
            )
            if fraction >= _MAX_SCANNED_FRACTION:
                break
            # A probed neighbor may still be lost to rounding or clipping, so run the search.
            found, unresolved = self._collect_neighbors(task, probing, k and k + excluded_counts)
            fraction += len(unresolved) / sample_size
            found_count = count_recalled(found, expected).sum() + expected.sizes[unresolved].sum()
            loss = is_probed.mean() - found_count / len(is_probed)
            if level - loss >= target_recall - _NEGLIGIBLE_LOSS:
                return RecallCalibration(k, radius, target_recall, probing, fraction)
            level = target_recall + loss
            if level >= 1:
                break
        return unreachable

    def _group_copies(self, sample: np.ndarray, thread_count: int) -> np.ndarray:
        """Return a key for each row, which a sampled row shares with only its copies.

        A copy is always in a query's first list, and would make the recall look too high.
        """
        groups = np.arange(self.dataset.row_count, dtype=np.int32)
        if type(self.dataset.metric.lower_bound) is not InnerProductBound:
            queries = take_rows(self.dataset.rows, sample)
            task = SearchTask(queries, Request(radius=0.0), ALL_ROWS, discard_batch, thread_count)
            copies = self._collect_neighbors(task, _NEAREST_LIST, 0)[0]
            groups[copies.indices] = copies.indices[np.repeat(copies.offsets[:-1], copies.sizes)]
        return groups

    def _collect_neighbors(
        self, task: SearchTask, probing: Probing, ranks: Any
    ) -> tuple[Neighbors, np.ndarray]:
        """Return the neighbors that a probing finds, and the unresolved queries, which get none."""
        collector = ResultCollector(len(task.queries), None, None)
        lists = self._get_inverted_file(task.thread_count).lists
        task = task._replace(consume=collector.add_batch)
        unresolved = self._search_lists(task, lists, probing, ranks)
        collector.add_batch(unresolved, create_empty_neighbors(len(unresolved)))
        return collector.get_result(1, None), unresolved

    def _search_exactly(self, task: SearchTask) -> Neighbors:
        """Search a part of the rows at a time, with planners whose codes are then freed."""
        dataset, parts = self.dataset, []
        size = dataset.rows.size if dataset.rows.size <= _MAX_UNSPLIT_VALUES else _PART_VALUES
        for chunk in split_range(dataset.row_count, 1 + size // dataset.feature_count):
            collector = ResultCollector(len(task.queries), None, None)
            row_filter = task.row_filter.slice_rows(chunk.start, chunk.stop)
            planner = Planner(dataset.rows[chunk], dataset.metric)
            planner.search(task._replace(row_filter=row_filter, consume=collector.add_batch))
            neighbors = collector.get_result(1, None)
            parts.append(neighbors._replace(indices=neighbors.indices + chunk.start))
        return merge_neighbors(parts, task.request)


class _ProbingModel:
    """Predicts the recall and the cost of any probing on a sample, from one ranking of the lists.

    A query's difficulty is its squared distance to the nearest centroid, over the difference in
    score from that one to the one of CONTRAST_RANK. Where many lists are about equally near, the
    neighbors are scattered among them.
    """

    def __init__(
        self,
        inverted_file: InvertedFile,
        queries: np.ndarray,
        expected: Neighbors,
        spread_weight: float,
    ) -> None:
        buffer = inverted_file.allocate_queries(len(queries))
        inverted_file.encode_queries(queries, buffer)
        sizes, encoded = inverted_file.lists.sizes, buffer.encoded
        scores = np.empty((len(queries), len(sizes)), np.int32)
        centroids = inverted_file.pack_centroids(spread_weight)
        ivf_kernels.fill_centroid_scores(centroids, encoded.words, scores)
        scores[:, sizes == 0] = MAX_SCORE
        self._owners = np.repeat(np.arange(len(queries)), expected.sizes)
        labels = inverted_file.clustering.labels[expected.indices]
        neighbor_scores = np.split(scores[self._owners, labels], expected.offsets[1:-1])
        # One sort of (score, size) pairs, which is several times faster than an argsort.
        pairs = scores.astype(np.int64) << 32 | sizes
        pairs.sort(axis=1)
        scores = pairs >> 32
        self._ranks = np.concatenate(list(map(np.searchsorted, scores, neighbor_scores)))
        self._scanned_counts = pairs.astype(np.int32).cumsum(axis=1, dtype=np.int32)
        squares = np.maximum(encoded.slope * scores[:, 0] + encoded.offsets, 1)
        self._difficulties = squares / np.maximum(scores[:, CONTRAST_RANK - 1] - scores[:, 0], 1)
        self._neighbor_counts = expected.sizes
        self._spread_weight = spread_weight

    def fit_probing(self, exponent: float, level: float) -> tuple[Probing, float, np.ndarray]:
        """Return the least probing whose recall exceeds `level` by the sampling error.

        Also return the fraction of the rows that it scans, and a mask of the neighbors it probes.
        """
        factors = self._difficulties**exponent
        needed_scales = self._ranks / factors[self._owners]
        ascending = np.sort(needed_scales)
        size = len(ascending)
        is_probed = needed_scales <= ascending[min(int(level * size), size - 1)]
        # A query's neighbors are found or missed together, so the error is taken over queries.
        counts = np.bincount(self._owners, is_probed, len(factors))
        error = (
            math.sqrt(math.fsum((counts - is_probed.mean() * self._neighbor_counts) ** 2)) / size
        )
        level += _STANDARD_ERRORS * error
        scale = float(ascending[min(int(level * size), size - 1)]) * (1 + 1e-9)
        last_ranks = np.minimum(scale * factors, self._scanned_counts.shape[1] - 1).astype(np.intp)
        scanned_count = self._scanned_counts[np.arange(len(factors)), last_ranks].mean()
        probing = Probing(self._spread_weight, scale, exponent)
        return probing, float(scanned_count / self._scanned_counts[0, -1]), needed_scales <= scale


def count_recalled(found: Neighbors, expected: Neighbors) -> np.ndarray:
    """Count, for each query, the found rows that are no farther than its last expected row.

    So a row that ties with a true neighbor counts as one.
    """
    has_neighbors = expected.sizes > 0
    radii = np.full(expected.n_queries, -np.inf)
    radii[has_neighbors] = expected.distances[expected.offsets[1:][has_neighbors] - 1]
    owners = np.repeat(np.arange(found.n_queries), found.sizes)
    counts = np.bincount(owners[found.distances <= radii[owners]], minlength=len(radii))
    return np.minimum(counts, expected.sizes)
