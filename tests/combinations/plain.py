"""One outcome at a time, from the textbook formulas and n by n matrices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy import optimize

from tests.covariance.dense import deviance, gls
from tests.levels.test_variances import reml as between_variance
from tests.test_robust import NORMS, plain_irls
from tests.test_sandwich import plain_cr2


def rank_of(x):
    return np.linalg.matrix_rank(x, 1e-9) if x.size else 0


def leftover(x, y):
    span = scipy.linalg.orth(x, 1e-11) if x.size else x[:, :0]
    return y - span @ (span.T @ y)


@dataclass(frozen=True, eq=False)
class Sample:
    """An outcome's rows. `x` and `y` are multiplied by `root`; absorbed indicators follow the named columns."""

    labels: dict
    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray
    root: np.ndarray
    centred: bool

    def __getitem__(self, name):
        return self.labels[name][self.rows]

    @property
    def n(self):
        return len(self.y)

    @cached_property
    def axes(self):
        """An orthonormal basis of the estimable functions."""
        return scipy.linalg.orth(self.x.T, 1e-11) if self.n else np.zeros((self.x.shape[1], 0))

    @cached_property
    def z(self):
        return self.x @ self.axes

    @property
    def df(self):
        return self.n - self.axes.shape[1]

    @cached_property
    def residuals(self):
        return leftover(self.x, self.y)

    @property
    def rss(self):
        return self.residuals @ self.residuals

    @property
    def tss(self):
        return np.square(leftover(self.root[:, None], self.y) if self.centred else self.y).sum()

    @cached_property
    def bread(self):
        return np.linalg.inv(self.z.T @ self.z)

    @cached_property
    def maker(self):
        return leftover(self.x, np.eye(self.n))

    def reduced(self, contrast):
        """The contrast on `axes`; None if it is not estimable."""
        contrast = np.pad(np.atleast_2d(contrast), ((0, 0), (0, self.x.shape[1] - np.shape(contrast)[-1])))
        on_axes = contrast @ self.axes
        return on_axes if np.allclose(on_axes @ self.axes.T, contrast, atol=1e-7) else None

    def without(self, columns):
        return replace(self, x=np.delete(self.x, columns, axis=1))


@dataclass(frozen=True, eq=False)
class Answer:
    """`coef` and `cov` are on the sample's axes. `reference(c)` gives a test's df and the factor on its F.

    NaN df mean that there is no test, and None that they are not worked out here. An answer is `fragile` if
    its estimate is not unique, or lies where the covariance is singular.
    """

    sample: Sample
    coef: np.ndarray
    cov: np.ndarray
    sigma: float | None
    reference: Callable
    shape: np.ndarray | None = None
    variance: tuple | None = None
    weights: np.ndarray | None = None
    fragile: bool = False

    def wald(self, contrast):
        """Effect, se, t or F, and df."""
        c = self.sample.reduced(contrast)
        df, factor = (np.nan, 1) if c is None else self.reference(c)
        if df is not None and np.isnan(df):
            return np.full(4, np.nan)
        effect, cov = c @ self.coef, c @ self.cov @ c.T
        se = np.sqrt(cov[0, 0])
        stat = effect[0] / se if len(c) == 1 else factor * effect @ np.linalg.solve(cov, effect) / len(c)
        return np.array([effect[0], se, stat, np.nan if df is None else df])


def _scaled(sample, coef, shape, variance, df, tested_on):
    """Where the covariance is a shape times a variance on `df`."""
    return Answer(sample, coef, variance * shape, None, lambda c: (tested_on, 1), shape, (variance, df))


def least_squares(sample):
    variance = sample.rss / sample.df if sample.df else 0.0
    coef = np.linalg.lstsq(sample.z, sample.y)[0]
    return replace(_scaled(sample, coef, sample.bread, variance, sample.df, sample.df), sigma=variance**0.5)


