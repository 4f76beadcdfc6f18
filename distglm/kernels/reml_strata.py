"""REML where the rows split into a few strata of independent values, each with one variance.

That holds for group variances. With one random intercept, the strata are the deviations from the groups'
means, and the means of the groups of each size. After one pass, the likelihood no longer depends on n.

Stratum c has the variance exp(x[own[c]]) * (1 + ratio[c] * expm1(x[-1])), for parameters x with lower bounds.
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
    log_determinant,
    pattern_basis,
    runs,
)
from distglm.kernels.reml_caution import add_direction, finish
from distglm.kernels.strata import Strata, add_column, by_group, by_size
from distglm.kernels.triangular import (
    add_column_products,
    add_scaled,
    dot,
    inverse_root,
    row,
    solve_with_root,
)

# Log variances, relative to least squares'. Below them the normal equations lose too many digits.
_GROUP_FLOOR, _RESIDUAL_FLOOR = float(np.log(1e-9)), float(np.log(1e-11))
_ITERATIONS, _LONGEST_STEP = 100, 2.0


class Groups(NamedTuple):
    """Each row's group, the used rows sorted by it, and whether groups have intercepts or else variances."""

    codes: np.ndarray
    order: np.ndarray
    intercepts: bool


class _Work(NamedTuple):
    weights: np.ndarray
    jacobian: np.ndarray  # of the strata's log variances
    total: np.ndarray
    root: np.ndarray
    slopes: np.ndarray  # R dM R' for each parameter
    square: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    damped: np.ndarray
    inverse: np.ndarray  # the root of the Hessian's inverse
    step: np.ndarray
    trial: np.ndarray
    held: np.ndarray


@jit
def fit_strata(batch: Batch, groups: Groups, out: Estimates) -> None:
    rank, first, size = len(batch.z), 0, out.errors.shape[1] - (not groups.intercepts)
    x, lower = np.zeros(size), np.full(size, _GROUP_FLOOR)
    if groups.intercepts:
        lower[0], lower[1] = _RESIDUAL_FLOOR, 0.0
    while first < batch.pattern.size:
        observed, q, filler = pattern_basis(batch, first, groups.order)
        starts = runs(groups.codes, observed)
        if groups.intercepts:
            strata, slots = by_size(starts, filler)
        else:
            strata, slots = by_group(starts, groups.codes, observed, filler), starts[:0]
        values, work = np.empty((rank + 1, strata.edges[-1])), _workspace(strata, rank, size)
        for k in range(rank):
            for i in range(observed.size):
                values[k, i] = q[k, i]
            add_column(values, k, starts, slots, strata)
        j = first
        while j < batch.pattern.size and batch.pattern[j] == batch.pattern[first]:
            for i in range(observed.size):
                values[rank, i] = batch.residuals[j, observed[i]]
            add_column(values, rank, starts, slots, strata)
            place = batch.place[j]
            if not _start(strata, groups.intercepts, rank, lower, x):
                out.failure[place] = NO_RESIDUAL_DF
            elif not _minimise(strata, lower, x, work):
                out.failure[place] = NOT_CONVERGED
            elif groups.intercepts and x[0] <= lower[0]:
                out.failure[place] = ZERO_SCALE
            else:
                keep_coefficients(batch, j, work.root, out)
                _keep(strata, x, lower, work, slots.size / observed.size, out, place)
                if groups.intercepts:
                    _keep_caution(strata, work, out.caution[place])
            j += 1
        first = j


@jit
def _workspace(strata: Strata, rank: int, size: int) -> _Work:
    n, packed, pairs = strata.counts.size, strata.filler.size, size * (size + 1) // 2
    return _Work(
        np.zeros(n),
        np.zeros((n, size)),
        np.zeros(packed),
        np.zeros(packed),
        np.zeros((size, packed)),
        np.zeros((rank + 2, rank + 1)),
        np.zeros(size),
        np.zeros(pairs),
        np.zeros(pairs),
        np.zeros(pairs),
        np.zeros(size),
        np.zeros(size),
        np.zeros(size, np.bool_),
    )


