"""ANOVA tables and effect sizes."""

import itertools

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from zarr.storage import LocalStore

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from distglm.model.analyses.effects import effect_size
from tests.analyses.tables import both_ways, gappy, own_rows
from tests.support import CountingStore, analyses, assert_same, cohort, small_blocks


def check_table(result, table, rtol):
    names = {"ss": "ss", "df": "df_num", "F": "stat", "p": "p"}
    assert_allclose(result.ss_residual, table["Residuals"]["ss"], rtol=rtol)
    assert (result.df == table["Residuals"]["df"]).all()
    assert set(result.term.values) == set(table) - {"Residuals", "(Intercept)"}
    for term in result.term.values:
        row = result.sel(term=term)
        if not table[term]["df"]:
            assert row.status == Status.NOT_ESTIMABLE and row.p.isnull()
            continue
        for theirs, value in table[term].items():
            assert_allclose(row[names[theirs]], value, rtol=rtol, err_msg=f"{term} {theirs}")


@pytest.mark.parametrize("case", ["moore", "prestige", "nist_atmwtag", "nist_smls04", "nist_smls07"])
def test_reference_tables(reference, case, tmp_path):
    for data, analysis in analyses(reference, case, "anova", "nist_anova"):
        kind = analysis["options"].get("type", 1)
        for result in both_ways(analysis["formula"], data, tmp_path, lambda fit, kind=kind: fit.anova(kind)):
            check_table(result, analysis["values"]["table"], analysis["rtol"])


@pytest.mark.parametrize("kind", [1, 2])
def test_reference_tables_with_an_empty_cell_or_a_collinear_column(reference, kind, tmp_path):
    for data, analysis in analyses(reference, "mtcars", "rank_deficient"):
        table = analysis["values"][f"anova_type{kind}"]
        for result in both_ways(analysis["formula"], data, tmp_path, lambda fit: fit.anova(kind)):
            check_table(result, {term: {"df": 0} for term in result.term.values} | table, analysis["rtol"])


def indicators(frame, term):
    numbers = frame[[name for name in term if frame[name].dtype.kind == "f"]].prod(axis=1).to_numpy()
    factors = [name for name in term if frame[name].dtype.kind != "f"]
    cells = itertools.product(*(sorted(frame[name].unique()) for name in factors))
    return np.column_stack(
        [numbers * (frame[factors] == list(cell)).all(axis=1).to_numpy() for cell in cells]
    )


def plain_test(frame, terms, term, kind, weights=None):
    """A sum of squares and its df, by refitting, or by the textbook's Type III on one indicator for each cell."""
    scale = np.sqrt(frame[weights].to_numpy()) if weights else np.ones(len(frame))
    blocks = {each: indicators(frame, each) * scale[:, None] for each in [(), *terms]}
    y, larger = frame.y.to_numpy() * scale, [each for each in terms if set(term) < set(each)]

    def refit(x):
        coef, _, rank, _ = np.linalg.lstsq(x, y, rcond=1e-10)
        return np.array([np.square(y - x @ coef).sum(), -rank])

    if kind < 3:
        kept = terms[: terms.index(term)] if kind == 1 else [t for t in terms if t not in (term, *larger)]
        x = np.hstack([blocks[each] for each in [(), *kept]])
        return refit(x) - refit(np.hstack([x, blocks[term]]))
    larger = [each for each in larger if all(frame[name].dtype.kind != "f" for name in set(each) - set(term))]
    x = np.hstack(list(blocks.values()))

    def estimable(allowed):
        zero = np.concatenate(
            [np.full(block.shape[1], each not in allowed) for each, block in blocks.items()]
        )
        return scipy.linalg.null_space(
            np.vstack([scipy.linalg.null_space(x, 1e-10).T, np.eye(len(zero))[zero]]), 1e-9
        )

    own = estimable([term, *larger])
    own = own @ scipy.linalg.null_space(estimable(larger).T @ own, 1e-9)
    return refit(x @ scipy.linalg.null_space(own.T)) - refit(x)


def check_against_plain(result, frame, kind, weights=None):
    terms = [tuple(name.split(":")) for name in result.term.values]
    for term, name in zip(terms, result.term.values, strict=True):
        ss, df = plain_test(frame, terms, term, kind, weights)
        row = result.sel(term=name)
        assert_allclose([row.ss, row.df_num], [ss, df] if df else np.nan, rtol=1e-7, atol=1e-11, err_msg=name)
        assert row.status == (Status.OK if df else Status.NOT_ESTIMABLE)


