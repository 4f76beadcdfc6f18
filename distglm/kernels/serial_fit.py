"""REML with autoregressive errors, for a panel of outcomes. It works on least squares' residuals."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distglm.kernels.autoregression import Timeline, process, whitened_grams
from distglm.kernels.basis import Rows
from distglm.kernels.bordered import solve_bordered
from distglm.kernels.covariance_null import packed_lost_information, slope_table
from distglm.kernels.lag_terms import LagTerms, Markov
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.own_lags import MOST_LENGTHS, most_lengths, own_terms
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.kernels.stencil_newton import Minimum, minimise_widely, slopes_along, spread_at, stencil
from distglm.kernels.triangular import unpack_symmetric

BOUND = 6.0  # on theta: a partial autocorrelation of 0.999988
_VAGUE = 30.0  # a standard error of theta that shows the likelihood to have levelled off
_SHORT, _FEW_ADJACENT = 50, 0.75
_CACHED_VALUES = 2**16
_TILE_VALUES = 2**21
_NO_INVERSES = np.empty((0, 0))


@dataclass(frozen=True)
class Series:
    """What all outcomes share. `z` is the design and `scale` the roots of the weights, in the timeline's order."""

    timeline: Timeline
    order: int
    z: np.ndarray
    scale: np.ndarray
    terms: LagTerms | None
    noise: float

    @classmethod
    def of(cls, timeline: Timeline, order: int, rows: Rows, noise: float) -> "Series":
        z = np.ascontiguousarray(rows.z[:, timeline.order])
        return cls(timeline, order, z, rows.scale[timeline.order], LagTerms.of(timeline, z, order), noise)

    def may_have_several_modes(self, n: np.ndarray) -> np.ndarray:
        """For outcomes with `n` rows. Seen in short series, and where gaps leave the sign of rho in doubt."""
        gaps = self.timeline.gaps
        adjacent = np.mean(gaps[gaps > 0] == 1) * n / gaps.size
        return (n - len(self.z) < _SHORT) | (adjacent < _FEW_ADJACENT)

    def start(self, correlation: np.ndarray) -> np.ndarray:
        """A first theta, from the correlation between neighbouring residuals."""
        gaps = self.timeline.gaps
        usual = np.median(gaps[gaps > 0])
        rho = np.clip(correlation + len(self.z) / gaps.size / 2, -0.9, 0.9)
        out = np.zeros((rho.size, self.order))
        out[:, 0] = np.arctanh(rho if usual == 1 else np.maximum(rho, 0.1) ** (1 / usual))
        return out


def residuals_of(
    z: np.ndarray, scale: np.ndarray, order: np.ndarray, y: np.ndarray, fit: Solution, which: np.ndarray
) -> np.ndarray:
    """Weighted least-squares residuals of the outcomes `which`, in the rows `order` of `z` and `scale`."""
    picked = y[:, which[0] : which[-1] + 1] if (np.diff(which) == 1).all() else y.take(which, axis=1)
    out = np.subtract(picked[order], fit["shift"][which], dtype=float, order="C")
    if (scale != 1).any():
        out *= scale[:, None]
    out -= z.T @ fit["coef"][which].T
    return out


