from datetime import date, datetime

import polars as pl
import pytest

from nearkin import read_table
from nearkin.columns.schema import BOOLEAN, CATEGORICAL, NUMERIC
from nearkin.io.reading import load_table


@pytest.fixture
def column(write):
    """Return a function that saves strings as the column "v" of a CSV file."""
    return lambda *strings: write("n,v\n" + "".join(f'{n},"{c}"\n' for n, c in enumerate(strings)))


@pytest.mark.parametrize(
    ("strings", "values"),
    [
        (["1", "-2", "+3"], [1, -2, 3]),
        (["1.0", "2"], [1.0, 2.0]),
        (["1e3", "2E-2"], [1000.0, 0.02]),
        (["9007199254740993", "NA"], [9007199254740993, None]),
        (["1,234.5", "12,345,678"], [1234.5, 12345678.0]),
        (["1.234,5", "0,25"], [1234.5, 0.25]),
        (["1\xa0234,5", "7"], [1234.5, 7.0]),
        (["1,980", "0,000"], [1.98, 0.0]),
        (["$1,200.50", "-$3", "(4.25)", "5 €"], [1200.5, -3.0, -4.25, 5.0]),
        (["12.5%", "50 %"], [0.125, 0.5]),
        (["−1.5", "３９．１", "'2"], [-1.5, 39.1, 2.0]),
        (["1.5", "NA", "?", "", " ", "-", "#DIV/0!", "nan"], [1.5] + [None] * 7),
        ([f"{n}.5 mm" for n in range(12)], [n + 0.5 for n in range(12)]),
        (["1 star", "2 star"], ["1 star", "2 star"]),
        (["007", "012", "120"], ["007", "012", "120"]),
        (["2", "3", "4", "5more"] * 5, ["2", "3", "4", "5more"] * 5),
        (["None", "-", "NA", " a\xa0b "], ["None", "-", None, "a b"]),
        (["cafe\u0301", "café"], ["café", "café"]),
        (["TRUE", "false", ""], [True, False, None]),
        (
            ["2024-01-31", "2024/02/01", "3 Feb 2024"],
            [date(2024, *d) for d in [(1, 31), (2, 1), (2, 3)]],
        ),
        (["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["1/31/2024", "1/2/2024"], [date(2024, 1, 31), date(2024, 1, 2)]),
        (["01.02.2024", "03.04.2024"], [date(2024, 2, 1), date(2024, 4, 3)]),
        (["2024-01-31 10:30", "2024-01-31T12:30:00+02:00"], [datetime(2024, 1, 31, 10, 30)] * 2),
    ],
)
def test_values_as_people_write_them(column, strings, values):
    actual = read_table(column(*strings))["v"].to_list()
    assert actual == values
    assert list(map(type, actual)) == list(map(type, values))


@pytest.mark.parametrize(
    ("strings", "notice"),
    [
        (["1,234", "950"], 'has "1,234", taken as 1234'),
        (["01/02/2024", "03/04/2024"], "day or its month first"),
        (["male", "female", "MALE"] * 3, 'look alike: "MALE", "male"'),
        (["1", "2", "3+"] * 5, 'other values, such as "3+"'),
        ([f"{n} {'kg' if n % 2 else 'lb'}" for n in range(12)], "different units"),
        (["1", "none"], '"none" among its numbers'),
    ],
)
def test_ambiguities_are_logged(column, log, strings, notice):
    read_table(column(*strings))
    assert notice in log.text


@pytest.mark.parametrize("levels", [["2", "3", "4", "5more"], ["2", "4", "more", ""]])
def test_a_few_frequent_levels_are_categories_without_a_notice(column, log, levels):
    assert read_table(column(*levels * 20))["v"].to_list()[:3] == levels[:3]
    assert "read as categories" not in log.text


@pytest.mark.parametrize(
    "strings",
    [
        ["41", "4o", "39"],
        ["4.1", "4,2", "3.9"],
        ["1.234", "5,1", "2.345", "3.456"],
        ["4.1", "inf", "3.9"],
        ["4.1", "1.2.3", "3.9"],
        ["2024-01-31", "2024-02-31", "2024-03-01"],
        ["0", *["unknown"] * 10, *map(str, range(30))],
    ],
)
def test_a_typo_is_named_by_row_and_column(column, strings):
    with pytest.raises(ValueError, match=rf'data.csv, row 3, column "v": "{strings[1]}" is not a'):
        read_table(column(*strings))


@pytest.mark.parametrize("token", ["", "NA"])
@pytest.mark.parametrize(("other", "values"), [("950", [3750, 950]), ("2.125", [3.75, 2.125])])
def test_points_among_semicolons_are_read_with_a_notice(write, log, token, other, values):
    frame = read_table(write(f"v;kind\n3.750;a\n{other};b\n{token};a\n"))
    assert frame["v"].to_list() == [*values, None]
    assert f'has "{min("3.750", other)}", taken as {values[other < "3"]}' in log.text


def test_a_typo_in_the_first_row_does_not_make_it_a_header(write):
    with pytest.raises(ValueError, match='row 1, column "column_1"'):
        read_table(write("4o,2.5,a\n" + "41,3.5,a\n39,1.5,b\n" * 3))


def test_options_settle_a_column(column):
    path = column("41", "4o", "39")
    assert read_table(path, ignore=["v"]).columns == ["n"]
    assert read_table(path, text="v")["v"].to_list() == ["41", "4o", "39"]
    assert read_table(path, missing=["4o"])["v"].to_list() == [41, None, 39]
    assert read_table(column("1,234", "950"), decimal=",")["v"].to_list() == [1.234, 950]
    assert read_table(column("NA", "EU"), missing=[])["v"].to_list() == ["NA", "EU"]
    assert read_table(column("-999.0", "1.5"), missing=["-999"])["v"].to_list() == [None, 1.5]
    assert read_table(column("-9,5", "1,5"), missing=["-9,5"])["v"].to_list() == [None, 1.5]
    with pytest.raises(ValueError, match=r'no column "w". It has "n", "v"'):
        read_table(path, ignore=["w"])


@pytest.mark.parametrize(
    ("training", "later", "value"),
    [
        (["a1", "b", "c"], "12", "12"),
        (["1", "2"], "2.5", 2.5),
        (["1", "2"], "", None),
        (["0,5", "1,25"], "1.5", 1.5),
        (["31/01/2024", "01/02/2024"], "03/04/2024", date(2024, 4, 3)),
        ([f"{n}kg" for n in range(12)], "3 kg", 3),
        ([f"{n}kg" for n in range(12)], "3", 3),
        (["10%", "0", "0"], "5 %", 0.05),
        (["10%", "20%"], "0", 0),
        (["$10", "$20"], "5", 5),
    ],
)
def test_a_later_file_takes_the_training_types(column, training, later, value):
    types = load_table(column(*training)).infer_types(["v"])
    assert load_table(column(later)).parse_columns(types)["v"].to_list() == [value]


@pytest.mark.parametrize(
    ("training", "later", "message"),
    [
        (["0,5", "1,25"], "1,980", "is ambiguous.*decimal"),
        (["2024-01-31"], "03/04/2024", "could have its day or its month first"),
        (["10%", "20%"], "10", "has no % sign.*Write 10% or 1000%"),
        (["10%", "20%"], "0.1", "has no % sign.*Write 0.1% or 10%"),
        (["10", "20"], "10%", "has a % sign.*Write 10 or 0.1"),
        (["$10", "$20"], "€10", "is in another currency.*Convert it"),
        ([f"{n} mm" for n in range(12)], "3 cm", "is not a number in mm"),
    ],
)
def test_a_later_file_must_keep_to_the_units(column, training, later, message):
    types = load_table(column(*training)).infer_types(["v"])
    with pytest.raises(ValueError, match=f'row 2, column "v": "{later}" {message}'):
        load_table(column(later)).parse_columns(types)


def test_percent_signs_must_agree_within_a_file_and_in_stored_numbers(column, tmp_path):
    path = column("10%", "-999", "30%")
    with pytest.raises(ValueError, match='row 3, column "v": "-999" has no % sign'):
        read_table(path)
    assert read_table(path, missing=["-999"])["v"].to_list() == [0.1, None, 0.3]
    pl.DataFrame({"v": [10]}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match='"10" has no % sign'):
        load_table(tmp_path / "a.parquet").parse_columns(load_table(path).infer_types(["v"]))


def test_types_carry_over_to_a_typed_format(tmp_path):
    pl.DataFrame({"code": [7.0], "size": ["2.5"], "ok": [True]}).write_parquet(
        tmp_path / "a.parquet"
    )
    types = {"code": CATEGORICAL, "size": NUMERIC, "ok": BOOLEAN}
    assert load_table(tmp_path / "a.parquet").parse_columns(types).row(0) == ("7", 2.5, True)
