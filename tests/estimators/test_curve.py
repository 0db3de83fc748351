"""`measure_curve` against one `predict` for each k."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import get_scorer, make_scorer, top_k_accuracy_score

from nearkin import AutoKNNClassifier, KNeighborsClassifier, KNeighborsRegressor

KS = [1, 2, 3, 4, 7, 12, 20]


def make_rows(row_count, level_count=4, seed=0):
    """Rows on a grid, so that distances and votes often tie."""
    rng = np.random.default_rng(seed)
    X = rng.integers(level_count, size=(row_count, 2)).astype(float)
    return X, (X[:, 0] + rng.integers(4, size=row_count)).astype(int) % 7


def fit_each_k(model, X, y, **options):
    return [clone(model).set_params(n_neighbors=k).fit(X, y, **options) for k in KS]


@pytest.mark.parametrize("level_count", [3, 30])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"tie_break": "nearest"},
        {"share_ties": False},
        {"weights": "distance", "tie_break": "nearest"},
        {"weights": "softmax", "class_weight": "balanced"},
        {"weights": "gaussian"},
        {"weights": lambda distances: 1 / (1 + distances)},
        {"cost_matrix": {(1, 2): 5, (3, 0): 0.1}},
    ],
)
def test_a_classifier_scores_as_predict_does(params, level_count):
    (X, y), (queries, actual) = make_rows(300, level_count), make_rows(200, level_count, 1)
    models = fit_each_k(KNeighborsClassifier(**params), X, y)
    curve = models[0].measure_curve(X=queries, y=actual, n_neighbors=KS)
    assert_allclose(curve.at_vote, [model.score(queries, actual) for model in models])
    truth = actual[:, None] == models[0].classes_
    briers = [((model.predict_proba(queries) - truth) ** 2).sum(axis=1).mean() for model in models]
    assert_allclose(-curve.scores[0], briers)
    left_out = models[0].measure_curve(n_neighbors=KS, scoring="accuracy")
    assert_allclose(left_out.scores[0], [np.mean(model.predict(None) == y) for model in models])


@pytest.mark.parametrize("level_count", [3, 30])
@pytest.mark.parametrize("params", [{}, {"weights": "distance"}, {"average": "median"}])
def test_a_regressor_scores_as_predict_does(params, level_count):
    (X, y), (queries, actual) = make_rows(300, level_count), make_rows(200, level_count, 1)
    y, weights = y + np.linspace(0, 1, 300), 1.0 + np.arange(300) % 2
    models = fit_each_k(KNeighborsRegressor(**params), X, y, row_weight=weights)
    curve = models[0].measure_curve(X=queries, y=actual, n_neighbors=KS, scoring="r2")
    assert_allclose(curve.scores[0], [model.score(queries, actual) for model in models])
    errors = [np.average((model.predict(None) - y) ** 2, weights=weights) for model in models]
    assert_allclose(models[0].measure_curve(n_neighbors=KS).at_vote, np.sqrt(errors))


@pytest.mark.parametrize(
    "scoring",
    [
        "f1_macro",
        "neg_log_loss",
        make_scorer(top_k_accuracy_score, k=5, response_method="predict_proba"),
    ],
)
def test_any_scorer_gives_its_own_score(scoring):
    (X, y), (queries, actual) = make_rows(300), make_rows(200, seed=1)
    X, queries = sp.csr_array(X), sp.csr_array(queries)
    models = fit_each_k(KNeighborsClassifier(tie_break="nearest"), X, y)
    curve = models[0].measure_curve(X=queries, y=actual, n_neighbors=KS, scoring=scoring)
    assert_allclose(curve.scores[0], [get_scorer(scoring)(m, queries, actual) for m in models])


@pytest.mark.parametrize("weights", ["uniform", "triangular"])
def test_top_n_accuracy_counts_only_classes_that_have_a_vote(weights):
    (X, y), (queries, actual) = make_rows(300, 30), make_rows(200, 30, 1)
    models, expected = fit_each_k(KNeighborsClassifier(weights=weights), X, y), []
    for model in models:
        probabilities = model.predict_proba(queries).round(10)
        top = np.argsort(-probabilities, axis=1, kind="stable")[:, :3]
        has_vote = probabilities[np.arange(200), actual] > 0
        expected.append(np.mean((top == actual[:, None]).any(axis=1) & has_vote))
    curve = models[0].measure_curve(X=queries, y=actual, n_neighbors=KS, scoring="top_3_accuracy")
    assert_allclose(curve.scores[0], expected)
    assert "Top-3 accuracy" in repr(curve)


def test_no_row_is_scored_by_its_copy_or_its_group():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(200, 4)), (2, 1)), np.tile(rng.integers(2, size=200), 2)
    assert KNeighborsClassifier().fit(X, y).measure_curve().at_vote[0] < 0.62
    model = KNeighborsClassifier().fit(X + rng.normal(size=X.shape) / 1000, y)
    assert model.measure_curve().at_vote[0] == 1
    assert model.measure_curve(np.arange(400) % 200).at_vote[0] < 0.62


def test_an_unseen_label_counts_as_an_error():
    model = KNeighborsClassifier(1).fit([[0], [1]], ["a", "c"])
    curve = model.measure_curve(X=[[0], [1], [1], [1]], y=["a", "b", "c", "d"], n_neighbors=[1])
    assert curve.at_vote.tolist() == [0.5]


def test_a_self_tuned_model_takes_held_out_rows():
    X, y = load_iris(return_X_y=True)
    model = AutoKNNClassifier(feature_weights=None).fit(X[::2], y[::2])
    curve = model.measure_curve(X=X[1::2], y=y[1::2], n_neighbors=[model.n_neighbors_])
    assert curve.at_vote[0] == pytest.approx(model.score(X[1::2], y[1::2]))


def test_a_curve_is_a_table():
    curve = (
        KNeighborsClassifier().fit(*load_iris(return_X_y=True)).measure_curve(n_neighbors=[5, 1])
    )
    assert repr(curve).splitlines()[2:] == [
        "k  Accuracy  neg_brier_score",
        "1     96.0%            -0.08",
        f"5     96.7%         {curve.score:.4g}  best",
    ]
    assert "96.7%</td>" in curve._repr_html_()
    assert curve.to_frame().row(0) == (1, "uniform", 0.96, pytest.approx(-0.08))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [[0]]}, "both X and y"),
        ({"groups": [[0], [1], [2]]}, "by keyword"),
        ({"n_neighbors": [3]}, "only 2 rows"),
        ({"n_neighbors": [0, 1]}, "positive integers"),
        ({"X": [[0]], "y": ["a"]}, "text and numbers"),
    ],
)
def test_impossible_requests_name_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(1).fit([[0], [1], [2]], [0, 1, 1]).measure_curve(**arguments)
