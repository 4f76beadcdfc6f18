import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import distglm as dg
from distglm.formats.ingestion import ingest
from distglm.formats.joining import join


@pytest.fixture
def before(study):
    return ingest(study.table(), study.out, images="path").load()


def test_new_columns_are_matched_by_id_and_the_images_left_alone(study, before):
    chunk = study.out / "y" / "c" / "0" / "0"
    identity = (chunk.stat().st_ino, chunk.stat().st_mtime_ns)
    extra = study.frame.assign(score=np.arange(8.0), site=[2, 10] * 4)[::-1]
    after = join(study.out, study.table(extra), factors="site")
    assert_array_equal(after["score"], np.arange(8))
    assert after["site"].attrs["levels"] == ["2", "10"]
    xr.testing.assert_identical(after.drop_vars(["score", "site"]), before)
    assert (chunk.stat().st_ino, chunk.stat().st_mtime_ns) == identity


def test_subjects_and_visits(study):
    frame = study.frame.assign(participant_id=list("aabbccdd"), visit=[1, 2] * 4)
    ingest(study.table(frame), study.out, images="path")
    join(study.out, pd.DataFrame({"participant_id": list("dcba"), "iq": [4, 3, 2, 1]}))
    after = join(study.out, study.table(frame.assign(mood=range(8))[::-1]), columns="mood")
    assert_array_equal(after["iq"], [1, 1, 2, 2, 3, 3, 4, 4])
    assert_array_equal(after["mood"], range(8))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame[1:], "no row for .*'007'.*--allow-missing"),
        (lambda frame: frame.assign(participant_id=range(7, 15)), "no row for .*'007'.*starts with '7'"),
        (lambda frame: frame.iloc[[*range(8), 1]], "duplicates.*'008'"),
        (lambda frame: frame.assign(age=1), "other values of 'age'"),
        (lambda frame: frame.assign(y=1), "'y' is taken"),
    ],
)
def test_a_refused_join_changes_nothing(study, before, change, cause):
    with pytest.raises(dg.DistGLMError, match=cause):
        join(study.out, change(study.frame.assign(score=1.0)))
    xr.testing.assert_identical(dg.open(study.out), before)


def test_a_failed_write_changes_nothing(study, before, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("distglm.storage.writing.write_manifest", disk_full)
    with pytest.raises(dg.DistGLMError, match="No space"):
        join(study.out, study.frame.assign(age=1.0), replace=True)
    xr.testing.assert_identical(dg.open(study.out), before)


def test_replacing_and_missing_rows_when_asked(study, before):
    after = join(study.out, study.frame.assign(age=1)[1:], replace=True, allow_missing=True)
    assert_array_equal(after["age"], [np.nan, *[1] * 7])
    assert after["sex"].values[0] == ""


def test_joining_on_dates(tmp_path):
    xr.DataArray(
        np.eye(3), {"time": pd.date_range("2001", periods=3), "station": list("abc")}, name="rain"
    ).to_netcdf(tmp_path / "rain.nc")
    ingest(tmp_path / "rain.nc", tmp_path / "rain.zarr")
    (tmp_path / "index.csv").write_text("time,soi\n2001-01-03,3\n2001-01-01,1\n2001-01-02,2\n2001-01-04,4\n")
    assert_array_equal(join(tmp_path / "rain.zarr", tmp_path / "index.csv", on="time")["soi"], [1, 2, 3])
