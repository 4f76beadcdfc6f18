"""Gather one subject's runs into a store beside their design, and fit it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import zarr

from distglm.engine.graph import Graph
from distglm.errors import DistGLMError
from distglm.fmri.design import OUTCOME, Regressors
from distglm.fmri.runs import Run
from distglm.formats.from_images import Cohort, Space, write_images
from distglm.formats.participants import Keys
from distglm.model.error_models import ErrorModel
from distglm.model.fitting import Model
from distglm.model.hypothesis import resolve
from distglm.storage.writing import new_store, write_attributes

_MOST_WITHOUT_BASELINE = 0.1  # of the locations; in centred data it is about half


@dataclass(frozen=True)
class Recipe:
    """What is the same for every subject."""

    regressors: Regressors
    space: Space
    errors: ErrorModel | str
    zeros: str | None
    scale: bool

    def check(self, runs: Sequence[Run], contrasts: Sequence[str]) -> list[bool]:
        """Refuse what the design alone can tell. Returns whether each contrast is an F test."""
        table, formula = self.regressors.table(runs)
        model = Model(formula, table.assign(**{OUTCOME: 0.0}), errors=self.errors, absorb=False)
        if (used := int(table.notna().all(axis=1).sum())) <= model.basis.rank:
            raise DistGLMError(
                f"The design has {model.design.n_columns} columns for {used} scans. Choose fewer confounds "
                "(regressors=), or censor less."
            )
        return [resolve(each, model.design, model.basis).joint for each in contrasts]

    def gather(self, runs: Sequence[Run], out: str | os.PathLike, overwrite: bool = False) -> str:
        """Write the scans and the design to a store. Returns the formula."""
        table, formula = self.regressors.table(runs)
        rows = np.split(np.arange(len(table)), np.cumsum([run.header.n_frames for run in runs])[:-1])
        files = [(run.header, own) for run, own in zip(runs, rows, strict=True)]
        with new_store(out, "data", overwrite) as store:
            write_images(store, Cohort(table, {OUTCOME: files}), Keys(None), self.space, self.zeros)
            if self.scale:
                _to_percent(zarr.open_array(store, path=OUTCOME), table, runs[0])
            write_attributes(store, "", {"first_level": self.methods, "formula": formula})
        return formula

    @property
    def methods(self) -> str:
        scaled = " Each location's signal was scaled to a mean of 100 in each run." if self.scale else ""
        return self.regressors.methods + scaled


def _to_percent(array: zarr.Array, table: pd.DataFrame, first: Run) -> None:
    """Scale in place, so that effects are in percent of the signal whatever the scanner's gain."""
    array, width = array.with_config({"write_empty_chunks": True}), array.chunks[1]
    starts = np.flatnonzero(table["scan"] == 0)
    runs = tuple(map(slice, starts, [*starts[1:], len(table)]))
    graph, used = Graph("scaling"), table.notna().all(axis=1).to_numpy()
    tasks = [
        graph.work("scale", _scale_columns, array, slice(start, start + width), runs, used)
        for start in range(0, array.shape[1], width)
    ]
    baseless, present = np.sum(graph.run(tasks), axis=0)
    if baseless > _MOST_WITHOUT_BASELINE * present:
        raise DistGLMError(
            f"{baseless / present:.0%} of the time series of {first.header.path} and its other runs have no "
            "positive mean, so they have no percent signal change. Give a mask, or if the data are centred "
            "or scaled already, pass scale=False (--no-scale)."
        )


def _scale_columns(
    array: zarr.Array, columns: slice, runs: Sequence[slice], used: np.ndarray
) -> tuple[int, int]:
    values, baseless, present = np.asarray(array[:, columns]), 0, 0
    for run in runs:
        counted = np.isfinite(values[run]) & used[run, None]
        with np.errstate(all="ignore"):
            mean = values[run].sum(axis=0, dtype=float, where=counted) / counted.sum(axis=0)
            varies = np.fmax.reduce(values[run]) > np.fmin.reduce(values[run])
            values[run] *= np.where(mean > 0, 100 / mean, np.nan).astype(values.dtype)
        baseless, present = baseless + int((varies & (mean <= 0)).sum()), present + int(varies.sum())
    array[:, columns] = values
    return baseless, present
