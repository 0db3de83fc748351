import datetime
import pickle

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.datasets import load_wine, make_friedman1
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import (
    AutoKNNClassifier,
    AutoKNNRegressor,
    EditedNearestNeighbours,
    PrototypeClassifier,
)

UNTUNED = {
    "metric": "euclidean",
    "scale": "standard",
    "weights": "uniform",
    "feature_weights": None,
}


def make_orchard_table(row_count, seed):
    """Return a raw table, and labels that depend on "size" and "colour" alone."""
    rng = np.random.default_rng(seed)
    size, colour = rng.normal(size=row_count), rng.choice(["red", "green", "gold"], row_count)
    frame = pl.DataFrame(
        {
            "row": np.arange(1, row_count + 1),
            "size": (1000 + 50 * size).round(1),
            "colour": colour,
            "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.exponential(size=row_count)),
            "washed": rng.random(row_count) < 0.5,
            "picked": [datetime.date(2020, 1, day) for day in rng.integers(1, 30, row_count)],
            "farm": ["ours"] * row_count,
        }
    )
    return frame, np.where((size > 0) ^ (colour == "red"), "keep", "sell")


@pytest.fixture(scope="module")
def model():
    return AutoKNNClassifier().fit(*make_orchard_table(400, 0))


@parametrize_with_checks([AutoKNNClassifier(tie_break="lowest"), AutoKNNRegressor()])
def test_follows_the_estimator_contract(estimator, check):
    check(estimator)


def test_learns_from_a_raw_table_and_reports_how(model):
    assert model.score(*make_orchard_table(300, 1)) > 0.95
    assert {name for name, _ in model.feature_ranking_[:2]} == {"size", "colour"}
    assert list(model.set_aside_) == ["row"]
    assert model.feature_importances_[0] == 0
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert (model.choices_["k"], model.choices_["weights"]) == (model.curve_.k, model.curve_.vote)
    assert model.n_rows_kept_ == 400


def test_needs_only_its_columns_and_copes_with_new_categories(model):
    frame, _ = make_orchard_table(50, 1)
    assert_array_equal(model.predict(frame.select(model.columns_[::-1])), model.predict(frame))
    unusual = frame.with_columns(colour=pl.lit("blue"), size=1e300, noise=None)
    assert_allclose(model.predict_proba(unusual).sum(axis=1), 1)


def test_a_fixed_model_is_plain_knn():
    X, y = load_wine(return_X_y=True)
    model = AutoKNNClassifier(5, **UNTUNED).fit(X, y)
    peer = neighbors.KNeighborsClassifier(5).fit(StandardScaler().fit_transform(X), y)
    assert model.curve_ is None
    assert_allclose(model.predict_proba(None), peer.predict_proba(None))
    assert model.measure_curve().at_vote[0] == pytest.approx(170 / 178)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 3),
        ("metric", "euclidean"),
        ("metric", "chebyshev"),
        ("scale", "minmax"),
        ("weights", "gaussian"),
        ("feature_weights", "influence"),
        ("feature_weights", None),
    ],
)
def test_what_is_fixed_stays_fixed(name, value):
    model = AutoKNNClassifier(**{name: value}).fit(*load_wine(return_X_y=True))
    assert getattr(model, f"{name}_") == value
    assert model.curve_.at_vote.max() > 0.9


def test_the_seed_alone_decides_the_model():
    X, y = make_friedman1(2500, random_state=0)
    one, two, other = (
        AutoKNNRegressor(n_jobs=n_jobs, random_state=seed).fit(X, y)
        for n_jobs, seed in [(1, 0), (2, 0), (1, 1)]
    )
    assert_array_equal(one.transform(X), two.transform(X))
    assert_array_equal(one.curve_.scores, two.curve_.scores)
    assert_array_equal(one.transform(X[7:8]), one.transform(X)[7:8])
    assert not np.array_equal(one.transform(X), other.transform(X))


def test_regression_beats_untuned_knn():
    X, y = make_friedman1(900, noise=1, random_state=0)
    tuned, plain = (
        model.fit(X[:600], y[:600]).score(X[600:], y[600:])
        for model in (AutoKNNRegressor(), AutoKNNRegressor(10, **UNTUNED))
    )
    assert tuned > plain + 0.15


def test_shuffled_labels_score_at_chance():
    rng = np.random.default_rng(0)
    model = AutoKNNClassifier().fit(rng.normal(size=(400, 100)), rng.integers(2, size=400))
    assert abs(model.curve_.plain.mean() - 0.5) < 0.05


@pytest.mark.parametrize("feature_weights", ["auto", "gradient"])
def test_groups_keep_a_subjects_rows_from_predicting_each_other(feature_weights):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 4)
    X, y = rng.normal(size=(150, 5))[groups] + rng.normal(0, 0.01, (600, 5)), groups % 2
    model = AutoKNNClassifier(feature_weights=feature_weights)
    assert model.fit(X, y).curve_.plain.max() > 0.95
    assert model.fit(X, y, groups).curve_.plain.mean() < 0.6


