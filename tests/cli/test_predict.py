import datetime
import io
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import nearkin
from tests.search.tables import draw_embeddings

HEADER = "sepal_length,sepal_width,petal_length,petal_width"
SETOSA, VIRGINICA = "5.0,3.4,1.5,0.2", "7.7,3.0,6.1,2.3"


def test_columns_match_by_name_and_others_pass_through_as_typed(shell, iris_model):
    header = "petal_width,code,sepal_width,petal_length,note,sepal_length"
    lines = ["2.30,007,3,6.1,NA,7.7", '0.2,1e5,,1.5,"a, b",5.0']
    assert shell.run(
        "predict", iris_model, shell.write("new.csv", header, *lines)
    ).stdout.splitlines() == [f"{header},predicted", f"{lines[0]},virginica", f"{lines[1]},setosa"]


def test_case_and_spacing_of_names_do_not_matter(shell, iris_model):
    header = "Sepal Length,SEPAL_WIDTH,PetalLength,petal_width"
    result = shell.run("predict", iris_model, "-", stdin=f"{header}\n{VIRGINICA}\n")
    assert result.stdout.splitlines() == [f"{header},predicted", f"{VIRGINICA},virginica"]


@pytest.mark.parametrize("line", [SETOSA, f"{SETOSA},unknown"])
def test_a_file_with_no_header_matches_by_position(shell, iris_model, line):
    result = shell.run("predict", iris_model, "-", stdin=f"{line}\n{line}\n")
    assert result.stdout.splitlines()[1:] == [f"{line},setosa"] * 2
    assert "by position" in result.stderr


def test_positions_allow_for_a_leading_target_and_a_row_number(shell):
    lines = [f"{'ab'[row // 15]},{row + 1},{row // 15}.{row}" for row in range(30)]
    shell.run("fit", shell.write("old.csv", *lines), "--target", 1, "--k", 1, "-o", "model")
    assert shell.run("predict", "model", "-", stdin="1,1.2\n").stdout.endswith("1,1.2,b\n")


def test_the_saved_model_gives_the_same_answers_in_python(shell, iris):
    shell.run("fit", iris, "-o", "model")
    answers = pl.read_csv(io.StringIO(shell.run("predict", "model", iris, "--proba").stdout))
    model, frame = nearkin.load("model"), nearkin.read_table(iris)
    assert answers["predicted"].to_list() == model.predict(frame).tolist()
    shares = answers[[f"probability_{label}" for label in model.classes_]]
    np.testing.assert_array_equal(shares.to_numpy(), model.predict_proba(frame))


@pytest.mark.parametrize("kind", ["KNeighborsClassifier", "AutoKNNClassifier"])
@pytest.mark.parametrize("named", [True, False])
def test_a_model_saved_from_python_serves_the_commands(shell, iris, kind, named):
    frame = pl.read_csv(iris)
    features = frame.drop("species") if named else frame.drop("species").to_numpy()
    nearkin.save(getattr(nearkin, kind)(3).fit(features, frame["species"]), "model")
    new = shell.write("new.csv", HEADER, VIRGINICA)
    result = shell.run("predict", "model", new)
    assert result.stdout.endswith(",virginica\n")
    assert "feature names" not in result.stderr
    assert "virginica" in shell.run("explain", "model", new).stdout
    assert kind in shell.run("info", "model").stdout


@pytest.mark.parametrize(
    ("categories", "cell"),
    [
        (["red", "blue"], "red"),
        (["2024-01-31", "2024-02-29"], "2024-01-31"),
        (["5%", "9%"], "5%"),
        (["1.50", "2.50"], "1.50"),
        (["1", "2.5"], "1.0"),
    ],
)
def test_a_python_model_keeps_its_categories(shell, categories, cell):
    frame = pl.DataFrame({"kind": categories * 5, "size": [1.0] * 10})
    nearkin.save(nearkin.AutoKNNClassifier(1).fit(frame, ["hot", "cold"] * 5), "model")
    result = shell.run("predict", "model", "-", stdin=f"size,kind\n1,{cell}\n")
    assert result.stdout.endswith("hot\n")


def test_a_python_model_with_two_targets_gives_two_columns(shell):
    nearkin.save(nearkin.KNeighborsClassifier(1).fit([[0.5], [9.5]], [[1, 2], [3, 4]]), "model")
    new = shell.write("new.csv", "x0", "9.4")
    assert shell.run("predict", "model", new).stdout == "x0,predicted,predicted_2\n9.4,3,4\n"
    assert "several targets" in shell.run_failing("predict", "model", new, "--proba")
    assert "several targets" in shell.run_failing("explain", "model", new)


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_the_extension_chooses_the_format(shell, iris_model, name):
    new = shell.write("new.csv", f"code,{HEADER}", f"007,{SETOSA}", f"008,{VIRGINICA}")
    shell.run("predict", iris_model, new, "-o", name)
    written = nearkin.read_table(name)
    assert written["code", "petal_width", "predicted"].rows() == [
        ("007", 0.2, "setosa"),
        ("008", 2.3, "virginica"),
    ]


