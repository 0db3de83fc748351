import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import KNeighborsClassifier, PrototypeClassifier
from nearkin.learn.prototypes.initialization import apportion_counts
from nearkin.learn.prototypes.sizing import find_min_count
from nearkin.learn.prototypes.training import TrainingData
from tests import oracle

each_metric = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[::2], y[::2], X[1::2], y[1::2]


def make_checkerboard(count, seed=0):
    """Sixteen tight blobs on a grid, with the classes of a chessboard."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(4, size=(count, 2))
    return cells + rng.normal(scale=0.1, size=(count, 2)), cells.sum(axis=1) % 2


def make_imbalanced(count, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.random(count) < 0.04).astype(int)
    return rng.normal(size=(count, 2)) + 1.2 * y[:, None], y


@parametrize_with_checks([PrototypeClassifier(0.1, tie_break="lowest")])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_one_unrefined_centre_is_the_weighted_mean(digits):
    X, y, *_ = digits
    weights = np.random.default_rng(0).random(len(y))
    model = PrototypeClassifier(1, refine=False).fit(X, y, row_weight=weights)
    means = [np.average(X[y == label], axis=0, weights=weights[y == label]) for label in range(10)]
    np.testing.assert_allclose(model.prototypes_, means, atol=1e-4)


@each_metric
def test_refinement_beats_k_means(digits, metric):
    X, y, queries, answers = digits
    plain, refined = (
        PrototypeClassifier(15, refine, metric=metric).fit(X, y).score(queries, answers)
        for refine in (False, True)
    )
    assert refined > max(plain + 0.02, 0.95)


def test_probabilities_follow_the_documented_vote(digits):
    X, y, queries, _ = digits
    model = PrototypeClassifier(40).fit(X, y)
    distances, near = oracle.kneighbors(model.prototypes_, queries, 10)
    votes = model.prototype_weights_[near] * np.exp(-(distances**2) / model.temperature_)
    totals = np.einsum("qk,qkc->qc", votes, np.eye(10)[model.prototype_labels_[near]])
    shares = model.predict_proba(queries)
    np.testing.assert_allclose(shares, totals / totals.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(model.predict(queries), shares.argmax(axis=1))
    np.testing.assert_allclose(model.predict_proba(1e6 * queries).sum(axis=1), 1)


def test_explanations_add_up_to_the_probabilities():
    X, y = make_checkerboard(400)
    frame, labels = pd.DataFrame(X, columns=["a", "b"]), np.array(["dark", "light"])[y]
    model = PrototypeClassifier(20, class_weight={"dark": 3}).fit(frame, labels)
    queries = frame[:20] + 0.4
    answers = model.explain(queries), model.predict(queries), model.predict_proba(queries)
    for query, why, label, shares in zip(queries.to_numpy(), *answers, strict=True):
        assert why.prediction == label
        assert why.vote_shares[why.labels == "dark"].sum() == pytest.approx(shares[0])
        assert why.distances == pytest.approx(
            oracle.euclidean(model.prototypes_[why.indices], query)
        )
        assert why.feature_names.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("asked", "count"), [(25, 25), (0.05, 45), (3, 10), (1.0, 899), (10**9, 899)]
)
def test_counts_and_fractions(digits, asked, count):
    model = PrototypeClassifier(asked, refine=False).fit(*digits[:2])
    assert model.prototypes_.shape == (count, 64)
    assert set(model.prototype_labels_) == set(range(10))


def test_harder_classes_get_more_centres():
    y = np.arange(900) % 3
    X = np.random.default_rng(0).normal(size=(900, 2)) + np.array([0, 1, 50])[y, None]
    counts = np.bincount(PrototypeClassifier(30, refine=False).fit(X, y).prototype_labels_)
    assert min(counts[:2]) > 2 * counts[2] > 0


def test_apportioning_keeps_within_limits():
    counts = apportion_counts(np.array([100, 3, 1, 1e-9]), 23, np.array([2, 99, 99, 99]))
    assert counts.tolist() == [2, 15, 5, 1]


def test_auto_keeps_about_one_centre_a_blob():
    model = PrototypeClassifier().fit(*make_checkerboard(4000))
    assert len(model.prototypes_) <= 24
    assert model.score(*make_checkerboard(1000, seed=1)) > 0.99


def test_auto_matches_full_knn(digits):
    X, y, queries, answers = digits
    model = PrototypeClassifier(refine=False).fit(X, y)
    assert 10 < len(model.prototypes_) <= len(y) // 2
    assert (
        model.score(queries, answers) > KNeighborsClassifier().fit(X, y).score(*digits[2:]) - 0.01
    )


@pytest.mark.parametrize(("needed", "expected"), [(1, 3), (4, 4), (50, 57), (96, 96)])
def test_the_count_is_bisected(needed, expected):
    assert find_min_count(lambda count: count, needed, 3, 100) == expected


def test_the_best_count_is_used_if_none_suffices():
    assert find_min_count(lambda count: -abs(count - 25), 1, 3, 100) == 24


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e60, 0), (1, 1.7e9)])
def test_units_do_not_matter(digits, scale, shift):
    X, y, queries, _ = digits
    plain = PrototypeClassifier(20).fit(X, y).predict_proba(queries)
    moved = PrototypeClassifier(20).fit(X * scale + shift, y)
    np.testing.assert_allclose(moved.predict_proba(queries * scale + shift), plain, atol=0.01)


@pytest.mark.parametrize("wild", [1e9, 1e30])
def test_one_outlier_does_not_lower_the_score(digits, wild):
    X, y, queries, answers = digits
    X = X.copy()
    X[5, 20] = wild
    assert PrototypeClassifier(40).fit(X, y).score(queries, answers) > 0.95


def test_cosine_ignores_length(digits):
    X, y, queries, _ = digits
    lengths = 2.0 ** (np.arange(len(X)) % 9)[:, None]
    plain, long = (
        PrototypeClassifier(20, metric="cosine").fit(rows, y) for rows in (X, X * lengths)
    )
    np.testing.assert_array_equal(plain.predict(queries), long.predict(3 * queries))
    np.testing.assert_allclose(np.linalg.norm(long.prototypes_, axis=1), 1, rtol=1e-6)


@each_metric
def test_sparse_rows_are_as_good_as_dense(digits, metric):
    X, y, queries, answers = digits
    model = PrototypeClassifier(20, metric=metric).fit(sp.csr_array(X), y)
    np.testing.assert_array_equal(model.predict(sp.csr_array(queries)), model.predict(queries))
    assert model.score(queries, answers) > 0.95


def make_documents(count, seed=0):
    """Rows of 20 words from 3,000, a third of them from their class's own 300."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=[0.7, 0.2, 0.1])
    words = rng.integers(3000, size=(count, 20))
    words[:, :7] = words[:, :7] % 300 + 300 * y[:, None]
    cells = np.repeat(np.arange(count), 20), words.ravel()
    return sp.csr_array((np.ones(words.size), cells), shape=(count, 3000)), y


