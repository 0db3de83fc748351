import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import AutoKNNClassifier
from nearkin.columns import ColumnEncoder, as_table, find_identifiers
from nearkin.columns.roles import infer_roles

RANDOM = np.random.default_rng(0)


def is_identifier(name, values):
    frame = pl.DataFrame({name: values, "other": np.linspace(0, 1, len(values))})
    return name in find_identifiers(as_table(frame).iter_columns())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("N", np.arange(1, 151)),
        ("N", np.arange(12.0)),
        ("N", RANDOM.permutation(150)[:75]),
        ("Load Number", np.arange(1, 151)),
        ("case", np.arange(1001, 1151)),
        ("PassengerId", np.arange(892, 920)),
        ("customer_id", RANDOM.integers(10**9, size=50)),
        ("Serial No", np.random.default_rng(1).integers(10**6, size=50)),
        ("who", [f"person {number}" for number in range(15)]),
        ("Ticket", 5000 + np.random.default_rng(1).integers(1, 10, 150).cumsum()),
        (
            "Ticket",
            np.random.default_rng(1).integers(1, 10, 150).cumsum() + np.repeat([0, 1e6], 75),
        ),
    ],
)
def test_identifiers_are_found(name, values):
    assert is_identifier(name, values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", np.sort(RANDOM.choice(100_000, 300, replace=False))),
        ("length", np.arange(100) / 4),
        ("year", np.arange(1800, 2020)),
        ("height", np.arange(150, 190)),
        ("score", np.sort(RANDOM.integers(100, size=300))),
        ("store_id", RANDOM.integers(12, size=300)),
        ("number of staff", RANDOM.integers(200, size=300)),
        ("paid", RANDOM.integers(10**6, size=50)),
        ("town", [f"town {number % 40}" for number in range(300)]),
        ("x", [1, 2, 3, 4]),
        ("wavelength", np.delete(np.arange(400, 1400, 5), [7, 8, 90])),
        ("load", np.linspace(0, 1000, 300).round()),
        ("day", np.random.default_rng(1).integers(1, 10, 150).cumsum()),
    ],
)
def test_features_stay_even_when_sorted_or_unique(name, values):
    assert not is_identifier(name, values)


@pytest.mark.parametrize("spread", [100, 1000, 10_000, 100_000])
def test_sorted_measurements_are_not_taken_for_serials(spread):
    samples = np.random.default_rng(0).normal(10 * spread, spread, (100, 150))
    assert not any(is_identifier("mass", np.sort(sample.round())) for sample in samples)


@pytest.mark.parametrize("share", [1, 0.6])
@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("glass.data", {"column_1"}),
        ("titanic.csv", {"name", "ticket", "cabin"}),
        ("penguins-raw.csv", {"Sample Number", "Individual ID"}),
        ("CORK_STOPPERS.xls", {"N"}),
    ],
)
def test_real_files_whole_and_in_shuffled_part(data_file, file, expected, share):
    if file.endswith(".xls"):
        frame = pl.read_excel(data_file(file), sheet_id=2)
    else:
        frame = pl.read_csv(data_file(file), has_header=file != "glass.data", null_values="NA")
    if file == "glass.data":
        frame.columns = [f"column_{number}" for number in range(1, 12)]
    frame = frame.sample(fraction=share, shuffle=True, seed=0)
    assert set(find_identifiers(as_table(frame).iter_columns())) == expected


