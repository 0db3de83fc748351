"""evaluate MODEL --test FILE"""

from pathlib import Path

import polars as pl
import pytest

import nearkin


@pytest.fixture
def halves(shell, iris):
    frame = pl.read_csv(iris)
    frame[::2].write_csv("old.csv")
    frame[1::2].write_csv("new.csv")
    return frame[::2], frame[1::2]


@pytest.mark.parametrize("target", ["species", "petal_width"])
def test_a_saved_model_scores_as_it_would_after_learning(shell, halves, target):
    shell.run("fit", "old.csv", "--k", 3, "--target", target, "-o", "model")
    expected = shell.evaluate("old.csv", "--k", 3, "--target", target, "--test", "new.csv")
    assert shell.evaluate("model", "--test", "new.csv", "--report", "report.html") == expected
    assert "This row" in Path("report.html").read_text("utf-8")
    curve = shell.evaluate("model", "--test", "new.csv", "--k", "1,3")["curve"]
    name = "accuracy" if target == "species" else "rmse"
    assert curve[name][1] == pytest.approx(expected[name])


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("dtype", [pl.String, pl.Boolean, pl.Int64, pl.Float64])
def test_a_model_from_python_is_scored_on_the_other_column(shell, halves, has_names, dtype):
    old, new = (
        half.with_columns((pl.col("species") == "virginica").cast(dtype)) for half in halves
    )
    convert = (lambda frame: frame[:, :4]) if has_names else lambda frame: frame[:, :4].to_numpy()
    model = nearkin.KNeighborsClassifier().fit(convert(old), old["species"])
    nearkin.save(model, "model")
    new.write_csv("new.csv")
    assert shell.evaluate("model", "--test", "new.csv")["accuracy"] == model.score(
        convert(new), new["species"]
    )


def test_a_test_file_may_lack_a_class_and_have_a_new_one(shell, halves):
    shell.run("fit", "old.csv", "--k", 3, "-o", "model")
    halves[1][:4].with_columns(species=pl.Series(["setosa"] * 3 + ["rose"])).write_csv("few.csv")
    result = shell.run("evaluate", "model", "--test", "few.csv", "--rows", "rows.csv")
    assert "3 of 4 right" in result.stdout
    assert "rose" in result.stderr
    assert pl.read_csv("rows.csv")["probability_setosa"].to_list() == [1] * 4


def test_scoring_the_training_rows_gets_a_warning(shell, halves):
    shell.run("fit", "old.csv", "--k", 3, "-o", "model")
    assert "optimistic" in shell.run("evaluate", "model", "--test", "old.csv").stderr
    assert "optimistic" not in shell.run("evaluate", "model", "--test", "new.csv").stderr


def test_documents_are_scored_too(shell, reviews):
    shell.run("fit", reviews, "--k", 3, "-o", "model")
    assert shell.evaluate("model", "--test", reviews, "--report", "report.html")["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "with --test"),
        ("--test new.csv --scale none", "--scale does not apply"),
        ("--test new.csv --rows model", "is also an input"),
        ("--test unlabelled.csv", 'no column "species"'),
    ],
)
def test_bad_options_name_the_cause(shell, halves, iris_model, options, message):
    Path(iris_model).rename("model")
    halves[1].drop("species").write_csv("unlabelled.csv")
    assert message in shell.run_failing("evaluate", "model", *options.split())
