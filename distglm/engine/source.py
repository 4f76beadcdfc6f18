"""Arrays as tasks see them: observations first, read a box at a time."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array
import numpy as np
from dask.blockwise import Blockwise
from dask.task_spec import List, Task, TaskRef

from distglm.engine.graph import Graph
from distglm.settings import active_client

Box = tuple[slice, ...]
Edges = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Part of an array that starts at `origin`. Boxes and `origin` put the observations first."""

    data: Any
    axes: tuple[int, ...]
    origin: tuple[int, ...]

    def read(self, box: Box) -> np.ndarray:
        local = [
            slice(part.start - start, part.stop - start) for part, start in zip(box, self.origin, strict=True)
        ]
        stored_order = tuple(local[self.axes.index(axis)] for axis in range(len(box)))
        values = np.asarray(self.data[stored_order])
        return values.transpose(*self.axes, *range(len(box), values.ndim))


@dataclass(frozen=True)
class Source:
    """A NumPy array, a Dask array, or anything stored that can be sliced.

    Attributes
    ----------
    axes
        The axes of `data`, the observations' first.
    edges
        The chunk boundaries along each of `axes`; None in memory, where any cut is as good as another.
    """

    data: Any
    axes: tuple[int, ...]
    edges: tuple[Edges, ...] | None

    @classmethod
    def of(cls, data: Any, axis: int = 0) -> "Source":
        axes = (axis, *(other for other in range(data.ndim) if other != axis))
        if not isinstance(data, dask.array.Array):
            return cls(np.asarray(data), axes, None)
        edges = tuple((0, *itertools.accumulate(data.chunks[k])) for k in axes)
        return cls(_stored_array(data), axes, edges)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[axis] for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def streams(self) -> bool:
        """Whether a task reads its window piece by piece, rather than receiving all of it."""
        return not isinstance(self.data, dask.array.Array)

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """Of the largest chunk."""
        return None if self.edges is None else tuple(int(np.diff(along).max()) for along in self.edges)

    def transposed(self, order: Sequence[int]) -> "Source":
        edges = self.edges and tuple(self.edges[k] for k in order)
        return replace(self, axes=tuple(self.axes[k] for k in order), edges=edges)

    def divided(self, edges: tuple[Edges, ...]) -> "Source":
        """A stored array that one task reads whole, and hands on in pieces."""
        chunks = tuple(tuple(np.diff(edges[self.axes.index(axis)]).tolist()) for axis in range(len(edges)))
        return replace(self, data=sliced(self.data, -1).rechunk(chunks, method="tasks"), edges=edges)

    def window(self, graph: Graph, box: Box) -> Task | Window:
        """A task argument that arrives as a Window covering `box`."""
        if self.edges is None:
            whole = Window(self.data, self.axes, (0,) * len(box))
            if active_client() is None:
                return whole
            return Window(whole.read(box), tuple(range(len(box))), tuple(part.start for part in box))
        if self.streams:
            return Task(None, Window, graph.share("source", self.data), self.axes, (0,) * len(box))
        graph.include(self.data)
        spans = [
            range(bisect.bisect_right(edges, part.start) - 1, bisect.bisect_left(edges, part.stop))
            for part, edges in zip(box, self.edges, strict=True)
        ]
        origin = tuple(edges[span[0]] for span, edges in zip(spans, self.edges, strict=True))
        stored_spans = [spans[self.axes.index(axis)] for axis in range(len(box))]
        blocks = List(*(TaskRef((self.data.name, *index)) for index in itertools.product(*stored_spans)))
        return Task(None, _window_of_blocks, blocks, tuple(map(len, stored_spans)), self.axes, origin)


@dataclass(frozen=True)
class LayeredSource(Source):
    """Arrays of one shape that are read together, as a last axis. Cuts follow the first that has chunks."""

    layers: tuple[Source, ...]

    @classmethod
    def stack(cls, layers: list[Source]) -> "LayeredSource":
        edges = next((layer.edges for layer in layers if layer.edges), None)
        return cls(layers[0].data, layers[0].axes, edges, tuple(layers))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(
            (np.result_type(np.float32, *(layer.dtype for layer in self.layers)), (len(self.layers),))
        )

    @property
    def streams(self) -> bool:
        return all(layer.streams for layer in self.layers)

    def window(self, graph: Graph, box: Box) -> Task:
        return Task(
            None, _LayeredWindow, List(*(layer.window(graph, box) for layer in self.layers)), self.dtype.base
        )


@dataclass(frozen=True)
class _LayeredWindow:
    windows: list[Window]
    dtype: np.dtype

    def read(self, box: Box) -> np.ndarray:
        return np.moveaxis(np.stack([window.read(box) for window in self.windows], dtype=self.dtype), 0, -1)


def _window_of_blocks(
    blocks: list, counts: tuple[int, ...], axes: tuple[int, ...], origin: tuple[int, ...]
) -> Window:
    nested = np.empty(math.prod(counts), object)
    for k, block in enumerate(blocks):
        nested[k] = block
    return Window(blocks[0] if len(blocks) == 1 else np.block(nested.reshape(counts).tolist()), axes, origin)


def sliced(stored: Any, chunks: Any) -> dask.array.Array:
    """The Dask array whose `_stored_array` this is."""
    return dask.array.from_array(stored, chunks, name=False, asarray=True, meta=np.empty(0, stored.dtype))


def _stored_array(array: dask.array.Array) -> Any:
    """What `array` merely slices, as after opening a store; else `array`. One task can then read and reduce."""
    layers = array.dask.layers
    original = f"original-{array.name}"
    if set(layers) == {array.name, original} and isinstance(layers[array.name], Blockwise):
        task = layers[array.name].task
        if task.func is dask.array.core.getter and not task.kwargs.get("lock"):
            return layers[original][original]
    return array
