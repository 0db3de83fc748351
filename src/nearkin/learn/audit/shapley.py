"""Exact Shapley values of the training rows for an unweighted kNN (Jia et al., 2019).

For one validation row, number the rows 1, 2, ... by distance. The utility of a subset is a sum of
terms, one for each of its k nearest rows and, in regression, one for each pair of them. A term
whose farthest row is l depends only on the first l rows, so its Shapley values have a closed form.
With m = min(k, l), in a random order of those l rows:

- A single term counts if row l is among the first m to arrive, so row l gets m / l of it.
- A pair counts if both of its rows are among the first m, so each gets m (m - 1) / (2 l (l - 1)).
- If l > k the term is 0 on the whole set, so the other nearer rows share the negated sum equally.

One pass from the farthest row to the nearest adds these up, so the sort dominates the cost.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.learn.objective import Objective
from nearkin.search.threads import limit_blas_threads, map_tasks, split_range
from nearkin.simd.compiling import kernel
from nearkin.simd.operations import reinterpret

MAX_VALIDATION_ROWS = 1000
_BATCH_DISTANCES = 8_000_000
_MAX_BATCH_SIZE = 64
# The validation rows are summed in this many parts whatever the thread count, to fix the rounding.
_PART_COUNT = 8


def compute_shapley_values(
    rows: Any, objective: Objective, k: int, rng: np.random.Generator, thread_count: int
) -> np.ndarray:
    """Return each row's mean Shapley value over a sample of the rows, by Euclidean distance.

    A validation row and its copies are left out of its own game. Equal distances are ordered by row
    index. The utility is the fraction of the k votes that are right or, in regression, the fall in
    squared error over the variance, where an absent neighbor votes for the mean.
    """
    row_count, is_regression = rows.shape[0], objective.classes is None
    validation = rng.permutation(row_count)[:MAX_VALIDATION_ROWS]
    targets = objective.targets.astype(np.float64)
    if is_regression:
        targets = (targets - targets.mean()) / (targets.std() or 1)
    groups = objective.splitter.groups
    groups = np.arange(row_count, dtype=np.int32) if groups is None else groups
    rows = rows.astype(np.float64)
    if sp.issparse(rows):
        squared_norms = np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    else:
        squared_norms = np.einsum("ij,ij->i", rows, rows)
    index_mask = (1 << (row_count - 1).bit_length()) - 1
    batch_size = min(1 + _BATCH_DISTANCES // row_count, _MAX_BATCH_SIZE)

    def sum_values(part: np.ndarray) -> np.ndarray:
        totals, sorted_targets = np.zeros((2, row_count))
        all_keys = np.empty(row_count, np.int64)
        for batch in (part[span] for span in split_range(len(part), batch_size)):
            products = rows[batch] @ rows.T
            products = products.toarray() if sp.issparse(products) else products
            for row, values in zip(batch, products, strict=True):
                count = _pack_keys(values, all_keys, squared_norms, groups, row, index_mask)
                keys = all_keys[:count]
                keys.sort()
                keys &= index_mask
                targets.take(keys, out=sorted_targets[:count], mode="clip")
                _add_values(keys, sorted_targets, targets[row], k, is_regression, totals)
        return totals

    with limit_blas_threads():
        parts = map_tasks(sum_values, np.array_split(validation, _PART_COUNT), thread_count)
    return np.sum(parts, axis=0) / len(validation)


@kernel
def _pack_keys(
    products: np.ndarray,
    keys: np.ndarray,
    squared_norms: np.ndarray,
    groups: np.ndarray,
    query: int,
    index_mask: int,
) -> int:
    """Write a sort key for each row outside the query's group, and return their number.

    A key is a squared distance with the row index in its low bits: sorting integers is several
    times faster than `argsort`. Rounding the distance also makes most equal distances tie exactly.
    """
    count = 0
    for row in range(len(products)):
        square = max(squared_norms[row] + squared_norms[query] - 2 * products[row], 0.0)
        keys[count] = ((reinterpret(square, np.int64) + (index_mask >> 1)) & ~index_mask) | row
        count += groups[row] != groups[query]
    return count


@kernel
def _add_values(
    order: np.ndarray,
    targets: np.ndarray,
    truth: float,
    k: int,
    is_regression: bool,
    totals: np.ndarray,
) -> None:
    """Add one validation row's Shapley values to `totals`. `targets` is parallel to `order`."""
    nearer_sum = 0.0
    for position in range(len(order) if is_regression else 0):
        nearer_sum += targets[position]
    # A row gets shared + its target * slope from the terms of the rows beyond it.
    shared, slope = 0.0, 0.0
    for position in range(len(order) - 1, -1, -1):
        rank, target = position + 1, targets[position]
        voter_count = min(k, rank)
        term = (2 * truth - target / k) * target if is_regression else 1.0 * (target == truth)
        own = term * voter_count / (k * rank)
        value = own + shared + target * slope
        if rank > k:
            shared -= own / position
        if is_regression and voter_count > 1:
            nearer_sum -= target
            pair = -target * voter_count * (voter_count - 1) / (float(k * k * rank) * position)
            value += pair * nearer_sum
            slope += pair
            if rank > k:
                shared -= 2 * pair * nearer_sum / (rank - 2)
                slope += 2 * pair / (rank - 2)
        totals[order[position]] += value