LABELS = np.repeat(["b", "c", "a"], 50)
START = np.datetime64("2024-03-01T08:00", "ms")
ELAPSED_SECONDS = RANDOM.exponential(600, 150).round().astype(int).cumsum()
STAMPS = [
    ("taken", START + 1000 * ELAPSED_SECONDS),
    ("taken", START - 1000 * ELAPSED_SECONDS),
    ("taken", np.datetime64("2024-03-01") + np.arange(150) // 8),
    ("taken", np.repeat(np.datetime64("2024-03-01") + np.array([9, 1, 5]), 50)),
    ("taken", 1.7e9 + ELAPSED_SECONDS / 7),
    ("taken", 20240301 + np.arange(150) // 6),
    ("timestamp", 45_000 + ELAPSED_SECONDS / 86_400),
    ("Timestamp", RANDOM.permuted(ELAPSED_SECONDS.reshape(3, 50) / 7, axis=1).ravel()),
    ("time", np.arange(150) * 0.02),
    ("Ticket", ELAPSED_SECONDS),
    ("invoice", np.repeat(ELAPSED_SECONDS[:75], 2)),
    ("x", 1000 + 10 * np.arange(150)),
    ("x", RANDOM.integers(50, 500, 150).cumsum()),
    ("x", RANDOM.integers(50, 500, 150).cumsum() + np.repeat([9e5, 0, 4e5], 50)),
]


def is_set_aside(name, values, y=LABELS):
    frame = pl.DataFrame({name: values, "other": np.cos(np.arange(len(y)))})
    return name in ColumnEncoder().fit(frame, y).set_aside_


@pytest.mark.parametrize(("name", "values"), STAMPS)
def test_stamps_are_set_aside_only_in_rows_sorted_by_label(name, values):
    assert is_set_aside(name, values)
    assert is_set_aside(name, values, y=np.linspace(0.5, 9.5, 150))
    assert not is_set_aside(name, values, y=np.tile(["a", "b", "c"], 50))
    assert not is_set_aside(name, values, y=np.arange(150) / 9 + np.cos(np.arange(150)))


def test_the_self_tuning_classifier_sets_a_stamp_aside():
    frame = pl.DataFrame({"taken": 1.7e9 + ELAPSED_SECONDS, "other": np.cos(np.arange(150))})
    assert AutoKNNClassifier(5).fit(frame, LABELS).columns_ == ["other"]


def test_a_missing_label_still_gets_its_own_error():
    labels = pd.Series([*LABELS[1:], None], dtype="string")
    with pytest.raises(ValueError, match="row 149 holds <NA>"):
        AutoKNNClassifier(5).fit(np.column_stack([ELAPSED_SECONDS, -ELAPSED_SECONDS]), labels)


def test_an_order_column_is_found_despite_a_wrong_label_and_a_missing_value():
    labels, seconds = LABELS.copy(), 1.7e9 + ELAPSED_SECONDS
    labels[20], seconds[90] = "a", np.nan
    assert is_set_aside("taken", seconds, labels)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("born", START + np.repeat([0, 10**11, 2 * 10**11], 50) + RANDOM.integers(1e11, size=150)),
        ("visit", np.tile(START + 1000 * ELAPSED_SECONDS[:50], 3)),
        ("visit", np.tile(START + 1000 * np.repeat([0, 10**6], 25), 3)),
        ("x", np.sort(RANDOM.normal(size=150))),
        ("x", np.linspace(0, 1, 150)),
        ("code", np.repeat([2, 4, 6], 50)),
        ("time", np.sort(RANDOM.lognormal(size=150))),
        ("wavelength", 400 + 2 * np.arange(150)),
    ],
)
def test_features_stay_though_they_are_sorted_or_divide_the_classes(name, values):
    assert not is_set_aside(name, values)


def test_sorted_whole_measurements_stay():
    samples = np.sort(np.random.default_rng(0).lognormal(13, 1, (200, 150)).round())
    assert sum(is_set_aside("x", sample) for sample in samples) <= 2


@pytest.mark.parametrize("repeats", ["one row", "bootstrap", "every row"])
@pytest.mark.parametrize("identifier", [np.arange(1, 201), [f"person {n}" for n in range(200)]])
def test_identifiers_are_found_among_repeated_rows(identifier, repeats):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"who": identifier, "x": rng.normal(size=200).round(1)})
    frame = frame.with_columns(town=pl.Series(rng.choice(list("abcdefghijklmno"), 200)))
    rows = {
        "one row": np.append(np.arange(200), 5),
        "bootstrap": rng.integers(200, size=200),
        "every row": np.tile(np.arange(200), 3),
    }[repeats]
    assert list(find_identifiers(as_table(frame[rows]).iter_columns())) == ["who"]


def get_roles(y, **columns):
    frame = pl.DataFrame({**columns, "noise": np.random.default_rng(9).normal(size=len(y))})
    roles = infer_roles(as_table(frame).iter_columns(), y, regression=y.dtype.kind == "f")
    return {name: role for name, (role, _) in roles.items()}


def test_a_column_that_determines_the_target_is_a_leak():
    rng = np.random.default_rng(0)
    amounts = rng.exponential(size=300) * (rng.random(300) < 0.3)
    assert get_roles(amounts > 0, amount=amounts) == {"amount": "leak"}
    assert get_roles(amounts > 0, note=np.where(amounts > 0, "paid", "due")) == {"note": "leak"}
    sizes = rng.normal(size=300)
    assert get_roles(2.54 * sizes, inches=sizes) == {"inches": "leak"}
    assert get_roles(sizes + rng.normal(0, 0.3, 300) > 0, size=sizes) == {}


@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
def test_a_date_is_the_time_axis_only_if_targets_are_serially_correlated(order):
    rng = np.random.default_rng(0)
    rows = {"ascending": slice(None), "descending": slice(None, None, -1)}.get(
        order, rng.permutation(400)
    )
    dates, steps = np.datetime64("2020-01-01") + np.arange(400), rng.normal(size=400)
    assert get_roles(steps.cumsum()[rows], sold=dates[rows]) == {"sold": "time"}
    assert get_roles(steps[rows], sold=dates[rows]) == {}


def test_a_smooth_effect_of_an_unsorted_date_is_not_a_time_axis():
    rng = np.random.default_rng(0)
    days = rng.integers(20_000, size=500)
    incomes = days / 10_000 + rng.normal(0, 0.5, 500)
    assert get_roles(incomes, born=np.datetime64("1950-01-01") + days) == {}


def test_subjects_are_found_by_name_or_by_their_hold_on_the_target():
    rng = np.random.default_rng(0)
    subjects = rng.integers(20, size=300)
    scores = rng.normal(size=20)[subjects] + rng.normal(0, 0.2, 300)
    labels = [f"P{subject}" for subject in subjects]
    assert get_roles(rng.normal(size=300), patient=subjects) == {"patient": "subject"}
    assert get_roles(scores, who=labels) == {"who": "subject"}
    assert get_roles(rng.normal(size=300), town=labels) == {}
