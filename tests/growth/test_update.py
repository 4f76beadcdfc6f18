"""An updated fit equals the fit of all the rows."""

import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.model.updating import obstacle
from tests.growth.checks import assert_close, assert_equal_fits, cut, subjects
from tests.support import frame_of, small_blocks


def grown(formula, pieces, **options):
    fit = dg.fit(formula, pieces[0], **options)
    for piece in pieces[1:]:
        fit = fit.update(piece)
    return fit


def with_site(ds, label, start):
    return ds.assign(site=ds.site.where(np.arange(ds.site.size) < start, label))


def test_equals_statsmodels_and_leaves_the_first_fit_alone():
    frame = frame_of(with_site(subjects(80, missing=0.1), "D", 70), u=0).reset_index(drop=True)
    first = dg.fit("y ~ age * sex + site", frame[:50], weights="w")
    before = first.summaries.parts[0]["coef"].copy()
    fit = first.update(frame[50:])
    theirs = smf.wls("y ~ age * sex + site", frame, weights=frame.w).fit()
    assert_allclose(fit.coef.sel(term=list(theirs.params.index)), theirs.params, 1e-10)
    assert_allclose(fit.se.sel(term=list(theirs.params.index)), theirs.bse, 1e-10)
    assert_allclose(
        [fit.r2, fit.df, fit.goodness().loglik], [theirs.rsquared, theirs.df_resid, theirs.llf], 1e-10
    )
    assert (first.summaries.parts[0]["coef"] == before).all() and first.specification.rows.total == 50


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ age + sex + site",
        "y ~ age * site + sex",
        "y ~ sex * site",
        "y ~ 0 + site + site:age",
        "y ~ 0 + age",
        "y ~ 1",
        "y ~ C(site, contr.sum) * age",
        "y ~ C(site, contr.poly) + C(sex, contr.indicator)",
        "y ~ age + I(2 * age) + site",
        "log(y + 9) + y ~ log(age) + I(sex == 'M')",
    ],
)
def test_formulas_with_a_new_site_and_gaps(formula, weights):
    ds = with_site(subjects(90, (3, 4), missing=0.15), "D", 75)
    ds.age[[3, 65]], ds.w[70] = np.nan, 0.0
    options = {"weights": weights, "dim": "subject"}
    assert_equal_fits(grown(formula, cut(ds, 60, 61, 65, 66, 77), **options), dg.fit(formula, ds, **options))


def test_everything_that_follows_from_the_summaries(tmp_path):
    ds = with_site(subjects(120, missing=0.05), "D", 95)
    formula = "y ~ age * sex + site * sex"
    old, new = cut(ds, 80)
    dg.save(dg.fit(formula, old), tmp_path / "old.zarr")
    ours, fresh = dg.load(tmp_path / "old.zarr").update(new), dg.fit(formula, ds)
    people = pd.DataFrame({"age": [30.0, 60.0], "sex": ["F", "M"], "site": ["D", "A"]})
    for analysis in (
        lambda fit: fit.test("site"),
        lambda fit: fit.test("sex"),
        *(lambda fit, kind=kind: fit.anova(kind) for kind in (1, 2, 3)),
        lambda fit: fit.means("site", by="sex"),
        lambda fit: fit.pairwise("site"),
        lambda fit: fit.effect_size("sex"),
        lambda fit: fit.vif(),
        lambda fit: fit.goodness(),
        lambda fit: fit.predict(people),
        lambda fit: fit.compare(dg.fit("y ~ age", ds)),
    ):
        assert_close(analysis(ours), analysis(fresh))
    assert str(ours.summary()) == str(fresh.summary())
    dg.report(ours.test("site"), tmp_path / "report.html", fit=ours)
    assert "120" in (tmp_path / "report.html").read_text()


def test_the_reference_level_and_the_transforms_stay():
    ds = with_site(subjects(90), "0first", 70)
    old, new = cut(ds, 60)
    fit = dg.fit("y ~ center(age) * site", old).update(new)
    levels = pd.Categorical(ds.site.values, ["A", "0first", "B", "C"])
    same = ds.assign(site=("subject", levels), c=ds.age - old.age.mean())
    fresh = dg.fit("y ~ c * site", same)
    assert fit.specification.design.levels == fresh.specification.design.levels
    assert_allclose(fit.coef, fresh.coef, 1e-10)

    first = dg.fit("y ~ ns(age, df=3) + poly(w, 2)", old)
    design = first.specification.design
    x = design.matrix({"age": ds.age.values, "w": ds.w.values}, 90).T
    assert_allclose(first.update(new).coef, np.linalg.lstsq(x, ds.y.values)[0], 1e-10)


