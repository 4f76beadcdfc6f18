"""The compiled steps of iteratively reweighted least squares. Both schedules call the same ones."""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.median import middle, sample_median
from distglm.kernels.own_basis import (
    RESIDUAL,
    SIZE,
    SPARE,
    UNIT,
    VALUE,
    WEIGHTS,
    find_residuals,
    observed_rows,
    own_basis,
    workspace,
)
from distglm.kernels.products import add_gram
from distglm.kernels.triangular import (
    add_scaled,
    combine_rows,
    dot,
    inverse_root,
    multiply_lower,
    row,
    solve_with_root,
)
from distglm.kernels.vectors import LANES, lane_sum, load, splat

NORMAL_QUARTILE = 0.6744897501960817
RIDGE = 1e-12  # holds still a direction whose rows have all lost their weight
_UNDAMPED_ITERATIONS = 60
NEWTON_ROWS = 100  # with fewer, the objective is too rough for Newton's steps

# Columns of the sums that the covariance and R squared need.
WEIGHT, SLOPE, SLOPE_SQUARED, PSI_SQUARED, RSS, MASS, TOTAL, TOTAL_SQUARED = range(8)
N_SUMS = 8
# The columns of an outcome's progress, after its coefficients in its own basis.
SCALE, ITERATION, CONVERGED = -3, -2, -1


@leaf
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


@leaf
def _slope(size: float, inverse_cutoff: float, bisquare: bool) -> float:
    """The derivative of psi."""
    ratio = (size * inverse_cutoff) ** 2
    return ((1 - ratio) * (1 - 5 * ratio) if bisquare else 1.0) if ratio <= 1 else 0.0


@leaf
def weighted_gram(q: np.ndarray, work: np.ndarray, weights: int, out: np.ndarray) -> None:
    """With the row `weights` of `work`."""
    out[:] = 0.0
    add_gram(q, work[weights : weights + 1], out)


