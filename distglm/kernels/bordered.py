"""Normal equations [[M, g], [g', s]] of many outcomes, solved with one outcome in each lane of a vector."""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import aligned_zeros
from distglm.kernels.vector_functions import quotient, square_root
from distglm.kernels.vectors import LANES, load, splat, store


@leaf
def factorise(work: np.ndarray, size: int) -> None:
    """Cholesky in place, with reciprocals on the diagonal. The last pivot, s - g' M^-1 g, is left as it is."""
    for j in range(size):
        own = j * (j + 1) // 2
        for top in range(j, size, 4):
            i1, i2, i3 = min(top + 1, size - 1), min(top + 2, size - 1), min(top + 3, size - 1)
            r0, r1, r2, r3 = top * (top + 1) // 2, i1 * (i1 + 1) // 2, i2 * (i2 + 1) // 2, i3 * (i3 + 1) // 2
            a, b = load(work, r0 + j, 0), load(work, r1 + j, 0)
            c, d = load(work, r2 + j, 0), load(work, r3 + j, 0)
            for k in range(j):
                factor = load(work, own + k, 0)
                a, b = a - factor * load(work, r0 + k, 0), b - factor * load(work, r1 + k, 0)
                c, d = c - factor * load(work, r2 + k, 0), d - factor * load(work, r3 + k, 0)
            store(work, r0 + j, 0, a)
            store(work, r1 + j, 0, b)
            store(work, r2 + j, 0, c)
            store(work, r3 + j, 0, d)
        if j == size - 1:
            break
        factor = quotient(splat(1.0), square_root(load(work, own + j, 0)))
        store(work, own + j, 0, factor)
        for i in range(j + 1, size):
            store(work, i * (i + 1) // 2 + j, 0, factor * load(work, i * (i + 1) // 2 + j, 0))


@leaf
def _log_determinant(work: np.ndarray, size: int, lane: int) -> float:
    """Of M, from its factor."""
    total, product = 0.0, 1.0
    for j in range(size - 1):
        product *= work[j * (j + 3) // 2, lane]
        if j % 16 == 15 or j == size - 2:  # seldom, since logarithms are slow, but before any overflow
            total, product = total - 2 * np.log(product), 1.0
    return total


@leaf
def invert(work: np.ndarray, size: int) -> None:
    """Turn the factor into the root K of M^-1, with M^-1 g in the last row."""
    for i in range(size):
        own = i * (i + 1) // 2
        factor = splat(0.0) - load(work, own + i, 0) if i < size - 1 else splat(1.0)
        for j in range(i):
            total = splat(0.0)
            for k in range(j, i):
                total = total + load(work, own + k, 0) * load(work, k * (k + 1) // 2 + j, 0)
            store(work, own + j, 0, factor * total)


@jit
def solve_bordered(
    shared: np.ndarray, weights: np.ndarray, own: np.ndarray, which: np.ndarray, inverses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """log det M and s - g' M^-1 g, each (n, n_points), for packed matrices that are weighted sums of terms.

    `weights` is (n, n_points, n_terms). A term's first entries are in `shared`, (n_terms, any), and the rest in
    `own[which]`, (n, n_terms, any). Unless it is empty, `inverses` gets the packed K and M^-1 g at the first point.
    """
    count, n_points, n_terms = weights.shape
    n_shared, n_own = shared.shape[1], own.shape[2]
    size = int(np.sqrt(2 * (n_shared + n_own)))
    work, mix = aligned_zeros(n_shared + n_own, LANES), aligned_zeros(n_terms, LANES)
    gathered = aligned_zeros(n_terms * n_own, LANES)
    log_det, rest = np.empty((count, n_points)), np.empty((count, n_points))
    for first in range(0, count, LANES):
        for lane in range(LANES):
            source = own[which[min(first + lane, count - 1)]]
            for t in range(n_terms):
                for k in range(n_own):
                    gathered[t * n_own + k, lane] = source[t, k]
        for s in range(n_points):
            for lane in range(LANES):
                for t in range(n_terms):
                    mix[t, lane] = weights[min(first + lane, count - 1), s, t]
            for k in range(len(work)):
                store(work, k, 0, splat(0.0))
            for t in range(n_terms):
                weight = load(mix, t, 0)
                for k in range(n_shared):
                    store(work, k, 0, load(work, k, 0) + weight * splat(shared[t, k]))
                for k in range(n_own):
                    at = n_shared + k
                    store(work, at, 0, load(work, at, 0) + weight * load(gathered, t * n_own + k, 0))
            factorise(work, size)
            for lane in range(min(LANES, count - first)):
                log_det[first + lane, s] = _log_determinant(work, size, lane)
                rest[first + lane, s] = work[len(work) - 1, lane]
            if s == 0 and len(inverses) > 0:
                invert(work, size)
                for lane in range(min(LANES, count - first)):
                    for k in range(inverses.shape[1]):
                        inverses[first + lane, k] = work[k, lane]
    return log_det, rest
