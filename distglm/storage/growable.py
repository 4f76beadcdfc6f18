"""Arrays whose first axis can grow, and whose last rows can be read without the others.

A shard holds many rows, so that a whole column of shards takes few requests. Its chunks are short, so that
the rows of an append cost little more than their own bytes. The shards' height divides the first length, or
nearly, so that an append starts a new shard.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from distglm.storage.codecs import Encoding, Plain, encode_chunk, encode_shard
from distglm.storage.writing import CODECS

_PANEL_BYTES = 8 * 2**20  # all the rows of one column of shards
_NARROWEST = 200
_WIDEST = 16384
SHARD_BYTES = 5 * 2**20  # up to three times that. A fit is fastest with one shard to a panel
_SHORT_ARRAY_BYTES = 2**16
_SMALLEST_CHUNK_BYTES = 2**11
_MOST_GROWTH = 4
_CHUNKS_IN_HEIGHT = 160  # so that reading from any row on wastes at most 0.625% of the array


def widths(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """A shard's sides but the first. They make a run of cells in C order."""
    room = min(max(_PANEL_BYTES // (shape[0] * itemsize), _NARROWEST), _WIDEST)
    found: list[int] = []
    for side in reversed(shape[1:]):
        found.insert(0, math.ceil(side / math.ceil(side / max(room, 1))))
        room = room // side if found[0] == side else 1
    return tuple(found)


def heights(n_rows: int, row_bytes: int, shard_bytes: int = SHARD_BYTES) -> tuple[int, int]:
    """The rows in a shard and in each of its chunks."""
    most = min(max(n_rows * row_bytes // shard_bytes, 1), n_rows)
    tallest = min(max(n_rows // _CHUNKS_IN_HEIGHT, _SMALLEST_CHUNK_BYTES // row_bytes, 1), n_rows // most)
    choices = [
        (n_rows // count // chunk * chunk, chunk)
        for chunk in range(tallest, 3 * tallest // 4, -1)[:64]
        for count in range(most, (most - 1) // 2, -1)[:8]
    ]
    return min(choices, key=lambda choice: n_rows % choice[0])


def create(
    store: Any,
    name: str,
    sizes: Mapping[str, int],
    dtype: np.dtype,
    attrs: dict | None = None,
    shard_bytes: int | None = SHARD_BYTES,
) -> zarr.Array:
    """Make an array for `write_rows` to fill, in place of any that has its name. Objects are text.

    With no `shard_bytes` it has tall chunks instead of shards.
    """
    shape = tuple(sizes.values())
    sides = widths(shape, dtype.itemsize)
    row_bytes = math.prod(sides) * dtype.itemsize
    if math.prod(shape) * dtype.itemsize <= _SHORT_ARRAY_BYTES:
        shards, height = None, max(shape[0], _SMALLEST_CHUNK_BYTES // row_bytes)
    elif shard_bytes is None:
        shards, height = None, math.ceil(shape[0] / math.ceil(shape[0] * row_bytes / (2 * _PANEL_BYTES)))
    else:
        shard_height, height = heights(shape[0], row_bytes, shard_bytes)
        shards = (shard_height, *sides)
    return zarr.create_array(
        store,
        name=name,
        shape=shape,
        dtype=str if dtype.kind == "O" else dtype,
        chunks=(height, *sides),
        shards=shards,
        compressors=CODECS,
        fill_value=np.nan if dtype.kind == "f" else None,
        dimension_names=tuple(sizes),
        attributes=attrs,
        overwrite=True,
    )


def can_extend(array: zarr.Array, dtype: np.dtype, n_rows: int) -> bool:
    """Not if the type must widen, or if so many rows come that the layout would suit them badly."""
    encoding, is_text = Encoding.of(array), dtype.kind == "O"
    return (
        (is_text or dtype == array.dtype)
        and n_rows <= _MOST_GROWTH * array.shape[0]
        and encoding == Encoding(Plain("blosc", True, is_text), Plain(None, True) if array.shards else None)
        and array.chunks[1:] == object_shape(array)[1:]
    )


def extend(store: Any, name: str, n_rows: int) -> zarr.Array:
    """Add rows for `write_rows` to fill."""
    array = zarr.open_array(store, path=name, mode="r+")
    # Zarr would otherwise go through every chunk, in search of those now outside the array.
    sync(array.async_array.resize((array.shape[0] + n_rows, *array.shape[1:]), delete_outside_chunks=False))
    return array


def object_shape(array: zarr.Array) -> tuple[int, ...]:
    return array.shards or array.chunks


def write_rows(array: zarr.Array, corner: tuple[int, ...], values: np.ndarray) -> None:
    """Write the object that starts at `corner`, in an array of `create` or `write_dataset`."""
    shape, height = object_shape(array), array.chunks[0]
    padded_shape = (-(-len(values) // height) * height, *shape[1:])
    if values.shape != padded_shape:
        inside, values = values, np.full(padded_shape, array.fill_value, values.dtype)
        values[tuple(map(slice, inside.shape))] = inside
    chunks = [encode_chunk(values[start : start + height]) for start in range(0, len(values), height)]
    data = encode_shard(chunks, shape[0] // height, values.dtype == object) if array.shards else chunks[0]
    cell = tuple(start // size for start, size in zip(corner, shape, strict=True))
    key = f"{array.path}/{array.metadata.encode_chunk_key(cell)}"
    sync(array.store.set(key, default_buffer_prototype().buffer.from_bytes(data)))
