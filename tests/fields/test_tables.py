"""Cluster tables, conjunctions, their exports and their commands."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.cli import main
from distglm.findings import clusters, export
from distglm.geometry import Volume, with_geometry
from tests.fields.test_random_field import as_volume, study
from tests.support import assert_same

AFFINE = np.diag([2.0, 2, 2, 1])


def line(z, alternative="two-sided", name="a"):
    """A Z test of a row of voxels."""
    z = np.array(z, float)
    p = {"two-sided": 2 * stats.norm.sf(abs(z)), "greater": stats.norm.sf(z)}[alternative]
    maps = {"stat": z, "z": z, "p": p, "mlog10p": -np.log10(p), "df": np.full(z.size, np.inf)}
    result = xr.Dataset(
        {k: ("voxel", v) for k, v in maps.items()}, attrs={"alternative": alternative, "hypothesis": name}
    )
    return with_geometry(result, Volume(shape=(z.size, 1, 1), index=np.arange(z.size), affine=AFFINE))


def test_clusters_peaks_and_regions(tmp_path):
    result = line([0, 7, 4, 6, 4, 4, 5, -8, -4, np.nan, 4])
    nib.Nifti1Image(np.int16([1, 1, 1, 1, 1, 2, 2, 2, 2, 0, 0])[:, None, None], AFFINE).to_filename(
        tmp_path / "a.nii"
    )
    table = clusters(result, tmp_path / "a.nii", labels={1: "front", 2: "back"})
    assert table[["cluster", "peak", "size", "volume_mm3", "stat", "x_mm", "region"]].values.tolist() == [
        [1, 1, 6, 48, 7, 2, "front"],
        [1, 2, 6, 48, 5, 12, "back"],
        [2, 1, 2, 16, -8, 14, "back"],
        [3, 1, 1, 8, 4, 20, ""],
    ]
    assert table["cluster_regions"][0] == "front (67%); back (33%)"
    assert clusters(result, min_distance=0, min_size=3)["stat"].tolist() == [7, 6, 5]
    assert clusters(dg.correct(result, "bonferroni"), alpha=1e-9)["stat"].tolist() == [-8, 7]
    assert list(clusters(line([0, 1]))) == list(clusters(result)) and clusters(line([0, 1])).empty


def test_each_term_has_its_own_clusters():
    both = xr.concat([line([4, 4, 0]), line([0, 0, 5])], pd.Index(["a", "b"], name="term"))
    assert clusters(both)[["term", "size"]].values.tolist() == [["a", 2], ["b", 1]]


def test_tested_clusters_are_kept_and_exported(tmp_path):
    result = line([4, 5, 0, 6]).assign(
        cluster=("voxel", [1, 1, 0, 2]),
        p_adj=("voxel", [0.01, 0.01, 1, 0.3]),
        null_max=("shuffle", [2.0, 1, 0]),
    )
    result.attrs |= {"statistic": "cluster_size", "cluster_threshold": 0.001, "connectivity": 6}
    assert clusters(result)["p_cluster"].tolist() == [0.01, 0.3] and len(clusters(result, alpha=0.05)) == 1
    with pytest.raises(dg.DistGLMError, match="run the analysis again"):
        clusters(result, threshold=0.01)
    export(result, tmp_path, formats=["nifti", "csv", "netcdf"])
    assert pd.read_csv(tmp_path / "contrast-a_desc-nullMax_values.csv")["null_max"].tolist() == [2, 1, 0]
    assert pd.read_csv(tmp_path / "contrast-a_clusters.csv")["x_mm"].tolist() == [2, 6]
    assert len(pd.read_csv(tmp_path / "contrast-a_stats.csv")) == 4


@pytest.mark.parametrize("statistic", ["stat", "tfce", "cluster_mass"])
def test_permutation_results(statistic, tmp_path):
    result = dg.fit("y ~ x", as_volume(study(effect=2))).permute("x", n=40, statistic=statistic)
    dg.save(result, tmp_path / "result.zarr")
    export(tmp_path / "result.zarr", tmp_path / "maps", formats=["nifti", "netcdf", "parquet"])
    first = pd.read_csv(tmp_path / "maps/contrast-x_clusters.csv").iloc[0]
    assert first["size"] >= 64 and first["stat"] == pytest.approx(result.stat.max()) and first["p_adj"] < 0.05
    assert_allclose(
        pd.read_csv(tmp_path / "maps/contrast-x_desc-nullMax_values.csv")["null_max"], result.null_max
    )


def test_an_adjacency_is_not_replaced_by_a_grid():
    fit, nothing = dg.fit("y ~ x", study(shape=(9,), effect=3)), {"i": False}
    tested = fit.permute("x", n=40, statistic="cluster_mass", adjacency=nothing)
    assert clusters(tested)["size"].tolist() == [1] * 4
    with pytest.raises(dg.DistGLMError, match="Pass the same one"):
        clusters(fit.permute("x", n=40, statistic="tfce", adjacency=nothing))


def test_conjunction_takes_the_weakest_test():
    a, b = line([4, 4, -3, 9, np.nan]), line([5, -4, -6, 1, 2], name="b")
    both = dg.conjunction(a, b)
    assert_allclose(both.stat, [4, 0, -3, 1, np.nan])
    assert_allclose(both.z, both.stat, atol=1e-12)
    assert_allclose(both.p, 2 * stats.norm.sf(abs(both.stat)))
    assert_allclose(dg.conjunction([a, b], same_sign=False).p, np.maximum(a.p, b.p))
    assert_allclose(
        dg.conjunction(dg.correct(a, "bonferroni"), dg.correct(b, "bonferroni")).p_adj[0], 4 * a.p[0]
    )
    with pytest.warns(dg.DistGLMWarning, match="no p_adj"):
        assert "p_adj" not in dg.conjunction(dg.correct(a, "fdr"), dg.correct(b, "fdr"))
    with pytest.raises(dg.DistGLMError, match="same outcomes"):
        dg.conjunction(a, b.isel(voxel=slice(None, None, -1)))


@pytest.mark.parametrize("alternative", ["two-sided", "greater"])
@pytest.mark.parametrize(("null", "shift"), [("conjunction", 20), ("global", 0)])
def test_conjunction_is_exact_at_its_worst_null(alternative, null, shift):
    z = np.random.default_rng(0).standard_normal((3, 40_000)) + np.array([[0], [shift], [shift]])
    result = dg.conjunction([line(each, alternative) for each in z], null=null, same_sign=null == "global")
    assert (result.p <= 0.05).mean() == pytest.approx(0.05, abs=0.004)


def test_a_conjunction_of_t_and_f_is_an_f():
    fit = dg.fit("y ~ x + w", study(shape=(20,)))
    t, f = fit.test("x"), fit.test("x, w")
    both = dg.conjunction(t, f)
    assert_allclose(both.p, np.maximum(t.p, f.p))
    assert_allclose(both.p, stats.f.sf(both.stat, both.df_num, both.df))


def test_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = as_volume(study(effect=1.5))
    dg.save(data, "data.zarr")
    atlas = np.zeros((12, 13, 14), np.int16)
    atlas[:5, :5, :5] = 7
    nib.Nifti1Image(atlas, AFFINE).to_filename("atlas.nii")
    (tmp_path / "names.tsv").write_text("index\tname\n7\t=corner\n")
    named = ["--atlas", "atlas.nii", "--labels", "names.tsv"]

    assert (
        main(["rft", "data.zarr", "y ~ x + w", "--test", "x", "--test", "x + 0.1*w", "--out", "rft.zarr"])
        == 0
    )
    assert_same(dg.load("rft.zarr"), dg.fit("y ~ x + w", data).rft("x"))
    for region, count in (
        (["--search-mask", "atlas.nii"], 125),
        (["--search-sphere", "4", "4", "4", "2"], 7),
    ):
        assert main(["rft", "rft.zarr", "--test", "x", *region]) == 0
        assert f"search mask of {count} outcomes" in capsys.readouterr().out
    assert main(["clusters", "rft.zarr", *named, "--out", "table.csv"]) == 0
    assert main(["clusters", "rft.zarr", "--out", "table.csv"]) == 2
    table = pd.read_csv("table.csv")
    assert table["region"][0] == "'=corner" and table["hypothesis"].nunique() == 2
    assert main(["conjunction", "rft.zarr", "--out", "both.zarr"]) == 0
    assert main(["conjunction", "rft.zarr", "--out", "rft.zarr", "--overwrite"]) == 2
    assert main(["export", "both.zarr", "--out", "maps", *named]) == 0
    exported = pd.read_csv(next((tmp_path / "maps").glob("*_clusters.csv")))
    assert exported["region"][0] == "'=corner" and exported["p_adj"][0] < 0.001
