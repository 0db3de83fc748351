"""TimeSeriesClassifier."""

import numpy as np
import pytest
from sklearn.utils import estimator_checks

import nearkin
from nearkin import TimeSeriesClassifier

STEPS = np.arange(40)
PLAIN = {"normalize": False, "derivative": 0}


def generate_bumps(seed, count=60, max_shift=8, noise=0.05):
    """A narrow or a wide bump, shifted in time."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    centers = 20 + rng.uniform(-max_shift, max_shift, (count, 1))
    X = (1 + 0.3 * y[:, None]) * np.exp(-(((STEPS - centers) / 2) ** 2))
    return X + noise * rng.normal(size=X.shape), y


def generate_walks(seed, count=60, channel_count=2):
    """Series of unequal length whose classes overlap, so that several distances vote."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 3
    shapes = [(channel_count, length) for length in rng.integers(8, 14, count)]
    X = [rng.normal(0.3 * c, 1 + c / 3, s).cumsum(axis=1) for c, s in zip(y, shapes, strict=True)]
    return X, np.array(["a", "b", "c"])[y]


@pytest.fixture(scope="module")
def mixed_model():
    model = TimeSeriesClassifier().fit(*generate_walks(0))
    assert len(model.voters_) > 1
    return model


def test_given_settings_are_those_of_the_plain_classifier():
    (X, y), (queries, _) = generate_bumps(0, noise=0.5), generate_bumps(1)
    vote = {"n_neighbors": 4, "weights": "distance", "class_weight": {0: 3}}
    model = TimeSeriesClassifier(window=3, **vote, **PLAIN).fit(X, y)
    plain = nearkin.KNeighborsClassifier(metric="dtw", metric_params={"window": 3}, **vote).fit(
        X, y
    )
    assert model.curve_ is None
    for arguments in {"X": queries}, {"X": None}, {"X": queries, "row_filter": np.arange(60) > 9}:
        np.testing.assert_allclose(
            model.predict_proba(**arguments), plain.predict_proba(**arguments)
        )
        np.testing.assert_array_equal(model.kneighbors(**arguments), plain.kneighbors(**arguments))


def test_the_window_is_wide_if_position_is_noise():
    model = TimeSeriesClassifier(**PLAIN).fit(*generate_bumps(0, count=24, max_shift=14))
    assert model.window_ >= 0.1
    assert model.score(*generate_bumps(1, max_shift=14)) > 0.9


def test_the_window_is_narrow_if_position_is_the_class():
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    X = np.exp(-(((STEPS - 18 - 3 * y[:, None]) / 2) ** 2)) + 0.3 * rng.normal(size=(60, 40))
    assert TimeSeriesClassifier(**PLAIN).fit(X, y).window_ <= 0.05


def test_the_chosen_window_scores_as_a_grid_search_does():
    X, y = generate_bumps(0, count=80, noise=0.1)
    model = TimeSeriesClassifier(1, weights="uniform", **PLAIN).fit(X, y)

    def score_window(window):
        plain = nearkin.KNeighborsClassifier(1, metric="dtw", metric_params={"window": window})
        return np.mean(plain.fit(X, y).predict(None) == y)

    assert model.curve_.plain.item() == pytest.approx(score_window(model.window_))
    assert score_window(model.window_) >= max(map(score_window, range(40))) - 0.02


def test_normalization_is_chosen_if_scale_is_noise():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    X = np.sin(STEPS / (3 + 0.3 * y[:, None])) + 0.2 * rng.normal(size=(40, 40))
    scaled = X * 10 ** rng.uniform(-3, 3, (40, 1)) + rng.normal(size=(40, 1))
    model = TimeSeriesClassifier().fit(scaled, y)
    assert model.normalize_
    assert model.score(X + 1e4, y) == 1


