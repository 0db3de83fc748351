"""Matrices with labels: NumPy's .npy and .npz, SciPy's sparse .npz, and LIBSVM text."""

__lazy_modules__ = ["scipy.sparse"]

import logging
import re
import zipfile
from collections.abc import Iterator
from io import BytesIO
from math import prod
from typing import IO, Any

import numpy as np
import polars as pl
import scipy.sparse as sp

from nearkin.columns.messages import format_list
from nearkin.io import limits
from nearkin.io.sources import Source, read_text_blocks
from nearkin.io.table import RawTable, ReadOptions

logger = logging.getLogger("nearkin")

_FEATURE_NAMES = ("x", "x_train", "data", "arr_0")
_LABEL_NAMES = ("y", "y_train", "labels", "target", "arr_1")


def read_libsvm(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the label and then a column per feature, named by its index in the file: x1, x2..."""
    from sklearn.datasets import load_svmlight_file

    text = b"".join(read_text_blocks(source, options.encoding))
    if re.search(rb"(?m)^[-+\d.]+,[-+\d.,]+\s", text):
        raise ValueError(f"{source.name} is multilabel LIBSVM, and nearkin takes one label a row.")
    try:
        features, labels = load_svmlight_file(BytesIO(text), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source.name} is not valid LIBSVM: {error}.") from None
    if (np.abs(labels) < 2**53).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    first_index = 0 if (features.indices == 0).any() else 1
    frame = _densify_matrix(source.name, features[:, first_index:], first_index)
    frame.insert_column(0, pl.Series("label", labels))
    lines = enumerate(text.split(b"\n"), 1)
    row_numbers = np.array([number for number, line in lines if line.lstrip()[:1] not in b"#"])
    yield RawTable(
        source.name, frame, options, row_numbers, label_column="label", absent_is_zero=True
    )


def read_npy(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the columns of the array as x1, x2..."""
    with source.path.open("rb") as file:
        matrix = _read_array(file, source.path.stat().st_size, source.name)
    yield RawTable(
        source.name, create_feature_frame(matrix), options, channel_count=_count_channels(matrix)
    )


def read_npz(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the columns of the array X as x1, x2..., and then the array y if there is one."""
    with zipfile.ZipFile(source.path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

        def read_member(key: str) -> np.ndarray:
            with archive.open(name := members.pop(key)) as file:
                return _read_array(file, archive.getinfo(name).file_size, f"{source.name}: {name}")

        if {"format", "shape", "data"} <= members.keys():
            arrays = {key: read_member(key) for key in list(members)}
            frame = _densify_matrix(source.name, _assemble_sparse(arrays, source.name), 1)
            yield RawTable(source.name, frame, options, absent_is_zero=True)
            return
        features = next((key for key in _FEATURE_NAMES if key in members), None)
        labels = next((key for key in _LABEL_NAMES if key in members), None)
        if features is None:
            raise ValueError(f"{source.name} has no array named X, only {format_list([*members])}.")
        frame = create_feature_frame(matrix := read_member(features))
        if labels is not None:
            if (y := read_member(labels)).size != frame.height:
                raise ValueError(f"{source.name} has {frame.height:,} rows but {y.size:,} labels.")
            frame = frame.with_columns(y=pl.Series(y.ravel()))
    if unused := [name.removesuffix(".npy") for name in members.values()]:
        logger.warning("%s: left out the arrays %s.", source.name, format_list(unused))
    yield RawTable(
        source.name,
        frame,
        options,
        label_column=labels and "y",
        stores_types=True,
        channel_count=_count_channels(matrix),
    )


def _count_channels(array: np.ndarray) -> int:
    return array.shape[1] if array.ndim == 3 else 1


def create_feature_frame(matrix: np.ndarray, numbers: Any = None) -> pl.DataFrame:
    """Return an array's flattened rows as the columns x1, x2..., or with these `numbers`."""
    matrix = matrix.reshape(len(matrix), prod(matrix.shape[1:]))
    numbers = range(1, matrix.shape[1] + 1) if numbers is None else numbers
    return pl.DataFrame(matrix, schema=[f"x{number}" for number in numbers], orient="row")


def _read_array(file: IO[bytes], size: int, name: str) -> np.ndarray:
    """Check the shape that the array's header claims, which NumPy would allocate on trust."""
    npy = np.lib.format
    is_old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
    if dtype.kind not in "biufUS":
        raise ValueError(
            f"{name} must be an array of numbers or strings. Python objects are refused, since "
            "loading them could run code; save labels with y.astype(str)."
        )
    limits.check_shape(name, prod(shape[:1]), prod(shape[1:]))
    if prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name} is damaged: it is shorter than its header says.")
    file.seek(0)
    array = np.atleast_1d(npy.read_array(file, allow_pickle=False))
    if dtype.kind == "S":
        return np.strings.decode(array, errors="replace")
    return array.astype(dtype.newbyteorder("="), copy=False)


def _assemble_sparse(arrays: dict[str, np.ndarray], source: str) -> Any:
    """Build what `scipy.sparse.save_npz` saved. Its `load_npz` does not check the indices."""
    layout, shape = arrays["format"][0], tuple(arrays["shape"].tolist())
    try:
        limits.check_shape(source, shape[0], 1)
        if layout not in ("csr", "csc", "bsr"):
            return sp.coo_array((arrays["data"], (arrays["row"], arrays["col"])), shape).tocsr()
        parts = arrays["data"], arrays["indices"], arrays["indptr"]
        matrix = getattr(sp, f"{layout}_array")(parts, shape)
        matrix.check_format(full_check=True)
        return matrix.tocsr()
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{source} is no valid CSR, CSC, BSR or COO matrix ({error}).") from None


def _densify_matrix(source: str, matrix: Any, first_number: int) -> pl.DataFrame:
    """Return a CSR matrix as a frame whose size stays in proportion to its stored values."""
    row_count, column_count = matrix.shape
    limits.check_shape(source, 0, column_count)
    columns = np.arange(column_count)
    if row_count * column_count > limits.get_dense_limit(matrix.nnz):
        columns = np.unique(matrix.indices)
        logger.info("%s: left out %d columns of zeros.", source, column_count - len(columns))
    limits.check_density(source, row_count, len(columns), matrix.nnz)
    return create_feature_frame(matrix[:, columns].toarray(order="F"), columns + first_number)
