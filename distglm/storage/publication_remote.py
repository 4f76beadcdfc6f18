"""Publish to an object store, which has no rename, by a redo log.

Objects are staged under ``_distglm/writers``. One write commits them: the new manifest, marked as pending with
the writer's name. From then on our readers use the staged objects, while these are copied into the plain layout.
Zarr metadata are absent during the copy, so that other readers find no store instead of a mixture. Writing the
manifest without its mark ends it. Any writer can repeat the copy for one that died.
"""

import itertools
import json
import posixpath
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from distglm.errors import DistGLMError
from distglm.storage import turns
from distglm.storage.adapter import as_store
from distglm.storage.files import require_below_root
from distglm.storage.folders import Folder, Stat, in_parallel, is_under, join
from distglm.storage.manifest import GROUP, KEY, METADATA, read_record
from distglm.storage.pinning import Pinned
from distglm.storage.publication import WRITERS, Site, Staging
from distglm.storage.remote import RemoteFolder
from distglm.storage.turns import Writer, Writers


@dataclass(frozen=True, repr=False)
class Overlay(Folder):
    """Staged objects over a base. Removals are objects too, in `removals`, so that workers share them."""

    staged: RemoteFolder
    removals: RemoteFolder
    base: Folder

    def __repr__(self) -> str:
        return str(self.base)

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        if (found := self.staged.get(key, start, stop)) is not None:
            return found
        found = self.base.get(key, start, stop)
        return found if found is not None and self._shown([key]) else None

    def stat(self, key: str) -> Stat | None:
        if found := self.staged.stat(key):
            return found
        return found if (found := self.base.stat(key)) and self._shown([key]) else None

    def names(self, prefix: str = "") -> list[str]:
        below = self._shown(join(prefix, name) for name in self.base.names(prefix))
        return sorted({*self.staged.names(prefix), *map(posixpath.basename, below)})

    def objects(self, prefix: str = "") -> dict[str, Stat]:
        below = self.base.objects(prefix)
        return {key: below[key] for key in self._shown(below)} | self.staged.objects(prefix)

    def put(self, key: str, data: bytes) -> None:
        self.staged.put(key, data)

    def delete(self, key: str) -> None:
        self.removals.put(quote(f"/{key}", safe=""), b"")
        self.staged.delete(key)

    def remove_tree(self, prefix: str) -> None:
        self.delete(prefix)
        self.staged.remove_tree(prefix)

    def removed(self) -> list[str]:
        return [WRITERS, *(unquote(posixpath.basename(key))[1:] for key in self.removals.objects())]

    def _shown(self, keys: Iterable[str]) -> list[str]:
        removed = self.removed()
        return [key for key in keys if not any(is_under(key, prefix) for prefix in removed)]