@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize(
    ("formula", "weights"),
    [("y ~ age + sex * site", None), ("y ~ age * sex * site", "w"), ("y ~ sex / site", None)],
)
def test_each_outcome_is_tested_on_its_own_rows(kind, formula, weights):
    ds = gappy()
    result = dg.fit(formula, ds, weights=weights).anova(kind)
    for k in range(5):
        check_against_plain(result.isel(u=k), own_rows(ds, k), kind, weights)


@pytest.mark.parametrize("seed", range(4))
def test_three_factors_with_cells_empty_in_the_design_and_in_the_outcome(seed):
    rng = np.random.default_rng(seed)
    cells = rng.permutation(list(itertools.product("abc", "de", "fghi")))[:19]
    which = rng.integers(19, size=120)
    frame = pd.DataFrame(cells[which], columns=["a", "b", "c"])
    frame["y"] = np.where(which < seed * 2, np.nan, rng.standard_normal(120))
    fit = dg.fit("y ~ a * b * c", frame)
    for kind in (1, 2, 3):
        check_against_plain(fit.anova(kind), frame.dropna(), kind)


@pytest.mark.parametrize("coding", ["treatment", "sum", "poly", "helmert", "indicator"])
@pytest.mark.parametrize("empty_cell", [False, True])
def test_tables_ignore_the_coding_and_test_agrees_with_type_three(coding, empty_cell):
    ds = cohort(90, missing=0.1)
    ds = ds.isel(obs=~((ds.sex == "M") & (ds.site == "B") & empty_cell))
    fit = dg.fit(f"y ~ age + C(sex, contr.{coding}) * C(site, contr.{coding})", ds)
    for kind in (1, 2, 3):
        table = fit.anova(kind).assign_coords(term=["age", "sex", "site", "sex:site"])
        assert_same(table, dg.fit("y ~ age + sex * site", ds).anova(kind), rtol=1e-7)
    for term in table.term.values:
        assert_allclose(fit.test(term).p, table.p.sel(term=term), rtol=1e-8)


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_units_and_schedule_do_not_matter(kind):
    ds = gappy().assign(twice=lambda ds: 2 * ds.age)
    formula = "y ~ age + w + twice + sex * site"
    expected = dg.fit(formula, ds).anova(kind)
    other = ds.assign(age=ds.age * 1e-9, twice=ds.twice * 1e7, w=ds.w + 1e4, y=ds.y + 1e4)
    with small_blocks():
        assert_same(dg.fit(formula, other.chunk(obs=20, u=2)).anova(kind), expected, rtol=1e-6)


def test_no_intercept_counts_the_mean_in_the_first_factor():
    frame = own_rows(gappy(), 0)
    result = dg.fit("y ~ 0 + site + age", frame).anova(1).sel(term="site")
    assert_allclose(
        [result.ss, result.df_num], [np.square(frame.groupby("site").y.transform("mean")).sum(), 3]
    )


def test_failed_and_masked_outcomes_have_a_status():
    ds = cohort(shape=(5,))
    ds.y[:, 1], ds.y[:, 2], ds.y[0, 3] = 1.0, np.nan, np.inf
    result = dg.fit("y ~ age + site", ds, mask=ds.u < 40).anova()
    expected = [Status.OK, Status.CONSTANT, Status.NO_DATA, Status.INFINITE, Status.MASKED]
    assert result.status.values.tolist() == [expected] * 2
    assert result.p.notnull().values.tolist() == [[True, False, False, False, False]] * 2


def test_robust_fits_get_wald_tests_of_least_squares_hypotheses():
    ds = cohort(61)
    fit = dg.fit("y ~ age + sex * site", ds, robust=dg.Robust("huber", calibrate=False))
    for term in ("age", "sex", "sex:site"):
        assert_allclose(fit.anova(3).p.sel(term=term), fit.test(term).p, rtol=1e-9)
    # With so wide a cutoff no row is down-weighted.
    fit = dg.fit(
        "y ~ age + sex * site", ds, robust=dg.Robust("huber", tuning=50, leverage=False, calibrate=False)
    )
    for kind in (1, 2):
        assert_allclose(fit.anova(kind).stat, dg.fit("y ~ age + sex * site", ds).anova(kind).stat, rtol=1e-8)


