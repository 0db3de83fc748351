"""The back-end interface.

A back end proposes candidates, and the planner refines them and checks that they were complete. A
query whose candidates were not goes to another back end. So a back end may guess a threshold or
give up on a query, and its cost estimate can only affect speed.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import DeviceTable
from nearkin.search.backends.cost_model import CostModel, DataProfile, profile_rows
from nearkin.search.backends.tiles import TILE_ROWS
from nearkin.search.filters import RowFilter
from nearkin.search.metrics.base import Metric
from nearkin.search.neighbors import Request
from nearkin.search.quantizers import get_quantizer_types
from nearkin.search.quantizers.base import QuantizedQueries, Quantizer
from nearkin.search.quantizers.integer import Int8Quantizer
from nearkin.simd.compiling import KernelFunction

MAX_EXTRA_BYTES = 1 << 30  # for partitions or int16 codes: larger rows may be mapped from a disk
ALWAYS_TREE_FEATURE_COUNT = 7  # up to here the k-d tree nearly always beats partitions
_MAX_PROFILED_FEATURES = 4096
_MIN_PROFILED_ROWS = 1024
_MAX_BATCH_VALUES = 1 << 20
_MAX_DISTANCE_MATRIX_SIZE = 1 << 16  # stays in the cache


class Dataset:
    """Rows and their metric, with the codes and estimates that several back ends share."""

    def __init__(self, rows: Any, metric: Metric) -> None:
        self.table = rows
        self.metric = metric
        self.row_count, self.feature_count = rows.shape
        self.is_compiled = isinstance(metric.distance, KernelFunction)
        self.is_dense = self.is_compiled and type(rows) in (np.ndarray, DeviceTable)
        self._quantizers: dict[str, Quantizer] = {}

    @cached_property
    def rows(self) -> Any:
        """The table as the CPU reads it: a `DeviceTable` is downloaded on first use."""
        return np.asarray(self.table) if type(self.table) is DeviceTable else self.table

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.row_count, self.feature_count, self.metric)

    @cached_property
    def quantizer_types(self) -> dict[str, type[Quantizer]]:
        if not self.is_dense:
            return {}
        types = get_quantizer_types(self.metric.lower_bound, self.feature_count)
        if self.rows.dtype == np.float32 and 2 * self.rows.size > MAX_EXTRA_BYTES:
            types.pop("int16", None)  # the float32 scan reads such rows with no copy
        return types

    @property
    def has_product_form(self) -> bool:
        """Whether the rows are dense, and dot products order them: see `Metric.product_form`."""
        return self.is_dense and self.metric.product_form is not None

    @property
    def has_int8_norm(self) -> bool:
        """Whether the L1 or L2 norm of int8 codes bounds the metric."""
        return self.quantizer_types.get("int8") is Int8Quantizer

    @property
    def benefits_from_profile(self) -> bool:
        """Few rows always suit a flat scan, and few columns a tree."""
        is_in_range = ALWAYS_TREE_FEATURE_COUNT < self.feature_count <= _MAX_PROFILED_FEATURES
        return is_in_range and self.row_count >= _MIN_PROFILED_ROWS and self.has_int8_norm

    @cached_property
    def profile(self) -> DataProfile:
        """Requires `has_int8_norm`."""
        return profile_rows(self.rows, self.metric.lower_bound)

    def get_quantizer(self, name: str, thread_count: int) -> Any:
        """Return the named quantizer, encoding the rows on first use."""
        # No lock, which a fork could leave held: at worst, racing threads encode twice.
        if name not in self._quantizers:
            quantizer = self.quantizer_types[name](self.metric.lower_bound, self.rows, thread_count)
            self._quantizers.setdefault(name, quantizer)
        return self._quantizers[name]

    def get_encoding_time(self, name: str) -> float:
        if name in self._quantizers:
            return 0.0
        if self.quantizer_types[name].borrows_rows(self.metric.lower_bound, self.rows):
            return float(self.row_count)
        return self.costs.encoding_time


class Workload(NamedTuple):
    """The queries that a back end is asked to estimate, prepare for or search."""

    query_count: int
    k: int  # how many nearest rows a threshold should cover; 0 in a radius search
    earlier_query_count: int  # of all the searches of these rows before this one
    profile: DataProfile | None = None  # None until enough queries have come to justify it
    has_distant_queries: bool = False  # most lie far outside the range of the rows
    has_required_values: bool = False  # the filter is `require_values`, so `k` is a guess
    failed_backends: frozenset[str] = frozenset()  # those that left these queries unresolved
    is_retry: bool = False  # this back end's first pass did, so it may allow more candidates


class Cost(NamedTuple):
    """Estimated nanoseconds on one core. A timed batch replaces `query_time` and `confidence`."""

    build_time: float  # what remains to be built
    query_time: float  # for one query, including the refinement of its candidates
    confidence: float = 1.0  # the probability that the data allows `query_time`


class QueryBatch(NamedTuple):
    queries: Any  # a table of the same kind as the rows; C-contiguous if dense
    request: Request
    row_filter: RowFilter  # for these queries, and with no `indices`
    radii: np.ndarray  # an upper bound on each query's k-th distance; infinite if none is known
    k: int  # `workload.k`, or 0 if `radii` should serve as they are
    workload: Workload
    time_limit: float  # nanoseconds per query, above which another back end would be faster
    thread_count: int  # more than 1 only if there are fewer batches than threads


class ThresholdProof(NamedTuple):
    """Each query's candidates include every row that passes the filter and meets its threshold."""

    quantizer: Quantizer
    queries: QuantizedQueries
    thresholds: np.ndarray  # int32; MIN_SCORE for a query that the back end gave up on

    def find_incomplete(self, radii: np.ndarray) -> np.ndarray:
        """Return the positions of the queries that may lack a row within their radius."""
        needed = self.quantizer.compute_thresholds(self.queries, radii)
        return np.flatnonzero(needed > self.thresholds)


