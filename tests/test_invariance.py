"""Results don't depend on chunks, layout, types, row order, the budget or the scheduler."""

import dask
import numpy as np
import pytest
import xarray as xr
from zarr.storage import LocalStore

import distglm as dg
from distglm.engine.summaries import ScratchPart
from distglm.kernels.status import Status
from tests.support import CountingStore, assert_same, cohort, small_blocks

FORMULA = "y ~ center(age) * sex + site"
UNCALIBRATED = dg.Robust("huber", calibrate=False)


def results(fit):
    found = {
        "coef": fit.coef,
        "se": fit.se,
        "sigma": fit.sigma,
        "r2": fit.r2,
        "n": fit.n,
        "status": fit.status,
    }
    return xr.Dataset(
        {
            **found,
            "t": fit.test("sex").stat,
            "p": fit.test("site").p,
            "residuals": fit.residuals,
            "weights": fit.weights,
        }
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_chunking_layout_and_budget(seed, tmp_path):
    rng = np.random.default_rng(seed)
    ds = cohort(70, (4, 5), seed, missing=0.1 * (seed % 3))
    ds["age"][rng.integers(70)] = np.nan
    ds["inside"] = (("v", "u"), rng.random((5, 4)) < 0.7)
    options = {
        "mask": "inside",
        "weights": "w" if seed % 2 else None,
        "robust": UNCALIBRATED if seed % 4 == 3 else None,
    }
    expected = results(dg.fit(FORMULA, ds, **options)).compute()
    other = ds.transpose(*rng.permutation(["obs", "u", "v"])).chunk(
        {dim: rng.integers(size // 4, size + 1) for dim, size in ds.sizes.items()}
    )
    if seed % 3:
        dg.save(other, tmp_path / "data.zarr")
        other = dg.open(tmp_path / "data.zarr")
    with small_blocks(["32 KiB", "128 MiB", "1 KiB"][seed // 4] if seed != 11 else "32 KiB"):
        assert_same(
            expected, results(dg.fit(FORMULA, other, **options)), rtol=1e-6 if options["robust"] else 1e-9
        )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "uint64", "float16", "float32", ">f4"])
def test_any_numeric_type(dtype):
    ds = cohort(30, (3,))
    typed = ds.assign(y=(abs(ds.y) * 2).round().astype(dtype), age=ds.age.astype("uint8"))
    formula = "y ~ age + I(age**2)"
    assert_same(
        dg.fit(formula, typed).se,
        dg.fit(formula, typed.assign(y=typed.y.astype(float), age=typed.age.astype(float))).se,
    )


@pytest.mark.parametrize("robust", [None, "bisquare"])
def test_row_order(robust):
    ds = cohort(90, (4,))
    shuffled = ds.isel(obs=np.random.default_rng(1).permutation(90))
    assert_same(
        dg.fit(FORMULA, ds, robust=robust).test("site"),
        dg.fit(FORMULA, shuffled, robust=robust).test("site"),
        rtol=1e-6,
    )


@pytest.mark.parametrize("budget", ["128 MiB", "16 KiB"])
def test_schedulers_agree_bit_for_bit(budget, client, tmp_path):
    dg.save(cohort(200, (40,), missing=0.05).chunk(obs=30, u=16), tmp_path / "data.zarr")
    found = []
    for scheduler in (client, "threads", "synchronous"):
        with small_blocks(budget), dask.config.set(scheduler=scheduler):
            found.append(results(dg.fit(FORMULA, tmp_path / "data.zarr")).compute())
    xr.testing.assert_identical(found[0], found[1])
    xr.testing.assert_identical(found[0], found[2])


def test_data_in_memory_and_persisted_on_a_cluster(client):
    ds = cohort(40, (6,))
    with dask.config.set(scheduler="synchronous"):
        expected = results(dg.fit(FORMULA, ds, robust=UNCALIBRATED)).compute()
    for data in (ds, ds.chunk(u=2).persist()):
        assert_same(expected, results(dg.fit(FORMULA, data, robust=UNCALIBRATED)))


def test_masked_outcomes_do_not_count():
    ds = cohort(30, (12,))
    inside = (ds.u >= 40) & (ds.u != 70)  # the first chunk is wholly masked
    ours = dg.correct(dg.fit(FORMULA, ds.chunk(u=4), mask=inside[::-1]).test("sex"), "fdr")
    assert_same(ours.isel(u=inside), dg.correct(dg.fit(FORMULA, ds.isel(u=inside)).test("sex"), "fdr"))
    assert (ours.status[~inside] == Status.MASKED).all()
    assert ours.p_adj[~inside].isnull().all()


def test_an_outcome_with_a_z_axis():
    ds = cohort(20, (2, 3)).rename(v="z")
    result = dg.fit(FORMULA, ds).test("sex")
    assert result.z.equals(ds.z)
    assert result.z_score.dims == ("u", "z")


def test_summaries_beyond_the_budget_live_in_zarr(tmp_path):
    ds = cohort(40, (30,), missing=0.1).chunk(u=10)
    expected = results(dg.fit(FORMULA, ds)).compute()
    with dask.config.set({"distglm.summary-memory": "1 KiB", "distglm.scratch": str(tmp_path / "scratch")}):
        fit = dg.fit(FORMULA, ds)
        assert all(isinstance(part, ScratchPart) for part in fit.summaries.parts)
        dg.save(fit, tmp_path / "fit.zarr")
        lazy = results(fit)
        del fit
        assert_same(expected, lazy)
        del lazy
        assert_same(expected, results(dg.load(tmp_path / "fit.zarr", data=ds)))
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("opener", [dg.open, lambda store: xr.open_zarr(store, consolidated=False)])
@pytest.mark.parametrize(
    ("chunks", "budget", "robust"),
    [
        ({"u": 100}, "128 MiB", None),
        ({"obs": 1}, "64 KiB", None),  # the rows are split
        ({"obs": 10, "u": 100}, "16 KiB", None),  # and the design is streamed
        ({"obs": 10, "u": 100}, "128 MiB", UNCALIBRATED),
        ({"obs": 1}, "64 KiB", UNCALIBRATED),  # through scratch
    ],
)
def test_the_outcome_is_read_once_and_tests_do_not_read_it(opener, chunks, budget, robust, tmp_path):
    ds = cohort(60, (300,))
    dg.save(ds.assign(y=ds.y.chunk(chunks)), tmp_path / "data.zarr")
    store = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    opened = opener(store)
    with small_blocks(budget):
        fit = dg.fit(FORMULA, opened, robust=robust)
        found = results(fit).drop_vars(["residuals", "weights"])
        fit.summary()
    assert store.chunk_reads("y") == [1] * opened.y.data.npartitions
    assert_same(found, results(dg.fit(FORMULA, ds, robust=robust))[list(found)])


def test_many_patterns_of_gaps_in_a_store_chunked_by_subject():
    ds = cohort(60, (600,), missing=0.2)
    with small_blocks("64 KiB"):
        assert_same(dg.fit(FORMULA, ds.chunk(obs=1)).se, dg.fit(FORMULA, ds).se)


@pytest.mark.parametrize("chunks", [{"obs": (40, 0)}, {"obs": (0, 20, 0, 20), "u": (0, 6, 6, 0)}])
def test_empty_chunks_as_a_selection_leaves_them(chunks):
    ds = cohort(40, (12,))
    expected = results(dg.fit("y ~ sex + site", ds))
    with small_blocks(700):
        assert_same(expected, results(dg.fit("y ~ sex + site", ds.chunk(chunks))))
