"""What publishing a store means anywhere: enrol, stage, take the turn, commit, and clear up after the dead."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from zarr.abc.store import Store

from distglm.errors import DistGLMError
from distglm.storage import processes
from distglm.storage.folders import Folder, Stat, is_under
from distglm.storage.manifest import GROUP
from distglm.storage.turns import Writer, Writers

Staging = Path | Store
WRITERS = f"{GROUP}/writers"  # where an object store is staged
ROOT_MARKERS = ("zarr.json", ".zgroup")


class Site(ABC):
    """The place of a store. `folder` is its plain Zarr layout."""

    folder: Folder

    def __repr__(self) -> str:
        return str(self.folder)

    @property
    @abstractmethod
    def writers(self) -> Writers: ...

    @abstractmethod
    def stamp(self) -> Hashable:
        """Something cheap that changes before a publication touches anything that readers see."""

    @abstractmethod
    def current(self) -> tuple[Folder, dict[str, Any] | None]:
        """Where the whole store is to be read just now, and its manifest."""

    @abstractmethod
    def is_vacant(self) -> bool: ...

    @abstractmethod
    def require_writable(self) -> None: ...

    @abstractmethod
    def stage(self, writer: Writer, amending: bool) -> tuple[Staging, Folder]:
        """A private place to write, for Zarr and for us. When amending, it shows the store's objects."""

    @abstractmethod
    def watching(self, writer: Writer, arrays: Collection[str]) -> AbstractContextManager[set[str]]:
        """After the block, the set holds those staged arrays that it deleted, even if it made them again."""

    @abstractmethod
    def secure(self, writer: Writer, written: Collection[str]) -> None:
        """Make the staged objects, of which `written` are new, survive a power cut."""

    @abstractmethod
    def commit(self, writer: Writer, amending: bool) -> None:
        """Put what was staged in the store's place. The writer has the turn."""

    @abstractmethod
    def unfinished(self) -> str | None:
        """The writer, if any, that is part of the way through `commit`. Readers need what it staged."""

    @abstractmethod
    def recover(self, writer: Writer) -> None:
        """Bring an unfinished commit to a plain store. The writer has the turn."""

    def contents(self) -> dict[str, Stat]:
        return {key: stat for key, stat in self.current()[0].objects().items() if not is_under(key, WRITERS)}

    def require_replaceable(self, overwrite: bool) -> None:
        if self.is_vacant():
            return
        if not overwrite:
            raise DistGLMError(f"{self} already exists. To replace it, pass overwrite=True (--overwrite).")
        folder, manifest = self.current()
        if manifest is None and not any(folder.stat(marker) for marker in ROOT_MARKERS):
            raise DistGLMError(f"{self} is not a Zarr store, so it will not be overwritten.")

    @contextmanager
    def writer(self) -> Iterator[Writer]:
        try:
            with self.writers.enrolled() as writer:
                yield writer
        finally:
            self.sweep()

    def tidy(self) -> None:
        self.sweep()  # first, because the leftovers may be what fills the disk
        if self.unfinished():
            with self.writer() as writer:
                writer.take_turn()
                self.recover(writer)

    def sweep(self) -> None:
        """Remove what finished and dead writers have left. What can't be removed does no harm."""
        writers = self.writers
        with suppress(OSError, DistGLMError):
            for name, kinds in writers.present().items():
                if not writers.is_silent(name, processes.ABANDONED_SECONDS):
                    continue
                with suppress(OSError):
                    writers.dismiss(name)
                    if self.unfinished() != name:
                        # A replaced store goes first: beside a partial one, it would look like a commit.
                        for kind in sorted(kinds - {"begun", "claim", "beat"}, reverse=True):
                            writers.folder.remove_tree(writers.key(name, kind))
