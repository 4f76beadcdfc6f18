"""A report on 100 x 1,000,000 simulated float32 values, from the results store: python -m benchmarks.reporting"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import distglm as dg
from benchmarks.harness import judge, main, seconds, timed
from distglm.geometry import Volume, with_geometry
from distglm.model.persistence import save_analysis

N_OBS, SHAPE = 100, (100, 100, 100)


def reporting() -> Iterator[bool]:
    size, age = int(np.prod(SHAPE)), np.random.default_rng(0).standard_normal(N_OBS)
    noise = da.random.default_rng(1).standard_normal((N_OBS, size), chunks=(N_OBS, 20_000), dtype=np.float32)
    y = noise + da.outer(age.astype(np.float32), da.arange(size, chunks=20_000) < size // 100)
    data = xr.Dataset({"y": (("obs", "voxel"), y), "age": ("obs", age)})
    volume = Volume(shape=SHAPE, index=np.arange(size), affine=np.diag([2.0, 2, 2, 1]))
    with tempfile.TemporaryDirectory() as folder:
        for name, dataset in (("volume", with_geometry(data, volume)), ("list", data.rename(voxel="gene"))):
            source, results, page = (
                Path(folder, each) for each in ("data.zarr", "results.zarr", "report.html")
            )
            dg.save(dataset, source, overwrite=True)
            fit = dg.fit("y ~ age", source)
            save_analysis(fit, [dg.correct(fit.test("age"), "fdr")], results, overwrite=True)
            wall = timed(partial(dg.report, results, page, overwrite=True), repeats=1).wall
            megabytes = page.stat().st_size / 1e6
            yield judge(
                f"report, {name}", f"{seconds(wall)}, {megabytes:.2f} MB", wall < 10 and megabytes < 2
            )


if __name__ == "__main__":
    main(reporting)
