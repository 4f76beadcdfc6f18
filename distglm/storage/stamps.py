"""Marks of an array's stored objects that change whenever an object is written, found without reading it."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from distglm.storage.folders import LocalFolder

Cell = tuple[int, ...]

_CHUNK_KEY = re.compile(r"c|(c[./])?\d+([./]\d+)*")
# Modification times are left out: most remote file systems give them to the second.
_VERSION_FIELDS = ("ETag", "etag", "generation")


def stamps(array: zarr.Array) -> dict[Cell, str]:
    """The stamp of each chunk (each shard, if sharded). A store that offers none has its objects hashed."""
    found = {}
    for key, stamp in _listing(array.store, array.path):
        if _CHUNK_KEY.fullmatch(key):
            cell = tuple(map(int, re.findall(r"\d+", key)))
            found[cell] = stamp or _hashed(array.store, f"{array.path}/{key}")
    return found


def _listing(store: Store, folder: str) -> Iterator[tuple[str, str | None]]:
    while isinstance(store, WrapperStore):
        store = store._store
    if isinstance(store, LocalStore):
        return _local(os.path.join(store.root, folder))
    if isinstance(store, FsspecStore):
        return _remote(store, folder)

    async def keys() -> list[str]:
        return [key async for key in store.list_prefix(f"{folder}/")]

    return ((key.removeprefix(f"{folder}/"), None) for key in sync(keys()))


def _local(folder: str) -> Iterator[tuple[str, str]]:
    return ((key, f"{stat.size} {stat.stamp}") for key, stat in LocalFolder(Path(folder)).objects().items())


def _remote(store: FsspecStore, folder: str) -> Iterator[tuple[str, str | None]]:
    path = f"{store.path.rstrip('/')}/{folder}"
    if "file" in store.fs.protocol:
        yield from _local(path)
        return
    store.fs.invalidate_cache()
    found: dict[str, dict[str, Any]] = sync(store.fs._find(path, detail=True))
    for name, info in found.items():
        version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
        yield name.lstrip("/").removeprefix(f"{path.lstrip('/')}/"), version and f"{info['size']} {version}"


def _hashed(store: Store, key: str) -> str:
    buffer = sync(store.get(key, default_buffer_prototype()))
    return "absent" if buffer is None else hashlib.sha256(buffer.as_numpy_array().data).hexdigest()