def test_a_declared_order_places_a_level_that_comes_later():
    frame = frame_of(subjects(), u=0).sort_values("site")
    frame["site"] = pd.Categorical(frame.site, ["B", "C", "A"])
    assert_equal_fits(dg.fit("y ~ site", frame[:40]).update(frame[40:]), dg.fit("y ~ site", frame))


@pytest.mark.parametrize("formula", ["y ~ age + site", "y ~ 0 + age"])
def test_outcomes_that_had_no_result_or_lose_it(formula):
    ds = subjects(60, (14,))
    y, site = ds.y.values, ds.site.values
    y[:30, 0] = y[30:, 1] = y[:, 2] = y[2:30, 3] = y[1:59, 4] = np.nan
    y[:30, 5], y[:, 6] = 0.1, 0.1
    y[:30, 7][site[:30] == "A"] = y[site == "B", 8] = np.nan
    y[3, 9], y[40, 10] = np.inf, -np.inf
    y[:30, 11], y[:, 12] = 2 * ds.age[:30], 2 * ds.age
    y[:, 13] = 0.0
    fit = grown(formula, cut(ds, 30, 41))
    assert_equal_fits(fit, dg.fit(formula, ds))
    assert fit.status.values[[0, 2, 9, 12]].tolist() == [0, Status.NO_DATA, Status.INFINITE, Status.EXACT_FIT]
    assert_close(fit.residuals[:, :9], dg.fit(formula, ds).residuals[:, :9])


def test_columns_that_were_constant_or_collinear():
    ds = subjects(missing=0.1)
    late = np.arange(60) >= 40
    ds = ds.assign(dose=ds.w.where(late, 0.0), clock=(1e9 + ds.w).where(late, 1e9 + 0.3))
    ds = ds.assign(copy=ds.w.where(late, 0.1 * ds.age + 7))
    for formula in ("y ~ age + dose", "y ~ clock + age", "y ~ age + copy + sex"):
        assert dg.fit(formula, cut(ds, 40)[0]).rank < dg.fit(formula, ds).rank
        assert_equal_fits(grown(formula, cut(ds, 20, 40, 41)), dg.fit(formula, ds))


@pytest.mark.parametrize("seed", range(8))
def test_small_batches_with_empty_cells_and_chance_collinearity(seed):
    ds = with_site(subjects(50, (25,), seed, missing=0.3), "D", 47)
    ds.site[:3], ds.sex[:2], ds.age[36:40] = ["A", "B", "C"], ["F", "M"], ds.age[35] + 1e-4 * ds.w[36:40]
    formula = "y ~ sex * site * age"
    ours, fresh = grown(formula, cut(ds, 7, 14, 15, 33, 46)), dg.fit(formula, ds)
    assert ours.rank == fresh.rank and ours.df.equals(fresh.df)
    assert_allclose(ours.sigma, fresh.sigma, 1e-9)


def test_hard_scales_and_rows_far_from_the_old():
    ds = subjects(100)
    year = 1990 + np.arange(100) * 0.3
    plain = ds.assign(y=(ds.y + 1e9) - 1e9, t=("subject", year - 2000))
    hard = ds.assign(y=ds.y + 1e9, age=ds.age * 1e-9, t=("subject", year))
    formula = "y ~ age + t + I(t**2)"
    fit = grown(formula, cut(hard, 20, 21, 24, 30, 90))
    for term in ("age", "I(t ** 2)"):
        assert_allclose(fit.test(term).stat, dg.fit(formula, plain).test(term).stat, 1e-8)
    late = xr.DataArray(np.arange(100) >= 70, dims="subject")
    far = with_site(ds, "D", 70).assign(age=ds.age + 1e6 * late, y=ds.y + 1e4 * late)
    for formula in ("y ~ age + sex", "y ~ age + site"):
        assert_equal_fits(grown(formula, cut(far, 70, 71)), dg.fit(formula, far), 1e-9)


def test_many_updates_do_not_drift(tmp_path):
    ds = subjects(230, missing=0.1)
    ds["y"] = ds.y * 0.01 + ds.age * 0.05
    pieces = cut(ds, *range(30, 230))
    fit = dg.fit("y ~ age + sex + site", pieces[0])
    for number, piece in enumerate(pieces[1:]):
        fit = fit.update(piece)
        if number % 80 == 0:
            dg.save(fit, tmp_path / f"{number}.zarr")
            fit = dg.load(tmp_path / f"{number}.zarr")
    assert_equal_fits(fit, dg.fit("y ~ age + sex + site", ds))


