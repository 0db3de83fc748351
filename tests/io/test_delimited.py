import csv
import gzip
import io
import random

import polars as pl
import pytest

from nearkin import read_table
from nearkin.io.reading import load_table, stream_table
from nearkin.io.table import ReadOptions

CLEAN = "len,mass,kind\n5.1,3750,a\n4.9,3800,b\n6.25,4100,a\n7.5,2950,b\n"
EXPECTED = {"len": [5.1, 4.9, 6.25, 7.5], "mass": [3750, 3800, 4100, 2950], "kind": list("abab")}
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")

SAVED_FORMS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bare returns": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "dos end mark": CLEAN + "\x1a",
    "nul padding": CLEAN.replace("b\n", "b\0\n", 1),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join("{:>5}{:>7}{:>5}\n".format(*line.split(",")) for line in CLEAN.split()),
    "aligned under a title": "Birds of the south, by size\n" + CLEAN.replace(",", "   "),
    "runs of tabs": CLEAN.replace(",", "\t").replace("4.9", "4.9\t"),
    "tabs and spaces": "".join("{}   {}\t{}\n".format(*line.split(",")) for line in CLEAN.split()),
    "numpy header": "# " + CLEAN.replace(",", " "),
    "stray spaces": CLEAN.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "spaces around quotes": CLEAN.replace(",a", ', "a" '),
    "single quotes": CLEAN.replace(",a", ",'a'").replace(",b", ",'b'"),
    "title": "Birds\n\n" + CLEAN,
    "padded title": "Birds,,\n,,\n" + CLEAN,
    "title with commas": "Birds, all of them, south, 2024, final\n" + CLEAN,
    "title over decimal commas": "Birds, south\n" + SEMICOLONS.replace(".", ","),
    "export details": "Year:,2024\nSite:,south\n" + CLEAN,
    "comments": "# a, b, c, d, e\n# f\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "code fence": f"```csv\n{CLEAN}```\n",
    "units row": f"{HEADER}\nmm,g,\n{BODY}",
    "groups row": "Size,,Class\n" + CLEAN,
    "blank rows": CLEAN.replace("b\n", "b\n\n  \n,,\n"),
    "blank row under the header": f"{HEADER}\n\n{BODY}",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "separators trailing the data": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.split()),
    "joined files": CLEAN.replace("6.25", f"{HEADER}\n6.25"),
    "total": CLEAN + "Total,14600,\n",
    "note": CLEAN + "\nSource: a survey\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_read_like_the_clean_file(write, form):
    assert read_table(write(SAVED_FORMS[form])).to_dict(as_series=False) == EXPECTED


def test_gzip_is_told_by_content(write):
    assert read_table(write(gzip.compress(CLEAN.encode()))).to_dict(as_series=False) == EXPECTED


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert read_table("-").to_dict(as_series=False) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", ["café", "北京", "😀"]),
        ("utf-16", ["café", "北京", "😀"]),
        ("utf-16-le", ["tea", "rice", "milk"]),
        ("cp1252", ["café", "Zürich", "crème brûlée"]),
        ("utf-8", ["é, 1", "é, 2"]),
        ("cp1252", ["It’s", "São", "niño"]),
        ("gbk", ["好", "差"]),
        ("gbk", ["北京", "陶喆的歌曲", "朱镕基"]),
        ("gbk", ["北京", "上海", "广州"]),
    ],
)
def test_encodings_are_detected(write, encoding, words):
    text = "n,city\r\n" + "".join(f'{n}.5,"{word}"\r\n' for n, word in enumerate(words))
    assert read_table(write(text, encoding=encoding))["city"].to_list() == words


def test_first_accent_may_come_late(write, small_blocks):
    path = write("n,city\n" + "1,Rome\n" * 500 + "2,Zürich\n3,Genève\n", encoding="cp1252")
    assert read_table(path)["city"][-2] == "Zürich"


