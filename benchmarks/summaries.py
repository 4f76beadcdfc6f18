"""Analyses of a fit's summaries on 100,000 simulated outcomes: python -m benchmarks.summaries [WORKLOAD ...].

Our time includes the fit, as the peers' does. Loops over outcomes are timed on a subset. All times are CPU time.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.outliers_influence import variance_inflation_factor
from threadpoolctl import threadpool_limits

import distglm as dg
from benchmarks.harness import compare, main, timed

N_OBS, N_OUTCOMES = 120, 100_000
FORMULA = "y ~ age + sex * site"

_LIMMA = """
suppressMessages(library(limma))
folder <- commandArgs(TRUE)[1]
read <- function(name, n) readBin(file.path(folder, name), "double", n)
y <- matrix(read("y", {n_obs} * {n_outcomes}), {n_outcomes})
x <- matrix(read("x", {n_obs} * {n_columns}), {n_obs})
run <- function() eBayes(lmFit(y, x))
seconds <- min(replicate({repeats}, sum(system.time(fit <<- run())[1:2])))
writeBin(c(seconds, unname(fit$t[, {n_columns}])), file.path(folder, "out"))
"""


def cohort(missing: float = 0.0) -> xr.Dataset:
    rng = np.random.default_rng(0)
    y = rng.standard_normal((N_OBS, N_OUTCOMES)) / np.sqrt(rng.chisquare(6, N_OUTCOMES))
    if missing:
        y[rng.random(y.shape) < missing] = np.nan
    sex, site = (
        np.array(list(levels), object)[rng.permutation(N_OBS) % len(levels)] for levels in ("FM", "ABCD")
    )
    predictors = {"age": rng.uniform(20, 80, N_OBS), "sex": sex, "site": site}
    return xr.Dataset(
        {"y": (("obs", "voxel"), y), **{name: ("obs", each) for name, each in predictors.items()}}
    )


def against_loop(
    workload: str,
    peer: str,
    ours: Callable[[], xr.DataArray],
    theirs: Callable[[int], Any],
    n_looped: int = 30,
) -> bool:
    own = timed(ours, repeats=2)
    with threadpool_limits(1):
        other = timed(lambda: [theirs(j) for j in range(n_looped)], repeats=1, units=n_looped)
    assert_allclose(own.result.transpose("voxel", ...)[:n_looped], other.result, rtol=1e-6)
    return compare(workload, peer, own.cpu, other.cpu * N_OUTCOMES, 30, "CPU")


def anova() -> Iterator[bool]:
    for missing in (0, 0.05):
        ds = cohort(missing)

        def plain(j: int, ds: xr.Dataset = ds) -> np.ndarray:
            table = sm.stats.anova_lm(smf.ols(FORMULA, ds.isel(voxel=j).to_dataframe()).fit(), typ=2)
            return table["PR(>F)"][["age", "sex", "site", "sex:site"]].to_numpy()

        name = "anova, gaps" if missing else "anova"
        yield against_loop(name, "statsmodels", lambda ds=ds: dg.fit(FORMULA, ds).anova().p, plain)
    ds = cohort()
    own = timed(lambda: dg.fit("y ~ site", ds).anova().p[0])
    other = timed(lambda: stats.f_oneway(*(ds.y.values[ds.site == level] for level in "ABCD")).pvalue)
    assert_allclose(own.result, other.result, rtol=1e-6)
    yield compare("one-way anova", "SciPy f_oneway", own.cpu, other.cpu, 2, "CPU")


def tukey() -> Iterator[bool]:
    for missing in (0, 0.05):
        ds = cohort(missing)

        def plain(j: int, ds: xr.Dataset = ds) -> np.ndarray:
            groups = (ds.y[ds.site == level, j].dropna("obs") for level in "ABCD")
            return stats.tukey_hsd(*groups).pvalue[np.triu_indices(4, 1)]

        name = "tukey, gaps" if missing else "tukey"
        yield against_loop(name, "SciPy", lambda ds=ds: dg.fit("y ~ site", ds).pairwise("site").p, plain, 3)


def models() -> Iterator[bool]:
    """The peer is given the design matrices, so that it spends no time on formulas."""
    ds = cohort()
    y, new = ds.y.values, ds.isel(obs=slice(10))
    x, small = (smf.ols(each, ds.isel(voxel=0).to_dataframe()).exog for each in (FORMULA, "y ~ age"))
    grid = ds.isel(voxel=0).to_dataframe().groupby(["site", "sex"], as_index=False).first()
    cells = smf.ols(FORMULA, grid.assign(age=float(ds.age.mean()))).exog.reshape(4, 2, -1).mean(axis=1)

    def plain(j: int, design: np.ndarray = x) -> Any:
        return sm.OLS(y[:, j], design).fit()

    workloads = {
        "goodness": (lambda fit: fit.goodness().loglik, lambda j: plain(j).llf),
        "compare": (
            lambda fit: fit.compare(dg.fit("y ~ age", ds)).p,
            lambda j: plain(j).compare_f_test(plain(j, small))[1],
        ),
        "means": (
            lambda fit: fit.means("site").ci_low,
            lambda j: plain(j).get_prediction(cells).conf_int()[:, 0],
        ),
        "predict": (
            lambda fit: fit.predict(new).pi_low,
            lambda j: plain(j).get_prediction(x[:10]).conf_int(obs=True)[:, 0],
        ),
    }
    for name, (ours, theirs) in workloads.items():
        yield against_loop(name, "statsmodels", lambda ours=ours: ours(dg.fit(FORMULA, ds)), theirs, 300)
    ds = cohort(0.05)
    x = smf.ols("age ~ sex + site + age", ds.drop_vars("y").to_dataframe()).exog
    yield against_loop(
        "vif, gaps",
        "statsmodels",
        lambda: dg.fit("y ~ age + sex + site", ds).vif().vif[:2],
        lambda j: [variance_inflation_factor(x[np.isfinite(ds.y.values[:, j])], k) for k in (5, 1)],
        300,
    )


def limma() -> Iterator[bool]:
    probe = ["Rscript", "-e", "library(limma)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        print("moderate           skipped: R's limma is not installed")
        return
    for missing in (0, 0.05):
        ds = cohort(missing)
        own = timed(lambda ds=ds: dg.fit("y ~ sex + site + age", ds).moderate().test("age").stat, repeats=2)
        x = smf.ols("y ~ sex + site + age", ds.isel(voxel=0).fillna(0).to_dataframe()).exog
        with tempfile.TemporaryDirectory() as folder:
            ds.y.values.tofile(Path(folder, "y"))
            x.T.tofile(Path(folder, "x"))
            sizes = {"n_obs": N_OBS, "n_outcomes": N_OUTCOMES, "n_columns": x.shape[1]}
            Path(folder, "run.R").write_text(_LIMMA.format(**sizes, repeats=1 if missing else 2))
            one_thread = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(["Rscript", Path(folder, "run.R"), folder], check=True, env=one_thread)
            seconds, *stat = np.fromfile(Path(folder, "out"))
        assert_allclose(own.result, stat, rtol=1e-6)
        name, target = ("moderate, gaps", 30) if missing else ("moderate", 2)  # with gaps, limma loops
        yield compare(name, "limma", own.cpu, seconds, target, "CPU")


if __name__ == "__main__":
    main(anova, tukey, models, limma)