def _neighbour_correlation(residuals: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", residuals[1:], residuals[:-1]) / np.einsum("ij,ij->j", residuals, residuals)


class _Complete:
    """Outcomes without gaps of their own, reduced to their products with the lag terms."""

    def __init__(self, series: Series, y: np.ndarray, fit: Solution, which: np.ndarray) -> None:
        assert series.terms is not None
        self.terms, self.which, self.df = series.terms, which, fit["df"][which]
        borders, correlations = [], []
        for part in pieces(which, max(_CACHED_VALUES // len(y), 16)):
            residuals = residuals_of(series.z, series.scale, series.timeline.order, y, fit, part)
            borders.append(self.terms.borders(residuals))
            correlations.append(_neighbour_correlation(residuals))
        self.borders, self.correlation = np.concatenate(borders), np.concatenate(correlations)

    def solve(self, points: np.ndarray, which: np.ndarray, inverses: np.ndarray) -> tuple[np.ndarray, ...]:
        """log det V + log det M, the whitened sum of squares, and M as weights on the terms."""
        weights, log_det = self.terms.form.weights(points)
        information, rss = solve_bordered(self.terms.grams, weights, self.borders, which, inverses)
        return log_det + information, rss, weights

    def pull(self, slopes: np.ndarray, step: np.ndarray) -> np.ndarray:
        """g' - M' step, which is M times the coefficients' slope, from the slopes of the weights."""
        moved = step @ unpack_symmetric(self.terms.grams)
        return slopes @ (self.borders[..., :-1] - moved.swapaxes(0, 1))


class _Separate:
    """Outcomes that share no matrices. Their `residuals` are (n_outcomes, n_obs), with NaN in gaps."""

    def __init__(self, series: Series, residuals: np.ndarray, fit: Solution, which: np.ndarray) -> None:
        self.series, self.residuals, self.which, self.df = series, residuals, which, fit["df"][which]
        self.correlation = _neighbour_correlation(np.where(residuals == residuals, residuals, 0).T)
        self.lost = packed_lost_information(fit.gram_roots, which)

    def pull(self, slopes: np.ndarray, step: np.ndarray) -> np.ndarray:
        """As `_Complete.pull`, from the slopes of the packed [[M, g], [g', s]]."""
        size = self.lost.shape[1]
        return slopes[..., size:-1] - np.einsum("jkab,jb->jka", unpack_symmetric(slopes[..., :size]), step)


class _Linked(_Separate):
    """AR(1), reduced to each outcome's own lag terms, for up to `most` lengths of gap."""

    def __init__(
        self, series: Series, residuals: np.ndarray, fit: Solution, which: np.ndarray, most: int
    ) -> None:
        super().__init__(series, residuals, fit, which)
        timeline, z = series.timeline, np.empty(np.add(series.z.T.shape, (0, 1)))
        z[:, :-1] = series.z.T
        self.gaps, self.counts, self.terms = own_terms(z, residuals, timeline.run, timeline.time, most)
        self.terms[:, -1, : self.lost.shape[1]] = self.lost

    def solve(self, points: np.ndarray, which: np.ndarray, inverses: np.ndarray) -> tuple[np.ndarray, ...]:
        """As `_Complete.solve`."""
        weights, log_det = Markov(self.gaps[which, None], self.counts[which, None]).weights(points)
        weights = np.concatenate([weights, np.ones_like(points)], axis=-1)
        information, rss = solve_bordered(
            np.empty((weights.shape[2], 0)), weights, self.terms, which, inverses
        )
        return log_det + information, rss, weights


class _Filtered(_Separate):
    """Any order and any gaps, whitened afresh for each value of the parameters."""

    def solve(self, points: np.ndarray, which: np.ndarray, inverses: np.ndarray) -> tuple[np.ndarray, ...]:
        """log det V + log det M, the whitened sum of squares, and the packed [[M, g], [g', s]]."""
        timeline, size, n_points = self.series.timeline, self.lost.shape[1], points.shape[1]
        grams, log_det = whitened_grams(
            self.series.z, self.residuals[which], timeline.run, timeline.time, *process(points)
        )
        grams[..., :size] += self.lost[which, None]
        each, ones = np.arange(which.size), np.ones((which.size, 1, 1))
        solved = [
            solve_bordered(
                np.empty((1, 0)), ones, grams[:, s, None].copy(), each, _NO_INVERSES if s else inverses
            )
            for s in range(n_points)
        ]
        information, rss = np.concatenate(solved, axis=2)
        return log_det + information, rss, grams


Tile = _Complete | _Linked | _Filtered


def pieces(which: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (which[start : start + size] for start in range(0, which.size, size))


def _tiles(series: Series, y: np.ndarray, fit: Solution) -> Iterator[Tile]:
    valid, packed = testable(fit["status"]), fit.gram_roots.table.shape[1]
    complete = valid & (fit["n"] == series.z.shape[1]) & (series.terms is not None)
    for which in pieces(np.flatnonzero(complete), max(_TILE_VALUES // max(packed, 256), 8)):
        yield _Complete(series, y, fit, which)
    timeline, n_points = series.timeline, len(stencil(series.order))
    for which in pieces(
        np.flatnonzero(valid & ~complete), max(_TILE_VALUES // (len(y) + packed * n_points), 1)
    ):
        residuals = np.ascontiguousarray(
            residuals_of(series.z, series.scale, timeline.order, y, fit, which).T
        )
        if series.order > 1 or (most := most_lengths(residuals, timeline.run, timeline.time)) > MOST_LENGTHS:
            yield _Filtered(series, residuals, fit, which)
            continue
        for part in pieces(np.arange(which.size), max(_TILE_VALUES // (2 * most * packed), 1)):
            yield _Linked(series, residuals[part], fit, which[part], most)


def _deviance(tile: Tile, points: np.ndarray, which: np.ndarray) -> np.ndarray:
    log_det, rss, _ = tile.solve(points, which, _NO_INVERSES)
    with np.errstate(all="ignore"):
        return log_det + tile.df[which, None] * np.log(rss)


def pooled_deviance(rows: Rows, y: np.ndarray, series: Series, points: np.ndarray) -> np.ndarray:
    """The number of valid outcomes, then their summed deviance at each of the (n_points, order) points."""
    total = np.zeros(1 + len(points))
    for tile in _tiles(series, y, fit_panel(rows, y, series.noise)):
        count = tile.which.size
        total += np.append(
            count, _deviance(tile, np.tile(points, (count, 1, 1)), np.arange(count)).sum(axis=0)
        )
    return total


def _estimate(series: Series, tile: Tile, n: np.ndarray, pooled: Minimum | None) -> Minimum:
    if pooled is not None:
        return Minimum(*(np.repeat(each, tile.which.size, axis=0) for each in vars(pooled).values()))
    start = series.start(tile.correlation)
    return minimise_widely(partial(_deviance, tile), start, BOUND, series.may_have_several_modes(n))


def fit_serial(rows: Rows, y: np.ndarray, series: Series, pooled: Minimum | None) -> tuple[Solution, None]:
    """Generalised least squares at each outcome's own REML estimate, or at the pooled one."""
    fit, order = fit_panel(rows, y, series.noise), series.order
    gram, status, count = fit.gram_roots, fit["status"], len(fit)
    if pooled is None:
        status[testable(status) & (fit["df"] <= order)] = Status.NO_RESIDUAL_DF
    size, coef = gram.table.shape[1], fit["coef"]
    variance = np.where(status == Status.NO_RESIDUAL_DF, np.nan, fit["variance"])
    theta, variance_slope = np.full((count, order), np.nan), np.zeros((count, order))
    term_slope = np.zeros((count, order, len(series.terms.grams) if series.terms else 0))
    table, slopes, slope_pattern = (
        np.zeros((count + 1, size)),
        [np.zeros((1, order * size))],
        np.zeros(count, np.int32),
    )
    roots = replace(replace(gram, table=gram.table[:, :0]).own(table[1:, :0]), table=table)
    offsets, boundary = stencil(order), np.zeros(count, bool)
    pull = np.zeros((count, order, coef.shape[1]))

    for tile in _tiles(series, y, fit):
        which, found = tile.which, _estimate(series, tile, fit["n"][tile.which], pooled)
        inverses = np.empty((which.size, size + coef.shape[1]))
        log_det, rss, information = tile.solve(
            found.point[:, None] + offsets, np.arange(which.size), inverses
        )
        with np.errstate(all="ignore"):
            spread = found.spread if pooled else spread_at(log_det + tile.df[:, None] * np.log(rss), order)
        boundary[which] = (np.abs(found.point) >= BOUND).any(axis=1) | (np.abs(spread) > _VAGUE).any(
            axis=(1, 2)
        )
        theta[which], variance[which] = found.point, rss[:, 0] / tile.df
        coef[which] += inverses[:, size:]
        variance_slope[which] = slopes_along(spread, rss[..., None])[..., 0] / rss[:, :1]
        if pooled is not None and isinstance(tile, _Complete):
            table[0], roots.pattern[which] = inverses[0, :size], 0
        else:
            table[which + 1] = inverses[:, :size]
        change = slopes_along(spread, information)
        if isinstance(tile, _Linked):
            change = change @ tile.terms
        pull[which] = tile.pull(change, inverses[:, size:])
        if isinstance(tile, _Complete):
            term_slope[which] = change
        else:
            slope_pattern[which] = sum(map(len, slopes)) + np.arange(which.size)
            slopes.append(change[..., :size].reshape(which.size, -1))
        failed = which[~(found.converged & (rss > 0).all(axis=1))]
        status[failed] = Status.NOT_CONVERGED
        coef[failed] = variance[failed] = theta[failed] = np.nan

    values = fit.with_values(
        variance=variance,
        sigma=np.sqrt(variance),
        theta=theta,
        boundary=boundary,
        variance_df=fit["df"],
        variance_slope=variance_slope,
        term_slope=term_slope,
        pull=pull,
    ).values
    cov = roots if pooled is None else roots.take(slice(None))
    return Solution(
        values, {"cov": cov, "gram": gram, "slope": slope_table(np.concatenate(slopes), slope_pattern)}
    ), None
