"""Read a Zarr array chunk by chunk, naming any chunk that is lost or damaged."""

import asyncio
import itertools
import math
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from xarray.backends import BackendArray
from xarray.core import indexing
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from distglm.errors import DistGLMError

Box = tuple[slice, ...]

_FETCH_BYTES = 16 * 2**20
_DECOMPRESSORS = {"blosc": numcodecs.Blosc(), "zstd": numcodecs.Zstd(), "gzip": numcodecs.GZip()}


class CheckedArray(BackendArray):
    """A Zarr array for xarray's lazy indexing.

    Plain numeric chunks are decompressed straight into the result, which saves Zarr's two copies.
    With `strict`, an absent chunk is an error; otherwise it reads as the fill value.
    """

    def __init__(self, array: zarr.Array, strict: bool) -> None:
        self.array = array
        self.strict = strict
        self.shape = array.shape
        self.dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        self.object_shape = array.shards or array.chunks
        self._codecs = _plain_codecs(array)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._index
        )

    def _index(self, key: tuple[int | slice, ...]) -> np.ndarray:
        spans = [
            range(size)[k] if isinstance(k, slice) else range(size)[k:][:1]
            for k, size in zip(key, self.shape, strict=True)
        ]
        box = tuple(slice(span[0], span[-1] + 1) if span else slice(0, 0) for span in spans)
        steps = tuple(slice(None, None, k.step) if isinstance(k, slice) else 0 for k in key)
        return self.read(box)[(*steps, ...)]

    def read(self, box: Box) -> np.ndarray:
        """The values in a box of unit-step slices."""
        out = np.empty([part.stop - part.start for part in box], self.dtype)
        if out.size == 0:
            return out
        cells = itertools.product(
            *(
                range(part.start // size, (part.stop - 1) // size + 1)
                for part, size in zip(box, self.object_shape, strict=True)
            )
        )
        for cell, stored in self._fetch(cells):
            origin = [index * size for index, size in zip(cell, self.object_shape, strict=True)]
            overlap = tuple(
                slice(max(part.start, start), min(part.stop, start + size))
                for part, start, size in zip(box, origin, self.object_shape, strict=True)
            )
            target = out[_relative(overlap, [part.start for part in box]) or ...]
            if stored is None:
                if self.strict:
                    raise self._damaged(cell, "is missing")
                target[...] = (
                    self.array.fill_value or 0 if self.dtype.kind in "biu" else self.array.fill_value
                )
                continue
            try:
                if self._codecs is None:
                    target[...] = self._read_through_zarr(stored, overlap)
                else:
                    self._decode(stored, _relative(overlap, origin), target)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # each codec has its own exception types
                raise self._damaged(cell, f"is truncated or corrupt ({error})") from error
        return out

    def count_absent(self) -> int:
        """How many chunks (shards, if sharded) are not stored."""
        metadata = {"zarr.json", ".zarray", ".zattrs"}

        async def count() -> int:
            keys = self.array.store.list_prefix(f"{self.array.path}/")
            return sum([key.rpartition("/")[2] not in metadata async for key in keys])

        expected = math.prod(-(-n // size) for n, size in zip(self.shape, self.object_shape, strict=True))
        return max(expected - sync(count()), 0)

    def _key(self, cell: tuple[int, ...]) -> str:
        return f"{self.array.path}/{self.array.metadata.encode_chunk_key(cell)}"

    def _damaged(self, cell: tuple[int, ...], problem: str) -> DistGLMError:
        return DistGLMError(f"Chunk {self._key(cell)} of {self.array.store} {problem}.")

    def _fetch(self, cells: Iterator[tuple[int, ...]]) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Each object's bytes (only its size, where Zarr will read it), or None. Small ones go in batches."""
        store = self.array.store

        async def one(key: str) -> Any:
            if self._codecs is None:
                return await store.getsize(key) if await store.exists(key) else None
            buffer = await store.get(key, default_buffer_prototype())
            return None if buffer is None else buffer.as_numpy_array()

        async def several(batch: list[tuple[int, ...]]) -> list[Any]:
            return await asyncio.gather(*(one(self._key(cell)) for cell in batch))

        per_batch = min(max(_FETCH_BYTES // (math.prod(self.object_shape) * self.dtype.itemsize), 1), 32)
        while batch := list(itertools.islice(cells, per_batch)):
            yield from zip(batch, sync(several(batch)), strict=True)

    def _read_through_zarr(self, stored_size: int, box: Box) -> Any:
        if stored_size == 0:
            raise ValueError("it is empty")
        return self.array[box]

    def _decode(self, data: np.ndarray, wanted: Box, target: np.ndarray) -> None:
        assert self._codecs is not None
        if "crc32c" in self._codecs:
            data, checksum = data[:-4], int.from_bytes(data[-4:].tobytes(), "little")
            if google_crc32c.value(data) != checksum:
                raise ValueError("its checksum does not match")
        in_place = target.shape == self.object_shape and target.flags.c_contiguous
        chunk = target if in_place else np.empty(self.object_shape, self.dtype)
        raw = chunk.reshape(-1).view(np.uint8)
        compression = self._codecs[0] if self._codecs else None
        if compression == "blosc":
            # Blosc trusts its header, and would read past the end of a truncated chunk.
            sizes = data[4:16].view("<u4")
            if (sizes[0], sizes[2]) != (raw.size, data.size):
                raise ValueError("its size does not match its header")
        if compression in _DECOMPRESSORS:
            _DECOMPRESSORS[compression].decode(data, out=raw)
        else:
            raw[:] = data.reshape(raw.shape)
        if not in_place:
            target[...] = chunk[wanted]


def _relative(box: Box, origin: list[int]) -> Box:
    return tuple(
        slice(part.start - start, part.stop - start) for part, start in zip(box, origin, strict=True)
    )


def _plain_codecs(array: zarr.Array) -> tuple[str, ...] | None:
    """The codec names of native C-ordered numbers, perhaps compressed, then perhaps checksummed; else None."""
    if array.dtype.kind not in "biuf" or not array.dtype.isnative or not np.little_endian:
        return None
    metadata: dict[str, Any] = array.metadata.to_dict()
    if array.metadata.zarr_format == 2:
        if metadata["filters"] or metadata["order"] != "C":
            return None
        names = tuple(codec.codec_id for codec in array.compressors)  # type: ignore[union-attr]
        return names if set(names) <= set(_DECOMPRESSORS) else None
    serializer, *others = metadata["codecs"]
    if serializer["name"] != "bytes" or serializer.get("configuration", {}).get("endian") == "big":
        return None
    names = tuple(codec["name"] for codec in others)
    compression = names[:-1] if names[-1:] == ("crc32c",) else names
    return names if len(compression) <= 1 and set(compression) <= set(_DECOMPRESSORS) else None
