"""Files as other programs save them. Each fault has a sample file and a second, generated input."""

import bz2
import gzip
import io
import lzma
import os
import sys
import zipfile
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import xlsxwriter

from nearkin import read_table
from nearkin.io.reading import load_table
from nearkin.io.writing import write_table

TEXT = "x,kind\n1.5,a\n2.5,b\n"
ROWS = [(1.5, "a"), (2.5, "b")]
ARFF = "@relation r\n@attribute a numeric\n@attribute c {u, v, '?', 'New York'}\n@data\n"


@pytest.mark.parametrize(
    ("name", "first_row"),
    [
        ("cp1251.csv", ("Москва", 49, "нет")),
        ("sjis.csv", (31, "男性", "無")),
        ("euckr.csv", (48, "남자", "아니오")),
        ("cp1250.csv", (44, "Gdańsk", "mały")),
        ("big5.csv", (52, "女性", "否")),
        ("times.csv", (time(11, 18), 0.06, "x")),
        ("suffix.csv", (159_770_000, 0.33, "y")),
        ("dur.parquet", (timedelta(minutes=18), "v")),
        ("hours.xlsx", (timedelta(hours=18), "v")),
        ("d1904.xlsx", (date(2024, 1, 1), time(1, 30), timedelta(hours=18), "v")),
        ("misc.xlsx", (1e-12, 1.234e21, True, "00001", "a_x000D_b")),
        ("spill.xlsx", (None, 20, "a")),
        ("spss_null.csv", (0.62, None, "x")),
        ("plain.zip", (0.35, 0.85, "y")),
        ("a.npy", (1, 0, 0)),
        ("off2.parquet", (0, datetime(2024, 1, 1, 4, 30, tzinfo=UTC), "v")),
        ("per2.parquet", (0, datetime(2020, 1, 1), "v")),
        ("js.parquet", ('{"a":1}', 0.13, "a")),
        ("dec.parquet", (0.13, "12345678901234567891")),
        ("emb.parquet", ([1, 0, 0, 0, 0, 0], "u")),
        ("byyear", (2023, 0.64, "v")),
        ("namibia.csv", ("NA", 1.5, "None")),
    ],
)
def test_first_row_of_sample_files(inputs, name, first_row):
    assert read_table(inputs / name).row(0) == first_row


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("sp.npz", [(1, 0, 2), (0, 3, 0)]),
        ("mixed", [(1, "u"), (2, "v"), (1.5, "u"), (None, "v")]),
        ("mix.jsonl", [(1, 1), (2, 2.5)]),
        ("merged.xlsx", [(n, 2.5 * n, "uv"[n > 3]) for n in range(1, 7)]),
        ("w.arff", [(1, "u"), (2, "v")]),
        ("ws.arff", [(1, "v"), (2, "u")]),
        ("spcomment.arff", [(1, "u"), (2, "v")]),
        ("space.arff", [(1, "u"), (2, "v")]),
        ("q.arff", [(1, "?"), (2, "v"), (3, None)]),
        (
            "date.arff",
            [(date(2024, 2, 1), date(2024, 1, 31), "u"), (date(2024, 4, 3), date(2024, 2, 1), "v")],
        ),
        ("tabend.svm", [(1, 0.5, 1, 0), (-1, 0.1, 0, 4)]),
        ("nan.svm", [(1, None, 1), (0, 0.1, 4)]),
        ("dec_onecol.csv", [(4.75,), (5.9,)]),
    ],
)
def test_rows_of_sample_files(inputs, name, rows):
    assert read_table(inputs / name).rows() == rows


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("orange.tab", (12, 3)),
        ("keel.dat", (3, 3)),
        ("waves.ts", (12, 4)),
        ("preamble.txt", (12, 3)),
        ("farother.xlsx", (12, 3)),
        ("spark", (6, 2)),
    ],
)
def test_shape_of_sample_files(inputs, name, shape):
    assert read_table(inputs / name).shape == shape


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("delta", "Delta Lake"),
        ("undecl.arff", 'row 6: "zz" does not fit'),
        ("multilabel.svm", "multilabel"),
        ("nocache.xlsx", "cell B2.*formulas"),
        ("dec256.parquet", "column type.*precision"),
    ],
)
def test_refused_sample_files_name_the_cause(inputs, name, message):
    with pytest.raises(ValueError, match=message):
        read_table(inputs / name)