def test_a_derivative_is_chosen_if_trend_is_noise():
    X, y = generate_bumps(0, noise=0.01)
    rng = np.random.default_rng(0)
    X += rng.normal(0, 5, (60, 1)) + rng.normal(0, 0.5, (60, 1)) * STEPS
    assert TimeSeriesClassifier(normalize=False).fit(X, y).derivative_ > 0


def test_the_unit_of_a_channel_does_not_matter(mixed_model):
    (X, y), (queries, _) = generate_walks(0), generate_walks(1)
    units = np.array([[1], [1024]])
    model = TimeSeriesClassifier().fit([series * units for series in X], y)
    actual = model.predict_proba([series * units for series in queries])
    np.testing.assert_allclose(actual, mixed_model.predict_proba(queries))


def test_explanations_add_up_to_the_prediction(mixed_model):
    (X, _), (queries, _) = generate_walks(0), generate_walks(1, count=9)
    answers = mixed_model.predict(queries), mixed_model.predict_proba(queries)
    for explanation, label, probabilities in zip(
        mixed_model.explain(queries), *answers, strict=True
    ):
        assert explanation.prediction == label
        totals = [explanation.vote_shares[explanation.labels == c].sum() for c in "abc"]
        np.testing.assert_allclose(totals, probabilities, atol=1e-12)
        assert len(set(explanation.comparison_names)) == len(mixed_model.voters_)
        for rank, path in enumerate(explanation.alignments):
            np.testing.assert_array_equal(explanation.series[rank], X[explanation.indices[rank]])
            query, row = (
                transform_plainly(series, explanation.comparisons[rank])
                for series in (explanation.query, explanation.series[rank])
            )
            cost = np.linalg.norm(query[:, path[:, 0]] - row[:, path[:, 1]])
            assert cost == pytest.approx(explanation.distances[rank])


def transform_plainly(series, distance):
    if distance.normalize:
        series = (series - series.mean(axis=1, keepdims=True)) / series.std(axis=1, keepdims=True)
    for _ in range(distance.derivative):
        series = np.gradient(series, axis=1)
    return series if distance.channel_scales is None else series / distance.channel_scales[:, None]


def test_an_answer_does_not_depend_on_the_other_queries(mixed_model):
    queries = [*generate_walks(1, count=5)[0], np.ones((2, 1)), np.ones((2, 300))]
    expected = [mixed_model.predict_proba([query])[0].tolist() for query in queries]
    assert mixed_model.predict_proba(queries).tolist() == expected


def test_missing_values_are_interpolated():
    X, y = generate_bumps(0)
    model = TimeSeriesClassifier(3, window=2).fit(X, y)
    (explanation,) = model.explain([[np.nan, 1, np.nan, np.nan, 4, 5, np.nan]])
    assert explanation.query.tolist() == [1, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="Series 1 has no value"):
        model.predict([[1, 2], [np.nan, np.nan]])
    with pytest.raises(ValueError, match="infinity"):
        model.predict([[1, np.inf, 2]])


def test_updates_equal_a_fit_with_the_same_settings(tmp_path):
    (X, y), (queries, _) = generate_walks(0), generate_walks(1)
    settings = {"weights": "distance", "window": 0.2, "normalize": True, "derivative": 1}
    model = TimeSeriesClassifier(3, class_weight="balanced", **settings)
    expected = model.fit(X[1:], y[1:]).predict_proba(queries)
    model.fit([X[0], X[0], X[1]], y[[0, 0, 1]], row_ids=[0, 2, 1])
    model.partial_fit(X[2:], y[2:], row_ids=range(2, 60)).remove(row_ids=[0])
    assert model.row_ids_.tolist() == list(range(1, 60))
    nearkin.save(model, tmp_path / "model.nearkin")
    for copy in model, nearkin.load(tmp_path / "model.nearkin"):
        np.testing.assert_array_equal(copy.predict_proba(queries), expected)


