"""The null distribution of a robust t or F statistic, by conditional simulation.

With Gaussian errors, the least-squares estimate and the length of its residuals are independent of the
residuals' direction, and the robust fit is equivariant in both. So only directions are simulated; given
one, the chance of exceeding any threshold is a tail of F in closed form. Averaging those chances is smooth
and reaches far below one over the number of draws.

Outcomes with gaps are put in classes by their number of rows, and by how much of the contrast's
information went missing. A class is simulated with patterns of its own, so no outcome affects another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import special

from distglm.kernels import distributions, least_squares, robust, triangular
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.robust import Robust
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status

SAMPLE_ROWS = 1200
COMPLETE = (0, 0)
_DF_RATIO = 1.25
_LOSS_RATIO = 1.3
_CANDIDATES, _NEAREST = 384, 24
_NOMINAL_GRID = np.geomspace(0.02, 60, 40)  # -log p
_MAX_RELATIVE_ERROR = 0.15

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
class Curve:
    """-log p against the nominal -log p: a power law between the knots and a straight line beyond them."""

    nominal: np.ndarray
    true: np.ndarray
    slope: float

    def forward(self, nominal: np.ndarray) -> np.ndarray:
        return _follow(nominal, self.nominal, self.true, self.slope)

    def backward(self, true: np.ndarray) -> np.ndarray:
        return _follow(true, self.true, self.nominal, 1 / self.slope)


_NOMINAL = Curve(np.ones(1), np.ones(1), 1.0)


def _follow(x: np.ndarray, knots: np.ndarray, values: np.ndarray, slope: float) -> np.ndarray:
    between = np.exp(np.interp(np.log(np.maximum(x, knots[0])), np.log(knots), np.log(values)))
    return between * np.minimum(x / knots[0], 1) + slope * np.maximum(x - knots[-1], 0)


@dataclass(frozen=True)
class CalibratedNull:
    df: np.ndarray
    curves: list[Curve]
    which: np.ndarray

    def log_p(self, nominal: np.ndarray) -> np.ndarray:
        out = np.empty_like(nominal)
        for number, members in members_by_pattern(self.which):
            out[members] = -self.curves[number].forward(-nominal[members])
        return out

    def nominal_p(self, p: float) -> np.ndarray:
        return np.exp([-curve.backward(-np.log(p)) for curve in self.curves])[self.which]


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
        keys = np.column_stack([1 + np.log(df) / np.log(_DF_RATIO), self._loss(solution, self.n_used)])
        keys[n == self.n_used] = COMPLETE
        keys[self.contrast.status(solution) != Status.OK] = (-1, 0)
        return np.rint(keys).astype(int)

    def null(self, solution: Solution, curves: Mapping[Class, Curve]) -> CalibratedNull:
        classes, which = np.unique(self.classes(solution), axis=0, return_inverse=True)
        return CalibratedNull(
            solution["df"], [curves.get((a, b), _NOMINAL) for a, b in classes], which.ravel()
        )

    def curve(self, key: Class) -> Curve:
        z, contrast = _in_canonical_order(self.z), self.contrast.orthonormal()
        rows, rng = _as_rows(z), np.random.default_rng([abs(part) for part in key])
        observed = np.ones((1, len(z)), bool) if key == COMPLETE else self._patterns(rows, key, rng)
        if _is_large_sample(z[observed[0]], contrast):
            return _NOMINAL
        n_draws = _draws(int(observed[0].sum()), len(rows.z), key == COMPLETE)
        start, fit = _simulate(z.tobytes(), observed.tobytes(), z.shape, self.noise, self.settings, n_draws)
        return _curve(start, fit, contrast, rng)

    def _loss(self, solution: Solution, n_used: int) -> np.ndarray:
        """How far the contrast's variance exceeds what the mere number of rows explains, in steps."""
        roots = solution.gram_roots
        variance = triangular.variances(roots.table, self.contrast.orthonormal().weights).sum(axis=1)
        with np.errstate(all="ignore"):
            return np.log(variance[roots.pattern] / variance[0] * solution["n"] / n_used) / np.log(
                _LOSS_RATIO
            )

    def _patterns(self, rows: Rows, key: Class, rng: np.random.Generator) -> np.ndarray:
        """Sets of observed rows that belong to a class, or come nearest to it."""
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
        distance = np.maximum(np.abs(self._loss(candidates, n) - key[1]), 0.5)
        distance[self.contrast.status(candidates) != Status.OK] = np.inf
        nearest = np.argsort(distance, kind="stable")[:_NEAREST]
        return observed[nearest[distance[nearest] <= distance[nearest[0]] + 0.25]]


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
    budget = 2e6 if complete else 3e5
    return int(np.clip(budget / (n_obs * max(rank / 4, 1)), 400, budget / 20))


