"""Cluster statistics and TFCE of shuffled maps, and outcomes that must not count."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import distglm as dg
from tests.resampling import plain
from tests.support import cohort

STATISTICS = ["stat", "cluster_size", "cluster_mass", "tfce"]


def blobs(missing=0.0):
    ds = cohort(20, (5, 6), missing=missing)
    ds.y[:, :2, :3] += 4 * (ds.sex == "M")
    ds.y[:, 2:4, :3] -= 5 * (ds.sex == "M")
    return ds


def by_cluster(values, threshold, measure):
    out = np.zeros(values.shape)
    for side in (values, -values):
        labels, count = ndimage.label(side > threshold)
        for k in range(1, count + 1):
            out[labels == k] = measure(side[labels == k])
    return out


def enhanced(values):
    levels = np.unique(np.append(abs(values), 0))
    steps = zip(levels, np.diff(levels**3) / 3, strict=False)
    return sum(by_cluster(values, level, lambda v: v.size**0.5) * step for level, step in steps)


@pytest.mark.parametrize("missing", [0, 0.03])
@pytest.mark.parametrize(
    ("h", "statistic", "mass"),
    [
        ("sex", "cluster_size", None),
        ("sex", "cluster_mass", None),
        ("sex", "tfce", None),
        ("site", "cluster_mass", "sum"),
    ],
)
def test_maps_match_plain_clustering(drawn, h, statistic, mass, missing):
    ds, options = blobs(missing), {} if statistic == "tfce" else {"cluster_threshold": 0.2, "mass": mass}
    result = dg.fit("y ~ sex + site", ds).permute(h, 20, statistic, **options)
    x = np.column_stack([np.ones(20), ds.sex == "M", ds.site == "B", ds.site == "C"])
    tested, y = [1] if h == "sex" else [2, 3], ds.y.values.reshape(20, -1)
    maps = plain.shuffled_statistics(x, y, tested, *drawn(result), z=missing > 0).reshape(-1, 5, 6)
    if h == "sex":
        threshold = stats.norm.isf(0.1) if missing else stats.t.isf(0.1, 16)
        assert_allclose(result.p_perm, (abs(maps) >= abs(maps[0])).mean(axis=0))
    else:
        threshold, maps = stats.norm.isf(0.2) if missing else stats.f.isf(0.2, 2, 16), maps.clip(0)
    measure = len if statistic == "cluster_size" else lambda v: np.sum(v if mass else v - threshold)
    null = np.array([enhanced(m) if statistic == "tfce" else by_cluster(m, threshold, measure) for m in maps])
    assert_allclose(abs(result[statistic]), null[0], rtol=1e-6)
    assert_allclose(result.null_max, null.max(axis=(1, 2)), rtol=1e-6)
    assert_allclose(result.p_adj, (null.max(axis=(1, 2)) >= null[0][..., None]).mean(axis=-1))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_a_negated_contrast_mirrors_the_result(statistic):
    fit = dg.fit("y ~ age + sex", blobs())
    for one, other in (("two-sided", "two-sided"), ("greater", "less")):
        a, b = fit.permute([0, 0, 1], 100, statistic, one), fit.permute([0, 0, -1], 100, statistic, other)
        xr.testing.assert_allclose(a[["p_perm", "p_adj", "null_max"]], b[["p_perm", "p_adj", "null_max"]])
        if statistic == "tfce":
            assert_allclose(a.tfce, -b.tfce)


def test_touching_blobs_of_opposite_sign_are_two_clusters():
    result = dg.fit("y ~ age + sex", blobs()).permute("sex", 100, "cluster_size")
    assert {tuple(np.unique(result.cluster[rows, :3])) for rows in (slice(2), slice(2, 4))} == {(1,), (2,)}
    assert (result.p_adj[:4, :3] == 0.01).all()
    assert_array_equal(result.p_adj == 1, result.cluster == 0)
    assert (result.attrs["cluster_threshold"], result.attrs["connectivity"]) == (0.001, 6)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_constant_masked_and_failed_outcomes_change_nothing(statistic):
    ds = blobs()
    padded = ds.drop_vars(["u", "v"]).pad(v=(2, 0), mode="edge").rename(u="z")
    padded.y[:, 0, 1], padded.y[0, 1, 1], padded.y[:, 2, 1] = 7.0, np.inf, np.nan
    padded.y[:, 3, 1] = padded.y[:, 3, 1].where(padded.sex == "M")
    padded.y[:, 4, 1] = padded.age
    mask = xr.DataArray(np.arange(8) > 0, dims="v")
    expected = dg.fit("y ~ age + sex", ds).permute("sex", 100, statistic)
    result = dg.fit("y ~ age + sex", padded, mask=mask).permute("sex", 100, statistic)
    assert_allclose(result.null_max, expected.null_max)
    for name in ("p_perm", "p_adj"):
        assert_array_equal(result[name][:, 2:], expected[name])
        assert result[name][:, :2].isnull().all()


def test_outcomes_on_few_df_do_not_raise_the_threshold():
    ds = cohort(40, (200,))
    before = dg.fit("y ~ 1", ds, dim="obs").permute("Intercept", 500).null_max.quantile(0.95)
    ds.y[3:, :50] = np.nan
    after = dg.fit("y ~ 1", ds, dim="obs").permute("Intercept", 500).null_max.quantile(0.95)
    assert after < plain.as_z(float(before), 39, 1) + 0.3


def test_the_pareto_tail_goes_beyond_the_count():
    ds = cohort(40, (50,))
    ds["y"] = ds.y - 0.02 * ds.age + xr.DataArray(np.r_[0.04, 0.05, 0.1, np.zeros(47)], dims="u") * ds.age
    fit = dg.fit("y ~ age + sex + site", ds)
    short, long = fit.permute("age", 1000, pareto=True), fit.permute("age", 100_000)
    counted = fit.permute("age", 1000).p_adj
    assert short.attrs["pareto"] and 0 < short.p_adj.min() < 1e-4
    assert_array_equal(short.p_adj[counted >= 0.01], counted[counted >= 0.01])
    assert (short.p_adj > (long.p_adj - 1e-5) / 2).all() and (short.p_adj < 2 * long.p_adj + 0.005).all()
    assert (np.diff(short.p_adj[np.argsort(abs(short.stat.values))]) <= 0).all()
    with pytest.warns(dg.DistGLMWarning, match="No Pareto"):
        assert not fit.permute("age", 1000, "cluster_size", pareto=True).attrs["pareto"]
