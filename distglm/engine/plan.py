"""Cut the outcomes into strips and the rows into slabs, along stored chunks and within the memory budget."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from dask.task_spec import Task

from distglm import settings
from distglm.engine.graph import Graph
from distglm.engine.source import Box, Edges, Source, Window

MAX_TASKS = 16_000  # that read data, in one pass
_TASK_BYTES = 8 * 2**20  # for least squares; less is not worth a task
_READ_PER_SENT = 8
_STRIP_BYTES = 4 * 2**20
_STRIP_OUTCOMES = 256

Item = TypeVar("Item")


@dataclass(frozen=True)
class Strip:
    """A box of outcomes. `index` is the place in the grid of those inside the mask.

    `inside` marks them (None: all), as bits, since it passes through the scheduler with every task.
    """

    box: Box
    inside: np.ndarray | None
    index: np.ndarray

    @property
    def width(self) -> int:
        return math.prod(part.stop - part.start for part in self.box)

    @property
    def keep(self) -> np.ndarray | None:
        return None if self.inside is None else np.flatnonzero(np.unpackbits(self.inside))

    def unindexed(self) -> "Strip":
        """For the many tasks that share a strip's rows between them."""
        return Strip(self.box, self.inside, self.index[:0])


@dataclass(frozen=True)
class Reader:
    """Reads one strip, inside a task."""

    window: Window
    strip: Strip

    def read(self, rows: slice) -> np.ndarray:
        """(n_rows, n_kept), and then the layers if the source has some."""
        box = (rows, *self.strip.box)
        values = self.window.read(box)
        values = values.reshape(len(values), self.strip.width, *values.shape[len(box) :])
        if (keep := self.strip.keep) is None:
            return values
        by_outcome = values.ndim == 2 and values.flags.f_contiguous
        return values.T[keep].T if by_outcome else values.take(keep, axis=1)


@dataclass(frozen=True)
class Plan:
    """With one slab, each strip is a panel: all its observations fit in a task.

    `read_whole` is the size of a lone stored chunk, which one task reads and many then share.
    """

    source: Source
    strips: Sequence[Strip]
    slabs: Sequence[slice]
    read_whole: int = 0

    @property
    def n_outcomes(self) -> int:
        return sum(strip.index.size for strip in self.strips)

    @property
    def bytes_read(self) -> int:
        """In one pass, decoded."""
        return self.slabs[-1].stop * sum(strip.width for strip in self.strips) * self.source.itemsize

    @property
    def panels(self) -> bool:
        return len(self.slabs) == 1

    def reader(self, graph: Graph, strip: Strip, rows: slice) -> Task:
        """A task argument that arrives as a Reader."""
        return Task(None, Reader, self.source.window(graph, (rows, *strip.box)), strip)

    def panel_groups(self, effort: float = 1.0) -> list[Sequence[Strip]]:
        """Strips for each task: more tasks and longer ones as the work grows.

        `effort` is the work per byte, relative to least squares. The workers have no say in any grouping,
        since it decides the order of the sums.
        """
        total = self.bytes_read
        shortest = total * effort / _TASK_BYTES
        wanted = max(min(shortest, 4 * shortest**0.5), total * max(effort / 8, 1) / settings.block_bytes())
        return split(self.strips, min(wanted, MAX_TASKS) if self.source.streams else wanted)

    def slab_groups(self, strip: Strip, row_bytes: int, result_bytes: int) -> list[Sequence[slice]]:
        """Slabs for each task, which reads several times what it must send on: `result_bytes`."""
        total = self.slabs[-1].stop * (strip.width * self.source.itemsize + row_bytes)
        wanted = total / (settings.block_bytes() / 2)
        if self.source.streams:
            wanted = min(wanted, MAX_TASKS / len(self.strips), total / max(_READ_PER_SENT * result_bytes, 1))
        return split(self.slabs, wanted)


def split(items: Sequence[Item], n_groups: float) -> list[Sequence[Item]]:
    n_groups = min(max(math.ceil(n_groups), 1), len(items))
    return [items[len(items) * k // n_groups : len(items) * (k + 1) // n_groups] for k in range(n_groups)]


def make_plan(
    source: Source, mask: np.ndarray | None, max_rows: int | None = None, effort: float = 1.0
) -> Plan:
    """Panels where they fit. `max_rows` limits a slab, for designs that are built block by block."""
    n_obs, budget = source.shape[0], settings.block_bytes()
    height = min(n_obs, max_rows or n_obs)
    width = max(_STRIP_BYTES / effort**0.5 / (height * source.itemsize), _STRIP_OUTCOMES)
    width = min(width, budget / (height * source.itemsize))
    width, read_whole = max(int(width), 1), 0
    if _is_one_chunk(source) and max_rows is None and math.prod(source.shape[1:]) > 4 * width:
        source = source.divided(((0, n_obs), *_coarsened(replace(source, edges=None), width)))
        read_whole = math.prod(source.shape) * source.itemsize
    edges = _coarsened(source, width)
    strips = list(strips_of(edges, mask))
    widest = math.prod(int(np.diff(along).max()) for along in edges)
    height = min(height, max(budget // (widest * source.itemsize), 1))
    slabs = slices(_merged(source.edges[0], height) if source.edges else even_edges(n_obs, height))
    return Plan(source, strips, slabs, read_whole)


def _is_one_chunk(source: Source) -> bool:
    plain = type(source) is Source and source.streams and source.edges is not None
    return plain and all(len(along) == 2 for along in source.edges or ())


def strips_of(edges: Sequence[Edges], mask: np.ndarray | None, skip_empty: bool = True) -> Iterator[Strip]:
    shape = tuple(along[-1] for along in edges)
    grid = np.arange(math.prod(shape)).reshape(shape)
    for box in itertools.product(*map(slices, edges)):
        index, inside = grid[box].ravel(), None if mask is None else mask[box].ravel()
        if inside is None or inside.all():
            yield Strip(box, None, index)
        elif inside.any() or not skip_empty:
            yield Strip(box, np.packbits(inside), index[inside])


def slices(edges: Edges) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def even_edges(size: int, step: int) -> Edges:
    count = -(-size // step)
    return tuple(size * k // count for k in range(count + 1))


def runs_up_to(sizes: Sequence[int], limit: int) -> list[slice]:
    """Runs of neighbours whose sizes add up to at most `limit`. A larger one is alone, but for empty ones."""
    starts, total = [0], 0
    for number, size in enumerate(sizes):
        if total and size and total + size > limit:
            starts.append(number)
            total = 0
        total += size
    return slices((*starts, len(sizes))) if sizes else []


def _merged(edges: Edges, limit: int) -> Edges:
    """Join neighbouring chunks up to `limit` long. A chunk is never split, or it would be read twice."""
    return (0, *(edges[run.stop] for run in runs_up_to(np.diff(edges).tolist(), limit)))


def _coarsened(source: Source, width: int) -> list[Edges]:
    """Edges along the outcome axes for boxes of about `width` outcomes, grown from the last axis."""
    shape = source.shape[1:]
    sizes = list(chunks[1:]) if (chunks := source.chunk_shape) else [1] * len(shape)
    edges: list[Edges] = []
    for axis in reversed(range(len(shape))):
        limit = max(width * sizes[axis] // math.prod(sizes), 1)
        edges.insert(
            0, _merged(source.edges[axis + 1], limit) if source.edges else even_edges(shape[axis], limit)
        )
        sizes[axis] = int(np.diff(edges[0]).max())
    return edges
