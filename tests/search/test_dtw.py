"""Dynamic time warping: exact distances, and bounds that discard no neighbor."""

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin.estimators.series import convert_series
from nearkin.search import (
    Index,
    Request,
    allow_earlier_rows,
    allow_rows,
    exclude_own_group,
    exclude_own_rows,
    require_values,
)
from tests import oracle
from tests.search.checks import assert_matches_matrix

GENERATORS = {
    "walks": lambda rng, shape: rng.normal(size=shape).cumsum(axis=-1),
    "ties": lambda rng, shape: rng.integers(2, size=shape).astype(float),
    "offset": lambda rng, shape: 1e9 + 1e-4 * rng.normal(size=shape),
    # float32 cannot tell these apart, and ranks them wrongly.
    "near_ties": lambda rng, shape: np.sin(np.arange(shape[-1])) + 3e-8 * rng.normal(size=shape),
    "magnitudes": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30),
    "huge": lambda rng, shape: 1e140 * rng.normal(size=shape),
    "tiny": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.choice([-149, -160, -165]),
    "constant": lambda rng, shape: np.full(shape, 3.0),
}
REQUESTS = Request(1), Request(3, ties=True), Request(40)


def generate_series(rng, kind, count, channel_count, lengths):
    return [GENERATORS[kind](rng, (channel_count, rng.integers(*lengths))) for _ in range(count)]


def create_index(series, window):
    table, channel_count = convert_series(series)
    return Index(table, "dtw", {"window": window, "n_channels": channel_count})


@pytest.mark.parametrize("window", [0, 2, 0.07, 0.3, 1.0, 10**30])
@pytest.mark.parametrize(("channel_count", "lengths"), [(1, (13, 14)), (1, (1, 20)), (3, (2, 9))])
def test_distances_equal_the_oracle(window, channel_count, lengths):
    rng = np.random.default_rng(0)
    rows, queries = (generate_series(rng, "walks", n, channel_count, lengths) for n in (11, 4))
    actual = create_index(rows, window).compute_distances(convert_series(queries)[0])
    assert actual.tolist() == [[oracle.dtw(q, row, window) for row in rows] for q in queries]


def test_a_fraction_is_rounded_up_but_not_by_its_representation_error():
    rows = np.eye(100)[[20, 27, 28]]
    for window, expected in (0.07, [0, 0, 2**0.5]), (0.071, [0, 0, 0]):
        assert Index(rows, "dtw", {"window": window}).compute_distances(rows[:1]).tolist() == [
            expected
        ]


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("seed", range(6))
def test_search_equals_the_distance_matrix(kind, seed):
    rng = np.random.default_rng(seed)
    channel_count, length = rng.choice([1, 1, 2]), rng.choice([1, 5, 16, 33])
    row_lengths = length, length + (1, 1, 9)[seed % 3]
    query_lengths = (row_lengths, (length + 4, length + 5), (1, 2 * length + 1))[seed // 2]
    rows = generate_series(rng, kind, rng.choice([45, 1100]), channel_count, row_lengths)
    queries = convert_series(generate_series(rng, kind, 7, channel_count, query_lengths))[0]
    for window in 0, 3, 0.25, 1.0:
        index = create_index(rows, window)
        matrix = index.compute_distances(queries)
        for request in (*REQUESTS, Request(radius=np.sort(matrix[0])[9])):
            assert_matches_matrix(index.search(queries, request), matrix, request)


@pytest.mark.parametrize("scale", [1e-40, 1e8, 1e13, 1e100])
def test_queries_of_another_magnitude(scale):
    rng = np.random.default_rng(0)
    index, queries = Index(rng.normal(size=(70, 12)), "dtw"), scale * rng.normal(size=(5, 12))
    matrix = index.compute_distances(queries)
    for request in Request(2), Request(radius=matrix[0].min()):
        assert_matches_matrix(index.search(queries, request), matrix, request)


def test_filters_apply_inside_the_scan():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 10)).cumsum(axis=1)
    index, queries, own = Index(rows, "dtw", {"window": 2}), rows[:20], np.arange(20)
    matrix, keys, mask = index.compute_distances(queries), np.arange(600) % 7, rows[:, 0] < 1
    for row_filter, allowed in [
        (allow_rows(mask), mask),
        (allow_rows([3, 500]), np.isin(np.arange(600), [3, 500])),
        (exclude_own_rows(own), np.arange(600) != own[:, None]),
        (exclude_own_group(keys, keys[own]) & allow_rows(mask), (keys != keys[own, None]) & mask),
        (allow_earlier_rows(keys, keys[own]), keys < keys[own, None]),
        (require_values(mask[:, None], np.ones((20, 1))), mask),
    ]:
        for request in REQUESTS:
            neighbors = index.search(queries, request, row_filter)
            assert_matches_matrix(neighbors, matrix, request, allowed)


def test_appended_series_may_be_shorter_or_longer():
    rng = np.random.default_rng(0)
    batches = [rng.integers(9, size=(5, length)) for length in (6, 4, 9, 6)]
    index = Index(batches[0], "dtw", {"window": 1})
    for batch in batches[1:]:
        index = index.append_rows(batch)
    index = index.remove_rows(np.array([2]))
    series = [row for batch in batches for row in batch]
    del series[2]
    matrix = np.array([[oracle.dtw(query, row, 1) for row in series] for query in batches[1]])
    assert_matches_matrix(index.search(batches[1], Request(4)), matrix, Request(4))
    np.testing.assert_array_equal(index.rows, convert_series(series)[0])


@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        ([[1, 2, 3], [1, np.nan, 3]], {}, r"Series 1 has a missing value \(NaN\) at step 1"),
        ([[1, 2], [np.nan, np.nan]], {}, "Series 1 has a missing value"),
        ([[1, np.inf]], {}, "infinity"),
        (sp.csr_array(np.eye(2)), {}, "dense series"),
        ([[1, 2]], {"window": 1.5}, "window must be .* not 1.5"),
        ([[1, 2]], {"window": -1}, "window must be"),
        ([[1, 2]], {"window": "10%"}, "window must be"),
        ([[1, 2]], {"radius": 3}, "no setting 'radius'. It takes window"),
    ],
)
def test_invalid_input_is_refused(rows, params, message):
    with pytest.raises(ValueError, match=message):
        Index(rows, "dtw", params)
