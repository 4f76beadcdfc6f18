"""Satterthwaite's degrees of freedom where the errors' covariance has estimated parameters.

The parameters' uncertainty is a few uncorrelated directions, each one standard error long. A Solution keeps:

variance_df
    The degrees of freedom of its variance, were the parameters known.
variance_slope
    (n_outcomes, n_directions): the change in the log of that variance along each direction.
roots["slope"], term_slope
    The change in M = (K'K)^-1 along each: a packed matrix, plus weights on matrices that all outcomes share.
pull
    For autoregressions, (n_outcomes, n_directions, rank): M times the change in the coefficients along each.
"""

import numpy as np

from distglm.kernels.cautious_nulls import WidenedNull
from distglm.kernels.contrasts import Contrast, ExactNull
from distglm.kernels.jit import jit, leaf
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.triangular import add_scaled, dot, pack, row

_UNDETERMINED = (
    1e-8  # fewer degrees of freedom: the contrast's variance rests on a parameter that has no data
)


def slope_table(table: np.ndarray, pattern: np.ndarray) -> Roots:
    return Roots(table, pattern, np.empty((0, 0)), np.empty(0, np.int32))


def packed_lost_information(roots: Roots, which: np.ndarray) -> np.ndarray:
    """Added to each outcome's information matrix, this makes it invertible and changes nothing that is estimable."""
    out = np.zeros((which.size, roots.table.shape[1]))
    for j in np.flatnonzero(np.isin(roots.pattern[which], roots.null_pattern)):
        lost = roots.null[roots.null_pattern == roots.pattern[which[j]]]
        out[j] = pack(lost.T @ lost)
    return out


def covariance_null(solution: Solution, contrast: Contrast, terms: np.ndarray | None = None) -> ExactNull:
    """For F, the df match the statistic's mean to first order, whatever rows express the hypothesis."""
    df, roots, slopes = solution["variance_df"], solution.roots["cov"], solution.roots["slope"]
    own = solution["variance_slope"]
    extra = _relative_variances(
        np.ascontiguousarray(contrast.orthonormal().weights),
        roots.table,
        roots.pattern,
        slopes.table,
        slopes.pattern,
        own,
        np.empty((0, roots.table.shape[1])) if terms is None else terms,
        np.empty((*own.shape, 0)) if terms is None else solution["term_slope"],
    )
    df = df / (1 + df * extra / (2 * len(contrast)))
    return ExactNull(np.where(df > _UNDETERMINED, np.maximum(df, 1), np.nan))


def serial_null(solution: Solution, contrast: Contrast, terms: np.ndarray | None, n_own: int) -> WidenedNull:
    """For an autoregression of which each outcome estimates `n_own` coefficients alone.

    The estimated coefficients move the effect, which adds twice that variance to first order (Kackar and
    Harville 1984). And a series that looks less correlated than it is also seems to have more df than it has,
    which lengthens the tail. The other constants were chosen by simulating series of 20 to 64 rows.
    """
    df, roots = covariance_null(solution, contrast, terms).df, solution.roots["cov"]
    weights = np.ascontiguousarray(contrast.orthonormal().weights)
    moved = _movement(weights, roots.table, roots.pattern, solution["pull"]) / solution["variance"]
    doubt, share = np.minimum(2 / df - 2 / solution["variance_df"], 1), n_own / solution["variance_df"]
    inflation = 1 + (2 + 10 * share) * moved + 5 * share**2
    return WidenedNull(df, inflation, np.maximum(0.15 * doubt + 2.5 * doubt**2 + 7 * share**2, 1e-12))


@jit
def _movement(weights: np.ndarray, roots: np.ndarray, pattern: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """The mean variance that the parameters' errors give to the contrast's whitened rows."""
    out, half, directions = np.zeros(pattern.size), np.empty_like(weights), np.empty_like(weights)
    for j in range(pattern.size):
        _directions(roots[pattern[j]], weights, half, directions)
        for direction in directions:
            for k in range(pull.shape[1]):
                out[j] += dot(direction, pull[j, k]) ** 2 / len(weights)
    return out


@leaf
def _directions(root: np.ndarray, weights: np.ndarray, half: np.ndarray, out: np.ndarray) -> None:
    """K'K l for combinations l of the contrast's rows that are uncorrelated and of unit variance."""
    for a in range(len(weights)):
        for i in range(weights.shape[1]):
            half[a, i], out[a, i] = dot(row(root, i), weights[a]), 0.0
        for b in range(a):
            add_scaled(-dot(half[a], half[b]), half[b], half[a])
        unit = 1 / np.sqrt(dot(half[a], half[a]))
        for i in range(weights.shape[1]):
            half[a, i] *= unit
            add_scaled(half[a, i], row(root, i), out[a])


@leaf
def _packed_product(u: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    """The vector whose dot product with a packed symmetric S is u'Sv."""
    for i in range(u.size):
        line = row(out, i)
        for k in range(i):
            line[k] = u[i] * v[k] + v[i] * u[k]
        line[i] = u[i] * v[i]


@jit
def _relative_variances(
    weights: np.ndarray,
    roots: np.ndarray,
    pattern: np.ndarray,
    slopes: np.ndarray,
    slope_pattern: np.ndarray,
    variance_slope: np.ndarray,
    terms: np.ndarray,
    term_slope: np.ndarray,
) -> np.ndarray:
    """The summed variances of the entries of the contrast's estimated covariance, once that is scaled to I."""
    out, size = np.zeros(pattern.size), roots.shape[1]
    half, directions, product = np.empty_like(weights), np.empty_like(weights), np.empty(size)
    for j in range(pattern.size):
        _directions(roots[pattern[j]], weights, half, directions)
        for a in range(len(weights)):
            for b in range(a + 1):
                _packed_product(directions[a], directions[b], product)
                for k in range(variance_slope.shape[1]):
                    change = (a == b) * variance_slope[j, k] - dot(
                        product, slopes[slope_pattern[j], k * size :]
                    )
                    for t in range(len(terms)):
                        change -= term_slope[j, k, t] * dot(product, terms[t])
                    out[j] += (1 if a == b else 2) * change**2
    return out
