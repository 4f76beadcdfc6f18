"""Add covariates to a store without rewriting its images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from distglm.errors import DistGLMError, listing
from distglm.formats.participants import Keys, Participants, covariates, refuse, require_columns
from distglm.formats.tables import Reading, as_names, as_text
from distglm.storage import reading as stores
from distglm.storage.writing import amended_store, write_dataset


def join(
    store: str | os.PathLike,
    table: str | os.PathLike | pd.DataFrame,
    *,
    on: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    in_order: bool = False,
    allow_missing: bool = False,
    replace: bool = False,
    factors: str | Sequence[str] = (),
    decimal: str | None = None,
    missing: str | Sequence[str] | None = None,
    sheet: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset:
    """Add a table's columns to a store, all or nothing.

    Parameters
    ----------
    store
        A store that `ingest` or `save` wrote.
    table
        The new covariates. Rows that match no observation are ignored.
    on
        The variables that match rows to observations. By default the subject id, and those of the store's
        visit columns that the table has; a table of subjects thus applies to all their visits.
    columns
        The columns to add, by default all.
    in_order
        Pair rows with observations by position, for a store without ids.
    allow_missing
        Give observations that the table lacks missing values, instead of refusing.
    replace
        Let columns replace covariates that have the same name and other values.
    factors, decimal, missing, sheet
        As in `read_table`.
    storage_options
        As in `open`.

    Returns
    -------
    xarray.Dataset
        The store, opened lazily.
    """
    with amended_store(store, storage_options) as staging:
        people = Participants(table, Reading(as_names(factors), decimal, missing, sheet))
        dataset = stores.open(store, storage_options=storage_options)
        new = _new_columns(dataset, people, on, columns, in_order, allow_missing, replace, factors)
        root = zarr.open_group(staging)
        attrs = root.attrs.asdict()
        for name in set(new.variables) & set(dataset.variables):
            del root[str(name)]
        write_dataset(new, staging)
        root.attrs.put(attrs)
    return stores.open(store, storage_options=storage_options)


def _new_columns(
    dataset: xr.Dataset,
    people: Participants,
    on: str | Sequence[str],
    columns: str | Sequence[str],
    in_order: bool,
    allow_missing: bool,
    replace: bool,
    factors: str | Sequence[str],
) -> xr.Dataset:
    if in_order and on:
        raise DistGLMError("Pass either --on or --in-order.")
    keys = [] if in_order else list(as_names(on)) or _usual_keys(dataset, people.columns)
    require_columns([*keys, *as_names(columns)], people.columns)
    require_columns(keys, [str(name) for name, variable in dataset.variables.items() if variable.ndim == 1])
    dim = _observation_dim(dataset, keys)
    frame = people.read([key for key in keys if dataset[key].dtype.kind not in "iuf"])
    if not in_order:
        frame = frame.reindex(_matching_rows(dataset, frame, keys, allow_missing))
    elif len(frame) != dataset.sizes[dim]:
        raise DistGLMError(f"The table has {len(frame)} rows, but the store has {dataset.sizes[dim]}.")
    frame = frame[[name for name in as_names(columns) or people.columns if name not in keys]]
    if frame.columns.empty:
        raise DistGLMError(f"The table has no columns but {listing(keys)}.")

    protected = {name for name, variable in dataset.variables.items() if variable.dims != (dim,)}
    new = covariates(frame, dim, [], protected | set(dataset.dims) - set(dataset.variables))
    existing = [str(name) for name in new.variables if name in dataset.variables]
    changed = [name for name in existing if not _same(dataset[name], new[name])]
    if changed and (not replace or dataset.attrs.get("subject_id") in changed):
        raise DistGLMError(
            f"The store already has other values of {listing(changed)}. Choose the columns to add (--columns), "
            "or replace covariates (--replace)."
        )
    unchanged = [
        name for name in existing if name not in changed and not (replace and name in as_names(factors))
    ]
    return new.drop_vars(unchanged)


def _usual_keys(dataset: xr.Dataset, columns: Sequence[str]) -> list[str]:
    if "subject_id" not in dataset.attrs:
        raise DistGLMError(
            "The store has no subject id. Name a variable to match (--on), or pass --in-order."
        )
    return [
        dataset.attrs["subject_id"],
        *(name for name in dataset.attrs.get("visit", ()) if name in columns),
    ]


def _observation_dim(dataset: xr.Dataset, keys: Sequence[str]) -> str:
    variables = [dataset[key] for key in keys] or [v for v in dataset.data_vars.values() if v.ndim]
    dims = {str(variable.dims[0]) for variable in variables}
    if len(dims) != 1:
        raise DistGLMError(
            f"Can't tell which of the dimensions {listing(sorted(dims))} holds the observations."
        )
    return dims.pop()


def _matching_rows(
    dataset: xr.Dataset, frame: pd.DataFrame, keys: list[str], allow_missing: bool
) -> np.ndarray:
    """Each observation's row of the table, or -1."""
    stored, given = pd.DataFrame({key: dataset[key].values for key in keys}), frame[keys].copy()
    for key in keys:
        if stored[key].dtype.kind == "M":
            try:
                given[key] = pd.to_datetime(given[key], format="ISO8601")
            except ValueError as error:
                raise DistGLMError(f"Write the dates in column {key!r} as YYYY-MM-DD.") from error
    refuse(Keys(keys[0], tuple(keys[1:])).problems(given, must_differ=True))
    stored_keys, given_keys = (
        pd.MultiIndex.from_frame(part.apply(as_text).fillna("")) for part in (stored, given)
    )
    rows = given_keys.get_indexer(stored_keys)
    if (rows < 0).all() or ((rows < 0).any() and not allow_missing):
        absent = dict.fromkeys(map(" ".join, stored_keys[rows < 0]))
        raise DistGLMError(
            f"The table has no row for the {' and '.join(keys)} {listing(absent)}; it starts with "
            f"{listing(map(' '.join, given_keys[:3]))}."
            + (" To give them missing values, pass --allow-missing." if (rows >= 0).any() else "")
        )
    return rows


def _same(old: xr.DataArray, new: xr.DataArray) -> bool:
    before, after = (as_text(pd.Series(np.asarray(part.values))).fillna("") for part in (old, new))
    return bool((before == after).all())
