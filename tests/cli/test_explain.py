import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest


def test_neighbours_are_numbered_as_in_the_training_file(shell):
    shell.write("old.csv", "size,kind", "1.0,", "2.0,a", "3.0,", "3.5,?", "4.0,b", "9.0,b")
    shell.run("fit", "old.csv", "--k", 3, "--scale", "none", "-o", "model")
    text = shell.run("explain", "model", "-", "--row", 2, stdin="size\n0.5\n2.5\n").stdout
    assert "Predicted    b" in text
    assert "b 66.7%, a 33.3%" in text
    assert "mainly from: size 100.0%" in text
    assert re.findall(r"^Row (\d) +([ab]) +([\d.]+) +33.3% +(\d)$", text, re.M) == [
        ("2", "a", "0.5", "2"),
        ("5", "b", "1.5", "4"),
        ("6", "b", "6.5", "9"),
    ]


def test_the_first_rows_are_explained_by_default(shell, iris, iris_model):
    result = shell.run("explain", iris_model, iris)
    assert result.stdout.count("Predicted") == 5
    assert "--row" in result.stderr


@pytest.mark.parametrize("row", [0, 151])
def test_a_row_outside_the_file_is_refused(shell, iris, iris_model, row):
    assert "has 150 rows" in shell.run_failing("explain", iris_model, iris, "--row", row)


def test_many_tied_neighbors_are_summarized(shell):
    shell.write("old.csv", "size,kind", *(f"1.5,{kind}" for kind in np.repeat(["a", "b"], 50)))
    shell.run("fit", "old.csv", "--k", 3, "-o", "model")
    text = shell.run("explain", "model", "old.csv", "--row", 1).stdout
    assert "75 more neighbours, with 75.0% of the vote" in text


def test_prototypes_are_not_labelled_as_rows(shell, iris):
    shell.run("fit", iris, "--k", 5, "--prototypes", 6, "-o", "model")
    text = shell.run("explain", "model", iris, "--row", 1).stdout
    assert re.search(r"^Centre \d +setosa", text, re.M)


def test_documents_show_their_shared_terms(shell, reviews):
    shell.run("fit", reviews, "--k", 3, "-o", "model")
    text = shell.run("explain", "model", "-", stdin="id,text\n1,tasty soup\n").stdout
    assert re.search(r"^Row \d+ +good .*tasty", text, re.M)
    assert "Shared terms" in text


def test_rows_are_counted_as_predict_counts_them(shell, iris, iris_model):
    header = iris.read_text().splitlines()[0].rpartition(",")[0]
    data = shell.write("new.csv", header, "5.1,3.5,1.4,0.2", ",,,", "6.9,3.1,5.9,2.3")
    assert len(shell.run("predict", iris_model, data).stdout.splitlines()) == 4
    text = shell.run("explain", iris_model, data, "--row", 3).stdout
    assert re.search(r"Predicted:? +virginica", text)
    result = shell.run("explain", iris_model, data, "--row", 2, status=2)
    assert "no feature has a value" in result.stderr


def test_lists_and_ranges_select_rows(shell, iris, iris_model):
    text = shell.run("explain", iris_model, iris, "--row", "150,3-4", "--row", 71).stdout
    assert re.findall(r"^Row (\d+) +line", text, re.M) == ["3", "4", "71", "150"]
    assert "2,5-7" in shell.run_failing("explain", iris_model, iris, "--row", "4-3")


def test_a_table_and_json_hold_every_row_and_neighbour(shell, iris, iris_model):
    shell.run("explain", iris_model, iris, "-o", "why.parquet")
    shell.run("explain", iris_model, iris, "-o", "why.json")
    frame, records = (
        pl.read_parquet("why.parquet"),
        json.loads(Path("why.json").read_text())["explanations"],
    )
    assert len(records) == frame["row"].n_unique() == 150
    assert [one["row"] for record in records for one in record["neighbors"]] == frame[
        "neighbor_row"
    ].to_list()
    for record in records:
        votes = [
            one["vote_share"] for one in record["neighbors"] if one["label"] == record["predicted"]
        ]
        assert sum(votes) == pytest.approx(record["probabilities"][record["predicted"]])


def test_json_replaces_only_an_explanation(shell, iris, iris_model):
    for _ in range(2):
        shell.run("explain", iris_model, iris, "--row", 1, "-o", "why.json")
    shell.write("why.json", '{"settings": 1}')
    assert "is not a JSON explanation" in shell.run_failing(
        "explain", iris_model, iris, "-o", "why.json"
    )
