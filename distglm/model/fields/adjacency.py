"""Which outcomes are neighbours, from their geometry, their coordinates or the user's matrices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, listing, unknown
from distglm.geometry import Geometry, Grayordinates, Grid, Masked, Surface, Volume, geometry_of
from distglm.kernels.neighbours import (
    Edges,
    Neighbours,
    lattice_edges,
    positions,
    triangle_edges,
    vertex_areas,
)

# Along how many axes at once a neighbour may lie.
_REACH = {6: 1, 18: 2, 26: 3}
_PLANAR_REACH = {4: 1, 8: 2}
_EXTENTS = ("area", "count")


def neighbours_of(
    labels: xr.Dataset,
    dims: Sequence[str],
    shape: Sequence[int],
    inside: np.ndarray,
    connectivity: int | None = None,
    adjacency: Any = None,
    wrap: bool | str | Sequence[str] | None = None,
    extent: str | None = None,
) -> Neighbours:
    """The graph of the outcomes `inside`.

    Parameters
    ----------
    labels, dims, shape
        The outcomes' coordinates and geometry, and their dimensions.
    inside
        Ascending positions among the outcomes, flattened in C order. Node i is the outcome `inside[i]`.
    connectivity
        Cells of a grid touch by their faces (6, the default), edges too (18) or corners too (26). In a plane,
        4 and 8 may be used.
    adjacency
        A square matrix, dense or sparse, that is non-zero for neighbours: over all outcomes in C order, or
        over the only dimension of that length. Or a mapping from dimensions to such matrices, or to False
        where nothing touches; the other dimensions keep their own neighbours. For grayordinates, its keys
        may be surface structures, with each mesh's matrix or triangles.
    wrap
        The dimensions whose ends touch. By default, a longitude that circles the globe. True means the
        longitude or the only dimension, and False none.
    extent
        `"area"` (the default on meshes; relative on latitude-longitude grids) or `"count"`.
    """
    dims, shape, inside = tuple(dims), tuple(shape), np.asarray(inside)
    if not dims:
        raise DistGLMError("A single outcome has no neighbours, so it forms no clusters.")
    geometry = geometry_along(labels, dims)
    extents = _extents(geometry, dims, shape, inside, extent)
    is_mesh = isinstance(geometry, Surface) or (
        isinstance(geometry, Grayordinates) and bool(geometry.on_surface[geometry.index].any())
    )
    given = _by_dimension(adjacency, geometry, dims, shape)
    if given is None:
        if connectivity is not None or wrap:
            raise DistGLMError(
                "An adjacency for all outcomes leaves nothing for connectivity or wrap to decide."
            )
        whole = _edges_of(adjacency, "the outcomes", math.prod(shape))
        return Neighbours.from_edges([_among(whole, inside, math.prod(shape))], extents, is_mesh)

    graphs: dict[str, list[Edges]] = {}
    for dim, size in zip(dims, shape, strict=True):
        masked = geometry if isinstance(geometry, Masked) and geometry.dim == dim else None
        if dim in given:
            graphs[dim] = _given_edges(given[dim], dim, size, labels.indexes.get(dim), masked)
        elif masked is not None:
            graphs[dim] = _geometry_edges(masked, connectivity, given)
        elif size > 1:
            require_ordered(labels, dim, geometry)

    axes = [axis for axis, dim in enumerate(dims) if dim not in graphs]
    has_voxels = isinstance(geometry, Volume | Grayordinates) and geometry.dim not in given
    if connectivity is not None and not (axes or has_voxels):
        raise DistGLMError(
            "Connectivity applies to grids. These neighbours come from a mesh or an adjacency."
        )
    reach = 1 if has_voxels else _reach(connectivity, sum(shape[axis] > 1 for axis in axes))
    wrapped = wrapped_axes(geometry, dims, wrap, [dims[axis] for axis in axes])
    edges = lattice_edges(shape, inside, axes, reach, wrapped)
    edges += [_along(each, dims.index(dim), shape, inside) for dim, each in graphs.items()]
    return Neighbours.from_edges(edges, extents, is_mesh)


def geometry_along(labels: xr.Dataset, dims: Sequence[str]) -> Geometry | None:
    """The geometry, if these dimensions span it."""
    geometry = geometry_of(labels)
    return geometry if geometry is not None and set(geometry.dims) <= set(dims) else None


def require_ordered(labels: xr.Dataset, dim: str, geometry: Geometry | None) -> None:
    """Refuse a dimension whose coordinate shows that consecutive entries need not be neighbours."""
    index = labels.indexes.get(dim)
    if index is None:
        return
    if isinstance(geometry, Grid) and dim == geometry.dims[1]:
        index = pd.Index(np.unwrap(geometry.longitude, period=360))
    if isinstance(index, pd.CategoricalIndex) and index.ordered:
        index = pd.Index(index.codes)
    if index.dtype.kind not in "fiumM" and not isinstance(
        index, xr.CFTimeIndex | pd.PeriodIndex | pd.IntervalIndex
    ):
        fault = f"holds names ({listing(index, 3)}), which have no order in space"
    elif not (index.is_unique and (index.is_monotonic_increasing or index.is_monotonic_decreasing)):
        fault = "has a coordinate that is not in order"
    elif dim in (Volume.dim, Surface.dim, Grayordinates.dim) and np.ptp(np.diff(index)) > 0:
        fault = "has lost the geometry that says where its entries lie"
    else:
        return
    raise DistGLMError(
        f"The dimension {dim!r} {fault}, so its neighbours are unknown. Clusters can take them from "
        f"adjacency={{{dim!r}: matrix}}, or False in place of the matrix if nothing touches along it."
    )


def wrapped_axes(
    geometry: Geometry | None, dims: Sequence[str], wrap: Any, gridded: Sequence[str]
) -> list[int]:
    """The axes whose ends touch."""
    longitude = [geometry.dims[1]] if isinstance(geometry, Grid) and geometry.dims[1] in gridded else []
    if wrap is None:
        names = longitude if isinstance(geometry, Grid) and geometry.wraps else []
    elif isinstance(wrap, bool | np.bool_):
        names = (longitude or list(gridded)) if wrap else []
        if wrap and len(names) != 1:
            raise DistGLMError(f"Name the dimension to wrap. Available: {listing(gridded) or 'none'}.")
    else:
        names = [wrap] if isinstance(wrap, str) else list(wrap)
    for name in names:
        if name not in gridded:
            raise unknown("dimension to wrap", name, gridded)
    return [dims.index(name) for name in names]


def _reach(connectivity: int | None, n_axes: int) -> int:
    choices = _REACH | (_PLANAR_REACH if n_axes <= 2 else {})
    if connectivity is not None and connectivity not in choices:
        raise DistGLMError(f"The connectivity must be one of {sorted(choices)}, not {connectivity!r}.")
    return 1 if connectivity is None else choices[connectivity]


def _extents(
    geometry: Geometry | None,
    dims: tuple[str, ...],
    shape: tuple[int, ...],
    inside: np.ndarray,
    extent: str | None,
) -> np.ndarray:
    if extent is not None and extent not in _EXTENTS:
        raise unknown("extent", extent, _EXTENTS)
    if (
        extent != "count"
        and isinstance(geometry, Surface)
        and geometry.points is not None
        and geometry.faces is not None
    ):
        areas = vertex_areas(geometry.points, geometry.faces)[geometry.index]
    elif extent != "area":
        return np.ones(inside.size)
    elif isinstance(geometry, Grid):
        areas = np.cos(np.radians(geometry.latitude))
    else:
        raise DistGLMError("Only meshes and latitude-longitude grids have areas. Use extent='count'.")
    return areas[np.unravel_index(inside, shape)[dims.index(geometry.dims[0])]]


def _by_dimension(
    adjacency: Any, geometry: Geometry | None, dims: tuple[str, ...], shape: tuple[int, ...]
) -> Mapping[str, Any] | None:
    """None for a matrix over all outcomes."""
    if adjacency is None:
        return {}
    if isinstance(adjacency, Mapping) and not hasattr(adjacency, "tocoo"):
        names = [*dims, *(geometry.mesh_sizes if isinstance(geometry, Grayordinates) else ())]
        for name in adjacency:
            if name not in names:
                raise unknown("dimension in the adjacency", name, names)
        return adjacency
    matching = [
        dim
        for dim, size in zip(dims, shape, strict=True)
        if len(dims) == 1 or np.shape(adjacency) == (size, size)
    ]
    if len(matching) > 1:
        raise DistGLMError(
            f"The adjacency fits {listing(matching)}. Say which is meant: {{dimension: matrix}}."
        )
    return {matching[0]: adjacency} if matching else None


def _edges_of(matrix: Any, what: str, size: int) -> Edges:
    from scipy import sparse

    if np.shape(matrix) != (size, size):
        raise DistGLMError(
            f"The adjacency of {what} must be a {size} by {size} matrix, not of shape {np.shape(matrix)}."
        )
    entries = sparse.coo_array(matrix if sparse.issparse(matrix) else np.asarray(matrix))
    if not (entries.data >= 0).all():
        raise DistGLMError(
            f"The adjacency of {what} holds negative or missing values. Use 1 for neighbours, else 0."
        )
    return entries.nonzero()


def _given_edges(
    matrix: Any, dim: str, size: int, names: pd.Index | None, masked: Masked | None
) -> list[Edges]:
    if matrix is False:
        return []
    if isinstance(matrix, xr.DataArray) and matrix.ndim == 2 and matrix.indexes:
        rows, *others = matrix.indexes.values()
        if matrix.shape[0] == matrix.shape[1]:
            matrix = pd.DataFrame(matrix.values, rows, others[0] if others else rows)
    if isinstance(matrix, pd.DataFrame) and names is not None and not isinstance(matrix.index, pd.RangeIndex):
        if absent := [name for name in names if name not in matrix.index or name not in matrix.columns]:
            raise DistGLMError(f"The adjacency of {dim!r} lacks a row or a column for {listing(absent)}.")
        matrix = matrix.loc[names, names]
    if isinstance(masked, Surface) and masked.shape[0] != size and np.shape(matrix) == masked.shape * 2:
        return [_among(_edges_of(matrix, "the mesh", masked.shape[0]), masked.index, masked.shape[0])]
    return [_edges_of(matrix, repr(dim), size)]


def _geometry_edges(geometry: Masked, connectivity: int | None, meshes: Mapping[str, Any]) -> list[Edges]:
    if isinstance(geometry, Surface):
        if geometry.faces is None:
            raise DistGLMError(
                "These surface data have no mesh. Ingest them with one (--mesh), or give an adjacency."
            )
        return [_among(triangle_edges(geometry.faces), geometry.index, geometry.shape[0])]
    if not isinstance(geometry, Grayordinates):
        reach = _reach(connectivity, sum(size > 1 for size in geometry.shape))
        return lattice_edges(geometry.shape, geometry.index, range(3), reach)

    edges: list[Edges] = []
    for number, name in enumerate(geometry.structures):
        rows = np.flatnonzero(geometry.structure[geometry.index] == number)
        if not rows.size:
            continue
        elements = geometry.element[geometry.index[rows]]
        if name not in geometry.mesh_sizes:
            found = lattice_edges(geometry.volume_shape or (), elements, range(3), _reach(connectivity, 3))
        elif name in meshes:
            size = geometry.mesh_sizes[name]
            found = [_among(_mesh_edges(meshes[name], name, size), elements, size)]
        else:
            raise DistGLMError(
                f"CIFTI files hold no meshes. Give the triangles of each surface: "
                f"adjacency={{{name!r}: faces, ...}}."
            )
        edges += [(rows[starts], rows[ends]) for starts, ends in found]
    return edges


def _mesh_edges(mesh: Any, name: str, size: int) -> Edges:
    if np.shape(mesh)[1:] != (3,):
        return _edges_of(mesh, name, size)
    faces = np.asarray(mesh)
    if faces.dtype.kind not in "iu" or faces.min() < 0 or faces.max() != size - 1:
        raise DistGLMError(f"The triangles of {name} must number its vertices from 0 to {size - 1}.")
    return triangle_edges(faces)


def _among(edges: Edges, index: np.ndarray, size: int) -> Edges:
    """The edges with both ends in `index`, renumbered."""
    lookup = positions(index, size)
    starts, ends = lookup[edges[0]], lookup[edges[1]]
    kept = (starts >= 0) & (ends >= 0)
    return starts[kept], ends[kept]


def _along(edges: list[Edges], axis: int, shape: tuple[int, ...], inside: np.ndarray) -> Edges:
    """Repeat one dimension's edges at every position along the others."""
    cells = np.moveaxis(np.arange(math.prod(shape), dtype=np.int32).reshape(shape), axis, 0)
    starts, ends = (
        np.concatenate([np.empty(0, np.int32), *(each[side] for each in edges)]) for side in (0, 1)
    )
    return _among((cells[starts].reshape(-1), cells[ends].reshape(-1)), inside, cells.size)
