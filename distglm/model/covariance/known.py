"""`dg.Covariance`: errors whose covariance is known up to each outcome's variance."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import sparse

from distglm.engine.passes import Problem, fit_panels
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels.serial_fit import Series, fit_serial
from distglm.kernels.stencil_newton import Minimum
from distglm.kernels.structure import Structure
from distglm.model.covariance import components, layout
from distglm.model.covariance.shared import SharedShape, variances

if TYPE_CHECKING:
    from distglm.model.data import ModelData
    from distglm.model.fitted import Fit

_NEGLIGIBLE = 1e-16


@dataclass(frozen=True, eq=False)
class Covariance(SharedShape):
    """A known covariance, which each outcome multiplies by a variance of its own.

    Give `matrix`, `ar` or `correlation`; `variances` goes with any of them, or alone.

    Parameters
    ----------
    matrix
        Dense or sparse, with a row for each observation of the data, in their order. A vector is a diagonal.
    ar
        The correlation between neighbours of an AR(1) process, with `by` and `time` as in `AR`.
    correlation
        The correlation between any two rows with the same value of `by`.
    variances
        A variable with each row's relative variance.
    whiten
        False keeps the coefficients of ordinary least squares, with the standard errors and the Satterthwaite
        degrees of freedom that the covariance implies.
    """

    matrix: Any = field(default=None, repr=False)
    _: KW_ONLY
    ar: float | None = None
    correlation: float | None = None
    by: str | None = None
    time: str | None = None
    variances: str | None = None
    whiten: bool = True

    def __post_init__(self) -> None:
        layout.check_names("Covariance", by=self.by, time=self.time, variances=self.variances)
        layout.check_flag("Covariance", "whiten", self.whiten)
        kinds = [name for name in ("matrix", "ar", "correlation") if getattr(self, name) is not None]
        if len(kinds) > 1 or not (kinds or self.variances):
            raise DistGLMError("Covariance needs one of matrix, ar and correlation, or else variances.")
        for name in {"ar", "correlation"} & set(kinds):
            if not (isinstance(value := getattr(self, name), Real) and -1 < float(value) < 1):
                raise DistGLMError(f"Covariance's {name} must be a number between -1 and 1; got {value!r}.")
            object.__setattr__(self, name, float(value))
        if self.ar is None and (self.time or bool(self.by) != (self.correlation is not None)):
            raise DistGLMError(
                "In Covariance, correlation needs by; by goes only with it or ar, and time only with ar."
            )
        if self.matrix is not None:
            object.__setattr__(self, "matrix", components.given(self.matrix, "The covariance"))

    @property
    def description(self) -> str:
        return f"{self._estimator} with a known covariance"

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name in (self.by, self.time, self.variances) if name)

    def dependent_within(self, data: "ModelData") -> list[np.ndarray]:
        if self.matrix is not None:
            return [components.linked([self._given(data, np.arange(data.table.n_obs))])]
        return [] if self.ar is None and self.correlation is None else [layout.runs(data, self.by)]

    def _given(self, data: "ModelData", used: np.ndarray) -> sparse.csr_array:
        return components.on_rows(self.matrix, "The covariance", data.table.n_obs, used)

    def _matrix(self, data: "ModelData", used: np.ndarray) -> sparse.csr_array:
        matrix = components.identity(used.size)
        if self.matrix is not None:
            matrix = self._given(data, used)
        elif self.ar is not None:
            matrix = components.decaying(
                layout.timeline(data, used, self.by, self.time)[0], self.ar, _NEGLIGIBLE
            )
        elif self.correlation is not None:
            together = components.together(layout.runs(data, self.by)[used])
            matrix = (1 - self.correlation) * matrix + self.correlation * together
        if self.variances is None:
            return matrix
        if ((values := layout.numbers(data, self.variances, used)) <= 0).any():
            raise DistGLMError(f"The variances in {self.variances!r} must be positive.")
        scale = sparse.diags_array(np.sqrt(values))
        return sparse.csr_array(scale @ matrix @ scale)

    def estimate(self, data: "ModelData", problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        held = problem.held
        used = np.flatnonzero(held.rows.scale)
        if self.ar is not None and self.whiten and not self.variances:
            return self._autoregressive(data, problem, used, self.ar), {}
        shape = Structure.of(used, [self._matrix(data, used)]).at(np.ones(1), with_slopes=False)
        if shape is None:
            raise DistGLMError("The covariance is not positive definite.")
        with problem.panels(self.effort) as plan:
            return self._fit(plan, held, shape, np.empty((0, 0))), {}

    def _autoregressive(self, data: "ModelData", problem: Problem, used: np.ndarray, rho: float) -> Summaries:
        """Through the inverse, which is banded however slowly the correlation decays."""
        held, timeline = problem.held, layout.timeline(data, used, self.by, self.time)[0]
        series = Series.of(timeline, 1, held.rows, held.basis.noise)
        known = Minimum(np.arctanh([[rho]]), np.zeros((1, 1, 1)), np.ones(1, bool))
        with problem.panels(self.effort) as plan:
            return fit_panels("serial fit", plan, held, self.effort, fit_serial, series, known)[0]

    def parameters(self, fit: "Fit") -> xr.Dataset:
        return fit.specification.grid.dataset(fit.gather("variances", variances))

    def methods(self, fit: "Fit") -> str:
        within = f" within each level of {self.by}" if self.by else ""
        parts = {
            "a given matrix": self.matrix,
            f"an AR(1) correlation of {self.ar}{within}": self.ar,
            f"a correlation of {self.correlation}{within}": self.correlation,
            f"the relative variances in {self.variances}": self.variances,
        }
        known = " and ".join(text for text, value in parts.items() if value is not None)
        tests = (
            "" if self.whiten else " Standard errors and Satterthwaite's degrees of freedom followed from it."
        )
        return f"The errors' covariance was taken as known, from {known}, up to a variance for each outcome.{tests}"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "matrix": None if self.matrix is None else components.NOT_SAVED}
