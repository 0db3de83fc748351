"""Scores and notices for rows that depend on each other, and for misleading columns."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks import null_coverage
from nearkin import AutoKNNClassifier, read_table

INPUTS = Path(__file__).parent / "inputs"


def write_table(name="data.csv", **columns):
    pl.DataFrame(columns).write_csv(name)
    return name


def make_dates(count):
    return np.datetime64("2022-01-01") + np.arange(count)


@pytest.mark.parametrize("name", null_coverage.NULL_TABLES)
@pytest.mark.parametrize(("options", "run_count"), [(["--k", 5], 10), ([], 2)])
def test_the_interval_covers_chance_under_a_null(name, options, run_count):
    accuracy, low, high = null_coverage.evaluate_null(name, run_count, options).T
    assert ((low > 0.5) | (high < 0.5)).sum() <= 1
    assert accuracy.mean() < 0.58


@pytest.mark.parametrize("options", [["--k", 1], ["--k", 1, "--folds", 4], ["--holdout", 0.5]])
def test_copies_are_reported_and_held_out_together(shell, options):
    frame = null_coverage.make_independent_rows(np.random.default_rng(0))
    pl.concat([frame] * 3).write_csv("data.csv")
    assert "400 exact duplicates" in shell.run("evaluate", "data.csv", *options).stderr
    assert shell.evaluate("data.csv", *options)["accuracy"] < 0.62


def test_copies_of_documents_are_held_out_together(shell):
    rng = np.random.default_rng(0)
    words = [f"word{number}" for number in range(200)]
    lines = [f"{rng.choice(['a', 'b'])}\t{' '.join(rng.choice(words, 8))}" for _ in range(60)]
    result = shell.evaluate(shell.write("data.txt", *lines, *lines), "--text", 2, "--k", 1)
    assert result["copies"] == 60
    assert result["accuracy"] < 0.7


@pytest.mark.parametrize(("name", "target"), [("titanic.csv", "survived"), ("vote.arff", "17")])
def test_different_people_with_equal_rows_are_not_called_copies(shell, data_file, name, target):
    result = shell.run("evaluate", data_file(name), "--target", target, "--k", 5)
    assert not re.search("duplicate|cop(y|ies)", result.output)


@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
def test_a_random_walk_is_validated_forward_in_any_row_order(shell, order):
    frame = null_coverage.make_random_walk(np.random.default_rng(1))
    frame = frame.sample(fraction=1, shuffle=order == "shuffled", seed=0)
    (frame.reverse() if order == "descending" else frame).write_csv("walk.csv")
    output = shell.run("evaluate", "walk.csv", "--k", 5, "--rows", "rows.csv")
    assert 'later rows from earlier ones, by column "date"' in output.stderr
    assert pl.read_csv("rows.csv")["date"].min() > "2022-10-01"
    result = shell.evaluate("walk.csv", "--k", 5)
    assert (result["time"], result["rows"]) == ("date", 300)
    assert result["interval"][0] < 0.5
    assert shell.evaluate("walk.csv", "--k", 5, "--time", "none")["accuracy"] > 0.8
    assert "optimistic" in shell.run("evaluate", "walk.csv", "--k", 5, "--leave-one-out").stderr


def test_a_date_written_as_a_number_orders_the_rows(shell):
    frame = null_coverage.make_random_walk(np.random.default_rng(1))
    frame.with_columns(pl.col("date").dt.to_string("%Y%m%d")).write_csv("walk.csv")
    assert shell.evaluate("walk.csv", "--k", 5)["time"] == "date"


@pytest.mark.parametrize(("name", "start"), [("day", 0), ("Week No", 1), ("year", 1400)])
def test_sorted_period_numbers_order_the_rows(shell, name, start):
    frame = null_coverage.make_random_walk(np.random.default_rng(1))
    frame = frame.with_columns(date=pl.row_index() + start).rename({"date": name})
    frame.write_csv("walk.csv")
    result = shell.evaluate("walk.csv", "--k", 5)
    assert result["time"] == name
    assert result["interval"][0] < 0.5
    # As the only feature, it is the independent variable of a curve.
    assert shell.evaluate("walk.csv", "--k", 5, "--features", name)["time"] is None


def test_time_names_any_ordered_column(shell):
    frame = null_coverage.make_random_walk(np.random.default_rng(1))
    frame.drop("date").with_columns(step=pl.row_index()).write_csv("walk.csv")
    result = shell.evaluate("walk.csv", "--time", "step", "--holdout", 0.25)
    assert (result["target"], result["time"], result["rows"]) == ("label", "step", 150)
    shell.run("fit", "walk.csv", "--time", "step", "-o", "model")
    message = shell.run_failing("evaluate", "walk.csv", "--time", "label", "--target", "price")
    assert "not dates or numbers" in message


def test_the_estimate_for_beijing_is_near_the_score_of_the_next_year(shell, data_file):
    estimate = shell.evaluate(data_file("beijing_2012_2013.csv.gz"), "--holdout", 0.5)
    assert (estimate["task"], estimate["time"]) == ("regression", "time")
    assert estimate["r2"] == pytest.approx(0.45, abs=0.15)  # the score on 2014


def test_the_estimate_for_daily_sales_is_near_the_score_of_later_days(shell):
    rng = np.random.default_rng(0)
    discount = rng.normal(size=1200).round(3)
    demand = np.convolve(rng.normal(size=1209), np.ones(10) / np.sqrt(10), "valid")
    frame = pl.DataFrame({"sold": make_dates(1200), "discount": discount, "y": discount + demand})
    frame[:800].write_csv("earlier.csv")
    frame[800:].write_csv("later.csv")
    later_score = shell.evaluate("earlier.csv", "--k", 15, "--test", "later.csv")["r2"]
    estimate = shell.evaluate("earlier.csv", "--k", 15)
    assert (estimate["task"], estimate["time"]) == ("regression", "sold")
    assert later_score > 0.3
    assert estimate["r2"] == pytest.approx(later_score, abs=0.1)


@pytest.mark.parametrize(
    ("name", "target", "task"),
    [("age.csv", "age", "regression"), ("codes.csv", "region", "classification")],
)
@pytest.mark.parametrize("is_renamed", [False, True])
def test_the_task_follows_how_the_target_behaves(shell, name, target, task, is_renamed):
    new_name = "y" if is_renamed else target
    pl.read_csv(INPUTS / name).rename({target: new_name}).write_csv("data.csv")
    result = shell.run("evaluate", "data.csv", "--target", new_name, "--k", 3)
    assert f'Treating column "{new_name}" as {task}: ' in result.stderr
    assert f"{new_name} ({task}" in result.stdout


def test_a_class_that_is_never_predicted_is_said_in_words(shell):
    sizes = np.random.default_rng(0).normal(size=300)
    labels = np.where(np.arange(300) % 50, np.where(sizes > 0, "big", "small"), "odd")
    for data, label in [(INPUTS / "rare_class.csv", 1), (write_table(size=sizes, y=labels), "odd")]:
        text = shell.run("evaluate", data, "--k", 25, "--report", "report.html").stdout
        assert re.search(f'Class "{label}" is never predicted.*--balanced', text)
        assert "is never predicted" in Path("report.html").read_text("utf-8")
        assert shell.evaluate(data, "--k", 25)["never_predicted"] == [label]
        assert shell.evaluate(data, "--k", 25, "--balanced")["never_predicted"] == []


def test_a_column_that_gives_the_label_away_is_named(shell, iris):
    order, noise = np.random.default_rng(0).permutation(200), np.cos(np.arange(200)).round(3)
    data = write_table(added=make_dates(200)[order], noise=noise, y=np.where(order < 80, "a", "b"))
    for path, column in [(INPUTS / "leak.csv", "rain_mm_tomorrow"), (data, "added")]:
        for command in (["evaluate"], ["fit", "-o", "model"]):
            notices = shell.run(*command, path, "--k", 3).stderr
            assert f'Column "{column}" may be a leak' in notices
            assert not re.search("duplicate|Validating later", notices)
    assert "leak" not in shell.run("evaluate", iris, "--k", 3).stderr


def test_repeated_subjects_get_a_second_score(shell):
    result = shell.evaluate(INPUTS / "subject.csv")
    assert result["new_subjects"]["r2"] < 0.1 < 0.8 < result["r2"]
    text = shell.run("evaluate", INPUTS / "subject.csv", "--k", 5).stdout
    assert re.search("New subjects .*--group subject_id", text, re.S)


def test_subjects_are_found_in_a_column_that_is_left_out(shell):
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(100), 2)
    X = rng.normal(size=(100, 2))[patients] + rng.normal(0, 0.001, (200, 2))
    names, y = [f"P{patient}" for patient in patients], rng.choice(["a", "b"], 100)[patients]
    result = shell.evaluate(write_table(patient_id=names, u=X[:, 0], v=X[:, 1], y=y), "--k", 1)
    assert result["features"] == ["u", "v"]
    assert result["new_subjects"]["accuracy"] < 0.65 < 0.95 < result["accuracy"]


@pytest.mark.parametrize("repeated_lines", [[5], [0, 100, 100, 213]])
def test_repeated_lines_do_not_hide_a_row_number(shell, data_file, repeated_lines):
    lines = data_file("glass.data").read_text().splitlines()
    data = shell.write("glass.csv", *lines, *(lines[index] for index in repeated_lines))
    result = shell.evaluate(data, "--k", 1)
    assert len(result["features"]) == 9
    assert result["accuracy"] < 0.8


def test_explain_shows_the_categories_of_the_neighbors(shell):
    colors = np.random.default_rng(0).choice(["red", "blue", "green"], 90)
    data = write_table(colour=colors, size=["M", "L"] * 45, shape=["flat"] * 90, ok=colors == "red")
    for path in (INPUTS / "cats.csv", data):
        shell.run("fit", path, "-o", "model")
        text = shell.run("explain", "model", INPUTS / "cats_new.csv").stdout
        assert re.search(r"^Row \d+ .*% +blue", text, re.M)
        assert not re.search(r" -( |$)", text, re.M)


@pytest.mark.parametrize("suffix", ["test", "val"])
def test_other_arrays_of_an_npz_file_are_named(shell, suffix):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2
    np.savez("data.npz", X=X, y=y, **{f"X_{suffix}": X[:5], f"y_{suffix}": y[:5]})
    assert f"X_{suffix}" in shell.run("evaluate", "data.npz", "--k", 1).stderr


def test_probability_scores_are_printed_and_in_the_json(shell, iris):
    result, text = shell.evaluate(iris, "--k", 5), shell.run("evaluate", iris, "--k", 5).stdout
    assert result["precision"] == result["recall"] == result["f1"] == [1, 0.92, 0.92]
    assert result["baseline"]["auc"] == 0.5 < 0.98 < result["auc"]
    assert re.search(rf"AUC\nThis model .* {result['auc']:.3f}\n", text)
    assert re.search(r"Precision +Recall +F1\nsetosa +100.0% +100.0% +1.000", text)


@pytest.mark.parametrize("name", ["rare_class.csv", "cats.csv"])
def test_the_untuned_model_is_balanced_if_the_tuned_one_is(shell, name):
    options = INPUTS / name, "--balanced", "--holdout", 0.5
    untuned, expected = shell.evaluate(*options)["plain"], shell.evaluate(*options, "--k", 5)
    assert untuned["balanced_accuracy"] == expected["balanced_accuracy"]


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_extreme_targets_get_finite_scores(shell, unit):
    x = np.random.default_rng(0).normal(size=60)
    data = write_table(x=x, z=np.cos(9 * x), y=(x + np.sin(9 * x)) * unit)
    result = shell.evaluate(data, "--holdout", 0.5, "--task", "regression")
    assert 0.01 < result["interval"][0] / unit < result["interval"][1] / unit < 5


@pytest.mark.parametrize(("k", "correct_count"), [(2, 125), (4, 130)])
def test_the_curve_agrees_with_evaluate_on_tied_votes(shell, data_file, k, correct_count):
    cork = data_file("CORK_STOPPERS.xls")
    result = shell.evaluate(cork, "--target", "C", "--features", "3,4", "--scale", "none", "--k", k)
    frame = read_table(cork)
    model = AutoKNNClassifier(
        k, metric="euclidean", scale="none", weights="uniform", feature_weights=None
    )
    curve = model.fit(frame[result["features"]], frame["C"]).measure_curve()
    assert curve.at_vote[k - 1] == pytest.approx(result["accuracy"]) == correct_count / 150


@pytest.mark.parametrize("tie_break", ["nearest", "lowest"])
@pytest.mark.parametrize("k", [2, 6])
def test_the_curve_agrees_with_evaluate_on_overlapping_classes(shell, k, tie_break):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=200)
    frame = pl.DataFrame((rng.normal(size=(200, 2)) + y[:, None]).round(1), schema=["a", "b"])
    data = write_table(**frame.to_dict(), y=np.array(list("wxyz"))[y])
    result = shell.evaluate(data, "--scale", "none", "--k", k, "--tie-break", tie_break)
    settings = {"metric": "euclidean", "scale": "none", "weights": "uniform"}
    model = AutoKNNClassifier(k, feature_weights=None, tie_break=tie_break, **settings)
    assert model.fit(frame, y).measure_curve().at_vote[k - 1] == pytest.approx(result["accuracy"])


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_leave_one_out_among_many_equal_rows(shell, task):
    rng = np.random.default_rng(0)
    x, z = rng.integers(3, size=100_000), rng.integers(2, size=100_000)
    y = (
        x + rng.normal(size=100_000)
        if task == "regression"
        else (x + rng.random(100_000) > 1.5) * 1
    )
    result = shell.evaluate(write_table(x=x, z=z, y=y), "--k", 5)
    assert (result["protocol"], result["copies"]) == ("leave-one-out", 0)
    assert result.get("rmse") == pytest.approx(1, abs=0.02) or result["accuracy"] > 0.82