def moderated(answer, prior):
    variance, df = answer.variance
    variance = (variance * df / prior.df + prior.variance) / (df / prior.df + 1)
    total = min(df + prior.df, prior.pooled_df)
    if prior.uncertain:
        total = max(1 / (1 / (df + prior.df) + 1 / prior.pooled_df), df)
    total = None if answer.reference(None)[0] is None else total
    sigma = None if answer.sigma is None else variance**0.5
    return replace(answer, cov=variance * answer.shape, sigma=sigma, reference=lambda c: (total, 1))


def robust(sample, psi):
    coef, se, scale, w = plain_irls(sample.z, sample.y, NORMS[psi])
    shape = np.linalg.inv(sample.z.T * w @ sample.z)
    return Answer(sample, coef, shape * se[0] ** 2 / shape[0, 0], scale, lambda c: (sample.df, 1), weights=w)


def sandwich(sample, kind):
    n, df, start = sample.n, sample.df, least_squares(sample)
    groups = sample["family"] if kind.startswith("CR") else np.arange(n)
    power, count = {"HC2": 0.5, "HC3": 1, "CR2": 0.5}.get(kind, 0), np.unique(groups).size
    influence, scores, unmeasured = sample.bread @ sample.z.T, [], []
    for group in np.unique(groups):
        own = groups == group
        values, vectors = np.linalg.eigh(sample.maker[np.ix_(own, own)])
        kept = values > 1e-9
        adjust = vectors[:, kept] * values[kept] ** -power @ vectors[:, kept].T
        scores.append(influence[:, own] @ adjust @ sample.residuals[own])
        unmeasured.append(influence[:, own] @ vectors[:, ~kept])
    factor = {"HC1": n / df, "CR1": count / max(count - 1, 1) * (n - 1) / df}.get(kind, 1)

    def reference(c):
        q = len(c)
        if np.abs(c @ np.hstack(unmeasured)).max(initial=0) > 1e-7 * np.abs(c @ influence).max():
            return np.nan, 1
        if kind != "CR2":
            return (df if kind != "CR1" else count - 1 if count > q else np.nan), 1
        eta = plain_cr2(sample.z, sample.y, groups, c)[1]
        return (eta - q + 1 if eta > q - 1 else np.nan), (eta - q + 1) / eta

    return Answer(sample, start.coef, factor * np.transpose(scores) @ scores, start.sigma, reference)


def _generalised(sample, v, tested_on=None):
    coef, shape, rss, _ = gls(sample.z, sample.y, v)
    return _scaled(sample, coef, shape, rss / sample.df, sample.df, tested_on)


def known(sample, shape):
    return _generalised(sample, shape(sample), sample.df)


def unwhitened(sample, shape):
    v, influence = shape(sample), sample.bread @ sample.z.T
    spread = sample.maker @ v
    df = np.trace(spread) ** 2 / np.trace(spread @ spread)
    return _scaled(
        sample, influence @ sample.y, influence @ v @ influence.T, sample.rss / np.trace(spread), df, df
    )


def pooled_reml(samples, shape, grid):
    """The covariance has one parameter, sought on a grid and then between its best points."""

    def total(value):
        return sum(deviance(each.z, each.y, shape(each, value)) for each in samples)

    values = [total(value) for value in grid]
    k = int(np.argmin(values))
    bounds = grid[[max(k - 1, 0), min(k + 1, grid.size - 1)]]
    best = optimize.minimize_scalar(total, bounds=bounds, options={"xatol": 1e-9}).x
    fragile = k == grid.size - 1 or (k == 0 and grid[0] != 0) or np.ptp(values) < 1e-6
    return [replace(_generalised(each, shape(each, best)), fragile=fragile) for each in samples]


def own_reml(sample, shape, grid):
    return pooled_reml([sample], shape, grid)[0]


def random_variances(sample):
    known = sample["known"]
    unit = known.mean() + sample.rss / sample.df / 100
    return _generalised(
        sample, np.diag(known + unit * between_variance(sample.z, sample.y / unit**0.5, known / unit))
    )


def fixed_variances(sample):
    coef, shape, *_ = gls(sample.z, sample.y, np.diag(sample["known"]))
    return Answer(sample, coef, shape, None, lambda c: (np.inf, 1))
