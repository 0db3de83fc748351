"""`target_recall` on each kind of model, and in model files."""

import logging
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nearkin
from tests.search.tables import draw_embeddings

ROWS, QUERIES = np.split(draw_embeddings(20_500), [20_000])
LABELS = (ROWS[:, 0] > 0).astype(int)
UNTUNED = {"scale": "none", "weights": "uniform", "feature_weights": None, "embedding": False}


def assert_approximate(model, queries=QUERIES, **options):
    assert 0.77 <= model.measure_recall(queries, **options) < 0.95


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("NearestNeighbors", {}),
        ("KNeighborsClassifier", {"metric": "cosine"}),
        ("KNeighborsRegressor", {}),
        ("KNeighborsTransformer", {}),
        ("RadiusNeighborsClassifier", {"radius": 4.0, "outlier_label": 0}),
        ("RadiusNeighborsRegressor", {"radius": 4.0}),
        ("RadiusNeighborsTransformer", {"radius": 4.0}),
        ("AutoKNNClassifier", {"n_neighbors": 5, **UNTUNED}),
        ("AutoKNNRegressor", {"n_neighbors": 5, **UNTUNED}),
    ],
)
def test_each_model_searches_approximately_until_told_otherwise(name, params):
    model = getattr(nearkin, name)(**params, target_recall=0.8).fit(ROWS, LABELS)
    assert_approximate(model)
    assert model.set_params(target_recall=None).measure_recall(QUERIES) == 1


def test_text_embeddings_are_searched_approximately():
    values = np.vstack([ROWS, QUERIES])
    texts = list(map(str, range(len(values))))
    model = nearkin.TextClassifier(
        5,
        weights="uniform",
        encoder=lambda batch: values[list(map(int, batch))],
        target_recall=0.8,
    )
    assert_approximate(model.fit(texts[: len(ROWS)], LABELS), texts[len(ROWS) :])


def test_novelty_is_approximate_too():
    model = nearkin.KNeighborsClassifier().fit(ROWS, LABELS)
    exact = model.score_novelty(QUERIES)
    errors = model.set_params(target_recall=0.9).score_novelty(QUERIES) - exact
    assert errors.min() >= 0
    assert 0 < errors.mean() < 0.02


def test_votes_and_explanations_come_from_the_neighbors_found():
    model = nearkin.KNeighborsRegressor().fit(ROWS, ROWS[:, 0].astype(float))
    exact = model.kneighbors(QUERIES)[1]
    indices = model.set_params(target_recall=0.8).kneighbors(QUERIES)[1]
    assert (indices != exact).any()
    np.testing.assert_allclose(model.predict(QUERIES), ROWS[indices, 0].astype(float).mean(axis=1))
    assert_array_equal([one.indices for one in model.explain(QUERIES[:50])], indices[:50])
    assert_approximate(model, row_filter=np.arange(len(ROWS)) % 5 > 0)


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_loaded_model_answers_alike_without_a_calibration(tmp_path, caplog, is_updated):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = nearkin.KNeighborsClassifier(target_recall=0.8).fit(mapped, LABELS)
    if is_updated:  # the first batch replaces the lists, and the second stays beside them
        model.partial_fit(ROWS[:4000] + 0.3, LABELS[:4000]).partial_fit(QUERIES + 0.3, LABELS[:500])
        model.remove(np.arange(0, 24_000, 13))
    nearkin.save(model, tmp_path / "model")
    for mmap in False, True:
        with caplog.at_level(logging.DEBUG, "nearkin.search"):
            loaded = nearkin.load(tmp_path / "model", mmap=mmap)
            assert_array_equal(loaded.kneighbors(QUERIES), model.kneighbors(QUERIES))
        assert "calibrated" not in caplog.text
    assert 0.77 <= loaded.partial_fit(QUERIES[:9], LABELS[:9]).measure_recall(QUERIES) < 1


@pytest.mark.parametrize("target", [0, 95, "high"])
def test_a_target_that_is_no_fraction_is_refused(target):
    with pytest.raises(ValueError, match="target_recall"):
        nearkin.NearestNeighbors(target_recall=target).fit(ROWS[:10])


def test_a_pickle_answers_alike_before_the_first_query_after_an_update():
    model = nearkin.NearestNeighbors(target_recall=0.8).fit(ROWS)
    model.partial_fit(ROWS[:4000] + 0.3).partial_fit(QUERIES + 0.3)
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.kneighbors(QUERIES), model.kneighbors(QUERIES))


def test_outlier_labels_follow_the_approximate_novelty_scores():
    rows, queries = np.split(draw_embeddings(43_000), [40_000])
    model = nearkin.KNeighborsClassifier(target_recall=0.5, novelty_threshold=0.9, outlier_label=-1)
    model.fit(rows, (rows[:, 0] > 0).astype(int))
    assert_array_equal(model.predict(queries) == -1, model.score_novelty(queries) > 0.9)


def test_the_training_graph_keeps_its_diagonal():
    rng = np.random.default_rng(0)
    centers = 3 * rng.normal(size=(300, 64))[rng.integers(300, size=30_000)]
    rows = np.float32(centers + rng.normal(size=centers.shape) * rng.uniform(0.3, 2, (30_000, 1)))
    model = nearkin.KNeighborsTransformer(mode="connectivity", target_recall=0.6)
    assert model.fit_transform(rows).diagonal().all()
    assert not model.transform(rows).diagonal().all()  # the search itself misses some
