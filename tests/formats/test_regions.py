import nibabel as nib
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from distglm.formats.averaging import regions
from distglm.formats.ingestion import ingest
from distglm.geometry import geometry_of
from tests.formats.conftest import AFFINE, SHAPE, brain_models, save_volume

ATLAS = np.random.default_rng(3).choice([0, 2, 5, 9], SHAPE).astype(np.int16)


def test_atlas_mask_and_sphere_means_skip_missing_values(study, small_blocks):
    study.images[0, 3:5] = np.nan
    save_volume(study.image(0), study.images[0])
    ingest(study.table(), study.out, images="path")
    (study.folder / "names.tsv").write_text("index\tname\n2\tinsula\n5\tcuneus\n")
    result = regions(
        study.out,
        atlas=save_volume(study.folder / "atlas.nii", ATLAS),
        labels=study.folder / "names.tsv",
        masks=save_volume(study.folder / "most.nii.gz", (ATLAS > 2).astype(np.uint8)),
        spheres=[(2, 0, 4, 6)],
        out=study.folder / "regions.zarr",
    )
    world = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    members = [ATLAS == 2, ATLAS == 5, ATLAS == 9, ATLAS > 2, np.linalg.norm(world - [2, 0, 4], axis=-1) <= 6]
    expected = [np.nanmean(study.images[:, 1:][:, member[1:]].astype(float), axis=1) for member in members]
    assert_allclose(result["y"].T, expected, rtol=1e-12)
    assert list(result["region"].values) == ["insula", "cuneus", "9", "most", "sphere_2_0_4_6"]
    assert list(result["region_size"].values) == [member[1:].sum() for member in members]
    assert result["sex"].attrs["levels"] == ["F", "M"] and geometry_of(result) is None


def test_an_atlas_on_another_grid_is_resampled_only_when_asked(study):
    dataset = ingest(study.table(), study.out, images="path")
    flip = np.diag([-1.0, 1, 1, 1]) + (SHAPE[0] - 1) * np.eye(4, k=3)
    flipped = save_volume(study.folder / "flipped.nii", ATLAS[::-1], AFFINE @ flip)
    with pytest.raises(dg.DistGLMError, match=r"flipped\.nii has the affine.*--resample"):
        regions(dataset, atlas=flipped)
    plain = regions(dataset, atlas=save_volume(study.folder / "atlas.nii", ATLAS))
    xr.testing.assert_identical(regions(dataset, atlas=flipped, resample=True), plain)


def test_refusals(study):
    dataset = ingest(study.table(), study.out, images="path")
    with pytest.raises(dg.DistGLMError, match="holds none of the data"):
        regions(dataset, spheres=[(500, 0, 0, 5)])
    with pytest.raises(dg.DistGLMError, match="whole numbers"):
        regions(dataset, atlas=study.image(0))
    with pytest.raises(dg.DistGLMError, match="replace their own data"):
        regions(study.out, spheres=[(2, 0, 4, 6)], out=study.out, overwrite=True)


def test_a_cifti_atlas_is_matched_by_vertex(study):
    values = study.images[:, 1, 0]
    maps = nib.cifti2.ScalarAxis(study.frame["participant_id"])
    nib.Cifti2Image(values, (maps, brain_models())).to_filename(study.folder / "all.dscalar.nii")
    names = nib.cifti2.LabelAxis(["atlas"], [{1: ("V1", (0, 0, 0, 0)), 2: ("V2", (0, 0, 0, 0))}])
    atlas = nib.Cifti2Image(
        np.float32([[1, 2, 1, 0, 0, 2]]), (names, brain_models(range(6), with_voxels=False))
    )
    atlas.to_filename(study.folder / "atlas.dlabel.nii")
    dataset = ingest(study.table(), study.out, images="all.dscalar.nii")
    result = regions(dataset, atlas=study.folder / "atlas.dlabel.nii")["y"]
    assert_allclose(result.sel(region="V1"), values[:, :2].astype(float).mean(axis=1))
    assert_allclose(result.sel(region="V2"), values[:, 3])


def test_grid_cells_count_by_area():
    coords = {"lon": [0.0, 10, 20], "time": range(4), "lat": [0.0, 30, 60, 80]}
    field = xr.DataArray(np.random.default_rng(4).normal(size=(3, 4, 4)), coords)
    north = field["lat"] > 10
    result = regions(field.to_dataset(name="sst").chunk(lon=2, time=3), masks={"north": north})
    expected = field.where(north).weighted(np.cos(np.radians(field["lat"]))).mean(["lat", "lon"])
    assert_allclose(result["sst"].sel(region="north"), expected, rtol=1e-12)
