"""`audit_dataset`: the spaces and searches that its scores share."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import scipy.sparse as sp
from sklearn.preprocessing import normalize
from sklearn.utils import column_or_1d

from nearkin.columns import ColumnEncoder, Table, as_table, infer_task
from nearkin.columns.duplicates import find_copies, find_first_duplicates
from nearkin.estimators.novelty import NEIGHBOR_COUNT, rank_distances
from nearkin.estimators.validation import check_targets
from nearkin.learn.audit.label_errors import (
    NeighborTable,
    find_class_errors,
    find_value_errors,
    get_neighbor_count,
)
from nearkin.learn.audit.shapley import compute_shapley_values
from nearkin.learn.objective import Objective, create_class_objective, create_regression_objective
from nearkin.learn.optimization import create_generator
from nearkin.learn.splitting import Splitter
from nearkin.learn.tabular.input_rows import flatten_table
from nearkin.learn.tabular.spaces import apply_weights, create_float32_space, create_standard_space
from nearkin.learn.tabular.weighting import (
    MAX_TRAINING_ROWS,
    WeightingData,
    learn_gradient_weights,
    prune_weights,
)
from nearkin.learn.text.classifier import check_documents
from nearkin.learn.text.space import compute_tfidf_rows
from nearkin.learn.text.terms import Vocabulary
from nearkin.search import Index, Neighbors, Request, exclude_own_group
from nearkin.search.threads import get_thread_count, limit_blas_threads, split_range

TASKS = ("auto", "classification", "regression")
# Neighbors are found among a sample of this size, which keeps the time linear in the rows.
MAX_SEARCHED_ROWS = 100_000
_MIN_SEARCHED_CLASS_ROWS = 100
# Wider rows are projected. On sentence embeddings this halved the time and kept the precision.
_MAX_COMPONENTS = 128
# A variance is raised to the negative of this, where 0.5 would equalize the components. A little
# whitening raised the precision on sentence embeddings; more amplified the noise of other tables.
_WHITENING_POWER = 0.075
_MAX_PROJECTION_ROWS = 5000
_MIN_WEIGHTING_ROWS = 100
_TASK_COMPONENT_COUNT = 6  # enough to tell numbered classes from amounts
_BLOCK_VALUES = 500_000


class Audit(NamedTuple):
    """The frame of `audit_dataset`, and the evidence behind it."""

    frame: pl.DataFrame
    label_neighbors: NeighborTable | None  # in the space in which labels were judged
    novelty_neighbors: NeighborTable
    novelty_distances: np.ndarray
    are_copies: bool  # the duplicates are more than chance would give


class _Features(NamedTuple):
    """A data set's rows, at unit variance or unit length, and the first row that equals each."""

    rows: Any
    first_duplicates: np.ndarray
    are_copies: bool
    table: Table | None = None
    encoder: ColumnEncoder | None = None
    metric: str = "euclidean"


def audit_dataset(
    X: Any,
    y: Any = None,
    *,
    task: str = "auto",
    n_neighbors: int = 5,
    random_state: Any = 0,
    n_jobs: int | None = None,
) -> pl.DataFrame:
    """Find likely label errors, outliers and duplicates, and measure what each row is worth.

    Each row is judged by the other rows, without its own copies. Memory grows only with the rows.

    Parameters
    ----------
    X : frame, array-like or sparse matrix of shape (n_samples, n_features), or a list of str
        A raw table, as `AutoKNNClassifier` takes it, or documents.
    y : array-like of shape (n_samples,), default=None
        Classes or numbers. Without them, the three columns that need them are null.
    task : {"auto", "classification", "regression"}, default="auto"
        "auto" means regression if `y` has fractions or behaves like an amount.
    n_neighbors : int, default=5
        The k of the model that `shapley_value` refers to.
    random_state : int, RandomState or None, default=0
        Seeds the validation rows and the other samples.
    n_jobs : int, default=None
        The number of threads. None uses every core.

    Returns
    -------
    audit : polars.DataFrame with a row for each row of X
        `row` is its index. `label_error_score` estimates the probability that its target is wrong,
        and `suggested_label` is the likeliest one. `novelty_score` is the fraction of the rows
        that lie closer to their neighbours. `duplicate_of` is the first earlier row with the same
        features, or null. `shapley_value` is its share of a kNN's score on at most 1,000
        validation rows, which is negative for a row that does harm.
    """
    return run_audit(X, y, task, n_neighbors, random_state, n_jobs).frame


