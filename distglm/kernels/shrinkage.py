"""Empirical-Bayes variances (Smyth 2004): a scaled inverse chi-squared prior, fitted by the moments of logs."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable

_FLOOR = 1e-5  # of the median, so that a few variances near 0 don't dominate the logs


@dataclass(frozen=True)
class Prior:
    """`pooled_df` is that of all the outcomes together, which no one outcome's total can exceed."""

    variance: float
    df: float
    pooled_df: float

    @classmethod
    def of(cls, variances: np.ndarray, df: np.ndarray) -> "Prior":
        """From at least two positive variances."""
        variances = np.maximum(variances, _FLOOR * np.median(variances))
        halves, counts = np.unique(df / 2, return_counts=True)
        logs = np.log(variances) - (special.digamma(halves) - np.log(halves))[np.searchsorted(halves, df / 2)]
        excess = logs.var(ddof=1) - np.average(special.polygamma(1, halves), weights=counts)
        if excess <= 0:
            return cls(float(variances.mean()), math.inf, float(df.sum()))
        half = _inverse_trigamma(excess)
        return cls(math.exp(logs.mean() + special.digamma(half) - math.log(half)), 2 * half, float(df.sum()))

    def posterior(self, solution: Solution) -> Solution:
        """Outcomes with no residual of their own borrow the prior's, and so become testable."""
        df, status, roots = solution["df"], solution["status"], solution.roots["cov"]
        borrows = (status == Status.NO_RESIDUAL_DF) | (status == Status.EXACT_FIT)
        usable = borrows | testable(status)
        lost = np.isin(roots.pattern, roots.null_pattern)
        variance = solution["rss"] / (df + self.df) + self.variance / (1 + df / self.df)
        variance = np.where(usable, variance, solution["variance"])
        return solution.with_values(
            variance=variance,
            sigma=np.sqrt(variance),
            sigma_residual=solution["sigma"],
            df=np.where(usable, np.minimum(df + self.df, self.pooled_df), df),
            status=np.where(borrows, np.where(lost, Status.NOT_ESTIMABLE, Status.OK), status).astype(np.int8),
        )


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
