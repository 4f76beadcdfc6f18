"""Cluster tables and exports, which need both the statistics and the file formats."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError
from distglm.formats import exporting
from distglm.geometry import geometry_of
from distglm.model.fields import clusters as tabulation
from distglm.storage.addresses import is_url
from distglm.storage.uploads import upload

Atlas = str | os.PathLike | xr.DataArray
Labels = Mapping[int, str] | str | os.PathLike


def clusters(
    result: xr.Dataset,
    atlas: Atlas | None = None,
    *,
    labels: Labels | None = None,
    resample: bool = False,
    threshold: float | None = None,
    alpha: float | None = None,
    min_size: int = 1,
    peaks: int = 3,
    min_distance: float = 8.0,
    connectivity: int | None = None,
    adjacency: Any = None,
    wrap: Any = None,
) -> pd.DataFrame:
    """Tabulate a result's clusters and their peaks. Positive and negative effects form separate clusters.

    Parameters
    ----------
    result
        From `Fit.test`, `Fit.permute`, `Fit.rft` and the like. If it has tested clusters, those are listed.
        Otherwise clusters are formed where ``p_adj <= alpha``, or where ``p < .001`` if it is uncorrected.
    atlas, labels, resample
        An image or a DataArray of whole numbers; their names, as a mapping or a table with the columns
        `index` and `name`; and whether to accept a volume on another grid of the same space.
    threshold
        Form the clusters where the uncorrected p is below this.
    alpha
        List only the clusters with a corrected p of at most this, for the cluster or for a peak.
    min_size
        The fewest outcomes in a listed cluster.
    peaks, min_distance
        The most peaks to list in a cluster, and the fewest millimetres between them.
    connectivity, adjacency, wrap
        Which outcomes touch, as for `Fit.permute`.

    Returns
    -------
    pandas.DataFrame
        A row for each peak, the largest cluster first. ``attrs["description"]`` states the rule.
    """
    return tabulation.clusters(
        result,
        _regions(result, atlas, labels, resample),
        threshold=threshold,
        alpha=alpha,
        min_size=min_size,
        peaks=peaks,
        min_distance=min_distance,
        connectivity=connectivity,
        adjacency=adjacency,
        wrap=wrap,
    )


def clusters_if_any(
    result: xr.Dataset, atlas: Atlas | None, labels: Labels | None, resample: bool, alpha: float | None = None
) -> pd.DataFrame | None:
    """The table that goes with maps and reports, or None if it was not asked for and can't be had."""
    if atlas is not None or labels is not None or "cluster" in result.data_vars:
        return clusters(result, atlas, labels=labels, resample=resample, alpha=alpha)
    try:
        return None if geometry_of(result) is None else clusters(result, alpha=alpha)
    except DistGLMError:  # the neighbours may be unknown, as on a surface without a mesh
        return None


def export(
    results: xr.Dataset | str | os.PathLike,
    out: str | os.PathLike,
    *,
    formats: str | Sequence[str] = (),
    prefix: str = "",
    overwrite: bool = False,
    atlas: Atlas | None = None,
    labels: Labels | None = None,
    resample: bool = False,
) -> list[Path] | list[str]:
    """Write a test's result, or every test of a results store, into a folder.

    Parameters
    ----------
    results
        A Dataset from `Fit.test` and the like, or a store of them.
    out
        The folder, which is made if need be, or a URL.
    formats
        Any of ``nifti``, ``gifti``, ``cifti``, ``netcdf``, ``csv`` and ``parquet``. By default, the kind of
        image that was ingested; else NetCDF for a grid and CSV for a list.
    prefix
        The start of every name, such as ``"task-faces"``.
    overwrite
        Replace files of the same names. Other files are never touched.
    atlas, labels, resample
        Name the regions in the table of clusters, as for `clusters`.

    Returns
    -------
    list of pathlib.Path
        The files written; under a URL, their addresses as text.
    """

    def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
        table = clusters_if_any(result, atlas, labels, resample)
        return {} if table is None else {"clusters": table}

    def write(folder: str | os.PathLike) -> list[Path]:
        return exporting.export(
            results, folder, formats=formats, prefix=prefix, overwrite=overwrite, tables=tables
        )

    return upload(write, out, overwrite) if is_url(out) else write(out)


def space_of(template: xr.DataArray, labelled: xr.Dataset, resample: bool) -> Any:
    """What finds atlases, masks and spheres among the outcomes."""
    from distglm.formats.atlases import Outcomes

    return Outcomes(template, geometry_of(labelled), resample)


def _regions(
    result: xr.Dataset, atlas: Atlas | None, labels: Labels | None, resample: bool
) -> dict[str, np.ndarray] | None:
    if atlas is None:
        if labels is not None:
            raise DistGLMError("--labels needs an --atlas.")
        return None
    dims = tabulation.outcome_dims(result)
    template = result["p"].isel({dim: 0 for dim in result["p"].dims if dim not in dims}, drop=True)
    return space_of(template, result, resample).atlas(atlas, labels)
