"""The splitter, and self-tuning on rows that depend on each other."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import roc_auc_score

from nearkin import AutoKNNClassifier, AutoKNNRegressor, PrototypeClassifier, TextClassifier
from nearkin.learn.splitting import create_splitter

FIXED = {"metric": "euclidean", "scale": "standard", "weights": "uniform", "feature_weights": None}


@pytest.mark.parametrize("seed", range(12))
def test_no_split_separates_copies_or_groups_or_trains_on_the_future(seed):
    rng = np.random.default_rng(seed)
    originals = rng.integers(150, size=200) if seed % 4 else np.arange(200) % 196
    X, y = rng.normal(size=(200, 3))[originals], rng.integers(3, size=200)[originals]
    groups = (originals % rng.choice([7, 60])) if seed % 2 else None
    times = rng.integers(rng.choice([3, 100]), size=200) if seed % 3 else None
    splits = create_splitter(X, y, groups, times).split(y, 4, rng)
    tested = np.concatenate([split.test for split in splits])
    assert len(set(tested)) == len(tested) >= (200 if times is None else 1)
    for split in splits:
        assert not set(originals[split.train]) & set(originals[split.test])
        assert groups is None or not set(groups[split.train]) & set(groups[split.test])
        assert times is None or times[split.train].max() < times[split.test].min()


def test_a_target_that_looks_ahead_gets_a_gap_before_the_tested_rows():
    rng = np.random.default_rng(0)
    walk = rng.normal(size=1020).cumsum()
    X, times = rng.normal(size=(1000, 2)), np.arange(1000)
    assert create_splitter(X, walk[20:] - walk[:-20], None, times).gap >= 20
    assert create_splitter(X, np.diff(walk)[:1000], None, times).gap == 0


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        ([1, 2], "each of 4 rows"),
        ([1, 2, np.nan, 4], "missing at row 2"),
        (pd.to_datetime(["2024-01-01", None, "2024-01-03", "2024-01-04"]), "missing at row 1"),
        (list("abcd"), "dates or numbers"),
        ([5] * 4, "are equal"),
    ],
)
def test_bad_timestamps_name_the_cause(timestamps, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNClassifier().fit(np.eye(4), [0, 1, 0, 1], timestamps=timestamps)


def make_rare_positives(row_count, rng):
    y = (np.arange(row_count) % 10 == 0).astype(int)
    return rng.normal(size=(row_count, 5)) + np.outer(y, [1.2, 1.2, 0, 0, 0]), y


@pytest.mark.parametrize("method", ["repeat", "resample"])
def test_oversampling_does_not_collapse_the_model(method):
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = make_rare_positives(600, rng), make_rare_positives(3000, rng)
    positives = np.flatnonzero(y)
    added = np.repeat(positives, 8) if method == "repeat" else rng.choice(positives, 480)
    rows = np.append(np.arange(600), added)
    model = AutoKNNClassifier().fit(X[rows], y[rows])
    assert roc_auc_score(y_test, model.predict_proba(X_test)[:, 1]) > 0.83


@pytest.mark.parametrize(
    "data", [load_diabetes(return_X_y=True), make_friedman1(442, noise=3, random_state=0)]
)
def test_rows_entered_twice_score_as_rows_entered_once(data):
    X, y = data
    once, twice = (
        AutoKNNRegressor().fit(X[rows], y[rows]).score(X[300:], y[300:])
        for rows in (np.arange(300), np.tile(np.arange(300), 2))
    )
    assert twice == pytest.approx(once, abs=0.05)


def test_copies_do_not_vote_for_each_other_in_text_or_prototypes():
    rng = np.random.default_rng(0)
    words = [f"word{number}" for number in range(200)]
    documents = [" ".join(rng.choice(words, 8)) for _ in range(100)]
    y = np.tile(rng.integers(2, size=100), 3)
    assert TextClassifier().fit(documents * 3, y).curve_.plain.max() < 0.7
    X = rng.normal(size=(100, 4))
    y = np.tile(X[:, 0] + rng.normal(size=100) > 0, 3)
    assert len(PrototypeClassifier().fit(np.tile(X, (3, 1)), y).prototypes_) < 20


def test_bagging_sets_names_aside(data_file):
    frame = pd.read_csv(data_file("titanic.csv"))
    bagging = BaggingClassifier(AutoKNNClassifier(), n_estimators=2, random_state=0)
    bagging.fit(frame.drop(columns="survived"), frame["survived"])
    name_index = frame.columns.drop("survived").get_loc("name")
    for model, features in zip(bagging.estimators_, bagging.estimators_features_, strict=True):
        assert f"x{features.tolist().index(name_index)}" in model.set_aside_


@pytest.mark.parametrize("as_frame", [True, False])
def test_bagging_sets_emails_and_row_numbers_aside(as_frame):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], 100)
    emails = [f"user{number}@example.com" for number in rng.permutation(200)]
    frame = pd.DataFrame({"row": np.arange(200), "email": emails, "x": rng.normal(size=200) + y})
    bagging = BaggingClassifier(AutoKNNClassifier(5, **FIXED), n_estimators=3, random_state=0)
    bagging.fit(frame if as_frame else frame.to_numpy(), y)
    for model, features in zip(bagging.estimators_, bagging.estimators_features_, strict=True):
        assert set(model.set_aside_) == {f"x{features.tolist().index(index)}" for index in (0, 1)}


def make_daily_table(seed, trend):
    """Return 900 days whose target is a feature plus a slow wave, and perhaps a trend."""
    rng = np.random.default_rng(seed)
    days, x = np.arange(900), rng.normal(size=900)
    wave = np.convolve(rng.normal(size=929), np.ones(30) / 4, "valid")
    frame = pl.DataFrame({"sold": np.datetime64("2020-01-01") + days, "x": x})
    return frame, x + wave + trend * days


@pytest.mark.parametrize("settings", [{}, {"n_neighbors": 15, **FIXED}])
@pytest.mark.parametrize(("seed", "step"), [(0, 1), (1, -1)])
def test_a_date_that_only_interpolates_is_set_aside(settings, seed, step, caplog):
    frame, y = make_daily_table(seed, trend=0)
    model = AutoKNNRegressor(**settings).fit(frame[::step], y[::step])
    assert 'later rows from earlier ones, by column "sold"' in caplog.text
    assert list(model.set_aside_) == ["sold"]
    assert "sold" in AutoKNNRegressor(**settings).fit(frame, y, timestamps=False).columns_


def test_a_date_that_carries_a_trend_stays():
    frame, y = make_daily_table(0, trend=0.03)
    assert "sold" in AutoKNNRegressor().fit(frame, y, timestamps=frame["sold"]).columns_


def test_beijing_beats_the_mean_in_the_next_year(data_file):
    train, test = (
        pl.read_csv(data_file(f"beijing_{years}.csv.gz"), try_parse_dates=True)
        for years in ("2012_2013", "2014")
    )
    assert AutoKNNRegressor().fit(train.drop("pm"), train["pm"]).score(test, test["pm"]) > 0.3


def test_text_validates_later_documents_from_earlier_ones():
    rng = np.random.default_rng(0)
    weeks = np.repeat(np.arange(30), 10)
    documents = [f"week{week} note{rng.integers(10**6)}" for week in weeks]
    y = rng.integers(2, size=30)[weeks]
    assert TextClassifier().fit(documents, y).curve_.plain.max() > 0.9
    assert TextClassifier().fit(documents, y, timestamps=weeks).curve_.plain.max() < 0.75


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_extreme_targets_are_tuned_as_ordinary_ones(unit):
    X, y = make_friedman1(200, random_state=0)
    model = AutoKNNRegressor().fit(X, y * unit)
    assert 0.5 < model.curve_.at_vote.min() / unit < 3.5


def test_an_array_may_have_a_row_number_and_repeated_rows():
    X, y = make_rare_positives(100, np.random.default_rng(0))
    rows = np.append(np.arange(100), [3, 3, 7])
    X = np.column_stack([np.arange(100), X])
    model = AutoKNNClassifier(3, **FIXED).fit(X[rows], y[rows]).partial_fit(X[:5], y[:5])
    assert list(model.set_aside_) == ["x0"]
    assert len(model.predict(X)) == 100
