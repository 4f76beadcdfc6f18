"""The tail of chi-square as a logarithm, accurate far beyond where a p-value underflows."""

import numpy as np
from scipy import special


def log_chi_square_tail(stat: np.ndarray, df: np.ndarray) -> np.ndarray:
    """log P(X > stat), for arrays of one shape."""
    with np.errstate(all="ignore"):
        p = special.chdtrc(df, stat)
        out = np.log(p)
        near_one = p > 0.99
        out[near_one] = np.log1p(-special.chdtr(df[near_one], stat[near_one]))
    if (far := (p < 1e-280) & np.isfinite(stat)).any():
        a, x = df[far] / 2, stat[far] / 2
        fraction = x
        for m in range(30, 0, -1):  # Legendre's continued fraction for the incomplete gamma function
            fraction = x + 2 * m - 1 - a - m * (m - a) / fraction
        out[far] = a * np.log(x) - x - special.gammaln(a) - np.log(fraction)
    return out