def test_masks_and_rearranged_outcomes():
    ds = subjects(60, (4, 5))
    mask = (ds.u + ds.v) % 30 > 0
    old, new = cut(ds, 40)
    fit = dg.fit("y ~ age", old, mask=mask).update(new.transpose("v", "subject", "u").isel(u=[2, 0, 3, 1]))
    fresh = dg.fit("y ~ age", ds, mask=mask)
    assert_equal_fits(fit, fresh)
    assert_close(fit.residuals, fresh.residuals)


def test_summaries_in_scratch_stay_there_and_share_their_matrices():
    ds = with_site(subjects(60, (20, 30)), "D", 50)
    ds.y[3, :2], ds.y[45, :, :3] = np.nan, np.nan
    old, new = cut(ds, 40)
    with dask.config.set({"distglm.summary-memory": 1, "distglm.block-size": "256 KiB"}):
        fit = dg.fit("y ~ age + site", old.chunk(u=7)).update(new.chunk(subject=6, v=8))
    assert len(fit.summaries.parts) > 1
    assert not any(isinstance(part, Solution) for part in fit.summaries.parts)
    assert sum(len(part.load().gram_roots.table) for part in fit.summaries.parts) < 100
    assert_equal_fits(fit, dg.fit("y ~ age + site", ds))


def test_more_patterns_than_are_combined_at_once(monkeypatch):
    monkeypatch.setattr("distglm.kernels.combining._MATRIX_BYTES", 1)
    ds = subjects(40, (150,), missing=0.4)
    assert_equal_fits(grown("y ~ age + site", cut(ds, 12, 20)), dg.fit("y ~ age + site", ds))


@pytest.mark.parametrize("formula", ["y ~ age + w", "y ~ age * site", "y ~ age + I(2 * age)"])
def test_tall_data(formula):
    ds = with_site(subjects(3000, (2,), missing=0.05), "D", 2900).drop_vars("subject")
    ds.age[2500] = np.nan
    with small_blocks():
        fit = grown(formula, [piece.chunk(subject=300) for piece in cut(ds, 1500)])
    assert_equal_fits(fit, dg.fit(formula, ds))


@pytest.mark.parametrize(
    ("formula", "weights"),
    [("y ~ age + gm * site", None), ("y ~ age + site", "1 / variance"), ("y ~ 0 + gm", "w")],
)
def test_designs_that_differ_by_outcome(formula, weights):
    ds, rng = with_site(subjects(80, missing=0.1), "D", 65), np.random.default_rng(1)
    ds["gm"] = ds.y.copy(data=1e-9 * rng.normal(3, 1, ds.y.shape))
    ds["variance"] = ds.y.copy(data=rng.uniform(1e6, 1e7, ds.y.shape))
    ds.gm[5, 1], ds.gm[:40, 2], ds.y[:40, 3] = np.nan, 0.0, np.nan
    fit, fresh = grown(formula, cut(ds, 40, 41, 70), weights=weights), dg.fit(formula, ds, weights=weights)
    assert_equal_fits(fit, fresh)
    assert_close(fit.residuals, fresh.residuals)


def test_a_moderated_fit_is_moderated_again():
    ds = subjects(20, (50,), missing=0.1)
    ds["y"] = ds.y * (1 + ds.u / 100)
    old, new = cut(ds, 8)
    assert_equal_fits(dg.fit("y ~ age", old).moderate().update(new), dg.fit("y ~ age", ds).moderate(), 1e-9)


@pytest.mark.parametrize(
    "options",
    [{"robust": "huber"}, {"vcov": "HC3"}, {"cluster": "site"}, {"errors": dg.AR(1)}, {"absorb": "site"}],
)
def test_other_estimators_are_refused_with_the_reason(options):
    old, new = cut(subjects(), 40)
    fit = dg.fit("y ~ age", old, **options)
    with pytest.raises(dg.DistGLMError) as error:
        fit.update(new)
    assert obstacle(fit) in str(error.value) and obstacle(dg.fit("y ~ age", old)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.isel(u=slice(5)), "dimensions"),
        (lambda new: new.assign_coords(u=new.u + 1), "coordinate 'u' differs"),
        (lambda new: new.drop_vars("u"), "only one has"),
        (lambda new: new.assign_attrs(geometry={"kind": "volume"}), "geometries"),
        (lambda new: new.drop_vars("age"), "Unknown column 'age'"),
        (lambda new: new.assign(age=new.age.astype(str)), "held numbers"),
        (lambda new: new.assign(age=new.age * np.inf), "infinite"),
        (lambda new: new.assign(site=new.age.astype(int) % 2), "one type"),
        (lambda new: new.assign(site=new.site + " "), "stray spaces"),
    ],
)
def test_unsuitable_data_are_refused(change, message):
    old, new = cut(subjects(), 40)
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ age + site", old).update(change(new))
