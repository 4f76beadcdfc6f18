"""`dg.first_level`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from distglm import settings
from distglm.engine.scratch import Scratch, prepared
from distglm.errors import DistGLMError, unknown
from distglm.fmri.cohort import fit_units, read_units
from distglm.fmri.design import Regressors
from distglm.fmri.runs import Run, as_list, open_runs
from distglm.fmri.subject import Recipe
from distglm.formats.cells import is_table
from distglm.formats.from_images import Space
from distglm.formats.ingestion import ZEROS
from distglm.formats.tables import as_names
from distglm.model.error_models import ErrorModel
from distglm.model.fitted import Fit
from distglm.model.fitting import fit
from distglm.storage.reading import OpenStore


def first_level(
    bold: Any,
    events: Any = None,
    *,
    confounds: Any = None,
    tr: float | None = None,
    start: float | None = None,
    condition: str | None = "trial_type",
    hrf: str = "spm",
    derivatives: int = 0,
    high_pass: float | None = 128.0,
    regressors: str | Sequence[str] | None = None,
    censor: str | Sequence[str] = (),
    errors: ErrorModel | str = "AR(1, by=run)",
    scale: bool = True,
    mask: str | os.PathLike | None = None,
    mesh: str | os.PathLike | None = None,
    zeros: str | None = None,
    contrasts: str | Sequence[str] | Mapping[str, str] | None = None,
    id: str | None = None,
    by_run: bool = False,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> Fit | xr.Dataset:
    """Fit task fMRI: one subject's runs, or those of many subjects for a group model. It needs nilearn.

    Parameters
    ----------
    bold
        One subject's image, or a list of its runs. Or a table (a file or a DataFrame) with a row for each run
        of many subjects: an id, the paths `bold`, `events` and perhaps `confounds`, and any covariates.
    events, confounds
        For one subject: a file or a DataFrame for each run. Events have BIDS' columns.
    tr, start
        The seconds between scans, and the time of the first scan's reference slice. By default, the
        ``RepetitionTime`` and ``StartTime`` (else 0) of the JSON file beside each image.
    condition
        The events' column that names the conditions. None makes all events one condition, ``event``.
    hrf, derivatives
        ``"spm"`` or ``"glover"``; with 1, also its temporal derivative, and with 2, its dispersion derivative.
    high_pass
        The shortest period of the drift, in seconds. None models no drift.
    regressors
        The confounds' columns to use, as names or wildcards. By default all of them, but of fMRIPrep's
        only the six motion parameters.
    censor
        Rules such as ``"framewise_displacement > 0.5"``, or columns (or wildcards) that are not 0 at bad scans.
    errors
        As for `fit`. ``"independent"`` gives ordinary least squares.
    scale
        Scale each location to a mean of 100 in each run, so that effects are percent signal change.
    mask, mesh, zeros
        As for `ingest`.
    contrasts
        For a table: an expression such as ``"house - face"``, stored as `effect` and `variance`; or names
        with their expressions, each stored as `NAME` and `NAME_variance`. For one subject they are only
        checked, before the images are read; the Fit tests them.
    id, by_run
        For a table: the column of subject ids, and whether each run gets a fit and a row of its own.
    out, overwrite
        The store to write. For one subject it is optional, and keeps the scans with their design.

    Returns
    -------
    Fit or xarray.Dataset
        One subject's fit, or the store of effects for ``fit(..., errors=Variances("variance"))``.
    """
    recipe, images = recipe_of(locals()), as_list(bold)
    if is_cohort(images):
        if events is not None or confounds is not None:
            raise DistGLMError("A table of runs names their events and confounds in its own columns.")
        if not contrasts or out is None:
            raise DistGLMError("A table of runs needs contrasts (--contrast) and a store to write (--out).")
        if not isinstance(contrasts, str | Mapping):
            raise DistGLMError("Name each of several contrasts: {'faces': 'face - house', ...}.")
        units = read_units(images[0], id, by_run, recipe, tr, start)
        return fit_units(units, recipe, contrasts, out, overwrite)
    if id or by_run:
        raise DistGLMError("id and by_run apply to a table of runs.")
    if events is None:
        raise DistGLMError("Each run needs its events (--events).")
    runs = open_runs(
        images, as_list(events), None if confounds is None else as_list(confounds), recipe.space, tr, start
    )
    recipe.check(runs, list(contrasts.values()) if isinstance(contrasts, Mapping) else as_names(contrasts))
    return _fit_subject(runs, recipe, out, overwrite)


def recipe_of(given: Mapping[str, Any]) -> Recipe:
    """From the arguments of `first_level`, by name."""
    if given["zeros"] not in (None, *ZEROS):
        raise unknown("choice of zeros", given["zeros"], ZEROS)
    chosen = None if given["regressors"] is None else as_names(given["regressors"])
    shape = {name: given[name] for name in ("condition", "hrf", "derivatives", "high_pass")}
    design = Regressors(**shape, confounds=chosen, censor=as_names(given["censor"]))
    return Recipe(
        design, Space.load(given["mask"], given["mesh"]), given["errors"], given["zeros"], given["scale"]
    )


def is_cohort(files: Sequence[Path | pd.DataFrame]) -> bool:
    tables = [isinstance(each, pd.DataFrame) or is_table(each) for each in files]
    if any(tables) and len(files) > 1:
        raise DistGLMError("Give one subject's images, or a single table of runs.")
    return any(tables)


def _fit_subject(runs: Sequence[Run], recipe: Recipe, out: str | os.PathLike | None, overwrite: bool) -> Fit:
    scratch = Scratch()
    store = prepared(scratch.path) / "scans.zarr" if out is None else out
    formula = recipe.gather(runs, store, overwrite)
    opened = OpenStore.at(store)
    data = opened.dataset()
    if out is None:
        del data.encoding["source"]
        if data.nbytes <= settings.block_bytes():
            data.load()
        else:
            scratch.hand_to(opened.root.store)  # lazy residuals can outlive their Fit
    fitted = fit(formula, data, errors=recipe.errors, absorb=False)
    fitted.specification.grid.labels.attrs["first_level"] = recipe.methods  # every result inherits it
    return fitted