class RemoteSite(Site):
    folder: RemoteFolder

    def __init__(self, folder: RemoteFolder) -> None:
        self.folder = folder

    @property
    def writers(self) -> Writers:
        return Writers(self.folder / WRITERS, "", str(self))

    def stamp(self) -> Hashable:
        return None if self.folder.is_read_only else self.folder.stat(KEY)

    def current(self) -> tuple[Folder, dict[str, Any] | None]:
        record = read_record(self.folder)
        if record is None or (pending := record.get("pending")) is None:
            return self.folder, record
        overlay = self._overlay(pending["writer"], self.folder)
        return overlay if pending["amending"] else overlay.staged, record

    def is_vacant(self) -> bool:
        # Some file systems keep empty folders, and a first writer that died leaves only what it staged.
        names = self.folder.names()
        if any(self.folder.stat(name) or self.folder.objects(name) for name in _files_first(names)):
            return False
        return not self.folder.stat("") and not (GROUP in names and self.folder.stat(KEY))

    def require_writable(self) -> None:
        if self.folder.is_read_only:
            raise DistGLMError(f"Can't write {self}: that kind of URL can only be read.")
        require_below_root(self.folder)

    def stage(self, writer: Writer, amending: bool) -> tuple[Staging, Folder]:
        overlay = self._overlay(writer.name, Pinned.at(self) if amending else self.folder)
        folder = overlay if amending else overlay.staged
        return as_store(folder, read_only=False), folder

    @contextmanager
    def watching(self, writer: Writer, arrays: Collection[str]) -> Iterator[set[str]]:
        yield (deleted := set[str]())
        removed = self._overlay(writer.name, self.folder).removed()
        deleted.update(name for name in arrays if any(is_under(name, prefix) for prefix in removed))

    def secure(self, writer: Writer, written: Collection[str]) -> None:
        """The server has promised that already."""

    def commit(self, writer: Writer, amending: bool) -> None:
        document = json.loads(self._overlay(writer.name, self.folder).staged.get(KEY) or b"")
        document["attributes"]["pending"] = {"writer": writer.name, "amending": amending}
        writer.confirm()
        self.folder.put(KEY, json.dumps(document).encode())
        try:
            self.recover(writer)
        except DistGLMError as error:
            raise DistGLMError(
                f"{error} The new {self} is complete and distglm can read it, but other programs can't "
                "until a later run has finished copying it into place."
            ) from None

    def unfinished(self) -> str | None:
        pending = self._pending()
        return pending and pending["writer"]

    def recover(self, writer: Writer) -> None:
        if not (pending := self._pending()):
            return
        overlay = self._overlay(pending["writer"], self.folder)
        staged = set(overlay.staged.objects())
        if KEY not in staged:
            return  # someone deleted it by hand, so the store can only be replaced
        removed = overlay.removed() if pending["amending"] else [""]
        old = {key for key in self.folder.objects() if not is_under(key, WRITERS)} - {KEY}
        stale = {key for key in old if key in staged or any(is_under(key, prefix) for prefix in removed)}
        staged.remove(KEY)

        def copy(key: str) -> None:
            self.folder.copy(f"{WRITERS}/{pending['writer']}.partial/{key}", key)

        for level in _metadata_by_depth(stale):
            _apply(writer, self.folder.delete, level)
        _apply(writer, self.folder.delete, [key for key in stale - staged if not _is_metadata(key)])
        _apply(writer, copy, [key for key in staged if not _is_metadata(key)])
        for level in reversed(_metadata_by_depth(staged)):
            _apply(writer, copy, level)
        writer.confirm()
        copy(KEY)

    def _pending(self) -> Any:
        return (read_record(self.folder) or {}).get("pending")

    def _overlay(self, name: str, base: Folder) -> Overlay:
        own = f"{WRITERS}/{name}"
        return Overlay(self.folder / f"{own}.partial", self.folder / f"{own}.removed", base)


def _apply(writer: Writer, step: Callable[[str], None], keys: Collection[str]) -> None:
    """A step for each key, none of which starts long after the turn was last confirmed."""
    confirmed = -turns.BEAT_SECONDS

    def fenced(key: str) -> None:
        nonlocal confirmed
        if (now := time.time()) - confirmed >= turns.BEAT_SECONDS:
            writer.confirm()
            confirmed = now
        step(key)

    keys = sorted(keys)
    in_parallel(fenced, keys[:1])
    in_parallel(fenced, keys[1:])


def _files_first(names: list[str]) -> list[str]:
    return sorted(set(names) - {GROUP}, key=lambda name: name not in METADATA)


def _is_metadata(key: str) -> bool:
    return posixpath.basename(key) in METADATA


def _metadata_by_depth(keys: Iterable[str]) -> list[list[str]]:
    """The root's first. Within a node, consolidated metadata go before the rest, which they stand in for."""

    def depth(key: str) -> tuple[int, bool]:
        return key.count("/"), not key.endswith(".zmetadata")

    return [
        list(level) for _, level in itertools.groupby(sorted(filter(_is_metadata, keys), key=depth), depth)
    ]
