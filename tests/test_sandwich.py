"""Sandwich errors against R, statsmodels, and CR2 written out with n by n matrices."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.kernels.status import Status
from tests.support import analyses, assert_same, cohort, frame_of, in_our_order, small_blocks

FORMULA = "y ~ age + sex + site"


def families(n=90, size=3, n_families=14, missing=0.1):
    ds = cohort(n, (size,), missing=missing)
    return ds.assign(family=("obs", np.random.default_rng(3).integers(n_families, size=n)))


@pytest.mark.parametrize(
    ("case", "kind"), [("heights", "hc"), ("public_schools", "hc"), ("chick_weight", "cluster")]
)
def test_reference_alone_and_among_many_outcomes(reference, case, kind, tmp_path):
    for number, (data, analysis) in enumerate(analyses(reference, case, kind)):
        formula, options = analysis["formula"], analysis["options"]
        ds, outcome = data.to_xarray(), formula.split()[0]
        noise = xr.DataArray(np.random.default_rng(0).standard_normal((len(data), 9)), dims=("index", "u"))
        ds[outcome] = ds[outcome].where(noise.u == 5, noise.where(noise > -1.5))
        dg.save(ds.assign({outcome: ds[outcome].chunk(index=40, u=4)}), store := tmp_path / f"{number}.zarr")
        for vcov in {"HC0", "HC1", "HC2", "HC3", "CR1"} & set(analysis["values"]):
            settings = {"vcov": vcov, "weights": options.get("weights"), "cluster": options.get("cluster")}
            fit = dg.fit(formula, data, **settings)
            expected = in_our_order(analysis["values"][vcov]["se"], fit)
            assert_allclose(fit.se, expected, rtol=analysis["rtol"])
            assert_allclose(dg.fit(formula, store, **settings).se[:, 5], expected, rtol=analysis["rtol"])


@pytest.mark.parametrize("budget", ["128 MiB", "4 KiB"])
@pytest.mark.parametrize("vcov", ["HC0", "HC1", "HC2", "HC3", "CR1"])
def test_each_outcome_matches_statsmodels(vcov, budget):
    ds = families()
    ds["age"][4] = np.nan
    with small_blocks(budget):
        fit = dg.fit(FORMULA, ds, weights="w", vcov=vcov, cluster="family" if vcov == "CR1" else None)
    for j in range(3):
        data = frame_of(ds, u=j).dropna()
        options = (
            {"cov_type": "cluster", "cov_kwds": {"groups": data.family}}
            if vcov == "CR1"
            else {"cov_type": vcov}
        )
        theirs = smf.wls(FORMULA, data, weights=data.w).fit(use_t=True, **options)
        assert_allclose(fit.se[:, j], theirs.bse[fit.coef.term.values], rtol=1e-9)
        assert_allclose(fit.test("age").p[j], theirs.pvalues["age"], rtol=1e-8)
        assert_allclose(fit.test("site").p[j], theirs.f_test("site[T.B], site[T.C]").pvalue, rtol=1e-8)


def plain_cr2(x, y, groups, contrast):
    """The Wald statistic over its df, the Wishart df of its covariance, and its bias where clusters have effects."""
    bread = np.linalg.pinv(x.T @ x)
    maker = np.eye(len(x)) - x @ bread @ x.T
    unit = np.linalg.solve(np.linalg.cholesky(contrast @ bread @ contrast.T), contrast)
    p = []
    for group in np.unique(groups):
        rows = groups == group
        values, vectors = np.linalg.eigh(maker[np.ix_(rows, rows)])
        root = vectors * np.where(values > 1e-9, np.maximum(values, 1e-9) ** -0.5, 0) @ vectors.T
        p.append(unit @ bread @ x[rows].T @ root @ maker[rows])
    p, q = np.array(p), len(contrast)
    scores, effect, inner = p @ y, unit @ bread @ x.T @ y, np.einsum("gsi,hti->ghst", p, p)
    variability = np.einsum("ghst,ghts->", inner, inner) + np.einsum("ghss,ghtt->", inner, inner)
    dependent, hat = np.eye(len(x)) + 2 * (groups[:, None] == groups), unit @ bread @ x.T
    true, axes = np.linalg.eigh(hat @ dependent @ hat.T)
    left, inflation = 0, 0
    for variance, own in zip(true, np.einsum("gsi,st->tgi", p, axes), strict=True):
        df = [np.trace(each) ** 2 / np.square(each).sum() for each in (own @ dependent @ own.T, own @ own.T)]
        left, inflation = left + df[0] / df[1] / q, inflation + variance / np.sum(own @ dependent * own) / q
    return effect @ np.linalg.solve(scores.T @ scores, effect) / q, q * (q + 1) / variability, left, inflation


@pytest.mark.parametrize("n_families", [9, 60])
@pytest.mark.parametrize("fixed", ["", " + C(family)"])
def test_cr2_and_its_degrees_of_freedom(n_families, fixed, tmp_path):
    ds = families(150, 2, n_families)
    dg.save(dg.fit(FORMULA + fixed, ds, cluster="family"), tmp_path / "fit.zarr")
    fit = dg.load(tmp_path / "fit.zarr")
    for j in range(2):
        data = frame_of(ds, u=j).dropna()
        model = smf.ols(FORMULA + fixed, data)
        for h, names in (("age", ["age"]), ("site", ["site[T.B]", "site[T.C]"])):
            contrast, q = np.array([np.array(model.exog_names) == name for name in names], float), len(names)
            wald, eta, left, inflation = plain_cr2(model.exog, model.endog, data.family.to_numpy(), contrast)
            result = fit.test(h).isel(u=j)
            df, inflation = eta - q + 1, max(inflation - 0.02, 1)
            guard = stats.f.sf(wald * df / eta / inflation, q, df * min(left, 1) ** 0.6)
            usual = stats.f.sf(wald * df / eta, q, df)
            level = 2 * stats.t.sf(stats.t.isf(0.025, df) / inflation**0.5, df * min(left, 1) ** 0.6)
            expected = max(usual, guard / 1.05) if level > 0.0575 else usual
            assert_allclose([result.df, result.p], [df, expected], rtol=1e-8)


def test_cr2_of_single_rows_is_hc2():
    ds = families().assign(family=("obs", np.arange(90)))
    assert_same(dg.fit(FORMULA, ds, cluster="family").se, dg.fit(FORMULA, ds, vcov="HC2").se)


def test_few_unequal_clusters_are_calibrated():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(12), [2, 2, 3, 3, 4, 4, 5, 6, 8, 10, 14, 20])
    y = rng.standard_normal((family.size, 20_000)) + 0.6 * rng.standard_normal((12, 20_000))[family]
    ds = xr.Dataset({"y": (("obs", "u"), y), "family": ("obs", family), "treated": ("obs", family % 3 == 0)})
    assert (dg.fit("y ~ treated", ds).test("treated").p < 0.05).mean() > 0.2
    # The test must hold its level under stronger dependence too, so here it is conservative.
    assert 0.025 < (dg.fit("y ~ treated", ds, cluster="family").test("treated").p < 0.05).mean() < 0.05


@pytest.mark.parametrize(
    "options", [{"vcov": "HC1"}, {"vcov": "HC3"}, {"cluster": "family"}, {"cluster": "family", "vcov": "CR1"}]
)
def test_an_effect_that_rests_on_one_row_or_cluster_gets_no_test(options):
    ds = families(missing=0)
    ds["lone"] = ds.family == 0 if "cluster" in options else ds.obs == 0
    fit = dg.fit("y ~ age + lone", ds, **options)
    assert (fit.test("lone").status == Status.NOT_ESTIMABLE).all()
    assert fit.se.sel(term="lone").isnull().all()
    assert fit.test("age").p.notnull().all()


def test_no_test_without_variation_or_with_too_few_clusters():
    ds = families(n_families=3)
    assert (
        dg.fit(FORMULA, ds, cluster="family", vcov="CR1").test("age, site[T.B], site[T.C]").p.isnull().all()
    )
    flat = ds.assign(y=ds.y.where(ds.site == "C", 1.0 * (ds.site == "B")))
    assert dg.fit("y ~ site", flat, vcov="HC3").test("site[T.B]").p.isnull().all()


def test_clusters_account_for_repeated_ids_only_if_they_contain_them():
    ds = (
        cohort(40)
        .assign(id=("obs", np.arange(40) // 2), home=("obs", np.arange(40) // 4))
        .assign_attrs(subject_id="id")
    )
    assert "CR2 errors clustered by home" in dg.fit("y ~ age", ds, cluster="home").summary()
    for options in ({"cluster": "site"}, {"vcov": "HC3"}):
        with pytest.raises(dg.DistGLMError, match="repeats"):
            dg.fit("y ~ age", ds, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vcov": "hc3"}, "Did you mean 'HC3'"),
        ({"vcov": "CR1"}, "need a cluster"),
        ({"cluster": "famly"}, "Did you mean"),
        ({"vcov": "HC1", "cluster": "family"}, "HC takes none"),
        ({"vcov": "HC1", "robust": "huber"}, "can't combine"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(dg.DistGLMError, match=cause):
        dg.fit(FORMULA, families(), **options)
