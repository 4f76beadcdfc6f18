"""Absorbed factors, and weights and covariates that differ by outcome."""

import nibabel
import numpy as np
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from distglm.kernels.status import Status
from tests.support import assert_same, cohort, frame_of, small_blocks


def visits(n=120, n_people=30, missing=0.2):
    ds = cohort(n, (4,), missing=missing)
    person = np.random.default_rng(1).integers(n_people, size=n)
    return ds.assign(person=("obs", person), born=("obs", 1950.1 + person), y=ds.y + 100 * person[:, None])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "w"},
        {"vcov": "HC3", "weights": "w"},
        {"cluster": "person"},
        {"cluster": "site", "vcov": "CR1"},
    ],
)
def test_absorbing_equals_expanding(options, tmp_path):
    ds = visits()
    ds["age"][7], ds["y"][ds.site == "B", 1] = np.nan, np.nan
    expanded = dg.fit("y ~ age + sex + site + C(person)", ds, **options)
    with small_blocks("2 KiB"):
        dg.save(
            dg.fit("y ~ age + sex + site", ds.chunk(obs=25), absorb="person", **options),
            tmp_path / "fit.zarr",
        )
    fit = dg.load(tmp_path / "fit.zarr", data=ds)
    assert fit.coef.term.values.tolist() == ["age", "sex[T.M]", "site[T.B]", "site[T.C]"]
    for name in ("n", "df", "sigma", "r2", "fitted", "weights"):
        assert_same(getattr(fit, name), getattr(expanded, name), rtol=1e-7)
    assert_allclose(fit.residuals, ds.y - expanded.fitted, atol=1e-9)  # those of people seen once are 0
    for h in ("age", "sex", "site"):
        ours, theirs = fit.test(h), expanded.test(h)
        if (
            options.get("cluster") == "site"
        ):  # expanded, people seen once make their cluster's direction unmeasurable
            ours, theirs = ours.where(theirs.status == 0), theirs.where(theirs.status == 0)
        assert_same(ours[["stat", "p"]], theirs[["stat", "p"]], rtol=1e-7)


def test_what_the_absorbed_factor_explains_is_not_estimable():
    ds = visits().assign(year=lambda ds: ds.born + ds.age)
    ds["y"][:, 2], ds["y"][5, 3] = ds.born, np.inf
    fit = dg.fit("y ~ born + age + year + sex", ds, absorb="person")
    assert fit.status.values.tolist() == [0, 0, Status.CONSTANT, Status.INFINITE]
    assert_same(fit.test("sex"), dg.fit("y ~ age + sex", ds, absorb="person").test("sex"))
    for h, cause in (("born", "not estimable"), ("age", "not estimable"), ("person", "was absorbed")):
        with pytest.raises(dg.DistGLMError, match=cause):
            fit.test(h)


def test_thousands_of_levels_are_absorbed_unasked():
    ds = visits(12_000, 6000, missing=0)
    fit = dg.fit("y ~ age + C(person)", ds)
    data = frame_of(ds, u=0)[["y", "age", "person"]]
    within = data - data.groupby("person").transform("mean")
    assert_allclose(fit.coef[0, 0], within.y @ within.age / (within.age @ within.age))
    assert fit.df[0] == 12_000 - 1 - data.person.nunique()
    assert "Absorbed:  person" in fit.summary()


def voxelwise(n=50):
    ds, rng = cohort(n, (3, 2), missing=0.1), np.random.default_rng(2)
    ds["gm"] = (("v", "obs", "u"), rng.uniform(0.2, 0.8, (2, n, 3)))
    ds["variance"] = (ds.y.dims, rng.lognormal(0, 2, ds.y.shape))
    ds["gm"][0, 3, 0], ds["variance"][5, 0, 0], ds["age"][9] = np.nan, np.nan, np.nan
    return ds


