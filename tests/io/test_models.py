import datetime
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from polars.testing import assert_frame_equal
from safetensors.numpy import load_file, save_file
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import KNeighborsClassifier as ScikitLearnClassifier

import nearkin
from nearkin import KNeighborsClassifier, load, save
from nearkin.io.models import load_with_metadata
from nearkin.io.models.container import write_arrays
from tests.io.saved_models import (
    APPROXIMATE_ROWS,
    BASIC_CASES,
    CASES,
    COMMANDS,
    ENCODER_QUERIES,
    FRAME,
    LABELS,
    ROWS,
    SAMPLE_DIRECTORY,
    build_predict_arguments,
    compute_answers,
    fit_case,
    run_command,
)


@pytest.fixture
def path(tmp_path):
    save(fit_case("KNeighborsClassifier"), tmp_path / "model")
    return tmp_path / "model"


def list_samples(pattern):
    paths = sorted(SAMPLE_DIRECTORY.glob(pattern))
    return [pytest.param(path, id=str(path.relative_to(SAMPLE_DIRECTORY))) for path in paths]


def serialize(model):
    file = io.BytesIO()
    save(model, file)
    return file.getvalue()


def assert_same_answers(actual, expected, **tolerance):
    for method, answer in expected.items():
        if answer.dtype.kind == "f" and tolerance:
            np.testing.assert_allclose(actual[method], answer, err_msg=method, **tolerance)
        else:
            np.testing.assert_array_equal(actual[method], answer, err_msg=method)


def test_every_estimator_has_a_case_and_every_case_a_sample_file():
    assert set(BASIC_CASES) == {
        name for name in nearkin.__all__ if hasattr(getattr(nearkin, name), "fit")
    }
    assert set(CASES) == {path.stem for path in SAMPLE_DIRECTORY.glob("*/*.nearkin")}
    assert set(COMMANDS) == {path.stem for path in SAMPLE_DIRECTORY.glob("*/commands/*.nearkin")}


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_model_answers_bit_for_bit(name):
    model = fit_case(name)
    content = serialize(model)
    loaded = load(io.BytesIO(content))
    assert repr(loaded) == repr(model)
    assert_same_answers(compute_answers(loaded, name), compute_answers(model, name))
    assert serialize(loaded) == content


@pytest.mark.parametrize("sample", list_samples("*/*.nearkin"))
def test_sample_files_give_their_saved_answers(sample):
    model, expected = load_with_metadata(sample)
    for candidate in model, load(io.BytesIO(serialize(model))):
        actual = compute_answers(candidate, sample.stem)
        actual["answers"] = next(iter(actual.values()))
        assert_same_answers(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("sample", list_samples("*/commands/*.nearkin"))
def test_sample_files_from_the_fit_command_give_their_saved_output(sample):
    arguments = build_predict_arguments(sample)
    actual = pl.read_csv(run_command(arguments).encode())
    expected = pl.read_csv(sample.with_suffix(".expected.csv"))
    assert_frame_equal(actual, expected, abs_tol=1e-6)
    assert "Predicted" in run_command(["explain", *arguments[1:3], "--mmap"])
    assert "Needs columns" in run_command(["info", str(sample)])


@pytest.mark.parametrize("sample", list_samples("*/approximate/*.nearkin"))
def test_sample_files_with_an_inverted_file_give_their_saved_answers(sample):
    model, expected = load_with_metadata(sample)
    np.testing.assert_array_equal(model.kneighbors(APPROXIMATE_ROWS[3000:])[1], expected["indices"])
    assert model.measure_recall(APPROXIMATE_ROWS[3000:]) < 1


@pytest.mark.onnxruntime
@pytest.mark.parametrize("sample", list_samples("*/encoder/*.nearkin"))
def test_sample_files_with_an_encoder_give_their_saved_answers(sample):
    pytest.importorskip("onnxruntime")
    model, expected = load_with_metadata(sample)
    try:
        actual = model.predict_proba(ENCODER_QUERIES)
    except ValueError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(str(error))
    np.testing.assert_allclose(actual, expected["predict_proba"], atol=1e-4)


def test_a_new_process_answers_bit_for_bit():
    model = fit_case("AutoKNNClassifier")
    script = (
        "import nearkin; from tests.io.saved_models import FRAME\n"
        "print(nearkin.load('-').predict_proba(FRAME).tobytes().hex())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=serialize(model), cwd=SAMPLE_DIRECTORY.parents[2]
    )
    assert output.decode().strip() == model.predict_proba(FRAME).tobytes().hex()


def test_a_parameter_that_the_file_lacks_takes_its_default(path):
    save(KNeighborsClassifier(3, tie_break="nearest").fit(ROWS, LABELS), path)
    model = load(rewrite_file(path, replace_text('["tie_break","nearest"],', "")))
    assert (model.n_neighbors, model.tie_break) == (3, "lowest")


def test_no_private_attribute_name_is_in_the_file(path):
    for name in BASIC_CASES:
        save(fit_case(name), path)
        assert not re.search(rb'"(_\w+|\w+_)":', load_file(path)["description"].tobytes())


def test_file_objects_hold_models_in_sequence():
    file = io.BytesIO()
    save(fit_case("NearestCentroid"), file)
    save(fit_case("KNeighborsRegressor"), file)
    file.seek(0)
    assert [type(load(file)).__name__ for _ in range(2)] == [
        "NearestCentroid",
        "KNeighborsRegressor",
    ]
    with pytest.raises(ValueError, match="cut short"):
        load(io.BytesIO(file.getvalue()[:1000]))
    with pytest.raises(ValueError, match="mmap=True needs a path"):
        load(file, mmap=True)
    with pytest.raises(TypeError, match="binary mode"):
        load(io.StringIO())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int16, bool])
