"""Dask arrays shaped like the outcome, computed from the data and the summaries when asked for."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array
import numpy as np

from distglm import settings
from distglm.engine.graph import Graph
from distglm.engine.passes import Problem
from distglm.engine.plan import Reader, make_plan, strips_of
from distglm.engine.summaries import Summaries, select
from distglm.kernels.absorption import Absorption
from distglm.kernels.solution import Solution


def per_observation(
    name: str, problem: Problem, summaries: Summaries, kernel: Callable[..., np.ndarray], *args: Any
) -> dask.array.Array:
    """`kernel(rows, y, solution, *args)` for every block, observations first. Masked outcomes are NaN."""
    source, design = problem.source, problem.design
    widest = make_plan(source, None, design.max_rows).strips[0].width
    # The float64 result and its temporaries are several times the size of the data.
    max_rows = min(design.max_rows or source.shape[0], max(settings.block_bytes() // (16 * widest), 1))
    plan = make_plan(source, None, max_rows)
    if isinstance(problem.own, Absorption):  # a level's mean needs all of its rows
        plan = replace(make_plan(source, None), slabs=design.slabs)
    edges = [
        tuple(sorted({0, *(strip.box[axis].stop for strip in plan.strips)}))
        for axis in range(len(source.shape) - 1)
    ]
    graph = Graph(name)
    blocks: dict[tuple[int, ...], tuple] = {}
    positions = itertools.product(*(range(len(along) - 1) for along in edges))
    for position, strip in zip(positions, strips_of(edges, problem.mask, skip_empty=False), strict=True):
        solution = (
            graph.add("select-summaries", select, tuple(summaries.covering(strip.index)), strip.index)
            if strip.index.size
            else None
        )
        for number, slab in enumerate(plan.slabs):
            shape = (slab.stop - slab.start, *(part.stop - part.start for part in strip.box))
            if solution is None:
                blocks[number, *position] = (np.full, shape, np.nan)
            else:
                reader = plan.reader(graph, strip.unindexed(), slab)
                window = design.window(graph, slab)
                blocks[number, *position] = (_block, reader, window, slab, shape, solution, kernel, args)
    chunks = [[slab.stop - slab.start for slab in plan.slabs], *(np.diff(along).tolist() for along in edges)]
    return graph.array(name, blocks, chunks, keep_alive=summaries.scratch)


def _block(
    reader: Reader,
    design: Any,
    slab: slice,
    shape: tuple[int, ...],
    solution: Solution,
    kernel: Callable,
    args: tuple,
) -> np.ndarray:
    y = reader.read(slab)
    with np.errstate(invalid="ignore"):
        parts = [kernel(rows, y[piece], solution, *args) for piece, rows in design.pieces(slab)]
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if reader.strip.inside is None:
        return values.astype(float, copy=False).reshape(shape)
    out = np.full((len(y), reader.strip.width), np.nan)
    out[:, reader.strip.keep] = values
    return out.reshape(shape)
