"""Votes and their count, against a slow reading of the rules."""

from itertools import permutations

import numpy as np
import pytest

from nearkin import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier
from nearkin.estimators import voting
from nearkin.estimators.voting import Vote
from nearkin.search import Index, Request
from tests import oracle


def make_inverse_rule(power):
    return lambda d: (d == 0) * 1.0 if d[0] == 0 else d**-power


def scale_by_farthest(d):
    return d / d[-1] if d[-1] else np.ones(len(d))


def weigh_by_rank(d):
    return np.broadcast_to(np.arange(d.shape[-1], 0.0, -1), d.shape)


FORMULAS = {
    "uniform": np.ones_like,
    "distance": make_inverse_rule(1.0),
    "distance_squared": make_inverse_rule(2.0),
    3.5: make_inverse_rule(3.5),
    "gaussian": lambda d: np.exp(-2 * scale_by_farthest(d) ** 2),
    "triangular": lambda d: 1 - scale_by_farthest(d) * len(d) / (len(d) + 1),
    weigh_by_rank: weigh_by_rank,
}


def compute_oracle_votes(rows, query, k, weights):
    """Return every row's share of the vote: tied rows split the votes of the ranks they occupy."""
    distances, indices = oracle.find_neighbors(rows, query, k, ties=True)
    rank_votes = FORMULAS[weights](distances[:k])
    votes = np.zeros(len(rows))
    for distance, index in zip(distances, indices, strict=True):
        votes[index] = rank_votes[distances[:k] == distance].sum() / (distances == distance).sum()
    return votes / votes.sum()


@pytest.fixture
def grid():
    """Rows, labels and queries on a small grid, where ties and exact matches are common."""
    rng = np.random.default_rng(0)
    return rng.integers(6, size=(70, 2)), rng.integers(3, size=70), rng.integers(7, size=(40, 2))


@pytest.mark.parametrize("weights", FORMULAS)
@pytest.mark.parametrize("k", [1, 4, 70])
def test_probabilities_and_means_follow_the_rules(grid, weights, k):
    X, y, queries = grid
    row_weight = np.linspace(0.5, 3, len(X))
    votes = np.array([compute_oracle_votes(X, query, k, weights) for query in queries]) * row_weight
    votes /= votes.sum(axis=1, keepdims=True)
    classifier = KNeighborsClassifier(k, weights=weights).fit(X, y, row_weight)
    np.testing.assert_allclose(classifier.predict_proba(queries), votes @ np.eye(3)[y])
    regressor = KNeighborsRegressor(k, weights=weights).fit(X, y, row_weight)
    np.testing.assert_allclose(regressor.predict(queries), votes @ y)


@pytest.mark.parametrize("weights", FORMULAS)
@pytest.mark.parametrize("tie_break", voting.TIE_BREAKS)
def test_row_order_changes_no_answer(grid, weights, tie_break):
    X, y, queries = grid
    order = np.random.default_rng(1).permutation(len(X))
    first, second = (
        KNeighborsClassifier(4, weights=weights, tie_break=tie_break).fit(X[rows], y[rows])
        for rows in (np.argsort(y), order)
    )
    shares, predicted = first.predict_proba(queries), first.predict(queries)
    assert np.array_equal(shares, second.predict_proba(queries))
    assert np.array_equal(predicted, second.predict(queries))
    assert np.array_equal(shares[np.arange(len(queries)), predicted], shares.max(axis=1))


@pytest.mark.parametrize("weights", FORMULAS)
@pytest.mark.parametrize("share_ties", [True, False])
def test_one_search_serves_every_smaller_k(grid, weights, share_ties):
    X, y, queries = grid
    deep = Index(X).search(queries, Request(20, ties=True))
    for k in (1, 2, 7, 20):
        shares = voting.compute_probabilities(
            deep, Vote(k, weights, share_ties).compute_votes(deep), y, 3
        )
        model = KNeighborsClassifier(k, weights=weights, share_ties=share_ties).fit(X, y)
        assert np.array_equal(shares, model.predict_proba(queries))


def test_without_shared_ties_the_first_rows_vote(grid):
    X, y, queries = grid
    model = KNeighborsRegressor(4, share_ties=False).fit(X, y)
    assert np.array_equal(model.predict(queries), y[oracle.kneighbors(X, queries, 4)[1]].mean(1))


def test_a_weights_function_sees_all_queries_once(grid):
    X, y, queries = grid
    seen = []
    KNeighborsClassifier(4, weights=seen.append).fit(X, y).predict(queries)
    assert np.array_equal(seen, [oracle.kneighbors(X, queries, 4)[0]])


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_infinite_vote_counts_as_an_exact_match(grid):
    X, y, queries = grid
    own, named = (KNeighborsClassifier(weights=w).fit(X, y) for w in (np.reciprocal, "distance"))
    np.testing.assert_allclose(own.predict_proba(queries), named.predict_proba(queries))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.negative, "negative or NaN"),
        (np.sum, "must return shape"),
        (np.zeros_like, "zero weights"),
    ],
)
@pytest.mark.parametrize("model", [KNeighborsClassifier, KNeighborsRegressor])
def test_a_bad_weights_function_is_named(grid, model, weights, message):
    X, y, queries = grid
    with pytest.raises(ValueError, match=message):
        model(weights=weights).fit(X, y).predict(queries)


