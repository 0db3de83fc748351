"""Reading options, the advice in errors, and what `predict` and `impute` preserve."""

import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin import read_table


def read_schema(shell, *arguments):
    result = json.loads(shell.run("schema", *arguments, "--json").stdout)
    return {column["name"]: column for column in result["columns"]}


def predict_labels(shell, training, later, *options):
    shell.run("fit", training, "--k", 1, "-o", "model")
    shell.run("predict", "model", later, "-o", "out.csv", *options)
    return read_table("out.csv")["predicted"].to_list()


def test_schema_shows_each_type_and_role_with_the_reason(shell):
    lines = [
        f"{n + 1},user{n},{n % 7}.5,2024-01-{n * 11 % 28 + 1:02},{'ab'[n % 3 > 0]},"
        f"a few words about row {n},{'xy'[n % 2]}"
        for n in range(40)
    ]
    data = shell.write("data.csv", "id,name,size,day,kind,note,label", *lines)
    columns = read_schema(shell, data)
    assert [(column["type"], column["role"]) for column in columns.values()] == [
        ("numeric", "identifier"),
        ("identifier", "identifier"),
        ("numeric", "feature"),
        ("date", "feature"),
        ("categorical", "feature"),
        ("text", "feature"),
        ("categorical", "target"),
    ]
    assert "last column; classification" in columns["label"]["reason"]
    text = shell.run("schema", data, "--type", "3=categorical", "--ignore", "day").stdout
    assert re.search(r"size +categorical +feature +0 +--type says so", text)
    assert re.search(r"day +date +ignored", text)


def test_schema_of_one_row_with_an_empty_column(shell):
    data = shell.write("data.csv", "size,empty,label", "1,,a")
    assert read_schema(shell, data)["empty"]["role"] == "ignored"
    assert all(line.startswith(data) for line in shell.run("schema", data).stderr.splitlines())


def test_schema_shows_the_other_columns_beside_an_invalid_one(shell, inputs):
    columns = read_schema(shell, inputs / "rare_word.csv")
    assert '"rotary" is not a number' in columns["cylinders"]["error"]
    assert "--invalid-as-missing" in columns["cylinders"]["error"]
    assert columns["weight"]["error"] is None


@pytest.mark.parametrize("name", ["ranges.csv", "rare_word.csv", "missing_advice.csv"])
def test_every_piece_of_advice_about_an_invalid_value_works(shell, inputs, name):
    message = shell.run_failing("evaluate", inputs / name, "--k", 3).partition("Error:")[2]
    advice = re.findall(
        r'--invalid-as-missing|--(?:missing|type|ignore) (?:"[^"]*"|[\w=]+)', message
    )
    assert len(advice) == 4
    for option in advice:
        if name != "ranges.csv" or not option.startswith("--missing"):  # it has three such values
            result = shell.evaluate(inputs / name, "--k", 3, *shlex.split(option))
            assert "NA" not in result.get("classes", ())


def test_many_invalid_values_can_become_missing(shell, inputs):
    notice = shell.run("schema", inputs / "ranges_many.csv").stderr
    assert "--type sqft=numeric --invalid-as-missing" in notice
    for options in ["--type", "sqft=numeric"], []:
        column = read_schema(shell, inputs / "ranges_many.csv", "--invalid-as-missing", *options)[
            "sqft"
        ]
        assert (column["type"], column["missing"]) == ("numeric", 15)


def test_a_given_token_is_added_to_the_usual_ones(shell):
    data = shell.write("data.csv", "x,y", "1,a", "none yet,b", "N/A,a", "4,b", "5,a")
    assert read_schema(shell, data, "--missing", "none yet")["x"]["missing"] == 2


def test_each_files_own_dialect_decides(shell, inputs):
    for training, later in ("dec", "dec_point"), ("dec_train_point", "dec_semi_comma"):
        labels = predict_labels(shell, inputs / f"{training}.csv", inputs / f"{later}.csv")
        assert labels == ["lo", "lo"]
    assert len(predict_labels(shell, inputs / "dec.csv", inputs / "dec_onecol.csv")) == 2
    assert read_table("out.csv")["x"].to_list() == [4.75, 5.9]
    ambiguous = shell.write("new.csv", "id;x", "a;1.250", "b;2")
    assert "--decimal ." in shell.run_failing(
        "predict", "model", shell.write("b.csv", "id;x", "a;1.250")
    )
    assert predict_labels(shell, inputs / "dec.csv", ambiguous, "--decimal", ".") == ["lo", "lo"]


