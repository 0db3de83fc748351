"""Results printed in textbooks, reached through the command line."""

import re
import shlex

import polars as pl
from sklearn.model_selection import train_test_split


def test_cork_on_its_training_rows(shell, data_file):
    options = shlex.split("--target C --features 3,4 --k 11 --scale none --on-training")
    cork = data_file("CORK_STOPPERS.xls")
    result = shell.evaluate(cork, *options)
    assert result["confusion"] == [[47, 3, 0], [8, 41, 1], [0, 8, 42]]
    assert (result["rows"], result["k"], result["classes"]) == (150, 11, [1, 2, 3])
    text = shell.run("evaluate", cork, *options).stdout
    assert "86.7% (130 of 150" in text
    assert "optimistic" in text
    assert re.findall(r"(\d+) +([\d.]+)%$", text, re.M)[-3:] == [
        ("3", "6.0"),
        ("9", "18.0"),
        ("8", "16.0"),
    ]


def test_cork_by_leave_one_out(shell, data_file):
    result = shell.evaluate(data_file("CORK_STOPPERS.xls"), "--target", "C", "--k", 7)
    assert result["protocol"] == "leave-one-out"
    assert len(result["features"]) == 10
    assert result["accuracy"] == 136 / 150


def test_cork_on_a_holdout(shell, data_file):
    options = shlex.split("--target C --features 3,4 --k 7 --scale none --holdout 0.333")
    result = shell.evaluate(data_file("CORK_STOPPERS.xls"), *options)
    assert (result["rows"], result["accuracy"]) == (50, 43 / 50)


def test_dating_with_its_first_hundred_rows_held_out(shell, data_file):
    lines = data_file("datingTestSet.txt").read_text().splitlines()
    train, test = shell.write("train.txt", *lines[100:]), shell.write("test.txt", *lines[:100])
    result = shell.evaluate(train, "--test", test, "--k", 3, "--scale", "minmax")
    assert (result["rows"], result["accuracy"]) == (100, 0.95)


def test_iris_with_one_neighbour(shell, iris):
    train, test = train_test_split(pl.read_csv(iris), random_state=0)
    train.write_csv("train.csv")
    test.write_csv("test.csv")
    options = ["--k", 1, "--scale", "none"]
    assert shell.evaluate("train.csv", "--test", "test.csv", *options)["accuracy"] == 37 / 38
    shell.run("fit", "train.csv", *options, "-o", "model")
    assert shell.run("predict", "model", "-", stdin="5,2.9,1,0.2\n").stdout.endswith(",setosa\n")


def test_four_points(shell):
    shell.write("points.csv", "x,y,label", "1,1.1,A", "1,1,A", "0,0,B", "0,0.1,B")
    shell.run("fit", "points.csv", "--k", 3, "--scale", "none", "-o", "model")
    assert shell.run("predict", "model", "-", stdin="x,y\n0,0\n").stdout == "x,y,predicted\n0,0,B\n"
