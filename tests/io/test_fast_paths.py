"""Parsing numbers as they are read must give the same result as converting strings."""

import polars as pl
import pytest

from nearkin.io.reading import load_table
from nearkin.io.table import ReadOptions


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Make a short file long enough to be read at once."""
    monkeypatch.setattr("nearkin.io.formats.delimited._CHUNK_BYTES", 300)


HEADER = "name;x;n\n"
ROWS = "".join(f"r{n % 3};{n}.25;{n}\n" for n in range(120))
AT_ONCE = ReadOptions(select_numeric=lambda table: table.columns)


def read_outcome(path, options, log):
    log.clear()
    try:
        table = load_table(path, options)
        types = table.infer_types()
        frame = table.parse_columns(types)
    except ValueError as error:
        return str(error)
    return types, frame.schema, frame.rows(), table.row_numbers.tolist(), sorted(log.messages)


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("missing", ["", "a;;1\n", "a;NA;1\n"])
def test_plain_columns_never_become_text(write, log, decimal, missing):
    path = write((HEADER + (missing + ROWS) * 2 + "Total;9.5;9\n").replace(".", decimal))
    assert load_table(path, AT_ONCE).frame.dtypes == [pl.String, pl.Float64, pl.Int64]
    assert read_outcome(path, AT_ONCE, log) == read_outcome(path, None, log)


def test_other_columns_stay_as_typed(write):
    options = ReadOptions(select_numeric=lambda table: ["n"])
    assert load_table(write(HEADER + ROWS + "a;1.50;1\n"), options).frame["x"][-1] == "1.50"


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("after", ["", ROWS], ids=["last", "middle"])
@pytest.mark.parametrize(
    "line",
    [
        *(f"a;1.5;{value}" for value in ["007", '"007"', "4o", "2.5", "1" * 19, "NA", "", " 3"]),
        *(f"a;{value};1" for value in ["inf", "NAN", "3,750", "3.750", "$4", "5%", "1e3", "-"]),
        *("", ";;", "NA;NA;NA", "a;1.5", "a;1.5;1;1", HEADER.strip(), "\nSource: a survey"),
        *('"two\nlines";1.5;1', "Zürich und Genève;1.5;1"),
    ],
)
def test_a_late_irregular_row_gives_the_same_result(write, log, decimal, after, line):
    text = f"{HEADER}{ROWS}{line}\n{after}"
    swapped = text.translate(str.maketrans(".,", ",."))
    path = write(text if decimal == "." else swapped, encoding="cp1252")
    assert read_outcome(path, AT_ONCE, log) == read_outcome(path, None, log)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{day},true,1" for day in ["2024/1/5", "05/01/2024", "24-01-05", "2024-02-31", "", "-"]),
        *(f"{day},true,1" for day in ["2024-01-05 10:00", "0024-01-05", "+12024-01-05", "NA"]),
        *(f"2024-01-05,{flag},1" for flag in ["FALSE", "1", "yes", " true", ""]),
        *(f"2024-01-05,true,{count}" for count in ["007", "+007", "0"]),
        *(",,", "Total,,7140", "day,ok,n"),
    ],
)
def test_dates_and_booleans_are_parsed_as_they_are_read(write, log, monkeypatch, line):
    monkeypatch.setattr("nearkin.io.formats.delimited._CHUNK_BYTES", 600)
    text = "day,ok,n\n" + "".join(f"2024-01-{n % 28 + 1:02},{n % 3 > 0},{n}\n" for n in range(120))
    assert load_table(write(text), AT_ONCE).frame.dtypes == [pl.Date, pl.Boolean, pl.Int64]
    path = write(f"{text}{line}\n")
    assert read_outcome(path, AT_ONCE, log) == read_outcome(path, None, log)


def test_a_repeated_header_of_years_is_not_data(write):
    assert len(load_table(write(("name;2023;2024\n" + ROWS) * 2), AT_ONCE)) == 240


LONG_COLUMNS = {
    "integers": [str(7 * n) for n in range(1, 2500)],
    "floats": [f"{n / 8}" for n in range(2500)],
    "times": [f"2024-01-31T{n // 300:02}:{n // 5 % 60:02}:{n % 5:02}" for n in range(2500)],
    "names": [f"user{n}" for n in range(2500)],
    "levels": ["red", "green", "blue"] * 1400,
}


@pytest.mark.parametrize("name", LONG_COLUMNS)
@pytest.mark.parametrize("value", ["-", "NA", "4o", "007", "1,234.5", " red ", "'a'", "RED", "é"])
def test_a_long_column_is_read_as_from_its_distinct_strings(write, log, monkeypatch, name, value):
    values = LONG_COLUMNS[name]
    path = write("x,v\n" + "".join(f'0.5,"{v}"\n' for v in [*values[:1001], value, *values[1001:]]))
    actual = read_outcome(path, None, log)
    monkeypatch.setattr("nearkin.io.table._MAX_REPEATING", len(values) + 1)
    monkeypatch.setattr("nearkin.io.table._MAX_COMPARED_LEVELS", 0)
    assert actual == read_outcome(path, None, log)
