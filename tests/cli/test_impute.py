import os
from pathlib import Path

import pytest


def impute_lines(shell, *lines, options=("--k", 2)):
    data = shell.write("data.csv", *lines)
    result = shell.run("impute", data, "-o", "-", "--no-target", *options)
    return result.stdout.splitlines()


def test_only_the_missing_values_change(shell):
    lines = [
        "size;weight;count;colour;born;ripe;blank",
        "1,00;10,5;2;red;2020-01-01;true;",
        "1,20;11,0;4;red;2020-01-05;true;",
        "9,0;90,0;50; blue;2024-06-01;false;",
        "9,5;95,0;60;blue;2024-06-09;false;",
    ]
    assert impute_lines(shell, *lines, "1,1;NA;;?;;;") == [
        *lines,
        "1,1;10,75;3;red;2020-01-03;true;",
    ]


def test_a_column_in_large_units_does_not_dominate_the_distance(shell):
    lines = ["metres,grams,price", "0.1,1000,1.5", "0.9,1040,7.5", "0.5,9000,4.5", "0.1,1030,"]
    assert impute_lines(shell, *lines, options=["--k", 1])[-1] == "0.1,1030,1.5"


def test_a_category_is_the_most_common_and_not_a_mean(shell):
    lines = ["x,kind", "1.0,a", "1.1,a", "1.2,c", "9.0,b", "1.15,"]
    assert impute_lines(shell, *lines, options=["--k", 3])[-1] == "1.15,a"


def test_ignored_columns_keep_their_missing_values(shell):
    lines = ["x,y,z", "1.5,2.5,3.5", "8.5,9.5,7.5", "1.4,,"]
    assert impute_lines(shell, *lines, options=["--k", 1, "--ignore", "z"])[-1] == "1.4,2.5,"


def test_a_file_with_no_missing_values_and_no_header_is_copied(shell):
    assert impute_lines(shell, "1.50,007", "2.5,008") == ["1.50,007", "2.5,008"]


def test_filled_values_are_spelled_like_their_column(shell):
    lines = [f"{n},5;{n + 30},5 mm;{n},5%;TRUE;2024-01-01 10:{n:02}:00" for n in range(12)]
    filled = impute_lines(shell, "x;length;share;ok;time", *lines, "0,1;;;;")[-1]
    assert filled == "0,1;31 mm;1%;TRUE;2024-01-01 10:00:30"


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_never_written_over(shell, link):
    data = shell.write("data.csv", "x,y", "1.5,2.5", "1.4,")
    if link:
        link(data, "alias.csv")
    assert "also an input" in shell.run_failing("impute", data, "-o", "alias.csv" if link else data)
    assert Path(data).read_text() == "x,y\n1.5,2.5\n1.4,\n"


def test_titles_totals_and_notes_stay(shell):
    above = ["Field survey", "", "plot,length,mass", "a,1.5,10.5", "b,8.5,80.5", "b,9.5,90.5"]
    below = ["Total,20.9,181.5", "", "Source: our own scales"]
    result = impute_lines(shell, *above, "a,1.4,", *below, options=["--k", 1])
    assert result == [*above, "a,1.4,10.5", *below]


def test_a_table_of_identifiers_is_copied(shell):
    lines = ["id,name", *(f"{n},person {n}" for n in range(30)), "30,"]
    assert impute_lines(shell, *lines) == lines


def test_huge_numbers_still_choose_the_donor(shell):
    lines = ["x,y", "1e200,1.5", "2e200,2.5", "9e200,9.5", "2.1e200,"]
    assert impute_lines(shell, *lines, options=["--k", 1])[-1] == "2.1e200,2.5"


def test_mark_adds_a_column_for_each_filled_one(shell):
    shell.write("data.csv", "a,b,label", "1.5,2.5,x", "1.5,,x", "9.5,7.5,y")
    lines = shell.run("impute", "data.csv", "--k", 1, "--mark", "-o", "-").stdout.splitlines()
    assert lines == ["a,b,label,b_filled", "1.5,2.5,x,false", "1.5,2.5,x,true", "9.5,7.5,y,false"]
