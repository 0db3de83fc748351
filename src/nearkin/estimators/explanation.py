"""The evidence behind a prediction."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.display.blocks import Block, format_blocks, render_blocks
from nearkin.display.explanations import list_explanation_blocks
from nearkin.estimators.series import SeriesDistance, unpack_series
from nearkin.estimators.voting import get_query_indices
from nearkin.search import Index, Neighbors
from nearkin.search.arrays import DeviceTable
from nearkin.search.metrics.terms import normalize_rows

_MAX_DISPLAYED_EXPLANATIONS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One query's prediction and its neighbours, nearest first.

    Shared ties can make the neighbours more than k. It prints as a table, in a notebook too.

    Attributes
    ----------
    prediction : label, float or ndarray of shape (n_outputs,)
        What `predict` gives.
    indices : ndarray of shape (n_neighbours,)
        The neighbours' positions in the training set.
    labels : ndarray of shape (n_neighbours,) or (n_neighbours, n_outputs)
        Their classes or target values.
    distances : ndarray of shape (n_neighbours,)
    vote_shares : ndarray of shape (n_neighbours,)
        Their shares of the vote, which sum to 1. Several outputs with class weights have a column
        each.
    feature_shares : {ndarray, sparse array} of shape (n_neighbours, n_features), or None
        Each feature's share of the distance to each neighbour. A row sums to 1, or to 0 for an
        exact match. Shares of an inner product may be negative. None where the metric is not a sum
        over features.
    feature_names : ndarray of shape (n_features,), or None
    row_ids : ndarray of shape (n_neighbours,), or None
        The neighbours' stable ids. None where the neighbours are prototypes.
    """

    prediction: Any
    indices: np.ndarray
    labels: np.ndarray
    distances: np.ndarray
    vote_shares: np.ndarray
    feature_shares: Any = None
    feature_names: np.ndarray | None = None
    row_ids: np.ndarray | None = None

    def to_frame(self) -> Any:
        """Return a Polars frame with a row for each neighbour."""
        import polars as pl

        columns = {
            "row_index": self.indices,
            "row_id": self.row_ids,
            "label": self.labels,
            "distance": self.distances,
            "vote_share": self.vote_shares,
            "compared_by": getattr(self, "comparison_names", None),
            "document": getattr(self, "documents", None),
        }
        return pl.DataFrame(
            pl.Series(name, values if isinstance(values, list) else values.tolist())
            for name, values in columns.items()
            if values is not None
        )

    def __repr__(self) -> str:
        return format_blocks(list_explanation_blocks(self))

    def _repr_html_(self) -> str:
        return render_blocks(list_explanation_blocks(self))


@dataclass(frozen=True, eq=False, repr=False)
class SeriesExplanation(Explanation):
    """An `Explanation` of a time series, which also shows how each neighbour is aligned with it.

    Where several distances vote, the neighbours of each follow one another, nearest first.

    Attributes
    ----------
    query : ndarray of shape (n_steps,) or (n_channels, n_steps)
    series : list of ndarray
        The neighbours, in the same form and before any transform.
    comparisons : list of SeriesDistance
        The transforms and the window under which each neighbour was found.
    alignments : list of ndarray of shape (n_pairs, 2)
        For each neighbour, the matched (query step, neighbour step) pairs, in order. Their squared
        differences, after the transforms, sum to the squared distance. Computed on first use.
    """

    query: Any = None
    series: list[np.ndarray] = field(default_factory=list)
    comparisons: list[SeriesDistance] = field(default_factory=list)

    @cached_property
    def alignments(self) -> list[np.ndarray]:
        pairs = zip(self.comparisons, self.series, strict=True)
        return [distance.align_series(self.query, series) for distance, series in pairs]

    @property
    def comparison_names(self) -> list[str]:
        return list(map(str, self.comparisons))


