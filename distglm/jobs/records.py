"""The stores that a job writes, each with a record of what made it."""

import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from distglm.errors import DistGLMError
from distglm.jobs.failures import is_transient
from distglm.model.fitted import Fit
from distglm.model.persistence import read_fit, write_analysis
from distglm.storage.chunks import CheckedArray
from distglm.storage.folders import in_parallel
from distglm.storage.reading import OpenStore
from distglm.storage.writing import new_store, write_arrays, write_dataset

GROUP = "job"


@dataclass(frozen=True)
class Recorded:
    store: OpenStore
    record: dict[str, Any]

    @classmethod
    def at(cls, location: str | Path, storage_options: dict | None) -> "Recorded | None":
        """None unless a job wrote a store there."""
        try:
            store = OpenStore.at(location, storage_options)
            return cls(store, store.group(GROUP).attrs.asdict())
        except (DistGLMError, ValueError) as error:
            if is_transient(error):
                raise
            return None

    @cached_property
    def is_whole(self) -> bool:
        """Whether every array and chunk is there. Their contents are checked when they are read."""
        if self.store.manifest is None:
            return False
        groups = {path.rpartition("/")[0] for path in self.store.manifest.arrays}
        arrays = undamaged(lambda: [each for group in groups for each in self.store.arrays(group).values()])
        return arrays is not None and not any(in_parallel(CheckedArray.count_absent, arrays))

    def test(self, number: int, lazy: bool = False) -> xr.Dataset:
        result = self.store.dataset("" if number == 1 else f"tests/{number}")
        result.attrs.pop("other_tests", None)
        return result if lazy else result.compute(scheduler="threads")

    def fit(self) -> Fit:
        return read_fit(self.store, None)


def packed(result: xr.Dataset) -> bytes:
    """A result's store as one file, which takes an object store one request and not hundreds."""
    objects: dict[str, Any] = {}
    write_dataset(result, MemoryStore(objects))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for key in list(objects):
            archive.writestr(key, objects.pop(key).to_bytes())
    return buffer.getvalue()


def unpacked(content: bytes | None) -> xr.Dataset | None:
    """None if it is absent or damaged."""
    try:
        with zipfile.ZipFile(io.BytesIO(content or b"")) as archive:
            objects: Any = {key: Buffer.from_bytes(archive.read(key)) for key in archive.namelist()}
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return None
    return OpenStore.at(MemoryStore(objects)).dataset().compute(scheduler="threads")


def undamaged(read: Callable[[], Any]) -> Any:
    """What `read` gives, or None if what it reads is damaged."""
    try:
        return read()
    except DistGLMError as error:
        if type(error) is not DistGLMError or is_transient(error):
            raise
        return None


def write(
    location: str | Path,
    storage_options: dict | None,
    record: Mapping[str, Any],
    *,
    fit: Fit | None = None,
    tests: Sequence[xr.Dataset] = (),
    data: xr.Dataset | None = None,
    overwrite: bool = True,
    confirm: Callable[[], object] = lambda: None,
) -> Recorded:
    """Write results, or data. `confirm` can still refuse when all is written, and nothing is yet replaced."""
    kind = "data" if data is not None else "dataset" if tests else "fit"
    with new_store(location, kind, overwrite, storage_options) as store:
        if data is not None:
            write_dataset(data, store)
        write_analysis(fit, tests, store)
        write_arrays({}, store, GROUP, dict(record))
        confirm()
    return Recorded(OpenStore.at(location, storage_options), dict(record))
