import gc
import io
import weakref

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score

import nearkin
from nearkin import (
    AutoKNNClassifier,
    AutoKNNRegressor,
    KNeighborsClassifier,
    KNeighborsRegressor,
    TextClassifier,
)

THRESHOLD = {"novelty_threshold": 0.95, "outlier_label": "unknown"}


def make_rows(row_count, seed=0):
    """The label depends on the first of four columns alone."""
    X = np.random.default_rng(seed).normal(50, 10, size=(row_count, 4))
    return X, (X[:, 0] > 50).astype(int)


def save_and_load(model):
    nearkin.save(model, file := io.BytesIO())
    return nearkin.load(io.BytesIO(file.getvalue()))


def test_a_regressor_ranks_the_mean_distance_to_three_rows():
    (X, y), (queries, _) = make_rows(50), make_rows(20, 1)
    left_out = np.sort(cdist(X, X), axis=1)[:, 1:4].mean(axis=1)
    distances = np.sort(cdist(queries, X), axis=1)[:, :3].mean(axis=1)
    expected = (left_out < distances[:, None]).mean(axis=1)
    assert_allclose(KNeighborsRegressor().fit(X, y).score_novelty(queries), expected)
    precomputed = KNeighborsRegressor(metric="precomputed").fit(cdist(X, X), y)
    assert_allclose(precomputed.score_novelty(cdist(queries, X)), expected)
    sparse = KNeighborsRegressor().fit(sp.csr_array(X), y)
    assert_allclose(sparse.score_novelty(sp.csr_array(queries)), expected)
    assert_allclose(sparse.score_novelty(None), left_out.argsort().argsort() / 50)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_training_row_is_left_out_of_its_class_centroid(metric):
    X, y = np.random.default_rng(0).normal(size=(30, 40)), np.append(np.arange(29) % 4, 9)

    def measure(row):
        others, labels = np.delete(X, row, axis=0), np.delete(y, row)
        centroids = [others[labels == label].mean(axis=0) for label in set(labels)]
        distance = np.sort(cdist(X[[row]], others, metric)[0])[:3].mean()
        return np.clip(cdist(X[[row]], centroids, metric).min(), distance / 2, distance)

    expected = np.argsort(list(map(measure, range(30)))).argsort() / 30
    assert_allclose(KNeighborsClassifier(metric=metric).fit(X, y).score_novelty(None), expected)


@pytest.mark.parametrize(
    "model",
    [KNeighborsClassifier(), AutoKNNClassifier(), AutoKNNRegressor(embedding=False)],
    ids=repr,
)
@pytest.mark.parametrize("copy_count", [1, 2])
def test_ordinary_rows_score_evenly(model, copy_count):
    X, y = make_rows(500)
    model = clone(model).fit(np.tile(X, (copy_count, 1)), np.tile(y, copy_count))
    scores = model.score_novelty(make_rows(2000, 1)[0])
    assert_allclose(np.quantile(scores, [0.25, 0.5, 0.9]), [0.25, 0.5, 0.9], atol=0.07)


def test_the_middle_of_a_ring_is_novel_though_it_is_the_centroid():
    angles = np.random.default_rng(0).uniform(0, 7, 300)
    model = KNeighborsClassifier().fit(np.c_[np.cos(angles), np.sin(angles)], np.zeros(300))
    assert model.score_novelty([[0, 0]]) == 1


def test_a_wrong_unit_is_seen_in_a_dropped_column_that_queries_may_also_omit():
    X, y = make_rows(300)
    frame = pl.DataFrame(X, schema=list("abcd"))
    model = AutoKNNClassifier(feature_weights="gradient").fit(frame, y)
    assert "d" not in model.columns_
    row = pl.DataFrame(dict.fromkeys("abcd", 50.0))
    for candidate in model, save_and_load(model):
        assert candidate.score_novelty(row.drop("d")) == candidate.score_novelty(row) < 0.9
        for name in "ad":
            for factor in 0.001, 12:
                wrong = row.with_columns(pl.col(name) * factor)
                assert candidate.score_novelty(wrong) == 1
                assert candidate.score_novelty(wrong.to_numpy()) == 1
    model.partial_fit(pl.concat([wrong] * 4), [0] * 4)
    assert model.score_novelty(wrong) < 0.9


def test_heavy_tails_and_rare_values_do_not_make_ordinary_rows_novel():
    rng = np.random.default_rng(0)
    X = np.hstack([rng.lognormal(0, 2, (1200, 100)), rng.random((1200, 200)) < 0.004])
    model = AutoKNNClassifier(3, feature_weights=None).fit(X[:200], np.arange(200) % 2)
    assert np.mean(model.score_novelty(X[200:]) > 0.95) < 0.1


