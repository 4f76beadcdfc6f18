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
_BLOSC = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_BLOSC_SIZES = struct.Struct("<4xI4xI")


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

    def decode(self, data: np.ndarray, out: np.ndarray) -> None:
        """Turn a chunk's bytes into the flat array `out`."""
        if self.checksum:
            data, checksum = data[:-4], int.from_bytes(data[-4:].data, "little")
            if google_crc32c.value(data) != checksum:
                raise ValueError("its checksum does not match")
        if self.compression == "blosc":
            # Blosc trusts its header, and would read past the end of a truncated chunk.
            raw_size, size = _BLOSC_SIZES.unpack_from(data.data)
            if size != data.size or not (self.text or raw_size == out.nbytes):
                raise ValueError("its size does not match its header")
        if self.text:
            out[:] = _TEXT.decode(_DECOMPRESSORS[self.compression](data) if self.compression else data)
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


def encode_shard(chunks: list[bytes], capacity: int) -> bytes:
    """A shard that holds its first few chunks, in order."""
    index = np.full((capacity, 2), np.iinfo(np.uint64).max, "<u8")
    sizes = np.array([len(chunk) for chunk in chunks])
    index[: len(chunks)] = np.column_stack([np.cumsum(sizes) - sizes, sizes])
    return b"".join([*chunks, _with_checksum(index.tobytes())])


def _with_checksum(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(4, "little")
