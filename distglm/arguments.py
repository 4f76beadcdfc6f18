"""From the files that a command or a job names to the arguments that the library takes."""

import os
from collections.abc import Sequence
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from distglm.errors import DistGLMError
from distglm.findings import space_of
from distglm.model.grid import Grid


def read_matrix(path: str | os.PathLike) -> Any:
    try:
        return sparse.load_npz(path) if os.fspath(path).endswith(".npz") else np.load(path)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise DistGLMError(f"Can't read {path} as a NumPy .npy or SciPy sparse .npz matrix.") from error


def search_region(
    grid: Grid, mask: str | os.PathLike | None, sphere: Sequence[float] | None, resample: bool
) -> str | xr.DataArray | None:
    """The `mask` of `Fit.rft`, from a sphere, an image or a variable's name."""
    if mask is not None and sphere:
        raise DistGLMError("Give a mask or a sphere to search in, not both.")
    if not sphere and not (mask and os.path.isfile(os.path.expanduser(mask))):
        return None if mask is None else os.fspath(mask)
    inside = np.zeros(grid.size, bool)
    space = space_of(grid.array("mask", inside), grid.labels, resample)
    inside[space.sphere(sphere) if sphere else space.mask(mask)] = True
    return grid.array("mask", inside)


def one_table(tables: Sequence[tuple[str, pd.DataFrame]]) -> pd.DataFrame:
    """Several tests' clusters, each row with its test's name."""
    return pd.concat([table.assign(hypothesis=name)[["hypothesis", *table]] for name, table in tables])
