"""Rival writers, amendments, and readers that opened an earlier version."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distglm as dg
from distglm.storage.files import folder_at
from distglm.storage.writing import amended_store, new_store, write_dataset
from tests.publication.cases import GROWN, OLD, REPLACED, grow, leftovers, plain, replace, version, which
from tests.support import cohort


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_racing_writers_one_wins_wholly(place, overwrite):
    versions = [version(value, 2 + value, f"only{value}") for value in range(4)]

    def attempt(dataset):
        try:
            dg.save(dataset, place, overwrite=overwrite)
        except dg.DistGLMError as error:
            assert "already exists" in str(error)
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(attempt, versions))
    assert sum(won) == (4 if overwrite else 1)
    assert won[which(plain(place), *versions)]
    assert not leftovers(place)


def test_a_writer_leaves_a_live_one_alone(place):
    with new_store(place, "dataset", overwrite=True) as store:
        write_dataset(REPLACED, store)
        dg.save(OLD, place)
        which(dg.open(place), OLD)
    which(plain(place), REPLACED)


@pytest.mark.parametrize(("rival", "result"), [(replace, REPLACED), (grow, GROWN)])
def test_no_update_is_lost(place, rival, result):
    dg.save(OLD, place)
    with pytest.raises(dg.DistGLMError, match=r"changed by another process|was replaced"):
        grow(place, meanwhile=lambda: rival(place))
    which(plain(place), result)
    assert not leftovers(place)


def test_an_amendment_touches_only_what_changes(place):
    dg.save(OLD, place)
    with amended_store(place) as store:
        zarr.open_group(pickle.loads(pickle.dumps(store)), path="_distglm").attrs["note"] = "kept"
    before = folder_at(place).objects()
    grow(place, meanwhile=lambda: which(dg.open(place), OLD))
    after = folder_at(place).objects()
    assert after["y/c/0/0"] == before["y/c/0/0"] and after["y/c/1/0"] != before["y/c/1/0"]
    assert not any(key.startswith("old/") or "/." in key for key in after)
    assert zarr.open_group(place, path="_distglm", mode="r").attrs["note"] == "kept"


def test_amending_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    dg.save(OLD, place := tmp_path / "out.zarr")
    written = (place / "y/c/0/0").stat().st_mtime_ns
    monkeypatch.setattr(
        "distglm.storage.publication_local.os", SimpleNamespace(**vars(os) | {"link": refuse})
    )
    grow(place, meanwhile=lambda: which(dg.open(place), OLD))
    which(dg.open(place), GROWN)
    assert (place / "y/c/0/0").stat().st_mtime_ns == written


def test_only_our_own_stores_are_amended(place):
    with pytest.raises(dg.DistGLMError, match="no Zarr group"):
        grow(place)
    OLD.to_zarr(place, consolidated=False)
    with pytest.raises(dg.DistGLMError, match="another program"):
        grow(place)


@pytest.mark.parametrize("write", [dg.save, lambda dataset, place: dataset.to_zarr(place, zarr_format=2)])
def test_a_dataset_opened_earlier_never_shows_the_replacement(place, write):
    write(OLD, place)
    early = dg.open(place)
    for_a_worker = pickle.dumps(early)
    dg.save(version(2), place, overwrite=True)
    for dataset in (early, pickle.loads(for_a_worker)):
        with pytest.raises(dg.DistGLMError, match="after it was opened"):
            dataset.compute()
    which(plain(place), version(2))
    assert not [key for key in folder_at(place).objects() if "/." in f"/{key}"]


def test_a_dataset_opened_earlier_still_shows_the_rows_that_stayed(place):
    dg.save(OLD, place)
    early = dg.open(place)
    grow(place)
    xr.testing.assert_identical(early.y.compute(), OLD.y.compute())
    with pytest.raises(dg.DistGLMError, match="after it was opened"):
        early.old.compute()
    with amended_store(place) as store:
        zarr.open_array(store, path="y")[0] = 9.0
    with pytest.raises(dg.DistGLMError, match="after it was opened"):
        early.y.compute()


def test_an_array_made_again_does_not_pass_for_one_that_grew(place):
    with new_store(place, "data") as store:
        zarr.create_array(store, name="y", data=np.ones(3), chunks=(8,), dimension_names=["obs"])
    early = dg.open(place)
    with amended_store(place) as store:
        zarr.create_array(
            store, name="y", data=np.arange(5.0), chunks=(8,), dimension_names=["obs"], overwrite=True
        )
    with pytest.raises(dg.DistGLMError, match="after it was opened"):
        early.compute()


def test_a_stored_fit_never_shows_the_replacement(place):
    data = cohort(20, (6,))
    dg.save(dg.fit("y ~ age", data), place)
    with dask.config.set({"distglm.summary-memory": "1 B"}):
        early = dg.load(place)
    dg.save(dg.fit("y ~ age", data.assign(y=-data.y)), place, overwrite=True)
    with pytest.raises(dg.DistGLMError, match="after it was opened"):
        early.test("age")


def test_opening_starts_again_if_a_writer_overtakes_it(url, monkeypatch):
    dg.save(OLD, url)
    real, pending = xr.open_zarr, [replace]

    def overtaken(*args, **options):
        if pending:
            pending.pop()(url)
        return real(*args, **options)

    monkeypatch.setattr(xr, "open_zarr", overtaken)
    which(dg.load(url), REPLACED)


def test_only_a_store_is_overwritten(url):
    bucket = folder_at("watched://bucket")
    for key in ("notes/thesis.txt", "out.zarr2/keep", "file"):
        bucket.put(key, b"precious")
    before = bucket.objects()
    for place in ("watched://bucket", "watched://bucket/notes", "watched://bucket/file"):
        with pytest.raises(dg.DistGLMError, match="not a Zarr store"):
            replace(place)
    dg.save(OLD, url)
    replace(url)
    assert bucket.objects().items() >= before.items()


def test_joining_at_a_url(url):
    dg.save(OLD, url)
    joined = dg.join(url, pd.DataFrame({"old": [7, 8, 9], "age": [1, 2, 3]}), in_order=True, replace=True)
    assert np.array_equal([joined.old, joined.age], [[7, 8, 9], [1, 2, 3]])
    assert joined.attrs == OLD.attrs and joined.y.equals(OLD.y)
