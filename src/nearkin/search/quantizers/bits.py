"""Quantizers for metrics that count columns: one bit per boolean, or one hashed byte per value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.search.metrics.base import CountRatioBound, MismatchBound
from nearkin.search.quantizers.base import (
    QuantizedQueries,
    QuantizedRows,
    Quantizer,
    ScoreScale,
    map_row_chunks,
    sample_row_groups,
)
from nearkin.simd.compiling import KernelFunction, inlined, kernel
from nearkin.simd.dot_products import dot_bytes
from nearkin.simd.memory import broadcast, load
from nearkin.simd.operations import (
    convert,
    count_bits,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    select,
)
from nearkin.simd.target import PANEL

_MAX_RATIO_FEATURES = 2**20  # a few times this count is still exact in float32
_RATIO_EXTRA_WORDS = 4


def pack_bits(booleans: np.ndarray) -> np.ndarray:
    """Return 32 columns of booleans in each int32 word."""
    padded = np.zeros((len(booleans), -(-booleans.shape[1] // 32) * 32), bool)
    padded[:, : booleans.shape[1]] = booleans
    return np.packbits(padded.ravel()).view(np.int32).reshape(len(booleans), -1)


def _pack_nonzero(table: np.ndarray) -> np.ndarray:
    return pack_bits(table != 0)


def _pack_hashes(table: np.ndarray) -> np.ndarray:
    words = np.zeros((len(table), -(-table.shape[1] // 4)), np.int32)
    _hash_to_bytes(as_read_only(table), words.view(np.int8))
    return words


@kernel
def _hash_to_bytes(table: np.ndarray, codes: np.ndarray) -> None:
    """Any 256 consecutive integers get different codes. Other values collide by chance."""
    for row in range(len(table)):
        for column in range(table.shape[1]):
            value = np.float64(table[row, column])
            integer = int(minimum(maximum(value, -1e15), 1e15))
            fraction = reinterpret(abs(value - integer), np.int64)
            codes[row, column] = integer + ((fraction ^ fraction >> 29) * 0x1E3779B97F4A7C15 >> 56)


def _encode_rows(
    encode: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, thread_count: int
) -> QuantizedRows:
    words = np.concatenate(map_row_chunks(lambda chunk: encode(rows[chunk]), rows, thread_count))
    return QuantizedRows(as_read_only(words), np.zeros(len(rows), np.int32))


def _create_exact_queries(words: np.ndarray) -> QuantizedQueries:
    offsets, error_bounds, margins = np.zeros((3, len(words)))
    return QuantizedQueries(words, offsets, error_bounds, margins)


@KernelFunction
def _add_unequal_bits(scores: Any, query: Any, row: Any) -> Any:
    return scores + count_bits(query ^ row)


@KernelFunction
def _add_unequal_bytes(scores: Any, query: Any, row: Any) -> Any:
    unequal = select(reinterpret(query ^ row, np.int8) != 0, np.int8(1), 0)
    return dot_bytes(scores, (scores & 0) | 0x01010101, reinterpret(unequal, np.int32))


class MismatchQuantizer(Quantizer):
    """Equal values get equal codes, so no more codes differ than values do."""

    score_scale = ScoreScale(is_squared=False, is_float=False, error_factor=1 + 2.0**-40)

    def __init__(self, lower_bound: MismatchBound, rows: np.ndarray, thread_count: int) -> None:
        sample = sample_row_groups(rows)
        is_binary = ((sample == 0) | (sample == sample.max())).all()
        self._feature_count = rows.shape[1]
        self._encode = _pack_nonzero if is_binary else _pack_hashes
        self.accumulate = _add_unequal_bits if is_binary else _add_unequal_bytes
        self.rows = _encode_rows(self._encode, rows, thread_count)

    def scale_radii(self, radii: np.ndarray) -> np.ndarray:
        return radii * self._feature_count

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        return _create_exact_queries(self._encode(queries))


@KernelFunction
def _add_common_bits(scores: Any, query: Any, row: Any) -> Any:
    return scores + count_bits(query & row)


@inlined
def _evaluate_linear_form(
    common_counts: Any, panel: np.ndarray, rows: QuantizedRows, row: int, word: int
) -> Any:
    coefficient = reinterpret(load(panel, word * PANEL, PANEL), np.float32)
    query_term = reinterpret(load(panel, (word + 1) * PANEL, PANEL), np.float32)
    row_term = reinterpret(broadcast(rows.words, row * len(panel) + word + 1, PANEL), np.float32)
    return multiply_add(common_counts, coefficient, query_term + row_term)


@KernelFunction
def _divide_counts(scores: Any, panel: np.ndarray, rows: QuantizedRows, row: int) -> Any:
    common_counts = convert(scores, np.float32)
    word = len(panel) - _RATIO_EXTRA_WORDS
    numerators = _evaluate_linear_form(common_counts, panel, rows, row, word)
    denominators = _evaluate_linear_form(common_counts, panel, rows, row, word + 2)
    return reinterpret(numerators / maximum(denominators, 1.0), np.int32)


class CountRatioQuantizer(Quantizer):
    """A score is the boolean metric's own value, from exact counts and one float32 division.

    With b columns true in both rows, |q| + |x| - 2 b are true in one. So each side of the ratio is
    a coefficient times b, plus a query term and a row term, which the extra words hold.
    """

    accumulate = _add_common_bits
    finalize = _divide_counts
    score_scale = ScoreScale(is_squared=False, is_float=True, error_factor=1 + 2.0**-21)

    @classmethod
    def supports(cls, lower_bound: CountRatioBound, feature_count: int) -> bool:
        return feature_count <= _MAX_RATIO_FEATURES

    def __init__(self, lower_bound: CountRatioBound, rows: np.ndarray, thread_count: int) -> None:
        self._coefficients = lower_bound.coefficients
        encoded = _encode_rows(lambda chunk: self._encode(chunk, 0), rows, thread_count)
        self.rows = encoded._replace(extra_word_count=_RATIO_EXTRA_WORDS)

    def encode_queries(self, queries: np.ndarray) -> QuantizedQueries:
        return _create_exact_queries(self._encode(queries, self._coefficients[:, 2]))

    def _encode(self, table: np.ndarray, constants: Any) -> np.ndarray:
        words = _pack_nonzero(table)
        true_counts = np.bitwise_count(words.view(np.uint32)).sum(axis=1)
        extras = np.empty((len(table), _RATIO_EXTRA_WORDS), np.float32)
        extras[:, 0::2] = self._coefficients[:, 0] - 2 * self._coefficients[:, 1]
        extras[:, 1::2] = np.outer(true_counts, self._coefficients[:, 1]) + constants
        return np.hstack([words, extras.view(np.int32)])
