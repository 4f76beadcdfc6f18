"""Minimise the deviance of nested random effects over their relative Cholesky factor L.

L is unconstrained, so a singular covariance is an ordinary minimum. Newton's method runs on central
differences, along directions scaled so that a unit step changes the covariance by about its own size.
"""

from typing import NamedTuple

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.reml import (
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    ZERO_SCALE,
    Batch,
    Estimates,
    congruence,
    keep_coefficients,
    pattern_basis,
)
from distglm.kernels.reml_blocks import Blocks, Effects, first_unidentified, make_blocks, set_outcome
from distglm.kernels.reml_caution import nested_caution
from distglm.kernels.reml_deviance import Points, ahead, evaluate, make_points
from distglm.kernels.triangular import add_scaled, dot, row

_DIFFERENCE = 4e-4
_ITERATIONS = 200
_SINGULAR = 1e-3  # a standard deviation, relative to the noise in a group's mean
_NO_NOISE = 1e-10  # a residual variance, relative to least squares'


class _Search(NamedTuple):
    factor: np.ndarray
    units: np.ndarray  # lower triangular: a step E moves the factor by units @ E
    move: np.ndarray
    step: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    spread: np.ndarray  # a root of the parameters' covariance


@jit
def fit_nested(batch: Batch, effects: Effects, out: Estimates) -> None:
    n, size, first = len(effects.z), len(effects.free), 0
    search = _Search(
        np.zeros((n, n)),
        np.zeros((n, n)),
        np.zeros((n, n)),
        np.zeros(size),
        np.zeros(size),
        np.zeros((size, size)),
        np.zeros((size, size)),
    )
    while first < batch.pattern.size:
        observed, q, filler = pattern_basis(batch, first, effects.order)
        identified = first_unidentified(effects, observed, q) < 0
        blocks, j = make_blocks(effects, observed, q, filler), first
        points = make_points(blocks, 1 + size * (size + 1))
        while j < batch.pattern.size and batch.pattern[j] == batch.pattern[first]:
            place = batch.place[j]
            set_outcome(blocks, batch.residuals[j], observed, filler)
            out.failure[place] = (
                _minimise(blocks, effects.free, search, points) if identified else NO_RESIDUAL_DF
            )
            if not out.failure[place]:
                keep_coefficients(batch, j, points.roots[0], out)
                _keep(blocks, search, points, out, place)
                nested_caution(blocks, effects.free, search.factor, search.units, points, out.caution[place])
            j += 1
        first = j


@leaf
def _start(blocks: Blocks, free: np.ndarray, factor: np.ndarray) -> None:
    """Rough moment estimates, as if each pair of effects were alone, kept away from the saddle at zero."""
    spare_rows, residuals = blocks.rest.shape[1] - len(blocks.values), blocks.values[:, -1]
    noise = max(blocks.within[-1] / spare_rows, _NO_NOISE) if spare_rows > len(blocks.rest) else 0.5
    factor[:] = 0.0
    for k in range(len(free)):
        a, b, low, excess, weight = free[k, 0], free[k, 1], 0, 0.0, 0.0
        while low < residuals.size:
            on_a = on_b = size_a = size_b = 0.0
            for i in range(low, blocks.ends[a, low]):
                one, two = blocks.z[a, i], blocks.z[b, i]
                on_a, on_b = on_a + one * residuals[i], on_b + two * residuals[i]
                size_a, size_b, excess = size_a + one * one, size_b + two * two, excess - one * two
            excess, weight, low = excess + on_a * on_b / noise, weight + size_a * size_b, blocks.ends[a, low]
        rest = (excess / weight if weight else 0.0) - dot(factor[a, :b], factor[b])
        factor[a, b] = rest / factor[b, b] if b < a else np.sqrt(max(rest, 0.5 / blocks.sizes[a]))


@leaf
def _set_units(blocks: Blocks, search: _Search) -> None:
    """The Cholesky factor of L L' plus the noise in a group's mean, which the groups inside it add to."""
    factor, units, sizes = search.factor, search.units, blocks.sizes
    for a in range(len(factor)):
        noise = 1.0
        for inner in range(a):
            if sizes[inner] < sizes[a]:
                noise += sizes[inner] * dot(factor[inner], factor[inner])
        for b in range(a + 1):
            rest = dot(factor[a], factor[b]) - dot(units[a, :b], units[b])
            units[a, b] = rest / units[b, b] if b < a else np.sqrt(max(rest, 0.0) + noise / sizes[a])


@leaf
def _add_step(free: np.ndarray, k: int, length: float, units: np.ndarray, factor: np.ndarray) -> None:
    for a in range(free[k, 0], len(factor)):
        factor[a, free[k, 1]] += length * units[a, free[k, 0]]


