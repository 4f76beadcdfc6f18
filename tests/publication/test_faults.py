"""Whatever goes wrong, and whenever, readers get the whole old store or the whole new one."""

import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import distglm as dg
from distglm.storage import folders, processes, publication_local, remote, turns
from distglm.storage.files import folder_at
from distglm.storage.sites import site_at
from distglm.storage.writing import new_store, tidy, write_dataset
from tests.publication.cases import (
    CHANGES,
    OLD,
    REPLACED,
    Watched,
    disk_full,
    leftovers,
    plain,
    replace,
    which,
)


def states_during(change, place, monkeypatch, tmp_path):
    """Put the storage back, in turn, as a kill before each step of `change` would have left it."""
    states = []

    def note_objects(verb, path):
        # Of the many alike steps that stage objects or remove staged ones, a few are enough.
        if verb in ("put", "delete") and (".partial/" not in path or next(staged) % 8 == 0):
            states.append(dict(Watched.store))

    def noting(function):
        def step(*args):
            states.append(shutil.copytree(place.parent, tmp_path / f"state-{len(states)}"))
            return function(*args)

        return step

    staged = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Watched, "before", staticmethod(note_objects))
        if isinstance(place, Path):
            place.parent.mkdir(exist_ok=True)
            steps = [(Path, "rename"), (publication_local, "exchange")]
            for owner, name in steps + [
                (folders.LocalFolder, name) for name in ("touch", "delete", "remove_tree")
            ]:
                patch.setattr(owner, name, noting(getattr(owner, name)))
        change(place)
    for state in states:
        if isinstance(state, Path):
            shutil.rmtree(place.parent)
            state.rename(place.parent)
        else:
            Watched.store.clear()
            Watched.store.update(state)
        yield


@pytest.mark.parametrize("name", CHANGES)
def test_a_kill_at_any_step_leaves_the_old_or_the_new(place, name, monkeypatch, tmp_path):
    change, new = CHANGES[name]
    dg.save(OLD, place)
    seen = []
    for _ in states_during(change, place, monkeypatch, tmp_path):
        seen.append(which(dg.open(place), OLD, new))
        if site_at(place).unfinished() is None:
            assert which(plain(place), OLD, new) == seen[-1]
        elif folder_at(place).stat("zarr.json"):
            which(plain(place), OLD, new)
        tidy(place)
        assert which(plain(place), OLD, new) == seen[-1]
        assert not leftovers(place)
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_first_write_that_is_killed_does_not_hinder_the_next(place, monkeypatch, tmp_path):
    outcomes = set()
    for _ in states_during(lambda place: dg.save(OLD[["old"]], place), place, monkeypatch, tmp_path):
        try:
            dg.open(place)
        except dg.DistGLMError as error:
            outcomes.add(str(error).partition(" at ")[0])
            dg.save(OLD[["old"]], place)
        else:
            outcomes.add("whole")
            with pytest.raises(dg.DistGLMError, match="already exists"):
                dg.save(REPLACED, place)
        which(plain(place), OLD[["old"]])
        assert not leftovers(place)
    assert outcomes == {"There is no Zarr group", "whole"}


def test_a_deleted_store_is_not_brought_back_by_leftovers(tmp_path, monkeypatch):
    monkeypatch.setattr(publication_local, "exchange", lambda *_: False)
    dg.save(OLD, place := tmp_path / "out.zarr")
    with monkeypatch.context() as patch:
        patch.setattr(folders.LocalFolder, "remove_tree", lambda *_: None)
        replace(place)
    assert leftovers(place)
    shutil.rmtree(place)
    with pytest.raises(dg.DistGLMError, match="no Zarr group"):
        dg.open(place)


WRITER = """
import itertools, sys
import distglm as dg
from tests.publication.cases import OLD, REPLACED
for number in itertools.count():
    dg.save((OLD, REPLACED)[number % 2], sys.argv[1], overwrite=True)
    print(flush=True)
"""


def test_reading_beside_a_real_writer_and_after_its_kill(tmp_path):
    place = tmp_path / "out.zarr"
    command = [sys.executable, "-c", WRITER, place]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as writer:
        try:
            for _ in range(10):
                writer.stdout.readline()
                dataset = dg.open(place)
                try:
                    which(dataset, OLD, REPLACED)
                except dg.DistGLMError as error:
                    assert "Open it again" in str(error)
            while not any(name.endswith(".partial") for name in leftovers(place)):
                time.sleep(0.001)
        finally:
            writer.kill()
    which(dg.open(place), OLD, REPLACED)
    replace(place)
    assert not leftovers(place)


