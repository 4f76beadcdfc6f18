"""Marginal means, pairwise comparisons and the studentized range."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import distglm as dg
from distglm.kernels.distributions import log_t_tails
from distglm.kernels.status import Status
from distglm.kernels.studentized_range import log_range_tail, range_quantile
from tests.analyses.tables import both_ways, gappy, own_rows
from tests.support import analyses, assert_same, cohort


@pytest.mark.parametrize("case", ["chickwts", "moore"])
def test_emmeans(reference, case, tmp_path):
    [(data, analysis)] = analyses(reference, case, "emmeans")
    term, values, rtol = analysis["options"]["term"], analysis["values"], analysis["rtol"]
    for result in both_ways(analysis["formula"], data, tmp_path, lambda fit: fit.means(term)):
        expected = pd.DataFrame(values["means"]).T.loc[result[term].values]
        assert_allclose(
            result[["estimate", "se", "df", "ci_low", "ci_high"]].to_dataarray().T,
            expected[["mean", "se", "df", "ci95_low", "ci95_high"]],
            rtol=rtol,
        )
    expected = pd.DataFrame(
        {" - ".join(pair.split(" - ")[::-1]): row for pair, row in values["pairs"].items()}
    ).T
    for adjust in ("tukey", "bonferroni", "scheffe", "none"):
        for result in both_ways(
            analysis["formula"], data, tmp_path, lambda fit, a=adjust: fit.pairwise(term, adjust=a)
        ):
            assert result.pair.values.tolist() == expected.index.tolist()
            assert_allclose(
                np.transpose([-result.effect, result.se, -result.stat, result.p_unadjusted]),
                expected[["estimate", "se", "t", "p"]],
                rtol=rtol,
            )
            column = "p" if adjust == "none" else f"p_{adjust}"
            assert_allclose(result.p, expected[column], rtol=rtol, atol=1e-7 * (adjust == "tukey"))
    assert_allclose(dg.correct(result, "holm", over="pair").p_adj, expected.p_holm, rtol=rtol)


def test_tukey_hsd(reference, tmp_path):
    [(data, analysis)] = analyses(reference, "chickwts", "tukey_hsd")
    expected = pd.DataFrame(analysis["values"]["pairs"]).T
    for result in both_ways(analysis["formula"], data, tmp_path, lambda fit: fit.pairwise("feed")):
        assert [pair.replace(" ", "") for pair in result.pair.values] == expected.index.tolist()
        ours = np.transpose([result.effect, result.ci_low, result.ci_high])
        assert_allclose(ours, expected[["diff", "ci95_low", "ci95_high"]], rtol=analysis["rtol"])
        assert_allclose(result.p, expected.p, rtol=0, atol=1e-7)


@pytest.mark.parametrize("k", [3, 6, 40])
@pytest.mark.parametrize("df", [1, 2.5, 12, 300])
def test_range_agrees_with_scipy(k, df):
    stat = np.array([[0.3, 1.7, 3.2]])
    expected = stats.studentized_range.sf(stat * 2**0.5, k, df)
    assert_allclose(np.exp(log_range_tail(stat, [k], [df])), expected, rtol=1e-8)
    quantile = range_quantile(0.05, [k], [df])
    assert_allclose(stats.studentized_range.sf(quantile * 2**0.5, k, df), 0.05, rtol=1e-8)


@pytest.mark.parametrize("df", [1, 4.5, 30, 1000])
def test_far_tail_of_three_means(df):
    """For three means the tail is one integral over the directions of a plane, in which no digits cancel."""
    for stat in (0.5, 5.0, 12.0, 40.0, 1e3, 1e30):
        top = -df / 2 * np.log1p(stat**2 / df)

        def share(angle, stat=stat, top=top):
            return np.exp(-df / 2 * np.log1p((stat / np.cos(angle)) ** 2 / df) - top)

        expected = top + np.log(6 / np.pi * integrate.quad(share, 0, np.pi / 6, epsabs=0, epsrel=1e-10)[0])
        for repeats in (1, 1000):
            assert_allclose(
                log_range_tail(np.full((1, repeats), stat), [3], [df]), expected, rtol=0, atol=1e-8
            )


@pytest.mark.parametrize("k", [4, 20, 300])
@pytest.mark.parametrize("df", [1, 3.7, 50, 1e5, 1e8])
def test_interpolated_range_is_the_integral_and_lies_between_its_bounds(k, df):
    stat = np.r_[0, np.geomspace(1e-3, 1e3, 600), np.inf, np.nan]
    many = log_range_tail(stat[None], [k], [df])[0]
    few = np.concatenate([log_range_tail(part[None], [k], [df])[0] for part in np.array_split(stat, 2)])
    assert_allclose(many, few, rtol=1e-11, atol=1e-8)
    ratio = many[:-2] - log_t_tails(stat[:-2], df)
    assert (ratio > -1e-9).all() and (ratio < np.log(special.comb(k, 2)) + 1e-9).all()
    assert many[-2] == -np.inf and np.isnan(many[-1])


def test_means_average_the_predictions_on_a_grid():
    ds = gappy()
    formula = "y ~ np.log(age) * site + I(age**2) + sex * site + w + I(w * (sex == 'M'))"
    fit, plain = dg.fit(formula, ds), smf.ols(formula, own_rows(ds, 1)).fit()
    grid = pd.DataFrame(itertools.product("FM", "ABC", [30.0, 50.0]), columns=["sex", "site", "age"])
    grid["estimate"] = plain.predict(grid.assign(w=float(ds.w.mean())))
    at = {"age": [30, 50]}
    assert_allclose(
        fit.means("site", at=at).estimate[..., 1], grid.groupby(["site", "age"]).estimate.mean().unstack()
    )
    assert_allclose(fit.means("site", by="sex", at=at).estimate[..., 1].values.ravel(), grid.estimate)
    some = grid.query("site != 'B' and age == 30").groupby("sex").estimate.mean()
    assert_allclose(fit.means("sex", at={"age": 30, "site": ["A", "C"]}).estimate[:, 1], some)
    assert_allclose(fit.pairwise("age", at=at).effect[0, 1], grid.groupby("age").estimate.mean().diff()[50])


@pytest.mark.parametrize("coding", ["sum", "poly", "indicator"])
def test_coding_does_not_matter(coding):
    ds = gappy()
    fit = dg.fit(f"y ~ bs(age, df=4) + C(sex, contr.{coding}) * C(site, contr.{coding})", ds)
    plain = dg.fit("y ~ bs(age, df=4) + sex * site", ds)
    assert_same(fit.means("site"), plain.means("site"), rtol=1e-7)
    assert_same(fit.pairwise("site", by="sex"), plain.pairwise("site", by="sex"), rtol=1e-7)


def test_an_outcome_that_loses_a_level_has_a_smaller_family():
    ds = gappy()
    result = dg.fit("y ~ site", ds).pairwise(["site"]).isel(u=3)
    assert result.status.values.tolist() == [Status.NOT_ESTIMABLE, Status.NOT_ESTIMABLE, Status.OK]
    assert_same(
        result.sel(pair=["C - B"]).drop_vars("u"), dg.fit("y ~ site", own_rows(ds, 3)).pairwise("site")
    )
    cells = dg.fit("y ~ sex * site", ds).pairwise(["sex", "site"]).isel(u=2).dropna("pair")
    expected = stats.tukey_hsd(*(group for _, group in own_rows(ds, 2).groupby(["sex", "site"]).y))
    assert_allclose(cells.p, expected.pvalue[np.triu_indices(5, 1)], rtol=1e-7)
    assert_allclose(cells.ci_low, expected.confidence_interval().low.T[np.triu_indices(5, 1)], rtol=1e-7)


def test_a_mean_that_needs_an_empty_cell_is_not_estimated():
    fit = dg.fit("y ~ sex * site", own_rows(gappy(), 2))
    assert fit.means("site").status.values.tolist() == [Status.NOT_ESTIMABLE, 0, 0]
    with pytest.raises(dg.DistGLMError, match="estimable"):
        fit.pairwise("sex")


def test_robust_pairs_use_the_calibrated_null():
    fit = dg.fit("y ~ site", cohort(30, (200,)), robust="huber")
    result = fit.pairwise("site").sel(pair="B - A")
    assert_allclose(result.p_unadjusted, fit.test("site[T.B]").p, rtol=1e-6)
    assert ((result.p < 0.05) == (result.ci_low * result.ci_high > 0)).all()
    assert (result.p >= result.p_unadjusted * (1 - 1e-9)).all()


def test_bonferroni_over_outcomes_holds_the_error_over_all_pairs():
    ds = cohort(18, (10, 4000))
    ds["y"] = ds.y.copy(data=np.random.default_rng(5).standard_normal(ds.y.shape))
    result = dg.correct(dg.fit("y ~ sex * site", ds).pairwise(["sex", "site"]), "bonferroni", over="u")
    assert 0.035 < (result.p_adj < 0.05).any(["pair", "u"]).mean() < 0.06


@pytest.mark.parametrize(
    ("factor", "options", "message"),
    [
        ("sight", {}, "Did you mean 'site'"),
        ("age", {}, "not a factor"),
        ("site", {"by": "site"}, "twice"),
        ("site", {"at": {"sex": "X"}}, "level of sex"),
        ("site", {"at": {"age": "old"}}, "needs numbers"),
        ("site", {"at": {"age": np.nan}}, "undefined"),
        ("site", {"at": {"site": "A"}}, "at least 2"),
        ("site", {"adjust": "tuky"}, "Did you mean 'tukey'"),
        ("site", {"level": 95}, "level"),
    ],
)
def test_refusals(factor, options, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ age * site + sex", cohort()).pairwise(factor, **options)
