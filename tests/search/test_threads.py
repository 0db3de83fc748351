import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import nearkin
from nearkin.search.threads import get_thread_count, limit_blas_threads, map_tasks


def test_results_keep_the_order_of_the_tasks_even_when_calls_nest():
    def compute_row(first):
        return map_tasks(lambda second: first * second, range(5), 20)

    assert map_tasks(compute_row, range(30), 20) == [[a * b for b in range(5)] for a in range(30)]


def test_an_error_reaches_the_caller_and_stops_the_rest():
    started = []

    def run_task(number):
        started.append(number)
        raise KeyError(number)

    with pytest.raises(KeyError):
        map_tasks(run_task, range(1000), 3)
    assert len(started) <= 3


def test_the_allowance_of_a_joblib_worker_is_honoured(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert [get_thread_count(n_jobs) for n_jobs in (None, -1, -2, 3)] == [1, 1, 1, 3]


@pytest.mark.parametrize("value", ["", " ", "many", "0"])
def test_an_unusable_thread_variable_is_ignored(value, monkeypatch):
    for variable in "NUMBA_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(variable, raising=False)
    expected = get_thread_count(None)
    for variable in "NUMBA_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.setenv(variable, value)
        assert get_thread_count(None) == expected


@pytest.mark.parametrize("limit", ["threadpool_limits", "OMP_NUM_THREADS"])
def test_the_limits_that_scikit_learn_follows_are_honoured(limit, monkeypatch):
    monkeypatch.setattr("nearkin.search.threads._get_pool", None)  # breaks if a thread is used
    rows = np.random.default_rng(0).standard_normal((20_000, 30))
    model = nearkin.KNeighborsClassifier(1)
    if limit == "OMP_NUM_THREADS":
        monkeypatch.setenv(limit, "1")
    with threadpool_limits(1 if limit == "threadpool_limits" else None):
        assert get_thread_count(None) == get_thread_count(-1) == 1
        assert model.fit(rows, rows[:, 0] > 0).score(rows[:2000], rows[:2000, 0] > 0) == 1


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    models = [nearkin.AutoKNNClassifier() for _ in range(3)]
    with threadpool_limits(2, user_api="blas"):
        before = get_blas_thread_counts()
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in get_blas_thread_counts()
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == before

        rows = np.random.default_rng(0).standard_normal((60, 3))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda model: model.fit(rows, rows[:, 0] > 0), models))
        assert get_blas_thread_counts() == before


def test_a_thread_that_outlives_the_main_one_can_still_work():
    script = (
        "import threading; from nearkin.search.threads import map_tasks;"
        "late = lambda: (threading.main_thread().join(), print(map_tasks(abs, [-1, -2], 2)));"
        "threading.Thread(target=late).start()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[1, 2]\n", result.stderr


def test_every_task_finishes_even_if_the_pool_cannot_start_all_its_threads(monkeypatch):
    class OneThread:
        started = False

        def submit(self, job):
            if self.started:
                raise RuntimeError("can't start new thread")
            self.started = True
            threading.Thread(target=job).start()

    def run_task(number):
        time.sleep(0.001 if threading.current_thread() is threading.main_thread() else 0.1)
        return number

    monkeypatch.setattr("nearkin.search.threads._get_pool", OneThread)
    assert map_tasks(run_task, range(20), 4) == list(range(20))


def test_a_thread_that_starts_late_holds_nothing_of_the_work(monkeypatch):
    waiting = []
    monkeypatch.setattr(
        "nearkin.search.threads._get_pool", lambda: SimpleNamespace(submit=waiting.append)
    )
    table = np.arange(4)
    watched = weakref.ref(table)
    assert map_tasks(table.item, range(4), 2) == [0, 1, 2, 3]
    del table
    assert watched() is None
    waiting[0]()