def test_encoding_can_be_overruled(write):
    path = write("n,city\n1,Москва\n2,Тверь\n", encoding="cp1251")
    assert read_table(path, encoding="cp1251")["city"][0] == "Москва"
    with pytest.raises(ValueError, match="not all utf-8"):
        read_table(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("1.5,2,a\n3.5,4,b\n5.5,1,a\n", None, 3),
        ("1,2,3\n4,5,6\n", None, 2),
        ("5.1,3.5\n", None, 1),
        ("NA,2.5,a\n3,4,b\n5,1,a\n", None, 3),
        (",,a\n3,4,b\n5,1,a\n2,2,b\n", None, 4),
        ("1,5;2,5;a\n3,5;4,5;b\n", None, 2),
        ("y,n,y\nn,n,y\ny,y,n\n", None, 3),
        ("red,big\nblue,small\nred,small\nblue,big\n", None, 4),
        ("colour,size\nred,big\nblue,small\n", ["colour", "size"], 2),
        ("id,2019,2020\n7,1.5,2\n8,3.5,4\n", ["id", "2019", "2020"], 2),
        ("0,1,2\n.5,.6,.7\n.1,.2,.9\n", ["0", "1", "2"], 2),
        ("0,1,kind\n" + ".5,.6,a\n.1,.2,b\n" * 4, ["0", "1", "kind"], 8),
        (",x,y\n0,1.5,a\n1,2.5,b\n", ["column_1", "x", "y"], 2),
        ("x,,y\n0,1.5,a\n1,2.5,b\n", ["x", "column_2", "y"], 2),
        ('"x" "y"\n"1" 1.5 "a b"\n"2" 2.5 "c"\n"3" 2 "c"\n', ["column_1", "x", "y"], 3),
        ("x,y\nr1,1.5,a\nr2,2.5,b\nr3,2,b\n", ["column_1", "x", "y"], 3),
        ("N,N,N_2,N\n1,2,3,4\n", ["N", "N_3", "N_2", "N_4"], 1),
        ("^a$,*,b\n1,2.5,x\n", ["^a$_", "*_", "b"], 1),
        ("this is a great film\nthis is an awful one\n", None, 2),
        ("1,2,rare\n3,5,b\n4,1,b\n7,2,b\n3,3,b\n", None, 5),
        ("0,1,2\n1,1,0\n2,0,1\n", None, 3),
        ("rare\tthe first of the texts\n" + "usual\tone of the other texts\n" * 9, None, 10),
        ("x,y\n1.5,2", ["x", "y"], 1),
        ("x\n1.5\n2.5\n", ["x"], 2),
        ("text\nGood, really good\nBad\nFine by me\nNot, at all, bad\n", ["text"], 4),
    ],
)
def test_header_is_worked_out(write, text, names, rows):
    table = load_table(write(text))
    assert (table.columns if table.has_header else None, len(table)) == (names, rows)
    assert table.parse_columns(table.infer_types()).columns == table.columns


def test_header_can_be_given(write):
    path = write("1,2\n3,4\n5,6\n")
    assert read_table(path, header=2).to_dict(as_series=False) == {"3": [5], "4": [6]}
    assert read_table(write("a,b\nc,d\n"), header="none").rows() == [("a", "b"), ("c", "d")]
    with pytest.raises(ValueError, match="row 9, which is empty"):
        read_table(path, header=9)


def test_a_models_names_settle_the_header(write):
    options = ReadOptions(expected_names=["colour", "size"])
    assert len(load_table(write("red,big\nblue,small\n"), options)) == 2
    assert load_table(write("size,colour\nbig,red\n"), options).columns == ["size", "colour"]
    assert load_table(write("7,9\n1,2\n"), ReadOptions(expected_names=["7", "9"])).has_header


def test_what_is_left_out_is_named(write, log):
    read_table(write("Birds\n" + CLEAN + "Total,14600,\n"))
    assert 'above the data: "Birds"' in log.text
    assert 'row 7: "Total" is below' in log.text


