"""Build a store from image files."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, DistGLMWarning, unknown
from distglm.formats import coverage
from distglm.formats.destination import Destination
from distglm.formats.existing import Existing
from distglm.formats.headers import Header
from distglm.formats.images import read_headers
from distglm.formats.locating import columns_named, files_of_rows
from distglm.formats.options import Options
from distglm.formats.participants import (
    OBSERVATION,
    RECORD,
    Keys,
    Participants,
    refuse,
    repeats,
    rows_of_frames,
    storable_columns,
)
from distglm.formats.scanning import Placed, scan_images
from distglm.formats.space import Space
from distglm.formats.tables import as_text
from distglm.formats.transposing import Earlier, scratch_in
from distglm.geometry import Surface, with_geometry
from distglm.storage.netcdf import is_netcdf


@dataclass(frozen=True)
class Cohort:
    """The store's rows, and the files of each variable; the first variable is the outcome."""

    frame: pd.DataFrame
    files: dict[str, list[Placed]]
    dim: str = OBSERVATION


def cohort_by_row(
    out: Destination, people: Participants, keys: Keys, specs: Mapping[str, str], space: Space
) -> Cohort:
    """Each row names its own files. A file of several frames gives as many observations."""
    ids = [keys.id] if keys.id else []
    fields = [
        column for spec in specs.values() for column in columns_named(spec, people.columns, keys.id).values()
    ]
    frame = people.read([*ids, *(spec for spec in specs.values() if spec in people.columns)])
    written = people.as_written([*ids, *fields])
    problems, paths = keys.problems(frame), []
    if not (wanted := out.new_rows(frame)).all():
        frame, written = frame[wanted], written[wanted]
    for spec in specs.values():
        found, unfound = files_of_rows(spec, written, people.folder, keys.id)
        paths += found
        problems += unfound or _shared_files(found, frame, keys)
    headers, unreadable = read_headers(paths, space.opener)
    refuse(problems + unreadable + space.problems(headers))
    counts = np.reshape([header.n_frames for header in headers], (len(specs), len(frame)))
    refuse(
        [
            f"{headers[i].path} differs from its row's image in its number of frames."
            for i in np.flatnonzero(counts != counts[0])
        ]
    )
    rows = np.split(np.arange(counts[0].sum()), np.cumsum(counts[0])[:-1])
    files = {name: list(zip(headers[i * len(frame) :], rows, strict=False)) for i, name in enumerate(specs)}
    frame = frame.iloc[np.repeat(np.arange(len(frame)), counts[0])].reset_index(drop=True)
    return Cohort(_beside(frame, _frame_variables(headers[: len(rows)])), files)


def _shared_files(paths: list[Path], frame: pd.DataFrame, keys: Keys) -> list[str]:
    names = [os.path.normpath(path) for path in paths]
    owners = dict(zip(names, frame[keys.id], strict=True)) if keys.id else {}
    return repeats(
        f"the file {name}" + (f" ({keys.id} {owners[name]!r})" if owners else "") for name in names
    )


def cohort_of_stack(
    out: Destination,
    paths: Sequence[Path],
    frame: pd.DataFrame | None,
    keys: Keys,
    space: Space,
) -> Cohort:
    """The files' frames, one after another, are the observations; the table, if any, is matched to them."""
    wanted = None if frame is None else out.new_rows(frame) if keys.id else np.ones(len(frame), bool)
    opener = replace(space.opener, stacked=(keys.id or "",) if len(paths) == 1 or frame is None else None)
    headers, problems = read_headers(paths, opener)
    refuse(problems + space.problems(headers))
    counts, dim = [header.n_frames for header in headers], headers[0].dim or OBSERVATION
    own, kept = _frame_variables(headers), np.ones(sum(counts), bool)
    if dim in own and (twice := own[dim][own[dim].duplicated()]).size:
        raise DistGLMError(f"The files have the {dim} {str(twice.iloc[0])!r} more than once.")
    if frame is None or wanted is None:
        if keys.id and keys.id not in own:
            raise unknown("variable", keys.id, own.columns)
        frame = own
        if len(paths) > 1 or (out.old and "file" in out.old.columns):
            frame = own.assign(file=pd.Categorical(np.repeat(list(map(str, paths)), counts)))
    else:
        source = paths[0] if len(paths) == 1 else f"the set of {len(paths)} files"
        labels = _labels(headers, own, keys.id, dim, frame)
        rows = rows_of_frames(frame, keys, labels, len(kept), out.options.in_order, source, wanted)
        kept = rows >= 0
        own = own[kept].drop(columns="scan", errors="ignore")
        frame = _beside(frame.iloc[rows[kept]].reset_index(drop=True), own.reset_index(drop=True))
    if wanted is None or not keys.id:  # only the files name the rows
        kept[kept.copy()] = wanted = out.new_rows(frame)
        frame = frame[wanted]
    places = np.split(np.where(kept, np.cumsum(kept) - 1, -1), np.cumsum(counts)[:-1])
    files = [placed for placed in zip(headers, places, strict=True) if (placed[1] >= 0).any()]
    return Cohort(frame, {out.options.outcome: files}, dim)


def _labels(
    headers: Sequence[Header], own: pd.DataFrame, id: str | None, dim: str, frame: pd.DataFrame
) -> list[str] | None:
    for name in (id, dim):
        if name in own:
            return list(own[name].astype(str) if own[name].dtype.kind == "M" else as_text(own[name]))
    if all(header.labels for header in headers):
        return [label for header in headers for label in header.labels or ()]
    return None


