"""The size of a search region in resolution elements, from the residuals' correlations along its edges."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # loads the slow scipy.optimize only when it is used
from scipy import special

from distglm.kernels.euler import ROUGHNESS
from distglm.kernels.neighbours import Edges, positions, shifted, triangle_edges

SMALLEST_DF = 4
_LEAST_CORRELATION = 1e-3  # that of independent neighbours, which would otherwise have no finite roughness


@dataclass(frozen=True)
class Region:
    """Resel counts in 0 to 3 dimensions, and each node's share of the highest."""

    resels: np.ndarray
    node_resels: np.ndarray


def roughness(correlations: np.ndarray, df: np.ndarray) -> float:
    """(step / FWHM)^2 of a Gaussian autocorrelation, from sample correlations across one step; else NaN."""
    usable = np.isfinite(correlations) & (df >= SMALLEST_DF)
    if not usable.any():
        return np.nan
    # Sample correlations fall short by a part in df - 2.
    mean, v = correlations[usable].mean(), 2 + 1 / np.mean(1 / (df[usable] - 2))

    def expected(rho: float) -> float:
        if v > 200:
            return rho * (1 - (1 - rho**2) / (2 * (v - 2)))
        return rho * 2 / v * special.poch(v / 2, 0.5) ** 2 * special.hyp2f1(0.5, 0.5, v / 2 + 1, rho**2)

    low, high = _LEAST_CORRELATION, 1 - 1e-12
    rho = (
        low
        if mean <= expected(low)
        else high
        if mean >= expected(high)
        else scipy.optimize.brentq(lambda r: expected(r) - mean, low, high, xtol=1e-15)
    )
    return float(-2 * np.log(rho) / ROUGHNESS)


def axis_edges(shape: Sequence[int], index: np.ndarray, wrap: Sequence[int]) -> list[Edges]:
    """For each axis, the pairs of the cells `index` that are one step apart along it."""
    steps = np.eye(len(shape), dtype=int).tolist()
    return [(np.flatnonzero(ends >= 0), ends[ends >= 0]) for ends in shifted(shape, index, steps, wrap)]


def lattice_region(
    shape: Sequence[int], index: np.ndarray, steps: np.ndarray, wrap: Sequence[int] = ()
) -> Region:
    """The cells `index` of a grid whose steps measure `steps` FWHM (Worsley et al. 1996).

    Each point, edge, square and cube of the region adds the intrinsic volumes of its interior.
    """
    mask = (positions(index, int(np.prod(shape))) >= 0).reshape(shape)
    resels, spanned = np.zeros(4), []
    for size in range(min(len(shape), 3) + 1):
        for axes in itertools.combinations(range(len(shape)), size):
            cells = mask
            for axis in axes:
                cells = cells & np.roll(cells, -1, axis)
                if axis not in wrap:
                    np.moveaxis(cells, axis, 0)[-1] = False
            if count := np.count_nonzero(cells):
                # The coefficients of prod(step * t - 1), from the lowest power of t.
                volumes = np.ones(1)
                for axis in axes:
                    volumes = np.convolve(volumes, [-1, steps[axis]])
                resels[: size + 1] += count * volumes
                spanned.append((size, count, axes))
    return Region(resels, np.full(index.size, np.prod(steps[list(max(spanned)[2])])))


@dataclass(frozen=True)
class Triangulation:
    """Distinct edges, as their two nodes, and the three edges and the three nodes of each triangle."""

    edges: np.ndarray
    sides: np.ndarray
    corners: np.ndarray

    @classmethod
    def of(cls, faces: np.ndarray, index: np.ndarray, size: int) -> "Triangulation":
        """Of the vertices `index` among the `size` of a mesh."""
        corners = positions(index, size)[faces].astype(np.int64)
        low, high = np.sort(triangle_edges(corners), axis=0)
        kept = (low >= 0) & (low != high)
        keys, numbers = np.unique((low * size + high)[kept], return_inverse=True)
        sides = np.full(low.size, -1)
        sides[kept] = numbers
        whole = kept.reshape(-1, 3).all(axis=1)
        return cls(np.array(np.divmod(keys, size)), sides.reshape(-1, 3)[whole], corners[whole])

    def areas(self, lengths: np.ndarray) -> np.ndarray:
        """Of each triangle, by Heron's formula."""
        a, b, c = np.square(lengths[self.sides].T)
        return np.sqrt(np.maximum(4 * a * b - (a + b - c) ** 2, 0)) / 4

    def region(self, lengths: np.ndarray, searched: np.ndarray) -> Region:
        """The nodes `searched` (booleans), given each edge's length in FWHM (Worsley et al. 1999)."""
        edges, triangles = searched[self.edges].all(axis=0), searched[self.corners].all(axis=1)
        areas = self.areas(lengths)
        triangles_on = np.bincount(self.sides[triangles].reshape(-1), minlength=lengths.size)
        euler = int(searched.sum()) - int(edges.sum()) + int(triangles.sum())
        resels = np.array([euler, lengths @ (edges - triangles_on / 2), areas[triangles].sum(), 0.0])
        shares = np.bincount(
            self.corners[triangles].reshape(-1), np.repeat(areas[triangles] / 3, 3), searched.size
        )
        return Region(resels, shares[searched])


def chord_lengths(correlations: np.ndarray) -> np.ndarray:
    """In FWHM, the distances between residuals of unit length."""
    return np.sqrt(np.maximum(2 - 2 * correlations, 0) / ROUGHNESS)


def globe(latitude: np.ndarray, longitude: np.ndarray, wraps: bool) -> tuple[np.ndarray, np.ndarray]:
    """A latitude-longitude grid as a mesh: its points in kilometres, in C order, and its triangles."""
    north, east = np.meshgrid(np.radians(latitude), np.radians(longitude), indexing="ij")
    points = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)
    cells = np.arange(north.size).reshape(north.shape)
    cells = np.column_stack([cells, cells[:, 0]]) if wraps else cells
    a, b, c, d = cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]
    return 6371.0 * points.reshape(-1, 3), np.stack([a, b, c, b, d, c], axis=-1).reshape(-1, 3)
