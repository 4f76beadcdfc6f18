"""`Fit.influence` and `Fit.diagnostics`: how well least squares' assumptions hold."""

from typing import TYPE_CHECKING

import xarray as xr

from distglm import settings
from distglm.engine.design_rows import HeldDesign
from distglm.engine.outcome_maps import map_panels, map_split_rows
from distglm.engine.passes import Problem
from distglm.engine.summaries import Summaries
from distglm.kernels import influence as measures
from distglm.kernels import residual_checks
from distglm.kernels.normality import Redundancy
from distglm.kernels.solution import Solution

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def influence(fit: "Fit") -> xr.Dataset:
    """Each observation's influence on each outcome's least-squares fit, computed when asked for.

    Returns
    -------
    A lazy Dataset shaped like the outcome: `leverage`, the `standardized` and the (externally) `studentized`
    residual, and `cooks_d`. They are NaN where an observation was not used; all but the first also where the
    leverage is 1 or the outcome has no residual variance.
    """
    fit.require("influence", "weights", "sandwich", "clustered", "moderated")
    arrays = {name: fit.per_observation(name, measures.measure, name) for name in measures.MEASURES}
    labels = fit.specification.grid.labels
    attrs = {
        "test": "influence",
        "hypothesis": "influence",
        "formula": fit.formula,
        "methods": "Leverage, standardized and externally studentized residuals and Cook's distance were "
        f"computed for every observation from each outcome's least-squares fit of {fit.formula}.",
    }
    return xr.Dataset(arrays, attrs={**labels.attrs, **attrs}).assign_coords(labels.coords)


def diagnostics(fit: "Fit") -> xr.Dataset:
    """Check every outcome's residuals, in one pass over the data.

    Returns
    -------
    For each outcome: `durbin_watson`, over its rows in stored order; the `skewness` and `excess_kurtosis` of
    the standardized residuals; the studentized `breusch_pagan` statistic and `breusch_pagan_df`;
    `max_studentized` (the farthest from 0) and `max_cooks_d`, each with its `_row`, counted from 0; `n` and
    `status`. `p` and `mlog10p` lie also on `statistic`: ``normality``, ``variance`` (Breusch-Pagan) and
    ``outlier`` (`max_studentized`, with Bonferroni's correction over the observations).
    """
    fit.require("diagnostics", "weights", "sandwich", "moderated")
    _, problem = fit.inputs()
    design, summaries = problem.design, fit.summaries
    # A streamed design has so many rows for each column that its residuals are as good as independent.
    redundancy = Redundancy.of(design.rows) if isinstance(design, HeldDesign) else Redundancy()
    if isinstance(design, HeldDesign) and not _cheaper_in_place(problem, summaries):
        kernel = residual_checks.check_panel
        arrays = map_panels(
            "diagnostics", problem.source, problem.mask, kernel, design.rows, redundancy, summaries=summaries
        )
    else:
        steps = residual_checks.tally, residual_checks.merge, residual_checks.finish
        arrays = map_split_rows("diagnostics", problem, steps, redundancy, summaries=summaries)
    attrs = {
        "test": "diagnostics",
        "hypothesis": "diagnostics",
        "formula": fit.formula,
        "methods": f"The least-squares residuals of {fit.formula} were checked at each outcome for "
        "non-normality (the more extreme of D'Agostino's skewness and Anscombe and Glynn's kurtosis test on "
        "the standardized residuals, with Sidak's correction), for unequal variance (the studentized "
        "Breusch-Pagan test) and for outliers (the largest studentized residual, with Bonferroni's "
        "correction). Serial correlation was measured by the Durbin-Watson statistic, and influence by the "
        "largest Cook's distance.",
    }
    return fit.specification.grid.dataset(arrays, {"statistic": residual_checks.TESTS}, attrs)


def _cheaper_in_place(problem: Problem, summaries: Summaries) -> bool:
    """Whether split rows are better left so than rechunked: a task may need a matrix for each outcome."""
    plan = problem.plan()
    if plan.panels or not all(isinstance(part, Solution) for part in summaries.parts):
        return False
    widest = max(strip.index.size for strip in plan.strips)
    return widest * 4 * (problem.design.basis.rank + 2) ** 2 <= settings.block_bytes()
