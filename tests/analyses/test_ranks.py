import math

import mpmath
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.cli import main
from distglm.kernels.chi_square import log_chi_square_tail
from distglm.kernels.rank_nulls import spearman_counts
from distglm.kernels.status import Status
from tests.analyses.test_diagnostics import among_many
from tests.support import analyses, assert_same, cohort, small_blocks

FORMULAS = ["y ~ 1", "y ~ sex", "y ~ site", "y ~ age"]
SIDES = ["two-sided", "greater", "less"]


@pytest.mark.parametrize("case", ["airquality", "chickwts", "sleep"])
def test_reference(reference, case, tmp_path):
    kinds = "kruskal_wallis", "wilcoxon_rank_sum", "wilcoxon_signed_rank"
    for number, (data, analysis) in enumerate(analyses(reference, case, *kinds)):
        given, expected = analysis["options"], analysis["values"]
        options = {name: given[name] for name in ("levels", "continuity") if name in given}
        store = among_many(
            data, given.get("columns") or analysis["formula"].split()[:1], tmp_path / str(number)
        )
        many = dg.rank_test(analysis["formula"], store, dim="obs", **options)
        for result in (dg.rank_test(analysis["formula"], data, **options), many.isel(voxel=17)):
            assert_allclose([result.stat, result.p], [expected["statistic"], expected["p"]], analysis["rtol"])
            assert result.get("df", 0) == expected.get("df", 0)
            assert result.get("exact", 0) == given.get("exact", 0)


def data_with(n, ties):
    ds = cohort(n, (12,), seed=n, missing=0.1)
    ds["y"] = ds.y - 1
    return ds.assign(y=ds.y.round(0 if n < 30 else 1), age=ds.age.round(-1)) if ties else ds


def columns(ds):
    for j in range(ds.sizes["u"]):
        yield j, ds.isel(u=j).to_dataframe().dropna()


@pytest.mark.parametrize("alternative", SIDES)
@pytest.mark.parametrize(("n", "ties"), [(20, False), (20, True), (54, False), (108, False), (200, True)])
def test_wilcoxon_tests_match_scipy_under_rs_rules(n, ties, alternative):
    ds = data_with(n, ties)
    one, two = (dg.rank_test(f, ds, dim="obs", alternative=alternative) for f in FORMULAS[:2])
    for j, d in columns(ds):
        method = "exact" if len(d) < 50 and not ties else "asymptotic"
        expected = stats.wilcoxon(d.y, alternative=alternative, correction=True, method=method)
        assert_allclose(one.p[j], expected.pvalue, 1e-9)
        assert one.stat[j] == stats.wilcoxon(d.y, alternative="greater", method="asymptotic").statistic
        assert (one.exact[j], one.n[j]) == (method == "exact", np.count_nonzero(d.y))
        f, m = d.y[d.sex == "F"], d.y[d.sex == "M"]
        method = "exact" if max(len(f), len(m)) < 50 and not ties else "asymptotic"
        expected = stats.mannwhitneyu(m, f, alternative=alternative, method=method)
        assert_allclose(
            [two.p[j], two.stat[j]], [expected.pvalue, len(f) * len(m) - expected.statistic], 1e-9
        )
        assert_allclose(two.effect[j], np.sign(m.values[:, None] - f.values).mean(), atol=1e-12)
        assert two.z[j] * two.effect[j] >= 0


@pytest.mark.parametrize("ties", [False, True])
def test_kruskal_wallis_and_spearman_match_scipy(ties):
    ds = data_with(60, ties)
    ds["y"][:, 0] = ds.y[:, 0].where(ds.site != "B")
    ds["y"][:, 1] = ds.y[:, 1].fillna(0.5)
    ds["age"][3] = np.nan
    groups = dg.rank_test("y ~ site", ds.drop_isel(obs=3))
    related = {side: dg.rank_test("y ~ age", ds, alternative=side, exact=False) for side in SIDES}
    for j, d in columns(ds):
        assert_allclose([groups.stat[j], groups.p[j]], stats.kruskal(*(g for _, g in d.y.groupby(d.site))))
        assert groups.df[j] == d.site.nunique() - 1
        for side, result in related.items():
            assert_allclose([result.stat[j], result.p[j]], stats.spearmanr(d.age, d.y, alternative=side))


@pytest.mark.parametrize("alternative", SIDES)
def test_spearman_is_exact_in_small_samples(alternative):
    ds = data_with(7, False)
    result = dg.rank_test("y ~ age", ds, alternative=alternative)
    for j, d in columns(ds):
        x, y = d.age.rank().values, d.y.rank().values
        null = stats.permutation_test(
            (y,), lambda v, axis, x=x: v @ x, permutation_type="pairings", alternative=alternative
        )
        assert_allclose(result.p[j], null.pvalue)


def test_spearmans_approximation_follows_the_exact_tail():
    rng, x = np.random.default_rng(0), np.arange(14)
    y = x[:, None] + rng.normal(0, 4, (14, 500))
    result = dg.rank_test("y ~ x", xr.Dataset({"y": (("obs", "u"), y), "x": ("obs", x)}))
    distances = np.square(stats.rankdata(y, axis=0) - 1 - x[:, None]).sum(axis=0).astype(int)
    exact = 2 * np.cumsum(spearman_counts(14))[distances] / math.factorial(14)
    ratio = (result.p / exact).values
    assert ratio.min() > 0.88 and ratio[exact > 1e-3].max() < 1.3


