"""P-values of smooth random fields, from the expected Euler characteristic of their excursion sets.

Heights are given as uncorrected p-values. The square of a t field is an F field with one numerator df, and
chi-squared and Z fields are the limits for infinite df, so the F field's densities (Worsley 1994) serve all.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

ROUGHNESS = 4 * np.log(2)  # the variance of a unit field's derivative, with distance in FWHM
LARGEST_P = 0.05  # lower heights are no rare excursions, so the theory says nothing about them

_LARGEST_DF = 1e10
_CLASS_WIDTH = 0.01  # in 1 / df


@dataclass(frozen=True)
class Field:
    """An F field, or with `df_num` 1 both tails of a t field, or with `one_sided` one of them."""

    df_num: float
    df: float
    one_sided: bool = False

    def densities(self, p: ArrayLike) -> np.ndarray:
        """(4, n): the expected Euler characteristic per resel in 0 to 3 dimensions, above the heights with these p."""
        k, v = self.df_num, min(self.df, _LARGEST_DF)
        with np.errstate(all="ignore"):
            x = self._ratio(p)
            decay = -(v + k - 2) / 2 * np.log1p(x) - special.betaln(v / 2, k / 2)
            polynomials = (
                1.0,
                (v - 1) * x - (k - 1),
                (v - 1) * (v - 2) * x**2 - (2 * v * k - v - k - 1) * x + (k - 1) * (k - 2),
            )
            higher = [
                2
                * (ROUGHNESS / (4 * np.pi)) ** (d / 2)
                * special.poch((v + k) / 2, -d / 2)
                * np.exp(decay + (k - d) / 2 * np.log(x))
                * polynomial
                for d, polynomial in enumerate(polynomials, 1)
            ]
        return np.array([np.atleast_1d(p), *(self._share * density for density in higher)])

    def expected(self, p: ArrayLike, resels: np.ndarray) -> np.ndarray:
        """The expected number of clusters. With no more df than dimensions, the field has singularities."""
        used = dimensions(resels) + 1
        if self.df < used:
            return np.full(np.size(p), np.inf)
        return resels[:used] @ np.maximum(self.densities(p)[:used], 0)

    def cluster_p(
        self, extents: np.ndarray, p: float, resels: np.ndarray, local: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Uncorrected and family-wise p of clusters formed at `p`, by their resels (Friston et al. 1994).

        `local` says that the extents come from the clusters' own residuals. These look rougher, since the
        statistic tends to be high where they are small: in d dimensions, the share of all resels that lies
        in clusters is the same ratio's tail on d fewer df.
        """
        d, densities = dimensions(resels), self.densities(p)[:, 0]
        if d == 0 or not densities[d] > 0:
            return np.ones(extents.size), np.ones(extents.size)
        covered, v = densities[0], min(self.df, _LARGEST_DF)
        if local:
            x = self._ratio(p)[0]
            covered = self._share * special.betaincc(self.df_num / 2, (v - d) / 2, x / (1 + x))
        uncorrected = np.exp(-((special.gamma(d / 2 + 1) * extents * densities[d] / covered) ** (2 / d)))
        return uncorrected, -np.expm1(-self.expected(p, resels) * uncorrected)

    @property
    def _share(self) -> float:
        return 0.5 if self.one_sided else 1.0

    def _ratio(self, p: ArrayLike) -> np.ndarray:
        """The explained over the residual sum of squares, df_num F / df, that has this p."""
        k, v = self.df_num, min(self.df, _LARGEST_DF)
        tail = np.maximum(np.atleast_1d(p) / self._share, 1e-300)
        rest = special.betaincinv(v / 2, k / 2, tail)
        part, near = 1 - rest, rest > 0.999  # where subtracting would cancel
        part[near] = special.betainccinv(k / 2, v / 2, tail[near])
        return part / rest


def dimensions(resels: np.ndarray) -> int:
    return int(np.flatnonzero(resels).max(initial=0))


def peak_p(p: np.ndarray, df_num: float, df: np.ndarray, one_sided: bool, resels: np.ndarray) -> np.ndarray:
    """Family-wise p for each outcome of a search region: the smaller of the field's and Bonferroni's.

    Where df differ, outcomes compete by their own p, and each class of df adds its share of the expected
    clusters, so that a few outcomes with little data cost the others no more than a few tests.
    """
    high = p <= LARGEST_P
    heights, which = np.unique(p[high], return_inverse=True)
    classes = np.ceil(1 / (df * _CLASS_WIDTH))
    numbers, counts = np.unique(classes, return_counts=True)
    expected = np.zeros(heights.size)
    for number, count in zip(numbers, counts, strict=True):
        own = Field(df_num, df[classes == number].min(), one_sided).expected(heights, resels)
        expected += count / p.size * np.fmin(own, p.size * heights if numbers.size > 1 else np.inf)
    corrected = np.minimum(p.size * p, 1)
    # At low heights clusters merge, and their number falls again.
    field = np.maximum(-np.expm1(-np.maximum.accumulate(expected)), heights)
    corrected[high] = np.minimum(corrected[high], field[which])
    return corrected
