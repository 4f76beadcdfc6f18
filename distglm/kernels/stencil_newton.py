"""Newton's method on finite differences, for many small problems at once."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

_SPACING = 1e-3
_LAST_STEP = 2e-4  # taken unchecked: the error that it leaves is about its square
_FLAT = 2e-6  # a slope at which a function that levels off towards the bound is left
_LEAST_CURVATURE = 1e-6
_MAX_ITERATIONS = 100
_GRID = np.array([0.1, 0.3, 0.55, 0.85, 1.2, 1.7, 2.4, 3.5])
_SAME_VALUE = 1e-5

Objective = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Minimum:
    """`spread` is (n_problems, size, size): steps whose outer products add up to twice the inverse Hessian."""

    point: np.ndarray
    spread: np.ndarray
    converged: np.ndarray


def stencil(size: int) -> np.ndarray:
    """The centre, then steps forward along each axis and pair of axes, then the same steps back."""
    axes = np.eye(size)
    forward = np.array([*axes, *(a + b for a, b in combinations(axes, 2))])
    return _SPACING * np.concatenate([np.zeros((1, size)), forward, -forward])


def _derivatives(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    forward, back = np.split(values[:, 1:], 2, axis=1)
    second = (forward + back - 2 * values[:, :1]) / _SPACING**2
    hessian = second[:, :size, None] * np.eye(size)
    for k, (a, b) in enumerate(combinations(range(size), 2), size):
        hessian[:, a, b] = hessian[:, b, a] = (second[:, k] - second[:, a] - second[:, b]) / 2
    return (forward - back)[:, :size] / (2 * _SPACING), hessian


def _spread(hessian: np.ndarray) -> np.ndarray:
    """Curvatures count by their size, so that every step leads downhill."""
    single = hessian.shape[1] == 1
    curvature, axes = (hessian[:, 0], np.ones_like(hessian)) if single else np.linalg.eigh(hessian)
    return axes.swapaxes(1, 2) * np.sqrt(2 / np.maximum(np.abs(curvature), _LEAST_CURVATURE))[:, :, None]


def spread_at(values: np.ndarray, size: int) -> np.ndarray:
    """From a function's values on the stencil."""
    return _spread(np.nan_to_num(_derivatives(values, size)[1], posinf=0, neginf=0))


def slopes_along(spread: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(n, size, any), from (n, n_points, any) values on the stencil."""
    forward, back = np.split(values[:, 1:], 2, axis=1)
    return np.einsum("jka,jat->jkt", spread, (forward - back)[:, : spread.shape[1]]) / (2 * _SPACING)


def minimise_widely(function: Objective, start: np.ndarray, bound: float, doubtful: np.ndarray) -> Minimum:
    """As `minimise`, but the `doubtful` problems also start from the best of a grid on each side of 0."""
    best, which = minimise(function, start, bound), np.flatnonzero(doubtful)
    for side in (_GRID, -_GRID) if which.size else ():
        points = np.zeros((which.size, side.size, start.shape[1]))
        points[..., 0] = side
        lowest = np.nan_to_num(function(points, which), nan=np.inf).argmin(axis=1)
        other = minimise(lambda at, some: function(at, which[some]), points[0, lowest], bound)
        values = function(np.stack([best.point[which], other.point], axis=1), which)
        wins = other.converged & ((values[:, 1] < values[:, 0] - _SAME_VALUE) | ~best.converged[which])
        for kept, new in zip(vars(best).values(), vars(other).values(), strict=True):
            kept[which[wins]] = new[wins]
    return best


def minimise(function: Objective, start: np.ndarray, bound: float) -> Minimum:
    """Within a box. `function(points, which)` maps (n, n_points, size) to (n, n_points) for the problems `which`."""
    count, size = start.shape
    point, accepted, lowest = start.copy(), start.copy(), np.full(count, np.inf)
    spread, converged = np.zeros((count, size, size)), np.zeros(count, bool)
    active, offsets = np.arange(count), stencil(size)
    for _ in range(_MAX_ITERATIONS):
        if not active.size:
            break
        values = function(point[active, None] + offsets, active)
        better = np.isfinite(values).all(axis=1) & (values[:, 0] <= lowest[active])
        overshot, moving = active[~better], active[better]
        point[overshot] = (point[overshot] + accepted[overshot]) / 2
        stalled = np.abs(point[overshot] - accepted[overshot]).max(axis=1) < 1e-7
        converged[overshot[stalled]] = np.isfinite(lowest[overshot[stalled]])

        here = accepted[moving] = point[moving]
        lowest[moving] = values[better, 0]
        gradient, hessian = _derivatives(values[better], size)
        root = spread[moving] = _spread(hessian)
        free = (np.abs(here) < bound) | (gradient * here > 0)
        if not free.all():
            root, gradient = _spread(hessian * free[:, None] * free[:, :, None]), gradient * free
        step = -0.5 * np.einsum("jka,jk->ja", root, np.einsum("jka,ja->jk", root, gradient))
        length = np.abs(step).max(axis=1)
        point[moving] = np.clip(here + step / np.maximum(length, 1)[:, None], -bound, bound)
        done = converged[moving] = (length < _LAST_STEP) | (np.abs(gradient).max(axis=1) < _FLAT)
        active = np.concatenate([overshot[~stalled], moving[~done]])
    return Minimum(point, spread, converged)
