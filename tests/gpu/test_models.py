"""`device=` on the public classes."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import nearkin
from tests.gpu.test_search import create_tensor, get_backends

rng = np.random.default_rng(0)
X, QUERIES = np.split(rng.standard_normal((403, 6), np.float32), [400])
LABELS = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    "name",
    [
        "KNeighborsClassifier",
        "KNeighborsRegressor",
        "RadiusNeighborsClassifier",
        "RadiusNeighborsRegressor",
    ],
)
def test_predictions_equal_the_cpus(name, plan_steps):
    settings = {"radius": 2.5} if "Radius" in name else {"n_neighbors": 3}
    model = getattr(nearkin, name)(weights="distance", device="cuda", **settings)
    predictions = model.fit(create_tensor(X), create_tensor(LABELS)).predict(create_tensor(QUERIES))
    assert plan_steps[0].backend == "cuda"
    model.set_params(device="cpu")
    assert np.array_equal(predictions, model.fit(X, LABELS).predict(QUERIES))


def test_a_model_owns_its_tensor_and_explains_from_it():
    rows = create_tensor(X).requires_grad_()
    model = nearkin.KNeighborsClassifier(3, device="cuda").fit(rows, LABELS)
    rows.detach().zero_()
    (actual,) = model.explain(create_tensor(QUERIES[:1]), row_filter=LABELS == 1)
    (expected,) = (
        nearkin.KNeighborsClassifier(3).fit(X, LABELS).explain(QUERIES[:1], row_filter=LABELS == 1)
    )
    assert np.array_equal(actual.indices, expected.indices)
    assert np.array_equal(actual.feature_shares, expected.feature_shares)


def test_an_invalid_value_in_a_tensor_is_located():
    rows = create_tensor(X)
    rows[7, 2] = float("nan")
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        nearkin.NearestNeighbors(device="cuda").fit(rows)
    with pytest.raises(ValueError, match="expecting 6 features"):
        nearkin.NearestNeighbors(device="cuda").fit(X).kneighbors(rows[:2, :5])


def test_a_saved_model_loads_on_the_cpu_and_can_return_to_the_gpu(tmp_path, plan_steps):
    model = nearkin.KNeighborsClassifier(3, device="cuda").fit(create_tensor(X), LABELS)
    expected = model.predict_proba(QUERIES)
    assert b"torch" not in pickle.dumps(model)
    nearkin.save(model, tmp_path / "model.nearkin")
    loaded = nearkin.load(tmp_path / "model.nearkin")
    plan_steps.clear()
    assert np.array_equal(loaded.predict_proba(QUERIES), expected)
    assert "cuda" not in get_backends(plan_steps)
    assert np.array_equal(loaded.set_params(device="cuda").predict_proba(QUERIES), expected)
    assert "cuda" in get_backends(plan_steps)


def test_torch_is_imported_only_for_a_gpu_and_a_missing_gpu_is_named():
    script = """
import sys, nearkin
model = nearkin.KNeighborsClassifier(1).fit([[0], [1]], [0, 1])
model.predict([[0]])
assert "torch" not in sys.modules
model.set_params(device="cuda").predict([[0]])
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "ValueError: device='cuda' needs an NVIDIA GPU" in result.stderr


@pytest.mark.parametrize("model_class", [nearkin.AutoKNNClassifier, nearkin.AutoKNNRegressor])
def test_a_self_tuning_model_predicts_on_the_gpu(model_class, plan_steps):
    model = model_class(device="cuda").fit(create_tensor(X[:150]), LABELS[:150])
    plan_steps.clear()
    predictions = model.predict(QUERIES)
    assert plan_steps[0].backend == "cuda"
    expected = model_class(metric="euclidean").fit(X[:150], LABELS[:150]).predict(QUERIES)
    assert np.array_equal(predictions, expected)


def test_the_command_line(tmp_path, plan_steps):
    runner = pytest.importorskip("typer.testing").CliRunner()
    pytest.importorskip("polars")  # GPU hosts may run the library without it
    from nearkin.cli.app import app

    data, queries, model = (str(tmp_path / name) for name in ("a.csv", "b.csv", "model.nearkin"))
    np.savetxt(data, np.c_[X, LABELS], "%g", ",", header="a,b,c,d,e,f,label", comments="")
    np.savetxt(queries, QUERIES, "%g", ",", header="a,b,c,d,e,f", comments="")
    assert (
        runner.invoke(app, ["fit", data, "--k", "3", "--device", "cuda", "-o", model]).exit_code
        == 0
    )
    expected = runner.invoke(app, ["predict", model, queries]).stdout
    plan_steps.clear()
    assert (
        runner.invoke(app, ["predict", model, queries, "--device", "cuda"]).stdout == expected != ""
    )
    assert plan_steps[0].backend == "cuda"
