"""Sets of rows that share one variance in a REML fit, and their sums."""

from typing import NamedTuple

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.triangular import dot, row


class Strata(NamedTuple):
    edges: np.ndarray  # of each stratum among the split values
    counts: np.ndarray
    own: np.ndarray
    ratio: np.ndarray
    grams: np.ndarray
    filler: np.ndarray


@jit
def by_group(starts: np.ndarray, codes: np.ndarray, observed: np.ndarray, filler: np.ndarray) -> Strata:
    n = starts.size - 1
    counts, own = np.empty(n), np.empty(n, np.intp)
    for c in range(n):
        counts[c], own[c] = starts[c + 1] - starts[c], codes[observed[starts[c]]]
    return Strata(starts, counts, own, np.zeros(n), np.zeros((n, filler.size)), filler)


@jit
def by_size(starts: np.ndarray, filler: np.ndarray) -> tuple[Strata, np.ndarray]:
    """Also where each group's mean goes among the split values."""
    n_obs, n_groups = starts[-1], starts.size - 1
    tally, n = np.zeros(n_obs + 1, np.intp), 1
    for g in range(n_groups):
        n += tally[starts[g + 1] - starts[g]] == 0
        tally[starts[g + 1] - starts[g]] += 1
    edges, counts, ratio, c = np.zeros(n + 1, np.intp), np.empty(n), np.zeros(n), 1
    edges[1], counts[0] = n_obs, n_obs - n_groups
    for size in range(n_obs + 1):
        if tally[size]:
            edges[c + 1], counts[c], ratio[c] = edges[c] + tally[size], tally[size], size * n_groups / n_obs
            tally[size] = edges[c]
            c += 1
    slots = np.empty(n_groups, np.intp)
    for g in range(n_groups):
        slots[g] = tally[starts[g + 1] - starts[g]]
        tally[starts[g + 1] - starts[g]] += 1
    return Strata(edges, counts, np.zeros(n, np.intp), ratio, np.zeros((n, filler.size)), filler), slots


@leaf
def add_column(values: np.ndarray, k: int, starts: np.ndarray, slots: np.ndarray, strata: Strata) -> None:
    """Split column k, and take its products with the earlier ones in each stratum."""
    column = values[k]
    for g in range(slots.size):
        rows, total = range(np.uint64(starts[g]), np.uint64(starts[g + 1])), 0.0
        share = 1 / (starts[g + 1] - starts[g])
        for i in rows:
            total += column[i]
        for i in rows:
            column[i] -= total * share
        column[np.uint64(slots[g])] = total * np.sqrt(share)
    for c in range(strata.counts.size):
        low, high = strata.edges[c], strata.edges[c + 1]
        for other in range(k + 1):
            row(strata.grams[c], k)[other] = dot(column[low:high], values[other, low:high])
