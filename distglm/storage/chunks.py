"""Read a Zarr array chunk by chunk, naming any chunk that is lost or damaged."""

import asyncio
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import zarr
from xarray.backends import BackendArray
from xarray.core import indexing
from zarr.core.sync import sync

from distglm.errors import DistGLMError
from distglm.storage.adapter import fetch
from distglm.storage.codecs import Encoding, frame_in
from distglm.storage.folders import Request

Box = tuple[slice, ...]

FETCH_BYTES = 16 * 2**20
_BLOCK_BYTES = 16 * 2**20
_BRIDGED_GAP = 2**14  # bytes between two ranges of a shard that cost less than another request
_ABSENT = int(np.iinfo(np.uint64).max)


class _Part(NamedTuple):
    """What a read wants of one stored object: `box` of the array, which lies in its `chunks`.

    `inside` is where the box lies among those chunks' values, and `target` where it goes in the result.
    """

    cell: tuple[int, ...]
    box: Box
    inside: Box
    target: Box
    counts: tuple[int, ...]  # of the chunks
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
            target = out[part.target or ...]
            if stored is None and self.strict:
                raise self._damaged(part.cell, "is missing")
            try:
                if stored is None:
                    target[...] = self._fill_value
                elif self._encoding is not None:
                    self._decode(part, stored, target)
                elif stored == 0:
                    raise ValueError("it is empty")
                else:
                    target[...] = self.array[part.box]
            except Exception as error:  # each codec has its own exception types
                self._blame(part.cell, error)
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

    def _blame(self, cell: tuple[int, ...], error: Exception) -> NoReturn:
        if isinstance(error, OSError | MemoryError):
            raise error
        raise self._damaged(cell, f"is truncated or corrupt ({error})") from error

    @property
    def _fill_value(self) -> Any:
        return self.array.fill_value or 0 if self.dtype.kind in "biu" else self.array.fill_value

    def _parts(self, box: Box) -> Iterator[_Part]:
        def along(side: slice, length: int, size: int, step: int) -> Iterator[tuple]:
            for origin in range(side.start - side.start % size, side.stop, size):
                start, stop = max(side.start, origin), min(side.stop, origin + size)
                chunks = slice((start - origin) // step, -((origin - stop) // step))
                is_whole = chunks.start == 0 and chunks.stop * step >= min(size, length - origin)
                inside, target = (slice(start - at, stop - at) for at in (start - start % step, side.start))
                yield (
                    origin // size,
                    slice(start, stop),
                    inside,
                    target,
                    chunks.stop - chunks.start,
                    chunks,
                    is_whole,
                )

        for sides in itertools.product(*map(along, box, self.shape, self.object_shape, self.chunk_shape)):
            *fields, whole = zip(*sides, strict=True) if sides else [()] * len(_Part._fields)
            yield _Part._make([*fields, all(whole)])

    def _fetch(self, parts: Iterator[_Part]) -> Iterator[tuple[_Part, Any]]:
        """Each part's encoded chunks (its object's size, where Zarr will read it), or None; in batches."""
        per_batch = min(max(FETCH_BYTES // (math.prod(self.object_shape) * self.dtype.itemsize), 1), 32)
        while batch := list(itertools.islice(parts, per_batch)):
            keys = [self._key(part.cell) for part in batch]
            found: list[Any]
            if self._encoding is None:
                found = sync(self._sizes(keys))
            elif self._encoding.index is None:
                found = [
                    None if data is None else [data] for data in self._get([(k, None, None) for k in keys])
                ]
            else:
                found = self._from_shards(batch, keys, self._encoding)
            yield from zip(batch, found, strict=True)

    def _get(self, requests: list[Request]) -> list[np.ndarray | None]:
        return fetch(self.array.store, requests) if requests else []

    async def _sizes(self, keys: list[str]) -> list[int | None]:
        async def size(key: str) -> int | None:
            return await self.array.store.getsize(key) if await self.array.store.exists(key) else None

        return await asyncio.gather(*map(size, keys))

    def _from_shards(self, parts: list[_Part], keys: list[str], encoding: Encoding) -> list[Any]:
        """First the whole shards and the others' indexes, and then the ranges of those others."""
        assert encoding.index is not None
        counts = [size // step for size, step in zip(self.object_shape, self.chunk_shape, strict=True)]
        index = np.empty((*counts, 2), np.uint64)
        size = index.nbytes + 4 * encoding.index.checksum
        of_index = (0, size) if encoding.index_first else (-size, None)
        spans = [(None, None) if part.is_whole else of_index for part in parts]
        fetched = self._get([(key, start, stop) for key, (start, stop) in zip(keys, spans, strict=True)])
        found: list[Any] = []
        ranges: list[Request] = []
        waiting = []
        for part, key, data in zip(parts, keys, fetched, strict=True):
            if data is None:
                found.append(None)
                continue
            try:
                encoding.index.decode(data[:size] if encoding.index_first else data[-size:], index.ravel())
            except Exception as error:
                self._blame(part.cell, error)
            wanted = index[part.chunks].reshape(-1, 2)
            if part.is_whole and (frame := frame_in(data, wanted)) is not None:
                found.append([frame])
            elif part.is_whole:
                found.append([None if at == _ABSENT else data[at : at + n] for at, n in wanted.tolist()])
            else:
                places = wanted.tolist()
                found.append([None] * len(places))
                for start, stop, members in _runs(places):
                    ranges.append((key, start, stop))
                    waiting.append(
                        (part, found[-1], [(k, places[k][0] - start, places[k][1]) for k in members])
                    )
        for (part, chunks, members), data in zip(waiting, self._get(ranges), strict=True):
            if data is None:
                raise self._damaged(part.cell, "was removed while it was being read")
            for k, at, length in members:
                chunks[k] = data[at : at + length]
        return found

    def _decode(self, part: _Part, chunks: Sequence[np.ndarray | None], target: np.ndarray) -> None:
        assert self._encoding is not None
        counts, covered = part.counts, tuple(map(operator.mul, part.counts, self.chunk_shape))
        is_column = math.prod(counts[1:]) == 1
        in_place = is_column and target.shape == covered and target.flags.c_contiguous
        block = target if in_place else np.empty(covered, self.dtype)
        first = part.inside[0].stop if counts == (1,) else None
        for data, out in zip(chunks, block.reshape(len(chunks), -1), strict=True):
            if data is None:
                out[:] = self._fill_value
            else:
                self._encoding.chunk.decode(data, out, first)
        if not is_column:
            interleaved = np.arange(2 * len(counts)).reshape(2, -1).T.ravel()
            block = block.reshape(*counts, *self.chunk_shape).transpose(interleaved).reshape(covered)
        if not in_place:
            target[...] = block[part.inside]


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
