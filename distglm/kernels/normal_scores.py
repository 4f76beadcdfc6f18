"""t and F as z, quickly enough for every outcome of every shuffle."""

from functools import lru_cache

import numpy as np

from distglm.kernels import distributions
from distglm.kernels.jit import jit

# z is smooth in log(log(1 + q F / df)): four-point interpolation on this grid is good to about 1e-9.
_LOW, _STEP, _KNOTS = -60.0, 1 / 32, 2064
_LOWEST_Z = -37.0


def exact_scores(stat: np.ndarray, df: np.ndarray | float, n_tested: int, joint: bool) -> np.ndarray:
    """The z of `Fit.test`."""
    with np.errstate(all="ignore"):
        if not joint:
            return distributions.signed_results(stat, distributions.log_t_tails(stat, df), "two-sided")["z"]
        z = distributions.upper_tail_results(distributions.log_f_tail(stat, n_tested, df))["z"]
    return np.maximum(z, _LOWEST_Z)


def scores(stat: np.ndarray, df: np.ndarray | float, n_tested: int, joint: bool) -> np.ndarray:
    """As `exact_scores`, for whole df: one for all, or one for each."""
    if not stat.size:
        return stat
    whole = np.asarray(df, np.int64).ravel()
    present = np.bincount(whole) > 0
    tables = np.array([_table(each, n_tested, joint) for each in np.flatnonzero(present).tolist()])
    return _interpolate(stat.ravel(), whole, tables, np.cumsum(present) - 1, n_tested, joint).reshape(
        stat.shape
    )


@lru_cache(maxsize=2048)
def _table(df: int, n_tested: int, joint: bool) -> np.ndarray:
    f = np.expm1(np.exp(_LOW + _STEP * np.arange(_KNOTS))) * df / n_tested
    return exact_scores(f if joint else np.sqrt(f), df, n_tested, joint)


@jit
def _interpolate(
    stat: np.ndarray, df: np.ndarray, tables: np.ndarray, number: np.ndarray, n_tested: int, joint: bool
) -> np.ndarray:
    out = np.full(stat.size, np.nan)
    for j in range(stat.size):
        if stat[j] != stat[j]:
            continue
        own = df[min(j, df.size - 1)]
        ratio = (stat[j] * n_tested if joint else stat[j] ** 2) / own
        place = min(max((np.log(np.log1p(ratio)) - _LOW) / _STEP, 1.0), _KNOTS - 3.0)
        i, table = int(place), number[own]
        u = place - i
        outer = u * (u - 1) * ((u + 1) * tables[table, i + 2] - (u - 2) * tables[table, i - 1]) / 6
        z = outer + (u + 1) * (u - 2) * ((u - 1) * tables[table, i] - u * tables[table, i + 1]) / 2
        out[j] = z if joint or stat[j] > 0 else -z
    return out
