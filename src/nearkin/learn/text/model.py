"""A fitted text model, whose vote is shared between the nearest documents and class centroids."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import softmax

from nearkin.estimators import voting
from nearkin.estimators.labels import Labels
from nearkin.estimators.voting import Vote, Weights
from nearkin.learn.text.space import TextSpace
from nearkin.search import Index, Neighbors, Request, RowFilter
from nearkin.search.neighbors import create_empty_neighbors, merge_array_batches, merge_batches


class VoteSettings(NamedTuple):
    """The k nearest documents vote by `weights`, and the centroids get `centroid_fraction`.

    `sharpness` multiplies the centroids' scores before their softmax.
    """

    k: int
    weights: Weights
    centroid_fraction: float
    sharpness: float


class TextVotes(NamedTuple):
    """The votes for a batch of queries. Each query's sum to 1."""

    neighbors: Neighbors
    codes: np.ndarray  # class codes, parallel to neighbors.indices
    document_votes: np.ndarray  # parallel to neighbors.indices
    class_votes: np.ndarray  # (n_queries, n_classes): the centroids' votes, or else the priors
    from_priors: np.ndarray  # (n_queries,): whether no document votes

    @staticmethod
    def compute(
        neighbors: Neighbors, scores: np.ndarray, settings: VoteSettings, labels: Labels
    ) -> "TextVotes":
        """Return the votes of `neighbors`, and of centroids with these `scores`."""
        vote = Vote(settings.k, settings.weights)
        votes = labels.apply_class_weights(neighbors, vote.compute_votes(neighbors), vote)
        query_indices = voting.get_query_indices(neighbors)
        totals = np.bincount(query_indices, votes, neighbors.n_queries)
        from_priors = totals == 0
        votes *= ((1 - settings.centroid_fraction) / np.where(from_priors, 1, totals))[
            query_indices
        ]
        class_votes = settings.centroid_fraction * softmax(settings.sharpness * scores, axis=1)
        if from_priors.any():
            class_totals = compute_class_totals(labels)
            class_votes[from_priors] = class_totals / class_totals.sum()
        codes = labels.row_codes[neighbors.indices]
        return TextVotes(neighbors, codes, votes, class_votes, from_priors)

    def compute_probabilities(self) -> np.ndarray:
        """Return the (n_queries, n_classes) probabilities."""
        return voting.compute_probabilities(*self._merge_voters())

    def select_classes(self, tie_break: str) -> np.ndarray:
        """Return each query's class code."""
        return voting.select_classes(*self._merge_voters(), tie_break)

    def _merge_voters(self) -> tuple[Neighbors, np.ndarray, np.ndarray, int]:
        """Return what `voting` takes, with a voter for each class after each query's documents."""
        query_count, class_count = self.class_votes.shape
        ends = np.repeat(self.neighbors.offsets[1:], class_count)
        # A voter's index is its class code here, so each index is its own label.
        class_codes = np.arange(class_count)
        voters = Neighbors(
            self.neighbors.offsets + class_count * np.arange(query_count + 1),
            np.insert(self.codes, ends, np.tile(class_codes, query_count)),
            np.insert(self.neighbors.distances, ends, np.inf),
        )
        votes = np.insert(self.document_votes, ends, self.class_votes.ravel())
        return voters, votes, class_codes, class_count


def compute_class_totals(labels: Labels) -> np.ndarray:
    """Return each class's number of documents, multiplied by its weight."""
    return labels.counts if labels.class_weights is None else labels.counts * labels.class_weights


class TextModel(NamedTuple):
    """What one query call needs. With a `row_filter`, `labels.counts` counts the allowed rows."""

    index: Index  # type: ignore[assignment]
    labels: Labels
    space: TextSpace
    settings: VoteSettings
    row_filter: RowFilter | None = None

    def aggregate_votes(
        self, rows: Any, aggregate: Callable[[TextVotes], np.ndarray]
    ) -> np.ndarray:
        """Return aggregate(votes), one array row per query, from bounded batches of neighbors."""

        def reduce(neighbors: Neighbors, scores: np.ndarray) -> np.ndarray:
            return aggregate(TextVotes.compute(neighbors, scores, self.settings, self.labels))

        return merge_array_batches(self._search(rows, self._compute_scores(rows), reduce))

    def compute_votes(self, rows: Any) -> TextVotes:
        """Return every query's votes at once."""
        scores = self._compute_scores(rows)
        neighbors = merge_batches(self._search(rows, scores, lambda neighbors, _: neighbors))
        return TextVotes.compute(neighbors, scores, self.settings, self.labels)

    def _compute_scores(self, rows: Any) -> np.ndarray:
        scores = self.space.compute_scores(rows)
        if self.row_filter is not None:  # a class with no allowed document gets no vote
            scores[:, self.labels.counts == 0] = -np.inf
        return scores

    def _search(self, rows: Any, scores: np.ndarray, reduce: Callable[..., Any]) -> list[Any]:
        """Return (query indices, reduced neighbors) pairs. A row of zeros has no neighbors."""
        has_terms = np.diff(rows.indptr) > 0 if sp.issparse(rows) else rows.any(axis=1)
        searched, blank = np.flatnonzero(has_terms), np.flatnonzero(~has_terms)
        batches = []
        if len(blank):
            batches.append((blank, reduce(create_empty_neighbors(len(blank)), scores[blank])))
            rows, scores = rows[searched], scores[searched]
        if len(searched):
            request = Request(self.settings.k, self.space.max_distance, ties=True)
            queries = self.space.transform(rows)
            batches.append(
                (searched, self.index.search(queries, request, self.row_filter, reduce, scores))
            )
        return batches
