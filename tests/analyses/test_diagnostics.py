import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.diagnostic import het_breuschpagan

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from tests.support import analyses, assert_same, cohort, frame_of, small_blocks

R_NAMES = {"leverage": "hat", "standardized": "rstandard", "studentized": "rstudent", "cooks_d": "cooks_d"}


def among_many(data, outcomes, path):
    """A chunked store in which the table's outcomes are voxel 17, among noise with gaps."""
    rng = np.random.default_rng(0)
    ds = xr.Dataset({name: ("obs", column.array) for name, column in data.items() if name not in outcomes})
    for name in outcomes:
        y = rng.standard_normal((len(data), 30))
        y[rng.random(y.shape) < 0.03] = np.nan
        y[:, 17] = data[name]
        ds[name] = xr.DataArray(y, dims=("obs", "voxel")).chunk(obs=len(data) // 3, voxel=7)
    dg.save(ds, path)
    return path


@pytest.mark.parametrize("case", ["airquality", "heights", "moore", "prestige", "public_schools", "mtcars"])
def test_reference(reference, case, tmp_path):
    for number, (data, analysis) in enumerate(analyses(reference, case, "ols", "wls", "rank_deficient")):
        formula, expected, weights = (
            analysis["formula"],
            analysis["values"],
            analysis["options"].get("weights"),
        )
        store = among_many(data, formula.split()[:1], tmp_path / str(number))
        for source, at in ((data, {}), (store, {"voxel": 17})):
            fit = dg.fit(formula, source, weights=weights)
            each, checks = fit.influence().isel(at), fit.diagnostics().isel(at)
            for name in (name for name in R_NAMES if R_NAMES[name] in expected):
                assert_allclose(each[name], np.array(expected[R_NAMES[name]], float), analysis["rtol"], 1e-13)
            if "durbin_watson" in expected:
                assert_allclose(checks.durbin_watson, expected["durbin_watson"], analysis["rtol"])
            for name in ("cooks_d", "studentized") if "cooks_d" in expected else ():
                values = np.array(expected[R_NAMES[name]], float)
                row = np.nanargmax(np.abs(values))
                assert checks[f"max_{name}_row"] == row
                assert_allclose(checks[f"max_{name}"], values[row], analysis["rtol"])


def gappy():
    ds = cohort(90, (5,), missing=0.1)
    ds["y"][:, 0] = ds.y[:, 0].where(ds.site != "B")
    ds["y"][:40, 1] = np.nan
    ds["age"][7] = np.nan
    return ds


@pytest.mark.parametrize(
    ("formula", "weights"), [("y ~ age + site", None), ("y ~ age + site", "w"), ("y ~ 0 + age", None)]
)
def test_each_outcome_matches_statsmodels_on_its_own_rows(formula, weights):
    ds = gappy()
    fit = dg.fit(formula, ds, weights=weights)
    each, checks = fit.influence().compute(), fit.diagnostics()
    for j in range(5):
        d = frame_of(ds, u=j).dropna()
        x = np.column_stack([d.age, pd.get_dummies(d.site)] if "site" in formula else [d.age]).astype(float)
        root = np.sqrt(d.w.values) if weights else np.ones(len(d))
        ols = sm.OLS(d.y.values * root, x * root[:, None]).fit()
        peer, own, check = ols.get_influence(), each.isel(u=j).dropna("obs"), checks.isel(u=j)
        assert_allclose(own.leverage, peer.hat_matrix_diag)
        assert_allclose(own.studentized, peer.resid_studentized_external)
        assert_allclose(own.cooks_d, peer.cooks_distance[0])
        r = peer.resid_studentized_internal
        assert_allclose([check.skewness, check.excess_kurtosis], [stats.skew(r), stats.kurtosis(r)])
        assert_allclose(check.durbin_watson, sm.stats.durbin_watson(ols.resid))
        variance = het_breuschpagan(
            ols.resid, np.column_stack([np.ones(len(d)), x[:, : max(x.shape[1] - 1, 1)]])
        )
        assert_allclose(check.breusch_pagan, variance[0])
        assert check.p.sel(statistic="variance") >= variance[1] * (1 - 1e-7)
        assert_allclose(check.p.sel(statistic="outlier"), ols.outlier_test()[:, 2].min())


def test_normality_of_a_plain_sample_follows_from_scipys_two_tests():
    y = np.random.default_rng(0).standard_t(6, (200, 40))
    checks = dg.fit("y ~ 1", xr.DataArray(y, dims=("obs", "u")), dim="obs").diagnostics()
    smaller = np.minimum(stats.skewtest(y).pvalue, stats.kurtosistest(y).pvalue)
    p, kurtosis = checks.p.sel(statistic="normality").values, stats.kurtosistest(y).statistic
    usual, plain = smaller * (2 - smaller), (kurtosis > 0) & (kurtosis < 2.3)
    assert plain.sum() > 5 and (p >= usual * (1 - 1e-7)).all()
    assert_allclose(p[plain], usual[plain])
    assert checks.p.sel(statistic="variance").isnull().all()


@pytest.mark.parametrize(
    ("n", "formula"), [(12, "y ~ age"), (20, "y ~ age + sex + site"), (100, "y ~ age"), (40, "y ~ C(pair)")]
)
def test_normality_is_calibrated(n, formula):
    ds = cohort(n, (40_000,)).assign(pair=("obs", np.arange(n) // 2))
    ds["y"] = ds.y - 0.02 * ds.age - 0.5 * (ds.sex == "M") + 0.3 * (ds.site == "B") + 0.6 * (ds.site == "C")
    p = dg.fit(formula, ds).diagnostics().p.sel(statistic="normality")
    assert (0.015 if "pair" in formula else 0.03) < (p < 0.05).mean() < 0.06  # pairs have no skewness
    assert (p < 0.001).mean() < 0.002


@pytest.mark.parametrize("group", [np.arange(100) < 4, np.arange(120) // 4, np.arange(400) // 200])
def test_the_variance_test_is_not_liberal_for_small_groups(group):
    y = np.random.default_rng(0).standard_normal((group.size, 20_000))
    checks = dg.fit("y ~ C(g)", xr.Dataset({"y": (("obs", "u"), y), "g": ("obs", group)})).diagnostics()
    p = checks.p.sel(statistic="variance")
    assert (p < 0.05).mean() < 0.055 and (p < 0.001).mean() < 0.0015
    if group.size == 400:  # large groups keep the chi-square test
        assert_allclose(p[p > 0.01], stats.chi2.sf(checks.breusch_pagan, 1)[p > 0.01])


def test_departures_are_found_with_finite_evidence():
    rng, x = np.random.default_rng(0), np.linspace(1, 10, 20_000)
    data = pd.DataFrame({"x": x, "a": rng.exponential(size=x.size), "b": rng.choice([-1.0, 1.0], x.size)})
    data["c"] = x**2 * rng.standard_normal(x.size)
    evidence = dg.fit("a + b + c ~ x", data).diagnostics().mlog10p
    assert np.isfinite(evidence).all()
    assert (evidence.sel(statistic="normality") > 100).all()
    assert evidence.sel(statistic="variance", outcome="c") > 400


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("size", "width"), [("16 KiB", 5), ("64 KiB", 100), ("64 KiB", 400)])
def test_split_rows_and_rechunking_change_nothing(size, width, weights):
    ds = (
        gappy()
        .isel(obs=slice(0, 90 if width == 5 else 64), u=np.arange(width) % 5)
        .assign_coords(u=np.arange(width))
    )
    if width == 100:
        ds = ds.isel(u=np.arange(200) % 5).assign_coords(u=np.arange(200))
    options = {"weights": weights, "mask": ds.u != 3}
    whole = dg.fit("y ~ age + site", ds, **options)
    with small_blocks(size):
        split = dg.fit("y ~ age + site", ds.chunk(obs=16).transpose(), **options)
        each, checks = split.influence().compute(), split.diagnostics()
    assert_same(each, whole.influence())
    # Only a design that is held whole gets the allowances for small samples.
    assert_same(checks.sel(statistic="outlier"), whole.diagnostics().sel(statistic="outlier"))
    assert not (checks.p[1] > whole.diagnostics().p[1] * (1 + 1e-7)).any()
    assert_allclose(checks.p[0], whole.diagnostics().p[0], atol=0.005)


def test_a_loaded_fit_on_a_cluster_and_laziness(tmp_path, client):
    ds = gappy()
    dg.save(ds.chunk(u=2), tmp_path / "data")
    dg.save(dg.fit("y ~ age + site", tmp_path / "data"), tmp_path / "fit")
    loaded, expected = dg.load(tmp_path / "fit"), dg.fit("y ~ age + site", ds.assign(y=ds.y * 1e-6 + 1e-3))
    assert_same(loaded.diagnostics(), expected.diagnostics(), 1e-7)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("influence read the data")):
        each = loaded.influence()
    assert_same(each, expected.influence(), 1e-7)


def test_hopeless_outcomes_and_rows_of_full_leverage():
    ds = cohort(20, (6,))
    ds["site"][0] = "lone"
    y = ds.y.values
    y[:, 0], y[:, 1], y[:, 2], y[3, 3] = np.nan, 4, 2 * ds.age, np.inf
    fit = dg.fit("y ~ age + site", ds, mask=ds.u != 40)
    each, checks = fit.influence().compute(), fit.diagnostics()
    failures = Status.NO_DATA, Status.CONSTANT, Status.EXACT_FIT, Status.INFINITE, Status.MASKED
    assert checks.status.values.tolist() == [*failures, Status.OK]
    assert checks.drop_vars(["n", "status"]).isel(u=slice(5)).to_array().isnull().all()
    assert each.cooks_d[:, :5].isnull().all() and each.cooks_d[0].isnull().all()
    assert each.leverage[0, 5] == 1
    assert_allclose(checks.max_cooks_d[5], each.cooks_d[:, 5].max())


def test_robust_fits_are_refused():
    fit = dg.fit("y ~ age", cohort(), robust=dg.Robust(calibrate=False))
    for analysis in (fit.influence, fit.diagnostics):
        with pytest.raises(dg.DistGLMError, match="robust"):
            analysis()


def test_command(tmp_path, capsys):
    ds, (data, out, rows) = cohort(), (str(tmp_path / name) for name in "abc")
    dg.save(ds, data)
    assert main(["diagnose", data, "y ~ age", "--correct", "fdr", "--out", out]) == 0
    assert "durbin_watson" in capsys.readouterr().out
    fit = dg.fit("y ~ age", ds)
    assert_same(dg.load(out), dg.correct(fit.diagnostics(), "fdr"))
    assert len(pd.read_csv(dg.export(out, tmp_path / "maps")[0])) == 3 * 7
    assert main(["diagnose", out, "--influence", "--out", rows]) == 0
    assert_same(dg.load(rows), fit.influence())
    assert main(["diagnose", out, "--influence"]) == 2
