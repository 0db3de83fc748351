"""The training rows, in the units in which prototypes are learned, and the fitted prototypes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.preprocessing import normalize

from nearkin.columns.duplicates import find_first_duplicates
from nearkin.estimators import voting
from nearkin.estimators.voting import Vote
from nearkin.search import Index, Neighbors, get_metric_traits
from nearkin.search.threads import split_range

MAX_VOTERS = 10  # more are no more accurate, and each one is an exact distance to measure
_ORIGIN_SAMPLE_SIZE = 500
_BLOCK_VALUES = 1 << 16
_MIN_WIDE_FEATURES, _SPARSE_BLOCK_ROWS = 2000, 64


@dataclass(frozen=True)
class Prototypes:
    """The nearest few vote. One at distance d votes with weight * exp(-d² / temperature)."""

    index: Index
    codes: np.ndarray  # class indices
    weights: np.ndarray  # all positive
    temperature: float

    @property
    def vote(self) -> Vote:
        return Vote(min(MAX_VOTERS, len(self.codes)), row_weight=self.weights)

    def compute_votes(self, neighbors: Neighbors) -> np.ndarray:
        """Return a vote for each entry of `neighbors.indices`."""
        squares = square_distances(neighbors.distances, self.index.metric)
        # Relative to the nearest prototype, a far query's votes cannot all round to zero.
        nearest = np.repeat(squares[neighbors.offsets[:-1]], neighbors.sizes)
        return self.vote.compute_votes(neighbors) * np.exp((nearest - squares) / self.temperature)

    def select_classes(self, neighbors: Neighbors, tie_break: str = "nearest") -> np.ndarray:
        return voting.select_classes(
            neighbors, self.compute_votes(neighbors), self.codes, self.codes[-1] + 1, tie_break
        )

    def predict(self, queries: Any, tie_break: str = "nearest") -> np.ndarray:
        """Return each query's class index."""
        return self.index.search(
            queries,
            self.vote.request,
            reduce=lambda neighbors: self.select_classes(neighbors, tie_break),
        )


def square_distances(distances: np.ndarray, metric: Any) -> np.ndarray:
    """Return squared Euclidean distances, which at unit length are twice the cosine ones."""
    return 2 * distances if get_metric_traits(metric).is_spherical else distances * distances


class TrainingData(NamedTuple):
    """Labelled float32 rows, dense or CSR. They have unit length under the cosine metric."""

    rows: Any
    codes: np.ndarray  # class indices, none of them unused
    weights: np.ndarray  # all positive
    metric: str
    n_jobs: int | None

    @property
    def is_spherical(self) -> bool:
        """Whether rows and prototypes have unit length."""
        return get_metric_traits(self.metric).is_spherical

    def take(self, indices: np.ndarray) -> "TrainingData":
        return self._replace(
            rows=self.rows[indices], codes=self.codes[indices], weights=self.weights[indices]
        )

    def merge_duplicates(self) -> "TrainingData":
        """Merge the equal rows of each class into one, with their total weight."""
        totals = np.bincount(
            find_first_duplicates(self.rows, self.codes), self.weights, len(self.codes)
        )
        return self if totals.all() else self._replace(weights=totals).take(totals.nonzero()[0])

    def list_class_members(self) -> list[np.ndarray]:
        """Return each class's row indices."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.bincount(self.codes).cumsum()[:-1])

    def build_index(self, prototypes: Any) -> Index:
        return Index(prototypes, self.metric, n_jobs=self.n_jobs)

    def find_nearest(self, prototypes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices of each row's k nearest prototypes, each (rows, k)."""
        if not sp.issparse(self.rows) or self.rows.shape[1] < _MIN_WIDE_FEATURES:
            return self.build_index(prototypes).find_nearest(self.rows, k)
        lengths = np.einsum("ij,ij->i", prototypes, prototypes)
        parts = (self.rows[span] for span in split_range(len(self.codes), _SPARSE_BLOCK_ROWS))
        narrowed = (_merge_unused_columns(prototypes, lengths, part) for part in parts)
        neighbors = [
            self.build_index(table).find_nearest(queries, k) for table, queries in narrowed
        ]
        distances, indices = map(np.concatenate, zip(*neighbors, strict=True))
        return distances, indices

    def normalize_prototypes(self, prototypes: np.ndarray) -> np.ndarray:
        """Under the cosine metric, bring prototypes back to unit length, in place."""
        if self.is_spherical:
            lengths = np.linalg.norm(prototypes, axis=1, keepdims=True)
            np.divide(prototypes, lengths, out=prototypes, where=lengths > 0)
        return prototypes

    def resample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` row indices by systematic sampling, in proportion to the weights."""
        order = rng.permutation(len(self.codes))
        ends = self.weights[order].cumsum()
        thresholds = (np.arange(count) + rng.random()) * (ends[-1] / count)
        return order[np.searchsorted(ends[:-1], thresholds)]


def _merge_unused_columns(
    prototypes: np.ndarray, lengths: np.ndarray, rows: Any
) -> tuple[np.ndarray, Any]:
    """Fold the columns that sparse rows do not use into one, which keeps every distance.

    `lengths` holds the prototypes' squared lengths.
    """
    used, columns = np.unique(rows.indices, return_inverse=True)
    table = prototypes.take(used, axis=1)
    rest = np.sqrt(np.maximum(lengths - np.einsum("ij,ij->i", table, table), 0))
    shape = rows.shape[0], len(used) + 1
    return np.column_stack([table, rest]), sp.csr_array((rows.data, columns, rows.indptr), shape)


class Standardization(NamedTuple):
    """Rows are learned as (row - origin) / scale, which suits float32 whatever their size."""

    origin: Any = 0.0
    scale: float = 1.0


def standardize_rows(rows: Any, metric: str) -> tuple[Any, Standardization]:
    """Return a float32 copy of the rows scaled to about [-1, 1], and the transform used."""
    if get_metric_traits(metric).is_spherical:
        return normalize(rows).astype(np.float32, copy=False), Standardization()
    low, high = float(rows.min()), float(rows.max())
    if sp.issparse(rows):
        scale = max(high, -low) or 1.0
        return (rows.astype(np.float64) / scale).astype(np.float32), Standardization(scale=scale)
    origin = np.median(rows[:: 1 + len(rows) // _ORIGIN_SAMPLE_SIZE].astype(np.float64), axis=0)
    standardization = Standardization(origin, (high - low) or 1.0)
    standard = np.empty(rows.shape, np.float32)
    for span in split_range(len(rows), 1 + _BLOCK_VALUES // rows.shape[1]):
        standard[span] = (rows[span] - origin) * (1 / standardization.scale)
    return standard, standardization


def to_dense(rows: Any) -> np.ndarray:
    return rows.toarray() if sp.issparse(rows) else rows


def sum_weighted_rows(
    rows: Any, assignments: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """Add weights[i, j] * rows[i] to row assignments[i, j] of a dense (count, features) array."""
    starts = np.arange(0, assignments.size + 1, assignments.shape[1])
    entries = weights.ravel().astype(np.float32), assignments.ravel(), starts
    return to_dense(sp.csc_array(entries, shape=(count, len(assignments))) @ rows)


def sample_by_weight(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw indices without replacement, with chances in proportion to their weights."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.argsort(rng.exponential(size=len(weights)) / weights, kind="stable")[:count]
