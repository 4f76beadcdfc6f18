import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from distglm.cli import main
from distglm.geometry import Volume, geometry_of, with_geometry
from distglm.kernels.status import Status
from tests.support import assert_same, cohort, frame_of, small_blocks


@pytest.mark.parametrize("weights", [None, "w"])
def test_each_outcome_loses_its_own_centred_effects(weights):
    ds = cohort(missing=0.1)
    ds["age"][4] = np.nan
    adjusted = dg.fit("y ~ sex + age + site", ds, weights=weights).remove(["site", "age"]).y.values
    x = np.column_stack([np.ones(60), ds.sex == "M", ds.age, ds.site == "B", ds.site == "C"])
    nuisance = x[:, 2:] - np.delete(x, 4, axis=0)[:, 2:].mean(axis=0)
    root = np.sqrt(ds.w.values) if weights else np.ones(60)
    for j, y in enumerate(ds.y.values.T):
        seen = ~np.isnan(y + ds.age.values)
        coef = np.linalg.lstsq((x * root[:, None])[seen], (y * root)[seen])[0]
        assert_allclose(adjusted[:, j], y - nuisance @ coef[2:])


def test_coding_units_and_blocks_do_not_matter(client):
    ds = cohort(shape=(4, 3), missing=0.05)
    expected = dg.fit("y ~ sex + site * age", ds).remove(["site", "age", "age:site"]).y
    other = ds.assign(age=(ds.age + 2000) * 1e-9, y=ds.y.transpose("v", "obs", "u").chunk(obs=20))
    with small_blocks():
        for site in ("C(site, contr.sum)", "0 + site"):
            fit = dg.fit(f"y ~ {site} * age + sex", other)
            assert_same(fit.remove(["site", "age", "site:age"]).y, expected, 1e-8)


@pytest.mark.parametrize("robust", [None, dg.Robust(calibrate=False)])
def test_removing_everything_leaves_the_residuals(robust):
    fit = dg.fit("y ~ age + site", cohort(missing=0.1), robust=robust)
    assert_same(fit.remove(["Intercept", "age", "site"]).y, fit.residuals)


def test_the_intercept_alone_and_a_model_without_one():
    ds = cohort()
    assert_same(dg.fit("y ~ site", ds).remove("Intercept").y, ds.y - ds.y.mean("obs"))
    fit = dg.fit("y ~ 0 + age + w", ds)
    assert_same(fit.remove("age").y, ds.y - ds.age * fit.coef.sel(term="age", drop=True))


def test_the_saved_store_can_be_fitted(tmp_path):
    ds = (
        cohort()
        .rename(u="voxel")
        .assign_coords(obs=[f"s{k}" for k in range(60)])
        .assign_attrs(subject_id="obs")
    )
    ds = with_geometry(ds, Volume(shape=(2, 2, 2), index=np.arange(7), affine=np.eye(4), space=2))
    ds["y"].attrs["units"] = "mm"
    dg.save(ds.chunk(voxel=3), tmp_path / "data")
    fit = dg.fit("y ~ sex + age + site", tmp_path / "data")
    adjusted = fit.remove(["age", "site"])
    assert adjusted.y.chunks and dg.fit("y ~ sex", adjusted).origin.address is None
    dg.save(adjusted, tmp_path / "adjusted")
    stored, again = dg.open(tmp_path / "adjusted"), dg.fit("y ~ sex + age + site", tmp_path / "adjusted")
    xr.testing.assert_equal(stored.drop_vars(["y", "y_status"]), ds.drop_vars("y"))
    assert (stored.y.attrs["units"], stored.attrs["subject_id"]) == ("mm", "obs")
    assert geometry_of(stored).shape == (2, 2, 2)
    assert_same(again.test("sex"), fit.test("sex"))
    assert_allclose(again.coef.sel(term=["age", "site[T.B]", "site[T.C]"]), 0, atol=1e-12)


def test_a_table_keeps_its_columns_and_the_order_of_its_levels(tmp_path):
    data = frame_of(cohort(), u=0).assign(b=lambda d: np.exp(d.y) + d.w)
    data["dose"] = pd.Categorical(np.tile([20, 5, 10], 20), [20, 5, 10])
    fit = dg.fit("y + log(b) ~ dose + age", data)
    dg.save(fit.remove("age"), tmp_path / "adjusted")
    assert "b" not in dg.open(tmp_path / "adjusted")
    again = dg.fit("y + `log(b)` ~ dose + age", tmp_path / "adjusted")
    assert_same(again.test("dose[T.5]").stat, fit.test("dose[T.5]").stat)
    assert_allclose(again.coef.sel(term="age"), 0, atol=1e-12)


def test_an_effect_that_gaps_hide_gives_nan_and_a_status():
    ds = cohort(shape=(6,))
    y = ds.y.values
    y[ds.site == "B", 0], y[ds.sex == "M", 1], y[:, 2], y[0, 3] = np.nan, np.nan, 3, np.inf
    adjusted = dg.fit("y ~ sex + site", ds, mask=ds.u != 40).remove("site").compute()
    assert adjusted.y_status.values.tolist() == [
        Status.NOT_ESTIMABLE,
        0,
        0,
        Status.INFINITE,
        Status.MASKED,
        0,
    ]
    assert adjusted.y.count("obs").values.tolist() == [0, 30, 60, 0, 0, 60]
    assert (adjusted.y[:, 2] == 3).all()


def test_collinear_terms_can_go_together_but_not_alone():
    ds = cohort()
    ds["scanner"] = 1.5 + 1.5 * (ds.site == "C")
    fit = dg.fit("y ~ age + site + scanner", ds)
    assert_same(fit.remove(["site", "scanner"]).y, dg.fit("y ~ age + site", ds).remove("site").y)
    assert_same(fit.remove("age").y, dg.fit("y ~ age + site", ds).remove("age").y)
    for term in ("site", "scanner"):
        with pytest.raises(dg.DistGLMError, match="not estimable"):
            fit.remove(term)


@pytest.mark.parametrize(
    ("terms", "message"),
    [("sit", "Did you mean"), ([], "one or more"), ("sex", "share"), ("age:sex", "share")],
)
def test_refusals(terms, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ age * sex + site", cohort()).remove(terms)


def test_command(tmp_path):
    ds, data, out = cohort(), str(tmp_path / "data"), str(tmp_path / "out")
    dg.save(ds, data)
    command = ["remove", data, "y ~ sex + site", "--terms", "site", "--out"]
    assert main([*command, out]) == 0
    assert_same(dg.open(out).y, dg.fit("y ~ sex + site", ds).remove("site").y)
    assert main([*command, out]) == main([*command, data, "--overwrite"]) == 2