def test_balanced_weights_find_the_rare_class():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.03).astype(int)
    X = rng.normal(size=(4000, 3)) + 1.2 * y[:, None]
    plain, balanced = (
        balanced_accuracy_score(y[1500:], model.fit(X[:1500], y[:1500]).predict(X[1500:]))
        for model in (AutoKNNClassifier(), AutoKNNClassifier(class_weight="balanced"))
    )
    assert balanced > max(0.78, plain + 0.1)


def test_wide_sparse_rows_stay_sparse():
    y = np.arange(120) % 2
    X = sp.random(120, 5000, density=0.002, random_state=0) + sp.eye(2, 5000).tocsr()[y]
    model = AutoKNNClassifier().fit(X[:80], y[:80])
    assert sp.issparse(model.transform(X))
    assert model.score(X[80:], y[80:]) == 1


def test_explanations_give_the_vote_and_the_training_rows(model):
    (frame, y), (queries, _) = make_orchard_table(400, 0), make_orchard_table(5, 1)
    for one, shares in zip(model.explain(queries), model.predict_proba(queries), strict=True):
        assert_array_equal(one.labels, y[one.indices])
        assert one.vote_shares[one.labels == "keep"].sum() == pytest.approx(shares[0])
        assert one.feature_names[: len(model.columns_)].tolist() == model.columns_
        assert_allclose(one.feature_shares.sum(axis=1), 1)
        assert_allclose(model.training_rows(one.indices)["size"], frame["size"][one.indices])


def test_a_plain_model_gives_its_rows_back():
    frame, y = make_orchard_table(40, 0)
    frame = frame.drop("row", "noise")
    model = AutoKNNClassifier(3, **UNTUNED).fit(frame, y)
    assert model.training_rows([4, 2]) == frame[[4, 2]].to_dict(as_series=False)


def test_a_refused_refit_leaves_no_mixture_of_two_models():
    X, y = load_wine(return_X_y=True)
    model = AutoKNNClassifier(3, **UNTUNED).fit(X, y)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(100 * X, np.where(y == 0, np.nan, y))
    assert_array_equal(model.predict_proba(X), expected)


def test_reducers_apply_after_the_weights(model):
    frame, y = make_orchard_table(400, 0)
    edit = EditedNearestNeighbours(sampling_strategy="all")
    edited = model.reduced([edit])
    assert edited.n_rows_kept_ < model.n_rows_kept_ == 400
    for one in edited.explain(frame[:20]):
        assert_array_equal(one.labels, y[one.indices])
        assert edited.training_rows(one.indices) == model.training_rows(one.indices)
    small = edited.reduced([PrototypeClassifier(20)])
    assert small.n_rows_kept_ == 20
    assert small.score(*make_orchard_table(300, 1)) > 0.9
    direct = AutoKNNClassifier(reducers=[edit, PrototypeClassifier(20)]).fit(frame, y)
    assert_array_equal(
        pickle.loads(pickle.dumps(direct)).predict_proba(frame), small.predict_proba(frame)
    )


@pytest.mark.parametrize(("n_prototypes", "k"), [(6, 6), (20, 10)])
def test_choices_after_prototypes_are_those_that_decide(n_prototypes, k):
    X, y = load_wine(return_X_y=True)
    full = AutoKNNClassifier(3, **UNTUNED | {"metric": "manhattan"}).fit(X, y)
    small = full.reduced([PrototypeClassifier(n_prototypes)])
    assert small.choices_ == full.choices_ | {"k": k, "metric": "euclidean", "weights": "softmax"}
    assert len(small.explain(X[:1])[0].indices) == k
    assert (full.n_neighbors_, full.metric_, full.weights_) == (3, "manhattan", "uniform")


@pytest.mark.parametrize("reducer", [EditedNearestNeighbours(), PrototypeClassifier(4)])
def test_a_reduced_model_refuses_leave_one_out(reducer):
    model = AutoKNNClassifier(3, **UNTUNED, reducers=[reducer]).fit(*load_wine(return_X_y=True))
    for method in model.predict, model.predict_proba, model.explain, model.measure_curve:
        with pytest.raises(ValueError, match="every training row"):
            method(None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_neighbors": 40}, "only 39 others"),
        ({"metric": "cosine", "feature_weights": "gradient"}, "Euclidean or Manhattan"),
        ({"metric": "precomputed"}, "no columns"),
        ({"scale": "log"}, "'scale' parameter"),
        ({"class_weight": {"keep": 0, "sell": 0}}, "0 for every class"),
    ],
)
def test_impossible_settings_name_their_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNClassifier(**settings).fit(*make_orchard_table(40, 0))
