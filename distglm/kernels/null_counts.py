"""What is kept of the shuffles, and the p-values that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distglm.kernels.jit import jit

_TAIL_SHARE, _LONGEST_TAIL = 0.1, 500
_ENOUGH_TO_COUNT = 10


@dataclass(frozen=True)
class NullCounts:
    """Of some consecutive shuffles at some outcomes. Larger statistics are the more extreme.

    Attributes
    ----------
    reached, undefined
        For each outcome: the shuffles that reached its observed statistic, and those that gave none.
    maxima
        For each shuffle.
    steps
        (n_steps, 3), for step-down: a shuffle's number, an outcome's observed statistic, and its shuffled one,
        where that is a record among the outcomes observed no higher. A shuffle has about log(n_outcomes).
    """

    reached: np.ndarray
    undefined: np.ndarray
    maxima: np.ndarray
    steps: np.ndarray

    @classmethod
    def zeros(cls, n_outcomes: int, n_shuffles: int = 0) -> "NullCounts":
        counts = np.zeros((2, n_outcomes), np.int64)
        return cls(counts[0], counts[1], np.full(n_shuffles, -np.inf), np.empty((0, 3)))

    def take(self, which: np.ndarray) -> "NullCounts":
        return NullCounts(self.reached[which], self.undefined[which], self.maxima, self.steps)


def over_shuffles(parts: Sequence[NullCounts]) -> NullCounts:
    """Join the same outcomes' successive shuffles."""
    return NullCounts(
        np.sum([part.reached for part in parts], axis=0),
        np.sum([part.undefined for part in parts], axis=0),
        np.concatenate([part.maxima for part in parts]),
        np.concatenate([part.steps for part in parts]),
    )


def over_outcomes(parts: Sequence[NullCounts]) -> NullCounts:
    """Join the same shuffles' outcomes."""
    return NullCounts(
        np.concatenate([part.reached for part in parts]),
        np.concatenate([part.undefined for part in parts]),
        np.max([part.maxima for part in parts], axis=0),
        _records(np.concatenate([part.steps for part in parts])),
    )


def _records(steps: np.ndarray) -> np.ndarray:
    """Sorted by shuffle and observed statistic, without those that an earlier one covers."""
    steps = steps[np.lexsort((steps[:, 1], steps[:, 0]))]
    levels, level = np.unique(steps[:, 2], return_inverse=True)
    key = steps[:, 0].astype(np.int64) * levels.size + level
    return steps[np.diff(np.maximum.accumulate(key), prepend=-1) > 0]


def lowest_tie(observed: np.ndarray, tolerance: float) -> np.ndarray:
    """The least statistic that counts as reaching each observed one."""
    return observed - tolerance * (1 + np.abs(observed))


@jit
def count(
    statistics: np.ndarray, bars: np.ndarray, two_sided: bool, ascending: np.ndarray, first: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of NullCounts. `ascending` orders the outcomes by their `bars`, or is empty for no steps."""
    reached, undefined = np.zeros(bars.size, np.int64), np.zeros(bars.size, np.int64)
    maxima, steps = np.empty(len(statistics)), [0.0][:0]
    for k, values in enumerate(statistics):
        largest = record = -np.inf
        for j in range(bars.size):
            value = abs(values[j]) if two_sided else values[j]
            reached[j] += value >= bars[j]
            undefined[j] += value != value
            largest = value if value > largest else largest
        maxima[k] = largest
        for j in ascending:
            value = abs(values[j]) if two_sided else values[j]
            if value > record and value >= bars[j]:
                record = value
                steps.extend((float(first + k), bars[j], value))
    return reached, undefined, maxima, np.array(steps).reshape(-1, 3)


def single_step(bars: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """The share of the maxima that reach each bar."""
    return (maxima.size - np.searchsorted(np.sort(maxima), bars)) / maxima.size


def step_down(bars: np.ndarray, counts: NullCounts, tolerance: float) -> np.ndarray:
    """Westfall and Young's: each outcome against the maximum over those observed no higher."""
    order, steps = np.argsort(bars), _records(counts.steps)
    # A step reaches a run of the sorted outcomes. Count each shuffle once where its runs overlap.
    starts = np.searchsorted(bars[order], lowest_tie(steps[:, 1], tolerance))
    stops = np.searchsorted(bars[order], steps[:, 2], side="right")
    starts[1:] = np.maximum(starts[1:], np.where(steps[1:, 0] == steps[:-1, 0], stops[:-1], 0))
    changes = np.bincount(np.minimum(starts, stops), minlength=bars.size + 1)
    reached = np.cumsum(changes - np.bincount(stops, minlength=bars.size + 1))[:-1]
    out = np.empty(bars.size)
    out[order] = np.maximum.accumulate(reached[::-1])[::-1] / counts.maxima.size
    return out


def pareto_tail(bars: np.ndarray, maxima: np.ndarray) -> np.ndarray | None:
    """`single_step`, with a generalised Pareto tail where too few maxima are left to count; None if it misfits."""
    null = np.sort(maxima[1:])  # the identity is no draw from the null where there is an effect
    size = min(round(_TAIL_SHARE * maxima.size), _LONGEST_TAIL)
    start = (null[-size - 1] + null[-size]) / 2
    excess, below = null[-size:] - start, (np.arange(size) + 0.65) / size
    with np.errstate(all="ignore"):
        mean, weighted = excess.mean(), (excess * (1 - below)).mean()  # probability-weighted moments
        shape, scale = 2 - mean / (mean - 2 * weighted), 2 * mean * weighted / (mean - 2 * weighted)
        distance = np.abs(1 - _pareto_survival(excess, shape, scale) - below).max()
    if not distance < 1.36 / np.sqrt(size):  # Kolmogorov's bound
        return None
    if shape < 0:  # a tail with an end would give p = 0 beyond it; the exponential one is heavier
        shape, scale = 0.0, mean
    p, last_counted = single_step(bars, maxima), np.sort(maxima)[-_ENOUGH_TO_COUNT]
    far = bars > last_counted
    fitted = size / null.size * _pareto_survival(np.maximum(bars[far] - start, 0), shape, scale)
    p[far] = np.clip(fitted, np.finfo(float).tiny, _ENOUGH_TO_COUNT / maxima.size)
    return p


def _pareto_survival(excess: np.ndarray, shape: float, scale: float) -> np.ndarray:
    return np.exp(
        -excess / scale if shape == 0 else -np.log1p(np.maximum(shape * excess / scale, -1)) / shape
    )
