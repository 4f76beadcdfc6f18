"""Data that xarray has opened but not read are read block by block, however they were opened."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import distglm as dg
from distglm.cli import main
from distglm.model import variables
from tests.support import assert_same, cohort, small_blocks

OPENERS = {
    "path": lambda path: path,
    "no chunks": xr.open_dataset,
    "own chunks": lambda path: xr.open_dataset(path, chunks={}),
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
@pytest.mark.parametrize(
    "encoding", [{}, {"chunksizes": (400, 5, 50), "zlib": True}], ids=["contiguous", "chunked"]
)
def test_a_netcdf_file_is_never_read_whole(tmp_path, monkeypatch, opener, encoding):
    monkeypatch.setattr(variables, "_CONTIGUOUS_BYTES", 2**19)
    data = cohort(400, (100, 50))
    data.to_netcdf(tmp_path / "data.nc", encoding={"y": encoding})
    expected = dg.fit("y ~ age + site", data)
    with small_blocks("1 MiB"):
        dg.fit("y ~ age + site", opener(tmp_path / "data.nc"))
        tracemalloc.start()
        fit = dg.fit("y ~ age + site", opener(tmp_path / "data.nc"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < data.y.nbytes / 2
    assert_same(fit.test("age"), expected.test("age"))


def test_a_zarr_store_opened_without_dask_keeps_its_chunks(tmp_path):
    dg.save(cohort(60, (300,)).chunk(obs=60, u=100), tmp_path / "data.zarr")
    opened = xr.open_zarr(tmp_path / "data.zarr", chunks=None, consolidated=False)
    assert "in chunks of (obs: 60, u: 100)" in str(dg.plan("y ~ age", opened))


def test_commands_and_jobs_take_a_netcdf_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = cohort(40, (3, 4), missing=0.05)
    data.to_netcdf("data.nc")
    expected = dg.fit("y ~ age", data)
    assert main(["fit", "data.nc", "y ~ age", "--test", "age", "--out", "fit.zarr"]) == 0
    assert_same(dg.load("fit.zarr", group="fit").residuals, expected.residuals)
    job = '[data]\npath = "data.nc"\n[model]\nformula = "y ~ age"\n[[tests]]\nhypothesis = "age"\n'
    (tmp_path / "job.toml").write_text(job + '[output]\npath = "job.zarr"\n')
    assert main(["run", "job.toml"]) == 0
    np.testing.assert_allclose(dg.load("job.zarr").stat, expected.test("age").stat)
    (tmp_path / "bad.nc").write_text("age,y\n1,2\n")
    assert main(["fit", "bad.nc", "y ~ age"]) == 2
    assert "as NetCDF" in capsys.readouterr().err
