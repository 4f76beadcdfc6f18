import numpy as np
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from tests.support import assert_same, small_blocks

RANDOM, FIXED = dg.Variances("var"), dg.Variances("var", between=False)


def effects(n=24, size=30, tau2=0.5, spread=1.0, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    variance = np.exp(spread * rng.standard_normal((n, size)))
    y = rng.standard_normal((n, size)) * np.sqrt(variance + tau2)
    y[rng.random(y.shape) < missing] = np.nan
    variance[rng.random(y.shape) < missing] = np.nan
    group = np.array(["a", "b"], object)[np.arange(n) % 2]
    return xr.Dataset(
        {
            "y": (("obs", "v"), y),
            "var": (("obs", "v"), variance),
            "age": ("obs", rng.uniform(20, 80, n)),
            "group": ("obs", group),
        }
    )


def plain(ds, j):
    one = ds.isel(v=j).dropna("obs")
    return np.column_stack([np.ones(one.y.size), one.age, one.group == "b"]), one.y.values, one["var"].values


def reml(x, y, v):
    def deviance(tau2):
        w = 1 / (v + tau2)
        gram = x.T * w @ x
        residual = y - x @ np.linalg.solve(gram, x.T @ (w * y))
        return w @ residual**2 - np.log(w).sum() + np.linalg.slogdet(gram)[1]

    grid = np.r_[0, np.geomspace(1e-5, 1e3, 150)]
    k = np.argmin([deviance(tau2) for tau2 in grid])
    return optimize.minimize_scalar(deviance, bounds=grid[[max(k - 1, 0), k + 1]], options={"xatol": 1e-12}).x


@pytest.mark.parametrize(("n", "spread"), [(24, 1.0), (12, 3.0)])
def test_random_effects_maximise_the_restricted_likelihood(n, spread):
    ds = effects(n, 60, 0.3, spread, missing=0.05)
    fit = dg.fit("y ~ age + group", ds, errors=RANDOM)
    result, joint, components = fit.test("age"), fit.test("age, group[T.b]"), fit.variance_components
    assert 0 < components.boundary.sum() < 60
    for j in range(60):
        x, y, v = plain(ds, j)
        tau2 = components.between_variance.values[j]
        assert_allclose(tau2, reml(x, y, v), 1e-5, 1e-7)
        theirs = sm.WLS(y, x, 1 / (v + tau2)).fit()
        assert_allclose(fit.coef[:, j], theirs.params, 1e-8)
        assert_allclose(result.stat[j], theirs.tvalues[1], 1e-8)
        assert_allclose(joint.stat[j], theirs.fvalue, 1e-8)
        w, cov = np.diag(1 / (v + tau2)), theirs.normalized_cov_params
        projection, slope = w - w @ x @ cov @ x.T @ w, cov @ x.T @ w @ w @ x @ cov
        for test, own in ((result, np.ix_([1], [1])), (joint, np.ix_([1, 2], [1, 2]))):
            rates = np.linalg.eigvals(np.linalg.solve(cov[own], slope[own]))
            df = np.square(projection).sum() / np.mean(rates**2)
            assert_allclose(test.df[j], np.clip(df, 1, theirs.df_resid), 1e-6)


def test_fixed_effects_take_the_variances_as_known():
    ds = effects(size=5, missing=0.1)
    fit = dg.fit("y ~ age + group", ds, errors=FIXED)
    for j in range(5):
        x, y, v = plain(ds, j)
        theirs = sm.WLS(y, x, 1 / v).fit(cov_type="fixed scale")
        assert_allclose(fit.se[:, j], theirs.bse, 1e-9)
        assert_allclose(fit.test("age").p[j], 2 * stats.norm.sf(abs(theirs.tvalues[1])), 1e-8)
        assert_allclose(fit.variance_components.cochran_q[j], theirs.ssr, 1e-9)
        assert_allclose(fit.residuals[:, j].dropna("obs"), theirs.resid, 1e-8)
        assert_allclose(fit.weights[:, j].dropna("obs"), 1 / v)
    single = dg.fit("y ~ 1", effects(n=1), errors=FIXED, dim="obs").test("Intercept")
    assert_allclose(single.stat, (effects(n=1).y / np.sqrt(effects(n=1)["var"]))[0])


def test_equal_variances_give_least_squares():
    ds = effects().assign(var=("obs", np.full(24, 1.5)))
    assert_same(dg.fit("y ~ age", ds, errors=RANDOM).test("age"), dg.fit("y ~ age", ds).test("age"))


def test_order_units_chunks_and_scheduler_do_not_matter(tmp_path, client):
    ds = effects(size=200, missing=0.05)
    expected = dg.fit("y ~ age + group", ds, errors=RANDOM).test("age")
    other = ds.assign(y=ds.y * 1e-8 + 1e-4, se=np.sqrt(ds["var"]) * 1e-8).isel(obs=slice(None, None, -1))
    dg.save(other.chunk(obs=1), tmp_path / "data.zarr")
    with small_blocks():
        fit = dg.fit("y ~ age + group", tmp_path / "data.zarr", errors=dg.Variances("se**2"))
    dg.save(fit, tmp_path / "fit.zarr")
    assert_same(dg.load(tmp_path / "fit.zarr").test("age").p, expected.p, 1e-8)


def test_outcomes_without_a_result_get_a_status():
    ds = effects(size=6)
    ds["var"][:, 0], ds.y[:, 1], ds.y[0, 2], ds.y[::2, 3] = 0.0, 1.0, np.inf, np.nan
    fit = dg.fit("y ~ age + group", ds, errors=RANDOM, mask=ds.v != 4)
    codes = ["NO_DATA", "CONSTANT", "INFINITE", "NOT_ESTIMABLE", "MASKED", "OK"]
    assert list(fit.test("group").status.values) == [Status[code] for code in codes]
    alone = dg.fit("y ~ age", ds.isel(obs=slice(1, None, 2)), errors=RANDOM)
    assert_allclose(fit.test("age").p[3], alone.test("age").p[3], 1e-9)


def test_random_effects_hold_their_level():
    ds = effects(30, 200_000, tau2=1.0, spread=0.7, seed=1)
    p = dg.fit("y ~ 1", ds, errors=RANDOM, dim="obs").test("Intercept").p
    for level in (0.05, 0.001):
        assert 0.7 < (p < level).mean() / level < 1.3
    assert (dg.fit("y ~ 1", ds, errors=FIXED, dim="obs").test("Intercept").p < 0.05).mean() > 0.15


def test_refusals():
    ds = effects()
    with pytest.raises(dg.DistGLMError, match="must not be negative"):
        dg.fit("y ~ age", ds, errors=dg.Variances("y"))
    with pytest.raises(dg.DistGLMError, match="True or False"):
        dg.Variances("var", between="no")
    twice = ds.assign(id=("obs", np.arange(24) // 2)).assign_attrs(subject_id="id")
    with pytest.raises(dg.DistGLMError, match="repeats"):
        dg.fit("y ~ age", twice, errors=RANDOM)


@pytest.mark.parametrize("errors", ["Variances(var)", "Variances(var, between=False)"])
def test_the_commands_fit_export_and_report(tmp_path, errors):
    data, out, page = (str(tmp_path / name) for name in ("data.zarr", "out.zarr", "report.html"))
    dg.save(effects(), data)
    assert (
        main(["fit", data, "y ~ age", "--errors", errors, "--test", "age", "--correct", "fdr", "--out", out])
        == 0
    )
    assert dg.export(out, tmp_path / "maps")
    assert main(["report", out, "--out", page]) == 0
    assert "known" in (tmp_path / "report.html").read_text()
