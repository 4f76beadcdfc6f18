"""Build a store from image files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, unknown
from distglm.formats.brain import read_mesh
from distglm.formats.headers import Header, Layout
from distglm.formats.images import Opener, naming, read_headers, single_frame
from distglm.formats.locating import columns_named, files_of_rows
from distglm.formats.netcdf import is_netcdf
from distglm.formats.participants import (
    OBSERVATION,
    Keys,
    Participants,
    covariates,
    refuse,
    repeats,
    rows_of_frames,
)
from distglm.formats.scanning import Placed, scan_images
from distglm.formats.tables import as_text
from distglm.formats.transposing import create_outcome, fill, scratch_in
from distglm.geometry import Surface, with_geometry
from distglm.storage.writing import write_dataset


@dataclass(frozen=True)
class Cohort:
    """The store's rows, and the files of each variable; the first variable is the outcome."""

    frame: pd.DataFrame
    files: dict[str, list[Placed]]
    dim: str = OBSERVATION


@dataclass(frozen=True)
class Space:
    """The user's mask and mesh."""

    mask: Path | None
    mesh: Surface | None

    @classmethod
    def load(cls, mask: str | os.PathLike | None, mesh: str | os.PathLike | None) -> "Space":
        mask_path = None if mask is None else Path(mask).expanduser().absolute()
        if mesh is None:
            return cls(mask_path, None)
        with naming(path := Path(mesh).expanduser()):
            return cls(mask_path, read_mesh(path))

    @property
    def n_vertices(self) -> int | None:
        return self.mesh.shape[0] if self.mesh else None

    def problems(self, headers: Sequence[Header]) -> list[str]:
        if not headers:
            return []
        layout, problems = headers[0].layout, []
        if self.mesh and (why := Layout(self.mesh.shape, self.mesh).difference(layout)):
            problems.append(f"The mesh {why} as the images do.")
        try:
            self.inside(layout)
        except DistGLMError as error:
            problems.append(str(error))
        return problems

    def inside(self, layout: Layout) -> np.ndarray:
        """The C-order indices of the cells in the mask."""
        if self.mask is None:
            return np.arange(layout.size)
        header = Opener(n_vertices=self.n_vertices).header(self.mask)
        if why := header.layout.difference(layout):
            raise DistGLMError(f"The mask {self.mask} {why}.")
        index = np.flatnonzero(np.nan_to_num(single_frame(header)))
        if not index.size:
            raise DistGLMError(f"The mask {self.mask} is empty.")
        return index


def cohort_by_row(
    people: Participants, keys: Keys, specs: Mapping[str, str], opener: Opener, space: Space
) -> Cohort:
    """Each row names its own files. A file of several frames gives as many observations."""
    ids = [keys.id] if keys.id else []
    fields = [
        column for spec in specs.values() for column in columns_named(spec, people.columns, keys.id).values()
    ]
    frame = people.read([*ids, *(spec for spec in specs.values() if spec in people.columns)])
    written = people.as_written([*ids, *fields])
    problems, paths = keys.problems(frame), []
    for spec in specs.values():
        found, unfound = files_of_rows(spec, written, people.folder, keys.id)
        paths += found
        problems += unfound or _shared_files(found, frame, keys)
    headers, unreadable = read_headers(paths, opener)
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
    paths: Sequence[Path],
    frame: pd.DataFrame | None,
    keys: Keys,
    in_order: bool,
    name: str,
    opener: Opener,
    space: Space,
) -> Cohort:
    """The files' frames, one after another, are the observations; the table, if any, is matched to them."""
    opener = replace(opener, stacked=(keys.id or "",) if len(paths) == 1 or frame is None else None)
    headers, problems = read_headers(paths, opener)
    refuse(problems + space.problems(headers))
    counts, dim = [header.n_frames for header in headers], headers[0].dim or OBSERVATION
    own, kept = _frame_variables(headers), np.ones(sum(counts), bool)
    if dim in own and (twice := own[dim][own[dim].duplicated()]).size:
        raise DistGLMError(f"The files have the {dim} {str(twice.iloc[0])!r} more than once.")
    if frame is None:
        if keys.id and keys.id not in own:
            raise unknown("variable", keys.id, own.columns)
        frame = (
            own
            if len(paths) == 1
            else own.assign(file=pd.Categorical(np.repeat(list(map(str, paths)), counts)))
        )
    else:
        source = paths[0] if len(paths) == 1 else f"the set of {len(paths)} files"
        labels = _labels(headers, own, keys.id, dim, frame)
        rows = rows_of_frames(frame, keys, labels, len(kept), in_order, source)
        kept = rows >= 0
        own = own[kept].drop(columns="scan", errors="ignore")
        frame = _beside(frame.iloc[rows[kept]].reset_index(drop=True), own.reset_index(drop=True))
    places = np.split(np.where(kept, np.cumsum(kept) - 1, -1), np.cumsum(counts)[:-1])
    return Cohort(frame, {name: list(zip(headers, places, strict=True))}, dim)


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


def write_images(store: Path, cohort: Cohort, keys: Keys, space: Space, zeros: str | None) -> None:
    """Read every file once, and write the variables with their covariates and geometry."""
    first = next(iter(cohort.files.values()))[0][0]
    layout, geometry = first.layout, first.layout.geometry
    if isinstance(geometry, Surface) and space.mesh:
        geometry = replace(space.mesh, structure=space.mesh.structure or geometry.structure)
    labels = xr.Dataset() if layout.coords is None else layout.coords
    template = with_geometry(labels, geometry) if geometry else labels
    taken = [*cohort.files, *layout.dims, *template.variables, *template.dims]
    table = covariates(cohort.frame, cohort.dim, keys.factors(cohort.frame), taken)
    if clash := set(cohort.files) & {cohort.dim, *taken[len(cohort.files) :]}:
        raise DistGLMError(f"The name {clash.pop()!r} is taken by a dimension. Choose another (--name).")
    inside, is_brain = space.inside(layout), not is_netcdf(first.path)
    columns = None
    for name, files in cohort.files.items():
        dtype = np.result_type(*{header.dtype for header, _ in files})
        with scratch_in(store) as folder:
            must_ask = is_brain and zeros is None and columns is None
            scan = scan_images(files, layout.positions(inside), dtype, folder, must_ask)
            if columns is None and geometry:
                columns = np.flatnonzero(scan.has_values)
                if not columns.size:
                    raise DistGLMError("Every value inside the mask is zero or missing in every image.")
                labels = with_geometry(labels, replace(geometry, index=inside[columns]))
                sizes = {geometry.dim: columns.size}
            elif columns is None:
                columns = np.full(layout.size, -1)
                columns[inside] = np.arange(inside.size)
                sizes = dict(zip(layout.dims, layout.shape, strict=True))
            array = create_outcome(
                store, name, {cohort.dim: len(cohort.frame), **sizes}, dtype, files[0][0].attrs
            )
            fill(array, scan.pieces, columns, zeros == "missing")
    attrs = {**labels.attrs, **keys.attrs, "outcome": next(iter(cohort.files)), "zeros": zeros or "data"}
    write_dataset(table.assign_coords(labels.coords).assign_attrs(attrs), store)
