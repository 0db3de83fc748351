import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, warnings
import numpy as np, polars as pl, nearkin

warnings.simplefilter("ignore")
pl.DataFrame(np.random.default_rng(0).normal(size=(5000, 2))).with_columns(
    kind=pl.Series(["a", "b"] * 2500)
).write_csv(sys.argv[1])
frame = nearkin.read_table(sys.argv[1])
labels = frame[:, 0] > 0
settings = dict(metric="euclidean", scale="none", weights="uniform", feature_weights=None)
cases = [
    (nearkin.AutoKNNClassifier(1, **settings), frame),
    (nearkin.KNeighborsClassifier(1), frame.drop("kind")),
]
for model, rows in cases:
    model.fit(rows, labels).predict(rows)
labels = labels.to_numpy()
if not os.fork():
    signal.alarm(200)  # ends a hang
    for model, rows in cases:
        print((model.predict(rows) == labels).all(), flush=True)
    try:
        nearkin.read_table(sys.argv[1])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_predicts_on_polars_frames_and_is_told_to_spawn_for_files(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "a.csv"], text=True)
    assert output.splitlines()[:2] == ["True", "True"]
    assert '"spawn" start method' in output
