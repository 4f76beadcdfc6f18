import gzip

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from distglm import DistGLMError, DistGLMWarning
from distglm.formats.ingestion import ingest
from distglm.geometry import geometry_of
from tests.formats.conftest import AFFINE, SHAPE, brain_models, save_volume


def whole(dataset, name="y", fill=0):
    return geometry_of(dataset).scatter(dataset[name].values, fill)


@pytest.mark.parametrize("images", ["path", "sub-{id}/gm.nii.gz", "sub-{participant_id:03d}/*.nii.gz"])
def test_images_follow_their_rows_in_any_order(study, images):
    order = [3, 0, 7, 1, 2, 6, 5, 4]
    dataset = ingest(study.table(study.frame.iloc[order]), study.out, images=images)
    assert_array_equal(whole(dataset), study.images[order])
    assert_array_equal(dataset["age"], study.frame["age"][order])
    assert list(dataset["participant_id"].values) == list(study.frame["participant_id"][order])
    assert dataset["y"].dtype == np.float32 and dataset.sizes["voxel"] == 8 * 8 * 7
    assert dataset["sex"].attrs["levels"] == ["F", "M"] and dataset.attrs["subject_id"] == "participant_id"
    assert_array_equal(geometry_of(dataset).affine, AFFINE)
    assert_array_equal(xr.open_zarr(study.out, consolidated=False)["y"], dataset["y"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("zeros", ["data", "missing"])
def test_any_pattern_of_zeros_and_gaps_survives_small_blocks(study, small_blocks, seed, zeros):
    rng = np.random.default_rng(seed)
    images = np.where(rng.random(study.images.shape) < 0.4, [0, np.nan, 0][seed], study.images)
    images[:4, 1], images[2:, 2], images[:, 3], images[6:] = 0, np.nan, np.nan, 0
    for row, image in enumerate(images):
        save_volume(study.image(row), image)
    mask = rng.random(SHAPE) < 0.9
    mask_file = save_volume(study.folder / "mask.nii", mask.astype(np.uint8))
    dataset = ingest(study.table(), study.out, images="path", mask=mask_file, zeros=zeros)
    kept = mask & (np.nan_to_num(images) != 0).any(axis=0)
    expected = np.where(images == 0, np.nan, images) if zeros == "missing" else images
    assert min(dataset["y"].data.numblocks) > 1 and dataset.attrs["zeros"] == zeros
    assert_array_equal(geometry_of(dataset).mask, kept)
    assert_array_equal(dataset["y"], expected[:, kept])


def test_a_cluster_writes_the_same_store(study, client):
    assert_array_equal(whole(ingest(study.table(), study.out, images="path")), study.images)


def test_gzip_in_several_members(study):
    raw = gzip.decompress(study.image(0).read_bytes())
    study.image(0).write_bytes(gzip.compress(raw[:900]) + gzip.compress(raw[900:]))
    assert_array_equal(whole(ingest(study.table(), study.out, images="path")), study.images)


def test_zeros_that_vary_need_a_choice(study):
    study.images[:2, 4, 4, :3] = 0
    for row in range(2):
        save_volume(study.image(row), study.images[row])
    with pytest.raises(DistGLMError, match=r"3 of the 448 .*\(6 zeros\).*--zeros missing.*--zeros data"):
        ingest(study.table(), study.out, images="path")
    assert not list(study.folder.glob("*zarr*"))


def test_one_error_lists_every_problem(study):
    save_volume(study.image(0), study.images[0], AFFINE + np.eye(4, k=3))
    save_volume(study.image(1), study.images[1, 1:])
    study.image(2).unlink()
    study.image(3).write_text("not an image")
    frame = study.frame.assign(visit=1)
    frame.loc[5, "participant_id"] = "011"
    with pytest.raises(DistGLMError) as refusal:
        ingest(study.table(frame), study.out, images="path")
    causes = [
        "5 problems",
        "007/gm.nii.gz has the affine",
        "008/gm.nii.gz has the shape",
        "009/gm.nii.gz is missing",
        "010/gm.nii.gz is unreadable",
        "Rows 5, 6 are duplicates: participant_id '011', visit '1'",
    ]
    assert [cause for cause in causes if cause not in str(refusal.value)] == []


def test_subjects_may_return_but_files_may_not(study):
    returning = study.frame.assign(participant_id=list("aabbccdd"))
    assert ingest(study.table(returning), study.out, images="path").sizes["observation"] == 8
    with pytest.raises(DistGLMError, match=r"Rows 1, 3 are duplicates.*'007'"):
        ingest(study.table(study.frame.iloc[[0, 1, 0]]), study.out, images="path", overwrite=True)


@pytest.mark.parametrize("damage", [lambda raw: raw[:-100], lambda raw: raw[:-8] + b"\0" * 4 + raw[-4:]])
def test_a_damaged_file_is_named_and_the_old_store_kept(study, damage):
    ingest(study.table(), study.out, images="path")
    study.image(4).write_bytes(damage(study.image(4).read_bytes()))
    with pytest.raises(DistGLMError, match="already exists"):
        ingest(study.table(), study.out, images="path")
    with pytest.raises(DistGLMError, match=r"sub-011/gm\.nii\.gz is unreadable"):
        ingest(study.table(), study.out, images="path", overwrite=True)
    assert_array_equal(whole(xr.open_zarr(study.out, consolidated=False)), study.images)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": "pth"}, "Did you mean 'path'"),
        ({"images": "sub-{ag}.nii"}, "Did you mean 'age'"),
        ({"id": "participant"}, "Did you mean 'participant_id'"),
        ({"factors": "sx"}, "Did you mean 'sex'"),
        ({"zeros": "mising"}, "Did you mean 'missing'"),
        ({"name": "age"}, "'age' is taken"),
        ({"name": "voxel"}, "'voxel' is taken"),
        ({"mask": "nowhere.nii"}, "nowhere.nii is missing"),
        ({"images": "sub-*/gm.nii.gz"}, "--in-order"),
        ({"images": None, "zeros": "missing"}, "without --images"),
    ],
)
def test_wrong_options_are_refused(study, options, cause):
    with pytest.raises(DistGLMError, match=cause):
        ingest(study.table(), study.out, **{"images": "path", **options})


