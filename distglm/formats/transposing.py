"""Turn data that arrive by observation, or by outcome, into chunks of many observations.

Sources are read once, into pieces in a scratch folder. Each task of the second pass then gathers one tile
from the pieces and writes its chunks, so memory depends on the size of neither the cohort nor the image. A
tile is one shard high and visits only the pieces with its rows. Shards stop growing at about 15,000 images, so
from there the reads grow only as the data do.
"""

import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import zarr
from dask.task_spec import TaskRef

from distglm import settings
from distglm.engine.graph import Graph
from distglm.engine.scratch import Scratch, prepared, require_visible
from distglm.storage import growable
from distglm.storage.chunks import CheckedArray

_STRIPE = 256  # columns that lie together in a piece's file


def batch_bytes() -> int:
    """The size of a piece or a tile. A task holds up to three such arrays."""
    return settings.block_bytes() // 4


@contextmanager
def scratch_in(store: Any) -> Iterator[Path]:
    """A folder for pieces. Every worker sees a local store being written, and its disk is meant for such data."""
    if isinstance(store, Path):
        with TemporaryDirectory(prefix=".pieces-", dir=store, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
        return
    scratch = Scratch()
    try:
        yield prepared(scratch.path)
    finally:
        scratch.remove()


@dataclass(frozen=True)
class Piece:
    """Some rows by some of the columns in `span`. The others hold `background`; if that is None, other
    pieces hold them.

    `rows` gives each one's place among the rows being written, or -1 to leave it out.
    """

    path: Path
    rows: np.ndarray
    span: range
    n_listed: int
    dtype: np.dtype
    background: float | None

    @classmethod
    def write(
        cls,
        folder: Path,
        values: np.ndarray,
        rows: np.ndarray,
        omit: np.ndarray | None = None,
        background: float = np.nan,
        places: np.ndarray | None = None,
    ) -> "Piece":
        """Save values of shape (rows, columns), except the `omit` columns, which hold `background`.

        `places` numbers the columns, if they are only some of the whole, or in another order.
        """
        if places is None:
            span = range(values.shape[1])
            taken = listed = np.arange(len(span)) if omit is None else np.flatnonzero(~omit)
        else:
            taken = np.argsort(places)
            listed = places[taken].astype(np.int64)
            span = range(listed[0], listed[-1] + 1)
        path, width = folder / uuid.uuid4().hex, _stripe_width(listed.size)
        require_visible(folder)
        step = max(2**20 // (len(rows) * width * values.itemsize), 1) * width
        with path.open("wb") as file:
            file.write(listed.data)
            for first in range(0, taken.size, step):
                some = taken[first : first + step]
                if some.size % width == 0 and (np.diff(some) == 1).all():
                    part = values[:, some[0] : some[-1] + 1]
                else:
                    part = values.take(np.pad(some, (0, -some.size % width), "edge"), axis=1)
                file.write(np.ascontiguousarray(part.reshape(len(rows), -1, width).swapaxes(0, 1)).data)
        return cls(path, rows, span, listed.size, values.dtype, background if places is None else None)

    def copy_into(self, tile: np.ndarray, first_row: int, columns: np.ndarray) -> None:
        """Fill this piece's part of a tile, which holds the sorted `columns` of the rows from `first_row`."""
        left, right = np.searchsorted(columns, [self.span.start, self.span.stop])
        if left == right:
            return
        ours = np.flatnonzero((self.rows >= max(first_row, 0)) & (self.rows < first_row + len(tile)))
        if not ours.size:
            return
        rows, columns = self.rows[ours] - first_row, columns[left:right]
        require_visible(self.path)
        with self.path.open("rb") as file:
            at, found = self._places(file, columns)
            if self.background is not None and not found.all():
                if not found.any():
                    tile[rows, left:right] = self.background
                    return
                values = self._read(file, ours, at)
                values[:, np.flatnonzero(~found)] = self.background
                tile[rows, left:right] = values
            elif found.all():
                tile[rows, left:right] = self._read(file, ours, at)
            elif found.any():
                tile[np.ix_(rows, left + np.flatnonzero(found))] = self._read(file, ours, at[found])

    def _places(self, file: Any, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each column is, or would be, among those in the file; and whether it is there."""
        if self.n_listed in (0, len(self.span)):
            return columns - self.span.start, np.full(columns.size, self.n_listed > 0)
        listed = np.memmap(file, np.int64, "r", shape=self.n_listed)
        at = np.minimum(np.searchsorted(listed, columns), self.n_listed - 1)
        return at, np.asarray(listed[at] == columns)

    def _read(self, file: Any, rows: np.ndarray, at: np.ndarray) -> np.ndarray:
        width, top, n_rows = _stripe_width(self.n_listed), rows[0], rows[-1] + 1 - rows[0]
        first, last = at[0] // width, at[-1] // width
        stripes = np.empty((last - first + 1, n_rows, width), self.dtype)
        for number, part in enumerate([stripes] if n_rows == len(self.rows) else stripes, first):
            file.seek(8 * self.n_listed + (number * len(self.rows) + top) * width * self.dtype.itemsize)
            if file.readinto(part.data) != part.nbytes:
                raise OSError(f"the temporary file {self.path} is truncated")
        values, at = stripes.swapaxes(0, 1).reshape(n_rows, -1), at - first * width
        values = values[:, at[0] : at[-1] + 1] if (np.diff(at) == 1).all() else values.take(at, axis=1)
        return values if n_rows == rows.size else values[rows - top]


def _stripe_width(n_columns: int) -> int:
    return min(max(n_columns, 1), _STRIPE)


@dataclass(frozen=True)
class Earlier:
    """The rows that an array held before an append.

    If it gains columns, `sources` gives each column's place before, or -1 where all rows hold its `background`.
    """

    array: CheckedArray
    sources: np.ndarray | None = None
    background: np.ndarray | None = None

    def read(self, rows: slice, box: tuple[slice, ...]) -> np.ndarray:
        if self.sources is None or self.background is None:
            return self.array.read((rows, *box))
        sources = self.sources[box]
        values = np.tile(self.background[box].astype(self.array.dtype), (rows.stop - rows.start, 1))
        if (kept := sources[sources >= 0]).size:
            values[:, sources >= 0] = self.array.read((rows, slice(kept[0], kept[-1] + 1)))
        return values


def create_outcome(
    store: Any, name: str, sizes: dict[str, int], dtype: np.dtype, attrs: dict | None = None
) -> zarr.Array:
    return growable.create(store, name, sizes, dtype, attrs)


def fill(
    array: zarr.Array,
    pieces: Sequence[Piece],
    columns: np.ndarray | None = None,
    zeros_missing: bool = False,
    earlier: Earlier | None = None,
    start: int = 0,
) -> None:
    """Write the objects of `array` that hold the rows from `start`: the `earlier` rows, then the pieces'.

    `columns` gives the pieces' column for each cell, or -1 for NaN. The pieces are used up.
    """
    sides, (height, *widths) = array.shape[1:], growable.object_shape(array)
    columns = (np.arange(math.prod(sides)) if columns is None else columns).reshape(sides)
    cuts = [
        [slice(at, min(at + w, side)) for at in range(0, side, w)]
        for side, w in zip(sides, widths, strict=True)
    ]
    boxes = list(itertools.product(*cuts))
    n_old = earlier.array.shape[0] if earlier else 0
    bands: dict[int, list[Piece]] = {}
    for piece in pieces:
        for band in np.unique((piece.rows[piece.rows >= 0] + n_old) // height):
            bands.setdefault(band, []).append(piece)
    graph = Graph("writing chunks")
    shared = [graph.share("earlier", earlier), graph.share("columns", columns)]
    tasks: list[TaskRef] = []
    readers: dict[Path, list[TaskRef]] = {}
    for top in range(start - start % height, array.shape[0], height):
        rows = slice(top, min(top + height, array.shape[0]))
        own = graph.share("pieces", bands.setdefault(top // height, []))
        per_task = max(batch_bytes() // ((rows.stop - top) * math.prod(widths) * array.dtype.itemsize), 1)
        n_earlier = len(tasks)
        for first in range(0, len(boxes), per_task):
            group = tuple(boxes[first : first + per_task])
            tasks.append(
                graph.work("write-chunks", _write_tile, array, own, *shared, rows, group, zeros_missing)
            )
        band_done = graph.add("finish-band", len, tasks[n_earlier:])
        for piece in bands[top // height]:
            readers.setdefault(piece.path, []).append(band_done)
    # The store takes over the pieces' disk and page cache. On a cluster, a lost task may need them again.
    if settings.active_client() is None:
        tasks += [graph.add("remove-piece", _remove, path, done) for path, done in readers.items()]
    graph.run(tasks)


def _remove(path: Path, _after: list) -> None:
    path.unlink()


def _write_tile(
    array: zarr.Array,
    pieces: Sequence[Piece],
    earlier: Earlier | None,
    all_columns: np.ndarray,
    rows: slice,
    boxes: Sequence[tuple[slice, ...]],
    zeros_missing: bool,
) -> None:
    cells = [all_columns[box] for box in boxes]
    columns = np.concatenate([part.ravel() for part in cells])
    wanted = columns >= 0
    n_old = earlier.array.shape[0] if earlier else 0
    first_new = min(max(rows.start, n_old), rows.stop)
    tile = np.empty((rows.stop - first_new, np.count_nonzero(wanted)), array.dtype)
    sources = columns[wanted]
    for piece in pieces:
        piece.copy_into(tile, first_new - n_old, sources)
    if not wanted.all():
        inside, tile = tile, np.full((len(tile), columns.size), np.nan, array.dtype)
        tile[:, wanted] = inside
    start = 0
    for box, part in zip(boxes, cells, strict=True):
        values = tile[:, start : (start := start + part.size)].reshape(len(tile), *part.shape)
        if earlier and first_new > rows.start:
            values = np.concatenate([earlier.read(slice(rows.start, first_new), box), values])
        if zeros_missing:
            np.copyto(values, np.nan, where=values == 0)
        growable.write_rows(array, (rows.start, *(side.start for side in box)), values)
