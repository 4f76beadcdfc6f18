"""Whether two sets of rows have the same outcomes."""

import json
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.model.grid import Grid
from distglm.model.variables import Variables


def aligned(variables: Variables, grid: Grid) -> Variables:
    """With the outcomes in the grid's order, where they have the same labels in another."""
    dataset = variables.dataset
    if variables.frame is not None:
        return variables
    for name in grid.dims:
        own, given = grid.labels.indexes.get(name), dataset.indexes.get(name)
        if own is None or given is None or own.equals(given) or len(own) != len(given):
            continue
        if own.is_unique and given.is_unique and own.isin(given).all():
            dataset = dataset.isel({name: given.get_indexer(own)})
    for key, each in dataset.data_vars.items():
        present = [dim for dim in each.dims if dim in grid.dims]
        if present != (wanted := [dim for dim in grid.dims if dim in present]):
            dataset = dataset.assign({key: each.variable.transpose(..., *wanted)})
    return variables if dataset is variables.dataset else Variables(dataset)


def shared_grid(own: Grid, other: Grid, whose: str, ignored: Collection[str] = ()) -> Grid:
    """Refuse any difference. A coordinate that is no index is dropped if only one of them has it."""

    def refusal(difference: str) -> DistGLMError:
        return DistGLMError(f"The outcomes of {whose} are not the same: {difference}.")

    if (own.dims, own.shape) != (other.dims, other.shape):
        raise refusal(f"their dimensions are {own.sizes} and {other.sizes}")
    if len({json.dumps(each.labels.attrs.get("geometry"), sort_keys=True) for each in (own, other)}) > 1:
        raise refusal("their geometries differ")
    first, second = (each.labels.drop_vars(ignored, errors="ignore") for each in (own, other))
    for name in {*first.coords, *second.coords}:
        if name in first.coords and name in second.coords:
            if not _equal(first[name].variable, second[name].variable):
                raise refusal(f"their coordinate {name!r} differs")
        elif name in own.dims:
            raise refusal(f"only one has a coordinate {name!r}")
    return replace(own, labels=first.drop_vars(set(first.coords) - set(second.coords)))


def _equal(first: xr.Variable, second: xr.Variable) -> bool:
    """Text comes back from a store in another type."""
    if first.dtype.kind in "OUT" and first.dims == second.dims:
        return np.array_equal(first.values.astype(object), second.values.astype(object))
    return first.equals(second)
