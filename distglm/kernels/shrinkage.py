"""Empirical-Bayes variances (Smyth 2004): a scaled inverse chi-squared prior, fitted by the moments of logs."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable

_FLOOR = 1e-5  # of the median, so that a few variances near 0 don't dominate the logs
_SLIGHT, _SLIGHT_SHARE = 0.02, 0.05  # a standard error of the prior's variance of logs that changes nothing
_ENOUGH = 2500  # the sum of the squared df, from which on limma's tests kept their level in simulations


@dataclass(frozen=True)
class Prior:
    """`pooled_df` is that of all the outcomes together, which no one outcome's total can exceed.

    A prior from few outcomes is `uncertain`. Taking it as known would make the tests liberal, so it is widened by
    its standard error, and the total df are combined with the pooled ones as if both errors added up.
    """

    variance: float
    df: float
    pooled_df: float
    uncertain: bool

    @classmethod
    def of(cls, variances: np.ndarray, df: np.ndarray) -> "Prior":
        """From at least two positive variances."""
        variances = np.maximum(variances, _FLOOR * np.median(variances))
        halves, counts = np.unique(df / 2, return_counts=True)
        logs = np.log(variances) - (special.digamma(halves) - np.log(halves))[np.searchsorted(halves, df / 2)]
        noise, fourth = (np.average(special.polygamma(k, halves), weights=counts) for k in (1, 3))
        excess = max(logs.var(ddof=1) - noise, 0)
        error = math.sqrt((fourth + 2 * (excess + noise) ** 2) / (logs.size - 1))
        excess += (allowance := max(error - _SLIGHT - _SLIGHT_SHARE * excess, 0) * (df @ df < _ENOUGH))
        if excess <= 0:
            return cls(float(variances.mean()), math.inf, float(df.sum()), False)
        half = _inverse_trigamma(excess)
        variance = math.exp(logs.mean() + special.digamma(half) - math.log(half))
        return cls(variance, 2 * half, float(df.sum()), bool(allowance))

    def posterior(self, solution: Solution) -> Solution:
        """Outcomes with no residual of their own borrow the prior's, and so become testable.

        Under a covariance model they can't, since their coefficients are only those of least squares.
        """
        df, status, roots = variance_df(solution), solution["status"], solution.roots["cov"]
        plain = "variance_df" not in solution.values
        borrows = plain & ((status == Status.NO_RESIDUAL_DF) | (status == Status.EXACT_FIT))
        squares = solution["rss"] if plain else solution["variance"] * df
        usable = borrows | testable(status)
        lost = np.isin(roots.pattern, roots.null_pattern)
        variance = squares / (df + self.df) + self.variance / (1 + df / self.df)
        variance = np.where(usable, variance, solution["variance"])
        total = np.minimum(df + self.df, self.pooled_df)
        if self.uncertain:
            total = np.maximum(1 / (1 / (df + self.df) + 1 / self.pooled_df), df)
        total = np.where(usable, total, df)
        return solution.with_values(
            **({} if plain else {"variance_df": total}),
            variance=variance,
            sigma=np.sqrt(variance),
            sigma_residual=solution["sigma"],
            df=total,
            status=np.where(borrows, np.where(lost, Status.NOT_ESTIMABLE, Status.OK), status).astype(np.int8),
        )


def variance_df(solution: Solution) -> np.ndarray:
    """Fewer than n - rank where correlated errors were not whitened."""
    return solution.values.get("variance_df", solution["df"])


def _inverse_trigamma(value: float) -> float:
    """Newton's method on 1 / trigamma, which is convex and nearly straight."""
    x = 0.5 + 1 / value
    for _ in range(100):
        trigamma = special.polygamma(1, x)
        step = trigamma * (1 - trigamma / value) / special.polygamma(2, x)
        x += step
        if abs(step) < 1e-12 * x:
            break
    return float(x)
