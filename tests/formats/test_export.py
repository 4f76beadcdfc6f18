import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from distglm import DistGLMError
from distglm.formats.exporting import export
from distglm.formats.ingestion import ingest
from distglm.geometry import Surface, Volume, with_geometry
from distglm.storage.writing import new_store, write_dataset
from tests.formats.conftest import AFFINE, brain_models

VOLUME = Volume(shape=(2, 3, 4), index=np.array([1, 6, 23]), affine=AFFINE, space=4)


def t_test(dim, size=3):
    values = {"stat": np.arange(size) - 1.0, "df": np.full(size, 12.0), "p": np.full(size, 1e-200)}
    return xr.Dataset(
        {name: (dim, v) for name, v in values.items()}, attrs={"test": "t", "hypothesis": "age"}
    )


@pytest.fixture
def result():
    return with_geometry(t_test("voxel"), VOLUME)


def test_nifti_has_the_affine_the_intent_and_nan_outside(result, tmp_path):
    export(result, tmp_path, prefix="task-faces")
    t, p = (nib.load(tmp_path / f"task-faces_contrast-age_stat-{name}_statmap.nii.gz") for name in "tp")
    expected = np.full((2, 3, 4), np.nan)
    expected[0, 0, 1], expected[0, 1, 2], expected[1, 2, 3] = -1, 0, 1
    assert_array_equal(t.get_fdata(), expected)
    assert_array_equal(t.affine, AFFINE)
    assert t.header.get_intent()[:2] == ("t test", (12,)) and t.header["sform_code"] == 4
    assert p.header.get_intent()[0] == "p value" and p.get_fdata()[0, 0, 1] == 1e-200
    assert json.loads((tmp_path / "task-faces_contrast-age_statmap.json").read_text())["hypothesis"] == "age"


def test_no_single_df_is_claimed_where_it_varies(result, tmp_path):
    result["df"][0] = 11
    export(result, tmp_path)
    assert nib.load(tmp_path / "contrast-age_stat-t_statmap.nii.gz").header.get_intent()[0] == "none"


def test_every_test_and_term_gets_its_own_files(result, tmp_path):
    anova = result.expand_dims(term=["a:b", "../Sex", "oversex"]).assign(
        df_num=("term", [1, 2, 3]), null_max=("shuffle", [4.0, 5])
    )
    with new_store(tmp_path / "results.zarr", "result") as store:
        write_dataset(result.assign_attrs(hypothesis="a - b", other_tests=["tests/2", "tests/3"]), store)
        write_dataset(result.assign_attrs(hypothesis="a + b"), store, "tests/2")
        write_dataset(anova.assign_attrs(hypothesis="anova", test="F"), store, "tests/3")
    files = {path.name: path for path in export(tmp_path / "results.zarr", tmp_path / "maps")}
    assert set(files.values()) == set((tmp_path / "maps").iterdir())
    assert {f"contrast-{name}_stat-t_statmap.nii.gz" for name in ("aMinusB", "aPlusB")} <= set(files)
    for df_num, term in enumerate(["aByB", "overSex", "oversex2"], 1):
        image = nib.load(files[f"contrast-anova_term-{term}_stat-F_statmap.nii.gz"])
        assert image.header.get_intent()[:2] == ("f test", (df_num, 12))
    assert list(pd.read_csv(files["contrast-anova_desc-nullMax_values.csv"])["null_max"]) == [4, 5]


def test_gifti_with_its_mesh(tmp_path):
    mesh = Surface(
        shape=(4,),
        index=np.array([0, 1, 3]),
        points=np.eye(4, 3),
        faces=np.array([[0, 1, 2]]),
        structure="CortexLeft",
    )
    export(with_geometry(t_test("vertex"), mesh), tmp_path)
    image = nib.load(tmp_path / "contrast-age_stat-t_statmap.func.gii")
    assert_array_equal(image.agg_data("t test"), [-1, 0, np.nan, 1])
    assert image.meta["AnatomicalStructurePrimary"] == "CortexLeft"
    assert_array_equal(nib.load(tmp_path / "contrast-age_mesh.surf.gii").agg_data("triangle"), mesh.faces)


def test_cifti_returns_to_the_brain_models_it_came_from(study):
    for id, values in zip(study.frame["participant_id"], study.images[:, :7, 0, 0], strict=True):
        image = nib.Cifti2Image(values[None], (nib.cifti2.ScalarAxis(["map"]), brain_models()))
        image.to_filename(study.folder / f"{id}.dscalar.nii")
    dataset = ingest(study.table(), study.out, images="{id}.dscalar.nii")
    result = t_test("grayordinate", 6).assign_coords(dataset.coords).assign_attrs(dataset.attrs)
    export(result, study.folder, formats=["cifti", "csv"])
    image = nib.load(study.folder / "contrast-age_stat-t_statmap.dscalar.nii")
    assert image.header.get_axis(1) == brain_models() and image.nifti_header["intent_code"] == 3006
    assert_array_equal(image.get_fdata(), [[np.nan, -1, 0, 1, 2, 3, 4]])
    table = pd.read_csv(study.folder / "contrast-age_stats.csv")
    assert list(table["vertex"]) == [2, 3, 5, -1, -1, -1] and list(table["y_mm"][3:]) == [-9, -6, -3]


def test_tables_and_netcdf_hold_the_exact_values(result, tmp_path):
    export(result.assign_attrs(correction=None), tmp_path, formats=["csv", "parquet", "netcdf"])
    table = pd.read_parquet(tmp_path / "contrast-age_stats.parquet")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "contrast-age_stats.csv"), table)
    assert list(table.iloc[2]) == [23, 1, 2, 3, 8, -6, 4, 1, 12, 1e-200]
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "contrast-age_statmap.nc"), result)


def test_text_never_becomes_a_formula(tmp_path):
    export(t_test("=gene").assign_coords({"=gene": ["=1+1", "@x", "TP53"]}), tmp_path)
    table = pd.read_csv(tmp_path / "contrast-age_stats.csv")
    assert list(table["'=gene"]) == ["'=1+1", "'@x", "TP53"] and table["stat"][0] == -1


def test_nothing_is_replaced_unasked(result, tmp_path):
    mine = tmp_path / "contrast-age_stat-p_statmap.nii.gz"
    mine.write_text("mine")
    with pytest.raises(DistGLMError, match="--overwrite"):
        export(result, tmp_path)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
    assert mine in export(result, tmp_path, overwrite=True) and nib.load(mine).shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"formats": "nifty"}, "Did you mean 'nifti'"),
        ({"formats": "gifti"}, "no geometry"),
        ({"prefix": "../x"}, "prefix"),
    ],
)
def test_wrong_options_are_refused(result, tmp_path, options, cause):
    with pytest.raises(DistGLMError, match=cause):
        export(result, tmp_path, **options)