@leaf
def _differentiate(blocks: Blocks, free: np.ndarray, search: _Search, points: Points) -> float:
    """Set the gradient and the Hessian at `factor`, which is point 0, and return the deviance there."""
    h, hessian, found = _DIFFERENCE, search.hessian, points.deviances
    _set_units(blocks, search)
    for factor in points.factors:
        for a in range(len(factor)):
            for b in range(a + 1):
                factor[a, b] = search.factor[a, b]
    for k in range(len(free)):
        for other in range(k + 1):
            for side in range(2):
                factor = points.factors[ahead(k, other) + side]
                _add_step(free, k, -h if side else h, search.units, factor)
                if other < k:
                    _add_step(free, other, -h if side else h, search.units, factor)
    evaluate(blocks, points)
    for k in range(len(free)):
        search.gradient[k] = (found[ahead(k, k)] - found[ahead(k, k) + 1]) / (2 * h)
        for other in range(k, -1, -1):
            curvature = (found[ahead(k, other)] + found[ahead(k, other) + 1] - 2 * found[0]) / h**2
            if other < k:
                curvature = (curvature - hessian[k, k] - hessian[other, other]) / 2
            hessian[k, other] = hessian[other, k] = curvature
    return found[0] if np.isfinite(dot(found, found)) else np.inf


@jit
def _newton_step(search: _Search) -> tuple[float, bool]:
    """Set the step and `spread`. Returns the Newton decrement, and whether no direction curves down."""
    curvatures, directions = np.linalg.eigh(search.hessian)
    flat, decrement = 1e-5 + 1e-7 * abs(curvatures[-1]), 0.0
    search.step[:] = 0.0
    for a in range(curvatures.size):
        slope = 0.0
        for k in range(curvatures.size):
            slope += directions[k, a] * search.gradient[k]
        length = slope / max(abs(curvatures[a]), flat)
        decrement += length * slope
        if curvatures[a] < -flat:  # leave a saddle even where its slope vanishes
            length = np.copysign(max(abs(length), 0.1), slope)
        deviation = np.sqrt(2 / curvatures[a]) if curvatures[a] > flat else 0.0
        for k in range(curvatures.size):
            search.step[k] -= min(max(length, -1.0), 1.0) * directions[k, a]
            search.spread[a, k] = deviation * directions[k, a]
    return decrement, curvatures[0] >= -flat


@jit
def _minimise(blocks: Blocks, free: np.ndarray, search: _Search, points: Points) -> int:
    """Returns 0, with `points` around the minimum, or the status of a failure."""
    factor, move = search.factor, search.move
    _start(blocks, free, factor)
    current, before = _differentiate(blocks, free, search, points), np.inf
    for _ in range(_ITERATIONS):
        if current == np.inf:
            break
        if points.roots[0, -1] ** 2 * blocks.df * _NO_NOISE > 1:
            return ZERO_SCALE
        decrement, convex = _newton_step(search)
        if convex and (decrement < 1e-11 or 0.5 * before < decrement < 1e-6):
            return 0
        move[:] = 0.0
        for k in range(len(free)):
            _add_step(free, k, search.step[k], search.units, move)
        before, length = decrement, 1.0
        add_scaled(length, move.ravel(), factor.ravel())
        found = _differentiate(blocks, free, search, points)
        # So near the minimum, the differences' own errors would defeat a line search.
        while not (found < current or (convex and decrement < 1e-6)):
            length /= 2
            if length < 1e-6:
                return 0 if decrement < 1e-4 else NOT_CONVERGED
            add_scaled(-length, move.ravel(), factor.ravel())
            found = _differentiate(blocks, free, search, points)
        current = found
    return NOT_CONVERGED


@jit
def _keep(blocks: Blocks, search: _Search, points: Points, out: Estimates, place: int) -> None:
    rank, size, factor, root = len(blocks.rest) - 1, search.step.size, search.factor, points.roots[0]
    errors, slope, square = out.errors[place], np.empty(root.size), np.empty((rank + 2, rank + 1))
    for k in range(size):
        slope[:] = 0.0
        add_scaled(0.5 / _DIFFERENCE, points.totals[ahead(k, k)], slope)
        add_scaled(-0.5 / _DIFFERENCE, points.totals[ahead(k, k) + 1], slope)
        congruence(root, slope, slope, square)
        for i in range(rank):  # the profiled residual variance moves too
            row(slope, i)[i] -= slope[-1]
        for a in range(size):
            add_scaled(search.spread[a, k], slope[: errors.shape[1]], errors[a])
    for i in range(rank):
        row(errors[size], i)[i] = np.sqrt(2 / blocks.df)
    variance = out.scale[place] = out.residual[place] = 1 / (root[-1] ** 2 * blocks.df)
    for a in range(len(factor)):
        for b in range(a + 1):
            if abs(factor[a, b]) < _SINGULAR * search.units[a, a] and (a == b or factor[b, b] == 0):
                factor[a, b], out.boundary[place] = 0.0, 1
        for b in range(a + 1):
            row(out.components[place], a)[b] = variance * dot(factor[a], factor[b])
