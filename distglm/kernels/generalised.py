"""A covariance shape that all outcomes share: its pooled REML score, and fits that use it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from distglm.kernels.basis import Rows
from distglm.kernels.covariance_null import lost_information, slope_table
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.serial_fit import pieces, residuals_of
from distglm.kernels.solution import Solution
from distglm.kernels.status import testable
from distglm.kernels.structure import Shape
from distglm.kernels.triangular import lower_root, pack

_CACHED_VALUES = 2**17


class _Pattern:
    """The outcomes `which`, that have the same rows. The others are kept as zeros."""

    def __init__(self, rows: Rows, y: np.ndarray, fit: Solution, which: np.ndarray, shape: Shape) -> None:
        self.y, self.fit, self.which, self.shape = y, fit, which, shape
        self.seen, self.df = ~np.isnan(y[shape.order, which[0]]), fit["df"][which[0]]
        self.z, self.scale = rows.by_row[shape.order] * self.seen[:, None], rows.scale[shape.order]
        self.lost = lost_information(fit.gram_roots, fit.gram_roots.pattern[which[0]])

    def residuals(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Least squares', for a few outcomes at a time."""
        for part in pieces(
            self.which, max(_CACHED_VALUES // (len(self.z) * (1 + self.shape.n_parameters)), 16)
        ):
            residuals = residuals_of(self.z.T, self.scale, self.shape.order, self.y, self.fit, part)
            residuals[~self.seen] = 0.0
            yield part, residuals

    def slope_grams(self, columns: np.ndarray) -> np.ndarray:
        return columns.T @ self.shape.slopes_times(columns)


class _Whitened(_Pattern):
    """`q` is an orthonormal basis of the whitened design, and `root` the K with K'K = (Z' V^-1 Z)^-1."""

    def __init__(self, rows: Rows, y: np.ndarray, fit: Solution, which: np.ndarray, shape: Shape) -> None:
        super().__init__(rows, y, fit, which, shape)
        factor = shape.factor if self.seen.all() else shape.factor.shape.factor(shape.values, self.seen)
        assert factor is not None  # part of a positive definite matrix
        self.factor, self.white = factor, factor.whiten(self.z)
        information = self.white.T @ self.white
        self.unit = np.trace(information)
        self.root = lapack.dtrtri(np.linalg.cholesky(information + self.unit * self.lost), lower=True)[0]
        self.q = self.white @ self.root.T

    def solve(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The change in the coefficients, the new whitened residuals and their sums of squares."""
        white = self.factor.whiten(residuals)
        along = self.q.T @ white
        white -= self.q @ along
        return along.T @ self.root, white, np.einsum("ij,ij->j", white, white)

    def pulls(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """V_k P y for each derivative V_k, and the fall in the whitened sum of squares, y' P V_k P y."""
        projected = self.factor.back(white)
        pulled = self.shape.slopes_times(projected)
        return pulled, np.einsum("kij,ij->kj", pulled, projected)


def _patterns(fit: Solution) -> Iterator[np.ndarray]:
    valid = np.flatnonzero(testable(fit["status"]))
    return (np.sort(valid[members]) for _, members in members_by_pattern(fit.gram_roots.pattern[valid]))


@dataclass(frozen=True)
class Score:
    """Sums over outcomes, each with its own variance profiled out.

    `curvature` is the average information, which stands for the deviance's Hessian. `size` is what its diagonal
    would be were the variances known.
    """

    count: int
    deviance: float
    gradient: np.ndarray
    curvature: np.ndarray
    size: np.ndarray

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def pooled_score(rows: Rows, y: np.ndarray, noise: float, shape: Shape) -> Score:
    fit, n_parameters = fit_panel(rows, y, noise), shape.n_parameters
    count, deviance, curvature = 0, 0.0, np.zeros((n_parameters, n_parameters))
    gradient, size = np.zeros((2, n_parameters))
    for which in _patterns(fit):
        each = _Whitened(rows, y, fit, which, shape)
        inverse, spanned = each.factor.inverse(), each.factor.back(each.q)
        inverse[each.factor.shape.diagonal[~each.seen]] = 0.0
        traces = shape.traces @ inverse - np.einsum("kij,ij->k", shape.slopes_times(spanned), spanned)
        log_det = (
            each.factor.log_det
            - 2 * np.log(np.diag(each.root)).sum()
            - np.trace(each.lost) * np.log(each.unit)
        )
        count, deviance, gradient = (
            count + which.size,
            deviance + which.size * log_det,
            gradient + which.size * traces,
        )
        for _, residuals in each.residuals():
            _, white, rss = each.solve(residuals)
            pulled, falls = each.pulls(white / np.sqrt(rss))
            pulled[:, ~each.seen] = 0.0
            for k in range(n_parameters):
                pulled[k] = each.factor.whiten(pulled[k])
            flat, along = pulled.reshape(n_parameters, -1), (each.q.T @ pulled).reshape(n_parameters, -1)
            products = flat @ flat.T
            deviance += each.df * np.log(rss).sum()
            gradient -= each.df * falls.sum(axis=1)
            curvature += each.df * (products - along @ along.T - falls @ falls.T)
            size += each.df * np.diag(products)
    return Score(count, deviance, gradient, curvature, size)


def fit_generalised(
    rows: Rows, y: np.ndarray, noise: float, shape: Shape, spread: np.ndarray, whiten: bool
) -> tuple[Solution, None]:
    """Whitened or ordinary least squares. The rows of `spread` are standard errors of the parameters."""
    fit = fit_panel(rows, y, noise)
    gram = fit.gram_roots
    table, slopes = np.zeros_like(gram.table), np.zeros((len(gram.table), len(spread) * gram.table.shape[1]))
    variance, df, variance_slope = fit["variance"].copy(), fit["df"].copy(), np.zeros((len(fit), len(spread)))
    for which in _patterns(fit):
        number = gram.pattern[which[0]]
        if whiten:
            each = _Whitened(rows, y, fit, which, shape)
            table[number], change = pack(each.root), -each.slope_grams(each.factor.back(each.white))
            for part, residuals in each.residuals():
                step, white, rss = each.solve(residuals)
                fit["coef"][part] += step
                variance[part] = rss / each.df
                if len(spread):
                    variance_slope[part] = -(spread @ each.pulls(white)[1] / rss).T
        else:
            table[number], change, trace, trace_slope, df[which] = _ordinary(
                _Pattern(rows, y, fit, which, shape)
            )
            variance[which], variance_slope[which] = fit["rss"][which] / trace, -spread @ trace_slope / trace
        slopes[number] = (spread @ pack(change)).ravel()
    fit = fit.with_values(
        variance=variance, sigma=np.sqrt(variance), variance_df=df, variance_slope=variance_slope
    )
    roots = {"cov": replace(gram, table=table), "gram": gram, "slope": slope_table(slopes, gram.pattern)}
    return Solution(fit.values, roots), None


def _ordinary(each: _Pattern) -> tuple[np.ndarray, np.ndarray, float, np.ndarray, float]:
    """Least squares' covariance root and its inverse's slopes; tr(RV) and its slopes; tr(RV)^2 / tr(RVRV)."""
    matrix, seen, gram = each.shape.matrix, each.seen, each.z.T @ each.z + each.lost
    inverse, applied = np.linalg.inv(gram), (matrix @ each.z) * seen[:, None]
    meat, slopes = each.z.T @ applied, each.slope_grams(each.z)
    explained = inverse @ meat
    trace = matrix.diagonal() @ seen - np.trace(explained)
    square = (
        seen @ (matrix.power(2) @ seen)
        - 2 * np.vdot(inverse, applied.T @ applied)
        + np.vdot(explained, explained.T)
    )
    identity = np.zeros_like(each.shape.values)
    identity[each.shape.factor.shape.diagonal] = seen
    meat += np.trace(meat) * each.lost
    half = np.linalg.solve(meat, gram)
    return (
        lower_root(np.linalg.cholesky(meat).T @ inverse),
        -half.T @ slopes @ half,
        trace,
        each.shape.traces @ identity - np.einsum("kab,ab->k", slopes, inverse),
        trace**2 / square,
    )
