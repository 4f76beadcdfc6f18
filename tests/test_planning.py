"""What `dg.plan` foresees is what then happens."""

from collections import Counter

import dask
import numpy as np
import pytest
import xarray as xr
from zarr.storage import LocalStore

import distglm as dg
from distglm import settings
from distglm.cli import main
from distglm.engine import permutation
from distglm.engine.graph import Graph
from tests.support import CountingStore, cohort, small_blocks

FORMULA = "y ~ age + sex"


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is run."""
    seen, run = [], Graph.run
    monkeypatch.setattr(Graph, "run", lambda self, results: seen.append(self) or run(self, results))
    return seen


def store(tmp_path, chunks, n=60, outcomes=3000):
    dg.save(cohort(n, (outcomes,)).chunk(obs=chunks[0], u=chunks[1]), tmp_path / "data.zarr")
    return tmp_path / "data.zarr"


@pytest.mark.parametrize("chunks", [(60, 100), (2, 1000), (20, 500)])
@pytest.mark.parametrize("options", [{}, {"robust": "huber"}, {"vcov": "HC3"}, {"errors": "AR(1)"}])
def test_the_tasks_are_those_that_run(tmp_path, graphs, chunks, options):
    data = dg.open(store(tmp_path, chunks))
    with small_blocks("128 KiB"):
        forecast = dg.plan(FORMULA, data, **options)
        dg.fit(FORMULA, data, **options)
    others = ("reading the predictors", "sampling the design")
    ran = [len(graph._work) for graph in graphs if graph.phase not in others]
    assert [each.tasks for each in forecast.passes] == ran


def test_planning_reads_no_outcome_and_counts_the_bytes_that_a_fit_reads(tmp_path):
    counting = CountingStore(LocalStore(store(tmp_path, (60, 100)), read_only=True))
    data, mask = dg.open(counting), xr.DataArray(np.arange(3000) < 750, dims="u")
    with small_blocks("64 KiB"):
        forecast = dg.plan(FORMULA, data, mask=mask)
        assert not counting.chunk_reads("y")
        dg.fit(FORMULA, data, mask=mask)
    assert forecast.bytes_read == sum(counting.chunk_reads("y")) * 60 * 100 * 8


def test_bad_chunks_get_advice_that_works(tmp_path):
    data = dg.open(store(tmp_path, (1, 3000)))
    with small_blocks("128 KiB"):
        forecast = dg.plan(FORMULA, data, robust="huber")
    assert forecast.scratch_bytes == data.y.nbytes
    assert "pass through scratch space. Store it again in chunks of (obs: 60, u: 3,000)" in str(forecast)
    dg.save(data.chunk(obs=60, u=3000), tmp_path / "again.zarr")
    assert not dg.plan(FORMULA, tmp_path / "again.zarr", robust="huber").advice


def test_workers_that_are_too_small_are_pointed_out(tmp_path):
    forecast = dg.plan(FORMULA, store(tmp_path, (60, 100)), workers=2, memory="200 MB")
    assert "too small" in forecast.advice[0]


@pytest.mark.parametrize("bad", [{"memory": "lots"}, {"workers": 0}, {"shuffles": -1}, {"statistic": "tcfe"}])
def test_bad_options_are_refused(bad):
    with pytest.raises(dg.DistGLMError, match=next(iter(bad))):
        dg.plan(FORMULA, cohort(), **bad)


def test_small_workers_get_small_blocks():
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=2, memory_limit="1 GB", **local):
        assert settings.block_bytes() == 32 * 2**20
        with small_blocks("1 MiB"):
            assert settings.block_bytes() == 2**20
    assert settings.block_bytes() == 128 * 2**20


def test_sums_over_outcomes_do_not_depend_on_the_number_of_workers():
    data, found = cohort(400, (4000,)), []
    for workers in (1, 64):
        with dask.config.set(num_workers=workers):
            found.append(dg.fit(FORMULA, data, robust="huber").mean_weight)
    xr.testing.assert_equal(*found)


def test_gathering_maps_takes_few_tasks_on_many_workers(tmp_path, graphs, monkeypatch):
    """An exchange between all panels and all workers would swamp the scheduler."""
    with small_blocks("64 KiB"):
        fit = dg.fit(FORMULA, store(tmp_path, (60, 50)))
        expected = fit.permute("age", 600, "tfce")
        monkeypatch.setattr(permutation, "worker_threads", lambda: 1000)
        monkeypatch.setattr(permutation, "_MAP_GROUPS", 4)
        graphs.clear()
        found = fit.permute("age", 600, "tfce")
    names = Counter(key[0].rpartition("-")[0] for key in graphs[-1].tasks)
    assert names["part-of-maps"] == 4 * names["map-maxima"]
    xr.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("dims", [("obs", "u", "v"), ("v", "obs", "u")])
def test_a_lone_chunk_is_read_once_and_shared_among_tasks(tmp_path, graphs, dims):
    data = cohort(60, (30, 40), missing=0.01).transpose(*dims)
    dg.save(data.chunk(-1), tmp_path / "data.zarr")
    counting = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    with small_blocks("64 KiB"):
        fit = dg.fit(FORMULA, dg.open(counting))
        assert counting.chunk_reads("y") == [1] and len(graphs[-1]._work) > 4
        assert "a task must read it whole" in dg.plan(FORMULA, dg.open(counting)).advice[0]
        xr.testing.assert_allclose(fit.residuals.compute(), dg.fit(FORMULA, data).residuals.compute())


def test_the_command_plans_a_job_on_its_cluster_and_starts_nothing(tmp_path, capsys):
    store(tmp_path, (60, 100))
    job = tmp_path / "job.toml"
    job.write_text(
        '[data]\npath = "data.zarr"\n[model]\nformula = "y ~ age"\nrobust = "huber"\n'
        '[[tests]]\nanalysis = "permute"\nhypothesis = "age"\nn = 300\n[output]\npath = "out.zarr"\n'
        '[cluster]\nkind = "slurm"\nworkers = 4\nthreads = 3\nmemory = "1 GB"\n'
    )
    assert main(["plan", str(job)]) == 0
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("robust fit", "300 shuffles", "3 threads", "Block size: 32.00 MiB")
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.zarr", "job.toml"]
    flags = ["--robust=huber", "-n300", "--workers=4", "--threads=3", "--memory=1GB"]
    assert main(["plan", str(tmp_path / "data.zarr"), "y ~ age", *flags]) == 0
    assert capsys.readouterr().out == printed
    assert main(["plan", str(job), "--robust=huber"]) == main(["plan", str(tmp_path / "data.zarr")]) == 2
