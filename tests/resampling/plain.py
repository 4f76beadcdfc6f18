"""Slow and plain permutation tests, written from the definitions."""

import numpy as np
from scipy import stats


def ols(x, y, tested):
    """t of one column or F of several, and df, on the observed rows. NaN if they are not estimable."""
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    nuisance = np.delete(x, tested, axis=1)
    rank = np.linalg.matrix_rank(x)
    if rank - (np.linalg.matrix_rank(nuisance) if nuisance.size else 0) < len(tested) or rank == len(y):
        return np.nan, 1
    full, reduced, df = residual(x, y), residual(nuisance, y), len(y) - rank
    f = (reduced @ reduced - full @ full) / len(tested) / (full @ full / df)
    return f if len(tested) > 1 else np.sign((np.linalg.pinv(x) @ y)[tested[0]]) * abs(f) ** 0.5, df


def residual(x, y):
    seen = ~np.isnan(y)
    return y - x @ (np.linalg.pinv(x[seen], 1e-10) @ y[seen]) if x.size else y


def as_z(stat, df, q):
    return (
        stats.norm.isf(stats.f.sf(stat, q, df))
        if q > 1
        else np.sign(stat) * stats.norm.isf(stats.t.sf(abs(stat), df))
    )


def shuffled_statistics(x, y, tested, orders, signs, smith=False, statistic=ols, z=False):
    """(n_shuffles, n_outcomes). Row i of the data meets row order[i] of the design."""
    nuisance = np.delete(x, tested, axis=1)
    errors = [residual(nuisance, column) for column in y.T]
    regressors = np.column_stack([residual(nuisance, x[:, k]) for k in tested])
    out = []
    for order, sign in zip(orders, signs, strict=True):
        if smith:
            design = x.copy()
            design[:, tested] = regressors[order] * sign[:, None]
            out.append([statistic(design, column, tested) for column in y.T])
        else:
            out.append([statistic(x, (column * sign)[np.argsort(order)], tested) for column in errors])
    values, df = np.moveaxis(np.array(out), -1, 0)
    return as_z(values, df, len(tested)) if z else values


def p_values(null):
    """Uncorrected, single-step and step-down, where the first row is observed and larger is more extreme."""
    bars = null[0] - 1e-9
    order = np.argsort(bars)
    successive = (np.fmax.accumulate(null[:, order], axis=1) >= bars[order]).mean(axis=0)
    step_down = np.maximum.accumulate(successive[::-1])[::-1][np.argsort(order)]
    uncorrected = (null >= bars).sum(axis=0) / np.isfinite(null).sum(axis=0)
    return uncorrected, (np.nanmax(null, axis=1)[:, None] >= bars).mean(axis=0), step_down
