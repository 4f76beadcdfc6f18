"""Exact null distributions of rank statistics without ties, by counting arrangements."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from distglm.kernels.jit import jit

MAX_WILCOXON = 49  # observations in each sample, as in R
MAX_SPEARMAN = 13  # the work doubles with each further one


def log_tails(
    counts: Callable[..., np.ndarray], stat: np.ndarray, *sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log P(T <= stat) and log P(T >= stat), where `counts(*sizes)[t]` arrangements give T = t."""
    lower, upper = np.empty(stat.size), np.empty(stat.size)
    shape = (MAX_WILCOXON + 1,) * len(sizes)
    keys = np.ravel_multi_index([size.astype(np.intp) for size in sizes], shape)
    for key in np.unique(keys):
        members = np.flatnonzero(keys == key)
        below, above = _tables(counts, *map(int, np.unravel_index(key, shape)))
        at = np.rint(stat[members]).astype(np.intp)
        lower[members], upper[members] = below[at], above[at]
    return lower, upper


@lru_cache(maxsize=2048)
def _tables(counts: Callable[..., np.ndarray], *sizes: int) -> tuple[np.ndarray, np.ndarray]:
    ways = counts(*sizes)
    below, above = np.cumsum(ways), np.cumsum(ways[::-1])[::-1]
    return np.log(below / below[-1]), np.log(above / above[0])


def signed_rank_counts(n: int) -> np.ndarray:
    """Subsets of 1..n, by their sum."""
    ways = np.eye(1, n * (n + 1) // 2 + 1)[0]
    for rank in range(1, n + 1):
        ways[rank:] = ways[rank:] + ways[:-rank]
    return ways


@jit
def rank_sum_counts(m: int, n: int) -> np.ndarray:
    """Interleavings of two samples, by U. The largest value either adds nothing or beats all j others."""
    ways = np.zeros((m + 1, m * n + 1))
    ways[:, 0] = 1.0
    for j in range(1, n + 1):
        for i in range(1, m + 1):
            for u in range((i - 1) * j + 1):
                ways[i, u + j] += ways[i - 1, u]
    return ways[m].copy()


@jit
def spearman_counts(n: int) -> np.ndarray:
    """Permutations of n ranks, by the sum of squared differences; built up over the sets of ranks placed."""
    largest = (n**3 - n) // 3
    ways = np.zeros((1 << n, largest + 1))
    ways[0, 0] = 1.0
    for placed in range(1 << n):
        position = 0
        for rank in range(n):
            position += (placed >> rank) & 1
        for rank in range(n):
            if not (placed >> rank) & 1:
                step = (rank - position) ** 2
                for total in range(largest + 1 - step):
                    ways[placed | (1 << rank), total + step] += ways[placed, total]
    return ways[-1].copy()
