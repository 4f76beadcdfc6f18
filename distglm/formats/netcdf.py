"""Read one variable of a NetCDF file as frames."""

import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from distglm import settings
from distglm.errors import DistGLMError, listing, unknown
from distglm.formats.headers import Header, Layout, float_type
from distglm.geometry import geometry_of
from distglm.storage.netcdf import open_netcdf

_LIBRARY = threading.Lock()  # the NetCDF C library is not thread-safe, and xarray guards only its reads
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")


def netcdf_header(
    path: Path, variable: str | None, dim: str | None, stacked: tuple[str, ...] | None
) -> Header:
    """A file's frames lie along `dim`. Without it, a file is one frame unless `stacked` is given.

    `stacked` lists likely names of the dimension of frames; failing those, it is the first that is
    neither latitude nor longitude.
    """
    with _LIBRARY, open_netcdf(path) as dataset:
        variable = variable or _only_field(dataset, path)
        if variable not in dataset.data_vars:
            raise unknown("variable", variable, dataset.data_vars)
        values = dataset[variable]
        if dim is None and stacked is not None:
            spatial = getattr(geometry_of(dataset), "dims", ())
            likely = [*stacked, *sorted(map(str, values.dims), key=spatial.__contains__)]
            dim = next(name for name in likely if name in values.dims)
        if dim is not None and dim not in values.dims:
            raise unknown("dimension", dim, values.dims)
        dims = tuple(str(name) for name in values.dims if name != dim)
        coords = {
            name: coord for name, coord in values.coords.items() if coord.dims and dim not in coord.dims
        }
        along = [
            name for name, other in dataset.variables.items() if other.dims == (dim,) and name != variable
        ]
        return Header(
            path,
            Layout(tuple(values.sizes[name] for name in dims), dims=dims, coords=_loaded(dataset, coords)),
            values.sizes[dim] if dim else 1,
            float_type(values.dtype),
            partial(_frames, path, variable, dim),
            dim=dim,
            along=_loaded(dataset, along) if dim else None,
            attrs=_kept(values.attrs),
        )


def _only_field(dataset: xr.Dataset, path: Path) -> str:
    numeric = {
        str(name): v.ndim for name, v in dataset.data_vars.items() if v.dtype.kind in "biuf" and v.ndim
    }
    fields = [name for name, ndim in numeric.items() if ndim == max(numeric.values())]
    if len(fields) != 1:
        raise DistGLMError(f"Choose the variable of {path} (--variable) among {listing(fields) or 'none'}.")
    return fields[0]


def _kept(attrs: dict) -> dict[str, str]:
    return {key: str(attrs[key]) for key in _KEPT_ATTRIBUTES if key in attrs}


def _loaded(dataset: xr.Dataset, names: Any) -> xr.Dataset:
    def load(variable: xr.Variable) -> tuple:
        values = variable.values
        return (
            variable.dims,
            np.char.decode(values) if values.dtype.kind == "S" else values,
            _kept(variable.attrs),
        )

    return xr.Dataset(coords={name: load(dataset.variables[name]) for name in names})


def _frames(path: Path, variable: str, dim: str | None) -> Iterator[np.ndarray]:
    with _LIBRARY:
        dataset = open_netcdf(path)
    try:
        values = dataset.variables[variable]
        count = values.sizes[dim] if dim else 1
        step = max(settings.block_bytes() // 4 * count // max(values.nbytes, 1), 1)
        for start in range(0, count, step):
            with _LIBRARY:
                block = values.isel({dim: slice(start, start + step)}).load() if dim else values.load()
            yield from (
                block.transpose(dim, ...).values.reshape(block.sizes[dim], -1)
                if dim
                else [block.values.ravel()]
            )
    finally:
        with _LIBRARY:
            dataset.close()
