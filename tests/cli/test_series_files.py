"""Time series on the command line."""

import json

import numpy as np
import polars as pl
import pytest

import nearkin


def generate_series(seed, count=30, channel_count=1, lengths=(12, 13)):
    rng, y = np.random.default_rng(seed), 1 + np.arange(count) % 3
    shapes = [(channel_count, length) for length in rng.integers(*lengths, count)]
    X = [rng.normal(0.3 * label, 1, shape).round(3) for label, shape in zip(y, shapes, strict=True)]
    return X, y


def join_values(values, separator=",", missing="?"):
    return separator.join(missing if np.isnan(value) else str(value) for value in values)


def write_tsv(shell, name, X, y):
    width = max(series.size for series in X)
    rows = [np.append(series, [np.nan] * (width - series.size)) for series in X]
    lines = (
        f"{label}\t" + join_values(row, "\t", "NaN") for label, row in zip(y, rows, strict=True)
    )
    return shell.write(name, *lines)


def write_ts(shell, name, X, y=None):
    lines = [":".join(map(join_values, series)) for series in X]
    if y is not None:
        lines = [f"{line}:{label}" for line, label in zip(lines, y, strict=True)]
    header = "@problemName p", "@classLabel false" if y is None else "@classLabel true 1 2 3"
    return shell.write(name, *header, "@data", *lines)


def predict_file(shell, *arguments):
    shell.run("predict", *arguments, "-o", "predicted.parquet")
    return pl.read_parquet("predicted.parquet")["predicted"].to_list()


@pytest.mark.parametrize(
    ("write", "suffix", "channel_count"), [(write_tsv, "tsv", 1), (write_ts, "ts", 2)]
)
@pytest.mark.parametrize("lengths", [[(12, 13), (12, 13)], [(10, 14), (11, 18)]])
def test_archive_files_give_the_answers_of_python(shell, write, suffix, channel_count, lengths):
    train, test = (generate_series(seed, 30, channel_count, lengths[seed]) for seed in (0, 1))
    train[0][3][0, 4] = test[0][5][0, 2] = np.nan
    model = nearkin.TimeSeriesClassifier().fit(*train)
    train_path, test_path = write(shell, f"P_TRAIN.{suffix}", *train), f"P_TEST.{suffix}"
    write(shell, test_path, *test)
    assert "time series" in shell.run("fit", train_path, "-o", "cli.nearkin").stderr
    nearkin.save(model, "python.nearkin")
    for source in train_path, "cli.nearkin", "python.nearkin":
        result = shell.evaluate(source, "--test", test_path)
        assert result["accuracy"] == pytest.approx(model.score(*test))
    unlabeled = write_ts(shell, "new.ts", test[0])
    for source in "cli.nearkin", "python.nearkin":
        for path in test_path, unlabeled:
            assert predict_file(shell, source, path) == model.predict(test[0]).tolist()


def write_wide(shell, name, X, y):
    header = ",".join(["patient", *(f"t{step}" for step in range(12)), "class"])
    lines = [f"p{n},{join_values(X[n][0], missing='')},{'abc'[y[n] - 1]}" for n in range(len(y))]
    return shell.write(name, header, *lines)


@pytest.mark.parametrize(
    ("options", "window"),
    [
        (["--series"], 1.0),
        (["--metric", "dtw", "--id", "patient"], 1.0),
        (["--window", "2"], 2),
        (["--window", "25%"], 3),
        (["--series", "--metric", "euclidean"], 0),
    ],
)
def test_a_wide_table_with_k_is_plain_dtw(shell, options, window):
    (X, y), test = generate_series(0), generate_series(1)
    shell.run("fit", write_wide(shell, "a.csv", X, y), "--k", 1, *options, "-o", "m.nearkin")
    plain = nearkin.KNeighborsClassifier(1, metric="dtw", metric_params={"window": window})
    expected = ["abc"[label - 1] for label in plain.fit(X, y).predict(test[0])]
    assert predict_file(shell, "m.nearkin", write_wide(shell, "b.csv", *test)) == expected


def test_a_leading_label_is_found_under_any_name_with_the_option(shell):
    X, y = generate_series(0)
    expected = shell.evaluate(write_tsv(shell, "P_TRAIN.tsv", X, y), "--k", 3)
    assert shell.evaluate(write_tsv(shell, "a.txt", X, y), "--k", 3, "--series") == expected
    assert "series of 12 steps" in shell.run("evaluate", "P_TRAIN.tsv", "--k", 3).stdout
    assert "dtw" not in shell.run("evaluate", "P_TRAIN.tsv", "--k", 3, "--no-series").stdout


def test_an_array_of_three_dimensions_keeps_its_channels(shell):
    X, y = generate_series(0, channel_count=3)
    np.savez("a.npz", X=X, y=y)
    assert "12 steps in 3 channels" in shell.run("fit", "a.npz", "--series", "-o", "m").stdout
    expected = nearkin.TimeSeriesClassifier().fit(X, y).predict(X)
    assert predict_file(shell, "m", "a.npz") == expected.tolist()


def test_explanations_and_reports_show_the_comparison(shell):
    path = write_ts(shell, "a.ts", *generate_series(0, lengths=(9, 13)))
    shell.run("fit", path, "--k", 2, "--window", 3, "-o", "m.nearkin")
    assert "values, window 3" in shell.run("explain", "m.nearkin", path, "--row", 2).stdout
    assert "values, window 3" in shell.run("info", "m.nearkin").stdout
    text = shell.run("explain", "m.nearkin", path, "--row", 2, "--json").stdout
    nearest = json.loads(text)["explanations"][0]["neighbors"][0]
    assert (nearest["row"], nearest["distance"]) == (2, 0)
    assert nearest["alignment"][:9] == [[step, step] for step in range(9)]
    shell.run("evaluate", path, "--holdout", 0.4, "--report", "r.html", "--rows", "rows.csv")
    assert len(pl.read_csv("rows.csv")) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.ts", "--window", "150%"], "--window takes"),
        (["a.ts", "--metric", "cosine"], "--metric cosine does not apply to series"),
        (["a.ts", "--edit"], "--edit does not apply to series"),
        (["a.ts", "--ignore", "x3"], "leave out time steps"),
        (["a.ts", "--series", "--target", "x3"], '"x3", is a time step of a.ts'),
        (["a.ts", "--test", "b.ts"], "b.ts has series of 1 channel, and those of training had 2"),
        (["mixed.ts"], "row 5 has 1 channel, and row 4 has 2"),
        (["wide.csv", "--series"], 'column "site" does not hold numbers'),
        (["wide.csv", "--series", "--target", "t1", "--features", "t2"], "regression"),
    ],
)
def test_invalid_requests_name_the_cause(shell, arguments, message):
    (X, y), (others, _) = generate_series(0, channel_count=2), generate_series(1)
    write_ts(shell, "a.ts", X, y)
    write_ts(shell, "b.ts", others, y)
    write_ts(shell, "mixed.ts", [X[0], others[0]], y[:2])
    shell.write(
        "wide.csv", "site,t1,t2,y", *(f"{'uv'[n % 2]},{n}.5,{n % 7},{n % 3}" for n in range(30))
    )
    assert message in " ".join(shell.run_failing("evaluate", *arguments).split())
