import re

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.search.test_memory import measure_peak_bytes


def write_noise_table(shell, row_count=200):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(row_count, 8)), schema=list("abcdefgh"))
    frame.with_columns(label=rng.permutation(row_count) % 2).write_csv("noise.csv")
    return "noise.csv"


@pytest.mark.parametrize(
    ("options", "protocol", "rows"),
    [
        ([], "leave-one-out", 150),
        (["--leave-one-out"], "leave-one-out", 150),
        (["--folds", 3], "folds", 150),
        (["--holdout", 0.2], "holdout", 30),
        (["--on-training"], "on-training", 150),
    ],
)
def test_each_protocol(shell, iris, options, protocol, rows):
    result = shell.evaluate(iris, "--k", 5, *options)
    assert (result["protocol"], result["rows"]) == (protocol, rows)
    assert result["optimistic"] == (protocol == "on-training")
    assert result["accuracy"] == np.trace(result["confusion"]) / rows > 0.85
    assert result["baseline"]["accuracy"] == pytest.approx(1 / 3)


def test_folds_give_the_predictions_of_a_scikit_learn_pipeline(shell):
    frame = pl.read_csv(write_noise_table(shell))
    shell.run("evaluate", "noise.csv", "--k", 5, "--folds", 4, "--seed", 7, "--rows", "rows.csv")
    expected = cross_val_predict(
        make_pipeline(StandardScaler(), KNeighborsClassifier()),
        frame.drop("label").to_numpy(),
        frame["label"].to_numpy(),
        cv=StratifiedKFold(4, shuffle=True, random_state=7),
    )
    assert pl.read_csv("rows.csv")["predicted"].to_list() == expected.tolist()


def test_rows_hold_the_number_features_prediction_and_truth(shell):
    shell.write("data.csv", "size,kind", "1.50,a", "1.6,a", "2.0,", "9.0,b", "9.1,b")
    result = shell.run("evaluate", "data.csv", "--k", 1, "--rows", "-")
    assert result.stdout.splitlines() == [
        "row,size,predicted,actual,probability_a,probability_b",
        *("1,1.50,a,a,1.0,0.0", "2,1.6,a,a,1.0,0.0", "4,9.0,b,b,0.0,1.0", "5,9.1,b,b,0.0,1.0"),
    ]
    assert "Accuracy" in result.stderr


def test_without_k_the_model_is_tuned_and_compared_with_untuned_knn(shell, iris):
    text = shell.run("evaluate", iris).stdout
    assert "species (classification, 3 classes)" in text
    assert "5-fold" in text
    assert re.search(r"k = \d+, \w+ distance", text)
    plain = shell.evaluate(iris, "--k", 5, "--folds", 5)["accuracy"]
    assert re.search(rf"Plain kNN, k = 5 +{plain:.1%}", text)


def test_what_is_given_stays_fixed_while_the_rest_is_tuned(shell, iris):
    result = shell.evaluate(iris, "--metric", "chebyshev", "--scale", "rank", "--holdout", 0.3)
    assert (result["metric"], result["scale"]) == ("chebyshev", "rank")


def test_shuffled_labels_score_at_chance(shell):
    assert 0.38 < shell.evaluate(write_noise_table(shell))["accuracy"] < 0.62


def test_a_continuous_target_means_regression(shell, curve):
    result = shell.evaluate(curve, "--holdout", 0.3)
    assert result["task"] == "regression"
    assert result["mae"] <= result["rmse"] < result["plain"]["rmse"] < result["baseline"]["rmse"]
    assert result["r2"] > 0.9
    assert "height (regression)" in shell.run("evaluate", curve, "--k", 3).stdout


def test_task_overrides_the_guess(shell):
    data = shell.write_clusters("data.csv", [1, 2, 3])
    assert shell.evaluate(data, "--k", 3, "--task", "regression")["rmse"] == 0
    data = shell.write_clusters("data.csv", [0.5, 1.5])
    assert shell.evaluate(data, "--k", 3, "--task", "classification")["classes"] == ["0.5", "1.5"]


def test_balanced_favours_the_small_class(shell):
    rare = np.arange(400) < 20
    sizes = np.random.default_rng(0).normal(size=400) + 2 * rare
    pl.DataFrame({"size": sizes, "rare": rare}).write_csv("data.csv")
    plain, balanced = (shell.evaluate("data.csv", "--k", 25, *o) for o in ([], ["--balanced"]))
    assert balanced["balanced_accuracy"] > plain["balanced_accuracy"] + 0.05


