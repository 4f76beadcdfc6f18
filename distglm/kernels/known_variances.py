"""Effects with known variances v: weights 1 / (v + tau2), with the between-subject variance tau2 by REML."""

import numpy as np

from distglm.errors import DistGLMError
from distglm.kernels import least_squares, observations
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast, ExactNull
from distglm.kernels.jit import inline, jit, leaf
from distglm.kernels.products import BLOCK, add_gram, aligned_zeros, padded
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.kernels.triangular import add_scaled, dot, inverse_root, multiply_lower, row, solve_with_root
from distglm.kernels.vectors import LANES, lane_sum, load, splat, store

_SCAN_RATIO = 2.0  # between the smallest total variances at which the likelihood's slope is looked at
_TOLERANCE = 1e-11
_MAX_STEPS = 100
# Rows of an outcome's workspace.
_VARIANCE, _WEIGHT, _RESIDUAL = range(3)


def effects_of(y: np.ndarray) -> np.ndarray:
    """From (n_obs, n_outcomes, 2) effects and variances. A variance of 0 is how programs mark no estimate."""
    effect, variance = y[..., 0], y[..., 1]
    return np.where((variance > 0) & (variance < np.inf), effect, np.nan)


def fit_panel(rows: Rows, y: np.ndarray, noise: float, between: bool) -> tuple[Solution, None]:
    """Knapp and Hartung's covariance if `between`, else that of fixed effects."""
    if (negative := (y[..., 1] < 0) & (rows.scale > 0)[:, None]).any():
        raise DistGLMError(f"Variances must not be negative, but one is {y[..., 1][negative][0]:g}.")
    effects = effects_of(y)
    start = least_squares.fit_panel(rows, effects, noise)
    roots, status = start.gram_roots, start["status"]
    if not between:  # known variances need no residuals
        lost = np.where(np.isin(roots.pattern, roots.null_pattern), Status.NOT_ESTIMABLE, Status.OK)
        status = np.where(status == Status.NO_RESIDUAL_DF, lost, status).astype(np.int8)
    coef, table, sensitivity, (tau2, squares, q, typical) = _fit(
        np.ascontiguousarray(rows.z),
        rows.scale,
        np.ascontiguousarray(effects.T, float),
        np.ascontiguousarray(y[..., 1].T, float),
        start["coef"],
        start["shift"],
        roots.table,
        roots.pattern,
        np.flatnonzero(testable(status)),
        start["df"],
        between,
    )
    fitted = np.isfinite(squares)
    with np.errstate(all="ignore"):
        variance = squares / start["df"] if between else np.where(fitted, 1.0, np.nan)
    solution = start.with_covariance(table).with_values(
        coef=coef,
        variance=variance,
        status=np.where(testable(status) & ~fitted, np.int8(Status.NOT_CONVERGED), status),
        tau2=tau2,
        sensitivity=sensitivity,
        q=q,
        typical_variance=typical,
    )
    return solution, None


def satterthwaite_null(solution: Solution, contrast: Contrast) -> ExactNull:
    """Degrees of freedom that allow for the error of tau2: n - rank if the variances are equal, else fewer.

    With n - rank throughout, the far tail is too liberal, since a low tau2 trusts the precise rows too much.
    """
    roots = solution.roots["cov"]
    weights = contrast.orthonormal().weights
    df = _satterthwaite(roots.table, roots.pattern, solution["sensitivity"], weights)
    return ExactNull(np.minimum(np.maximum(df, 1), solution["df"]))


