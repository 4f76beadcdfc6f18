"""M-estimation: its settings, the fit of a panel, and the covariance of the estimates."""

from dataclasses import dataclass

import numpy as np

from distglm.errors import DistGLMError, unknown
from distglm.kernels import irls, irls_lanes, least_squares, observations
from distglm.kernels.basis import Rows
from distglm.kernels.own_basis import own_basis
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.kernels.transposition import as_rows

_TUNING = {"bisquare": 4.685, "huber": 1.345}
_TILE_BYTES = 2**20


@dataclass(frozen=True)
class Robust:
    """Settings of a robust fit by iteratively reweighted least squares.

    Parameters
    ----------
    psi
        ``"bisquare"`` or ``"huber"``.
    leverage
        Adjust residuals for leverage and let the covariance follow the weights. False gives the textbook
        estimator, whose errors are too small when a point of high leverage is rejected.
    tuning
        In units of the scale. The defaults, 4.685 and 1.345, are 95% efficient on Gaussian errors.
    tol
        Stop when the fitted values (root mean square) and the scale change by less than this times the scale.
    max_iter
        An outcome that has not converged by then gets a status and no tests.
    calibrate
        Take p-values from the statistic's simulated null. False uses t on n - rank, which is liberal.
    """

    psi: str = "bisquare"
    leverage: bool = True
    tuning: float | None = None
    tol: float = 1e-9
    max_iter: int = 2000
    calibrate: bool = True

    def __post_init__(self) -> None:
        if self.psi not in _TUNING:
            raise unknown("robust estimator", self.psi, _TUNING)
        for value in (1 if self.tuning is None else self.tuning, self.tol, self.max_iter):
            if not (isinstance(value, int | float) and 0 < value < np.inf):
                raise DistGLMError(f"Robust's tuning, tol and max_iter must be positive; got {self}.")

    @property
    def cutoff(self) -> float:
        return _TUNING[self.psi] if self.tuning is None else float(self.tuning)

    @property
    def bisquare(self) -> bool:
        return self.psi == "bisquare"


@dataclass(frozen=True)
class Estimates:
    """What the iterations leave for each outcome. Those that were not iterated keep least squares' values."""

    coef: np.ndarray
    shift: np.ndarray
    table: np.ndarray
    scale: np.ndarray
    sums: np.ndarray
    iterations: np.ndarray
    converged: np.ndarray

    @classmethod
    def starting_from(cls, start: Solution) -> "Estimates":
        size, roots = len(start), start.roots["cov"]
        return cls(
            start["coef"].copy(),
            start["shift"].copy(),
            roots.table[roots.pattern],
            start["sigma"].copy(),
            np.zeros((size, irls.N_SUMS)),
            np.zeros(size, np.int32),
            np.ones(size, bool),
        )


def ranks_of(start: Solution) -> np.ndarray:
    return (start["n"] - start["df"]).astype(np.int64)


def fit_panel(rows: Rows, y: np.ndarray, noise: float, robust: Robust) -> tuple[Solution, np.ndarray]:
    """The fit, and for each row the sum and the number of its weights, (2, n_obs)."""
    return reweight(rows, y, least_squares.fit_panel(rows, y, noise), robust)


def reweight(rows: Rows, y: np.ndarray, start: Solution, robust: Robust) -> tuple[Solution, np.ndarray]:
    estimates, roots, ranks = Estimates.starting_from(start), start.roots["cov"], ranks_of(start)
    weight_sums = np.zeros((2, len(y)))
    which, width = start.testable_by_pattern(), max(_TILE_BYTES // (8 * len(y)), 16)
    for first in range(0, which.size, width):
        tile = which[first : first + width]
        problem = (
            rows.z,
            rows.scale,
            rows.centred,
            as_rows(y, tile),
            tile,
            roots.table,
            roots.pattern,
            ranks,
            robust.bisquare,
            robust.cutoff,
            bool(robust.leverage),
            float(robust.tol),
            int(robust.max_iter),
        )
        if rows.count < irls.NEWTON_ROWS:
            progress = irls_lanes.advance(*problem, irls_lanes.sorting_network(rows.count))
        else:
            progress = np.zeros((tile.size, len(rows.z) + 3))
        irls.fit_outcomes(
            *problem,
            progress,
            estimates.coef,
            estimates.shift,
            estimates.table,
            estimates.scale,
            estimates.sums,
            estimates.iterations,
            estimates.converged,
            weight_sums,
        )
    return conclude(start, estimates, robust, rows.centred), weight_sums


def conclude(start: Solution, estimates: Estimates, robust: Robust, centred: bool) -> Solution:
    """Huber's corrected variance (Street, Carroll and Ruppert 1988) and each outcome's status."""
    n, df, sums = start["n"], start["df"], estimates.sums.T
    iterated = testable(start["status"])
    with np.errstate(all="ignore"):
        slope = sums[irls.SLOPE] / n
        correction = 1 + (n - df) / n * (sums[irls.SLOPE_SQUARED] / n / slope**2 - 1)
        variance = (correction / slope) ** 2 * sums[irls.PSI_SQUARED] / df
        if robust.leverage:
            variance *= sums[irls.WEIGHT] / n
        tss = sums[irls.TOTAL_SQUARED] - (sums[irls.TOTAL] ** 2 / sums[irls.MASS] if centred else 0)
        r2 = np.maximum(1 - sums[irls.RSS] / tss, 0)
    vanished = (start["status"] == Status.EXACT_FIT) | (iterated & (estimates.scale == 0))
    # Where psi falls on average, the iterations have stopped at no minimum.
    failed = iterated & ~(estimates.converged & (slope > 0) & (variance > 0))
    status = np.select([vanished, failed], [Status.ZERO_SCALE, Status.NOT_CONVERGED], start["status"])
    solution = start.with_values(
        coef=estimates.coef,
        shift=estimates.shift,
        sigma=estimates.scale,
        status=status.astype(np.int8),
        variance=np.where(testable(status), variance, np.nan),
        r2=np.where(iterated, r2, start["r2"]),
        iterations=estimates.iterations,
    )
    return solution.with_covariance(estimates.table) if robust.leverage else solution


def weights(rows: Rows, y: np.ndarray, solution: Solution, robust: Robust) -> np.ndarray:
    """The final weight of each observation, like `y`. Where the scale vanished, 1 on the fit and 0 off it."""
    roots = solution.gram_roots
    residual = np.abs(observations.residuals(rows, y, solution).T * rows.scale, order="C")
    out, current = np.full(residual.shape, np.nan), -1
    for j in np.argsort(roots.pattern, kind="stable"):
        if roots.pattern[j] != current:
            current, everything = roots.pattern[j], np.arange(len(y), dtype=np.uint64)
            stretch = own_basis(rows.z, roots.table[current], everything, bool(robust.leverage))[1]
        if solution["sigma"][j] > 0:
            irls.weigh(residual[j] * stretch, robust.cutoff * solution["sigma"][j], robust.bisquare, out[j])
        else:
            out[j] = residual[j] <= 1e-9 * (
                np.linalg.norm(solution["coef"][j]) + abs(solution["shift"][j]) * rows.scale
            )
    return np.where(np.isfinite(residual), out, np.nan).T
