"""Publish a folder by exchanging it with a hidden sibling.

Where the file system has no atomic exchange, the old store is renamed to ``replaced`` and then ``partial`` to
the store. Between the two, readers use the replaced one, and the next writer puts it back.
"""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distglm.errors import DistGLMError
from distglm.storage.folders import Folder, LocalFolder, flush, in_parallel
from distglm.storage.manifest import KEY, read_record
from distglm.storage.publication import Site
from distglm.storage.turns import Writer, Writers

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WITNESS = ".kept"
_NO_EXCHANGE = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM}


class LocalSite(Site):
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.folder = LocalFolder(self.path)

    @property
    def writers(self) -> Writers:
        return Writers(LocalFolder(self.path.parent), f".{self.path.name}.", str(self))

    def stamp(self) -> Hashable:
        if found := self.folder.stat(KEY):  # the usual case, and asked after every read
            return found
        root = self._root()
        with suppress(FileNotFoundError, NotADirectoryError):
            return root, LocalFolder(root).stat(KEY) or root.stat().st_ino
        return None

    def current(self) -> tuple[Folder, dict[str, Any] | None]:
        folder = LocalFolder(self._root())
        return folder, read_record(folder)

    def is_vacant(self) -> bool:
        root = self._root()
        return not root.exists() or (root.is_dir() and not LocalFolder(root).names())

    def require_writable(self) -> None:
        folder = next((parent for parent in self.path.parents if parent.exists()), self.path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise DistGLMError(f"Can't write {self}: {folder} is not a writable folder.")

    def stage(self, writer: Writer, amending: bool) -> tuple[Path, Folder]:
        staging = self._sibling(writer.name, "partial")
        if amending:
            shutil.copytree(self.path, staging, copy_function=_link)
        return staging, LocalFolder(staging)

    @contextmanager
    def watching(self, writer: Writer, arrays: Collection[str]) -> Iterator[set[str]]:
        staging, deleted = self._sibling(writer.name, "partial"), set[str]()
        for name in arrays:
            (staging / name / _WITNESS).touch()
        yield deleted
        for name in arrays:
            try:
                (staging / name / _WITNESS).unlink()
            except FileNotFoundError:
                deleted.add(name)

    def secure(self, writer: Writer, written: Collection[str]) -> None:
        staging = self._sibling(writer.name, "partial")
        files = [staging / key for key in {*written, "zarr.json", KEY}]
        in_parallel(flush, [*files, *(Path(folder) for folder, _, _ in os.walk(staging))])

    def commit(self, writer: Writer, amending: bool) -> None:
        staging, replaced = (self._sibling(writer.name, kind) for kind in ("partial", "replaced"))
        writer.confirm()
        if self.is_vacant():
            staging.rename(self.path)
        elif not exchange(staging, self.path):
            self.path.rename(replaced)
            try:
                staging.rename(self.path)
            finally:
                self.recover(writer)
        flush(self.path.parent)

    def unfinished(self) -> str | None:
        if self.path.exists():
            return None
        with suppress(PermissionError):
            halfway = (
                name for name, kinds in self.writers.present().items() if kinds >= {"replaced", "partial"}
            )
            return next(halfway, None)
        return None

    def recover(self, writer: Writer) -> None:
        if name := self.unfinished():
            self._sibling(name, "replaced").rename(self.path)

    def _root(self) -> Path:
        name = self.unfinished()
        return self._sibling(name, "replaced") if name else self.path

    def _sibling(self, name: str, kind: str) -> Path:
        return self.path.with_name(self.writers.key(name, kind))


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False if the system can't, as on NFS and Lustre."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None, use_errno=True), "renameat2"):
        return False
    if libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in _NO_EXCHANGE:
        return False
    raise OSError(code, os.strerror(code), str(second))


def _link(source: str, target: str) -> None:
    """Zarr replaces files and never changes them in place, so the old and the new store can share them."""
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copy2(source, target)
        flush(Path(target))
