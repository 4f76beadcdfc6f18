"""Answers from R, statsmodels and NIST."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from tests.support import analyses, in_our_order, reference_table, small_blocks


@pytest.fixture(params=["panel", "rows"])
def schedule(request):
    with small_blocks("4 KiB" if request.param == "rows" else "128 MiB"):
        yield request.param


def each_test(fit):
    return xr.concat(
        [fit.test(f"coef({name})") for name in fit.coef.term.values], "term", combine_attrs="drop"
    )


def test_heights_table(reference):
    fit = dg.fit("earn ~ height + ed", reference_table(reference, "heights")[0])
    text = fit.summary()
    for expected in ("-106263.5", "1376.7", "2590.8", "650 observations deleted", "1376 degrees of freedom"):
        assert expected in text


@pytest.mark.parametrize("case", ["airquality", "heights", "moore", "prestige", "public_schools"])
def test_least_squares(reference, case, schedule):
    for data, analysis in analyses(reference, case, "ols", "wls"):
        fit = dg.fit(analysis["formula"], data, weights=analysis["options"].get("weights"))
        values, rtol, tests = analysis["values"], analysis["rtol"], each_test(fit)
        ours = {
            "coef": fit.coef,
            "se": fit.se,
            "t": tests.stat,
            "p": tests.p,
            "ci95_low": tests.ci_low,
            "ci95_high": tests.ci_high,
        }
        for name, result in ours.items():
            assert_allclose(result, in_our_order(values[name], fit), rtol=rtol, err_msg=name)
        assert (fit.n, fit.df, fit.rank) == (values["n"], values["df_resid"], values["rank"])
        assert_allclose([fit.sigma, fit.r2], [values["sigma"], values["r2"]], rtol=rtol)
        assert f"F-statistic: {values['F']:.4g} on {values['F_df1']} and" in fit.summary()
        if "resid" in values:
            assert_allclose(
                fit.residuals, np.array(values["resid"], float), rtol=rtol, atol=rtol * values["sigma"]
            )
            assert_allclose(fit.fitted, np.array(values["fitted"], float), rtol=rtol)


@pytest.mark.parametrize("case", ["heights", "prestige", "sleep"])
def test_contrasts(reference, case):
    for data, analysis in analyses(reference, case, "contrast"):
        fit, options, values = dg.fit(analysis["formula"], data), analysis["options"], analysis["values"]
        rows = [
            " + ".join(
                f"{w} * {name}" for w, name in zip(in_our_order(row, fit), fit.coef.term.values, strict=True)
            )
            for row in options["L"]
        ]
        result = fit.test(", ".join(f"{row} = {rhs}" for row, rhs in zip(rows, options["rhs"], strict=True)))
        if len(rows) == 1:
            assert_allclose(
                [result.effect, result.se], values["estimate_minus_rhs"] + values["se"], rtol=analysis["rtol"]
            )
        f = result.stat**2 if len(rows) == 1 else result.stat
        assert_allclose(
            [f, result.p, result.df], [values["F"], values["p"], values["df2"]], rtol=analysis["rtol"]
        )


def test_rank_deficient(reference, schedule):
    for data, analysis in analyses(reference, "mtcars", "rank_deficient"):
        fit, values, rtol = dg.fit(analysis["formula"], data), analysis["values"], analysis["rtol"]
        assert (fit.rank, fit.df) == (values["rank"], values["df_resid"])
        assert_allclose([fit.sigma, fit.r2], [values["sigma"], values["r2"]], rtol=rtol)
        assert_allclose(fit.fitted, values["fitted"], rtol=rtol)
        assert f"F-statistic: {values['F']:.4g} on {fit.rank - 1} and" in fit.summary()
        for expected in values["contrasts"].values():
            weights = in_our_order(expected["L"], fit, default=0)
            if expected["estimable"]:
                result = fit.test(weights)
                assert_allclose([result.effect, result.se], [expected["estimate"], expected["se"]], rtol=rtol)
            else:
                with pytest.raises(dg.DistGLMError, match="not estimable"):
                    fit.test(weights)


def test_interaction_with_an_empty_cell(reference):
    data, analysis = analyses(reference, "mtcars", "rank_deficient")[0]
    result, expected = (
        dg.fit(analysis["formula"], data).test("cyl:gear"),
        analysis["values"]["anova_type2"]["cyl:gear"],
    )
    assert_allclose([result.stat, result.df_num], [expected["F"], expected["df"]], rtol=analysis["rtol"])


@pytest.mark.parametrize("case", ["filip", "longley", "noint1", "norris", "wampler1", "wampler4"])
def test_nist(reference, case, schedule):
    [(data, analysis)] = analyses(reference, f"nist_{case}", "nist_ols")
    fit, values, rtol = dg.fit(analysis["formula"], data), analysis["values"], analysis["rtol"]
    assert fit.rank == fit.coef.size
    for name in ("coef", "se"):
        assert_allclose(getattr(fit, name), in_our_order(values[name], fit), rtol=rtol, err_msg=name)
    assert_allclose([fit.sigma, fit.r2], [values["sigma"], values["r2"]], rtol=rtol)


@pytest.mark.parametrize("case", ["hills", "stackloss"])
def test_robust(reference, case):
    for data, analysis in analyses(reference, case, "robust"):
        options, values = analysis["options"], analysis["values"]
        fit = dg.fit(analysis["formula"], data, robust=dg.Robust(options["psi"], leverage=False))
        rtol = analysis["rtol"] if options["convention"] == "statsmodels" else 0.01
        for name in ("coef", "se"):
            assert_allclose(getattr(fit, name), in_our_order(values[name], fit), rtol=rtol, err_msg=name)
        assert_allclose(fit.sigma, values["scale"], rtol=rtol)
        assert_allclose(fit.weights, values["weights"], atol=rtol)


def test_p_adjustment(reference, schedule):
    [(data, analysis)] = analyses(reference, "golub_pvalues", "p_adjust")
    result = xr.Dataset({"p": ("gene", data["p"].to_numpy())})
    for method, name in {
        "bonferroni": "bonferroni",
        "holm": "holm",
        "hochberg": "hochberg",
        "fdr": "BH",
        "fdr_by": "BY",
    }.items():
        assert_allclose(
            dg.correct(result, method).p_adj, np.array(analysis["values"][name], float), rtol=analysis["rtol"]
        )
