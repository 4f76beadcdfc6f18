"""Reduce over bands of rows that span all outcomes, for sums that join outcomes of different chunks.

Where the chunks are too tall for that, they pass through scratch space once, so the source is still read
once and a task holds one band.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
from dask.task_spec import TaskRef

from distglm import settings
from distglm.engine.graph import Graph
from distglm.engine.plan import even_edges, runs_up_to, slices
from distglm.engine.scratch import Scratch, new_file, require_visible
from distglm.errors import DistGLMError

_DTYPE = np.dtype(np.float32)
_SMALLEST_TASK = 2**24  # bytes of a band


@dataclass(frozen=True)
class _Columns:
    """The wanted outcomes of a block: their places in it, and among all that are wanted."""

    position: tuple[int, ...]
    local: np.ndarray
    nodes: np.ndarray


def reduce_bands(
    phase: str,
    array: dask.array.Array,
    inside: np.ndarray,
    kernel: Callable[..., Any],
    merge: Callable[[list[Any]], Any],
    *args: Any,
) -> Any:
    """Merge `kernel(band, *args)` over the rows of `array`, which has the observations first.

    A band is (n_inside, n_rows) float32, of the outcomes with the flat positions `inside`.
    """
    graph, scratch = Graph(phase), Scratch()
    graph.include(array)
    columns = _columns_of(array, inside)
    shared = (
        graph.share("outcomes", tuple(each.nodes for each in columns)),
        kernel,
        graph.share("arguments", args),
    )
    row_bytes = inside.size * _DTYPE.itemsize
    limit = max(settings.block_bytes() // row_bytes, 1)

    def blocks(row: int) -> list[tuple[TaskRef, TaskRef]]:
        return [
            (TaskRef((array.name, row, *each.position)), graph.share("places", each.local))
            for each in columns
        ]

    parts, heights = [], array.chunks[0]
    # Several rows to a band, or its sums would cost more than its products.
    for run in runs_up_to(heights, min(limit, max(_SMALLEST_TASK // row_bytes, 64))):
        if heights[run.start] <= limit:
            rows = range(run.start, run.stop)
            tiles = [graph.work("residuals", _tile, *block) for row in rows for block in blocks(row)]
            parts.append(graph.work("sum-band", _from_tiles, tiles, *shared))
            continue
        row, folder = run.start, scratch.path
        bands = tuple(slices(even_edges(heights[row], limit)))
        writes = [
            graph.work("residuals", _stage, *block, bands, folder, row, column)
            for column, block in enumerate(blocks(row))
        ]
        written = graph.reduce("staged", len, writes)
        parts += [graph.work("sum-band", _from_files, written, folder, row, band, *shared) for band in bands]
    try:
        return graph.run([graph.reduce("merge-bands", merge, parts)])[0]
    finally:
        scratch.remove()


def _columns_of(array: dask.array.Array, inside: np.ndarray) -> list[_Columns]:
    nodes = np.full(array.shape[1:], -1, np.int32)
    nodes.flat[inside] = np.arange(inside.size)
    boxes = dask.array.core.slices_from_chunks(array.chunks[1:])
    found = [
        (position, nodes[box].ravel())
        for position, box in zip(np.ndindex(array.numblocks[1:]), boxes, strict=True)
    ]
    return [
        _Columns(position, np.flatnonzero(own >= 0), own[own >= 0])
        for position, own in found
        if own.max() >= 0
    ]


def _tile(block: np.ndarray, local: np.ndarray) -> np.ndarray:
    flat = block.reshape(len(block), -1)
    return np.ascontiguousarray(flat.T if local.size == flat.shape[1] else flat.T[local], _DTYPE)


def _from_tiles(tiles: list[np.ndarray], nodes: tuple[np.ndarray, ...], kernel: Callable, args: tuple) -> Any:
    starts = np.cumsum([0, *(tile.shape[1] for tile in tiles[:: len(nodes)])])
    band = np.empty((sum(map(len, nodes)), starts[-1]), _DTYPE)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, len(nodes))
        band[nodes[column], starts[row] : starts[row + 1]] = tile
    return kernel(band, *args)


def _stage(
    block: np.ndarray, local: np.ndarray, bands: Sequence[slice], folder: Path, row: int, column: int
) -> None:
    with new_file(folder / f"{row}-{column}") as file:
        for band in bands:
            file.write(_tile(block[band], local).data)


def _from_files(
    _: Any, folder: Path, row: int, rows: slice, nodes: tuple[np.ndarray, ...], kernel: Callable, args: tuple
) -> Any:
    height = rows.stop - rows.start
    band = np.empty((sum(map(len, nodes)), height), _DTYPE)
    for column, own in enumerate(nodes):
        require_visible(path := folder / f"{row}-{column}")
        tile = np.fromfile(path, _DTYPE, own.size * height, offset=own.size * rows.start * _DTYPE.itemsize)
        if tile.size != own.size * height:
            raise DistGLMError(f"The scratch file {path} is truncated.")
        band[own] = tile.reshape(own.size, height)
    return kernel(band, *args)
