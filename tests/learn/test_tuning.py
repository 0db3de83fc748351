import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.metrics import f1_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from nearkin.learn.objective import create_class_objective, create_regression_objective
from nearkin.learn.splitting import Splitter, encode_groups
from nearkin.learn.tuning import (
    MAX_SCORED_ROWS,
    VOTES,
    find_held_out_neighbors,
    get_candidate_ks,
    get_default_ks,
    score_votes,
)
from nearkin.search import Index


def compute_curve(index, objective, ks=None, votes=VOTES):
    """Score each k and vote by the steps that model selection takes for one space."""
    ks = get_candidate_ks(objective, get_default_ks(objective) if ks is None else ks)
    sample = objective.sample_scored_rows(MAX_SCORED_ROWS, np.random.default_rng(0))
    held_out = find_held_out_neighbors(index, sample.rows, ks[-1].item(), objective.splitter)
    return score_votes(held_out, objective, sample, ks, votes, index.n_jobs or 1)


def make_table(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return X, (X[:, 0] + rng.normal(size=row_count) > 0).astype(np.intp)


@pytest.mark.parametrize("vote", ["uniform", "distance"])
def test_scores_are_those_of_leave_one_out(vote):
    X, y = make_table(100)
    curve = compute_curve(Index(X), create_class_objective(y))
    assert curve.ks.tolist() == list(range(1, 14))
    for k in (1, 5, 13):
        probabilities = (
            neighbors.KNeighborsClassifier(k, weights=vote).fit(X, y).predict_proba(None)
        )
        index = VOTES.index(vote), k - 1
        assert curve.plain[index] == pytest.approx(np.mean(probabilities.argmax(axis=1) == y))
        assert curve.scores[index] == pytest.approx(-2 * np.mean((probabilities[:, 1] - y) ** 2))
    assert curve.score == curve.scores.max()


def test_regression_on_sparse_cosine_rows():
    X, _ = make_table(80)
    curve = compute_curve(
        Index(sp.csr_matrix(X), "cosine"), create_regression_objective(X[:, 0]), [4], ["uniform"]
    )
    peer = neighbors.KNeighborsRegressor(4, metric="cosine").fit(X, X[:, 0])
    assert_allclose(curve.at_vote, np.sqrt(np.mean((peer.predict(None) - X[:, 0]) ** 2)))


def test_scoring_selects_the_objective():
    X, y = make_table(100)
    curve = compute_curve(
        Index(X), create_class_objective(y)._replace(scoring="f1"), [3, 7], ["uniform"]
    )
    peers = (neighbors.KNeighborsClassifier(k).fit(X, y) for k in (3, 7))
    assert_allclose(curve.scores[0], [f1_score(y, peer.predict(None)) for peer in peers])


@pytest.mark.parametrize("n_groups", [2, 25])
def test_a_rows_whole_group_is_left_out(n_groups):
    X, y = make_table(500)
    groups = np.arange(500) % n_groups
    curve = compute_curve(
        Index(X),
        create_class_objective(y)._replace(splitter=Splitter(500, groups)),
        [5],
        ["uniform"],
    )
    peer = neighbors.KNeighborsClassifier(5)
    predicted = cross_val_predict(peer, X, y, groups=groups, cv=LeaveOneGroupOut())
    assert curve.plain[0, 0] == pytest.approx(np.mean(predicted == y))


def test_many_ties_are_sampled_without_favouring_the_first_class():
    y = np.repeat([0, 1], [1000, 3000])
    held_out = find_held_out_neighbors(
        Index(np.zeros((4000, 1))), np.array([0, 3999]), 5, Splitter(4000)
    )
    assert held_out.sizes.max() < 1000
    assert y[held_out.indices].mean() == pytest.approx(0.75, abs=0.01)


def test_large_sets_are_sampled_alike_on_any_number_of_threads():
    X, y = make_table(4000)
    one, two = (
        compute_curve(Index(X, n_jobs=n), create_class_objective(y), [1, 40], ["distance"])
        for n in (1, 2)
    )
    assert_array_equal(one.scores, two.scores)
    assert one.k == 40


def test_impossible_requests_name_their_cause():
    X, y = make_table(5)
    with pytest.raises(ValueError, match="only 4 others"):
        compute_curve(Index(X), create_class_objective(y), [5])
    with pytest.raises(ValueError, match="one group"):
        encode_groups(["a"] * 5, 5)
    with pytest.raises(ValueError, match="each of 5 rows"):
        encode_groups([1, 2], 5)


@pytest.mark.parametrize("scoring", [None, "accuracy", "balanced_accuracy"])
def test_many_classes_are_scored_from_sparse_votes_with_the_same_result(monkeypatch, scoring):
    rng = np.random.default_rng(0)
    y = np.arange(900) % 300
    index = Index(rng.normal(size=(300, 2))[y] + 0.05 * rng.normal(size=(900, 2)))
    objective = create_class_objective(y)._replace(scoring=scoring)
    actual = compute_curve(index, objective, [1, 4], ["distance"])
    monkeypatch.setattr("nearkin.learn.objective._MAX_DENSE_CLASSES", 300)
    expected = compute_curve(index, objective, [1, 4], ["distance"])
    assert_allclose([actual.scores, actual.plain], [expected.scores, expected.plain])
