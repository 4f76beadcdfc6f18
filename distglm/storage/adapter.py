"""Show a Folder to Zarr, as an fsspec file system."""

import asyncio
import os
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from fsspec.asyn import AsyncFileSystem
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore

from distglm.storage.folders import Folder, Request, Stat, io_threads, join
from distglm.storage.manifest import METADATA

_ROOT = "<store>"


class FolderStore(FsspecStore):
    def __repr__(self) -> str:
        return str(self.fs.folder)


def as_store(folder: Folder, read_only: bool) -> FolderStore:
    return FolderStore(_FolderFileSystem(folder, asynchronous=True), read_only, _ROOT)


def fetch(store: Store, requests: Sequence[Request]) -> list[np.ndarray | None]:
    """The bytes of whole objects, of ranges, or of ends (a negative start). Remote ones are awaited together."""
    if isinstance(store, FolderStore) and store.fs.folder.is_local:
        found = store.fs.folder.get_all(requests)
        return [None if data is None else np.frombuffer(data, np.uint8) for data in found]

    async def one(key: str, start: Any, stop: Any) -> np.ndarray | None:
        span = (
            None
            if start is None
            else SuffixByteRequest(-start)
            if start < 0
            else RangeByteRequest(start, stop)
        )
        buffer = await store.get(key, default_buffer_prototype(), span)
        return None if buffer is None else buffer.as_numpy_array()

    async def several() -> list[np.ndarray | None]:
        return await asyncio.gather(*(one(*request) for request in requests))

    return sync(several())


class _FolderFileSystem(AsyncFileSystem):
    """The calls that FsspecStore makes."""

    protocol = ("distglm",)
    cachable = False

    def __init__(self, folder: Folder, asynchronous: bool) -> None:
        super().__init__(asynchronous=asynchronous)
        self.folder = folder

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        is_quick = self.folder.is_local and posixpath.basename(path) in METADATA
        if (data := await _call(self.folder.get, path, start, end, at_once=is_quick)) is None:
            raise FileNotFoundError(path)
        return data

    async def _info(self, path: str, **_: Any) -> dict[str, Any]:
        if (stat := await _call(self.folder.stat, path, at_once=self.folder.is_local)) is None:
            raise FileNotFoundError(path)
        return _details(path, stat)

    async def _ls(self, path: str, detail: bool = False, **_: Any) -> list[str]:
        return [join(path, name) for name in await _call(self.folder.names, path)]

    async def _find(self, path: str, *_: Any, detail: bool = False, **__: Any) -> Any:
        found = {join(_ROOT, key): stat for key, stat in (await _call(self.folder.objects, path)).items()}
        return {name: _details(name, stat) for name, stat in found.items()} if detail else list(found)

    async def _pipe_file(self, path: str, value: bytes, *_: Any, **__: Any) -> None:
        await _call(self.folder.put, path, value)

    async def _rm(self, path: str, recursive: bool = False, *_: Any, **__: Any) -> None:
        await _call(self.folder.remove_tree if recursive else self.folder.delete, path)


async def _call(method: Callable[..., Any], path: str, *args: Any, at_once: bool = False) -> Any:
    key = path.removeprefix(_ROOT).strip("/")
    if at_once:
        return method(key, *args)
    return await asyncio.get_running_loop().run_in_executor(io_threads(os.getpid()), method, key, *args)


def _details(name: str, stat: Stat) -> dict[str, Any]:
    return {"name": name, "type": "file", "size": stat.size, "ETag": stat.stamp if stat.is_exact else None}
