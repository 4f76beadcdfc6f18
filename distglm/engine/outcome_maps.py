"""Passes that read the outcomes and return a few named values for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task

from distglm.engine.graph import Graph
from distglm.engine.passes import Problem, reduce_rows
from distglm.engine.plan import Reader, even_edges, make_plan, slices
from distglm.engine.rechunk import in_panels
from distglm.engine.source import Box, Source, Window
from distglm.engine.summaries import Arrays, Part, Summaries, on_grid, select

EFFORT = 4  # work per byte, relative to least squares
_TILE_VALUES = 2**19  # at a time, since kernels make several float64 copies of what they are given
_TILE_OUTCOMES = 32


def map_panels(
    phase: str,
    source: Source,
    mask: np.ndarray | None,
    kernel: Callable[..., Arrays],
    *args: Any,
    summaries: Summaries | None = None,
) -> Arrays:
    """`kernel(y, *args)` on whole columns, or with `summaries`, `kernel(y, solution, *args)`.

    Each array has a row for every outcome, as from `on_grid`.
    """
    graph = Graph(phase)
    with in_panels(make_plan(source, mask, effort=2)) as plan:
        shared, tasks, indices = graph.share("arguments", args), [], []
        for group in plan.panel_groups(EFFORT):
            indices.append(np.concatenate([strip.index for strip in group]))
            readers = [plan.reader(graph, strip, plan.slabs[0]) for strip in group]
            parts = None if summaries is None else tuple(summaries.covering(np.sort(indices[-1])))
            tasks.append(
                graph.work(phase.replace(" ", "-"), _on_panels, readers, plan.slabs[0], parts, kernel, shared)
            )
        return on_grid(math.prod(source.shape[1:]), zip(indices, graph.run(tasks), strict=True))


def _on_panels(
    readers: list[Reader], rows: slice, parts: tuple[Part, ...] | None, kernel: Callable, args: tuple
) -> Arrays:
    if parts is not None:
        solution = select(parts, np.sort(np.concatenate([reader.strip.index for reader in readers])))
    results = []
    for reader in readers:
        y, index = reader.read(rows), reader.strip.index
        width = max(_TILE_VALUES // (len(y) * max(y.itemsize // 8, 1)), _TILE_OUTCOMES)
        for tile in slices(even_edges(index.size, width)):
            own = () if parts is None else (solution.take(np.searchsorted(solution["index"], index[tile])),)
            with np.errstate(all="ignore"):
                results.append(kernel(y[:, tile], *own, *args))
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def map_split_rows(
    phase: str,
    problem: Problem,
    steps: tuple[Callable[..., Any], Callable[[list[Any]], Any], Callable[..., Arrays]],
    *args: Any,
    summaries: Summaries | None = None,
) -> Arrays:
    """As `map_panels`, for a plain reduction: `tally(rows, y, *args)`, `merge` in order, `finish(total, *args)`."""
    tally, merge, finish = steps
    plan, graph, tasks = problem.plan(), Graph(phase), []
    for strip in plan.strips:
        own = args if summaries is None else (select(summaries.covering(strip.index), strip.index), *args)
        total = reduce_rows(graph, phase.replace(" ", "-"), plan, problem.design, strip, tally, merge, *own)
        tasks.append(graph.add("finish", _finish, finish, total, graph.share("arguments", own)))
    indices = (strip.index for strip in plan.strips)
    return on_grid(math.prod(problem.source.shape[1:]), zip(indices, graph.run(tasks), strict=True))


def _finish(finish: Callable[..., Arrays], total: Any, args: tuple) -> Arrays:
    with np.errstate(all="ignore"):
        return finish(total, *args)


@dataclass(frozen=True)
class Bundled(Source):
    """A source whose values along one axis form single items, so that no plan or rechunking parts them.

    Each item is a record with the one field "values". `data` only tells the shape and the type.
    """

    whole: Source

    @classmethod
    def along(cls, source: Source, axis: int) -> "Bundled":
        """`axis` counts from the observations', which is 0."""
        order = [*(other for other in range(len(source.axes)) if other != axis), axis]
        whole = source.transposed(order)
        item = np.empty((), [("values", source.data.dtype, whole.shape[-1:])])
        axes = tuple(range(len(order) - 1))
        return cls(np.broadcast_to(item, whole.shape[:-1]), axes, whole.edges and whole.edges[:-1], whole)

    @property
    def streams(self) -> bool:
        return self.whole.streams

    def window(self, graph: Graph, box: Box) -> Task:
        window = self.whole.window(graph, (*box, slice(0, self.whole.shape[-1])))
        return Task(None, _BundledWindow, window, self.data.dtype)


@dataclass(frozen=True)
class _BundledWindow:
    window: Window
    item: np.dtype

    def read(self, box: Box) -> np.ndarray:
        values = self.window.read((*box, slice(0, self.item["values"].shape[0])))
        if values.strides[-1] != values.itemsize:
            values = np.ascontiguousarray(values)
        return values.astype(self.item["values"].base, copy=False).view(self.item)[..., 0]
