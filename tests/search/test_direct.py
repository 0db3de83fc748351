"""Small searches that skip the planner give the oracle's result to the bit."""

import numpy as np
import pytest

from nearkin.search import Index, Request
from tests import oracle
from tests.search.checks import assert_matches_oracle
from tests.search.tables import TABLE_GENERATORS, create_table


@pytest.mark.parametrize("kind", TABLE_GENERATORS)
def test_every_table_matches_the_oracle(kind):
    rng = np.random.default_rng(0)
    for row_count, feature_count in (1, 1), (7, 3), (8, 8), (33, 9), (150, 16), (301, 45):
        rows, queries = create_table(kind, row_count, 40, feature_count)
        index = Index(rows)
        for ties in False, True:
            request = Request(int(rng.integers(1, min(row_count, 12) + 1)), ties=ties)
            assert_matches_oracle(index, queries[::13], request)
            assert_matches_oracle(index, rows[-2:], request)


@pytest.mark.parametrize("scale", [1e-44, 1e-22, 1, 1e15])
@pytest.mark.parametrize("query_dtype", [np.float32, np.float64])
def test_float32_rounding_skips_no_neighbor(scale, query_dtype, plan_steps):
    """Permutations of one row are equally far from a constant query, but their sums round apart."""
    rng = np.random.default_rng(0)
    rows = rng.permuted(np.tile(rng.random(70), (100, 1)), axis=1)
    rows = (scale * (rows + 1e-7 * rng.random(rows.shape))).astype(np.float32)
    queries = np.full((1, 70), scale / 3, query_dtype)
    assert_matches_oracle(Index(rows), queries, Request(5))
    assert [step.backend for step in plan_steps] == ["direct"]


def test_squares_that_overflow_float32_skip_no_neighbor():
    rows = np.linspace(3e38, 1e30, 50, dtype=np.float32).reshape(-1, 1) * np.float32([1, -1])
    assert_matches_oracle(Index(rows), np.zeros((1, 2), np.float32), Request(3))


@pytest.mark.parametrize("metric", [oracle.manhattan, oracle.cosine, oracle.inner_product])
def test_other_metrics_match_the_oracle(metric, plan_steps):
    values = np.random.default_rng(0).integers(-2, 3, (103, 11)).astype(np.float64)
    index = Index(values[3:], metric.__name__)
    assert_matches_oracle(index, values[:3], Request(4, ties=True), metric=metric)
    assert [step.backend for step in plan_steps] == ["direct"]


def test_a_long_run_of_ties_goes_to_the_planner(plan_steps):
    assert_matches_oracle(Index(np.ones((100, 2))), np.zeros((1, 2)), Request(3, ties=True))
    assert [step.backend for step in plan_steps] == ["brute"]


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (2**53 + 1, "2\\*\\*53")]
)
def test_an_invalid_query_is_still_refused(value, cause):
    with pytest.raises(ValueError, match=f"Input contains.*{cause}"):
        Index(np.eye(3)).find_nearest(np.array([[0, 0, 0], [0, value, 0]]), 1)