def residuals(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    return observations.residuals(rows, effects_of(y), solution)


def fitted(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    return observations.fitted(rows, effects_of(y), solution)


def weights(rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
    return observations.weights(rows, effects_of(y), solution) / (y[..., 1] + solution["tau2"])


@inline
def _combination(weights: np.ndarray, q: np.ndarray, i: int) -> tuple:
    """Of the first rows of q, for a block of observations from i on."""
    a = b = c = splat(0.0)
    for k in range(weights.size):
        factor = splat(weights[k])
        a, b, c = (
            a + factor * load(q, k, i),
            b + factor * load(q, k, i + LANES),
            c + factor * load(q, k, i + 2 * LANES),
        )
    return a, b, c


@leaf
def _solve(tau2: float, n: int, q: np.ndarray, work: np.ndarray, small: np.ndarray) -> tuple[float, float]:
    """The weighted fit, left in `work` and `small`. Returns y'PPy and the trace of P, equal at a maximum."""
    rank, width = len(q) - 1, padded(n)
    root, coef, trace = small[1], small[2, :rank], 0.0
    for i in range(width):
        work[_WEIGHT, i] = 1 / (work[_VARIANCE, i] + tau2)
        trace += work[_WEIGHT, i]
    gram = small[0]
    gram[:] = 0.0
    add_gram(q[:, :width], work[_WEIGHT : _WEIGHT + 1], gram)
    for a in range(rank):
        if row(gram, a)[a] == 0:  # a direction that the outcome's rows say nothing about
            row(gram, a)[a] = 1.0
    if not inverse_root(gram, root, coef):
        return np.nan, np.nan
    solve_with_root(root, row(gram, rank), coef)
    fitted = squares = splat(0.0)
    for i in range(0, width, BLOCK):
        for k in range(rank):
            for part, value in enumerate(_combination(row(root, k), q, i)):
                weighted = value * load(work, _WEIGHT, i + part * LANES)
                fitted = fitted + weighted * weighted
        for part, value in enumerate(_combination(coef, q, i)):
            residual = load(q, rank, i + part * LANES) - value
            store(work, _RESIDUAL, i + part * LANES, residual)
            weighted = residual * load(work, _WEIGHT, i + part * LANES)
            squares = squares + weighted * weighted
    return lane_sum(squares), trace - lane_sum(fitted)


@leaf
def _weighted_squares(n: int, work: np.ndarray) -> float:
    total = 0.0
    for i in range(n):
        total += work[_WEIGHT, i] * work[_RESIDUAL, i] ** 2
    return total


@leaf
def _slope(tau2: float, least: float, n: int, q: np.ndarray, work: np.ndarray, small: np.ndarray) -> float:
    """It has the sign of the likelihood's slope, and is linear in tau2 if the variances are equal."""
    squares, trace = _solve(tau2, n, q, work, small)
    return (squares / trace - 1) * (tau2 + least)


@leaf
def _deviance(tau2: float, n: int, q: np.ndarray, work: np.ndarray, small: np.ndarray) -> float:
    _solve(tau2, n, q, work, small)
    total = _weighted_squares(n, work)
    for i in range(n):
        total -= np.log(work[_WEIGHT, i])
    for a in range(len(q) - 1):
        total -= 2 * np.log(row(small[1], a)[a])
    return total


@leaf
def _between_variance(
    at_zero: float, spread: float, n: int, q: np.ndarray, work: np.ndarray, small: np.ndarray
) -> float:
    """The likelihood can have several maxima, so bracket each one below a bound on them all.

    `at_zero` is y'PPy / trace(P) at 0, and `spread` is least squares' residual variance.
    """
    least, most = np.inf, 0.0
    for i in range(n):
        least, most = min(least, work[_VARIANCE, i]), max(most, work[_VARIANCE, i])
    bound = 0.5 * (spread + np.sqrt(spread) * np.sqrt(spread + 4 * (most - least))) - least
    low, rising = 0.0, (at_zero - 1) * least
    best = 0.0 if rising <= 0 else np.nan
    while low <= bound or rising > 0:
        high = (low + least) * _SCAN_RATIO - least
        falling = _slope(high, least, n, q, work, small)
        if rising > 0 >= falling:
            a, at_a, b, at_b = low, rising, high, falling
            for _ in range(_MAX_STEPS):  # Anderson and Bjorck's false position
                new = b - at_b * (b - a) / (at_b - at_a)
                if not abs(new - b) > _TOLERANCE * (new + least):
                    b = new
                    break
                at_new = _slope(new, least, n, q, work, small)
                if (at_new > 0) == (at_b > 0):
                    shrink = 1 - at_new / at_b
                    at_a *= shrink if shrink > 0 else 0.5
                else:
                    a, at_a = b, at_b
                b, at_b = new, at_new
            if np.isnan(best) or _deviance(b, n, q, work, small) < _deviance(best, n, q, work, small):
                best = b
        low, rising = high, falling
    return best


@leaf
def _set_sensitivity(
    n: int, q: np.ndarray, work: np.ndarray, root: np.ndarray, whitened: np.ndarray, out: np.ndarray
) -> None:
    """The slope in tau2 of the whitened coefficients' covariance, over the root of trace(PP)."""
    weight, information = work[_WEIGHT, :n], 0.0
    for i in range(n):
        information += weight[i] ** 2
    for a in range(len(q) - 1):
        own = whitened[a, :n]
        own[:] = 0.0
        for b in range(a + 1):
            add_scaled(row(root, a)[b], q[b, :n], own)
        for i in range(n):
            own[i] *= weight[i]
            information -= 2 * weight[i] * own[i] ** 2
        for b in range(a + 1):
            row(out, a)[b] = dot(own, whitened[b])
            information += (1 if a == b else 2) * row(out, a)[b] ** 2
    for k in range(out.size):
        out[k] /= np.sqrt(max(information, _TOLERANCE * weight[0] ** 2))


@jit
def _satterthwaite(
    roots: np.ndarray, pattern: np.ndarray, sensitivity: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For several rows of weights, the harmonic mean over their principal directions."""
    size, rank = weights.shape
    df, unit, moved = np.empty(len(pattern)), np.empty((size, rank)), np.empty(rank)
    for j in range(len(pattern)):
        squares = 0.0
        for a in range(size):
            for k in range(rank):
                unit[a, k] = dot(row(roots[pattern[j]], k), weights[a])
            for b in range(a):
                add_scaled(-dot(unit[a], unit[b]), unit[b], unit[a])
            length = np.sqrt(dot(unit[a], unit[a]))
            for k in range(rank):
                unit[a, k] /= length
            for k in range(rank):
                entries = row(sensitivity[j], k)
                moved[k] = dot(entries, unit[a])
                add_scaled(unit[a, k], entries[:k], moved)
            for b in range(a + 1):
                squares += (1 if a == b else 2) * dot(moved, unit[b]) ** 2
        df[j] = size / squares
    return df


@jit
def _fit(
    z: np.ndarray,
    scale: np.ndarray,
    effects: np.ndarray,
    variances: np.ndarray,
    start: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,
    pattern: np.ndarray,
    which: np.ndarray,
    df: np.ndarray,
    between: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Coefficients; roots; sensitivities; and tau2, the weighted squares, Cochran's Q and the typical variance.

    Each outcome's least-squares residuals are refitted in the orthonormal basis q of its own rows, and kept as
    its last row. Infinite variances pad the rows to whole vectors.
    """
    (rank, n_obs), size = z.shape, len(effects)
    coef, table, found = start.copy(), np.full((size, roots.shape[1]), np.nan), np.full((4, size), np.nan)
    q, work = aligned_zeros(rank + 1, padded(n_obs)), aligned_zeros(_RESIDUAL + 1, padded(n_obs))
    own, small = np.empty((rank, n_obs)), np.zeros((3, roots.shape[1] + rank + 1))
    sensitivity = np.full((size, roots.shape[1] * between), np.nan)
    for j in which:
        n, root = 0, roots[pattern[j]]
        q[:], work[_VARIANCE] = 0.0, np.inf
        for i in range(n_obs):
            if scale[i] > 0 and not np.isnan(effects[j, i]):
                q[rank, n], work[_VARIANCE, n] = effects[j, i] - shift[j], variances[j, i]
                for a in range(rank):
                    own[a, n] = z[a, i]
                n += 1
        for a in range(rank):
            add_scaled(-start[j, a], own[a, :n], q[rank])
            for b in range(a + 1):
                add_scaled(row(root, a)[b], own[b, :n], q[a])
        squares, trace = _solve(0.0, n, q, work, small)
        tau2, cochran = 0.0, _weighted_squares(n, work)
        if between:
            spread = dot(q[rank, :n], q[rank]) / df[j]
            tau2 = _between_variance(squares / trace, spread, n, q, work, small)
            squares = _solve(tau2, n, q, work, small)[0]
        if np.isfinite(squares):
            for a in range(rank):
                add_scaled(small[2, a], row(root, a), coef[j])
            multiply_lower(small[1], root, table[j], rank)
            found[0, j], found[1, j] = tau2, _weighted_squares(n, work)
            if between:
                _set_sensitivity(n, q, work, small[1], own, sensitivity[j])
            if df[j] > 0:
                found[2, j], found[3, j] = cochran, df[j] / trace
    return coef, table, sensitivity, found
