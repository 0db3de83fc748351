import pytest

from nearkin.io.limits import MAX_CLASSES


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["cat", " cat ", "dog\xa0"], ["cat", "dog"]),
        (["10", "2", "2.0"], [2, 10]),
        (["01", "1"], ["01", "1"]),
        (["TRUE", "FALSE"], ["FALSE", "TRUE"]),
    ],
)
def test_how_labels_are_read(shell, labels, classes):
    assert shell.evaluate(shell.write_clusters("data.csv", labels), "--k", 1)["classes"] == classes


def test_labels_that_differ_by_case_need_a_decision(shell):
    data = shell.write_clusters("data.csv", ["Yes", "yes", "no", "yes"])
    message = shell.run_failing("evaluate", data, "--k", 1)
    assert '"yes" / "Yes"' in message
    assert "--label-case merge" in message
    assert shell.evaluate(data, "--k", 1, "--label-case", "merge")["classes"] == ["no", "yes"]
    assert shell.evaluate(data, "--k", 1, "--label-case", "keep")["classes"] == ["Yes", "no", "yes"]


def test_case_is_compared_across_the_training_and_test_files(shell):
    train, test = (
        shell.write_clusters("a.csv", ["no", "yes"]),
        shell.write_clusters("b.csv", ["no", "YES"], 2),
    )
    assert "differ only by case" in shell.run_failing("evaluate", train, "--test", test)
    assert shell.evaluate(train, "--test", test, "--k", 1, "--label-case", "merge")["accuracy"] == 1


def test_unlabeled_rows_are_counted_by_token(shell):
    data = shell.write_clusters("data.csv", ["Europe", "NA", "", "Asia"])
    result = shell.run("evaluate", data, "--k", 1)
    assert "Leaving out 20 rows" in result.stderr
    assert '10 marked "NA"' in result.stderr
    assert "20 of 20 right" in result.stdout
    assert shell.evaluate(data, "--k", 1, "--missing", "")["classes"] == ["Asia", "Europe", "NA"]


def test_a_column_with_no_labels_is_refused(shell):
    assert "has no labels" in shell.run_failing("evaluate", shell.write_clusters("data.csv", ["?"]))


def test_some_unseen_test_labels_are_named_and_count_as_errors(shell):
    train, test = shell.write_clusters("a.csv", [1, 2]), shell.write_clusters("b.csv", [1, "other"])
    result = shell.run("evaluate", train, "--test", test, "--k", 1)
    assert 'unseen in training, on 10 rows, which count as errors: "other"' in result.stderr
    assert "10 of 20 right" in result.stdout


def test_a_test_file_of_unseen_labels_is_not_scored(shell):
    train, test = (
        shell.write_clusters("a.csv", ["no", "yes"]),
        shell.write_clusters("b.csv", ["nein", "ja"]),
    )
    assert "unseen in training" in shell.run_failing("evaluate", train, "--test", test)


@pytest.mark.parametrize("variant", ["setosa.", "ｓｅｔｏｓａ"])
def test_labels_that_differ_by_a_full_stop_or_width_need_a_decision(shell, variant):
    data = shell.write_clusters("data.csv", ["setosa", variant, "other", "setosa"])
    assert "--label-case merge" in shell.run_failing("evaluate", data, "--k", 1)
    assert shell.evaluate(data, "--k", 1, "--label-case", "merge")["classes"] == ["other", "setosa"]


def test_the_full_stops_in_adult_can_be_merged(shell, data_file):
    arguments = data_file("adult-train.csv"), "--test", data_file("adult-test.csv"), "--k", 9
    assert '"<=50K" / "<=50K."' in shell.run_failing("evaluate", *arguments)
    result = shell.evaluate(*arguments, "--label-case", "merge", "--features", "1,5,11")
    assert result["classes"] == ["<=50K", ">50K"]
    assert result["accuracy"] > 0.75


def test_a_typo_in_a_numeric_target_is_not_a_class(shell):
    data = shell.write("data.csv", "x,price", *(f"{n}.1,{n}.5" for n in range(9)), "9.1,9.5o")
    assert 'row 11, column "price": "9.5o"' in shell.run_failing("evaluate", data)


def test_too_many_classes_are_refused(shell):
    data = shell.write("data.csv", "x,name", *(f"{n}.5,n{n}" for n in range(MAX_CLASSES + 1)))
    assert f"the limit is {MAX_CLASSES:,}" in shell.run_failing("evaluate", data)


@pytest.mark.parametrize(("label", "advice"), [("{}000", "--task regression"), ("n{}", "--target")])
def test_labels_that_hardly_repeat_are_questioned(shell, label, advice):
    labels = [label.format(number) for number in range(1, 9)]
    notice = shell.run(
        "evaluate",
        shell.write_clusters("once.csv", labels, 1),
        "--k",
        1,
        "--task",
        "classification",
    ).stderr
    assert "8 classes, most with a single row" in notice
    assert advice in notice
    twice = shell.run("evaluate", shell.write_clusters("twice.csv", labels, 2), "--k", 1)
    assert "single row" not in twice.stderr


def test_test_labels_keep_their_spelling_even_if_all_are_whole(shell):
    train, test = (
        shell.write_clusters("a.csv", ["1.0", "1.5"]),
        shell.write_clusters("b.csv", ["1.0"], 3),
    )
    result = shell.evaluate(train, "--test", test, "--k", 1, "--task", "classification")
    assert result["accuracy"] == 1
