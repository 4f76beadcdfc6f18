"""Temporary folders that the client and the workers share."""

import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from distglm import settings
from distglm.errors import DistGLMError


class Scratch:
    """A private folder, made on first use and removed with this object. Tasks get only its `path`."""

    def __init__(self) -> None:
        self.path = Path(settings.scratch_folder()).expanduser().resolve() / f"distglm-{uuid.uuid4().hex}"
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def hand_to(self, owner: Any) -> None:
        """Remove the folder with `owner` instead."""
        self.remove.detach()
        self.remove = weakref.finalize(owner, shutil.rmtree, self.path, ignore_errors=True)

    def __reduce__(self) -> tuple:
        return Path, (self.path,)  # a copy must not remove the folder


def prepared(folder: Path) -> Path:
    """Make a scratch folder, from inside a task."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise DistGLMError(
            f"Can't make scratch space ({error}). Set distglm.scratch to a writable folder."
        ) from error
    return folder


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Write a scratch file, from inside a task. It appears whole, since a task may run twice at once."""
    partial = prepared(path.parent) / f"{path.name}.{uuid.uuid4().hex[:8]}"
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise DistGLMError(f"Can't write to the scratch folder {path.parent.parent}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def require_visible(path: Path) -> None:
    if not path.exists():
        raise DistGLMError(
            f"The scratch file {path} is not visible here. Set distglm.scratch (DASK_DISTGLM__SCRATCH) "
            "to a folder that the client and all workers share."
        )
