"""Lane by lane functions of `vectors`, beyond their sums and products."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from distglm.kernels.vectors import LANES, intrinsic


def _of_two(emit: Callable) -> Any:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, args: emit(builder, *args)

    return apply


smaller = _of_two(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
larger = _of_two(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
quotient = _of_two(lambda builder, a, b: builder.fdiv(a, b))


@intrinsic
def square_root(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = ir.FunctionType(args[0].type, [args[0].type])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, shape, f"llvm.sqrt.v{LANES}f64"), args
        )

    return vector(vector), generate
