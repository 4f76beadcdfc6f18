"""One outcome at a time, in its own orthonormal basis q = K Z' over its observed rows.

Leverages are then column norms, and the Gram matrix is the identity.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import BLOCK, add_product, aligned_zeros, padded
from distglm.kernels.triangular import row
from distglm.kernels.vectors import LANES, load, splat, store

FULL_LEVERAGE = 1 - 1e-9
# Rows of an outcome's workspace. SIZE is the adjusted absolute residual; UNIT is a constant 1 after weighting.
VALUE, UNIT, RESIDUAL, SIZE, WEIGHTS, SPARE = range(6)


@jit
def observed_rows(y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    observed, count = np.empty(y.size, np.uint64), 0
    for i in range(y.size):
        observed[count] = i
        count += scale[i] > 0 and y[i] == y[i]
    return observed[:count]


@jit
def workspace(scale: np.ndarray, observed: np.ndarray) -> np.ndarray:
    work = aligned_zeros(SPARE + 1, padded(observed.size))
    for i in range(observed.size):
        work[UNIT, i] = scale[observed[i]]
    return work


@jit
def own_basis(
    z: np.ndarray, root: np.ndarray, observed: np.ndarray, leverage: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The outcome's basis, padded with zeros to whole vectors, and 1 / sqrt(1 - h) for each residual."""
    rank, width = len(z), padded(observed.size)
    gathered, q, square = aligned_zeros(rank, width), aligned_zeros(rank, width), np.zeros((rank, rank))
    for k in range(rank):
        for i in range(observed.size):
            gathered[k, i] = z[k, observed[i]]
        for i in range(k + 1):
            square[k, i] = row(root, k)[i]
    add_product(square, 0, gathered, q, 0)
    stretch = np.zeros(observed.size)
    for k in range(rank if leverage else 0):
        for i in range(observed.size):
            stretch[i] += q[k, i] ** 2
    for i in range(observed.size):
        # A row with h = 1 is always fitted exactly, and keeps its full weight.
        stretch[i] = 1 / np.sqrt(1 - stretch[i]) if stretch[i] < FULL_LEVERAGE else 0.0
    return q, stretch


@leaf
def find_residuals(q: np.ndarray, stretch: np.ndarray, coef: np.ndarray, work: np.ndarray) -> None:
    for i in range(0, q.shape[1], BLOCK):
        a, b, c = load(work, VALUE, i), load(work, VALUE, i + LANES), load(work, VALUE, i + 2 * LANES)
        for k in range(coef.size):
            factor = splat(coef[k])
            a, b, c = (
                a - factor * load(q, k, i),
                b - factor * load(q, k, i + LANES),
                c - factor * load(q, k, i + 2 * LANES),
            )
        for part, residual in enumerate((a, b, c)):
            store(work, RESIDUAL, i + part * LANES, residual)
    for i in range(stretch.size):
        work[SIZE, i] = abs(work[RESIDUAL, i]) * stretch[i]
