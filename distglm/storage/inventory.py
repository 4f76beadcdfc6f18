"""What a staged store holds: whether it is complete, and which arrays an amendment has rewritten."""

import math
import re
from dataclasses import dataclass
from typing import Any

import zarr

from distglm.errors import DistGLMError
from distglm.storage.folders import Folder, Stat
from distglm.storage.manifest import array_of

_TORN = re.compile(r"\.[0-9a-f]{32}\.partial$")  # Zarr's temporary file, left by a worker that was killed


@dataclass(frozen=True)
class Inventory:
    """`chunks` holds each array's objects, other than its metadata."""

    objects: dict[str, Stat]
    arrays: dict[str, zarr.Array]
    chunks: dict[str, dict[str, Stat]]

    @classmethod
    def of(cls, root: zarr.Group, folder: Folder) -> "Inventory":
        objects = folder.objects()
        for key in list(filter(_TORN.search, objects)):
            folder.delete(key)
            del objects[key]
        arrays = dict(_arrays(root))
        chunks: dict[str, dict[str, Stat]] = {name: {} for name in arrays}
        for key, stat in objects.items():
            if (name := array_of(key, arrays)) and key != f"{name}/zarr.json":
                chunks[name][key] = stat
        return cls(objects, arrays, chunks)

    def written_since(self, before: "Inventory") -> list[str]:
        return [key for key, stat in self.objects.items() if before.objects.get(key) != stat]

    def require_complete(self, before: "Inventory", store: object) -> None:
        """Our readers take an absent chunk for damage, so such a store must not replace a good one."""
        for name, array in self.arrays.items():
            old = before.arrays.get(name)
            if old is not None and (old.shape, before.chunks[name]) == (array.shape, self.chunks[name]):
                continue
            expected = math.prod(-(-n // size) for n, size in zip(array.shape, _sides(array), strict=True))
            if (found := len(self.chunks[name])) < expected:
                raise DistGLMError(
                    f"Only {found} of the {expected} chunks of {name!r} arrived, so {store} was not written. "
                    "Do all workers see the same storage there?"
                )

    def rewritten_since(self, before: "Inventory") -> list[str]:
        """The arrays whose old metadata no longer give their old values. Growing is trusted to keep them."""
        return [name for name in self.arrays if name not in before.arrays or not self._extends(before, name)]

    def _extends(self, before: "Inventory", name: str) -> bool:
        old, new = before.arrays[name], self.arrays[name]
        if _encoding(old) != _encoding(new) or any(a > b for a, b in zip(old.shape, new.shape, strict=True)):
            return False
        # Only a chunk that was part full along an axis that grew has a reason to change.
        full = [
            a // size if a < b else math.inf
            for a, b, size in zip(old.shape, new.shape, _sides(old), strict=True)
        ]
        for key, stat in before.chunks[name].items():
            cell = map(int, re.findall(r"\d+", key.removeprefix(name)))
            if self.chunks[name].get(key) != stat and all(i < n for i, n in zip(cell, full, strict=False)):
                return False
        return True


EMPTY = Inventory({}, {}, {})


def _arrays(group: zarr.Group) -> list[tuple[str, zarr.Array]]:
    return [(name, node) for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)]


def _sides(array: zarr.Array) -> tuple[int, ...]:
    return array.shards or array.chunks


def _encoding(array: zarr.Array) -> str:
    metadata: dict[str, Any] = array.metadata.to_dict()
    return repr({key: value for key, value in metadata.items() if key not in ("shape", "attributes")})
