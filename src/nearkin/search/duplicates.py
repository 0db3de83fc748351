"""Finding equal rows, so that a table with many duplicates is searched on its distinct rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only, get_scratch_array, group_by_label
from nearkin.search.filters import LESS, KernelFilter, RowFilter, passes_filter
from nearkin.search.neighbors import Neighbors, Request
from nearkin.search.refine import select_neighbors
from nearkin.simd.compiling import inlined, kernel
from nearkin.simd.memory import prefetch
from nearkin.simd.operations import minimum, reinterpret

_SAMPLE_POSITIONS = np.random.default_rng(0).random(2048)
_MIN_COPIES_PER_ROW = 4
_ENTRIES_PER_CHUNK = 1 << 18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INT32 = np.iinfo(np.int32)


class DistinctRows(NamedTuple):
    first_indices: np.ndarray  # the first occurrence of each distinct row, ascending
    inverse: np.ndarray  # for each row, its position in `first_indices`


def find_distinct_rows(rows: np.ndarray) -> DistinctRows:
    """Like `np.unique(rows, axis=0)`, in linear time and in order of first occurrence."""
    if rows.dtype.char in "?e":  # kernels read neither bool nor float16
        rows = rows.astype(np.uint8 if rows.dtype == bool else np.float32)
    result = DistinctRows(np.empty(len(rows), np.uint32), np.empty(len(rows), np.uint32))
    hash_bits = (len(rows) * 5 // 4).bit_length()
    hash_table = np.zeros(1 << hash_bits, np.uint32)
    count = _fill_distinct_rows(as_read_only(rows), hash_table, 64 - hash_bits, result)
    return DistinctRows(result.first_indices[:count], result.inverse)


def has_many_duplicates(rows: np.ndarray) -> bool:
    """Estimate from the equal pairs in a sample whether a typical row has several copies."""
    sample = np.sort((_SAMPLE_POSITIONS[: 3 * math.isqrt(len(rows))] * len(rows)).astype(np.intp))
    sample = sample[:-1][sample[1:] > sample[:-1]]
    counts = np.bincount(find_distinct_rows(rows[sample]).inverse)
    pair_count = int((counts * (counts - 1)).sum())
    return pair_count > 4 and pair_count * len(rows) > _MIN_COPIES_PER_ROW * len(sample) ** 2


class DuplicateGroups:
    """A table's distinct rows, and the indices of the copies of each."""

    def __init__(self, rows: np.ndarray) -> None:
        self._first_indices, inverse = find_distinct_rows(rows)
        self.distinct_rows = as_read_only(rows.take(self._first_indices, axis=0))
        self._offsets, self._members = group_by_label(inverse, len(self._first_indices))

    def convert_filter(self, row_filter: RowFilter) -> RowFilter:
        """Return the filter that a distinct row passes if any of its copies passes `row_filter`."""
        starts = self._offsets[:-1]
        is_allowed = None if row_filter.mask is None else row_filter.mask[self._members]
        row_keys = None
        if row_filter.query_keys is not None:
            keys = (
                self._members if row_filter.row_keys is None else row_filter.row_keys[self._members]
            )
            lows = highs = keys.astype(np.int32, copy=False)
            if is_allowed is not None:
                lows, highs = np.where(is_allowed, lows, _INT32.max), np.where(is_allowed, highs, 0)
            row_keys = np.minimum.reduceat(lows, starts)
            if row_filter.comparison != LESS:  # copies with two keys pass for every query
                row_keys[row_keys != np.maximum.reduceat(highs, starts)] = _INT32.min
        return row_filter._replace(
            mask=None if is_allowed is None else np.logical_or.reduceat(is_allowed, starts),
            row_keys=row_keys,
            present=None if row_filter.present is None else row_filter.present[self._first_indices],
        )

    def expand_neighbors(
        self, distinct: Neighbors, request: Request, row_filter: RowFilter
    ) -> Iterator[tuple[slice, Neighbors]]:
        """Replace distinct neighbors, ties included, by their copies. Yield chunks of queries."""
        row_count = len(self._members)
        # Copies are listed in row order, so without ties the first k of each are enough.
        max_copies = request.k if request.k and not request.ties else row_count
        k = request.k if row_filter.required is None else 0
        start = 0
        while start < distinct.n_queries:
            output = Neighbors(
                np.zeros(distinct.n_queries - start + 1, np.int64),
                get_scratch_array("copy_indices", (_ENTRIES_PER_CHUNK + row_count,), np.int64),
                get_scratch_array("copy_distances", (_ENTRIES_PER_CHUNK + row_count,), np.float64),
            )
            groups = self._offsets, self._members
            count = _list_copies(distinct, start, *groups, row_filter.pack(), k, max_copies, output)
            chunk = slice(start, start + count)
            remaining_filter = row_filter.take_queries(chunk)._replace(mask=None, query_keys=None)
            offsets = output.offsets[: count + 1]
            yield chunk, select_neighbors(offsets, *output[1:], request, remaining_filter)[0]
            start += count


