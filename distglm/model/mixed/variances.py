"""`dg.Variances`: the group model for first-level effects whose variances are known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distglm.engine.passes import Problem, fit_panels
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels import known_variances
from distglm.kernels.chi_square import log_chi_square_tail
from distglm.kernels.contrasts import Contrast, ExactNull, Null
from distglm.kernels.solution import Solution
from distglm.model.error_models import ErrorModel

if TYPE_CHECKING:
    from distglm.model.data import ModelData
    from distglm.model.fitted import Fit


@dataclass(frozen=True)
class Variances(ErrorModel):
    """Each value of the outcome is an estimate with a known variance, as in a meta-analysis.

    Parameters
    ----------
    variance
        A variable shaped like the outcome or with one value for each row, or an expression such as
        ``"se**2"``. Where it is NaN, 0 or infinite, that row is dropped for that outcome.
    between
        True gives random effects: each outcome has a between-subject variance, estimated by REML, and
        Knapp and Hartung's tests on Satterthwaite's degrees of freedom. False gives fixed effects and z
        tests, whose conclusions hold for these rows only, such as one subject's runs.
    """

    variance: str
    between: bool = True
    takes_weights = False

    def __post_init__(self) -> None:
        if not isinstance(self.variance, str):
            raise DistGLMError(f"Variances takes a variable's name, not a {type(self.variance).__name__}.")
        if not isinstance(self.between, bool):
            raise DistGLMError(f"between must be True or False; got {self.between!r}.")

    @property
    def description(self) -> str:
        kind = "random effects (REML, Knapp-Hartung)" if self.between else "fixed effects"
        return f"{kind} with the known variances {self.variance}"

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.variance,)

    def dependent_within(self, data: "ModelData") -> list[np.ndarray]:
        # Fixed effects are conditional on the subjects, so their runs are independent.
        return [] if self.between else [np.zeros(data.table.n_obs, int)]

    def estimate(self, data: "ModelData", problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        held = problem.held
        with problem.panels(self.effort) as plan:
            arguments = (known_variances.fit_panel, held.basis.noise, self.between)
            return fit_panels("group model", plan, held, self.effort, *arguments)[0], {}

    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        return (
            partial(known_variances.satterthwaite_null, contrast=contrast) if self.between else _normal_null
        )

    def observations(self, fit: "Fit") -> Any:
        return known_variances

    def parameters(self, fit: "Fit") -> xr.Dataset:
        arrays = fit.gather("variance components", _heterogeneity, self.between)
        return fit.specification.grid.dataset(arrays, attrs={"estimator": self.description})

    def methods(self, fit: "Fit") -> str:
        if not self.between:
            return (
                f"Effects were weighted by the inverses of their variances ({self.variance}), which were taken "
                "as known, in a fixed-effects model with normal tests. Its conclusions hold for these "
                "observations, not for a population."
            )
        return (
            f"Each effect's variance was the sum of its known variance ({self.variance}) and a between-subject "
            "variance, estimated for each outcome by restricted maximum likelihood. Tests used Knapp and "
            "Hartung's standard errors and Satterthwaite's degrees of freedom."
        )


def _normal_null(solution: Solution) -> Null:
    return ExactNull(np.full(len(solution), np.inf))


def _heterogeneity(solution: Solution, between: bool) -> dict[str, np.ndarray]:
    tau2, q = solution["tau2"], solution["q"]
    arrays = {"cochran_q": q, "cochran_p": np.exp(log_chi_square_tail(q, solution["df"]))}
    if between:
        i2 = tau2 / (tau2 + solution["typical_variance"])
        arrays = {"between_variance": tau2, "i2": i2, "boundary": tau2 == 0, **arrays}
    return {**arrays, "status": solution["status"]}
