"""The processor's vectors of doubles as Numba values, for loops that must keep their sums in registers.

Positions are not checked, and the last axis of an array must be contiguous.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # callers omit the first argument, which its annotations miss

_FEATURES = codegen.get_host_cpu_features()
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"Vector{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _DOUBLES)


_VECTOR = _Vector()


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, array, args[1:3], wraparound=False)
    return builder.bitcast(pointer, ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer())


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """array[i, j : j + LANES], widened from float32 or int16 if need be."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, signature, args), align=1)
        return (builder.sitofp if array.dtype == types.int16 else builder.fpext)(values, _DOUBLES)

    known = array.dtype in (types.float64, types.float32, types.int16)
    return (_VECTOR(array, types.intp, types.intp), generate) if known else None


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, vector: Any) -> Any:
    """array[i, j : j + LANES] = vector"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[3], _address(context, builder, signature, args), align=8)

    known = array.dtype == types.float64
    return (types.void(array, types.intp, types.intp, _VECTOR), generate) if known else None


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The value in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_DOUBLES(ir.Undefined), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _VECTOR(types.float64), generate


def _arithmetic(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=("contract",))

        return _VECTOR(_VECTOR, _VECTOR), generate

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")


@intrinsic
def where_nan(_: Any, tested: Any, if_nan: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_unordered("uno", args[0], args[0]), args[1], args[2])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _DOUBLES])
        function = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f64"
        )
        return builder.call(function, [ir.DoubleType()(-0.0), args[0]], fastmath=("reassoc",))

    return types.float64(_VECTOR), generate