@inlined
def _hash_row(row: np.ndarray) -> np.uint64:
    result = np.uint64(0)
    for column in range(len(row)):
        bits = reinterpret(np.float64(row[column]), np.uint64)
        bits += _HASH_MULTIPLIER * np.uint64(column + 1)
        bits = (bits ^ bits >> np.uint64(32)) * _HASH_MULTIPLIER
        result += (bits ^ bits >> np.uint64(29)) * _HASH_MULTIPLIER
    return result


@inlined
def _are_rows_different(first: np.ndarray, second: np.ndarray) -> bool:
    differ = False
    for column in range(len(first)):
        a, b = np.float64(first[column]), np.float64(second[column])
        differ |= reinterpret(a, np.int64) != reinterpret(b, np.int64)
    return differ


@kernel
def _fill_distinct_rows(
    rows: np.ndarray, hash_table: np.ndarray, shift: int, result: DistinctRows
) -> int:
    """The hash table holds 1 + the index of each distinct row, by open addressing."""
    first_indices, inverse = result
    count = 0
    for row in range(len(rows)):
        inverse[row] = _hash_row(rows[row]) >> np.uint64(shift)
    for row in range(len(rows)):
        prefetch(hash_table, inverse[minimum(row + 16, len(rows) - 1)])
        slot = np.int64(inverse[row])
        while hash_table[slot] and _are_rows_different(
            rows[np.uintp(hash_table[slot] - 1)], rows[row]
        ):
            slot = (slot + 1) & (len(hash_table) - 1)
        if hash_table[slot]:
            inverse[row] = inverse[hash_table[slot] - 1]
        else:
            hash_table[slot] = row + 1
            first_indices[count] = row
            inverse[row] = count
            count += 1
    return count


@kernel
def _list_copies(
    distinct: Neighbors,
    start: int,
    group_offsets: np.ndarray,
    members: np.ndarray,
    row_filter: KernelFilter,
    k: int,
    max_copies: int,
    output: Neighbors,
) -> int:
    """List the copies that pass the filter, up to the k-th distance. Return the query count."""
    count = size = 0
    while count + 1 < len(output.offsets) and size < _ENTRIES_PER_CHUNK:
        query = start + count
        for entry in range(distinct.offsets[query], distinct.offsets[query + 1]):
            group, distance = distinct.indices[entry], distinct.distances[entry]
            if 0 < k <= size - output.offsets[count] and distance > distinct.distances[entry - 1]:
                break
            max_size = size + max_copies
            for member in range(group_offsets[group], group_offsets[group + 1]):
                row = members[np.uintp(member)]
                output.indices[np.uintp(size)], output.distances[np.uintp(size)] = row, distance
                size += passes_filter(row_filter, row, query)
                if size == max_size:
                    break
        count += 1
        output.offsets[count] = size
    return count
