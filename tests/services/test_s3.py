"""Stores, checkpoints and commands against an S3 server on loopback."""

import os
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distglm as dg
from distglm.cli import main
from distglm.storage.files import folder_at, read_bytes, remove_tree, write_bytes
from distglm.storage.writing import check_target
from tests.publication.cases import GROWN, OLD, REPLACED, grow, leftovers, plain, replace, version, which
from tests.services.s3 import SECRET, endpoint, s3  # noqa: F401
from tests.services.unreliable import relay
from tests.support import cohort

FORMULA = "y ~ age"


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


@pytest.fixture
def data():
    return cohort(30, (8,))[["y", "age"]].chunk(u=4)


def test_a_finished_store_is_plain_zarr(bucket):
    dg.save(OLD, out := f"{bucket}/out.zarr")
    before = folder_at(out).objects()
    grow(out)
    which(plain(out), GROWN)
    assert folder_at(out).objects()["y/c/0/0"] == before["y/c/0/0"]
    early = dg.open(out)
    replace(out)
    which(plain(out), REPLACED)
    assert not leftovers(out)
    with pytest.raises(dg.DistGLMError, match="after it was opened"):
        early.compute()


def test_process_workers_read_and_write(bucket, data):
    from distributed import LocalCluster

    expected = dg.fit(FORMULA, data).test("age")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **addresses) as cluster, cluster.get_client():
        dg.save(data, f"{bucket}/data.zarr")
        with dask.config.set({"distglm.summary-memory": "1 B"}):
            dg.save(dg.fit(FORMULA, f"{bucket}/data.zarr"), f"{bucket}/fit.zarr")
            found = dg.load(f"{bucket}/fit.zarr").test("age")
    xr.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_permutation_checkpoint_is_extended(bucket, data):
    fit, checkpoint = dg.fit(FORMULA, data), f"{bucket}/progress"
    fit.permute("age", n=50, seed=1, checkpoint=checkpoint)
    xr.testing.assert_equal(
        fit.permute("age", n=100, seed=1, checkpoint=checkpoint), fit.permute("age", n=100, seed=1)
    )
    with pytest.raises(dg.DistGLMError, match=f"{checkpoint} already holds 100"):
        fit.permute("age", n=50, seed=1, checkpoint=checkpoint)


def test_from_images_to_results_by_commands(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(5, 1, (6, 3, 3, 3)).astype("f4")
    for number, image in enumerate(values):
        nib.Nifti1Image(image, np.eye(4)).to_filename(f"s{number}.nii")
    table = pd.DataFrame({"participant_id": [f"s{k}" for k in range(6)], "age": [20, 31, 45, 52, 66, 70]})
    table.to_csv("people.csv", index=False)
    store, out = f"{bucket}/cohort.zarr", f"{bucket}/results.zarr"
    assert main(["ingest", "people.csv", "--images", "{id}.nii", "--out", store]) == 0
    assert main(["fit", store, FORMULA, "--test", "age", "--out", out]) == 0
    slopes = np.polyfit(table["age"], values.reshape(6, -1).astype(float), 1)[0]
    np.testing.assert_allclose(np.sort(plain(out)["effect"].values.ravel()), np.sort(slopes), rtol=1e-6)
    assert main(["clusters", out, "--threshold", "0.05", "--out", f"{bucket}/clusters.csv"]) == 0
    assert read_bytes(f"{bucket}/clusters.csv").startswith(b"hypothesis")
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_transient_errors_in_writing_and_reading(bucket):
    rng, injected = random.Random(0), Counter()

    def fault_for(method, path):
        fault = (
            rng.choice(["InternalError", "SlowDown", "drop", "lose", "cut"]) if rng.random() < 0.15 else None
        )
        injected[fault] += 1
        return fault

    with relay(endpoint(), fault_for) as url:
        # Without botocore's own attempts, the faults reach distglm.
        options = {"endpoint_url": url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
        dg.save(OLD, out := f"{bucket}/out.zarr")
        dg.save(REPLACED, out, overwrite=True, storage_options=options)
        which(dg.open(out, storage_options=options), REPLACED)
    which(plain(out), REPLACED)
    assert len(injected) == 6 and not leftovers(out)


def test_a_kill_while_objects_are_copied_into_place(bucket):
    dg.save(OLD, out := f"{bucket}/out.zarr")
    reached, killed = threading.Event(), threading.Event()

    def fault_for(method, path):
        if method == "PUT" and path.endswith("out.zarr/y/c/1/0"):
            reached.set()
            killed.wait()
            return "drop"

    script = f"from tests.publication.cases import replace; replace({out!r})"
    with relay(endpoint(), fault_for) as url:
        environment = os.environ | {"AWS_ENDPOINT_URL": url}
        with subprocess.Popen(
            [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2]
        ) as writer:
            was_reached = reached.wait(120)
            writer.kill()
        killed.set()
    assert was_reached
    which(dg.open(out), REPLACED)
    with pytest.raises(FileNotFoundError):
        plain(out)
    with pytest.raises(dg.DistGLMError, match="already exists"):
        dg.save(OLD, out)
    which(plain(out), REPLACED)
    assert not leftovers(out)


def test_racing_writers(bucket):
    out, versions = f"{bucket}/out.zarr", [version(value, 2 + value, f"only{value}") for value in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda dataset: dg.save(dataset, out, overwrite=True), versions))
    which(plain(out), *versions)
    assert not leftovers(out)


def test_refusals(bucket):
    write_bytes(f"{bucket}/notes/thesis.txt", b"precious")
    for attempt, cause in [
        (lambda: replace(bucket), "whole bucket"),
        (lambda: remove_tree(f"{bucket}/"), "whole bucket"),
        (lambda: replace(f"{bucket}/notes"), "not a Zarr store"),
        (lambda: replace(f"{bucket}/notes/thesis.txt"), "not a Zarr store"),
        (lambda: dg.open(f"{bucket}/notes"), "no Zarr group"),
        (lambda: replace(f"{bucket}-absent/out.zarr"), "bucket does not exist"),
        (lambda: dg.open(f"{bucket}-absent/out.zarr"), "bucket does not exist"),
    ]:
        with pytest.raises(dg.DistGLMError, match=cause):
            attempt()
    assert list(folder_at(bucket).objects()) == ["notes/thesis.txt"]


def test_a_missing_permission_is_refused_at_once(bucket):
    denied = []

    def fault_for(method, path):
        if method == "PUT":
            denied.append(path)
            return "AccessDenied"

    with (
        relay(endpoint(), fault_for) as url,
        pytest.raises(dg.DistGLMError, match="permission denied") as refusal,
    ):
        check_target(f"{bucket}/out.zarr", False, {"endpoint_url": url, "secret": SECRET, "key": "id"})
    assert len(denied) == 1 and SECRET not in str(refusal.value)
