"""Dot products of bytes and of 16-bit integers, in each instruction set's own way."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from nearkin.simd.target import TARGET
from nearkin.simd.vectors import call_llvm, emit_registers, emit_shuffle

_BYTES = ir.VectorType(ir.IntType(8), 4 * TARGET.lanes)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * TARGET.lanes)


@intrinsic
def dot_bytes(_: Any, totals: Any, shifted: Any, signed: Any) -> Any:
    """Add to each int32 lane the four products of its shifted and its signed bytes.

    All three are int32 vectors. Totals wrap around. The bytes must respect `BYTE_LEVELS` and
    `get_byte_shift`.
    """
    return _define_per_register(_emit_dot_bytes, totals)


@intrinsic
def dot_byte_pairs(_: Any, totals: Any, shifted: Any, signed: Any) -> Any:
    """Like `dot_bytes`, but add two products to each 16-bit half of a lane, modulo 2**16.

    Only for a target without `byte_dot`, where it takes half the time of `dot_bytes`.
    """
    return _define_per_register(_emit_dot_byte_pairs, totals)


@intrinsic
def dot_shorts(_: Any, totals: Any, left: Any, right: Any) -> Any:
    """Like `dot_bytes`, for the two products of each lane's signed halves."""
    return _define_per_register(_emit_dot_shorts, totals)


def _define_per_register(dot: Callable[..., Any], totals: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [emit_registers(builder, argument) for argument in arguments]
        registers = [dot(builder, *registers) for registers in zip(*operands, strict=True)]
        while len(registers) > 1:
            both = range(2 * registers[0].type.count)
            pairs = zip(registers[::2], registers[1::2], strict=True)
            registers = [emit_shuffle(builder, first, both, second) for first, second in pairs]
        return registers[0]

    return totals(totals, totals, totals), emit


def _emit_dot_shorts(builder: Any, totals: Any, left: Any, right: Any) -> Any:
    if TARGET.short_dot:
        operands = [builder.bitcast(left, _SHORTS), builder.bitcast(right, _SHORTS)]
        sums = call_llvm(builder, f"llvm.{TARGET.short_dot}", totals.type, operands)
        return builder.add(totals, sums)
    (a, b), (c, d) = (
        _emit_widened_halves(builder, builder.bitcast(operand, totals.type), builder.ashr)
        for operand in (left, right)
    )
    return builder.add(totals, builder.add(builder.mul(a, c), builder.mul(b, d)))


def _emit_dot_bytes(builder: Any, totals: Any, shifted: Any, signed: Any) -> Any:
    if TARGET.byte_dot:
        operands = [builder.bitcast(shifted, _BYTES), builder.bitcast(signed, _BYTES)]
        return call_llvm(builder, f"llvm.{TARGET.byte_dot}", totals.type, [totals, *operands])
    pairs = _emit_pair_sums(builder, shifted, signed)
    return _emit_dot_shorts(builder, totals, pairs, _SHORTS([1] * _SHORTS.count))


def _emit_dot_byte_pairs(builder: Any, totals: Any, shifted: Any, signed: Any) -> Any:
    sums = builder.add(builder.bitcast(totals, _SHORTS), _emit_pair_sums(builder, shifted, signed))
    return builder.bitcast(sums, totals.type)


def _emit_pair_sums(builder: Any, unsigned: Any, signed: Any) -> Any:
    if TARGET.pair_sums:
        operands = [builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)]
        return call_llvm(builder, f"llvm.{TARGET.pair_sums}", _SHORTS, operands)
    left = _emit_widened_halves(builder, builder.bitcast(unsigned, _SHORTS), builder.lshr)
    right = _emit_widened_halves(builder, builder.bitcast(signed, _SHORTS), builder.ashr)
    return builder.add(builder.mul(left[0], right[0]), builder.mul(left[1], right[1]))


def _emit_widened_halves(builder: Any, vector: Any, shift_right: Any) -> tuple[Any, Any]:
    """Widen the low and the high half of each lane to the whole lane."""
    half = vector.type([vector.type.element.width // 2] * vector.type.count)
    return shift_right(builder.shl(vector, half), half), shift_right(vector, half)
