"""`dg.AR`: autoregressive errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import one_blas_thread
from distglm.engine.passes import Problem, fit_panels
from distglm.engine.plan import Plan
from distglm.engine.pooling import sum_over_panels
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels.autoregression import process
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.covariance_null import serial_null
from distglm.kernels.serial_fit import BOUND, Series, fit_serial, pooled_deviance
from distglm.kernels.solution import Solution
from distglm.kernels.stencil_newton import Minimum, minimise_widely
from distglm.model.covariance import layout
from distglm.model.error_models import ErrorModel

if TYPE_CHECKING:
    from distglm.model.data import ModelData
    from distglm.model.fitted import Fit


@dataclass(frozen=True)
class AR(ErrorModel):
    """Stationary autoregressive errors, estimated by exact REML. Tests have Satterthwaite's df.

    Parameters
    ----------
    p
        The order.
    by
        A variable that names independent runs or subjects. They share the coefficients and the variance.
    time
        A variable with each row's time, in whole numbers or multiples of the shortest interval. Without it,
        the rows of a run are consecutive. Jumps in time, dropped rows and NaN in the outcome are all gaps.
    pooled
        Whether all valid outcomes share the coefficients. Each keeps its own variance.
    """

    p: int = 1
    by: str | None = None
    time: str | None = None
    pooled: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.p, bool) or not isinstance(self.p, Integral) or self.p < 1:
            raise DistGLMError(f"AR's order p must be a whole number of at least 1; got {self.p!r}.")
        object.__setattr__(self, "p", int(self.p))
        layout.check_names("AR", by=self.by, time=self.time)
        layout.check_flag("AR", "pooled", self.pooled)

    @property
    def description(self) -> str:
        within = f" within {self.by}" if self.by else ""
        return f"generalised least squares with {'pooled ' if self.pooled else ''}AR({self.p}) errors{within}"

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name in (self.by, self.time) if name)

    def dependent_within(self, data: "ModelData") -> list[np.ndarray]:
        return [layout.runs(data, self.by)]

    def estimate(self, data: "ModelData", problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        held = problem.held
        timeline, step = layout.timeline(data, np.flatnonzero(held.rows.scale), self.by, self.time)
        if (longest := np.unique(timeline.run, return_counts=True)[1].max()) <= self.p:
            raise DistGLMError(
                f"AR({self.p}) needs a run of over {self.p} rows, but the longest has {longest}."
            )
        with one_blas_thread():
            series = Series.of(timeline, self.p, held.rows, held.basis.noise)
        with problem.panels(self.effort) as plan:
            pooled = _pooled(plan, held, series, self.effort) if self.pooled else None
            summaries = fit_panels("serial fit", plan, held, self.effort, fit_serial, series, pooled)[0]
        extras = {"time_step": xr.DataArray([step], dims="one")}
        if series.terms:
            extras["lag_terms"] = xr.DataArray(series.terms.grams, dims=("lag_term", "packed"))
        return summaries, extras

    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        terms = fit.extras["lag_terms"].values if "lag_terms" in fit.extras else None
        return partial(serial_null, contrast=contrast, terms=terms, n_own=0 if self.pooled else self.p)

    def parameters(self, fit: "Fit") -> xr.Dataset:
        arrays = fit.gather("autocorrelations", _parameters)
        attrs = {"time_step": fit.extras["time_step"].item()}
        lags = np.arange(1, self.p + 1)
        return fit.specification.grid.dataset(arrays, {"ar_lag": list(lags)}, attrs).assign_coords(
            ar_lag=lags
        )

    def methods(self, fit: "Fit") -> str:
        within = f" within each level of {self.by}" if self.by else ""
        scope = (
            "once for all valid outcomes, each with its own variance" if self.pooled else "for each outcome"
        )
        return (
            f"The errors were modelled as a stationary autoregression of order {self.p}{within}, with missing "
            f"observations as gaps. It was estimated by restricted maximum likelihood {scope}. "
            "Tests used Satterthwaite's degrees of freedom, with p-values and intervals widened for the "
            "uncertainty of the autocorrelation."
        )


def _pooled(plan: Plan, design: HeldDesign, series: Series, effort: float) -> Minimum:
    def deviance(points: np.ndarray, _: np.ndarray) -> np.ndarray:
        total = sum_over_panels("pooling", plan, design, effort, pooled_deviance, series, points[0])
        if not total[0]:
            raise DistGLMError("No outcome has residuals from which to estimate the autocorrelation.")
        return total[None, 1:]

    doubtful = series.may_have_several_modes(np.array([series.timeline.order.size]))
    found = minimise_widely(deviance, series.start(np.array([0.2])), BOUND, doubtful)
    if not found.converged[0]:
        raise DistGLMError(f"The pooled AR({series.order}) estimate did not converge. Try a lower order.")
    return found


def _parameters(solution: Solution) -> dict[str, np.ndarray]:
    phi, correlation, _ = process(solution["theta"])
    return {
        "rho": correlation[:, 1],
        "phi": phi,
        "variance": solution["variance"],
        "boundary": solution["boundary"],
        "status": solution["status"],
    }
