"""A pytest plugin that runs the kernels of an x86 target whose instructions this CPU lacks.

    NEARKIN_EMULATED_TARGET="AVX-512 VNNI" pytest -p tests.simd.emulation ...

The kernels keep that target's tile shape, code range and code paths. Only its intrinsics are
replaced, by generic LLVM vectors with the same results, saturation included.
"""

import os
import sys
from unittest import mock

from llvmlite import binding, ir
from numba import config

_AVX512 = "+avx2,+avx512f,+avx512bw,+avx512vl"
# The triple, name and features of a CPU for each target.
CPUS = {
    "AVX-512 VNNI": ("x86_64-unknown-linux-gnu", "cascadelake", f"{_AVX512},+avx512vnni"),
    "AVX-512": ("x86_64-unknown-linux-gnu", "skylake-avx512", _AVX512),
    "AVX-VNNI": ("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+avxvnni"),
    "Arm DotProd": ("arm64-apple-darwin", "apple-m1", ""),
}


def select_target(name):
    """Import `simd.target` as it would be on another CPU. Numba still compiles for this one."""
    assert "nearkin.simd.target" not in sys.modules
    triple, cpu_name, features = CPUS[name]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with (
        mock.patch.multiple(config, CPU_NAME=cpu_name, CPU_FEATURES=features),
        mock.patch.object(binding, "get_process_triple", return_value=triple),
    ):
        from nearkin.simd.target import TARGET
    assert TARGET.name == name


def _emit_generic_intrinsic(builder, name, result_type, operands):
    """Each of these intrinsics multiplies two vectors, and adds groups of adjacent products."""
    *totals, left, right = operands
    count = left.type.count
    wide_type = ir.VectorType(ir.IntType(32), count)
    extend_left = builder.zext if left.type.element.width == 8 else builder.sext
    products = builder.mul(extend_left(left, wide_type), builder.sext(right, wide_type))
    group_size = count // result_type.count
    sum_type = ir.VectorType(ir.IntType(32), result_type.count)
    sums = totals[0] if totals else sum_type(None)
    for offset in range(group_size):
        lanes = sum_type(list(range(offset, count, group_size)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, lanes))
    if result_type.element.width == 32:
        return sums
    for comparison, limit in (">", 2**15 - 1), ("<", -(2**15)):
        limits = sum_type([limit] * sum_type.count)
        sums = builder.select(builder.icmp_signed(comparison, sums, limits), limits, sums)
    return builder.trunc(sums, result_type)


if _name := os.environ.get("NEARKIN_EMULATED_TARGET"):
    assert config.CACHE_DIR, "Set NUMBA_CACHE_DIR: these kernels must not replace the real ones."
    select_target(_name)
    from nearkin.simd import dot_products

    dot_products.call_llvm = _emit_generic_intrinsic
