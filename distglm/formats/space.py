"""The mask and the mesh of a cohort's images: the user's, or those of the store that they extend."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from distglm.errors import DistGLMError
from distglm.formats.brain import read_mesh
from distglm.formats.existing import Existing
from distglm.formats.headers import Header, Layout
from distglm.formats.images import Opener, naming, single_frame
from distglm.formats.options import Options
from distglm.geometry import Surface


@dataclass(frozen=True)
class Space:
    """`cells` is the mask of a store, as C-order indices."""

    mask: Path | None
    mesh: Surface | None
    opener: Opener = field(default_factory=Opener)
    cells: np.ndarray | None = None

    @classmethod
    def load(cls, mask: str | os.PathLike | None, mesh: str | os.PathLike | None) -> "Space":
        mask_path = None if mask is None else Path(mask).expanduser().absolute()
        if mesh is None:
            return cls(mask_path, None)
        with naming(path := Path(mesh).expanduser()):
            return cls(mask_path, read_mesh(path))

    @property
    def n_vertices(self) -> int | None:
        return self.mesh.shape[0] if self.mesh else None

    @classmethod
    def of_ingest(cls, options: Options, old: Existing | None) -> "Space":
        given = cls.load(options.mask, options.mesh)
        mask, mesh, opener = (
            given.mask,
            given.mesh,
            Opener(options.variable, options.dim, None, given.n_vertices),
        )
        if old is None:
            return cls(mask, mesh, opener)
        own = old.geometry if isinstance(old.geometry, Surface) and old.geometry.points is not None else None
        if mesh and not (own and _same_mesh(mesh, own)):
            raise DistGLMError(f"{old.path} was not ingested with the mesh {options.mesh}. Leave out --mesh.")
        opener = replace(opener, n_vertices=own.shape[0] if own else None, expected=old.layout)
        cells, given = np.flatnonzero(old.coverage[0]), cls(mask, own, opener)
        if mask and not np.array_equal(given.inside(old.layout), cells):
            raise DistGLMError(f"{old.path} was not ingested with the mask {mask}. Leave out --mask.")
        return replace(given, cells=cells)

    def problems(self, headers: Sequence[Header]) -> list[str]:
        if not headers:
            return []
        layout, problems = headers[0].layout, []
        if self.mesh and (why := Layout(self.mesh.shape, self.mesh).difference(layout)):
            problems.append(f"The mesh {why} as the images do.")
        try:
            self.inside(layout)
        except DistGLMError as error:
            problems.append(str(error))
        return problems

    def inside(self, layout: Layout) -> np.ndarray:
        """The C-order indices of the cells in the mask."""
        if self.cells is not None:
            return self.cells
        if self.mask is None:
            return np.arange(layout.size)
        header = Opener(n_vertices=self.n_vertices).header(self.mask)
        if why := header.layout.difference(layout):
            raise DistGLMError(f"The mask {self.mask} {why}.")
        index = np.flatnonzero(np.nan_to_num(single_frame(header)))
        if not index.size:
            raise DistGLMError(f"The mask {self.mask} is empty.")
        return index


def _same_mesh(ours: Surface, theirs: Surface) -> bool:
    assert ours.points is not None and theirs.points is not None
    same_faces = ours.shape == theirs.shape and np.array_equal(ours.faces, theirs.faces)  # type: ignore[arg-type]
    return same_faces and np.allclose(ours.points, theirs.points, rtol=0, atol=1e-3)
