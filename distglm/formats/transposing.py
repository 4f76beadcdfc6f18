"""Turn data that arrive by observation, or by outcome, into chunks of many observations.

Sources are read once, into pieces in a scratch folder. Each task of the second pass then gathers one tile
from the pieces and writes its chunks, so memory depends on the size of neither the cohort nor the image.
"""

import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr

from distglm import settings
from distglm.engine.graph import Graph
from distglm.storage.writing import CODECS

_CHUNK_BYTES = 8 * 2**20
_NARROWEST_CHUNK = 200
_WIDEST_CHUNK = 16384
_STRIPE = 256  # columns that lie together in a piece's file


def batch_bytes() -> int:
    """The size of a piece or a tile. A task holds up to three such arrays."""
    return settings.block_bytes() // 4


@contextmanager
def scratch_in(store: Path) -> Iterator[Path]:
    """A folder for pieces. Every worker sees the store being written, and its disk is meant for such data."""
    with TemporaryDirectory(prefix=".pieces-", dir=store, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@dataclass(frozen=True)
class Piece:
    """Some rows by the columns in `span`. Columns that the file does not list hold `background`.

    `rows` gives each one's row in the store, or -1 to leave it out.
    """

    path: Path
    rows: np.ndarray
    span: range
    n_listed: int
    dtype: np.dtype
    background: float

    @classmethod
    def write(
        cls,
        folder: Path,
        values: np.ndarray,
        rows: np.ndarray,
        start: int = 0,
        omit: np.ndarray | None = None,
        background: float = np.nan,
    ) -> "Piece":
        """Save values of shape (rows, columns), except the `omit` columns, which hold `background`."""
        span = range(start, start + values.shape[1])
        listed = np.arange(len(span)) if omit is None else np.flatnonzero(~omit)
        path = folder / uuid.uuid4().hex
        stripes_at_once = max(2**20 // (len(rows) * _STRIPE * values.itemsize), 1)
        with path.open("wb") as file:
            file.write((listed + start).data)
            for first in range(0, listed.size, step := stripes_at_once * _STRIPE):
                some = listed[first : first + step]
                if some.size % _STRIPE == 0 and some[-1] - some[0] + 1 == some.size:
                    part = values[:, some[0] : some[-1] + 1]
                else:
                    part = values.take(np.pad(some, (0, -some.size % _STRIPE), "edge"), axis=1)
                file.write(np.ascontiguousarray(part.reshape(len(rows), -1, _STRIPE).swapaxes(0, 1)).data)
        return cls(path, rows, span, listed.size, values.dtype, background)

    def copy_into(self, tile: np.ndarray, first_row: int, columns: np.ndarray) -> None:
        """Fill this piece's part of a tile, which holds the sorted `columns` of the rows from `first_row`."""
        ours = np.flatnonzero((self.rows >= first_row) & (self.rows < first_row + len(tile)))
        left, right = np.searchsorted(columns, [self.span.start, self.span.stop])
        if ours.size and left < right:
            values = self._read(columns[left:right])
            tile[self.rows[ours] - first_row, left:right] = (
                values if ours.size == len(values) else values[ours]
            )

    def _read(self, columns: np.ndarray) -> np.ndarray:
        n_rows = len(self.rows)
        if not self.n_listed:
            return np.full((n_rows, columns.size), self.background, self.dtype)
        with self.path.open("rb") as file:
            if self.n_listed == len(self.span):
                at, absent = columns - self.span.start, np.zeros(0, bool)
            else:
                listed = np.memmap(file, np.int64, "r", shape=self.n_listed)
                at = np.minimum(np.searchsorted(listed, columns), self.n_listed - 1)
                absent = listed[at] != columns
            first, last = at[0] // _STRIPE, at[-1] // _STRIPE
            stripes = np.empty((last - first + 1, n_rows, _STRIPE), self.dtype)
            file.seek(8 * self.n_listed + first * stripes[0].nbytes)
            if file.readinto(stripes.data) != stripes.nbytes:
                raise OSError(f"the temporary file {self.path} is truncated")
        values, at = stripes.swapaxes(0, 1).reshape(n_rows, -1), at - first * _STRIPE
        if not absent.any() and at[-1] - at[0] + 1 == at.size:
            return values[:, at[0] : at[-1] + 1]
        values = values.take(at, axis=1)
        values[:, np.flatnonzero(absent)] = self.background
        return values


def chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """All rows where a chunk can hold them. The other sides make a run of cells in C order."""
    n_rows, *sides = shape
    room = min(max(_CHUNK_BYTES // (n_rows * itemsize), _NARROWEST_CHUNK), _WIDEST_CHUNK)
    widths: list[int] = []
    for side in reversed(sides):
        widths.insert(0, _even_part(side, room))
        room = room // side if widths[0] == side else 1
    return (_even_part(n_rows, min(2 * _CHUNK_BYTES // (math.prod(widths) * itemsize), 2**18)), *widths)


def _even_part(size: int, most: int) -> int:
    return math.ceil(size / math.ceil(size / max(most, 1)))


def create_outcome(
    store: Path, name: str, sizes: dict[str, int], dtype: np.dtype, attrs: dict | None = None
) -> zarr.Array:
    shape = tuple(sizes.values())
    return zarr.create_array(
        store,
        name=name,
        shape=shape,
        dtype=dtype,
        chunks=chunk_shape(shape, dtype.itemsize),
        compressors=CODECS,
        fill_value=np.nan,
        dimension_names=tuple(sizes),
        attributes=attrs,
        config={"write_empty_chunks": True},
    )


def fill(
    array: zarr.Array, pieces: Sequence[Piece], columns: np.ndarray | None = None, zeros_missing: bool = False
) -> None:
    """Write every chunk of `array`. `columns` gives the pieces' column for each cell, or -1 for NaN."""
    sides, widths, height = array.shape[1:], array.chunks[1:], array.chunks[0]
    columns = np.arange(math.prod(sides)) if columns is None else columns
    boxes = list(
        itertools.product(
            *(
                [slice(at, min(at + w, side)) for at in range(0, side, w)]
                for side, w in zip(sides, widths, strict=True)
            )
        )
    )
    per_task = max(batch_bytes() // (math.prod(array.chunks) * array.dtype.itemsize), 1)
    graph = Graph("writing chunks")
    shared, tasks = graph.share("pieces", tuple(pieces)), []
    for first_row, first in itertools.product(
        range(0, array.shape[0], height), range(0, len(boxes), per_task)
    ):
        group = tuple(boxes[first : first + per_task])
        cells = tuple(np.asarray(columns.reshape(sides)[box]) for box in group)
        rows = slice(first_row, min(first_row + height, array.shape[0]))
        tasks.append(
            graph.work("write-chunks", _write_tile, array, shared, rows, group, cells, zeros_missing)
        )
    graph.run(tasks)


def _write_tile(
    array: zarr.Array,
    pieces: Sequence[Piece],
    rows: slice,
    boxes: Sequence[tuple[slice, ...]],
    cells: Sequence[np.ndarray],
    zeros_missing: bool,
) -> None:
    columns = np.concatenate([part.ravel() for part in cells])
    wanted = columns >= 0
    tile = np.empty((rows.stop - rows.start, np.count_nonzero(wanted)), array.dtype)
    sources = columns[wanted]
    for piece in pieces:
        piece.copy_into(tile, rows.start, sources)
    if zeros_missing:
        np.copyto(tile, np.nan, where=tile == 0)
    if not wanted.all():
        inside, tile = tile, np.full((len(tile), columns.size), np.nan, array.dtype)
        tile[:, wanted] = inside
    start = 0
    for box, part in zip(boxes, cells, strict=True):
        array[(rows, *box)] = tile[:, start : (start := start + part.size)].reshape(-1, *part.shape)
