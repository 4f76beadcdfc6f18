"""Rejection rates of robust tests on simulated Gaussian nulls, over the nominal rate.

python -m benchmarks.calibration [--size 2000000] [--psi bisquare] [--n 12 30 100]
Exits with 1 if a ratio is outside 0.7 to 1.3.
"""

import argparse
import itertools
import sys

import dask.array as da
import numpy as np
import xarray as xr

import distglm as dg

LEVELS = np.array([0.05, 0.001, 0.0001])
MODELS = {
    "slope": ("y ~ x", "x"),
    "three-member group": ("y ~ few", "few"),
    "F of both": ("y ~ x + few", "x, few"),
}


def nulls(n: int, size: int, missing: float, seed: int) -> xr.Dataset:
    rng, shape = da.random.default_rng(seed), {"size": (n, size), "chunks": (n, 50_000)}
    y = da.where(rng.random(**shape) < missing, np.nan, rng.standard_normal(**shape))
    x = np.random.default_rng(seed).standard_normal(n)
    return xr.Dataset({"y": (("obs", "null"), y), "x": ("obs", x), "few": ("obs", np.arange(n) < 3)})


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2_000_000)
    parser.add_argument("--psi", nargs="+", default=["bisquare", "huber"])
    parser.add_argument("--n", nargs="+", type=int, default=[12, 30, 100])
    parser.add_argument("--seed", type=int, default=1)
    args, met = parser.parse_args(), True
    print("| psi | n | contrast | missing | tested | .05 | .001 | .0001 |\n|" + "---|" * 8)
    for psi, n, (name, (formula, h)), missing in itertools.product(
        args.psi, args.n, MODELS.items(), (0, 0.2)
    ):
        p = (
            dg.fit(formula, nulls(n, args.size, missing, args.seed), robust=psi)
            .test(h)
            .p.dropna("null")
            .values
        )
        ratios = (p[:, None] < LEVELS).mean(axis=0) / LEVELS
        met &= bool((abs(ratios - 1) <= 0.3).all())
        cells = [
            psi,
            n,
            name,
            f"{missing:.0%}",
            f"{p.size / args.size:.2%}",
            *(f"{ratio:.2f}" for ratio in ratios),
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