def test_a_long_file_keeps_every_row_in_order(shell, iris, iris_model):
    rows = np.random.default_rng(0).integers(0, 150, 400_000)
    pl.read_csv(iris)[rows].write_csv("long.csv")
    shell.run("predict", iris_model, "long.csv", "-o", "out.csv")
    expected = nearkin.load(iris_model).predict(pl.read_csv(iris))[rows]
    np.testing.assert_array_equal(pl.read_csv("out.csv")["predicted"].to_numpy(), expected)


def test_a_column_called_predicted_is_not_replaced(shell, iris_model):
    result = shell.run("predict", iris_model, "-", stdin=f"{HEADER},predicted\n{SETOSA},old\n")
    assert result.stdout.splitlines() == [f"{HEADER},predicted,predicted_2", f"{SETOSA},old,setosa"]


def test_a_formula_stays_text_and_a_negative_number_a_number(shell):
    shell.run("fit", shell.write_clusters("data.csv", ["=1+1", "-3"]), "--k", 1, "-o", "model")
    new = shell.write("new.csv", "x,y", "-1,0", "20,20")
    guarded = shell.run("predict", "model", new)
    assert guarded.stdout.splitlines()[1:] == ["-1,0,'=1+1", "20,20,-3"]
    assert "--verbatim" in guarded.stderr
    assert "-1,0,=1+1" in shell.run("predict", "model", new, "--verbatim").stdout
    shell.run("predict", "model", new, "-o", "out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["C2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_unseen_categories_and_empty_columns_get_a_notice(shell):
    shell.write("old.csv", "colour,size,kind", "red,1.5,hot", "blue,2.5,cold")
    shell.run("fit", "old.csv", "--k", 1, "-o", "model")
    notices = shell.run("predict", "model", "-", stdin="colour,size\npink,NA\nblue,NA\n").stderr
    assert 'column "colour" has values unseen in training: "pink"' in notices
    assert 'column "size" is empty' in notices


def test_a_missing_token_from_training_is_remembered(shell):
    data = shell.write_clusters("data.csv", ["low", "middle", "high"])
    shell.run("fit", data, "--k", 1, "--missing", "-999", "-o", "model")
    assert shell.run("predict", "model", "-", stdin="x,y\n-999,20\n").stdout.endswith("middle\n")


def test_regression_and_documents(shell, curve, reviews):
    shell.run("fit", curve, "--k", 3, "--features", "x", "-o", "numbers")
    answer = shell.run("predict", "numbers", "-", stdin="x\n1.57\n").stdout.split(",")[-1]
    assert float(answer) == pytest.approx(3, abs=0.1)
    assert "leave out --proba" in shell.run_failing("predict", "numbers", curve, "--proba")
    shell.run("fit", reviews, "-o", "words")
    answers = shell.run("predict", "words", "-", stdin="id,text\n1,so tasty\n2,真难吃\n").stdout
    assert answers.splitlines()[1:] == ["1,so tasty,good", "2,真难吃,差评"]


def test_a_model_travels_through_a_pipe(shell, iris):
    model = shell.run("fit", "-", "--k", 1, "-o", "-", stdin=iris.read_bytes()).stdout_bytes
    new = shell.write("new.csv", HEADER, SETOSA)
    assert shell.run("predict", "-", new, stdin=model).stdout.endswith(",setosa\n")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["sepal_length,sepal_width,petal_length", "5,3,1"], 'no column "petal_width"'),
        (["5.1,3.5", "5.0,3.1"], "has 2 columns, and the training file had 5"),
        ([HEADER, SETOSA, "5.0,3.4,l.5,0.2"], 'row 3, column "petal_length": "l.5"'),
    ],
)
def test_bad_data_leaves_an_existing_output_whole(shell, iris_model, lines, message):
    new, output = shell.write("new.csv", *lines), shell.write("out.csv", "precious")
    assert message in shell.run_failing("predict", iris_model, new, "-o", output)
    assert Path(output).read_text() == "precious\n"


@pytest.mark.parametrize(
    "command",
    [
        "fit data.csv -o data.csv",
        "predict model data.csv -o ./data.csv",
        "predict model data.csv -o model",
        "impute data.csv -o data.csv",
        "evaluate data.csv --rows data.csv",
        "evaluate other.csv --test data.csv --report data.csv",
    ],
)
def test_an_output_that_is_an_input_is_refused(shell, command):
    shell.run("fit", shell.write_clusters("data.csv", "ab"), "--k", 1, "-o", "model")
    assert "is also an input" in shell.run_failing(*command.split())


