"""Designs against formulaic's, Type III tests against statsmodels', and hypotheses in all their spellings."""

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline
from statsmodels.stats.anova import anova_lm

import distglm as dg
from tests.support import assert_same, cohort, frame_of, small_blocks


@pytest.fixture(scope="module")
def data():
    frame = frame_of(cohort(90, (1,)), u=0)
    return frame.assign(code=np.arange(90) % 4, **{"body mass": frame.w * 40})


@pytest.mark.parametrize("budget", ["128 MiB", "2 KiB"])
@pytest.mark.parametrize(
    "right",
    [
        "age * sex * site",
        "sex:site",
        "0 + site + sex + age:site",
        "site / age",
        "(age + sex + w)**2",
        "age + 0",
        "C(code) + log(age) + I(w**2) + {age / w}",
        "center(age) * sex + scale(w) + I(center(w)**2)",
        "bs(age, df=6) + sex",
        "bs(age, knots=[40, 60], degree=2):sex + sex",
        "poly(age, 3) * sex",
        "C(site, contr.sum) * C(code, contr.poly)",
        "C(site, contr.treatment('B')) + `body mass`",
        "C(site, contr.helmert) + np.sqrt(age) + C(age > 50)",
        "C(site, levels=['C', 'A', 'B']) + I(sex == 'M')",
    ],
)
def test_names_and_columns_are_formulaics(data, right, budget):
    x = formulaic.Formula(right).get_model_matrix(data)
    with small_blocks(budget):
        fit = dg.fit(f"y ~ {right}", data)
    assert fit.coef.term.values.tolist() == list(x.columns)
    assert_allclose(fit.coef, np.linalg.lstsq(x.to_numpy(float), data.y)[0], rtol=1e-8)


def test_natural_splines_span_the_natural_cubics(data):
    knots = np.quantile(data.age, np.linspace(0, 1, 5))
    x = CubicSpline(knots, np.eye(5), bc_type="natural")(data.age)
    fit = dg.fit("y ~ ns(age, 4)", data)
    assert_allclose(fit.fitted, x @ np.linalg.lstsq(x, data.y)[0])
    assert fit.test("ns(age, 4)").df_num == 4


def test_overparameterised_coding(data):
    fit, plain = dg.fit("y ~ C(site, contr.indicator) * sex", data), dg.fit("y ~ site * sex", data)
    assert (fit.coef.size, fit.rank) == (8, 6)
    for term in ("site", "sex", "site:sex"):
        assert_same(fit.test(term), plain.test(term))


def test_a_caret_is_a_power(data):
    assert_same(dg.fit("y ~ I((age * w)^2)", data).coef, dg.fit("y ~ I((age * w)**2)", data).coef)


def test_rows_are_dropped_before_centring(data):
    gappy = data.assign(
        age=data.age.mask(data.index == 4), site=data.site.mask(data.index == 9).astype("string")
    )
    fit = dg.fit("y ~ center(age) + site", gappy)
    assert_same(fit.coef, dg.fit("y ~ center(age) + site", data.drop([4, 9])).coef)
    assert fit.n_dropped == 2
    assert "2 dropped for a missing predictor (age: 1, site: 1)" in fit.summary()
    assert "Factor:    site (A, B, C)" in fit.summary()


def test_categories_keep_their_order_and_unused_ones_go(data, tmp_path):
    ordered = data.assign(site=pd.Categorical(data.site, ["C", "unused", "A", "B"]))
    dg.save(ordered.to_xarray(), tmp_path / "table.zarr")
    for source in (ordered, ordered.to_xarray(), tmp_path / "table.zarr"):
        assert dg.fit("y ~ site", source).coef.term.values.tolist() == ["Intercept", "site[T.A]", "site[T.B]"]


@pytest.mark.parametrize("site", ["site", "C(site, contr.treatment('B'))", "C(site, contr.poly)"])
def test_terms_test_type_three_whatever_the_coding(data, site):
    theirs = anova_lm(smf.ols("y ~ age * C(sex, Sum) * C(site, Sum)", data).fit(), typ=3)
    fit = dg.fit(f"y ~ {site} * age * sex", data)
    for term, row in theirs.drop(["Intercept", "Residual"]).iterrows():
        result = fit.test(f"term({term.replace('C(', '').replace(', Sum)', '')})")
        assert result.attrs["test"] == ("t" if row.df == 1 else "F")
        assert_allclose(result.p, row["PR(>F)"], rtol=1e-8)


def test_a_two_level_term_is_the_other_level_minus_the_reference(data):
    difference = data.y[data.sex == "M"].mean() - data.y[data.sex == "F"].mean()
    for coding, sign in (("sex", 1), ("C(sex, contr.sum)", 1), ("C(sex, contr.treatment('M'))", -1)):
        assert_allclose(dg.fit(f"y ~ {coding}", data).test("sex").effect, sign * difference)


def test_a_name_that_is_both_term_and_coefficient(data):
    fit = dg.fit("y ~ age * sex", data)
    with pytest.raises(dg.DistGLMError, match=r"term\(age\).*coef\(age\)"):
        fit.test("age")
    slope, interaction = fit.coef.sel(term=["age", "age:sex[T.M]"]).values
    assert_allclose(
        [fit.test("coef(age)").effect, fit.test("term(age)").effect], [slope, slope + interaction / 2]
    )


@pytest.mark.parametrize(
    ("h", "weights", "target"),
    [
        ("age = -1", [0, 1, 0, 0, 0, 0], -1),
        ("site[T.B] + -1*site[T.C]", [0, 0, 1, -1, 0, 0], 0),
        ("1e-3*age == (site[T.B] + site[T.C]) / 2 + 3", [0, 1e-3, -0.5, -0.5, 0, 0], 3),
        ("age + age:site[T.C] - `age:site[T.B]`", [0, 1, 0, 0, -1, 1], 0),
        ({"age": 2, "Intercept": 1}, [1, 2, 0, 0, 0, 0], 0),
        (pd.Series({"age": 2, "Intercept": 1}), [1, 2, 0, 0, 0, 0], 0),
    ],
)
def test_expressions(data, h, weights, target):
    fit = dg.fit("y ~ age * site", data)
    result = fit.test(h)
    assert (result.attrs["contrast"], result.attrs["null_value"]) == (weights, [target])
    assert_allclose(result.effect, np.dot(weights, fit.coef) - target)


def test_redundant_rows_do_not_count(data):
    fit = dg.fit("y ~ age + site", data)
    for h in ("site[T.B], site[T.C], site[T.B] - site[T.C]", ["site[T.B]", "site[T.C]"], np.eye(4)[2:]):
        assert_same(fit.test(h), fit.test("site"))


def test_a_mean_is_taken_along_the_dimension_that_ingest_names():
    y = np.random.default_rng(0).normal(size=(3, 8))
    fit = dg.fit("y ~ 1", xr.Dataset({"y": (("voxel", "observation"), y)}))
    np.testing.assert_allclose(fit.coef.sel(term="Intercept"), y.mean(axis=1))
