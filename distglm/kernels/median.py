"""Compiled medians. Counting passes vectorise and sorting doesn't, so the search counts."""

import numpy as np

from distglm.kernels.jit import leaf

_FEW = 12
_LARGEST_BITS = 2**63 - 1
_RUN = 32  # values checked at once for any that lie in the bracket


@leaf
def _select(values: np.ndarray, low_rank: int, high_rank: int) -> float:
    """The mean of two neighbouring (or equal) order statistics, by Hoare's selection in place."""
    left, right = 0, values.size - 1
    while left < right:
        pivot, i, j = values[high_rank], left, right
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        left = i if j < high_rank else left
        right = j if high_rank < i else right
    low = values[low_rank]
    for i in range(low_rank if low_rank < high_rank else 0):
        low = max(low, values[i])
    return (low + values[high_rank]) / 2


@leaf
def sample_median(values: np.ndarray, work: np.ndarray) -> float:
    """One of the values, near the middle: the median of some evenly spaced ones."""
    sample = values[:: values.size // 15 + 1]
    for i in range(sample.size):
        work[i] = sample[i]
    return _select(work[: sample.size], sample.size // 2, sample.size // 2)


@leaf
def _split(values: np.ndarray, probe: float) -> tuple[int, float, float]:
    """How many values are at most `probe`, the largest of those, and the smallest of the others."""
    limit, count, below, above = int(np.float64(probe).view(np.int64)), 0, 0, _LARGEST_BITS
    for i in range(values.size):
        bits = int(
            np.float64(values[i]).view(np.int64)
        )  # they sort alike, and only integer extremes vectorise
        count += bits <= limit
        below = max(below, bits if bits <= limit else 0)
        above = min(above, _LARGEST_BITS if bits <= limit else bits)
    return count, np.int64(below).view(np.float64), np.int64(above).view(np.float64)


@leaf
def middle(values: np.ndarray, low_rank: int, high_rank: int, guess: float, work: np.ndarray) -> float:
    """The mean of two neighbouring order statistics of non-negative values, searched near `guess`."""
    n = values.size
    low, high, n_low, n_high = -1.0, np.inf, 0, n  # n_low values are <= low, and n_high are <= high
    probe = guess if guess > 0 else sample_median(values, work)
    for _ in range(10):
        if n_high - n_low <= _FEW:
            break
        count, below, above = _split(values, probe)
        if low_rank + 1 >= count >= high_rank:  # as it mostly is, late in the iterations
            return ((below if count > low_rank else above) + (below if count > high_rank else above)) / 2
        if count <= low_rank:
            low, n_low = probe, count
        else:
            high, n_high = probe, count
        aim = high_rank + 3 if n_high - high_rank > low_rank - n_low else low_rank - 2
        if low >= 0 and high < np.inf:
            probe = low + (high - low) * (aim - n_low) / (n_high - n_low)
        else:  # near their median, absolute residuals have a density of about 0.4 on a log scale
            probe *= np.exp((aim - count) / (0.35 * n))
        if not low < probe < high:
            break
    kept = 0
    whole = n - n % _RUN
    for start in range(0, whole + 1, _RUN):
        inside = start == whole
        for i in range(_RUN if start < whole else 0):
            value = values[np.uint64(start + i)]
            inside |= (value > low) & (value <= high)
        for i in range(start, min(start + _RUN, n) if inside else 0):
            work[np.uint64(kept)] = value = values[np.uint64(i)]
            kept += (value > low) & (value <= high)
    return _select(work[:kept], low_rank - n_low, high_rank - n_low) if kept == n_high - n_low else np.nan
