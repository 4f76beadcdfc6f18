"""No row is counted twice, only new rows are fetched, and analyses see all the rows or none."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distglm as dg
from distglm.cli import main
from distglm.storage.chunks import CheckedArray
from tests.growth.checks import assert_close, assert_equal_fits, cut, subjects
from tests.support import cohort, frame_of

FORMULA = "y ~ age + site"


def write(ds, path, chunks):
    ds.to_zarr(path, encoding={"y": {"chunks": chunks}}, consolidated=False)


def append(ds, path):
    ds.drop_vars("u").to_zarr(path, append_dim=ds.age.dims[0], consolidated=False)


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of every chunk of the data that is read."""
    sizes, get = [], CheckedArray._get

    def counted(self, requests):
        found = get(self, requests)
        if not self.array.path.startswith("fit/"):
            sizes.extend(data.size for data in found if data is not None)
        return found

    monkeypatch.setattr(CheckedArray, "_get", counted)
    return sizes


@pytest.mark.parametrize("make", [subjects, cohort])
def test_one_percent_more_rows_fetch_at_most_two_percent(make, tmp_path, fetched):
    ds, path = make(1010, (1500,)), tmp_path / "data.zarr"
    old, new = cut(ds, 1000)
    write(old, path, (10, 1500))
    dg.save(dg.fit(FORMULA, path), tmp_path / "fit.zarr")
    whole = sum(fetched)
    append(new, path)
    fetched.clear()
    fit = dg.load(tmp_path / "fit.zarr").update(path)
    assert 0.005 * whole < sum(fetched) <= 0.02 * whole
    assert_equal_fits(fit, dg.fit(FORMULA, ds))


def test_a_tall_store_is_read_from_its_first_new_row(tmp_path, fetched):
    ds, path = cohort(404_000, (2,)).drop_vars(["sex", "site"]), tmp_path / "data.zarr"
    old, new = cut(ds, 400_000)
    old.chunk(obs=20_000).to_zarr(path, consolidated=False)
    fit = dg.fit("y ~ age + w", path)
    whole = sum(fetched)
    append(new, path)
    fetched.clear()
    fit = fit.update(path)
    assert 0 < sum(fetched) <= 0.02 * whole
    assert_equal_fits(fit, dg.fit("y ~ age + w", ds))


@pytest.mark.parametrize("make", [subjects, cohort])
def test_a_store_that_grows_twice_and_is_read_again(make, tmp_path):
    ds, path = make(60, missing=0.1), tmp_path / "data.zarr"
    first, second, third = cut(ds, 33, 47)
    write(first, path, (10, 4))
    fit = dg.fit(FORMULA, path)
    for number, piece in enumerate((second, third)):
        append(piece, path)
        dg.save(fit.update(dg.open(path)), tmp_path / f"{number}.zarr")
        fit = dg.load(tmp_path / f"{number}.zarr")
    fresh = dg.fit(FORMULA, ds)
    assert_equal_fits(fit, fresh)
    assert_close(fit.residuals, fresh.residuals)
    with pytest.raises(dg.DistGLMError, match="no rows beyond"):
        fit.update(path)


@pytest.mark.parametrize("make", [subjects, cohort])
@pytest.mark.parametrize(("name", "place"), [("y", (5, 2)), ("y", (32, 0)), ("age", 3)])
def test_changed_old_rows_in_the_store_are_refused(make, name, place, tmp_path):
    (old, new), path = cut(make(), 33), tmp_path / "data.zarr"
    write(old, path, (10, 4))
    fit = dg.fit(FORMULA, path)
    append(new, path)
    zarr.open_array(path / name)[place] = 50.0
    with pytest.raises(dg.DistGLMError, match=f"have changed since: '{name}'"):
        fit.update(path)


def test_a_selection_of_a_store_is_not_taken_for_the_store(tmp_path):
    ds, path = subjects(), tmp_path / "data.zarr"
    write(ds, path, (10, 4))
    old, new = cut(dg.open(path), 35)
    fit, fresh = dg.fit(FORMULA, old), dg.fit(FORMULA, ds)
    assert fit.origin.snapshot is None
    assert_equal_fits(fit.update(new), fresh)
    assert_equal_fits(fit.update(path), fresh)