@pytest.mark.parametrize("n", [13, 14, 300])
def test_a_perfect_correlation_has_the_chance_of_one_ranking(n):
    result = dg.rank_test("y ~ x", pd.DataFrame({"x": np.arange(n), "y": -(np.arange(n) ** 2)}))
    assert_allclose([result.stat, result.mlog10p], [-1, math.log10(math.factorial(n) // 2)])
    assert -np.inf < result.z < 0


def test_far_tails_stay_finite():
    data = pd.DataFrame({"y": np.arange(1.0, 9001), "g": np.repeat(list("abc"), 3000)})
    groups = dg.rank_test("y ~ g", data)
    assert_allclose(groups.mlog10p, groups.stat / 2 / np.log(10))
    for result in (dg.rank_test("y ~ 1", data), dg.rank_test("y ~ g", data, levels=["a", "c"])):
        assert result.p == 0 and result.z > 60
        assert_allclose(result.mlog10p, -float(mpmath.log10(2 * mpmath.ncdf(-float(result.z)))))
    stat, df = np.array([1500.0, 2000, 9000, 1e-3]), np.array([1.0, 7, 4000, 20])
    with mpmath.workdps(80):
        tails = [mpmath.gammainc(d / 2, s / 2, regularized=True) for s, d in zip(stat, df, strict=True)]
        assert_allclose(log_chi_square_tail(stat, df), [float(mpmath.log(p)) for p in tails], 1e-10)


@pytest.mark.parametrize("formula", FORMULAS)
def test_hopeless_outcomes_get_a_status(formula):
    ds = cohort(20, (7,))
    y = ds.y.values
    y[:, 0], y[1:, 1], y[:, 2], y[:, 3], y[4, 4] = np.nan, np.nan, 0, 3, -np.inf
    result = dg.rank_test(formula, ds, dim="obs", mask=ds.u != 50)
    failures = Status.NO_DATA, Status.NO_RESIDUAL_DF, Status.CONSTANT, Status.CONSTANT, Status.INFINITE
    assert result.status.values.tolist() == [*failures, Status.MASKED, Status.OK]
    assert result[["effect", "stat", "p", "z"]].isel(u=slice(6)).to_array().isnull().all()
    assert_allclose(dg.correct(result, "bonferroni").p_adj[6], result.p[6])


def test_one_group_left_is_not_estimable():
    ds = cohort(30, (1,))
    for name, level in (("sex", "F"), ("site", "A")):
        assert (
            dg.rank_test(f"y ~ {name}", ds.assign(y=ds.y.where(ds[name] == level))).status
            == Status.NOT_ESTIMABLE
        )


@pytest.mark.parametrize("formula", FORMULAS)
def test_layout_order_and_type_do_not_matter(formula, client):
    ds = cohort(40, (9, 11), missing=0.05).rename(v="z")
    ds["y"] = (ds.y * 20).round()
    expected = dg.rank_test(formula, ds, dim="obs")
    assert "z_score" in expected
    shuffled = ds.isel(obs=np.random.default_rng(0).permutation(40)).transpose("z", "obs", "u")
    with small_blocks("8 KiB"):
        assert_same(
            dg.rank_test(formula, shuffled.assign(y=shuffled.y.astype("f4").chunk(obs=10)), dim="obs"),
            expected,
        )


def test_integer_outcomes_boolean_groups_and_level_order():
    data = pd.DataFrame({"y": np.array([-32768, 2, 3, 7, 9, 11], "i2"), "x": [0, 0, 0, 1, 1, 1]})
    assert dg.rank_test("y ~ 1", data).stat == 15
    assert dg.rank_test("y ~ .", data).attrs["test"] == "Spearman"
    assert_allclose(dg.rank_test("y ~ I(x > 0)", data, alternative="greater").p, 1 / 20)
    assert dg.rank_test("y ~ C(x)", data, levels=["1", "0"]).effect == -1


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ sex + age", {}, "one predictor"),
        ("y ~ poly(age, 2)", {}, "one column"),
        ("y ~ site", {"alternative": "less"}, "no direction"),
        ("y ~ sex", {"alternative": "grater"}, "greater"),
        ("y ~ site", {"levels": ["A", "D"]}, "Unknown level"),
        ("y ~ site", {"levels": ["A", "A"]}, "different levels"),
        ("y ~ age", {"levels": [1, 2]}, "needs a factor"),
        ("y ~ I(0 * age)", {}, "constant"),
        ("y ~ I(y * age)", {"dim": "obs"}, "differs by outcome"),
        ("y ~ sex + (1 | site)", {}, "random effects"),
        ("y ~ sex", {"errors": "ar1"}, "independent"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.rank_test(formula, cohort(), **options)


def test_repeated_ids_are_refused():
    ds = cohort(20).rename(obs="subject").assign_coords(subject=np.arange(20) // 2)
    with pytest.raises(dg.DistGLMError, match="repeats"):
        dg.rank_test("y ~ sex", ds)


def test_command(tmp_path, capsys):
    ds, data, out = cohort(), str(tmp_path / "data"), str(tmp_path / "out")
    dg.save(ds, data)
    assert main(["rank-test", data, "y ~ site", "--levels", "C", "A", "--correct", "fdr", "--out", out]) == 0
    assert "Mann-Whitney: site[A] - site[C]" in capsys.readouterr().out
    expected = dg.correct(dg.rank_test("y ~ site", ds, levels=["C", "A"]), "fdr")
    assert_same(xr.open_zarr(out, consolidated=False), expected)
    assert_allclose(pd.read_csv(dg.export(out, tmp_path / "maps")[0]).p_adj, expected.p_adj)
