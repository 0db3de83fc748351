from pathlib import Path


def test_info_describes_the_model_and_warns_of_its_rows(shell, iris_model):
    text = shell.run("info", iris_model).stdout
    for part in ("species", "setosa, versicolor, virginica", "petal_width", "150", "k = 5"):
        assert part in text
    assert "contains its training rows" in text


def test_an_unused_column_is_not_stored(shell):
    lines = [f"secret{row},{row % 5}.5,{'ab'[row % 2]}" for row in range(30)]
    shell.run("fit", shell.write("data.csv", "name,size,kind", *lines), "--k", 1, "-o", "model")
    assert b"secret" not in Path("model").read_bytes()
    assert "name" not in shell.run("info", "model").stdout


def test_other_files_are_refused(shell, iris, iris_model):
    Path("cut").write_bytes(Path(iris_model).read_bytes()[:-9])
    for path in (iris, "cut", "absent"):
        assert Path(path).name in shell.run_failing("info", path)
