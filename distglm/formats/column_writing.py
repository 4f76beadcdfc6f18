"""Write a table's columns block by block, after any rows that the store already has."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.formats.existing import Existing
from distglm.formats.tables import as_text, in_order
from distglm.storage import growable
from distglm.storage.chunks import CheckedArray
from distglm.storage.writing import write_dataset

_MOST_IDS_LISTED = 1000
_MICROSECONDS = {"units": "microseconds since 1970-01-01"}


class Column:
    """One variable. `first` is its first block of new values. Only whole objects are written."""

    def __init__(
        self,
        store: Any,
        name: str,
        dim: str,
        n_new: int,
        first: pd.Series,
        old: Existing | None,
        shard_bytes: int,
    ) -> None:
        self.name, n_old = name, old.n_rows if old else 0
        self._source = old.path if old else None
        stored = old.arrays.get(name) if old else None
        if stored is not None and stored.dtype.kind == "f" and _kind(first) == "text" and _is_blank(stored):
            stored = None  # it had no type yet
        self.is_new = stored is None
        self.kind = _kind(first) if stored is None else _stored_kind(stored)
        attrs: dict[str, Any] = dict(_MICROSECONDS) if self.kind == "dates" else {}
        attrs = attrs if stored is None else dict(stored.array.attrs)
        self.old_levels: list[str] | None = attrs.get("levels")
        self.dtype = self.encoded(first).dtype
        if stored is not None:
            self.dtype = np.result_type(self.dtype, stored.dtype)
        elif n_old and self.dtype.kind in "biu" and name != "scan":
            self.dtype = np.dtype(float)
        is_extended = stored is not None and growable.can_extend(stored.array, self.dtype, n_new)
        if is_extended:
            self.array = growable.extend(store, name, n_new)
        else:
            own = {key: value for key, value in attrs.items() if key not in ("_FillValue", "dtype")}
            self.array = growable.create(store, name, {dim: n_old + n_new}, self.dtype, own, shard_bytes)
        self._height = growable.object_shape(self.array)[0]
        self._start = n_old - n_old % self._height if is_extended else 0
        self._held: list[np.ndarray] = []
        for start in range(self._start, n_old, self._height):
            rows = slice(start, min(start + self._height, n_old))
            blank = "" if self.kind == "text" else 0 if name == "scan" else np.nan
            self._hold(
                np.full(rows.stop - start, blank, self.dtype) if stored is None else stored.read((rows,))
            )

    def add(self, values: pd.Series) -> None:
        self._hold(self.encoded(values))

    def finish(self, levels: list[str] | None, is_id: bool) -> None:
        """`levels` are those of the new rows, in their own order, if they are a factor."""
        if sum(map(len, self._held)):
            growable.write_rows(self.array, (self._start,), np.concatenate(self._held))
        if self.old_levels is not None:
            levels = _merged_levels(self.name, self.old_levels, levels or [])
        elif not self.is_new:
            levels = None
        if levels is not None and is_id and _go_without_saying(levels):
            self.array.attrs.pop("levels", None)
        elif levels is not None and levels != self.old_levels:
            self.array.attrs["levels"] = levels

    def _hold(self, values: np.ndarray) -> None:
        self._held.append(values.astype(self.dtype, copy=False))
        if sum(map(len, self._held)) >= self._height:
            joined = np.concatenate(self._held)
            while len(joined) >= self._height:
                growable.write_rows(self.array, (self._start,), joined[: self._height])
                joined, self._start = joined[self._height :], self._start + self._height
            self._held = [joined.copy()]

    def encoded(self, values: pd.Series) -> np.ndarray:
        if self.kind == "text":
            text = as_text(values) if _kind(values) == "numbers" else values
            return text.astype("str").fillna("").to_numpy(object)
        if self.kind == "dates":
            return ((_dates(self.name, values) - pd.Timestamp(0)) / pd.Timedelta(microseconds=1)).to_numpy(
                float
            )
        if _kind(values) != "numbers":
            numbers = pd.to_numeric(as_text(values), errors="coerce").astype(float)
            if (strays := values[numbers.isna() & values.notna()]).size:
                raise DistGLMError(
                    f"{self.name!r} holds numbers in {self._source}, but the new rows have "
                    f"{listing(strays.unique(), 3)}. Correct that, or name it as missing (--missing)."
                )
            values = numbers
        is_plain = isinstance(values.dtype, np.dtype)
        return values.to_numpy() if is_plain else values.to_numpy(float, na_value=np.nan)


class Calendar:
    """A column of times in the encoding that xarray chooses. That depends on them all, so all are rewritten."""

    def __init__(self, store: Any, name: str, dim: str, old: Existing | None) -> None:
        self.name, self._store, self._dim = name, store, dim
        self.is_new = not old or name not in old.arrays
        self._n_old = old.n_rows if old else 0
        self._parts = [old.dataset[name].values] if old and not self.is_new else []

    @staticmethod
    def suits(first: pd.Series, stored: CheckedArray | None, streamed: bool) -> bool:
        if stored is not None:
            return bool({"calendar", "units"} & set(stored.array.attrs)) and _stored_kind(stored) != "dates"
        is_cftime = first.dtype == object and hasattr(first.iloc[0], "calendar")
        return is_cftime or first.dtype.kind == "m" or (first.dtype.kind == "M" and not streamed)

    def add(self, values: pd.Series) -> None:
        like = self._parts[0] if self._parts else values
        new = _dates(self.name, values).to_numpy("M8[ns]") if like.dtype.kind == "M" else values.to_numpy()
        if not self._parts and self._n_old:
            self._parts.append(np.full(self._n_old, None, new.dtype))
        if self._parts and _calendar(new) != _calendar(self._parts[0]):
            raise DistGLMError(f"The new rows' {self.name!r} is not in the store's calendar.")
        self._parts.append(new)

    def finish(self, levels: list[str] | None, is_id: bool) -> None:
        root = zarr.open_group(self._store)
        if self.name in root:
            del root[self.name]
        values = {self.name: (self._dim, np.concatenate(self._parts))}
        write_dataset(xr.Dataset(values, attrs=root.attrs.asdict()), self._store)


def _go_without_saying(ids: list[str]) -> bool:
    """Words are a factor anyway, and a long list of them would be most of what an update reads."""
    if len(ids) <= _MOST_IDS_LISTED or ids != sorted(ids):
        return False
    return bool(pd.to_numeric(pd.Series(ids), errors="coerce").isna().all())


def _calendar(values: np.ndarray) -> str:
    return getattr(values[0], "calendar", values.dtype.kind)


def _kind(values: pd.Series) -> str:
    return "numbers" if values.dtype.kind in "biuf" else "dates" if values.dtype.kind == "M" else "text"


def _stored_kind(stored: CheckedArray) -> str:
    if stored.dtype.kind in "OUS":
        return "text"
    return "dates" if dict(stored.array.attrs) == _MICROSECONDS else "numbers"


def _is_blank(stored: CheckedArray) -> bool:
    length, step = stored.shape[0], stored.block_shape[0]
    blocks = (stored.read((slice(at, min(at + step, length)),)) for at in range(0, length, step))
    return all(np.isnan(block).all() for block in blocks)


def _dates(name: str, values: pd.Series) -> pd.Series:
    if values.dtype.kind == "M":
        return values
    try:
        return pd.to_datetime(as_text(values), format="ISO8601")
    except ValueError as error:
        raise DistGLMError(f"The store has dates in {name!r}. Write the new ones as YYYY-MM-DD.") from error


def _merged_levels(name: str, old: list[str], new: Sequence[str]) -> list[str]:
    """Sorted as one ingest of all would have them; after the old ones, if those have an order of their own."""
    known, spellings = set(old), {level.casefold(): level for level in old}
    added = [level for level in new if level not in known]
    if alike := [level for level in added if level.casefold() in spellings]:
        message = f"The new levels {listing(alike)} of {name!r} differ only in case from the store's."
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    orders: Iterable[Callable[[list[str]], list[str]]] = (in_order, sorted)
    return next((order(old + added) for order in orders if order(old) == old), old + added)