@leaf
def gradient(q: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    last = len(q) - 1
    for top in range(0, len(q), 4):
        a = b = c = d = splat(0.0)
        for i in range(0, q.shape[1], LANES):
            psi = load(work, WEIGHTS, i) * load(work, RESIDUAL, i)
            a, b = a + psi * load(q, top, i), b + psi * load(q, min(top + 1, last), i)
            c, d = c + psi * load(q, min(top + 2, last), i), d + psi * load(q, min(top + 3, last), i)
        for k, total in enumerate((a, b, c, d)):
            out[min(top + k, last)] = lane_sum(total)


@leaf
def weighted_root(gram: np.ndarray, root: np.ndarray, work: np.ndarray) -> None:
    """The root of the inverse Gram matrix, which gains a ridge."""
    for k in range(work.size):
        row(gram, k)[k] += RIDGE
    inverse_root(gram, root, work)


@leaf
def add_sums(work: np.ndarray, n: int, cutoff: float, bisquare: bool, sums: np.ndarray) -> None:
    y, unit, residual, inverse = work[VALUE], work[UNIT], work[RESIDUAL], 1 / cutoff
    weight = slope = slope_squared = psi_squared = rss = mass = total = total_squared = 0.0
    for i in range(n):
        w, derivative = work[WEIGHTS, i], _slope(work[SIZE, i], inverse, bisquare)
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


@leaf
def middle_ranks(n: int, rank: int, leverage: bool) -> tuple[int, int]:
    """The zero-based ranks whose mean is the median, without the rank - 1 smallest under `leverage`."""
    skipped = rank - 1 if leverage else 0
    return skipped + (n - skipped - 1) // 2, skipped + (n - skipped) // 2


@leaf
def next_scale(scale: float, found: float, iteration: int) -> float:
    """The median jumps between rows and can cycle. Damping it later on keeps the same fixed points."""
    if iteration < _UNDAMPED_ITERATIONS:
        return found
    return scale + (found - scale) * max(0.5 * _UNDAMPED_ITERATIONS / iteration, 0.1)


@leaf
def is_zero(scale: float, coef_squares: float, offset: float, n: int) -> bool:
    """Whether the scale is only rounding error. `offset` is the size of the shift after weighting."""
    return scale <= 1e-13 * np.sqrt(coef_squares / n) + 2e-16 * offset


@leaf
def change(step_squares: float, scale: float, found: float, n: int) -> float:
    """The root mean square change of the fitted values, or that of the scale, relative to the scale."""
    return max(np.sqrt(step_squares / n), abs(found - scale)) / found


@leaf
def to_shared_basis(
    root: np.ndarray, coef: np.ndarray, own_root: np.ndarray, coef_out: np.ndarray, root_out: np.ndarray
) -> None:
    combine_rows(root, coef, coef.size, 1.0, coef_out)
    multiply_lower(own_root, root, root_out, coef.size)


@leaf
def _largest_variance(root: np.ndarray, work: np.ndarray) -> float:
    """Of the diagonal of K'K. It is large where a small group is losing its weight, and Newton might jump."""
    work[:] = 0.0
    largest = 0.0
    for i in range(work.size):
        for k in range(i + 1):
            work[k] += row(root, i)[k] ** 2
            largest = max(largest, work[k])
    return largest


@leaf
def set_outcome(
    y: np.ndarray, observed: np.ndarray, centred: bool, q: np.ndarray, work: np.ndarray, coef: np.ndarray
) -> tuple[float, float]:
    """Put its values in `work`, and least squares' fit in `coef`. Returns the shift, and its size after weighting."""
    n = observed.size
    values, unit = work[VALUE, :n], work[UNIT, :n]
    for i in range(n):
        values[i] = y[observed[i]]
    shift = sample_median(values, work[SPARE]) if centred else 0.0
    for i in range(n):
        values[i] = work[RESIDUAL, i] = (values[i] - shift) * unit[i]
        work[WEIGHTS, i] = 1.0
    gradient(q, work, coef)
    return shift, abs(shift) * np.sqrt(dot(unit, unit) / n)


@leaf
def _iterate(
    q: np.ndarray,
    stretch: np.ndarray,
    work: np.ndarray,
    offset: float,
    ranks: tuple[int, int],
    bisquare: bool,
    tuning: float,
    tolerance: float,
    max_iterations: int,
    progress: np.ndarray,
    root: np.ndarray,
    small: np.ndarray,
) -> tuple[float, int, bool]:
    """Iterate from `progress`. Returns the scale (0 if it vanished), the iterations, and convergence."""
    n, rank, coef = stretch.size, len(q), progress[:SCALE]
    size, gram, push, step = work[SIZE, :n], small[0], small[1, :rank], small[2, :rank]
    scale, moved, converged, iteration = (
        progress[SCALE],
        np.inf,
        progress[CONVERGED] > 0,
        int(progress[ITERATION]),
    )
    newton, may_use_newton = False, n >= max(NEWTON_ROWS, 10 * rank)
    while True:
        find_residuals(q, stretch, coef, work)
        found = middle(size, ranks[0], ranks[1], scale * NORMAL_QUARTILE, work[SPARE]) / NORMAL_QUARTILE
        if is_zero(found, dot(coef, coef), offset, n):
            return 0.0, iteration, True
        previous, scale = scale, next_scale(scale, found, iteration)
        weigh(size, tuning * scale, bisquare, work[WEIGHTS])
        finished = converged or iteration == max_iterations
        # Near the solution, one matrix of psi's slopes steers all further steps, to the same point.
        if may_use_newton and not newton and not finished and moved < 0.1:
            inverse = 1 / (tuning * scale)
            for i in range(n):
                work[SPARE, i] = _slope(size[i], inverse, bisquare)
            weighted_gram(q, work, SPARE, gram)
            newton = may_use_newton = inverse_root(gram, root, step) and _largest_variance(root, step) < 2.5
        if finished or not newton:
            weighted_gram(q, work, WEIGHTS, gram)
            weighted_root(gram, root, step)
        if finished:
            return scale, iteration, converged
        gradient(q, work, push)
        solve_with_root(root, push, step)
        add_scaled(1.0, step, coef)
        last, moved = moved, change(dot(step, step), previous or found, found, n)
        if newton and iteration > 3 and moved > 0.7 * last:
            newton = may_use_newton = False
        # Newton's steps shrink fast, so little is left after this one.
        converged = (
            iteration > 0
            and moved * (min(2 * moved / last, 1.0) if newton and iteration > 2 else 1.0) <= tolerance
        )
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
    progress: np.ndarray,
    coef: np.ndarray,
    shift: np.ndarray,
    table: np.ndarray,
    scale: np.ndarray,
    sums: np.ndarray,
    iterations: np.ndarray,
    converged: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Fit the outcomes `which`, whose data are the rows of `y`, filling the arrays from `coef` on.

    Each goes on from its row of `progress`, or starts from least squares if that has no iterations.
    """
    start, own_root, small = np.empty(len(z)), np.zeros(roots.shape[1]), np.empty((3, roots.shape[1]))
    first = 0
    while first < which.size:
        root, observed = roots[pattern[which[first]]], observed_rows(y[first], row_scale)
        q, stretch = own_basis(z, root, observed, leverage)
        work, n, number, n_fitted = workspace(row_scale, observed), observed.size, pattern[which[first]], 0
        total_weights = np.zeros(n)
        while first < which.size and pattern[which[first]] == number:
            j, own = which[first], progress[first]
            shift[j], offset = set_outcome(
                y[first], observed, centred, q, work, start if own[ITERATION] else own[:SCALE]
            )
            scale[j], iterations[j], converged[j] = _iterate(
                q,
                stretch,
                work,
                offset,
                middle_ranks(n, ranks[j], leverage),
                bisquare,
                tuning,
                tolerance,
                max_iterations,
                own,
                own_root,
                small,
            )
            to_shared_basis(root, own[:SCALE], own_root, coef[j], table[j])
            if scale[j] > 0 and converged[j]:
                add_sums(work, n, tuning * scale[j], bisquare, sums[j])
                add_scaled(1.0, work[WEIGHTS, :n], total_weights)
                n_fitted += 1
            first += 1
        for i in range(n):
            weight_sums[0, observed[i]] += total_weights[i]
            weight_sums[1, observed[i]] += n_fitted
