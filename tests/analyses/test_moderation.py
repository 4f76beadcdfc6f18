"""Empirical-Bayes variances."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import distglm as dg
from distglm.kernels.shrinkage import Prior
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.status import Status
from tests.support import analyses, assert_same, cohort


@pytest.mark.parametrize("stored", [False, True])
def test_limma(reference, stored, tmp_path):
    [(data, analysis)] = analyses(reference, "golub", "limma")
    values, rtol = analysis["values"], analysis["rtol"]
    y = data.drop(columns="class").to_numpy()
    ds = xr.Dataset({"y": (("sample", "gene"), y), "kind": ("sample", data["class"].to_numpy(object))})
    if stored:
        dg.save(ds.chunk(sample=10, gene=700), tmp_path / "golub.zarr")
    fit = dg.fit("y ~ kind", tmp_path / "golub.zarr" if stored else ds).moderate()
    assert_allclose(fit.extras["prior"], [values["s2_prior"], values["df_prior"]], rtol=rtol)
    result, expected = dg.correct(fit.test("kind"), "fdr"), values["terms"]["classAML"]
    assert_allclose(result.df, values["df_total"], rtol=rtol)
    for ours, theirs in {"stat": "t_moderated", "p": "p_moderated", "p_adj": "p_moderated_bh"}.items():
        assert_allclose(result[ours], expected[theirs], rtol=rtol, atol=1e-12 * (ours == "stat"))
    assert_allclose(fit.anova().p[0], result.p, rtol=1e-9)


def drawn_from_a_prior(n_outcomes):
    """Variances from a prior of 4 on 6 df, with a third of the values missing, and most in every 100th."""
    rng, ds = np.random.default_rng(0), cohort(16, (n_outcomes,))
    y = rng.standard_normal(ds.y.shape) * np.sqrt(4 * 6 / rng.chisquare(6, n_outcomes))
    y[2:, 99::100] = np.nan
    return ds.assign(y=ds.y.copy(data=np.where(rng.random(y.shape) < 0.35, np.nan, y)))


def test_unequal_df_recover_the_prior_and_give_uniform_p():
    plain = dg.fit("y ~ age", drawn_from_a_prior(40_000))
    fit = plain.moderate()
    assert_allclose(fit.extras["prior"], [4, 6], rtol=0.08)
    p = fit.test("age").p
    assert stats.kstest(p.dropna("u"), "uniform").pvalue > 0.01
    borrowed = (plain.status == Status.NO_RESIDUAL_DF) & p.notnull()
    assert borrowed.sum() > 50
    assert_allclose(fit.sigma[borrowed] ** 2, fit.extras["prior"].sel(parameter="variance"))


def test_equal_variances_are_pooled():
    ds = cohort(shape=(400,))
    ds["y"] = ds.y.isel(u=0, drop=True) + ds.u * ds.age
    plain = dg.fit("y ~ age", ds)
    fit = plain.moderate()
    assert fit.extras["prior"].sel(parameter="df") == np.inf
    assert_allclose(fit.sigma, plain.sigma)
    assert (fit.df == plain.df.sum()).all()


@pytest.mark.parametrize(("n_outcomes", "df"), [(2, 2), (5, 6), (20, 2), (200, 2)])
def test_a_prior_from_few_outcomes_is_not_liberal(n_outcomes, df):
    rng, levels, rates = np.random.default_rng(0), np.array([[0.05], [0.001]]), []
    each, roots = (
        np.full(n_outcomes, float(df)),
        Roots(np.ones((1, 1)), np.zeros(n_outcomes, int), *np.ones((2, 0))),
    )
    for true in 8 / rng.chisquare(8, (max(8000 // n_outcomes, 500), n_outcomes)):
        found = true * rng.chisquare(df, n_outcomes) / df
        values = {"df": each, "rss": found * df, "variance": found, "sigma": found**0.5, "status": 0 * each}
        own = Prior.of(found, each).posterior(Solution(values, {"cov": roots}))
        critical = special.stdtrit(own["df"], levels / 2) * own["sigma"]
        rates.append(2 * special.ndtr(critical / true**0.5) / levels)
    assert (np.mean(rates, axis=(0, 2)) < [1.1, 1.5]).all()


def test_constant_and_masked_outcomes_have_no_part_in_the_prior():
    ds = drawn_from_a_prior(50)
    ds.y[:, 0] = 3.0
    fit = dg.fit("y ~ age", ds, mask=ds.u != 10).moderate()
    assert_same(fit.extras["prior"], dg.fit("y ~ age", ds.isel(u=slice(2, None))).moderate().extras["prior"])
    assert fit.test("age").status.values[:2].tolist() == [Status.CONSTANT, Status.MASKED]


def test_a_moderated_fit_is_saved_with_its_prior(tmp_path):
    ds = drawn_from_a_prior(50)
    fit = dg.fit("y ~ site", ds).moderate()
    dg.save(fit, tmp_path / "fit.zarr")
    loaded = dg.load(tmp_path / "fit.zarr", data=ds)
    assert_same(loaded.pairwise("site"), fit.pairwise("site"))
    assert_same(loaded.residuals, fit.residuals)
    assert "empirical Bayes" in loaded.anova().attrs["methods"]
    with pytest.raises(dg.DistGLMError, match="moderated"):
        loaded.moderate()


def test_refusals():
    with pytest.raises(dg.DistGLMError, match="at least 2"):
        dg.fit("y ~ age", cohort(shape=())).moderate()
    with pytest.raises(dg.DistGLMError, match="robust"):
        dg.fit("y ~ age", cohort(), robust="huber").moderate()
