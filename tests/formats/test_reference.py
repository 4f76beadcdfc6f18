"""Real data, from their files to other programs' answers."""

import json

import nibabel as nib
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import distglm as dg
from distglm.cli import main
from distglm.formats.averaging import regions
from distglm.formats.ingestion import ingest
from distglm.geometry import geometry_of

BEHAVIOUR = "Wager_2008_emotionreg_behavioral_data.txt"


@pytest.fixture
def case(reference, monkeypatch):
    def enter(name):
        monkeypatch.chdir(reference / "images" / name)
        return np.load("expected.npz"), json.loads(
            (reference / "images" / name / "expected.json").read_text()
        )

    return enter


@pytest.fixture
def maps(tmp_path):
    """Run ingest, fit and export, and return the folder of maps."""

    def run(ingest_options, formula, *tests):
        data, results = str(tmp_path / "data.zarr"), str(tmp_path / "results.zarr")
        assert main(["ingest", *ingest_options.split(), "--out", data]) == 0
        assert main(["fit", data, formula, *(f"--test={test}" for test in tests), "--out", results]) == 0
        assert main(["export", results, "--out", str(tmp_path / "maps")]) == 0
        return tmp_path / "maps"

    return run


def assert_t_map(folder, contrast, expected, record, key):
    image = nib.load(folder / f"contrast-{contrast}_stat-t_statmap.nii.gz")
    assert_allclose(image.get_fdata()[expected["mask"]], expected[key], rtol=1e-6, atol=1e-9)
    assert_array_equal(image.affine, record["data"]["affine"])
    return image.get_fdata()


@pytest.mark.parametrize(
    ("formula", "test", "key"), [("y ~ 1", "Intercept", "mean_t"), ("y ~ n + software", "n", "size_t")]
)
def test_pain21_by_commands_alone(case, maps, formula, test, key):
    expected, record = case("pain21")
    folder = maps(
        "studies.tsv --images contrast --id study --mask mask.nii.gz --zeros missing", formula, test
    )
    assert_t_map(folder, test, expected, record, key)


def test_wager2008_by_commands_alone(case, maps):
    expected, record = case("wager2008_emotion")
    folder = maps(
        f"{BEHAVIOUR} --images con_*.img --in-order", "y ~ Y_Reappraisal_Success", "Y_Reappraisal_Success"
    )
    t = assert_t_map(folder, "YReappraisalSuccess", expected, record, "success_t")
    assert_allclose(t[tuple(expected["partial_ijk"].T)], expected["partial_t"], rtol=1e-6)


def test_wager2008_sphere(case, tmp_path):
    expected, record = case("wager2008_emotion")
    dataset = ingest(BEHAVIOUR, tmp_path / "data.zarr", images="con_*", in_order=True)
    roi = regions(dataset.sel(voxel=np.flatnonzero(expected["mask"])), spheres=[(48, 28, -4, 10)])
    values = next(analysis["values"] for analysis in record["analyses"] if analysis["name"] == "roi")
    assert roi["region_size"].item() == values["n_voxels"]
    result = dg.fit("y ~ Y_Reappraisal_Success", roi).test("Y_Reappraisal_Success")
    assert_allclose(result["stat"], [values["t"][1]], rtol=1e-9)


def test_sudmex_surface(case, maps):
    expected, _ = case("sudmex_caudate")
    options = "--images left_caudate_thickness.func.gii --mesh left_caudate.surf.gii --factors group sex"
    folder = maps(f"participants.tsv {options}", "y ~ group + age + sex", "age", "group")
    for contrast, key in (("age", "age_t"), ("group", "group2_t")):
        t = nib.load(folder / f"contrast-{contrast}_stat-t_statmap.func.gii").agg_data()
        assert_allclose(t, expected[key], rtol=1e-6, atol=1e-9)
    assert nib.load(folder / "contrast-age_mesh.surf.gii").agg_data("triangle").shape == (6876, 3)


def test_eeg_alcohol(case, maps):
    expected, _ = case("eeg_alcohol")
    folder = maps("subjects.tsv --images erp.nc", "y ~ group", "group")
    control_minus_alcoholic = xr.load_dataset(folder / "contrast-group_statmap.nc")["stat"]
    assert_allclose(-control_minus_alcoholic, expected["group_t"], rtol=1e-6, atol=1e-9)


def test_erp_attention(case, tmp_path):
    case("erp_attention")
    dataset = ingest("design.tsv", tmp_path / "data.zarr", images="erp.nc", in_order=True)
    xr.testing.assert_equal(dataset["y"], xr.load_dataset("erp.nc")["erp"])
    assert len(dataset["id"].attrs["levels"]) == 15


def test_haxby_runs(case, tmp_path):
    expected, _ = case("haxby_slice")
    dataset = ingest("run-*_bold.nii.gz", tmp_path / "data.zarr")
    assert_array_equal(geometry_of(dataset).mask, expected["mask"])
    assert_array_equal(dataset["y"][-121:].T, nib.load("run-12_bold.nii.gz").get_fdata()[expected["mask"]])


@pytest.mark.parametrize(
    ("name", "file", "variable", "wraps"),
    [
        ("ostia_sst", "ostia_monthly.nc", "surface_temperature", True),
        ("pacific_sst", "sst_ndjfm_anom.nc", "sst", False),
    ],
)
def test_climate_grids(case, tmp_path, name, file, variable, wraps):
    case(name)
    dataset, source = ingest(file, tmp_path / "data.zarr"), xr.load_dataset(file)[variable]
    xr.testing.assert_equal(dataset["y"].reset_coords(drop=True), source.reset_coords(drop=True))
    assert geometry_of(dataset).wraps == wraps


@pytest.mark.filterwarnings("ignore:A stored name")
@pytest.mark.parametrize("dataset", ["ds000117", "ds009", "ds108"])
def test_bids_participants(reference, tmp_path, dataset):
    folder, name = reference / "images" / "bids_tables", f"{dataset}/participants.tsv"
    analyses = json.loads((folder / "expected.json").read_text())["analyses"]
    expected = next(analysis["values"] for analysis in analyses if analysis["name"] == name)
    stored = ingest(folder / name, tmp_path / "data.zarr")
    for column, mean in expected["means"].items():
        assert np.nanmean(stored[column.replace("/", "_")].values) == pytest.approx(mean, rel=1e-12)
