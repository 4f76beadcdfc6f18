"""Per-outcome checks of a least-squares fit, as sums over rows that merge in order."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from distglm.kernels import distributions, moments, normality
from distglm.kernels.basis import Rows
from distglm.kernels.cautious_nulls import guarded
from distglm.kernels.chi_square import log_chi_square_tail
from distglm.kernels.influence import FULL_LEVERAGE, set_leverage, spread, studentized, weighted_residuals
from distglm.kernels.jit import jit, leaf
from distglm.kernels.moments import Moments
from distglm.kernels.normality import Redundancy
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.kernels.triangular import dot, row

TESTS = ("normality", "variance", "outlier")
_DEPENDENT = 1e-10  # of a column's squared length


@dataclass(frozen=True)
class Tally:
    """Of consecutive rows, with residuals in units of sigma. Each array has a row for every outcome.

    Attributes
    ----------
    powers
        The sums of the powers 0 to 4 of the standardised residuals.
    serial
        The first residual, the last, and the sum of squared steps between them.
    largest, where
        The standardised residual farthest from 0 and the largest Cook's distance times the rank; their rows.
    squares
        The moments for regressing the squared residuals on the predictors.
    """

    n_rows: int
    powers: np.ndarray
    serial: np.ndarray
    largest: np.ndarray
    where: np.ndarray
    squares: Moments


def check_panel(
    y: np.ndarray, solution: Solution, rows: Rows, redundancy: Redundancy
) -> dict[str, np.ndarray]:
    return finish(tally(rows, y, solution, redundancy), solution, redundancy)


def tally(rows: Rows, y: np.ndarray, solution: Solution, redundancy: Redundancy) -> Tally:
    roots, residuals = solution.gram_roots, weighted_residuals(rows, y, solution)
    z, order = np.ascontiguousarray(rows.z), np.argsort(roots.pattern, kind="stable")
    powers, serial, largest, where = _sweep(
        z, roots.table, roots.pattern, order, spread(solution)[2], residuals
    )
    # The variance is modelled on the predictors as they are, with a constant and without the weights.
    used = (rows.scale > 0).astype(float)
    predictors = np.divide(z, rows.scale, out=np.zeros_like(z), where=used > 0)[int(rows.centred) :]
    squares = moments.accumulate(Rows(np.vstack([used, predictors]), used, True), residuals.T)
    return Tally(len(y), powers, serial, largest, where, squares)


@jit
def _sweep(
    z: np.ndarray, roots: np.ndarray, pattern: np.ndarray, order: np.ndarray, sigma: np.ndarray, e: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """It replaces the residuals `e` by their squares, in units of sigma."""
    size, n_rows = e.shape
    powers, serial = np.zeros((size, 5)), np.zeros((size, 3))
    largest, where = np.zeros((size, 2)), np.zeros((size, 2))
    odds, stretch, current = np.empty(n_rows), np.empty(n_rows), -1
    for j in order:
        if pattern[j] != current:
            current = pattern[j]
            set_leverage(z, roots[current], stretch, odds)
            for i in range(n_rows):
                inflation = 1 / (1 - odds[i]) if odds[i] < FULL_LEVERAGE else np.nan
                odds[i], stretch[i] = odds[i] * inflation, np.sqrt(inflation)
        _sweep_one(e[j], 1 / sigma[j], stretch, odds, powers[j], serial[j], largest[j], where[j])
    return powers, serial, largest, where


@leaf
def _sweep_one(
    e: np.ndarray,
    unit: float,
    stretch: np.ndarray,
    odds: np.ndarray,
    powers: np.ndarray,
    serial: np.ndarray,
    largest: np.ndarray,
    where: np.ndarray,
) -> None:
    first = last = np.nan
    steps = count = sum1 = sum2 = sum3 = sum4 = farthest = top_square = top_cook = 0.0
    farthest_row = cook_row = 0
    for i in range(e.size):
        value = e[i] * unit
        e[i] = value * value
        if np.isnan(value):
            continue
        if np.isnan(first):
            first = last = value
        steps, last = steps + (value - last) ** 2, value
        r = value * stretch[i]
        if np.isnan(r):
            continue
        square = r * r
        count, sum1, sum2 = count + 1, sum1 + r, sum2 + square
        sum3, sum4 = sum3 + square * r, sum4 + square * square
        if square > top_square:
            top_square, farthest, farthest_row = square, r, i
        if square * odds[i] > top_cook:
            top_cook, cook_row = square * odds[i], i
    powers[0], powers[1], powers[2], powers[3], powers[4] = count, sum1, sum2, sum3, sum4
    serial[0], serial[1], serial[2] = first, last, steps
    largest[0], largest[1], where[0], where[1] = farthest, top_cook, farthest_row, cook_row


def merge(parts: list[Tally]) -> Tally:
    return reduce(_join, parts)


def _join(a: Tally, b: Tally) -> Tally:
    first = np.where(np.isnan(a.serial[:, 0]), b.serial[:, 0], a.serial[:, 0])
    last = np.where(np.isnan(b.serial[:, 1]), a.serial[:, 1], b.serial[:, 1])
    steps = a.serial[:, 2] + b.serial[:, 2] + np.nan_to_num(b.serial[:, 0] - a.serial[:, 1]) ** 2
    later = np.abs(b.largest) > np.abs(a.largest)
    return Tally(
        a.n_rows + b.n_rows,
        a.powers + b.powers,
        np.column_stack([first, last, steps]),
        np.where(later, b.largest, a.largest),
        np.where(later, b.where + a.n_rows, a.where),
        moments.merge([a.squares, b.squares]),
    )


def finish(total: Tally, solution: Solution, redundancy: Redundancy) -> dict[str, np.ndarray]:
    rank, df, sigma = spread(solution)
    count, (skewness, kurtosis) = total.powers[:, 0], normality.shape(total.powers)
    farthest = studentized(total.largest[:, 0], df)
    variance_stat, variance_df = _breusch_pagan(total.squares)
    log_p = [
        normality.log_p(skewness, kurtosis, count, df, redundancy),
        _breusch_pagan_log_p(variance_stat, variance_df, count, redundancy),
        np.minimum(distributions.log_t_tails(farthest, df - 1) + np.log(count), 0.0),
    ]
    values = {
        "durbin_watson": total.serial[:, 2] / df,
        "skewness": skewness,
        "excess_kurtosis": kurtosis - 3,
        "breusch_pagan": variance_stat,
        "breusch_pagan_df": variance_df,
        "max_studentized": farthest,
        "max_studentized_row": np.where(df > 1, total.where[:, 0], np.nan),
        "max_cooks_d": total.largest[:, 1] / rank,
        "max_cooks_d_row": total.where[:, 1].copy(),
        **distributions.p_values(np.column_stack(log_p)),
    }
    for each in values.values():
        each[np.isnan(sigma)] = np.nan
    own = np.where(np.isnan(sigma), Status.EXACT_FIT, Status.OK)
    status = np.where(testable(solution["status"]), own, solution["status"]).astype(np.int8)
    return {**values, "n": solution["n"], "status": status}


def _breusch_pagan(sums: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Koenker's n R^2 and its df; NaN where there is no predictor or the squared residuals are all equal."""
    explained, df = _beyond_the_mean(sums.gram, sums.pattern, sums.cross)
    n = sums.count[sums.pattern]
    total = sums.squares - sums.cross[:, 0] ** 2 / n
    return np.where((df > 0) & (total > 1e-16 * n), n * explained / total, np.nan), df


