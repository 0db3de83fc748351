"""Vector operations: elementwise ones, which also accept scalars, and then cross-lane ones."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nearkin.simd.vectors import (
    I32,
    Vector,
    call_llvm,
    emit_cast,
    emit_comparison,
    emit_shuffle,
    emit_splat,
    get_common_type,
    get_lane_type,
    is_float,
    with_lane_type,
)


def _define_elementwise(operation: Callable[..., Any], *value_types: Any) -> Any:
    """Type and emit operation(builder, type, *operands), with the operands brought to one type."""
    target_type = get_common_type(value_types)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, value_types, strict=True)
        return operation(
            builder,
            target_type,
            *(emit_cast(context, builder, *pair, target_type) for pair in pairs),
        )

    return target_type(*value_types), emit


def _create_llvm_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, _, *values: call_llvm(
        builder, f"llvm.{name}.{{}}", values[0].type, values
    )


def emit_minimum(builder: Any, value_type: Any, a: Any, b: Any) -> Any:
    return builder.select(emit_comparison(builder, value_type, "<", b, a), b, a)


def emit_maximum(builder: Any, value_type: Any, a: Any, b: Any) -> Any:
    return builder.select(emit_comparison(builder, value_type, ">", b, a), b, a)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller; `a` if either is NaN."""
    return _define_elementwise(emit_minimum, a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger; `a` if either is NaN."""
    return _define_elementwise(emit_maximum, a, b)


@intrinsic
def absolute(_: Any, floats: Any) -> Any:
    return _define_elementwise(_create_llvm_emitter("fabs"), floats)


@intrinsic
def sqrt(_: Any, floats: Any) -> Any:
    return _define_elementwise(_create_llvm_emitter("sqrt"), floats)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the CPU can. For quantized scores only: the bits depend on the CPU."""
    return _define_elementwise(_create_llvm_emitter("fmuladd"), a, b, c)


@intrinsic
def count_bits(_: Any, integers: Any) -> Any:
    return _define_elementwise(_create_llvm_emitter("ctpop"), integers)


@intrinsic
def select(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    target_type = with_lane_type(mask, get_lane_type(get_common_type((chosen, other))))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], (chosen, other), strict=True)
        return builder.select(
            arguments[0], *(emit_cast(context, builder, *pair, target_type) for pair in pairs)
        )

    return target_type(mask, chosen, other), emit


@intrinsic(prefer_literal=True)
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, arguments[0], lanes.literal_value)

    return Vector(get_lane_type(scalar), lanes.literal_value)(get_lane_type(scalar), lanes), emit


def _resolve_dtype(dtype: Any) -> Any:
    return dtype.instance_type if isinstance(dtype, types.NumberClass) else dtype.dtype


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert to a float type, to a wider integer, or from a float to the nearest that fits."""
    source, result = vector.dtype, Vector(_resolve_dtype(dtype), vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, target_type = arguments[0], context.get_value_type(result)
        if source == result.dtype:
            return value
        if not (is_float(source) or is_float(result)):
            return (builder.sext if source.signed else builder.zext)(value, target_type)
        if not is_float(source):
            return (builder.sitofp if source.signed else builder.uitofp)(value, target_type)
        if not is_float(result):
            return builder.fptosi(_create_llvm_emitter("rint")(builder, vector, value), target_type)
        widens = source.bitwidth < result.dtype.bitwidth
        return (builder.fpext if widens else builder.fptrunc)(value, target_type)

    return result(vector, dtype), emit


@intrinsic
def reinterpret(_: Any, value: Any, dtype: Any) -> Any:
    """The same bits as another type. A vector's lanes may change in number."""
    result = _resolve_dtype(dtype)
    if isinstance(value, Vector):
        result = Vector(result, value.lanes * value.dtype.bitwidth // result.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value, dtype), emit


def _define_reduction(
    vector: Vector, combine: Callable[..., Any], pairs_adjacent: bool = False
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        strides = [1 << level for level in range(vector.lanes.bit_length() - 1)]
        for stride in strides if pairs_adjacent else reversed(strides):
            if pairs_adjacent:
                other = emit_shuffle(
                    builder, value, [lane ^ stride for lane in range(vector.lanes)]
                )
            else:
                other = emit_shuffle(builder, value, range(stride, 2 * stride))
                value = emit_shuffle(builder, value, range(stride))
            value = combine(builder, vector, value, other)
        return builder.extract_element(value, I32(0))

    return vector.dtype(vector), emit


@intrinsic
def reduce_add(_: Any, vector: Any) -> Any:
    """The sum of the lanes. Floats are added in neighbouring pairs: (0 + 1) + (2 + 3)."""
    if is_float(vector):
        return _define_reduction(
            vector, lambda builder, _, a, b: builder.fadd(a, b), pairs_adjacent=True
        )
    return _define_reduction(vector, lambda builder, _, a, b: builder.add(a, b))


@intrinsic
def reduce_add_unordered(_: Any, vector: Any) -> Any:
    """The sum of float lanes, in the order that is fastest."""
    return _define_reduction(vector, lambda builder, _, a, b: builder.fadd(a, b))


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    return _define_reduction(vector, emit_minimum)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _define_reduction(vector, emit_maximum)


@intrinsic
def to_bitmask(_: Any, mask: Any) -> Any:
    """A comparison's result as an integer, with lane 0 in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def reduce_any(_: Any, mask: Any) -> Any:
    """Whether a comparison holds in any lane. A scalar is returned as it is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(mask, Vector):
            return arguments[0]
        bitmask = builder.bitcast(arguments[0], ir.IntType(mask.lanes))
        return builder.icmp_unsigned("!=", bitmask, bitmask.type(0))

    return types.boolean(mask), emit


@intrinsic
def count_trailing_zeros(_: Any, integer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@intrinsic(prefer_literal=True)
def lane_indices(_: Any, lanes: Any) -> Any:
    """The int32 vector 0, 1, 2, ..."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.VectorType(I32, lanes.literal_value)(list(range(lanes.literal_value)))

    return Vector(types.int32, lanes.literal_value)(lanes), emit


@intrinsic
def split_halves(_: Any, vector: Any) -> Any:
    half = vector.lanes // 2
    result = types.UniTuple(Vector(vector.dtype, half), 2)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [
            emit_shuffle(builder, arguments[0], range(offset, offset + half))
            for offset in (0, half)
        ]
        return context.make_tuple(builder, result, parts)

    return result(vector), emit


@intrinsic
def add_adjacent_pairs(_: Any, first: Any, second: Any) -> Any:
    """In each group of four float lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3."""
    lanes = [
        source + group + pair
        for group in range(0, first.lanes, 4)
        for source in (0, first.lanes)
        for pair in (0, 2)
    ]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        even, odd = (
            emit_shuffle(builder, arguments[0], [lane + offset for lane in lanes], arguments[1])
            for offset in (0, 1)
        )
        return builder.fadd(even, odd)

    return first(first, first), emit


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """Take the lanes as a square matrix, and swap its rows and columns."""
    side = math.isqrt(square.lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        order = [lane % side * side + lane // side for lane in range(square.lanes)]
        return emit_shuffle(builder, arguments[0], order)

    return square(square), emit
