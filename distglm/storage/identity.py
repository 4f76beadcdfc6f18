"""What a store held, and how it has changed since, found without reading its outcome.

A variable's old rows are known to be intact in one of three ways:

- the objects that hold them have the same stamps;
- they are few, and have the same values: a short column, or the last part-filled chunks;
- only our own appends have rewritten them. Each append records the state that it left, and its `lineage`:
  the state before the first of an unbroken run of appends.

Whatever can't be shown to be intact counts as changed.
"""

import hashlib
import itertools
import json
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import zarr

from distglm.errors import DistGLMError, listing, unknown
from distglm.storage.chunks import CheckedArray
from distglm.storage.manifest import GROUP
from distglm.storage.reading import Location, OpenStore
from distglm.storage.stamps import Cell, stamps

_APPENDS = "appends"  # in the manifest: a token for each append so far
_LINEAGES = "lineages"  # in the manifest: for each variable, its lineage and the state that was left
_ATTRIBUTES = ("geometry", "subject_id", "visit")
_SHORT_COLUMN = 2**18
_SMALL_TAIL_BYTES = 32 * 2**20
_LARGEST_TAIL_BYTES = 2**30


@dataclass(frozen=True)
class Change:
    """With "appended", the first `old_rows` of the `rows` are as they were. `reason` is for logs."""

    kind: Literal["unchanged", "appended", "changed"]
    old_rows: int
    rows: int
    reason: str


