"""From a participant table and its files to a store."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, unknown
from distglm.formats.cells import Sheet, is_table
from distglm.formats.from_images import Space, cohort_by_row, cohort_of_stack, write_images
from distglm.formats.from_tables import write_matrix, write_table
from distglm.formats.images import Opener
from distglm.formats.locating import columns_named, matching_files
from distglm.formats.participants import Keys, Participants
from distglm.formats.tables import Reading, as_names
from distglm.storage import reading as stores
from distglm.storage.writing import new_store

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
    name: str = "y",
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
) -> xr.Dataset:
    """Gather a table and the data that it describes into a store, in parallel and in bounded memory.

    Parameters
    ----------
    table
        The participant table. Without `images` it is the data: a table of any size, an image or NetCDF file
        of many observations, or a wildcard for several.
    out
        The store to write. It appears complete or not at all.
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
        The outcome's name.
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

    Returns
    -------
    xarray.Dataset
        The store, opened lazily.
    """
    if zeros is not None and zeros not in ZEROS:
        raise unknown("choice of zeros", zeros, ZEROS)
    also, outcomes, visit = dict(also or {}), as_names(outcomes), as_names(visit)
    if name in also or not all(part.strip("._") and "/" not in part for part in (name, *also)):
        raise DistGLMError("The variables need different names, without '/'.")
    reading = Reading(as_names(factors), decimal, missing, sheet)
    for_images = {"mask": mask, "mesh": mesh, "zeros": zeros == "missing", "variable": variable, "dim": dim}
    space = Space.load(mask, mesh)
    opener = Opener(variable, dim, n_vertices=space.n_vertices)

    with new_store(out, "data", overwrite) as store:
        if images is None:
            _reject("without --images", also=also, in_order=in_order)
            if isinstance(table, pd.DataFrame):
                raise DistGLMError("A DataFrame needs `images`. To fit its own columns, pass it to `fit`.")
            if is_table(path := Path(table).expanduser()):
                _reject("to a table without --images", **for_images)
                cells = Sheet(path, sheet)
                write_table(store, cells, Keys.choose(cells.names, id, visit), outcomes, name, reading)
            else:
                _reject("without a table", outcomes=outcomes, factors=factors, visit=visit, missing=missing)
                paths = _files(table, Path.cwd(), [])
                cohort = cohort_of_stack(paths, None, Keys(id), False, name, opener, space)
                write_images(store, cohort, Keys(id), space, zeros)
        else:
            _reject("with --images", outcomes=outcomes)
            people, spec = Participants(table, reading), os.fspath(images)
            keys, specs = Keys.choose(people.columns, id, visit), {name: spec, **also}
            if all(columns_named(source, people.columns, keys.id) for source in specs.values()):
                _reject("where each row names its file", in_order=in_order)
                write_images(store, cohort_by_row(people, keys, specs, opener, space), keys, space, zeros)
            else:
                _reject("unless it and --images are columns or patterns", also=also)
                paths, frame = _files(spec, people.folder, people.columns), people.read(as_names(keys.id))
                if len(paths) == 1 and is_table(paths[0]):
                    _reject("to a table", **for_images)
                    write_matrix(store, Sheet(paths[0]), frame, keys, name, reading, in_order)
                else:
                    cohort = cohort_of_stack(paths, frame, keys, in_order, name, opener, space)
                    write_images(store, cohort, keys, space, zeros)
    return stores.open(out)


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
