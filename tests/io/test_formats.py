import gzip
import io
from datetime import date

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from nearkin import read_table
from nearkin.io import limits
from nearkin.io.reading import load_table, stream_table

ROWS = [
    ["x", "code", "day", "kind"],
    [1 / 3, "007", date(2024, 1, 31), "a"],
    [1e-12, "012", None, "b"],
]


@pytest.fixture
def workbook(tmp_path):
    def save(sheets, corner=(0, 0)):
        options = {"default_date_format": "dd/mm/yy"}
        with xlsxwriter.Workbook(tmp_path / "book.xlsx", options) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(corner[0] + number, corner[1], row)
        return tmp_path / "book.xlsx"

    return save


def test_excel_keeps_every_digit_and_code(workbook):
    frame = read_table(workbook({"Data": ROWS}, corner=(2, 1)))
    assert [frame.columns, *map(list, frame.rows())] == ROWS


def test_excel_finds_the_sheet_with_the_table(workbook, log):
    path = workbook({"Empty": [], "Notes": [["a line of prose"]] * 30, "Data": ROWS})
    assert read_table(path).columns == ROWS[0]
    assert 'sheet "Data"' in log.text
    assert read_table(path, sheet="notes").width == read_table(path, sheet=2).width == 1
    with pytest.raises(ValueError, match=r'no sheet "Other". It has "Empty", "Notes", "Data"'):
        read_table(path, sheet="Other")
    with pytest.raises(ValueError, match="no rows of data"):
        read_table(path, sheet="Empty")


def test_excel_typo_is_named_by_the_sheets_row(workbook):
    path = workbook(
        {"Data": [["Title"], ["age", "kind"], [41, "a"], ["4o", "b"], [39, "a"]]}, (3, 2)
    )
    with pytest.raises(ValueError, match='row 7, column "age"'):
        read_table(path)


def test_excel_numbers_stored_as_text(workbook):
    path = workbook({"Data": [["x", "mass"], ["39,1", "3.750"], ["18,7", "950"]]})
    assert read_table(path).rows() == [(39.1, 3750), (18.7, 950)]


def test_arff(write):
    text = (
        "% a comment\n@RELATION r\n@attribute 'the size' numeric\n@attribute grade {1, 2}\n"
        "@attribute note string\n\n@data\n1.5, 2, 'it\\'s, né'\n?,1,NA % why\n{2 \"x y\"}\n"
    )
    table = load_table(write(text, "a.arff"))
    assert table.row_numbers.tolist() == [8, 9, 10]
    assert table.parse_columns(table.infer_types()).to_dict(as_series=False) == {
        "the size": [1.5, None, 0.0],
        "grade": ["2", "1", "1"],
        "note": ["it's, né", "NA", "x y"],
    }
    with pytest.raises(ValueError, match="row 11 has 2 values for 3"):
        read_table(write(text + "1,2\n"))


def test_libsvm_leaves_out_zeros(write):
    table = load_table(write("# made by hand\n+1 1:0.5 3:2\n\n-1 2:1e-1\n", "a.txt"))
    assert (table.label_column, table.row_numbers.tolist()) == ("label", [2, 4])
    assert table.frame.rows() == [(1, 0.5, 0, 2), (-1, 0, 0.1, 0)]
    assert load_table(write("1 1:4\n")).parse_columns(table.infer_types()).rows() == [(1, 4, 0, 0)]