def test_no_data_are_read_and_stored_summaries_agree(tmp_path, client):
    ds = gappy()
    dg.save(ds.chunk(obs=30, u=2), tmp_path / "data.zarr")

    def everything(fit):
        tables = [fit.anova(kind) for kind in (1, 2, 3)]
        others = [
            fit.means("site"),
            fit.pairwise("site"),
            fit.goodness(),
            fit.vif(),
            fit.moderate().anova(),
        ]
        return [*tables, *others, fit.predict(ds.isel(obs=[0, 1])), effect_size(fit, "age")]

    store = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    with dask.config.set(scheduler="threads"):
        fit, smaller = (dg.fit(formula, store) for formula in ("y ~ age + sex * site", "y ~ age"))
        assert store.chunk_reads("y")
        store.reads.clear()
        expected = everything(fit)
        fit.compare(smaller)
        assert not store.reads
    dg.save(fit, tmp_path / "fit.zarr")
    with dask.config.set({"distglm.summary-memory": "1 B"}):
        for result, other in zip(everything(dg.load(tmp_path / "fit.zarr")), expected, strict=True):
            assert_same(result, other)
            assert {"test", "hypothesis", "formula", "methods"} <= set(result.attrs)


def test_effect_sizes():
    ds = gappy()
    frame, fit = own_rows(ds, 1), dg.fit("y ~ age + site", ds)
    rest = [smf.ols(f"{name} ~ site", frame).fit().resid for name in ("y", "age")]
    assert_allclose(effect_size(fit, "age").r_partial[1], np.corrcoef(rest)[0, 1])
    assert_allclose(effect_size(fit, "site").eta2_partial[:3], fit.anova().eta2_partial.sel(term="site")[:3])
    assert_allclose(effect_size(fit, "site").eta2_partial[3], np.nan)
    groups = frame.groupby("sex").y
    pooled = np.sqrt((groups.var() * (groups.size() - 1)).sum() / (len(frame) - 2))
    fit = dg.fit("y ~ sex", ds)
    assert_allclose(effect_size(fit, "sex").cohens_d[1], groups.mean().diff()["M"] / pooled)
    xr.testing.assert_allclose(effect_size(fit.moderate(), "sex"), effect_size(fit, "sex"))
    assert "cohens_d" not in effect_size(dg.fit("y ~ sex", ds, weights="w"), "sex")


def test_refusals():
    with pytest.raises(dg.DistGLMError, match="1, 2 or 3"):
        dg.fit("y ~ age", cohort()).anova(4)
    with pytest.raises(dg.DistGLMError, match="no terms"):
        dg.fit("y ~ 1", cohort(), dim="obs").anova()
    with pytest.raises(dg.DistGLMError, match="robust"):
        effect_size(dg.fit("y ~ age", cohort(), robust="huber"), "age")


