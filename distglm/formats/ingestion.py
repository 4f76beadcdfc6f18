"""From a participant table and its files to a store."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, unknown
from distglm.formats.cells import Sheet, is_table
from distglm.formats.destination import Destination, creating, extending
from distglm.formats.from_images import add_images, cohort_by_row, cohort_of_stack
from distglm.formats.from_tables import write_matrix, write_table
from distglm.formats.locating import columns_named, matching_files
from distglm.formats.options import Options
from distglm.formats.participants import Keys, Participants
from distglm.formats.repeats import NothingNew
from distglm.formats.space import Space
from distglm.formats.tables import Reading, as_names
from distglm.storage import reading as stores

ZEROS = ("data", "missing")


def ingest(
    table: str | os.PathLike | pd.DataFrame,
    out: str | os.PathLike,
    *,
    images: str | os.PathLike | None = None,
    id: str | None = None,
    visit: str | Sequence[str] = (),
    mask: str | os.PathLike | None = None,
    mesh: str | os.PathLike | None = None,
    zeros: str | None = None,
    name: str | None = None,
    also: Mapping[str, str] | None = None,
    in_order: bool = False,
    variable: str | None = None,
    dim: str | None = None,
    outcomes: str | Sequence[str] = (),
    factors: str | Sequence[str] = (),
    decimal: str | None = None,
    missing: str | Sequence[str] | None = None,
    sheet: str | None = None,
    overwrite: bool = False,
    append: bool = False,
    skip_existing: bool = False,
    allow_missing: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset:
    """Gather a table and the data that it describes into a store, in parallel and in bounded memory.

    Parameters
    ----------
    table
        The participant table. Without `images` it is the data: a table of any size, an image or NetCDF file
        of many observations, or a wildcard for several.
    out
        The store to write, as a path or an fsspec URL. It appears complete or not at all.
    images
        A column of paths or a pattern such as ``"sub-{id}/gm.nii.gz"``, both relative to the table; or one
        file of all observations (an image, NetCDF, or a table of samples by features either way round); or
        a wildcard, with `in_order`.
    id, visit
        The columns that identify the subject and tell a subject's rows apart. By default, those with the
        usual names, such as ``participant_id`` and ``session``.
    mask, mesh
        An image whose non-zero cells are kept, and the mesh of surface data.
    zeros
        ``"data"`` or ``"missing"``. Needed where a brain image's zeros vary between observations.
    name
        The outcome's name, by default ``"y"``.
    also
        Further variables on the same grid, as names with their columns or patterns:
        ``{"variance": "var_path"}``.
    in_order
        Pair rows with observations by position, for data that do not name theirs.
    variable, dim
        NetCDF: the variable to read, and its dimension of observations.
    outcomes
        For a lone table: columns to gather into one outcome, as names, wildcards or ``"first:last"``.
    factors, decimal, missing, sheet
        As in `read_table`.
    overwrite
        Replace a store at `out`.
    append
        Add the rows to the store at `out`, all or nothing. Its own settings apply; repeated rows, another
        grid and conflicting options are refused.
    skip_existing
        With `append`, leave out the rows that the store has, instead of refusing. With no others, do nothing.
    allow_missing
        With `append`, give the new rows missing values in the store's columns that the table lacks.
    storage_options
        As in `open`.

    Returns
    -------
    xarray.Dataset
        The store, opened lazily.
    """
    if zeros is not None and zeros not in ZEROS:
        raise unknown("choice of zeros", zeros, ZEROS)
    options = Options(
        images=None if images is None else os.fspath(images),
        id=id,
        visit=as_names(visit),
        mask=mask,
        mesh=mesh,
        zeros=zeros,
        name=name if append or name is not None else "y",
        also={key: os.fspath(source) for key, source in (also or {}).items()},
        in_order=in_order,
        variable=variable,
        dim=dim,
        outcomes=as_names(outcomes),
        reading=Reading(as_names(factors), decimal, missing, sheet),
        skip_existing=skip_existing,
        allow_missing=allow_missing,
    )
    if append:
        _reject("with --append", overwrite=overwrite)
        has_rows = isinstance(table, pd.DataFrame) or is_table(Path(table))
        writing = extending(out, options, has_rows, storage_options)
    else:
        _reject("without --append", skip_existing=skip_existing, allow_missing=allow_missing)
        writing = creating(out, options, overwrite, storage_options)
    with suppress(NothingNew), writing as destination:
        if destination.options.images is None:
            _from_data(destination, table)
        else:
            _from_participants(destination, table, destination.options.images)
    return stores.open(out, storage_options=storage_options)


def _from_data(out: Destination, data: str | os.PathLike | pd.DataFrame) -> None:
    options, reading = out.options, out.options.reading
    _reject("without --images", also=options.also, in_order=options.in_order)
    if isinstance(data, pd.DataFrame):
        raise DistGLMError("A DataFrame needs `images`. To fit its own columns, pass it to `fit`.")
    if is_table(path := Path(data).expanduser()):
        _reject("to a table without --images", **_for_images(options))
        return write_table(out, Sheet(path, reading.sheet))
    for_tables = {"outcomes": options.outcomes, "factors": reading.factors, "missing": reading.missing}
    _reject("without a table", visit=options.visit, **for_tables)
    space, keys = Space.of_ingest(options, out.old), Keys(options.id)
    cohort = cohort_of_stack(out, _files(data, Path.cwd(), []), None, keys, space)
    add_images(out, cohort, keys, space)


def _from_participants(out: Destination, table: str | os.PathLike | pd.DataFrame, spec: str) -> None:
    options = out.options
    _reject("with --images", outcomes=options.outcomes)
    people = Participants(table, options.reading)
    people.reading = out.reading(people.columns)
    keys, specs = out.keys(people.columns), {options.outcome: spec, **options.also}
    if all(columns_named(source, people.columns, keys.id) for source in specs.values()):
        _reject("where each row names its file", in_order=options.in_order)
        space, out.record["images"] = Space.of_ingest(options, out.old), spec
        return add_images(out, cohort_by_row(out, people, keys, specs, space), keys, space)
    _reject("unless it and --images are columns or patterns", also=options.also)
    paths, frame = _files(spec, people.folder, people.columns), people.read(as_names(keys.id))
    if len(paths) == 1 and is_table(paths[0]):
        _reject("to a table", **_for_images(options))
        return write_matrix(out, Sheet(paths[0]), frame, keys)
    space = Space.of_ingest(options, out.old)
    add_images(out, cohort_of_stack(out, paths, frame, keys, space), keys, space)


def _for_images(options: Options) -> dict[str, object]:
    given = {name: getattr(options, name) for name in ("mask", "mesh", "variable", "dim")}
    return {**given, "zeros": options.zeros == "missing"}


def _files(spec: str | os.PathLike, folder: Path, columns: Sequence[str]) -> list[Path]:
    """Like any path given to a command, it is relative to the working folder; failing that, to the table."""
    spec = os.fspath(spec)
    if paths := matching_files(spec, Path.cwd()) or matching_files(spec, folder):
        return paths
    if columns and not Path(spec).suffix:
        raise unknown("column", spec, columns)
    raise DistGLMError(f"There is no file {spec}.")


def _reject(when: str, **options: object) -> None:
    for option, value in options.items():
        if value:
            raise DistGLMError(f"--{option.replace('_', '-')} does not apply {when}.")
