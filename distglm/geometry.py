"""Where each outcome lies: in a volume, on a mesh, among grayordinates or on a latitude-longitude grid.

A Dataset records its geometry in ``attrs["geometry"]`` and in coordinates that do not involve the
observations, so every result inherits it. This module alone reads and writes that convention.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError

ATTRIBUTE = "geometry"
WORLD = ("x_mm", "y_mm", "z_mm")
TEST_DIMS = ("term", "pair", "statistic")  # tell apart a result's tests of one outcome


@dataclass(frozen=True, eq=False, kw_only=True)
class Masked:
    """A space of which only some cells are stored, along the dimension `dim`.

    `index` holds each stored outcome's position in the whole space, flattened in C order.
    """

    dim: ClassVar[str]
    shape: tuple[int, ...]
    index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def dims(self) -> tuple[str, ...]:
        return (self.dim,)

    @property
    def mask(self) -> np.ndarray:
        """True at the stored cells of the whole space."""
        return self.scatter(np.ones(self.index.size, bool), False)

    def scatter(self, values: Any, fill: Any = np.nan) -> np.ndarray:
        """Spread values of shape (..., n_outcomes) over the whole space, giving (..., *shape)."""
        values = np.asarray(values)
        whole = np.full((*values.shape[:-1], int(np.prod(self.shape))), fill, np.result_type(values, fill))
        whole[..., self.index] = values
        return whole.reshape(*values.shape[:-1], *self.shape)

    def gather(self, whole: np.ndarray) -> np.ndarray:
        """The stored cells of an array that covers the whole space."""
        return np.asarray(whole).reshape(-1)[self.index]


@dataclass(frozen=True, eq=False, kw_only=True)
class Volume(Masked):
    """Voxels of a 3-D grid. `affine` maps (i, j, k) to millimetres, in the frame with NIfTI code `space`."""

    dim: ClassVar[str] = "voxel"
    affine: np.ndarray
    space: int = 2

    @property
    def ijk(self) -> np.ndarray:
        return np.column_stack(np.unravel_index(self.index, self.shape))

    def world(self) -> np.ndarray:
        """Millimetre coordinates, of shape (n_outcomes, 3)."""
        return transform(self.affine, self.ijk)


@dataclass(frozen=True, eq=False, kw_only=True)
class Surface(Masked):
    """Vertices of a mesh. `points` and `faces` describe the whole mesh, and are None if none was given."""

    dim: ClassVar[str] = "vertex"
    points: np.ndarray | None = None
    faces: np.ndarray | None = None
    structure: str | None = None

    def world(self) -> np.ndarray:
        """Millimetre coordinates, of shape (n_outcomes, 3)."""
        if self.points is None:
            raise DistGLMError("These surface data have no mesh. Ingest them with one (--mesh).")
        return self.points[self.index]


@dataclass(frozen=True, eq=False, kw_only=True)
class Grayordinates(Masked):
    """CIFTI's mixture of vertices and voxels.

    For every row of the whole file, `structure` is a position in `structures`, and `element` is a vertex
    number (in the structures that `mesh_sizes` lists) or a C-order position in `volume_shape`.
    """

    dim: ClassVar[str] = "grayordinate"
    structures: tuple[str, ...]
    structure: np.ndarray
    element: np.ndarray
    mesh_sizes: dict[str, int]
    volume_shape: tuple[int, ...] | None = None
    affine: np.ndarray | None = None

    @property
    def on_surface(self) -> np.ndarray:
        """For every row of the whole file, whether it is a vertex."""
        return np.array([name in self.mesh_sizes for name in self.structures])[self.structure]

    def world(self) -> np.ndarray:
        """Millimetre coordinates, of shape (n_outcomes, 3); NaN for vertices, as CIFTI holds no meshes."""
        points = np.full((self.index.size, 3), np.nan)
        if self.affine is not None and self.volume_shape is not None:
            voxels = ~self.on_surface[self.index]
            ijk = np.unravel_index(self.element[self.index[voxels]], self.volume_shape)
            points[voxels] = transform(self.affine, np.column_stack(ijk))
        return points


@dataclass(frozen=True, eq=False, kw_only=True)
class Grid:
    """A latitude-longitude grid, stored whole. `dims` names those two dimensions, in that order."""

    dims: tuple[str, str]
    latitude: np.ndarray
    longitude: np.ndarray

    @property
    def wraps(self) -> bool:
        """Whether the last longitude neighbours the first."""
        if self.longitude.size < 3:
            return False
        steps = (np.diff(self.longitude, append=self.longitude[0]) + 180) % 360 - 180
        return bool(np.allclose(steps, steps[0], rtol=0.01))


Geometry = Volume | Surface | Grayordinates | Grid


def transform(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a 4 by 4 affine to points of shape (n, 3)."""
    return points @ affine[:3, :3].T + affine[:3, 3]