def run_audit(
    X: Any,
    y: Any,
    task: str,
    n_neighbors: int,
    random_state: Any,
    n_jobs: int | None = None,
    identifier_codes: np.ndarray | None = None,
) -> Audit:
    """Do the work of `audit_dataset`.

    A caller that has set identifiers aside itself gives `identifier_codes`, which are equal for
    rows with equal identifiers. Every column of `X` is then a feature.
    """
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(map(repr, TASKS))}, not {task!r}.")
    if not isinstance(n_neighbors, Integral) or n_neighbors < 1:
        raise ValueError(f"n_neighbors must be a positive integer, not {n_neighbors!r}.")
    rng, thread_count = create_generator(random_state), get_thread_count(n_jobs)
    data = check_documents(X) if _holds_documents(X) else as_table(X)
    row_count = len(data) if isinstance(data, list) else data.shape[0]
    if row_count < 2:
        raise ValueError(f"An audit compares rows with each other, and X has only {row_count}.")
    if y is not None:
        y = column_or_1d(check_targets(None, y, row_count), warn=True)
    if isinstance(data, list):
        features = _encode_documents(data, thread_count)
    else:
        features = _encode_table(data, y, identifier_codes, n_jobs)
    row_indices = np.arange(row_count)
    groups = features.first_duplicates if features.are_copies else row_indices
    projected = _project_rows(features.rows, rng)
    objective = None if y is None else _create_objective(y, task, features, projected)
    searched, row_weights = _sample_searched_rows(row_count, objective, rng)

    def find_neighbors(rows: Any, k: int, groups: np.ndarray) -> NeighborTable:
        index = Index(rows[searched], features.metric, n_jobs=n_jobs)
        k = min(k, len(searched) - 1)
        indices, distances = index.search(
            rows,
            Request(k),
            exclude_own_group(groups[searched], groups),
            lambda neighbors: _pad_neighbors(neighbors, searched, k),
        )
        return NeighborTable(indices, distances, row_weights)

    label_columns = [
        pl.Series([None] * row_count, dtype=dtype) for dtype in (pl.Float64, pl.Null, pl.Float64)
    ]
    label_rows = label_neighbors = None
    if objective is not None:
        label_rows = projected
        if projected is features.rows:
            label_rows = _learn_weighted_rows(features, objective, rng, n_jobs)
        label_groups = objective.splitter.groups
        label_neighbors = find_neighbors(
            label_rows,
            get_neighbor_count(objective),
            row_indices if label_groups is None else label_groups,
        )
        if objective.classes is None:
            probabilities, suggestions = find_value_errors(label_neighbors, objective)
        else:
            with limit_blas_threads():
                probabilities, codes = find_class_errors(
                    label_rows, label_neighbors, objective, rng, thread_count
                )
            suggestions = pl.Series(objective.classes.tolist()).gather(codes)
        values = compute_shapley_values(label_rows, objective, int(n_neighbors), rng, thread_count)
        label_columns = [probabilities, suggestions, values]
    if label_neighbors is not None and label_rows is projected:
        neighbors = _take_nearest_outside_group(label_neighbors, groups)
    else:
        neighbors = find_neighbors(projected, NEIGHBOR_COUNT, groups)
    distances = _measure_novelty_distances(features.rows, neighbors, projected is not features.rows)
    duplicates = features.first_duplicates
    frame = pl.DataFrame(
        {
            "row": row_indices,
            "label_error_score": label_columns[0],
            "suggested_label": label_columns[1],
            "novelty_score": rank_distances(distances, np.sort(distances)),
            "duplicate_of": pl.Series(duplicates).set(pl.Series(duplicates == row_indices), None),
            "shapley_value": label_columns[2],
        }
    )
    return Audit(frame, label_neighbors, neighbors, distances, features.are_copies)


