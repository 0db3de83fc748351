import pytest


@pytest.fixture
def sorted_file(shell):
    lines = [f"{row + 1},{row % 7}.5,{row % 3},{'ab'[row // 20]}" for row in range(40)]
    return shell.write("data.csv", 'N,"size, cm",1,kind', *lines)


@pytest.mark.parametrize(
    ("options", "target", "features"),
    [
        ([], "kind", ["size, cm", "1"]),
        (["--features", "2"], "kind", ["size, cm"]),
        (["--features", "1"], "kind", ["1"]),
        (["--features", "size, cm", "--features", "N,3"], "kind", ["size, cm", "N", "1"]),
        (["--target", "KIND", "--ignore", "2"], "kind", ["1"]),
        (["--ignore", "kind"], "1", ["size, cm"]),
        (["--target", "3"], "1", ["size, cm", "kind"]),
    ],
)
def test_a_column_is_a_name_or_else_a_position(shell, sorted_file, options, target, features):
    result = shell.evaluate(sorted_file, "--k", 1, *options)
    assert (result["target"], result["features"]) == (target, features)


def test_row_numbers_get_a_notice_whether_left_out_or_chosen(shell, sorted_file):
    assert 'Leaving out column "N"' in shell.run("evaluate", sorted_file, "--k", 1).stderr
    chosen = shell.run("evaluate", sorted_file, "--k", 1, "--features", "N")
    assert 'Column "N" may give the label away' in chosen.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target Kinds", 'Did you mean "kind"?'),
        ("--features 9", "from 1 to 4"),
        ("--target kind --features kind", "cannot also be a feature"),
        ("--text 2 --features 3", "Leave out --features"),
    ],
)
def test_bad_columns_name_the_cause(shell, sorted_file, options, message):
    assert message in shell.run_failing("evaluate", sorted_file, *options.split())


@pytest.mark.parametrize(
    ("name", "target", "left_out"),
    [
        ("glass.data", "11", {"column_1"}),
        ("penguins-raw.csv", "Species", {"Sample Number", "Individual ID"}),
        ("titanic.csv", "survived", {"name", "ticket"}),
    ],
)
def test_real_identifiers_are_left_out(shell, data_file, name, target, left_out):
    result = shell.evaluate(data_file(name), "--target", target, "--k", 5)
    assert not left_out & set(result["features"])
    assert len(result["features"]) >= 7


def test_a_timestamp_does_not_leak_the_label_of_a_sorted_file(shell):
    labels = ["a"] * 50 + [""] * 5 + ["b"] * 50
    lines = [
        f"2024-03-01 {8 + row // 60:02}:{row % 60:02}:00,{row * 37 % 101}.5,{label}"
        for row, label in enumerate(labels)
    ]
    result = shell.evaluate(shell.write("data.csv", "when,noise,label", *lines), "--k", 5)
    assert result["features"] == ["noise"]
    assert result["accuracy"] < 0.7