def test_commands(tmp_path, capsys):
    ds, formula = gappy(), "y ~ age + sex * site"
    data, table, new, out = (str(tmp_path / name) for name in ("data.zarr", "one.csv", "new.csv", "out.zarr"))
    dg.save(ds, data)
    own_rows(ds, 0).to_csv(table, index=False)
    own_rows(ds, 0)[:2].to_csv(new, index=False)
    fit = dg.fit(formula, ds)
    commands = {
        ("anova", "--type", "III", "--correct", "fdr"): dg.correct(fit.anova(3), "fdr"),
        ("means", "--factor", "site", "--by", "sex", "--at", "age=30,50"): fit.means(
            "site", by="sex", at={"age": [30, 50]}
        ),
        ("pairwise", "--factor", "site"): fit.pairwise("site"),
        ("goodness",): fit.goodness(),
        ("goodness", "--vif"): fit.vif(),
        ("compare", "--against", "y ~ age"): fit.compare(dg.fit("y ~ age", ds)),
        ("predict", "--new", new): fit.predict(pd.read_csv(new)),
    }
    for (name, *options), expected in commands.items():
        assert main([name, data, formula, *options, "--out", out, "--overwrite"]) == 0
        assert "Medians over 5 outcomes" in capsys.readouterr().out
        assert_same(dg.load(out), expected)
        assert main([name, table, formula, *options]) == 0
        assert f"{next(iter(expected.values())).isel(u=0).values.flat[0]:.6g}" in capsys.readouterr().out
    assert main(["anova", out]) == 0
    assert main(["pairwise", data, formula, "--factor", "sight"]) == 2
    assert "Did you mean 'site'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"vcov": "HC3"}, {"cluster": "group"}, {"cluster": "group", "vcov": "CR1"}]
)
def test_sandwich_fits_agree_with_their_own_tests(options):
    ds = gappy().assign(group=("obs", np.arange(90) % 17))
    fit = dg.fit("y ~ age + sex + site", ds, **options)
    for kind, term in [(1, "site"), (2, "age"), (2, "sex"), (3, "site")]:
        assert_allclose(fit.anova(kind).p.sel(term=term), fit.test(term).p, rtol=1e-8)
    pair, expected = fit.pairwise("site", adjust="none").sel(pair="C - A", drop=True), fit.test("site[T.C]")
    assert_same(pair.drop_vars("p_unadjusted").isel(u=[0, 1, 2, 4]), expected.isel(u=[0, 1, 2, 4]), rtol=1e-8)
    assert pair.status[3] == Status.NOT_ESTIMABLE
    mean = fit.means(at={"age": 0, "sex": "F", "site": "A"})
    assert_allclose(mean.ci_low, fit.test("Intercept").ci_low, rtol=1e-8)
    assert_allclose(fit.goodness().p, fit.test(["age", "sex", "site"]).p, rtol=1e-8)
    assert_same(effect_size(fit, "age"), effect_size(dg.fit("y ~ age + sex + site", ds), "age"))


def test_an_absorbed_factor_gives_the_results_of_an_expanded_one():
    ds = gappy().assign(group=("obs", np.arange(90) % 7))

    def everything(**options):
        fit = dg.fit("y ~ C(group) + age + sex * site", ds, weights="w", **options)
        tables = [fit.anova(kind).sel(term=["age", "sex", "site", "sex:site"]) for kind in (1, 2, 3)]
        nested = fit.compare(dg.fit("y ~ C(group) + age", ds, weights="w", **options))
        return [*tables, nested, fit.pairwise("site", by="sex"), fit.goodness(), fit.moderate().test("age")]

    for result, expected in zip(everything(absorb="group"), everything(), strict=True):
        assert_same(result, expected, rtol=1e-7)
    with pytest.raises(dg.DistGLMError, match="absorbed"):
        dg.fit("y ~ site", ds, absorb="group").means("site")


def test_weights_and_covariates_that_differ_by_outcome():
    ds, rng = gappy(), np.random.default_rng(3)
    ds = ds.assign(
        gm=ds.y.copy(data=rng.normal(5, 1, ds.y.shape)), w=ds.y.copy(data=rng.uniform(1, 3, ds.y.shape))
    )

    def everything(data):
        fit = dg.fit("y ~ gm + age + sex * site", data, weights="w")
        nested = fit.compare(dg.fit("y ~ age", data, weights="w"))
        means = [fit.pairwise("site", by="sex"), fit.means("site", at={"gm": 5})]
        return [
            *(fit.anova(kind) for kind in (1, 2, 3)),
            nested,
            *means,
            fit.goodness(),
            effect_size(fit, "gm"),
        ]

    results = everything(ds)
    for k in range(3):
        for result, expected in zip(results, everything(ds.isel(u=k)), strict=True):
            assert_same(result.isel(u=k), expected, rtol=1e-7)
    assert_same(*(dg.fit("y ~ gm + site", each).vif().squeeze() for each in (ds.isel(u=[1]), ds.isel(u=1))))


@pytest.mark.parametrize("case", ["filip", "longley"])
def test_sequential_sums_add_up_in_ill_conditioned_designs(reference, case):
    [(data, analysis)] = analyses(reference, f"nist_{case}", "nist_ols")
    fit, values = dg.fit(analysis["formula"], data), analysis["values"]
    ss = fit.anova(1).ss
    assert_allclose(ss.sum(), values["r2"] * np.square(data.y - data.y.mean()).sum(), rtol=analysis["rtol"])
    ratios = [values["coef"][name] / values["se"][name] for name in values["coef"]]
    assert_allclose(fit.anova(2).stat, np.square(ratios[1:]), rtol=2 * analysis["rtol"])