@pytest.mark.parametrize("formula", [FORMULA, "y ~ sex"])
@pytest.mark.parametrize(
    "form", [lambda ds: ds, lambda ds: ds.drop_vars("subject"), lambda ds: frame_of(ds, u=0)]
)
def test_data_that_begin_with_the_old_rows(formula, form):
    ds = subjects()
    fit = dg.fit(formula, form(cut(ds, 40)[0])).update(form(ds))
    assert_equal_fits(fit, dg.fit(formula, form(ds)))
    assert fit.residuals.sizes["subject"] == 60
    with pytest.raises(dg.DistGLMError, match="no rows beyond"):
        fit.update(form(ds))


@pytest.mark.parametrize("make", [subjects, cohort])
@pytest.mark.parametrize("name", ["y", "age"])
def test_data_whose_old_rows_have_changed_are_refused(make, name):
    ds = make()
    fit = dg.fit(FORMULA, cut(ds, 40)[0].copy(deep=True))
    ds[name][3] += 1
    with pytest.raises(dg.DistGLMError, match="have changed since"):
        fit.update(ds)


def test_a_second_run_of_one_design_is_new():
    first, second = cohort(), cohort().assign(y=cohort(seed=1).y)
    both = xr.concat([first, second], "obs")
    assert_equal_fits(dg.fit("y ~ sex", first).update(second), dg.fit("y ~ sex", both))
    with pytest.raises(dg.DistGLMError, match="all_new"):
        dg.fit(FORMULA, first).update(second)
    assert_equal_fits(dg.fit(FORMULA, first).update(second, all_new=True), dg.fit(FORMULA, both))


def test_a_batch_without_ids_is_not_added_twice(tmp_path):
    old, new = cut(cohort(), 40)
    dg.save(dg.fit(FORMULA, old).update(new), tmp_path / "fit.zarr")
    for again in (new, old.isel(obs=slice(None, None, -1))):
        with pytest.raises(dg.DistGLMError, match="counted twice"):
            dg.load(tmp_path / "fit.zarr").update(again)


def test_held_subjects_are_refused_by_name(tmp_path):
    ds = subjects()
    dg.save(dg.fit(FORMULA, cut(ds, 40)[0]), tmp_path / "fit.zarr")
    fit = dg.load(tmp_path / "fit.zarr")
    for rows in (slice(39, 60), [*range(40), 50, 39], slice(None, None, -1)):
        with pytest.raises(dg.DistGLMError, match="holds the subject 'sub-00039'"):
            fit.update(ds.isel(subject=rows))
    with pytest.raises(dg.DistGLMError, match="repeats"):
        fit.update(ds.isel(subject=[50, 50]))
    with pytest.raises(dg.DistGLMError, match="lack 'subject'"):
        fit.update(cut(ds, 40)[1].drop_vars("subject"))


