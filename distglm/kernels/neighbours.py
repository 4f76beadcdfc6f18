"""Which outcomes touch which, as a graph."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Edges = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Neighbours:
    """A symmetric graph in CSR form: node i touches `indices[indptr[i]:indptr[i + 1]]` (both int32).

    `extent` is what each node adds to a cluster's size: 1, or its area.
    """

    indptr: np.ndarray
    indices: np.ndarray
    extent: np.ndarray
    is_mesh: bool = False

    @classmethod
    def from_edges(cls, edges: Sequence[Edges], extent: np.ndarray, is_mesh: bool = False) -> "Neighbours":
        """Edges may repeat and point either way."""
        from scipy import sparse

        none = np.empty(0, np.int32)
        starts, ends = (np.concatenate([none, *(each[side] for each in edges)]) for side in (0, 1))
        graph = sparse.csr_array((starts != ends, (starts, ends)), shape=(extent.size, extent.size))
        graph = graph + graph.T
        graph.eliminate_zeros()
        return cls(
            graph.indptr.astype(np.int32), graph.indices.astype(np.int32), extent.astype(float), is_mesh
        )

    @property
    def size(self) -> int:
        return self.extent.size

    def checked(self, values: np.ndarray) -> np.ndarray:
        """One map, as the compiled kernels need it: they check no bounds."""
        if values.shape != (self.size,):
            raise ValueError(f"Expected a map of shape ({self.size},), not {values.shape}.")
        return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def positions(index: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` cells, its position in `index`, or -1."""
    lookup = np.full(size, -1, np.int32)
    lookup[index] = np.arange(index.size, dtype=np.int32)
    return lookup


def shifted(
    shape: Sequence[int], index: np.ndarray, steps: Sequence[Sequence[int]], wrap: Sequence[int] = ()
) -> list[np.ndarray]:
    """For each step, the position in `index` of the cell that lies that step from each cell, or -1."""
    lookup = positions(index, int(np.prod(shape))).reshape(shape)
    found = []
    for step in steps:
        moved = np.roll(lookup, [-each for each in step], range(len(shape)))
        for axis, each in enumerate(step):
            if each and axis not in wrap:
                np.moveaxis(moved, axis, 0)[-1 if each > 0 else 0] = -1
        found.append(moved.reshape(-1)[index])
    return found


def lattice_edges(
    shape: Sequence[int], index: np.ndarray, axes: Sequence[int], reach: int, wrap: Sequence[int] = ()
) -> list[Edges]:
    """Between the cells `index` of a grid that are one step apart along at most `reach` of the `axes`."""
    moves = [(-1, 0, 1) if axis in axes else (0,) for axis in range(len(shape))]
    steps = [
        step
        for step in itertools.product(*moves)
        if step > (0,) * len(shape) and np.count_nonzero(step) <= reach
    ]
    return [(np.flatnonzero(ends >= 0), ends[ends >= 0]) for ends in shifted(shape, index, steps, wrap)]


def triangle_edges(faces: np.ndarray) -> Edges:
    return faces.reshape(-1), np.roll(faces, 1, axis=1).reshape(-1)


def vertex_areas(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """A third of the area of the triangles that meet at each vertex."""
    a, b, c = np.asarray(points, float)[faces.T]
    areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    return np.bincount(faces.reshape(-1), np.repeat(areas / 3, 3), len(points))
