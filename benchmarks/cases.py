"""The core cases: float32 training rows and queries. Real tables are shuffled and split 80/20."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import DATA

Case = tuple[np.ndarray, np.ndarray]


def create_gaussian(count: int, width: int, n_queries: int) -> Case:
    values = np.random.default_rng(0).standard_normal((count + n_queries, width), np.float32)
    return values[:count], values[count:]


def load_fashion(file: str, n_queries: int) -> Case:
    with np.load(DATA / file) as data:
        values, count = data["X"].astype(np.float32), int(data["n_train"])
    return values[:count], values[count : count + n_queries]


def load_patches(
    row_count: int = 1_000_000, query_count: int = 10_000, file: str = "fashion_mnist.npz"
) -> Case:
    """Random 11 x 11 patches of Fashion-MNIST images, with a standard deviation over 20."""
    rng = np.random.default_rng(0)

    def sample_patches(images: np.ndarray, count: int) -> np.ndarray:
        images = images.astype(np.uint8).reshape(-1, 28, 28)
        windows = np.lib.stride_tricks.sliding_window_view(images, (11, 11), (1, 2))
        positions = (rng.integers(size, size=count * 5 // 4) for size in windows.shape[:3])
        patches = windows[tuple(positions)].reshape(-1, 121)
        squares = np.einsum("ij,ij->i", patches, patches, dtype=np.int32)
        variances = squares / 121 - (patches.sum(axis=1, dtype=np.int32) / 121) ** 2
        return patches[variances > 20**2][:count].astype(np.float32)

    training_images, test_images = load_fashion(file, 10_000)
    return sample_patches(training_images, row_count), sample_patches(test_images, query_count)


def load_tokens(
    model_name: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    query_count: int = 10_000,
    normalize: bool = True,
) -> Case:
    """The token embeddings of a sentence encoder, shuffled."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(model_name, "model.safetensors"), "numpy") as tensors:
        values = tensors.get_tensor("embeddings.word_embeddings.weight").astype(np.float32)
    if normalize:
        values /= np.linalg.norm(values, axis=1)[:, None]
    values = np.random.default_rng(0).permutation(values)
    return values[query_count:], values[:query_count]


def split_queries(values: np.ndarray) -> Case:
    values = np.random.default_rng(0).permutation(values).astype(np.float32)
    return values[: len(values) * 4 // 5], values[len(values) * 4 // 5 :]


def load_embeddings(file: str) -> Case:
    return split_queries(np.load(DATA / file)["X"])


def load_test_split(file: str) -> Case:
    """Shuffle a file's training and test rows together, and split them again."""
    with np.load(DATA / file) as data:
        return split_queries(np.vstack([data["X"], data["X_test"]]))


def load_table(file: str, label: int = -1, standardise: bool = False) -> Case:
    import polars as pl

    frame = pl.read_csv(DATA / file, has_header=file.endswith(".gz"), infer_schema_length=None)
    values = frame.drop(frame.columns[label]).to_numpy().astype(float)
    return split_queries((values - values.mean(0)) / values.std(0) if standardise else values)


CORE: dict[str, partial[Case]] = {
    "Fashion-MNIST": partial(load_fashion, file="fashion_mnist.npz", n_queries=4000),
    "Gaussian 384": partial(create_gaussian, 100_000, 384, 4000),
    "Gaussian 128": partial(create_gaussian, 100_000, 128, 4000),
    "Gaussian 32": partial(create_gaussian, 100_000, 32, 4000),
    "Gaussian 8": partial(create_gaussian, 100_000, 8, 20_000),
    "Gaussian 3": partial(create_gaussian, 1_000_000, 3, 200_000),
    "News embeddings": partial(load_embeddings, file="ag_news_minilm.npz"),
    "letter": partial(load_table, file="letter.csv.gz", label=0),
    "magic": partial(load_table, file="magic.csv", standardise=True),
    "shuttle": partial(load_table, file="shuttle.csv.gz", standardise=True),
    "skin": partial(load_table, file="skin.csv.gz"),
}


def select_available(cases: dict[str, partial[Case]]) -> dict[str, Callable[[], Case]]:
    """Leave out the cases whose data file is absent."""
    return {
        name: make
        for name, make in cases.items()
        if "file" not in make.keywords or (DATA / make.keywords["file"]).exists()
    }
