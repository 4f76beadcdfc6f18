"""Null distributions for tests whose t or F on Satterthwaite's df would be liberal in small samples."""

from dataclasses import dataclass

import numpy as np

from distglm.kernels import distributions

_BEND_FROM = 2.0  # -log p
_SLACK = 1.05


def guarded(usual: np.ndarray, guard: np.ndarray) -> np.ndarray:
    """The usual log p, which other programs give, unless that p is over 5% below the guard's."""
    return np.where(guard - np.log(_SLACK) > usual, guard - np.log(_SLACK), usual)


@dataclass(frozen=True)
class WidenedNull:
    """t or F on `df`, for an estimate with `inflation` times its stated variance.

    The tail is lengthened too: L = -log p grows at the rate 1 / (1 + bend * (L - 2)).
    """

    df: np.ndarray
    inflation: np.ndarray
    bend: np.ndarray | float = 1e-12
    factor: float = 1.0

    def log_p(self, stat: np.ndarray, df_num: int | None = None) -> np.ndarray:
        stat = stat / (self.inflation if df_num else np.sqrt(self.inflation))
        nominal = distributions.log_tail(stat, df_num, self.df)
        beyond = np.maximum(-nominal - _BEND_FROM, 0)
        return np.maximum(nominal, -_BEND_FROM) - np.log1p(self.bend * beyond) / self.bend

    def critical(self, p: np.ndarray | float) -> np.ndarray:
        beyond = np.maximum(-np.log(p) - _BEND_FROM, 0)
        stretched = np.minimum(np.expm1(self.bend * beyond) / self.bend, 300)
        nominal = np.exp(np.maximum(np.log(p), -_BEND_FROM) - stretched)
        return np.sqrt(self.inflation) * distributions.t_quantile(nominal, self.df)


@dataclass(frozen=True)
class GuardedNull:
    """t or F on `df`, `guarded` by another distribution."""

    df: np.ndarray
    guard: WidenedNull
    factor: np.ndarray | float = 1.0

    def log_p(self, stat: np.ndarray, df_num: int | None = None) -> np.ndarray:
        usual = distributions.log_tail(stat, df_num, self.df)
        return guarded(usual, self.guard.log_p(stat, df_num)) if self._differs else usual

    def critical(self, p: np.ndarray | float) -> np.ndarray:
        usual = distributions.t_quantile(p, self.df)
        if not self._differs:
            return usual
        wider = self.guard.critical(np.minimum(p * _SLACK, 1))
        return np.where(wider > usual, wider, usual)

    @property
    def _differs(self) -> bool:
        return bool(((self.guard.df < self.df) | (self.guard.inflation > 1)).any())
