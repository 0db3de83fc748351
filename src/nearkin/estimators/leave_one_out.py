"""Leave-one-out: which rows are held out together, and votes in linear time among equal rows.

Equal rows tie, so each of n equal rows has n - 1 neighbors. Only one of them is searched.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.columns.duplicates import find_first_duplicates
from nearkin.estimators.base import Search
from nearkin.estimators.training_set import TrainingSet
from nearkin.estimators.voting import Aggregate, Vote, compute_means, get_query_indices
from nearkin.search import Index, Neighbors, RowFilter
from nearkin.search.duplicates import has_many_duplicates


def find_representatives(index: Index, keys: Sequence[np.ndarray | None]) -> np.ndarray:
    """Return, for each row, the first row that equals it and has the same value in all `keys`."""
    representatives = find_first_duplicates(index.rows)
    if (representatives == np.arange(len(index))).all():
        return representatives
    columns = [representatives, *(key for key in keys if key is not None)]
    return find_first_duplicates(np.column_stack(columns).astype(np.float64))


def should_merge_duplicates(search: Search, vote: Vote) -> bool:
    """Return whether `aggregate_left_out` applies to a search, and would save time."""
    return (
        search.leaves_one_out
        and search.allowed_count is None
        and vote.share_ties
        and isinstance(search.queries, np.ndarray)
        and not (callable(vote.weights) or search.index.traits.is_precomputed)
        and has_many_duplicates(search.queries)
    )


def aggregate_left_out(
    training_set: TrainingSet, search: Search, vote: Vote, aggregate: Aggregate, is_mean: bool
) -> np.ndarray:
    """Return `aggregate` for each training row. `is_mean` says that it is a weighted mean."""
    index, _, row_filter = search[:3]
    assert row_filter is not None
    _, _, outputs, targets, weights = training_set
    keys = [None if weights is None else weights.values, *(labels.codes for labels in outputs)]
    if targets is not None:
        values = targets.values.reshape(len(index), -1)
        if is_mean:
            return average_left_out(
                index, vote, row_filter, values, find_representatives(index, keys)
            )
        keys.append(values)
    searched, positions = np.unique(find_representatives(index, keys), return_inverse=True)
    queries, row_filter = index.take_rows(searched), row_filter.take_queries(searched)
    return vote.search_and_aggregate(index, queries, aggregate, row_filter)[positions]


def average_left_out(
    index: Index,
    vote: Vote,
    row_filter: RowFilter,
    targets: np.ndarray,
    representatives: np.ndarray,
) -> np.ndarray:
    """Return each training row's weighted mean of `targets`, of shape (rows, outputs).

    A row has the neighbors of its representative, except that the representative replaces the row
    itself. Tied rows cast equal votes, so the two means differ by that one vote.
    """

    def average(neighbors: Neighbors, query_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        votes, queries = vote.compute_votes(neighbors), get_query_indices(neighbors)
        is_equal = representatives[neighbors.indices] == query_rows[queries]
        equal_votes = np.zeros(len(query_rows))
        equal_votes[queries[is_equal]] = votes[is_equal]
        totals = np.bincount(queries, votes, len(query_rows))
        return compute_means(neighbors, votes, targets), equal_votes / np.where(totals, totals, 1)

    searched, positions = np.unique(representatives, return_inverse=True)
    queries, row_filter = index.take_rows(searched), row_filter.take_queries(searched)
    means, fractions = index.search(queries, vote.request, row_filter, average, searched)
    return means[positions] + fractions[positions, None] * (targets[representatives] - targets)


def encode_groups(groups: Any, row_count: int) -> np.ndarray | None:
    """Validate `groups`, and number them from 0."""
    if groups is None:
        return None
    groups = np.asarray(groups)
    if groups.shape != (row_count,):
        raise ValueError(
            f"groups needs one value for each of {row_count} rows, not {groups.shape}."
        )
    ids = np.unique(groups.astype(str) if groups.dtype == object else groups, False, True)[1]
    if ids.max() == 0:
        raise ValueError("All rows are in one group, so none can be held out. Give two or more.")
    return ids.astype(np.int32)


def join_groups(groups: np.ndarray | None, originals: np.ndarray) -> np.ndarray:
    """Return group ids under which each copy shares the group of its original."""
    if groups is None:
        return originals.astype(np.int32)
    from scipy.sparse.csgraph import connected_components

    shape = (groups.max() + 1,) * 2
    links = sp.coo_array((np.ones(len(groups)), (groups, groups[originals])), shape)
    joined = connected_components(links, directed=False)[1][groups]
    # A few common rows may link nearly all the groups, which would leave nothing to hold out.
    return groups if np.bincount(joined).max() > len(groups) / 2 else joined