def test_the_model_owns_its_series():
    X, y = generate_bumps(0)
    model, queries = TimeSeriesClassifier(**PLAIN).fit(X, y), X.copy()
    expected = model.predict_proba(queries)
    X[:] = 0
    np.testing.assert_array_equal(model.predict_proba(queries), expected)


def test_a_series_is_not_scored_by_its_own_group():
    rng, groups = np.random.default_rng(0), np.arange(120) // 3
    X = rng.normal(size=(40, 12))[groups] + 0.01 * rng.normal(size=(120, 12))
    model = TimeSeriesClassifier(1, weights="uniform", window=1, normalize=False)
    assert model.fit(X, groups % 2).curve_.plain.item() == pytest.approx(1)
    assert model.fit(X, groups % 2, groups=groups).curve_.plain.item() < 0.8


def test_one_series_a_class_gives_the_nearest():
    X = np.random.default_rng(0).normal(size=(20, 15))
    model = TimeSeriesClassifier().fit(X, np.arange(20))
    assert (model.n_neighbors_, model.curve_) == (1, None)
    assert model.predict(X + 0.01).tolist() == list(range(20))


def test_novel_series_get_the_outlier_label_and_sets_cover():
    X, y = generate_bumps(0, noise=0.15)
    model = TimeSeriesClassifier(novelty_threshold=0.99, outlier_label=-1, **PLAIN).fit(X, y)
    assert model.predict([X[0], np.sin(STEPS)]).tolist() == [0, -1]
    queries, labels = generate_bumps(2, 200, noise=0.15)
    sets = model.calibrate(*generate_bumps(1, 200, noise=0.15)).predict_set(queries, 0.9)
    assert 0.82 < np.mean([label in one for label, one in zip(labels, sets, strict=True)]) < 0.98


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = estimator_checks.check_estimator(TimeSeriesClassifier(**PLAIN), on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    # These expect an error for another number of columns, which here is another length.
    expected = {
        "n_features_in_after_fitting",
        "estimators_partial_fit_n_features",
        "classifiers_train",
    }
    assert {name.removeprefix("check_") for name in failed} == expected, failed
    assert all("features" in str(error) for error in failed.values()), failed


@pytest.mark.parametrize(
    ("name", "window", "error"),
    [("ECG200", 0, 0.12), ("ECG200", 1.0, 0.23), ("CBF", 0.11, 0.0044), ("FacesUCR", 0.12, 0.0878)],
)
def test_published_error_rates(data_file, name, window, error):
    data = np.load(data_file(f"series/{name}.npz"))
    model = TimeSeriesClassifier(1, weights="uniform", window=window, **PLAIN)
    accuracy = model.fit(data["X"], data["y"]).score(data["X_test"], data["y_test"])
    assert round(1 - accuracy, 4) == error


def test_the_plot_links_the_matched_steps(mixed_model):
    from matplotlib.figure import Figure

    query = generate_walks(1, count=1)[0][0]
    (explanation,) = mixed_model.explain([query])
    ax = nearkin.plot_neighbors(mixed_model, query, columns=[1], ax=Figure().add_subplot())
    strongest = explanation.vote_shares.argmax()
    steps = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert steps.tolist() == explanation.alignments[strongest].tolist()
    for line, series in zip(ax.lines, [query, explanation.series[strongest]], strict=False):
        assert np.corrcoef(line.get_ydata(), series[1])[0, 1] == pytest.approx(1)
    with pytest.raises(ValueError, match="one channel from 0 to 1"):
        nearkin.plot_neighbors(mixed_model, [query], columns=[0, 1])


def test_evaluate_model_takes_series_of_unequal_length():
    (X, y), test = generate_walks(0), generate_walks(1)
    model = TimeSeriesClassifier(**PLAIN)
    result = nearkin.evaluate_model(model, X, y, X_test=test[0], y_test=test[1])
    assert result.to_dict()["accuracy"] == pytest.approx(model.fit(X, y).score(*test))
