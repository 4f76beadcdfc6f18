import json
import uuid

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distglm as dg
from distglm.storage.identity import compare, snapshot

ENCODINGS = {
    "zarr2": (2, {"chunks": (8, 3)}),
    "zarr3": (3, {"chunks": (8, 3)}),
    "sharded": (3, {"chunks": (2, 3), "shards": (8, 6)}),
}


def subjects(start, stop):
    rng = np.random.default_rng(start)
    return xr.Dataset(
        {
            "y": (("subject", "gene"), rng.normal(size=(stop - start, 7))),
            "age": ("subject", rng.normal(size=stop - start)),
            "unused": ("subject", rng.normal(size=stop - start)),
        },
        {"subject": np.array([f"s{k}" for k in range(start, stop)], object), "gene": np.arange(7)},
    )


@pytest.fixture(params=[(name, where) for name in ENCODINGS for where in ("local", "url")], ids=str)
def foreign(request, tmp_path):
    (version, encoding), where = ENCODINGS[request.param[0]], request.param[1]
    path = str(tmp_path / "a.zarr") if where == "local" else f"memory://{uuid.uuid4().hex}/a.zarr"
    subjects(0, 20).to_zarr(path, zarr_format=version, encoding={"y": encoding}, consolidated=False)
    return path


def taken(path, names=("y", "age"), dim="subject"):
    return json.loads(json.dumps(snapshot(path, names, dim)))


def grow(path, start, stop):
    subjects(start, stop).to_zarr(path, append_dim="subject", consolidated=False)


def test_rows_appended_by_xarray_are_seen_as_appended(foreign):
    before = taken(foreign)
    assert compare(before, foreign).kind == "unchanged"
    grow(foreign, 20, 22)
    grow(foreign, 22, 41)
    change = compare(before, foreign)
    assert (change.kind, change.old_rows, change.rows) == ("appended", 20, 41)


@pytest.mark.parametrize("name, at", [("y", (0, 0)), ("y", (19, 6)), ("age", 19), ("gene", 2)])
def test_one_rewritten_value_is_a_change_with_or_without_new_rows(foreign, name, at):
    before = taken(foreign)
    grow(foreign, 20, 22)
    grown = taken(foreign)
    zarr.open_group(foreign)[name][at] += 1
    for change in (compare(before, foreign), compare(grown, foreign)):
        assert change.kind == "changed"
        assert name in change.reason


def test_other_variables_do_not_count_but_decoding_attributes_do(foreign):
    before, root = taken(foreign), zarr.open_group(foreign)
    root["unused"][0] = 5
    subjects(0, 20)[["age"]].rename(age="new").to_zarr(foreign, mode="a", consolidated=False)
    assert compare(before, foreign).kind == "unchanged"
    root["y"].attrs["scale_factor"] = 2.0
    assert compare(before, foreign).kind == "changed"


def test_lost_rows_chunks_and_variables_and_half_done_appends_are_changes(tmp_path):
    damages = [
        lambda root: [root[name].resize((16, *root[name].shape[1:])) for name in ("y", "age", "subject")],
        lambda root: root["y"].resize((30, 7)),
        lambda root: (root.store.root / "y/c/0/0").unlink(),
        lambda root: root.__delitem__("age"),
    ]
    for number, damage in enumerate(damages):
        path = tmp_path / f"{number}.zarr"
        subjects(0, 20).to_zarr(path, encoding={"y": {"chunks": (8, 3)}}, consolidated=False)
        before = taken(path)
        damage(zarr.open_group(path))
        assert compare(before, path).kind == "changed"


def test_a_join_counts_only_if_it_replaces_a_variable_in_use(tmp_path):
    table = pd.DataFrame({"id": list("abcd"), "age": [1, 2, 3, 4], "g1": 0.5, "g2": 1.5})
    table.to_csv(tmp_path / "t.csv", index=False)
    dg.ingest(tmp_path / "t.csv", path := tmp_path / "a.zarr", outcomes="g*")
    before = taken(path, dim="observation")
    dg.join(path, table[["id"]].assign(height=2.0))
    assert compare(before, path).kind == "unchanged"
    dg.join(path, table[["id"]].assign(age=[1, 2, 3, 5]), replace=True)
    assert compare(before, path).kind == "changed"


def test_a_misspelt_variable_is_refused(foreign):
    with pytest.raises(dg.DistGLMError, match="Did you mean 'age'"):
        snapshot(foreign, ["y", "agee"], "subject")