class Candidates(NamedTuple):
    """Query i of `queries` has indices[offsets[i]:offsets[i + 1]], in any order, with no repeats.

    Refinement overwrites the arrays, and applies the row filter again.
    """

    queries: slice | np.ndarray  # positions in the batch
    offsets: np.ndarray  # int64
    indices: np.ndarray | None  # int64; None if each query has every row
    distances: np.ndarray | None = None  # exact, if the back end has computed them
    proof: Any = None  # has `find_incomplete`, as ThresholdProof does; None if always complete


class Backend(ABC):
    """One way to search a `Dataset`. Any number of threads may call any method at once.

    `build` publishes what it made by assigning one attribute, so that nothing is seen half-made.
    """

    is_exhaustive = False  # it resolves every query, and has `compute_distances`
    is_automatic = True  # the planner may choose it; otherwise only the user does
    skips_rows = False  # it reads a small part of the rows, so a selective mask slows it down
    takes_device_tables = False  # otherwise queries on a device are downloaded for it
    max_thread_count = 1 << 16  # of concurrent calls to `find_candidates` in one search

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @classmethod
    @abstractmethod
    def supports(cls, dataset: Dataset) -> bool:
        """Whether it can search these rows by this metric."""

    def accepts(self, workload: Workload) -> bool:
        """Whether it can search this workload at all."""
        return True

    @abstractmethod
    def estimate_cost(self, workload: Workload) -> Cost | None:
        """Return the estimated cost, or None if the workload is known not to suit it."""

    def estimate_mask_ratio(self, fraction: float) -> float:
        """Return a query's time if a mask allows this fraction of the rows, over its usual time."""
        return 1 / fraction if self.skips_rows else 1.0

    def build(self, workload: Workload, thread_count: int) -> None:  # noqa: B027
        """Prepare for `find_candidates`. It is called before each run, so it must cache."""

    @abstractmethod
    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        """Yield the candidates of each query once, in chunks of bounded size."""

    def get_batch_size(self, workload: Workload) -> int:
        """Return the largest number of queries that a batch may have."""
        return max(64, _MAX_BATCH_VALUES // self.dataset.feature_count & -64)

    def sort_queries(self, queries: np.ndarray, thread_count: int) -> np.ndarray | None:
        """Return an order in which consecutive queries read the same rows, if that helps."""
        return None

    def select_retries(self, radii: np.ndarray) -> np.ndarray:
        """Return a mask of the unresolved queries that are worth a second pass.

        A finite radius means that only the guessed threshold was too low.
        """
        return np.isfinite(radii)


class ExhaustiveBackend(Backend):
    """A back end that computes the distance from each query to every row."""

    is_exhaustive = True

    @abstractmethod
    def compute_distances(self, queries: Any, thread_count: int) -> np.ndarray:
        """Return the C-contiguous float64 matrix of shape (n_queries, n_rows)."""

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(0, self.dataset.costs.get_brute_force_time(workload.query_count, workload.k))

    def get_batch_size(self, workload: Workload) -> int:
        # Several queries share each pass over the rows, as far as memory allows.
        size = _MAX_DISTANCE_MATRIX_SIZE // self.dataset.row_count
        size = max(size, min(8, 32 * _MAX_DISTANCE_MATRIX_SIZE // self.dataset.row_count), 1)
        if type(self.dataset.rows) is not np.ndarray:
            return size
        # A batch's float64 copy should stay in the cache too.
        return min(size, 8 + _MAX_DISTANCE_MATRIX_SIZE // self.dataset.feature_count)

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        matrix = self.compute_distances(batch.queries, batch.thread_count)
        offsets = np.arange(0, matrix.size + 1, matrix.shape[1])
        yield Candidates(slice(None), offsets, None, matrix.reshape(-1))


class QuantizedBackend(Backend):
    """A back end that excludes rows by their scores, with thresholds guessed as it goes."""

    def accepts(self, workload: Workload) -> bool:
        # With fewer tiles, the k-th lowest of their minima says little. Row indices are int32.
        min_row_count = TILE_ROWS * (workload.k + workload.k // 2 + 2)
        return min_row_count <= self.dataset.row_count < 2**31 - 64
