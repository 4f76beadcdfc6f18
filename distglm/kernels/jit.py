"""The one Numba configuration."""

from collections.abc import Callable
from typing import TypeVar

import numba

Function = TypeVar("Function", bound=Callable)

# Serial and without the GIL, since Dask supplies the threads. Sums may be reordered so that they
# vectorise, but full fastmath would make isnan() false.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def jit(function: Function) -> Function:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)  # type: ignore[call-overload]
    except RuntimeError:  # no writable cache folder, as in a read-only container
        return numba.njit(**_OPTIONS)(function)  # type: ignore[call-overload]
