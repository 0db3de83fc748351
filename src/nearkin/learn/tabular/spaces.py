"""The space that a self-tuned model searches, and how a raw table becomes its rows."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.columns import ColumnEncoder, Table
from nearkin.estimators.explanation import Explanation, Explanations
from nearkin.learn.tabular.additive import AdditiveModel
from nearkin.learn.tabular.embedding import Embedding
from nearkin.search import get_metric_traits
from nearkin.search.threads import get_thread_count, map_tasks, split_range

SCORES_NAME = "(combined score)"
# Encoded rows are float64 and may be far wider than the result, so they pass through in blocks.
_BLOCK_VALUES = 500_000
_IMPORTANCE_PAIRS = 500
# This many numeric columns share a unit, as pixels and embeddings do, unless a tenth of them have
# a standard deviation beyond this ratio to the median one.
_MIN_SHARED_UNIT_COLUMNS, _MAX_SHARED_UNIT_RATIO = 129, 5


class LearnedScaling(NamedTuple):
    """What was learned from the labels: it maps encoded rows to weighted float32 coordinates.

    A row is first brought to unit variance, as (row - offsets) / scales. Its `additive` scores, if
    any, are then appended. `weights` has an entry for each of those, and zeros drop theirs.
    """

    offsets: np.ndarray
    scales: np.ndarray
    additive: AdditiveModel | None
    weights: np.ndarray

    def standardize(self, encoded: np.ndarray) -> np.ndarray:
        rows = np.empty(encoded.shape, np.float32)
        # An extreme value in a query must not overflow float32.
        np.clip((encoded - self.offsets) / self.scales, -1e15, 1e15, out=rows)
        return (
            rows if self.additive is None else np.hstack([rows, self.additive.compute_scores(rows)])
        )

    def apply(self, encoded: np.ndarray) -> np.ndarray:
        return apply_weights(self.standardize(encoded), self.weights)


def apply_weights(rows: Any, weights: np.ndarray) -> Any:
    """Multiply float32 rows by `weights`, and drop the columns whose weight is 0."""
    kept = np.flatnonzero(weights)
    if sp.issparse(rows):
        rows = rows[:, kept]
        rows.data *= weights[kept].astype(np.float32)[rows.indices]
        return rows
    rows = rows.take(kept, axis=1)
    rows *= weights[kept].astype(np.float32)
    return rows


class Space(NamedTuple):
    """An encoding, the metric to search it by, and any scaling learned from the labels."""

    encoder: ColumnEncoder
    metric: Any
    learned_scaling: LearnedScaling | None = None
    embedding: Embedding | None = None

    def transform(self, X: Any, n_jobs: int | None = None) -> Any:
        return self.transform_table(self.encoder.read(X), n_jobs)

    def transform_table(self, table: Table, n_jobs: int | None = None) -> Any:
        """Finish `transform` for a table that the encoder has read."""
        learned_scaling, encoder = self.learned_scaling, self.encoder
        is_sparse = encoder.is_mostly_zeros_ and get_metric_traits(self.metric).supports_sparse
        if learned_scaling is None and not is_sparse:
            return encoder.encode(table)

        def transform_block(span: slice) -> Any:
            rows = encoder.encode(table.take(span))
            rows = rows if learned_scaling is None else learned_scaling.apply(rows)
            return sp.csr_matrix(rows) if is_sparse else rows

        block_size = max(1, _BLOCK_VALUES // len(encoder.get_source_indices()))
        spans = split_range(table.shape[0], block_size)
        blocks = map_tasks(transform_block, spans, get_thread_count(n_jobs))
        if is_sparse:
            return sp.vstack(blocks, "csr")
        rows = np.concatenate(blocks)
        return rows if self.embedding is None else self.embedding.apply(rows, n_jobs)

    def standardize(self, table: Table) -> np.ndarray:
        """Return the input of the embedding, for a table that the encoder has read."""
        return self._replace(embedding=None).transform_table(table, 1)

    def get_source_indices(self) -> np.ndarray:
        """Return each coordinate's index in the encoder's `columns_`; past them for a score.

        With an embedding, these are the coordinates of its input.
        """
        sources = self.encoder.get_source_indices()
        if self.learned_scaling is None:
            return sources
        score_count = len(self.learned_scaling.weights) - len(sources)
        column_indices = np.append(sources, np.full(score_count, len(self.encoder.columns_)))
        return column_indices[self.learned_scaling.weights > 0]

    def with_weights(self, weights: np.ndarray) -> "Space":
        assert self.learned_scaling is not None
        return self._replace(learned_scaling=self.learned_scaling._replace(weights=weights))

    def drop_unused_columns(self) -> "Space":
        """Return this space without the columns that no coordinate depends on."""
        if self.learned_scaling is None or self.embedding is not None:
            return self
        offsets, scales, _, weights = self.learned_scaling
        if weights[len(offsets) :].any():
            return self
        sources = self.encoder.get_source_indices()
        is_used = np.bincount(sources, weights[: len(offsets)]) > 0
        kept = np.flatnonzero(is_used[sources])
        learned_scaling = LearnedScaling(offsets[kept], scales[kept], None, weights[kept])
        return Space(self.encoder.select_columns(is_used), self.metric, learned_scaling)

    def measure_importances(self, X: Any) -> np.ndarray:
        """Return each input column's fraction of the dispersion of `X`, scores included."""
        positions, feature_count = self.encoder.positions_, self.encoder.n_features_in_
        if self.learned_scaling is None:
            return np.bincount(positions, minlength=feature_count) / len(positions)
        sources = self.encoder.get_source_indices()
        rows = self.learned_scaling.standardize(self.encoder.encode(self.encoder.read(X)))
        if self.embedding is not None:
            rows = rows[:: 1 + len(rows) // _IMPORTANCE_PAIRS]
            partners = np.random.default_rng(0).permutation(rows)
            terms = np.abs(self.embedding.attribute_distances(rows, partners)).sum(axis=0)
            fractions = np.bincount(positions[sources], terms + 1e-300, feature_count)
            return fractions / fractions.sum()
        # The mean absolute deviation, for which a rare category counts little.
        deviations = np.abs(rows - rows.mean(axis=0)).mean(axis=0)
        direct, by_score = np.split(deviations * self.learned_scaling.weights, [len(sources)])
        if self.learned_scaling.additive is not None:
            effects = self.learned_scaling.additive.measure_effects(rows[:, : len(sources)]) ** 2
            parts = effects / np.maximum(effects.sum(axis=0), 1e-30)
            direct = direct + (parts * by_score).sum(axis=1)
        fractions = np.bincount(positions[sources], direct + 1e-300, feature_count)
        return fractions / fractions.sum()

    def attribute_distances(
        self, explanations: list[Explanation], queries: np.ndarray, neighbor_rows: np.ndarray
    ) -> list[Explanation]:
        """Split each distance by the embedding's inputs, in proportion to the size of their terms.

        `queries` and `neighbor_rows` are standardized. The latter lists every neighbor in turn.
        """
        assert self.embedding is not None
        sizes = [len(explanation.indices) for explanation in explanations]
        terms = self.embedding.attribute_distances(np.repeat(queries, sizes, 0), neighbor_rows)
        totals = np.abs(terms, out=terms).sum(axis=1, keepdims=True)
        terms /= np.where(totals > 0, totals, 1)
        parts = np.split(terms, np.cumsum(sizes)[:-1])
        return [
            replace(explanation, feature_shares=shares)
            for explanation, shares in zip(explanations, parts, strict=True)
        ]

    def aggregate_by_column(self, explanations: list[Explanation]) -> list[Explanation]:
        """Add up the coordinates' shares of each distance by the input column they come from."""
        column_indices = self.get_source_indices()
        names = np.array([*self.encoder.columns_, SCORES_NAME], object)
        names = names if column_indices.max() == len(names) - 1 else names[:-1]
        ones = np.ones(len(column_indices)), (np.arange(len(column_indices)), column_indices)
        summation = sp.csr_array(ones, shape=(len(column_indices), len(names)))
        return Explanations(
            replace(
                explanation,
                feature_shares=None
                if explanation.feature_shares is None
                else explanation.feature_shares @ summation,
                feature_names=names,
            )
            for explanation in explanations
        )

    def decode_rows(self, rows: Any) -> dict[str, list[Any]]:
        """Return the columns that `rows` of this space came from. What it does not hold is None."""
        rows = rows.toarray() if sp.issparse(rows) else rows
        if self.learned_scaling is None:
            return self.encoder.decode(rows)
        if self.embedding is not None:
            rows = self.embedding.decode(rows)
        offsets, scales, _, weights = self.learned_scaling
        all_coordinates = np.full((len(rows), len(weights)), np.nan)
        all_coordinates[:, weights > 0] = rows / weights[weights > 0]
        return self.encoder.decode(all_coordinates[:, : len(offsets)] * scales + offsets, digits=6)


def create_float32_space(encoder: ColumnEncoder) -> Space:
    """Return the Euclidean space of the encoder's dense output as it is, in float32."""
    ones = np.ones(len(encoder.get_source_indices()))
    return Space(encoder, "euclidean", LearnedScaling(0 * ones, ones, None, ones))


def create_standard_space(encoder: ColumnEncoder, table: Table) -> Space:
    """Return a space of standardized columns. Those that share a unit keep their proportions."""
    encoder = copy.copy(encoder.with_scale("standard", table))
    scales = encoder.scaling_.scales
    if len(scales) >= _MIN_SHARED_UNIT_COLUMNS and not encoder.categories_:
        low, median, high = np.quantile(scales, [0.1, 0.5, 0.9])
        if max(high / median, median / low) < _MAX_SHARED_UNIT_RATIO:
            # A column far beyond that ratio has a unit of its own, and must not outweigh the rest.
            scales = np.maximum(median, scales / _MAX_SHARED_UNIT_RATIO)
            encoder.scaling_ = encoder.scaling_._replace(scales=scales)
    return create_float32_space(encoder)
