"""`Fit.goodness`: how well the model as a whole fits each outcome."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.kernels.sequential import estimable_combinations
from distglm.kernels.solution import Solution
from distglm.model.analyses.results import WALD, attributes, f_tests, wald_test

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
