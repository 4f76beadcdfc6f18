"""The compiled steps of iteratively reweighted least squares, for one outcome at a time.

Both schedules call the same steps. Each outcome works in its own orthonormal basis q = K Z' over its
observed rows, so leverages are column norms and the weighted Gram matrix starts as the identity.
"""

import numpy as np

from distglm.kernels.jit import jit
from distglm.kernels.median import middle, sample_median
from distglm.kernels.triangular import add_scaled, dot, inverse_root, multiply_lower, row, solve_with_root

NORMAL_QUARTILE = 0.6744897501960817
_FULL_LEVERAGE = 1 - 1e-9
_RIDGE = 1e-12  # holds still a direction whose rows have all lost their weight
_UNDAMPED_ITERATIONS = 60

# Columns of the sums that the covariance and R squared need.
WEIGHT, SLOPE, SLOPE_SQUARED, PSI_SQUARED, RSS, MASS, TOTAL, TOTAL_SQUARED = range(8)
N_SUMS = 8


@jit
def own_basis(
    z: np.ndarray, root: np.ndarray, observed: np.ndarray, leverage: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The outcome's basis (rank, n_observed), and the factor 1 / sqrt(1 - h) for each residual."""
    rank = len(z)
    gathered, square = np.empty((rank, observed.size)), np.zeros((rank, rank))
    for k in range(rank):
        for i in range(observed.size):
            gathered[k, i] = z[k, observed[i]]
        for i in range(k + 1):
            square[k, i] = row(root, k)[i]
    q = np.dot(square, gathered)
    stretch = np.zeros(observed.size)
    for k in range(rank if leverage else 0):
        for i in range(observed.size):
            stretch[i] += q[k, i] ** 2
    for i in range(observed.size):
        # A row with h = 1 is always fitted exactly, and keeps its full weight.
        stretch[i] = 1 / np.sqrt(1 - stretch[i]) if stretch[i] < _FULL_LEVERAGE else 0.0
    return q, stretch


@jit
def residuals(
    q: np.ndarray, stretch: np.ndarray, y: np.ndarray, coef: np.ndarray, out: np.ndarray, size: np.ndarray
) -> None:
    """Set `out` to the residuals and `size` to their adjusted absolute values."""
    np.dot(coef, q, out)
    for i in range(y.size):
        out[i] = y[i] - out[i]
        size[i] = abs(out[i]) * stretch[i]


@jit
def weigh(size: np.ndarray, cutoff: float, bisquare: bool, out: np.ndarray) -> None:
    """Set `out` to the weights; `cutoff` is the tuning constant times the scale."""
    if bisquare:
        inverse = 1 / cutoff
        for i in range(size.size):
            inside = 1 - (size[i] * inverse) ** 2
            out[i] = inside * inside if inside > 0 else 0.0
    else:
        for i in range(size.size):
            out[i] = cutoff / size[i] if size[i] > cutoff else 1.0


@jit
def weighted_gram(q: np.ndarray, weights: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(q)):
        for i in range(weights.size):
            work[i] = q[k, i] * weights[i]
        np.dot(q[: k + 1], work, row(out, k))


@jit
def gradient(
    q: np.ndarray, weights: np.ndarray, residual: np.ndarray, work: np.ndarray, out: np.ndarray
) -> None:
    for i in range(weights.size):
        work[i] = weights[i] * residual[i]
    np.dot(q, work, out)


@jit
def weighted_root(gram: np.ndarray, root: np.ndarray, work: np.ndarray) -> None:
    """The root of the inverse Gram matrix, which gains a ridge."""
    for k in range(work.size):
        row(gram, k)[k] += _RIDGE
    inverse_root(gram, root, work)


@jit
def add_sums(
    y: np.ndarray,
    unit: np.ndarray,
    residual: np.ndarray,
    size: np.ndarray,
    weights: np.ndarray,
    cutoff: float,
    bisquare: bool,
    sums: np.ndarray,
) -> None:
    """`unit` is what a constant outcome of 1 looks like after weighting."""
    weight = slope = slope_squared = psi_squared = rss = mass = total = total_squared = 0.0
    for i in range(y.size):
        w, ratio = weights[i], (size[i] / cutoff) ** 2
        derivative = ((1 - ratio) * (1 - 5 * ratio) if bisquare else 1.0) if ratio <= 1 else 0.0
        weight += w
        slope += derivative
        slope_squared += derivative * derivative
        psi_squared += (w * residual[i]) ** 2  # (1 - h) (scale psi)^2
        rss += w * residual[i] ** 2
        mass += w * unit[i] ** 2
        total += w * unit[i] * y[i]
        total_squared += w * y[i] ** 2
    for k, value in enumerate((weight, slope, slope_squared, psi_squared, rss, mass, total, total_squared)):
        sums[k] += value


@jit
def middle_ranks(n: int, rank: int, leverage: bool) -> tuple[int, int]:
    """The zero-based ranks whose mean is the median, without the rank - 1 smallest under `leverage`."""
    skipped = rank - 1 if leverage else 0
    return skipped + (n - skipped - 1) // 2, skipped + (n - skipped) // 2


@jit
def next_scale(scale: float, found: float, iteration: int) -> float:
    """The median jumps between rows and can cycle. Damping it later on keeps the same fixed points."""
    if iteration < _UNDAMPED_ITERATIONS:
        return found
    return scale + (found - scale) * max(0.5 * _UNDAMPED_ITERATIONS / iteration, 0.1)


@jit
def is_zero(scale: float, coef: np.ndarray, offset: float, n: int) -> bool:
    """Whether the scale is only rounding error. `offset` is the size of the shift after weighting."""
    return scale <= 1e-13 * np.sqrt(dot(coef, coef) / n) + 2e-16 * offset


@jit
def change(step: np.ndarray, scale: float, found: float, n: int) -> float:
    """The root mean square change of the fitted values, or that of the scale, relative to the scale."""
    return max(np.sqrt(dot(step, step) / n), abs(found - scale)) / found


@jit
def to_shared_basis(
    root: np.ndarray, coef: np.ndarray, own_root: np.ndarray, coef_out: np.ndarray, root_out: np.ndarray
) -> None:
    coef_out[:] = 0.0
    for k in range(coef.size):
        add_scaled(coef[k], row(root, k), coef_out)
    multiply_lower(own_root, root, root_out, coef.size)


@jit
def observed_rows(y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    observed, count = np.empty(y.size, np.int64), 0
    for i in range(y.size):
        observed[count] = i
        count += scale[i] > 0 and y[i] == y[i]
    return observed[:count]


@jit
def _iterate(
    q: np.ndarray,
    stretch: np.ndarray,
    y: np.ndarray,
    offset: float,
    ranks: tuple[int, int],
    bisquare: bool,
    tuning: float,
    tolerance: float,
    max_iterations: int,
    coef: np.ndarray,
    root: np.ndarray,
    buffers: np.ndarray,
) -> tuple[float, int, bool]:
    """Iterate from least squares. Returns the scale (0 if it vanished), the iterations, and convergence."""
    n, rank = y.size, coef.size
    residual, size, weights, work = buffers[0, :n], buffers[1, :n], buffers[2, :n], buffers[3, :n]
    gram, push, step = np.empty(root.size), np.empty(rank), np.empty(rank)
    np.dot(q, y, coef)
    scale, moved, drift, converged, iteration = 0.0, np.inf, np.inf, False, 0
    while True:
        residuals(q, stretch, y, coef, residual, size)
        found = middle(size, ranks[0], ranks[1], scale * NORMAL_QUARTILE, work) / NORMAL_QUARTILE
        if is_zero(found, coef, offset, n):
            return 0.0, iteration, True
        previous, scale = scale, next_scale(scale, found, iteration)
        weigh(size, tuning * scale, bisquare, weights)
        finished = converged or iteration == max_iterations
        # The Gram matrix only steers the step, so in a large sample it is reused while little moves.
        if finished or drift > 0.1 or n < 100:
            weighted_gram(q, weights, work, gram)
            weighted_root(gram, root, step)
            drift = 0.0 if dot(root, root) < 2 * rank else np.inf
        if finished:
            return scale, iteration, converged
        gradient(q, weights, residual, work, push)
        length = np.sqrt(solve_with_root(root, push, step)) / scale
        add_scaled(1.0, step, coef)
        last, moved = moved, change(step, previous, found, n)
        drift += np.inf if moved > last else length * np.sqrt(rank / n)
        converged = moved <= tolerance
        iteration += 1


@jit
def fit_outcomes(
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
    coef: np.ndarray,
    shift: np.ndarray,
    table: np.ndarray,
    scale: np.ndarray,
    sums: np.ndarray,
    iterations: np.ndarray,
    converged: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Fit the outcomes `which`, whose data are the rows of `y`, filling the arrays from `coef` on."""
    buffers = np.empty((6, y.shape[1]))
    own_coef, own_root = np.empty(len(z)), np.zeros(roots.shape[1])
    current, observed, q, stretch = -1, np.empty(0, np.int64), z, row_scale
    for data, j in zip(y, which):  # noqa: B905  Numba has no `strict`
        if pattern[j] != current:
            current, observed = pattern[j], observed_rows(data, row_scale)
            q, stretch = own_basis(z, roots[current], observed, leverage)
        n = observed.size
        values, unit = buffers[4, :n], buffers[5, :n]
        for i in range(n):
            values[i], unit[i] = data[observed[i]], row_scale[observed[i]]
        shift[j] = sample_median(values) if centred else 0.0
        for i in range(n):
            values[i] = (values[i] - shift[j]) * unit[i]
        offset = abs(shift[j]) * np.sqrt(dot(unit, unit) / n)
        scale[j], iterations[j], converged[j] = _iterate(
            q,
            stretch,
            values,
            offset,
            middle_ranks(n, ranks[j], leverage),
            bisquare,
            tuning,
            tolerance,
            max_iterations,
            own_coef,
            own_root,
            buffers,
        )
        to_shared_basis(roots[current], own_coef, own_root, coef[j], table[j])
        if scale[j] > 0 and converged[j]:
            weights = buffers[2, :n]
            add_sums(
                values, unit, buffers[0, :n], buffers[1, :n], weights, tuning * scale[j], bisquare, sums[j]
            )
            for i in range(n):
                weight_sums[0, observed[i]] += weights[i]
                weight_sums[1, observed[i]] += 1