def test_later_visits_join_a_model_that_allows_for_them():
    ds = cohort().assign(id=("obs", np.arange(60) % 20), visit=("obs", np.arange(60) // 20))
    ds.attrs = {"subject_id": "id", "visit": "visit"}
    old, new = cut(ds, 40)
    fit = dg.fit("y ~ age + C(id)", old).update(new)
    assert_equal_fits(fit, dg.fit("y ~ age + C(id)", ds))
    with pytest.raises(dg.DistGLMError, match="holds the subject '0'"):
        fit.update(new.assign(id=new.id.astype(str)))
    with pytest.raises(dg.DistGLMError, match=r"needs C\(id\)"):
        dg.fit("y ~ age", cut(ds, 20)[0]).update(new)


def test_a_saved_fit_holds_no_id_and_no_observation(tmp_path):
    ds = subjects()
    dg.save(dg.fit(FORMULA, ds), tmp_path / "fit.zarr")
    for _, node in zarr.open_group(tmp_path / "fit.zarr").members(max_depth=None):
        assert "sub-0" not in str(node.attrs.asdict())
        if isinstance(node, zarr.Array):
            assert node.dtype.kind in "biuf"
            assert not np.isin(node[...], np.r_[ds.y.values.ravel(), ds.age.values]).any()


def test_ids_hash_as_in_fits_that_were_saved_earlier():
    fit = dg.fit("y ~ 1", xr.Dataset({"y": ("subject", [1.0, 2.0])}, {"subject": ["foo", "bar"]}))
    assert fit.specification.roster.subjects.tolist() == [1374399572096150070, 3600424527151052760]


def test_analyses_read_all_the_rows_or_none(tmp_path):
    ds = subjects(missing=0.05)
    old, new = cut(ds, 40)
    dg.save(old, tmp_path / "old.zarr")
    dg.save(new, tmp_path / "new.zarr")
    fit, fresh = dg.fit(FORMULA, tmp_path / "old.zarr").update(tmp_path / "new.zarr"), dg.fit(FORMULA, ds)
    assert_close(fit.permute("age", n=50).p_adj, fresh.permute("age", n=50).p_adj)
    assert_close(fit.remove("site").y, fresh.remove("site").y)
    dg.save(fit, tmp_path / "fit.zarr")
    for data in (ds, [old, tmp_path / "new.zarr"]):
        assert_close(dg.load(tmp_path / "fit.zarr", data=data).residuals, fresh.residuals)
    for data in (None, new, [old, old.isel(subject=slice(20))]):
        with pytest.raises(dg.DistGLMError, match=r"dg\.load"):
            dg.load(tmp_path / "fit.zarr", data=data).residuals.compute()


def test_the_old_data_may_be_gone(tmp_path):
    ds = subjects()
    old, new = cut(ds, 40)
    dg.save(old, tmp_path / "old.zarr")
    dg.save(dg.fit(FORMULA, tmp_path / "old.zarr"), tmp_path / "fit.zarr")
    shutil.rmtree(tmp_path / "old.zarr")
    fit = dg.load(tmp_path / "fit.zarr").update(new)
    assert_equal_fits(fit, dg.fit(FORMULA, ds))
    with pytest.raises(dg.DistGLMError, match="no Zarr group"):
        fit.permute("age")


def test_tables_with_other_categories_are_read_again():
    frame = frame_of(cohort(), u=0).sort_values("site", ignore_index=True)
    old, new = (part.assign(site=pd.Categorical(part.site)) for part in (frame[:40], frame[40:]))
    np.testing.assert_allclose(dg.fit(FORMULA, old).update(new).residuals, dg.fit(FORMULA, frame).residuals)


def test_the_command_updates_a_result_in_place(tmp_path, capsys):
    ds, data, out = subjects(), str(tmp_path / "data.zarr"), str(tmp_path / "out.zarr")
    old, new = cut(ds, 40)
    write(old, data, (10, 4))
    assert main(["fit", data, FORMULA, "--test", "age", "--out", out]) == 0
    append(new, data)
    command = ["update", out, data, "--test", "age", "--correct", "fdr", "--out"]
    assert main([*command, out]) == main([*command, data, "--overwrite"]) == 2
    assert main([*command, out, "--overwrite"]) == 0
    assert "Rows:      60" in capsys.readouterr().out
    assert_close(dg.open(out).p_adj, dg.correct(dg.fit(FORMULA, ds).test("age"), "fdr").p_adj)


def test_a_store_that_ingest_has_appended_to(tmp_path):
    ds, path = subjects(40, (3,)), tmp_path / "data.zarr"
    ds.site[35:] = "D"
    table = pd.DataFrame(ds.y.values, columns=["a", "b", "c"]).assign(id=ds.subject, age=ds.age, site=ds.site)
    table[:30].to_csv(tmp_path / "old.csv", index=False)
    table[30:].to_csv(tmp_path / "new.csv", index=False)
    dg.ingest(tmp_path / "old.csv", path, id="id", outcomes=["a", "b", "c"])
    fit = dg.fit(FORMULA, path)
    dg.ingest(tmp_path / "new.csv", path, id="id", outcomes=["a", "b", "c"], append=True)
    assert fit.origin.snapshot is not None
    assert_equal_fits(fit.update(path), dg.fit(FORMULA, path))
