"""The one Numba configuration."""

import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import types
from numba.core.registry import CPUDispatcher

from distglm.kernels.caching import KernelCache

Function = TypeVar("Function", bound=Callable)

# Serial and without the GIL, since Dask supplies the threads. Sums may be reordered so that they
# vectorise, but full fastmath would make isnan() false.
_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "no_cfunc_wrapper": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
}


@cache
def _fingerprint(path: Path) -> int:
    """Of a module and of the kernels that it imports from."""
    source = path.read_text(encoding="utf-8")
    lines = re.findall(r"^from distglm\.kernels(\.\w+| import (?:\([^)]*|.*))", source, re.MULTILINE)
    imported = [
        name for line in lines for name in re.findall(r"\b(?!import\b)\w+", re.sub(r" as \w+|#.*", "", line))
    ]
    others = [_fingerprint(Path(__file__).with_name(f"{name}.py")) for name in imported]
    return zlib.crc32(f"{source}{others}".encode())


class _Kernel(CPUDispatcher):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cache = KernelCache(self.py_func)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Numba would compile a version for each constant that another kernel passes."""
        named = {name: types.unliteral(kind) for name, kind in dict(kws).items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), named)


def jit(function: Function, **options: Any) -> Function:
    # The cache goes by this name, and so do the symbols in the machine code.
    function.__qualname__ += f"_{_fingerprint(Path(function.__code__.co_filename)):x}"
    return cast(Function, _Kernel(function, targetoptions=_OPTIONS | options))


def leaf(function: Function) -> Function:
    """For kernels that neither allocate nor return arrays: counting references would dominate short loops."""
    return jit(function, _nrt=False)


def inline(function: Function) -> Function:
    """For helpers that return a view, which a `leaf` can't receive from a call."""
    return jit(function, inline="always")