@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sp.csr_array])
def test_rows_keep_their_dtype(dtype, container):
    if (dtype, container) == (np.float16, sp.csr_array):
        pytest.skip("SciPy has no sparse float16")
    model = nearkin.NearestNeighbors().fit(container((100 * abs(ROWS)).astype(dtype)))
    assert load(io.BytesIO(serialize(model)))._fit_X.dtype == dtype


def test_a_reduced_and_calibrated_model(tmp_path):
    reducers = [nearkin.TomekLinks(), nearkin.PrototypeClassifier(4)]
    model = nearkin.AutoKNNClassifier(reducers=reducers, random_state=np.random.RandomState(0))
    model.fit(FRAME[:50], LABELS[:50]).calibrate(FRAME[50:], LABELS[50:])
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert list(map(list, loaded.predict_set(FRAME))) == list(map(list, model.predict_set(FRAME)))
    assert loaded.random_state.rand() == model.random_state.rand()


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.astype(object),
        LABELS == "low",
        (LABELS == "low").astype(">i2"),
        np.c_[LABELS, LABELS],
    ],
)
def test_labels_keep_their_type(tmp_path, labels):
    model = KNeighborsClassifier().fit(pd.DataFrame(ROWS, columns=list("abc")), labels)
    save(model, tmp_path / "model")
    queries = pd.DataFrame(ROWS + 0.1, columns=list("abc"))
    actual = load(tmp_path / "model").predict(queries)
    np.testing.assert_array_equal(actual, model.predict(queries))
    assert actual.dtype.kind == labels.dtype.kind


def test_metadata_comes_back_as_it_went(path):
    metadata = {
        "plain": [None, True, 10**30, 0.1, -np.inf, "é\ud800", {"array": "0"}],
        "keys": {1: (2, 3), (4, 5): datetime.date(2024, 1, 31)},
        "numpy": [np.float32(0.1), np.str_("a"), np.datetime64("2024-01-31"), np.bytes_(b"x")],
    }
    save(load(path), path, metadata=metadata)
    assert repr(load_with_metadata(path)[1]) == repr(metadata)


def test_a_loaded_model_can_learn_more(path):
    model = load(path).partial_fit(ROWS[72:], LABELS[72:]).remove([0])
    save(model, path)
    assert load(path).n_samples_fit_ == 79


def test_a_loaded_model_does_not_depend_on_its_file(path):
    rows = np.random.default_rng(0).normal(size=(2000, 100))
    save(nearkin.NearestNeighbors().fit(rows), path)
    save(nearkin.NearestNeighbors().fit(rows[::-1]), path.with_name("other"))
    model = load(path)
    shutil.copyfile(path.with_name("other"), path)
    assert model.kneighbors(rows[7:8], 1)[1].item() == 7
    # Windows cannot replace a file that is mapped.
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as mappings:
            assert str(path) not in mappings.read()
    save(model.partial_fit(rows[:1]), path)
    assert load(path).n_samples_fit_ == 2001


