"""Write stores with checksums, all or nothing."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from distglm.errors import DistGLMError
from distglm.storage.manifest import write_manifest

CODECS = (BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec())
_CHUNK_BYTES = 8 * 2**20


def check_target(path: str | os.PathLike, overwrite: bool, storage_options: dict | None = None) -> Path:
    """Refuse a place where a store can't or mustn't be written. Call it before the heavy work."""
    if "://" in os.fspath(path):
        raise DistGLMError(f"Stores can be written to local or mounted paths only, not to {path}.")
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not overwrite:
            raise DistGLMError(f"{path} already exists. To replace it, pass overwrite=True (--overwrite).")
        if not any((target / marker).is_file() for marker in ("zarr.json", ".zgroup")):
            raise DistGLMError(f"{path} is not a Zarr store, so it will not be overwritten.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DistGLMError(f"Can't write {path}: {folder} is not a writable folder.")
    return target


@contextmanager
def new_store(
    path: str | os.PathLike, kind: str, overwrite: bool = False, storage_options: dict | None = None
) -> Iterator[Path]:
    """Yield a hidden sibling to fill. It gets a manifest and takes the place of `path` if nothing fails.

    For a URL it will be a zarr Store and not a Path, so scratch files must then go elsewhere.
    """
    target = check_target(path, overwrite)
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        root = zarr.create_group(staging)
        yield staging
        write_manifest(zarr.open_group(root.store), kind)
        check_target(path, overwrite)
        _swap_in(staging, target, overwrite)
    except OSError as error:
        raise DistGLMError(f"Could not write {path}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def amended_store(path: str | os.PathLike, storage_options: dict | None = None) -> Iterator[Path]:
    """Yield a writable view of one of our stores. The changes appear all at once, if nothing fails.

    For a URL it will be a zarr Store and not a Path. An array that grows must keep its old values.
    """
    target = check_target(path, True)
    record = target / "_distglm" / "zarr.json"
    if not record.is_file():
        raise DistGLMError(f"{path} was not written by distglm, so distglm will not change it.")
    version, kind = record.stat().st_ino, str(zarr.open_group(record.parent, mode="r").attrs["kind"])
    with new_store(path, kind, overwrite=True) as staging:
        (staging / "zarr.json").unlink()
        shutil.copytree(target, staging, copy_function=os.link, dirs_exist_ok=True)
        yield staging
        if record.stat().st_ino != version:
            raise DistGLMError(f"{path} was changed by another process meanwhile. Run this again.")


def _swap_in(staging: Path, target: Path, overwrite: bool) -> None:
    if not (overwrite and target.exists()):
        staging.rename(target)  # fails if another writer got there first
        return
    replaced = staging.with_suffix(".replaced")
    target.rename(replaced)
    try:
        staging.rename(target)
    except BaseException:
        replaced.rename(target)
        raise
    shutil.rmtree(replaced, ignore_errors=True)


def write_dataset(dataset: xr.Dataset, store: Path, group: str = "") -> None:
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
    arrays: Mapping[str, np.ndarray], store: Path, group: str, attrs: dict | None = None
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


def write_attributes(store: Path, group: str, attrs: dict[str, Any]) -> None:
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
