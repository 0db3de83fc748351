"""--cost, --coverage, and a list for --k."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import nearkin


@pytest.fixture
def loans(shell):
    """A quarter of the loans are bad, and they overlap with the good ones."""
    rng = np.random.default_rng(0)
    is_bad = rng.random(600) < 0.25
    columns = rng.normal(size=(2, 600)) + is_bad
    frame = pl.DataFrame(
        {"a": columns[0], "b": columns[1], "loan": np.where(is_bad, "bad", "good")}
    )
    frame[:400].write_csv("old.csv")
    frame[400:].write_csv("new.csv")
    return "old.csv"


def predict(shell, *arguments):
    return pl.read_csv(io.StringIO(shell.run("predict", *arguments).stdout))


def compute_cost(confusion):
    return (5 * confusion[0][1] + confusion[1][0]) / np.sum(confusion)


def test_the_expected_cost_stands_beside_the_default(shell, loans):
    default = shell.evaluate(loans, "--k", 15)
    result = shell.evaluate(loans, "--k", 15, "--cost", "bad=5", "--report", "report.html")
    assert result["expected_cost"] == pytest.approx(compute_cost(result["confusion"]))
    assert result["default"]["expected_cost"] == pytest.approx(compute_cost(default["confusion"]))
    assert result["expected_cost"] < result["default"]["expected_cost"]
    assert result == shell.evaluate(loans, "--k", 15, "--cost", "bad:good=5,good:bad=1")
    sentence = (
        f"{result['expected_cost']:.4g} a row, against {result['default']['expected_cost']:.4g}"
    )
    assert sentence in Path("report.html").read_text("utf-8")


def test_predict_picks_the_class_of_least_expected_cost(shell, loans):
    shell.run("fit", loans, "--k", 15, "-o", "model")
    frame = predict(shell, "model", "new.csv", "--cost", "bad=5", "--proba")
    assert (frame["predicted"] == "bad").equals(frame["probability_bad"] > 1 / 6)
    result = shell.evaluate("model", "--test", "new.csv", "--cost", "bad=5")
    assert result["accuracy"] == (frame["predicted"] == frame["loan"]).mean()


def test_label_sets_are_those_that_evaluate_scores(shell, loans):
    options = ["--k", 15, "--coverage", 0.9]
    result = shell.evaluate(loans, *options, "--test", "new.csv", "--rows", "rows.csv")
    assert "100 other rows" in shell.run("fit", loans, *options, "-o", "model").stdout
    frame = predict(shell, "model", "new.csv")
    assert frame["label_set"].equals(pl.read_csv("rows.csv")["label_set"])
    is_covered = (
        frame.select(pl.col("label_set").str.contains(pl.col("loan"))).to_series().fill_null(False)
    )
    assert result["coverage"]["observed"] == is_covered.mean() > 0.82
    assert result["coverage"]["mean_size"] == frame["label_set_size"].mean()
    assert shell.evaluate("model", "--test", "new.csv")["coverage"] == result["coverage"]
    smaller = predict(shell, "model", "new.csv", "--coverage", 0.6)
    assert smaller["label_set_size"].sum() < frame["label_set_size"].sum()


def test_intervals_hold_the_stated_share(shell, loans):
    options = ["--k", 15, "--coverage", 0.8, "--target", "a"]
    assert shell.evaluate(loans, *options)["coverage"]["observed"] == pytest.approx(0.8, abs=0.07)
    shell.run("fit", loans, *options, "-o", "model")
    frame = predict(shell, "model", "new.csv")
    assert frame["a"].is_between(frame["lower"], frame["upper"]).mean() == pytest.approx(
        0.8, abs=0.1
    )
    empty = predict(shell, "model", shell.write("empty.csv", "b,loan", "NA,NA"))
    assert empty.columns[2:] == ["predicted", "lower", "upper"]


def test_neighbours_keep_their_row_numbers_after_calibration(shell):
    shell.write("old.csv", "x,label", *(f"{n}.5,{'ab'[n > 50]}" for n in range(1, 101)))
    shell.run("fit", "old.csv", "--k", 1, "--scale", "none", "--coverage", 0.8, "-o", "model")
    shell.run("explain", "model", "old.csv", "-o", "why.csv")
    frame = pl.read_csv("why.csv")
    assert (frame["row"] - frame["neighbor_row"]).abs().to_list() == frame["distance"].to_list()


def test_a_list_of_k_has_the_score_of_each_alone(shell, iris):
    result = shell.evaluate(iris, "--k", "5,1,2")
    expected = [shell.evaluate(iris, "--k", k)["accuracy"] for k in (1, 2, 5)]
    assert result["curve"] == {
        "k": [1, 2, 5],
        "accuracy": pytest.approx(expected),
        "protocol": "leave-one-out",
    }
    assert result["protocol"] == "folds"  # the headline score does not see the choice of k
    assert result["k"] in (1, 2, 5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate old.csv --cost awful=5", 'The classes are "bad", "good"'),
        ("evaluate old.csv --cost bad=-1", "CLASS=N"),
        ("evaluate old.csv --cost bad=5 --target a", "does not apply to regression"),
        ("evaluate old.csv --coverage 90", "between 0 and 1"),
        ("evaluate old.csv --k 1,x", "whole numbers"),
        ("evaluate old.csv --k 1,900", "--k 900"),
        ("fit old.csv --k 5 --coverage 0.999 -o other", "needs 999 calibration rows"),
        ("predict model new.csv --coverage 0.9", "Run fit again, with --coverage"),
    ],
)
def test_bad_options_name_the_cause(shell, loans, command, message):
    shell.run("fit", loans, "--k", 5, "-o", "model")
    assert message in shell.run_failing(*command.split())


def test_a_missed_bad_loan_is_weighed_on_credit_g(shell, data_file):
    result = shell.evaluate(data_file("credit-g.arff"), "--k", 15, "--cost", "bad=5")
    assert result["expected_cost"] < result["baseline"]["expected_cost"] == 0.7
    assert result["default"]["expected_cost"] > 1


@pytest.fixture
def novel_rows(shell):
    """Numbered classes that depend on a alone. The first two new rows are novel, in a and in d."""
    rows = np.random.default_rng(0).normal(50, 10, size=(300, 4)).round(2)
    frame = pl.DataFrame(rows, schema=list("abcd"))
    frame.with_columns(label=(pl.col("a") > 50).cast(int)).write_csv("old.csv")
    lines = "400,50,50,50,1", "40,50,50,5000,0", "40,50,50,50,0", "60,50,50,50,1"
    return shell.write("new.csv", "a,b,c,d,label", *lines)


def test_a_saved_model_is_scored_on_the_outlier_labels_that_it_predicts(shell, novel_rows):
    frame = pl.read_csv("old.csv")
    model = nearkin.AutoKNNClassifier(
        feature_weights="gradient", novelty_threshold=0.99, outlier_label="unknown"
    )
    nearkin.save(model.fit(frame.drop("label"), frame["label"]), "model")
    assert model.columns_ == ["a"]
    expected = ["unknown", "unknown", "0", "1"]
    assert predict(shell, "model", novel_rows)["predicted"].to_list() == expected
    outputs = "--rows", "rows.parquet", "--report", "report.html", "--charts", "charts"
    result = shell.evaluate("model", "--test", novel_rows, "--cost", "1=3", *outputs)
    assert pl.read_parquet("rows.parquet")["predicted"].to_list() == expected
    assert (result["accuracy"], result["expected_cost"]) == (0.5, 1)
    assert result["classes"] == [0, 1, "unknown"]


def test_an_outlier_label_can_be_a_numbered_class(shell, novel_rows):
    options = "--k", 3, "--novelty-threshold", 0.99, "--outlier-label", 1
    shell.run("fit", "old.csv", *options, "-o", "model")
    result = shell.evaluate("model", "--test", novel_rows)
    assert (result["classes"], result["confusion"]) == ([0, 1], [[1, 1], [0, 2]])
