"""The analyses that read the data again, on 100,000 simulated outcomes in memory.

    python -m benchmarks.passes [ranks] [manova] [diagnostics] [removal]

Times are CPU seconds, and ours include the fit. Peers are timed on some of the outcomes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from statsmodels.stats.diagnostic import het_breuschpagan
from threadpoolctl import threadpool_limits

import distglm as dg
from benchmarks.fitting import problem
from benchmarks.harness import compare, main, timed

N_OBS, N_OUTCOMES, N_COLUMNS = 200, 100_000, 10
N_VECTORISED, N_LOOPED = 10_000, 200


def outcomes(missing: float = 0.0, n_responses: int = 1) -> np.ndarray:
    rng = np.random.default_rng(1)
    y = rng.standard_normal((N_OBS, N_OUTCOMES * n_responses), dtype=np.float32)
    if missing:
        y[rng.random(y.shape, dtype=np.float32) < missing] = np.nan
    return y


def race(workload: str, peer: str, ours: Callable[[], Any], theirs: Callable[[], Any], n_theirs: int) -> bool:
    """Both sides return arrays with the outcomes last, which must agree."""
    own = timed(ours, repeats=2, units=N_OUTCOMES)
    with threadpool_limits(1):
        other = timed(theirs, repeats=2, units=n_theirs, warm=False)
    assert_allclose(np.asarray(own.result)[..., :n_theirs], other.result, rtol=1e-4, atol=1e-5)
    return compare(workload, peer, own.cpu, other.cpu, 30 if n_theirs == N_LOOPED else 2, "CPU per outcome")


def looped(one: Callable[[np.ndarray, np.ndarray], Any], y: np.ndarray, x: np.ndarray) -> Callable[[], Any]:
    """`one(y, x)` on each outcome's complete rows."""
    columns = np.array(y[:, :N_LOOPED].swapaxes(0, 1), float)
    complete = ~np.isnan(columns).reshape(N_LOOPED, N_OBS, -1).any(axis=2)
    return lambda: np.transpose(
        [one(own[seen], x[seen]) for own, seen in zip(columns, complete, strict=True)]
    )


def ranks() -> Iterator[bool]:
    y, row = outcomes(), np.arange(N_OBS)
    x, some = np.random.default_rng(0).standard_normal(N_OBS), np.ascontiguousarray(y[:, :N_VECTORISED])
    data = xr.Dataset(
        {"y": (("obs", "voxel"), y), "x": ("obs", x), "two": ("obs", row % 2), "four": ("obs", row % 4)}
    )
    peers = {
        "signed-rank": ("y ~ 1", lambda: stats.wilcoxon(some, correction=True)),
        "Mann-Whitney": ("y ~ C(two)", lambda: stats.mannwhitneyu(some[::2], some[1::2])),
        "Kruskal-Wallis": ("y ~ C(four)", lambda: stats.kruskal(*(some[k::4] for k in range(4)))),
        "Spearman": (
            "y ~ x",
            lambda: stats.pearsonr(stats.rankdata(x)[:, None], stats.rankdata(some, axis=0)),
        ),
    }
    for name, (formula, peer) in peers.items():
        yield race(
            name,
            "SciPy",
            lambda formula=formula: dg.rank_test(formula, data, dim="obs", exact=False).p,
            lambda peer=peer: peer().pvalue,
            N_VECTORISED,
        )


def manova() -> Iterator[bool]:
    def one(y: np.ndarray, x: np.ndarray) -> float:
        tests = MANOVA(y, x).mv_test([("h", np.eye(N_COLUMNS)[1:3])])
        return float(tests.results["h"]["stat"].loc["Wilks' lambda", "Pr > F"])

    for name, missing in (("MANOVA", 0.0), ("MANOVA, gaps", 0.02)):
        y = outcomes(missing, 4).reshape(N_OBS, N_OUTCOMES, 4)
        formula, data, x = problem(y[..., 0], N_COLUMNS)
        data["y"] = ("obs", "voxel", "visit"), y
        yield race(
            name,
            "statsmodels",
            lambda f=formula, d=data: dg.fit(f, d).manova("x0, x1", "visit").p.sel(statistic="wilks"),
            looped(one, y, x),
            N_LOOPED,
        )


def diagnostics() -> Iterator[bool]:
    def checks(y: np.ndarray, x: np.ndarray) -> tuple:
        fit = sm.OLS(y, x).fit()
        influence = fit.get_influence()
        skewness = sm.stats.jarque_bera(influence.resid_studentized_internal)[2]
        variance = het_breuschpagan(fit.resid, x)[0]
        return sm.stats.durbin_watson(fit.resid), skewness, variance, influence.cooks_distance[0].max()

    def cooks(y: np.ndarray, x: np.ndarray) -> float:
        return sm.OLS(y, x).fit().get_influence().cooks_distance[0].sum()

    names = ["durbin_watson", "skewness", "breusch_pagan", "max_cooks_d"]
    for suffix, missing in (("", 0.0), (", gaps", 0.02)):
        y = outcomes(missing)
        formula, data, x = problem(y, N_COLUMNS)
        yield race(
            f"diagnostics{suffix}",
            "statsmodels",
            lambda f=formula, d=data: dg.fit(f, d).diagnostics()[names].to_array(),
            looped(checks, y, x),
            N_LOOPED,
        )
        yield race(
            f"influence{suffix}",
            "statsmodels",
            lambda f=formula, d=data: dg.fit(f, d).influence().cooks_d.sum("obs").values,
            looped(cooks, y, x),
            N_LOOPED,
        )


def removal() -> Iterator[bool]:
    y = outcomes()
    formula, data, x = problem(y, N_COLUMNS)
    nuisance = x[:, 2:] - x[:, 2:].mean(axis=0)

    def ours() -> np.ndarray:
        return (
            dg.fit(formula, data)
            .remove([f"x{k}" for k in range(1, N_COLUMNS - 1)])
            .y.max("obs", skipna=False)
            .values
        )

    def one(y: np.ndarray, x: np.ndarray) -> float:
        return (y - nuisance @ sm.OLS(y, x).fit().params[2:]).max()

    yield race("remove", "statsmodels", ours, looped(one, y, x), N_LOOPED)
    yield race(
        "remove", "NumPy", ours, lambda: (y - nuisance @ (np.linalg.pinv(x)[2:] @ y)).max(axis=0), N_OUTCOMES
    )


if __name__ == "__main__":
    main(ranks, manova, diagnostics, removal)
