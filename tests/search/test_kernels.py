"""Each kernel that depends on the instruction set matches the oracle and resolves its own queries.

These few tests also run under emulation: see `make test-arm` and `make test-avx512`.
"""

import numpy as np
import pytest

from nearkin.search import Index, Request
from tests import oracle
from tests.search.checks import assert_matches_oracle
from tests.search.tables import create_low_rank, create_table


def assert_resolved_by(plan_steps, backend, query_count):
    """Otherwise another back end would hide wrong scores."""
    resolved_count = sum(step.resolved_count for step in plan_steps if step.backend == backend)
    assert resolved_count >= 0.9 * query_count
    plan_steps.clear()


@pytest.mark.parametrize(
    ("backend", "metric"),
    [
        ("flat-int8", "euclidean"),
        ("flat-int8", "manhattan"),
        ("flat-int8", "inner_product"),
        ("flat-int16", "euclidean"),
        ("partition", "euclidean"),
        ("kdtree", "euclidean"),
    ],
)
def test_a_back_end_resolves_its_queries(backend, metric, plan_steps):
    cases = ("gaussian", 5, [70, 1]), ("gaussian", 41, [70, 1]), ("extreme bytes", 150, [70])
    for kind, feature_count, query_counts in cases:
        rows, queries = create_table(kind, 1201, 70, feature_count)
        index = Index(rows, metric, backend=backend)
        for count in query_counts:
            request = Request(4, ties=True)
            assert_matches_oracle(index, queries[:count], request, metric=getattr(oracle, metric))
            assert_resolved_by(plan_steps, backend, count)


def test_principal_components_resolve_their_queries(plan_steps):
    rows, queries = create_low_rank(1500, 70)
    assert_matches_oracle(Index(rows, backend="pca"), queries, Request(3))
    assert_resolved_by(plan_steps, "pca", 70)


@pytest.mark.parametrize("feature_count", [21, 33, 64, 127, 130, 391])
@pytest.mark.parametrize("cluster_count", [2, 40, 3000])
def test_sums_that_overflow_16_bits_lose_no_neighbor(feature_count, cluster_count, plan_steps):
    row_count = 13_001 if feature_count < 100 else 3001  # a long scan tries longer blocks
    # Centers at the corners of the codes' range make the sums between clusters wrap around.
    rng = np.random.default_rng(feature_count)
    centers = rng.choice([-1.0, 1.0], (cluster_count, feature_count))
    values = centers[rng.integers(cluster_count, size=row_count + 100)]
    rows, queries = np.split(values + 0.2 * rng.standard_normal(values.shape), [row_count])
    index = Index(rows, backend="flat-int8")
    assert_matches_oracle(index, queries, Request(5), every=7)
    assert_resolved_by(plan_steps, "flat-int8", len(queries))
    radius = oracle.find_neighbors(rows, queries[0], 30)[0][-1]
    assert_matches_oracle(index, queries, Request(radius=radius), every=7)


@pytest.mark.parametrize("feature_count", [24, 49, 131, 260])
def test_rows_exactly_at_the_radius_are_found(feature_count, plan_steps):
    # Small integers are encoded with no error, so a score that is 1 too high loses a row.
    rows, queries = create_table("ties", 1003, 64, feature_count)
    index = Index(rows, backend="flat-int8")
    for rank in 1, 20:
        radius = oracle.find_neighbors(rows, queries[0], rank)[0][-1]
        assert_matches_oracle(index, queries, Request(radius=radius), every=3)
        assert_resolved_by(plan_steps, "flat-int8", len(queries))