class Explanations(list[Any]):
    """A list with an `Explanation` for each query, which prints the first few as tables."""

    def to_frame(self) -> Any:
        """Return a Polars frame with a row for each neighbour of each `query`, counted from 0."""
        import polars as pl

        frames = [
            explanation.to_frame().with_columns(query=index, prediction=pl.lit(prediction))
            for index, explanation in enumerate(self)
            for prediction in [np.asarray(explanation.prediction).tolist()]
        ]
        leading = ["query", "prediction"]
        return pl.concat(frames, how="vertical_relaxed").select(*leading, pl.exclude(leading))

    def _list_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for index, explanation in enumerate(self[:_MAX_DISPLAYED_EXPLANATIONS]):
            facts, *rest = list_explanation_blocks(explanation)
            assert isinstance(facts, list)
            blocks += [[("Query", str(index))] * (len(self) > 1) + facts, *rest]
        if len(self) > _MAX_DISPLAYED_EXPLANATIONS:
            blocks.append(f"The first {_MAX_DISPLAYED_EXPLANATIONS} of {len(self):,} are shown.")
        return blocks

    def __repr__(self) -> str:
        return format_blocks(self._list_blocks())

    def _repr_html_(self) -> str:
        return render_blocks(self._list_blocks())


def explain_votes(
    index: Index,
    queries: Any,
    neighbors: Neighbors,
    votes: np.ndarray,
    *,
    labels: np.ndarray,
    predictions: np.ndarray,
    feature_names: np.ndarray | None = None,
    row_ids: np.ndarray | None = None,
    comparisons: list[SeriesDistance] | None = None,
) -> list[Explanation]:
    """Explain each query. `votes`, `labels` and `row_ids` are parallel to the neighbors.

    So is `comparisons`, for series that were not all found by the index's own distance.
    """
    if type(queries) is DeviceTable:
        queries = np.asarray(queries)
    features = _compute_feature_shares(index, queries, neighbors)
    explanations = Explanations()
    for prediction, (start, end) in zip(predictions, pairwise(neighbors.offsets), strict=True):
        total = votes[start:end].sum(axis=0)
        explanations.append(
            Explanation(
                prediction,
                neighbors.indices[start:end],
                labels[start:end],
                neighbors.distances[start:end],
                votes[start:end] / np.where(total > 0, total, 1),
                None if features is None else features[start:end],
                feature_names,
                None if row_ids is None else row_ids[start:end],
            )
        )
    if not index.traits.is_series:
        return explanations
    channel_count = index.params.get("n_channels", 1)
    comparisons = comparisons or [SeriesDistance(index.params.get("window", 1.0))] * len(votes)
    distinct, positions = np.unique(neighbors.indices, return_inverse=True)
    series = unpack_series(index.take_rows(distinct), channel_count)
    return Explanations(
        SeriesExplanation(
            **vars(explanation),
            query=query,
            series=[series[position] for position in positions[start:end]],
            comparisons=comparisons[start:end],
        )
        for explanation, query, (start, end) in zip(
            explanations,
            unpack_series(queries, channel_count),
            pairwise(neighbors.offsets),
            strict=True,
        )
    )


def _compute_feature_shares(index: Index, queries: Any, neighbors: Neighbors) -> Any:
    """Split the distance to each entry of `neighbors.indices` by feature: (entries, features).

    The result is None if the metric is not a sum over features, and sparse if the search was.
    """
    compute_terms = index.traits.compute_terms
    if compute_terms is None:
        return None
    rows = index.take_rows(neighbors.indices)
    if sp.issparse(queries) or sp.issparse(rows):
        queries, rows = sp.csr_array(queries), sp.csr_array(rows)
        if not index.traits.supports_sparse:
            queries, rows = queries.toarray(), rows.toarray()
    queries = queries[get_query_indices(neighbors)].astype(np.float64)
    terms = compute_terms(queries, rows.astype(np.float64), index.params)
    return None if terms is None else normalize_rows(terms)