def test_mmap_maps_large_rows_which_outlive_their_file(path):
    rows = np.random.default_rng(0).normal(size=(20_000, 100))
    save(nearkin.NearestNeighbors().fit(rows), path)
    load(path)  # compile first
    tracemalloc.start()
    model = load(path, mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4
    save(fit_case("NearestCentroid"), path)
    assert model.kneighbors(rows[7:8], 1)[1].item() == 7


def test_an_updated_mapped_model_is_saved_without_reading_it_into_memory(path):
    rows = np.random.default_rng(0).normal(size=(40_000, 100))
    save(nearkin.NearestNeighbors().fit(rows), path)
    model = load(path, mmap=True).partial_fit(rows[:1] + 1).remove([5])
    tracemalloc.start()
    save(model, path.with_name("updated"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4
    expected = np.vstack([np.delete(rows, 5, axis=0), rows[:1] + 1])
    np.testing.assert_array_equal(load(path.with_name("updated"))._fit_X, expected)


def test_standard_output(path, capsysbinary):
    save(load(path), "-")
    assert capsysbinary.readouterr().out == path.read_bytes()


def test_the_file_has_the_usual_permissions(path):
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


class Subclass(KNeighborsClassifier):
    pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KNeighborsClassifier(weights=np.exp), r"KNeighborsClassifier\.weights: it is a callable"),
        (KNeighborsClassifier(metric=lambda a, b: 0.0), r"\.metric: it is a callable"),
        (ScikitLearnClassifier(), r"not sklearn\.neighbors"),
        (Subclass(), "not .*Subclass"),
    ],
)
def test_refusal_names_the_cause_and_keeps_the_old_file(path, model, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        save(model.fit(ROWS, LABELS), path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["model"])


def test_a_full_disk_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    before, model = path.read_bytes(), load(path)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(OSError, match="Cannot write"):
            save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["model"])


def test_an_unfitted_model_is_refused(path):
    with pytest.raises(NotFittedError):
        save(KNeighborsClassifier(), path)


def test_any_truncation_or_changed_byte_is_noticed(path):
    whole = path.read_bytes()
    for offset in [*range(0, 420), *range(420, len(whole), 29), len(whole) - 1]:
        flipped = whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]
        for content in whole[:offset], flipped, whole + bytes(offset + 1):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"cut short or altered|damaged"):
                load(path)


def test_other_files_are_refused(path):
    save_file(load_file(path), path.with_name("newer"), {"nearkin_format": "3"})
    with pytest.raises(ValueError, match=r"newer format version 3.*Upgrade"):
        load(path.with_name("newer"))
    save_file({"weights": np.eye(2)}, path.with_name("foreign"))
    path.write_bytes(pickle.dumps(io.BytesIO()))
    for other in path, path.with_name("foreign"):
        with pytest.raises(ValueError, match="not a nearkin model"):
            load(other)


def test_claimed_sizes_are_refused(path):
    path.write_bytes((10**12).to_bytes(8, "little") + b'{"a":1}')
    with pytest.raises(ValueError, match="limit is 32 MB"):
        load(path)
    huge = {"dtype": "F64", "shape": [10**11], "data_offsets": [0, 8 * 10**11]}
    header = json.dumps({"__metadata__": {"nearkin_format": "1"}, "sha256": huge}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="cut short"):
        load(path)


def rewrite_file(path, change):
    """Change a file's arrays, or the text of its description, and give it a valid checksum."""
    arrays = load_file(path)
    text = arrays["description"].tobytes().decode()
    text = change(arrays, text) or text
    del arrays["sha256"]
    with path.open("wb") as file:
        write_arrays(arrays | {"description": np.frombuffer(text.encode(), np.uint8)}, file)
    return path


def change_array(field, change):
    """Return a change to the array that holds the named field."""

    def apply(arrays, text):
        name = text.split(f'"{field}":{{"array":"')[1].split('"')[0]
        arrays[name] = np.ascontiguousarray(change(arrays[name]))

    return apply


