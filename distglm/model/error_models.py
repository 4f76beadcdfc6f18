"""What `dg.fit` asks of a model of the errors' covariance, such as `dg.AR` or a formula's random effects."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xarray as xr

from distglm.engine.passes import Problem
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError, unknown
from distglm.kernels import observations
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.solution import Solution
from distglm.model.expressions import dotted_name, literal, syntax_tree

if TYPE_CHECKING:
    from distglm.model.data import ModelData
    from distglm.model.fitted import Fit

# The names are stored with fits, so they never change.
_HOMES = {
    "AR": "covariance.serial",
    "Covariance": "covariance.known",
    "ReML": "covariance.pooled",
    "RandomEffects": "mixed.random_effects",
    "Welch": "mixed.welch",
    "Variances": "mixed.variances",
}


class ErrorModel(ABC):
    """Subclasses are frozen dataclasses. The design is always held whole for them."""

    takes_weights: ClassVar[bool] = True  # it then describes the errors times the roots of the weights
    pooled = False  # whether all outcomes share parameters, which takes a pass for each iteration

    @property
    def shares_shape(self) -> bool:
        """Whether the outcomes' covariances differ only by a factor."""
        return self.pooled

    @property
    def effort(self) -> float:
        """The work per byte, relative to least squares; it sizes the tasks."""
        return 8

    @property
    @abstractmethod
    def description(self) -> str:
        """The estimator, as in "generalised least squares with AR(1) errors"."""

    @property
    def variables(self) -> tuple[str, ...]:
        """Variables with a value for each observation. They join the table, and a row that lacks one is dropped."""
        return ()

    @property
    def layers(self) -> tuple[str, ...]:
        """Variables shaped like the outcome. Panels then arrive as (n_obs, n_outcomes, 1 + len(layers))."""
        return ()

    def dependent_within(self, data: "ModelData") -> list[np.ndarray]:
        """Groupings of the rows within which it models dependence. A repeated id must lie inside one of them."""
        return []

    @abstractmethod
    def estimate(self, data: "ModelData", problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        """Check the request, then fit. Solutions keep least squares' n, rss, tss, mean and Gram roots."""

    @abstractmethod
    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        """What gives a contrast's reference distribution for any part of the summaries. It must pickle."""

    def observations(self, fit: "Fit") -> Any:
        """An object with the kernels `residuals`, `fitted` and `weights`, like `kernels.observations`."""
        return observations

    @abstractmethod
    def parameters(self, fit: "Fit") -> xr.Dataset:
        """The estimated covariance parameters, for `Fit.variance_components`."""

    @abstractmethod
    def methods(self, fit: "Fit") -> str:
        """Complete sentences for a report's methods paragraph."""

    def to_json(self) -> dict[str, Any]:
        """The constructor's arguments. Large arrays belong in the extras instead."""
        return asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "ErrorModel":
        return cls(**record)


def named(name: str) -> type[ErrorModel]:
    if name not in _HOMES:
        raise unknown(
            "error model", name, ["independent", *(known for known in _HOMES if known != "RandomEffects")]
        )
    return getattr(import_module(f"distglm.model.{_HOMES[name]}"), name)


def from_text(text: str) -> ErrorModel:
    """A call such as ``AR(1, by=run)``, in which bare names stand for themselves."""
    node = syntax_tree(text)
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    kind = named(dotted_name(call.func) or text)

    def value(argument: ast.expr) -> Any:
        return dotted_name(argument) or literal(argument)

    try:
        return kind(*map(value, call.args), **{str(k.arg): value(k.value) for k in call.keywords})
    except TypeError as error:
        raise DistGLMError(f"Bad arguments in {text}: {error}") from None
