"""Sorting neighbors by (distance, row index), with few unpredictable branches."""

from typing import NamedTuple

import numpy as np

from nearkin.simd.compiling import inlined, subroutine
from nearkin.simd.memory import broadcast, load, store
from nearkin.simd.operations import (
    convert,
    count_bits,
    lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reinterpret,
    select,
    splat,
    to_bitmask,
)

LANES = 16
RUN_LENGTH = 256  # up to here rank sort beats merge sort; a power of two, since it masks the keys
_RANKED_LANES = 64
_MAX_EXACT_RANK_SIZE = 2 * LANES
_MAX_RANKED_SIZE = 3 * LANES  # more scores are bisected
_MAX_INT32 = 2**31 - 1


class SortBuffer(NamedTuple):
    """A double buffer. Each half has one vector of padding at its end."""

    distances: np.ndarray
    indices: np.ndarray
    keys: np.ndarray  # int32, (2 * RUN_LENGTH,): a run's keys, then its ranks


@subroutine
def sort_entries(buffer: SortBuffer, start: int, size: int) -> int:
    """Sort `size` entries from `start`, the start of a half. Return where they start now.

    No two entries may be equal: they would get one rank.
    """
    half = len(buffer.indices) // 2
    if size <= _MAX_EXACT_RANK_SIZE:
        _rank_sort(buffer, start, size, half - start)
        return half - start
    if _is_sorted(buffer, start, size):
        return start
    for offset in range(0, size, RUN_LENGTH):
        run_size = minimum(size - offset, RUN_LENGTH)
        _rank_sort_by_short_keys(buffer, start + offset, run_size, half - start + offset)
    start = half - start
    run_length = RUN_LENGTH
    while run_length < size:
        for offset in range(0, size, 2 * run_length):
            middle = start + minimum(offset + run_length, size)
            stop = start + minimum(offset + 2 * run_length, size)
            _merge_runs(buffer, start + offset, middle, stop, half - start + offset)
        start = half - start
        run_length *= 2
    return start


@inlined
def bound_kth_smallest(values: np.ndarray, k: int, group_count: int, buffer: SortBuffer) -> float:
    """Return an upper bound on the k-th smallest value: the k-th smallest minimum of some groups.

    `group_count` is a multiple of LANES, at least k, that fits in half of the buffer. NaN values
    are ignored.
    """
    for group in range(0, group_count, LANES):
        minima = splat(np.inf, LANES)
        for offset in range(group, len(values) - LANES + 1, group_count):
            minima = minimum(minima, load(values, offset, LANES))
        if k == 1 and group_count == LANES:
            return reduce_min(minima)
        store(buffer.distances, group, minima)
    for group in range(group_count):
        buffer.indices[group] = group
    return buffer.distances[sort_entries(buffer, 0, group_count) + k - 1]


@inlined
def find_kth_score(scores: np.ndarray, size: int, k: int) -> int:
    """Return the k-th lowest of `size` int32 scores, or a slightly later one. Writes past them."""
    store(scores, size, splat(np.int32(_MAX_INT32), LANES))
    minima = splat(np.int32(_MAX_INT32), LANES)
    if size <= _MAX_RANKED_SIZE:
        for offset in range(0, size, LANES):
            values = load(scores, offset, LANES)
            ranks = splat(np.int32(0), LANES)
            for other in range(size):
                ranks = select(broadcast(scores, other, LANES) <= values, ranks + 1, ranks)
            minima = minimum(minima, select(k <= ranks, values, _MAX_INT32))
        return reduce_min(minima)
    maxima = splat(np.int32(-_MAX_INT32 - 1), LANES)
    for offset in range(0, size, LANES):
        values = load(scores, minimum(offset, size - LANES), LANES)
        minima, maxima = minimum(minima, values), maximum(maxima, values)
    # Bisect on the value.
    low, high = np.int64(reduce_min(minima)), np.int64(reduce_max(maxima))
    high_rank = size
    while low < high and high_rank > k + k // 32:
        middle = (low + high) >> 1
        rank = 0
        for offset in range(0, size, LANES):
            rank += count_bits(to_bitmask(load(scores, offset, LANES) <= middle))
        low = select(rank < k, middle + 1, low)
        high = select(rank < k, high, middle)
        high_rank = select(rank < k, high_rank, rank)
    return int(high)


