import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nearkin

SCRIPT = "from nearkin.caller import twice; print(twice(1))"
CALLER = """
from . import callee
from nearkin.simd.compiling import kernel

@kernel
def twice(number):
    return 2 * callee.value(number)
"""
CALLEE = """
from nearkin.simd.compiling import inlined

@inlined
def value(number):
    return number + {}
"""


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that runs a kernel in a new process: (output, whether it compiled)."""
    package = tmp_path / "nearkin"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(nearkin.__file__).parent / "simd", package / "simd", ignore=ignore)
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)

    def run(addend):
        (package / "callee.py").write_text(CALLEE.format(addend))
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-B", "-c", SCRIPT]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result.stdout.strip(), "Compiling" in result.stderr

    return run


def test_a_build_is_announced_reused_and_replaced_when_a_callee_changes(run_kernel):
    assert [run_kernel(1), run_kernel(1), run_kernel(2)] == [("4", True), ("4", False), ("6", True)]


def test_an_empty_or_truncated_cache_file_is_compiled_again(run_kernel, tmp_path):
    run_kernel(1)
    (path,) = tmp_path.rglob("*.nbc")
    for size in (path.stat().st_size // 2, 0):
        os.truncate(path, size)
        assert run_kernel(1) == ("4", True)
    assert run_kernel(1) == ("4", False)


def test_disabling_the_compiler_is_an_error_that_names_the_variable():
    command = [sys.executable, "-m", "nearkin", "evaluate", "examples/iris.csv"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "NUMBA_DISABLE_JIT" in result.stderr
    assert "Traceback" not in result.stderr
