"""`Fit.effect_size`: standardised effects."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distglm.kernels.contrasts import Contrast
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.model.analyses.results import attributes
from distglm.model.hypothesis import resolve

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def effect_size(fit: "Fit", h: Any) -> xr.Dataset:
    """The size of the effect that `Fit.test(h)` tests. No data are read.

    These describe the least-squares fit, so sandwich errors and moderation leave them unchanged.

    Returns
    -------
    `eta2_partial` and `status`. For one degree of freedom also `r_partial`, the partial correlation, and
    `cohens_d`, the effect over the residual standard deviation. A weighted fit has no single standard
    deviation, and so no `cohens_d`.
    """
    fit.require("An effect size", "weights", "moderated", "absorbed", "varying", "sandwich", "clustered")
    specification = fit.specification
    hypothesis = resolve(h, specification.design, specification.basis)
    contrast = Contrast.of(specification.basis, hypothesis.weights, hypothesis.target)
    arrays = fit.gather("measuring effects", _sizes, contrast, hypothesis.joint)
    if specification.design.any_weights:
        arrays.pop("cohens_d", None)
    methods = (
        "Partial eta squared is the effect's sum of squares over itself plus the residual sum of squares."
    )
    if "r_partial" in arrays:
        methods += " The partial correlation is its root, with the effect's sign."
    if "cohens_d" in arrays:
        methods += " Cohen's d is the effect over the residual standard deviation."
    attrs = attributes(fit, "effect size", hypothesis.text, methods, moderated=False)
    return specification.grid.dataset(arrays, attrs=attrs)


def _sizes(solution: Solution, contrast: Contrast, joint: bool) -> dict[str, np.ndarray]:
    plain = Solution(solution.values, {"cov": solution.gram_roots})
    status = contrast.status(plain)
    status[(status == Status.OK) & (solution["rss"] == 0)] = Status.EXACT_FIT  # tested only by moderation
    ss = np.where(status == Status.OK, contrast.sums_of_squares(plain), np.nan)
    out = {"eta2_partial": ss / (ss + solution["rss"])}
    if not joint:
        effect = np.where(status == Status.OK, contrast.effects(plain)[:, 0], np.nan)
        out["r_partial"] = np.copysign(np.sqrt(out["eta2_partial"]), effect)
        out["cohens_d"] = effect / solution.values.get("sigma_residual", solution["sigma"])
    return {**out, "status": status}
