"""Fit many subjects, and gather their contrasts' effects and variances into one store."""

import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import dask.config
import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from distglm import settings
from distglm.engine.graph import one_blas_thread, worker_threads
from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.fmri.runs import Run, open_runs
from distglm.fmri.subject import Recipe
from distglm.formats.locating import files_of_rows
from distglm.formats.participants import OBSERVATION, Keys, Participants, covariates, refuse, require_columns
from distglm.formats.tables import Reading
from distglm.formats.transposing import Piece, create_outcome, fill, scratch_in
from distglm.geometry import Masked, Surface, geometry_of, with_geometry
from distglm.model.fitting import fit
from distglm.settings import active_client
from distglm.storage import reading
from distglm.storage.writing import new_store, write_dataset

_FILES = ("bold", "events", "confounds")


@dataclass(frozen=True)
class Units:
    """The rows of the store to be: their covariates, and the runs that each is fitted to."""

    frame: pd.DataFrame
    keys: Keys
    runs: list[list[Run]]

    def name(self, row: int) -> str:
        return ", ".join(f"{key} {self.frame[key].iloc[row]}" for key in (self.keys.id, *self.keys.visit))


def read_units(
    table: str | os.PathLike | pd.DataFrame,
    id: str | None,
    by_run: bool,
    recipe: Recipe,
    tr: float | None,
    start: float | None,
) -> Units:
    """A subject's runs are fitted together, unless they differ in a session, a task or the like."""
    people = Participants(table, Reading())
    require_columns(_FILES[:2], people.columns)
    keys, listed = Keys.choose(people.columns, id, ()), [name for name in _FILES if name in people.columns]
    if keys.id is None:
        raise DistGLMError("Say which column identifies the subjects, with id= (--id).")
    frame, written = people.read([keys.id, *listed]), people.as_written([keys.id, *listed])
    found = {name: files_of_rows(name, written, people.folder, keys.id) for name in listed}
    numbered = any(name.lower() == "run" for name in keys.visit)
    problems = (keys if numbered else Keys(keys.id)).problems(frame)
    refuse(problems + [problem for _, unfound in found.values() for problem in unfound])
    files = {name: paths for name, (paths, _) in found.items()}
    runs = open_runs(files["bold"], files["events"], files.get("confounds"), recipe.space, tr, start)
    if by_run and not numbered:
        frame["run"], keys = frame.groupby(keys.id).cumcount() + 1, Keys(keys.id, (*keys.visit, "run"))
    elif not by_run:
        keys = Keys(keys.id, tuple(name for name in keys.visit if name.lower() != "run"))
    frame = frame.drop(columns=listed)
    unit = frame.groupby([keys.id, *keys.visit], sort=False, dropna=False, observed=True).ngroup()
    groups = frame.groupby(unit.to_numpy())
    shared = (groups.nunique() <= 1).all()
    if varying := [name for name in frame if not shared[name] and name.lower() != "run"]:
        message = f"The columns {listing(varying)} differ between a subject's runs, so the store lacks them."
        warnings.warn(message, DistGLMWarning, stacklevel=3)
    own_runs = [[runs[row] for row in rows] for _, rows in sorted(groups.indices.items())]
    return Units(groups.first().loc[:, shared].reset_index(drop=True), keys, own_runs)


