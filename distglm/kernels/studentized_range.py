"""The upper tail of the studentized range, as a logarithm, for any degrees of freedom.

Everything is on the scale of t, the range over the root of 2. With R the tail of the range of k normals
and s the estimated standard deviation, the tail is the mean of R(sqrt(2) t s). R is tabulated once for
each k, and the mean is a trapezoid sum over log s, which converges geometrically. Where many statistics
share their degrees of freedom, the ratio to t's own tail, which is bounded and smooth, is interpolated.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from distglm.kernels.distributions import log_t_tails, t_quantile
from distglm.kernels.jit import jit, leaf

_STEP = 0.02
_WIDEST = 30.0  # beyond this range, Bonferroni's bound is exact to the precision of a double
_NODES = 512
_LARGEST_DF = 1e12


def log_range_tail(
    stat: ArrayLike, k: ArrayLike, df: ArrayLike, log_t: np.ndarray | None = None
) -> np.ndarray:
    """log P(the largest |t| among the pairs of k means > |stat|).

    `stat` is (n, m), and `k` and `df` are (n,). `log_t` is ``log_t_tails`` of them, if it is at hand.
    """
    size, k, df = np.abs(stat), np.asarray(k), np.minimum(df, _LARGEST_DF)
    out = log_t_tails(size, df[:, None]) if log_t is None else log_t.copy()
    for count in np.unique(k[k > 2]).tolist():
        rest = (k == count) & (df > 0)
        values, repeats = np.unique(df[rest], return_counts=True)
        for shared in values[repeats * size.shape[1] >= _NODES].tolist():
            which = np.flatnonzero(rest & (df == shared))
            out[which] += _log_ratios(size[which], shared, *_ratio_table(count, shared))
            rest[which] = False
        out[rest] = _log_tails(size[rest], df[rest], count, _range_table(count))
    return np.minimum(out, 0.0)


def range_quantile(p: float, k: ArrayLike, df: ArrayLike) -> np.ndarray:
    """The |t| whose tail is `p`, for (n,) `k` and `df`."""
    k, df = np.asarray(k), np.minimum(df, _LARGEST_DF)
    out = np.array(t_quantile(p, df))
    for count in np.unique(k[k > 2]).tolist():
        which = (k == count) & (df > 0)
        values, back = np.unique(df[which], return_inverse=True)
        bound = t_quantile(p / math.comb(count, 2), values)
        out[which] = _quantiles(math.log(p), bound, values, count, _range_table(count))[back]
    return out


@lru_cache(maxsize=64)
def _range_table(k: int) -> np.ndarray:
    """log R(w) + w^2 / 4, by integrating over the largest of the k values."""
    width, step = np.arange(0, _WIDEST + _STEP / 2, _STEP)[:, None], 0.1
    largest = width / 2 + np.arange(-8.5, 8.5, step)
    below = special.ndtr(largest)
    with np.errstate(divide="ignore"):
        another_far_below = -np.expm1((k - 1) * np.log1p(-special.ndtr(largest - width) / below))
    density = k * np.exp(width**2 / 4 - largest**2 / 2) * below ** (k - 1) / math.sqrt(2 * math.pi)
    return np.log(step * (density * another_far_below).sum(axis=1))


@lru_cache(maxsize=1024)
def _ratio_table(k: int, df: float) -> tuple[np.ndarray, float]:
    """The log ratio of the tails, at the midpoints of equal steps in the bounded form of t; and the step."""
    step = min(math.sqrt(df), _WIDEST / 2) / _NODES
    bounded = (np.arange(_NODES) + 0.5) * step
    stat = bounded / np.sqrt(1 - bounded**2 / df)
    tails = _log_tails(stat[:, None], np.full(_NODES, df), k, _range_table(k))[:, 0]
    return tails - log_t_tails(stat, df), step


@leaf
def _interpolate(table: np.ndarray, position: float) -> float:
    """Lagrange's polynomial through the six nearest entries."""
    i = min(max(int(position) - 2, 0), table.size - 6)
    a = position - i
    b, c, d, e, f = a - 1, a - 2, a - 3, a - 4, a - 5
    ab, cd, ef = a * b, c * d, e * f
    return (
        cd * ef * (5 * a * table[i + 1] - b * table[i])
        + ab * ef * 10 * (c * table[i + 3] - d * table[i + 2])
        + ab * cd * (e * table[i + 5] - 5 * f * table[i + 4])
    ) / 120


