"""Model files: arrays and a JSON description in one safetensors file, with no pickle.

`container` is the file and its checksum. `encoding` turns values into JSON and arrays and back.
`schema` lists the classes that a file can hold, with their named state and its validation.
`migration` turns the state in a file of an older format version into the current one.
"""

import json
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.snapshots import take_snapshot
from nearkin.io.models import schema
from nearkin.io.models.container import read_arrays, write_arrays
from nearkin.io.models.encoding import Decoder, Encoder
from nearkin.io.models.migration import Record, migrate_format_1
from nearkin.io.output import PathLike, replace_atomically
from nearkin.io.sources import open_source

__all__ = ["load", "load_with_metadata", "save"]

_DESCRIPTION_KEY = "description"


def save(
    model: Any, path: PathLike | IO[bytes], *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a fitted model to a file. An existing file is replaced whole or not at all.

    A kNN model contains its training rows, so guard the file as you would the data.

    Parameters
    ----------
    model : fitted nearkin estimator
    path : str, path-like or binary file object
        "-" is standard output. A file object is written at its position, and left open.
    metadata : dict, optional
        Plain values to keep beside the model. `nearkin.io.models.load_with_metadata` returns them.

    Raises
    ------
    ValueError
        If the model is not fitted, is distributed, or has a callable parameter.
    """
    if isinstance(model, BaseEstimator):
        model = take_snapshot(model)
    encoder = Encoder()
    description = {
        "model": encoder.encode(model, type(model).__name__),
        "metadata": encoder.encode(dict(metadata or {}), "metadata"),
    }
    if not isinstance(model, BaseEstimator):
        raise ValueError(f"save takes a model and then a path, not a {type(model).__name__}.")
    check_is_fitted(model)
    text = json.dumps(description, separators=(",", ":"), allow_nan=False).encode()
    arrays = encoder.arrays | {_DESCRIPTION_KEY: np.frombuffer(text, np.uint8)}
    if isinstance(path, str | os.PathLike):
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            write_arrays(arrays, file)
    else:
        write_arrays(arrays, _check_binary(path, "write"))


def load(path: PathLike | IO[bytes], mmap: bool = False) -> Any:
    """Read a model that `save` wrote, in this or any earlier release. No code from it is run.

    Parameters
    ----------
    path : str, path-like or binary file object
        "-" is standard input. A file object is read from its position to the end of the model.
    mmap : bool, default=False
        Whether to map the training rows instead of reading them, for a model larger than memory.
        The model then depends on its file, which must not be overwritten in place.

    Returns
    -------
    model : fitted nearkin estimator

    Raises
    ------
    ValueError
        If the file is cut short, altered, not a model, or in a newer format.
    """
    return load_with_metadata(path, mmap)[0]


def load_with_metadata(
    path: PathLike | IO[bytes], mmap: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return the model, as `load` does, and the metadata that was saved with it."""
    if isinstance(path, str | os.PathLike):
        with open_source(path) as source, source.path.open("rb") as file:
            name = source.name
            file_size = os.fstat(file.fileno()).st_size
            version, arrays = read_arrays(file, name, file_size=file_size, map_tables=mmap)
    elif mmap:
        raise ValueError("mmap=True needs a path, not a file object.")
    else:
        name = str(getattr(path, "name", "The file object"))
        version, arrays = read_arrays(_check_binary(path, "read"), name)
    try:
        description = json.loads(arrays.pop(_DESCRIPTION_KEY).tobytes())
        decoder = Decoder(arrays)
        contents = [decoder.decode(description["model"]), decoder.decode(description["metadata"])]
        if version == 1:
            contents = Record.replace_all(contents, migrate_format_1)
        model, metadata = Record.replace_all(contents, schema.restore_object)
        if not isinstance(model, BaseEstimator) or not isinstance(metadata, dict):
            raise ValueError("it holds no estimator")
    except RecursionError:
        raise ValueError(
            f"{name} is not a valid nearkin model: its description is nested too deeply"
        ) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a valid nearkin model: {error}") from error
    return model, metadata


def _check_binary(file: Any, method: str) -> IO[bytes]:
    if not hasattr(file, method) or hasattr(file, "encoding"):
        raise TypeError(
            f"path must be a path or a file object in binary mode, not a {type(file).__name__}."
        )
    return file