def test_extreme_distances_do_not_overflow_the_votes():
    for unit in (1e-100, 1e100):
        model = KNeighborsClassifier(2, weights=4).fit([[unit], [2 * unit]], [0, 1])
        np.testing.assert_allclose(model.predict_proba([[0]]), [[16 / 17, 1 / 17]])


def test_an_exact_match_of_no_weight_leaves_the_other_votes():
    model = KNeighborsClassifier(3, weights="distance")
    model.fit([[0], [1], [3]], [0, 1, 2], row_weight=[0, 1, 1])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0, 0.75, 0.25]])


@pytest.mark.parametrize("model_class", [KNeighborsClassifier, RadiusNeighborsClassifier])
def test_an_exact_match_in_a_class_of_no_weight_leaves_the_other_votes(model_class):
    model = model_class(3, weights="distance", class_weight={0: 0, 2: 2})
    model.fit([[0], [1], [3]], [0, 1, 2], row_weight=[1, 2, 1])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0, 0.75, 0.25]])
    np.testing.assert_allclose(model.explain([[0]])[0].vote_shares, [0, 0.75, 0.25])
    model.set_params(class_weight=[{0: 0}, {1: 0}]).fit([[0], [1], [3]], [[0, 0], [1, 1], [2, 2]])
    assert model.predict([[0], [1]]).tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("labels", [[0, 0, 1], [1, 1, 0]])
def test_rounding_does_not_break_a_split_vote(labels):
    model = KNeighborsClassifier(3).fit([[1], [2], [3]], labels, row_weight=[0.1, 0.2, 0.3])
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]
    assert model.predict([[0]]) == [0]


@pytest.mark.parametrize("costs", [None, 1 - np.eye(3)])
def test_nearest_falls_back_on_the_first_class(costs):
    for y in permutations("abc"):
        model = KNeighborsClassifier(3, tie_break="nearest", cost_matrix=costs)
        assert model.fit([[-1], [1], [2]], y).predict([[0]]) == [min(y[:2])]


@pytest.mark.parametrize("tie_break", voting.TIE_BREAKS)
def test_equal_costs_give_the_majority_class(grid, tie_break):
    X, y, queries = grid
    without_costs = KNeighborsClassifier(4, tie_break=tie_break).fit(X, y)
    costly = KNeighborsClassifier(4, tie_break=tie_break, cost_matrix=1 - np.eye(3)).fit(X, y)
    assert np.array_equal(without_costs.predict(queries), costly.predict(queries))


def test_a_costly_error_moves_the_prediction_but_not_the_probabilities():
    model = KNeighborsClassifier(4, cost_matrix=[[0, 10], [1, 0]])
    model.fit([[0], [1], [2], [3]], ["ill", "well", "well", "well"])
    assert model.predict([[2]]) == ["ill"]
    assert model.predict_proba([[2]]).tolist() == [[0.25, 0.75]]


@pytest.mark.parametrize("model", [KNeighborsClassifier(70), RadiusNeighborsClassifier(99)])
def test_balanced_classes_have_equal_total_votes(grid, model):
    X, y, queries = grid
    model.set_params(class_weight="balanced").fit(X, y, row_weight=np.arange(1.0, 71))
    np.testing.assert_allclose(model.predict_proba(queries), 1 / 3)


def test_class_weights_equal_the_same_row_weights(grid):
    X, y, queries = grid
    by_class = KNeighborsClassifier(class_weight={0: 2, 2: 0.5}).fit(X, y)
    by_row = KNeighborsClassifier().fit(X, y, np.array([2, 1, 0.5])[y])
    np.testing.assert_allclose(by_class.predict_proba(queries), by_row.predict_proba(queries))


@pytest.mark.parametrize("k", [1, 4, 7])
def test_the_median_counts_weights_as_repeats(k):
    rng = np.random.default_rng(k)
    X, y, queries = rng.normal(size=(50, 2)), rng.normal(size=(50, 2)), rng.normal(size=(30, 2))
    repeats = rng.integers(1, 4, size=50)
    model = KNeighborsRegressor(k, average="median").fit(X, y, row_weight=repeats)
    nearest = oracle.kneighbors(X, queries, k)[1]
    expected = [np.median(np.repeat(y[rows], repeats[rows], axis=0), axis=0) for rows in nearest]
    np.testing.assert_allclose(model.predict(queries), expected)


def test_the_median_skips_rows_with_no_vote():
    model = KNeighborsRegressor(3, average="median").fit([[0], [1], [2]], [1, 2, 9], [1, 0, 1])
    assert model.predict([[0]]) == [5]
