"""Small models of every class, fitted on synthetic data, with their answers in their metadata.

`python -m tests.io.saved_models` writes the missing sample files of the current format version.
Once a version is released its files never change: they show that later releases open them.
"""

import datetime
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import polars as pl
import scipy.sparse as sp
from typer.testing import CliRunner

import nearkin
from nearkin.cli.app import app
from nearkin.io.models.container import FORMAT_VERSION

SAMPLE_DIRECTORY = Path(__file__).parent / "saved"

# Arithmetic rather than a random generator, whose stream NumPy is free to change.
ROWS = np.round(np.sin(np.arange(1, 241) ** 2).reshape(80, 3), 3)
VALUES = np.round(ROWS[:, 0] * 2 + ROWS[:, 1] ** 2, 3)
LABELS = np.where(VALUES > 0.5, "high", "low")
GAPPED = np.where(np.arange(240).reshape(80, 3) % 7 == 0, np.nan, ROWS)
FRAME = pl.DataFrame(GAPPED, schema=["a", "b", "c"]).with_columns(
    colour=pl.Series(np.where(ROWS[:, 1] > 0, "red", "blue"))
)
WORDS = {"high": ["peak", "summit", "高山", "top"], "low": ["valley", "floor", "河谷", "pit"]}
TEXTS = [f"the {WORDS[y][n % 4]} and {WORDS[y][n % 3]} {n % 5}" for n, y in enumerate(LABELS)]

SERIES = [np.outer(row[:2], np.sin(np.arange(5 + n % 3))).round(2) for n, row in enumerate(ROWS)]
BITS = np.hstack([ROWS > 0, ROWS > 0.5])
ROW_WEIGHTS = 1.0 + np.arange(72) % 3
DATED_FRAME = FRAME.with_columns(
    day=pl.Series(
        [
            None if n % 9 == 0 else datetime.date(2024, 3, 1) + datetime.timedelta(int(20 * value))
            for n, value in enumerate(VALUES)
        ]
    ),
    flag=pl.Series(ROWS[:, 2] > 0),
    size=pl.Series([("S", "M", "L", None, "5%")[n % 5] for n in range(80)]),
    row_id=pl.int_range(80, eager=True),
)
WIDE_SPARSE = sp.csr_matrix(sp.hstack([sp.csr_array(ROWS), sp.csr_array((80, 1000))]))
FIXED = {"n_neighbors": 3, "metric": "euclidean", "weights": "distance", "feature_weights": None}


class Case(NamedTuple):
    """The first 72 rows train the model, and the last 8 are its queries."""

    class_name: str
    params: dict
    rows: Any
    targets: Any = None
    fit_params: dict | None = None
    calibrated: bool = False


