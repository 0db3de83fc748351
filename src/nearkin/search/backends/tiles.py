"""The micro-kernel of a scan: a tile of six rows, broadcast against a panel of queries.

A panel holds one query in each vector lane, so the rows need no special layout.
"""

from typing import Any

import numpy as np

from nearkin.search.arrays import allocate_aligned
from nearkin.search.quantizers.base import QuantizedRows, keep_scores
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.memory import broadcast, load, store
from nearkin.simd.operations import minimum
from nearkin.simd.target import PANEL

TILE_ROWS = 6


def pack_panels(words: np.ndarray) -> np.ndarray:
    """Transpose the words of a multiple of PANEL queries to (n_panels, n_words, PANEL)."""
    panels = allocate_aligned((len(words) // PANEL, words.shape[1], PANEL), np.int32)
    panels[:] = words.reshape(len(panels), PANEL, -1).transpose(0, 2, 1)
    return panels


def compute_score_matrix(
    accumulate: KernelFunction, rows: QuantizedRows, panels: np.ndarray
) -> np.ndarray:
    """Return the (n_rows, n_queries) scores of at least TILE_ROWS rows, with no `finalize`."""
    matrix = np.empty((len(rows.words), len(panels) * PANEL), np.int32)
    _fill_score_matrix(accumulate, keep_scores, rows, panels, matrix)
    return matrix


@kernel
def _fill_score_matrix(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    rows: QuantizedRows,
    panels: np.ndarray,
    matrix: np.ndarray,
) -> None:
    for start in range(0, len(matrix), TILE_ROWS):
        first_row = minimum(start, len(matrix) - TILE_ROWS)
        store_tile_scores(accumulate, finalize, rows, first_row, panels, matrix[first_row:])


@inlined
def store_tile_scores(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    rows: QuantizedRows,
    first_row: int,
    panels: np.ndarray,
    matrix: np.ndarray,
) -> None:
    """Fill the first TILE_ROWS rows of `matrix` with one tile's scores for every panel."""
    for panel in range(len(panels)):
        offset = panel * PANEL
        for scores in compute_tile_scores(accumulate, finalize, rows, first_row, panels[panel]):
            store(matrix, offset, scores)
            offset += matrix.shape[1]


@inlined
def compute_tile_scores(
    accumulate: KernelFunction,
    finalize: KernelFunction,
    rows: QuantizedRows,
    first_row: int,
    panel: np.ndarray,
) -> tuple[Any, ...]:
    """Return a vector of scores for each row of the tile."""
    words, biases, extra_word_count = rows
    word_count = words.shape[1] - extra_word_count
    sums = broadcast_tile(biases, first_row)
    a, b, c, d, e, f = accumulate_tile(accumulate, sums, words, first_row, panel, 0, word_count)
    return (
        finalize(a, panel, rows, first_row),
        finalize(b, panel, rows, first_row + 1),
        finalize(c, panel, rows, first_row + 2),
        finalize(d, panel, rows, first_row + 3),
        finalize(e, panel, rows, first_row + 4),
        finalize(f, panel, rows, first_row + 5),
    )


@inlined
def broadcast_tile(values: np.ndarray, offset: int) -> tuple[Any, ...]:
    """Return a vector for each of the TILE_ROWS values from `offset` on."""
    return (
        broadcast(values, offset, PANEL),
        broadcast(values, offset + 1, PANEL),
        broadcast(values, offset + 2, PANEL),
        broadcast(values, offset + 3, PANEL),
        broadcast(values, offset + 4, PANEL),
        broadcast(values, offset + 5, PANEL),
    )


@inlined
def accumulate_tile(
    accumulate: KernelFunction,
    sums: tuple[Any, ...],
    words: np.ndarray,
    first_row: int,
    panel: np.ndarray,
    start_word: int,
    stop_word: int,
) -> tuple[Any, ...]:
    """Add a range of words to a tile's sums. Separate names keep them in registers."""
    a, b, c, d, e, f = sums
    stride = words.shape[1]
    for word in range(start_word, stop_word):
        queries = load(panel, word * PANEL, PANEL)
        offset = first_row * stride + word
        a = accumulate(a, queries, broadcast(words, offset, PANEL))
        b = accumulate(b, queries, broadcast(words, offset + stride, PANEL))
        c = accumulate(c, queries, broadcast(words, offset + 2 * stride, PANEL))
        d = accumulate(d, queries, broadcast(words, offset + 3 * stride, PANEL))
        e = accumulate(e, queries, broadcast(words, offset + 4 * stride, PANEL))
        f = accumulate(f, queries, broadcast(words, offset + 5 * stride, PANEL))
    return a, b, c, d, e, f


@inlined
def store_tile(scores: np.ndarray, tile: int, vectors: tuple[Any, ...]) -> Any:
    """Store a tile's vectors in an array of shape (n_rows, PANEL). Return their minimum."""
    a, b, c, d, e, f = vectors
    offset = tile * TILE_ROWS * PANEL
    store(scores, offset, a)
    store(scores, offset + PANEL, b)
    store(scores, offset + 2 * PANEL, c)
    store(scores, offset + 3 * PANEL, d)
    store(scores, offset + 4 * PANEL, e)
    store(scores, offset + 5 * PANEL, f)
    return minimum(minimum(minimum(a, b), minimum(c, d)), minimum(e, f))
