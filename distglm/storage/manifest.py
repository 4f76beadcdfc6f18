"""The record that marks a store as ours and lists the arrays it must hold.

It is a child group, because xarray copies root attributes into stores that may legally omit chunks.
"""

import json
import posixpath
import uuid
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import zarr

from distglm.errors import DistGLMError
from distglm.storage.folders import Folder

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "distglm_format"
GROUP = "_distglm"
KEY = f"{GROUP}/zarr.json"
METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")


@dataclass(frozen=True)
class Manifest:
    kind: str
    arrays: frozenset[str]


class Version(NamedTuple):
    """Each new store has its own `id`. Each amendment keeps it, and adds one to the `revision`."""

    id: str
    revision: int


def write_manifest(
    root: zarr.Group,
    kind: str,
    arrays: Collection[str],
    amends: Version | None = None,
    rewritten: Collection[str] = (),
) -> None:
    """Other attributes of the manifest's group are kept."""
    root.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    attrs: Any = root.require_group(GROUP).attrs
    version = Version(amends.id, amends.revision + 1) if amends else Version(uuid.uuid4().hex, 0)
    revisions = attrs.get("rewritten", {}) | dict.fromkeys(rewritten, version.revision) if amends else {}
    record = {"format": FORMAT_VERSION, "kind": kind, "arrays": sorted(arrays), **version._asdict()}
    attrs.put({**attrs.asdict(), **record, "rewritten": revisions})


def read_record(folder: Folder) -> dict[str, Any] | None:
    """The manifest's attributes, in one request. Damage is left for `read_manifest` to report."""
    try:
        return json.loads(folder.get(KEY) or b"")["attributes"]
    except (ValueError, KeyError, TypeError):
        return None


def version_of(record: dict[str, Any] | None) -> Version | None:
    return None if record is None else Version(record.get("id", ""), record.get("revision", 0))


def keeps_rows(record: dict[str, Any] | None, opened: Version | None, key: str) -> bool:
    """Whether the chunk at `key` still holds the values that it held in an earlier version."""
    now = version_of(record)
    if record is None or now is None or opened is None or now.id != opened.id or now < opened:
        return False
    name = array_of(key, record["arrays"])
    return bool(name) and record["rewritten"].get(name, 0) <= opened.revision


def array_of(key: str, arrays: Container[str]) -> str:
    """The array that an object belongs to, or the empty string."""
    while key and key not in arrays:
        key = posixpath.dirname(key)
    return key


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
