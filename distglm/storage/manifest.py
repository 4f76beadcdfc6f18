"""The record that marks a store as ours and lists the arrays it must hold.

It is a child group, because xarray copies root attributes into stores that may legally omit chunks.
"""

from dataclasses import dataclass

import zarr

from distglm.errors import DistGLMError

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "distglm_format"
GROUP = "_distglm"


@dataclass(frozen=True)
class Manifest:
    kind: str
    arrays: frozenset[str]


def write_manifest(root: zarr.Group, kind: str) -> None:
    """Record every array now under `root`."""
    arrays = sorted(name for name, node in root.members(max_depth=None) if isinstance(node, zarr.Array))
    root.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    root.require_group(GROUP).attrs.update({"format": FORMAT_VERSION, "kind": kind, "arrays": arrays})


def read_manifest(root: zarr.Group) -> Manifest | None:
    """The manifest, or None for another program's store."""
    if GROUP not in root:
        return None
    record: dict = root[GROUP].attrs.asdict()
    for version in (record.get("format"), root.attrs.get(VERSION_ATTRIBUTE, FORMAT_VERSION)):
        if version != FORMAT_VERSION:
            raise DistGLMError(
                f"{root.store} has format version {version}, but this distglm reads version "
                f"{FORMAT_VERSION}. Upgrade distglm."
            )
    return Manifest(record["kind"], frozenset(record["arrays"]))