def places(geometry: Masked) -> dict[str, np.ndarray]:
    """Where each stored outcome lies, as columns of a table."""
    place: dict[str, np.ndarray] = {}
    if isinstance(geometry, Volume):
        place |= zip("ijk", geometry.ijk.T, strict=True)
    if isinstance(geometry, Grayordinates):
        place["structure"] = np.array(geometry.structures)[geometry.gather(geometry.structure)]
        place["vertex"] = geometry.gather(np.where(geometry.on_surface, geometry.element, -1))
    if isinstance(geometry, Volume | Grayordinates) or (
        isinstance(geometry, Surface) and geometry.points is not None
    ):
        place |= zip(WORLD, geometry.world().T, strict=True)
    return place


def with_geometry(dataset: xr.Dataset, geometry: Volume | Surface | Grayordinates) -> xr.Dataset:
    """Record a geometry in a Dataset. A `Grid` needs no record: its coordinates are enough."""
    coords: dict[str, Any] = {geometry.dim: geometry.index}
    record: dict[str, Any] = {"shape": [int(size) for size in geometry.shape]}
    if isinstance(geometry, Volume):
        record |= {"kind": "volume", "affine": geometry.affine.tolist(), "space": geometry.space}
    elif isinstance(geometry, Surface):
        record |= {"kind": "surface", "structure": geometry.structure}
        if geometry.points is not None:
            coords["mesh_points"] = (("mesh_vertex", "mesh_axis"), geometry.points)
            coords["mesh_faces"] = (("mesh_face", "mesh_corner"), geometry.faces)
    else:
        record |= {
            "kind": "grayordinates",
            "structures": list(geometry.structures),
            "mesh_sizes": geometry.mesh_sizes,
            "volume_shape": geometry.volume_shape and [int(size) for size in geometry.volume_shape],
            "affine": None if geometry.affine is None else geometry.affine.tolist(),
        }
        coords["cifti_structure"] = ("cifti_row", geometry.structure)
        coords["cifti_element"] = ("cifti_row", geometry.element)
    return dataset.assign_coords(coords).assign_attrs({ATTRIBUTE: record})


def without_geometry(dataset: xr.Dataset) -> xr.Dataset:
    """Drop the record, and the coordinates that describe the whole space."""
    bare = dataset.drop_vars(
        ["mesh_points", "mesh_faces", "cifti_structure", "cifti_element"], errors="ignore"
    )
    bare.attrs = {key: value for key, value in dataset.attrs.items() if key != ATTRIBUTE}
    return bare


def geometry_of(dataset: xr.Dataset) -> Geometry | None:
    """The geometry of a store or a result, or None. It follows any selection of the outcomes."""
    record = dataset.attrs.get(ATTRIBUTE)
    if not isinstance(record, dict):
        return _grid_of(dataset)
    kinds: dict[str, type[Masked]] = {"volume": Volume, "surface": Surface, "grayordinates": Grayordinates}
    if record.get("kind") not in kinds:
        raise DistGLMError(f"Unknown kind of geometry {record.get('kind')!r}. Upgrade distglm.")
    kind = kinds[record["kind"]]
    if kind.dim not in dataset.xindexes:
        return None

    def values(name: str) -> Any:
        return dataset[name].values if name in dataset.coords else None

    shape, index = tuple(record["shape"]), values(kind.dim)
    affine: Any = None if record.get("affine") is None else np.array(record["affine"], float)
    if kind is Volume:
        return Volume(shape=shape, index=index, affine=affine, space=record.get("space", 2))
    if kind is Surface:
        points, faces = values("mesh_points"), values("mesh_faces")
        return Surface(
            shape=shape, index=index, points=points, faces=faces, structure=record.get("structure")
        )
    return Grayordinates(
        shape=shape,
        index=index,
        structures=tuple(record["structures"]),
        structure=values("cifti_structure"),
        element=values("cifti_element"),
        mesh_sizes=record["mesh_sizes"],
        volume_shape=record["volume_shape"] and tuple(record["volume_shape"]),
        affine=affine,
    )


def _grid_of(dataset: xr.Dataset) -> Grid | None:
    def find(names: tuple[str, str], units: str) -> str | None:
        for name in map(str, dataset.xindexes):
            axis = dataset[name]
            if axis.dtype.kind in "fiu" and (name.lower() in names or axis.attrs.get("units") == units):
                return name
        return None

    rows, columns = find(("lat", "latitude"), "degrees_north"), find(("lon", "longitude"), "degrees_east")
    if rows is None or columns is None:
        return None
    latitude, longitude = (dataset[name].values.astype(float) for name in (rows, columns))
    return Grid(dims=(rows, columns), latitude=latitude, longitude=longitude)
