import os
import signal
import subprocess
import sys

import openpyxl
import polars as pl
import pytest

from nearkin import read_table
from nearkin.io.output import check_output
from nearkin.io.reading import load_table, stream_table
from nearkin.io.writing import write_table

EXTENSIONS = [".csv", ".tsv", ".csv.gz", ".xlsx", ".parquet"]
FORMULAS = ["=1+1", "+A1", "-2+3", "-1,5*A1", "@SUM(1)", " =1", "\t1", "-1-cmd|' /C x'!A0"]
HARMLESS = ["-1", "+2.5", "-1e-3", "-1,5", "-5%", "-", "a=b", "<script>", "[red]"]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_streamed_values_come_back_the_same(write, tmp_path, small_blocks, extension):
    lines = [f'{n:03},{n}.50,{n if n % 7 else "NA"},"é, ""{n}"""\n' for n in range(100)]
    path, output = write("id,x,*,^note$\n" + "".join(lines)), tmp_path / f"out{extension}"
    tables = list(stream_table(path))
    write_table((table.frame for table in tables), output, source=tables[0])
    assert read_table(output).equals(read_table(path))
    assert sorted(tmp_path.iterdir()) == [path, output]


def test_parquet_types_hold_for_every_batch(write, tmp_path, small_blocks):
    tables = list(stream_table(write("a,b,c\n" + "1,1,1\n" * 200 + "2,2.5,007\n")))
    write_table([table.frame for table in tables], tmp_path / "out.parquet", source=tables[0])
    assert pl.read_parquet(tmp_path / "out.parquet").row(-1) == (2, 2.5, "007")


@pytest.mark.parametrize("text", ["N;N;\n007;1,50; a\n008;2,25;b\n", "1.0\t2\ta\n3\t4\ta\n"])
def test_keep_layout_changes_nothing(write, capsysbinary, text):
    table = load_table(write(text))
    write_table(table.frame, "-", source=table, keep_layout=True)
    assert capsysbinary.readouterr().out.decode() == text


def test_csv_formulas_gain_an_apostrophe(tmp_path, log):
    frame, path = pl.DataFrame({"=name": FORMULAS + HARMLESS, "n": -1.5}), tmp_path / "out.csv"
    write_table(frame.with_columns(again=pl.col("=name").cast(pl.Categorical)), path)
    written = pl.read_csv(path)
    guarded = ["'" + cell for cell in FORMULAS] + HARMLESS
    assert written["'=name"].to_list() == written["again"].to_list() == guarded
    assert written["n"][0] == -1.5
    assert "before 17 values" in log.text
    write_table(frame, path, verbatim=True)
    assert pl.read_csv(path).equals(frame)


@pytest.mark.parametrize("cell", FORMULAS)
@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_lone_formula_is_found(tmp_path, cell, name):
    write_table(pl.DataFrame({"a": [cell], "b": ["-1"]}), tmp_path / name)
    write_table(pl.DataFrame({"a": ["-1"], "b": [cell]}), tmp_path / f"2{name}")
    assert all("'" + cell in path.read_text() for path in tmp_path.iterdir())


def test_workbook_text_stays_text(tmp_path):
    values = [*FORMULAS, "{=1+1}", "https://example.com", "<r><t>x</t></r>", "007"]
    write_table(pl.DataFrame({"=name": values}), tmp_path / "out.xlsx")
    column = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in column] == ["=name", *values]
    assert {(cell.data_type, cell.hyperlink) for cell in column} == {("s", None)}


def test_workbook_numbers_are_numbers(write, tmp_path):
    table = load_table(write("a,b,c,d\n-1.50,007,12345678901234567,12\n"))
    write_table(table.frame, tmp_path / "out.xlsx", source=table)
    row = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in row] == [-1.5, "007", "12345678901234567", 12]
    assert row[0].number_format == "0.00"


