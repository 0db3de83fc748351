import numpy as np
import pytest

from nearkin.columns import as_table, infer_task
from nearkin.columns.targets import choose_default_target

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([0.5, 1, 1], True),
        (np.arange(40), True),
        (RNG.lognormal(3, 1, 50_000).round(), True),
        (RNG.poisson(2, 500), True),
        (RNG.binomial(10, 0.6, 500), True),
        (np.arange(1000) % 50, False),
        (np.arange(450) % 150, False),
        (RNG.choice(RNG.integers(10_000, 99_999, 50), 2000), False),
        (np.repeat([1, 2, 3, 5, 6, 7], [70, 76, 17, 13, 9, 29]), False),
        ([1.0, 2.0, np.nan], False),
        (["0.5", "1.5"], False),
        ([True, False], False),
    ],
)
def test_the_task_follows_from_the_values_alone(y, expected):
    assert infer_task(y).regression is expected


@pytest.mark.parametrize("level_count", [8, 25, 63])
def test_the_features_tell_amounts_from_codes(level_count):
    rng = np.random.default_rng(0)
    amounts = rng.integers(level_count, size=1000)
    X = rng.normal(size=(1000, 4))
    X[:, 0] += 3 * amounts / level_count
    codes = rng.permutation(level_count)[amounts]
    assert infer_task(amounts, columns=as_table(X).iter_columns()).regression
    assert not infer_task(codes, columns=as_table(X).iter_columns()).regression


@pytest.mark.parametrize(("name", "expected"), [("Age", True), ("zip_code", False)])
def test_a_telling_name_decides(name, expected):
    assert infer_task(RNG.integers(18, 80, 1000), name).regression is expected
    assert infer_task(RNG.poisson(9, 1000), name).regression is expected


def test_the_default_target_is_the_label_column_or_the_last_free_one():
    assert choose_default_target(["y", "a", "b"], "y") == "y"
    assert choose_default_target(["y", "a", "b"], None, {"b"}) == "a"
    assert choose_default_target(["y"], "y", {"y"}) is None


def test_grades_with_many_zeros_are_amounts():
    X = np.random.default_rng(0).normal(size=(400, 2))
    grades = np.where(X[:, 1] > 1.3, 0, np.clip(11 + 3 * X[:, 0], 0, 20).round())
    assert infer_task(grades, columns=as_table(X).iter_columns()).regression