def test_a_total_is_found_wherever_the_blocks_end(write, small_blocks):
    for rows in range(40, 80):
        path = write("name,x\n" + "ab,1.5\n" * rows + "Total,99\n")
        assert len(load_table(path)) == read_table(path).height == rows


def test_a_last_row_with_missing_values_is_not_a_footer(write):
    assert read_table(write("name,x,y\nann,1,2\nbob,3,4\ncy,,\n"))["name"][-1] == "cy"
    assert read_table(write("x,y,rating\n1,2,good\n3,4,bad\n5,6,average\n")).height == 3


def test_rows_are_numbered_as_in_a_spreadsheet(write):
    table = load_table(write('Title\n\nx,note\n1,"two\nlines"\n\n2,b\n'))
    assert table.row_numbers.tolist() == [4, 6]


def test_stray_quotes_lose_no_rows(write):
    texts = ['"Hello there my friend', "a plain line of text", 'and so goodbye to you"']
    path = write("".join(f"ham\t{text}\n" for text in texts), "sms.tsv")
    table = load_table(path)
    assert (table.label_column, table.text_column, table.frame["text"].to_list()) == (
        "label",
        "text",
        texts,
    )
    path = write('n,item\n1,5" nail\n2,"open\n3,"a, b"\n4,"so" it is\n')
    assert read_table(path)["item"].to_list() == ['5" nail', '"open', "a, b", '"so" it is']


def test_rows_inside_two_stray_quotes_get_a_notice(write, log):
    read_table(write('x,note,y\n1,"open,a\n2,plain,b\n3,shut",c\n4,plain,d\n'))
    assert "Look for stray quotes" in log.text


def test_a_text_may_hold_tabs_or_be_absent(write):
    lines = ['ham\t"Hello my good friend', "spam", "ham\tone\ttab", "ham\tanother short text"]
    text = "\n".join([*lines, 'ham\tgoodbye my good friend"'])
    assert read_table(write(text))["text"][:3].to_list() == [
        '"Hello my good friend',
        None,
        "one tab",
    ]


def test_long_row_is_refused_by_number(write):
    with pytest.raises(ValueError, match="row 4 has 4 values, where most have 3"):
        read_table(write(CLEAN.replace("6.25", "6,25")))


def test_short_row_gets_a_notice(write, log):
    assert read_table(write(CLEAN.replace("4100,a", "4100")))["kind"][2] is None
    assert "row 4 has only 2 of 3 values" in log.text


def test_aligned_text_with_a_blank_value_is_refused(write):
    with pytest.raises(ValueError, match="row 4 has 2 values"):
        read_table(write(CLEAN.replace("4100", "").replace(",", " ")))


def test_aligned_values_may_hold_spaces(write):
    path = write(
        "x    y    soil type\n1.5  2    grey soil\n2.5  3    red\n3.5  4    very damp soil\n"
    )
    assert read_table(path)["soil type"].to_list() == ["grey soil", "red", "very damp soil"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_batches_hold_what_the_csv_module_wrote(write, small_blocks, separator, encoding):
    rng = random.Random(0)
    pieces = ["a", "b c", '"', ",", ";", "\t", "\n", "é", "\r\n"]
    rows = [[str(n), "x" + "".join(rng.choices(pieces, k=n % 6)), "z"] for n in range(300)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["n", "note", "last"], *rows])
    batches = list(stream_table(write(text.getvalue(), encoding=encoding)))
    assert len(batches) > 10
    assert pl.concat(batch.frame for batch in batches).rows() == list(map(tuple, rows))
    assert [row for batch in batches for row in batch.row_numbers] == list(range(2, 302))


def test_late_value_in_an_unnamed_column_is_not_dropped(write, small_blocks):
    with pytest.raises(ValueError, match=r'row 202: "9" is outside'):
        read_table(write("x,y,\n" + "1,2,\n" * 200 + "1,2,9\n"))