def _breusch_pagan_log_p(stat: np.ndarray, df: np.ndarray, n: np.ndarray, design: Redundancy) -> np.ndarray:
    """Chi-square, guarded against small groups: their correlated residuals, and one group's long tail."""
    size = max(design.lopsidedness, 1e-4) ** -2
    excess = np.sqrt(2 * stat / np.maximum(1 - stat / n, 0.5) / size)
    alone = log_chi_square_tail(size * (excess - np.log1p(excess)), np.ones_like(df))
    guard = np.maximum(log_chi_square_tail(stat / design.echo, df), alone + np.log(df / 4) / 2)
    return guarded(log_chi_square_tail(stat, df), np.minimum(guard, 0))


@jit
def _beyond_the_mean(
    grams: np.ndarray, pattern: np.ndarray, cross: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What the columns after the first explain, and their rank: by Cholesky, passing over dependent ones."""
    size = cross.shape[1]
    factors = np.zeros_like(grams)  # with the reciprocals on the diagonal
    for k in range(len(grams)):
        for a in range(size):
            given, new = row(grams[k], a), row(factors[k], a)
            for b in range(a):
                above = row(factors[k], b)
                new[b] = (given[b] - dot(above[:b], new)) * above[b]
            pivot = given[a] - dot(new[:a], new)
            new[a] = 1 / np.sqrt(pivot) if pivot > _DEPENDENT * row(grams[0], a)[a] else 0.0
    explained, rank, rotated = np.zeros(len(cross)), np.zeros(len(cross)), np.empty(size)
    for j in range(len(cross)):
        for a in range(size):
            own = row(factors[pattern[j]], a)
            rotated[a] = (cross[j, a] - dot(own[:a], rotated)) * own[a]
            if a and own[a]:
                explained[j], rank[j] = explained[j] + rotated[a] ** 2, rank[j] + 1
    return explained, rank