def test_a_file_that_outgrows_the_disk_leaves_the_old_store(tmp_path):
    resource = pytest.importorskip("resource")
    dg.save(OLD, place := tmp_path / "out.zarr")
    large = xr.Dataset({"y": ("obs", np.random.default_rng(0).random(2**21))}).chunk(obs=2**20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(dg.DistGLMError, match="File too large"):
            dg.save(large, place, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    which(dg.open(place), OLD)
    assert not leftovers(place)


@pytest.mark.parametrize(("full_at", "expected"), [(".partial/y/c/1", OLD), ("out.zarr/y/c/1", REPLACED)])
def test_a_full_server_before_and_after_the_commit(url, watch, full_at, expected):
    dg.save(OLD, url)
    watch(lambda verb, path: verb == "put" and full_at in path and disk_full())
    with pytest.raises(dg.DistGLMError, match="No space left") as refusal:
        replace(url)
    assert ("distglm can read it" in str(refusal.value)) == (expected is REPLACED)
    which(dg.open(url), expected)
    watch(lambda *_: None)
    tidy(url)
    which(plain(url), expected)


@pytest.mark.parametrize("name", CHANGES)
def test_transient_errors_are_outlasted(url, watch, name, monkeypatch):
    change, new = CHANGES[name]
    rng, failed = random.Random(1), set()

    def flaky(verb, path):
        if rng.random() < 0.05:
            failed.add(verb)
            raise rng.choice([ConnectionResetError(), TimeoutError(), OSError(errno.EBUSY, "SlowDown")])

    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    watch(flaky)
    dg.save(OLD, url)
    change(url)
    which(dg.open(url), new)
    assert failed == {"put", "delete", "get", "stat", "ls"}


def test_an_outage_is_not_taken_for_absent_chunks(url, watch, monkeypatch):
    def down(verb, path):
        raise ConnectionResetError("Connection reset by peer")

    OLD.to_zarr(url, consolidated=False)
    dataset = dg.open(url)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.1)
    watch(down)
    with pytest.raises(dg.DistGLMError, match=r"Can't read watched://bucket/out.zarr/.*reset by peer"):
        dataset.compute()


def foreign_writer(place, age):
    """What a writer on another machine has staged, as it waits for or has the turn."""
    writers, name = site_at(place).writers, "f" * 32
    writers.folder.put(f"{writers.key(name, 'partial')}/zarr.json", b"{}")
    for kind in ("begun", "claim"):
        then = time.time() - age
        writers.folder.put(writers.key(name, kind), repr(then).encode())
        if isinstance(place, Path):
            os.utime(place.with_name(writers.key(name, kind)), (then, then))


@pytest.mark.parametrize("age", [turns.LEASE_SECONDS + 1, processes.ABANDONED_SECONDS + 1])
def test_a_silent_machine_loses_its_turn_soon_and_its_files_late(place, age):
    foreign_writer(place, age)
    dg.save(OLD, place)
    assert bool(leftovers(place)) == (age < processes.ABANDONED_SECONDS)


def test_a_live_machine_keeps_its_turn(place, monkeypatch):
    foreign_writer(place, 0)
    monkeypatch.setattr(turns, "LONGEST_WAIT_SECONDS", 0.1)
    with pytest.raises(dg.DistGLMError, match="still publishing"):
        dg.save(OLD, place)
    assert len(leftovers(place)) == 3


def test_a_writer_that_was_taken_for_dead_can_not_publish(place):
    dg.save(OLD, place)
    with pytest.raises(dg.DistGLMError, match="fell silent"), new_store(place, "dataset", True) as store:
        write_dataset(REPLACED, store)
        writers = site_at(place).writers
        writers.dismiss(*writers.present())
    which(dg.open(place), OLD)


def test_a_writer_shows_that_it_lives(place, monkeypatch):
    monkeypatch.setattr(turns, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(processes, "is_ours", lambda name: False)
    writers = site_at(place).writers
    with writers.enrolled() as writer:
        time.sleep(0.6)
        assert not writers.is_silent(writer.name, 0.5)
    assert writers.is_silent(writer.name, 0.5)


def test_chunks_that_never_arrived_are_not_published(place):
    dg.save(OLD, place)
    with pytest.raises(dg.DistGLMError, match="1 of the 2 chunks"), new_store(place, "data", True) as store:
        zarr.create_array(store, name="y", shape=(4,), chunks=(2,), dtype=float)[:2] = 1
    which(dg.open(place), OLD)
