"""Two versions of a small store, the ways from one to the other, and a file system that can be watched."""

import errno
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import xarray as xr
import zarr
from fsspec.implementations.memory import MemoryFileSystem

import distglm as dg
from distglm.storage.files import folder_at
from distglm.storage.writing import amended_store, write_dataset


def version(value, rows=3, extra="old"):
    """Every variable shows `value`, so a mixture of two versions equals neither."""
    return xr.Dataset(
        {"y": (("obs", "u"), np.full((rows, 2), float(value))), extra: ("obs", np.full(rows, float(value)))},
        attrs={"value": value},
    ).chunk(obs=2)


OLD, REPLACED = version(1), version(2, 5, "new")
GROWN = xr.Dataset(
    {"y": (("obs", "u"), np.repeat([[1.0], [1], [1], [2], [2]], 2, axis=1)), "new": REPLACED["new"]},
    attrs={"value": 1},
)


def replace(place):
    dg.save(REPLACED, place, overwrite=True)


def grow(place, meanwhile=lambda: None):
    with amended_store(place) as store:
        root = zarr.open_group(store)
        root["y"].resize((5, 2))
        root["y"][3:] = 2.0
        del root["old"]
        write_dataset(GROWN[["new"]], store)
        meanwhile()


CHANGES = {"replace": (replace, REPLACED), "grow": (grow, GROWN)}


def which(dataset, *candidates):
    dataset = dataset.compute()
    dataset.attrs.pop("distglm_format", None)
    matches = [
        number for number, candidate in enumerate(candidates) if dataset.identical(candidate.compute())
    ]
    assert matches, dataset
    return matches[0]


def plain(place):
    return xr.open_zarr(place, consolidated=False)


def leftovers(place):
    if isinstance(place, Path):
        return [path.name for path in place.parent.iterdir() if path != place]
    return list(folder_at(place).objects("_distglm/writers"))


class Watched(MemoryFileSystem):
    """``watched://``. It calls `before(verb, path)` ahead of each request, which can raise."""

    protocol = "watched"
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    before = staticmethod(lambda verb, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://"))


def _watch(name, verb):
    def request(self, path, *args, **options):
        Watched.before(verb, path)
        return getattr(MemoryFileSystem, name)(self, path, *args, **options)

    setattr(Watched, name, request)


for _name, _verb in {
    "pipe_file": "put",
    "rm_file": "delete",
    "cat_file": "get",
    "info": "stat",
    "ls": "ls",
}.items():
    _watch(_name, _verb)
fsspec.register_implementation("watched", Watched, clobber=True)


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")