@leaf
def _start(strata: Strata, intercepts: bool, rank: int, lower: np.ndarray, x: np.ndarray) -> bool:
    """From the mean squares of the residuals. False if some variance has no degrees of freedom."""
    between = between_df = 0.0
    x[:] = 0.0
    for c in range(strata.counts.size):
        df, squares = strata.counts[c], strata.grams[c, -1]
        for k in range(rank):
            df -= row(strata.grams[c], k)[k]
        if intercepts and c > 0:
            between, between_df = between + squares, between_df + df
        elif df < 1e-6:
            return False
        else:
            x[strata.own[c]] = max(np.log(squares / df), lower[strata.own[c]])
    if intercepts:
        x[1] = max(np.log(between / between_df) - x[0], 0.0)
    return not intercepts or between_df > 1e-6


@leaf
def _deviance(strata: Strata, x: np.ndarray, work: _Work) -> float:
    rank, deviance = work.square.shape[1] - 1, 0.0
    work.total[:] = 0.0
    add_scaled(1.0, strata.filler, work.total)
    for c in range(strata.counts.size):
        variance = np.exp(x[strata.own[c]]) * (1 + strata.ratio[c] * np.expm1(x[-1]))
        work.weights[c] = 1 / variance
        deviance += strata.counts[c] * np.log(variance)
        add_scaled(work.weights[c], strata.grams[c], work.total)
    if not inverse_root(work.total, work.root, work.square[0]):
        return np.inf
    return deviance + log_determinant(work.root, rank) + 1 / work.root[-1] ** 2


@leaf
def _differentiate(strata: Strata, x: np.ndarray, work: _Work) -> None:
    """The exact gradient and Hessian, where the deviance was last evaluated."""
    rank, root, rss, jacobian = work.square.shape[1] - 1, work.root, 1 / work.root[-1] ** 2, work.jacobian
    # The derivative of log|M[:rank, :rank]| + rss with respect to the packed M.
    work.total[:] = 0.0
    for a in range(rank + 1):
        add_column_products(root, a, a, rank, 2.0, row(work.total, a))
        add_column_products(root, a, rank, rank + 1, 2 * rss, row(work.total, a))
        row(work.total, a)[a] /= 2
    work.gradient[:], work.hessian[:], jacobian[:] = 0.0, 0.0, 0.0
    for c in range(strata.counts.size):
        own, used = strata.own[c], work.weights[c] * dot(work.total, strata.grams[c])
        share = strata.ratio[c] * np.exp(x[-1]) / (1 + strata.ratio[c] * np.expm1(x[-1]))
        jacobian[c, own] = 1.0
        jacobian[c, -1] += share
        add_scaled(strata.counts[c] - used, jacobian[c], work.gradient)
        for k in range(x.size):
            add_scaled(used * jacobian[c, k], jacobian[c, : k + 1], row(work.hessian, k))
        work.hessian[-1] += share * (1 - share) * (strata.counts[c] - used)
    for k in range(x.size):
        work.total[:] = 0.0
        for c in range(strata.counts.size):
            if jacobian[c, k]:
                add_scaled(-work.weights[c] * jacobian[c, k], strata.grams[c], work.total)
        congruence(root, work.total, work.slopes[k], work.square)
        for other in range(k + 1):
            one, two, inner = work.slopes[k], work.slopes[other], rank * (rank + 1) // 2
            curvature = 2 * dot(one[:inner], two) + 2 * rss * dot(one[inner:-1], two[inner:])
            for i in range(rank):
                curvature -= row(one, i)[i] * row(two, i)[i]
            row(work.hessian, k)[other] -= curvature


@leaf
def _newton_step(x: np.ndarray, lower: np.ndarray, work: _Work) -> tuple[float, bool]:
    """Set the step to be subtracted. Returns the Newton decrement, and whether the Hessian was positive."""
    for k in range(x.size):
        absent = row(work.hessian, k)[k] == 0 and work.gradient[k] == 0
        work.held[k] = absent or (x[k] <= lower[k] and work.gradient[k] > 1e-7)
        if work.held[k]:
            work.gradient[k] = 0.0
    damping = 0.0
    while damping < 1e12:
        for k in range(x.size):
            for other in range(k + 1):
                free = not (work.held[k] or work.held[other])
                row(work.damped, k)[other] = row(work.hessian, k)[other] if free else 0.0
            row(work.damped, k)[k] += damping + work.held[k]
        if inverse_root(work.damped, work.inverse, work.step):
            return solve_with_root(work.inverse, work.gradient, work.step), damping == 0
        damping = max(4 * damping, 1e-7)
    return np.nan, False


