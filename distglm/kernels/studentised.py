"""Statistics of shuffled designs whose errors allow for unequal variances or for clusters.

The arguments are those of `shuffled_fits.gappy_statistics`. In an orthonormal basis the tested coefficients
are a = X'y, and their covariance V is a sum over groups of rows.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.shuffled_fits import ROUNDING, reduced_root, shuffled_grams
from distglm.kernels.triangular import add_scaled, dot, inverse_root, row, solve_with_root

WELCH, CR1, HC0, HC1, HC2, HC3 = range(6)
ESTIMATORS = {"Welch": WELCH, "CR1": CR1, "HC0": HC0, "HC1": HC1, "HC2": HC2, "HC3": HC3}
_NO_FREEDOM = 1e-9


@jit
def studentised_statistics(
    designs: np.ndarray,
    residuals: np.ndarray,
    n_tested: int,
    joint: bool,
    pattern: np.ndarray,
    seen: np.ndarray,
    gaps: np.ndarray,
    used: np.ndarray,
    estimator: int,
    groups: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`groups` is (n_shuffles, n_obs): each row's variance group or cluster."""
    n_shuffles, width, n_obs = designs.shape
    out, dfs = np.full((n_shuffles, len(residuals)), np.nan), np.ones((n_shuffles, len(residuals)))
    n_groups, packed, counts = groups.max() + 1, n_tested * (n_tested + 1) // 2, seen.sum(axis=1)
    root, coef, basis = np.empty(width * (width + 1) // 2), np.empty(width), np.empty((width, n_obs))
    left, spare, freedom = np.empty(n_obs), np.empty(n_obs), np.empty(n_groups)
    sums, small = np.empty((n_tested, n_groups)), np.empty((3, packed))
    shapes = np.empty((n_groups if estimator == WELCH else 0, n_tested, n_tested))
    tested, effects = basis[width - n_tested :], coef[width - n_tested :]
    starts = np.searchsorted(pattern, np.arange(len(seen) + 1))
    for k in range(n_shuffles):
        by_row = np.ascontiguousarray(designs[k].T)
        for number in range(len(seen)):
            if starts[number] == starts[number + 1]:
                continue
            one = slice(number, number + 1)
            rank = reduced_root(
                shuffled_grams(designs[k], by_row, gaps[one], used, counts[one])[0], root, n_tested, coef
            )
            if rank < 0 or counts[number] <= rank:
                continue
            _own_basis(designs[k], root, seen[number], basis, spare)
            factor, df = _prepare(estimator, tested, groups[k], seen[number], rank, spare, freedom, shapes)
            for j in range(starts[number], starts[number + 1]):
                _fit(basis, residuals[j], coef, left)
                if estimator == WELCH:
                    out[k, j], dfs[k, j] = _welch(
                        effects, left, groups[k], freedom, shapes, joint, sums[0], small
                    )
                else:
                    _sandwich(estimator, tested, left, spare, groups[k], sums, small[0])
                    out[k, j], dfs[k, j] = _wald(effects, factor, joint, small), df
    return out, dfs


@leaf
def _own_basis(
    design: np.ndarray, root: np.ndarray, seen: np.ndarray, basis: np.ndarray, spare: np.ndarray
) -> None:
    """An orthonormal basis over the rows seen, and 1 - h for each of them in `spare`."""
    for i in range(seen.size):
        spare[i] = seen[i]
    for c in range(len(design)):
        basis[c] = 0.0
        for other in range(c + 1):
            add_scaled(row(root, c)[other], design[other], basis[c])
        for i in range(seen.size):
            basis[c, i] *= seen[i]
            spare[i] -= basis[c, i] ** 2


@leaf
def _prepare(
    estimator: int,
    tested: np.ndarray,
    groups: np.ndarray,
    seen: np.ndarray,
    rank: int,
    spare: np.ndarray,
    freedom: np.ndarray,
    shapes: np.ndarray,
) -> tuple[float, float]:
    """What all outcomes of a pattern share. Returns the factor on V, and df. `spare` becomes weights, for HC."""
    n = 0
    freedom[:], shapes[:] = 0.0, 0.0
    for i in range(seen.size):
        n += seen[i]
        freedom[groups[i]] += spare[i] if estimator == WELCH else seen[i]
    if estimator == WELCH:
        for a in range(len(tested)):
            for b in range(len(tested)):
                for i in range(seen.size):
                    shapes[groups[i], a, b] += tested[a, i] * tested[b, i]
    elif estimator == CR1:
        n_clusters = 0
        for size in freedom:
            n_clusters += size > 0
        return n_clusters / (n_clusters - 1) * (n - 1) / (n - rank), max(n_clusters - 1.0, 1.0)
    else:
        for i in range(seen.size):
            inverse = 1 / spare[i] if spare[i] > _NO_FREEDOM else 0.0
            spare[i] = inverse**2 if estimator == HC3 else inverse if estimator == HC2 else 1.0
    return n / (n - rank) if estimator == HC1 else 1.0, float(n - rank)


@leaf
def _fit(basis: np.ndarray, values: np.ndarray, coef: np.ndarray, left: np.ndarray) -> None:
    for i in range(values.size):
        left[i] = values[i]
    for c in range(len(basis)):
        coef[c] = dot(basis[c], values)
        add_scaled(-coef[c], basis[c], left)


@leaf
def _sandwich(
    estimator: int,
    tested: np.ndarray,
    left: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    for a in range(len(tested)):
        if estimator == CR1:
            scores[a] = 0.0
            for i in range(left.size):
                scores[a, groups[i]] += tested[a, i] * left[i]
        for b in range(a + 1):
            total = dot(scores[a], scores[b]) if estimator == CR1 else 0.0
            for i in range(0 if estimator == CR1 else left.size):
                total += tested[a, i] * tested[b, i] * weights[i] * left[i] ** 2
            row(out, a)[b] = total


@leaf
def _wald(effects: np.ndarray, factor: float, joint: bool, small: np.ndarray) -> float:
    """From the packed V / factor in small[0]. The root of its inverse is left in small[1]."""
    for a in range(effects.size):
        row(small[0], a)[a] += ROUNDING  # so that exact fits tie with each other
    work = small[2, : effects.size]
    if not inverse_root(small[0], small[1], work):
        return np.nan
    if joint:
        return solve_with_root(small[1], effects, work) / (factor * effects.size)
    return effects[0] * small[1, 0] / np.sqrt(factor)


@leaf
def _welch(
    effects: np.ndarray,
    left: np.ndarray,
    groups: np.ndarray,
    freedom: np.ndarray,
    shapes: np.ndarray,
    joint: bool,
    variances: np.ndarray,
    small: np.ndarray,
) -> tuple[float, float]:
    """Johansen's statistic and df, which are Welch's for two groups and for one-way designs."""
    size = effects.size
    variances[:], small[0] = 0.0, 0.0
    for i in range(left.size):
        variances[groups[i]] += left[i] ** 2
    for g in range(freedom.size):
        known = freedom[g] > _NO_FREEDOM
        variances[g] = variances[g] / freedom[g] if known else 0.0
        for a in range(size):
            if not known and shapes[g, a, a] > _NO_FREEDOM:
                return np.nan, 1.0
            add_scaled(variances[g], shapes[g, a, : a + 1], row(small[0], a))
    wald, spread = _wald(effects, 1.0, joint, small), 0.0
    for g in range(freedom.size):
        trace = squares = 0.0
        for a in range(size):
            for b in range(size):
                share = 0.0
                for c in range(a + 1):
                    share += variances[g] * row(small[1], a)[c] * dot(row(small[1], b), shapes[g, c])
                trace, squares = trace + share * (a == b), squares + share**2
        spread += (trace**2 + squares) / (2 * max(freedom[g], _NO_FREEDOM))
    return wald / (1 + 2 * spread * (size - 1) / (size * (size + 2))), size * (size + 2) / (3 * spread)
