"""Column types in Python: inference from any container, and checks of later input."""

import io
import subprocess
import sys
from copy import deepcopy
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nearkin import AutoKNNClassifier, TextClassifier, load, save
from nearkin.columns import ColumnEncoder, as_table

STEPS = np.random.default_rng(0).permutation(60).tolist()
LABELS = np.array(STEPS) >= 30
NOISE = np.random.default_rng(1).normal(size=60) / 10
DAYS = [date(2024, 1, 1) + timedelta(3 * step) for step in STEPS]
CONTAINERS = [pd.DataFrame, pl.DataFrame, pa.table, dict]


def fit_model(X, y=LABELS):
    settings = {"metric": "euclidean", "scale": "standard", "weights": "uniform"}
    return AutoKNNClassifier(1, feature_weights=None, **settings).fit(X, y)


@pytest.mark.parametrize("make_frame", CONTAINERS)
@pytest.mark.parametrize(
    ("values", "type_name"),
    [
        ([day.isoformat() for day in DAYS], "date"),
        ([day.strftime("%d %b %Y") for day in DAYS], "date"),
        ([time(8, step) for step in STEPS], "time"),
        ([f"{8 + step // 6}:{step % 6}0" for step in STEPS], "time"),
        ([timedelta(hours=step) for step in STEPS], "duration"),
        ([f"{step}h 5m" for step in STEPS], "duration"),
        ([f"{step / 7:.3f}" for step in STEPS], "numeric"),
        ([f"${step * 317.5:,.2f}" for step in STEPS], "numeric"),
    ],
)
def test_measurements_are_not_identifiers(make_frame, values, type_name):
    frame = make_frame({"v": values, "noise": NOISE})
    table = as_table(frame)
    assert table.types[0].name == type_name
    assert_array_equal(np.argsort(table.values[:, 0]), np.argsort(STEPS))
    assert fit_model(frame).columns_ == ["v", "noise"]


@pytest.mark.parametrize("frequency", ["M", "Q"])
def test_periods_are_dates(frequency):
    periods = pd.period_range("2001", periods=60, freq=frequency)[STEPS]
    for values in periods, periods.astype(str), periods.astype(object):
        table = as_table(pd.DataFrame({"v": values}))
        assert table.get_column(0).to_list() == list(periods.start_time.date)


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["5/11/15", "2/20/13"], [date(2015, 5, 11), date(2013, 2, 20)]),
        (["11-May-65", "20feb2013"], [date(1965, 5, 11), date(2013, 2, 20)]),
        (["Mon, Jan 1st, 2024", "Sept 3 2024"], [date(2024, 1, 1), date(2024, 9, 3)]),
        (
            ["15-05-31", "15-02-20", "15-01-09"],
            [date(2015, *d) for d in [(5, 31), (2, 20), (1, 9)]],
        ),
        (["2024-01-31T12:30+02:00"], [datetime(2024, 1, 31, 10, 30, tzinfo=UTC)]),
        (["1:30 PM", "12:05 am"], [time(13, 30), time(0, 5)]),
        (["36:00:00", "0:30:00"], [timedelta(1.5), timedelta(minutes=30)]),
        (["PT18M", "-1 days +23:00:00"], [timedelta(minutes=18), timedelta(hours=-1)]),
        (["$1.5M", "$950K", "$12"], [1.5e6, 950e3, 12]),
        (["1,5", "2,25", "n/a"], [1.5, 2.25, None]),
        (["1.2.10", "1.3.12"], ["1.2.10", "1.3.12"]),
        (["5m", "10m"], ["5m", "10m"]),
        (["1", "2", "3", "3+"], ["1", "2", "3", "3+"]),
    ],
)
def test_strings_are_parsed(strings, expected):
    assert as_table({"v": strings}).get_column(0).to_list() == expected


def test_a_typo_among_measurements_is_named():
    strings = [f"{step}.5" for step in STEPS] + ["4o"]
    with pytest.raises(ValueError, match=r'"v" is numeric, but "4o" is not a number'):
        as_table(pd.DataFrame({"v": strings}))
    assert as_table(pd.DataFrame({"v": strings}, dtype="category")).types[0].name == "categorical"


@pytest.mark.parametrize(
    "make_column",
    [
        lambda vectors: pd.DataFrame({"v": list(vectors), "noise": NOISE}),
        lambda vectors: pl.DataFrame({"v": vectors, "noise": NOISE}),
        lambda vectors: pl.DataFrame({"v": vectors.tolist(), "noise": NOISE}),
        lambda vectors: pa.table({"v": vectors.tolist(), "noise": NOISE}),
        lambda vectors: {"v": vectors, "noise": NOISE},
    ],
)
def test_a_column_of_vectors_is_a_block_of_features(make_column, tmp_path):
    vectors = np.random.default_rng(2).normal(size=(60, 4)) + 3 * LABELS[:, None]
    save(fit_model(make_column(vectors)), tmp_path / "model")
    model = load(tmp_path / "model")
    flat = np.column_stack([vectors, NOISE])
    assert_allclose(model.transform(make_column(vectors)), fit_model(flat).transform(flat))
    assert model.explain(make_column(vectors))[0].feature_names.tolist() == ["v", "noise"]
    assert model.predict({"v": vectors[0], "noise": 0.0}) == LABELS[0]
    assert len(model.predict({"v": None, "noise": 0.0})) == 1
    with pytest.raises(ValueError, match=r'"v".*length 3, not 4'):
        model.predict(make_column(vectors[:, :3]))


