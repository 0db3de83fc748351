"""Sentence encoders: a callable, or an ONNX model in a directory or on the Hugging Face Hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.preprocessing import normalize

Encoder = str | os.PathLike[str] | Callable[[list[str]], Any]


class EncoderSettings(NamedTuple):
    """How an ONNX model turns a document into a vector.

    `fit` reads them from the encoder's files and the model keeps them, so that queries are always
    encoded as the training documents were.
    """

    max_token_count: int
    truncation_side: Literal["left", "right"]
    pooling: str  # a key of `onnx_encoder._POOLINGS`
    prompt: str = ""  # put before each document
    lowercase: bool = False


def read_encoder_settings(encoder: Encoder | None) -> EncoderSettings | None:
    """Return the settings in an ONNX encoder's files, or None for any other encoder."""
    if encoder is None or callable(encoder):
        return None
    from nearkin.learn.text.onnx_encoder import read_settings

    return read_settings(os.fspath(encoder))


def resolve_encoder_path(encoder: Encoder | None) -> Encoder | None:
    """Make a path absolute, so that from another working directory it is no Hub name."""
    if encoder is None or callable(encoder):
        return encoder
    path = Path(encoder).expanduser()
    return str(path.absolute()) if path.exists() or not isinstance(encoder, str) else encoder


def embed_documents(
    encoder: Encoder,
    documents: list[str],
    thread_count: int,
    dimension_count: int = 0,
    settings: EncoderSettings | None = None,
) -> np.ndarray:
    """Return float32 unit rows, zeros for a blank document. `dimension_count` is 0 if unknown."""
    nonblank = [row for row, document in enumerate(documents) if document.strip()]
    if not nonblank:
        return np.zeros((len(documents), dimension_count), np.float32)
    vectors = _check_vectors(
        _call_encoder(encoder, [documents[row] for row in nonblank], thread_count, settings),
        len(nonblank),
    )
    if dimension_count not in (0, vectors.shape[1]):
        raise ValueError(
            f"The encoder returned {vectors.shape[1]} dimensions, but the model was fitted on "
            f"{dimension_count}. Use the encoder that it was fitted with."
        )
    rows = np.zeros((len(documents), vectors.shape[1]), np.float32)
    rows[nonblank] = normalize(vectors)
    return rows


def _call_encoder(
    encoder: Encoder, documents: list[str], thread_count: int, settings: EncoderSettings | None
) -> Any:
    if callable(encoder):
        return encoder(documents)
    from nearkin.learn.text.onnx_encoder import open_encoder

    return open_encoder(os.fspath(encoder), settings)(documents, thread_count)


def _check_vectors(returned: Any, n_documents: int) -> np.ndarray:
    vectors = np.asarray(returned.toarray() if sp.issparse(returned) else returned)
    if vectors.ndim != 2 or len(vectors) != n_documents or vectors.dtype.kind not in "fiub":
        raise ValueError(
            f"The encoder must return a row of numbers for each of {n_documents} documents, not "
            f"an array of shape {vectors.shape} and type {vectors.dtype}."
        )
    if not np.isfinite(vectors).all():
        raise ValueError("The encoder returned NaN or infinity.")
    return vectors
