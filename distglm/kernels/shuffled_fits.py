"""t and F for many shuffled designs at once, in float64, with sums whose order never depends on the panel.

`designs` is (n_shuffles, n_columns, n_obs): orthonormal, with the tested columns last. `residuals` is
(n_outcomes, n_obs): of unit length, and zero in gaps. Statistics are (n_shuffles, n_outcomes), and NaN
where a shuffle leaves nothing to test.
"""

import numpy as np

from distglm.kernels.bordered import factorise
from distglm.kernels.gaps import pattern_grams
from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import BLOCK, add_product, aligned_zeros
from distglm.kernels.triangular import combine_rows, dot, rotate, row
from distglm.kernels.vectors import LANES

TILE = 4 * BLOCK  # outcomes
_DEPTH = 256  # observations at a time
_CANCELLED = 1e-4  # a smaller residual share is computed from the residuals themselves
ROUNDING = 1e-26  # of the sum of squares
_LOST_PIVOT = 1e-10
_CLEAR_PIVOT = 0.01  # of what the number of rows would give
_WIDEST = 64  # design whose equations for a vector of outcomes stay in the cache


@leaf
def _tile_products(flat: np.ndarray, residuals: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    """out = flat @ residuals.T, for up to TILE outcomes."""
    out[:] = 0.0
    for start in range(0, flat.shape[1], _DEPTH):
        depth = min(_DEPTH, flat.shape[1] - start)
        for left in range(0, len(residuals), BLOCK):
            for j in range(min(BLOCK, len(residuals) - left)):
                values = residuals[left + j, start:]
                for i in range(depth):
                    work[i, j] = values[i]
            add_product(flat, start, work[:depth], out, left)


@leaf
def _ratio(last: float, explained: float, rss: float, n_tested: int, df: float, joint: bool) -> float:
    """From the last tested projection, the sum of all their squares, and the residual sum of squares."""
    if rss < ROUNDING:  # exact fits tie with each other
        rss = ROUNDING if explained > 100 * ROUNDING else np.nan
    return explained * df / (n_tested * rss) if joint else last * np.sqrt(df / rss)


@leaf
def _true_rss(design: np.ndarray, coef: np.ndarray, values: np.ndarray, seen: np.ndarray) -> float:
    total = 0.0
    for i in range(values.size):
        residual = values[i]
        for c in range(len(design)):
            residual -= coef[c] * design[c, i]
        total += residual**2 if seen.size == 0 or seen[i] else 0.0
    return total


@leaf
def one_statistic(
    design: np.ndarray, values: np.ndarray, n_tested: int, df: float, joint: bool, coef: np.ndarray
) -> float:
    """For one shuffle and one outcome without gaps. `coef` is workspace."""
    for c in range(len(design)):
        coef[c] = dot(design[c], values)
    rss, tested = 1 - dot(coef, coef), coef[len(design) - n_tested :]
    if rss < _CANCELLED:
        rss = _true_rss(design, coef, values, coef[:0])
    return _ratio(coef[-1], dot(tested, tested), rss, n_tested, df, joint)


@jit
def complete_statistics(
    designs: np.ndarray, residuals: np.ndarray, n_tested: int, df: float, joint: bool
) -> np.ndarray:
    n_shuffles, width, n_obs = designs.shape
    flat, out = designs.reshape(-1, n_obs), np.empty((n_shuffles, len(residuals)))
    work, products, coef = aligned_zeros(_DEPTH, BLOCK), aligned_zeros(len(flat), TILE), np.empty(width)
    rss, explained = np.empty(TILE), np.empty(TILE)
    for first in range(0, len(residuals), TILE):
        tile = residuals[first : first + TILE]
        _tile_products(flat, tile, work, products)
        for k in range(n_shuffles):
            own, found = products[k * width : (k + 1) * width], out[k, first : first + TILE]
            if _conclude(own, n_tested, df, joint, rss, explained, found):
                for j in range(len(tile)):
                    if rss[j] < _CANCELLED:
                        found[j] = one_statistic(designs[k], tile[j], n_tested, df, joint, coef)
    return out


@leaf
def _conclude(
    products: np.ndarray,
    n_tested: int,
    df: float,
    joint: bool,
    rss: np.ndarray,
    explained: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill `out`, and count the residual sums of squares that cancelled."""
    width, cancelled = len(products), 0
    rss[:], explained[:] = 1.0, 0.0
    for c in range(width):
        tested = 1.0 if c >= width - n_tested else 0.0
        for j in range(out.size):
            rss[j] -= products[c, j] ** 2
            explained[j] += tested * products[c, j] ** 2
    last = products[width - 1]
    for j in range(out.size):
        out[j] = explained[j] * df / (n_tested * rss[j]) if joint else last[j] * np.sqrt(df / rss[j])
        cancelled += rss[j] < _CANCELLED
    return cancelled


@leaf
def reduced_root(gram: np.ndarray, root: np.ndarray, n_tested: int) -> int:
    """The packed K for which K @ design is orthonormal, with a zero row for each column that adds nothing.

    Returns the rank, or -1 if a tested column is among those. The columns had unit length before the gaps.
    """
    rank, size = 0, int((2 * gram.size) ** 0.5)
    for i in range(size):
        column, new = row(gram, i), row(root, i)
        pivot = column[i] - rotate(root, column, i, new)
        factor = 1 / np.sqrt(pivot)
        combine_rows(root, new, i, -factor, new)
        new[i] = factor
        # Rounding errors grow with the weights of the combination that is left.
        if pivot > _LOST_PIVOT and dot(new, new) < 1e14:
            rank += 1
        elif i >= size - n_tested:
            return -1
        else:
            new[:] = 0.0
    return rank


@jit
def gappy_statistics(
    designs: np.ndarray,
    residuals: np.ndarray,
    n_tested: int,
    joint: bool,
    pattern: np.ndarray,
    seen: np.ndarray,
    gaps: np.ndarray,
    used: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Statistics and df. Outcomes are sorted by `pattern`, a row of `seen` and, as bits, of `gaps`."""
    n_shuffles, width, n_obs = designs.shape
    flat, by_row = designs.reshape(-1, n_obs), np.ascontiguousarray(designs.transpose(0, 2, 1))
    out, dfs = np.full((n_shuffles, len(residuals)), np.nan), np.ones((n_shuffles, len(residuals)))
    work, products, counts = aligned_zeros(_DEPTH, BLOCK), aligned_zeros(len(flat), TILE), seen.sum(axis=1)
    root, cross, rotated = np.empty(width * (width + 1) // 2), np.empty(width), np.empty(width)
    tested, whole, mostly_seen = rotated[width - n_tested :], np.zeros(root.size), 2 * counts > n_obs
    equations = aligned_zeros(root.size + width + 1 if width <= _WIDEST else 0, LANES)
    for first in range(0, len(residuals), TILE):
        tile, own = residuals[first : first + TILE], pattern[first : first + TILE]
        low, high = own[0], own[-1] + 1
        _tile_products(flat, tile, work, products)
        for k in range(n_shuffles):
            for c in range(width):  # Smith's method may have zeroed a column
                row(whole, c)[c] = dot(designs[k, c], designs[k, c])
            grams, rank, solved = (
                pattern_grams(by_row[k], whole, gaps[low:high], used, mostly_seen[low:high]),
                0,
                -1,
            )
            crosses, found = products[k * width : (k + 1) * width], (out[k, first:], dfs[k, first:])
            _clear_statistics(grams, own, crosses, counts, n_obs, n_tested, joint, equations, *found)
            for j in range(len(tile)):
                if not np.isnan(out[k, first + j]):
                    continue
                if own[j] != solved:
                    rank, solved = reduced_root(grams[own[j] - low], root, n_tested), own[j]
                df = counts[own[j]] - rank
                if rank < 0 or df < 1:
                    continue
                for c in range(width):
                    cross[c] = crosses[c, j]
                rss = 1 - rotate(root, cross, width, rotated)
                if rss < _CANCELLED:
                    combine_rows(root, rotated, width, 1.0, cross)
                    rss = _true_rss(designs[k], cross, tile[j], seen[own[j]])
                out[k, first + j] = _ratio(rotated[-1], dot(tested, tested), rss, n_tested, df, joint)
                dfs[k, first + j] = df
    return out, dfs


@leaf
def _clear_statistics(
    grams: np.ndarray,
    pattern: np.ndarray,
    crosses: np.ndarray,
    counts: np.ndarray,
    n_obs: int,
    n_tested: int,
    joint: bool,
    equations: np.ndarray,
    out: np.ndarray,
    dfs: np.ndarray,
) -> None:
    """Fill in a vector of outcomes at a time, but for any whose gaps nearly lose a column or leave no residual."""
    width, packed = len(crosses), grams.shape[1]
    for first in range(0, pattern.size if len(equations) else 0, LANES):
        for lane in range(LANES):
            j = min(first + lane, pattern.size - 1)
            gram = grams[pattern[j] - pattern[0]]
            for k in range(packed):
                equations[k, lane] = gram[k]
            for c in range(width):
                equations[packed + c, lane] = crosses[c, j]
            equations[packed + width, lane] = 1.0
        factorise(equations, width + 1)
        for lane in range(min(LANES, pattern.size - first)):
            n, rss, explained = counts[pattern[first + lane]], equations[packed + width, lane], 0.0
            clear = n > width and rss >= _CANCELLED
            for c in range(width):
                clear &= equations[c * (c + 3) // 2, lane] ** 2 * _CLEAR_PIVOT * n < n_obs
            for c in range(width - n_tested, width):
                explained += equations[packed + c, lane] ** 2
            if clear:
                last, df = equations[packed + width - 1, lane], n - width
                out[first + lane], dfs[first + lane] = _ratio(last, explained, rss, n_tested, df, joint), df
