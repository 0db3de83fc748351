"""Row filters: which rows each query may find. None, in place of a filter, allows every row.

A filter is plain arrays, so that any back end can apply it inside its scan. Combine filters with
`&`: `allow_rows(mask) & exclude_own_rows(indices)`. Kernels take a `KernelFilter`.
"""

from typing import Any, NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only
from nearkin.simd.compiling import inlined

NOT_EQUAL, LESS = range(2)


class RowFilter(NamedTuple):
    """Row r passes for query q if it satisfies each part that is not None.

    1. `mask[r]` is true, or r is in `indices`. At most one of the two is given.
    2. `row_keys[r] != query_keys[q]`, or `<` if `comparison` is LESS. Without `row_keys`, the key
       of a row is its index.
    3. It is among the k nearest rows with `present[r, c]`, for some c with `required[q, c]`.
    """

    mask: np.ndarray | None = None  # bool, (n_rows,)
    indices: np.ndarray | None = None  # int64, sorted and distinct
    row_keys: np.ndarray | None = None  # int32, (n_rows,), not negative
    query_keys: np.ndarray | None = None  # int32, (n_queries,)
    comparison: int = NOT_EQUAL
    present: np.ndarray | None = None  # bool, (n_rows, n_columns)
    required: np.ndarray | None = None  # bool, (n_queries, n_columns)

    @property
    def excludes_own_rows(self) -> bool:
        return self.query_keys is not None and self.row_keys is None

    def __and__(self, other: "RowFilter | None") -> "RowFilter":
        if other is None:
            return self
        for field in ("query_keys", "required"):
            if getattr(self, field) is not None and getattr(other, field) is not None:
                raise ValueError(f"Cannot combine two row filters that both have {field}.")
        keyed = other if self.query_keys is None else self
        valued = other if self.required is None else self
        mask = other.mask if self.mask is None else self.mask
        if self.mask is not None and other.mask is not None:
            mask = self.mask & other.mask
        indices = other.indices if self.indices is None else self.indices
        if self.indices is not None and other.indices is not None:
            indices = np.intersect1d(self.indices, other.indices, assume_unique=True)
        if mask is not None and indices is not None:
            indices = indices[mask[indices]]
            mask = None
        return keyed._replace(
            mask=mask, indices=indices, present=valued.present, required=valued.required
        )

    def __rand__(self, other: None) -> "RowFilter":
        return self

    def take_queries(self, query_indices: np.ndarray | slice) -> "RowFilter":
        """Return the filter for a subset of the queries."""
        if self.query_keys is None and self.required is None:
            return self
        return self._replace(
            query_keys=None if self.query_keys is None else self.query_keys[query_indices],
            required=None if self.required is None else self.required[query_indices],
        )

    def slice_rows(self, start: int, stop: int) -> "RowFilter":
        """Return the filter for the rows from `start` to `stop`, renumbered from 0."""
        indices = self.indices
        if indices is not None:
            indices = indices[slice(*np.searchsorted(indices, [start, stop]))] - start
        query_keys = self.query_keys
        if query_keys is not None and self.row_keys is None:
            query_keys = query_keys - np.int32(start)
        return self._replace(
            mask=None if self.mask is None else self.mask[start:stop],
            indices=indices,
            row_keys=None if self.row_keys is None else self.row_keys[start:stop],
            query_keys=query_keys,
            present=None if self.present is None else self.present[start:stop],
        )

    def take_rows(self, row_indices: np.ndarray) -> "RowFilter":
        """Return the filter for a subset of the rows that `mask` or `indices` allow."""
        row_keys = None if self.row_keys is None else self.row_keys[row_indices]
        return self._replace(
            mask=None,
            indices=None,
            row_keys=row_indices.astype(np.int32) if self.excludes_own_rows else row_keys,
            present=None if self.present is None else self.present[row_indices],
        )

    def with_mask(self, row_count: int) -> "RowFilter":
        """Return the same filter with a `mask` in place of `indices`."""
        if self.indices is None:
            return self
        mask = np.zeros(row_count, bool)
        mask[self.indices] = True
        return self._replace(mask=mask, indices=None)

    def check_shapes(self, row_count: int, query_count: int) -> None:
        """Raise ValueError unless the arrays fit the search. Kernels do not check bounds."""
        columns = () if self.present is None else self.present.shape[-1:]
        for name, array, shape in (
            ("mask", self.mask, (row_count,)),
            ("row_keys", self.row_keys, (row_count,)),
            ("query_keys", self.query_keys, (query_count,)),
            ("present", self.present, (row_count, *columns)),
            ("required", self.required, (query_count, *columns)),
        ):
            if array is not None and array.shape != shape:
                raise ValueError(f"The row filter's {name} has shape {array.shape}, not {shape}.")
        for index in () if self.indices is None else (*self.indices[:1], *self.indices[-1:]):
            if not 0 <= index < row_count:
                raise ValueError(f"The row filter names row {index}, but there are {row_count}.")

    def pack(self) -> "KernelFilter":
        """Return the mask and the keys as kernels take them. Call `with_mask` first."""
        if self.mask is None and self.query_keys is None:
            return _ALLOW_ALL
        return KernelFilter(
            _ALLOW_ALL.mask if self.mask is None else as_read_only(self.mask),
            _NO_KEYS if self.row_keys is None else as_read_only(self.row_keys),
            _NO_KEYS if self.query_keys is None else as_read_only(self.query_keys),
            self.comparison == NOT_EQUAL,
        )


