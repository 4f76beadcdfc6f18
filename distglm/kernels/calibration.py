"""Calibrated p-values for robust tests: which null distributions to simulate, and their use.

Outcomes with gaps are put in classes by their number of rows, and by how much of the contrast's
information went missing. A class is simulated with patterns of its own, so no outcome affects another.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from distglm.kernels import distributions, least_squares, triangular
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.robust import Robust
from distglm.kernels.robust_null import NOMINAL, Curve, Simulation
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status

SAMPLE_ROWS = 1200
COMPLETE = (0, 0)
_DF_RATIO = 1.25
_LOSS_RATIO = 1.3
_CANDIDATES, _NEAREST = 384, 64

Class = tuple[int, int]


def sample_rows(rows: Rows, root: np.ndarray, first_row: int, n_used: int) -> np.ndarray:
    """Rows (n, rank) that stand in for a large design: all of high leverage, and a weighted sample of the rest."""
    z = rows.by_row[rows.scale > 0]
    if n_used <= max(SAMPLE_ROWS, 8 * len(rows.z)):
        return z
    leverage = np.square(z @ triangular.unpack(root).T).sum(axis=1)
    chance = np.minimum(leverage * max(SAMPLE_ROWS / len(rows.z), 8), 1)
    evenly_spread = (first_row + np.flatnonzero(rows.scale)) * 0.6180339887498949 % 1
    chosen = evenly_spread < chance
    return z[chosen] / np.sqrt(chance[chosen, None])


@dataclass(frozen=True)
class CalibratedNull:
    df: np.ndarray
    curves: list[Curve]
    which: np.ndarray
    factor: float = 1.0

    def log_p(self, stat: np.ndarray, df_num: int | None = None) -> np.ndarray:
        out = distributions.log_tail(stat, df_num, self.df)
        for number, members in members_by_pattern(self.which):
            out[members] = -self.curves[number].forward(-out[members])
        return out

    def critical(self, p: np.ndarray | float) -> np.ndarray:
        nominal = np.full(self.df.shape, p)
        for number, members in members_by_pattern(self.which):
            nominal[members] = np.exp(-self.curves[number].backward(-np.log(nominal[members])))
        return distributions.t_quantile(nominal, self.df)


@dataclass(frozen=True)
class Calibrator:
    """Calibrates one contrast. `z` holds the rows from `sample_rows`, of a design with `n_used` rows."""

    z: np.ndarray
    n_used: int
    noise: float
    settings: Robust
    contrast: Contrast

    def classes(self, solution: Solution) -> np.ndarray:
        """(n_outcomes, 2): steps of residual df and of lost information. Untested outcomes get (-1, 0)."""
        n, n_sample = solution["n"], len(self.z)
        as_sampled = np.where(2 * n < n_sample, n, np.maximum(n_sample / 2, n * n_sample / self.n_used))
        df = np.maximum(as_sampled - (n - solution["df"]), 1)
        steps = np.rint(np.log(df) / np.log(_DF_RATIO))
        # Judged at the class's own number of rows, so that a small group's sizes fall in separate classes.
        share = n / self.n_used * (1 + (np.rint(_DF_RATIO**steps) - df) / np.maximum(as_sampled, 1))
        keys = np.column_stack([1 + steps, self._loss(solution, share)])
        keys[n == self.n_used] = COMPLETE
        keys[self.contrast.status(solution) != Status.OK] = (-1, 0)
        return np.rint(keys).astype(int)

    def null(self, solution: Solution, curves: Mapping[Class, Curve]) -> CalibratedNull:
        classes, which = np.unique(self.classes(solution), axis=0, return_inverse=True)
        return CalibratedNull(
            solution["df"], [curves.get((a, b), NOMINAL) for a, b in classes], which.ravel()
        )

    def curve(self, key: Class) -> Curve:
        z, contrast = _in_canonical_order(self.z), self.contrast.orthonormal()
        rows, rng = _as_rows(z), np.random.default_rng([abs(part) for part in key])
        observed, df = np.ones((1, len(z)), bool), float(len(z) - len(rows.z))
        if key != COMPLETE:
            observed, df = self._patterns(rows, key, rng)
        if _is_large_sample(z[observed[0]], contrast):
            return NOMINAL
        n_draws = _draws(len(z), len(rows.z), key == COMPLETE)
        with np.errstate(all="ignore"):
            return Simulation(rows, observed, df, self.noise, self.settings, contrast).curve(n_draws, rng)

    def _loss(self, solution: Solution, share: np.ndarray | float) -> np.ndarray:
        """How far the contrast's variance exceeds what having only this share of the rows explains, in steps."""
        roots = solution.gram_roots
        variance = triangular.variances(roots.table, self.contrast.orthonormal().weights).sum(axis=1)
        with np.errstate(all="ignore"):
            return np.log(variance[roots.pattern] / variance[0] * share) / np.log(_LOSS_RATIO)

    def _patterns(self, rows: Rows, key: Class, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Sets of observed rows that belong to a class, or come nearest to it, and their df."""
        rank, n = rows.z.shape
        n_observed = min(rank + round(_DF_RATIO ** (key[0] - 1)), n - 1)
        # Half of the candidates lose rows at random; the others tend to lose or keep those that matter.
        influence = (
            rng.standard_normal((_CANDIDATES, len(self.contrast)))
            @ self.contrast.orthonormal().weights
            @ rows.z
        )
        influence[::2] = np.abs(influence[::2])
        influence /= np.abs(influence).max(axis=1, keepdims=True)
        tilt = rng.standard_normal(_CANDIDATES) * np.log(n) * 2 * (np.arange(_CANDIDATES) >= _CANDIDATES // 2)
        priority = rng.gumbel(size=influence.shape) + tilt[:, None] * influence
        observed = priority >= np.partition(priority, n - n_observed, axis=1)[:, n - n_observed, None]
        y = np.where(observed, rng.standard_normal(observed.shape), np.nan).T
        candidates = least_squares.fit_panel(rows, y, self.noise)
        distance = np.maximum(np.abs(self._loss(candidates, n_observed / n) - key[1]), 0.5)
        distance[self.contrast.status(candidates) != Status.OK] = np.inf
        nearest = np.argsort(distance, kind="stable")[:_NEAREST]
        nearest = nearest[distance[nearest] <= distance[nearest[0]] + 0.25]
        df = np.sort(candidates["df"][nearest])[nearest.size // 2]
        return observed[nearest[candidates["df"][nearest] == df]], float(df)


def _as_rows(z: np.ndarray) -> Rows:
    return Rows(np.ascontiguousarray(z.T), np.ones(len(z)), centred=False)


def _in_canonical_order(z: np.ndarray) -> np.ndarray:
    """So that p-values don't depend on the order of the observations."""
    return z[np.lexsort(np.round(z * np.pi, 6).T)]


def _is_large_sample(z: np.ndarray, contrast: Contrast) -> bool:
    """Whether so many rows share the contrast that t on n - rank is already right."""
    if len(z) < max(1000, 50 * z.shape[1]):
        return False
    influence = np.linalg.qr(z @ np.linalg.pinv(z.T @ z, hermitian=True) @ contrast.weights.T)[0]
    return bool(np.square(np.square(influence).mean(axis=1)).sum() < 1 / 300)


def _draws(n_obs: int, rank: int, complete: bool) -> int:
    """Small samples have the heavy tails that take many draws, and their draws are cheap."""
    most = 160_000 if complete else 30_000
    return int(np.clip(most * 40 / (n_obs * max(rank / 4, 1)), 800 if rank < 30 else 200, most))
