"""Values to JSON and arrays, and back.

None, booleans, integers, finite floats, strings and lists stand for themselves. Anything else is
an object with one key, its tag: {"tuple": [1, 2]}. An instance of a class in `schema` is stored as
its named state, and decoded as a `Record`.
"""

import datetime
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.io.models import schema
from nearkin.io.models.container import DTYPES, LazyTable
from nearkin.io.models.migration import Record

_TEXT_OR_TIME = re.compile(r"<U[1-9]\d{0,6}|\|S[1-9]\d{0,6}|<[Mm]8\[\w+\]")
_SPARSE = {"csr_array": sp.csr_array, "csr_matrix": sp.csr_matrix}
_DATE_TYPES = {"date": datetime.date, "datetime": datetime.datetime}


class Encoder:
    """Describes values, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray | LazyTable] = {}

    def encode(self, value: Any, location: str) -> Any:
        """Describe a value. `location` names it in an error."""
        if isinstance(value, np.generic):
            return {"scalar": self.encode(np.array([value]), location)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if record := schema.extract_record(value):
            return {"object": [record.type_name, self._encode_state(record.state, location)]}
        if type(value) in (list, tuple, range):
            items = [self.encode(item, location) for item in value]
            return {"tuple": items} if type(value) is tuple else items
        if isinstance(value, Mapping):
            pairs = [
                (self.encode(k, location), self.encode(v, f"{location}[{k!r}]"))
                for k, v in value.items()
            ]
            return {"dict": pairs}
        return self._encode_other(value, location)

    def _encode_other(self, value: Any, location: str) -> Any:
        if isinstance(value, LazyTable):
            name = str(len(self.arrays))
            self.arrays[name] = value
            return {"array": name}
        if sp.issparse(value):
            rows = value.tocsr()
            parts = [
                self._encode_array(part, location)
                for part in (rows.data, rows.indices, rows.indptr)
            ]
            return {"sparse": [type(rows).__name__, list(map(int, rows.shape)), *parts]}
        if hasattr(value, "__array__") and not callable(value):
            return self._encode_array(np.asarray(value), location)
        if isinstance(value, np.random.RandomState):
            return {"random": self.encode(list(value.get_state()), location)}
        if type(value).__name__ == "Interval":  # a bin of pandas.cut, as a label
            return {"interval": self.encode([value.left, value.right, value.closed], location)}
        if isinstance(value, datetime.date):
            type_name = "datetime" if isinstance(value, datetime.datetime) else "date"
            return {"moment": [type_name, value.isoformat()]}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if type(value).__name__ == "NAType":  # pandas' missing value
            return {"float": "nan"}
        raise ValueError(_format_refusal(value, location))

    def _encode_state(self, state: dict[str, Any], location: str) -> dict[str, Any]:
        encoded = {}
        for name, value in state.items():
            if name == "params":  # an error names them as attributes: KNeighborsClassifier.metric
                pairs = [
                    (key, self.encode(item, f"{location}.{key}")) for key, item in value.items()
                ]
                encoded[name] = {"dict": pairs}
            else:
                encoded[name] = self.encode(value, f"{location}.{name}")
        return encoded

    def _encode_array(self, array: np.ndarray, location: str) -> dict[str, Any]:
        if array.dtype.kind in "OT":
            return {"objects": [array.shape, self.encode(array.ravel().tolist(), location)]}
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return {"transposed": self._encode_array(array.T, location)}
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        name = str(len(self.arrays))
        if array.dtype in DTYPES.values():
            self.arrays[name] = array
            return {"array": name}
        if not _TEXT_OR_TIME.fullmatch(array.dtype.str):
            raise ValueError(f"Cannot save {location}: a model file cannot hold {array.dtype}.")
        self.arrays[name] = array.ravel().view(np.uint8)
        return {"bytes": [array.dtype.str, array.shape, name]}


def _format_refusal(value: Any, location: str) -> str:
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name.startswith("nearkin.distributed"):
        return (
            f"Cannot save nearkin.distributed.{type(value).__name__}: the rows of a distributed "
            "model are on its cluster. Keep the data, and fit again."
        )
    if callable(value):
        return (
            f"Cannot save {location}: it is a callable, and a model file holds no code. "
            "Use one of the named options instead."
        )
    return f"Cannot save {location}: a model file holds nearkin's own classes, not {name}."


class Decoder:
    """Rebuilds values. Each array can be used once, so a small file cannot become a large model."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._decoders: dict[str, Callable[[Any], Any]] = {
            "array": arrays.pop,
            "bytes": lambda body: self._decode_text_or_time(*body),
            "dict": lambda pairs: dict(self.decode(pairs)),
            "float": float,
            "interval": lambda parts: import_module("pandas").Interval(*self.decode(parts)),
            "moment": lambda body: _DATE_TYPES[body[0]].fromisoformat(body[1]),
            "object": lambda body: self._decode_record(*body),
            "objects": lambda body: np.fromiter(self.decode(body[1]), object).reshape(body[0]),
            "random": lambda state: _decode_random_state(self.decode(state)),
            "scalar": lambda array: self.decode(array)[0],
            "sparse": lambda body: _decode_sparse(*self.decode(body)),
            "transposed": lambda array: self.decode(array).T,
            "tuple": lambda items: tuple(self.decode(items)),
        }

    def decode(self, description: Any) -> Any:
        """Rebuild what `Encoder.encode` described."""
        if isinstance(description, list):
            return [self.decode(item) for item in description]
        if not isinstance(description, dict):
            return description
        ((tag, body),) = description.items()
        return self._decoders[tag](body)

    def _decode_record(self, type_name: str, state: dict[str, Any]) -> Record:
        return Record(type_name, {name: self.decode(value) for name, value in state.items()})

    def _decode_text_or_time(self, dtype: str, shape: list[int], name: str) -> np.ndarray:
        data = self._arrays.pop(name)
        if not _TEXT_OR_TIME.fullmatch(dtype):
            raise ValueError(f"it has an array of type {dtype}")
        if dtype.startswith("<U") and data.view("<u4").max(initial=0) > sys.maxunicode:
            raise ValueError("it has text that is not Unicode")
        return data.view(dtype).astype(np.dtype(dtype).newbyteorder("=")).reshape(shape)


def _decode_sparse(
    type_name: str, shape: list[int], data: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> Any:
    schema.check_feature_count(shape[1])
    schema.check_indices(indices, shape[1], "column indices")
    schema.check_offsets(indptr, len(indices), "row offsets")
    return _SPARSE[type_name]((data, indices, indptr), shape=tuple(shape))


def _decode_random_state(state: list[Any]) -> np.random.RandomState:
    if not 0 <= state[2] <= 624:  # an index into the generator's table, which NumPy does not check
        raise ValueError("its random state is out of range")
    generator = np.random.RandomState()
    generator.set_state(tuple(state))
    return generator
