"""The result of `dg.fit`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr

from distglm.engine.lazy import per_observation
from distglm.engine.passes import Problem
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels import contrasts, observations, robust
from distglm.kernels.solution import Solution
from distglm.kernels.status import TESTABLE
from distglm.model import inference, summary
from distglm.model.analyses.anova import anova
from distglm.model.analyses.collinearity import vif
from distglm.model.analyses.comparison import compare
from distglm.model.analyses.diagnostics import diagnostics, influence
from distglm.model.analyses.effects import effect_size
from distglm.model.analyses.goodness import goodness
from distglm.model.analyses.manova import manova
from distglm.model.analyses.marginal import means, pairwise
from distglm.model.analyses.moderation import moderate
from distglm.model.analyses.prediction import predict
from distglm.model.analyses.removal import remove
from distglm.model.analyses.results import check_level
from distglm.model.data import ModelData
from distglm.model.fields.random_field import rft
from distglm.model.fields.smoothness import smoothness
from distglm.model.hypothesis import resolve
from distglm.model.origin import Origin
from distglm.model.resampling.permutation import permute
from distglm.model.specification import FEATURES, Specification
from distglm.model.updating import update


class Fit:
    """Per-outcome summaries of a fitted model. Tests follow from them without reading the data again."""

    def __init__(
        self,
        specification: Specification,
        summaries: Summaries,
        extras: Mapping[str, xr.DataArray],
        origin: Origin,
    ) -> None:
        self.specification = specification
        self.summaries = summaries
        self.extras = extras
        self.origin = origin

    @property
    def formula(self) -> str:
        return self.specification.design.formula.text

    @property
    def rank(self) -> int:
        return self.specification.basis.rank

    @property
    def n_dropped(self) -> int:
        """Rows dropped for every outcome, for a missing predictor or a weight that is missing or zero."""
        return self.specification.rows.total - self.specification.rows.used

    @cached_property
    def coef(self) -> xr.DataArray:
        """The coefficients, on `term`; of minimum norm where the design is rank deficient."""
        return self._per_outcome("coef", contrasts.coefficients, self.specification.basis, along=self._terms)

    @cached_property
    def se(self) -> xr.DataArray:
        """The coefficients' standard errors; NaN for those that are not estimable."""
        return self._per_outcome(
            "se", contrasts.coefficient_errors, self.specification.basis, along=self._terms
        )

    @cached_property
    def sigma(self) -> xr.DataArray:
        """The residual standard deviation, or a robust fit's scale."""
        return self._stored("sigma")

    @cached_property
    def r2(self) -> xr.DataArray:
        """R squared: about the mean, unless the model can't fit a constant. A robust fit's uses its weights."""
        return self._stored("r2")

    @cached_property
    def n(self) -> xr.DataArray:
        """The number of observations used."""
        return self._stored("n")

    @cached_property
    def df(self) -> xr.DataArray:
        """Residual degrees of freedom, n - rank."""
        return self._stored("df")

    @cached_property
    def status(self) -> xr.DataArray:
        """0, or why an outcome has no result; see the CF flag attributes."""
        return self._stored("status")

    @property
    def residuals(self) -> xr.DataArray:
        """Lazy, unweighted residuals, shaped like the outcome."""
        return self.per_observation("residuals", self._observations.residuals)

    @property
    def fitted(self) -> xr.DataArray:
        """Lazy fitted values, shaped like the outcome; NaN where it is missing."""
        return self.per_observation("fitted", self._observations.fitted)

    @property
    def weights(self) -> xr.DataArray:
        """Lazy weights, shaped like the outcome: a robust fit's own, from 0 to 1, or else those given."""
        if self.specification.robust is None:
            return self.per_observation("weights", self._observations.weights)
        return self.per_observation("weights", robust.weights, self.specification.robust)

    @property
    def mean_weight(self) -> xr.DataArray:
        """Each observation's robust weight, averaged over the outcomes with a result. A bad scan's is low."""
        if self.specification.robust is None:
            raise DistGLMError("mean_weight needs a robust fit, such as robust='bisquare'.")
        if "mean_weight" in self.extras:
            return self.extras["mean_weight"].rename("mean_weight")
        tested = self.weights.where(self.status.isin(TESTABLE))
        return tested.mean(self.specification.grid.dims).rename("mean_weight")

    @property
    def variance_components(self) -> xr.Dataset:
        """The estimated parameters of the errors' covariance: variances, correlations, ICC and the like."""
        if self.specification.errors is None:
            raise DistGLMError(
                "variance_components needs random effects in the formula, or a model in errors=."
            )
        return self.specification.errors.parameters(self)

    def test(self, h: Any, alternative: str = "two-sided", level: float = 0.95) -> xr.Dataset:
        """Test a hypothesis at every outcome.

        Parameters
        ----------
        h
            A coefficient; a term, for its Type III hypothesis; an expression such as ``"a - 2*b = 1"``,
            several joined by commas; a vector; or a matrix.
        alternative
            ``"two-sided"``, ``"greater"`` or ``"less"``. An F test has no direction.
        level
            Of the confidence interval.

        Returns
        -------
        For one degree of freedom, a t test: ``effect se ci_low ci_high stat df p mlog10p z status``, where
        `effect` is the left side minus the right. Else an F test: ``stat df_num df p mlog10p z status``.
        """
        if isinstance(h, str) and h in (name := self.specification.design.formula.absorbed, f"C({name})"):
            raise DistGLMError(
                f"{name!r} was absorbed, so it has no coefficients. To test it, fit with absorb=False."
            )
        check_level(level)
        hypothesis = resolve(h, self.specification.design, self.specification.basis)
        return inference.test(self, hypothesis, alternative, level)

    # Functions of a Fit, each documented in its own module.
    anova = anova
    effect_size = effect_size
    means = means
    pairwise = pairwise
    moderate = moderate
    goodness = goodness
    compare = compare
    vif = vif
    predict = predict
    manova = manova
    diagnostics = diagnostics
    influence = influence
    remove = remove
    permute = permute
    smoothness = smoothness
    rft = rft
    update = update

    def summary(self) -> summary.Summary:
        """The coefficient table for one outcome, or an overview of many."""
        return summary.summarise(self)

    def __repr__(self) -> str:
        specification = self.specification
        sizes = ", ".join(f"{dim}: {size}" for dim, size in specification.grid.sizes.items())
        size = f"{specification.rows.used} rows, {sizes or 'one outcome'}"
        return f"<distglm.Fit {self.formula!r}: {specification.estimator}, {size}>"

    def _repr_html_(self) -> str:
        # Looked up when a notebook asks, since presentation is a layer above this one.
        return import_module("distglm.reporting.notebook").fit_html(self)

    def require(self, analysis: str, *supported: str) -> None:
        """Refuse an analysis unless it is valid for every special feature of this fit."""
        if unsupported := sorted(self.features - set(supported)):
            hint = (
                " To expand the factor instead, fit with absorb=False."
                if unsupported[0] == "absorbed"
                else ""
            )
            raise DistGLMError(
                f"{analysis} is not available for a fit with {FEATURES[unsupported[0]]}.{hint}"
            )

    @property
    def features(self) -> frozenset[str]:
        """How the fit differs from ordinary least squares; keys of `FEATURES`."""
        return self.specification.features | ({"moderated"} if "prior" in self.extras else set())

    def gather(
        self, phase: str, function: Callable[..., dict[str, np.ndarray]], *args: Any
    ) -> dict[str, np.ndarray]:
        """The arrays that `function(solution, *args)` names, each with a row for every outcome of the grid."""
        return self.summaries.gather(phase, self.specification.grid.size, function, *args)

    def inputs(self) -> tuple[ModelData, Problem]:
        """The data that were fitted, for the analyses that read them again."""
        return self.origin.data(self.specification, self.summaries)

    def per_observation(self, name: str, kernel: Callable[..., np.ndarray], *args: Any) -> xr.DataArray:
        """`kernel(rows, y, solution, *args)` as a lazy array shaped like the outcome."""
        data, problem = self.inputs()
        return data.like_outcome(per_observation(name, problem, self.summaries, kernel, *args), name)

    @property
    def _observations(self) -> Any:
        if self.specification.errors is not None:
            return self.specification.errors.observations(self)
        return self.inputs()[1].own or observations

    @property
    def _terms(self) -> dict[str, list[str]]:
        return {"term": self.specification.design.names}

    def _stored(self, name: str) -> xr.DataArray:
        return self._per_outcome(name, Solution.__getitem__, name)

    def _per_outcome(
        self,
        name: str,
        function: Callable[..., np.ndarray],
        *args: Any,
        along: Mapping[str, Sequence] | None = None,
    ) -> xr.DataArray:
        return self.specification.grid.array(
            name, self.gather(name, _named, name, function, *args)[name], along
        )


def _named(
    solution: Solution, name: str, function: Callable[..., np.ndarray], *args: Any
) -> dict[str, np.ndarray]:
    return {name: function(solution, *args)}
