"""What safe publication costs on a local disk: python -m benchmarks.stores [WORKLOAD ...]."""

import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import xarray as xr
import zarr

import distglm as dg
from benchmarks.harness import main, seconds, timed
from distglm.storage.writing import amended_store


def simulated(rows: int, columns: int, width: int) -> xr.Dataset:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((rows, columns), "f4")
    return xr.Dataset({"y": (("obs", "u"), values), "age": ("obs", rng.random(rows))}).chunk(u=width)


def _measure(name: str, data: xr.Dataset) -> Iterator[bool]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "data.zarr")

        def save() -> None:
            dg.save(data, path, overwrite=True)

        def amend() -> None:
            with amended_store(path) as store:
                zarr.open_group(store).attrs["note"] = "amended"

        with mock.patch.object(os, "fsync"):
            unflushed = timed(save)
        times = {
            "save": timed(save),
            "save without fsync": unflushed,
            "amend": timed(amend),
            "fit": timed(lambda: dg.fit("y ~ age", path)),
            "fit without the check for a replacement": timed(
                lambda: dg.fit("y ~ age", dg.open(zarr.storage.LocalStore(path, read_only=True)))
            ),
        }
    print(f"{name}: {data.nbytes / 1e6:.1f} MB in {data.y.data.npartitions} chunks")
    print(*(f"  {what}: {seconds(timing.wall)}" for what, timing in times.items()), sep="\n")
    yield True


def small() -> Iterator[bool]:
    return _measure("small", simulated(100, 1000, 1000))


def large() -> Iterator[bool]:
    return _measure("large", simulated(1000, 100_000, 2000))


def fragmented() -> Iterator[bool]:
    return _measure("fragmented", simulated(100, 100_000, 100))


if __name__ == "__main__":
    main(small, large, fragmented)
