"""Transforms that learn from the data, such as a centre. They learn by reductions, so any number of rows will do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy.linalg

from distglm.kernels.basis import merge_factors, triangular_factor
from distglm.model.splines import BSplines, NaturalSplines

Reduce = Callable[[Callable[[np.ndarray], Any], Callable[[list[Any]], Any]], Any]
"""Takes a summary of some of the argument's values and a merge of summaries; returns the summary of all."""


def _moments(x: np.ndarray) -> tuple[int, float, float]:
    mean = x.mean() if x.size else 0.0
    return x.size, mean, np.square(x - mean).sum()


def _merge_moments(parts: list[tuple[int, float, float]]) -> tuple[int, float, float]:
    n, means, squares = np.array(parts).T
    mean = n @ means / max(n.sum(), 1)
    return int(n.sum()), float(mean), float(squares.sum() + n @ np.square(means - mean))


@dataclass(frozen=True)
class Center:
    several_columns: ClassVar = False

    def learn(self, reduce: Reduce) -> dict:
        return {"mean": reduce(_moments, _merge_moments)[1]}

    def apply(self, x: np.ndarray, state: dict) -> np.ndarray:
        return x - state["mean"]


@dataclass(frozen=True)
class Scale:
    """To mean 0 and standard deviation 1, with the divisor n - ddof."""

    center: bool = True
    ddof: float = 1
    several_columns: ClassVar = False

    def __post_init__(self) -> None:
        if not isinstance(self.center, bool) or not isinstance(self.ddof, int | float):
            raise ValueError("center must be True or False, and ddof a number")

    def learn(self, reduce: Reduce) -> dict:
        n, mean, squares = reduce(_moments, _merge_moments)
        if not self.center:
            mean, squares = 0.0, squares + n * mean**2
        if n <= self.ddof or not squares > n * (1e-15 * mean) ** 2:
            raise ValueError("its argument is constant")
        return {"mean": mean, "sd": (squares / (n - self.ddof)) ** 0.5}

    def apply(self, x: np.ndarray, state: dict) -> np.ndarray:
        return (x - state["mean"]) / state["sd"]


@dataclass(frozen=True)
class Poly:
    """Orthonormal polynomials of degree 1 to `degree`, as in R; or, if `raw`, plain powers."""

    degree: int = 1
    raw: bool = False
    several_columns: ClassVar = True

    def __post_init__(self) -> None:
        if not isinstance(self.degree, int) or not 1 <= self.degree <= 20:
            raise ValueError("the degree must be a whole number from 1 to 20")

    def learn(self, reduce: Reduce) -> dict:
        if self.raw:
            return {}
        state = Scale().learn(reduce)
        factor = reduce(partial(self._factor, state), merge_factors)
        if (np.abs(np.diag(factor)) < 1e-9 * np.linalg.norm(factor, axis=0)).any():
            raise ValueError("its degree must be less than the number of distinct values")
        return {**state, "factor": (factor * np.sign(np.diag(factor))[:, None]).tolist()}

    def apply(self, x: np.ndarray, state: dict) -> np.ndarray:
        if self.raw:
            return x ** np.arange(1, self.degree + 1)[:, None]
        return scipy.linalg.solve_triangular(
            state["factor"], self._powers(state, x), trans="T", check_finite=False
        )[1:]

    def labels(self, state: dict) -> list[str]:
        return [str(k + (not self.raw)) for k in range(self.degree)]

    def _powers(self, state: dict, x: np.ndarray) -> np.ndarray:
        return np.vander(Scale().apply(x, state), self.degree + 1, increasing=True).T

    def _factor(self, state: dict, x: np.ndarray) -> np.ndarray:
        return triangular_factor(self._powers(state, x))


LEARNED: dict[str, Any] = {
    "bs": BSplines,
    "center": Center,
    "ns": NaturalSplines,
    "poly": Poly,
    "scale": Scale,
}
