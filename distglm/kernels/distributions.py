"""Tails of t and F as logarithms, accurate far beyond where a p-value underflows."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

_UNDERFLOW = 1e-280
_LARGEST_DF = 1e12  # beyond this, t is normal to the precision of a double


def log_f_tail(stat: ArrayLike, df_num: ArrayLike, df: ArrayLike) -> np.ndarray:
    """log P(F > stat)."""
    stat, df_num, df = np.broadcast_arrays(np.atleast_1d(stat), df_num, np.minimum(df, _LARGEST_DF))
    with np.errstate(all="ignore"):
        p = special.fdtrc(df_num, df, stat)
        out = np.log(p)
        near_one = p > 0.99
        out[near_one] = np.log1p(-special.fdtr(df_num[near_one], df[near_one], stat[near_one]))
        if (far := (p < _UNDERFLOW) & np.isfinite(stat)).any():
            out[far] = _log_far_tail(np.log(stat[far]), df_num[far], df[far])
    return out


def log_t_tails(stat: ArrayLike, df: ArrayLike) -> np.ndarray:
    """log P(|T| > |stat|)."""
    size, df = np.broadcast_arrays(np.abs(np.atleast_1d(stat)), np.minimum(df, _LARGEST_DF))
    with np.errstate(all="ignore"):
        p = 2 * special.stdtr(df, -size)
        out = np.log(p)
        if (far := (p < _UNDERFLOW) & np.isfinite(size)).any():
            out[far] = _log_far_tail(2 * np.log(size[far]), np.ones(far.sum()), df[far])
    return out


def log_tail(stat: np.ndarray, df_num: int | None, df: np.ndarray) -> np.ndarray:
    """log p of F on `df_num`, or without that of a two-sided t."""
    return log_f_tail(stat, df_num, df) if df_num else log_t_tails(stat, df)


def _log_far_tail(log_stat: np.ndarray, df_num: np.ndarray, df: np.ndarray) -> np.ndarray:
    """log I_x(a, b) at x = df / (df + df_num * stat), by the incomplete beta function's continued fraction."""
    a, b = df / 2, df_num / 2
    log_odds = log_stat + np.log(df_num / df)
    log_x, log_rest = -np.logaddexp(0, log_odds), -np.logaddexp(0, -log_odds)
    x = np.exp(log_x)
    fraction = np.ones_like(x)
    for m in range(40, -1, -1):  # so far out in the tail, it converges in a few terms
        fraction = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / fraction
        if m:
            fraction = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
    return a * log_x + b * log_rest - np.log(a) - special.betaln(a, b) - np.log(fraction)


def t_quantile(two_sided_p: ArrayLike, df: ArrayLike) -> np.ndarray:
    """The |t| with a given two-sided p. Each distinct pair is evaluated once, since outcomes share few."""
    pairs = np.atleast_1d(np.asarray(two_sided_p) + 1j * np.minimum(df, _LARGEST_DF))
    distinct, which = (pairs[:1], 0) if (pairs == pairs[:1]).all() else np.unique(pairs, return_inverse=True)
    return (
        np.broadcast_to(-special.stdtrit(distinct.imag, distinct.real / 2)[which], pairs.shape)
        if pairs.size
        else pairs.real
    )


def p_values(log_p: np.ndarray) -> dict[str, np.ndarray]:
    return {"p": np.exp(log_p), "mlog10p": np.abs(log_p) / np.log(10)}


def upper_tail_results(log_p: np.ndarray) -> dict[str, np.ndarray]:
    """p, mlog10p, and the z with the same upper tail."""
    return {**p_values(log_p), "z": -special.ndtri_exp(log_p)}


def signed_results(stat: np.ndarray, log_two_sided: np.ndarray, alternative: str) -> dict[str, np.ndarray]:
    """p, mlog10p and z of a statistic that is symmetric about 0. z has its sign, whatever the alternative."""
    log_p = log_beyond = log_two_sided - np.log(2)
    if alternative == "two-sided":
        log_p = log_two_sided
    else:
        as_predicted = stat > 0 if alternative == "greater" else stat < 0
        log_p = np.where(as_predicted, log_beyond, np.log1p(-np.exp(log_beyond)))
    return {**p_values(log_p), "z": np.copysign(special.ndtri_exp(log_beyond), stat)}