# One case for each class. Their sample files hold one answer, under the key "answers".
BASIC_CASES = {
    case.class_name: case
    for case in [
        Case("AutoKNNClassifier", {}, FRAME, LABELS),
        Case("AutoKNNRegressor", {}, FRAME, VALUES),
        Case("CondensedNearestNeighbour", {"random_state": 0}, ROWS, LABELS),
        Case("EditedNearestNeighbours", {}, ROWS, LABELS),
        Case("FeatureWeighter", {}, ROWS, LABELS),
        Case("KNNImputer", {}, GAPPED),
        Case("KNeighborsClassifier", {"class_weight": {"high": 2}}, ROWS, LABELS),
        Case("KNeighborsRegressor", {"weights": "distance"}, ROWS, VALUES),
        Case("KNeighborsTransformer", {"n_neighbors": 2}, ROWS),
        Case("LocalOutlierFactor", {"novelty": True, "contamination": 0.2}, ROWS),
        Case("NearestCentroid", {}, ROWS, LABELS),
        Case("NearestNeighbors", {"metric": "cosine"}, sp.csr_array(ROWS)),
        Case("NeighborhoodComponentsAnalysis", {"n_components": 2}, ROWS, LABELS),
        Case("PrototypeClassifier", {"n_prototypes": 4}, ROWS, LABELS),
        Case("RadiusNeighborsClassifier", {"outlier_label": "most_frequent"}, ROWS, LABELS),
        Case("RadiusNeighborsRegressor", {"radius": 2.0}, ROWS, VALUES),
        Case("RadiusNeighborsTransformer", {}, ROWS),
        Case("TextClassifier", {}, TEXTS, LABELS),
        Case("TimeSeriesClassifier", {}, SERIES, LABELS),
        Case("TomekLinks", {}, ROWS, LABELS),
    ]
}
CASES = BASIC_CASES | {
    "minkowski": Case("NearestNeighbors", {"p": 3, "metric_params": {"w": [1, 2, 3]}}, ROWS),
    "mahalanobis": Case("NearestNeighbors", {"metric": "mahalanobis"}, ROWS),
    "seuclidean": Case("NearestNeighbors", {"metric": "seuclidean"}, ROWS),
    "gower": Case("NearestNeighbors", {"metric": "gower"}, GAPPED),
    "dtw": Case("NearestNeighbors", {"metric": "dtw", "metric_params": {"window": 1}}, SERIES),
    "jaccard": Case("NearestNeighbors", {"metric": "jaccard"}, BITS),
    "precomputed": Case(
        "NearestNeighbors",
        {"metric": "precomputed"},
        np.float32(abs(VALUES[:, None] - VALUES[:72])),
    ),
    "sparse-weighted": Case(
        "KNeighborsClassifier",
        {"p": 1, "class_weight": "balanced"},
        sp.csr_matrix(ROWS),
        LABELS,
        {"row_weight": ROW_WEIGHTS},
    ),
    "costs": Case(
        "KNeighborsClassifier",
        {"cost_matrix": [[0, 1], [4, 0]]},
        FRAME[:, :3].fill_nan(0),
        LABELS == "low",
    ),
    "two-labels": Case(
        "KNeighborsClassifier", {"weights": "gaussian"}, np.float32(ROWS), BITS[:, :2] * 7
    ),
    "two-targets": Case(
        "KNeighborsRegressor",
        {"average": "median"},
        ROWS,
        np.c_[VALUES, -VALUES],
        {"row_weight": ROW_WEIGHTS},
    ),
    "shrunken-centroids": Case(
        "NearestCentroid", {"shrink_threshold": 0.5, "priors": "empirical"}, ROWS, LABELS
    ),
    "categorical-imputer": Case(
        "KNNImputer",
        {"categorical_features": [3], "add_indicator": True},
        np.c_[GAPPED, np.where(np.arange(80) % 5, ROWS[:, 1] > 0, np.nan)],
    ),
    "frame-imputer": Case(
        "KNNImputer", {"categorical_features": ["size"]}, DATED_FRAME["a", "b", "size"]
    ),
    "auto-calibrated": Case(
        "AutoKNNClassifier", {"class_weight": "balanced"}, DATED_FRAME, LABELS, calibrated=True
    ),
    "auto-interval": Case(
        "AutoKNNRegressor", {"scale": "blend"}, DATED_FRAME, VALUES, calibrated=True
    ),
    "plain-novelty": Case(
        "KNeighborsClassifier",
        {"novelty_threshold": 0.8, "outlier_label": "unknown"},
        ROWS,
        LABELS,
        calibrated=True,
    ),
    "auto-fixed": Case("AutoKNNClassifier", FIXED | {"scale": "rank"}, DATED_FRAME, LABELS),
    "auto-sparse": Case("AutoKNNClassifier", FIXED | {"scale": "none"}, WIDE_SPARSE, LABELS),
    "auto-edited": Case(
        "AutoKNNClassifier", {"reducers": [nearkin.EditedNearestNeighbours()]}, GAPPED, LABELS
    ),
    "auto-prototypes": Case(
        "AutoKNNClassifier", {"reducers": [nearkin.PrototypeClassifier(4)]}, FRAME, LABELS
    ),
    "text-grouped": Case(
        "TextClassifier",
        {"class_weight": "balanced"},
        TEXTS,
        LABELS,
        {"groups": np.arange(72) // 3},
    ),
}
# It needs onnxruntime, and few documents keep its embeddings small.
APPROXIMATE_ROWS = np.tile(np.sin(np.arange(3100 * 4.0) ** 2).reshape(-1, 4) * 100, 6).astype("i1")
ENCODER_CASE = Case("TextClassifier", {"encoder": "Xenova/all-MiniLM-L6-v2"}, TEXTS[:6], LABELS[:6])
ENCODER_QUERIES = ["a high mountain", "the summit " * 100 + "valley floor " * 100]

# Arguments of `nearkin fit`, by the name of the model file. Each is then given the query file.
COMMANDS = {
    "classes": ["table.csv", "--target", "label", "--ignore", "value", "--missing", "-999"],
    "values": [
        "table.csv",
        "--target",
        "value",
        "--ignore",
        "label",
        "--k",
        "3",
        "--missing",
        "-999",
    ],
    "edited": ["table.csv", "--target", "label", "--features", "a,size,day", "--edit"],
    "headerless": ["headerless.csv", "--k", "3"],
    "text": ["documents.csv", "--text", "comment", "--target", "label"],
}


def fit_case(name):
    case = CASES[name]
    model = getattr(nearkin, case.class_name)(**case.params)
    targets = None if case.targets is None else case.targets[:72]
    getattr(model, "fit_resample", model.fit)(case.rows[:72], targets, **case.fit_params or {})
    return model.calibrate(case.rows[40:], case.targets[40:]) if case.calibrated else model


def compute_answers(model, name):
    """Return the model's answers on the case's queries, as arrays by method name."""
    if hasattr(model, "sample_indices_"):
        return {"sample_indices_": model.sample_indices_}
    case = CASES[name]
    queries = case.rows[72:]
    methods = ["predict_proba", "predict", "transform", "score_samples"]
    if case.class_name == "NearestNeighbors":
        methods = ["kneighbors"]
    elif case.calibrated and case.class_name == "AutoKNNRegressor":
        methods.append("predict_interval")
    results = {name: getattr(model, name)(queries) for name in methods if hasattr(model, name)}
    if hasattr(model, "score_novelty") and getattr(model, "n_rows_kept_", 72) > 4:
        results["score_novelty"] = model.score_novelty(queries)
    if "predict" in results:
        results.pop("transform", None)
    if case.calibrated and case.class_name != "AutoKNNRegressor":
        results["predict_set"] = [" ".join(labels) for labels in model.predict_set(queries)]
    return {
        method: result.toarray() if sp.issparse(result) else np.asarray(result)
        for method, result in results.items()
    }


def build_predict_arguments(model_path):
    """Return the command whose output is kept beside a model that `nearkin fit` wrote."""
    queries = model_path.with_name(f"new-{COMMANDS[model_path.stem][0]}")
    options = [] if model_path.stem == "values" else ["--proba"]
    return ["predict", str(model_path), str(queries), *options]


def write_command_samples(directory):
    labels = pl.Series([None if n in (3, 10) else str(label) for n, label in enumerate(LABELS)])
    table = DATED_FRAME.with_columns(
        pl.col("a", "b", "c").fill_nan(-999), value=VALUES, label=labels
    )
    tables = {
        "table.csv": table,
        "headerless.csv": pl.DataFrame(ROWS).with_columns(label=LABELS),
        "documents.csv": pl.DataFrame({"comment": TEXTS, "label": labels}),
    }
    directory.mkdir(exist_ok=True)
    for name, frame in tables.items():
        frame[:72].write_csv(directory / name, include_header=name != "headerless.csv")
        frame[72:, :-1].write_csv(
            directory / f"new-{name}", include_header=name != "headerless.csv"
        )
    for name, (data, *options) in COMMANDS.items():
        path = directory / f"{name}.nearkin"
        if not path.exists():
            run_command(["fit", str(directory / data), "-o", str(path), *options])
            output = run_command(build_predict_arguments(path))
            path.with_suffix(".expected.csv").write_text(output, encoding="utf-8")
    for name in tables:
        (directory / name).unlink()


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_encoder_sample(directory):
    model = nearkin.TextClassifier(**ENCODER_CASE.params).fit(
        ENCODER_CASE.rows, ENCODER_CASE.targets
    )
    answers = {"predict_proba": model.predict_proba(ENCODER_QUERIES)}
    (directory / "encoder").mkdir()
    nearkin.save(model, directory / "encoder" / "minilm.nearkin", metadata=answers)


def write_approximate_sample(directory):
    """A table this small gets an inverted file only with lowered limits, but a load keeps it."""
    model = nearkin.NearestNeighbors(target_recall=0.8)
    limits = dict.fromkeys(["MIN_ROW_COUNT", "_MIN_FEATURE_COUNT", "_MIN_VALUE_COUNT"], 0)
    with patch.multiple("nearkin.search.approximate", **limits):
        model.fit(APPROXIMATE_ROWS[:3000])
    model.remove(np.arange(0, 3000, 100))
    answers = {"indices": model.kneighbors(APPROXIMATE_ROWS[3000:])[1]}
    directory.mkdir()
    nearkin.save(model, directory / "ivf.nearkin", metadata=answers)


def write_samples(directory):
    if not (directory / "approximate").exists():
        write_approximate_sample(directory / "approximate")
    for name in CASES:
        if not (directory / f"{name}.nearkin").exists():
            model = fit_case(name)
            nearkin.save(
                model, directory / f"{name}.nearkin", metadata=compute_answers(model, name)
            )
    write_command_samples(directory / "commands")


if __name__ == "__main__":
    sample_directory = SAMPLE_DIRECTORY / f"format-{FORMAT_VERSION}"
    sample_directory.mkdir(parents=True, exist_ok=True)
    (write_encoder_sample if "--encoder" in sys.argv else write_samples)(sample_directory)
