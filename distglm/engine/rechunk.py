"""Turn data chunked by observation into panels, with one read of the source and one trip through scratch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distglm import settings
from distglm.engine.design_rows import span
from distglm.engine.graph import Graph
from distglm.engine.plan import Plan, Reader, Strip, even_edges, slices
from distglm.engine.scratch import Scratch, prepared, require_visible
from distglm.engine.source import Box, Source
from distglm.errors import DistGLMError


@dataclass(frozen=True)
class _Staged:
    """The kept outcomes, side by side. Each old strip and slab has a file of its panels' tiles, in order."""

    folder: Path
    slabs: Sequence[slice]
    starts: np.ndarray  # of each old strip
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.slabs[-1].stop, int(self.starts[-1])

    def __getitem__(self, box: Box) -> np.ndarray:
        columns = box[1]
        number = int(np.searchsorted(self.starts, columns.start, side="right")) - 1
        out = np.empty((self.shape[0], columns.stop - columns.start), self.dtype)
        for slab in self.slabs:
            path = _path(self.folder, number, slab)
            require_visible(path)
            with path.open("rb") as file:
                file.seek(
                    (columns.start - self.starts[number]) * (slab.stop - slab.start) * self.dtype.itemsize
                )
                if file.readinto(out[slab].data) != out[slab].nbytes:
                    raise DistGLMError(f"The scratch file {path} is truncated.")
        return out[box[0]]


def _path(folder: Path, strip_number: int, slab: slice) -> Path:
    return folder / f"strip-{strip_number}-rows-{slab.start}"


def _stage(reader: Reader, slabs: Sequence[slice], tiles: Sequence[slice], folder: Path, number: int) -> None:
    for slab in slabs:
        values = reader.read(slab)
        try:
            with _path(prepared(folder), number, slab).open("wb") as file:
                for tile in tiles:
                    file.write(np.ascontiguousarray(values[:, tile]).data)
        except OSError as error:
            raise DistGLMError(f"Can't write to the scratch folder {folder.parent}: {error}") from error


def as_panels(plan: Plan, scratch: Scratch) -> Plan:
    """A plan of panels for the same outcomes. It holds as long as `scratch` does."""
    if plan.panels:
        return plan
    n_obs = plan.slabs[-1].stop
    width = max(settings.block_bytes() // (2 * n_obs * plan.source.itemsize), 1)
    starts = np.cumsum([0, *(strip.index.size for strip in plan.strips)])
    graph, writes, strips = Graph("rechunking"), [], []
    for number, strip in enumerate(plan.strips):
        tiles = tuple(slices(even_edges(strip.index.size, width)))
        strips += [
            Strip((slice(starts[number] + t.start, starts[number] + t.stop),), None, strip.index[t])
            for t in tiles
        ]
        for slabs in plan.slab_groups(strip, 0):
            reader = plan.reader(graph, Strip(strip.box, strip.keep, strip.index[:0]), span(slabs))
            writes.append(graph.work("rechunk", _stage, reader, tuple(slabs), tiles, scratch.path, number))
    graph.run(writes)
    staged = _Staged(scratch.path, plan.slabs, starts, plan.source.dtype)
    edges = ((0, n_obs), (0, *(strip.box[0].stop for strip in strips)))
    return Plan(Source(staged, (0, 1), edges), strips, [slice(0, n_obs)])
