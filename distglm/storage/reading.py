"""Open Zarr stores as lazy, checked xarray Datasets."""

import os
import posixpath
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.core.indexing import LazilyIndexedArray
from zarr.abc.store import Store

from distglm.errors import DistGLMError, listing
from distglm.storage.adapter import as_store
from distglm.storage.addresses import absolute, is_url, public_address
from distglm.storage.chunks import CheckedArray
from distglm.storage.manifest import VERSION_ATTRIBUTE, Manifest, read_manifest
from distglm.storage.netcdf import is_netcdf, open_netcdf
from distglm.storage.pinning import Pinned, reopening
from distglm.storage.sites import site_at

Location = str | os.PathLike | Store


@dataclass(frozen=True)
class OpenStore:
    """A store opened for reading. `manifest` is None if another program wrote it.

    One that was opened by its address never shows anything of a store that replaced it. `address` holds no
    credentials.
    """

    root: zarr.Group
    manifest: Manifest | None
    address: str | None

    @classmethod
    @reopening
    def at(cls, location: Location, storage_options: dict[str, Any] | None = None) -> "OpenStore":
        address, given = None, location
        try:
            if not isinstance(given, Store):
                location = address = public_address(absolute(given))
                given = as_store(Pinned.at(site_at(given, storage_options)), read_only=True)
            root = zarr.open_group(given, mode="r", use_consolidated=False)
            return cls(root, read_manifest(root), address)
        except PermissionError as error:
            raise DistGLMError(f"Can't read {location}: {error}") from error
        except (FileNotFoundError, NotADirectoryError, zarr.errors.ContainsArrayError) as error:
            raise DistGLMError(f"There is no Zarr group at {location}.") from error
        except ValueError as error:
            raise DistGLMError(f"{location} is not a readable Zarr group: {error}") from error

    def arrays(self, group: str = "") -> dict[str, CheckedArray]:
        """The arrays directly in a group, none of which may be lost."""
        try:
            found = dict(self.group(group).arrays())
        except ValueError as error:
            raise DistGLMError(f"{self.root.store} has damaged metadata: {error}") from error
        listed = self.manifest.arrays if self.manifest else frozenset()
        ours = {posixpath.basename(path) for path in listed if posixpath.dirname(path) == group}
        if lost := sorted(ours - set(found)):
            raise DistGLMError(f"{self.root.store} has lost the array {listing(lost)}.")
        return {name: CheckedArray(array, strict=name in ours) for name, array in found.items()}

    def read_arrays(self, group: str) -> dict[str, np.ndarray]:
        return {
            name: array.read(tuple(slice(0, n) for n in array.shape))
            for name, array in self.arrays(group).items()
        }

    def group(self, path: str) -> zarr.Group:
        node = self.root.get(path) if path else self.root
        if not isinstance(node, zarr.Group):
            raise DistGLMError(f"{self.root.store} has no group {path!r}.")
        return node

    def dataset(self, group: str = "") -> xr.Dataset:
        """One group as a lazy Dataset, with a Dask chunk for each stored chunk."""
        arrays = self.arrays(group)
        try:
            raw = xr.open_zarr(
                self.root.store,
                group=posixpath.join(self.root.path, group) or None,
                chunks=None,
                decode_cf=False,
                consolidated=False,
                create_default_indexes=False,
                zarr_format=self.root.metadata.zarr_format,
            )
        except KeyError as error:
            raise DistGLMError(f"{self.root.store} has arrays without dimension names: {error}") from error
        variables = {name: _checked(raw.variables[name], array) for name, array in sorted(arrays.items())}
        attrs = {key: value for key, value in raw.attrs.items() if key != VERSION_ATTRIBUTE}
        dataset = xr.decode_cf(xr.Dataset(variables, attrs=attrs), decode_timedelta=None)
        for name, variable in dataset.variables.items():
            if name not in dataset.xindexes:
                chunks = dict(zip(variable.dims, arrays[str(name)].block_shape, strict=False))
                variable.data = variable.chunk(chunks, name=f"read-{name}-{uuid.uuid4().hex}").data
        dataset.encoding["source"] = None if group else self.address
        return dataset


def _checked(raw: xr.Variable, array: CheckedArray) -> xr.Variable:
    attrs = dict(raw.attrs)
    is_zarr_default = array.array.metadata.zarr_format == 2 and "scale_factor" not in attrs
    if is_zarr_default and np.array_equal(attrs.get("_FillValue", np.nan), 0):
        # xarray takes Zarr 2's default fill value for a missing marker, but zero is a value.
        del attrs["_FillValue"]
    encoding = {"absent_chunks": 0 if array.strict else array.count_absent()}
    return xr.Variable(raw.dims, LazilyIndexedArray(array), attrs, encoding)


@reopening
def open(location: Location, *, group: str = "", storage_options: dict[str, Any] | None = None) -> xr.Dataset:
    """Open a Zarr store as a lazy Dataset whose chunks are checked when read.

    In a store that distglm wrote, a lost, truncated or corrupt chunk raises `DistGLMError`. In another
    program's store an absent chunk reads as the fill value, and each variable's
    ``encoding["absent_chunks"]`` counts them. Reading from a store that has been replaced since it was
    opened raises too.

    Parameters
    ----------
    location
        A path, an fsspec URL or a Zarr store; or the path of a NetCDF file, whose chunks are not checked.
    group
        A group inside the store.
    storage_options
        Passed to fsspec. They reach the workers, so prefer credentials in the workers' environment.
    """
    if not isinstance(location, Store) and is_netcdf(location) and not is_url(location):
        return open_netcdf(absolute(location), group=group or None, chunks={})
    return OpenStore.at(location, storage_options).dataset(group)