def _frame_variables(headers: Sequence[Header]) -> pd.DataFrame:
    """What the files say of their frames: NetCDF's variables along them, or else their number in a run."""
    scans = pd.DataFrame({"scan": np.concatenate([np.arange(header.n_frames) for header in headers])})
    if not all(header.along is not None and header.along.coords for header in headers):
        return scans if scans["scan"].any() else scans[[]]
    parts = [
        {str(name): v.values for name, v in h.along.coords.items()} for h in headers if h.along is not None
    ]
    return pd.concat(map(pd.DataFrame, parts), join="inner", ignore_index=True)


def _beside(frame: pd.DataFrame, own: pd.DataFrame) -> pd.DataFrame:
    """The table, and those variables of the files that it does not have itself."""
    return frame.assign(**{name: own[name] for name in own if name not in frame})


def write_images(store: Any, cohort: Cohort, keys: Keys, space: Space, zeros: str | None) -> None:
    """Fill a new store that will not be appended to."""
    add_images(Destination(store, Options(zeros=zeros), grows=False), cohort, keys, space)


def add_images(out: Destination, cohort: Cohort, keys: Keys, space: Space) -> None:
    """Read every file once, and write the variables with their covariates and geometry."""
    outcome, old = next(iter(cohort.files)), out.old
    first = cohort.files[outcome][0][0]
    layout, geometry = first.layout, first.layout.geometry
    if isinstance(geometry, Surface) and space.mesh:
        geometry = replace(space.mesh, structure=space.mesh.structure or geometry.structure)
    labels = xr.Dataset() if layout.coords is None else layout.coords
    template = with_geometry(labels, geometry) if geometry else labels
    taken = [*cohort.files, *layout.dims, *template.variables, *template.dims]
    table = storable_columns(cohort.frame, keys.factors(cohort.frame), taken)
    if clash := set(cohort.files) & {cohort.dim, RECORD, *taken[len(cohort.files) :]}:
        raise DistGLMError(f"The name {clash.pop()!r} is taken by a dimension. Choose another (--name).")
    if old:
        _check_units(old, cohort)
    out.dim = old.dim if old else cohort.dim
    out.write_frame(table)
    inside = space.inside(layout)
    is_open = out.options.zeros is None and not is_netcdf(first.path)
    out.record["zeros"] = None if is_open else out.options.zeros or "data"
    out.coverage = old.coverage.copy() if old else np.zeros((len(cohort.files), layout.size), np.uint8)
    columns = np.full(layout.size, -1)
    columns[inside] = np.arange(inside.size)
    sizes = dict(zip(layout.dims, layout.shape, strict=False))
    for number, name in enumerate([outcome, *sorted(set(cohort.files) - {outcome})]):
        files, must_ask = cohort.files[name], is_open and name == outcome
        dtype = out.outcome_type(name, np.result_type(*{header.dtype for header, _ in files}))
        with scratch_in(out.store) as folder:
            scan = scan_images(files, layout.positions(inside), dtype, folder, must_ask)
            out.coverage[number, inside] |= coverage.of_scan(scan.n_zeros, scan.has_values, scan.n_frames)
            if must_ask:
                coverage.refuse_varying_zeros(out.coverage[number])
            if geometry and name == outcome:
                columns = np.flatnonzero(out.coverage[number, inside] & coverage.VALUE)
                if not columns.size:
                    raise DistGLMError("Every value inside the mask is zero or missing in every image.")
                labels = with_geometry(labels, replace(geometry, index=inside[columns]))
                sizes = {geometry.dim: columns.size}
            earlier = _earlier(out, old, name, number, inside[columns]) if old else None
            shape = {out.dim: len(table), **sizes}
            out.write_outcome(name, shape, dtype, scan.pieces, columns, files[0][0].attrs, earlier)
    if old and old.geometry and (gained := columns.size - old.geometry.index.size):
        out.replace_coordinate(old.geometry.dim, inside[columns])
        warnings.warn(
            f"The new images have values at {gained:,} locations where no earlier one had, so all of "
            f"{old.path} was written again to hold them. Fits of it can't be updated; fit again.",
            DistGLMWarning,
            stacklevel=2,
        )
    out.write_labels(labels, keys, outcome=outcome)


def _check_units(old: Existing, cohort: Cohort) -> None:
    for name, files in cohort.files.items():
        if units := old.dataset[name].attrs.get("units"):
            odd = [header for header, _ in files if header.attrs.get("units", units) != units]
            refuse(
                [f"{each.path} is in {each.attrs['units']!r}, but the store in {units!r}." for each in odd]
            )


def _earlier(out: Destination, old: Existing, name: str, number: int, cells: np.ndarray) -> Earlier | None:
    """How to write a variable's old rows again, if they gain `cells`, or if their zeros are now missing."""
    zeros_missing, before = out.options.zeros == "missing", old.coverage[number]
    if old.geometry and cells.size > old.geometry.index.size:
        is_old = np.isin(cells, old.geometry.index)
        background = np.zeros(cells.size)
        background[~is_old] = coverage.earlier_values(before[cells[~is_old]], zeros_missing, name, old.path)
        return Earlier(old.arrays[name], np.where(is_old, np.cumsum(is_old) - 1, -1), background)
    stored = before[old.geometry.index] if old.geometry else before
    if zeros_missing and old.record["zeros"] is None and (stored & coverage.ZERO).any():
        return Earlier(old.arrays[name])
    return None