def replace_text(old, new):
    return lambda arrays, text: text.replace(old, new)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("KNeighborsClassifier", change_array("codes", lambda codes: codes + 1), "class codes"),
        ("KNeighborsClassifier", change_array("codes", lambda codes: codes - 1), "class codes"),
        ("KNeighborsClassifier", change_array("codes", lambda codes: codes[:5]), "class codes"),
        ("KNeighborsClassifier", change_array("rows", lambda rows: rows * np.nan), "NaN"),
        (
            "KNeighborsClassifier",
            replace_text('"n_neighbors",5', '"n_neighbors",-5'),
            "n_neighbors",
        ),
        ("KNeighborsClassifier", replace_text('"Labels"', '"os.system"'), "not one of nearkin's"),
        ("KNeighborsClassifier", replace_text('"labels"', '"predict":1,"labels"'), "unknown field"),
        ("KNeighborsClassifier", replace_text('"<U4"', '"|O"'), "array of type"),
        ("KNeighborsClassifier", replace_text('count":3', 'count":3000000000'), "past the limit"),
        ("KNeighborsClassifier", lambda arrays, text: "[" * 100_000, "nested too deeply"),
        ("KNeighborsRegressor", change_array("targets", lambda y: y[:5]), "targets"),
        (
            "PrototypeClassifier",
            change_array("weights", lambda weights: weights[:1]),
            "centre weights",
        ),
        ("NearestNeighbors", replace_text("[72,3]", "[72,2]"), "column indices"),
    ],
)
def test_crafted_files_are_refused(path, name, change, message):
    save(fit_case(name), path)
    with pytest.raises(ValueError, match=f"not a valid nearkin model.*{message}"):
        load(rewrite_file(path, change))


@pytest.mark.parametrize(
    "change",
    [
        change_array("labels", lambda labels: labels + 64),
        change_array("labels", lambda labels: labels[1:]),
        change_array("centroids", lambda centroids: centroids[1:]),
        change_array("centroids", lambda centroids: centroids[:, 1:]),
        change_array("centers", lambda centers: centers * np.nan),
        change_array("sizes", np.zeros_like),
        change_array("variances", lambda variances: -1 - variances),
        replace_text('"euclidean"', '"manhattan"'),
    ],
)
def test_crafted_inverted_files_are_refused(path, change):
    shutil.copy(SAMPLE_DIRECTORY / "format-2" / "approximate" / "ivf.nearkin", path)
    with pytest.raises(ValueError, match=r"not a valid nearkin model.*(lists|centroids|inverted)"):
        load(rewrite_file(path, change))


@pytest.mark.parametrize(
    ("metric", "name", "value"),
    [
        ("minkowski", "w", np.ones(3)),
        ("seuclidean", "V", np.ones(3)),
        ("mahalanobis", "VI", np.eye(3)),
        ("gower", "categorical", np.zeros(3, bool)),
    ],
)
def test_crafted_metric_settings_are_refused(path, metric, name, value):
    save(nearkin.NearestNeighbors(metric=metric, metric_params={name: value}).fit(ROWS), path)

    def change(arrays, text):
        arrays.update({key: a[:2] for key, a in arrays.items() if a.shape == value.shape})

    with pytest.raises(ValueError, match="not a valid nearkin model"):
        load(rewrite_file(path, change))


def test_crafted_row_offsets_are_refused(path):
    save(nearkin.NearestNeighbors().fit(sp.csr_array((3, 2))), path)

    def change(arrays, text):
        arrays["2"] = np.array([0, 10**6, 0, 0], np.int32)

    with pytest.raises(ValueError, match="row offsets"):
        load(rewrite_file(path, change))


@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("is_frame", [False, True])
def test_the_saved_cost_matrix_is_the_fitted_one_with_its_labels(is_frame, output_count):
    costs = np.array([[0.0, 1, 9], [1, 0, 1], [3, 7, 0]])
    if is_frame:
        costs = pd.DataFrame(costs, index=[2, 0, 1], columns=[1, 2, 0])
    y = np.arange(len(ROWS)) % 3
    model = KNeighborsClassifier(cost_matrix=costs if output_count == 1 else [costs, costs])
    expected = model.fit(ROWS, y if output_count == 1 else np.c_[y, y[::-1]]).predict(ROWS)
    costs[:] = 0
    np.testing.assert_array_equal(load(io.BytesIO(serialize(model))).predict(ROWS), expected)
