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
def _scale_by_leverage(
    z: np.ndarray,
    roots: np.ndarray,
    pattern: np.ndarray,
    order: np.ndarray,
    unit: np.ndarray,
    kind: int,
    e: np.ndarray,
) -> None:
    """Turn residuals `e` times their `unit` into leverages (kind 0), standardised ones (1), or Cook's roots (2)."""
    factor, work, current = np.empty(z.shape[1]), np.empty(z.shape[1]), -1
    for j in order:
        if pattern[j] != current:
            current = pattern[j]
            set_leverage(z, roots[current], work, factor)
            for i in range(factor.size):
                h, rest = factor[i], 1 - factor[i] if factor[i] < FULL_LEVERAGE else np.nan
                if kind:
                    factor[i] = np.sqrt(rest if kind == 1 else h) / rest
                elif np.isnan(rest):
                    factor[i] = 1.0
        for i in range(factor.size):
            e[j, i] = factor[i] * (e[j, i] * unit[j] if kind else np.nan if np.isnan(e[j, i]) else 1.0)


def studentized(standardized: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Scaled by the sigma of the fit without the row. Infinite if that fit is exact."""
    rest = df - standardized**2
    return standardized * np.sqrt(np.where(df > 1, df - 1, np.nan) / np.where(rest < 1e-13 * df, 0.0, rest))


def measure(rows: Rows, y: np.ndarray, solution: Solution, name: str) -> np.ndarray:
    """One of `MEASURES`, (n_obs, n_outcomes)."""
    roots, values, (rank, df, sigma) = (
        solution.gram_roots,
        weighted_residuals(rows, y, solution),
        spread(solution),
    )
    z, order = np.ascontiguousarray(rows.z), np.argsort(roots.pattern, kind="stable")
    with np.errstate(all="ignore"):
        unit, kind = (
            (1 / (sigma * np.sqrt(rank)), 2) if name == "cooks_d" else (1 / sigma, int(name != "leverage"))
        )
        _scale_by_leverage(z, roots.table, roots.pattern, order, unit, kind, values)
        if name == "cooks_d":
            values *= values
        return (studentized(values, df[:, None]) if name == "studentized" else values).T
