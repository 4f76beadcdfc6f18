"""`dg.report`: one self-contained HTML file about a fit and its results."""

import datetime
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm import __version__
from distglm.errors import DistGLMError
from distglm.findings import Atlas, Labels, clusters_if_any
from distglm.geometry import Volume, geometry_of
from distglm.kernels.solution import Solution
from distglm.model.fitted import Fit
from distglm.model.persistence import FIT_GROUP, load
from distglm.model.variables import Data
from distglm.reporting.brains import Anatomy
from distglm.reporting.data_figures import figures_of_data
from distglm.reporting.family import level_of
from distglm.reporting.methods import methods
from distglm.reporting.overview import Overview
from distglm.reporting.sections import Options, sections_of
from distglm.reporting.tables import templates
from distglm.storage.addresses import is_url
from distglm.storage.reading import OpenStore
from distglm.storage.uploads import upload

Results = str | os.PathLike | Fit | xr.Dataset | Sequence[xr.Dataset]

_NO_FIT = (
    "These results came without a fit, so this report leaves out the design, the account of dropped rows "
    "and the figures of observations."
)


def report(
    results: Results,
    out: str | os.PathLike,
    *,
    fit: Fit | None = None,
    data: Data | None = None,
    title: str | None = None,
    alpha: float | None = None,
    atlas: Atlas | None = None,
    labels: Labels | None = None,
    resample: bool = False,
    background: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> Path | str:
    """Write the model, what was dropped, figures, the top results and a methods paragraph as one HTML file.

    Figures that need the data are left out if those can't be read, and the report says so.

    Parameters
    ----------
    results
        A results store; or one result, a list of them, or a Fit.
    out
        The file or URL, named ``*.html``.
    fit
        The Fit that results in memory came from. A store from ``distglm fit`` holds its own.
    data
        The data of a store's fit, if they have moved or were never in a store.
    alpha
        The significance level; 0.05 by default.
    atlas, labels, resample
        Name the regions in the table of clusters, as in `clusters`.
    background
        An anatomical image to draw under slices, or ``"mni"`` for nilearn's template.
    """
    if is_url(out):
        given: dict[str, Any] = {"fit": fit, "data": data, "title": title, "alpha": alpha, "atlas": atlas}
        given |= {"labels": labels, "resample": resample, "background": background}
        return upload(partial(report, results, **given), out, overwrite)[0]
    target = check_page(out, overwrite)
    tests, fit = _gather(results, fit, data)
    for test in tests:
        level_of(test, alpha)
    options = Options(
        alpha,
        _anatomy(tests, fit, background),
        partial(_clusters, alpha=alpha, atlas=atlas, labels=labels, resample=resample),
    )
    sections = [section for test in tests for section in sections_of(test, fit, options)]
    overview = Overview.of(fit) if fit else None
    model, outliers, left_out = figures_of_data(fit, sections, data is not None) if fit else ([], [], _NO_FIT)
    page = (
        templates()
        .get_template("report.html")
        .render(
            title=title or "Linear model report",
            formula=fit.formula if fit else tests[0].attrs.get("formula"),
            version=__version__,
            date=datetime.date.today().isoformat(),
            overview=overview,
            sections=sections,
            model_pictures=model,
            outlier_pictures=outliers,
            left_out=left_out,
            methods=methods(overview, tests, alpha),
        )
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".report-", dir=target.parent) as aside:
            Path(aside, "page").write_text(page, encoding="utf-8")
            Path(aside, "page").replace(check_page(out, overwrite))
    except OSError as error:
        raise DistGLMError(f"Could not write {out}: {error}") from error
    return target


def check_page(out: str | os.PathLike, overwrite: bool) -> Path:
    """Refuse a place where a report mustn't be written."""
    target = Path(out).expanduser()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise DistGLMError(f"A report is one file whose name ends in .html; got {out}.")
    if os.path.lexists(target) and not overwrite:
        raise DistGLMError(f"{out} already exists. To replace it, pass overwrite=True (--overwrite).")
    return target


def _gather(results: Results, fit: Fit | None, data: Data | None) -> tuple[list[xr.Dataset], Fit | None]:
    tests: list[Any]
    if isinstance(results, str | os.PathLike):
        store = OpenStore.at(results)
        first = store.dataset()
        tests = [first, *map(store.dataset, first.attrs.get("other_tests", ()))] if first.data_vars else []
        if fit is None and store.manifest and FIT_GROUP in store.root:
            fit, data = load(results, group=FIT_GROUP, data=data), None  # type: ignore[assignment]
    elif isinstance(results, Fit):
        tests, fit = [], results
    else:
        tests = list(results) if isinstance(results, list | tuple) else [results]
    if data is not None:
        raise DistGLMError("data= (--data) is for a results store that holds a fit, and there is none here.")
    if not isinstance(fit, Fit | None):
        raise DistGLMError(f"fit must be a Fit, not a {type(fit).__name__}.")
    is_result = [
        isinstance(t, xr.Dataset) and ("p" in t or bool(t.data_vars and {"test", "formula"} & set(t.attrs)))
        for t in tests
    ]
    if not all(is_result) or not (tests or fit):
        raise DistGLMError(
            "There are no results to report on. Fit a model and test a hypothesis (--test) first."
        )
    if fit is not None:
        for test in tests:
            _check_belongs(test, fit)
    return tests, fit


def _check_belongs(test: xr.Dataset, fit: Fit) -> None:
    """The methods paragraph describes the fit, so it would be false of another fit's result."""
    for name, own in (("formula", fit.formula), ("estimator", fit.specification.estimator)):
        if test.attrs.get(name, own) != own:
            raise DistGLMError(
                f"A result has the {name} {test.attrs[name]!r}, but the fit has {own!r}. A report covers one fit."
            )
    if (
        "contrast" in test.attrs
        and "df" in test
        and not fit.features & {"sandwich", "clustered", "covariance"}
    ):
        df = test["df"].where(test["p"].notnull()).values
        if not np.isin(df[~np.isnan(df)], fit.df.values).all():
            raise DistGLMError(
                "A result's degrees of freedom are not the fit's, so it came from "
                "other data or a moderated fit. A report covers one fit."
            )


def _anatomy(
    tests: list[xr.Dataset], fit: Fit | None, background: str | os.PathLike | None
) -> Anatomy | None:
    volume = geometry_of(tests[0]) if tests else None
    if not isinstance(volume, Volume):
        if background is not None:
            raise DistGLMError("A background needs results in a volume.")
        return None
    if (anatomy := Anatomy.read(background, volume)) or fit is None:
        return anatomy
    grid = fit.specification.grid
    mean, whole = fit.gather("averaging", _mean)["mean"], geometry_of(grid.labels)
    # A mean that is never negative is of tissue or signal; that of contrast images shows no anatomy.
    if isinstance(whole, Volume) and grid.dims == whole.dims and not (mean < 0).any():
        return Anatomy.of(whole.scatter(mean), whole.affine, "the mean of the outcome", (0.93, 0.62))
    return None


def _mean(solution: Solution) -> dict[str, np.ndarray]:
    return {"mean": solution["mean"]}


def _clusters(result: xr.Dataset, alpha: float | None, **regions: Any) -> pd.DataFrame | None:
    level = level_of(result, alpha) if "p_adj" in result and "cluster" not in result.data_vars else None
    return clusters_if_any(result, alpha=level, **regions)
