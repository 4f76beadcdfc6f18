"""Turn data chunked by observation into panels, with one read of the source and one trip through scratch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distglm import settings
from distglm.engine.design_rows import span
from distglm.engine.graph import Graph
from distglm.engine.plan import Plan, Reader, Strip, even_edges, slices, split
from distglm.engine.scratch import Scratch, new_file, require_visible
from distglm.engine.source import Box, Source
from distglm.errors import DistGLMError

_FILES_PER_PANEL = 256  # at most, or opening them would take longer than reading them


@dataclass(frozen=True)
class Staged:
    """The kept outcomes, side by side. Each band of an old strip's rows is a file of its panels' tiles."""

    folder: Path
    bands: Sequence[slice]
    starts: np.ndarray  # of each old strip
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands[-1].stop, int(self.starts[-1])

    def __getitem__(self, box: Box) -> np.ndarray:
        columns = box[1]
        number = int(np.searchsorted(self.starts, columns.start, side="right")) - 1
        out = np.empty((self.shape[0], columns.stop - columns.start), self.dtype)
        for band in self.bands:
            require_visible(path := _path(self.folder, number, band))
            with path.open("rb") as file:
                file.seek((columns.start - self.starts[number]) * _height(band) * self.dtype.itemsize)
                if file.readinto(out[band].data) != out[band].nbytes:
                    raise DistGLMError(f"The scratch file {path} is truncated.")
        return out[box[0]]


def _path(folder: Path, strip_number: int, band: slice) -> Path:
    return folder / f"strip-{strip_number}-rows-{band.start}"


def _height(rows: slice) -> int:
    return rows.stop - rows.start


def _stage(reader: Reader, slabs: Sequence[slice], edges: np.ndarray, path: Path) -> None:
    band = span(slabs)
    with new_file(path) as file:
        for slab in slabs:
            values = reader.read(slab)
            for tile in slices(tuple(edges.tolist())):
                before = tile.start * _height(band) + (slab.start - band.start) * _height(tile)
                file.seek(before * values[0, 0].nbytes)
                file.write(np.ascontiguousarray(values[:, tile]).data)
            del values  # before the next slab is read


@dataclass(frozen=True)
class Rechunking:
    """The slabs of each band of rows, and the edges of the panels within each old strip."""

    bands: Sequence[Sequence[slice]]
    edges: Sequence[np.ndarray]

    @classmethod
    def of(cls, plan: Plan) -> "Rechunking":
        width = max(settings.block_bytes() // (2 * plan.slabs[-1].stop * plan.source.itemsize), 1)
        widest = max(plan.strips, key=lambda strip: strip.width)
        n_bands = len(plan.slab_groups(widest, 0, 0))
        return cls(
            split(plan.slabs, min(n_bands, _FILES_PER_PANEL) if plan.source.streams else n_bands),
            [np.array(even_edges(strip.index.size, width)) for strip in plan.strips],
        )

    def result(self, plan: Plan, folder: Path) -> Plan:
        """The panels, once they are written in `folder`."""
        starts = np.cumsum([0, *(strip.index.size for strip in plan.strips)])
        strips = [
            Strip((slice(start + tile.start, start + tile.stop),), None, strip.index[tile])
            for start, strip, edges in zip(starts.tolist(), plan.strips, self.edges, strict=False)
            for tile in slices(tuple(edges.tolist()))
        ]
        staged = Staged(folder, [span(slabs) for slabs in self.bands], starts, plan.source.dtype)
        edges = ((0, staged.shape[0]), (0, *(strip.box[0].stop for strip in strips)))
        return Plan(Source(staged, (0, 1), edges), strips, [slice(0, staged.shape[0])])


@contextmanager
def in_panels(plan: Plan) -> Iterator[Plan]:
    """A plan of panels for the same outcomes."""
    if plan.panels:
        yield plan
        return
    scratch, graph, rechunking = Scratch(), Graph("rechunking"), Rechunking.of(plan)
    writes = [
        graph.work(
            "rechunk",
            _stage,
            plan.reader(graph, strip.unindexed(), span(slabs)),
            tuple(slabs),
            edges,
            _path(scratch.path, number, span(slabs)),
        )
        for number, (strip, edges) in enumerate(zip(plan.strips, rechunking.edges, strict=True))
        for slabs in rechunking.bands
    ]
    try:
        graph.run(writes)
        yield rechunking.result(plan, scratch.path)
    finally:
        scratch.remove()
