"""What it costs to read, and to write, the rows of an append."""

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore

import distglm as dg
from benchmarks.appending import Meter, add_subjects
from distglm.engine.plan import make_plan
from distglm.engine.source import Source
from distglm.storage import growable
from distglm.storage.chunks import CheckedArray
from distglm.storage.identity import compare, snapshot


def objects(store):
    return {path: path.stat().st_ino for path in (store / "y/c").rglob("*") if path.is_file()}


@pytest.mark.parametrize("n_rows, n_features", [(200, 20_000), (50_021, 400)])
def test_one_percent_more_rows_cost_two_percent_of_the_bytes(tmp_path, n_rows, n_features):
    add_subjects(tmp_path, 0, n_rows, n_features)
    path, formula = tmp_path / "a.zarr", "y ~ age + sex"
    original, height = objects(path), zarr.open_array(path / "y").shards[0]
    # The third goes where seventeen more of 1% would have led.
    for growth in (0.01, 0.01, 0.18, 0.01):
        store = Meter(LocalStore(path, read_only=True))
        fit, before = dg.fit(formula, store), snapshot(store, ["y", "age", "sex"], "id")
        whole = store.counts.total()
        add_subjects(tmp_path, n_rows, n_rows := n_rows + int(growth * n_rows), n_features)
        store.counts.clear()
        assert compare(before, store).kind == "appended"
        updated = fit.update(store)
        # An update reads the ids and the predictors whole, which counts only beside so narrow an outcome.
        columns = sum(n for key, n in store.counts.items() if key.startswith(("id/c", "age/c", "sex/c")))
        assert store.counts.total() - columns * (n_features < 1000) <= (growth + 0.01) * whole
    xr.testing.assert_allclose(updated.test("age"), dg.fit(formula, path).test("age"), rtol=1e-8)
    now = objects(path)
    rewritten = {int(key.parts[-2]) for key in original if now[key] != original[key]}
    assert all((row + 1) * height > 50_021 for row in rewritten) and len(rewritten) <= (n_features == 400)


def test_shards_waste_little_at_any_size():
    rng = np.random.default_rng(0)
    for n_rows in [200, 211, 299, 4000, 50_000, *rng.integers(200, 300_000, 300)]:
        (width,) = growable.widths((n_rows, 100_000), 4)
        shard, chunk = growable.heights(n_rows, 4 * width)
        assert shard % chunk == 0 and chunk <= n_rows / 100
        assert n_rows % shard <= n_rows / 100
        assert 2**20 <= 4 * width * shard <= 2**24


@pytest.mark.parametrize("n_rows", [200, 4001, 50_000, 150_000])
def test_a_full_fit_keeps_its_panels(tmp_path, n_rows):
    growable.create(tmp_path, "y", {"observation": n_rows, "voxel": 100_000}, np.dtype("f4"))
    assert make_plan(Source.of(dg.open(tmp_path).y.data), None).panels


@pytest.mark.parametrize("index_location", ["start", "end"])
@pytest.mark.parametrize("dtype", ["f4", "i2", "str"])
def test_any_box_of_another_programs_shards(tmp_path, index_location, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 100, (23, 17, 5))
    values[4:8, :3] = values[8:16, 9:] = 0
    values = (
        np.where(values, values.astype(str), "").astype(object) if dtype == "str" else values.astype(dtype)
    )
    shards = {"shape": (8, 9, 4), "index_location": index_location}
    layout = {"chunks": (2, 3, 2), "shards": shards, "dimension_names": list("abc")}
    zarr.create_array(tmp_path, name="y", shape=values.shape, dtype=dtype, **layout)[:] = values
    array = Source.of(dg.open(tmp_path).y.data).data
    np.testing.assert_array_equal(array[:, :, :], values)
    for _ in range(30):
        box = tuple(slice(*np.sort(rng.integers(0, size + 1, 2))) for size in values.shape)
        np.testing.assert_array_equal(array[box], values[box])


@pytest.mark.parametrize("rows", [slice(None), slice(150, None)])
@pytest.mark.parametrize("damage", ["flipped", "index", "truncated", "empty", "lost"])
def test_a_damaged_shard_is_named(tmp_path, rows, damage):
    add_subjects(tmp_path, 0, 200, 500)
    shard = tmp_path / "a.zarr/y/c/0/0"
    data = bytearray(shard.read_bytes())
    data[{"flipped": -5000, "index": -20}.get(damage, 0)] ^= 1
    shard.write_bytes({"truncated": data[:-100], "empty": b""}.get(damage, data))
    if damage == "lost":
        shard.unlink()
    with pytest.raises(dg.DistGLMError, match="y/c/0/0"):
        np.asarray(Source.of(dg.open(tmp_path / "a.zarr").y.data).data[rows, :])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "?"])
@pytest.mark.parametrize("content", ["noise", "constant", "random bits in part"])
def test_our_shards_read_alike_whole_in_part_and_through_zarr(tmp_path, dtype, content):
    rng = np.random.default_rng(0)
    values = (100 * rng.normal(size=(997, 301)) if content == "noise" else np.ones((997, 301))).astype(dtype)
    if content == "random bits in part" and dtype != "?":  # which Blosc stores uncompressed
        values[500:] = np.frombuffer(rng.bytes(values[500:].nbytes), dtype).reshape(-1, 301)
    array = growable.create(tmp_path, "y", {"a": 997, "b": 301}, values.dtype, shard_bytes=2**17)
    for top in range(0, 997, height := array.shards[0]):
        growable.write_rows(array, (top, 0), values[top : top + height])
    np.testing.assert_array_equal(array[:], values)
    for rows in (slice(0, 997), slice(1, 996), slice(0, height // 2), slice(990, 997)):
        np.testing.assert_array_equal(CheckedArray(array, True).read((rows, slice(0, 301))), values[rows])
