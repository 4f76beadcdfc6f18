"""The plain steps of `irls` for outcomes with few rows, with another outcome in each lane of a vector.

Alone, such an outcome keeps the processor waiting for each square root and median. An outcome leaves its lane as
soon as anything but a plain step is due, and `irls.fit_outcomes` goes on from there.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from distglm.kernels.bordered import factorise, invert
from distglm.kernels.irls import (
    CONVERGED,
    ITERATION,
    NORMAL_QUARTILE,
    RIDGE,
    SCALE,
    change,
    is_zero,
    middle_ranks,
    next_scale,
    set_outcome,
)
from distglm.kernels.jit import jit, leaf
from distglm.kernels.own_basis import VALUE, observed_rows, own_basis, workspace
from distglm.kernels.products import aligned_zeros, four_from
from distglm.kernels.vector_functions import larger, quotient, smaller
from distglm.kernels.vectors import LANES, load, splat, store

_OFFSET, _SCALE, _FOUND, _NEXT_SCALE = range(4)
_OUTCOME, _PATTERN, _COUNT, _LOW, _HIGH, _ITERATION = range(6)


class _Lanes(NamedTuple):
    """Each last axis is made of whole vectors."""

    rows: (
        np.ndarray
    )  # (n_obs, ...): q, the residual, the value, the stretch, and infinity if the row is absent
    sizes: np.ndarray  # (n_obs, ...): the size or weight, and the sizes in order
    coef: np.ndarray
    equations: np.ndarray
    numbers: np.ndarray
    counts: np.ndarray


@cache
def sorting_network(n: int) -> np.ndarray:
    """Pairs of places, whose values end up sorted if each pair is put in order in turn (Batcher's merge exchange)."""
    pairs, top = [], 1 << (n - 1).bit_length() >> 1
    for p in (top >> k for k in range(top.bit_length())):
        q, wanted, distance = top, 0, p
        while distance:
            pairs += [(i, i + distance) for i in range(n - distance) if i & p == wanted]
            q, wanted, distance = q >> 1, p, q - p
    return np.array(pairs, np.int64).reshape(-1, 2)


@jit
def advance(
    z: np.ndarray,
    row_scale: np.ndarray,
    centred: bool,
    y: np.ndarray,
    which: np.ndarray,
    roots: np.ndarray,
    pattern: np.ndarray,
    ranks: np.ndarray,
    bisquare: bool,
    tuning: float,
    leverage: bool,
    tolerance: float,
    max_iterations: int,
    network: np.ndarray,
) -> np.ndarray:
    """The `progress` of `irls.fit_outcomes`, whose arguments these are. The network is for all the used rows."""
    rank, progress, n_obs = len(z), np.zeros((which.size, len(z) + 3)), 0
    for i in range(row_scale.size):
        n_obs += row_scale[i] > 0
    lanes = _Lanes(
        aligned_zeros(n_obs, (rank + 4) * LANES),
        aligned_zeros(n_obs, 2 * LANES),
        aligned_zeros(rank, LANES),
        aligned_zeros((rank + 1) * (rank + 2) // 2, LANES),
        aligned_zeros(_NEXT_SCALE + 1, LANES),
        np.zeros((_ITERATION + 1, LANES), np.int64),
    )
    counts, first, current = lanes.counts, 0, -1
    for lane in range(LANES):
        counts[_OUTCOME, lane] = counts[_PATTERN, lane] = -1
    observed, q, stretch, work = np.empty(0, np.uint64), lanes.coef, np.empty(0), lanes.coef
    while True:
        n_busy = 0
        for lane in range(LANES):
            if counts[_OUTCOME, lane] < 0 and first < which.size:
                if pattern[which[first]] != current:
                    current, observed = pattern[which[first]], observed_rows(y[first], row_scale)
                    q, stretch = own_basis(z, roots[current], observed, leverage)
                    work = workspace(row_scale, observed)
                lanes.numbers[_OFFSET, lane] = set_outcome(
                    y[first], observed, centred, q, work, progress[first, :rank]
                )[1]
                counts[_LOW, lane], counts[_HIGH, lane] = middle_ranks(
                    observed.size, ranks[which[first]], leverage
                )
                _enter(lanes, lane, current, q, stretch, work[VALUE], progress[first])
                counts[_OUTCOME, lane], first = first, first + 1
            n_busy += counts[_OUTCOME, lane] >= 0
        if not n_busy:
            return progress
        _step_until_one_leaves(lanes, network, bisquare, tuning, tolerance, max_iterations, progress)


@leaf
def _enter(
    lanes: _Lanes,
    lane: int,
    pattern: int,
    q: np.ndarray,
    stretch: np.ndarray,
    values: np.ndarray,
    coef: np.ndarray,
) -> None:
    rank, n, rows = len(q), stretch.size, lanes.rows
    for i in range(len(rows) if lanes.counts[_PATTERN, lane] != pattern else 0):
        for k in range(rank):
            rows[i, k * LANES + lane] = q[k, i] if i < n else 0.0
        rows[i, (rank + 1) * LANES + lane] = 0.0
        rows[i, (rank + 2) * LANES + lane] = stretch[i] if i < n else 0.0
        rows[i, (rank + 3) * LANES + lane] = 0.0 if i < n else np.inf
    for i in range(n):
        rows[i, (rank + 1) * LANES + lane] = values[i]
    for k in range(rank):
        lanes.coef[k, lane] = coef[k]
    lanes.counts[_PATTERN, lane], lanes.counts[_COUNT, lane], lanes.counts[_ITERATION, lane] = pattern, n, 0
    lanes.numbers[_SCALE, lane] = 0.0


@leaf
def _step_until_one_leaves(
    lanes: _Lanes,
    network: np.ndarray,
    bisquare: bool,
    tuning: float,
    tolerance: float,
    max_iterations: int,
    progress: np.ndarray,
) -> None:
    numbers, counts, coef, staying = lanes.numbers, lanes.counts, lanes.coef, True
    step = lanes.equations[-len(coef) - 1 : -1]
    while staying:
        _sort_sizes(lanes, network)
        for lane in range(LANES):
            low, high = (
                lanes.sizes[counts[_LOW, lane], LANES + lane],
                lanes.sizes[counts[_HIGH, lane], LANES + lane],
            )
            numbers[_FOUND, lane] = found = (low + high) / 2 / NORMAL_QUARTILE
            numbers[_NEXT_SCALE, lane] = next_scale(numbers[_SCALE, lane], found, counts[_ITERATION, lane])
        _solve(lanes, tuning, bisquare)
        for lane in range(LANES):
            if counts[_OUTCOME, lane] < 0:
                continue
            n, found, iteration = counts[_COUNT, lane], numbers[_FOUND, lane], counts[_ITERATION, lane]
            size = length = 0.0
            for k in range(len(coef)):
                size, length = size + coef[k, lane] ** 2, length + step[k, lane] ** 2
            plain, converged = length < np.inf and not is_zero(found, size, numbers[_OFFSET, lane], n), False
            if plain:
                converged = iteration > 0 and change(length, numbers[_SCALE, lane], found, n) <= tolerance
                numbers[_SCALE, lane], counts[_ITERATION, lane] = numbers[_NEXT_SCALE, lane], iteration + 1
            if converged or not plain or iteration + 1 == max_iterations:
                own, counts[_OUTCOME, lane], staying = progress[counts[_OUTCOME, lane]], -1, False
                own[SCALE], own[ITERATION], own[CONVERGED] = (
                    numbers[_SCALE, lane],
                    iteration + plain,
                    converged,
                )
                for k in range(len(coef)):
                    own[k] = coef[k, lane] + (step[k, lane] if plain else 0.0)
        for k in range(len(coef)):
            store(coef, k, 0, load(coef, k, 0) + load(step, k, 0))


@leaf
def _sort_sizes(lanes: _Lanes, network: np.ndarray) -> None:
    rows, sizes, rank = lanes.rows, lanes.sizes, len(lanes.coef)
    for i in range(len(rows)):
        residual = load(rows, i, (rank + 1) * LANES)
        for k in range(rank):
            residual = residual - load(lanes.coef, k, 0) * load(rows, i, k * LANES)
        store(rows, i, rank * LANES, residual)
        size = larger(residual, splat(0.0) - residual) * load(rows, i, (rank + 2) * LANES)
        size = size + load(rows, i, (rank + 3) * LANES)
        store(sizes, i, 0, size)
        store(sizes, i, LANES, size)
    for k in range(len(network)):
        i, j = network[k, 0], network[k, 1]
        a, b = load(sizes, i, LANES), load(sizes, j, LANES)
        store(sizes, i, LANES, smaller(a, b))
        store(sizes, j, LANES, larger(a, b))


@leaf
def _solve(lanes: _Lanes, tuning: float, bisquare: bool) -> None:
    """Leave the weighted fit of the residuals in the last row of the equations."""
    rows, weights, size, one = lanes.rows, lanes.sizes, len(lanes.coef) + 1, splat(1.0)
    cutoff = splat(tuning) * load(lanes.numbers, _NEXT_SCALE, 0)
    inverse = quotient(one, cutoff)
    for i in range(len(rows)):
        ratio = load(weights, i, 0) * inverse
        inside = larger(one - ratio * ratio, splat(0.0))
        store(weights, i, 0, inside * inside if bisquare else quotient(one, larger(ratio, one)))
    for column in range(size - 1):
        for top in range(column, size, 4):
            i0, i1, i2, i3 = four_from(top, size)
            a = b = c = d = splat(0.0)
            for i in range(len(rows)):
                own = load(weights, i, 0) * load(rows, i, column * LANES)
                a, b = a + own * load(rows, i, i0 * LANES), b + own * load(rows, i, i1 * LANES)
                c, d = c + own * load(rows, i, i2 * LANES), d + own * load(rows, i, i3 * LANES)
            for k, total in ((i0, a), (i1, b), (i2, c), (i3, d)):
                store(lanes.equations, k * (k + 1) // 2 + column, 0, total + splat(RIDGE * (k == column)))
    store(lanes.equations, len(lanes.equations) - 1, 0, one)
    factorise(lanes.equations, size)
    invert(lanes.equations, size)