@pytest.mark.parametrize(
    ("formula", "weights"),
    [
        ("y ~ age + sex", "1 / variance"),
        ("y ~ gm * sex + age", None),
        ("y ~ 0 + np.log(gm) + site", "w"),
        ("y ~ gm + I(gm**2)", "variance"),
    ],
)
@pytest.mark.parametrize("chunks", [None, {"obs": 1}, {"u": 2}])
def test_each_outcome_matches_statsmodels(formula, weights, chunks, tmp_path):
    ds = voxelwise()
    dg.save(ds.chunk(chunks) if chunks else ds, tmp_path / "data.zarr")
    with small_blocks("1 KiB" if chunks else "128 MiB"):
        dg.save(
            dg.fit(
                formula, tmp_path / "data.zarr" if chunks else ds, dim="obs", weights=weights, mask=ds.u != 10
            ),
            tmp_path / "fit.zarr",
        )
    fit = dg.load(tmp_path / "fit.zarr", data=ds)
    residuals = fit.residuals.compute()
    for u, v in ((0, 0), (2, 1)):
        data = (
            frame_of(ds, u=u, v=v)
            .assign(weight=lambda frame: frame.eval(weights or "1"))
            .dropna(subset="weight")
        )
        theirs = smf.wls(formula, data, weights=data.weight).fit()
        names = fit.coef.term.values
        assert_allclose(
            [fit.coef[:, u, v], fit.se[:, u, v]], [theirs.params[names], theirs.bse[names]], rtol=1e-8
        )
        assert_allclose([fit.df[u, v], fit.r2[u, v]], [theirs.df_resid, theirs.rsquared], rtol=1e-8)
        assert_allclose(residuals[:, u, v].dropna("obs"), theirs.resid, atol=1e-8)


def test_awkward_covariates_affect_only_their_own_outcome():
    ds = voxelwise().isel(v=0)
    ds["gm"] = (ds.gm + 1e6) - 1e6
    plain = dg.fit("y ~ gm + age", ds).test("gm").stat
    for changed in (ds.gm + 1e6, ds.gm * 1e-12):
        assert_same(dg.fit("y ~ gm + age", ds.assign(gm=changed)).test("gm").stat, plain, rtol=1e-6)
    ds["gm"][:, 0], ds["gm"][4, 1], ds["y"][4, 1] = 0.5, np.inf, 1
    fit = dg.fit("y ~ gm + age", ds)
    assert fit.test("gm").status.values.tolist() == [Status.NOT_ESTIMABLE, Status.INFINITE, 0]
    assert_allclose(fit.test("age").stat[0], dg.fit("y ~ age", ds).test("age").stat[0])


def test_pain21_weighted_by_its_variance_images(reference, tmp_path):
    folder = reference / "images" / "pain21"
    expected = np.load(folder / "expected.npz")

    def stack(pattern):
        return ("study", "voxel"), np.stack(
            [nibabel.load(path).get_fdata()[expected["mask"]] for path in sorted(folder.glob(pattern))]
        )

    dg.save(
        xr.Dataset({"y": stack("contrast_*"), "variance": stack("var_*")}).chunk(voxel=5000),
        tmp_path / "data.zarr",
    )
    result = dg.fit("y ~ 1", tmp_path / "data.zarr", dim="study", weights="1 / variance").test("Intercept")
    for ours, theirs in ((result.effect, "wls_beta"), (result.stat, "wls_t")):
        assert_allclose(ours[expected["wls_where"]], expected[theirs], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ center(gm)", {}, "differs by outcome"),
        ("y ~ gm:variance", {}, "their product"),
        ("y ~ age", {"weights": "-variance"}, "negative"),
        ("y ~ gm + age", {"robust": "huber"}, "can't combine"),
        ("y ~ site", {"absorb": "site"}, "Nothing is left"),
    ],
)
def test_refusals(formula, options, cause):
    with pytest.raises(dg.DistGLMError, match=cause):
        dg.fit(formula, voxelwise(), **options)
