"""The one Numba configuration."""

import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable)

# Serial and without the GIL, since Dask supplies the threads. Sums may be reordered so that they
# vectorise, but full fastmath would make isnan() false.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


@cache
def _fingerprint(path: Path) -> int:
    """Of a module and of the kernels that it imports from."""
    source = path.read_text(encoding="utf-8")
    imported = re.findall(r"^from distglm\.kernels\.(\w+) import", source, re.MULTILINE)
    others = [_fingerprint(Path(__file__).with_name(f"{name}.py")) for name in imported]
    return zlib.crc32(f"{source}{others}".encode())


def jit(function: Function, **options: Any) -> Function:
    # Numba's cache misses changes to functions in other files, but it goes by this name.
    function.__qualname__ += f"_{_fingerprint(Path(function.__code__.co_filename)):x}"
    try:
        return numba.njit(cache=True, **_OPTIONS, **options)(function)  # type: ignore[call-overload]
    except RuntimeError:  # no writable cache folder, as in a read-only container
        return numba.njit(**_OPTIONS, **options)(function)  # type: ignore[call-overload]


def leaf(function: Function) -> Function:
    """For kernels that neither allocate nor return arrays: counting references would dominate short loops."""
    return jit(function, _nrt=False)


def inline(function: Function) -> Function:
    """For helpers that return a view, which a `leaf` can't receive from a call."""
    return jit(function, inline="always")