@pytest.mark.parametrize(
    ("kind", "suffix", "dtype"),
    [
        (nib.Nifti1Image, ".nii", "int16"),
        (nib.Nifti1Image, ".nii.gz", "float64"),
        (nib.Nifti2Image, ".nii", "uint8"),
        (nib.Nifti1Pair, ".hdr", "int32"),
        (nib.Spm2AnalyzeImage, ".img", "int16"),
        (nib.MGHImage, ".mgz", "float32"),
    ],
)
def test_volume_formats_and_scaling_read_as_nibabel_reads_them(study, kind, suffix, dtype):
    paths = [study.folder / f"{id}{suffix}" for id in study.frame["participant_id"]]
    for path, values in zip(paths, study.images, strict=True):
        image = kind(values + 5, AFFINE)
        image.set_data_dtype(np.dtype(dtype))
        image.to_filename(path)
    dataset = ingest(study.table(), study.out, images="{id}" + suffix, zeros="data")
    expected = [nib.load(path).get_fdata() for path in paths]
    assert_allclose(whole(dataset), expected, rtol=1e-7 if dataset["y"].dtype == np.float32 else 1e-15)
    assert_allclose(geometry_of(dataset).affine, nib.load(paths[0]).affine)


def test_a_four_d_image_pairs_by_order_only_when_told(study, small_blocks):
    stack = save_volume(study.folder / "all.nii.gz", np.moveaxis(study.images, 0, -1))
    with pytest.raises(DistGLMError, match="--in-order"):
        ingest(study.table(), study.out, images=stack)
    with pytest.raises(DistGLMError, match="7 rows"):
        ingest(study.frame[:7], study.out, images=stack, in_order=True)
    assert_array_equal(whole(ingest(study.frame, study.out, images=stack, in_order=True)), study.images)


def test_runs_give_an_observation_for_each_scan(study):
    for run, scans in enumerate(np.split(study.images, [3])):
        save_volume(study.folder / f"run{run}.nii", np.moveaxis(scans, 0, -1))
    dataset = ingest(
        study.table(pd.DataFrame({"run": [0, 1]})), study.out, images="run{run}.nii", factors="run"
    )
    assert_array_equal(whole(dataset), study.images)
    assert "".join(dataset["run"].values) == "00011111"
    assert_array_equal(dataset["scan"], [0, 1, 2, 0, 1, 2, 3, 4])