def fit_units(
    units: Units, recipe: Recipe, contrasts: str | Mapping[str, str], out: str | os.PathLike, overwrite: bool
) -> xr.Dataset:
    """Only the subjects being fitted have their scans on disk, and none has them all in memory."""
    named = {"effect": contrasts} if isinstance(contrasts, str) else dict(contrasts)
    variables = [
        each for name in named for each in (name, "variance" if name == "effect" else f"{name}_variance")
    ]
    if len(set(variables)) < len(variables) or not all(str(name).isidentifier() for name in named):
        raise DistGLMError(
            f"The contrasts need distinct names of letters, digits and '_'; got {listing(named)}."
        )
    layout = units.runs[0][0].header.layout
    geometry, mesh = layout.geometry, recipe.space.mesh
    assert geometry is not None
    if isinstance(geometry, Surface) and mesh:
        geometry = replace(mesh, structure=mesh.structure or geometry.structure)
    template = with_geometry(xr.Dataset(), geometry)
    taken = [*variables, *template.variables, *template.dims]
    if clash := set(variables) & {OBSERVATION, *taken[len(variables) :]}:
        raise DistGLMError(f"The name {clash.pop()!r} is taken by a dimension. Give that contrast another.")
    table = covariates(units.frame, OBSERVATION, units.keys.factors(units.frame), taken)
    expressions = list(named.values())
    with new_store(out, "data", overwrite) as store:
        _check(units, recipe, expressions)
        with scratch_in(store) as folder:
            pieces, covered = _fit_all(units, recipe, expressions, folder)
            sizes = {OBSERVATION: len(units.frame), geometry.dim: covered.size}
            for k, name in enumerate(variables):
                array = create_outcome(store, name, sizes, np.dtype(float), {"contrast": expressions[k // 2]})
                fill(array, [own[k] for own in pieces], covered)
        labels = with_geometry(xr.Dataset(), replace(geometry, index=covered))
        attrs = {**labels.attrs, **units.keys.attrs, "outcome": variables[0], "first_level": recipe.methods}
        write_dataset(table.assign_coords(labels.coords).assign_attrs(attrs), store)
    return reading.open(out)


def _check(units: Units, recipe: Recipe, contrasts: Sequence[str]) -> None:
    problems = []
    for row, runs in enumerate(units.runs):
        try:
            joint = recipe.check(runs, contrasts)
        except DistGLMError as error:
            problems.append(f"{units.name(row)}: {error}")
            continue
        if any(joint):
            raise DistGLMError(f"{contrasts[joint.index(True)]!r} has several rows, so it has no one effect.")
    refuse(problems)


def _fit_all(
    units: Units, recipe: Recipe, contrasts: Sequence[str], folder: Path
) -> tuple[list[list[Piece]], np.ndarray]:
    """Each unit's pieces, and the cells where any has an effect."""
    pieces, covered = [], np.zeros(units.runs[0][0].header.layout.size, bool)
    # Each subject's work is spread over the workers; several at once hide the serial parts, such as gunzip.
    at_once = min(worker_threads(), 2) if active_client() is None else worker_threads()
    # The covariances of all coefficients are needed only briefly, so they may as well wait in scratch space.
    held = min(settings.summary_bytes(), settings.block_bytes())
    config = {"distglm.progress": False, "distglm.summary-memory": held}
    bar = tqdm(desc="subjects", total=len(units.runs), disable=not settings.show_progress())
    with (
        bar,
        dask.config.set(config),
        one_blas_thread(),
        ThreadPoolExecutor(at_once) as pool,
    ):
        work = partial(_fit_unit, units, recipe, contrasts, folder)
        for own, cells in pool.map(work, range(len(units.runs))):
            pieces.append(own)
            covered[cells] = True
            bar.update()
    return pieces, np.flatnonzero(covered)


def _fit_unit(
    units: Units, recipe: Recipe, contrasts: Sequence[str], folder: Path, row: int
) -> tuple[list[Piece], np.ndarray]:
    scans = folder / f"{row}.zarr"
    try:
        formula = recipe.gather(units.runs[row], scans)
        fitted = fit(formula, scans, errors=recipe.errors, absorb=False)
        tests = [fitted.test(each) for each in contrasts]
        if not (found := np.any([test["se"].notnull() for test in tests], axis=0)).any():
            raise DistGLMError("No location has a result.")
    except DistGLMError as error:
        raise DistGLMError(f"{units.name(row)}: {error}") from error
    finally:
        shutil.rmtree(scans, ignore_errors=True)
    geometry = geometry_of(tests[0])
    assert isinstance(geometry, Masked)
    maps = (
        geometry.scatter(each).reshape(1, -1) for test in tests for each in (test["effect"], test["se"] ** 2)
    )
    pieces = [Piece.write(folder, values, np.array([row]), omit=np.isnan(values[0])) for values in maps]
    return pieces, geometry.index[found]
