"""Moving vectors to and from arrays. Nothing here checks bounds.

`offset` counts elements from the start of a one-dimensional or C-contiguous array.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nearkin.simd.target import TARGET
from nearkin.simd.vectors import I32, Vector, call_llvm, emit_registers, emit_splat, get_type_suffix

I64 = ir.IntType(64)


def _emit_address(context: Any, builder: Any, value_type: Any, array: Any, offset: Any) -> Any:
    fields = context.make_array(value_type)(context, builder, array)
    if value_type.is_contig:
        return builder.gep(fields.data, [offset], inbounds=True)
    offset = builder.mul(offset, builder.extract_value(fields.strides, 0))
    start = builder.ptrtoint(fields.data, I64)
    return builder.inttoptr(builder.add(start, offset), fields.data.type)


def _emit_leading_mask(builder: Any, count: Any, lanes: int) -> Any:
    lane_indices = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed(
        "<", lane_indices, emit_splat(builder, builder.trunc(count, I32), lanes)
    )


def _emit_load(
    context: Any, builder: Any, signature: Any, arguments: Any, count: Any = None
) -> Any:
    value_type, (array, offset) = signature.args[0], arguments[:2]
    result = context.get_value_type(signature.return_type)
    pointer = builder.bitcast(
        _emit_address(context, builder, value_type, array, offset), result.as_pointer()
    )
    if value_type.is_contig and count is None:
        return builder.load(pointer, align=1)
    lane_mask = _emit_leading_mask(
        builder, I64(result.count) if count is None else count, result.count
    )
    if value_type.is_contig:
        return call_llvm(
            builder, "llvm.masked.load.{}.p0", result, [pointer, lane_mask, result(None)]
        )
    vector = result(None)
    for lane in range(result.count):
        step = builder.select(builder.extract_element(lane_mask, I32(lane)), I64(lane), I64(0))
        value = builder.load(
            _emit_address(context, builder, value_type, array, builder.add(offset, step))
        )
        vector = builder.insert_element(vector, value, I32(lane))
    return builder.select(lane_mask, vector, result(None))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """array[offset : offset + lanes], for a constant number of lanes."""
    return Vector(array.dtype, lanes.literal_value)(array, types.intp, lanes), _emit_load


@intrinsic(prefer_literal=True)
def load_partial(_: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """Like `load`, but only `count` elements are read. The other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_load(context, builder, signature, arguments, arguments[2])

    return Vector(array.dtype, lanes.literal_value)(array, types.intp, types.intp, lanes), emit


@intrinsic(prefer_literal=True)
def broadcast(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """array[offset] in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_emit_address(context, builder, array, *arguments[:2]))
        return emit_splat(builder, value, lanes.literal_value)

    return Vector(array.dtype, lanes.literal_value)(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, arguments[2].type.as_pointer()), 1)

    return types.none(array, types.intp, Vector(array.dtype, vector.lanes)), emit


@intrinsic
def store_partial(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store only the first `count` lanes, in a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value, lane_mask = arguments[3], _emit_leading_mask(builder, arguments[2], vector.lanes)
        pointer = _emit_address(context, builder, array, *arguments[:2])
        name = f"llvm.masked.store.{get_type_suffix(value.type)}.p0"
        operands = [value, builder.bitcast(pointer, value.type.as_pointer()), lane_mask]
        call_llvm(builder, name, ir.VoidType(), operands)

    return types.none(array, types.intp, types.intp, Vector(array.dtype, vector.lanes)), emit


@intrinsic
def store_selected(_: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Store the int32 lanes that `mask` selects next to each other, and return their count.

    The array must have space for all the lanes: what follows the selected ones is overwritten.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = I64(0)
        registers = [emit_registers(builder, argument) for argument in arguments[2:]]
        for register, lane_mask in zip(*registers, strict=True):
            bits = builder.zext(builder.bitcast(lane_mask, ir.IntType(TARGET.lanes)), I64)
            value = _emit_compress(context, builder, register, lane_mask, bits)
            position = builder.add(arguments[1], count)
            pointer = _emit_address(context, builder, array, arguments[0], position)
            builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), 1)
            count = builder.add(count, builder.ctpop(bits))
        return count

    return types.intp(array, types.intp, Vector(types.int32, vector.lanes), mask), emit


def _emit_compress(context: Any, builder: Any, register: Any, lane_mask: Any, bits: Any) -> Any:
    """Move the selected lanes to the front. Without AVX-512, LLVM would do so one by one."""
    if not TARGET.permute:
        operands = [register, lane_mask, register.type(ir.Undefined)]
        return call_llvm(builder, "llvm.experimental.vector.compress.{}", register.type, operands)
    # AVX2 reorders the lanes of a register, and Arm its bytes.
    units_per_lane = 1 if TARGET.permute.startswith("x86") else 4
    unit_count = TARGET.lanes * units_per_lane
    orders = bytearray()
    for pattern in range(1 << TARGET.lanes):
        units = [unit for unit in range(unit_count) if pattern >> unit // units_per_lane & 1]
        orders += bytes(units).ljust(unit_count, b"\0")
    table = context.insert_unique_const(
        builder.module, "compress_orders", cgutils.make_bytearray(orders)
    )
    order_type = ir.VectorType(ir.IntType(8), unit_count)
    pointer = builder.gep(builder.bitcast(table, order_type.as_pointer()), [bits])
    order = builder.load(pointer, align=1)
    if units_per_lane == 1:
        order = builder.zext(order, register.type)
    operands = [builder.bitcast(register, order.type), order]
    result = call_llvm(builder, f"llvm.{TARGET.permute}", order.type, operands)
    return builder.bitcast(result, register.type)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start fetching array[offset] into the cache. An invalid address does not fault."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_address(context, builder, array, *arguments)
        pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(3), I32(1)])

    return types.none(array, types.intp), emit