@pytest.mark.parametrize("model", [KNeighborsClassifier(), AutoKNNClassifier()], ids=repr)
def test_a_calibrated_threshold_rejects_its_share_and_is_saved(model):
    (X, y), (queries, labels) = make_rows(100), make_rows(6000, 1)
    model = clone(model).set_params(**THRESHOLD).fit(X, y).calibrate(queries[:3000])
    predicted = save_and_load(model).predict(queries[3000:])
    is_rejected = predicted == "unknown"
    assert 0.04 <= is_rejected.mean() <= 0.06
    assert_array_equal(is_rejected, model.score_novelty(queries[3000:]) > 0.95)
    assert set(predicted) == {0, 1, "unknown"}
    assert model.score(queries[3000:], labels[3000:]) == np.mean(predicted == labels[3000:])
    assert_allclose(model.predict_proba(queries).sum(axis=1), 1)


def test_a_threshold_on_many_rows_equals_the_scores():
    (X, y), (queries, _) = make_rows(45_000), make_rows(500, 1)
    model = KNeighborsClassifier(novelty_threshold=0.8, outlier_label=-1).fit(X, y)
    predicted = model.predict(queries)
    assert predicted.dtype.kind == "i"
    assert_array_equal(predicted == -1, model.score_novelty(queries) > 0.8)


def test_scores_follow_updates_and_keep_no_model_alive():
    X, y = make_rows(100)
    model = KNeighborsClassifier().fit(X, y)
    assert model.score_novelty(X[:1] + 500) == 1
    index = weakref.ref(model._index)
    assert model.partial_fit(X + 500, y).score_novelty(X[:1] + 500) < 0.9
    gc.collect()
    assert index() is None


@pytest.mark.parametrize(
    "reducer", [nearkin.TomekLinks(), nearkin.PrototypeClassifier(8)], ids=repr
)
def test_reduced_models_score_novelty(reducer):
    model = save_and_load(AutoKNNClassifier(reducers=[reducer], **THRESHOLD).fit(*make_rows(200)))
    queries, _ = make_rows(500, 1)
    assert np.mean(model.predict(queries) == "unknown") < 0.12
    assert model.predict([[50, 50, 900, 50]]) == "unknown"


def test_unknown_words_make_a_document_novel():
    rng = np.random.default_rng(0)
    topics = {"food": "apple pie bread soup rice cake", "motor": "car wheel brake fuel road tyre"}
    labels = list(topics) * 30
    documents = [" ".join(["the", *rng.choice(topics[label].split(), 3)]) for label in labels]
    model = TextClassifier(**THRESHOLD).fit(documents, labels)
    queries = ["the apple pie soup", "the apple pie soup quark gluon boson lepton meson", "", "zzz"]
    assert model.predict(iter(queries)).tolist() == ["food", "unknown", "unknown", "unknown"]


def test_errors_name_what_is_missing():
    with pytest.raises(NotFittedError):
        KNeighborsClassifier().score_novelty([[0]])
    with pytest.raises(ValueError, match="needs an outlier_label"):
        KNeighborsClassifier(novelty_threshold=0.9).fit(*make_rows(9))
    with pytest.raises(ValueError, match="novelty_threshold"):
        KNeighborsClassifier(novelty_threshold=95, outlier_label=0).fit(*make_rows(9))
    model = KNeighborsClassifier(1).fit([[0]], [0])
    with pytest.raises(ValueError, match=r"Call calibrate\(X\)"):
        model.score_novelty([[1]])
    assert model.calibrate([[1], [3]]).score_novelty([[2]]) == 0.5


def test_a_passenger_aged_300(data_file):
    table = nearkin.read_table(data_file("titanic.csv"))
    X = table.drop("survived")
    model = AutoKNNClassifier(embedding=False).fit(X[:700], table["survived"][:700])
    assert np.mean(model.score_novelty(X[700:]) > 0.95) < 0.1
    assert (model.score_novelty(X[700:].with_columns(age=300)) == 1).all()


def test_unknown_intents_are_told_from_known_ones(data_file):
    data = np.load(data_file("clinc_minilm.npz"))
    is_kept = np.arange(3000) % 20 < 5
    model = KNeighborsClassifier().fit(data["X"][is_kept], data["y"][is_kept])
    scores = model.score_novelty(np.vstack([data["X_test"], data["X_unknown"]]))
    assert len(model.predict(None)) == 750  # the rows are float16
    assert roc_auc_score(np.arange(5500) >= 4500, scores) > 0.93


def test_series_explain_the_vote_of_a_novel_row_and_keep_an_unaffected_calibration():
    X, y = make_rows(60)
    settings = {"weights": "uniform", "window": 0, "normalize": False, "derivative": 0}
    model = nearkin.TimeSeriesClassifier(1, **settings, **THRESHOLD).fit(X[:30], y[:30])
    query = X[:1] + 1000
    assert model.predict(query).tolist() == ["unknown"]
    (explanation,) = model.explain(query)
    assert explanation.prediction == explanation.labels[0]
    assert len(model.calibrate(X[30:], y[30:]).remove([]).predict_set(query)) == 1
