"""One small interface to the objects under a path or a URL."""

import functools
import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple, TypeVar

from distglm.storage import processes

T = TypeVar("T")
Request = tuple[str, int | None, int | None]  # the arguments of `Folder.get`
THREADS = 32  # requests in flight: they wait on a disk or a network, not on a core
_ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class Stat(NamedTuple):
    """`stamp` changes when the object is rewritten: always if `is_exact`, else unless within one clock tick."""

    size: int
    stamp: str
    is_exact: bool = True


class Folder(ABC):
    """Objects by key. Its `str` is an address without credentials."""

    is_local = False  # whether a request costs less than handing it to another thread

    @abstractmethod
    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """The bytes ``[start:stop]``, or None if there is no such object."""

    @abstractmethod
    def stat(self, key: str) -> Stat | None: ...

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """The objects and folders directly in a folder."""

    @abstractmethod
    def objects(self, prefix: str = "") -> dict[str, Stat]:
        """Every object under a folder, by its whole key."""

    def get_all(self, requests: Sequence[Request]) -> list[bytes | None]:
        """One after another, in the calling thread."""
        return [self.get(*request) for request in requests]

    def put(self, key: str, data: bytes) -> None:
        """Create or replace an object, atomically."""
        raise NotImplementedError

    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""
        raise NotImplementedError

    def remove_tree(self, prefix: str) -> None:
        """Remove everything under a folder, if it is there."""
        raise NotImplementedError

    def touch(self, key: str) -> None:
        """Make or renew a marker."""
        self.put(key, repr(time.time()).encode())

    def age(self, key: str) -> float | None:
        """The seconds since a marker was touched, or None if there is none."""
        touched = self.get(key)
        return None if touched is None else time.time() - float(touched or time.time())


@dataclass(frozen=True)
class LocalFolder(Folder):
    path: Path
    is_local = True

    def __str__(self) -> str:
        return str(self.path)

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        try:
            path, is_whole = f"{self.path}/{key}" if key else self.path, start is None and stop is None
            with open(path, "rb", buffering=0 if is_whole else -1) as file:
                if is_whole:
                    return file.read()
                span = range(os.fstat(file.fileno()).st_size)[start:stop]
                file.seek(span.start)
                return file.read(len(span))
        except _ABSENT:
            return None

    def stat(self, key: str) -> Stat | None:
        try:
            found = os.stat(f"{self.path}/{key}" if key else self.path)
        except _ABSENT:
            return None
        return _stat(found) if S_ISREG(found.st_mode) else None

    def names(self, prefix: str = "") -> list[str]:
        try:
            return os.listdir(self.path / prefix)
        except _ABSENT:
            return []

    def objects(self, prefix: str = "") -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        with suppress(*_ABSENT), os.scandir(self.path / prefix) as entries:
            for entry in entries:
                key = join(prefix, entry.name)
                if entry.is_dir():
                    found |= self.objects(key)
                else:
                    with suppress(*_ABSENT):
                        found[key] = _stat(entry.stat())
        return found

    def put(self, key: str, data: bytes) -> None:
        target = self.path / key
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_temporaries(target)
        temporary = target.with_name(f".{target.name}.{processes.fresh_name()}.tmp")
        try:
            temporary.write_bytes(data)
            flush(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        flush(target.parent)

    def delete(self, key: str) -> None:
        with suppress(*_ABSENT):
            (self.path / key).unlink()

    def remove_tree(self, prefix: str) -> None:
        shutil.rmtree(self.path / prefix, ignore_errors=True)  # another process may be removing it too
        if (self.path / prefix).is_dir():
            shutil.rmtree(self.path / prefix)

    def touch(self, key: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / key).touch()  # empty, so it needs no room on a full disk

    def age(self, key: str) -> float | None:
        try:
            with (self.path / key).open("rb") as file:  # opening makes NFS ask the server
                return time.time() - os.fstat(file.fileno()).st_mtime
        except _ABSENT:
            return None


def _stat(status: os.stat_result) -> Stat:
    """Zarr replaces a file by renaming another, so the inode shows writes within one tick of the clock."""
    return Stat(status.st_size, f"{status.st_mtime_ns} {status.st_ino}")


def _clear_temporaries(target: Path) -> None:
    pattern = re.compile(rf"\.{re.escape(target.name)}\.({processes.NAME_PATTERN})\.tmp")
    for match in filter(None, map(pattern.fullmatch, os.listdir(target.parent))):
        with suppress(OSError):
            leftover = target.with_name(match[0])
            age = time.time() - leftover.stat().st_mtime
            if processes.has_exited(match[1]) or age > processes.ABANDONED_SECONDS:
                leftover.unlink()


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system can flush a folder
            raise


def join(prefix: str, name: str) -> str:
    return f"{prefix.rstrip('/')}/{name}" if prefix and name else prefix or name


def is_under(key: str, prefix: str) -> bool:
    return not prefix or key == prefix or key.startswith(f"{prefix}/")


def in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Like `map`. When it returns or raises, no call is still running."""
    items, results = list(items), list[T]()
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(items), step := 32 * THREADS):  # a million futures would fill the memory
            results += pool.map(function, items[first : first + step])
    return results


@functools.cache
def io_threads(pid: int) -> ThreadPoolExecutor:
    """Threads don't survive a fork, hence the argument."""
    return ThreadPoolExecutor(THREADS, "distglm-io")
