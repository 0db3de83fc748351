"""--scheduler, on partitioned Parquet."""

import json
import socket

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from nearkin.cli.app import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def parts(tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(size=120).round(1), "side": rng.choice(["l", "r"], 120)})
    frame = frame.with_columns(label=pl.Series(np.where(rng.normal(frame["x"]) > 0, "up", "down")))
    (tmp_path / "parts").mkdir()
    for number, part in enumerate(frame.iter_slices(50)):
        part.write_parquet(tmp_path / "parts" / f"part.{number}.parquet")
    return tmp_path / "parts"


@pytest.fixture
def on_cluster(client, monkeypatch):
    """Run a command with --scheduler, and check that the workers did some of the work."""
    monkeypatch.setattr("nearkin.distributed.cluster.CONNECT_TIMEOUT", 300)

    def count_executed_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    def run_there(*arguments):
        before = count_executed_tasks()
        result = run(*arguments, "--scheduler", client.scheduler.address)
        assert count_executed_tasks() > before
        return result

    return run_there


@pytest.mark.parametrize("protocol", [["--leave-one-out"], ["--folds", 2]])
def test_evaluate_scores_the_same(parts, on_cluster, protocol):
    command = "evaluate", parts, "--k", 5, *protocol, "--json"
    there, here = json.loads(on_cluster(*command).stdout), json.loads(run(*command).stdout)
    assert (there["rows"], there["confusion"]) == (120, here["confusion"])


def test_predict_writes_the_same(parts, on_cluster, tmp_path):
    run("fit", parts, "--k", 5, "-o", tmp_path / "model.nearkin")
    command = "predict", tmp_path / "model.nearkin", parts, "--proba"
    assert on_cluster(*command).stdout == run(*command).stdout


@pytest.mark.parametrize("port", ["closed", "silent"])
def test_an_unreachable_scheduler_is_bad_input(parts, monkeypatch, port):
    monkeypatch.setattr("nearkin.distributed.cluster.CONNECT_TIMEOUT", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if port == "silent":
            reserved.listen()
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        result = run("evaluate", parts, "--scheduler", address, status=2)
    assert f"No Dask scheduler answers at {address}" in result.stderr
