"""Keep the finished tasks of a fit, so that an interrupted fit need not repeat them."""

import hashlib
import io
import itertools
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distglm.storage import files
from distglm.storage.addresses import absolute

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Slot:
    """Where one task's result is kept."""

    location: Any
    storage_options: dict[str, Any] | None

    def filled(self, compute: Callable[[], Arrays]) -> Arrays:
        """What an earlier run left here, unless it is damaged; else `compute()`, which is kept."""
        if (kept := files.read_bytes(self.location, self.storage_options)) is not None:
            with suppress(zipfile.BadZipFile, EOFError, ValueError):
                return dict(np.load(io.BytesIO(kept)))
        arrays, buffer = compute(), io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        files.write_bytes(self.location, buffer.getvalue(), self.storage_options)
        return arrays


@dataclass(frozen=True)
class _Shelf:
    location: str
    storage_options: dict[str, Any] | None
    passes: Iterator[int] = field(default_factory=itertools.count)


_shelf: ContextVar[_Shelf | None] = ContextVar("shelf", default=None)


@contextmanager
def resumable(location: str | os.PathLike, storage_options: dict[str, Any] | None = None) -> Iterator[None]:
    """Within this, a fit on panels keeps its tasks' results under `location`, and uses those that it finds.

    The caller makes `location` particular to the model, the data and the version.
    """
    token = _shelf.set(_Shelf(absolute(location), storage_options))
    try:
        yield
    finally:
        _shelf.reset(token)


def slots_of_pass() -> Callable[[list[np.ndarray]], Slot | None]:
    """For the next pass: from the outcomes of a task to its slot, or to None if nothing is kept."""
    if (shelf := _shelf.get()) is None:
        return lambda indices: None
    number = next(shelf.passes)

    def slot(indices: list[np.ndarray]) -> Slot:
        digest = hashlib.sha256(np.concatenate(indices).tobytes()).hexdigest()[:32]
        return Slot(files.child(shelf.location, f"pass-{number}-{digest}.npz"), shelf.storage_options)

    return slot
