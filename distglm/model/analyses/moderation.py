"""`Fit.moderate`: variances shrunk towards those of the other outcomes."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.engine.scratch import Scratch
from distglm.engine.summaries import Keeper, Part, Summaries
from distglm.errors import DistGLMError
from distglm.kernels.shrinkage import Prior, variance_df
from distglm.kernels.solution import Solution
from distglm.kernels.status import testable

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def moderate(fit: "Fit") -> "Fit":
    """A new Fit with empirical-Bayes variances, as from limma's ``eBayes``. No data are read.

    Its t and F tests are moderated: `sigma` is the posterior standard deviation, and `df` includes the
    prior's. ``extras["prior"]`` holds the prior's `variance` and `df`. The outcomes must share their units.
    Masked, constant and failed outcomes have no part in the prior. Where they are too few to settle it, it is
    made weaker than limma's, whose tests are then liberal.

    References
    ----------
    Smyth (2004), Statistical Applications in Genetics and Molecular Biology 3, article 3.
    """
    fit.require("Moderation", "weights", "varying", "absorbed", "covariance")
    if (errors := fit.specification.errors) and not errors.shares_shape:
        raise DistGLMError(
            "Moderation needs one covariance shape for all outcomes, as from dg.Covariance, dg.ReML or a pooled "
            f"dg.AR. It is not available for {errors.description}."
        )
    own = fit.gather("estimating the prior", _variances)
    used = own["variance"] > 0
    if (count := int(used.sum())) < 2:
        raise DistGLMError(
            f"Moderation needs at least 2 outcomes with a residual variance; there are {count}."
        )
    prior = Prior.of(own["variance"][used], own["df"][used])
    held = [prior.posterior(part) for part in fit.summaries.parts if isinstance(part, Solution)]
    scratch = Scratch()
    stored = Summaries([part for part in fit.summaries.parts if not isinstance(part, Solution)])
    parts = stored.map("moderating", _stored_posterior, prior, Keeper(scratch.path, 0))
    methods = (
        f"Variances were moderated by empirical Bayes (Smyth 2004) towards a prior of {prior.variance:.4g} "
        f"on {prior.df:.4g} degrees of freedom, estimated from {count} outcomes"
        f"{' and widened for its own uncertainty' * prior.uncertain}."
    )
    parameters = {"parameter": np.array(["variance", "df"], object)}
    record = xr.DataArray([prior.variance, prior.df], parameters, "parameter", attrs={"methods": methods})
    summaries = Summaries.of([*held, *parts], scratch)
    return type(fit)(fit.specification, summaries, {**fit.extras, "prior": record}, fit.origin)


def _variances(solution: Solution) -> dict[str, np.ndarray]:
    return {
        "variance": np.where(testable(solution["status"]), solution["variance"], np.nan),
        "df": variance_df(solution),
    }


def _stored_posterior(solution: Solution, prior: Prior, keeper: Keeper) -> Part:
    return keeper.keep([prior.posterior(solution)])
