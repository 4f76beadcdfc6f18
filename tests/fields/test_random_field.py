"""Smoothness and random-field inference on simulated fields."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from benchmarks.calibration.fields import Study, as_mesh, smooth_noise
from distglm.geometry import Volume, with_geometry
from distglm.kernels.euler import Field
from distglm.kernels.resels import Triangulation, globe, lattice_region
from tests.support import CountingStore, assert_same, small_blocks


def study(n=30, shape=(12, 13, 14), fwhm=3.0, missing=0.0, effect=0.0, seed=0):
    """`x` has an effect in one corner."""
    rng = np.random.default_rng(seed)
    y, (x, w) = smooth_noise(rng, n, shape, fwhm).astype(float), rng.standard_normal((2, n))
    y.T[(slice(4),) * len(shape)] += effect * x
    y[rng.random(y.shape) < missing] = np.nan
    return xr.Dataset({"y": (("obs", *"ijk"[: len(shape)]), y), "x": ("obs", x), "w": ("obs", w)})


def as_volume(data, sizes=(2.0, 2.0, 2.0)):
    y = data.y.values
    volume = Volume(shape=y.shape[1:], index=np.arange(y[0].size), affine=np.diag([*sizes, 1]))
    return with_geometry(data.assign(y=(("obs", "voxel"), y.reshape(len(y), -1))), volume)


@pytest.mark.parametrize(("n", "missing"), [(8, 0), (30, 0), (30, 0.1), (250, 0.02)])
def test_fwhm_is_within_5_percent(n, missing):
    data = as_volume(study(n, (36, 36, 36) if n < 99 else (16, 16, 16), (2, 4, 7), missing), (3.0, 2.0, 1.0))
    fwhm = dg.fit("y ~ x + w", data).smoothness().fwhm
    assert fwhm.units == "mm"
    assert_allclose(fwhm, [6, 8, 7], rtol=0.05)


@pytest.mark.parametrize(("n", "fwhm", "missing"), [(10, 3, 0), (40, 2.5, 0), (40, 6, 0), (40, 6, 0.05)])
def test_fwhm_on_a_mesh_is_within_5_percent(n, fwhm, missing):
    found = dg.fit("y ~ x", as_mesh(study(n, (80, 80), fwhm, missing).rename(obs="subject"))).smoothness()
    assert_allclose(found.fwhm, fwhm, rtol=0.05)
    assert found.resels[0] == 1


def test_a_globe_is_measured_in_kilometres_and_wraps():
    latitude, longitude = np.arange(-87.5, 90, 5), np.arange(0.0, 360, 5)
    points, rng = globe(latitude, longitude, True)[0], np.random.default_rng(0)
    # Random plane waves with these frequencies have a Gaussian autocorrelation.
    waves = rng.normal(0, np.sqrt(4 * np.log(2)) / 3000, (3, 1500))
    y = rng.standard_normal((60, 1500)) @ np.cos(points @ waves + rng.uniform(0, 2 * np.pi, 1500)).T
    data = xr.Dataset(
        {"y": (("time", "lat", "lon"), y.reshape(60, 36, 72))}, {"lat": latitude, "lon": longitude}
    )
    found = dg.fit("y ~ 1", data, dim="time").smoothness()
    assert found.fwhm.units == "km" and found.resels[0] == 0
    assert_allclose(found.fwhm, 3000, rtol=0.05)
    assert_same(found, dg.fit("y ~ 1", data.transpose("lon", "time", "lat"), dim="time").smoothness())


def test_resels_of_known_shapes():
    hollow = np.ones((5, 5, 5), bool)
    hollow[2, 2, 2] = False
    assert_allclose(lattice_region(hollow.shape, np.flatnonzero(hollow), np.ones(3)).resels, [2, 6, 60, 56])
    assert_allclose(lattice_region((4, 10), np.arange(40), np.array([1, 0.5]), [1]).resels, [0, 5, 15, 0])
    square = Triangulation.of(np.array([[0, 1, 2], [1, 3, 2]]), np.arange(4), 4)
    lengths = np.array([1, 1, 2**0.5, 1, 1])
    assert_allclose(square.region(lengths, np.ones(4, bool)).resels, [1, 2, 1, 0])
    assert_allclose(square.region(lengths, np.array([True, True, False, False])).resels, [1, 1, 0, 0])


@pytest.mark.parametrize("chunks", [{"obs": 1}, {"i": 3, "k": 5}, {"obs": 7, "j": 4}])
@pytest.mark.parametrize("block", ["12 KiB", "64 KiB", "128 MiB"])
def test_chunks_and_budget_change_nothing(chunks, block, tmp_path):
    data = study(shape=(7, 8, 9), missing=0.03, effect=1)
    expected = dg.fit("y ~ x", data).rft("x")
    with small_blocks(block), dask.config.set({"distglm.scratch": str(tmp_path)}):
        assert_same(dg.fit("y ~ x", data.chunk(chunks)).rft("x"), expected, rtol=1e-6)
    assert not list(tmp_path.iterdir())


def test_a_saved_fit_on_a_cluster(client, tmp_path):
    data = as_volume(study(effect=1))
    dg.save(data.chunk(voxel=500), tmp_path / "data.zarr")
    dg.save(dg.fit("y ~ x", tmp_path / "data.zarr"), tmp_path / "fit.zarr")
    with small_blocks("64 KiB"):
        result = dg.load(tmp_path / "fit.zarr").rft("x")
    assert_same(result, dg.fit("y ~ x", data).rft("x"), rtol=1e-6)


def test_smoothness_reads_each_chunk_once_for_all_contrasts(tmp_path):
    from zarr.storage import LocalStore

    dg.save(as_volume(study()).chunk(voxel=300), tmp_path / "data.zarr")
    store = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    with small_blocks("64 KiB"):
        fit = dg.fit("y ~ x + w", dg.open(store))
        store.reads.clear()
        fit.rft("x"), fit.rft("w")
    assert set(store.chunk_reads("y")) == {1}


def test_units_order_padding_and_dropped_rows_change_nothing():
    data = study(effect=1)
    expected = dg.fit("y ~ x", data).rft("x")
    padded = data.pad(i=(0, 2), obs=(0, 1)).isel(obs=slice(None, None, -1))
    padded["y"] = 1e-30 * padded.y + 1e-28
    padded.y[:, -1], padded.y[0], padded.y[:, -2, 0, 0] = 3.0, 1.0, np.inf
    assert_same(dg.fit("y ~ x", padded).rft("x").isel(i=slice(12)).p_adj, expected.p_adj, rtol=1e-6)


def test_an_absorbed_factor_is_a_factor():
    data = study(missing=0.02, effect=1).assign(family=("obs", np.arange(30) // 3))
    assert_same(
        dg.fit("y ~ x", data, absorb="family").rft("x"), dg.fit("y ~ x + C(family)", data).rft("x"), 1e-6
    )


def test_a_covariate_that_differs_by_outcome_leaves_the_errors_smoothness():
    data = study(n=200, fwhm=3)
    data["local"] = study(n=200, fwhm=6, seed=1).y
    assert_allclose(
        dg.fit("y ~ x + local", data.assign(y=data.y + 5 * data.local)).smoothness().fwhm, 3, 0.05
    )


def test_weights_undo_unequal_variances():
    data = study().assign(v=("obs", np.geomspace(0.01, 100, 30)))
    weighted = dg.fit("y ~ 0 + x", data.assign(y=data.y / data.v**0.5, x=data.x / data.v**0.5), weights="v")
    assert_same(weighted.smoothness(), dg.fit("y ~ 0 + x", data).smoothness(), rtol=1e-6)


@pytest.mark.parametrize(("h", "fwhm"), [("x", 2), ("x", 8), ("x, w", 8)])
def test_peaks_are_ordered_and_never_worse_than_bonferroni(h, fwhm):
    result = dg.fit("y ~ x + w", study(fwhm=fwhm, missing=0.02, effect=1)).rft(h)
    bonferroni = dg.correct(result.drop_vars("p_adj"), "bonferroni").p_adj
    assert (result.p <= result.p_adj).all() and (result.p_adj <= bonferroni).all()
    assert (np.diff(result.p_adj.values.ravel()[np.argsort(result.p.values, axis=None)]) >= 0).all()
    assert result.p_adj[:4, :4, :4].min() < 0.01 and (fwhm < 8 or (result.p_adj < 0.5 * bonferroni).any())


def test_two_sides_cost_twice_one_and_mirror():
    fit = dg.fit("y ~ x", study(fwhm=6, effect=1))
    both, one, negated = fit.rft("x"), fit.rft("x", "greater", cluster_threshold=0.0005), fit.rft("-x")
    at = {"i": 1, "j": 1, "k": 1}
    for name in ("p_adj", "p_cluster"):
        assert_allclose(np.log1p(-both[name][at]), 2 * np.log1p(-one[name][at]))
        assert_same(both[name], negated[name])


def test_a_few_outcomes_with_little_data_cost_the_others_little():
    data = study(fwhm=6, effect=0.6)
    expected = dg.fit("y ~ x", data).rft("x")
    data.y[4:, -1, -1, :] = np.nan
    result = dg.fit("y ~ x", data).rft("x")
    assert 1 <= result.p_adj.min() / expected.p_adj.min() < 1.5
    assert "degrees of freedom differed" in result.methods


def test_small_volume_correction():
    data = study(fwhm=5, effect=0.5)
    data["corner"] = (data.i < 4) & (data.j < 4) & (data.k < 4)
    fit = dg.fit("y ~ x", data)
    whole, small = fit.rft("x"), fit.rft("x", mask="corner")
    assert small.fwhm == whole.fwhm and small.p_adj.count() == 64
    assert_allclose(small.resels[3], 27 / np.prod(small.fwhm))
    assert small.p_adj.min() < whole.p_adj[:4, :4, :4].min() / 5
    single = fit.rft("x", mask=whole.p == whole.p.min())
    assert_allclose(single.p_adj.min(), whole.p.min())


def test_far_tails_are_finite():
    result = dg.fit("y ~ x", study(n=200, effect=1e3)).rft("x")
    assert result.p.min() == 0 == result.p_adj.min()
    assert result.p_adj.notnull().all() and result.p_peak_fdr.min() < 1e-100
    assert_allclose(Field(1, np.inf).densities(1e-9), 2 * Field(1, np.inf, True).densities(5e-10))


def test_white_noise_gets_bonferroni_and_no_cluster_p():
    with pytest.warns(dg.DistGLMWarning, match="too rough"):
        result = dg.fit("y ~ x", study(fwhm=0.1, effect=2)).rft("x")
    assert_allclose(result.p_adj.min(), result.p.min() * result.p.size)
    assert result.p_cluster.isnull().all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (study(), {"cluster_threshold": 3.1}, "p-value"),
        (study(), {"mask": "brain"}, "Unknown column"),
        (study(n=5), {}, "at least 4 residual"),
        (study(shape=(3,)).assign_coords(i=list("abc")), {}, "holds names"),
        (study(shape=(3,)).isel(i=0), {}, "single outcome"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ x", data).rft("x", **options)


@pytest.mark.parametrize("corrected", ["p_adj", "p_cluster", "p_peak_fdr", "p_cluster_fdr"])
@pytest.mark.parametrize(
    ("options", "condition"), [({"shape": (20, 20, 20)}, None), ({"mesh": True}, "missing")]
)
def test_family_wise_error(corrected, options, condition):
    errors = Study(corrected, **options)(np.random.default_rng(0), 60, 0, condition)[0]
    assert errors.sum() <= stats.binom.interval(0.999, 60, 0.05)[1]
