"""The back-end tests again, compiled for each other instruction set that this CPU can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

from nearkin.simd.target import TARGET

AVX2 = "avx avx2 fma bmi bmi2 popcnt"
TARGETS = {
    "AVX-512": ("skylake-avx512", f"{AVX2} avx512f avx512bw avx512dq avx512vl"),
    "AVX-VNNI": ("alderlake", f"{AVX2} avxvnni"),
    "AVX2": ("haswell", AVX2),
    "generic": ("generic", ""),
}


@pytest.mark.parametrize("name", TARGETS)
def test_other_targets_match_the_oracle(name):
    cpu, features = TARGETS[name][0], TARGETS[name][1].split()
    if name == TARGET.name:
        pytest.skip("the other tests already run on this target")
    if not all(get_host_cpu_features().get(feature) for feature in features):
        pytest.skip(f"this CPU cannot run {name}")
    forced = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features)}
    script = (
        "import sys, pytest; from nearkin.simd.target import TARGET;"
        f"assert TARGET.name == {name!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [
        Path(__file__).with_name(at)
        for at in ("test_kernels.py", "test_backends.py", "test_planner.py", "test_quantizers.py")
    ]
    # These two vary only the input's type, which would compile everything several times more.
    arguments = ["-qx", "-p", "no:cacheprovider", "-k", "not any_dtype and not any_memory", *files]
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env=os.environ | forced,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
