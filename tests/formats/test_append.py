"""Appending must give what one ingest of everybody gives, or refuse and change nothing."""

import uuid
import warnings

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distglm as dg
from distglm.cli import main
from distglm.storage.identity import compare, snapshot
from tests.formats.conftest import AFFINE, SHAPE, brain_models, save_volume


def assert_same_store(grown, whole):
    a, b = dg.open(grown).compute(), dg.open(whole).compute()
    xr.testing.assert_identical(a, b)
    assert {name: a[name].dtype for name in a} == {name: b[name].dtype for name in b}
    xr.testing.assert_equal(xr.open_zarr(grown, consolidated=False, chunks=None), b)


def files_of(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def refused(store, match, table, **options):
    before = files_of(store)
    with pytest.raises(dg.DistGLMError, match=match):
        dg.ingest(table, store, append=True, **options)
    assert files_of(store) == before


def in_two(study, first=None, second=None, cut=5, **options):
    """Ingest in two goes and in one. Returns how the first go's outcome and age look afterwards."""
    first = study.frame[:cut] if first is None else first
    second = study.frame[cut:] if second is None else second
    dg.ingest(study.table(first), study.out, images="path", **options)
    before = snapshot(study.out, [options.get("name", "y"), "age"], "observation")
    dg.ingest(study.table(second), study.out, append=True)
    everybody = study.table(pd.concat([first, second]))
    dg.ingest(everybody, study.folder / "whole.zarr", images="path", **options)
    assert_same_store(study.out, study.folder / "whole.zarr")
    return compare(before, study.out).kind


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_appends_equals_one_ingest(study, small_blocks, seed):
    rng = np.random.default_rng(seed)
    images = np.where(rng.random(study.images.shape) < 0.1, 0, study.images)
    images[:, 1] = study.images[:, 1]
    for row, image in enumerate(images):
        save_volume(study.image(row), image)
    cuts = [*sorted(rng.choice(np.arange(1, 8), 3, replace=False)), 8]
    zeros = ("data", "missing")[seed % 2]
    dg.ingest(study.table(study.frame[: cuts[0]]), study.out, images="path", zeros=zeros)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The new images have values")
        for stop in cuts[1:]:
            dg.ingest(study.table(study.frame[:stop]), study.out, append=True, skip_existing=True)
    dg.ingest(study.table(), study.folder / "whole.zarr", images="path", zeros=zeros)
    assert_same_store(study.out, study.folder / "whole.zarr")


def test_settings_carry_over_and_columns_may_move_and_widen(study):
    mask = save_volume(study.folder / "mask.nii", (np.indices(SHAPE)[1] > 2).astype(np.uint8))
    frame = study.frame.rename(columns={"participant_id": "code"})
    frame["age"], frame["site"] = [20, 30, -9, 50, 60, 61.5, -9, 80], [10, 10, 3, 3, 3, 2, 2, 10]
    frame["count"] = np.array([1, 2, 3, 4, 5, 6.5, 7, 8], object)
    frame["scanner"] = ["A", "C", "A", "B", "B", "1.50", "2", "2"]
    frame.loc[7, "code"] = "a-much-longer-identifier"
    options = {"id": "code", "name": "gm", "mask": mask, "factors": "site", "missing": "-9"}
    assert in_two(study, frame[:5], frame[5:].iloc[:, ::-1], **options, zeros="missing") == "appended"
    assert dg.open(study.out).site.attrs["levels"] == ["2", "3", "10"]


def test_integers_become_decimals_without_counting_as_a_change(study):
    study.frame["age"] = np.array([20, 30, 40, 50, 60, 61.5, None, 80], object)
    assert in_two(study) == "appended"


def test_na_keeps_the_meaning_that_it_had(study):
    study.frame["age"] = [20, "NA", 40, 50, 60, 61, 70, 80]
    study.frame["sex"] = ["F", "M", "F", "M", "F", "NA", "M", "F"]
    with pytest.warns(dg.DistGLMWarning, match="read as missing"):
        in_two(study)


def test_a_column_that_was_empty_takes_the_type_of_its_first_values(study):
    study.frame["note"] = [None] * 5 + ["moved", None, "ok"]
    in_two(study)


def test_other_data_types_and_scaling(study):
    scaled = nib.Nifti1Image(np.where(study.images[5] == 0, 0, 7).astype(np.int16), AFFINE)
    scaled.header.set_slope_inter(0.25, 0)
    scaled.to_filename(study.image(5))
    save_volume(study.image(7), study.images[7].astype(float) * (1 + 1e-12))
    assert in_two(study) == "appended"
    assert dg.open(study.out).y.dtype == np.float64


def test_added_and_lacking_columns(study):
    with pytest.warns(dg.DistGLMWarning, match="'iq', 'hand' will be missing in the 5 rows"):
        in_two(study, second=study.frame[5:7].assign(iq=[100.0, 110.0], hand=["L", "R"]))
    last = study.table(study.frame[7:].rename(columns={"age": "Age"}))
    refused(study.out, "lack 'age', 'hand', 'iq'.*add 'Age'.*--allow-missing", last)
    grown = dg.ingest(study.table(study.frame[7:]), study.out, append=True, allow_missing=True)
    np.testing.assert_array_equal(grown.iq[5:], [100, 110, np.nan])
    assert list(grown.hand.values[5:]) == ["L", "R", ""]


def test_joined_columns_and_dates_grow_too(study):
    frame = study.frame.assign(
        path=[str(study.image(row)) for row in range(8)],
        seen=pd.to_datetime([f"2020-01-0{k}" for k in range(1, 6)] + ["1999-05-05"] * 3),
        smoker=[True, False] * 4,
        score=np.arange(8) / 3,
    )
    frame.loc[7, "seen"] += pd.Timedelta(hours=3)
    dg.ingest(frame[:5].drop(columns=["smoker", "score"]), study.out, images="path")
    dg.join(study.out, frame[["participant_id", "smoker", "score"]])
    before = snapshot(study.out, ["y", "smoker", "score"], "observation")
    dg.ingest(frame[5:], study.out, append=True)
    dg.ingest(frame, study.folder / "whole.zarr", images="path")
    assert_same_store(study.out, study.folder / "whole.zarr")
    assert compare(before, study.out).kind == "appended"


@pytest.mark.parametrize("background, zeros", [(0, "data"), (0, "missing"), (np.nan, None)])
def test_voxels_that_only_new_subjects_cover_are_added(study, small_blocks, background, zeros):
    study.images[:, 0] = np.nan if zeros is None else 0
    study.images[:5, 4, 2:6] = background
    for row, image in enumerate(study.images):
        save_volume(study.image(row), image)
    with pytest.warns(dg.DistGLMWarning, match="values at 28 locations"):
        assert in_two(study, zeros=zeros, also={"again": "sub-{id}/gm.nii.gz"}) == "changed"


def test_new_voxels_whose_past_is_unknown_are_refused(study):
    for row in range(5):
        study.images[row, 4, 2, 2] = (0, np.nan)[row % 2]
        save_volume(study.image(row), study.images[row])
    dg.ingest(study.table(study.frame[:5]), study.out, images="path", zeros="data")
    refused(study.out, "Ingest all the subjects again", study.table(study.frame[5:]))


@pytest.mark.parametrize("rows", [range(5), range(5, 8)])
def test_zeros_that_start_to_vary_raise_the_question(study, rows):
    for row in rows:
        study.images[row, 4, 2, 2] = 0
        save_volume(study.image(row), study.images[row])
    dg.ingest(study.table(study.frame[:5]), study.out, images="path")
    refused(study.out, "--zeros missing", study.table(study.frame[5:]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The new images have values")
        dg.ingest(study.table(study.frame[5:]), study.out, append=True, zeros="missing")
    dg.ingest(study.table(), study.folder / "whole.zarr", images="path", zeros="missing")
    assert_same_store(study.out, study.folder / "whole.zarr")


def test_refusals_name_the_cause_and_change_nothing(study):
    dg.ingest(study.table(study.frame[:5]), study.out, images="path", zeros="data")
    refused(study.out, "participant_id '010', '011'.*--skip-existing", study.table(study.frame[3:]))
    new = study.frame[5:]
    with pytest.warns(dg.DistGLMWarning, match="mostly numbers"):
        refused(study.out, "'age' holds numbers.*'old'", study.table(new.assign(age=[30, "old", 50])))
    refused(study.out, "Unknown column 'participant_id'", study.table(new.drop(columns="participant_id")))
    mask = save_volume(study.folder / "mask.nii", (study.images[0] > 0).astype(np.uint8))
    conflicts = {"name": "gm", "zeros": "missing", "id": "sex", "mask": mask, "factors": "age"}
    for option, value in {**conflicts, "also": {"v": "path"}, "overwrite": True}.items():
        refused(study.out, f"--{option}", study.table(new), **{option: value})
    save_volume(study.image(5), study.images[5][1:])
    for row in (6, 7):
        save_volume(study.image(row), study.images[row], AFFINE * [[1.5], [1], [1], [1]])
    refused(study.out, r"(?s)sub-012.*shape.*sub-013.*affine.*sub-014.*affine", study.table(new))
    with pytest.raises(dg.DistGLMError, match="no Zarr group"):
        dg.ingest(study.table(new), study.folder / "typo.zarr", append=True)


def test_a_damaged_image_leaves_the_store_as_it_was(study):
    dg.ingest(study.table(study.frame[:5]), study.out, images="path")
    study.image(7).write_bytes(study.image(7).read_bytes()[:-200])
    refused(study.out, "sub-014", study.table(study.frame[5:]))


def test_the_grown_table_on_the_command_line(study, capsys):
    def run(frame, *options):
        assert not main(["ingest", str(study.table(frame)), "--out", str(study.out), *options])
        return capsys.readouterr()

    run(study.frame[:5], "--images", "sub-{id}/gm.nii.gz")
    study.image(0).unlink()
    assert "Appended 3 to the 5 rows" in run(study.frame[::-1], "--append", "--skip-existing").out
    before = files_of(study.out)
    assert "already has every row" in run(study.frame, "--append", "--skip-existing").out
    with pytest.warns(dg.DistGLMWarning, match="other values of 'age'"):
        dg.ingest(study.table(study.frame.assign(age=1)), study.out, append=True, skip_existing=True)
    assert files_of(study.out) == before


def test_a_subject_may_return_for_another_visit(study):
    study.frame["participant_id"], study.frame["session"] = list("abcdeabc"), [1] * 5 + [2] * 3
    assert in_two(study) == "appended"
    refused(study.out, "participant_id and session 'c 2'", study.table(study.frame[7:].assign(session="02")))


def test_further_rows_of_a_subject_are_never_skipped_for_want_of_a_visit(study):
    study.frame["participant_id"] = list("abcdeabf")
    dg.ingest(study.table(study.frame[:5]), study.out, images="path")
    refused(study.out, "'a', 'b'.*--visit", study.table(), skip_existing=True)


def test_a_four_d_image_with_and_without_a_table(study):
    stack = np.moveaxis(study.images, 0, -1)
    paths = [save_volume(study.folder / f"{k}.nii", part) for k, part in enumerate([stack[..., :5], stack])]
    dg.ingest(study.table(study.frame[:5]), study.out, images=paths[0], in_order=True)
    refused(study.out, "--images", study.table(study.frame[5:]))
    dg.ingest(study.table(), study.out, images=paths[1], in_order=True, append=True, skip_existing=True)
    dg.ingest(study.table(), study.folder / "whole.zarr", images=paths[1], in_order=True)
    assert_same_store(study.out, study.folder / "whole.zarr")

    dg.ingest(paths[0], bare := study.folder / "bare.zarr")
    for path in paths:
        refused(bare, "same values as row 1", path)
    grown = dg.ingest(save_volume(study.folder / "rest.nii", stack[..., 5:]), bare, append=True)
    np.testing.assert_array_equal(grown.y, dg.open(study.out).y)


def test_surfaces_keep_their_mesh(study):
    def mesh(name, shift):
        points = np.arange(18.0).reshape(6, 3) + shift
        nib.freesurfer.write_geometry(study.folder / name, points, np.array([[0, 1, 2], [3, 4, 5]]))
        return study.folder / name

    study.frame["path"] = [f"lh.{row}.thickness" for row in range(8)]
    for row in range(8):
        nib.freesurfer.write_morph_data(study.image(row), study.images[row, 1, 1, :6])
    in_two(study, second=study.frame[5:7], mesh=mesh("lh.white", 0))
    refused(study.out, "mesh .*lh.pial", study.table(study.frame[7:]), mesh=mesh("lh.pial", 1))
    study.image(7).rename(study.folder / "rh.7.thickness")
    refused(study.out, "rh.7.*CortexRight", study.table(study.frame[7:].assign(path="rh.7.thickness")))


def test_grayordinates(study):
    study.frame["path"] = [f"{row}.dscalar.nii" for row in range(8)]
    for row in range(8):
        models = brain_models((0, 2, 3, 5 if row < 7 else 4))
        axes = nib.cifti2.ScalarAxis(["map"]), models
        nib.Cifti2Image(study.images[row, 1, :1, : len(models)], axes).to_filename(study.image(row))
    in_two(study, second=study.frame[5:7])
    refused(study.out, "7.dscalar.nii.*brain models", study.table(study.frame[7:]))


@pytest.mark.parametrize("cftime", [False, True])
def test_netcdf_grows_along_its_time(tmp_path, small_blocks, cftime):
    time = xr.date_range("2000", periods=30, freq="6h", calendar="noleap" if cftime else "standard")
    values = np.random.default_rng(0).normal(size=(30, 11, 13))
    whole = xr.Dataset(
        {"sst": (("time", "lat", "lon"), values, {"units": "K"}), "soi": ("time", values[:, 0, 0])},
        {"time": time, "lat": np.arange(11.0), "lon": np.arange(13.0)},
    )

    def saved(name, dataset):
        dataset.to_netcdf(tmp_path / name)
        return tmp_path / name

    dg.ingest(saved("a.nc", whole.isel(time=slice(20))), out := tmp_path / "a.zarr")
    before, rest = snapshot(out, ["y", "soi"], "time"), whole.isel(time=slice(20, None))
    refused(out, "already has the time '2000-01-01", saved("whole.nc", whole))
    refused(out, "b.nc.*lat", saved("b.nc", rest.isel(lat=slice(None, None, -1))))
    refused(out, "c.nc is in 'degC'", saved("c.nc", rest.assign(sst=rest.sst.assign_attrs(units="degC"))))
    dg.ingest(saved("d.nc", rest.isel(time=slice(3))), out, append=True)
    dg.ingest(tmp_path / "whole.nc", out, append=True, skip_existing=True)
    dg.ingest(tmp_path / "whole.nc", tmp_path / "whole.zarr")
    assert_same_store(out, tmp_path / "whole.zarr")
    assert compare(before, out).kind == "appended"


@pytest.fixture
def genes():
    rng = np.random.default_rng(1)
    people = pd.DataFrame({"id": [f"s{k}" for k in range(30)], "site": list("bc") * 10 + ["a"] * 10})
    values = pd.DataFrame(rng.normal(size=(30, 300)).round(3), people["id"], [f"g{k}" for k in range(300)])
    return people, values, values.sample(frac=1, axis=1, random_state=0)


@pytest.mark.parametrize("across", [False, True])
def test_a_matrix_may_have_its_features_in_another_order(tmp_path, small_blocks, genes, across):
    people, values, shuffled = genes

    def saved(name, matrix):
        (matrix.T if across else matrix).to_csv(tmp_path / name, index_label="gene" if across else "id")
        return tmp_path / name

    dg.ingest(people[:20], out := tmp_path / "a.zarr", images=saved("a.csv", values[:20]))
    odd = saved("odd.csv", values[20:].rename(columns={"g7": "h7"}))
    refused(out, "odd.csv has other features.*lacks 'g7' and adds 'h7'", people[20:], images=odd)
    dg.ingest(people[:25], out, images=saved("b.csv", shuffled[20:25]), append=True, skip_existing=True)
    dg.ingest(people, out, images=saved("c.csv", shuffled), append=True, skip_existing=True)
    dg.ingest(people, tmp_path / "whole.zarr", images=saved("whole.csv", values))
    assert_same_store(out, tmp_path / "whole.zarr")


@pytest.mark.parametrize("outcomes, suffix", [("g*", "csv"), ("g0:g299", "parquet"), ((), "csv")])
def test_a_lone_table(tmp_path, small_blocks, genes, outcomes, suffix):
    people, values, shuffled = genes

    def saved(name, matrix, rows):
        table = people.join(matrix if outcomes else matrix[["g0", "g1"]], on="id")[rows]
        getattr(table, f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)
        return tmp_path / f"{name}.{suffix}"

    dg.ingest(saved("a", values, slice(20)), out := tmp_path / "a.zarr", outcomes=outcomes)
    refused(out, "already has the id 's0'", saved("all", shuffled, slice(None)))
    if outcomes == "g*":
        refused(out, "adds 'g300'", saved("more", values.assign(g300=1.0), slice(20, None)))
    dg.ingest(saved("b", shuffled, slice(20, 23)), out, append=True)
    dg.ingest(tmp_path / f"all.{suffix}", out, append=True, skip_existing=True)
    dg.ingest(saved("whole", values, slice(None)), tmp_path / "whole.zarr", outcomes=outcomes)
    assert_same_store(out, tmp_path / "whole.zarr")


def test_a_write_between_two_appends_is_not_taken_for_an_append(study, small_blocks):
    dg.ingest(study.table(study.frame[:5]), study.out, images="path")
    first = snapshot(study.out, ["y"], "observation")
    dg.ingest(study.table(study.frame[5:6]), study.out, append=True)
    second = snapshot(study.out, ["y"], "observation")
    zarr.open_group(study.out)["y"][5, 3] += 1
    third = snapshot(study.out, ["y"], "observation")
    dg.ingest(study.table(study.frame[6:]), study.out, append=True)
    assert [compare(before, study.out).kind for before in (second, third)] == ["changed", "appended"]
    zarr.open_group(study.out)["y"][0, 3] += 1
    assert {compare(before, study.out).kind for before in (first, second, third)} == {"changed"}


def test_at_a_url(study, small_blocks):
    url = f"memory://{uuid.uuid4().hex}/cohort.zarr"
    dg.ingest(study.table(study.frame[:5]), url, images="path")
    for row in (5, 6):
        before = snapshot(url, ["y", "age", "sex"], "observation")
        dg.ingest(study.table(study.frame[row : row + 1]), url, append=True)
        assert compare(before, url).kind == "appended"
    study.images[7, 0, 0, 0] = 1
    save_volume(study.image(7), study.images[7])
    with pytest.warns(dg.DistGLMWarning, match="written again"):
        dg.ingest(study.table(study.frame[7:]), url, append=True, zeros="missing")
    dg.ingest(study.table(), study.out, images="path", zeros="missing")
    assert_same_store(url, study.out)


def test_on_a_cluster(study, client):
    assert in_two(study) == "appended"
