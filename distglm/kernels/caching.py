"""Keep compiled kernels on disk.

Numba's own cache numbers a function's versions in a shared index, so two workers that compile for different
types at the same moment can each get the other's code. Here a version is one file, named by all that it
depends on. Loading one also skips the set-up of Numba's compiler, which takes longer than a small fit.
"""

import hashlib
import os
import pickle
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir


class KernelCache(NullCache):
    """The compiled versions of one function, whose qualified name must change whenever its code does."""

    def __init__(self, function: Callable) -> None:
        assert function.__closure__ is None, "the name would not tell closures apart"
        self._stem = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._identity = function.__qualname__

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        name = self._name(sig, target_context)
        for folder in folders():
            try:
                payload = pickle.loads((folder / name).read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):  # absent, or cut short by a power cut
                continue
            rtsys.initialize(target_context)
            return CompileResult._rebuild(target_context, *payload)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # addresses in this process
            return
        path = folders()[-1] / self._name(sig, cres.target_context)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):  # a full disk only costs the next process some time
            try:
                temporary.write_bytes(serialize.dumps(cres._reduce()))
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    def _name(self, sig: Any, context: Any) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, np.__version__
        key = self._identity, [str(kind) for kind in sig], context.codegen().magic_tuple(), versions
        return f"{self._stem}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.nbc"


@cache
def folders() -> list[Path]:
    """Where kernels may be, up to the first folder that can be written to."""
    found = []
    for folder in _candidates():
        found.append(folder)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                break
    return found


def _candidates() -> Iterator[Path]:
    chosen = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    yield Path(chosen, "distglm") if chosen else Path(__file__).with_name("__pycache__")
    yield Path(user_cache_dir("distglm", False), "kernels")
    with suppress(OSError):
        private = Path(tempfile.gettempdir(), f"distglm-kernels-{os.getuid()}")
        private.mkdir(0o700, exist_ok=True)
        status = private.lstat()  # what lies there is run, so nobody else may have put it there
        if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077:
            yield private
