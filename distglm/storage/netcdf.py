"""Open NetCDF files lazily."""

import os
from typing import Any

import xarray as xr

from distglm.errors import DistGLMError


def is_netcdf(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(
        (".nc", ".nc4", ".cdf", ".netcdf")
    )


def open_netcdf(path: str | os.PathLike, **options: Any) -> xr.Dataset:
    try:
        return xr.open_dataset(
            path, engine="netcdf4", decode_coords="all", decode_timedelta=False, cache=False, **options
        )
    except (OSError, ValueError) as error:
        raise DistGLMError(f"Can't read {path} as NetCDF: {error}") from error
