"""Approximate search: the recall, exact distances, and answers that depend on the query alone."""

import logging
import pickle
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin.search import Index, Request, allow_rows, exclude_own_group, exclude_own_rows
from tests import oracle
from tests.search.tables import draw_embeddings

K = 10
TOLERANCE = 0.015  # 0.01, and the sampling error of a thousand queries
ROWS, QUERIES, MORE_QUERIES = np.split(draw_embeddings(26_000), [20_000, 21_000])


@cache
def get_index(metric="euclidean"):
    return Index(ROWS, metric).with_target_recall(0.9)


def find_nearest(index, queries=QUERIES, k=K, row_filter=None):
    return index.find_nearest(queries, k, row_filter)[1]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("k", "target"), [(1, 0.9), (10, 0.9), (10, 0.99), (100, 0.95)])
def test_recall_meets_the_target_without_being_exact(metric, k, target):
    index = get_index(metric).with_target_recall(target)
    queries = MORE_QUERIES if k == 1 else QUERIES  # for the same sampling error
    assert target - TOLERANCE <= index.measure_recall(queries, Request(k)) < 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_distances_are_exact_and_ordered(metric):
    distances, indices = get_index(metric).find_nearest(QUERIES[:20], K)
    for query, query_distances, query_indices in zip(QUERIES, distances, indices, strict=False):
        assert len(set(query_indices)) == K
        expected = oracle.kneighbors(ROWS[query_indices], query[None], K, getattr(oracle, metric))
        np.testing.assert_array_equal(expected[1][0], np.arange(K))
        np.testing.assert_allclose(query_distances, expected[0][0], rtol=1e-12)


def test_measured_recall_is_the_overlap_with_the_oracle():
    expected = oracle.kneighbors(ROWS, QUERIES[:50], K)[1]
    found = find_nearest(get_index(), QUERIES[:50])
    overlap = (found[:, :, None] == expected[:, None, :]).any(axis=1).mean()
    assert get_index().measure_recall(QUERIES[:50], Request(K)) == pytest.approx(overlap)


