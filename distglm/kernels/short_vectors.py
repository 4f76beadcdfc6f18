"""Vectors of which only the first lanes touch memory, for the rows of small triangular matrices."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distglm.kernels.vectors import LANES, intrinsic

_INDICES = ir.VectorType(ir.IntType(64), LANES)
_ALIGNMENT = ir.IntType(32)(8)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_INDICES(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _transfer(context: Any, builder: Any, signature: Any, args: Any, storing: bool) -> Any:
    kind, (_, start, count, vector) = signature.args[0], args
    array, lanes = context.make_array(kind)(context, builder, args[0]), _INDICES(list(range(LANES)))
    first = cgutils.get_item_pointer(context, builder, kind, array, [start], wraparound=False)
    mask = builder.icmp_signed("<", lanes, _repeated(builder, count))
    if kind.is_contig:
        name = f"{'store' if storing else 'load'}.v{LANES}f64.p0"
        place = builder.bitcast(first, vector.type.as_pointer())
    else:
        name = f"{'scatter' if storing else 'gather'}.v{LANES}f64.v{LANES}p0"
        offsets = builder.mul(lanes, _repeated(builder, builder.extract_value(array.strides, 0)))
        addresses = builder.add(_repeated(builder, builder.ptrtoint(first, _INDICES.element)), offsets)
        place = builder.inttoptr(addresses, ir.VectorType(first.type, LANES))
    operands = [vector, place, _ALIGNMENT, mask] if storing else [place, _ALIGNMENT, mask, vector]
    shape = ir.FunctionType(ir.VoidType() if storing else vector.type, [each.type for each in operands])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, shape, f"llvm.masked.{name}"), operands
    )


def _is_row(array: Any) -> bool:
    return array.ndim == 1 and array.dtype == types.float64


@intrinsic
def load_first(_: Any, array: Any, start: Any, count: Any, otherwise: Any) -> Any:
    """array[start : start + min(count, LANES)], and `otherwise` in the remaining lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _transfer(context, builder, signature, args, storing=False)

    return (otherwise(array, types.intp, types.intp, otherwise), generate) if _is_row(array) else None


@intrinsic
def store_first(_: Any, array: Any, start: Any, count: Any, vector: Any) -> Any:
    """Set array[start : start + min(count, LANES)]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _transfer(context, builder, signature, args, storing=True)

    return (types.void(array, types.intp, types.intp, vector), generate) if _is_row(array) else None
