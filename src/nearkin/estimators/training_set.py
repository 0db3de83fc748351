"""The immutable training set of a model: its index, and the ids, targets and weights of its rows.

Every update returns a new object that shares storage with the old one, and takes amortized time in
proportion to the rows added or removed, not to the rows held.
"""

import math
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nearkin.estimators.labels import Labels
from nearkin.estimators.row_array import RowArray
from nearkin.search import Index, RowFilter, allow_rows

_LOW_63_BITS = (1 << 63) - 1


class TrainingSet(NamedTuple):
    """All parts have one entry for each row of `index`."""

    index: Index  # type: ignore[assignment]
    row_ids: "RowIds"
    labels: tuple[Labels, ...] = ()  # a classifier's, one for each output
    targets: RowArray | None = None  # a regressor's, float64 in the shape given
    weights: RowArray | None = None  # float64 vote multipliers

    @staticmethod
    def create(
        index: Index,
        row_ids: "RowIds",
        labels: Iterable[Labels] = (),
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> "TrainingSet":
        """Return a training set that takes ownership of these arrays."""
        return TrainingSet(
            index,
            row_ids,
            tuple(labels),
            None if targets is None else RowArray(targets),
            None if weights is None else RowArray(weights),
        )

    def append(
        self,
        index: Index,
        row_ids: Any,
        labels: Iterable[Labels] = (),
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> "TrainingSet":
        """Return the set over `index`, which has added rows. Older rows with their ids go."""
        row_count = len(index) - len(self.index)
        all_ids, replaced = self.row_ids.append(row_ids, row_count)
        all_labels = tuple(held.append(new) for held, new in zip(self.labels, labels, strict=True))
        all_weights = self.weights
        if weights is not None and all_weights is None:
            all_weights = RowArray(np.ones(len(self.index)))
        if all_weights is not None:
            all_weights = all_weights.append(np.ones(row_count) if weights is None else weights)
        all_targets = None if self.targets is None else self.targets.append(targets)
        return TrainingSet(index, all_ids, all_labels, all_targets, all_weights).remove(replaced)

    def remove(self, indices: np.ndarray) -> "TrainingSet":
        """Return the set without the rows at these sorted, distinct indices."""
        if not len(indices):
            return self
        return TrainingSet(
            self.index.remove_rows(indices),
            self.row_ids.remove(indices),
            tuple(labels.remove(indices) for labels in self.labels),
            None if self.targets is None else self.targets.remove(indices),
            None if self.weights is None else self.weights.remove(indices),
        )


class RowIds:
    """Stable row identifiers: integers or strings that the user gave, or the order of arrival.

    `next_default_id` is None if the user gave them. `ids` is None while default ids equal the
    row indices.
    """

    def __init__(self, ids: RowArray | None, next_default_id: int | None) -> None:
        self.ids = ids
        self.next_default_id = next_default_id

    @staticmethod
    def create(row_ids: Any, row_count: int) -> "RowIds":
        """Return the ids of a first batch: `row_ids`, or the default ones if that is None."""
        if row_ids is None:
            return RowIds(None, row_count)
        return RowIds(RowArray(_check_new_ids(row_ids, row_count)), None)

    def __len__(self) -> int:
        return self.next_default_id or 0 if self.ids is None else len(self.ids)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return np.array(indices, np.int64) if self.ids is None else self.ids[indices]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowIds, (self.ids, self.next_default_id)  # string hashes differ between processes

    def to_array(self) -> np.ndarray:
        return np.arange(len(self)) if self.ids is None else self.ids.values

    def append(self, row_ids: Any, row_count: int) -> tuple["RowIds", np.ndarray]:
        """Return the ids with a batch added, and the sorted indices of the rows that it replaces.

        The caller must then remove those rows.
        """
        no_rows = np.empty(0, np.intp)
        first_id = self.next_default_id
        if row_ids is None and first_id is not None:
            added = np.arange(first_id, first_id + row_count)
            ids = None if self.ids is None else self.ids.append(added)
            return RowIds(ids, first_id + row_count), no_rows
        if not row_count and (row_ids is None or not len(row_ids)):
            return self, no_rows
        if not len(self):  # an empty model takes either kind
            return RowIds.create(row_ids, row_count), no_rows
        if row_ids is None:
            raise ValueError("This model's rows have row_ids, so every added row needs one too.")
        if first_id is not None:
            raise ValueError(
                "This model's rows have default ids, which cannot be mixed with given ones. "
                "Pass row_ids from the first fit on, or leave them out."
            )
        assert self.ids is not None
        added = _check_new_ids(row_ids, row_count)
        if isinstance(added[0], str) != isinstance(self.ids.stored[0], str):
            raise ValueError(
                f"Cannot mix strings and integers in row_ids: {self.ids.stored[:1].tolist()[0]!r} "
                f"and {added[:1].tolist()[0]!r}."
            )
        indices = self._look_up(added)
        result = RowIds(self.ids.append(added), None)
        # Merging the recent table into the main one costs O(n), and each append costs O(recent).
        main, recent = self._hash_tables
        recent = recent.merge(_HashTable.build(added, first_slot=len(self.ids.stored)))
        if len(recent.keys) > 4 * math.isqrt(len(main.keys)):
            main, recent = main.merge(recent), _EMPTY_TABLE
        result._hash_tables = main, recent
        return result, np.sort(indices[indices >= 0])

    def remove(self, indices: np.ndarray) -> "RowIds":
        held = RowArray(self.to_array()) if self.ids is None else self.ids
        ids = held.remove(indices)
        result = RowIds(ids, self.next_default_id)
        if ids.stored is held.stored and "_hash_tables" in vars(self):  # slots have not moved
            result._hash_tables = self._hash_tables
        return result

    def find(self, row_ids: Any) -> np.ndarray:
        """Return the sorted, distinct indices of the rows with these ids, which must all exist."""
        ids = _convert_ids(row_ids)
        indices = self._look_up(ids)
        if len(ids) and indices.min() < 0:
            raise ValueError(f"No training row has the id {ids[indices < 0].tolist()[0]!r}.")
        indices.sort()
        is_repeated = indices[1:] == indices[:-1]  # several times faster than np.unique
        return indices[np.append(True, ~is_repeated)] if is_repeated.any() else indices

    def select(self, indices: Any, row_ids: Any) -> np.ndarray:
        """Return the sorted, distinct indices of the rows that the arguments of `remove` name."""
        if (indices is None) == (row_ids is None):
            raise ValueError("Name the rows to remove by either indices or row_ids.")
        if indices is None:
            return self.find(row_ids)
        row_count = len(self)
        indices = np.atleast_1d(indices)
        if indices.dtype == bool and indices.shape == (row_count,):
            return np.flatnonzero(indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise ValueError(
                f"indices must be row indices, or a boolean mask of length {row_count}. "
                "To remove rows by id, pass row_ids."
            )
        outside = indices[(indices < -row_count) | (indices >= row_count)]
        if len(outside):
            raise ValueError(f"There is no row {outside[0]}: the model holds {row_count} rows.")
        return np.unique(indices.astype(np.intp) % max(row_count, 1))

    def build_filter(self, row_filter: Any, row_ids: Any) -> tuple[RowFilter | None, int]:
        """Return the filter that a query's arguments ask for, and how many rows pass it."""
        if row_ids is not None:
            if row_filter is not None:
                raise ValueError("Pass either row_filter or row_ids, not both.")
            row_filter = RowFilter(indices=self.find(row_ids))
        if row_filter is None:
            return None, len(self)
        if not isinstance(row_filter, RowFilter):  # a model that wraps this one passes its own
            mask = np.asarray(row_filter)
            if mask.shape != (len(self),) or (mask.size and mask.dtype != bool):
                raise ValueError(
                    f"row_filter must be a boolean mask over the {len(self)} training rows, not "
                    f"{mask.dtype} of shape {mask.shape}. To name rows, pass row_ids."
                )
            row_filter = allow_rows(mask.astype(bool))  # a copy, which cannot change in the search
        if row_filter.mask is None:
            return row_filter, len(row_filter.indices)
        return row_filter, int(np.count_nonzero(row_filter.mask))

    @cached_property
    def _hash_tables(self) -> tuple["_HashTable", "_HashTable"]:
        """The tables of older and of recently added slots."""
        assert self.ids is not None
        return _HashTable.build(self.ids.stored), _EMPTY_TABLE

    def _look_up(self, ids: np.ndarray) -> np.ndarray:
        """Return the row index of each id, or -1."""
        if not len(ids) or not len(self):
            return np.full(len(ids), -1)
        if self.next_default_id is None:
            assert self.ids is not None
            main, recent = self._hash_tables
            keys = _compute_keys(ids)
            # An id that was replaced has several slots, and only the last can be in use.
            slots = main.find(keys, ids, self.ids.stored)
            if len(recent.keys):
                slots = np.maximum(slots, recent.find(keys, ids, self.ids.stored))
            return self.ids.get_indices(slots)
        if ids.dtype == object:
            ids = np.array(
                [one if type(one) is int and abs(one) <= _LOW_63_BITS else -1 for one in ids]
            )
        if self.ids is None:
            return np.where((ids >= 0) & (ids < len(self)), ids, -1)
        stored = self.ids.stored  # default ids ascend
        slots = np.minimum(np.searchsorted(stored, ids), len(stored) - 1)
        return self.ids.get_indices(np.where(stored[slots] == ids, slots, -1))


class _HashTable(NamedTuple):
    """The slots of ids, sorted by (key, slot). A dict would take six times the memory."""

    keys: np.ndarray
    slots: np.ndarray

    @staticmethod
    def build(ids: np.ndarray, first_slot: int = 0) -> "_HashTable":
        keys = _compute_keys(ids)
        order = np.argsort(keys, kind="stable")
        return _HashTable(keys[order], order + first_slot)

    def merge(self, later: "_HashTable") -> "_HashTable":
        positions = np.searchsorted(self.keys, later.keys, "right")
        return _HashTable(
            np.insert(self.keys, positions, later.keys),
            np.insert(self.slots, positions, later.slots),
        )

    def find(self, keys: np.ndarray, ids: np.ndarray, stored_ids: np.ndarray) -> np.ndarray:
        """Return the last slot of each id, or -1."""
        slots = np.full(len(ids), -1)
        positions = self.keys.searchsorted(keys, "right") - 1
        pending = (self.keys[positions] == keys).nonzero()[0]
        while len(pending):
            candidates = self.slots[positions[pending]]
            matches = stored_ids[candidates] == ids[pending]
            slots[pending] = np.where(matches, candidates, -1)
            if matches.all():
                break
            # A different id has the same key, so try the entry before it.
            pending = pending[~matches & (positions[pending] > 0)]
            positions[pending] -= 1
            pending = pending[self.keys[positions[pending]] == keys[pending]]
        return slots


_EMPTY_TABLE = _HashTable(np.empty(0, np.int64), np.empty(0, np.int64))


def _compute_keys(ids: np.ndarray) -> np.ndarray:
    """Return an int64 for each id. An integer has the same key in an int64 or an object array."""
    if ids.dtype != object:
        return ids & _LOW_63_BITS
    if isinstance(ids[0], str):
        return np.fromiter(map(hash, ids), np.int64, len(ids))
    return (ids & _LOW_63_BITS).astype(np.int64)


def _convert_ids(row_ids: Any) -> np.ndarray:
    """Return a new 1-D array: int64, or objects that are all strings or all Python integers."""
    if isinstance(row_ids, Set | Iterator):
        row_ids = list(row_ids)
    # NumPy would turn a list that mixes integers and strings into strings.
    ids = np.atleast_1d(np.asarray(row_ids, None if hasattr(row_ids, "__array__") else object))
    if ids.ndim != 1:
        raise ValueError(f"row_ids must be one-dimensional, not of shape {ids.shape}.")
    if ids.dtype.kind == "i" or not len(ids):
        return ids.astype(np.int64)
    items = ids.tolist()
    types = set(map(type, items))
    if types == {str}:
        return ids.astype(object)
    if all(issubclass(cls, str) for cls in types):
        return np.array(list(map(str, items)), object)
    if ids.dtype.kind in "uO" and all(
        issubclass(cls, int | np.integer) and cls is not bool for cls in types
    ):
        items = list(map(int, items))
        fits_int64 = min(items) >= -(1 << 63) and max(items) < 1 << 63
        return np.array(items, np.int64 if fits_int64 else object)
    names = ", ".join(sorted(cls.__name__ for cls in types)) if ids.dtype == object else ids.dtype
    raise ValueError(
        f"row_ids must be all integers or all strings, with none missing: got {names}."
    )


def _check_new_ids(row_ids: Any, row_count: int) -> np.ndarray:
    if isinstance(row_ids, set | frozenset):
        raise ValueError("row_ids must be in the order of the rows, and a set has no order.")
    ids = _convert_ids(row_ids)
    if len(ids) != row_count:
        raise ValueError(f"row_ids has {len(ids)} ids, but X has {row_count} rows.")
    if row_count > 1:
        keys = np.sort(_compute_keys(ids))
        repeated_keys = keys[1:][keys[1:] == keys[:-1]]
        if len(repeated_keys):
            seen = set()
            for row_id in ids[np.isin(_compute_keys(ids), repeated_keys)].tolist():
                if row_id in seen:
                    raise ValueError(f"row_ids must be distinct, but {row_id!r} is repeated.")
                seen.add(row_id)
    return ids
