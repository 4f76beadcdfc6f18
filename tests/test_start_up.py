"""The cache of compiled kernels, and what a new process loads."""

import os
import subprocess
import sys
import tempfile

import numba
import numpy as np
import pytest

from distglm.kernels import caching
from distglm.kernels.jit import jit


def kernel():
    """A new kernel each time, as a new process would have."""

    def corner(values):
        return values[0, 1]

    return jit(corner)


def loads(values):
    """Whether a new kernel is found in the cache. It must give the right answer either way."""
    corner = kernel()
    assert corner(values) == values[0, 1]
    return bool(corner.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setattr(caching, "user_cache_dir", lambda *_: tmp_path / "user")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caching.folders.cache_clear()
    yield tmp_path
    caching.folders.cache_clear()


VALUES = np.arange(6.0).reshape(2, 3)


def test_versions_compiled_apart_can_share_a_folder(folder):
    """Like two workers, neither of which sees the other's work until it has saved its own."""
    cache, aside = folder / "chosen/distglm", folder / "aside"
    assert not loads(VALUES)
    cache.rename(aside)
    cache.mkdir()
    assert not loads(np.asfortranarray(VALUES))
    for file in aside.iterdir():
        file.replace(cache / file.name)
    assert loads(VALUES) and loads(np.asfortranarray(VALUES))


@pytest.mark.parametrize("kept", [0, 500])
def test_a_truncated_kernel_is_compiled_again(folder, kept):
    loads(VALUES)
    (file,) = (folder / "chosen/distglm").iterdir()
    os.truncate(file, kept)
    assert not loads(VALUES)
    assert loads(VALUES)


def test_a_read_only_cache_is_read_and_added_to_elsewhere(folder, monkeypatch):
    loads(VALUES)
    caching.folders.cache_clear()
    monkeypatch.setattr(os, "access", lambda path, _: "chosen" not in path.parts)
    assert loads(VALUES)
    assert not loads(VALUES.astype("f4")) and loads(VALUES.astype("f4"))
    assert len(list((folder / "user/kernels").iterdir())) == 1


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_the_last_resort_is_a_private_temporary_folder(folder, mode, is_used):
    for name in ("chosen", "user"):
        (folder / name).touch()  # so that no folder can be made there
    private = folder / f"distglm-kernels-{os.getuid()}"
    private.mkdir()
    private.chmod(mode)
    assert not loads(VALUES)
    assert loads(VALUES) == is_used


def test_a_second_fit_sets_up_no_compiler_and_no_cluster(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1.1\n1,2.9\n2,5.1\n3,6.9\n")
    command = [sys.executable, "-X", "importtime", "-m", "distglm", "fit", tmp_path / "data.csv", "y ~ x"]
    for _ in range(2):
        done = subprocess.run([*command, "--test", "x"], capture_output=True, text=True, check=True)
    assert "effect = 1.96" in done.stdout
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numba" in loaded
    assert not loaded & {"numba.np.arraymath", "distributed.client", "matplotlib", "scipy.stats"}
