"""Reading and writing tables beside Polars and pandas: python -m benchmarks.files"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import measure_best_time, print_table
from nearkin.io.reading import read_table, stream_table
from nearkin.io.writing import write_table

ROWS = 1_000_000


def create_table(rows: int) -> pl.DataFrame:
    """Return ten columns of measurements, a count and a category."""
    rng = np.random.default_rng(0)
    return pl.DataFrame(rng.normal(size=(rows, 10)).round(4)).with_columns(
        count=rng.integers(1000, size=rows), kind=rng.choice(["red", "green", "blue"], rows)
    )


def pass_through(source: Path, output: Path) -> None:
    """Do the file work of `nearkin predict`: stream, parse every column, and write it."""
    first = next(stream_table(source))
    types = first.infer_types()
    batches = (
        table.frame.with_columns(predicted=table.parse_columns(types)["kind"])
        for table in stream_table(source)
    )
    write_table(batches, output, source=first)


def generate_reading_cases() -> Iterator[tuple[str, str, Callable[[Path], object], dict, dict]]:
    """Yield a name, an extension, a writer, and the options that Polars and pandas need."""
    rng, table = np.random.default_rng(1), create_table(ROWS)
    incomplete = table.select(
        pl.when(pl.Series(rng.random(ROWS) > 0.05)).then(name) for name in table.columns
    )
    wide = pl.DataFrame(rng.normal(size=(10_000, 1000)).round(4))
    pixels = pl.DataFrame(rng.integers(256, size=(20_000, 784)))
    with_na = partial(incomplete.write_csv, null_value="NA")
    european = {"separator": ";", "decimal_comma": True}
    with_commas = partial(table.write_csv, **european)
    yield "150 x 12", "csv", table[:150].write_csv, {}, {}
    yield "20,000 x 12", "csv", table[:20_000].write_csv, {}, {}
    yield "1,000,000 x 12", "csv", table.write_csv, {}, {}
    yield "The same, 5% NA", "csv", with_na, {"null_values": "NA"}, {}
    yield "The same, decimal commas", "csv", with_commas, european, {"sep": ";", "decimal": ","}
    yield (
        "The same, text quoted",
        "csv",
        partial(table.write_csv, quote_style="non_numeric"),
        {},
        {},
    )
    integers = pl.DataFrame(rng.integers(256, size=(ROWS, 10)))
    yield "1,000,000 x 10 integers", "csv", integers.write_csv, {}, {}
    long_floats = pl.DataFrame(rng.normal(size=(ROWS, 4))).with_columns(
        y=rng.integers(3, size=ROWS)
    )
    yield "1,000,000 x 5, 17-digit floats", "csv", long_floats.write_csv, {}, {}
    mixed = pl.DataFrame(
        {
            "id": np.arange(ROWS),
            "name": [f"user{row}" for row in range(ROWS)],
            "day": np.datetime64("2020-01-01") + rng.integers(1500, size=ROWS),
            "x": rng.normal(size=ROWS).round(3),
            "n": rng.integers(100, size=ROWS),
            "a": rng.choice(["red", "green"], ROWS),
            "b": rng.choice(list("abcdefg"), ROWS),
            "ok": rng.random(ROWS) > 0.5,
        }
    )
    yield "1,000,000 x 8, mostly text", "csv", mixed.write_csv, {"try_parse_dates": True}, {}
    yield "10,000 x 1,000", "csv", wide.write_csv, {}, {}
    yield "20,000 x 784 integers", "csv", pixels.write_csv, {}, {}
    yield "1,000,000 x 12", "parquet", table.write_parquet, {}, {}
    yield "10,000 x 1,000", "parquet", wide.write_parquet, {}, {}
    yield "20,000 x 12", "xlsx", table[:20_000].write_excel, {}, {}


def time_jobs(*jobs: Callable[[], object]) -> list[str]:
    return [f"{1000 * measure_best_time(job)[0]:,.1f}" for job in jobs]


def time_reading(directory: Path) -> Iterator[list[str]]:
    import pandas as pd

    polars_readers = {"csv": pl.read_csv, "parquet": pl.read_parquet, "xlsx": pl.read_excel}
    for name, extension, write, for_polars, for_pandas in generate_reading_cases():
        write(path := directory / f"in.{extension}")
        jobs = [partial(read_table, path), partial(polars_readers[extension], path, **for_polars)]
        assert jobs[0]().equals(jobs[1]()), name
        if extension == "csv":  # pandas reads the others through further packages
            jobs.append(partial(pd.read_csv, path, **for_pandas))
        yield [name, f".{extension}", *time_jobs(*jobs), ""][:5]


def time_pass_through(directory: Path) -> list[str]:
    import pandas as pd

    source, output = directory / "in.csv", directory / "out.csv"
    create_table(ROWS).write_csv(source)
    return time_jobs(
        lambda: pass_through(source, output),
        lambda: pl.read_csv(source).write_csv(output),
        lambda: pd.read_csv(source).to_csv(output, index=False),
    )


def measure_peak_memory(source: Path) -> str:
    """Return the peak resident megabytes of a new process that passes the file through (Linux)."""
    script = (
        "import sys, pathlib; from benchmarks.files import pass_through\n"
        "path = pathlib.Path(sys.argv[1]); pass_through(path, path.with_stem('out'))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return f"{int(subprocess.check_output([sys.executable, '-c', script, source])) / 1024:,.0f}"


def measure_memory(directory: Path) -> Iterator[list[str]]:
    for name, sink in {"csv": pl.LazyFrame.sink_csv, "parquet": pl.LazyFrame.sink_parquet}.items():
        peaks = []
        for copies in 1, 10:
            sink(pl.concat([create_table(ROWS).lazy()] * copies), directory / f"in.{name}")
            peaks.append(measure_peak_memory(directory / f"in.{name}"))
        yield [f".{name}", *peaks]


def main() -> None:
    peers = ["nearkin", "Polars", "pandas"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_table(["Read and type, ms", "Format", *peers], time_reading(directory))
        print()
        print_table(
            ["Read, type and write, ms", *peers],
            [["1,000,000 x 12", *time_pass_through(directory)]],
        )
        print()
        print_table(["Peak MB, in and out", "1M rows", "10M rows"], measure_memory(directory))


if __name__ == "__main__":
    main()
