"""The objects under an fsspec URL, with retries and with errors that show no credential."""

import errno
import functools
import logging
import posixpath
import random
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from distglm.errors import DistGLMError
from distglm.storage.addresses import Options, public_address, without_secrets
from distglm.storage.folders import Folder, Stat, in_parallel, join

FIRST_PAUSE_SECONDS = 0.05
PATIENCE_SECONDS = 30.0  # for which a request is repeated, on top of its library's own attempts
_ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL, errno.EPERM}
# The network errors of botocore and aiohttp, which may not be installed.
_NETWORK = {"ConnectionError", "HTTPClientError", "IncompleteReadError", "ClientPayloadError"}
_NETWORK |= {"ClientConnectionError"}
_VERSIONS, _TIMES = ("ETag", "etag", "generation"), ("mtime", "last_modified", "modify", "created")
_ONE_AT_A_TIME = threading.RLock()  # file systems that aren't asynchronous are seldom thread-safe

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class RemoteFolder(Folder):
    """It pickles as its URL and options, so a worker connects with the credentials of its own environment."""

    url: str
    options: Options = None
    prefix: str = ""

    def __repr__(self) -> str:
        return join(public_address(self.url), self.prefix)

    def __reduce__(self) -> tuple:
        return type(self), (self.url, self.options, self.prefix)

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.url, self.options, join(self.prefix, name))

    @functools.cached_property
    def _opened(self) -> tuple[fsspec.AbstractFileSystem, str]:
        options = dict(self.options or {})
        if not self.is_read_only:
            options["use_listings_cache"] = False  # it would hide other writers
        if self.url.startswith("s3"):
            options.setdefault("max_concurrency", 1)  # one request for an object, and so one version of it
        try:
            return fsspec.url_to_fs(self.url, **options)
        except ImportError as error:
            package = "Install s3fs: pip install 'distglm[s3]'" if self.url.startswith("s3") else error
            raise DistGLMError(f"Can't reach {self}. {package}") from None
        except Exception as error:
            raise self._refusal("reach", "", error) from None

    @property
    def is_read_only(self) -> bool:
        """The web, and chains such as ``zip::`` or ``simplecache::``."""
        return "::" in self.url or self.url.startswith("http")

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return self._opened[0]

    def path(self, key: str = "") -> str:
        """The object's name in its file system."""
        base, mark, query = self._opened[1].partition("?")
        return join(base, join(self.prefix, key)).rstrip("/") + mark + query

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        return self._request("read", key, lambda path: self.fs.cat_file(path, start=start, end=stop))

    def stat(self, key: str) -> Stat | None:
        info = self._request("read", key, self.fs.info)
        return _stat(info) if info and info["type"] == "file" else None

    def names(self, prefix: str = "") -> list[str]:
        start = self._start(prefix)
        entries = self._request("list", prefix, lambda path: self.fs.ls(path, detail=False)) or []
        paths = {entry.partition("?")[0].strip("/") for entry in entries}
        return sorted(path.removeprefix(start) for path in paths if path.startswith(start))

    def objects(self, prefix: str = "") -> dict[str, Stat]:
        start, inside = self._start(""), self._start(prefix)
        found = {info["name"].lstrip("/"): info for info in self._request("list", prefix, self._find) or []}
        return {
            path.removeprefix(start): _stat(info)
            for path, info in found.items()
            if info["type"] == "file" and path.startswith(inside) and not path.endswith("/")
        }

    def put(self, key: str, data: bytes) -> None:
        def write(path: str) -> None:
            try:
                self.fs.pipe_file(path, data)
            except FileNotFoundError:
                if self.fs.async_impl:  # here, making folders would make a bucket
                    raise
                self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
                self.fs.pipe_file(path, data)

        self._request("write", key, write, may_be_absent=False)

    def copy(self, source: str, key: str) -> None:
        """On the server, where it is an object store."""
        if self.fs.async_impl:
            self._request("write", key, lambda path: self.fs.cp_file(self.path(source), path), False)
        else:
            self.put(key, self._request("read", source, self.fs.cat_file, may_be_absent=False))

    def delete(self, key: str) -> None:
        self._request("delete", key, self.fs.rm_file)

    def remove_tree(self, prefix: str) -> None:
        # One by one, because s3fs does not report the keys that a bulk deletion failed on.
        in_parallel(self.delete, self.objects(prefix))
        if not self.fs.async_impl and self.stat(prefix) is None:  # it may have real folders
            self._request("delete", prefix, lambda path: self.fs.rm(path, recursive=True))

    def _start(self, prefix: str) -> str:
        return f"{self.path(prefix).partition('?')[0]}/".lstrip("/")

    def _find(self, path: str) -> list[dict[str, Any]]:
        if self.fs.async_impl:
            return list(self.fs.find(path, detail=True).values())
        # The general `find` skips a folder that it fails to list.
        found = self.fs.ls(path, detail=True)
        for folder in [info["name"] for info in found if info["type"] == "directory"]:
            with suppress(*_ABSENT):
                found = found + (self._find(folder) if folder.strip("/") != path.strip("/") else [])
        return found

    def _request(self, verb: str, key: str, call: Callable[[str], Any], may_be_absent: bool = True) -> Any:
        """Every request here is idempotent, so one whose answer was lost can be sent again."""
        path, pause, deadline = self.path(key), FIRST_PAUSE_SECONDS, time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with nullcontext() if self.fs.async_impl else _ONE_AT_A_TIME:
                    return call(path)
            except Exception as error:
                if may_be_absent and isinstance(error, _ABSENT) and "bucket does not exist" not in str(error):
                    return None
                refusal = self._refusal(verb, key, error)
                if not _is_transient(error) or time.monotonic() > deadline:
                    raise refusal from None  # the library's own error may show a credential
            log.info("%s Trying again.", refusal)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, 5)

    def _refusal(self, verb: str, key: str, error: Exception) -> DistGLMError:
        cause = without_secrets(str(error), self.url, self.options).rstrip(".") or type(error).__name__
        if isinstance(error, PermissionError):
            cause = f"permission denied ({cause}). Check the credentials and what they allow"
        return DistGLMError(f"Can't {verb} {join(str(self), key)}: {cause}.")


def _stat(info: dict[str, Any]) -> Stat:
    field = next((name for name in (*_VERSIONS, *_TIMES) if info.get(name)), "")
    return Stat(info.get("size") or 0, str(info.get(field)), field in _VERSIONS)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, OSError):
        return (
            not isinstance(error, (*_ABSENT, PermissionError, FileExistsError))
            and error.errno not in _LASTING
        )
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status >= 500 or status == 429
    return any(kind.__name__ in _NETWORK for kind in type(error).__mro__)
