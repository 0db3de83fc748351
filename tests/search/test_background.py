"""A search after the first never waits for a faster kernel to compile."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from nearkin.search import Index, Request, enter_phase, planner
from nearkin.search.backends import BACKENDS
from nearkin.simd import compiling
from tests.search.checks import assert_matches_oracle


@pytest.fixture
def table():
    return np.random.default_rng(0).random((5000, 3))


@pytest.fixture
def uncompiled_backends(monkeypatch):
    """Make each back end but brute force lack a kernel, from its second batch on."""
    for backend in {cls for cls in BACKENDS.values() if not cls.is_exhaustive}:

        def find_candidates(self, batch, original=backend.find_candidates):
            self.batch_count = getattr(self, "batch_count", 0) + 1
            if self.batch_count > 1 and compiling._is_deferring.get():
                raise compiling.KernelNotReadyError
            return original(self, batch)

        monkeypatch.setattr(backend, "find_candidates", find_candidates)


@pytest.mark.usefixtures("uncompiled_backends")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_brute_force_finishes_what_an_uncompiled_backend_left(table, n_jobs, plan_steps):
    index = Index(table, n_jobs=n_jobs)
    index.find_nearest(table[:1], 1)
    assert_matches_oracle(index, table, Request(3), every=7)
    assert plan_steps[-1].backend == "brute"
    assert plan_steps[-1].query_count < len(table)


@pytest.mark.usefixtures("uncompiled_backends")
def test_the_first_search_waits_except_in_tuning(table, plan_steps):
    Index(table).find_nearest(table, 3)
    assert plan_steps[0].backend != "brute"
    plan_steps.clear()
    with enter_phase("tuning"):
        Index(table).find_nearest(table, 3)
    assert [step.backend for step in plan_steps] == ["brute"]


@pytest.mark.usefixtures("uncompiled_backends")
def test_a_search_waits_where_brute_force_would_take_longer(table, plan_steps, monkeypatch):
    monkeypatch.setattr(planner, "_MAX_FALLBACK_TIME", 1e6)
    with enter_phase("tuning"):
        Index(table).find_nearest(table, 3)
    assert plan_steps[0].backend != "brute"


def run_deferred_kernel(tmp_path, setup=""):
    """Call a kernel until it has a build. Return the process's (attempt count, stderr)."""
    script = f"""
        import sys, time
        import numpy as np
        from nearkin.search.arrays import group_by_label
        from nearkin.simd.compiling import KernelNotReadyError, defer_compilation
        {setup}
        for attempt in range(1, 2000):
            try:
                with defer_compilation(True):
                    assert group_by_label(np.array([1, 0]), 2)[1].tolist() == [1, 0]
                break
            except KernelNotReadyError:
                time.sleep(0.1)
        else:
            sys.exit("The kernel was never compiled.")
        print(attempt)
    """
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NEARKIN_BACKGROUND_COMPILE": ""}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return int(result.stdout), result.stderr


def test_another_process_compiles_a_deferred_kernel(tmp_path):
    attempt_count, stderr = run_deferred_kernel(tmp_path)
    assert attempt_count > 1
    assert not stderr
    assert run_deferred_kernel(tmp_path) == (1, "")


@pytest.mark.parametrize("setup", ["sys.executable = 'absent-python'", "sys.path.insert(0, {!r})"])
def test_the_caller_compiles_if_that_process_fails(tmp_path, setup):
    (tmp_path / "numba.py").write_text("raise ImportError")
    assert "Compiling" in run_deferred_kernel(tmp_path, setup.format(str(tmp_path)))[1]


@pytest.mark.usefixtures("uncompiled_backends")
def test_an_index_with_other_settings_shares_its_first_search(table, plan_steps):
    index = Index(table)
    index.with_resources(1).with_target_recall(0.9).find_nearest(table[:1], 1)
    index.with_resources(1).with_target_recall(0.9).find_nearest(table, 3)
    assert plan_steps[-1].backend == "brute"
