"""`Fit.goodness`, `Fit.compare` and `Fit.vif`: judging a model as a whole."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis
from distglm.kernels.inflation import inflation
from distglm.kernels.sequential import Steps, estimable_combinations
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.model import inference
from distglm.model.analyses.nesting import constraints
from distglm.model.analyses.results import WALD, attributes, f_tests, status_of, wald_test

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def goodness(fit: "Fit") -> xr.Dataset:
    """How well the model fits each outcome, as R reports it for an ``lm``.

    No data are read, unless outcomes differ in their weights or a weighted one has gaps: a likelihood
    needs the weights of its own rows.

    Returns
    -------
    ``r2 r2_adj loglik aic bic sigma n``, and the F test of all terms but the mean:
    ``stat df_num df p mlog10p z status``. AIC and BIC count the variance as a parameter. With sandwich
    errors the test is Wald's.
    """
    fit.require("Goodness of fit", "weights", "absorbed", "varying", "sandwich", "clustered")
    specification = fit.specification
    basis, rows = specification.basis, specification.rows
    formula, tested = specification.design.formula, "all terms"
    arrays = fit.gather("judging the fit", _goodness, basis.centring.active or bool(formula.absorbed))
    if fit.features & WALD:
        tested += f" but {formula.absorbed}" if formula.absorbed else ""
        constant = basis.centring.constant
        arrays |= wald_test(
            fit, estimable_combinations(np.eye(constant.size), np.vstack([basis.null, constant]))[0]
        )
    log_weights: float | np.ndarray = rows.log_weights
    gaps = (np.isfinite(arrays["loglik"]) & (arrays["n"] < rows.used)).any()
    if formula.varying_weights or (specification.design.any_weights and gaps):
        logs = xr.ufuncs.log(fit.weights).sum(specification.dim)
        log_weights = logs.transpose(*specification.grid.dims).values.ravel()
    arrays["loglik"] += log_weights / 2
    arrays["aic"] -= log_weights
    arrays["bic"] -= log_weights
    methods = (
        "Fit was summarised by R squared, the Gaussian log-likelihood, AIC and BIC, "
        f"and {tested} were tested together by {'a Wald' if fit.features & WALD else 'an'} F test."
    )
    return specification.grid.dataset(arrays, attrs=attributes(fit, "overall F", tested, methods))


def _goodness(solution: Solution, centred: bool) -> dict[str, np.ndarray]:
    n, rss, rank = solution["n"], solution["rss"], solution["n"] - solution["df"]
    test = f_tests(solution, np.maximum(solution["tss"] - rss, 0)[:, None], (rank - centred)[:, None])
    with np.errstate(all="ignore"):
        deviance = np.where(rss > 0, n * (np.log(2 * np.pi * rss / n) + 1), np.nan)
        return {
            "r2": solution["r2"],
            "r2_adj": 1 - rss / solution["tss"] * (n - centred) / (n - rank),
            "loglik": -deviance / 2,
            "aic": deviance + 2 * (rank + 1),
            "bic": deviance + np.log(n) * (rank + 1),
            "sigma": solution["sigma"],
            "n": n,
            **{name: each[:, 0] for name, each in test.items() if name not in ("ss", "eta2_partial")},
        }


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


def vif(fit: "Fit") -> xr.Dataset:
    """Each term's variance inflation, on each outcome's own rows. No data are read.

    Returns
    -------
    On `term`: `vif`, generalised for a term with `df_num` columns (Fox and Monette 1992); `se_inflation`,
    its 2 * `df_num`-th root, which is comparable between terms; and `status`.
    """
    fit.require("Variance inflation", "weights", "moderated", "varying", *WALD)
    design, basis = fit.specification.design, fit.specification.basis
    if design.formula.terms[0] or len(design.formula.terms) == 1:
        raise DistGLMError("Variance inflation needs a model with an intercept and at least one term.")
    if basis.rank < design.n_columns:
        raise DistGLMError(
            f"Variance inflation is infinite: the design has rank {basis.rank} with {design.n_columns} columns."
        )
    columns = [design.columns_of(term) for term in range(1, len(design.formula.terms))]
    arrays = fit.gather("measuring collinearity", _inflation, basis, columns)
    methods = "Collinearity was measured by each term's generalised variance inflation factor (Fox and Monette 1992)."
    attrs = attributes(fit, "variance inflation", "each term", methods, moderated=False)
    return fit.specification.grid.dataset(arrays, {"term": design.term_names[1:]}, attrs)


def _inflation(solution: Solution, basis: Basis, columns: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    values = inflation(solution.gram_roots, basis.transform, columns)
    status = status_of(solution, np.isfinite(values))
    # It depends on the rows alone, so an outcome that is constant or fits exactly has one too.
    status[np.isfinite(values) & np.isfinite(solution["rss"])[:, None]] = Status.OK
    values[status != Status.OK] = np.nan
    sizes = np.broadcast_to([float(len(each)) for each in columns], values.shape)
    return {"vif": values, "df_num": sizes, "se_inflation": values ** (0.5 / sizes), "status": status}
