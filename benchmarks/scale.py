"""Stores beyond the workers' memory: python -m benchmarks.scale [WORKLOAD ...]. The data are simulated.

`scale` writes 35 GB under the temporary folder, and takes twenty minutes on two cores.
"""

import os
import pickle
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client

import distglm as dg
from benchmarks.harness import judge, main, seconds

NAMES = [f"x{k}" for k in range(9)]
FORMULA = "y ~ " + " + ".join(NAMES)
SHUFFLES = 100


def cohort(shape: tuple[int, int], chunks: tuple[int, int]) -> xr.Dataset:
    x = np.random.default_rng(0).standard_normal((len(NAMES), shape[0]))
    y = da.random.default_rng(1).standard_normal(shape, chunks=chunks, dtype=np.float32)
    columns = {name: ("obs", column) for name, column in zip(NAMES, x, strict=True)}
    return xr.Dataset({"y": (("obs", "voxel"), y), **columns})


@contextmanager
def stored(shape: tuple[int, int], chunks: tuple[int, int]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        dg.save(cohort(shape, chunks), path := Path(folder) / "cohort.zarr")
        yield path


def two_workers(memory: str) -> Client:
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, memory_limit=memory, **local)


def analyse(path: Path, options: dict) -> xr.Dataset:
    """`options` are those of `dg.plan`."""
    options = dict(options)
    shuffles, statistic = options.pop("shuffles", None), options.pop("statistic", "stat")
    fit = dg.fit(FORMULA, path, **options)
    return fit.permute("x0", shuffles, statistic) if shuffles else fit.test("x0")


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def judge_memory(workload: str, planned: int, client: Client) -> bool:
    measured = max(client.run(peak_bytes).values())
    what = f"a worker's peak: planned {planned / 1e6:.0f} MB, measured {measured / 1e6:.0f} MB"
    return judge(workload, f"{what}: {planned / measured:.2f}", abs(planned / measured - 1) <= 0.3)


ANALYSES = {"OLS": {}, "robust": {"robust": "bisquare"}, "permutation": {"shuffles": SHUFFLES}}


def memory() -> Iterator[bool]:
    """`dg.plan` against each worker's high-water mark, in fresh workers."""
    more = {
        "HC3": {"vcov": "HC3"},
        "AR(1)": {"errors": "AR(1)"},
        "TFCE": {"shuffles": 64, "statistic": "tfce"},
    }
    for shape, chunks in (
        ((2000, 100_000), (2000, 1000)),
        ((2000, 100_000), (2000, 25_000)),
        ((200, 1_000_000), (1, 1_000_000)),
        ((50_000, 4000), (1000, 500)),
    ):
        with stored(shape, chunks) as path:
            for name, options in (ANALYSES | more).items():
                with two_workers("4 GB") as client:
                    planned = dg.plan(FORMULA, path, **options).worker_memory
                    analyse(path, options)
                    yield judge_memory(f"{name}, {chunks}", planned, client)


def _evict(path: Path) -> None:
    """The large store can't stay in the page cache, so the small one must not either."""
    os.sync()
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_cold(path: Path) -> float:
    """The seconds that two threads take to read the store's files, and nothing else."""
    _evict(path)
    started = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        sum(pool.map(lambda file: len(file.read_bytes()), filter(Path.is_file, path.rglob("*"))))
    return time.perf_counter() - started


def scale() -> Iterator[bool]:
    """3.2 GB and 32 GB, with ten times the outcomes, on two workers of 1 GB each."""
    n_obs, chunks, took = 10_000, (10_000, 250), {}
    if shutil.disk_usage(tempfile.gettempdir()).free < 40e9:
        raise SystemExit("scale needs 40 GB free in the temporary folder.")
    with stored((n_obs, 1000), chunks) as warm:
        for n_outcomes in (80_000, 800_000):
            with stored((n_obs, n_outcomes), chunks) as path:
                print(f"Reading the files of {n_outcomes:,} outcomes alone: {seconds(read_cold(path))}")
                for name, options in ANALYSES.items():
                    with two_workers("1 GB") as client:
                        analyse(warm, options)
                        _evict(path)
                        processes, started = client.run(os.getpid), time.perf_counter()
                        result = analyse(path, options)
                        took[name, n_outcomes] = time.perf_counter() - started
                        _check(result, path, name)
                        workload = f"{name}, {4 * n_obs * n_outcomes / 1e9:g} GB"
                        what = f"{seconds(took[name, n_outcomes])}, with no worker killed"
                        yield judge(workload, what, client.run(os.getpid) == processes)
                        yield judge_memory(workload, dg.plan(FORMULA, path, **options).worker_memory, client)
    for name in ANALYSES:
        ratio = took[name, 800_000] / took[name, 80_000]
        yield judge(name, f"10x the data takes {ratio:.1f}x the time (target 11x)", ratio <= 11)


def _check(result: xr.Dataset, path: Path, name: str) -> None:
    """The last outcomes against NumPy. On Gaussian errors a robust fit stays close to least squares."""
    with dask.config.set(scheduler="synchronous"):
        last = dg.open(path).isel(voxel=slice(-20, None)).compute()
    x = np.column_stack([np.ones(last.sizes["obs"]), *(last[each] for each in NAMES)])
    expected = np.linalg.lstsq(x, last.y.values.astype(float))[0][1]
    np.testing.assert_allclose(result.effect[-20:], expected, atol=0.012 if name == "robust" else 1e-12)


class Built(Exception):
    """Carries a graph that would read the outcome."""


def first_graph(path: Path, options: dict) -> dict:
    def scheduler(tasks: dict, keys: list) -> object:
        if len(tasks) > 200:
            raise Built(tasks)
        return dask.get(tasks, keys)

    with dask.config.set(scheduler=scheduler), warnings.catch_warnings(action="ignore"):
        try:
            dg.fit(FORMULA, path, **options)
        except Built as built:
            return built.args[0]
    raise AssertionError("The fit had no large graph.")


@contextmanager
def declared(chunks: tuple[int, int]) -> Iterator[Path]:
    """A store of 100,000 x 1,000,000 with its predictors, and no chunk of the outcome."""
    with tempfile.TemporaryDirectory() as folder:
        dataset, path = cohort((100_000, 1_000_000), (100_000, 100_000)), Path(folder) / "cohort.zarr"
        encoding = {"y": {"chunks": chunks}}
        dataset.to_zarr(path, compute=False, consolidated=False, encoding=encoding, safe_chunks=False)
        yield path


def graph() -> Iterator[bool]:
    for chunks in ((100_000, 20), (100_000, 250), (1000, 1000), (1, 1_000_000)):
        with declared(chunks) as path:
            for name in ("OLS", "robust"):
                started = time.perf_counter()
                dg.plan(FORMULA, path, **ANALYSES[name])
                tasks = first_graph(path, ANALYSES[name])
                took, size = time.perf_counter() - started, len(pickle.dumps(tasks))
                what = f"planned and built in {seconds(took)}: {len(tasks):,} tasks, {size / 1e6:.0f} MB"
                yield judge(f"{name}, {chunks}", what, took <= 5 and len(tasks) <= 50_000)


if __name__ == "__main__":
    main(graph, memory, scale)