def test_an_ambiguous_date_follows_training_or_the_option(shell):
    shell.write("dmy.csv", "day,y", "31/01/2024,early", "31/12/2024,late")
    shell.write("iso.csv", "day,y", "2024-01-31,early", "2024-12-31,late")
    new = shell.write("new.csv", "day", "12/01/2024")
    assert predict_labels(shell, "dmy.csv", new) == ["early"]
    assert predict_labels(shell, "iso.csv", new, "--date-order", "mdy") == ["late"]
    assert "--date-order dmy or --date-order mdy" in shell.run_failing("predict", "model", new)


def test_a_date_order_that_a_later_batch_contradicts_is_refused(shell, monkeypatch):
    monkeypatch.setattr("nearkin.io.sources.BLOCK_BYTES", 256)
    shell.run(
        "fit", shell.write("a.csv", "day,y", "31/01/2024,a", "31/12/2024,b"), "--k", 1, "-o", "m"
    )
    new = shell.write("new.csv", "day", *["12/01/2024"] * 100, "12/31/2024")
    assert "--date-order mdy" in shell.run_failing("predict", "m", new, "-o", "out.csv")


def test_predict_keeps_the_dialect(shell, inputs):
    shell.run("fit", inputs / "semi.csv", "--k", 1, "-o", "model")
    lines = shell.run("predict", "model", inputs / "semi.csv").stdout.splitlines()
    assert lines[:2] == ["a;b;y;predicted", "0,5;0,25;0,75;0,75"]
    Path("new.txt").write_bytes(b"\xef\xbb\xbfa|b\r\n0.5|0.25\r\n")
    shell.run("predict", "model", "new.txt", "-o", "out.csv")
    assert Path("out.csv").read_bytes() == b"\xef\xbb\xbfa|b|predicted\r\n0.5|0.25|0.75\r\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("blank.csv", ["setosa", "", "", "virginica"]),
        ("totalrow.csv", ["setosa", "versicolor", "virginica", "virginica"]),
    ],
)
def test_predict_keeps_every_row(shell, inputs, iris_model, name, expected):
    output = shell.run("predict", iris_model, inputs / name, "--proba").stdout
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["predicted"] for row in rows] == expected
    assert [bool(row["probability_setosa"]) for row in rows] == list(map(bool, expected))


def test_empty_lines_are_rows_only_in_one_column_and_a_true_total_gets_no_prediction(shell):
    shell.run("fit", shell.write("a.csv", "x,y", "1,lo", "9,hi"), "--k", 1, "-o", "model")
    assert shell.run("predict", "model", "-", stdin="x\n1\n\n9\n\n").stdout.split() == [
        "x,predicted",
        "1,lo",
        ",",
        "9,hi",
    ]
    output = shell.run("predict", "model", "-", stdin="id,x\na,1\n\nb,9\n,\nTotal,10\n\n").stdout
    assert output.split() == ["id,x,predicted", "a,1,lo", "b,9,hi", ",,", "Total,10"]


def test_a_category_is_matched_in_another_spelling(shell):
    training = shell.write("a.csv", "sex,code,y", *["female,01,a", "male,02,b", "male,01,c"] * 2)
    later = shell.write("b.csv", "sex,code", "Female,1", "MALE,2")
    assert predict_labels(shell, training, later) == ["a", "b"]


@pytest.mark.parametrize("name", ["emb.parquet", "dur.parquet", "times.csv", "hours.xlsx"])
def test_vectors_durations_and_times_are_features(shell, inputs, name):
    labels = predict_labels(shell, inputs / name, inputs / name)
    assert read_table("out.csv")[:, :-1].equals(read_table(inputs / name))
    assert np.mean(np.array(labels) == read_table(inputs / name)[:, -1].to_numpy()) > 0.6
    assert "Predicted" in shell.run("explain", "model", inputs / name).stdout


