"""The store that ingest writes: a new one, or one that it extends."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.formats import repeats
from distglm.formats.column_writing import Calendar, Column
from distglm.formats.existing import Existing
from distglm.formats.options import Options
from distglm.formats.participants import OBSERVATION, RECORD, Keys
from distglm.formats.tables import Reading
from distglm.formats.transposing import Earlier, Piece, batch_bytes, fill
from distglm.storage import growable, identity
from distglm.storage.reading import OpenStore
from distglm.storage.writing import amended_store, new_store, write_arrays, write_dataset

_LARGEST_COLUMN_SHARD = 2**20
_OWN_COLUMNS = ("scan", "file")  # that ingest adds where they tell rows apart


class Destination:
    """`old` is what the store held, if this is an append. `record` tells the next append how to go on."""

    def __init__(self, store: Any, options: Options, old: Existing | None = None, grows: bool = True) -> None:
        self._shard_bytes = growable.SHARD_BYTES if grows else None
        self.store, self.options, self.old = store, options, old
        self.dim = old.dim if old else OBSERVATION
        self.altered: set[str] = set()  # variables whose earlier rows no longer read as they did
        self._id: str | None = None
        self.coverage: np.ndarray | None = None
        self.record: dict[str, Any] = {"images": None, "zeros": options.zeros or "data"}

    def keys(self, columns: Sequence[str]) -> Keys:
        options = self.options
        keys = (
            self.old.keys(options, columns) if self.old else Keys.choose(columns, options.id, options.visit)
        )
        self._id = keys.id
        return keys

    def reading(self, columns: Sequence[str]) -> Reading:
        return self.old.reading(self.options.reading, columns) if self.old else self.options.reading

    def new_rows(self, frame: pd.DataFrame) -> np.ndarray:
        return repeats.new_rows(self.old, self.options, frame) if self.old else np.ones(len(frame), bool)

    def write_frame(self, frame: pd.DataFrame) -> None:
        """Write columns that have their stored names."""
        self.write_columns([frame], len(frame), lambda _, levels: levels, streamed=False)

    def write_columns(
        self,
        frames: Iterable[pd.DataFrame],
        n_rows: int,
        ordered: Callable[[str, list[str]], list[str]],
        streamed: bool = True,
    ) -> None:
        """Write blocks of rows. `ordered` sorts a categorical column's levels, given its name."""
        writers: dict[str, Column | Calendar] | None = None
        levels: dict[str, dict[str, None]] = {}
        for frame in frames:
            if not len(frame):
                continue
            if writers is None:
                writers, defaults = self._column_writers(frame, n_rows, streamed)
            for name, writer in writers.items():
                values = frame[name] if name in frame else pd.Series(defaults[name], frame.index)
                if isinstance(values.dtype, pd.CategoricalDtype):
                    levels.setdefault(name, {}).update(dict.fromkeys(values.cat.categories))
                elif self.old and name in frame and getattr(writer, "old_levels", None) is not None:
                    seen = writer.encoded(values)  # type: ignore[union-attr]
                    levels.setdefault(name, {}).update(dict.fromkeys(seen[seen != ""]))
                writer.add(values)
        for name, writer in (writers or {}).items():
            writer.finish(ordered(name, list(levels[name])) if name in levels else None, name == self._id)

    def _column_writers(self, first: pd.DataFrame, n_rows: int, streamed: bool) -> tuple[dict, dict]:
        """A writer for each column of the table or the store, and the value of those that the table lacks."""
        old = self.old
        lacking = [name for name in old.columns if name not in first] if old else []
        if old:
            self._check_columns(old, list(first.columns), lacking)
        defaults = {name: 0 if name == "scan" else np.nan for name in lacking}
        shard_bytes = min(batch_bytes() // (2 * max(first.shape[1] + len(lacking), 1)), _LARGEST_COLUMN_SHARD)
        writers: dict[str, Column | Calendar] = {}
        for name in [*first.columns, *lacking]:
            values = first[name] if name in first else pd.Series([defaults[name]])
            if Calendar.suits(values, old.arrays.get(name) if old else None, streamed):
                writers[name] = Calendar(self.store, name, self.dim, old)
            else:
                writers[name] = Column(self.store, name, self.dim, n_rows, values, old, max(shard_bytes, 1))
            if writers[name].is_new:
                self.altered.add(name)
        return writers, defaults

    def _check_columns(self, old: Existing, given: list[str], lacking: list[str]) -> None:
        exempt = {*_OWN_COLUMNS, old.record["images"], *old.record["also"].values()}
        exempt |= {self.options.images, *self.options.also.values()}
        added = [name for name in given if name not in old.columns]
        if taken := [name for name in added if name in old.dataset.variables]:
            raise DistGLMError(f"The names {listing(taken)} are taken in {old.path}. Rename those columns.")
        lacking, added = ([name for name in names if name not in exempt] for names in (lacking, added))
        if lacking and not self.options.allow_missing:
            raise DistGLMError(
                f"The new rows lack {listing(lacking)}, which {old.path} has"
                + (f", and add {listing(added)}" if added else "")
                + ". To give them missing values, pass --allow-missing (allow_missing=True)."
            )
        if added:
            message = (
                f"{listing(added)} will be missing in the {old.n_rows:,} rows that {old.path} already has. "
                "To give them values, use join with --replace."
            )
            warnings.warn(message, DistGLMWarning, stacklevel=2)

    def outcome_type(self, name: str, dtype: np.dtype) -> np.dtype:
        return np.result_type(dtype, self.old.arrays[name].dtype) if self.old else dtype

    def write_outcome(
        self,
        name: str,
        sizes: Mapping[str, int],
        dtype: np.dtype,
        pieces: Sequence[Piece],
        columns: np.ndarray | None = None,
        attrs: dict | None = None,
        earlier: Earlier | None = None,
    ) -> None:
        """`sizes` counts the new rows. `earlier` is given if the old rows must be written again as it says."""
        (_, n_new), *sides = sizes.items()
        old, zeros_missing = self.old, self.options.zeros == "missing"
        dtype, start = self.outcome_type(name, dtype), 0
        if old is None:
            array = growable.create(
                self.store, name, {self.dim: n_new, **dict(sides)}, dtype, attrs, self._shard_bytes
            )
        elif earlier is None and growable.can_extend(old.arrays[name].array, dtype, n_new):
            array, start = growable.extend(self.store, name, n_new), old.n_rows
        else:
            if earlier:
                self.altered.add(name)
            attrs, sizes = dict(old.arrays[name].array.attrs), {self.dim: old.n_rows + n_new, **dict(sides)}
            array = growable.create(self.store, name, sizes, dtype, attrs, self._shard_bytes)
        if old and earlier is None:
            earlier = Earlier(old.arrays[name])
        fill(array, pieces, columns, zeros_missing, earlier, start)

    def write_labels(self, labels: xr.Dataset, keys: Keys, **attrs: Any) -> None:
        """The coordinates and attributes. An append keeps them, but for `zeros` and newly named visits."""
        attrs = {**labels.attrs, **keys.attrs, **attrs, "zeros": self.options.zeros or "data"}
        if self.old:
            own: dict[str, Any] = {key: attrs[key] for key in ("zeros", "visit") if key in attrs}
            zarr.open_group(self.store).attrs.update(own)
        else:
            write_dataset(labels.assign_attrs(attrs), self.store)

    def replace_coordinate(self, name: str, values: np.ndarray) -> None:
        root = zarr.open_group(self.store)
        del root[name]
        write_dataset(xr.Dataset(coords={name: values}, attrs=root.attrs.asdict()), self.store)

    def _write_record(self) -> None:
        options, old = self.options, self.old
        record = {
            "observations": self.dim,
            "starts": [*old.record["starts"], old.n_rows] if old else [0],
            "from_images": self.coverage is not None,
            "has_table": options.images is not None,
            "also": dict(options.also),
            "outcomes": list(options.outcomes or (old.record["outcomes"] if old else ())),
            "variable": options.variable,
            "dim": options.dim,
            "missing": options.reading.missing,
            "markers": sorted(options.reading.markers),
            **self.record,
        }
        write_arrays({} if self.coverage is None else {"coverage": self.coverage}, self.store, RECORD, record)


@contextmanager
def creating(
    out: Any, options: Options, overwrite: bool, storage_options: dict | None
) -> Iterator[Destination]:
    with new_store(out, "data", overwrite, storage_options) as store:
        yield (destination := Destination(store, options))
        destination._write_record()


@contextmanager
def extending(
    out: Any, given: Options, names_rows: bool, storage_options: dict | None
) -> Iterator[Destination]:
    with amended_store(out, storage_options) as store:
        old = Existing(out, storage_options)  # only now, so that a change made since is refused at the end
        destination = Destination(store, old.settle(given, names_rows), old)
        with identity.appending(zarr.open_group(store), old.dim) as destination.altered:
            yield destination
            destination._write_record()
            if not (destination.options.id or old.dim in old.columns):
                repeats.refuse_copy(old, OpenStore(zarr.open_group(store, mode="r"), None, None).dataset())
