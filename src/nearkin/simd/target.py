"""The instruction set that Numba compiles for, and the tile shape that suits it."""

from typing import NamedTuple

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features


class Target(NamedTuple):
    """Intrinsics are named without the prefix `llvm.`. Generic code replaces an empty name."""

    name: str
    needs: tuple[str, ...]
    lanes: int  # 32-bit lanes in a register
    panel: int  # queries in a register tile: as many as leave the running sums in registers
    short_dot: str = ""  # the intrinsic that adds two 16-bit products into each lane
    byte_dot: str = ""  # the one that adds four byte products to each lane
    pair_sums: str = ""  # or the one that adds two, into 16 bits
    permute: str = ""  # the one that reorders a register, where none compresses it
    is_signed: bool = False  # both operands of `byte_dot` are signed; otherwise the first is not


_AVX512 = Target("AVX-512", ("avx512f", "avx512bw"), 16, 64, "x86.avx512.pmaddw.d.512")
_AVX2 = Target("AVX2", ("avx2",), 8, 16, "x86.avx2.pmadd.wd", permute="x86.avx2.permd")
TARGETS = (
    _AVX512._replace(
        name="AVX-512 VNNI",
        needs=(*_AVX512.needs, "avx512vnni"),
        byte_dot="x86.avx512.vpdpbusd.512",
    ),
    _AVX512._replace(pair_sums="x86.avx512.pmaddubs.w.512"),
    _AVX2._replace(name="AVX-VNNI", needs=("avx2", "avxvnni"), byte_dot="x86.avx512.vpdpbusd.256"),
    _AVX2._replace(pair_sums="x86.avx2.pmadd.ub.sw"),
    Target(
        "Arm DotProd",
        ("dotprod",),
        4,
        16,
        byte_dot="aarch64.neon.sdot.v4i32.v16i8",
        permute="aarch64.neon.tbl1.v16i8",
        is_signed=True,
    ),
    Target("generic", (), 4, 8),
)

_DOT_PRODUCT_PROBE = """
define i32 @probe(<16 x i8> %bytes) {
  %words = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %words, %words
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}
"""


def detect_target(triple: str, cpu_name: str, features: str) -> Target:
    """Return the best target for LLVM's description of a CPU."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # On Arm the CPU's name implies features that the list omits, so see what LLVM emits.
        machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, features)
        if "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT_PROBE)):
            enabled.add("dotprod")
    return next(target for target in TARGETS if enabled.issuperset(target.needs))


# LLVM aborts the process on an intrinsic that the target lacks, so follow Numba's own choice.
binding.initialize_native_target()
binding.initialize_native_asmprinter()
TARGET = detect_target(
    binding.get_process_triple(),
    binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
PANEL = TARGET.panel
# Byte codes lie in [-BYTE_LEVELS, BYTE_LEVELS). Where two products are first added in 16 bits,
# they must not saturate: 2 * 179 * 90 < 2**15. A signed operand must survive negation.
BYTE_LEVELS = 128 - TARGET.is_signed if TARGET.byte_dot else 90


def get_byte_shift(max_code: int) -> int:
    """Return what to add to bytes of at least -max_code, for the first operand of `dot_bytes`."""
    return 0 if TARGET.is_signed else max_code