@pytest.mark.parametrize("start", [600, 80_000], ids=["times", "durations"])
def test_a_target_of_durations_is_predicted_in_seconds(shell, start):
    seconds = [start + 437 * n for n in range(30)]
    lines = [f"{n}.5,{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for n, s in enumerate(seconds)]
    data = shell.write("data.csv", "x,took", *lines)
    assert predict_labels(shell, data, data) == seconds
    result = shell.run(
        "evaluate", data, "--k", 1, "--test", shell.write("b.csv", "x,took", *lines[:3])
    )
    assert "regression" in result.stdout
    assert "in seconds" in result.stderr


def test_stored_durations_are_amounts_unless_they_are_a_few_classes(shell):
    for count, expected in (30, 60), (2, "PT1M"):
        took = [timedelta(minutes=1 + n % count) for n in range(30)]
        pl.DataFrame({"x": np.arange(30) / 7, "took": took}).write_parquet("a.parquet")
        shell.run("fit", "a.parquet", "--k", 1, "-o", "model")
        row = shell.run("predict", "model", "-", stdin="x\n0\n").stdout.split()[1]
        assert row.removesuffix(".0") == f"0,{expected}"


def test_guarded_formulas_read_back_unchanged(shell, inputs):
    shell.run("impute", inputs / "tab_cell.csv", "-o", "out.csv")
    assert read_table("out.csv")["b"].equals(read_table(inputs / "tab_cell.csv")["b"])
    data = shell.write("a.csv", "=test,x,y", "+ve,1,a", "-ve,1,b", "+ve,,a", "-ve,2,b")
    shell.run("impute", data, "-o", "filled.csv")
    assert "'+ve" in Path("filled.csv").read_text()
    assert predict_labels(shell, data, "filled.csv") == list("abab")


@pytest.mark.parametrize("token", ["0", "7"])
def test_a_token_that_would_empty_a_column_stops_first(shell, inputs, token):
    data = inputs / "zeros.csv"
    if token == "7":
        data = shell.write("a.csv", "glucose,ill", "7,7", "1,7", "2,7", "3,1", "4,2")
    for command in ("impute", data, "-o", "out.csv"), ("evaluate", data):
        assert f"--missing glucose={token}" in shell.run_failing(*command, "--missing", token)
    shell.run("impute", data, "-o", "out.csv", "--missing", f"glucose={token}", "--no-target")
    filled = read_table("out.csv")
    assert filled["ill"].equals(read_table(data)["ill"])
    assert int(token) not in filled["glucose"]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_target_neither_chooses_donors_nor_is_filled(shell, seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((500, 4)) < 0.3, np.nan, rng.normal(size=(500, 4)))
    frame = pl.DataFrame(values, list("abcd"), nan_to_null=True)
    labels = pl.Series("y", [None, *rng.choice(["u", "v"], 499).tolist()])
    frame.with_columns(labels).write_csv("data.csv")
    assert '"y" is the target' in shell.run("impute", "data.csv", "-o", "out.csv").stderr
    assert read_table("out.csv")["y"].equals(labels)
    assert shell.evaluate("out.csv", "--k", 5)["accuracy"] < 0.56
    frame.select(labels.reverse(), pl.all()).write_csv("other.csv")
    shell.run("impute", "other.csv", "-o", "again.csv", "--target", "y")
    assert read_table("again.csv").drop("y").equals(read_table("out.csv").drop("y"))


def test_impute_changes_no_value_and_invents_no_column(shell, inputs):
    def impute_file(path, *options):
        shell.run("impute", path, "-o", "out.csv", "--no-target", *options)
        return read_table("out.csv")

    assert impute_file(inputs / "namibia.csv")["country"].to_list().count("NA") == 5
    assert "1700000000.128456" in impute_file(inputs / "ts.csv", "--k", 2)["t"].cast(pl.String)
    data = shell.write("a.csv", "x,note", "1.5,seen", "2.5,", "3.5,", "4.5,seen", "5.5,")
    assert impute_file(data)["note"].null_count() == 3
    assert impute_file(data, "--fill", "note")["note"].null_count() == 0


def test_the_comments_on_penguins_stay_empty(shell, data_file):
    shell.run("impute", data_file("penguins-raw.csv"), "-o", "out.csv", "--target", "Species")
    assert read_table("out.csv")["Comments"].null_count() == 290


@pytest.mark.parametrize(
    "value",
    [
        "31/01/2024",
        "1/31/24",
        "31-Jan-2024",
        "31.01.2024 10:30",
        "9:05",
        "36:00:00",
        "$12.5",
        "12.5 €",
        "TRUE",
    ],
)
def test_a_filled_value_is_written_like_its_column(shell, value):
    data = shell.write("a.csv", "x,v", f"1.5,{value}", f"2.5,{value}", "3.5,")
    assert shell.run("impute", data, "-o", "-", "--no-target").stdout.endswith(f"3.5,{value}\n")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (datetime(2024, 1, 31, 10, tzinfo=UTC), pl.Datetime("ns", "Asia/Tokyo")),
        (datetime(2024, 1, 31, 10), pl.Datetime("ms")),
        (time(10, 30), pl.Time),
        (timedelta(hours=3), pl.Duration),
        (Decimal("1.25"), pl.Decimal(5, 2)),
        ("a", pl.Categorical),
        ("a", pl.Enum(["b", "a"])),
        (1.5, pl.Float32),
        (3, pl.UInt8),
    ],
)
def test_impute_keeps_a_stored_type(shell, value, dtype):
    frame = pl.DataFrame({"x": [1.5, 2.5], "v": pl.Series([value, None], dtype=dtype)})
    frame.write_parquet("a.parquet")
    shell.run("impute", "a.parquet", "-o", "out.parquet", "--no-target")
    assert pl.read_parquet("out.parquet").schema == frame.schema
    assert pl.read_parquet("out.parquet")["v"].to_list() == [value, value]


