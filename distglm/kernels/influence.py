"""Leverage and scaled residuals of least squares, for every observation of every outcome."""

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.jit import jit, leaf
from distglm.kernels.solution import Solution
from distglm.kernels.status import testable
from distglm.kernels.triangular import add_scaled, row

FULL_LEVERAGE = 1 - 1e-10  # the fit passes through such a row, whose residual is rounding error
MEASURES = ("leverage", "standardized", "studentized", "cooks_d")


def weighted_residuals(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    """(n_outcomes, n_obs), NaN where an observation was not used."""
    out = solution["coef"] @ rows.z
    _subtract_from(
        y if y.dtype in (np.float32, np.float64) else y.astype(float), solution["shift"], rows.scale, out
    )
    return out


@leaf
def _subtract_from(y: np.ndarray, shift: np.ndarray, scale: np.ndarray, fitted: np.ndarray) -> None:
    for j in range(len(fitted)):
        for i in range(scale.size):
            fitted[j, i] = (y[i, j] - shift[j]) * scale[i] - fitted[j, i] if scale[i] > 0 else np.nan


def spread(solution: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Least squares' own rank, df and sigma, whatever errors the fit uses. Sigma is NaN without a result."""
    roots = solution.gram_roots
    rank = roots.null.shape[1] - np.bincount(roots.null_pattern, minlength=len(roots.table))[roots.pattern]
    df = (solution["n"] - rank).astype(float)
    valid = testable(solution["status"]) & (solution["rss"] > 0)
    return rank, df, np.sqrt(np.where(valid, solution["rss"], np.nan) / np.maximum(df, 1))


@leaf
def set_leverage(z: np.ndarray, root: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    """The squared length of K z for every row z of the design."""
    out[:] = 0.0
    for a in range(len(z)):
        work[:] = 0.0
        for b in range(a + 1):
            add_scaled(row(root, a)[b], z[b], work)
        for i in range(out.size):
            out[i] += work[i] * work[i]


@jit
def _leverages(z: np.ndarray, roots: np.ndarray) -> np.ndarray:
    out, work = np.empty((len(roots), z.shape[1])), np.empty(z.shape[1])
    for j in range(len(roots)):
        set_leverage(z, roots[j], work, out[j])
    return out


def studentized(standardized: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Scaled by the sigma of the fit without the row. Infinite if that fit is exact."""
    rest = df - standardized**2
    return standardized * np.sqrt(np.where(df > 1, df - 1, np.nan) / np.where(rest < 1e-13 * df, 0.0, rest))


def measure(rows: Rows, y: np.ndarray, solution: Solution, name: str) -> np.ndarray:
    """One of `MEASURES`, (n_obs, n_outcomes)."""
    roots, values = solution.gram_roots, weighted_residuals(rows, y, solution)
    leverage = _leverages(np.ascontiguousarray(rows.z), roots.table)
    own = roots.pattern if len(leverage) > 1 else slice(None)
    if name == "leverage":
        return np.where(np.isnan(values), np.nan, np.where(leverage < FULL_LEVERAGE, leverage, 1.0)[own]).T
    rank, df, sigma = (each[:, None] for each in spread(solution))
    leverage[leverage >= FULL_LEVERAGE] = np.nan
    with np.errstate(all="ignore"):
        values *= (1 / np.sqrt(1 - leverage))[own]
        values /= sigma
        if name == "cooks_d":
            values *= values
            values *= (leverage / (1 - leverage))[own]
            values /= rank
        return (studentized(values, df) if name == "studentized" else values).T
