import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import nearkin


@pytest.fixture
def flawed(shell):
    """Row 3 has a wrong label, row 5 no label, row 7 is far away, and row 41 repeats row 2."""
    lines = Path(shell.write_clusters("clean.csv", ["cat", "<b>dog"], 20)).read_text().split()[1:]
    lines[2], lines[4] = lines[2].replace("cat", "<b>dog"), lines[4].removesuffix("cat")
    lines[6] = "-90,0,cat"
    rows = [f"s{number},{line}" for number, line in enumerate([*lines, lines[1]], 1)]
    return shell.write("flawed.csv", "sample,x,y,label", *rows)


def read_output(result):
    return pl.read_csv(io.StringIO(result.stdout))


def test_the_worst_rows_are_printed_beside_their_neighbors(shell, flawed):
    text = shell.run("audit", flawed, "--top", 1).stdout
    assert "Likely label errors     1 row (2.5%)" in text
    findings = text.split("==")
    assert "Row 3 has <b>dog, and probably should have cat" in findings[2]
    assert findings[2].count(" cat ") == 4
    assert "Row 7 is" in findings[4]
    assert "Row 2 occurs 2 times." in findings[6]


@pytest.mark.parametrize(("options", "original"), [([], 2), (["--id", "sample"], "s2")])
def test_the_table_keeps_every_row_and_adds_its_scores(shell, flawed, options, original):
    result = shell.run("audit", flawed, "-o", "-", *options)
    table = read_output(result)
    assert table[:, :4].equals(pl.read_csv(flawed))
    assert table["row"].to_list() == list(range(1, 42))
    assert table.row(4)[5:] == (None,) * 5
    assert table["label_error_score"].arg_max() == table["shapley_value"].arg_min() == 2
    assert table["suggested_label"][2] == "cat"
    assert table["duplicate_of"].to_list() == [None] * 40 + [original]
    assert ("s3 has" in result.stderr) == bool(options)


def test_the_report_escapes_text_and_never_replaces_the_data(shell, flawed):
    shell.run("audit", flawed, "--report", "audit.html")
    page = Path("audit.html").read_text("utf-8")
    assert "Row 3 has &lt;b&gt;dog" in page
    assert "<b>dog" not in page
    assert "also an input" in shell.run_failing("audit", flawed, "-o", flawed)


def test_a_table_without_labels_documents_and_a_numeric_target(shell, flawed, reviews, curve):
    table = read_output(shell.run("audit", flawed, "--no-target", "--ignore", "label", "-o", "-"))
    assert table.columns[4:] == ["row", "novelty_score", "duplicate_of"]
    assert table["novelty_score"].arg_max() == 6
    assert "the food was" in shell.run("audit", reviews).stdout
    assert "height (regression)" in shell.run("audit", curve).stdout
    assert "--no-target" in shell.run_failing("audit", flawed, "--no-target", "--target", "x")


def test_an_outlier_of_a_wide_table_shows_the_column_that_differs(shell):
    rows = np.random.default_rng(0).normal(size=(60, 12)).round(2)
    rows[8, 10] = 777
    pl.DataFrame(rows).write_csv("wide.csv")
    text = shell.run("audit", "wide.csv", "--no-target", "--top", 1).stdout
    assert "Row 9 is" in text
    assert "777" in text


def test_predict_counts_novel_rows_and_sees_a_column_that_the_model_dropped(shell):
    rows = np.random.default_rng(0).normal(50, 10, size=(300, 4)).round(2)
    frame = pl.DataFrame(rows, schema=list("abcd")).with_columns(label=pl.col("a") > 50)
    model = nearkin.AutoKNNClassifier(feature_weights="gradient").fit(frame[:, :4], frame["label"])
    nearkin.save(model, "python.nearkin")
    frame.write_csv("train.csv")
    shell.run("fit", "train.csv", "-o", "command.nearkin", "--metric", "manhattan")
    shell.write("new.csv", "a,b,c,d", "40,50,50,50", "40,50,50,5000", "400,50,50,50", ",,,")
    for path in "python.nearkin", "command.nearkin":
        result = shell.run("predict", path, "new.csv")
        assert "2 of 3 rows" in result.stderr
        assert read_output(result).columns == [*"abcd", "predicted"]
        scores = read_output(shell.run("predict", path, "new.csv", "--novelty"))["novelty_score"]
        assert scores[0] < 0.9
        assert scores.to_list()[1:] == [1, 1, None]
        assert "Novel" not in shell.run("predict", path, "new.csv", "--no-novelty").stderr
    assert model.columns_ == ["a"]
    for lines in ("a", "40"), ("a,d", "40,broken"):
        shell.run("predict", "python.nearkin", shell.write("few.csv", *lines), "--novelty")


def test_a_saved_threshold_labels_novel_rows(shell, curve):
    shell.run(
        "fit",
        shell.write_clusters("train.csv", [1, 2]),
        "-o",
        "m",
        "--k",
        3,
        "--novelty-threshold",
        0.9,
    )
    shell.write("new.csv", "x,y", "0,0", "10,10", "20,20")
    assert '"unknown" above a score of 0.9' in shell.run("info", "m").stdout
    for options in [], ["--proba", "--cost", "1=2"]:
        result = shell.run("predict", "m", "new.csv", *options)
        assert read_output(result)["predicted"].to_list() == ["1", "unknown", "2"]
        assert "1 of 3 rows" in result.stderr
    result = shell.run("predict", "m", "new.csv", "--outlier-label", 0)
    assert read_output(result)["predicted"].to_list() == [1, 0, 2]
    assert "from 0 to 1" in shell.run_failing("predict", "m", "new.csv", "--novelty-threshold", 95)
    assert "classifier" in shell.run_failing("fit", curve, "-o", "r", "--novelty-threshold", 0.9)
