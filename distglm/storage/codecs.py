"""Encode and decode the usual kinds of Zarr chunk without Zarr's pipeline, and its two copies."""

import struct
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr

_DECOMPRESSORS = {
    "blosc": numcodecs.blosc.decompress,
    "zstd": numcodecs.Zstd().decode,
    "gzip": numcodecs.GZip().decode,
}
_TEXT = numcodecs.VLenUTF8()
_COUNT = struct.Struct("<I")  # with which text starts
_BLOSC = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_BLOSC_HEADER = struct.Struct("<2sBBIII")  # versions, flags, item size, raw size, block size, own size
_STORED_RAW = 2  # a flag
_FIRST_BLOCK = _BLOSC_HEADER.size + 4  # where the data of a frame of one block start


@dataclass(frozen=True)
class Plain:
    """Native C-ordered numbers, or text; perhaps compressed; then perhaps checksummed."""

    compression: str | None
    checksum: bool
    text: bool = False

    @classmethod
    def of(cls, codecs: Any) -> "Plain | None":
        """From the codecs in Zarr 3 metadata; None if they are of another kind."""
        serializer, *names = (codec["name"] for codec in codecs)
        if (
            serializer not in ("bytes", "vlen-utf8")
            or codecs[0].get("configuration", {}).get("endian") == "big"
        ):
            return None
        checksum = names[-1:] == ["crc32c"]
        return cls.named(names[: len(names) - checksum], checksum, serializer == "vlen-utf8")

    @classmethod
    def named(cls, compressors: list[str], checksum: bool = False, text: bool = False) -> "Plain | None":
        if len(compressors) > 1 or not set(compressors) <= set(_DECOMPRESSORS):
            return None
        return cls(compressors[0] if compressors else None, checksum, text)

    def decode(self, data: np.ndarray, out: np.ndarray, first: int | None = None) -> None:
        """Turn a chunk's bytes into the flat array `out`. Of text, only the `first` so many need be right."""
        if self.checksum:
            data, checksum = data[:-4], int.from_bytes(data[-4:].data, "little")
            if google_crc32c.value(data) != checksum:
                raise ValueError("its checksum does not match")
        if self.compression == "blosc":
            # Blosc trusts its header, and would read past the end of a truncated chunk.
            *_, raw_size, _, size = _BLOSC_HEADER.unpack_from(data.data)
            if size != data.size or not (self.text or raw_size == out.nbytes):
                raise ValueError("its size does not match its header")
        if self.text:
            raw = bytes(_DECOMPRESSORS[self.compression](data) if self.compression else data)
            if _COUNT.unpack_from(raw) != (out.size,):
                raise ValueError("it holds the wrong number of values")
            if first is not None and first < out.size:  # making the strings is nearly all of the cost
                raw, out = _COUNT.pack(first) + raw[_COUNT.size :], out[:first]
            _TEXT.decode(raw, out)
        elif self.compression:
            _DECOMPRESSORS[self.compression](data, out)
        else:
            out[:] = data.view(out.dtype).reshape(out.shape)


@dataclass(frozen=True)
class Encoding:
    """How an array's objects are encoded. A shard has an `index` of where its chunks are."""

    chunk: Plain
    index: Plain | None = None
    index_first: bool = False

    @classmethod
    def of(cls, array: zarr.Array) -> "Encoding | None":
        """None for an array that only Zarr itself can read."""
        if array.dtype.kind not in "biufT" or not array.dtype.isnative or not np.little_endian:
            return None
        metadata: dict[str, Any] = array.metadata.to_dict()
        if array.metadata.zarr_format == 2:
            plain = Plain.named([codec.codec_id for codec in array.compressors])  # type: ignore[union-attr]
            return cls(plain) if plain and not metadata["filters"] and metadata["order"] == "C" else None
        codecs = metadata["codecs"]
        if [codec["name"] for codec in codecs] != ["sharding_indexed"]:
            return cls(plain) if (plain := Plain.of(codecs)) else None
        sharding = codecs[0]["configuration"]
        plain, index = Plain.of(sharding["codecs"]), Plain.of(sharding["index_codecs"])
        if plain is None or index is None or index.compression:
            return None
        return cls(plain, index, sharding["index_location"] == "start")


def encode_chunk(values: np.ndarray) -> bytes:
    """With the codecs of our own stores."""
    data = _TEXT.encode(values.ravel()) if values.dtype == object else np.ascontiguousarray(values)
    return _with_checksum(_BLOSC.encode(data))


def encode_shard(chunks: list[bytes], capacity: int, is_text: bool) -> bytes:
    """A shard that holds its first few chunks, in order.

    Decoding short chunks one by one would slow a fit by a third. So, where each is one Blosc block, the
    shard's unused space (which Zarr allows, and ignores) makes all that precedes the index a single
    checksummed Blosc frame as well: a header and the blocks' offsets before the chunks, a checksum after.
    """
    sizes = np.array([len(chunk) for chunk in chunks])
    versions, flags, itemsize, raw_size, block_size, _ = _BLOSC_HEADER.unpack_from(chunks[0])
    alike = all(chunk[:12] == chunks[0][:12] for chunk in chunks)
    is_framed = alike and len(chunks) > 1 and raw_size == block_size and not (flags & _STORED_RAW or is_text)
    starts = np.cumsum(sizes) - sizes + is_framed * (_BLOSC_HEADER.size + 4 * len(chunks))
    index = np.full((capacity, 2), np.iinfo(np.uint64).max, "<u8")
    index[: len(chunks)] = np.column_stack([starts, sizes])
    if is_framed:
        total = raw_size * len(chunks), block_size, starts[-1] + sizes[-1]
        header = _BLOSC_HEADER.pack(versions, flags, itemsize, *total)
        frame = b"".join([header, (starts + _FIRST_BLOCK).astype("<u4").tobytes(), *chunks])
        chunks = [frame, _checksum(frame)]
    return b"".join([*chunks, _with_checksum(index.tobytes())])


def frame_in(shard: np.ndarray, places: np.ndarray) -> np.ndarray | None:
    """The frame that `encode_shard` made of exactly the chunks at these (offset, length), if it did."""
    lead = _BLOSC_HEADER.size + 4 * len(places)
    if len(places) < 2 or places[0, 0] != lead or shard.size < lead:
        return None
    if not np.array_equal(shard[_BLOSC_HEADER.size : lead].view("<u4"), places[:, 0] + _FIRST_BLOCK):
        return None
    return shard[: int(places[-1].sum()) + 4]


def _with_checksum(data: bytes) -> bytes:
    return data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")