def test_columns_in_a_pattern_keep_their_types(study):
    frame = pd.DataFrame({"id": "a", "session": ["01", "02"], "month": [0, 6], "arm": ["x", "y"]})
    for row in frame.itertuples():
        save_volume(study.folder / f"{row.session}_{row.month}.nii", study.images[row.Index])
    for table in (study.table(frame), frame):
        dataset = ingest(table, study.out, images=f"{study.folder}/{{session}}_{{month}}.nii", overwrite=True)
        assert_array_equal(dataset["month"], [0, 6])
        assert (dataset["session"].attrs["levels"], dataset["arm"].attrs["levels"]) == (
            ["01", "02"],
            ["x", "y"],
        )


def test_a_second_image_shares_the_outcomes_voxels(study):
    for id, image in zip(study.frame["participant_id"], study.images, strict=True):
        save_volume(study.folder / f"{id}_var.nii", image**2 + 1)
    dataset = ingest(study.table(), study.out, images="path", name="gm", also={"variance": "{id}_var.nii"})
    assert_array_equal(dataset["variance"], dataset["gm"] ** 2 + 1)


def test_named_maps_are_joined_by_id(study):
    values = study.images[:, 1, 0]
    maps = nib.cifti2.ScalarAxis(study.frame["participant_id"])
    nib.Cifti2Image(values, (maps, brain_models())).to_filename(study.folder / "all.dscalar.nii")
    with pytest.warns(DistGLMWarning, match="Left out 5"):
        dataset = ingest(study.table(study.frame.iloc[[6, 1, 4]]), study.out, images="all.dscalar.nii")
    assert_array_equal(dataset["y"], values[[1, 4, 6]])
    assert_array_equal(dataset["age"], study.frame["age"][[1, 4, 6]])
    with pytest.raises(DistGLMError, match="no data for '7'"):
        ingest(study.table(study.frame.replace("007", "7")), study.folder / "b", images="all.dscalar.nii")


@pytest.mark.parametrize("pattern", ["lh.{id}.mgh", "lh.{id}.thickness"])
def test_freesurfer_surfaces_carry_their_mesh(study, pattern):
    points, faces = np.eye(4, 3), np.array([[0, 1, 2], [1, 2, 3]])
    nib.freesurfer.write_geometry(study.folder / "lh.white", points, faces)
    nib.freesurfer.write_geometry(study.folder / "rh.white", points, faces)
    values = study.images[:, :4, 0, 0]
    for id, row in zip(study.frame["participant_id"], values, strict=True):
        nib.MGHImage(row.reshape(4, 1, 1), np.eye(4)).to_filename(study.folder / f"lh.{id}.mgh")
        nib.freesurfer.write_morph_data(study.folder / f"lh.{id}.thickness", row)
    with pytest.raises(DistGLMError, match="CortexRight"):
        ingest(study.table(), study.out, images=pattern, mesh=study.folder / "rh.white")
    dataset = ingest(study.table(), study.out, images=pattern, mesh=study.folder / "lh.white")
    assert_array_equal(whole(dataset), values)
    assert_array_equal(geometry_of(dataset).faces, faces)
    assert_array_equal(geometry_of(dataset).world(), points[1:])


def test_netcdf_keeps_its_grid_and_its_zeros(tmp_path, small_blocks):
    rain = np.random.default_rng(1).poisson(1, (7, 30, 20)).astype(float)
    rain[0], rain[1, 1, 1] = 0, np.nan
    coords = {"lat": np.arange(7.0), "lon": np.arange(30) * 12.0, "time": pd.date_range("2001", periods=20)}
    source = xr.DataArray(rain, coords, name="rain", attrs={"units": "mm"})
    for part in range(2):
        packed = {"rain": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
        source[..., 10 * part : 10 * part + 10].to_netcdf(tmp_path / f"{part}.nc", encoding=packed)
    land = (source.isel(time=0, drop=True) * 0 + source["lon"] > 100).astype("int8")
    land.to_netcdf(tmp_path / "land.cdf")
    dataset = ingest(tmp_path / "*.nc", tmp_path / "rain.zarr", name="rain", mask=tmp_path / "land.cdf")
    xr.testing.assert_equal(dataset["rain"], source.where(land).transpose("time", ...))
    assert dataset["rain"].attrs["units"] == "mm" and geometry_of(dataset).wraps
    source.assign_coords(lon=source["lon"] + 6).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(DistGLMError, match=r"2\.nc has other lon"):
        ingest(tmp_path / "*.nc", tmp_path / "other.zarr")
