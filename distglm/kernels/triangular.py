"""Small symmetric and lower-triangular matrices, packed row by row."""

from functools import cache

import numpy as np

from distglm.kernels.jit import inline, jit, leaf
from distglm.kernels.short_vectors import load_first, store_first
from distglm.kernels.vectors import LANES, lane_sum, splat


@cache
def _lower(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


def pack(matrices: np.ndarray) -> np.ndarray:
    """The lower triangles of (..., size, size) matrices."""
    return np.ascontiguousarray(matrices[..., _lower(matrices.shape[-1])])


def unpack(packed: np.ndarray) -> np.ndarray:
    """Lower-triangular (..., size, size) matrices."""
    size = int((2 * packed.shape[-1]) ** 0.5)
    matrices = np.zeros((*packed.shape[:-1], size, size))
    matrices[..., _lower(size)] = packed
    return matrices


def unpack_symmetric(packed: np.ndarray) -> np.ndarray:
    lower = unpack(packed)
    return lower + np.tril(lower, -1).swapaxes(-1, -2)


def lower_root(factors: np.ndarray) -> np.ndarray:
    """Packed lower-triangular K with K'K = F'F, for (..., k, size) factors F with k >= size."""
    return pack(np.flip(np.linalg.qr(factors[..., ::-1], mode="r"), (-2, -1)))


@inline
def row(packed: np.ndarray, i: int) -> np.ndarray:
    start = i * (i + 1) // 2
    return packed[start : start + i + 1]


@leaf
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Over the length of `a`."""
    total = 0.0
    for i in range(a.size):
        total += a[i] * b[i]
    return total


@leaf
def add_scaled(factor: float, a: np.ndarray, out: np.ndarray) -> None:
    """out += factor * a, over the length of `a`."""
    for i in range(a.size):
        out[i] += factor * a[i]


@leaf
def rotate(root: np.ndarray, vector: np.ndarray, size: int, out: np.ndarray) -> float:
    """out = K vector, for the leading block of this size. Returns its sum of squares."""
    zero, start, squares = splat(0.0), 0, 0.0
    for i in range(size):
        total = zero
        for left in range(0, i + 1, LANES):
            count = i + 1 - left
            total = total + load_first(root, start + left, count, zero) * load_first(
                vector, left, count, zero
            )
        out[i] = value = lane_sum(total)
        start, squares = start + i + 1, squares + value * value
    return squares


@leaf
def combine_rows(root: np.ndarray, weights: np.ndarray, size: int, factor: float, out: np.ndarray) -> None:
    """out = factor K' weights, for the leading block of this size. `out` may be `weights`."""
    zero = splat(0.0)
    for left in range(0, size, LANES):
        total, start = zero, left * (left + 3) // 2
        for i in range(left, size):
            total = total + splat(weights[np.uint64(i)]) * load_first(root, start, i + 1 - left, zero)
            start += i + 1
        store_first(out, left, size - left, splat(factor) * total)


@leaf
def add_column_products(
    root: np.ndarray, column: int, first: int, last: int, factor: float, out: np.ndarray
) -> None:
    """To `out`, add `factor` times the packed row `column` of B'B, where B is the rows first:last of K."""
    zero = splat(0.0)
    for left in range(0, column + 1, LANES):
        total, start, count = zero, first * (first + 1) // 2, column + 1 - left
        for i in range(first, last):
            total = total + splat(root[np.uint64(start + column)]) * load_first(
                root, start + left, count, zero
            )
            start += i + 1
        store_first(out, left, count, load_first(out, left, count, zero) + splat(factor) * total)


@leaf
def inverse_root(gram: np.ndarray, root: np.ndarray, work: np.ndarray) -> bool:
    """Set `root` to the lower-triangular K with K'K = gram^-1. False if `gram` is not positive definite.

    Row i follows from the rows above it by bordering, so no Cholesky factor is stored.
    """
    for i in range(work.size):
        column, new = row(gram, i), row(root, i)
        pivot = column[i] - rotate(root, column, i, work)
        if not pivot > 0:
            return False
        new[i] = inverse = 1 / np.sqrt(pivot)
        combine_rows(root, work, i, -inverse, new)
    return True


@leaf
def solve_with_root(root: np.ndarray, right: np.ndarray, out: np.ndarray) -> float:
    """Set out = K'K right, and return right' K'K right."""
    explained = rotate(root, right, out.size, out)
    combine_rows(root, out, out.size, 1.0, out)
    return explained


@leaf
def multiply_lower(left: np.ndarray, right: np.ndarray, out: np.ndarray, size: int) -> None:
    for i in range(size):
        combine_rows(right, row(left, i), i + 1, 1.0, row(out, i))


@jit
def covariances(roots: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """L K'K L' for each root K and one (q, size) contrast L."""
    n_rows, size = contrast.shape
    out = np.zeros((len(roots), n_rows, n_rows))
    rotated = np.empty((n_rows, size))
    for j in range(len(roots)):
        for a in range(n_rows):
            rotate(roots[j], contrast[a], size, rotated[a])
            for b in range(a + 1):
                out[j, a, b] = out[j, b, a] = dot(rotated[a], rotated[b])
    return out


@jit
def variances(roots: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """The diagonals of `covariances`."""
    out, rotated = np.empty((len(roots), len(contrast))), np.empty(contrast.shape[1])
    for j in range(len(roots)):
        for a in range(len(contrast)):
            out[j, a] = rotate(roots[j], contrast[a], rotated.size, rotated)
    return out


@leaf
def _smallest_pivot_share(matrix: np.ndarray, root: np.ndarray, size: int) -> float:
    smallest = 1.0
    for i in range(size):
        smallest = min(smallest, 1 / (row(root, i)[i] ** 2 * row(matrix, i)[i]))
    return smallest


@jit
def quadratic_forms(matrices: np.ndarray, which: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """v' M^-1 v for each vector and its matrix `matrices[which]`; NaN where that is singular."""
    size = vectors.shape[1]
    roots = np.empty((len(matrices), size * (size + 1) // 2))
    packed, work = np.empty(roots.shape[1]), np.empty(size)
    for j in range(len(matrices)):
        for i in range(size):
            for k in range(i + 1):
                row(packed, i)[k] = matrices[j, i, k]
        if not inverse_root(packed, roots[j], work) or _smallest_pivot_share(packed, roots[j], size) < 1e-13:
            roots[j] = np.nan
    out = np.empty(len(vectors))
    for j in range(len(vectors)):
        out[j] = rotate(roots[which[j]], vectors[j], size, work)
    return out
