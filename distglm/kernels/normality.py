"""A test of normality from the first four moments of standardised residuals.

Skewness (D'Agostino 1970) and kurtosis (Anscombe and Glynn 1983) each become a normal score, and the larger
is judged as one of two. The usual sum of their squares takes them for independent, which in the far tail
they are not, even with hundreds of observations.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels.basis import Rows
from distglm.kernels.influence import FULL_LEVERAGE

_MIN_DF = 7
_SLIGHT_ODDS = 0.05  # of a row's leverage: it adds at most about 0.003 to its sum of fourth powers
_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class Redundancy:
    """How far a design's residuals repeat each other's information about kurtosis.

    `excess` is the mean over rows of the sum of the fourth powers of their residual's correlations with the
    others: 1 with a term for each pair of rows. `odds` is the rank over the residual degrees of freedom.
    `lopsidedness` is the largest sum of cubes of a centred unit vector that the design spans, or nearly: that of
    a small group is 1 over the root of its size. `echo` is the mean of Breusch and Pagan's statistic over its df,
    which exceeds 1 where the squared residuals of small groups correlate.
    """

    excess: float = 0.0
    odds: float = 1.0
    lopsidedness: float = 0.0
    echo: float = 1.0

    @classmethod
    def of(cls, rows: Rows) -> "Redundancy":
        q = np.linalg.qr(rows.z.T[rows.scale > 0])[0]
        leverage, df = np.square(q).sum(axis=1), len(q) - q.shape[1]
        toward = q[np.argsort(-leverage)[: min(64, max(_BLOCK_VALUES // len(q), 1))]] @ q.T
        toward -= toward.mean(axis=1, keepdims=True)
        squares = np.maximum(np.square(toward).sum(axis=1), 1e-12)
        lopsidedness = float(((toward**3).sum(axis=1) / squares**1.5).max())
        if df < _MIN_DF:
            return cls(lopsidedness=lopsidedness)
        free = leverage < FULL_LEVERAGE
        spread = np.sqrt(1 - leverage[free])
        q = q[free] / spread[:, None]
        odds = np.square(q).sum(axis=1)
        light = odds <= _SLIGHT_ODDS
        total = np.square(odds[light]).sum() / (len(q) - 1)  # as if their correlations were equal
        echo = np.square(odds[light]).sum()  # as if they were in groups
        heavy, step = np.flatnonzero(~light), max(_BLOCK_VALUES // len(q), 1)
        for start in range(0, heavy.size, step):
            block = heavy[start : start + step]
            correlations = q[block] @ q.T
            correlations[np.arange(block.size), block] = 0.0
            squares = np.square(correlations)
            total += np.square(squares).sum()
            echo += spread[block] @ (squares * correlations) @ spread
        echo = 1 + max(echo, 0.0) / max(q.shape[1] - 1, 1)
        return cls(float(total) / len(q), max(len(q) - df, 1) / df, lopsidedness, echo)


def shape(powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Skewness and kurtosis, from (n_outcomes, 5) sums of the powers 0 to 4 of values with a mean near 0."""
    mean, second, third, fourth = powers[:, 1:].T / powers[:, 0]
    variance = second - mean**2
    third, fourth = (
        third - mean * (3 * second - 2 * mean**2),
        fourth - mean * (4 * third - mean * (6 * second - 3 * mean**2)),
    )
    return third / (variance * np.sqrt(variance)), fourth / variance**2


def log_p(
    skewness: np.ndarray, kurtosis: np.ndarray, n: np.ndarray, df: np.ndarray, design: Redundancy
) -> np.ndarray:
    """For `n` residuals on `df` degrees of freedom; NaN with too few for the approximations.

    Scaled residuals are uniform on a sphere of `df` dimensions, which gives both statistics' means and
    variances. The shapes of their distributions are those in a plain sample of equal information.
    """
    df = np.where(df >= _MIN_DF, df, np.nan)
    # Gaps leave fewer rows for each column. That correlates the residuals as in a random design, or, where
    # the design has small groups, as the cube of the leverage's odds.
    odds = (n - df) / df
    own = 1 + np.maximum(
        3 * (n - df - 1) ** 2 / (df * (df + 2) * (n - 1)),
        np.minimum(design.excess * (odds / design.odds) ** 3, np.maximum(odds, design.excess)),
    )
    sphere, size = df**2 / ((df + 2) * (df + 4)), np.maximum(n / (own - df**-3), _MIN_DF + 1)
    skewness = skewness / np.sqrt(6 * sphere * (1 - df**-2) / n)
    variance = 24 * sphere / (df + 6) * (df * own / n - 3 / (df + 2))
    kurtosis = (kurtosis - 3 * df / (df + 2)) / np.sqrt(variance)
    skew = 6 * (size * size - 5 * size + 2) / ((size + 7) * (size + 9))
    skew *= np.sqrt(6 * (size + 3) * (size + 5) / (size * (size - 2) * (size - 3)))
    # With many columns the kurtosis has a longer lower tail. This allowance was chosen by simulation.
    skew *= np.where(kurtosis < 0, np.cbrt(df / (n - 1)), 1)
    # So was this one, for the curve's tails, which are too short with some hundreds of rows.
    score, short = _kurtosis_score(kurtosis, skew), 0.028 * np.exp(-np.square(np.log(size / 250)) / 3)
    score /= 1 + short * np.minimum(np.maximum(-score, score - 2.3).clip(0), 6)
    larger = np.maximum(np.abs(_skewness_score(skewness, size)), np.abs(score))
    one = np.log(2) + special.log_ndtr(-larger)
    return np.minimum(one + np.log(2 - np.exp(one)), 0.0)


def _skewness_score(standard: np.ndarray, n: np.ndarray) -> np.ndarray:
    """By a Johnson S_U curve with the null's kurtosis."""
    excess = 36 * (n - 7) * (n * n + 2 * n - 5) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    stretch = 2 * excess / (np.sqrt(4 + 2 * excess) + 2)
    return np.arcsinh(standard * np.sqrt(stretch / 2)) / np.sqrt(np.log1p(stretch) / 2)


def _kurtosis_score(standard: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """By the reciprocal of a chi-square with the null's skewness."""
    df = 6 + 8 / skew * (2 / skew + np.sqrt(1 + 4 / skew**2))
    position = 1 + standard * np.sqrt(2 / (df - 4))
    # The curve has a pole above the least possible kurtosis, so it is continued along a tangent.
    safe = np.maximum(position, 0.5)
    root = np.cbrt((1 - 2 / df) / safe) * (1 - (position - safe) / (3 * safe))
    return (1 - 2 / (9 * df) - root) / np.sqrt(2 / (9 * df))
