"""Per-outcome REML, on panels."""

import numpy as np

from distglm.engine.passes import Problem, fit_panels
from distglm.engine.summaries import Summaries
from distglm.kernels.basis import Rows
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.reml import refit
from distglm.kernels.reml_blocks import Effects
from distglm.kernels.reml_nested import fit_nested
from distglm.kernels.reml_strata import Groups, fit_strata
from distglm.kernels.solution import Solution


def fit_reml(problem: Problem, model: Groups | Effects, effort: float) -> Summaries:
    design = problem.held
    with problem.panels(effort) as plan:
        return fit_panels("REML fit", plan, design, effort, _panel_kernel, design.basis.noise, model)[0]


def _panel_kernel(rows: Rows, y: np.ndarray, noise: float, model: Groups | Effects) -> tuple[Solution, None]:
    start = fit_panel(rows, y, noise)
    if isinstance(model, Effects):
        sizes = len(model.free) + 1, len(model.z) * (len(model.z) + 1) // 2
        return refit(rows, y, start, fit_nested, model, sizes), None
    n_groups = int(model.codes.max()) + 1
    sizes = (2, 1) if model.intercepts else (n_groups + 1, n_groups)
    return refit(rows, y, start, fit_strata, model, sizes), None
