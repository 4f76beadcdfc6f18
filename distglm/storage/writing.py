"""Write stores with checksums, all or nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from distglm.errors import DistGLMError
from distglm.storage.addresses import Address, Options, is_url
from distglm.storage.files import refusing
from distglm.storage.folders import Folder
from distglm.storage.inventory import EMPTY, Inventory
from distglm.storage.manifest import read_manifest, version_of, write_manifest
from distglm.storage.publication import Site, Staging
from distglm.storage.sites import site_at

CODECS = (BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec())
_CHUNK_BYTES = 8 * 2**20


def check_target(path: Address, overwrite: bool, storage_options: Options = None) -> None:
    """Refuse a place where a store can't or mustn't be written. Call it before the heavy work."""
    with refusing("write", path):
        site = _prepared(path, storage_options)
        site.require_replaceable(overwrite)
        if is_url(path):
            with site.writer():
                pass  # only a write shows that the server allows one


def tidy(path: Address, storage_options: Options = None) -> None:
    """Finish what a killed writer had committed, and remove what dead ones left. Every write does this."""
    with refusing("write", path):
        site_at(path, storage_options).tidy()


@contextmanager
def new_store(
    path: Address, kind: str, overwrite: bool = False, storage_options: Options = None
) -> Iterator[Any]:
    """Yield a hidden store to fill. It gets a manifest and takes the place of `path` if nothing fails.

    What it yields is a Path for a path and a Zarr store for a URL. Workers can write to either.
    """
    with refusing("write", path):
        site = _prepared(path, storage_options)
        site.require_replaceable(overwrite)
        with site.writer() as writer:
            staging, folder = site.stage(writer, amending=False)
            zarr.create_group(staging)
            yield staging
            after = _inventory(staging, folder)
            after.require_complete(EMPTY, site)
            write_manifest(zarr.open_group(staging), kind, after.arrays)
            site.secure(writer, after.objects)
            writer.take_turn()
            site.recover(writer)
            site.require_replaceable(overwrite)
            site.commit(writer, amending=False)


@contextmanager
def amended_store(path: Address, storage_options: Options = None) -> Iterator[Any]:
    """Yield a writable view of one of our stores, as in `new_store`. Its changes appear at once, or not at all.

    Read the store inside the block: the changes are refused if another writer has changed it since the block
    began. An array that is resized must keep its old values, because those who opened it earlier may read on.
    """
    with refusing("change", path):
        site = _prepared(path, storage_options)
        contents, (_, record) = site.contents(), site.current()
        if record is None:
            raise DistGLMError(
                f"There is no Zarr group at {site}."
                if site.is_vacant()
                else f"{site} was written by another program, so distglm will not change it."
            )

        def require_unchanged() -> None:
            if site.contents() != contents:
                raise DistGLMError(f"{site} was changed by another process meanwhile. Run this again.")

        with site.writer() as writer:
            try:
                staging, folder = site.stage(writer, amending=True)
                read_manifest(zarr.open_group(staging, mode="r"))
                before = _inventory(staging, folder)
            except (OSError, ValueError):
                require_unchanged()  # that is the likely cause, and the clearer message
                raise
            with site.watching(writer, before.arrays) as deleted:
                yield staging
            after = _inventory(staging, folder)
            after.require_complete(before, site)
            rewritten = {*deleted, *after.rewritten_since(before)}
            write_manifest(
                zarr.open_group(staging), record["kind"], after.arrays, version_of(record), rewritten
            )
            site.secure(writer, after.written_since(before))
            writer.take_turn()
            site.recover(writer)
            require_unchanged()
            site.commit(writer, amending=True)


def _prepared(path: Address, storage_options: Options) -> Site:
    site = site_at(path, storage_options)
    site.require_writable()
    site.tidy()
    return site


def _inventory(staging: Staging, folder: Folder) -> Inventory:
    return Inventory.of(zarr.open_group(staging, mode="r", use_consolidated=False), folder)


def write_dataset(dataset: xr.Dataset, store: Staging, group: str = "") -> None:
    """Write a Dataset into a store being filled. Dask variables keep their chunks."""
    dataset = dataset.reset_index(
        [dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)]
    )
    variables = {name: _storable(str(name), variable) for name, variable in dataset.variables.items()}
    clean = xr.Dataset(
        {name: variables[name] for name in dataset.data_vars},
        {name: variables[name] for name in dataset.coords},
        dataset.attrs,
    )
    encoding = {name: {"compressors": CODECS, "chunks": _chunk_shape(v)} for name, v in variables.items()}
    try:
        clean.to_zarr(
            store,
            group=group or None,
            mode="a",
            encoding=encoding,
            consolidated=False,
            zarr_format=3,
            write_empty_chunks=True,
        )
    except (TypeError, NotImplementedError) as error:
        raise DistGLMError(f"The dataset can't be stored in Zarr: {error}") from error


def write_arrays(
    arrays: Mapping[str, np.ndarray], store: Staging, group: str, attrs: dict | None = None
) -> None:
    """Write unlabelled arrays into a group of their own."""
    parent = zarr.create_group(store, path=group, attributes=attrs, overwrite=True)
    for name, values in arrays.items():
        parent.create_array(
            name,
            data=values,
            chunks=_fitting_chunks(values.shape, values.itemsize),
            compressors=CODECS,
            dimension_names=[f"{name}_{axis}" for axis in range(values.ndim)],
            config={"write_empty_chunks": True},
        )


def write_attributes(store: Staging, group: str, attrs: dict[str, Any]) -> None:
    zarr.open_group(store, path=group).attrs.update(attrs)


def _storable(name: str, variable: xr.Variable) -> xr.Variable:
    """Drop inherited encodings, which can corrupt values, and give text a stable data type."""
    if "/" in name:
        raise DistGLMError(f"Zarr can't store a variable named {name!r}. Rename it without the '/'.")
    data, attrs, dtype = variable.data, dict(variable.attrs), variable.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        attrs["levels"] = [str(level) for level in dtype.categories]
    if dtype.kind in "UTO":
        data = _as_text(variable.values)
    elif variable.chunks:
        data = data.rechunk(data.chunksize)
    elif not isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        data = pd.array(data).to_numpy(float, na_value=np.nan)
    return xr.Variable(variable.dims, data, attrs)


def _as_text(values: Any) -> np.ndarray:
    """Object arrays become Zarr's variable-length strings. Missing text is stored as the empty string."""
    values = np.asarray(values, dtype=object)
    if values.size and hasattr(values.flat[0], "calendar"):  # cftime dates, which xarray encodes
        return values
    return np.where(pd.isna(values), "", values.astype(str)).astype(object)


def _chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    if variable.chunks:
        return tuple(max(sizes[0], 1) for sizes in variable.chunks)
    return _fitting_chunks(variable.shape, variable.dtype.itemsize)


def _fitting_chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Halve the longest side until the chunk is small enough."""
    chunks = [max(size, 1) for size in shape]
    while np.prod(chunks) * itemsize > _CHUNK_BYTES and max(chunks) > 1:
        longest = int(np.argmax(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(chunks)
