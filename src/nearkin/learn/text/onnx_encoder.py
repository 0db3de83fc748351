"""A sentence-embedding model, run by ONNX Runtime. It needs the `embed` extra."""

import json
import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.learn.text.encoders import EncoderSettings
from nearkin.search.neighbors import merge_array_batches
from nearkin.search.threads import map_tasks, split_range

try:
    import huggingface_hub
    import onnxruntime
    import tokenizers
except ImportError as error:
    raise ImportError(
        f'A sentence encoder needs {error.name}. Install it with: pip install "nearkin[embed]"'
        ". onnxruntime has no build for Python 3.15, so use Python 3.14, or pass a function as "
        "the encoder."
    ) from error

_MODELS, _TOKENIZER = ("onnx/model.onnx", "model.onnx"), "tokenizer.json"
_POOLING, _MODULES = "1_Pooling/config.json", "modules.json"
_GENERAL, _TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_CONFIGS = _POOLING, _MODULES, _GENERAL, _TRANSFORMER, _TOKENIZER_CONFIG
_SUPPORTED_MODULES = "Transformer", "Pooling", "Normalize"
_SENTENCE_OUTPUT = "sentence_embedding"
# From (documents, tokens, dimensions) to a vector for each document, whose length does not matter.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda vectors: vectors.mean(axis=1),
    "mean_sqrt_len_tokens": lambda vectors: vectors.mean(axis=1),
    "weightedmean": lambda vectors: np.arange(1, vectors.shape[1] + 1) @ vectors,
    "max": lambda vectors: vectors.max(axis=1),
    "cls": lambda vectors: vectors[:, 0],
    "lasttoken": lambda vectors: vectors[:, -1],
}
# Older pooling files have a flag for each mode.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_UNLIMITED_TOKENS = 1_000_000  # a tokenizer with no limit records 1e30
_DEFAULT_MAX_TOKENS = 512  # of a document, where the tokenizer sets no limit
_BATCH_TOKENS = 2048


