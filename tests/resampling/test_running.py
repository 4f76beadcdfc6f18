"""Chunks, workers, checkpoints, saved fits and the command."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import sparse

import distglm as dg
from distglm.cli import main
from distglm.engine.checkpoint import Checkpoint
from distglm.engine.permutation import Shuffler
from tests.support import cohort, small_blocks

FORMULA = "y ~ age + sex + site"
REQUESTS = [
    {"step_down": True},
    {"method": "smith"},
    {"statistic": "tfce"},
    {"statistic": "cluster_mass", "cluster_threshold": 0.05},
]


def ragged():
    ds = cohort(30, (20, 30))
    ds.y[:3, :2] = np.nan
    return ds


def assert_same_inference(a, b):
    for name in ("p_perm", "p_adj"):
        assert_array_equal(a[name], b[name].transpose(*a[name].dims))
    xr.testing.assert_allclose(a.null_max, b.null_max, rtol=1e-11)


@pytest.mark.parametrize("options", REQUESTS)
def test_chunks_and_workers_change_nothing(options, client, tmp_path):
    ds = ragged()
    with dask.config.set(scheduler="sync", num_workers=1):
        expected = dg.fit(FORMULA, ds).permute("sex", 80, **options)
    assert_same_inference(expected, dg.fit(FORMULA, ds).permute("sex", 80, **options))
    dg.save(ds.chunk(u=10, v=7), tmp_path / "data.zarr")
    assert_same_inference(expected, dg.fit(FORMULA, tmp_path / "data.zarr").permute("sex", 80, **options))
    with small_blocks("64 KiB"), dask.config.set(scheduler="threads", num_workers=3):
        for data in (ds, ds.chunk(obs=1), ds.transpose("u", "obs", "v").chunk(v=4)):
            assert_same_inference(expected, dg.fit(FORMULA, data).permute("sex", 80, **options))


def test_offsets_and_units_change_nothing():
    ds = ragged()
    ds["y"] = (ds.y * 1024).round() / 1024  # so that the offset loses no digit
    moved = ds.assign(y=ds.y + 2.0**30, age=ds.age * 1e-9)
    assert_same_inference(dg.fit(FORMULA, ds).permute("age", 80), dg.fit(FORMULA, moved).permute("age", 80))


def test_a_shuffle_depends_on_the_seed_and_its_number_alone():
    fit = dg.fit(FORMULA, cohort())
    long = fit.permute("age", 300, seed=4).null_max
    assert_array_equal(fit.permute("age", 40, seed=4).null_max, long[:40])
    assert not np.isin(fit.permute("age", 300, seed=5).null_max[1:], long).any()


@pytest.mark.parametrize("options", REQUESTS[::2])
def test_an_interrupted_run_resumes_and_extends(options, tmp_path, monkeypatch):
    ds, path, save, rounds = ragged(), tmp_path / "progress", Checkpoint.save, []
    fit = dg.fit(FORMULA, ds)
    expected = [fit.permute("sex", n, **options) for n in (200, 260)]

    def interrupt(self, counts):
        save(self, counts)
        if counts.maxima.size:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", interrupt)
        fit.permute("sex", 200, checkpoint=path, **options)
    name = "_mapwise" if "statistic" in options else "_voxelwise"
    run = getattr(Shuffler, name)
    monkeypatch.setattr(Shuffler, name, lambda self, numbers: rounds.append(numbers) or run(self, numbers))
    assert_same_inference(expected[0], fit.permute("sex", 200, checkpoint=path, **options))
    for _ in range(2):
        rechunked = dg.fit(FORMULA, ds.chunk(v=7))
        assert_same_inference(expected[1], rechunked.permute("sex", 260, checkpoint=path, **options))
    assert [k for numbers in rounds for k in numbers] == list(range(128, 260))


def test_a_checkpoint_refuses_another_analysis(tmp_path):
    ds, path = cohort(), tmp_path / "progress"
    dg.fit(FORMULA, ds).permute("sex", 50, checkpoint=path)
    before, nudged = path.read_bytes(), ds.copy(deep=True)
    nudged.y[5, 3] += 1e-9
    for data, model, options, message in [
        (nudged, {}, {}, "outcome values"),
        (ds.assign(age=ds.age[::-1]), {}, {}, "predictors"),
        (ds, {"weights": "w"}, {}, "model"),
        (ds, {"robust": "huber"}, {}, "model"),
        (ds, {"mask": ds.u > 0}, {}, "outcomes tested"),
        (ds, {}, {"h": "age"}, "hypothesis"),
        (ds, {}, {"seed": 1}, "seed"),
        (ds, {}, {"alternative": "less"}, "alternative"),
        (ds, {}, {"blocks": "site"}, "blocks"),
        (ds, {}, {"statistic": "tfce"}, "statistic"),
        (ds, {}, {"n": 30}, "already holds 50"),
    ]:
        with pytest.raises(dg.DistGLMError, match=message):
            dg.fit(FORMULA, data, **model).permute(**{"h": "sex", "n": 60, **options}, checkpoint=path)
    assert path.read_bytes() == before


def test_a_checkpoint_replaces_no_other_file(tmp_path):
    fit, notes = dg.fit(FORMULA, cohort()), tmp_path / "notes"
    notes.write_text("mine")
    for path, message in (
        (notes, "not a permutation"),
        (tmp_path, "not a permutation"),
        (notes / "a", "Can't write"),
    ):
        with pytest.raises(dg.DistGLMError, match=message):
            fit.permute("age", 20, checkpoint=path)
    assert notes.read_text() == "mine"


def test_the_command_on_data_and_on_a_saved_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ds, ring = ragged(), sparse.csr_array(np.roll(np.eye(20), 1, axis=0))
    dg.save(ds, "data.zarr")
    sparse.save_npz("ring.npz", ring)
    fit = dg.fit(FORMULA, ds)
    options = "--test sex -n 60 --blocks site --statistic cluster_size --cluster-threshold 0.1 --adjacency u=ring.npz"
    assert main(["permute", "data.zarr", FORMULA, *options.split(), "--out", "first.zarr"]) == 0
    assert "permuting rows within each site" in capsys.readouterr().out
    expected = fit.permute("sex", 60, "cluster_size", blocks="site", cluster_threshold=0.1, wrap="u")
    assert_same_inference(expected, dg.load("first.zarr").compute())
    assert (
        main(["permute", "first.zarr", "--test", "site", "-n", "60", "--step-down", "--out", "second.zarr"])
        == 0
    )
    assert_same_inference(fit.permute("site", 60, step_down=True), dg.load("second.zarr").compute())
    assert main(["permute", "data.zarr", FORMULA, "--test", "sex", "--method", "smit"]) == 2
