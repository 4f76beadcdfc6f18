"""Adjusted p-values, for a run of consecutive ranks of a family."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass(frozen=True)
class Method:
    """Each p is multiplied by `factor(rank, n_tests)`, then made monotone from the top or the bottom."""

    factor: Callable[[np.ndarray, int], np.ndarray | float]
    step_up: bool


def _whole_family(rank: np.ndarray, n_tests: int) -> float:
    return n_tests


def _remaining(rank: np.ndarray, n_tests: int) -> np.ndarray:
    return n_tests - rank + 1


def _false_discoveries(rank: np.ndarray, n_tests: int) -> np.ndarray:
    return n_tests / rank


def _any_dependence(rank: np.ndarray, n_tests: int) -> np.ndarray:
    return n_tests * (special.digamma(n_tests + 1) + np.euler_gamma) / rank


METHODS = {
    "bonferroni": Method(_whole_family, step_up=False),
    "holm": Method(_remaining, step_up=False),
    "hochberg": Method(_remaining, step_up=True),
    "fdr": Method(_false_discoveries, step_up=True),
    "fdr_by": Method(_any_dependence, step_up=True),
    "fdr_bky": Method(_false_discoveries, step_up=True),  # rescaled by `two_stage_factor`
}


def adjust_run(p: np.ndarray, method: Method, n_below: int, n_tests: int) -> np.ndarray:
    """Adjust the tests of ranks n_below + 1 onwards, given in any order, as if there were no others.

    The result is final once `carry` has brought in the other runs.
    """
    order = np.argsort(p)
    scaled = p[order] * method.factor(np.arange(n_below + 1.0, n_below + p.size + 1), n_tests)
    out = np.empty(p.size)
    out[order] = (
        np.minimum.accumulate(scaled[::-1])[::-1] if method.step_up else np.maximum.accumulate(scaled)
    )
    return out


def extreme(adjusted: np.ndarray, method: Method) -> float:
    """All that the other runs need to know of this one."""
    return adjusted.min(initial=np.inf) if method.step_up else adjusted.max(initial=0.0)


def carry(adjusted: np.ndarray, method: Method, extremes: list[float], run: int) -> np.ndarray:
    if method.step_up:
        return np.minimum(adjusted, min(extremes[run + 1 :], default=np.inf))
    return np.maximum(adjusted, max(extremes[:run], default=0.0))


def first_stage_rejections(adjusted: np.ndarray, alpha: float) -> int:
    return int(np.count_nonzero(adjusted * (1 + alpha) <= alpha))


def two_stage_factor(n_rejected: int, n_tests: int, alpha: float) -> float:
    """Benjamini, Krieger and Yekutieli (2006): the first stage estimates the share of true nulls."""
    return (1 + alpha) * (1 - n_rejected / n_tests if n_rejected < n_tests else 1.0)
