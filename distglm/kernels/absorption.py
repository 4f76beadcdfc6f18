"""A factor that is absorbed: its levels' means are taken out of the design and the outcome, and never estimated."""

from dataclasses import dataclass, replace

import numpy as np

from distglm.kernels import least_squares, observations, orthogonal
from distglm.kernels.basis import Basis, Centring, Rows, triangular_factor
from distglm.kernels.jit import jit
from distglm.kernels.moments import accumulate, numeric
from distglm.kernels.solution import Solution
from distglm.kernels.triangular import row


@dataclass(frozen=True)
class Absorption:
    """`codes` numbers each row's level from 0. Rows are those of `design`."""

    codes: np.ndarray

    def centred(self, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """(n_obs, k) values less the weighted means of their observed rows in each level."""
        return _centre(numeric(y), scale, self.codes)[0]

    def design(self, x: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, Basis]:
        """X' centred within the levels, and its basis."""
        within, none = np.ascontiguousarray(self.centred(x.T, scale).T), np.zeros(len(x))
        lengths = np.linalg.norm(x * scale, axis=1)
        return within, Basis.of(Centring(none, none), triangular_factor(within * scale), lengths=lengths)

    def observed_design(self, rows: Rows, observed: np.ndarray) -> np.ndarray:
        """Z (n_obs, rank) centred again over the rows that an outcome has; 0 in the others."""
        scale = rows.scale * observed
        return self.centred(rows.by_row / np.where(observed, scale, np.inf)[:, None], scale) * scale[:, None]

    def leverage(self, rows: Rows, observed: np.ndarray) -> np.ndarray:
        """Each row's share of its level's mean."""
        weights = rows.scale**2 * observed
        return weights / np.maximum(np.bincount(self.codes, weights), np.finfo(float).tiny)[self.codes]

    def fit_panel(self, rows: Rows, y: np.ndarray, noise: float) -> Solution:
        within, n_levels, mean, between = _centre(numeric(y), rows.scale, self.codes)
        moments = accumulate(rows, within)
        patterns, examples = np.unique(moments.pattern, return_index=True)
        gram, order = moments.gram.copy(), np.argsort(self.codes, kind="stable")
        _recentre(rows.by_row, rows.scale, self.codes, order, np.isnan(within.T[examples]), patterns, gram)
        moments = replace(moments, gram=gram)
        equations = least_squares.solve_equations(moments)
        which, factored = equations.doubtful, None
        if which.size:
            factored = orthogonal.factor(rows, within[:, which], moments.shift[which], self.observed_design)
        solution = least_squares.conclude(moments, equations, factored, noise, n_levels)
        with np.errstate(all="ignore"):
            tss = solution["tss"] + between
            return solution.with_values(tss=tss, mean=mean, r2=1 - solution["rss"] / tss)

    def residuals(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            partial = y - (rows.z / rows.scale).T @ solution["coef"].T
        return np.where(rows.scale[:, None] > 0, self.centred(partial, rows.scale), np.nan)

    def weights(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        return observations.weights(rows, y, solution)

    def fitted(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        return y - self.residuals(rows, y, solution)


@jit
def _centre(
    y: np.ndarray, scale: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The centred values; each column's number of levels, its mean, and its sum of squares between levels."""
    shape = (codes.max() + 1, y.shape[1])
    first, total, mass, out = np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(y.shape)
    for i in range(len(y)):
        g, weight = codes[i], scale[i] ** 2
        for j in range(y.shape[1] if weight else 0):
            seen = y[i, j] == y[i, j]
            # Measuring from the level's first value keeps a large mean from costing digits.
            first[g, j] = y[i, j] if seen and mass[g, j] == 0 and abs(y[i, j]) < np.inf else first[g, j]
            total[g, j] += weight * (y[i, j] - first[g, j]) if seen else 0.0
            mass[g, j] += weight if seen else 0.0
    n_levels, whole = np.zeros(shape[1], np.int64), np.zeros(shape[1])
    mean, between = np.zeros(shape[1]), np.zeros(shape[1])
    for g in range(shape[0]):
        for j in range(shape[1]):
            if mass[g, j] > 0:
                total[g, j] /= mass[g, j]
                step, share = first[g, j] - mean[j] + total[g, j], mass[g, j] / (whole[j] + mass[g, j])
                between[j] += whole[j] * share * step**2
                mean[j] += share * step
                whole[j] += mass[g, j]
                n_levels[j] += 1
    for i in range(len(y)):
        for j in range(y.shape[1] if scale[i] else 0):
            infinite = abs(y[i, j]) == np.inf  # it must not turn into NaN, and pass for missing
            out[i, j] = y[i, j] if infinite else y[i, j] - first[codes[i], j] - total[codes[i], j]
    return out, n_levels, mean, between


@jit
def _recentre(
    z: np.ndarray,
    scale: np.ndarray,
    codes: np.ndarray,
    order: np.ndarray,
    missing: np.ndarray,
    patterns: np.ndarray,
    grams: np.ndarray,
) -> None:
    """Take from each pattern's Gram matrix the level means that its gaps brought back."""
    lost = np.zeros(z.shape[1])
    for number in range(len(patterns)):
        mass, gappy = 0.0, False
        for position, i in enumerate(order):
            if missing[number, i]:
                gappy = True
                for k in range(lost.size):
                    lost[k] += scale[i] * z[i, k]
            else:
                mass += scale[i] ** 2
            if position + 1 == order.size or codes[order[position + 1]] != codes[i]:
                for a in range(lost.size if gappy and mass else 0):
                    sums = row(grams[patterns[number]], a)
                    for b in range(a + 1):
                        sums[b] -= lost[a] * lost[b] / mass
                if gappy:
                    lost[:] = 0.0
                mass, gappy = 0.0, False
