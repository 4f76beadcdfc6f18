"""A store that is being appended to: how it was ingested, and what it holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, listing
from distglm.formats.headers import Layout
from distglm.formats.options import Options
from distglm.formats.participants import RECORD, Keys, require_columns, stored_name
from distglm.formats.tables import Reading, as_text
from distglm.geometry import ATTRIBUTE, Grayordinates, Surface, Volume, geometry_of
from distglm.storage.addresses import public_address
from distglm.storage.reading import OpenStore


class Existing:
    """`record` has what the first ingest was told, and the row at which each ingest started."""

    def __init__(self, path: Any, storage_options: dict[str, Any] | None) -> None:
        self._opened = OpenStore.at(path, storage_options)
        self.path = path = public_address(path)
        if RECORD not in self._opened.root:
            raise DistGLMError(f"{path} was not written by ingest, so rows can't be appended to it.")
        record: Any = self._opened.group(RECORD).attrs.asdict()
        self.record: dict[str, Any] = record
        self.dim: str = record["observations"]
        self.dataset = self._opened.dataset()
        self.n_rows = self.dataset.sizes[self.dim]
        self.outcome: str | None = self.dataset.attrs.get("outcome")
        self.arrays = {
            name: array
            for name, array in sorted(self._opened.arrays().items())
            if self.dim in self.dataset[name].dims
        }
        self.columns = [name for name in self.arrays if self.dataset[name].ndim == 1]
        if added := set(self.arrays) - {*self.columns, self.outcome, *record["also"]}:
            raise DistGLMError(
                f"Ingest did not write {listing(sorted(added))} in {path}, so can't extend it."
            )

    def settle(self, given: Options, names_rows: bool) -> Options:
        """Fill in the store's own settings, and refuse others. `names_rows`: the input is a table."""
        attrs, record = self.dataset.attrs, self.record
        own = {
            "name": self.outcome,
            "id": attrs.get("subject_id"),
            "visit": tuple(attrs.get("visit", ())),
            **{option: record[option] for option in ("zeros", "variable", "dim")},
        }
        for option, value in own.items():
            mine = getattr(given, option)
            same = sorted(mine) == sorted(value or ()) if option == "visit" else mine == value
            # A store may gain visits, and an answer about zeros if it never needed one.
            if mine and not same and (value or option in ("name", "id")):
                had = f"--{option} {' '.join(value) if isinstance(value, tuple) else value}"
                raise DistGLMError(
                    f"{self.path} was ingested with {had if value else f'no --{option}'}, and an append can't "
                    f"change that. Leave out --{option}."
                )
        settled = replace(given, **{option: value for option, value in own.items() if value})
        if lacking := [name for name in settled.visit if stored_name(name) not in self.columns]:
            raise DistGLMError(f"{self.path} has no {listing(lacking)}. Add it first, with join.")
        if given.also and set(given.also) != set(record["also"]):
            raise DistGLMError(
                f"--also must name what {self.path} has: {listing(record['also']) or 'nothing'}."
            )
        if given.images is None and names_rows and not given.outcomes and record["has_table"]:
            if record["images"] is None:
                raise DistGLMError("Name the new rows' data with --images.")
            settled = replace(settled, images=record["images"])
        missing = given.reading.missing
        if record["missing"] is not None:
            missing = tuple(dict.fromkeys([*record["missing"], *(missing or ())]))
        reading = replace(given.reading, missing=missing, markers=set(record["markers"]))
        return replace(settled, also=given.also or record["also"], reading=reading)

    def keys(self, options: Options, columns: Sequence[str]) -> Keys:
        require_columns([*filter(None, [options.id]), *options.visit], columns)
        return Keys(options.id, options.visit)

    def reading(self, reading: Reading, columns: Sequence[str]) -> Reading:
        """Read labels as labels, even if the new ones all look like numbers."""
        factors, labels = list(reading.factors), {}
        for column in columns:
            if (name := stored_name(column)) not in self.columns:
                continue
            variable = self.dataset.variables[name]
            levels = variable.attrs.get("levels", [])
            if variable.dtype.kind not in "OUT":
                if column in factors:
                    raise DistGLMError(
                        f"{name!r} holds numbers in {self.path}. To make it a factor, join it again with "
                        "--replace and --factors."
                    )
            elif levels and column != self.dataset.attrs.get("subject_id") and _are_numbers(levels):
                factors.append(column)
            else:
                labels[column] = frozenset(levels)
        return replace(reading, factors=list(dict.fromkeys(factors)), labels=labels)

    @cached_property
    def geometry(self) -> Volume | Surface | Grayordinates | None:
        found = geometry_of(self.dataset) if ATTRIBUTE in self.dataset.attrs else None
        return found if isinstance(found, Volume | Surface | Grayordinates) else None

    @cached_property
    def layout(self) -> Layout:
        if self.outcome is None:
            raise DistGLMError(f"{self.path} holds only a table's columns, so it can't take an outcome.")
        if self.geometry:
            return Layout(self.geometry.shape, self.geometry)
        outcome = self.dataset[self.outcome]
        dims = tuple(map(str, outcome.dims[1:]))
        coords = xr.Dataset(coords={name: outcome[name].values for name in dims if name in outcome.coords})
        return Layout(outcome.shape[1:], dims=dims, coords=coords)

    @cached_property
    def coverage(self) -> np.ndarray:
        """See `formats.coverage`."""
        if "coverage" not in (arrays := self._opened.read_arrays(RECORD)):
            raise DistGLMError(f"{self.path} was ingested from a table, so it can't take images.")
        return arrays["coverage"]

    def feature_places(self, features: Sequence[str], source: object) -> np.ndarray:
        """Where each of a table's features lies in the store."""
        if self.record["from_images"] or self.layout.coords is None:
            raise DistGLMError(f"{self.path} was ingested from images, so it can't take the table {source}.")
        stored, given = self.layout.coords.indexes[self.layout.dims[0]], pd.Index(features)
        if list(stored) == list(given):
            return np.arange(len(stored))
        lacks, adds = stored.difference(given), given.difference(stored)
        if lacks.size or adds.size:
            parts = [
                f"{verb} {listing(names)}" for verb, names in (("lacks", lacks), ("adds", adds)) if names.size
            ]
            raise DistGLMError(f"{source} has other features than {self.path}: it {' and '.join(parts)}.")
        if not (stored.is_unique and given.is_unique):
            raise DistGLMError(
                f"Some features' names are repeated, so {source} must have them as {self.path} does."
            )
        return stored.get_indexer(given)


def _are_numbers(levels: list[str]) -> bool:
    """Whether `--factors` would write them so."""
    numbers = pd.to_numeric(pd.Series(levels), errors="coerce").astype(float)
    return bool(numbers.notna().all()) and list(as_text(numbers)) == levels
