"""Goodness of fit, nested models and variance inflation."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from tests.analyses.tables import both_ways, gappy, own_rows
from tests.support import analyses, assert_same, cohort, small_blocks

NAMES = {"r2_adj": "adj_r2", "stat": "F", "df_num": "F_df1", "df": "F_df2", "p": "F_p"}


@pytest.mark.parametrize("case", ["airquality", "heights", "moore", "prestige", "public_schools"])
def test_reference_fit_statistics(reference, case, tmp_path):
    for data, analysis in analyses(reference, case, "ols", "wls"):
        weights = analysis["options"].get("weights")
        for result in both_ways(analysis["formula"], data, tmp_path, dg.Fit.goodness, weights=weights):
            for name in ("r2", "loglik", "aic", "bic", "sigma", "n", *NAMES):
                expected = analysis["values"][NAMES.get(name, name)]
                assert_allclose(result[name], expected, rtol=analysis["rtol"], err_msg=name)


def test_weighted_goodness_on_each_outcomes_own_rows():
    ds = gappy()
    result = dg.fit("y ~ age + sex + site", ds, weights="w").goodness()
    for k in range(5):
        frame = own_rows(ds, k)
        plain = smf.wls("y ~ age + sex + site", frame, weights=frame.w).fit()
        assert_allclose(
            result[["r2_adj", "loglik", "aic", "bic", "stat", "p"]].isel(u=k).to_dataarray(),
            [
                plain.rsquared_adj,
                plain.llf,
                plain.aic + 2,
                plain.bic + np.log(plain.nobs),
                plain.fvalue,
                plain.f_pvalue,
            ],
        )


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("age", "age + sex * site"),
        ("1", "age + site"),
        ("0 + age", "age + w"),
        ("0 + I(age + w)", "age + w + site"),
        ("center(age) + C(site, Sum)", "age + I(age**2) + sex * site"),
        ("I(site == 'B') + w", "0 + site + w + age"),
    ],
)
@pytest.mark.parametrize("size", ["4 KiB", "128 MiB"])
def test_nested_models(small, large, size):
    ds = gappy()
    with small_blocks(size):
        fits = [dg.fit(f"y ~ {each}", ds, dim="obs") for each in (small, large)]
        result = fits[0].compare(fits[1])
    assert_same(result, fits[1].compare(fits[0]))
    for k in (0, 1, 3, 4):
        reduced, full = (smf.ols(f"y ~ {each}", own_rows(ds, k)).fit() for each in (small, large))
        assert_allclose(
            result[["stat", "p", "df_num"]].isel(u=k).to_dataarray(), full.compare_f_test(reduced)
        )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_outcome_masked_in_either_fit_is_masked():
    ds = cohort(shape=(3,))
    result = dg.fit("y ~ age", ds, mask=ds.u > 0).compare(dg.fit("y ~ age + sex", ds, mask=ds.u < 20))
    assert result.status.values.tolist() == [Status.MASKED, Status.OK, Status.MASKED]
    assert result.p.notnull().values.tolist() == [False, True, False]


def test_models_that_cannot_be_compared():
    ds = cohort()
    fit = dg.fit("y ~ age + site", ds)
    others = [
        ("not nested", dg.fit("y ~ sex", ds)),
        ("not nested", dg.fit("y ~ w + site", ds)),
        ("same model", dg.fit("y ~ site + scale(age)", ds)),
        ("same model", fit),
        ("and 59 of 60", dg.fit("y ~ age + site + w", ds.assign(w=ds.w.where(ds.w < ds.w.max())))),
        ("numbers of observations", dg.fit("y ~ age", ds.assign(y=ds.y.where(ds.y < ds.y.max())))),
        ("different values", dg.fit("y ~ age", ds.assign(y=ds.y + 1))),
        ("different values", dg.fit("y ~ age", ds.assign(age=ds.age[::-1]))),
        ("different outcomes", dg.fit("I(2 * y) ~ age", ds)),
        ("coordinates", dg.fit("y ~ age", ds.isel(u=slice(None, None, -1)))),
        ("different weights", dg.fit("y ~ age", ds, weights="w")),
        ("robust", dg.fit("y ~ age", ds, robust="huber")),
        ("another Fit", "y ~ age"),
    ]
    for message, other in others:
        with pytest.raises(dg.DistGLMError, match=message):
            fit.compare(other)


@pytest.mark.parametrize("size", ["4 KiB", "128 MiB"])
def test_variance_inflation(size):
    ds, formula = gappy(), "y ~ age * site + sex + I(age**2)"
    with small_blocks(size):
        result = dg.fit(formula, ds, weights="w").vif()
    for k in range(3):
        frame = own_rows(ds, k)
        x = smf.ols(formula, frame).data.orig_exog.drop(columns="Intercept")
        products = np.cov(x.T, aweights=frame.w)
        terms = x.columns.str.replace(r"\[.*\]", "", regex=True)
        for term in result.term.values:
            own = terms == term
            parts = [np.linalg.det(products[np.ix_(each, each)]) for each in (own, ~own)]
            assert_allclose(result.vif.sel(term=term)[k], np.prod(parts) / np.linalg.det(products), rtol=1e-7)
    assert (result.status[:, 3:] == Status.NOT_ESTIMABLE).all()
    for formula, message in {"y ~ 0 + age + w": "intercept", "y ~ age + I(2 * age)": "infinite"}.items():
        with pytest.raises(dg.DistGLMError, match=message):
            dg.fit(formula, ds).vif()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_saved_fits_with_failed_outcomes_are_compared_from_the_command_line(tmp_path):
    ds = cohort(shape=(6,), missing=0.1)
    ds.y[:, 0], ds.y[:, 1], ds.y[0, 2], ds.y[3:, 3], ds.y[:, 4] = 1.0, np.nan, np.inf, np.nan, 2 * ds.age
    data, small, large, out = (str(tmp_path / f"{name}.zarr") for name in ("data", "small", "large", "out"))
    dg.save(ds, data)
    dg.save(dg.fit("y ~ center(age)", data, weights="w"), small)
    dg.save(fit := dg.fit("y ~ age + sex * site", data, weights="w"), large)
    assert main(["compare", large, "--against", small, "--out", out]) == 0
    assert_same(dg.load(out).status, fit.status)
    assert_allclose(dg.load(out).p, fit.test(["sex", "site", "sex:site"]).p)