def test_json_lines(write):
    text = '{"x": 1, "at": {"y": 2.5}}\n\n{"kind": "a", "x": 3}\n'
    frame = read_table(write(gzip.compress(text.encode())))
    assert frame.to_dict(as_series=False) == {"x": [1, 3], "at.y": [2.5, None], "kind": [None, "a"]}
    assert read_table(write(text + '{"x": NaN}\n'))["x"].to_list() == [1, 3, None]
    with pytest.raises(ValueError, match='row 4, column "x": "4o"'):
        read_table(write(text + '{"x": "4o"}\n'))
    with pytest.raises(ValueError, match="row 4 is not a JSON object"):
        read_table(write(text + '{"x": \n'))


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, X=np.arange(8, dtype=">f4").reshape(2, 2, 2), y=np.array([b"a", b"b"]))
    assert read_table(path).rows() == [(0, 1, 2, 3, "a"), (4, 5, 6, 7, "b")]
    np.savez(path, X=np.eye(2), y=np.array(["a", None], dtype=object))
    with pytest.raises(ValueError, match="could run code"):
        read_table(path)


def test_parquet_in_batches_and_parts(tmp_path, small_blocks):
    frame = pl.DataFrame({"x": np.arange(2500.0), "code": "12"})
    frame.write_parquet(tmp_path / "a[1].parquet")
    assert [batch.row_numbers[0] for batch in stream_table(tmp_path / "a[1].parquet")] == [
        1,
        1001,
        2001,
    ]
    assert read_table(tmp_path / "a[1].parquet").equals(frame)
    (tmp_path / "parts").mkdir()
    for number, part in enumerate(frame.iter_slices(200)):
        part.write_parquet(tmp_path / "parts" / f"part.{number}.parquet")
    assert read_table(tmp_path / "parts").equals(frame)


def test_pandas_row_labels_come_first_and_not_where_the_target_is(tmp_path):
    notes = {"pandas": '{"index_columns": ["id", {"kind": "range"}]}'}
    pl.DataFrame({"x": 1, "y": 2, "id": 3}).write_parquet(tmp_path / "a.parquet", metadata=notes)
    assert read_table(tmp_path / "a.parquet").columns == ["id", "x", "y"]


def test_a_stored_name_may_be_blank_or_like_a_pattern(write, tmp_path):
    frame = pl.DataFrame({"a": ["r1"], "b": ["x"], " c ": [1]})
    frame.columns = ["", "^b$", " c "]
    frame.write_parquet(tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", write('{"": "r1", "^b$": "x", " c ": 1}'):
        assert read_table(path).to_dicts() == [{"column_1": "r1", "^b$_": "x", " c ": 1}]


def test_directory_of_classes(write, tmp_path):
    write("ten", "news/sport/10.txt")
    write("two\nlines\n", "news/sport/2.txt")
    write("crème brûlée à Genève", "news/food/deep/a.TXT", "cp1252")
    write("junk", "news/food/._a.txt")
    table = load_table(tmp_path / "news")
    assert (table.label_column, table.text_column) == ("label", "text")
    assert table.frame.rows() == [
        ("food/deep/a.TXT", "food", "crème brûlée à Genève"),
        ("sport/2.txt", "sport", "two\nlines"),
        ("sport/10.txt", "sport", "ten"),
    ]


def save_to_bytes(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows of data"),
        (b"x,y\n\n", "no rows of data"),
        (bytes(range(256)) * 20, "not a table|not text"),
        (gzip.compress(b"x,y\n1,2\n" * 99)[:-9], "damaged"),
        (save_to_bytes(pl.DataFrame({"x": [1]}).write_parquet)[:-9], "damaged"),
        (save_to_bytes(pl.DataFrame({"x": [1]}).write_excel)[:-99], "damaged"),
        (save_to_bytes(lambda file: np.savez(file, X=np.eye(9)))[:-99], "damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "damaged"),
        (b"1 1:2\n1 x:2\n", "not valid LIBSVM"),
        (b"<html><table><tr><td>1", "does not read"),
        (b'[{"x": 1}]', "does not read"),
    ],
    ids=range(11),
)
def test_broken_files_are_named(write, content, message):
    with pytest.raises(ValueError, match=f"data.csv.*({message})"):
        read_table(write(content))


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.csv"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1," * limits.MAX_COLUMNS + b"1\n", "100,001 columns"),
        (b"1 1:1 2000000000:1\n", "columns"),
        (b"1," * 50_000 + b"1\n" + b"\n" * 1_000_000, "cells"),
        (b"x" * (limits.MAX_ROW_BYTES + 1), "row longer"),
        (b"".join(b'{"k%d": 1}\n' % n for n in range(30_000)), "cells"),
    ],
    ids=range(5),
)
def test_limits(write, content, message):
    with pytest.raises(ValueError, match=f"{message}.* limit|limit.* {message}"):
        read_table(write(content))


