"""Small symmetric and lower-triangular matrices, packed row by row."""

import numpy as np

from distglm.kernels.jit import inline, jit, leaf


def pack(matrices: np.ndarray) -> np.ndarray:
    """The lower triangles of (..., size, size) matrices."""
    return np.ascontiguousarray(matrices[..., np.tri(matrices.shape[-1], dtype=bool)])


def unpack(packed: np.ndarray) -> np.ndarray:
    """Lower-triangular (..., size, size) matrices."""
    size = int((2 * packed.shape[-1]) ** 0.5)
    matrices = np.zeros((*packed.shape[:-1], size, size))
    matrices[..., np.tri(size, dtype=bool)] = packed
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
def inverse_root(gram: np.ndarray, root: np.ndarray, work: np.ndarray) -> bool:
    """Set `root` to the lower-triangular K with K'K = gram^-1. False if `gram` is not positive definite.

    Row i follows from the rows above it by bordering, so no Cholesky factor is stored.
    """
    for i in range(work.size):
        column, new = row(gram, i), row(root, i)
        pivot = column[i]
        for k in range(i):
            work[k] = dot(row(root, k), column)
            pivot -= work[k] * work[k]
        if not pivot > 0:
            return False
        inverse = 1 / np.sqrt(pivot)
        new[:] = 0.0
        new[i] = inverse
        for k in range(i):
            add_scaled(-inverse * work[k], row(root, k), new)
    return True


@leaf
def solve_with_root(root: np.ndarray, right: np.ndarray, out: np.ndarray) -> float:
    """Set out = K'K right, and return right' K'K right."""
    out[:] = 0.0
    explained = 0.0
    for i in range(out.size):
        rotated = dot(row(root, i), right)
        add_scaled(rotated, row(root, i), out)
        explained += rotated * rotated
    return explained


@leaf
def multiply_lower(left: np.ndarray, right: np.ndarray, out: np.ndarray, size: int) -> None:
    out[:] = 0.0
    for i in range(size):
        for k in range(i + 1):
            add_scaled(row(left, i)[k], row(right, k), row(out, i))


@jit
def covariances(roots: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """L K'K L' for each root K and one (q, size) contrast L."""
    n_rows, size = contrast.shape
    out = np.zeros((len(roots), n_rows, n_rows))
    rotated = np.empty((n_rows, size))
    for j in range(len(roots)):
        for a in range(n_rows):
            for i in range(size):
                rotated[a, i] = dot(row(roots[j], i), contrast[a])
            for b in range(a + 1):
                out[j, a, b] = out[j, b, a] = dot(rotated[a], rotated[b])
    return out


@jit
def variances(roots: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """The diagonals of `covariances`."""
    out = np.zeros((len(roots), len(contrast)))
    for j in range(len(roots)):
        for a in range(len(contrast)):
            for i in range(contrast.shape[1]):
                out[j, a] += dot(row(roots[j], i), contrast[a]) ** 2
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
        out[j] = solve_with_root(roots[which[j]], vectors[j], work)
    return out
