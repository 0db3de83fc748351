"""A vector type for kernels, with Python's arithmetic and comparison operators.

A vector may be wider than a register: LLVM splits it. A scalar operand is broadcast to the lanes.
Arithmetic keeps the lane type and is never fused or reordered, so it gives the same bits on every
CPU.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from nearkin.simd.target import TARGET

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def get_lane_type(value_type: Any) -> Any:
    return value_type.dtype if isinstance(value_type, Vector) else types.unliteral(value_type)


def with_lane_type(value_type: Any, dtype: Any) -> Any:
    return Vector(dtype, value_type.lanes) if isinstance(value_type, Vector) else dtype


def is_float(value_type: Any) -> bool:
    return isinstance(get_lane_type(value_type), types.Float)


def call_llvm(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Call an LLVM intrinsic. A `{}` in its name stands for the type of the result."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    if "{}" in name:
        name = name.format(get_type_suffix(result))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def get_type_suffix(value_type: Any) -> str:
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{value_type.element.intrinsic_name}"
    return value_type.intrinsic_name


def emit_shuffle(builder: Any, first: Any, lanes: Sequence[int], second: Any = None) -> Any:
    order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, order)


def emit_registers(builder: Any, vector: Any) -> list[Any]:
    """Split a vector into vectors of TARGET.lanes lanes."""
    return [
        emit_shuffle(builder, vector, range(offset, offset + TARGET.lanes))
        for offset in range(0, vector.type.count, TARGET.lanes)
    ]


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return emit_shuffle(builder, single, [0] * lanes)


def get_common_type(value_types: Sequence[Any]) -> Any:
    """The type that operands are brought to: that of the first vector, or else of the first."""
    return next(
        (value_type for value_type in value_types if isinstance(value_type, Vector)),
        types.unliteral(value_types[0]),
    )


def emit_cast(context: Any, builder: Any, value: Any, value_type: Any, target_type: Any) -> Any:
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, get_lane_type(target_type))
    return (
        emit_splat(builder, scalar, target_type.lanes)
        if isinstance(target_type, Vector)
        else scalar
    )


def emit_comparison(builder: Any, value_type: Any, symbol: str, left: Any, right: Any) -> Any:
    if not is_float(value_type):
        return builder.icmp_signed(symbol, left, right)
    # As for scalars, only != holds of a NaN.
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)


def _define_operator(
    operation: Callable[..., Any], emit: Callable[..., Any], returns_mask: bool
) -> None:
    @type_callable(operation)
    def infer(_: Any) -> Any:
        def infer_result_type(left: Any, right: Any) -> Any:
            vectors = {value_type for value_type in (left, right) if isinstance(value_type, Vector)}
            if len(vectors) != 1:
                return None
            return with_lane_type(vectors.pop(), types.boolean) if returns_mask else vectors.pop()

        return infer_result_type

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    @lower_builtin(operation, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target_type = get_common_type(signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        return emit(
            builder,
            target_type,
            *(emit_cast(context, builder, *pair, target_type) for pair in pairs),
        )


def _create_arithmetic_emitter(integer: str, floating: str) -> Callable[..., Any]:
    return lambda builder, value_type, a, b: getattr(
        builder, floating if is_float(value_type) else integer
    )(a, b)


def _create_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, value_type, a, b: emit_comparison(builder, value_type, symbol, a, b)


for _name, _instructions in {
    "add": ("add", "fadd"),
    "iadd": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "and_": ("and_", ""),
    "or_": ("or_", ""),
    "xor": ("xor", ""),
    "lshift": ("shl", ""),
    "rshift": ("ashr", ""),
}.items():
    _define_operator(
        getattr(operator, _name), _create_arithmetic_emitter(*_instructions), returns_mask=False
    )

for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define_operator(
        getattr(operator, _name), _create_comparison_emitter(_symbol), returns_mask=True
    )