ALL_ROWS = RowFilter()


def allow_rows(rows: Any) -> RowFilter:
    """Search only these rows, given as a boolean mask or as row indices."""
    rows = np.asarray(rows)
    if rows.dtype == bool:
        return RowFilter(mask=np.ascontiguousarray(rows))
    if rows.size and rows.dtype.kind not in "iu":
        raise ValueError(f"A row filter must be a boolean mask or row indices, not {rows.dtype}.")
    return RowFilter(indices=np.unique(rows.astype(np.int64)))


def exclude_own_rows(row_indices: Any) -> RowFilter:
    """Query i does not find row `row_indices[i]`: leave-one-out. A negative index excludes none."""
    return RowFilter(query_keys=np.ascontiguousarray(row_indices, np.int32))


def exclude_own_group(row_groups: Any, query_groups: Any) -> RowFilter:
    """A query finds only rows of other groups. Groups are integer codes from 0 to 2**31 - 1."""
    return RowFilter(
        row_keys=np.ascontiguousarray(row_groups, np.int32),
        query_keys=np.ascontiguousarray(query_groups, np.int32),
    )


def allow_earlier_rows(row_times: Any, query_times: Any) -> RowFilter:
    """A query finds only rows whose time is strictly less than its own. Any sortable dtype."""
    distinct_times, row_ranks = np.unique(row_times, return_inverse=True)
    query_ranks = np.searchsorted(distinct_times, query_times)
    return RowFilter(
        row_keys=row_ranks.astype(np.int32),
        query_keys=query_ranks.astype(np.int32),
        comparison=LESS,
    )


def require_values(present: np.ndarray, required: np.ndarray) -> RowFilter:
    """For each column c with `required[query, c]`, find the k nearest rows with `present[row, c]`.

    A query gets the union of those lists, so its distances are computed once for all its columns.
    """
    return RowFilter(
        present=np.ascontiguousarray(present, bool), required=np.ascontiguousarray(required, bool)
    )


class KernelFilter(NamedTuple):
    """Parts 1 and 2 of a `RowFilter`. An absent array is empty, so one kernel serves all."""

    mask: np.ndarray
    row_keys: np.ndarray
    query_keys: np.ndarray
    allows_greater: bool  # the comparison is NOT_EQUAL


_NO_KEYS = as_read_only(np.empty(0, np.int32))
_ALLOW_ALL = KernelFilter(as_read_only(np.empty(0, bool)), _NO_KEYS, _NO_KEYS, True)


@inlined
def is_filter_active(row_filter: KernelFilter) -> bool:
    return len(row_filter.mask) + len(row_filter.query_keys) > 0


@inlined
def get_row_key(row_filter: KernelFilter, row: int) -> np.int32:
    return row_filter.row_keys[np.uintp(row)] if len(row_filter.row_keys) else np.int32(row)


@inlined
def compare_keys(row_filter: KernelFilter, row_key: Any, query_key: Any) -> Any:
    """Whether a row's key passes for a query. Keys may be scalars or vectors."""
    return row_key != query_key if row_filter.allows_greater else row_key < query_key


@inlined
def passes_filter(row_filter: KernelFilter, row: int, query: int) -> bool:
    passes = row_filter.mask[np.uintp(row)] if len(row_filter.mask) else True
    if len(row_filter.query_keys):
        query_key = row_filter.query_keys[np.uintp(query)]
        passes &= compare_keys(row_filter, get_row_key(row_filter, row), query_key)
    return passes


@inlined
def overwrite_filtered(values: np.ndarray, row_filter: KernelFilter, query: int, fill: Any) -> None:
    """Given one value per row, set those of the rows that fail the filter to `fill`."""
    mask, row_keys, query_keys, _ = row_filter
    for row in range(len(mask)):
        values[row] = values[row] if mask[row] else fill
    if len(query_keys):
        query_key = query_keys[query]
        for row in range(len(row_keys)):
            values[row] = (
                values[row] if compare_keys(row_filter, row_keys[row], query_key) else fill
            )
        if not len(row_keys) and 0 <= query_key < len(values):
            values[query_key] = fill