def snapshot(
    location: Location, variables: Iterable[str], dim: str, storage_options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The identity of some variables of a store: small, JSON-able, and free of addresses and credentials.

    Take it before reading the values, so that a change made meanwhile is seen later.

    Parameters
    ----------
    location, storage_options
        As in `open`.
    variables
        The names that a model uses. Their coordinates, the subject ids and the geometry are added.
    dim
        The dimension of observations.
    """
    contents = _Contents(OpenStore.at(location, storage_options).root, dim)
    asked = sorted(set(variables))
    for name in asked:
        if name not in contents.variables:
            raise unknown("column", name, contents.variables)
    names = contents.related(asked)
    return {
        "dim": dim,
        "rows": contents.rows(names),
        "asked": asked,
        "attributes": contents.attributes,
        "appends": len(contents.appends),
        "history": _digest(contents.appends),
        "variables": {name: contents.variables[name].record(contents.lineage(name)) for name in names},
    }


def compare(
    before: Mapping[str, Any], location: Location, storage_options: dict[str, Any] | None = None
) -> Change:
    """How the variables of a `snapshot` have changed. A local copy of a store counts as changed."""
    contents = _Contents(OpenStore.at(location, storage_options).root, before["dim"])
    old_rows, records = before["rows"], before["variables"]
    rows = contents.rows([name for name in records if name in contents.variables])

    def changed(reason: str) -> Change:
        return Change("changed", old_rows, rows, reason)

    if gone := [name for name in records if name not in contents.variables]:
        return changed(f"the store no longer has {listing(gone)}")
    if rows < old_rows:
        return changed(f"the store has {rows:,} rows, but had {old_rows:,}")
    if contents.attributes != before["attributes"]:
        return changed("the geometry or the choice of ids has changed")
    if labels := set(contents.related(before["asked"])) ^ set(records):
        return changed(f"the coordinates differ in {listing(sorted(labels))}")
    descends = _digest(contents.appends[: before["appends"]]) == before["history"]
    for name, record in records.items():
        variable = contents.variables[name]
        if variable.rows not in (None, rows):
            return changed(f"{name!r} has {variable.rows:,} rows, but others have {rows:,}")
        if not (descends and contents.lineage(name) == record["lineage"]) and not variable.keeps(record):
            return changed(f"{name!r} was rewritten")
    if rows == old_rows:
        return Change("unchanged", old_rows, rows, "nothing has changed")
    return Change("appended", old_rows, rows, f"{rows - old_rows:,} rows were added to {old_rows:,}")


@contextmanager
def appending(root: zarr.Group, dim: str) -> Iterator[set[str]]:
    """Vouch that the block only adds rows to a store of ours. It names any exceptions in the yielded set."""
    before = _Contents(root, dim)
    lineages = {name: before.lineage(name) for name, each in before.variables.items() if each.rows}
    altered: set[str] = set()
    yield altered
    after = _Contents(zarr.open_group(root.store, path=root.path), dim)
    kept = {
        name: [line, after.variables[name].state] for name, line in lineages.items() if name not in altered
    }
    root[GROUP].attrs.update({_APPENDS: [*before.appends, uuid.uuid4().hex[:12]], _LINEAGES: kept})


class _Contents:
    """The arrays at the root of a store."""

    def __init__(self, root: zarr.Group, dim: str) -> None:
        self.dim = dim
        self.attrs: dict[str, Any] = root.attrs.asdict()
        self.attributes = _digest([self.attrs.get(key) for key in _ATTRIBUTES])
        record: dict[str, Any] = root[GROUP].attrs.asdict() if GROUP in root else {}
        self.appends: list[str] = record.get(_APPENDS, [])
        self._lineages = record.get(_LINEAGES, {})
        try:
            self.variables = {name: _Variable(array, dim, bool(record)) for name, array in root.arrays()}
        except ValueError as error:
            raise DistGLMError(f"{root.store} has damaged metadata: {error}") from error

    def related(self, asked: list[str]) -> list[str]:
        """The variables, their labels, and the coordinates that a result of theirs inherits."""
        names: set[Any] = {
            *asked,
            self.attrs.get("subject_id"),
            *np.ravel(self.attrs.get("visit", ())).tolist(),
        }
        dims = {dim for name in asked for dim in self.variables[name].dims}
        holders = [self.attrs, *(each.attrs for each in self.variables.values())]
        coordinates = {name for attrs in holders for name in str(attrs.get("coordinates", "")).split()}
        for name in coordinates & set(self.variables):
            own = set(self.variables[name].dims)
            if self.dim not in own and ("geometry" in self.attrs or own <= dims):
                names.add(name)
        return sorted((names | dims) & set(self.variables))

    def rows(self, names: list[str]) -> int:
        return max((self.variables[name].rows or 0 for name in names), default=0)

    def lineage(self, name: str) -> str:
        state = self.variables[name].state
        lineage, left = self._lineages.get(name, (None, None))
        return lineage if left == state else _digest([state, self.appends])


class _Variable:
    """An array. One that does not lie along the observations is taken as a single row."""

    def __init__(self, array: zarr.Array, dim: str, ours: bool) -> None:
        self.array, self.ours = array, ours
        self.attrs: dict[str, Any] = array.attrs.asdict()
        named: Any = getattr(array.metadata, "dimension_names", None) or self.attrs.get("_ARRAY_DIMENSIONS")
        self.dims: list[str] = list(named or ())
        self.axis = self.dims.index(dim) if dim in self.dims else None
        self.rows = None if self.axis is None else array.shape[self.axis]

    @cached_property
    def state(self) -> str:
        return _digest([self._meaning, self.array.shape, self._objects(math.inf)])

    def record(self, lineage: str) -> dict[str, Any]:
        """The first `stamped` rows are known by their objects, and the others by their `values`, if cheap."""
        rows, stamped = 1 if self.rows is None else self.rows, 0
        # Ingest shards whatever is costly to read again, and its appends vouch for that.
        readable = not (self.ours and self.array.shards)
        if self.array.ndim > 1 or self.array.size > _SHORT_COLUMN or not readable:
            stamped = rows - rows % self._height
            tail = self.array.nbytes * (rows - stamped) / max(rows, 1)
            readable &= tail <= max(_SMALL_TAIL_BYTES, min(self.array.nbytes / 10, _LARGEST_TAIL_BYTES))
        values = self._values(stamped, rows) if readable or stamped == rows else None
        return {
            "lineage": lineage,
            "meaning": self._meaning,
            "rows": rows,
            "stamped": stamped if values else rows,
            "objects": self._objects(stamped if values else rows),
            "values": values,
        }

    def keeps(self, record: Mapping[str, Any]) -> bool:
        return (
            self._meaning == record["meaning"]
            and self._objects(record["stamped"]) == record["objects"]
            and (not record["values"] or record["values"] == self._values(record["stamped"], record["rows"]))
        )

    @cached_property
    def _meaning(self) -> str:
        """All that turns stored values into a variable. Zarr 2's fill value marks missing values."""
        attrs = {key: value for key, value in self.attrs.items() if key != "coordinates"}
        sides = [size for axis, size in enumerate(self.array.shape) if axis != self.axis]
        return _digest([attrs, self.dims, sides, self.array.fill_value])

    @property
    def _height(self) -> int:
        return 1 if self.axis is None else (self.array.shards or self.array.chunks)[self.axis]

    @cached_property
    def _stamps(self) -> list[tuple[Cell, str]]:
        return sorted(stamps(self.array).items())

    def _objects(self, rows: float) -> str | None:
        """The objects that hold any of the first rows, and how they are encoded."""
        if not rows:
            return None
        metadata = self.array.metadata.to_dict()
        encoding = {key: value for key, value in metadata.items() if key not in ("shape", "attributes")}
        axis, height = self.axis, self._height
        return _digest([encoding, [s for s in self._stamps if axis is None or s[0][axis] * height < rows]])

    def _values(self, start: int, stop: int) -> str:
        if start == stop:
            return "none"
        checked = CheckedArray(self.array, strict=False)
        is_text = checked.dtype.kind in "OUS"
        digest = hashlib.sha256(b"text" if is_text else checked.dtype.str.encode())
        sides = [
            [slice(start, stop)]
            if axis == self.axis
            else [slice(at, min(at + step, size)) for at in range(0, size, step)]
            for axis, (size, step) in enumerate(zip(self.array.shape, checked.object_shape, strict=True))
        ]
        for box in itertools.product(*sides):
            values = checked.read(box)
            digest.update(json.dumps(values.tolist(), default=str).encode() if is_text else values.tobytes())
        return digest.hexdigest()[:24]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]
