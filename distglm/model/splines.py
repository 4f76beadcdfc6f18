"""Spline bases, with the columns of R's `bs` and `ns`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from distglm.kernels.selection import Query, Tally, merge_tallies, order_statistics


def _quantiles(reduce: Any, shares: np.ndarray) -> np.ndarray:
    """Exact, with linear interpolation between order statistics."""
    positions = shares * (reduce(len, sum) - 1)
    ranks = [(0, int(rank)) for rank in (*np.floor(positions), *np.ceil(positions))]
    below, above = order_statistics(
        ranks, lambda queries: reduce(partial(_tally, queries), merge_tallies)
    ).reshape(2, -1)
    return below + (above - below) * (positions % 1)


def _tally(queries: list[Query], x: np.ndarray) -> list[Tally]:
    return [Tally.of(x, bounds) for _, bounds in queries]


def _basis(knots: list[float], degree: int) -> Any:
    """All the B-splines on these knots, the first and last of which are the boundary."""
    from scipy.interpolate import BSpline  # slow to import, and rarely needed

    return BSpline(np.pad(knots, degree, "edge"), np.eye(len(knots) + degree - 1), degree)


@dataclass(frozen=True)
class BSplines:
    """`df` columns with knots at quantiles, or else the `knots` given. The constant is left to the intercept."""

    df: int | None = None
    knots: tuple[float, ...] | None = None
    degree: int = 3
    several_columns: ClassVar = True

    def __post_init__(self) -> None:
        if not isinstance(self.degree, int) or not 1 <= self.degree <= 9:
            raise ValueError("the degree must be a whole number from 1 to 9")
        if self.df is not None and (
            self.knots is not None or not isinstance(self.df, int) or not self._fewest <= self.df <= 500
        ):
            raise ValueError(f"give either knots, or a whole df from {self._fewest} to 500")
        if self.knots is not None:
            object.__setattr__(self, "knots", tuple(sorted(map(float, self.knots))))

    @property
    def _fewest(self) -> int:
        """The columns without any inner knot."""
        return self.degree

    def learn(self, reduce: Any) -> dict:
        n_inner = 0 if self.df is None else self.df - self._fewest
        low, *inner, high = _quantiles(reduce, np.linspace(0, 1, n_inner + 2)).tolist()
        knots = [low, *(self.knots or inner), high]
        if not (np.diff(knots) > 0).all():
            raise ValueError(
                f"its knots {knots[1:-1]} must be distinct, and inside the range {low:g} to {high:g}"
            )
        return {"knots": knots}

    def apply(self, x: np.ndarray, state: dict) -> np.ndarray:
        return _basis(state["knots"], self.degree)(x).T[1:]

    def labels(self, state: dict) -> list[str]:
        return [str(k + 1) for k in range(len(state["knots"]) - 2 + self._fewest)]


@dataclass(frozen=True)
class NaturalSplines(BSplines):
    """Cubic between the boundary knots, and straight beyond them."""

    def __post_init__(self) -> None:
        if self.degree != 3:
            raise ValueError("natural splines are cubic")
        super().__post_init__()

    @property
    def _fewest(self) -> int:
        return 1

    def apply(self, x: np.ndarray, state: dict) -> np.ndarray:
        basis, ends = _basis(state["knots"], 3), [state["knots"][0], state["knots"][-1]]
        inside = np.clip(x, *ends)
        values = basis(inside) + (x - inside)[:, None] * basis(inside, nu=1)
        without_curvature = np.linalg.qr(basis(ends, nu=2)[:, 1:].T, mode="complete")[0][:, 2:]
        return (values[:, 1:] @ without_curvature).T
