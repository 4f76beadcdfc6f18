"""A fit that is run again uses the tasks that had finished."""

import pytest
import xarray as xr
from zarr.storage import LocalStore

import distglm as dg
from distglm.engine.resumption import resumable
from tests.support import CountingStore, cohort, small_blocks


@pytest.mark.parametrize("options", [{}, {"robust": "bisquare"}, {"errors": "AR(1)"}])
def test_only_lost_and_damaged_tasks_run_again(tmp_path, options):
    dg.save(cohort(60, (1000,), missing=0.02).chunk(obs=60, u=100), tmp_path / "data.zarr")
    counting = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    data = dg.open(counting)
    with small_blocks("64 KiB"):
        plain = dg.fit("y ~ age", data, **options)
        with resumable(tmp_path / "kept"):
            dg.fit("y ~ age", data, **options)
        lost, damaged, *others = sorted((tmp_path / "kept").iterdir())
        lost.unlink()
        damaged.write_bytes(damaged.read_bytes()[:-100])
        counting.reads.clear()
        with resumable(tmp_path / "kept"):
            resumed = dg.fit("y ~ age", data, **options)
    assert others and 2 <= sum(counting.chunk_reads("y")) <= 4
    xr.testing.assert_identical(resumed.coef, plain.coef)
    xr.testing.assert_identical(resumed.se, plain.se)
    xr.testing.assert_identical(
        resumed.extras.get("mean_weight", plain.n), plain.extras.get("mean_weight", plain.n)
    )


def test_two_fits_in_one_context_keep_apart(tmp_path):
    first, second = cohort(seed=1), cohort(seed=2)
    with resumable(tmp_path):
        dg.fit("y ~ age", first)
        found = dg.fit("y ~ age", second)
    xr.testing.assert_identical(found.coef, dg.fit("y ~ age", second).coef)
