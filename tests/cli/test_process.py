"""What only a real process shows: imports, signals, pipes and terminals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

NEARKIN = [sys.executable, "-m", "nearkin"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@pytest.fixture
def long_file(iris):
    header, *lines = iris.read_text().splitlines(keepends=True)
    Path("long.csv").write_text(header + "".join(lines) * 5000)
    return "long.csv"


def list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nearkin", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    imported = list_imports("evaluate", "--help")
    assert "nearkin.cli.app" in imported
    assert not imported & {"numpy", "polars", "numba", "sklearn", "matplotlib", "jinja2"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_plain_knn_skips_slow_imports(iris):
    imported = list_imports("evaluate", iris, "--k", 5)
    assert "sklearn.base" in imported
    assert not imported & {"scipy.stats.distributions", "pandas.core"}


def test_lazy_imports_resolve_on_use():
    script = """
from nearkin.cli.startup import enable_lazy_imports
enable_lazy_imports()
import pandas
from sklearn import model_selection, preprocessing, neighbors
from scipy.stats.mstats import mquantiles
X, y = pandas.DataFrame({"x": [1.0, 2, 3, 7, 8, 9]}), [0, 0, 0, 1, 1, 1]
search = model_selection.GridSearchCV(neighbors.KNeighborsClassifier(), {"n_neighbors": [1]}, cv=3)
assert search.fit(X, y).cv_results_["rank_test_score"] == [1]
assert preprocessing.power_transform(X).shape == (6, 1)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@posix_only
def test_a_killed_predict_leaves_the_old_output_and_no_litter(shell, iris_model, long_file):
    shell.write("out.csv", "precious")
    with subprocess.Popen([*NEARKIN, "predict", iris_model, long_file, "-o", "out.csv"]) as process:
        while process.poll() is None and not any(Path().glob(".*/out.csv")):
            time.sleep(0.002)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert Path("out.csv").read_text() == "precious\n"
    assert not list(Path().glob(".*"))


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_killed_fit_leaves_the_old_model_whole(iris, iris_model, name):
    before, number = Path(iris_model).read_bytes(), getattr(signal, name)
    # The signal comes at the worst moment: the new file is written, but not yet in place.
    script = f"import os, nearkin.cli; os.fsync = lambda _: os.kill(os.getpid(), {number:d})"
    command = [sys.executable, "-c", f"{script}; nearkin.cli.main()"]
    process = subprocess.run([*command, "fit", iris, "--k", "1", "-o", iris_model])
    assert process.returncode in (128 + number, -number)
    assert Path(iris_model).read_bytes() == before
    assert name == "SIGKILL" or not list(Path().glob(".*"))


@posix_only
def test_a_closed_pipe_is_not_an_error_message(shell, iris_model, long_file):
    command = [*NEARKIN, "predict", iris_model, long_file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().endswith(b",predicted\n")
        process.stdout.close()
        assert b"Error" not in process.stderr.read()


@posix_only
def test_a_terminal_gets_a_progress_bar(iris):
    screen, terminal = os.openpty()
    command = [*NEARKIN, "evaluate", iris, "--k", "3", "--folds", "4"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        while b"4/4" not in shown and (more := os.read(screen, 4096)):
            shown += more
        assert b"Evaluating" in shown
        assert b"\x1b" not in process.stdout.read()
    os.close(screen)


def test_help_shows_no_value_beside_a_flag(shell):
    for command in ["", "evaluate", "fit", "predict", "explain", "impute", "info", "schema"]:
        text = shell.run(*command.split(), "--help").stdout
        assert "--help" in text
        assert "<bool>" not in text
