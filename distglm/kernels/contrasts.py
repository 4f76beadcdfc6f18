"""Coefficients and t and F tests, from a Solution alone."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distglm.kernels import distributions, triangular
from distglm.kernels.basis import Basis
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.status import Status, testable


@dataclass(frozen=True)
class Contrast:
    """The quantities weights @ coef + on_shift * shift - target, with (q, rank) weights in the basis."""

    weights: np.ndarray
    on_shift: np.ndarray
    target: np.ndarray
    tolerance: float

    @classmethod
    def of(cls, basis: Basis, weights: np.ndarray, target: np.ndarray | None = None) -> "Contrast":
        """From weights on the design's own coefficients."""
        target = np.zeros(len(weights)) if target is None else target
        return cls(*basis.contrast(weights), target, max(1e-9, 1e3 * basis.noise))

    def __len__(self) -> int:
        return len(self.weights)

    def orthonormal(self) -> "Contrast":
        """The same hypothesis with orthonormal rows, so that its covariance is well conditioned."""
        q, triangle = np.linalg.qr(self.weights.T)
        on_shift, target = np.linalg.solve(triangle.T, np.column_stack([self.on_shift, self.target])).T
        return Contrast(np.ascontiguousarray(q.T), on_shift, target, self.tolerance)

    def effects(self, solution: Solution) -> np.ndarray:
        return solution["coef"] @ self.weights.T + (np.outer(solution["shift"], self.on_shift) - self.target)

    def lost(self, roots: Roots) -> np.ndarray:
        """(n_outcomes, q): whether an outcome's missing rows leave a quantity undetermined."""
        lost = np.zeros((len(roots.table), len(self)), bool)
        limit = self.tolerance * np.linalg.norm(self.weights, axis=1)
        np.logical_or.at(lost, roots.null_pattern, np.abs(roots.null @ self.weights.T) > limit)
        return lost[roots.pattern]

    def undetermined(self, solution: Solution) -> np.ndarray:
        """(n_outcomes, q): `lost`, or resting on a single row or cluster, whose variance a sandwich can't measure."""
        return np.any(
            [self.lost(solution.roots[name]) for name in ("cov", "unmeasured") if name in solution.roots], 0
        )

    def standard_errors(self, solution: Solution) -> np.ndarray:
        roots = solution.roots["cov"]
        variances = triangular.variances(roots.table, self.weights)[roots.pattern]
        return np.where(
            self.undetermined(solution), np.nan, np.sqrt(variances) * np.sqrt(solution["variance"])[:, None]
        )

    def status(self, solution: Solution) -> np.ndarray:
        own = np.where(self.undetermined(solution).any(axis=1), Status.NOT_ESTIMABLE, Status.OK)
        return np.where(testable(solution["status"]), own, solution["status"]).astype(np.int8)

    def sums_of_squares(self, solution: Solution) -> np.ndarray:
        """The Wald statistic times the outcome's variance."""
        contrast, roots = self.orthonormal(), solution.roots["cov"]
        shapes = triangular.covariances(roots.table, contrast.weights)
        return triangular.quadratic_forms(shapes, roots.pattern, contrast.effects(solution))


class Null(Protocol):
    """The null distribution of a contrast's statistic, for the outcomes of one Solution."""

    @property
    def df(self) -> np.ndarray: ...

    @property
    def factor(self) -> np.ndarray | float:
        """What the Wald F is multiplied by to follow F on `df`."""

    def log_p(self, stat: np.ndarray, df_num: int | None = None) -> np.ndarray:
        """Of F on `df_num`, or without that of a two-sided t."""

    def critical(self, p: np.ndarray | float) -> np.ndarray:
        """The |t| that has this two-sided p."""


@dataclass(frozen=True)
class ExactNull:
    """t or F on `df`. Where that is NaN, there is no test."""

    df: np.ndarray
    factor: np.ndarray | float = 1.0

    def log_p(self, stat: np.ndarray, df_num: int | None = None) -> np.ndarray:
        return distributions.log_tail(stat, df_num, self.df)

    def critical(self, p: np.ndarray | float) -> np.ndarray:
        return distributions.t_quantile(p, self.df)


def _unless_undefined(status: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where((status == Status.OK) & np.isnan(values), np.int8(Status.NOT_ESTIMABLE), status)


def t_test(
    solution: Solution, contrast: Contrast, null: Null, alternative: str, level: float
) -> dict[str, np.ndarray]:
    status = _unless_undefined(contrast.status(solution), null.df)
    tested = status == Status.OK
    effect = np.where(tested, contrast.effects(solution)[:, 0], np.nan)
    se = np.where(tested, contrast.standard_errors(solution)[:, 0], np.nan)
    stat = effect / se
    outside = (1 - level) * (1 if alternative == "two-sided" else 2)
    margin = se * null.critical(outside)
    unbounded = se * np.inf
    log_p = null.log_p(stat)
    return {
        "effect": effect,
        "se": se,
        "ci_low": effect - (unbounded if alternative == "less" else margin),
        "ci_high": effect + (unbounded if alternative == "greater" else margin),
        "stat": stat,
        "df": null.df,
        **distributions.signed_results(stat, log_p, alternative),
        "status": status,
    }


def f_test(solution: Solution, contrast: Contrast, null: Null) -> dict[str, np.ndarray]:
    status = contrast.status(solution)
    variance = np.where(status == Status.OK, solution["variance"], np.nan)
    stat = contrast.sums_of_squares(solution) * null.factor / (len(contrast) * variance)
    status = _unless_undefined(status, stat + null.df)
    stat[status != Status.OK] = np.nan
    log_p = null.log_p(stat, len(contrast))
    return {
        "stat": stat,
        "df_num": np.full(stat.size, float(len(contrast))),
        "df": null.df,
        **distributions.upper_tail_results(log_p),
        "status": status,
    }


def coefficients(solution: Solution, basis: Basis) -> np.ndarray:
    """The minimum-norm coefficients of the design's own columns, (n_outcomes, n_columns)."""
    each = Contrast.of(basis, np.eye(basis.null.shape[1]))
    coef, roots = _without(each.effects(solution), basis.null), solution.roots["cov"]
    lost = dict(members_by_pattern(roots.null_pattern))
    affected = np.flatnonzero(np.isin(roots.pattern, roots.null_pattern))
    limit = each.tolerance * np.linalg.norm(each.weights, axis=1)
    for number, members in members_by_pattern(roots.pattern[affected]):
        free = roots.null[lost[number]] @ each.weights.T
        free[:, (np.abs(free) <= limit).all(axis=0)] = 0.0  # rounding errors, on estimable coefficients
        coef[affected[members]] = _without(coef[affected[members]], np.vstack([basis.null, free]))
    return coef


def coefficient_errors(solution: Solution, basis: Basis) -> np.ndarray:
    identity = np.eye(basis.null.shape[1])
    return np.where(basis.estimable(identity), Contrast.of(basis, identity).standard_errors(solution), np.nan)


def _without(coef: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Project the directions out, leaving untouched the coefficients that have no part in them."""
    involved = directions.any(axis=0)
    if involved.any():
        q = np.linalg.qr(directions[:, involved].T)[0]
        coef[:, involved] -= (coef[:, involved] @ q) @ q.T
    return coef