@lru_cache(maxsize=2)  # every contrast of a design shares the draws without gaps
def _simulate(
    z_bytes: bytes,
    observed_bytes: bytes,
    shape: tuple[int, int],
    noise: float,
    settings: Robust,
    n_draws: int,
) -> tuple[Solution, Solution]:
    rows = _as_rows(np.frombuffer(z_bytes).reshape(shape))
    observed = np.frombuffer(observed_bytes, bool).reshape(-1, shape[0])
    y = np.random.default_rng(0).standard_normal((n_draws, shape[0]))
    y[~observed[np.arange(n_draws) % len(observed)]] = np.nan
    start = least_squares.fit_panel(rows, y.T, noise)
    quicker = replace(settings, tol=max(settings.tol, 1e-4))
    return start, robust.reweight(rows, y.T, start, quicker)[0]


def _curve(start: Solution, fit: Solution, contrast: Contrast, rng: np.random.Generator) -> Curve:
    good = contrast.status(fit) == Status.OK
    good &= start["df"] == np.median(start["df"][good]) // 1 if good.any() else False
    if good.sum() < 20:  # too few rows for the estimator to work at all: claim nothing
        return Curve(np.ones(1), np.full(1, 1e-6), 1e-6)
    start, fit = start.take(np.flatnonzero(good)), fit.take(np.flatnonzero(good))
    q, df = len(contrast), start["df"][0]
    plain, own = start.roots["cov"], fit.roots["cov"]

    # With unit residuals, the robust effect is offset + radius * direction, and radius^2 df / q is F(q, df).
    offset = (fit["coef"] - start["coef"]) @ contrast.weights.T / np.sqrt(start["rss"])[:, None]
    unit = rng.standard_normal((len(start), q, 1))
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    shapes = triangular.covariances(plain.table, contrast.weights)[plain.pattern]
    direction = (np.linalg.cholesky(shapes) @ unit)[:, :, 0]
    covariances = triangular.covariances(own.table, contrast.weights)

    def form(vectors: np.ndarray) -> np.ndarray:
        return (
            triangular.quadratic_forms(covariances, own.pattern, vectors)
            * start["rss"]
            / (q * fit["variance"])
        )

    a, c = form(direction), form(offset)
    b = (form(direction + offset) - a - c) / 2
    centre, floor = -b / a, c - b * b / a  # the statistic is a (radius - centre)^2 + floor

    log_radii = np.linspace(-12, 60, 3601)
    log_tails = distributions.log_f_tail(np.exp(2 * log_radii) * df / q, q, df)

    def beyond(radius: np.ndarray) -> np.ndarray:
        """The chance that a radius of random sign exceeds this one."""
        position = (np.clip(np.log(np.abs(radius) + 1e-300), -12, 59.9) + 12) * 50
        cell = position.astype(np.intp)
        half = np.exp(log_tails[cell] + (position - cell) * (log_tails[cell + 1] - log_tails[cell])) / 2
        return np.where(radius > 0, half, 1 - half)

    true: list[float] = []
    for nominal in _NOMINAL_GRID:
        x = special.betaincinv(df / 2, q / 2, np.exp(-nominal))
        reach = np.sqrt(np.maximum(df / q * (1 - x) / x - floor, 0) / a)
        chances = beyond(reach + centre) + beyond(reach - centre)
        mean = np.nanmean(chances)
        if len(true) > 5 and not np.nanstd(chances) < _MAX_RELATIVE_ERROR * mean * np.sqrt(chances.size):
            break
        true.append(max(-np.log(mean), true[-1] * (1 + 1e-6) if true else 1e-12))
    knots = _NOMINAL_GRID[: len(true)]
    return Curve(knots, np.array(true), min((true[-1] - true[-3]) / (knots[-1] - knots[-3]), 1.0))
