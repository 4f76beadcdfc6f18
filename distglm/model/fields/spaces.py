"""The two kinds of space that a random field lives in: a regular lattice, or a mesh."""

from dataclasses import dataclass

import numpy as np

from distglm.errors import DistGLMError, listing
from distglm.geometry import Grayordinates, Surface, Volume
from distglm.geometry import Grid as Globe
from distglm.kernels import resels
from distglm.kernels.resels import Region, Triangulation
from distglm.model.fields.adjacency import geometry_along, require_ordered, wrapped_axes
from distglm.model.grid import Grid

# Below this FWHM, in cells, clusters are too few cells for their size to follow the theory.
SMALLEST_FWHM = 1.5


@dataclass(frozen=True)
class Lattice:
    """The cells `index` of a grid, with one smoothness along each axis. `edges` is grouped by axis."""

    shape: tuple[int, ...]
    index: np.ndarray
    wrap: list[int]
    edges: np.ndarray
    counts: list[int]
    axes: tuple[str, ...]
    spacing: np.ndarray
    units: str

    def steps(self, correlations: np.ndarray, df: np.ndarray) -> np.ndarray:
        """The length of a step along each axis, in FWHM; NaN where the outcomes take none."""
        cuts = np.cumsum(self.counts)[:-1]
        pairs = zip(np.split(correlations, cuts), np.split(df, cuts), strict=True)
        steps = np.sqrt([resels.roughness(*pair) for pair in pairs])
        _require_estimate(bool(np.isfinite(steps[np.array(self.counts) > 0]).all()))
        return steps

    def fwhm(self, correlations: np.ndarray, df: np.ndarray) -> np.ndarray:
        return self.spacing / self.steps(correlations, df)

    def region(self, correlations: np.ndarray, df: np.ndarray, searched: np.ndarray) -> Region:
        return resels.lattice_region(
            self.shape, self.index[searched], self.steps(correlations, df), self.wrap
        )

    def fwhm_in_cells(self, correlations: np.ndarray, df: np.ndarray) -> float:
        """Along the roughest axis."""
        return float(1 / np.nanmax(self.steps(correlations, df)))


@dataclass(frozen=True)
class Mesh:
    """Triangles, with a smoothness for each edge."""

    triangulation: Triangulation
    points: np.ndarray
    units: str
    axes = ("surface",)

    @property
    def edges(self) -> np.ndarray:
        return self.triangulation.edges

    def fwhm(self, correlations: np.ndarray, df: np.ndarray) -> np.ndarray:
        """The side of a resel's mean area, allowing for a chord being shorter than its arc."""
        step, mesh = 1 / self.fwhm_in_cells(correlations, df), self.triangulation
        chord = resels.chord_lengths(np.exp(-resels.ROUGHNESS * step**2 / 2))
        area = mesh.areas(np.linalg.norm(np.subtract(*self.points[self.edges]), axis=1)).sum()
        with np.errstate(all="ignore"):
            return np.sqrt([area / mesh.areas(self._lengths(correlations, df)).sum()]) * chord / step

    def region(self, correlations: np.ndarray, df: np.ndarray, searched: np.ndarray) -> Region:
        return self.triangulation.region(self._lengths(correlations, df), searched)

    def fwhm_in_cells(self, correlations: np.ndarray, df: np.ndarray) -> float:
        roughness = resels.roughness(correlations, df)
        _require_estimate(np.isfinite(roughness))
        return roughness**-0.5

    def _lengths(self, correlations: np.ndarray, df: np.ndarray) -> np.ndarray:
        """Edges with too few shared rows to tell get the typical length."""
        usable = np.isfinite(correlations) & (df >= resels.SMALLEST_DF)
        _require_estimate(bool(usable.any()))
        return resels.chord_lengths(np.where(usable, correlations, correlations[usable].mean()))


def space_of(grid: Grid, inside: np.ndarray) -> Lattice | Mesh:
    """The space of the outcomes with the flat positions `inside`, which become its nodes."""
    space = _space(grid, inside)
    if not space.edges.size:
        raise DistGLMError("Smoothness needs neighbouring outcomes that have results, and there are none.")
    return space


def _space(grid: Grid, inside: np.ndarray) -> Lattice | Mesh:
    geometry = geometry_along(grid.labels, grid.dims)
    long = [dim for dim, size in grid.sizes.items() if size > 1]
    if not long:
        raise DistGLMError("A single outcome has no smoothness.")
    if isinstance(geometry, Grayordinates):
        raise DistGLMError(
            "Random field theory needs one volume or one mesh, not grayordinates. Use permute."
        )
    if len(long) > 3 or (isinstance(geometry, Volume | Surface) and long != [geometry.dim]):
        raise DistGLMError(
            f"Random field theory covers a volume, a mesh or up to three dimensions, not {listing(long)}. Use permute."
        )
    if isinstance(geometry, Volume):
        spacing = np.linalg.norm(geometry.affine[:3, :3], axis=0)
        return _lattice(geometry.shape, geometry.index[inside], [], tuple("ijk"), spacing, "mm")
    if isinstance(geometry, Surface):
        points = np.asarray(geometry.world(), float)[inside]
        assert geometry.faces is not None
        return Mesh(Triangulation.of(geometry.faces, geometry.index[inside], geometry.shape[0]), points, "mm")

    for dim in long:
        require_ordered(grid.labels, dim, geometry)
    if isinstance(geometry, Globe) and set(long) == set(geometry.dims):
        # Its cells narrow towards the poles, so no one smoothness in cells would do.
        points, faces = resels.globe(geometry.latitude, geometry.longitude, geometry.wraps)
        position = dict(zip(grid.dims, np.unravel_index(inside, grid.shape), strict=True))
        index = position[geometry.dims[0]] * geometry.longitude.size + position[geometry.dims[1]]
        return Mesh(Triangulation.of(faces, index, len(points)), points[index], "km")
    shape = tuple(size for size in grid.shape if size > 1)
    return _lattice(
        shape, inside, wrapped_axes(geometry, long, None, long), tuple(long), np.ones(len(long)), "cells"
    )


def _lattice(
    shape: tuple[int, ...],
    index: np.ndarray,
    wrap: list[int],
    axes: tuple[str, ...],
    spacing: np.ndarray,
    units: str,
) -> Lattice:
    edges = resels.axis_edges(shape, index, wrap)
    joined = np.concatenate([np.array(each, np.int32) for each in edges], axis=1)
    return Lattice(shape, index, wrap, joined, [starts.size for starts, _ in edges], axes, spacing, units)


def _require_estimate(possible: bool) -> None:
    if not possible:
        raise DistGLMError(
            f"Smoothness needs at least {resels.SMALLEST_DF} residual degrees of freedom in the observations "
            "that neighbouring outcomes share."
        )