@leaf
def _minimise(strata: Strata, lower: np.ndarray, x: np.ndarray, work: _Work) -> bool:
    """Projected Newton steps. On success, `work` describes the minimum."""
    deviance, before = _deviance(strata, x, work), np.inf
    for _ in range(_ITERATIONS):
        if not deviance < np.inf:
            return False
        _differentiate(strata, x, work)
        decrement, convex = _newton_step(x, lower, work)
        # Progress stalls at the rounding errors, and where a variance slides towards zero.
        if convex and (decrement < 1e-13 or 0.25 * before < decrement < 1e-6):
            return _well_determined(work)
        before, length = decrement, 1.0
        for k in range(x.size):
            length = min(length, _LONGEST_STEP / abs(work.step[k]))
        for _ in range(30):
            for k in range(x.size):
                work.trial[k] = max(x[k] - length * work.step[k], lower[k])
            found = _deviance(strata, work.trial, work)
            if found <= deviance or (convex and length == 1 and decrement < 1e-3):
                break
            length /= 2
        deviance = found
        for k in range(x.size):
            x[k] = work.trial[k]
    return False


@leaf
def _well_determined(work: _Work) -> bool:
    """False on a ridge, where the gaps leave two variances that can't be told apart."""
    smallest = 1.0
    for k in range(work.step.size):
        smallest = min(smallest, 1 / (row(work.inverse, k)[k] ** 2 * row(work.damped, k)[k]))
    return smallest > 1e-8


@leaf
def _keep(
    strata: Strata, x: np.ndarray, lower: np.ndarray, work: _Work, per_row: float, out: Estimates, place: int
) -> None:
    """`per_row` is the number of random intercepts over the number of rows."""
    packed = out.errors.shape[2]
    for a in range(x.size):
        for k in range(a + 1):
            if not work.held[k]:  # the parameters' covariance is twice the inverse Hessian
                add_scaled(2**0.5 * row(work.inverse, a)[k], work.slopes[k, :packed], out.errors[place, a])
        if x[a] <= lower[a] or work.step[a] > 0.5:
            out.boundary[place] = 1
    if per_row:
        out.residual[place] = np.exp(x[0])
        out.components[place, 0] = np.exp(x[0]) * np.expm1(x[1]) * per_row
        return
    out.residual[place] = 0.0
    for c in range(strata.counts.size):
        own = strata.own[c]
        out.components[place, own] = np.exp(x[own])
        if work.step[own] > 0.5 or x[own] <= lower[own]:
            out.components[place, own] = 0.0
            add_scaled(-1.0, work.slopes[own, :packed], out.errors[place, -1])
        out.residual[place] += np.exp(x[own]) * strata.counts[c] / strata.edges[-1]


@leaf
def _keep_caution(strata: Strata, work: _Work, out: np.ndarray) -> None:
    """For the one parameter beside the scale, with exact derivatives (see `reml_caution`)."""
    rank, slope, curvature = work.square.shape[1] - 1, work.slopes[-1], work.total
    df, level, information = -float(rank), 0.0, 0.0
    curvature[:] = 0.0
    for c in range(strata.counts.size):
        count, share = strata.counts[c], work.jacobian[c, -1]
        df, level, information = df + count, level + count * share, information + count * share**2
        add_scaled(work.weights[c] * share**2, strata.grams[c], curvature)
    congruence(work.root, curvature, curvature, work.square)
    for i in range(rank):
        own = row(slope, i)
        df, level = df + row(strata.filler, i)[i], level + own[i]
        information += 2 * dot(own, own) - own[i] ** 2 - 2 * row(curvature, i)[i]
    deviation = np.sqrt(2 / max(information - level**2 / df, 1e-3))
    for k in range(slope.size):
        slope[k] *= deviation
        curvature[k] *= deviation**2
    add_direction(slope, level * deviation, df, work.square, out[0], out[-1])
    finish(curvature, df, rank, out)
