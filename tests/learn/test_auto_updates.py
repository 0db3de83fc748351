"""Updating and filtering the self-tuning models, which keep the space that they learned."""

import io

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import nearkin
from nearkin import AutoKNNClassifier, AutoKNNRegressor, EditedNearestNeighbours
from tests.io.saved_models import DATED_FRAME, GAPPED, LABELS, SAMPLE_DIRECTORY, VALUES

FRAME = DATED_FRAME.drop("row_id").fill_nan(None)
IDS = np.array([f"row {n}" for n in range(80)])


def save_and_load(model):
    file = io.BytesIO()
    nearkin.save(model, file)
    return nearkin.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("model", "targets"),
    [(AutoKNNClassifier(), np.r_[LABELS[:70], ["added"] * 10]), (AutoKNNRegressor(), VALUES)],
    ids=["classifier", "regressor"],
)
def test_updates_equal_a_plain_model_in_the_first_space(model, targets):
    model = (
        clone(model)
        .partial_fit(FRAME[:0], [])
        .partial_fit(FRAME[:60], targets[:60], row_ids=IDS[:60])
    )
    points = model.transform(FRAME)
    model = save_and_load(model.remove(row_ids=IDS[:5]).remove([0]))
    model.partial_fit(FRAME[50:, ::-1], targets[50:], row_ids=IDS[50:])  # replaces ten rows
    assert_array_equal(model.transform(FRAME), points)
    assert model.row_ids_.tolist() == IDS[6:].tolist()
    plain = clone(model.estimator_).fit(points[6:], targets[6:], row_ids=IDS[6:])
    for options in {}, {"row_ids": IDS[20:]}, {"row_filter": np.arange(74) % 3 > 0}:
        assert_array_equal(model.predict(FRAME, **options), plain.predict(points, **options))
        assert_array_equal(model.kneighbors(FRAME, **options), plain.kneighbors(points, **options))
        for explanation in model.explain(FRAME[:3], **options):
            assert_array_equal(explanation.row_ids, IDS[6:][explanation.indices])
    assert_array_equal(model.kneighbors(), plain.kneighbors())
    assert model.training_rows(range(74)) == FRAME[6:, model.columns_].to_dict(as_series=False)


def test_added_rows_are_shown_with_their_unseen_categories_and_vectors():
    frame = pl.DataFrame({"v": [[0.1, 2], None, [3, 4]] * 2, "c": ["x", "y", None, "y", "a", "x"]})
    model = AutoKNNClassifier(
        1,
        metric="euclidean",
        scale="rank",
        weights="uniform",
        feature_weights=None,
        drop_identifiers=False,
    )
    model.partial_fit(frame[:4], [0, 1, 0, 1], classes=[0, 1, 2]).partial_fit(frame[4:], [0, 1])
    assert model.training_rows(range(6)) == frame.to_dict(as_series=False)
    assert model.classes_.tolist() == [0, 1, 2]


def test_a_chosen_k_follows_removals_down_to_an_empty_model():
    model = AutoKNNRegressor(weights="uniform").fit(GAPPED, VALUES).calibrate(GAPPED, VALUES)
    expected = model.predict(GAPPED)
    assert model.n_neighbors_ > 1
    assert_allclose(model.remove(range(1, 80)).predict(GAPPED), VALUES[0])
    with pytest.raises(ValueError, match="Call calibrate"):
        model.predict_interval(GAPPED)
    with pytest.raises(ValueError, match="model is empty"):
        save_and_load(model.remove([0])).predict(GAPPED)
    assert_array_equal(model.partial_fit(GAPPED, VALUES).predict(GAPPED), expected)


def test_an_edited_model_keeps_the_indices_and_ids_of_all_training_rows():
    full = AutoKNNClassifier().fit(FRAME[:70], LABELS[:70], row_ids=IDS[:70])
    model = full.reduced([EditedNearestNeighbours(sampling_strategy="all", n_neighbors=7)])
    assert model.n_rows_kept_ < full.n_rows_kept_ == 70
    model.partial_fit(FRAME[70:], LABELS[70:], row_ids=IDS[70:]).remove(row_ids=IDS[:30])
    assert full.row_ids_.tolist() == IDS[:70].tolist()
    assert model.kneighbors(FRAME[79:], 1, False).item() == 49
    for options in {"row_ids": IDS[50:]}, {"row_filter": np.arange(50) >= 20}:
        for explanation in save_and_load(model).explain(FRAME[:9], **options):
            rows = explanation.indices + 30
            assert rows.min() >= 50
            assert_array_equal([explanation.row_ids, explanation.labels], [IDS[rows], LABELS[rows]])
            expected = FRAME[rows, model.columns_].to_dict(as_series=False)
            assert model.training_rows(explanation.indices) == expected


def test_models_of_format_1_update_or_say_why_not():
    directory = SAMPLE_DIRECTORY / "format-1"
    model = nearkin.load(directory / "auto-fixed.nearkin").partial_fit(
        DATED_FRAME[72:], LABELS[72:]
    )
    assert model.remove([0]).explain(DATED_FRAME[79:])[0].row_ids[0] == 79
    with pytest.raises(ValueError, match="Call fit again"):
        nearkin.load(directory / "auto-edited.nearkin").remove([0])
    with pytest.raises(ValueError, match="holds prototypes"):
        nearkin.load(directory / "auto-prototypes.nearkin").partial_fit(FRAME, LABELS)


@pytest.mark.parametrize("model_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_rows_of_weight_zero_change_no_answer(model_class):
    X = np.random.default_rng(0).normal(size=(120, 3))
    y = X[:, 1] if model_class is AutoKNNRegressor else X[:, 1] > 0
    is_voting, groups = X[:, 0] > 0, np.arange(120) // 3
    model = model_class().fit(X, y, groups, row_weight=is_voting)
    expected = model_class().fit(
        X[is_voting], y[is_voting], groups[is_voting], row_weight=np.ones(is_voting.sum())
    )
    assert_allclose(model.predict(X), expected.predict(X))
    assert_allclose(model.predict(None)[is_voting], expected.predict(None))
    assert_allclose(
        model.measure_curve(groups).scores, expected.measure_curve(groups[is_voting]).scores
    )
    assert len(model.row_ids_) == 120
    model.partial_fit(X, y, row_weight=np.zeros(120))
    assert_allclose(model.predict(X, row_ids=range(240)), expected.predict(X))


@pytest.mark.parametrize("index", [80, -81])
def test_training_rows_refuses_an_index_out_of_range(index):
    with pytest.raises(IndexError, match=f"no row {index}"):
        AutoKNNClassifier().fit(FRAME, LABELS).training_rows([index])


@pytest.mark.parametrize(
    "reducer", [EditedNearestNeighbours(), nearkin.PrototypeClassifier(4)], ids=repr
)
def test_a_reduced_model_keeps_a_declared_class_that_has_no_rows(reducer):
    full = AutoKNNClassifier().partial_fit(FRAME, LABELS, classes=["absent", "high", "low"])
    model = save_and_load(full.reduced([reducer]))
    assert model.classes_.tolist() == ["absent", "high", "low"]
    assert not model.predict_proba(FRAME)[:, 0].any()
    assert model.score(FRAME, LABELS) > 0.7
