"""Clusters, TFCE and random fields against other programs' answers."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.geometry import Surface, Volume, with_geometry
from distglm.kernels.clusters import label_clusters
from distglm.kernels.euler import Field, peak_p
from distglm.kernels.resels import lattice_region
from distglm.kernels.tfce import tfce
from distglm.model.fields.adjacency import neighbours_of
from tests.test_reference_images import Case


def spm(reference, kind):
    analyses = json.loads((reference / "images/spm_functions/expected.json").read_text())["analyses"]
    return [analysis for analysis in analyses if analysis["kind"] == kind]


def graph_of(result, **options):
    return neighbours_of(result, result.p.dims, result.p.shape, np.arange(result.p.size), **options)


@pytest.mark.parametrize("number", range(8))
def test_spm_p_values(reference, number):
    analysis = spm(reference, "rft")[number]
    (k, v), resels, values = (
        analysis["model"]["df"],
        np.array(analysis["model"]["resels"]),
        analysis["values"],
    )
    field, null = {
        "Z": (Field(1, np.inf, True), stats.norm()),
        "T": (Field(1, v, True), stats.t(v)),
        "F": (Field(k, v), stats.f(k, v)),
    }[analysis["model"]["STAT"]]

    def corrected(heights, n_outcomes):
        p = np.append(null.sf(heights), np.ones(n_outcomes - len(heights)))
        return peak_p(p, field.df_num, np.full(p.size, field.df), field.one_sided, resels)[: len(heights)]

    peak, cluster = values["peak"], values["cluster"]
    assert_allclose(field.expected(null.sf(peak["height"]), resels), peak["expected_ec"], rtol=1e-6)
    assert_allclose(corrected(peak["height"], 10**6), peak["p_fwe"], rtol=1e-6)
    assert_allclose(
        corrected([values["threshold_fwe05"], values["threshold_fwe01"]], 10**6), [0.05, 0.01], 1e-6
    )
    assert_allclose(corrected([values["threshold_fwe05_min_with_bonferroni_20000"]], 20000), 0.05, 1e-5)
    forming = null.sf(cluster["u"])
    assert_allclose(field.densities(forming)[:, 0], cluster["ec_densities_at_u"], rtol=1e-6)
    uncorrected, family_wise = field.cluster_p(np.array(cluster["k"]), forming, resels)
    assert_allclose(uncorrected, cluster["p_uncorrected"], rtol=1e-6)
    assert_allclose(family_wise, cluster["p_fwe"], rtol=1e-6, atol=1e-15)  # SPM subtracts from 1


def test_spm_chi_squared_densities_differ_by_a_power_of_the_height(reference):
    """SPM's have u^((k - 1) / 2) where Worsley's have u^((k - d) / 2). Only the latter square a Z field."""
    cluster = spm(reference, "rft")[8]["values"]["cluster"]
    ours = Field(3, np.inf).densities(stats.chi2(3).sf(cluster["u"]))[:, 0]
    assert_allclose(ours * cluster["u"] ** np.array([0, 0, 0.5, 1]), cluster["ec_densities_at_u"], rtol=1e-6)


def test_spm_resels_of_a_box(reference):
    region = lattice_region((21, 26, 16), np.arange(21 * 26 * 16), 2 / np.array([8, 10, 12]))
    assert_allclose(region.resels, spm(reference, "resels")[0]["values"]["box"])


@pytest.mark.parametrize(("name", "pattern"), [("pain21", "contrast_*"), ("wager2008_emotion", "con_*.hdr")])
def test_volumes(reference, name, pattern):
    case = Case(reference, name)
    mask, affine = case.arrays["mask"], nibabel.load(min(case.folder.glob(pattern))).affine
    data = xr.Dataset({"y": (("scan", "voxel"), case.inside(case.images(pattern).y))})
    data = with_geometry(data, Volume(shape=mask.shape, index=np.flatnonzero(mask), affine=affine))
    fit = dg.fit("y ~ 1", data, dim="scan")
    result, expected = fit.test("Intercept", "greater"), case.values["mean_clusters"]

    table, theirs = (
        dg.clusters(result, peaks=1).sort_values("stat", ascending=False),
        pd.DataFrame(expected["table"]),
    )
    assert_allclose(table[["x_mm", "y_mm", "z_mm", "stat"]], theirs[["X", "Y", "Z", "Peak Stat"]])
    assert_allclose(np.floor(table["volume_mm3"]), theirs["Cluster Size (mm3)"])
    for connectivity, sizes in expected["voxel_counts_by_neighbours"].items():
        assert dg.clusters(result, peaks=1, connectivity=int(connectivity))["size"].tolist() == sizes
        corrected = fit.rft("Intercept", "greater", connectivity=int(connectivity))
        assert dg.clusters(corrected, peaks=1)["size"].tolist() == sizes
    for connectivity in (6, 26):
        ours = tfce(result.stat.values, graph_of(result, connectivity=connectivity), 0.5, 2, False)
        assert_allclose(ours, case.arrays[f"mean_tfce_exact{connectivity}"], rtol=1e-4, atol=1e-4)


def test_sudmex_mesh(reference):
    case = Case(reference, "sudmex_caudate")
    points, faces = nibabel.load(case.folder / "left_caudate.surf.gii").agg_data()
    y = np.array(
        [each.data for each in nibabel.load(case.folder / "left_caudate_thickness.func.gii").darrays]
    )
    table = pd.read_csv(case.folder / "participants.tsv", sep="\t")
    data = xr.Dataset(
        {"y": (("scan", "vertex"), y), **{k: ("scan", table[k]) for k in ("group", "age", "sex")}}
    )
    data = with_geometry(data, Surface(shape=(3440,), index=np.arange(3440), points=points, faces=faces))
    fit, expected = dg.fit("y ~ C(group) + age + C(sex)", data), case.values["age_rft"]
    assert_allclose(fit.smoothness().resels[:3], expected["resels"], rtol=1e-6, atol=1e-9)

    with pytest.warns(dg.DistGLMWarning, match="liberal"):
        result = fit.rft("age", "less", cluster_threshold=0.01)
    ours = dg.clusters(result, peaks=1).sort_values("cluster_resels", ascending=False)
    assert_allclose(
        ours[["size", "cluster_resels"]], pd.DataFrame(expected["clusters"])[["nverts", "resels"]], 1e-5
    )
    # Its distribution of extents is not SPM's, so only the decisions compare.
    assert (ours["p_cluster"] <= 0.05).tolist() == [each["P"] <= 0.05 for each in expected["clusters"]]
    # BrainStat reports the expected count itself, interpolated in a table.
    peaks = pd.DataFrame(expected["peaks"])
    assert_allclose(-np.log1p(-result.p_adj[peaks["vertid"].values - 1]), peaks["P"], rtol=0.01)
    highest = dg.clusters(result, peaks=100, min_distance=0).nsmallest(len(peaks), "stat")
    assert highest["vertex"].tolist() == (peaks["vertid"] - 1).tolist()
    scores = tfce(-result.stat.values, graph_of(result, extent="count"), 1, 2, False)
    assert_allclose(scores, case.arrays["age_tfce_exact"], rtol=1e-4, atol=1e-4)


def test_channels_by_time(reference):
    case = Case(reference, "eeg_alcohol")
    erp = xr.load_dataset(case.folder / "erp.nc")["erp"]
    groups = pd.read_csv(case.folder / "subjects.tsv", sep="\t")["group"]
    result = dg.fit("erp ~ a", erp.to_dataset().assign(a=(erp.dims[0], 1.0 * (groups == groups.min())))).test(
        "a"
    )
    adjacency, expected = {"channel": case.arrays["adjacency"]}, case.values["group_perm"]
    t, graph = result.stat.values.ravel(), graph_of(result, adjacency=adjacency)
    _, sizes, sums = label_clusters(t, graph, expected["threshold"], True, "sum")
    assert (
        sizes.size
        == expected["n_clusters"]
        == len(dg.clusters(result, threshold=0.05, peaks=1, adjacency=adjacency))
    )
    largest = np.argsort(-sums)[: len(expected["largest"])]
    assert_allclose(
        np.c_[sizes, sums][largest], pd.DataFrame(expected["largest"])[["size", "sum"]].abs(), 1e-6
    )

    # MNE's sum over steps of 0.1 is the exact integral, for a map whose heights have those levels.
    levels = np.cumsum(0.1 * (0.1 * np.arange(100)) ** 2)[np.ceil(t.clip(1e-9) / 0.1).astype(int) - 1]
    assert_allclose(tfce(levels, graph, 0.5, 0, False), case.arrays["group_tfce_stepped"].ravel(), 1e-5, 1e-6)
    with pytest.raises(dg.DistGLMError, match="'channel' holds names"):
        dg.clusters(result)
