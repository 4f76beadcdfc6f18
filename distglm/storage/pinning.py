"""Keep reading one version of a store, and notice when another has taken its place."""

import functools
import posixpath
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from distglm.errors import DistGLMError
from distglm.storage.folders import Folder, Request, Stat
from distglm.storage.manifest import METADATA, Version, keeps_rows, version_of
from distglm.storage.publication import Site

P = ParamSpec("P")
T = TypeVar("T")
_ATTEMPTS = 20


class StoreChangedError(DistGLMError):
    """What was opened is no longer there."""


class _View(NamedTuple):
    stamp: Hashable
    folder: Folder
    record: dict[str, Any] | None
    indexed: set[str]  # the shards whose index was read from this view


class Pinned(Folder):
    """Each read is followed by a look at the site's stamp, and is repeated if a publication came between.

    After an amendment, the chunks of arrays that only grew can still be read. All else is refused.
    """

    def __init__(self, site: Site, version: Version | None) -> None:
        self.site, self.version = site, version
        self.is_local = site.folder.is_local
        self._view: _View | None = None
        self._lock = threading.Lock()
        self._looked_at = 0.0

    @classmethod
    def at(cls, site: Site) -> "Pinned":
        pinned = cls(site, None)
        pinned.version = version_of(pinned._look().record)
        return pinned

    def __reduce__(self) -> tuple:
        return type(self), (self.site, self.version)

    def __repr__(self) -> str:
        return str(self.site)

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        return self.get_all([(key, start, stop)])[0]

    def get_all(self, requests: Sequence[Request]) -> list[bytes | None]:
        """One look serves them all."""
        view, data = self._read([key for key, _, _ in requests], lambda folder: folder.get_all(requests))
        for key, start, _ in requests:
            if start is not None and start < 0:
                view.indexed.add(key)
            elif start is not None and version_of(view.record) != self.version and key not in view.indexed:
                raise self._changed()  # the offsets came from a shard that an append has since rewritten
        return data

    def stat(self, key: str) -> Stat | None:
        return self._read([key], lambda folder: folder.stat(key))[1]

    def names(self, prefix: str = "") -> list[str]:
        return self._read([], lambda folder: folder.names(prefix))[1]

    def objects(self, prefix: str = "") -> dict[str, Stat]:
        return self._read([], lambda folder: folder.objects(prefix))[1]

    def _read(self, keys: list[str], read: Callable[[Folder], T]) -> tuple[_View, T]:
        view = self._view or self._look()
        while True:
            result, before, view = read(view.folder), view, self._look()
            if view is before:
                break
        kept = (
            posixpath.basename(key) not in METADATA and keeps_rows(view.record, self.version, key)
            for key in keys
        )
        if version_of(view.record) == self.version or (keys and all(kept)):
            return view, result
        raise self._changed()

    def _look(self) -> _View:
        """The view as of some moment during this call. Threads that ask together share one request."""
        asked = time.perf_counter()
        with self._lock:
            if self._view is None or self._looked_at <= asked:
                started, stamp = time.perf_counter(), self.site.stamp()
                while self._view is None or stamp != self._view.stamp:
                    view = _View(stamp, *self.site.current(), set())
                    if (stamp := self.site.stamp()) == view.stamp:
                        self._view = view
                self._looked_at = started
            return self._view

    def _changed(self) -> StoreChangedError:
        return StoreChangedError(
            f"{self} was replaced, changed or removed after it was opened. Open it again."
        )


def reopening(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that opens a store: if a publication overtakes it, start again with the new store."""

    @functools.wraps(function)
    def patient(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_ATTEMPTS):
            try:
                return function(*args, **kwargs)
            except StoreChangedError:
                continue
        return function(*args, **kwargs)

    return patient
