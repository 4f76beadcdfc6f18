"""A covariance shape that all outcomes share: its pooled REML score, and fits that use it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.covariance_null import packed_lost_information, slope_table
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.serial_fit import residuals_of
from distglm.kernels.solution import Solution
from distglm.kernels.structure import Shape
from distglm.kernels.triangular import lower_root, pack, unpack_symmetric

_CACHED_VALUES, _BATCH_VALUES = 2**17, 2**18


def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a'b for each pattern, from (..., n_obs, n_patterns, n_columns)."""
    return a.swapaxes(-3, -2).mT @ b.swapaxes(-3, -2)


def _times(columns: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    out = np.empty((*columns.shape[:2], matrices.shape[2]))
    np.matmul(columns.swapaxes(0, 1), matrices, out=out.swapaxes(0, 1))
    return out


class _Patterns:
    """The outcomes `which`, (n_patterns, n_members), of which each row has the same gaps. Those are kept as zeros."""

    def __init__(self, rows: Rows, y: np.ndarray, fit: Solution, which: np.ndarray, shape: Shape) -> None:
        self.y, self.fit, self.which, self.shape = y, fit, which, shape
        self.seen, self.df = ~np.isnan(y[:, which[:, 0]][shape.order]), fit["df"][which[:, 0]]
        self.design, self.scale = rows.by_row[shape.order], rows.scale[shape.order]
        self.z = np.multiply(self.design[:, None], self.seen[..., None], order="C")
        self.lost = unpack_symmetric(packed_lost_information(fit.gram_roots, which[:, 0]))

    def residuals(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Least squares', for a few members at a time."""
        size = max(_CACHED_VALUES // (self.seen.size * (1 + self.shape.n_parameters)), 16)
        for start in range(0, self.which.shape[1], size):
            part = self.which[:, start : start + size]
            residuals = residuals_of(
                self.design.T, self.scale, self.shape.order, self.y, self.fit, part.ravel()
            )
            residuals = residuals.reshape(-1, *part.shape)
            residuals[~self.seen] = 0.0
            yield part, residuals

    def slope_grams(self, columns: np.ndarray) -> np.ndarray:
        """(n_parameters, n_patterns, rank, rank)"""
        return _inner(columns, self.shape.slopes_times(columns))


class _Whitened(_Patterns):
    """`q` is an orthonormal basis of the whitened design, and `root` the K with K'K = (Z' V^-1 Z)^-1."""

    def __init__(self, rows: Rows, y: np.ndarray, fit: Solution, which: np.ndarray, shape: Shape) -> None:
        super().__init__(rows, y, fit, which, shape)
        seen = np.ascontiguousarray(self.seen.T)
        factor = shape.factor if seen.all() else shape.factor.shape.factor(shape.values, seen)
        assert factor is not None  # part of a positive definite matrix
        self.factor, self.white = factor, factor.whiten(self.z)
        information = _inner(self.white, self.white)
        self.unit = np.linalg.trace(information)
        self.root = np.tril(
            np.linalg.inv(np.linalg.cholesky(information + self.unit[:, None, None] * self.lost))
        )
        self.q = _times(self.white, self.root.mT)

    def solve(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The change in the coefficients, the new whitened residuals and their sums of squares."""
        white = self.factor.whiten(residuals)
        along = _inner(self.q, white)
        white -= _times(self.q, along)
        return along.mT @ self.root, white, np.einsum("ipj,ipj->pj", white, white)

    def pulls(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """V_k P y for each derivative V_k, and the fall in the whitened sum of squares, y' P V_k P y."""
        projected = self.factor.back(white)
        pulled = self.shape.slopes_times(projected)
        return pulled, np.einsum("kipj,ipj->kpj", pulled, projected)


def _batches(fit: Solution, shape: Shape) -> Iterator[np.ndarray]:
    """The valid outcomes, as (n_patterns, n_members). Most patterns have one member, too few to work on alone."""
    valid = fit.testable_by_pattern()
    pattern, rank = fit.gram_roots.pattern[valid], fit["coef"].shape[1]
    sizes = np.bincount(pattern)[pattern]
    for size in np.unique(sizes):
        which = valid[sizes == size].reshape(-1, size)
        each = shape.order.size * (rank + size) * (1 + shape.n_parameters) + shape.values.size
        step = max(_BATCH_VALUES // each, 1)
        yield from (which[start : start + step] for start in range(0, len(which), step))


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
    for which in _batches(fit, shape):
        each, n_members = _Whitened(rows, y, fit, which, shape), which.shape[1]
        inverse, spanned = each.factor.inverse(), each.factor.back(each.q)
        inverse[:, each.factor.shape.diagonal] *= each.seen.T
        traces = (
            shape.traces @ inverse.sum(axis=0)
            - shape.slopes_times(spanned).reshape(n_parameters, -1) @ spanned.ravel()
        )
        log_det = (
            each.factor.log_det
            - 2 * np.log(np.linalg.diagonal(each.root)).sum(axis=1)
            - np.linalg.trace(each.lost) * np.log(each.unit)
        )
        count += which.size
        deviance += n_members * log_det.sum()
        gradient += n_members * traces
        for _, residuals in each.residuals():
            _, white, rss = each.solve(residuals)
            pulled, falls = each.pulls(white * np.sqrt(each.df[:, None] / rss))
            pulled[:, ~each.seen] = 0.0
            for k in range(n_parameters):
                pulled[k] = each.factor.whiten(pulled[k])
            flat, along = pulled.reshape(n_parameters, -1), _inner(each.q, pulled).reshape(n_parameters, -1)
            products = flat @ flat.T
            deviance += each.df @ np.log(rss).sum(axis=1)
            gradient -= falls.sum(axis=(1, 2))
            curvature += (
                products - along @ along.T - np.einsum("kpj,lpj->kl", falls / each.df[:, None], falls)
            )
            size += np.diag(products)
    return Score(count, deviance, gradient, curvature, size)


def fit_generalised(
    rows: Rows, y: np.ndarray, noise: float, shape: Shape, spread: np.ndarray, whiten: bool
) -> tuple[Solution, None]:
    """Whitened or ordinary least squares. The rows of `spread` are standard errors of the parameters."""
    fit = fit_panel(rows, y, noise)
    gram = fit.gram_roots
    table, slopes = np.zeros_like(gram.table), np.zeros((len(gram.table), len(spread) * gram.table.shape[1]))
    variance, df, variance_slope = fit["variance"].copy(), fit["df"].copy(), np.zeros((len(fit), len(spread)))
    for which in _batches(fit, shape):
        numbers = gram.pattern[which[:, 0]]
        if whiten:
            each = _Whitened(rows, y, fit, which, shape)
            table[numbers], changes = pack(each.root), -each.slope_grams(each.factor.back(each.white))
            for part, residuals in each.residuals():
                step, white, rss = each.solve(residuals)
                fit["coef"][part] += step
                variance[part] = rss / each.df[:, None]
                if len(spread):
                    variance_slope[part] = -np.moveaxis(each.pulls(white)[1] / rss, 0, -1) @ spread.T
        else:
            table[numbers], changes, trace, trace_slope, own_df = _ordinary(
                _Patterns(rows, y, fit, which, shape)
            )
            variance[which], df[which] = fit["rss"][which] / trace[:, None], own_df[:, None]
            variance_slope[which] = -(spread @ trace_slope / trace).T[:, None]
        slopes[numbers] = (spread @ pack(changes).swapaxes(0, 1)).reshape(len(which), -1)
    fit = fit.with_values(
        variance=variance, sigma=np.sqrt(variance), variance_df=df, variance_slope=variance_slope
    )
    roots = {"cov": replace(gram, table=table), "gram": gram, "slope": slope_table(slopes, gram.pattern)}
    return Solution(fit.values, roots), None


def _ordinary(each: _Patterns) -> tuple[np.ndarray, ...]:
    """Least squares' covariance root and its inverse's slopes; tr(RV) and its slopes; tr(RV)^2 / tr(RVRV)."""
    matrix, seen, gram = each.shape.matrix, each.seen, _inner(each.z, each.z) + each.lost
    inverse, applied = np.linalg.inv(gram), (matrix @ each.z.reshape(len(seen), -1)).reshape(each.z.shape)
    applied *= seen[..., None]
    meat, slopes = _inner(each.z, applied), each.slope_grams(each.z)
    explained = inverse @ meat
    trace = matrix.diagonal() @ seen - np.linalg.trace(explained)
    square = (
        (seen * (matrix.power(2) @ seen)).sum(axis=0)
        - 2 * np.einsum("pab,pab->p", inverse, _inner(applied, applied))
        + np.einsum("pab,pba->p", explained, explained)
    )
    meat += np.linalg.trace(meat)[:, None, None] * each.lost
    half = np.linalg.solve(meat, gram)
    return (
        lower_root(np.linalg.cholesky(meat).mT @ inverse),
        -half.mT @ slopes @ half,
        trace,
        each.shape.traces[:, each.shape.factor.shape.diagonal] @ seen
        - np.einsum("kpab,pab->kp", slopes, inverse),
        trace**2 / square,
    )