def test_groups_keep_a_subjects_rows_from_predicting_each_other(shell):
    frame = pl.read_csv(write_noise_table(shell, 40)).with_columns(
        person="p" + pl.row_index().cast(str)
    )
    pl.concat([frame, frame.with_columns(pl.col("a") + 0.01)]).write_csv("twins.csv")
    assert shell.evaluate("twins.csv", "--k", 1, "--ignore", "person")["accuracy"] == 1
    for options in ([], ["--folds", 4], ["--holdout", 0.5]):
        result = shell.evaluate("twins.csv", "--k", 1, "--group", "person", *options)
        assert result["accuracy"] < 0.8
        assert "person" not in result["features"]


@pytest.mark.parametrize(("options", "max_count"), [(["--prototypes", 6], 6), (["--edit"], 119)])
def test_shrinking_is_shown_beside_the_full_model(shell, iris, options, max_count):
    result = shell.evaluate(iris, "--k", 5, *options)
    assert result["rows_kept"] <= max_count < result["full"]["rows_kept"] == 120
    assert result["full"]["accuracy"] == shell.evaluate(iris, "--k", 5, "--folds", 5)["accuracy"]
    assert result["accuracy"] > 0.9
    text = shell.run("evaluate", iris, "--k", 5, *options, "--holdout", 0.2).stdout
    assert re.search(r"Rows kept +Predictions/s\nThis model.*\nBefore shrinking", text)


def test_prototypes_report_their_own_vote(shell, iris):
    options = "--k", 3, "--metric", "manhattan", "--prototypes", 6
    result = shell.evaluate(iris, *options)
    assert (result["k"], result["metric"], result["weights"]) == (6, "euclidean", "softmax")
    shell.run("fit", iris, *options, "-o", "model")
    assert "k = 6, euclidean distance" in shell.run("info", "model").stdout


def test_two_rows_are_too_few_to_tune_and_the_advice_works(shell):
    data = shell.write("two.csv", "x,label", "1.5,a", "2.5,b")
    assert re.search("Too few rows.*held out.*--k 1", shell.run_failing("evaluate", data), re.S)
    assert shell.evaluate(data, "--k", 1)["rows"] == 2
    assert shell.evaluate(shell.write("three.csv", "x,label", "1.5,a", "2.5,b", "3,b"))["rows"] == 3


def test_documents_in_a_file_or_a_directory(shell, reviews, tmp_path):
    result = shell.evaluate(reviews)
    assert (result["features"], result["classes"]) == (["text"], ["good", "差评"])
    assert result["accuracy"] > 0.9
    for number, line in enumerate((tmp_path / reviews).read_text("utf-8").splitlines()):
        label, text = line.split("\t")
        (tmp_path / "directory" / label).mkdir(parents=True, exist_ok=True)
        shell.write(f"directory/{label}/{number}.txt", text)
    assert shell.evaluate("directory", "--k", 3)["accuracy"] > 0.9


def test_many_classes_get_their_error_rates_without_the_matrix(shell):
    data = shell.write_clusters("data.csv", [f"class{n}" for n in range(40)], rows_each=3)
    text = shell.run("evaluate", data, "--k", 1).stdout
    assert re.search(r"^class39 +3 +0 +0.0%$", text, re.M)


@pytest.mark.parametrize("options", [["--k", 1], ["--k", 2, "--folds", 2]])
def test_memory_for_many_classes_is_below_a_probability_matrix(shell, options):
    class_count, row_count = 4000, 12_000
    shell.evaluate(shell.write_clusters("small.csv", ["a", "b"]), *options)  # loads the kernels
    data = shell.write_clusters("data.csv", [f"c{n}" for n in range(class_count)], rows_each=3)
    results = []
    peak = measure_peak_bytes(lambda: results.append(shell.evaluate(data, *options)))
    assert len(results[0]["classes"]) == class_count
    assert results[0]["accuracy"] > 0.9
    assert peak < 8 * row_count * class_count / 2


def test_the_mean_of_a_constant_target_has_no_error(shell):
    data = shell.write("data.csv", "x,y", *(f"{n % 7}.{n},1.5" for n in range(400)))
    assert shell.evaluate(data, "--k", 3)["baseline"]["rmse"] == 0


def test_the_steps_of_a_fit_are_not_printed_as_notices(shell, iris):
    notices = shell.run("fit", iris, "--k", 3, "-o", "model").stderr.splitlines()
    assert all(line.startswith((str(iris), "Compiling")) for line in notices)


