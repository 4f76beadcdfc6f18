"""`Fit.compare`: the test of two nested models."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.kernels.sequential import Steps
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.model import inference
from distglm.model.analyses.nesting import constraints
from distglm.model.analyses.results import WALD, attributes, f_tests

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def compare(fit: "Fit", other: "Fit") -> xr.Dataset:
    """The F test of two nested models of the same data, in either order.

    Nothing is read if the larger model has all the columns of the smaller. Otherwise, as for ``x`` within
    ``poly(x, 3)``, the predictors are read to establish that they are nested.

    Returns
    -------
    ``ss stat df_num df p mlog10p z eta2_partial status``, where `ss` is the fall in the residual sum of squares.
    Robust and sandwich fits and those with an error model get the larger fit's Wald test, without `ss`.
    """
    if not isinstance(other, type(fit)):
        raise DistGLMError(f"compare needs another Fit, not a {type(other).__name__}.")
    for each in (fit, other):
        each.require("Comparing models", "weights", "absorbed", "varying", "moderated", *WALD)
    small, large = sorted((fit, other), key=lambda each: each.rank)
    _check_same_estimator(small, large)
    _check_same_rows(small, large)
    reduced, full = (each.gather("comparing models", _totals) for each in (small, large))
    both = np.isfinite(reduced["rss"]) & np.isfinite(full["rss"])
    _require_same(reduced["n"][both] == full["n"][both], "different numbers of observations")
    contrast = constraints(small, large)
    if not len(contrast):
        raise DistGLMError(
            f"{small.formula!r} and {large.formula!r} are the same model, so there is nothing to test."
        )
    margin = max(1e-7, 100 * contrast.tolerance) * np.fmax(reduced["tss"], full["tss"])
    centred = [each.specification.basis.centring.active for each in (small, large)]
    if wald := bool(large.features & WALD):
        arrays = inference.joint_arrays(large, contrast)
        differs = (np.abs(full["tss"] - reduced["tss"]) > margin) & (centred[0] == centred[1])
    else:
        steps = Steps(contrast, np.zeros(len(contrast), int), 1)
        arrays = large.gather("comparing models", _nested_test, steps)
        # The larger fit implies the smaller one's residuals, which checks both the outcome and the predictors.
        implied = full["rss"] + np.where(arrays["status"] == Status.NOT_ESTIMABLE, 0, arrays["ss"])
        differs = np.abs(implied - reduced["rss"]) > margin
    if all(centred):
        spread = np.sqrt(margin / np.maximum(full["n"], 1))
        differs |= np.abs(reduced["mean"] - full["mean"]) > spread + 1e-9 * np.abs(full["mean"])
    _require_same(~differs[both], "different values of the outcome, the predictors or the weights")
    unmatched = testable(arrays["status"]) & ~both
    for name, values in arrays.items():
        values[unmatched] = reduced["status"][unmatched] if name == "status" else np.nan
    test = "a Wald F test in the larger model" if wald else "the F test of nested models"
    methods = f"The model {large.formula} was compared with {small.formula} by {test}."
    attrs = attributes(large, "nested F", f"{large.formula} against {small.formula}", methods)
    return large.specification.grid.dataset(arrays, attrs=attrs | {"reduced_formula": small.formula})


def _check_same_estimator(small: "Fit", large: "Fit") -> None:
    def estimator(fit: "Fit") -> tuple:
        own = fit.specification
        errors = own.errors and (type(own.errors), own.errors.to_json())
        return own.robust, own.vcov, own.cluster, errors, "moderated" in fit.features

    if estimator(small) != estimator(large):
        raise DistGLMError(
            "To be compared, models may differ only in their fixed terms. These differ in robust=, vcov=, "
            "cluster=, errors=, their random effects or their moderation."
        )


def _check_same_rows(small: "Fit", large: "Fit") -> None:
    a, b = small.specification, large.specification
    _require_same(list(a.design.formula.outcomes) == list(b.design.formula.outcomes), "different outcomes")
    same_grid = (a.grid.dims, a.grid.shape) == (b.grid.dims, b.grid.shape)
    _require_same(same_grid and a.grid.labels.equals(b.grid.labels), "different dimensions or coordinates")
    weights = {each.design.any_weights for each in (a, b)}
    _require_same(len(weights) == 1, "different weights")
    if a.design.formula.absorbed != b.design.formula.absorbed:
        raise DistGLMError(
            "To be compared, models must absorb the same factor, or be fitted with absorb=False."
        )
    _require_same(
        (a.rows.total, a.rows.used) == (b.rows.total, b.rows.used),
        f"{a.rows.used} of {a.rows.total} rows and {b.rows.used} of {b.rows.total}. "
        "If a predictor is missing in some rows, drop those before fitting either",
    )


def _require_same(same: bool | np.ndarray, difference: str) -> None:
    if not np.all(same):
        raise DistGLMError(f"The models were not fitted to the same data: they have {difference}.")


def _totals(solution: Solution) -> dict[str, np.ndarray]:
    sums = {
        name: np.where(np.isnan(solution["rss"]), np.nan, solution[name]) for name in ("rss", "tss", "mean")
    }
    return {**sums, "n": solution["n"], "status": solution["status"]}


def _nested_test(solution: Solution, steps: Steps) -> dict[str, np.ndarray]:
    return {name: each[:, 0] for name, each in f_tests(solution, *steps.sums_of_squares(solution)).items()}