@each_metric
def test_wide_sparse_rows(metric):
    rows, y = make_documents(900)
    centres = np.random.default_rng(0).normal(size=(12, 3000))
    data = TrainingData(rows[:100], y[:100], np.ones(100), metric, None)
    expected = data.build_index(centres).find_nearest(data.rows.toarray(), 5)
    np.testing.assert_allclose(data.find_nearest(centres, 5), expected)
    assert PrototypeClassifier(3, metric=metric).fit(rows, y).score(*make_documents(300, 1)) > 0.9


def test_too_many_dense_centres_of_sparse_rows_are_refused():
    with pytest.raises(ValueError, match="past the limit"):
        PrototypeClassifier(200).fit(sp.eye_array(300, 10**6), np.arange(300) % 2)


def test_the_seed_alone_decides_the_model(digits):
    X, y, *_ = digits
    first, again, other = (
        PrototypeClassifier(30, random_state=seed, n_jobs=n_jobs).fit(X, y).prototypes_
        for seed, n_jobs in [(1, 1), (1, 3), (2, 1)]
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("refine", [False, True])
def test_balanced_weights_find_the_rare_class(refine):
    (X, y), (queries, answers) = make_imbalanced(3000), make_imbalanced(3000, seed=1)
    plain, balanced = (
        PrototypeClassifier(10, refine, class_weight=weight).fit(X, y).predict(queries)
        for weight in (None, "balanced")
    )
    assert (plain == answers).mean() > 0.94
    assert recall_score(answers, balanced, average=None).min() > 0.65


def test_rows_of_no_weight_are_ignored(digits):
    X, y, queries, _ = digits
    counted = (y != 3) & (np.arange(len(y)) % 4 > 0)
    weighted = PrototypeClassifier(0.03).fit(X, y, row_weight=counted)
    dropped = PrototypeClassifier(0.03).fit(X[counted], y[counted])
    expected = np.insert(dropped.predict_proba(queries), 3, 0, axis=1)
    np.testing.assert_allclose(weighted.predict_proba(queries), expected)


def test_copies_share_a_centre_and_keep_their_proportions():
    X, y = (
        np.repeat([[0], [0], [5], [5]], [300, 100, 20, 380], axis=0),
        np.repeat([0, 1, 0, 1], [300, 100, 20, 380]),
    )
    for refine in False, True:
        model = PrototypeClassifier(50, refine).fit(X, y)
        assert len(model.prototypes_) == 4
        assert model.predict_proba([[0], [5]])[:, 0] == pytest.approx([0.75, 0.05], abs=0.06)


@each_metric
@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[1, 2]], ["a"]),
        ([[1, 0], [0, 1], [-1, 0]], ["a", "b", "c"]),
        ([[1, 0], [2, 1], [3, 0]], ["a", "a", "a"]),
        ([[1, 0]] * 9 + [[0, 1]], ["a"] * 9 + ["b"]),
        ([[0, 0]] * 3, ["a", "a", "a"]),
    ],
)
def test_tiny_tables(X, y, metric):
    model = PrototypeClassifier(metric=metric).fit(X, y)
    assert model.predict(X).tolist() == y
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize(
    ("settings", "row_weight", "message"),
    [
        ({"n_prototypes": 0}, None, "n_prototypes"),
        ({"n_prototypes": 1.5}, None, "n_prototypes"),
        ({"metric": "manhattan"}, None, "metric"),
        ({}, np.zeros(50), "zero weight"),
        ({}, -np.ones(50), "not negative"),
    ],
)
def test_bad_settings_are_named(settings, row_weight, message):
    with pytest.raises(ValueError, match=message):
        PrototypeClassifier(**settings).fit(*make_checkerboard(50), row_weight=row_weight)
