"""Cohorts in pieces, and the comparison of two fits."""

import numpy as np
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import cohort


def subjects(n=60, shape=(7,), seed=0, missing=0.0):
    ids = np.array([f"sub-{k:05}" for k in range(n)], object)
    return cohort(n, shape, seed, missing).assign_coords(obs=ids).rename(obs="subject")


def cut(ds, *edges):
    dim = ds.age.dims[0]
    return [ds.isel({dim: slice(a, b)}) for a, b in zip((0, *edges), (*edges, None), strict=True)]


def assert_equal_fits(ours, fresh, tolerance=1e-10):
    """A coefficient is judged against its own size and its standard error."""
    for name in ("n", "status"):
        assert_array_equal(getattr(ours, name), getattr(fresh, name), name)
    assert_allclose(ours.df, fresh.df, 1e-12)  # a prior's share of them is estimated
    assert ours.coef.term.values.tolist() == fresh.coef.term.values.tolist()
    assert (ours.rank, ours.n_dropped) == (fresh.rank, fresh.n_dropped)
    assert_allclose(ours.se, fresh.se, tolerance)
    assert_allclose(ours.sigma, fresh.sigma, tolerance)
    assert_allclose(ours.r2, fresh.r2, tolerance, tolerance)
    size = abs(fresh.coef) + fresh.se.where(fresh.se > 0, 1 + abs(fresh.coef).max("term"))
    assert_array_equal(np.isnan(ours.coef), np.isnan(fresh.coef))
    assert not (abs(ours.coef - fresh.coef) > tolerance * size).any()


def assert_close(ours, fresh):
    xr.testing.assert_allclose(ours.compute(), fresh.compute(), rtol=1e-8, atol=1e-10, check_dim_order=False)
