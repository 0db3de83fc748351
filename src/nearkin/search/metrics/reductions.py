"""Sums and maxima over the columns of two rows, dense or sparse, with the same bits for both.

A sum runs in one order. Whole groups of eight columns feed eight running sums, which are added as
((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). The last few columns follow one by one. Sparse rows skip
the columns where both are zero, which changes nothing if the term is zero there.

A term is term(row value, query value, weight, extra), on scalars or vectors. Weights may be None.
In place of a dense row, a transposed block of shape (columns, LANES) gives a vector of results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from nearkin.search.metrics.base import Weights
from nearkin.simd.compiling import inlined, inlined_by_type
from nearkin.simd.memory import broadcast, load, load_partial
from nearkin.simd.operations import (
    convert,
    count_trailing_zeros,
    lane_indices,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    select,
    splat,
    to_bitmask,
)

LANES = 8
_SKIP_LANES = 16  # entries of a sparse row that are skipped at once
Term = Callable[..., Any]
Row = Any  # a one-dimensional array, or a SparseRow


@inlined
def sum_terms(term: Term, row: Row, query: Row, weights: Weights, extra: Any) -> float:
    return _reduce(term, row, query, weights, extra, False)


@inlined
def max_terms(term: Term, row: Row, query: Row, weights: Weights, extra: Any) -> float:
    """The largest of terms that are never negative."""
    return _reduce(term, row, query, weights, extra, True)


@inlined_by_type
def sum_shared_terms(term: Any, row: Any, query: Any, weights: Any, extra: Any) -> Any:
    """`sum_terms`, faster on sparse rows, for a term that is zero where either value is."""
    return _sum_shared_dense if isinstance(row, types.Array) else _sum_shared_sparse


@inlined_by_type
def sum_own_terms(term: Any, row: Any, weights: Any, extra: Any) -> Any:
    """`sum_terms` of a row with itself."""
    return _sum_own_dense if isinstance(row, types.Array) else _sum_own_sparse


@inlined_by_type
def sum_all_products(term: Any, row: Any, query: Any, weights: Any) -> Any:
    """Return the sums for (row, row), (query, query) and (row, query), of a product `term`."""
    return _sum_products_dense if isinstance(row, types.Array) else _sum_products_sparse


@inlined_by_type
def _reduce(term: Any, row: Any, query: Any, weights: Any, extra: Any, is_max: Any) -> Any:
    if not isinstance(row, types.Array):
        return _reduce_sparse
    return _reduce_dense if row.ndim == 1 else _reduce_row_block


def _sum_shared_dense(term: Term, row: Row, query: Row, weights: Weights, extra: Any) -> float:
    return sum_terms(term, row, query, weights, extra)


def _sum_own_dense(term: Term, row: Row, weights: Weights, extra: Any) -> float:
    return sum_terms(term, row, row, weights, extra)


def _sum_products_sparse(term: Term, row: Row, query: Row, weights: Weights) -> Any:
    return (
        sum_own_terms(term, row, weights, None),
        sum_own_terms(term, query, weights, None),
        sum_shared_terms(term, row, query, weights, None),
    )


def _sum_products_dense(term: Term, row: Row, query: Row, weights: Weights) -> Any:
    """One pass for the three sums takes half the time of three."""
    vector_stop = len(query) & -LANES
    rows = queries = products = splat(0.0, LANES)
    for offset in range(0, vector_stop, LANES):
        a = convert(load(row, offset, LANES), np.float64)
        b = convert(load(query, offset, LANES), np.float64)
        factors = splat(1.0, LANES) if weights is None else load(weights, offset, LANES)
        rows += term(a, a, factors, None)
        queries += term(b, b, factors, None)
        products += term(a, b, factors, None)
    first, second, product = reduce_add(rows), reduce_add(queries), reduce_add(products)
    for offset in range(vector_stop, len(query)):
        x, y = np.float64(row[np.uintp(offset)]), np.float64(query[np.uintp(offset)])
        weight = _get_weight(weights, offset)
        first += term(x, x, weight, None)
        second += term(y, y, weight, None)
        product += term(x, y, weight, None)
    return first, second, product


def _reduce_dense(
    term: Term, row: Row, query: Row, weights: Weights, extra: Any, is_max: bool
) -> float:
    vector_stop = len(query) & -LANES
    result = 0.0
    if vector_stop:
        lanes = splat(0.0, LANES)
        for offset in range(0, vector_stop, LANES):
            a = convert(load(row, offset, LANES), np.float64)
            b = convert(load(query, offset, LANES), np.float64)
            factors = splat(1.0, LANES) if weights is None else load(weights, offset, LANES)
            terms = term(a, b, factors, extra)
            lanes = maximum(lanes, terms) if is_max else lanes + terms
        result = reduce_max(lanes) if is_max else reduce_add(lanes)
    for offset in range(vector_stop, len(query)):
        column = np.uintp(offset)
        value = term(
            np.float64(row[column]), np.float64(query[column]), _get_weight(weights, offset), extra
        )
        result = maximum(result, value) if is_max else result + value
    return result


def _reduce_row_block(
    term: Term, row: Row, query: Row, weights: Weights, extra: Any, is_max: bool
) -> Any:
    vector_stop, operands = 0 if is_max else len(query) & -LANES, (row, query, weights, extra)
    a = b = c = d = e = f = g = h = result = splat(0.0, LANES)
    for offset in range(0, vector_stop, LANES):
        a, b = (
            a + _compute_column_terms(term, operands, offset),
            b + _compute_column_terms(term, operands, offset + 1),
        )
        c, d = (
            c + _compute_column_terms(term, operands, offset + 2),
            d + _compute_column_terms(term, operands, offset + 3),
        )
        e, f = (
            e + _compute_column_terms(term, operands, offset + 4),
            f + _compute_column_terms(term, operands, offset + 5),
        )
        g, h = (
            g + _compute_column_terms(term, operands, offset + 6),
            h + _compute_column_terms(term, operands, offset + 7),
        )
    if vector_stop:
        result = ((a + b) + (c + d)) + ((e + f) + (g + h))
    for offset in range(vector_stop, len(query)):
        terms = _compute_column_terms(term, operands, offset)
        result = maximum(result, terms) if is_max else result + terms
    return result


@inlined
def _compute_column_terms(term: Term, operands: tuple[Row, Row, Weights, Any], offset: int) -> Any:
    rows, query, weights, extra = operands
    weight = splat(_get_weight(weights, offset), LANES)
    return term(load(rows, offset * LANES, LANES), broadcast(query, offset, LANES), weight, extra)


def _reduce_sparse(
    term: Term, row: Row, query: Row, weights: Weights, extra: Any, is_max: bool
) -> float:
    row_entry, query_entry, sums, largest = row.start, query.start, _create_sums(), 0.0
    while row_entry < row.stop or query_entry < query.stop:
        (row_column, a), (query_column, b) = (
            _get_entry(row, row_entry),
            _get_entry(query, query_entry),
        )
        column = minimum(row_column, query_column)
        row_entry, query_entry = (
            row_entry + (row_column <= query_column),
            query_entry + (query_column <= row_column),
        )
        a, b = (
            select(row_column <= query_column, a, 0.0),
            select(query_column <= row_column, b, 0.0),
        )
        value = term(a, b, _get_weight(weights, column), extra)
        sums, largest = _add_term(sums, row.feature_count, column, value), maximum(largest, value)
    return largest if is_max else _get_total(sums)


def _sum_shared_sparse(term: Term, row: Row, query: Row, weights: Weights, extra: Any) -> float:
    row_entry, sums = row.start, _create_sums()
    for query_entry in range(query.start, query.stop):
        (column, b), skipped = _get_entry(query, query_entry), _SKIP_LANES
        while skipped == _SKIP_LANES:
            is_before = (
                load_partial(row.columns, row_entry, row.stop - row_entry, _SKIP_LANES) < column
            )
            skipped = minimum(count_trailing_zeros(~to_bitmask(is_before)), row.stop - row_entry)
            row_entry += skipped
        row_column, a = _get_entry(row, row_entry)
        value = term(select(row_column == column, a, 0.0), b, _get_weight(weights, column), extra)
        sums = _add_term(sums, row.feature_count, column, value)
    return _get_total(sums)


def _sum_own_sparse(term: Term, row: Row, weights: Weights, extra: Any) -> float:
    sums = _create_sums()
    for offset in range(row.start, row.stop):
        column, a = _get_entry(row, offset)
        sums = _add_term(
            sums, row.feature_count, column, term(a, a, _get_weight(weights, column), extra)
        )
    return _get_total(sums)


@inlined
def _get_entry(row: Row, offset: int) -> tuple[Any, Any]:
    """The column and value of an entry. Past the last one, the column is `feature_count`."""
    if offset < row.stop:
        return np.int64(row.columns[np.uintp(offset)]), np.float64(row.values[np.uintp(offset)])
    return row.feature_count, 0.0


@inlined
def _get_weight(weights: Weights, column: int) -> float:
    return 1.0 if weights is None else weights[np.uintp(column)]


@inlined
def _create_sums() -> tuple[Any, float, bool]:
    """Return the eight running sums, the scalar sum for the tail, and whether that is in use."""
    return splat(0.0, LANES), 0.0, False


@inlined
def _add_term(sums: Any, feature_count: int, column: int, value: float) -> tuple[Any, float, bool]:
    lanes = sums[0]
    if column < feature_count & -LANES:
        return select(lane_indices(LANES) == column & LANES - 1, lanes + value, lanes), 0.0, False
    return lanes, _get_total(sums) + value, True


@inlined
def _get_total(sums: Any) -> float:
    return sums[1] if sums[2] else reduce_add(sums[0])
