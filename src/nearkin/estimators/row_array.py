"""An immutable array with an entry for each training row, and cheap appends and removals."""

from functools import cached_property
from typing import Any

import numpy as np

_NO_SLOTS = np.empty(0, np.intp)
# Removed slots are reclaimed once they exceed one in this many. Each removal copies the list of
# removed slots, so the list is also capped, at a length that copies in about 20 microseconds.
_COMPACTION_RATIO = 8
_MAX_REMOVED_SLOTS = 1 << 14


class RowArray:
    """Rows lie in the slots of `stored`, which an append extends and a removal only marks.

    Indexing takes an integer array of row indices, which count only the slots in use.
    """

    def __init__(self, stored: np.ndarray, removed_slots: np.ndarray = _NO_SLOTS) -> None:
        self.stored = stored
        self._removed_slots = removed_slots  # sorted
        # The buffer that `stored` starts, if its tail is free. An append pops it, which is atomic,
        # so two successors of one array never write to the same slots.
        self._spare_buffers: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.stored) - len(self._removed_slots)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        slots = self._get_slots(indices) if len(self._removed_slots) else indices
        return self.stored.take(slots, axis=0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowArray, (self.values,)  # without the removed rows

    @cached_property
    def values(self) -> np.ndarray:
        """All rows, read-only. After a removal this copies them."""
        removed = self._removed_slots
        values = np.delete(self.stored, removed, axis=0) if len(removed) else self.stored.view()
        values.setflags(write=False)
        return values

    def append(self, added: Any) -> "RowArray":
        """Return the array followed by a copy of `added`, in a dtype that holds both."""
        start = len(self.stored)
        end = start + len(added)
        dtype = np.result_type(self.stored, added)
        try:
            buffer = self._spare_buffers.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < end or buffer.dtype != dtype:
            buffer = np.empty((end + end // 4 + 8, *self.stored.shape[1:]), dtype)
            buffer[:start] = self.stored
        buffer[start:end] = added.reshape(len(added), *buffer.shape[1:])
        result = RowArray(buffer[:end], self._removed_slots)
        result._spare_buffers.append(buffer)
        return result

    def remove(self, indices: np.ndarray) -> "RowArray":
        """Return the array without the rows at these sorted, distinct indices."""
        removed = np.concatenate([self._removed_slots, self._get_slots(indices)])
        removed.sort(kind="stable")  # merges the two sorted runs in linear time
        if len(removed) > min(len(self.stored) // _COMPACTION_RATIO, _MAX_REMOVED_SLOTS):
            return RowArray(np.delete(self.stored, removed, axis=0))
        result = RowArray(self.stored, removed)
        result._spare_buffers = self._spare_buffers
        return result

    def get_indices(self, slots: np.ndarray) -> np.ndarray:
        """Return the row index in each slot, or -1 if the slot is removed or is -1."""
        removed = self._removed_slots
        if not len(removed):
            return slots
        removed_before = np.searchsorted(removed, slots)
        is_removed = removed.take(removed_before, mode="clip") == slots
        return np.where(is_removed, -1, slots - removed_before)

    def _get_slots(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._rows_before_removed.searchsorted(indices, "right")

    @cached_property
    def _rows_before_removed(self) -> np.ndarray:
        return self._removed_slots - np.arange(len(self._removed_slots))