@pytest.mark.parametrize("values", [["x" * 40_000], pl.int_range(1_048_576, eager=True)])
def test_workbook_refuses_what_it_would_cut(tmp_path, values):
    with pytest.raises(ValueError, match=r"Write .csv or .parquet"):
        write_table(pl.DataFrame({"a": values}), tmp_path / "out.xlsx")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_failure_leaves_the_old_file(write, tmp_path, extension):
    def iter_batches():
        yield pl.DataFrame({"a": [1]})
        raise KeyboardInterrupt

    path = write("old", f"out{extension}")
    with pytest.raises(KeyboardInterrupt):
        write_table(iter_batches(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


KILLED = """
def batches():
    yield frame
    os.kill(os.getpid(), signal.SIGKILL)
write_table(batches(), sys.argv[1])
"""
DISK_FULL = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for path in sys.argv[1:]:
    try:
        write_table(frame, path)
    except (OSError, ValueError) as error:
        print(error)
"""


def run(script, *paths):
    start = (
        "import os, resource, signal, sys, polars as pl\n"
        "from nearkin.io.writing import write_table\n"
        "frame = pl.DataFrame({'a': range(9999)})\n"
    )
    command = [sys.executable, "-c", start + script, *paths]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
def test_a_kill_or_a_full_disk_leaves_the_old_file(write):
    paths = [write("old", f"out{extension}") for extension in EXTENSIONS]
    assert run(KILLED, paths[0]).returncode == -signal.SIGKILL
    result = run(DISK_FULL, *paths)
    assert (result.stdout.count("Cannot write"), result.stderr) == (len(paths), "")
    assert {path.read_text() for path in paths} == {"old"}


def test_replacing_keeps_permissions_and_links(write, tmp_path):
    path = write("old")
    path.chmod(0o600)
    (tmp_path / "link.csv").symlink_to(path)
    write_table(pl.DataFrame({"a": [1]}), tmp_path / "link.csv")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("a\n1\n", 0o600)


def test_bad_output_paths(write, tmp_path, monkeypatch):
    path = write("x\n1\n")
    (tmp_path / "link.csv").symlink_to(path)
    (tmp_path / "hard.csv").hardlink_to(path)
    for name in "data.csv", "link.csv", "hard.csv":
        with pytest.raises(ValueError, match="also an input"):
            check_output(tmp_path / name, [None, path])
    with path.open() as redirected:
        monkeypatch.setattr("sys.stdin", redirected)
        with pytest.raises(ValueError, match="also an input"):
            check_output(path, ["-"])
    with pytest.raises(ValueError, match="is a directory"):
        check_output(tmp_path)
    with pytest.raises(ValueError, match="no directory"):
        check_output(tmp_path / "absent" / "out.csv")
    with pytest.raises(ValueError, match=r"End its name in \.csv"):
        write_table(pl.DataFrame(), tmp_path / "out.xls")


FRAMED = "Birds, all, of, them, south\n\nx,mass,kind\nmm,g\n{rows}Total,60\n\nSource: a survey\n"


def test_keep_layout_keeps_titles_units_and_notes(write, tmp_path, log):
    text = FRAMED.format(rows="1.5,10,a\n2.5,20,b\n" * 3)
    table = load_table(write(text))
    for name in "out.csv", "out.xlsx", "out.parquet":
        write_table(table.frame, tmp_path / name, source=table, keep_layout=True)
        assert len(load_table(tmp_path / name)) == 6
    title = text.partition("\n")[0]
    assert (tmp_path / "out.csv").read_text() == text.replace(title, f'"{title}"')
    assert load_table(tmp_path / "out.xlsx").margins == table.margins
    assert "Parquet cannot hold the titles" in log.text


def test_keep_layout_keeps_a_title_beside_the_table(write, tmp_path):
    table = load_table(write("Birds,,\n,x,y\n,1,2\n,3,4\n"))
    write_table(table.frame, tmp_path / "out.csv", source=table, keep_layout=True)
    assert (tmp_path / "out.csv").read_text() == "Birds\nx,y\n1,2\n3,4\n"
