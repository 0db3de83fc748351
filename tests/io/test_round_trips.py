"""Random typed tables give one schema and one answer from every format, dialect and frame."""

import csv
import gzip
import io
import json
from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from nearkin import AutoKNNClassifier, read_table
from nearkin.columns import as_table
from nearkin.io.writing import write_table

ROW_COUNT = 40
START = datetime(2019, 1, 1)
GENERATORS = {
    "numeric": lambda rng: round(float(rng.normal(0, 2000)), 2),
    "numeric/integer": lambda rng: int(rng.integers(-5, 9)),
    "boolean": lambda rng: bool(rng.integers(2)),
    "categorical": lambda rng: str(rng.choice(["red", "a b", "x,y;z", 'say "hi"', "+ve", "café"])),
    "categorical/code": lambda rng: f"{rng.integers(1, 5):03}",
    "date": lambda rng: (START + timedelta(int(rng.integers(1500)))).date(),
    "date/time": lambda rng: START + timedelta(seconds=int(rng.integers(10**8))),
    "time": lambda rng: time(*map(int, rng.integers(0, [24, 60, 60]))),
    "duration": lambda rng: timedelta(seconds=int(rng.integers(10**6))),
    "vector": lambda rng: rng.integers(-99, 99, 3).astype(float).tolist(),
}
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%Y", "%b %d, %Y"]


def generate_table(rng, allowed_keys=tuple(GENERATORS)):
    """Return the columns, each with a few missing values, and their type names."""
    keys = ["numeric", *rng.choice(allowed_keys, 5).tolist()]
    columns = {}
    for index, key in enumerate(keys):
        values = [GENERATORS[key](rng) for _ in range(ROW_COUNT)]
        columns[f"x{index + 1}"] = [None if index and rng.random() < 0.1 else v for v in values]
    return columns, [key.partition("/")[0] for key in keys]


def format_rows(columns, rng, decimal, token):
    date_format, number_format = rng.choice(DATE_FORMATS), rng.choice(["{:.2f}", "{:,.2f}"])

    def format_value(value):
        if isinstance(value, float):
            text = number_format.format(value)
            return text if decimal == "." else text.translate(str.maketrans(".,", ",."))
        if hasattr(value, "year"):
            return value.strftime(date_format + " %H:%M:%S" * isinstance(value, datetime))
        return token if value is None else str(value)

    return [[format_value(value) for value in row] for row in zip(*columns.values(), strict=True)]


def write_delimited(columns, path, rng):
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=str(rng.choice([",", ";", "\t", "|"])),
        quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=str(rng.choice(["\n", "\r\n"])),
    )
    rows = format_rows(columns, rng, rng.choice([".", ","]), str(rng.choice(["", "NA", "?"])))
    writer.writerows([list(columns), *rows])
    data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    path.write_bytes(gzip.compress(data) if rng.random() < 0.2 else data)


def write_json_lines(columns, path, rng):
    rows = pl.DataFrame(columns).to_dicts()
    path.write_text("\n".join(json.dumps(row, default=str) for row in rows))


def write_own_format(extension):
    def write(columns, path, rng):
        write_table(pl.DataFrame(columns), path.with_suffix(extension))
        path.with_suffix(extension).rename(path)

    return write


WRITERS = {
    **{f"delimited-{index}": write_delimited for index in range(3)},
    "json-lines": write_json_lines,
    "pandas-csv": lambda columns, path, rng: pd.DataFrame(columns).to_csv(path, index=False),
    "pandas-parquet": lambda columns, path, rng: pd.DataFrame(columns).to_parquet(path),
    **{extension: write_own_format(extension) for extension in (".csv", ".xlsx", ".parquet")},
}


