"""Least squares against statsmodels and the pseudoinverse, and the inputs that other tools get wrong."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.kernels.status import Status
from tests.support import assert_same, cohort, frame_of, small_blocks

FORMULA = "y ~ age + sex + site"


@pytest.fixture(params=["panel", "rows"], autouse=True)
def schedule(request):
    with small_blocks("1 KiB" if request.param == "rows" else "128 MiB"):
        yield


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("missing", [0, 0.1, 0.6])
def test_each_outcome_matches_statsmodels(weights, missing):
    ds = cohort(80, (3,), missing=missing)
    ds["age"][3], ds["site"][5], ds["w"][7] = np.nan, "", 0
    fit = dg.fit(FORMULA, ds, weights=weights)
    age, site, residuals = fit.test("age"), fit.test("site"), fit.residuals.compute()
    for j in range(3):
        data = frame_of(ds, u=j).replace("", None).dropna()
        data = data[data.w > 0] if weights else data
        theirs = smf.wls(FORMULA, data, weights=data.w if weights else 1.0).fit()
        names = fit.coef.term.values
        assert_allclose(fit.coef[:, j], theirs.params[names], rtol=1e-9)
        assert_allclose(fit.se[:, j], theirs.bse[names], rtol=1e-9)
        assert_allclose(
            [fit.n[j], fit.df[j], fit.r2[j], fit.sigma[j] ** 2],
            [theirs.nobs, theirs.df_resid, theirs.rsquared, theirs.scale],
            rtol=1e-9,
        )
        assert_allclose(
            [age.p[j], age.ci_low[j], age.ci_high[j]],
            [theirs.pvalues["age"], *theirs.conf_int().loc["age"]],
            rtol=1e-9,
        )
        assert_allclose(site.p[j], theirs.f_test("site[T.B], site[T.C]").pvalue, rtol=1e-9)
        assert_allclose(residuals[:, j].dropna("obs"), theirs.resid, atol=1e-10)


def test_both_indicators_with_an_intercept():
    y, a = np.array([1.0, 2.5, 2, 4, 6.5, 5]), np.array([1.0, 1, 1, 0, 0, 0])
    fit = dg.fit("y ~ A + B", pd.DataFrame({"y": y, "A": a, "B": 1 - a}))
    assert fit.df == 4
    assert_allclose(fit.test("A - B").stat, stats.ttest_ind(y[:3], y[3:]).statistic)
    assert_allclose(fit.coef, np.linalg.pinv(np.column_stack([a * 0 + 1, a, 1 - a])) @ y)
    assert fit.se.isnull().all()
    with pytest.raises(dg.DistGLMError, match="not estimable"):
        fit.test("A")


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((4, 8)), columns=["y", *"abcdefg"])
    fit = dg.fit("y ~ .", data)
    assert_allclose(fit.coef, np.linalg.pinv(data.assign(y=1.0).to_numpy()) @ data.y)
    assert (fit.df, fit.status) == (0, Status.NO_RESIDUAL_DF)


def test_collinearity_leaves_a_column_in_tiny_units_estimable():
    ds = cohort(40, (2,))
    ds = ds.assign(tiny=ds.w * 1e-9, months=ds.age * 12)
    fit, plain = dg.fit("y ~ age + tiny + months", ds), dg.fit("y ~ age + w", ds)
    assert_same(fit.test("tiny").stat, plain.test("w").stat)
    assert_allclose(fit.coef.sel(term="tiny") * 1e-9, plain.coef.sel(term="w"))


@pytest.mark.parametrize("level", ["A", "C"])
def test_a_group_missing_in_one_outcome(level):
    ds = cohort(45, (3,))
    before = dg.fit(FORMULA, ds)
    ds["y"][ds.site == level, 1] = np.nan
    fit = dg.fit(FORMULA, ds)
    site, age = fit.test("site"), fit.test("age")
    assert site.status.values.tolist() == fit.status.values.tolist() == [0, Status.NOT_ESTIMABLE, 0]
    assert np.isnan([site.p[1], fit.se.sel(term="site[T.C]")[1]]).all()
    assert_same(site.isel(u=[0, 2]), before.test("site").isel(u=[0, 2]))
    theirs = smf.ols(FORMULA, frame_of(ds, u=1).dropna()).fit()
    assert_allclose([age.stat[1], age.df[1], age.status[1]], [theirs.tvalues["age"], theirs.df_resid, 0])
    x = np.column_stack([np.ones(45), ds.age, ds.sex == "M", ds.site == "B", ds.site == "C"])
    seen = (ds.site != level).values
    assert_allclose(fit.coef[:, 1], np.linalg.pinv(x[seen]) @ ds.y.values[seen, 1], atol=1e-10)


def test_a_wild_predictor_in_a_row_that_an_outcome_lacks():
    ds = cohort(50, (2,))
    ds["age"][20], ds["y"][20, 0] = 999999999, np.nan
    assert_allclose(
        dg.fit(FORMULA, ds).test("age").stat[0],
        smf.ols(FORMULA, frame_of(ds, u=0)).fit().tvalues["age"],
        rtol=1e-7,
    )


def test_outcomes_without_a_result_get_a_status_each():
    x = np.arange(6.0)
    y = np.full((6, 7), np.nan)
    y[0, 1], y[:2, 2], y[:, 3], y[:, 4], y[:, 5], y[:, 6] = (
        1,
        [1, 3],
        0.1,
        0.3 * x + 0.7,
        [1, np.inf, 2, 4, 3, 5],
        [0, 0, 1, 0, 3, 2],
    )
    fit = dg.fit("y ~ x", xr.Dataset({"y": (("obs", "u"), y), "x": ("obs", x)}))
    expected = ["NO_DATA", "NO_RESIDUAL_DF", "NO_RESIDUAL_DF", "CONSTANT", "EXACT_FIT", "INFINITE", "OK"]
    result = fit.test("x")
    assert (
        [Status(code).name for code in fit.status.values]
        == [Status(code).name for code in result.status.values]
        == expected
    )
    assert result.p.notnull().values.tolist() == [False] * 6 + [True]
    assert fit.n.values.tolist() == [0, 1, 2, 6, 6, 6, 6]  # zero is a value
    assert_allclose(fit.coef.sel(term="x")[2:5], [2, 0, 0.3], atol=1e-14)
    assert fit.status.attrs["flag_meanings"].split()[Status.CONSTANT] == "constant"


def test_offsets_and_units_do_not_change_t():
    ds = cohort(60, (3,), missing=0.1)
    ds["y"] = (ds.y + 1e9) - 1e9
    ds["year"] = ("obs", 1990.0 + np.arange(60) % 31)
    awkward = ds.assign(y=ds.y + 1e9, age=ds.age * 1e-9)
    for formula in ("y ~ age + year + I(year**2)", "y ~ 0 + site + age + year + I(year**2)"):
        ours, plain = dg.fit(formula, awkward), dg.fit(formula, ds.assign(year=ds.year - 2005))
        for name in ("age", "I(year**2)"):
            assert_same(ours.test(name).stat, plain.test(name).stat)


def test_a_very_strong_effect_keeps_its_residual_variance():
    ds = cohort(60, (3,), missing=0.1)
    ds["age"] = ds.age.round()
    ds["y"] = (ds.y + 2.0**26 * ds.age) - 2.0**26 * ds.age
    assert_same(
        dg.fit(FORMULA, ds.assign(y=ds.y + 2.0**26 * ds.age)).sigma, dg.fit(FORMULA, ds).sigma, rtol=1e-6
    )


def test_one_sided_tests_and_intervals():
    y = np.array([0.3, 1.2, -0.4, 0.9, 1.7])
    fit = dg.fit("y ~ 1", pd.DataFrame({"y": y}))
    for alternative in ("two-sided", "greater", "less"):
        ours, theirs = (
            fit.test("Intercept = 0.1", alternative, level=0.9),
            stats.ttest_1samp(y - 0.1, 0, alternative=alternative),
        )
        assert_allclose(
            [ours.p, ours.ci_low, ours.ci_high], [theirs.pvalue, *theirs.confidence_interval(0.9)]
        )
        assert_allclose(ours.z, stats.norm.ppf(stats.t.cdf(theirs.statistic, 4)))


def test_several_outcomes_and_transformed_ones():
    data = pd.DataFrame({"a": [1.0, 3, 2, 5, np.nan], "b": [2, -1, 4, 8, 9], "x": range(5)})
    fit = dg.fit("log(a) + log(b) + b ~ x", data)
    assert_allclose(fit.coef.sel(outcome="log(a)"), smf.ols("np.log(a) ~ x", data).fit().params)
    assert fit.status.values.tolist() == [0, Status.INFINITE, 0]
