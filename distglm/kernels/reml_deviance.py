"""The REML deviance of nested random effects, in time linear in the number of groups.

V = I + Z L L' Z' is a sum of rank-one terms u u', one for each group and column of Z L. Whitening them one
after another, from the innermost groups outwards, never leaves a group's rows. Groups are too short to
vectorise over, so each lane of a vector works on a different L.
"""

from typing import NamedTuple

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import aligned_zeros
from distglm.kernels.reml import log_determinant
from distglm.kernels.reml_blocks import Blocks
from distglm.kernels.triangular import inverse_root
from distglm.kernels.vectors import LANES, load, splat, store

_TILE_ROWS = 24  # at a time, so that they stay in the nearest cache


class Points(NamedTuple):
    """Several factors L; for each M, R and the deviance; and work space, whose entries are vectors."""

    factors: np.ndarray
    totals: np.ndarray
    roots: np.ndarray
    deviances: np.ndarray
    lanes: np.ndarray  # L
    tile: np.ndarray  # rows of [Z L, Q, r]
    shrink: np.ndarray
    gram: np.ndarray
    determinant: np.ndarray  # |V| is the first row times the exponential of the second
    spare: np.ndarray


@jit
def make_points(blocks: Blocks, count: int) -> Points:
    n, size, packed, height = len(blocks.z), len(blocks.rest), blocks.within.size, _TILE_ROWS + blocks.tallest
    return Points(
        np.zeros((count, n, n)),
        np.zeros((count, packed)),
        np.zeros((count, packed)),
        np.zeros(count),
        aligned_zeros(n, n * LANES),
        aligned_zeros(height, (n + size + 3) * LANES),
        aligned_zeros(1, height * LANES),
        aligned_zeros(size + 1, (size + 3) * LANES),
        aligned_zeros(2, LANES),
        np.zeros(size),
    )


@leaf
def ahead(k: int, other: int) -> int:
    """The point moved along the parameters k and other <= k. The next one is moved the opposite way."""
    return 1 + k * (k + 1) + 2 * other


@leaf
def evaluate(blocks: Blocks, points: Points) -> None:
    """The deviance at every point, with the residual variance profiled out."""
    n, size, count = len(blocks.z), len(blocks.rest), len(points.factors)
    for first in range(0, count, LANES):
        for lane in range(LANES):
            for a in range(n):
                for b in range(a + 1):
                    points.lanes[a, b * LANES + lane] = points.factors[min(first + lane, count - 1), a, b]
        _accumulate(blocks, points)
        for lane in range(min(LANES, count - first)):
            total, root, k = points.totals[first + lane], points.roots[first + lane], 0
            for a in range(size):
                for b in range(a + 1):
                    total[k] = blocks.within[k] + points.gram[a, b * LANES + lane]
                    k += 1
            points.deviances[first + lane] = np.inf
            if inverse_root(total, root, points.spare):
                points.deviances[first + lane] = (
                    np.log(points.determinant[0, lane])
                    + points.determinant[1, lane]
                    + log_determinant(root, size - 1)
                    - blocks.df * np.log(root[-1] ** 2 * blocks.df)
                )


@leaf
def _accumulate(blocks: Blocks, points: Points) -> None:
    n, size, tile, z, values, top = len(blocks.z), len(blocks.rest), points.tile, blocks.z, blocks.values, 0
    points.gram[:], points.determinant[0], points.determinant[1] = 0.0, 1.0, 0.0
    while top < len(values):
        bottom = top
        while bottom < min(top + _TILE_ROWS, len(values)):
            bottom = blocks.ends[-1, bottom]
        for r in range(bottom - top):
            at = np.uint64(top + r)
            for e in range(n):
                u = splat(0.0)
                for k in range(e, n):
                    u = u + splat(z[np.uint64(k), at]) * load(points.lanes, k, e * LANES)
                store(tile, r, e * LANES, u)
            for k in range(size):
                store(tile, r, (n + k) * LANES, splat(values[at, k]))
        for e in range(n):
            _whiten(points, blocks.ends[e, top:], top, bottom - top, e * LANES, (n + size) * LANES)
        for low in range(0, bottom - top, 2 * _TILE_ROWS):
            _add_gram(tile[low : min(low + 2 * _TILE_ROWS, bottom - top)], n * LANES, size, points.gram)
        top = bottom


@leaf
def _whiten(points: Points, ends: np.ndarray, top: int, height: int, own: int, width: int) -> None:
    """Apply (I + u u')^-1/2 to the columns after u, for each of its groups in the tile."""
    tile, shrink, determinant = points.tile, points.shrink, points.determinant
    low = count = 0
    while low < height:
        high, square = ends[np.uint64(low)] - top, splat(1.0)
        for r in range(low, high):
            square = square + load(tile, r, own) * load(tile, r, own)
        store(shrink, 0, count, square)
        store(determinant, 0, 0, load(determinant, 0, 0) * square)
        low, count = high, count + LANES
        if count % (8 * LANES) == 0 or low == height:
            for lane in range(LANES):
                if determinant[0, lane] > 1e100:
                    determinant[1, lane] += np.log(determinant[0, lane])
                    determinant[0, lane] = 1.0
    for i in range(count):
        shrink[0, i] = 1 / (shrink[0, i] + np.sqrt(shrink[0, i]))
    low = count = 0
    while low < height:
        high, factor = ends[np.uint64(low)] - top, load(shrink, 0, count)
        for k in range(own + LANES, width, 4 * LANES):  # the tile has three spare columns of zeros
            a = b = c = d = splat(0.0)
            for r in range(low, high):
                u = load(tile, r, own)
                a, b = a + u * load(tile, r, k), b + u * load(tile, r, k + LANES)
                c, d = c + u * load(tile, r, k + 2 * LANES), d + u * load(tile, r, k + 3 * LANES)
            for r in range(low, high):
                u = load(tile, r, own) * factor
                for part, along in enumerate((a, b, c, d)):
                    store(tile, r, k + part * LANES, load(tile, r, k + part * LANES) - u * along)
        low, count = high, count + LANES


@leaf
def _add_gram(tile: np.ndarray, left: int, size: int, gram: np.ndarray) -> None:
    """Two rows by four columns at a time; the edges spill into spare space."""
    for i in range(0, size, 2):
        for j in range(0, min(i + 2, size) * LANES, 4 * LANES):
            a = b = c = d = e = f = g = h = splat(0.0)
            for r in range(len(tile)):
                one, two = load(tile, r, left + i * LANES), load(tile, r, left + (i + 1) * LANES)
                w, x = load(tile, r, left + j), load(tile, r, left + j + LANES)
                y, z = load(tile, r, left + j + 2 * LANES), load(tile, r, left + j + 3 * LANES)
                a, b, c, d = a + one * w, b + one * x, c + one * y, d + one * z
                e, f, g, h = e + two * w, f + two * x, g + two * y, h + two * z
            for part, total in enumerate((a, b, c, d, e, f, g, h)):
                row, column = i + part // 4, j + part % 4 * LANES
                store(gram, row, column, load(gram, row, column) + total)