def assert_same_results(columns, type_names, frames, rng):
    """Compare each frame with the pandas and Polars frames of `columns`."""
    labels = rng.integers(3, size=ROW_COUNT)
    frames = {"polars": pl.DataFrame(columns), "pandas": pd.DataFrame(columns), **frames}
    settings = {"metric": "euclidean", "scale": "standard", "weights": "gaussian"}
    model = AutoKNNClassifier(5, feature_weights=None, drop_identifiers=False, **settings)
    expected = model.fit(frames["polars"][:30], labels[:30]).predict_proba(frames["polars"][30:])
    for name, frame in frames.items():
        assert [column_type.name for column_type in as_table(frame).types] == type_names, name
        assert_allclose(model.predict_proba(frame)[30:], expected, atol=1e-9, err_msg=name)
        refitted = AutoKNNClassifier(**model.get_params()).fit(frame[:30], labels[:30])
        assert_allclose(refitted.predict_proba(frame[30:]), expected, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_files_and_frames_give_the_same_schema_and_predictions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    columns, type_names = generate_table(rng)
    frames = {"strings": pd.DataFrame(format_rows(columns, rng, ".", None), columns=list(columns))}
    for name, write in WRITERS.items():
        write(columns, tmp_path / "data", rng)
        frames[name] = read_table(tmp_path / "data")
    assert_same_results(columns, type_names, frames, rng)


def write_arff(columns, path, rng):
    """Write dense or sparse rows."""
    lines = ["@relation random"]
    for name, values in columns.items():
        present = {value for value in values if value is not None}
        example = next(iter(present))
        if isinstance(example, str):
            nominal = "{" + ",".join(map(repr, sorted(present))) + "}"
            lines.append(f"@attribute {name} {rng.choice([nominal, 'string'])}")
        elif isinstance(example, date):
            time_format = " HH:mm:ss" * isinstance(example, datetime)
            lines.append(f"@attribute {name} date 'yyyy-MM-dd{time_format}'")
        else:
            lines.append(f"@attribute {name} {rng.choice(['numeric', 'REAL'])}")
    lines.append("@data")
    for row in zip(*columns.values(), strict=True):
        texts = ["?" if value is None else repr(str(value)) for value in row]
        sparse = "{" + ", ".join(f"{index} {text}" for index, text in enumerate(texts)) + "}"
        lines.append(rng.choice([sparse, ",".join(texts), " ".join(texts)]))
    path.write_text("\n".join(lines), encoding="utf-8")


def write_libsvm(columns, path, rng):
    rows = np.array(list(columns.values()), float).T.tolist()
    pairs = (" ".join(f"{n}:{value}" for n, value in enumerate(row, 1) if value) for row in rows)
    path.write_text("".join(f"+1 {text}\n" for text in pairs))


def write_time_series(columns, path, rng):
    rows = zip(*columns.values(), strict=True)
    lines = [",".join("?" if value is None else str(value) for value in row) for row in rows]
    path.write_text("@problemName p\n@classLabel true a\n@data\n" + ":a\n".join([*lines, ""]))


def write_array(save):
    def write(columns, path, rng):
        matrix = np.array(list(columns.values()), rng.choice(["<f8", ">f8"])).T
        with path.open("wb") as file:
            save(file, matrix.copy(rng.choice(["C", "F"])))

    return write


def write_statistical(function_name):
    def write(columns, path, rng):
        function = getattr(pytest.importorskip("pyreadstat"), function_name)
        function(pl.DataFrame(columns), str(path))

    return write


NUMBERS = ["numeric", "numeric/integer"]
SCALARS = [*NUMBERS, "categorical", "categorical/code", "date", "date/time"]
RESTRICTED_WRITERS = {
    "arff": (write_arff, SCALARS),
    "libsvm": (write_libsvm, NUMBERS),
    "ts": (write_time_series, NUMBERS),
    "npy": (write_array(np.save), NUMBERS),
    "npz": (write_array(lambda file, X: np.savez_compressed(file, X=X)), NUMBERS),
    "sparse": (write_array(lambda file, X: sp.save_npz(file, sp.csr_array(X + 0))), NUMBERS),
    **{
        name: (write_statistical(f"write_{name}"), [*SCALARS, "time"])
        for name in ("sav", "dta", "xport")
    },
    # The portable format has only ASCII.
    "por": (write_statistical("write_por"), [*NUMBERS, "categorical/code", "date", "date/time"]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", RESTRICTED_WRITERS)
def test_formats_with_fewer_types_give_the_same_schema_and_predictions(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    write, allowed_keys = RESTRICTED_WRITERS[name]
    columns, type_names = generate_table(rng, allowed_keys)
    if name == "por":  # which has only upper-case names
        columns = {key.upper(): values for key, values in columns.items()}
    write(columns, tmp_path / "data", rng)
    frame = read_table(tmp_path / "data").drop("label", strict=False)
    assert_same_results(columns, type_names, {name: frame}, rng)
