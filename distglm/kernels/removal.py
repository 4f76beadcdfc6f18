"""Outcomes with part of their fitted values taken away."""

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.known_variances import effects_of
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status


def status(solution: Solution, needed: Contrast) -> dict[str, np.ndarray]:
    """An outcome needs no residual variance to be adjusted, only the quantities `needed`."""
    own = np.where(needed.lost(solution.gram_roots).any(axis=1), Status.NOT_ESTIMABLE, Status.OK)
    failed = (solution["status"] == Status.NOT_CONVERGED) | np.isnan(solution["coef"]).any(axis=1)
    return {"status": np.where(failed, solution["status"], own).astype(np.int8)}


def without(rows: Rows, y: np.ndarray, solution: Solution, slopes: Contrast, needed: Contrast) -> np.ndarray:
    """`rows` are the columns to take away, unweighted, and `slopes` their coefficients."""
    effects = slopes.effects(solution)
    effects[status(solution, needed)["status"] != Status.OK] = np.nan
    out = rows.z.T @ effects.T
    np.subtract(y if y.ndim == 2 else effects_of(y), out, out=out)
    out[rows.scale == 0] = np.nan
    return out
