"""Results with a value for every observation of every outcome, NaN where it was not used."""

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.solution import Solution


def residuals(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        out = y - solution["shift"]
        out -= (rows.z / rows.scale).T @ solution["coef"].T
    return out


def fitted(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        values = (rows.z / rows.scale).T @ solution["coef"].T + solution["shift"]
    return np.where(np.isnan(y), np.nan, values)


def weights(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    return np.where(np.isnan(y) | (rows.scale[:, None] == 0), np.nan, rows.scale[:, None] ** 2)
