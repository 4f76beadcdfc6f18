"""Single files at a path or a URL, written atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distglm.errors import DistGLMError
from distglm.storage.addresses import Address, Options, absolute, child, is_url, is_within, public_address
from distglm.storage.folders import LocalFolder
from distglm.storage.remote import RemoteFolder

__all__ = [
    "child",
    "folder_at",
    "is_url",
    "is_within",
    "public_address",
    "read_bytes",
    "remove_tree",
    "write_bytes",
]


def folder_at(location: Address, storage_options: Options = None) -> LocalFolder | RemoteFolder:
    address = absolute(location)
    return RemoteFolder(address, storage_options) if is_url(address) else LocalFolder(Path(address))


def write_bytes(location: Address, data: bytes, storage_options: Options = None) -> None:
    """Create or replace a file, and any folders above it. A reader sees all of the old or all of the new."""
    with refusing("write", location):
        folder_at(location, storage_options).put("", data)


def read_bytes(location: Address, storage_options: Options = None) -> bytes | None:
    """A file's content, or None if there is no such file."""
    with refusing("read", location):
        return folder_at(location, storage_options).get("")


def remove_tree(location: Address, storage_options: Options = None) -> None:
    """Remove a file, or a folder with all that it holds, if it is there. A bucket is refused."""
    folder = folder_at(location, storage_options)
    require_below_root(folder)
    with refusing("remove", location):
        folder.remove_tree("")
        folder.delete("")


def require_below_root(folder: LocalFolder | RemoteFolder) -> None:
    if isinstance(folder, RemoteFolder):
        path = folder.path().strip("/")
        if not path or (folder.fs.async_impl and "/" not in path):
            raise DistGLMError(
                f"{folder} is a whole bucket. Name a place in it, such as {folder / 'results.zarr'}."
            )


@contextmanager
def refusing(verb: str, location: Address) -> Iterator[None]:
    """Turn a disk's errors into refusals that name the place."""
    try:
        yield
    except OSError as error:
        raise DistGLMError(f"Can't {verb} {public_address(location)}: {error}") from error
