"""The vector operations compile to each target's own instructions, on any host."""

import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from nearkin.simd.target import detect_target

# It prints the assembly for a target before Numba would compile the function for this CPU.
SCRIPT = """
import sys
import numba
from llvmlite import binding
from tests.simd.emulation import CPUS, select_target

select_target(sys.argv[1])
from nearkin.simd.dot_products import dot_bytes, dot_shorts
from nearkin.simd.memory import load, store_selected
from nearkin.simd.target import PANEL

def use_operations(words):
    values = load(words, 0, PANEL)
    sums = dot_shorts(dot_bytes(values, values, load(words, 1, PANEL)), values, values)
    return store_selected(words, 0, sums, sums < values)

def print_assembly(library, module):
    triple, cpu_name, features = CPUS[sys.argv[1]]
    machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, features)
    module.triple, module.data_layout = triple, str(machine.target_data)
    print(machine.emit_assembly(binding.parse_assembly(str(module))))
    sys.exit()

numba.core.registry.cpu_target.target_context.refresh()
numba.core.codegen.CPUCodeLibrary.add_ir_module = print_assembly
numba.njit("intp(int32[::1])", _nrt=False)(use_operations)
"""


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("Arm DotProd", ["sdot", "tbl"]),
        ("AVX-512 VNNI", ["vpdpbusd", "vpcompressd"]),
        ("AVX-VNNI", ["vpdpbusd", "vpermd"]),
    ],
)
def test_a_target_uses_its_instructions(target, instructions):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, target],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert [name for name in instructions if f"\t{name}" not in result.stdout] == []


@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("apple-m1", "", "Arm DotProd"),
        ("neoverse-n1", "+neon,+crc", "Arm DotProd"),
        ("generic", "+dotprod", "Arm DotProd"),
        ("neoverse-n1", "-dotprod", "generic"),
        ("cortex-a72", "+neon,+crc", "generic"),
    ],
)
def test_the_arm_dot_product_is_used_only_where_the_cpu_has_it(cpu_name, features, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert detect_target("aarch64-unknown-linux-gnu", cpu_name, features).name == expected
