"""--id"""

import json
import re
from pathlib import Path

import polars as pl
import pytest

import nearkin


@pytest.fixture
def people(shell):
    rows = ["1.0,a,Ann", "1.2,a,007", "1.5,,Cy", "1.7,b,<i>Di", "9.0,b,NA", "9.3,b,Flo"]
    return shell.write("people.csv", "size,kind,name", *rows)


def test_the_id_is_in_the_rows_and_the_report_and_is_no_feature(shell, people):
    result = shell.evaluate(
        people, "--k", 1, "--id", "name", "--rows", "rows.csv", "--report", "r.html"
    )
    assert (result["target"], result["features"]) == ("kind", ["size"])
    assert pl.read_csv("rows.csv")[:, :2].rows() == [
        (1, "Ann"),
        (2, "007"),
        (4, "<i>Di"),
        (5, "NA"),
        (6, "Flo"),
    ]
    mistakes = Path("r.html").read_text("utf-8").partition("Most confident mistakes")[2]
    assert re.search("&lt;i&gt;Di</bdi> is.*<bdi>007</bdi>", mistakes, re.S)


def test_explain_names_the_row_and_its_neighbours(shell, people):
    shell.run("fit", people, "--k", 2, "--id", "name", "-o", "model")
    text = shell.run("explain", "model", people, "--row", 3).stdout
    assert re.match("Row 3 +Cy, line 4", text)
    assert re.findall(r"^(\S+) +[ab]  ", text, re.M) == ["<i>Di", "007"]
    result = json.loads(shell.run("explain", "model", people, "--row", 3, "--json").stdout)
    (record,) = result["explanations"]
    assert (record["row"], record["id"], record["predicted"]) == (3, "Cy", "b")
    assert [(one["row"], one["id"]) for one in record["neighbors"]] == [(4, "<i>Di"), (2, "007")]
    assert nearkin.load("model").row_ids_.tolist() == ["Ann", "007", "<i>Di", "NA", "Flo"]


def test_whole_numbers_stay_numbers_in_the_model(shell):
    shell.write("data.csv", "key,size,kind", "17,1.5,a", "4,2.5,b")
    shell.run("fit", "data.csv", "--k", 1, "--id", 1, "-o", "model")
    assert nearkin.load("model").remove(row_ids=[17]).row_ids_.tolist() == [4]


@pytest.mark.parametrize(("name", "message"), [("Ann", '"Ann" is repeated'), ("", "is empty")])
def test_only_a_model_needs_distinct_ids(shell, name, message):
    shell.write("data.csv", "name,size,kind", "Ann,1.5,a", "Bo,2.5,b", f"{name},3.5,b")
    shell.run("evaluate", "data.csv", "--k", 1, "--id", "name")
    assert message in shell.run_failing("fit", "data.csv", "--k", 1, "--id", "name", "-o", "model")
