"""The rows of an updated or merged fit as one Dataset, for the analyses that read them again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.model.grid import Grid
from distglm.model.growth.grids import aligned
from distglm.model.variables import Data, Variables, numbers_or_text


@dataclass(frozen=True)
class Piece:
    """Some rows: the first `n_rows` of `data` (None: all), which lack the variables in `constants`."""

    data: Data
    n_rows: int | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)


def joined(pieces: Sequence[Piece], dim: str, grid: Grid) -> Variables:
    """Lazily, where the pieces are lazy. Only the variables that all of them have are kept."""
    if len(pieces) == 1:
        return aligned(Variables(pieces[0].data), grid)
    datasets = [_dataset(piece, dim, grid) for piece in pieces]
    first, variables = datasets[0], {}
    for name, variable in first.variables.items():
        others = [each.variables.get(name) for each in datasets]
        same = [each for each in others if each is not None and set(each.dims) == set(variable.dims)]
        if dim not in variable.dims:
            variables[name] = variable
        elif len(same) == len(others):
            variables[name] = _concatenated(str(name), same, dim)
    whole = xr.Dataset(variables, attrs=first.attrs)
    return Variables(whole.set_coords([name for name in first.coords if name in variables]))


def _concatenated(name: str, parts: list[xr.Variable], dim: str) -> xr.Variable:
    plain = [each if isinstance(each.dtype, np.dtype) else numbers_or_text(name, each) for each in parts]
    if len({each.dtype.kind for each in plain}) > 1 and any(each.dtype.kind not in "biuf" for each in plain):
        plain = [each.astype(object) for each in plain]
    if any(each.chunks for each in plain):  # Dask can't choose chunks for text
        plain = [each.chunk(-1) if each.dtype.kind == "O" else each for each in plain]
    try:
        return xr.Variable.concat([each.to_base_variable().transpose(*parts[0].dims) for each in plain], dim)
    except ValueError as error:
        raise DistGLMError(f"The parts of {name!r} don't fit together: {error}.") from None


def _dataset(piece: Piece, dim: str, grid: Grid) -> xr.Dataset:
    variables = aligned(Variables(piece.data), grid)
    dataset = variables.dataset
    if variables.frame is not None:
        dataset = dataset.assign(
            {name: variables[name] for name in variables.columns if name not in dataset.coords}
        )
    if dim not in dataset.dims:
        if len(others := set(dataset.dims) - set(grid.dims)) != 1:
            raise DistGLMError(f"Some of them have no dimension {dim!r}.")
        dataset = dataset.rename_dims({others.pop(): dim})
    if piece.n_rows is not None and piece.n_rows < dataset.sizes[dim]:  # a store may have grown since
        dataset = dataset.isel({dim: slice(piece.n_rows)})
    size = dataset.sizes[dim]
    constants = {name: (dim, np.full(size, value)) for name, value in piece.constants.items()}
    return dataset.drop_vars(list(constants), errors="ignore").assign(constants)