@pytest.mark.parametrize("name", ["keep.arff", "keep.txt", "keep.jsonl", "keep.npz", "keep"])
def test_a_model_replaces_only_a_model(shell, iris, iris_model, name):
    assert "is not a model" in shell.run_failing("fit", iris, "-o", shell.write(name, "x,y"))
    assert Path(name).read_text() == "x,y\n"
    Path(iris_model).rename(name)
    shell.run("fit", iris, "--k", 1, "-o", name)


@pytest.mark.parametrize("name", ["model.html", "model", "iris.nearkin", "c.png", "c.pdf"])
def test_a_report_is_a_web_page_and_replaces_no_model(shell, iris, iris_model, name):
    content = Path(iris_model).read_bytes()
    if "model" in name:
        Path(name).write_bytes(content)
    assert "web page" in shell.run_failing("evaluate", iris, "--report", name)
    assert not Path(name).exists() or Path(name).read_bytes() == content


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX terminal")
def test_escape_sequences_reach_a_terminal_as_text(shell, iris, iris_model):
    header = iris.read_text().splitlines()[0]
    new = shell.write("new.csv", header, "5,3,1,0.2,\x1b[31mred", "5,3,1,0.2,\x9b2J\x07\u202e")
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "nearkin", "predict", iris_model, new]
    subprocess.run(command, stdout=terminal, check=True)
    shown = os.read(controller, 4096).decode()
    for descriptor in controller, terminal:
        os.close(descriptor)
    assert r"\x1b[31mred" in shown
    assert r"\x9b2J\x07\u202e" in shown


@pytest.mark.parametrize("length", [3000, 20_000])
def test_one_long_label_takes_little_memory(shell, length):
    lines = [f"{n % 97}.5,{n % 89}.5,{'ab'[n % 2]}" for n in range(5000)]
    data = shell.write("data.csv", "x,z,y", "1,1," + "c" * length, *lines)
    shell.evaluate(shell.write_clusters("warm.csv", "ab"), "--k", 3)
    tracemalloc.start()
    shell.evaluate(data, "--k", 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # padded labels take 60 MB a copy


def test_repeated_codes_that_parquet_stores_as_text_are_categories(shell):
    frame = pl.DataFrame({"postcode": ["10115", "80331"] * 5, "day": "2024-01-31", "y": "a"})
    frame.write_parquet("a.parquet")
    columns = read_schema(shell, "a.parquet")
    assert (columns["postcode"]["type"], columns["day"]["type"]) == ("categorical", "date")


@pytest.mark.parametrize("row", ["1.5,u,{5}", "{0 1.5, 1 u}, {5}"])
def test_an_arff_weight_multiplies_a_vote(shell, row):
    header = ["@relation r", "@attribute a numeric", "@attribute c {v,u}", "@data"]
    shell.run("fit", shell.write("a.arff", *header, row, "2.5,v", "3.5,v"), "--k", 3, "-o", "model")
    output = shell.run("predict", "model", "-", "--proba", stdin="a\n3\n").stdout
    assert float(output.split()[1].split(",")[2]) == pytest.approx(5 / 7)
