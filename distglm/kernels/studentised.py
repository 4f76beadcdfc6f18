"""Statistics of shuffled designs from the residuals themselves: for unequal variances, clusters or absorbed levels.

In an orthonormal basis the tested coefficients are X'y, and their covariance V is a sum over groups of rows.
Outcomes with the same gaps share that basis, and are fitted BLOCK at a time, one in each lane of a vector.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.partition import centre_within
from distglm.kernels.products import BLOCK, add_gram, add_product, aligned_zeros
from distglm.kernels.shuffled_fits import ROUNDING, reduced_root
from distglm.kernels.triangular import add_scaled, dot, inverse_root, row, solve_with_root
from distglm.kernels.vectors import LANES, load, splat, store

POOLED, WELCH, CR1, HC0, HC1, HC2, HC3 = range(7)
ESTIMATORS = {None: POOLED, "Welch": WELCH, "CR1": CR1, "HC0": HC0, "HC1": HC1, "HC2": HC2, "HC3": HC3}
_NO_FREEDOM = 1e-9


@jit
def studentised_statistics(
    designs: np.ndarray,
    residuals: np.ndarray,
    n_tested: int,
    joint: bool,
    pattern: np.ndarray,
    seen: np.ndarray,
    estimator: int,
    groups: np.ndarray,
    levels: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """As `shuffled_fits.gappy_statistics`.

    `groups` is (n_shuffles, n_obs): each row's variance group or cluster. `levels` are those of an absorbed
    factor, or empty, and `scale` is the root of each row's weight.
    """
    n_shuffles, width, n_obs = designs.shape
    out, dfs = np.full((n_shuffles, len(residuals)), np.nan), np.ones((n_shuffles, len(residuals)))
    n_groups, packed = groups.max() + 1, n_tested * (n_tested + 1) // 2
    bases, spare, freedom = (
        np.empty_like(designs),
        np.empty((n_shuffles, n_obs)),
        np.empty((n_shuffles, n_groups)),
    )
    shapes = np.empty((n_shuffles, n_groups if estimator == WELCH else 0, n_tested, n_tested))
    factors, shared_dfs, small, effects = (
        np.empty(n_shuffles),
        np.empty(n_shuffles),
        np.empty((3, packed)),
        np.empty(n_tested),
    )
    tile, left, coef = aligned_zeros(n_obs, BLOCK), aligned_zeros(n_obs, BLOCK), aligned_zeros(width, BLOCK)
    scores, sums = aligned_zeros(n_tested * n_groups, BLOCK), aligned_zeros(max(packed, n_groups), BLOCK)
    starts = np.searchsorted(pattern, np.arange(len(seen) + 1))
    for number in np.flatnonzero(starts[1:] > starts[:-1]):
        for k in range(n_shuffles):
            rank, n_levels = _own_basis(designs[k], n_tested, seen[number], levels, scale, bases[k], spare[k])
            factors[k], shared_dfs[k] = _prepare(
                estimator,
                bases[k, width - n_tested :],
                groups[k],
                seen[number],
                rank,
                n_levels,
                spare[k],
                freedom[k],
                shapes[k],
            )
        for first in range(starts[number], starts[number + 1], BLOCK):
            size = min(BLOCK, starts[number + 1] - first)
            tile[:, :size] = residuals[first : first + size].T
            for k in range(n_shuffles):
                if factors[k] == 0:
                    continue
                _fit(bases[k], tile, coef, left)
                _sums(estimator, bases[k, width - n_tested :], left, spare[k], groups[k], scores, sums)
                for j in range(size):
                    for a in range(n_tested):
                        effects[a] = -coef[width - n_tested + a, j]
                    if estimator == WELCH:
                        out[k, first + j], dfs[k, first + j] = _welch(
                            effects, sums[:, j], freedom[k], shapes[k], joint, small
                        )
                        continue
                    for a in range(n_tested):
                        for b in range(a + 1):
                            entry = a * (a + 1) // 2 + b
                            small[0, entry] = sums[0, j] * (a == b) if estimator == POOLED else sums[entry, j]
                    out[k, first + j], dfs[k, first + j] = (
                        _wald(effects, factors[k], joint, small),
                        shared_dfs[k],
                    )
    return out, dfs


@jit
def _own_basis(
    design: np.ndarray,
    n_tested: int,
    seen: np.ndarray,
    levels: np.ndarray,
    scale: np.ndarray,
    basis: np.ndarray,
    spare: np.ndarray,
) -> tuple[int, int]:
    """Set an orthonormal basis over the rows seen, and their 1 - h. Returns its rank (or -1) and the levels seen."""
    width, n_levels = len(design), 0
    for i in range(seen.size):
        spare[i] = seen[i]
    for c in range(width):
        for i in range(seen.size):
            basis[c, i] = design[c, i] * spare[i]
    if levels.size:
        mass = centre_within(basis, levels, scale * spare)
        for i in range(seen.size):
            spare[i] -= scale[i] ** 2 / mass[levels[i]] if seen[i] else 0.0
        n_levels = int(np.count_nonzero(mass))
    gram, root = np.zeros(width * (width + 1) // 2), np.empty(width * (width + 1) // 2)
    add_gram(basis, None, gram)
    rank = reduced_root(gram, root, n_tested)
    for c in range(width - 1 if rank >= 0 else -1, -1, -1):
        column, weights = basis[c], row(root, c)
        column *= weights[c]
        for other in range(c):
            add_scaled(weights[other], basis[other], column)
        for i in range(seen.size):
            spare[i] -= column[i] ** 2
    return rank, n_levels


@leaf
def _prepare(
    estimator: int,
    tested: np.ndarray,
    groups: np.ndarray,
    seen: np.ndarray,
    rank: int,
    n_levels: int,
    spare: np.ndarray,
    freedom: np.ndarray,
    shapes: np.ndarray,
) -> tuple[float, float]:
    """A pattern's factor on V (0 if there is no test) and its df. For HC, `spare` becomes the rows' weights."""
    n = 0
    freedom[:], shapes[:] = 0.0, 0.0
    for i in range(seen.size):
        n += seen[i]
        freedom[groups[i]] += spare[i] if estimator == WELCH else seen[i]
    df = float(n - rank - n_levels)
    if rank < 0 or df < 1:
        return 0.0, 1.0
    if estimator == CR1:
        n_clusters = 0
        for size in freedom:
            n_clusters += size > 0
        if n_clusters <= len(tested):
            return 0.0, 1.0
        return n_clusters / (n_clusters - 1) * (n - 1) / df, n_clusters - 1.0
    for a in range(len(tested) if estimator == WELCH else 0):
        for b in range(len(tested)):
            for i in range(seen.size):
                shapes[groups[i], a, b] += tested[a, i] * tested[b, i]
    for i in range(seen.size):
        inverse = 1 / spare[i] if spare[i] > _NO_FREEDOM else 0.0
        spare[i] = inverse**2 if estimator == HC3 else inverse if estimator == HC2 else 1.0
    return 1 / df if estimator == POOLED else n / df if estimator == HC1 else 1.0, df


@leaf
def _fit(basis: np.ndarray, tile: np.ndarray, coef: np.ndarray, left: np.ndarray) -> None:
    """Set the residuals, and minus the coefficients."""
    coef[:] = 0.0
    add_product(basis, 0, tile, coef, 0)
    for j in range(0, BLOCK, LANES):
        for c in range(len(coef)):
            store(coef, c, j, splat(-1.0) * load(coef, c, j))
    for i in range(len(tile)):
        a, b, d = load(tile, i, 0), load(tile, i, LANES), load(tile, i, 2 * LANES)
        for c in range(len(coef)):
            weight = splat(basis[c, i])
            a, b, d = (
                a + weight * load(coef, c, 0),
                b + weight * load(coef, c, LANES),
                d + weight * load(coef, c, 2 * LANES),
            )
        store(left, i, 0, a)
        store(left, i, LANES, b)
        store(left, i, 2 * LANES, d)


@leaf
def _add_term(weight: float, first: np.ndarray, i: int, other: int, out: np.ndarray, place: int) -> None:
    """out[place] += weight * first[i] * first[other]"""
    for j in range(0, BLOCK, LANES):
        store(out, place, j, load(out, place, j) + splat(weight) * load(first, i, j) * load(first, other, j))


@leaf
def _sums(
    estimator: int,
    tested: np.ndarray,
    left: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each group's residual sum of squares; or for a sandwich, the packed V."""
    size = len(tested)
    if estimator in (POOLED, WELCH):
        out[:] = 0.0
        for i in range(len(left)):
            _add_term(1.0, left, i, i, out, groups[i])
        return
    out[: size * (size + 1) // 2] = 0.0
    scores[:] = 0.0
    for a in range(size):
        for i in range(len(left) if estimator == CR1 else 0):
            place = groups[i] * size + a
            for j in range(0, BLOCK, LANES):
                store(scores, place, j, load(scores, place, j) + splat(tested[a, i]) * load(left, i, j))
        for b in range(a + 1):
            place = a * (a + 1) // 2 + b
            if estimator == CR1:
                for start in range(0, len(scores), size):
                    _add_term(1.0, scores, start + a, start + b, out, place)
            else:
                for i in range(len(left)):
                    _add_term(tested[a, i] * tested[b, i] * weights[i], left, i, i, out, place)


@leaf
def _wald(effects: np.ndarray, factor: float, joint: bool, small: np.ndarray) -> float:
    """From the packed V / factor in small[0]. The root of its inverse is left in small[1]."""
    for a in range(effects.size):
        row(small[0], a)[a] = max(row(small[0], a)[a], ROUNDING)  # so that exact fits tie with each other
    work = small[2, : effects.size]
    if not inverse_root(small[0], small[1], work):
        return np.nan
    if joint:
        return solve_with_root(small[1], effects, work) / (factor * effects.size)
    return effects[0] * small[1, 0] / np.sqrt(factor)


@leaf
def _welch(
    effects: np.ndarray,
    squares: np.ndarray,
    freedom: np.ndarray,
    shapes: np.ndarray,
    joint: bool,
    small: np.ndarray,
) -> tuple[float, float]:
    """Johansen's statistic and df, which are Welch's for two groups and for one-way designs."""
    size = effects.size
    small[0] = 0.0
    for g in range(freedom.size):
        for a in range(size):
            if freedom[g] > _NO_FREEDOM:
                add_scaled(squares[g] / freedom[g], shapes[g, a, : a + 1], row(small[0], a))
            elif shapes[g, a, a] > _NO_FREEDOM:
                return np.nan, 1.0
    wald, spread = _wald(effects, 1.0, joint, small), 0.0
    for g in range(freedom.size):
        if freedom[g] <= _NO_FREEDOM:
            continue
        trace = total = 0.0  # of the group's share of V, and of its square
        for a in range(size):
            for b in range(size):
                share = 0.0
                for c in range(a + 1):
                    share += row(small[1], a)[c] * dot(row(small[1], b), shapes[g, c])
                share *= squares[g] / freedom[g]
                trace, total = trace + share * (a == b), total + share**2
        spread += (trace**2 + total) / (2 * freedom[g])
    return wald / (1 + 2 * spread * (size - 1) / (size * (size + 2))), size * (size + 2) / (3 * spread)
