"""Seeded tables that are hard on a quantizer. Each generator returns rows and queries together."""

import numpy as np

from nearkin.search import allow_earlier_rows, allow_rows, exclude_own_group, exclude_own_rows


def _make_gaussian(rng, n, d):
    return rng.standard_normal((n, d))


def _make_outliers(rng, n, d):
    values = rng.standard_normal((n, d))
    values[rng.random((n, d)) < 0.01] *= 1e7
    return values


def _make_constant_columns(rng, n, d):
    values = rng.standard_normal((n, d))
    values[:, ::2] = 3.7
    return values


def _make_far_queries(rng, n, d):
    values = rng.standard_normal((n, d))
    values[-40:] *= np.logspace(0.2, 30, 40)[:, None]
    return values


def _make_near_ties(rng, n, d):
    return rng.integers(0, 3, (n, d)) * 0.1 + rng.standard_normal((n, d)) * 1e-9


def _make_far_clusters(rng, n, d):
    return rng.integers(0, 3, (n, 1)) * 1e6 + rng.standard_normal((n, d))


def _make_sorted(rng, n, d):
    values = rng.standard_normal((n, d))
    values[:-100] = np.sort(values[:-100], axis=0)
    return values


TABLE_GENERATORS = {
    "gaussian": _make_gaussian,
    "float32": lambda rng, n, d: rng.standard_normal((n, d), np.float32),
    "ties": lambda rng, n, d: rng.integers(0, 3, (n, d)).astype(float),
    "near ties": _make_near_ties,
    "duplicates": lambda rng, n, d: rng.standard_normal((40, d))[rng.integers(0, 40, n)],
    "all equal": lambda rng, n, d: np.full((n, d), 0.3),
    "one-hot": lambda rng, n, d: np.eye(d)[rng.integers(0, d, n)],
    "extreme bytes": lambda rng, n, d: rng.integers(0, 2, (n, d)) * 255.0,
    "constant columns": _make_constant_columns,
    "huge offset": lambda rng, n, d: 1.7e9 + rng.standard_normal((n, d)),
    "float32 offset": lambda rng, n, d: 2e4 + rng.standard_normal((n, d), np.float32),
    "mixed scales": lambda rng, n, d: rng.standard_normal((n, d)) * np.logspace(-6, 6, d),
    "heavy tails": lambda rng, n, d: rng.standard_cauchy((n, d)),
    "outliers": _make_outliers,
    "far clusters": _make_far_clusters,
    "far queries": _make_far_queries,
    "sorted": _make_sorted,
    "tiny": lambda rng, n, d: rng.standard_normal((n, d)) * 1e-161,
    "vast": lambda rng, n, d: rng.standard_normal((n, d)) * 1e140,
    "tiny float32": lambda rng, n, d: rng.standard_normal((n, d), np.float32) * np.float32(1e-23),
    "vast float32": lambda rng, n, d: rng.standard_normal((n, d), np.float32) * np.float32(3e37),
}


def create_table(kind, n_rows, n_queries, width, seed=0):
    values = TABLE_GENERATORS[kind](np.random.default_rng(seed), n_rows + n_queries, width)
    return values[:n_rows], values[n_rows:]


def create_low_rank(row_count, query_count, feature_count=330, rank=6):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count + query_count, rank))
    values = factors @ rng.standard_normal((rank, feature_count))
    return np.split(values + 0.02 * rng.standard_normal(values.shape), [row_count])


def create_filters(row_count, query_count):
    """Return row filters, each with its (query_count, row_count) matrix of the pairs that pass."""
    rng = np.random.default_rng(row_count)
    rows, queries = np.arange(row_count), np.arange(query_count)
    own_rows = np.where((queries < 20) & (queries % 3 > 0), queries, row_count - 1 - queries)
    own_rows[-1] = -1
    groups = rng.integers(0, 3, row_count)
    times = rng.permutation(row_count) // 4
    query_times = np.r_[row_count // 8, 0, 1, rng.integers(0, row_count // 4, query_count - 3)]
    most, few = rng.random(row_count) < 0.7, rng.random(row_count) < 0.15
    not_own = exclude_own_rows(own_rows), rows != own_rows[:, None]
    other_group = exclude_own_group(groups, queries % 3), groups != queries[:, None] % 3
    earlier = allow_earlier_rows(times, query_times), times < query_times[:, None]
    filters = [
        (allow_rows(most), most),
        (allow_rows(rows[few]), few),
        (allow_rows([row_count - 1, 1]), (rows == 1) | (rows == row_count - 1)),
        (allow_rows([]), rows < 0),
        not_own,
        other_group,
        earlier,
        (allow_rows(rows[:2]) & not_own[0], (rows < 2) & not_own[1]),
        (allow_rows(most) & other_group[0], most & other_group[1]),
        (earlier[0] & allow_rows(rows[few]) & allow_rows(most), few & most & earlier[1]),
    ]
    shape = query_count, row_count
    return [(row_filter, np.broadcast_to(allowed, shape)) for row_filter, allowed in filters]


def draw_embeddings(row_count, seed=0):
    """Return float32 rows of 54 columns near a subspace of 12, which suit approximate search."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 12)) @ rng.normal(size=(12, 54)) / 3
    return (values + 0.1 * rng.normal(size=values.shape)).astype(np.float32)
