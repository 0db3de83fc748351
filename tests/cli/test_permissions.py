"""A command's output holds rows of the data, so it is no more widely readable."""

import os
import shutil
import stat
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("data_mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o400, 0o600), (0o666, 0o644)]
)
def test_a_model_is_no_wider_than_its_data(shell, iris, iris_model, data_mode, expected):
    os.chmod(shutil.copy(iris, "private.csv"), data_mode)
    for output in "new.nearkin", iris_model:
        shell.run("fit", "private.csv", "--k", 5, "-o", output)
        assert get_mode(output) == expected


def test_other_outputs_are_no_wider_than_the_data(shell, iris, iris_model):
    os.chmod(shutil.copy(iris, "private.csv"), 0o600)
    shell.run("predict", iris_model, "private.csv", "-o", "predicted.csv")
    shell.run("impute", "private.csv", "-o", "imputed.csv")
    shell.run("evaluate", iris, "--k", 5, "--test", "private.csv", "--rows", "rows.csv")
    assert {get_mode(name) for name in ("predicted.csv", "imputed.csv", "rows.csv")} == {0o600}


def test_an_explanation_is_no_wider_than_its_model(shell, iris, iris_model):
    os.chmod(iris_model, 0o600)
    shell.run("explain", iris_model, iris, "--row", 1, "-o", "why.json")
    assert get_mode("why.json") == 0o600


def test_one_private_document_makes_the_model_private(shell):
    for label, text in ("good", "fresh and tasty"), ("bad", "cold and stale"):
        Path("reviews", label).mkdir(parents=True)
        for name in "123":
            Path("reviews", label, f"{name}.txt").write_text(f"{text} {name}")
    os.chmod("reviews/bad/1.txt", 0o600)
    shell.run("fit", "reviews", "-o", "model.nearkin")
    assert get_mode("model.nearkin") == 0o600
