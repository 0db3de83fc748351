"""The learned embeddings and kriging, through the self-tuning models."""

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone

import nearkin
from nearkin import AutoKNNClassifier, AutoKNNRegressor, PrototypeClassifier, TomekLinks

TRAIN_COUNT = 450


def create_table(row_count=750):
    """Return a frame, and a target that depends on the product of two oblique directions."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(row_count, 6))
    frame = pl.DataFrame(numbers, list("abcdef")).with_columns(
        color=rng.choice(["red", "green"], row_count), vector=rng.normal(size=(row_count, 2))
    )
    a, b, c, d = numbers.T[:4]
    return frame, (a + b) * (c - d) + 0.3 * rng.normal(size=row_count)


X, values = create_table()
labels = np.where(values > 0, "high", "low")
queries = X[TRAIN_COUNT:]


@pytest.fixture(scope="module")
def classifier():
    return AutoKNNClassifier().fit(X[:TRAIN_COUNT], labels[:TRAIN_COUNT])


@pytest.fixture(scope="module")
def regressor():
    return AutoKNNRegressor().fit(X[:TRAIN_COUNT], values[:TRAIN_COUNT])


@pytest.fixture(scope="module")
def mixture():
    """Smooth effects that the weighted space finds, plus an interaction that it misses."""
    y = np.digitize(values + 3 * np.sin(3 * X["e"].to_numpy()), [-1.5, 1.5])
    model = AutoKNNClassifier().fit(X[:TRAIN_COUNT], y[:TRAIN_COUNT])
    assert 0 < model.embedding_share_ < 1
    return model


@pytest.fixture(params=["classifier", "regressor", "mixture"])
def model(request, tmp_path):
    """A copy that has been through a model file."""
    original = request.getfixturevalue(request.param)
    nearkin.save(original, tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    np.testing.assert_array_equal(
        predict_numbers(loaded, queries), predict_numbers(original, queries)
    )
    return loaded


def predict_numbers(model, rows, **options):
    return getattr(model, "predict_proba", model.predict)(rows, **options)


def test_an_embedding_learns_interactions(classifier, regressor):
    for model, y in (classifier, labels), (regressor, values):
        without = clone(model).set_params(embedding=False).fit(X[:TRAIN_COUNT], y[:TRAIN_COUNT])
        assert (model.embedding_, without.embedding_) == ("network", None)
        errors = [1 - fitted.score(queries, y[TRAIN_COUNT:]) for fitted in (model, without)]
        assert errors[0] < 0.85 * errors[1]
        assert {name for name, _ in model.feature_ranking_[:4]} == set("abcd")


@pytest.mark.parametrize("rows", [queries[:40], None], ids=["queries", "left-out"])
def test_explanations_add_up_to_the_prediction(model, rows):
    expected, predictions = predict_numbers(model, rows), model.predict(rows)
    points, stored = (model.transform(part) for part in (X if rows is None else rows, X))
    metric = {"manhattan": "cityblock"}.get(model.metric_, model.metric_)
    for query, why in enumerate(model.explain(rows)):
        is_classifier = hasattr(model, "classes_")
        targets = why.labels[:, None] == model.classes_ if is_classifier else why.labels
        np.testing.assert_allclose(why.vote_shares @ targets, expected[query], atol=1e-9)
        assert why.prediction == predictions[query]
        assert len(set(why.indices)) == len(why.indices)
        assert (np.diff(why.distances) >= 0).all()
        actual = cdist(points[query, None], stored[why.indices], metric)[0]
        np.testing.assert_allclose(why.distances, actual)
        np.testing.assert_allclose(why.feature_shares.sum(axis=1), 1)
        assert list(why.feature_names[: X.width]) == X.columns


def test_a_distance_is_credited_to_the_column_that_differs(classifier):
    query = X[:1].with_columns(pl.col("c") + 0.01)
    (why,) = classifier.explain(query, row_ids=[0])
    assert dict(zip(why.feature_names, why.feature_shares[0], strict=True))["c"] == pytest.approx(1)


def test_answers_do_not_depend_on_the_batch(model):
    singles = [predict_numbers(model, queries[row : row + 1])[0] for row in range(5)]
    np.testing.assert_array_equal(singles, predict_numbers(model, queries)[:5])


def test_updates_and_filters_reach_every_space(model):
    before, y = predict_numbers(model, queries), model.predict(queries)
    model.partial_fit(queries, y)
    assert not np.allclose(predict_numbers(model, queries), before)
    assert model.explain(queries[7:8])[0].indices[0] == TRAIN_COUNT + 7
    is_original = np.arange(len(X)) < TRAIN_COUNT
    np.testing.assert_allclose(predict_numbers(model, queries, row_filter=is_original), before)
    np.testing.assert_allclose(predict_numbers(model.remove(~is_original), queries), before)
    assert model.remove(np.arange(3, TRAIN_COUNT)).explain(queries[:1])[0].indices.max() < 3


@pytest.mark.parametrize("reducer", [TomekLinks(), PrototypeClassifier(12)])
def test_a_reduced_model_keeps_the_better_space(classifier, reducer):
    small = classifier.reduced([reducer])
    np.testing.assert_array_equal(small.transform(queries), classifier.transform(queries))
    assert small.score(queries, labels[TRAIN_COUNT:]) > 0.8
    (why,) = small.explain(queries[:1])
    np.testing.assert_allclose(why.feature_shares.sum(axis=1), 1)
    assert list(small.training_rows(why.indices)) == X.columns


def test_shuffled_labels_validate_at_chance():
    shuffled = np.random.default_rng(1).permutation(labels)
    model = AutoKNNClassifier().fit(X, shuffled)
    assert model.curve_.score < -0.48  # the Brier score of a fair guess is 0.5


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_wide_tables_get_a_linear_embedding(task):
    rng = np.random.default_rng(0)
    classes = np.arange(400) % 4
    # Strong shared factors dominate the plain distance, and say nothing of the class.
    rows = rng.normal(size=(400, 300)) + 2 * rng.normal(size=(400, 5)) @ rng.normal(size=(5, 300))
    if task == "classification":
        model, rows = AutoKNNClassifier(), rows + 0.25 * rng.normal(size=(4, 300))[classes]
    else:
        model, rows = AutoKNNRegressor(), rows + 0.2 * np.outer(classes, rng.normal(size=300))
    assert model.fit(rows[:80], classes[:80]).score(rows[80:], classes[80:]) > 0.8
    assert model.embedding_ == "linear"


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_kriging_solves_the_ordinary_kriging_system(metric):
    rng = np.random.default_rng(0)
    rows, points, row_weight = rng.random((60, 3)), rng.random((5, 3)), rng.uniform(1, 3, 60)
    model = AutoKNNRegressor(
        9, metric=metric, scale="none", weights="kriging", feature_weights=None
    )
    model.fit(rows, rows.sum(axis=1), row_weight=row_weight)
    bandwidth, nugget = model.estimator_.bandwidth, model.estimator_.nugget
    for why in model.explain(points):
        near, weights = rows[why.indices], row_weight[why.indices]
        system = 1 - np.eye(10)
        system[:9, :9] = np.exp(
            -cdist(near, near, metric.replace("manhattan", "cityblock")) / bandwidth
        )
        system[:9, :9] += np.diag(nugget * weights.max() / weights)
        expected = np.linalg.solve(system, [*np.exp(-why.distances / bandwidth), 1])[:9]
        np.testing.assert_allclose(why.vote_shares, expected, atol=1e-8)


def test_kriging_follows_a_slope():
    rows = np.random.default_rng(0).random((600, 4))
    y = np.prod(1 + rows, axis=1)
    models = AutoKNNRegressor(), AutoKNNRegressor(weights="gaussian")
    errors = [1 - model.fit(rows[:200], y[:200]).score(rows[200:], y[200:]) for model in models]
    assert models[0].weights_ == "kriging"
    assert errors[0] < 0.6 * errors[1]
    assert models[0].measure_curve().votes == ("kriging",)


def test_kriging_among_many_equal_rows_is_their_mean():
    rows, y = np.repeat([[0.0], [1.0]], 300, axis=0), np.random.default_rng(0).random(600)
    model = AutoKNNRegressor(weights="kriging", embedding=False).fit(rows, y)
    np.testing.assert_allclose(model.predict([[0.0]]), y[:300].mean())
    np.testing.assert_allclose(model.predict(None)[0], y[1:300].mean())


def test_kriging_refuses_other_metrics():
    with pytest.raises(ValueError, match="Euclidean or Manhattan"):
        AutoKNNRegressor(weights="kriging", metric="cosine").fit(X[:50], values[:50])


def test_k_is_chosen_from_a_list():
    model = AutoKNNClassifier([9, 3, 21]).fit(X[:100], labels[:100])
    assert model.curve_.ks.tolist() == [3, 9, 21]
    assert model.n_neighbors_ in (3, 9, 21)
    for invalid in [], [0, 3], [2.5]:
        with pytest.raises(ValueError, match="n_neighbors"):
            AutoKNNClassifier(invalid).fit(X[:100], labels[:100])


def test_row_weights_count_in_learning_and_in_the_vote():
    rows = np.random.default_rng(0).normal(size=(380, 2))
    is_trusted = np.arange(380) % 3 == 0
    y = np.where(is_trusted, rows[:, 0], rows[:, 1]) > 0
    model = AutoKNNClassifier().fit(rows, y, row_weight=np.where(is_trusted, 1, 0.001))
    assert model.feature_ranking_[0][0] == "x0"
    assert model.score(rows, rows[:, 0] > 0) > 0.85
    model.partial_fit([[2.0, 0.0]], [False], row_weight=[1e9])
    assert not model.predict([[2.0, 0.0]])[0]


def test_the_softmax_temperature_is_tuned_unless_given():
    settings = {
        "weights": "softmax",
        "scale": "none",
        "metric": "euclidean",
        "feature_weights": None,
    }
    rows, y = X[:100, :4].to_numpy(), labels[:100]
    tuned = [AutoKNNClassifier(9, **settings).fit(rows * unit, y) for unit in (1, 1000)]
    assert tuned[1].estimator_.temperature == pytest.approx(1000 * tuned[0].estimator_.temperature)
    assert AutoKNNClassifier(temperature=3, **settings).fit(rows, y).estimator_.temperature == 3


@pytest.mark.parametrize("verbose", [True, False, "auto"])
def test_progress_is_printed_on_request(verbose, capsys):
    AutoKNNClassifier(verbose=verbose).fit(X[:50], labels[:50])
    assert ("Learning feature weights" in capsys.readouterr().err) == (verbose is True)
