import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin import (
    AutoKNNClassifier,
    AutoKNNRegressor,
    KNeighborsClassifier,
    KNeighborsRegressor,
    RadiusNeighborsRegressor,
    TextClassifier,
)
from nearkin.estimators.conformal import compute_threshold


def make_blobs(row_count, separation, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=row_count)
    return rng.normal(size=(row_count, 2)) + separation * y[:, None], np.array(["a", "b", "c"])[y]


def test_the_threshold_allows_for_the_new_row():
    assert compute_threshold(np.arange(1.0, 20), 0.9) == 18
    assert compute_threshold(np.arange(1.0, 10), 0.9) == 9
    with pytest.raises(ValueError, match="needs 9 calibration rows, and there are 8"):
        compute_threshold(np.arange(8.0), 0.9)
    with pytest.raises(ValueError, match="between 0 and 1"):
        compute_threshold(np.arange(8.0), 90)


@pytest.mark.parametrize("separation", [0.5, 10])  # far apart, every vote is unanimous and so tied
def test_sets_cover_as_often_as_asked(separation):
    model = (
        AutoKNNClassifier()
        .fit(*make_blobs(200, separation, 0))
        .calibrate(*make_blobs(2000, separation, 1))
    )
    X, y = make_blobs(2000, separation, 2)
    for coverage in (0.8, 0.95):
        sets = model.predict_set(X, coverage)
        covered = np.mean([label in one for label, one in zip(y, sets, strict=True)])
        assert covered == pytest.approx(coverage, abs=0.03)
    assert_array_equal(model.predict_set(X[5:6], 0.95)[0], sets[5])


def test_intervals_cover_as_often_as_asked():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4200, 2))
    y = X[:, 0] + rng.normal(size=4200)
    model = AutoKNNRegressor().fit(X[:200], y[:200]).calibrate(X[200:2200], y[200:2200])
    low, high = model.predict_interval(X[2200:]).T
    assert np.mean((low <= y[2200:]) & (y[2200:] <= high)) == pytest.approx(0.9, abs=0.025)
    assert (high - low).mean() < 4


@pytest.mark.parametrize(
    "model", [KNeighborsRegressor(1), AutoKNNRegressor(embedding=False)], ids=repr
)
def test_interval_width_follows_the_noise(model):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, size=(5000, 1))
    is_noisy = X[:, 0] > 0
    y = X[:, 0] + np.where(is_noisy, 2, 0.2) * rng.normal(size=5000)
    model.fit(X[:1000], y[:1000]).calibrate(X[1000:3000], y[1000:3000])
    low, high = model.predict_interval(X).T
    assert (high - low)[is_noisy].mean() > 3 * (high - low)[~is_noisy].mean()
    is_covered = ((low <= y) & (y <= high))[3000:]
    assert is_covered.mean() == pytest.approx(0.9, abs=0.025)
    assert is_covered[is_noisy[3000:]].mean() > 0.78


def test_a_rare_class_is_covered_by_small_sets():
    rng = np.random.default_rng(0)
    y = rng.random(30_000) < 0.03
    X = rng.normal(size=(30_000, 3)) + 1.5 * y[:, None]
    model = KNeighborsClassifier().fit(X[:4000], y[:4000]).calibrate(X[4000:17_000], y[4000:17_000])
    sets, y = model.predict_set(X[17_000:]), y[17_000:]
    is_covered = np.array([label in one for label, one in zip(y, sets, strict=True)])
    assert is_covered[y].mean() == pytest.approx(0.9, abs=0.05)
    assert is_covered[~y].mean() == pytest.approx(0.9, abs=0.02)
    assert np.mean(list(map(len, sets))) < 1.15


