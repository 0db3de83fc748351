"""Combining the votes of two spaces, and their explanations."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearkin.estimators.explanation import Explanation
from nearkin.learn.tabular.spaces import Space


class SecondVoter(NamedTuple):
    """A second space, the plain model that searches it, and its `fraction` of every vote."""

    space: Space
    estimator: Any
    fraction: float

    def mix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the weighted mean of the first voter's predictions and this one's."""
        return (1 - self.fraction) * first + self.fraction * second


def merge_explanations(
    first: Explanation, second: Explanation, fraction: float, second_distances: np.ndarray
) -> Explanation:
    """List the neighbors of both spaces, where `second` casts `fraction` of the vote.

    `second_distances` are the distances to its neighbors in the first space, which orders the
    list. A row's feature shares are those of the spaces, weighted by its votes in each.
    """
    indices = np.concatenate([first.indices, second.indices])
    distances = np.concatenate([first.distances, second_distances])
    _, entries, rows = np.unique(indices, return_index=True, return_inverse=True)
    order = np.argsort(distances[entries], kind="stable")
    entries, rows = entries[order], np.argsort(order)[rows]
    votes = np.concatenate([(1 - fraction) * first.vote_shares, fraction * second.vote_shares])
    assert first.feature_names is not None
    assert second.feature_names is not None
    # Only the weighted space can have a last column for its combined scores.
    names = max(first.feature_names, second.feature_names, key=len)
    shares, weights = np.zeros((len(entries), len(names))), np.abs(votes) + 1e-30
    for explanation, span in (
        (first, slice(len(first.indices))),
        (second, slice(len(first.indices), None)),
    ):
        part = explanation.feature_shares
        shares[rows[span], : part.shape[1]] += part * weights[span, None]
    totals = shares.sum(axis=1, keepdims=True)
    return replace(
        first,
        indices=indices[entries],
        labels=np.concatenate([first.labels, second.labels])[entries],
        distances=distances[entries],
        vote_shares=np.bincount(rows, votes),
        feature_shares=shares / np.where(totals > 0, totals, 1),
        feature_names=names,
    )