@pytest.mark.parametrize("name", ["date_2digit.csv", "date_ddmonyy.csv", "date_stata.csv"])
def test_other_date_notations_equal_the_four_digit_one(inputs, name):
    expected = read_table(inputs / "date_4digit.csv")
    assert expected.dtypes[0] == pl.Date
    assert read_table(inputs / name).equals(expected)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("x,y,kind\n$,-,\n" + "1,2,a\n" * 3, [(1, 2, "a")] * 3),
        ("id,name,price,a,b,kind\n,,$,-,-,\n" + "1,n,2,3,4,k\n" * 3, [(1, "n", 2, 3, 4, "k")] * 3),
        ("# a, b\n# c, d, e, f\n" * 300 + TEXT, ROWS),
        ("x\tkind\nc\td\nmeta\tclass\n1.5\t1\n2.5\t2\n", [(1.5, "1"), (2.5, "2")]),
        ("@problemName p\n@data\n1:2\n3,4:5,6\n", [(1, None, 2, None), (3, 4, 5, 6)]),
        ("@problemName p\n@classLabel true a\n@data\n1,?:3,4:a\n", [(1, None, 3, 4, "a")]),
        (ARFF + "1, New York, {2}\n{1 '?'} % 1 x\n", [(1, "New York"), (0, "?")]),
        (ARFF.replace("@data", "@outputs a\n@data") + "<null>, u\n", [(None, "u")]),
        ("@relation r\n@attribute d date 'yyyy-MM'\n@data\n2024-03\n", [(date(2024, 3, 1),)]),
        ("2\t1:NaN\t2:1 \n", [(2, None, 1)]),
        ('// export\n{"a": 1},\n{"a": "x"}\n{"a": "y"}\n', [("1",), ("x",), ("y",)]),
        ("weight\n-1,5\n2\n1000,25\n", [(-1.5,), (2,), (1000.25,)]),
        ("v,n\nEU,1\nNA,NA\n", [("EU", 1), ("NA", None)]),
        ("v,n\n3.25-,1\n$1.5bn,2\n", [(-3.25, 1), (1.5e9, 2)]),
        ("v,n\n1:30 PM,1\n12:05 AM,2\n", [(time(13, 30), 1), (time(0, 5), 2)]),
        ('v,n\n"[1, 2, 3]",1\n[4. 5. 6.],2\n', [([1, 2, 3], 1), ([4, 5, 6], 2)]),
    ],
    ids=range(16),
)
def test_generated_text_files(write, text, rows):
    assert read_table(write(text)).rows() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARFF + "{1 w}\n", '"w" does not fit'),
        (ARFF + "1,u,{heavy}\n", "not a weight"),
        ("2 1:1\n1,2 3:1\n", "multilabel"),
        ("@problemName p\n@equalLength true\n@data\n1,2\n1,2,3\n", "row 5.*as long as"),
        ("".join(f"1 {20 * n + 1}:1\n" for n in range(4900)), "stores 4,900 of"),
        ("@relation r\n" + "@attribute a real\n" * 4000 + "@data\n" + "{}\n" * 4000, "stores"),
    ],
    ids=range(6),
)
def test_refused_text_files_name_the_cause(write, text, message):
    with pytest.raises(ValueError, match=message):
        read_table(write(text))


def test_a_sparse_file_drops_its_empty_columns_rather_than_fill_memory(write):
    assert read_table(write("1 1:1\n0 99999:1\n" * 2450)).columns == ["label", "x1", "x99999"]


@pytest.mark.parametrize("name", ["w.arff", "ws.arff"])
def test_arff_weights_are_read(inputs, name):
    assert load_table(inputs / name).row_weights.tolist() == [5, 1]


@pytest.mark.parametrize("value", ["£3", "µg"])
def test_an_uncertain_encoding_is_refused(write, value):
    path = write("n,v\n" + f"1.5,{value}\n" * 30, encoding="cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read_table(path)
    assert read_table(path, encoding="cp1252")["v"][0] in (value, 3)


@pytest.mark.parametrize(
    ("encoding", "values"),
    [
        ("cp1252", ["café", "tea"]),
        ("cp1252", ["20°C", "25°C"]),
        ("cp1252", ["piña", "naïve"]),
        ("cp1252", ["Città del Vaticano"]),
        ("cp1252", ["Frøstrup", "Hjortshøj", "Præstø", "Farsø"]),
        ("cp850", ["Heinz-Jürgen", "Schüler"]),
        ("mac-roman", ["Nouvelle-Zélande", "Guinée"]),
        ("gbk", ["王秀英", "李强", "张敏", "刘洋"]),
    ],
)
def test_a_few_short_values_are_read_or_refused_but_not_garbled(write, encoding, values):
    path = write("n,v\n" + "".join(f"1.5,{value}\n" for value in values * 4), encoding=encoding)
    try:
        frame = read_table(path, text="v")
    except ValueError as error:
        frame = read_table(
            path, text="v", encoding=encoding if "--encoding" in str(error) else None
        )
    assert frame["v"].to_list() == values * 4


def compress_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/data", data)
        archive.writestr("__MACOSX/in/._data", b"metadata")
    return buffer.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, compress_zip])
def test_any_format_may_be_compressed(write, compress):
    read_table(write(TEXT)).write_parquet(parquet := io.BytesIO())
    for data in TEXT.encode(), parquet.getvalue():
        assert read_table(write(compress(data))).rows() == ROWS
    with pytest.raises(ValueError, match="damaged"):
        read_table(write(compress(TEXT.encode() * 99)[:-30]))


@pytest.mark.parametrize("layout", ["csc", "coo"])
def test_sparse_matrices(tmp_path, layout):
    matrix = np.array([[0, 1.5], [2, 0], [0, 0]])
    sp.save_npz(tmp_path / "a.npz", sp.coo_array(matrix).asformat(layout))
    assert read_table(tmp_path / "a.npz").to_numpy().tolist() == matrix.tolist()