def test_classes_without_votes_are_ranked_by_distance():
    rng = np.random.default_rng(0)
    y = np.arange(1800) % 60
    X = rng.normal(size=(60, 8))[y] + 0.7 * rng.normal(size=(1800, 8))
    model = KNeighborsClassifier(1).fit(X[:300], y[:300]).calibrate(X[300:1000], y[300:1000])
    sets = model.predict_set(X[1000:])
    assert model.score(X[1000:], y[1000:]) < 0.7
    assert np.mean([label in one for label, one in zip(y[1000:], sets, strict=True)]) > 0.86
    assert np.mean(list(map(len, sets))) < 10
    assert_array_equal([one[0] for one in sets], model.predict(X[1000:]))


def test_a_class_with_too_few_calibration_rows_is_named():
    X, y = make_blobs(200, 3, 0)
    kept = (y != "c") | (np.cumsum(y == "c") <= 2)
    model = KNeighborsClassifier().fit(*make_blobs(200, 3, 1)).calibrate(X[kept], y[kept])
    with pytest.warns(UserWarning, match='coverage of "c" is not guaranteed.*there are 2'):
        assert list(model.predict_set([[6, 6]])[0]) == ["c"]


def test_a_text_model_gives_label_sets():
    documents = [f"{word} number {n}" for n in range(30) for word in ("apple pie", "car wheel")]
    labels = ["food", "motor"] * 30
    model = TextClassifier().fit(documents[:20], labels[:20])
    sets = model.calibrate(iter(documents[20:]), labels[20:]).predict_set(
        ["apple pie", "car wheel"]
    )
    assert list(map(list, sets)) == [["food"], ["motor"]]


def test_a_change_of_the_rows_or_the_vote_discards_a_plain_calibration():
    X, y = make_blobs(100, 1, 0)
    model = KNeighborsClassifier().fit(X, y)
    assert len(model.calibrate(X, y).set_params(n_jobs=1).predict_set(X)) == 100
    for change in (
        lambda: model.partial_fit(X[:1], y[:1]),
        lambda: model.remove([0]),
        lambda: model.set_params(n_neighbors=3),
        lambda: model.calibrate(X),
    ):
        model.calibrate(X, y)
        with pytest.raises(ValueError, match="Call calibrate"):
            change().predict_set(X)


def test_several_outputs_are_refused_and_rows_without_neighbors_are_not_covered():
    X, _ = make_blobs(100, 1, 0)
    with pytest.raises(ValueError, match="one output"):
        KNeighborsRegressor().fit(X, X).calibrate(X, X)
    model = RadiusNeighborsRegressor().fit(X, X[:, 0])
    with pytest.warns(UserWarning, match="no neighbors"):
        model.calibrate(X + 99 * (np.arange(100) < 20)[:, None], X[:, 0])
    assert np.isinf(model.predict_interval(X)).all()
    assert np.isfinite(model.predict_interval(X, 0.5)).all()


def test_calibration_is_needed_again_after_each_fit():
    X, y = make_blobs(25, 1, 0)
    model = AutoKNNClassifier().fit(X, y).calibrate(*make_blobs(25, 1, 1)).fit(X, y)
    with pytest.raises(ValueError, match="Call calibrate"):
        model.predict_set(X)


def test_unseen_labels_count_as_not_covered():
    X, y = make_blobs(25, 10, 0)
    model = AutoKNNClassifier().fit(X, y)
    with pytest.warns(UserWarning, match="10 calibration rows"):
        model.calibrate(X, ["z"] * 10 + list(y[10:]))
    assert all(len(one) == 3 for one in model.predict_set(X))
    with pytest.raises(ValueError, match="All 25"):
        model.calibrate(X, np.zeros(25))


def test_a_series_gets_the_same_set_beside_a_longer_one():
    rng = np.random.default_rng(0)
    model = KNeighborsClassifier(metric="dtw").fit(rng.normal(size=(20, 5)), np.arange(20) % 2)
    for series in rng.normal(size=(8, 5)):  # each ties with the threshold
        model.calibrate([series] * 40, np.arange(40) % 2)
        assert_array_equal(
            model.predict_set([series, np.zeros(9)])[0], model.predict_set([series])[0]
        )
