import time

import numpy as np
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def simulated():
    rng = np.random.default_rng(0)
    data = xr.Dataset({"y": (("subject", "voxel"), rng.normal(size=(40, 60)))})
    return data.assign(age=("subject", rng.uniform(20, 80, 40)))


def write_cohort(path):
    dg.save(simulated().chunk(voxel=15), path)


def assert_right(slopes):
    data = simulated()
    assert_allclose(np.ravel(slopes), np.polyfit(data.age, data.y, 1)[0], rtol=1e-5)