def test_labels_stay_text_in_the_terminal(shell):
    data = shell.write_clusters("data.csv", ["[red]", "\x1b[2Jwipe", "猫猫"])
    text = shell.run("evaluate", data, "--k", 1).stdout
    assert "\x1b" not in text
    assert text.splitlines()[-3:] == [
        "\\x1b[2Jwipe                  10      0     0    10       0        0.0%",
        "[red]                         0     10     0    10       0        0.0%",
        "猫猫                          0      0    10    10       0        0.0%",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--k 150", "k must be from 1 to 149"),
        ("--k 0", "k must be from 1"),
        ("--folds 3 --on-training", "--folds and --on-training"),
        ("--holdout 20", "between 0 and 1"),
        ("--holdout nan", "between 0 and 1"),
        ("--k 3 --metric nearby", "nearby"),
        ("--weights heavy", "uniform, distance"),
        ("--prototypes some", "a count, a fraction"),
        ("--task regression", "Regression needs numbers"),
        ("--target 1 --edit", "--edit does not apply to regression"),
        ("--test absent.csv", "absent.csv"),
        ("--rows out.csv --report out.csv", "two different files"),
        ("--rows out.doc", ".xlsx"),
    ],
)
def test_bad_options_name_the_cause(shell, iris, options, message):
    assert message in shell.run_failing("evaluate", iris, *options.split())


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "empty|no rows"),
        (["x,label"], "no rows|only one|nothing to learn"),
        (["x,label", "1.5,a", "inf,b", "2.5,a", "3.5,b"], 'row 3, column "x"'),
        (["x,label", "1.5,a", "4o,b", "2.5,a", "3.5,b"], 'row 3, column "x": "4o"'),
        (["x,label", "1.5,a", "2.5,a"], "nothing to learn"),
        (["label", "a", "b"], "no column left"),
    ],
)
def test_bad_files_name_the_cause(shell, lines, message):
    assert re.search(
        message, shell.run_failing("evaluate", shell.write("data.csv", *lines), "--k", 1)
    )


def test_rows_with_a_copy_in_training_are_counted(shell):
    lines = [f"{n}.5,{n * 7 % 30}.5,{'ab'[n % 2]}" for n in range(30)]
    shell.write("twice.csv", "x,y,label", *lines, *lines)
    result = shell.run(
        "evaluate", shell.write("data.csv", "x,y,label", *lines), "--test", "twice.csv"
    )
    assert "60 of the 60 scored rows have an exact copy" in result.stderr


def test_rows_that_are_few_or_must_repeat_are_not_called_copies(shell, iris):
    lines = [f"{n % 2},{n % 3},{'ab'[n % 2]}" for n in range(60)]
    for data in (iris, shell.write("coarse.csv", "x,y,label", *lines)):
        assert "duplicate" not in shell.run("evaluate", data, "--k", 1).stderr


LINES = ["x,label", "1.5,a", "2.5,a", "8.5,b", "9.5,b"]


def write_workbook(name, **sheets):
    with xlsxwriter.Workbook(name) as book:
        for title, lines in sheets.items():
            sheet = book.add_worksheet(title)
            for row, line in enumerate(lines):
                sheet.write_row(row, 0, line.split(","))
    return name


@pytest.mark.parametrize("above", [[], ["Survey"], ["Survey", "Second wave"]])
def test_the_header_option_applies_to_the_test_file_only_if_it_suits(shell, above):
    train, test = shell.write("a.csv", "Survey", *LINES), shell.write("b.csv", *above, *LINES)
    result = shell.run("evaluate", train, "--test", test, "--header", 2, "--k", 1)
    assert "4 of 4 right" in result.stdout
    assert ("not laid out as" in result.stderr) == (len(above) != 1)
    assert '"1.5"' not in result.stderr


@pytest.mark.parametrize(
    ("sheets", "rows"), [({"other": LINES}, 4), ({"other": LINES, "data": LINES[:3]}, 2)]
)
def test_the_sheet_option_applies_to_the_test_file_only_if_it_suits(shell, sheets, rows):
    train, test = write_workbook("a.xlsx", data=LINES), write_workbook("b.xlsx", **sheets)
    assert shell.evaluate(train, "--test", test, "--sheet", "data", "--k", 1)["rows"] == rows


def test_the_test_file_can_have_its_own_sheet_and_header(shell):
    book = write_workbook("book.xlsx", old=LINES[1:], new=LINES[:4])
    options = [book, "--test", book, "--k", 1, "--sheet", "old", "--header", "none"]
    assert shell.evaluate(*options, "--test-sheet", "new", "--test-header", 1)["rows"] == 3
    assert "are both book.xlsx" in shell.run_failing("evaluate", *options)
    assert "no sheet" in shell.run_failing("evaluate", *options, "--test-sheet", "absent")
    assert "Name one with --test" in shell.run_failing("evaluate", book, "--test-sheet", "new")


def test_help_lists_the_common_options_first(shell):
    text = shell.run("evaluate", "--help").stdout.partition("Common")[2]
    options = re.findall(r"^\W (--[\w-]+)", text, re.M)
    assert options[:5] == ["--target", "--features", "--k", "--json", "--report"]
    assert options.index("--test") < options.index("--metric") < options.index("--encoding")
