"""4,000 x 100,000 simulated float32 values in Zarr, with 20 columns, to a t map."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits
from zarr.codecs import BloscCodec, ZstdCodec

import distglm as dg
from benchmarks.harness import compare, judge, timed

N_OBS, N_OUTCOMES, CHUNKS = 4000, 100_000, (4000, 1000)
NAMES = [f"x{k}" for k in range(19)]
FORMULA = "y ~ " + " + ".join(NAMES)
CODECS = {"LZ4": BloscCodec(cname="lz4", shuffle="shuffle"), "Zstd": ZstdCodec()}


def write(path: Path, codec: object) -> np.ndarray:
    x = np.random.default_rng(0).standard_normal((len(NAMES), N_OBS))
    y = da.random.default_rng(1).standard_normal((N_OBS, N_OUTCOMES), chunks=CHUNKS, dtype=np.float32)
    dataset = xr.Dataset(
        {"y": (("obs", "voxel"), y), **{name: ("obs", v) for name, v in zip(NAMES, x, strict=True)}}
    )
    dataset.to_zarr(path, encoding={"y": {"compressors": codec}}, consolidated=False)
    return np.column_stack([np.ones(N_OBS), *x])


def ours(path: Path) -> np.ndarray:
    return dg.fit(FORMULA, dg.open(path)).test("x0").stat.values


def read_alone(path: Path) -> None:
    da.from_zarr(path / "y").map_blocks(lambda block: block[:1, :1].copy(), chunks=(1, 1)).compute()


def by_hand(path: Path, x: np.ndarray) -> np.ndarray:
    y, inverse = da.from_zarr(path / "y").astype(float), np.linalg.inv(x.T @ x)
    with threadpool_limits(1):
        cross, squares = da.compute(x.T @ y, (y * y).sum(axis=0))
    coef = inverse @ cross
    return coef[1] / np.sqrt(inverse[1, 1] * (squares - (coef * cross).sum(axis=0)) / (len(x) - x.shape[1]))


def with_nilearn(path: Path, x: np.ndarray) -> np.ndarray:
    from nilearn.glm import compute_contrast
    from nilearn.glm.first_level import run_glm

    labels, results = run_glm(da.from_zarr(path / "y").compute(), x, noise_model="ols")
    return compute_contrast(labels, results, np.eye(x.shape[1])[1], "t").stat()


def peak_gigabytes(path: Path) -> float:
    code = f"import distglm as dg; dg.fit({FORMULA!r}, {str(path)!r}).test('x0')"
    code += "; print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def wide() -> Iterator[bool]:
    for name, codec in CODECS.items():
        with tempfile.TemporaryDirectory() as folder:
            yield from _with_codec(f"wide ({name})", Path(folder) / "wide.zarr", codec)


def _with_codec(workload: str, path: Path, codec: object) -> Iterator[bool]:
    x = write(path, codec)
    own = timed(lambda: ours(path))
    yield compare(workload, "reading alone", own.wall, timed(lambda: read_alone(path)).wall, 1 / 1.3, "wall")
    if isinstance(codec, BloscCodec):
        for peer, run, target in (("Dask by hand", by_hand, 2), ("nilearn", with_nilearn, 7)):
            theirs = timed(lambda run=run: run(path, x), repeats=2, warm=False)
            assert_allclose(own.result, theirs.result, atol=1e-6)
            yield compare(workload, peer, own.wall, theirs.wall, target, "wall")
        peak = peak_gigabytes(path)
        yield judge(workload, f"peak memory of the process: {peak:.2f} GB (target 1 GB)", peak < 1)
