"""Every kind of fit on stores of many shapes: python -m benchmarks.shapes [SHAPE ...] [--on WHERE].

Each store holds 50 million simulated values. The figures are wall seconds from the store to a t map.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xarray as xr
from zarr.codecs import BloscCodec

import distglm as dg
from benchmarks.harness import timed
from benchmarks.scale import two_workers

N_VALUES, SHUFFLES = 50_000_000, 100


@dataclass(frozen=True)
class Shape:
    n_obs: int = 2000
    columns: int = 10
    chunks: tuple[int, int] | None = None  # by default, all the rows of 8 MB of outcomes
    dtype: str = "float32"
    missing: float = 0.0
    inside: float = 1.0
    format: str = "zarr3"
    transposed: bool = False
    encoding: dict = field(default_factory=dict)

    @property
    def formula(self) -> str:
        return "y ~ " + " + ".join(f"x{k}" for k in range(self.columns - 1))

    def write(self, folder: Path) -> Path:
        rng, size = np.random.default_rng(0), (self.n_obs, N_VALUES // self.n_obs)
        y = (100 * rng.standard_normal(size, np.float32)).astype(self.dtype)
        if self.missing:
            y[rng.random(size, np.float32) < self.missing] = np.nan
        columns = {f"x{k}": ("obs", rng.standard_normal(self.n_obs)) for k in range(self.columns - 1)}
        inside = ("voxel", rng.random(size[1]) < self.inside)
        dataset = xr.Dataset({"y": (("obs", "voxel"), y), "inside": inside, **columns})
        chunks = tuple(map(min, self.chunks or (self.n_obs, 2_000_000 // self.n_obs), size))
        if self.transposed:
            dataset, chunks = dataset.transpose("voxel", "obs"), chunks[::-1]
        if self.format == "netcdf":
            dataset.to_netcdf(folder / "data.nc", encoding={"y": {"chunksizes": chunks}})
            return folder / "data.nc"
        codec = {"compressors": BloscCodec(cname="lz4", shuffle="shuffle")} if self.format == "zarr3" else {}
        encoding = {"y": {"chunks": chunks, **codec, **self.encoding}}
        dataset.to_zarr(
            folder / "data.zarr", zarr_format=int(self.format[-1]), encoding=encoding, consolidated=False
        )
        return folder / "data.zarr"


SHAPES = {
    "plain": Shape(),
    "n=20": Shape(n_obs=20, columns=4),
    "n=50000": Shape(n_obs=50_000),
    "2-columns": Shape(columns=2),
    "300-columns": Shape(columns=300),
    "chunk-per-subject": Shape(n_obs=250, chunks=(1, N_VALUES)),
    "one-chunk": Shape(chunks=(N_VALUES, N_VALUES)),
    "small-chunks": Shape(chunks=(100, 100)),
    "outcome-first": Shape(transposed=True),
    "int16": Shape(dtype="int16"),
    "packed-int16": Shape(encoding={"dtype": "int16", "scale_factor": 0.1, "_FillValue": -32768}),
    "float64": Shape(dtype="float64"),
    "sharded": Shape(chunks=(250, 250), encoding={"shards": (2000, 2000)}),
    "zarr2": Shape(format="zarr2"),
    "netcdf": Shape(format="netcdf"),
    "half-missing": Shape(missing=0.5),
    "sparse-mask": Shape(inside=0.02),
}
FITS = {"OLS": {}, "robust": {"robust": "bisquare"}, "HC3": {"vcov": "HC3"}, "AR(1)": {"errors": "AR(1)"}}


def read_alone(path: Path) -> None:
    opened = xr.open_dataset(path, chunks={}) if path.is_file() else xr.open_zarr(path, consolidated=False)
    with opened:
        opened.y.data.map_blocks(lambda block: block[:1, :1].copy(), chunks=(1, 1)).compute()


def analyse(shape: Shape, path: Path, name: str, command: bool) -> None:
    options = FITS.get(name, {}) | ({"mask": "inside"} if shape.inside < 1 else {})
    if command:
        verb = ["fit"] if name in FITS else ["permute", f"-n{SHUFFLES}"]
        flags = [f"--{key}={value}" for key, value in options.items()]
        arguments = [
            *verb,
            path,
            shape.formula,
            "--test=x0",
            *flags,
            "--out",
            path.with_name("out"),
            "--overwrite",
        ]
        subprocess.run([sys.executable, "-m", "distglm", *arguments], check=True, capture_output=True)
        return
    fit = dg.fit(shape.formula, path, **options)
    fit.test("x0") if name in FITS else fit.permute("x0", SHUFFLES)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; default: all"
    )
    parser.add_argument("--on", choices=["threads", "cluster", "command"], default="threads")
    parser.add_argument("--only", nargs="+", choices=[*FITS, "permute"], default=[*FITS, "permute"])
    args = parser.parse_args()
    print(f"{'':<18}" + "".join(f"{name:>9}" for name in ("reading", *args.only)))
    with two_workers("4 GB") if args.on == "cluster" else nullcontext():
        for name in args.shapes or SHAPES:
            with tempfile.TemporaryDirectory() as folder:
                shape = SHAPES[name]
                path = shape.write(Path(folder))
                print(f"{name:<18}{timed(lambda p=path: read_alone(p), 2).wall:9.2f}", end="", flush=True)
                for each in args.only:
                    first = timed(
                        run := lambda s=shape, p=path, e=each: analyse(s, p, e, args.on == "command"),
                        1,
                        warm=False,
                    )
                    # A long run is not repeated: compiling is then little of it.
                    best = first.wall if first.wall > 20 else min(first.wall, timed(run, 1, warm=False).wall)
                    print(f"{best:9.2f}", end="", flush=True)
                print()


if __name__ == "__main__":
    main()
