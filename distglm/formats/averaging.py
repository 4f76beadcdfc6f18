"""Average the outcome within regions, out of core."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import scipy.sparse
import xarray as xr
from dask.array.core import slices_from_chunks
from dask.task_spec import TaskRef

from distglm.engine.graph import Graph
from distglm.errors import DistGLMError, listing, unknown
from distglm.formats.atlases import Map, Outcomes
from distglm.geometry import Grid, geometry_of, without_geometry
from distglm.storage import reading as stores
from distglm.storage.addresses import is_within
from distglm.storage.writing import check_target, new_store, write_dataset

REGION = "region"

# The regions that some columns touch, and their weighted sums and weights, of shape (2, regions, rows).
Sums = tuple[np.ndarray, np.ndarray]


def regions(
    data: xr.Dataset | str | os.PathLike,
    *,
    atlas: Map | None = None,
    labels: Mapping[int, str] | str | os.PathLike | None = None,
    masks: Map | Sequence[Map] | Mapping[str, Map] = (),
    spheres: Sequence[Sequence[float]] | Mapping[str, Sequence[float]] = (),
    resample: bool = False,
    outcome: str | None = None,
    dim: str | None = None,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> xr.Dataset:
    """Average each observation within regions, skipping missing values.

    Cells count equally, except on a latitude-longitude grid, where they count by the cosine of latitude.

    Parameters
    ----------
    data
        A Dataset or a store.
    atlas
        A file or DataArray of whole numbers, 0 where there is no region.
    labels
        The atlas's names by number, or a table with the columns ``index`` and ``name``.
    masks
        Files or DataArrays, each a region where it is not zero. They may overlap.
    spheres
        Each is ``(x, y, z, radius)`` in millimetres.
    resample
        Accept volumes on another grid of the same space, taking the nearest voxel.
    outcome, dim
        The variable to average, by default the ingested outcome, and its dimension of observations, by
        default the first.
    out, overwrite
        A store to write the result to, and whether to replace one.

    Returns
    -------
    xarray.Dataset
        The outcome on (observation, ``region``) with the covariates. ``region_size`` counts each region's
        cells.
    """
    dataset = data if isinstance(data, xr.Dataset) else stores.open(data)
    if out is not None:
        check_target(out, overwrite)
        if (source := dataset.encoding.get("source")) and is_within(source, out):
            raise DistGLMError(
                f"The averages would replace their own data at {source}. Choose another store."
            )
    values = outcome_of(dataset, outcome, dim)
    dim = str(values.dims[0])
    if REGION in dataset.variables:
        raise DistGLMError(f"The data already have a variable named {REGION!r}. Rename it first.")
    if labels is not None and atlas is None:
        raise DistGLMError("--labels needs an --atlas.")
    space = Outcomes(values.isel({dim: 0}, drop=True), geometry_of(dataset), resample)
    found = [] if atlas is None else list(space.atlas(atlas, labels).items())
    found += [(name, space.mask(mask)) for name, mask in _named_masks(masks)]
    found += [(name, space.sphere(sphere)) for name, sphere in _named_spheres(spheres)]
    members = dict(found)
    if not members or len(members) < len(found):
        raise DistGLMError("Give an atlas, masks or spheres that overlap the data, each with its own name.")
    if empty := [name for name, cells in members.items() if not cells.size]:
        raise DistGLMError(f"The region {listing(empty)} holds none of the data.")

    result = without_geometry(dataset.drop_dims(values.dims[1:]))
    result[values.name] = (
        (dim, REGION),
        _means(values, _weights(list(members.values()), space)),
        values.attrs,
    )
    sizes = [cells.size for cells in members.values()]
    result = result.assign_coords({REGION: np.array(list(members), object), "region_size": (REGION, sizes)})
    result.encoding = {}  # it is no longer what the source holds
    if out is None:
        return result.compute()
    with new_store(out, "data", overwrite) as store:
        write_dataset(result, store)
    return stores.open(out)


def outcome_of(dataset: xr.Dataset, name: str | None, dim: str | None) -> xr.DataArray:
    fields = [str(key) for key, variable in dataset.data_vars.items() if variable.ndim > 1]
    name = name or (fields[0] if len(fields) == 1 else dataset.attrs.get("outcome"))
    if name is None:
        raise DistGLMError(f"Name the outcome to average (--outcome) among {listing(fields) or 'none'}.")
    if name not in fields:
        raise unknown("outcome", name, fields)
    if dim is not None and dim not in dataset[name].dims:
        raise unknown("dimension", dim, dataset[name].dims)
    spatial = getattr(geometry_of(dataset), "dims", ())
    return dataset[name].transpose(dim or min(dataset[name].dims, key=spatial.__contains__), ...)


def _named_masks(masks: Map | Sequence[Map] | Mapping[str, Map]) -> list[tuple[str, Map]]:
    if isinstance(masks, Mapping):
        return list(masks.items())
    return [
        (str(mask.name or f"mask_{number}"), mask)
        if isinstance(mask, xr.DataArray)
        else (Path(Path(mask).name.removesuffix(".gz")).stem, mask)
        for number, mask in enumerate([masks] if isinstance(masks, Map) else masks, 1)
    ]


def _named_spheres(spheres: Sequence | Mapping) -> list[tuple[str, Sequence[float]]]:
    if isinstance(spheres, Mapping):
        return list(spheres.items())
    several = [spheres] if len(spheres) and np.isscalar(spheres[0]) else spheres
    return [("sphere_" + "_".join(f"{number:g}" for number in sphere), sphere) for sphere in several]


def _weights(members: list[np.ndarray], space: Outcomes) -> scipy.sparse.csr_array:
    """Each outcome's weight in each region."""
    cells = np.concatenate(members)
    weights = np.ones(cells.size)
    if isinstance(grid := space.geometry, Grid) and grid.dims[0] in space.template.dims:
        area = xr.Variable(grid.dims[0], np.cos(np.radians(grid.latitude)))
        weights = area.set_dims(dict(space.template.sizes)).values.ravel()[cells]
    owners = np.repeat(np.arange(len(members)), [part.size for part in members])
    return scipy.sparse.csr_array((weights, (cells, owners)), shape=(space.template.size, len(members)))