def test_answers_ignore_the_batch_the_threads_and_earlier_queries():
    expected = find_nearest(get_index())
    fresh = Index(ROWS, n_jobs=1).with_target_recall(0.9)
    singly = [find_nearest(fresh, QUERIES[row : row + 1]) for row in range(100)]
    np.testing.assert_array_equal(np.vstack(singly), expected[:100])
    for n_jobs in 1, 3:
        reversed_answers = find_nearest(fresh.with_resources(n_jobs), QUERIES[::-1])
        np.testing.assert_array_equal(reversed_answers[::-1], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_one_query_is_answered_and_checked_as_a_batch_is(metric):
    index, queries = (
        get_index(metric),
        np.vstack([QUERIES[:40], 0 * QUERIES[:1], 1e3 * QUERIES[:1]]),
    )
    for query, *expected in zip(queries, *index.find_nearest(queries, K), strict=True):
        np.testing.assert_array_equal(np.vstack(index.find_nearest(query[None], K)), expected)
    for value, message in (np.nan, "NaN"), (np.inf, "infinity"), (1e200, "too large"):
        with pytest.raises(ValueError, match=message):
            index.find_nearest(np.append(QUERIES[0, 1:], value)[None], K)


def test_a_batch_with_more_probes_than_one_pass_holds(monkeypatch):
    expected = find_nearest(get_index())
    monkeypatch.setattr("nearkin.search.backends.ivf._MAX_PROBE_ENTRIES", 500)
    np.testing.assert_array_equal(find_nearest(get_index()), expected)


def test_a_calibration_in_parts_gives_the_same_answers(monkeypatch):
    expected = find_nearest(get_index())
    monkeypatch.setattr("nearkin.search.approximate._MAX_UNSPLIT_VALUES", 0)
    monkeypatch.setattr("nearkin.search.approximate._PART_VALUES", 9997 * ROWS.shape[1])
    np.testing.assert_array_equal(find_nearest(Index(ROWS).with_target_recall(0.9)), expected)


@pytest.mark.parametrize("fraction", [0.002, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("is_correlated", [False, True])
def test_recall_holds_under_a_mask(fraction, is_correlated):
    keys = ROWS[:, 0] if is_correlated else np.random.default_rng(1).random(len(ROWS))
    mask = keys < np.quantile(keys, fraction)
    assert get_index().measure_recall(QUERIES, Request(K), allow_rows(mask)) >= 0.9 - TOLERANCE
    found = find_nearest(get_index(), row_filter=allow_rows(mask))
    assert mask[found].all()
    by_indices = find_nearest(get_index(), row_filter=allow_rows(np.flatnonzero(mask)))
    np.testing.assert_array_equal(by_indices, found)


def test_recall_holds_for_queries_far_from_the_allowed_class(data_file):
    with np.load(data_file("fashion_mnist.npz")) as data:
        images = data["X"].astype(np.float32)
        is_footwear = np.isin(data["y"][:60_000], [5, 7, 9])
    index = Index(images[:60_000]).with_target_recall(0.95)
    assert index.measure_recall(images[60_000:61_000], Request(K), allow_rows(is_footwear)) >= 0.94


def test_a_mask_that_the_caller_changes_is_read_again():
    mask = np.arange(len(ROWS)) % 4 > 0
    find_nearest(get_index(), row_filter=allow_rows(mask))
    mask[:] = np.roll(mask, 1)
    assert mask[find_nearest(get_index(), row_filter=allow_rows(mask))].all()


def test_leave_one_out_is_approximate_and_groups_are_exact():
    own = np.arange(1000)
    row_filter = exclude_own_rows(own)
    assert (find_nearest(get_index(), ROWS[own], K, row_filter) != own[:, None]).all()
    assert 0.9 - TOLERANCE <= get_index().measure_recall(ROWS[own], Request(K), row_filter) < 1
    groups = np.arange(len(ROWS)) % 7
    by_group = exclude_own_group(groups, groups[own])
    assert get_index().measure_recall(ROWS[own], Request(K), by_group) == 1


def test_recall_of_a_radius_search():
    radius = np.median(Index(ROWS).find_nearest(QUERIES, K)[0][:, -1])
    request = Request(radius=radius)
    assert 0.9 - 2 * TOLERANCE <= get_index().measure_recall(QUERIES, request) < 1
    assert get_index().search(QUERIES, request).distances.max() <= radius


def test_recall_holds_through_updates_that_replace_the_rows():
    rng, index = np.random.default_rng(2), get_index()
    new_rows, new_queries = np.split(draw_embeddings(25_000, seed=5) + 1, [24_000])
    for batch in np.split(new_rows, 12):
        index = index.append_rows(batch).remove_rows(rng.choice(len(index) // 2, 1500, False))
        if len(index) % 1500 == 0:
            for queries in QUERIES, new_queries:
                assert index.measure_recall(queries, Request(K)) >= 0.9 - TOLERANCE


def test_a_pickle_after_updates_gives_the_same_answers_without_a_build(caplog):
    index = get_index().append_rows(QUERIES[:300] + 0.1).remove_rows(np.arange(0, 20_000, 11))
    expected = find_nearest(index)
    restored = pickle.loads(pickle.dumps(index)).with_target_recall(0.9)
    with caplog.at_level(logging.DEBUG, "nearkin.search"):
        np.testing.assert_array_equal(find_nearest(restored), expected)
    assert "calibrated" not in caplog.text
    with caplog.at_level(logging.DEBUG, "nearkin.search"):
        find_nearest(restored, k=3)
    assert "calibrated" in caplog.text


def test_copies_of_rows_do_not_flatter_the_calibration_and_ties_are_kept():
    index = Index(np.tile(ROWS[:8000], (4, 1))).with_target_recall(0.9)
    assert 0.9 - 2 * TOLERANCE <= index.measure_recall(QUERIES, Request(1)) < 1
    assert (index.search(QUERIES, Request(1, ties=True)).sizes == 4).all()
    assert index.search(QUERIES[:1], Request(1, ties=True)).sizes == 4


def test_queries_beyond_the_grid_or_with_too_many_ties_are_searched_exactly():
    rows = ROWS.copy()
    rows[:500] = rows[0]
    index = Index(rows).with_target_recall(0.9)
    queries = np.vstack([rows[:1], 100 * QUERIES[:20], QUERIES[:20] + 1e6])
    np.testing.assert_array_equal(find_nearest(index, queries), find_nearest(Index(rows), queries))
    assert index.search(rows[:1], Request(K, ties=True)).sizes == 500


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: values * np.geomspace(0.001, 1000, values.shape[1], dtype=np.float32),
        lambda values: np.exp(2 * values),
        lambda values: np.clip(values * 20 + 128, 0, 255).astype(np.uint8),
        lambda values: values.astype(float) * 1e-30 + 1e-25,
        lambda values: np.random.default_rng(0).standard_normal(values.shape, np.float32),
        np.zeros_like,
    ],
    ids=["unscaled", "heavy-tailed", "bytes", "tiny", "isotropic", "constant"],
)
def test_recall_holds_on_difficult_values(convert):
    rows, queries = np.split(convert(np.vstack([ROWS, QUERIES])), [len(ROWS)])
    index = Index(rows).with_target_recall(0.95)
    assert index.measure_recall(queries, Request(K)) >= 0.95 - TOLERANCE


def test_rows_that_clipping_brings_near_displace_no_neighbor():
    rows = ROWS * 8 / np.linalg.norm(ROWS, axis=1, keepdims=True)
    rows[:, 0] *= 20
    rows[:20] = QUERIES[:20] * 8 / np.linalg.norm(QUERIES[:20], axis=1, keepdims=True)
    queries = rows[:20].copy()
    rows[:20, 0], queries[:, 0] = 1e4, rows[20:, 0].max()
    index = Index(rows).with_target_recall(0.9)
    assert find_nearest(index, queries, 1).min() >= 20
    assert index.export_ivf_segments()


def test_column_weights():
    weights = np.linspace(0, 40, ROWS.shape[1])
    index = Index(ROWS, "euclidean", {"w": weights}).with_target_recall(0.9)
    assert 0.9 - TOLERANCE <= index.measure_recall(QUERIES, Request(K)) < 1


@pytest.mark.parametrize(
    ("rows", "metric"),
    [(ROWS[:5000], "euclidean"), (ROWS, "manhattan"), (sp.csr_array(ROWS * (ROWS > 2)), "cosine")],
    ids=["small", "other metric", "sparse"],
)
def test_other_tables_are_searched_exactly(rows, metric):
    index = Index(rows, metric).with_target_recall(0.5)
    assert index.measure_recall(QUERIES[:100], Request(K)) == 1
    assert not index.export_ivf_segments()


@pytest.mark.parametrize("target", [0, -0.5, 95, np.nan])
def test_a_target_that_is_no_fraction_is_refused(target):
    with pytest.raises(ValueError, match="target_recall must be above 0 and at most 1"):
        get_index().with_target_recall(target)
