import os

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nearkin
from nearkin import distributed
from nearkin.distributed.partitions import summarize_rows
from nearkin.distributed.sharded import Shard


def test_a_worker_killed_during_a_query_changes_no_answer(client, tmp_path):
    trigger = tmp_path / "trigger"

    def compute_distance(a, b):
        try:
            os.unlink(trigger)  # only one process can
        except FileNotFoundError:
            return abs(a - b).sum()
        os._exit(1)

    rng = np.random.default_rng(0)
    X, y, queries = rng.normal(size=(200, 3)), rng.integers(3, size=200), rng.normal(size=(20, 3))
    expected = (
        nearkin.KNeighborsClassifier(metric=compute_distance).fit(X, y).predict_proba(queries)
    )
    model = distributed.KNeighborsClassifier(metric=compute_distance).fit(
        da.from_array(X, (50, 3)), y
    )
    before = set(client.run(os.getpid).values())
    trigger.touch()
    actual = model.predict_proba(queries)
    client.wait_for_workers(2, timeout=300)
    assert len(before - set(client.run(os.getpid).values())) == 1
    assert_array_equal(actual, expected, strict=True)


def test_a_partition_that_comes_back_different_is_retriggerd():
    rows = np.arange(6.0).reshape(3, 2)
    with pytest.raises(ValueError, match="came back with other rows"):
        Shard(rows[::-1], 0, summarize_rows(rows), "euclidean", {})
