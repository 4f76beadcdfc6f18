"""Count shuffles in float32, at the speed of one matrix product, and settle every close call in float64.

The screen works on the partial correlation, which rises with t and F and whose rounding error is easy to bound.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.null_counts import NullCounts
from distglm.kernels.shuffled_fits import one_statistic

_TILE = 1024  # outcomes in one product
_RUN = 128  # outcomes that are looked at singly if any of them is close
_ONE, _TINY = np.float32(1), np.float32(1e-12)


class Screen:
    """For outcomes without gaps, whose observed statistics, less the tolerance for ties, are `bars`."""

    def __init__(
        self, residuals: np.ndarray, bars: np.ndarray, n_tested: int, df: float, joint: bool, two_sided: bool
    ) -> None:
        self.residuals, self.order = residuals, np.argsort(bars)
        self.bars, self.settings = bars[self.order], (n_tested, df, joint, two_sided)
        tiles = np.array_split(self.order, -(-bars.size // _TILE))
        self.tiles = [residuals[tile].astype(np.float32) for tile in tiles]
        root = np.sqrt(np.maximum(self.bars, 0) * n_tested) if joint else self.bars
        self.correlations = (root / np.sqrt(root**2 + df)).astype(np.float32)
        # Several times the error of a product of unit vectors, which BLAS sums a few hundred terms at a time.
        self.error = np.float32(1.2e-7 * (8 + min(residuals.shape[1], 1024) ** 0.5))

    def count(self, designs: np.ndarray, first: int, step_down: bool) -> NullCounts:
        """The counts are in the order of the outcomes given. `first` is the number of the first shuffle."""
        flat = designs.reshape(-1, designs.shape[2]).astype(np.float32)
        counts, steps, start = NullCounts.zeros(self.bars.size, len(designs)), [], 0
        floors, memory = np.full(len(designs), -np.inf, np.float32), np.empty(len(flat) * _TILE, np.float32)
        for tile in self.tiles:
            own = slice(start, start := start + len(tile))
            products = np.matmul(flat, tile.T, out=memory[: len(flat) * len(tile)].reshape(len(flat), -1))
            found = _sift(
                products,
                designs,
                self.residuals,
                self.order[own],
                self.bars[own],
                self.correlations[own],
                counts.reached[own],
                counts.undefined[own],
                floors,
                counts.maxima,
                self.error,
                *self.settings,
                step_down,
            )
            steps.append(found + np.array([first, 0, 0]))
        place = np.empty_like(self.order)
        place[self.order] = np.arange(place.size)
        return NullCounts(
            counts.reached[place], counts.undefined[place], counts.maxima, np.concatenate(steps)
        )


@leaf
def _bounds(
    products: np.ndarray, n_tested: int, signed: bool, error: np.float32, low: np.ndarray, high: np.ndarray
) -> None:
    """Bounds on one shuffle's partial correlations."""
    width = len(products)
    for j in range(low.size):
        low[j], high[j] = _ONE, 0
    for c in range(width - n_tested):
        for j in range(low.size):
            low[j] -= products[c, j] * products[c, j]
    for c in range(width - n_tested, width):
        for j in range(low.size):
            high[j] += products[c, j] * products[c, j]
    last = products[width - 1]
    for j in range(low.size):
        inverse = _ONE / max(low[j], _TINY)
        value = np.sqrt(high[j] * inverse)
        value = -value if signed and last[j] < 0 else value
        low[j], high[j] = value - error * inverse, value + error * inverse


@leaf
def _count_clear(
    low: np.ndarray, high: np.ndarray, observed: np.ndarray, floor: np.float32, reached: np.ndarray
) -> bool:
    """Count those that are surely beyond the observed, and tell whether any needs a closer look."""
    close = np.int32(0)
    for j in range(low.size):
        reached[j] += low[j] > observed[j]
        close |= (high[j] >= floor) | ((low[j] <= observed[j]) & (high[j] >= observed[j]))
    return close != 0


@jit
def _sift(
    products: np.ndarray,
    designs: np.ndarray,
    residuals: np.ndarray,
    outcomes: np.ndarray,
    bars: np.ndarray,
    observed: np.ndarray,
    reached: np.ndarray,
    undefined: np.ndarray,
    floors: np.ndarray,
    maxima: np.ndarray,
    error: np.float32,
    n_tested: int,
    df: float,
    joint: bool,
    two_sided: bool,
    step_down: bool,
) -> np.ndarray:
    """Update the counts with one tile, and return its steps. `floors` are lower bounds on the maxima so far."""
    width, steps = designs.shape[1], [0.0][:0]
    low, high, coef = np.empty(bars.size, np.float32), np.empty(bars.size, np.float32), np.empty(width)
    for k in range(len(designs)):
        _bounds(products[k * width : (k + 1) * width], n_tested, not (joint or two_sided), error, low, high)
        for start in range(0, bars.size, _RUN):
            stop = min(start + _RUN, bars.size)
            if not _count_clear(
                low[start:stop], high[start:stop], observed[start:stop], floors[k], reached[start:stop]
            ):
                continue
            for j in range(start, start if step_down else stop):  # only the run's own maximum matters
                floors[k] = max(floors[k], low[j])
            for j in range(start, stop):
                close = low[j] <= observed[j] <= high[j]
                if not (close or high[j] >= floors[k]):
                    continue
                value = one_statistic(designs[k], residuals[outcomes[j]], n_tested, df, joint, coef)
                value = abs(value) if two_sided else value
                reached[j] += close and value >= bars[j]
                undefined[j] += value != value
                floors[k] = max(floors[k], low[j])
                if value > maxima[k]:
                    maxima[k] = value
                    if step_down and value >= bars[j]:
                        steps.extend((float(k), bars[j], value))
    return np.array(steps).reshape(-1, 3)
