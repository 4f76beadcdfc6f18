"""What a job reads, how to know it again, and whether it has moved under a run."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError
from distglm.formats.cells import is_table
from distglm.formats.tables import read_table
from distglm.storage import files, identity, reading
from distglm.storage.identity import Change
from distglm.storage.netcdf import is_netcdf
from distglm.storage.stamps import stamps

UNCHANGED = Change("unchanged", 0, 0, "nothing has changed")
_PAIRS = {".hdr": ".img", ".img": ".hdr"}


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def changed(reason: str) -> Change:
    return Change("changed", 0, 0, reason)


class Input:
    """A file or a store that the job file's `key` names. Make it before reading any of it.

    A `bulky` file is known by its size and date, and not by its content.
    """

    def __init__(
        self, key: str, location: str, storage_options: dict | None = None, *, bulky: bool = False
    ) -> None:
        self.key, self.location, self.bulky = key, location, bulky or is_netcdf(location)
        self.storage_options = storage_options if files.is_url(location) else None
        self.address = files.public_address(location)
        if not files.is_url(location) and not os.path.exists(location):
            raise DistGLMError(f"There is nothing at {location}.")
        self.is_file = is_table(Path(self.address)) if files.is_url(location) else os.path.isfile(location)
        self.stamp = self._stamp()

    def has_moved(self) -> bool:
        """Whether anything was written to it since this object was made, even the same values."""
        try:
            return self._stamp() != self.stamp
        except (DistGLMError, FileNotFoundError):
            if files.is_url(self.location):
                raise  # the network may be at fault
            return True

    @cached_property
    def identity(self) -> str:
        if not self.is_file:
            return self.stamp
        if files.is_url(self.location):
            return hashlib.sha256(self._downloaded).hexdigest()
        if self.bulky:
            return digest([(path.stat().st_size, path.stat().st_mtime_ns) for path in self._parts])
        return " ".join(map(_hashed, self._parts))

    def read(self, **table_options: Any) -> xr.Dataset | pd.DataFrame:
        if not self.is_file or is_netcdf(self.location):
            return reading.open(self.location, storage_options=self.storage_options)
        if not files.is_url(self.location):
            return read_table(self.location, **table_options)
        with TemporaryDirectory() as folder:
            (copy := Path(folder, Path(self.address).name)).write_bytes(self._downloaded)
            return read_table(copy, **table_options)

    def snapshot(self, variables: Collection[str], dim: str) -> dict[str, Any]:
        if self.is_file:
            return {"sha256": self.identity}
        return identity.snapshot(self.location, variables, dim, self.storage_options)

    def change_since(self, snapshot: Mapping[str, Any]) -> Change:
        if self.is_file or "sha256" in snapshot:
            return UNCHANGED if snapshot == {"sha256": self.identity} else changed("the table has changed")
        return identity.compare(snapshot, self.location, self.storage_options)

    @cached_property
    def _downloaded(self) -> bytes:
        if (content := files.read_bytes(self.location, self.storage_options)) is None:
            raise DistGLMError(f"There is nothing at {self.address}.")
        return content

    @property
    def _parts(self) -> list[Path]:
        """An Analyze image is two files."""
        path = Path(self.location)
        other = path.with_suffix(_PAIRS[path.suffix]) if path.suffix in _PAIRS else None
        return [path, other] if other and other.is_file() else [path]

    def _stamp(self) -> str:
        if not self.is_file:
            root = reading.OpenStore.at(self.location, self.storage_options).root
            try:
                arrays = {
                    name: [a.metadata.to_dict(), sorted(stamps(a).items())] for name, a in root.arrays()
                }
            except ValueError as error:
                raise DistGLMError(f"{self.address} has damaged metadata: {error}") from error
            return digest(root.attrs.asdict(), arrays)
        if files.is_url(self.location):
            return digest(files.folder_at(self.location, self.storage_options).stat(""))
        return digest(
            [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, self._parts)]
        )


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
