"""The time that spatial steps take: python -m benchmarks.fields."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

import distglm as dg
from benchmarks.calibration.fields import smooth_noise
from benchmarks.harness import main, seconds, timed
from distglm.geometry import Volume, with_geometry
from distglm.kernels.clusters import cluster_maxima
from distglm.kernels.tfce import tfce_maximum
from distglm.model.fields.adjacency import neighbours_of


def speed() -> Iterator[bool]:
    """No targets of their own: these are the parts of a permutation's and a random field's time."""
    rng, shape = np.random.default_rng(0), (70, 90, 72)
    axes = np.meshgrid(*((np.arange(size) + 0.5) * 2 / size - 1 for size in shape), indexing="ij")
    index = np.flatnonzero(sum(axis**2 for axis in axes) < 1)
    y = smooth_noise(rng, 100, shape, 4.0).reshape(100, -1).take(index, axis=1)
    data = xr.Dataset({"y": (("subject", "voxel"), y), "x": ("subject", rng.standard_normal(100))})
    data = with_geometry(data, Volume(shape=shape, index=index, affine=np.eye(4)))
    graph = neighbours_of(data, ["voxel"], index.shape, np.arange(index.size))
    white, fit = rng.standard_normal(index.size, np.float32), dg.fit("y ~ x", data)
    result = fit.rft("x")
    steps = {
        "TFCE maximum, smooth": lambda: tfce_maximum(y[0], graph, 0.5, 2, True),
        "TFCE maximum, white": lambda: tfce_maximum(white, graph, 0.5, 2, True),
        "largest cluster": lambda: cluster_maxima(y[0], graph, 3.1, True),
        "fit": lambda: dg.fit("y ~ x", data),
        "fit and smoothness": lambda: dg.fit("y ~ x", data).smoothness(),
        "rft after smoothness": lambda: fit.rft("x"),
        "table of clusters": lambda: dg.clusters(result),
    }
    for name, step in steps.items():
        print(f"{name:<22} {index.size} voxels: {seconds(timed(step).wall)}")
    yield from ()


if __name__ == "__main__":
    main(speed)
