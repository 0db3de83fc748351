"""The back ends: ways to find candidates for a batch of queries. See `base.Backend`."""

import re

from nearkin.search.backends import brute, dtw, flat, kdtree, partition, pca, sparse, user_supplied
from nearkin.search.backends.base import Backend, Dataset

# Exactly one back end with `is_exhaustive` supports any given rows and metric.
BACKENDS: dict[str, type[Backend]] = {
    "brute": brute.BruteForceBackend,
    "flat-int8": flat.Int8FlatBackend,
    "flat-int16": flat.Int16FlatBackend,
    "flat-float32": flat.Float32FlatBackend,
    "kdtree": kdtree.KDTreeBackend,
    "partition": partition.PartitionBackend,
    "pca": pca.PCABackend,
    "sparse-brute": sparse.SparseBruteForceBackend,
    "sparse-inverted": sparse.InvertedIndexBackend,
    "dtw": dtw.DtwBackend,
    "callable": user_supplied.CallableBackend,
    "precomputed": user_supplied.PrecomputedBackend,
}


def create_gpu_backend(dataset: Dataset, device: str) -> Backend:
    """Return the back end for a GPU, or raise ValueError with what is missing."""
    if not re.fullmatch(r"cuda(:(0|[1-9][0-9]?))?", device):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if not dataset.has_product_form:
        raise ValueError(
            f"device={device!r} searches dense rows in this process by the metrics euclidean, "
            "sqeuclidean, cosine and inner_product. Choose one of those, or use device='cpu'."
        )
    try:
        from nearkin.search.backends.gpu import GpuBackend
    except ModuleNotFoundError as error:
        raise ValueError(
            f'device={device!r} needs {error.name}. Install it with: pip install "nearkin[gpu]"'
        ) from error
    return GpuBackend(dataset, device)
