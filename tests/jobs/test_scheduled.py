"""A run does what has changed and no more, and replaces only what is its own."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distglm as dg
from distglm.jobs import assessment, running
from tests.jobs.study import AGE, SHUFFLES, Study, assert_equal
from tests.support import assert_same, cohort

MEANS = '[[tests]]\nanalysis = "means"\nfactors = "site"\n'
FILES = 'maps = "maps"\nclusters = "clusters.csv"'


def test_an_unchanged_job_starts_and_writes_nothing(study, monkeypatch):
    assert study.run(output=FILES).action == "fitted"
    assert not study.litter()
    before = study.files()
    monkeypatch.setattr(running, "connect", None)
    elsewhere = '# a comment\n[cluster]\nkind = "local"\n[settings]\nblock-size = "8 MiB"'
    assert study.run(output=FILES, rest=elsewhere).action == "unchanged"
    assert study.files() == before


def test_only_new_tests_are_run(study, caplog):
    study.run(SHUFFLES)
    (shuffled,) = study.results
    caplog.clear()
    assert study.run(AGE + SHUFFLES).action == "reused"
    assert "Fitting" not in caplog.text and "Reusing tests[2]" in caplog.text
    xr.testing.assert_identical(
        study.results[1], shuffled.drop_attrs(deep=False).assign_attrs(study.results[1].attrs)
    )
    fit = dg.fit("y ~ age + sex + site", study.store)
    assert_equal(study.results[0], dg.correct(fit.test("age"), "fdr"))
    study.run(SHUFFLES.replace("seed = 7", "seed = 8"))
    assert_equal(study.results[0], fit.permute("sex", 200, seed=8))
    assert study.record["job"]["tests"][0]["seed"] == 8


def test_what_makes_a_run_fit_again(study, monkeypatch):
    study.run()
    dg.save(study.data.assign(y=-study.data.y), study.store, overwrite=True)
    assert study.run().reason == "'y' was rewritten"
    assert_equal(study.results[0].effect, -dg.fit("y ~ age + sex + site", study.data).test("age").effect)
    assert study.run(model='weights = "w"').reason == "the model has changed"
    assert study.run(model='weights = "w"', force=True).action == "fitted"
    (study.out / "p/c/0/0").unlink()
    assert study.run(model='weights = "w"').reason == "the earlier results are damaged"
    monkeypatch.setattr(assessment, "__version__", "99")
    assert dg.run(study.file, check=True).action == "fitted"


def test_a_damaged_fit_or_test_is_not_built_on(study):
    study.run()
    (expected,) = study.results
    for number, chunk in enumerate([study.out / "p/c/0/0", study.out / "fit/basis/transform/c/0/0"]):
        chunk.write_bytes(b"damaged")
        study.run(f'{AGE}name = "{number}"')
        assert_equal(study.results[0], expected)


def grown(study, *args, site="C", **options):
    """Run on 60 rows, then on 70. Returns what the second run did, and checks it against a fresh run."""
    data = cohort(70, (5, 4), missing=0.02).assign_coords(obs=np.arange(70))
    data["site"][65:] = site
    shutil.rmtree(study.store)
    data.isel(obs=slice(60)).to_zarr(study.store, consolidated=False, encoding={"y": {"chunks": (20, 5, 4)}})
    study.run(*args, **options)
    data.isel(obs=slice(60, None)).drop_vars(["u", "v"]).to_zarr(
        study.store, append_dim="obs", consolidated=False
    )
    foreseen, outcome = dg.run(study.file, check=True), dg.run(study.file)
    assert foreseen.action == outcome.action and dg.run(study.file).action == "unchanged"
    results, coefficients, history = study.results, dg.load(study.out, group="fit").coef, study.record["fit"]
    assert history["updated_from_rows"] == [60] * (outcome.action == "updated")
    dg.run(study.file, force=True)
    assert_same(coefficients, dg.load(study.out, group="fit").coef)
    for found, fresh in zip(results, study.results, strict=True):
        assert_same(found, fresh)
    return outcome


@pytest.mark.parametrize(
    "options", [{"tests": AGE + MEANS + SHUFFLES, "site": "D"}, {"model": "moderate = true"}]
)
def test_added_rows_update_the_fit(study, options):
    assert grown(study, **options).action == "updated"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"site": "0"}, "the reference of 'site'"),
        (
            {"formula": "y ~ center(age) * sex", "tests": '[[tests]]\nhypothesis = "sex"'},
            "learns from the data",
        ),
        ({"model": 'vcov = "HC3"'}, "sandwich errors"),
    ],
)
def test_added_rows_refit_where_an_update_would_differ(study, options, reason):
    outcome = grown(study, **options)
    assert outcome.action == "fitted" and reason in outcome.reason


def test_an_ingested_cohort_grows(study):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=["age", "g1", "g2", "g3"])
    frame.insert(0, "participant_id", [f"s{k}" for k in range(30)])
    store = study.folder / "genes.zarr"
    for name, rows in {"first.csv": frame[:20], "second.csv": frame[20:]}.items():
        rows.to_csv(study.folder / name, index=False)
        dg.ingest(study.folder / name, out=store, outcomes="g*", append=store.exists())
        outcome = study.run(source="genes.zarr", formula="y ~ age")
    assert (outcome.action, outcome.reason) == ("updated", "10 rows were added to 20")
    assert_same(study.results[0], dg.correct(dg.fit("y ~ age", store).test("age"), "fdr"))


def test_lost_and_stale_files_are_written_again_and_others_files_stay(study):
    study.run(output=FILES)
    maps, stamp = study.folder / "maps", (study.out / "zarr.json").stat().st_ino
    table = (study.folder / "clusters.csv").read_bytes()
    (maps / "notes.txt").write_text("mine")
    (maps / "contrast-age_statmap.nc").write_bytes(b"")
    (study.folder / "clusters.csv").unlink()
    assert study.run(output=FILES).action == "reused"
    assert (study.out / "zarr.json").stat().st_ino == stamp
    assert (study.folder / "clusters.csv").read_bytes() == table and (
        maps / "contrast-age_statmap.nc"
    ).stat().st_size
    shutil.rmtree(study.out)
    (study.folder / "clusters.csv").write_text("annotated")
    study.run(AGE.replace("age", "sex"), output=FILES)
    assert (
        not list(maps.glob("*age*"))
        and list(maps.glob("*sex*"))
        and (maps / "notes.txt").read_text() == "mine"
    )
    assert [path.read_text() for path in study.folder.rglob("*.edited-*")] == ["annotated"]


def test_others_outputs_are_replaced_only_when_told(study):
    dg.save(study.data, study.out)
    (study.folder / "clusters.csv").write_text("mine")
    before = study.files()
    with pytest.raises(dg.DistGLMError, match=r"output\.path: .* already exists.*overwrite = true"):
        study.run(force=True)
    with pytest.raises(dg.DistGLMError, match=r"output\.clusters: .* already exists"):
        study.run(out="other.zarr", output=FILES)
    assert study.files() == before
    study.run(output=f"{FILES}\noverwrite = true")

    other = shutil.copy(study.job(formula="y ~ age"), study.folder / "other.toml")
    with pytest.raises(dg.DistGLMError, match=r"another job, 'job\.toml'"):
        dg.run(other)
    (study.folder / "papers").mkdir()
    (study.folder / "papers/draft.txt").write_text("mine")
    with pytest.raises(dg.DistGLMError, match="not a Zarr store"):
        study.run(out="papers", output="overwrite = true")


def test_a_copy_of_a_job_with_other_data_is_another_job(study):
    twin = Study(study.folder / "twin")
    out = str(study.folder / "deep/down/results.zarr")
    study.run(out=out)
    with pytest.raises(dg.DistGLMError, match="another job"):
        twin.run(out=out)
    study.run(out=out, rest='name = "ours"', output="overwrite = true")
    assert twin.run(out=out, rest='name = "ours"').action == "fitted"


def test_a_job_keeps_its_results_when_its_folder_moves(study, tmp_path_factory):
    study.run()
    moved = study.folder.rename(tmp_path_factory.mktemp("moved") / "study")
    assert dg.run(moved / "job.toml").action == "unchanged"
