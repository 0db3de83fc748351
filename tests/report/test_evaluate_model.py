"""`evaluate_model`, against scikit-learn and against the command line."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import nearkin
from nearkin import (
    AutoKNNClassifier,
    KNeighborsClassifier,
    KNeighborsRegressor,
    TextClassifier,
    evaluate_model,
)
from nearkin.cli.app import app

UNTUNED = {
    "metric": "euclidean",
    "scale": "standard",
    "weights": "uniform",
    "feature_weights": None,
}


@pytest.mark.parametrize(
    ("options", "model", "arguments"),
    [
        ("--k 5", AutoKNNClassifier(5, **UNTUNED), {}),
        (
            "--k 5 --folds 3 --seed 2",
            AutoKNNClassifier(5, **UNTUNED),
            {"folds": 3, "random_state": 2},
        ),
        ("--k 1,3,5", AutoKNNClassifier([1, 3, 5], scoring="accuracy", **UNTUNED), {}),
        ("--k 7 --coverage 0.8", AutoKNNClassifier(7, **UNTUNED), {"coverage": 0.8}),
        (
            "--k 7 --cost virginica:versicolor=9",
            AutoKNNClassifier(7, **UNTUNED),
            {"cost_matrix": {("virginica", "versicolor"): 9}},
        ),
        ("--holdout 0.3", AutoKNNClassifier(), {"holdout": 0.3}),
    ],
)
def test_the_command_line_gives_the_same_numbers(iris, tmp_path, options, model, arguments):
    frame = iris.with_row_index("id", 1)
    frame.write_csv(path := tmp_path / "iris.csv")
    output = CliRunner().invoke(app, ["evaluate", str(path), "--json", *options.split()]).stdout
    assert evaluate_model(model, frame, "species", **arguments).to_dict() == json.loads(output)
    assert not hasattr(model, "n_neighbors_")


def test_a_plain_model_is_scored_by_leave_one_out(iris):
    X, y = iris.drop("species").to_numpy(), iris["species"].to_numpy()
    result = evaluate_model(KNeighborsClassifier(4), X, y)
    assert_array_equal(result.predicted, result.model.predict(None))
    assert result.to_dict()["protocol"] == "leave-one-out"
    assert result.accuracy == np.trace(result.confusion) / 150
    assert result.curve.at_vote[3] == pytest.approx(result.accuracy)
    assert pickle.loads(pickle.dumps(result)).accuracy == result.accuracy


@pytest.mark.parametrize(
    "model", [make_pipeline(StandardScaler(), KNeighborsClassifier()), RidgeClassifier()]
)
def test_any_estimator_gets_the_folds_of_scikit_learn(iris, model):
    frame = iris.to_pandas()
    X, y = frame.drop(columns="species"), frame["species"]
    result = evaluate_model(model, X, y)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert_array_equal(result.predicted, cross_val_predict(model, X, y, cv=folds))
    assert "Scatter matrix" in result.to_html()


@pytest.mark.parametrize(
    "convert", [np.array, sp.csr_array, pd.DataFrame, pl.DataFrame, np.ndarray.tolist]
)
def test_test_rows_score_as_the_fitted_model_does(iris, convert):
    X, y = iris[:, :2].to_numpy(), iris["species"].to_numpy()
    train, test = convert(X[::2]), convert(X[1::2])
    result = evaluate_model(KNeighborsClassifier(), train, y[::2], X_test=test, y_test=y[1::2])
    fitted = KNeighborsClassifier().fit(train, y[::2])
    assert result.accuracy == fitted.score(test, y[1::2])
    assert evaluate_model(fitted, test, y[1::2], prefit=True).to_dict() == result.to_dict()


@pytest.mark.parametrize("arguments", [{}, {"folds": 3}])
@pytest.mark.parametrize("target", ["species", "petal_width"])
def test_a_curve_has_the_score_of_each_k(iris, target, arguments):
    model_class = KNeighborsClassifier if target == "species" else KNeighborsRegressor
    X, y, ks = iris[:, :3], iris[target], [1, 4, 9]
    expected = [evaluate_model(model_class(k), X, y, **arguments).to_dict() for k in ks]
    curve = evaluate_model(model_class(), X, y, n_neighbors=ks, **arguments).to_dict()["curve"]
    name = "accuracy" if target == "species" else "rmse"
    assert_allclose(curve[name], [result[name] for result in expected])


def test_a_pipeline_is_fitted_again_for_each_k(iris):
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(3))
    result = evaluate_model(model, iris, "species", n_neighbors=[3, 9])
    assert result.curve.at_vote[0] == result.accuracy


def test_groups_are_held_out_together():
    rng = np.random.default_rng(0)
    groups = np.arange(200) // 4
    X, y = rng.normal(size=(50, 3))[groups] + rng.normal(size=(200, 3)) / 100, groups % 2
    assert evaluate_model(KNeighborsClassifier(1), X, y).accuracy > 0.95
    assert evaluate_model(KNeighborsClassifier(1), X, y, groups=groups).accuracy < 0.75


def test_calibration_keeps_groups_whole_beside_a_test_set():
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(120, 2)), rng.integers(2, size=120), np.arange(100) // 5
    test = {"X_test": X[100:], "y_test": y[100:]}
    result = evaluate_model(
        KNeighborsClassifier(), X[:100], y[:100], groups=groups, coverage=0.5, **test
    )
    is_held = result.model.kneighbors(X[:100], 1)[0][:, 0] == 0
    assert set(np.bincount(groups, is_held)) == {0, 5}


def test_documents_and_series_are_rows_too():
    documents = [f"{word} dish number {n}" for n in range(10) for word in ("tasty", "stale")]
    assert evaluate_model(TextClassifier(1), documents, ["good", "bad"] * 10).accuracy == 1
    series = [np.linspace(0, 1, 8 + n) * sign for n in range(10) for sign in (1, -1)]
    result = evaluate_model(KNeighborsClassifier(1, metric="dtw"), series, ["up", "down"] * 10)
    assert result.accuracy == 1
    assert "Accuracy against k" in result.to_html()


def test_the_result_prints_and_converts(iris):
    labels = iris["species"].cast(pl.String).replace("setosa", "<b>$1\x1b")
    names = [f"flower {index}" for index in range(150)]
    result = evaluate_model(KNeighborsClassifier(), iris[:, :4], labels, row_ids=names)
    assert "96.7% (145 of 150 right" in repr(result)
    assert r"<b>$1\x1b" in repr(result)
    assert r"&lt;b&gt;$1\x1b" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert result.to_frame()["accuracy"].to_list() == [145 / 150, 50 / 150]
    assert result.to_frame("classes")["errors"].to_list() == [0, 3, 2]
    assert result.to_frame("confusion").row(1) == ("versicolor", 0, 47, 3, 0.06)
    assert result.to_frame("rows").row(0) == (0, "flower 0", labels[0], labels[0], 1, 0, 0)


def test_the_report_and_its_charts_are_saved(iris, tmp_path):
    result = evaluate_model(KNeighborsClassifier(), iris[:, 2:], "species")
    result.to_html(tmp_path / "iris.html")
    assert "Decision regions" in (tmp_path / "iris.html").read_text("utf-8")
    paths = result.save_charts(tmp_path / "charts")
    assert {"confusion_matrix", "validation_curve", "scatter_matrix", "decision_regions"} <= {
        path.stem for path in paths
    }
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)
    paths[0].write_text("notes")
    with pytest.raises(ValueError, match="is not an image"):
        result.save_charts(tmp_path / "charts")
    assert paths[0].read_text() == "notes"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 3, "holdout": 0.2}, "Choose one"),
        ({"folds": 1}, "from 2 up"),
        ({"y": "kind"}, 'no column "kind"'),
        ({"y": [1, 2]}, "inconsistent numbers"),
        ({"X": "iris.csv"}, "read_table"),
        ({"model": KNeighborsClassifier}, "classifier or a regressor"),
        ({"X_test": pl.DataFrame({"species": ["setosa"]})}, "lacks columns"),
        ({"cost_matrix": {("rose", "setosa"): 2}}, "names 'rose'"),
        ({"coverage": 90}, "between 0 and 1"),
        ({"n_neighbors": [500]}, "only 149 rows"),
        ({"prefit": True}, "not fitted"),
    ],
)
def test_bad_arguments_name_their_cause(iris, arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_model(**{"model": KNeighborsClassifier(), "X": iris, "y": "species"} | arguments)


def test_the_cork_stopper_study(data_file):
    cork = nearkin.read_table(data_file("CORK_STOPPERS.xls"))
    result = evaluate_model(
        KNeighborsClassifier(11, tie_break="nearest"), cork[:, 2:4], cork["C"], on_training=True
    )
    assert result.confusion.tolist() == [[47, 3, 0], [8, 41, 1], [0, 8, 42]]
    assert_allclose(result.error_rates, [0.06, 0.18, 0.16])
    assert nearkin.plot_validation_curve(result).lines[0].get_ydata()[3] == pytest.approx(130 / 150)


def test_the_models_import_neither_matplotlib_nor_polars():
    program = (
        "import sys, nearkin; nearkin.KNeighborsClassifier, nearkin.AutoKNNClassifier;"
        "assert not {'matplotlib', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("labels", "outlier_label"), [([0, 1], "unknown"), (["a", "b"], -1)])
def test_an_outlier_label_of_another_type_is_the_last_class(labels, outlier_label):
    X = np.random.default_rng(0).uniform(0, 1, (100, 2))
    y = np.array(labels)[(X[:, 0] > 0.5).astype(int)]
    model = KNeighborsClassifier(novelty_threshold=0.99, outlier_label=outlier_label)
    X_test = [[0.2, 0.5], [0.8, 0.5], [90, 90]]
    result = nearkin.evaluate_model(model, X, y, X_test=X_test, y_test=[*labels, labels[1]])
    assert result.classes.tolist() == [*labels, outlier_label]
    assert result.confusion.tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
    names = list(map(str, result.classes))
    for table, column in ("rows", "predicted"), ("classes", "class"), ("confusion", "actual"):
        assert result.to_frame(table)[column].to_list() == names
    ticks = nearkin.plot_confusion_matrix(result).get_xticklabels()
    assert [tick.get_text() for tick in ticks] == names
    legend = nearkin.plot_decision_regions(result.model, np.array(X_test)).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == names


def test_the_page_shows_control_characters_as_escape_sequences():
    X, y = np.arange(12.0)[:, None], ["a\x1b[1m", "b\u202e"] * 6
    page = nearkin.evaluate_model(KNeighborsClassifier(3), X, y).to_html()
    assert "a\\x1b[1m" in page
    assert not {"\x1b", "\u202e"} & set(page)


def test_test_series_may_have_other_lengths_than_the_training_series():
    y = np.arange(12) % 2
    X = y[:, None] + np.random.default_rng(0).normal(0, 0.1, (12, 10))
    model = nearkin.TimeSeriesClassifier(1, weights=0, window=1.0, normalize=False, derivative=0)
    for X_test in X[:2, :7], [X[0, :7], X[1]]:
        assert nearkin.evaluate_model(model, X, y, X_test=X_test, y_test=y[:2]).accuracy == 1


@pytest.mark.parametrize(
    "model", [nearkin.TimeSeriesClassifier(1), KNeighborsClassifier(1, metric="dtw")]
)
def test_the_steps_of_an_array_of_series_are_not_taken_for_columns(model, caplog):
    y = np.arange(120) % 2
    X = y[:, None] + np.random.default_rng(0).normal(0, 0.1, (120, 10))
    result = nearkin.evaluate_model(model, X, y, holdout=0.5)
    assert "series of 10 steps" in repr(result)
    assert "leak" not in caplog.text
    assert_array_equal(result.model.predict(X), y)
    assert nearkin.evaluate_model(model.fit(X, y), X, y, prefit=True).accuracy == 1