class OnnxEncoder:
    """The model in a directory that is laid out as on the Hugging Face Hub."""

    def __init__(self, directory: Path, settings: EncoderSettings) -> None:
        self._session, self._settings = _open_session(directory), settings
        truncation = {
            "max_length": settings.max_token_count,
            "direction": settings.truncation_side.title(),
            "strategy": "LongestFirst",
            "stride": 0,
        }
        # The file format is the same in tokenizers 0.x and 1.x, and the setters are not.
        definition = _read_json(directory, _TOKENIZER) | {"truncation": truncation, "padding": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        except Exception as error:  # the library's errors have no narrower base
            raise ValueError(f"Cannot open the sentence encoder in {directory}: {error}") from error
        self._tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        outputs = _list_outputs(self._session)
        self._output = _SENTENCE_OUTPUT if _SENTENCE_OUTPUT in outputs else outputs[0]

    def __call__(self, documents: list[str], thread_count: int) -> np.ndarray:
        """Return (documents, dimensions) embeddings."""
        tokens = list(map(self._tokenize, documents))
        # A batch holds documents of one length, so nothing is padded and no time goes on padding.
        lengths, batches = np.fromiter(map(len, tokens), int), []
        for length in np.unique(lengths).tolist():
            same_length = np.flatnonzero(lengths == length)
            batches += [
                same_length[span]
                for span in split_range(len(same_length), _BATCH_TOKENS // length or 1)
            ]
        vectors = map_tasks(
            lambda batch: self._embed_batch([tokens[row] for row in batch]), batches, thread_count
        )
        return merge_array_batches(list(zip(batches, vectors, strict=True)))

    def _tokenize(self, text: str) -> np.ndarray:
        text = self._settings.prompt + text
        text = text.lower() if self._settings.lowercase else text
        valid = text.encode(errors="ignore").decode()  # the tokenizer refuses half a surrogate pair
        return np.array(self._tokenizer.encode(valid).ids, np.int32)

    def _embed_batch(self, tokens: list[np.ndarray]) -> np.ndarray:
        ids = np.array(tokens, np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        input_names = [entry.name for entry in self._session.get_inputs()]
        feed = {name: values for name, values in inputs.items() if name in input_names}
        (vectors,) = self._session.run([self._output], feed)
        return vectors if vectors.ndim == 2 else _POOLINGS[self._settings.pooling](vectors)


@lru_cache(maxsize=2)
def open_encoder(source: str, settings: EncoderSettings | None) -> OnnxEncoder:
    """Return an encoder. A model of file format 1 has no `settings`, and reads them anew."""
    directory = find_directory(source)
    return OnnxEncoder(directory, settings or _read_format_1_settings(directory))


def find_directory(source: str) -> Path:
    """Return the directory at an absolute path, or else that of this name on the Hub."""
    directory = Path(source) if Path(source).is_absolute() else _fetch_from_hub(source)
    if _find_model_file(directory) is None:
        raise ValueError(
            f"{directory} is not a sentence encoder in ONNX form. It needs {_TOKENIZER}, and "
            f"{' or '.join(_MODELS)}."
        )
    return directory


def read_settings(source: str) -> EncoderSettings:
    """Return the settings in an encoder's sentence-transformers files, or refuse them."""
    directory = find_directory(source)
    if not Path(source).is_absolute():
        _fetch_missing_configs(source, directory)
    modules = _read_json(directory, _MODULES) or []
    paths = {module.get("type", "").rpartition(".")[2]: module.get("path") for module in modules}
    pooling = _read_json(
        directory, f"{paths['Pooling']}/config.json" if "Pooling" in paths else _POOLING
    )
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    mode = "+".join(np.ravel(pooling.get("pooling_mode") or flagged or "mean"))
    general, transformer = (_read_json(directory, name) for name in (_GENERAL, _TRANSFORMER))
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    unsupported = [f"a {name} module" for name in paths if name not in _SUPPORTED_MODULES]
    unsupported += [f"the pooling mode {mode!r}"] * (mode not in _POOLINGS)
    # A graph with this output holds the pooling and the modules after it.
    if unsupported and _SENTENCE_OUTPUT in _list_outputs(_open_session(directory)):
        unsupported, mode = [], "mean"
    if prompt and not pooling.get("include_prompt", True):
        unsupported.append("pooling that leaves out the prompt")
    if unsupported:
        raise ValueError(
            f"The sentence encoder in {directory} needs {unsupported[0]}, which nearkin does not "
            "run. Pass a function as the encoder, such as SentenceTransformer(name).encode."
        )
    fallback = _read_format_1_settings(directory)
    max_count = _read_json(directory, _TOKENIZER_CONFIG).get("model_max_length") or np.inf
    max_count = transformer.get("max_seq_length") or (
        max_count if max_count < _UNLIMITED_TOKENS else fallback.max_token_count
    )
    lowercase = bool(transformer.get("do_lower_case"))
    return EncoderSettings(int(max_count), fallback.truncation_side, mode, prompt, lowercase)


def _read_format_1_settings(directory: Path) -> EncoderSettings:
    """Return the settings by the rules under which models of file format 1 were fitted."""
    truncation = _read_json(directory, _TOKENIZER).get("truncation") or {}
    return EncoderSettings(
        truncation.get("max_length", _DEFAULT_MAX_TOKENS),
        truncation.get("direction", "right").lower(),
        "cls" if _read_json(directory, _POOLING).get("pooling_mode_cls_token") else "mean",
    )


def _read_json(directory: Path, name: str) -> Any:
    try:
        return json.loads((directory / name).read_bytes()) if (directory / name).exists() else {}
    except ValueError as error:
        raise ValueError(f"Cannot open the sentence encoder in {directory}: {error}") from error


def _open_session(directory: Path) -> Any:
    options = onnxruntime.SessionOptions()
    # Batches run on the library's own threads, which, unlike ONNX Runtime's, survive a fork.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(
            _find_model_file(directory), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        raise ValueError(f"Cannot open the sentence encoder in {directory}: {error}") from error


def _list_outputs(session: Any) -> list[str]:
    return [output.name for output in session.get_outputs()]


def _fetch_missing_configs(name: str, directory: Path) -> None:
    """Complete a cached model. The Hub's cache remembers the files that a model does not have."""
    for config in _CONFIGS:
        if huggingface_hub.try_to_load_from_cache(name, config, revision=directory.name) is None:
            try:
                huggingface_hub.hf_hub_download(name, config, revision=directory.name)
            except huggingface_hub.errors.LocalEntryNotFoundError:  # no connection
                return
            except OSError:
                continue


def _find_model_file(directory: Path) -> Path | None:
    """Return the model's file, if the directory holds all that an encoder needs."""
    models = [directory / name for name in _MODELS if (directory / name).is_file()]
    return models[0] if models and (directory / _TOKENIZER).is_file() else None


def _fetch_from_hub(name: str) -> Path:
    """Return the model's directory in the local cache. Use the network only if it is not there."""
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, _TOKENIZER)
        if isinstance(cached, str) and _find_model_file(Path(cached).parent):
            return Path(cached).parent
        logging.getLogger("nearkin").warning("Downloading %r from the Hugging Face Hub.", name)
        patterns = [_TOKENIZER, *_CONFIGS, *(f"{model}*" for model in _MODELS)]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The encoder {name!r} is not a directory, and cannot be fetched from the Hugging Face "
            f"Hub. Check the name and the connection. ({error})"
        ) from error