def test_compression_bombs(write, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
    np.savez_compressed(tmp_path / "a.npz", X=np.zeros((1000, 100)))
    for path in write(gzip.compress(b"1,2\n" * 100_000)), tmp_path / "a.npz":
        with pytest.raises(ValueError, match="unpacks to more than the limit"):
            read_table(path)


def test_far_off_excel_cell(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    with pytest.raises(ValueError, match="1,048,576 rows by 16,384 columns"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "rows", "columns", "text_columns"),
    [
        ("CORK_STOPPERS.xls", 150, 12, 0),
        ("cork_stoppers_decimal_comma.csv", 150, 12, 0),
        ("SMSSpamCollection.tsv", 5574, 2, 2),
        ("adult-test.csv", 16281, 15, 9),
        ("adult-train.csv", 32561, 15, 9),
        ("ag_news_minilm.npz", 7600, 385, 0),
        ("credit-g.arff", 1000, 21, 14),
        ("datingTestSet.txt", 1000, 4, 1),
        ("fashion_mnist.npz", 70000, 785, 0),
        ("glass.data", 214, 11, 0),
        ("heart_scale.libsvm", 270, 14, 0),
        ("ionosphere.csv", 351, 35, 1),
        ("letter.csv.gz", 20000, 17, 1),
        ("madelon.npz", 2600, 501, 0),
        ("magic.csv", 19020, 11, 1),
        ("mammography.csv", 11183, 7, 0),
        ("penguins-raw.csv", 344, 17, 9),
        ("penguins.csv", 344, 8, 3),
        ("r8-test-all-terms.txt", 2189, 2, 2),
        ("r8-train-all-terms.txt", 5485, 2, 2),
        ("satimage.csv.gz", 6435, 37, 1),
        ("shuttle.csv.gz", 58000, 10, 1),
        ("skin.csv.gz", 245057, 4, 0),
        ("spambase.csv.gz", 4601, 58, 1),
        ("titanic.csv", 891, 11, 5),
        ("vote.arff", 435, 17, 17),
        ("waimai_10k.csv", 11987, 2, 1),
        ("winequality-red.csv", 1599, 12, 0),
    ],
)
def test_public_data_needs_no_options(data_file, name, rows, columns, text_columns):
    frame = read_table(data_file(name))
    assert (*frame.shape, frame.dtypes.count(pl.String)) == (rows, columns, text_columns)


def test_cork_reads_the_same_with_decimal_commas(data_file):
    sheet = read_table(data_file("CORK_STOPPERS.xls"), ignore="NG")
    text = read_table(data_file("cork_stoppers_decimal_comma.csv"), ignore="NG")
    np.testing.assert_allclose(text, sheet, atol=0.001)


def test_true_numbers_keep_their_value_beside_text_with_decimal_commas(workbook):
    numbers = [1.234, 12.125, 7] * 4
    mixed = ["3,25" if at % 4 == 0 else number for at, number in enumerate(numbers)]
    typed = [f"{at},5" for at in range(12)]
    table = read_table(
        workbook({"data": [["a", "b", "c"], *zip(typed, numbers, mixed, strict=True)]})
    )
    assert table["a"].to_list() == [at + 0.5 for at in range(12)]
    assert table["b"].to_list() == numbers
    assert table["c"].to_list() == [3.25 if value == "3,25" else value for value in mixed]