@inlined
def _precedes(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@inlined
def _is_sorted(buffer: SortBuffer, start: int, size: int) -> bool:
    distances, indices, _ = buffer
    for entry in range(start + 1, start + size):
        if not _precedes(
            distances[entry - 1], indices[entry - 1], distances[entry], indices[entry]
        ):
            return False
    return True


@inlined
def _rank_sort(buffer: SortBuffer, start: int, size: int, target: int) -> None:
    """Count the entries that precede each one. Integer keys make that two comparisons a pair."""
    distances, indices, _ = buffer
    for entry in range(0, size, LANES):
        bits = reinterpret(load(distances, start + entry, LANES) + 0.0, np.int64)  # -0.0 becomes 0
        store(indices, target + entry, bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF))
    for entry in range(0, size, LANES):
        own_keys = load(indices, target + entry, LANES)
        own_indices = load(indices, start + entry, LANES)
        counts = splat(np.int64(0), LANES)
        for other in range(size):
            is_earlier = broadcast(indices, start + other, LANES) < own_indices
            limits = select(is_earlier, own_keys + 1, own_keys)
            counts = select(broadcast(indices, target + other, LANES) < limits, counts + 1, counts)
        store(buffer.keys, 2 * entry, reinterpret(counts, np.int32))
    for entry in range(size):
        source, position = np.uintp(start + entry), np.uintp(target + buffer.keys[2 * entry])
        distances[position], indices[position] = distances[source], indices[source]


@inlined
def _rank_sort_by_short_keys(buffer: SortBuffer, start: int, size: int, target: int) -> None:
    """Rank a run by approximate 32-bit keys, then correct the order by insertion sort."""
    distances, indices, keys = buffer
    for entry in range(0, size, LANES):
        differences = convert(load(distances, start + entry, LANES) - distances[start], np.float32)
        bits = reinterpret(differences, np.int32)
        bits = bits ^ (bits >> 31 & 0x7FFFFFFF)  # negative floats order the other way
        store(keys, entry, bits & -RUN_LENGTH | lane_indices(LANES) + entry)  # all keys differ
    for entry in range(0, size, _RANKED_LANES):
        own_keys = load(keys, entry, _RANKED_LANES)
        ranks = splat(np.int32(0), _RANKED_LANES)
        for other in range(size):
            ranks = select(broadcast(keys, other, _RANKED_LANES) < own_keys, ranks + 1, ranks)
        store(keys, RUN_LENGTH + entry, ranks)
    for entry in range(size):
        source = np.uintp(start + entry)
        position = np.uintp(target + keys[np.uintp(RUN_LENGTH + entry)])
        distances[position], indices[position] = distances[source], indices[source]
    for entry in range(target + 1, target + size):
        distance, index = distances[np.uintp(entry)], indices[np.uintp(entry)]
        for previous in range(entry - 1, target - 1, -1):
            left, right = np.uintp(previous), np.uintp(previous + 1)
            if not _precedes(distance, index, distances[left], indices[left]):
                break
            distances[right], indices[right] = distances[left], indices[left]
            distances[left], indices[left] = distance, index


@inlined
def _merge_runs(buffer: SortBuffer, left: int, middle: int, stop: int, target: int) -> None:
    distances, indices, _ = buffer
    right = middle
    for position in range(target, target + stop - left):
        a, b = np.uintp(left), np.uintp(right)
        right_precedes = _precedes(distances[b], indices[b], distances[a], indices[a])
        takes_right = (left == middle) | ((right < stop) & right_precedes)
        source = b if takes_right else a
        distances[np.uintp(position)] = distances[source]
        indices[np.uintp(position)] = indices[source]
        left += 1 - takes_right
        right += takes_right
