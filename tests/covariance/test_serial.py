import nibabel as nib
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import distglm as dg
from tests.covariance import dense
from tests.support import assert_same


def series(phi=(0.5,), gaps=True, count=4, seed=0):
    """Two simulated runs. With gaps there are jumps in time, and the later outcomes have NaN."""
    rng = np.random.default_rng(seed)
    time, run = np.tile(np.arange(36), 2), np.repeat([0, 1], 36)
    y = np.linalg.cholesky(dense.ar_correlation(phi, time, run)) @ rng.standard_normal((72, count))
    ds = dense.dataset(y + 100, x=np.sin(time / 3) + 0.3 * rng.standard_normal(72), t=time, run=run)
    if gaps:
        ds.y.values[:, 2:][rng.random((72, count - 2)) < 0.1] = np.nan
        ds = ds.drop_isel(obs=[1, 7, 8, 9, 20, 22, 50, 51])
    return ds


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("phi", [(-0.4,), (0.5, -0.3), (0.3, 0.1, 0.2)])
def test_matches_dense_reml(phi, gaps, pooled):
    ds = series(phi, gaps, count=3)
    fit = dg.fit("y ~ x", ds, errors=dg.AR(len(phi), by="run", time="t", pooled=pooled))
    x, ys = np.column_stack([np.ones(ds.x.size), ds.x]), ds.y.values.T

    def covariance(point):
        return dense.ar_correlation(point, ds.t.values, ds.run.values)

    for j in (0, 2):
        found = dense.reml(x, ys if pooled else ys[[j]], covariance, phi)
        assert_allclose(fit.variance_components.phi[:, j], found, atol=2e-6)
        assert_allclose(fit.test("x").stat[j], dense.t_of(x, ys[j], covariance(found), 1), atol=1e-5)


@pytest.mark.parametrize("phi", [(0.5,), (0.5, -0.3)])
@pytest.mark.parametrize("j", [0, 3])
def test_df_are_satterthwaites(phi, j):
    ds = series(phi)
    fit = dg.fit("y ~ x", ds, errors=dg.AR(len(phi), by="run", time="t"))
    one = ds.isel(v=j).dropna("obs")
    x = np.column_stack([np.ones(one.x.size), one.x])

    def parts(point):
        return dense.gls(
            x, one.y.values, point[0] * dense.ar_correlation(point[1:], one.t.values, one.run.values)
        )

    point = np.append(fit.sigma[j] ** 2, fit.variance_components.phi[:, j])
    spread = 2 * np.linalg.inv(approx_hess(point, lambda at: sum(parts(at)[2:])))
    slope = approx_fprime(point, lambda at: np.log(parts(at)[1][1, 1]), centered=True)
    assert_allclose(fit.test("x").df[j], 2 / (slope @ spread @ slope), rtol=2e-3)


@pytest.mark.parametrize("p", [1, 2])
def test_every_kind_of_gap_is_the_same(p):
    ds, cut = series(gaps=False), np.isin(np.arange(72), [0, 5, 6, 30, 40])
    errors = dg.AR(p, by="run")
    expected = dg.fit("y ~ x", ds.isel(obs=~cut), errors=dg.AR(p, by="run", time="t")).test("x")
    kept = xr.DataArray(~cut, dims="obs")
    for name in ("y", "x"):
        assert_same(
            dg.fit("y ~ x", ds.assign({name: ds[name].where(kept)}), errors=errors).test("x"), expected, 1e-4
        )
    # A regressor for a censored scan has no data, and costs nothing.
    spiked = ds.assign(y=ds.y.where(kept), spike=("obs", 1.0 * (np.arange(72) == 5)))
    assert_same(dg.fit("y ~ x + spike", spiked, errors=errors).test("x"), expected, 1e-4)


@pytest.mark.parametrize("pooled", [False, True])
def test_order_units_chunks_and_saving_change_nothing(pooled, tmp_path):
    ds = series(count=30)
    ds.y[:, 0], ds.y[3, 5], ds.y[:, 6] = 1.0, np.inf, np.nan
    text = f"AR(1, by=run, time=t, pooled={pooled})"
    expected = dg.fit("y ~ x + t", ds, errors=text)
    assert list(expected.status.values[[0, 1, 5, 6]]) == [5, 0, 3, 2]
    other = ds.isel(obs=np.random.default_rng(0).permutation(ds.x.size))
    other = other.assign(y=other.y * 1e-6, t=other.t * 0.72).chunk(obs=20, v=7)
    dg.save(dg.fit("y ~ x + t", other, errors=text), tmp_path / "fit.zarr")
    loaded = dg.load(tmp_path / "fit.zarr")
    for h in ("x", "x, t"):
        assert_same(loaded.test(h)[["stat", "df", "p"]], expected.test(h)[["stat", "df", "p"]], 1e-5)
    assert_same(loaded.variance_components.rho, expected.variance_components.rho, 1e-6)


def test_a_random_walk_is_flagged_and_still_tested():
    y = np.random.default_rng(0).standard_normal((40, 200)).cumsum(axis=0)
    fit = dg.fit("y ~ t", dense.dataset(y, t=np.arange(40.0)), errors=dg.AR())
    assert fit.variance_components.boundary.any() and (fit.status == 0).all()
    assert np.isfinite(fit.test("t").p).all()


def test_the_higher_of_two_modes_is_found():
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.choice([1, 2, 2, 2, 3], 30))
    x, lags = np.column_stack([np.ones(30), t]), np.abs(t[:, None] - t)
    y = np.linalg.cholesky((-0.6) ** lags) @ rng.standard_normal((30, 40))
    rho = dg.fit("y ~ t", dense.dataset(y, t=t), errors=dg.AR(time="t")).variance_components.rho.values
    for own, series in zip(rho, y.T, strict=True):
        best = min(dense.deviance(x, series, each**lags) for each in np.linspace(-0.98, 0.98, 50))
        assert dense.deviance(x, series, own**lags) <= best + 1e-6


def test_haxby(reference):
    saved = np.load(reference / "images/haxby_slice/expected.npz")
    y = nib.load(reference / "images/haxby_slice/run-01_bold.nii.gz").get_fdata()[saved["mask"]].T
    fit = dg.fit(*dense.with_design(y, saved["run1_ols_design"]), errors=dg.AR(1))
    where = saved["run1_reml_where"]
    assert_allclose(fit.variance_components.rho[where], saved["run1_reml_rho"], atol=1e-4)
    assert_allclose(fit.test("x4 - x3").stat[where], saved["run1_reml_t"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "file", "name"),
    [("ostia_sst", "ostia_monthly.nc", "surface_temperature"), ("pacific_sst", "sst_ndjfm_anom.nc", "sst")],
)
def test_sea_temperatures(reference, case, file, name):
    saved = np.load(reference / "images" / case / "expected.npz")
    y = xr.load_dataset(reference / "images" / case / file, decode_times=False)[name].values
    fit = dg.fit("y ~ x", dense.dataset(y.reshape(len(y), -1), x=saved["trend_x"]), errors=dg.AR(1))
    where, result = saved["ar1_where"], fit.test("x")
    assert set(np.unique(fit.status)) == {0, 2}
    assert_allclose(fit.variance_components.rho[where], saved["ar1_rho"], atol=1e-4)
    assert_allclose(result.stat[where], saved["ar1_t"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("AR(0)", "order"),
        ("AR(1, time=t)", "repeats"),
        ("AR(1, by=run, time=x)", "intervals"),
        ("AR(1, by=x)", "two rows"),
        ("AR(2, by=t)", "longest"),
        ("AR(1, pooled=yes)", "True or False"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ x", series(), errors=text)
