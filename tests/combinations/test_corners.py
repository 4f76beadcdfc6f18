"""Combinations that the tables' studies don't reach."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distglm as dg
from tests.mixed.test_models import dense, study
from tests.support import assert_same, cohort, frame_of


@pytest.mark.parametrize("site", "ABC")
@pytest.mark.parametrize(("formula", "weights"), [("y ~ site * age", "own"), ("y ~ site * age + own", None)])
def test_an_own_design_that_keeps_one_level_loses_the_others_df(site, formula, weights):
    ds = cohort(45, (2,))
    ds["own"] = ds.y.copy(data=np.random.default_rng(0).uniform(1, 2, ds.y.shape))
    ds.y[ds.site != site, 0] = np.nan
    fit, alone = (dg.fit(formula, data, weights=weights) for data in (ds, frame_of(ds, u=0)))
    assert fit.df[0] == alone.df == 15 - 2 - (weights is None)
    for name in ("ss", "df_num"):
        assert_allclose(fit.anova(1)[name][:, 0], alone.anova(1)[name])


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_weighted_random_slopes_match_dense_reml(unit):
    ds = study(4)
    ds["w"] = ("obs", np.exp(np.random.default_rng(1).normal(0, 0.7, ds.sizes["obs"])))
    fit = dg.fit("y ~ time + x + (time || subject)", ds.assign(w=unit * ds.w), weights="w")
    test, found = fit.test("time"), fit.variance_components.variance.values / [[1], [1], [unit]]
    for j in range(4):
        frame = frame_of(ds, v=j).dropna()
        same, time = np.equal.outer(*[frame.subject.to_numpy()] * 2), frame.time.to_numpy()
        parts = np.array([same, same * np.outer(time, time), np.diag(1 / frame.w)])
        variances, *expected = dense(frame, parts, 1.02 * found[:, j])
        assert_allclose(found[:, j], variances, rtol=1e-4)
        assert_allclose([test.effect[j], test.se[j], test.df[j]], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("term", "errors"), [(" + (1 | subject)", None), ("", "Welch(site)"), ("", "AR(2, by=subject)")]
)
def test_equal_weights_change_no_test(term, errors):
    ds = study(3)
    ds["w"] = 0 * ds.x + 7
    plain, weighted = (dg.fit(f"y ~ time{term}", ds, errors=errors, weights=each) for each in (None, "w"))
    assert_same(plain.test("time"), weighted.test("time"), rtol=1e-4)
    assert_allclose(weighted.sigma, plain.sigma * 7**0.5, rtol=1e-5)


def test_fits_that_differ_beyond_their_fixed_terms_are_not_compared():
    ds = study(2)
    large = dg.fit("y ~ time + x + (1 | subject)", ds)
    for formula, data, message in (
        ("y ~ time + (1 | site)", ds, "only in their fixed terms"),
        ("y ~ time", ds, "only in their fixed terms"),
        ("y ~ time + (1 | subject)", ds.assign(y=2 * ds.y), "different values"),
    ):
        with pytest.raises(dg.DistGLMError, match=message):
            large.compare(dg.fit(formula, data))


def test_a_wald_comparison_needs_no_shared_columns():
    ds = cohort(40, (3,), missing=0.1)
    small, large = (dg.fit(f"y ~ {terms}", ds, vcov="HC3") for terms in ("age", "poly(age, 2) + sex"))
    expected = dg.fit("y ~ age + I(age**2) + sex", ds, vcov="HC3").test(["I(age**2)", "sex"])
    assert_same(small.compare(large), expected, rtol=1e-7)


def test_a_moderated_covariance_fit_survives_a_store_and_names_both_methods(tmp_path):
    fit = dg.fit("y ~ time", study(12), errors=dg.ReML(by="subject")).moderate()
    dg.save(fit, tmp_path / "fit.zarr")
    result = dg.load(tmp_path / "fit.zarr").test("time")
    assert_same(result, fit.test("time"))
    assert "compound symmetry" in result.attrs["methods"] and "empirical Bayes" in result.attrs["methods"]
    assert "moderated" in str(fit.summary())
