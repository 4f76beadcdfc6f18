"""The null distribution of a robust t or F statistic, by conditional simulation.

With Gaussian errors, the least-squares estimate and the length of its residuals are independent of the
residuals' direction, and the robust fit is equivariant in both. So only directions are simulated; given
one, the chance of exceeding any threshold is a tail of F in closed form.

The far tail comes from rare directions, in which most rows happen to fit closely. They are reached by subset
simulation: the most extreme draws seed Markov chains, whose most extreme draws seed the next.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels import distributions, least_squares, robust, triangular
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.robust import Robust
from distglm.kernels.status import Status

_NOMINAL_GRID = np.geomspace(0.02, 150, 56)  # -log p
_FIRST_SHARE, _CHAIN_LENGTH, _LEVELS = 0.02, 10, 4
_KEPT_PER_LEVEL = 1500
_BATCH_VALUES = 2**20
_LOG_RADII = np.linspace(-12, 100, 5601)
# Columns of a draw. Its statistic is CURVATURE * (radius - CENTRE)^2 + FLOOR, and radius^2 df / q is F(q, df).
SCORE, CURVATURE, CENTRE, FLOOR = range(4)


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


NOMINAL = Curve(np.ones(1), np.ones(1), 1.0)
_NO_EVIDENCE = Curve(np.ones(1), np.full(1, 1e-6), 1e-6)


def _follow(x: np.ndarray, knots: np.ndarray, values: np.ndarray, slope: float) -> np.ndarray:
    between = np.exp(np.interp(np.log(np.maximum(x, knots[0])), np.log(knots), np.log(values)))
    return between * np.minimum(x / knots[0], 1) + slope * np.maximum(x - knots[-1], 0)


@dataclass(frozen=True)
class Simulation:
    """A design, patterns of observed rows (n_patterns, n_obs) that leave `df`, and an orthonormal contrast."""

    rows: Rows
    observed: np.ndarray
    df: float
    noise: float
    settings: Robust
    contrast: Contrast

    def curve(self, n_draws: int, rng: np.random.Generator) -> Curve:
        points = rng.standard_normal((n_draws, self.observed.shape[1] + len(self.contrast)))
        pattern = np.arange(n_draws) % len(self.observed)
        batches = np.array_split(np.arange(n_draws), points.size // _BATCH_VALUES + 1)
        draws = np.concatenate([self._draws(points[batch], pattern[batch]) for batch in batches])
        n_seeds, mass, step, strata = max(int(n_draws * _FIRST_SHARE), 16), 1.0, 0.5, []
        for level in range(_LEVELS + 1):
            order = np.argsort(-draws[:, SCORE])[: np.count_nonzero(np.isfinite(draws[:, SCORE]))]
            if order.size <= n_seeds:  # too few rows for the estimator to work at all
                return _NO_EVIDENCE
            seeds, rest = np.split(order, [n_seeds if level < _LEVELS else 0])
            stride = rest.size // _KEPT_PER_LEVEL + 1
            strata.append((draws[rest[stride // 2 :: stride]], mass * rest.size / order.size))
            mass *= seeds.size / order.size
            if seeds.size:
                threshold = draws[rest[0], SCORE]
                points, draws, step = self._chains(
                    points[seeds], draws[seeds], pattern[seeds], threshold, step, rng
                )
                pattern = np.tile(pattern[seeds], _CHAIN_LENGTH)
        return self._tabulate(strata)

    def _chains(
        self,
        points: np.ndarray,
        draws: np.ndarray,
        pattern: np.ndarray,
        threshold: float,
        step: float,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Moves that keep the Gaussian distribution, accepted while the score stays at the threshold or above."""
        visited = []
        for _ in range(_CHAIN_LENGTH):
            moved = np.sqrt(1 - step**2) * points + step * rng.standard_normal(points.shape)
            found = self._draws(moved, pattern)
            accepted = found[:, SCORE, None] >= threshold
            points, draws = np.where(accepted, moved, points), np.where(accepted, found, draws)
            step = min(step * np.exp(accepted.mean() - 0.35), 0.9)
            visited.append((points, draws))
        return (
            np.concatenate([each[0] for each in visited]),
            np.concatenate([each[1] for each in visited]),
            step,
        )

    def _draws(self, points: np.ndarray, pattern: np.ndarray) -> np.ndarray:
        """Each point is an outcome, then a direction for its least-squares effect. Failed fits give NaN."""
        q, weights = len(self.contrast), self.contrast.weights
        y = np.where(self.observed[pattern], points[:, :-q], np.nan).T
        start = least_squares.fit_panel(self.rows, y, self.noise)
        fit = robust.reweight(self.rows, y, start, self.settings)[0]
        plain, own = start.roots["cov"], fit.roots["cov"]
        shapes = triangular.covariances(plain.table, weights) + 1e-12 * np.eye(q)
        unit = points[:, -q:] / np.linalg.norm(points[:, -q:], axis=1, keepdims=True)
        # With unit residuals, the robust effect is offset + radius * direction.
        direction = np.einsum("jab,jb->ja", np.linalg.cholesky(shapes)[plain.pattern], unit)
        offset = (fit["coef"] - start["coef"]) @ weights.T / np.sqrt(start["rss"])[:, None]
        covariances = triangular.covariances(own.table, weights)
        factor = np.where(
            self.contrast.status(fit) == Status.OK, start["rss"] / (q * fit["variance"]), np.nan
        )
        a, c, both = (
            triangular.quadratic_forms(covariances, own.pattern, vectors) * factor
            for vectors in (direction, offset, direction + offset)
        )
        centre = (a + c - both) / (2 * a)
        floor = c - a * centre**2
        room = (self._statistic(18.0) - floor) / a
        return np.column_stack([np.abs(centre) - np.sign(room) * np.sqrt(np.abs(room)), a, centre, floor])

    def _statistic(self, nominal: float) -> float:
        """The F with this nominal -log p."""
        q = len(self.contrast)
        x = special.betaincinv(self.df / 2, q / 2, np.exp(-nominal))
        return self.df / q * (1 - x) / x

    def _tabulate(self, strata: list[tuple[np.ndarray, float]]) -> Curve:
        q = len(self.contrast)
        log_tails = distributions.log_f_tail(np.exp(2 * _LOG_RADII) * self.df / q, q, self.df)

        def beyond(radius: np.ndarray) -> np.ndarray:
            """The chance that a radius of random sign exceeds this one."""
            half = np.exp(np.interp(np.log(np.abs(radius) + 1e-300), _LOG_RADII, log_tails)) / 2
            return np.where(radius > 0, half, 1 - half)

        draws = np.concatenate([each for each, _ in strata])
        weights = np.concatenate([np.full(len(each), mass / len(each)) for each, mass in strata])
        true: list[float] = []
        for nominal in _NOMINAL_GRID:
            reach = np.sqrt(np.maximum(self._statistic(nominal) - draws[:, FLOOR], 0) / draws[:, CURVATURE])
            chances = weights * (beyond(reach + draws[:, CENTRE]) + beyond(reach - draws[:, CENTRE]))
            total = chances.sum()
            if len(true) > 5 and not total**2 > 50 * np.square(chances).sum():  # it rests on too few draws
                break
            true.append(max(-np.log(total), true[-1] * (1 + 1e-6) if true else 1e-12))
        knots = _NOMINAL_GRID[: len(true)]
        return Curve(knots, np.array(true), min((true[-1] - true[-3]) / (knots[-1] - knots[-3]), 1.0))
