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
from distglm.geometry import Volume, geometry_of
from distglm.kernels.solution import Solution
from distglm.model.data import Data
from distglm.model.fitted import Fit
from distglm.model.persistence import FIT_GROUP, load
from distglm.reporting import observations
from distglm.reporting.brains import Anatomy
from distglm.reporting.excerpt import Excerpt, outcomes_of, sample_outcomes
from distglm.reporting.findings import level_of
from distglm.reporting.methods import methods
from distglm.reporting.overview import Overview
from distglm.reporting.sections import Options, Picture, Section, sections_of
from distglm.reporting.tables import counted, place_text, templates
from distglm.storage.reading import OpenStore

Results = str | os.PathLike | Fit | xr.Dataset | Sequence[xr.Dataset]


def report(
    results: Results,
    out: str | os.PathLike,
    *,
    fit: Fit | None = None,
    data: Data | None = None,
    title: str | None = None,
    alpha: float | None = None,
    atlas: Any = None,
    background: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the model, what was dropped, figures, the top results and a methods paragraph as one HTML file.

    Figures that need the data are left out if those can't be read, and the report says so.

    Parameters
    ----------
    results
        A results store; or one result, a list of them, or a Fit.
    out
        The file, named ``*.html``.
    fit
        The Fit that results in memory came from. A store from ``distglm fit`` holds its own.
    data
        The data of a store's fit, if they have moved or were never in a store.
    alpha
        The significance level; 0.05 by default.
    atlas
        Names the regions in the table of clusters, as in `clusters`.
    background
        An anatomical image to draw under slices, or ``"mni"`` for nilearn's template.
    """
    target = check_page(out, overwrite)
    tests, fit = _gather(results, fit, data)
    for test in tests:
        level_of(test, alpha)
    options = Options(alpha, _anatomy(tests, fit, background), partial(_clusters, atlas=atlas, alpha=alpha))
    sections = [section for test in tests for section in sections_of(test, fit, options)]
    overview = Overview.of(fit) if fit else None
    if fit is None:
        model, outliers, left_out = (
            [],
            [],
            "The results came without their fit, so this report has no design, no account of dropped rows and no figures of observations.",
        )
    else:
        model, outliers, left_out = _from_data(fit, sections, insist=data is not None)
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
    for test in tests if fit else ():
        assert fit is not None
        for name, own in (("formula", fit.formula), ("estimator", fit.specification.estimator)):
            if test.attrs.get(name, own) != own:
                raise DistGLMError(
                    f"A result has the {name} {test.attrs[name]!r}, but the fit has {own!r}. A report covers one fit."
                )
    return tests, fit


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
        return Anatomy.of(whole.scatter(mean), whole.affine, "the mean of the outcome")
    return None


def _mean(solution: Solution) -> dict[str, np.ndarray]:
    return {"mean": solution["mean"]}


def _clusters(result: xr.Dataset, atlas: Any, alpha: float | None) -> pd.DataFrame | None:
    return None


def _from_data(fit: Fit, sections: list[Section], insist: bool) -> tuple[list[Picture], list[Picture], str]:
    """Add each section's strongest outcome. Gives the design's figures, the outliers' and what was left out."""
    grid, weighed = fit.specification.grid, "mean_weight" in fit.extras
    outliers = []
    if weighed:
        caption = "Each observation's robust weight, averaged over the outcomes. A bad scan or sample stands apart from the rest."
        outliers.append(Picture.of(observations.outliers(fit), "Outlying observations", caption))
    fitted, testable = outcomes_of(fit)
    sample = fitted[:0] if weighed else sample_outcomes(fit)
    peaks = [
        (s, s.finding, observations.position_in(fit, s.finding, s.finding.peak))
        for s in sections
        if s.finding
    ]
    try:
        excerpt = Excerpt.read(fit, [*sample, *(index for *_, index in peaks)] or fitted[:1])
    except DistGLMError as error:
        if insist:
            raise
        missing = (
            "the design and the fit at the strongest outcome"
            if weighed
            else "the design, the fit at the strongest outcome and the outlying observations"
        )
        return (
            [],
            outliers,
            f"This report leaves out {missing}, because the data could not be read. To include them, give the data with --data (data=). The cause: {error}",
        )
    note = excerpt.rows_note
    for section, finding, index in peaks:
        figure = observations.draw_outcome(excerpt, index, observations.tested_variable(fit, finding.result))
        where = place_text(finding.places(np.array([finding.peak])))
        caption = (
            f"At {where}. It was picked for its strength, so it overstates the effect."
            if grid.size > 1
            else "The observations and the model's prediction."
        )
        if figure.axes[0].get_ylabel().endswith("adjusted"):
            caption += " Values are adjusted for the other variables."
        section.pictures.append(
            Picture.of(figure, "Strongest outcome" if grid.size > 1 else "Fit", caption + note)
        )
    model = [
        Picture.of(
            observations.design(excerpt),
            "Design",
            f"Each column runs from its least value (light) to its greatest (dark).{note}",
        )
    ]
    if (np.ptp(excerpt.design(), axis=0) > 0).sum() > 1:
        model.append(
            Picture.of(
                observations.correlations(excerpt), "Correlations", f"Among the columns of the design.{note}"
            )
        )
    if grid.size == testable.size == 1 and not peaks:
        model.append(
            Picture.of(
                observations.draw_outcome(excerpt, 0, None),
                "Fit",
                f"The observations and the model's prediction.{note}",
            )
        )
    if sample.size:
        over = f"{'a sample of ' if sample.size < testable.size else ''}{counted(sample.size, 'outcome')}"
        caption = (
            f"The size of each observation's residuals over {over}, where about 1 is typical."
            if grid.size > 1
            else "The size of each observation's residual."
        )
        outliers.append(
            Picture.of(
                observations.draw_residual_sizes(excerpt, sample), "Outlying observations", caption + note
            )
        )
    return model, outliers, ""