def _means(values: xr.DataArray, weights: scipy.sparse.csr_array) -> np.ndarray:
    array = (values if values.chunks else values.chunk("auto")).data
    cells = np.arange(weights.shape[0]).reshape(array.shape[1:])
    graph = Graph("averaging regions")
    graph.include(array)
    strips = []
    for index, box in zip(np.ndindex(array.numblocks[1:]), slices_from_chunks(array.chunks[1:]), strict=True):
        part = weights[cells[box].ravel()]
        if part.nnz:  # other chunks are never read
            strips.append((index, graph.share("regions", part)))
    totals = []
    for row in range(array.numblocks[0]):
        sums = [graph.work("sum-regions", _sum, TaskRef((array.name, row, *at)), part) for at, part in strips]
        totals.append(graph.reduce("merge-regions", _merge, sums))
    total, weight = np.concatenate([sums for _, sums in graph.run(totals)], axis=2)
    with np.errstate(invalid="ignore"):
        return (total / weight).T


def _sum(block: np.ndarray, weights: scipy.sparse.csr_array) -> Sums:
    touched, used = np.unique(weights.indices), np.flatnonzero(np.diff(weights.indptr))
    matrix = weights[used][:, touched].T
    values = block.reshape(len(block), -1).T[used]
    absent = np.isnan(values)
    return touched, np.stack([matrix @ np.where(absent, 0, values), matrix @ ~absent])


def _merge(parts: list[Sums]) -> Sums:
    touched = np.unique(np.concatenate([regions for regions, _ in parts]))
    total = np.zeros((2, touched.size, parts[0][1].shape[2]))
    for regions, sums in parts:
        total[:, np.searchsorted(touched, regions)] += sums
    return touched, total
