"""k-means on integer codes, and the bound that lets a query skip a centroid's rows.

For centroids h and j, let f(x) = score(x, h) - score(x, j). Moving x by a distance g changes f by
at most g * slope: the slope is |h - j| for the L2 norm, where f is linear, and 1 for the L1 norm.
If f is at least m on all the rows of j, none of them is nearer to q than (m - f(q)) / slope. That
minimum m is the separation of j from h.
"""

import numpy as np

from nearkin.search.arrays import allocate_aligned, as_read_only, sample_row_indices
from nearkin.search.backends.tiles import (
    TILE_ROWS,
    compute_score_matrix,
    pack_panels,
    store_tile_scores,
)
from nearkin.search.quantizers.base import MAX_SCORE, QuantizedRows
from nearkin.search.quantizers.integer import IntegerQuantizer
from nearkin.search.threads import map_tasks, split_range
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import load, store
from nearkin.simd.operations import lane_indices, minimum, reduce_min, select, splat

_LANES = 16
_SAMPLED_ROWS_PER_CENTROID = 6
_ROWS_PER_KERNEL_CALL = 1 << 15  # bounds the Ctrl-C latency


class Centroids:
    """A multiple of 64 points of a quantizer's grid, given as the words of rows.

    A row's score for one is half its code distance, or half its square. Biases are rounded down,
    so that is up to 1 too low. The row's own term cancels in f.
    """

    def __init__(self, quantizer: IntegerQuantizer, words: np.ndarray) -> None:
        self.quantizer = quantizer
        self.rows, queries = quantizer.wrap_codes(words)
        self.margin = queries.margins[0]
        self._panels = pack_panels(queries.words)
        self._offsets = (queries.offsets // 2).astype(np.int32)

    def __len__(self) -> int:
        return len(self._offsets)

    def compute_scores(self, rows: QuantizedRows) -> np.ndarray:
        """Return float32 scores of shape (n_rows, n_centroids)."""
        matrix = compute_score_matrix(self.quantizer.accumulate, rows, self._panels)
        return np.add(matrix, self._offsets, out=matrix).astype(np.float32)

    def compute_slopes(self, scores: np.ndarray) -> np.ndarray:
        """Turn scores between centroids into slopes, which are never too low."""
        is_squared = self.quantizer.score_scale.is_squared
        return np.sqrt(2 * scores + 3) if is_squared else np.ones_like(scores)

    def assign_rows(self, rows: QuantizedRows, thread_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's nearest centroid, and the separations, indexed [j, h].

        There must be at least TILE_ROWS rows. A centroid with none has the separation MAX_SCORE.
        """
        quantizer, count = self.quantizer, len(self)
        labels = np.empty(len(rows.words), np.uint32)

        def assign_chunk(chunk: slice) -> np.ndarray:
            buffer = allocate_aligned((TILE_ROWS + count, count), np.int32)
            buffer[:] = MAX_SCORE
            arrays = self._panels, self._offsets, buffer[:TILE_ROWS], buffer[TILE_ROWS:], labels
            for start in range(chunk.start, chunk.stop, _ROWS_PER_KERNEL_CALL):
                stop = min(start + _ROWS_PER_KERNEL_CALL, chunk.stop)
                _assign_rows(quantizer.accumulate, quantizer.finalize, rows, start, stop, arrays)
            return buffer[TILE_ROWS:]

        chunks = split_range(len(labels), max(-(-len(labels) // thread_count), 16 * count))
        separations, *others = map_tasks(assign_chunk, chunks, thread_count)
        for other in others:
            np.minimum(separations, other, out=separations)
        return labels, separations


def train_centroids(quantizer: IntegerQuantizer, count: int) -> Centroids:
    """Sample rows and run one step of k-means, after which partitions exclude a quarter more."""
    words, biases, _ = quantizer.rows
    indices = sample_row_indices(len(words), _SAMPLED_ROWS_PER_CENTROID * count)
    sample = QuantizedRows(as_read_only(words.take(indices, axis=0)), biases[indices])
    labels = Centroids(quantizer, sample.words[:count]).assign_rows(sample, 1)[0]
    codes = sample.words.view(quantizer.dtype)
    means = codes[:count].copy()
    move_centroids(means, codes, labels)
    return Centroids(quantizer, means.view(np.int32))


def move_centroids(centroids: np.ndarray, codes: np.ndarray, labels: np.ndarray) -> None:
    """Move each centroid, in place, to the rounded mean of the codes with its label, if any."""
    sums = np.zeros(centroids.shape, np.int32)
    labels = labels.astype(np.intp)
    _add_by_label(as_read_only(codes), labels, sums)
    counts = np.bincount(labels, minlength=len(centroids))
    centroids[counts > 0] = np.rint(sums[counts > 0] / counts[counts > 0, None])


@kernel
def _add_by_label(codes: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(codes)):
        totals = sums[labels[row]]
        for column in range(codes.shape[1]):
            totals[column] += codes[row, column]


@inlined
def find_argmin(scores: np.ndarray, count: int) -> int:
    """Return the position of the lowest of the first `count` scores, a multiple of 16."""
    minima = splat(np.int32(MAX_SCORE), _LANES)
    offsets = splat(np.int32(0), _LANES)
    for offset in range(0, count, _LANES):
        values = load(scores, offset, _LANES)
        offsets = select(values < minima, offset, offsets)
        minima = minimum(minima, values)
    positions = offsets + lane_indices(_LANES)
    return reduce_min(select(minima == reduce_min(minima), positions, MAX_SCORE))


@kernel
def _assign_rows(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    rows: QuantizedRows,
    start: int,
    stop: int,
    arrays: tuple[np.ndarray, ...],
) -> None:
    panels, centroid_offsets, tile_scores, separations, labels = arrays
    for tile_start in range(start, stop, TILE_ROWS):
        first_row = minimum(tile_start, len(labels) - TILE_ROWS)  # a repeated row changes nothing
        store_tile_scores(accumulate, finalize, rows, first_row, panels, tile_scores)
        for row in range(TILE_ROWS):
            scores = tile_scores[row]
            for offset in range(0, len(scores), 32):
                store(scores, offset, load(scores, offset, 32) + load(centroid_offsets, offset, 32))
            labels[first_row + row] = find_argmin(scores, len(scores))
        for row in range(TILE_ROWS):
            scores = tile_scores[row]
            label = labels[first_row + row]
            minima = separations[label]
            own_score = scores[label]
            for offset in range(0, len(scores), 32):
                differences = load(scores, offset, 32) - own_score
                store(minima, offset, minimum(load(minima, offset, 32), differences))
