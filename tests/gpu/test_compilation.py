import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_to_the_intended_instructions(capability):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert all(
        f".target sm_{capability}" in ptx for variants in kernels.values() for ptx in variants
    )
    for ptx in kernels["scan_groups"] + kernels["collect_candidates"]:
        assert re.search(r"mma.*s32\.s8\.s8", ptx)
    for ptx in kernels["refine_candidates"]:
        # Operations with no rounding mode may be fused by the assembler.
        assert set(re.findall(r"\b(?:add|sub|mul|fma|div|sqrt)\.[a-z.]*f64", ptx)) <= {
            f"{operation}.rn.f64" for operation in ("add", "sub", "mul", "div", "sqrt")
        }
