"""Updating and merging simulated fits: python -m benchmarks.growing [WORKLOAD ...]."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from benchmarks.harness import compare, main, timed

N_OBS, N_NEW, N_OUTCOMES, CHUNKS = 4000, 40, 25_000, (40, 25_000)
NAMES = [f"x{k}" for k in range(9)]
FORMULA = "y ~ " + " + ".join(NAMES)


def _cohort(missing: float) -> xr.Dataset:
    rng, n = np.random.default_rng(0), N_OBS + N_NEW
    y = rng.standard_normal((n, N_OUTCOMES), np.float32)
    y[rng.random(y.shape, np.float32) < missing] = np.nan
    predictors = {name: ("subject", rng.standard_normal(n)) for name in NAMES}
    return xr.Dataset({"y": (("subject", "voxel"), y), **predictors}, {"subject": np.arange(n)})


def _update(name: str, missing: float) -> bool:
    cohort = _cohort(missing)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cohort.zarr"
        old, new = cohort.isel(subject=slice(N_OBS)), cohort.isel(subject=slice(N_OBS, None))
        old.to_zarr(path, encoding={"y": {"chunks": CHUNKS}}, consolidated=False)
        first = dg.fit(FORMULA, path)
        new.to_zarr(path, append_dim="subject", consolidated=False)
        ours, theirs = timed(lambda: first.update(path)), timed(lambda: dg.fit(FORMULA, path), 2, warm=False)
    assert_allclose(ours.result.se, theirs.result.se, 1e-10)
    return compare(name, "fitting again", ours.wall, theirs.wall, 1, "wall")


def update() -> Iterator[bool]:
    yield _update("update", 0)
    yield _update("update, 5% NaN", 0.05)


if __name__ == "__main__":
    main(update)