@pytest.mark.parametrize("writer", ["write_sav", "write_dta", "write_xport", "write_por"])
def test_statistical_packages(tmp_path, writer):
    pyreadstat = pytest.importorskip("pyreadstat")
    frame = pd.DataFrame({"X": [1.5, None], "KIND": ["a", "b"], "CODE": [1, 2]})
    has_labels = writer in ("write_sav", "write_dta")
    options = {"variable_value_labels": {"CODE": {1: "no", 2: "yes"}}} if has_labels else {}
    getattr(pyreadstat, writer)(frame, str(tmp_path / "data"), **options)
    codes = ["no", "yes"] if has_labels else [1, 2]
    assert read_table(tmp_path / "data").rows() == [(1.5, "a", codes[0]), (None, "b", codes[1])]


def test_a_parquet_directory_with_two_keys_and_changing_types(tmp_path):
    for path, value in ("site=a%20b/day=1", 1), ("site=c/day=2", 2.5), ("_temporary", 9):
        (tmp_path / path).mkdir(parents=True)
        pl.DataFrame({"x": [value], "y": ["u"]}).write_parquet(tmp_path / path / "0.parquet")
    assert read_table(tmp_path).rows() == [("a b", 1, 1, "u"), ("c", 2, 2.5, "u")]
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        read_table(tmp_path)


def test_parquet_offsets_and_periods(tmp_path):
    moment = datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30)))
    quarters = pd.PeriodIndex(["2024Q2", None], freq="Q")
    pq.write_table(pa.Table.from_pandas(pd.DataFrame({"t": moment, "q": quarters})), tmp_path / "a")
    assert read_table(tmp_path / "a").rows() == [(moment, datetime(2024, 4, 1)), (moment, None)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are any bytes")
@pytest.mark.parametrize(
    ("name", "is_directory"), [(b"caf\xe9/a.parquet", False), (b"parts/\xff\xfe.parquet", True)]
)
def test_parquet_under_a_path_that_is_not_utf8(write, name, is_directory):
    read_table(write(TEXT)).write_parquet(data := io.BytesIO())
    path = write(data.getvalue(), os.fsdecode(name))
    assert read_table(path.parent if is_directory else path).rows() == ROWS


@pytest.mark.parametrize("column_type", [pa.decimal256(40, 0), pa.list_(pa.decimal256(76, 10))])
def test_decimals_of_over_38_digits_are_refused_by_type(tmp_path, column_type):
    value = [Decimal(1)] if pa.types.is_list(column_type) else Decimal(10**39)
    pq.write_table(pa.table({"x": [1.5], "v": pa.array([value], column_type)}), tmp_path / "a")
    with pytest.raises(ValueError, match=r"column type.*precision"):
        read_table(tmp_path / "a")


def test_workbook_shows_merged_values_elapsed_times_and_errors(tmp_path):
    book = openpyxl.Workbook()
    for row in ["kind", "took", "x"], ["a", timedelta(hours=30), 2e25], [None, timedelta(0), 1.5]:
        book.active.append(row)
    book.active.append(["b", timedelta(minutes=5), "#CALC!"])
    book.active["C4"].data_type = "e"
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").rows() == [
        ("a", timedelta(hours=30), 2e25),
        ("a", timedelta(0), 1.5),
        ("b", timedelta(minutes=5), None),
    ]


def test_formulas_need_a_saved_result(tmp_path):
    for result in 0, 7:
        with xlsxwriter.Workbook(tmp_path / f"{result}.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["x", "double"])
            sheet.write(1, 0, 3.5)
            sheet.write_formula(1, 1, "=2*A2", None, result)
    assert read_table(tmp_path / "7.xlsx").rows() == [(3.5, 7)]
    with pytest.raises(ValueError, match="formulas"):
        read_table(tmp_path / "0.xlsx")


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([Decimal("12345678901234567891"), Decimal("12345678901234567892")]),
        pl.Series([Decimal("0.1234567890123456789"), Decimal("0.1234567890123456788")]),
        pl.Series(
            [datetime(2024, 10, 27, hour, 30, tzinfo=UTC) for hour in (0, 1)]
        ).dt.convert_time_zone("Europe/Berlin"),
        pl.Series([datetime(2024, 1, 1, 0, 0, 0, microsecond) for microsecond in (1, 2)]),
    ],
)
def test_a_workbook_stores_as_text_what_it_would_round(tmp_path, values):
    write_table(values.to_frame("v"), tmp_path / "a.xlsx")
    written = [row[0] for row in openpyxl.load_workbook(tmp_path / "a.xlsx").active.values]
    assert written[1:] == [str(value) for value in values]


@pytest.mark.parametrize("text", ["😀" * 17_000, "a" * 32_000 + "𠀀" * 400], ids=["emoji", "han"])
def test_a_workbook_refuses_text_that_excel_would_cut(tmp_path, text):
    with pytest.raises(ValueError, match="32,767 characters"):
        write_table(pl.DataFrame({"v": [text]}), tmp_path / "a.xlsx")
