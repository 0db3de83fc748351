"""Exact search on a GPU's int8 tensor cores. The only module that imports PyTorch.

1. A scan keeps, for each query and group of rows, only the largest dot product of their codes.
2. The k-th best group gives a threshold, which excludes nearly all groups.
3. The remaining groups are scored again, row by row, and the rows within the threshold are measured
   in float64.

The grid, the error bounds and the thresholds come from the CPU's quantizers. The planner checks
and sorts the result as it does for any back end, and gives unresolved queries to the CPU.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from nearkin.search.arrays import DeviceTable
from nearkin.search.backends import gpu_kernels as kernels
from nearkin.search.backends.base import (
    Backend,
    Candidates,
    Cost,
    Dataset,
    QueryBatch,
    ThresholdProof,
    Workload,
)
from nearkin.search.filters import LESS, RowFilter
from nearkin.search.metrics.angular import SAFE_SQUARE
from nearkin.search.metrics.base import InnerProductBound, Metric, NormBound, TransformedRows
from nearkin.search.metrics.minkowski import MIN_ACCURATE_SQUARE
from nearkin.search.neighbors import Neighbors, compute_offsets
from nearkin.search.quantizers.base import (
    MAX_SCORE,
    MIN_SCORE,
    CodeStatistics,
    QuantizationGrid,
    QuantizedQueries,
)
from nearkin.search.quantizers.inner_product import Int8ProductQuantizer
from nearkin.search.quantizers.integer import Int8Quantizer, get_level_count
from nearkin.search.refine import merge_neighbors
from nearkin.search.threads import map_tasks, split_range

_GROUP_SIZE = kernels.GROUP_SIZE.value
_LEVEL_COUNT = 128  # tensor cores add in int32, so codes can use the whole range of int8
_MIN_COMPUTE_CAPABILITY = (8, 0)
_QUERY_TILE = 128
_QUANTIZE_TILE = 16
_REFINE_TILE = 16  # candidates that one program measures at a time
_MAX_BATCH_SIZE = 1 << 15  # query lists are int16
_MAX_CANDIDATES = 1 << 24  # of the queries that are scanned together
_MAX_SCAN_BYTES = 6 << 30  # for those queries' dot products and lists, 6 bytes per group and query
_CAPACITY = 1024  # candidates per query in the first pass, besides an allowance for k
_RETRY_CAPACITY = 1 << 16  # with more, the CPU's finer codes are faster
_SCAN_PROGRAM_COUNT = 8192  # enough that the last wave of programs is a small part of a scan
_CHUNK_VALUES = 1 << 24  # bounds pinned host memory and float64 temporaries
_VALUES_PER_TASK = 1 << 19
_NO_WORDS = np.empty((0, 0), np.int32)


def get_torch_device(name: str) -> torch.device:
    """Return the device for "cuda" or "cuda:N", or raise ValueError with what is missing."""
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if not torch.cuda.is_available() or (torch.device(name).index or 0) >= count:
        raise ValueError(
            f"device={name!r} needs an NVIDIA GPU, and PyTorch {torch.__version__} finds {count}. "
            "Check the driver, or use device='cpu'."
        )
    device = torch.device("cuda", torch.device(name).index or 0)
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_COMPUTE_CAPABILITY:
        raise ValueError(
            f"device={name!r} needs compute capability 8.0 or later, and this GPU has "
            f"{capability[0]}.{capability[1]}. Use device='cpu'."
        )
    return device


class GpuBackend(Backend):
    """Holds the rows as shards. Those that do not fit in memory are uploaded for each batch."""

    is_automatic = False
    max_thread_count = 1
    takes_device_tables = True

    def __init__(self, dataset: Dataset, device: str) -> None:
        super().__init__(dataset)
        self._device = get_torch_device(device)
        self._shards: list[tuple[slice, _Shard | None]] = []

    @classmethod
    def supports(cls, dataset: Dataset) -> bool:
        return dataset.has_product_form

    def accepts(self, workload: Workload) -> bool:
        return not workload.has_required_values

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(0, 1)  # the user chooses this back end, so no estimate is compared

    def get_batch_size(self, workload: Workload) -> int:
        # A radius search can return every candidate, so its batches are smaller.
        batch_size = _MAX_BATCH_SIZE if workload.k else _MAX_BATCH_SIZE // 4
        if workload.is_retry:
            return _MAX_CANDIDATES // _RETRY_CAPACITY
        return max(_QUERY_TILE, min(batch_size, 8 * _CHUNK_VALUES // self.dataset.feature_count))

    def select_retries(self, radii: np.ndarray) -> np.ndarray:
        return np.ones(len(radii), bool)  # the second pass also has more capacity

    def build(self, workload: Workload, thread_count: int) -> None:
        if self._shards:
            return
        table = self.dataset.table
        # Per row: the codes before and after sorting, the statistics and the sort's indices.
        row_bytes = 2 * _get_code_size(table.shape[1]) + 64
        if not (isinstance(table, DeviceTable) and table.tensor.device == self._device):
            row_bytes += table.shape[1] * table.dtype.itemsize
        # The rest of the memory is for scans, and for a shard in transit.
        resident_count = int(0.6 * get_free_memory(self._device)) // row_bytes
        shard_size = len(table) if len(table) <= resident_count else max(1, resident_count // 3)
        with self._select_device():
            self._shards = [
                (
                    rows,
                    self._create_shard(rows, thread_count) if rows.stop <= resident_count else None,
                )
                for rows in split_range(len(table), min(shard_size, 1 << 30))
            ]

    def find_candidates(self, batch: QueryBatch) -> Iterator[Candidates]:
        radii = batch.radii.copy()
        results = []
        proof = _ShardProofs()
        with self._select_device():
            queries = _upload_table(batch.queries, self._device, batch.thread_count)
            for rows, shard in self._shards:
                shard = shard or self._create_shard(rows, batch.thread_count)
                row_filter = batch.row_filter.slice_rows(rows.start, rows.stop)
                neighbors, shard_proof = shard.search(queries, batch, row_filter, radii)
                results.append(neighbors._replace(indices=neighbors.indices + rows.start))
                proof.append(shard_proof)
        merged = merge_neighbors(results, batch.request) if len(results) > 1 else results[0]
        yield Candidates(slice(None), *merged, proof)

    def _create_shard(self, rows: slice, thread_count: int) -> "_Shard":
        tensor = _upload_table(self.dataset.table[rows], self._device, thread_count)
        return _Shard(tensor, self.dataset.metric)

    def _select_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the thread's current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


class _ShardProofs(list[ThresholdProof]):
    def find_incomplete(self, radii: np.ndarray) -> np.ndarray:
        return np.unique(np.concatenate([proof.find_incomplete(radii) for proof in self]))


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that PyTorch can still allocate, counting those that it has cached."""
    if device.type != "cuda":
        return _MAX_SCAN_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _upload_table(table: Any, device: torch.device, thread_count: int) -> Tensor:
    """Return a table as a contiguous tensor. An array goes through pinned memory, in parallel."""
    if isinstance(table, DeviceTable):
        return table.tensor.to(device).contiguous()
    is_wide_unsigned = table.dtype.kind == "u" and table.itemsize > 1  # PyTorch cannot index those
    dtype = torch.float64 if is_wide_unsigned else getattr(torch, table.dtype.name)
    tensor = torch.empty(table.shape, dtype=dtype, device=device)
    for chunk in split_range(len(table), 1 + _CHUNK_VALUES // table.shape[1]):
        source = table[chunk]
        staging = torch.empty(source.shape, dtype=tensor.dtype, pin_memory=device.type == "cuda")
        _copy_rows(staging.numpy(), source, thread_count)
        tensor[chunk].copy_(staging, non_blocking=True)
    return tensor


def _copy_rows(target: np.ndarray, source: np.ndarray, thread_count: int) -> None:
    chunks = split_range(len(source), 1 + _VALUES_PER_TASK // source.shape[1])
    map_tasks(lambda chunk: np.copyto(target[chunk], source[chunk]), chunks, thread_count)


def _get_code_size(feature_count: int) -> int:
    """Pad to a power of two up to 128 columns, and to a multiple of 128 above that."""
    column_tile = min(128, max(32, triton.next_power_of_2(feature_count)))
    return triton.cdiv(feature_count, column_tile) * column_tile


class _DeviceGrid:
    """A `QuantizationGrid` on the device."""

    def __init__(self, grid: QuantizationGrid, device: torch.device) -> None:
        self._centers = torch.tensor(grid.centers, device=device)
        self._scales = torch.tensor(grid.scales, device=device)
        self._code_range = int(grid.low), int(grid.high)

    def quantize(self, rows: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the codes, padded to whole query tiles, and the rows' errors and squared norms."""
        row_count, feature_count = rows.shape
        code_size = _get_code_size(feature_count)
        padded_count = triton.cdiv(row_count, _QUERY_TILE) * _QUERY_TILE
        codes = rows.new_empty((padded_count, code_size), dtype=torch.int8)
        statistics = rows.new_empty((2, row_count), dtype=torch.float64)
        kernels.quantize_rows[(padded_count // _QUANTIZE_TILE,)](
            *(rows, factors, self._centers, self._scales, codes, statistics),
            *(row_count, feature_count, *self._code_range),
            CODE_SIZE=code_size,
            ROW_TILE=_QUANTIZE_TILE,
        )
        return codes, statistics


def _download_statistics(statistics: Tensor) -> CodeStatistics:
    errors, squares = statistics.cpu().numpy()
    return CodeStatistics(errors, squares, np.empty(0))


class _NormQuantizer(Int8Quantizer):
    """The CPU's grid and error bounds for the L2 norm, with the codes made on the device."""

    max_level_count = _LEVEL_COUNT

    def __init__(self, lower_bound: NormBound, rows: Tensor) -> None:
        self.train(lower_bound, DeviceTable(rows))
        self._device_grid = _DeviceGrid(self.grid, rows.device)

    def encode_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and the biases."""
        factors, transform_errors = self._normalize(rows)
        codes, (errors, squares) = self._device_grid.quantize(rows, factors)
        self.max_row_error = errors.max().item()
        self.max_transform_error = float(np.max(transform_errors))
        return codes, squares.int() // 2

    def encode_device_queries(self, queries: Tensor) -> tuple[Tensor, QuantizedQueries]:
        factors, transform_errors = self._normalize(queries)
        codes, statistics = self._device_grid.quantize(queries, factors)
        quantized = self.bound_query_errors(_NO_WORDS, _download_statistics(statistics))
        transformed = TransformedRows(_NO_WORDS, errors=transform_errors)
        return codes, self.add_transform_errors(quantized, transformed)

    def _normalize(self, rows: Tensor) -> tuple[Tensor | None, Any]:
        """For the cosine, return each row's inverse norm, and the errors of that transform.

        The host transforms one zero row, for the usual error, and any row of extreme norm.
        """
        bound = self.lower_bound
        if bound.transform is TransformedRows:
            return None, 0.0
        scales = 1.0 if bound.scales is None else torch.tensor(bound.scales, device=rows.device)
        chunks = rows.split(1 + _CHUNK_VALUES // rows.shape[1])
        norms = torch.cat([(chunk.double() * scales).norm(dim=1) for chunk in chunks])
        factors = 1 / norms
        errors = np.full(len(rows), bound.transform(np.zeros((1, rows.shape[1]))).errors[0])
        extreme = ((norms < 1 / SAFE_SQUARE**0.5) | (norms > SAFE_SQUARE**0.5)).nonzero()[:, 0]
        if len(extreme):
            transformed = bound.transform(np.asarray(DeviceTable(rows[extreme])))
            factors[extreme] = torch.tensor(transformed.factors, device=rows.device)
            errors[extreme.cpu().numpy()] = transformed.errors
        return factors, errors


class _ProductQuantizer(Int8ProductQuantizer):
    """The CPU's grids and error bounds for the inner product, with the codes made on the device."""

    def __init__(self, lower_bound: InnerProductBound, rows: Tensor) -> None:
        lows, highs = torch.stack(rows.aminmax(dim=0)).double().cpu().numpy()
        self.set_grids(lows, highs, get_level_count(rows.shape[1], _LEVEL_COUNT) - 1)
        self._device_grid = _DeviceGrid(self.query_grid, rows.device)
        self._columns = torch.tensor(np.array([self.centers, self.half_ranges]), device=rows.device)

    def encode_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        codes, statistics = _DeviceGrid(self.grid, rows.device).quantize(rows)
        self.set_row_bounds(*statistics.amax(dim=1).tolist())
        return codes, rows.new_zeros(len(rows), dtype=torch.int32)

    def encode_device_queries(self, queries: Tensor) -> tuple[Tensor, QuantizedQueries]:
        centers, half_ranges = self._columns
        queries = queries.double()
        scaled = queries * half_ranges
        sums = (
            scaled.abs().amax(dim=1),
            queries.abs() @ (centers.abs() + half_ranges),
            queries @ centers,
        )
        scaling = self.scale_queries(*torch.stack(sums).cpu().numpy())
        # The kernels subtract the dot product, where the CPU negates the query.
        factors = torch.tensor(-scaling.factors, device=queries.device)
        codes, statistics = self._device_grid.quantize(scaled, factors)
        return codes, self.bound_query_errors(_NO_WORDS, _download_statistics(statistics), scaling)


class _Queries(NamedTuple):
    """Queries that are scanned together. The codes and keys are padded to whole tiles."""

    codes: Tensor
    row_keys: Tensor | None
    excluded_keys: Tensor | None  # (n_queries, 2): the first and last key that each may not find


class _Shard:
    """Rows on the device, with their codes sorted by bias and padded to whole groups."""

    def __init__(self, rows: Tensor, metric: Metric) -> None:
        is_product = isinstance(metric.lower_bound, InnerProductBound)
        self._quantizer = (_ProductQuantizer if is_product else _NormQuantizer)(
            metric.lower_bound, rows
        )
        codes, biases = self._quantizer.encode_rows(rows)
        order = biases.argsort()
        order = torch.cat([order, order[-1:].expand(-len(rows) % _GROUP_SIZE)])
        self._rows = rows
        self._codes = codes.view(torch.int64)[order].view(torch.int8)  # wide words gather faster
        self._biases = biases[order]
        self._row_indices = order.int()
        self._group_count = len(order) // _GROUP_SIZE
        self._formula = metric.product_form
        self._tiles = {"CODE_SIZE": codes.shape[1], "COLUMN_TILE": min(codes.shape[1], 128)}
        scan_bytes = min(_MAX_SCAN_BYTES, get_free_memory(rows.device) // 4)
        self._max_query_count = scan_bytes // (6 * self._group_count)
        self._weights = None
        if metric.params is not None:
            self._weights = torch.tensor(metric.params, device=rows.device)
        if rows.is_cuda:  # another thread may soon read this shard, on its own stream
            torch.cuda.current_stream().synchronize()

    def search(
        self, queries: Tensor, batch: QueryBatch, row_filter: RowFilter, radii: np.ndarray
    ) -> tuple[Neighbors, ThresholdProof]:
        """Return each query's unsorted neighbors in this shard, and lower `radii` to match."""
        k = batch.request.k
        codes, quantized = self._quantizer.encode_device_queries(queries)
        thresholds = self._quantizer.compute_thresholds(quantized, radii)
        row_keys, excluded_keys = self._upload_filter(row_filter, len(codes))
        estimates_threshold = 0 < k <= self._group_count and not batch.workload.is_retry
        capacity = _CAPACITY + 16 * k if estimates_threshold else 4 * _CAPACITY + _GROUP_SIZE * k
        capacity = min(max(capacity, _RETRY_CAPACITY * batch.workload.is_retry), len(self._rows))
        chunk_size = min(self._max_query_count, _MAX_CANDIDATES // capacity)

        results = []
        for chunk in split_range(len(queries), max(1, chunk_size // _QUERY_TILE) * _QUERY_TILE):
            padded = slice(chunk.start, triton.cdiv(chunk.stop, _QUERY_TILE) * _QUERY_TILE)
            keys = None if excluded_keys is None else excluded_keys[padded]
            chunk_queries = _Queries(codes[padded], row_keys, keys)
            max_dots, split_scores = self._scan(chunk_queries, k)
            if estimates_threshold:
                best = split_scores[: chunk.stop - chunk.start].topk(k, largest=False, sorted=False)
                kth_scores = best.values.amax(dim=1).cpu().numpy()
                estimates = self._quantizer.estimate_thresholds(quantized.take(chunk), kth_scores)
                np.minimum(thresholds[chunk], estimates, out=thresholds[chunk])
            counts, candidates = self._collect(chunk_queries, max_dots, thresholds[chunk], capacity)
            del max_dots
            *result, is_complete = self._refine(queries[chunk], counts, candidates, k, radii[chunk])
            thresholds[chunk][~is_complete] = MIN_SCORE
            results.append(result)
        sizes, indices, distances = map(np.concatenate, zip(*results, strict=True))
        proof = ThresholdProof(self._quantizer, quantized, thresholds)
        return Neighbors(compute_offsets(sizes), indices, distances), proof

    def _upload_filter(
        self, row_filter: RowFilter, query_count: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the rows' keys in code order, -1 where masked, and the queries' excluded keys."""
        if row_filter.mask is None and row_filter.query_keys is None:
            return None, None
        device = self._rows.device
        row_keys = self._row_indices
        if row_filter.row_keys is not None:
            row_keys = torch.tensor(row_filter.row_keys, device=device)[self._row_indices]
        if row_filter.mask is not None:
            mask = torch.tensor(row_filter.mask, device=device)[self._row_indices]
            row_keys = row_keys.where(mask, -1)
        excluded_keys = np.full((query_count, 2), -1, np.int32)
        if row_filter.query_keys is not None:
            excluded_keys[: len(row_filter.query_keys)] = row_filter.query_keys[:, None]
            if row_filter.comparison == LESS:
                excluded_keys[:, 1] = MAX_SCORE
        return row_keys, torch.tensor(excluded_keys, device=device)

    def _scan(self, queries: _Queries, k: int) -> tuple[Tensor, Tensor]:
        query_count = len(queries.codes)
        tile_count = query_count // _QUERY_TILE
        # With 4k splits or more, the k nearest rows seldom share one.
        split_count = max(4 * k, 64, min(_SCAN_PROGRAM_COUNT // tile_count, self._group_count // 8))
        split_count = min(split_count, self._group_count, 65535)
        max_dots = self._biases.new_empty((self._group_count, query_count))
        split_scores = self._biases.new_empty((query_count, split_count))
        kernels.scan_groups[(tile_count, split_count)](
            *(queries.codes, self._codes, self._biases, queries.row_keys, queries.excluded_keys),
            *(max_dots, split_scores, self._group_count),
            QUERY_TILE=_QUERY_TILE,
            num_warps=4 if queries.row_keys is None else 8,  # a filter needs more registers
            **self._tiles,
        )
        return max_dots, split_scores

    def _collect(
        self, queries: _Queries, max_dots: Tensor, thresholds: np.ndarray, capacity: int
    ) -> tuple[Tensor, Tensor]:
        """Return each query's number of rows within its threshold, and up to `capacity` of them."""
        query_count = len(queries.codes)
        padded = np.full(query_count, MIN_SCORE, np.int32)
        padded[: len(thresholds)] = thresholds
        device_thresholds = torch.tensor(padded, device=max_dots.device)
        list_sizes = max_dots.new_zeros(self._group_count)
        query_lists = torch.empty_like(max_dots, dtype=torch.int16)
        kernels.select_groups[(triton.cdiv(self._group_count, 16), query_count // _QUERY_TILE)](
            *(
                max_dots,
                self._biases,
                device_thresholds,
                list_sizes,
                query_lists,
                self._group_count,
            ),
            GROUP_TILE=16,
            QUERY_TILE=_QUERY_TILE,
        )
        counts = max_dots.new_zeros(len(thresholds))
        candidates = max_dots.new_empty((len(thresholds), capacity))
        kernels.collect_candidates[(self._group_count,)](
            *(queries.codes, self._codes, self._biases, self._row_indices),
            *(queries.row_keys, queries.excluded_keys, device_thresholds, list_sizes, query_lists),
            *(counts, candidates, len(self._rows), query_count, capacity),
            QUERY_TILE=16,
            **self._tiles,
        )
        return counts, candidates

    def _refine(
        self, queries: Tensor, counts: Tensor, candidates: Tensor, k: int, radii: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Measure the candidates, lower `radii` to the k-th distances, and keep those within them.

        Return each query's count, the row indices, the distances, and whether no row was dropped.
        """
        query_count, capacity = candidates.shape
        host_counts = counts.cpu().numpy()
        is_complete = host_counts <= capacity
        max_count = max(min(int(host_counts.max()), capacity), k, 1)
        distances = queries.new_empty((query_count, max_count), dtype=torch.float64)
        split_count = min(
            triton.cdiv(max_count, _REFINE_TILE), triton.cdiv(_SCAN_PROGRAM_COUNT, query_count)
        )
        kernels.refine_candidates[(query_count, split_count)](
            *(self._rows, queries, self._weights, counts, candidates, distances),
            *(capacity, max_count, queries.shape[1]),
            FORMULA=self._formula,
            SAFE_SQUARE=SAFE_SQUARE,
            MIN_SQUARE=MIN_ACCURATE_SQUARE,
            ROW_TILE=_REFINE_TILE,
            **kernels.REFINE_OPTIONS,
        )
        limits = torch.tensor(radii, device=queries.device)
        if k:
            limits = limits.minimum(
                distances.topk(k, largest=False, sorted=False).values.amax(dim=1)
            )
        # A query with a distance that only the CPU can compute keeps its radius and no rows.
        is_defined = distances.amin(dim=1) > -math.inf
        keep = (distances <= limits[:, None]) & (distances < math.inf) & is_defined[:, None]
        positions, slots = keep.nonzero(as_tuple=True)
        kept = positions, candidates[positions, slots].long(), distances[positions, slots]
        positions, indices, kept_distances, limits, is_defined = (
            tensor.cpu().numpy() for tensor in (*kept, limits, is_defined)
        )
        np.copyto(radii, limits, where=is_defined)
        sizes = np.bincount(positions, minlength=query_count)
        return sizes, indices, kept_distances, is_complete & is_defined