def _holds_documents(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return any(isinstance(value, str) for value in X)
    return len(getattr(X, "shape", ())) == 1 and any(isinstance(value, str) for value in X)


def _encode_documents(documents: list[str], thread_count: int) -> _Features:
    vocabulary = Vocabulary.build(documents)
    if not vocabulary.terms:
        raise ValueError("No document holds a word. Check that X is the column of text.")
    rows = compute_tfidf_rows(vocabulary.compute_frequencies(documents, thread_count))
    first_indices: dict[str, int] = {}
    duplicates = [first_indices.setdefault(text, index) for index, text in enumerate(documents)]
    return _Features(
        rows, np.array(duplicates), len(first_indices) < len(documents), metric="cosine"
    )


def _encode_table(
    table: Table, y: np.ndarray | None, identifier_codes: np.ndarray | None, n_jobs: int | None
) -> _Features:
    encoder = ColumnEncoder("none", identifier_codes is None).fit(table, y)
    used = encoder.read(table)
    if encoder.sparse_:
        rows = normalize(sp.csr_array(encoder.encode(used), dtype=np.float32))
        duplicates = find_first_duplicates(used.values)
        has_duplicates = bool((duplicates != np.arange(len(duplicates))).any())
        return _Features(rows, duplicates, has_duplicates, metric="cosine")
    values = flatten_table(used)
    are_copies = (copies := find_copies(values)) is not None
    if copies is not None:
        duplicates = copies
    else:  # rows that match by chance are told apart by their identifiers
        duplicates = find_first_duplicates(
            flatten_table(table) if encoder.set_aside_ else values, identifier_codes
        )
    rows = create_standard_space(encoder, used).transform_table(used, n_jobs)
    return _Features(rows, duplicates, are_copies, used, encoder)


def _create_objective(y: np.ndarray, task: str, features: _Features, projected: Any) -> Objective:
    if task == "auto":
        table = features.table
        if projected is not features.rows:
            table = as_table(projected[:, :_TASK_COMPONENT_COUNT])
        columns = () if table is None or sp.issparse(table.values) else table.iter_columns()
        is_regression = infer_task(y, "", columns).regression
    else:
        is_regression = task == "regression"
    objective = create_regression_objective(y) if is_regression else create_class_objective(y)
    if not features.are_copies:
        return objective
    # A copy with another target still counts against a row.
    keys = features.first_duplicates[:, None].astype(np.float64)
    groups = find_first_duplicates(keys, objective.targets).astype(np.int32)
    return objective._replace(splitter=Splitter(len(y), groups))


def _sample_searched_rows(
    row_count: int, objective: Objective | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to search among, and how many rows each row stands for.

    They are shuffled, so that the order of the file does not decide among equal distances.
    """
    probabilities = np.full(row_count, min(1, MAX_SEARCHED_ROWS / row_count))
    if objective is not None and objective.classes is not None:
        class_sizes = np.bincount(objective.targets)[objective.targets]
        probabilities = np.clip(_MIN_SEARCHED_CLASS_ROWS / class_sizes, probabilities, 1)
    is_searched = rng.random(row_count) < probabilities
    weights = is_searched * probabilities.min() / probabilities
    return rng.permutation(np.flatnonzero(is_searched)), weights.astype(np.float32)


def _pad_neighbors(
    neighbors: Neighbors, searched: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (queries, k) row indices and distances of a `NeighborTable`."""
    indices = np.zeros((neighbors.n_queries, k), np.int32)
    distances = np.full(indices.shape, np.inf, np.float32)
    is_found = np.arange(k) < neighbors.sizes[:, None]
    indices[is_found], distances[is_found] = searched[neighbors.indices], neighbors.distances
    return indices, distances


def _take_nearest_outside_group(neighbors: NeighborTable, groups: np.ndarray) -> NeighborTable:
    """Keep the few nearest rows, without the copies that were found for their other target."""
    indices, distances, row_weights = neighbors
    is_copy = groups[indices] == groups[:, None]
    order = np.argsort(is_copy, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    indices, distances, is_copy = (
        np.take_along_axis(array, order, 1) for array in (indices, distances, is_copy)
    )
    return NeighborTable(indices, np.where(is_copy, np.inf, distances), row_weights)


def _project_rows(rows: Any, rng: np.random.Generator) -> Any:
    """Return wide, dense rows on their leading principal components, and other rows as they are."""
    if sp.issparse(rows) or rows.shape[1] <= _MAX_COMPONENTS:
        return rows
    sample = rows[rng.permutation(len(rows))[:_MAX_PROJECTION_ROWS]]
    sample -= sample.mean(axis=0)
    with limit_blas_threads():
        if len(sample) < sample.shape[1]:
            variances, vectors = np.linalg.eigh(sample @ sample.T)
            components = np.linalg.qr(sample.T @ vectors[:, ::-1][:, :_MAX_COMPONENTS])[0]
        else:
            variances, vectors = np.linalg.eigh(sample.T @ sample)
            components = vectors[:, ::-1][:, :_MAX_COMPONENTS]
        ratios = variances[::-1][:_MAX_COMPONENTS] / (variances[-1] or 1)
        return rows @ (components * np.maximum(ratios, 1e-4) ** -_WHITENING_POWER)


def _learn_weighted_rows(
    features: _Features, objective: Objective, rng: np.random.Generator, n_jobs: int | None
) -> Any:
    """Return the rows with shrunken tails, and each column weighted by how well it predicts."""
    rows, _, _, table, encoder, _ = features
    if encoder is None or table is None or sp.issparse(rows) or len(rows) < _MIN_WEIGHTING_ROWS:
        return rows
    rows = create_float32_space(encoder.with_scale("blend", table)).transform_table(table, n_jobs)
    drawn = objective.sample_training_rows(MAX_TRAINING_ROWS, rng).rows
    sample = rows[drawn]
    weights = learn_gradient_weights(WeightingData(sample, sample, objective.take(drawn), 2), rng)
    return apply_weights(rows, prune_weights(weights, sample.std(axis=0)))


def _measure_novelty_distances(
    rows: Any, neighbors: NeighborTable, is_projected: bool
) -> np.ndarray:
    """Return the mean distance to the nearest rows: 0 where all rows are copies of one."""
    indices, distances, _ = neighbors
    is_found = np.isfinite(distances)
    if is_projected:  # an outlier may differ only in the components that were left out
        blocks = split_range(len(rows), 1 + _BLOCK_VALUES // rows.shape[1])
        differences = (rows[indices[block]] - rows[block, None] for block in blocks)
        distances = np.sqrt(np.concatenate([np.einsum("ijk,ijk->ij", d, d) for d in differences]))
    totals = distances.sum(axis=1, dtype=np.float64, where=is_found)
    return totals / np.maximum(is_found.sum(axis=1), 1)
