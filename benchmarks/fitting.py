"""Workloads in memory, on simulated data. Loops over outcomes are timed on a subset, by CPU time."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import dask.array as da
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from threadpoolctl import threadpool_limits

import distglm as dg
from benchmarks.harness import compare, judge, seconds, timed


def problem(y: np.ndarray, n_columns: int) -> tuple[str, xr.Dataset, np.ndarray]:
    """A formula, its data, and the design as a matrix."""
    x = np.random.default_rng(0).standard_normal((n_columns - 1, len(y)))
    columns = {f"x{k}": ("obs", column) for k, column in enumerate(x)}
    dataset = xr.Dataset({"y": (("obs", "voxel")[: y.ndim], y), **columns})
    return "y ~ " + " + ".join(columns), dataset, np.column_stack([np.ones(len(y)), *x])


def tall() -> Iterator[bool]:
    from glum import GeneralizedLinearRegressor

    y = np.random.default_rng(1).standard_normal(2_000_000)
    formula, dataset, x = problem(y, 50)
    frame, predictors = dataset.to_dataframe(), np.asfortranarray(x[:, 1:])
    own = timed(lambda: dg.fit(formula, frame).coef.values)

    def glum() -> np.ndarray:
        model = GeneralizedLinearRegressor(family="normal", alpha=0).fit(predictors, y)
        return np.r_[model.intercept_, model.coef_]

    def lstsq() -> np.ndarray:
        with threadpool_limits(1):
            return da.linalg.lstsq(
                da.from_array(x, (100_000, -1), name=False), da.from_array(y, 100_000, name=False)
            )[0].compute()

    for peer, run, target in (("glum", glum, 3), ("dask lstsq", lstsq, 15)):
        theirs = timed(run, repeats=2, warm=False)
        assert_allclose(own.result, theirs.result, atol=1e-8)
        yield compare("tall", peer, own.cpu, theirs.cpu, target, "CPU")


def missing() -> Iterator[bool]:
    rng, n_outcomes, n_looped = np.random.default_rng(1), 20_000, 2000
    y = rng.standard_normal((2000, n_outcomes), dtype=np.float32)
    y[rng.random(y.shape) < 0.05] = np.nan
    formula, dataset, x = problem(y, 20)

    def one(column: np.ndarray) -> float:
        seen = ~np.isnan(column)
        own_x, own_y = x[seen], column[seen]
        inverse = np.linalg.inv(own_x.T @ own_x)
        coef = inverse @ (own_x.T @ own_y)
        residual = own_y - own_x @ coef
        return coef[1] / np.sqrt(inverse[1, 1] * (residual @ residual) / (len(own_y) - 20))

    own = timed(lambda: dg.fit(formula, dataset).test("x0").stat.values, units=n_outcomes)
    columns = np.ascontiguousarray(y[:, :n_looped].T, dtype=float)
    with threadpool_limits(1):
        theirs = timed(lambda: [one(column) for column in columns], units=n_looped)
    assert_allclose(own.result[:n_looped], theirs.result, atol=1e-9)
    yield compare("missing", "NumPy loop", own.cpu, theirs.cpu, 5, "CPU per outcome")


def robust() -> Iterator[bool]:
    n_outcomes, n_looped = 20_000, 100
    y = np.random.default_rng(1).standard_t(3, (1500, n_outcomes))
    formula, dataset, x = problem(y, 10)
    norm = sm.robust.norms.TukeyBiweight()
    with threadpool_limits(1):
        theirs = timed(
            lambda: [sm.RLM(c, x, norm).fit(tol=1e-6, conv="coefs").tvalues[1] for c in y.T[:n_looped]],
            units=n_looped,
        )
    for name, settings in (("textbook", dg.Robust(leverage=False, tol=1e-6)), ("default", "bisquare")):
        own = timed(
            lambda s=settings: dg.fit(formula, dataset, robust=s).test("x0").stat.values, units=n_outcomes
        )
        assert_allclose(own.result[:n_looped], theirs.result, atol=1e-3 if name == "textbook" else 0.15)
        yield compare(f"robust ({name})", "statsmodels", own.cpu, theirs.cpu, 50, "CPU per outcome")


def small() -> Iterator[bool]:
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"y": rng.random(100), "age": rng.random(100), "site": rng.choice(list("ABC"), 100)})
    own = timed(lambda: dg.fit("y ~ age + site", frame).summary(), repeats=30)
    theirs = timed(lambda: str(smf.ols("y ~ age + site", frame).fit().summary()), repeats=30)
    yield compare("small", "statsmodels", own.wall, theirs.wall, 1, "wall")
    usage = timed(
        lambda: subprocess.run([sys.executable, "-m", "distglm", "--help"], capture_output=True, check=True)
    )
    yield judge("small", f"distglm --help: {seconds(usage.wall)} (target 0.3 s)", usage.wall < 0.3)


def correct() -> Iterator[bool]:
    p = np.random.default_rng(1).random(10**8)
    p[::20] **= 8
    own = timed(lambda: dg.correct(xr.Dataset({"p": ("test", p)}), "fdr").p_adj.values, repeats=1, warm=False)
    theirs = timed(lambda: stats.false_discovery_control(p), repeats=1, warm=False)
    assert_allclose(own.result, theirs.result, rtol=1e-12)
    yield compare("FDR of 10^8 tests", "SciPy", own.wall, theirs.wall, 1, "wall")


def startup() -> Iterator[bool]:
    """Reported without a target."""
    table = "pd.DataFrame({'x': [1, 2, 3, 5], 'y': [1.0, 3, 2, 6]})"
    code = f"import distglm as dg, pandas as pd; dg.fit('y ~ x', {table}).summary()"
    with tempfile.TemporaryDirectory() as cache:
        for state in ("compiling", "compiled"):
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            first = timed(
                lambda e=environment: subprocess.run([sys.executable, "-c", code], env=e, check=True),
                repeats=1,
                warm=False,
            )
            print(f"{'first call':<18} a fresh process, {state}: {seconds(first.wall)}")
    yield from ()
