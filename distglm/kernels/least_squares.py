"""Solve the normal equations of each outcome."""

from dataclasses import dataclass

import numpy as np

from distglm.kernels import orthogonal
from distglm.kernels.basis import Rows
from distglm.kernels.jit import leaf
from distglm.kernels.moments import Moments, accumulate
from distglm.kernels.orthogonal import Factored
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.status import Status
from distglm.kernels.triangular import inverse_root, lower_root, row, solve_with_root

# Beyond these limits, moments give fewer than about ten correct digits.
_MAX_VARIANCE_INFLATION = 1e5
_MIN_RESIDUAL_SHARE = 1e-5
_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Equations:
    """The normal equations' answers, which can't be trusted for the outcomes `doubtful`."""

    coef: np.ndarray
    rss: np.ndarray
    table: np.ndarray
    sound: np.ndarray
    lengths: np.ndarray
    doubtful: np.ndarray


def fit_panel(rows: Rows, y: np.ndarray, noise: float) -> Solution:
    """Fit outcomes whose rows are all at hand. `noise` is the relative rounding error of Z."""
    moments = accumulate(rows, y)
    equations = solve_equations(moments)
    which = equations.doubtful
    factored = orthogonal.factor(rows, y[:, which], moments.shift[which]) if which.size else None
    return conclude(moments, equations, factored, noise)


def solve_equations(moments: Moments) -> Equations:
    rank, n = moments.cross.shape[1], moments.count[moments.pattern]
    diagonal = moments.gram[0, np.cumsum(np.arange(1, rank + 1)) - 1]
    table, sound = np.empty_like(moments.gram), np.zeros(len(moments.gram), bool)
    _find_roots(
        moments.gram, diagonal, moments.count / max(moments.count[0], 1), table, sound, np.empty(rank)
    )
    coef, explained = np.empty_like(moments.cross), np.empty(n.size)
    _find_coefficients(table, moments.pattern, moments.cross, coef, explained)
    with np.errstate(invalid="ignore"):
        rss = moments.squares - explained
        cancels = (rss < _MIN_RESIDUAL_SHARE * moments.squares) & (n > rank)
    doubtful = np.isfinite(moments.squares) & (n > 0) & (cancels | ~sound[moments.pattern])
    return Equations(coef, rss, table, sound, np.sqrt(diagonal), np.flatnonzero(doubtful))


def conclude(
    moments: Moments,
    equations: Equations,
    factored: Factored | None,
    noise: float,
    absorbed: np.ndarray | int = 0,
) -> Solution:
    """`factored` is the QR of the doubtful outcomes, if there are any; `absorbed` counts further parameters."""
    coef, rss, which = equations.coef, equations.rss, equations.doubtful
    rank = coef.shape[1]
    roots = Roots(equations.table, moments.pattern, np.empty((0, rank)), np.empty(0, np.int32))
    if factored is not None:
        coef[which], rss[which], exact = _solve_factored(factored, equations.lengths, noise)
        roots = _overridden(roots, which, exact, equations.sound)
    own_rank = rank - np.bincount(roots.null_pattern, minlength=len(roots.table))[roots.pattern]
    return _summarise(moments, coef, rss, roots, own_rank + absorbed, noise)


@leaf
def _find_roots(
    grams: np.ndarray,
    diagonal: np.ndarray,
    share: np.ndarray,
    table: np.ndarray,
    sound: np.ndarray,
    work: np.ndarray,
) -> None:
    """Each pattern's root, and whether it is accurate. `share` is its fraction of the rows."""
    for j in range(len(grams)):
        if share[j] > 0 and inverse_root(grams[j], table[j], work):
            inflation = 0.0
            for i in range(diagonal.size):
                entries = row(table[j], i)
                for k in range(entries.size):
                    inflation += entries[k] ** 2 * diagonal[k]
            sound[j] = inflation * share[j] < _MAX_VARIANCE_INFLATION + diagonal.size
        else:
            table[j] = 0.0


@leaf
def _find_coefficients(
    table: np.ndarray, pattern: np.ndarray, cross: np.ndarray, coef: np.ndarray, explained: np.ndarray
) -> None:
    for j in range(len(cross)):
        explained[j] = solve_with_root(table[pattern[j]], cross[j], coef[j])


def _solve_factored(
    factored: Factored, lengths: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray, Roots]:
    """Coefficients, residual sums of squares and roots, by the pseudoinverse."""
    left, singular, right = np.linalg.svd(factored.triangle / lengths)
    seen = singular > max(1e-12, 16 * noise) * singular[:, :1]
    inverse = np.divide(1, singular, out=np.zeros_like(singular), where=seen)
    halves = inverse[:, :, None] * right / lengths
    coef, rss = np.empty_like(factored.rotated), factored.rss.copy()
    for number, members in orthogonal.members_by_pattern(factored.pattern):
        along = factored.rotated[members] @ left[number]
        coef[members] = along @ halves[number]
        rss[members] += np.square(along[:, ~seen[number]]).sum(axis=1)
    null = right[~seen] / lengths
    null /= np.linalg.norm(null, axis=1, keepdims=True)
    # With the zero rows last, the triangular root has exactly zero rows too.
    return coef, rss, Roots(lower_root(halves), factored.pattern, null, np.nonzero(~seen)[0].astype(np.int32))


def _overridden(roots: Roots, which: np.ndarray, exact: Roots, sound: np.ndarray) -> Roots:
    """Put the exact roots in the place of unsound ones."""
    old = roots.pattern[which]
    target = np.full(len(exact.table), -1, np.int32)
    target[exact.pattern] = np.where(sound[old], -1, old)
    table = roots.table.copy()
    table[target[target >= 0]] = exact.table[target >= 0]
    lost = target[exact.null_pattern] >= 0
    return Roots(table, roots.pattern, exact.null[lost], target[exact.null_pattern[lost]])


def _summarise(
    moments: Moments, coef: np.ndarray, rss: np.ndarray, roots: Roots, own_rank: np.ndarray, noise: float
) -> Solution:
    n, squares = moments.count[moments.pattern], moments.squares
    df = np.maximum(n - own_rank, 0)
    with np.errstate(all="ignore"):
        mean, tss, rounding = np.zeros(n.size), squares, (32 * noise) ** 2 * squares
        if np.any(moments.constant):
            mass = moments.gram[moments.pattern, 0]
            mean = moments.shift + moments.constant * moments.cross[:, 0] / mass
            tss = squares - moments.cross[:, 0] ** 2 / mass
            rounding = rounding + mass * (_EPSILON * mean / moments.constant) ** 2
        status = np.select(
            [
                n == 0,
                ~np.isfinite(squares),
                df == 0,
                squares == 0,
                rss <= rounding,
                np.isin(roots.pattern, roots.null_pattern),
            ],
            [
                Status.NO_DATA,
                Status.INFINITE,
                Status.NO_RESIDUAL_DF,
                Status.CONSTANT,
                Status.EXACT_FIT,
                Status.NOT_ESTIMABLE,
            ],
        ).astype(np.int8)
        failed = (status == Status.NO_DATA) | (status == Status.INFINITE)
        coef[failed] = np.nan
        rss = np.where(failed, np.nan, np.where((df == 0) | (rss <= rounding), 0.0, rss))
        variance = rss / df
        values = {
            "coef": coef,
            "shift": moments.shift,
            "variance": variance,
            "sigma": np.sqrt(variance),
            "r2": np.maximum(1 - rss / tss, 0),
            "n": n,
            "df": df.astype(float),
            "status": status,
            "rss": rss,
            "tss": tss,
            "mean": mean,
        }
    return Solution(values, {"cov": roots})
