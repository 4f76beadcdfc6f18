"""Simultaneous inference on all the differences among some means."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels.contrasts import ExactNull, Null
from distglm.kernels.distributions import log_f_tail, log_t_tails, t_quantile
from distglm.kernels.studentized_range import log_range_tail, range_quantile


@dataclass(frozen=True)
class Family:
    """For each outcome, how many means take part in a comparison, and how many comparisons there are."""

    method: str  # tukey, bonferroni, scheffe or none
    n_means: np.ndarray
    n_pairs: np.ndarray

    @classmethod
    def of(cls, method: str, n_means: int, compared: np.ndarray) -> "Family":
        """`compared` is (n_outcomes, n_pairs), in the order of `np.triu_indices`."""
        earlier, later = np.triu_indices(n_means, 1)
        counts = np.full(len(compared), n_means)
        partial = ~compared.all(axis=1)
        some = compared[partial]
        counts[partial] = sum(some[:, (earlier == k) | (later == k)].any(axis=1) for k in range(n_means))
        return cls(method, np.maximum(counts, 2), np.maximum(compared.sum(axis=1), 1))

    def log_p(self, stat: np.ndarray, df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two-sided log p of (n_outcomes, m) t statistics: each alone, and adjusted."""
        alone = log_t_tails(stat, df[:, None])
        if self.method == "tukey":
            return alone, log_range_tail(stat, self.n_means, df, alone)
        if self.method == "scheffe":
            rank = self.n_means[:, None] - 1.0
            return alone, log_f_tail(stat**2 / rank, rank, df[:, None])
        return alone, alone if self.method == "none" else np.minimum(alone + np.log(self.n_pairs)[:, None], 0)

    def critical(self, alpha: float, df: np.ndarray) -> np.ndarray:
        """The |t| whose adjusted p is `alpha`."""
        if self.method == "tukey":
            return range_quantile(alpha, self.n_means, df)
        if self.method == "scheffe":
            cases, which = np.unique(self.n_means - 1 + 1j * df, return_inverse=True)
            return np.sqrt(cases.real * special.fdtri(cases.real, cases.imag, 1 - alpha))[which]
        return t_quantile(alpha if self.method == "none" else alpha / self.n_pairs, df)

    def under(self, null: Null, stat: np.ndarray, alpha: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`log_p` and `critical` for one pair with a null of its own, through the t that has the same p."""
        critical = self.critical(alpha, null.df)
        if isinstance(null, ExactNull):
            alone, adjusted = self.log_p(stat[:, None], null.df)
            return alone[:, 0], adjusted[:, 0], critical
        alone = null.log_p(stat)
        # Where p underflows, the adjustment has long been a constant factor.
        equivalent = t_quantile(np.exp(np.maximum(alone, -200)), null.df)
        before, after = self.log_p(equivalent[:, None], null.df)
        critical = null.critical(np.exp(log_t_tails(critical, null.df)))
        return alone, np.minimum(alone + (after - before)[:, 0], 0), critical
