"""Matrix products with a short side, which BLAS spends longer packing than multiplying.

Both kernels keep a block of four by three sums in registers. At the edges they repeat the last row and
discard the result.
"""

from typing import Any

import numba
import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.vectors import LANES, lane_sum, load, splat, store

BLOCK = 3 * LANES
_CHUNK = 512  # of the long side at a time, so that the operands stay in the nearest cache


@jit
def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


@jit
def aligned_zeros(n_rows: int, n_columns: int) -> np.ndarray:
    """Vectors load twice as fast from a cache line's start."""
    memory = np.zeros(n_rows * n_columns + 8)
    start = (-np.int64(memory.ctypes.data) % 64) // 8
    return memory[start : start + n_rows * n_columns].reshape(n_rows, n_columns)


@numba.extending.register_jitable
def _update(a: Any, b: tuple, sums: tuple) -> tuple:
    return a * b[0] + sums[0], a * b[1] + sums[1], a * b[2] + sums[2]


@numba.extending.register_jitable
def four_from(first: int, size: int) -> tuple[int, int, int, int]:
    first, last = max(first, 0), max(size - 1, 0)  # shows the compiler that no index is negative
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@leaf
def add_product(a: np.ndarray, start: int, b: np.ndarray, out: np.ndarray, left: int) -> None:
    """out[:, left:] += a[:, start : start + len(b)] @ b, where the width of `b` is `padded`."""
    for j in range(0, b.shape[1], BLOCK):
        for top in range(0, len(a), 4):
            i0, i1, i2, i3 = four_from(top, len(a))
            s0 = s1 = s2 = s3 = (splat(0.0), splat(0.0), splat(0.0))
            for k in range(len(b)):
                at = np.uint64(start + k)  # unsigned, so that there is no check for a negative index
                values = load(b, k, j), load(b, k, j + LANES), load(b, k, j + 2 * LANES)
                s0 = _update(splat(a[i0, at]), values, s0)
                s1 = _update(splat(a[i1, at]), values, s1)
                s2 = _update(splat(a[i2, at]), values, s2)
                s3 = _update(splat(a[i3, at]), values, s3)
            for i, sums in enumerate((s0, s1, s2, s3)):
                if top + i < len(a):
                    for part in range(3):
                        column = left + j + part * LANES
                        store(out, top + i, column, load(out, top + i, column) + sums[part])


@leaf
def add_gram(a: np.ndarray, weights: np.ndarray | None, out: np.ndarray) -> None:
    """Add the packed a @ diag(weights) @ a.T to `out`. The weights have the shape (1, n)."""
    size, n = a.shape
    whole, zero = n - n % LANES, splat(0.0)
    for start in range(0, whole, _CHUNK):
        for bottom in range(size, 0, -4):  # so that the incomplete block is among the short rows
            i0, i1, i2, i3 = four_from(bottom - 4, bottom)
            for left in range(0, i3 + 1, 3):
                j0, j1, j2, _ = four_from(left, size)
                s0 = s1 = s2 = s3 = (zero, zero, zero)
                for k in range(start, min(start + _CHUNK, whole), LANES):
                    values = load(a, j0, k), load(a, j1, k), load(a, j2, k)
                    if weights is not None:
                        w = load(weights, 0, k)
                        values = w * values[0], w * values[1], w * values[2]
                    s0 = _update(load(a, i0, k), values, s0)
                    s1 = _update(load(a, i1, k), values, s1)
                    s2 = _update(load(a, i2, k), values, s2)
                    s3 = _update(load(a, i3, k), values, s3)
                for step, sums in enumerate((s0, s1, s2, s3)):
                    i = i0 + step
                    for part in range(min(3, i + 1 - left) if i < bottom else 0):
                        out[i * (i + 1) // 2 + left + part] += lane_sum(sums[part])
    for i in range(size if whole < n else 0):
        for j in range(i + 1):
            rest = 0.0
            for k in range(whole, n):
                rest += a[i, k] * a[j, k] * (1.0 if weights is None else weights[0, k])
            out[i * (i + 1) // 2 + j] += rest
