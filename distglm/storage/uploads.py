"""Let code that can only write local files deliver them to a URL."""

import posixpath
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from distglm.errors import DistGLMError, listing
from distglm.storage.addresses import Address, Options, absolute, is_url, public_address
from distglm.storage.folders import LocalFolder, in_parallel, join
from distglm.storage.remote import RemoteFolder


def upload(
    write: Callable[[Path], object], location: Address, overwrite: bool, storage_options: Options = None
) -> list[str]:
    """Have `write` make a file or a folder, and copy that to a URL. Returns the files' public addresses."""
    assert is_url(location)
    remote = RemoteFolder(absolute(location), storage_options)

    def require_absent(keys: list[str]) -> None:
        if not overwrite and (taken := [join(str(remote), key) for key in keys if remote.stat(key)]):
            raise DistGLMError(
                f"{listing(taken, 3)} already exists. To replace it, pass overwrite=True (--overwrite)."
            )

    require_absent([""])
    with TemporaryDirectory(prefix="distglm-") as aside:
        write(path := Path(aside, posixpath.basename(public_address(location).rstrip("/"))))
        keys = sorted(LocalFolder(path).objects()) if path.is_dir() else [""]
        require_absent(keys)
        in_parallel(lambda key: remote.put(key, (path / key).read_bytes()), keys)
    return [join(str(remote), key) for key in keys]
