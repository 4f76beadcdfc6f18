"""Stores that release 0.1.0 wrote must open whole in every later one.

format-1.zip was made from simulated data by `python -m tests.released.test_format_1`. Never make it again.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
import xarray as xr

import distglm as dg
from distglm.model.persistence import save_analysis
from tests.support import cohort

ARCHIVE = Path(__file__).with_name("format-1.zip")
MODELS = {
    "least-squares": ("y ~ age + site", {}),
    "robust": ("y ~ age + site", {"robust": "bisquare"}),
    "clustered": ("y ~ age", {"cluster": "family"}),
    "serial": ("y ~ age", {"errors": "AR(1)"}),
    "pooled": ("y ~ age", {"errors": "ReML(groups=sex)"}),
    "mixed": ("y ~ age + (1 | family)", {}),
}


def data():
    simulated = cohort(48, (4,), missing=0.05)
    return simulated.assign(family=("obs", [f"f{row // 3}" for row in range(48)]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, unpacked := tmp_path_factory.mktemp("released"))
    return unpacked


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_fit_gives_the_test_that_was_saved_with_it(folder, name):
    fit = dg.load(folder / f"{name}.zarr", group="fit", data=folder / "data.zarr")
    xr.testing.assert_allclose(fit.test("age"), dg.load(folder / f"{name}.zarr").compute(), rtol=1e-7)
    assert fit.residuals.count() == dg.open(folder / "data.zarr").y.count()


def test_a_saved_fit_can_be_updated(folder):
    old, new = dg.open(folder / "data.zarr").compute(), cohort(9, (4,), seed=1)
    updated = dg.load(folder / "least-squares.zarr", group="fit").update(new)
    both = xr.concat([old.drop_vars("family"), new], "obs")
    xr.testing.assert_allclose(updated.coef, dg.fit("y ~ age + site", both).coef, rtol=1e-9)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as stores:
        dg.save(data(), f"{stores}/data.zarr")
        for name, (formula, options) in MODELS.items():
            fit = dg.fit(formula, data(), **options)
            save_analysis(fit, [fit.test("age")], f"{stores}/{name}.zarr")
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", stores)
