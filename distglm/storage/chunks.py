"""Read a Zarr array chunk by chunk, naming any chunk that is lost or damaged."""

import asyncio
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from xarray.backends import BackendArray
from xarray.core import indexing
from zarr.abc.store import ByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from distglm.errors import DistGLMError
from distglm.storage.codecs import Encoding, frame_in

Box = tuple[slice, ...]

_FETCH_BYTES = 16 * 2**20
_BLOCK_BYTES = 16 * 2**20
_BRIDGED_GAP = 2**14  # bytes between two ranges of a shard that cost less than another request
_ABSENT = int(np.iinfo(np.uint64).max)


@dataclass(frozen=True)
class _Part:
    """What a read wants of one stored object: `box` of the array, which lies in its `chunks`."""

    cell: tuple[int, ...]
    box: Box
    chunks: Box
    is_whole: bool


class CheckedArray(BackendArray):
    """A Zarr array for xarray's lazy indexing.

    Plain chunks are decompressed straight into the result. A shard is fetched in one request if all of it is
    wanted, and otherwise by ranges. With `strict`, an absent object is an error; otherwise it reads as the
    fill value, as does a chunk that its shard's index lists as absent.
    """

    def __init__(self, array: zarr.Array, strict: bool) -> None:
        self.array = array
        self.strict = strict
        self.shape = array.shape
        self.dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        self.chunk_shape = array.chunks
        self.object_shape = array.shards or array.chunks
        self._encoding = Encoding.of(array)

    @property
    def block_shape(self) -> tuple[int, ...]:
        """What one Dask task should read: a chunk, or a shard if that is no more than a few megabytes."""
        fits = math.prod(self.object_shape) * self.dtype.itemsize <= _BLOCK_BYTES
        return self.object_shape if fits else self.chunk_shape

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
        out = np.empty([side.stop - side.start for side in box], self.dtype)
        if out.size == 0:
            return out
        for part, stored in self._fetch(self._parts(box)):
            target = out[_relative(part.box, [side.start for side in box]) or ...]
            if stored is None and self.strict:
                raise self._damaged(part.cell, "is missing")
            with self._blaming(part.cell):
                if stored is None:
                    target[...] = self._fill_value
                elif self._encoding is not None:
                    self._decode(part, stored, target)
                elif stored == 0:
                    raise ValueError("it is empty")
                else:
                    target[...] = self.array[part.box]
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

    @contextmanager
    def _blaming(self, cell: tuple[int, ...]) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each codec has its own exception types
            raise self._damaged(cell, f"is truncated or corrupt ({error})") from error

    @property
    def _fill_value(self) -> Any:
        return self.array.fill_value or 0 if self.dtype.kind in "biu" else self.array.fill_value

    def _parts(self, box: Box) -> Iterator[_Part]:
        def along(side: slice, length: int, size: int, step: int) -> Iterator[tuple[int, slice, slice, bool]]:
            for origin in range(side.start - side.start % size, side.stop, size):
                start, stop = max(side.start, origin), min(side.stop, origin + size)
                chunks = slice((start - origin) // step, -((origin - stop) // step))
                is_whole = chunks.start == 0 and chunks.stop * step >= min(size, length - origin)
                yield origin // size, slice(start, stop), chunks, is_whole

        for sides in itertools.product(*map(along, box, self.shape, self.object_shape, self.chunk_shape)):
            cell, overlap, chunks, whole = (tuple(side[k] for side in sides) for k in range(4))
            yield _Part(cell, overlap, chunks, all(whole))  # type: ignore[arg-type]

    def _fetch(self, parts: Iterator[_Part]) -> Iterator[tuple[_Part, Any]]:
        """Each part's encoded chunks (its object's size, where Zarr will read it), or None; in batches."""

        async def one(part: _Part) -> Any:
            store, key = self.array.store, self._key(part.cell)
            if self._encoding is None:
                return await store.getsize(key) if await store.exists(key) else None
            if self._encoding.index is not None:
                return await self._from_shard(part, self._encoding)
            return None if (data := await self._get(part)) is None else [data]

        async def several(batch: list[_Part]) -> list[Any]:
            return await asyncio.gather(*map(one, batch))

        per_batch = min(max(_FETCH_BYTES // (math.prod(self.object_shape) * self.dtype.itemsize), 1), 32)
        while batch := list(itertools.islice(parts, per_batch)):
            yield from zip(batch, sync(several(batch)), strict=True)

    async def _get(self, part: _Part, span: ByteRequest | None = None) -> np.ndarray | None:
        buffer = await self.array.store.get(self._key(part.cell), default_buffer_prototype(), span)
        return None if buffer is None else buffer.as_numpy_array()

    async def _from_shard(self, part: _Part, encoding: Encoding) -> list[np.ndarray | None] | None:
        assert encoding.index is not None
        counts = [size // step for size, step in zip(self.object_shape, self.chunk_shape, strict=True)]
        index = np.empty((*counts, 2), np.uint64)
        size = index.nbytes + 4 * encoding.index.checksum
        of_index = RangeByteRequest(0, size) if encoding.index_first else SuffixByteRequest(size)
        if (data := await self._get(part, None if part.is_whole else of_index)) is None:
            return None
        with self._blaming(part.cell):
            encoding.index.decode(data[:size] if encoding.index_first else data[-size:], index.ravel())
        wanted = index[part.chunks].reshape(-1, 2)
        if part.is_whole and (frame := frame_in(data, wanted)) is not None:
            return [frame]
        places = wanted.tolist()
        if part.is_whole:
            return [None if at == _ABSENT else data[at : at + length] for at, length in places]
        runs = _runs(places)
        fetched = await asyncio.gather(*(self._get(part, RangeByteRequest(a, b)) for a, b, _ in runs))
        chunks: list[np.ndarray | None] = [None] * len(places)
        for (start, _, members), data in zip(runs, fetched, strict=True):
            if data is None:
                raise self._damaged(part.cell, "was removed while it was being read")
            for k in members:
                chunks[k] = data[places[k][0] - start :][: places[k][1]]
        return chunks

    def _decode(self, part: _Part, chunks: Sequence[np.ndarray | None], target: np.ndarray) -> None:
        assert self._encoding is not None
        counts = [side.stop - side.start for side in part.chunks]
        covered = tuple(count * step for count, step in zip(counts, self.chunk_shape, strict=True))
        in_place = target.shape == covered and math.prod(counts[1:]) == 1 and target.flags.c_contiguous
        block = target if in_place else np.empty(covered, self.dtype)
        for data, out in zip(chunks, block.reshape(len(chunks), -1), strict=True):
            if data is None:
                out[:] = self._fill_value
            else:
                self._encoding.chunk.decode(data, out)
        if not in_place:
            interleaved = np.arange(2 * len(counts)).reshape(2, -1).T.ravel()
            block = block.reshape(*counts, *self.chunk_shape).transpose(interleaved).reshape(covered)
            origin = [
                side.start - side.start % step for side, step in zip(part.box, self.chunk_shape, strict=True)
            ]
            target[...] = block[_relative(part.box, origin)]


def _relative(box: Box, origin: list[int]) -> Box:
    return tuple(
        slice(side.start - start, side.stop - start) for side, start in zip(box, origin, strict=True)
    )


def _runs(places: list[list[int]]) -> list[list[Any]]:
    """The start, stop and members of each range of bytes in which some (offset, length) lie close together."""
    runs: list[list[Any]] = []
    for (at, length), member in sorted(zip(places, itertools.count())):
        if at == _ABSENT:
            break
        if not runs or at > runs[-1][1] + _BRIDGED_GAP:
            runs.append([at, at, []])
        runs[-1][1] = max(runs[-1][1], at + length)
        runs[-1][2].append(member)
    return runs