@pytest.mark.parametrize(
    ("training", "later"),
    [
        (["01", "02"], [1, 2]),
        (["007", "008"], [7.0, 8.0]),
        (["female", "male"], ["Female", "MALE."]),
    ],
)
def test_categories_match_in_another_spelling(training, later):
    encoder = ColumnEncoder().fit(pd.DataFrame({"v": training}))
    assert encoder.transform(pl.DataFrame({"v": later})).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("training", "later", "message"),
    [
        (datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 1), "now naive"),
        (datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC), "now zoned"),
        (datetime(2024, 1, 1, tzinfo=UTC), "2024-01-01 10:00", "is naive"),
        (date(2024, 1, 1), 20240101, "now holds a number"),
        (date(2024, 1, 1), "01/02/2024", "day or its month first"),
        (1.5, date(2024, 1, 1), "now holds a date"),
        (timedelta(1), 86_400, "now holds a number"),
        ("10%", 10, "no % sign"),
    ],
)
def test_a_changed_type_is_refused_by_column(make_frame, training, later, message):
    encoder = ColumnEncoder().fit(make_frame({"v": [training] * 2}))
    with pytest.raises(ValueError, match=f'Column "v".*{message}'):
        encoder.transform(make_frame({"v": [later]}))


@pytest.mark.parametrize("names", [["size", 2024], [2023, 2024]])
def test_names_that_are_not_strings_match_by_name(names):
    frame = pd.DataFrame(dict(zip(names, [np.array(STEPS) / 7, NOISE], strict=True)))
    model = fit_model(frame)
    assert_array_equal(model.transform(frame[names[::-1]]), model.transform(frame))


def test_dicts_are_rows():
    columns = {"x": np.array(STEPS) / 7, "colour": ["red", "blue"] * 30}
    model = fit_model(pd.DataFrame(columns))
    rows = pd.DataFrame(columns).to_dict("records")
    assert_array_equal(model.predict(rows), LABELS)
    assert_array_equal(model.predict(columns), LABELS)
    assert_array_equal(model.predict(rows[3]), LABELS[3:4])
    assert_array_equal(fit_model(rows).predict(columns), LABELS)
    with pytest.raises(ValueError, match='lacks: "x"'):
        model.predict({"colour": "red"})


def test_arrays_and_pandas_frames_do_not_import_polars():
    script = """
import sys, numpy as np, pandas as pd, nearkin
from nearkin.columns import as_table
X, y = np.arange(20.0).reshape(10, 2) / 3, [0, 1] * 5
nearkin.KNeighborsClassifier().fit(X, y)
settings = dict(metric="euclidean", scale="none", weights="uniform", feature_weights=None)
nearkin.AutoKNNClassifier(1, **settings).fit(X, y)
assert as_table(pd.DataFrame({"day": ["2024-01-31"]})).types[0].name == "date"
assert "polars" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_repeated_whole_numbers_given_as_text_are_codes(make_frame):
    frame = make_frame({"postcode": ["10115", "80331"] * 30, "amount": list(map(str, STEPS))})
    assert [column_type.name for column_type in as_table(frame).types] == ["categorical", "numeric"]


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("model", [AutoKNNClassifier(1, feature_weights=None), TextClassifier()])
def test_a_pipeline_that_ends_in_a_model_takes_set_output(library, model):
    is_text = isinstance(model, TextClassifier)
    X = np.where(LABELS, "red apple", "blue sky") if is_text else pd.DataFrame({"x": STEPS}) / 7
    steps = [model] if is_text else [StandardScaler(), model]
    pipeline = clone(make_pipeline(*steps)).set_output(transform=library).fit(X, LABELS)
    assert pipeline.score(X, LABELS) == 1
    assert is_text or list(pipeline.transform(X).columns) == ["coordinate0"]


@pytest.mark.parametrize("extra", [NOISE, ["red", "blue"] * 30])
def test_feature_names_can_be_cleared_as_shap_does(extra):
    frame = pd.DataFrame({"x": np.array(STEPS) / 7, "extra": extra})
    model = fit_model(frame)
    copy = deepcopy(model)
    copy.feature_names_in_ = None
    assert_array_equal(copy.predict_proba(frame.to_numpy()), model.predict_proba(frame))
    assert model.feature_names_in_.tolist() == ["x", "extra"]


@pytest.mark.parametrize("n_neighbors", ["auto", 3])
def test_many_categories_give_a_model_in_proportion_to_their_codes(monkeypatch, n_neighbors):
    codes = np.random.default_rng(0).integers(60, size=(600, 4))
    frame = pl.DataFrame(codes).select(("c" + pl.all().cast(pl.String)).name.keep())
    y = codes[:, 0] % 2
    settings = {"embedding": False, "feature_weights": None if n_neighbors == 3 else "auto"}
    dense = AutoKNNClassifier(n_neighbors, **settings).fit(frame, y)
    monkeypatch.setattr("nearkin.columns.encoder._MAX_DENSE_ONE_HOT_SIZE", 0)
    save(clone(dense).fit(frame, y), file := io.BytesIO())
    model = load(io.BytesIO(file.getvalue()))
    assert len(file.getvalue()) < 40 * codes.size
    assert_allclose(model.predict_proba(frame[:50]), dense.predict_proba(frame[:50]), atol=1e-4)
    assert model.training_rows([0])["column_0"] == [f"c{codes[0, 0]}"]
