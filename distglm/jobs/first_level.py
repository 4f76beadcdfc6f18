"""[data.first_level]: task fMRI, as one subject's scans and design or as many subjects' effects."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.fmri.analysis import first_level, is_cohort, recipe_of
from distglm.fmri.cohort import read_units
from distglm.fmri.design import OUTCOME
from distglm.fmri.runs import as_list, open_runs
from distglm.formats.participants import OBSERVATION, covariates
from distglm.formats.tables import as_names
from distglm.geometry import with_geometry
from distglm.jobs.inputs import Input
from distglm.jobs.options import check_keys, parameters, read_options
from distglm.jobs.sources import Step, with_defaults
from distglm.storage import reading

_WHERE = "data.first_level"


class FirstLevel(Step):
    """`bold` is data.path. Making one reads the runs' headers, to learn which files they are."""

    def __init__(self, table: Any, folder: Path, bold: Any) -> None:
        known = parameters(first_level, skip=["out", "overwrite"])
        check_keys(table, _WHERE, [*known.keys() - {"bold"}, "out"])
        self.options = read_options({**table, "bold": bold}, _WHERE, known, folder, ["out"])
        given = with_defaults(first_level, self.options.values)
        with self.options.blamed():
            self._recipe, images = recipe_of(given), as_list(given["bold"])
            self.implies_model, self._contrasts = not is_cohort(images), given["contrasts"]
            needed, unwanted = ("contrasts", ["events", "confounds"])
            needed, unwanted = ("events", ["id", "by_run"]) if self.implies_model else (needed, unwanted)
            what = "one subject's runs" if self.implies_model else "a table of runs"
            if not given[needed]:
                raise DistGLMError(f"It needs {needed} for {what}.")
            if stray := [key for key in unwanted if given[key]]:
                raise DistGLMError(f"{stray[0]} does not apply to {what}.")
            timing = given["tr"], given["start"]
            if self.implies_model:
                confounds = given["confounds"] and as_list(given["confounds"])
                self._runs = [
                    open_runs(images, as_list(given["events"]), confounds, self._recipe.space, *timing)
                ]
            else:
                self._units = read_units(images[0], given["id"], given["by_run"], self._recipe, *timing)
                self._runs = self._units.runs
            self.inputs = list(self.options.files)
            for run in (run for runs in self._runs for run in runs):
                image = run.header.path
                sidecar = image.with_name(re.sub(r"(\.(dtseries|func))?\.\w+(\.gz)?$", ".json", image.name))
                tables = [
                    path for path in (run.events, run.confounds, sidecar) if path and Path(path).exists()
                ]
                self.inputs += [Input(_WHERE, str(path), bulky=path is image) for path in (image, *tables)]

    def outline(self) -> xr.Dataset:
        named = self._named_contrasts()
        for runs in self._runs:
            if any(self._recipe.check(runs, list(named.values()))) and not self.implies_model:
                raise DistGLMError("Each of the contrasts must have one row, to have one effect.")
        if self.implies_model:
            frame, formula = self._recipe.regressors.table(self._runs[0])
            names, factors, attrs = [OUTCOME], [], {"formula": formula}
        else:
            frame, keys = self._units.frame, self._units.keys
            variances = ["variance" if name == "effect" else f"{name}_variance" for name in named]
            names, factors, attrs = [*named, *variances], keys.factors(frame), keys.attrs
        layout = self._runs[0][0].header.layout
        geometry = self._recipe.space.mesh or layout.geometry
        assert geometry is not None
        labels = with_geometry(xr.Dataset(), replace(geometry, index=np.arange(layout.size)))
        blank = (OBSERVATION, geometry.dim), dask.array.ones((len(frame), layout.size))
        table = covariates(frame, OBSERVATION, factors, names)
        return (
            table.assign(dict.fromkeys(names, blank))
            .assign_coords(labels.coords)
            .assign_attrs(labels.attrs | attrs)
        )

    def make(self, scratch: Path) -> xr.Dataset:
        store = scratch / "first-level.zarr"
        if self.implies_model:
            self._recipe.gather(self._runs[0], store)
        else:
            first_level(**self.options.values, out=store)
        return reading.open(store)

    def model(self, data: xr.Dataset) -> dict[str, Any]:
        own = {"formula": data.attrs.get("formula"), "errors": self._recipe.errors, "absorb": False}
        return own if self.implies_model else {}

    def _named_contrasts(self) -> dict[str, str]:
        if isinstance(self._contrasts, dict):
            return self._contrasts
        if isinstance(self._contrasts, list) and not self.implies_model:
            raise DistGLMError('Name each of several contrasts, as in { faces = "face - house" }.')
        return {"effect" if k == 0 else str(k): each for k, each in enumerate(as_names(self._contrasts))}
