"""One model across threads and processes."""

import io
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

from nearkin import AutoKNNClassifier, KNeighborsClassifier, load, save
from tests import oracle

rng = np.random.default_rng(0)
X, y, QUERIES = rng.normal(size=(3000, 8)), rng.integers(4, size=3000), rng.normal(size=(1500, 8))


def fit_model(n_jobs=2):
    return KNeighborsClassifier(weights="distance", n_jobs=n_jobs).fit(X, y)


def test_threads_may_share_a_model_from_its_first_query():
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(fit_model().predict_proba, [QUERIES] * 4))
    np.testing.assert_equal(answers, [fit_model(n_jobs=1).predict_proba(QUERIES)] * 4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_query():
    model = fit_model()
    expected = model.predict(QUERIES)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(model.predict(QUERIES), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_an_update_can_update():
    model = fit_model()
    started, resume = threading.Event(), threading.Event()

    class BlockingRows:
        def __array__(self, dtype=None, copy=None):
            started.set()
            resume.wait(120)
            return X[:1]

    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(model.partial_fit, BlockingRows(), y[:1])
        assert started.wait(120)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_equal(model.remove([0]).n_samples_fit_, len(X) - 1),
            daemon=True,
        )
        child.start()
        child.join(60)
        query_count = len(model.predict(QUERIES))  # a query does not wait for the update
        resume.set()
    assert (child.exitcode, query_count) == (0, len(QUERIES))
    assert update.result().n_samples_fit_ == len(X) + 1


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(3),
        KNeighborsClassifier(3, metric="seuclidean"),
        AutoKNNClassifier(
            3,
            metric="euclidean",
            scale="none",
            weights="uniform",
            feature_weights=None,
            tie_break="lowest",
        ),
    ],
    ids=["euclidean", "seuclidean", "auto"],
)
def test_four_threads_see_only_whole_snapshots(model):
    """Each thread owns the ids equal to its number modulo 4, and logs each version of its set.

    A whole snapshot is the union of one version from each thread. A call may see any version from
    the last one finished before it began to the last one started before it returned.
    """
    rows, queries = X[:400, :3], QUERIES[:12, :3]
    labels = np.arange(400) // 7  # classes come and go with their rows
    model.fit(rows[:40], labels[:40], row_ids=np.arange(40))
    versions = [[frozenset(range(thread, 40, 4))] for thread in range(4)]
    finished = [0] * 4
    barrier = threading.Barrier(4)

    def run_thread(thread):
        rng = np.random.default_rng(thread)
        observations = []
        barrier.wait()
        for action in rng.choice(["add", "remove", "search", "predict", "save"], 80):
            held = versions[thread][-1]
            if action == "add" or (action == "remove" and len(held) < 5):
                ids = rng.choice(np.arange(thread, 400, 4), 3, replace=False)
                versions[thread].append(held | set(ids.tolist()))
                model.partial_fit(rows[ids], labels[ids], row_ids=ids)
            elif action == "remove":
                ids = rng.choice(sorted(held), 3, replace=False)
                versions[thread].append(held - set(ids.tolist()))
                model.remove(row_ids=ids)
            else:
                first = list(finished)
                if action == "save":
                    save(model, result := io.BytesIO())
                else:
                    result = (
                        model.explain(queries) if action == "search" else model.predict(queries)
                    )
                observations.append((action, result, first, list(map(len, versions))))
            finished[thread] = len(versions[thread]) - 1
        return observations

    def matches_oracle(action, result, ids):
        if action == "save":
            return set(result.row_ids_.tolist()) == set(ids.tolist()) and matches_oracle(
                "search", result.explain(queries), ids
            )
        scale = rows[ids].std(axis=0, ddof=1) if model.metric == "seuclidean" else 1
        for query, answer in zip(queries, result, strict=True):
            distances, indices = oracle.find_neighbors(rows[ids] / scale, query / scale, 3)
            if action == "predict":
                is_equal = answer == np.bincount(labels[ids[indices]]).argmax()
            else:
                is_equal = (
                    answer.row_ids.tolist() == ids[indices].tolist()
                    and answer.labels.tolist() == labels[ids[indices]].tolist()
                    and np.allclose(answer.distances, distances, rtol=1e-9, atol=0)
                )
            if not is_equal:
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        observations = [item for items in pool.map(run_thread, range(4)) for item in items]
    assert set(model.row_ids_.tolist()) == set().union(*(log[-1] for log in versions))
    for action, result, first, end in observations:
        if action == "save":
            result = load(io.BytesIO(result.getvalue()))
        candidates = product(*(log[a:b] for log, a, b in zip(versions, first, end, strict=True)))
        snapshots = (np.array(sorted(set().union(*parts))) for parts in candidates)
        assert any(matches_oracle(action, result, ids) for ids in snapshots), action


@pytest.mark.usefixtures("frequent_thread_switches")
def test_a_refit_is_never_seen_incomplete():
    tables = (X[:200], y[:200]), (X[200:300], y[200:300] + 10)
    expected = [
        KNeighborsClassifier().fit(*table).predict(QUERIES[:9]).tolist() for table in tables
    ]
    model = KNeighborsClassifier().fit(*tables[0])
    with ThreadPoolExecutor(1) as pool:
        refits = pool.submit(lambda: [model.fit(*tables[n % 2]) for n in range(300)])
        while not refits.done():
            assert model.predict(QUERIES[:9]).tolist() in expected
    refits.result()


def test_no_cache_directory_is_needed(tmp_path):
    # Nobody can make a directory inside a file, and Numba is told to look nowhere else.
    (tmp_path / "file").touch()
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    script = (
        "import nearkin\n"
        "print(nearkin.KNeighborsClassifier(1).fit([[0], [1]], ['a', 'b']).predict([[1]])[0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "b\n", done.stderr
