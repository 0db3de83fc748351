"""int8 L2 scores from 16-bit sums, which double the speed of a CPU with no byte dot product.

The words are split into blocks, and each word into two halves. For one half of the words of one
block, a 16-bit lane computes v = row bias + query bias + (shift - q).x. The biases are integers of
at least floor(|x|^2 / 2) - shift * sum(x) and ceil(|q|^2 / 2) over those columns, so v is an
integer of at least (|q - x|^2 - 1) / 2, and never negative. A row's biases add up to its bias in
the quantizer, so its score is the sum of every v, less the query's biases.

A lane holds v modulo 2**16, which is at most v. So the result never exceeds the score, and equals
it unless a lane overflowed: a row within a threshold is never lost. An overflow needs a difference
of 362 steps within one lane. Shorter blocks make that rare enough to cost no time.

The sum over the first few blocks is a lower bound too, so a tile is abandoned early.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import get_scratch_array
from nearkin.search.backends.tiles import TILE_ROWS, accumulate_tile, broadcast_tile, store_tile
from nearkin.search.quantizers.base import QuantizedQueries, QuantizedRows
from nearkin.simd.compiling import KernelFunction, inlined
from nearkin.simd.dot_products import dot_byte_pairs, dot_shorts
from nearkin.simd.memory import load, load_partial
from nearkin.simd.operations import (
    convert,
    minimum,
    reduce_add,
    reduce_any,
    reinterpret,
    select,
    splat,
)
from nearkin.simd.target import PANEL, TARGET

MIN_NARROW_WORDS = 6  # in a narrower row, the fixed cost of a block cancels the gain
MIN_BLOCK_WORDS = 8
_MAX_BLOCK_WORDS = 32  # longer blocks would save under 3%
_LANES = TARGET.lanes
_STEP_WORDS = _LANES // 2  # their codes fill a register as int16
_SIGN_BITS = -0x7FFF8000  # 2**15 in each half: lanes hold v - 2**15, as int16


class NarrowSums(NamedTuple):
    """The working memory of one batch of queries. A bias word holds one bias in each half."""

    max_block_words: int
    halving_count: int  # of that length, at the start of the scan
    query_shift: int
    query_codes: np.ndarray  # in the form that rows have, (n_queries, n_words)
    query_biases: np.ndarray  # (n_panels, n_blocks, PANEL)
    query_totals: np.ndarray  # the sum of each query's biases
    row_biases: np.ndarray  # (n_blocks, rows in a chunk)


def is_spread_too_wide(word_count: int, variance: float) -> bool:
    """Whether codes of this variance overflow even the shortest blocks, so that sums are exact."""
    halving_count = _count_halvings(word_count, variance)
    return _get_max_block_words(word_count) >> halving_count < MIN_BLOCK_WORDS


def _get_max_block_words(word_count: int) -> int:
    return min(_MAX_BLOCK_WORDS, (word_count + 7) & -8)


def _count_halvings(word_count: int, variance: float) -> int:
    """Halve the blocks until an overflow is six deviations away, for normally distributed codes."""
    count = 0
    while (block_words := _get_max_block_words(word_count) >> count) >= MIN_BLOCK_WORDS:
        if 2 * block_words * variance * (1 + 6 / math.sqrt(block_words)) < 2**16:
            break
        count += 1
    return count


def create_narrow_sums(
    quantizer: Any, queries: QuantizedQueries, chunk_rows: int, k: int
) -> NarrowSums:
    """`quantizer` must have `suits_narrow_sums`."""
    query_count, word_count = queries.words.shape
    panel_count, block_count = -(-query_count // PANEL), -(-word_count // MIN_BLOCK_WORDS)
    # Without k an overflow only adds a candidate. With k it can lower a threshold too far.
    variance = float(queries.offsets.mean()) / quantizer.feature_count if k else 0
    return NarrowSums(
        _get_max_block_words(word_count),
        _count_halvings(word_count, variance),
        quantizer.query_shift,
        quantizer.convert_word_form(queries.words),
        get_scratch_array("query_biases", (panel_count, block_count, PANEL), np.int32),
        np.zeros(panel_count * PANEL, np.int32),
        get_scratch_array("row_biases", (block_count, chunk_rows), np.int32),
    )


@inlined
def get_block_words(narrow: NarrowSums, halving_count: int) -> int:
    """Return the length of about equal blocks, or 0 if they would be too short to save time."""
    word_count, max_words = narrow.query_codes.shape[1], narrow.max_block_words >> halving_count
    if max_words < MIN_BLOCK_WORDS:
        return 0
    return (_divide_up(word_count, _divide_up(word_count, max_words)) + 3) & -4


@inlined
def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def _sum_half_squares(
    words: np.ndarray, row: int, start: int, stop: int, center: int
) -> tuple[int, int]:
    """Return the sums of code * (code - 2 * center) over the low and the high halves of words."""
    sums = splat(np.int32(0), _LANES)
    word = start
    while word < stop:
        offset = row * words.shape[1] + word
        if word + _STEP_WORDS <= stop:
            packed = load(words, offset, _STEP_WORDS)
        else:
            packed = load_partial(words, offset, stop - word, _STEP_WORDS)
        codes = reinterpret(convert(reinterpret(packed, np.int8), np.int16) - center, np.int32)
        sums = dot_shorts(sums, codes, codes)
        word += _STEP_WORDS
    both = reduce_add(reinterpret(sums, np.int64))  # no sum is negative, so nothing carries
    excess = 2 * (word - start) * center * center
    return (both & 0xFFFFFFFF) - excess, (both >> 32) - excess


@inlined
def fill_query_biases(narrow: NarrowSums, block_words: int) -> None:
    query_count, word_count = narrow.query_codes.shape
    block_count = _divide_up(word_count, block_words)
    for lane in range(len(narrow.query_totals)):
        query = minimum(lane, query_count - 1)
        total = 0
        for block in range(block_count):
            start = block * block_words
            stop = minimum(start + block_words, word_count)
            low, high = _sum_half_squares(narrow.query_codes, query, start, stop, 0)
            low, high = (low + 1) >> 1, (high + 1) >> 1
            word = (low & 0xFFFF | high << 16) ^ _SIGN_BITS
            narrow.query_biases[lane // PANEL, block, lane % PANEL] = word
            total += low + high
        narrow.query_totals[lane] = total


@inlined
def fill_row_biases(
    narrow: NarrowSums, block_words: int, rows: QuantizedRows, tile_rows: np.ndarray
) -> None:
    """`tile_rows` has the first row of each tile of a chunk."""
    word_count = rows.words.shape[1]
    block_count = _divide_up(word_count, block_words)
    last_position = TILE_ROWS * (len(tile_rows) - 1)
    for position in range(last_position + TILE_ROWS):
        row = position + select(
            position < last_position, tile_rows[0], tile_rows[-1] - last_position
        )
        remainder = np.int64(rows.biases[np.uintp(row)])
        for block in range(block_count):
            start = block * block_words
            stop = minimum(start + block_words, word_count)
            low, high = _sum_half_squares(rows.words, row, start, stop, narrow.query_shift)
            low >>= 1
            high = high >> 1 if stop < word_count else remainder - low
            narrow.row_biases[np.uintp(block), np.uintp(position)] = low & 0xFFFF | high << 16
            remainder -= low + high


@KernelFunction
def _add_byte_pairs(sums: Any, query: Any, row: Any) -> Any:
    return dot_byte_pairs(sums, query, row)


@inlined
def _add_halves(left: Any, right: Any) -> Any:
    return reinterpret(reinterpret(left, np.int16) + reinterpret(right, np.int16), np.int32)


@inlined
def score_tiles_narrowly(
    narrow: NarrowSums,
    block_words: int,
    words: np.ndarray,
    tile_rows: np.ndarray,
    state: Any,
    panel_index: int,
) -> tuple[int, Any]:
    """Score a chunk for one panel of the flat scan's `state`, and fill its `hit_tiles`.

    Return their count, and a vector to subtract from what is stored in `state.scores`.
    """
    panel, scores, tiles = state.panels[panel_index], state.scores, state.hit_tiles
    thresholds = load(state.thresholds, panel_index * PANEL, PANEL)
    tile_count = len(tile_rows)
    excess = load(narrow.query_totals, panel_index * PANEL, PANEL)
    zeros, ones = splat(np.int32(0), PANEL), splat(np.int32(0x00010001), PANEL)
    for block in range(_divide_up(len(panel), block_words)):
        start = block * block_words
        stop = minimum(start + block_words, len(panel))
        query_biases = narrow.query_biases[np.uintp(panel_index), np.uintp(block)]
        excess = excess - (1 << 16)
        kept_count = 0
        for position in range(tile_count):
            tile = tiles[position] if block else position
            biases = load(query_biases, 0, PANEL)
            a, b, c, d, e, f = broadcast_tile(narrow.row_biases[np.uintp(block)], tile * TILE_ROWS)
            a, b, c = _add_halves(a, biases), _add_halves(b, biases), _add_halves(c, biases)
            d, e, f = _add_halves(d, biases), _add_halves(e, biases), _add_halves(f, biases)
            first_row = tile_rows[np.uintp(tile)]
            a, b, c, d, e, f = accumulate_tile(
                _add_byte_pairs, (a, b, c, d, e, f), words, first_row, panel, start, stop
            )
            a, b = dot_shorts(zeros, a, ones), dot_shorts(zeros, b, ones)
            c, d = dot_shorts(zeros, c, ones), dot_shorts(zeros, d, ones)
            e, f = dot_shorts(zeros, e, ones), dot_shorts(zeros, f, ones)
            if block:
                offset = tile * TILE_ROWS * PANEL
                a += load(scores, offset, PANEL)
                b += load(scores, offset + PANEL, PANEL)
                c += load(scores, offset + 2 * PANEL, PANEL)
                d += load(scores, offset + 3 * PANEL, PANEL)
                e += load(scores, offset + 4 * PANEL, PANEL)
                f += load(scores, offset + 5 * PANEL, PANEL)
            minima = store_tile(scores, tile, (a, b, c, d, e, f))
            tiles[np.uintp(kept_count)] = tile
            kept_count += reduce_any(minima - excess <= thresholds)
        tile_count = kept_count
    return tile_count, excess