@pytest.mark.parametrize("command", ["fit data.csv -o", "evaluate data.csv --report"])
def test_a_model_or_report_never_replaces_a_table(shell, command):
    shell.write_clusters("data.csv", "ab")
    assert "named like a table" in shell.run_failing(
        *command.split(), shell.write("new.CSV", "x,y")
    )
    assert Path("new.CSV").read_text() == "x,y\n"


def test_advice_about_a_typo_can_be_followed(shell):
    lines = ["body mass,label", "1.5,a", "2.5,a", "8.5,b", "9.5,b"]
    shell.run("fit", shell.write("old.csv", *lines), "--k", 1, "-o", "model")
    shell.write("new.csv", *lines, "4o,a")
    assert '--ignore "body mass"' in shell.run_failing("evaluate", "new.csv")
    message = shell.run_failing("predict", "model", "new.csv")
    assert '"4o" is not a number. Correct it.' in message
    assert "--ignore" not in message


def test_dates_in_a_workbook_stay_dates(shell, iris_model):
    day, moment = datetime.datetime(2024, 1, 2), datetime.datetime(2024, 3, 4, 5, 6, 7)
    book = openpyxl.Workbook()
    book.active.append(["day", "moment", "code", *HEADER.split(",")])
    book.active.append([day, moment, "2024-13-45", 5.0, 3.4, 1.5, 0.2])
    book.save("new.xlsx")
    shell.run("predict", iris_model, "new.xlsx", "-o", "out.xlsx")
    _, row = openpyxl.load_workbook("out.xlsx").active.values
    assert row[:3] == (day, moment, "2024-13-45")


def test_percent_signs_from_training_are_remembered(shell):
    shell.write("old.csv", "rate,gain", "10%,1.5%", "20%,2.5%", "90%,9.5%")
    shell.run("fit", "old.csv", "--k", 1, "-o", "model")
    assert shell.run("predict", "model", "-", stdin="rate\n11%\n").stdout.endswith("11%,0.015\n")
    new = shell.write("new.csv", "rate", "10")
    assert 'column "rate": "10" has no % sign' in shell.run_failing("predict", "model", new)
    test = shell.write("test.csv", "rate,gain", "10%,1.5")
    message = shell.run_failing("evaluate", "old.csv", "--k", 1, "--test", test)
    assert 'column "gain": "1.5" has no % sign' in message


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize(
    "model",
    [
        nearkin.KNeighborsClassifier(4, tie_break="nearest"),
        nearkin.KNeighborsClassifier(4, cost_matrix=[[0, 1, 1], [1, 0, 1], [9, 9, 0]]),
        nearkin.RadiusNeighborsClassifier(0.3, outlier_label="nobody near"),
        nearkin.NearestCentroid(),
        nearkin.AutoKNNClassifier(2, weights="uniform"),
    ],
    ids=["splits", "costs", "outliers", "centroids", "auto"],
)
def test_proba_does_not_change_the_predictions(shell, model):
    rng = np.random.default_rng(0)
    old, new = (pl.DataFrame(rng.normal(size=(90, 2)), ["x", "y"]) for _ in range(2))
    nearkin.save(model.fit(old, rng.choice(list("abc"), 90)), "model")
    new.write_csv("new.csv")
    shell.run("predict", "model", "new.csv", "--proba", "-o", "out.csv")
    assert pl.read_csv("out.csv")["predicted"].to_list() == model.predict(new).tolist()


def test_proba_searches_again_only_for_split_votes(shell, monkeypatch):
    shell.write("old.csv", "x,label", "0.5,a", "1.5,a", "8.5,b", "9.5,b")
    shell.run("fit", "old.csv", "--k", 2, "-o", "model")
    asked, predict = [], nearkin.AutoKNNClassifier.predict

    def record_queries(model, X):
        asked.extend(X["x"])
        return predict(model, X)

    monkeypatch.setattr(nearkin.AutoKNNClassifier, "predict", record_queries)
    lines = shell.run("predict", "model", "-", "--proba", stdin="x\n1\n5.2\n9\n").stdout.split()
    assert [line.split(",")[1] for line in lines[1:]] == ["a", "b", "b"]
    assert asked == [5.2]


def test_target_recall_is_saved_with_the_model_and_predict_overrides_it(shell):
    values = draw_embeddings(20_300)
    table = pl.DataFrame(values).with_columns(label=np.arange(len(values)) / 7)
    table[:20_000].write_parquet("train.parquet")
    table[20_000:].write_parquet("new.parquet")
    shell.run("fit", "train.parquet", "--k", 1, "--target-recall", 0.8, "-o", "model.nearkin")
    approximate, exact = (
        shell.run("predict", "model.nearkin", "new.parquet", *options).stdout.splitlines()
        for options in ([], ["--target-recall", 1])
    )
    assert 0.75 < np.mean(np.array(approximate) == exact) < 0.95
    message = shell.run_failing("predict", "model.nearkin", "new.parquet", "--target-recall", 95)
    assert "not a fraction" in message
