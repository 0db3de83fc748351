"""Filling the missing values of a float table from the nearest rows that have one: the donors.

Each column has its own donors, but a search per column would compute most distances many times. So
each incomplete row is searched once, with a filter for the donors of all its missing columns.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from nearkin.estimators import voting
from nearkin.estimators.voting import Vote, keep_entries
from nearkin.search import Index, Neighbors, allow_rows, require_values

# A column with values in fewer rows than this is faster to search alone, among its own donors.
_MIN_SHARED_FRACTION = 0.25


@dataclass
class Donors:
    """Training rows with NaN for missing values, and how they vote."""

    training_index: Index
    category_counts: list[int]  # for each column, which then holds category codes; 0 if numeric
    vote: Vote
    tie_break: str

    def fill(self, queries: np.ndarray) -> np.ndarray:
        """Return a copy of `queries` with no missing values, except in columns with no donor."""
        rows = self.training_index.rows
        present = ~np.isnan(rows)
        donor_counts = present.sum(axis=0)
        missing = np.isnan(queries) & (donor_counts > 0)
        is_shared = donor_counts >= max(_MIN_SHARED_FRACTION * len(rows), self.vote.k)
        if callable(self.vote.weights):  # it must see all of a column's queries in one call
            is_shared[:] = False
        filled = queries.copy()
        self._fill_shared_columns(filled, present, missing & is_shared)
        for column in _list_columns(missing):
            receivers = np.flatnonzero(missing[:, column])
            if not is_shared[column]:
                vote = self.vote._replace(k=min(self.vote.k, int(donor_counts[column])))
                filled[receivers, column] = vote.search_and_aggregate(
                    self.training_index,
                    queries[receivers],
                    partial(self._aggregate_votes, column),
                    allow_rows(present[:, column]),
                )
            # With no donor at a defined distance, every donor is as good as another.
            if len(unfilled := receivers[np.isnan(filled[receivers, column])]):
                values = rows[present[:, column], column]
                if self.category_counts[column]:
                    filled[unfilled, column] = np.bincount(values.astype(np.intp)).argmax()
                else:
                    filled[unfilled, column] = values.astype(np.float64).mean()
        return filled

    def _fill_shared_columns(
        self, table: np.ndarray, present: np.ndarray, required: np.ndarray
    ) -> None:
        """Fill the `required` values of `table` in place, with one search per row."""

        def fill_batch(neighbors: Neighbors, batch: np.ndarray) -> None:
            for column in _list_columns(required[batch]):
                positions = np.flatnonzero(required[batch, column])
                union = neighbors.take(positions)
                donors = keep_entries(union, present[union.indices, column])
                votes = self.vote.compute_votes(donors)
                table[batch[positions], column] = self._aggregate_votes(column, donors, votes)

        if len(receivers := np.flatnonzero(required.any(axis=1))):
            row_filter = require_values(present, required[receivers])
            index = self.training_index
            index.search(table[receivers], self.vote.request, row_filter, fill_batch, receivers)

    def _aggregate_votes(self, column: int, donors: Neighbors, votes: np.ndarray) -> np.ndarray:
        """Return each query's value for the column, or NaN if it has no donor."""
        # `voting` takes a column in its own dtypes, so only the donors' values are converted.
        values = self.training_index.rows[donors.indices, column]
        donors = donors._replace(indices=np.arange(len(values)))
        if not self.category_counts[column]:
            return voting.compute_means(donors, votes, values.astype(np.float64)[:, None])[:, 0]
        codes = voting.select_classes(
            donors, votes, values.astype(np.intp), self.category_counts[column], self.tie_break
        )
        return np.where(codes == voting.NO_CLASS, np.nan, codes)


def _list_columns(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask.any(axis=0)).tolist()
