"""Plain answers from n by n matrices."""

import numpy as np
import xarray as xr
from scipy import optimize
from statsmodels.tsa.arima_process import arma_acf


def ar_correlation(phi, time, run):
    lags = np.abs(time[:, None] - time)
    return arma_acf(np.append(1, -np.asarray(phi)), [1], lags.max() + 5)[lags] * (run[:, None] == run)


def gls(x, y, v):
    """Coefficients, their covariance over the variance, the whitened sum of squares and the log determinants."""
    inverse = np.linalg.inv(v)
    shape = np.linalg.inv(x.T @ inverse @ x)
    coef = shape @ x.T @ inverse @ y
    residuals = y - x @ coef
    return coef, shape, residuals @ inverse @ residuals, np.linalg.slogdet(v)[1] - np.linalg.slogdet(shape)[1]


def deviance(x, y, v):
    seen = ~np.isnan(y)
    *_, rss, log_det = gls(x[seen], y[seen], v[np.ix_(seen, seen)])
    return log_det + (seen.sum() - x.shape[1]) * np.log(rss)


def reml(x, ys, covariance, start):
    def total(point):
        return sum(deviance(x, y, covariance(point)) for y in ys)

    return optimize.minimize(total, start, method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-11}).x


def t_of(x, y, v, k):
    seen = ~np.isnan(y)
    coef, shape, rss, _ = gls(x[seen], y[seen], v[np.ix_(seen, seen)])
    return coef[k] / np.sqrt(shape[k, k] * rss / (seen.sum() - x.shape[1]))


def dataset(y, **columns):
    return xr.Dataset({"y": (("obs", "v"), y), **{name: ("obs", values) for name, values in columns.items()}})


def with_design(y, x):
    """A formula and its data, for a design given as a matrix."""
    columns = {f"x{k}": column for k, column in enumerate(x.T)}
    return "y ~ 0 + " + " + ".join(columns), dataset(y, **columns)
