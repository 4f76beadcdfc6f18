"""Other programs' answers on real data: exhaustive counts exactly, random nulls within sampling error."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import distglm as dg
from distglm.geometry import geometry_of
from tests.support import analyses
from tests.test_reference_images import Case


def assert_same_null(result, theirs):
    assert stats.ks_2samp(result.null_max[1:], np.abs(theirs.ravel())).pvalue > 0.001


def largest_first(result, name):
    labels, first = np.unique(result.cluster, return_index=True)
    sizes = np.bincount(result.cluster.values.ravel())[labels]
    masses, p = (result[each].values.ravel()[first] for each in (name, "p_adj"))
    return sorted(zip(masses[1:], sizes[1:], p[1:], strict=True), reverse=True)


def test_golub(reference):
    ((table, analysis),) = analyses(reference, "golub", "permutation_maxt")
    table, expected = table.iloc[analysis["options"]["rows_0based"]], analysis["values"]
    genes = table.loc[:, analysis["options"]["first_outcome_column"] :].drop(columns="class", errors="ignore")
    ds = xr.Dataset({"y": (("sample", "gene"), genes.to_numpy()), "aml": ("sample", table["class"] == "AML")})
    result = dg.fit("y ~ aml", ds).permute("aml", step_down=True)
    assert result.sizes["shuffle"] == expected["n_relabellings"]
    assert_allclose(result.stat, expected["t"], rtol=1e-9, atol=1e-12)
    assert_array_equal((result.p_perm * 1716).round(), expected["count_raw"])
    assert_array_equal((result.p_adj * 1716).round(), expected["count_stepdown"])


@pytest.mark.parametrize("name", ["pain21", "wager2008_emotion"])
def test_images(reference, name):
    case = Case(reference, name)
    if name == "pain21":
        table = pd.read_csv(case.folder / "studies.tsv", sep="\t")
        ds, slope = (
            case.images("contrast_*", x=table["n"], spm=table["software"] == "SPM"),
            ("size", "y ~ x + spm"),
        )
    else:
        table = pd.read_csv(case.folder / "Wager_2008_emotionreg_behavioral_data.txt", sep="\t")
        ds, slope = case.images("con_*.hdr", x=table["Y_Reappraisal_Success"]), ("success", "y ~ x")
    mean = dg.fit("y ~ 1", ds, dim="scan", mask="mask")
    for key, fit, h in (("mean", mean, "Intercept"), (slope[0], dg.fit(slope[1], ds, mask="mask"), "x")):
        for ours, theirs in (("stat", "t"), ("cluster_size", "size"), ("cluster_mass", "mass")):
            assert_same_null(fit.permute(h, 400, ours, "greater"), case.arrays[f"{key}_perm_max_{theirs}"])
    for connectivity in (6, 26):
        result = mean.permute("Intercept", 2, "tfce", "greater", connectivity=connectivity)
        assert_allclose(
            case.inside(result.tfce), case.arrays[f"mean_tfce_exact{connectivity}"], rtol=1e-5, atol=1e-6
        )
    # MRtrix enhances z, as we do once any outcome has other df. It sums steps of 0.1 without that factor.
    ds.y[1:, 0, 0, 0], ds.y[0, 0, 0, 0], ds.mask[0, 0, 0] = (
        np.cos(np.arange(1, ds.sizes["scan"])),
        np.nan,
        True,
    )
    result = dg.fit("y ~ 1", ds, dim="scan", mask="mask").permute("Intercept", 300, "tfce", "greater")
    assert_allclose(result.null_max[0], case.values["mean_tfce_perm"]["max_observed"] / 10, rtol=0.01)
    assert_same_null(result, case.arrays["mean_tfce_perm_max"] / 10)


def test_erp_attention(reference):
    case = Case(reference, "erp_attention")
    erp, table = (
        xr.load_dataset(case.folder / "erp.nc")["erp"],
        pd.read_csv(case.folder / "design.tsv", sep="\t"),
    )
    means = pd.DataFrame(erp.values.astype(float)).groupby([table["visibility"], table["id"]]).mean()
    ds = xr.Dataset({"y": (("id", "time"), means.loc["166ms"] - means.loc["16ms"])})
    fit = dg.fit("y ~ 1", ds, dim="id")
    result = fit.permute("Intercept", 2**15, "cluster_mass", cluster_threshold=0.05, mass="sum")
    assert result.attrs["exhaustive"]
    # MNE lists one of each mirrored pair of sign patterns, and its sample lacks one of those 2^14.
    theirs, ours = np.sort(np.abs(case.arrays["visibility_max_sum"])), np.sort(result.null_max)[::2]
    lacking = np.argmin(np.append(np.isclose(ours[:-1], theirs, rtol=1e-6), False))
    assert_allclose(np.delete(ours, lacking), theirs, rtol=1e-6)
    for (mass, size, p), cluster in zip(
        largest_first(result, "cluster_mass"), case.values["visibility"]["clusters"], strict=True
    ):
        assert (size, mass) == (cluster["size"], pytest.approx(abs(cluster["sum"]), rel=1e-6))
        assert round(p * 2**14) - (ours[lacking] >= mass) == round(cluster["p"] * theirs.size)


def test_eeg_alcohol(reference):
    case = Case(reference, "eeg_alcohol")
    group = pd.read_csv(case.folder / "subjects.tsv", sep="\t")["group"]
    ds = xr.load_dataset(case.folder / "erp.nc").assign(alcoholic=("subject", group == "alcoholic"))
    fit, adjacency = dg.fit("erp ~ alcoholic", ds), {"channel": case.arrays["adjacency"]}
    options = {"statistic": "cluster_mass", "mass": "sum", "adjacency": adjacency}
    result = fit.permute("alcoholic", 1000, cluster_threshold=0.05, **options)
    assert result.cluster.max() == case.values["group_perm"]["n_clusters"]
    # The stored null is each shuffle's largest signed sum, which ignores negative clusters: a one-sided null.
    upper = fit.permute("alcoholic", 1000, alternative="greater", cluster_threshold=0.025, **options)
    assert_same_null(upper, case.arrays["group_perm_max_sum"].clip(0))
    assert (result.null_max >= upper.null_max).all()
    theirs = case.values["group_perm"]["largest"]
    for (mass, size, _), cluster in zip(largest_first(result, "cluster_mass"), theirs, strict=False):
        assert (size, mass) == (cluster["size"], pytest.approx(abs(cluster["sum"]), rel=1e-6))
    assert (
        abs((upper.null_max >= abs(theirs[0]["sum"])).mean() - theirs[0]["p"])
        < 3.3 * (2 * 0.25 / 1000) ** 0.5
    )
    enhanced = fit.permute("alcoholic", 100, "tfce", "greater", adjacency=adjacency)
    assert np.corrcoef(enhanced.tfce.values.ravel(), case.arrays["group_tfce_stepped"].ravel())[0, 1] > 0.99
    assert enhanced.p_adj.min() > 0.05


def test_sudmex(reference, tmp_path):
    case = Case(reference, "sudmex_caudate")
    files = {"images": "left_caudate_thickness.func.gii", "mesh": "left_caudate.surf.gii"}
    files = {name: str(case.folder / file) for name, file in files.items()}
    ds = dg.ingest(
        case.folder / "participants.tsv", tmp_path / "data.zarr", factors=["group", "sex"], **files
    )
    fit = dg.fit("y ~ group + age + sex", ds)
    result = fit.permute("age", 20, "tfce", "less", extent="count")
    assert_allclose(-result.tfce, case.arrays["age_tfce_exact"], rtol=1e-5, atol=1e-6)
    assert (result.attrs["tfce_e"], result.attrs["neighbours"]) == (1, "mesh")
    assert geometry_of(result).faces.shape == nibabel.load(files["mesh"]).agg_data("triangle").shape
    assert fit.permute("age", 20, "tfce").attrs["extent"] == "area"