@leaf
def _bounded(stat: float, df: float) -> float:
    """t / sqrt(1 + t^2 / df): the normal deviate that matters most to t's tail."""
    return 1 / math.sqrt(1 / (stat * stat) + 1 / df)


@jit
def _log_ratios(stat: np.ndarray, df: float, table: np.ndarray, step: float) -> np.ndarray:
    out = np.zeros_like(stat)
    for j in range(len(stat)):
        for i in range(stat.shape[1]):
            if not np.isnan(stat[j, i]):
                out[j, i] = _interpolate(table, min(_bounded(stat[j, i], df) / step, _NODES) - 0.5)
    return out


@leaf
def _log_normal_range(width: float, k: int, table: np.ndarray) -> float:
    if width < _WIDEST:
        return _interpolate(table, width / _STEP) - width * width / 4
    u = 2 / (width * width)
    series = 1 - u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u * (1 - 9 * u))))
    return math.log(k * (k - 1) * series / (width * math.sqrt(math.pi))) - width * width / 4


@leaf
def _log_density_at_one(df: float) -> float:
    """Of log s. Stirling's series avoids the cancellation of large terms."""
    a = df / 2
    if a < 50:
        return math.log(2) + a * math.log(a) - a - math.lgamma(a)
    return math.log(df / math.pi) / 2 - (1 - (1 - 2 / (7 * a * a)) / (30 * a * a)) / (12 * a)


@leaf
def _log_tail(stat: float, df: float, k: int, table: np.ndarray) -> float:
    if not 0 < stat < np.inf:
        return 0.0 if stat == 0 else -stat
    # The integrand is log-concave, with its peak near this log s.
    odds = stat / math.sqrt(df)
    centre = -math.log1p(odds * odds) / 2 if odds < 1e100 else -math.log(odds)
    width = math.sqrt(2) * _bounded(stat, df)
    step = 0.65 / math.sqrt(2 * df + 12 + 6 * math.log(k) ** 2)
    peak = df * (centre - math.expm1(2 * centre) / 2) + _log_normal_range(width, k, table)
    total = 1.0
    for direction in (-step, step):
        offset, term = direction, 1.0
        while term > 1e-14 * total:
            x = centre + offset
            log_term = df * (x - math.expm1(2 * x) / 2) + _log_normal_range(
                width * math.exp(offset), k, table
            )
            term = math.exp(log_term - peak)
            total += term
            offset += direction
    return _log_density_at_one(df) + peak + math.log(total * step)


@jit
def _log_tails(stat: np.ndarray, df: np.ndarray, k: int, table: np.ndarray) -> np.ndarray:
    out = np.empty_like(stat)
    for j in range(len(stat)):
        for i in range(stat.shape[1]):
            out[j, i] = _log_tail(stat[j, i], df[j], k, table)
    return out


@jit
def _quantiles(log_p: float, bound: np.ndarray, df: np.ndarray, k: int, table: np.ndarray) -> np.ndarray:
    """The log tail is concave in log t, so secants descend from an upper bound without overshooting."""
    out = np.empty_like(bound)
    for j in range(bound.size):
        x, move = math.log(bound[j]), -0.01
        before = _log_tail(math.exp(x - move), df[j], k, table) - log_p
        for _ in range(50):
            now = _log_tail(math.exp(x), df[j], k, table) - log_p
            move *= now / (before - now)
            x, before = x + move, now
            if abs(move) < 1e-9:
                break
        out[j] = math.exp(x)
    return out
